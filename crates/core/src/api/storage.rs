//! The fields of storage objects that decide where a pod can run.

use serde::{Deserialize, de::IgnoredAny};

use super::{
    meta::{Lenient, Meta},
    pod::NodeSelector,
};
use crate::model::{Text, names::NodeName};

pub type VolumeClaim = Lenient<ClaimSpec, VolumeClaimStatus>;
pub type PersistentVolume = Lenient<VolumeSpec>;
pub type CsiNode = Lenient<CsiNodeSpec>;
pub type VolumeAttachment = Lenient<AttachmentSpec>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimSpec {
    pub storage_class_name: Option<Text>,
    pub volume_name: Text,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct VolumeClaimStatus {
    pub phase: Text,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeSpec {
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
pub struct CsiSource {
    pub driver: Text,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StorageClass {
    pub metadata: Meta,
    pub provisioner: Text,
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
#[serde(default)]
pub struct CsiDriver {
    pub name: Text,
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
