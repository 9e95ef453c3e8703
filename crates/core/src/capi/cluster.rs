//! The fields of a Cluster, in v1beta1 and v1beta2.

use std::collections::BTreeMap;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::{
    NotReady,
    inventory::{Document, Inventory, ObjectReference, Reference, items, text},
    lenient::{self, Conditions, Named},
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

/// Finds a condition in a raw list. Returns null if the list has none of this type.
pub fn condition<'a>(conditions: &'a Value, type_: &str) -> &'a Value {
    items(conditions).iter().find(|condition| condition["type"] == type_).unwrap_or(&Value::Null)
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec<'a> {
    #[serde(deserialize_with = "lenient::or_default")]
    paused: bool,
    #[serde(borrow, deserialize_with = "lenient::or_default")]
    infrastructure_ref: ObjectReference<'a>,
    #[serde(borrow, deserialize_with = "lenient::or_default")]
    control_plane_ref: ObjectReference<'a>,
    #[serde(borrow, deserialize_with = "lenient::or_default")]
    topology: Option<Topology<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Topology<'a> {
    #[serde(borrow, deserialize_with = "lenient::string")]
    version: Option<&'a str>,
    #[serde(borrow, deserialize_with = "lenient::or_default")]
    workers: Workers<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Workers<'a> {
    #[serde(borrow, deserialize_with = "lenient::list")]
    machine_deployments: Vec<Named<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status<'a> {
    /// Only v1beta2 has this field.
    #[serde(deserialize_with = "lenient::or_default")]
    initialization: Initialization,
    /// Only v1beta1 has this field.
    #[serde(deserialize_with = "lenient::or_default")]
    control_plane_ready: bool,
    #[serde(borrow, deserialize_with = "lenient::or_default")]
    conditions: Conditions<'a>,
    #[serde(borrow, deserialize_with = "lenient::or_default")]
    failure_domains: Option<FailureDomains<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Initialization {
    #[serde(deserialize_with = "lenient::or_default")]
    control_plane_initialized: bool,
}

impl Status<'_> {
    fn is_control_plane_initialized(&self) -> bool {
        self.initialization.control_plane_initialized
            || self.control_plane_ready
            || self.conditions.get("ControlPlaneInitialized").is_true()
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
enum FailureDomains<'a> {
    V1Beta1(BTreeMap<Text, IgnoredAny>),
    V1Beta2(#[serde(borrow, deserialize_with = "lenient::list")] Vec<Named<'a>>),
}

impl FailureDomains<'_> {
    fn into_names(self) -> Vec<Text> {
        match self {
            Self::V1Beta1(by_name) => by_name.into_keys().collect(),
            Self::V1Beta2(list) => list.iter().filter_map(|it| it.name).map(Text::from).collect(),
        }
    }
}

/// What a provider's infrastructure cluster or control plane may have in its spec or its status.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ProviderFields<'a> {
    #[serde(borrow, deserialize_with = "lenient::string")]
    version: Option<&'a str>,
    #[serde(borrow, deserialize_with = "lenient::string")]
    region: Option<&'a str>,
    #[serde(borrow, deserialize_with = "lenient::or_default")]
    failure_domains: Option<FailureDomains<'a>>,
}

fn provider_fields(spec_or_status: &Value) -> ProviderFields<'_> {
    lenient::read(spec_or_status)
}

/// The lowest version that a control plane reports. From Cluster API 1.14 on, its status lists them
/// all, the oldest first.
fn running_version(control_plane: &Document) -> Option<&str> {
    let status = &control_plane.status;
    text(&status["versions"][0]["version"]).or(provider_fields(status).version)
}

impl<'a> Cluster<'a> {
    pub fn find(inventory: &'a Inventory, name: &str) -> Result<Self, NotReady> {
        let reference = Reference { kind: GroupKind::cluster(), name: name.into() };
        let document = inventory.get(&reference, "ClusterNotFound")?;
        Ok(Self { document, inventory })
    }

