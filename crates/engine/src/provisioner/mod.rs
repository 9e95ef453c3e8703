//! From pending pods, through a batch and a plan, to NodeClaims and events.

pub mod batch;
pub mod buffers;
pub mod forecast;
pub mod misses;
pub mod requests;
pub mod rooms;
pub mod spare_claims;
pub mod steering;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use karpenter_capi_core::{
    api::kind::Kind,
    model::{
        Text, counted, keys,
        names::{ClaimName, NamespacedName, NodeName},
        quantity::{Amount, NODES, Resources},
    },
    state::{
        ceilings::Ceiling,
        fact::{Claim, Row},
        index::Index,
        pod::PodRow,
        pools::PoolView,
        snapshot::{Purpose, Role, Snapshot, UnsupportedPod, is_forcibly_disrupted, is_retired},
        stuck_pods::Miss,
    },
};
use karpenter_capi_planner::{
    disrupt::cause::Cause,
    plan::{PlacedOn, Plan, PlannedClaim, Unschedulable, draft},
};

use crate::{
    events::{EventReason, Note, normal, warning},
    nodeclaim::launcher::Launcher,
    outbox::{Message, Outbox},
    per_claim::PerClaim,
    provisioner::{
        batch::Batch,
        buffers::Buffers,
        forecast::{Forecast, ahead},
        misses::Misses,
        requests::Requests,
        rooms::Rooms,
        spare_claims::SpareClaims,
    },
    task::PlannerTask,
    termination::departures::Departures,
    view::{Change, View},
};

/// The shortest time for which a node that pods were planned for is safe from disruption.
const MIN_NOMINATION: Duration = Duration::from_secs(10);
const STORAGE_KINDS: [Kind; 3] =
    [Kind::PersistentVolumeClaim, Kind::PersistentVolume, Kind::StorageClass];

#[derive(Default)]
pub struct Provisioner {
    pub batch: Batch,
    pub buffers: Buffers,
    pub forecast: Forecast,
    pub requests: Requests,
    pub rooms: Rooms,
    pub spare_claims: SpareClaims,
    misses: Misses,
    claims: PerClaim<PlannedPods>,
}

/// What the latest plans expect of one claim.
#[derive(Default)]
struct PlannedPods {
    /// Until this uptime pods are about to land on the node, so it is not disrupted.
    nominated_until: Duration,
    /// The pending pods that were planned for the claim, until it has a Node.
    waiting: BTreeSet<NamespacedName>,
}

impl Provisioner {
    pub fn nominated_until(&self, claim: &str) -> Duration {
        self.claims.get(claim).map(|planned| planned.nominated_until).unwrap_or_default()
    }

    /// The pending pods that were planned for a claim that has no Node yet.
    pub fn waiting_for(&self, claim: &str) -> impl Iterator<Item = &NamespacedName> {
        self.claims.get(claim).into_iter().flat_map(|planned| &planned.waiting)
    }

    pub fn forget_claim(&mut self, name: &str) {
        self.claims.remove(name);
    }

    pub fn on_change(&mut self, view: &View, departures: &Departures, change: Change) {
        let index = &view.index;
        let name = change.key.name();
        let uptime = view.now.uptime;
        self.forecast.on_change(view, change);
        match change.new {
            Some(Row::Pod(new)) => {
                let was_pending = index.pods.get(change.key).is_some_and(PodRow::wants_capacity);
                if !was_pending && new.wants_capacity() {
                    self.batch.note_pending_pod(uptime);
                }
                if was_pending && new.node().is_some() {
                    self.batch.note_binding(uptime);
                }
            }
            Some(Row::Claim(new)) => {
                self.claims.observe(new);
                if new.status.node_name.is_some() {
                    self.claims.entry(&name.into()).waiting.clear();
                }
                let Some(old) = index.claims.get(name) else { return };
                if old.metadata.is_deleting() == new.metadata.is_deleting() {
                    return;
                }
                if is_forcibly_disrupted(new) || is_last_refused(index, departures, name) {
                    self.batch.close_at_once();
                } else {
                    self.batch.trigger(uptime);
                }
            }
            Some(Row::Request(new)) if new.status.conditions.is_empty() => {
                self.batch.trigger(uptime);
            }
            Some(Row::Node(new)) => {
                let is_newly_tainted = new.has_taint(keys::DISRUPTED_TAINT)
                    && index.nodes.get(name).is_some_and(|it| !it.has_taint(keys::DISRUPTED_TAINT));
                let is_deleted = || index.claim_of(new).is_some_and(|it| it.metadata.is_deleting());
                if is_newly_tainted && (new.is_being_migrated() || is_deleted()) {
                    self.batch.trigger(uptime);
                }
            }
            _ => {}
        }
    }

    pub fn is_batch_due(&self, view: &View) -> bool {
        self.batch.next_alarm(&view.settings).is_some_and(|due| due <= view.now.uptime)
    }

