//! NodeClaims that were there before us or before their pool.

use karpenter_capi_core::{
    api::{
        condition::{INITIALIZED, LAUNCHED},
        kind::Kind,
        meta::Meta,
    },
    model::keys,
    state::{fact::Claim, index::Index},
};
use serde_json::json;

use crate::{
    events::{EventReason, normal},
    flow::{Flow, request, request_if},
    nodeclaim::launch::pool_ownership,
    outbox::Outbox,
    protocol::Call,
    view::View,
};

/// Reconciles a claim that the Go provider left behind. A MachineSet owns its Machine, so we only
/// ever let go of it.
pub fn reconcile(view: &View, out: &mut Outbox, claim: &Claim) -> Flow {
    // Until the Machines have been read, a claim of ours that lost its annotation looks the same.
    view.active_cluster()?;
    let metadata = &claim.metadata;
    for node in view.index.nodes_of(claim) {
        if metadata.is_deleting() || node.metadata.is_deleting() {
            request_if(detaching(&node.metadata, claim))?;
        }
    }
    if metadata.is_deleting() {
        return request_if(Call::release(Kind::NodeClaim, metadata, keys::TERMINATION_FINALIZER));
    }
    if metadata.labels.contains(keys::INHERITED) {
        return Ok(());
    }
    let message = "Its Machine belongs to a MachineSet, so its node is left alone. Deleting this \
                   NodeClaim keeps the node; scale the MachineDeployment down to retire it";
    out.emit(view, normal(EventReason::Inherited, message).on(Kind::NodeClaim, metadata));
    let patch = json!({"metadata": {"labels": {keys::INHERITED: "true"}}});
    request(Call::patch(Kind::NodeClaim, metadata, patch))
}

/// The patch that takes the claim and our finalizer off its Node. With its owner gone, the garbage
/// collector would otherwise delete a working Node.
fn detaching(node: &Meta, claim: &Claim) -> Option<Call> {
    let mut owners = node.owner_references.clone();
    owners.retain(|owner| owner.uid != claim.metadata.uid);
    let mut finalizers = node.finalizers.clone();
    finalizers.retain(|finalizer| finalizer != keys::TERMINATION_FINALIZER);
    if owners.len() == node.owner_references.len() && finalizers.len() == node.finalizers.len() {
        return None;
    }
    let patch = json!({"metadata": {"ownerReferences": owners, "finalizers": finalizers}});
    Some(Call::patch(Kind::Node, node, patch))
}

/// The patch by which a claim that has outlived its pool joins a new pool of that name.
pub fn joining_new_pool(index: &Index, claim: &Claim) -> Option<Call> {
    let Claim { metadata, status, .. } = claim;
    let has_outlived_pool = status.conditions.is_true(LAUNCHED)
        && status.conditions.is_true(INITIALIZED)
        && metadata.annotations.contains(keys::POOL_HASH)
        && metadata.owner_references.is_empty();
    let pool = index.pool_of(claim)?;
    // A pool that is older than the claim may be orphaning it right now.
    let is_new_pool = !pool.metadata.is_deleting() && pool.metadata.created() > metadata.created();
    (has_outlived_pool && is_new_pool).then(|| pool_ownership(claim, pool))
}
