//! What is kept of a pod.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    gangs::Membership,
    handover::{Handover, OptIn},
    shape::shape,
};
use crate::{
    api::{
        condition::ConditionStatus,
        kind::GroupKind,
        meta::Owner,
        pod::{BriefCondition, Pod, PodStatus, condition_status},
        pod_requests::limits,
    },
    model::{
        Text,
        duration::{after, parse_go},
        keys,
        names::{NodeName, Uid},
        pod::{Identity, Shape},
        quantity::Resources,
        taint::Taint,
    },
};

/// How long after its deletion timestamp a pod no longer holds up a drain.
const STUCK_TERMINATING_TIMEOUT: Duration = Duration::from_secs(60);

/// The reason of a pod that kube-scheduler has found a node for, and could not bind.
const SCHEDULER_ERROR: &str = "SchedulerError";

/// A kubelet has refused or evicted a pod.
#[derive(Clone, Debug, PartialEq)]
pub struct Rejection {
    pub node: NodeName,
    pub reason: Text,
}

/// The kind of a pod's owner. The variants' names are stored, so they must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum OwnerKind {
    DaemonSet,
    Node,
    StatefulSet,
    /// A Deployment never owns a pod directly. It owns the pod's ReplicaSet.
    Deployment,
    ReplicaSet,
    ReplicationController,
    Job,
    Other,
}

impl OwnerKind {
    /// The kind as Kubernetes spells it.
    pub fn name(self) -> String {
        let name = match self {
            Self::DaemonSet => "DaemonSet",
            Self::Node => "Node",
            Self::StatefulSet => "StatefulSet",
            Self::Deployment => "Deployment",
            Self::ReplicaSet => "ReplicaSet",
            Self::ReplicationController => "ReplicationController",
            Self::Job => "Job",
            Self::Other => "Other",
        };
        name.into()
    }
}

/// What kind of controller would recreate the pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    None,
    /// One of Kubernetes' own kinds, which `OwnerKind` names.
    BuiltIn,
    Custom,
}

/// cluster-autoscaler's annotation `safe-to-evict`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SafeToEvict {
    Unset,
    True,
    False,
    OnCompletion,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Stage {
    /// The pod has a scheduling gate, or no scheduler has tried it yet.
    Waiting,
    Unschedulable,
    /// The pod is unschedulable and has a nominated node, from preemption or from our steering.
    Nominated(NodeName),
    Bound(NodeName),
    Finished,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Pending,
    Running,
    Succeeded,
    Failed,
    Unknown,
}

impl Phase {
    fn of(text: &str) -> Self {
        let later = [Self::Running, Self::Succeeded, Self::Failed, Self::Unknown];
        later.into_iter().find(|phase| phase.as_str() == text).unwrap_or(Self::Pending)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "Pending",
            Self::Running => "Running",
            Self::Succeeded => "Succeeded",
            Self::Failed => "Failed",
            Self::Unknown => "Unknown",
        }
    }
}

/// The annotation `karpenter.sh/do-not-disrupt`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DoNotDisrupt {
    None,
    Until(Timestamp),
    Invalid,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PodRow {
    pub uid: Uid,
    pub identity: Arc<Identity>,
    pub shape: Arc<Shape>,
    /// Limits are only for metrics, and so are no part of the shape.
    pub limits: Arc<Resources>,
    pub stage: Stage,
    /// What the scheduler said when it last found no node for the pod.
    pub scheduler_message: Option<Box<Text>>,
    pub has_scheduler_error: bool,
    pub rejection: Option<Box<Rejection>>,
    pub phase: Phase,
    pub owner_kind: OwnerKind,
    pub owner: Text,
    /// The names of its PersistentVolumeClaims.
    pub volume_claims: Box<[Text]>,
    pub created: Timestamp,
    pub deleted: Option<Timestamp>,
    pub grace_seconds: u32,
    pub control: Control,
    pub do_not_disrupt: DoNotDisrupt,
    pub safe_to_evict: SafeToEvict,
    pub start_before_evict: OptIn,
    /// This is set once the pod has left its ReplicaSet, so that its successor can start.
    pub handover: Option<Box<Handover>>,
    pub membership: Option<Box<Membership>>,
    /// How often its index of an indexed Job has failed before.
    pub index_failures: u16,
    /// Whether the Vertical Pod Autoscaler set its requests, as it will its successor's.
    pub is_sized_on_admission: bool,
    /// Whether kube-scheduler is about to try it for the first time.
    pub is_untried: bool,
    pub is_critical: bool,
    /// Whether cluster-autoscaler would keep its node for the sake of a hostPath or an emptyDir.
    pub has_local_storage: bool,
    pub is_ready: bool,
    /// Whether kube-scheduler both follows a nomination for it and drops one that fails.
    pub follows_nomination: bool,
    /// The node that a DaemonSet's pod is meant for, until the pod is nominated or bound.
    pub awaited_node: Option<Box<NodeName>>,
    /// How much evicting it weighs, from -10 to 10. An ordinary pod weighs 1.
    pub eviction_cost: f32,
    /// A ReplicaSet that shrinks deletes the pods with the lowest cost first. Unset counts as zero.
    pub deletion_cost: Option<i32>,
}

