//! A claim's part in a move.

use std::time::Duration;

use karpenter_capi_core::{
    api::{
        condition::{ConditionUpdate, DISRUPTION_REASON, Truth},
        kind::Kind,
    },
    model::{
        keys,
        names::ClaimName,
        taint::{self, Taint},
    },
    state::{
        fact::{Claim, Fact, NodeRow, Row},
        snapshot::is_retired,
    },
};
use karpenter_capi_planner::disrupt::protection;
use serde_json::{Value, json};

use super::{Cause, Pass};
use crate::{
    Engine, Step,
    disruption::{Fault, Phase},
    make,
    protocol::{Action, Call, Severity},
};

/// The value that we give the label which keeps load balancers off a draining Node.
pub(super) const DRAINING: &str = "karpenter";

impl Pass<'_> {
    pub(super) fn follow_move(&mut self) -> Step {
        let Some(node) = self.node.clone().filter(|_| !is_retired(&self.claim)) else {
            return Ok(());
        };
        let Some(underway) = self.engine.move_of(&self.name) else { return self.reopen(&node) };
        let (order, stored) = (underway.order.clone(), underway.stored.clone());
        let is_cleared = matches!(underway.phase, Phase::Cleared { until, .. } if self.engine.now.uptime < until);
        if let Some(why) = protection::lasting(
            &self.engine.index,
            &self.claim,
            &node,
            order.reason,
            self.engine.now.wall,
        ) {
            self.engine.call_off(&order.id, Fault::Nobody, &why.to_string());
            return self.reopen(&node);
        }
        if self.claim.metadata.annotations.get(keys::MOVE) != Some(&stored) {
            return Err(Call::annotate(
                Kind::NodeClaim,
                &self.claim.metadata,
                json!({keys::MOVE: stored}),
            )
            .into());
        }
        let reason = format!("{:?}", order.reason);
        self.set(DISRUPTION_REASON, ConditionUpdate::new(Truth::True, &reason, &order.summary));
        self.write_status()?;
        make(tainting(&node))?;
        if !is_cleared {
            return Ok(());
        }
        self.engine.sees_all_protections()?;
        if !self.memo().has_listed_pods {
            return Err(Call::new(Kind::Pod, &node.metadata.name, Action::ListOnNode).into());
        }
        let (_, deletion) = self.condemn(Cause::Voluntary(order.reason), &order.summary)?;
        self.engine.put_on_probation(&order.id, &self.claim, &node.metadata.name);
        let message = format!("{reason}: {}", order.summary);
        self.engine.tell_of(&self.name, Severity::Normal, "DisruptionTerminating", &message);
        Err(deletion.into())
    }

    /// Undoes a removal that was called off, in the opposite order.
    pub(super) fn reopen(&mut self, node: &NodeRow) -> Step {
        make(reopening(node).map(|patch| Call::patch(Kind::Node, &node.metadata, patch)))?;
        self.status.conditions.remove(DISRUPTION_REASON);
        let metadata = &self.claim.metadata;
        let has_move = metadata.annotations.contains(keys::MOVE);
        make(has_move.then(|| Call::annotate(Kind::NodeClaim, metadata, json!({keys::MOVE: null}))))
    }
}

impl Engine {
    /// Whether its move has found room for its pods just now, and a live list has shown no others.
    pub(crate) fn is_cleared_to_go(&self, claim: &Claim) -> bool {
        let name = claim.metadata.name.as_str();
        let phase = self.move_of(name).map(|underway| &underway.phase);
        matches!(phase, Some(Phase::Cleared { until, .. }) if self.now.uptime < *until)
            && self.claims.get(name).is_some_and(|memo| memo.has_listed_pods)
    }

    /// The watch may lag, so a node's pods are read live before it is given up.
    pub(super) fn pods_listed(&mut self, name: &ClaimName, live: &[Fact]) {
        let (Some(underway), Some(claim)) = (self.move_of(name), self.index.claims.get(name))
        else {
            return;
        };
        let Phase::Cleared { pods, .. } = &underway.phase else { return };
        let heeds_pods = !protection::overrides_pods(claim, underway.order.reason);
        let is_as_checked = live.iter().all(|fact| {
            let Row::Pod(pod) = &fact.row else { return false };
            let is_protected = heeds_pods
                && protection::of_pod(&self.index, &fact.key, pod, self.now.wall).is_some();
            (!pod.is_reschedulable() || pods.contains(&pod.uid)) && !is_protected
        });
        if is_as_checked {
            self.claims.entry(name.clone()).or_default().has_listed_pods = true;
        } else {
            self.set_phase(
                &underway.order.id.clone(),
                Phase::Waiting(self.now.uptime + Duration::from_secs(1)),
            );
        }
    }
}

pub(super) fn untainting(node: &NodeRow, key: &str) -> Option<Call> {
    let taints: Vec<_> = node.taints.iter().filter(|taint| taint.key != key).collect();
    node.has_taint(key)
        .then(|| Call::patch(Kind::Node, &node.metadata, json!({"spec": {"taints": taints}})))
}

/// The patch that undoes what a move or a drain has done to a Node, if there is anything to undo.
pub(super) fn reopening(node: &NodeRow) -> Option<Value> {
    let taints: Vec<_> =
        node.taints.iter().filter(|taint| taint.key != keys::DISRUPTED_TAINT).collect();
    let mut patch = json!({"spec": {"taints": taints}});
    if node.metadata.labels.value(keys::EXCLUDE_FROM_LOAD_BALANCERS) == Some(DRAINING) {
        patch["metadata"]["labels"] = json!({keys::EXCLUDE_FROM_LOAD_BALANCERS: null});
        patch["spec"]["unschedulable"] = Value::Null;
        return Some(patch);
    }
    node.has_taint(keys::DISRUPTED_TAINT).then_some(patch)
}

pub(super) fn closed_taints(node: &NodeRow) -> Vec<Taint> {
    let mut taints = node.taints.clone();
    taint::merge(&mut taints, [&Taint::disrupted()]);
    taints
}

/// The patch that closes a node to new pods, unless that is done.
pub(super) fn tainting(node: &NodeRow) -> Option<Call> {
    let taints = closed_taints(node);
    (taints != node.taints)
        .then(|| Call::patch(Kind::Node, &node.metadata, json!({"spec": {"taints": taints}})))
}
