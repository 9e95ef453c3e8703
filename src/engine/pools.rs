//! A pool's status, its finalizer, and its disruption budgets.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use serde_json::json;

use super::{
    Engine, Halt, Step, make,
    protocol::{Call, Event, Severity},
};
use crate::{
    api::{
        condition::{
            DISRUPTION_REASON, DRAINED, INITIALIZED, INSTANCE_TERMINATING, NODE_CLASS_READY, NODE_REGISTRATION_HEALTHY,
            VALIDATION_SUCCEEDED, Verdict,
        },
        kind::Kind,
        node_pool::{HASH_VERSION, NodePoolStatus},
    },
    model::{
        budget::{self, DisruptionReason},
        keys,
        names::PoolName,
        quantity::{Amount, CPU, EPHEMERAL_STORAGE, MEMORY, NODES, PODS, Resources},
    },
    state::fact::{Claim, Pool},
};

pub const STATUS_DELAY: Duration = Duration::from_secs(1);
const OUTCOMES_KEPT: usize = 4;

#[derive(Default)]
pub struct Memo {
    /// The latest starts: `None` for a success, else why it timed out.
    outcomes: VecDeque<Option<String>>,
}

#[derive(Clone, Copy, Default)]
struct Headcount {
    serving: usize,
    /// Those of them that are not Ready or are being removed.
    disrupted: usize,
}

/// Sums over all claims, worked out at most once per pass.
#[derive(Default)]
pub struct Tallies {
    usage: Option<BTreeMap<PoolName, Resources>>,
    headcounts: Option<BTreeMap<PoolName, Headcount>>,
}

pub fn is_owned_by(claim: &Claim, pool: &Pool) -> bool {
    claim.metadata.owner_references.iter().any(|owner| owner.uid == pool.metadata.uid)
}

impl Engine {
    pub(super) fn attend_pool(&mut self, name: &PoolName) -> Step {
        let Some(pool) =
            self.index.pools.get(name).filter(|pool| pool.spec.template.spec.node_class_ref.is_ours()).cloned()
        else {
            self.pools.remove(name);
            return Ok(());
        };
        let metadata = &pool.metadata;
        if metadata.is_deleting() {
            self.sees_workload()?;
            if metadata.has_finalizer(keys::POOL_FINALIZER)
                && !self.index.claims.values().any(|claim| is_owned_by(claim, &pool))
            {
                return Err(Call::remove_finalizer(Kind::NodePool, metadata, keys::POOL_FINALIZER).into());
            }
        } else if !metadata.has_finalizer(keys::POOL_FINALIZER) {
            return Err(Call::add_finalizer(Kind::NodePool, metadata, keys::POOL_FINALIZER).into());
        }
        let hash = pool.spec.template_hash();
        let annotated = [keys::POOL_HASH, keys::POOL_HASH_VERSION].map(|key| metadata.annotations.value(key));
        if annotated != [Some(hash.as_str()), Some(HASH_VERSION)] {
            let annotations = json!({keys::POOL_HASH: hash, keys::POOL_HASH_VERSION: HASH_VERSION});
            return Err(Call::patch(Kind::NodePool, metadata, json!({"metadata": {"annotations": annotations}})).into());
        }
        if self.resolving.is_due {
            return Err(Halt::Wait);
        }
        let status = self.pool_status(name, &pool);
        make(Call::status(Kind::NodePool, metadata, &pool.status, &status))
    }

