//! Prices each resource, given the pods that are left to pack and the options for holding them.
//!
//! If the pods need much memory and little cpu, then memory is what the nodes are bought for, and
//! spare cpu is worth little. The greedy packer uses these prices to compare pods and nodes.

use smallvec::SmallVec;

use super::{
    frontier::{Frontier, PackingOption},
    lp::{Mix, Supply, cheapest_mix},
};
use crate::plan::problem::capacity::POD_SLOTS;

/// The pods that are picked for a node can be this many times smaller than the average pod.
const MAX_POD_DENSITY: f64 = 3.0;

pub struct ResourcePricing {
    /// The `pricing_id` of the offer groups whose pods make up the demand.
    pub id: usize,
    pub options: Frontier,
    /// One amount for each dimension, and then the fewest nodes that per-node rules allow.
    pub demand: Vec<f64>,
    /// What each option supplies, in the same rows as `demand`.
    pub supplies: Vec<Supply>,
    pub mix: Mix,
}

impl ResourcePricing {
    pub fn new(id: usize, options: Frontier, demand: Vec<f64>) -> Self {
        let supplies: Vec<_> = options.iter().map(|option| supply(option, &demand)).collect();
        let mix = cheapest_mix(&supplies, &demand);
        Self { id, options, demand, supplies, mix }
    }

    /// The value per dollar of a node that is filled perfectly. It is at most 1.
    pub fn max_efficiency(&self, supply: &Supply) -> f64 {
        let usable =
            supply.amounts.iter().zip(&self.demand).map(|(supply, demand)| supply.min(*demand));
        usable.zip(&self.mix.unit_prices).map(|(amount, price)| amount * price).sum::<f64>()
            / supply.price
    }

    /// Whether a single node of `option` has room for the whole demand.
    pub fn fits_on_one(&self, option: &PackingOption) -> bool {
        let supplied = option.capacity.iter().chain([&1]);
        self.demand.iter().zip(supplied).all(|(demand, supplied)| *demand <= *supplied as f64)
    }
}

fn supply(option: &PackingOption, demand: &[f64]) -> Supply {
    let mut amounts: SmallVec<[f64; 6]> =
        option.capacity.iter().map(|amount| *amount as f64).chain([1.0]).collect();
    // A small node has as many pod slots as a large one, but no pods are small enough to use them
    // all. So its share of the demand for cpu and memory limits the slots that count.
    let cpu_and_memory = amounts.iter().zip(demand).take(POD_SLOTS);
    let shares = cpu_and_memory.map(|(amount, demand)| amount / demand.max(1.0));
    let usable_slots = MAX_POD_DENSITY * demand[POD_SLOTS] * shares.fold(f64::MAX, f64::min);
    amounts[POD_SLOTS] = amounts[POD_SLOTS].min(usable_slots);
    Supply { price: option.price, amounts }
}
