//! Serving every selected Cluster of a management cluster, together with the other replicas.
//!
//! Each replica takes free Leases until it has an even share of the Clusters, and releases any
//! beyond that share. There is no coordinator.

mod crds;
mod peers;
mod replica;
mod worker;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::coordination::v1::LeaseSpec;
use karpenter_capi_core::{api::kind::Source, model::names::NamespacedName};
use karpenter_capi_engine::{Settings, protocol::ApiError};
use kube::core::params::ListParams;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Deserialize;
use tokio::sync::Semaphore;

use self::replica::Replica;
use super::{
    RateLimit, ServeOptions,
    access::{Access, KubeconfigSource, endpoints::Connection},
    api::ApiClient,
    http::{self, SharedStatus},
    lease::ObservedLease,
    reflector::{Entry, Reflector},
    shared_watches::SharedWatches,
};

const REBALANCE_INTERVAL: Duration = Duration::from_millis(250);
const MAX_CONCURRENT_INITIAL_LISTS: usize = 4;

pub struct Options {
    /// The label selector for Clusters.
    pub selector: String,
    /// The namespaces of the Clusters, or empty for all namespaces.
    pub namespaces: BTreeSet<String>,
    pub installs_crds: bool,
    /// A cluster with more watched objects than this is not served.
    pub max_objects: usize,
}

impl Options {
    /// The namespace of each watch. The empty name stands for all namespaces.
    fn watched_namespaces(&self) -> BTreeSet<String> {
        if self.namespaces.is_empty() { [String::new()].into() } else { self.namespaces.clone() }
    }

    fn watch(&self, client: &Arc<ApiClient>, source: &Source, selector: &str) -> Vec<Reflector> {
        self.watched_namespaces()
            .iter()
            .map(|namespace| Reflector::start(client, source.clone(), namespace, selector))
            .collect()
    }

    /// Starts watching the selected Clusters.
    pub(super) async fn watch_clusters(&self, client: &Arc<ApiClient>) -> Result<Vec<Reflector>> {
        raise_open_file_limit();
        self.check_selector(client).await?;
        Ok(self.watch(client, &Source::clusters(), &self.selector))
    }

    /// Fails only if the server rejects the selector. The watches report every other error.
    async fn check_selector(&self, client: &ApiClient) -> Result<()> {
        let namespace = self.namespaces.first().map_or("", String::as_str);
        let params = ListParams::default().labels(&self.selector).limit(1);
        if let Ok(clusters) = client.collection(&Source::clusters(), namespace).await
            && let Ok(request) = clusters.list(&params)
            && let Err(ApiError { code: Some(400), message, .. }) = client.read(request).await
        {
            bail!("--cluster-selector is not a label selector: {message}");
        }
        Ok(())
    }
}

/// Each watch is a connection, so the usual soft limit of 1,024 files allows only sixty clusters.
fn raise_open_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Connects to a workload cluster through its Cluster's kubeconfig Secret.
pub(super) async fn connect(
    management: &Arc<Access>,
    cluster: &NamespacedName,
    rate_limit: RateLimit,
) -> Result<Connection> {
    let secret =
        NamespacedName::new(cluster.namespace(), &format!("{}-kubeconfig", cluster.name()));
    let origin = KubeconfigSource::Secret(ApiClient::new(management, rate_limit), secret.clone());
    let workload =
        Access::open(origin).await.with_context(|| format!("cannot use Secret {secret}"))?;
    Ok(Connection {
        workload,
        management: management.clone(),
        cluster: Some(cluster.clone()),
        rate_limit,
    })
}

/// What the workers of all clusters share.
struct FleetContext {
    management: Arc<Access>,
    rate_limit: RateLimit,
    settings: Settings,
    options: Options,
    watches: Arc<SharedWatches>,
    status: SharedStatus,
    /// Clusters take turns at their initial lists, which need far more memory than watching does.
    initial_list_slots: Semaphore,
}

fn observed_lease(entry: &Entry) -> ObservedLease {
    // The API server validates Leases, so this fails only for one without a `spec`.
    let spec = LeaseSpec::deserialize(&entry.document.spec).unwrap_or_default();
    ObservedLease { spec, observed_at: entry.changed_at }
}

/// Runs until the process is told to stop.
pub async fn run(
    management: Arc<Access>,
    rate_limit: RateLimit,
    settings: Settings,
    serve_options: ServeOptions,
    options: Options,
) -> Result<()> {
    let mut stop = std::pin::pin!(super::stop_signal()?);
    let status = SharedStatus::default();
    let client = ApiClient::new(&management, rate_limit);
    http::serve(serve_options.health, serve_options.metrics, &status).await?;
    let clusters = options.watch_clusters(&client).await?;
    let context = FleetContext {
        watches: SharedWatches::new(&client, options.namespaces.is_empty()),
        management,
        rate_limit,
        settings,
        options,
        status,
        initial_list_slots: Semaphore::new(MAX_CONCURRENT_INITIAL_LISTS),
    };
    let mut replica = Replica::new(context, client, clusters, serve_options.election.as_ref());
    let mut last_problem = None;
    while tokio::time::timeout(REBALANCE_INTERVAL, &mut stop).await.is_err() {
        let problem = replica.rebalance().err();
        if problem != last_problem
            && let Some(not_ready) = &problem
        {
            tracing::error!(reason = not_ready.reason, "cannot take on Clusters: {not_ready}");
        }
        last_problem = problem;
    }
    tracing::info!("shutting down");
    replica.shut_down().await;
    Ok(())
}
