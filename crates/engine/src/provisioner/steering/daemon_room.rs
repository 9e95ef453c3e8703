//! Keeping a new node's room for its DaemonSet pods.
//!
//! Those pods are created when the node joins, so they are last in kube-scheduler's queue. If that queue
//! is long, other pods fill the node first. A DaemonSet pod of ordinary priority would then never run.
//! A nomination keeps its room until its turn comes.

use karpenter_capi_core::{model::names::NodeName, state::pod::PodRow};

use crate::view::View;

/// With fewer pending pods, kube-scheduler binds a new one about as soon as we could nominate it.
const MIN_PENDING_PODS: usize = 50;

/// The node to nominate for the pod, if it is a DaemonSet's and could be crowded out.
pub fn node_to_keep<'a>(view: &View, pod: &'a PodRow) -> Option<&'a NodeName> {
    let index = &view.index;
    let node = pod.awaited_node.as_deref()?;
    let is_at_risk = view.settings.steers_pods
        && pod.follows_nomination
        && pod.scheduler_message.is_none()
        && index.pending.len() >= MIN_PENDING_PODS;
    if !is_at_risk {
        return None;
    }
    let claim = index.claim_of(index.nodes.get(node)?)?;
    claim.spec.node_class_ref.is_ours().then_some(node)
}
