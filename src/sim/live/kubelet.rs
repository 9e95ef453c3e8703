//! Kubelets: they register as their bootstrap config says, and run whatever is bound to them.

use serde_json::{Value, json};

use super::{Move, World, cluster_api::UNINITIALIZED, delete, is_deleting, patch, patch_status, without_taint};
use crate::{
    capi::inventory::{items, text},
    catalog::azure::Size,
    model::{
        keys,
        quantity::{Amount, EPHEMERAL_STORAGE, MEMORY, PODS},
    },
    sim::admin::{has_condition, name},
};

/// The simulated cloud has one region.
const REGION: &str = "westeurope";

pub fn node(machine: &Value, azure_machine: &Value, config: &Value, provider_id: &str) -> Option<Value> {
    let registration = &config["spec"]["joinConfiguration"]["nodeRegistration"];
    let argument = |wanted: &str| {
        let listed = items(&registration["kubeletExtraArgs"]).iter().find(|argument| argument["name"] == wanted);
        text(listed.map_or(&registration["kubeletExtraArgs"][wanted], |argument| &argument["value"]))
    };
    let size = Size::named(text(&azure_machine["spec"]["vmSize"])?)?;
    let zone = text(&machine["spec"]["failureDomain"]).map_or("0".into(), |zone| format!("{REGION}-{zone}"));
    let mut labels = json!({
        keys::HOSTNAME: name(machine), keys::OS: "linux", keys::ARCH: size.arch,
        keys::INSTANCE_TYPE: size.name, keys::REGION: REGION, keys::ZONE: zone,
    });
    for (key, value) in argument("node-labels").unwrap_or_default().split(',').filter_map(|pair| pair.split_once('=')) {
        labels[key] = value.into();
    }
    let mut taints = items(&registration["taints"]).to_vec();
    taints.push(json!({"key": UNINITIALIZED, "effect": "NoSchedule"}));

    let mut capacity = size.instance_type().capacity;
    capacity.insert(PODS, argument("max-pods").unwrap_or("110").parse().ok()?);
    capacity.insert(
        EPHEMERAL_STORAGE,
        Amount::mebibytes(azure_machine["spec"]["osDisk"]["diskSizeGB"].as_i64().unwrap_or(30) * 990),
    );
    let mut allocatable = capacity.clone();
    allocatable.insert(MEMORY, capacity.amount(MEMORY).minus(Amount::mebibytes(100)));
    Some(json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name(machine), "labels": labels},
        "spec": {"providerID": provider_id, "taints": taints},
        "status": {"capacity": capacity, "allocatable": allocatable, "conditions": [{"type": "Ready", "status": "True"}]},
    }))
}

pub fn moves<'a>(world: &World<'a>) -> Vec<Move<'a>> {
    let workload = world.workload;
    let opened = world.nodes.values().filter(|node| has_condition(node, "Ready")).filter_map(|node| {
        let taints = without_taint(node, "node.kubernetes.io/not-ready")?;
        Some(patch(workload, "Node", node, json!({"spec": {"taints": taints}})))
    });
    let pods = world.pods.values().filter(|pod| pod["spec"]["nodeName"].is_string()).filter_map(|pod| {
        if is_deleting(pod) {
            return Some(delete(workload, "Pod", pod));
        }
        let conditions = ["PodScheduled", "Ready"].map(|aspect| json!({"type": aspect, "status": "True"}));
        (pod["status"]["phase"] == "Pending")
            .then(|| patch_status(workload, "Pod", pod, json!({"phase": "Running", "conditions": conditions})))
    });
    opened.chain(pods).collect()
}
