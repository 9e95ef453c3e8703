//! Consolidation, and what holds it back.

use karpenter_capi_simulator::Shortfall;
use serde_json::{Value, json};

use super::{lanes::*, rig::*};
use crate::support::items;

const D: [&str; 4] = ["Standard_D2s_v5", "Standard_D4s_v5", "Standard_D8s_v5", "Standard_D16s_v5"];

fn of_cpu(cpu: &str) -> Value {
    json!({
        "spec": {
            "containers": [
                {
                    "name": "main",
                    "image": "example.com/app",
                    "resources": {"requests": {"cpu": cpu}},
                },
            ],
        },
    })
}

async fn an_oversized_node_becomes_two_once_its_pods_may_go(rig: &Rig) {
    let lane = Lane::open(rig, "split", sized(&D, "on-demand"), 16, of_cpu("1")).await;
    let old = lane.settled(1).await;
    rig.await_event(&node_of(&old[0]), "Unconsolidatable", "per hour").await;
    rig.apply([pdb("split")]).await;
    rig.await_event(&node_of(&old[0]), "DisruptionBlocked", "PodDisruptionBudget default/split")
        .await;
    rig.scale("split", 6).await;
    rig.await_running("split", 6).await;
    rig.delete("PodDisruptionBudget", "split").await;
    let new = lane.await_replaced_first(2, &old).await;
    assert!(new.iter().any(|it| size_of(it) == D[0]) && new.iter().any(|it| size_of(it) == D[1]));
    rig.await_event(&node_of(&old[0]), "DisruptionTerminating", " per hour and moves 6 pods").await;
    rig.await_running("split", 6).await;
}

async fn three_nodes_become_one_when_the_budget_allows(rig: &Rig) {
    let closed = json!({
        "disruption": {
            "budgets": [
                {
                    "nodes": "0",
                    "reasons": ["Underutilized"],
                    "schedule": "* * * * *",
                    "duration": "1h",
                },
            ],
        },
    });
    let lane =
        Lane::open(rig, "merge", merged(sized(&D[1..2], "on-demand"), closed), 3, of_cpu("2500m"))
            .await;
    let old = lane.settled(3).await;
    lane.edit_pool(sized(&D[1..3], "on-demand")).await;
    rig.await_event("merge", "DisruptionBlocked", "no node to be removed as Underutilized").await;
    lane.edit_pool(json!({"disruption": {"budgets": [{"nodes": "3"}]}})).await;
    assert_eq!(size_of(&lane.await_replaced_first(1, &old).await[0]), D[2]);
    rig.await_running("merge", 3).await;
}

async fn a_replacement_that_is_sold_out_calls_the_move_off(rig: &Rig) {
    let sizes = ["Standard_E2s_v5", "Standard_E8s_v5"];
    rig.cloud().settings.shortfalls.push(Shortfall::Sku(sizes[0].into()));
    let lane = Lane::open(rig, "scarce", sized(&sizes[1..], "on-demand"), 1, json!({})).await;
    let old = lane.settled(1).await;
    let pods = rig.pods("scarce").await;
    lane.edit_pool(sized(&sizes, "on-demand")).await;
    rig.await_event(&node_of(&old[0]), "ConsolidationRejected", "SkuNotAvailable").await;
    let kept = lane.settled(1).await.remove(0);
    assert_eq!((name(&kept), name(&rig.pods("scarce").await[0])), (name(&old[0]), name(&pods[0])));
    assert!(items(&rig.get("Node", &node_of(&kept)).await["spec"]["taints"]).is_empty());
}

async fn a_move_that_is_undone_is_not_repeated(lane: Lane<'_>) {
    let rig = lane.rig;
    lane.settled(2).await;
    rig.apply([deployment(
        "filler",
        0,
        merged(
            of_cpu("1500m"),
            json!({"spec": {"nodeSelector": {"karpenter.sh/nodepool": "undone"}}}),
        ),
    )])
    .await;
    // One pod stays on each node. Once all pods run, the ReplicaSet takes from the node that has two.
    rig.await_running("undone", 3).await;
    rig.scale("undone", 2).await;
    rig.await_event("demo-undone", "DisruptionTerminating", "Underutilized").await;
    let kept = lane.settled(1).await;
    rig.await_running("undone", 2).await;
    rig.scale("filler", 1).await;
    rig.await_event(&node_of(&kept[0]), "Unconsolidatable", "was undone").await;
}

#[tokio::test]
async fn nodes_are_consolidated() {
    let rig = Rig::without_pools().await;
    let (lane, ..) = tokio::join!(
        Lane::open(&rig, "undone", sized(&D[..1], "on-demand"), 3, of_cpu("1")),
        an_oversized_node_becomes_two_once_its_pods_may_go(&rig),
        three_nodes_become_one_when_the_budget_allows(&rig),
        a_replacement_that_is_sold_out_calls_the_move_off(&rig),
    );
    // This runs alone. A move that took other lanes' nodes too would save more than one small node
    // costs, and so would not be undone by it.
    a_move_that_is_undone_is_not_repeated(lane).await;
}

async fn spot_gives_way_to_cheaper_spot(rig: &Rig) {
    let lane = Lane::open(rig, "spot", sized(&D[3..], "spot"), 1, json!({})).await;
    let old = lane.settled(1).await;
    lane.edit_pool(json!({
        "template": {
            "spec": {"requirements": [requiring("karpenter.sh/capacity-type", &["spot"])]},
        },
    }))
    .await;
    let new = lane.await_replaced_first(1, &old).await;
    assert_eq!(new[0]["metadata"]["labels"]["karpenter.sh/capacity-type"], "spot");
}

async fn balanced_refuses_a_small_saving_and_takes_a_large_one(rig: &Rig) {
    let spec =
        merged(sized(&D, "on-demand"), json!({"disruption": {"consolidationPolicy": "Balanced"}}));
    let lane = Lane::open(rig, "balanced", spec, 8, of_cpu("1")).await;
    let old = lane.settled(1).await;
    rig.scale("balanced", 6).await;
    rig.await_event(&node_of(&old[0]), "Unconsolidatable", "scores 0.2").await;
    rig.scale("balanced", 2).await;
    assert_eq!(size_of(&lane.await_replaced_first(1, &old).await[0]), D[0]);
}

async fn a_protection_that_comes_during_validation_stops_the_move(rig: &Rig) {
    let lane = Lane::open(rig, "late", sized(&D, "on-demand"), 4, of_cpu("1")).await;
    let node = node_of(&lane.settled(1).await[0]);
    rig.scale("late", 1).await;
    rig.await_event(&node, "ConsolidationCandidate", "saves").await;
    rig.patch("Pod", &name(&rig.await_running("late", 1).await[0]), protected()).await;
    rig.await_event(&node, "ConsolidationRejected", "do-not-disrupt").await;
    assert_eq!(node_of(&lane.settled(1).await[0]), node);
}

#[tokio::test]
async fn policies_gates_and_validation_are_honoured() {
    let mut rig = Rig::without_pools().await;
    rig.run(&["--feature-gates=SpotToSpotConsolidation=true"]);
    tokio::join!(
        spot_gives_way_to_cheaper_spot(&rig),
        balanced_refuses_a_small_saving_and_takes_a_large_one(&rig),
        a_protection_that_comes_during_validation_stops_the_move(&rig),
    );
}
