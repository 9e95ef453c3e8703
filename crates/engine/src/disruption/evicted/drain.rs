//! Which pods one drain still waits for, and for how long they have been missing.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use karpenter_capi_core::{
    model::names::PoolName,
    state::{controller::Workload, fact::Pool, pod::PodRow},
};
use karpenter_capi_planner::disrupt::{
    candidates::stop_of,
    displaced::{Baseline, Comeback, Displacement, Lack, Members, MissingPods},
};

use crate::{provisioner::rooms::Rooms, view::View};

/// How long a successor gets to be placed, and then to become Ready, before the pool stops and says so.
const PLACEMENT_TIMEOUT: Duration = Duration::from_secs(30);
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// We cannot read whether a custom controller still wants a pod. One that makes no successor is taken not to after
/// this long, or after the longer time if it has other pods to lose.
const CUSTOM_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const CUSTOM_TIMEOUT_WITH_PODS: Duration = Duration::from_secs(60 * 60);
/// A container without a probe is Ready until it crashes, so successors are watched for this long after they are back.
const PROBATION_TIME: Duration = Duration::from_secs(5 * 60);
/// A successor that has failed since must then stay Ready for this long.
const STEADY_TIME: Duration = Duration::from_secs(60);

#[derive(Clone, PartialEq)]
pub struct Shortfall {
    pods: usize,
    cause: Lack,
    /// When a pod last came back, or the last one was placed.
    since: Duration,
    pub is_overdue: bool,
}

impl Shortfall {
    pub fn is_placed(&self) -> bool {
        matches!(self.cause, Lack::NotReady(_))
    }

    fn timeout(&self) -> Duration {
        if matches!(self.cause, Lack::NotReady(_) | Lack::Ending(_)) {
            START_TIMEOUT
        } else {
            PLACEMENT_TIMEOUT
        }
    }
}

/// A workload that has just come back.
#[derive(Clone, PartialEq)]
struct Probation {
    before: Baseline,
    /// Any later pod is another drain's successor.
    latest_successor: Timestamp,
    until: Duration,
}

#[derive(Clone, PartialEq)]
pub struct Drain {
    pub pool: PoolName,
    /// The drain's record, with only the workloads that are not back yet.
    pub awaited: Displacement,
    pub shortfalls: BTreeMap<Workload, Shortfall>,
    /// The record was read from a pool that had stopped, and has not been updated since.
    pub was_stopped: bool,
    /// When a workload whose pods are all Ready counts as back, if they stay so.
    steady_at: BTreeMap<Workload, Duration>,
    probations: Vec<Probation>,
    relapsed: BTreeSet<Workload>,
    /// The workloads that have had a pod on a failing node since the drain.
    on_failing_nodes: BTreeSet<Workload>,
}

/// What all drains are compared with.
pub struct DrainContext<'a> {
    pub view: &'a View,
    pub members: &'a Members<'a>,
    pub rooms: &'a Rooms,
    pub retiring: &'a BTreeSet<PoolName>,
    /// How many drains have taken pods from each workload.
    pub drain_counts: &'a BTreeMap<Workload, usize>,
    pub uptime: Duration,
}

impl DrainContext<'_> {
    /// Whether some pool is not deleted, or may be about to come back under a new name.
    fn may_have_pool(&self) -> bool {
        self.view.awaits_renamed_pool().is_some()
            || self.view.index.our_pools().any(|(_, pool)| !pool.metadata.is_deleting())
    }
}

impl Drain {
    pub fn new(pool: Option<&Pool>, awaited: Displacement) -> Self {
        Self {
            pool: pool.map(|pool| (&pool.metadata.name).into()).unwrap_or_default(),
            awaited,
            shortfalls: BTreeMap::new(),
            was_stopped: pool.is_some_and(|pool| stop_of(pool).is_some()),
            steady_at: BTreeMap::new(),
            probations: Vec::new(),
            relapsed: BTreeSet::new(),
            on_failing_nodes: BTreeSet::new(),
        }
    }

    /// The baseline of every workload that the drain still watches.
    pub fn baselines(&self) -> impl Iterator<Item = &Baseline> {
        self.awaited
            .workloads
            .iter()
            .chain(self.probations.iter().map(|probation| &probation.before))
    }

    pub fn may_concern(&self, pod: &PodRow) -> bool {
        // A ReplicaSet's name begins with its Deployment's.
        let is_its = |Baseline { workload, .. }: &Baseline| {
            pod.owner.starts_with(&*workload.name) && workload.namespace == pod.identity.namespace
        };
        self.awaited.workloads.iter().any(is_its) || !pod.is_ready && self.baselines().any(is_its)
    }

    /// How many of its pods have no successor on a node.
    pub fn unplaced(&self) -> usize {
        self.shortfalls
            .values()
            .filter(|shortfall| !shortfall.is_placed())
            .map(|shortfall| shortfall.pods)
            .sum()
    }

    /// The uptimes at which the drain needs an update even if nothing has changed.
    pub fn deadlines(&self) -> impl Iterator<Item = Duration> {
        let waits = |it: &Shortfall| {
            [it.timeout(), CUSTOM_TIMEOUT, CUSTOM_TIMEOUT_WITH_PODS].map(|wait| it.since + wait)
        };
        let ends = self.probations.iter().map(|probation| probation.until);
        self.shortfalls.values().flat_map(waits).chain(self.steady_at.values().copied()).chain(ends)
    }

