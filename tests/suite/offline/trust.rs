//! Answers that would mislead if they were only nearly right.

use karpenter_capi_core::model::keys;
use karpenter_capi_simulator::objects::documents;
use serde_json::{Value, json};

use super::{
    dump::{Dump, pod, requiring},
    migrating::Fixed,
};
use crate::support::{items, merged, project, read, run, text};

/// A template like CAPZ's stock one, with a general pool and the GPU example.
fn stock() -> Fixed {
    let mut fixed = Fixed::new().group("a", json!({"vmSize": "Standard_D2s_v3"}), json!({}));
    for file in ["examples/nodepool.yaml", "examples/pools/gpu.yaml"] {
        fixed
            .0
            .extend(documents(&read(project(file)).replace("my-cluster-md-0", "demo-a")).unwrap());
    }
    fixed
}

fn edit(mut fixed: Fixed, kind: &str, name: &str, patch: Value) -> Fixed {
    let object = fixed.0.iter_mut().find(|it| it["kind"] == kind && it["metadata"]["name"] == name);
    json_patch::merge(object.unwrap(), &patch);
    fixed
}

fn explain_gpu_pod(fixed: Fixed, spec: Value) -> Value {
    let containers = json!([{"name": "c", "resources": {"limits": {"nvidia.com/gpu": 1}}}]);
    let spec = merged(json!({"containers": containers}), spec);
    let pod =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "train"}, "spec": spec});
    fixed.with(pod).run(&["explain", "pod/train", "-ojson"]).json()
}

#[test]
fn the_likeliest_fix_comes_first_and_works() {
    let untolerated = explain_gpu_pod(stock(), json!({}));
    let nearest = &untolerated["nodePools"][0];
    assert_eq!(nearest["name"], "gpu");
    assert!(text(&nearest["fixes"][0]).starts_with("give the pod a toleration for nvidia.com/gpu"));
    assert!(!untolerated.to_string().contains("lower the pod's requests"), "{untolerated:#}");

    let a100 = json!({"tolerations": [{"operator": "Exists"}], "nodeSelector": {keys::SKU_GPU_NAME: "A100"}});
    let answer = explain_gpu_pod(stock(), a100.clone());
    let nearest = &answer["nodePools"][0];
    assert!(text(&nearest["obstacle"]).contains("Hyper-V generation"), "{answer:#}");
    let [_, images, outcome] = text(&nearest["fixes"][0]).split('`').collect::<Vec<_>>()[..] else {
        panic!("{answer:#}")
    };
    let declared =
        edit(stock(), "ClusterAPINodeClass", "gpu", json!({"spec": documents(images).unwrap()[0]}));
    let size = "Standard_NC24ads_A100_v4";
    assert!(
        outcome.contains(size) && text(&explain_gpu_pod(declared, a100)["summary"]).contains(size)
    );
}

#[test]
fn changes_that_help_only_together_are_offered_together() {
    let taints = json!({"spec": {"template": {"spec": {"taints": [{"key": "a", "effect": "NoSchedule"}]}}, "limits": {"cpu": 1}}});
    let web = merged(
        pod("1", "1Gi"),
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}}),
    );
    let answer =
        Dump::new().pool(taints).with(web).run(&["explain", "pod", "web", "-ojson"]).json();
    let expected = "give the pod a toleration for a:NoSchedule, and raise the pool's spec.limits.cpu from 1: \
                    it then gets on-demand small in zone z-1 at 0.100 per hour";
    assert_eq!(answer["nodePools"][0]["fixes"], json!([expected]));
}

