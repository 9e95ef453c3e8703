//! Making plans come true. New nodes keep a hold taint until their pods are nominated, and are then
//! opened together.
//!
//! kube-scheduler tries a pod's nominated node first, and keeps that room from other pods. It still
//! does all binding.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{condition::INITIALIZED, kind::Kind},
    model::{
        duration::after,
        keys,
        names::{ClaimName, NamespacedName, NodeName, Uid},
        pod::ShapeKey,
    },
    state::{
        boot_times::SLOW_BOOT,
        fact::NodeRow,
        index::Index,
        pod::{PodRow, Stage},
        snapshot::{NodeView, Purpose, Snapshot, is_for_pending_pods},
    },
};
use karpenter_capi_planner::plan::{Opening, PlacedOn, Plan};
use serde_json::json;

use super::{daemon_room, missing_zones};
use crate::{
    flow::{Flow, request},
    nodeclaim::launcher::Launcher,
    outbox::{Message, Outbox},
    pod_writes::PodWrites,
    protocol::{Action, ApiError, Call, Outcome, ReconcileKey},
    task::PlannerTask,
    view::{Change, View},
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
/// A nomination that has led nowhere by then is taken back.
const NOMINATION_LIFETIME: Duration = Duration::from_secs(60);
/// One idle tick also lets kube-scheduler see the last nomination before it sees the nodes open.
const TICK: Duration = Duration::from_millis(250);
const MAX_IN_FLIGHT: usize = 24;
/// A scheduler that keeps retrying a pod keeps dropping its nomination, so plans are limited.
const MAX_PLANS: u32 = 3;

struct Nomination {
    uid: Uid,
    /// `None` takes the nomination back.
    node: Option<NodeName>,
    /// The node that we nominated before. Any other that the pod has is a scheduler's choice.
    earlier: Option<NodeName>,
    expires_at: Duration,
}

impl Nomination {
    /// The pod's nominated node, if it was we who nominated it.
    fn own<'a>(&self, pod: &'a PodRow) -> Option<&'a NodeName> {
        nominated_node(pod)
            .filter(|it| [&self.node, &self.earlier].into_iter().flatten().any(|own| own == *it))
    }
}

