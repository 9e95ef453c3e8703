//! Spreads new spot nodes over instance types, as the last step of a search.
//!
//! A cloud takes back the spot capacity of one instance type all at once. So once the cluster has
//! several spot nodes of a type, a less used type is worth a slightly higher price.

use karpenter_capi_core::model::keys;
use rustc_hash::FxHashMap;

use super::substitutes;
use crate::plan::{ledger::Ledger, problem::targets::TargetId};

/// Until the cluster has this many spot nodes of an instance type, the cheapest type wins.
const MIN_NODES_TO_DIVERSIFY: usize = 4;
const MAX_PREMIUM_PERCENT: i64 = 5;

pub fn diversify(ledger: &mut Ledger) {
    let problem = ledger.problem;
    let offers = &problem.targets.offers;
    let spot_nodes: Vec<_> =
        ledger.new_nodes().filter(|node| offers[ledger.node(*node).target].is_spot()).collect();
    if spot_nodes.is_empty() {
        return;
    }
    let mut nodes_by_type = FxHashMap::<&str, usize>::default();
    for node in problem.targets.nodes {
        if !node.is_leaving
            && node.labels.value(keys::CAPACITY_TYPE) == Some("spot")
            && let Some(instance_type) = node.labels.value(keys::INSTANCE_TYPE)
        {
            *nodes_by_type.entry(instance_type).or_default() += 1;
        }
    }
    for node in spot_nodes {
        let nodes_of_type = |offer: &TargetId| {
            nodes_by_type.get(&*offers[*offer].instance_type.name).copied().unwrap_or(0)
        };
        let current = ledger.node(node).target;
        let mut chosen = current;
        if nodes_of_type(&current) >= MIN_NODES_TO_DIVERSIFY {
            let price = offers[current].price.0;
            let max_price = price.saturating_add(price / 100 * MAX_PREMIUM_PERCENT);
            chosen = substitutes(ledger, node, problem.partition_of(current))
                .take_while(|offer| offers[*offer].price.0 <= max_price)
                .filter(|&offer| {
                    offers[offer].is_spot()
                        && offers[offer].offering.zone == offers[current].offering.zone
                })
                .min_by_key(nodes_of_type)
                .unwrap_or(current);
        }
        ledger.resize(node, chosen);
        *nodes_by_type.entry(&offers[chosen].instance_type.name).or_default() += 1;
    }
}
