//! The flags that select a fleet's Clusters.

use std::collections::BTreeSet;

use clap::{ArgAction, Args};
use karpenter_capi_core::{
    model::{keys, names::is_dns_subdomain},
    state::manifest::InputError,
};

use super::connection::{ConnectionFlags, non_empty};
use crate::runtime::fleet;

#[derive(Args)]
#[command(next_help_heading = "Fleet")]
pub struct FleetFlags {
    /// Work on every selected Cluster, and reach each through its kubeconfig Secret. --kubeconfig
    /// then names the management cluster.
    #[arg(
        long,
        env,
        value_name = "BOOL",
        default_value = "false",
        action = ArgAction::Set,
        num_args = 0..=1,
        default_missing_value = "true"
    )]
    fleet: bool,
    /// A label selector that picks the Clusters of the fleet [default:
    /// karpenter.cluster.x-k8s.io/enabled=true].
    #[arg(long, env, value_name = "SELECTOR")]
    cluster_selector: Option<String>,
    /// Select only the Clusters in these namespaces, separated by commas [default: all namespaces].
    #[arg(long, env = "FLEET_NAMESPACE", value_name = "NAMESPACES", value_delimiter = ',')]
    namespace: Vec<String>,
}

impl FleetFlags {
    /// Returns `None` without `--fleet`.
    pub fn options(
        &self,
        connection: &ConnectionFlags,
    ) -> Result<Option<fleet::Options>, InputError> {
        let invalid = |problem: &str| Err(InputError(problem.into()));
        let selector = non_empty(&self.cluster_selector);
        let mut namespaces = BTreeSet::new();
        for namespace in self.namespace.iter().filter(|namespace| !namespace.is_empty()) {
            if !is_dns_subdomain(namespace) {
                return invalid(&format!(
                    "--namespace {namespace:?} is not the name of a namespace"
                ));
            }
            namespaces.insert(namespace.clone());
        }
        if !self.fleet {
            if selector.is_some() || !namespaces.is_empty() {
                return invalid("--cluster-selector and --namespace need --fleet");
            }
            return Ok(None);
        }
        if connection.cluster.is_some() {
            return invalid(
                "--fleet cannot be used with --cluster; use --cluster-selector or --namespace",
            );
        }
        Ok(Some(fleet::Options {
            selector: selector.unwrap_or_else(|| format!("{}=true", keys::ENABLED)),
            namespaces,
            installs_crds: false,
            max_objects: usize::MAX,
        }))
    }
}
