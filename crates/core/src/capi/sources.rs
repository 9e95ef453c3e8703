//! Finding the templates that a NodeClass means.

use super::{
    NotReady, bootstrap,
    cluster::Cluster,
    inventory::{Document, Reference, text},
};
use crate::{
    api::{
        kind::{BOOTSTRAP_GROUP, GroupKind, INFRASTRUCTURE_GROUP},
        node_class::NodeClassSpec,
    },
    model::{Text, keys},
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
                infrastructure: reference(
                    infrastructure.group_kind(INFRASTRUCTURE_GROUP),
                    &infrastructure.name,
                ),
                bootstrap: reference(bootstrap.group_kind(BOOTSTRAP_GROUP), &bootstrap.name),
            }];
        }
        let mut deployments: Vec<_> = cluster
            .members(&GroupKind::machine_deployment())
            .filter(|it| !it.metadata.is_deleting())
            .collect();
        let is_member =
            |deployment: &&Document| deployment.metadata.labels.contains(keys::KARPENTER_MEMBER);
        if class.scalable_resource_selector.is_empty() && deployments.iter().any(is_member) {
            deployments.retain(is_member);
        }
        deployments.retain(|deployment| {
            // These two labels always match, so that a MachineDeployment can be picked without
            // editing it.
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
        let is_template =
            |it: &Reference| it.kind.kind.ends_with("Template") && it.kind.group.contains('.');
        self.infrastructure
            .as_ref()
            .is_some_and(|it| is_template(it) && it.kind.of_clone().is_infrastructure_machine())
            && self.bootstrap.as_ref().is_some_and(is_template)
    }

    /// The infrastructure and the bootstrap template.
    pub(super) fn templates(
        &self,
        cluster: Cluster<'a>,
    ) -> Result<(&'a Document, &'a Document), NotReady> {
        if self.is_supported()
            && let Some(infrastructure) = &self.infrastructure
            && let Some(bootstrap) = &self.bootstrap
        {
            return Ok((cluster.template(infrastructure)?, cluster.template(bootstrap)?));
        }
        let name = &self.name;
        let message = format!(
            "{name} must refer to an infrastructure machine template and a bootstrap config \
             template"
        );
        Err(NotReady::new(NotReady::UNSUPPORTED_TEMPLATE, message))
    }

    /// The Kubernetes version of new nodes.
    pub fn version(&self, class: &NodeClassSpec, cluster: Cluster) -> Result<String, NotReady> {
        let version = class
            .version
            .as_deref()
            .or_else(|| text(&self.deployment?.template_spec()["version"]))
            .or_else(|| cluster.version());
        let Some(version) = version else {
            let message = "no Kubernetes version was found; set spec.version in the NodeClass";
            return Err(NotReady::new("VersionUnknown", message));
        };
        Ok(format!("v{}", version.trim_start_matches('v')))
    }

    /// The Secrets that the bootstrap template reads.
    pub fn secrets(&self, cluster: Cluster<'a>) -> Vec<Text> {
        let Ok((_, config)) = self.templates(cluster) else { return Vec::new() };
        bootstrap::secrets(config.template_spec()).collect()
    }
}
