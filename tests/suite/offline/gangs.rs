//! Planning for PodGroups and ProvisioningRequests.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::{
    claims::*,
    support::{items, merged, project, run},
};

/// Each node holds one pod.
fn limited_to(nodes: u32) -> Vec<Value> {
    pool_of(vec![size("one", 1, json!([]))], json!({"limits": {"cpu": nodes}}))
}

fn gang(name: &str, min_member: usize, replicas: usize) -> Vec<Value> {
    let member = json!({"metadata": {"labels": {"scheduling.x-k8s.io/pod-group": name}}});
    let group =
        object("scheduling.x-k8s.io/v1alpha1", "PodGroup", name, json!({"minMember": min_member}));
    vec![group, workload(name, replicas, member)]
}

fn volcano_gang(name: &str, size: usize) -> Vec<Value> {
    let member = json!({"metadata": {"annotations": {"scheduling.k8s.io/group-name": name}}});
    let group =
        object("scheduling.volcano.sh/v1beta1", "PodGroup", name, json!({"minMember": size}));
    vec![group, workload(name, size, member)]
}

#[test]
fn a_gang_gets_its_minimum_or_nothing_and_leaves_the_limit_to_others() {
    let asked = |name, count| request(name, count, json!({}), json!({})).to_vec();
    let cases = [
        (
            gang("a", 12, 12),
            0,
            "PodGroup default/a needs 12 pods together, and 8 could have a node",
        ),
        (volcano_gang("a", 12), 0, "exceed its limit on cpu"),
        (asked("a", 12), 0, "ProvisioningRequest default/a needs 12 pods"),
        (gang("a", 6, 12), 8, "exceed its limit on cpu"),
        (gang("a", 6, 5), 0, "only 5 of them exist"),
        ([gang("a", 6, 6), gang("b", 6, 6)].concat(), 6, "PodGroup default/b needs 6"),
        ([gang("a", 12, 12), asked("b", 5), volcano_gang("c", 3)].concat(), 8, "default/a"),
        ([gang("a", 12, 12), vec![workload("web", 2, json!({}))]].concat(), 2, "default/a"),
    ];
    for (objects, nodes, reason) in cases {
        let plan = plan(&[limited_to(8), objects]);
        assert_eq!(items(&plan["nodeClaims"]).len(), nodes, "{plan}");
        assert!(plan["unschedulable"].to_string().contains(reason), "{}", plan["unschedulable"]);
    }
}

#[test]
fn a_request_gets_one_zone_and_one_size_where_it_asks() {
    let mut sizes = vec![size("two", 2, json!([])), size("three", 3, json!([]))];
    sizes[1]["offerings"][0]["price"] = "2.9".into();
    let distinct = |parameters: Value, field: &str| {
        let plan = plan(&[
            pool_of(sizes.clone(), json!({})),
            request("a", 11, json!({}), parameters).into(),
        ]);
        assert_eq!(outcome(&plan).1, 0);
        items(&plan["nodeClaims"])
            .iter()
            .map(|it| it[field].to_string())
            .collect::<BTreeSet<_>>()
            .len()
    };
    assert_eq!([distinct(json!({}), "zone"), distinct(json!({}), "instanceType")], [2, 2]);
    assert_eq!(distinct(json!({"sameZone": "true"}), "zone"), 1);
    assert_eq!(distinct(json!({"sameInstanceType": "true"}), "instanceType"), 1);
}

#[test]
fn only_an_open_request_of_the_atomic_class_launches() {
    let class = |name: &str| json!({"spec": {"provisioningClassName": name}});
    let ended =
        |type_: &str| json!({"status": {"conditions": [{"type": type_, "status": "True"}]}});
    let cases = [
        (json!({}), 3),
        (class("check-capacity.autoscaling.x-k8s.io"), 0),
        (class("queued-provisioning.gke.io"), 0),
        (ended("Failed"), 0),
        (ended("BookingExpired"), 0),
    ];
    for (change, nodes) in cases {
        let [template, request] = request("a", 3, json!({}), json!({}));
        let plan = plan(&[limited_to(8), vec![template, merged(request, change)]]);
        assert_eq!(items(&plan["nodeClaims"]).len(), nodes);
    }
}

#[test]
fn the_example_has_room_for_its_gang_and_its_request() {
    let files =
        ["cluster.yaml", "gpu-gang.yaml.example"].map(|it| project(&format!("examples/{it}")));
    let plan = run(&["plan", "-f", &files[0], "-f", &files[1], "-o", "json"], "").json();
    let pods: usize = items(&plan["nodeClaims"]).iter().map(|it| items(&it["pods"]).len()).sum();
    assert_eq!((pods, outcome(&plan).1), (6, 0), "{plan}");
}
