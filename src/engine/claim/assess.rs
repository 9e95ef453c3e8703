//! What a running node's state says of its future: broken, drifted, or quiet enough to consolidate.

use std::{sync::Arc, time::Duration};

use super::{Cause, Pass};
use crate::{
    api::condition::{
        CONSOLIDATABLE, DISRUPTION_REASON, DRIFTED, INITIALIZED, INTERRUPTED, Truth, UNHEALTHY, Verdict, stored_time,
    },
    disrupt::{
        Reason,
        drift::{self, Drift, Finding},
        health::{self, Failure, Health},
    },
    engine::{Step, protocol::Severity},
    model::{duration::after, labels::Labels},
    state::fact::NodeRow,
};

const POD_EVENT_INTERVAL: Duration = Duration::from_secs(10);
const SHORTEST_START: Duration = Duration::from_secs(60 * 60);
const BRAKE_POLL: Duration = Duration::from_secs(30);

impl Pass<'_> {
    /// Records a failure in `DisruptionReason`, which tells the planner and the drain how to treat the node's pods.
    pub(super) fn examine(&mut self) -> Option<(Failure, String)> {
        let (node, gates) = (self.node.as_ref()?, self.engine.settings.policy.gates);
        match health::examine(&self.engine.index, &self.claim, node, gates, self.engine.now.wall) {
            Health::Fine => {}
            Health::AilingUntil(due) => _ = self.has_reached(due),
            Health::Withheld(why) => {
                self.engine.tell_of(
                    &self.name,
                    Severity::Warning,
                    "NodeRepairBlocked",
                    &format!("Not repaired: {why}"),
                );
                self.engine.wake_in(&self.subject, BRAKE_POLL);
            }
            Health::Failed(failure, why) => {
                let reason = match failure {
                    Failure::VmLost | Failure::Broken => UNHEALTHY,
                    Failure::Interrupted => INTERRUPTED,
                    Failure::Condemned => "HealthCheckFailed",
                };
                self.set(DISRUPTION_REASON, Verdict::new(Truth::True, reason, &why));
                return Some((failure, why));
            }
        }
        None
    }

    pub(super) fn remove_if_failed(&mut self) -> Step {
        let Some((failure, why)) = self.engine.active_cluster().is_ok().then(|| self.examine()).flatten() else {
            return Ok(());
        };
        self.write_status()?;
        self.engine.tell_of(
            &self.name,
            Severity::Normal,
            "DisruptionTerminating",
            &format!("Replacing the node: {why}"),
        );
        self.delete(if failure == Failure::Interrupted { Cause::Interrupted } else { Cause::Unhealthy }, &why)
    }

    /// A node that never initialized is no part of any move, and would otherwise never expire.
    pub(super) fn expire_if_stillborn(&mut self) -> Step {
        let life = self.claim.spec.expire_after.length().filter(|_| !self.claim.status.conditions.is_true(INITIALIZED));
        let is_unused = |node: &Arc<NodeRow>| self.engine.index.tenancy(&node.metadata.name).reschedulable == 0;
        let life = life.filter(|_| self.node.as_ref().is_some_and(is_unused) && self.engine.active_cluster().is_ok());
        match life.is_some_and(|life| self.has_reached(after(self.claim.metadata.created(), life.max(SHORTEST_START))))
        {
            true => self.delete(Cause::Voluntary(Reason::Expired), "it has expired without ever being initialized"),
            false => Ok(()),
        }
    }

    /// Sets `Drifted`. Returns the annotations that would bring the claim's records up to date.
    pub(super) fn note_drift(&mut self) -> Labels {
        if self.engine.resolving.is_due {
            return Labels::default();
        }
        match drift::judge(&self.engine.index, &self.claim, self.engine.now.wall) {
            Finding::Current(records) => {
                self.status.conditions.remove(DRIFTED);
                self.has_reached(drift::catalog_counts_from(&self.claim));
                return records;
            }
            Finding::Drifted(Drift { reason, message }) => {
                self.set(DRIFTED, Verdict::new(Truth::True, reason, message))
            }
            Finding::Unknown => {}
        }
        Labels::default()
    }

    /// Sets `lastPodEventTime` and `Consolidatable`.
    pub(super) fn note_quiet(&mut self) {
        let Some(pool) = self.engine.index.pool_of(&self.claim).cloned() else { return };
        let stored = self.status.last_pod_event_time.as_ref().map(|time| time.0);
        let latest = self.memo().last_pod_event.map(|time| stored_time(time).0).max(stored);
        if latest > stored && stored.is_none_or(|stored| self.has_reached(after(stored, POD_EVENT_INTERVAL))) {
            self.status.last_pod_event_time = latest.map(stored_time);
        }
        let quiet_since = latest.or(self.status.conditions.true_since(INITIALIZED)).unwrap_or(self.engine.now.wall);
        let wait = pool.spec.disruption.consolidate_after.length().filter(|_| pool.spec.replicas.is_none());
        match wait.is_some_and(|wait| self.has_reached(after(quiet_since, wait))) {
            true => self.set(CONSOLIDATABLE, Verdict::holds(CONSOLIDATABLE)),
            false => self.status.conditions.remove(CONSOLIDATABLE),
        }
    }
}
