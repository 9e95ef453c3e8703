//! Resolving a NodeClass against a Cluster.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    Obstacle, azure,
    blueprint::{Blueprint, Sources},
    cluster::Cluster,
    inventory::{Origin, Reference, text},
    sizing::{Location, Sizing},
};
use crate::{
    api::{
        catalog::InstanceType,
        kind::GroupKind,
        node_class::{BlueprintStatus, NodeClassSpec, NodeClassStatus},
    },
    catalog::{self, Menu},
    model::{Text, brief_list},
};

/// Looks up an InstanceCatalog by name.
pub type Catalogs<'a> = &'a dyn Fn(&str) -> Result<&'a [InstanceType], Obstacle>;

#[derive(Debug, Default)]
pub struct Resolution {
    pub blueprints: Vec<Arc<Blueprint>>,
    pub menus: Vec<Arc<Menu>>,
    /// Without conditions.
    pub status: NodeClassStatus,
    /// Why nothing can be launched.
    pub obstacle: Option<Obstacle>,
}

impl From<Obstacle> for Resolution {
    fn from(obstacle: Obstacle) -> Self {
        Self { obstacle: Some(obstacle), ..Self::default() }
    }
}

/// The sizes, and where they come from.
fn choose_catalog<'a>(
    class: &NodeClassSpec,
    region: &str,
    catalogs: Catalogs<'a>,
) -> Result<(Cow<'a, [InstanceType]>, String), Obstacle> {
    if let Some(reference) = &class.catalog_ref {
        return Ok((catalogs(&reference.name)?.into(), format!("InstanceCatalog/{}", reference.name)));
    }
    let sizes = catalog::azure::instance_types(region).ok_or_else(|| {
        let message =
            format!("the built-in catalog has no region {region:?}; name an InstanceCatalog in spec.catalogRef");
        Obstacle::new("UnknownRegion", message)
    })?;
    Ok((sizes.into(), format!("built-in, {region}, prices of {}", catalog::azure::date())))
}

fn location(cluster: Cluster) -> Result<Location, Obstacle> {
    if let Some(Reference { kind, .. }) = cluster.infrastructure_ref().filter(|it| it.kind.kind != azure::CLUSTER_KIND)
    {
        let message = format!(
            "Cluster {} stands on a {}; AzureMachines need an {}",
            cluster.title(),
            kind.kind,
            azure::CLUSTER_KIND
        );
        return Err(Obstacle::new("UnsupportedCluster", message));
    }
    let region = text(&cluster.infrastructure()?.spec["location"]).map(catalog::azure::region_name);
    let known = |domains: &Vec<Text>| !domains.is_empty() || cluster.inventory.origin == Origin::Server;
    Ok(Location { region, failure_domains: Some(cluster.failure_domains()).filter(known) })
}

fn describe(sources: &Sources, outcome: &Result<Blueprint, Obstacle>) -> BlueprintStatus {
    let title = |reference: &Option<Reference>| reference.as_ref().map(|it| format!("{}/{}", it.kind.kind, it.name));
    let mut counts = BTreeMap::<_, usize>::new();
    for reason in outcome.iter().flat_map(|blueprint| blueprint.left_out.values()) {
        *counts.entry(reason).or_default() += 1;
    }
    BlueprintStatus {
        name: sources.name.to_string(),
        version: outcome.as_ref().ok().map(|blueprint| blueprint.version.clone()),
        infrastructure_template: title(&sources.infrastructure),
        bootstrap_template: title(&sources.bootstrap),
        instance_types: outcome.as_ref().map_or(0, |blueprint| blueprint.menu.node_types.len() as i64),
        left_out: counts.into_iter().map(|(reason, count)| format!("{count}: {reason}")).collect(),
        problem: outcome.as_ref().map_or_else(Some, |blueprint| blueprint.hold.as_ref()).map(ToString::to_string),
    }
}

impl Resolution {
    pub fn of(class: &NodeClassSpec, cluster: Cluster, catalogs: Catalogs) -> Self {
        let mut resolution = Self::attempt(class, cluster, catalogs).unwrap_or_else(Self::from);
        resolution.status.cluster = Some(cluster.title());
        if cluster.inventory.origin == Origin::Server {
            resolution.obstacle = resolution.obstacle.or(cluster.accepts_machines().err());
        }
        resolution
    }

