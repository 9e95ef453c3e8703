//! What an offer costs the planner, where that is not its list price.
//!
//! An on-demand offering that a commitment covers is listed once more for each such commitment. That
//! *covered offer* has no price for its compute, and draws on the commitment as on a quota.

use karpenter_capi_core::{
    api::catalog::CapacityType,
    catalog::{InstanceType, Offering, commitments::Scope},
    model::{price::Price, quantity::CPU},
    state::snapshot::Snapshot,
};

/// Covered compute still counts for this percentage of its list price. Nodes are then packed tightly
/// also while cover is plentiful, and a reservation is used before a savings plan, as Azure does.
const RESERVATION_PERCENT: i64 = 3;
const SAVINGS_PLAN_PERCENT: i64 = 4;
/// A size counts as this much dearer each time that it is twice as large as is preferred.
const CHARGE_PER_DOUBLING: f64 = 0.05;

/// What a covered offer takes from a commitment.
#[derive(Clone, Copy, PartialEq)]
pub struct Draw {
    /// An index into the amounts of the snapshot's cover.
    pub commitment: usize,
    pub amount: i64,
    /// The part of the list price that is then not paid.
    pub covered: Price,
}

pub struct Costs<'a> {
    snapshot: &'a Snapshot,
    /// What the cluster's nodes leave of each commitment.
    pub left: Vec<i64>,
}

impl<'a> Costs<'a> {
    pub fn of(snapshot: &'a Snapshot) -> Self {
        Self { snapshot, left: snapshot.launch_limits.cover.apply().left }
    }

    /// The list price, and for spot a charge for the expected interruptions. Each is taken to waste
    /// an hour of the node.
    pub fn uncovered(&self, size: &InstanceType, offering: &Offering, price: Price) -> Price {
        if offering.capacity_type != CapacityType::Spot {
            return price;
        }
        let learned = self.snapshot.launch_limits.spot_risks.of(&size.name, offering.zone.as_ref());
        let risk = i64::from(size.evicted_percent) * 100 + i64::from(learned);
        price + Price((price.0 / 10_000).saturating_mul(risk))
    }

    /// What is added to the price of a size that is larger than the snapshot prefers.
    pub fn size_charge(&self, size: &InstanceType, price: Price) -> Price {
        let Some(preferred) = self.snapshot.preferred_cpus else { return Price(0) };
        let doublings = (size.capacity.amount(CPU).whole_units() as f64 / preferred).log2();
        Price((price.0 as f64 * CHARGE_PER_DOUBLING * doublings.max(0.0)) as i64)
    }

    /// Each way to cover the offering, with what it then costs.
    pub fn covered(
        &self,
        size: &InstanceType,
        offering: &Offering,
        price: Price,
    ) -> Vec<(Draw, Price)> {
        let mut ways = Vec::new();
        if self.left.is_empty() {
            return ways;
        }
        let Some(vm) = size.as_vm(offering) else { return ways };
        let compute = offering.parts.with_total(price).compute;
        let amounts = &self.snapshot.launch_limits.cover.amounts;
        for (commitment, ((scope, all), &left)) in amounts.iter().zip(&self.left).enumerate() {
            let Some(whole) = scope.draw(&vm) else { continue };
            // Removing nodes gives their cover back.
            let most = if self.snapshot.movable.is_empty() { left } else { *all };
            let percent = match scope {
                Scope::Size(_) | Scope::Series(_) => RESERVATION_PERCENT,
                Scope::AnySize { .. } => SAVINGS_PLAN_PERCENT,
            };
            let in_whole = (whole <= most).then_some(whole);
            // A node may be larger than what is left, and is then covered in part.
            let in_part = (0 < left && left < whole).then_some(left);
            // No smaller size can use what whole nodes leave of a reservation for one size.
            let is_fixed = matches!(scope, Scope::Size(_)) && left > whole;
            let in_part = in_part.or((is_fixed && left % whole > 0).then_some(left % whole));
            for amount in in_whole.into_iter().chain(in_part) {
                let covered = Price((compute.0 as f64 * amount as f64 / whole as f64) as i64);
                let cost = price.less(covered) + Price(covered.0 / 100 * percent);
                ways.push((Draw { commitment, amount, covered }, cost));
            }
        }
        ways
    }
}
