//! Cluster API, the cloud and the Nodes.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use karpenter_capi_core::{
    api::condition::stored_time,
    capi::{
        inventory::{items, text},
        machine::FINALIZER,
    },
    model::{keys, quantity::Amount},
};
use rand::RngExt;
use serde_json::{Value, json};

use super::{Due, World, store::is_deleting};
use crate::{Conditions, Order, kubelet, objects::name};

const UNREACHABLE_TAINT: &str = "node.kubernetes.io/unreachable";
const SHUTDOWN_TAINT: &str = "node.cloudprovider.kubernetes.io/shutdown";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Running,
    /// It has had notice of its eviction.
    Doomed,
    /// It runs, and the control plane does not hear from it.
    CutOff,
    /// It is powered off, and the cloud controller says so. It may be started again.
    Stopped,
    /// Its kubelet has stopped for good.
    Broken,
    Gone(Sign),
}

/// How it shows that a VM is gone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sign {
    ProviderReports,
    ShutdownTaint,
    NodeDeleted,
}

impl Fate {
    pub fn answers(self) -> bool {
        matches!(self, Self::Running | Self::Doomed)
    }
}

pub struct Vm {
    pub order: Order,
    pub pool: String,
    pub created: Duration,
    /// A pause can keep a Machine waiting for its VM.
    pub machine_created: Duration,
    pub ready_at: Duration,
    pub has_booted: bool,
    /// Its allocatable CPU and memory, in thousandths.
    pub size: [i64; 2],
    /// As its kubelet registers it.
    pub node: Option<Value>,
    /// Since when its Node has been missing.
    pub unregistered_at: Option<Duration>,
    pub fate: Fate,
    /// When its fate last changed.
    pub since: Duration,
}

#[derive(Default)]
pub struct Cloud {
    pub conditions: Conditions,
    pub vms: BTreeMap<String, Vm>,
}

/// As Cluster API puts them on every Node.
pub fn cluster_annotations(namespace: &str) -> Value {
    json!({keys::CLUSTER_NAME: "demo", keys::CLUSTER_NAMESPACE: namespace})
}

impl World {
    pub(super) fn tend_machines(&mut self) {
        let mut has_lost_node = false;
        for (name, vm) in self.cloud.vms.iter_mut().filter(|(_, vm)| vm.has_booted) {
            if self.store.has("Node", name) {
                vm.unregistered_at = None;
            } else if vm.unregistered_at.is_none() {
                (vm.unregistered_at, has_lost_node) = (Some(self.clock), true);
            }
        }
        if has_lost_node {
            self.await_pod_clean_up();
        }
        let Some(cluster) =
            self.store.find("Cluster", "default", "demo").filter(|it| it["spec"]["paused"] != true)
        else {
            return;
        };
        for machine in self.store.all("Machine").cloned().collect::<Vec<_>>() {
            let is_up = self.cloud.vms.get(name(&machine)).is_some_and(|vm| vm.has_booted);
            if is_deleting(&machine) {
                self.tear_down(&machine);
            } else if is_deleting(&cluster) {
                self.store.remove(&machine);
            } else if !is_up {
                self.bring_up(&machine);
            }
        }
    }

    fn children(&self, machine: &Value) -> [Option<Rc<Value>>; 2] {
        ["AzureMachine", "KubeadmConfig"]
            .map(|kind| self.store.find(kind, "default", name(machine)))
    }

    fn tear_down(&mut self, machine: &Value) {
        if let Some(vm) = self.cloud.vms.remove(name(machine)) {
            self.witness.note_end_of(name(machine), vm.pool, self.clock);
        }
        let node = self.store.find("Node", "", name(machine));
        self.children(machine)
            .into_iter()
            .chain([node])
            .flatten()
            .for_each(|object| self.store.remove(&object));
        self.store.edit(machine, json!({"metadata": {"finalizers": []}}));
    }

