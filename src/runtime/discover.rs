//! Finding the Cluster object of the workload cluster, when no flag names it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use karpenter_capi_core::{
    api::{
        kind::{Kind, Source},
        meta::MetaOnly,
    },
    capi::NotReady,
    model::{brief_list, keys, names::NamespacedName},
};
use karpenter_capi_engine::protocol::{ApiError, Input};
use kube::core::params::ListParams;
use serde::Deserialize;
use tokio::sync::mpsc::Sender;

use super::{
    api::{ApiClient, ApiClients, local_error},
    watch::not_ready,
};

const RETRY_INTERVAL: Duration = Duration::from_secs(3);
const MAX_NODES_READ: u32 = 50;

#[derive(Deserialize)]
struct List {
    items: Vec<MetaOnly>,
}

async fn list(
    client: &ApiClient,
    source: &Source,
    namespace: &str,
    params: &ListParams,
) -> Result<Vec<MetaOnly>, ApiError> {
    let request = client.collection(source, namespace).await?.list(params)?;
    let text = client.read(request).await?;
    Ok(serde_json::from_str::<List>(&text).map_err(local_error)?.items)
}

/// Cluster API annotates each Node with the Cluster that it belongs to.
async fn clusters_named_by_nodes(
    workload: &ApiClient,
) -> Result<BTreeSet<NamespacedName>, ApiError> {
    let params = ListParams::default().limit(MAX_NODES_READ);
    let nodes = list(workload, &Kind::Node.into(), "", &params).await?;
    let names = nodes.iter().filter_map(|MetaOnly { metadata }| {
        let namespace = metadata.annotations.value(keys::CLUSTER_NAMESPACE)?;
        let name = metadata.annotations.value(keys::CLUSTER_NAME)?;
        format!("{namespace}/{name}").parse().ok()
    });
    Ok(names.collect())
}

/// Lists the Clusters of all namespaces or, if that is forbidden, of the kubeconfig's namespace.
async fn visible_clusters(management: &ApiClient) -> Result<Vec<MetaOnly>, ApiError> {
    let params = ListParams::default();
    match list(management, &Source::clusters(), "", &params).await {
        Err(ApiError { code: Some(403), .. }) => {
            let client = management.access.active_client().client;
            list(management, &Source::clusters(), client.default_namespace(), &params).await
        }
        outcome => outcome,
    }
}

async fn candidates(clients: &ApiClients) -> Result<Vec<NamespacedName>, NotReady> {
    let mut names = clusters_named_by_nodes(&clients.workload)
        .await
        .map_err(|error| not_ready(&Kind::Node.into(), &error))?;
    if names.len() != 1 {
        let clusters = visible_clusters(&clients.management)
            .await
            .map_err(|error| not_ready(&Source::clusters(), &error))?;
        names = clusters.iter().map(|cluster| cluster.metadata.namespaced_name()).collect();
    }
    Ok(names.into_iter().collect())
}

/// Keeps trying until there is exactly one candidate. Several candidates are an error, because
/// only the operator can choose between them.
async fn wait_for_cluster(clients: &ApiClients, inputs: &Sender<Input>) -> Result<NamespacedName> {
    let mut last_problem = None;
    loop {
        let problem = match candidates(clients).await.as_deref() {
            Ok([cluster]) => return Ok(cluster.clone()),
            Ok([]) => NotReady::new(
                "ClusterNotFound",
                "the management cluster has no Cluster; check --cluster-api-kubeconfig",
            ),
            Ok(several) => bail!(
                "there are several Clusters ({}); name this one with --cluster NAMESPACE/NAME",
                brief_list(several)
            ),
            Err(problem) => problem.clone(),
        };
        if last_problem.as_ref() != Some(&problem) {
            tracing::error!(reason = problem.reason, "cannot find the Cluster: {problem}");
            last_problem = Some(problem.clone());
            _ = inputs.send(Input::Cluster(Err(problem))).await;
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

/// Tells the clients and the engine which Cluster they serve.
pub async fn discover(
    clients: Arc<ApiClients>,
    named: Option<NamespacedName>,
    inputs: Sender<Input>,
) -> Result<()> {
    let cluster = match named {
        Some(cluster) => cluster,
        None => wait_for_cluster(&clients, &inputs).await?,
    };
    tracing::info!(%cluster, "serving this Cluster");
    let cluster = clients.cluster.get_or_init(|| cluster).clone();
    _ = inputs.send(Input::Cluster(Ok(cluster))).await;
    Ok(())
}
