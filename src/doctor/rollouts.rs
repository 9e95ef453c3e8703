//! Whether the controller has stopped replacing a pool's nodes, because what came after them failed.

use karpenter_capi_core::{
    api::condition::{DRIFTED, PODS_NOT_BACK, REPLACEMENT_FAILED, ROLLOUT_HEALTHY},
    model::{brief_list, keys},
    state::index::Index,
};

use super::{case::ClusterState, finding::Finding};

/// The pods that cannot leave the pool's drifted nodes until a replacement works.
fn waiting_pods(index: &Index, pool: &str) -> Vec<String> {
    let drifted = index.our_claims().filter(|claim| {
        claim.metadata.labels.value(keys::NODE_POOL) == Some(pool)
            && claim.status.conditions.is_true(DRIFTED)
    });
    let mut names = Vec::new();
    for node in drifted.flat_map(|claim| index.nodes_of(claim)) {
        let pods = index.pods_on(&node.metadata.name).filter(|(_, pod)| pod.is_reschedulable());
        names.extend(pods.map(|(name, _)| name.to_string()));
    }
    names.sort();
    names
}

pub(super) fn check(case: &ClusterState) -> Vec<Finding> {
    let index = case.index();
    let mut findings = Vec::new();
    for (name, pool) in index.our_pools() {
        let Some(condition) = pool.status.conditions.get(ROLLOUT_HEALTHY) else { continue };
        let finding = if condition.reason == PODS_NOT_BACK {
            Finding::warning(
                format!("its disruption has stopped: {}", condition.message),
                "remove what keeps those pods from running; disruption then resumes by itself",
            )
        } else if condition.reason == REPLACEMENT_FAILED {
            let mut message = condition.message.clone();
            let pods = waiting_pods(index, name);
            if !pods.is_empty() {
                message += &format!(". These pods stay on drifted nodes: {}", brief_list(pods));
            }
            Finding::warning(
                message,
                "correct or undo the last change to the pool or its templates",
            )
        } else {
            continue;
        };
        findings.push(finding.about(&format!("NodePool {name}")));
    }
    findings
}