    fn spec(&self) -> Spec<'a> {
        lenient::read(&self.document.spec)
    }

    fn status(&self) -> Status<'a> {
        lenient::read(&self.document.status)
    }

    pub fn name(&self) -> &'a Text {
        &self.document.metadata.name
    }

    pub fn title(&self) -> String {
        format!("{}/{}", self.inventory.namespace, self.name())
    }

    /// Fails while the Cluster is paused, since Cluster API would not act on what we write.
    pub fn active(&self) -> Result<(), NotReady> {
        if self.spec().paused || self.document.metadata.annotations.contains(keys::PAUSED) {
            let message = format!("Cluster {} is paused; unpause it", self.title());
            return Err(NotReady::new(NotReady::CLUSTER_PAUSED, message));
        }
        Ok(())
    }

    pub fn accepts_machines(&self) -> Result<(), NotReady> {
        self.active()?;
        if self.document.metadata.is_deleting() {
            let message = format!("Cluster {} is being deleted", self.title());
            return Err(NotReady::new("ClusterDeleting", message));
        }
        if !self.status().is_control_plane_initialized() {
            let message =
                format!("the control plane of Cluster {} is not initialized yet", self.title());
            return Err(NotReady::new("ControlPlaneNotInitialized", message));
        }
        Ok(())
    }

    pub fn infrastructure_ref(&self) -> Option<Reference> {
        self.spec().infrastructure_ref.to_reference()
    }

    pub fn control_plane_ref(&self) -> Option<Reference> {
        self.spec().control_plane_ref.to_reference()
    }

    pub fn infrastructure(&self) -> Result<&'a Document, NotReady> {
        let Some(reference) = self.infrastructure_ref() else {
            let message = format!("Cluster {} has no spec.infrastructureRef yet", self.title());
            return Err(NotReady::new("InfrastructureNotFound", message));
        };
        self.inventory.get(&reference, "InfrastructureNotFound")
    }

    pub fn control_plane(&self) -> Option<&'a Document> {
        self.inventory.get(&self.control_plane_ref()?, "").ok()
    }

    /// The version that the control plane is meant to run, and the lowest that it reports.
    pub fn control_plane_versions(&self) -> Option<(&'a str, Option<&'a str>)> {
        let control_plane = self.control_plane()?;
        let desired = provider_fields(&control_plane.spec).version?;
        Some((desired, running_version(control_plane)))
    }

    /// The version that the control plane runs, or else the one that it is meant to run.
    pub fn version(&self) -> Option<&'a str> {
        if let Some(control_plane) = self.control_plane() {
            let running = running_version(control_plane);
            let desired = provider_fields(&control_plane.spec).version;
            if let Some(version) = running.or(desired) {
                return Some(version);
            }
        }
        self.spec().topology?.version
    }

    /// The `spec.region` of the infrastructure cluster, or else of a managed control plane.
    pub fn region(&self) -> Option<&'a str> {
        [self.infrastructure().ok(), self.control_plane()]
            .into_iter()
            .flatten()
            .find_map(|document| provider_fields(&document.spec).region)
    }

    /// The Cluster's failure domains, or the infrastructure cluster's if the Cluster lists none.
    pub fn failure_domains(&self) -> Vec<Text> {
        let mut sources = vec![self.status().failure_domains];
        if let Ok(infrastructure) = self.infrastructure() {
            sources.push(provider_fields(&infrastructure.status).failure_domains);
            sources.push(provider_fields(&infrastructure.spec).failure_domains);
        }
        let mut lists = sources.into_iter().flatten().map(FailureDomains::into_names);
        lists.find(|names| !names.is_empty()).unwrap_or_default()
    }

    /// Whether the Cluster is made from a ClusterClass.
    pub fn has_topology(&self) -> bool {
        self.spec().topology.is_some()
    }

    /// The worker groups of a Cluster that is made from a ClusterClass.
    pub fn topology_deployments(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let workers = self.spec().topology.unwrap_or_default().workers;
        workers.machine_deployments.into_iter().filter_map(|deployment| deployment.name)
    }

    /// The Cluster's MachineDeployments or MachineSets.
    pub fn members(self, kind: &GroupKind) -> impl Iterator<Item = &'a Document> + use<'a> {
        self.inventory
            .all(kind)
            .filter(move |member| member.spec["clusterName"] == self.name().as_str())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn both_api_versions_are_read_whatever_else_is_malformed() {
        let workers = json!({"machineDeployments": [null, {"name": "a"}]});
        let spec = json!({
            "paused": "true",
            "infrastructureRef": null,
            "controlPlaneRef": {"kind": 1},
            "topology": {"version": "v1.34.3", "workers": workers},
        });
        let initialized = json!({"type": "ControlPlaneInitialized", "status": "True"});
        let statuses = [
            json!({"controlPlaneReady": true, "failureDomains": {"1": {}, "2": null}}),
            json!({
                "initialization": {"controlPlaneInitialized": true},
                "conditions": null,
                "failureDomains": [{"name": "1"}, 7, {"name": ""}, {"name": "2"}],
            }),
            json!({
                "initialization": 1,
                "conditions": [null, initialized],
                "failureDomains": {"1": {}, "2": {}},
            }),
        ];
        let inventory = Inventory::default();
        for status in statuses {
            let document = Document { spec: spec.clone(), status, ..Document::default() };
            let cluster = Cluster { document: &document, inventory: &inventory };
            assert_eq!(cluster.accepts_machines(), Ok(()), "{}", document.status);
            assert_eq!(cluster.failure_domains(), ["1", "2"], "{}", document.status);
            assert_eq!(cluster.version(), Some("v1.34.3"));
            assert_eq!(cluster.topology_deployments().collect::<Vec<_>>(), ["a"]);
        }
    }

    #[test]
    fn a_paused_or_uninitialized_cluster_accepts_no_machines() {
        let inventory = Inventory::default();
        let cases = [
            (json!({"paused": true, "topology": 1}), "ClusterPaused"),
            (Value::Null, "ControlPlaneNotInitialized"),
        ];
        for (spec, reason) in cases {
            let document = Document { spec, ..Document::default() };
            let cluster = Cluster { document: &document, inventory: &inventory };
            assert_eq!(cluster.accepts_machines().unwrap_err().reason, reason);
        }
    }
}
