//! Gives in-flight nodes the pods that they were launched for.
//!
//! This is the first step of a search. Packing those pods afresh could leave some over, and so
//! launch a second node for pods that already have one on its way.

use karpenter_capi_core::{model::pod::ShapeKey, state::snapshot::NodeView};
use rustc_hash::FxHashMap;

use crate::plan::ledger::{Ledger, RelaxedPod};

pub fn place_as_planned(ledger: &mut Ledger) {
    place(ledger, |view| &view.planned);
}

/// kube-scheduler is about to bind these pods, whatever a plan says.
pub fn place_as_promised(ledger: &mut Ledger) {
    place(ledger, |view| &view.promised);
}

fn place(ledger: &mut Ledger, pods_of: fn(&NodeView) -> &[(ShapeKey, u32)]) {
    let problem = ledger.problem;
    let mut expected = Vec::new();
    for (node, view) in problem.targets.nodes.iter().enumerate() {
        expected.extend(pods_of(view).iter().map(|(shape, count)| (node, *shape, *count)));
    }
    if expected.is_empty() {
        return;
    }
    let mut classes_by_shape = FxHashMap::<_, Vec<_>>::default();
    for (id, class) in problem.classes.iter().enumerate() {
        if ledger.unplaced[id] > 0 {
            let shape = ShapeKey::of(&class.sample.identity, &class.sample.shape);
            classes_by_shape.entry(shape).or_default().push(id);
        }
    }
    // A spread lets its pods in a few at a time, zone by zone, so this takes several passes.
    loop {
        let before = ledger.placements.len();
        expected.retain_mut(|(node, shape, count)| {
            let Some(classes) = classes_by_shape.get(shape) else { return false };
            for class in classes {
                let pod = RelaxedPod::fully_relaxed(problem, *class);
                while *count > 0 && ledger.try_place(pod, *node) {
                    *count -= 1;
                }
            }
            *count > 0 && classes.iter().any(|class| ledger.unplaced[*class] > 0)
        });
        if ledger.placements.len() == before {
            return;
        }
    }
}
