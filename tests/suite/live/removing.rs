//! Draining and deleting, and everything that must hold it back.

use karpenter_capi::demo::setup::is_running;
use serde_json::{Value, json};

use super::rig::*;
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
async fn the_grace_period_overrides_every_protection() {
    let mut rig = Rig::prepare(Setup::default()).await;
    let template = merged(protected(), json!({"spec": {"terminationGracePeriodSeconds": 4}}));
    let grace = json!({"template": {"spec": {"terminationGracePeriod": "10s"}}});
    rig.apply([
        class(json!({})),
        pool("default", grace),
        pdb("web"),
        deployment("web", 1, template),
    ])
    .await;
    rig.run(&[]);
    rig.await_running("web", 1).await;
    let (claim, _) = only_node(&rig).await;
    rig.delete("NodeClaim", &claim).await;
    let time = |value: &Value| text(value).parse::<jiff::Timestamp>().unwrap();
    let deleted = time(&rig.get("NodeClaim", &claim).await["metadata"]["deletionTimestamp"]);
    rig.await_event("web", "Disrupted", "terminationGracePeriod").await;
    assert!(
        time(&rig.events("Disrupted").await[0]["firstTimestamp"]).duration_since(deleted).as_secs()
            >= 6,
        "deleted before its time"
    );
    rig.await_gone("NodeClaim", &claim).await;
    rig.await_running("web", 1).await;
}

#[tokio::test]
async fn a_deleted_pool_retires_its_nodes_within_its_budget() {
    let rig = Rig::start(Setup::default()).await;
    for policy in ["Background", "Foreground"] {
        let one_at_a_time =
            json!({"disruption": {"consolidateAfter": "Never", "budgets": [{"nodes": "1"}]}});
        rig.apply([pool("default", one_at_a_time), deployment("web", 3, solitary())]).await;
        rig.await_running("web", 3).await;
        rig.await_ready_claims(3).await;
        rig.workload
            .delete("NodePool", "default", json!({"propagationPolicy": policy}))
            .await
            .unwrap();
        let mut max_draining = 0;
        until("the pool to go", async || {
            let is_gone = rig.get("NodePool", "default").await.is_null();
            let claims = rig.list("NodeClaim").await;
            assert!(!is_gone || claims.is_empty(), "the pool went before its nodes");
            max_draining = max_draining.max(
                claims
                    .iter()
                    .filter(|claim| condition(claim, "Drained")["reason"] == "Draining")
                    .count(),
            );
            is_gone.then_some(())
        })
        .await;
        assert_eq!(max_draining, 1, "{policy}");
        rig.await_nothing_left().await;
    }
}

#[tokio::test]
async fn an_empty_node_stays_while_it_is_protected_unbudgeted_or_orphaned_on_purpose() {
    let rig = Rig::start(Setup::default()).await;
    rig.apply([deployment("web", 1, json!({}))]).await;
    rig.await_running("web", 1).await;
    let (claim, node) = only_node(&rig).await;
    rig.patch("Node", &node, protected()).await;
    rig.scale("web", 0).await;
    rig.await_event(&node, "DisruptionBlocked", "do-not-disrupt").await;
    rig.apply([pool(
        "default",
        json!({"disruption": {"budgets": [{"nodes": "0", "reasons": ["Empty"]}]}}),
    )])
    .await;
    rig.patch(
        "Node",
        &node,
        json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": null}}}),
    )
    .await;
    rig.await_event("default", "DisruptionBlocked", "no node to be removed as Empty").await;
    rig.workload
        .delete("NodePool", "default", json!({"propagationPolicy": "Orphan"}))
        .await
        .unwrap();
    rig.await_gone("NodePool", "default").await;
    assert_eq!(only_node(&rig).await, (claim, node.clone()));
    assert!(items(&rig.get("Node", &node).await["spec"]["taints"]).is_empty());
}

#[tokio::test]
async fn lost_claims_are_rebuilt_and_their_nodes_then_judged_as_any_other() {
    let mut rig = Rig::start(Setup::default()).await;
    rig.apply([deployment("web", 2, solitary())]).await;
    let pods = rig.await_running("web", 2).await;
    let claims = rig.await_ready_claims(2).await;
    let [kept, broken] = [0, 1].map(|at| text(&claims[at]["status"]["nodeName"]).to_string());
    let spec = json!({
        "clusterName": "demo",
        "infrastructureRef": {"kind": "AzureMachine", "name": "theirs"},
    });
    let metadata = json!({
        "name": "theirs",
        "labels": {"cluster.x-k8s.io/cluster-name": "demo", "karpenter.sh/nodepool": "default"},
    });
    rig.apply([json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2",
        "kind": "Machine",
        "metadata": metadata,
        "spec": spec,
    })])
    .await;

    rig.controller = None;
    for claim in &claims {
        rig.patch("NodeClaim", &name(claim), json!({"metadata": {"finalizers": null}})).await;
        rig.delete("NodeClaim", &name(claim)).await;
    }
    rig.workload
        .patch_status(
            "Node",
            &broken,
            json!({"conditions": [{"type": "Ready", "status": "Unknown"}]}),
        )
        .await
        .unwrap();
    rig.run(&[]);
    rig.await_reason("NodeClaim", &name(&claims[0]), "Ready", "Ready").await;
    rig.await_reason("NodeClaim", &name(&claims[1]), "Registered", "Registered").await;
    assert!(!is_deleting(&rig.get("Machine", &broken).await));
    let long_dead =
        json!({"type": "Ready", "status": "Unknown", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    rig.workload.patch_status("Node", &broken, json!({"conditions": [long_dead]})).await.unwrap();
    // The toleration counts from the rebuilding of the claim, however long the node has been
    // broken.
    let repair =
        json!({"conditions": [{"type": "Ready", "status": "Unknown", "toleration": "5s"}]});
    rig.apply([class(json!({"repair": repair}))]).await;
    rig.await_gone("Machine", &broken).await;
    rig.await_gone("Node", &broken).await;
    let survivor = pods.iter().find(|pod| pod["spec"]["nodeName"] == kept.as_str()).unwrap();
    assert!(is_running(&rig.get("Pod", &name(survivor)).await));
    assert!(
        !is_deleting(&rig.get("Machine", "theirs").await)
            && !rig.get("Machine", "theirs").await.is_null()
    );

    rig.delete("NodeClaim", &name(&claims[0])).await;
    rig.await_gone("Machine", &kept).await;
}

#[tokio::test]
async fn a_machine_or_vm_that_someone_else_deletes_is_replaced() {
    let rig = Rig::start(Setup::default()).await;
    rig.apply([deployment("web", 1, json!({}))]).await;
    rig.await_running("web", 1).await;
    for kind in ["Machine", "AzureMachine"] {
        let (claim, node) = only_node(&rig).await;
        rig.delete(kind, &node).await;
        rig.await_gone("NodeClaim", &claim).await;
        assert_ne!(rig.await_running("web", 1).await[0]["spec"]["nodeName"], node.as_str());
        assert_eq!(
            [rig.get("Node", &node).await, rig.get("Machine", &node).await],
            [Value::Null, Value::Null]
        );
        assert_eq!(rig.cloud().running(), 1);
    }
}
