//! Expecting pods before they come. Where a node takes minutes to boot, a pod that finds no room waits
//! that long, and a node that is launched for it alone is small and dear.
//!
//! Expected pods are copies of those that came lately. They exist only in plans.

pub mod ahead;
mod expected;
mod history;
mod swings;
mod trend;

use std::{collections::BTreeSet, time::Duration};

use karpenter_capi_core::{
    api::condition::{ConditionStatus, ConditionUpdate},
    model::{keys, names::PoolName},
    state::{
        boot_times::SLOW_BOOT,
        index::Index,
        snapshot::{Role, Snapshot},
    },
};
use karpenter_capi_planner::{
    disrupt::move_costs::Demand,
    plan::{PlacedOn, Plan},
};

use self::{
    expected::{Expected, present_cpu},
    history::History,
};
use crate::{
    outbox::Outbox,
    protocol::ReconcileKey,
    view::{Change, View},
};

/// At most this share of the pods is expected to leave. With more, their going would empty no node.
const MAX_LEAVING: f64 = 0.25;
/// A fall is fast if it would take this share of the pods within one boot.
const FAST_FALL: f64 = 0.45;
/// While pods keep coming, launches are this share of a boot apart, or this long if that is less.
const GATHERING_SHARE: f64 = 0.125;
const MAX_GATHERING_TIME: Duration = Duration::from_secs(45);
/// Nodes are preferred that have at most this share of the CPU that all pods request, or this many CPUs.
const PREFERRED_SHARE: f64 = 0.08;
const MIN_PREFERRED_CPUS: f64 = 40.0;

#[derive(Default)]
pub struct Forecast {
    history: History,
    /// This is `None` until a node has shown it, and then outlasts the nodes.
    boot_time: Option<Duration>,
    pub expected: Expected,
    /// How many replicas will go within one boot.
    leaving: usize,
    is_shrinking: bool,
    /// The pools in which the expected pods would run.
    pools: BTreeSet<PoolName>,
    /// The pools that have no room under their limits for a pod that exists.
    full_pools: BTreeSet<PoolName>,
    next_update: Duration,
}

impl Forecast {
    pub fn on_change(&mut self, view: &View, change: Change) {
        // The first list shows how things already were.
        if view.has_synced() {
            self.history.on_change(&view.index, change);
        }
    }

    pub fn next_alarm(&self, view: &View) -> Option<Duration> {
        let is_at_rest =
            self.history.is_empty() && view.index.pending.is_empty() && self.expected.is_empty();
        (!is_at_rest).then_some(self.next_update)
    }

    /// Returns whether any pods are expected, or were until now.
    pub fn update(&mut self, view: &View, out: &mut Outbox) -> bool {
        let uptime = view.now.uptime;
        if uptime < self.next_update {
            return false;
        }
        self.next_update = uptime + trend::INTERVAL;
        let had_pods = !std::mem::take(&mut self.expected).is_empty();
        self.leaving = 0;
        self.is_shrinking = false;
        if view.index.pending.is_empty() {
            self.full_pools.clear();
        }
        if self.next_alarm(view).is_some() {
            self.look_ahead(view);
        }
        self.pools.append(&mut self.expected.pools);
        for pool in &self.pools {
            out.queue.enqueue(ReconcileKey::Pool(pool.clone()));
        }
        if self.expected.is_empty() {
            self.pools.clear();
        }
        had_pods || !self.expected.is_empty()
    }

    fn look_ahead(&mut self, view: &View) {
        self.boot_time = view.index.boot_time(None, view.now.wall).or(self.boot_time);
        self.history.close_interval(view, self.boot_time());
        if self.boot_time() < SLOW_BOOT {
            return;
        }
        let present = view.index.present_pods() as f64;
        let fall = trend::fall(&self.history.replica_changes(), self.boot_time());
        self.leaving = fall.min(present * MAX_LEAVING) as usize;
        self.is_shrinking = fall > present * FAST_FALL;
        if view.settings.buys_ahead {
            self.expected = Expected::from(&self.history, view, self.boot_time(), &self.full_pools);
        }
    }

    /// Pods that had to wait for their nodes have shown no pool, so the plan says where their like go.
    pub fn on_plan(&mut self, snapshot: &Snapshot, plan: &Plan) {
        self.full_pools.clone_from(&plan.full_pools);
        for (pod, place) in &plan.placements {
            if snapshot.pods[*pod].role != Role::Expected {
                continue;
            }
            self.pools.extend(match *place {
                PlacedOn::New(at) => Some(plan.claims[at].pool.clone()),
                PlacedOn::Existing(at) => {
                    snapshot.nodes[at].labels.get(keys::NODE_POOL).map(Into::into)
                }
            });
        }
    }

    /// The pool's condition `ExpectingPods`, if it has one.
    pub fn condition_of(&self, pool: &PoolName) -> Option<ConditionUpdate> {
        let reason = self.reason().filter(|_| self.pools.contains(pool))?;
        Some(ConditionUpdate::new(ConditionStatus::True, "SlowBoot", reason))
    }

    /// Why pods are expected, if any are.
    pub fn reason(&self) -> Option<String> {
        self.expected.reason(self.boot_time())
    }

    /// Whether boots are slow, and there are more pods than there were a moment ago.
    pub fn is_growing(&self) -> bool {
        self.boot_time() >= SLOW_BOOT && self.history.net_change(trend::LATEST) > 0
    }

    /// The size up to which nodes are preferred, unless boots are known to be quick. Much would hang on
    /// the boot of one node that is large for its cluster, and it cannot be given back in part.
    pub fn preferred_cpus(&self, index: &Index) -> Option<f64> {
        if self.boot_time.is_some_and(|it| it < SLOW_BOOT) {
            return None;
        }
        let share = present_cpu(index) / 1000.0 * PREFERRED_SHARE;
        Some(share.max(MIN_PREFERRED_CPUS))
    }

    /// How long pods are gathered after a launch. While they keep coming, a few seconds more are little
    /// beside a boot, and make for fewer and larger nodes.
    pub fn gathering_time(&self) -> Duration {
        if !self.expected.are_coming() {
            return Duration::ZERO;
        }
        self.boot_time().mul_f64(GATHERING_SHARE).min(MAX_GATHERING_TIME)
    }

    pub fn leaving(&self) -> usize {
        self.leaving
    }

    pub fn boot_time(&self) -> Duration {
        self.boot_time.unwrap_or_default()
    }

    pub fn demand(&self, uptime: Duration) -> Demand {
        let steady_for = uptime.saturating_sub(self.history.changed_at);
        Demand { steady_for, is_shrinking: self.is_shrinking }
    }
}
