//! What becomes of the nodes that a cluster already has, one case per rule, through `plan`'s
//! preview.

use serde_json::{Value, json};

use super::dump::*;
use crate::claims::object;
use crate::support::{items, merged, text};

impl Dump {
    fn changes(&self) -> Value {
        let changes = self.run(&["plan", "-o", "json"]).json()["changes"].take();
        assert_eq!(changes["complete"], true, "{changes:#}");
        changes
    }

    /// Describes each move as `REASON: REMOVED -> ADDED`.
    fn moves(&self) -> Vec<String> {
        let sorted = |names: Vec<&str>| {
            names
                .into_iter()
                .collect::<std::collections::BinaryHeap<_>>()
                .into_sorted_vec()
                .join(" ")
        };
        let line = |it: &Value| {
            let added = sorted(
                items(&it["added"]).iter().map(|node| text(&node["instanceType"])).collect(),
            );
            format!(
                "{}: {} -> {added}",
                text(&it["reason"]),
                sorted(items(&it["removed"]).iter().map(text).collect())
            )
            .trim()
            .to_string()
        };
        items(&self.changes()["moves"]).iter().map(line).collect()
    }

    #[track_caller]
    fn assert_blocked(&self, part: &str) {
        let changes = self.changes();
        assert!(
            items(&changes["moves"]).is_empty()
                && text(&changes["blocked"][0]["message"]).contains(part),
            "{changes:#}"
        );
    }
}

const NONE: [&str; 0] = [];

fn policy(name: &str) -> Value {
    json!({"spec": {"disruption": {"consolidationPolicy": name}}})
}

fn saving(least: &str) -> Value {
    json!({"metadata": {"annotations": {"karpenter.cluster.x-k8s.io/minimum-saving": least}}})
}

fn protected() -> Value {
    json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}})
}

fn pdb(name: &str, allowed: u32) -> Value {
    let spec = json!({"selector": {"matchLabels": {"app": "a"}}});
    json!({
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": name},
        "spec": spec,
        "status": {"disruptionsAllowed": allowed},
    })
}

#[test]
fn n_nodes_become_m() {
    assert_eq!(Dump::new().node("a", "small", vec![]).moves(), ["Empty: a ->"]);
    assert_eq!(
        Dump::new().node("a", "medium", cores(3)).node("b", "small", cores(1)).moves(),
        ["Underutilized: b ->"]
    );
    assert_eq!(Dump::new().node("a", "large", cores(2)).moves(), ["Underutilized: a -> small"]);
    let ill_shaped = Dump::new().node("a", "huge", [cores(8), vec![pod("1", "30Gi")]].concat());
    // Not straight to large and roomy: kube-scheduler would give the large one the pod that only
    // needs memory.
    assert_eq!(
        ill_shaped.moves(),
        ["Underutilized: a -> large medium medium", "Underutilized: (new 1) -> roomy"]
    );
    let thirds = || vec![pod("2500m", "1Gi")];
    let three = Dump::new().node("a", "medium", thirds()).node("b", "medium", thirds()).node(
        "c",
        "medium",
        thirds(),
    );
    assert_eq!(three.moves(), ["Underutilized: a b c -> large"]);
    assert_eq!(
        three.clone().pool(json!({"spec": {"disruption": {"budgets": [{"nodes": "2"}]}}})).moves(),
        NONE
    );
    let changes = three.changes();
    assert_eq!(
        [
            &changes["pricePerHourBefore"],
            &changes["pricePerHourAfter"],
            &changes["moves"][0]["savingPerHour"]
        ],
        [0.6, 0.38, 0.22]
    );
}

#[test]
fn the_move_that_saves_most_per_evicted_pod_comes_first() {
    let apart = |count| {
        vec![
            merged(
                pod("100m", "1Gi"),
                json!({"spec": {"nodeSelector": {"kubernetes.io/os": "linux"}}})
            );
            count
        ]
    };
    let dump = Dump::new().node("crowded", "huge", apart(7)).node("sparse", "large", apart(1));
    let one_at_a_time = dump.pool(json!({"spec": {"disruption": {"budgets": [{"nodes": "1"}]}}}));
    assert_eq!(one_at_a_time.moves()[0], "Underutilized: sparse -> small");
}

