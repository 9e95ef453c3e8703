//! Resolving a NodeClass against a Cluster.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde_json::Value;

use super::{
    NotReady,
    azure::{self, BootRequirements},
    blueprint::Blueprint,
    cluster::Cluster,
    inventory::{ReadFrom, Reference},
    location::Location,
    sizing::Sizing,
    sources::Sources,
    terms::Caps,
};
use crate::{
    api::{
        catalog::CatalogSpec,
        kind::GroupKind,
        node_class::{BlueprintStatus, NodeClassSpec, NodeClassStatus},
    },
    catalog::{self, InstanceTypes, azure::Size, listing::Listing},
    model::{Text, brief_list},
};

/// Looks up an InstanceCatalog by name.
pub type Catalogs<'a> = &'a dyn Fn(&str) -> Result<&'a CatalogSpec, NotReady>;

#[derive(Clone, Debug, Default)]
pub struct Resolution {
    pub blueprints: Vec<Arc<Blueprint>>,
    pub instance_type_sets: Vec<Arc<InstanceTypes>>,
    /// The NodeClass's status, without its conditions and without what has been learned.
    pub status: NodeClassStatus,
    pub caps: Caps,
    /// The Azure region whose prices it has.
    pub region: Option<Text>,
    /// Why nothing can be launched.
    pub not_ready: Option<NotReady>,
}

impl From<NotReady> for Resolution {
    fn from(not_ready: NotReady) -> Self {
        Self { not_ready: Some(not_ready), ..Self::default() }
    }
}

/// Returns the catalog, and a description of it for the status. `region` is `None` outside Azure.
fn choose_catalog(
    class: &NodeClassSpec,
    region: Option<&str>,
    catalogs: Catalogs,
) -> Result<(Option<Listing>, String), NotReady> {
    if let Some(reference) = &class.catalog_ref {
        let name = &reference.name;
        let catalog = catalogs(name)?;
        if !catalog.uses_built_in_sizes() {
            let listing = Listing::of(catalog).map_err(|error| {
                NotReady::new("CatalogInvalid", format!("InstanceCatalog {name}: {error}"))
            })?;
            return Ok((Some(listing), format!("InstanceCatalog/{name}")));
        }
    }
    let Some(region) = region else { return Ok((None, "one size per blueprint".into())) };
    let Some(listing) = Listing::built_in(region) else {
        let message = format!(
            "the built-in catalog has no region {region:?}; name an InstanceCatalog in \
             spec.catalogRef"
        );
        return Err(NotReady::new("UnknownRegion", message));
    };
    Ok((Some(listing), format!("built-in, {region}, prices of {}", catalog::azure::date())))
}

fn no_blueprint(class: &NodeClassSpec, cluster: Cluster) -> NotReady {
    let is_generated = cluster.inventory.origin == ReadFrom::Files
        && cluster.topology_deployments().next().is_some()
        && cluster.members(&GroupKind::machine_deployment()).next().is_none();
    let fix = if is_generated {
        "Cluster API generates them and their templates from the ClusterClass, so add those from \
         `kubectl get -o yaml`"
    } else {
        "change it, or set infrastructureTemplateRef and bootstrapTemplateRef"
    };
    let title = cluster.title();
    let selector = &class.scalable_resource_selector;
    let message = format!(
        "no MachineDeployment of Cluster {title} matches spec.scalableResourceSelector \
         ({selector}); {fix}"
    );
    NotReady::new("BlueprintNotFound", message)
}

/// Warns of the reservations that a blueprint cannot use, since they are still paid for.
fn unused_reservations(class: &NodeClassSpec, instance_type_set: &InstanceTypes) -> Vec<String> {
    let mut warnings = Vec::new();
    for (position, reservation) in class.capacity_reservations.iter().enumerate() {
        let is_offered = instance_type_set
            .instance_types
            .iter()
            .filter(|instance_type| instance_type.name == reservation.instance_type)
            .flat_map(|instance_type| &instance_type.offerings)
            .filter_map(|offering| offering.reservation.as_ref())
            .any(|offered| {
                offered.id == reservation.id
                    && (offered.zone == reservation.zone || offered.zone.is_none())
            });
        if !is_offered {
            let left_out = instance_type_set.left_out.get(&reservation.instance_type);
            let why = left_out.unwrap_or(&"check its instanceType and zone");
            warnings.push(format!("spec.capacityReservations[{position}] is not offered: {why}"));
        }
    }
    warnings
}

