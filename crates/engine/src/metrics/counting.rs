//! Counting what happens to claims, nodes, moves, planner tasks and calls.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{
        condition::{DRAINED, INITIALIZED, INSTANCE_TERMINATING, REGISTERED},
        kind::{Kind, Source},
        meta::Meta,
        node_pool::ConsolidationPolicy,
    },
    model::{duration::Period, keys, price::Price},
    state::{
        fact::{Claim, NodeRow, Row},
        index::Index,
        progress::STAGES,
    },
};
use karpenter_capi_planner::disrupt::{
    Move, Reason,
    candidates::Candidate,
    cause::{Cause, LaunchCause},
    health,
    simulation::SimulationResult,
};

use super::{Meter, Metric, Metrics, seconds_between};
use crate::{
    protocol::{Action, Call, Outcome, ReconcileKey},
    task::{PlannerResult, PlannerTask},
    view::{Change, View},
};

const PROVIDER: &str = "clusterapi";

fn label<'a>(object: &'a Meta, key: &str) -> &'a str {
    object.labels.value(key).unwrap_or_default()
}

/// The values of upstream's labels for a move.
#[derive(Clone, Copy)]
pub struct MoveLabels {
    decision: &'static str,
    reason: &'static str,
    consolidation_type: &'static str,
}

impl MoveLabels {
    pub fn new(reason: Reason, nodes: usize, replacements: usize) -> Self {
        Self {
            decision: if replacements > 0 { "replace" } else { "delete" },
            reason: Cause::Voluntary(reason).as_str(),
            consolidation_type: match reason {
                Reason::Empty => "empty",
                Reason::Underutilized if nodes > 1 => "multi",
                Reason::Underutilized => "single",
                Reason::Drifted | Reason::Expired => "",
            },
        }
    }
}

/// What the components know of why a claim comes or goes.
pub struct ClaimCauses<'a> {
    pub launch: LaunchCause,
    pub deletion: Option<Cause>,
    /// The code of the cloud's error, if its launch was refused.
    pub error_code: Option<&'a str>,
}

