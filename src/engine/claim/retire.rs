//! Removing nodes of our own accord, within their pool's budgets: empty ones, and those of a deleted pool.

use std::time::Duration;

use serde_json::json;

use super::Pass;
use crate::{
    api::{
        condition::{CONSOLIDATABLE, DISRUPTION_REASON, INITIALIZED, Truth, Verdict, stored_time},
        kind::Kind,
    },
    engine::{
        Halt, Step, make,
        pools::is_owned_by,
        protocol::{Action, Call, Severity},
    },
    model::{budget::DisruptionReason, duration::after, keys, taint::Taint},
    state::{
        fact::{NodeRow, Pool},
        pod::Protection,
    },
};

/// How long a node must stay removable before it is removed.
const VALIDATION: Duration = Duration::from_secs(15);
/// For a binding that the scheduler decided on just before it saw our taint.
const SETTLING: Duration = Duration::from_millis(500);
const POD_EVENT_INTERVAL: Duration = Duration::from_secs(10);
const BUDGET_POLL_SECONDS: u64 = 2;

/// How far the removal of a node has got, once a budget has allowed it.
#[derive(Clone, Copy, PartialEq)]
pub enum Removal {
    Allowed,
    TaintedAt(Duration),
    /// A live list showed the tainted node to be empty.
    Verified,
}

