//! The rows of one cluster, and the ways to find them.

use std::{
    cell::OnceCell,
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, LazyLock},
};

use super::{
    buffer::PodModel,
    controller::Controller,
    fact::{Buffer, Catalog, Claim, Class, Daemon, NodeRow, OverlayRow, Pdb, Pool, Row},
    node_usage::NodeUsage,
    pod::{OwnerKind, PodRow, Stage},
    pools::Offers,
    volumes::Storage,
};
use crate::{
    api::{
        kind::{GroupKind, Kind, Source},
        learned::Learned,
        meta::{Meta, Owner},
        node_class::NodeClassSpec,
        profile::InfrastructureProfile,
    },
    capi::{
        inventory::{Inventory, Origin},
        machine::{InfrastructureMachine, Machine},
        profile,
    },
    model::{
        Text,
        budget::Budget,
        intern::Interner,
        keys,
        labels::{Labels, Selector},
        names::{
            ClaimName, ClassName, MachineName, NamespacedName, NodeName, PoolName, ProviderId,
        },
        pod::{Identity, Shape},
        quantity::Resources,
    },
};

/// From a value to the names of the rows that have it.
pub struct Lookup<K, V>(BTreeMap<K, Vec<V>>);

impl<K, V> Default for Lookup<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord, V: Ord> Lookup<K, V> {
    pub fn get(&self, key: &K) -> &[V] {
        self.0.get(key).map_or(&[], Vec::as_slice)
    }

    fn link(&mut self, key: Option<K>, value: V) {
        if let Some(values) = key.map(|key| self.0.entry(key).or_default()) {
            values.insert(values.partition_point(|held| *held < value), value);
        }
    }

    fn unlink(&mut self, key: Option<K>, value: &V) {
        let Some((key, mut values)) = key.and_then(|key| self.0.remove_entry(&key)) else { return };
        values.retain(|held| held != value);
        self.0.extend((!values.is_empty()).then_some((key, values)));
    }
}

/// Boxed, since the nodes of a tree are often half empty.
#[derive(Default)]
pub struct Pods(BTreeMap<NamespacedName, Box<PodRow>>);

impl Pods {
    pub fn get(&self, key: &NamespacedName) -> Option<&PodRow> {
        self.0.get(key).map(Box::as_ref)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn contains_key(&self, key: &NamespacedName) -> bool {
        self.0.contains_key(key)
    }

    pub fn get_key_value(&self, key: &NamespacedName) -> Option<(&NamespacedName, &PodRow)> {
        self.0.get_key_value(key).map(|(key, pod)| (key, &**pod))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&NamespacedName, &PodRow)> {
        self.0.iter().map(|(key, pod)| (key, &**pod))
    }

    pub fn in_namespace(
        &self,
        namespace: &str,
    ) -> impl Iterator<Item = (&NamespacedName, &PodRow)> + use<'_> {
        let from_first = self.0.range(NamespacedName::new(namespace, "")..);
        let namespace = Text::from(namespace);
        from_first
            .take_while(move |(key, _)| key.namespace() == namespace)
            .map(|(key, pod)| (key, &**pod))
    }
}

#[derive(Default)]
struct Occupancy {
    pods: BTreeSet<NamespacedName>,
    /// Worked out once per change, so that a snapshot costs little more than its nodes.
    node_usage: OnceCell<Arc<NodeUsage>>,
}

#[derive(Default)]
pub struct Index {
    pub pools: BTreeMap<PoolName, Arc<Pool>>,
    /// Parsed once, as a schedule is slow to parse. A pool with an invalid budget has no entry.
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
    /// An object that cannot be deleted. What it owns, the garbage collector leaves alone.
    pub lasting_owner: Option<Owner>,
    pub daemons: BTreeMap<NamespacedName, Daemon>,
    pub pdbs: BTreeMap<NamespacedName, Pdb>,
    pub services: BTreeMap<NamespacedName, Selector>,
    pub controllers: BTreeMap<(Kind, NamespacedName), Controller>,
    pub storage: Storage,
    pub inventory: Inventory,
    pub machines: BTreeMap<MachineName, Arc<Machine>>,
    pub infrastructure: BTreeMap<MachineName, InfrastructureMachine>,
    /// What the NodeClasses and overlays currently resolve to.
    pub offers: Offers,
    /// What this process has learned, which a NodeClass's status may not have yet.
    pub learned: BTreeMap<ClassName, Learned>,

