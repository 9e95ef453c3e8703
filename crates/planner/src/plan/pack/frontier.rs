//! Reduces a set of offers to its Pareto frontier of price and capacity.
//!
//! An offer is of no use to the packer if another costs no more and has at least as much of every
//! resource, and takes no more of any commitment. Dropping those leaves only a few options for the
//! packer to compare.

use std::{cmp::Reverse, rc::Rc};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::plan::problem::{
    Problem,
    capacity::{ResourceVector, dominant_share, fits},
    cover::Draw,
    quotas::QuotaBalance,
    targets::{TargetId, TargetSet},
};

/// This is added to every price, so that fewer nodes win a tie, and so that a node that costs
/// nothing does not have an infinite value for money.
const NODE_SURCHARGE: f64 = 1e-6;

/// An offer on the frontier.
pub struct PackingOption {
    pub offer: TargetId,
    /// The price per hour, with the surcharge.
    pub price: f64,
    pub draw: Option<Draw>,
    /// What may be filled. Under `minValues`, that is only what enough other offers hold too.
    pub capacity: ResourceVector,
}

/// The options for one set of offers, cheapest first.
pub type Frontier = Rc<[PackingOption]>;

/// A cache of frontiers, all under one balance of quotas.
pub struct Frontiers<'p, 'a> {
    problem: &'p Problem<'a>,
    pub balance: QuotaBalance,
    cache: FxHashMap<TargetSet, Frontier>,
    /// For each dimension, the targets that have some of it free.
    suppliers: Vec<TargetSet>,
    tiers: FxHashMap<TargetSet, Rc<[Tier]>>,
}

/// The offers of one weight.
pub struct Tier {
    pub own: TargetSet,
    /// If quotas can use the tier up, this has the lower tiers too.
    with_fallbacks: TargetSet,
}

/// What can be launched for a pod.
pub struct Launchable {
    pub offers: TargetSet,
    /// The offer of the highest weight on which the pod costs least.
    pub best_offer: TargetId,
    /// Lower is better: that offer's weight, and then the bits of the pod's cost.
    pub rank: (Reverse<i32>, u64),
}

impl<'p, 'a> Frontiers<'p, 'a> {
    pub fn new(problem: &'p Problem<'a>, balance: QuotaBalance) -> Self {
        let suppliers_of = |dimension: usize| {
            problem.targets.set_where(|target| problem.free.at(target)[dimension] > 0)
        };
        Self {
            problem,
            balance,
            cache: FxHashMap::default(),
            tiers: FxHashMap::default(),
            suppliers: (0..problem.free.dimensions.len()).map(suppliers_of).collect(),
        }
    }

    /// The `offers` that have some of every resource in `requests`.
    fn supplying(&self, offers: &TargetSet, requests: &[i64]) -> TargetSet {
        let mut offers = offers.clone();
        for (suppliers, requested) in self.suppliers.iter().zip(requests) {
            if *requested > 0 {
                offers = self.problem.targets.and(&offers, suppliers);
            }
        }
        offers
    }

    /// The `offers` by the weight of their NodePools, the highest first.
    pub fn tiers(&mut self, offers: &TargetSet) -> Rc<[Tier]> {
        let Problem { targets, quotas, offers_by_weight, .. } = self.problem;
        let split = || {
            let mut tiers: Vec<Tier> = Vec::new();
            for same_weight in offers_by_weight.iter().rev() {
                let own = targets.and(offers, same_weight);
                if own.is_empty() {
                    continue;
                }
                let can_run_out = own.bits().ones().all(|offer| quotas.is_charged(offer));
                let with_fallbacks = match tiers.last().filter(|_| can_run_out) {
                    Some(lower) => targets.or(&own, &lower.with_fallbacks),
                    None => own.clone(),
                };
                tiers.push(Tier { own, with_fallbacks });
            }
            tiers.into_iter().rev().collect()
        };
        self.tiers.entry(offers.clone()).or_insert_with(split).clone()
    }

    /// Finds the highest tier of `offers` in which an affordable offer holds `requests`.
    pub fn launchable(&mut self, offers: &TargetSet, requests: &[i64]) -> Option<Launchable> {
        let problem = self.problem;
        for tier in self.tiers(&self.supplying(offers, requests)).iter() {
            let frontier = self.of(&tier.own);
            let costs = frontier
                .iter()
                .filter(|option| fits(requests, problem.free.at(option.offer)))
                .map(|option| {
                    let share = dominant_share(requests, problem.free.at(option.offer));
                    // Floats that are not negative sort like their bits.
                    ((option.price * share).to_bits(), option.offer)
                });
            if let Some((cost, best_offer)) = costs.min() {
                let rank = (Reverse(problem.weight(best_offer)), cost);
                return Some(Launchable { offers: tier.with_fallbacks.clone(), best_offer, rank });
            }
        }
        None
    }

    pub fn of(&mut self, offers: &TargetSet) -> Frontier {
        self.cache
            .entry(offers.clone())
            .or_insert_with(|| affordable(self.problem, offers, &self.balance))
            .clone()
    }
}

/// The frontier of those `offers` that the quotas still allow.
pub fn affordable(problem: &Problem, offers: &TargetSet, balance: &QuotaBalance) -> Frontier {
    let Problem { targets, quotas, .. } = problem;
    let allowed =
        targets.set_of(targets.offers_in(offers).filter(|it| quotas.affords(balance, *it)));
    let undominated = problem.undominated(&allowed);
    let option = |&offer: &TargetId| PackingOption {
        offer,
        price: problem.price(offer).per_hour() + NODE_SURCHARGE,
        draw: problem.draw(offer),
        capacity: capacity_under_min_values(problem, offer, offers),
    };
    undominated.iter().map(option).collect()
}

/// The offer's free capacity, cut down to what its closest alternatives hold too. A node that is
/// filled no further than this meets its pool's `minValues`.
fn capacity_under_min_values(
    problem: &Problem,
    offer: TargetId,
    allowed: &TargetSet,
) -> ResourceVector {
    let own = problem.free.at(offer);
    let mut capacity = ResourceVector::from_slice(own);
    for (key, wanted) in problem.min_values(offer) {
        let column = problem.targets.label_column(key);
        let coverage = |other: TargetId| {
            let amounts = problem.free.at(other).iter().zip(own).filter(|(_, own)| **own > 0);
            amounts.map(|(other, own)| *other as f64 / *own as f64).fold(1.0, f64::min)
        };
        let mut alternatives: Vec<_> = problem
            .min_values_alternatives(offer, allowed, key)
            .map(|other| (coverage(other), other))
            .collect();
        alternatives.sort_by(|(a, _), (b, _)| b.total_cmp(a));
        let mut seen = FxHashSet::default();
        let distinct = alternatives
            .iter()
            .filter(|(_, other)| column.domain(*other).is_some_and(|value| seen.insert(value)));
        for (_, other) in distinct.take(*wanted) {
            for (amount, other) in capacity.iter_mut().zip(problem.free.at(*other)) {
                *amount = (*amount).min(*other).max(0);
            }
        }
    }
    capacity
}
