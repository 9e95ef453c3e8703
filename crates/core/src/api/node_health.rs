//! The parts of a NodeClass that say when a node is broken, or about to be taken away.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{condition::Truth, schema::FINITE_PERIOD};
use crate::model::duration::Period;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Repair {
    /// The states in which a node is broken. Unset, they are Ready False and Ready Unknown, each for 10m.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 50))]
    pub conditions: Option<Vec<Ailment>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Ailment {
    /// The type of the Node's condition.
    #[serde(rename = "type")]
    #[schemars(length(min = 1, max = 316))]
    pub type_: String,
    /// Its status.
    pub status: Truth,
    /// How long it must have lasted; 10m if unset.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = FINITE_PERIOD))]
    pub toleration: Option<Period>,
}

impl Ailment {
    pub fn tolerated_for(&self) -> Duration {
        self.toleration
            .as_ref()
            .map_or(Duration::from_secs(10 * 60), |it| it.length().unwrap_or(Duration::MAX))
    }
}

impl Repair {
    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn ailments(&self) -> Vec<Ailment> {
        let unready = |status| Ailment { type_: "Ready".into(), status, toleration: None };
        self.conditions
            .clone()
            .unwrap_or_else(|| [Truth::False, Truth::Unknown].map(unready).into())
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

fn names(listed: Option<&Vec<String>>, defaults: &[&str], name: &str) -> bool {
    listed.map_or(defaults.contains(&name), |listed| listed.iter().any(|it| it == name))
}

impl Interruption {
    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn names_condition(&self, type_: &str) -> bool {
        names(self.conditions.as_ref(), &["PreemptionScheduled"], type_)
    }

    pub fn names_taint(&self, key: &str) -> bool {
        let azure = [
            "remediator.kubernetes.azure.com/unschedulable",
            "aks-node-termination-handler/preempt",
        ];
        names(self.taints.as_ref(), &azure, key)
    }
}
