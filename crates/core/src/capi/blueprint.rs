//! One set of templates from which nodes are cloned.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::{
    NotReady,
    azure::{self, Boot},
    bootstrap::{self, ConfigSpec},
    cluster::Cluster,
    infrastructure::{MachineSpec, Sizes},
    inventory::{Document, Origin, Presence, items, text},
    lineage::{Difference, Lineage},
    location::{Home, Location},
    preflight, profile,
    single_size::Description,
    sizing::{Sizing, Template, arch_of},
    sources::Sources,
};
use crate::{
    api::{
        catalog::CapacityType,
        kind::GroupKind,
        node_class::{Kubelet, NodeClassSpec},
        profile::ZoneNaming,
    },
    catalog::{
        InstanceTypes,
        azure::Size,
        listing::{Listed, Listing},
    },
    model::{
        Text, keys,
        labels::{self, Labels},
        names::NameForm,
        taint::{self, Taint},
    },
};

#[derive(Debug)]
pub struct Blueprint {
    pub(super) cluster: Document,
    pub(super) deployment: Option<Document>,
    pub infrastructure: Document,
    pub bootstrap: Document,
    pub(super) class: NodeClassSpec,
    pub(super) sizes: Sizes,
    pub(super) location: Location,
    pub version: String,
    pub lineage: Lineage,
    pub stored_lineage: Text,
    /// The version check that holds its launches back.
    pub hold: Option<NotReady>,
    /// The Secret with `azure.json` that the bootstrap template names, and whether it exists.
    pub(super) cloud_config: Option<(Text, Presence)>,
    /// As estimated. The resolution's menus are corrected by real Nodes.
    pub menu: Arc<InstanceTypes>,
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

/// What a blueprint is resolved from.
struct Parts<'a> {
    sources: &'a Sources<'a>,
    class: &'a NodeClassSpec,
    cluster: Cluster<'a>,
    listing: Option<&'a Listing>,
    infrastructure: &'a Document,
    machine: MachineSpec<'a>,
    config: ConfigSpec<'a>,
}

impl<'a> Parts<'a> {
    fn is_on_azure(&self) -> bool {
        self.infrastructure.kind == azure::TEMPLATE_KIND
    }

