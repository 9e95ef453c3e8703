//! The retries that our evictions have just used. The watch of pods can show that an evicted pod is
//! gone before the watch of Jobs shows that it counted as a failure.

use std::{collections::BTreeMap, time::Duration};

use karpenter_capi_core::{
    model::names::NodeName,
    state::{controller::Workload, pod::PodRow},
};
use karpenter_capi_planner::disrupt::protection::job_drain;

use crate::view::View;

/// How long a Job's status gets to count a pod that has ended.
const STATUS_DELAY: Duration = Duration::from_secs(60);

struct AfterDrain {
    retries_left: usize,
    /// The uptime from which the Job's own status is believed again.
    until: Duration,
}

#[derive(Default)]
pub(super) struct JobRetries(BTreeMap<Workload, BTreeMap<NodeName, AfterDrain>>);

impl JobRetries {
    /// Notes that the pod is about to be evicted from `node`.
    pub fn note_eviction(&mut self, view: &View, pod: &PodRow, node: &NodeName) {
        let uptime = view.now.uptime;
        self.0.retain(|_, drains| {
            drains.retain(|_, drain| uptime < drain.until);
            !drains.is_empty()
        });
        let Some(drain) = job_drain(&view.index, pod) else { return };
        let retries_left = self
            .left_after_other_drains(view, &drain.job, node)
            .map_or(drain.retries_left, |left| left.min(drain.retries_left))
            .saturating_sub(drain.pods);
        let until = uptime + Duration::from_secs(pod.grace_seconds.into()) + STATUS_DELAY;
        let drains = self.0.entry(drain.job).or_default();
        drains.entry(node.clone()).or_insert(AfterDrain { retries_left, until }).until = until;
    }

    /// The retries that drains of nodes other than `node` have just left each Job.
    pub fn left_for(&self, view: &View, node: &NodeName) -> BTreeMap<Workload, usize> {
        let left =
            |job: &Workload| Some((job.clone(), self.left_after_other_drains(view, job, node)?));
        self.0.keys().filter_map(left).collect()
    }

    fn left_after_other_drains(
        &self,
        view: &View,
        job: &Workload,
        node: &NodeName,
    ) -> Option<usize> {
        let drains = self.0.get(job)?.iter();
        let recent = drains.filter(|(other, it)| *other != node && view.now.uptime < it.until);
        recent.map(|(_, drain)| drain.retries_left).min()
    }
}
