//! For a handful of pods: every order and every placement, within a counted effort.

use std::cmp::Reverse;

use karpenter_capi_core::model::price::Price;
use rustc_hash::FxHashSet;

use crate::plan::{
    ledger::{BinId, Ledger, Pod},
    problem::{
        Problem,
        places::{Mask, Place},
    },
};

const MAX_PODS: usize = 8;
/// In offers and nodes looked at.
const EFFORT: usize = 6_000_000;

/// Less is better: pods left over by falling priority, then the price, then the number of nodes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Score {
    left: Vec<u32>,
    price: Price,
    nodes: usize,
}

/// A pod to place, with the preferences and the pool's weight that it has already been shown to be able to keep.
struct Wanted {
    pod: Pod,
    weight: i32,
    is_seated: bool,
}

/// Each node in use, with the group and stance of each of its pods.
type State = Vec<(Place, Vec<(usize, usize)>)>;

struct Search<'p, 'a> {
    ledger: Ledger<'p, 'a>,
    wanted: Vec<Wanted>,
    priorities: Vec<i32>,
    best: (Score, Ledger<'p, 'a>),
    first_entry: usize,
    seen: FxHashSet<State>,
    effort: usize,
}

fn score(ledger: &Ledger, priorities: &[i32]) -> Score {
    let left = |priority: &i32| {
        let groups = ledger.problem.groups.iter().zip(&ledger.left);
        groups.filter(|(group, _)| group.priority() == *priority).map(|(_, left)| left).sum()
    };
    Score {
        left: priorities.iter().map(left).collect(),
        price: ledger.price(),
        nodes: ledger.new_bins().count(),
    }
}

/// Returns `found`, or a better way on from `start`.
pub fn improve<'p, 'a>(start: Ledger<'p, 'a>, found: Ledger<'p, 'a>) -> Ledger<'p, 'a> {
    let problem = start.problem;
    if start.left.iter().map(|left| *left as usize).sum::<usize>() > MAX_PODS {
        return found;
    }
    let first_entry = start.entries.len();
    let placed = found.entries[first_entry..].iter().map(|entry| {
        let place = found.bin(entry.bin).place;
        let heaviest = || heaviest_for(&start, entry.pod);
        let weight = if found.existing_bins().contains(&entry.bin) {
            heaviest()
        } else {
            problem.weight(place)
        };
        Wanted { pod: entry.pod, weight, is_seated: false }
    });
    let left = found.left.iter().enumerate().flat_map(|(group, left)| {
        let pod = Pod { group, stance: problem.groups[group].loosest() };
        (0..*left).map(move |_| Wanted { pod, weight: i32::MIN, is_seated: false })
    });
    let wanted: Vec<_> = placed.chain(left).collect();
    let mut priorities: Vec<_> =
        wanted.iter().map(|it| problem.groups[it.pod.group].priority()).collect();
    priorities.sort_by_key(|priority| Reverse(*priority));
    priorities.dedup();
    let best = (score(&found, &priorities), found);
    let mut search = Search {
        ledger: start,
        wanted,
        priorities,
        best,
        first_entry,
        seen: FxHashSet::default(),
        effort: 0,
    };
    search.descend();
    search.best.1
}

fn heaviest_for(ledger: &Ledger, pod: Pod) -> i32 {
    let Problem { sites, .. } = ledger.problem;
    let offers = sites.iter().filter_map(|site| ledger.offers_taking(pod, None, site).next());
    offers.map(|offer| ledger.problem.weight(offer)).max().unwrap_or(i32::MIN)
}

impl Search<'_, '_> {
    /// The same whatever the order in which pods were placed and nodes opened.
    fn state(&self) -> State {
        let mut entries: Vec<_> = self.ledger.entries[self.first_entry..]
            .iter()
            .map(|it| (it.bin, it.pod.group, it.pod.stance))
            .collect();
        entries.sort_unstable();
        let contents = |run: &[(BinId, _, _)]| {
            (self.ledger.bin(run[0].0).place, run.iter().map(|it| (it.1, it.2)).collect())
        };
        let mut state: Vec<_> = entries.chunk_by(|a, b| a.0 == b.0).map(contents).collect();
        state.sort_unstable();
        state
    }

    /// The cheapest offer, and each dearer one that spares some quota.
    fn choices(&mut self, pod: Pod, bin: Option<BinId>, site: &Mask) -> Vec<Place> {
        let (problem, mut choices) = (self.ledger.problem, Vec::new());
        self.effort += problem.places.offers.len() / 4 + 20;
        for offer in self
            .ledger
            .offers_taking(pod, bin, site)
            .take(if problem.quotas.all.is_empty() { 1 } else { usize::MAX })
        {
            self.effort += 1;
            if !choices.iter().any(|cheaper| problem.quotas.draws_no_more(*cheaper, offer)) {
                choices.push(offer);
            }
        }
        choices
    }

    fn descend(&mut self) {
        let now = score(&self.ledger, &self.priorities);
        let best = &self.best.0;
        let is_hopeless = best.left.iter().all(|left| *left == 0)
            && (now.price, now.nodes) >= (best.price, best.nodes);
        if is_hopeless || self.effort > EFFORT || !self.seen.insert(self.state()) {
            return;
        }
        self.effort += 100;
        if now < *best {
            self.effort += self.ledger.existing_bins().len();
            self.best = (now, self.ledger.clone());
        }
        for at in 0..self.wanted.len() {
            let Wanted { pod, weight, is_seated } = self.wanted[at];
            let is_repeat = self.wanted[..at]
                .iter()
                .any(|it| !it.is_seated && (it.pod, it.weight) == (pod, weight));
            if !is_seated && !is_repeat {
                self.wanted[at].is_seated = true;
                self.try_everywhere(pod, weight);
                self.wanted[at].is_seated = false;
            }
            // Without rules, the order of placing cannot matter. Once all pods fit, one order is enough.
            let all_fit = self.best.0.left.iter().all(|left| *left == 0);
            if !is_seated && all_fit && self.ledger.problem.topology.tallies.is_empty() {
                return;
            }
        }
    }

    fn try_seat(&mut self, pod: Pod, bin: BinId) {
        self.effort += 4;
        if self.ledger.try_seat(pod, bin) {
            self.descend();
            self.ledger.unseat();
        }
    }

    fn try_everywhere(&mut self, pod: Pod, weight: i32) {
        let problem = self.ledger.problem;
        self.ledger.existing_bins().for_each(|bin| self.try_seat(pod, bin));
        for bin in self.ledger.new_bins().collect::<Vec<_>>() {
            let current = self.ledger.bin(bin).place;
            if problem.weight(current) >= weight {
                for offer in self.choices(pod, Some(bin), problem.site(current)) {
                    self.ledger.resize(bin, offer);
                    self.try_seat(pod, bin);
                    self.ledger.resize(bin, current);
                }
            }
        }
        for site in problem
            .sites
            .iter()
            .filter(|site| site.bits().minimum().is_some_and(|any| problem.weight(any) >= weight))
        {
            for offer in self.choices(pod, None, site) {
                let bin = self.ledger.open(offer);
                self.try_seat(pod, bin);
                self.ledger.release(bin);
            }
        }
    }
}
