//! The planner's frozen input, in name order.

mod build;
mod leaving;
mod nodes;
mod policy;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

pub use self::{
    leaving::{is_forcibly_disrupted, is_retired},
    policy::{Gates, MinValuesPolicy, Policy, PreferencePolicy},
};
pub use super::volumes::{Attachment, Volumes};
use super::{fact::Daemon, launch_limits::LaunchLimits, node_usage::NodeUsage, pools::PoolView};
use crate::{
    catalog::overlay::Overlays,
    model::{
        Text,
        labels::Labels,
        names::{ClaimName, NamespacedName, NodeName, PoolName},
        pod::{Identity, Shape, ShapeKey},
        quantity::Resources,
        taint::Taint,
    },
};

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
    /// Whether it is on its way to replace another node, and so has no room for pending pods.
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
    /// The pod is pending, or is on a node that is being removed.
    Waiting,
    /// The pod stands for room in a CapacityBuffer, and exists only in plans.
    Placeholder,
    /// The pod needs a place only if its node is removed.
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
    /// A pod of the node that no other node could take, and why.
    pub stuck: Option<(NamespacedName, UnsupportedPod)>,
}

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub policy: Policy,
    pub pools: Vec<PoolView>,
    pub unusable_pools: Vec<(PoolName, String)>,
    pub overlays: Arc<Overlays>,
    pub launch_limits: LaunchLimits,
    /// The zones of the nodes that draw on each reservation, by its identifier and their instance
    /// type.
    pub reserved: BTreeMap<(Text, Text), Vec<Option<Text>>>,
    pub daemons: Vec<Daemon>,
    pub namespaces: BTreeMap<Text, Labels>,
    pub nodes: Vec<NodeView>,
    pub pods: Vec<PendingPod>,
    pub unsupported_pods: Vec<(NamespacedName, UnsupportedPod)>,
    /// The keys are positions in `nodes`.
    pub movable: BTreeMap<usize, Movable>,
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
