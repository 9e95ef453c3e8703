//! Pods that are nominated to a node that has opened keep that node in later plans.

use std::collections::BTreeMap;

use karpenter_capi_core::{
    model::{
        names::{NamespacedName, NodeName},
        pod::ShapeKey,
    },
    state::{pod::PodRow, snapshot::Snapshot},
};

use super::{Steering, nominations::nominated_node};
use crate::view::View;

impl Steering {
    /// The node that has opened for the pod, while kube-scheduler has yet to come to the pod.
    pub(super) fn promised_node<'a>(
        &self,
        view: &View,
        key: &NamespacedName,
        pod: &'a PodRow,
    ) -> Option<&'a NodeName> {
        let node = nominated_node(pod)?;
        let is_ours = self.nominations.get(key)?.node.as_ref() == Some(node);
        let claim = view.index.claim_of(view.index.nodes.get(node)?)?;
        let name = claim.metadata.name.as_str();
        let is_closed = self.held.contains_key(name) || self.reserved.contains_key(name);
        (is_ours && !is_closed).then_some(node)
    }

    /// With many pending pods, kube-scheduler is many seconds behind. If the pods of a node that has
    /// opened were planned for the next one, any others would take their room.
    pub(super) fn keep_promises(&self, view: &View, snapshot: &mut Snapshot) {
        let mut promised = BTreeMap::<_, BTreeMap<_, u32>>::new();
        for pod in &snapshot.pods {
            let Some(row) = view.index.pods.get(&pod.name) else { continue };
            if let Some(node) = self.promised_node(view, &pod.name, row) {
                let shape = ShapeKey::of(&pod.identity, &pod.shape);
                *promised.entry(node).or_default().entry(shape).or_default() += 1;
            }
        }
        for node in &mut snapshot.nodes {
            if let Some(pods) = node.node.as_ref().and_then(|name| promised.remove(name)) {
                node.promised = pods.into_iter().collect();
            }
        }
    }
}
