//! Whether a node still is what its pool, NodeClass and templates would make now.

use std::time::Duration;

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{node_pool::HASH_VERSION, requirement},
    capi::{
        blueprint::Blueprint,
        lineage::{Difference, Lineage},
    },
    model::{duration::after, keys, labels::Labels, traits::Traits},
    state::{
        fact::{Claim, Pool},
        index::Index,
        pools::capacity_type,
    },
};

/// An instance type that has just been launched exists, whatever the catalog says.
const CATALOG_GRACE: Duration = Duration::from_secs(60 * 60);

pub const TEMPLATE_DRIFTED: &str = "TemplateDrifted";

#[derive(Clone, Debug, PartialEq)]
pub struct Drift {
    pub reason: &'static str,
    pub message: String,
}

#[derive(Debug, PartialEq)]
pub enum DriftCheck {
    /// The claim has not drifted. This holds the annotations that bring its records up to date.
    Current(Labels),
    Drifted(Drift),
    /// The pool is invalid, or the templates cannot be read or used now.
    Unknown,
}

/// From this time on, the claim drifts if its offering is not in the catalog.
pub fn catalog_counts_from(claim: &Claim) -> Timestamp {
    after(claim.metadata.created(), CATALOG_GRACE)
}

pub fn check(index: &Index, claim: &Claim, now: Timestamp) -> DriftCheck {
    let pool = index.pool_of(claim).filter(|pool| pool.spec.template.spec.node_class_ref.is_ours());
    let Some(pool) = pool else { return DriftCheck::Current(Labels::default()) };
    let mut records = Labels::default();
    let checks = against_pool(claim, pool, &mut records)
        .and_then(|()| against_requirements(claim, pool))
        .and_then(|()| against_templates(index, claim, &mut records))
        .and_then(|()| against_catalog(index, claim, now));
    match checks {
        Ok(()) => {
            records.retain(|key, value| claim.metadata.annotations.get(key) != Some(value));
            DriftCheck::Current(records)
        }
        Err(_) if pool.spec.validate().is_err() => DriftCheck::Unknown,
        Err(finding) => finding,
    }
}

fn drifted(reason: &'static str, message: String) -> Result<(), DriftCheck> {
    Err(DriftCheck::Drifted(Drift { reason, message }))
}

fn against_pool(claim: &Claim, pool: &Pool, records: &mut Labels) -> Result<(), DriftCheck> {
    let annotations = &claim.metadata.annotations;
    let Some(old) = annotations.value(keys::POOL_HASH) else { return Ok(()) };
    let new = pool.spec.template_hash();
    let is_comparable = annotations.value(keys::POOL_HASH_VERSION) == Some(HASH_VERSION);
    if old == new || !is_comparable {
        if !is_comparable || !annotations.contains(keys::POOL_FIELDS) {
            records.set(keys::POOL_HASH, new);
            records.set(keys::POOL_HASH_VERSION, HASH_VERSION);
            records.set(keys::POOL_FIELDS, pool.spec.traits().stored());
        }
        return Ok(());
    }
    let recorded: Option<Traits> = annotations.value(keys::POOL_FIELDS).and_then(Traits::read);
    let change = recorded.and_then(|old| {
        Some(format!("spec.template.{}", old.changes_to(&pool.spec.traits()).next()?))
    });
    let change =
        change.unwrap_or_else(|| format!("the hash of spec.template changed from {old} to {new}"));
    drifted("NodePoolDrifted", format!("NodePool {}: {change}", pool.metadata.name))
}

fn against_requirements(claim: &Claim, pool: &Pool) -> Result<(), DriftCheck> {
    let requirements = requirement::combine(&pool.spec.template.spec.requirements);
    let labels = &claim.metadata.labels;
    let Some((key, unmet)) = requirements.iter().find(|(key, it)| !it.admits(labels.value(key)))
    else {
        return Ok(());
    };
    let own = labels.value(key).map_or("no such label".into(), |value| format!("{value:?}"));
    let message = format!(
        "NodePool {} now requires {}, and the node has {own}",
        pool.metadata.name,
        unmet.describe(key)
    );
    drifted("RequirementsDrifted", message)
}

fn describe(
    difference: &Difference,
    claim: &Claim,
    blueprint: &Blueprint,
) -> Result<(), DriftCheck> {
    let infrastructure = blueprint.infrastructure.title();
    let bootstrap = blueprint.bootstrap.title();
    match difference {
        Difference::Version(change) => {
            drifted("KubernetesVersionDrifted", format!("The Kubernetes {change}"))
        }
        Difference::Class(change) => drifted(
            "NodeClassDrifted",
            format!("{} {}: {change}", keys::NODE_CLASS_KIND, claim.spec.node_class_ref.name),
        ),
        Difference::Infrastructure(change) => {
            drifted(TEMPLATE_DRIFTED, format!("{infrastructure}: spec.template.spec.{change}"))
        }
        Difference::Bootstrap(change) => {
            drifted(TEMPLATE_DRIFTED, format!("{bootstrap}: spec.template.spec.{change}"))
        }
    }
}

