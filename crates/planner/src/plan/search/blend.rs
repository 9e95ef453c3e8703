//! Packing pods that cannot be steered. kube-scheduler hands each node a random draw of the pods that spread over
//! zones, so a node that is cut to fit a few chosen kinds would strand much of its room. They are packed as their average.

use indexmap::IndexMap;

use crate::plan::{
    ledger::{BinId, Ledger, Pod},
    pack::Lot,
    problem::{
        Problem,
        rooms::{POD_SLOTS, Vector},
    },
};

/// For the gaps that a random draw leaves.
const SLACK_PERCENT: i128 = 3;

fn is_left_to_chance(problem: &Problem, lot: &Lot) -> bool {
    let (group, topology) = (&problem.groups[lot.pod.group], &problem.topology);
    let mut tallies =
        group.stances[lot.pod.stance].rules.iter().map(|rule| &rule.tally).chain(&group.marks);
    problem.snapshot.policy.leaves_slack
        && group.sample.shape.must_spread_widely()
        && !tallies.any(|tally| topology.is_per_host(*tally))
        && lot.demand[POD_SLOTS + 1..].iter().all(|amount| *amount == 0)
}

fn average(parts: &[&Lot]) -> Lot {
    let (first, count) = (parts[0], parts.iter().map(|lot| lot.count).sum::<u32>());
    let mean = |at: usize| {
        let total: i128 =
            parts.iter().map(|lot| i128::from(lot.demand[at]) * i128::from(lot.count)).sum();
        let padded = total * (100 + if at < POD_SLOTS { SLACK_PERCENT } else { 0 })
            / 100
            / i128::from(count.max(1));
        // Never above the largest pod, which may only just fit the largest size.
        parts
            .iter()
            .map(|lot| lot.demand[at])
            .max()
            .unwrap_or(0)
            .min(padded.try_into().unwrap_or(i64::MAX))
    };
    Lot {
        pod: first.pod,
        count,
        offers: first.offers.clone(),
        demand: (0..first.demand.len()).map(mean).collect::<Vector>(),
    }
}

/// The lots to pack, and which of them each of `lots` went into.
pub fn blend(problem: &Problem, lots: &[Lot]) -> (Vec<Lot>, Vec<usize>) {
    let mut blends = IndexMap::<_, Vec<_>, rustc_hash::FxBuildHasher>::default();
    let into = lots.iter().enumerate().map(|(at, lot)| {
        let entry = blends.entry((&lot.offers, (!is_left_to_chance(problem, lot)).then_some(at)));
        let position = entry.index();
        entry.or_default().push(lot);
        position
    });
    let into = into.collect();
    (blends.values().map(|parts| average(parts)).collect(), into)
}

/// The nodes that the packer gave one lot's pods.
#[derive(Clone, Default)]
pub struct Seats {
    /// Each with how many pods it was given, and how many it has got.
    nodes: Vec<(BinId, u32, u32)>,
    pub is_blend: bool,
}

impl Seats {
    pub fn add(&mut self, bin: BinId, count: u32) {
        self.nodes.push((bin, count, 0));
    }

    pub fn seat(&mut self, ledger: &mut Ledger, pod: Pod) {
        if !self.is_blend {
            let Some((bin, given, got)) = self.nodes.pop() else { return };
            self.nodes.extend((got + 1 < given).then_some((bin, given, got + 1)));
            ledger.try_seat(pod, bin);
            return;
        }
        // Dealt out in turn, so that each node gets its share of every kind.
        let lateness =
            |(_, given, got): &(BinId, u32, u32)| (f64::from(*got) + 0.5) / f64::from(*given);
        let admitting = self.nodes.iter_mut().filter(|(bin, ..)| ledger.admits(pod, *bin));
        if let Some((bin, _, got)) = admitting.min_by(|a, b| lateness(a).total_cmp(&lateness(b))) {
            *got += u32::from(ledger.try_seat(pod, *bin));
        }
    }
}
