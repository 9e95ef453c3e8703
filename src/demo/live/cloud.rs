//! CAPZ and the cloud behind it: a queue of VMs that boot, or are refused.

use std::{collections::BTreeMap, time::Instant};

use karpenter_capi_core::capi::inventory::text;
use karpenter_capi_simulator::{Conditions, Denial, Order, kubelet, objects::name};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::{Move, World, holds, is_deleting, patch, patch_status, toggle_finalizer};
use crate::demo::stage::cloud_config_secret;

const FINALIZER: &str = "azuremachine.infrastructure.cluster.x-k8s.io";

fn vm_condition(type_: &str, reason: &str, message: &str) -> Value {
    let since = karpenter_capi_core::api::condition::stored_time(jiff::Timestamp::now());
    json!({"conditions": [{"type": type_, "status": "False", "reason": reason, "message": message, "lastTransitionTime": since}]})
}

fn provider_id(name: &str) -> String {
    format!(
        "azure:///subscriptions/0/resourceGroups/simulated/providers/Microsoft.Compute/virtualMachines/{name}"
    )
}

fn report<'a>(
    world: &World<'a>,
    azure_machine: &Value,
    Denial { condition, error }: Denial,
) -> Move<'a> {
    let (management, kind) = (world.management, world.kinds.machine);
    if let Some(type_) = condition {
        return patch_status(
            management,
            kind,
            azure_machine,
            vm_condition(type_, "Failed", &error),
        );
    }
    let metadata = &azure_machine["metadata"];
    let subject = json!({"kind": kind, "namespace": metadata["namespace"], "name": metadata["name"], "uid": metadata["uid"]});
    let event = json!({
        "apiVersion": "v1", "kind": "Event", "metadata": {"generateName": "capz-"},
        "involvedObject": subject, "type": "Warning", "reason": "ReconcileError", "message": error,
    });
    let id = json!({"spec": {"providerID": provider_id(name(azure_machine))}});
    let (name, status) =
        (name(azure_machine).to_string(), json!({"ready": true, "vmState": "Failed"}));
    Box::pin(async move {
        management.create(&event).await?;
        management.patch(kind, &name, id).await?;
        management.patch_status(kind, &name, status).await
    })
}

struct Vm {
    order: Order,
    ready_at: Instant,
    /// A kubelet registers once: a Node that was deleted does not come back.
    has_joined: bool,
}

pub struct Cloud {
    pub conditions: Conditions,
    /// Every VM that was ever started.
    pub started: Vec<String>,
    /// Every order that was refused, by its machine's name.
    pub refused: BTreeMap<String, Order>,
    vms: BTreeMap<String, Vm>,
    random: ChaCha8Rng,
}

impl Cloud {
    pub(super) fn new(conditions: Conditions) -> Self {
        Self {
            random: ChaCha8Rng::seed_from_u64(conditions.seed),
            conditions,
            started: Vec::new(),
            refused: BTreeMap::new(),
            vms: BTreeMap::new(),
        }
    }

    pub fn running(&self) -> usize {
        self.vms.len()
    }

    /// Each registers again if its Node is missing.
    pub fn restart_kubelets(&mut self) {
        self.vms.values_mut().for_each(|vm| vm.has_joined = false);
    }

    pub(super) fn moves<'a>(&mut self, world: &World<'a>) -> Vec<Move<'a>> {
        let mut queue: Vec<_> = world.infrastructure.values().collect();
        queue.sort_by_key(|azure_machine| text(&azure_machine["metadata"]["creationTimestamp"]));
        queue.into_iter().filter_map(|azure_machine| self.next_move(world, azure_machine)).collect()
    }

    fn next_move<'a>(&mut self, world: &World<'a>, azure_machine: &Value) -> Option<Move<'a>> {
        let (management, kind, name, now) =
            (world.management, world.kinds.machine, name(azure_machine), Instant::now());
        // Like CAPZ, it does nothing for an AzureMachine without its Machine, not even delete the VM.
        let machine =
            world.machines.get(text(&azure_machine["metadata"]["ownerReferences"][0]["name"])?)?;
        if is_deleting(azure_machine) {
            self.vms.remove(name);
            return holds(azure_machine, FINALIZER)
                .then(|| toggle_finalizer(management, kind, azure_machine, FINALIZER));
        }
        if !holds(azure_machine, FINALIZER) {
            return Some(toggle_finalizer(management, kind, azure_machine, FINALIZER));
        }
        let is_clone =
            azure_machine["metadata"]["annotations"]["cluster.x-k8s.io/cloned-from-groupkind"]
                .is_string();
        if !is_clone && !world.secrets.contains_key(&format!("{name}-azure-json")) {
            let secret = cloud_config_secret(name);
            return Some(Box::pin(async move { management.create(&secret).await }));
        }
        text(&machine["spec"]["bootstrap"]["dataSecretName"])?;
        let config =
            world.configs.get(text(&machine["spec"]["bootstrap"]["configRef"]["name"])?)?;

        if !self.vms.contains_key(name) {
            if self.refused.contains_key(name)
                || self.vms.values().filter(|vm| now < vm.ready_at).count()
                    >= self.conditions.concurrency
            {
                return None;
            }
            let order = Order::of(machine, azure_machine);
            if let Some(denial) =
                self.conditions.denial(&order, self.vms.values().map(|vm| &vm.order))
            {
                self.refused.insert(name.into(), order);
                return Some(report(world, azure_machine, denial));
            }
            let ready_at = now + self.random.random_range(self.conditions.boot_time.clone());
            self.vms.insert(name.into(), Vm { order, ready_at, has_joined: false });
            self.started.push(name.into());
            return Some(patch_status(
                management,
                kind,
                azure_machine,
                vm_condition("VMRunning", "Creating", ""),
            ));
        }
        let vm = self.vms.get_mut(name)?;
        let id = provider_id(name);
        vm.has_joined |= world.nodes.contains_key(name);
        if !vm.has_joined
            && self.conditions.nodes_join
            && now + self.conditions.node_lead >= vm.ready_at
        {
            let (workload, node) = (
                world.workload,
                kubelet::node(machine, azure_machine, config, &id, &self.conditions)?,
            );
            return Some(Box::pin(async move { workload.create(&node).await }));
        }
        match (
            azure_machine["spec"]["providerID"].is_null(),
            azure_machine["status"]["ready"] == true,
        ) {
            _ if now < vm.ready_at => None,
            (true, _) => {
                Some(patch(management, kind, azure_machine, json!({"spec": {"providerID": id}})))
            }
            (false, false) => Some(patch_status(
                management,
                kind,
                azure_machine,
                json!({"ready": true, "vmState": "Succeeded", "conditions": null}),
            )),
            (false, true) => None,
        }
    }
}
