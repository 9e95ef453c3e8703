//! The order in which placements are tried.

mod blend;
mod bulk;
mod careful;
mod exact;
pub mod rehearsal;
mod spot;

use std::cmp::Reverse;

use karpenter_capi_core::model::{keys, pod::ShapeKey};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    ledger::{BinId, Ledger, Pod},
    pack::Effort,
    problem::{
        GroupId, Problem,
        places::Place,
        rooms::{dominant_share, fits},
        topology::Test,
    },
};

pub fn solve<'p, 'a>(mut start: Ledger<'p, 'a>, effort: Effort) -> Ledger<'p, 'a> {
    let problem = start.problem;
    let groups = hardest_first(&start);
    seat_as_planned(&mut start);

    let mut ledger = start.clone();
    place_all(&mut ledger, &groups, effort);
    let lowest_placed =
        ledger.entries.iter().map(|entry| problem.groups[entry.pod.group].priority()).min();
    let was_crowded_out = |group: &GroupId| {
        ledger.left[*group] > 0
            && lowest_placed.is_some_and(|lowest| lowest < problem.groups[*group].priority())
            && is_held_by_quota(&ledger, *group)
    };
    if groups.iter().any(was_crowded_out) {
        ledger = start.clone();
        let mut served = 0;
        for level in
            groups.chunk_by(|a, b| problem.groups[*a].priority() == problem.groups[*b].priority())
        {
            // Earlier levels are tried again, as one of their pods may have waited for a lower one to follow.
            served += level.len();
            place_all(&mut ledger, &groups[..served], effort);
        }
    }
    if effort == Effort::Thorough {
        ledger = exact::improve(start, ledger);
    }
    // Moving a node to another zone, or shrinking one, can make room for a pod that was left over.
    loop {
        balance_zones(&mut ledger);
        if !place_leftovers(&mut ledger, &groups) {
            spot::diversify(&mut ledger);
            return ledger;
        }
    }
}

/// By priority; then those that only an existing node can take; then the most confined; then the largest.
fn hardest_first(ledger: &Ledger) -> Vec<GroupId> {
    let (problem, places) = (ledger.problem, &ledger.problem.places);
    let mut largest = problem.rooms.vector(&Default::default());
    for place in 0..places.len() {
        largest
            .iter_mut()
            .zip(problem.rooms.at(place))
            .for_each(|(most, room)| *most = (*most).max(*room));
    }
    let mut breadths = FxHashMap::default();
    let mut groups: Vec<_> =
        (0..problem.groups.len()).filter(|group| ledger.left[*group] > 0).collect();
    groups.sort_by_cached_key(|group| {
        let group = &problem.groups[*group];
        let mask = &group.stances[group.loosest()].mask;
        let breadth = *breadths
            .entry(mask.id())
            .or_insert_with(|| mask.bits().count_ones(..places.offers.len()));
        (
            Reverse(group.priority()),
            breadth,
            Reverse(dominant_share(&group.demand, &largest).to_bits()),
        )
    });
    groups
}

/// Nodes on their way get back the kinds of pod that they were chosen for. A fresh packing could leave some over.
fn seat_as_planned(ledger: &mut Ledger) {
    let problem = ledger.problem;
    let mut promises: Vec<_> = (problem.places.nodes.iter().enumerate())
        .flat_map(|(bin, node)| node.planned.iter().map(move |(key, count)| (bin, *key, *count)))
        .collect();
    if promises.is_empty() {
        return;
    }
    let mut by_key = FxHashMap::<_, Vec<_>>::default();
    for (id, group) in problem.groups.iter().enumerate().filter(|(id, _)| ledger.left[*id] > 0) {
        by_key
            .entry(ShapeKey::of(&group.sample.identity, &group.sample.shape))
            .or_default()
            .push(id);
    }
    // A spread lets its pods in a few at a time, zone by zone.
    let mut seated = None;
    while seated.replace(ledger.entries.len()) != Some(ledger.entries.len()) {
        promises.retain_mut(|(bin, key, count)| {
            let groups = by_key.get(key).map_or(&[][..], Vec::as_slice);
            for group in groups {
                while *count > 0
                    && ledger.try_seat(
                        Pod { group: *group, stance: problem.groups[*group].loosest() },
                        *bin,
                    )
                {
                    *count -= 1;
                }
            }
            *count > 0 && groups.iter().any(|group| ledger.left[*group] > 0)
        });
    }
}

fn place_all(ledger: &mut Ledger, groups: &[GroupId], effort: Effort) {
    let problem = ledger.problem;
    let joins_host = |rule: &&super::problem::topology::Rule| {
        matches!(rule.test, Test::Some { .. }) && problem.topology.is_per_host(rule.tally)
    };
    let rules = |group: &GroupId| problem.groups[*group].stances[0].rules.iter().filter(joins_host);
    let joined: FxHashSet<_> = groups.iter().flat_map(rules).map(|rule| rule.tally).collect();
    // The packer knows nothing of pods that must share a node, or that share a volume.
    let (entangled, plain): (Vec<_>, Vec<_>) = groups.iter().partition(|id| {
        let group = &problem.groups[**id];
        rules(id).next().is_some()
            || !group.shared_volumes.is_empty()
            || group.marks.iter().any(|mark| joined.contains(mark))
    });
    careful::place(ledger, &entangled);
    // A round ends early when a pool's limit runs out. The next then turns to another pool.
    for _ in 0..=problem.snapshot.pools.len() {
        if !bulk::place(ledger, &plain, effort) {
            break;
        }
    }
    shrink(ledger);
    while place_leftovers(ledger, groups) {}
}

