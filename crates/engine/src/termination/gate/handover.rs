//! The gate's rules for pods whose successors start first.

use karpenter_capi_core::{
    api::kind::Kind,
    model::names::NamespacedName,
    state::{fact::Claim, handover::HandoverStep},
};
use karpenter_capi_planner::disrupt::cause::Cause;

use super::{Denial, Facts, Permit, require};
use crate::protocol::{Action, Call};

impl Facts<'_> {
    /// This comes after every other check, so that no successor is started for a node that stays.
    pub(super) fn check_handed_over(&self, claim: &Claim, cause: Cause) -> Result<(), Denial> {
        let is_voluntary =
            matches!(cause, Cause::Voluntary(_) | Cause::PoolDeleted | Cause::ScaledDown);
        let Some(node) = self.index.node_of(claim).filter(|_| is_voluntary) else { return Ok(()) };
        let name = &node.metadata.name;
        let is_any_due = self.index.pods_on(name).any(|(_, it)| self.index.starts_before_evict(it));
        let is_any_under_way = self.index.handovers_on(name).next().is_some();
        require(!is_any_due && !is_any_under_way, Denial::AwaitsSuccessors)
    }

    pub(super) fn check_handed_over_pod(&self, key: &NamespacedName) -> Result<Call, Denial> {
        self.protections.clone().map_err(Denial::CannotObserve)?;
        let pod = self.index.pods.get(key).ok_or(Denial::CauseLapsed)?;
        let uid = pod.uid.clone();
        let action = match self.index.handover_step(pod, self.now()) {
            Some(HandoverStep::Evict) => Action::Evict(uid, Permit(())),
            Some(HandoverStep::Delete) => {
                Action::Delete { uid, version: None, grace_seconds: None, permit: Permit(()) }
            }
            _ => return Err(Denial::AwaitsSuccessors),
        };
        Ok(Call { source: Kind::Pod.into(), key: key.clone(), action })
    }
}
