//! The fields of a Pod that scheduling and draining depend on.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::{Deserialize, de::IgnoredAny};

use super::{
    condition::ConditionStatus,
    meta::{Lenient, Meta},
    storage::ClaimSpec,
};
use crate::model::{
    Text,
    labels::{Labels, Selector},
    pod::{NodeInclusionPolicy, PodResourceClaim, Protocol, WhenUnsatisfiable},
    quantity::Resources,
    requirement::Expression,
    taint::Toleration,
};

pub type Pod = Lenient<PodSpec, PodStatus>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodTemplate {
    pub metadata: Meta,
    pub spec: PodSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: Text,
    pub containers: Vec<Container>,
    pub init_containers: Vec<Container>,
    pub resources: ResourceRequirements,
    pub overhead: Resources,
    pub os: PodOs,
    pub node_selector: Labels,
    pub affinity: Affinity,
    pub tolerations: Vec<Toleration>,
    pub topology_spread_constraints: Vec<SpreadConstraint>,
    pub volumes: Vec<Volume>,
    pub priority: Option<i32>,
    pub priority_class_name: Text,
    pub preemption_policy: Text,
    pub scheduler_name: Text,
    pub runtime_class_name: Text,
    #[serde(deserialize_with = "super::meta::flag")]
    pub host_network: bool,
    pub termination_grace_period_seconds: Option<i64>,
    pub resource_claims: Vec<PodResourceClaim>,
    pub scheduling_gates: Vec<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodOs {
    pub name: Option<Text>,
}

impl PodSpec {
    pub fn all_containers(&mut self) -> impl Iterator<Item = &mut Container> {
        self.init_containers.iter_mut().chain(&mut self.containers)
    }

    /// Defaults each missing request to its limit. The API server does this for Pods, but not for
    /// templates.
    pub fn default_requests(&mut self) {
        for Container { resources, .. } in self.all_containers() {
            resources.requests.underlay(&resources.limits);
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: Text,
    pub resources: ResourceRequirements,
    pub ports: Vec<ContainerPort>,
    pub restart_policy: Text,
}

impl Container {
    /// Whether this init container keeps running beside the other containers.
    pub fn is_sidecar(&self) -> bool {
        self.restart_policy == "Always"
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ResourceRequirements {
    pub requests: Resources,
    pub limits: Resources,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerPort {
    pub container_port: u16,
    pub host_port: u16,
    #[serde(rename = "hostIP")]
    pub host_ip: Text,
    pub protocol: Protocol,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Affinity {
    pub node_affinity: NodeAffinity,
    pub pod_affinity: PodAffinity,
    pub pod_anti_affinity: PodAffinity,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    pub required: NodeSelector,
    #[serde(rename = "preferredDuringSchedulingIgnoredDuringExecution")]
    pub preferred: Vec<PreferredSchedulingTerm>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSelector {
    pub node_selector_terms: Vec<NodeTerm>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeTerm {
    pub match_expressions: Vec<Expression>,
    pub match_fields: Vec<Expression>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PreferredSchedulingTerm {
    pub weight: i32,
    pub preference: NodeTerm,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    pub required: Vec<AffinityTerm>,
    #[serde(rename = "preferredDuringSchedulingIgnoredDuringExecution")]
    pub preferred: Vec<WeightedPodAffinityTerm>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WeightedPodAffinityTerm {
    #[serde(default)]
    pub weight: i32,
    pub pod_affinity_term: AffinityTerm,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AffinityTerm {
    pub topology_key: Text,
    pub label_selector: Option<Selector>,
    pub namespace_selector: Option<Selector>,
    #[serde(default)]
    pub namespaces: Vec<Text>,
    #[serde(default)]
    pub match_label_keys: Vec<Text>,
    #[serde(default)]
    pub mismatch_label_keys: Vec<Text>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SpreadConstraint {
    pub topology_key: Text,
    pub max_skew: std::num::NonZeroU32,
    pub when_unsatisfiable: WhenUnsatisfiable,
    pub label_selector: Option<Selector>,
    pub min_domains: Option<u32>,
    pub node_affinity_policy: Option<NodeInclusionPolicy>,
    pub node_taints_policy: Option<NodeInclusionPolicy>,
    #[serde(default)]
    pub match_label_keys: Vec<Text>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Volume {
    pub name: Text,
    pub persistent_volume_claim: Option<PersistentVolumeClaimSource>,
    pub ephemeral: Option<EphemeralSource>,
    host_path: Option<super::meta::Nothing>,
    empty_dir: Option<EmptyDir>,
}

impl Volume {
    /// Whether its data is on the node's disk.
    pub fn is_local(&self) -> bool {
        self.host_path.is_some() || self.empty_dir.as_ref().is_some_and(|it| it.medium != "Memory")
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct EmptyDir {
    medium: Text,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PersistentVolumeClaimSource {
    pub claim_name: Text,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EphemeralSource {
    pub volume_claim_template: Lenient<ClaimSpec>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: Text,
    pub reason: Text,
    pub conditions: Vec<BriefCondition>,
    pub nominated_node_name: Text,
    pub start_time: Option<Time>,
    pub container_statuses: Vec<ContainerStatus>,
    pub init_container_statuses: Vec<ContainerStatus>,
    /// Before Kubernetes 1.33 this field took the place of the condition `PodResizePending`.
    pub resize: Text,
}

impl PodStatus {
    pub fn is_resize_infeasible(&self) -> bool {
        let is_refusal =
            |it: &BriefCondition| it.type_ == "PodResizePending" && it.reason == "Infeasible";
        self.resize == "Infeasible" || self.conditions.iter().any(is_refusal)
    }
}

/// A condition of a Pod or a workload, without its times.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct BriefCondition {
    #[serde(rename = "type")]
    pub type_: Text,
    /// The status is not an enum, because the API server accepts any text here.
    pub status: Text,
    pub reason: Text,
    pub message: Text,
}

/// The status of the condition of this type, or Unknown if there is none.
pub fn condition_status(conditions: &[BriefCondition], type_: &str) -> ConditionStatus {
    conditions
        .iter()
        .find(|condition| condition.type_ == type_)
        .map_or(ConditionStatus::Unknown, |condition| ConditionStatus::of(&condition.status))
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatus {
    pub name: Text,
    pub resources: ResourceRequirements,
    pub allocated_resources: Resources,
}