    pub pending: BTreeSet<NamespacedName>,
    /// The pods that kube-scheduler has not tried yet.
    pub(super) untried: BTreeSet<NamespacedName>,
    pub nodes_by_provider_id: Lookup<ProviderId, NodeName>,
    pub nodes_by_claim_label: Lookup<ClaimName, NodeName>,
    pub claims_by_provider_id: Lookup<ProviderId, ClaimName>,
    pub machines_by_claim: Lookup<ClaimName, MachineName>,
    pub(super) newest_daemon_pods: BTreeMap<NamespacedName, NamespacedName>,
    occupancy: BTreeMap<NodeName, Occupancy>,
    shapes: Interner<Shape>,
    identities: Interner<Identity>,
    limits: Interner<Resources>,
}

pub fn claim_label(labels: &Labels) -> Option<ClaimName> {
    labels.get(keys::NODE_CLAIM).map(Into::into)
}

fn provider_id(claim: &Claim) -> Option<ProviderId> {
    claim.status.provider_id.as_ref().map(ProviderId::normalized)
}

impl Index {
    pub fn put(&mut self, key: NamespacedName, row: Row) {
        let name = key.name();
        match row {
            Row::Pool(pool) => {
                self.budgets.remove(name);
                self.budgets.extend(pool.spec.budgets().map(|budgets| (name.into(), budgets)));
                self.pools.insert(name.into(), pool.into());
            }
            Row::Buffer(buffer) => drop(self.buffers.insert(key, *buffer)),
            Row::PodModel(kind, model) => drop(self.pod_models.insert((kind, key), model)),
            Row::Class(class) => drop(self.classes.insert(name.into(), *class)),
            Row::Catalog(catalog) => drop(self.catalogs.insert(name.into(), *catalog)),
            Row::Overlay(overlay) => drop(self.overlays.insert(name.into(), *overlay)),
            Row::Namespace(namespace) => {
                if name == "kube-system" {
                    self.lasting_owner = Some(Owner::new("v1", "Namespace", &namespace));
                }
                self.namespaces.insert(name.into(), namespace.labels);
            }
            Row::Daemon(daemon) => drop(self.daemons.insert(key, daemon)),
            Row::Pdb(guard) => drop(self.pdbs.insert(key, guard)),
            Row::VolumeClaim(claim) => drop(self.storage.claims.insert(key, claim)),
            Row::Volume(volume) => drop(self.storage.volumes.insert(name.into(), volume)),
            Row::StorageClass(class) => drop(self.storage.classes.insert(name.into(), class)),
            Row::VolumeLimits(limits) => drop(self.storage.limits.insert(name.into(), limits)),
            Row::Attachment(attachment) => {
                drop(self.storage.attachments.insert(name.into(), attachment))
            }
            Row::Service(selector) => drop(self.services.insert(key, selector)),
            // Most ReplicaSets are a Deployment's history.
            Row::Controller(Kind::ReplicaSet, controller) if controller.wanted == 0 => {
                self.controllers.remove(&(Kind::ReplicaSet, key));
            }
            Row::Controller(kind, controller) => {
                drop(self.controllers.insert((kind, key), *controller))
            }
            Row::Infrastructure(machine) => drop(self.infrastructure.insert(name.into(), *machine)),
            Row::Document(document) => self.inventory.insert(document),
            Row::Pod(pod) => {
                let pod = self.share(pod);
                self.put_shared_pod(key, pod);
            }
            Row::Claim(claim) => {
                self.remove_claim(name);
                self.claims_by_provider_id.link(provider_id(&claim), name.into());
                self.claims.insert(name.into(), claim.into());
            }
            Row::Node(node) => {
                self.remove_node(name);
                self.nodes_by_provider_id.link(node.provider_id.clone(), name.into());
                self.nodes_by_claim_label.link(claim_label(&node.metadata.labels), name.into());
                self.nodes.insert(name.into(), node.into());
            }
            Row::Machine(machine) => {
                self.remove_machine(name);
                self.machines_by_claim.link(claim_label(&machine.metadata.labels), name.into());
                self.machines.insert(name.into(), machine.into());
            }
            Row::Metadata(_) | Row::Warning(..) | Row::Malformed(..) => {}
        }
    }

