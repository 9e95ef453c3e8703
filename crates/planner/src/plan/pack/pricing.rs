//! Prices each resource, given the pods that are left to pack and the options for holding them.
//!
//! If the pods need much memory and little cpu, then memory is what the nodes are bought for, and
//! spare cpu is worth little. The greedy packer uses these prices to compare pods and nodes.

use smallvec::SmallVec;

use super::{
    frontier::{Frontier, PackingOption},
    lp::{Mix, Supply, cheapest_mix},
};
use crate::plan::problem::{capacity::POD_SLOTS, quotas::QuotaBalance};

/// The pods that are picked for a node can be this many times smaller than the average pod.
const MAX_POD_DENSITY: f64 = 3.0;

pub struct ResourcePricing {
    /// The `pricing_id` of the offer groups whose pods make up the demand.
    pub id: usize,
    pub options: Frontier,
    /// One amount for each dimension, then the fewest nodes that per-node rules allow, and then one
    /// row for each of the `commitments`.
    pub demand: Vec<f64>,
    commitments: SmallVec<[usize; 2]>,
    /// What each option supplies, in the same rows as `demand`.
    pub supplies: Vec<Supply>,
    pub mix: Mix,
}

impl ResourcePricing {
    pub fn new(id: usize, options: Frontier, mut demand: Vec<f64>, balance: &QuotaBalance) -> Self {
        let mut supplies: Vec<_> = options.iter().map(|option| supply(option, &demand)).collect();
        let mut commitments = SmallVec::new();
        for draw in options.iter().filter_map(|option| option.draw) {
            if !commitments.contains(&draw.commitment) {
                commitments.push(draw.commitment);
            }
        }
        for &commitment in &commitments {
            demand.push(-balance.cover_left(commitment).max(0) as f64);
            for (supply, option) in supplies.iter_mut().zip(options.iter()) {
                let draw = option.draw.filter(|draw| draw.commitment == commitment);
                supply.amounts.push(draw.map_or(0.0, |draw| -draw.amount as f64));
            }
        }
        let mix = cheapest_mix(&supplies, &demand);
        Self { id, options, demand, commitments, supplies, mix }
    }

    fn first_cover_row(&self) -> usize {
        self.demand.len() - self.commitments.len()
    }

    /// The row of the commitment that the option draws on, and how much it draws.
    pub fn cover_row(&self, option: &PackingOption) -> Option<(usize, f64)> {
        let draw = option.draw?;
        let position = self.commitments.iter().position(|it| *it == draw.commitment)?;
        Some((self.first_cover_row() + position, draw.amount as f64))
    }

    /// The option's price, and what the cover that it takes would be worth to other nodes.
    pub fn cost(&self, option: &PackingOption) -> f64 {
        let cover = self.cover_row(option).map(|(row, amount)| amount * self.mix.unit_prices[row]);
        option.price + cover.unwrap_or(0.0)
    }

    /// What the cover that the mix uses is worth.
    pub fn cover_value(&self) -> f64 {
        let rows = self.first_cover_row()..self.demand.len();
        rows.map(|row| -self.demand[row] * self.mix.unit_prices[row]).sum()
    }

    /// The option that costs least among those for which `holds` is true.
    pub fn cheapest(&self, holds: impl Fn(&PackingOption) -> bool) -> Option<&PackingOption> {
        let mut best = None::<(f64, &PackingOption)>;
        for option in self.options.iter() {
            // The options are in the order of their prices, and none costs less than its price.
            if best.is_some_and(|(lowest, _)| lowest <= option.price) {
                break;
            }
            let cost = self.cost(option);
            if best.is_none_or(|(lowest, _)| cost < lowest) && holds(option) {
                best = Some((cost, option));
            }
        }
        best.map(|(_, option)| option)
    }

    /// The value per dollar of a node that is filled perfectly. It is at most 1.
    pub fn max_efficiency(&self, option: &PackingOption, supply: &Supply) -> f64 {
        let demand = &self.demand[..self.first_cover_row()];
        let usable = supply.amounts.iter().zip(demand).map(|(supply, demand)| supply.min(*demand));
        usable.zip(&self.mix.unit_prices).map(|(amount, price)| amount * price).sum::<f64>()
            / self.cost(option)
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