    pub fn missing_pods(&self, workload: &Workload, shortfall: &Shortfall) -> MissingPods {
        MissingPods {
            workload: workload.clone(),
            pods: shortfall.pods,
            node: self.awaited.node.clone(),
            cause: shortfall.cause.clone(),
        }
    }

    pub fn update(&mut self, cx: &DrainContext) {
        if cx.retiring.contains(&self.pool) && !cx.may_have_pool() {
            self.awaited.workloads.clear();
            self.probations.clear();
        }
        self.note_relapses(cx);
        let mut earlier = std::mem::take(&mut self.shortfalls);
        for before in std::mem::take(&mut self.awaited.workloads) {
            if cx.members.has_pod_on_failing_node(&before.workload) {
                self.on_failing_nodes.insert(before.workload.clone());
            }
            let last = earlier.remove(&before.workload);
            let comeback = cx.members.comeback(&before, &self.awaited.node);
            if comeback != Comeback::Complete {
                self.steady_at.remove(&before.workload);
            }
            let is_awaited = match comeback {
                Comeback::Complete => self.awaits_steadiness(&before, last, cx),
                Comeback::SoFar => true,
                Comeback::Lacking { pods, cause } => {
                    self.note_lack(&before, (pods, cause), last, cx)
                }
            };
            if is_awaited {
                self.awaited.workloads.push(before);
            }
        }
        self.was_stopped = false;
    }

    fn note_relapses(&mut self, DrainContext { members, uptime, .. }: &DrainContext) {
        self.probations.retain(|probation| *uptime < probation.until);
        let has_relapsed = |Probation { before, latest_successor, .. }: &mut Probation| {
            members.has_failing_successor(before, *latest_successor)
                && matches!(members.comeback(before, &self.awaited.node), Comeback::Lacking { .. })
        };
        for Probation { before, .. } in
            self.probations.extract_if(.., has_relapsed).collect::<Vec<_>>()
        {
            self.relapsed.insert(before.workload.clone());
            self.awaited.workloads.push(before);
        }
    }

    /// Returns whether a workload that has all its pods is still waited for. Once they have been Ready
    /// for long enough, its probation begins.
    fn awaits_steadiness(
        &mut self,
        before: &Baseline,
        last: Option<Shortfall>,
        cx: &DrainContext,
    ) -> bool {
        let workload = &before.workload;
        let uptime = cx.uptime;
        let min_ready =
            cx.view.index.controller(workload).map(|it| it.min_ready).unwrap_or_default();
        let has_relapsed = self.relapsed.contains(workload);
        let wait = if has_relapsed { min_ready.max(STEADY_TIME) } else { min_ready };
        let steady_at = *self.steady_at.entry(workload.clone()).or_insert(uptime + wait);
        if uptime < steady_at && cx.members.has_running_pods(workload) {
            // Otherwise a pool whose successors crash again and again would stop and start by turns.
            if has_relapsed && let Some(last) = last.filter(Shortfall::is_placed) {
                self.shortfalls.insert(workload.clone(), last);
            }
            return true;
        }
        self.steady_at.remove(workload);
        let latest_successor = cx.members.newest(workload);
        self.probations.push(Probation {
            before: before.clone(),
            latest_successor,
            until: uptime + PROBATION_TIME,
        });
        false
    }

    /// Returns whether the pods are still waited for.
    fn note_lack(
        &mut self,
        before: &Baseline,
        (pods, cause): (usize, Lack),
        last: Option<Shortfall>,
        cx: &DrainContext,
    ) -> bool {
        let mut shortfall =
            Shortfall { pods, cause, since: cx.uptime, is_overdue: self.was_stopped };
        if let Some(last) = last {
            if last.pods <= pods && (last.is_placed() || !shortfall.is_placed()) {
                shortfall.since = last.since;
            }
            // Only a pod that is back resumes a pool.
            shortfall.is_overdue |= last.is_overdue;
        }
        shortfall.is_overdue |= cx.uptime >= shortfall.since + shortfall.timeout();
        if self.is_written_off(before, &shortfall, cx) {
            return false;
        }
        self.shortfalls.insert(before.workload.clone(), shortfall);
        true
    }

    fn is_written_off(&self, before: &Baseline, shortfall: &Shortfall, cx: &DrainContext) -> bool {
        let workload = &before.workload;
        match &shortfall.cause {
            Lack::Unschedulable(pod) => {
                let may_strand = self.awaited.is_retirement || cx.retiring.contains(&self.pool);
                may_strand && cx.rooms.has_none_for(cx.view, pod)
            }
            Lack::NotCreated if workload.watched_kind().is_none() => {
                if cx.members.has_running_pods(workload) {
                    return cx.uptime >= shortfall.since + CUSTOM_TIMEOUT_WITH_PODS;
                }
                // Pods that we did not take have gone too, as they do when their owner is deleted.
                // They also go when their nodes fail.
                let is_deleted = before.ready_elsewhere > 0
                    && cx.drain_counts.get(workload) == Some(&1)
                    && !self.on_failing_nodes.contains(workload);
                is_deleted || cx.uptime >= shortfall.since + CUSTOM_TIMEOUT
            }
            _ => false,
        }
    }
}