fn safe_to_evict(Pod { metadata, .. }: &Pod) -> SafeToEvict {
    if metadata.annotations.value(keys::DAEMONSET_POD) == Some("true") {
        return SafeToEvict::True;
    }
    match metadata.annotations.value(keys::SAFE_TO_EVICT) {
        Some("true") => SafeToEvict::True,
        Some("false") => SafeToEvict::False,
        Some("on-completion") => SafeToEvict::OnCompletion,
        _ => SafeToEvict::Unset,
    }
}

fn has_local_storage(Pod { metadata, spec, .. }: &Pod) -> bool {
    let exempt = metadata.annotations.value(keys::SAFE_TO_EVICT_VOLUMES).unwrap_or_default();
    spec.volumes.iter().any(|it| it.is_local() && !exempt.split(',').any(|name| name == it.name))
}

fn owner_kind(pod: &Pod, owner: Option<&Owner>) -> OwnerKind {
    if pod.metadata.annotations.contains("kubernetes.io/config.mirror") {
        return OwnerKind::Node;
    }
    match owner.map(|owner| owner.kind.as_str()) {
        Some("DaemonSet") => OwnerKind::DaemonSet,
        Some("Node") => OwnerKind::Node,
        Some("StatefulSet") => OwnerKind::StatefulSet,
        Some("ReplicaSet") => OwnerKind::ReplicaSet,
        Some("ReplicationController") => OwnerKind::ReplicationController,
        Some("Job") => OwnerKind::Job,
        _ => OwnerKind::Other,
    }
}

fn volume_claims(pod: &Pod) -> Box<[Text]> {
    let mut names = Vec::new();
    for volume in &pod.spec.volumes {
        if let Some(source) = &volume.persistent_volume_claim {
            names.push(source.claim_name.clone());
        } else if volume.ephemeral.is_some() {
            names.push(format!("{}-{}", pod.metadata.name, volume.name).into());
        }
    }
    names.into()
}

/// Other groups have kinds of the same names, such as Volcano's Job and OpenKruise's StatefulSet.
fn control(owner: Option<&Owner>, kind: OwnerKind) -> Control {
    let Some(owner) = owner else { return Control::None };
    let group = GroupKind::from_api_version(&owner.api_version, &owner.kind).group;
    if kind != OwnerKind::Other && ["", "apps", "batch"].contains(&group.as_str()) {
        Control::BuiltIn
    } else if owner.controller == Some(true) {
        Control::Custom
    } else {
        Control::None
    }
}

fn do_not_disrupt(pod: &Pod) -> DoNotDisrupt {
    let Some(value) = pod.metadata.annotations.value(keys::DO_NOT_DISRUPT) else {
        return DoNotDisrupt::None;
    };
    if value == "true" {
        return DoNotDisrupt::Until(Timestamp::MAX);
    }
    let Some(duration) = parse_go(value).filter(|duration| !duration.is_zero()) else {
        return DoNotDisrupt::Invalid;
    };
    match &pod.status.start_time {
        Some(start) => DoNotDisrupt::Until(after(start.0, duration)),
        None => DoNotDisrupt::Until(Timestamp::MAX),
    }
}

