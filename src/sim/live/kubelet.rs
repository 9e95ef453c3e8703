//! Kubelets: they register as their bootstrap config says, and run whatever is bound to them.

use serde_json::{Value, json};

use super::{
    Conditions, Move, World, cluster_api::UNINITIALIZED, delete, is_deleting, patch, patch_status, without_taint,
};
use crate::{
    api::condition::stored_time,
    capi::inventory::{items, text},
    catalog::azure::Size,
    model::{
        keys,
        quantity::{Amount, EPHEMERAL_STORAGE, MEMORY, PODS},
    },
    sim::admin::{has_condition, name},
};

/// A machine that names no size is the cloud's size `default`.
pub fn size_of(infrastructure: &Value) -> &str {
    ["vmSize", "instanceType"].into_iter().find_map(|field| text(&infrastructure["spec"][field])).unwrap_or("default")
}

pub fn node(
    machine: &Value,
    infrastructure: &Value,
    config: &Value,
    provider_id: &str,
    cloud: &Conditions,
) -> Option<Value> {
    let registration = &config["spec"]["joinConfiguration"]["nodeRegistration"];
    let argument = |wanted: &str| {
        let listed = items(&registration["kubeletExtraArgs"]).iter().find(|argument| argument["name"] == wanted);
        text(listed.map_or(&registration["kubeletExtraArgs"][wanted], |argument| &argument["value"]))
    };
    let (vm_size, region) = (size_of(infrastructure), &cloud.region);
    let size = cloud
        .sizes
        .iter()
        .find(|size| size.name == vm_size)
        .cloned()
        .or_else(|| Some(Size::named(vm_size)?.instance_type()))?;
    let arch = size.labels.value(keys::ARCH).or_else(|| Some(Size::named(vm_size)?.arch())).unwrap_or("amd64");
    let is_numbered = |zone: &str| zone.parse::<u8>().is_ok();
    let zone = text(&machine["spec"]["failureDomain"])
        .map_or("0".into(), |it| if is_numbered(it) { format!("{region}-{it}") } else { it.into() });
    let mut labels = json!({
        keys::HOSTNAME: name(machine), keys::OS: "linux", keys::ARCH: arch,
        keys::INSTANCE_TYPE: size.name, keys::REGION: region, keys::ZONE: zone,
    });
    for (key, value) in argument("node-labels").unwrap_or_default().split(',').filter_map(|pair| pair.split_once('=')) {
        labels[key] = value.into();
    }
    let mut taints = items(&registration["taints"]).to_vec();
    taints.push(json!({"key": UNINITIALIZED, "effect": "NoSchedule"}));

    let mut capacity = size.capacity.clone();
    let most_pods = argument("max-pods").and_then(|pods| pods.parse().ok()).or(capacity.get(PODS).copied());
    capacity.insert(PODS, most_pods.unwrap_or(Amount::units(110)));
    capacity.insert(
        EPHEMERAL_STORAGE,
        Amount::mebibytes(infrastructure["spec"]["osDisk"]["diskSizeGB"].as_i64().unwrap_or(30) * 990),
    );
    let mut allocatable = capacity.clone();
    let mut overhead = size.overhead.clone();
    overhead.underlay(&[(MEMORY, Amount::mebibytes(100))].into_iter().collect());
    allocatable.deduct(&overhead);
    let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": stored_time(jiff::Timestamp::now())});
    Some(json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name(machine), "labels": labels},
        "spec": {"providerID": provider_id, "taints": taints},
        "status": {"capacity": capacity, "allocatable": allocatable, "conditions": [ready]},
    }))
}

pub(super) fn node_moves<'a>(world: &World<'a>) -> Vec<Move<'a>> {
    let workload = world.workload;
    let opened = world.nodes.values().filter(|node| has_condition(node, "Ready")).filter_map(|node| {
        let taints = without_taint(node, "node.kubernetes.io/not-ready")?;
        Some(patch(workload, "Node", node, json!({"spec": {"taints": taints}})))
    });
    opened.collect()
}

pub(super) fn pod_moves<'a>(world: &World<'a>) -> Vec<Move<'a>> {
    let workload = world.workload;
    let dead = world.nodes.iter().filter(|(_, node)| !has_condition(node, "Ready"));
    let dead: std::collections::BTreeSet<_> = dead.map(|(name, _)| name.as_str()).collect();
    let pods = world
        .pods
        .values()
        .filter(|pod| text(&pod["spec"]["nodeName"]).is_some_and(|node| !dead.contains(node)))
        .filter_map(|pod| {
            if is_deleting(pod) {
                return Some(delete(workload, "Pod", pod));
            }
            let conditions = ["PodScheduled", "Ready"].map(|aspect| json!({"type": aspect, "status": "True"}));
            (pod["status"]["phase"] == "Pending")
                .then(|| patch_status(workload, "Pod", pod, json!({"phase": "Running", "conditions": conditions})))
        });
    pods.collect()
}
