//! The planner's frozen input, in name order.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;

pub use super::volumes::{Attachment, Volumes};
use super::{
    controller::Workload,
    fact::{Claim, Daemon, NodeRow},
    index::Index,
    launch_limits::LaunchLimits,
    node_usage::{BoundPod, NodeUsage},
    pod::{Control, PodRow, Stage},
    pools::PoolView,
    shape,
};
use crate::{
    api::{
        condition::{DISRUPTION_REASON, INTERRUPTED, POOL_DELETED, SCALED_DOWN, UNHEALTHY},
        pod::SpreadConstraint,
    },
    capi::inventory::Origin,
    catalog::overlay::Overlays,
    model::{
        Text,
        duration::after,
        intern::Interner,
        keys,
        labels::{Labels, Selector},
        names::{ClaimName, NamespacedName, NodeName, PoolName},
        pod::{Identity, Shape, ShapeKey, Spread},
        quantity::Resources,
        taint::Taint,
    },
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PreferencePolicy {
    #[default]
    Respect,
    Ignore,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MinValuesPolicy {
    #[default]
    Strict,
    BestEffort,
}

#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub preferences: PreferencePolicy,
    pub min_values: MinValuesPolicy,
    /// kube-scheduler's spreads for pods that have none.
    pub default_spreads: Vec<SpreadConstraint>,
    pub gates: Gates,
    /// Whether to allow for how kube-scheduler places the pods that cannot be steered.
    pub leaves_slack: bool,
}

/// The feature gates.
#[derive(Clone, Copy, Debug)]
pub struct Gates {
    pub reserved_capacity: bool,
    pub node_overlay: bool,
    pub node_repair: bool,
    pub static_capacity: bool,
    pub capacity_buffer: bool,
    pub spot_to_spot_consolidation: bool,
}

impl Default for Gates {
    fn default() -> Self {
        Self {
            reserved_capacity: true,
            node_overlay: true,
            node_repair: true,
            static_capacity: true,
            capacity_buffer: true,
            spot_to_spot_consolidation: false,
        }
    }
}

/// A node that exists or is on its way.
#[derive(Clone, Debug, Default)]
pub struct NodeView {
    pub node: Option<NodeName>,
    pub claim: Option<ClaimName>,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub allocatable: Resources,
    pub volume_limits: Resources,
    pub attachments: BTreeSet<Attachment>,
    pub node_usage: Arc<NodeUsage>,
    pub is_leaving: bool,
    /// On its way to replace another node, and so no room for pending pods.
    pub is_reserved: bool,
    pub is_initialized: bool,
    pub is_ready: bool,
    /// The pods that it was planned for and that have not come yet.
    pub planned: Vec<(ShapeKey, u32)>,
}

impl NodeView {
    pub fn name(&self) -> &str {
        self.node.as_deref().or(self.claim.as_deref()).unwrap_or_default()
    }
}

#[derive(Clone, Debug)]
pub struct PendingPod {
    pub name: NamespacedName,
    pub identity: Arc<Identity>,
    pub shape: Arc<Shape>,
    pub volumes: Option<Box<Volumes>>,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Pending, or on a node that is being removed.
    Waiting,
    /// One of a CapacityBuffer's, which exist only in plans.
    Placeholder,
    /// It needs a place only if its node is removed.
    Movable,
}

/// Why no node would help a pod.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnsupportedPod {
    #[error("it has dynamic resource claims (spec.resourceClaims), which are not planned for")]
    ResourceClaims,
    #[error("{0}")]
    Volume(String),
}

/// The pods of a node whose removal may be tried. They also count as bound to it.
#[derive(Clone, Debug)]
pub struct Movable {
    /// Indexes into the snapshot's pods.
    pub pods: Range<usize>,
    pub stuck: Option<(NamespacedName, UnsupportedPod)>,
}

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub policy: Policy,
    pub pools: Vec<PoolView>,
    pub unusable_pools: Vec<(PoolName, String)>,
    pub overlays: Arc<Overlays>,
    pub launch_limits: LaunchLimits,
    /// The zones of the nodes that draw on each reservation, by its identifier and their size.
    pub reserved: BTreeMap<(Text, Text), Vec<Option<Text>>>,
    pub daemons: Vec<Daemon>,
    pub namespaces: BTreeMap<Text, Labels>,
    pub nodes: Vec<NodeView>,
    pub pods: Vec<PendingPod>,
    pub refused: Vec<(NamespacedName, UnsupportedPod)>,
    /// By the node's index.
    pub movable: BTreeMap<usize, Movable>,
}

/// What a snapshot is taken for.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// Launching. The pods of a node that a move has provided for are left to that move.
    Provisioning,
    /// Nominating the pods that are pending now.
    Steering,
    /// Trying out the removal of these nodes.
    Disruption(&'a BTreeSet<NodeName>),
}

/// How long a move's drain has before its remaining pods are planned like those of any deleted node.
const MOVE_TIMEOUT: Duration = Duration::from_secs(30);

fn is_provided_for(Claim { metadata, .. }: &Claim, now: Timestamp) -> bool {
    metadata.annotations.contains(keys::MOVE)
        && metadata.deleted().is_none_or(|at| now < after(at, MOVE_TIMEOUT))
}

