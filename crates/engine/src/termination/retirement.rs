//! Retiring a node that its pool no longer wants, because the pool is deleted or scaled down.
//!
//! The node is tainted first, so that the provisioner makes room for its pods in whatever pool can
//! take them. Its claim is deleted once that room is Ready.

use std::{sync::Arc, time::Duration};

use karpenter_capi_core::{
    api::condition::{ConditionStatus, ConditionUpdate, DISRUPTION_REASON, INITIALIZED},
    model::{budget::DisruptionReason, duration::after, keys, taint::Taint},
    state::{fact::NodeRow, snapshot::is_retired},
};
use karpenter_capi_planner::disrupt::{
    Reason, blocker::Blocker, budgets::DisruptionState, cause::Retirement, protection,
};

use crate::{
    claim_context::ClaimContext,
    disruption::search::budget_is_zero,
    events::{EventReason, normal},
    flow::{Flow, Yield, request_if},
    node_patches::tainting,
    outbox::Message,
    protocol::Call,
    provisioner::rooms::{RoomAwaited, Rooms},
    termination::{Peers, Termination},
};

const BUDGET_POLL_SECONDS: u64 = 2;
const BLOCKED_POLL_SECONDS: u64 = 10;
/// How long a node stays tainted while its pool's budget does not let its drain start.
const TURN_TIMEOUT: Duration = Duration::from_mins(20);

impl Termination {
    pub fn retire(&mut self, cx: &mut ClaimContext, peers: Peers) -> Flow {
        request_if(self.prepare_retirement(cx, peers)?)
    }

    /// Returns the claim's deletion once the gate allows it.
    pub(super) fn prepare_retirement(
        &mut self,
        cx: &mut ClaimContext,
        peers: Peers,
    ) -> Flow<Option<Call>> {
        let retirement = if let Some(pool) = cx.view.index.deleted_pool_of(cx.claim) {
            if !peers.node_pools.is_deletion_meant(cx.view, pool) {
                cx.poll(BUDGET_POLL_SECONDS);
                return Ok(None);
            }
            Retirement::PoolDeleted
        } else if self.is_surplus(cx.view, peers, cx.claim) {
            Retirement::ScaledDown
        } else {
            self.cancel_retirement(cx)?;
            return Ok(None);
        };
        let is_ready = match cx.node {
            Some(node) => {
                self.taint_for_retirement(cx, peers, retirement, node)?
                    && has_room(cx, peers.rooms)
                    && (retirement == Retirement::ScaledDown || self.use_turn(cx, peers, node))
            }
            None => !may_register_again(cx),
        };
        if !is_ready {
            return Ok(None);
        }
        match self.request_deletion(cx, peers, retirement.cause(), &retirement.to_string()) {
            Ok(deletion) => {
                if deletion.is_new && cx.node.is_some() {
                    let message = format!("Retiring the node: {retirement}");
                    cx.emit_on_claim_and_node(normal(EventReason::DisruptionTerminating, message));
                }
                Ok(Some(deletion.call))
            }
            Err(denial) => {
                let turn = &mut self.state(cx.name).turn;
                *turn = DisruptionState::Reserved.min(*turn);
                match Yield::from(denial) {
                    Yield::Wait => Ok(None),
                    live_read => Err(live_read),
                }
            }
        }
    }

    fn cancel_retirement(&mut self, cx: &mut ClaimContext) -> Flow {
        self.state(cx.name).turn = DisruptionState::Serving;
        if !is_retired(cx.claim) {
            return Ok(());
        }
        match cx.node {
            Some(node) => cx.reopen(node)?,
            None => cx.status.conditions.remove(DISRUPTION_REASON),
        }
        cx.write_status()
    }

    /// Returns whether the node is tainted, and nothing protects it.
    fn taint_for_retirement(
        &mut self,
        cx: &mut ClaimContext,
        peers: Peers,
        retirement: Retirement,
        node: &NodeRow,
    ) -> Flow<bool> {
        let index = &cx.view.index;
        if peers.disruption.move_of(cx.name).is_some() {
            cx.out.post(Message::Retiring(cx.name.clone(), retirement));
            return Err(Yield::Again);
        }
        let has_other_reason =
            cx.claim.status.conditions.get(DISRUPTION_REASON).is_some() && !is_retired(cx.claim);
        if has_other_reason || cx.claim.metadata.annotations.contains(keys::MOVE) {
            cx.reopen(node)?;
            cx.write_status()?;
        }
        if cx.view.sees_all_protections().is_err() {
            cx.poll(BLOCKED_POLL_SECONDS);
            return Ok(false);
        }
        if retirement == Retirement::PoolDeleted
            && self.facts(cx.view, cx.claim).is_left_to_repair(cx.claim, node)
        {
            report_blocked_retirement(cx, &Blocker::LeftToRepair);
            return Ok(false);
        }
        let protection = protection::any(index, cx.claim, node, Reason::Drifted, cx.now());
        let missing = peers.disruption.evicted_pods.overdue_for(index, cx.claim);
        // Once the node is tainted, what another drain causes for a moment is no reason to undo that.
        let keeps_taint = is_retired(cx.claim)
            && missing.is_none()
            && protection.as_ref().is_some_and(|protection| protection.may_be_temporary(index));
        if let Some(blocker) =
            protection.map(Blocker::Protected).or(missing.map(Blocker::PodsNotBack))
        {
            report_blocked_retirement(cx, &blocker);
            if keeps_taint {
                cx.poll(BUDGET_POLL_SECONDS);
            } else {
                self.cancel_retirement(cx)?;
            }
            return Ok(false);
        }
        if retirement == Retirement::PoolDeleted && self.has_lost_turn(cx, peers, node) {
            report_blocked_retirement(cx, &Blocker::NoBudgetLeft);
            self.cancel_retirement(cx)?;
            return Ok(false);
        }
        // A static pool is scaled down without regard to budgets, as upstream does.
        if retirement == Retirement::PoolDeleted && !self.reserve_turn(cx, peers, node) {
            return Ok(false);
        }
        cx.set(
            DISRUPTION_REASON,
            ConditionUpdate::new(ConditionStatus::True, retirement.condition_reason(), retirement),
        );
        cx.write_status()?;
        request_if(tainting(node, &Taint::disrupted()))?;
        Ok(true)
    }