    fn attempt(class: &NodeClassSpec, cluster: Cluster, catalogs: Catalogs) -> Result<Self, Obstacle> {
        class.validate().map_err(|error| Obstacle::new("InvalidSpec", error))?;
        let location = location(cluster)?;
        let (sizes, catalog) = choose_catalog(class, location.region.as_deref().unwrap_or_default(), catalogs)?;
        // Without the MachineSets there is no telling whether one would adopt our Machines.
        cluster.inventory.readable(&GroupKind::machine_set())?;
        let all_sources = Sources::of_class(class, cluster);
        if all_sources.is_empty() {
            cluster.inventory.readable(&GroupKind::machine_deployment())?;
            let message = format!(
                "no MachineDeployment of Cluster {} matches spec.scalableResourceSelector ({}); \
                 change it, or set infrastructureTemplateRef and bootstrapTemplateRef",
                cluster.title(),
                class.scalable_resource_selector
            );
            return Err(Obstacle::new("BlueprintNotFound", message));
        }

        let (mut resolution, mut first_obstacle) = (Self::default(), None);
        for sources in &all_sources {
            let outcome = Blueprint::resolve(sources, class, cluster, &sizes, &location);
            resolution.status.blueprints.push(describe(sources, &outcome));
            match outcome {
                Ok(blueprint) if blueprint.menu.node_types.is_empty() => {
                    let reasons = brief_list(blueprint.left_out.values().collect::<BTreeSet<_>>());
                    let message = format!("no size in the catalog can be launched from {}: {reasons}", sources.name);
                    first_obstacle = first_obstacle.or(Some(Obstacle::new("NoInstanceTypes", message)));
                }
                Ok(blueprint) => resolution.blueprints.push(Arc::new(blueprint)),
                Err(obstacle) => first_obstacle = first_obstacle.or(Some(obstacle)),
            }
        }
        // If all are held back they stay, as nodes that run are still priced by them.
        if resolution.blueprints.iter().any(|blueprint| blueprint.hold.is_none()) {
            resolution.blueprints.retain(|blueprint| blueprint.hold.is_none());
        }
        resolution.menus = resolution.blueprints.iter().map(|blueprint| blueprint.menu.clone()).collect();
        let offerings = resolution.menus.iter().flat_map(|menu| &menu.node_types).flat_map(|size| &size.offerings);
        let zones: BTreeSet<_> = offerings.filter_map(|offering| offering.zone.as_ref()).collect();
        resolution.status.zones = zones.into_iter().map(ToString::to_string).collect();
        resolution.status.catalog = Some(catalog);
        resolution.obstacle = resolution.blueprints.first().map_or(first_obstacle, |first| first.hold.clone());
        Ok(resolution)
    }

    /// For planning where there is no Cluster: every size of the catalog, on a plain kubeadm node.
    pub fn without_templates(class: &NodeClassSpec, region: &str, catalogs: Catalogs) -> Self {
        let (sizes, _) = match choose_catalog(class, region, catalogs) {
            Ok(chosen) => chosen,
            Err(obstacle) => return obstacle.into(),
        };
        let location = Location { region: class.catalog_ref.is_none().then(|| region.into()), failure_domains: None };
        let node_types = Sizing::new(&sizes, &location, None, &class.kubelet).node_types;
        Self { menus: vec![Arc::new(Menu { node_types, ..Menu::default() })], ..Self::default() }
    }
}

/// What must be watched or looked up to resolve some NodeClasses, as far as the inventory shows so far.
#[derive(Debug, Default, PartialEq)]
pub struct Needs {
    pub kinds: BTreeSet<GroupKind>,
    pub infrastructure_machines: BTreeSet<GroupKind>,
    pub secrets: BTreeSet<Text>,
}

impl Needs {
    pub fn of<'a>(classes: impl Iterator<Item = &'a NodeClassSpec>, cluster: Option<Cluster>) -> Self {
        let kinds = [GroupKind::cluster(), GroupKind::machine_deployment(), GroupKind::machine_set()].into();
        let mut needs = Self { kinds, ..Self::default() };
        let Some(cluster) = cluster else { return needs };
        needs.kinds.extend(
            [cluster.infrastructure_ref(), cluster.control_plane_ref()].into_iter().flatten().map(|it| it.kind),
        );
        let valid = classes.filter(|class| class.validate().is_ok());
        let mut all: Vec<_> = valid.flat_map(|class| Sources::of_class(class, cluster)).collect();
        if all.is_empty() {
            // What a first NodeClass would pick from, so that `init` can check it.
            all.extend(cluster.members(&GroupKind::machine_deployment()).map(Sources::of_deployment));
        }
        for sources in all.into_iter().filter(Sources::is_supported) {
            needs.secrets.extend(sources.secrets(cluster));
            needs.infrastructure_machines.extend(sources.infrastructure.as_ref().map(|it| it.kind.of_clone()));
            needs.kinds.extend([sources.infrastructure, sources.bootstrap].into_iter().flatten().map(|it| it.kind));
        }
        needs
    }
}
