//! From pending pods, through a batch and a plan, to NodeClaims and events.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rand::RngExt;

use super::{
    Engine, Settings,
    protocol::{Effect, Event, Severity, Subject},
};
use crate::{
    api::{
        kind::Kind,
        meta::{Meta, Owner},
        node_claim::{ClaimResources, NodeClaimSpec},
        node_pool::HASH_VERSION,
        requirement::NodeRequirement,
    },
    model::{
        Text, keys,
        labels::Labels,
        names::{ClaimName, NamespacedName, suffixed},
        pod::{NODE_NAME_FIELD, ShapeKey},
        quantity::{Amount, NODES, Resources},
        requirement::{Expression, Operator},
        taint,
    },
    plan::{Plan, PlannedClaim, Target},
    state::{
        fact::{Claim, Pool, Row},
        pod::PodRow,
        pools::PoolView,
        snapshot::Snapshot,
    },
};

/// How often pods that are still pending are planned again.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
const MOST_REQUIREMENTS: usize = 100;

#[derive(Default)]
pub struct Batch {
    /// When it opened, and when it was last prolonged.
    window: Option<(Duration, Duration)>,
    retry_at: Option<Duration>,
    is_planning: bool,
    pub unschedulable: usize,
}

impl Batch {
    pub fn trigger(&mut self, uptime: Duration) {
        self.window = Some((self.window.map_or(uptime, |(opened, _)| opened), uptime));
    }

    pub fn next_alarm(&self, settings: &Settings) -> Option<Duration> {
        let closes = self.window.map(|(opened, last)| {
            opened.saturating_add(settings.batch_max).min(last.saturating_add(settings.batch_idle))
        });
        closes.or(self.retry_at).filter(|_| !self.is_planning)
    }
}

/// What a claim records of the offering that was chosen for it.
pub fn recorded_choice(planned: &PlannedClaim) -> Labels {
    let mut annotations = Labels::default();
    annotations.set(keys::BLUEPRINT, &planned.blueprint);
    annotations.set(keys::PRICE, planned.price.to_string());
    annotations.set(keys::MIN_VALUES_RELAXED, planned.misses_min_values.to_string());
    planned.reservation.iter().for_each(|id| annotations.set(keys::RESERVATION, id));
    let overlaid = [
        (keys::PRICE_OVERLAY_APPLIED, planned.is_price_overlaid),
        (keys::CAPACITY_OVERLAY_APPLIED, planned.is_capacity_overlaid),
    ];
    overlaid.into_iter().filter(|(_, applies)| *applies).for_each(|(key, _)| annotations.set(key, "true"));
    annotations
}

fn requirements(view: &PoolView, planned: &PlannedClaim, snapshot: &Snapshot) -> Vec<NodeRequirement> {
    let mut all = view.requirements.clone();
    let shapes: BTreeMap<_, _> =
        planned.pods.iter().map(|pod| &snapshot.pods[*pod].shape).map(|it| (std::sync::Arc::as_ptr(it), it)).collect();
    for shape in shapes.values() {
        let met = shape.alternatives().into_iter().find(|alternative| alternative.admit(&planned.labels));
        all = all.and(&met.unwrap_or_default());
    }
    all.retain(|key, _| key != NODE_NAME_FIELD && (key == keys::NODE_POOL || !keys::is_restricted(key)));
    let fallbacks = &planned.fallbacks;
    all.require(&Expression::among(keys::INSTANCE_TYPE, fallbacks.instance_types.iter().cloned()));
    all.require(&Expression::among(keys::CAPACITY_TYPE, fallbacks.capacity_types.iter().map(|it| it.as_str())));
    if !fallbacks.zones.is_empty() {
        all.require(&Expression::among(keys::ZONE, fallbacks.zones.iter().cloned()));
    }
    let mut written: Vec<NodeRequirement> = all.expressions().map(Into::into).collect();
    for requirement in &mut written {
        let wanted = view.min_values.iter().filter(|(key, _)| *key == requirement.key).map(|(_, wanted)| *wanted).max();
        let most = if requirement.operator == Operator::In { requirement.values.len() } else { usize::MAX };
        requirement.min_values = wanted.map(|wanted| wanted.min(most));
    }
    if written.len() > MOST_REQUIREMENTS {
        // The claim's labels say the rest.
        written.sort_by_key(|requirement| !keys::describes_machine(&requirement.key));
        written.truncate(MOST_REQUIREMENTS);
    }
    written
}

