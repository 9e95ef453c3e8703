//! Status conditions.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::Text;

pub const READY: &str = "Ready";
pub const VALIDATION_SUCCEEDED: &str = "ValidationSucceeded";
pub const NODE_CLASS_READY: &str = "NodeClassReady";
pub const NODE_REGISTRATION_HEALTHY: &str = "NodeRegistrationHealthy";
pub const WATCHES_HEALTHY: &str = "WatchesHealthy";
pub const NODES_JOIN: &str = "NodesJoin";
pub const LAUNCHED: &str = "Launched";
pub const REGISTERED: &str = "Registered";
pub const INITIALIZED: &str = "Initialized";
pub const CONSOLIDATABLE: &str = "Consolidatable";
pub const DRIFTED: &str = "Drifted";
pub const ROLLOUT_HEALTHY: &str = "RolloutHealthy";
pub const EXPECTING_PODS: &str = "ExpectingPods";
pub const READY_FOR_PROVISIONING: &str = "ReadyForProvisioning";
pub const PROVISIONING: &str = "Provisioning";
pub const DISRUPTION_REASON: &str = "DisruptionReason";
pub const DRAINED: &str = "Drained";
pub const VOLUMES_DETACHED: &str = "VolumesDetached";
pub const INSTANCE_TERMINATING: &str = "InstanceTerminating";
pub const CONSISTENT_STATE_FOUND: &str = "ConsistentStateFound";
pub const REPAIR_DEFERRED: &str = "RepairDeferred";
pub const GRACE_PERIOD_PAUSED: &str = "GracePeriodPaused";

/// The reasons of `DisruptionReason` for a node that is going whatever protects its pods.
pub const INTERRUPTED: &str = "Interrupted";
pub const UNHEALTHY: &str = "Unhealthy";
/// The reasons of `DisruptionReason` for a node that its pool no longer wants.
pub const POOL_DELETED: &str = "NodePoolDeleted";
pub const SCALED_DOWN: &str = "ScaledDown";
/// The reasons for which `RolloutHealthy` is False.
pub const REPLACEMENT_FAILED: &str = "ReplacementFailed";
pub const PODS_NOT_BACK: &str = "EvictedPodsNotBack";

const MAX_MESSAGE_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ConditionStatus {
    True,
    False,
    #[default]
    Unknown,
}

impl std::fmt::Display for ConditionStatus {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(match self {
            Self::True => "True",
            Self::False => "False",
            Self::Unknown => "Unknown",
        })
    }
}

impl ConditionStatus {
    pub fn of(text: &str) -> Self {
        match text {
            "True" => Self::True,
            "False" => Self::False,
            _ => Self::Unknown,
        }
    }
}

/// One aspect of an object's state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The aspect, in CamelCase.
    #[serde(rename = "type")]
    #[schemars(with = "String", length(max = 316))]
    pub type_: Text,
    /// Whether it holds.
    pub status: ConditionStatus,
    /// Why, in CamelCase.
    #[serde(default, skip_serializing_if = "str::is_empty")]
    #[schemars(with = "String", length(max = 1024))]
    pub reason: Text,
    /// Why, in words.
    #[serde(default)]
    #[schemars(length(max = 32768))]
    pub message: String,
    /// When `status` last changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_transition_time: Option<Time>,
    /// The generation of the object that was judged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}

/// A condition's status, reason and message. `Conditions::set` adds the time and the generation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConditionUpdate {
    pub status: ConditionStatus,
    pub reason: Text,
    pub message: String,
}

impl ConditionUpdate {
    pub fn new(status: ConditionStatus, reason: &str, message: impl ToString) -> Self {
        let mut message = message.to_string();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self { status, reason: reason.into(), message }
    }

    pub fn holds(reason: &str) -> Self {
        Self::new(ConditionStatus::True, reason, "")
    }

    pub fn fails(reason: &str, message: impl ToString) -> Self {
        Self::new(ConditionStatus::False, reason, message)
    }

    pub fn pending(reason: &str, message: impl ToString) -> Self {
        Self::new(ConditionStatus::Unknown, reason, message)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Conditions(
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    Vec<Condition>,
);

impl Conditions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, type_: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.type_ == type_)
    }

    pub fn is_true(&self, type_: &str) -> bool {
        self.get(type_).is_some_and(|condition| condition.status == ConditionStatus::True)
    }

    pub fn has_reason(&self, type_: &str, reason: &str) -> bool {
        self.get(type_).is_some_and(|condition| condition.reason == reason)
    }

    pub fn changed_at(&self, type_: &str) -> Option<Timestamp> {
        Some(self.get(type_)?.last_transition_time.as_ref()?.0)
    }

    pub fn true_since(&self, type_: &str) -> Option<Timestamp> {
        if self.is_true(type_) { self.changed_at(type_) } else { None }
    }

    /// Adds or replaces a condition. Its transition time changes only when its status does.
    pub fn set(&mut self, type_: &str, update: ConditionUpdate, generation: i64, now: Timestamp) {
        let since = match self.get(type_) {
            Some(Condition { status, last_transition_time: Some(since), .. })
                if *status == update.status =>
            {
                since.clone()
            }
            _ => stored_time(now),
        };
        let condition = Condition {
            type_: type_.into(),
            status: update.status,
            reason: update.reason,
            message: update.message,
            last_transition_time: Some(since),
            observed_generation: Some(generation),
        };
        match self.0.iter_mut().find(|existing| existing.type_ == type_) {
            Some(existing) => *existing = condition,
            None => self.0.push(condition),
        }
    }

    pub fn remove(&mut self, type_: &str) {
        self.0.retain(|condition| condition.type_ != type_);
    }

    /// Sets `Ready` from the conditions of these types. It copies the first that is False, or else
    /// the first that is Unknown. With neither, it is True.
    pub fn summarize(&mut self, types: &[&str], generation: i64, now: Timestamp) {
        let first = |status| {
            let mut conditions = types.iter().filter_map(|type_| self.get(type_));
            conditions.find(|condition| condition.status == status)
        };
        let update = match first(ConditionStatus::False).or_else(|| first(ConditionStatus::Unknown))
        {
            Some(cause) => ConditionUpdate::new(cause.status, &cause.reason, &cause.message),
            None => ConditionUpdate::holds(READY),
        };
        self.set(READY, update, generation, now);
    }
}

/// Truncates a time to whole seconds, which is all that the API server keeps.
pub fn stored_time(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}
