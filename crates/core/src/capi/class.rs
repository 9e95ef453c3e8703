//! Resolving a NodeClass against a Cluster.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    NotReady, azure,
    blueprint::Blueprint,
    cluster::Cluster,
    inventory::{Origin, Reference},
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
    catalog::{self, InstanceTypes, listing::Listing},
    model::brief_list,
};

/// Looks up an InstanceCatalog by name.
pub type Catalogs<'a> = &'a dyn Fn(&str) -> Result<&'a CatalogSpec, NotReady>;

#[derive(Clone, Debug, Default)]
pub struct Resolution {
    pub blueprints: Vec<Arc<Blueprint>>,
    pub menus: Vec<Arc<InstanceTypes>>,
    /// Without conditions, and without what has been learned.
    pub status: NodeClassStatus,
    pub caps: Caps,
    /// Why nothing can be launched.
    pub not_ready: Option<NotReady>,
}

impl From<NotReady> for Resolution {
    fn from(not_ready: NotReady) -> Self {
        Self { not_ready: Some(not_ready), ..Self::default() }
    }
}

/// The sizes, and where they come from. `region` is `None` outside Azure.
fn choose_catalog(
    class: &NodeClassSpec,
    region: Option<&str>,
    catalogs: Catalogs,
) -> Result<(Option<Listing>, String), NotReady> {
    if let Some(reference) = &class.catalog_ref {
        let name = &reference.name;
        let invalid =
            |error| NotReady::new("CatalogInvalid", format!("InstanceCatalog {name}: {error}"));
        return Ok((
            Some(Listing::of(catalogs(name)?).map_err(invalid)?),
            format!("InstanceCatalog/{name}"),
        ));
    }
    let Some(region) = region else { return Ok((None, "one size per blueprint".into())) };
    let listing = Listing::built_in(region).ok_or_else(|| {
        let message =
            format!("the built-in catalog has no region {region:?}; name an InstanceCatalog in spec.catalogRef");
        NotReady::new("UnknownRegion", message)
    })?;
    Ok((Some(listing), format!("built-in, {region}, prices of {}", catalog::azure::date())))
}

fn no_blueprint(class: &NodeClassSpec, cluster: Cluster) -> NotReady {
    let is_generated = cluster.inventory.origin == Origin::Files
        && cluster.topology_deployments().next().is_some()
        && cluster.members(&GroupKind::machine_deployment()).next().is_none();
    let fix = match is_generated {
        true => {
            "Cluster API generates them and their templates from the ClusterClass, so add those from `kubectl get -o yaml`"
        }
        false => "change it, or set infrastructureTemplateRef and bootstrapTemplateRef",
    };
    let (title, selector) = (cluster.title(), &class.scalable_resource_selector);
    let message = format!(
        "no MachineDeployment of Cluster {title} matches spec.scalableResourceSelector ({selector}); {fix}"
    );
    NotReady::new("BlueprintNotFound", message)
}

/// Reservations that no blueprint can use are still paid for.
fn idle_reservations<'a>(
    class: &'a NodeClassSpec,
    menu: &'a InstanceTypes,
) -> impl Iterator<Item = String> + 'a {
    class.capacity_reservations.iter().enumerate().filter_map(|(at, reservation)| {
        let sizes =
            menu.instance_types.iter().filter(|size| size.name == reservation.instance_type);
        let mut held = sizes
            .flat_map(|size| &size.offerings)
            .filter_map(|offering| offering.reservation.as_ref());
        let why = menu
            .left_out
            .get(&reservation.instance_type)
            .unwrap_or(&"check its instanceType and zone");
        let is_used = held.any(|it| {
            it.id == reservation.id && (it.zone == reservation.zone || it.zone.is_none())
        });
        (!is_used).then(|| format!("spec.capacityReservations[{at}] is not offered: {why}"))
    })
}

fn describe(
    sources: &Sources,
    class: &NodeClassSpec,
    outcome: &Result<Blueprint, NotReady>,
) -> BlueprintStatus {
    let title = |reference: &Option<Reference>| {
        reference.as_ref().map(|it| format!("{}/{}", it.kind.kind, it.name))
    };
    let mut counts = BTreeMap::<_, usize>::new();
    for reason in outcome.iter().flat_map(|blueprint| blueprint.menu.left_out.values()) {
        *counts.entry(reason).or_default() += 1;
    }
    BlueprintStatus {
        name: sources.name.to_string(),
        version: outcome.as_ref().ok().map(|blueprint| blueprint.version.clone()),
        infrastructure_template: title(&sources.infrastructure),
        bootstrap_template: title(&sources.bootstrap),
        instance_types: outcome
            .as_ref()
            .map_or(0, |blueprint| blueprint.menu.instance_types.len() as i64),
        left_out: counts.into_iter().map(|(reason, count)| format!("{count}: {reason}")).collect(),
        warnings: outcome
            .iter()
            .flat_map(|it| it.warning().into_iter().chain(idle_reservations(class, &it.menu)))
            .collect(),
        problem: outcome
            .as_ref()
            .map_or_else(Some, |blueprint| blueprint.hold.as_ref())
            .map(ToString::to_string),
    }
}

