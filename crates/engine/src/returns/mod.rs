//! Watching the pods of voluntary drains come back, and stopping disruption while they do not.
//!
//! A drain's record is stored on its claim before the first eviction. If pods are still missing when the claim has
//! to go, the record passes to its pool. So a restart forgets nothing.

mod drain;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use karpenter_capi_core::{
    model::{
        brief_list, keys,
        names::{ClaimName, PoolName},
    },
    state::{
        controller::Workload,
        fact::{Claim, Pool},
        index::Index,
        pod::PodRow,
    },
};
use karpenter_capi_planner::disrupt::{
    budgets::{DisruptionBudgets, is_counted},
    candidates::stop_of,
    displaced::{Displacement, Members},
};

use self::drain::{Drain, Scene, Shortfall};
use super::rooms::Rooms;

#[derive(Default)]
pub struct Returns {
    drains: BTreeMap<ClaimName, Drain>,
    /// Something that bears on a drain has changed since the last review.
    pub is_stale: bool,
    next_review: Option<Duration>,
}

fn stored_on(pool: &Pool) -> BTreeMap<ClaimName, Displacement> {
    let stored = pool.metadata.annotations.value(keys::DISPLACED);
    stored.and_then(|stored| serde_json::from_str(stored).ok()).unwrap_or_default()
}

impl Returns {
    pub fn is_watching(&self) -> bool {
        self.drains.values().any(|drain| !drain.awaited.workloads.is_empty())
    }

    pub fn note_pod(&mut self, pod: &PodRow) {
        self.is_stale = self.is_stale || self.drains.values().any(|drain| drain.may_concern(pod));
    }

    pub fn next_alarm(&self) -> Option<Duration> {
        self.next_review
    }

    /// Takes up the records that claims and pools hold, and forgets those that are settled and stored no more.
    fn read_records(&mut self, index: &Index) {
        let mut stored = BTreeMap::new();
        for claim in index.our_claims().filter(|claim| claim.metadata.is_deleting()) {
            let record = claim.metadata.annotations.value(keys::DISPLACED);
            if let Some(record) =
                record.and_then(|record| serde_json::from_str::<Displacement>(record).ok())
            {
                stored
                    .insert(ClaimName::from(&claim.metadata.name), (index.pool_of(claim), record));
            }
        }
        for (_, pool) in index.our_pools() {
            stored.extend(
                stored_on(pool).into_iter().map(|(claim, record)| (claim, (Some(pool), record))),
            );
        }
        self.drains.retain(|claim, drain| {
            stored.contains_key(claim) || drain.baselines().next().is_some()
        });
        for (claim, (pool, awaited)) in stored {
            self.drains
                .entry(claim)
                .or_insert_with(|| Drain::new(pool.map(|pool| &**pool), awaited));
        }
    }

    /// Returns the claims and pools of the drains that have changed. Nothing is judged while `can_see` is false.
    /// `retiring` are the pools that were deleted on purpose.
    pub fn review(
        &mut self,
        index: &Index,
        rooms: &mut Rooms,
        retiring: &BTreeSet<PoolName>,
        uptime: Duration,
        can_see: bool,
    ) -> Vec<(ClaimName, PoolName)> {
        if !std::mem::take(&mut self.is_stale) && self.next_review.is_none_or(|due| uptime < due) {
            return Vec::new();
        }
        let before = self.drains.clone();
        self.read_records(index);
        self.next_review = None;
        if !can_see {
            self.is_stale = !self.drains.is_empty();
            return Vec::new();
        }
        let baselines = self.drains.values().flat_map(Drain::baselines);
        let members = Members::of(index, baselines.map(|before| before.workload.clone()));
        let mut takers = BTreeMap::<Workload, usize>::new();
        for baseline in self.drains.values().flat_map(|drain| &drain.awaited.workloads) {
            *takers.entry(baseline.workload.clone()).or_default() += 1;
        }
        let scene = Scene { index, members: &members, rooms, retiring, takers: &takers, uptime };
        self.drains.values_mut().for_each(|drain| drain.judge(&scene));
        self.next_review =
            self.drains.values().flat_map(Drain::moments).filter(|moment| uptime < *moment).min();
        let has_landed = |(claim, drain): (&ClaimName, &Drain)| {
            before.get(claim).is_some_and(|it| it.unplaced() > drain.unplaced())
        };
        if self.drains.iter().any(has_landed) {
            rooms.overtake();
        }
        let changed = self.drains.iter().filter(|(claim, drain)| before.get(*claim) != Some(drain));
        changed.map(|(claim, drain)| (claim.clone(), drain.pool.clone())).collect()
    }