/// A claim with what every claim of the pool has.
pub fn claim_from(pool: &Pool, name: &str) -> Claim {
    let template = &pool.spec.template;
    let mut annotations = template.metadata.annotations.clone();
    annotations.set(keys::POOL_HASH, pool.spec.template_hash());
    annotations.set(keys::POOL_HASH_VERSION, HASH_VERSION);
    let owner = Owner {
        block_owner_deletion: Some(true),
        ..Owner::new(&Kind::NodePool.api_version(), "NodePool", &pool.metadata)
    };
    let finalizers = vec![keys::TERMINATION_FINALIZER.into()];
    Claim {
        metadata: Meta { name: name.into(), annotations, finalizers, owner_references: vec![owner], ..Meta::default() },
        spec: NodeClaimSpec {
            taints: template.spec.taints.clone(),
            startup_taints: template.spec.startup_taints.clone(),
            expire_after: template.spec.expire_after.clone(),
            termination_grace_period: template.spec.termination_grace_period.clone(),
            ..NodeClaimSpec::new(template.spec.node_class_ref.clone())
        },
        status: Default::default(),
    }
}

impl Engine {
    pub(super) fn close_batch(&mut self) {
        let uptime = self.now.uptime;
        if self.batch.next_alarm(&self.settings).is_none_or(|closes| uptime < closes) {
            return;
        }
        (self.batch.window, self.batch.retry_at, self.batch.unschedulable) = (None, None, 0);
        let is_draining = self.index.claims.values().any(|claim| claim.metadata.is_deleting())
            || self.index.nodes.values().any(|node| node.metadata.is_deleting());
        if self.index.pending.is_empty() && !is_draining {
            return;
        }
        tracing::debug!(pending = self.index.pending.len(), "closed a batch");
        self.batch.retry_at = Some(uptime + RETRY_INTERVAL);
        if let Err(obstacle) = self.sees_workload() {
            for pod in self.index.pending.clone() {
                self.tell_pod(
                    &pod,
                    Severity::Warning,
                    "FailedScheduling",
                    format!("No node can be launched: {obstacle}"),
                );
            }
            return;
        }
        self.index.offers.unavailable = self.launches.unavailable(uptime);
        let mut snapshot = self.index.snapshot(&self.settings.policy, self.now.wall);
        let storage = [Kind::PersistentVolumeClaim, Kind::PersistentVolume, Kind::StorageClass];
        if let Err(obstacle) = storage.into_iter().try_for_each(|kind| self.feeds.current(&kind.into())) {
            let on_volumes = snapshot.refused.iter_mut().filter(|(_, why)| why.starts_with("PersistentVolumeClaim"));
            on_volumes.for_each(|(_, why)| *why = format!("its volumes cannot be checked: {obstacle}"));
        }
        if !snapshot.pods.is_empty() || !snapshot.refused.is_empty() {
            self.batch.is_planning = true;
            self.effects.push(Effect::Plan(Box::new(snapshot)));
        }
    }

    fn tell_pod(&mut self, key: &NamespacedName, severity: Severity, reason: &'static str, message: String) {
        if let Some(pod) = self.index.pods.get(key) {
            self.tell(Event::on_pod(key, &pod.uid, severity, reason, message));
        }
    }

