//! A claim's part in being removed of our own accord: by a move, or with its pool.

use std::{sync::Arc, time::Duration};

use serde_json::json;

use super::{Cause, Pass};
use crate::{
    api::{
        condition::{DISRUPTION_REASON, INITIALIZED, Truth, Verdict},
        kind::Kind,
    },
    disrupt::protection,
    engine::{
        Engine, Halt, Step,
        disruption::{Fault, Phase},
        make,
        pools::is_owned_by,
        protocol::{Action, Call, Severity},
    },
    model::{keys, names::ClaimName, taint::Taint},
    state::fact::{Fact, NodeRow, Pool, Row},
};

const BUDGET_POLL_SECONDS: u64 = 2;

impl Pass<'_> {
    /// Waits until the deleted pool's budget has room for this node.
    pub(super) fn await_budget(&mut self, pool: &Pool) -> Step {
        let is_counted = self.claim.status.conditions.get(DISRUPTION_REASON).is_some() || self.memo().move_id.is_some();
        if !is_counted && !self.memo().has_turn {
            if !self.engine.take_from_budget(pool) {
                // Claims that wait are woken together, so that the pool is counted once for all.
                let next = (self.engine.now.uptime.as_secs() / BUDGET_POLL_SECONDS + 1) * BUDGET_POLL_SECONDS;
                self.engine.agenda.wake(&self.subject, Duration::from_secs(next));
                return Err(Halt::Wait);
            }
            self.memo().has_turn = true;
        }
        Ok(())
    }

    /// Its pool, if that is being deleted and is meant to take its nodes along.
    pub(super) fn deleted_pool(&self) -> Option<Arc<Pool>> {
        let pool = self.engine.index.pool_of(&self.claim).filter(|pool| is_owned_by(&self.claim, pool));
        pool.filter(|pool| pool.metadata.is_deleting() && !pool.metadata.has_finalizer("orphan")).cloned()
    }

    /// A node that serves no pods costs the budget nothing to lose.
    pub(super) fn is_serving(&self) -> bool {
        self.claim.status.conditions.is_true(INITIALIZED) && self.node.as_ref().is_some_and(|node| node.is_ready)
    }

    pub(super) fn follow_deleted_pool(&mut self) -> Step {
        let Some(pool) = self.deleted_pool() else { return Ok(()) };
        if self.is_serving() {
            self.await_budget(&pool)?;
        }
        self.delete(Cause::PoolDeleted, "its NodePool is being deleted")
    }

    pub(super) fn follow_move(&mut self) -> Step {
        let Some(node) = self.node.clone() else { return Ok(()) };
        let Some(underway) = self.engine.move_of(&self.name) else { return self.keep(&node) };
        let (order, stored) = (underway.order.clone(), underway.stored.clone());
        let is_cleared = matches!(underway.phase, Phase::Cleared { until, .. } if self.engine.now.uptime < until);
        if let Some(why) =
            protection::by_annotation(&self.engine.index, &self.claim, &node, order.reason, self.engine.now.wall)
        {
            self.engine.call_off(&order.id, Fault::Nobody, &why);
            return self.keep(&node);
        }
        if self.claim.metadata.annotations.get(keys::MOVE) != Some(&stored) {
            return Err(Call::annotate(Kind::NodeClaim, &self.claim.metadata, json!({keys::MOVE: stored})).into());
        }
        let reason = format!("{:?}", order.reason);
        self.set(DISRUPTION_REASON, Verdict::new(Truth::True, &reason, &order.summary));
        self.write_status()?;
        make(tainting(&node, json!({})))?;
        if !is_cleared {
            return Ok(());
        }
        self.engine.sees_all_protections()?;
        if !self.memo().has_listed_pods {
            return Err(Call::new(Kind::Pod, &node.metadata.name, Action::ListOnNode).into());
        }
        self.engine.put_on_probation(&order.id, &self.claim, &node.metadata.name);
        self.engine.tell_of(
            &self.name,
            Severity::Normal,
            "DisruptionTerminating",
            &format!("{reason}: {}", order.summary),
        );
        self.delete(Cause::Voluntary(order.reason), &order.summary)
    }

    /// Undoes a removal that was called off, in the opposite order.
    fn keep(&mut self, node: &NodeRow) -> Step {
        make(untainting(node, keys::DISRUPTED_TAINT))?;
        self.status.conditions.remove(DISRUPTION_REASON);
        let metadata = &self.claim.metadata;
        make(
            metadata
                .annotations
                .contains(keys::MOVE)
                .then(|| Call::annotate(Kind::NodeClaim, metadata, json!({keys::MOVE: null}))),
        )
    }
}

impl Engine {
    /// The watch may lag, so a node's pods are read live before it is given up.
    pub(super) fn pods_listed(&mut self, name: &ClaimName, live: &[Fact]) {
        let (Some(underway), Some(claim)) = (self.move_of(name), self.index.claims.get(name)) else { return };
        let Phase::Cleared { pods, .. } = &underway.phase else { return };
        let heeds_pods = !protection::overrides_pods(claim, underway.order.reason);
        let is_as_checked = live.iter().all(|fact| match &fact.row {
            Row::Pod(pod) => {
                (!pod.is_reschedulable() || pods.contains(&pod.uid)) && !(heeds_pods && pod.is_protected(self.now.wall))
            }
            _ => false,
        });
        match is_as_checked {
            true => self.claims.entry(name.clone()).or_default().has_listed_pods = true,
            false => {
                self.set_phase(&underway.order.id.clone(), Phase::Waiting(self.now.uptime + Duration::from_secs(1)))
            }
        }
    }
}

pub(super) fn untainting(node: &NodeRow, key: &str) -> Option<Call> {
    let taints: Vec<_> = node.taints.iter().filter(|taint| taint.key != key).collect();
    node.has_taint(key).then(|| Call::patch(Kind::Node, &node.metadata, json!({"spec": {"taints": taints}})))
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
