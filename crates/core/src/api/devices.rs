//! Dynamic resource allocation: the fields of `resource.k8s.io/v1` that decide where a pod can run.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::IgnoredAny};

use super::pod::NodeSelector;
use crate::model::{Text, quantity::Resources};

/// Devices of one kind, as a catalog describes them and as a NodeClass remembers them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct DeviceSpec {
    /// The DRA driver that publishes them.
    #[schemars(with = "String", length(min = 1, max = 63))]
    pub driver: Text,
    /// How many of them a node has.
    #[schemars(range(min = 1, max = 128))]
    pub count: u8,
    /// Their attributes, as in a ResourceSlice.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<String, Attribute>")]
    pub attributes: Attributes,
    /// The capacities of each, such as memory: 80Gi.
    #[serde(default, skip_serializing_if = "Resources::is_empty")]
    pub capacity: Resources,
}

pub type Attributes = BTreeMap<Text, Attribute>;

// One of the fields is set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Attribute {
    /// A whole number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub int: Option<i64>,
    /// True or false.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bool: Option<bool>,
    /// Text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub string: Option<Text>,
    /// A semantic version, such as 8.0.0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub version: Option<Text>,
}

impl Attribute {
    pub fn text(value: impl Into<Text>) -> Self {
        Self { string: Some(value.into()), ..Self::default() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct SelectorSpec {
    pub cel: CelSelector,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct CelSelector {
    pub expression: Text,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceClassSpec {
    pub selectors: Vec<SelectorSpec>,
    pub extended_resource_name: Option<Text>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ClaimTemplateSpec {
    pub spec: ResourceClaimSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ResourceClaimSpec {
    pub devices: DeviceClaim,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct DeviceClaim {
    pub requests: Vec<DeviceRequest>,
    pub constraints: Vec<DeviceConstraint>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceRequest {
    pub name: Text,
    pub exactly: Option<ExactRequest>,
    pub first_available: Vec<ExactRequest>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ExactRequest {
    /// Only the entries of `firstAvailable` have a name.
    pub name: Text,
    pub device_class_name: Text,
    pub selectors: Vec<SelectorSpec>,
    pub allocation_mode: AllocationMode,
    pub count: Option<u64>,
    pub admin_access: bool,
    pub capacity: Option<CapacityRequest>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
pub enum AllocationMode {
    #[default]
    ExactCount,
    All,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
pub struct CapacityRequest {}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceConstraint {
    /// Each is `REQUEST` or `REQUEST/SUBREQUEST`. An empty list stands for all requests.
    pub requests: Vec<Text>,
    pub match_attribute: Option<Text>,
    pub distinct_attribute: Option<Text>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ResourceClaimStatus {
    pub allocation: Option<AllocationResult>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AllocationResult {
    pub devices: AllocatedDevices,
    pub node_selector: NodeSelector,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct AllocatedDevices {
    pub results: Vec<AllocatedDevice>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AllocatedDevice {
    pub driver: Text,
    pub pool: Text,
    pub device: Text,
    pub admin_access: Option<bool>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ResourceSliceSpec {
    pub driver: Text,
    pub pool: ResourcePool,
    pub node_name: Option<Text>,
    pub node_selector: NodeSelector,
    pub per_device_node_selection: bool,
    pub devices: Option<Vec<PublishedDevice>>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ResourcePool {
    pub name: Text,
    pub generation: i64,
    pub resource_slice_count: usize,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PublishedDevice {
    pub name: Text,
    pub attributes: Attributes,
    pub capacity: BTreeMap<Text, PublishedCapacity>,
    pub taints: Vec<DeviceTaint>,
    pub consumes_counters: Vec<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PublishedCapacity {
    pub value: crate::model::quantity::Amount,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct DeviceTaint {
    pub effect: Text,
}
