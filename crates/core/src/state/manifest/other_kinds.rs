//! Kinds that are not Kubernetes' own workloads, but that make pods or say how many there are.

use std::collections::BTreeMap;

use serde_json::Value;

use super::expand::WorkloadKey;
use crate::{
    api::kind::GroupKind,
    capi::inventory::{items, text},
    model::{brief_list, names::NamespacedName},
};

/// Common API groups none of whose kinds runs a pod.
const GROUPS_WITHOUT_PODS: [&str; 15] = [
    "bitnami.com",
    "cert-manager.io",
    "cilium.io",
    "external-secrets.io",
    "gatekeeper.sh",
    "k8s.io",
    "karpenter.sh",
    "kyverno.io",
    "networking.istio.io",
    "projectcalico.org",
    "route.openshift.io",
    "secrets-store.csi.x-k8s.io",
    "security.istio.io",
    "source.toolkit.fluxcd.io",
    "traefik.io",
];
/// So do kinds whose names end like this, in any group.
const KINDS_WITHOUT_PODS: [&str; 7] =
    ["Policy", "Monitor", "Rule", "Config", "Class", "Secret", "Authentication"];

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

/// The names of the skipped objects that may run pods, by kind.
#[derive(Default)]
pub struct Skipped(BTreeMap<GroupKind, Vec<String>>);

impl Skipped {
    pub fn note(&mut self, kind: &GroupKind, object: &Value) {
        let is_in = |group| kind.group == group || kind.group.ends_with(&format!(".{group}"));
        // Kubernetes' own kinds that run pods are all counted. Any operator's kind may run some.
        let is_harmless = !kind.group.contains('.')
            || GROUPS_WITHOUT_PODS.into_iter().any(is_in)
            || KINDS_WITHOUT_PODS
                .iter()
                .any(|end| kind.kind.ends_with(end) && kind.kind != "DeploymentConfig");
        if !is_harmless {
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
