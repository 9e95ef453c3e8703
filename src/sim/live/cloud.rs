//! CAPZ and the cloud behind it: a queue of VMs that boot, or are refused.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::{Move, World, holds, is_deleting, kubelet, patch, patch_status, toggle_finalizer};
use crate::{
    api::catalog::InstanceType,
    capi::inventory::text,
    sim::{admin::name, stage::cloud_config_secret},
};

const FINALIZER: &str = "azuremachine.infrastructure.cluster.x-k8s.io";

#[derive(Clone)]
pub struct Conditions {
    /// How many VMs are being created at once.
    pub concurrency: usize,
    pub boot_time: Range<Duration>,
    /// How long before its providerID is reported a VM's Node registers.
    pub node_lead: Duration,
    pub sold_out: BTreeSet<String>,
    pub nodes_join: bool,
    pub region: String,
    /// Sizes that are as a catalog says. Any other is as the built-in facts have it.
    pub sizes: Vec<InstanceType>,
    pub seed: u64,
}

impl Default for Conditions {
    fn default() -> Self {
        let boot_time = Duration::from_millis(300)..Duration::from_millis(1500);
        Self {
            concurrency: 10,
            boot_time,
            node_lead: Duration::ZERO,
            sold_out: BTreeSet::new(),
            nodes_join: true,
            region: "westeurope".into(),
            sizes: Vec::new(),
            seed: 0,
        }
    }
}

struct Vm {
    ready_at: Instant,
    /// A kubelet registers once: a Node that was deleted does not come back.
    has_joined: bool,
}

pub struct Cloud {
    pub conditions: Conditions,
    /// Every VM that was ever started.
    pub started: Vec<String>,
    vms: BTreeMap<String, Vm>,
    random: ChaCha8Rng,
}

impl Cloud {
    pub(super) fn new(conditions: Conditions) -> Self {
        Self {
            random: ChaCha8Rng::seed_from_u64(conditions.seed),
            conditions,
            started: Vec::new(),
            vms: BTreeMap::new(),
        }
    }

    pub fn running(&self) -> usize {
        self.vms.len()
    }

    pub(super) fn moves<'a>(&mut self, world: &World<'a>) -> Vec<Move<'a>> {
        let mut queue: Vec<_> = world.azure_machines.values().collect();
        queue.sort_by_key(|azure_machine| text(&azure_machine["metadata"]["creationTimestamp"]));
        queue.into_iter().filter_map(|azure_machine| self.next_move(world, azure_machine)).collect()
    }

    fn next_move<'a>(&mut self, world: &World<'a>, azure_machine: &Value) -> Option<Move<'a>> {
        let (management, name, now) = (world.management, name(azure_machine), Instant::now());
        // Like CAPZ, it does nothing for an AzureMachine without its Machine, not even delete the VM.
        let machine = world.machines.get(text(&azure_machine["metadata"]["ownerReferences"][0]["name"])?)?;
        if is_deleting(azure_machine) {
            self.vms.remove(name);
            return holds(azure_machine, FINALIZER)
                .then(|| toggle_finalizer(management, "AzureMachine", azure_machine, FINALIZER));
        }
        if !holds(azure_machine, FINALIZER) {
            return Some(toggle_finalizer(management, "AzureMachine", azure_machine, FINALIZER));
        }
        let is_clone = azure_machine["metadata"]["annotations"]["cluster.x-k8s.io/cloned-from-groupkind"].is_string();
        if !is_clone && !world.secrets.contains_key(&format!("{name}-azure-json")) {
            let secret = cloud_config_secret(name);
            return Some(Box::pin(async move { management.create(&secret).await }));
        }
        text(&machine["spec"]["bootstrap"]["dataSecretName"])?;
        let config = world.configs.get(text(&machine["spec"]["bootstrap"]["configRef"]["name"])?)?;

        if !self.vms.contains_key(name) {
            let size = text(&azure_machine["spec"]["vmSize"])?;
            if self.conditions.sold_out.contains(size) {
                let message =
                    format!("virtualmachine failed to create or update. err: ERROR CODE: SkuNotAvailable ({size})");
                let since = crate::api::condition::stored_time(jiff::Timestamp::now());
                let failed = json!({"type": "VMRunning", "status": "False", "reason": "Failed", "message": message, "lastTransitionTime": since});
                let is_news = azure_machine["status"]["conditions"].is_null();
                return is_news
                    .then(|| patch_status(management, "AzureMachine", azure_machine, json!({"conditions": [failed]})));
            }
            if self.vms.values().filter(|vm| now < vm.ready_at).count() >= self.conditions.concurrency {
                return None;
            }
            let ready_at = now + self.random.random_range(self.conditions.boot_time.clone());
            self.vms.insert(name.into(), Vm { ready_at, has_joined: false });
            self.started.push(name.into());
        }
        let vm = self.vms.get_mut(name)?;
        let id = format!(
            "azure:///subscriptions/0/resourceGroups/simulated/providers/Microsoft.Compute/virtualMachines/{name}"
        );
        vm.has_joined |= world.nodes.contains_key(name);
        if !vm.has_joined && self.conditions.nodes_join && now + self.conditions.node_lead >= vm.ready_at {
            let (workload, node) =
                (world.workload, kubelet::node(machine, azure_machine, config, &id, &self.conditions)?);
            return Some(Box::pin(async move { workload.create(&node).await }));
        }
        match (azure_machine["spec"]["providerID"].is_null(), azure_machine["status"]["ready"] == true) {
            _ if now < vm.ready_at => None,
            (true, _) => Some(patch(management, "AzureMachine", azure_machine, json!({"spec": {"providerID": id}}))),
            (false, false) => Some(patch_status(
                management,
                "AzureMachine",
                azure_machine,
                json!({"ready": true, "vmState": "Succeeded"}),
            )),
            (false, true) => None,
        }
    }
}
