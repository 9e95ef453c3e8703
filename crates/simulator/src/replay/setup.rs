//! The cluster that a timeline is played on: a stand-in Cluster, and the user's pools.

use std::collections::{BTreeMap, BTreeSet};

use karpenter_capi_core::{
    api::kind::{CAPI_GROUP, Kind},
    capi::inventory::text,
    model::keys,
    state::manifest::{DEFAULT_REGION, InputError},
};
use serde_json::{Value, json};

use super::{
    Options,
    timeline::{group_kind, key_of},
};
use crate::{CloudSettings, objects::name, script::cluster_objects, settings::boot_on_any_size};

/// The fields of a NodeClass that choose among templates, which the stand-in Cluster lacks.
const TEMPLATE_FIELDS: [&str; 5] = [
    "scalableResourceSelector",
    "infrastructureTemplateRef",
    "bootstrapTemplateRef",
    "infrastructureProfile",
    "bootstrapProfile",
];

pub fn is_kind(object: &Value, kind: Kind) -> bool {
    Kind::find(&group_kind(object)) == Some(kind)
}

/// Makes a pool or a NodeClass work with the stand-in Cluster. `catalog` is for the NodeClasses that
/// name none.
pub fn adapt(object: &mut Value, catalog: Option<&str>) {
    if is_kind(object, Kind::NodePool) {
        let reference = &mut object["spec"]["template"]["spec"]["nodeClassRef"];
        reference["group"] = keys::GROUP.into();
        reference["kind"] = keys::NODE_CLASS_KIND.into();
    } else if is_kind(object, Kind::ClusterAPINodeClass) {
        if let Some(spec) = object["spec"].as_object_mut() {
            spec.retain(|field, _| !TEMPLATE_FIELDS.contains(&field.as_str()));
        }
        if let Some(catalog) = catalog
            && object["spec"]["catalogRef"].is_null()
        {
            object["spec"]["catalogRef"] = json!({"name": catalog});
        }
        boot_on_any_size(object);
    }
}

/// The objects that a run starts with. The NodePools in `options` take the place of all those in
/// `setup`, and any other object takes the place of its namesake.
pub fn initial_objects(
    setup: &[Value],
    Options { objects: given, catalog, region, .. }: &Options,
    cloud: &mut CloudSettings,
    warnings: &mut BTreeSet<String>,
) -> Result<Vec<Value>, InputError> {
    let kept = setup.iter().filter(|object| !is_replaced(object, given));
    let mut by_name = BTreeMap::new();
    for object in kept.chain(given) {
        by_name.insert((group_kind(object), key_of(object)), object.clone());
    }
    let mut objects = Vec::new();
    for ((kind, _), object) in by_name {
        if kind.group.ends_with(CAPI_GROUP) && Kind::find(&kind).is_none() {
            warnings.insert(
                "Cluster API's objects are not used: nodes come from a stand-in for Azure's \
                 templates, with the NodeClass's spec.kubelet"
                    .into(),
            );
        } else {
            objects.push(object);
        }
    }
    if !objects.iter().any(|object| is_kind(object, Kind::NodePool)) {
        return Err(InputError(
            "there is no NodePool in the timeline's setup; add one with -f".into(),
        ));
    }
    add_missing_classes(&mut objects, warnings);
    for object in &mut objects {
        adapt(object, catalog.as_deref());
    }
    check_catalogs_exist(&objects)?;
    if region.is_none() && names_of(&objects, Kind::InstanceCatalog).is_empty() {
        warnings.insert(format!(
            "the prices are those of {DEFAULT_REGION}; choose another region with --region"
        ));
    }
    cloud.region = region.as_deref().unwrap_or(DEFAULT_REGION).into();
    cloud.offer_catalogs(&objects).map_err(|error| InputError(error.to_string()))?;
    // Defaults for pods must be there before the workloads are.
    objects.sort_by_key(|object| Kind::find(&group_kind(object)).is_some());
    Ok(objects)
}

fn names_of(objects: &[Value], kind: Kind) -> BTreeSet<String> {
    objects.iter().filter(|it| is_kind(it, kind)).map(|it| name(it).into()).collect()
}

fn add_missing_classes(objects: &mut Vec<Value>, warnings: &mut BTreeSet<String>) {
    let pools = objects.iter().filter(|object| is_kind(object, Kind::NodePool));
    let wanted: BTreeSet<_> = pools
        .filter_map(|pool| text(&pool["spec"]["template"]["spec"]["nodeClassRef"]["name"]))
        .map(String::from)
        .collect();
    let kind = Kind::ClusterAPINodeClass;
    for class in wanted.difference(&names_of(objects, kind)) {
        warnings.insert(format!("{} {class} is not in the files, so it has defaults", kind.name()));
        objects.push(json!({
            "apiVersion": kind.api_version(), "kind": kind.name(), "metadata": {"name": class},
            "spec": {},
        }));
    }
}

fn check_catalogs_exist(objects: &[Value]) -> Result<(), InputError> {
    let catalogs = names_of(objects, Kind::InstanceCatalog);
    for class in objects.iter().filter(|object| is_kind(object, Kind::ClusterAPINodeClass)) {
        if let Some(catalog) = text(&class["spec"]["catalogRef"]["name"])
            && !catalogs.contains(catalog)
        {
            return Err(InputError(format!(
                "{} {}: spec.catalogRef: InstanceCatalog {catalog} is not in the files; add it \
                 with --catalog",
                keys::NODE_CLASS_KIND,
                name(class)
            )));
        }
    }
    Ok(())
}

pub fn stand_in_cluster(region: &str) -> Vec<Value> {
    let mut objects = cluster_objects();
    for object in objects.iter_mut().filter(|object| object["kind"] == "AzureCluster") {
        object["spec"]["location"] = region.into();
    }
    objects
}

/// NodePools that are `given` take the place of all of a timeline's own.
pub fn is_replaced(object: &Value, given: &[Value]) -> bool {
    let is_pool = |object: &Value| is_kind(object, Kind::NodePool);
    is_pool(object) && given.iter().any(is_pool)
}
