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
    pub used_by_static_pods: Resources,
    pub limits: Resources,
    pub limits_of_daemons: Resources,
    pub bound_pods: Vec<BoundPod>,
    /// How many of the pods will need another node if this one goes.
    pub reschedulable: usize,
    /// The sum of the reschedulable pods' eviction costs. A negative cost counts as zero.
    pub eviction_cost: f64,
    pub has_job_pods: bool,
    pub(super) volume_claims: BTreeSet<NamespacedName>,
}

impl NodeUsage {
    pub(super) fn of<'a>(pods: impl Iterator<Item = &'a PodRow>) -> Self {
        let mut usage = Self::default();
        for pod in pods {
            usage.used.add(&pod.shape.requests);
            usage.limits.add(&pod.limits);
            if pod.owner_kind == OwnerKind::DaemonSet {
                usage.limits_of_daemons.add(&pod.limits);
                usage.used_by_daemons.add(&pod.shape.requests);
            }
            if pod.owner_kind == OwnerKind::Node {
                usage.used_by_static_pods.add(&pod.shape.requests);
            }
            usage.has_job_pods |= pod.owner_kind == OwnerKind::Job;
            if pod.is_reschedulable() {
                usage.reschedulable += 1;
                usage.eviction_cost += f64::from(pod.eviction_cost.max(0.0));
            }
            for name in &pod.volume_claims {
                usage.volume_claims.insert(NamespacedName::new(&pod.identity.namespace, name));
            }
            usage.bound_pods.push(BoundPod {
                identity: pod.identity.clone(),
                shape: pod.shape.clone(),
                is_terminating: pod.deleted.is_some(),
            });
        }
        usage
    }
}
