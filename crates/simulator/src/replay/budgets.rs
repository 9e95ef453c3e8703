//! PodDisruptionBudgets: their status, and the evictions that they refuse.

use std::collections::BTreeMap;

use karpenter_capi_core::{
    api::workload::DisruptionBudget,
    model::names::NamespacedName,
    state::fact::{Pdb, typed},
};
use serde_json::{Value, json};

use super::pods::{Cluster, Template};

struct Budget {
    /// The budget without a status.
    written: Pdb,
    current: Option<Pdb>,
    is_outdated: bool,
}

#[derive(Default)]
pub struct Budgets(BTreeMap<NamespacedName, Budget>);

fn covers(key: &NamespacedName, budget: &Pdb, pod: &Template) -> bool {
    *pod.identity.namespace == *key.namespace()
        && budget.selector.as_ref().is_some_and(|it| it.matches(&pod.identity.labels))
}

impl Budgets {
    pub fn apply(&mut self, key: NamespacedName, object: &Value) {
        let budget: DisruptionBudget = typed(&json!({"spec": object["spec"]})).unwrap_or_default();
        self.0.insert(key, Budget { written: (&budget).into(), current: None, is_outdated: true });
    }

    pub fn delete(&mut self, key: &NamespacedName) {
        self.0.remove(key);
    }

    pub fn on_pod_changed(&mut self, pod: &Template) {
        for (key, budget) in &mut self.0 {
            budget.is_outdated = budget.is_outdated || covers(key, &budget.written, pod);
        }
    }

    /// Works out each status that may have changed, and returns those that have.
    pub fn update(&mut self, cluster: &Cluster) -> Vec<(NamespacedName, Pdb)> {
        let mut changed = Vec::new();
        for (key, budget) in self.0.iter_mut().filter(|(_, budget)| budget.is_outdated) {
            let healthy = running_under(key, &budget.written, cluster);
            let pending = cluster.pending.iter().filter_map(|id| cluster.pods.get(id));
            let waiting = pending.filter(|pod| covers(key, &budget.written, &pod.template)).count();
            let mut status = budget.written.clone();
            status.process(healthy + waiting, healthy);
            budget.is_outdated = false;
            if budget.current.as_ref() != Some(&status) {
                budget.current = Some(status.clone());
                changed.push((key.clone(), status));
            }
        }
        changed
    }

    pub fn all(&self) -> impl Iterator<Item = (&NamespacedName, &Pdb)> {
        self.0.iter().filter_map(|(key, budget)| Some((key, budget.current.as_ref()?)))
    }

    /// The pods are counted afresh, since the status may not show the last eviction yet.
    pub fn allow_evicting(&self, pod: &Template, cluster: &Cluster) -> bool {
        let mut covering = self.all().filter(|(key, budget)| covers(key, budget, pod));
        covering.all(|(key, budget)| running_under(key, budget, cluster) > budget.desired_healthy)
    }
}

fn running_under(key: &NamespacedName, budget: &Pdb, cluster: &Cluster) -> usize {
    let covered = cluster.placed.values().filter(|it| covers(key, budget, &it.template));
    covered.flat_map(|placed| placed.by_node.values()).map(|count| *count as usize).sum()
}
