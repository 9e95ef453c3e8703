//! Pods: the eviction API, and what kubelets and the control plane do with them.

use std::{collections::BTreeMap, time::Duration};

use karpenter_capi_core::{
    api::condition::stored_time, capi::inventory::text, model::quantity::Amount,
};
use karpenter_capi_engine::protocol::ApiError;
use serde_json::{Value, json};

use super::{
    Step, World,
    apps::{App, GRACE_SECONDS, Owner, PodFailure, Toleration, Veto},
    store::api_error,
    wall_at,
    witness::RemovalCause,
    workload_controllers::{ControllerState, PdbStatus},
};
use crate::objects::name;

/// How long Kubernetes leaves the pods of a Node that is missing.
const POD_GC_DELAY: Duration = Duration::from_secs(40);
/// How long Kubernetes leaves the pods of a Node that is not Ready.
const TAINT_EVICTION_DELAY: Duration = Duration::from_secs(300);
/// The Vertical Pod Autoscaler puts this annotation on a pod whose requests differ from its
/// controller's.
pub const SIZED_ON_ADMISSION: &str = "vpaUpdates";

#[derive(Clone, Default, PartialEq)]
pub struct Pod {
    pub app: usize,
    pub node: Option<String>,
    pub demand: [i64; 2],
    pub created: Duration,
    pub bound_at: Duration,
    pub is_ready: bool,
    pub ready_at: Duration,
    pub nominated: Option<String>,
    pub is_unschedulable: bool,
    /// When the grace period ends, if the pod is terminating.
    pub ends_at: Option<Duration>,
}

impl Pod {
    pub fn is_on(&self, node: &str) -> bool {
        self.node.as_deref() == Some(node) && self.ends_at.is_none()
    }
}

pub struct Workload {
    pub app: App,
    /// How many pods the workload has ever created.
    pub pods_created: usize,
    /// How many of a Job's pods have failed.
    pub failed: u32,
    /// When a pod last failed other than by a voluntary eviction.
    pub failed_elsewhere_at: Option<Duration>,
    /// What was last written to the workload's controller.
    pub published_controller: Option<ControllerState>,
    /// What was last written to the workload's PodDisruptionBudget.
    pub published_pdb: Option<PdbStatus>,
    /// When the user last changed the workload.
    pub edited_at: Option<Duration>,
    /// When a pod last came, went or changed its readiness.
    pub changed_at: Duration,
}

impl Workload {
    pub fn wanted(&self) -> usize {
        let has_failed =
            matches!(self.app.owner, Owner::Job { backoff_limit } if self.failed > backoff_limit);
        if self.app.is_deleted || has_failed { 0 } else { self.app.replicas }
    }
}

#[derive(Default)]
pub struct Workloads {
    pub all: Vec<Workload>,
    pub pods: BTreeMap<String, Pod>,
    /// How many pods have ever been created.
    pub pods_created: u64,
    /// The zone of each disk, by the name of the StatefulSet's pod that it belongs to.
    pub disk_zones: BTreeMap<String, String>,
    pub is_scheduler_stalled: bool,
    /// How many pods the stalled scheduler tries all the same.
    pub turns_while_stalled: usize,
}

impl Workloads {
    pub fn app_of(&self, pod: &Pod) -> &App {
        &self.all[pod.app].app
    }

    /// The pods on a node, without those that are terminating or belong to a DaemonSet.
    pub fn on<'a>(&'a self, node: &'a str) -> impl Iterator<Item = (&'a String, &'a Pod)> {
        self.pods
            .iter()
            .filter(move |(_, pod)| pod.is_on(node) && self.app_of(pod).owner != Owner::DaemonSet)
    }

    pub fn ready(&self, app: usize) -> usize {
        self.pods
            .values()
            .filter(|pod| pod.app == app && pod.is_ready && pod.ends_at.is_none())
            .count()
    }

    pub fn disruptions_allowed(&self, app: usize) -> Option<usize> {
        let max_unavailable = self.all[app].app.max_unavailable?;
        Some((self.ready(app) + max_unavailable).saturating_sub(self.all[app].wanted()))
    }
}

fn time(clock: Duration) -> Value {
    json!(stored_time(wall_at(clock)))
}

fn unschedulable() -> Value {
    json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no node is available"})
}

impl World {
    pub(super) fn add_app(&mut self, app: App) {
        self.workloads.all.push(Workload {
            app,
            pods_created: 0,
            failed: 0,
            failed_elsewhere_at: None,
            published_controller: None,
            published_pdb: None,
            edited_at: None,
            changed_at: self.clock,
        });
        self.schedule(Duration::ZERO, Step::Reconcile);
    }

    pub(super) fn edit_app(&mut self, id: usize, edit: impl FnOnce(&mut App)) {
        let workload = &mut self.workloads.all[id];
        let before = workload.app.annotation;
        edit(&mut workload.app);
        workload.edited_at = Some(self.clock);
        if workload.app.annotation != before {
            for (name, pod) in self.workloads.pods.clone() {
                if pod.app == id {
                    self.write_pod(&name, pod);
                }
            }
        }
        self.schedule(Duration::ZERO, Step::Reconcile);
    }

