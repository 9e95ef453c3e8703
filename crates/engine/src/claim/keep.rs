//! Keeping a node whose claim is deleted though nobody meant the node to go. It gets a new claim later.

use karpenter_capi_core::{
    api::{
        condition::{INITIALIZED, LAUNCHED},
        kind::Kind,
    },
    model::{keys, names::ClaimName},
    state::{
        fact::{Claim, NodeRow},
        index::is_owned_by,
    },
};
use karpenter_capi_planner::plan::draft;
use serde_json::json;

use super::{Pass, moving::reopening};
use crate::{
    Engine, Step, make,
    protocol::{Action, Call, Event, ReconcileKey, Severity},
};

/// The patch that leaves a Node working without us. One that is deleted keeps our finalizer, or its pods would go
/// with it undrained.
pub fn freeing(node: &NodeRow) -> Option<Call> {
    let mut free = node.clone();
    free.metadata
        .owner_references
        .retain(|owner| !keys::NODE_OWNERS.contains(&owner.kind.as_str()));
    let mut reopened = None;
    if !node.metadata.is_deleting() {
        free.metadata.finalizers.retain(|finalizer| finalizer != keys::TERMINATION_FINALIZER);
        free.taints.retain(|taint| taint.key != keys::HOLD_TAINT);
        reopened = reopening(&free);
    }
    if free == *node && reopened.is_none() {
        return None;
    }
    let mut patch = reopened.unwrap_or_else(|| json!({"spec": {"taints": free.taints}}));
    patch["metadata"]["finalizers"] = json!(free.metadata.finalizers);
    patch["metadata"]["ownerReferences"] = json!(free.metadata.owner_references);
    Some(Call::patch(Kind::Node, &node.metadata, patch))
}

impl Engine {
    /// Lets the claim go without its node. It never returns `Ok`.
    fn keep_node(&mut self, claim: &Claim, why: &str) -> Step {
        self.feeds.current(&Kind::Node.into())?;
        let nodes = self
            .index
            .nodes_of(claim)
            .into_iter()
            .chain(self.index.node_of(claim))
            .collect::<Vec<_>>();
        for node in &nodes {
            make(freeing(node))?;
        }
        tracing::warn!(nodeclaim = %claim.metadata.name, "letting the claim go and keeping its node: {why}");
        if let Some(node) = nodes.first() {
            let message = format!(
                "Its NodeClaim is gone, as {why}. The node stays, and gets a new claim when it can"
            );
            self.tell(Event::on(
                Kind::Node,
                &node.metadata,
                Severity::Warning,
                "NodeKept",
                message,
            ));
        }
        Err(Call::remove_finalizer(Kind::NodeClaim, &claim.metadata, keys::TERMINATION_FINALIZER)
            .into())
    }

    /// It needs no other kind than claims and Nodes, since our other CRDs may be gone already.
    pub(super) fn keep_node_if_crd_is_deleted(&mut self, claim: &Claim, kind: Kind) -> Step {
        if !claim.metadata.is_deleting()
            || !claim.metadata.has_finalizer(keys::TERMINATION_FINALIZER)
        {
            return Ok(());
        }
        self.feeds.current(&Kind::NodeClaim.into())?;
        let name = ClaimName::from(&claim.metadata.name);
        let since =
            *self.claims.entry(name.clone()).or_default().deleted_at.get_or_insert(self.now.uptime);
        if self.is_crd_deleted(
            &ReconcileKey::Claim(name),
            (Kind::NodeClaim, &claim.metadata),
            kind,
            since,
        )? {
            return self.keep_node(claim, &format!("the {} CRD is deleted", kind.name()));
        }
        Ok(())
    }
}

impl Pass<'_> {
    /// Our finalizer holds a deleted pool until its claims are gone. So if the pool is gone first, or is another of
    /// the same name, it was lost or restored, and the garbage collector has deleted the claim by mistake.
    pub(super) fn keep_node_if_pool_is_lost(&mut self) -> Step {
        let claim = self.claim.clone();
        let Some(owner) =
            claim.metadata.owner_references.iter().find(|owner| owner.kind == "NodePool")
        else {
            return Ok(());
        };
        // The watch may still show the pool from before, or not show its deletion yet.
        make(
            (!self.memo().has_read_pool)
                .then(|| Call::new(Kind::NodePool, &owner.name, Action::Get)),
        )?;
        let is_absent = self.engine.is_confirmed(&self.subject, Kind::NodePool.into(), &owner.name);
        let is_there = !is_absent
            && self.engine.index.pool_of(&claim).is_some_and(|pool| is_owned_by(&claim, pool));
        let may_have_vm = match &self.machine {
            Some(machine) => !machine.metadata.is_deleting(),
            // The watch of Machines may be behind.
            None => self.node.as_ref().is_some_and(|node| node.is_ready),
        };
        if is_there || !may_have_vm {
            return Ok(());
        }
        self.engine.keep_node(&claim, "its NodePool was lost")
    }

    /// A claim that has outlived its pool joins a new one of that name. An older pool may be orphaning it right now.
    pub(super) fn join_new_pool(&mut self) -> Step {
        let Claim { metadata, status, .. } = &*self.claim;
        let is_free = [LAUNCHED, INITIALIZED].iter().all(|stage| status.conditions.is_true(stage))
            && metadata.annotations.contains(keys::POOL_HASH)
            && metadata.owner_references.is_empty();
        let pool = self.engine.index.pool_of(&self.claim).filter(|pool| {
            is_free && !pool.metadata.is_deleting() && pool.metadata.created() > metadata.created()
        });
        let Some(pool) = pool else { return Ok(()) };
        let patch = json!({"metadata": {"ownerReferences": draft::bare(pool, "").metadata.owner_references}});
        Err(Call::patch(Kind::NodeClaim, metadata, patch).into())
    }
}
