//! Renders the three objects of one launch: a Machine, its infrastructure machine and its bootstrap
//! config.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    NotReady, azure,
    blueprint::Blueprint,
    bootstrap,
    cluster::Cluster,
    inventory::{Document, Presence, text},
};
use crate::{
    api::{
        kind::GroupKind,
        meta::{Meta, Owner},
    },
    catalog::{InstanceType, Offering},
    model::{
        keys,
        labels::{self, Labels, Selector},
        names::{ClaimName, MachineName, Uid},
        taint::Taint,
    },
};

const CLONED_FROM_NAME: &str = "cluster.x-k8s.io/cloned-from-name";
const CLONED_FROM_KIND: &str = "cluster.x-k8s.io/cloned-from-groupkind";
const WATCH_FILTER: &str = "cluster.x-k8s.io/watch-filter";

pub struct Launch<'a> {
    pub blueprint: &'a Blueprint,
    pub name: MachineName,
    pub claim: ClaimName,
    pub claim_uid: Uid,
    pub instance_type: &'a InstanceType,
    pub offering: &'a Offering,
    /// The labels that the Node will have.
    pub labels: Labels,
    pub taints: Vec<Taint>,
}

/// Whether `azure.json` comes from the Secret that the template names, or from one that CAPZ writes
/// per machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloudConfig {
    Shared,
    PerMachine,
}

impl CloudConfig {
    /// CAPZ decides by this annotation, so the bootstrap config must too.
    pub fn of_infrastructure(metadata: &Meta) -> Self {
        if metadata.annotations.contains(CLONED_FROM_KIND) {
            Self::Shared
        } else {
            Self::PerMachine
        }
    }
}

/// Whether the key would make a controller or a GitOps tool treat the clone as its own.
fn ties_to_another_owner(key: &str) -> bool {
    const CAPI_NAMES: [&str; 6] = [
        "set-name",
        "deployment-name",
        "pool-name",
        "control-plane-name",
        "control-plane",
        "paused",
    ];
    key == "machine-template-hash"
        || key.strip_prefix("cluster.x-k8s.io/").is_some_and(|name| CAPI_NAMES.contains(&name))
        || keys::domain(key) == "topology.cluster.x-k8s.io"
        || keys::is_tracking(key)
}

fn spec_of(template: &Document) -> Map<String, Value> {
    template.template_spec().as_object().cloned().unwrap_or_default()
}

