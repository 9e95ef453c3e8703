//! What is kept of Nodes, DaemonSets and PodDisruptionBudgets.

use std::sync::Arc;

use jiff::Timestamp;

use super::shape::shape;
use crate::{
    api::{
        condition::ConditionStatus,
        meta::Meta,
        node::{Node, NodeCondition},
        pod::PodTemplate,
        workload::DisruptionBudget,
    },
    model::{
        keys,
        labels::Selector,
        names::ProviderId,
        pod::{Identity, Shape},
        quantity::Resources,
        taint::Taint,
    },
};

#[derive(Clone, Debug, PartialEq)]
pub struct NodeRow {
    pub metadata: Meta,
    /// The providerID, normalized for comparison.
    pub provider_id: Option<ProviderId>,
    pub provider_id_as_written: ProviderId,
    pub taints: Vec<Taint>,
    pub is_cordoned: bool,
    pub is_ready: bool,
    pub conditions: Box<[NodeCondition]>,
    pub capacity: Resources,
    pub allocatable: Resources,
}

impl From<Node> for NodeRow {
    fn from(Node { mut metadata, spec, status }: Node) -> Self {
        metadata.annotations.retain(|key, _| {
            keys::in_domain(key, "karpenter.sh")
                || keys::in_domain(key, "x-k8s.io")
                || key == keys::SCALE_DOWN_DISABLED
        });
        Self {
            metadata,
            provider_id: Some(spec.provider_id.normalized()).filter(|id| !id.is_empty()),
            provider_id_as_written: spec.provider_id,
            taints: spec.taints,
            is_cordoned: spec.unschedulable,
            is_ready: status
                .conditions
                .iter()
                .any(|it| it.type_ == "Ready" && it.status == ConditionStatus::True),
            conditions: status.conditions.into(),
            allocatable: if status.allocatable.is_empty() {
                status.capacity.clone()
            } else {
                status.allocatable
            },
            capacity: status.capacity,
        }
    }
}

impl NodeRow {
    pub fn has_taint(&self, key: &str) -> bool {
        self.taints.iter().any(|taint| taint.key == key)
    }

    pub fn condition(&self, type_: &str) -> Option<&NodeCondition> {
        self.conditions.iter().find(|condition| condition.type_ == type_)
    }

    /// When it last became Ready, or ceased to be.
    pub fn readiness_changed_at(&self) -> Option<Timestamp> {
        Some(self.condition("Ready")?.last_transition_time.as_ref()?.0)
    }
}

/// The pod that a DaemonSet puts on each node.
#[derive(Clone, Debug, PartialEq)]
pub struct Daemon {
    pub identity: Arc<Identity>,
    pub shape: Arc<Shape>,
}

impl Daemon {
    pub fn of(namespace: &str, mut template: PodTemplate) -> Self {
        template.spec.default_requests();
        let identity = Identity { namespace: namespace.into(), labels: template.metadata.labels };
        let shape = shape(&identity, &template.spec, &Default::default());
        Self { identity: Arc::new(identity), shape: Arc::new(shape) }
    }
}

/// A PodDisruptionBudget.
#[derive(Clone, Debug, PartialEq)]
pub struct Pdb {
    pub selector: Option<Selector>,
    pub disruptions_allowed: usize,
    pub desired_healthy: usize,
    /// Whether its spec allows no eviction, however many pods are healthy.
    pub never_allows: bool,
    pub always_evicts_unhealthy: bool,
}

impl From<&DisruptionBudget> for Pdb {
    fn from(DisruptionBudget { spec, status, .. }: &DisruptionBudget) -> Self {
        Self {
            selector: spec.selector.clone(),
            disruptions_allowed: status.disruptions_allowed.try_into().unwrap_or(0),
            desired_healthy: status.desired_healthy.try_into().unwrap_or(0),
            never_allows: spec
                .max_unavailable
                .as_ref()
                .is_some_and(|max| *max == 0 || *max == "0%")
                || spec.min_available.as_ref().is_some_and(|min| *min == "100%"),
            always_evicts_unhealthy: spec.unhealthy_pod_eviction_policy == "AlwaysAllow",
        }
    }
}
