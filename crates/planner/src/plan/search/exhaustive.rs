//! A branch-and-bound search for plans with only a few pods.
//!
//! It tries every order and every placement, up to a counted amount of work. The heuristic plan is
//! its first bound, so the result is never worse than that plan.

use std::cmp::Reverse;

use karpenter_capi_core::model::price::Price;
use rustc_hash::FxHashSet;

use crate::plan::{
    ledger::{Ledger, NodeId, RelaxedPod},
    problem::{
        PodClassId,
        targets::{TargetId, TargetSet},
    },
};

const MAX_PODS: usize = 8;
/// One unit of work is about the cost of looking at one offer or node.
const MAX_WORK: usize = 6_000_000;

/// The quality of a plan. Fields compare in order, and less is better.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Score {
    /// How many pods are unplaced at each priority, from the highest priority down.
    unplaced: Vec<u32>,
    price: Price,
    nodes: usize,
}

impl Score {
    fn of(ledger: &Ledger, priorities: &[i32]) -> Self {
        let unplaced_at = |priority: &i32| {
            let classes = ledger.problem.classes.iter().zip(&ledger.unplaced);
            classes.filter(|(class, _)| class.priority() == *priority).map(|(_, count)| count).sum()
        };
        Self {
            unplaced: priorities.iter().map(unplaced_at).collect(),
            price: ledger.price(),
            nodes: ledger.new_nodes().count(),
        }
    }

    fn places_all(&self) -> bool {
        self.unplaced.iter().all(|count| *count == 0)
    }
}

/// A pod to place. It keeps the relaxation level and the pool weight that the heuristic plan gave
/// it, because a lower price is no reason to give up either.
struct PodToPlace {
    pod: RelaxedPod,
    min_weight: i32,
    is_placed: bool,
}

/// Each node in use, with the class and relaxation level of each of its pods.
type StateKey = Vec<(TargetId, Vec<(PodClassId, usize)>)>;

struct Search<'p, 'a> {
    ledger: Ledger<'p, 'a>,
    pods: Vec<PodToPlace>,
    /// The pods' distinct priorities, highest first.
    priorities: Vec<i32>,
    best: Ledger<'p, 'a>,
    best_score: Score,
    /// The ledger's placements before this one were made before the search.
    first_placement: usize,
    visited: FxHashSet<StateKey>,
    work: usize,
}

/// Returns `found`, or a better plan that also continues from `start`.
pub fn improve<'p, 'a>(start: Ledger<'p, 'a>, found: Ledger<'p, 'a>) -> Ledger<'p, 'a> {
    let problem = start.problem;
    if start.unplaced.iter().map(|count| *count as usize).sum::<usize>() > MAX_PODS {
        return found;
    }
    let first_placement = start.placements.len();
    let mut pods = Vec::new();
    for placement in &found.placements[first_placement..] {
        let min_weight = if found.existing_nodes().contains(&placement.node) {
            highest_weight_for(&start, placement.pod)
        } else {
            problem.weight(found.node(placement.node).target)
        };
        pods.push(PodToPlace { pod: placement.pod, min_weight, is_placed: false });
    }
    for (class, count) in found.unplaced.iter().enumerate() {
        for _ in 0..*count {
            let pod = RelaxedPod::fully_relaxed(problem, class);
            pods.push(PodToPlace { pod, min_weight: i32::MIN, is_placed: false });
        }
    }
    let mut priorities: Vec<_> =
        pods.iter().map(|it| problem.classes[it.pod.class].priority()).collect();
    priorities.sort_by_key(|priority| Reverse(*priority));
    priorities.dedup();
    let best_score = Score::of(&found, &priorities);
    let mut search = Search {
        ledger: start,
        pods,
        priorities,
        best: found,
        best_score,
        first_placement,
        visited: FxHashSet::default(),
        work: 0,
    };
    search.descend();
    search.best
}

/// The highest weight among the pools that could launch a node for the pod.
fn highest_weight_for(ledger: &Ledger, pod: RelaxedPod) -> i32 {
    let partitions = ledger.problem.partitions.iter();
    let offers =
        partitions.filter_map(|partition| ledger.offers_admitting(pod, None, partition).next());
    offers.map(|offer| ledger.problem.weight(offer)).max().unwrap_or(i32::MIN)
}

