//! Replacing a node that is lost, interrupted or broken.

use std::sync::Arc;

use karpenter_capi_core::api::condition::{
    ConditionStatus, ConditionUpdate, DISRUPTION_REASON, INTERRUPTED, REPAIR_DEFERRED, UNHEALTHY,
    stored_time,
};
use karpenter_capi_planner::disrupt::{
    Reason,
    cause::Cause,
    health::{self, Health, Loss, NodeFailure},
};

use crate::{
    claim_context::ClaimContext,
    events::{EventReason, normal, warning},
    flow::{Flow, request},
    termination::{Peers, Termination},
};

/// The brake goes by other nodes, whose changes do not enqueue this claim.
const BRAKE_POLL_SECONDS: u64 = 5;

/// A node that has to go whatever the budgets say.
pub(super) struct Failed {
    failure: NodeFailure,
    why: String,
}

impl Failed {
    /// Sets `DisruptionReason`, which tells the planner and the drain how to treat the node's pods.
    pub(super) fn record(&self, cx: &mut ClaimContext) {
        let has_failed_health_check = cx.machine.is_some_and(|it| it.remediation_reason.is_some());
        let reason = match self.failure {
            NodeFailure::VmLost | NodeFailure::Broken => UNHEALTHY,
            NodeFailure::Interrupted => INTERRUPTED,
            NodeFailure::NeedsReplacement if has_failed_health_check => "HealthCheckFailed",
            NodeFailure::NeedsReplacement => return,
        };
        cx.set(DISRUPTION_REASON, ConditionUpdate::new(ConditionStatus::True, reason, &self.why));
    }
}

impl Termination {
    pub fn repair(&mut self, cx: &mut ClaimContext, peers: Peers) -> Flow {
        if !cx.has_had_node() {
            return Ok(());
        }
        let Some(failed) = self.update_health(cx) else { return Ok(()) };
        let cause = match health::loss(&cx.view.index, cx.claim, cx.node.map(Arc::as_ref)) {
            Some(Loss::NodeGone | Loss::MachineGone | Loss::InfrastructureGone) => {
                Cause::GarbageCollected
            }
            Some(Loss::NodeDeleted) => Cause::NodeDeleted,
            Some(Loss::SilentAfterNotice) => Cause::Interrupted,
            _ if failed.failure == NodeFailure::Interrupted => Cause::Interrupted,
            _ => Cause::Unhealthy,
        };
        let deletion = self.request_deletion(cx, peers, cause, &failed.why)?;
        if deletion.is_new {
            let message = format!("Replacing the node: {}", failed.why);
            cx.emit_on_claim_and_node(normal(EventReason::DisruptionTerminating, message));
        }
        failed.record(cx);
        cx.write_status()?;
        request(deletion.call)
    }

    /// Checks the node's health, and keeps the condition `RepairDeferred` up to date.
    pub(super) fn update_health(&mut self, cx: &mut ClaimContext) -> Option<Failed> {
        let health = self.facts(cx.view, cx.claim).health(cx.claim);
        let state = self.state(cx.name);
        if health == Health::Healthy {
            state.failing_since = None;
            state.repair_deferred_at = None;
            cx.out.last_events.entry(cx.name).forget(EventReason::NodeRepairBlocked);
            cx.status.conditions.remove(REPAIR_DEFERRED);
            return None;
        }
        state.failing_since.get_or_insert(cx.now());
        if let Err(not_ready) = cx.view.active_cluster() {
            self.defer_repair(cx, not_ready.reason, &not_ready.message);
            return None;
        }
        cx.poll(BRAKE_POLL_SECONDS);
        match health {
            Health::Healthy => {}
            Health::RepairBlocked { why } => {
                let message = "too many nodes are unhealthy for the fault to be theirs";
                self.defer_repair(cx, "TooManyUnhealthy", message);
                if let Some(why) = why {
                    let next =
                        if cx.claim.metadata.is_deleting() { "Machine" } else { "NodeClaim" };
                    let message =
                        format!("Not repaired: {why}. If it is really lost, delete its {next}");
                    let note = warning(EventReason::NodeRepairBlocked, message);
                    cx.out.emit_if_changed(cx.view, cx.name, Reason::Drifted, note);
                }
            }
            Health::ToleratedUntil(due) => {
                self.store_end_of_deferral(cx);
                cx.requeue_at(due);
            }
            Health::Failed(failure, why) => {
                self.store_end_of_deferral(cx);
                return Some(Failed { failure, why });
            }
        }
        None
    }

    /// The node's tolerations start again once this is over. It is stored, so as to outlast a restart.
    fn defer_repair(&mut self, cx: &mut ClaimContext, reason: &str, message: &str) {
        self.state(cx.name).repair_deferred_at = Some(cx.now());
        cx.set(REPAIR_DEFERRED, ConditionUpdate::new(ConditionStatus::True, reason, message));
    }

    /// Turns `RepairDeferred` false, with the time at which the tolerations started again.
    fn store_end_of_deferral(&mut self, cx: &mut ClaimContext) {
        let now = cx.now();
        let failing_since = cx.node.and_then(|node| node.readiness_changed_at());
        // An outage may have kept us from storing the deferral while it lasted.
        let remembered = cx.view.activity.resumed_at.max(self.state(cx.name).repair_deferred_at);
        let remembered = remembered.map(|at| stored_time(at).0);
        let conditions = &mut cx.status.conditions;
        let resumed = match remembered {
            _ if conditions.is_true(REPAIR_DEFERRED) => now,
            Some(at) if remembered > conditions.changed_at(REPAIR_DEFERRED).max(failing_since) => {
                at
            }
            _ => return,
        };
        conditions.remove(REPAIR_DEFERRED);
        let update = ConditionUpdate::fails("Resumed", "its toleration has started again");
        conditions.set(REPAIR_DEFERRED, update, cx.claim.metadata.generation, resumed);
    }
}
