//! `karpenter.sh/v1` NodePool.

mod hash;
mod validation;

use std::time::Duration;

use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::{
    condition::Conditions,
    node_claim::{NodeClassRef, default_expire_after},
    requirement::{self, NodeRequirement},
    schema::{CRON_SCHEDULE, FINITE_PERIOD, LABEL_VALUE, unrestricted_label_rule},
};
use crate::model::{
    budget::DisruptionReason, duration::Period, keys, labels::Labels, quantity::Resources,
    taint::Taint,
};

/// Names the algorithm of [`NodePoolSpec::template_hash`], which is not upstream's. Change the two
/// together.
pub const HASH_VERSION: &str = "capi-1";

/// The nodes that the pool may make, and when they may be removed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "karpenter.sh",
    version = "v1",
    kind = "NodePool",
    status = "NodePoolStatus",
    category = "karpenter"
)]
#[kube(doc = "A family of nodes that may be launched for pending pods.")]
#[kube(scale = r#"{"specReplicasPath":".spec.replicas","statusReplicasPath":".status.nodes"}"#)]
#[kube(
    printcolumn = r#"{"name":"NodeClass","type":"string",
        "jsonPath":".spec.template.spec.nodeClassRef.name"}"#,
    printcolumn = r#"{"name":"Nodes","type":"string","jsonPath":".status.nodes"}"#,
    printcolumn = r#"{"name":"Ready","type":"string",
        "jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Weight","type":"integer","priority":1,"jsonPath":".spec.weight"}"#,
    printcolumn = r#"{"name":"CPU","type":"string","priority":1,
        "jsonPath":".status.resources.cpu"}"#,
    printcolumn = r#"{"name":"Memory","type":"string","priority":1,
        "jsonPath":".status.resources.memory"}"#
)]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "has(self.replicas) == has(oldSelf.replicas)",
        "message": "replicas cannot be added to or removed from an existing NodePool",
    },
    {
        "rule": "!has(self.replicas) || !has(self.weight)",
        "message": "a static NodePool (one with replicas) cannot have a weight",
    },
    {
        "rule": "!has(self.replicas) || !has(self.limits) \
                 || size(self.limits) == ('nodes' in self.limits ? 1 : 0)",
        "message": "a static NodePool (one with replicas) can limit only nodes",
    },
]))]
pub struct NodePoolSpec {
    /// What each of the pool's NodeClaims starts from.
    pub template: ClaimTemplate,
    /// When the pool's nodes may be removed.
    #[serde(default)]
    pub disruption: Disruption,
    /// The most capacity that the pool's nodes may have together. `nodes` limits their number.
    #[serde(default, skip_serializing_if = "Resources::is_empty")]
    pub limits: Resources,
    /// Heavier pools are used first. Unset counts as 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100))]
    pub weight: Option<i32>,
    /// Makes the pool static: it is never grown for pending pods.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub replicas: Option<i64>,
}

