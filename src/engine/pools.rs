//! A pool's status, its finalizer, and its disruption budgets.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use serde_json::json;

use super::{
    Engine, Halt, Step, make,
    protocol::{Call, Event, Severity},
};
use crate::{
    api::{
        condition::{NODE_CLASS_READY, NODE_REGISTRATION_HEALTHY, ROLLOUT_HEALTHY, VALIDATION_SUCCEEDED, Verdict},
        kind::Kind,
        node_pool::{HASH_VERSION, NodePoolStatus},
    },
    disrupt::{allowance::Allowances, thresholds::Thresholds},
    model::{
        budget::DisruptionReason,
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
    /// The reasons for which a budget of none has been reported, with the pool's generation then.
    pub said_unbudgeted: BTreeSet<(i64, DisruptionReason)>,
}

/// Sums over all claims, worked out at most once per pass.
#[derive(Default)]
pub struct Tallies {
    usage: Option<BTreeMap<PoolName, Resources>>,
    allowances: Option<Allowances>,
}

pub fn is_owned_by(claim: &Claim, pool: &Pool) -> bool {
    claim.metadata.owner_references.iter().any(|owner| owner.uid == pool.metadata.uid)
}

pub fn unbudgeted(pool: &Pool, reason: DisruptionReason) -> Event {
    let message = format!("spec.disruption.budgets now allows no node to be removed as {reason:?}");
    Event::on(Kind::NodePool, &pool.metadata, Severity::Normal, "DisruptionBlocked", message)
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
                && !self.index.our_claims().any(|claim| is_owned_by(claim, &pool))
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
            return Err(Call::annotate(Kind::NodePool, metadata, annotations).into());
        }
        if self.resolving.is_due {
            return Err(Halt::Wait);
        }
        self.scale_static_pool(name, &pool);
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

        match self.disruption.setbacks.rollout(name) {
            Some(verdict) => status.conditions.set(ROLLOUT_HEALTHY, verdict, generation, now),
            None => status.conditions.remove(ROLLOUT_HEALTHY),
        }

        if let Err(error) = Thresholds::of(pool) {
            let message = format!("only empty nodes of this pool are consolidated until this is valid: {error}");
            self.tell(Event::on(Kind::NodePool, &pool.metadata, Severity::Warning, "DisruptionBlocked", message));
        } else if let Err(error) = pool.spec.budgets() {
            let message = format!("no node of this pool is removed until its budgets are valid: {error}");
            self.tell(Event::on(Kind::NodePool, &pool.metadata, Severity::Warning, "DisruptionBlocked", message));
        }
        status
    }

    /// `failure` is `None` for a node that registered.
    pub(super) fn note_start(&mut self, claim: &Claim, failure: Option<String>) {
        if let Some(pool) = self.index.pool_of(claim).map(|pool| PoolName::from(&pool.metadata.name)) {
            let outcomes = &mut self.pools.entry(pool).or_default().outcomes;
            outcomes.push_back(failure);
            outcomes.drain(..outcomes.len().saturating_sub(OUTCOMES_KEPT));
        }
    }

    /// Takes one node of a deleted pool out of its allowance, if any is left.
    pub(super) fn take_from_budget(&mut self, pool: &Pool) -> bool {
        let (mut allowances, reason) =
            (self.tallies.allowances.take().unwrap_or_else(|| self.allowances()), DisruptionReason::Drifted);
        if allowances.allowed(Some(pool), reason) == 0 {
            self.tell(unbudgeted(pool, reason));
        }
        let is_granted = allowances.take(Some(pool), reason);
        self.tallies.allowances = Some(allowances);
        is_granted
    }
}