    fn deployed(&self) -> &'a Value {
        self.sources.deployment.map_or(&Value::Null, Document::template_spec)
    }

    fn description(&self) -> Description<'a> {
        Description { deployment: self.sources.deployment, template: self.infrastructure }
    }

    fn check(&self, bootstrap: &Document) -> Result<(), NotReady> {
        let (class, kind) = (self.class, &self.infrastructure.kind);
        let lacking = [
            (
                self.listing.is_some() && !self.machine.can_be_sized(),
                "catalogRef",
                kind,
                "infrastructureProfile.sizeField",
            ),
            (
                class.images.iter().any(|it| !it.image.is_null())
                    && self.machine.profile.image_field.is_none(),
                "images",
                kind,
                "infrastructureProfile.imageField",
            ),
            (
                !class.kubelet.is_empty() && !self.config.takes_arguments(),
                "kubelet",
                &bootstrap.kind,
                "bootstrapProfile.kubeletArguments",
            ),
        ];
        if let Some((_, field, kind, fix)) = lacking.into_iter().find(|(applies, ..)| *applies) {
            let message = format!(
                "it is unknown where spec.{field} goes in a {kind}; remove it, or set spec.{fix}"
            );
            return Err(NotReady::new("ProfileNotFound", message));
        }
        if self.is_on_azure() {
            azure::check(self.machine, self.infrastructure, self.cluster)
        } else {
            Ok(())
        }
    }

    fn location(&self) -> Result<Location, NotReady> {
        let (cluster, profile, domains) =
            (self.cluster, self.machine.profile, self.cluster.failure_domains());
        if self.is_on_azure() {
            // Only a server's empty list means a region without zones.
            let is_known = !domains.is_empty() || cluster.inventory.origin == Origin::Server;
            return Ok(Location::on_azure(azure::region(cluster)?, is_known.then_some(domains)));
        }
        let mut location = Location {
            region: cluster.region().map(Into::into),
            failure_domains: (!domains.is_empty()).then_some(domains),
            naming: profile.zone_naming.unwrap_or(ZoneNaming::Same),
            home: Home::default(),
            is_pinned: profile.zonal_subnets && !self.machine.subnet().is_empty(),
        };
        let failure_domain = text(&self.deployed()["failureDomain"])
            .or(text(&self.machine.spec["failureDomain"]))
            .map(Text::from);
        let annotated = self.description().labels()?.remove(keys::ZONE);
        let zone = annotated.or(failure_domain.as_ref().map(|it| location.zone_of(it)));
        location.home =
            Home { zone: zone.filter(|it| labels::check_value(it).is_ok()), failure_domain };
        Ok(location)
    }

    fn template(&self, listed: &'a [Listed], sizes: Sizes, described: &'a Labels) -> Template<'a> {
        let (machine, own) =
            (self.machine, listed.iter().find(|it| self.machine.size() == Some(&it.size.name)));
        let facts =
            own.and_then(|own| own.facts.as_deref()).or_else(|| Size::named(machine.size()?));
        let boot = self.is_on_azure().then(|| Boot {
            spec: machine.spec,
            disk_gib: machine.disk_gib(),
            own: facts,
        });
        let arch = boot
            .map(Boot::arch)
            .or(described.value(keys::ARCH))
            .or(own.map(arch_of))
            .unwrap_or("amd64");
        let mut labels = described.clone();
        labels.retain(|key, _| key == keys::OS || key == keys::WINDOWS_BUILD);
        if self.is_on_azure() {
            labels.set(keys::OS, "linux");
            labels.overlay(&azure::windows_labels(self.infrastructure));
        }
        Template { machine, sizes, boot, arch, labels }
    }

    fn menu(&self, location: &Location, sizes: Sizes) -> Result<InstanceTypes, NotReady> {
        let description = self.description();
        let described =
            if self.is_on_azure() { Labels::default() } else { description.labels()? };
        let single = self
            .listing
            .is_none()
            .then(|| description.size(self.machine, location))
            .transpose()?
            .map(Listed::from);
        let listed = self.listing.map_or(single.as_slice(), |listing| &listing.sizes);
        let template = self.template(listed, sizes, &described);
        let mut kubelet = self.config.kubelet().overridden_by(&self.class.kubelet);
        if template.labels.value(keys::OS) == Some("windows") {
            kubelet = Kubelet::on_windows().overridden_by(&kubelet);
        }
        let mut menu =
            Sizing { class: self.class, location, kubelet: &kubelet, template: Some(template) }
                .menu(listed);
        (menu.blueprint, menu.subnet) = (self.sources.name.clone(), self.machine.subnet());

        (menu.labels, menu.taints) = (self.config.labels(), self.config.taints());
        if let Some(deployment) = self.sources.deployment {
            let mut synced = deployment.template_metadata("labels");
            synced.retain(|key, _| keys::is_synced_from_machine(key));
            menu.labels.overlay(&synced);
        }
        taint::merge(
            &mut menu.taints,
            &items(&self.deployed()["taints"])
                .iter()
                .flat_map(Taint::deserialize)
                .collect::<Vec<_>>(),
        );
        if sizes == Sizes::AsInTemplate {
            menu.labels.overlay(&described);
            taint::merge(&mut menu.taints, &description.taints()?);
            menu.most_machines = description.most_machines()?;
        }
        // A value such as a cloud-init variable is unknown until the machine boots.
        menu.labels.retain(|key, value| {
            !keys::describes_machine(key) && labels::check_value(value).is_ok()
        });
        menu.taints.retain(|taint| !taint.is_transient());
        Ok(menu)
    }
}

