//! Watching the pods of voluntary drains come back, and stopping disruption while they do not.
//!
//! A drain's record is stored on its claim before the first eviction. If pods are still missing when the claim has
//! to go, the record passes to its pool. So a restart forgets nothing.

use std::{collections::BTreeMap, time::Duration};

use super::rooms::Rooms;
use crate::{
    disrupt::{
        allowance::{Allowances, is_counted},
        census::stop_of,
        displaced::{Comeback, Displacement, Lack, Members},
    },
    model::{
        brief_list, counted, keys,
        names::{ClaimName, PoolName},
    },
    state::{
        controller::Workload,
        fact::{Claim, Pool},
        index::Index,
        pod::PodRow,
    },
};

/// How long a successor gets to be placed, and then to become Ready, before the pool stops and says so.
const PLACEMENT_TIMEOUT: Duration = Duration::from_secs(30);
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// We cannot read whether a custom controller still wants a pod. One that makes no successor is taken not to after
/// this long, or after the longer time if it has other pods to lose.
const CUSTOM_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const CUSTOM_TIMEOUT_WITH_PODS: Duration = Duration::from_secs(60 * 60);

#[derive(Clone, PartialEq)]
struct Shortfall {
    pods: usize,
    cause: Lack,
    /// When a pod last came back, or the last one was placed.
    since: Duration,
    is_overdue: bool,
}

impl Shortfall {
    fn is_placed(&self) -> bool {
        matches!(self.cause, Lack::NotReady(_))
    }

    fn timeout(&self) -> Duration {
        if matches!(self.cause, Lack::NotReady(_) | Lack::Ending(_)) { START_TIMEOUT } else { PLACEMENT_TIMEOUT }
    }
}

#[derive(Clone, PartialEq)]
struct Drain {
    pool: PoolName,
    /// With only the workloads that are not back yet.
    awaited: Displacement,
    shortfalls: BTreeMap<Workload, Shortfall>,
    /// It was read from a pool that had stopped, and has not been judged since.
    was_stopped: bool,
}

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

fn describe(drain: &Drain, workload: &Workload, Shortfall { pods, cause, .. }: &Shortfall) -> String {
    format!("{workload} lacks {} since node {} was drained: {cause}", counted(*pods, "Ready pod"), drain.awaited.node)
}

impl Drain {
    fn judge(&mut self, index: &Index, members: &Members, rooms: &Rooms, uptime: Duration) {
        let pool = index.pools.get(&self.pool).map(|pool| &**pool);
        let is_pool_deleted = pool.is_some_and(|pool| pool.metadata.is_deleting());
        if is_pool_deleted && index.our_pools().all(|(_, other)| other.metadata.is_deleting()) {
            self.awaited.workloads.clear();
        }
        let may_strand = is_pool_deleted || self.awaited.is_retirement;
        let (earlier, was_stopped) = (std::mem::take(&mut self.shortfalls), std::mem::take(&mut self.was_stopped));
        self.awaited.workloads.retain(|before| {
            let (pods, cause) = match members.comeback(before, &self.awaited.node) {
                Comeback::Complete => return false,
                Comeback::SoFar => return true,
                Comeback::Lacking { pods, cause } => (pods, cause),
            };
            let mut shortfall = Shortfall { pods, cause, since: uptime, is_overdue: was_stopped };
            let last = earlier.get(&before.workload);
            if let Some(last) = last.filter(|last| last.pods <= pods && (last.is_placed() || !shortfall.is_placed())) {
                shortfall.since = last.since;
            }
            // Only a pod that is back resumes a pool, or one whose successors crash would stop and start by turns.
            shortfall.is_overdue |=
                last.is_some_and(|last| last.is_overdue) || uptime >= shortfall.since + shortfall.timeout();
            let is_written_off = match &shortfall.cause {
                Lack::Unschedulable(pod) => may_strand && rooms.has_none_for(index, pod),
                Lack::NotCreated if before.workload.watched_kind().is_none() => {
                    let has_pods = members.has_running_pods(&before.workload);
                    uptime >= shortfall.since + if has_pods { CUSTOM_TIMEOUT_WITH_PODS } else { CUSTOM_TIMEOUT }
                }
                _ => false,
            };
            if !is_written_off {
                self.shortfalls.insert(before.workload.clone(), shortfall);
            }
            !is_written_off
        });
    }
}

impl Returns {
    pub fn is_watching(&self) -> bool {
        self.drains.values().any(|drain| !drain.awaited.workloads.is_empty())
    }

