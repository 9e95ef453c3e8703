//! A pool's status, and the warnings that go with it.

use karpenter_capi_core::{
    api::{
        condition::{
            ConditionUpdate, EXPECTING_PODS, NODE_CLASS_READY, NODE_REGISTRATION_HEALTHY,
            PODS_NOT_BACK, ROLLOUT_HEALTHY, VALIDATION_SUCCEEDED,
        },
        kind::Kind,
    },
    capi::NotReady,
    model::{
        names::PoolName,
        quantity::{Amount, CPU, EPHEMERAL_STORAGE, MEMORY, NODES, PODS},
    },
    state::fact::{Claim, Pool},
};
use karpenter_capi_planner::disrupt::{candidates::stop_of, thresholds::Thresholds};

use crate::{
    disruption::Disruption,
    events::{EventReason, warning},
    flow::{Flow, request_if},
    nodepool::NodePools,
    outbox::Outbox,
    protocol::Call,
    provisioner::forecast::Forecast,
    view::View,
};

/// `NodeRegistrationHealthy` goes by this many of the latest starts.
const STARTS_KEPT: usize = 4;

#[derive(PartialEq)]
pub enum StartOutcome {
    Registered,
    TimedOut(String),
}

impl NodePools {
    pub fn on_start(&mut self, view: &View, claim: &Claim, outcome: StartOutcome) {
        let Some(pool) = view.index.pool_of(claim) else { return };
        let starts = &mut self.pools.entry((&pool.metadata.name).into()).or_default().starts;
        starts.push(outcome);
        starts.drain(..starts.len().saturating_sub(STARTS_KEPT));
    }

    pub fn write_status(
        &mut self,
        view: &View,
        out: &mut Outbox,
        disruption: &Disruption,
        forecast: &Forecast,
        pool: &Pool,
    ) -> Flow {
        let name = PoolName::from(&pool.metadata.name);
        let generation = pool.metadata.generation;
        let now = view.now.wall;
        let mut status = pool.status.clone();

        let usage = self.usage.get_or_insert_with(|| view.index.usage());
        status.resources = usage.get(&name).cloned().unwrap_or_default();
        let always_shown = [CPU, MEMORY, PODS, EPHEMERAL_STORAGE, NODES];
        status.resources.underlay(&always_shown.into_iter().map(|it| (it, Amount::ZERO)).collect());
        status.nodes = status.resources.amount(NODES).whole_units();

        let valid = match pool.spec.validate() {
            Ok(()) => ConditionUpdate::holds(VALIDATION_SUCCEEDED),
            Err(error) => ConditionUpdate::fails("NodePoolValidationFailed", error),
        };
        let class_ready = match view.index.ready_class(&pool.spec.template.spec.node_class_ref) {
            Ok(_) => ConditionUpdate::holds(NODE_CLASS_READY),
            Err(not_ready) => not_ready.to_condition(),
        };
        status.conditions.set(VALIDATION_SUCCEEDED, valid, generation, now);
        status.conditions.set(NODE_CLASS_READY, class_ready, generation, now);
        status.conditions.summarize(&[VALIDATION_SUCCEEDED, NODE_CLASS_READY], generation, now);

        let class = view.index.classes.get(&pool.spec.template.spec.node_class_ref.name);
        status.node_class_observed_generation = class.map(|class| class.metadata.generation);
        if let Some(update) = self.registration_health(pool, status.node_class_observed_generation)
        {
            status.conditions.set(NODE_REGISTRATION_HEALTHY, update, generation, now);
        }

        let stop = disruption.evicted_pods.stop_of_pool(pool);
        for message in disruption_warnings(view, pool, stop.as_deref()) {
            out.emit(
                view,
                warning(EventReason::DisruptionBlocked, message).on(Kind::NodePool, &pool.metadata),
            );
        }
        let stop = stop.map(|why| ConditionUpdate::fails(PODS_NOT_BACK, why));
        match stop.or_else(|| disruption.backoff.rollout_condition(&name)) {
            Some(update) => status.conditions.set(ROLLOUT_HEALTHY, update, generation, now),
            None => status.conditions.remove(ROLLOUT_HEALTHY),
        }
        match forecast.condition_of(&name) {
            Some(update) => status.conditions.set(EXPECTING_PODS, update, generation, now),
            None => status.conditions.remove(EXPECTING_PODS),
        }
        request_if(Call::status(Kind::NodePool, &pool.metadata, &pool.status, &status))
    }

    /// Returns `None` if the latest starts say nothing new.
    fn registration_health(
        &mut self,
        pool: &Pool,
        class_generation: Option<i64>,
    ) -> Option<ConditionUpdate> {
        let starts = &mut self.pools.entry((&pool.metadata.name).into()).or_default().starts;
        let stored = pool.status.conditions.get(NODE_REGISTRATION_HEALTHY);
        if stored.and_then(|it| it.observed_generation) != Some(pool.metadata.generation)
            || pool.status.node_class_observed_generation != class_generation
        {
            starts.clear();
            let message = "no node has started since the pool or its NodeClass changed";
            return Some(ConditionUpdate::pending("AwaitingReconciliation", message));
        }
        let mut timeouts = starts.iter().rev().filter(|it| **it != StartOutcome::Registered);
        if let (Some(StartOutcome::TimedOut(latest)), Some(_)) = (timeouts.next(), timeouts.next())
        {
            return Some(ConditionUpdate::fails("RegistrationFailed", latest));
        }
        let has_worked = starts.contains(&StartOutcome::Registered);
        has_worked.then(|| ConditionUpdate::holds(NODE_REGISTRATION_HEALTHY))
    }
}

/// Whatever keeps all of the pool's nodes from being disrupted.
fn disruption_warnings(view: &View, pool: &Pool, stop: Option<&str>) -> Vec<String> {
    let mut warnings = Vec::new();
    if let Some(why) = stop
        && stop_of(pool) != stop
    {
        warnings.push(why.into());
    }
    if view.active_cluster().is_ok()
        && let Err(not_ready) = view.sees_all_protections()
        && not_ready.reason == NotReady::FORBIDDEN
    {
        warnings.push(format!(
            "No node is disrupted, as it cannot be seen what that would do to pods: {not_ready}"
        ));
    }
    if let Err(error) = Thresholds::of(pool) {
        warnings.push(format!(
            "only empty nodes of this pool are consolidated until this is valid: {error}"
        ));
    } else if let Err(error) = pool.spec.budgets() {
        warnings
            .push(format!("no node of this pool is removed until its budgets are valid: {error}"));
    }
    warnings
}
