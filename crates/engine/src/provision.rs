//! From pending pods, through a batch and a plan, to NodeClaims and events.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use karpenter_capi_core::{
    api::kind::Kind,
    model::{
        Text, keys,
        names::{ClaimName, NamespacedName, PoolName, suffixed},
        quantity::{Amount, NODES, PODS, Resources},
    },
    state::{
        fact::{Claim, Row},
        pod::PodRow,
        pools::{PoolView, price_at_launch},
        snapshot::{Purpose, Role, Snapshot, UnsupportedPod, is_retired},
    },
};
use karpenter_capi_planner::plan::{Plan, PlannedClaim, Target, draft};
use rand::RngExt;

use super::{
    Engine, Settings,
    job::PlannerTask,
    protocol::{Event, Severity},
    rooms::Rooms,
};

/// How often pods that are still pending are planned again.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// While the scheduler fills nodes that have just opened, a round would launch for pods that are about to fit.
const SCHEDULER_PAUSE: Duration = Duration::from_secs(3);
const MAX_DEFERRAL: Duration = Duration::from_secs(120);
/// For a pod that those nodes were not planned for.
const NEWCOMERS_DEFERRAL: Duration = Duration::from_secs(10);

/// CAPZ creates this many VMs at a time.
const PROVIDER_CONCURRENCY: usize = 10;

#[derive(Default)]
pub struct Batch {
    /// When it opened, and when it was last prolonged.
    window: Option<(Duration, Duration)>,
    /// Until when at most rounds wait for the scheduler, and when it last showed signs of work.
    deferral: Option<(Duration, Duration)>,
    retry_at: Option<Duration>,
    is_hurried: bool,
    /// Whether more than time has passed, and more than nodes have opened, since the last round.
    has_news: bool,
    is_planning: bool,
    /// Whether the plan that is being made rests on something that has since proved wrong.
    is_outdated: bool,
    pub unschedulable: usize,
}

impl Batch {
    pub fn trigger(&mut self, uptime: Duration) {
        self.has_news = true;
        self.prolong(uptime);
    }

    fn prolong(&mut self, uptime: Duration) {
        self.window = Some((self.window.map_or(uptime, |(opened, _)| opened), uptime));
    }

    /// Closes at once, for pods whose node is about to be lost.
    pub fn hurry(&mut self) {
        (self.is_hurried, self.has_news) = (true, true);
    }

    pub fn finish(&mut self, unschedulable: usize) {
        (self.is_planning, self.unschedulable) = (false, unschedulable);
    }

    pub fn discard_plan(&mut self) {
        self.is_outdated = self.is_planning;
    }

    pub fn await_scheduler(&mut self, uptime: Duration) {
        self.deferral.get_or_insert((uptime + MAX_DEFERRAL, uptime)).1 = uptime;
        self.prolong(uptime);
    }

    pub fn awaits_scheduler(&self) -> bool {
        self.deferral.is_some()
    }

    pub fn note_pending(&mut self, uptime: Duration) {
        self.deferral
            .iter_mut()
            .for_each(|(end, _)| *end = (*end).min(uptime + NEWCOMERS_DEFERRAL));
        self.trigger(uptime);
    }

    pub fn note_binding(&mut self, uptime: Duration) {
        self.deferral.iter_mut().for_each(|(_, last)| *last = uptime);
    }

    pub fn next_alarm(&self, settings: &Settings) -> Option<Duration> {
        let closes = self.window.map(|(opened, last)| {
            opened.saturating_add(settings.batch_max).min(last.saturating_add(settings.batch_idle))
        });
        let deferred = self.deferral.map(|(end, last)| end.min(last + SCHEDULER_PAUSE));
        let due = closes.or(self.retry_at).map(|due| due.max(deferred.unwrap_or_default()));
        (if self.is_hurried { Some(Duration::ZERO) } else { due }).filter(|_| !self.is_planning)
    }
}

