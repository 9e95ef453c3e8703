//! Playing the controller's decisions on a copy of a cluster until it has nothing left to do.

use std::collections::BTreeMap;

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{
        condition::{ConditionUpdate, INITIALIZED, LAUNCHED, stored_time},
        kind::Kind,
        meta::Meta,
    },
    model::{
        Text, keys,
        names::{ClaimName, NamespacedName, NodeName, PoolName, ProviderId},
        price::Price,
    },
    state::{
        fact::{Claim, NodeRow, Pool, Row},
        index::Index,
        pod::{PodRow, Stage},
        snapshot::{Policy, Purpose, Snapshot},
    },
};

use super::{
    Horizon, Move, Reason,
    budgets::{DisruptionBudgets, DisruptionState},
    candidates::{Candidate, Candidates},
    drift::{self, Drift, DriftCheck},
    protection,
    simulation::{BlockedCandidate, DisruptionSimulation, shortlist},
    statics::StaticPool,
};
use crate::plan::{self, Plan, PlannedClaim, Target, draft};

const MAX_DECISIONS: usize = 300;
/// Decisions times nodes: a large cluster gets fewer, as each takes longer.
const EFFORT: usize = 100_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Motive {
    Disruption(Reason),
    /// A static pool's `replicas`, or pods that wait.
    Scaling,
}

pub struct Step {
    pub motive: Motive,
    pub removed: Vec<Text>,
    pub added: Vec<(Text, PlannedClaim)>,
    pub pods: usize,
    pub price_removed: Price,
}

#[derive(Default)]
pub struct Preview {
    /// By node.
    pub drifted: Vec<(Text, Drift)>,
    pub steps: Vec<Step>,
    /// Nodes that should go and cannot, and why.
    pub blocked: BTreeMap<Text, (Reason, String)>,
    pub before: Price,
    pub after: Price,
    pub is_complete: bool,
}

struct Play<'a> {
    index: Index,
    policy: &'a Policy,
    now: Timestamp,
    launched: usize,
    preview: Preview,
}

fn node_name(claim: &Claim) -> Text {
    claim.status.node_name.as_ref().map_or_else(|| claim.metadata.name.clone(), Text::from)
}

/// `None` if the cluster has no node of ours, and no static pool.
pub fn preview(index: Index, policy: &Policy, now: Timestamp) -> Option<Preview> {
    if index.our_claims().next().is_none()
        && index.pools.values().all(|pool| pool.spec.replicas.is_none())
    {
        return None;
    }
    let mut play = Play { index, policy, now, launched: 0, preview: Preview::default() };
    play.preview.before = play.price();
    for claim in play
        .index
        .our_claims()
        .filter(|it| !it.metadata.is_deleting() && it.status.conditions.is_true(LAUNCHED))
    {
        if let DriftCheck::Drifted(drift) = drift::judge(&play.index, claim, now) {
            play.preview.drifted.push((node_name(claim), drift));
        }
    }
    play.scale_static_pools();
    play.provision();
    play.disrupt();
    play.preview.after = play.price();
    Some(play.preview)
}

