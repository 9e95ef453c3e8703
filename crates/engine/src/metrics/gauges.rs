//! The gauges of a whole cluster and of its pools.

use std::collections::BTreeSet;

use karpenter_capi_core::{
    api::catalog::CapacityType,
    model::{budget::DisruptionReason, keys, quantity::Resources, requirement::Requirements},
    state::{index::Index, pod::PodRow, progress::Progress},
};
use karpenter_capi_planner::disrupt::{Horizon, Reason, candidates::Candidates};

use super::{Meter, Metric, Objects, Readings, objects::resource_type};
use crate::{Engine, claim::Cause, job::PlannerTaskKind};

/// The one zone that a pod's own terms and its volumes leave it.
fn effective_zone<'a>(index: &Index, pod: &PodRow, zones: &BTreeSet<&'a str>) -> &'a str {
    let volumes = index.storage.resolve(&pod.identity.namespace, &pod.volume_claims, &|_| true);
    let mut demands = volumes.map(|it| it.placement).unwrap_or_default();
    demands.push(pod.shape.alternatives());
    let admits = |terms: &Requirements, zone| {
        [keys::ZONE, keys::AZURE_DISK_ZONE]
            .iter()
            .all(|key| terms.get(key).is_none_or(|it| it.admits(Some(zone))))
    };
    let mut left = zones
        .iter()
        .filter(|zone| demands.iter().all(|any| any.iter().any(|terms| admits(terms, **zone))));
    match (left.next(), left.next()) {
        (Some(only), None) => only,
        (None, _) if !zones.is_empty() => "none",
        _ => "flexible",
    }
}

impl Engine {
    /// Only the replica in charge has any, so that sums over replicas come out right.
    pub fn readings(&self, now: crate::protocol::Now) -> Readings {
        if !self.is_deciding() {
            return Readings::default();
        }
        let mut meter = self.metrics.meter.clone();
        meter.add(Metric::Active, &[], self.active_cluster().is_ok().into());
        self.read_pools(&mut meter);
        self.read_disruption(&mut meter);
        self.read_scheduler(&mut meter, now.uptime);
        self.read_rehearsal(&mut meter);
        let (mut room, mut used) = (Resources::default(), Resources::default());
        for (name, node) in &self.index.nodes {
            room.add(&node.allocatable);
            used.add(&self.index.node_usage(name).used);
        }
        for (resource, room) in room.iter().filter(|(_, room)| room.0 > 0) {
            let percent = 100.0 * used.amount(resource).0 as f64 / room.0 as f64;
            meter.add(Metric::Utilization, &[&resource_type(resource)], percent);
        }
        let objects = self
            .settings
            .exports_objects
            .then(|| Objects::of(&self.index, &self.metrics.waits, now));
        Readings { meter, objects: objects.unwrap_or_default() }
    }

    fn read_pools(&self, meter: &mut Meter) {
        let (index, usage) = (&self.index, self.index.usage());
        for (name, pool) in index.our_pools() {
            for (metric, amounts) in
                [(Metric::PoolLimit, Some(&pool.spec.limits)), (Metric::PoolUsage, usage.get(name))]
            {
                // Upstream spells these as Kubernetes does, and those of nodes with underscores.
                amounts
                    .iter()
                    .flat_map(|it| it.iter())
                    .for_each(|(resource, it)| meter.add(metric, &[name, resource], it.in_units()));
            }
            meter.add(Metric::PoolReady, &[name], index.class_of_pool(pool).is_ok().into());
            [Metric::PoolCost, Metric::PoolDiscount, Metric::CostErrors]
                .into_iter()
                .for_each(|it| meter.add(it, &[name], 0.0));
            Progress::ALL
                .iter()
                .for_each(|stage| meter.add(Metric::ClaimsByStage, &[name, stage.as_str()], 0.0));
        }
        for claim in index.our_claims() {
            let (pool, price) = (
                claim.metadata.labels.value(keys::NODE_POOL).unwrap_or_default(),
                index.price(claim),
            );
            meter.count(Metric::ClaimsByStage, &[pool, Progress::of(claim).as_str()]);
            meter.add(Metric::PoolCost, &[pool], price.per_hour());
            let offerings =
                index.choice(claim).into_iter().flat_map(|choice| &choice.instance_type.offerings);
            let listed = offerings
                .filter(|it| it.capacity_type == CapacityType::OnDemand)
                .map(|it| it.price)
                .min();
            meter.add(
                Metric::PoolDiscount,
                &[pool],
                listed.map_or(0.0, |it| it.per_hour() - price.per_hour()),
            );
        }
        let launch_limits = index.launch_limits(self.now.wall);
        meter.add(Metric::RuledOut, &["shortage"], launch_limits.shortages.len() as f64);
        meter.add(
            Metric::RuledOut,
            &["quota"],
            launch_limits.remaining_quotas.iter().filter(|it| it.left <= 0).count() as f64,
        );
    }

    fn read_disruption(&self, meter: &mut Meter) {
        let allowances = self.allowances();
        for (name, pool) in self.index.our_pools() {
            for reason in DisruptionReason::ALL {
                let values = [&**name, &format!("{reason:?}")];
                meter.add(
                    Metric::AllowedDisruptions,
                    &values,
                    allowances.allowed(Some(pool), reason) as f64,
                );
                meter.add(Metric::BudgetsConsumed, &values, allowances.used(Some(pool)) as f64);
            }
        }
        let census =
            Candidates::take(&self.index, self.settings.policy.gates, Horizon::Now, self.now.wall);
        for reason in [Reason::Empty, Reason::Underutilized, Reason::Drifted, Reason::Expired] {
            let eligible = census
                .candidates
                .iter()
                .filter(|node| node.grounds().any(|it| it == reason))
                .count();
            meter.add(Metric::EligibleNodes, &[Cause::Voluntary(reason).as_str()], eligible as f64);
        }
        ["single", "multi"]
            .into_iter()
            .for_each(|sort| meter.add(Metric::ConsolidationTimeouts, &[sort], 0.0));
    }

    fn read_scheduler(&self, meter: &mut Meter, uptime: std::time::Duration) {
        let index = &self.index;
        for task in [PlannerTaskKind::Provision, PlannerTaskKind::Survey] {
            let (started, pods) = self.metrics.running.get(&task).copied().unwrap_or((uptime, 0));
            meter.add(Metric::QueueDepth, &[task.controller()], pods as f64);
            meter.add(
                Metric::UnfinishedWork,
                &[task.controller()],
                uptime.saturating_sub(started).as_secs_f64(),
            );
        }
        meter.add(
            Metric::IgnoredPods,
            &[],
            if index.pending.is_empty() { 0.0 } else { self.metrics.ignored_pods as f64 },
        );
        let menus = index
            .offers
            .classes
            .values()
            .flat_map(|class| &class.menus)
            .filter(|_| !index.pending.is_empty());
        let offerings =
            menus.flat_map(|menu| menu.instance_types.iter()).flat_map(|size| &size.offerings);
        let zones = offerings.filter_map(|offering| offering.labels.value(keys::ZONE)).collect();
        meter.add(
            Metric::PendingByZone,
            &[PlannerTaskKind::Provision.controller(), "flexible"],
            0.0,
        );
        for pod in index.pending.iter().filter_map(|key| index.pods.get(key)) {
            meter.count(
                Metric::PendingByZone,
                &[PlannerTaskKind::Provision.controller(), effective_zone(index, pod, &zones)],
            );
        }
    }
}