    pub(super) fn carry_out(&mut self, snapshot: &Snapshot, plan: &Plan) {
        (self.batch.is_planning, self.batch.unschedulable) = (false, plan.unplaced.len());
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

        let shield =
            self.now.uptime.saturating_add(self.settings.batch_max.saturating_mul(2).max(Duration::from_secs(10)));
        for (pod, target) in &plan.placements {
            let (claim, node) = match *target {
                Target::New(claim) => (names[claim].as_ref(), None),
                Target::Existing(node) => (snapshot.nodes[node].claim.as_ref(), snapshot.nodes[node].node.as_ref()),
            };
            let memo = claim
                .filter(|claim| self.index.claims.contains_key(*claim))
                .map(|claim| self.claims.entry(claim.clone()).or_default());
            let trouble = memo.and_then(|memo| {
                memo.shielded_until = shield;
                memo.trouble.clone()
            });
            let places = [claim.map(|claim| format!("nodeclaim/{claim}")), node.map(|node| format!("node/{node}"))];
            let places = places.into_iter().flatten().collect::<Vec<_>>().join(", ");
            let pod = &snapshot.pods[*pod].name;
            match trouble {
                Some(trouble) => self.tell_pod(
                    pod,
                    Severity::Warning,
                    "FailedScheduling",
                    format!("Waiting for {places}: {trouble}"),
                ),
                None if places.is_empty() => {}
                None => self.tell_pod(pod, Severity::Normal, "Nominated", format!("Pod should schedule on: {places}")),
            }
        }

        let mut reasons = BTreeSet::new();
        for (pod, why) in &plan.unplaced {
            let events = self.effects.len();
            self.tell_pod(pod, Severity::Warning, "FailedScheduling", format!("No node can be launched: {why}"));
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

    /// Enters a claim in the index at once, so that the next round counts it. `None` if the plan is out of date.
    fn draft_claim(&mut self, snapshot: &Snapshot, planned: &PlannedClaim, view: &mut PoolView) -> Option<ClaimName> {
        let pods = || planned.pods.iter().map(|pod| &snapshot.pods[*pod]);
        let is_unserved = |pod: &PodRow| {
            pod.wants_capacity()
                || pod
                    .node()
                    .is_some_and(|node| snapshot.nodes.iter().any(|it| it.is_leaving && it.node.as_ref() == Some(node)))
        };
        let planned_with = snapshot.pools.iter().find(|old| old.name == view.name)?;
        let is_unchanged = (&planned_with.requirements, &planned_with.taints) == (&view.requirements, &view.taints);
        if !is_unchanged || !pods().any(|pod| self.index.pods.get(&pod.name).is_some_and(is_unserved)) {
            return None;
        }
        let mut names = std::iter::repeat_with(|| suffixed(&planned.pool, self.random.random()));
        let name = names.find(|name| !self.index.claims.contains_key(name.as_str()))?;
        let mut claim = claim_from(self.index.pools.get(&planned.pool)?, &name);
        let mut counts = BTreeMap::new();
        pods().for_each(|pod| *counts.entry(ShapeKey::of(&pod.identity, &pod.shape)).or_default() += 1);
        claim.metadata.labels = planned.labels.clone();
        claim.metadata.annotations.overlay(&recorded_choice(planned));
        claim.metadata.annotations.set(keys::PLANNED_PODS, ShapeKey::write_counts(counts));
        claim.spec.requirements = requirements(view, planned, snapshot);
        claim.spec.resources = ClaimResources { requests: planned.requests.clone() };
        taint::merge(&mut claim.spec.taints, &planned.taints);

        let mut usage = view.usage.clone();
        usage.add(&self.index.expected(&claim).0);
        usage.add(&Resources::from_iter([(Text::from(NODES), Amount::units(1))]));
        if view.limits.iter().any(|(resource, limit)| usage.amount(resource) > *limit) {
            return None;
        }
        view.usage = usage;
        let offering = &planned.offering;
        tracing::info!(
            nodeclaim = name,
            nodepool = %planned.pool,
            instance_type = %offering.instance_type,
            zone = offering.zone.as_deref(),
            capacity_type = %offering.capacity_type,
            price_per_hour = planned.price.per_hour(),
            pods = planned.pods.len(),
            "planned a node"
        );
        self.index.put(NamespacedName::new("", &name), Row::Claim(Box::new(claim)));
        self.agenda.mark(Subject::Claim(name.as_str().into()));
        Some(name.as_str().into())
    }
}