/// Whether the node's pods will go even if they are protected.
pub fn is_forcibly_disrupted(claim: &Claim) -> bool {
    let reason = claim.status.conditions.get(DISRUPTION_REASON);
    reason.is_some_and(|it| [INTERRUPTED, UNHEALTHY].contains(&it.reason.as_str()))
}

/// Whether the node has been chosen to go because its pool is deleted or scaled down.
pub fn is_retired(claim: &Claim) -> bool {
    [POOL_DELETED, SCALED_DOWN]
        .iter()
        .any(|reason| claim.status.conditions.has_reason(DISRUPTION_REASON, reason))
}

impl Index {
    pub fn snapshot(&self, policy: &Policy, purpose: Purpose, now: Timestamp) -> Snapshot {
        let mut snapshot =
            Snapshot { nodes: self.node_views(now), ..self.bare_snapshot(policy, now) };
        (snapshot.pools, snapshot.unusable_pools) = self.pool_views();

        // Both are in name order, so one walk joins them.
        let mut all = self.pods.iter();
        let pending = self.pending.iter().filter_map(|key| all.find(|(held, _)| *held == key));
        let mut wanted: Vec<_> = pending.filter(|(_, pod)| !self.awaits_preemption(pod)).collect();
        if matches!(purpose, Purpose::Disruption(_)) {
            // They get no node yet, but the room that they are about to take is not spare.
            wanted.extend(self.untried.iter().filter_map(|key| self.pods.get_key_value(key)));
        }
        let mut movable = Vec::new();
        for (at, view) in snapshot.nodes.iter_mut().enumerate() {
            let claim = view.claim.as_ref().and_then(|claim| self.claims.get(claim));
            let is_replacement =
                claim.is_some_and(|claim| claim.metadata.annotations.contains(keys::REPLACES));
            view.is_reserved = is_replacement
                && !view.is_initialized
                && !matches!(purpose, Purpose::Disruption(_));
            let Some(node) = &view.node else { continue };
            match purpose {
                Purpose::Disruption(nodes) if nodes.contains(node) => movable.push(at),
                _ if !view.is_leaving => {}
                Purpose::Steering => {}
                _ if claim.is_some_and(|claim| self.may_be_deleted_by_mistake(claim)) => {}
                Purpose::Provisioning
                    if claim.is_some_and(|it| {
                        is_provided_for(it, now) && !is_forcibly_disrupted(it)
                    }) => {}
                _ => {
                    let moves =
                        |pod: &PodRow| self.needs_room_elsewhere(claim.map(Arc::as_ref), pod, now);
                    let (moving, staying): (Vec<_>, Vec<_>) =
                        self.pods_on(node).partition(|(_, pod)| moves(pod));
                    view.node_usage =
                        Arc::new(NodeUsage::of(staying.into_iter().map(|(_, pod)| pod)));
                    wanted.extend(moving);
                }
            }
        }

        // A pod whose local volume is on a movable node must not look as if it could leave.
        let staying = snapshot
            .nodes
            .iter()
            .enumerate()
            .filter(|(at, view)| !view.is_leaving || movable.contains(at));
        let hostnames: BTreeSet<_> =
            staying.filter_map(|(_, view)| view.labels.value(keys::HOSTNAME)).collect();
        let mut shapes = Interner::default();
        let mut add = |pods: &mut Vec<PendingPod>,
                       (name, pod): (&NamespacedName, &PodRow),
                       role| {
            let volumes = self
                .volumes_of(name, pod, &hostnames)
                .map_err(|refusal| (name.clone(), refusal))?;
            let mut shape =
                if pod.node().is_some() { self.successor_shape(pod) } else { pod.shape.clone() };
            if let Some(spreads) = self.default_spreads(pod, policy) {
                shape = Arc::new(Shape { spreads, ..Shape::clone(&shape) });
            }
            if !Arc::ptr_eq(&shape, &pod.shape) {
                shape = shapes.share(shape);
            }
            pods.push(PendingPod {
                name: name.clone(),
                identity: pod.identity.clone(),
                shape,
                volumes,
                role,
            });
            Ok(())
        };
        snapshot.refused = wanted
            .into_iter()
            .filter_map(|pod| add(&mut snapshot.pods, pod, Role::Waiting).err())
            .collect();
        if !matches!(purpose, Purpose::Steering) {
            snapshot.pods.extend(self.placeholders());
        }
        for at in movable {
            let first = snapshot.pods.len();
            let pods =
                self.pods_on(snapshot.nodes[at].name()).filter(|(_, pod)| pod.is_reschedulable());
            let stuck =
                pods.filter_map(|pod| add(&mut snapshot.pods, pod, Role::Movable).err()).last();
            snapshot.movable.insert(at, Movable { pods: first..snapshot.pods.len(), stuck });
        }
        snapshot
    }

