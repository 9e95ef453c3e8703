//! `explain` on files, one case per answer.

use serde_json::{Value, json};

use super::dump::{Dump, cores, pod, requiring};
use crate::support::{items, merged, text};

fn pending(patch: Value) -> Value {
    merged(
        merged(
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}}),
            pod("1", "1Gi"),
        ),
        patch,
    )
}

fn explain(dump: &Dump, kind: &str, name: &str) -> Value {
    dump.run(&["explain", kind, name, "-o", "json"]).json()
}

fn disruption(settings: Value) -> Value {
    json!({"spec": {"disruption": settings}})
}

#[test]
fn a_pod_is_told_what_each_constraint_removed_and_each_fix_works() {
    let narrow = Dump::new()
        .pool(requiring("node.kubernetes.io/instance-type", &["small", "medium", "roomy"]));
    let funnel =
        explain(&narrow.clone().with(pending(pod("6", "1Gi"))), "pod", "default/web")["nodePools"]
            [0]
        .take();
    let counts: Vec<_> =
        items(&funnel["constraints"]).iter().map(|it| [&it["removed"], &it["left"]]).collect();
    assert_eq!(json!([funnel["offerings"], counts]), json!([10, [[4, 6], [6, 0]]]), "{funnel:#}");
    assert_eq!(funnel["nearestMiss"], "spot medium in zone z-1 at 0.100 per hour");
    let [widen, lower] = [0, 1].map(|at| text(&funnel["fixes"][at]));
    assert!(
        widen.contains("instance-type")
            && widen.ends_with("spot large in zone z-1 at 0.190 per hour"),
        "{widen}"
    );
    let most = lower
        .strip_prefix("lower the pod's requests to at most ")
        .unwrap()
        .split_once(" cpu")
        .unwrap()
        .0;
    let lowered = explain(&narrow.with(pending(pod(most, "1Gi"))), "pod", "web");
    assert!(
        text(&lowered["summary"]).starts_with("The next round launches spot medium"),
        "{lowered:#}"
    );
}

#[test]
fn each_reason_for_a_pod_to_wait_is_named() {
    let taint = json!({
        "spec": {"template": {"spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}}},
    });
    let volume = json!({
        "spec": {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "lost"}}]},
    });
    let cases = [
        (taint, json!({}), "Fix: give the pod a toleration for gpu"),
        (
            json!({}),
            json!({"spec": {"nodeSelector": {"team": "a"}}}),
            "0  left after the pod's nodeSelector (-5)",
        ),
        (
            json!({"spec": {"limits": {"cpu": 1}}}),
            json!({}),
            "Fix: raise the pool's spec.limits.cpu from 1: it then gets on-demand small",
        ),
        (
            requiring("kubernetes.io/arch", &["arm64"]),
            json!({}),
            "Fix: widen the pool's requirement kubernetes.io/arch",
        ),
        (json!({"spec": {"replicas": 0}}), json!({}), "Obstacle: it is static"),
        (json!({}), volume, "No node would help it: PersistentVolumeClaim"),
        (json!({}), json!({"spec": {"schedulingGates": [{"name": "g"}]}}), "spec.schedulingGates"),
        (json!({}), json!({"spec": {"nodeName": "n"}}), "waits for its kubelet"),
    ];
    for (pool, pod, expected) in cases {
        let answer = Dump::new().pool(pool).with(pending(pod)).run(&["explain", "pod", "web"]);
        assert!(answer.code == 0 && answer.stdout.contains(expected), "{expected}: {answer:#?}");
    }
    let roomy = Dump::new().node("a", "large", cores(1)).with(pending(json!({})));
    assert!(text(&explain(&roomy, "pod", "web")["summary"]).starts_with("Node a has room"));
    roomy
        .run(&["explain", "pod", "wep"])
        .assert_exits(2, &["there is no pod default/wep; did you mean", "default/web"]);
}

#[test]
fn each_reason_for_a_node_to_stay_is_named() {
    let wasteful = || Dump::new().node("a", "huge", cores(1));
    let pdb = json!({
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": "g"},
        "spec": {"maxUnavailable": 0, "selector": {}},
    });
    let protected = json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}});
    let cases = [
        (wasteful(), "It can go as Underutilized: replacing a with small saves 0.900 USD per hour"),
        (
            wasteful().with(pdb),
            "PodDisruptionBudget default/g allows no eviction of pod default/a-0",
        ),
        (wasteful().edit("Pod", protected), "pod default/a-0 has the annotation"),
        (
            wasteful().pool(disruption(json!({"budgets": [{"nodes": "0"}]}))),
            "the budgets of NodePool p allow no node to go now",
        ),
        (
            wasteful().pool(disruption(json!({"consolidateAfter": "Never"}))),
            "consolidateAfter: Never",
        ),
        (
            wasteful().pool(disruption(json!({"consolidationPolicy": "WhenEmpty"}))),
            "WhenEmpty, and it has pods",
        ),
        (wasteful().pool(json!({"spec": {"replicas": 1}})), "static"),
        (
            wasteful()
                .edit("Pod", json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": "a"}}})),
            "default/a-0",
        ),
        (
            Dump::new().node("a", "small", cores(1)),
            "it costs 0.100 per hour, and its cheapest replacement (small) would cost 0.100",
        ),
    ];
    for (dump, expected) in cases {
        let node = explain(&dump, "node", "a");
        let claim = explain(&dump, "nodeclaim", "a");
        assert!(
            text(&node["stays"][0]).contains(expected) && node["stays"] == claim["stays"],
            "{expected}: {node:#}"
        );
    }
}

