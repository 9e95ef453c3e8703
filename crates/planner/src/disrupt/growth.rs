//! What a scale-up that has not fully arrived keeps from being disrupted.

use std::collections::{BTreeMap, BTreeSet};

use karpenter_capi_core::{
    api::condition::{INITIALIZED, REGISTERED},
    model::{Text, keys, names::NamespacedName},
    state::{controller::Workload, index::Index},
};

use super::candidates::Candidate;

/// A pool is growing while over this share of its nodes is starting.
const MAX_STARTING_SHARE: f64 = 0.1;
/// It is growing until its last node has come, while over this share of all pods waits to be spread.
const MAX_SPREADING_SHARE: f64 = 0.02;

#[derive(Default)]
struct Nodes {
    /// These were launched for pending pods, and take none yet.
    starting: usize,
    all: usize,
}

#[derive(Default)]
pub struct Growth {
    pools: BTreeMap<Option<Text>, Nodes>,
    /// The workloads that spread over zones and have pending pods, while any node is starting.
    spreading: BTreeSet<Workload>,
    /// The share of all pods that those pending pods make up.
    spreading_share: f64,
}

impl Growth {
    pub(super) fn of(index: &Index) -> Self {
        let mut growth = Self::default();
        for claim in index.our_claims().filter(|claim| !claim.metadata.is_deleting()) {
            let is_for_pods = !claim.metadata.annotations.contains(keys::REPLACES);
            let conditions = &claim.status.conditions;
            let is_held =
                || index.live_node(claim).is_some_and(|it| it.has_taint(keys::HOLD_TAINT));
            let is_closed =
                !conditions.is_true(REGISTERED) || !conditions.is_true(INITIALIZED) && is_held();
            let pool = claim.metadata.labels.get(keys::NODE_POOL).cloned();
            let nodes = growth.pools.entry(pool).or_default();
            nodes.starting += usize::from(is_for_pods && is_closed);
            nodes.all += 1;
        }
        if growth.pools.values().any(|nodes| nodes.starting > 0) {
            let pending = index.pending.iter().filter_map(|key| index.pods.get(key));
            let spreading: Vec<_> = pending.filter(|pod| pod.shape.must_spread_widely()).collect();
            growth.spreading_share = spreading.len() as f64 / index.present_pods().max(1) as f64;
            growth.spreading = spreading.iter().filter_map(|pod| index.workload_of(pod)).collect();
        }
        growth
    }

    /// Whether room that looks spare in the node's pool is about to be used. One zone that lacks a
    /// node keeps the pods of a spread out of all zones, and they then need more room than any plan.
    pub(super) fn may_need_room_of(&self, node: &Candidate) -> bool {
        let pool = node.claim.metadata.labels.get(keys::NODE_POOL).cloned();
        self.pools.get(&pool).is_some_and(|Nodes { starting, all }| {
            *starting as f64 > *all as f64 * MAX_STARTING_SHARE
                || *starting > 0 && self.spreading_share > MAX_SPREADING_SHARE
        })
    }

    /// A pod of the node whose spread is not complete. Plans count its pending replicas as if they
    /// ran, so they would send its successor to a zone that kube-scheduler does not allow yet.
    pub(super) fn spreading_pod_on(
        &self,
        index: &Index,
        node: &Candidate,
    ) -> Option<NamespacedName> {
        if self.spreading.is_empty() {
            return None;
        }
        let (key, _) = index.pods_on(&node.node.metadata.name).find(|(_, pod)| {
            pod.shape.must_spread_widely()
                && index.workload_of(pod).is_some_and(|it| self.spreading.contains(&it))
        })?;
        Some(key.clone())
    }
}
