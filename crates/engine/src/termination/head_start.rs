//! Giving the successors of pods that are hard to place a head start.
//!
//! A move's plan counts on their reaching kube-scheduler first. Evicting their pods first is not enough,
//! since each workload's controller makes successors at its own pace. An easier pod could then take the
//! only room that suits a harder one, which would be down until a new node has booted.

use std::time::Duration;

use karpenter_capi_core::{model::pod::Difficulty, state::pod::PodRow};

use super::{Termination, gate::is_voluntary};
use crate::claim_context::ClaimContext;

/// A successor gets this long to be created.
const MIN_HEAD_START: Duration = Duration::from_secs(1);
/// It then gets until kube-scheduler has tried it, but no longer than this in all.
const MAX_HEAD_START: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(250);

/// The last pod that was evicted from a node.
#[derive(Clone, Copy)]
pub(super) struct LastEvicted {
    pub difficulty: Difficulty,
    pub uptime: Duration,
}

impl Termination {
    /// Whether the pod must wait for a harder one's successor. `under_way` is the hardest pod whose
    /// eviction has no answer yet.
    pub(super) fn must_yield(
        &self,
        cx: &mut ClaimContext,
        pod: &PodRow,
        under_way: Option<Difficulty>,
    ) -> bool {
        if !is_voluntary(cx.claim) || !pod.is_reschedulable() {
            return false;
        }
        let own = pod.shape.difficulty();
        if under_way > Some(own) {
            return true;
        }
        let last = self.departures.0.get(cx.name).and_then(|it| it.last_evicted);
        let Some(last) = last.filter(|it| it.difficulty > own) else { return false };
        let waited = cx.view.now.uptime.saturating_sub(last.uptime);
        let is_untried =
            || cx.view.index.untried_pods().any(|it| it.shape.difficulty() >= last.difficulty);
        let must_wait = waited < MIN_HEAD_START || waited < MAX_HEAD_START && is_untried();
        if must_wait {
            cx.out.requeue_after(cx.view, cx.key, POLL);
        }
        must_wait
    }
}
