//! Tells quickly that the quotas leave no offer large enough.
//!
//! Once a limit binds, thousands of pods may be left over. Each would otherwise look at every offer,
//! for a new node and for every node that might grow.

use rustc_hash::FxHashMap;

use crate::plan::{
    ledger::Ledger,
    problem::{
        capacity::fits,
        targets::{TargetId, TargetSet},
    },
};

/// What is known is as old as the last search that failed. Placing pods uses quotas up, so it errs
/// towards yes. Start afresh after nodes have shrunk.
#[derive(Default)]
pub struct Headroom {
    /// For a partition, and the offer to be replaced if any: the affordable offers that no other
    /// one exceeds in every resource.
    largest: FxHashMap<(TargetSet, Option<TargetId>), Vec<TargetId>>,
}

impl Headroom {
    /// Returns what `search` finds, unless no affordable offer of the partition holds `requests`.
    pub fn find(
        &mut self,
        ledger: &Ledger,
        partition: &TargetSet,
        replacing: Option<TargetId>,
        requests: &[i64],
        search: impl FnOnce() -> Option<TargetId>,
    ) -> Option<TargetId> {
        let problem = ledger.problem;
        let is_affordable = |offer: &TargetId| {
            problem.quotas.blocking(&ledger.balance, *offer, replacing).is_none()
        };
        let key = (partition.clone(), replacing);
        let known = self.largest.get(&key);
        if known.is_some_and(|all| !all.iter().any(|it| fits(requests, problem.free.at(*it)))) {
            return None;
        }
        let found = search();
        if found.is_none() && known.is_none_or(|all| !all.iter().all(is_affordable)) {
            let mut largest: Vec<TargetId> = Vec::new();
            for offer in partition.bits().ones().rev().filter(is_affordable) {
                let free = problem.free.at(offer);
                if !largest.iter().any(|kept| fits(free, problem.free.at(*kept))) {
                    largest.push(offer);
                }
            }
            self.largest.insert(key, largest);
        }
        found
    }
}
