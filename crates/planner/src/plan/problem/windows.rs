//! Keeps Linux pods off Windows nodes. Few pods say that they need Linux, so a pod is taken to need
//! it unless something shows otherwise.

use std::collections::BTreeSet;

use karpenter_capi_core::model::{
    keys,
    labels::Labels,
    pod::Shape,
    requirement::{Expression, Requirement},
    taint::Taint,
};

use super::{
    offers::NodeTemplate,
    targets::{SoftTaints, TargetSet, Targets},
};

pub fn windows_targets(targets: &Targets) -> TargetSet {
    // Most clusters have no Windows, and need not look up the label of every offer.
    let is_windows = |labels: &Labels| labels.value(keys::OS) == Some("windows");
    let has_any = targets.offers.iter().any(|offer| offer.is_windows_size)
        || targets.templates.iter().any(|template| is_windows(&template.labels))
        || targets.nodes.iter().any(|node| is_windows(&node.labels));
    if !has_any {
        return targets.set_of([]);
    }
    let windows = Requirement::from(&Expression::among(keys::OS, ["windows"]));
    targets.meeting(&keys::OS.into(), &windows)
}

/// A pod runs on Windows if it says so, or if it asks for a pool that has nothing else.
pub fn runs_on_windows(shape: &Shape, targets: &Targets, windows: &TargetSet) -> bool {
    if shape.names_windows() {
        return true;
    }
    let tolerated = targets.tolerated_by(&shape.tolerations, SoftTaints::Ignore);
    let possible =
        targets.and(&targets.and(&targets.selected_by(shape), &tolerated), &targets.all_offers);
    if possible.is_empty() || !targets.without(&possible, windows).is_empty() {
        return false;
    }
    let has_only_windows = |template: &NodeTemplate| {
        let mut of_pool =
            (0..targets.offers.len()).filter(|it| targets.offers[*it].pool == template.pool);
        of_pool.all(|offer| windows.contains(offer))
    };
    let is_asked_for = |template: &NodeTemplate| {
        let tolerates_by_name =
            |taint: &Taint| shape.tolerations.iter().any(|it| it.key == taint.key);
        shape.selected_keys().any(|key| template.labels.contains(key))
            || template.taints.iter().any(tolerates_by_name)
    };
    let templates: BTreeSet<_> =
        targets.offers_in(&possible).map(|offer| targets.offers[offer].template).collect();
    let mut templates = templates.into_iter().map(|template| &targets.templates[template]);
    templates.all(|template| is_asked_for(template) && has_only_windows(template))
}
