//! No workload is lost to a disruption, on a real eviction API, scheduler and controllers.

use http::Method;
use karpenter_capi::demo::setup::is_running;
use karpenter_capi_simulator::objects::has_condition;
use serde_json::{Value, json};

use super::{lanes::*, rig::*};
use crate::support::text;

const SMALL: &str = "Standard_D2s_v5";
const LARGE: &str = "Standard_D8s_v5";
const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

fn relabelled() -> Value {
    json!({"template": {"metadata": {"labels": {"revision": "2"}}}})
}

async fn a_rollout_stops_while_a_quota_refuses_the_successors(rig: &Rig) {
    rig.apply([json!({
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": {"name": "rationed"},
        "value": 0,
    })])
    .await;
    let template = merged(solitary(), json!({"spec": {"priorityClassName": "rationed"}}));
    let spec = merged(
        sized(&[SMALL], "on-demand"),
        json!({"disruption": {"budgets": [{"nodes": "10%"}]}}),
    );
    let lane = Lane::open(rig, "rollout", spec, 3, template).await;
    let old = lane.settled(3).await;
    let scope = json!({
        "matchExpressions": [
            {"scopeName": "PriorityClass", "operator": "In", "values": ["rationed"]},
        ],
    });
    let spec = json!({"hard": {"pods": "0"}, "scopeSelector": scope});
    rig.apply([json!({
        "apiVersion": "v1",
        "kind": "ResourceQuota",
        "metadata": {"name": "tight"},
        "spec": spec,
    })])
    .await;
    // The quota's own controller does not run here.
    rig.workload
        .patch_status(
            "ResourceQuota",
            "tight",
            json!({"hard": {"pods": "0"}, "used": {"pods": "3"}}),
        )
        .await
        .unwrap();
    lane.edit_pool(relabelled()).await;
    let why = rig.await_reason("NodePool", "rollout", "RolloutHealthy", "EvictedPodsNotBack").await;
    assert!(
        why.contains("Deployment default/rollout") && why.contains("ResourceQuota tight"),
        "{why}"
    );
    rig.await_event("rollout", "DisruptionBlocked", "ResourceQuota tight").await;
    rig.await_running("rollout", 2).await;
    lane.settled(3).await;

    // Its ReplicaSet now wants fewer pods, but the Deployment does not.
    let strategy = json!({"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}});
    let template = json!({"metadata": {"annotations": {"release": "2"}}});
    rig.patch(
        "Deployment",
        "rollout",
        json!({"spec": {"strategy": strategy, "template": template}}),
    )
    .await;
    until("the update to begin", async || {
        let sets = rig.workload.list("ReplicaSet", "app=rollout").await.unwrap();
        (sets.len() == 2 && sets.iter().any(|set| set["spec"]["replicas"] == 1)).then_some(())
    })
    .await;
    rig.patch("NodePool", "rollout", json!({"spec": {"weight": 2}})).await;
    let judged = until("the pool to be judged again", async || {
        let pool = rig.get("NodePool", "rollout").await;
        let judged = condition(&pool, "RolloutHealthy").clone();
        (judged["observedGeneration"] == pool["metadata"]["generation"]).then_some(judged)
    });
    assert_eq!(judged.await["reason"], "EvictedPodsNotBack");

    rig.delete("ResourceQuota", "tight").await;
    let template = rig.get("Deployment", "rollout").await["spec"]["template"].take();
    let probe =
        merged(template, json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe"}}));
    until("pods to be admitted again", async || {
        let path = "/api/v1/namespaces/default/pods?dryRun=All";
        rig.workload.send(Method::POST, path, &probe).await.ok()
    })
    .await;
    // The update is taken back, or its pods would race ours for the new nodes. That also ends the
    // ReplicaSet's back-off, which has grown to a minute.
    let template = json!({"metadata": {"annotations": null}});
    rig.patch("Deployment", "rollout", json!({"spec": {"template": template}})).await;
    lane.await_claims(3, &old, |_| {}).await;
    rig.await_running("rollout", 3).await;
    let started = rig.cloud().started.iter().filter(|vm| vm.starts_with("demo-rollout-")).count();
    let log = rig.log();
    let is_telling = |line: &&str| line.contains("rollout") && line.contains("INFO");
    assert_eq!(started, 6, "{:#?}", log.lines().filter(is_telling).collect::<Vec<_>>());
}

/// A lane whose one node has drifted and is far too large, once the pod that `deploy` makes runs on
/// it.
async fn tempted<'a>(
    rig: &'a Rig,
    name: &'static str,
    deploy: impl FnOnce(Value) -> Vec<Value>,
) -> (Lane<'a>, Value) {
    let lane = Lane { rig, name };
    let template = json!({
        "spec": {
            "nodeSelector": {"karpenter.sh/nodepool": name},
            "terminationGracePeriodSeconds": 1,
        },
    });
    rig.apply([pool(name, sized(&[LARGE], "on-demand"))]).await;
    rig.apply(deploy(deployment(name, 1, template)["spec"]["template"].take())).await;
    let pod = rig.await_running(name, 1).await.remove(0);
    lane.settled(1).await;
    lane.edit_pool(merged(sized(&[SMALL, LARGE], "on-demand"), relabelled())).await;
    (lane, pod)
}

async fn assert_held_until_annotated(rig: &Rig, (lane, pod): (Lane<'_>, Value), why: &str) {
    let node = text(&pod["spec"]["nodeName"]);
    assert!(rig.await_event(node, "DisruptionBlocked", why).await.contains("to let it go"));
    assert!(is_running(&rig.get("Pod", &name(&pod)).await));
    assert_eq!(lane.claims().await.len(), 1);
    rig.patch("Pod", &name(&pod), json!({"metadata": {"annotations": {SAFE_TO_EVICT: "true"}}}))
        .await;
    rig.await_gone("Machine", node).await;
}

async fn what_cannot_come_back_stays(rig: &Rig) {
    let bare = |template| {
        vec![merged(
            template,
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "bare"}}),
        )]
    };
    let job = |template| {
        let spec = json!({
            "backoffLimit": 0,
            "template": merged(template, json!({"spec": {"restartPolicy": "Never"}})),
        });
        vec![json!({
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": "job"},
            "spec": spec,
        })]
    };
    let unsafe_to_evict = |template| {
        vec![deployment(
            "unsafe",
            1,
            merged(template, json!({"metadata": {"annotations": {SAFE_TO_EVICT: "false"}}})),
        )]
    };
    tokio::join!(
        async {
            assert_held_until_annotated(rig, tempted(rig, "bare", bare).await, "has no controller")
                .await;
        },
        async {
            assert_held_until_annotated(
                rig,
                tempted(rig, "job", job).await,
                "would fail Job default/job",
            )
            .await;
        },
        async {
            assert_held_until_annotated(
                rig,
                tempted(rig, "unsafe", unsafe_to_evict).await,
                "\"false\"",
            )
            .await;
        },
    );
}

