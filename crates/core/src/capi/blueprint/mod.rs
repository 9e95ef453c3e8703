//! One set of templates from which nodes are cloned.

mod inputs;

use std::sync::Arc;

use self::inputs::Inputs;
use super::{
    NotReady, azure,
    bootstrap::ConfigSpec,
    cluster::Cluster,
    infrastructure::{MachineSpec, SizeSource},
    inventory::{Document, Presence},
    lineage::{Difference, Lineage},
    location::Location,
    preflight, profile,
    secrets::check_secrets,
    sources::Sources,
};
use crate::{
    api::{catalog::CapacityType, kind::GroupKind, node_class::NodeClassSpec},
    catalog::{InstanceTypes, listing::Listing},
    model::{Text, labels::Labels, names::NameForm, taint::Taint},
};

#[derive(Debug)]
pub struct Blueprint {
    pub(super) cluster: Document,
    pub(super) deployment: Option<Document>,
    pub infrastructure: Document,
    pub bootstrap: Document,
    pub(super) class: NodeClassSpec,
    pub(super) sizes: SizeSource,
    pub(super) location: Location,
    pub version: String,
    pub lineage: Lineage,
    pub stored_lineage: Text,
    /// A digest of all that decides what its nodes are like.
    pub recipe: Text,
    /// The failed preflight check that holds the blueprint's launches back.
    pub hold: Option<NotReady>,
    /// The Secret with `azure.json` that the bootstrap template names, and whether it exists.
    pub(super) cloud_config: Option<(Text, Presence)>,
    /// The instance types with their estimated capacity. The resolution has a copy that is
    /// corrected by what real Nodes report.
    pub instance_type_set: Arc<InstanceTypes>,
}

pub(super) fn machine_spec<'a>(
    template: &'a Document,
    class: &'a NodeClassSpec,
) -> MachineSpec<'a> {
    let profile =
        profile::infrastructure(class, &template.group_kind().of_clone(), &template.api_version);
    MachineSpec { spec: template.template_spec(), profile }
}

fn config_spec<'a>(template: &'a Document, class: &'a NodeClassSpec) -> ConfigSpec<'a> {
    let profile =
        profile::bootstrap(class, &template.group_kind().of_clone(), &template.api_version);
    ConfigSpec::new(template.template_spec(), profile)
}

impl Blueprint {
    /// Without a `listing`, the blueprint has one instance type, which is the template's.
    pub(super) fn resolve(
        sources: &Sources,
        class: &NodeClassSpec,
        cluster: Cluster,
        listing: Option<&Listing>,
    ) -> Result<Self, NotReady> {
        let (infrastructure, bootstrap) = sources.templates(cluster)?;
        let machine = machine_spec(infrastructure, class);
        let config = config_spec(bootstrap, class);
        let inputs = Inputs { sources, class, cluster, listing, infrastructure, machine, config };
        inputs.check(bootstrap)?;
        let version = sources.version(class, cluster)?;
        let location = inputs.location()?;
        let sizes =
            if listing.is_some() { SizeSource::FromCatalog } else { SizeSource::AsInTemplate };
        let traits = [
            (infrastructure, machine.traits(sizes, azure::drop_throwaway_key)),
            (bootstrap, inputs.config.traits()),
        ];
        let lineage = Lineage::new(&version, traits, class);
        Ok(Self {
            cluster: cluster.document.clone(),
            deployment: sources.deployment.cloned(),
            infrastructure: infrastructure.clone(),
            bootstrap: bootstrap.clone(),
            class: class.clone(),
            sizes,
            hold: preflight::check(&version, cluster, class, sources).err(),
            version,
            stored_lineage: lineage.stored(),
            recipe: lineage.recipe(),
            lineage,
            cloud_config: check_secrets(sources, cluster, bootstrap)?,
            instance_type_set: inputs.instance_types(&location, sizes)?.into(),
            location,
        })
    }

    pub fn name(&self) -> &Text {
        &self.instance_type_set.blueprint
    }

    pub(super) fn machine_spec(&self) -> MachineSpec<'_> {
        machine_spec(&self.infrastructure, &self.class)
    }

    pub(super) fn config_spec(&self) -> ConfigSpec<'_> {
        config_spec(&self.bootstrap, &self.class)
    }

    pub fn infrastructure_kind(&self) -> GroupKind {
        self.infrastructure.group_kind().of_clone()
    }

    pub fn bootstrap_kind(&self) -> GroupKind {
        self.bootstrap.group_kind().of_clone()
    }

    pub fn template_size(&self) -> Option<&str> {
        match (self.sizes, self.instance_type_set.instance_types.first()) {
            (SizeSource::AsInTemplate, Some(only)) => Some(&only.name),
            _ => self.machine_spec().size(),
        }
    }

    pub fn name_form(&self) -> NameForm {
        if self.instance_type_set.is_windows() { NameForm::WindowsHost } else { NameForm::DnsLabel }
    }

    pub fn warning(&self) -> Option<String> {
        if self.config_spec().takes_taints() {
            return None;
        }
        Some(format!(
            "it is unknown where labels and taints go in a {}, so a node gets them only when it is \
             registered, and any pod can land on it before that; set spec.bootstrapProfile, or \
             have the template add the taint {}",
            self.bootstrap_kind().kind,
            Taint::unregistered()
        ))
    }

    /// The first thing that a node of this capacity type and architecture would now get
    /// differently.
    pub fn difference<'a>(
        &'a self,
        old: &'a Lineage,
        capacity_type: CapacityType,
        arch: &str,
    ) -> Option<Difference<'a>> {
        let profile = self.machine_spec().profile;
        let mut unused = Vec::new();
        if capacity_type != CapacityType::Spot && self.sizes == SizeSource::FromCatalog {
            unused.extend(profile.spot.iter().map(|setting| &setting.field));
        }
        if self.class.image_for(arch).is_some_and(|it| !it.image.is_null()) {
            unused.extend(&profile.image_field);
        }
        old.difference(&self.lineage, arch, &unused)
    }

    pub(super) fn deployment_metadata(&self, part: &str) -> Labels {
        self.deployment
            .as_ref()
            .map(|deployment| deployment.template_metadata(part))
            .unwrap_or_default()
    }
}
