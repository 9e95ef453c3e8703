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

use super::{Step, World, store::is_deleting, wall_at};
use crate::{CloudSettings, VmRequest, kubelet, objects::name};

const UNREACHABLE_TAINT: &str = "node.kubernetes.io/unreachable";
const SHUTDOWN_TAINT: &str = "node.cloudprovider.kubernetes.io/shutdown";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum VmState {
    Running,
    /// The VM has had notice of its eviction.
    Interrupted,
    /// The VM runs, but the control plane does not hear from it.
    CutOff,
    /// The VM is powered off, and the cloud controller says so. It may be started again.
    Stopped,
    /// The VM's kubelet has stopped for good.
    Broken,
    Gone(LossSignal),
}

/// How it shows that a VM is gone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LossSignal {
    ProviderReports,
    ShutdownTaint,
    NodeDeleted,
}

impl VmState {
    /// Whether the control plane hears from the VM's kubelet.
    pub fn answers(self) -> bool {
        matches!(self, Self::Running | Self::Interrupted)
    }
}

pub struct Vm {
    pub request: VmRequest,
    pub pool: String,
    pub created: Duration,
    /// This can be long before `created`, as a pause can keep a Machine waiting for its VM.
    pub machine_created: Duration,
    pub ready_at: Duration,
    pub has_booted: bool,
    /// The allocatable CPU and memory, in thousandths.
    pub size: [i64; 2],
    /// The Node as the kubelet registers it.
    pub node: Option<Value>,
    /// When the Node went missing, if it is missing.
    pub unregistered_at: Option<Duration>,
    pub vm_state: VmState,
    /// When the VM last had a change of state, other than from one kind of outage to another.
    pub since: Duration,
}

#[derive(Default)]
pub struct Cloud {
    pub settings: CloudSettings,
    pub vms: BTreeMap<String, Vm>,
}

/// The annotations that Cluster API puts on every Node.
pub fn cluster_annotations(namespace: &str) -> Value {
    json!({keys::CLUSTER_NAME: "demo", keys::CLUSTER_NAMESPACE: namespace})
}

/// A Node's allocatable CPU and memory, in thousandths.
fn allocatable(node: &Value) -> Option<[i64; 2]> {
    let amount =
        |resource: &str| text(&node["status"]["allocatable"][resource])?.parse::<Amount>().ok();
    Some([amount("cpu")?.0, amount("memory")?.0])
}

impl World {
    pub(super) fn reconcile_machines(&mut self) {
        let mut has_lost_node = false;
        for (name, vm) in self.cloud.vms.iter_mut().filter(|(_, vm)| vm.has_booted) {
            if self.store.has("Node", name) {
                vm.unregistered_at = None;
            } else if vm.unregistered_at.is_none() {
                vm.unregistered_at = Some(self.clock);
                has_lost_node = true;
            }
        }
        if has_lost_node {
            self.schedule_pod_clean_up();
        }
        let Some(cluster) = self.store.find("Cluster", "default", "demo") else { return };
        if cluster["spec"]["paused"] == true {
            return;
        }
        for machine in self.list("Machine") {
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
            self.witness.note_vm_deleted(name(machine), vm.pool, self.clock);
        }
        let node = self.store.find("Node", "", name(machine));
        let [azure_machine, config] = self.children(machine);
        for object in [azure_machine, config, node].into_iter().flatten() {
            self.store.remove(&object);
        }
        self.store.edit(machine, json!({"metadata": {"finalizers": []}}));
    }

    fn bring_up(&mut self, machine: &Value) {
        if items(&machine["metadata"]["finalizers"]).is_empty() {
            self.store.edit(machine, json!({"metadata": {"finalizers": [FINALIZER]}}));
        }
        let [Some(azure_machine), Some(config)] = self.children(machine) else { return };
        let Some(vm) = self.cloud.vms.get_mut(name(machine)) else {
            if azure_machine["status"].is_null() {
                self.create_vm(machine, &azure_machine);
            }
            return;
        };
        vm.has_booted = vm.ready_at <= self.clock;
        if !vm.has_booted {
            return;
        }
        let id = format!("azure:///{}", name(machine));
        self.store.edit(machine, json!({"spec": {"providerID": id}}));
        let settings = &self.cloud.settings;
        let Some(mut node) = kubelet::node(machine, &azure_machine, &config, &id, settings) else {
            return;
        };
        let Some(taints) = node["spec"]["taints"].as_array_mut() else { return };
        taints.retain(|taint| taint["key"] != keys::CAPI_UNINITIALIZED_TAINT);
        node["status"]["conditions"][0]["lastTransitionTime"] = json!(stored_time(self.store.now));
        node["metadata"]["annotations"] = cluster_annotations("default");
        let Some(size) = allocatable(&node) else { return };
        vm.size = size;
        vm.node = Some(node.clone());
        if settings.nodes_join {
            self.store.create(node);
            self.store.edit(machine, json!({"status": {"nodeRef": {"name": name(machine)}}}));
        }
    }

