//! What is kept of Nodes, DaemonSets, PodDisruptionBudgets and CSINodes.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;

use super::shape::shape;
use crate::{
    api::{
        condition::ConditionStatus,
        meta::Meta,
        node::{Node, NodeCondition},
        pod::PodTemplate,
        storage::CsiNode,
        workload::DisruptionBudget,
    },
    devices::DeviceDemand,
    model::{
        Text, keys,
        labels::Selector,
        names::ProviderId,
        pod::{Identity, Shape, ShapeKey},
        quantity::{Amount, Resources},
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

    /// Whether the command `migrate` is about to drain it, and waits for room for its pods.
    pub fn is_being_migrated(&self) -> bool {
        self.has_taint(keys::DISRUPTED_TAINT) && self.metadata.annotations.contains(keys::MIGRATION)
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
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Daemon {
    /// The DaemonSet, as `NAMESPACE/NAME`.
    pub name: Text,
    /// The DaemonSet controller labels each pod with the generation of the template that it is from.
    pub template_generation: Option<Text>,
    pub identity: Arc<Identity>,
    pub shape: Arc<Shape>,
    /// Only a snapshot fills this in.
    pub devices: Option<Arc<DeviceDemand>>,
}

impl Daemon {
    pub fn of(namespace: &str, mut template: PodTemplate) -> Self {
        template.spec.default_requests();
        let identity = Identity { namespace: namespace.into(), labels: template.metadata.labels };
        let shape = shape(&identity, &template.spec, &Default::default());
        Self { identity: Arc::new(identity), shape: Arc::new(shape), ..Self::default() }
    }

    pub fn of_daemon_set(metadata: &Meta, template: PodTemplate) -> Self {
        let generation = metadata.annotations.get("deprecated.daemonset.template.generation");
        Self {
            name: metadata.namespaced_name().to_string().into(),
            template_generation: generation.cloned(),
            ..Self::of(&metadata.namespace, template)
        }
    }

    /// A digest that changes with the template's requests and constraints.
    pub fn template_digest(&self) -> Text {
        format!("{:x}", ShapeKey::of(&self.identity, &self.shape).0).into()
    }
}

/// A PodDisruptionBudget.
#[derive(Clone, Debug, PartialEq)]
pub struct Pdb {
    pub selector: Option<Selector>,
    pub disruptions_allowed: usize,
    pub current_healthy: usize,
    pub desired_healthy: usize,
    /// Whether its spec allows no eviction, however many pods are healthy.
    pub never_allows: bool,
    pub always_evicts_unhealthy: bool,
    /// Its spec, if no controller has worked out its status, as none has for a manifest from Git.
    pub(super) unprocessed: Option<PdbRule>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum PdbRule {
    MinAvailable(Value),
    MaxUnavailable(Value),
}

/// A number of pods, or a percentage of `total` that is rounded up.
fn pod_count(written: &Value, total: usize) -> Option<usize> {
    let Some(text) = written.as_str() else { return written.as_u64()?.try_into().ok() };
    let percent: usize = text.strip_suffix('%')?.parse().ok()?;
    Some(total.saturating_mul(percent).div_ceil(100))
}

impl From<&DisruptionBudget> for Pdb {
    fn from(DisruptionBudget { spec, status, .. }: &DisruptionBudget) -> Self {
        let count = |number: i32| number.try_into().unwrap_or(0);
        // `kubectl create --dry-run` prints a status of zeros.
        let is_processed = status.disruptions_allowed.is_some() && status.expected_pods != Some(0);
        let rule = spec.max_unavailable.clone().map(PdbRule::MaxUnavailable);
        let rule = rule.or(spec.min_available.clone().map(PdbRule::MinAvailable));
        Self {
            selector: spec.selector.clone(),
            disruptions_allowed: count(status.disruptions_allowed.unwrap_or(0)),
            current_healthy: count(status.current_healthy),
            desired_healthy: count(status.desired_healthy),
            never_allows: spec
                .max_unavailable
                .as_ref()
                .is_some_and(|max| *max == 0 || *max == "0%")
                || spec.min_available.as_ref().is_some_and(|min| *min == "100%"),
            always_evicts_unhealthy: spec.unhealthy_pod_eviction_policy == "AlwaysAllow",
            unprocessed: if is_processed { None } else { rule },
        }
    }
}

impl Pdb {
    /// Works out the status as Kubernetes' controller would, unless one has.
    pub fn process(&mut self, expected: usize, healthy: usize) {
        let desired = match self.unprocessed.take() {
            Some(PdbRule::MinAvailable(min)) => pod_count(&min, expected),
            Some(PdbRule::MaxUnavailable(max)) => {
                pod_count(&max, expected).map(|max| expected.saturating_sub(max))
            }
            None => None,
        };
        if let Some(desired) = desired {
            self.current_healthy = healthy;
            self.desired_healthy = desired;
            self.disruptions_allowed = healthy.saturating_sub(desired);
        }
    }
}

/// What a CSINode says about its node's drivers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CsiNodeRow {
    /// How many volumes can be attached, by driver.
    pub volume_limits: Resources,
    pub topology_keys: Vec<Text>,
}

impl From<CsiNode> for CsiNodeRow {
    fn from(node: CsiNode) -> Self {
        let mut row = Self::default();
        for driver in node.spec.drivers.into_iter().flatten() {
            row.topology_keys.extend(driver.topology_keys.into_iter().flatten());
            if let Some(count) = driver.allocatable.count {
                row.volume_limits.insert(driver.name, Amount::units(count));
            }
        }
        row
    }
}
