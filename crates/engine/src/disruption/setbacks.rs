//! Backing off from moves that failed or were undone, and from rollouts whose nodes do not come up.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use karpenter_capi_core::{
    api::{
        condition::{ConditionUpdate, REPLACEMENT_FAILED, ROLLOUT_HEALTHY},
        kind::Kind,
    },
    model::{
        names::{PoolName, digest},
        pod::ShapeKey,
        price::Price,
    },
    state::{
        fact::{Claim, Pool},
        index::Index,
        node_usage::BoundPod,
    },
};
use karpenter_capi_planner::disrupt::{
    Reason, candidates::Candidate, simulation::BlockedCandidate,
};

use super::{Fault, MoveId};
use crate::{
    Engine,
    protocol::{Event, ReconcileKey, Severity},
};

/// Launches this soon after a consolidation count against it.
const PROBATION: Duration = Duration::from_secs(10 * 60);
const AFTER_UNDOING: Duration = Duration::from_secs(15 * 60);
const AFTER_FAILED_CONSOLIDATION: Duration = Duration::from_secs(60);
const AFTER_FAILED_RENEWAL: Duration = Duration::from_secs(15);
const AFTER_HALT: Duration = Duration::from_secs(30 * 60);
const LONGEST: Duration = Duration::from_secs(8 * 60 * 60);

/// A wait that doubles with each failure.
#[derive(Clone, Copy, Default)]
pub struct Backoff {
    strikes: u32,
    pub until: Duration,
}

impl Backoff {
    fn strike(&mut self, first: Duration, uptime: Duration) {
        if self.is_forgotten(uptime) {
            self.strikes = 0;
        }
        self.until = uptime + (first * (1 << self.strikes.min(16))).min(LONGEST);
        self.strikes += 1;
    }

    fn is_forgotten(&self, uptime: Duration) -> bool {
        self.until + LONGEST < uptime
    }
}

/// A consolidation that has been made, and what is left of its saving.
struct OnProbation {
    id: MoveId,
    until: Duration,
    left: Price,
    pools: BTreeSet<PoolName>,
    pods: BTreeSet<ShapeKey>,
    circumstances: Circumstances,
}

/// A digest of how many pods run, and of the objects that set sizes and prices.
#[derive(Clone, Copy, PartialEq)]
struct Circumstances(u64);

/// Pods that were moved for nothing.
#[derive(Default)]
struct Undone {
    retry: Backoff,
    /// While these last, the same move would end the same way.
    futile_in: Option<Circumstances>,
}

impl Undone {
    fn holds(&self, uptime: Duration) -> bool {
        uptime < self.retry.until || self.futile_in.is_some()
    }
}

struct Halt {
    why: String,
    retry: Backoff,
    /// Of what the pool's nodes are made from. A change may be the fix.
    recipe: Option<u64>,
}

#[derive(Default)]
pub struct Setbacks {
    probation: Vec<OnProbation>,
    undone: BTreeMap<ShapeKey, Undone>,
    halts: BTreeMap<PoolName, Halt>,
}

impl Setbacks {
    pub fn prune(&mut self, uptime: Duration) {
        self.probation.retain(|it| uptime < it.until);
        self.undone.retain(|_, it| it.holds(uptime) || !it.retry.is_forgotten(uptime));
    }

    /// A node that comes up shows that the pool's templates work.
    pub fn forgive(&mut self, pool: &str) {
        self.halts.remove(pool);
    }

    pub fn rollout(&self, pool: &str) -> Option<ConditionUpdate> {
        self.halts.get(pool).map(|halt| ConditionUpdate::fails(REPLACEMENT_FAILED, &halt.why))
    }

    /// A node is launched for pending pods. If that uses up a recent saving, the move was for nothing.
    pub fn note_launch(&mut self, pool: &PoolName, price: Price, uptime: Duration) {
        let Some(at) =
            self.probation.iter().rposition(|it| uptime < it.until && it.pools.contains(pool))
        else {
            return;
        };
        self.probation[at].left.0 -= price.0;
        if self.probation[at].left.0 <= 0 {
            tracing::info!(nodepool = %pool, "a consolidation was undone: backing off from moving its pods again");
            let OnProbation { pods, circumstances, .. } = self.probation.remove(at);
            for kind in pods {
                let undone = self.undone.entry(kind).or_default();
                undone.retry.strike(AFTER_UNDOING, uptime);
                undone.futile_in = Some(circumstances);
            }
        }
    }
}