impl Play<'_> {
    fn price(&self) -> Price {
        self.index
            .our_claims()
            .filter(|claim| !claim.metadata.is_deleting())
            .map(|claim| self.index.price(claim))
            .sum()
    }

    fn launch(&mut self, planned: &PlannedClaim) -> Option<(Text, PlannedClaim)> {
        self.launched += 1;
        let name = Text::from(format!("(new {})", self.launched));
        let (mut claim, id) = (
            draft::spare(self.index.pools.get(&planned.pool)?, &name, planned),
            ProviderId::from(&name),
        );
        claim.metadata.creation_timestamp = Some(stored_time(self.now));
        (claim.status.provider_id, claim.status.node_name) =
            (Some(id.clone()), Some((&name).into()));
        claim.status.conditions.set(INITIALIZED, ConditionUpdate::holds(INITIALIZED), 0, self.now);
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
            capacity: self.index.expected(&claim).0,
            allocatable: planned.allocatable.clone(),
        };
        self.index.put(NamespacedName::new("", &name), Row::Claim(Box::new(claim)));
        self.index.put(NamespacedName::new("", &name), Row::Node(Box::new(node)));
        Some((name, planned.clone()))
    }

    fn restage(&mut self, key: &NamespacedName, stage: Stage) {
        if let Some(pod) = self.index.pods.get(key).cloned() {
            self.index.put(key.clone(), Row::Pod(PodRow { stage, ..pod }));
        }
    }

    /// Pods that no plan has moved away are left pending.
    fn remove(&mut self, claim: &Claim) {
        let node = node_name(claim);
        let pods =
            self.index.pods_on(&node).map(|(key, pod)| (key.clone(), pod.is_reschedulable()));
        for (key, is_reschedulable) in pods.collect::<Vec<_>>() {
            self.restage(
                &key,
                if is_reschedulable { Stage::Unschedulable } else { Stage::Finished },
            );
        }
        self.index.remove(&Kind::Node.into(), &NamespacedName::new("", &node));
        self.index.remove(&Kind::NodeClaim.into(), &NamespacedName::new("", &claim.metadata.name));
        self.preview.blocked.remove(&node);
    }

    fn apply(&mut self, motive: Motive, removed: &[&Claim], plan: &Plan, snapshot: &Snapshot) {
        let pods = removed
            .iter()
            .map(|claim| self.index.node_usage(&node_name(claim)).reschedulable)
            .sum();
        let price_removed = removed.iter().map(|claim| self.index.price(claim)).sum();
        let added: Vec<_> = plan.claims.iter().filter_map(|planned| self.launch(planned)).collect();
        for (pod, target) in &plan.placements {
            let node = match *target {
                Target::New(claim) => added.get(claim).map(|(name, _)| NodeName::from(name)),
                Target::Existing(node) => snapshot.nodes[node].node.clone(),
            };
            node.into_iter()
                .for_each(|node| self.restage(&snapshot.pods[*pod].name, Stage::Bound(node)));
        }
        removed.iter().for_each(|claim| self.remove(claim));
        if !removed.is_empty() || !added.is_empty() {
            let removed = removed.iter().map(|claim| node_name(claim)).collect();
            self.preview.steps.push(Step { motive, removed, added, pods, price_removed });
        }
    }

    fn provision(&mut self) {
        let snapshot = self.index.snapshot(self.policy, Purpose::Provisioning, self.now);
        self.apply(Motive::Scaling, &[], &plan::plan(&snapshot), &snapshot);
    }

    fn spares(&self, pool: &Pool, count: impl Fn(&StaticPool) -> usize) -> Result<Plan, String> {
        let roster =
            StaticPool::of(&self.index, pool, |_| false).ok_or("its pool is not usable")?;
        let claims =
            roster.new_nodes(self.index.bare_snapshot(self.policy, self.now), count(&roster))?;
        Ok(Plan { claims, ..Plan::default() })
    }

    fn scale_static_pools(&mut self) {
        for pool in
            self.index.pools.clone().into_values().filter(|_| self.policy.gates.static_capacity)
        {
            let Some(surplus) =
                StaticPool::of(&self.index, &pool, |_| false).map(|it| it.surplus(self.now))
            else {
                continue;
            };
            let mut surplus: Vec<_> =
                surplus.iter().filter_map(|name| self.index.claims.get(name).cloned()).collect();
            surplus.retain(|claim| {
                let Some(node) = self.index.node_of(claim) else { return true };
                protection::lasting(&self.index, claim, &node, Reason::Drifted, self.now).is_none()
            });
            self.apply(
                Motive::Scaling,
                &surplus.iter().map(|it| &**it).collect::<Vec<_>>(),
                &Plan::default(),
                &Snapshot::default(),
            );
            for _ in 0..MAX_DECISIONS {
                let Some(plan) =
                    self.spares(&pool, |it| it.missing()).ok().filter(|it| !it.claims.is_empty())
                else {
                    break;
                };
                self.apply(Motive::Scaling, &[], &plan, &Snapshot::default());
            }
        }
    }

    fn note(&mut self, refusals: Vec<BlockedCandidate>) {
        for BlockedCandidate { node, reason, why } in
            refusals.into_iter().filter(|it| it.reason != Reason::Underutilized)
        {
            self.preview.blocked.insert(node_name(&node.claim), (reason, why));
        }
    }

    fn note_unbudgeted(
        &mut self,
        nodes: &[Candidate],
        pool: &PoolName,
        allowances: &DisruptionBudgets,
    ) {
        for node in nodes.iter().filter(|node| node.pool_name() == *pool) {
            let reason = node
                .renewal
                .as_ref()
                .map(|it| it.reason)
                .or(node.is_empty.then_some(Reason::Empty));
            if let Some(reason) =
                reason.filter(|reason| allowances.allowed(node.pool(), reason.for_budgets()) == 0)
            {
                let why = format!("spec.disruption.budgets of NodePool {pool} allows none");
                self.preview.blocked.insert(node_name(&node.claim), (reason, why));
            }
        }
    }

    /// Returns why a static node could not be replaced.
    fn carry_out(
        &mut self,
        Move { reason, nodes, plan }: Move,
        snapshot: &Snapshot,
    ) -> Option<BlockedCandidate> {
        let (motive, removed) =
            (Motive::Disruption(reason), nodes.iter().map(|node| &*node.claim).collect::<Vec<_>>());
        match nodes
            .first()
            .filter(|node| node.is_static())
            .and_then(|node| Some((node, node.pool()?)))
        {
            Some((node, pool)) => {
                let spare = match self.spares(pool, |_| 1) {
                    Ok(spare) => spare,
                    Err(why) => return Some(BlockedCandidate { node: node.clone(), reason, why }),
                };
                self.apply(motive, &removed, &spare, snapshot);
                self.provision();
            }
            None => self.apply(motive, &removed, &plan, snapshot),
        }
        None
    }

    fn disrupt(&mut self) {
        // A node is tried again once a move has changed the cluster.
        let (mut tried, mut epoch) = (BTreeMap::<ClaimName, u64>::new(), 1);
        for _ in 0..MAX_DECISIONS.min(EFFORT / self.index.nodes.len().max(1)) {
            let mut census =
                Candidates::take(&self.index, self.policy.gates, Horizon::Eventually, self.now);
            let allowances =
                DisruptionBudgets::count(&self.index, Horizon::Eventually, self.now, |_| {
                    DisruptionState::Serving
                });
            census
                .candidates
                .iter_mut()
                .for_each(|node| node.last_tried = tried.get(&node.name()).copied().unwrap_or(0));
            census.candidates.retain(|node| {
                node.last_tried < epoch && node.claim.metadata.labels.contains(keys::NODE_CLASS)
            });
            let all = census.candidates.clone();
            let blockers = shortlist(&mut census, &allowances, &self.index, self.now);
            blockers
                .unbudgeted
                .keys()
                .for_each(|pool| self.note_unbudgeted(&all, pool, &allowances));
            self.note(blockers.protected);
            if census.candidates.is_empty() {
                self.preview.is_complete = true;
                return;
            }
            let simulation =
                DisruptionSimulation::new(census, allowances, &self.index, self.policy, self.now);
            let (mut result, steps) = (simulation.survey(), self.preview.steps.len());
            result.refusals.extend(
                result
                    .moves
                    .into_iter()
                    .filter_map(|it| self.carry_out(it, &simulation.snapshot))
                    .collect::<Vec<_>>(),
            );
            tried.extend(result.refusals.iter().map(|refusal| (refusal.node.name(), epoch)));
            result.refusals.retain(|refusal| self.index.claims.contains_key(&refusal.node.name()));
            self.note(result.refusals);
            epoch += u64::from(self.preview.steps.len() > steps);
        }
    }
}
