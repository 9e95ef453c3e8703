//! Whether each NodeClass has a catalog, and how old that is.

use jiff::Timestamp;
use karpenter_capi_core::{
    capi::{
        NotReady,
        inventory::{items, text},
    },
    catalog::azure,
    model::Text,
};
use serde_json::Value;

use super::{
    case::{Class, ClusterState},
    finding::Finding,
};

const MAX_AGE_DAYS: i64 = 180;

/// Whether a problem is about the catalog, so that this check reports it.
pub(super) fn is_catalog_problem(not_ready: &NotReady) -> bool {
    ["CatalogNotFound", "CatalogInvalid", "UnknownRegion"].contains(&not_ready.reason)
}

/// When the object was created or its spec was last changed.
fn last_change(metadata: &Value) -> Option<Timestamp> {
    let writes = items(&metadata["managedFields"])
        .iter()
        .filter(|entry| entry["fieldsV1"]["f:spec"].is_object());
    let times = writes.map(|entry| &entry["time"]).chain([&metadata["creationTimestamp"]]);
    times.filter_map(|time| text(time)?.parse().ok()).max()
}

fn diagnose_age(case: &ClusterState, catalog: &str, date: Timestamp, fix: &str) -> Finding {
    let days = (case.now.duration_since(date).as_hours() / 24).max(0);
    let message = format!("{catalog} is from {}, {days} days ago", date.strftime("%F"));
    if days > MAX_AGE_DAYS {
        return Finding::warning(format!("{message}, so sizes are chosen by old prices"), fix);
    }
    Finding::passed(message)
}

fn diagnose(case: &ClusterState, class: &Class) -> Option<Finding> {
    if let Some(not_ready) = &class.resolution.not_ready
        && is_catalog_problem(not_ready)
    {
        return Some(Finding::from(not_ready).about(&class.title()));
    }
    let has_sizes =
        |name: &&Text| case.index().catalog(name).is_ok_and(|it| !it.uses_built_in_sizes());
    let name = class.spec.catalog_ref.as_ref().map(|reference| &reference.name);
    let Some(name) = name.filter(has_sizes) else {
        if !class.resolution.status.catalog.as_ref()?.starts_with("built-in") {
            return Some(
                Finding::passed("it uses no catalog, so each blueprint is one size")
                    .about(&class.title()),
            );
        }
        let fix = "upgrade karpenter-capi, or name the output of `karpenter-capi catalog import` \
                   in spec.catalogRef";
        let date = format!("{}T00:00:00Z", azure::date()).parse().ok()?;
        return Some(diagnose_age(case, "the built-in catalog", date, fix));
    };
    let title = format!("InstanceCatalog {name}");
    if case.index().catalog(name).ok()?.azure.is_none() {
        return Some(Finding::passed(format!("{title} is valid")));
    }
    let Some(date) = case.catalog_metadata.get(name.as_str()).and_then(last_change) else {
        let why = format!("{title} is valid, but only a live cluster knows its age");
        return Some(Finding::not_checked(why));
    };
    let fix = "run `karpenter-capi catalog import` on new exports, and apply it";
    Some(diagnose_age(case, &title, date, fix))
}

pub fn check(case: &ClusterState) -> Vec<Finding> {
    case.classes.iter().filter_map(|class| diagnose(case, class)).collect()
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;
    use serde_json::json;

    use super::*;

    #[test]
    fn the_built_in_catalog_is_old_after_half_a_year() {
        let mut case = ClusterState::example("", &format!("{}T12:00:00Z", azure::date()));
        case.now += SignedDuration::from_hours(24 * MAX_AGE_DAYS);
        assert_eq!(check(&case)[0].fix(), None);
        case.now += SignedDuration::from_hours(24);
        assert!(check(&case)[0].fix().is_some() && check(&case)[0].message.contains("181 days"));
    }

    #[test]
    fn an_import_is_as_old_as_the_last_change_to_its_spec() {
        let objects = "
{apiVersion: karpenter.cluster.x-k8s.io/v1alpha1, kind: ClusterAPINodeClass,
 metadata: {name: default}, spec: {catalogRef: {name: ours}}}
---
{apiVersion: karpenter.cluster.x-k8s.io/v1alpha1, kind: InstanceCatalog, metadata: {name: ours},
 spec: {azure: {region: westeurope,
  sizes: [{name: Standard_D4s_v5, zones: [1], onDemand: '0.2'}]}}}";
        let mut case = ClusterState::example(objects, "2027-01-01T00:00:00Z");
        for (part, is_old) in [("f:spec", false), ("f:status", true)] {
            let write = json!({"time": "2026-12-01T00:00:00Z", "fieldsV1": {part: {}}});
            let metadata =
                json!({"creationTimestamp": "2026-01-01T00:00:00Z", "managedFields": [write]});
            case.catalog_metadata.insert("ours".into(), metadata);
            assert_eq!(
                check(&case)[0].message.contains("365 days ago, so"),
                is_old,
                "{:?}",
                check(&case)
            );
        }
    }
}
