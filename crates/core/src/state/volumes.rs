//! What is kept of PersistentVolumeClaims, PersistentVolumes and StorageClasses.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{pod::PodRow, rows::CsiNodeRow, shape::node_term};
use crate::{
    api::{
        kind::Kind,
        storage::{AttachmentSpec, PersistentVolume, StorageClass, VolumeClaim},
    },
    catalog::azure::{DISK_DRIVER, DiskTier},
    model::{
        Text,
        names::{NamespacedName, NodeName},
        quantity::Amount,
        requirement::{Expression, Requirements},
    },
};

/// In-tree provisioners and the CSI drivers that replaced them.
const MIGRATED: [(&str, &str); 4] = [
    ("kubernetes.io/azure-disk", "disk.csi.azure.com"),
    ("kubernetes.io/aws-ebs", "ebs.csi.aws.com"),
    ("kubernetes.io/gce-pd", "pd.csi.storage.gke.io"),
    ("kubernetes.io/cinder", "cinder.csi.openstack.org"),
];

#[derive(Clone, Debug, Default)]
pub struct VolumeClaimRow {
    /// `None` is the default class; an empty name is no class.
    pub class: Option<Text>,
    pub volume: Option<Text>,
    /// Why no pod can use the claim.
    pub(super) problem: Option<&'static str>,
    pub(super) sharing: Sharing,
    /// Whether it is a generic ephemeral volume, which each pod has to itself.
    pub(super) is_ephemeral: bool,
    has_attributes_class: bool,
    pub(super) size: Amount,
    /// The node that kube-scheduler has chosen for a volume that is yet to be provisioned.
    pub(super) selected_node: Option<NodeName>,
}

/// Who may use a claim at the same time, by its access modes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Sharing {
    OnePod,
    #[default]
    OneNode,
    ManyNodes,
}

impl From<VolumeClaim> for VolumeClaimRow {
    fn from(VolumeClaim { metadata, spec, status }: VolumeClaim) -> Self {
        let volume = Some(spec.volume_name).filter(|name| !name.is_empty());
        let is_bound = metadata.annotations.contains("pv.kubernetes.io/bind-completed")
            || status.phase == "Bound";
        // A manifest that names its volume has no status yet, and would be bound once applied.
        let is_being_bound = volume.is_some() && !is_bound && !status.phase.is_empty();
        let problem = if metadata.is_deleting() {
            Some("is being deleted")
        } else if status.phase == "Lost" {
            Some("has lost its volume")
        } else if is_being_bound {
            Some("is not completely bound yet")
        } else {
            None
        };
        let has_mode = |mode: &str| spec.access_modes.iter().any(|it| it == mode);
        let sharing = if has_mode("ReadWriteOncePod") {
            Sharing::OnePod
        } else if has_mode("ReadWriteMany") || has_mode("ReadOnlyMany") {
            Sharing::ManyNodes
        } else {
            Sharing::OneNode
        };
        let annotation = |key| metadata.annotations.get(key).cloned();
        Self {
            // Kubernetes still honours the older annotation, and prefers it.
            class: annotation("volume.beta.kubernetes.io/storage-class")
                .or(spec.storage_class_name),
            volume,
            problem,
            sharing,
            is_ephemeral: metadata.controller().is_some_and(|owner| owner.kind == "Pod"),
            has_attributes_class: spec
                .volume_attributes_class_name
                .is_some_and(|it| !it.is_empty()),
            size: spec.resources.requests.amount("storage"),
            selected_node: annotation("volume.kubernetes.io/selected-node")
                .as_ref()
                .map(Into::into),
        }
    }
}

#[derive(Clone, Debug)]
pub struct VolumeRow {
    pub(super) terms: Vec<Requirements>,
    driver: Option<Text>,
    pub(super) is_node_local: bool,
    pub(super) is_deleting: bool,
    pub(super) class: Text,
    pub(super) size: Amount,
    /// The claim that it is bound to, or kept for.
    pub(super) claim: Option<NamespacedName>,
    sku: Option<Text>,
}

