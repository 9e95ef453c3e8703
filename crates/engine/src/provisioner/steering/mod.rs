//! Making plans come true. New nodes keep a hold taint until their pods are nominated, and are then
//! opened together.
//!
//! kube-scheduler tries a pod's nominated node first, and keeps that room from other pods. It still
//! does all binding.

mod daemon_room;
mod missing_zones;
mod nominations;
mod promises;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::condition::INITIALIZED,
    model::{
        duration::after,
        keys,
        names::{ClaimName, NamespacedName},
    },
    state::{
        boot_times::SLOW_BOOT,
        fact::NodeRow,
        index::Index,
        snapshot::{Purpose, Snapshot, is_for_pending_pods},
    },
};
use karpenter_capi_planner::plan::{Opening, Plan, Zones};

use self::nominations::Nomination;
use crate::{
    nodeclaim::launcher::Launcher,
    outbox::{Message, Outbox},
    pod_writes::PodWrites,
    protocol::ReconcileKey,
    task::PlannerTask,
    view::View,
};

/// Nominating starts this long after the first held node became usable, as it takes a while.
const NOMINATE_DELAY: Duration = Duration::from_secs(12);
/// Further nodes are waited for until this long after the first held node became usable.
const GATHER_TIMEOUT: Duration = Duration::from_secs(24);
/// This leaves time for the write that opens the node, within the 30 s that the manual promises.
const MAX_HOLD: Duration = Duration::from_secs(28);
/// How long a node stays closed for pods that spread over zones, if its batch is still not complete.
const MAX_RESERVATION: Duration = Duration::from_mins(4);
/// Claims that were created this soon after another belong to its batch. This includes its slack.
const BATCH_SPAN: Duration = Duration::from_secs(90);
/// One idle tick also lets kube-scheduler see the last nomination before it sees the nodes open.
const TICK: Duration = Duration::from_millis(250);
const MAX_IN_FLIGHT: usize = 24;
/// A scheduler that keeps retrying a pod keeps dropping its nomination, so plans are limited.
const MAX_PLANS: u32 = 3;

/// Both are uptimes.
struct Hold {
    /// Since when the node has been usable but for our taint.
    since: Duration,
    /// When the node opens regardless, if a plan keeps it closed for the rest of its batch.
    deadline: Duration,
}

#[derive(Default)]
pub struct Steering {
    held: BTreeMap<ClaimName, Hold>,
    /// The claims that stay closed until the rest of their batch has come, each with the uptime at
    /// which they open regardless.
    reserved: BTreeMap<ClaimName, Duration>,
    /// The claims whose hold taint may be removed now.
    released: BTreeSet<ClaimName>,
    /// What the last plan for nodes that open alone was told.
    planned_zones: Zones,
    is_planning: bool,
    /// Whether the held nodes include some that have waited for the rest of their batch.
    opens_together: bool,
    /// Whether a node has come, or the scheduler has dropped a nomination, since the last plan.
    needs_plan: bool,
    /// How many plans were made since the last node came.
    plans: u32,
    nominations: BTreeMap<NamespacedName, Nomination>,
    /// When kube-scheduler last bound a pod that we had nominated.
    last_binding: Option<Duration>,
    writes: PodWrites,
    /// Whether anything was being planned or written at the last tick.
    was_busy: bool,
    next_tick: Duration,
}

/// Whether it matters how the pending pods are placed. Pods that are all alike fill nodes in the
/// same way in any order.
pub fn wants_steering(view: &View) -> bool {
    if !view.settings.steers_pods {
        return false;
    }
    let mut pending = view.index.pending.iter().filter_map(|key| view.index.pods.get(key));
    let Some(first) = pending.next() else { return false };
    first.shape.must_spread_widely() || pending.any(|pod| !Arc::ptr_eq(&pod.shape, &first.shape))
}

impl Steering {
    pub fn next_alarm(&self) -> Option<Duration> {
        let is_idle =
            self.held.is_empty() && self.reserved.is_empty() && self.nominations.is_empty();
        (!is_idle).then_some(self.next_tick)
    }

    pub fn knows(&self, claim: &str) -> bool {
        self.held.contains_key(claim)
            || self.reserved.contains_key(claim)
            || self.is_released(claim)
    }

    pub fn is_released(&self, claim: &str) -> bool {
        self.released.contains(claim)
    }

    pub fn hold(&mut self, claim: ClaimName, since: Duration) {
        if !self.knows(&claim) {
            self.begin_hold(claim, Hold { since, deadline: since + MAX_RESERVATION });
        }
    }

    fn begin_hold(&mut self, claim: ClaimName, hold: Hold) {
        self.held.insert(claim, hold);
        self.needs_plan = true;
        self.plans = 0;
    }

    pub fn forget_claim(&mut self, claim: &str) {
        self.held.remove(claim);
        self.reserved.remove(claim);
        self.released.remove(claim);
    }

