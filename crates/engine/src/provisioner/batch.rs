//! When the next plan for pending pods is made. All times are uptimes.

use std::time::Duration;

use crate::settings::Settings;

/// How often pods that are still pending are planned again.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// kube-scheduler counts as done with new nodes once it has bound no pod for this long.
const SCHEDULER_IDLE: Duration = Duration::from_secs(3);
const MAX_SCHEDULER_WAIT: Duration = Duration::from_secs(120);
/// How long a newly pending pod waits for kube-scheduler to finish with other pods.
const MAX_SCHEDULER_WAIT_FOR_NEW_POD: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
struct Window {
    opened: Duration,
    extended: Duration,
}

/// While kube-scheduler fills nodes that have just opened, a plan would launch nodes for pods that
/// are about to fit.
#[derive(Clone, Copy)]
struct SchedulerWait {
    deadline: Duration,
    last_binding: Duration,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Planning {
    #[default]
    Idle,
    Running,
    /// The running plan rests on something that has since proved wrong.
    Outdated,
}

#[derive(Default)]
pub struct Batch {
    window: Option<Window>,
    scheduler_wait: Option<SchedulerWait>,
    retry_at: Option<Duration>,
    closes_at_once: bool,
    /// The next batch does not close before this, unless it closes at once.
    gathers_until: Duration,
    /// When kube-scheduler last bound a pod that had been pending.
    last_binding: Option<Duration>,
    planning: Planning,
    unschedulable_pods: usize,
}

impl Batch {
    /// Opens the batch, or keeps it open for longer.
    pub fn trigger(&mut self, uptime: Duration) {
        self.window.get_or_insert(Window { opened: uptime, extended: uptime }).extended = uptime;
    }

    /// Skips the batching window, for pods whose node is about to be lost.
    pub fn close_at_once(&mut self) {
        self.closes_at_once = true;
    }

    pub(super) fn gather_until(&mut self, uptime: Duration) {
        self.gathers_until = uptime;
    }

    pub fn await_scheduler(&mut self, uptime: Duration) {
        let wait = SchedulerWait { deadline: uptime + MAX_SCHEDULER_WAIT, last_binding: uptime };
        self.scheduler_wait.get_or_insert(wait).last_binding = uptime;
        self.trigger(uptime);
    }

    pub fn awaits_scheduler(&self) -> bool {
        self.scheduler_wait.is_some()
    }

    pub(super) fn note_pending_pod(&mut self, uptime: Duration) {
        if let Some(wait) = &mut self.scheduler_wait {
            wait.deadline = wait.deadline.min(uptime + MAX_SCHEDULER_WAIT_FOR_NEW_POD);
        }
        self.trigger(uptime);
    }

    pub(super) fn is_scheduler_busy(&self, uptime: Duration) -> bool {
        self.last_binding.is_some_and(|last| uptime < last + RETRY_INTERVAL)
    }

    pub(super) fn note_binding(&mut self, uptime: Duration) {
        self.last_binding = Some(uptime);
        if let Some(wait) = &mut self.scheduler_wait {
            wait.last_binding = uptime;
        }
    }

    pub fn next_alarm(&self, settings: &Settings) -> Option<Duration> {
        if self.planning != Planning::Idle {
            return None;
        }
        if self.closes_at_once {
            return Some(Duration::ZERO);
        }
        let due = match self.window {
            Some(Window { opened, extended }) => opened
                .saturating_add(settings.batch_max)
                .min(extended.saturating_add(settings.batch_idle)),
            None => self.retry_at?,
        };
        let due = due.max(self.gathers_until);
        let Some(wait) = self.scheduler_wait else { return Some(due) };
        Some(due.max(wait.deadline.min(wait.last_binding + SCHEDULER_IDLE)))
    }

    pub(super) fn close(&mut self) {
        *self = Self { last_binding: self.last_binding, ..Self::default() };
    }

    pub(super) fn retry_later(&mut self, uptime: Duration) {
        self.retry_at.get_or_insert(uptime + RETRY_INTERVAL);
    }

    pub(super) fn start_planning(&mut self) {
        self.planning = Planning::Running;
    }

    pub fn discard_plan(&mut self) {
        if self.planning == Planning::Running {
            self.planning = Planning::Outdated;
        }
    }

    pub(super) fn is_plan_outdated(&self) -> bool {
        self.planning == Planning::Outdated
    }

    pub fn finish(&mut self, unschedulable_pods: usize) {
        self.planning = Planning::Idle;
        self.unschedulable_pods = unschedulable_pods;
    }

    /// How many pods the last plan could not place.
    pub fn unschedulable_pods(&self) -> usize {
        self.unschedulable_pods
    }
}
