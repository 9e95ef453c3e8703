//! Which pods must start together: the members of a PodGroup, and the consumers of a
//! ProvisioningRequest.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    fmt,
};

use super::{
    fact::{Claim, PodGroup, Request},
    index::Index,
    pod::{PodRow, Stage},
};
use crate::{
    api::{kind::Kind, pod::Pod},
    model::{keys, names::NamespacedName},
};

const POD_GROUP_LABEL: &str = "scheduling.x-k8s.io/pod-group";
const VOLCANO_ANNOTATIONS: [&str; 2] =
    ["scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-name"];
const REQUEST_ANNOTATIONS: [&str; 2] = [
    "autoscaling.x-k8s.io/consume-provisioning-request",
    "cluster-autoscaler.kubernetes.io/consume-provisioning-request",
];

/// A PodGroup or a ProvisioningRequest.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GangName {
    pub kind: Kind,
    pub key: NamespacedName,
}

impl GangName {
    pub fn of_request(key: &NamespacedName) -> Self {
        Self { kind: Kind::ProvisioningRequest, key: key.clone() }
    }
}

impl fmt::Display for GangName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.kind.name(), self.key)
    }
}

/// The gangs that a pod names. They need not exist.
#[derive(Clone, Debug, PartialEq)]
pub struct Membership {
    pub group: Option<GangName>,
    pub request: Option<GangName>,
    is_gated: bool,
}

impl Membership {
    pub(super) fn read(Pod { metadata, spec, .. }: &Pod) -> Option<Box<Self>> {
        let named = |kind, name: &str| GangName {
            kind,
            key: NamespacedName::new(&metadata.namespace, name),
        };
        let annotated =
            |keys: [&str; 2]| keys.into_iter().find_map(|key| metadata.annotations.value(key));
        let group = annotated(VOLCANO_ANNOTATIONS)
            .map(|name| named(Kind::VolcanoPodGroup, name))
            .or_else(|| Some(named(Kind::PodGroup, metadata.labels.value(POD_GROUP_LABEL)?)));
        let request =
            annotated(REQUEST_ANNOTATIONS).map(|name| named(Kind::ProvisioningRequest, name));
        if group.is_none() && request.is_none() {
            return None;
        }
        Some(Self { group, request, is_gated: !spec.scheduling_gates.is_empty() }.into())
    }
}

impl PodRow {
    pub fn gangs(&self) -> impl Iterator<Item = &GangName> {
        self.membership.iter().flat_map(|it| it.request.iter().chain(&it.group))
    }

    /// A gang's scheduler leaves the members that would fit unbound too, and does not call them
    /// unschedulable.
    pub fn is_unbound_member(&self) -> bool {
        self.membership.as_ref().is_some_and(|it| !it.is_gated)
            && self.deleted.is_none()
            && !self.belongs_to_node()
            && matches!(self.stage, Stage::Waiting | Stage::Unschedulable | Stage::Nominated(_))
    }
}

#[derive(Default)]
pub struct Gangs {
    pub groups: BTreeMap<GangName, PodGroup>,
    pub requests: BTreeMap<NamespacedName, Request>,
    members: BTreeMap<GangName, BTreeSet<NamespacedName>>,
}

impl Gangs {
    pub(super) fn add_member(&mut self, key: &NamespacedName, pod: &PodRow) {
        for gang in pod.gangs() {
            self.members.entry(gang.clone()).or_default().insert(key.clone());
        }
    }

    pub(super) fn remove_member(&mut self, key: &NamespacedName, pod: &PodRow) {
        for gang in pod.gangs() {
            if let Entry::Occupied(mut members) = self.members.entry(gang.clone()) {
                members.get_mut().remove(key);
                if members.get().is_empty() {
                    members.remove();
                }
            }
        }
    }

    /// Whether some pod names a gang of this kind.
    pub fn has_members_of(&self, kind: Kind) -> bool {
        self.members.keys().any(|gang| gang.kind == kind)
    }

    /// How many pods must run together. Volcano puts every plain pod into a group of one.
    pub fn size(&self, gang: &GangName) -> usize {
        match gang.kind {
            Kind::ProvisioningRequest => {
                self.requests.get(&gang.key).map_or(0, |it| it.spec.pod_count())
            }
            _ => self.groups.get(gang).map_or(0, |group| group.spec.min_member as usize),
        }
    }

    /// The gang that would lose its work with this pod.
    pub fn depending_on<'a>(&self, pod: &'a PodRow) -> Option<&'a GangName> {
        pod.gangs().find(|gang| self.size(gang) > 1)
    }
}

impl Index {
    pub fn members_of(
        &self,
        gang: &GangName,
    ) -> impl Iterator<Item = (&NamespacedName, &PodRow)> + use<'_> {
        self.gangs
            .members
            .get(gang)
            .into_iter()
            .flatten()
            .filter_map(|key| self.pods.get_key_value(key))
    }

    /// Whether the node was launched for a gang and has never had a pod. It goes as soon as no plan
    /// needs it, however long its pool would keep an empty node.
    pub fn is_unused_by_gang(&self, claim: &Claim) -> bool {
        claim.metadata.annotations.contains(keys::GANG)
            && claim.status.last_pod_event_time.is_none()
            && claim.status.node_name.as_ref().is_none_or(|node| !self.has_workload_pods(node))
    }
}
