//! Builds a timeline from a live cluster's objects, as they change.
//!
//! Only what decides where pods run is kept. Commands, environments and images may hold secrets.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::kind::Kind,
    capi::inventory::{items, text},
    model::names::{NamespacedName, digest},
};
use serde_json::{Map, Value, json};

use super::timeline::{RUNS_FOR, key_of};

/// The kinds that a recording reads.
pub const RECORDED_KINDS: [Kind; 11] = [
    Kind::NodePool,
    Kind::ClusterAPINodeClass,
    Kind::InstanceCatalog,
    Kind::NodeOverlay,
    Kind::CapacityBuffer,
    Kind::Namespace,
    Kind::PodDisruptionBudget,
    Kind::DaemonSet,
    Kind::Deployment,
    Kind::StatefulSet,
    Kind::Pod,
];
const POD_FIELDS: [&str; 11] = [
    "affinity",
    "hostNetwork",
    "nodeSelector",
    "os",
    "overhead",
    "preemptionPolicy",
    "priority",
    "priorityClassName",
    "resources",
    "tolerations",
    "topologySpreadConstraints",
];
const CONTAINER_FIELDS: [&str; 4] = ["name", "ports", "resources", "restartPolicy"];
/// The annotations that steer the controller all have one of these in their names.
const ANNOTATION_MARKS: [&str; 3] = ["karpenter", "cluster-autoscaler", "pod-deletion-cost"];
const CONTROL_PLANE_ROLE: &str = "node-role.kubernetes.io/control-plane";

struct Recorded {
    object: Value,
    /// Its position among the steps, which a pod's run time is written into later.
    step: usize,
    /// For a pod: when it began to run, or the recording began if that was later.
    running_since: Option<Timestamp>,
}

pub struct Recording {
    started: Timestamp,
    objects: BTreeMap<(Kind, NamespacedName), Recorded>,
    steps: Vec<Value>,
}

fn only(object: &Value, fields: &[&str]) -> Value {
    let present = fields.iter().filter_map(|it| Some((it.to_string(), object.get(it)?.clone())));
    Value::Object(present.collect())
}

fn metadata_of(metadata: &Value) -> Value {
    let mut kept = only(metadata, &["labels"]);
    let mut annotations = metadata["annotations"].as_object().cloned().unwrap_or_default();
    annotations.retain(|key, _| ANNOTATION_MARKS.iter().any(|mark| key.contains(mark)));
    if !annotations.is_empty() {
        kept["annotations"] = annotations.into();
    }
    kept
}

fn template_of(template: &Value) -> Value {
    let mut spec = only(&template["spec"], &POD_FIELDS);
    for field in ["containers", "initContainers"] {
        let containers = items(&template["spec"][field]).iter();
        let containers = containers.map(|container| only(container, &CONTAINER_FIELDS));
        spec[field] = containers.collect();
    }
    json!({"metadata": metadata_of(&template["metadata"]), "spec": spec})
}

/// Whether the pod, or a pod of this template, would never run on a node of ours.
fn is_for_control_plane(template: &Value) -> bool {
    let spec = &template["spec"];
    let required =
        &spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let terms = items(&required["nodeSelectorTerms"]);
    let needs_role = |term: &Value| {
        items(&term["matchExpressions"]).iter().any(|it| {
            it["key"] == CONTROL_PLANE_ROLE
                && (it["operator"] == "Exists" || it["operator"] == "In")
        })
    };
    spec["nodeSelector"].get(CONTROL_PLANE_ROLE).is_some()
        || (!terms.is_empty() && terms.iter().all(needs_role))
}

/// Whether a workload that is recorded, or a kubelet, makes the pod.
fn is_made_by_others(pod: &Value) -> bool {
    let owner = &pod["metadata"]["ownerReferences"][0];
    let has_hash = pod["metadata"]["labels"].get("pod-template-hash").is_some();
    match (text(&owner["apiVersion"]), text(&owner["kind"])) {
        (Some("apps/v1"), Some("ReplicaSet")) => has_hash,
        (Some("apps/v1"), Some("DaemonSet" | "StatefulSet")) | (Some("v1"), Some("Node")) => true,
        _ => false,
    }
}

