//! A preview as a reviewer of a pull request reads it.

use karpenter_capi_core::model::keys;
use serde_json::{Value, json};

use super::dump::*;
use crate::support::{items, merged, text};

/// A pod of the Deployment `app`.
fn pod_of(app: &str, cpu: &str) -> Value {
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{app}-1"), "controller": true});
    let metadata =
        json!({"labels": {"app": app, keys::POD_TEMPLATE_HASH: "1"}, "ownerReferences": [owner]});
    merged(pod(cpu, "1Gi"), json!({"metadata": metadata}))
}

fn deployment(app: &str, replicas: u32, cpu: &str) -> Value {
    let spec = json!({"replicas": replicas, "template": pod(cpu, "1Gi")});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": app}, "spec": spec})
}

fn only(size: &str) -> Value {
    let requirements = [(keys::INSTANCE_TYPE, size), (keys::CAPACITY_TYPE, "on-demand")]
        .map(|(key, value)| json!({"key": key, "operator": "In", "values": [value]}));
    json!({"spec": {"template": {"spec": {"requirements": requirements}}}})
}

/// Two full nodes, with two brokers and a single replica.
fn brokers() -> Dump {
    Dump::new().node("a", "small", vec![pod_of("broker", "1800m")]).node(
        "b",
        "medium",
        vec![pod_of("broker", "1800m"), pod_of("solo", "1800m")],
    )
}

fn changes(dump: &Dump, flags: &[&str]) -> Value {
    dump.run(&[&["plan", "-ojson"], flags].concat()).json()["changes"].take()
}

fn risks(dump: &Dump, flags: &[&str]) -> Vec<String> {
    let line = |risk: &Value| format!("{} {}", text(&risk["kind"]), text(&risk["subject"]));
    items(&changes(dump, flags)["risks"]).iter().map(line).collect()
}

#[test]
fn the_price_and_the_risks_come_first_and_can_fail_the_check() {
    let on_spot = brokers().pool(requiring(keys::CAPACITY_TYPE, &["spot"]));
    let too_small = brokers().pool(only("none"));
    let limited = brokers().pool(json!({"spec": {"limits": {"cpu": 4}}}));
    let dearer = brokers().pool(only("huge"));
    let restart = "singleReplicaRestarted default/solo";
    let cases = [
        (brokers(), vec![], ""),
        (
            on_spot.clone(),
            vec!["movedToSpot default/broker", "movedToSpot default/solo", restart],
            "spot,restart",
        ),
        (too_small.clone(), vec!["stranded default/broker"], "stranded"),
        (limited, vec!["limitBelowUse NodePool p"], "limit"),
        (dearer, vec![restart], "restart,price"),
    ];
    for (dump, expected, failing) in cases {
        assert_eq!(risks(&dump, &[]), expected);
        for check in ["stranded", "spot", "restart", "limit", "price"] {
            let code = dump.run(&["plan", "--fail-on", check]).code;
            assert_eq!(code, i32::from(failing.contains(check)), "{check} with {expected:?}");
        }
    }
    assert_eq!(too_small.run(&["plan", "--fail-on-unschedulable"]).code, 1);
    let table = on_spot.run(&["plan"]).stdout;
    assert!(table.starts_with("All nodes of ours: 0.300 USD per hour now, 0.150"), "{table}");
    let markdown = on_spot.run(&["plan", "-o", "markdown"]).stdout;
    assert!(
        markdown.contains("(-0.150)\n\n#### Risks\n\n- `default/broker moves to spot"),
        "{markdown}"
    );
}

#[test]
fn deletions_scale_downs_and_new_requests_are_played() {
    let after =
        |dump: &Dump, flags: &[&str]| changes(dump, flags)["pricePerHourAfter"].as_f64().unwrap();
    assert_eq!(after(&brokers().with(deployment("broker", 1, "1800m")), &[]), 0.2);
    assert_eq!(after(&brokers(), &["--delete", "deploy/broker"]), 0.1);
    let grown = brokers().with(deployment("solo", 1, "1800m")).with(deployment("solo", 1, "7"));
    assert_eq!(after(&grown, &[]), 0.58);

    let delete = ["--delete", "nodepool/p"];
    assert_eq!(risks(&brokers(), &delete), ["stranded default/broker", "stranded default/solo"]);
    let other = merged(Dump::new().pool, json!({"metadata": {"name": "q"}}));
    assert_eq!(risks(&brokers().with(other), &delete), ["singleReplicaRestarted default/solo"]);
    brokers().run(&["plan", "--delete", "nodepool/x"]).assert_exits(2, &["no NodePool x"]);
}

#[test]
fn a_pod_that_starts_first_is_no_risk_and_one_that_cannot_keeps_its_node() {
    let opted_in = json!({"metadata": {"annotations": {keys::START_BEFORE_EVICT: "true"}}});
    let drifting = |pod: Value| {
        let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": "solo"}}});
        let pdb = json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "solo"}, "spec": spec});
        let pod = merged(pod_of("solo", "1"), pod);
        Dump::new().node("a", "small", vec![pod]).with(pdb).pool(only("medium"))
    };
    let object = |kind: &str, name: &str, rest: Value| {
        merged(json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}}), rest)
    };
    let namespace = object("Namespace", "default", opted_in.clone());
    let claim = |mode: &str| {
        object("PersistentVolumeClaim", "data", json!({"spec": {"accessModes": [mode]}}))
    };
    let mounting = merged(
        opted_in.clone(),
        json!({"spec": {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]}}),
    );
    let of_set = json!({"metadata": {"ownerReferences": [{"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "s"}]}});
    let recreated =
        merged(deployment("solo", 1, "1"), json!({"spec": {"strategy": {"type": "Recreate"}}}));
    let opted_out = json!({"metadata": {"annotations": {keys::START_BEFORE_EVICT: "false"}}});
    let cases = [
        (drifting(json!({})), "PodDisruptionBudget default/solo"),
        (drifting(opted_in.clone()), ""),
        (drifting(json!({})).with(namespace.clone()), ""),
        (drifting(opted_out).with(namespace), "PodDisruptionBudget default/solo"),
        (drifting(mounting.clone()).with(claim("ReadWriteMany")), ""),
        (drifting(mounting).with(claim("ReadWriteOnce")), "data can be used by only one node"),
        (drifting(merged(opted_in.clone(), of_set)), "a StatefulSet makes no pod"),
        (drifting(opted_in).with(recreated), "strategy Recreate"),
    ];
    for (dump, expected) in cases {
        let changes = changes(&dump, &[]);
        let why = text(&changes["blocked"][0]["message"]);
        assert!(why.contains(expected) && why.is_empty() == expected.is_empty(), "{changes:#}");
        assert_eq!(changes["risks"], json!([]));
    }
}

#[test]
fn a_new_node_selector_is_a_rollout_and_a_missing_node_class_is_an_error() {
    let dump = brokers().with(deployment("solo", 1, "1800m"));
    let elsewhere = json!({"spec": {"template": {"spec": {"nodeSelector": {"tier": "gone"}}}}});
    let changed = dump.clone().with(merged(deployment("solo", 1, "1800m"), elsewhere));
    let code = |dump: &Dump| dump.run(&["plan", "--fail-on", "stranded"]).code;
    assert_eq!([code(&dump), code(&changed)], [0, 1]);
    let class = format!("clusterapinodeclass/{}", text(&class_ref()["name"]));
    dump.run(&["plan", "--delete", &class]).assert_exits(2, &["would not exist"]);
}
