//! Draining and deleting, and everything that must hold it back.

use karpenter_capi::demo::setup::is_running;
use serde_json::{Value, json};

use super::{lanes::*, rig::*};
use crate::support::{items, text};

/// Returns the names of the only NodeClaim and of its Node. The Machine is named like the Node.
async fn only_node(rig: &Rig) -> (String, String) {
    let claim = rig.await_ready_claims(1).await.remove(0);
    (name(&claim), text(&claim["status"]["nodeName"]).into())
}

#[tokio::test]
async fn a_drain_honours_budgets_annotations_waves_and_volumes() {
    let mut rig = Rig::prepare(Setup::default()).await;
    let small = |extra| {
        merged(
            json!({"spec": {"containers": [{"name": "main", "image": "example.com/app"}]}}),
            extra,
        )
    };
    let critical = small(json!({"spec": {"priorityClassName": "system-cluster-critical"}}));
    let workloads = [
        ("plain", small(json!({}))),
        ("guarded", small(json!({}))),
        ("precious", small(protected())),
        ("critical", critical),
    ];
    rig.apply([class(json!({})), pool("default", json!({})), pdb("guarded")]).await;
    rig.apply(workloads.clone().map(|(app, template)| deployment(app, 1, template))).await;
    rig.run(&[]);
    let mut pods = Vec::new();
    for (app, _) in workloads {
        pods.push(name(&rig.await_running(app, 1).await[0]));
    }
    let (claim, node) = only_node(&rig).await;
    let spec = json!({
        "attacher": "disk.csi.azure.com",
        "nodeName": node,
        "source": {"persistentVolumeName": "data"},
    });
    rig.apply([json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "VolumeAttachment",
        "metadata": {"name": "data"},
        "spec": spec,
    })])
    .await;
    let still_running = async |from: usize| {
        for pod in &pods[from..] {
            assert!(is_running(&rig.get("Pod", pod).await), "{pod} left too early");
        }
        assert!(!is_deleting(&rig.get("Machine", &node).await));
    };

    rig.delete("Node", &node).await;
    rig.await_gone("Pod", &pods[0]).await;
    rig.await_event(&node, "FailedDraining", "disruption budget").await;
    rig.await_running("plain", 1).await;
    still_running(1).await;
    let labels = rig.get("Node", &node).await["metadata"]["labels"].take();
    assert_eq!(labels["node.kubernetes.io/exclude-from-external-load-balancers"], "karpenter");
    rig.delete("PodDisruptionBudget", "guarded").await;
    rig.await_gone("Pod", &pods[1]).await;
    rig.await_running("guarded", 1).await;
    still_running(2).await;
    rig.patch("Pod", &pods[2], json!({"metadata": {"annotations": null}})).await;
    rig.await_reason("NodeClaim", &claim, "VolumesDetached", "AwaitingVolumeDetachment").await;
    assert_eq!(rig.get("Pod", &pods[3]).await, Value::Null);
    still_running(4).await;
    rig.delete("VolumeAttachment", "data").await;
    rig.await_gone("NodeClaim", &claim).await;
    assert_eq!(
        [rig.get("Node", &node).await, rig.get("Machine", &node).await],
        [Value::Null, Value::Null]
    );
}

#[tokio::test]
async fn a_pool_that_is_deleted_in_the_foreground_retires_its_nodes_within_its_budget() {
    let rig = Rig::without_pools().await;
    let one_at_a_time =
        json!({"disruption": {"consolidateAfter": "Never", "budgets": [{"nodes": "1"}]}});
    rig.apply([pool("default", one_at_a_time), deployment("web", 3, solitary())]).await;
    rig.await_running("web", 3).await;
    rig.await_ready_claims(3).await;
    let foreground = json!({"propagationPolicy": "Foreground"});
    rig.workload.delete("NodePool", "default", foreground).await.unwrap();
    let is_draining = |claim: &&Value| condition(claim, "Drained")["reason"] == "Draining";
    let mut max_draining = 0;
    watch_until("the pool to go", async || {
        let is_gone = rig.get("NodePool", "default").await.is_null();
        let claims = rig.list("NodeClaim").await;
        assert!(!is_gone || claims.is_empty(), "the pool went before its nodes");
        max_draining = max_draining.max(claims.iter().filter(is_draining).count());
        is_gone.then_some(())
    })
    .await;
    assert_eq!(max_draining, 1);
    rig.await_nothing_left().await;
}

async fn a_machine_that_someone_else_deletes_is_replaced(rig: &Rig) {
    let (claim, node) = only_node(rig).await;
    rig.delete("Machine", &node).await;
    rig.await_gone("NodeClaim", &claim).await;
    assert_ne!(rig.await_running("web", 1).await[0]["spec"]["nodeName"], node.as_str());
    assert_eq!(
        [rig.get("Node", &node).await, rig.get("Machine", &node).await],
        [Value::Null, Value::Null]
    );
    assert_eq!(rig.cloud().running(), 1);
}

async fn an_orphaned_node_stays_though_it_is_empty(rig: &Rig) {
    let (claim, node) = only_node(rig).await;
    let closed = json!({"disruption": {"budgets": [{"nodes": "0", "reasons": ["Empty"]}]}});
    rig.apply([pool("default", closed)]).await;
    rig.scale("web", 0).await;
    rig.await_event("default", "DisruptionBlocked", "no node to be removed as Empty").await;
    let orphan = json!({"propagationPolicy": "Orphan"});
    rig.workload.delete("NodePool", "default", orphan).await.unwrap();
    rig.await_gone("NodePool", "default").await;
    assert_eq!(only_node(rig).await, (claim, node.clone()));
    assert!(items(&rig.get("Node", &node).await["spec"]["taints"]).is_empty());
}

#[tokio::test]
async fn a_node_goes_with_its_machine_and_not_with_a_pool_that_orphans_it() {
    let rig = Rig::start(Setup::default()).await;
    rig.apply([deployment("web", 1, json!({}))]).await;
    rig.await_running("web", 1).await;
    a_machine_that_someone_else_deletes_is_replaced(&rig).await;
    an_orphaned_node_stays_though_it_is_empty(&rig).await;
}

#[tokio::test]
async fn a_large_pods_successor_gets_a_head_start_on_a_small_ones() {
    let rig = Rig::without_pools().await;
    let container = json!({"name": "main", "image": "example.com/app", "resources": {"requests": {"cpu": "2"}}});
    let large = json!({"spec": {"containers": [container]}});
    let lane = Lane::open(&rig, "large", sized(&["Standard_D4s_v5"], "on-demand"), 1, large).await;
    rig.apply([deployment("small", 1, json!({}))]).await;
    let mut pods = Vec::new();
    for app in ["large", "small"] {
        let pod = name(&rig.await_running(app, 1).await[0]);
        // The finalizer keeps the evicted pod, with the time of its eviction.
        rig.patch("Pod", &pod, json!({"metadata": {"finalizers": ["example.com/keep"]}})).await;
        pods.push(pod);
    }
    lane.settled(1).await;
    lane.edit_pool(json!({"template": {"metadata": {"labels": {"new": "true"}}}})).await;

    let mut times = Vec::new();
    for pod in &pods {
        rig.await_reason("Pod", pod, "DisruptionTarget", "EvictionByEvictionAPI").await;
        let evicted = rig.get("Pod", pod).await;
        times
            .push(text(&condition(&evicted, "DisruptionTarget")["lastTransitionTime"]).to_string());
    }
    assert!(times[0] < times[1], "{times:?}");
}
