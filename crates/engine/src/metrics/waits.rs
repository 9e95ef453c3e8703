//! How long pods wait: for a plan, for a node, and until they run.

use std::time::Duration;

use karpenter_capi_core::{
    model::names::NamespacedName,
    state::{
        pod::{Phase, PodRow},
        snapshot::Snapshot,
    },
};
use karpenter_capi_planner::plan::Plan;

use super::{Metric, seconds_between};
use crate::Engine;

/// Of a pod that was unschedulable, until it runs. As uptimes.
#[derive(Clone, Copy)]
pub struct Wait {
    pub seen: Duration,
    pub is_decided: bool,
    pub placed: Option<Duration>,
}

impl Engine {
    pub(super) fn count_pod(&mut self, key: &NamespacedName, new: &PodRow) {
        let (metrics, uptime) = (&mut self.metrics, self.now.uptime);
        let old = self.index.pods.get(key).filter(|old| old.uid == new.uid);
        if old.is_none() {
            metrics.waits.remove(key);
        }
        if new.wants_capacity() {
            metrics.waits.entry(key.clone()).or_insert(Wait {
                seen: uptime,
                is_decided: false,
                placed: None,
            });
        }
        let Some(old) = old else { return };
        let milestones = [
            (
                old.node().is_none() && new.node().is_some(),
                Metric::PodBound,
                Metric::PlannedPodBound,
            ),
            (
                old.phase == Phase::Pending && new.phase == Phase::Running,
                Metric::PodStartup,
                Metric::PlannedPodStartup,
            ),
        ];
        for (_, since_creation, since_plan) in
            milestones.into_iter().filter(|(is_reached, ..)| *is_reached)
        {
            metrics.meter.add(since_creation, &[], seconds_between(new.created, self.now.wall));
            if let Some(placed) = metrics.waits.get(key).and_then(|wait| wait.placed) {
                metrics.meter.add(since_plan, &[], uptime.saturating_sub(placed).as_secs_f64());
            }
        }
        if new.phase != Phase::Pending {
            metrics.waits.remove(key);
        }
    }

    pub(super) fn count_plan(&mut self, snapshot: &Snapshot, plan: &Plan) {
        let (metrics, uptime) = (&mut self.metrics, self.now.uptime);
        metrics.ignored_pods = snapshot.refused.len();
        let placed = plan.placements.iter().map(|(pod, _)| (&snapshot.pods[*pod].name, true));
        for (pod, is_placed) in placed.chain(plan.unplaced.iter().map(|(pod, _)| (pod, false))) {
            if !self.index.pending.contains(pod) {
                continue;
            }
            // It may have been pending since before this controller led.
            let wait = metrics.waits.entry(pod.clone()).or_insert(Wait {
                seen: uptime,
                is_decided: true,
                placed: None,
            });
            if !std::mem::replace(&mut wait.is_decided, true) {
                metrics.meter.add(
                    Metric::PodDecision,
                    &[],
                    uptime.saturating_sub(wait.seen).as_secs_f64(),
                );
            }
            wait.placed = is_placed.then(|| wait.placed.unwrap_or(uptime));
        }
    }
}
