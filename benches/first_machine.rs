//! From the close of a batch to its first Machine, on a real control plane:
//! `cargo bench --bench first_machine`.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use jiff::Timestamp;
use karpenter_capi::demo::{admin::until, setup};
use karpenter_capi_simulator::objects::documents;
use serde_json::Value;

const RUNS: usize = 3;

/// When the controller first logged a message that starts with `start`.
fn first(log: &str, start: &str) -> Option<Timestamp> {
    let mut lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let line =
        lines.find(|line| line["message"].as_str().is_some_and(|text| text.starts_with(start)))?;
    line["timestamp"].as_str()?.parse().ok()
}

async fn measure(pods: usize) -> Result<i128> {
    let plane = setup::example_cluster().await?;
    let admin = &plane.admin;
    admin
        .apply_yaml(&include_str!("../examples/nodepool.yaml").replace("cpu: 1000", "cpu: 100000"))
        .await?;
    let controller = plane.start_autoscaler(
        Path::new(env!("CARGO_BIN_EXE_karpenter-capi")),
        &["--log-level=debug".into()],
    )?;
    let logged = async |start| {
        until(start, Duration::from_secs(120), async || Ok(first(&controller.log(), start))).await
    };
    logged("did patch the status of NodePool").await?;

    let mut workers = documents(include_str!("../examples/workload.yaml"))?
        .into_iter()
        .nth(1)
        .context("no worker Deployment")?;
    workers["spec"]["replicas"] = pods.into();
    admin.apply(&workers).await?;
    let created = logged("did create Machine").await?;
    let closed = logged("closed a batch").await?;
    Ok(created.duration_since(closed).as_millis())
}

#[tokio::main]
async fn main() -> Result<()> {
    for pods in [1, 100, 2000] {
        let mut millis = Vec::new();
        for _ in 0..RUNS {
            millis.push(measure(pods).await?);
        }
        println!("{pods:5} pods: the first Machine existed {millis:?} ms after the batch closed");
    }
    Ok(())
}