impl Engine {
    pub(super) fn close_batch(&mut self) {
        let uptime = self.now.uptime;
        if self.batch.next_alarm(&self.settings).is_none_or(|closes| uptime < closes) {
            return;
        }
        let Batch { has_news, unschedulable, .. } = std::mem::take(&mut self.batch);
        if !has_news && self.is_queue_full() {
            (self.batch.retry_at, self.batch.unschedulable) =
                (Some(uptime + RETRY_INTERVAL), unschedulable);
            return;
        }
        let is_draining = self
            .index
            .claims
            .values()
            .any(|claim| claim.metadata.is_deleting() || is_retired(claim))
            || self.index.nodes.values().any(|node| node.metadata.is_deleting());
        let has_pods = !self.index.pending.is_empty() || is_draining;
        if !has_pods && self.index.buffers.is_empty() {
            return;
        }
        tracing::debug!(pending = self.index.pending.len(), "closed a batch");
        self.batch.retry_at = has_pods.then_some(uptime + RETRY_INTERVAL);
        if let Err(not_ready) = self.sees_workload() {
            for pod in self.index.pending.clone() {
                self.tell_pod(
                    &pod,
                    Severity::Warning,
                    "FailedScheduling",
                    format!("No node can be launched: {not_ready}"),
                );
            }
            return;
        }
        let mut snapshot = self.snapshot(Purpose::Provisioning);
        let storage = [Kind::PersistentVolumeClaim, Kind::PersistentVolume, Kind::StorageClass];
        if let Err(not_ready) =
            storage.into_iter().try_for_each(|kind| self.feeds.current(&kind.into()))
        {
            let on_volumes = snapshot
                .refused
                .iter_mut()
                .filter(|(_, why)| matches!(why, UnsupportedPod::Volume(_)));
            on_volumes.for_each(|(_, why)| {
                *why = UnsupportedPod::Volume(format!("its volumes cannot be checked: {not_ready}"))
            });
        }
        if !snapshot.pods.is_empty() || !snapshot.refused.is_empty() {
            let wants_rooms = self.returns.is_watching()
                || self.index.claims.values().any(|claim| is_retired(claim));
            // With a kind out of sight, every pool looks unable to take a pod.
            let sees_storage =
                storage.into_iter().all(|kind| self.feeds.current(&kind.into()).is_ok());
            if wants_rooms
                && sees_storage
                && self.sees_all_protections().is_ok()
                && !self.resolving.is_due
            {
                self.rooms.expect_plan(&self.index);
            }
            self.batch.is_planning = true;
            self.start(PlannerTask::Provision(snapshot));
        }
    }

    /// Nodes that open one by one get other pods than were planned, which leaves a few over each time. While a new
    /// machine would only queue, those are left to add up, so that a few fitting nodes come rather than many small ones.
    fn is_queue_full(&self) -> bool {
        let queued = || {
            self.index
                .our_claims()
                .filter(|it| it.status.provider_id.is_none() && !it.metadata.is_deleting())
        };
        let has_trouble =
            |name: &str| self.claims.get(name).is_some_and(|memo| memo.trouble.is_some());
        // A round is also how pods hear of a claim's trouble.
        queued().count() >= PROVIDER_CONCURRENCY
            && !queued().any(|claim| has_trouble(&claim.metadata.name))
    }

    pub(super) fn tell_pod(
        &mut self,
        key: &NamespacedName,
        severity: Severity,
        reason: &'static str,
        message: String,
    ) {
        if let Some(pod) = self.index.pods.get(key) {
            self.tell(Event::on_pod(key, &pod.uid, severity, reason, message));
        }
    }