/// The object as a timeline has it, or `None` if it has no place there. Any pod without a recorded
/// workload becomes a Job of its own, which runs for as long as the pod did.
fn as_recorded(kind: Kind, object: &Value) -> Option<Value> {
    let spec = &object["spec"];
    let mut metadata = metadata_of(&object["metadata"]);
    let mut written_kind = kind;
    let spec = match kind {
        Kind::Pod => {
            let has_ended =
                matches!(text(&object["status"]["phase"]), Some("Succeeded" | "Failed"));
            // It is recorded from the moment that its gates are lifted.
            let is_gated = !items(&spec["schedulingGates"]).is_empty();
            if has_ended || is_gated || is_made_by_others(object) || is_for_control_plane(object) {
                return None;
            }
            written_kind = Kind::Job;
            metadata = Value::Object(Map::new());
            json!({"template": template_of(object)})
        }
        Kind::DaemonSet | Kind::Deployment | Kind::StatefulSet => {
            if is_for_control_plane(&spec["template"]) {
                return None;
            }
            let mut kept = only(spec, &["paused", "replicas", "selector", "strategy"]);
            kept["template"] = template_of(&spec["template"]);
            // A rollout shows as a new revision, though nothing else of it is kept.
            let revision = digest(spec["template"].to_string().as_bytes());
            kept["template"]["metadata"]["annotations"]["revision"] =
                format!("{:04x}", revision >> 48).into();
            kept
        }
        Kind::Namespace => Value::Object(Map::new()),
        _ => spec.clone(),
    };
    let key = key_of_kind(kind, object);
    metadata["name"] = key.name().into();
    if kind.is_namespaced() {
        metadata["namespace"] = key.namespace().into();
    }
    let api_version = written_kind.api_version();
    Some(
        json!({"apiVersion": api_version, "kind": written_kind.name(), "metadata": metadata, "spec": spec}),
    )
}

/// The items of a list lack their kind.
fn key_of_kind(kind: Kind, object: &Value) -> NamespacedName {
    let metadata = only(&object["metadata"], &["name", "namespace"]);
    key_of(&json!({"apiVersion": kind.api_version(), "kind": kind.name(), "metadata": metadata}))
}

impl Recording {
    pub fn new(started: Timestamp) -> Self {
        Self { started, objects: BTreeMap::new(), steps: Vec::new() }
    }

    fn second(&self, now: Timestamp) -> u64 {
        Duration::try_from(now.duration_since(self.started)).unwrap_or_default().as_secs()
    }

    pub fn apply(&mut self, kind: Kind, object: &Value, now: Timestamp) {
        let Some(recorded) = as_recorded(kind, object) else {
            return self.delete(kind, object, now);
        };
        let key = (kind, key_of_kind(kind, object));
        let running_since =
            (kind == Kind::Pod && object["status"]["phase"] == "Running").then_some(now);
        match self.objects.get_mut(&key) {
            Some(known) if kind == Kind::Pod => {
                known.running_since = known.running_since.or(running_since);
            }
            Some(known) if known.object == recorded => {}
            _ => {
                let step = self.steps.len();
                self.steps.push(json!({"at": self.second(now), "apply": recorded}));
                self.objects.insert(key, Recorded { object: recorded, step, running_since });
            }
        }
    }

    pub fn delete(&mut self, kind: Kind, object: &Value, now: Timestamp) {
        self.remove(&(kind, key_of_kind(kind, object)), now);
    }

    /// Takes all objects of a kind. Any other that was known is gone.
    pub fn replace(&mut self, kind: Kind, objects: &[Value], now: Timestamp) {
        let mut gone: BTreeMap<_, _> = self
            .objects
            .keys()
            .filter(|key| key.0 == kind)
            .map(|key| (key.1.clone(), key.clone()))
            .collect();
        for object in objects {
            gone.remove(&key_of_kind(kind, object));
            self.apply(kind, object, now);
        }
        for key in gone.values() {
            self.remove(key, now);
        }
    }

