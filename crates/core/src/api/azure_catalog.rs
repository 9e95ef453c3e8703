//! `spec.azure` of an InstanceCatalog. The format is terse, so that a whole region fits in the
//! annotation that `kubectl apply` writes.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{Text, price::Price};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AzureSizes {
    /// The region, such as westeurope.
    #[schemars(with = "String", regex(pattern = "^[a-z0-9]{1,50}$"))]
    pub region: Text,
    /// The sizes that the subscription can use there. Facts that an entry leaves out are the built-in ones.
    #[schemars(length(max = 5000), extend("x-kubernetes-list-type" = "atomic"))]
    pub sizes: Vec<AzureSize>,
    /// What a managed disk costs per month, by its tier, such as "P10 LRS". Other tiers have the built-in prices.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<String, Price>")]
    pub disks_per_month: BTreeMap<Text, Price>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AzureSize {
    /// The size, such as Standard_D4s_v5.
    #[schemars(with = "String", length(min = 1, max = 63))]
    pub name: Text,
    /// The numbers of its zones. Unset, it runs outside every zone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub zones: Vec<u8>,
    /// The price per hour. Unset, it is not offered on demand.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_demand: Option<Price>,
    /// The price per hour. Unset, it is not offered as spot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spot: Option<Price>,
    /// What the Windows licence adds on demand. Unset, the built-in rate for each vCPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub win: Option<Price>,
    /// What the Windows licence adds to spot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub win_spot: Option<Price>,
    /// What it draws per hour from a one-year savings plan.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub p1y: Option<Price>,
    /// What it draws per hour from a three-year savings plan.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub p3y: Option<Price>,
    /// The percentage of its spot VMs that Azure takes back in an hour. Unset, the mean of the other sizes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evicted: Option<u8>,
    /// The zones in which it takes ultra disks. Unset, all, if it takes premium storage.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ultra: Option<Vec<u8>>,
    /// The vCPUs that the guest gets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpus: Option<i64>,
    /// The vCPUs that count against quota.
    #[serde(rename = "quotaCPUs")]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quota_cpus: Option<i64>,
    /// The quota family.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub family: Option<Text>,
    /// The nominal memory.
    #[serde(rename = "memoryMiB")]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<i64>,
    /// The GPUs that the guest sees.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpus: Option<i64>,
    /// How many data disks it takes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data_disks: Option<i64>,
    /// The largest ephemeral OS disk.
    #[serde(rename = "osDiskGiB")]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub os_disk_gib: Option<i64>,
    /// Features that it has, against the built-in facts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub has: Vec<Feature>,
    /// Features that it lacks, against the built-in facts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lacks: Vec<Feature>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum Feature {
    Arm64,
    PremiumStorage,
    AcceleratedNetworking,
    EphemeralOSDisk,
    EncryptionAtHost,
    TrustedLaunch,
    Generation1,
    Generation2,
    #[serde(rename = "SCSI")]
    Scsi,
    #[serde(rename = "NVMe")]
    Nvme,
    #[serde(rename = "SNP")]
    Snp,
    #[serde(rename = "TDX")]
    Tdx,
}
