//! From when the timeouts of a launch count. They outlast a restart of the controller, but they start
//! again after a pause of the Cluster or an outage of an API server.

use std::time::Duration;

use jiff::Timestamp;
use karpenter_capi_core::{
    api::condition::stored_time,
    capi::NotReady,
    model::{duration::after, keys},
};
use serde_json::json;

use crate::{
    claim_context::ClaimContext,
    flow::{Flow, Yield, request},
};

/// A controller that has just started first does its own part, such as opening a held node.
const START_DELAY: Duration = Duration::from_secs(30);

/// The end of the last pause or outage during the stage whose condition this is. It is stored on the
/// claim, since the next controller could not know it. This yields during a pause.
pub fn resumed_at(cx: &ClaimContext, condition: &str) -> Flow<Timestamp> {
    let activity = &cx.view.activity;
    let active_since = activity.active_since().ok_or(Yield::Wait)?;
    let was_paused = cx.claim.status.conditions.has_reason(condition, NotReady::CLUSTER_PAUSED);
    let seen = if was_paused { Some(active_since) } else { activity.resumed_at };
    let metadata = &cx.claim.metadata;
    let stored = metadata.annotations.value(keys::TIMEOUTS_FROM).and_then(|it| it.parse().ok());
    let known = stored.unwrap_or(metadata.created());
    match seen.map(|time| stored_time(time).0) {
        Some(seen) if seen > known => request(cx.annotate(json!({keys::TIMEOUTS_FROM: seen}))),
        _ => Ok(known),
    }
}

/// Returns whether the deadline has come. If not, the claim is requeued for then.
pub fn is_overdue(cx: &mut ClaimContext, deadline: Timestamp) -> bool {
    let Some(active_since) = cx.view.activity.active_since() else { return false };
    let predates_us = cx.claim.metadata.created() < stored_time(active_since).0;
    cx.has_reached(if predates_us {
        deadline.max(after(active_since, START_DELAY))
    } else {
        deadline
    })
}
