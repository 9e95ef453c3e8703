//! One set of templates from which nodes are cloned.

use std::{collections::BTreeMap, sync::Arc};

use serde::Deserialize;
use serde_json::Value;

use super::{
    Obstacle,
    azure::{self, MachineSpec},
    cluster::Cluster,
    inventory::{Document, Origin, Presence, Reference, items, text},
    kubeadm::{self, ConfigSpec},
    lineage::Lineage,
    preflight,
    sizing::{Location, Sizing},
};
use crate::{
    api::{
        catalog::InstanceType,
        kind::{BOOTSTRAP_GROUP, GroupKind, INFRASTRUCTURE_GROUP},
        node_class::{Kubelet, NodeClassSpec},
    },
    catalog::Menu,
    model::{
        Text, keys,
        labels::{self, Labels},
        taint::{self, Taint},
    },
};

/// Where a blueprint's templates are.
pub struct Sources<'a> {
    pub name: Text,
    pub deployment: Option<&'a Document>,
    pub infrastructure: Option<Reference>,
    pub bootstrap: Option<Reference>,
}

impl<'a> Sources<'a> {
    pub fn of_class(class: &NodeClassSpec, cluster: Cluster<'a>) -> Vec<Self> {
        if let (Some(infrastructure), Some(bootstrap)) =
            (&class.infrastructure_template_ref, &class.bootstrap_template_ref)
        {
            let reference = |kind, name: &str| Some(Reference { kind, name: name.into() });
            return vec![Self {
                name: infrastructure.name.as_str().into(),
                deployment: None,
                infrastructure: reference(infrastructure.group_kind(INFRASTRUCTURE_GROUP), &infrastructure.name),
                bootstrap: reference(bootstrap.group_kind(BOOTSTRAP_GROUP), &bootstrap.name),
            }];
        }
        let mut deployments: Vec<_> =
            cluster.members(&GroupKind::machine_deployment()).filter(|it| !it.metadata.is_deleting()).collect();
        let is_member = |deployment: &&Document| deployment.metadata.labels.contains(keys::KARPENTER_MEMBER);
        if class.scalable_resource_selector.is_empty() && deployments.iter().any(is_member) {
            deployments.retain(is_member);
        }
        deployments.retain(|deployment| {
            // These two labels always match, so that a MachineDeployment can be picked without editing it.
            let mut labels = deployment.metadata.labels.clone();
            labels.set(keys::DEPLOYMENT_NAME, &deployment.metadata.name);
            labels.set(keys::CLUSTER_NAME, cluster.name());
            class.scalable_resource_selector.matches(&labels)
        });
        deployments.into_iter().map(Self::of_deployment).collect()
    }

    pub fn of_deployment(deployment: &'a Document) -> Self {
        let machine = deployment.template_spec();
        Self {
            name: deployment.metadata.name.clone(),
            deployment: Some(deployment),
            infrastructure: Reference::read(&machine["infrastructureRef"]),
            bootstrap: Reference::read(&machine["bootstrap"]["configRef"]),
        }
    }

    pub fn is_supported(&self) -> bool {
        let is = |reference: &Option<Reference>, kind| reference.as_ref().is_some_and(|it| it.kind.kind == kind);
        is(&self.infrastructure, azure::TEMPLATE_KIND) && is(&self.bootstrap, kubeadm::TEMPLATE_KIND)
    }

    /// The infrastructure and the bootstrap template.
    fn templates(&self, cluster: Cluster<'a>) -> Result<(&'a Document, &'a Document), Obstacle> {
        let (Some(infrastructure), Some(bootstrap), true) =
            (&self.infrastructure, &self.bootstrap, self.is_supported())
        else {
            let (name, machine, config) = (&self.name, azure::TEMPLATE_KIND, kubeadm::TEMPLATE_KIND);
            let message = format!("{name} must refer to an {machine} and a {config}; other kinds are not supported");
            return Err(Obstacle::new("UnsupportedTemplate", message));
        };
        let find = |reference| cluster.inventory.get(reference, "TemplateNotFound");
        Ok((find(infrastructure)?, find(bootstrap)?))
    }

    pub fn secrets(&self, cluster: Cluster<'a>) -> Vec<Text> {
        let secrets = |(_, bootstrap): (_, &Document)| ConfigSpec(bootstrap.template_spec()).secrets().collect();
        self.templates(cluster).map(secrets).unwrap_or_default()
    }
}

#[derive(Debug)]
pub struct Blueprint {
    pub(super) cluster: Document,
    pub(super) deployment: Option<Document>,
    pub infrastructure: Document,
    pub bootstrap: Document,
    pub version: String,
    pub lineage: Lineage,
    pub stored_lineage: Text,
    /// The version check that holds its launches back.
    pub hold: Option<Obstacle>,
    pub(super) kubelet_overrides: Kubelet,
    /// The Secret with `azure.json` that the bootstrap template names, and whether it exists.
    pub(super) cloud_config: Option<(Text, Presence)>,
    pub menu: Arc<Menu>,
    pub left_out: BTreeMap<Text, &'static str>,
}

