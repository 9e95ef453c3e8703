//! Playing the controller's decisions on a copy of a cluster, until it has nothing left to do.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{
        condition::{ConditionUpdate, INITIALIZED, LAUNCHED, stored_time},
        kind::Kind,
        meta::Meta,
    },
    model::{
        Text,
        budget::DisruptionReason,
        keys,
        names::{ClaimName, NamespacedName, NodeName, ProviderId},
        price::Price,
    },
    state::{
        fact::{Claim, NodeRow, Pool, Row},
        index::{Index, is_deleted_with_nodes},
        pod::{PodRow, Stage},
        pools::price_at_launch,
        snapshot::{Policy, Purpose, Snapshot},
    },
};

use crate::{
    disrupt::{
        Horizon, Move, Reason,
        blocker::{BlockedCandidate, Blocker},
        drift::{self, Drift, DriftCheck},
        pipeline::Pipeline,
        protection,
        risks::{Placements, Risk, limits_below_use},
        simulation::{DisruptionSimulation, SimulationResult},
        statics::StaticPool,
    },
    plan::{self, PlacedOn, Plan, PlannedClaim, draft},
};

const MAX_DECISIONS: usize = 300;
/// A limit on decisions times nodes. A large cluster gets fewer decisions, as each takes longer.
const MAX_EFFORT: usize = 100_000;

#[derive(Clone, Copy, PartialEq)]
pub enum StepReason {
    Disruption(Reason),
    /// Pods are pending, or a static pool is not at its `replicas`.
    Scaling,
    PoolDeleted,
}

impl StepReason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Disruption(reason) => reason.as_str(),
            Self::Scaling => "Scaling",
            Self::PoolDeleted => "PoolDeleted",
        }
    }
}

pub struct Step {
    pub reason: StepReason,
    pub removed: Vec<Text>,
    pub added: Vec<(Text, PlannedClaim)>,
    pub pods: usize,
    /// The workloads whose pods move.
    pub workloads: BTreeSet<NamespacedName>,
    /// This is negative if the step adds to the bill.
    pub saving: Price,
}

#[derive(Default)]
pub struct Preview {
    /// The nodes that have drifted, by name.
    pub drifted: Vec<(Text, Drift)>,
    pub steps: Vec<Step>,
    /// The nodes that should go and cannot, by name.
    pub blocked: BTreeMap<Text, (StepReason, Blocker)>,
    pub risks: Vec<Risk>,
    pub before: Price,
    pub after: Price,
    /// How much of the list prices of all nodes commitments cover.
    pub covered_before: Price,
    pub covered_after: Price,
    /// This is false if the preview stopped at its limit of decisions.
    pub is_complete: bool,
}

/// A preview shows what will happen once every wait has passed.
fn eventual_pipeline<'a>(index: &'a Index, policy: &'a Policy, now: Timestamp) -> Pipeline<'a> {
    Pipeline { index, policy, horizon: Horizon::Eventually, now }
}

struct Playback<'a> {
    index: Index,
    policy: &'a Policy,
    now: Timestamp,
    launched: usize,
    /// The names of the claims whose templates have changed.
    of_old_templates: BTreeSet<Text>,
    preview: Preview,
}

fn node_name(claim: &Claim) -> Text {
    claim.status.node_name.as_ref().map_or_else(|| claim.metadata.name.clone(), Text::from)
}

/// Returns `None` if the cluster has no node of ours, and no static pool.
pub fn preview(index: Index, policy: &Policy, now: Timestamp) -> Option<Preview> {
    let has_static_pool = index.pools.values().any(|pool| pool.spec.replicas.is_some());
    if index.our_claims().next().is_none() && !has_static_pool {
        return None;
    }
    let mut playback = Playback {
        index,
        policy,
        now,
        launched: 0,
        of_old_templates: BTreeSet::new(),
        preview: Preview::default(),
    };
    playback.end_terminating_pods();
    playback.list_drifted();
    playback.preview.before = playback.price();
    playback.preview.covered_before = playback.covered();
    let placements = Placements::of(&playback.index);
    let limits = limits_below_use(&playback.index);
    playback.retire_deleted_pools();
    if policy.gates.static_capacity {
        for pool in playback.index.pools.clone().into_values() {
            playback.scale_static_pool(&pool);
        }
    }
    playback.provision();
    playback.disrupt();
    playback.preview.risks =
        [playback.stranded(&placements), placements.risks_until(&playback.index), limits].concat();
    playback.preview.after = playback.price();
    playback.preview.covered_after = playback.covered();
    Some(playback.preview)
}