async fn an_ordered_stateful_set_keeps_the_pods_that_it_could_not_make_again(rig: &Rig) {
    let lane = Lane { rig, name: "ordered" };
    let placement = json!({"spec": {"nodeSelector": {"karpenter.sh/nodepool": "ordered"}}});
    let set = merged(
        deployment("ordered", 2, merged(solitary(), placement)),
        json!({"kind": "StatefulSet"}),
    );
    rig.apply([pool("ordered", sized(&[SMALL], "on-demand")), set]).await;
    rig.await_running("ordered", 2).await;
    lane.settled(2).await;
    let first = rig.get("Pod", "ordered-0").await;
    let second = rig.get("Pod", "ordered-1").await;
    let kept = json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}});
    rig.patch("Node", text(&first["spec"]["nodeName"]), kept).await;
    let set_ready = async |status| {
        let conditions = json!({"conditions": [{"type": "Ready", "status": status}]});
        rig.workload.patch_status("Pod", "ordered-0", conditions).await.unwrap();
    };
    set_ready("False").await;
    until("the set to notice", async || {
        (rig.get("StatefulSet", "ordered").await["status"]["readyReplicas"] == 1).then_some(())
    })
    .await;
    lane.edit_pool(relabelled()).await;
    let node = text(&second["spec"]["nodeName"]);
    rig.await_event(
        node,
        "DisruptionBlocked",
        "while default/ordered-0 of its StatefulSet is not Ready",
    )
    .await;
    assert_eq!(rig.get("Pod", "ordered-1").await["metadata"]["uid"], second["metadata"]["uid"]);
    set_ready("True").await;
    rig.await_gone("Machine", node).await;
}

async fn a_budget_protects_a_pod_that_tolerates_everything(rig: &Rig) {
    let tolerant = |template| {
        let template = merged(template, json!({"spec": {"tolerations": [{"operator": "Exists"}]}}));
        vec![pdb("tolerant"), deployment("tolerant", 1, template)]
    };
    let (_, pod) = tempted(rig, "tolerant", tolerant).await;
    let node = text(&pod["spec"]["nodeName"]);
    rig.await_event(node, "DisruptionBlocked", "PodDisruptionBudget default/tolerant").await;
    assert!(is_running(&rig.get("Pod", &name(&pod)).await));
    rig.delete("PodDisruptionBudget", "tolerant").await;
    rig.await_event(&name(&pod), "Evicted", node).await;
    rig.await_gone("Machine", node).await;
    assert_ne!(rig.await_running("tolerant", 1).await[0]["spec"]["nodeName"], node);
    let evicted = rig.events("Evicted").await;
    assert_eq!(
        evicted
            .iter()
            .filter(|event| text(&event["involvedObject"]["name"]).starts_with("tolerant-"))
            .count(),
        1
    );
}

