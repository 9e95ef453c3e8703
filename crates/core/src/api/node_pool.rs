//! `karpenter.sh/v1` NodePool.

use std::collections::BTreeSet;

use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::{
    condition::Conditions,
    node_claim::{NodeClassRef, default_expiry, validate_taints},
    requirement::{self, Holder, NodeRequirement},
    schema::{FINITE_PERIOD, LABEL_VALUE, unrestricted},
};
use crate::model::{
    FieldError,
    budget::{Budget, DisruptionReason, Window},
    duration::Period,
    keys,
    labels::{self, Labels},
    names::digest,
    quantity::{NODES, Resources},
    taint::Taint,
    traits::Traits,
};

/// Names the method of [`NodePoolSpec::template_hash`], which is not upstream's. Change the two together.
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
    printcolumn = r#"{"name":"NodeClass","type":"string","jsonPath":".spec.template.spec.nodeClassRef.name"}"#,
    printcolumn = r#"{"name":"Nodes","type":"string","jsonPath":".status.nodes"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Weight","type":"integer","priority":1,"jsonPath":".spec.weight"}"#,
    printcolumn = r#"{"name":"CPU","type":"string","priority":1,"jsonPath":".status.resources.cpu"}"#,
    printcolumn = r#"{"name":"Memory","type":"string","priority":1,"jsonPath":".status.resources.memory"}"#
)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.replicas) == has(oldSelf.replicas)", "message": "replicas cannot be added to or removed from an existing NodePool"},
    {"rule": "!has(self.replicas) || !has(self.weight)", "message": "a static NodePool (one with replicas) cannot have a weight"},
    {"rule": "!has(self.replicas) || !has(self.limits) || size(self.limits) == ('nodes' in self.limits ? 1 : 0)", "message": "a static NodePool (one with replicas) can limit only nodes"},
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
    json_schema!({
        "type": "object",
        "maxProperties": 100,
        "additionalProperties": {"type": "string", "maxLength": 63, "pattern": LABEL_VALUE},
        "x-kubernetes-map-type": "atomic",
        "x-kubernetes-validations": [{
            "rule": format!("self.all(key, {})", unrestricted("key", &[keys::CAPACITY_TYPE])),
            "message": "kubernetes.io/hostname and karpenter.sh labels are restricted, except karpenter.sh/capacity-type",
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
    #[serde(default = "default_expiry")]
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
    #[schemars(length(max = 50), extend("x-kubernetes-list-type" = "atomic", "x-kubernetes-validations" = [
        {"rule": "self.all(b, has(b.schedule) == has(b.duration))", "message": "schedule and duration go together"},
    ]))]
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
    #[schemars(regex(
        pattern = r"^(@(yearly|annually|monthly|weekly|daily|midnight|hourly)|\s*\S+(\s+\S+){4,}\s*)$"
    ))]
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

impl NodePoolSpec {
    pub fn validate(&self) -> Result<(), FieldError> {
        let ClaimTemplate { metadata, spec } = &self.template;
        for (key, value) in metadata.labels.iter() {
            let error =
                |problem| FieldError::new(format!("spec.template.metadata.labels[{key}]"), problem);
            labels::check_key(key).and_then(|()| labels::check_value(value)).map_err(error)?;
            if keys::is_restricted(key) {
                return Err(error("this label is restricted; remove it".into()));
            }
        }
        let NodeClassRef { group, kind, name } = &spec.node_class_ref;
        let grace = spec.termination_grace_period.as_ref();
        let is_static = self.replicas.is_some();
        let rules = [
            (
                group.is_empty() || group.contains('/') || kind.is_empty() || name.is_empty(),
                "spec.template.spec.nodeClassRef",
                "needs a group without a version, a kind and a name",
            ),
            (
                metadata.labels.len() > 100,
                "spec.template.metadata.labels",
                "may hold at most 100 labels",
            ),
            (
                grace.is_some_and(|grace| grace.length().is_none()),
                "spec.template.spec.terminationGracePeriod",
                "cannot be Never; leave it out instead",
            ),
            (
                self.weight.is_some_and(|weight| !(1..=100).contains(&weight)),
                "spec.weight",
                "must be from 1 to 100",
            ),
            (
                self.replicas.is_some_and(|replicas| replicas < 0),
                "spec.replicas",
                "must be 0 or more",
            ),
            (is_static && self.weight.is_some(), "spec.weight", "cannot be combined with replicas"),
            (
                is_static && self.limits.keys().any(|key| key != NODES),
                "spec.limits",
                "with replicas, may limit only nodes",
            ),
        ];
        if let Some((_, field, problem)) = rules.into_iter().find(|(broken, ..)| *broken) {
            return Err(FieldError::new(field, problem));
        }
        requirement::validate(&spec.requirements, "spec.template.spec.requirements", Holder::Pool)?;
        validate_taints(&spec.taints, &spec.startup_taints, "spec.template.spec")
    }

