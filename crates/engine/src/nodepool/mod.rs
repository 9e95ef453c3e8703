//! A pool's finalizer and annotations, and what happens when it is deleted.

pub mod statics;
pub mod status;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use karpenter_capi_core::{
    api::{kind::Kind, node_pool::HASH_VERSION},
    model::{
        keys,
        names::{PoolName, Uid},
        quantity::Resources,
    },
    state::{
        fact::{Claim, Pool},
        index::{Index, is_deleted_with_nodes, is_owned_by},
    },
};
use serde_json::json;

use crate::{
    crd_deletion::{DeletedObject, is_crd_deleted},
    disruption::Disruption,
    flow::{Flow, request, request_if},
    nodepool::status::StartOutcome,
    outbox::{Message, Outbox},
    protocol::{Call, ReconcileKey},
    view::{View, pool_renames::RETIREMENT_DELAY},
};

#[derive(Default)]
pub struct NodePools {
    pools: BTreeMap<PoolName, PoolState>,
    /// What each pool's nodes add up to. It is computed at most once in a pass.
    usage: Option<BTreeMap<PoolName, Resources>>,
}

#[derive(Default)]
struct PoolState {
    /// The UID under which the pool was first seen to be deleted, and the uptime then.
    deleted: Option<(Uid, Duration)>,
    /// How the latest starts of its nodes went, the oldest first.
    starts: Vec<StartOutcome>,
}

impl NodePools {
    pub fn begin_pass(&mut self) {
        self.usage = None;
    }

    pub fn forget(&mut self, name: &PoolName) {
        self.pools.remove(name);
    }

    /// Whether the pool was deleted for its own sake, and not because our CRDs were.
    pub fn is_deletion_meant(&self, view: &View, pool: &Pool) -> bool {
        let Some(PoolState { deleted: Some((uid, seen_at)), .. }) =
            self.pools.get(pool.metadata.name.as_str())
        else {
            return false;
        };
        let since = *seen_at + RETIREMENT_DELAY;
        let is_installed = |kind| view.live_reads.is_crd_deleted(kind, since) == Some(false);
        *uid == pool.metadata.uid && is_installed(Kind::NodePool) && is_installed(Kind::NodeClaim)
    }

    /// The pools that were deleted on purpose.
    pub fn retiring(&self, view: &View) -> BTreeSet<PoolName> {
        let retiring =
            view.index.pools.iter().filter(|(_, pool)| self.is_deletion_meant(view, pool));
        retiring.map(|(name, _)| name.clone()).collect()
    }

    pub fn reconcile_metadata(
        &mut self,
        view: &View,
        out: &mut Outbox,
        disruption: &Disruption,
        pool: &Pool,
    ) -> Flow {
        let metadata = &pool.metadata;
        if !metadata.is_deleting() && !metadata.has_finalizer(keys::POOL_FINALIZER) {
            return request(Call::add_finalizer(Kind::NodePool, metadata, keys::POOL_FINALIZER));
        }
        let wanted = BTreeMap::from([
            (keys::POOL_HASH, Some(pool.spec.template_hash().to_string())),
            (keys::POOL_HASH_VERSION, Some(HASH_VERSION.to_string())),
            (keys::DISPLACED, disruption.evicted_pods.pool_annotation(&view.index, &metadata.name)),
        ]);
        if wanted.iter().any(|(key, value)| metadata.annotations.value(key) != value.as_deref()) {
            return request(Call::annotate(Kind::NodePool, metadata, wanted));
        }
        if metadata.is_deleting() { self.finalize(view, out, pool) } else { Ok(()) }
    }

    /// A deleted pool stays until its nodes are retired. If its CRD is deleted too, it goes at once
    /// and leaves its nodes running.
    fn finalize(&mut self, view: &View, out: &mut Outbox, pool: &Pool) -> Flow {
        let metadata = &pool.metadata;
        let name = PoolName::from(&metadata.name);
        let key = ReconcileKey::Pool(name.clone());
        let deleted = &mut self.pools.entry(name).or_default().deleted;
        deleted.take_if(|(uid, _)| *uid != metadata.uid);
        let (_, seen_at) = *deleted.get_or_insert((metadata.uid.clone(), view.now.uptime));
        let release = Call::release(Kind::NodePool, metadata, keys::POOL_FINALIZER);
        if view.sees_workload().is_ok() && !has_nodes(&view.index, pool) {
            return request_if(release);
        }
        let mut since = seen_at + RETIREMENT_DELAY;
        if view.now.uptime < since {
            out.queue.requeue_at(&key, since);
            since = seen_at;
        }
        let object = DeletedObject { key: &key, kind: Kind::NodePool, metadata };
        if !is_crd_deleted(view, out, object, Kind::NodePool, since)? {
            out.post(Message::PoolDeletionConfirmed);
            // `is_deletion_meant` needs this answer too.
            is_crd_deleted(view, out, object, Kind::NodeClaim, since)?;
            return Ok(());
        }
        view.watches.check_synced_or_uninstalled(Kind::NodeClaim)?;
        request_if(orphaning_a_claim(&view.index, pool))?;
        request_if(release)
    }
}

/// A Machine whose claim was lost counts too, since it is about to get another.
fn has_nodes(index: &Index, pool: &Pool) -> bool {
    index.our_claims().any(|claim| is_owned_by(claim, pool))
        || (is_deleted_with_nodes(pool) && index.has_unclaimed_machine(pool))
}

/// The patch that keeps the garbage collector from deleting one more claim along with its pool.
fn orphaning_a_claim(index: &Index, pool: &Pool) -> Option<Call> {
    let is_stored = |claim: &Claim| !claim.metadata.uid.is_empty() && !claim.metadata.is_deleting();
    let claim = &index.our_claims().find(|it| is_owned_by(it, pool) && is_stored(it))?.metadata;
    let owners: Vec<_> =
        claim.owner_references.iter().filter(|it| it.uid != pool.metadata.uid).collect();
    Some(Call::patch(Kind::NodeClaim, claim, json!({"metadata": {"ownerReferences": owners}})))
}
