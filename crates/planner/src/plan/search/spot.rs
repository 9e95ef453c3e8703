//! Spreading spot nodes over sizes. A cloud takes one size's capacity back all at once.

use karpenter_capi_core::{api::catalog::CapacityType, model::keys};
use rustc_hash::FxHashMap;

use super::substitutes;
use crate::plan::ledger::Ledger;

/// Up to this many nodes of one size, the cheapest wins.
const FEW: usize = 4;
const DEARER_PERCENT: i64 = 5;

pub fn diversify(ledger: &mut Ledger) {
    let (problem, offers) = (ledger.problem, &ledger.problem.places.offers);
    let is_spot = |offer: usize| offers[offer].offering.capacity_type == CapacityType::Spot;
    let bins: Vec<_> = ledger.new_bins().filter(|bin| is_spot(ledger.bin(*bin).place)).collect();
    let mut counts = FxHashMap::<&str, usize>::default();
    for node in
        problem.places.nodes.iter().take_while(|_| !bins.is_empty()).filter(|node| !node.is_leaving)
    {
        let size = node
            .labels
            .value(keys::INSTANCE_TYPE)
            .filter(|_| node.labels.value(keys::CAPACITY_TYPE) == Some("spot"));
        size.into_iter().for_each(|size| *counts.entry(size).or_default() += 1);
    }
    for bin in bins {
        let (own, count) = (ledger.bin(bin).place, |offer: &usize| {
            counts.get(&*offers[*offer].instance_type.name).copied().unwrap_or(0)
        });
        let ceiling =
            offers[own].price.0.saturating_add(offers[own].price.0 / 100 * DEARER_PERCENT);
        let near = substitutes(ledger, bin)
            .take_while(|offer| count(&own) >= FEW && offers[*offer].price.0 <= ceiling);
        let alike = near.filter(|offer| {
            is_spot(*offer)
                && offers[*offer].offering.zone == offers[own].offering.zone
                && problem.site(own).contains(*offer)
        });
        let chosen = alike.min_by_key(count).unwrap_or(own);
        ledger.resize(bin, chosen);
        *counts.entry(&offers[chosen].instance_type.name).or_default() += 1;
    }
}