#[test]
fn the_dearest_empty_node_goes_first() {
    let empty = Dump::new().node("a", "small", vec![]).node("b", "huge", vec![]).node(
        "c",
        "medium",
        vec![],
    );
    let one_at_a_time = empty.pool(json!({"spec": {"disruption": {"budgets": [{"nodes": "1"}]}}}));
    assert_eq!(one_at_a_time.moves(), ["Empty: b ->", "Empty: c ->", "Empty: a ->"]);
}

#[test]
fn policies_and_thresholds_hold_moves_back() {
    let oversized = Dump::new().node("a", "large", cores(2));
    assert_eq!(oversized.clone().pool(policy("WhenEmpty")).moves(), NONE);
    assert_eq!(oversized.clone().pool(policy("Balanced")).moves().len(), 1);
    assert_eq!(
        oversized
            .clone()
            .pool(json!({"spec": {"disruption": {"consolidateAfter": "Never"}}}))
            .moves(),
        NONE
    );
    for (least, moves) in [("73%", 1), ("74%", 0), ("0.28", 1), ("0.29", 0), ("a lot", 0)] {
        assert_eq!(oversized.clone().pool(saving(least)).moves().len(), moves, "{least}");
    }
    let slightly = Dump::new().node("a", "large", cores(6));
    assert_eq!(slightly.moves(), ["Underutilized: a -> medium small"]);
    assert_eq!(slightly.pool(policy("Balanced")).moves(), NONE);
    let barely = Dump::new().node("a", "roomy", vec![pod("1", "12Gi")]);
    assert_eq!((barely.moves().len(), barely.pool(saving("5%")).moves().len()), (0, 1));
}

#[test]
fn a_pool_close_to_its_floor_is_left_in_peace_unless_a_minimum_is_set() {
    let full =
        (0..9).fold(Dump::new(), |dump, at| dump.node(&format!("full{at}"), "large", cores(8)));
    let dump = full.node("a", "large", cores(6));
    assert_eq!(dump.moves(), NONE);
    assert_eq!(dump.pool(saving("10%")).moves(), ["Underutilized: a -> medium small"]);
}

#[test]
fn a_node_of_another_pool_does_not_carry_a_move_past_the_rules() {
    let in_pool = |pool: &str| {
        let selector = json!({"spec": {"nodeSelector": {"karpenter.sh/nodepool": pool}}});
        vec![merged(pod("1", "1Gi"), selector)]
    };
    let mut dump = Dump::new().node("a", "huge", in_pool("q"));
    let labels = json!({"karpenter.sh/nodepool": "q", "karpenter.sh/capacity-type": "spot"});
    for kind in ["Node", "NodeClaim"] {
        dump = dump.edit(kind, json!({"metadata": {"labels": labels}}));
    }
    let spot_pool = merged(dump.pool.clone(), requiring("karpenter.sh/capacity-type", &["spot"]));
    let dump = dump.with(merged(spot_pool, json!({"metadata": {"name": "q"}})));
    // The spot node may not be replaced, whether the other node is as cheap as it can be or not.
    assert_eq!(dump.clone().node("b", "small", in_pool("p")).moves(), NONE);
    assert_eq!(dump.node("b", "large", in_pool("p")).moves(), ["Underutilized: b -> small"]);
}

