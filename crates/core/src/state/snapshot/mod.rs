//! The planner's frozen input, in name order.

mod build;
mod gangs;
mod leaving;
mod nodes;
mod pod_devices;
mod pod_volumes;
mod policy;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

pub use self::{
    gangs::{Gang, GangId},
    leaving::{is_for_pending_pods, is_forcibly_disrupted, is_retired},
    nodes::{SCHEDULER_PATIENCE, SERVED_AMOUNT, planned_pods},
    policy::{Gates, MinValuesPolicy, Policy, PreferencePolicy},
};
pub use super::volumes::{Attachment, UnboundShare, Volumes};
use super::{
    expectations::Expected, fact::Daemon, launch_limits::LaunchLimits, node_usage::NodeUsage,
    pools::PoolView, topology_keys::TopologyKeys,
};
use crate::{
    api::learned::SeenDevices,
    catalog::{azure::DiskTier, overlay::Overlays},
    devices::{Device, DeviceDemand},
    model::{
        Text,
        labels::Labels,
        names::{ClaimName, NamespacedName, NodeName, PoolName},
        pod::{Identity, Shape, ShapeKey},
        quantity::Resources,
        taint::Taint,
    },
};

/// The key under which the planner marks offers and nodes whose agents are still at work. No label
/// can have it.
pub const NEW_NODE_FIELD: &str = "field:new";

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
    /// This is filled in only if some pod of the snapshot needs devices.
    pub devices: Vec<Device>,
    /// The extended resources that a device plugin provides, though a DeviceClass serves them too.
    pub plugin_resources: Vec<Text>,
    pub node_usage: Arc<NodeUsage>,
    /// The highest tier of disk that it can attach, if it is an Azure VM.
    pub disk_tier: Option<DiskTier>,
    /// Whether it is ours, and its agents have not had their time yet.
    pub is_new: bool,
    /// What earlier nodes have shown, while this one is new.
    pub expected: Option<Arc<Expected>>,
    /// Whether kube-scheduler has had ample time to bind pods to it.
    pub has_been_tried: bool,
    /// Whether its removal is being tried out.
    pub is_movable: bool,
    pub is_leaving: bool,
    /// Whether it is on its way to replace another node, and so has no room for pending pods.
    pub is_reserved: bool,
    pub is_initialized: bool,
    /// Whether it is Ready, and this view shows it as it is and not as it is expected to become.
    pub is_ready: bool,
    /// The pods that it was planned for and that have not come yet.
    pub planned: Vec<(ShapeKey, u32)>,
    /// The pending pods that we have nominated to it, and for which it has opened.
    pub promised: Vec<(ShapeKey, u32)>,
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
    pub devices: Option<Arc<DeviceDemand>>,
    pub gang: Option<GangId>,
    pub role: Role,
    /// Whether its successor is made only once it has ended, long after those of other evicted pods.
    pub returns_late: bool,
    /// kube-scheduler has left it pending beside a node that seemed to fit. So only a node that has
    /// not been tried may help.
    pub needs_untried_node: bool,
}

impl PendingPod {
    /// A pod without claims, and in no gang.
    pub fn new(
        name: NamespacedName,
        identity: Arc<Identity>,
        shape: Arc<Shape>,
        role: Role,
    ) -> Self {
        Self {
            name,
            identity,
            shape,
            volumes: None,
            devices: None,
            gang: None,
            role,
            returns_late: false,
            needs_untried_node: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The pod is pending, or is on a node that is being removed.
    Waiting,
    /// The pod stands for room in a CapacityBuffer, and exists only in plans.
    Placeholder,
    /// The pod stands for one that a ProvisioningRequest has asked for, and that does not exist yet.
    Booked,
    /// The pod is expected to come soon, and exists only in plans.
    Expected,
    /// The pod needs a place only if its node is removed.
    Movable,
}

impl Role {
    /// Whether the pod only stands for room that any other pod may take.
    pub fn is_only_room(self) -> bool {
        matches!(self, Self::Placeholder | Self::Expected)
    }
}

/// Why no node would help a pod.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnsupportedPod {
    #[error("{0}")]
    Devices(String),
    /// Too few of its gang's pods could have a node.
    #[error("{0}")]
    Gang(String),
    #[error("{0}")]
    Volume(String),
    /// Its last nodes have not helped.
    #[error("{0}")]
    BackingOff(String),
}

/// The pods of a node whose removal may be tried. They also count as bound to it.
#[derive(Clone, Debug)]
pub struct Movable {
    /// Indexes into the snapshot's pods.
    pub pods: Range<usize>,
    /// A pod of the node that no other node could take, and why.
    pub stuck: Option<(NamespacedName, UnsupportedPod)>,
}

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub policy: Policy,
    /// This is `None` for dollars.
    pub currency: Option<Text>,
    pub pools: Vec<PoolView>,
    pub unusable_pools: Vec<(PoolName, String)>,
    pub overlays: Arc<Overlays>,
    pub launch_limits: LaunchLimits,
    /// The zones of the nodes that draw on each reservation, by its identifier and their instance
    /// type.
    pub reserved: BTreeMap<(Text, Text), Vec<Option<Text>>>,
    pub daemons: Vec<Daemon>,
    pub seen_devices: Vec<SeenDevices>,
    pub gangs: Vec<Gang>,
    /// Plan as if every size that may have the right devices had them.
    pub trusts_guesses: bool,
    /// A node with more CPUs than this is launched only if it is clearly cheaper than smaller ones.
    pub preferred_cpus: Option<f64>,
    pub topology_keys: TopologyKeys,
    /// Whether some volume needs a VM with premium storage.
    pub has_premium_disks: bool,
    pub namespaces: BTreeMap<Text, Labels>,
    pub nodes: Vec<NodeView>,
    pub pods: Vec<PendingPod>,
    pub unsupported_pods: Vec<(NamespacedName, UnsupportedPod)>,
    /// The keys are positions in `nodes`.
    pub movable: BTreeMap<usize, Movable>,
}

impl Snapshot {
    /// The same cluster, in which nothing can be launched.
    pub fn without_pools(&self) -> Self {
        Self { pools: Vec::new(), ..self.clone() }
    }
}

/// What a snapshot is taken for.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// Launching nodes. The pods of a node that a move has provided for are left to that move.
    Provisioning,
    /// Nominating the pods that are pending now.
    Steering,
    /// Trying out the removal of these nodes.
    Disruption(&'a BTreeSet<NodeName>),
}
