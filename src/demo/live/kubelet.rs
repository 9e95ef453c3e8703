//! Kubelets: they make their Nodes schedulable, and run whatever is bound to them.

use std::collections::BTreeSet;

use karpenter_capi_core::capi::inventory::text;
use karpenter_capi_simulator::objects::has_condition;
use serde_json::json;

use super::{Snapshot, Write, delete, is_deleting, patch, patch_status, without_taint};

pub(super) fn node_writes<'a>(snapshot: &Snapshot<'a>) -> Vec<Write<'a>> {
    let mut writes = Vec::new();
    for node in snapshot.nodes.values() {
        if has_condition(node, "Ready")
            && let Some(taints) = without_taint(node, "node.kubernetes.io/not-ready")
        {
            writes.push(patch(
                snapshot.workload,
                "Node",
                node,
                json!({"spec": {"taints": taints}}),
            ));
        }
    }
    writes
}

pub(super) fn pod_writes<'a>(snapshot: &Snapshot<'a>) -> Vec<Write<'a>> {
    let not_ready: BTreeSet<_> = snapshot
        .nodes
        .iter()
        .filter(|(_, node)| !has_condition(node, "Ready"))
        .map(|(name, _)| name.as_str())
        .collect();
    let mut writes = Vec::new();
    for pod in snapshot.pods.values() {
        if text(&pod["spec"]["nodeName"]).is_none_or(|node| not_ready.contains(node)) {
            continue;
        }
        if is_deleting(pod) {
            writes.push(delete(snapshot.workload, "Pod", pod));
        } else if pod["status"]["phase"] == "Pending" {
            // Nothing here opens a readiness gate, so such a pod stands for one that never gets Ready.
            let is_ready = if pod["spec"]["readinessGates"].is_array() { "False" } else { "True" };
            let conditions = [("PodScheduled", "True"), ("Ready", is_ready)]
                .map(|(type_, status)| json!({"type": type_, "status": status}));
            let started = json!({"phase": "Running", "conditions": conditions});
            writes.push(patch_status(snapshot.workload, "Pod", pod, started));
        }
    }
    writes
}
