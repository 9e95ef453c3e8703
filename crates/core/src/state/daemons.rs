//! What a DaemonSet's pod will request on the next node.

use std::sync::Arc;

use super::{fact::Daemon, index::Index, pod::PodRow};
use crate::model::{
    names::NamespacedName,
    pod::Shape,
    quantity::{Amount, Resources},
};

/// This many of a DaemonSet's newest pods are compared.
const COMPARED_PODS: usize = 9;

impl Index {
    /// Admission may change what a template asks for, so the running pods count. It may also treat
    /// some nodes differently, so the median counts, and never less than a template that some pod
    /// follows.
    pub(super) fn daemon_as_running(&self, key: &NamespacedName, daemon: &Daemon) -> Daemon {
        let newest_first = self.daemon_pods.get(key).into_iter().flatten().rev();
        let mut observed = Vec::new();
        for pod in newest_first.take(COMPARED_PODS).filter_map(|(_, pod)| self.pods.get(pod)) {
            if daemon.is_source_of(pod) {
                observed.push(&pod.shape.requests);
            }
        }
        let template = &daemon.shape.requests;
        if observed.iter().all(|requests| *requests == template) {
            return daemon.clone();
        }
        let mut requests = Resources::default();
        for resource in observed.iter().flat_map(|requests| requests.keys()) {
            let mut amounts: Vec<_> = observed.iter().map(|it| it.amount(resource)).collect();
            amounts.sort_unstable();
            requests.insert(resource.clone(), amounts[amounts.len() / 2]);
        }
        requests.retain(|_, amount| *amount > Amount::ZERO);
        if observed.contains(&template) {
            requests.raise_to(template);
        }
        let shape = Arc::new(Shape { requests, ..Shape::clone(&daemon.shape) });
        Daemon { shape, ..daemon.clone() }
    }
}

impl Daemon {
    /// Whether the pod was made from the present template, as far as that can be told.
    pub(super) fn is_source_of(&self, pod: &PodRow) -> bool {
        match (&self.template_generation, pod.identity.labels.get("pod-template-generation")) {
            (Some(own), Some(of_pod)) => own == of_pod,
            _ => true,
        }
    }
}