#[test]
fn doctor_finds_settings_that_cannot_be_meant() {
    let pool = |patch| edit(stock(), "NodePool", "default", patch);
    let budgets = |budgets: Value| pool(json!({"spec": {"disruption": {"budgets": budgets}}}));
    let reserving = |id: &str| {
        let reservation = json!({"id": id, "instanceType": "Standard_D4s_v5", "count": 1, "zone": "westeurope-1"});
        edit(
            stock(),
            "ClusterAPINodeClass",
            "default",
            json!({"spec": {"capacityReservations": [reservation]}}),
        )
    };
    let window = json!({"nodes": "10%", "schedule": "0 2 * * *", "duration": "4h"});
    let version = json!({"spec": {"template": {"spec": {"version": "${KUBERNETES_VERSION}"}}}});
    let cases = [
        (pool(requiring(keys::CAPACITY_TYPE, &["Spot", "on-demand"])), "write spot; case matters"),
        (pool(requiring(keys::SKU_FAMILY, &["D", "e"])), "write E; case matters"),
        (pool(requiring(keys::SKU_FAMILY, &["D", "FF"])), "the value FF"),
        (pool(json!({"spec": {"limits": {"cpus": 4}}})), "spec.limits.cpus limits nothing"),
        (budgets(json!([{"nodes": "0"}, window])), "never let a node go"),
        (
            budgets(json!([{"nodes": "0", "schedule": "@daily", "duration": "24h"}])),
            "never let a node go",
        ),
        (
            reserving("/providers/Microsoft.Compute/capacityReservationGroups/a"),
            "no NodePool can launch into it",
        ),
        (reserving("/providers/Microsoft.Capacity/reservationOrders/a"), "Reserved Instance"),
        (edit(stock(), "MachineDeployment", "demo-a", version), "variable ${KUBERNETES_VERSION}"),
    ];
    let complaints = |fixed: &Fixed| {
        let diagnosis: Value =
            serde_json::from_str(&fixed.run(&["doctor", "-ojson"]).stdout).unwrap();
        json!(
            items(&diagnosis["findings"])
                .iter()
                .filter(|it| it["fix"].is_string())
                .collect::<Vec<_>>()
        )
        .to_string()
    };
    let usual = complaints(&budgets(
        json!([{"nodes": "0", "reasons": ["Empty"]}, {"nodes": "0", "schedule": "0 9 * * *", "duration": "8h"}]),
    ));
    for (fixed, expected) in cases {
        let found = complaints(&fixed);
        assert!(found.contains(expected) && !usual.contains(expected), "{expected}: {found}");
    }
}

#[test]
fn objects_and_files_are_named_as_kubectl_takes_them() {
    let [cluster, pool] = ["examples/cluster.yaml", "examples/nodepool.yaml"].map(project);
    let forms: [&[&str]; 4] = [
        &["explain", "nodepool", "default", "-f", &cluster, &pool],
        &["explain", "-f", &cluster, &pool, "nodepools.karpenter.sh/default"],
        &["explain", "-f", &cluster, "-f", &pool, "NodePool", "default"],
        &["explain", "-f", &cluster, &pool, "nodepool", "-n", "a", "default"],
    ];
    for form in forms {
        assert!(run(form, "").stdout.starts_with("NodePool default: It can launch"), "{form:?}");
    }
    run(&["explain", "service/a"], "").assert_exits(2, &["pod, node, nodeclaim, nodepool"]);
}

#[test]
fn a_dump_without_templates_gets_only_sizes_like_those_that_run() {
    let mut objects = Dump::new().node("a", "large", vec![pod("1", "1Gi")]).objects;
    for object in &mut objects[..2] {
        let labels = json!({keys::INSTANCE_TYPE: "Standard_D8s_v5", keys::ZONE: "westeurope-1", keys::REGION: "westeurope"});
        json_patch::merge(
            object,
            &json!({"metadata": {"labels": labels, "annotations": {keys::BLUEPRINT: "md"}}}),
        );
    }
    let class = json!({"apiVersion": "karpenter.cluster.x-k8s.io/v1alpha1", "kind": "ClusterAPINodeClass", "metadata": {"name": "c"}});
    let plan = Fixed(objects).with(class).with(Dump::new().pool).run(&["plan", "-ojson"]).json();
    let size = text(&plan["changes"]["moves"][0]["added"][0]["instanceType"]);
    let size = karpenter_capi_core::catalog::azure::Size::named(size);
    assert_eq!(size.map(|it| it.arch()), Some("amd64"), "{plan:#}");
}

#[test]
fn aliases_that_expand_without_end_are_refused_in_plain_words() {
    let level =
        |at: usize| format!("a{at}: &a{at} [{}]\n", vec![format!("*a{}", at - 1); 9].join(","));
    let yaml = format!("a0: &a0 [x]\n{}", (1..12).map(level).collect::<String>());
    run(&["plan", "-f", "-"], yaml).assert_exits(2, &["its aliases expand too far"]);
}
