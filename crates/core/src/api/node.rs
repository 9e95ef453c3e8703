//! The fields of a Node that we read.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Deserialize;

use super::{condition::ConditionStatus, meta::Lenient};
use crate::model::{Text, names::ProviderId, quantity::Resources, taint::Taint};

pub type Node = Lenient<NodeSpec, NodeStatus>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(rename = "providerID")]
    pub provider_id: ProviderId,
    pub taints: Vec<Taint>,
    #[serde(deserialize_with = "super::meta::flag")]
    pub unschedulable: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    pub capacity: Resources,
    pub allocatable: Resources,
    pub conditions: Vec<NodeCondition>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeCondition {
    #[serde(rename = "type")]
    pub type_: Text,
    #[serde(deserialize_with = "lenient_status")]
    pub status: ConditionStatus,
    pub last_transition_time: Option<Time>,
}

/// The API server accepts any text as a Node condition's status.
fn lenient_status<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<ConditionStatus, D::Error> {
    Text::deserialize(deserializer).map(|text| ConditionStatus::of(&text))
}
