//! A pool's status, its finalizer, and its disruption budgets.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use karpenter_capi_core::{
    api::{
        condition::{
            ConditionUpdate, NODE_CLASS_READY, NODE_REGISTRATION_HEALTHY, PODS_NOT_BACK,
            ROLLOUT_HEALTHY, VALIDATION_SUCCEEDED,
        },
        kind::Kind,
        node_pool::{HASH_VERSION, NodePoolStatus},
    },
    capi::NotReady,
    model::{
        budget::DisruptionReason,
        keys,
        names::{PoolName, Uid},
        quantity::{Amount, CPU, EPHEMERAL_STORAGE, MEMORY, NODES, PODS},
    },
    state::{
        fact::{Claim, Pool},
        index::{is_owned_by, is_retiring},
    },
};
use karpenter_capi_planner::disrupt::{candidates::stop_of, thresholds::Thresholds};
use serde_json::json;

use super::{
    Engine, Halt, Step, make,
    protocol::{Call, Event, ReconcileKey, Severity},
};

pub const STATUS_DELAY: Duration = Duration::from_secs(1);
const OUTCOMES_KEPT: usize = 4;
/// How long a deleted pool is left alone. Whatever deleted it may be about to apply its successor, or to delete our
/// CRDs too.
const RETIREMENT_DELAY: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Memo {
    /// The UID under which it was first seen to be deleted, and when.
    deleted: Option<(Uid, Duration)>,
    /// The latest starts: `None` for a success, else why it timed out.
    outcomes: VecDeque<Option<String>>,
    /// The reasons for which a budget of none has been reported, with the pool's generation then.
    pub said_unbudgeted: BTreeSet<(i64, DisruptionReason)>,
}

pub fn unbudgeted(pool: &Pool, reason: DisruptionReason) -> Event {
    let message = format!("spec.disruption.budgets now allows no node to be removed as {reason:?}");
    Event::on(Kind::NodePool, &pool.metadata, Severity::Normal, "DisruptionBlocked", message)
}

impl Engine {
    pub(super) fn attend_pool(&mut self, name: &PoolName) -> Step {
        let Some(pool) = self
            .index
            .pools
            .get(name)
            .filter(|pool| pool.spec.template.spec.node_class_ref.is_ours())
            .cloned()
        else {
            self.pools.remove(name);
            return Ok(());
        };
        let subject = ReconcileKey::Pool(name.clone());
        let work = self.tend_pool(&subject, &pool);
        // Work goes before reports of it, unless the work is backing off.
        if let Err(Halt::Call(call)) = &work
            && self.send(&subject, Call::clone(call))
        {
            return Err(Halt::Wait);
        }
        if self.resolving.is_due {
            return Err(Halt::Wait);
        }
        self.scale_static_pool(name, &pool);
        let status = self.pool_status(name, &pool);
        make(Call::status(Kind::NodePool, &pool.metadata, &pool.status, &status))
            .and(work.map_err(|_| Halt::Wait))
    }

    fn tend_pool(&mut self, subject: &ReconcileKey, pool: &Pool) -> Step {
        let metadata = &pool.metadata;
        if !metadata.is_deleting() && !metadata.has_finalizer(keys::POOL_FINALIZER) {
            return Err(Call::add_finalizer(Kind::NodePool, metadata, keys::POOL_FINALIZER).into());
        }
        let wanted = [
            (keys::POOL_HASH, Some(pool.spec.template_hash().to_string())),
            (keys::POOL_HASH_VERSION, Some(HASH_VERSION.to_string())),
            (keys::DISPLACED, self.returns.record_for(&self.index, &metadata.name)),
        ];
        if wanted.iter().any(|(key, value)| metadata.annotations.value(key) != value.as_deref()) {
            return Err(Call::annotate(Kind::NodePool, metadata, BTreeMap::from(wanted)).into());
        }
        if metadata.is_deleting() { self.tend_deleted_pool(subject, pool) } else { Ok(()) }
    }