    /// Starts a plan if anything needs a node.
    pub fn close_batch(&mut self, view: &View, out: &mut Outbox, awaits_evicted_pods: bool) {
        let index = &view.index;
        let uptime = view.now.uptime;
        self.batch.close();
        let has_retiring_node = index.claims.values().any(|claim| is_retired(claim));
        let has_pods = index.has_demand()
            || has_retiring_node
            || index.claims.values().any(|claim| claim.metadata.is_deleting())
            || index.nodes.values().any(|it| it.metadata.is_deleting() || it.is_being_migrated());
        let may_cancel = spare_claims::may_cancel_any(index, self.forecast.boot_time());
        let wants_room = !index.buffers.is_empty() || self.forecast.expected.wants_nodes();
        if !has_pods && !wants_room && !may_cancel {
            return;
        }
        tracing::debug!(pending = index.pending.len(), "closed a batch");
        if has_pods || may_cancel {
            self.batch.retry_later(uptime);
        }
        if let Err(not_ready) = view.sees_workload() {
            for pod in &index.pending {
                out.emit_on_pod(view, pod, cannot_launch(&not_ready));
            }
            return;
        }
        if view.awaits_watch_on_demand() {
            self.batch.trigger(uptime);
            return;
        }
        let mut snapshot = view.snapshot(Purpose::Provisioning);
        if let Err(not_ready) = view.sees_devices() {
            refuse_resource_claims(
                &mut snapshot,
                &format!("its resource claims cannot be checked: {not_ready}"),
            );
        }
        let sees_storage = STORAGE_KINDS.into_iter().try_for_each(|kind| view.sees(kind));
        if let Err(not_ready) = &sees_storage {
            for (_, unsupported) in &mut snapshot.unsupported_pods {
                if let UnsupportedPod::Volume(why) = unsupported {
                    *why = format!("its volumes cannot be checked: {not_ready}");
                }
            }
        }
        snapshot.pods.extend(self.forecast.expected.to_plan().cloned());
        snapshot.preferred_cpus = self.forecast.preferred_cpus(index);
        if snapshot.pods.is_empty()
            && snapshot.unsupported_pods.is_empty()
            && snapshot.gangs.is_empty()
        {
            self.note_spare_claims(view, out, &snapshot, &Plan::default());
            return;
        }
        // While a kind cannot be read, every pool looks unable to take a pod.
        if (awaits_evicted_pods || has_retiring_node)
            && sees_storage.is_ok()
            && view.sees_all_protections().is_ok()
            && !view.is_resolving()
        {
            self.rooms.expect_plan(index);
        }
        self.batch.start_planning();
        out.start(view, PlannerTask::Provision(snapshot));
    }

    /// The pods that the plan shows not to have run on their nodes.
    pub fn find_misses(&mut self, view: &View, snapshot: &Snapshot, plan: &Plan) -> Vec<Miss> {
        if self.batch.is_plan_outdated() {
            return Vec::new();
        }
        self.misses.review(view, &self.batch, snapshot, plan)
    }

    /// Drafts the plan's claims, and tells each pod what it waits for.
    pub fn on_plan(
        &mut self,
        view: &View,
        out: &mut Outbox,
        launcher: &Launcher,
        snapshot: &Snapshot,
        plan: &Plan,
    ) {
        let uptime = view.now.uptime;
        let is_outdated = self.batch.is_plan_outdated();
        let unplaced = plan.unplaced.iter().filter(|(pod, _)| view.index.pods.contains_key(pod));
        self.batch.finish(unplaced.count());
        if is_outdated {
            self.rooms = Rooms::default();
            self.batch.close_at_once();
            return;
        }
        if self.rooms.take_plan(snapshot, plan, uptime) {
            out.post(Message::RoomsPlanned);
        }
        if !self.buffers.on_plan(out, snapshot, plan) {
            self.batch.retry_later(uptime);
        }
        self.requests.on_plan(view, out, launcher, snapshot, plan);
        self.forecast.on_plan(snapshot, plan);
        let drafted = self.draft_claims(view, out, snapshot, plan);
        for (pod, target) in &plan.placements {
            let pod = &snapshot.pods[*pod];
            if pod.role.is_only_room() {
                continue;
            }
            let (claim, node) = match *target {
                PlacedOn::New(at) => (drafted[at].as_ref(), None),
                PlacedOn::Existing(at) => {
                    (snapshot.nodes[at].claim.as_ref(), snapshot.nodes[at].node.as_ref())
                }
            };
            let mut problem = None;
            if let Some(claim) = claim
                && (matches!(target, PlacedOn::New(_)) || view.index.claims.contains_key(claim))
            {
                self.nominate(view, claim, node.is_none().then_some(&pod.name));
                problem = launcher.problem(claim);
            }
            if let Some(note) = placement_note(claim, node, problem) {
                out.emit_on_pod(view, &pod.name, note);
            }
        }
        report_unplaced(view, out, plan);
        self.note_spare_claims(view, out, snapshot, plan);
    }

