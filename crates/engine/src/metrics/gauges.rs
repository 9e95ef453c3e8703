//! The gauges of a whole cluster and of its pools.

use std::{collections::BTreeSet, time::Duration};

use karpenter_capi_core::{
    api::catalog::CapacityType,
    model::{budget::DisruptionReason, keys, quantity::Resources, requirement::Requirements},
    state::{index::Index, pod::PodRow, progress::Progress},
};
use karpenter_capi_planner::disrupt::{
    Horizon, Reason, budgets::DisruptionBudgets, candidates::Candidates, cause::Cause,
};

use super::{Meter, Metric, Metrics, Objects, Readings, objects::resource_type};
use crate::{protocol::Now, task::PlannerTaskKind, view::View};

impl Metrics {
    pub fn read(&self, view: &View, budgets: &DisruptionBudgets, now: Now) -> Readings {
        let mut meter = self.meter.clone();
        meter.add(Metric::Active, &[], view.active_cluster().is_ok().into());
        read_pools(&mut meter, &view.index);
        read_claims(&mut meter, &view.index);
        super::spend::read(&mut meter, &view.index, view.now.wall);
        read_launch_limits(&mut meter, view);
        read_disruption(&mut meter, view, budgets);
        read_utilization(&mut meter, &view.index);
        self.read_scheduler(&mut meter, &view.index, now.uptime);
        let mut objects = Objects::default();
        if view.settings.exports_objects {
            objects = Objects::of(&view.index, &self.waits, now);
        }
        Readings { meter, objects }
    }

    fn read_scheduler(&self, meter: &mut Meter, index: &Index, uptime: Duration) {
        for task in [PlannerTaskKind::Provision, PlannerTaskKind::FindMoves] {
            let (started, pods) = self.running.get(&task).copied().unwrap_or((uptime, 0));
            meter.add(Metric::QueueDepth, &[task.controller()], pods as f64);
            meter.add(
                Metric::UnfinishedWork,
                &[task.controller()],
                uptime.saturating_sub(started).as_secs_f64(),
            );
        }
        let provisioner = PlannerTaskKind::Provision.controller();
        meter.add(Metric::IgnoredPods, &[], 0.0);
        meter.add(Metric::PendingByZone, &[provisioner, "flexible"], 0.0);
        if index.pending.is_empty() {
            return;
        }
        meter.add(Metric::IgnoredPods, &[], self.ignored_pods as f64);
        let zones = (index.offers.classes.values())
            .flat_map(|class| &class.instance_type_sets)
            .flat_map(|instance_type_set| instance_type_set.instance_types.iter())
            .flat_map(|instance_type| &instance_type.offerings)
            .filter_map(|offering| offering.labels.value(keys::ZONE))
            .collect();
        for pod in index.pending.iter().filter_map(|key| index.pods.get(key)) {
            meter.count(Metric::PendingByZone, &[provisioner, effective_zone(index, pod, &zones)]);
        }
    }
}

/// The one zone that a pod's own terms and its volumes leave it.
fn effective_zone<'a>(index: &Index, pod: &PodRow, zones: &BTreeSet<&'a str>) -> &'a str {
    let mut demands = index.storage.terms_of_bound_volumes(pod);
    demands.push(pod.shape.alternatives());
    let admits = |terms: &Requirements, zone| {
        let zone_keys = [keys::ZONE, keys::AZURE_DISK_ZONE];
        zone_keys.iter().all(|key| terms.get(key).is_none_or(|it| it.admits(Some(zone))))
    };
    let mut allowed = zones
        .iter()
        .filter(|zone| demands.iter().all(|any| any.iter().any(|terms| admits(terms, **zone))));
    match (allowed.next(), allowed.next()) {
        (Some(only), None) => only,
        (None, _) if !zones.is_empty() => "none",
        _ => "flexible",
    }
}

