//! The controllers of pods, PodDisruptionBudgets, the eviction API, and what kubelets do with pods.

use std::{collections::BTreeMap, time::Duration};

use karpenter_capi_core::{
    api::condition::stored_time,
    capi::inventory::{items, text},
    model::{keys, quantity::Amount},
};
use karpenter_capi_engine::protocol::ApiError;
use serde_json::{Value, json};

use super::{
    Due, World,
    apps::{App, GRACE_SECONDS, Owner, Tolerance, Trouble},
    store::refusal,
    wall_at,
    witness::Excuse,
};
use crate::objects::name;

/// How long Kubernetes leaves the pods of a Node that is missing, and of one that is not Ready.
const POD_GC: Duration = Duration::from_secs(40);
const TAINT_EVICTION: Duration = Duration::from_secs(300);
/// A pod's requests and a controller's are told apart by the annotation of the Vertical Pod Autoscaler.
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
    pub was_tried: bool,
    /// Set once it is terminating.
    pub ends_at: Option<Duration>,
}

impl Pod {
    pub fn is_on(&self, node: &str) -> bool {
        self.node.as_deref() == Some(node) && self.ends_at.is_none()
    }
}

pub struct Workload {
    pub app: App,
    /// How many pods it has ever made, and how many of a Job's have failed.
    made: usize,
    pub failed: u32,
    /// When one of them last failed other than by an eviction.
    pub failed_elsewhere_at: Option<Duration>,
    /// What was last written of its controller and of its PodDisruptionBudget.
    published: (Option<ControllerFigures>, Option<(usize, usize)>),
    /// When its owner last changed it, and when one of its pods last came, went or changed its readiness.
    pub edited_at: Option<Duration>,
    pub changed_at: Duration,
}

impl Workload {
    pub fn wanted(&self) -> usize {
        match self.app.owner {
            _ if self.app.is_deleted => 0,
            Owner::Job { backoff_limit } if self.failed > backoff_limit => 0,
            _ => self.app.replicas,
        }
    }
}

#[derive(Default)]
pub struct Workloads {
    pub all: Vec<Workload>,
    pub pods: BTreeMap<String, Pod>,
    pub born: u64,
    /// By the name of the StatefulSet's pod that it belongs to.
    pub disk_zones: BTreeMap<String, String>,
    pub is_scheduler_stalled: bool,
}

impl Workloads {
    pub fn app_of(&self, pod: &Pod) -> &App {
        &self.all[pod.app].app
    }

    /// Without those that are terminating, or a DaemonSet's.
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
        let most = self.all[app].app.most_unavailable?;
        Some((self.ready(app) + most).saturating_sub(self.all[app].wanted()))
    }
}

fn time(clock: Duration) -> Value {
    json!(stored_time(wall_at(clock)))
}

impl World {
    pub(super) fn add_app(&mut self, app: App) {
        let published = (None, None);
        self.workloads.all.push(Workload {
            app,
            made: 0,
            failed: 0,
            failed_elsewhere_at: None,
            published,
            edited_at: None,
            changed_at: self.clock,
        });
        self.schedule(Duration::ZERO, Due::Reaction);
    }