impl Playback<'_> {
    fn price(&self) -> Price {
        let staying = self.index.our_claims().filter(|claim| !claim.metadata.is_deleting());
        staying.filter_map(|claim| self.price_of(claim)).sum()
    }

    /// A node from an earlier template still has that template's disks.
    fn price_of(&self, claim: &Claim) -> Option<Price> {
        let has_old_template = self.of_old_templates.contains(&claim.metadata.name);
        price_at_launch(claim).filter(|_| has_old_template).or_else(|| self.index.price(claim))
    }

    fn covered(&self) -> Price {
        self.index.cover(&self.index.commitments(self.now)).apply().covered()
    }

    /// The pods that have lost their node and get no other, and those that keep a node from going.
    fn stranded(&self, placements: &Placements) -> Vec<Risk> {
        let mut unplaced = Vec::new();
        if !self.index.pending.is_empty() {
            unplaced =
                plan::plan(&self.index.snapshot(self.policy, Purpose::Provisioning, self.now))
                    .unplaced;
        }
        let holding = self.preview.blocked.values().filter_map(|(_, blocker)| match blocker {
            Blocker::Stranded(stranded) => Some((&stranded.pod, stranded.why.clone())),
            _ => None,
        });
        let pending = unplaced.iter().map(|(pod, why)| (pod, why.to_string()));
        placements.risks_of_stranding(pending.chain(holding))
    }

    /// A deleted pool's nodes go even if no other pool can take their pods.
    fn retire_deleted_pools(&mut self) {
        let pipeline = eventual_pipeline(&self.index, self.policy, self.now);
        let budgets = pipeline.stored_budgets();
        let mut retiring = Vec::new();
        for claim in self.index.our_claims().filter(|claim| !claim.metadata.is_deleting()) {
            let pool = self.index.pool_of(claim).filter(|pool| is_deleted_with_nodes(pool));
            let Some(pool) = pool else { continue };
            let node = self.index.node_of(claim);
            let protection = node.and_then(|node| {
                protection::any(&self.index, claim, &node, Reason::Drifted, self.now)
            });
            let is_closed = budgets.allowed(Some(pool), DisruptionReason::Drifted) == 0;
            let closed = is_closed.then(|| Blocker::BudgetAllowsNone((&pool.metadata.name).into()));
            match protection.map(Blocker::from).or(closed) {
                Some(blocker) => {
                    _ = self
                        .preview
                        .blocked
                        .insert(node_name(claim), (StepReason::PoolDeleted, blocker));
                }
                None => retiring.push(claim.clone()),
            }
        }
        let retiring: Vec<_> = retiring.iter().map(Arc::as_ref).collect();
        self.apply(StepReason::PoolDeleted, &retiring, &Plan::default(), &Snapshot::default());
    }

    fn list_drifted(&mut self) {
        for claim in self.index.our_claims() {
            if !claim.metadata.is_deleting()
                && claim.status.conditions.is_true(LAUNCHED)
                && let DriftCheck::Drifted(drift) = drift::check(&self.index, claim, self.now)
            {
                if drift.reason == drift::TEMPLATE_DRIFTED {
                    self.of_old_templates.insert(claim.metadata.name.clone());
                }
                self.preview.drifted.push((node_name(claim), drift));
            }
        }
    }

    /// Adds an initialized claim and its Node to the index, and returns their name.
    fn launch(&mut self, planned: &PlannedClaim, snapshot: &Snapshot) -> Option<Text> {
        self.launched += 1;
        let name = Text::from(format!("(new {})", self.launched));
        let id = ProviderId::from(&name);
        let mut claim = draft::without_pods(self.index.pools.get(&planned.pool)?, &name, planned);
        claim.metadata.creation_timestamp = Some(stored_time(self.now));
        claim.status.provider_id = Some(id.clone());
        claim.status.node_name = Some((&name).into());
        claim.status.conditions.set(INITIALIZED, ConditionUpdate::holds(INITIALIZED), 0, self.now);
        // No pods are made for its DaemonSets, so their room is taken off.
        let mut of_daemons = planned.requests.clone();
        for pod in &planned.pods {
            of_daemons.deduct(&snapshot.pods[*pod].shape.requests);
        }
        let mut allocatable = planned.allocatable.clone();
        allocatable.deduct(&of_daemons);
        let node = NodeRow {
            metadata: Meta {
                name: name.clone(),
                labels: planned.labels.clone(),
                ..Meta::default()
            },
            provider_id: Some(id.clone()),
            provider_id_as_written: id,
            taints: claim.spec.taints.clone(),
            is_cordoned: false,
            is_ready: true,
            conditions: Box::default(),
            capacity: self.index.expected_resources(&claim).0,
            allocatable,
        };
        self.index.put(NamespacedName::new("", &name), Row::Claim(Box::new(claim)));
        self.index.put(NamespacedName::new("", &name), Row::Node(Box::new(node)));
        Some(name)
    }

    fn set_stage(&mut self, key: &NamespacedName, stage: Stage) {
        if let Some(pod) = self.index.pods.get(key).cloned() {
            self.index.put(key.clone(), Row::Pod(PodRow { stage, ..pod }));
        }
    }

    /// Their room is about to be free.
    fn end_terminating_pods(&mut self) {
        let pods = self.index.pods.iter();
        let ending = pods.filter(|(_, pod)| pod.deleted.is_some() && !pod.is_reschedulable());
        for key in ending.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.set_stage(&key, Stage::Finished);
        }
    }

    /// Pods that no plan has moved away are left pending.
    fn remove(&mut self, claim: &Claim) {
        let node = node_name(claim);
        let pods: Vec<_> = self
            .index
            .pods_on(&node)
            .map(|(key, pod)| (key.clone(), pod.is_reschedulable()))
            .collect();
        for (key, is_reschedulable) in pods {
            let stage = if is_reschedulable { Stage::Unschedulable } else { Stage::Finished };
            self.set_stage(&key, stage);
        }
        self.index.remove(&Kind::Node.into(), &NamespacedName::new("", &node));
        self.index.remove(&Kind::NodeClaim.into(), &NamespacedName::new("", &claim.metadata.name));
        self.preview.blocked.remove(&node);
    }

    fn apply(&mut self, reason: StepReason, removed: &[&Claim], plan: &Plan, snapshot: &Snapshot) {
        let pods =
            removed.iter().map(|it| self.index.node_usage(&node_name(it)).reschedulable).sum();
        let leaving = removed.iter().flat_map(|claim| self.index.pods_on(&node_name(claim)));
        let moving = leaving.filter(|(_, pod)| pod.is_reschedulable());
        let workloads = moving.map(|(key, pod)| self.index.workload_name(key, pod)).collect();
        let price_removed: Price = removed.iter().filter_map(|claim| self.price_of(claim)).sum();
        let covered_before = self.covered();
        let mut added = Vec::new();
        for planned in &plan.claims {
            if let Some(name) = self.launch(planned, snapshot) {
                added.push((name, planned.clone()));
            }
        }
        for (pod, target) in &plan.placements {
            let node = match *target {
                PlacedOn::New(claim) => added.get(claim).map(|(name, _)| NodeName::from(name)),
                PlacedOn::Existing(node) => snapshot.nodes[node].node.clone(),
            };
            if let Some(node) = node {
                self.set_stage(&snapshot.pods[*pod].name, Stage::Bound(node));
            }
        }
        for claim in removed {
            self.remove(claim);
        }
        if !removed.is_empty() || !added.is_empty() {
            let removed = removed.iter().map(|claim| node_name(claim)).collect();
            let price_added: Price = added.iter().map(|(_, node)| node.price).sum();
            let more_covered = self.covered().0 - covered_before.0;
            let saving = Price(price_removed.0 - price_added.0 + more_covered);
            self.preview.steps.push(Step { reason, removed, added, pods, workloads, saving });
        }
    }

    fn provision(&mut self) {
        let snapshot = self.index.snapshot(self.policy, Purpose::Provisioning, self.now);
        self.apply(StepReason::Scaling, &[], &plan::plan(&snapshot), &snapshot);
    }

    fn plan_static_nodes(
        &self,
        pool: &Pool,
        count: impl Fn(&StaticPool) -> usize,
    ) -> Result<Plan, Blocker> {
        let pool = StaticPool::of(&self.index, pool, |_| false).ok_or(Blocker::PoolUnusable)?;
        let snapshot = self.index.bare_snapshot(self.policy, self.now);
        let claims = pool.new_nodes(snapshot, count(&pool)).map_err(Blocker::CannotLaunch)?;
        Ok(Plan { claims, ..Plan::default() })
    }

    fn scale_static_pool(&mut self, pool: &Pool) {
        let Some(static_pool) = StaticPool::of(&self.index, pool, |_| false) else { return };
        let mut surplus = Vec::new();
        for name in static_pool.surplus(self.now) {
            let Some(claim) = self.index.claims.get(&name) else { continue };
            let is_protected = self.index.node_of(claim).is_some_and(|node| {
                protection::lasting(&self.index, claim, &node, Reason::Drifted, self.now).is_some()
            });
            if !is_protected {
                surplus.push(claim.clone());
            }
        }
        let surplus: Vec<_> = surplus.iter().map(Arc::as_ref).collect();
        self.apply(StepReason::Scaling, &surplus, &Plan::default(), &Snapshot::default());
        for _ in 0..MAX_DECISIONS {
            match self.plan_static_nodes(pool, |pool| pool.missing()) {
                Ok(plan) if !plan.claims.is_empty() => {
                    self.apply(StepReason::Scaling, &[], &plan, &Snapshot::default());
                }
                _ => break,
            }
        }
    }

    /// A node that is merely not worth consolidating is not reported as blocked.
    fn note_blocked(&mut self, blocked: Vec<BlockedCandidate>) {
        for BlockedCandidate { node, reason, blocker } in blocked {
            if reason != Reason::Underutilized {
                self.preview
                    .blocked
                    .insert(node_name(&node.claim), (StepReason::Disruption(reason), blocker));
            }
        }
    }

    fn carry_out(&mut self, decided: &Move, snapshot: &Snapshot) -> Result<(), Blocker> {
        let reason = StepReason::Disruption(decided.reason);
        let removed: Vec<_> = decided.nodes.iter().map(|node| node.claim.as_ref()).collect();
        if let Some(node) = decided.nodes.first()
            && node.is_static()
            && let Some(pool) = node.pool()
        {
            let replacement = self.plan_static_nodes(pool, |_| 1)?;
            self.apply(reason, &removed, &replacement, snapshot);
            self.provision();
        } else {
            self.apply(reason, &removed, &decided.plan, snapshot);
        }
        Ok(())
    }

    /// Prepares a simulation of the nodes that have not been tried in this epoch.
    fn shortlist(
        &mut self,
        last_tried: &BTreeMap<ClaimName, u64>,
        epoch: u64,
    ) -> Option<DisruptionSimulation> {
        let pipeline = eventual_pipeline(&self.index, self.policy, self.now);
        let budgets = pipeline.stored_budgets();
        let mut without_budget = Vec::new();
        let shortlist = pipeline.shortlist(&budgets, |candidates| {
            candidates.nodes.retain_mut(|node| {
                node.last_tried = last_tried.get(&node.name()).copied().unwrap_or(0);
                node.last_tried < epoch && node.claim.metadata.labels.contains(keys::NODE_CLASS)
            });
            for node in &candidates.nodes {
                let reason = match &node.outdated {
                    Some(outdated) => outdated.reason,
                    None if node.is_empty => Reason::Empty,
                    None => continue,
                };
                if budgets.allowed(node.pool(), reason.for_budgets()) == 0 {
                    let blocker = Blocker::BudgetAllowsNone(node.pool_name());
                    without_budget.push(BlockedCandidate::new(node, reason, blocker));
                }
            }
        });
        without_budget.retain(|it| shortlist.without_budget.contains_key(&it.node.pool_name()));
        self.note_blocked(without_budget);
        self.note_blocked(shortlist.protected);
        shortlist.simulation
    }

    fn disrupt(&mut self) {
        // The epoch grows whenever a move changes the cluster. Each node is tried once in an epoch.
        let mut epoch = 1;
        let mut last_tried = BTreeMap::new();
        for _ in 0..MAX_DECISIONS.min(MAX_EFFORT / self.index.nodes.len().max(1)) {
            let Some(simulation) = self.shortlist(&last_tried, epoch) else {
                self.preview.is_complete = true;
                return;
            };
            let steps_before = self.preview.steps.len();
            let SimulationResult { moves, mut blocked, .. } = simulation.find_moves();
            for decided in moves {
                if let Err(blocker) = self.carry_out(&decided, &simulation.snapshot)
                    && let Some(node) = decided.nodes.first()
                {
                    blocked.push(BlockedCandidate::new(node, decided.reason, blocker));
                }
            }
            last_tried.extend(blocked.iter().map(|it| (it.node.name(), epoch)));
            blocked.retain(|it| self.index.claims.contains_key(&it.node.name()));
            self.note_blocked(blocked);
            if self.preview.steps.len() > steps_before {
                epoch += 1;
            }
        }
    }
}