fn blueprint_status(
    sources: &Sources,
    class: &NodeClassSpec,
    outcome: &Result<Blueprint, NotReady>,
) -> BlueprintStatus {
    let title = |reference: &Reference| format!("{}/{}", reference.kind.kind, reference.name);
    let mut status = BlueprintStatus {
        name: sources.name.to_string(),
        infrastructure_template: sources.infrastructure.as_ref().map(title),
        bootstrap_template: sources.bootstrap.as_ref().map(title),
        ..BlueprintStatus::default()
    };
    let blueprint = match outcome {
        Ok(blueprint) => blueprint,
        Err(not_ready) => {
            return BlueprintStatus { problem: Some(not_ready.to_string()), ..status };
        }
    };
    let mut counts = BTreeMap::<_, usize>::new();
    for reason in blueprint.instance_type_set.left_out.values() {
        *counts.entry(reason).or_default() += 1;
    }
    status.version = Some(blueprint.version.clone());
    status.instance_types = blueprint.instance_type_set.instance_types.len() as i64;
    status.left_out = counts.iter().map(|(reason, count)| format!("{count}: {reason}")).collect();
    status.warnings.extend(blueprint.warning());
    status.warnings.extend(unused_reservations(class, &blueprint.instance_type_set));
    status.problem = blueprint.hold.as_ref().map(ToString::to_string);
    status
}

impl Resolution {
    /// The digest of the templates behind `instance_type_sets[at]`. It is empty without templates.
    pub fn recipe(&self, at: usize) -> Text {
        self.blueprints.get(at).map(|blueprint| blueprint.recipe.clone()).unwrap_or_default()
    }

    /// `instance_type_sets[at]`, without the corrections from real Nodes.
    pub fn estimates(&self, at: usize) -> &InstanceTypes {
        self.blueprints.get(at).map_or(&self.instance_type_sets[at], |it| &it.instance_type_set)
    }

    pub fn of(class: &NodeClassSpec, cluster: Cluster, catalogs: Catalogs) -> Self {
        let mut resolution = Self::try_resolve(class, cluster, catalogs).unwrap_or_else(Self::from);
        resolution.status.cluster = Some(cluster.title());
        if cluster.inventory.origin == ReadFrom::Server {
            resolution.not_ready = resolution.not_ready.or(cluster.accepts_machines().err());
        }
        resolution
    }

