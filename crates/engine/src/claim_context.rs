//! What the components share while one NodeClaim is reconciled.

use std::sync::Arc;

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{
        condition::{ConditionUpdate, DISRUPTION_REASON, INITIALIZED, LAUNCHED, REGISTERED},
        kind::Kind,
        node_claim::NodeClaimStatus,
        node_class::Timeouts,
    },
    capi::machine::Machine,
    model::{keys, names::ClaimName},
    state::fact::{Claim, NodeRow},
};
use serde::Serialize;
use serde_json::json;

use crate::{
    events::Note,
    flow::{Flow, request, request_if},
    node_patches::reopening,
    outbox::Outbox,
    protocol::{Call, ReconcileKey},
    view::View,
};

/// The claim, its Machine and its Node, and the status that the claim should have.
pub struct ClaimContext<'a> {
    pub view: &'a View,
    pub out: &'a mut Outbox,
    pub name: &'a ClaimName,
    pub key: &'a ReconcileKey,
    pub claim: &'a Arc<Claim>,
    pub machine: Option<&'a Arc<Machine>>,
    pub node: Option<&'a Arc<NodeRow>>,
    /// Steps edit this copy, and [`Self::write_status`] stores it.
    pub status: NodeClaimStatus,
    /// Why the claim's latest call failed.
    pub last_error: Option<String>,
    /// Whether this process has created the bootstrap config. The Machine may not show it yet.
    pub has_bootstrap_config: bool,
}

impl ClaimContext<'_> {
    pub fn now(&self) -> Timestamp {
        self.view.now.wall
    }

    /// Whether the condition is true in the claim as it is stored.
    pub fn is_stored(&self, type_: &str) -> bool {
        self.claim.status.conditions.is_true(type_)
    }

    pub fn has_had_node(&self) -> bool {
        self.node.is_some() || self.claim.status.node_name.is_some()
    }

    pub fn timeouts(&self) -> Timeouts {
        self.view.timeouts(self.claim)
    }

    pub fn set(&mut self, type_: &str, update: ConditionUpdate) {
        self.status.conditions.set(type_, update, self.claim.metadata.generation, self.now());
    }

    pub fn set_true(&mut self, type_: &str) {
        self.set(type_, ConditionUpdate::holds(type_));
    }

    /// Stops to store the status, unless it is stored already.
    pub fn write_status(&mut self) -> Flow {
        let stages = [LAUNCHED, REGISTERED, INITIALIZED];
        for stage in stages {
            if self.status.conditions.get(stage).is_none() {
                let message = "an earlier stage is not complete";
                self.set(stage, ConditionUpdate::pending("AwaitingReconciliation", message));
            }
        }
        let Claim { metadata, status: stored, .. } = self.claim.as_ref();
        self.status.conditions.summarize(&stages, metadata.generation, self.now());
        request_if(Call::status(Kind::NodeClaim, metadata, stored, &self.status))
    }

    /// The patch that sets annotations on the claim. A null value removes one.
    pub fn annotate(&self, annotations: impl Serialize) -> Call {
        Call::annotate(Kind::NodeClaim, &self.claim.metadata, annotations)
    }

    pub fn emit(&mut self, note: Note) {
        self.out.emit(self.view, note.on(Kind::NodeClaim, &self.claim.metadata));
    }

    pub fn emit_on_node(&mut self, note: Note) {
        if let Some(node) = self.node {
            self.out.emit(self.view, note.on(Kind::Node, &node.metadata));
        }
    }

    pub fn emit_on_claim_and_node(&mut self, note: Note) {
        self.out.emit_on_claim_and_node(self.view, self.name, note);
    }

    /// Returns whether `moment` has come. If not, the claim is requeued for then.
    pub fn has_reached(&mut self, moment: Timestamp) -> bool {
        self.out.has_reached(self.view, self.key, moment)
    }

    /// Requeues the claim for `moment`, unless that has passed.
    pub fn requeue_at(&mut self, moment: Timestamp) {
        self.has_reached(moment);
    }

    pub fn poll(&mut self, seconds: u64) {
        self.out.poll(self.view, self.key, seconds);
    }

    /// Undoes a removal that was cancelled, in the opposite order of its steps.
    pub fn reopen(&mut self, node: &NodeRow) -> Flow {
        if let Some(patch) = reopening(node) {
            return request(Call::patch(Kind::Node, &node.metadata, patch));
        }
        self.status.conditions.remove(DISRUPTION_REASON);
        if self.claim.metadata.annotations.contains(keys::MOVE) {
            return request(self.annotate(json!({keys::MOVE: null})));
        }
        Ok(())
    }
}
