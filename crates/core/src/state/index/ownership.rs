//! Which NodePools and NodeClaims are ours, and what each pool owns.

use std::{sync::Arc, time::Duration};

use super::{Index, claim_label, is_machine_of};
use crate::{
    api::meta::Meta,
    capi::inventory::ReadFrom,
    model::{keys, names::PoolName},
    state::fact::{Claim, Pool},
};

pub fn is_owned_by(claim: &Claim, pool: &Pool) -> bool {
    claim.metadata.owner_references.iter().any(|owner| owner.uid == pool.metadata.uid)
}

/// Whether a pool is being deleted with its nodes, as it is without `--cascade=orphan`.
pub fn is_deleted_with_nodes(pool: &Pool) -> bool {
    pool.metadata.is_deleting() && !pool.metadata.has_finalizer("orphan")
}

impl Index {
    pub fn our_pools(&self) -> impl Iterator<Item = (&PoolName, &Arc<Pool>)> {
        let is_planned_as_ours = self.offers.substitute.is_some();
        self.pools.iter().filter(move |(_, pool)| {
            is_planned_as_ours || pool.spec.template.spec.node_class_ref.is_ours()
        })
    }

    pub fn our_claims(&self) -> impl Iterator<Item = &Arc<Claim>> {
        self.claims
            .values()
            .filter(|claim| claim.spec.node_class_ref.is_ours() && !self.is_inherited(claim))
    }

    /// Whether the Go provider, whose NodeClass has the same kind, made the claim for a
    /// MachineSet's Machine.
    pub fn is_inherited(&self, claim: &Claim) -> bool {
        let Meta { labels, annotations, uid, .. } = &claim.metadata;
        if annotations.contains(keys::MACHINE) || !claim.spec.node_class_ref.is_ours() {
            return false;
        }
        // Our claims name their Machine before they get a providerID, though a claim in a file may
        // be abridged.
        let is_complete = self.inventory.origin == ReadFrom::Server && !uid.is_empty()
            || labels.contains(keys::INHERITED);
        annotations.contains(keys::GO_PROVIDER_MACHINE)
            || claim.status.provider_id.is_some() && is_complete && self.machine_of(claim).is_none()
    }

    pub fn pool_of(&self, claim: &Claim) -> Option<&Arc<Pool>> {
        self.pools.get(claim.metadata.labels.value(keys::NODE_POOL)?)
    }

    /// How long the claim's node must be of no use before it goes, if it ever does.
    pub fn removes_unused_after(&self, claim: &Claim) -> Option<Duration> {
        self.pool_of(claim)?.spec.removes_unused_after()
    }

    /// The name of the pool that launched a claim, if no such pool exists any more.
    pub fn missing_pool_of<'a>(&self, claim: &'a Claim) -> Option<&'a str> {
        let name = claim.metadata.labels.value(keys::NODE_POOL)?;
        (!self.pools.contains_key(name)).then_some(name)
    }

    /// A claim's pool, if that is being deleted and is meant to take its nodes along.
    pub fn deleted_pool_of(&self, claim: &Claim) -> Option<&Arc<Pool>> {
        self.pool_of(claim).filter(|pool| is_owned_by(claim, pool) && is_deleted_with_nodes(pool))
    }

    /// Whether one of a pool's Machines waits for its lost claim to be rebuilt.
    pub fn has_unclaimed_machine(&self, pool: &Pool) -> bool {
        self.machines.values().any(|machine| {
            let claim =
                || claim_label(&machine.metadata.labels).and_then(|name| self.claims.get(&name));
            machine.metadata.labels.get(keys::NODE_POOL) == Some(&pool.metadata.name)
                && !machine.metadata.is_deleting()
                && claim().is_none_or(|claim| !is_machine_of(machine, claim))
        })
    }
}