async fn a_pod_that_was_shrunk_in_place_gets_room_for_its_successor(rig: &Rig) {
    let container = |cpu| {
        json!([
            {"name": "main", "image": "example.com/app", "resources": {"requests": {"cpu": cpu}}},
        ])
    };
    let sizes = sized(&[SMALL, "Standard_D4s_v5"], "on-demand");
    let lane =
        Lane::open(rig, "shrunk", sizes, 1, json!({"spec": {"containers": container("3")}})).await;
    let old = lane.settled(1).await;
    let mut pod = rig.pods("shrunk").await.remove(0);
    pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] = "200m".into();
    pod["metadata"]["resourceVersion"].take();
    let resize = format!("{}/resize", rig.workload.path("Pod", &name(&pod)).await.unwrap());
    rig.workload
        .send(Method::PATCH, &resize, &json!({"spec": {"containers": pod["spec"]["containers"]}}))
        .await
        .unwrap();
    lane.edit_pool(relabelled()).await;
    assert_eq!(size_of(&lane.await_replaced_first(1, &old).await[0]), "Standard_D4s_v5");
    rig.await_running("shrunk", 1).await;
    assert_eq!(rig.cloud().started.iter().filter(|vm| vm.starts_with("demo-shrunk-")).count(), 2);
}

async fn a_renamed_pool_is_replaced_first(rig: &Rig) {
    let labelled = json!({"template": {"metadata": {"labels": {"team": "a"}}}});
    rig.apply([
        pool("before", labelled.clone()),
        deployment("renamed", 1, json!({"spec": {"nodeSelector": {"team": "a"}}})),
    ])
    .await;
    let pod = rig.await_running("renamed", 1).await.remove(0);
    Lane { rig, name: "before" }.settled(1).await;
    rig.delete("NodePool", "before").await;
    rig.apply([pool("after", labelled)]).await;
    let after = Lane { rig, name: "after" };
    watch_until("the pod to move", async || {
        let has_left = !is_running(&rig.get("Pod", &name(&pod)).await);
        let has_room = after.claims().await.iter().any(|claim| has_condition(claim, "Initialized"));
        assert!(has_room || !has_left, "it was evicted before its replacement was ready");
        has_left.then_some(())
    })
    .await;
    rig.await_gone("NodePool", "before").await;
    rig.await_running("renamed", 1).await;
}

#[tokio::test]
async fn a_voluntary_removal_loses_no_workload() {
    let mut rig = Rig::prepare(Setup::default()).await;
    rig.apply([class(json!({}))]).await;
    let account = rig.as_service_account().await;
    rig.run(&[&account]);
    tokio::join!(
        a_rollout_stops_while_a_quota_refuses_the_successors(&rig),
        what_cannot_come_back_stays(&rig),
        an_ordered_stateful_set_keeps_the_pods_that_it_could_not_make_again(&rig),
        a_budget_protects_a_pod_that_tolerates_everything(&rig),
        a_pod_that_was_shrunk_in_place_gets_room_for_its_successor(&rig),
        a_renamed_pool_is_replaced_first(&rig),
    );
}

async fn set_ready(rig: &Rig, node: &str, status: &str) {
    let ready =
        json!({"type": "Ready", "status": status, "lastTransitionTime": jiff::Timestamp::now()});
    rig.workload.patch_status("Node", node, json!({"conditions": [ready]})).await.unwrap();
}

async fn a_draining_spot_node_outlasts_a_moment_of_not_being_ready(rig: &Rig) {
    let lane = Lane::open(rig, "blip", sized(&[SMALL], "spot"), 1, protected()).await;
    let claim = lane.settled(1).await.remove(0);
    let pod = name(&rig.pods("blip").await[0]);
    rig.delete("Node", &node_of(&claim)).await;
    rig.await_event(&node_of(&claim), "FailedDraining", "do-not-disrupt").await;
    set_ready(rig, &node_of(&claim), "Unknown").await;
    // Not being able to evict anything is the only thing that shows that the controller has looked.
    rig.patch(
        "Pod",
        &pod,
        json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "2h"}}}),
    )
    .await;
    rig.workload
        .patch_status("Pod", &pod, json!({"startTime": jiff::Timestamp::now()}))
        .await
        .unwrap();
    rig.await_event(&pod, "DoNotDisruptUntil", "").await;
    set_ready(rig, &node_of(&claim), "True").await;
    assert!(is_running(&rig.get("Pod", &pod).await));
}

