//! The fields of a Deployment, ReplicaSet, StatefulSet, ReplicationController or Job that say what
//! becomes of an evicted pod.

use serde::{Deserialize, de::IgnoredAny};

use super::{meta::Lenient, pod::PodTemplate};
use crate::model::Text;

/// A workload with replicas. A ReplicationController's selector is a plain map of labels, while the
/// other kinds have a label selector.
pub type Replicated<Selector> = Lenient<ReplicatedSpec<Selector>, ControllerStatus>;
pub type Job = Lenient<JobSpec, ControllerStatus>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ReplicatedSpec<Selector> {
    pub selector: Option<Selector>,
    pub replicas: Option<u32>,
    pub template: PodTemplate,
    pub min_ready_seconds: u32,
    pub pod_management_policy: Option<PodManagementPolicy>,
    pub ordinals: Ordinals,
    pub strategy: Strategy,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Strategy {
    #[serde(rename = "type")]
    type_: Text,
}

impl Strategy {
    pub fn recreates(&self) -> bool {
        self.type_ == "Recreate"
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum PodManagementPolicy {
    OrderedReady,
    #[serde(other)]
    Parallel,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Ordinals {
    pub start: u32,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct JobSpec {
    pub template: PodTemplate,
    pub parallelism: Option<u32>,
    pub completions: Option<u32>,
    #[serde(deserialize_with = "super::meta::flag")]
    pub suspend: bool,
    pub backoff_limit: Option<u32>,
    pub backoff_limit_per_index: Option<u32>,
    pub pod_failure_policy: PodFailurePolicy,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodFailurePolicy {
    pub rules: Vec<FailureRule>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FailureRule {
    pub action: FailureAction,
    pub on_exit_codes: Option<ExitCodes>,
    pub on_pod_conditions: Vec<ControllerCondition>,
}

/// The actions are ordered from the mildest to the harshest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub enum FailureAction {
    Ignore,
    Count,
    FailIndex,
    /// Kubernetes may add actions, and one that we do not know is taken for the worst.
    #[default]
    #[serde(other)]
    FailJob,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ExitCodes {
    pub operator: ExitCodeOperator,
    pub values: Vec<i32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum ExitCodeOperator {
    In,
    #[default]
    #[serde(other)]
    NotIn,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ControllerStatus {
    pub conditions: Vec<ControllerCondition>,
    pub ready_replicas: u32,
    pub succeeded: u32,
    pub failed: u32,
    pub uncounted_terminated_pods: UncountedPods,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct UncountedPods {
    pub failed: Vec<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ControllerCondition {
    #[serde(rename = "type")]
    pub type_: Text,
    pub status: Text,
    pub message: String,
}
