//! Retiring a node that its pool no longer wants, because the pool is deleted or scaled down.
//!
//! The node is closed first, so that the provisioner makes room for its pods in whatever pool can take them. Its
//! claim is deleted once that room is Ready.

use karpenter_capi_core::{
    api::condition::{
        ConditionUpdate, DISRUPTION_REASON, INITIALIZED, POOL_DELETED, SCALED_DOWN, Truth,
    },
    model::{budget::DisruptionReason, duration::after, keys},
    state::{fact::NodeRow, snapshot::is_retired},
};
use karpenter_capi_planner::disrupt::{Reason, protection};

use super::{Cause, Pass, moving::tainting};
use crate::{
    Halt, Step,
    disruption::Fault,
    make,
    pools::unbudgeted,
    protocol::{Call, Severity},
    rooms::RoomAwaited,
};

const BUDGET_POLL_SECONDS: u64 = 2;
const BLOCKED_POLL_SECONDS: u64 = 10;

/// A node's place in its deleted pool's budget, for as long as that is not stored.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub enum Turn {
    #[default]
    Waiting,
    /// It is closed, and room is being made for its pods.
    Promised,
    Going,
}

impl Pass<'_> {
    pub(super) fn retire(&mut self) -> Step {
        make(self.retirement()?)
    }

    /// The claim's deletion, once the gate allows it.
    pub(super) fn retirement(&mut self) -> Step<Option<Call>> {
        let (cause, reason, why) =
            if let Some(pool) = self.engine.index.deleted_pool_of(&self.claim) {
                if !self.engine.is_deletion_meant(pool) {
                    self.engine.poll(&self.subject, BUDGET_POLL_SECONDS);
                    return Ok(None);
                }
                (Cause::PoolDeleted, POOL_DELETED, "its NodePool is being deleted")
            } else if self.engine.is_surplus(&self.claim.clone()) {
                (Cause::ScaledDown, SCALED_DOWN, "its pool has more nodes than spec.replicas")
            } else {
                return self.step_back();
            };
        if self.node.is_none() && self.may_register_again() {
            return Ok(None);
        }
        if let Some(node) = self.node.clone()
            && !(self.close_for(cause, reason, why, &node)?
                && self.has_room()
                && self.may_go(cause, &node))
        {
            return Ok(None);
        }
        match self.condemn(cause, why) {
            Ok((is_news, deletion)) => {
                if is_news && self.node.is_some() {
                    let message = format!("Retiring the node: {why}");
                    self.engine.tell_of(
                        &self.name,
                        Severity::Normal,
                        "DisruptionTerminating",
                        &message,
                    );
                }
                Ok(Some(deletion))
            }
            Err(denial) => {
                if self.memo().turn == Turn::Going {
                    self.memo().turn = Turn::Promised;
                }
                match Halt::from(denial) {
                    Halt::Wait => Ok(None),
                    read => Err(read),
                }
            }
        }
    }

    /// Its Node may be missing only because of a restore, so it gets as long as any lost node does.
    fn may_register_again(&mut self) -> bool {
        let due = after(
            self.claim.metadata.created(),
            self.engine.timeouts(&self.claim).for_registration(),
        );
        let was_rebuilt = self.machine.as_ref().is_some_and(|machine| machine.node.is_some());
        self.has_had_node() || was_rebuilt && !self.has_reached(due)
    }

    fn step_back(&mut self) -> Step<Option<Call>> {
        self.memo().turn = Turn::Waiting;
        if is_retired(&self.claim) {
            match self.node.clone() {
                Some(node) => self.reopen(&node)?,
                None => self.status.conditions.remove(DISRUPTION_REASON),
            }
            self.write_status()?;
        }
        Ok(None)
    }

    fn say_blocked(&mut self, why: impl std::fmt::Display) {
        let message = format!("Not retired yet: {why}");
        if self.memo().said.is_news("DisruptionBlocked", Reason::Drifted, &message) {
            self.engine.tell_of(&self.name, Severity::Normal, "DisruptionBlocked", &message);
        }
        self.engine.poll(&self.subject, BLOCKED_POLL_SECONDS);
    }

    /// Returns whether the node is closed.
    fn close_for(&mut self, cause: Cause, reason: &str, why: &str, node: &NodeRow) -> Step<bool> {
        if let Some(id) = self.engine.move_of(&self.name).map(|underway| underway.order.id.clone())
        {
            self.engine.call_off(&id, Fault::Nobody, why);
        }
        let has_other_reason = self.claim.status.conditions.get(DISRUPTION_REASON).is_some()
            && !is_retired(&self.claim);
        if self.claim.metadata.annotations.contains(keys::MOVE) || has_other_reason {
            self.reopen(node)?;
            self.write_status()?;
        }
        if self.engine.sees_all_protections().is_err() {
            self.engine.poll(&self.subject, BLOCKED_POLL_SECONDS);
            return Ok(false);
        }
        let (index, now) = (&self.engine.index, self.engine.now.wall);
        let protection = protection::any(index, &self.claim, node, Reason::Drifted, now);
        let stop = self.engine.returns.stop(index, &self.claim);
        // Once it is closed, what another drain causes for a moment is no reason to start again.
        if let Some(passing) = protection.as_ref().filter(|it| it.may_pass(index))
            && is_retired(&self.claim)
            && stop.is_none()
        {
            self.say_blocked(passing);
            self.engine.poll(&self.subject, BUDGET_POLL_SECONDS);
            return Ok(false);
        }
        if let Some(why) = protection.map(|it| it.to_string()).or(stop) {
            self.say_blocked(why);
            return self.step_back().map(|_| false);
        }
        if cause == Cause::PoolDeleted && !self.take_turn(node) {
            return Ok(false);
        }
        self.set(DISRUPTION_REASON, ConditionUpdate::new(Truth::True, reason, why));
        self.write_status()?;
        make(tainting(node)).map(|()| true)
    }

    /// A node that is not in service costs the budget nothing to lose.
    fn needs_budget(&self, node: &NodeRow) -> bool {
        node.is_ready && self.claim.status.conditions.is_true(INITIALIZED)
    }

    fn take_turn(&mut self, node: &NodeRow) -> bool {
        let Some(pool) = self.engine.index.pool_of(&self.claim).cloned() else { return false };
        // A claim that has just been rebuilt does not know yet that its node is in service.
        if node.metadata.labels.contains(keys::INITIALIZED)
            && !self.claim.status.conditions.is_true(INITIALIZED)
        {
            return !node.is_ready;
        }
        if !self.needs_budget(node) || is_retired(&self.claim) || self.memo().turn != Turn::Waiting
        {
            return true;
        }
        let allowances = self.engine.tallied_allowances();
        let allows_none = allowances.allowed(Some(&pool), DisruptionReason::Drifted) == 0;
        if allowances.take(Some(&pool), DisruptionReason::Drifted) {
            self.memo().turn = Turn::Promised;
            return true;
        }
        if allows_none {
            self.engine.tell(unbudgeted(&pool, DisruptionReason::Drifted));
        }
        self.engine.poll(&self.subject, BUDGET_POLL_SECONDS);
        false
    }

    fn has_room(&mut self) -> bool {
        let Err(awaited) =
            self.engine.rooms.await_for(&self.engine.index, &self.claim, self.engine.now)
        else {
            return true;
        };
        // What the plan was waiting for may have come while it was being made.
        self.engine.poll(&self.subject, BLOCKED_POLL_SECONDS);
        if self.engine.rooms.is_outdated(self.engine.now) {
            self.engine.batch.trigger(self.engine.now.uptime);
        }
        match awaited {
            RoomAwaited::Plan => self.engine.batch.trigger(self.engine.now.uptime),
            RoomAwaited::Node(_) => {
                let message = format!("Waiting to retire the node: {awaited}");
                self.engine.tell_of(
                    &self.name,
                    Severity::Normal,
                    "DisruptionWaitingReadiness",
                    &message,
                );
            }
            RoomAwaited::Pool(..) => self.say_blocked(awaited),
        }
        false
    }

    /// The budget may have shrunk since the node was promised a place in it.
    fn may_go(&mut self, cause: Cause, node: &NodeRow) -> bool {
        if cause != Cause::PoolDeleted
            || !self.needs_budget(node)
            || self.memo().turn == Turn::Going
        {
            return true;
        }
        let pool = self.engine.index.pool_of(&self.claim).cloned();
        if self.engine.tallied_allowances().let_go(pool.as_deref(), DisruptionReason::Drifted) {
            self.memo().turn = Turn::Going;
            return true;
        }
        self.engine.poll(&self.subject, BUDGET_POLL_SECONDS);
        false
    }
}