    fn try_resolve(
        class: &NodeClassSpec,
        cluster: Cluster,
        catalogs: Catalogs,
    ) -> Result<Self, NotReady> {
        class.validate().map_err(|error| NotReady::new("InvalidSpec", error))?;
        let region = azure::region(cluster)?;
        let (listing, catalog) = choose_catalog(class, region.as_deref(), catalogs)?;
        if let Some(other) = listing.as_ref().and_then(|listing| listing.region.as_ref())
            && region.as_ref() != Some(other)
        {
            let message = format!(
                "{catalog} is for the Azure region {other}, and the Cluster is not there; import \
                 it for the Cluster's"
            );
            return Err(NotReady::new("CatalogInvalid", message));
        }
        cluster.check_allowed(class, listing.as_ref())?;
        // Without the MachineSets there is no telling whether one would adopt our Machines.
        cluster.inventory.readable(&GroupKind::machine_set())?;
        let all_sources = Sources::of_class(class, cluster);
        if all_sources.is_empty() {
            cluster.inventory.readable(&GroupKind::machine_deployment())?;
            return Err(no_blueprint(class, cluster));
        }

        let mut resolution = Self { caps: cluster.caps()?, region, ..Self::default() };
        let mut first_problem = None;
        for sources in &all_sources {
            let outcome = Blueprint::resolve(sources, class, cluster, listing.as_ref());
            resolution.status.blueprints.push(blueprint_status(sources, class, &outcome));
            match outcome {
                Ok(blueprint) if blueprint.instance_type_set.instance_types.is_empty() => {
                    let reasons = brief_list(
                        blueprint.instance_type_set.left_out.values().collect::<BTreeSet<_>>(),
                    );
                    let message = format!(
                        "no size in the catalog can be launched from {}: {reasons}",
                        sources.name
                    );
                    first_problem =
                        first_problem.or(Some(NotReady::new("NoInstanceTypes", message)));
                }
                Ok(blueprint) => resolution.blueprints.push(Arc::new(blueprint)),
                Err(not_ready) => first_problem = first_problem.or(Some(not_ready)),
            }
        }
        // If every blueprint fails a preflight check, they all stay, since running nodes are still
        // priced by them.
        if resolution.blueprints.iter().any(|blueprint| blueprint.hold.is_none()) {
            resolution.blueprints.retain(|blueprint| blueprint.hold.is_none());
        }
        resolution.instance_type_sets = resolution
            .blueprints
            .iter()
            .map(|blueprint| blueprint.instance_type_set.clone())
            .collect();
        let offerings = resolution
            .instance_type_sets
            .iter()
            .flat_map(|instance_type_set| instance_type_set.instance_types.iter())
            .flat_map(|instance_type| &instance_type.offerings);
        let zones: BTreeSet<_> = offerings.filter_map(|offering| offering.zone.as_ref()).collect();
        resolution.status.zones = zones.into_iter().map(ToString::to_string).collect();
        resolution.status.catalog = Some(catalog);
        resolution.not_ready = match resolution.blueprints.first() {
            Some(blueprint) => blueprint.hold.clone(),
            None => first_problem,
        };
        Ok(resolution)
    }

    /// Without the templates, the sizes that run are all that shows what the image can boot.
    pub fn only_sizes_like(mut self, running: &[&Size], class: &NodeClassSpec) -> Self {
        if running.is_empty() {
            return self;
        }
        let boots = |size: &Size| {
            let image = class.image_for(size.arch());
            let has_own_image = image.is_some_and(|it| !it.image.is_null());
            running.iter().any(|known| {
                let boot = BootRequirements {
                    spec: &Value::Null,
                    disk_gib: 0,
                    template_size: Some(known),
                };
                let has_image = known.arch() == size.arch() || has_own_image;
                known.name == size.name || has_image && boot.incompatibility(size, image).is_none()
            })
        };
        for set in self.instance_type_sets.iter_mut().map(Arc::make_mut) {
            let all = set.instance_types.iter().cloned();
            let (kept, others): (Vec<_>, _) =
                all.partition(|it| Size::named(&it.name).is_none_or(boots));
            let why = "unlike the sizes that run, so the image may not boot on it (add the Cluster \
                       and its templates to tell)";
            set.left_out.extend(others.into_iter().map(|it| (it.name, why)));
            set.instance_types = catalog::shared_instance_types(kept);
        }
        self
    }

    /// Resolves a NodeClass for planning where there is no Cluster. It offers every instance type
    /// of the catalog as a plain kubeadm node.
    pub fn without_templates(class: &NodeClassSpec, region: &str, catalogs: Catalogs) -> Self {
        let (listing, catalog) = match choose_catalog(class, Some(region), catalogs) {
            Ok((listing, catalog)) => (listing.unwrap_or_default(), catalog),
            Err(not_ready) => return not_ready.into(),
        };
        let region = listing.region;
        let location = Location::on_azure(region.clone(), None);
        let sizing = Sizing { class, location: &location, kubelet: &class.kubelet, template: None };
        let instance_type_set = InstanceTypes {
            are_zones_assumed: listing.are_zones_assumed,
            ..sizing.instance_types(&listing.sizes)
        };
        let status = NodeClassStatus { catalog: Some(catalog), ..NodeClassStatus::default() };
        let instance_type_sets = vec![instance_type_set.into()];
        Self { instance_type_sets, status, region, ..Self::default() }
    }
}
