//! Static pools: which nodes to add, and which to remove.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::condition::DRIFTED,
    model::{
        keys,
        names::ClaimName,
        quantity::{NODES, Resources},
    },
    state::{
        fact::{Claim, NodeRow, Pool},
        index::Index,
        pools::PoolView,
        snapshot::{NodeView, Snapshot, is_retired},
    },
};

use crate::{
    disrupt::{Reason, candidates::expiry, protection},
    plan::{PlannedClaim, cheapest_nodes},
};

/// A larger pool is filled in parts, so that one pass of the engine stays short.
const MAX_LAUNCHES_AT_ONCE: usize = 250;

/// A pool with `spec.replicas`, and the claims that it has now.
pub struct StaticPool<'a> {
    index: &'a Index,
    pool: &'a Pool,
    /// The claims that count towards `replicas`.
    members: Vec<&'a Arc<Claim>>,
    replicas: usize,
    /// How many more claims `limits.nodes` allows. Claims that are being deleted count against it.
    pub headroom: usize,
}

pub fn is_in_pool(claim: &Claim, pool: &Pool) -> bool {
    claim.metadata.labels.get(keys::NODE_POOL) == Some(&pool.metadata.name)
}

/// The claims that `replacement` was launched to replace, as far as they still exist.
pub fn replaced_by<'a>(
    index: &'a Index,
    replacement: &'a Claim,
) -> impl Iterator<Item = &'a Arc<Claim>> {
    let names = replacement.metadata.annotations.value(keys::REPLACES).unwrap_or_default();
    names.split(", ").filter_map(|name| index.claims.get(name))
}

/// Whether the reason holds for the claim, and is one for which a static pool replaces a node.
fn must_be_replaced(claim: &Claim, reason: Reason, now: Timestamp) -> bool {
    match reason {
        Reason::Drifted => claim.status.conditions.is_true(DRIFTED),
        Reason::Expired => expiry(claim).is_some_and(|end| end <= now),
        Reason::Empty | Reason::Underutilized => false,
    }
}

/// For each drifted or expired claim that already has a replacement in the pool, that replacement.
///
/// The link outlasts a move that is cancelled. Otherwise the old node would go as a surplus, past
/// budgets and protections.
pub fn replacements<'a>(
    index: &'a Index,
    pool: &Pool,
    now: Timestamp,
) -> BTreeMap<ClaimName, &'a Claim> {
    let mut found = BTreeMap::new();
    for new in index.our_claims() {
        if new.metadata.is_deleting() || !is_in_pool(new, pool) {
            continue;
        }
        for old in replaced_by(index, new) {
            if Reason::ALL.into_iter().any(|reason| must_be_replaced(old, reason, now)) {
                found.insert((&old.metadata.name).into(), new.as_ref());
            }
        }
    }
    found
}

impl<'a> StaticPool<'a> {
    /// Returns `None` for a pool that is not static or not usable, and while one of its Machines
    /// waits for a claim. Claims for which `is_leaving` holds do not count towards `replicas`.
    pub fn of(
        index: &'a Index,
        pool: &'a Pool,
        is_leaving: impl Fn(&Claim) -> bool,
    ) -> Option<Self> {
        let replicas = usize::try_from(pool.spec.replicas?).ok()?;
        let is_usable = !pool.metadata.is_deleting()
            && pool.spec.template.spec.node_class_ref.is_ours()
            && pool.spec.validate().is_ok();
        if !is_usable || index.has_unclaimed_machine(pool) {
            return None;
        }
        let mut members: Vec<_> = index.our_claims().filter(|it| is_in_pool(it, pool)).collect();
        let limit = match pool.spec.limits.get(NODES) {
            Some(limit) => usize::try_from(limit.whole_units()).unwrap_or(0),
            None => usize::MAX,
        };
        let headroom = limit.saturating_sub(members.len());
        members.retain(|claim| !claim.metadata.is_deleting() && !is_leaving(claim));
        Some(Self { index, pool, members, replicas, headroom })
    }

