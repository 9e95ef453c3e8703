//! `karpenter.cluster.x-k8s.io/v1alpha1` ClusterAPINodeClass.

mod validation;

use std::{str::FromStr, time::Duration};

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    condition::Conditions,
    kind::GroupKind,
    learned::Learned,
    node_health::{Interruption, Repair},
    profile::{BootstrapProfile, InfrastructureProfile},
    schema::{FINITE_PERIOD, anything},
};
use crate::model::{
    Text,
    duration::Period,
    labels::{Labels, Selector},
    quantity::{Amount, Resources},
};

const DEFAULT_LAUNCH_TIMEOUT: Duration = Duration::from_secs(20 * 60);
const DEFAULT_REGISTRATION_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// The templates that nodes are cloned from, and the sizes that they may have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "karpenter.cluster.x-k8s.io", version = "v1alpha1", kind = "ClusterAPINodeClass")]
#[kube(
    status = "NodeClassStatus",
    category = "karpenter",
    shortname = "capinc",
    shortname = "capincs"
)]
#[kube(doc = "How Cluster API makes the nodes of a NodePool.")]
#[kube(
    printcolumn = r#"{"name":"Cluster","type":"string","jsonPath":".status.cluster"}"#,
    printcolumn = r#"{"name":"Ready","type":"string",
        "jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Reason","type":"string",
        "jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Catalog","type":"string","priority":1,"jsonPath":".status.catalog"}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "has(self.infrastructureTemplateRef) == has(self.bootstrapTemplateRef)",
        "message": "infrastructureTemplateRef and bootstrapTemplateRef go together",
    },
    {
        "rule": "!has(self.infrastructureTemplateRef) || !has(self.scalableResourceSelector) \
                 || !has(self.scalableResourceSelector.matchLabels) \
                 && !has(self.scalableResourceSelector.matchExpressions)",
        "message": "use either scalableResourceSelector or the template references",
    },
]))]
pub struct NodeClassSpec {
    /// Picks the Cluster's MachineDeployments whose templates are cloned. They are never scaled or edited. Empty or
    /// unset, it picks those labelled node.cluster.x-k8s.io/karpenter-member, or all if none is.
    #[serde(default, skip_serializing_if = "Selector::is_empty")]
    pub scalable_resource_selector: Selector,
    /// An infrastructure machine template in the Cluster's namespace, used in place of a MachineDeployment's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub infrastructure_template_ref: Option<TemplateRef>,
    /// A bootstrap config template in the Cluster's namespace, used in place of a MachineDeployment's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bootstrap_template_ref: Option<TemplateRef>,
    /// The nodes' Kubernetes version. Unset, it is the MachineDeployment's, else the control plane's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(
        length(max = 256),
        regex(pattern = r"^v?[0-9]+\.[0-9]+\.[0-9]+([-+][0-9A-Za-z.+-]*)?$")
    )]
    pub version: Option<String>,
    /// The InstanceCatalog of sizes and prices. Unset, Azure clusters use the built-in one, and elsewhere each blueprint
    /// is one size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub catalog_ref: Option<CatalogRef>,
    /// Images by architecture, and what they can boot on. Unset, sizes must boot as the template's own does.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8), extend(
        "x-kubernetes-list-type" = "map",
        "x-kubernetes-list-map-keys" = ["architecture"]
    ))]
    pub images: Vec<Image>,
    /// Capacity that is already paid for. It is offered with the capacity type reserved, and used first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 200))]
    pub capacity_reservations: Vec<CapacityReservation>,
    /// Where size and spot go in an infrastructure kind. It takes the place of any built-in profile of that kind.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub infrastructure_profile: Option<InfrastructureProfile>,
    /// Where labels, taints and kubelet arguments go in a bootstrap kind. It, too, takes a built-in one's place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bootstrap_profile: Option<BootstrapProfile>,
    /// Kubelet settings. They override the bootstrap template's, and planning counts on them.
    #[serde(default, skip_serializing_if = "Kubelet::is_empty")]
    pub kubelet: Kubelet,
    /// How long each stage of a node's start may take before the node is replaced.
    #[serde(default, skip_serializing_if = "Timeouts::is_empty")]
    pub timeouts: Timeouts,
    /// When a node counts as broken, and is replaced.
    #[serde(default, skip_serializing_if = "Repair::is_empty")]
    pub repair: Repair,
    /// What gives notice that a spot node is about to be taken away.
    #[serde(default, skip_serializing_if = "Interruption::is_empty")]
    pub interruption: Interruption,
    /// Version checks that shall not hold launches back.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "set"))]
    pub skip_preflight_checks: Vec<PreflightCheck>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Image {
    /// As in the label kubernetes.io/arch, such as arm64.
    #[schemars(with = "String", length(min = 1, max = 63))]
    pub architecture: Text,
    /// The value of the template's image field for such sizes. Unset, the template's stays.
    #[serde(default, skip_serializing_if = "serde_json::Value::is_null")]
    #[schemars(schema_with = "anything")]
    pub image: serde_json::Value,
    /// On Azure: the Hyper-V generations, of which a size needs one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(range(min = 1, max = 2)))]
    pub hyper_v_generations: Vec<u8>,
    /// On Azure: the disk controllers that the image supports, of which a size needs one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub disk_controllers: Vec<DiskController>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum DiskController {
    #[serde(rename = "SCSI")]
    Scsi,
    #[serde(rename = "NVMe")]
    Nvme,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CapacityReservation {
    /// The provider's identifier; on Azure, that of the capacity reservation group.
    #[schemars(with = "String", length(min = 1))]
    pub id: Text,
    /// The size that is reserved.
    #[schemars(with = "String", length(min = 1, max = 63))]
    pub instance_type: Text,
    /// The zone as Nodes are labelled. Unset, it is outside every zone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub zone: Option<Text>,
    /// How many machines it holds for this cluster.
    #[schemars(range(min = 0))]
    pub count: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PreflightCheck {
    ControlPlaneIsStable,
    KubernetesVersionSkew,
    KubeadmVersionSkew,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateRef {
    /// The template's API group. Unset, it is Cluster API's usual group for such templates.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_group: Option<String>,
    /// GROUP/VERSION, in place of apiGroup. The version is not used: the template's CRD says which one is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_version: Option<String>,
    /// The template's kind, such as AzureMachineTemplate or KubeadmConfigTemplate.
    #[schemars(length(min = 1, max = 63))]
    pub kind: String,
    /// The template's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

impl TemplateRef {
    pub fn group_kind(&self, default_group: &str) -> GroupKind {
        match (&self.api_group, &self.api_version) {
            (Some(group), _) => GroupKind::new(group, &self.kind),
            (None, Some(api_version)) => GroupKind::from_api_version(api_version, &self.kind),
            (None, None) => GroupKind::new(default_group, &self.kind),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CatalogRef {
    /// The InstanceCatalog's name.
    #[schemars(with = "String", length(min = 1, max = 253))]
    pub name: Text,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Kubelet {
    /// The most pods on a node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub max_pods: Option<i32>,
    /// What is set aside for Kubernetes' own processes: cpu, memory, ephemeral-storage or pid.
    #[serde(default, skip_serializing_if = "Resources::is_empty")]
    pub kube_reserved: Resources,
    /// What is set aside for the operating system: cpu, memory, ephemeral-storage or pid.
    #[serde(default, skip_serializing_if = "Resources::is_empty")]
    pub system_reserved: Resources,
    /// Hard eviction thresholds by signal, such as memory.available, each a quantity or a percentage.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub eviction_hard: Labels,
}

impl Kubelet {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// The threshold of an eviction signal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Threshold {
    Fixed(Amount),
    Percent(f64),
}

impl FromStr for Threshold {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(digits) = text.strip_suffix('%') {
            if let Ok(percent) = digits.parse::<f64>()
                && (0.0..=100.0).contains(&percent)
            {
                return Ok(Self::Percent(percent));
            }
        } else if let Ok(amount) = text.parse() {
            return Ok(Self::Fixed(amount));
        }
        Err(format!("{text:?} is not a threshold; write one such as 500Mi or 5%"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Timeouts {
    /// Until the provider has made the machine; 20m if unset. Time in a queue that is moving does not count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = FINITE_PERIOD))]
    pub launch: Option<Period>,
    /// From then until its Node registers; 15m if unset.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = FINITE_PERIOD))]
    pub registration: Option<Period>,
    /// From then until the Node is initialized. Unset, 20m, or 1h with GPUs or Windows, and a node that runs pods stays.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub initialization: Option<Period>,
}

/// How long a node's agents take once it has joined.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodeStart {
    Ordinary,
    /// The node installs drivers for its GPUs, or pulls Windows images.
    Slow,
}

impl Timeouts {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn for_launch(&self) -> Duration {
        self.launch.as_ref().and_then(Period::length).unwrap_or(DEFAULT_LAUNCH_TIMEOUT)
    }

    pub fn for_registration(&self) -> Duration {
        self.registration.as_ref().and_then(Period::length).unwrap_or(DEFAULT_REGISTRATION_TIMEOUT)
    }

    /// `None` stands for Never.
    pub fn for_initialization(&self, start: NodeStart) -> Option<Duration> {
        match (&self.initialization, start) {
            (Some(period), _) => period.length(),
            (None, NodeStart::Ordinary) => Some(Duration::from_mins(20)),
            (None, NodeStart::Slow) => Some(Duration::from_hours(1)),
        }
    }
}

/// What the NodeClass resolved to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeClassStatus {
    /// The Cluster, as NAMESPACE/NAME.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
    /// Where sizes and prices come from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub catalog: Option<String>,
    /// The zones in which nodes can be launched.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub zones: Vec<String>,
    /// The sets of templates that were found.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub blueprints: Vec<BlueprintStatus>,
    /// What launches have shown. The annotation karpenter.cluster.x-k8s.io/forget-before clears it.
    #[serde(default, skip_serializing_if = "Learned::is_empty")]
    pub learned: Learned,
    /// The latest launches and removals, the oldest first. `karpenter-capi history` prints them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<super::history::HistoryEntry>,
    /// Ready says whether nodes can be launched, and if not, what is missing. NodesJoin says whether they come up.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BlueprintStatus {
    /// The MachineDeployment, or the infrastructure template where the NodeClass names one.
    pub name: String,
    /// The Kubernetes version of new nodes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The infrastructure template, as KIND/NAME.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub infrastructure_template: Option<String>,
    /// The bootstrap template, as KIND/NAME.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bootstrap_template: Option<String>,
    /// How many sizes can boot these templates.
    #[serde(default)]
    pub instance_types: i64,
    /// How many sizes cannot, for each reason.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
    /// What does not stop a launch, but should be known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// Why nothing can be launched from these templates.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

impl NodeClassSpec {
    pub fn image_for(&self, architecture: &str) -> Option<&Image> {
        self.images.iter().find(|image| image.architecture == architecture)
    }
}