fn against_templates(index: &Index, claim: &Claim, records: &mut Labels) -> Result<(), DriftCheck> {
    let class = index.ready_class(&claim.spec.node_class_ref).map_err(|_| DriftCheck::Unknown)?;
    let name = claim.metadata.annotations.value(keys::BLUEPRINT);
    let stored = claim.metadata.annotations.value(keys::LINEAGE);
    let own = class.blueprints.iter().find(|blueprint| name == Some(blueprint.name()));
    if own.is_some_and(|own| stored == Some(&own.stored_lineage)) {
        return Ok(());
    }
    // The claim's own blueprint is listed but unusable, as in the middle of a template rotation.
    if own.is_none() && class.status.blueprints.iter().any(|listed| name == Some(&listed.name)) {
        return Err(DriftCheck::Unknown);
    }
    let recorded = stored.and_then(Lineage::read);
    let mut first_drift = None;
    for blueprint in own.map_or(&class.blueprints[..], std::slice::from_ref) {
        // A claim from a hand-written or abridged dump has no lineage. It is taken to be current,
        // except for the Kubernetes version, which its Machine knows.
        let lineage = recorded.clone().unwrap_or_else(|| {
            let mut assumed = blueprint.lineage.clone();
            if let Some(version) = index.machine_of(claim).and_then(|it| it.version.as_ref()) {
                assumed.version = version.to_string();
            }
            assumed
        });
        let arch = claim.metadata.labels.value(keys::ARCH).unwrap_or_default();
        match blueprint.difference(&lineage, capacity_type(claim), arch) {
            Some(difference) => {
                first_drift.get_or_insert_with(|| describe(&difference, claim, blueprint));
            }
            None if recorded.is_none() && own.is_none() && class.blueprints.len() > 1 => {
                return Ok(());
            }
            None => {
                records.set(keys::BLUEPRINT, blueprint.name());
                records.set(keys::LINEAGE, &blueprint.stored_lineage);
                return Ok(());
            }
        }
    }
    first_drift.unwrap_or(Ok(()))
}

/// Only a catalog that the user wrote counts. The built-in one changes with our releases, and an
/// imported one with every export. Neither change must replace a node.
fn against_catalog(index: &Index, claim: &Claim, now: Timestamp) -> Result<(), DriftCheck> {
    let Some(class) = index.classes.get(&claim.spec.node_class_ref.name) else { return Ok(()) };
    let Some(size) = claim.metadata.labels.get(keys::INSTANCE_TYPE) else { return Ok(()) };
    let reservation = claim.metadata.annotations.get(keys::RESERVATION);
    let mut reservations = class.spec.capacity_reservations.iter();
    if reservations.any(|it| Some(&it.id) == reservation && it.instance_type == *size) {
        return Ok(());
    }
    let catalog = class.spec.catalog_ref.as_ref().and_then(|it| index.catalogs.get(&it.name));
    let written_by_user = catalog.filter(|catalog| {
        (catalog.spec.azure.is_none() && !catalog.spec.uses_built_in_sizes())
            || catalog.spec.instance_types.iter().any(|it| it.name == *size)
    });
    let Some(catalog) = written_by_user else {
        let Some(id) = reservation else { return Ok(()) };
        let message = format!(
            "{} {}: spec.capacityReservations no longer has {size} in {id}",
            keys::NODE_CLASS_KIND,
            class.metadata.name
        );
        return drifted("NodeClassDrifted", message);
    };
    let Some(zone) = claim.metadata.labels.get(keys::ZONE) else { return Ok(()) };
    let capacity_type = capacity_type(claim);
    let offerings = catalog
        .spec
        .instance_types
        .iter()
        .filter(|it| it.name == *size)
        .flat_map(|it| &it.offerings);
    let mut zone_lists =
        offerings.filter(|it| it.capacity_type == capacity_type).map(|it| &it.zones);
    // Outside every zone, the label is a bare fault domain.
    let is_listed = zone_lists.any(|zones| zones.is_empty() || zones.contains(zone) || zone == "0");
    if is_listed || now < catalog_counts_from(claim) {
        return Ok(());
    }
    let message = format!(
        "InstanceCatalog {} no longer offers {size} as {capacity_type} in {zone}",
        catalog.metadata.name
    );
    drifted("InstanceTypeNotFound", message)
}