#[derive(Default)]
pub struct Steering {
    /// The held claims, each with the uptime since which its node has been usable but for our taint.
    held: BTreeMap<ClaimName, Duration>,
    /// The claims that stay closed until the rest of their batch has come, each with the uptime at
    /// which they open regardless.
    reserved: BTreeMap<ClaimName, Duration>,
    /// The claims whose hold taint may be removed now.
    released: BTreeSet<ClaimName>,
    /// Whether the first Node of some zone was still on its way at the last tick.
    lacked_a_zone: bool,
    /// When the reservations would have ended that are being planned again.
    earlier_deadline: Option<Duration>,
    is_planning: bool,
    /// Whether the held nodes include some that have waited for the rest of their batch.
    opens_together: bool,
    /// Whether a node has come, or the scheduler has dropped a nomination, since the last plan.
    needs_plan: bool,
    /// How many plans were made since the last node came.
    plans: u32,
    nominations: BTreeMap<NamespacedName, Nomination>,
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

/// kube-scheduler counts the pods that are nominated to a node as if they were in its zone already.
/// Several pods of one spread would thus block each other, and lose their nominations. They fill the
/// room that the others leave instead.
fn is_steerable(pod: &PodRow) -> bool {
    pod.follows_nomination && !pod.shape.must_spread_widely()
}

fn nominated_node(pod: &PodRow) -> Option<&NodeName> {
    if let Stage::Nominated(node) = &pod.stage { Some(node) } else { None }
}

fn nominating(view: &View, key: &NamespacedName, node: Option<&NodeName>) -> Option<Call> {
    // With the version, a nomination that a scheduler makes meanwhile is never overwritten.
    let version = view.watches.version_of(Kind::Pod, key)?;
    let patch = json!({
        "metadata": {"resourceVersion": version},
        "status": {"nominatedNodeName": node},
    });
    Some(Call { source: Kind::Pod.into(), key: key.clone(), action: Action::PatchStatus(patch) })
}

/// Pending pods that can take each other's place, and the held nodes that are planned for them.
#[derive(Default)]
struct Interchangeable<'a> {
    pods: Vec<(&'a NamespacedName, &'a PodRow)>,
    nodes: Vec<&'a NodeName>,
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
            self.held.insert(claim, since);
            self.needs_plan = true;
            self.plans = 0;
        }
    }

    pub fn forget_claim(&mut self, claim: &str) {
        self.held.remove(claim);
        self.reserved.remove(claim);
        self.released.remove(claim);
    }

    pub fn on_change(&mut self, view: &View, change: Change) {
        if view.is_deciding()
            && change.new_pod().is_some_and(|pod| daemon_room::node_to_keep(view, pod).is_some())
        {
            self.writes.push(change.key.clone());
        }
        if !change.is_of(Kind::Pod) || !self.nominations.contains_key(change.key) {
            return;
        }
        let Some(new) = change.new_pod().filter(|pod| pod.wants_capacity()) else {
            self.nominations.remove(change.key);
            return;
        };
        let was_nominated = view.index.pods.get(change.key).and_then(nominated_node).is_some();
        if was_nominated && nominated_node(new).is_none() {
            self.nominations.remove(change.key);
            self.needs_plan = true;
        }
    }

    pub fn run(&mut self, view: &View, out: &mut Outbox, launcher: &Launcher, boot_time: Duration) {
        let uptime = view.now.uptime;
        if self.next_alarm().is_some_and(|due| due <= uptime) {
            self.next_tick = uptime + TICK;
            self.withdraw_expired_nominations(uptime);
            self.end_reservations(view, launcher);
            if let Some(since) = self.held.values().min() {
                self.plan_or_open(view, out, launcher, uptime.saturating_sub(*since), boot_time);
            }
        }
        self.writes.start(out, MAX_IN_FLIGHT, ReconcileKey::Nomination);
    }

    /// The reserved nodes open together, once the claims of their batches have all come. Before that,
    /// they are planned again when the last zone gets its first Node.
    fn end_reservations(&mut self, view: &View, launcher: &Launcher) {
        let uptime = view.now.uptime;
        let lacks_a_zone = missing_zones::is_any_awaited(&view.index, launcher);
        let has_zones_now = self.lacked_a_zone && !lacks_a_zone;
        self.lacked_a_zone = lacks_a_zone;
        let Some(&deadline) = self.reserved.values().min() else { return };
        let claims = self.reserved.keys().filter_map(|name| view.index.claims.get(name));
        let first = claims.map(|claim| claim.metadata.created()).min().unwrap_or_default();
        let may_wait = uptime < deadline
            && wants_steering(view)
            && self.expects_more_nodes(&view.index, launcher, after(first, BATCH_SPAN));
        if may_wait && !has_zones_now {
            return;
        }
        self.earlier_deadline = may_wait.then_some(deadline);
        for claim in std::mem::take(&mut self.reserved).into_keys() {
            self.hold(claim, uptime);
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
                PlannerTask::SteerAlone(snapshot, self.held.keys().cloned().collect())
            } else {
                PlannerTask::Steer(snapshot)
            };
            out.start(view, task);
        }
    }

    /// The node that has opened for the pod, while kube-scheduler has yet to come to the pod.
    fn promised_node<'a>(
        &self,
        view: &View,
        key: &NamespacedName,
        pod: &'a PodRow,
    ) -> Option<&'a NodeName> {
        let node = nominated_node(pod)?;
        let is_ours = self.nominations.get(key)?.node.as_ref() == Some(node);
        let claim = view.index.claim_of(view.index.nodes.get(node)?)?;
        let name = claim.metadata.name.as_str();
        let is_closed = self.held.contains_key(name) || self.reserved.contains_key(name);
        (is_ours && !is_closed).then_some(node)
    }

    /// With many pending pods, kube-scheduler is many seconds behind. If the pods of a node that has
    /// opened were planned for the next one, any others would take their room.
    fn keep_promises(&self, view: &View, snapshot: &mut Snapshot) {
        let mut promised = BTreeMap::<_, BTreeMap<_, u32>>::new();
        for pod in &snapshot.pods {
            let Some(row) = view.index.pods.get(&pod.name) else { continue };
            if let Some(node) = self.promised_node(view, &pod.name, row) {
                let shape = ShapeKey::of(&pod.identity, &pod.shape);
                *promised.entry(node).or_default().entry(shape).or_default() += 1;
            }
        }
        for node in &mut snapshot.nodes {
            if let Some(pods) = node.node.as_ref().and_then(|name| promised.remove(name)) {
                node.promised = pods.into_iter().collect();
            }
        }
    }

    fn release_held_nodes(&mut self, view: &View, out: &mut Outbox) {
        let nominations = self.nominations.len();
        tracing::debug!(nodes = self.held.len(), nominations, "opening new nodes");
        out.enqueue_claims(self.held.keys());
        self.opens_together = false;
        self.earlier_deadline = None;
        self.released.extend(std::mem::take(&mut self.held).into_keys());
        if view.settings.steers_pods && !view.index.pending.is_empty() {
            out.post(Message::NodesOpening);
        }
    }

    pub fn on_plan(&mut self, view: &View, snapshot: &Snapshot, plan: &Plan) {
        self.nominate_planned(view, snapshot, plan, is_steerable);
    }

    pub fn on_opening(&mut self, view: &View, snapshot: &Snapshot, opening: &Opening) {
        let earlier_deadline = self.earlier_deadline.take();
        for claim in opening.reserved.iter().filter_map(|at| snapshot.nodes[*at].claim.as_ref()) {
            if let Some(since) = self.held.remove(claim) {
                self.reserved
                    .insert(claim.clone(), earlier_deadline.unwrap_or(since + MAX_RESERVATION));
            }
        }
        // This plan has only such pods of a spread as kube-scheduler can bind at once.
        self.nominate_planned(view, snapshot, &opening.plan, |pod| pod.follows_nomination);
    }

    fn nominate_planned(
        &mut self,
        view: &View,
        snapshot: &Snapshot,
        plan: &Plan,
        is_steerable: fn(&PodRow) -> bool,
    ) {
        self.is_planning = false;
        let mut groups = indexmap::IndexMap::<_, Interchangeable>::new();
        for (at, target) in &plan.placements {
            let pod = &snapshot.pods[*at];
            let Some(row) = view.index.pods.get(&pod.name) else { continue };
            if !row.wants_capacity() || !is_steerable(row) {
                continue;
            }
            // A pod with volumes is like no other.
            let own_volumes = pod.volumes.as_ref().map(|_| at);
            let likeness = (Arc::as_ptr(&pod.shape), Arc::as_ptr(&pod.identity), own_volumes);
            let group = groups.entry(likeness).or_default();
            if self.promised_node(view, &pod.name, row).is_none() {
                group.pods.push((&pod.name, row));
            }
            if let PlacedOn::Existing(node) = *target
                && let NodeView { claim: Some(claim), node: Some(node), .. } = &snapshot.nodes[node]
                && self.held.contains_key(claim)
            {
                group.nodes.push(node);
            }
        }
        for group in groups.into_values() {
            self.nominate(group, view.now.uptime + NOMINATION_LIFETIME);
        }
    }

    /// A pod keeps its nomination if the plan has any pod like it on that node, which saves a write.
    fn nominate(
        &mut self,
        Interchangeable { pods, mut nodes }: Interchangeable,
        expires_at: Duration,
    ) {
        let mut unsettled = Vec::new();
        for (key, pod) in pods {
            let nominated = self.nominations.get(key).and_then(|it| it.node.as_ref());
            if let Some(at) = nodes.iter().position(|node| nominated == Some(*node)) {
                nodes.swap_remove(at);
            } else {
                unsettled.push((key, pod));
            }
        }
        unsettled.sort_by_key(|(key, _)| !self.nominations.contains_key(*key));
        for (key, pod) in unsettled {
            let node = nodes.pop().cloned();
            if node.is_some() || self.nominations.get(key).is_some_and(|it| it.node.is_some()) {
                let earlier = self.nominations.get(key).and_then(|it| it.own(pod)).cloned();
                let nomination = Nomination { uid: pod.uid.clone(), node, earlier, expires_at };
                self.nominations.insert(key.clone(), nomination);
                self.writes.push(key.clone());
            }
        }
    }

    fn withdraw_expired_nominations(&mut self, uptime: Duration) {
        self.nominations.retain(|key, nomination| {
            if uptime < nomination.expires_at {
                return true;
            }
            if nomination.node.is_none() {
                return false;
            }
            nomination.earlier = nomination.node.take();
            nomination.expires_at = uptime + NOMINATION_LIFETIME;
            self.writes.push(key.clone());
            true
        });
    }

    pub fn reconcile_nomination(&mut self, view: &View, key: &NamespacedName) -> Flow {
        if self.writes.is_turn_of(key)
            && let Some(call) = self.nomination_patch(view, key)
        {
            return request(call);
        }
        self.writes.skip(key);
        Ok(())
    }

    fn nomination_patch(&self, view: &View, key: &NamespacedName) -> Option<Call> {
        let pod = view.index.pods.get(key)?;
        if let Some(node) = daemon_room::node_to_keep(view, pod) {
            return nominating(view, key, Some(node));
        }
        let nomination @ Nomination { uid, node, .. } = self.nominations.get(key)?;
        if pod.uid != *uid
            || !pod.wants_capacity()
            || nominated_node(pod) == node.as_ref()
            || nominated_node(pod) != nomination.own(pod)
            || view.index.awaits_preemption(pod)
        {
            return None;
        }
        nominating(view, key, node.as_ref())
    }

    pub fn on_nomination_reply(&mut self, key: &NamespacedName, outcome: &Outcome) {
        self.writes.on_reply(key, outcome);
        if let Err(ApiError { code: Some(409), .. }) = outcome
            && self.nominations.remove(key).is_some()
        {
            self.needs_plan = true;
        }
    }
}
