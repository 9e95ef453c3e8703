//! Checks a disruption plan against the way in which kube-scheduler would really place the pods.
//!
//! An evicted pod's replacement is bound before the controller sees it. So it goes to the least
//! allocated node that admits it, and not to where a plan would put it. A tight plan can then leave
//! a large pod without room.

use karpenter_capi_core::model::quantity::{CPU, MEMORY};

use super::one_by_one;
use crate::plan::{
    ledger::{Ledger, NodeId, RelaxedPod},
    problem::PodClassId,
};

/// In a large cluster, kube-scheduler too scores only some of the nodes for each pod.
const MAX_NODES: usize = 128;
const MAX_ROUNDS: usize = 3;

/// kube-scheduler's default `LeastAllocated` score, up to a factor: the sum of the shares of cpu
/// and memory that would be free after adding `requests`.
fn least_allocated_score(ledger: &Ledger, node: NodeId, requests: &[i64]) -> f64 {
    let problem = ledger.problem;
    let node = ledger.node(node);
    let allocatable = match problem.targets.node_at(node.target) {
        Some(view) => &view.allocatable,
        None => &problem.targets.offers[node.target].instance_type.allocatable,
    };
    let free = |dimension: usize| {
        problem.free.at(node.target)[dimension]
            .saturating_sub(node.requests[dimension])
            .saturating_sub(requests[dimension])
    };
    [CPU, MEMORY]
        .iter()
        .enumerate()
        .map(|(dimension, name)| free(dimension) as f64 / allocatable.amount(name).0.max(1) as f64)
        .sum()
}

/// The existing nodes that evicted pods are most likely to go to.
pub fn least_allocated_nodes(ledger: &Ledger) -> Vec<NodeId> {
    let open = ledger.existing_nodes().filter(|node| !ledger.is_closed(*node));
    let mut ranked: Vec<_> =
        open.map(|node| (least_allocated_score(ledger, node, &[0, 0]), node)).collect();
    ranked.sort_unstable_by(|(score_a, a), (score_b, b)| score_b.total_cmp(score_a).then(a.cmp(b)));
    ranked.into_iter().take(MAX_NODES).map(|(_, node)| node).collect()
}

/// The classes with unplaced pods, in the order in which a drain brings their successors.
fn unplaced_in_eviction_order(ledger: &Ledger) -> Vec<PodClassId> {
    let mut classes: Vec<_> =
        (0..ledger.unplaced.len()).filter(|class| ledger.unplaced[*class] > 0).collect();
    classes.sort_by_cached_key(|class| {
        let pod = ledger.problem.classes[*class].sample;
        (pod.returns_late, pod.shape.eviction_order())
    });
    classes
}

/// Places what it can on `nodes`, as kube-scheduler would during a drain.
pub fn schedule(ledger: &mut Ledger, nodes: &[NodeId]) {
    schedule_in_order(ledger, nodes, &unplaced_in_eviction_order(ledger));
}

/// The same if the pods that are hardest to place came last.
pub fn schedule_in_worst_order(ledger: &mut Ledger, nodes: &[NodeId]) {
    let mut classes = unplaced_in_eviction_order(ledger);
    classes.reverse();
    schedule_in_order(ledger, nodes, &classes);
}

fn schedule_in_order(ledger: &mut Ledger, nodes: &[NodeId], classes: &[PodClassId]) {
    let problem = ledger.problem;
    loop {
        let before = ledger.placements.len();
        for &class in classes {
            let pod = RelaxedPod::fully_relaxed(problem, class);
            let requests = &problem.classes[class].requests;
            while ledger.unplaced[class] > 0 {
                let best = nodes
                    .iter()
                    .filter(|node| ledger.admits(pod, **node))
                    .map(|node| (least_allocated_score(ledger, *node, requests), *node))
                    .max_by(|(a, _), (b, _)| a.total_cmp(b));
                let Some((_, node)) = best else { break };
                if !ledger.try_place(pod, node) {
                    break;
                }
            }
        }
        if ledger.placements.len() == before {
            return;
        }
    }
}

/// Grows the new nodes of `planned` until kube-scheduler's way of filling them leaves no pod over.
/// If some pod then has no node at all, the returned ledger shows it as unplaced.
///
/// `placeholders` has the class of each pod that exists only in plans. kube-scheduler knows nothing
/// of those, so they get only the room that is left.
pub fn grow_until_schedulable<'p, 'a>(
    start: &Ledger<'p, 'a>,
    mut planned: Ledger<'p, 'a>,
    least_allocated: &[NodeId],
    placeholders: &[PodClassId],
) -> Ledger<'p, 'a> {
    for _ in 0..MAX_ROUNDS {
        let mut ledger = start.clone();
        let used_by_plan = planned
            .placements
            .iter()
            .map(|placement| placement.node)
            .filter(|node| start.existing_nodes().contains(node));
        let mut nodes: Vec<_> = least_allocated.iter().copied().chain(used_by_plan).collect();
        for offer in planned.new_offers() {
            nodes.push(ledger.add_node(offer));
        }
        nodes.sort_unstable();
        nodes.dedup();

        for class in placeholders {
            ledger.unplaced[*class] -= 1;
        }
        schedule(&mut ledger, &nodes);
        for class in placeholders {
            ledger.unplaced[*class] += 1;
        }

        let left_over = unplaced_in_eviction_order(&ledger);
        let price_before = ledger.price();
        one_by_one::place(&mut ledger, &left_over);
        if ledger.unplaced.iter().any(|count| *count > 0) {
            return ledger;
        }
        if ledger.price() == price_before {
            return planned;
        }
        planned = ledger;
    }
    planned
}