impl Search<'_, '_> {
    /// The key is the same whatever the order in which pods were placed and nodes were added.
    fn state_key(&self) -> StateKey {
        let mut placements: Vec<_> = self.ledger.placements[self.first_placement..]
            .iter()
            .map(|placement| (placement.node, (placement.pod.class, placement.pod.level)))
            .collect();
        placements.sort_unstable();
        let mut key: StateKey = placements
            .chunk_by(|(a, _), (b, _)| a == b)
            .map(|on_node| {
                let (node, _) = on_node[0];
                (self.ledger.node(node).target, on_node.iter().map(|(_, pod)| *pod).collect())
            })
            .collect();
        key.sort_unstable();
        key
    }

    /// The cheapest offer that admits the pod, and each dearer one that takes less of some quota.
    fn offers_to_try(
        &mut self,
        pod: RelaxedPod,
        node: Option<NodeId>,
        partition: &TargetSet,
    ) -> Vec<TargetId> {
        let problem = self.ledger.problem;
        self.work += problem.targets.offers.len() / 4 + 20;
        let max_offers = if problem.quotas.all.is_empty() { 1 } else { usize::MAX };
        let mut offers = Vec::new();
        for offer in self.ledger.offers_admitting(pod, node, partition).take(max_offers) {
            self.work += 1;
            if !offers.iter().any(|cheaper| problem.quotas.charges_no_more(*cheaper, offer)) {
                offers.push(offer);
            }
        }
        offers
    }

    /// Tries every way to continue from the ledger's state, and leaves the ledger as it was.
    fn descend(&mut self) {
        let score = Score::of(&self.ledger, &self.priorities);
        let best = &self.best_score;
        let cannot_win =
            best.places_all() && (score.price, score.nodes) >= (best.price, best.nodes);
        if cannot_win || self.work > MAX_WORK || !self.visited.insert(self.state_key()) {
            return;
        }
        self.work += 100;
        if score < *best {
            self.work += self.ledger.existing_nodes().len();
            self.best = self.ledger.clone();
            self.best_score = score;
        }
        for index in 0..self.pods.len() {
            let PodToPlace { pod, min_weight, is_placed } = self.pods[index];
            if is_placed {
                continue;
            }
            let equal_pod_was_tried = self.pods[..index].iter().any(|earlier| {
                !earlier.is_placed && earlier.pod == pod && earlier.min_weight == min_weight
            });
            if !equal_pod_was_tried {
                self.pods[index].is_placed = true;
                self.try_every_node(pod, min_weight);
                self.pods[index].is_placed = false;
            }
            // Without topology rules, the order only decides which pods are left over. So once all
            // pods are known to fit, one order is enough.
            if self.best_score.places_all() && self.ledger.problem.topology.counters.is_empty() {
                return;
            }
        }
    }

    fn try_node(&mut self, pod: RelaxedPod, node: NodeId) {
        self.work += 4;
        if self.ledger.try_place(pod, node) {
            self.descend();
            self.ledger.undo_placement();
        }
    }

    /// Tries the pod on each existing node, on each planned node after resizing, and on a new node.
    fn try_every_node(&mut self, pod: RelaxedPod, min_weight: i32) {
        let problem = self.ledger.problem;
        for node in self.ledger.existing_nodes() {
            self.try_node(pod, node);
        }
        let new_nodes: Vec<_> = self.ledger.new_nodes().collect();
        for node in new_nodes {
            let current = self.ledger.node(node).target;
            if problem.weight(current) < min_weight {
                continue;
            }
            for offer in self.offers_to_try(pod, Some(node), problem.partition_of(current)) {
                self.ledger.resize(node, offer);
                self.try_node(pod, node);
                self.ledger.resize(node, current);
            }
        }
        for partition in &problem.partitions {
            if partition.first().is_none_or(|offer| problem.weight(offer) < min_weight) {
                continue;
            }
            for offer in self.offers_to_try(pod, None, partition) {
                let node = self.ledger.add_node(offer);
                self.try_node(pod, node);
                self.ledger.discard(node);
            }
        }
    }
}
