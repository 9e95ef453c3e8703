//! The pods on one node, summed up.

use std::{collections::BTreeSet, sync::Arc};

use super::pod::{OwnerKind, PodRow};
use crate::model::{
    names::NamespacedName,
    pod::{Identity, Shape},
    quantity::Resources,
};

#[derive(Clone, Debug)]
pub struct Resident {
    pub identity: Arc<Identity>,
    pub shape: Arc<Shape>,
    pub is_terminating: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Tenancy {
    pub used: Resources,
    pub used_by_daemons: Resources,
    pub limits: Resources,
    pub limits_of_daemons: Resources,
    pub residents: Vec<Resident>,
    /// How many of them will need another node if this one goes.
    pub reschedulable: usize,
    /// The positive eviction costs of those.
    pub eviction_cost: f64,
    pub(super) volume_claims: BTreeSet<NamespacedName>,
}

impl Tenancy {
    pub(super) fn of<'a>(pods: impl Iterator<Item = &'a PodRow>) -> Self {
        let mut tenancy = Self::default();
        for pod in pods {
            tenancy.used.add(&pod.shape.requests);
            tenancy.limits.add(&pod.limits);
            if pod.owner_kind == OwnerKind::DaemonSet {
                tenancy.limits_of_daemons.add(&pod.limits);
                tenancy.used_by_daemons.add(&pod.shape.requests);
            }
            if pod.is_reschedulable() {
                tenancy.reschedulable += 1;
                tenancy.eviction_cost += f64::from(pod.eviction_cost.max(0.0));
            }
            let (identity, shape) = (pod.identity.clone(), pod.shape.clone());
            tenancy
                .volume_claims
                .extend(pod.volume_claims.iter().map(|name| NamespacedName::new(&identity.namespace, name)));
            tenancy.residents.push(Resident { identity, shape, is_terminating: pod.deleted.is_some() });
        }
        tenancy
    }
}
