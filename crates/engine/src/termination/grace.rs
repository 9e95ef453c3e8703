//! The deadline of a drain. The `terminationGracePeriod` runs only while we are able to drain.

use std::time::Duration;

use jiff::Timestamp;
use karpenter_capi_core::{
    api::condition::{ConditionStatus, ConditionUpdate, GRACE_PERIOD_PAUSED, stored_time},
    capi::NotReady,
    model::{
        duration::{Period, after},
        keys,
    },
    state::fact::Claim,
};
use serde_json::json;

use crate::{
    claim_context::ClaimContext,
    events::{EventReason, warning},
    flow::{Flow, request},
    termination::Termination,
    view::View,
};

/// A pause or an outage that has not been added to the stored deadline yet.
#[derive(Default)]
pub struct GracePause {
    began: Option<Timestamp>,
    /// This is worked out once, so that a write that is retried does not add the pause twice.
    new_deadline: Option<Timestamp>,
}

fn stored_deadline(claim: &Claim) -> Option<Timestamp> {
    claim.metadata.annotations.value(keys::TERMINATION_TIMESTAMP)?.parse().ok()
}

fn write_deadline(cx: &ClaimContext, deadline: Timestamp) -> Flow {
    request(cx.annotate(json!({keys::TERMINATION_TIMESTAMP: stored_time(deadline).0.to_string()})))
}

/// Stores the pause in a condition, so that it outlasts a restart.
pub fn store_grace_pause(cx: &mut ClaimContext, cause: &NotReady) {
    if stored_deadline(cx.claim).is_some() {
        cx.set(
            GRACE_PERIOD_PAUSED,
            ConditionUpdate::new(ConditionStatus::True, cause.reason, &cause.message),
        );
    }
}

impl Termination {
    /// No grace period runs from now until the engine is active again.
    pub fn pause_grace_periods(&mut self, view: &View) {
        for (name, claim) in
            view.index.claims.iter().filter(|(_, claim)| claim.metadata.is_deleting())
        {
            let pause = &mut self.state(name).grace;
            let has_added_last_pause =
                pause.new_deadline.take().is_some_and(|it| stored_deadline(claim) >= Some(it));
            if has_added_last_pause || pause.began.is_none() {
                pause.began = Some(view.now.wall);
            }
        }
    }

    /// This is also `None` while a pause has yet to be added to the deadline.
    pub(super) fn deadline_of(&self, claim: &Claim) -> Option<Timestamp> {
        let is_paused =
            self.departures.0.get(&claim.metadata.name).is_some_and(|it| it.grace.began.is_some())
                || claim.status.conditions.is_true(GRACE_PERIOD_PAUSED);
        if is_paused { None } else { stored_deadline(claim) }
    }

    /// Stores the deadline when the drain begins, and moves it back by each pause.
    pub(super) fn store_deadline(&mut self, cx: &mut ClaimContext) -> Flow {
        let now = cx.now();
        let grace = cx.claim.spec.termination_grace_period.as_ref().and_then(Period::length);
        let pause = &mut self.state(cx.name).grace;
        if !cx.claim.metadata.annotations.contains(keys::TERMINATION_TIMESTAMP) {
            *pause = GracePause::default();
            return grace.map_or(Ok(()), |grace| write_deadline(cx, after(now, grace)));
        }
        let Some(deadline) = stored_deadline(cx.claim) else {
            let key = keys::TERMINATION_TIMESTAMP;
            let message =
                format!("annotation {key} is not an RFC 3339 time, so the drain has no deadline");
            cx.emit(warning(EventReason::FailedTermination, message));
            return Ok(());
        };
        let conditions = &cx.claim.status.conditions;
        if let Some(paused_at) =
            [pause.began, conditions.true_since(GRACE_PERIOD_PAUSED)].into_iter().flatten().min()
        {
            // If no time was left, the pause may have begun long before a controller saw it.
            let left = Duration::try_from(deadline.duration_since(paused_at))
                .ok()
                .or(grace)
                .unwrap_or_default();
            let new_deadline = *pause.new_deadline.get_or_insert(stored_time(after(now, left)).0);
            if deadline < new_deadline {
                return write_deadline(cx, new_deadline);
            }
            cx.status.conditions.remove(GRACE_PERIOD_PAUSED);
            if conditions.get(GRACE_PERIOD_PAUSED).is_some() {
                cx.write_status()?;
            }
        }
        *pause = GracePause::default();
        let message = format!("All pods will be deleted by {deadline}");
        cx.emit_on_node(warning(EventReason::TerminationGracePeriodExpiring, message));
        Ok(())
    }
}