impl Metrics {
    pub fn count_change<'a>(
        &mut self,
        view: &View,
        change: Change,
        causes: impl FnOnce() -> ClaimCauses<'a>,
    ) {
        let index = &view.index;
        let name = change.key.name();
        match (change.source, change.new) {
            (_, Some(Row::Pod(new))) => self.count_pod(view, change.key, new),
            (Source::Workload(Kind::Pod), None) => {
                self.waits.remove(change.key);
            }
            (Source::Workload(Kind::Node), None) => {
                if let Some(node) = index.nodes.get(name) {
                    count_gone_node(&mut self.meter, view, node);
                }
            }
            (Source::Workload(Kind::NodeClaim), _) => {
                let Some(old) =
                    index.claims.get(name).filter(|it| it.spec.node_class_ref.is_ours())
                else {
                    return;
                };
                match change.new_claim() {
                    Some(new) => count_claim(&mut self.meter, index, old, new, &causes()),
                    None if old.metadata.uid.is_empty() => {}
                    None => count_gone_claim(&mut self.meter, old, view.now.wall),
                }
            }
            _ => {}
        }
    }

    pub fn count_move(&mut self, decided: &Move) {
        let MoveLabels { decision, reason, consolidation_type } =
            MoveLabels::new(decided.reason, decided.nodes.len(), decided.plan.claims.len());
        self.meter.count(Metric::Decisions, &[decision, reason, consolidation_type]);
        let pools: BTreeSet<_> = decided.nodes.iter().map(Candidate::pool_name).collect();
        for pool in pools {
            self.meter.count(Metric::PoolDecisions, &[&pool, decision, reason, consolidation_type]);
        }
    }

    pub fn count_failed_validation(&mut self, labels: MoveLabels, nodes: usize) {
        self.meter.add(Metric::FailedValidations, &[labels.consolidation_type], nodes as f64);
    }

    pub fn count_failed_move(&mut self, labels: MoveLabels) {
        self.meter.count(
            Metric::QueueFailures,
            &[labels.decision, labels.reason, labels.consolidation_type],
        );
    }

    pub fn count_saving(&mut self, reason: Reason, saving: Price) {
        self.meter.add(Metric::Savings, &[Cause::Voluntary(reason).as_str()], saving.per_hour());
    }

    /// `cause` is `None` if someone else has deleted the claim.
    pub fn count_drained_pod(&mut self, cause: Option<Cause>) {
        self.meter.count(Metric::PodsDrained, &[cause.map_or("deleted", Cause::as_str)]);
    }

    pub fn count_started(&mut self, task: &PlannerTask, uptime: Duration) {
        let (kind, snapshot) = task.task();
        self.running.insert(kind, (uptime, snapshot.pods.len()));
    }

    pub fn count_finished(&mut self, view: &View, result: &PlannerResult) {
        let Some((started, _)) = self.running.remove(&result.task()) else { return };
        let took = view.now.uptime.saturating_sub(started).as_secs_f64();
        self.meter.add(Metric::SchedulingDuration, &[result.task().controller()], took);
        match result {
            PlannerResult::Provision(snapshot, plan) => self.count_plan(view, snapshot, plan),
            PlannerResult::FindMoves(_, result) => self.count_search(result, took),
            _ => {}
        }
    }

    fn count_search(&mut self, result: &SimulationResult, took: f64) {
        let labels = match (result.moves.first(), result.blocked.last()) {
            (Some(found), _) => MoveLabels::new(found.reason, found.nodes.len(), 0),
            (None, Some(blocked)) => MoveLabels::new(blocked.reason, 1, 0),
            (None, None) => MoveLabels::new(Reason::Empty, 1, 0),
        };
        self.meter.add(Metric::Evaluation, &[labels.reason, labels.consolidation_type], took);
        for score in &result.scores {
            let values =
                [if score.passes() { "approved" } else { "rejected" }, &score.pool, "Balanced"];
            self.meter.add(Metric::BalancedScore, &values, score.value);
            self.meter.count(Metric::BalancedMoves, &values);
        }
    }

    pub fn count_call(
        &mut self,
        key: &ReconcileKey,
        call: &Call,
        outcome: &Outcome,
        took: Duration,
    ) {
        // Zero stands for a call that got no answer.
        let code =
            || outcome.as_ref().map_or_else(|error| error.code.unwrap_or(0), |_| 200).to_string();
        if let Action::Evict(..) = call.action {
            self.meter.count(Metric::Evictions, &[&code()]);
        }
        if call.source.is_in_workload_cluster() {
            return;
        }
        let method = match call.action {
            Action::Create(_) => "Create",
            Action::Delete { .. } | Action::Evict(..) => "Delete",
            Action::Patch(_) | Action::PatchStatus(_) => "Patch",
            Action::Get | Action::ListOnNode | Action::ListWarnings(_) => "Get",
        };
        let controller = match key {
            ReconcileKey::Claim(_) => "nodeclaim.lifecycle",
            ReconcileKey::Machine(_) => "nodeclaim.garbagecollection",
            _ => "nodeclass",
        };
        self.meter.add(
            Metric::ProviderDuration,
            &[controller, method, PROVIDER],
            took.as_secs_f64(),
        );
        if outcome.as_ref().is_err_and(|error| !call.is_routine(error)) {
            self.meter.count(Metric::ProviderErrors, &[controller, method, PROVIDER, &code()]);
        }
    }
}

fn count_claim(meter: &mut Meter, index: &Index, old: &Claim, new: &Claim, causes: &ClaimCauses) {
    let pool = label(&new.metadata, keys::NODE_POOL);
    let conditions = &new.status.conditions;
    let has_become = |type_| conditions.is_true(type_) && !old.status.conditions.is_true(type_);
    if old.metadata.uid.is_empty() && !new.metadata.uid.is_empty() {
        let is_relaxed =
            new.metadata.annotations.value(keys::MIN_VALUES_RELAXED).unwrap_or("false");
        meter.count(Metric::ClaimsCreated, &[causes.launch.as_str(), pool, is_relaxed]);
    }
    let mut began = new.metadata.created();
    for (stage, type_) in STAGES {
        let Some(ended) = conditions.true_since(type_) else { break };
        if has_become(type_) {
            meter.add(Metric::LaunchStage, &[pool, stage.as_str()], seconds_between(began, ended));
        }
        began = ended;
    }
    if has_become(REGISTERED) {
        meter.count(Metric::NodesCreated, &[pool, label(&new.metadata, keys::ZONE)]);
        meter.add(
            Metric::CostErrors,
            &[pool],
            index.price(new).is_none_or(|price| price.0 == 0).into(),
        );
    }
    if has_become(DRAINED) {
        meter.count(Metric::NodesDrained, &[pool]);
    }
    if new.metadata.is_deleting()
        && !old.metadata.is_deleting()
        && let Some(cause) = causes.deletion
    {
        count_disruption(meter, index, new, cause);
        if !conditions.is_true(INITIALIZED) && cause.is_failure() {
            count_failed_launch(meter, pool, cause, causes.error_code);
        }
    }
}

