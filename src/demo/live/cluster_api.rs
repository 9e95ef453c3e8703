//! Cluster API's Machine controller and kubeadm bootstrap provider, without their drain.

use karpenter_capi_core::capi::inventory::{items, text};
use karpenter_capi_simulator::objects::name;
use serde_json::{Value, json};

use super::{
    Move, World, delete, holds, is_deleting, patch, patch_status, toggle_finalizer, without_taint,
};

const FINALIZER: &str = "machine.cluster.x-k8s.io";
pub const UNINITIALIZED: &str = "node.cluster.x-k8s.io/uninitialized";

pub fn moves<'a>(world: &World<'a>) -> Vec<Move<'a>> {
    world.machines.values().filter_map(|machine| next_move(world, machine)).collect()
}

fn next_move<'a>(world: &World<'a>, machine: &Value) -> Option<Move<'a>> {
    let (management, spec) = (world.management, &machine["spec"]);
    let cluster = world
        .clusters
        .get(text(&spec["clusterName"])?)
        .filter(|cluster| cluster["spec"]["paused"] != true)?;
    let infrastructure = world.infrastructure.get(text(&spec["infrastructureRef"]["name"])?);
    let config =
        text(&spec["bootstrap"]["configRef"]["name"]).and_then(|name| world.configs.get(name));
    let node = text(&spec["providerID"])
        .and_then(|id| world.nodes.values().find(|node| node["spec"]["providerID"] == id));

    if is_deleting(machine) {
        return match (infrastructure, config, node.filter(|node| !is_deleting(node))) {
            _ if !holds(machine, FINALIZER) => None,
            (Some(child), ..) => {
                (!is_deleting(child)).then(|| delete(management, world.kinds.machine, child))
            }
            (None, Some(child), _) => Some(delete(management, world.kinds.config, child)),
            (None, None, Some(node)) => Some(delete(world.workload, "Node", node)),
            (None, None, None) => Some(toggle_finalizer(management, "Machine", machine, FINALIZER)),
        };
    }
    if is_deleting(cluster) {
        return Some(delete(management, "Machine", machine));
    }
    if !holds(machine, FINALIZER) {
        return Some(toggle_finalizer(management, "Machine", machine, FINALIZER));
    }
    if spec["bootstrap"]["dataSecretName"].is_null() {
        let mut secrets = items(&config?["spec"]["files"])
            .iter()
            .filter_map(|file| text(&file["contentFrom"]["secret"]["name"]));
        let is_rendered =
            secrets.all(|secret| world.secrets.contains_key(secret)) && spec["version"].is_string();
        return is_rendered.then(|| {
            patch(
                management,
                "Machine",
                machine,
                json!({"spec": {"bootstrap": {"dataSecretName": name(machine)}}}),
            )
        });
    }
    if spec["providerID"].is_null() {
        let id =
            &infrastructure.filter(|child| child["status"]["ready"] == true)?["spec"]["providerID"];
        return Some(patch(management, "Machine", machine, json!({"spec": {"providerID": id}})));
    }
    let node = node?;
    if machine["status"]["nodeRef"].is_null() {
        return Some(patch_status(
            management,
            "Machine",
            machine,
            json!({"nodeRef": {"name": name(node)}, "phase": "Running"}),
        ));
    }
    let annotations = json!({
        "cluster.x-k8s.io/machine": name(machine),
        "cluster.x-k8s.io/cluster-name": name(cluster),
        "cluster.x-k8s.io/cluster-namespace": cluster["metadata"]["namespace"],
    });
    let taints = without_taint(node, UNINITIALIZED)?;
    Some(patch(
        world.workload,
        "Node",
        node,
        json!({"metadata": {"annotations": annotations}, "spec": {"taints": taints}}),
    ))
}