    fn find(
        &self,
        index: &Index,
        claim: &Claim,
        counts: impl Fn(&Shortfall) -> bool,
    ) -> Option<String> {
        let pool = index.pool_of(claim).map_or("", |pool| &pool.metadata.name);
        let node = claim.status.node_name.as_deref().unwrap_or_default();
        for drain in self.drains.values() {
            let is_bound = *drain.pool == *pool
                || drain.awaited.room.iter().any(|room| **room == *claim.metadata.name);
            for (workload, shortfall) in
                drain.shortfalls.iter().filter(|(_, shortfall)| counts(shortfall))
            {
                if is_bound
                    || index
                        .pods_on(node)
                        .any(|(_, pod)| index.workload_of(pod).as_ref() == Some(workload))
                {
                    return Some(drain.describe(workload, shortfall));
                }
            }
        }
        None
    }

    /// Why the node may not start to drain now: an evicted pod's successor has no node yet, or is overdue. That holds
    /// for its pool, for the room that was made for it, and for the other nodes of its workload.
    pub fn objection(&self, index: &Index, claim: &Claim) -> Option<String> {
        self.find(index, claim, |shortfall| shortfall.is_overdue || !shortfall.is_placed())
    }

    /// Why the node may not even be chosen.
    pub fn stop(&self, index: &Index, claim: &Claim) -> Option<String> {
        self.find(index, claim, |shortfall| shortfall.is_overdue)
    }

    /// For the pool's condition and event.
    pub fn stop_of_pool(&self, pool: &Pool) -> Option<String> {
        let own = || self.drains.values().filter(|drain| *drain.pool == *pool.metadata.name);
        if own().any(|drain| drain.was_stopped) {
            return stop_of(pool).map(Into::into);
        }
        let mut overdue = BTreeMap::new();
        for drain in own() {
            for (workload, shortfall) in
                drain.shortfalls.iter().filter(|(_, shortfall)| shortfall.is_overdue)
            {
                overdue.entry(workload).or_insert_with(|| drain.describe(workload, shortfall));
            }
        }
        let causes = brief_list(overdue.values());
        (!causes.is_empty()).then(|| {
            format!("No further node is disrupted until evicted pods are back, or are wanted no more. {causes}")
        })
    }

    /// The drains that are over but for their pods.
    fn unsettled<'a>(
        &'a self,
        index: &'a Index,
    ) -> impl Iterator<Item = (&'a ClaimName, &'a Drain)> {
        let is_over =
            |claim: &ClaimName| index.claims.get(claim).is_none_or(|claim| !is_counted(claim));
        self.drains
            .iter()
            .filter(move |(claim, drain)| !drain.awaited.workloads.is_empty() && is_over(claim))
    }

    pub fn withhold_from(&self, allowances: &mut DisruptionBudgets, index: &Index) {
        for (_, drain) in self.unsettled(index) {
            allowances.withhold(&drain.pool);
        }
    }

    /// What the pool's annotation `displaced` should be.
    pub fn record_for(&self, index: &Index, pool: &str) -> Option<String> {
        let own = self.unsettled(index).filter(|(_, drain)| *drain.pool == *pool);
        let records: BTreeMap<_, _> = own.map(|(claim, drain)| (claim, &drain.awaited)).collect();
        (!records.is_empty()).then(|| serde_json::json!(records).to_string())
    }

    /// Whether nothing would be forgotten if the claim went.
    pub fn can_do_without(&self, index: &Index, claim: &Claim) -> bool {
        let name = claim.metadata.name.as_str();
        self.drains.get(name).is_none_or(|drain| drain.awaited.workloads.is_empty())
            || index.pool_of(claim).is_some_and(|pool| stored_on(pool).contains_key(name))
    }
}
