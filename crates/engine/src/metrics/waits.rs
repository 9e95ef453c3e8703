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

use super::{Metric, Metrics, seconds_between};
use crate::view::View;

/// The wait of a pod that was unschedulable, until it runs. Times are uptimes.
#[derive(Clone, Copy)]
pub struct Wait {
    pub seen: Duration,
    /// Whether a plan has dealt with the pod.
    pub is_decided: bool,
    /// Since when plans have had a place for the pod.
    pub placed: Option<Duration>,
}

impl Metrics {
    pub(super) fn count_pod(&mut self, view: &View, key: &NamespacedName, new: &PodRow) {
        let old = view.index.pods.get(key).filter(|old| old.uid == new.uid);
        if old.is_none() {
            self.waits.remove(key);
        }
        if new.wants_capacity() {
            self.waits.entry(key.clone()).or_insert(Wait {
                seen: view.now.uptime,
                is_decided: false,
                placed: None,
            });
        }
        let Some(old) = old else { return };
        let mut observe = |since_creation, since_plan| {
            self.meter.add(since_creation, &[], seconds_between(new.created, view.now.wall));
            if let Some(placed) = self.waits.get(key).and_then(|wait| wait.placed) {
                self.meter.add(
                    since_plan,
                    &[],
                    view.now.uptime.saturating_sub(placed).as_secs_f64(),
                );
            }
        };
        if old.node().is_none() && new.node().is_some() {
            observe(Metric::PodBound, Metric::PlannedPodBound);
        }
        if old.phase == Phase::Pending && new.phase == Phase::Running {
            observe(Metric::PodStartup, Metric::PlannedPodStartup);
        }
        if new.phase != Phase::Pending {
            self.waits.remove(key);
        }
    }

    pub(super) fn count_plan(&mut self, view: &View, snapshot: &Snapshot, plan: &Plan) {
        self.ignored_pods = snapshot.unsupported_pods.len();
        for (pod, _) in &plan.placements {
            if let Some(wait) = self.count_decision(view, &snapshot.pods[*pod].name) {
                wait.placed.get_or_insert(view.now.uptime);
            }
        }
        for (pod, _) in &plan.unplaced {
            if let Some(wait) = self.count_decision(view, pod) {
                wait.placed = None;
            }
        }
    }

    fn count_decision(&mut self, view: &View, pod: &NamespacedName) -> Option<&mut Wait> {
        if !view.index.pending.contains(pod) {
            return None;
        }
        let uptime = view.now.uptime;
        // A pod without a wait has been pending since before this controller led.
        let wait = self.waits.entry(pod.clone()).or_insert(Wait {
            seen: uptime,
            is_decided: true,
            placed: None,
        });
        if !wait.is_decided {
            wait.is_decided = true;
            self.meter.add(
                Metric::PodDecision,
                &[],
                uptime.saturating_sub(wait.seen).as_secs_f64(),
            );
        }
        Some(wait)
    }
}