/// Returns whether any pod was placed.
fn place_leftovers(ledger: &mut Ledger, groups: &[GroupId]) -> bool {
    let before = ledger.entries.len();
    careful::place(ledger, groups);
    let has_placed = ledger.entries.len() > before;
    if has_placed {
        shrink(ledger);
    }
    has_placed
}

/// Offers each group its turn until none can place a pod, then has the rest give up one preference, and so on.
fn relaxing(ledger: &mut Ledger, groups: &[GroupId], mut turn: impl FnMut(&mut Ledger, Pod)) {
    let problem = ledger.problem;
    let mut waiting: Vec<_> = groups.iter().map(|group| Pod { group: *group, stance: 0 }).collect();
    let mut is_due = vec![true; problem.groups.len()];
    loop {
        let mut placed_any = false;
        waiting.retain(|pod| {
            let before = ledger.left[pod.group];
            if before > 0 && is_due[pod.group] {
                turn(ledger, *pod);
            }
            let placed = ledger.left[pod.group] < before;
            placed_any |= placed;
            // Only a rule can turn from no to yes as other pods are placed.
            is_due[pod.group] =
                placed || !problem.groups[pod.group].stances[pod.stance].rules.is_empty();
            ledger.left[pod.group] > 0
        });
        if placed_any {
            continue;
        }
        let mut relaxed_any = false;
        for pod in waiting.iter_mut().filter(|pod| pod.stance < problem.groups[pod.group].loosest())
        {
            (pod.stance, is_due[pod.group], relaxed_any) = (pod.stance + 1, true, true);
        }
        if !relaxed_any {
            return;
        }
    }
}

fn is_held_by_quota(ledger: &Ledger, id: GroupId) -> bool {
    let Problem { places, rooms, quotas, groups, .. } = ledger.problem;
    let mut offers = places.offers_in(&groups[id].stances[groups[id].loosest()].mask);
    offers.any(|offer| {
        fits(&groups[id].demand, rooms.at(offer)) && !quotas.affords(&ledger.balance, offer)
    })
}

/// The offers, cheapest first, that a planned node could be instead.
fn substitutes<'l>(ledger: &'l Ledger, bin: BinId) -> impl Iterator<Item = Place> + 'l {
    let (Problem { places, rooms, quotas, .. }, bin) = (ledger.problem, ledger.bin(bin));
    places.offers_in(&bin.mask).filter(move |offer| {
        fits(&bin.load, rooms.at(*offer))
            && quotas.blocking(&ledger.balance, *offer, Some(bin.place)).is_none()
    })
}

fn shrink(ledger: &mut Ledger) {
    let problem = ledger.problem;
    for bin in ledger.new_bins().rev().collect::<Vec<_>>() {
        let current = ledger.bin(bin).place;
        if ledger.bin(bin).pods == 0 {
            ledger.release(bin);
            continue;
        }
        let cheapest =
            substitutes(ledger, bin).find(|offer| problem.site(current).contains(*offer));
        cheapest.into_iter().for_each(|offer| ledger.resize(bin, offer));
    }
}

/// Nodes that no rule ties to a zone go to their pool's emptiest one, where that costs nothing.
fn balance_zones(ledger: &mut Ledger) {
    let problem = ledger.problem;
    let (places, zones) = (&problem.places, problem.places.column(keys::ZONE));
    let is_tied = |Pod { group, stance }: Pod| {
        let group = &problem.groups[group];
        let ruled = group.stances[stance].rules.iter().map(|rule| &rule.tally);
        ruled.chain(&group.marks).any(|tally| !problem.topology.is_per_host(*tally))
    };
    let tied: FxHashSet<_> =
        ledger.entries.iter().filter(|entry| is_tied(entry.pod)).map(|entry| entry.bin).collect();
    let (fixed, free): (Vec<_>, Vec<_>) = ledger.new_bins().partition(|bin| tied.contains(bin));
    let mut nodes = FxHashMap::<_, usize>::default();
    let ours = ledger
        .existing_bins()
        .filter(|bin| places.nodes[*bin].claim.is_some() && !places.nodes[*bin].is_leaving);
    ours.chain(fixed)
        .for_each(|bin| *nodes.entry(zones.domain(ledger.bin(bin).place)).or_default() += 1);
    for bin in free {
        let held = ledger.bin(bin);
        let current = &places.offers[held.place];
        let affordable =
            substitutes(ledger, bin).take_while(|offer| problem.price(*offer) <= current.price);
        let twins = affordable.filter(|offer| {
            let other = &places.offers[*offer];
            (other.size, other.offering.capacity_type)
                == (current.size, current.offering.capacity_type)
                && (*offer == held.place
                    || problem.missed_minimum(*offer, &held.mask, &held.load).is_none())
        });
        let chosen = twins
            .min_by_key(|offer| nodes.get(&zones.domain(*offer)).copied().unwrap_or(0))
            .unwrap_or(held.place);
        ledger.resize(bin, chosen);
        *nodes.entry(zones.domain(chosen)).or_default() += 1;
    }
}
