//! Decides which placements are proposed to the ledger, and in which order.
//!
//! [`solve`] takes these steps:
//!
//! 1. [`in_flight`] gives nodes that are still starting the pods that they were launched for.
//! 2. [`bundles`] and then [`one_by_one`] place the pods that must share a node or a volume.
//! 3. [`bulk`] places the other pods with the bin packer, and `one_by_one` takes what is left over.
//! 4. [`best_fit`] tries to make better use of nodes in flight, and [`exhaustive`] looks for a better
//!    plan if there are only a few pods.
//! 5. [`zones`] and [`spot`] spread the new nodes over zones and instance types.
//!
//! [`scheduler_simulation`] is not one of the steps. Disruption uses it to check a finished plan.

mod averaging;
pub mod best_fit;
mod bulk;
mod bundles;
mod exhaustive;
mod headroom;
pub mod in_flight;
mod one_by_one;
pub mod scheduler_simulation;
mod spot;
mod zones;

use std::cmp::Reverse;

use karpenter_capi_core::model::quantity::Resources;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    ledger::{Ledger, NodeId, RelaxedPod},
    pack::Effort,
    problem::{
        PodClassId, Problem,
        capacity::{dominant_share, fits},
        targets::{TargetId, TargetSet},
        topology::{CountTest, CounterId},
    },
};

/// Places as many of the ledger's unplaced pods as it can, at the lowest price that it finds.
pub fn solve<'p, 'a>(mut start: Ledger<'p, 'a>, effort: Effort) -> Ledger<'p, 'a> {
    let problem = start.problem;
    let classes = hardest_first(&start);
    in_flight::place_as_promised(&mut start);
    let is_acted_on = matches!(effort, Effort::Rough | Effort::Thorough);
    let fresh = (is_acted_on && best_fit::applies(&start)).then(|| start.clone());
    in_flight::place_as_planned(&mut start);

    let mut ledger = start.clone();
    place_all(&mut ledger, &classes, effort);
    if has_priority_inversion(&ledger, &classes) {
        ledger = start.clone();
        let priority = |class: &PodClassId| problem.classes[*class].priority();
        let mut end = 0;
        for same_priority in classes.chunk_by(|a, b| priority(a) == priority(b)) {
            // Higher priorities are tried again, because one of their pods may have been waiting
            // for a pod of lower priority to be placed.
            end += same_priority.len();
            place_all(&mut ledger, &classes[..end], effort);
        }
    }
    if let Some(fresh) = &fresh {
        for from in [&start, fresh] {
            ledger = best_fit::improve(from, &ledger, &classes).unwrap_or(ledger);
        }
    }
    if effort == Effort::Thorough {
        ledger = exhaustive::improve(start, ledger);
    }
    // Changing a node's zone or size can make room for a pod that was left over.
    loop {
        zones::balance(&mut ledger);
        spot::diversify(&mut ledger);
        if !place_leftovers(&mut ledger, &classes) {
            return ledger;
        }
    }
}

/// The classes with unplaced pods, sorted by priority, then by fewest offers, then by size. Pods
/// that only an existing node can take have no offers, so they come first within their priority.
fn hardest_first(ledger: &Ledger) -> Vec<PodClassId> {
    let problem = ledger.problem;
    let targets = &problem.targets;
    let mut largest = problem.free.vector(&Resources::default());
    for target in 0..targets.len() {
        for (max, free) in largest.iter_mut().zip(problem.free.at(target)) {
            *max = (*max).max(*free);
        }
    }
    let mut offer_counts = FxHashMap::default();
    let mut classes: Vec<_> =
        (0..problem.classes.len()).filter(|class| ledger.unplaced[*class] > 0).collect();
    classes.sort_by_cached_key(|class| {
        let class = &problem.classes[*class];
        let allowed = class.allowed_when_relaxed();
        let offer_count = *offer_counts
            .entry(allowed.id())
            .or_insert_with(|| allowed.bits().count_ones(..targets.offers.len()));
        // Floats that are not negative sort like their bits.
        let size = dominant_share(&class.requests, &largest).to_bits();
        (Reverse(class.priority()), offer_count, Reverse(size))
    });
    classes
}

/// Whether a quota keeps a pod out although a pod of lower priority was placed.
fn has_priority_inversion(ledger: &Ledger, classes: &[PodClassId]) -> bool {
    let priority = |class: PodClassId| ledger.problem.classes[class].priority();
    let placed = ledger.placements.iter().map(|placement| priority(placement.pod.class));
    let Some(lowest_placed) = placed.min() else { return false };
    classes.iter().any(|&class| {
        ledger.unplaced[class] > 0
            && lowest_placed < priority(class)
            && is_blocked_by_quota(ledger, class)
    })
}

