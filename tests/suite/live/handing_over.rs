//! Start before evict, with the real ReplicaSet and disruption controllers.

use karpenter_capi_core::model::keys;
use karpenter_capi_simulator::objects::has_condition;
use serde_json::{Value, json};

use super::{lanes::*, rig::*};
use crate::support::text;

pub fn starting_first() -> Value {
    json!({"metadata": {"annotations": {keys::START_BEFORE_EVICT: "true"}}})
}

pub fn at_least_one(app: &str) -> Value {
    merged(pdb(app), json!({"spec": {"maxUnavailable": null, "minAvailable": 1}}))
}

async fn open<'a>(rig: &'a Rig, name: &'static str, template: Value) -> Lane<'a> {
    let lane = Lane::open(rig, name, sized(&["Standard_D2s_v5"], "on-demand"), 1, template).await;
    lane.settled(1).await;
    lane
}

async fn drift(lane: &Lane<'_>) {
    lane.edit_pool(json!({"template": {"metadata": {"labels": {"new": "true"}}}})).await;
}

async fn set_ready(rig: &Rig, pod: &Value) {
    let conditions = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    rig.workload.patch_status("Pod", &name(pod), conditions).await.unwrap();
}

/// Returns a Ready pod that has left its ReplicaSet, and its successor, which runs and is not Ready.
async fn half_way(rig: &Rig, app: &'static str) -> [Value; 2] {
    let gated = json!({"spec": {"readinessGates": [{"conditionType": "example.com/warm"}]}});
    let lane = open(rig, app, merged(starting_first(), gated)).await;
    set_ready(rig, &rig.pods(app).await[0]).await;
    rig.apply([at_least_one(app)]).await;
    drift(&lane).await;
    let mut pods = rig.await_running(app, 2).await;
    pods.sort_by_key(|pod| !has_condition(pod, "Ready"));
    let [old, new] = <[Value; 2]>::try_from(pods).unwrap();
    assert!(
        has_condition(&old, "Ready") && old["metadata"]["annotations"][keys::HANDOVER].is_string()
    );
    assert_ne!(old["spec"]["nodeName"], new["spec"]["nodeName"]);
    [old, new]
}

/// Returns the app's only pod, once that belongs to a ReplicaSet.
async fn await_owned(rig: &Rig, app: &str) -> Value {
    until(&format!("{app} to have one pod, with an owner"), async || {
        let [pod] = <[Value; 1]>::try_from(rig.pods(app).await).ok()?;
        let metadata = &pod["metadata"];
        let is_owned = metadata["ownerReferences"][0]["kind"] == "ReplicaSet";
        (is_owned && metadata["annotations"][keys::HANDOVER].is_null()).then_some(pod)
    })
    .await
}

async fn recreate_is_refused(rig: &Rig) {
    let lane = open(rig, "recreated", starting_first()).await;
    let strategy = json!({"strategy": {"type": "Recreate", "rollingUpdate": null}});
    rig.patch("Deployment", "recreated", json!({"spec": strategy})).await;
    drift(&lane).await;
    let node = node_of(&lane.claims().await[0]);
    rig.await_event(&node, "DisruptionBlocked", "has the strategy Recreate").await;
    let status = ask(rig, &["status"]).await.stdout;
    let line = status.lines().find(|line| line.contains("strategy Recreate"));
    assert!(line.is_some_and(|line| line.starts_with(&node)), "{status}");
}

#[tokio::test]
async fn a_successor_is_ready_before_its_pod_goes_and_a_crash_leaves_no_stray_pod() {
    let mut rig = Rig::prepare(Setup::default()).await;
    let account = rig.as_service_account().await;
    rig.apply([class(json!({}))]).await;
    rig.run(&[&account]);
    let (served, stuck, deleted, ()) = tokio::join!(
        half_way(&rig, "served"),
        half_way(&rig, "stuck"),
        half_way(&rig, "deleted"),
        recreate_is_refused(&rig),
    );

    // While no controller runs, one successor gets Ready, one runs out of time, and one is deleted.
    rig.controller = None;
    set_ready(&rig, &served[1]).await;
    let stored = text(&stuck[0]["metadata"]["annotations"][keys::HANDOVER]);
    let overdue =
        merged(serde_json::from_str(stored).unwrap(), json!({"since": "2020-01-01T00:00:00Z"}));
    let annotations = json!({keys::HANDOVER: overdue.to_string()});
    rig.patch("Pod", &name(&stuck[0]), json!({"metadata": {"annotations": annotations}})).await;
    rig.delete("Deployment", "deleted").await;
    rig.await_gone("Pod", &name(&deleted[1])).await;
    // A controller that starts may not be able to go on with its moves at once. It must still notice
    // that a pod goes back, or it would begin that pod's handover again.
    rig.patch("Cluster", "demo", json!({"spec": {"paused": true}})).await;
    rig.run(&[&account]);
    assert_eq!(name(&await_owned(&rig, "stuck").await), name(&stuck[0]));
    rig.patch("Cluster", "demo", json!({"spec": {"paused": false}})).await;

    let node = |pod: &Value| text(&pod["spec"]["nodeName"]).to_string();
    assert_eq!(name(&await_owned(&rig, "served").await), name(&served[1]));
    rig.await_gone("Machine", &node(&served[0])).await;
    rig.await_event(&node(&stuck[0]), "DisruptionBlocked", "did not become Ready in time").await;
    assert_eq!(name(&await_owned(&rig, "stuck").await), name(&stuck[0]));
    rig.await_gone("Pod", &name(&deleted[0])).await;
    for deployment in rig.list("Deployment").await.iter().filter(|it| name(it) != "recreated") {
        assert_eq!(deployment["metadata"]["generation"], 1, "{deployment}");
    }
}
