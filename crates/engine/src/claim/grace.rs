//! The deadline of a drain. The `terminationGracePeriod` runs only while we are able to drain.

use std::time::Duration;

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{
        condition::{ConditionUpdate, GRACE_PERIOD_PAUSED, Truth, stored_time},
        kind::Kind,
    },
    capi::NotReady,
    model::{
        duration::{Period, after},
        keys,
    },
    state::fact::Claim,
};
use serde_json::json;

use super::Pass;
use crate::{
    Engine, Step,
    protocol::{Call, Severity},
};

/// A pause or an outage that has not been added to a stored deadline yet.
#[derive(Default)]
pub struct Pause {
    began: Option<Timestamp>,
    /// Worked out once, so that a write that is tried again does not add the pause twice.
    new_deadline: Option<Timestamp>,
}

fn stored_deadline(claim: &Claim) -> Option<Timestamp> {
    claim.metadata.annotations.value(keys::TERMINATION_TIMESTAMP)?.parse().ok()
}

impl Pause {
    pub fn pause(&mut self, claim: &Claim, now: Timestamp) {
        // The last pause has been added, though its note may still stand.
        if self.new_deadline.take().is_some_and(|new| stored_deadline(claim) >= Some(new)) {
            self.began = None;
        }
        self.began.get_or_insert(now);
    }
}

impl Engine {
    /// `None` also while a pause has yet to be added.
    pub(crate) fn deadline_of(&self, claim: &Claim) -> Option<Timestamp> {
        let is_paused = self
            .claims
            .get(claim.metadata.name.as_str())
            .is_some_and(|memo| memo.grace.began.is_some())
            || claim.status.conditions.is_true(GRACE_PERIOD_PAUSED);
        if is_paused { None } else { stored_deadline(claim) }
    }
}

impl Pass<'_> {
    /// It is stored, so as to outlast a restart.
    pub(super) fn pause_grace_period(&mut self, not_ready: &NotReady) {
        if stored_deadline(&self.claim).is_some() {
            self.set(
                GRACE_PERIOD_PAUSED,
                ConditionUpdate::new(Truth::True, not_ready.reason, &not_ready.message),
            );
        }
    }

    /// Stores the deadline when the drain begins, and moves it back by each pause.
    pub(super) fn keep_deadline(&mut self) -> Step {
        let now = self.engine.now.wall;
        let grace = self.claim.spec.termination_grace_period.as_ref().and_then(Period::length);
        if !self.claim.metadata.annotations.contains(keys::TERMINATION_TIMESTAMP) {
            self.memo().grace = Pause::default();
            return grace.map_or(Ok(()), |grace| self.store_deadline(after(now, grace)));
        }
        let Some(deadline) = stored_deadline(&self.claim) else {
            let key = keys::TERMINATION_TIMESTAMP;
            let message =
                format!("annotation {key} is not an RFC 3339 time, so the drain has no deadline");
            self.tell(Severity::Warning, "FailedTermination", message);
            return Ok(());
        };
        let pauses =
            [self.memo().grace.began, self.claim.status.conditions.true_since(GRACE_PERIOD_PAUSED)];
        if let Some(paused) = pauses.into_iter().flatten().min() {
            // If nothing was left, the pause may have begun long before a controller saw it.
            let left = Duration::try_from(deadline.duration_since(paused))
                .ok()
                .or(grace)
                .unwrap_or_default();
            let new_deadline =
                *self.memo().grace.new_deadline.get_or_insert(stored_time(after(now, left)).0);
            if deadline < new_deadline {
                return self.store_deadline(new_deadline);
            }
            self.status.conditions.remove(GRACE_PERIOD_PAUSED);
            if self.claim.status.conditions.get(GRACE_PERIOD_PAUSED).is_some() {
                self.write_status()?;
            }
        }
        self.memo().grace = Pause::default();
        let message = format!("All pods will be deleted by {deadline}");
        self.tell_node(Severity::Warning, "TerminationGracePeriodExpiring", message);
        Ok(())
    }

    fn store_deadline(&self, deadline: Timestamp) -> Step {
        let annotations = json!({keys::TERMINATION_TIMESTAMP: stored_time(deadline).0.to_string()});
        Err(Call::annotate(Kind::NodeClaim, &self.claim.metadata, annotations).into())
    }
}
