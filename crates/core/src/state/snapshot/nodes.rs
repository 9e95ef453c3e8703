//! Nodes as the planner sees them: from their Node, their claim, or both.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;

use super::NodeView;
use crate::{
    api::condition::{INITIALIZED, REGISTERED},
    model::{
        duration::after,
        keys,
        pod::ShapeKey,
        quantity::Amount,
        taint::{self, Taint},
    },
    state::{
        fact::{Claim, NodeRow},
        index::Index,
        node_usage::NodeUsage,
    },
};

/// How long a new node keeps room for its planned pods. kube-scheduler retries a pod at least this
/// often.
const PLANNED_PODS_TIMEOUT: Duration = Duration::from_secs(5 * 60);

impl Index {
    pub(super) fn node_views(&self, now: Timestamp) -> Vec<NodeView> {
        // Nothing would finish the launch of an inherited claim, so only its Node counts, as it is.
        let claim_of =
            |node| self.claim_of(node).map(Arc::as_ref).filter(|claim| !self.is_inherited(claim));
        let mut views: Vec<_> =
            self.nodes.values().map(|node| self.view(Some(node), claim_of(node), now)).collect();
        let arrived: BTreeSet<_> = views.iter().filter_map(|view| view.claim.clone()).collect();
        let coming = self.claims.iter().filter(|(name, claim)| {
            !arrived.contains(*name)
                && !claim.metadata.is_deleting()
                && !claim.status.conditions.is_true(REGISTERED)
                && !self.is_inherited(claim)
        });
        views.extend(coming.map(|(_, claim)| self.view(None, Some(claim), now)));
        views.sort_by_key(|view| !view.is_initialized);
        views
    }

    fn view(&self, node: Option<&NodeRow>, claim: Option<&Claim>, now: Timestamp) -> NodeView {
        let mut view = NodeView { is_initialized: true, ..NodeView::default() };
        if let Some(node) = node {
            let name = &node.metadata.name;
            view.node = Some(name.into());
            view.labels = node.metadata.labels.clone();
            view.taints = node.taints.clone();
            view.is_ready = node.is_ready;
            if node.is_cordoned {
                taint::merge(&mut view.taints, [&Taint::cordoned()]);
            }
            view.allocatable = node.allocatable.clone();
            view.volume_limits =
                self.storage.limits.get(name.as_str()).cloned().unwrap_or_default();
            view.node_usage = self.node_usage(name);
            view.attachments = view
                .node_usage
                .volume_claims
                .iter()
                .filter_map(|claim| self.storage.attachment(claim.clone()))
                .collect();
            view.is_leaving = node.metadata.is_deleting() || node.has_taint(keys::DISRUPTED_TAINT);
        }
        let Some(claim) = claim else { return view };
        view.claim = Some((&claim.metadata.name).into());
        view.is_leaving |= claim.metadata.is_deleting();
        view.is_initialized = claim.status.conditions.is_true(INITIALIZED);
        let initialized_at = claim.status.conditions.true_since(INITIALIZED);
        if initialized_at.is_none_or(|since| now < after(since, PLANNED_PODS_TIMEOUT)) {
            view.planned = pods_yet_to_come(claim, &view.node_usage);
        } else if !self.buffers.is_empty() {
            // A buffer's pods never come, so their room is kept for as long as the node exists.
            view.planned = planned_pods(claim);
            view.planned.retain(|(key, _)| self.pod_models.values().any(|model| model.key == *key));
        }
        if view.is_initialized {
            return view;
        }
        view.labels.underlay(&claim.metadata.labels);
        taint::merge(&mut view.taints, &claim.spec.taints);
        let is_startup = |taint: &Taint| {
            claim.spec.startup_taints.iter().any(|startup| startup.collides_with(taint))
        };
        view.taints.retain(|taint| !taint.is_transient() && !is_startup(taint));
        view.allocatable.retain(|_, amount| *amount > Amount::ZERO);
        let (_, expected_allocatable) = self.expected_resources(claim);
        view.allocatable.underlay(&expected_allocatable);
        if let Some(choice) = self.chosen_offering(claim) {
            view.volume_limits.underlay(&choice.instance_type.volume_limits);
        }
        view
    }
}

fn planned_pods(claim: &Claim) -> Vec<(ShapeKey, u32)> {
    ShapeKey::read_counts(claim.metadata.annotations.value(keys::PLANNED_PODS).unwrap_or_default())
}

/// The claim's planned pods, less those that are already bound to its node.
fn pods_yet_to_come(claim: &Claim, usage: &NodeUsage) -> Vec<(ShapeKey, u32)> {
    let mut planned = planned_pods(claim);
    for pod in &usage.bound_pods {
        let arrived = ShapeKey::of(&pod.identity, &pod.shape);
        for (key, count) in &mut planned {
            if *key == arrived {
                *count = count.saturating_sub(1);
            }
        }
    }
    planned
}
