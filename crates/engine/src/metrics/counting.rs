//! Counting what happens to claims, nodes, moves, jobs and calls.

use std::{collections::BTreeSet, time::Duration};

use karpenter_capi_core::{
    api::{
        condition::{DRAINED, INITIALIZED, INSTANCE_TERMINATING, REGISTERED},
        kind::{Kind, Source},
    },
    model::{duration::Period, keys, labels::Labels, names::NamespacedName},
    state::{
        fact::{Claim, NodeRow, Row},
        progress::STAGES,
    },
};
use karpenter_capi_planner::disrupt::{Move, Reason, health, simulation::SimulationResult};

use super::{Metric, seconds_between};
use crate::{
    Engine,
    claim::Cause,
    ingest::is_routine,
    job::{PlannerResult, PlannerTask},
    protocol::{Action, ApiError, Call, ReconcileKey, Reply},
};

const PROVIDER: &str = "clusterapi";

fn label<'a>(labels: &'a Labels, key: &str) -> &'a str {
    labels.value(key).unwrap_or_default()
}

/// Upstream's labels `decision`, `reason` and `consolidation_type`.
pub(crate) fn move_labels(reason: Reason, nodes: usize, replacements: usize) -> [&'static str; 3] {
    let sort = match reason {
        Reason::Empty => "empty",
        Reason::Underutilized if nodes > 1 => "multi",
        Reason::Underutilized => "single",
        Reason::Drifted | Reason::Expired => "",
    };
    [if replacements > 0 { "replace" } else { "delete" }, Cause::Voluntary(reason).as_str(), sort]
}

impl Engine {
    /// Call it before the index changes.
    pub(crate) fn count_change(
        &mut self,
        source: &Source,
        key: &NamespacedName,
        new: Option<&Row>,
    ) {
        let name = key.name();
        match (source, new) {
            _ if !self.is_deciding() => {}
            (_, Some(Row::Pod(new))) => self.count_pod(key, new),
            (Source::Workload(Kind::Pod), None) => drop(self.metrics.waits.remove(key)),
            (Source::Workload(Kind::Node), None) => {
                self.index
                    .nodes
                    .get(name)
                    .cloned()
                    .into_iter()
                    .for_each(|node| self.count_gone_node(&node));
            }
            (Source::Workload(Kind::NodeClaim), new) => {
                match (
                    self.index
                        .claims
                        .get(name)
                        .filter(|old| old.spec.node_class_ref.is_ours())
                        .cloned(),
                    new,
                ) {
                    (Some(old), Some(Row::Claim(new))) => self.count_claim(&old, new),
                    (Some(old), None) if !old.metadata.uid.is_empty() => {
                        self.count_gone_claim(&old)
                    }
                    _ => {}
                }
            }
            _ => {}
        }
    }

    fn count_claim(&mut self, old: &Claim, new: &Claim) {
        let (labels, conditions) = (&new.metadata.labels, &new.status.conditions);
        let (pool, is_new) = (label(labels, keys::NODE_POOL), |it| {
            conditions.is_true(it) && !old.status.conditions.is_true(it)
        });
        if old.metadata.uid.is_empty() && !new.metadata.uid.is_empty() {
            let reason = self
                .reason_to_launch(&new.metadata.name)
                .map_or("provisioned", |it| Cause::Voluntary(it).as_str());
            let is_relaxed =
                new.metadata.annotations.value(keys::MIN_VALUES_RELAXED).unwrap_or("false");
            self.metrics.meter.count(Metric::ClaimsCreated, &[reason, pool, is_relaxed]);
        }
        let (meter, mut began) = (&mut self.metrics.meter, new.metadata.created());
        for (stage, type_) in STAGES {
            let Some(ended) = conditions.true_since(type_) else { break };
            if is_new(type_) {
                meter.add(
                    Metric::LaunchStage,
                    &[pool, stage.as_str()],
                    seconds_between(began, ended),
                );
            }
            began = ended;
        }
        if is_new(REGISTERED) {
            meter.count(Metric::NodesCreated, &[pool, label(labels, keys::ZONE)]);
            meter.add(Metric::CostErrors, &[pool], (self.index.price(new).0 == 0).into());
        }
        if is_new(DRAINED) {
            meter.count(Metric::NodesDrained, &[pool]);
        }
        let verdict = self.claims.get(new.metadata.name.as_str()).and_then(|memo| memo.verdict);
        if let Some(cause) =
            verdict.filter(|_| new.metadata.is_deleting() && !old.metadata.is_deleting())
        {
            self.count_disruption(new, cause);
        }
    }

