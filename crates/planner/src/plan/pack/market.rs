//! What is left to pack of one family of classes, and what that makes each resource worth.

use smallvec::SmallVec;

use super::{
    frontier::{Frontier, Kind},
    lp::{Mix, Supply, cheapest_mix},
};
use crate::plan::problem::rooms::POD_SLOTS;

/// How many times smaller than the average a node's pods can be picked.
const SLOT_LATITUDE: f64 = 3.0;

pub struct Market {
    pub family: usize,
    pub kinds: Frontier,
    /// Per dimension, and last the fewest nodes that the pods' host rules allow.
    pub demand: Vec<f64>,
    /// By kind.
    pub supplies: Vec<Supply>,
    pub mix: Mix,
}

impl Market {
    pub fn new(family: usize, kinds: Frontier, demand: Vec<f64>) -> Self {
        let supplies = supplies(&kinds, &demand);
        Self { family, kinds, mix: cheapest_mix(&supplies, &demand), demand, supplies }
    }

    /// The value per dollar of a perfectly filled node. At most 1.
    pub fn promise(&self, supply: &Supply) -> f64 {
        let usable =
            supply.amounts.iter().zip(&self.demand).map(|(supply, demand)| supply.min(*demand));
        usable.zip(&self.mix.unit_prices).map(|(amount, price)| amount * price).sum::<f64>()
            / supply.price
    }

    /// Whether one node of `kind` has room for everything.
    pub fn is_covered_by(&self, kind: &Kind) -> bool {
        self.demand.iter().zip(kind.room.iter().chain([&1])).all(|(all, room)| *all <= *room as f64)
    }
}

/// A small node has as many pod slots as a large one, but no pods are small enough to use them.
fn supplies(kinds: &[Kind], demand: &[f64]) -> Vec<Supply> {
    let supply = |kind: &Kind| {
        let mut amounts: SmallVec<[f64; 6]> =
            kind.room.iter().map(|amount| *amount as f64).chain([1.0]).collect();
        let shares =
            amounts.iter().zip(demand).take(POD_SLOTS).map(|(room, demand)| room / demand.max(1.0));
        let usable_slots = SLOT_LATITUDE * demand[POD_SLOTS] * shares.fold(f64::MAX, f64::min);
        amounts[POD_SLOTS] = amounts[POD_SLOTS].min(usable_slots);
        Supply { price: kind.price, amounts }
    };
    kinds.iter().map(supply).collect()
}