impl Blueprint {
    pub(super) fn resolve(
        sources: &Sources,
        class: &NodeClassSpec,
        cluster: Cluster,
        catalog: &[InstanceType],
        location: &Location,
    ) -> Result<Self, Obstacle> {
        let (infrastructure, bootstrap) = sources.templates(cluster)?;
        let (machine, config) = (MachineSpec(infrastructure.template_spec()), ConfigSpec(bootstrap.template_spec()));
        machine.check_subnet(infrastructure, cluster.infrastructure()?)?;
        let deployed = sources.deployment.map_or(&Value::Null, Document::template_spec);
        let version = class.version.as_deref().or_else(|| text(&deployed["version"])).or_else(|| cluster.version());
        let version = version.ok_or_else(|| {
            Obstacle::new("VersionUnknown", "no Kubernetes version was found; set spec.version in the NodeClass")
        })?;

        let version = format!("v{}", version.trim_start_matches('v'));
        let lineage = Lineage::new(&version, infrastructure, bootstrap, &class.kubelet);

        let mut labels = config.labels();
        if let Some(deployment) = sources.deployment {
            let mut synced = deployment.template_metadata("labels");
            synced.retain(|key, _| keys::is_synced_from_machine(key));
            labels.overlay(&synced);
        }
        // A value such as a cloud-init variable is unknown until the machine boots.
        labels.retain(|key, value| !keys::describes_machine(key) && labels::check_value(value).is_ok());
        let mut taints = config.taints();
        taint::merge(&mut taints, &items(&deployed["taints"]).iter().flat_map(Taint::deserialize).collect::<Vec<_>>());
        taints.retain(|taint| !taint.is_transient());

        let sizing = Sizing::new(catalog, location, Some(machine), &config.kubelet().overridden_by(&class.kubelet));
        Ok(Self {
            cluster: cluster.document.clone(),
            deployment: sources.deployment.cloned(),
            infrastructure: infrastructure.clone(),
            bootstrap: bootstrap.clone(),
            hold: preflight::check(&version, cluster, class, sources.deployment).err(),
            version,
            stored_lineage: lineage.stored(),
            lineage,
            kubelet_overrides: class.kubelet.clone(),
            cloud_config: check_secrets(sources, cluster, bootstrap)?,
            menu: Arc::new(Menu { blueprint: sources.name.clone(), labels, taints, node_types: sizing.node_types }),
            left_out: sizing.left_out,
        })
    }

    pub fn name(&self) -> &Text {
        &self.menu.blueprint
    }

    pub fn infrastructure_kind(&self) -> GroupKind {
        self.infrastructure.group_kind().of_clone()
    }

    pub fn bootstrap_kind(&self) -> GroupKind {
        self.bootstrap.group_kind().of_clone()
    }

    pub fn image(&self) -> Option<String> {
        MachineSpec(self.infrastructure.template_spec()).image()
    }

    pub(super) fn deployment_metadata(&self, part: &str) -> Labels {
        self.deployment.as_ref().map(|deployment| deployment.template_metadata(part)).unwrap_or_default()
    }
}

/// Fails if bootstrap would wait for a Secret for ever. Only `azure.json` has a substitute.
fn check_secrets(
    sources: &Sources,
    cluster: Cluster,
    bootstrap: &Document,
) -> Result<Option<(Text, Presence)>, Obstacle> {
    let inventory = cluster.inventory;
    let mut cloud_config = None;
    for name in ConfigSpec(bootstrap.template_spec()).secrets() {
        let is_cloud_config = name.ends_with(azure::CLOUD_CONFIG_SUFFIX);
        let presence = inventory.secrets.get(&name).cloned().unwrap_or_else(|| match inventory.origin {
            Origin::Server => Presence::Unknown("it has not been looked up yet".into()),
            // CAPZ writes this Secret only for the templates of a MachineDeployment.
            Origin::Files if is_cloud_config && sources.deployment.is_none() => Presence::Absent,
            Origin::Files => Presence::Present,
        });
        let secret = format!("Secret {}/{name}, which {} reads,", inventory.namespace, bootstrap.title());
        match (presence, is_cloud_config) {
            (Presence::Unknown(why), true) => {
                return Err(Obstacle::new("SecretUnreadable", format!("{secret} cannot be checked: {why}")));
            }
            (presence, true) => cloud_config = Some((name, presence)),
            (Presence::Absent, false) => {
                return Err(Obstacle::new("SecretNotFound", format!("{secret} does not exist; create it")));
            }
            (_, false) => {}
        }
    }
    Ok(cloud_config)
}