#[test]
fn spot_gives_way_to_spot_only_behind_its_gate_and_with_sizes_to_spare() {
    let any = Dump::new().pool(requiring("karpenter.sh/capacity-type", &["on-demand", "spot"]));
    assert_eq!(any.clone().node("a", "small", cores(2)).moves(), ["Underutilized: a -> small"]);
    let spot = |dump: Dump, flags: &[&'static str]| {
        let labels = json!({"metadata": {"labels": {"karpenter.sh/capacity-type": "spot"}}});
        Dump { flags: flags.into(), ..dump.edit("Node", labels.clone()).edit("NodeClaim", labels) }
            .moves()
    };
    let gate = ["--feature-gates=SpotToSpotConsolidation=true"];
    let third = || vec![pod("2500m", "1Gi")];
    let three = any.clone().node("a", "medium", third()).node("b", "medium", third()).node(
        "c",
        "medium",
        third(),
    );
    assert_eq!((spot(three.clone(), &[]).len(), spot(three, &gate).len()), (0, 1));
    assert_eq!(spot(any.clone().node("a", "huge", cores(1)), &gate), NONE);
    assert_eq!(
        spot(any.node("a", "medium", cores(3)).node("b", "small", cores(1)), &[]),
        ["Underutilized: b ->"]
    );
}

#[test]
fn protections_hold_every_move_but_a_renewal_with_a_deadline() {
    let expired = Dump::new()
        .node("a", "large", cores(2))
        .edit("NodeClaim", json!({"spec": {"expireAfter": "1h"}}));
    assert_eq!(expired.moves(), ["Expired: a -> small"]);
    assert_eq!(expired.clone().with(pdb("g", 1)).moves().len(), 1);
    let by_pods = [
        (expired.clone().edit("Pod", protected()), "pod default/a-0 has the annotation"),
        (
            expired.clone().with(pdb("g", 0)),
            "PodDisruptionBudget default/g allows no eviction of pod default/a-0",
        ),
        (expired.clone().with(pdb("g", 1)).with(pdb("h", 1)), "several PodDisruptionBudgets"),
    ];
    let deadline = json!({"spec": {"terminationGracePeriod": "1h"}});
    for (dump, why) in by_pods {
        dump.assert_blocked(why);
        assert_eq!(dump.edit("NodeClaim", deadline.clone()).moves(), ["Expired: a -> small"]);
    }
    expired
        .clone()
        .edit("NodeClaim", deadline)
        .edit("Node", protected())
        .assert_blocked("it has the annotation");
    expired
        .clone()
        .pool(json!({"spec": {"disruption": {"budgets": [{"nodes": "0"}]}}}))
        .assert_blocked("budgets");
    let unhealthy = expired
        .with(merged(pdb("g", 0), json!({"spec": {"unhealthyPodEvictionPolicy": "AlwaysAllow"}})));
    assert_eq!(unhealthy.edit("Pod", json!({"status": null})).moves().len(), 1);
}

#[test]
fn what_cannot_come_back_keeps_its_node_until_it_is_said_to_be_safe_to_evict() {
    let wasteful = Dump::new().node("a", "large", cores(1));
    let safe = |value| {
        json!({
            "metadata": {"annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": value}},
        })
    };
    let owner = json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "name": "j",
        "uid": "j",
        "controller": true,
    });
    let job = |retries| {
        let spec = json!({"backoffLimit": retries, "parallelism": 0, "template": pod("1", "1Gi")});
        let job = json!({
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": "j", "uid": "j"},
            "spec": spec,
        });
        wasteful.clone().with(job).edit("Pod", json!({"metadata": {"ownerReferences": [owner]}}))
    };
    assert_eq!(job(1).moves(), ["Underutilized: a -> small"]);
    let cases = [
        (
            wasteful.clone().edit("Pod", json!({"metadata": {"ownerReferences": null}})),
            "has no controller",
        ),
        (job(0), "would fail Job default/j"),
        (wasteful.clone().edit("Pod", safe("false")), "safe-to-evict: \"false\""),
        (wasteful.clone().edit("Pod", safe("on-completion")), "on-completion"),
    ];
    for (dump, why) in cases {
        assert_eq!(dump.moves(), NONE);
        dump.clone().edit("NodeClaim", json!({"spec": {"expireAfter": "1h"}})).assert_blocked(why);
        assert_eq!(dump.edit("Pod", safe("true")).moves(), ["Underutilized: a -> small"]);
    }
    let tolerant = wasteful.edit("Pod", json!({"spec": {"tolerations": [{"operator": "Exists"}]}}));
    assert_eq!(tolerant.moves(), ["Underutilized: a -> small"]);
    assert_eq!(tolerant.with(pdb("g", 0)).moves(), NONE);
}

