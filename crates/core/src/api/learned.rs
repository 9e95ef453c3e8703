//! `status.learned` of a NodeClass: what launches have shown. It is a stored format.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{catalog::CapacityType, devices::DeviceSpec};
use crate::model::{Text, labels::Labels, quantity::Resources};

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
    /// Offerings whose node did not come up, for no known cause. They are used only if nothing else fits.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub suspects: Vec<UnavailableOffering>,
    /// How the latest nodes of each pool and size differed from what was planned.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub observations: Vec<Observation>,
    /// The labels by which storage drivers name a node's place.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub topology_keys: Vec<TopologyKey>,
    /// Pending pods that did not run on the nodes that were made for them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stuck_pods: Vec<StuckPods>,
    /// Spot offerings whose VMs the cloud has taken back lately.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub interruptions: Vec<Interruptions>,
    /// The devices that DRA drivers have published for the nodes of each pool and size.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<SeenDevices>,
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Observation {
    /// The Node, which may be gone by now.
    #[schemars(with = "String")]
    pub node: Text,
    /// Its pool.
    #[schemars(with = "String")]
    pub node_pool: Text,
    /// Its size.
    #[schemars(with = "String")]
    pub instance_type: Text,
    /// A digest of the templates and kubelet settings that it was made from.
    #[schemars(with = "String")]
    pub recipe: Text,
    /// Whether the size has GPUs or other devices.
    #[serde(rename = "accelerated", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_accelerated: bool,
    /// Whether its agents have had their time. Until then, what it lacks may still come.
    #[serde(rename = "settled", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_settled: bool,
    /// Whether it has over 5% less allocatable than its size was estimated to have.
    #[serde(rename = "undersized", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_undersized: bool,
    /// When it joined.
    pub since: Time,
    #[serde(flatten)]
    pub deviations: Deviations,
}

// How a node differs from what its templates, its pool and the catalog say.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Deviations {
    /// What its static pods request together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub static_pods: Option<Resources>,
    /// DaemonSets that ran unforeseen or with other requests, by NAMESPACE/NAME.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<String, DaemonPod>")]
    pub daemon_sets: BTreeMap<Text, DaemonPod>,
    /// Labels that others added, and that some pod or DaemonSet selects.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// Taints that others added soon after it joined, as key=value:Effect.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub taints: Vec<Text>,
    /// Allocatable extended resources, such as slices of a GPU.
    #[serde(default, skip_serializing_if = "Resources::is_empty")]
    pub resources: Resources,
    /// How many volumes can be attached, by CSI driver.
    #[serde(default, skip_serializing_if = "Resources::is_empty")]
    pub volume_limits: Resources,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DaemonPod {
    /// A digest of the DaemonSet's template. The entry counts only while that is unchanged.
    #[schemars(with = "String")]
    pub template: Text,
    /// What the pod requested.
    pub requests: Resources,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TopologyKey {
    /// The driver's label.
    #[schemars(with = "String")]
    pub key: Text,
    /// The well-known label that has the same value, if one has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub same_as: Option<Text>,
    /// Otherwise, its value in each zone.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub by_zone: Labels,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StuckPods {
    /// A digest of the pods' owner, scheduling constraints and volumes.
    #[schemars(with = "String")]
    pub workload: Text,
    /// One of the pods, as NAMESPACE/NAME.
    #[schemars(with = "String")]
    pub pod: Text,
    /// How many nodes in a row were planned for such a pod, and did not get it.
    pub misses: u32,
    pub cause: MissKind,
    /// What kube-scheduler last said while such a node was there.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub scheduler_message: String,
    /// The NodePool of the last such node.
    #[schemars(with = "String")]
    pub node_pool: Text,
    /// A digest of what that pool's nodes are made from. A change may be the fix, so it ends the wait.
    #[schemars(with = "String")]
    pub edition: Text,
    #[serde(flatten)]
    pub backoff: StoredBackoff,
}

/// Why a pod did not run on a node. With Unfit, the node did not fit it. With Refused, the node seemed
/// to fit, but kube-scheduler left the pod pending. With NotBound, kube-scheduler chose a node and
/// could not bind the pod. With Rejected, the kubelet refused or evicted the pod.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum MissKind {
    Unfit,
    Refused,
    NotBound,
    Rejected,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Interruptions {
    /// The size.
    #[schemars(with = "String")]
    pub instance_type: Text,
    /// The zone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub zone: Option<Text>,
    /// What plans added to its price after the last loss, in hundredths of a percent. It halves every six hours.
    pub risk: u32,
    /// When the last VM was taken back.
    pub last: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SeenDevices {
    /// The pool.
    #[schemars(with = "String")]
    pub node_pool: Text,
    /// The size.
    #[schemars(with = "String")]
    pub instance_type: Text,
    /// The devices. Serial numbers and bus addresses are replaced by numbers that show which were equal.
    pub devices: Vec<DeviceSpec>,
    /// When the node that showed them joined.
    pub since: Time,
}