    fn count_disruption(&mut self, claim: &Claim, cause: Cause) {
        let (index, labels, nodes) =
            (&self.index, &claim.metadata.labels, self.index.nodes_of(claim));
        let (pool, capacity_type) =
            (label(labels, keys::NODE_POOL), label(labels, keys::CAPACITY_TYPE));
        let policy = index
            .pool_of(claim)
            .filter(|_| matches!(cause, Cause::Voluntary(reason) if !reason.renews()));
        let policy =
            policy.map(|it| snake_case(&format!("{:?}", it.spec.disruption.consolidation_policy)));
        let mode = match claim.spec.termination_grace_period.as_ref().and_then(Period::length) {
            None => "graceful",
            Some(Duration::ZERO) => "forceful",
            Some(_) => "eventual",
        };
        let (meter, values) = (
            &mut self.metrics.meter,
            [cause.as_str(), pool, capacity_type, &policy.unwrap_or_default(), mode],
        );
        meter.count(Metric::ClaimsDisrupted, &values);
        let pods: usize =
            nodes.iter().map(|node| index.node_usage(&node.metadata.name).reschedulable).sum();
        meter.add(Metric::PodsDisrupted, &values, pods as f64);
        if let (Cause::Unhealthy, Some(node)) = (cause, nodes.first()) {
            let (condition, image) = (
                snake_case(&health::symptom(index, claim, node)),
                claim.status.image_id.as_deref(),
            );
            meter.count(
                Metric::ClaimsUnhealthy,
                &[&condition, pool, capacity_type, image.unwrap_or_default()],
            );
        }
        if !claim.status.conditions.is_true(INITIALIZED) && cause.is_failure() {
            let error = self
                .claims
                .get(claim.metadata.name.as_str())
                .and_then(|memo| memo.error_code.as_deref());
            meter.count(Metric::LaunchFailures, &[pool, cause.as_str(), error.unwrap_or_default()]);
            if cause == Cause::InsufficientCapacity {
                meter.count(
                    Metric::ProviderErrors,
                    &["nodeclaim.lifecycle", "Create", PROVIDER, "InsufficientCapacityError"],
                );
            }
        }
    }

    fn count_gone_claim(&mut self, claim: &Claim) {
        let values = [keys::NODE_POOL, keys::CAPACITY_TYPE, keys::ZONE]
            .map(|key| label(&claim.metadata.labels, key));
        self.metrics.meter.count(Metric::ClaimsTerminated, &values);
        let starts = [
            (Metric::ClaimTermination, claim.metadata.deleted()),
            (Metric::InstanceTermination, claim.status.conditions.true_since(INSTANCE_TERMINATING)),
        ];
        for (metric, start) in starts {
            start.into_iter().for_each(|it| {
                self.metrics.meter.add(metric, &values[..1], seconds_between(it, self.now.wall))
            });
        }
    }

    fn count_gone_node(&mut self, node @ NodeRow { metadata, .. }: &NodeRow) {
        if metadata.labels.contains(keys::NODE_CLASS) {
            // A drain begins with the claim's deletion, and the Node's comes last.
            let began = self
                .index
                .claim_of(node)
                .and_then(|claim| claim.metadata.deleted())
                .or(metadata.deleted());
            let (meter, values) = (
                &mut self.metrics.meter,
                [keys::NODE_POOL, keys::ZONE].map(|key| label(&metadata.labels, key)),
            );
            let since = |start| seconds_between(start, self.now.wall);
            meter.count(Metric::NodesTerminated, &values);
            meter.add(Metric::NodeLifetime, &values[..1], since(metadata.created()));
            meter.add(Metric::NodeTermination, &values[..1], began.map_or(0.0, since));
        }
    }

