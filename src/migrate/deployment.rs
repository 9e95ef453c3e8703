//! When a MachineDeployment may be shrunk, by whom, and by how much.

use std::collections::BTreeSet;

use karpenter_capi_core::{
    api::meta::Meta,
    capi::{
        cluster::condition,
        inventory::{Document, items, text},
        machine::Machine,
    },
    model::{Text, brief_list, keys},
};
use karpenter_capi_engine::migration::is_marked;
use serde_json::{Value, json};

/// A MachineDeployment and its Machines, as they were just read.
pub struct Deployment {
    pub document: Document,
    /// `metadata.managedFields`.
    pub managed_fields: Value,
    pub machines: Vec<Machine>,
}

/// What would put `spec.replicas` back if we changed it.
#[derive(Debug, PartialEq)]
pub enum Holder {
    /// This is the name of the entry in the Cluster's topology.
    Topology(Text),
    GitOps(&'static str),
}

#[derive(Debug, PartialEq)]
pub enum Scaling {
    /// It has no Machine left.
    Done,
    Nothing,
    /// This patch lowers the count by one.
    Lower(Value),
    /// The operator has to make this change.
    Commit(String),
}

impl Deployment {
    fn metadata(&self) -> &Meta {
        &self.document.metadata
    }

    pub fn name(&self) -> &Text {
        &self.metadata().name
    }

    pub fn replicas(&self) -> usize {
        self.document.spec["replicas"].as_u64().unwrap_or(1) as usize
    }

    pub fn live_machines(&self) -> impl Iterator<Item = &Machine> {
        self.machines.iter().filter(|machine| !machine.metadata.is_deleting())
    }

    /// Whether Cluster API has caught up with `spec.replicas`. Until then, there is no telling which
    /// Machine a further change would take.
    pub fn is_settled(&self) -> bool {
        self.live_machines().count() == self.replicas()
    }

    /// The field managers that own `spec.replicas`.
    pub fn managers(&self) -> Vec<&str> {
        let entries = items(&self.managed_fields).iter();
        let owning = entries.filter(|it| it["fieldsV1"]["f:spec"].get("f:replicas").is_some());
        owning.filter_map(|entry| text(&entry["manager"])).collect()
    }

    /// Fails unless lowering the count is sure to take the Machine that we mark.
    pub fn check(&self) -> Result<(), String> {
        let name = self.name();
        if self.document.spec["paused"] == true
            || self.metadata().annotations.contains(keys::PAUSED)
        {
            return Err(format!("MachineDeployment {name} is paused; unpause it"));
        }
        let sets: BTreeSet<_> =
            self.live_machines().map(|it| it.metadata.labels.get(keys::SET_NAME)).collect();
        let status = &self.document.status;
        let lists = [&status["conditions"], &status["v1beta2"]["conditions"]];
        if sets.len() > 1 || lists.iter().any(|it| condition(it, "RollingOut")["status"] == "True")
        {
            return Err(format!(
                "MachineDeployment {name} is rolling out; wait until that has finished"
            ));
        }
        let others = self.live_machines().filter(|it| !is_marked(it)).map(|it| &it.metadata);
        let rivals = others.filter(|it| it.annotations.contains(keys::DELETE_MACHINE));
        let rivals = brief_list(rivals.map(|it| &it.name));
        if !rivals.is_empty() {
            return Err(format!(
                "Cluster API would delete Machine {rivals} in place of a drained one; remove its \
                 annotation {}",
                keys::DELETE_MACHINE
            ));
        }
        Ok(())
    }

    pub fn holder(&self, cluster: &Document) -> Option<Holder> {
        let Meta { labels, annotations, .. } = self.metadata();
        if let Some(entry) = labels.get(keys::TOPOLOGY_DEPLOYMENT_NAME) {
            let entries = items(&cluster.spec["topology"]["workers"]["machineDeployments"]);
            let is_held =
                entries.iter().any(|it| it["name"] == entry.as_str() && it["replicas"].is_number());
            return is_held.then(|| Holder::Topology(entry.clone()));
        }
        let is_managed_by = |prefix: &str| self.managers().iter().any(|it| it.starts_with(prefix));
        // Argo CD applies as kubectl does, and owns the field only until someone else sets it.
        let applied = annotations.value("kubectl.kubernetes.io/last-applied-configuration");
        let applied: Value =
            applied.and_then(|it| serde_json::from_str(it).ok()).unwrap_or_default();
        let is_tracked = annotations
            .keys()
            .chain(labels.keys())
            .any(|it| keys::in_domain(it, "argocd.argoproj.io"));
        let is_suspended =
            annotations.value("kustomize.toolkit.fluxcd.io/reconcile") == Some("disabled");
        if is_managed_by("argocd") || is_tracked && applied["spec"]["replicas"].is_number() {
            Some(Holder::GitOps("Argo CD"))
        } else if is_managed_by("kustomize-controller") && !is_suspended
            || is_managed_by("helm-controller")
        {
            Some(Holder::GitOps("Flux"))
        } else {
            None
        }
    }

    /// Where the count has to be changed.
    pub fn field(&self, holder: &Holder) -> String {
        match holder {
            Holder::Topology(entry) => format!(
                "replicas of the entry {entry} in the Cluster's spec.topology.workers.machineDeployments"
            ),
            Holder::GitOps(tool) => {
                format!("spec.replicas of MachineDeployment {}, which {tool} holds,", self.name())
            }
        }
    }

    pub fn replicas_before(&self) -> Option<usize> {
        self.metadata().annotations.value(keys::REPLICAS_BEFORE)?.parse().ok()
    }

