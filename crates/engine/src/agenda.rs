//! Which subjects are due, which wait for a reply, and which back off.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::protocol::{Action, Call, ReconcileKey};

/// What is known of a subject's latest call.
struct Attempt {
    call: Call,
    is_in_flight: bool,
    has_succeeded: bool,
    repeats: u32,
    not_before: Duration,
}

#[derive(Default)]
pub struct Agenda {
    due: BTreeSet<ReconcileKey>,
    alarms: BTreeSet<(Duration, ReconcileKey)>,
    alarm_of: BTreeMap<ReconcileKey, Duration>,
    /// Two per subject, so that reporting a failure in the status does not reset the back-off of what failed.
    attempts: BTreeMap<(ReconcileKey, Lane), Attempt>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Lane {
    Work,
    Status,
}

const LANES: [Lane; 2] = [Lane::Work, Lane::Status];

fn backoff(call: &Call, repeats: u32) -> Duration {
    let (first, longest) =
        if matches!(call.action, Action::Evict(..)) { (100, 10_000) } else { (250, 60_000) };
    Duration::from_millis((first << repeats.min(16)).min(longest))
}

impl Agenda {
    pub fn mark(&mut self, subject: ReconcileKey) {
        self.due.insert(subject);
    }

    /// Keeps the earlier of two alarms.
    pub fn wake(&mut self, subject: &ReconcileKey, at: Duration) {
        if self.alarm_of.get(subject).is_none_or(|set| at < *set) {
            if let Some(later) = self.alarm_of.insert(subject.clone(), at) {
                self.alarms.remove(&(later, subject.clone()));
            }
            self.alarms.insert((at, subject.clone()));
        }
    }

    pub fn next_alarm(&self) -> Option<Duration> {
        if self.due.is_empty() {
            self.alarms.first().map(|(at, _)| *at)
        } else {
            Some(Duration::ZERO)
        }
    }

    /// A subject that waits for a reply is left out: the reply makes it due.
    pub fn take_due(&mut self, uptime: Duration) -> BTreeSet<ReconcileKey> {
        while let Some((_, subject)) = self
            .alarms
            .first()
            .is_some_and(|(at, _)| *at <= uptime)
            .then(|| self.alarms.pop_first())
            .flatten()
        {
            self.alarm_of.remove(&subject);
            self.due.insert(subject);
        }
        let mut due = std::mem::take(&mut self.due);
        due.retain(|subject| {
            !LANES.iter().any(|lane| {
                self.attempts.get(&(subject.clone(), *lane)).is_some_and(|it| it.is_in_flight)
            })
        });
        due
    }

    /// Whether the call may go out now. If it must wait, an alarm is set.
    pub fn begin(&mut self, subject: &ReconcileKey, call: &Call, uptime: Duration) -> bool {
        let lane =
            if matches!(call.action, Action::PatchStatus(_)) { Lane::Status } else { Lane::Work };
        let key = (subject.clone(), lane);
        let same_step = |last: &&Attempt| {
            (&last.call.source, &last.call.key) == (&call.source, &call.key)
                && std::mem::discriminant(&last.call.action) == std::mem::discriminant(&call.action)
                && (!last.has_succeeded || last.call == *call)
        };
        let last = self.attempts.get(&key).filter(same_step);
        // A patch names the version that it changes. If it succeeded and is wanted again, the server drops its fields.
        if last.is_some_and(|last| {
            last.has_succeeded && matches!(call.action, Action::Patch(_) | Action::PatchStatus(_))
        }) {
            return false;
        }
        if let Some(at) = last.map(|last| last.not_before).filter(|at| uptime < *at) {
            self.wake(subject, at);
            return false;
        }
        let repeats = last.map_or(0, |last| last.repeats + 1);
        self.attempts.insert(
            key,
            Attempt {
                call: call.clone(),
                is_in_flight: true,
                has_succeeded: false,
                repeats,
                not_before: uptime,
            },
        );
        true
    }

    /// Returns the call that was in flight, and for how long.
    pub fn finish(
        &mut self,
        subject: &ReconcileKey,
        has_succeeded: bool,
        uptime: Duration,
    ) -> Option<(Call, Duration)> {
        self.mark(subject.clone());
        let range = (subject.clone(), Lane::Work)..=(subject.clone(), Lane::Status);
        let attempt = self
            .attempts
            .range_mut(range)
            .map(|(_, attempt)| attempt)
            .find(|attempt| attempt.is_in_flight)?;
        (attempt.is_in_flight, attempt.has_succeeded) = (false, has_succeeded);
        let began = std::mem::replace(
            &mut attempt.not_before,
            uptime + backoff(&attempt.call, attempt.repeats),
        );
        Some((attempt.call.clone(), uptime.saturating_sub(began)))
    }

    /// For a subject with nothing left to do.
    pub fn forget(&mut self, subject: &ReconcileKey) {
        LANES.iter().for_each(|lane| _ = self.attempts.remove(&(subject.clone(), *lane)));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use karpenter_capi_core::api::kind::Kind;

    #[test]
    fn failures_back_off_and_a_patch_that_changed_nothing_is_not_repeated() {
        let (subject, millis) = (ReconcileKey::Secret("s".into()), Duration::from_millis);
        let call = Call::new(Kind::Node, "n", Action::Patch(json!({})));
        let mut agenda = Agenda::default();
        let mut starts = Vec::new();
        for now in (0..2000).step_by(50).map(millis) {
            if agenda.begin(&subject, &call, now) {
                starts.push(now);
                agenda.mark(subject.clone());
                assert!(agenda.take_due(now).is_empty(), "due while in flight");
                agenda.finish(&subject, starts.len() == 3, now);
            }
        }
        assert_eq!(starts, [0, 250, 750].map(millis));
    }
}