    fn bring_up(&mut self, machine: &Value) -> Option<()> {
        if items(&machine["metadata"]["finalizers"]).is_empty() {
            self.store.edit(machine, json!({"metadata": {"finalizers": [FINALIZER]}}));
        }
        let [Some(azure_machine), Some(config)] = self.children(machine) else { return None };
        let Some(vm) = self.cloud.vms.get_mut(name(machine)) else {
            if azure_machine["status"].is_null() {
                self.order_vm(machine, &azure_machine);
            }
            return None;
        };
        vm.has_booted = vm.ready_at <= self.clock;
        let id = vm.has_booted.then(|| format!("azure:///{}", name(machine)))?;
        self.store.edit(machine, json!({"spec": {"providerID": id}}));
        let mut node =
            kubelet::node(machine, &azure_machine, &config, &id, &self.cloud.conditions)?;
        node["spec"]["taints"]
            .as_array_mut()?
            .retain(|taint| taint["key"] != keys::CAPI_UNINITIALIZED_TAINT);
        node["status"]["conditions"][0]["lastTransitionTime"] = json!(stored_time(self.store.now));
        node["metadata"]["annotations"] = cluster_annotations("default");
        let amount = |resource| {
            text(&node["status"]["allocatable"][resource]).and_then(|it| it.parse::<Amount>().ok())
        };
        (vm.size, vm.node) = ([amount("cpu")?.0, amount("memory")?.0], Some(node.clone()));
        if self.cloud.conditions.nodes_join {
            self.store.create(node);
            self.store.edit(machine, json!({"status": {"nodeRef": {"name": name(machine)}}}));
        }
        Some(())
    }

    fn order_vm(&mut self, machine: &Value, azure_machine: &Value) {
        self.store.edit(machine, json!({"spec": {"bootstrap": {"dataSecretName": "data"}}}));
        let order = Order::of(machine, azure_machine);
        if let Some(denial) =
            self.cloud.conditions.denial(&order, self.cloud.vms.values().map(|vm| &vm.order))
        {
            let failed = json!({"type": denial.condition, "status": "False", "reason": "Failed", "message": denial.error});
            self.store.edit(azure_machine, json!({"status": {"conditions": [failed]}}));
            self.witness.refused_at = Some(self.clock);
            return;
        }
        let creating = json!({"type": "VMRunning", "status": "False", "reason": "Creating"});
        self.store.edit(azure_machine, json!({"status": {"conditions": [creating]}}));
        let boot_time = self.random.random_range(self.cloud.conditions.boot_time.clone());
        let vm = Vm {
            order,
            pool: text(&machine["metadata"]["labels"][keys::NODE_POOL]).unwrap_or_default().into(),
            created: self.clock,
            machine_created: super::clock_at(&machine["metadata"]["creationTimestamp"])
                .unwrap_or(self.clock),
            ready_at: self.clock + boot_time,
            has_booted: false,
            size: [0; 2],
            node: None,
            unregistered_at: None,
            fate: Fate::Running,
            since: self.clock,
        };
        self.cloud.vms.insert(name(machine).into(), vm);
        self.count("VMs");
        self.schedule(boot_time, Due::Reaction);
    }

    /// A VM that is broken or gone stays so.
    pub(super) fn seal_fate(&mut self, node: &str, fate: Fate) -> Option<()> {
        let vm = self
            .cloud
            .vms
            .get_mut(node)
            .filter(|vm| !matches!(vm.fate, Fate::Broken | Fate::Gone(_)))?;
        let was = std::mem::replace(&mut vm.fate, fate);
        if was.answers() != fate.answers() || fate.answers() {
            vm.since = self.clock;
        }
        self.witness.note_fate(node, was, fate, self.clock);
        let (since, has_notice) =
            (stored_time(super::wall_at(vm.since)), fate == Fate::Doomed || was == Fate::Doomed);
        self.await_pod_clean_up();
        if fate == Fate::Gone(Sign::ProviderReports) {
            let deleted = json!({"status": {"vmState": "Deleted", "failureReason": "UpdateError"}});
            self.edit("AzureMachine", &deleted, |name| name == node);
        }
        let object = self.store.find("Node", "", node)?;
        let condition =
            |type_, status| json!({"type": type_, "status": status, "lastTransitionTime": since});
        let mut conditions =
            vec![condition("Ready", if fate.answers() { "True" } else { "Unknown" })];
        conditions.extend(has_notice.then(|| condition("PreemptionScheduled", "True")));
        let mut taints = items(&object["spec"]["taints"]).to_vec();
        taints.retain(|taint| taint["key"] != UNREACHABLE_TAINT && taint["key"] != SHUTDOWN_TAINT);
        let is_shut_down = matches!(fate, Fate::Stopped | Fate::Gone(Sign::ShutdownTaint));
        for (key, applies) in [(UNREACHABLE_TAINT, !fate.answers()), (SHUTDOWN_TAINT, is_shut_down)]
        {
            taints.extend(applies.then(|| json!({"key": key, "effect": "NoSchedule"})));
        }
        self.store.edit(
            &object,
            json!({"spec": {"taints": taints}, "status": {"conditions": conditions}}),
        );
        if fate == Fate::Gone(Sign::NodeDeleted) {
            self.store.remove(&object);
        }
        Some(())
    }
}
