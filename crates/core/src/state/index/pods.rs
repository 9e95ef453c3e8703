//! The pods of a cluster: by name, by node, and by whether they wait for one.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, btree_map::Entry},
    sync::Arc,
};

use super::Index;
use crate::{
    model::{Text, names::NamespacedName},
    state::{
        fact::Pdb,
        node_usage::NodeUsage,
        pod::{OwnerKind, PodRow, Stage},
    },
};

/// All pods by name. Each row is shared with the list of its node's pods.
#[derive(Default)]
pub struct Pods(BTreeMap<NamespacedName, Arc<PodRow>>);

impl Pods {
    pub fn get(&self, key: &NamespacedName) -> Option<&PodRow> {
        self.0.get(key).map(Arc::as_ref)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn contains_key(&self, key: &NamespacedName) -> bool {
        self.0.contains_key(key)
    }

    pub fn get_key_value(&self, key: &NamespacedName) -> Option<(&NamespacedName, &PodRow)> {
        self.0.get_key_value(key).map(|(key, pod)| (key, &**pod))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&NamespacedName, &PodRow)> {
        self.0.iter().map(|(key, pod)| (key, &**pod))
    }

    pub fn in_namespace(
        &self,
        namespace: &str,
    ) -> impl Iterator<Item = (&NamespacedName, &PodRow)> + use<'_> {
        let from_first = self.0.range(NamespacedName::new(namespace, "")..);
        let namespace = Text::from(namespace);
        from_first
            .take_while(move |(key, _)| key.namespace() == namespace)
            .map(|(key, pod)| (key, &**pod))
    }
}

#[derive(Default)]
pub(super) struct NodePods {
    pods: BTreeMap<NamespacedName, Arc<PodRow>>,
    /// The usage is computed once per change, so that a snapshot costs little more than its nodes.
    usage: OnceCell<Arc<NodeUsage>>,
}

impl Index {
    /// Makes a pod share its shape, identity and limits with the pods that have equal ones.
    pub(in crate::state) fn intern(&mut self, pod: PodRow) -> PodRow {
        PodRow {
            shape: self.shapes.share(pod.shape),
            identity: self.identities.share(pod.identity),
            limits: self.limits.share(pod.limits),
            ..pod
        }
    }

    pub(in crate::state) fn put_interned_pod(&mut self, key: NamespacedName, pod: PodRow) {
        self.remove_pod(&key);
        let pod = Arc::new(pod);
        if pod.wants_capacity() {
            self.pending.insert(key.clone());
        } else if pod.is_untried && pod.stage == Stage::Waiting && !pod.belongs_to_node() {
            self.untried.insert(key.clone());
        } else if pod.rejection.is_some() {
            self.rejected.insert(key.clone());
        }
        if pod.handover.is_some() && pod.deleted.is_none() {
            self.handovers.insert(key.clone());
        }
        if let Some(node) = pod.node() {
            let on_node = self.pods_by_node.entry(node.clone()).or_default();
            on_node.pods.insert(key.clone(), pod.clone());
            on_node.usage.take();
            if pod.owner_kind == OwnerKind::DaemonSet {
                let daemon_set = NamespacedName::new(key.namespace(), &pod.owner);
                self.daemon_pods.entry(daemon_set).or_default().insert((pod.created, key.clone()));
            }
        }
        self.gangs.add_member(&key, &pod);
        self.pods.0.insert(key, pod);
    }

    pub(super) fn remove_pod(&mut self, key: &NamespacedName) {
        let Some(pod) = self.pods.0.remove(key) else { return };
        self.pending.remove(key);
        self.untried.remove(key);
        self.rejected.remove(key);
        self.handovers.remove(key);
        self.gangs.remove_member(key, &pod);
        if let Some(node) = pod.node()
            && let Some(on_node) = self.pods_by_node.get_mut(node)
        {
            on_node.pods.remove(key);
            on_node.usage.take();
            if on_node.pods.is_empty() {
                self.pods_by_node.remove(node);
            }
        }
        if pod.owner_kind == OwnerKind::DaemonSet {
            let daemon_set = NamespacedName::new(key.namespace(), &pod.owner);
            if let Entry::Occupied(mut pods) = self.daemon_pods.entry(daemon_set) {
                pods.get_mut().remove(&(pod.created, key.clone()));
                if pods.get().is_empty() {
                    pods.remove();
                }
            }
        }
        // The interners free only what nothing refers to, so the pod must go first.
        drop(pod);
        self.shapes.released();
        self.identities.released();
        self.limits.released();
    }

    /// How many pods run or wait, apart from those of DaemonSets.
    pub fn present_pods(&self) -> usize {
        self.reschedulable_pods() + self.pending.len()
    }

    pub fn untried_pods(&self) -> impl Iterator<Item = (&NamespacedName, &PodRow)> {
        self.untried.iter().filter_map(|key| self.pods.get_key_value(key))
    }

    /// The pods that are bound to a node and not finished.
    pub fn pods_on(
        &self,
        node: &str,
    ) -> impl Iterator<Item = (&NamespacedName, &PodRow)> + use<'_> {
        let pods = self.pods_by_node.get(node).into_iter().flat_map(|on_node| &on_node.pods);
        pods.map(|(key, pod)| (key, &**pod))
    }

    pub fn node_usage(&self, node: &str) -> Arc<NodeUsage> {
        let Some(on_node) = self.pods_by_node.get(node) else { return Arc::default() };
        let compute = || Arc::new(NodeUsage::of(self.pods_on(node).map(|(_, pod)| pod)));
        on_node.usage.get_or_init(compute).clone()
    }

    /// How many pods run on any node and would need another if it went.
    pub fn reschedulable_pods(&self) -> usize {
        self.nodes.keys().map(|node| self.node_usage(node).reschedulable).sum()
    }

    /// Whether the node has any pod but its own DaemonSet and static pods, even one that is terminating.
    pub fn has_workload_pods(&self, node: &str) -> bool {
        self.pods_on(node).any(|(_, pod)| !pod.belongs_to_node())
    }

    /// The PodDisruptionBudgets that cover a pod.
    pub fn pdbs_of<'a>(
        &'a self,
        pod: &'a PodRow,
    ) -> impl Iterator<Item = (&'a NamespacedName, &'a Pdb)> {
        let namespace = &pod.identity.namespace;
        let in_namespace = self
            .pdbs
            .range(NamespacedName::new(namespace, "")..)
            .take_while(move |(key, _)| key.namespace() == namespace);
        in_namespace.filter(|(_, pdb)| {
            pdb.selector.as_ref().is_some_and(|selector| selector.matches(&pod.identity.labels))
        })
    }
}