impl Resolution {
    pub fn of(class: &NodeClassSpec, cluster: Cluster, catalogs: Catalogs) -> Self {
        let mut resolution = Self::attempt(class, cluster, catalogs).unwrap_or_else(Self::from);
        resolution.status.cluster = Some(cluster.title());
        if cluster.inventory.origin == Origin::Server {
            resolution.not_ready = resolution.not_ready.or(cluster.accepts_machines().err());
        }
        resolution
    }

    fn attempt(
        class: &NodeClassSpec,
        cluster: Cluster,
        catalogs: Catalogs,
    ) -> Result<Self, NotReady> {
        class.validate().map_err(|error| NotReady::new("InvalidSpec", error))?;
        let region = azure::region(cluster)?;
        let (listing, catalog) = choose_catalog(class, region.as_deref(), catalogs)?;
        if let Some(other) = listing
            .as_ref()
            .and_then(|it| it.region.as_ref())
            .filter(|it| region.as_ref() != Some(it))
        {
            let message = format!(
                "{catalog} is for the Azure region {other}, and the Cluster is not there; import it for the Cluster's"
            );
            return Err(NotReady::new("CatalogInvalid", message));
        }
        cluster.permit(class, listing.as_ref())?;
        // Without the MachineSets there is no telling whether one would adopt our Machines.
        cluster.inventory.readable(&GroupKind::machine_set())?;
        let all_sources = Sources::of_class(class, cluster);
        if all_sources.is_empty() {
            cluster.inventory.readable(&GroupKind::machine_deployment())?;
            return Err(no_blueprint(class, cluster));
        }

        let (mut resolution, mut first_obstacle) =
            (Self { caps: cluster.caps()?, ..Self::default() }, None);
        for sources in &all_sources {
            let outcome = Blueprint::resolve(sources, class, cluster, listing.as_ref());
            resolution.status.blueprints.push(describe(sources, class, &outcome));
            match outcome {
                Ok(blueprint) if blueprint.menu.instance_types.is_empty() => {
                    let reasons =
                        brief_list(blueprint.menu.left_out.values().collect::<BTreeSet<_>>());
                    let message = format!(
                        "no size in the catalog can be launched from {}: {reasons}",
                        sources.name
                    );
                    first_obstacle =
                        first_obstacle.or(Some(NotReady::new("NoInstanceTypes", message)));
                }
                Ok(blueprint) => resolution.blueprints.push(Arc::new(blueprint)),
                Err(not_ready) => first_obstacle = first_obstacle.or(Some(not_ready)),
            }
        }
        // If all are held back they stay, as nodes that run are still priced by them.
        if resolution.blueprints.iter().any(|blueprint| blueprint.hold.is_none()) {
            resolution.blueprints.retain(|blueprint| blueprint.hold.is_none());
        }
        resolution.menus =
            resolution.blueprints.iter().map(|blueprint| blueprint.menu.clone()).collect();
        let offerings = resolution
            .menus
            .iter()
            .flat_map(|menu| menu.instance_types.iter())
            .flat_map(|size| &size.offerings);
        let zones: BTreeSet<_> = offerings.filter_map(|offering| offering.zone.as_ref()).collect();
        resolution.status.zones = zones.into_iter().map(ToString::to_string).collect();
        resolution.status.catalog = Some(catalog);
        resolution.not_ready =
            resolution.blueprints.first().map_or(first_obstacle, |first| first.hold.clone());
        Ok(resolution)
    }

    /// For planning where there is no Cluster: every size of the catalog, on a plain kubeadm node.
    pub fn without_templates(class: &NodeClassSpec, region: &str, catalogs: Catalogs) -> Self {
        let (listing, catalog) = match choose_catalog(class, Some(region), catalogs) {
            Ok((listing, catalog)) => (listing.unwrap_or_default(), catalog),
            Err(not_ready) => return not_ready.into(),
        };
        let location = Location::on_azure(listing.region, None);
        let menu = Sizing { class, location: &location, kubelet: &class.kubelet, template: None }
            .menu(&listing.sizes);
        let status = NodeClassStatus { catalog: Some(catalog), ..NodeClassStatus::default() };
        Self { menus: vec![menu.into()], status, ..Self::default() }
    }
}
