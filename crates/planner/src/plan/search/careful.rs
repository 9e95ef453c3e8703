//! One pod at a time, growing planned nodes to fit. It is slower than the packer, and knows every rule.

use std::cmp::Reverse;

use super::relaxing;
use crate::plan::{
    ledger::{BinId, Ledger, Pod},
    problem::{
        GroupId, Problem,
        places::Place,
        rooms::{dominant_share, fits},
    },
};

/// How much dearer, per unit of its load, a node may get by growing ahead of need.
const GROWTH_TOLERANCE: f64 = 1.1;

pub fn place(ledger: &mut Ledger, groups: &[GroupId]) {
    let problem = ledger.problem;
    let groups: Vec<_> = groups.iter().copied().filter(|group| ledger.left[*group] > 0).collect();
    let mut rates = vec![0.0; problem.groups.len()];
    groups.iter().for_each(|group| rates[*group] = lowest_rate(problem, *group));
    let mut outlook: f64 =
        groups.iter().map(|group| rates[*group] * f64::from(ledger.left[*group])).sum();
    // One pod per turn, so that pods that belong together arrive together.
    relaxing(ledger, &groups, |ledger, pod| {
        if seat(ledger, pod, outlook) {
            outlook -= rates[pod.group];
        }
    });
}

/// What a load costs as its share of an offer.
fn share_price(problem: &Problem, load: &[i64], offer: Place) -> f64 {
    problem.price(offer).per_hour() * dominant_share(load, problem.rooms.at(offer))
}

fn lowest_rate(problem: &Problem, group: GroupId) -> f64 {
    let group = &problem.groups[group];
    let offers = problem.places.offers_in(&group.stances[group.loosest()].mask);
    let fitting = offers.filter(|offer| fits(&group.demand, problem.rooms.at(*offer)));
    fitting.map(|offer| share_price(problem, &group.demand, offer)).reduce(f64::min).unwrap_or(0.0)
}

/// `outlook` is roughly what the pods still to come will cost.
fn seat(ledger: &mut Ledger, pod: Pod, outlook: f64) -> bool {
    let problem = ledger.problem;
    let roomy =
        ledger.existing_bins().chain(ledger.new_bins().rev()).find(|bin| ledger.admits(pod, *bin));
    if let Some(bin) = roomy {
        return ledger.try_seat(pod, bin);
    }
    let fresh =
        problem.sites.iter().filter_map(|site| ledger.offers_taking(pod, None, site).next());
    let fresh = fresh.min_by_key(|offer| (Reverse(problem.weight(*offer)), *offer));
    let growth = |bin: BinId| {
        let current = ledger.bin(bin).place;
        let offer = ledger.offers_taking(pod, Some(bin), problem.site(current)).next()?;
        let extra = problem.price(offer).0 - problem.price(current).0;
        let load = ledger.load_with(pod.group, Some(bin));
        let pays_off_later = problem.price(offer).per_hour() - problem.price(current).per_hour()
            <= outlook
            && share_price(problem, &load, offer)
                <= GROWTH_TOLERANCE * share_price(problem, &load, current);
        let is_better =
            fresh.is_none_or(|fresh| match problem.weight(offer).cmp(&problem.weight(fresh)) {
                std::cmp::Ordering::Equal => extra <= problem.price(fresh).0 || pays_off_later,
                heavier => heavier.is_gt(),
            });
        is_better.then_some((Reverse(problem.weight(offer)), extra, bin, offer))
    };
    // With a new node to be had, older ones are seldom worth growing, and trying each is slow.
    let candidates = ledger.new_bins().rev().take(if fresh.is_some() { 12 } else { usize::MAX });
    let bin = match (candidates.filter_map(growth).min(), fresh) {
        (Some((_, _, bin, offer)), _) => {
            ledger.resize(bin, offer);
            bin
        }
        (None, Some(offer)) => ledger.open(offer),
        (None, None) => return false,
    };
    ledger.try_seat(pod, bin)
}