async fn a_node_without_our_finalizer_is_drained(rig: &mut Rig) {
    rig.apply([pdb("unheld")]).await;
    let claim = Lane::open(rig, "unheld", sized(&[SMALL], "on-demand"), 1, json!({}))
        .await
        .settled(1)
        .await
        .remove(0);
    let node = node_of(&claim);
    let pod = name(&rig.pods("unheld").await[0]);
    rig.controller = None;
    rig.patch("Node", &node, json!({"metadata": {"finalizers": null}})).await;
    rig.delete("NodeClaim", &name(&claim)).await;
    rig.run(&[]);
    rig.await_event(&node, "FailedDraining", "disruption budget").await;
    assert!(
        is_running(&rig.get("Pod", &pod).await) && !is_deleting(&rig.get("Machine", &node).await)
    );
    rig.delete("PodDisruptionBudget", "unheld").await;
    rig.await_event(&pod, "Evicted", &node).await;
    rig.await_gone("Node", &node).await;
}

async fn a_grace_period_does_not_run_during_a_pause(rig: &Rig) {
    const DEADLINE: &str = "karpenter.sh/nodeclaim-termination-timestamp";
    let spec = merged(
        sized(&[SMALL], "on-demand"),
        json!({"template": {"spec": {"terminationGracePeriod": "20s"}}}),
    );
    let claim = name(&Lane::open(rig, "paused", spec, 1, protected()).await.settled(1).await[0]);
    let pod = name(&rig.pods("paused").await[0]);
    rig.delete("NodeClaim", &claim).await;
    let deadline = async || {
        text(&rig.get("NodeClaim", &claim).await["metadata"]["annotations"][DEADLINE]).parse().ok()
    };
    let first: jiff::Timestamp = until("a deadline", async || deadline().await).await;
    rig.patch("Cluster", "demo", json!({"spec": {"paused": true}})).await;
    rig.await_reason("NodeClaim", &claim, "GracePeriodPaused", "ClusterPaused").await;
    until("the deadline to pass", async || (first < jiff::Timestamp::now()).then_some(())).await;
    rig.patch("Cluster", "demo", json!({"spec": {"paused": null}})).await;
    until("a later deadline", async || deadline().await.filter(|later| first < *later)).await;
    assert!(is_running(&rig.get("Pod", &pod).await));
    rig.await_event(&pod, "Disrupted", "terminationGracePeriod").await;
}

#[tokio::test]
async fn a_drain_is_not_cut_short() {
    let mut rig = Rig::without_pools().await;
    a_draining_spot_node_outlasts_a_moment_of_not_being_ready(&rig).await;
    a_node_without_our_finalizer_is_drained(&mut rig).await;
    a_grace_period_does_not_run_during_a_pause(&rig).await;
    assert_eq!(rig.events("Disrupted").await.len(), 1);
}

#[tokio::test]
async fn a_partition_costs_no_vm_and_tolerations_start_again_after_it() {
    const LONG_AGO: &str = "2020-01-01T00:00:00Z";
    let rig = Rig::without_pools().await;
    let open = |name| Lane::open(&rig, name, sized(&[SMALL], "on-demand"), 1, json!({}));
    let lanes = tokio::join!(open("one"), open("two"), open("three"));
    let mut claims = Vec::new();
    for lane in [lanes.0, lanes.1, lanes.2] {
        claims.extend(lane.settled(1).await);
    }
    for claim in &claims {
        let lost = json!({"type": "Ready", "status": "Unknown", "lastTransitionTime": LONG_AGO});
        rig.workload
            .patch_status("Node", &node_of(claim), json!({"conditions": [lost]}))
            .await
            .unwrap();
    }
    let shutdown =
        json!({"key": "node.cloudprovider.kubernetes.io/shutdown", "effect": "NoSchedule"});
    rig.patch("Node", &node_of(&claims[0]), json!({"spec": {"taints": [shutdown]}})).await;
    // An event may count two or three broken nodes, as it is not repeated when only a number
    // changes.
    for claim in &claims {
        rig.await_event(&node_of(claim), "NodeRepairBlocked", "of the 4 nodes of the cluster")
            .await;
    }
    rig.patch("Node", &node_of(&claims[0]), json!({"spec": {"taints": null}})).await;
    for claim in &claims[..2] {
        set_ready(&rig, &node_of(claim), "True").await;
    }
    rig.await_reason("NodeClaim", &name(&claims[2]), "RepairDeferred", "Resumed").await;
    assert!(!rig.list("NodeClaim").await.iter().any(is_deleting));

    let repair =
        json!({"conditions": [{"type": "Ready", "status": "Unknown", "toleration": "5s"}]});
    rig.apply([class(json!({"repair": repair}))]).await;
    rig.await_gone("Machine", &node_of(&claims[2])).await;
    assert_eq!(
        rig.events("DisruptionTerminating").await.len(),
        2,
        "one on the claim, and one on its Node"
    );
}
