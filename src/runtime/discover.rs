//! Finding the Cluster that the workload cluster is, when no flag names it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use karpenter_capi_core::{
    api::{kind::Source, meta::MetaOnly},
    capi::NotReady,
    model::{brief_list, keys, names::NamespacedName},
};
use karpenter_capi_engine::protocol::{ApiError, Input};
use serde::Deserialize;
use tokio::sync::mpsc::Sender;

use super::{
    api::{Server, Servers, unanswered},
    watch::not_ready,
};

const RETRY: Duration = Duration::from_secs(3);

#[derive(Deserialize)]
struct List {
    items: Vec<MetaOnly>,
}

fn read(text: Result<String, ApiError>) -> Result<Vec<MetaOnly>, ApiError> {
    Ok(serde_json::from_str::<List>(&text?).map_err(unanswered)?.items)
}

/// Cluster API writes each Node's Cluster on it.
async fn named_by_nodes(servers: &Servers) -> Result<BTreeSet<NamespacedName>, ApiError> {
    let nodes = read(servers.workload.get("/api/v1/nodes?limit=50").await)?;
    let names = nodes.iter().filter_map(|MetaOnly { metadata }| {
        let [namespace, name] = [keys::CLUSTER_NAMESPACE, keys::CLUSTER_NAME]
            .map(|key| metadata.annotations.value(key));
        format!("{}/{}", namespace?, name?).parse().ok()
    });
    Ok(names.collect())
}

async fn clusters_in(management: &Server, namespace: &str) -> Result<Vec<MetaOnly>, ApiError> {
    read(management.get(&management.collection(&Source::clusters(), namespace).await?).await)
}

async fn candidates(servers: &Servers) -> Result<BTreeSet<NamespacedName>, NotReady> {
    let named = named_by_nodes(servers).await.map_err(|failure| {
        not_ready(&karpenter_capi_core::api::kind::Kind::Node.into(), &failure)
    })?;
    if named.len() == 1 {
        return Ok(named);
    }
    let management = &servers.management;
    let clusters = match clusters_in(management, "").await {
        Err(ApiError { code: Some(403), .. }) => {
            clusters_in(management, management.access.issued().client.default_namespace()).await
        }
        other => other,
    };
    let clusters = clusters.map_err(|failure| not_ready(&Source::clusters(), &failure))?;
    Ok(clusters.iter().map(|cluster| cluster.metadata.namespaced_name()).collect())
}

/// Keeps trying until there is exactly one candidate. Several are an error, as only the operator can choose.
pub async fn discover(
    servers: Arc<Servers>,
    mut named: Option<NamespacedName>,
    inputs: Sender<Input>,
) -> Result<()> {
    let mut last = None;
    loop {
        let found = match named.take() {
            Some(named) => Ok(BTreeSet::from([named])),
            None => candidates(&servers).await,
        };
        let not_ready = match found.map(Vec::from_iter).as_deref() {
            Ok([cluster]) => {
                tracing::info!(%cluster, "serving this Cluster");
                _ = inputs
                    .send(Input::Cluster(Ok(servers
                        .cluster
                        .get_or_init(|| cluster.clone())
                        .clone())))
                    .await;
                return Ok(());
            }
            Ok([]) => NotReady::new(
                "ClusterNotFound",
                "the management cluster has no Cluster; check --cluster-api-kubeconfig",
            ),
            Ok(several) => bail!(
                "there are several Clusters ({}); name this one with --cluster NAMESPACE/NAME",
                brief_list(several)
            ),
            Err(not_ready) => not_ready.clone(),
        };
        if last.replace(not_ready.clone()).as_ref() != Some(&not_ready) {
            tracing::error!(reason = not_ready.reason, "cannot find the Cluster: {not_ready}");
            _ = inputs.send(Input::Cluster(Err(not_ready))).await;
        }
        tokio::time::sleep(RETRY).await;
    }
}
