//! `/healthz`, `/readyz` and `/metrics`.
//!
//! Health probes read a status that the engines publish, and so never wait for an engine.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result};
use axum::{Router, body::Body, extract::State, response::IntoResponse, routing::get};
use http::{StatusCode, header};
use karpenter_capi_core::model::names::NamespacedName;
use karpenter_capi_engine::{
    EngineStatus,
    metrics::{Metric, Readings, Scrape},
    task::PlannerTaskKind,
};
use tokio::{net::TcpListener, sync::oneshot, time::Instant};

use super::driver::MetricsRequester;

/// If an engine is busy for longer, a scrape gets only the metrics that come from its published
/// status. Prometheus itself gives up after 10 seconds.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(5);

/// What one cluster's engine last published.
#[derive(Clone)]
pub struct ClusterStatus {
    status: EngineStatus,
    /// `None` while the cluster has no running engine.
    metrics: Option<MetricsRequester>,
    unsynced_since: Option<Instant>,
}

#[derive(Clone, Default)]
pub struct ProcessStatus {
    pub is_ready: bool,
    /// The clusters that this process serves. Outside a fleet there is one, without a name.
    pub clusters: BTreeMap<Option<NamespacedName>, ClusterStatus>,
    /// How many Clusters the fleet has, whichever replica serves them.
    pub fleet_size: Option<usize>,
}

impl ProcessStatus {
    pub fn publish(
        &mut self,
        cluster: Option<NamespacedName>,
        status: EngineStatus,
        metrics: Option<&MetricsRequester>,
    ) {
        let unsynced_since = if status.is_synced {
            None
        } else {
            let earlier = self.clusters.get(&cluster).and_then(|last| last.unsynced_since);
            Some(earlier.unwrap_or_else(Instant::now))
        };
        let metrics = metrics.cloned();
        self.clusters.insert(cluster, ClusterStatus { status, metrics, unsynced_since });
    }
}

/// The status that the controller writes and the HTTP handlers read.
#[derive(Clone, Default)]
pub struct SharedStatus(Arc<Mutex<ProcessStatus>>);

impl SharedStatus {
    pub fn lock(&self) -> MutexGuard<'_, ProcessStatus> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn readiness(State(status): State<SharedStatus>) -> (StatusCode, &'static str) {
    if status.lock().is_ready {
        (StatusCode::OK, "ok\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "the watches are not synced; the log says why\n")
    }
}

impl ClusterStatus {
    async fn readings(self) -> Readings {
        let Self { status, metrics, unsynced_since } = self;
        let ask_engine = async {
            let (sender, reply) = oneshot::channel();
            metrics?.send(sender).await.ok()?;
            reply.await.ok()
        };
        let mut readings = match tokio::time::timeout(SCRAPE_TIMEOUT, ask_engine).await {
            Ok(Some(readings)) => readings,
            _ => Readings::default(),
        };
        let unsynced_seconds = unsynced_since.map_or(0.0, |since| since.elapsed().as_secs_f64());
        let meter = &mut readings.meter;
        meter.add(Metric::Synced, &[], status.is_synced.into());
        meter.add(Metric::UnsyncedTime, &[], unsynced_seconds);
        meter.add(Metric::NodeCount, &[], status.nodes as f64);
        meter.add(
            Metric::UnschedulablePods,
            &[PlannerTaskKind::Provision.controller()],
            status.unschedulable_pods as f64,
        );
        for deletion in status.deletions.iter() {
            let age = jiff::Timestamp::now().duration_since(deletion.since).as_secs();
            meter.add(Metric::DeletionAge, &[deletion.kind.as_str(), &deletion.name], age as f64);
        }
        readings
    }
}

/// The metrics that belong to no cluster.
fn process_readings(fleet_size: Option<usize>) -> Readings {
    let mut readings = Readings::default();
    let architecture =
        std::env::consts::ARCH.replace("x86_64", "amd64").replace("aarch64", "arm64");
    readings.meter.count(Metric::BuildInfo, &[env!("CARGO_PKG_VERSION"), &architecture]);
    if let Some(size) = fleet_size {
        readings.meter.add(Metric::FleetClusters, &[], size as f64);
    }
    readings
}

async fn scrape(State(status): State<SharedStatus>) -> impl IntoResponse {
    let ProcessStatus { clusters, fleet_size, .. } = status.lock().clone();
    let read = async |(name, cluster): (Option<NamespacedName>, ClusterStatus)| {
        let label = name.map(|name| name.to_string()).unwrap_or_default();
        (label, cluster.readings().await)
    };
    let mut all = futures::future::join_all(clusters.into_iter().map(read)).await;
    all.push((String::new(), process_readings(fleet_size)));
    let pieces = futures::stream::iter(Scrape(all).into_pieces().map(Ok::<_, Infallible>));
    let headers = [(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")];
    (headers, Body::from_stream(pieces))
}

/// Starts both HTTP servers in the background.
pub async fn serve(health: SocketAddr, metrics: SocketAddr, status: &SharedStatus) -> Result<()> {
    let probes =
        Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(readiness));
    let servers = [
        ("--health-probe-port", health, probes),
        ("--metrics-port", metrics, Router::new().route("/metrics", get(scrape))),
    ];
    for (flag, address, router) in servers {
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}; choose another {flag}"))?;
        tracing::info!(address = %listener.local_addr()?, flag, "listening");
        tokio::spawn(axum::serve(listener, router.with_state(status.clone())).into_future());
    }
    Ok(())
}
