//! The parts of a NodeClass that say when a node is broken, or about to be taken away.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{condition::ConditionStatus, schema::FINITE_PERIOD};
use crate::model::duration::Period;

const DEFAULT_TOLERATION: Duration = Duration::from_secs(10 * 60);
const DEFAULT_INTERRUPTION_CONDITION: &str = "PreemptionScheduled";
const DEFAULT_INTERRUPTION_TAINTS: [&str; 2] =
    ["remediator.kubernetes.azure.com/unschedulable", "aks-node-termination-handler/preempt"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Repair {
    /// The states in which a node is broken. Unset, they are Ready False and Ready Unknown, each for 10m.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 50))]
    pub conditions: Option<Vec<RepairPolicy>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RepairPolicy {
    /// The type of the Node's condition.
    #[serde(rename = "type")]
    #[schemars(length(min = 1, max = 316))]
    pub type_: String,
    /// Its status.
    pub status: ConditionStatus,
    /// How long it must have lasted; 10m if unset.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = FINITE_PERIOD))]
    pub toleration: Option<Period>,
}

impl RepairPolicy {
    pub fn tolerated_for(&self) -> Duration {
        match &self.toleration {
            Some(toleration) => toleration.length().unwrap_or(Duration::MAX),
            None => DEFAULT_TOLERATION,
        }
    }
}

impl Repair {
    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn repair_policies(&self) -> Vec<RepairPolicy> {
        if let Some(conditions) = &self.conditions {
            return conditions.clone();
        }
        let not_ready = |status| RepairPolicy { type_: "Ready".into(), status, toleration: None };
        vec![not_ready(ConditionStatus::False), not_ready(ConditionStatus::Unknown)]
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Interruption {
    /// Node conditions that give notice when they are True. Unset, it is PreemptionScheduled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 50))]
    pub conditions: Option<Vec<String>>,
    /// Keys of taints that give notice. Unset, they are remediator.kubernetes.azure.com/unschedulable and
    /// aks-node-termination-handler/preempt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 50))]
    pub taints: Option<Vec<String>>,
}

impl Interruption {
    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether a Node condition of this type gives notice of an interruption.
    pub fn is_signaled_by_condition(&self, type_: &str) -> bool {
        match &self.conditions {
            Some(conditions) => conditions.iter().any(|listed| listed == type_),
            None => type_ == DEFAULT_INTERRUPTION_CONDITION,
        }
    }

    /// Whether a taint with this key gives notice of an interruption.
    pub fn is_signaled_by_taint(&self, key: &str) -> bool {
        match &self.taints {
            Some(taints) => taints.iter().any(|listed| listed == key),
            None => DEFAULT_INTERRUPTION_TAINTS.contains(&key),
        }
    }
}
