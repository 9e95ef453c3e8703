//! The work queue: which objects are due, which wait for a reply, and which back off.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::protocol::{Action, Call, ReconcileKey};

/// The latest call that was made for an object.
struct Attempt {
    call: Call,
    state: AttemptState,
    repeats: u32,
    /// While the call is in flight, this is when it was sent. After that, it is when the call may be
    /// repeated.
    time: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum AttemptState {
    InFlight,
    Succeeded,
    Failed,
}

impl Attempt {
    /// Whether `call` repeats this attempt, so that it has to back off.
    fn is_repeated_by(&self, call: &Call) -> bool {
        self.call.source == call.source
            && self.call.key == call.key
            && std::mem::discriminant(&self.call.action) == std::mem::discriminant(&call.action)
            && (self.state != AttemptState::Succeeded || self.call == *call)
    }
}

/// An object has two attempts, so that reporting a failure in its status does not reset the back-off
/// of the call that failed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Lane {
    Work,
    Status,
}

fn lanes_of(key: &ReconcileKey) -> std::ops::RangeInclusive<(ReconcileKey, Lane)> {
    (key.clone(), Lane::Work)..=(key.clone(), Lane::Status)
}

fn backoff(call: &Call, repeats: u32) -> Duration {
    let is_eviction = matches!(call.action, Action::Evict(..));
    let (first, longest) = if is_eviction { (100, 10_000) } else { (250, 60_000) };
    Duration::from_millis((first << repeats.min(16)).min(longest))
}

/// All times are uptimes.
#[derive(Default)]
pub struct WorkQueue {
    due: BTreeSet<ReconcileKey>,
    alarms: BTreeSet<(Duration, ReconcileKey)>,
    alarm_of: BTreeMap<ReconcileKey, Duration>,
    attempts: BTreeMap<(ReconcileKey, Lane), Attempt>,
}

impl WorkQueue {
    pub fn enqueue(&mut self, key: ReconcileKey) {
        self.due.insert(key);
    }

    /// If the object has an alarm already, the earlier one stays.
    pub fn requeue_at(&mut self, key: &ReconcileKey, at: Duration) {
        if self.alarm_of.get(key).is_some_and(|set| *set <= at) {
            return;
        }
        if let Some(later) = self.alarm_of.insert(key.clone(), at) {
            self.alarms.remove(&(later, key.clone()));
        }
        self.alarms.insert((at, key.clone()));
    }

    pub fn next_alarm(&self) -> Option<Duration> {
        if !self.due.is_empty() {
            return Some(Duration::ZERO);
        }
        self.alarms.first().map(|(at, _)| *at)
    }

    /// An object that waits for a reply is left out, since the reply enqueues it.
    pub fn take_due(&mut self, uptime: Duration) -> BTreeSet<ReconcileKey> {
        while self.alarms.first().is_some_and(|(at, _)| *at <= uptime)
            && let Some((_, key)) = self.alarms.pop_first()
        {
            self.alarm_of.remove(&key);
            self.due.insert(key);
        }
        let mut due = std::mem::take(&mut self.due);
        due.retain(|key| {
            self.attempts.range(lanes_of(key)).all(|(_, it)| it.state != AttemptState::InFlight)
        });
        due
    }

    /// Returns whether the call may go out now. If it has to back off, an alarm is set.
    pub fn begin(&mut self, key: &ReconcileKey, call: &Call, uptime: Duration) -> bool {
        let is_status = matches!(call.action, Action::PatchStatus(_));
        let slot = (key.clone(), if is_status { Lane::Status } else { Lane::Work });
        let mut repeats = 0;
        if let Some(last) = self.attempts.get(&slot).filter(|last| last.is_repeated_by(call)) {
            // A patch names the version that it changes. If the same patch succeeded and is wanted
            // again, the server drops its fields, and repeating it would never end.
            let is_patch = is_status || matches!(call.action, Action::Patch(_));
            if is_patch && last.state == AttemptState::Succeeded {
                return false;
            }
            let retry_at = last.time;
            repeats = last.repeats + 1;
            if uptime < retry_at {
                self.requeue_at(key, retry_at);
                return false;
            }
        }
        let state = AttemptState::InFlight;
        self.attempts.insert(slot, Attempt { call: call.clone(), state, repeats, time: uptime });
        true
    }

    /// Returns the call that was in flight, and for how long it was.
    pub fn finish(
        &mut self,
        key: &ReconcileKey,
        has_succeeded: bool,
        uptime: Duration,
    ) -> Option<(Call, Duration)> {
        self.enqueue(key.clone());
        let mut attempts = self.attempts.range_mut(lanes_of(key)).map(|(_, attempt)| attempt);
        let attempt = attempts.find(|attempt| attempt.state == AttemptState::InFlight)?;
        let took = uptime.saturating_sub(attempt.time);
        attempt.state = if has_succeeded { AttemptState::Succeeded } else { AttemptState::Failed };
        attempt.time = uptime + backoff(&attempt.call, attempt.repeats);
        Some((attempt.call.clone(), took))
    }

    /// Keeps the object's failed calls from being repeated before `uptime`.
    pub fn hold_back(&mut self, key: &ReconcileKey, uptime: Duration) {
        for (_, attempt) in self.attempts.range_mut(lanes_of(key)) {
            if attempt.state == AttemptState::Failed {
                attempt.time = attempt.time.max(uptime);
            }
        }
    }

    /// Resets the back-off of an object that has nothing left to do.
    pub fn forget(&mut self, key: &ReconcileKey) {
        for lane in [Lane::Work, Lane::Status] {
            self.attempts.remove(&(key.clone(), lane));
        }
    }
}

#[cfg(test)]
mod tests {
    use karpenter_capi_core::api::kind::Kind;
    use serde_json::json;

    use super::*;

    #[test]
    fn failures_back_off_and_a_patch_that_changed_nothing_is_not_repeated() {
        let key = ReconcileKey::Secret("s".into());
        let call = Call::new(Kind::Node, "n", Action::Patch(json!({})));
        let mut queue = WorkQueue::default();
        let mut starts = Vec::new();
        for now in (0..2000).step_by(50).map(Duration::from_millis) {
            if queue.begin(&key, &call, now) {
                starts.push(now);
                queue.enqueue(key.clone());
                assert!(queue.take_due(now).is_empty(), "due while in flight");
                queue.finish(&key, starts.len() == 3, now);
            }
        }
        assert_eq!(starts, [0, 250, 750].map(Duration::from_millis));
    }
}
