//! Keeping a node whose claim is deleted although nobody meant the node to go. The node gets a new
//! claim later.

use karpenter_capi_core::{
    api::kind::Kind,
    model::{keys, names::ClaimName},
    state::{fact::Claim, index::is_owned_by},
};

use crate::{
    claim_context::ClaimContext,
    crd_deletion::{DeletedObject, is_crd_deleted},
    events::{EventReason, warning},
    flow::{Flow, request, request_if},
    node_patches::freeing,
    outbox::Outbox,
    protocol::{Action, Call, ReconcileKey},
    termination::Termination,
    view::View,
};

/// Lets the claim go without its node. This never returns `Ok`.
fn keep_node(view: &View, out: &mut Outbox, claim: &Claim, why: &str) -> Flow {
    view.sees(Kind::Node)?;
    let mut nodes = view.index.nodes_of(claim);
    nodes.extend(view.index.node_of(claim));
    for node in &nodes {
        request_if(freeing(node))?;
    }
    tracing::warn!(nodeclaim = %claim.metadata.name, "letting the claim go and keeping its node: {why}");
    if let Some(node) = nodes.first() {
        let message = format!(
            "Its NodeClaim is gone, as {why}. The node stays, and gets a new claim when it can"
        );
        out.emit(view, warning(EventReason::NodeKept, message).on(Kind::Node, &node.metadata));
    }
    request(Call::remove_finalizer(Kind::NodeClaim, &claim.metadata, keys::TERMINATION_FINALIZER))
}

impl Termination {
    /// This reads no other kinds than claims and Nodes, since our other CRDs may be gone already.
    pub fn keep_node_if_crd_is_deleted(
        &mut self,
        view: &View,
        out: &mut Outbox,
        claim: &Claim,
        kind: Kind,
    ) -> Flow {
        let metadata = &claim.metadata;
        if !metadata.is_deleting() || !metadata.has_finalizer(keys::TERMINATION_FINALIZER) {
            return Ok(());
        }
        view.sees(Kind::NodeClaim)?;
        let name = ClaimName::from(&metadata.name);
        let since = *self.state(&name).deleted_at.get_or_insert(view.now.uptime);
        let object =
            DeletedObject { key: &ReconcileKey::Claim(name), kind: Kind::NodeClaim, metadata };
        if is_crd_deleted(view, out, object, kind, since)? {
            return keep_node(view, out, claim, &format!("the {} CRD is deleted", kind.name()));
        }
        Ok(())
    }

    /// Our finalizer holds a deleted pool until its claims are gone. So if the pool is gone first, or
    /// is another pool of the same name, it was lost or restored. The garbage collector has then
    /// deleted the claim by mistake.
    pub(super) fn keep_node_if_pool_is_lost(&mut self, cx: &mut ClaimContext) -> Flow {
        let view = cx.view;
        let mut owners = cx.claim.metadata.owner_references.iter();
        let Some(owner) = owners.find(|owner| owner.kind == Kind::NodePool.name()) else {
            return Ok(());
        };
        // The watch may still show the pool from before, or may not show its deletion yet.
        if !self.state(cx.name).has_read_pool {
            return request(Call::new(Kind::NodePool, &owner.name, Action::Get));
        }
        let has_pool = !view.live_reads.is_confirmed(cx.key, Kind::NodePool.into(), &owner.name)
            && view.index.pool_of(cx.claim).is_some_and(|pool| is_owned_by(cx.claim, pool));
        let may_have_vm = match cx.machine {
            Some(machine) => !machine.metadata.is_deleting(),
            // The watch of Machines may be behind.
            None => cx.node.is_some_and(|node| node.is_ready),
        };
        if has_pool || !may_have_vm {
            return Ok(());
        }
        keep_node(view, cx.out, cx.claim, "its NodePool was lost")
    }
}
