//! The pods on one node, summed up.

use std::{collections::BTreeSet, sync::Arc};

use super::pod::{OwnerKind, PodRow};
use crate::model::{
    names::NamespacedName,
    pod::{Identity, Shape},
    quantity::Resources,
};

#[derive(Clone, Debug)]
pub struct BoundPod {
    pub identity: Arc<Identity>,
    pub shape: Arc<Shape>,
    pub is_terminating: bool,
}

#[derive(Clone, Debug, Default)]
pub struct NodeUsage {
    pub used: Resources,
    pub used_by_daemons: Resources,
    pub limits: Resources,
    pub limits_of_daemons: Resources,
    pub bound_pods: Vec<BoundPod>,
    /// How many of them will need another node if this one goes.
    pub reschedulable: usize,
    /// The positive eviction costs of those.
    pub eviction_cost: f64,
    pub(super) volume_claims: BTreeSet<NamespacedName>,
}

impl NodeUsage {
    pub(super) fn of<'a>(pods: impl Iterator<Item = &'a PodRow>) -> Self {
        let mut node_usage = Self::default();
        for pod in pods {
            node_usage.used.add(&pod.shape.requests);
            node_usage.limits.add(&pod.limits);
            if pod.owner_kind == OwnerKind::DaemonSet {
                node_usage.limits_of_daemons.add(&pod.limits);
                node_usage.used_by_daemons.add(&pod.shape.requests);
            }
            if pod.is_reschedulable() {
                node_usage.reschedulable += 1;
                node_usage.eviction_cost += f64::from(pod.eviction_cost.max(0.0));
            }
            let (identity, shape) = (pod.identity.clone(), pod.shape.clone());
            node_usage.volume_claims.extend(
                pod.volume_claims.iter().map(|name| NamespacedName::new(&identity.namespace, name)),
            );
            node_usage.bound_pods.push(BoundPod {
                identity,
                shape,
                is_terminating: pod.deleted.is_some(),
            });
        }
        node_usage
    }
}
