//! Evens out new nodes over zones, where that costs nothing.
//!
//! This runs after the pods are placed. A node that no topology rule ties to its zone moves to the
//! zone with the fewest of our nodes, and keeps its instance type and capacity type.

use karpenter_capi_core::model::keys;
use rustc_hash::{FxHashMap, FxHashSet};

use super::substitutes;
use crate::plan::ledger::{Ledger, RelaxedPod};

pub fn balance(ledger: &mut Ledger) {
    let problem = ledger.problem;
    let targets = &problem.targets;
    let zones = targets.label_column(keys::ZONE);
    let pins_its_node = |pod: RelaxedPod| {
        pod.related_counters(problem).any(|counter| !problem.topology.is_per_node(counter))
    };
    let pinned: FxHashSet<_> = ledger
        .placements
        .iter()
        .filter(|placement| pins_its_node(placement.pod))
        .map(|placement| placement.node)
        .collect();
    let (fixed, movable): (Vec<_>, Vec<_>) =
        ledger.new_nodes().partition(|node| pinned.contains(node));

    let mut nodes_by_zone = FxHashMap::<_, usize>::default();
    let ours = ledger
        .existing_nodes()
        .filter(|node| targets.nodes[*node].claim.is_some() && !targets.nodes[*node].is_leaving);
    for node in ours.chain(fixed) {
        *nodes_by_zone.entry(zones.domain(ledger.node(node).target)).or_default() += 1;
    }

    for node in movable {
        let state = ledger.node(node);
        let current = &targets.offers[state.target];
        let equivalents = substitutes(ledger, node, &problem.offers_by_pool[current.pool])
            .take_while(|offer| problem.price(*offer) <= current.price)
            .filter(|&offer| {
                let other = &targets.offers[offer];
                other.instance_type_id == current.instance_type_id
                    && other.offering.capacity_type == current.offering.capacity_type
            })
            .filter(|&offer| {
                offer == state.target
                    || problem.unmet_min_values(offer, &state.allowed, &state.requests).is_none()
            });
        let chosen = equivalents
            .min_by_key(|offer| nodes_by_zone.get(&zones.domain(*offer)).copied().unwrap_or(0))
            .unwrap_or(state.target);
        ledger.resize(node, chosen);
        *nodes_by_zone.entry(zones.domain(chosen)).or_default() += 1;
    }
}
