//! Which objects have to be reconciled when another one changes.

use std::time::Duration;

use karpenter_capi_core::{
    api::{
        kind::{GroupKind, Kind, Source},
        meta::Meta,
    },
    model::{
        keys,
        names::{ClaimName, NamespacedName},
    },
    state::{
        index::{Index, claim_label},
        pod::PodRow,
    },
};

use crate::{protocol::ReconcileKey, queue::WorkQueue, view::View};

/// A burst of claims leads to one write to their pool, and not to hundreds.
const POOL_STATUS_DELAY: Duration = Duration::from_secs(1);

/// Call this before and after the index changes, so that it covers both what the object was linked
/// to and what it is linked to now.
pub fn enqueue_related(view: &View, queue: &mut WorkQueue, source: &Source, key: &NamespacedName) {
    let mut related = Related { index: &view.index, uptime: view.now.uptime, queue };
    let name = key.name();
    match source {
        Source::Workload(Kind::Pod) => related.of_pod(key),
        Source::Workload(Kind::Node) => related.of_node(name),
        Source::Workload(Kind::NodeClaim) => related.of_claim(&name.into()),
        Source::Workload(Kind::VolumeAttachment) => related.of_volume_attachment(name),
        Source::Workload(Kind::CapacityBuffer) => queue.enqueue(ReconcileKey::Buffer(key.clone())),
        Source::Workload(Kind::ResourceSlice) => related.of_resource_slice(name),
        Source::Workload(Kind::ProvisioningRequest) => {
            queue.enqueue(ReconcileKey::Request(key.clone()));
        }
        Source::Workload(Kind::NodePool) => queue.enqueue(ReconcileKey::Pool(name.into())),
        Source::Workload(Kind::ClusterAPINodeClass) => {
            queue.enqueue(ReconcileKey::Class(name.into()));
        }
        Source::Workload(Kind::InstanceCatalog) => {
            queue.enqueue(ReconcileKey::Catalog(name.into()));
        }
        Source::Workload(Kind::NodeOverlay) => queue.enqueue(ReconcileKey::Overlay(name.into())),
        Source::Infrastructure(_) => related.of_infrastructure_machine(name),
        Source::Management(kind) if *kind == GroupKind::machine() => related.of_machine(name),
        _ => {}
    }
}

/// Enqueues every object whose reconciler may have waited for the cluster as a whole.
pub fn enqueue_all(index: &Index, queue: &mut WorkQueue) {
    for name in index.claims.keys() {
        queue.enqueue(ReconcileKey::Claim(name.clone()));
    }
    for pod in &index.handovers {
        queue.enqueue(ReconcileKey::Handover(pod.clone()));
    }
    for (key, _) in index.open_requests() {
        queue.enqueue(ReconcileKey::Request(key.clone()));
    }
    for name in index.pools.keys() {
        queue.enqueue(ReconcileKey::Pool(name.clone()));
    }
    for name in index.classes.keys() {
        queue.enqueue(ReconcileKey::Class(name.clone()));
    }
    for name in index.machines.keys() {
        queue.enqueue(ReconcileKey::Machine(name.clone()));
    }
    for (name, node) in &index.nodes {
        if node.metadata.is_deleting() {
            queue.enqueue(ReconcileKey::Node(name.clone()));
        }
    }
}

struct Related<'a> {
    index: &'a Index,
    uptime: Duration,
    queue: &'a mut WorkQueue,
}

impl Related<'_> {
    fn of_pod(&mut self, key: &NamespacedName) {
        if self.index.handovers.contains(key) {
            self.queue.enqueue(ReconcileKey::Handover(key.clone()));
        }
        let membership = self.index.pods.get(key).and_then(|pod| pod.membership.as_ref());
        if let Some(request) = membership.and_then(|it| it.request.as_ref()) {
            self.queue.enqueue(ReconcileKey::Request(request.key.clone()));
        }
        if let Some(node) = self.index.pods.get(key).and_then(PodRow::node) {
            self.enqueue_claim_of_node(node);
        }
    }

    fn of_resource_slice(&mut self, name: &str) {
        if let Some(node) = self.index.devices.slices.get(name).and_then(|it| it.node.as_ref()) {
            self.enqueue_claim_of_node(node);
        }
    }

    fn of_volume_attachment(&mut self, name: &str) {
        if let Some(attachment) = self.index.storage.attachments.get(name) {
            self.enqueue_claim_of_node(&attachment.node_name);
        }
    }

    fn of_node(&mut self, name: &str) {
        self.enqueue_claim_of_node(name);
        let Some(node) = self.index.nodes.get(name) else { return };
        if node.metadata.labels.contains(keys::NODE_CLASS) {
            self.queue.enqueue(ReconcileKey::Node(name.into()));
            if let Some(claim) = claim_label(&node.metadata.labels) {
                self.enqueue_machines_of(&claim);
            }
        }
    }

    fn of_claim(&mut self, name: &ClaimName) {
        self.queue.enqueue(ReconcileKey::Claim(name.clone()));
        self.enqueue_machines_of(name);
        self.enqueue_nodes_of(name);
        let Some(claim) = self.index.claims.get(name) else { return };
        let class = &claim.spec.node_class_ref.name;
        if self.index.classes.get(class).is_some_and(|class| class.metadata.is_deleting()) {
            self.queue.enqueue(ReconcileKey::Class(class.clone()));
        }
        self.requeue_pool_of(&claim.metadata);
    }

    fn of_machine(&mut self, name: &str) {
        self.queue.enqueue(ReconcileKey::Machine(name.into()));
        let Some(machine) = self.index.machines.get(name) else { return };
        // A static pool, and a pool that is deleted, wait for the Machines that have no claim.
        self.requeue_pool_of(&machine.metadata);
        if let Some(claim) = claim_label(&machine.metadata.labels) {
            self.enqueue_nodes_of(&claim);
            self.queue.enqueue(ReconcileKey::Claim(claim));
        }
    }

    fn of_infrastructure_machine(&mut self, name: &str) {
        let by_machine =
            self.index.machines.get(name).and_then(|it| claim_label(&it.metadata.labels));
        let by_itself = || claim_label(&self.index.infrastructure.get(name)?.metadata.labels);
        if let Some(claim) = by_machine.or_else(by_itself) {
            self.queue.enqueue(ReconcileKey::Claim(claim));
        }
    }

    fn enqueue_claim_of_node(&mut self, node: &str) {
        if let Some(claim) = self.index.nodes.get(node).and_then(|node| self.index.claim_of(node)) {
            self.queue.enqueue(ReconcileKey::Claim((&claim.metadata.name).into()));
        }
    }

    fn enqueue_machines_of(&mut self, claim: &ClaimName) {
        for machine in self.index.machines_by_claim.get(claim) {
            self.queue.enqueue(ReconcileKey::Machine(machine.clone()));
        }
    }

    fn enqueue_nodes_of(&mut self, claim: &ClaimName) {
        for node in self.index.nodes_by_claim_label.get(claim) {
            self.queue.enqueue(ReconcileKey::Node(node.clone()));
        }
    }

    fn requeue_pool_of(&mut self, object: &Meta) {
        if let Some(pool) = object.labels.get(keys::NODE_POOL) {
            self.queue
                .requeue_at(&ReconcileKey::Pool(pool.into()), self.uptime + POOL_STATUS_DELAY);
        }
    }
}
