//! When real nodes are compared with what was planned.

use std::collections::BTreeMap;

use karpenter_capi_core::{
    api::{kind::Kind, learned::Learned},
    model::names::ClassName,
};

use crate::view::{Change, View};

const OBSERVED_KINDS: [Kind; 8] = [
    Kind::ResourceSlice,
    Kind::Node,
    Kind::NodeClaim,
    Kind::NodePool,
    Kind::Pod,
    Kind::DaemonSet,
    Kind::CSINode,
    Kind::PersistentVolume,
];

#[derive(Default)]
pub struct Observer {
    has_changes: bool,
    /// Whether the last look found a node that time alone will change the view of.
    has_young_nodes: bool,
}

impl Observer {
    pub fn on_change(&mut self, change: Change) {
        self.has_changes |= OBSERVED_KINDS.into_iter().any(|kind| change.is_of(kind));
    }

    /// Returns what each NodeClass has learned, or nothing if a look would show nothing new.
    pub fn look(&mut self, view: &View) -> BTreeMap<ClassName, Learned> {
        let index = &view.index;
        let can_look = !view.is_resolving() && view.sees_workload().is_ok();
        if !can_look || !(self.has_changes || self.has_young_nodes) {
            return BTreeMap::new();
        }
        self.has_changes = false;
        self.has_young_nodes = index.has_young_nodes(view.now.wall);
        let mut by_class = index.observe_nodes(view.now.wall);
        for learned in by_class.values_mut() {
            index.forget_unstuck_pods(learned);
        }
        by_class
    }
}
