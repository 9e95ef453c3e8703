//! Starting a pod's successor before the pod is evicted.
//!
//! The pod loses the label `pod-template-hash`. Its ReplicaSet then lets go of it and makes another,
//! while Services still select it. An annotation that is set in the same write holds all that is
//! needed to finish or to undo that, so a crash at any step leaves no stray pod.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    controller::Workload,
    index::Index,
    pod::{OwnerKind, Phase, PodRow},
    volumes::Sharing,
};
use crate::{
    api::meta::Meta,
    model::{Text, duration::after, keys, labels::Selector, names::NamespacedName, taint::Taint},
};

/// How long a successor may take to become Ready.
pub const HANDOVER_TIMEOUT: Duration = Duration::from_mins(10);

/// The annotation `handover`, which is stored as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Handover {
    pub replica_set: Text,
    pub pod_template_hash: Text,
    /// How many Ready pods the ReplicaSet had, with this one.
    pub ready: usize,
    pub since: Timestamp,
}

impl Handover {
    pub(super) fn read(pod: &Meta) -> Option<Box<Self>> {
        let annotation = pod.annotations.value(keys::HANDOVER)?;
        if pod.labels.contains(keys::POD_TEMPLATE_HASH) {
            return None;
        }
        serde_json::from_str(annotation).ok()
    }

    pub fn is_overdue(&self, now: Timestamp) -> bool {
        after(self.since, HANDOVER_TIMEOUT) <= now
    }
}

/// The annotation or label `start-before-evict`, of a pod or a namespace.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OptIn {
    Unset,
    True,
    False,
}

impl OptIn {
    pub(super) fn read(object: &Meta) -> Self {
        let key = keys::START_BEFORE_EVICT;
        match object.annotations.value(key).or(object.labels.value(key)) {
            None => Self::Unset,
            Some(value) if value.eq_ignore_ascii_case("false") => Self::False,
            // A misspelt value must not cost the pod its protection.
            Some(_) => Self::True,
        }
    }
}

/// Why a pod and its successor cannot run at once.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum NoOverlap {
    #[error("a StatefulSet makes no pod before the old one has ended")]
    StatefulSet,
    #[error("only the pods of a Deployment can")]
    NoDeployment,
    #[error("its Deployment has the strategy Recreate")]
    Recreate,
    #[error("PersistentVolumeClaim {0} can be used by only one node (ReadWriteOnce)")]
    Volume(Text),
    #[error("ResourceClaim {0} holds devices of its node for as long as the pod runs")]
    ResourceClaim(Text),
    #[error("its successor would tolerate our taint, and could start on the same node")]
    ToleratesTaint,
    #[error("Service {0} selects it by pod-template-hash, and would lose it meanwhile")]
    Service(Text),
}

/// What comes next for a pod that has left its ReplicaSet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HandoverStep {
    Wait,
    /// The successor is Ready.
    Evict,
    /// The pod has ended, or its ReplicaSet wants no pods any more and would have deleted it.
    Delete,
    /// The pod goes back to its ReplicaSet, which then deletes the successor.
    Restore,
}

impl Index {
    fn ready_pods_of(&self, namespace: &str, replica_set: &str) -> usize {
        let is_counted = |pod: &PodRow| {
            pod.owner_kind == OwnerKind::ReplicaSet
                && pod.owner == replica_set
                && pod.handover.is_none()
                && pod.is_placed()
                && pod.is_ready
        };
        self.pods.in_namespace(namespace).filter(|(_, pod)| is_counted(pod)).count()
    }

    /// Whether the pod serves, and asks that its successor do so before it goes. A namespace asks that
    /// for its services, and not for its Jobs or its pods without a controller.
    fn asks_for_overlap(&self, pod: &PodRow) -> bool {
        let is_opted_in = match pod.start_before_evict {
            OptIn::True => true,
            OptIn::False => false,
            OptIn::Unset => {
                self.start_before_evict.contains(&pod.identity.namespace)
                    && Workload::of(pod).is_some_and(|it| it.kind != OwnerKind::Job)
            }
        };
        is_opted_in && pod.is_placed() && pod.is_ready && pod.is_reschedulable()
    }

