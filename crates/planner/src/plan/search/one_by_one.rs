//! Places one pod at a time, much as Karpenter's scheduler does.
//!
//! A pod goes on the first node that admits it. Failing that, a planned node grows, or a new one is
//! added. This is slower than the bin packer and packs less well, but it handles every rule. So it
//! gets the pods that the packer cannot take, and those that the packer leaves over.

use std::cmp::{Ordering, Reverse};

use super::{headroom::Headroom, place_with_relaxation};
use crate::plan::{
    ledger::{Ledger, NodeId, RelaxedPod},
    pack::Frontiers,
    problem::{
        PodClassId, Problem,
        capacity::{dominant_share, fits},
        targets::TargetId,
    },
};

/// A node may grow ahead of need if that raises the cost of its pods by no more than this factor.
const MAX_GROWTH_COST_RATIO: f64 = 1.1;
/// If a new node is possible, only this many of the newest nodes are considered for growing. Older
/// ones are seldom worth it, and trying each is slow.
const MAX_GROWTH_CANDIDATES: usize = 12;

/// A way to make room for a pod by resizing a planned node. The best one sorts first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Growth {
    weight: Reverse<i32>,
    extra_price: i64,
    node: NodeId,
    offer: TargetId,
}

pub fn place(ledger: &mut Ledger, classes: &[PodClassId]) {
    let problem = ledger.problem;
    let classes: Vec<_> =
        classes.iter().copied().filter(|class| ledger.unplaced[*class] > 0).collect();
    if classes.is_empty() {
        return;
    }
    let mut frontiers = Frontiers::new(problem, problem.quotas.unlimited());
    let mut pod_costs = vec![0.0; problem.classes.len()];
    for &class in &classes {
        pod_costs[class] = lowest_pod_cost(problem, &mut frontiers, class);
    }
    let mut headroom = Headroom::default();
    let mut remaining_cost: f64 =
        classes.iter().map(|class| pod_costs[*class] * f64::from(ledger.unplaced[*class])).sum();
    // Each class places one pod per turn, so that pods that belong together arrive together.
    place_with_relaxation(ledger, &classes, |ledger, pod| {
        if place_pod(ledger, &mut headroom, pod, remaining_cost) {
            remaining_cost -= pod_costs[pod.class];
        }
    });
}

/// The part of an offer's price that falls to `requests`.
fn cost_on(problem: &Problem, requests: &[i64], offer: TargetId) -> f64 {
    problem.price(offer).per_hour() * dominant_share(requests, problem.free.at(offer))
}

fn lowest_pod_cost(problem: &Problem, frontiers: &mut Frontiers, class: PodClassId) -> f64 {
    let class = &problem.classes[class];
    let frontier = frontiers.of(class.allowed_when_relaxed());
    let offers = frontier.iter().map(|option| option.offer);
    let fitting = offers.filter(|offer| fits(&class.requests, problem.free.at(*offer)));
    fitting.map(|offer| cost_on(problem, &class.requests, offer)).reduce(f64::min).unwrap_or(0.0)
}

/// Returns whether the pod was placed. `remaining_cost` is roughly what the unplaced pods will
/// cost.
fn place_pod(
    ledger: &mut Ledger,
    headroom: &mut Headroom,
    pod: RelaxedPod,
    remaining_cost: f64,
) -> bool {
    let problem = ledger.problem;
    let admitting = ledger
        .existing_nodes()
        .chain(ledger.new_nodes().rev())
        .find(|node| ledger.admits(pod, *node));
    if let Some(node) = admitting {
        return ledger.try_place(pod, node);
    }
    let requests = ledger.requests_with(pod.class, None);
    let new_offer = problem
        .partitions
        .iter()
        .filter_map(|partition| {
            let search = || ledger.offers_admitting(pod, None, partition).next();
            headroom.find(ledger, partition, None, &requests, search)
        })
        .min_by_key(|offer| (Reverse(problem.weight(*offer)), *offer));
    let max_candidates = if new_offer.is_some() { MAX_GROWTH_CANDIDATES } else { usize::MAX };
    let best_growth = ledger
        .new_nodes()
        .rev()
        .take(max_candidates)
        .filter_map(|node| growth(ledger, headroom, pod, node, new_offer, remaining_cost))
        .min();
    let node = if let Some(Growth { node, offer, .. }) = best_growth {
        ledger.resize(node, offer);
        node
    } else if let Some(offer) = new_offer {
        ledger.add_node(offer)
    } else {
        return false;
    };
    ledger.try_place(pod, node)
}

/// The cheapest way for `node` to grow and take the pod, if that beats adding `new_offer`.
fn growth(
    ledger: &Ledger,
    headroom: &mut Headroom,
    pod: RelaxedPod,
    node: NodeId,
    new_offer: Option<TargetId>,
    remaining_cost: f64,
) -> Option<Growth> {
    let problem = ledger.problem;
    let current = ledger.node(node).target;
    let partition = problem.partition_of(current);
    let requests = ledger.requests_with(pod.class, Some(node));
    let search = || ledger.offers_admitting(pod, Some(node), partition).next();
    let offer = headroom.find(ledger, partition, Some(current), &requests, search)?;
    let weight = problem.weight(offer);
    let extra_price = problem.price(offer).0 - problem.price(current).0;
    let pays_off_later = || {
        problem.price(offer).per_hour() - problem.price(current).per_hour() <= remaining_cost
            && cost_on(problem, &requests, offer)
                <= MAX_GROWTH_COST_RATIO * cost_on(problem, &requests, current)
    };
    let is_better =
        new_offer.is_none_or(|new_offer| match weight.cmp(&problem.weight(new_offer)) {
            Ordering::Greater => true,
            Ordering::Equal => extra_price <= problem.price(new_offer).0 || pays_off_later(),
            Ordering::Less => false,
        });
    is_better.then_some(Growth { weight: Reverse(weight), extra_price, node, offer })
}
