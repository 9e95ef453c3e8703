//! Watching the pods of voluntary drains come back, and stopping disruption while they do not.
//!
//! A drain's record is stored on its claim before the first eviction. If pods are still missing when
//! the claim has to go, the record passes to its pool. So a restart forgets nothing.

mod drain;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use karpenter_capi_core::{
    api::kind::{Kind, Source},
    model::{
        brief_list, keys,
        names::{ClaimName, PoolName},
    },
    state::{
        fact::{Claim, Pool},
        index::Index,
    },
};
use karpenter_capi_planner::disrupt::{
    budgets::{DisruptionBudgets, is_counted},
    candidates::stop_of,
    displaced::{Displacement, Members, MissingPods},
};
use serde_json::json;

use self::drain::{Drain, DrainContext, Shortfall};
use crate::{
    outbox::{Message, Outbox},
    protocol::ReconcileKey,
    provisioner::rooms::Rooms,
    view::{Change, View},
};

#[derive(Default)]
pub struct EvictedPods {
    drains: BTreeMap<ClaimName, Drain>,
    /// Something that bears on a drain has changed since the last review.
    needs_review: bool,
    next_review: Option<Duration>,
}

fn stored_on(pool: &Pool) -> BTreeMap<ClaimName, Displacement> {
    let stored = pool.metadata.annotations.value(keys::DISPLACED);
    stored.and_then(|stored| serde_json::from_str(stored).ok()).unwrap_or_default()
}

impl EvictedPods {
    /// Whether some drain's pods are not all back.
    pub fn are_awaited(&self) -> bool {
        self.drains.values().any(|drain| !drain.awaited.workloads.is_empty())
    }

    pub(super) fn review_soon(&mut self) {
        self.needs_review = true;
    }

    pub fn review_if_awaited(&mut self) {
        self.needs_review |= self.are_awaited();
    }

    pub(super) fn next_alarm(&self) -> Option<Duration> {
        self.next_review
    }

    pub(super) fn on_change(&mut self, index: &Index, change: Change) {
        match change.source {
            _ if self.needs_review => {}
            Source::Workload(Kind::Pod) => {
                let mut versions = change.new_pod().into_iter().chain(index.pods.get(change.key));
                self.needs_review =
                    versions.any(|pod| self.drains.values().any(|it| it.may_concern(pod)));
            }
            Source::Workload(Kind::NodeClaim) => {
                let old = index.claims.get(change.key.name()).map(Arc::as_ref);
                let mut versions = change.new_claim().into_iter().chain(old);
                self.needs_review =
                    versions.any(|claim| claim.metadata.annotations.contains(keys::DISPLACED));
            }
            Source::Workload(Kind::NodePool) => self.review_soon(),
            Source::Workload(kind) if Kind::POD_CONTROLLERS.contains(kind) => {
                self.review_if_awaited();
            }
            _ => {}
        }
    }

    /// Takes up the records on claims and pools, and forgets those that are settled and no longer
    /// stored.
    fn read_records(&mut self, index: &Index) {
        let mut stored = BTreeMap::new();
        for claim in index.our_claims().filter(|claim| claim.metadata.is_deleting()) {
            if let Some(annotation) = claim.metadata.annotations.value(keys::DISPLACED)
                && let Ok(record) = serde_json::from_str::<Displacement>(annotation)
            {
                stored
                    .insert(ClaimName::from(&claim.metadata.name), (index.pool_of(claim), record));
            }
        }
        for (_, pool) in index.our_pools() {
            for (claim, record) in stored_on(pool) {
                stored.insert(claim, (Some(pool), record));
            }
        }
        self.drains.retain(|claim, drain| {
            stored.contains_key(claim) || drain.baselines().next().is_some()
        });
        for (claim, (pool, awaited)) in stored {
            self.drains.entry(claim).or_insert_with(|| Drain::new(pool.map(Arc::as_ref), awaited));
        }
    }

