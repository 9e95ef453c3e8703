//! The flags that select a fleet's Clusters.

use clap::{ArgAction, Args};
use karpenter_capi_core::{
    model::{keys, names::is_dns_subdomain},
    state::manifest::InputError,
};

use super::connection::{ConnectionFlags, given};
use crate::runtime::fleet;

#[derive(Args)]
#[command(next_help_heading = "Fleet")]
pub struct FleetFlags {
    /// Every selected Cluster, through its kubeconfig Secret. --kubeconfig is then the management cluster's.
    #[arg(long, env, value_name = "BOOL", default_value = "false", action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    fleet: bool,
    /// The labels of those Clusters [default: karpenter.cluster.x-k8s.io/enabled=true].
    #[arg(long, env, value_name = "SELECTOR")]
    cluster_selector: Option<String>,
    /// Only the Clusters in these namespaces [default: all].
    #[arg(long, env = "FLEET_NAMESPACE", value_name = "NAMESPACES", value_delimiter = ',')]
    namespace: Vec<String>,
}

impl FleetFlags {
    /// `None` for a single cluster.
    pub fn options(
        &self,
        connection: &ConnectionFlags,
    ) -> Result<Option<fleet::Options>, InputError> {
        let (selector, namespaces) =
            (given(&self.cluster_selector), self.namespace.iter().filter(|it| !it.is_empty()));
        let refuse = |problem: &str| Err(InputError(problem.into()));
        if let Some(bad) = namespaces.clone().find(|namespace| !is_dns_subdomain(namespace)) {
            return refuse(&format!("--namespace {bad:?} is not the name of a namespace"));
        }
        match (self.fleet, &connection.cluster) {
            (false, _) if selector.is_some() || namespaces.clone().next().is_some() => {
                refuse("--cluster-selector and --namespace need --fleet")
            }
            (false, _) => Ok(None),
            (true, Some(_)) => refuse(
                "--fleet excludes --cluster; narrow it with --cluster-selector or --namespace",
            ),
            (true, None) => Ok(Some(fleet::Options {
                selector: selector.unwrap_or_else(|| format!("{}=true", keys::ENABLED)),
                namespaces: namespaces.cloned().collect(),
                installs_crds: false,
                most_objects: usize::MAX,
            })),
        }
    }
}
