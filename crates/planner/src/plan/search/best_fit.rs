//! Packs pods onto the nodes that are there already, so that none runs out of one resource while it
//! has much of another.
//!
//! The bulk search gives a pod the first node with room. That is good enough for gaps, but not for
//! large nodes in flight whose planned pods have gone elsewhere.

use std::cmp::Reverse;

use super::place_all;
use crate::plan::{
    Effort,
    ledger::{Ledger, NodeId, RelaxedPod},
    problem::{PodClassId, capacity::POD_SLOTS},
};

/// Where the product of their numbers is larger, not every pod is tried on every node.
pub const MAX_TRIES: usize = 1_000_000;

pub fn applies(start: &Ledger) -> bool {
    let nodes = start.problem.targets.nodes;
    let pods: u32 = start.unplaced.iter().sum();
    nodes.iter().any(|node| !node.is_initialized) && pods as usize * nodes.len() <= MAX_TRIES
}

/// Whether a pod is left over that does not only stand for room.
fn leaves_real_pods(ledger: &Ledger) -> bool {
    let mut classes = ledger.problem.classes.iter().zip(&ledger.unplaced);
    classes.any(|(class, count)| *count > 0 && !class.sample.role.is_only_room())
}

/// Returns a better plan than `ledger`, if packing by best fit from `start` finds one. It is cheaper, or
/// it has a place for the pods that `ledger` leaves over.
pub fn improve<'p, 'a>(
    start: &Ledger<'p, 'a>,
    ledger: &Ledger,
    classes: &[PodClassId],
) -> Option<Ledger<'p, 'a>> {
    let left_pods = leaves_real_pods(ledger);
    if ledger.new_nodes().next().is_none() && !left_pods {
        return None;
    }
    let mut other = start.clone();
    place(&mut other, classes);
    place_all(&mut other, classes, Effort::Quick);
    let is_complete = other.unplaced.iter().all(|count| *count == 0);
    let is_cheaper = is_complete && other.price() < ledger.price();
    (is_cheaper || left_pods && !leaves_real_pods(&other)).then_some(other)
}

/// Places the pods that fit an existing node with all their preferences. `classes` has the hardest
/// first.
fn place(ledger: &mut Ledger, classes: &[PodClassId]) {
    let problem = ledger.problem;
    let mut classes = classes.to_vec();
    classes.sort_by_key(|class| {
        let class = &problem.classes[*class];
        (Reverse(class.priority()), class.levels[0].rules.is_empty())
    });
    for class in classes {
        let pod = RelaxedPod { class, level: 0 };
        while ledger.unplaced[class] > 0 {
            let admitting = ledger.existing_nodes().filter(|node| ledger.admits(pod, *node));
            let scored = admitting.map(|node| (match_with_room(ledger, node, class), node));
            let Some((_, node)) = scored.max_by(|(a, _), (b, _)| a.total_cmp(b)) else { break };
            if !ledger.try_place(pod, node) {
                break;
            }
        }
    }
}

/// How well the pod's proportions of cpu, memory and pod slots match those of the room that is left.
pub fn match_with_room(ledger: &Ledger, node: NodeId, class: PodClassId) -> f64 {
    let problem = ledger.problem;
    let node = ledger.node(node);
    let share = |amounts: &[i64], at: usize| {
        amounts[at] as f64 / problem.free.at(node.target)[at].max(1) as f64
    };
    let mut along = 0.0;
    let mut wanted_squared = 0.0;
    let mut left_squared = 0.0;
    for at in 0..=POD_SLOTS {
        let wanted = share(&problem.classes[class].requests, at);
        let left = 1.0 - share(&node.requests, at);
        along += wanted * left;
        wanted_squared += wanted * wanted;
        left_squared += left * left;
    }
    let cosine = along / (wanted_squared * left_squared).sqrt().max(f64::EPSILON);
    // Of two pods that match as well, the larger wins. The smaller fits a gap more easily later.
    cosine * wanted_squared.powf(0.01)
}