impl Launch<'_> {
    pub fn cloud_config(&self) -> CloudConfig {
        match self.blueprint.cloud_config {
            Some((_, Presence::Absent)) => CloudConfig::PerMachine,
            _ => CloudConfig::Shared,
        }
    }

    /// The labels of a clone of `template`, or of the Machine if there is no template.
    fn object_labels(&self, template: Option<&Document>) -> Labels {
        let Blueprint { cluster, deployment, .. } = self.blueprint;
        let mut labels = self.blueprint.deployment_metadata("labels");
        if let Some(template) = template {
            labels.overlay(&template.template_metadata("labels"));
        }
        let selector = deployment
            .as_ref()
            .and_then(|it| Selector::deserialize(&it.spec["selector"]).ok())
            .unwrap_or_default();
        labels.retain(|key, _| {
            !ties_to_another_owner(key) && selector.keys().all(|selected| selected != key)
        });

        for (key, value) in self.labels.iter() {
            // Cluster API copies some of a Machine's labels over the Node's, so those must agree.
            if keys::RECORDED_ON_MACHINE.contains(&key.as_str())
                || keys::is_synced_from_machine(key)
            {
                labels.set(key, value);
            }
        }
        if let Some(filter) = cluster.metadata.labels.value(WATCH_FILTER) {
            labels.set(WATCH_FILTER, filter);
        }
        labels.set(keys::CLUSTER_NAME, &cluster.metadata.name);
        labels.set(keys::NODE_CLAIM, &*self.claim);
        labels.set(keys::NODE_CLAIM_UID, &*self.claim_uid);
        labels
    }

    fn object_annotations(&self, template: Option<&Document>) -> Labels {
        let mut annotations = self.blueprint.deployment_metadata("annotations");
        if let Some(template) = template {
            annotations.overlay(&template.template_metadata("annotations"));
        }
        annotations.retain(|key, _| !ties_to_another_owner(key));
        match template {
            Some(template) => {
                annotations.set(CLONED_FROM_NAME, &template.metadata.name);
                annotations.set(CLONED_FROM_KIND, template.group_kind().to_string());
            }
            None => {
                annotations.set(keys::BLUEPRINT, self.blueprint.name());
                annotations.set(keys::CPUS, self.instance_type.counted_cpus().to_string());
                annotations.set(keys::LINEAGE, &self.blueprint.stored_lineage);
            }
        }
        annotations
    }

    fn metadata(&self, labels: &Labels, annotations: &Labels, owner: &Owner) -> Value {
        let namespace = &self.blueprint.cluster.metadata.namespace;
        json!({
            "name": self.name,
            "namespace": namespace,
            "labels": labels,
            "annotations": annotations,
            "ownerReferences": [owner],
        })
    }

    fn reference_to(&self, template: &Document) -> Value {
        let GroupKind { group, kind } = template.group_kind().of_clone();
        if self.blueprint.cluster.is_v1beta1() {
            json!({"apiVersion": template.api_version, "kind": kind, "name": self.name})
        } else {
            json!({"apiGroup": group, "kind": kind, "name": self.name})
        }
    }

    pub fn machine(&self) -> Value {
        let Blueprint { cluster, deployment, infrastructure, bootstrap, version, .. } =
            self.blueprint;
        let mut spec = deployment.as_ref().map(spec_of).unwrap_or_default();
        spec.retain(|field, _| field != "providerID" && field != "failureDomain");
        let mut spec = Value::Object(spec);
        spec["clusterName"] = cluster.metadata.name.as_str().into();
        spec["version"] = version.as_str().into();
        spec["bootstrap"] = json!({"configRef": self.reference_to(bootstrap)});
        spec["infrastructureRef"] = self.reference_to(infrastructure);
        if let Some(domain) = self.blueprint.location.failure_domain(self.offering.zone.as_ref()) {
            spec["failureDomain"] = domain.into();
        }
        // The Cluster must not be a controller owner. With one, the Cluster's deletion would wait
        // for ever.
        let owner = Owner::new(&cluster.api_version, "Cluster", &cluster.metadata);
        let metadata =
            self.metadata(&self.object_labels(None), &self.object_annotations(None), &owner);
        json!({
            "apiVersion": cluster.api_version,
            "kind": "Machine",
            "metadata": metadata,
            "spec": spec,
        })
    }

    fn child(
        &self,
        template: &Document,
        annotations: &Labels,
        machine: &Uid,
        spec: Value,
    ) -> Value {
        let owner = Owner {
            api_version: self.blueprint.cluster.api_version.clone(),
            kind: "Machine".into(),
            name: (&self.name).into(),
            uid: machine.clone(),
            controller: Some(true),
            block_owner_deletion: None,
        };
        let metadata = self.metadata(&self.object_labels(Some(template)), annotations, &owner);
        let kind = template.group_kind().of_clone().kind;
        json!({
            "apiVersion": template.api_version,
            "kind": kind,
            "metadata": metadata,
            "spec": spec,
        })
    }

    /// The NodeClass's image for the instance type's architecture, or null.
    fn class_image(&self) -> &Value {
        let image = self
            .instance_type
            .labels
            .value(keys::ARCH)
            .and_then(|arch| self.blueprint.class.image_for(arch));
        image.map_or(&Value::Null, |it| &it.image)
    }

    pub fn image_id(&self) -> Option<String> {
        let machine = self.blueprint.machine_spec();
        let mut image = self.class_image();
        if image.is_null() {
            image = machine.field(&machine.profile.image_field);
        }
        text(image).or(text(&image["id"])).map(Into::into).or_else(|| azure::image_id(image))
    }

    pub fn infrastructure(&self, machine: &Uid) -> Value {
        let Blueprint { infrastructure: template, instance_type_set, sizes, .. } = self.blueprint;
        // What is asked for is the catalog's size, not what Nodes have reported of it.
        let instance_type = instance_type_set
            .instance_types
            .iter()
            .find(|it| it.name == self.instance_type.name)
            .unwrap_or(self.instance_type);
        let spec = self.blueprint.machine_spec().specialize(
            *sizes,
            instance_type,
            self.offering,
            self.class_image(),
        );
        let mut annotations = self.object_annotations(Some(template));
        if self.cloud_config() == CloudConfig::PerMachine {
            annotations.remove(CLONED_FROM_KIND);
        }
        self.child(template, &annotations, machine, spec)
    }

    pub fn bootstrap(&self, machine: &Uid, cloud_config: CloudConfig) -> Value {
        let Blueprint { bootstrap: template, class, .. } = self.blueprint;
        let mut labels = self.labels.clone();
        labels.set(keys::NODE_CLAIM, &*self.claim);
        let mut kubelet = class.kubelet.clone();
        kubelet.max_pods = kubelet.max_pods.or(self.blueprint.instance_type_set.max_pods);
        let mut spec = self.blueprint.config_spec().specialize(&labels, &self.taints, &kubelet);
        if cloud_config == CloudConfig::PerMachine
            && let Some((shared, _)) = &self.blueprint.cloud_config
        {
            let per_machine = format!("{}{}", self.name, azure::CLOUD_CONFIG_SUFFIX);
            bootstrap::redirect_secret(&mut spec, shared, &per_machine, azure::CLOUD_CONFIG_KEY);
        }
        self.child(template, &self.object_annotations(Some(template)), machine, spec)
    }

    /// Checks the labels and taints. They go onto a command line, and a workload cluster's server
    /// cannot be relied on to have checked them.
    pub fn check_syntax(&self) -> Result<(), NotReady> {
        let labels = self.labels.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        let taints = self.taints.iter().map(|taint| (taint.key.as_str(), taint.value.as_str()));
        let invalid = |problem| {
            NotReady::new("InvalidNodeClaim", format!("in its labels or taints, {problem}"))
        };
        for (key, value) in labels.chain(taints).chain([(keys::NODE_CLAIM, &*self.claim)]) {
            labels::check_key(key).map_err(invalid)?;
            labels::check_value(value).map_err(invalid)?;
        }
        Ok(())
    }

    /// Whether this is the launch that the Machine was made for, and counted as.
    pub fn is_recorded_on(&self, machine: &Meta) -> bool {
        keys::RECORDED_ON_MACHINE.iter().all(|key| self.labels.get(key) == machine.labels.get(key))
            && machine
                .annotations
                .value(keys::CPUS)
                .is_none_or(|cpus| cpus == self.instance_type.counted_cpus().to_string())
    }

    /// A MachineSet adopts any Machine that matches its selector, and then deletes it as surplus.
    pub fn check_not_adoptable(&self, cluster: Cluster) -> Result<(), NotReady> {
        let labels = self.object_labels(None);
        let adopts = |set: &&Document| {
            Selector::deserialize(&set.spec["selector"])
                .is_ok_and(|selector| !selector.is_empty() && selector.matches(&labels))
        };
        let Some(set) = cluster.inventory.all(&GroupKind::machine_set()).find(adopts) else {
            return Ok(());
        };
        let message = format!(
            "{} would adopt the Machine and delete it; narrow its spec.selector",
            set.title()
        );
        Err(NotReady::new("MachineSetWouldAdopt", message))
    }
}
