//! `/healthz`, `/readyz` and `/metrics`. A probe reads a published copy, and so never waits for an engine.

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
    job::PlannerTaskKind,
    metrics::{Metric, Readings, Scrape},
};
use tokio::{net::TcpListener, sync::oneshot, time::Instant};

use super::driver::Probe;

/// A cluster whose engine is busy for longer gives only its vitals. Prometheus waits for 10 s.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Posted {
    status: EngineStatus,
    probe: Option<Probe>,
    unsynced_since: Option<Instant>,
}

#[derive(Clone, Default)]
pub struct Published {
    pub is_ready: bool,
    /// Those that this process serves. Outside a fleet there is one, without a name.
    pub clusters: BTreeMap<Option<NamespacedName>, Posted>,
    /// How many Clusters the fleet has, whoever serves them.
    pub fleet_size: Option<usize>,
}

impl Published {
    pub fn post(
        &mut self,
        cluster: Option<NamespacedName>,
        status: EngineStatus,
        probe: Option<&Probe>,
    ) {
        let before = self.clusters.get(&cluster).and_then(|posted| posted.unsynced_since);
        let unsynced_since = (!status.is_synced).then(|| before.unwrap_or_else(Instant::now));
        self.clusters.insert(cluster, Posted { status, probe: probe.cloned(), unsynced_since });
    }
}

#[derive(Clone, Default)]
pub struct Board(Arc<Mutex<Published>>);

impl Board {
    pub fn edit(&self) -> MutexGuard<'_, Published> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn ready(State(board): State<Board>) -> (StatusCode, &'static str) {
    match board.edit().is_ready {
        true => (StatusCode::OK, "ok\n"),
        false => {
            (StatusCode::SERVICE_UNAVAILABLE, "the watches are not synced; the log says why\n")
        }
    }
}

impl Posted {
    async fn read(self) -> Readings {
        let Self { status, probe, unsynced_since } = self;
        let ask = async {
            let (asker, answer) = oneshot::channel();
            probe?.send(asker).await.ok()?;
            answer.await.ok()
        };
        let mut readings =
            tokio::time::timeout(SCRAPE_TIMEOUT, ask).await.ok().flatten().unwrap_or_default();
        let meter = &mut readings.meter;
        meter.add(Metric::Synced, &[], status.is_synced.into());
        meter.add(
            Metric::UnsyncedTime,
            &[],
            unsynced_since.map_or(0.0, |since| since.elapsed().as_secs_f64()),
        );
        meter.add(Metric::NodeCount, &[], status.nodes as f64);
        meter.add(
            Metric::UnschedulablePods,
            &[PlannerTaskKind::Provision.controller()],
            status.unschedulable_pods as f64,
        );
        for deletion in status.deletions.iter() {
            let age = jiff::Timestamp::now().duration_since(deletion.since).as_secs();
            meter.add(Metric::DeletionAge, &[deletion.kind, &deletion.name], age as f64);
        }
        readings
    }
}

async fn metrics(State(board): State<Board>) -> impl IntoResponse {
    let (Published { clusters, fleet_size, .. }, mut own) =
        (board.edit().clone(), Readings::default());
    let architecture =
        std::env::consts::ARCH.replace("x86_64", "amd64").replace("aarch64", "arm64");
    own.meter.count(Metric::BuildInfo, &[env!("CARGO_PKG_VERSION"), &architecture]);
    fleet_size.into_iter().for_each(|size| own.meter.add(Metric::FleetClusters, &[], size as f64));
    let read = async |(name, posted): (Option<NamespacedName>, Posted)| {
        (name.map(|name| name.to_string()).unwrap_or_default(), posted.read().await)
    };
    let mut all = futures::future::join_all(clusters.into_iter().map(read)).await;
    all.push((String::new(), own));
    let pieces = futures::stream::iter(Scrape(all).into_pieces().map(Ok::<_, Infallible>));
    (
        [(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")],
        Body::from_stream(pieces),
    )
}

pub async fn serve(health: SocketAddr, metrics_address: SocketAddr, board: &Board) -> Result<()> {
    let probes = Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(ready));
    let servers = [
        ("--health-probe-port", health, probes),
        ("--metrics-port", metrics_address, Router::new().route("/metrics", get(metrics))),
    ];
    for (flag, address, router) in servers {
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}; choose another {flag}"))?;
        tracing::info!(address = %listener.local_addr()?, flag, "listening");
        tokio::spawn(axum::serve(listener, router.with_state(board.clone())).into_future());
    }
    Ok(())
}