    /// Broken nodes can use up the budget for good, and the room that was launched for a tainted
    /// node is paid for meanwhile.
    fn has_lost_turn(&mut self, cx: &ClaimContext, peers: Peers, node: &NodeRow) -> bool {
        let tainted_at = cx.claim.status.conditions.changed_at(DISRUPTION_REASON);
        let pool = cx.view.index.pool_of(cx.claim).map(Arc::as_ref);
        tainted_at.is_some_and(|at| after(at, TURN_TIMEOUT) <= cx.now())
            && needs_budget(cx, node)
            && self.state(cx.name).turn != DisruptionState::Disrupted
            && !self.budgets(cx.view, peers).may_start_drain(pool, DisruptionReason::Drifted)
    }

    /// Returns whether the node has a place in its deleted pool's budget, or needs none.
    fn reserve_turn(&mut self, cx: &mut ClaimContext, peers: Peers, node: &NodeRow) -> bool {
        let Some(pool) = cx.view.index.pool_of(cx.claim) else { return false };
        // A claim that has just been rebuilt does not say yet that its node is in service.
        if node.metadata.labels.contains(keys::INITIALIZED) && !cx.is_stored(INITIALIZED) {
            return !node.is_ready;
        }
        // A deleted claim whose node is tainted counts against the budget already, and would
        // otherwise wait for its own place.
        let is_counted = cx.claim.metadata.is_deleting() && node.has_taint(keys::DISRUPTED_TAINT);
        let has_place = is_counted
            || is_retired(cx.claim)
            || self.state(cx.name).turn != DisruptionState::Serving;
        if has_place || !needs_budget(cx, node) {
            return true;
        }
        let budgets = self.budgets(cx.view, peers);
        if budgets.take(Some(pool), DisruptionReason::Drifted) {
            self.state(cx.name).turn = DisruptionState::Reserved;
            return true;
        }
        if budgets.allowed(Some(pool), DisruptionReason::Drifted) == 0 {
            cx.out.emit(cx.view, budget_is_zero(pool, DisruptionReason::Drifted));
        }
        cx.poll(BUDGET_POLL_SECONDS);
        false
    }

    /// Returns whether the drain may start. The budget may have shrunk since the place was reserved.
    fn use_turn(&mut self, cx: &mut ClaimContext, peers: Peers, node: &NodeRow) -> bool {
        if !needs_budget(cx, node) || self.state(cx.name).turn == DisruptionState::Disrupted {
            return true;
        }
        let pool = cx.view.index.pool_of(cx.claim).map(Arc::as_ref);
        if !self.budgets(cx.view, peers).start_drain(pool, DisruptionReason::Drifted) {
            cx.poll(BUDGET_POLL_SECONDS);
            return false;
        }
        self.state(cx.name).turn = DisruptionState::Disrupted;
        true
    }
}

/// A node that is not in service costs the budget nothing to lose.
fn needs_budget(cx: &ClaimContext, node: &NodeRow) -> bool {
    node.is_ready && cx.is_stored(INITIALIZED)
}

/// A claim's Node may be missing only because of a restore, so it gets as long as any lost node does.
fn may_register_again(cx: &mut ClaimContext) -> bool {
    let due = after(cx.claim.metadata.created(), cx.timeouts().for_registration());
    let was_rebuilt = cx.machine.is_some_and(|machine| machine.node.is_some());
    cx.has_had_node() || (was_rebuilt && !cx.has_reached(due))
}

fn report_blocked_retirement(cx: &mut ClaimContext, blocker: &Blocker) {
    let note = normal(EventReason::DisruptionBlocked, format!("Not retired yet: {blocker}"));
    cx.out.emit_if_changed(cx.view, cx.name, Reason::Drifted, note);
    cx.poll(BLOCKED_POLL_SECONDS);
}

fn has_room(cx: &mut ClaimContext, rooms: &Rooms) -> bool {
    let Err(awaited) = rooms.check(cx.view, cx.claim) else { return true };
    // What the plan was waiting for may have come while the plan was being made.
    cx.poll(BLOCKED_POLL_SECONDS);
    if matches!(awaited, RoomAwaited::Plan) || rooms.needs_new_plan(cx.view.now.uptime) {
        cx.out.post(Message::PlanWanted);
    }
    match awaited {
        RoomAwaited::Plan => {}
        RoomAwaited::Node(pod) => {
            let message =
                format!("Waiting to retire the node: the node for pod {pod} is not ready yet");
            cx.emit_on_claim_and_node(normal(EventReason::DisruptionWaitingReadiness, message));
        }
        RoomAwaited::Blocked(blocker) => report_blocked_retirement(cx, &blocker),
    }
    false
}
