//! Taking a pod through its [handover](karpenter_capi_core::state::handover) to a successor.

use karpenter_capi_core::{
    api::kind::Kind,
    model::{keys, names::NamespacedName},
    state::{
        handover::{Handover, HandoverStep},
        pod::PodRow,
    },
};
use serde_json::{Value, json};

use crate::{
    claim_context::ClaimContext,
    events::{EventReason, normal, warning},
    flow::{Flow, Yield, request},
    outbox::Outbox,
    protocol::{Action, Call, ReconcileKey},
    termination::{Termination, facts::authorize_unclaimed, gate::Request},
    view::View,
};

/// The successor is another object, whose changes do not enqueue this one.
const POLL_SECONDS: u64 = 1;

/// The status subresource takes labels and annotations too. Through it, we need no permission that
/// could change what a pod runs.
fn relabelling(key: &NamespacedName, pod: &PodRow, hash: Value, record: Value) -> Call {
    let metadata = json!({
        "uid": pod.uid,
        "labels": {keys::POD_TEMPLATE_HASH: hash},
        "annotations": {keys::HANDOVER: record},
    });
    let action = Action::PatchStatus(json!({"metadata": metadata}));
    Call { source: Kind::Pod.into(), key: key.clone(), action }
}

pub fn detaching(key: &NamespacedName, pod: &PodRow, handover: &Handover) -> Call {
    relabelling(key, pod, Value::Null, json!(handover).to_string().into())
}

pub fn restoring(key: &NamespacedName, pod: &PodRow) -> Option<Call> {
    let hash = &pod.handover.as_ref()?.pod_template_hash;
    Some(relabelling(key, pod, json!(hash), Value::Null))
}

impl Termination {
    /// Call this when nothing but these pods keeps the gate from letting the claim go.
    pub(super) fn begin_handovers(&mut self, cx: &mut ClaimContext) {
        let Some(node) = cx.node else { return };
        for (key, pod) in cx.view.index.pods_on(&node.metadata.name) {
            if cx.view.index.starts_before_evict(pod) {
                self.handovers_due.insert(key.clone());
                cx.out.queue.enqueue(ReconcileKey::Handover(key.clone()));
            }
        }
    }

    pub fn reconcile_handover(
        &mut self,
        view: &View,
        out: &mut Outbox,
        key: &NamespacedName,
    ) -> Flow {
        let index = &view.index;
        let is_due = self.handovers_due.remove(key);
        let Some(pod) = index.pods.get(key) else { return Ok(()) };
        if is_due && let Some(handover) = index.new_handover(pod, view.now.wall) {
            let message = "Its node is about to go. It runs on until its successor is Ready";
            out.emit_on_pod(view, key, normal(EventReason::StartingSuccessor, message));
            return request(detaching(key, pod, &handover));
        }
        let Some(step) = index.handover_step(pod, view.now.wall) else { return Ok(()) };
        let own_key = ReconcileKey::Handover(key.clone());
        out.poll(view, &own_key, POLL_SECONDS);
        match step {
            HandoverStep::Wait => Err(Yield::Wait),
            HandoverStep::Evict | HandoverStep::Delete => {
                request(authorize_unclaimed(view, &own_key, Request::HandedOverPod(key))?)
            }
            HandoverStep::Restore => {
                if pod.handover.as_ref().is_some_and(|it| it.is_overdue(view.now.wall)) {
                    let message = "Its successor did not become Ready in time, so it stays";
                    out.emit_on_pod(view, key, warning(EventReason::DisruptionBlocked, message));
                }
                request(restoring(key, pod).ok_or(Yield::Wait)?)
            }
        }
    }
}
