//! Static pools: which nodes to add, and which to give up.

use std::sync::Arc;

use jiff::Timestamp;
use karpenter_capi_core::{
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

use super::{Reason, protection};
use crate::plan::{PlannedClaim, cheapest_nodes};

/// A larger pool is filled in parts, so that one pass stays short.
const MAX_AT_ONCE: usize = 250;

/// A static pool as it stands.
pub struct StaticPool<'a> {
    index: &'a Index,
    pool: &'a Pool,
    /// The claims that count towards `replicas`.
    standing: Vec<&'a Arc<Claim>>,
    replicas: usize,
    /// How many more claims `limits.nodes` allows. Those being deleted count against it.
    pub headroom: usize,
}

impl<'a> StaticPool<'a> {
    /// `None` for a pool that is not static or not usable, and while one of its Machines waits for its claim.
    pub fn of(
        index: &'a Index,
        pool: &'a Pool,
        is_leaving: impl Fn(&Claim) -> bool,
    ) -> Option<Self> {
        let is_usable =
            !pool.metadata.is_deleting() && pool.spec.template.spec.node_class_ref.is_ours();
        let replicas = pool
            .spec
            .replicas
            .filter(|_| is_usable && pool.spec.validate().is_ok())?
            .try_into()
            .ok()?;
        if index.has_unclaimed_machine(pool) {
            return None;
        }
        let own = index.our_claims().filter(|claim| {
            claim.metadata.labels.get(keys::NODE_POOL) == Some(&pool.metadata.name)
        });
        let mut standing: Vec<_> = own.collect();
        let limit = pool
            .spec
            .limits
            .get(NODES)
            .map_or(usize::MAX, |limit| limit.whole_units().try_into().unwrap_or(0));
        let headroom = limit.saturating_sub(standing.len());
        standing.retain(|claim| !claim.metadata.is_deleting() && !is_leaving(claim));
        Some(Self { index, pool, standing, replicas, headroom })
    }

    pub fn missing(&self) -> usize {
        self.replicas.saturating_sub(self.standing.len() + self.unclaimed_nodes())
    }

    /// The pool's working Nodes whose claim is lost, and whose Machine the watch may not show yet.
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
        self.standing.len() > self.replicas
    }

    /// The claims to delete: those that have been chosen already, and then those that cost least to lose.
    pub fn surplus(&self, now: Timestamp) -> Vec<ClaimName> {
        let mut ranked = if self.is_above_replicas() { self.standing.clone() } else { Vec::new() };
        ranked.sort_by_cached_key(|claim| {
            // A claim that has just been rebuilt has no status, so its Machine and its Node speak for it.
            let (index, node) = (self.index, self.index.node_of(claim));
            let node_usage =
                node.as_ref().map(|node| index.node_usage(&node.metadata.name)).unwrap_or_default();
            let age = now.duration_since(claim.metadata.created()).as_secs_f64();
            let life = claim.spec.expire_after.length();
            let life_left =
                life.map_or(1.0, |life| (1.0 - age / life.as_secs_f64().max(1.0)).clamp(0.0, 1.0));
            let is_protected = node.as_ref().is_some_and(|node| {
                protection::any(index, claim, node, Reason::Empty, now).is_some()
            });
            (
                !is_retired(claim),
                index.machine_of(claim).map(|machine| machine.provider_id.is_some()),
                node.is_some(),
                is_protected,
                node.is_some_and(|node| node.is_ready),
                node_usage.reschedulable > 0,
                (node_usage.eviction_cost * life_left).to_bits(),
            )
        });
        ranked.truncate(self.standing.len().saturating_sub(self.replicas));
        ranked.iter().map(|claim| (&claim.metadata.name).into()).collect()
    }

    /// Up to `count` of the cheapest nodes that the pool allows, in its emptiest zones. `bare` is from the index.
    pub fn new_nodes(&self, bare: Snapshot, count: usize) -> Result<Vec<PlannedClaim>, String> {
        let class = self
            .index
            .ready_class(&self.pool.spec.template.spec.node_class_ref)
            .map_err(|it| it.message)?;
        if self.headroom == 0 {
            return Err("spec.limits.nodes leaves no room for another node".into());
        }
        let pool = PoolView {
            limits: Resources::default(),
            ..PoolView::of(self.pool, &class.menus, Resources::default())
        };
        let full = |claim: &&Arc<Claim>| NodeView {
            claim: Some((&claim.metadata.name).into()),
            labels: claim.metadata.labels.clone(),
            ..NodeView::default()
        };
        let snapshot =
            Snapshot { pools: vec![pool], nodes: self.standing.iter().map(full).collect(), ..bare };
        cheapest_nodes(snapshot, &Resources::default(), count.min(self.headroom).min(MAX_AT_ONCE))
    }
}