    pub(super) fn edit_app(&mut self, id: usize, edit: impl FnOnce(&mut App)) {
        let workload = &mut self.workloads.all[id];
        let before = workload.app.annotation;
        edit(&mut workload.app);
        workload.edited_at = Some(self.clock);
        if workload.app.annotation != before {
            let own: Vec<_> =
                self.workloads.pods.clone().into_iter().filter(|(_, pod)| pod.app == id).collect();
            for (name, pod) in own {
                self.write_pod(&name, pod);
            }
        }
        self.schedule(Duration::ZERO, Due::Reaction);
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
            metadata["ownerReferences"] = json!([{"apiVersion": api_version, "kind": kind, "name": app.name, "controller": true}]);
        }
        if let Some(end) = pod.ends_at {
            metadata["deletionTimestamp"] = time(end);
        }
        if app.owner == Owner::StatefulSet {
            object["spec"]["volumes"] =
                json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]);
        }
        object["spec"]["nodeName"] = pod.node.clone().unwrap_or_default().into();
        let condition = match (&pod.node, pod.was_tried) {
            (None, true) => {
                json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"})
            }
            _ => json!({"type": "Ready", "status": if pod.is_ready { "True" } else { "False" }}),
        };
        object["status"] = json!({"conditions": [condition], "nominatedNodeName": pod.nominated.clone().unwrap_or_default()});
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

    /// A Job counts a pod as failed as soon as it is deleted.
    fn note_end(&mut self, pod: &Pod) {
        let workload = &mut self.workloads.all[pod.app];
        workload.changed_at = self.clock;
        if pod.ends_at.is_none() && pod.node.is_some() && workload.wanted() > 0 {
            workload.failed += u32::from(matches!(workload.app.owner, Owner::Job { .. }));
            let taking = pod.node.as_ref().and_then(|node| self.witness.takings.get(node));
            if taking.is_none_or(|taking| taking.excuse != Excuse::Voluntary) {
                workload.failed_elsewhere_at = Some(self.clock);
            }
        }
    }

    /// A hundred pods come, each with labels and requests of its own, and go again: finished, or never scheduled.
    pub(super) fn churn_pods(&mut self) {
        let nodes: Vec<_> = self.cloud.vms.keys().cloned().collect();
        let passing = self
            .store
            .all("Pod")
            .filter(|pod| name(pod).starts_with("job-"))
            .cloned()
            .collect::<Vec<_>>();
        passing.iter().for_each(|pod| self.store.erase(pod));
        for node in nodes.iter().map(Some).chain([None]).cycle().take(100) {
            self.workloads.born += 1;
            let (job, cpu) =
                (format!("job-{}", self.workloads.born), Amount(self.workloads.born as i64));
            let container =
                json!({"resources": {"requests": {"cpu": "1m", "example.com/licence": cpu}}});
            let refused =
                json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
            self.store.create(json!({
                "kind": "Pod",
                "metadata": {"namespace": "default", "name": job, "labels": {"job": job}},
                "spec": {"nodeName": node.cloned().unwrap_or_default(), "containers": [container]},
                "status": {"conditions": [refused]},
            }));
        }
        self.publish();
    }

    /// `None` if the pod of that name is gone, or is another.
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
            self.schedule(grace, Due::Reaction);
        }
    }

    /// Whether the eviction API would let the pod go.
    pub(super) fn may_evict(&self, pod: &Pod) -> bool {
        let workload = &self.workloads.all[pod.app];
        let Some(most) = workload.app.most_unavailable.filter(|_| pod.ends_at.is_none()) else {
            return true;
        };
        self.workloads.ready(pod.app) + most >= workload.wanted() + usize::from(pod.is_ready)
    }

    pub(super) fn evict(&mut self, name: &str, uid: &str) -> Result<(), ApiError> {
        let pod = self.pod_with_uid(name, uid).ok_or_else(|| refusal(404, "not found"))?;
        if !self.may_evict(pod) {
            return Err(refusal(429, "it would violate the pod's disruption budget"));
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

    pub(super) fn tend_pods(&mut self) {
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
            self.keep_replicas(app);
        }
        self.bind_pods();
        for app in 0..self.workloads.all.len() {
            self.publish_controller(app);
            self.publish_budget(app);
        }
    }

    /// What its kubelet does next or, without one, the control plane.
    fn next_change(&self, pod: &Pod) -> Option<Change> {
        let (app, node) = (self.workloads.app_of(pod), pod.node.as_deref()?);
        let Some(vm) = self.cloud.vms.get(node) else { return Some(Change::Remove) };
        if vm.unregistered_at.is_some_and(|since| since + POD_GC <= self.clock) {
            return Some(Change::Remove);
        }
        if !vm.fate.answers() {
            let outstays = app.tolerance == Tolerance::Everything || app.owner == Owner::DaemonSet;
            return match pod.is_ready {
                true => Some(Change::Write(Pod { is_ready: false, ..pod.clone() })),
                false
                    if outstays
                        || pod.ends_at.is_some()
                        || self.clock < vm.since + TAINT_EVICTION =>
                {
                    None
                }
                false => Some(Change::Delete),
            };
        }
        if let Some(end) = pod.ends_at {
            return (end <= self.clock).then_some(Change::Remove);
        }
        let may_start = match app
            .trouble
            .filter(|_| self.workloads.all[pod.app].edited_at <= Some(pod.bound_at))
        {
            Some(Trouble::Crashing) => false,
            Some(Trouble::Looping) => (self.clock - pod.bound_at).as_secs() % 40 < 3,
            _ => true,
        };
        if pod.is_ready && !may_start && app.trouble == Some(Trouble::Looping) {
            return Some(Change::Write(Pod { is_ready: false, ..pod.clone() }));
        }
        (!pod.is_ready && may_start && pod.bound_at + app.start_time <= self.clock).then(|| {
            let demand = [app.shrinks_to.unwrap_or(pod.demand[0]), pod.demand[1]];
            Change::Write(Pod { is_ready: true, ready_at: self.clock, demand, ..pod.clone() })
        })
    }

    /// Wakes the world for what Kubernetes does to the pods of a Node that is lost.
    pub(super) fn await_pod_clean_up(&mut self) {
        self.schedule(POD_GC, Due::Reaction);
        self.schedule(TAINT_EVICTION, Due::Reaction);
    }

    fn create_pod(&mut self, id: usize, name: Option<String>, node: Option<String>) {
        self.workloads.born += 1;
        self.workloads.all[id].made += 1;
        let app = &self.workloads.all[id].app;
        let name = name.unwrap_or_else(|| format!("{}-{:05}", app.name, self.workloads.born));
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

    fn keep_replicas(&mut self, id: usize) {
        let workload = &self.workloads.all[id];
        let (app, wanted, made) = (&workload.app, workload.wanted(), workload.made);
        let may_create = app.trouble != Some(Trouble::Refused);
        let own =
            self.workloads.pods.iter().filter(|(_, pod)| pod.app == id && pod.ends_at.is_none());
        let (surplus, missing): (Vec<String>, Vec<_>) = match app.owner {
            Owner::DaemonSet => {
                let has_pod = |node: &str| {
                    self.workloads
                        .pods
                        .values()
                        .any(|pod| pod.app == id && pod.node.as_deref() == Some(node))
                };
                let bare = self
                    .cloud
                    .vms
                    .keys()
                    .filter(|node| !has_pod(node) && self.admits_daemons(node, app));
                (Vec::new(), bare.map(|node| (None, Some(node.clone()))).collect())
            }
            Owner::StatefulSet => {
                let names: Vec<_> =
                    (0..wanted).map(|ordinal| format!("{}-{ordinal}", app.name)).collect();
                let surplus = own
                    .map(|(name, _)| name.clone())
                    .filter(|name| !names.contains(name))
                    .collect();
                let missing =
                    names.into_iter().filter(|name| !self.workloads.pods.contains_key(name));
                (surplus, missing.map(|name| (Some(name), None)).collect())
            }
            _ => {
                let mut own: Vec<_> = own.collect();
                own.sort_by_key(|(_, pod)| !pod.is_ready);
                let count = if app.owner == Owner::Nobody { made } else { own.len() };
                let surplus = own.into_iter().skip(wanted).map(|(name, _)| name.clone()).collect();
                (surplus, vec![(None, None); wanted.saturating_sub(count)])
            }
        };
        let failed = workload.failed;
        for name in surplus {
            self.delete_pod(&name, None);
        }
        self.workloads.all[id].failed = failed;
        for (name, node) in missing.into_iter().filter(|_| may_create) {
            self.create_pod(id, name, node);
        }
    }

    fn admits_daemons(&self, node: &str, app: &App) -> bool {
        self.store.find("Node", "", node).is_some_and(|node| {
            let mut taints = items(&node["spec"]["taints"]).iter();
            app.tolerance != Tolerance::None
                || !taints.any(|taint| taint["key"] == keys::DISRUPTED_TAINT)
        })
    }

    fn publish_controller(&mut self, id: usize) {
        let workload = &mut self.workloads.all[id];
        let (app, wanted) = (&workload.app, workload.wanted());
        let Some((_, kind)) = app.controller() else { return };
        let is_refused = app.trouble == Some(Trouble::Refused);
        let state = (!app.is_deleted).then_some((wanted, workload.failed, is_refused));
        if std::mem::replace(&mut workload.published.0, state) == state {
            return;
        }
        let mut spec = json!({"selector": app.selector(), "template": app.template(app.demand), "replicas": wanted});
        let mut status = json!({"failed": workload.failed});
        if let Owner::Job { backoff_limit } = app.owner {
            spec["backoffLimit"] = backoff_limit.into();
            spec["parallelism"] = wanted.into();
        }
        if is_refused {
            let message = "pods are forbidden: exceeded quota: tight, requested: pods=1";
            status["conditions"] =
                json!([{"type": "ReplicaFailure", "status": "True", "message": message}]);
        }
        let metadata = json!({"namespace": "default", "name": app.name});
        let object = self
            .store
            .put(json!({"kind": kind, "metadata": metadata, "spec": spec, "status": status}));
        if state.is_none() {
            self.store.remove(&object);
        }
    }

    fn publish_budget(&mut self, id: usize) {
        let allowed = self.workloads.disruptions_allowed(id);
        let workload = &mut self.workloads.all[id];
        let (app, wanted) = (&workload.app, workload.wanted());
        let state = allowed.zip(app.most_unavailable.map(|most| wanted.saturating_sub(most)));
        if std::mem::replace(&mut workload.published.1, state) == state {
            return;
        }
        let (allowed, desired) = state.unwrap_or_default();
        let budget = self.store.put(json!({
            "kind": "PodDisruptionBudget",
            "metadata": {"namespace": "default", "name": app.name},
            "spec": {"maxUnavailable": app.most_unavailable, "selector": app.selector()},
            "status": {"disruptionsAllowed": allowed, "desiredHealthy": desired},
        }));
        if state.is_none() {
            self.store.remove(&budget);
        }
    }
}

enum Change {
    Remove,
    Delete,
    Write(Pod),
}

type ControllerFigures = (usize, u32, bool);
