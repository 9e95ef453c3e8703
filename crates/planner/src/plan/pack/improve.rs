//! Taking a few nodes apart and packing their pods afresh, for as long as that is likely to pay.

use karpenter_capi_core::model::price::Price;
use rand::RngExt;

use super::{Load, greedy::Packer};

#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    /// For one of many trials.
    Quick,
    Thorough,
}

impl Effort {
    /// Tries in a row that may gain nothing, per node.
    fn patience(self) -> usize {
        match self {
            Self::Quick => 10,
            Self::Thorough => 150,
        }
    }

    /// In candidate lots looked at.
    fn most(self) -> f64 {
        match self {
            Self::Quick => 1e5,
            Self::Thorough => 6e6,
        }
    }
}
/// The effort spent grows from none to all as the price exceeds the estimate by these factors.
const WORTHWHILE: std::ops::Range<f64> = 1.007..1.04;
/// How far above the best plan the search may wander, as a share of the nodes that it took apart.
const LEEWAY: f64 = 0.01;

pub fn improve(packer: &mut Packer, mut loads: Vec<Load>, effort: Effort) -> Vec<Load> {
    let problem = packer.problem;
    let price = |loads: &[Load]| loads.iter().map(|load| problem.price(load.offer)).sum::<Price>();
    let pods = |loads: &[Load]| {
        loads.iter().flat_map(|load| &load.lots).map(|(_, count)| u64::from(*count)).sum::<u64>()
    };
    let contents = |loads: &[Load]| {
        loads.iter().flat_map(|load| load.lots.iter().copied()).collect::<Vec<_>>()
    };
    let estimate = packer.estimate(&contents(&loads));
    let budget = |price: Price| {
        effort.most()
            * ((price.per_hour() / estimate - WORTHWHILE.start)
                / (WORTHWHILE.end - WORTHWHILE.start))
                .min(1.0)
    };
    let (mut best, mut best_price, mut fruitless) = (loads.clone(), price(&loads), 0);
    packer.effort = 0;
    while (packer.effort as f64) < budget(best_price) && fruitless < effort.patience() * loads.len()
    {
        let ruined = ruin(packer, &mut loads);
        let balance = packer.balance.clone();
        ruined.iter().for_each(|load| problem.quotas.refund(&mut packer.balance, load.offer));
        packer.noise = packer.random.random_range(0.05..1.0);
        let rebuilt = packer.pack(&contents(&ruined));
        packer.effort += loads.len();
        fruitless += 1;
        // A slightly dearer plan is accepted too: it moves the gaps about, until they add up to a smaller node.
        let total = price(&loads) + price(&rebuilt);
        let leeway = LEEWAY * price(&ruined).per_hour();
        if pods(&rebuilt) < pods(&ruined)
            || price(&rebuilt) > price(&ruined) && total.per_hour() > best_price.per_hour() + leeway
        {
            packer.balance = balance;
            loads.extend(ruined);
            continue;
        }
        loads.extend(rebuilt);
        if (total, loads.len()) < (best_price, best.len()) {
            (best, best_price, fruitless) = (loads.clone(), total, 0);
        }
    }
    best
}

/// Removes a wasteful node, and a few others.
fn ruin(packer: &mut Packer, loads: &mut Vec<Load>) -> Vec<Load> {
    let waste = |load: &Load| packer.problem.price(load.offer).per_hour() - load.worth;
    let most = if packer.random.random_bool(0.2) { 12 } else { 4 };
    let count = packer.random.random_range(2..=most).min(loads.len());
    let mut ruined = Vec::new();
    for contenders in
        [loads.len().div_ceil(3), 2].into_iter().chain(std::iter::repeat(1)).take(count)
    {
        let drawn = (0..contenders.min(32)).map(|_| packer.random.random_range(0..loads.len()));
        let worst = drawn.max_by(|a, b| waste(&loads[*a]).total_cmp(&waste(&loads[*b])));
        ruined.extend(worst.map(|at| loads.swap_remove(at)));
    }
    ruined
}