    pub fn run(&mut self, view: &View, out: &mut Outbox, launcher: &Launcher, boot_time: Duration) {
        let uptime = view.now.uptime;
        if self.next_alarm().is_some_and(|due| due <= uptime) {
            self.next_tick = uptime + TICK;
            self.withdraw_expired_nominations(uptime);
            self.end_reservations(view, launcher);
            if let Some(since) = self.held.values().map(|hold| hold.since).min() {
                self.plan_or_open(view, out, launcher, uptime.saturating_sub(since), boot_time);
            }
        }
        self.writes.start(out, MAX_IN_FLIGHT, ReconcileKey::Nomination);
    }

    /// The reserved nodes open together, once the claims of their batches have all come. Before that,
    /// they are planned again when the last zone gets its first Node.
    fn end_reservations(&mut self, view: &View, launcher: &Launcher) {
        let uptime = view.now.uptime;
        let Some(&deadline) = self.reserved.values().min() else { return };
        let has_zones_now = self.planned_zones == Zones::SomeAwaited
            && missing_zones::zones(&view.index, launcher) == Zones::AllPresent;
        let claims = self.reserved.keys().filter_map(|name| view.index.claims.get(name));
        let first = claims.map(|claim| claim.metadata.created()).min().unwrap_or_default();
        let may_wait = uptime < deadline
            && wants_steering(view)
            && self.expects_more_nodes(&view.index, launcher, after(first, BATCH_SPAN));
        if may_wait && !has_zones_now {
            return;
        }
        for claim in std::mem::take(&mut self.reserved).into_keys() {
            self.begin_hold(claim, Hold { since: uptime, deadline });
        }
        self.opens_together = !may_wait;
    }

    fn expects_more_nodes(
        &self,
        index: &Index,
        launcher: &Launcher,
        created_by: Timestamp,
    ) -> bool {
        let is_open = |node: &Arc<NodeRow>| {
            node.metadata.labels.contains(keys::REGISTERED) && !node.has_taint(keys::HOLD_TAINT)
        };
        index.claims.iter().any(|(name, claim)| {
            !claim.status.conditions.is_true(INITIALIZED)
                && !claim.metadata.is_deleting()
                && claim.metadata.created() <= created_by
                && is_for_pending_pods(claim)
                && !self.knows(name)
                && launcher.problem(name).is_none()
                && !index.nodes_of(claim).iter().any(is_open)
        })
    }

    /// `waited` is how long the first held node has been usable.
    fn plan_or_open(
        &mut self,
        view: &View,
        out: &mut Outbox,
        launcher: &Launcher,
        waited: Duration,
        boot_time: Duration,
    ) {
        // Slow boots differ by minutes, so waiting some seconds for others only keeps pods pending.
        let come_far_apart = boot_time >= SLOW_BOOT;
        let has_all_nodes = waited >= GATHER_TIMEOUT
            || come_far_apart
            || !self.expects_more_nodes(&view.index, launcher, Timestamp::MAX);
        if self.plans >= MAX_PLANS {
            self.needs_plan = false;
        }
        let is_busy = self.is_planning || !self.writes.is_empty();
        let is_done = has_all_nodes && !self.was_busy && !is_busy && !self.needs_plan;
        self.was_busy = is_busy;
        if is_done || waited >= MAX_HOLD || !wants_steering(view) {
            self.release_held_nodes(view, out);
        } else if self.needs_plan && !is_busy && (has_all_nodes || waited >= NOMINATE_DELAY) {
            self.needs_plan = false;
            self.is_planning = true;
            self.plans += 1;
            let mut snapshot = view.snapshot(Purpose::Steering);
            self.keep_promises(view, &mut snapshot);
            let task = if !self.opens_together && come_far_apart {
                self.planned_zones = missing_zones::zones(&view.index, launcher);
                let claims = self.held.keys().cloned().collect();
                PlannerTask::SteerAlone(snapshot, claims, self.planned_zones)
            } else {
                PlannerTask::Steer(snapshot)
            };
            out.start(view, task);
        }
    }

    fn release_held_nodes(&mut self, view: &View, out: &mut Outbox) {
        let nominations = self.nominations.len();
        tracing::debug!(nodes = self.held.len(), nominations, "opening new nodes");
        out.enqueue_claims(self.held.keys());
        self.opens_together = false;
        self.released.extend(std::mem::take(&mut self.held).into_keys());
        if view.settings.steers_pods && !view.index.pending.is_empty() {
            out.post(Message::NodesOpening);
        }
    }

    pub fn on_plan(&mut self, view: &View, snapshot: &Snapshot, plan: &Plan) {
        self.is_planning = false;
        self.nominate_planned(view, snapshot, plan);
    }

    pub fn on_opening(&mut self, view: &View, snapshot: &Snapshot, opening: &Opening) {
        for claim in opening.reserved.iter().filter_map(|at| snapshot.nodes[*at].claim.as_ref()) {
            if let Some(hold) = self.held.remove(claim) {
                self.reserved.insert(claim.clone(), hold.deadline);
            }
        }
        // This plan has only such pods of a spread as kube-scheduler can bind at once.
        self.on_plan(view, snapshot, &opening.plan);
    }
}
