//! Giving the successors of pods that are hard to place a head start.
//!
//! A move's plan counts on their reaching kube-scheduler first. Evicting their pods first is not enough,
//! since each workload's controller makes successors at its own pace. An easier pod could then take the
//! only room that suits a harder one, which would be down until a new node has booted.

use std::time::Duration;

use karpenter_capi_core::{
    model::{names::NamespacedName, pod::Difficulty},
    state::pod::PodRow,
};

use super::{Termination, gate::is_voluntary};
use crate::{claim_context::ClaimContext, view::View};

/// A successor gets this long to be created.
const MIN_HEAD_START: Duration = Duration::from_secs(1);
/// It then gets until kube-scheduler has tried it, but no longer than this in all.
const MAX_HEAD_START: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(250);

/// The last pod that a drain has asked to go.
pub(super) struct LastEvicted {
    pod: NamespacedName,
    difficulty: Difficulty,
    /// When its eviction was asked for, or else answered.
    uptime: Duration,
}

impl Termination {
    pub(super) fn begin_head_start(
        &mut self,
        cx: &ClaimContext,
        key: &NamespacedName,
        pod: &PodRow,
    ) {
        self.state(cx.name).last_evicted = Some(LastEvicted {
            pod: key.clone(),
            difficulty: pod.shape.difficulty(),
            uptime: cx.view.now.uptime,
        });
    }

    pub(super) fn note_eviction_answered(
        &mut self,
        view: &View,
        claim: &str,
        key: &NamespacedName,
    ) {
        let last = self.departures.0.get_mut(claim).and_then(|it| it.last_evicted.as_mut());
        if let Some(last) = last.filter(|it| it.pod == *key) {
            last.uptime = view.now.uptime;
        }
    }

    /// Whether the pod must wait for a harder one's successor.
    pub(super) fn must_yield(&self, cx: &mut ClaimContext, pod: &PodRow) -> bool {
        if !is_voluntary(cx.claim) || !pod.is_reschedulable() {
            return false;
        }
        let last = self.departures.0.get(cx.name).and_then(|it| it.last_evicted.as_ref());
        let Some(last) = last.filter(|it| it.difficulty > pod.shape.difficulty()) else {
            return false;
        };
        let waited = cx.view.now.uptime.saturating_sub(last.uptime);
        let is_untried =
            || cx.view.index.untried_pods().any(|(_, it)| it.shape.difficulty() >= last.difficulty);
        let must_wait = waited < MIN_HEAD_START
            || waited < MAX_HEAD_START && (self.awaits_answer(&last.pod) || is_untried());
        if must_wait {
            cx.out.requeue_after(cx.view, cx.key, POLL);
        }
        must_wait
    }
}
