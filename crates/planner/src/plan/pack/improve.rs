//! Lowers the price of a greedy packing by "ruin and recreate".
//!
//! Each attempt takes a few nodes apart and packs their pods again, with some noise. That goes on
//! for as long as it is likely to pay. Work is counted and never timed, and the random generator
//! has a fixed seed, so the same input gives the same result.

use std::ops::Range;

use karpenter_capi_core::model::price::Price;
use rand::RngExt;

use super::{PackedNode, PodSetId, greedy::Packer};

/// How hard the planner looks for a cheaper plan.
#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    /// It matters only where the pods can go, and not what their new nodes cost.
    Sketch,
    /// The plan is one of many trials.
    Quick,
    /// The plan is likely to be acted on, but many of its pods are only expected.
    Rough,
    /// The plan is likely to be acted on.
    Thorough,
}

impl Effort {
    /// How many attempts in a row may gain nothing, for each node of the packing.
    fn max_failures_per_node(self) -> usize {
        match self {
            Self::Sketch => 0,
            Self::Quick | Self::Rough => 10,
            Self::Thorough => 150,
        }
    }

    /// The limit on the packer's `work`.
    fn max_work(self) -> f64 {
        match self {
            Self::Sketch => 0.0,
            Self::Quick | Self::Rough => 1e5,
            Self::Thorough => 6e6,
        }
    }
}

/// The work allowed grows from none to all as the price exceeds the estimate by these factors.
const WORTHWHILE_GAP: Range<f64> = 1.007..1.04;
/// How far above the best price an attempt may end, as a share of the nodes that it took apart.
const MAX_REGRESSION: f64 = 0.01;
/// The most nodes that are compared to find a wasteful one.
const MAX_DRAWS: usize = 32;

fn pods_of(nodes: &[PackedNode]) -> Vec<(PodSetId, u32)> {
    nodes.iter().flat_map(|node| node.pods.iter().copied()).collect()
}

fn pod_count(nodes: &[PackedNode]) -> u64 {
    nodes.iter().flat_map(|node| &node.pods).map(|(_, count)| u64::from(*count)).sum()
}

/// `work_share` is the part of the effort's work that may be spent. None is spent on a packing that
/// can hardly get below `ceiling`.
pub fn improve(
    packer: &mut Packer,
    mut nodes: Vec<PackedNode>,
    effort: Effort,
    work_share: f64,
    ceiling: Price,
) -> Vec<PackedNode> {
    let problem = packer.problem;
    let price =
        |nodes: &[PackedNode]| nodes.iter().map(|node| problem.price(node.offer)).sum::<Price>();
    let lowest_weight =
        |nodes: &[PackedNode]| nodes.iter().map(|node| problem.weight(node.offer)).min();
    let (estimate, cover) = packer.estimate(&nodes, &pods_of(&nodes));
    if estimate >= ceiling.per_hour() {
        return nodes;
    }
    let work_allowed = |price: Price| {
        let gap = (price.per_hour() + cover) / (estimate + cover);
        let share = (gap - WORTHWHILE_GAP.start) / (WORTHWHILE_GAP.end - WORTHWHILE_GAP.start);
        effort.max_work() * work_share * share.min(1.0)
    };
    let mut best = nodes.clone();
    let mut best_price = price(&nodes);
    let mut failures = 0;
    packer.work = 0;
    while (packer.work as f64) < work_allowed(best_price)
        && failures < effort.max_failures_per_node() * nodes.len()
    {
        let removed = remove_some(packer, &mut nodes);
        let balance_before = packer.balance.clone();
        for node in &removed {
            problem.quotas.refund(&mut packer.balance, node.offer);
        }
        packer.noise = packer.random.random_range(0.05..1.0);
        let repacked = packer.pack(&pods_of(&removed));
        packer.work += nodes.len();
        failures += 1;

        // A slightly higher price is accepted too. That moves the gaps about, until they add up to
        // a smaller node.
        let total = price(&nodes) + price(&repacked);
        let tolerance = MAX_REGRESSION * price(&removed).per_hour();
        let is_too_expensive = price(&repacked) > price(&removed)
            && total.per_hour() > best_price.per_hour() + tolerance;
        if is_too_expensive
            || pod_count(&repacked) < pod_count(&removed)
            || lowest_weight(&repacked) < lowest_weight(&removed)
        {
            packer.balance = balance_before;
            nodes.extend(removed);
            continue;
        }
        nodes.extend(repacked);
        if (total, nodes.len()) < (best_price, best.len()) {
            best = nodes.clone();
            best_price = total;
            failures = 0;
        }
    }
    best
}

/// Removes a wasteful node and a few others, and returns them.
fn remove_some(packer: &mut Packer, nodes: &mut Vec<PackedNode>) -> Vec<PackedNode> {
    let waste = |node: &PackedNode| packer.problem.price(node.offer).per_hour() - node.value;
    let max_count = if packer.random.random_bool(0.2) { 12 } else { 4 };
    let count = packer.random.random_range(2..=max_count).min(nodes.len());
    let mut removed = Vec::new();
    for round in 0..count {
        // Each round removes the most wasteful of the nodes that it draws.
        let draws = match round {
            0 => nodes.len().div_ceil(3).min(MAX_DRAWS),
            1 => 2,
            _ => 1,
        };
        let drawn = (0..draws).map(|_| packer.random.random_range(0..nodes.len()));
        if let Some(worst) = drawn.max_by(|a, b| waste(&nodes[*a]).total_cmp(&waste(&nodes[*b]))) {
            removed.push(nodes.swap_remove(worst));
        }
    }
    removed
}
