//! Keeps Linux pods off Windows nodes. Few pods say that they need Linux, so a pod is taken to need
//! it unless something shows otherwise.

use std::collections::BTreeSet;

use karpenter_capi_core::model::{
    keys,
    pod::Shape,
    requirement::{Expression, Requirement},
    taint::Taint,
};

use super::{
    offers::NodeTemplate,
    targets::{SoftTaints, TargetSet, Targets},
};

/// The targets that run Windows.
pub struct Windows {
    targets: TargetSet,
    /// The positions of the pools that also offer something else.
    mixed_pools: BTreeSet<usize>,
}

impl Windows {
    /// Returns `None` if nothing runs Windows.
    pub fn among(targets: &Targets) -> Option<Self> {
        // Most clusters have no Windows, and need not look up the label of every offer.
        let has_any = targets.offers.iter().any(|offer| offer.is_windows_size)
            || targets.templates.iter().any(|template| template.labels.is_windows())
            || targets.nodes.iter().any(|node| node.labels.is_windows());
        if !has_any {
            return None;
        }
        let requirement = Requirement::from(&Expression::among(keys::OS, ["windows"]));
        let windows = targets.meeting(&keys::OS.into(), &requirement);
        let others = targets.without(&targets.all_offers, &windows);
        let mixed_pools = targets.offers_in(&others).map(|it| targets.offers[it].pool).collect();
        Some(Self { targets: windows, mixed_pools })
    }

    /// The targets that a pod of this shape is kept off, if there are any.
    pub fn closed_to(&self, shape: &Shape, targets: &Targets) -> Option<&TargetSet> {
        let runs_on_windows = shape.names_windows() || self.is_asked_for(shape, targets);
        (!runs_on_windows).then_some(&self.targets)
    }

    /// Whether the pod asks for pools that have nothing but Windows.
    fn is_asked_for(&self, shape: &Shape, targets: &Targets) -> bool {
        let tolerated = targets.tolerated_by(&shape.tolerations, SoftTaints::Ignore);
        let possible =
            targets.and(&targets.and(&targets.selected_by(shape), &tolerated), &targets.all_offers);
        if possible.is_empty() || !targets.without(&possible, &self.targets).is_empty() {
            return false;
        }
        let is_named = |template: &NodeTemplate| {
            let tolerates_by_name =
                |taint: &Taint| shape.tolerations.iter().any(|it| it.key == taint.key);
            shape.selected_keys().any(|key| template.labels.contains(key))
                || template.taints.iter().any(tolerates_by_name)
        };
        let templates: BTreeSet<_> =
            targets.offers_in(&possible).map(|offer| targets.offers[offer].template).collect();
        let mut templates = templates.into_iter().map(|template| &targets.templates[template]);
        templates.all(|template| is_named(template) && !self.mixed_pools.contains(&template.pool))
    }
}
