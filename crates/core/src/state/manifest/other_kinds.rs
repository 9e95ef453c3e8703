//! Kinds that are not Kubernetes' own workloads, but that make pods or say how many there are.

use std::collections::BTreeMap;

use serde_json::Value;

use super::expand::WorkloadKey;
use crate::{
    api::kind::GroupKind,
    capi::inventory::{items, text},
    model::{brief_list, names::NamespacedName},
};

/// Fields that suggest that an operator runs pods for the object.
const SIGNS_OF_PODS: [&str; 8] = [
    "containers",
    "podTemplate",
    "replicas",
    "instances",
    "image",
    "resources",
    "chart",
    "podSpec",
];
/// Kinds that install further manifests.
const INSTALLERS: [&str; 6] =
    ["HelmRelease", "HelmChart", "Kustomization", "Application", "ApplicationSet", "Subscription"];

/// Whether the object has a pod template and a number of pods, as an Argo Rollout does.
pub fn is_workload(kind: &GroupKind, object: &Value) -> bool {
    let spec = &object["spec"];
    let has_count = spec["replicas"].is_u64()
        || spec["replicas"].is_null() && (spec["selector"].is_object() || kind.kind == "DaemonSet");
    has_count && !items(&spec["template"]["spec"]["containers"]).is_empty()
}

/// The workload that the object scales, and the fewest pods that it leaves that workload.
pub fn minimum_scale(kind: &GroupKind, object: &Value) -> Option<(WorkloadKey, u32)> {
    let spec = &object["spec"];
    let (target, minimum, default) = match (kind.group.as_str(), kind.kind.as_str()) {
        ("autoscaling", "HorizontalPodAutoscaler") => (&spec["scaleTargetRef"], "minReplicas", 1),
        ("keda.sh", "ScaledObject") => (&spec["scaleTargetRef"], "minReplicaCount", 0),
        // Such a Rollout takes its template from a Deployment, which is usually scaled to zero.
        ("argoproj.io", "Rollout") => (&spec["workloadRef"], "replicas", 1),
        _ => return None,
    };
    let namespace = text(&object["metadata"]["namespace"]).unwrap_or("default");
    let name = NamespacedName::new(namespace, text(&target["name"])?);
    let target_kind = text(&target["kind"]).unwrap_or("Deployment");
    let minimum = spec[minimum].as_u64().unwrap_or(default).try_into().unwrap_or(u32::MAX);
    Some(((target_kind.into(), name), minimum))
}

fn has_sign_of_pods(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields
            .iter()
            .any(|(name, field)| SIGNS_OF_PODS.contains(&name.as_str()) || has_sign_of_pods(field)),
        Value::Array(items) => items.iter().any(has_sign_of_pods),
        _ => false,
    }
}

/// The names of the skipped objects that may run pods, by kind.
#[derive(Default)]
pub struct Skipped(BTreeMap<GroupKind, Vec<String>>);

impl Skipped {
    pub fn note(&mut self, kind: &GroupKind, object: &Value) {
        // Kubernetes' own kinds that run pods are all counted, and a policy only talks about pods.
        let is_custom = kind.group.contains('.') && !kind.group.ends_with(".k8s.io");
        let may_run_pods = !kind.kind.ends_with("Policy")
            && (INSTALLERS.contains(&kind.kind.as_str()) || has_sign_of_pods(&object["spec"]));
        if is_custom && may_run_pods {
            let name = text(&object["metadata"]["name"]).unwrap_or("one without a name");
            self.0.entry(kind.clone()).or_default().push(name.into());
        }
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(kind, names)| {
            format!(
                "{kind} {} may run pods that are not counted; add the pods or workloads that it makes",
                brief_list(names)
            )
        })
    }
}
