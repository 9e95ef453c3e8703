//! `karpenter-capi init`.

use std::{path::PathBuf, process::ExitCode};

use clap::Args;
use karpenter_capi_core::{
    api::{kind::GroupKind, node_class::NodeClassSpec},
    capi::{NotReady, azure, class::Resolution, cluster::Cluster},
    model::{
        brief_list, keys,
        labels::{Labels, Selector},
    },
    state::{
        index::Index,
        manifest::{InputError, Setting},
    },
};

use super::{connection::ConnectionFlags, files, print_data, tell};

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi init > pool.yaml
  karpenter-capi init -f examples/cluster.yaml --from demo-workers")]
pub struct Arguments {
    /// The Cluster and its templates: files, folders, or - for standard input [default: read the live cluster].
    #[arg(short = 'f', long = "filename", value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    /// The MachineDeployment whose templates new nodes are cloned from [default: the first Linux one].
    #[arg(long, value_name = "MACHINEDEPLOYMENT")]
    from: Option<String>,
    #[command(flatten)]
    connection: ConnectionFlags,
}

/// A MachineDeployment, and the label that picks it.
struct Candidate {
    name: String,
    key: &'static str,
    value: String,
}

impl Candidate {
    fn all(cluster: Cluster) -> Vec<Self> {
        let deployed = cluster.members(&GroupKind::machine_deployment()).map(|deployment| {
            let name = deployment.metadata.name.to_string();
            // Under a ClusterClass the name is generated, and the label is what lasts.
            match deployment.metadata.labels.value(keys::TOPOLOGY_DEPLOYMENT_NAME) {
                Some(value) => {
                    Self { name, key: keys::TOPOLOGY_DEPLOYMENT_NAME, value: value.into() }
                }
                None => Self { key: keys::DEPLOYMENT_NAME, value: name.clone(), name },
            }
        });
        let mut all: Vec<_> = deployed.collect();
        if all.is_empty() {
            let declared = cluster.topology_deployments();
            all.extend(declared.map(|name| Self {
                name: name.into(),
                key: keys::TOPOLOGY_DEPLOYMENT_NAME,
                value: name.into(),
            }));
        }
        all
    }

    fn resolve(&self, cluster: Cluster, index: &Index) -> Resolution {
        let selector = Selector::of(Labels::from_iter([(self.key, self.value.as_str().into())]));
        let class =
            NodeClassSpec { scalable_resource_selector: selector, ..NodeClassSpec::default() };
        Resolution::of(&class, cluster, &|name| index.catalog(name))
    }
}

const ON_AZURE: &str = "
        - key: karpenter.sh/capacity-type
          operator: In
          values: [on-demand] # add spot for workloads that can be interrupted
        - key: karpenter.azure.com/sku-family
          operator: In
          values: [D, E, F]
        - key: karpenter.azure.com/sku-cpu
          operator: Lt
          values: [\"65\"]";
const ELSEWHERE: &str =
    " [] # each MachineDeployment is one size; a catalogRef in the NodeClass gives more";

/// A Cluster that is still to be made from its ClusterClass has no AzureCluster yet.
fn is_on_azure(cluster: Cluster) -> bool {
    let has_template =
        || cluster.inventory.documents.keys().any(|it| it.kind == azure::TEMPLATE_KIND);
    cluster.infrastructure_ref().map_or_else(has_template, |it| it.kind.kind.starts_with("Azure"))
}

fn manifest(Candidate { key, value, .. }: &Candidate, cluster: Cluster) -> String {
    let value = serde_json::Value::from(value.as_str());
    let requirements = if is_on_azure(cluster) { ON_AZURE } else { ELSEWHERE };
    format!(
        "apiVersion: karpenter.cluster.x-k8s.io/v1alpha1
kind: ClusterAPINodeClass
metadata:
  name: default
spec:
  # New nodes are cloned from this MachineDeployment's templates. It is never scaled or edited.
  scalableResourceSelector:
    matchLabels:
      {key}: {value}
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: default
spec:
  template:
    spec:
      nodeClassRef:
        group: karpenter.cluster.x-k8s.io
        kind: ClusterAPINodeClass
        name: default
      requirements:{requirements}
  limits:
    cpu: 256 # the most vCPUs of all this pool's nodes together
  disruption:
    consolidateAfter: 1m # how long after its last pod came or left a node may be consolidated
"
    )
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let (index, name) = if arguments.files.is_empty() {
        let survey = arguments.connection.survey(Default::default())?;
        let name = survey.cluster?;
        survey.index.inventory.readable(&GroupKind::machine_deployment())?;
        (survey.index, name)
    } else {
        let loaded = files::read(&arguments.files)?
            .load(&Setting { cluster: arguments.connection.cluster.clone(), region: None })?;
        let missing =
            || InputError("the files hold no Cluster; pass the cluster's manifest with -f".into());
        (loaded.index, loaded.cluster.ok_or_else(missing)?)
    };
    let (index, cluster) = (&index, Cluster::find(&index.inventory, &name)?);
    if let Some(not_ready) = azure::region(cluster).err().filter(NotReady::is_unsupported) {
        return Err(InputError(not_ready.message).into());
    }
    let candidates = Candidate::all(cluster);
    let names = brief_list(candidates.iter().map(|candidate| &candidate.name));
    let wanted = candidates.iter().filter(|it| {
        arguments.from.as_ref().is_none_or(|from| [&it.name, &it.value].contains(&from))
    });
    let runs_linux = |class: &Resolution| {
        class
            .menus
            .iter()
            .flat_map(|menu| menu.instance_types.iter())
            .any(|size| size.labels.value(keys::OS) == Some("linux"))
    };
    let chosen = wanted
        .map(|candidate| (candidate, candidate.resolve(cluster, index)))
        .min_by_key(|(_, class)| !runs_linux(class));
    let (chosen, class) = chosen.ok_or_else(|| match &arguments.from {
        Some(from) if !names.is_empty() => InputError(format!("Cluster {} has no MachineDeployment {from}; it has {names}", cluster.title())),
        _ => InputError(format!(
            "Cluster {} has no MachineDeployment to clone; write a NodeClass with infrastructureTemplateRef and bootstrapTemplateRef",
            cluster.title()
        )),
    })?;
    match class.not_ready {
        Some(not_ready) if not_ready.is_unsupported() => {
            return Err(InputError(not_ready.message).into());
        }
        // Its MachineDeployments and AzureCluster come into being only on a server.
        _ if cluster.members(&GroupKind::machine_deployment()).next().is_none() => {}
        // Only the Secrets of existing NodeClasses have been looked up.
        Some(not_ready) if not_ready.reason == NotReady::SECRET_UNREADABLE => {}
        Some(not_ready) => tell("warning", &format!("no node can be launched yet: {not_ready}")),
        None => {}
    }
    class
        .status
        .blueprints
        .iter()
        .flat_map(|it| &it.warnings)
        .for_each(|warning| tell("warning", warning));
    if arguments.from.is_none() && candidates.len() > 1 {
        tell("note", &format!("cloning {}; --from picks another of {names}", chosen.name));
    }
    print_data(|out| out.write_all(manifest(chosen, cluster).as_bytes()))?;
    Ok(ExitCode::SUCCESS)
}