impl NodePoolSpec {
    /// How long a node must be of no use before it goes. Returns `None` if the pool keeps such nodes,
    /// as it is static or never consolidates.
    pub fn removes_unused_after(&self) -> Option<Duration> {
        self.disruption.consolidate_after.length().filter(|_| self.replicas.is_none())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClaimTemplate {
    /// Labels and annotations for the NodeClaims and their Nodes.
    #[serde(default, skip_serializing_if = "TemplateMeta::is_empty")]
    pub metadata: TemplateMeta,
    /// The NodeClaims' spec.
    pub spec: ClaimTemplateSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TemplateMeta {
    /// Labels that every node gets.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    #[schemars(schema_with = "template_labels_schema")]
    pub labels: Labels,
    /// Annotations that every node gets.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub annotations: Labels,
}

impl TemplateMeta {
    fn is_empty(&self) -> bool {
        self.labels.is_empty() && self.annotations.is_empty()
    }
}

fn template_labels_schema(_: &mut SchemaGenerator) -> Schema {
    let rule = unrestricted_label_rule("key", &[keys::CAPACITY_TYPE]);
    json_schema!({
        "type": "object",
        "maxProperties": 100,
        "additionalProperties": {"type": "string", "maxLength": 63, "pattern": LABEL_VALUE},
        "x-kubernetes-map-type": "atomic",
        "x-kubernetes-validations": [{
            "rule": format!("self.all(key, {rule})"),
            "message": "kubernetes.io/hostname and karpenter.sh labels are restricted, \
                        except karpenter.sh/capacity-type",
        }],
    })
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClaimTemplateSpec {
    /// The NodeClass that says how nodes are made. Its group and kind cannot change.
    #[schemars(extend("x-kubernetes-validations" = [
        {"rule": "self.group == oldSelf.group", "message": "nodeClassRef.group is immutable"},
        {"rule": "self.kind == oldSelf.kind", "message": "nodeClassRef.kind is immutable"},
    ]))]
    pub node_class_ref: NodeClassRef,
    /// What every node's labels must satisfy. Pods narrow them further.
    #[schemars(schema_with = "requirement::pool_schema")]
    pub requirements: Vec<NodeRequirement>,
    /// Taints that every node keeps.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "atomic"))]
    pub taints: Vec<Taint>,
    /// Taints that nodes start with and that something else removes. Pods need not tolerate them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "atomic"))]
    pub startup_taints: Vec<Taint>,
    /// How long a node may live, or Never.
    #[serde(default = "default_expire_after")]
    pub expire_after: Period,
    /// How long a drain may take before pods are deleted regardless of their protection. Unset, it may take for ever.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = FINITE_PERIOD))]
    pub termination_grace_period: Option<Period>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Disruption {
    /// How long after its last pod came or left a node may be consolidated, or Never.
    pub consolidate_after: Period,
    /// Which nodes may be consolidated.
    pub consolidation_policy: ConsolidationPolicy,
    /// How many nodes may be disrupted at once. The strictest active budget counts.
    #[schemars(length(max = 50), extend(
        "x-kubernetes-list-type" = "atomic",
        "x-kubernetes-validations" = [{
            "rule": "self.all(b, has(b.schedule) == has(b.duration))",
            "message": "schedule and duration go together",
        }]
    ))]
    pub budgets: Vec<BudgetSpec>,
}

impl Default for Disruption {
    fn default() -> Self {
        Self {
            consolidate_after: Period::zero(),
            consolidation_policy: ConsolidationPolicy::WhenEmptyOrUnderutilized,
            budgets: vec![BudgetSpec {
                nodes: default_budget(),
                reasons: Vec::new(),
                schedule: None,
                duration: None,
            }],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum ConsolidationPolicy {
    WhenEmpty,
    WhenEmptyOrUnderutilized,
    Balanced,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BudgetSpec {
    /// A number of nodes, or a percentage of the pool's, rounded up.
    #[serde(default = "default_budget")]
    #[schemars(regex(pattern = r"^([0-9]+|([0-9]{1,2}|100)%)$"))]
    pub nodes: String,
    /// The reasons that this budget limits. Unset, it limits all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 50), extend("x-kubernetes-list-type" = "set"))]
    pub reasons: Vec<DisruptionReason>,
    /// When the budget becomes active, as a cron schedule in UTC. Unset, it always is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = CRON_SCHEDULE))]
    pub schedule: Option<String>,
    /// How long it stays active each time, in hours and minutes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = r"^([0-9]+h([0-9]+m)?|[0-9]+m)(0s)?$"))]
    pub duration: Option<Period>,
}

fn default_budget() -> String {
    "10%".into()
}

/// What the pool holds now.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodePoolStatus {
    /// The capacity of the pool's nodes, apart from those being removed.
    #[serde(default, skip_serializing_if = "Resources::is_empty")]
    pub resources: Resources,
    /// The number of those nodes.
    #[serde(default)]
    pub nodes: i64,
    /// The generation of the NodeClass that NodeRegistrationHealthy refers to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_class_observed_generation: Option<i64>,
    /// Ready is ValidationSucceeded and NodeClassReady together.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
}
