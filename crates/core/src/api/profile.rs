//! What differs from one provider's kind to the next. Paths are under the clone's `spec`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::schema::{FINITE_PERIOD, anything};
use crate::model::{duration::Period, path::FieldPath};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct InfrastructureProfile {
    /// The kind of the clone, such as AWSMachine.
    #[schemars(length(min = 1, max = 63))]
    pub kind: String,
    /// The API versions that it describes. Unset, all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub versions: Vec<String>,
    /// Where the name of the size goes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size_field: Option<FieldPath>,
    /// Where the number of CPUs goes, for machines whose size has no name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_field: Option<FieldPath>,
    /// Where the memory goes, in MiB, for machines whose size has no name.
    #[serde(rename = "memoryMiBField")]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_field: Option<FieldPath>,
    /// The size of the root disk, in GiB.
    #[serde(rename = "diskGiBField")]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk_field: Option<FieldPath>,
    /// Where an image of spec.images goes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_field: Option<FieldPath>,
    /// Where a capacity reservation's identifier goes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reservation_field: Option<FieldPath>,
    /// The ways to ask for spot. The first is written; the others are only recognised, and removed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub spot: Vec<Setting>,
    /// Further fields that would contradict a size from a catalog.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaced_fields: Vec<FieldPath>,
    /// Fields that only one machine may have, besides providerID and failureDomain.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dropped_fields: Vec<FieldPath>,
    /// Fields whose values a Drifted condition may show.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub public_fields: Vec<FieldPath>,
    /// The fields that can name the subnet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub subnet_fields: Vec<FieldPath>,
    /// Whether a subnet lies in one zone, so that a template that names one cannot be launched in another.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub zonal_subnets: bool,
    /// How a Node's zone label follows from the Machine's failureDomain. Unset, they are the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone_naming: Option<ZoneNaming>,
    /// Values of status.vmState or status.instanceState that mean that the machine will not work.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failed_states: Vec<String>,
    /// Those that mean that it no longer exists.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lost_states: Vec<String>,
    /// Whether the provider reports launch errors only as Events.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reports_in_events: bool,
    /// The errors that waiting does not mend. The first that matches counts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 50))]
    pub failures: Vec<FailureRule>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Setting {
    /// Where the value goes.
    pub field: FieldPath,
    /// An object is merged into the template's.
    #[schemars(schema_with = "anything")]
    pub value: Value,
}

/// RegionAndDomain is westeurope-2 for 2. DomainAndSuffix is fsn1-dc14 for fsn1.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum ZoneNaming {
    Same,
    RegionAndDomain,
    DomainAndSuffix,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FailureRule {
    /// An error code, matched as a whole word.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    /// Texts that the error must all contain, in any case.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub says: Vec<String>,
    /// Size: with the larger ones of its quota family. SizeFromTemplate: from this blueprint only. FamilyQuota and
    /// TotalQuota: more vCPUs than the quota has left. Subnet: every size in it.
    pub rules_out: FailureScope,
    /// Whether that holds in the launch's zone only.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub this_zone_only: bool,
    /// The same, but only with a catalog that puts every size in every zone, as the built-in one does.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub this_zone_only_if_unknown: bool,
    /// Whether it holds for the other capacity types too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub all_capacity_types: bool,
    /// For how long, the first time; 10m if unset.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = FINITE_PERIOD))]
    pub backoff: Option<Period>,
    /// The same for spot, where it differs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = FINITE_PERIOD))]
    pub spot_backoff: Option<Period>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum FailureScope {
    Size,
    SizeFromTemplate,
    FamilyQuota,
    TotalQuota,
    Subnet,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BootstrapProfile {
    /// The kind of the clone, such as RKE2Config.
    #[schemars(length(min = 1, max = 63))]
    pub kind: String,
    /// The API versions that it describes. Unset, all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub versions: Vec<String>,
    /// Where node labels go. Unset, in the kubelet argument node-labels.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub labels: Option<Slot>,
    /// Where taints go. Unset, in the kubelet argument register-with-taints.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub taints: Option<Slot>,
    /// Where kubelet arguments go.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubelet_arguments: Option<Slot>,
    /// A KubeletConfiguration, which is read for its reservations.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubelet_config_field: Option<FieldPath>,
    /// A list of YAML patches. If it is set, the other paths are inside those, and one patch is added.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub patches_field: Option<FieldPath>,
    /// Fields whose values a Drifted condition may show.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub public_fields: Vec<FieldPath>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Slot {
    /// Where the entries go.
    pub field: FieldPath,
    /// Map: by name. Strings: name=value, and key=value:Effect for taints. Flags: the same after two dashes.
    /// Objects: with name and value, and Taint objects for taints.
    pub form: Form,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum Form {
    Map,
    Strings,
    Flags,
    Objects,
}
