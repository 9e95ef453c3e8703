//! `status.learned` of a NodeClass: what launches have shown. It is a stored format.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::catalog::CapacityType;
use crate::model::{Text, quantity::Resources};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Learned {
    /// What the provider has refused.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shortages: Vec<UnavailableOffering>,
    /// Quotas that launches have run into.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub quotas: Vec<LearnedQuota>,
    /// Blueprints whose latest nodes failed to join.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failing_blueprints: Vec<FailingBlueprint>,
    /// What real Nodes have reported, where that differs from the estimate.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub measurements: Vec<Measurement>,
}

impl Learned {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoredBackoff {
    /// When it last began.
    pub since: Time,
    /// When the next try may be made.
    pub until: Time,
    /// How often it has happened. Each time doubles the wait.
    pub strikes: i32,
    /// What the provider said, or why the node was given up.
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UnavailableOffering {
    /// The offerings that are ruled out: those that match every field that is set.
    pub scope: OfferingScope,
    #[serde(flatten)]
    pub backoff: StoredBackoff,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OfferingScope {
    /// The size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub instance_type: Option<Text>,
    /// Sizes of this quota family that have at least minCPUs count as that size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub quota_family: Option<Text>,
    /// See quotaFamily.
    #[serde(rename = "minCPUs")]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_cpus: Option<i64>,
    /// The zone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub zone: Option<Text>,
    /// The capacity type.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity_type: Option<CapacityType>,
    /// The blueprint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub blueprint: Option<Text>,
    /// The subnet as the template names it. Empty stands for the cluster's default one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub subnet: Option<Text>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LearnedQuota {
    /// The machines that draw on it.
    pub capacity_type: CapacityType,
    /// Unset, all families together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub family: Option<Text>,
    /// How many vCPUs our nodes may have of it.
    pub cpus: i64,
    #[serde(flatten)]
    pub backoff: StoredBackoff,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FailingBlueprint {
    /// The blueprint.
    #[schemars(with = "String")]
    pub name: Text,
    /// A digest of the templates, the version and the NodeClass. A change may be the fix, so it ends the stop.
    #[schemars(with = "String")]
    pub edition: Text,
    /// How many nodes have failed since one last came up.
    pub failures: i32,
    #[serde(flatten)]
    pub backoff: StoredBackoff,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Measurement {
    /// The size.
    #[schemars(with = "String")]
    pub instance_type: Text,
    /// A digest of the templates and kubelet settings that it holds for.
    #[schemars(with = "String")]
    pub recipe: Text,
    /// The least capacity that such a Node has had.
    pub capacity: Resources,
    /// The least allocatable that such a Node has had.
    pub allocatable: Resources,
    /// When the first was seen.
    pub since: Time,
}