    pub fn remove(&mut self, source: &Source, key: &NamespacedName) {
        let name = key.name();
        let kind = match source {
            Source::Workload(kind) => *kind,
            Source::Confidential(_) | Source::Crds => return,
            Source::PodModel(kind) => return drop(self.pod_models.remove(&(*kind, key.clone()))),
            Source::Infrastructure(_) => return drop(self.infrastructure.remove(name)),
            Source::Management(kind) if *kind == GroupKind::machine() => {
                return self.remove_machine(name);
            }
            Source::Management(kind) => {
                return drop(self.inventory.documents.get_mut(kind).map(|all| all.remove(name)));
            }
        };
        match kind {
            Kind::NodePool => drop((self.pools.remove(name), self.budgets.remove(name))),
            Kind::NodeClaim => self.remove_claim(name),
            Kind::NodeOverlay => drop(self.overlays.remove(name)),
            Kind::ClusterAPINodeClass => {
                drop((self.classes.remove(name), self.learned.remove(name)))
            }
            Kind::InstanceCatalog => drop(self.catalogs.remove(name)),
            Kind::CapacityBuffer => drop(self.buffers.remove(key)),
            Kind::PodTemplate => {}
            Kind::Pod => self.remove_pod(key),
            Kind::Node => self.remove_node(name),
            Kind::Namespace => drop(self.namespaces.remove(name)),
            Kind::DaemonSet => {
                drop((self.daemons.remove(key), self.newest_daemon_pods.remove(key)))
            }
            Kind::PodDisruptionBudget => drop(self.pdbs.remove(key)),
            Kind::PersistentVolumeClaim => drop(self.storage.claims.remove(key)),
            Kind::PersistentVolume => drop(self.storage.volumes.remove(name)),
            Kind::StorageClass => drop(self.storage.classes.remove(name)),
            Kind::CSINode => drop(self.storage.limits.remove(name)),
            Kind::VolumeAttachment => drop(self.storage.attachments.remove(name)),
            Kind::Service => drop(self.services.remove(key)),
            Kind::Deployment
            | Kind::ReplicaSet
            | Kind::StatefulSet
            | Kind::ReplicationController
            | Kind::Job => {
                self.controllers.remove(&(kind, key.clone()));
            }
        }
    }

    pub(super) fn share(&mut self, pod: PodRow) -> PodRow {
        let (shape, identity) = (self.shapes.share(pod.shape), self.identities.share(pod.identity));
        PodRow { shape, identity, limits: self.limits.share(pod.limits), ..pod }
    }

    pub(super) fn put_shared_pod(&mut self, key: NamespacedName, pod: PodRow) {
        self.remove_pod(&key);
        if pod.wants_capacity() {
            self.pending.insert(key.clone());
        } else if pod.is_untried && pod.stage == Stage::Waiting && !pod.belongs_to_node() {
            self.untried.insert(key.clone());
        }
        if let Some(node) = pod.node() {
            let occupancy = self.occupancy.entry(node.clone()).or_default();
            occupancy.pods.insert(key.clone());
            occupancy.node_usage.take();
            if pod.owner_kind == OwnerKind::DaemonSet {
                let set = NamespacedName::new(key.namespace(), &pod.owner);
                let newest = self.newest_daemon_pods.entry(set).or_insert_with(|| key.clone());
                if self
                    .pods
                    .get(newest)
                    .is_none_or(|held| (held.created, &*newest) < (pod.created, &key))
                {
                    *newest = key.clone();
                }
            }
        }
        self.pods.0.insert(key, pod.into());
    }

    fn remove_pod(&mut self, key: &NamespacedName) {
        let Some(pod) = self.pods.0.remove(key) else { return };
        self.pending.remove(key);
        self.untried.remove(key);
        if let Some((node, mut occupancy)) =
            pod.node().and_then(|node| self.occupancy.remove_entry(node))
        {
            occupancy.pods.remove(key);
            occupancy.node_usage.take();
            self.occupancy.extend((!occupancy.pods.is_empty()).then_some((node, occupancy)));
        }
        drop(pod);
        self.shapes.released();
        self.identities.released();
        self.limits.released();
    }

    fn remove_claim(&mut self, name: &str) {
        if let Some((name, claim)) = self.claims.remove_entry(name) {
            self.claims_by_provider_id.unlink(provider_id(&claim), &name);
        }
    }

    fn remove_node(&mut self, name: &str) {
        if let Some((name, node)) = self.nodes.remove_entry(name) {
            self.nodes_by_provider_id.unlink(node.provider_id.clone(), &name);
            self.nodes_by_claim_label.unlink(claim_label(&node.metadata.labels), &name);
        }
    }

    fn remove_machine(&mut self, name: &str) {
        if let Some((name, machine)) = self.machines.remove_entry(name) {
            self.machines_by_claim.unlink(claim_label(&machine.metadata.labels), &name);
        }
    }

