//! The fields of storage objects that decide where a pod can run.

use serde::{Deserialize, de::IgnoredAny};

use super::{
    meta::{Lenient, Meta},
    pod::{NodeSelector, ResourceRequirements},
};
use crate::model::{Text, map::SortedMap, names::NodeName, quantity::Resources};

pub type VolumeClaim = Lenient<ClaimSpec, VolumeClaimStatus>;
pub type PersistentVolume = Lenient<VolumeSpec>;
pub type CsiNode = Lenient<CsiNodeSpec>;
pub type VolumeAttachment = Lenient<AttachmentSpec>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimSpec {
    pub storage_class_name: Option<Text>,
    pub volume_attributes_class_name: Option<Text>,
    pub volume_name: Text,
    pub access_modes: Vec<Text>,
    pub resources: ResourceRequirements,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct VolumeClaimStatus {
    pub phase: Text,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeSpec {
    pub storage_class_name: Text,
    pub capacity: Resources,
    pub claim_ref: Option<ClaimRef>,
    pub node_affinity: VolumeAffinity,
    pub csi: Option<CsiSource>,
    pub local: Option<IgnoredAny>,
    pub host_path: Option<IgnoredAny>,
    pub azure_disk: Option<IgnoredAny>,
    pub aws_elastic_block_store: Option<IgnoredAny>,
    pub gce_persistent_disk: Option<IgnoredAny>,
    pub cinder: Option<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct VolumeAffinity {
    pub required: NodeSelector,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ClaimRef {
    pub namespace: Text,
    pub name: Text,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CsiSource {
    pub driver: Text,
    pub volume_attributes: DiskParameters,
}

/// The one entry that we read of a StorageClass's parameters or a volume's attributes. The others
/// may hold anything, secrets too.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "SortedMap<serde_json::Value>")]
pub struct DiskParameters {
    /// The type of an Azure disk in lower case, such as `premium_lrs`.
    pub sku: Option<Text>,
}

impl From<SortedMap<serde_json::Value>> for DiskParameters {
    fn from(parameters: SortedMap<serde_json::Value>) -> Self {
        // The driver takes both names, in any case.
        let names_sku = |key: &str| {
            key.eq_ignore_ascii_case("skuName") || key.eq_ignore_ascii_case("storageAccountType")
        };
        let sku = parameters.iter().find(|(key, _)| names_sku(key)).and_then(|(_, it)| it.as_str());
        Self { sku: sku.map(|sku| sku.to_ascii_lowercase().into()) }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StorageClass {
    pub metadata: Meta,
    pub provisioner: Text,
    pub parameters: DiskParameters,
    pub volume_binding_mode: Text,
    pub allowed_topologies: Vec<TopologyTerm>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TopologyTerm {
    pub match_label_expressions: Vec<TopologyValues>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct TopologyValues {
    pub key: Text,
    pub values: Vec<Text>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct CsiNodeSpec {
    pub drivers: Option<Vec<CsiDriver>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CsiDriver {
    pub name: Text,
    pub topology_keys: Option<Vec<Text>>,
    pub allocatable: AttachLimit,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct AttachLimit {
    pub count: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AttachmentSpec {
    pub node_name: NodeName,
    pub source: AttachmentSource,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AttachmentSource {
    pub persistent_volume_name: Option<Text>,
}