    fn note_spare_claims(
        &mut self,
        view: &View,
        out: &mut Outbox,
        snapshot: &Snapshot,
        plan: &Plan,
    ) {
        let mut spare = BTreeSet::new();
        if spare_claims::may_cancel_any(&view.index, self.forecast.boot_time()) {
            spare = spare_claims::unused_by(plan, snapshot);
            // A pod that cannot be planned for the moment still counts on the claim that it had.
            let unplaced: BTreeSet<_> = plan.unplaced.iter().map(|(pod, _)| pod).collect();
            spare.retain(|claim| !self.waiting_for(claim).any(|pod| unplaced.contains(pod)));
        }
        self.spare_claims.review(view, out, plan, spare);
    }

    /// Returns the name of each of the plan's claims that was drafted.
    fn draft_claims(
        &mut self,
        view: &View,
        out: &mut Outbox,
        snapshot: &Snapshot,
        plan: &Plan,
    ) -> Vec<Option<ClaimName>> {
        if plan.claims.is_empty() {
            return Vec::new();
        }
        let mut pools: BTreeMap<_, _> =
            view.index.pool_views().0.into_iter().map(|pool| (pool.name.clone(), pool)).collect();
        let mut ceilings = view.index.ceilings();
        let mut drafted = Vec::new();
        let postponed = ahead::postponed(plan, snapshot, &self.forecast);
        for (planned, is_postponed) in plan.claims.iter().zip(postponed) {
            let may_launch = !is_postponed && is_within(&ceilings, planned, snapshot);
            let pool = pools.get_mut(&planned.pool).filter(|_| may_launch);
            let claim = pool.and_then(|pool| draft_claim(view, out, snapshot, planned, pool));
            let Some(mut claim) = claim else {
                if !ahead::is_only_for_expected_pods(planned, snapshot) {
                    self.batch.trigger(view.now.uptime);
                }
                drafted.push(None);
                continue;
            };
            for ceiling in ceilings.iter_mut().filter(|it| it.applies_to(&planned.pool)) {
                ceiling.spent = ceiling.spent + planned.price;
            }
            let expected = ahead::expected_pods_on(planned, snapshot);
            if expected > 0
                && let Some(why) = self.forecast.reason()
            {
                let pods = counted(planned.pods.len(), "pod");
                let note = format!("{expected} of its {pods} had not come yet; {why}");
                claim.metadata.annotations.set(keys::BOUGHT_AHEAD, note);
            }
            drafted.push(Some((&claim.metadata.name).into()));
            // A launch for growth does not show that a consolidation was wrong.
            let is_for_growth = view.settings.buys_ahead && self.forecast.is_growing();
            if !ahead::is_only_for_expected_pods(planned, snapshot) && !is_for_growth {
                let price = planned.to_pay();
                out.post(Message::LaunchedForPods { pool: planned.pool.clone(), price });
            }
            out.draft(claim);
        }
        if drafted.iter().any(Option::is_some) {
            self.batch.gather_until(view.now.uptime + self.forecast.gathering_time());
        }
        drafted
    }

    fn nominate(&mut self, view: &View, claim: &ClaimName, waiting_pod: Option<&NamespacedName>) {
        let length = view.settings.batch_max.saturating_mul(2).max(MIN_NOMINATION);
        let planned = self.claims.entry(claim);
        planned.nominated_until = view.now.uptime.saturating_add(length);
        planned.waiting.extend(waiting_pod.cloned());
    }

    /// Tells the pods that waited for the claim why they are planned again.
    pub fn on_launch_refused(&mut self, view: &View, out: &mut Outbox, claim: &Claim, why: &str) {
        let Some(planned) = self.claims.get_mut(&claim.metadata.name) else { return };
        for pod in std::mem::take(&mut planned.waiting) {
            if view.index.pending.contains(&pod) {
                let message = format!("Planning again, as {why}");
                out.emit_on_pod(view, &pod, warning(EventReason::FailedScheduling, message));
            }
        }
    }
}

fn refuse_resource_claims(snapshot: &mut Snapshot, why: &str) {
    let refusal = UnsupportedPod::Devices(why.into());
    for (_, unsupported) in &mut snapshot.unsupported_pods {
        if let UnsupportedPod::Devices(_) = unsupported {
            unsupported.clone_from(&refusal);
        }
    }
    let claiming = snapshot.pods.extract_if(.., |pod| !pod.shape.resource_claims.is_empty());
    snapshot.unsupported_pods.extend(claiming.map(|pod| (pod.name, refusal.clone())));
}

