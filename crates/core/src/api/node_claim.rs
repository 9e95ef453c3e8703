//! `karpenter.sh/v1` NodeClaim.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    condition::Conditions,
    requirement::{self, NodeRequirement},
    schema::FINITE_PERIOD,
};
use crate::model::{
    FieldError, Text,
    duration::Period,
    keys, labels,
    names::{ClassName, NodeName, ProviderId},
    quantity::Resources,
    taint::Taint,
};

/// The node that is wanted. It cannot change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "karpenter.sh",
    version = "v1",
    kind = "NodeClaim",
    status = "NodeClaimStatus",
    category = "karpenter"
)]
#[kube(doc = "A request for one node, and the record of its life.")]
#[kube(
    printcolumn = r#"{"name":"Type","type":"string",
        "jsonPath":".metadata.labels.node\\.kubernetes\\.io/instance-type"}"#,
    printcolumn = r#"{"name":"Capacity","type":"string",
        "jsonPath":".metadata.labels.karpenter\\.sh/capacity-type"}"#,
    printcolumn = r#"{"name":"Zone","type":"string",
        "jsonPath":".metadata.labels.topology\\.kubernetes\\.io/zone"}"#,
    printcolumn = r#"{"name":"Node","type":"string","jsonPath":".status.nodeName"}"#,
    printcolumn = r#"{"name":"Ready","type":"string",
        "jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Price","type":"string",
        "jsonPath":".metadata.annotations.karpenter\\.cluster\\.x-k8s\\.io/price-per-hour"}"#,
    printcolumn = r#"{"name":"ImageID","type":"string","priority":1,"jsonPath":".status.imageID"}"#,
    printcolumn = r#"{"name":"ID","type":"string","priority":1,"jsonPath":".status.providerID"}"#,
    printcolumn = r#"{"name":"NodePool","type":"string","priority":1,
        "jsonPath":".metadata.labels.karpenter\\.sh/nodepool"}"#,
    printcolumn = r#"{"name":"NodeClass","type":"string","priority":1,
        "jsonPath":".spec.nodeClassRef.name"}"#,
    printcolumn = r#"{"name":"Drifted","type":"string","priority":1,
        "jsonPath":".status.conditions[?(@.type==\"Drifted\")].status"}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self == oldSelf", "message": "spec is immutable"},
]))]
pub struct NodeClaimSpec {
    /// The NodeClass that says how the node is made.
    pub node_class_ref: NodeClassRef,
    /// What the node's labels must satisfy.
    #[schemars(schema_with = "requirement::claim_schema")]
    pub requirements: Vec<NodeRequirement>,
    /// What must fit on the node.
    #[serde(default, skip_serializing_if = "ClaimResources::is_empty")]
    pub resources: ClaimResources,
    /// Taints that the node keeps.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "atomic"))]
    pub taints: Vec<Taint>,
    /// Taints that the node starts with and that something else removes. Pods need not tolerate them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "atomic"))]
    pub startup_taints: Vec<Taint>,
    /// How long the node may live, or Never.
    #[serde(default = "default_expire_after")]
    pub expire_after: Period,
    /// How long a drain may take before pods are deleted regardless of their protection. Unset, it may take for ever.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = FINITE_PERIOD))]
    pub termination_grace_period: Option<Period>,
}

impl NodeClaimSpec {
    pub fn new(node_class_ref: NodeClassRef) -> Self {
        Self {
            node_class_ref,
            requirements: Vec::new(),
            resources: ClaimResources::default(),
            taints: Vec::new(),
            startup_taints: Vec::new(),
            expire_after: default_expire_after(),
            termination_grace_period: None,
        }
    }
}

pub(super) fn default_expire_after() -> Period {
    Period::hours(720)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeClassRef {
    /// The NodeClass's API group, without a version.
    #[schemars(with = "String", length(min = 1), regex(pattern = "^[^/]*$"))]
    pub group: Text,
    /// The NodeClass's kind.
    #[schemars(with = "String", length(min = 1))]
    pub kind: Text,
    /// The NodeClass's name.
    #[schemars(with = "String", length(min = 1))]
    pub name: ClassName,
}

impl NodeClassRef {
    pub fn ours(name: &str) -> Self {
        Self { group: keys::GROUP.into(), kind: keys::NODE_CLASS_KIND.into(), name: name.into() }
    }

    pub fn is_ours(&self) -> bool {
        self.group == keys::GROUP && self.kind == keys::NODE_CLASS_KIND
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClaimResources {
    /// The requests of the node's pods and DaemonSets, summed.
    #[serde(default, skip_serializing_if = "Resources::is_empty")]
    pub requests: Resources,
}

impl ClaimResources {
    fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }
}

/// What has become of the claim.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeClaimStatus {
    /// The Node, once it has registered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub node_name: Option<NodeName>,
    /// The machine's identifier, once the provider has made it.
    #[serde(default, rename = "providerID", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub provider_id: Option<ProviderId>,
    /// The image that the machine boots, where the template names one.
    #[serde(default, rename = "imageID", skip_serializing_if = "Option::is_none")]
    pub image_id: Option<String>,
    /// The node's expected capacity.
    #[serde(default, skip_serializing_if = "Resources::is_empty")]
    pub capacity: Resources,
    /// The part of the capacity that pods are expected to get.
    #[serde(default, skip_serializing_if = "Resources::is_empty")]
    pub allocatable: Resources,
    /// When a pod last came to the node or left it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_pod_event_time: Option<Time>,
    /// Ready is Launched, Registered and Initialized together.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
}

/// Checks both taint lists of the spec at `field`.
pub fn validate_taints(
    taints: &[Taint],
    startup_taints: &[Taint],
    field: &str,
) -> Result<(), FieldError> {
    let mut seen: Vec<&Taint> = Vec::new();
    for (list, taints) in [("taints", taints), ("startupTaints", startup_taints)] {
        for (index, taint) in taints.iter().enumerate() {
            let error = |problem| FieldError::new(format!("{field}.{list}[{index}]"), problem);
            labels::check_label(&taint.key, &taint.value).map_err(error)?;
            if seen.iter().any(|other| other.collides_with(taint)) {
                return Err(error(format!("{taint} repeats a key and effect; keep one of them")));
            }
            seen.push(taint);
        }
    }
    Ok(())
}