impl Blueprint {
    /// Without a `listing`, it has one size: the template's.
    pub(super) fn resolve(
        sources: &Sources,
        class: &NodeClassSpec,
        cluster: Cluster,
        listing: Option<&Listing>,
    ) -> Result<Self, NotReady> {
        let (infrastructure, bootstrap) = sources.templates(cluster)?;
        let (machine, config) =
            (machine_spec(infrastructure, class), config_spec(bootstrap, class));
        let parts = Parts { sources, class, cluster, listing, infrastructure, machine, config };
        parts.check(bootstrap)?;
        let (version, location) = (sources.version(class, cluster)?, parts.location()?);
        let sizes = if listing.is_some() { Sizes::FromCatalog } else { Sizes::AsInTemplate };
        let traits = [
            (infrastructure, machine.traits(sizes, azure::drop_throwaway_key)),
            (bootstrap, parts.config.traits()),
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
            lineage,
            cloud_config: check_secrets(sources, cluster, bootstrap)?,
            menu: parts.menu(&location, sizes)?.into(),
            location,
        })
    }

    pub fn name(&self) -> &Text {
        &self.menu.blueprint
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

    pub fn own_size(&self) -> Option<&str> {
        match (self.sizes, self.menu.instance_types.first()) {
            (Sizes::AsInTemplate, Some(only)) => Some(&only.name),
            _ => self.machine_spec().size(),
        }
    }

    pub fn name_form(&self) -> NameForm {
        let is_windows = self
            .menu
            .instance_types
            .first()
            .is_some_and(|it| it.labels.value(keys::OS) == Some("windows"));
        if is_windows { NameForm::WindowsHost } else { NameForm::DnsLabel }
    }

    pub fn warning(&self) -> Option<String> {
        (!self.config_spec().takes_taints()).then(|| {
            format!(
                "it is unknown where labels and taints go in a {}, so a node gets them only when it is registered, and \
                 any pod can land on it before that; set spec.bootstrapProfile, or have the template add the taint {}",
                self.bootstrap_kind().kind,
                Taint::unregistered()
            )
        })
    }

    /// The first thing that a node of this capacity type and architecture would now get differently.
    pub fn difference<'a>(
        &'a self,
        old: &'a Lineage,
        capacity_type: CapacityType,
        arch: &str,
    ) -> Option<Difference<'a>> {
        let profile = self.machine_spec().profile;
        let unused = profile.spot.iter().map(|it| &it.field);
        let unused = unused
            .filter(|_| capacity_type != CapacityType::Spot && self.sizes == Sizes::FromCatalog);
        let has_own_image = self.class.image_for(arch).is_some_and(|it| !it.image.is_null());
        let unused: Vec<_> =
            unused.chain(profile.image_field.iter().filter(|_| has_own_image)).collect();
        old.difference(&self.lineage, arch, &unused)
    }

    pub(super) fn deployment_metadata(&self, part: &str) -> Labels {
        self.deployment
            .as_ref()
            .map(|deployment| deployment.template_metadata(part))
            .unwrap_or_default()
    }
}

/// Fails if bootstrap would wait for a Secret for ever. Only `azure.json` has a substitute.
pub(super) fn check_secrets(
    sources: &Sources,
    cluster: Cluster,
    template: &Document,
) -> Result<Option<(Text, Presence)>, NotReady> {
    let inventory = cluster.inventory;
    let mut cloud_config = None;
    for name in bootstrap::secrets(template.template_spec()) {
        let is_cloud_config = name.ends_with(azure::CLOUD_CONFIG_SUFFIX);
        let presence =
            inventory.secrets.get(&name).cloned().unwrap_or_else(|| match inventory.origin {
                Origin::Server => Presence::Unknown("it has not been looked up yet".into()),
                // CAPZ writes this Secret only for the templates of a MachineDeployment.
                Origin::Files if is_cloud_config && sources.deployment.is_none() => {
                    Presence::Absent
                }
                Origin::Files => Presence::Present,
            });
        let secret =
            format!("Secret {}/{name}, which {} reads,", inventory.namespace, template.title());
        match (presence, is_cloud_config) {
            (Presence::Unknown(why), true) => {
                return Err(NotReady::new(
                    NotReady::SECRET_UNREADABLE,
                    format!("{secret} cannot be checked: {why}"),
                ));
            }
            (presence, true) => cloud_config = Some((name, presence)),
            (Presence::Absent, false) => {
                return Err(NotReady::new(
                    "SecretNotFound",
                    format!("{secret} does not exist; create it"),
                ));
            }
            (_, false) => {}
        }
    }
    Ok(cloud_config)
}