fn scheduler_refusal(status: &PodStatus) -> Option<&BriefCondition> {
    let reasons = ["Unschedulable", SCHEDULER_ERROR];
    status.conditions.iter().find(|it| it.type_ == "PodScheduled" && reasons.contains(&&*it.reason))
}

fn rejection(Pod { spec, status, .. }: &Pod) -> Option<Box<Rejection>> {
    // A pod whose containers have failed has no reason, and these say nothing against the node.
    let is_blameless = ["", "DeadlineExceeded", "Preempting", "Terminated", "NodeShutdown"]
        .contains(&status.reason.as_str());
    let is_rejected = Phase::of(&status.phase) == Phase::Failed && !is_blameless;
    is_rejected
        .then(|| Rejection { node: (&spec.node_name).into(), reason: status.reason.clone() }.into())
}

fn stage(Pod { metadata, spec, status }: &Pod) -> Stage {
    let is_unschedulable = scheduler_refusal(status).is_some();
    if matches!(Phase::of(&status.phase), Phase::Succeeded | Phase::Failed) {
        Stage::Finished
    } else if !spec.node_name.is_empty() {
        Stage::Bound((&spec.node_name).into())
    } else if !is_unschedulable || metadata.is_deleting() {
        Stage::Waiting
    } else if status.nominated_node_name.is_empty() {
        Stage::Unschedulable
    } else {
        Stage::Nominated((&status.nominated_node_name).into())
    }
}

fn deletion_cost(pod: &Pod) -> Option<i32> {
    Some(pod.metadata.annotations.value(keys::POD_DELETION_COST)?.parse().unwrap_or(0))
}

fn eviction_cost(Pod { spec, .. }: &Pod, deletion_cost: Option<i32>) -> f32 {
    let deletion_cost = deletion_cost.unwrap_or(0);
    let cost = 1.0
        + f64::from(deletion_cost) / f64::from(1 << 27)
        + f64::from(spec.priority.unwrap_or(0)) / f64::from(1 << 25);
    cost.clamp(-10.0, 10.0) as f32
}

/// The DaemonSet controller names each pod's node in the pod's affinity.
fn awaited_node(Pod { metadata, spec, status }: &Pod, owner: OwnerKind) -> Option<Box<NodeName>> {
    if owner != OwnerKind::DaemonSet
        || metadata.is_deleting()
        || !spec.node_name.is_empty()
        || !status.nominated_node_name.is_empty()
    {
        return None;
    }
    let term = spec.affinity.node_affinity.required.node_selector_terms.first()?;
    Some(Box::new(term.match_fields.first()?.values.first()?.into()))
}