    /// Brings each drain up to date, and enqueues the claims and pools of those that have changed.
    /// Returns whether any has. `retiring` are the pools that were deleted on purpose.
    pub(super) fn review(
        &mut self,
        view: &View,
        out: &mut Outbox,
        rooms: &Rooms,
        retiring: &BTreeSet<PoolName>,
    ) -> bool {
        let index = &view.index;
        let uptime = view.now.uptime;
        if !self.needs_review && self.next_review.is_none_or(|due| uptime < due) {
            return false;
        }
        self.needs_review = false;
        self.next_review = None;
        let before = self.drains.clone();
        self.read_records(index);
        if view.sees_all_protections().is_err() {
            self.needs_review = !self.drains.is_empty();
            return false;
        }
        let baselines = self.drains.values().flat_map(Drain::baselines);
        let members = Members::of(index, baselines.map(|baseline| baseline.workload.clone()));
        let mut drain_counts = BTreeMap::new();
        for baseline in self.drains.values().flat_map(|drain| &drain.awaited.workloads) {
            *drain_counts.entry(baseline.workload.clone()).or_default() += 1;
        }
        let cx = DrainContext {
            view,
            members: &members,
            rooms,
            retiring,
            drain_counts: &drain_counts,
            uptime,
        };
        let mut has_changed = false;
        for (claim, drain) in &mut self.drains {
            drain.update(&cx);
            let earlier = before.get(claim);
            if earlier.is_some_and(|earlier| earlier.unplaced() > drain.unplaced()) {
                out.post(Message::SuccessorPlaced);
            }
            if earlier != Some(drain) {
                has_changed = true;
                out.queue.enqueue(ReconcileKey::Claim(claim.clone()));
                out.queue.enqueue(ReconcileKey::Pool(drain.pool.clone()));
            }
        }
        let deadlines = self.drains.values().flat_map(Drain::deadlines);
        self.next_review =
            deadlines.chain(view.awaits_renamed_pool()).filter(|at| uptime < *at).min();
        has_changed
    }

    /// A drain's missing pods hold back its pool, the room that was made for it, and the other nodes
    /// of the same workload.
    fn find(
        &self,
        index: &Index,
        claim: &Claim,
        counts: impl Fn(&Shortfall) -> bool,
    ) -> Option<MissingPods> {
        let pool = index.pool_of(claim).map_or("", |pool| &pool.metadata.name);
        let node = claim.status.node_name.as_deref().unwrap_or_default();
        let runs = |workload| {
            index.pods_on(node).any(|(_, pod)| index.workload_of(pod).as_ref() == Some(workload))
        };
        for drain in self.drains.values() {
            let is_room = drain.awaited.room.iter().any(|room| **room == *claim.metadata.name);
            for (workload, shortfall) in &drain.shortfalls {
                if counts(shortfall) && (*drain.pool == *pool || is_room || runs(workload)) {
                    return Some(drain.missing_pods(workload, shortfall));
                }
            }
        }
        None
    }

    /// The pods that keep the claim's node from starting to drain: their successors have no node yet,
    /// or are overdue.
    pub fn awaited_by(&self, index: &Index, claim: &Claim) -> Option<MissingPods> {
        self.find(index, claim, |shortfall| shortfall.is_overdue || !shortfall.is_placed())
    }

    /// The overdue pods that keep the claim's node from even being chosen.
    pub fn overdue_for(&self, index: &Index, claim: &Claim) -> Option<MissingPods> {
        self.find(index, claim, |shortfall| shortfall.is_overdue)
    }

    /// The message for the pool's condition and event, if its disruption has stopped.
    pub fn stop_of_pool(&self, pool: &Pool) -> Option<String> {
        let mut overdue = BTreeMap::new();
        for drain in self.drains.values().filter(|drain| *drain.pool == *pool.metadata.name) {
            if drain.was_stopped {
                return stop_of(pool).map(Into::into);
            }
            for (workload, shortfall) in drain.shortfalls.iter().filter(|(_, it)| it.is_overdue) {
                overdue.entry(workload).or_insert_with(|| drain.missing_pods(workload, shortfall));
            }
        }
        if overdue.is_empty() {
            return None;
        }
        Some(format!(
            "No further node is disrupted until the evicted pods are Ready again, or their workload \
             is scaled down. {}",
            brief_list(overdue.values())
        ))
    }

    /// The drains whose node is gone or terminating, and whose pods are not back.
    fn unsettled<'a>(
        &'a self,
        index: &'a Index,
    ) -> impl Iterator<Item = (&'a ClaimName, &'a Drain)> {
        self.drains.iter().filter(|(claim, drain)| {
            !drain.awaited.workloads.is_empty()
                && index.claims.get(*claim).is_none_or(|it| !is_counted(it))
        })
    }

    pub(super) fn count_against(&self, budgets: &mut DisruptionBudgets, index: &Index) {
        for (_, drain) in self.unsettled(index) {
            budgets.count_as_disrupted(&drain.pool);
        }
    }

    /// What the pool's annotation `displaced` should be.
    pub fn pool_annotation(&self, index: &Index, pool: &str) -> Option<String> {
        let own = self.unsettled(index).filter(|(_, drain)| *drain.pool == *pool);
        let records: BTreeMap<_, _> = own.map(|(claim, drain)| (claim, &drain.awaited)).collect();
        (!records.is_empty()).then(|| json!(records).to_string())
    }

    /// Whether nothing would be forgotten if the claim went.
    pub fn can_do_without(&self, index: &Index, claim: &Claim) -> bool {
        let name = claim.metadata.name.as_str();
        self.drains.get(name).is_none_or(|drain| drain.awaited.workloads.is_empty())
            || index.pool_of(claim).is_some_and(|pool| stored_on(pool).contains_key(name))
    }
}