/// The pods of all refused claims are planned again together, once the last of those is deleted.
fn is_last_refused(index: &Index, departures: &Departures, name: &str) -> bool {
    let is_refused = |name: &str| departures.cause(name) == Some(Cause::InsufficientCapacity);
    let mut others = index.claims.values().map(|it| &it.metadata).filter(|it| it.name != name);
    is_refused(name) && !others.any(|other| !other.is_deleting() && is_refused(&other.name))
}

/// Other nodes may have been launched, or a ceiling lowered, while the plan was made.
fn is_within(ceilings: &[Ceiling], planned: &PlannedClaim, snapshot: &Snapshot) -> bool {
    let share = ahead::share_of_limit(planned, snapshot);
    let mut own = ceilings.iter().filter(|ceiling| ceiling.applies_to(&planned.pool));
    own.all(|it| (it.spent + planned.price).0 as f64 <= it.limit.0 as f64 * share)
}

/// Returns `None` if the cluster has changed so that the planned node is no longer right.
fn draft_claim(
    view: &View,
    out: &mut Outbox,
    snapshot: &Snapshot,
    planned: &PlannedClaim,
    pool: &mut PoolView,
) -> Option<Claim> {
    let index = &view.index;
    let planned_with = snapshot.pools.iter().find(|old| old.name == pool.name)?;
    if planned_with.requirements != pool.requirements || planned_with.taints != pool.taints {
        return None;
    }
    let is_leaving = |node: &NodeName| {
        snapshot.nodes.iter().any(|it| it.is_leaving && it.node.as_ref() == Some(node))
    };
    let needs_node = |pod: &PodRow| {
        pod.wants_capacity() || pod.is_unbound_member() || pod.node().is_some_and(is_leaving)
    };
    let mut pods = planned.pods.iter().map(|pod| &snapshot.pods[*pod]);
    if !pods.any(|it| {
        it.role.is_only_room()
            || it.role == Role::Booked
            || index.pods.get(&it.name).is_some_and(needs_node)
    }) {
        return None;
    }
    let name = out.new_claim_name(view, &planned.pool);
    let mut claim = draft::planned(index.pools.get(&planned.pool)?, &name, planned, snapshot);
    let misses = planned.pods.iter().filter_map(|pod| {
        let name = &snapshot.pods[*pod].name;
        Some(index.stuck_record(name, index.pods.get(name)?)?.1.misses)
    });
    if let Some(misses) = misses.max() {
        claim.metadata.annotations.set(keys::EARLIER_MISSES, misses.to_string());
    }

    let mut usage = pool.usage.clone();
    usage.add(&index.expected_resources(&claim).0);
    usage.add(&Resources::from_iter([(Text::from(NODES), Amount::units(1))]));
    let share = ahead::share_of_limit(planned, snapshot);
    let exceeds = |(resource, limit): (&Text, &Amount)| {
        usage.amount(resource).0 as f64 > limit.0 as f64 * share
    };
    if pool.limits.iter().any(exceeds) {
        return None;
    }
    pool.usage = usage;
    Some(claim)
}

fn placement_note(
    claim: Option<&ClaimName>,
    node: Option<&NodeName>,
    problem: Option<&str>,
) -> Option<Note> {
    let place = match (claim, node) {
        (Some(claim), Some(node)) => format!("nodeclaim/{claim}, node/{node}"),
        (Some(claim), None) => format!("nodeclaim/{claim}"),
        (None, Some(node)) => format!("node/{node}"),
        (None, None) => return None,
    };
    Some(match problem {
        Some(problem) => {
            warning(EventReason::FailedScheduling, format!("Waiting for {place}: {problem}"))
        }
        None => normal(EventReason::Nominated, format!("Pod should schedule on: {place}")),
    })
}

fn cannot_launch(why: &impl std::fmt::Display) -> Note {
    warning(EventReason::FailedScheduling, format!("No node can be launched: {why}"))
}

fn report_unplaced(view: &View, out: &mut Outbox, plan: &Plan) {
    let mut logged = BTreeSet::new();
    for (pod, why) in &plan.unplaced {
        let record = view.index.pods.get(pod).and_then(|row| view.index.stuck_record(pod, row));
        let why = match (&**why, record) {
            (Unschedulable::Refused(_), _) | (_, None) => why.to_string(),
            (_, Some((_, record))) => format!("{why}. Also, {}", record.explanation()),
        };
        if out.emit_on_pod(view, pod, cannot_launch(&why)) && logged.insert(why.clone()) {
            tracing::warn!(%pod, "no node can be launched: {why}");
        }
    }
    for (name, why) in &plan.empty_pools {
        if let Some(pool) = view.index.pools.get(name) {
            let note = warning(EventReason::NoCompatibleInstanceTypes, why);
            out.emit(view, note.on(Kind::NodePool, &pool.metadata));
        }
    }
}
