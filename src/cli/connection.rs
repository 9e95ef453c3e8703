//! The flags that say where the clusters are.

use std::path::PathBuf;

use anyhow::Context;
use clap::{ArgAction, Args};
use karpenter_capi_core::{
    model::{Text, names::NamespacedName},
    state::{index::Index, manifest::Setting, snapshot::Policy},
};
use karpenter_capi_engine::{Settings, Survey};

use super::{files, output::print_warnings};
use crate::runtime::{
    self, RateLimit,
    access::endpoints::{Endpoints, Management},
};

#[derive(Args)]
#[command(next_help_heading = "Clusters")]
pub struct ConnectionFlags {
    /// The kubeconfig of the workload cluster [default: $KUBECONFIG, then the pod's ServiceAccount,
    /// then ~/.kube/config].
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context in that kubeconfig [default: its current-context].
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The Cluster object that describes the workload cluster [default: the one named in the Nodes'
    /// annotations, or the only one].
    #[arg(long, env = "CLUSTER_API_CLUSTER", value_name = "NAMESPACE/NAME")]
    pub cluster: Option<NamespacedName>,
    /// The kubeconfig of the management cluster [default: the workload cluster manages itself].
    #[arg(long, env, value_name = "FILE")]
    cluster_api_kubeconfig: Option<String>,
    /// The context of the management cluster, in --cluster-api-kubeconfig or else in the workload
    /// cluster's kubeconfig.
    #[arg(long, value_name = "NAME", conflicts_with = "cluster_api_url")]
    cluster_api_context: Option<String>,
    /// The URL of the management cluster's API server. Use it in place of --cluster-api-kubeconfig.
    #[arg(long, env, value_name = "URL")]
    cluster_api_url: Option<String>,
    /// A bearer token for --cluster-api-url.
    #[arg(long, env, value_name = "TOKEN", hide_env_values = true)]
    cluster_api_token: Option<String>,
    /// The CA certificate for --cluster-api-url, as PEM or as base64-encoded PEM.
    #[arg(long, env, value_name = "PEM", hide_env_values = true, allow_hyphen_values = true)]
    cluster_api_certificate_authority_data: Option<String>,
    /// Do not verify the TLS certificate of --cluster-api-url.
    #[arg(
        long,
        env,
        value_name = "BOOL",
        default_value = "false",
        action = ArgAction::Set,
        num_args = 0..=1,
        default_missing_value = "true"
    )]
    cluster_api_skip_tls_verify: bool,
}

/// Treats an empty value as unset, because a Helm chart sets a variable that it has no value for to
/// the empty string.
pub fn non_empty(value: &Option<String>) -> Option<String> {
    value.clone().filter(|value| !value.is_empty())
}

impl ConnectionFlags {
    pub fn endpoints(&self) -> Endpoints {
        let management = Management {
            kubeconfig: non_empty(&self.cluster_api_kubeconfig).map(Into::into),
            context: self.cluster_api_context.clone(),
            url: non_empty(&self.cluster_api_url),
            token: non_empty(&self.cluster_api_token),
            certificate_authority: non_empty(&self.cluster_api_certificate_authority_data),
            skips_tls_verification: self.cluster_api_skip_tls_verify,
        };
        Endpoints {
            kubeconfig: self.kubeconfig.clone(),
            context: self.context.clone(),
            cluster: self.cluster.clone(),
            management,
        }
    }

    /// The namespace of the kubeconfig's context.
    pub fn namespace(&self) -> Option<String> {
        let access = runtime::block_on(async { self.endpoints().workload().await }).ok()?;
        Some(access.active_client().client.default_namespace().into())
    }

    /// The cluster of the files, or else the live one, with its Cluster's name if it has one. This
    /// needs none of our CRDs.
    pub fn read_nodes(&self, paths: &[PathBuf]) -> anyhow::Result<(Index, Option<Text>)> {
        if !paths.is_empty() {
            let setting = Setting { cluster: self.cluster.clone(), region: None };
            let loaded = files::read(paths)?.load(&setting)?;
            print_warnings(&loaded.warnings);
            return Ok((loaded.index, loaded.cluster));
        }
        let survey = self.survey(Policy::default())?;
        if survey.index.nodes.is_empty() || survey.index.pods.count() == 0 {
            survey.workload?;
        }
        print_warnings(&survey.unreadable.iter().map(ToString::to_string).collect::<Vec<_>>());
        Ok((survey.index, survey.cluster.ok()))
    }

    pub fn survey(&self, policy: Policy) -> anyhow::Result<Survey> {
        let settings = Settings::new(policy);
        let read = async {
            let connection = self.endpoints().connect(RateLimit::default()).await?;
            runtime::survey(connection, settings).await
        };
        runtime::block_on(read).context("cannot read the live cluster")
    }
}
