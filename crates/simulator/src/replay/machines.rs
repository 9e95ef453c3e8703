//! Cluster API and CAPZ, in a cloud that refuses nothing.

use std::{collections::BTreeSet, time::Duration};

use karpenter_capi_core::{
    api::condition::stored_time,
    capi::{inventory::items, machine::FINALIZER},
    model::keys,
};
use serde_json::{Value, json};

use crate::{
    Capz, CloudSettings, Provisioning, kubelet,
    machines::cluster_annotations,
    store::{Store, is_deleting},
};

pub struct Machines {
    settings: CloudSettings,
    capz: Capz,
    /// The Machines whose kubelets have registered.
    joined: BTreeSet<String>,
}

fn report(store: &mut Store, azure_machine: &Value, provisioning: &Provisioning) {
    if let Some(status) = provisioning.status() {
        store.edit(azure_machine, json!({"status": status}));
    }
}

impl Machines {
    pub fn new(settings: CloudSettings) -> Self {
        Self { capz: Capz::new(settings.seed), settings, joined: BTreeSet::new() }
    }

    /// Takes the steps that are due for one Machine, and returns when the next one is.
    pub fn reconcile(&mut self, name: &str, store: &mut Store, now: Duration) -> Option<Duration> {
        let [machine, azure_machine, config] = ["Machine", "AzureMachine", "KubeadmConfig"]
            .map(|kind| store.find(kind, "default", name));
        let machine = machine?;
        if is_deleting(&machine) {
            if let Some(deleting) = self.capz.delete(&self.settings, now, name) {
                report(store, &*azure_machine?, &deleting);
                return deleting.next_at;
            }
            self.joined.remove(name);
            for object in [azure_machine, config, store.find("Node", "", name)].iter().flatten() {
                store.remove(object);
            }
            store.edit(&machine, json!({"metadata": {"finalizers": []}}));
            return None;
        }
        if self.joined.contains(name) {
            return None;
        }
        if items(&machine["metadata"]["finalizers"]).is_empty() {
            store.edit(&machine, json!({"metadata": {"finalizers": [FINALIZER]}}));
        }
        let (azure_machine, config) = azure_machine.zip(config)?;
        store.edit(&machine, json!({"spec": {"bootstrap": {"dataSecretName": name}}}));
        let provisioning = self.capz.reconcile(&self.settings, now, &machine, &azure_machine);
        report(store, &azure_machine, &provisioning);
        if !provisioning.is_ready() {
            return provisioning.next_at;
        }
        let id = format!("azure:///{name}");
        let mut node = kubelet::node(&machine, &azure_machine, &config, &id, &self.settings)?;
        node["status"]["conditions"][0]["lastTransitionTime"] = json!(stored_time(store.now));
        node["metadata"]["annotations"] = cluster_annotations("default");
        if let Some(taints) = node["spec"]["taints"].as_array_mut() {
            taints.retain(|taint| taint["key"] != keys::CAPI_UNINITIALIZED_TAINT);
        }
        store.create(node);
        store.edit(
            &machine,
            json!({"spec": {"providerID": id}, "status": {"nodeRef": {"name": name}}}),
        );
        self.joined.insert(name.into());
        None
    }
}