    fn check_overlap(&self, pod: &PodRow) -> Result<(), NoOverlap> {
        let namespace = &pod.identity.namespace;
        if pod.owner_kind == OwnerKind::StatefulSet {
            return Err(NoOverlap::StatefulSet);
        }
        // In files, a Deployment stands in for its ReplicaSets.
        let controller = self.workload_of(pod).and_then(|it| self.controller(&it));
        let has_hash = pod.identity.labels.contains(keys::POD_TEMPLATE_HASH);
        if pod.owner_kind != OwnerKind::ReplicaSet || !has_hash {
            return Err(NoOverlap::NoDeployment);
        }
        if controller.is_some_and(|it| it.recreates) {
            return Err(NoOverlap::Recreate);
        }
        for name in pod.volume_claims.iter() {
            let claim = self.storage.claims.get(&NamespacedName::new(namespace, name));
            let is_own = claim.is_some_and(|claim| claim.is_ephemeral);
            if !is_own && claim.is_none_or(|claim| claim.sharing != Sharing::ManyNodes) {
                return Err(NoOverlap::Volume(name.clone()));
            }
        }
        for name in pod.shape.resource_claims.iter().flat_map(|it| &it.resource_claim_name) {
            if self.devices.is_tied_to_node(&NamespacedName::new(namespace, name)) {
                return Err(NoOverlap::ResourceClaim(name.clone()));
            }
        }
        if pod.tolerates(&Taint::disrupted()) {
            return Err(NoOverlap::ToleratesTaint);
        }
        let needs_hash = |selector: &Selector| {
            selector.match_labels.contains(keys::POD_TEMPLATE_HASH)
                && selector.matches(&pod.identity.labels)
        };
        let services = self.services.range(NamespacedName::new(namespace, "")..);
        let mut services = services.take_while(|(key, _)| key.namespace() == namespace);
        match services.find(|(_, selector)| needs_hash(selector)) {
            Some((key, _)) => Err(NoOverlap::Service(key.name().into())),
            None => Ok(()),
        }
    }

    /// Whether the pod's successor is started before the pod is evicted.
    pub fn starts_before_evict(&self, pod: &PodRow) -> bool {
        self.asks_for_overlap(pod) && self.check_overlap(pod).is_ok()
    }

    /// Why a pod that asks for that cannot have it.
    pub fn refused_overlap(&self, pod: &PodRow) -> Option<NoOverlap> {
        if self.asks_for_overlap(pod) { self.check_overlap(pod).err() } else { None }
    }

    /// The record with which the pod's handover begins, if it is to have one.
    pub fn new_handover(&self, pod: &PodRow, now: Timestamp) -> Option<Handover> {
        let hash = pod.identity.labels.get(keys::POD_TEMPLATE_HASH)?;
        self.starts_before_evict(pod).then(|| Handover {
            replica_set: pod.owner.clone(),
            pod_template_hash: hash.clone(),
            ready: self.ready_pods_of(&pod.identity.namespace, &pod.owner),
            since: now,
        })
    }

    /// The node's pods that have left their ReplicaSet, and still run.
    pub fn handovers_on(&self, node: &str) -> impl Iterator<Item = (&NamespacedName, &Handover)> {
        let pods = self.handovers.iter().filter_map(|key| self.pods.get_key_value(key));
        let on_node = pods.filter(move |(_, pod)| pod.node().is_some_and(|own| **own == *node));
        on_node.filter_map(|(key, pod)| Some((key, pod.handover.as_deref()?)))
    }

    /// Returns `None` unless the pod has left its ReplicaSet, and has not been deleted.
    pub fn handover_step(&self, pod: &PodRow, now: Timestamp) -> Option<HandoverStep> {
        let handover = pod.handover.as_deref().filter(|_| pod.deleted.is_none())?;
        let namespace = pod.identity.namespace.clone();
        let name = handover.replica_set.clone();
        let set = Workload { namespace, name, kind: OwnerKind::ReplicaSet };
        let has_ended = matches!(pod.phase, Phase::Succeeded | Phase::Failed);
        let Some(controller) = self.controller(&set).filter(|_| !has_ended) else {
            return Some(HandoverStep::Delete);
        };
        let node = pod.node().and_then(|name| self.nodes.get(name));
        let is_leaving = node.is_some_and(|node| node.has_taint(keys::DISRUPTED_TAINT));
        if !is_leaving || handover.is_overdue(now) || pod.has_do_not_disrupt(now) {
            return Some(HandoverStep::Restore);
        }
        let needed = handover.ready.clamp(1, controller.wanted.max(1) as usize);
        let is_replaced = self.ready_pods_of(&set.namespace, &set.name) >= needed;
        Some(if is_replaced { HandoverStep::Evict } else { HandoverStep::Wait })
    }
}
