//! Works out where a blueprint can put machines, and which instance types it can launch.

use serde::Deserialize;
use serde_json::Value;

use crate::{
    api::{
        node_class::{Kubelet, NodeClassSpec},
        profile::ZoneNaming,
    },
    capi::{
        NotReady,
        azure::{self, BootRequirements},
        bootstrap::ConfigSpec,
        cluster::Cluster,
        infrastructure::{MachineSpec, SizeSource},
        inventory::{Document, ReadFrom, items, text},
        location::{Location, Placement},
        single_size::AutoscalerAnnotations,
        sizing::{Sizing, Template, arch_of},
        sources::Sources,
    },
    catalog::{
        InstanceTypes,
        azure::Size,
        kubelet::DEFAULT_MAX_PODS,
        listing::{Listed, Listing},
    },
    model::{
        Text, keys,
        labels::{self, Labels},
        taint::{self, Taint},
    },
};

/// What a blueprint is resolved from.
pub struct Inputs<'a> {
    pub sources: &'a Sources<'a>,
    pub class: &'a NodeClassSpec,
    pub cluster: Cluster<'a>,
    pub listing: Option<&'a Listing>,
    pub infrastructure: &'a Document,
    pub machine: MachineSpec<'a>,
    pub config: ConfigSpec<'a>,
}

fn profile_not_found(field: &str, kind: &str, fix: &str) -> NotReady {
    let message =
        format!("it is unknown where spec.{field} goes in a {kind}; remove it, or set spec.{fix}");
    NotReady::new("ProfileNotFound", message)
}

impl<'a> Inputs<'a> {
    fn is_on_azure(&self) -> bool {
        self.infrastructure.kind == azure::TEMPLATE_KIND
    }