#[test]
fn a_node_stays_while_one_of_its_pods_has_nowhere_to_go() {
    let expired = |pod| {
        Dump::new()
            .node("a", "large", vec![pod])
            .edit("NodeClaim", json!({"spec": {"expireAfter": "1h"}}))
    };
    let pinned =
        merged(pod("1", "1Gi"), json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": "a"}}}));
    expired(pinned).assert_blocked("pod default/a-0 would have nowhere to go");
    let on_disk = merged(
        pod("1", "1Gi"),
        json!({"spec": {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "v"}}]}}),
    );
    expired(on_disk.clone()).assert_blocked("PersistentVolumeClaim v does not exist");
    let here = json!({
        "required": {
            "nodeSelectorTerms": [
                {
                    "matchExpressions": [
                        {"key": "kubernetes.io/hostname", "operator": "In", "values": ["a"]},
                    ],
                },
            ],
        },
    });
    let volume = |kind, spec| {
        json!({
            "apiVersion": "v1",
            "kind": kind,
            "metadata": {"name": "v"},
            "spec": spec,
        })
    };
    let local = expired(on_disk).with(volume("PersistentVolumeClaim", json!({"volumeName": "v"})));
    local
        .with(volume("PersistentVolume", json!({"local": {"path": "/"}, "nodeAffinity": here})))
        .assert_blocked("a particular node");
    let at_limit = expired(pod("7", "1Gi")).pool(json!({"spec": {"limits": {"cpu": 8}}}));
    assert_eq!(at_limit.moves(), ["Expired: a -> large"]);
    at_limit.pool(json!({"spec": {"limits": {"cpu": 7}}})).assert_blocked("limit on cpu");
}

#[test]
fn drift_names_its_cause_and_a_hash_of_another_release_is_none() {
    let full = Dump::new().node("a", "small", cores(2));
    let drift = |dump: &Dump| {
        items(&dump.changes()["drifted"])
            .iter()
            .map(|it| format!("{}: {}", text(&it["reason"]), text(&it["message"])))
            .collect::<String>()
    };
    assert_eq!(drift(&full), "");
    let narrowed = full.clone().pool(requiring("node.kubernetes.io/instance-type", &["medium"]));
    assert!(drift(&narrowed).ends_with(
        "requires node.kubernetes.io/instance-type In [medium], and the node has \"small\""
    ));
    assert_eq!(narrowed.moves(), ["Drifted: a -> medium"]);
    let hashed = |version| {
        json!({
            "metadata": {
                "annotations": {
                    "karpenter.sh/nodepool-hash": "1",
                    "karpenter.sh/nodepool-hash-version": version,
                },
            },
        })
    };
    assert!(
        drift(&full.clone().edit("NodeClaim", hashed("capi-1"))).starts_with("NodePoolDrifted")
    );
    assert_eq!(drift(&full.clone().edit("NodeClaim", hashed("v3"))), "");
    let elsewhere = full
        .edit("NodeClaim", json!({"metadata": {"labels": {"topology.kubernetes.io/zone": "z-2"}}}));
    assert_eq!(
        drift(&elsewhere),
        "InstanceTypeNotFound: InstanceCatalog c no longer offers small as on-demand in z-2"
    );
}

