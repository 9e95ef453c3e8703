//! The fields of objects that make pods, protect them or give them defaults.

use serde::Deserialize;

use super::{
    meta::{Lenient, Meta},
    pod::PodTemplate,
    storage::ClaimSpec,
};
use crate::model::{
    Text,
    labels::{Labels, Selector},
    quantity::Resources,
    taint::Toleration,
};

/// A Deployment, ReplicaSet, ReplicationController, StatefulSet, DaemonSet, Job or CronJob.
pub type Workload = Lenient<WorkloadSpec, WorkloadStatus>;

/// A PodTemplate, which has its template at the top, or a workload.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodTemplateSource {
    pub metadata: Meta,
    pub spec: WorkloadSpec,
    pub template: Option<PodTemplate>,
}

pub type DisruptionBudget = Lenient<PdbSpec, PdbStatus>;
pub type LimitRange = Lenient<LimitRangeSpec>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkloadSpec {
    pub template: Option<PodTemplate>,
    pub replicas: Option<u32>,
    pub parallelism: Option<u32>,
    pub completions: Option<u32>,
    #[serde(deserialize_with = "super::meta::flag")]
    pub suspend: bool,
    pub job_template: Option<Box<Lenient<WorkloadSpec>>>,
    pub volume_claim_templates: Vec<Lenient<ClaimSpec>>,
    pub ordinals: Ordinals,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Ordinals {
    pub start: u32,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct WorkloadStatus {
    pub succeeded: u32,
    pub conditions: Vec<super::pod::BriefCondition>,
}

/// The spec of an object, such as a Service, that is read only for the pods that it selects.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct SelectorSpec<S> {
    pub selector: Option<S>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PdbSpec {
    pub selector: Option<Selector>,
    pub min_available: Option<serde_json::Value>,
    pub max_unavailable: Option<serde_json::Value>,
    pub unhealthy_pod_eviction_policy: Text,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PdbStatus {
    pub disruptions_allowed: Option<i32>,
    pub current_healthy: i32,
    pub desired_healthy: i32,
    pub expected_pods: Option<i32>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct LimitRangeSpec {
    pub limits: Vec<LimitRangeItem>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LimitRangeItem {
    #[serde(rename = "type")]
    pub subject: Text,
    pub default: Resources,
    pub default_request: Resources,
    pub max: Resources,
    pub min: Resources,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct RuntimeClass {
    pub metadata: Meta,
    pub overhead: RuntimeOverhead,
    pub scheduling: RuntimeScheduling,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RuntimeOverhead {
    pub pod_fixed: Resources,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RuntimeScheduling {
    pub node_selector: Labels,
    pub tolerations: Vec<Toleration>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PriorityClass {
    pub metadata: Meta,
    pub value: i32,
    #[serde(deserialize_with = "super::meta::flag")]
    pub global_default: bool,
}
