//! The rows of one cluster, and the ways to find them.

mod lookup;
mod ownership;
mod pods;
mod relations;
mod update;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;

use self::pods::NodePods;
pub use self::{
    lookup::Lookup,
    ownership::{is_deleted_with_nodes, is_owned_by},
    pods::Pods,
    relations::{claim_label, is_machine_of},
};
use super::{
    buffer::PodModel,
    controller::Controller,
    devices::DeviceObjects,
    fact::{Buffer, Catalog, Claim, Class, Daemon, NodeRow, OverlayRow, Pdb, Pool},
    gangs::Gangs,
    pools::Offers,
    volumes::Storage,
};
use crate::{
    api::{kind::Kind, learned::Learned, meta::Owner},
    capi::{
        inventory::Inventory,
        machine::{InfrastructureMachine, Machine},
    },
    model::{
        Text,
        budget::Budget,
        intern::Interner,
        labels::{Labels, Selector},
        names::{
            ClaimName, ClassName, MachineName, NamespacedName, NodeName, PoolName, ProviderId,
        },
        pod::{Identity, Shape},
        quantity::Resources,
    },
};

#[derive(Default)]
pub struct Index {
    pub pools: BTreeMap<PoolName, Arc<Pool>>,
    /// Each pool's disruption budgets are parsed once, as a schedule is slow to parse. A pool with
    /// an invalid budget has no entry.
    pub budgets: BTreeMap<PoolName, Vec<Budget>>,
    pub claims: BTreeMap<ClaimName, Arc<Claim>>,
    pub classes: BTreeMap<ClassName, Class>,
    pub catalogs: BTreeMap<Text, Catalog>,
    pub overlays: BTreeMap<Text, OverlayRow>,
    pub buffers: BTreeMap<NamespacedName, Buffer>,
    pub pod_models: BTreeMap<(Kind, NamespacedName), PodModel>,
    pub pods: Pods,
    pub nodes: BTreeMap<NodeName, Arc<NodeRow>>,
    pub namespaces: BTreeMap<Text, Labels>,
    /// The namespaces that have opted their pods in to `start-before-evict`.
    pub(super) start_before_evict: BTreeSet<Text>,
    /// An object that cannot be deleted, so the garbage collector leaves alone whatever it owns.
    pub undeletable_owner: Option<Owner>,
    pub daemons: BTreeMap<NamespacedName, Daemon>,
    pub pdbs: BTreeMap<NamespacedName, Pdb>,
    pub services: BTreeMap<NamespacedName, Selector>,
    pub controllers: BTreeMap<(Kind, NamespacedName), Controller>,
    pub storage: Storage,
    pub devices: DeviceObjects,
    pub gangs: Gangs,
    pub inventory: Inventory,
    pub machines: BTreeMap<MachineName, Arc<Machine>>,
    pub infrastructure: BTreeMap<MachineName, InfrastructureMachine>,
    /// What the NodeClasses and overlays currently resolve to.
    pub offers: Offers,
    /// What this process has learned, which a NodeClass's status may not have yet.
    pub learned: BTreeMap<ClassName, Learned>,

    // The fields below are derived from the rows, and are kept up to date by `put` and `remove`.
    /// The unschedulable pods that need a node.
    pub pending: BTreeSet<NamespacedName>,
    /// The pods that kube-scheduler has not tried yet.
    pub(super) untried: BTreeSet<NamespacedName>,
    /// The pods that a kubelet has refused or evicted.
    pub rejected: BTreeSet<NamespacedName>,
    /// The pods that have left their ReplicaSet for a successor, and are not deleted yet.
    pub handovers: BTreeSet<NamespacedName>,
    pub nodes_by_provider_id: Lookup<ProviderId, NodeName>,
    pub nodes_by_claim_label: Lookup<ClaimName, NodeName>,
    pub claims_by_provider_id: Lookup<ProviderId, ClaimName>,
    pub machines_by_claim: Lookup<ClaimName, MachineName>,
    /// The bound pods of each DaemonSet, the oldest first.
    pub(super) daemon_pods: BTreeMap<NamespacedName, BTreeSet<(Timestamp, NamespacedName)>>,
    pods_by_node: BTreeMap<NodeName, NodePods>,
    pub(super) shapes: Interner<Shape>,
    identities: Interner<Identity>,
    limits: Interner<Resources>,
}