impl Engine {
    fn recipe(&self, pool: &Pool) -> Option<u64> {
        let class = self.index.ready_class(&pool.spec.template.spec.node_class_ref).ok()?;
        let lineages =
            class.blueprints.iter().map(|blueprint| &blueprint.stored_lineage).collect::<Vec<_>>();
        Some(digest(serde_json::json!([pool.spec.template, lineages]).to_string().as_bytes()))
    }

    fn circumstances(&self) -> Circumstances {
        let Index { nodes, pools, classes, catalogs, overlays, .. } = &self.index;
        let pods: usize = nodes.keys().map(|node| self.index.node_usage(node).reschedulable).sum();
        let settings = (pools.values().map(|it| &it.metadata))
            .chain(classes.values().map(|it| &it.metadata))
            .chain(catalogs.values().map(|it| &it.metadata))
            .chain(overlays.values().map(|it| &it.metadata));
        let editions: Vec<_> = settings.map(|it| (&it.uid, it.generation)).collect();
        Circumstances(digest(serde_json::json!([pods, editions]).to_string().as_bytes()))
    }

    /// Only after the wait, as pods are in transit during it.
    fn lift_outdated_futility(&mut self) {
        let uptime = self.now.uptime;
        let has_waited = |it: &Undone| it.futile_in.is_some() && it.retry.until <= uptime;
        if self.disruption.setbacks.undone.values().any(has_waited) {
            let present = self.circumstances();
            for undone in self.disruption.setbacks.undone.values_mut().filter(|it| has_waited(it)) {
                undone.futile_in.take_if(|then| *then != present);
            }
        }
    }

    pub(super) fn resume_halts(&mut self) {
        for (name, pool) in &self.index.pools {
            if let Some(condition) = pool
                .status
                .conditions
                .get(ROLLOUT_HEALTHY)
                .filter(|it| it.reason == REPLACEMENT_FAILED)
            {
                let mut halt = Halt {
                    why: condition.message.clone(),
                    retry: Backoff::default(),
                    recipe: self.recipe(pool),
                };
                halt.retry.strike(AFTER_HALT, self.now.uptime);
                self.disruption.setbacks.halts.insert(name.clone(), halt);
            }
        }
    }

    /// One of a consolidation's nodes starts to drain.
    pub(crate) fn put_on_probation(&mut self, id: &MoveId, claim: &Claim, node: &str) {
        let order = self.disruption.moves.get(id).map(|underway| &underway.order);
        let Some(order) = order.filter(|order| order.reason == Reason::Underutilized) else {
            return;
        };
        let circumstances = self.circumstances();
        let probation = &mut self.disruption.setbacks.probation;
        let at = probation.iter().position(|it| it.id == *id).unwrap_or_else(|| {
            let (until, pools, pods) =
                (self.now.uptime + PROBATION, BTreeSet::new(), BTreeSet::new());
            probation.push(OnProbation {
                id: id.clone(),
                until,
                left: order.saving_per_hour,
                pools,
                pods,
                circumstances,
            });
            probation.len() - 1
        });
        probation[at]
            .pools
            .extend(self.index.pool_of(claim).map(|pool| PoolName::from(&pool.metadata.name)));
        let moved = self.index.pods_on(node).filter(|(_, pod)| pod.is_reschedulable());
        probation[at].pods.extend(moved.map(|(_, pod)| ShapeKey::of(&pod.identity, &pod.shape)));
    }