    fn tend_deleted_pool(&mut self, subject: &ReconcileKey, pool: &Pool) -> Step {
        let (metadata, uptime) = (&pool.metadata, self.now.uptime);
        let memo = self.pools.entry((&metadata.name).into()).or_default();
        memo.deleted.take_if(|(uid, _)| *uid != metadata.uid);
        let seen_at = memo.deleted.get_or_insert((metadata.uid.clone(), uptime)).1;
        let release =
            || {
                let is_held = metadata.has_finalizer(keys::POOL_FINALIZER);
                make(is_held.then(|| {
                    Call::remove_finalizer(Kind::NodePool, metadata, keys::POOL_FINALIZER)
                }))
            };
        if self.sees_workload().is_ok() && !self.has_nodes(pool) {
            return release();
        }
        let since =
            if uptime < seen_at + RETIREMENT_DELAY { seen_at } else { seen_at + RETIREMENT_DELAY };
        if uptime < seen_at + RETIREMENT_DELAY {
            self.agenda.wake(subject, seen_at + RETIREMENT_DELAY);
        }
        if !self.is_crd_deleted(subject, (Kind::NodePool, metadata), Kind::NodePool, since)? {
            // Its claims and its drains look at both answers.
            self.returns.is_stale |= self.returns.is_watching();
            return self
                .is_crd_deleted(subject, (Kind::NodePool, metadata), Kind::NodeClaim, since)
                .map(drop);
        }
        // Its claims stay, so the garbage collector must not take them along.
        self.feeds.current_or_uninstalled(Kind::NodeClaim)?;
        let is_stored =
            |claim: &Claim| !claim.metadata.uid.is_empty() && !claim.metadata.is_deleting();
        if let Some(claim) =
            self.index.our_claims().find(|it| is_owned_by(it, pool) && is_stored(it))
        {
            let owners: Vec<_> = claim
                .metadata
                .owner_references
                .iter()
                .filter(|it| it.uid != metadata.uid)
                .collect();
            return Err(Call::patch(
                Kind::NodeClaim,
                &claim.metadata,
                json!({"metadata": {"ownerReferences": owners}}),
            )
            .into());
        }
        release()
    }

    /// A Machine whose claim was lost is about to get another.
    fn has_nodes(&self, pool: &Pool) -> bool {
        self.index.our_claims().any(|claim| is_owned_by(claim, pool))
            || is_retiring(pool) && self.index.has_unclaimed_machine(pool)
    }

    /// Whether a pool was deleted for its own sake, and not because our CRDs were.
    pub(super) fn is_deletion_meant(&self, pool: &Pool) -> bool {
        let deleted =
            self.pools.get(pool.metadata.name.as_str()).and_then(|memo| memo.deleted.as_ref());
        let Some((_, seen_at)) = deleted.filter(|(uid, _)| *uid == pool.metadata.uid) else {
            return false;
        };
        let is_installed =
            |kind| self.crds.is_deleted(kind, *seen_at + RETIREMENT_DELAY) == Some(false);
        is_installed(Kind::NodePool) && is_installed(Kind::NodeClaim)
    }

