//! The fields of a Node that we read.

use serde::Deserialize;

use super::{meta::Lenient, pod::BriefCondition};
use crate::model::{names::ProviderId, quantity::Resources, taint::Taint};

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
    pub conditions: Vec<BriefCondition>,
}