#[test]
fn what_keeps_a_node_is_named_also_where_consolidation_does_not_look() {
    let protected = json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}});
    let dump = Dump::new().node("a", "huge", cores(1)).edit("Pod", protected);
    let stays = |pool| explain(&dump.clone().pool(pool), "node", "a")["stays"].to_string();
    let never = stays(json!({"spec": {"disruption": {"consolidateAfter": "Never"}}}));
    assert!(never.contains("Never") && never.contains("pod default/a-0 has the"), "{never}");
    let deleted = stays(json!({
        "metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"},
        "spec": {"disruption": {"budgets": [{"nodes": "0", "reasons": ["Drifted"]}]}},
    }));
    for part in ["is being deleted", "pod default/a-0 has the", "allow no node to go now"] {
        assert!(deleted.contains(part), "{deleted}");
    }
}

#[test]
fn doctor_names_the_nodes_whose_pool_is_gone() {
    let gone = json!({"metadata": {"labels": {"karpenter.sh/nodepool": "gone"}}});
    let dump = Dump::new().node("a", "huge", cores(1)).edit("NodeClaim", gone);
    let report = dump.run(&["doctor", "-o", "json"]).stdout;
    assert!(report.contains("NodePool gone does not exist, so its nodes stay"), "{report}");
}

#[test]
fn a_reason_that_no_budget_limits_is_said_to_have_no_limit() {
    let budgets = json!([{"nodes": "0", "reasons": ["Drifted"]}]);
    let dump = Dump::new().node("a", "huge", cores(1));
    let dump = dump.pool(json!({"spec": {"disruption": {"budgets": budgets}}}));
    let notes = explain(&dump, "nodepool", "p")["notes"].to_string();
    assert!(notes.contains("any number as Empty, 0 as Drifted"), "{notes}");
}

#[test]
fn a_price_that_is_unknown_is_not_shown_as_zero() {
    let unlisted = json!({"metadata": {"labels": {"topology.kubernetes.io/zone": "z-9"}}});
    let dump = Dump::new().node("a", "huge", cores(1)).edit("NodeClaim", unlisted);
    assert_eq!(explain(&dump, "node", "a")["size"]["pricePerHour"], Value::Null);
    assert!(dump.run(&["explain", "node", "a"]).stdout.contains("at an unknown price"));
}

#[test]
fn a_size_is_compared_with_what_the_planner_would_choose() {
    let planned =
        json!({"spec": {"resources": {"requests": {"cpu": 3, "memory": "3Gi", "pods": 3}}}});
    let reasons = |size| {
        explain(
            &Dump::new().node("a", size, cores(3)).edit("NodeClaim", planned.clone()),
            "node",
            "a",
        )["size"]["reasons"]
            .to_string()
    };
    assert!(
        reasons("medium")
            .contains("planned for 3 pods, DaemonSets included, requesting 3 cpu, 3Gi memory"),
        "{}",
        reasons("medium")
    );
    assert!(
        reasons("medium").contains("No cheaper offering")
            && reasons("huge").contains("on-demand medium in zone z-1 would hold that for 0.200")
    );
}

#[test]
fn a_pool_says_what_it_can_launch() {
    let summary = |patch| explain(&Dump::new().pool(patch), "nodepool", "p")["summary"].to_string();
    assert!(
        summary(json!({}))
            .contains("5 offerings, of which the cheapest is on-demand small in zone z-1 at 0.100")
    );
    assert!(summary(requiring("topology.kubernetes.io/zone", &["z-9"])).contains("they have z-1"));
    assert!(summary(json!({"spec": {"limits": {"cpu": 1}}})).contains("limit on cpu"));
}

#[test]
fn plan_and_explain_say_which_requests_were_learned_from_real_nodes() {
    let owned_by = |kind: &str, name: &str, cpu: &str| {
        let owner = json!({"kind": kind, "name": name, "uid": name, "controller": true});
        let api_version = if kind == "Node" { "v1" } else { "apps/v1" };
        let owner = merged(owner, json!({"apiVersion": api_version}));
        merged(pod(cpu, "1Gi"), json!({"metadata": {"ownerReferences": [owner]}}))
    };
    let agent = json!({
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": "agent"},
        "spec": {"template": merged(pod("100m", "1Gi"), json!({"spec": {"nodeSelector": {"a": "b"}}}))},
    });
    let with_pods = |pods| Dump::new().node("n1", "small", pods).with(pending(json!({})));
    let full = pod("1200m", "1Gi");
    let pods =
        vec![full.clone(), owned_by("Node", "n1", "500m"), owned_by("DaemonSet", "agent", "300m")];
    let surprising = with_pods(pods).with(agent);
    let words = "500m cpu and 1Gi memory for static pods, 300m cpu and 1Gi memory for DaemonSet default/agent";

    let claim = surprising.run(&["plan", "-o", "json"]).json()["nodeClaims"][0].take();
    let learned = &claim["learnedRequests"];
    assert_eq!(
        [&claim["requests"], &learned["staticPods"], &learned["daemonSets"]["default/agent"]]
            .map(|it| text(&it["cpu"])),
        ["1800m", "500m", "300m"],
        "{claim:#}"
    );
    let sentence = format!("Learned from real nodes, for each small of NodePool p: {words}");
    for command in [&["plan"][..], &["plan", "-o", "html"]] {
        let output = surprising.run(command).stdout;
        assert!(output.contains(&sentence), "{output}");
    }
    let explained = surprising.run(&["explain", "nodeclaim", "n1"]).stdout;
    assert!(explained.contains(words), "{explained}");

    let ordinary = with_pods(vec![full]);
    for command in [&["plan"][..], &["plan", "-o", "json"], &["explain", "nodeclaim", "n1"]] {
        let output = ordinary.run(command).stdout.to_lowercase();
        assert!(output.contains("small"), "{output}");
        assert!(!output.contains("learned") && !output.contains("real nodes"), "{output}");
    }
}
