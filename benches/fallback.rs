//! From Azure's error to the fallback Machine, on a real control plane:
//! `cargo bench --bench fallback`.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;
use karpenter_capi::demo::{
    admin::until,
    live::{Managers, Mirror, Simulator},
    setup,
};
use karpenter_capi_simulator::CloudSettings;
use serde_json::{Value, json};

const RUNS: usize = 3;
const TIMEOUT: Duration = Duration::from_secs(120);

/// Returns the milliseconds until the first fallback Machine exists, and until all do.
async fn measure(nodes: usize) -> Result<[u128; 2]> {
    let plane = setup::example_cluster().await?;
    let mut watches = tokio::task::JoinSet::new();
    let admin = &plane.admin;
    // The cloud starts no VM, so the launches wait until they are refused below.
    let _cloud = Simulator::start(
        admin,
        admin,
        CloudSettings { concurrency: 0, ..CloudSettings::default() },
        Managers::Simulated,
    )
    .await?;
    let machines = Mirror::start(admin, "Machine", &mut watches).await?;
    admin.apply_yaml(include_str!("../examples/nodepool.yaml")).await?;
    let container = json!({
        "name": "main",
        "image": "example.com/app",
        "ports": [{"containerPort": 80, "hostPort": 80}],
    });
    let template =
        json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [container]}});
    let spec = json!({
        "replicas": nodes,
        "selector": {"matchLabels": {"app": "web"}},
        "template": template,
    });
    let deployment = json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "web"},
        "spec": spec,
    });
    admin.apply(&deployment).await?;
    let _controller =
        plane.start_autoscaler(Path::new(env!("CARGO_BIN_EXE_karpenter-capi")), &[])?;
    let has_data = |machine: &&std::sync::Arc<Value>| {
        machine["spec"]["bootstrap"]["dataSecretName"].is_string()
    };
    let old = until("the Machines", TIMEOUT, async || {
        Ok(Some(machines.objects()).filter(|all| all.values().filter(has_data).count() == nodes))
    })
    .await?;

    let failed = json!({
        "type": "VMRunning",
        "status": "False",
        "reason": "Failed",
        "message": "ERROR CODE: AllocationFailed",
    });
    let started = Instant::now();
    let refuse = |name| admin.patch_status("AzureMachine", name, json!({"conditions": [failed]}));
    futures::future::try_join_all(old.keys().map(|name| refuse(name))).await?;
    let mut millis = [0; 2];
    for (wanted, elapsed) in [1, nodes].into_iter().zip(&mut millis) {
        while machines.objects().keys().filter(|name| !old.contains_key(*name)).count() < wanted {
            anyhow::ensure!(started.elapsed() < TIMEOUT, "no fallback came");
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        *elapsed = started.elapsed().as_millis();
    }
    Ok(millis)
}

#[tokio::main]
async fn main() -> Result<()> {
    for nodes in [1, 10, 50] {
        let mut millis = Vec::new();
        for _ in 0..RUNS {
            millis.push(measure(nodes).await?);
        }
        println!(
            "{nodes:2} launches: the first and the last fallback Machine existed {millis:?} ms \
             after the error"
        );
    }
    Ok(())
}