    pub(super) fn note_setback(&mut self, claim: &Claim, reason: Reason, fault: &Fault, why: &str) {
        let (uptime, pool) = (self.now.uptime, self.index.pool_of(claim).cloned());
        if !matches!(fault, Fault::Nobody) {
            let first =
                if reason.renews() { AFTER_FAILED_RENEWAL } else { AFTER_FAILED_CONSOLIDATION };
            self.claims
                .entry((&claim.metadata.name).into())
                .or_default()
                .rest
                .strike(first, uptime);
        }
        let Some(pool) = pool else { return };
        let name = PoolName::from(&pool.metadata.name);
        self.agenda.mark(ReconcileKey::Pool(name.clone()));
        if matches!(fault, Fault::Replacement) && reason.renews() {
            let why = format!(
                "Outdated nodes are no longer replaced, as a replacement failed to join ({why}). Fix the templates or the pool to resume; until then one node is tried now and then"
            );
            let mut retry = self
                .disruption
                .setbacks
                .halts
                .get(&name)
                .map(|halt| halt.retry)
                .unwrap_or_default();
            if retry.until <= uptime {
                retry.strike(AFTER_HALT, uptime);
            }
            self.tell(Event::on(
                Kind::NodePool,
                &pool.metadata,
                Severity::Warning,
                "DisruptionBlocked",
                &why,
            ));
            let halt = Halt { why, retry, recipe: self.recipe(&pool) };
            self.disruption.setbacks.halts.insert(name, halt);
        }
    }

    fn lift_outdated_halts(&mut self) {
        for (name, mut halt) in std::mem::take(&mut self.disruption.setbacks.halts) {
            let recipe = self.index.pools.get(&name).map(|pool| self.recipe(pool));
            halt.recipe = halt.recipe.or(recipe.flatten());
            match recipe {
                Some(recipe) if recipe.is_none() || recipe == halt.recipe => {
                    drop(self.disruption.setbacks.halts.insert(name, halt))
                }
                _ => self.agenda.mark(ReconcileKey::Pool(name)),
            }
        }
    }

    /// Takes from each candidate the grounds that are being backed off from.
    pub(super) fn heed_setbacks(&mut self, candidates: &mut [Candidate]) {
        self.lift_outdated_halts();
        self.lift_outdated_futility();
        let (uptime, Setbacks { undone, halts, .. }) = (self.now.uptime, &self.disruption.setbacks);
        let renewing = self
            .disruption
            .moves
            .values()
            .filter(|it| it.order.reason.renews())
            .flat_map(|it| self.live_claims(it));
        let mut probing: BTreeSet<_> = renewing
            .filter_map(|claim| Some(PoolName::from(&self.index.pool_of(claim)?.metadata.name)))
            .collect();
        let (has_undone, mut verdicts, mut refusals) =
            (undone.values().any(|it| it.holds(uptime)), HashMap::new(), Vec::new());
        for node in candidates {
            if let Some(halt) = halts.get(&node.pool_name()).filter(|_| node.renewal.is_some()) {
                if uptime < halt.retry.until || !probing.insert(node.pool_name()) {
                    node.renewal = None;
                }
                // Its consolidation would launch from the same templates.
                node.minimum_saving = None;
            }
            let mut is_resting = |pod: &BoundPod| {
                let verdict = || {
                    undone
                        .get(&ShapeKey::of(&pod.identity, &pod.shape))
                        .is_some_and(|it| it.holds(uptime))
                };
                *verdicts
                    .entry((Arc::as_ptr(&pod.identity), Arc::as_ptr(&pod.shape)))
                    .or_insert_with(verdict)
            };
            if has_undone
                && node.minimum_saving.is_some()
                && node.node_usage.bound_pods.iter().any(&mut is_resting)
            {
                node.minimum_saving = None;
                let why = "the last move of pods like its own was undone by new nodes, so they are left in peace for a while, and until the pods or prices change";
                refusals.push(BlockedCandidate {
                    node: node.clone(),
                    reason: Reason::Underutilized,
                    why: why.into(),
                });
            }
        }
        refusals.iter().for_each(|refusal| self.explain(refusal, "Unconsolidatable"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backoff_doubles_up_to_its_limit_and_is_forgotten_after_a_long_peace() {
        let (mut backoff, hour) = (Backoff::default(), Duration::from_secs(3600));
        let mut wait = |at: u32| {
            backoff.strike(hour, hour * at);
            (backoff.until - hour * at).as_secs() / 3600
        };
        assert_eq!([0, 1, 3, 7, 15, 40].map(&mut wait), [1, 2, 4, 8, 8, 1]);
    }
}