    pub(crate) fn count_move(&mut self, decided: &Move) {
        let [decision, reason, sort] =
            move_labels(decided.reason, decided.nodes.len(), decided.plan.claims.len());
        self.metrics.meter.count(Metric::Decisions, &[decision, reason, sort]);
        for pool in decided.nodes.iter().map(|node| node.pool_name()).collect::<BTreeSet<_>>() {
            self.metrics.meter.count(Metric::PoolDecisions, &[&pool, decision, reason, sort]);
        }
    }

    pub(crate) fn count_started(&mut self, job: &PlannerTask) {
        let (task, snapshot) = job.task();
        self.metrics.running.insert(task, (self.now.uptime, snapshot.pods.len()));
    }

    pub(crate) fn count_finished(&mut self, finished: &PlannerResult) {
        let Some((started, _)) = self.metrics.running.remove(&finished.task()) else { return };
        let (meter, took) =
            (&mut self.metrics.meter, self.now.uptime.saturating_sub(started).as_secs_f64());
        meter.add(Metric::SchedulingDuration, &[finished.task().controller()], took);
        match finished {
            PlannerResult::Provision(snapshot, plan) => self.count_plan(snapshot, plan),
            PlannerResult::Survey(_, SimulationResult { moves, refusals, scores }) => {
                let found = moves.first().map(|it| (it.reason, it.nodes.len()));
                let (reason, nodes) = found
                    .or(refusals.last().map(|it| (it.reason, 1)))
                    .unwrap_or((Reason::Empty, 1));
                meter.add(Metric::Evaluation, &move_labels(reason, nodes, 0)[1..], took);
                for score in scores {
                    let values = [
                        if score.passes() { "approved" } else { "rejected" },
                        &score.pool,
                        "Balanced",
                    ];
                    meter.add(Metric::BalancedScore, &values, score.value);
                    meter.count(Metric::BalancedMoves, &values);
                }
            }
            _ => {}
        }
    }

    pub(crate) fn count_call(
        &mut self,
        subject: &ReconcileKey,
        call: &Call,
        outcome: &Result<Reply, ApiError>,
        took: Duration,
    ) {
        let (meter, code) = (
            &mut self.metrics.meter,
            outcome.as_ref().map_or_else(|failure| failure.code, |_| Some(200)),
        );
        if let Action::Evict(..) = call.action {
            meter.count(Metric::Evictions, &[&code.unwrap_or(0).to_string()]);
        }
        if let (ReconcileKey::Eviction(pod), true) = (subject, outcome.is_ok()) {
            let memo =
                self.evictions.get(pod).and_then(|eviction| self.claims.get(&eviction.claim));
            meter.count(
                Metric::PodsDrained,
                &[memo.and_then(|memo| memo.verdict).map_or("deleted", Cause::as_str)],
            );
        }
        if !call.source.is_in_workload_cluster() {
            let method = match call.action {
                Action::Create(_) => "Create",
                Action::Delete { .. } | Action::Evict(..) => "Delete",
                Action::Patch(_) | Action::PatchStatus(_) => "Patch",
                Action::Get | Action::ListOnNode | Action::ListWarnings(_) => "Get",
            };
            let controller = match subject {
                ReconcileKey::Claim(_) => "nodeclaim.lifecycle",
                ReconcileKey::Machine(_) => "nodeclaim.garbagecollection",
                _ => "nodeclass",
            };
            meter.add(
                Metric::ProviderDuration,
                &[controller, method, PROVIDER],
                took.as_secs_f64(),
            );
            if outcome.is_err() && !is_routine(call, code) {
                meter.count(
                    Metric::ProviderErrors,
                    &[controller, method, PROVIDER, &code.unwrap_or(0).to_string()],
                );
            }
        }
    }
}

fn snake_case(name: &str) -> String {
    let letters = name
        .char_indices()
        .flat_map(|(at, it)| [(at > 0 && it.is_uppercase()).then_some('_'), Some(it)]);
    letters.flatten().collect::<String>().to_lowercase()
}