impl From<PersistentVolume> for VolumeRow {
    fn from(PersistentVolume { metadata, spec, .. }: PersistentVolume) -> Self {
        let in_tree = [
            &spec.azure_disk,
            &spec.aws_elastic_block_store,
            &spec.gce_persistent_disk,
            &spec.cinder,
        ];
        let migrated = in_tree
            .iter()
            .zip(MIGRATED)
            .find(|(source, _)| source.is_some())
            .map(|(_, (_, driver))| driver.into());
        Self {
            terms: spec.node_affinity.required.node_selector_terms.iter().map(node_term).collect(),
            class: spec.storage_class_name,
            size: spec.capacity.amount("storage"),
            claim: spec.claim_ref.map(|it| NamespacedName::new(&it.namespace, &it.name)),
            sku: spec.csi.as_ref().and_then(|csi| csi.volume_attributes.sku.clone()),
            driver: spec.csi.map(|csi| csi.driver).or(migrated),
            is_node_local: spec.local.is_some() || spec.host_path.is_some(),
            is_deleting: metadata.is_deleting(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct StorageClassRow {
    pub(super) terms: Vec<Requirements>,
    pub(super) driver: Text,
    pub(super) waits_for_first_consumer: bool,
    pub(super) sku: Option<Text>,
    /// When the class was created, if it is a default class. The newest default class is used.
    default_since: Option<Timestamp>,
}

impl From<StorageClass> for StorageClassRow {
    fn from(class: StorageClass) -> Self {
        let StorageClass {
            metadata,
            provisioner,
            parameters,
            volume_binding_mode,
            allowed_topologies,
        } = class;
        let terms = allowed_topologies.into_iter().map(|term| {
            let expressions = term
                .match_label_expressions
                .into_iter()
                .map(|expression| Expression::among(&expression.key, expression.values));
            Requirements::of(&expressions.collect::<Vec<_>>())
        });
        let migrated = MIGRATED
            .into_iter()
            .find(|(old, _)| *old == provisioner)
            .map(|(_, driver)| driver.into());
        let is_default = metadata.annotations.value("storageclass.kubernetes.io/is-default-class")
            == Some("true");
        Self {
            terms: terms.collect(),
            driver: migrated.unwrap_or(provisioner),
            waits_for_first_consumer: volume_binding_mode == "WaitForFirstConsumer",
            sku: parameters.sku,
            default_since: is_default.then(|| metadata.created()),
        }
    }
}

/// One pod's volumes as the planner sees them, with the resource claims that tie it to nodes likewise.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Volumes {
    /// For each volume that constrains the node, its alternatives.
    pub placement: Vec<Vec<Requirements>>,
    pub attachments: Vec<Attachment>,
    pub unbound_shares: Vec<UnboundShare>,
}

/// An unbound claim that several pods use. The first pod decides the place of its volume, and the
/// others must follow.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct UnboundShare {
    pub kind: Kind,
    pub claim: NamespacedName,
    /// The topology key that the volume will be tied to.
    pub key: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Attachment {
    pub driver: Text,
    pub claim: NamespacedName,
}

#[derive(Default)]
pub struct Storage {
    pub claims: BTreeMap<NamespacedName, VolumeClaimRow>,
    pub volumes: BTreeMap<Text, VolumeRow>,
    pub classes: BTreeMap<Text, StorageClassRow>,
    pub csi_nodes: BTreeMap<NodeName, CsiNodeRow>,
    pub attachments: BTreeMap<Text, AttachmentSpec>,
}

impl Storage {
    pub fn default_class(&self) -> Option<&Text> {
        let defaults =
            self.classes.iter().filter_map(|(name, class)| Some((class.default_since?, name)));
        defaults.max().map(|(_, name)| name)
    }

    /// For each of the pod's bound volumes, the terms of which its node must meet one.
    pub fn terms_of_bound_volumes(&self, pod: &PodRow) -> Vec<Vec<Requirements>> {
        let claims = pod.volume_claims.iter().filter_map(|name| {
            self.claims.get(&NamespacedName::new(&pod.identity.namespace, name))
        });
        let volumes = claims.filter_map(|claim| self.volumes.get(claim.volume.as_ref()?));
        volumes.map(|volume| volume.terms.clone()).filter(|terms| !terms.is_empty()).collect()
    }

    pub(super) fn class_name<'a>(&'a self, claim: &'a VolumeClaimRow) -> Option<&'a Text> {
        claim.class.as_ref().or_else(|| self.default_class()).filter(|name| !name.is_empty())
    }

    fn driver<'a>(&'a self, claim: &'a VolumeClaimRow) -> Option<&'a Text> {
        match &claim.volume {
            Some(volume) => self.volumes.get(volume)?.driver.as_ref(),
            None => Some(&self.classes.get(self.class_name(claim)?)?.driver),
        }
    }

    pub fn attachment(&self, claim: NamespacedName) -> Option<Attachment> {
        let driver = self.driver(self.claims.get(&claim)?)?.clone();
        Some(Attachment { driver, claim })
    }

    /// Azure Files has premium shares too, which any VM can mount.
    pub(super) fn disk_tier(&self, claim: &VolumeClaimRow) -> DiskTier {
        if self.driver(claim).is_none_or(|driver| driver != DISK_DRIVER) {
            return DiskTier::Standard;
        }
        let volume = claim.volume.as_ref().and_then(|name| self.volumes.get(name));
        let class = volume.map(|it| &it.class).filter(|name| !name.is_empty());
        let class = class.or(self.class_name(claim)).and_then(|name| self.classes.get(name));
        let sku = volume.and_then(|it| it.sku.as_ref()).or(class.and_then(|it| it.sku.as_ref()));
        // A VolumeAttributesClass can change the disk's type at any time, and we do not read it.
        let lowest =
            if claim.has_attributes_class { DiskTier::Premium } else { DiskTier::Standard };
        sku.map_or(lowest, |sku| DiskTier::of_sku(sku).max(lowest))
    }

    pub(super) fn has_premium_disks(&self) -> bool {
        self.claims.values().any(|claim| self.disk_tier(claim) > DiskTier::Standard)
    }
}