    /// Without pools, nodes or pods.
    pub fn bare_snapshot(&self, policy: &Policy, now: Timestamp) -> Snapshot {
        let mut reserved = BTreeMap::<_, Vec<_>>::new();
        for claim in self.claims.values() {
            let size = claim.metadata.labels.get(keys::INSTANCE_TYPE).cloned();
            if let Some(key) = claim.metadata.annotations.get(keys::RESERVATION).cloned().zip(size)
            {
                reserved
                    .entry(key)
                    .or_default()
                    .push(claim.metadata.labels.get(keys::ZONE).cloned());
            }
        }
        Snapshot {
            policy: policy.clone(),
            overlays: self.offers.overlays.clone(),
            daemons: self
                .daemons
                .iter()
                .map(|(key, daemon)| self.as_running(key, daemon))
                .collect(),
            namespaces: self.namespaces.clone(),
            reserved,
            launch_limits: self.launch_limits(now),
            ..Snapshot::default()
        }
    }

    fn volumes_of(
        &self,
        name: &NamespacedName,
        pod: &PodRow,
        hostnames: &BTreeSet<&str>,
    ) -> Result<Option<Box<Volumes>>, UnsupportedPod> {
        match &*pod.volume_claims {
            _ if pod.shape.uses_resource_claims => Err(UnsupportedPod::ResourceClaims),
            [] => Ok(None),
            claims => {
                let volumes = self
                    .storage
                    .resolve(name.namespace(), claims, &|host| hostnames.contains(host));
                volumes.map(|volumes| Some(Box::new(volumes))).map_err(UnsupportedPod::Volume)
            }
        }
    }

    /// We nominate only our own nodes, and never evict for a pod. Any other nomination is a scheduler's.
    pub fn awaits_preemption(&self, pod: &PodRow) -> bool {
        let Stage::Nominated(node) = &pod.stage else { return false };
        let is_victim =
            |other: &BoundPod| other.is_terminating && other.shape.priority < pod.shape.priority;
        // A nomination can outlive its Node, and no room will come there.
        let Some(row) = self.nodes.get(node) else { return false };
        self.claim_of(row).is_none_or(|claim| !claim.spec.node_class_ref.is_ours())
            || self.node_usage(node).bound_pods.iter().any(is_victim)
    }

    /// A claim is also deleted when our CRDs or its pool are lost, and its node then stays. Closing the node shows that
    /// the controller has ruled that out.
    pub fn may_be_deleted_by_mistake(&self, claim: &Claim) -> bool {
        let is_open = |node: Arc<NodeRow>| {
            !node.has_taint(keys::DISRUPTED_TAINT) && !node.metadata.is_deleting()
        };
        self.inventory.origin == Origin::Server
            && claim.metadata.is_deleting()
            && !is_forcibly_disrupted(claim)
            && self.node_of(claim).is_some_and(is_open)
    }

    /// Whether a pod on a node that is leaving can be expected to go, and to have a successor.
    pub fn needs_room_elsewhere(
        &self,
        claim: Option<&Claim>,
        pod: &PodRow,
        now: Timestamp,
    ) -> bool {
        if !pod.is_reschedulable() || pod.control == Control::None {
            return false;
        }
        let gets_deadline =
            |claim: &Claim| is_retired(claim) && claim.spec.termination_grace_period.is_some();
        if claim.is_some_and(|claim| is_forcibly_disrupted(claim) || gets_deadline(claim)) {
            return true;
        }
        let pdbs: Vec<_> = self.pdbs_of(pod).collect();
        !pod.has_do_not_disrupt(now)
            && pdbs.len() < 2
            && !pdbs.iter().any(|(_, it)| it.never_allows)
    }

    /// Admission may have changed what the template asks for, so a live pod's demand counts.
    fn as_running(&self, key: &NamespacedName, daemon: &Daemon) -> Daemon {
        let Some(pod) = self.newest_daemon_pods.get(key).and_then(|pod| self.pods.get(pod)) else {
            return daemon.clone();
        };
        let shape = Shape { requests: pod.shape.requests.clone(), ..Shape::clone(&daemon.shape) };
        Daemon { identity: daemon.identity.clone(), shape: Arc::new(shape) }
    }

    fn default_spreads(&self, pod: &PodRow, policy: &Policy) -> Option<Vec<Spread>> {
        if policy.default_spreads.is_empty() || !pod.shape.spreads.is_empty() {
            return None;
        }
        let Identity { namespace, labels } = &*pod.identity;
        let services = (self.services.range(NamespacedName::new(namespace, "")..))
            .take_while(|(key, _)| key.namespace() == namespace)
            .map(|(_, selector)| selector);
        let owner = Workload::of(pod)
            .and_then(|workload| self.controller(&workload))
            .map(|it| &it.selector);
        let mut selector = Selector::default();
        for part in services.filter(|service| service.matches(labels)).chain(owner) {
            selector.match_labels.overlay(&part.match_labels);
            selector.match_expressions.extend_from_slice(&part.match_expressions);
        }
        let spreads = policy.default_spreads.iter().map(|default| {
            shape::spread(
                &SpreadConstraint { label_selector: Some(selector.clone()), ..default.clone() },
                &pod.identity,
            )
        });
        (!selector.is_empty()).then(|| spreads.collect())
    }
}
