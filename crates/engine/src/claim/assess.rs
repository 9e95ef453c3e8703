//! What a running node's state says of its future: broken, drifted, or quiet enough to consolidate.

use std::{sync::Arc, time::Duration};

use karpenter_capi_core::{
    api::condition::{
        CONSOLIDATABLE, ConditionUpdate, DISRUPTION_REASON, DRIFTED, INITIALIZED, INTERRUPTED,
        REPAIR_DEFERRED, Truth, UNHEALTHY, stored_time,
    },
    model::{duration::after, labels::Labels},
    state::fact::NodeRow,
};
use karpenter_capi_planner::disrupt::{
    Reason,
    drift::{self, Drift, DriftCheck},
    health::{self, Health, Loss, NodeFailure},
};

use super::{Cause, Pass};
use crate::{Step, protocol::Severity};

const POD_EVENT_INTERVAL: Duration = Duration::from_secs(10);
const MIN_START: Duration = Duration::from_secs(60 * 60);
const BRAKE_POLL_SECONDS: u64 = 5;

impl Pass<'_> {
    /// Notes that the node's tolerations start again once this is over. It is stored, so as to outlast a restart.
    fn defer_repair(&mut self, reason: &str, message: &str) {
        self.memo().repair_deferred_at = Some(self.engine.now.wall);
        self.set(REPAIR_DEFERRED, ConditionUpdate::new(Truth::True, reason, message));
    }

    /// Returns why the node has to go whatever the budgets say, if it has.
    pub(super) fn examine(&mut self) -> Option<(NodeFailure, String)> {
        let now = self.engine.now.wall;
        let health = self.engine.with_facts_of(&self.claim, |facts| facts.health(&self.claim));
        if health == Health::Fine {
            (self.memo().failing_since, self.memo().repair_deferred_at) = (None, None);
            self.memo().said.forget("NodeRepairBlocked");
            self.status.conditions.remove(REPAIR_DEFERRED);
            return None;
        }
        self.memo().failing_since.get_or_insert(now);
        if let Err(not_ready) = self.engine.active_cluster() {
            self.defer_repair(not_ready.reason, &not_ready.message);
            return None;
        }
        // The brake goes by other nodes, whose changes do not wake this claim.
        self.engine.poll(&self.subject, BRAKE_POLL_SECONDS);
        if let Health::Withheld { why } = &health {
            self.defer_repair(
                "TooManyUnhealthy",
                "too many nodes are unhealthy for the fault to be theirs",
            );
            if let Some(why) = why {
                let message =
                    format!("Not repaired: {why}. If it is really lost, delete its NodeClaim");
                if self.memo().said.is_news("NodeRepairBlocked", Reason::Drifted, &message) {
                    self.engine.tell_of(
                        &self.name,
                        Severity::Warning,
                        "NodeRepairBlocked",
                        &message,
                    );
                }
            }
            return None;
        }
        let began = self.node.as_ref().and_then(|node| node.readiness_changed_at());
        // An outage may have kept us from storing the hold while it lasted.
        let held =
            self.engine.resumed_at.max(self.memo().repair_deferred_at).map(|at| stored_time(at).0);
        let conditions = &mut self.status.conditions;
        if conditions.is_true(REPAIR_DEFERRED)
            || held > conditions.changed_at(REPAIR_DEFERRED).max(began)
        {
            let resumed =
                if conditions.is_true(REPAIR_DEFERRED) { now } else { held.unwrap_or(now) };
            conditions.remove(REPAIR_DEFERRED);
            let verdict = ConditionUpdate::fails("Resumed", "its toleration has started again");
            conditions.set(REPAIR_DEFERRED, verdict, self.claim.metadata.generation, resumed);
        }
        match health {
            Health::Failed(failure, why) => Some((failure, why)),
            Health::AilingUntil(due) => {
                self.has_reached(due);
                None
            }
            Health::Fine | Health::Withheld { .. } => None,
        }
    }

    /// `DisruptionReason` tells the planner and the drain how to treat the node's pods.
    pub(super) fn record_failure(&mut self, failure: NodeFailure, why: &str) {
        let reason = match failure {
            NodeFailure::VmLost | NodeFailure::Broken => UNHEALTHY,
            NodeFailure::Interrupted => INTERRUPTED,
            NodeFailure::NeedsReplacement
                if self.machine.as_ref().is_some_and(|it| it.health_verdict.is_some()) =>
            {
                "HealthCheckFailed"
            }
            NodeFailure::NeedsReplacement => return,
        };
        self.set(DISRUPTION_REASON, ConditionUpdate::new(Truth::True, reason, why));
    }

    pub(super) fn remove_if_failed(&mut self) -> Step {
        if !self.has_had_node() {
            return Ok(());
        }
        let Some((failure, why)) = self.examine() else { return Ok(()) };
        let cause = match health::loss(&self.engine.index, &self.claim, self.node.as_deref()) {
            Some(Loss::NodeGone | Loss::MachineGone | Loss::InfrastructureGone) => {
                Cause::GarbageCollected
            }
            Some(Loss::NodeDeleted) => Cause::NodeDeleted,
            Some(Loss::NoticeServed) => Cause::Interrupted,
            _ if failure == NodeFailure::Interrupted => Cause::Interrupted,
            _ => Cause::Unhealthy,
        };
        let (is_news, deletion) = self.condemn(cause, &why)?;
        if is_news {
            let message = format!("Replacing the node: {why}");
            self.engine.tell_of(&self.name, Severity::Normal, "DisruptionTerminating", &message);
        }
        self.record_failure(failure, &why);
        self.write_status()?;
        Err(deletion.into())
    }

    /// A node that never initialized is no part of any move, and would otherwise never expire.
    pub(super) fn expire_if_stillborn(&mut self) -> Step {
        let life = self
            .claim
            .spec
            .expire_after
            .length()
            .filter(|_| !self.claim.status.conditions.is_true(INITIALIZED));
        let is_unused = |node: &Arc<NodeRow>| {
            self.engine.index.node_usage(&node.metadata.name).reschedulable == 0
        };
        let life = life.filter(|_| {
            self.node.as_ref().is_some_and(is_unused) && self.engine.active_cluster().is_ok()
        });
        match life.is_some_and(|life| {
            self.has_reached(after(self.claim.metadata.created(), life.max(MIN_START)))
        }) {
            true => self.try_to_delete(
                Cause::ExpiredUnused,
                "it has expired without ever being initialized",
            ),
            false => Ok(()),
        }
    }

    /// Sets `Drifted`. Returns the annotations that would bring the claim's records up to date.
    pub(super) fn note_drift(&mut self) -> Labels {
        if self.engine.resolving.is_due {
            return Labels::default();
        }
        match drift::judge(&self.engine.index, &self.claim, self.engine.now.wall) {
            DriftCheck::Current(records) => {
                self.status.conditions.remove(DRIFTED);
                self.has_reached(drift::catalog_counts_from(&self.claim));
                return records;
            }
            DriftCheck::Drifted(Drift { reason, message }) => {
                self.set(DRIFTED, ConditionUpdate::new(Truth::True, reason, message))
            }
            DriftCheck::Unknown => {}
        }
        Labels::default()
    }

    /// Sets `lastPodEventTime` and `Consolidatable`.
    pub(super) fn note_quiet(&mut self) {
        let Some(pool) = self.engine.index.pool_of(&self.claim).cloned() else { return };
        let stored = self.status.last_pod_event_time.as_ref().map(|time| time.0);
        let latest = self.memo().last_pod_event.map(|time| stored_time(time).0).max(stored);
        if latest > stored
            && stored.is_none_or(|stored| self.has_reached(after(stored, POD_EVENT_INTERVAL)))
        {
            self.status.last_pod_event_time = latest.map(stored_time);
        }
        let quiet_since = latest
            .or(self.status.conditions.true_since(INITIALIZED))
            .unwrap_or(self.engine.now.wall);
        let wait = pool
            .spec
            .disruption
            .consolidate_after
            .length()
            .filter(|_| pool.spec.replicas.is_none());
        match wait.is_some_and(|wait| self.has_reached(after(quiet_since, wait))) {
            true => self.set(CONSOLIDATABLE, ConditionUpdate::holds(CONSOLIDATABLE)),
            false => self.status.conditions.remove(CONSOLIDATABLE),
        }
    }
}