    /// The pods that are bound to a node and not finished.
    pub fn pods_on(
        &self,
        node: &str,
    ) -> impl Iterator<Item = (&NamespacedName, &PodRow)> + use<'_> {
        let keys = self.occupancy.get(node).into_iter().flat_map(|occupancy| &occupancy.pods);
        keys.filter_map(|key| self.pods.get_key_value(key))
    }

    pub fn node_usage(&self, node: &str) -> Arc<NodeUsage> {
        let fresh = || Arc::new(NodeUsage::of(self.pods_on(node).map(|(_, pod)| pod)));
        self.occupancy
            .get(node)
            .map(|occupancy| occupancy.node_usage.get_or_init(fresh).clone())
            .unwrap_or_default()
    }

    /// The PodDisruptionBudgets that cover a pod.
    pub fn pdbs_of<'a>(
        &'a self,
        pod: &'a PodRow,
    ) -> impl Iterator<Item = (&'a NamespacedName, &'a Pdb)> {
        let namespace = &pod.identity.namespace;
        let nearby = self
            .pdbs
            .range(NamespacedName::new(namespace, "")..)
            .take_while(move |(key, _)| key.namespace() == namespace);
        nearby.filter(|(_, guard)| {
            guard.selector.as_ref().is_some_and(|selector| selector.matches(&pod.identity.labels))
        })
    }

    /// The Nodes that carry a providerID, the live one first. A VM that was renamed leaves a stale Node behind.
    pub fn nodes_with(&self, id: &ProviderId) -> Vec<Arc<NodeRow>> {
        let names = self.nodes_by_provider_id.get(&id.normalized());
        let mut nodes: Vec<_> =
            names.iter().filter_map(|name| self.nodes.get(name)).cloned().collect();
        nodes.sort_by_key(|node| Reverse((node.is_ready, node.readiness_changed_at())));
        nodes
    }

    /// The Nodes that carry a claim's providerID, the live one first.
    pub fn nodes_of(&self, claim: &Claim) -> Vec<Arc<NodeRow>> {
        claim.status.provider_id.as_ref().map(|id| self.nodes_with(id)).unwrap_or_default()
    }

    /// A claim's status can name any Node, such as a control plane's. Only its kubelet or its Machine makes it ours.
    pub fn own_nodes(&self, claim: &Claim) -> Vec<Arc<NodeRow>> {
        let id = self
            .machine_of(claim)
            .and_then(|it| it.provider_id.as_ref())
            .map(ProviderId::normalized);
        let mut nodes = self.nodes_of(claim);
        // A dump may leave out the Machines, and nothing is done to its Nodes.
        if self.inventory.origin == Origin::Files {
            return nodes;
        }
        nodes.retain(|it| {
            it.provider_id == id
                || it.metadata.labels.get(keys::NODE_CLAIM) == Some(&claim.metadata.name)
        });
        nodes
    }

    /// The live Node of a claim, also of one whose status does not have its providerID yet.
    pub fn node_of(&self, claim: &Claim) -> Option<Arc<NodeRow>> {
        self.own_nodes(claim).into_iter().next().or_else(|| match self.machine_of(claim) {
            Some(machine) => self.node_of_machine(machine),
            None => self
                .early_node(&claim.metadata.name, claim.metadata.annotations.value(keys::MACHINE)?),
        })
    }

    /// Until there is a providerID, only the kubelet's label links a Node to its claim. One that has been registered
    /// under that label belongs to an earlier claim of the same name.
    fn early_node(&self, claim: &str, machine: &str) -> Option<Arc<NodeRow>> {
        let mut labelled = self
            .nodes_by_claim_label
            .get(&claim.into())
            .iter()
            .filter_map(|name| self.nodes.get(name));
        let is_early = |node: &&Arc<NodeRow>| {
            node.metadata.name == machine || !node.metadata.labels.contains(keys::REGISTERED)
        };
        labelled.find(is_early).cloned()
    }

    pub fn node_of_machine(&self, machine: &Machine) -> Option<Arc<NodeRow>> {
        if let Some(node) =
            machine.provider_id.as_ref().and_then(|id| self.nodes_with(id).into_iter().next())
        {
            return Some(node);
        }
        let early = self
            .early_node(machine.metadata.labels.value(keys::NODE_CLAIM)?, &machine.metadata.name);
        early.filter(|node| machine.provider_id.is_none() || node.provider_id.is_none())
    }

    /// A Node's claim. Until Cluster API reports the providerID, only the kubelet's label links them.
    pub fn claim_of(&self, node: &NodeRow) -> Option<&Arc<Claim>> {
        let by_id =
            node.provider_id.as_ref().and_then(|id| self.claims_by_provider_id.get(id).first());
        by_id.and_then(|name| self.claims.get(name)).or_else(|| {
            let labelled = self.claims.get(node.metadata.labels.value(keys::NODE_CLAIM)?);
            let is_its = |claim: &Claim| {
                self.node_of(claim).is_some_and(|own| own.metadata.name == node.metadata.name)
            };
            labelled.filter(|claim| match node.metadata.labels.contains(keys::REGISTERED) {
                true if self.inventory.origin == Origin::Server => is_its(claim),
                _ => claim.status.provider_id.is_none() || node.provider_id.is_none(),
            })
        })
    }

    /// The Machine that was made for this very claim, and not for an earlier one of the same name.
    pub fn machine_of(&self, claim: &Claim) -> Option<&Arc<Machine>> {
        let named = self.machines_by_claim.get(&(&claim.metadata.name).into());
        named
            .iter()
            .filter_map(|name| self.machines.get(name))
            .find(|machine| is_machine_of(machine, claim))
    }

    pub fn pool_of(&self, claim: &Claim) -> Option<&Arc<Pool>> {
        self.pools.get(claim.metadata.labels.value(keys::NODE_POOL)?)
    }

    /// Whether one of a pool's Machines waits for its lost claim to be rebuilt.
    pub fn has_unclaimed_machine(&self, pool: &Pool) -> bool {
        self.machines.values().any(|machine| {
            let claim =
                || claim_label(&machine.metadata.labels).and_then(|name| self.claims.get(&name));
            machine.metadata.labels.get(keys::NODE_POOL) == Some(&pool.metadata.name)
                && !machine.metadata.is_deleting()
                && claim().is_none_or(|claim| !is_machine_of(machine, claim))
        })
    }

    /// A claim's pool, if that is being deleted and is meant to take its nodes along.
    pub fn deleted_pool_of(&self, claim: &Claim) -> Option<&Arc<Pool>> {
        self.pool_of(claim).filter(|pool| is_owned_by(claim, pool) && is_retiring(pool))
    }

    pub fn our_pools(&self) -> impl Iterator<Item = (&PoolName, &Arc<Pool>)> {
        let is_planned_as_ours = self.offers.substitute.is_some();
        self.pools.iter().filter(move |(_, pool)| {
            is_planned_as_ours || pool.spec.template.spec.node_class_ref.is_ours()
        })
    }

    pub fn our_claims(&self) -> impl Iterator<Item = &Arc<Claim>> {
        self.claims
            .values()
            .filter(|claim| claim.spec.node_class_ref.is_ours() && !self.is_inherited(claim))
    }

    /// Whether the Go provider, whose NodeClass has the same kind, made the claim for a MachineSet's Machine.
    pub fn is_inherited(&self, claim: &Claim) -> bool {
        let Meta { labels, annotations, uid, .. } = &claim.metadata;
        if annotations.contains(keys::MACHINE) || !claim.spec.node_class_ref.is_ours() {
            return false;
        }
        // Ours name their Machine before they get a providerID, though a claim in a file may be abridged.
        let is_whole = self.inventory.origin == Origin::Server && !uid.is_empty()
            || labels.contains(keys::INHERITED);
        annotations.contains(keys::GO_PROVIDER_MACHINE)
            || claim.status.provider_id.is_some() && is_whole && self.machine_of(claim).is_none()
    }

    /// A claim's infrastructure machine, and the profile by which its status is read.
    pub fn infrastructure_of(
        &self,
        claim: &Claim,
    ) -> Option<(&InfrastructureMachine, &InfrastructureProfile)> {
        static PLAIN: LazyLock<NodeClassSpec> = LazyLock::new(Default::default);
        let machine = self.infrastructure.get(self.machine_of(claim)?.metadata.name.as_str())?;
        let class =
            self.classes.get(&claim.spec.node_class_ref.name).map_or(&*PLAIN, |class| &class.spec);
        Some((machine, profile::infrastructure(class, &machine.kind, &machine.api_version)))
    }
}

pub fn is_owned_by(claim: &Claim, pool: &Pool) -> bool {
    claim.metadata.owner_references.iter().any(|owner| owner.uid == pool.metadata.uid)
}

/// Whether a pool is being deleted with its nodes, as it is without `--cascade=orphan`.
pub fn is_retiring(pool: &Pool) -> bool {
    pool.metadata.is_deleting() && !pool.metadata.has_finalizer("orphan")
}

/// A restored or rebuilt claim has a new UID, so its record of the Machine's name counts too.
pub fn is_machine_of(machine: &Machine, claim: &Claim) -> bool {
    let labels = &machine.metadata.labels;
    labels.get(keys::NODE_CLAIM) == Some(&claim.metadata.name)
        && labels.value(keys::NODE_CLAIM_UID).is_some_and(|uid| {
            uid == &*claim.metadata.uid
                || claim.metadata.annotations.get(keys::MACHINE) == Some(&machine.metadata.name)
        })
}
