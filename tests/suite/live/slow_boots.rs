//! Buying ahead while nodes are slow to come, and recording what the workloads did.

use std::time::Duration;

use serde_json::json;

use super::rig::*;
use crate::support::{items, run, text};

const BOUGHT_AHEAD: &str = "karpenter.cluster.x-k8s.io/bought-ahead";

#[tokio::test]
async fn a_growing_workload_gets_nodes_ahead_and_its_recording_can_be_simulated() {
    let rig = Rig::start(Setup::default()).await;
    let kubeconfig = format!("--kubeconfig={}", rig.planes[0].kubeconfig().display());
    rig.cloud().settings.concurrency = 0;
    rig.apply([deployment("web", 1, json!({}))]).await;
    let recorder = std::thread::spawn({
        let kubeconfig = kubeconfig.clone();
        move || run(&["record", "--duration=40s", &kubeconfig], "")
    });

    // The growth has to last, so this paces itself by the clock.
    let mut replicas = 1;
    let claim = until_within(Duration::from_secs(180), "a node to be bought ahead", async || {
        tokio::time::sleep(Duration::from_secs(5)).await;
        replicas += 1;
        rig.scale("web", replicas).await;
        let claims = rig.list("NodeClaim").await;
        claims.into_iter().find(|it| it["metadata"]["annotations"][BOUGHT_AHEAD].is_string())
    })
    .await;
    let explained = run(&["explain", "nodeclaim", &name(&claim), &kubeconfig], "");
    assert!(explained.stdout.contains("It was bought ahead"), "{explained:?}");
    rig.await_reason("NodePool", "default", "ExpectingPods", "SlowBoot").await;
    let status = run(&["status", "-o", "json", &kubeconfig], "").json();
    assert!(
        items(&status["launches"]).iter().any(|it| text(&it["boughtAhead"]).contains("growth"))
    );
    rig.cloud().settings.concurrency = usize::MAX;
    rig.await_running("web", replicas as usize).await;

    let recorded = recorder.join().unwrap();
    let timeline = recorded.json();
    let applied = items(&timeline["steps"]).iter().map(|step| &step["apply"]);
    let scaled: Vec<_> = applied.filter_map(|it| it["spec"]["replicas"].as_u64()).collect();
    assert!(scaled.len() >= 3 && scaled.is_sorted(), "{scaled:?}");
    let flags = ["simulate", "--timeline=-", "--boot-time=1s..2s", "-o", "json"];
    let figures = run(&flags, &recorded.stdout).json();
    assert!(
        figures["launched"].as_u64() > Some(0) && items(&figures["warnings"]).is_empty(),
        "{figures}"
    );
}
