//! Playing kube-scheduler. An evicted pod's successor is bound before we see it, so it goes to the emptiest node
//! that will have it, and not where a plan would put it.

use karpenter_capi_core::model::quantity::{CPU, MEMORY};

use super::careful;
use crate::plan::{
    ledger::{BinId, Ledger, Pod},
    problem::GroupId,
};

/// In a large cluster kube-scheduler, too, looks at only some nodes for each pod.
const MAX_NODES: usize = 128;
const MAX_ROUNDS: usize = 3;

/// The free share of CPU and memory, summed, by which kube-scheduler's default profile ranks nodes.
fn emptiness(ledger: &Ledger, bin: BinId, demand: &[i64]) -> f64 {
    let (problem, bin) = (ledger.problem, ledger.bin(bin));
    let allocatable = match problem.places.node_at(bin.place) {
        Some(node) => &node.allocatable,
        None => &problem.places.offers[bin.place].instance_type.allocatable,
    };
    let free = |at: usize| {
        problem.rooms.at(bin.place)[at].saturating_sub(bin.load[at]).saturating_sub(demand[at])
    };
    [CPU, MEMORY]
        .iter()
        .enumerate()
        .map(|(at, it)| free(at) as f64 / allocatable.amount(it).0.max(1) as f64)
        .sum()
}

/// The existing nodes that pods are likely to go to.
pub fn emptiest(ledger: &Ledger) -> Vec<BinId> {
    let open = ledger.existing_bins().filter(|bin| !ledger.is_closed(*bin));
    let mut ranked: Vec<_> = open.map(|bin| (emptiness(ledger, bin, &[0, 0]), bin)).collect();
    ranked.sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
    ranked.into_iter().take(MAX_NODES).map(|(_, bin)| bin).collect()
}

fn waiting(ledger: &Ledger) -> Vec<GroupId> {
    let mut groups: Vec<_> =
        (0..ledger.left.len()).filter(|group| ledger.left[*group] > 0).collect();
    groups.sort_by_cached_key(|group| ledger.problem.groups[*group].sample.shape.leaving_order());
    groups
}

/// Seats what it can on `bins`, in the order of a drain.
pub fn schedule(ledger: &mut Ledger, bins: &[BinId]) {
    let (problem, groups) = (ledger.problem, waiting(ledger));
    let mut seated = None;
    while seated.replace(ledger.entries.len()) != Some(ledger.entries.len()) {
        for group in groups.iter().copied() {
            let (pod, demand) = (
                Pod { group, stance: problem.groups[group].loosest() },
                &problem.groups[group].demand,
            );
            while ledger.left[group] > 0 {
                let admitting = bins.iter().filter(|bin| ledger.admits(pod, **bin));
                let best = admitting
                    .map(|bin| (emptiness(ledger, *bin, demand), *bin))
                    .max_by(|a, b| a.0.total_cmp(&b.0));
                if !best.is_some_and(|(_, bin)| ledger.try_seat(pod, bin)) {
                    break;
                }
            }
        }
    }
}

/// The new nodes of `planned`, grown until kube-scheduler's way of filling them leaves no pod over. `unseen` has the
/// group of each pod that kube-scheduler knows nothing of, and that gets only the room that is left.
pub fn rehearse<'p, 'a>(
    start: &Ledger<'p, 'a>,
    mut planned: Ledger<'p, 'a>,
    emptiest: &[BinId],
    unseen: &[GroupId],
) -> Ledger<'p, 'a> {
    for _ in 0..MAX_ROUNDS {
        let mut ledger = start.clone();
        let used = planned
            .entries
            .iter()
            .map(|entry| entry.bin)
            .filter(|bin| start.existing_bins().contains(bin));
        let mut bins: Vec<_> = emptiest.iter().copied().chain(used).collect();
        bins.extend(planned.new_bins().map(|bin| ledger.open(planned.bin(bin).place)));
        bins.sort_unstable();
        bins.dedup();
        unseen.iter().for_each(|group| ledger.left[*group] -= 1);
        schedule(&mut ledger, &bins);
        unseen.iter().for_each(|group| ledger.left[*group] += 1);
        let (left_over, price) = (waiting(&ledger), ledger.price());
        careful::place(&mut ledger, &left_over);
        if !waiting(&ledger).is_empty() {
            return ledger;
        }
        if ledger.price() == price {
            return planned;
        }
        planned = ledger;
    }
    planned
}
