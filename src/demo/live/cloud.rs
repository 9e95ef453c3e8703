//! CAPZ and the cloud behind it: a queue of VMs that boot, or are refused.

use std::{collections::BTreeMap, time::Instant};

use karpenter_capi_core::capi::inventory::text;
use karpenter_capi_simulator::{CloudSettings, Denial, VmRequest, kubelet, objects::name};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::{Snapshot, Write, has_finalizer, is_deleting, patch, patch_status, toggle_finalizer};
use crate::demo::setup::cloud_config_secret;

const FINALIZER: &str = "azuremachine.infrastructure.cluster.x-k8s.io";

fn vm_condition(type_: &str, reason: &str, message: &str) -> Value {
    let since = karpenter_capi_core::api::condition::stored_time(jiff::Timestamp::now());
    json!({
        "conditions": [{
            "type": type_,
            "status": "False",
            "reason": reason,
            "message": message,
            "lastTransitionTime": since,
        }],
    })
}

fn provider_id(name: &str) -> String {
    format!(
        "azure:///subscriptions/0/resourceGroups/simulated/providers/\
         Microsoft.Compute/virtualMachines/{name}"
    )
}

/// Reports a refusal as CAPZ does: in a condition, or else in an Event and the VM's state.
fn report<'a>(snapshot: &Snapshot<'a>, azure_machine: &Value, denial: Denial) -> Write<'a> {
    let management = snapshot.management;
    let kind = snapshot.kinds.machine;
    if let Some(type_) = denial.condition {
        let status = vm_condition(type_, "Failed", &denial.error);
        return patch_status(management, kind, azure_machine, status);
    }
    let metadata = &azure_machine["metadata"];
    let event = json!({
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
        "message": denial.error,
    });
    let name = name(azure_machine).to_string();
    let id = json!({"spec": {"providerID": provider_id(&name)}});
    let status = json!({"ready": true, "vmState": "Failed"});
    Box::pin(async move {
        management.create(&event).await?;
        management.patch(kind, &name, id).await?;
        management.patch_status(kind, &name, status).await
    })
}

struct Vm {
    request: VmRequest,
    ready_at: Instant,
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
    random: ChaCha8Rng,
}

impl Cloud {
    pub(super) fn new(settings: CloudSettings) -> Self {
        Self {
            random: ChaCha8Rng::seed_from_u64(settings.seed),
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
        let now = Instant::now();
        // Like CAPZ, this does nothing for an AzureMachine without its Machine, not even delete the
        // VM.
        let machine = snapshot
            .machines
            .get(text(&azure_machine["metadata"]["ownerReferences"][0]["name"])?)?;
        if is_deleting(azure_machine) {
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

        if !self.vms.contains_key(name) {
            let booting = self.vms.values().filter(|vm| now < vm.ready_at).count();
            if self.refused.contains_key(name) || booting >= self.settings.concurrency {
                return None;
            }
            let request = VmRequest::of(machine, azure_machine);
            if let Some(denial) =
                self.settings.denial(&request, self.vms.values().map(|vm| &vm.request))
            {
                self.refused.insert(name.into(), request);
                return Some(report(snapshot, azure_machine, denial));
            }
            let ready_at = now + self.random.random_range(self.settings.boot_time.clone());
            self.vms.insert(name.into(), Vm { request, ready_at, has_joined: false });
            self.started.push(name.into());
            let status = vm_condition("VMRunning", "Creating", "");
            return Some(patch_status(management, kind, azure_machine, status));
        }
        let vm = self.vms.get_mut(name)?;
        let id = provider_id(name);
        vm.has_joined |= snapshot.nodes.contains_key(name);
        if !vm.has_joined
            && self.settings.nodes_join
            && now + self.settings.node_lead >= vm.ready_at
        {
            let workload = snapshot.workload;
            let node = kubelet::node(machine, azure_machine, config, &id, &self.settings)?;
            return Some(Box::pin(async move { workload.create(&node).await }));
        }
        if now < vm.ready_at {
            return None;
        }
        if azure_machine["spec"]["providerID"].is_null() {
            return Some(patch(
                management,
                kind,
                azure_machine,
                json!({"spec": {"providerID": id}}),
            ));
        }
        if azure_machine["status"]["ready"] != true {
            let status = json!({"ready": true, "vmState": "Succeeded", "conditions": null});
            return Some(patch_status(management, kind, azure_machine, status));
        }
        None
    }
}