    /// A digest of what a node keeps for life. List order and the spelling of durations do not count.
    pub fn template_hash(&self) -> String {
        let ClaimTemplate { metadata, spec } = &self.template;
        let sorted =
            |taints: &[Taint]| taints.iter().map(ToString::to_string).collect::<BTreeSet<_>>();
        let seconds = |period: Option<&Period>| {
            period.and_then(Period::length).map(|length| length.as_secs())
        };
        let fixed = serde_json::json!([
            metadata.labels,
            metadata.annotations,
            sorted(&spec.taints),
            sorted(&spec.startup_taints),
            [&*spec.node_class_ref.group, &spec.node_class_ref.kind, &spec.node_class_ref.name],
            [seconds(Some(&spec.expire_after)), seconds(spec.termination_grace_period.as_ref())],
        ]);
        digest(fixed.to_string().as_bytes()).to_string()
    }

    /// What [`Self::template_hash`] covers, field by field.
    pub fn traits(&self) -> Traits {
        let ClaimTemplate { metadata, spec } = &self.template;
        let sorted = |taints: &[Taint]| {
            taints
                .iter()
                .map(ToString::to_string)
                .collect::<BTreeSet<_>>()
                .into_iter()
                .collect::<Vec<_>>()
                .join(",")
        };
        let length = |period: &Period| match period.length().map(jiff::SignedDuration::try_from) {
            Some(Ok(length)) => format!("{length:#}").replace(' ', ""),
            _ => period.to_string(),
        };
        let spec = serde_json::json!({
            "taints": sorted(&spec.taints),
            "startupTaints": sorted(&spec.startup_taints),
            "nodeClassRef": {"name": spec.node_class_ref.name},
            "expireAfter": length(&spec.expire_after),
            "terminationGracePeriod": spec.termination_grace_period.as_ref().map(length),
        });
        let mut traits = Traits::default();
        traits.show("metadata", &serde_json::json!(metadata));
        traits.show("spec", &spec);
        traits
    }

    pub fn budgets(&self) -> Result<Vec<Budget>, FieldError> {
        let parse = |budget: &BudgetSpec| {
            let window = match (&budget.schedule, budget.duration.as_ref().and_then(Period::length))
            {
                (_, Some(length)) if length.as_secs() % 60 != 0 => {
                    return Err("duration must be whole minutes".into());
                }
                (Some(schedule), Some(length)) => Some(Window::new(schedule, length)?),
                (None, None) => None,
                _ => {
                    return Err("schedule and duration go together; set both or neither".to_string());
                }
            };
            Ok(Budget { allowance: budget.nodes.parse()?, reasons: budget.reasons.clone(), window })
        };
        let located = |(index, budget)| {
            parse(budget).map_err(|problem| {
                FieldError::new(format!("spec.disruption.budgets[{index}]"), problem)
            })
        };
        self.disruption.budgets.iter().enumerate().map(located).collect()
    }
}