fn read_pools(meter: &mut Meter, index: &Index) {
    let usage = index.usage();
    for (name, pool) in index.our_pools() {
        // Upstream spells these resources as Kubernetes does, and those of nodes with underscores.
        for (resource, limit) in pool.spec.limits.iter() {
            meter.add(Metric::PoolLimit, &[name, resource], limit.in_units());
        }
        if let Some(usage) = usage.get(name) {
            for (resource, used) in usage.iter() {
                meter.add(Metric::PoolUsage, &[name, resource], used.in_units());
            }
        }
        meter.add(Metric::PoolReady, &[name], index.class_of_pool(pool).is_ok().into());
        // A pool without nodes has these series too.
        for metric in [Metric::PoolCost, Metric::PoolDiscount, Metric::CostErrors] {
            meter.add(metric, &[name], 0.0);
        }
        for stage in Progress::ALL {
            meter.add(Metric::ClaimsByStage, &[name, stage.as_str()], 0.0);
        }
    }
}

fn read_claims(meter: &mut Meter, index: &Index) {
    for claim in index.our_claims() {
        let pool = claim.metadata.labels.value(keys::NODE_POOL).unwrap_or_default();
        meter.count(Metric::ClaimsByStage, &[pool, Progress::of(claim).as_str()]);
        let Some(price) = index.price(claim).map(|price| price.per_hour()) else { continue };
        meter.add(Metric::PoolCost, &[pool], price);
        let offerings =
            index.chosen_offering(claim).into_iter().flat_map(|it| &it.instance_type.offerings);
        let on_demand = offerings.filter(|it| it.capacity_type == CapacityType::OnDemand);
        let list_price = on_demand.map(|offering| offering.price()).min();
        meter.add(
            Metric::PoolDiscount,
            &[pool],
            list_price.map_or(0.0, |it| it.per_hour() - price),
        );
    }
}

fn read_launch_limits(meter: &mut Meter, view: &View) {
    let limits = view.index.launch_limits(view.now.wall);
    let used_up = limits.remaining_quotas.iter().filter(|quota| quota.left <= 0);
    meter.add(Metric::RuledOut, &["shortage"], limits.shortages.len() as f64);
    meter.add(Metric::RuledOut, &["quota"], used_up.count() as f64);
}

fn read_disruption(meter: &mut Meter, view: &View, budgets: &DisruptionBudgets) {
    for (name, pool) in view.index.our_pools() {
        for reason in DisruptionReason::ALL {
            let values = [&**name, &reason.to_string()];
            meter.add(
                Metric::AllowedDisruptions,
                &values,
                budgets.allowed(Some(pool), reason) as f64,
            );
            meter.add(Metric::BudgetsConsumed, &values, budgets.used(Some(pool)) as f64);
        }
    }
    let candidates =
        Candidates::find(&view.index, view.settings.policy.gates, Horizon::Now, view.now.wall);
    for reason in Reason::ALL {
        let eligible = candidates.nodes.iter().filter(|node| node.reasons().any(|it| it == reason));
        meter.add(
            Metric::EligibleNodes,
            &[Cause::Voluntary(reason).as_str()],
            eligible.count() as f64,
        );
    }
    // Our search counts its work and never times out, but upstream's dashboards show this series.
    for consolidation_type in ["single", "multi"] {
        meter.add(Metric::ConsolidationTimeouts, &[consolidation_type], 0.0);
    }
}

fn read_utilization(meter: &mut Meter, index: &Index) {
    let mut allocatable = Resources::default();
    let mut used = Resources::default();
    for (name, node) in &index.nodes {
        allocatable.add(&node.allocatable);
        used.add(&index.node_usage(name).used);
    }
    for (resource, allocatable) in allocatable.iter().filter(|(_, amount)| amount.0 > 0) {
        let percent = 100.0 * used.amount(resource).0 as f64 / allocatable.0 as f64;
        meter.add(Metric::Utilization, &[&resource_type(resource)], percent);
    }
}