    fn pool_status(&mut self, name: &PoolName, pool: &Pool) -> NodePoolStatus {
        let (mut status, generation, now) = (pool.status.clone(), pool.metadata.generation, self.now.wall);
        status.resources =
            self.tallies.usage.get_or_insert_with(|| self.index.usage()).get(name).cloned().unwrap_or_default();
        status.resources.underlay(
            &[CPU, MEMORY, PODS, EPHEMERAL_STORAGE, NODES].map(|it| (it, Amount::ZERO)).into_iter().collect(),
        );
        status.nodes = status.resources.amount(NODES).whole_units();

        let valid = pool.spec.validate().map(|()| Verdict::holds(VALIDATION_SUCCEEDED));
        let valid = valid.unwrap_or_else(|error| Verdict::fails("NodePoolValidationFailed", error));
        status.conditions.set(VALIDATION_SUCCEEDED, valid, generation, now);
        let class = &pool.spec.template.spec.node_class_ref;
        let ready = self
            .index
            .ready_class(class)
            .map_or_else(|obstacle| obstacle.verdict(), |_| Verdict::holds(NODE_CLASS_READY));
        status.conditions.set(NODE_CLASS_READY, ready, generation, now);
        status.conditions.summarize(&[VALIDATION_SUCCEEDED, NODE_CLASS_READY], generation, now);

        let class_generation = self.index.classes.get(&class.name).map(|class| class.metadata.generation);
        let judged =
            status.conditions.get(NODE_REGISTRATION_HEALTHY).and_then(|condition| condition.observed_generation);
        let outcomes = &mut self.pools.entry(name.clone()).or_default().outcomes;
        let mut failures = outcomes.iter().rev().flatten();
        let verdict = match (failures.next(), failures.next()) {
            _ if (judged, status.node_class_observed_generation) != (Some(generation), class_generation) => {
                outcomes.clear();
                Some(Verdict::pending(
                    "AwaitingReconciliation",
                    "no node has started since the pool or its NodeClass changed",
                ))
            }
            (Some(latest), Some(_)) => Some(Verdict::fails("RegistrationFailed", latest)),
            _ => outcomes.contains(&None).then(|| Verdict::holds(NODE_REGISTRATION_HEALTHY)),
        };
        verdict
            .into_iter()
            .for_each(|verdict| status.conditions.set(NODE_REGISTRATION_HEALTHY, verdict, generation, now));
        status.node_class_observed_generation = class_generation;

        if let Err(error) = pool.spec.budgets() {
            let message = format!("no node of this pool is removed until its budgets are valid: {error}");
            self.tell(Event::on(Kind::NodePool, &pool.metadata, Severity::Warning, "DisruptionBlocked", message));
        }
        status
    }

    pub(super) fn pool_of(&self, claim: &Claim) -> Option<&Pool> {
        self.index.pools.get(claim.metadata.labels.value(keys::NODE_POOL)?)
    }

    /// `failure` is `None` for a node that registered.
    pub(super) fn note_start(&mut self, claim: &Claim, failure: Option<String>) {
        if let Some(pool) = self.pool_of(claim).map(|pool| PoolName::from(&pool.metadata.name)) {
            let outcomes = &mut self.pools.entry(pool).or_default().outcomes;
            outcomes.push_back(failure);
            outcomes.drain(..outcomes.len().saturating_sub(OUTCOMES_KEPT));
        }
    }

    fn count_heads(&self) -> BTreeMap<PoolName, Headcount> {
        let mut headcounts = BTreeMap::<PoolName, Headcount>::new();
        for (name, claim) in &self.index.claims {
            let conditions = &claim.status.conditions;
            let is_serving = conditions.is_true(INITIALIZED) && !conditions.is_true(INSTANCE_TERMINATING);
            let Some(pool) = self.pool_of(claim).filter(|_| is_serving) else { continue };
            // Deleting a pool in the foreground deletes all its claims at once. They then wait their turn.
            let is_disrupted = claim.metadata.is_deleting() && !pool.metadata.is_deleting()
                || [DRAINED, DISRUPTION_REASON].iter().any(|aspect| conditions.get(aspect).is_some())
                || self.claims.get(name).is_some_and(|memo| memo.removal.is_some())
                || !self.index.nodes_of(claim).iter().any(|node| node.is_ready);
            let headcount = headcounts.entry((&pool.metadata.name).into()).or_default();
            headcount.serving += 1;
            headcount.disrupted += usize::from(is_disrupted);
        }
        headcounts
    }

    pub(super) fn allows_any(&self, pool: &Pool, reason: DisruptionReason) -> bool {
        pool.spec.budgets().is_ok_and(|budgets| budget::allowed(&budgets, reason, 1, self.now.wall) > 0)
    }

    /// Takes one node out of the pool's allowance, if any is left.
    pub(super) fn take_from_budget(&mut self, pool: &Pool, reason: DisruptionReason) -> bool {
        let mut headcounts = self.tallies.headcounts.take().unwrap_or_else(|| self.count_heads());
        let headcount = headcounts.entry((&pool.metadata.name).into()).or_default();
        let allowed = pool
            .spec
            .budgets()
            .map_or(0, |budgets| budget::allowed(&budgets, reason, headcount.serving, self.now.wall));
        let is_granted = headcount.disrupted < allowed;
        headcount.disrupted += usize::from(is_granted);
        self.tallies.headcounts = Some(headcounts);
        if allowed == 0 {
            let message = format!("spec.disruption.budgets now allows no node to be removed as {reason:?}");
            self.tell(Event::on(Kind::NodePool, &pool.metadata, Severity::Normal, "DisruptionBlocked", message));
        }
        is_granted
    }
}
