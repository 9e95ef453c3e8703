//! Kubelets: they open their Nodes, and run whatever is bound to them.

use karpenter_capi_core::capi::inventory::text;
use karpenter_capi_simulator::objects::has_condition;
use serde_json::json;

use super::{Move, World, delete, is_deleting, patch, patch_status, without_taint};

pub(super) fn node_moves<'a>(world: &World<'a>) -> Vec<Move<'a>> {
    let workload = world.workload;
    let opened =
        world.nodes.values().filter(|node| has_condition(node, "Ready")).filter_map(|node| {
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
            let conditions =
                ["PodScheduled", "Ready"].map(|type_| json!({"type": type_, "status": "True"}));
            (pod["status"]["phase"] == "Pending").then(|| {
                patch_status(
                    workload,
                    "Pod",
                    pod,
                    json!({"phase": "Running", "conditions": conditions}),
                )
            })
        });
    pods.collect()
}
