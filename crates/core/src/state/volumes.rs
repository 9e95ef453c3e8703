//! Where a pod's volumes let it run, and which attach limits they count against.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::shape::node_term;
use crate::{
    api::storage::{AttachmentSpec, PersistentVolume, StorageClass, VolumeClaim},
    model::{
        Text, keys,
        names::{NamespacedName, NodeName},
        quantity::Resources,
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
    problem: Option<&'static str>,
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
        Self { class: spec.storage_class_name, volume, problem }
    }
}

#[derive(Clone, Debug)]
pub struct VolumeRow {
    terms: Vec<Requirements>,
    driver: Option<Text>,
    is_node_local: bool,
    is_deleting: bool,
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
            driver: spec.csi.map(|csi| csi.driver).or(migrated),
            is_node_local: spec.local.is_some() || spec.host_path.is_some(),
            is_deleting: metadata.is_deleting(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct StorageClassRow {
    terms: Vec<Requirements>,
    driver: Text,
    waits_for_first_consumer: bool,
    /// When the class was created, if it is a default class. The newest default class is used.
    default_since: Option<Timestamp>,
}

impl From<StorageClass> for StorageClassRow {
    fn from(class: StorageClass) -> Self {
        let StorageClass { metadata, provisioner, volume_binding_mode, allowed_topologies } = class;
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
            default_since: is_default.then(|| metadata.created()),
        }
    }
}

/// One pod's volumes, as the planner sees them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Volumes {
    /// For each volume that constrains the node, its alternatives.
    pub placement: Vec<Vec<Requirements>>,
    pub attachments: Vec<Attachment>,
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
    pub limits: BTreeMap<NodeName, Resources>,
    pub attachments: BTreeMap<Text, AttachmentSpec>,
}

impl Storage {
    pub fn default_class(&self) -> Option<&Text> {
        let defaults =
            self.classes.iter().filter_map(|(name, class)| Some((class.default_since?, name)));
        defaults.max().map(|(_, name)| name)
    }

    pub fn attachment(&self, claim: NamespacedName) -> Option<Attachment> {
        let row = self.claims.get(&claim)?;
        let driver = match &row.volume {
            Some(volume) => self.volumes.get(volume)?.driver.clone()?,
            None => {
                let class = row.class.as_ref().or_else(|| self.default_class())?;
                self.classes.get(class)?.driver.clone()
            }
        };
        Some(Attachment { driver, claim })
    }

    fn terms(
        &self,
        claim: &NamespacedName,
        is_staying: &dyn Fn(&str) -> bool,
    ) -> Result<Vec<Requirements>, String> {
        let row = self.claims.get(claim).ok_or("does not exist")?;
        if let Some(problem) = row.problem {
            return Err(problem.into());
        }
        let Some(name) = &row.volume else {
            let name =
                row.class.as_ref().or_else(|| self.default_class()).filter(|name| !name.is_empty());
            let name = name.ok_or("is unbound and has no StorageClass")?;
            return match self.classes.get(name) {
                Some(class) if class.waits_for_first_consumer => Ok(class.terms.clone()),
                Some(_) => Err(format!(
                    "is unbound, and StorageClass {name} binds volumes immediately; wait for its \
                     volume"
                )),
                None => Err(format!("names StorageClass {name}, which does not exist")),
            };
        };
        let Some(volume) = self.volumes.get(name).filter(|volume| !volume.is_deleting) else {
            return Err(format!(
                "names PersistentVolume {name}, which is missing or being deleted"
            ));
        };
        let mut terms = volume.terms.clone();
        if !volume.is_node_local {
            return Ok(terms);
        }
        for term in &mut terms {
            // A local volume goes with its node, and the pod then gets a new one elsewhere.
            let hosts = term.get(keys::HOSTNAME).and_then(|hosts| hosts.listed());
            if !hosts.is_some_and(|hosts| hosts.iter().any(|host| is_staying(host))) {
                term.remove(keys::HOSTNAME);
            }
        }
        Ok(terms)
    }

    /// `is_staying` says whether a node with this hostname exists and is not being removed.
    pub fn resolve(
        &self,
        namespace: &str,
        claims: &[Text],
        is_staying: &dyn Fn(&str) -> bool,
    ) -> Result<Volumes, String> {
        let mut volumes = Volumes::default();
        for name in claims {
            let claim = NamespacedName::new(namespace, name);
            let terms = self
                .terms(&claim, is_staying)
                .map_err(|problem| format!("PersistentVolumeClaim {name} {problem}"))?;
            if !terms.is_empty() {
                volumes.placement.push(terms);
            }
            if let Some(attachment) = self.attachment(claim)
                && !volumes.attachments.contains(&attachment)
            {
                volumes.attachments.push(attachment);
            }
        }
        Ok(volumes)
    }
}
