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

use super::{
    connection::ConnectionFlags,
    files,
    output::{print_data, print_message},
};

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi init > pool.yaml
  karpenter-capi init -f examples/cluster.yaml --from demo-workers")]
pub struct Arguments {
    /// Read the Cluster and its templates from these files or folders, or from standard input with
    /// - [default: read the live cluster].
    #[arg(short = 'f', long = "filename", value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    /// The MachineDeployment whose templates new nodes are cloned from [default: the first one that
    /// runs Linux].
    #[arg(long, value_name = "MACHINEDEPLOYMENT")]
    from: Option<String>,
    #[command(flatten)]
    connection: ConnectionFlags,
}

/// A MachineDeployment, and the label by which a NodeClass can select it.
struct Candidate {
    name: String,
    key: &'static str,
    value: String,
}

impl Candidate {
    fn all(cluster: Cluster) -> Vec<Self> {
        let deployed = cluster.members(&GroupKind::machine_deployment()).map(|deployment| {
            let name = deployment.metadata.name.to_string();
            // Under a ClusterClass the name is generated, and only this label is stable.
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

    fn is_named(&self, name: &str) -> bool {
        self.name == name || self.value == name
    }

    fn resolve(&self, cluster: Cluster, index: &Index) -> Resolution {
        let selector = Selector::of(Labels::from_iter([(self.key, self.value.as_str().into())]));
        let class =
            NodeClassSpec { scalable_resource_selector: selector, ..NodeClassSpec::default() };
        Resolution::of(&class, cluster, &|name| index.catalog(name))
    }
}

const AZURE_REQUIREMENTS: &str = "
        - key: karpenter.sh/capacity-type
          operator: In
          values: [on-demand] # add spot for workloads that can be interrupted
        - key: karpenter.azure.com/sku-family
          operator: In
          values: [D, E, F]
        - key: karpenter.azure.com/sku-cpu
          operator: Lt
          values: [\"65\"]";
const NO_REQUIREMENTS: &str =
    " [] # each MachineDeployment is one size; a catalogRef in the NodeClass gives more";

/// A Cluster whose ClusterClass has not been applied yet has no AzureCluster, so its templates
/// decide.
fn is_on_azure(cluster: Cluster) -> bool {
    match cluster.infrastructure_ref() {
        Some(reference) => reference.kind.kind.starts_with("Azure"),
        None => cluster.inventory.documents.keys().any(|key| key.kind == azure::TEMPLATE_KIND),
    }
}

fn manifest(Candidate { key, value, .. }: &Candidate, cluster: Cluster) -> String {
    let value = serde_json::Value::from(value.as_str());
    let requirements = if is_on_azure(cluster) { AZURE_REQUIREMENTS } else { NO_REQUIREMENTS };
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

fn runs_linux(class: &Resolution) -> bool {
    let mut instance_types = class
        .instance_type_sets
        .iter()
        .flat_map(|instance_type_set| instance_type_set.instance_types.iter());
    instance_types.any(|instance_type| instance_type.labels.value(keys::OS) == Some("linux"))
}

/// Fails if the NodeClass can never work, and warns of whatever else is wrong with it.
fn check_class(class: Resolution, cluster: Cluster) -> Result<(), InputError> {
    if let Some(not_ready) = class.not_ready {
        if not_ready.is_unsupported() {
            return Err(InputError(not_ready.message));
        }
        // Under a ClusterClass, the MachineDeployments and the AzureCluster exist only on a server.
        let has_deployments = cluster.members(&GroupKind::machine_deployment()).next().is_some();
        // Only the Secrets of existing NodeClasses have been looked up.
        if has_deployments && not_ready.reason != NotReady::SECRET_UNREADABLE {
            print_message("warning", &format!("no node can be launched yet: {not_ready}"));
        }
    }
    for warning in class.status.blueprints.iter().flat_map(|blueprint| &blueprint.warnings) {
        print_message("warning", warning);
    }
    Ok(())
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let (index, cluster_name) = if arguments.files.is_empty() {
        let survey = arguments.connection.survey(Default::default())?;
        let name = survey.cluster?;
        survey.index.inventory.readable(&GroupKind::machine_deployment())?;
        (survey.index, name)
    } else {
        let setting = Setting { cluster: arguments.connection.cluster.clone(), region: None };
        let loaded = files::read(&arguments.files)?.load(&setting)?;
        let missing =
            || InputError("the files hold no Cluster; pass the cluster's manifest with -f".into());
        (loaded.index, loaded.cluster.ok_or_else(missing)?)
    };
    let cluster = Cluster::find(&index.inventory, &cluster_name)?;
    if let Err(not_ready) = azure::region(cluster)
        && not_ready.is_unsupported()
    {
        return Err(InputError(not_ready.message).into());
    }
    let candidates = Candidate::all(cluster);
    let names = brief_list(candidates.iter().map(|candidate| &candidate.name));
    let best = candidates
        .iter()
        .filter(|candidate| arguments.from.as_ref().is_none_or(|from| candidate.is_named(from)))
        .map(|candidate| (candidate, candidate.resolve(cluster, &index)))
        .min_by_key(|(_, class)| !runs_linux(class));
    let Some((chosen, class)) = best else {
        let title = cluster.title();
        let problem = match &arguments.from {
            Some(from) if !names.is_empty() => {
                format!("Cluster {title} has no MachineDeployment {from}; it has {names}")
            }
            _ => format!(
                "Cluster {title} has no MachineDeployment to clone; write a NodeClass with \
                 infrastructureTemplateRef and bootstrapTemplateRef"
            ),
        };
        return Err(InputError(problem).into());
    };
    check_class(class, cluster)?;
    if arguments.from.is_none() && candidates.len() > 1 {
        print_message(
            "note",
            &format!("cloning {}; use --from to pick another of {names}", chosen.name),
        );
    }
    print_data(|out| out.write_all(manifest(chosen, cluster).as_bytes()))?;
    Ok(ExitCode::SUCCESS)
}