fn is_blocked_by_quota(ledger: &Ledger, class: PodClassId) -> bool {
    let Problem { targets, free, quotas, classes, .. } = ledger.problem;
    let class = &classes[class];
    targets.offers_in(class.allowed_when_relaxed()).any(|offer| {
        fits(&class.requests, free.at(offer)) && !quotas.affords(&ledger.balance, offer)
    })
}

/// The counters of the class's affinity terms, required or preferred, with the hostname key.
fn same_node_affinities(problem: &Problem, class: PodClassId) -> impl Iterator<Item = CounterId> {
    let rules = problem.classes[class].levels[0].rules.iter();
    rules
        .filter(|rule| matches!(rule.test, CountTest::AtLeastOne { .. }))
        .map(|rule| rule.counter)
        .filter(|counter| problem.topology.is_per_node(*counter))
}

fn place_all(ledger: &mut Ledger, classes: &[PodClassId], effort: Effort) {
    let problem = ledger.problem;
    let affinity_counters: FxHashSet<_> =
        classes.iter().flat_map(|class| same_node_affinities(problem, *class)).collect();
    // The packer knows nothing of pods that must share a node, or that share a volume.
    let (colocated, packable): (Vec<_>, Vec<_>) = classes.iter().partition(|id| {
        let class = &problem.classes[**id];
        same_node_affinities(problem, **id).next().is_some()
            || !class.shared_volumes.is_empty()
            || class.counters.iter().any(|counter| affinity_counters.contains(counter))
    });
    bundles::place(ledger, &colocated, effort);
    one_by_one::place(ledger, &colocated);
    // A round leaves pods over when a quota runs out. The next one finds other domains for them.
    for _ in 0..=problem.snapshot.pools.len() {
        if !bulk::place(ledger, &packable, effort) {
            break;
        }
    }
    shrink_nodes(ledger);
    while place_leftovers(ledger, classes) {}
}

/// Returns whether any pod was placed.
fn place_leftovers(ledger: &mut Ledger, classes: &[PodClassId]) -> bool {
    let before = ledger.placements.len();
    one_by_one::place(ledger, classes);
    let placed_any = ledger.placements.len() > before;
    if placed_any {
        shrink_nodes(ledger);
    }
    placed_any
}

/// Calls `place` for each class in turn, until no class can place a pod. Then the classes with pods
/// left go to their next relaxation level, and the turns start again.
fn place_with_relaxation(
    ledger: &mut Ledger,
    classes: &[PodClassId],
    mut place: impl FnMut(&mut Ledger, RelaxedPod),
) {
    let problem = ledger.problem;
    let mut queue: Vec<_> = classes.iter().map(|&class| RelaxedPod { class, level: 0 }).collect();
    let mut is_worth_trying = vec![true; problem.classes.len()];
    loop {
        let mut placed_any = false;
        queue.retain(|pod| {
            let before = ledger.unplaced[pod.class];
            if before > 0 && is_worth_trying[pod.class] {
                place(ledger, *pod);
            }
            let placed = ledger.unplaced[pod.class] < before;
            placed_any |= placed;
            // Only a topology rule can turn from no to yes as other pods are placed.
            is_worth_trying[pod.class] = placed || !pod.constraints(problem).rules.is_empty();
            ledger.unplaced[pod.class] > 0
        });
        if placed_any {
            continue;
        }
        let mut relaxed_any = false;
        for pod in &mut queue {
            if pod.level < problem.classes[pod.class].last_level() {
                pod.level += 1;
                is_worth_trying[pod.class] = true;
                relaxed_any = true;
            }
        }
        if !relaxed_any {
            return;
        }
    }
}

/// The offers `among` a set, cheapest first, that hold a planned node's pods within the quotas. The
/// caller must still mind the topology rules.
fn substitutes<'l>(
    ledger: &'l Ledger,
    node: NodeId,
    among: &'l TargetSet,
) -> impl Iterator<Item = TargetId> + 'l {
    let Problem { targets, free, quotas, .. } = ledger.problem;
    let node = ledger.node(node);
    targets.offers_in(among).filter(move |offer| {
        node.allowed.contains(*offer)
            && fits(&node.requests, free.at(*offer))
            && quotas.blocking(&ledger.balance, *offer, Some(node.target)).is_none()
    })
}

/// Discards the empty new nodes, and changes each other one to the cheapest offer that would do.
fn shrink_nodes(ledger: &mut Ledger) {
    let problem = ledger.problem;
    let newest_first: Vec<_> = ledger.new_nodes().rev().collect();
    for node in newest_first {
        if ledger.node(node).pod_count == 0 {
            ledger.discard(node);
            continue;
        }
        let partition = problem.partition_of(ledger.node(node).target);
        let cheapest = substitutes(ledger, node, partition).next();
        if let Some(offer) = cheapest {
            ledger.resize(node, offer);
        }
    }
}
