//! The controllers that create and delete pods, and the status of PodDisruptionBudgets.

use karpenter_capi_core::{capi::inventory::items, model::keys};
use serde_json::json;

use super::{
    World,
    apps::{App, Owner, PodFailure, Toleration},
    pods::Pod,
};

#[derive(Clone, Copy, PartialEq)]
pub struct ControllerState {
    replicas: usize,
    failed: u32,
    is_refused: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct PdbStatus {
    disruptions_allowed: usize,
    desired_healthy: usize,
    current_healthy: usize,
}

/// A pod to create. Only a StatefulSet chooses its name, and only a DaemonSet chooses its node.
#[derive(Clone, Default)]
struct NewPod {
    name: Option<String>,
    node: Option<String>,
}

impl World {
    fn create_pod(&mut self, id: usize, NewPod { name, node }: NewPod) {
        self.workloads.pods_created += 1;
        self.workloads.all[id].pods_created += 1;
        let app = &self.workloads.all[id].app;
        let name =
            name.unwrap_or_else(|| format!("{}-{:05}", app.name, self.workloads.pods_created));
        let pod = Pod {
            app: id,
            demand: app.demand,
            created: self.clock,
            bound_at: self.clock,
            node,
            ..Pod::default()
        };
        if app.owner == Owner::StatefulSet {
            let metadata = json!({"namespace": "default", "name": name});
            let spec = json!({"storageClassName": "disk"});
            self.store.create(
                json!({"kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}),
            );
        }
        self.write_pod(&name, pod);
    }

    fn admits_daemons(&self, node: &str, app: &App) -> bool {
        self.store.find("Node", "", node).is_some_and(|node| {
            let mut taints = items(&node["spec"]["taints"]).iter();
            app.toleration != Toleration::None
                || !taints.any(|taint| taint["key"] == keys::DISRUPTED_TAINT)
        })
    }

    /// Returns the names of the pods that a workload has too many of, and the pods that it lacks.
    fn replica_changes(&self, id: usize) -> (Vec<String>, Vec<NewPod>) {
        let workload = &self.workloads.all[id];
        let app = &workload.app;
        let wanted = workload.wanted();
        let pods = &self.workloads.pods;
        let active = pods.iter().filter(|(_, pod)| pod.app == id && pod.ends_at.is_none());
        match app.owner {
            Owner::DaemonSet => {
                let has_pod = |node: &str| {
                    pods.values().any(|pod| pod.app == id && pod.node.as_deref() == Some(node))
                };
                let nodes = self.cloud.vms.keys();
                let missing = nodes
                    .filter(|node| !has_pod(node) && self.admits_daemons(node, app))
                    .map(|node| NewPod { name: None, node: Some(node.clone()) });
                (Vec::new(), missing.collect())
            }
            Owner::StatefulSet => {
                let names: Vec<_> =
                    (0..wanted).map(|ordinal| format!("{}-{ordinal}", app.name)).collect();
                let surplus = active
                    .map(|(name, _)| name.clone())
                    .filter(|name| !names.contains(name))
                    .collect();
                let missing = names
                    .into_iter()
                    .filter(|name| !pods.contains_key(name))
                    .map(|name| NewPod { name: Some(name), node: None });
                (surplus, missing.collect())
            }
            _ => {
                let mut active: Vec<_> = active.collect();
                active.sort_by_key(|(_, pod)| !pod.is_ready);
                let count =
                    if app.owner == Owner::Nobody { workload.pods_created } else { active.len() };
                let surplus =
                    active.into_iter().skip(wanted).map(|(name, _)| name.clone()).collect();
                (surplus, vec![NewPod::default(); wanted.saturating_sub(count)])
            }
        }
    }

    pub(super) fn reconcile_replicas(&mut self, id: usize) {
        let (surplus, missing) = self.replica_changes(id);
        // A Job does not count the pods that it deletes itself as failed.
        let failed = self.workloads.all[id].failed;
        for name in surplus {
            self.delete_pod(&name, None);
        }
        self.workloads.all[id].failed = failed;
        if self.workloads.all[id].app.pod_failure != Some(PodFailure::Refused) {
            for pod in missing {
                self.create_pod(id, pod);
            }
        }
    }

    pub(super) fn publish_controller(&mut self, id: usize) {
        let workload = &mut self.workloads.all[id];
        let app = &workload.app;
        let replicas = workload.wanted();
        let Some((_, kind)) = app.controller() else { return };
        let is_refused = app.pod_failure == Some(PodFailure::Refused);
        let state = if app.is_deleted {
            None
        } else {
            Some(ControllerState { replicas, failed: workload.failed, is_refused })
        };
        if workload.published_controller == state {
            return;
        }
        workload.published_controller = state;
        let template = app.template(app.demand);
        let mut spec =
            json!({"selector": app.selector(), "template": template, "replicas": replicas});
        let mut status = json!({"failed": workload.failed});
        if let Owner::Job { backoff_limit } = app.owner {
            spec["backoffLimit"] = backoff_limit.into();
            spec["parallelism"] = replicas.into();
        }
        if is_refused {
            let message = "pods are forbidden: exceeded quota: tight, requested: pods=1";
            status["conditions"] =
                json!([{"type": "ReplicaFailure", "status": "True", "message": message}]);
        }
        let object = self.store.put(json!({
            "kind": kind,
            "metadata": {"namespace": "default", "name": app.name},
            "spec": spec,
            "status": status,
        }));
        if state.is_none() {
            self.store.remove(&object);
        }
    }

    fn pdb_status(&self, id: usize) -> Option<PdbStatus> {
        let workload = &self.workloads.all[id];
        Some(PdbStatus {
            disruptions_allowed: self.workloads.disruptions_allowed(id)?,
            current_healthy: self.workloads.ready(id),
            desired_healthy: workload.wanted().saturating_sub(workload.app.max_unavailable?),
        })
    }

    pub(super) fn publish_pdb(&mut self, id: usize) {
        let status = self.pdb_status(id);
        let workload = &mut self.workloads.all[id];
        if workload.published_pdb == status {
            return;
        }
        workload.published_pdb = status;
        let app = &workload.app;
        let PdbStatus { disruptions_allowed, desired_healthy, current_healthy } =
            status.unwrap_or_default();
        let pdb = self.store.put(json!({
            "kind": "PodDisruptionBudget",
            "metadata": {"namespace": "default", "name": app.name},
            "spec": {"maxUnavailable": app.max_unavailable, "selector": app.selector()},
            "status": {
                "disruptionsAllowed": disruptions_allowed,
                "desiredHealthy": desired_healthy,
        "currentHealthy": current_healthy,
            },
        }));
        if status.is_none() {
            self.store.remove(&pdb);
        }
    }
}