    pub fn missing(&self) -> usize {
        self.replicas.saturating_sub(self.members.len() + self.unclaimed_nodes())
    }

    /// Counts the pool's Ready Nodes whose claim is lost. The watch may not show their Machines yet.
    pub fn unclaimed_nodes(&self) -> usize {
        let is_unclaimed = |node: &&Arc<NodeRow>| {
            let labels = &node.metadata.labels;
            labels.get(keys::NODE_POOL) == Some(&self.pool.metadata.name)
                && labels.contains(keys::NODE_CLAIM)
                && node.is_ready
                && !node.metadata.is_deleting()
                && self.index.claim_of(node).is_none()
        };
        self.index.nodes.values().filter(is_unclaimed).count()
    }

    pub fn is_above_replicas(&self) -> bool {
        self.members.len() > self.replicas
    }

    /// The claims that are beyond `replicas`.
    pub fn surplus(&self, now: Timestamp) -> Vec<ClaimName> {
        self.surplus_including(now, |_| false)
    }

    /// The claims that are beyond `replicas`, first of all those for which `is_going` holds.
    pub fn surplus_including(
        &self,
        now: Timestamp,
        is_going: impl Fn(&Claim) -> bool,
    ) -> Vec<ClaimName> {
        if !self.is_above_replicas() {
            return Vec::new();
        }
        let mut ranked = self.members.clone();
        ranked.sort_by_cached_key(|claim| (!is_going(claim), self.removal_order(claim, now)));
        ranked.truncate(self.members.len() - self.replicas);
        ranked.iter().map(|claim| (&claim.metadata.name).into()).collect()
    }

    /// Claims that were chosen already sort first, and then those that cost least to lose. A claim
    /// that has just been rebuilt has no status, so this goes by its Machine and its Node.
    fn removal_order(&self, claim: &Claim, now: Timestamp) -> impl Ord + use<> {
        let index = self.index;
        let node = index.node_of(claim);
        let node = node.as_deref();
        let usage = node.map(|node| index.node_usage(&node.metadata.name)).unwrap_or_default();
        let age = now.duration_since(claim.metadata.created()).as_secs_f64();
        let life_left = match claim.spec.expire_after.length() {
            Some(life) => (1.0 - age / life.as_secs_f64().max(1.0)).clamp(0.0, 1.0),
            None => 1.0,
        };
        let is_protected =
            node.is_some_and(|it| protection::any(index, claim, it, Reason::Empty, now).is_some());
        (
            !is_retired(claim),
            index.machine_of(claim).map(|machine| machine.provider_id.is_some()),
            node.is_some(),
            is_protected,
            node.is_some_and(|node| node.is_ready),
            usage.reschedulable > 0,
            (usage.eviction_cost * life_left).to_bits(),
        )
    }

    /// Plans up to `count` of the cheapest nodes that the pool allows, in its emptiest zones.
    /// `bare` is the index's [`Index::bare_snapshot`].
    pub fn new_nodes(&self, bare: Snapshot, count: usize) -> Result<Vec<PlannedClaim>, String> {
        let class_ref = &self.pool.spec.template.spec.node_class_ref;
        let class = self.index.ready_class(class_ref).map_err(|not_ready| not_ready.message)?;
        if self.headroom == 0 {
            return Err("spec.limits.nodes leaves no room for another node".into());
        }
        let mut pool = PoolView::of(self.pool, &class.instance_type_sets, Resources::default());
        pool.limits = Resources::default();
        // The members count for the spread over zones, and offer no room.
        let as_full_node = |claim: &&Arc<Claim>| NodeView {
            claim: Some((&claim.metadata.name).into()),
            labels: claim.metadata.labels.clone(),
            ..NodeView::default()
        };
        let nodes = self.members.iter().map(as_full_node).collect();
        let count = count.min(self.headroom).min(MAX_LAUNCHES_AT_ONCE);
        cheapest_nodes(Snapshot { pools: vec![pool], nodes, ..bare }, &Resources::default(), count)
    }
}