fn count_disruption(meter: &mut Meter, index: &Index, claim: &Claim, cause: Cause) {
    let pool = label(&claim.metadata, keys::NODE_POOL);
    let capacity_type = label(&claim.metadata, keys::CAPACITY_TYPE);
    let is_consolidation = matches!(cause, Cause::Voluntary(Reason::Empty | Reason::Underutilized));
    let policy = match index.pool_of(claim) {
        Some(pool) if is_consolidation => match pool.spec.disruption.consolidation_policy {
            ConsolidationPolicy::WhenEmpty => "when_empty",
            ConsolidationPolicy::WhenEmptyOrUnderutilized => "when_empty_or_underutilized",
            ConsolidationPolicy::Balanced => "balanced",
        },
        _ => "",
    };
    let mode = match claim.spec.termination_grace_period.as_ref().and_then(Period::length) {
        None => "graceful",
        Some(Duration::ZERO) => "forceful",
        Some(_) => "eventual",
    };
    let values = [cause.as_str(), pool, capacity_type, policy, mode];
    meter.count(Metric::ClaimsDisrupted, &values);
    let nodes = index.nodes_of(claim);
    let pods: usize =
        nodes.iter().map(|node| index.node_usage(&node.metadata.name).reschedulable).sum();
    meter.add(Metric::PodsDisrupted, &values, pods as f64);
    if cause == Cause::Unhealthy
        && let Some(node) = nodes.first()
    {
        let condition = snake_case(&health::unhealthy_condition(index, claim, node));
        let image = claim.status.image_id.as_deref().unwrap_or_default();
        meter.count(Metric::ClaimsUnhealthy, &[&condition, pool, capacity_type, image]);
    }
}

fn count_failed_launch(meter: &mut Meter, pool: &str, cause: Cause, error_code: Option<&str>) {
    meter.count(Metric::LaunchFailures, &[pool, cause.as_str(), error_code.unwrap_or_default()]);
    if cause == Cause::InsufficientCapacity {
        meter.count(
            Metric::ProviderErrors,
            &["nodeclaim.lifecycle", "Create", PROVIDER, "InsufficientCapacityError"],
        );
    }
}

fn count_gone_claim(meter: &mut Meter, claim: &Claim, now: Timestamp) {
    let metadata = &claim.metadata;
    let pool = label(metadata, keys::NODE_POOL);
    meter.count(
        Metric::ClaimsTerminated,
        &[pool, label(metadata, keys::CAPACITY_TYPE), label(metadata, keys::ZONE)],
    );
    if let Some(deleted) = metadata.deleted() {
        meter.add(Metric::ClaimTermination, &[pool], seconds_between(deleted, now));
    }
    if let Some(terminating) = claim.status.conditions.true_since(INSTANCE_TERMINATING) {
        meter.add(Metric::InstanceTermination, &[pool], seconds_between(terminating, now));
    }
}

fn count_gone_node(meter: &mut Meter, view: &View, node: &NodeRow) {
    let metadata = &node.metadata;
    if !metadata.labels.contains(keys::NODE_CLASS) {
        return;
    }
    let pool = label(metadata, keys::NODE_POOL);
    let since = |start| seconds_between(start, view.now.wall);
    // A drain begins with the claim's deletion, and the Node's deletion comes last.
    let began =
        view.index.claim_of(node).and_then(|claim| claim.metadata.deleted()).or(metadata.deleted());
    meter.count(Metric::NodesTerminated, &[pool, label(metadata, keys::ZONE)]);
    meter.add(Metric::NodeLifetime, &[pool], since(metadata.created()));
    meter.add(Metric::NodeTermination, &[pool], began.map_or(0.0, since));
}

fn snake_case(name: &str) -> String {
    let mut snake = String::new();
    for letter in name.chars() {
        if letter.is_uppercase() && !snake.is_empty() {
            snake.push('_');
        }
        snake.extend(letter.to_lowercase());
    }
    snake
}