impl Pass<'_> {
    pub(super) fn await_budget(&mut self, pool: &Pool, reason: DisruptionReason) -> Step {
        if self.memo().removal.is_none() {
            if !self.engine.take_from_budget(pool, reason) {
                // Claims that wait are woken together, so that the pool is counted once for all.
                let next = (self.engine.now.uptime.as_secs() / BUDGET_POLL_SECONDS + 1) * BUDGET_POLL_SECONDS;
                self.engine.agenda.wake(&self.subject, Duration::from_secs(next));
                return Err(Halt::Wait);
            }
            self.memo().removal = Some(Removal::Allowed);
        }
        Ok(())
    }

    /// Its pool, if that is being deleted and is meant to take its nodes along.
    pub(super) fn deleted_pool(&self) -> Option<Pool> {
        let pool = self.engine.pool_of(&self.claim).filter(|pool| is_owned_by(&self.claim, pool));
        pool.filter(|pool| pool.metadata.is_deleting() && !pool.metadata.has_finalizer("orphan")).cloned()
    }

    /// A node that serves no pods costs the budget nothing to lose.
    pub(super) fn is_serving(&self) -> bool {
        self.claim.status.conditions.is_true(INITIALIZED) && self.node.as_ref().is_some_and(|node| node.is_ready)
    }

    pub(super) fn follow_deleted_pool(&mut self) -> Step {
        let Some(pool) = self.deleted_pool() else { return Ok(()) };
        if self.is_serving() {
            self.await_budget(&pool, DisruptionReason::Drifted)?;
        }
        self.delete("nodepool_deleted", "its NodePool is being deleted")
    }

    /// Sets `lastPodEventTime` and `Consolidatable`, and returns the latter.
    fn is_consolidatable(&mut self, pool: &Pool) -> bool {
        let stored = self.status.last_pod_event_time.as_ref().map(|time| time.0);
        let latest = self.memo().last_pod_event.map(|time| stored_time(time).0).max(stored);
        if latest > stored && stored.is_none_or(|stored| self.has_reached(after(stored, POD_EVENT_INTERVAL))) {
            self.status.last_pod_event_time = latest.map(stored_time);
        }
        let quiet_since = latest.or(self.status.conditions.true_since(INITIALIZED)).unwrap_or(self.engine.now.wall);
        let wait = pool.spec.disruption.consolidate_after.length().filter(|_| pool.spec.replicas.is_none());
        let is_due = wait.is_some_and(|wait| self.has_reached(after(quiet_since, wait)));
        if is_due {
            self.set(CONSOLIDATABLE, Verdict::holds(CONSOLIDATABLE))
        } else {
            self.status.conditions.remove(CONSOLIDATABLE)
        }
        is_due
    }

    /// Why an otherwise empty node must stay, and until when at the latest.
    fn protection(&mut self, node: &NodeRow) -> Option<String> {
        if [&node.metadata, &self.claim.metadata]
            .iter()
            .any(|it| it.annotations.value(keys::DO_NOT_DISRUPT) == Some("true"))
        {
            return Some(format!("it has the annotation {}", keys::DO_NOT_DISRUPT));
        }
        let (index, now) = (&self.engine.index, self.engine.now.wall);
        let blocker = index.pods_on(&node.metadata.name).find_map(|(key, pod)| {
            if let (true, Protection::Until(end)) = (pod.is_protected(now), pod.protection) {
                return Some((format!("pod {key} has the annotation {}", keys::DO_NOT_DISRUPT), end));
            }
            let guards: Vec<_> =
                index.guards_of(pod).filter(|_| pod.is_drainable(now) && pod.deleted.is_none()).collect();
            let (guard, _) = guards
                .iter()
                .find(|(_, it)| guards.len() > 1 || !it.allows_now && (pod.is_ready || !it.lets_unhealthy_go))?;
            Some((format!("PodDisruptionBudget {guard} protects pod {key}"), after(now, VALIDATION)))
        });
        blocker.map(|(why, look_again)| {
            self.has_reached(look_again);
            why
        })
    }

    fn is_removable(&mut self, pool: &Pool, node: &NodeRow) -> bool {
        let is_consolidatable = self.is_consolidatable(pool);
        let is_empty = !self.engine.index.pods_on(&node.metadata.name).any(|(_, pod)| pod.is_reschedulable());
        if !is_consolidatable || !is_empty || self.machine.is_none() || self.engine.active_cluster().is_err() {
            return false;
        }
        if let Some(why) = self.protection(node) {
            self.tell_node(Severity::Normal, "DisruptionBlocked", format!("The node is empty, but {why}"));
            return false;
        }
        true
    }

    pub(super) fn remove_if_empty(&mut self) -> Step {
        let Some(node) = self.node.clone() else { return Ok(()) };
        let pool =
            self.engine.pool_of(&self.claim).filter(|pool| pool.spec.template.spec.node_class_ref.is_ours()).cloned();
        let Some(pool) = pool.filter(|pool| self.is_removable(pool, &node)) else {
            self.memo().empty_since = None;
            return self.keep(&node);
        };
        let uptime = self.engine.now.uptime;
        let memo = self.memo();
        let due = (*memo.empty_since.get_or_insert(uptime) + VALIDATION).max(memo.shielded_until);
        if uptime < due {
            self.engine.agenda.wake(&self.subject, due);
            return self.keep(&node);
        }
        if node.is_ready {
            self.await_budget(&pool, DisruptionReason::Empty)?;
        } else if !self.engine.allows_any(&pool, DisruptionReason::Empty) {
            // A node that is not Ready already counts as disrupted, and would otherwise block its own removal.
            self.engine.wake_in(&self.subject, VALIDATION);
            return self.keep(&node);
        }
        self.set(DISRUPTION_REASON, Verdict::new(Truth::True, "Empty", "the node is empty"));
        self.write_status()?;
        make(tainting(&node, json!({})))?;
        match self.memo().removal {
            Some(Removal::Verified) => {
                let price = self
                    .claim
                    .metadata
                    .annotations
                    .value(keys::PRICE)
                    .map(|price| format!(", saving {price} per hour"));
                let message = format!("Removing the node: it is empty{}", price.unwrap_or_default());
                self.tell_node(Severity::Normal, "DisruptionTerminating", &message);
                self.tell(Severity::Normal, "DisruptionTerminating", message);
                self.delete("empty", "its node is empty")
            }
            Some(Removal::TaintedAt(at)) if uptime >= at + SETTLING => {
                Err(Call::new(Kind::Pod, &node.metadata.name, Action::ListOnNode).into())
            }
            Some(Removal::TaintedAt(at)) => {
                self.engine.agenda.wake(&self.subject, at + SETTLING);
                Err(Halt::Wait)
            }
            Some(Removal::Allowed) | None => {
                self.memo().removal = Some(Removal::TaintedAt(uptime));
                self.engine.wake_in(&self.subject, SETTLING);
                Err(Halt::Wait)
            }
        }
    }

    /// Undoes a removal that was called off, or that a restart cut short.
    fn keep(&mut self, node: &NodeRow) -> Step {
        self.memo().removal = None;
        if node.taints.iter().any(|taint| taint.key == keys::DISRUPTED_TAINT) {
            let taints: Vec<_> = node.taints.iter().filter(|taint| taint.key != keys::DISRUPTED_TAINT).collect();
            return Err(Call::patch(Kind::Node, &node.metadata, json!({"spec": {"taints": taints}})).into());
        }
        self.status.conditions.remove(DISRUPTION_REASON);
        Ok(())
    }
}

/// The patch that closes a node to new pods and gives it `labels`, unless that is done.
pub(super) fn tainting(node: &NodeRow, labels: serde_json::Value) -> Option<Call> {
    let mut taints = node.taints.clone();
    crate::model::taint::merge(&mut taints, [&Taint::disrupted()]);
    let is_labelled =
        labels.as_object().is_none_or(|labels| labels.keys().all(|key| node.metadata.labels.contains(key)));
    (taints != node.taints || !is_labelled).then(|| {
        Call::patch(Kind::Node, &node.metadata, json!({"metadata": {"labels": labels}, "spec": {"taints": taints}}))
    })
}