    fn create_vm(&mut self, machine: &Value, azure_machine: &Value) {
        self.store.edit(machine, json!({"spec": {"bootstrap": {"dataSecretName": "data"}}}));
        let request = VmRequest::of(machine, azure_machine);
        if let Some(denial) =
            self.cloud.settings.denial(&request, self.cloud.vms.values().map(|vm| &vm.request))
        {
            let failed = json!({
                "type": denial.condition,
                "status": "False",
                "reason": "Failed",
                "message": denial.error,
            });
            self.store.edit(azure_machine, json!({"status": {"conditions": [failed]}}));
            self.witness.refused_at = Some(self.clock);
            return;
        }
        let creating = json!({"type": "VMRunning", "status": "False", "reason": "Creating"});
        self.store.edit(azure_machine, json!({"status": {"conditions": [creating]}}));
        let boot_time = self.random.random_range(self.cloud.settings.boot_time.clone());
        let vm = Vm {
            request,
            pool: text(&machine["metadata"]["labels"][keys::NODE_POOL]).unwrap_or_default().into(),
            created: self.clock,
            machine_created: super::clock_at(&machine["metadata"]["creationTimestamp"])
                .unwrap_or(self.clock),
            ready_at: self.clock + boot_time,
            has_booted: false,
            size: [0; 2],
            node: None,
            unregistered_at: None,
            vm_state: VmState::Running,
            since: self.clock,
        };
        self.cloud.vms.insert(name(machine).into(), vm);
        self.count("VMs");
        self.schedule(boot_time, Step::Reconcile);
    }

    /// Changes the state of a VM, and shows that on its Node. A VM that is broken or gone stays so.
    pub fn set_vm_state(&mut self, node: &str, vm_state: VmState) {
        let Some(vm) = self.cloud.vms.get_mut(node) else { return };
        if matches!(vm.vm_state, VmState::Broken | VmState::Gone(_)) {
            return;
        }
        let was = std::mem::replace(&mut vm.vm_state, vm_state);
        if was.answers() != vm_state.answers() || vm_state.answers() {
            vm.since = self.clock;
        }
        self.witness.note_vm_state(node, was, vm_state, self.clock);
        let since = stored_time(wall_at(vm.since));
        self.schedule_pod_clean_up();
        if vm_state == VmState::Gone(LossSignal::ProviderReports) {
            let deleted = json!({"status": {"vmState": "Deleted", "failureReason": "UpdateError"}});
            self.edit_named("AzureMachine", node, &deleted);
        }
        let Some(object) = self.store.find("Node", "", node) else { return };
        let condition =
            |type_, status| json!({"type": type_, "status": status, "lastTransitionTime": since});
        let mut conditions =
            vec![condition("Ready", if vm_state.answers() { "True" } else { "Unknown" })];
        if vm_state == VmState::Interrupted || was == VmState::Interrupted {
            conditions.push(condition("PreemptionScheduled", "True"));
        }
        let mut taints = items(&object["spec"]["taints"]).to_vec();
        taints.retain(|taint| taint["key"] != UNREACHABLE_TAINT && taint["key"] != SHUTDOWN_TAINT);
        if !vm_state.answers() {
            taints.push(json!({"key": UNREACHABLE_TAINT, "effect": "NoSchedule"}));
        }
        if matches!(vm_state, VmState::Stopped | VmState::Gone(LossSignal::ShutdownTaint)) {
            taints.push(json!({"key": SHUTDOWN_TAINT, "effect": "NoSchedule"}));
        }
        let patch = json!({"spec": {"taints": taints}, "status": {"conditions": conditions}});
        self.store.edit(&object, patch);
        if vm_state == VmState::Gone(LossSignal::NodeDeleted) {
            self.store.remove(&object);
        }
    }
}