    pub(super) fn write_pod(&mut self, name: &str, pod: Pod) {
        let app = self.workloads.app_of(&pod);
        let mut object = app.template(pod.demand);
        let metadata = &mut object["metadata"];
        metadata["name"] = name.into();
        metadata["uid"] = format!("{name}@{}", pod.created.as_millis()).into();
        metadata["creationTimestamp"] = time(pod.created);
        metadata["finalizers"] = json!(["kubelet"]);
        if let Some((api_version, kind)) = app.controller() {
            metadata["ownerReferences"] = json!([{
                "apiVersion": api_version,
                "kind": kind,
                "name": app.name,
                "controller": true,
            }]);
        }
        if let Some(end) = pod.ends_at {
            metadata["deletionTimestamp"] = time(end);
        }
        if app.owner == Owner::StatefulSet {
            object["spec"]["volumes"] =
                json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]);
        }
        object["spec"]["nodeName"] = pod.node.clone().unwrap_or_default().into();
        let condition = if pod.node.is_none() && app.veto == Some(Veto::Bind) {
            json!({"type": "PodScheduled", "status": "False", "reason": "SchedulerError", "message": "denied"})
        } else if pod.node.is_none() && pod.is_unschedulable {
            unschedulable()
        } else {
            json!({"type": "Ready", "status": if pod.is_ready { "True" } else { "False" }})
        };
        let nominated = pod.nominated.as_deref().unwrap_or_default();
        let phase = if pod.node.is_some() { "Running" } else { "Pending" };
        object["status"] =
            json!({"phase": phase, "conditions": [condition], "nominatedNodeName": nominated});
        self.store.put(object);
        self.workloads.all[pod.app].changed_at = self.clock;
        self.workloads.pods.insert(name.into(), pod);
    }

    fn remove_pod(&mut self, name: &str) {
        let Some(pod) = self.workloads.pods.remove(name) else { return };
        self.note_end(&pod);
        for (kind, namespace) in [("Pod", "default"), ("VolumeAttachment", "")] {
            if let Some(object) = self.store.find(kind, namespace, name) {
                self.store.erase(&object);
            }
        }
    }

    /// A kubelet under pressure taints its Node and fails the pod, which its controller then replaces.
    pub fn reject_pod(&mut self, name: &str) {
        let Some(object) = self.store.find("Pod", "default", name) else { return };
        let taints = json!([{"key": "node.kubernetes.io/disk-pressure", "effect": "NoSchedule"}]);
        let node = text(&object["spec"]["nodeName"]).unwrap_or_default();
        self.patch("Node", node, &json!({"spec": {"taints": taints}}));
        self.remove_pod(name);
        let mut failed = Value::clone(&object);
        failed["status"] = json!({"phase": "Failed", "reason": "Evicted"});
        self.store.put(failed);
    }

    /// A Job counts a pod as failed as soon as it is deleted.
    fn note_end(&mut self, pod: &Pod) {
        let workload = &mut self.workloads.all[pod.app];
        workload.changed_at = self.clock;
        if pod.ends_at.is_none() && pod.node.is_some() && workload.wanted() > 0 {
            workload.failed += u32::from(matches!(workload.app.owner, Owner::Job { .. }));
            let removal = pod.node.as_ref().and_then(|node| self.witness.removals.get(node));
            if removal.is_none_or(|removal| removal.removal_cause != RemovalCause::Voluntary) {
                workload.failed_elsewhere_at = Some(self.clock);
            }
        }
    }

    /// A hundred pods come, each with labels and requests of its own, and go again: finished, or
    /// never scheduled.
    pub(super) fn churn_pods(&mut self) {
        let nodes: Vec<_> = self.cloud.vms.keys().cloned().collect();
        let previous: Vec<_> =
            self.store.all("Pod").filter(|pod| name(pod).starts_with("job-")).cloned().collect();
        for pod in previous {
            self.store.erase(&pod);
        }
        for node in nodes.iter().map(Some).chain([None]).cycle().take(100) {
            self.workloads.pods_created += 1;
            let job = format!("job-{}", self.workloads.pods_created);
            let licences = Amount(self.workloads.pods_created as i64);
            let container =
                json!({"resources": {"requests": {"cpu": "1m", "example.com/licence": licences}}});
            self.store.create(json!({
                "kind": "Pod",
                "metadata": {"namespace": "default", "name": job, "labels": {"job": job}},
                "spec": {"nodeName": node.cloned().unwrap_or_default(), "containers": [container]},
                "status": {"conditions": [unschedulable()]},
            }));
        }
        self.publish();
    }

    /// Returns `None` if the pod of that name is gone, or has another UID.
    pub(super) fn pod_with_uid(&self, name: &str, uid: &str) -> Option<&Pod> {
        self.workloads
            .pods
            .get(name)
            .filter(|pod| uid == format!("{name}@{}", pod.created.as_millis()))
    }

    pub(super) fn delete_pod(&mut self, name: &str, grace_seconds: Option<u64>) {
        let Some(pod) = self.workloads.pods.get(name).cloned() else { return };
        let grace = Duration::from_secs(grace_seconds.unwrap_or(GRACE_SECONDS));
        if grace.is_zero() || pod.node.is_none() {
            self.remove_pod(name);
        } else if pod.ends_at.is_none_or(|end| self.clock + grace < end) {
            self.note_end(&pod);
            self.write_pod(name, Pod { ends_at: Some(self.clock + grace), ..pod });
            self.schedule(grace, Step::Reconcile);
        }
    }

    /// Whether the eviction API would let the pod go.
    pub(super) fn may_evict(&self, pod: &Pod) -> bool {
        if pod.ends_at.is_some() {
            return true;
        }
        let workload = &self.workloads.all[pod.app];
        let Some(max_unavailable) = workload.app.max_unavailable else { return true };
        self.workloads.ready(pod.app) + max_unavailable
            >= workload.wanted() + usize::from(pod.is_ready)
    }

    pub(super) fn evict(&mut self, name: &str, uid: &str) -> Result<(), ApiError> {
        let pod = self.pod_with_uid(name, uid).ok_or_else(|| api_error(404, "not found"))?;
        if !self.may_evict(pod) {
            return Err(api_error(429, "it would violate the pod's disruption budget"));
        }
        self.count("evictions");
        self.delete_pod(name, None);
        Ok(())
    }

    pub(super) fn note_nomination(&mut self, name: &str, object: &Value) {
        self.count("nominations");
        if let Some(pod) = self.workloads.pods.get_mut(name) {
            pod.nominated = text(&object["status"]["nominatedNodeName"]).map(Into::into);
        }
    }

    pub(super) fn reconcile_pods(&mut self) {
        let bound = self.workloads.pods.iter().filter(|(_, pod)| pod.node.is_some());
        let changes: Vec<_> =
            bound.filter_map(|(name, pod)| Some((name.clone(), self.next_change(pod)?))).collect();
        for (name, change) in changes {
            match change {
                Change::Remove => self.remove_pod(&name),
                Change::Delete => self.delete_pod(&name, None),
                Change::Write(pod) => {
                    if pod.is_ready {
                        self.witness.note_ready(pod.app);
                    }
                    self.write_pod(&name, pod);
                }
            }
        }
        for app in 0..self.workloads.all.len() {
            self.reconcile_replicas(app);
        }
        self.bind_pods();
        for app in 0..self.workloads.all.len() {
            self.publish_controller(app);
            self.publish_pdb(app);
        }
    }

    /// What the pod's kubelet does to it next or, if the kubelet is silent, what the control plane
    /// does.
    fn next_change(&self, pod: &Pod) -> Option<Change> {
        let app = self.workloads.app_of(pod);
        let Some(vm) = self.cloud.vms.get(pod.node.as_deref()?) else {
            return Some(Change::Remove);
        };
        if vm.unregistered_at.is_some_and(|since| since + POD_GC_DELAY <= self.clock) {
            return Some(Change::Remove);
        }
        if !vm.vm_state.answers() {
            if pod.is_ready {
                return Some(Change::Write(Pod { is_ready: false, ..pod.clone() }));
            }
            let tolerates_unreachable =
                app.toleration == Toleration::Everything || app.owner == Owner::DaemonSet;
            let is_evicted = !tolerates_unreachable
                && pod.ends_at.is_none()
                && vm.since + TAINT_EVICTION_DELAY <= self.clock;
            return is_evicted.then_some(Change::Delete);
        }
        if let Some(end) = pod.ends_at {
            return (end <= self.clock).then_some(Change::Remove);
        }
        let is_bound_since_edit = self.workloads.all[pod.app].edited_at <= Some(pod.bound_at);
        let may_run = match app.pod_failure {
            Some(PodFailure::Crashing) if is_bound_since_edit => false,
            Some(PodFailure::Looping) if is_bound_since_edit => {
                (self.clock - pod.bound_at).as_secs() % 40 < 3
            }
            _ => true,
        };
        if pod.is_ready && !may_run && app.pod_failure == Some(PodFailure::Looping) {
            return Some(Change::Write(Pod { is_ready: false, ..pod.clone() }));
        }
        if !pod.is_ready && may_run && pod.bound_at + app.start_time <= self.clock {
            let demand = [app.shrinks_to.unwrap_or(pod.demand[0]), pod.demand[1]];
            let started = Pod { is_ready: true, ready_at: self.clock, demand, ..pod.clone() };
            return Some(Change::Write(started));
        }
        None
    }

    /// Schedules the moments at which Kubernetes acts on the pods of a Node that is lost.
    pub(super) fn schedule_pod_clean_up(&mut self) {
        self.schedule(POD_GC_DELAY, Step::Reconcile);
        self.schedule(TAINT_EVICTION_DELAY, Step::Reconcile);
    }
}

enum Change {
    Remove,
    Delete,
    Write(Pod),
}
