//! Kubernetes events, and keeping them from repeating.

use std::{collections::HashMap, fmt, time::Duration};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{kind::Kind, meta::Meta},
    model::{
        keys,
        names::{NamespacedName, Uid, digest},
    },
    state::pod::{DoNotDisrupt, PodRow},
};
use karpenter_capi_planner::disrupt::Reason;
use serde::Serialize;

/// `Nominated` events are limited to one in this time, after a first burst.
const NOMINATION_INTERVAL: Duration = Duration::from_millis(200);
const NOMINATION_BURST: u32 = 10;

macro_rules! event_reasons {
    ($($reason:ident,)*) => {
        /// An event's `reason`. Users' alerts match on these names, so they never change.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
        pub enum EventReason { $($reason,)* }

        impl EventReason {
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$reason => stringify!($reason),)* }
            }
        }
    };
}

event_reasons! {
    AwaitingVolumeDetachment,
    BlueprintWarning,
    CommitmentExpiring,
    ConsolidationApproved,
    ConsolidationCandidate,
    ConsolidationRejected,
    DeletionBlocked,
    DeletionStuck,
    Disrupted,
    DisruptionBlocked,
    DisruptionLaunching,
    DisruptionTerminating,
    DisruptionWaitingReadiness,
    DoNotDisruptGracePeriodElapsed,
    DoNotDisruptUntil,
    Evicted,
    FailedConsistencyCheck,
    FailedDraining,
    FailedScaling,
    FailedScheduling,
    FailedTermination,
    Inherited,
    InsufficientCapacityError,
    InvalidAnnotation,
    InvalidDoNotDisruptAnnotation,
    NoCompatibleInstanceTypes,
    NodeKept,
    NodeRepairBlocked,
    Nominated,
    StartTimedOut,
    StartingSuccessor,
    TerminationGracePeriodExpiring,
    Unconsolidatable,
    Unreadable,
    UnregisteredTaintMissing,
    WaitingOnNodeClaimTermination,
}

impl EventReason {
    /// How long the same message is not repeated on the same object.
    fn repeat_interval(self) -> Duration {
        Duration::from_mins(match self {
            Self::FailedScheduling => 5,
            Self::NodeRepairBlocked | Self::FailedScaling => 15,
            _ => 2,
        })
    }
}

impl fmt::Display for EventReason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Severity {
    Normal,
    Warning,
}

#[derive(Clone, Debug)]
pub struct Event {
    pub kind: Kind,
    pub key: NamespacedName,
    pub uid: Uid,
    pub severity: Severity,
    pub reason: EventReason,
    pub message: String,
}

/// An event that is not tied to an object yet.
#[derive(Clone)]
pub struct Note {
    severity: Severity,
    reason: EventReason,
    message: String,
}

pub fn normal(reason: EventReason, message: impl ToString) -> Note {
    Note { severity: Severity::Normal, reason, message: message.to_string() }
}

pub fn warning(reason: EventReason, message: impl ToString) -> Note {
    Note { severity: Severity::Warning, reason, message: message.to_string() }
}

impl Note {
    pub fn on(self, kind: Kind, object: &Meta) -> Event {
        let Self { severity, reason, message } = self;
        let key = object.namespaced_name();
        Event { kind, key, uid: object.uid.clone(), severity, reason, message }
    }

    pub fn on_pod(self, key: &NamespacedName, uid: &Uid) -> Event {
        let Self { severity, reason, message } = self;
        Event { kind: Kind::Pod, key: key.clone(), uid: uid.clone(), severity, reason, message }
    }
}

/// Tells a pod what its `do-not-disrupt` annotation means, unless the annotation is a plain `true`.
pub fn do_not_disrupt_note(pod: &PodRow, now: Timestamp) -> Option<Note> {
    if pod.deleted.is_some() {
        return None;
    }
    let key = keys::DO_NOT_DISRUPT;
    Some(match pod.do_not_disrupt {
        DoNotDisrupt::None => return None,
        DoNotDisrupt::Until(end) if end == Timestamp::MAX => return None,
        DoNotDisrupt::Until(end) if now < end => {
            normal(EventReason::DoNotDisruptUntil, format!("{key} protects the pod until {end}"))
        }
        DoNotDisrupt::Until(end) => normal(
            EventReason::DoNotDisruptGracePeriodElapsed,
            format!("{key} stopped protecting the pod at {end}"),
        ),
        DoNotDisrupt::Invalid => warning(
            EventReason::InvalidDoNotDisruptAnnotation,
            format!("{key} must be \"true\" or a duration such as 30m; it protects nothing"),
        ),
    })
}

/// The last messages about why one node stays. These are emitted only when they change, so that a
/// cluster at rest gets no writes.
#[derive(Default)]
pub struct LastEvents(Vec<((EventReason, Reason), u64)>);

impl LastEvents {
    /// Figures shift with every pod, so a message that differs only in its digits is not new.
    pub fn is_new(&mut self, note: &Note, disruption: Reason) -> bool {
        let key = (note.reason, disruption);
        let words: Vec<_> = note.message.bytes().filter(|byte| !byte.is_ascii_digit()).collect();
        let entry = (key, digest(&words));
        let is_new = !self.0.contains(&entry);
        self.0.retain(|(other, _)| *other != key);
        self.0.push(entry);
        is_new
    }

    pub fn forget(&mut self, reason: EventReason) {
        self.0.retain(|((other, _), _)| *other != reason);
    }
}

#[derive(Default)]
pub struct EventDeduper {
    /// For each object and reason, a digest of the last message and when it may be repeated.
    recent: HashMap<(Uid, EventReason), (u64, Duration)>,
    /// This runs ahead of the uptime by one interval for each recent `Nominated` event.
    nominations_until: Duration,
}

impl EventDeduper {
    pub fn admit(&mut self, event: &Event, uptime: Duration) -> bool {
        let key = (event.uid.clone(), event.reason);
        let message = digest(event.message.as_bytes());
        if self.recent.get(&key).is_some_and(|(last, until)| *last == message && uptime < *until) {
            return false;
        }
        if event.reason == EventReason::Nominated {
            if self.nominations_until >= uptime + NOMINATION_INTERVAL * NOMINATION_BURST {
                return false;
            }
            self.nominations_until = self.nominations_until.max(uptime) + NOMINATION_INTERVAL;
        }
        self.recent.insert(key, (message, uptime + event.reason.repeat_interval()));
        true
    }

    pub fn prune(&mut self, uptime: Duration) {
        self.recent.retain(|_, (_, until)| uptime < *until);
        self.recent.shrink_to(self.recent.len() * 2);
    }
}