    pub(super) fn carry_out(&mut self, snapshot: &Snapshot, plan: &Plan) {
        let unplaced = plan.unplaced.iter().filter(|(pod, _)| self.index.pods.contains_key(pod));
        self.batch.finish(unplaced.count());
        if std::mem::take(&mut self.batch.is_outdated) {
            self.rooms = Rooms::default();
            return self.batch.hurry();
        }
        if self.rooms.take_plan(snapshot, plan, self.now.uptime) {
            self.returns.is_stale = true;
            self.mark_retired_claims();
        }
        if !self.note_buffer_room(snapshot, plan) {
            self.batch.retry_at.get_or_insert(self.now.uptime + RETRY_INTERVAL);
        }
        let pools = self.index.pool_views().0.into_iter();
        let mut pools: BTreeMap<_, _> = pools.map(|view| (view.name.clone(), view)).collect();
        let names: Vec<_> = plan
            .claims
            .iter()
            .map(|planned| self.draft_claim(snapshot, planned, pools.get_mut(&planned.pool)?))
            .collect();
        if names.contains(&None) {
            self.batch.trigger(self.now.uptime);
        }

        let shield = self
            .now
            .uptime
            .saturating_add(self.settings.batch_max.saturating_mul(2).max(Duration::from_secs(10)));
        for (pod, target) in
            plan.placements.iter().filter(|(pod, _)| snapshot.pods[*pod].role != Role::Placeholder)
        {
            let (claim, node) = match *target {
                Target::New(claim) => (names[claim].as_ref(), None),
                Target::Existing(node) => {
                    (snapshot.nodes[node].claim.as_ref(), snapshot.nodes[node].node.as_ref())
                }
            };
            let memo = claim
                .filter(|claim| self.index.claims.contains_key(*claim))
                .map(|claim| self.claims.entry(claim.clone()).or_default());
            let pod = &snapshot.pods[*pod].name;
            let trouble = memo.and_then(|memo| {
                memo.shielded_until = shield;
                memo.awaited_by.extend(node.is_none().then(|| pod.clone()));
                memo.trouble.clone()
            });
            let places = [
                claim.map(|claim| format!("nodeclaim/{claim}")),
                node.map(|node| format!("node/{node}")),
            ];
            let places = places.into_iter().flatten().collect::<Vec<_>>().join(", ");
            match trouble {
                Some(trouble) => self.tell_pod(
                    pod,
                    Severity::Warning,
                    "FailedScheduling",
                    format!("Waiting for {places}: {trouble}"),
                ),
                None if places.is_empty() => {}
                None => self.tell_pod(
                    pod,
                    Severity::Normal,
                    "Nominated",
                    format!("Pod should schedule on: {places}"),
                ),
            }
        }

        let mut reasons = BTreeSet::new();
        for (pod, why) in &plan.unplaced {
            let events = self.effects.len();
            self.tell_pod(
                pod,
                Severity::Warning,
                "FailedScheduling",
                format!("No node can be launched: {why}"),
            );
            if self.effects.len() > events && reasons.insert(why.to_string()) {
                tracing::warn!(%pod, "no node can be launched: {why}");
            }
        }
        for (pool, why) in &plan.empty_pools {
            if let Some(pool) = self.index.pools.get(pool) {
                self.tell(Event::on(
                    Kind::NodePool,
                    &pool.metadata,
                    Severity::Warning,
                    "NoCompatibleInstanceTypes",
                    why,
                ));
            }
        }
    }

    /// `None` if the plan is out of date.
    fn draft_claim(
        &mut self,
        snapshot: &Snapshot,
        planned: &PlannedClaim,
        view: &mut PoolView,
    ) -> Option<ClaimName> {
        let pods = || planned.pods.iter().map(|pod| &snapshot.pods[*pod]);
        let is_unserved = |pod: &PodRow| {
            pod.wants_capacity()
                || pod.node().is_some_and(|node| {
                    snapshot.nodes.iter().any(|it| it.is_leaving && it.node.as_ref() == Some(node))
                })
        };
        let planned_with = snapshot.pools.iter().find(|old| old.name == view.name)?;
        let is_unchanged = (&planned_with.requirements, &planned_with.taints)
            == (&view.requirements, &view.taints);
        if !is_unchanged
            || !pods().any(|pod| {
                pod.role == Role::Placeholder
                    || self.index.pods.get(&pod.name).is_some_and(is_unserved)
            })
        {
            return None;
        }
        let name = self.name_claim(&planned.pool);
        let claim = draft::planned(self.index.pools.get(&planned.pool)?, &name, planned, snapshot);

        let mut usage = view.usage.clone();
        usage.add(&self.index.expected(&claim).0);
        usage.add(&Resources::from_iter([(Text::from(NODES), Amount::units(1))]));
        if view.limits.iter().any(|(resource, limit)| usage.amount(resource) > *limit) {
            return None;
        }
        view.usage = usage;
        self.disruption.setbacks.note_launch(&planned.pool, planned.price, self.now.uptime);
        self.enter_draft(claim);
        Some(name)
    }

    pub(super) fn name_claim(&mut self, pool: &PoolName) -> ClaimName {
        loop {
            let name = suffixed(pool, self.random.random());
            if !self.index.claims.contains_key(name.as_str()) {
                return name.as_str().into();
            }
        }
    }

    /// Enters a claim in the index before the server has it, so that the next decision counts it.
    pub(super) fn enter_draft(&mut self, claim: Claim) {
        let label = |key| claim.metadata.labels.value(key);
        tracing::info!(
            nodeclaim = %claim.metadata.name,
            nodepool = label(keys::NODE_POOL),
            instance_type = label(keys::INSTANCE_TYPE),
            zone = label(keys::ZONE),
            capacity_type = label(keys::CAPACITY_TYPE),
            price_per_hour = price_at_launch(&claim).per_hour(),
            pods = claim.spec.resources.requests.amount(PODS).whole_units(),
            "planned a node"
        );
        self.change(
            &Kind::NodeClaim.into(),
            NamespacedName::new("", &claim.metadata.name),
            Some(Row::Claim(Box::new(claim))),
        );
    }
}
