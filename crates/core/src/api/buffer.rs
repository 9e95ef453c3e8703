//! `autoscaling.x-k8s.io/v1beta1` CapacityBuffer.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{condition::Conditions, kind::Kind};
use crate::model::{FieldError, quantity::Resources};

pub const ACTIVE_CAPACITY: &str = "buffer.x-k8s.io/active-capacity";

/// The kind of pod to keep room for, and how many.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "autoscaling.x-k8s.io", version = "v1beta1", kind = "CapacityBuffer", namespaced)]
#[kube(status = "BufferStatus", category = "autoscaling", shortname = "cb")]
#[kube(doc = "Room that is kept free for pods that do not exist yet.")]
#[kube(
    printcolumn = r#"{"name":"Strategy","type":"string","jsonPath":".spec.provisioningStrategy"}"#,
    printcolumn = r#"{"name":"Replicas","type":"integer","jsonPath":".status.replicas"}"#,
    printcolumn = r#"{"name":"State","type":"string",
        "jsonPath":".status.conditions[?(@.type==\"Provisioning\")].reason"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "!has(self.podTemplateRef) || !has(self.scalableRef)",
        "message": "use either podTemplateRef or scalableRef",
    },
    {
        "rule": "has(self.replicas) || has(self.limits) || !has(self.podTemplateRef)",
        "message": "podTemplateRef needs replicas or limits",
    },
]))]
pub struct BufferSpec {
    /// Only buffer.x-k8s.io/active-capacity is acted on.
    #[serde(default = "active_capacity")]
    pub provisioning_strategy: String,
    /// A PodTemplate in this namespace that describes the pods.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_template_ref: Option<PodTemplateRef>,
    /// A workload in this namespace whose pods these are like.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scalable_ref: Option<ScalableRef>,
    /// How many pods, at least.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub replicas: Option<i32>,
    /// How many pods, at least, as a percentage of the workload's replicas, rounded up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub percentage: Option<i32>,
    /// The most that the pods may request together. Alone, it gives as many pods as fit.
    #[serde(default, skip_serializing_if = "Resources::is_empty")]
    pub limits: Resources,
}

fn active_capacity() -> String {
    ACTIVE_CAPACITY.into()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodTemplateRef {
    /// The PodTemplate's name.
    #[schemars(length(min = 1))]
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ScalableRef {
    /// apps, which is also the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_group: Option<String>,
    /// Deployment, StatefulSet or ReplicaSet.
    #[schemars(length(min = 1))]
    pub kind: String,
    /// The workload's name.
    #[schemars(length(min = 1))]
    pub name: String,
}

/// What the buffer amounts to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BufferStatus {
    /// How many pods room is kept for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// The PodTemplate in use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_template_ref: Option<PodTemplateRef>,
    /// Its generation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_template_generation: Option<i64>,
    /// The strategy in use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provisioning_strategy: Option<String>,
    /// ReadyForProvisioning says whether the pods are known, and Provisioning whether the room is there.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
}

impl ScalableRef {
    fn supported_kind(&self) -> Result<Kind, FieldError> {
        let is_in_apps = matches!(self.api_group.as_deref(), None | Some("" | "apps"));
        for kind in [Kind::Deployment, Kind::StatefulSet, Kind::ReplicaSet] {
            if is_in_apps && kind.name() == self.kind {
                return Ok(kind);
            }
        }
        let problem = "name a Deployment, StatefulSet or ReplicaSet of apps";
        Err(FieldError::new("spec.scalableRef", problem))
    }
}

impl BufferSpec {
    /// The kind and name of the object that describes the pods.
    pub fn model(&self) -> Result<(Kind, &str), FieldError> {
        if self.provisioning_strategy != ACTIVE_CAPACITY {
            return Err(FieldError::new(
                "spec.provisioningStrategy",
                format!("only {ACTIVE_CAPACITY} is supported"),
            ));
        }
        match (&self.pod_template_ref, &self.scalable_ref) {
            (Some(template), None) => Ok((Kind::PodTemplate, &template.name)),
            (None, Some(workload)) => Ok((workload.supported_kind()?, &workload.name)),
            _ => Err(FieldError::new("spec", "set exactly one of podTemplateRef and scalableRef")),
        }
    }
}
