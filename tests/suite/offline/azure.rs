//! Azure's sizes, images, reservations and spot, on files.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    fixtures::solitary_pods,
    support::{Outcome, items, project, read, run, text},
};

fn cluster() -> String {
    read(project("examples/cluster.yaml"))
}

fn pair(class: Value) -> String {
    read(project("examples/nodepool.yaml")).replace("spec: {}", &format!("spec: {class}"))
}

fn on(command: &str, parts: &[&str]) -> Outcome {
    let arguments: Vec<_> = command.split(' ').chain(["-f", "-", "-o", "json"]).collect();
    run(&arguments, parts.join("\n---\n"))
}

fn count_by(plan: &Value, field: &str) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for claim in items(&plan["nodeClaims"]) {
        *counts.entry(text(&claim[field]).into()).or_default() += 1;
    }
    counts
}

#[test]
fn a_node_class_gives_each_architecture_its_image() {
    let example =
        read(project("examples/providers/azure.yaml")).replace("my-cluster-md-0", "demo-workers");
    for (size, image) in [("Standard_D4ps_v5", "ubuntu-arm64"), ("Standard_D4s_v6", "ubuntu-gen2")]
    {
        let render =
            |pair: &str| on(&format!("render --instance-type {size}"), &[&cluster(), pair]);
        assert_eq!(
            render(&example).json()["items"][1]["spec"]["image"]["computeGallery"]["name"],
            image
        );
        render(&pair(json!({}))).assert_exits(1, &[size, "spec.images"]);
    }
    let without_image = pair(json!({"images": [{"architecture": "arm64"}]}));
    on("render --instance-type Standard_D4ps_v5", &[&cluster(), &without_image])
        .assert_exits(1, &["architecture"]);
}

#[test]
fn a_size_that_is_left_out_is_named_with_the_reason() {
    let left_out = on("catalog list --left-out NC6s_v3", &[&cluster()]).json();
    assert_eq!(
        left_out,
        json!([
            {"name": "Standard_NC6s_v3", "blueprint": "demo-workers", "reason": "retired by Azure"},
        ])
    );
    let pinned = solitary_pods(1).replace(
        r#""containers""#,
        r#""nodeSelector":{"node.kubernetes.io/instance-type":"Standard_D4s_v6"},"containers""#,
    );
    let plan = on("plan", &[&cluster(), &pair(json!({})), &pinned]).json();
    assert!(
        text(&plan["unschedulable"][0]["reason"])
            .contains("Standard_D4s_v6 is left out: lacks a Hyper-V generation"),
        "{plan:#}"
    );
}

#[test]
fn windows_machines_have_names_that_capz_does_not_cut() {
    let windows = cluster().replace("osType: Linux", "osType: Windows");
    let name =
        on("render", &[&windows, &pair(json!({}))]).json()["items"][1]["metadata"]["name"].take();
    assert!(
        text(&name).len() <= 15 && text(&name).rsplit('-').next().unwrap().len() == 9,
        "{name}"
    );
    let plan = |pods: &str| on("plan", &[&windows, &pair(json!({})), pods]).json();
    assert!(text(&plan(&solitary_pods(1))["unschedulable"][0]["reason"]).contains("Windows"));
    let for_windows =
        solitary_pods(1).replace(r#""containers""#, r#""os":{"name":"windows"},"containers""#);
    let labels = plan(&for_windows)["nodeClaims"][0]["labels"].take();
    assert_eq!(
        [&labels["kubernetes.io/os"], &labels["node.kubernetes.io/windows-build"]],
        ["windows", "10.0.20348"]
    );
    let both = [
        cluster(),
        windows.replace("demo-workers", "a-windows"),
        pair(json!({})),
        solitary_pods(1),
    ];
    let plan = on("plan", &both.each_ref().map(String::as_str)).json();
    assert_eq!(plan["nodeClaims"][0]["labels"]["kubernetes.io/os"], "linux");
}

#[test]
fn a_region_without_zones_gets_no_failure_domain() {
    let zoneless = cluster().replace("westeurope", "australiacentral");
    assert_eq!(
        on("render", &[&zoneless, &pair(json!({}))]).json()["items"][0]["spec"]
            .get("failureDomain"),
        None
    );
    let plan = on("plan", &[&zoneless, &pair(json!({})), &solitary_pods(1)]).json();
    assert_eq!(plan["nodeClaims"][0]["labels"]["topology.kubernetes.io/zone"], "0");
}

#[test]
fn reservations_are_used_first_and_only_as_far_as_they_go() {
    let reserved = |size, zone, count| {
        json!({
            "id": "/groups/prod",
            "instanceType": size,
            "zone": zone,
            "count": count,
        })
    };
    let all = [
        reserved("Standard_D4s_v5", "westeurope-1", 1),
        reserved("Standard_D4s_v5", "westeurope-2", 2),
        reserved("Standard_D4s_v6", "westeurope-1", 1),
    ];
    let pair =
        pair(json!({"capacityReservations": all})).replace("[on-demand]", "[on-demand, reserved]");
    let outcome = on("plan", &[&cluster(), &pair, &solitary_pods(5)]);
    outcome.assert_exits(0, &["capacityReservations[2] is not offered: lacks a Hyper-V"]);
    let mut plan = outcome.json();
    assert_eq!(
        count_by(&plan, "capacityType"),
        [("on-demand".into(), 2), ("reserved".into(), 3)].into()
    );
    plan["nodeClaims"].as_array_mut().unwrap().retain(|claim| claim["capacityType"] == "reserved");
    assert_eq!(
        count_by(&plan, "zone"),
        [("westeurope-1".into(), 1), ("westeurope-2".into(), 2)].into()
    );
    let list = on("render --capacity-type reserved", &[&cluster(), &pair]).json();
    assert_eq!(list["items"][1]["spec"]["capacityReservationGroupID"], "/groups/prod");
}

#[test]
fn many_spot_nodes_are_spread_over_sizes_of_nearly_the_same_price() {
    let size = |(name, price)| {
        json!({
            "name": name,
            "capacity": {"cpu": 2, "memory": "8Gi"},
            "offerings": [{"capacityType": "spot", "price": price}],
        })
    };
    let sizes = [("a", "0.100"), ("b", "0.102"), ("c", "0.104"), ("dear", "0.110")].map(size);
    let catalog = json!({
        "apiVersion": "karpenter.cluster.x-k8s.io/v1alpha1",
        "kind": "InstanceCatalog",
        "metadata": {"name": "c"},
        "spec": {"instanceTypes": sizes},
    });
    let pair = pair(json!({"catalogRef": {"name": "c"}}))
        .replace("[on-demand]", "[spot]")
        .replace("operator: In\n          values: [D, E, F]", "operator: DoesNotExist");
    let counts = |pods| {
        count_by(
            &on("plan", &[&catalog.to_string(), &pair, &solitary_pods(pods)]).json(),
            "instanceType",
        )
    };
    assert_eq!(counts(4), [("a".into(), 4)].into());
    assert_eq!(counts(30), ["a", "b", "c"].map(|size| (size.into(), 10)).into());
}

#[test]
fn an_aks_cluster_is_told_why_it_cannot_have_nodes_of_ours() {
    let aks = cluster().replace("kind: AzureCluster", "kind: AzureManagedCluster");
    let plan = on("plan", &[&aks, &pair(json!({})), &solitary_pods(1)]).json();
    assert!(text(&plan["unschedulable"][0]["reason"]).contains("managed by AKS"), "{plan:#}");
}
