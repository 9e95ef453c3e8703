//! Cluster API's Machine controller and kubeadm bootstrap provider, without their drain.

use karpenter_capi_core::capi::inventory::{items, text};
use karpenter_capi_simulator::objects::name;
use serde_json::{Value, json};

use super::{
    Snapshot, Write, delete, has_finalizer, is_deleting, patch, patch_status, toggle_finalizer,
    without_taint,
};

const FINALIZER: &str = "machine.cluster.x-k8s.io";
pub const UNINITIALIZED: &str = "node.cluster.x-k8s.io/uninitialized";

pub fn writes<'a>(snapshot: &Snapshot<'a>) -> Vec<Write<'a>> {
    snapshot.machines.values().filter_map(|machine| next_write(snapshot, machine)).collect()
}

fn next_write<'a>(snapshot: &Snapshot<'a>, machine: &Value) -> Option<Write<'a>> {
    let management = snapshot.management;
    let spec = &machine["spec"];
    let cluster = snapshot
        .clusters
        .get(text(&spec["clusterName"])?)
        .filter(|cluster| cluster["spec"]["paused"] != true)?;
    let infrastructure = snapshot.infrastructure.get(text(&spec["infrastructureRef"]["name"])?);
    let config =
        text(&spec["bootstrap"]["configRef"]["name"]).and_then(|name| snapshot.configs.get(name));
    let node = text(&spec["providerID"])
        .and_then(|id| snapshot.nodes.values().find(|node| node["spec"]["providerID"] == id));

    if is_deleting(machine) {
        if !has_finalizer(machine, FINALIZER) {
            return None;
        }
        // The infrastructure machine goes first, then the bootstrap config, then the Node.
        return match (infrastructure, config, node.filter(|node| !is_deleting(node))) {
            (Some(child), ..) if is_deleting(child) => None,
            (Some(child), ..) => Some(delete(management, snapshot.kinds.machine, child)),
            (None, Some(child), _) => Some(delete(management, snapshot.kinds.config, child)),
            (None, None, Some(node)) => Some(delete(snapshot.workload, "Node", node)),
            (None, None, None) => Some(toggle_finalizer(management, "Machine", machine, FINALIZER)),
        };
    }
    if is_deleting(cluster) {
        return Some(delete(management, "Machine", machine));
    }
    if !has_finalizer(machine, FINALIZER) {
        return Some(toggle_finalizer(management, "Machine", machine, FINALIZER));
    }
    if spec["bootstrap"]["dataSecretName"].is_null() {
        let mut secrets = items(&config?["spec"]["files"])
            .iter()
            .filter_map(|file| text(&file["contentFrom"]["secret"]["name"]));
        let is_rendered = secrets.all(|secret| snapshot.secrets.contains_key(secret))
            && spec["version"].is_string();
        if !is_rendered {
            return None;
        }
        let change = json!({"spec": {"bootstrap": {"dataSecretName": name(machine)}}});
        return Some(patch(management, "Machine", machine, change));
    }
    if spec["providerID"].is_null() {
        let id =
            &infrastructure.filter(|child| child["status"]["ready"] == true)?["spec"]["providerID"];
        return Some(patch(management, "Machine", machine, json!({"spec": {"providerID": id}})));
    }
    let node = node?;
    if machine["status"]["nodeRef"].is_null() {
        let status = json!({"nodeRef": {"name": name(node)}, "phase": "Running"});
        return Some(patch_status(management, "Machine", machine, status));
    }
    let annotations = json!({
        "cluster.x-k8s.io/machine": name(machine),
        "cluster.x-k8s.io/cluster-name": name(cluster),
        "cluster.x-k8s.io/cluster-namespace": cluster["metadata"]["namespace"],
    });
    let taints = without_taint(node, UNINITIALIZED)?;
    let change = json!({"metadata": {"annotations": annotations}, "spec": {"taints": taints}});
    Some(patch(snapshot.workload, "Node", node, change))
}