    /// The patch fails if the MachineDeployment has changed since it was read.
    pub fn scaling_to(&self, replicas: usize, before: Option<usize>) -> Value {
        let annotations = json!({keys::REPLICAS_BEFORE: before.map(|it| it.to_string())});
        let metadata = json!({"resourceVersion": self.metadata().resource_version, "annotations": annotations});
        json!({"metadata": metadata, "spec": {"replicas": replicas}})
    }

    pub fn next_scaling(&self, cluster: &Document) -> Scaling {
        let replicas = self.replicas();
        let marked = self.live_machines().filter(|machine| is_marked(machine)).count();
        if self.machines.is_empty() && replicas == 0 {
            return Scaling::Done;
        }
        if marked == 0 || !self.is_settled() {
            return Scaling::Nothing;
        }
        match self.holder(cluster) {
            Some(holder) => Scaling::Commit(format!(
                "change {} from {replicas} to {}, and commit that. Only emptied nodes then go",
                self.field(&holder),
                replicas - marked
            )),
            None => Scaling::Lower(
                self.scaling_to(replicas - 1, self.replicas_before().or(Some(replicas))),
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    /// Each letter is a Machine: plain, marked by us, deleting, annotated by another, or of a new set.
    fn deployment(replicas: u32, machines: &str, patch: Value) -> Deployment {
        let mut object = json!({"metadata": {"name": "md"}, "spec": {"replicas": replicas}});
        json_patch::merge(&mut object, &patch);
        let machine = |letter| {
            let metadata = match letter {
                'm' => json!({"annotations": {keys::DELETE_MACHINE: keys::MIGRATION_MARK}}),
                'd' => json!({"deletionTimestamp": "2026-01-01T00:00:00Z"}),
                'a' => json!({"name": "a", "annotations": {keys::DELETE_MACHINE: "yes"}}),
                'n' => json!({"labels": {keys::SET_NAME: "new"}}),
                _ => json!({}),
            };
            from_value::<Document>(json!({"metadata": metadata})).unwrap().into()
        };
        Deployment {
            managed_fields: object["metadata"]["managedFields"].clone(),
            document: from_value(object).unwrap(),
            machines: machines.chars().map(machine).collect(),
        }
    }

    fn owned_by(manager: &str, field: &str) -> Value {
        json!({"metadata": {"managedFields": [{"manager": manager, "fieldsV1": {"f:spec": {field: {}}}}]}})
    }

    #[test]
    fn the_count_falls_only_when_a_marked_machine_is_sure_to_go() {
        let cases = [
            (3, "ppp", None),
            (3, "mpp", Some(2)),
            (3, "mmp", Some(2)),
            (2, "mpp", None),
            (2, "dmp", Some(1)),
            (3, "dmp", None),
            (4, "mpp", None),
        ];
        for (replicas, machines, expected) in cases {
            let lowered = match deployment(replicas, machines, json!({}))
                .next_scaling(&Document::default())
            {
                Scaling::Lower(patch) => patch["spec"]["replicas"].as_u64(),
                _ => None,
            };
            assert_eq!(lowered, expected, "{replicas} {machines}");
        }
        let next = |machines| deployment(0, machines, json!({})).next_scaling(&Document::default());
        assert_eq!([next("d"), next("")], [Scaling::Nothing, Scaling::Done]);
    }

    #[test]
    fn a_count_that_is_kept_elsewhere_is_left_to_a_commit() {
        let workers =
            json!({"machineDeployments": [{"name": "held", "replicas": 3}, {"name": "free"}]});
        let cluster =
            Document { spec: json!({"topology": {"workers": workers}}), ..Document::default() };
        let entry = |name| json!({"metadata": {"labels": {keys::TOPOLOGY_DEPLOYMENT_NAME: name}}});
        let applied = |spec: &str| {
            let annotations = json!({
                "argocd.argoproj.io/tracking-id": "a",
                "kubectl.kubernetes.io/last-applied-configuration": spec,
            });
            json!({"metadata": {"annotations": annotations}})
        };
        let cases = [
            (owned_by("kustomize-controller", "f:replicas"), Some("which Flux holds, from 3 to 1")),
            (owned_by("kustomize-controller", "f:template"), None),
            (owned_by("argocd-controller", "f:replicas"), Some("Argo CD")),
            (owned_by("kubectl", "f:replicas"), None),
            (applied(r#"{"spec": {"replicas": 3}}"#), Some("Argo CD")),
            (applied(r#"{"spec": {}}"#), None),
            (entry("held"), Some("entry held in the Cluster's spec.topology")),
            (entry("free"), None),
        ];
        for (patch, expected) in cases {
            match (deployment(3, "mmp", patch.clone()).next_scaling(&cluster), expected) {
                (Scaling::Commit(advice), Some(part)) => assert!(advice.contains(part), "{advice}"),
                (Scaling::Lower(_), None) => {}
                other => panic!("{patch}: {other:?}"),
            }
        }
    }

    #[test]
    fn a_deployment_that_is_changing_is_refused() {
        let rolling = json!({"status": {"conditions": [{"type": "RollingOut", "status": "True"}]}});
        let cases = [
            ("pp", json!({"spec": {"paused": true}}), "is paused"),
            ("pp", rolling, "is rolling out"),
            ("pn", json!({}), "is rolling out"),
            ("pa", json!({}), "would delete Machine a"),
        ];
        for (machines, patch, part) in cases {
            assert!(deployment(2, machines, patch).check().unwrap_err().contains(part), "{part}");
        }
        assert_eq!(deployment(2, "mpd", json!({})).check(), Ok(()));
    }
}