    fn remove(&mut self, key: &(Kind, NamespacedName), now: Timestamp) {
        let Some(Recorded { object, step, running_since }) = self.objects.remove(key) else {
            return;
        };
        if let Some(since) = running_since {
            let seconds = now.duration_since(since).as_secs().max(1);
            let metadata = &mut self.steps[step]["apply"]["spec"]["template"]["metadata"];
            metadata["annotations"][RUNS_FOR] = seconds.to_string().into();
            return;
        }
        let mut name = only(&object, &["apiVersion", "kind"]);
        name["metadata"] = only(&object["metadata"], &["name", "namespace"]);
        self.steps.push(json!({"at": self.second(now), "delete": name}));
    }

    /// The timeline. What the first `initial` steps apply becomes its setup.
    pub fn finish(self, initial: usize, now: Timestamp) -> Value {
        let seconds = self.second(now).max(1);
        let mut steps = Vec::new();
        let mut setup = Vec::new();
        for (at, mut step) in self.steps.into_iter().enumerate() {
            if at < initial && step["apply"].is_object() {
                setup.push(step["apply"].take());
            } else {
                steps.push(step);
            }
        }
        json!({"seconds": seconds, "setup": setup, "steps": steps})
    }

    pub fn steps(&self) -> usize {
        self.steps.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{replay::Timeline, wall_at};

    fn at(second: u64) -> Timestamp {
        wall_at(Duration::from_secs(second))
    }

    fn template() -> Value {
        let container = json!({
            "name": "main", "image": "secret-image", "args": ["--password=secret"],
            "env": [{"name": "TOKEN", "value": "secret"}], "resources": {"requests": {"cpu": "1"}},
        });
        json!({"metadata": {"annotations": {"vault": "secret"}}, "spec": {"containers": [container]}})
    }

    fn pod(name: &str, phase: &str) -> Value {
        let mut pod = template();
        pod["metadata"]["name"] = name.into();
        pod["status"]["phase"] = phase.into();
        pod
    }

    #[test]
    fn a_recording_has_the_changes_and_the_run_times_and_no_secret() {
        let web = |replicas: u32| json!({"metadata": {"name": "web"}, "spec": {"replicas": replicas, "template": template()}});
        let mut replica = pod("web-1-a", "Running");
        replica["metadata"]["labels"] = json!({"pod-template-hash": "1"});
        replica["metadata"]["ownerReferences"] =
            json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet"}]);
        let mut recording = Recording::new(at(0));
        recording.replace(Kind::Deployment, &[web(2)], at(0));
        recording.replace(Kind::Pod, &[replica], at(0));
        let initial = recording.steps();
        recording.apply(Kind::Deployment, &web(2), at(5));
        recording.apply(Kind::Deployment, &web(3), at(10));
        let mut gated = pod("build", "Pending");
        gated["spec"]["schedulingGates"] = json!([{"name": "queue"}]);
        recording.apply(Kind::Pod, &gated, at(15));
        recording.apply(Kind::Pod, &pod("build", "Pending"), at(20));
        recording.apply(Kind::Pod, &pod("never", "Pending"), at(30));
        recording.apply(Kind::Pod, &pod("build", "Running"), at(200));
        recording.apply(Kind::Pod, &pod("build", "Succeeded"), at(260));
        recording.delete(Kind::Pod, &pod("never", "Pending"), at(270));
        recording.replace(Kind::Deployment, &[], at(280));
        let timeline = recording.finish(initial, at(300));

        assert!(!timeline.to_string().contains("secret"), "{timeline}");
        assert_eq!(items(&timeline["setup"]).len(), 1);
        let summary = |step: &Value| {
            let verb = if step["apply"].is_null() { "delete" } else { "apply" };
            let runs_for = &step[verb]["spec"]["template"]["metadata"]["annotations"][RUNS_FOR];
            let name = key_of(&step[verb]);
            format!("{} {verb} {} {}", step["at"], name.name(), text(runs_for).unwrap_or("-"))
        };
        let steps: Vec<_> = items(&timeline["steps"]).iter().map(summary).collect();
        let wanted = [
            "10 apply web -",
            "20 apply build 60",
            "30 apply never -",
            "270 delete never -",
            "280 delete web -",
        ];
        assert_eq!(steps, wanted);
        assert!(Timeline::read("recorded", timeline.to_string().as_bytes()).is_ok());
    }
}
