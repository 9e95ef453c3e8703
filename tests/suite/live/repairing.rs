//! Nodes that break, or that the cloud takes away.

use karpenter_capi::demo::setup::is_running;
use serde_json::{Value, json};

use super::{lanes::*, rig::*};

const SIZE: [&str; 1] = ["Standard_D2s_v5"];
const LONG_AGO: &str = "2020-01-01T00:00:00Z";

/// No budget allows anything, and none of these may need one.
fn frozen(capacity_type: &str) -> Value {
    merged(sized(&SIZE, capacity_type), json!({"disruption": {"budgets": [{"nodes": "0"}]}}))
}

async fn set_conditions(rig: &Rig, claim: &Value, conditions: &[(&str, &str, &str)]) {
    let conditions: Vec<_> = conditions
        .iter()
        .map(|(type_, status, since)| {
            json!({
                "type": type_,
                "status": status,
                "lastTransitionTime": since,
            })
        })
        .collect();
    rig.workload
        .patch_status("Node", &node_of(claim), json!({"conditions": conditions}))
        .await
        .unwrap();
}

async fn taint(rig: &Rig, claim: &Value, key: &str) {
    rig.patch(
        "Node",
        &node_of(claim),
        json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}}),
    )
    .await;
}

async fn a_notice_starts_a_replacement_even_for_a_protected_pod(rig: &Rig) {
    let lane = Lane::open(rig, "notice", frozen("spot"), 1, protected()).await;
    let old = lane.settled(1).await;
    let pod = name(&rig.pods("notice").await[0]);
    set_conditions(
        rig,
        &old[0],
        &[("Ready", "True", LONG_AGO), ("PreemptionScheduled", "True", LONG_AGO)],
    )
    .await;
    until("a replacement", async || (lane.claims().await.len() == 2).then_some(())).await;
    assert!(is_running(&rig.get("Pod", &pod).await));
    set_conditions(rig, &old[0], &[("Ready", "Unknown", &jiff::Timestamp::now().to_string())])
        .await;
    rig.management
        .patch_status(
            "AzureMachine",
            &node_of(&old[0]),
            json!({"vmState": "Deleted", "failureReason": "UpdateError"}),
        )
        .await
        .unwrap();
    let second = lane.await_claims(1, &old, |_| {}).await;

    rig.patch(
        "Pod",
        &name(&rig.await_running("notice", 1).await[0]),
        json!({"metadata": {"annotations": null}}),
    )
    .await;
    taint(rig, &second[0], "example.com/evicting").await;
    rig.await_event(&node_of(&second[0]), "DisruptionTerminating", "taint example.com/evicting")
        .await;
    lane.await_claims(1, &second, |_| {}).await;
}

async fn a_deallocated_vm_is_cleaned_up_and_replaced(rig: &Rig) {
    let lane = Lane::open(rig, "stopped", frozen("on-demand"), 1, protected()).await;
    let old = lane.settled(1).await;
    set_conditions(rig, &old[0], &[("Ready", "Unknown", &jiff::Timestamp::now().to_string())])
        .await;
    taint(rig, &old[0], "node.cloudprovider.kubernetes.io/shutdown").await;
    lane.await_claims(1, &old, |_| {}).await;
    rig.await_running("stopped", 1).await;
    assert!(rig.get("AzureMachine", &node_of(&old[0])).await.is_null());
}

async fn repair_waits_while_too_many_nodes_are_sick(rig: &Rig) {
    let lane =
        Lane::open(rig, "sick", frozen("on-demand"), 2, merged(solitary(), protected())).await;
    let old = lane.settled(2).await;
    let deadlocked = |since| [("Ready", "True", LONG_AGO), ("KernelDeadlock", "True", since)];
    let now = jiff::Timestamp::now().to_string();
    set_conditions(rig, &old[1], &deadlocked(&now)).await;
    set_conditions(rig, &old[0], &deadlocked(LONG_AGO)).await;
    rig.await_event(&node_of(&old[0]), "NodeRepairBlocked", "2 of the 2 nodes of NodePool sick")
        .await;
    set_conditions(rig, &old[1], &[("Ready", "True", LONG_AGO)]).await;
    let new = lane.await_claims(2, &old[..1], |_| {}).await;
    assert!(new.iter().any(|claim| name(claim) == name(&old[1])));
    rig.await_running("sick", 2).await;
}

async fn a_health_checks_verdict_is_carried_out_unless_it_is_skipped(rig: &Rig) {
    let lane = Lane::open(rig, "checked", frozen("on-demand"), 2, solitary()).await;
    let old = lane.settled(2).await;
    rig.patch(
        "Machine",
        &node_of(&old[0]),
        json!({"metadata": {"annotations": {"cluster.x-k8s.io/skip-remediation": ""}}}),
    )
    .await;
    let conditions = ["HealthCheckSucceeded", "OwnerRemediated"]
        .map(|it| json!({"type": it, "status": "False", "message": "DiskPressure for 5m"}));
    for claim in &old {
        rig.management
            .patch_status("Machine", &node_of(claim), json!({"conditions": conditions}))
            .await
            .unwrap();
    }
    rig.await_event(
        &node_of(&old[1]),
        "DisruptionTerminating",
        "MachineHealthCheck failed it: DiskPressure",
    )
    .await;
    assert!(
        lane.await_claims(2, &old[1..], |_| {})
            .await
            .iter()
            .any(|claim| name(claim) == name(&old[0]))
    );
}

#[tokio::test]
async fn broken_and_lost_nodes_are_replaced_whatever_the_budgets_say() {
    let rig = Rig::without_pools().await;
    let repair =
        json!({"conditions": [{"type": "KernelDeadlock", "status": "True", "toleration": "20s"}]});
    rig.apply([class(
        json!({"repair": repair, "interruption": {"taints": ["example.com/evicting"]}}),
    )])
    .await;
    // One at a time, or the brake would take them for one failure of the whole cluster.
    a_notice_starts_a_replacement_even_for_a_protected_pod(&rig).await;
    a_deallocated_vm_is_cleaned_up_and_replaced(&rig).await;
    a_health_checks_verdict_is_carried_out_unless_it_is_skipped(&rig).await;
    repair_waits_while_too_many_nodes_are_sick(&rig).await;
}
