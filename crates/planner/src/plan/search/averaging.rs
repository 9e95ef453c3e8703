//! Packs pods that cannot be steered to a node as if they were all of their average size.
//!
//! kube-scheduler hands each node a random draw of the pods that spread over zones. A node that is
//! sized for a few chosen pods would then strand much of its room. So the bulk search merges those
//! pod sets before packing, and afterwards deals the real pods out over the packed nodes.

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use crate::plan::{
    ledger::{Ledger, NodeId, RelaxedPod},
    pack::{PodSet, PodSetId},
    problem::{Problem, capacity::POD_SLOTS},
};

/// The average cpu and memory are padded by this much, for the gaps that a random draw leaves.
const PADDING_PERCENT: i128 = 3;
/// If the packed nodes refuse more than this share of the real pods, the average has misled.
const MAX_REFUSED_SHARE: f64 = 0.125;

fn should_average(problem: &Problem, set: &PodSet) -> bool {
    problem.snapshot.policy.leaves_slack
        && problem.classes[set.pod.class].sample.shape.must_spread_widely()
        && !set.pod.related_counters(problem).any(|counter| problem.topology.is_per_node(counter))
        && set.requests[POD_SLOTS + 1..].iter().all(|amount| *amount == 0)
}

fn average(sets: &[&PodSet]) -> PodSet {
    let first = sets[0];
    let count: u32 = sets.iter().map(|set| set.count).sum();
    let padded_mean = |dimension: usize| {
        let total: i128 = sets
            .iter()
            .map(|set| i128::from(set.requests[dimension]) * i128::from(set.count))
            .sum();
        let padding = if dimension < POD_SLOTS { PADDING_PERCENT } else { 0 };
        let padded = total * (100 + padding) / 100 / i128::from(count.max(1));
        // The result never exceeds the largest pod, which may only just fit the largest offer.
        let largest = sets.iter().map(|set| set.requests[dimension]).max().unwrap_or(0);
        largest.min(padded.try_into().unwrap_or(i64::MAX))
    };
    PodSet {
        pod: first.pod,
        companions: Vec::new(),
        count,
        offers: first.offers.clone(),
        requests: (0..first.requests.len()).map(padded_mean).collect(),
    }
}

pub struct Merged {
    /// The sets to pack.
    pub sets: Vec<PodSet>,
    /// For each of the given sets, the one that it became part of.
    pub merged_into: Vec<PodSetId>,
}

pub fn keep_apart(sets: &[PodSet]) -> Merged {
    Merged {
        sets: sets.iter().map(|set| average(&[set])).collect(),
        merged_into: (0..sets.len()).collect(),
    }
}

pub fn merge(problem: &Problem, sets: &[PodSet]) -> Merged {
    let mut merged = IndexMap::<_, Vec<_>, FxBuildHasher>::default();
    let mut merged_into = Vec::with_capacity(sets.len());
    for (id, set) in sets.iter().enumerate() {
        // A set with its own id in the key stays by itself.
        let own_id = if should_average(problem, set) { None } else { Some(id) };
        let entry = merged.entry((&set.offers, own_id));
        merged_into.push(entry.index());
        entry.or_default().push(set);
    }
    Merged { sets: merged.values().map(|sets| average(sets)).collect(), merged_into }
}

/// The pods of one set that the packer put on one node.
#[derive(Clone)]
struct NodeShare {
    node: NodeId,
    packed: u32,
    /// How many pods have been handed to the node so far.
    placed: u32,
}

impl NodeShare {
    fn progress(&self) -> f64 {
        (f64::from(self.placed) + 0.5) / f64::from(self.packed)
    }
}

/// The nodes that the packer chose for the pods of one set.
#[derive(Clone, Default)]
pub struct PackedShares {
    shares: Vec<NodeShare>,
    /// Whether the set was merged from several.
    pub is_averaged: bool,
}

impl PackedShares {
    pub fn add(&mut self, node: NodeId, packed: u32) {
        self.shares.push(NodeShare { node, packed, placed: 0 });
    }

    /// Proposes one of the nodes for the pod. The pod stays unplaced if the ledger refuses it.
    pub fn place(&mut self, ledger: &mut Ledger, pod: RelaxedPod) {
        if self.is_averaged {
            // Pods are dealt out in turn, so that each node gets its share of every class.
            let admitting = self.shares.iter_mut().filter(|share| ledger.admits(pod, share.node));
            let furthest_behind = admitting.min_by(|a, b| a.progress().total_cmp(&b.progress()));
            if let Some(share) = furthest_behind
                && ledger.try_place(pod, share.node)
            {
                share.placed += 1;
            }
        } else if let Some(share) = self.shares.last_mut() {
            ledger.try_place(pod, share.node);
            share.placed += 1;
            if share.placed >= share.packed {
                self.shares.pop();
            }
        }
    }
}

/// How the pods of averaged sets fared on the nodes that were packed for them.
pub struct Dealt {
    packed: u32,
    placed: u32,
}

impl Dealt {
    pub fn of(sets: &[PackedShares]) -> Self {
        let shares = sets.iter().filter(|set| set.is_averaged).flat_map(|set| &set.shares);
        Self {
            packed: shares.clone().map(|share| share.packed).sum(),
            placed: shares.map(|share| share.placed).sum(),
        }
    }

    /// A node for a few pods sees no average: it may hold two average pods, and only one real one.
    pub fn is_far_from_average(&self) -> bool {
        f64::from(self.placed) < f64::from(self.packed) * (1.0 - MAX_REFUSED_SHARE)
    }
}