#[test]
fn a_static_pool_gives_up_what_costs_least_and_is_never_consolidated() {
    let scaled = |replicas: u32| {
        let dump = Dump::new()
            .node("a", "large", vec![merged(pod("1", "1Gi"), protected())])
            .node("b", "large", cores(3))
            .node("c", "large", cores(2));
        dump.node("d", "large", vec![])
            .pool(json!({"spec": {"replicas": replicas, "limits": {"nodes": 6}}}))
            .moves()
    };
    let expected = [
        (4, NONE.to_vec()),
        (3, vec!["Scaling: d ->"]),
        (2, vec!["Scaling: c d ->"]),
        (1, vec!["Scaling: b c d ->"]),
        (9, vec!["Scaling:  -> small small"]),
    ];
    for (replicas, moves) in expected {
        assert_eq!(scaled(replicas), moves);
    }
    let expired = Dump::new()
        .node("a", "small", cores(1))
        .edit("NodeClaim", json!({"spec": {"expireAfter": "1h"}}))
        .pool(json!({"spec": {"replicas": 1}}));
    assert_eq!(expired.moves(), ["Expired: a -> small"]);
    expired.pool(json!({"spec": {"limits": {"nodes": 1}}})).assert_blocked("spec.limits.nodes");
}

#[test]
fn a_buffer_keeps_its_room() {
    let buffered = |spec: Value| {
        let spec = merged(json!({"scalableRef": {"kind": "Deployment", "name": "web"}}), spec);
        let buffer = json!({
            "apiVersion": "autoscaling.x-k8s.io/v1beta1",
            "kind": "CapacityBuffer",
            "metadata": {"name": "b"},
            "spec": spec,
        });
        let web = json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": "web"},
            "spec": {"replicas": 3, "template": pod("1", "1Gi")},
        });
        Dump::new().node("a", "large", vec![]).with(buffer).with(web).moves()
    };
    assert_eq!(buffered(json!({"replicas": 5})), NONE);
    assert_eq!(buffered(json!({"replicas": 1, "percentage": 134})), NONE);
    assert_eq!(buffered(json!({"limits": {"cpu": 7}})), ["Scaling:  -> small"]);
    assert_eq!(
        buffered(json!({"replicas": 5, "limits": {"cpu": "1500m"}})),
        ["Underutilized: a -> medium"]
    );
}

#[test]
fn the_pod_of_a_stateful_set_must_fit_in_the_room_that_the_others_leave() {
    let moves = |kind: &str| {
        let owner =
            json!({"apiVersion": "apps/v1", "kind": kind, "name": "kv", "controller": true});
        let large = merged(pod("1500m", "1Gi"), json!({"metadata": {"ownerReferences": [owner]}}));
        let staying = |cpu| vec![merged(pod(cpu, "1Gi"), protected())];
        Dump::new()
            .pool(json!({"spec": {"limits": {"cpu": 8}}}))
            .node("a", "medium", vec![large, pod("900m", "1Gi")])
            .node("b", "medium", staying("2200m"))
            .node("c", "medium", staying("2900m"))
            .moves()
    };
    assert_eq!(moves("ReplicaSet"), ["Underutilized: a ->"]);
    assert_eq!(moves("StatefulSet"), NONE);
}

#[test]
fn pods_that_share_a_claim_move_only_if_their_budget_lets_all_of_them_go() {
    let moves = |allowed| {
        let on_a = json!({"key": "metadata.name", "operator": "In", "values": ["a"]});
        let mut claim =
            object("resource.k8s.io/v1", "ResourceClaim", "shared", json!({"devices": {}}));
        claim["status"]["allocation"]["nodeSelector"]["nodeSelectorTerms"] =
            json!([{"matchFields": [on_a]}]);
        let sharing = json!({
            "metadata": {"labels": {"app": "a"}},
            "spec": {"resourceClaims": [{"name": "gpu", "resourceClaimName": "shared"}]},
            "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
        });
        Dump::new()
            .node("a", "medium", vec![merged(pod("100m", "100Mi"), sharing); 2])
            .node("b", "medium", vec![merged(pod("1", "1Gi"), protected())])
            .with(claim)
            .with(pdb("a", allowed))
            .moves()
    };
    assert_eq!(moves(2), ["Underutilized: a ->"]);
    assert_eq!(moves(1), NONE);
}