    /// The MachineDeployment's `spec.template.spec`, or null if there is no MachineDeployment.
    fn machine_template(&self) -> &'a Value {
        self.sources.deployment.map_or(&Value::Null, Document::template_spec)
    }

    fn annotations(&self) -> AutoscalerAnnotations<'a> {
        AutoscalerAnnotations { deployment: self.sources.deployment, template: self.infrastructure }
    }

    /// Fails if the NodeClass asks for something that cannot be written into these templates.
    pub fn check(&self, bootstrap: &Document) -> Result<(), NotReady> {
        let kind = &self.infrastructure.kind;
        if self.listing.is_some() && !self.machine.can_be_sized() {
            return Err(profile_not_found("catalogRef", kind, "infrastructureProfile.sizeField"));
        }
        let sets_image = self.class.images.iter().any(|it| !it.image.is_null());
        if sets_image && self.machine.profile.image_field.is_none() {
            return Err(profile_not_found("images", kind, "infrastructureProfile.imageField"));
        }
        if !self.class.kubelet.is_empty() && !self.config.takes_arguments() {
            let fix = "bootstrapProfile.kubeletArguments";
            return Err(profile_not_found("kubelet", &bootstrap.kind, fix));
        }
        if self.is_on_azure() {
            azure::check(self.machine, self.infrastructure, self.cluster)?;
        }
        Ok(())
    }

    pub fn location(&self) -> Result<Location, NotReady> {
        let cluster = self.cluster;
        let domains = cluster.failure_domains();
        if self.is_on_azure() {
            // An empty list means a region without zones only if it comes from an API server.
            let is_known = !domains.is_empty() || cluster.inventory.origin == ReadFrom::Server;
            return Ok(Location::on_azure(azure::region(cluster)?, is_known.then_some(domains)));
        }
        let profile = self.machine.profile;
        // Where no cloud controller labels nodes, as often on vSphere, the template does.
        let mut template_labels = self.config.labels();
        template_labels.retain(|_, value| labels::check_value(value).is_ok());
        let mut location = Location {
            region: cluster.region().map(Into::into).or(template_labels.remove(keys::REGION)),
            failure_domains: if domains.is_empty() { None } else { Some(domains) },
            naming: profile.zone_naming.unwrap_or(ZoneNaming::Same),
            default_placement: Placement::default(),
            is_pinned: profile.zonal_subnets && !self.machine.subnet().is_empty(),
        };
        let failure_domain = text(&self.machine_template()["failureDomain"])
            .or(text(&self.machine.spec["failureDomain"]))
            .map(Text::from);
        let annotated_zone = self.annotations().labels()?.remove(keys::ZONE);
        let zone = annotated_zone
            .or(failure_domain.as_ref().map(|domain| location.zone_of(domain)))
            .or(template_labels.remove(keys::ZONE))
            .filter(|zone| labels::check_value(zone).is_ok());
        location.default_placement = Placement { zone, failure_domain };
        Ok(location)
    }

    fn template(
        &self,
        listed: &'a [Listed],
        sizes: SizeSource,
        annotated: &'a Labels,
    ) -> Template<'a> {
        let machine = self.machine;
        let catalog_entry = listed.iter().find(|entry| machine.size() == Some(&entry.size.name));
        let mut labels = annotated.clone();
        labels.retain(|key, _| key == keys::OS || key == keys::WINDOWS_BUILD);
        if !self.is_on_azure() {
            let arch =
                annotated.value(keys::ARCH).or(catalog_entry.map(arch_of)).unwrap_or("amd64");
            return Template { machine, sizes, boot: None, arch, labels };
        }
        let template_size = catalog_entry
            .and_then(|entry| entry.facts.as_deref())
            .or_else(|| Size::named(machine.size()?));
        let boot =
            BootRequirements { spec: machine.spec, disk_gib: machine.disk_gib(), template_size };
        labels.set(keys::OS, "linux");
        labels.overlay(&azure::windows_labels(self.infrastructure));
        Template { machine, sizes, boot: Some(boot), arch: boot.arch(), labels }
    }

    /// The node's addresses for pods, if its kubelet would take more pods than that. The NodeClass
    /// has the last word.
    fn pod_addresses(&self, kubelet: &Kubelet) -> Option<i32> {
        if !self.is_on_azure() || self.class.kubelet.max_pods.is_some() {
            return None;
        }
        let addresses = azure::pod_addresses(self.machine.spec)?;
        (addresses < kubelet.max_pods.unwrap_or(DEFAULT_MAX_PODS)).then_some(addresses)
    }

    pub fn instance_types(
        &self,
        location: &Location,
        sizes: SizeSource,
    ) -> Result<InstanceTypes, NotReady> {
        let annotations = self.annotations();
        let annotated =
            if self.is_on_azure() { Labels::default() } else { annotations.labels()? };
        let listed: &[Listed] = match self.listing {
            Some(listing) => &listing.sizes,
            None => &[Listed::from(annotations.size(self.machine, location)?)],
        };
        let template = self.template(listed, sizes, &annotated);
        let mut kubelet = self.config.kubelet().overridden_by(&self.class.kubelet);
        if template.labels.is_windows() {
            kubelet = Kubelet::on_windows().overridden_by(&kubelet);
        }
        let max_pods = self.pod_addresses(&kubelet);
        kubelet.max_pods = max_pods.or(kubelet.max_pods);
        let boot = template.boot;
        let sizing =
            Sizing { class: self.class, location, kubelet: &kubelet, template: Some(template) };
        let mut instance_type_set = sizing.instance_types(listed);
        instance_type_set.blueprint = self.sources.name.clone();
        instance_type_set.subnet = self.machine.subnet();
        instance_type_set.labels = self.config.labels();
        instance_type_set.taints = self.config.taints();
        instance_type_set.static_pods = self.config.static_pods();
        instance_type_set.max_pods = max_pods;
        instance_type_set.are_zones_assumed = self.listing.is_some_and(|it| it.are_zones_assumed);
        if let Some(boot) = boot {
            instance_type_set.max_spot_price = azure::max_spot_price(boot.spec);
            instance_type_set.lacks_ultra_disks = !boot.needs_ultra_disks();
        }

        if let Some(deployment) = self.sources.deployment {
            let mut synced = deployment.template_metadata("labels");
            synced.retain(|key, _| keys::is_synced_from_machine(key));
            instance_type_set.labels.overlay(&synced);
        }
        let machine_taints: Vec<_> =
            items(&self.machine_template()["taints"]).iter().flat_map(Taint::deserialize).collect();
        taint::merge(&mut instance_type_set.taints, &machine_taints);
        if sizes == SizeSource::AsInTemplate {
            instance_type_set.labels.overlay(&annotated);
            taint::merge(&mut instance_type_set.taints, &annotations.taints()?);
            instance_type_set.max_machines = annotations.max_machines()?;
        }
        // A value such as a cloud-init variable is unknown until the machine boots.
        instance_type_set.labels.retain(|key, value| {
            !keys::describes_machine(key) && labels::check_value(value).is_ok()
        });
        instance_type_set.taints.retain(|taint| !taint.is_transient());
        Ok(instance_type_set)
    }
}
