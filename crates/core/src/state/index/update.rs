//! Adds rows to the index and removes them.

use super::{Index, claim_label};
use crate::{
    api::{
        kind::{GroupKind, Kind, Source},
        meta::Owner,
    },
    model::names::{NamespacedName, ProviderId},
    state::{
        fact::{Claim, Row},
        gangs::GangName,
        handover::OptIn,
    },
};

fn provider_id(claim: &Claim) -> Option<ProviderId> {
    claim.status.provider_id.as_ref().map(ProviderId::normalized)
}

impl Index {
    pub fn put(&mut self, key: NamespacedName, row: Row) {
        let name = key.name();
        match row {
            Row::Pool(pool) => {
                self.budgets.remove(name);
                if let Ok(budgets) = pool.spec.budgets() {
                    self.budgets.insert(name.into(), budgets);
                }
                self.pools.insert(name.into(), pool.into());
            }
            Row::Buffer(buffer) => {
                self.buffers.insert(key, *buffer);
            }
            Row::PodModel(kind, model) => {
                self.pod_models.insert((kind, key), model);
            }
            Row::Class(class) => {
                self.classes.insert(name.into(), *class);
            }
            Row::Catalog(catalog) => {
                self.catalogs.insert(name.into(), *catalog);
            }
            Row::Overlay(overlay) => {
                self.overlays.insert(name.into(), *overlay);
            }
            Row::Namespace(namespace) => {
                if name == "kube-system" {
                    self.undeletable_owner = Some(Owner::new("v1", "Namespace", &namespace));
                }
                if OptIn::read(&namespace) == OptIn::True {
                    self.start_before_evict.insert(name.into());
                } else {
                    self.start_before_evict.remove(name);
                }
                self.namespaces.insert(name.into(), namespace.labels);
            }
            Row::Daemon(daemon) => {
                self.daemons.insert(key, daemon);
            }
            Row::Pdb(pdb) => {
                self.pdbs.insert(key, pdb);
            }
            Row::VolumeClaim(claim) => {
                self.storage.claims.insert(key, claim);
            }
            Row::Volume(volume) => {
                self.storage.volumes.insert(name.into(), volume);
            }
            Row::StorageClass(class) => {
                self.storage.classes.insert(name.into(), class);
            }
            Row::CsiNode(node) => {
                self.storage.csi_nodes.insert(name.into(), node);
            }
            Row::Attachment(attachment) => {
                self.storage.attachments.insert(name.into(), attachment);
            }
            Row::DeviceClass(class) => {
                self.devices.classes.insert(name.into(), class);
            }
            Row::ResourceClaimTemplate(spec) => {
                self.devices.templates.insert(key, spec);
            }
            Row::ResourceClaim(claim) => self.devices.put_claim(key, *claim),
            Row::ResourceSlice(slice) => self.devices.put_slice(name, *slice),
            Row::PodGroup(kind, group) => {
                self.gangs.groups.insert(GangName { kind, key }, *group);
            }
            Row::Request(request) => {
                self.gangs.requests.insert(key, *request);
            }
            Row::Service(selector) => {
                self.services.insert(key, selector);
            }
            // Most ReplicaSets are a Deployment's history.
            Row::Controller(Kind::ReplicaSet, controller) if controller.wanted == 0 => {
                self.controllers.remove(&(Kind::ReplicaSet, key));
            }
            Row::Controller(kind, controller) => {
                self.controllers.insert((kind, key), *controller);
            }
            Row::Infrastructure(machine) => {
                self.infrastructure.insert(name.into(), *machine);
            }
            Row::Document(document) => self.inventory.insert(document),
            Row::Pod(pod) => {
                let pod = self.intern(pod);
                self.put_interned_pod(key, pod);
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
        match source {
            Source::Workload(kind) => self.remove_workload_object(*kind, key),
            Source::PodModel(kind) => {
                self.pod_models.remove(&(*kind, key.clone()));
            }
            Source::Infrastructure(_) => {
                self.infrastructure.remove(name);
            }
            Source::Management(kind) if *kind == GroupKind::machine() => self.remove_machine(name),
            Source::Management(kind) => {
                if let Some(documents) = self.inventory.documents.get_mut(kind) {
                    documents.remove(name);
                }
            }
            Source::Confidential(_) | Source::Crds => {}
        }
    }

    fn remove_workload_object(&mut self, kind: Kind, key: &NamespacedName) {
        let name = key.name();
        match kind {
            Kind::NodePool => {
                self.pools.remove(name);
                self.budgets.remove(name);
            }
            Kind::NodeClaim => self.remove_claim(name),
            Kind::NodeOverlay => {
                self.overlays.remove(name);
            }
            Kind::ClusterAPINodeClass => {
                self.classes.remove(name);
                self.learned.remove(name);
            }
            Kind::InstanceCatalog => {
                self.catalogs.remove(name);
            }
            Kind::CapacityBuffer => {
                self.buffers.remove(key);
            }
            Kind::PodTemplate => {
                self.pod_models.remove(&(kind, key.clone()));
            }
            Kind::DeviceClass => {
                self.devices.classes.remove(name);
            }
            Kind::ResourceClaimTemplate => {
                self.devices.templates.remove(key);
            }
            Kind::ResourceClaim => self.devices.remove_claim(key),
            Kind::ResourceSlice => self.devices.remove_slice(name),
            Kind::PodGroup | Kind::VolcanoPodGroup => {
                self.gangs.groups.remove(&GangName { kind, key: key.clone() });
            }
            Kind::ProvisioningRequest => {
                self.gangs.requests.remove(key);
            }
            Kind::Pod => self.remove_pod(key),
            Kind::Node => self.remove_node(name),
            Kind::Namespace => {
                self.namespaces.remove(name);
                self.start_before_evict.remove(name);
            }
            Kind::DaemonSet => {
                self.daemons.remove(key);
            }
            Kind::PodDisruptionBudget => {
                self.pdbs.remove(key);
            }
            Kind::PersistentVolumeClaim => {
                self.storage.claims.remove(key);
            }
            Kind::PersistentVolume => {
                self.storage.volumes.remove(name);
            }
            Kind::StorageClass => {
                self.storage.classes.remove(name);
            }
            Kind::CSINode => {
                self.storage.csi_nodes.remove(name);
            }
            Kind::VolumeAttachment => {
                self.storage.attachments.remove(name);
            }
            Kind::Service => {
                self.services.remove(key);
            }
            Kind::Deployment
            | Kind::ReplicaSet
            | Kind::StatefulSet
            | Kind::ReplicationController
            | Kind::Job => {
                self.controllers.remove(&(kind, key.clone()));
            }
        }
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
}
