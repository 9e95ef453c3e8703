//! What becomes of the pods on a node that is being removed.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use crate::{
    api::condition::{DISRUPTION_REASON, INTERRUPTED, POOL_DELETED, SCALED_DOWN, UNHEALTHY},
    capi::inventory::ReadFrom,
    model::{duration::after, keys},
    state::{
        fact::{Claim, NodeRow},
        index::Index,
        pod::{Control, PodRow},
    },
};

/// How long a move's drain has before its remaining pods are planned like those of any deleted
/// node.
const MOVE_DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

/// Whether a move has found room for the pods of the claim's node, and may still be draining it.
pub(super) fn is_covered_by_move(Claim { metadata, .. }: &Claim, now: Timestamp) -> bool {
    metadata.annotations.contains(keys::MOVE)
        && metadata.deleted().is_none_or(|deleted| now < after(deleted, MOVE_DRAIN_TIMEOUT))
}

/// Whether the node's pods will go even if they are protected.
pub fn is_forcibly_disrupted(claim: &Claim) -> bool {
    let reason = claim.status.conditions.get(DISRUPTION_REASON);
    reason.is_some_and(|condition| [INTERRUPTED, UNHEALTHY].contains(&condition.reason.as_str()))
}

/// Whether the claim was launched for pods that had no node, and not to replace another.
pub fn is_for_pending_pods(claim: &Claim) -> bool {
    let annotations = &claim.metadata.annotations;
    annotations.contains(keys::PLANNED_PODS) && !annotations.contains(keys::REPLACES)
}

/// Whether the node has been chosen to go because its pool is deleted or scaled down.
pub fn is_retired(claim: &Claim) -> bool {
    [POOL_DELETED, SCALED_DOWN]
        .iter()
        .any(|reason| claim.status.conditions.has_reason(DISRUPTION_REASON, reason))
}

impl Index {
    /// A claim is also deleted when our CRDs or its pool are lost, and its node then stays.
    /// Tainting or deleting the Node shows that the controller has ruled that out.
    pub fn may_be_deleted_by_mistake(&self, claim: &Claim) -> bool {
        let is_in_service = |node: Arc<NodeRow>| {
            !node.has_taint(keys::DISRUPTED_TAINT) && !node.metadata.is_deleting()
        };
        self.inventory.origin == ReadFrom::Server
            && claim.metadata.is_deleting()
            && !is_forcibly_disrupted(claim)
            && self.node_of(claim).is_some_and(is_in_service)
    }

    /// Whether a pod on a node that is leaving can be expected to go, and to have a successor.
    pub fn needs_room_elsewhere(
        &self,
        claim: Option<&Claim>,
        pod: &PodRow,
        now: Timestamp,
    ) -> bool {
        if !pod.is_reschedulable() || pod.control == Control::None {
            return false;
        }
        let gets_deadline =
            |claim: &Claim| is_retired(claim) && claim.spec.termination_grace_period.is_some();
        if claim.is_some_and(|claim| is_forcibly_disrupted(claim) || gets_deadline(claim)) {
            return true;
        }
        let pdbs: Vec<_> = self.pdbs_of(pod).collect();
        !pod.has_do_not_disrupt(now)
            && pdbs.len() < 2
            && (!pdbs.iter().any(|(_, pdb)| pdb.never_allows) || self.starts_before_evict(pod))
    }
}