    fn pool_status(&mut self, name: &PoolName, pool: &Pool) -> NodePoolStatus {
        let (mut status, generation, now) =
            (pool.status.clone(), pool.metadata.generation, self.now.wall);
        status.resources = self
            .tallies
            .usage
            .get_or_insert_with(|| self.index.usage())
            .get(name)
            .cloned()
            .unwrap_or_default();
        status.resources.underlay(
            &[CPU, MEMORY, PODS, EPHEMERAL_STORAGE, NODES]
                .map(|it| (it, Amount::ZERO))
                .into_iter()
                .collect(),
        );
        status.nodes = status.resources.amount(NODES).whole_units();

        let valid = pool.spec.validate().map(|()| ConditionUpdate::holds(VALIDATION_SUCCEEDED));
        let valid =
            valid.unwrap_or_else(|error| ConditionUpdate::fails("NodePoolValidationFailed", error));
        status.conditions.set(VALIDATION_SUCCEEDED, valid, generation, now);
        let class = &pool.spec.template.spec.node_class_ref;
        let ready = self.index.ready_class(class).map_or_else(
            |not_ready| not_ready.verdict(),
            |_| ConditionUpdate::holds(NODE_CLASS_READY),
        );
        status.conditions.set(NODE_CLASS_READY, ready, generation, now);
        status.conditions.summarize(&[VALIDATION_SUCCEEDED, NODE_CLASS_READY], generation, now);

        let class_generation =
            self.index.classes.get(&class.name).map(|class| class.metadata.generation);
        let judged = status
            .conditions
            .get(NODE_REGISTRATION_HEALTHY)
            .and_then(|condition| condition.observed_generation);
        let outcomes = &mut self.pools.entry(name.clone()).or_default().outcomes;
        let mut failures = outcomes.iter().rev().flatten();
        let verdict = match (failures.next(), failures.next()) {
            _ if (judged, status.node_class_observed_generation)
                != (Some(generation), class_generation) =>
            {
                outcomes.clear();
                Some(ConditionUpdate::pending(
                    "AwaitingReconciliation",
                    "no node has started since the pool or its NodeClass changed",
                ))
            }
            (Some(latest), Some(_)) => Some(ConditionUpdate::fails("RegistrationFailed", latest)),
            _ => {
                outcomes.contains(&None).then(|| ConditionUpdate::holds(NODE_REGISTRATION_HEALTHY))
            }
        };
        verdict.into_iter().for_each(|verdict| {
            status.conditions.set(NODE_REGISTRATION_HEALTHY, verdict, generation, now)
        });
        status.node_class_observed_generation = class_generation;

        let stop = self.returns.stop_of_pool(pool);
        if let Some(why) = stop.as_ref().filter(|why| stop_of(pool) != Some(why)) {
            self.tell(Event::on(
                Kind::NodePool,
                &pool.metadata,
                Severity::Warning,
                "DisruptionBlocked",
                why,
            ));
        }
        if let Err(not_ready) =
            self.active_cluster().map_or(Ok(()), |_| self.sees_all_protections())
            && not_ready.reason == NotReady::FORBIDDEN
        {
            let message = format!(
                "No node is disrupted, as it cannot be seen what that would do to pods: {not_ready}"
            );
            self.tell(Event::on(
                Kind::NodePool,
                &pool.metadata,
                Severity::Warning,
                "DisruptionBlocked",
                message,
            ));
        }
        match stop
            .map(|why| ConditionUpdate::fails(PODS_NOT_BACK, why))
            .or_else(|| self.disruption.setbacks.rollout(name))
        {
            Some(verdict) => status.conditions.set(ROLLOUT_HEALTHY, verdict, generation, now),
            None => status.conditions.remove(ROLLOUT_HEALTHY),
        }

        if let Err(error) = Thresholds::of(pool) {
            let message = format!(
                "only empty nodes of this pool are consolidated until this is valid: {error}"
            );
            self.tell(Event::on(
                Kind::NodePool,
                &pool.metadata,
                Severity::Warning,
                "DisruptionBlocked",
                message,
            ));
        } else if let Err(error) = pool.spec.budgets() {
            let message =
                format!("no node of this pool is removed until its budgets are valid: {error}");
            self.tell(Event::on(
                Kind::NodePool,
                &pool.metadata,
                Severity::Warning,
                "DisruptionBlocked",
                message,
            ));
        }
        status
    }

    /// `failure` is `None` for a node that registered.
    pub(super) fn note_start(&mut self, claim: &Claim, failure: Option<String>) {
        if let Some(pool) =
            self.index.pool_of(claim).map(|pool| PoolName::from(&pool.metadata.name))
        {
            let outcomes = &mut self.pools.entry(pool).or_default().outcomes;
            outcomes.push_back(failure);
            outcomes.drain(..outcomes.len().saturating_sub(OUTCOMES_KEPT));
        }
    }
}
