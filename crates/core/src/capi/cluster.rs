//! The fields of a Cluster, in v1beta1 and v1beta2.

use serde_json::Value;

use super::{
    NotReady,
    inventory::{Document, Inventory, Reference, items, text},
};
use crate::{
    api::kind::GroupKind,
    model::{Text, keys},
};

#[derive(Clone, Copy)]
pub struct Cluster<'a> {
    pub document: &'a Document,
    pub inventory: &'a Inventory,
}

pub fn condition<'a>(conditions: &'a Value, type_: &str) -> &'a Value {
    items(conditions).iter().find(|condition| condition["type"] == type_).unwrap_or(&Value::Null)
}

/// A map in v1beta1, a list in v1beta2.
fn failure_domains(value: &Value) -> Vec<Text> {
    match value {
        Value::Object(domains) => domains.keys().map(Text::from).collect(),
        _ => {
            items(value).iter().filter_map(|domain| text(&domain["name"])).map(Text::from).collect()
        }
    }
}

impl<'a> Cluster<'a> {
    pub fn find(inventory: &'a Inventory, name: &str) -> Result<Self, NotReady> {
        let document = inventory
            .get(&Reference { kind: GroupKind::cluster(), name: name.into() }, "ClusterNotFound")?;
        Ok(Self { document, inventory })
    }

    pub fn name(&self) -> &'a Text {
        &self.document.metadata.name
    }

    pub fn title(&self) -> String {
        format!("{}/{}", self.inventory.namespace, self.name())
    }

    /// Fails while Cluster API would not act on what we write.
    pub fn active(&self) -> Result<(), NotReady> {
        if self.document.spec["paused"] == true
            || self.document.metadata.annotations.contains(keys::PAUSED)
        {
            return Err(NotReady::new(
                "ClusterPaused",
                format!("Cluster {} is paused; unpause it", self.title()),
            ));
        }
        Ok(())
    }

    pub fn accepts_machines(&self) -> Result<(), NotReady> {
        self.active()?;
        if self.document.metadata.is_deleting() {
            return Err(NotReady::new(
                "ClusterDeleting",
                format!("Cluster {} is being deleted", self.title()),
            ));
        }
        let status = &self.document.status;
        let initialized = status["initialization"]["controlPlaneInitialized"] == true
            || status["controlPlaneReady"] == true
            || condition(&status["conditions"], "ControlPlaneInitialized")["status"] == "True";
        initialized.then_some(()).ok_or_else(|| {
            let message =
                format!("the control plane of Cluster {} is not initialized yet", self.title());
            NotReady::new("ControlPlaneNotInitialized", message)
        })
    }

    pub fn infrastructure_ref(&self) -> Option<Reference> {
        Reference::read(&self.document.spec["infrastructureRef"])
    }

    pub fn control_plane_ref(&self) -> Option<Reference> {
        Reference::read(&self.document.spec["controlPlaneRef"])
    }

    pub fn infrastructure(&self) -> Result<&'a Document, NotReady> {
        let reference = self.infrastructure_ref().ok_or_else(|| {
            let message = format!("Cluster {} has no spec.infrastructureRef yet", self.title());
            NotReady::new("InfrastructureNotFound", message)
        })?;
        self.inventory.get(&reference, "InfrastructureNotFound")
    }

    pub fn control_plane(&self) -> Option<&'a Document> {
        self.inventory.get(&self.control_plane_ref()?, "").ok()
    }

    /// The version that the control plane is meant to run, and the lowest that it reports.
    pub fn control_plane_versions(&self) -> Option<(&'a str, Option<&'a str>)> {
        self.control_plane()
            .and_then(|plane| Some((text(&plane.spec["version"])?, text(&plane.status["version"]))))
    }

    /// The version that the control plane runs, or else the one that it is meant to.
    pub fn version(&self) -> Option<&'a str> {
        self.control_plane()
            .and_then(|plane| {
                text(&plane.status["version"]).or_else(|| text(&plane.spec["version"]))
            })
            .or_else(|| text(&self.document.spec["topology"]["version"]))
    }

    /// Where the provider's cluster, or its managed control plane, has such a field.
    pub fn region(&self) -> Option<&'a str> {
        [self.infrastructure().ok(), self.control_plane()]
            .into_iter()
            .flatten()
            .find_map(|it| text(&it.spec["region"]))
    }

    pub fn failure_domains(&self) -> Vec<Text> {
        let infrastructure = self.infrastructure().ok();
        let sources = [
            Some(&self.document.status),
            infrastructure.map(|it| &it.status),
            infrastructure.map(|it| &it.spec),
        ];
        let mut found =
            sources.into_iter().flatten().map(|source| failure_domains(&source["failureDomains"]));
        found.find(|domains| !domains.is_empty()).unwrap_or_default()
    }

    /// The worker groups of a Cluster that is made from a ClusterClass.
    pub fn topology_deployments(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        items(&self.document.spec["topology"]["workers"]["machineDeployments"])
            .iter()
            .filter_map(|group| text(&group["name"]))
    }

    /// The Cluster's MachineDeployments or MachineSets.
    pub fn members(self, kind: &GroupKind) -> impl Iterator<Item = &'a Document> + use<'a> {
        self.inventory
            .all(kind)
            .filter(move |member| member.spec["clusterName"] == self.name().as_str())
    }
}
