//! `karpenter-capi init`.

use std::{path::PathBuf, process::ExitCode};

use clap::Args;
use karpenter_capi_core::{
    api::{kind::GroupKind, node_class::NodeClassSpec},
    capi::{NotReady, azure, class::Resolution, cluster::Cluster},
    model::{
        Text, brief_list, keys,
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
    migrate::parse_deployment,
    output::{print_data, print_message},
};
use crate::migrate::proposal::{Proposal, Selected, VmTemplate, is_on_azure};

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
    #[arg(long, value_name = "MACHINEDEPLOYMENT", value_parser = parse_deployment)]
    from: Option<Text>,
    #[command(flatten)]
    connection: ConnectionFlags,
}

fn candidates(cluster: Cluster) -> Vec<Selected> {
    let mut all: Vec<_> =
        cluster.members(&GroupKind::machine_deployment()).map(Selected::of).collect();
    if all.is_empty() {
        all.extend(cluster.topology_deployments().map(|name| Selected {
            name: name.into(),
            key: keys::TOPOLOGY_DEPLOYMENT_NAME,
            value: name.into(),
        }));
    }
    all
}

fn resolve(Selected { key, value, .. }: &Selected, cluster: Cluster, index: &Index) -> Resolution {
    let selector = Selector::of(Labels::from_iter([(*key, value.as_str().into())]));
    let class = NodeClassSpec { scalable_resource_selector: selector, ..NodeClassSpec::default() };
    Resolution::of(&class, cluster, &|name| index.catalog(name))
}

fn vms_of(chosen: &Selected, cluster: Cluster) -> Option<VmTemplate> {
    let mut all = cluster.members(&GroupKind::machine_deployment());
    Some(VmTemplate::of(all.find(|it| it.metadata.name == chosen.name)?, cluster))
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
    let candidates = candidates(cluster);
    let names = brief_list(candidates.iter().map(|candidate| &candidate.name));
    let best = candidates
        .iter()
        .filter(|candidate| {
            arguments
                .from
                .as_ref()
                .is_none_or(|from| candidate.name == *from || candidate.value == *from)
        })
        .map(|candidate| (candidate, resolve(candidate, cluster, &index)))
        .min_by_key(|(it, class)| {
            (!runs_linux(class), vms_of(it, cluster).is_some_and(|vms| vms.is_special()))
        });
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
    // Each of several MachineDeployments gets a name of its own, so that one pool replaces no other.
    let is_one_of_several = arguments.from.is_some() && candidates.len() > 1;
    let vms = vms_of(chosen, cluster);
    let has_own_name = is_one_of_several || vms.as_ref().is_some_and(VmTemplate::is_special);
    let proposal = Proposal {
        name: if has_own_name { chosen.short_name(cluster) } else { "default".into() },
        selected: vec![chosen.clone()],
        vms: vms.into_iter().collect(),
        is_on_azure: is_on_azure(cluster),
        architectures: Vec::new(),
        catalog: None,
    };
    print_data(|out| out.write_all(proposal.to_yaml().as_bytes()))?;
    Ok(ExitCode::SUCCESS)
}
