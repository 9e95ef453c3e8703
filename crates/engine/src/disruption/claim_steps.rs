//! What each claim of a move does: it stores the move, taints its Node, and lists its pods last.

use std::time::Duration;

use karpenter_capi_core::{
    api::{
        condition::{ConditionStatus, ConditionUpdate, DISRUPTION_REASON},
        kind::Kind,
    },
    model::{
        keys,
        taint::{Effect, Taint},
    },
    state::{
        fact::{Claim, NodeRow, Row},
        snapshot::is_retired,
    },
};
use karpenter_capi_planner::disrupt::{Reason, protection};
use serde_json::json;

use crate::{
    claim_context::ClaimContext,
    disruption::{
        Disruption,
        moves::{Approval, Phase, StoredMove},
    },
    events::{EventReason, normal},
    flow::{Flow, request, request_if},
    node_patches::{tainting, untainting},
    protocol::{Action, Call, Outcome, Reply},
    view::View,
};

/// How long a move waits for the watch after a live list has shown a pod that was not checked.
const RECHECK_DELAY: Duration = Duration::from_secs(1);

impl Disruption {
    /// Returns the claim's move once the claim may be deleted for it.
    pub fn follow_move(&mut self, cx: &mut ClaimContext) -> Flow<Option<StoredMove>> {
        let view = cx.view;
        let Some(node) = cx.node else { return Ok(None) };
        if is_retired(cx.claim) {
            return Ok(None);
        }
        if let Some(active) = self.move_of(cx.name)
            && let Some(protection) =
                protection::lasting(&view.index, cx.claim, node, active.stored.reason, cx.now())
        {
            self.cancel_move_of(view, cx.out, cx.name, &protection.into());
        }
        let Some(active) = self.move_of(cx.name) else {
            cx.reopen(node)?;
            self.mark_if_surplus(cx, node)?;
            return Ok(None);
        };
        if cx.claim.metadata.annotations.get(keys::MOVE) != Some(&active.annotation) {
            return request(cx.annotate(json!({keys::MOVE: active.annotation})));
        }
        let StoredMove { reason, summary, .. } = &active.stored;
        cx.set(
            DISRUPTION_REASON,
            ConditionUpdate::new(ConditionStatus::True, reason.as_str(), summary),
        );
        cx.write_status()?;
        request_if(tainting(node, &Taint::disrupted()))?;
        let Some(approval) = self.approval_of(view, cx.name) else { return Ok(None) };
        view.sees_all_protections()?;
        // The watch may lag, so a node's pods are read live before the node is given up.
        if !approval.listed.contains(cx.name) {
            return request(Call::new(Kind::Pod, &node.metadata.name, Action::ListOnNode));
        }
        Ok(Some(active.stored.clone()))
    }

    /// New pods would otherwise prefer a surplus node, as it is the emptiest. They would keep it from
    /// running dry, or be evicted from it soon after.
    fn mark_if_surplus(&mut self, cx: &mut ClaimContext, node: &NodeRow) -> Flow {
        let state = self.claims.entry(cx.name);
        state.surplus_until.take_if(|until| *until <= cx.view.now.uptime);
        let Some(until) = state.surplus_until else {
            return request_if(untainting(node, keys::SURPLUS_TAINT));
        };
        cx.out.queue.requeue_at(cx.key, until);
        request_if(tainting(node, &Taint::new(keys::SURPLUS_TAINT, Effect::PreferNoSchedule)))
    }

    /// Call this when the gate has allowed the deletion of one of the move's claims.
    pub fn on_drain_allowed(&mut self, cx: &mut ClaimContext, stored: &StoredMove) {
        if stored.reason == Reason::Underutilized
            && let Some(node) = cx.node
        {
            self.backoff.on_consolidation(cx.view, stored, cx.claim, &node.metadata.name);
        }
        let message = format!("{}: {}", stored.reason, stored.summary);
        cx.emit_on_claim_and_node(normal(EventReason::DisruptionTerminating, message));
    }

    fn approval_of(&self, view: &View, claim: &str) -> Option<&Approval> {
        match &self.move_of(claim)?.phase {
            Phase::ApprovedToDrain(approval) if view.now.uptime < approval.until => Some(approval),
            _ => None,
        }
    }

    /// Whether the claim's move has just found room for its pods, and a live list has shown no others.
    pub fn is_approved_to_drain(&self, view: &View, claim: &str) -> bool {
        self.approval_of(view, claim).is_some_and(|approval| approval.listed.contains(claim))
    }

    pub fn on_claim_reply(&mut self, view: &View, claim: &Claim, call: &Call, outcome: &Outcome) {
        let (Action::ListOnNode, Ok(Reply::Objects(pods))) = (&call.action, outcome) else {
            return;
        };
        if claim.metadata.is_deleting() {
            return;
        }
        let name = &claim.metadata.name;
        let id = self.claims.get(name).and_then(|state| state.move_id.as_ref());
        let Some(active) = id.and_then(|id| self.moves.get_mut(id)) else { return };
        let Phase::ApprovedToDrain(approval) = &mut active.phase else { return };
        let can_pods_object = !protection::overrides_pods(claim, active.stored.reason);
        let is_as_checked = pods.iter().all(|fact| {
            let Row::Pod(pod) = &fact.row else { return false };
            let is_protected = can_pods_object
                && protection::of_pod(&view.index, &fact.key, pod, view.now.wall).is_some();
            !is_protected && (!pod.is_reschedulable() || approval.pods.contains(&pod.uid))
        });
        if is_as_checked {
            approval.listed.insert(name.into());
        } else {
            active.phase = Phase::Waiting(view.now.uptime + RECHECK_DELAY);
        }
    }
}
