//! Buying ahead while nodes are slow to come, and recording what the workloads did.

use std::time::Duration;

use serde_json::{Value, json};

use super::rig::*;
use crate::support::{items, run, text};

const BOUGHT_AHEAD: &str = "karpenter.cluster.x-k8s.io/bought-ahead";
const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";

#[tokio::test]
async fn a_growing_workload_gets_nodes_ahead_and_its_recording_can_be_simulated() {
    let rig = Rig::start(Setup::default()).await;
    let kubeconfig = format!("--kubeconfig={}", rig.planes[0].kubeconfig().display());
    rig.cloud().settings.concurrency = 0;
    rig.apply([deployment("web", 1, json!({}))]).await;
    let region = json!({"topology.kubernetes.io/region": "westeurope"});
    rig.patch("Node", "control-plane", json!({"metadata": {"labels": region}})).await;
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
    assert_eq!(timeline["region"], "westeurope");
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

#[tokio::test]
async fn a_spare_launch_is_cancelled_and_a_falling_load_loses_the_pods_that_were_marked() {
    let rig = Rig::start(Setup::default()).await;
    rig.cloud().settings.concurrency = 0;
    let in_pool = |pool| json!({"spec": {"nodeSelector": {"karpenter.sh/nodepool": pool}}});
    rig.apply([
        pool("other", json!({})),
        deployment("burst", 1, in_pool("other")),
        deployment("web", 9, merged(solitary(), in_pool("default"))),
    ])
    .await;
    let spare = until("the burst's claim", async || {
        rig.names("NodeClaim").await.into_iter().find(|name| name.starts_with("other"))
    })
    .await;
    rig.scale("burst", 0).await;
    rig.await_event(&spare, "DisruptionTerminating", "no pod needs it any more").await;
    rig.await_gone("NodeClaim", &spare).await;

    // That took long enough to make the boots of the other nodes slow.
    rig.cloud().settings.concurrency = usize::MAX;
    rig.await_running("web", 9).await;
    assert_eq!(rig.cloud().running(), 9);
    rig.scale("web", 8).await;
    let mut staying = until("two pods to be marked", async || {
        let mut pods = rig.pods("web").await;
        pods.retain(|pod| !is_deleting(pod));
        let marked =
            pods.extract_if(.., |pod| pod["metadata"]["annotations"][DELETION_COST] == "-1");
        (marked.count() == 2).then(|| pods.iter().map(name).collect::<Vec<_>>())
    })
    .await;
    rig.scale("web", 6).await;
    let mut left: Vec<_> = rig.await_running("web", 6).await.iter().map(name).collect();
    left.sort();
    staying.sort();
    assert_eq!(left, staying);

    // A cost of the user's own ends ours for that ReplicaSet.
    let with_cost = async |cost: &str| -> Vec<String> {
        let pods = rig.pods("web").await;
        let has_it = |pod: &&Value| pod["metadata"]["annotations"][DELETION_COST] == cost;
        pods.iter().filter(has_it).map(name).collect()
    };
    let marked = until("a further mark", async || with_cost("-1").await.pop()).await;
    let kept = left.iter().find(|name| **name != marked).unwrap();
    rig.patch("Pod", kept, json!({"metadata": {"annotations": {DELETION_COST: "5"}}})).await;
    until("our marks to go", async || with_cost("-1").await.is_empty().then_some(())).await;
    assert_eq!(with_cost("5").await, [kept.as_str()]);
}
