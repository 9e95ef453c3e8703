//! The conditions `Drifted` and `Consolidatable`, from which disruption picks its candidates.

use std::time::Duration;

use jiff::Timestamp;
use karpenter_capi_core::{
    api::condition::{
        CONSOLIDATABLE, ConditionStatus, ConditionUpdate, DRIFTED, INITIALIZED, stored_time,
    },
    model::{duration::after, labels::Labels},
};
use karpenter_capi_planner::disrupt::drift::{self, Drift, DriftCheck};

use crate::claim_context::ClaimContext;

/// `lastPodEventTime` is written at most this often.
const POD_EVENT_INTERVAL: Duration = Duration::from_secs(10);

/// Sets `Drifted`. Returns the annotations that would bring the claim's records up to date.
pub fn update_drifted(cx: &mut ClaimContext) -> Labels {
    if cx.view.is_resolving() {
        return Labels::default();
    }
    match drift::check(&cx.view.index, cx.claim, cx.now()) {
        DriftCheck::Current(records) => {
            cx.status.conditions.remove(DRIFTED);
            cx.requeue_at(drift::catalog_counts_from(cx.claim));
            return records;
        }
        DriftCheck::Drifted(Drift { reason, message }) => {
            cx.set(DRIFTED, ConditionUpdate::new(ConditionStatus::True, reason, message));
        }
        DriftCheck::Unknown => {}
    }
    Labels::default()
}

/// Sets `lastPodEventTime` and `Consolidatable`. `seen` is when a pod last came or went.
pub fn update_consolidatable(cx: &mut ClaimContext, seen: Option<Timestamp>) {
    let Some(pool) = cx.view.index.pool_of(cx.claim) else { return };
    let stored = cx.status.last_pod_event_time.as_ref().map(|time| time.0);
    let latest = seen.map(|time| stored_time(time).0).max(stored);
    if latest > stored && stored.is_none_or(|it| cx.has_reached(after(it, POD_EVENT_INTERVAL))) {
        cx.status.last_pod_event_time = latest.map(stored_time);
    }
    let quiet_since = latest.or(cx.status.conditions.true_since(INITIALIZED)).unwrap_or(cx.now());
    if pool.spec.replicas.is_none()
        && let Some(wait) = pool.spec.disruption.consolidate_after.length()
        && cx.has_reached(after(quiet_since, wait))
    {
        cx.set_true(CONSOLIDATABLE);
    } else {
        cx.status.conditions.remove(CONSOLIDATABLE);
    }
}
