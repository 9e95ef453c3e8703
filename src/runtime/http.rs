//! `/healthz`, `/readyz` and `/metrics`. They serve a published copy, so a probe never waits for the engine.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use axum::{Router, extract::State, routing::get};
use http::{StatusCode, header};
use prometheus_client::{metrics::gauge::ConstGauge, registry::Registry};
use tokio::{net::TcpListener, sync::watch::Receiver};

use crate::engine::Vitals;

async fn ready(State(vitals): State<Receiver<Vitals>>) -> (StatusCode, &'static str) {
    match vitals.borrow().is_synced {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "the watches are not synced; the log says why\n"),
    }
}

async fn metrics(
    State(vitals): State<Receiver<Vitals>>,
) -> Result<([(header::HeaderName, &'static str); 1], String), StatusCode> {
    let Vitals { is_synced, nodes, unschedulable_pods } = *vitals.borrow();
    let mut registry = Registry::with_prefix("karpenter");
    registry.register("cluster_state_synced", "1 if the watches are synced", ConstGauge::new(i64::from(is_synced)));
    registry.register("cluster_state_node_count", "Nodes in the cluster", ConstGauge::new(nodes as i64));
    let scheduler = registry.sub_registry_with_label(("controller".into(), "provisioner".into()));
    scheduler.register(
        "scheduler_unschedulable_pods_count",
        "Pods that the last round could not place",
        ConstGauge::new(unschedulable_pods as i64),
    );
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}

pub async fn serve(health: SocketAddr, metrics_address: SocketAddr, vitals: Receiver<Vitals>) -> Result<()> {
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
        tokio::spawn(axum::serve(listener, router.with_state(vitals.clone())).into_future());
    }
    Ok(())
}