    pub fn note_pod(&mut self, pod: &PodRow) {
        let is_its = |workload: &Workload| workload.name == pod.owner && workload.namespace == pod.identity.namespace;
        let mut baselines = self.drains.values().flat_map(|drain| &drain.awaited.workloads);
        self.is_stale = self.is_stale || baselines.any(|before| is_its(&before.workload));
    }

    pub fn next_alarm(&self) -> Option<Duration> {
        self.next_review
    }

    /// Takes up the records that claims and pools hold, and forgets those that are settled and stored no more.
    fn read_records(&mut self, index: &Index) {
        let mut stored = BTreeMap::new();
        for claim in index.our_claims().filter(|claim| claim.metadata.is_deleting()) {
            let record = claim.metadata.annotations.value(keys::DISPLACED);
            if let Some(record) = record.and_then(|record| serde_json::from_str::<Displacement>(record).ok()) {
                stored.insert(ClaimName::from(&claim.metadata.name), (index.pool_of(claim), record));
            }
        }
        for (_, pool) in index.our_pools() {
            stored.extend(stored_on(pool).into_iter().map(|(claim, record)| (claim, (Some(pool), record))));
        }
        self.drains.retain(|claim, drain| stored.contains_key(claim) || !drain.awaited.workloads.is_empty());
        for (claim, (pool, awaited)) in stored {
            self.drains.entry(claim).or_insert_with(|| Drain {
                pool: pool.map(|pool| (&pool.metadata.name).into()).unwrap_or_default(),
                awaited,
                shortfalls: BTreeMap::new(),
                was_stopped: pool.is_some_and(|pool| stop_of(pool).is_some()),
            });
        }
    }

    /// Returns the claims and pools of the drains that have changed. Nothing is judged while `can_see` is false.
    pub fn review(
        &mut self,
        index: &Index,
        rooms: &Rooms,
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
        let baselines = self.drains.values().flat_map(|drain| &drain.awaited.workloads);
        let members = Members::of(index, baselines.map(|before| before.workload.clone()));
        for drain in self.drains.values_mut() {
            drain.judge(index, &members, rooms, uptime);
        }
        let shortfalls = self.drains.values().flat_map(|drain| drain.shortfalls.values());
        let moments = shortfalls
            .flat_map(|it| [it.timeout(), CUSTOM_TIMEOUT, CUSTOM_TIMEOUT_WITH_PODS].map(|wait| it.since + wait));
        self.next_review = moments.filter(|moment| uptime < *moment).min();
        let changed = self.drains.iter().filter(|(claim, drain)| before.get(*claim) != Some(drain));
        changed.map(|(claim, drain)| (claim.clone(), drain.pool.clone())).collect()
    }

    fn find(&self, index: &Index, claim: &Claim, counts: impl Fn(&Shortfall) -> bool) -> Option<String> {
        let pool = index.pool_of(claim).map_or("", |pool| &pool.metadata.name);
        let node = claim.status.node_name.as_deref().unwrap_or_default();
        for drain in self.drains.values() {
            let is_bound = *drain.pool == *pool || drain.awaited.room.iter().any(|room| **room == *claim.metadata.name);
            for (workload, shortfall) in drain.shortfalls.iter().filter(|(_, shortfall)| counts(shortfall)) {
                if is_bound || index.pods_on(node).any(|(_, pod)| Workload::of(pod).as_ref() == Some(workload)) {
                    return Some(describe(drain, workload, shortfall));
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
            for (workload, shortfall) in drain.shortfalls.iter().filter(|(_, shortfall)| shortfall.is_overdue) {
                overdue.entry(workload).or_insert_with(|| describe(drain, workload, shortfall));
            }
        }
        let causes = brief_list(overdue.values());
        (!causes.is_empty()).then(|| {
            format!("No further node is disrupted until evicted pods are back, or are wanted no more. {causes}")
        })
    }

    /// The drains that are over but for their pods.
    fn unsettled<'a>(&'a self, index: &'a Index) -> impl Iterator<Item = (&'a ClaimName, &'a Drain)> {
        let is_over = |claim: &ClaimName| index.claims.get(claim).is_none_or(|claim| !is_counted(claim));
        self.drains.iter().filter(move |(claim, drain)| !drain.awaited.workloads.is_empty() && is_over(claim))
    }

    pub fn withhold_from(&self, allowances: &mut Allowances, index: &Index) {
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
