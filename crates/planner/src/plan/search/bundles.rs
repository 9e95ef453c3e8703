//! Packs pods together with the pods that they have a hostname affinity to.
//!
//! A *bundle* is one *anchor* pod and its share of the pods that follow it. The packer takes a bundle
//! as one large pod, so a follower always has room beside its anchor. What is more involved, such as
//! a chain of affinities or a spread over zones, is left to be placed one by one.

use indexmap::IndexMap;
use rustc_hash::{FxHashMap, FxHashSet};

use super::same_node_affinities;
use crate::plan::{
    ledger::{Ledger, RelaxedPod},
    pack::{self, Effort, Frontiers, PodSet},
    problem::{
        PodClassId, Problem,
        topology::{CountTest, CounterId},
    },
};

fn strictest(class: PodClassId) -> RelaxedPod {
    RelaxedPod { class, level: 0 }
}

pub fn place(ledger: &mut Ledger, classes: &[PodClassId], effort: Effort) {
    let families = families(ledger, classes);
    if families.is_empty() {
        return;
    }
    let mut frontiers = Frontiers::new(ledger.problem, ledger.balance.clone());
    let mut sets = Vec::new();
    for (anchor, followers) in families {
        sets.extend(bundles(ledger, &mut frontiers, anchor, &followers).unwrap_or_default());
    }
    for packed in pack::pack(ledger.problem, &sets, &mut frontiers, effort, ledger.ceiling) {
        let node = ledger.add_node(packed.offer);
        for (set, count) in packed.pods {
            let PodSet { pod, companions, .. } = &sets[set];
            for _ in 0..count {
                for pod in [pod].into_iter().chain(companions) {
                    ledger.try_place(*pod, node);
                }
            }
        }
    }
}

/// Each anchor's class, with the classes that follow it.
fn families(ledger: &Ledger, classes: &[PodClassId]) -> Vec<(PodClassId, Vec<PodClassId>)> {
    let problem = ledger.problem;
    let waiting = || classes.iter().copied().filter(|class| ledger.unplaced[*class] > 0);
    let mut followers_by_counter = FxHashMap::<CounterId, Vec<PodClassId>>::default();
    for class in waiting() {
        for counter in same_node_affinities(problem, class) {
            followers_by_counter.entry(counter).or_default().push(class);
        }
    }
    let followers_of = |class: PodClassId| {
        let counters = problem.classes[class].counters.iter();
        counters.filter_map(|counter| followers_by_counter.get(counter)).flatten().copied()
    };
    let is_simple = |class: PodClassId| {
        let pod = strictest(class);
        problem.classes[class].shared_volumes.is_empty()
            && pod.related_counters(problem).all(|counter| problem.topology.is_per_node(counter))
            && !ledger.existing_nodes().any(|node| ledger.admits(pod, node))
    };

    let mut taken = FxHashSet::default();
    let mut families = Vec::new();
    for anchor in waiting().filter(|class| same_node_affinities(problem, *class).next().is_none()) {
        let mut followers: Vec<_> = followers_of(anchor).filter(|it| !taken.contains(it)).collect();
        followers.sort_unstable();
        followers.dedup();
        let only_follows = |class: &PodClassId| {
            same_node_affinities(problem, *class)
                .all(|it| problem.classes[anchor].counters.contains(&it))
                && followers_of(*class).next().is_none()
                && is_simple(*class)
        };
        if !followers.is_empty() && followers.iter().all(only_follows) && is_simple(anchor) {
            taken.extend(followers.iter().copied());
            families.push((anchor, followers));
        }
    }
    families
}

fn limits_its_own_kind(problem: &Problem, class: PodClassId) -> bool {
    let class = &problem.classes[class];
    class.levels[0].rules.iter().any(|rule| {
        !matches!(rule.test, CountTest::AtLeastOne { .. }) && class.counters.contains(&rule.counter)
    })
}

/// Deals the followers out over the anchors. Returns `None` if some bundle fits no offer.
fn bundles(
    ledger: &Ledger,
    frontiers: &mut Frontiers,
    anchor: PodClassId,
    followers: &[PodClassId],
) -> Option<Vec<PodSet>> {
    let problem = ledger.problem;
    let anchors = ledger.unplaced[anchor] as usize;
    let mut counts = IndexMap::<Vec<RelaxedPod>, u32>::new();
    for position in 0..anchors {
        let mut companions = Vec::new();
        for &class in followers {
            let all = ledger.unplaced[class] as usize;
            let share = all * (position + 1) / anchors - all * position / anchors;
            if share > 1 && limits_its_own_kind(problem, class) {
                return None;
            }
            companions.extend(std::iter::repeat_n(strictest(class), share));
        }
        *counts.entry(companions).or_default() += 1;
    }

    let pod = strictest(anchor);
    let mut sets = Vec::new();
    for (companions, count) in counts {
        let mut requests = problem.classes[anchor].requests.clone();
        let mut allowed = ledger.meeting_min_values(pod, pod.constraints(problem).allowed.clone());
        for companion in &companions {
            allowed = problem.targets.and(&allowed, &companion.constraints(problem).allowed);
            for (sum, own) in requests.iter_mut().zip(&problem.classes[companion.class].requests) {
                *sum = sum.saturating_add(*own);
            }
        }
        let offers = frontiers.launchable(&allowed, &requests)?.offers;
        sets.push(PodSet { pod, companions, count, offers, requests });
    }
    Some(sets)
}