impl From<&Pod> for PodRow {
    fn from(pod: &Pod) -> Self {
        let Pod { metadata, spec, status } = pod;
        let owner = metadata.controller().or(metadata.owner_references.first());
        let owner_kind = owner_kind(pod, owner);
        let deletion_cost = deletion_cost(pod);
        let identity =
            Identity { namespace: metadata.namespace.clone(), labels: metadata.labels.clone() };
        let mut shape = shape(&identity, spec, status);
        if owner_kind == OwnerKind::DaemonSet {
            // Each DaemonSet pod names its own node in these terms, which would give every daemon
            // pod a shape of its own.
            shape.required_terms.clear();
        }
        let stage = stage(pod);
        let has_default_scheduler =
            ["", "default-scheduler"].contains(&spec.scheduler_name.as_str());
        let index_failures =
            metadata.annotations.value("batch.kubernetes.io/job-index-failure-count");
        Self {
            is_untried: stage == Stage::Waiting
                && has_default_scheduler
                && spec.scheduling_gates.is_empty()
                && !metadata.is_deleting(),
            uid: metadata.uid.clone(),
            identity: Arc::new(identity),
            shape: Arc::new(shape),
            limits: Arc::new(limits(spec)),
            stage,
            scheduler_message: scheduler_refusal(status).map(|it| it.message.clone().into()),
            has_scheduler_error: scheduler_refusal(status)
                .is_some_and(|it| it.reason == SCHEDULER_ERROR),
            rejection: rejection(pod),
            phase: Phase::of(&status.phase),
            owner_kind,
            owner: owner.map(|owner| owner.name.clone()).unwrap_or_default(),
            volume_claims: volume_claims(pod),
            created: metadata.created(),
            deleted: metadata.deleted(),
            grace_seconds: spec
                .termination_grace_period_seconds
                .unwrap_or(30)
                .clamp(0, u32::MAX.into()) as u32,
            control: control(owner, owner_kind),
            do_not_disrupt: do_not_disrupt(pod),
            safe_to_evict: safe_to_evict(pod),
            start_before_evict: OptIn::read(metadata),
            handover: Handover::read(metadata),
            membership: Membership::read(pod),
            index_failures: index_failures.map_or(0, |count| count.parse().unwrap_or(u16::MAX)),
            is_sized_on_admission: metadata.annotations.contains("vpaUpdates"),
            follows_nomination: has_default_scheduler && spec.preemption_policy != "Never",
            awaited_node: awaited_node(pod, owner_kind),
            eviction_cost: eviction_cost(pod, deletion_cost),
            deletion_cost,
            has_local_storage: has_local_storage(pod),
            is_critical: ["system-cluster-critical", "system-node-critical"]
                .contains(&spec.priority_class_name.as_str()),
            is_ready: condition_status(&status.conditions, "Ready") == ConditionStatus::True,
        }
    }
}

impl PodRow {
    pub fn node(&self) -> Option<&NodeName> {
        match &self.stage {
            Stage::Bound(node) => Some(node),
            _ => None,
        }
    }

    /// Whether it is a DaemonSet pod or a static pod, which exists because its node does.
    pub fn belongs_to_node(&self) -> bool {
        matches!(self.owner_kind, OwnerKind::DaemonSet | OwnerKind::Node)
    }

    pub fn wants_capacity(&self) -> bool {
        matches!(self.stage, Stage::Unschedulable | Stage::Nominated(_)) && !self.belongs_to_node()
    }

    /// Whether it will need another node if this one goes. A StatefulSet's next pod cannot exist
    /// before this one ends.
    pub fn is_reschedulable(&self) -> bool {
        self.node().is_some()
            && !self.belongs_to_node()
            && self.handover.is_none()
            && (self.deleted.is_none() || self.owner_kind == OwnerKind::StatefulSet)
    }

    /// Whether it is bound, and nobody has asked it to end.
    pub fn is_placed(&self) -> bool {
        self.node().is_some() && self.deleted.is_none()
    }

    pub fn has_do_not_disrupt(&self, now: Timestamp) -> bool {
        self.is_placed() && matches!(self.do_not_disrupt, DoNotDisrupt::Until(end) if now < end)
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        taint.is_tolerated(&self.shape.tolerations)
    }

    /// Whether its successor could land on the same node, however that is closed, for as long as
    /// the Node exists.
    pub fn tolerates_closed_node(&self) -> bool {
        !self.belongs_to_node()
            && self.tolerates(&Taint::disrupted())
            && self.tolerates(&Taint::cordoned())
    }

    /// Whether a drain waits for it. A DaemonSet whose pod tolerates our taint would only put it
    /// back.
    pub fn is_drainable(&self, now: Timestamp) -> bool {
        let stays = match self.owner_kind {
            OwnerKind::Node => true,
            OwnerKind::DaemonSet => self.tolerates(&Taint::disrupted()),
            _ => false,
        };
        let is_stuck_terminating =
            self.deleted.is_some_and(|deleted| after(deleted, STUCK_TERMINATING_TIMEOUT) < now);
        self.node().is_some() && !stays && !is_stuck_terminating
    }

    /// A drain evicts one group after another, in the order of this key, with critical pods last.
    pub fn drain_group(&self) -> (bool, bool) {
        (self.is_critical, self.owner_kind == OwnerKind::DaemonSet)
    }
}
