//! CAPZ and the cloud behind it, in real time: VMs that boot, or are refused.

use std::{collections::BTreeMap, time::Instant};

use karpenter_capi_core::capi::inventory::text;
use karpenter_capi_simulator::{
    Capz, CloudSettings, Provisioning, VmRequest, kubelet, objects::name,
};
use serde_json::{Value, json};

use super::{Snapshot, Write, has_finalizer, is_deleting, patch, patch_status, toggle_finalizer};
use crate::demo::setup::cloud_config_secret;

const FINALIZER: &str = "azuremachine.infrastructure.cluster.x-k8s.io";

fn provider_id(name: &str) -> String {
    format!(
        "azure:///subscriptions/0/resourceGroups/simulated/providers/\
         Microsoft.Compute/virtualMachines/{name}"
    )
}

fn warning_event(kind: &str, azure_machine: &Value, message: &str) -> Value {
    let metadata = &azure_machine["metadata"];
    json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": "capz-"},
        "involvedObject": {
            "kind": kind,
            "namespace": metadata["namespace"],
            "name": metadata["name"],
            "uid": metadata["uid"],
        },
        "type": "Warning",
        "reason": "ReconcileError",
        "message": message,
    })
}

/// Returns the write that brings the AzureMachine's status up to date, if it is not.
fn report<'a>(
    snapshot: &Snapshot<'a>,
    azure_machine: &Value,
    provisioning: &Provisioning,
) -> Option<Write<'a>> {
    let management = snapshot.management;
    let kind = snapshot.kinds.machine;
    let status = provisioning.status()?;
    let shown = &azure_machine["status"];
    let headline = |status: &Value| {
        let condition = &status["conditions"][0];
        [&condition["type"], &condition["reason"]].map(Value::clone)
    };
    let has_field = |field| status[field].is_null() || status[field] == shown[field];
    if headline(&status) == headline(shown)
        && ["ready", "vmState", "failureReason"].into_iter().all(has_field)
    {
        return None;
    }
    let event = provisioning.warning().map(|message| warning_event(kind, azure_machine, message));
    let write = patch_status(management, kind, azure_machine, status);
    Some(Box::pin(async move {
        if let Some(event) = event {
            management.create(&event).await?;
        }
        write.await
    }))
}

struct Vm {
    /// A kubelet registers once: a Node that was deleted does not come back.
    has_joined: bool,
}

pub struct Cloud {
    pub settings: CloudSettings,
    /// Every VM that was ever started.
    pub started: Vec<String>,
    /// Every request that was refused, by its machine's name.
    pub refused: BTreeMap<String, VmRequest>,
    vms: BTreeMap<String, Vm>,
    capz: Capz,
    since: Instant,
}

impl Cloud {
    pub(super) fn new(settings: CloudSettings) -> Self {
        Self {
            capz: Capz::new(settings.seed),
            since: Instant::now(),
            settings,
            started: Vec::new(),
            refused: BTreeMap::new(),
            vms: BTreeMap::new(),
        }
    }

    pub fn running(&self) -> usize {
        self.vms.len()
    }

    /// Each kubelet registers again if its Node is missing.
    pub fn restart_kubelets(&mut self) {
        for vm in self.vms.values_mut() {
            vm.has_joined = false;
        }
    }

    pub(super) fn writes<'a>(&mut self, snapshot: &Snapshot<'a>) -> Vec<Write<'a>> {
        let mut queue: Vec<_> = snapshot.infrastructure.values().collect();
        queue.sort_by_key(|azure_machine| text(&azure_machine["metadata"]["creationTimestamp"]));
        queue
            .into_iter()
            .filter_map(|azure_machine| self.next_write(snapshot, azure_machine))
            .collect()
    }

    fn next_write<'a>(
        &mut self,
        snapshot: &Snapshot<'a>,
        azure_machine: &Value,
    ) -> Option<Write<'a>> {
        let management = snapshot.management;
        let kind = snapshot.kinds.machine;
        let name = name(azure_machine);
        let now = self.since.elapsed();
        // Like CAPZ, this does nothing for an AzureMachine without its Machine, not even delete the
        // VM.
        let machine = snapshot
            .machines
            .get(text(&azure_machine["metadata"]["ownerReferences"][0]["name"])?)?;
        if is_deleting(azure_machine) {
            if let Some(deleting) = self.capz.delete(&self.settings, now, name) {
                return report(snapshot, azure_machine, &deleting);
            }
            self.vms.remove(name);
            if !has_finalizer(azure_machine, FINALIZER) {
                return None;
            }
            return Some(toggle_finalizer(management, kind, azure_machine, FINALIZER));
        }
        if !has_finalizer(azure_machine, FINALIZER) {
            return Some(toggle_finalizer(management, kind, azure_machine, FINALIZER));
        }
        let is_clone =
            azure_machine["metadata"]["annotations"]["cluster.x-k8s.io/cloned-from-groupkind"]
                .is_string();
        if !is_clone && !snapshot.secrets.contains_key(&format!("{name}-azure-json")) {
            let secret = cloud_config_secret(name);
            return Some(Box::pin(async move { management.create(&secret).await }));
        }
        let has_bootstrap_data = text(&machine["spec"]["bootstrap"]["dataSecretName"]).is_some();
        if !has_bootstrap_data {
            return None;
        }
        let config =
            snapshot.configs.get(text(&machine["spec"]["bootstrap"]["configRef"]["name"])?)?;

        let provisioning = self.capz.reconcile(&self.settings, now, machine, azure_machine);
        if provisioning.has_failed() {
            self.refused.insert(name.into(), provisioning.request.clone());
        }
        let id = provider_id(name);
        if let Some(boots_at) = provisioning.boots_at() {
            let vm = self.vms.entry(name.into()).or_insert_with(|| {
                self.started.push(name.into());
                Vm { has_joined: false }
            });
            vm.has_joined |= snapshot.nodes.contains_key(name);
            if !vm.has_joined
                && self.settings.nodes_join
                && now + self.settings.node_lead >= boots_at
            {
                let node = kubelet::node(machine, azure_machine, config, &id, &self.settings)?;
                return Some(self.register(snapshot, node));
            }
        }
        if provisioning.is_ready() && azure_machine["spec"]["providerID"].is_null() {
            let change = json!({"spec": {"providerID": id}});
            return Some(patch(management, kind, azure_machine, change));
        }
        // A test may report a loss in the status of a machine that is ready.
        if azure_machine["status"]["ready"] == true
            && azure_machine["status"]["vmState"] != "Creating"
        {
            return None;
        }
        report(snapshot, azure_machine, &provisioning)
    }

    fn register<'a>(&self, snapshot: &Snapshot<'a>, node: Value) -> Write<'a> {
        let workload = snapshot.workload;
        let settings = self.settings.clone();
        Box::pin(async move {
            let node = workload.create(&node).await?;
            if let Some(pod) = kubelet::mirror_pod(&node, &settings) {
                workload.create(&pod).await?;
            }
            if let Some(slice) = kubelet::resource_slice(&node) {
                workload.create(&slice).await?;
            }
            Ok(node)
        })
    }
}
