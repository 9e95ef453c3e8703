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
use serde_json::{Value, json};

use super::{Step, World, store::is_deleting, wall_at};
use crate::{Capz, CloudSettings, Provisioning, VmRequest, kubelet, objects::name};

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

pub struct Cloud {
    pub settings: CloudSettings,
    pub vms: BTreeMap<String, Vm>,
    capz: Capz,
}

impl Cloud {
    pub fn new(seed: u64) -> Self {
        Self { settings: CloudSettings::default(), vms: BTreeMap::new(), capz: Capz::new(seed) }
    }

    pub fn has_failed_bootstrap(&self, name: &str) -> bool {
        self.capz.get(name).is_some_and(Provisioning::has_failed_bootstrap)
    }

    /// The error that only an Event of this AzureMachine has.
    pub fn warning(&self, name: &str) -> Option<&str> {
        self.capz.get(name)?.warning()
    }
}

/// The annotations that Cluster API puts on every Node.
pub fn cluster_annotations(namespace: &str) -> Value {
    json!({keys::CLUSTER_NAME: "demo", keys::CLUSTER_NAMESPACE: namespace})
}

/// The CPU and memory that a Node or a NodeClaim offers, in thousandths.
pub fn allocatable(node: &Value) -> Option<[i64; 2]> {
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
            let is_up = self.cloud.vms.get(name(&machine)).is_some_and(|vm| vm.has_booted)
                && self.cloud.capz.get(name(&machine)).is_some_and(Provisioning::is_ready);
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
        let name = name(machine);
        if let Some(vm) = self.cloud.vms.remove(name) {
            self.witness.note_vm_deleted(name, vm.pool, self.clock);
        }
        let [azure_machine, config] = self.children(machine);
        let before = self.cloud.capz.get(name).cloned();
        if let Some(deleting) = self.cloud.capz.delete(&self.cloud.settings, self.clock, name) {
            if let Some(azure_machine) = azure_machine {
                self.report(&azure_machine, before.as_ref(), &deleting);
            }
            return;
        }
        let node = self.store.find("Node", "", name);
        let mirror_pod = self.store.find("Pod", "kube-system", &format!("proxy-{name}"));
        for object in [azure_machine, config, node, mirror_pod].into_iter().flatten() {
            self.store.remove(&object);
        }
        self.store.edit(machine, json!({"metadata": {"finalizers": []}}));
    }

    /// Writes what has changed to the AzureMachine's status, and comes back for the next step.
    fn report(&mut self, azure_machine: &Value, before: Option<&Provisioning>, now: &Provisioning) {
        if let Some(status) = now.status()
            && before.and_then(Provisioning::status).as_ref() != Some(&status)
        {
            self.store.edit(azure_machine, json!({"status": status}));
            if now.has_failed() {
                self.witness.refused_at = Some(self.clock);
            }
        }
        if let Some(at) = now.next_at
            && before.is_none_or(|before| before.next_at != now.next_at)
        {
            self.schedule(at.saturating_sub(self.clock), Step::Reconcile);
        }
    }

    fn bring_up(&mut self, machine: &Value) {
        if items(&machine["metadata"]["finalizers"]).is_empty() {
            self.store.edit(machine, json!({"metadata": {"finalizers": [FINALIZER]}}));
        }
        let [Some(azure_machine), Some(config)] = self.children(machine) else { return };
        self.store.edit(machine, json!({"spec": {"bootstrap": {"dataSecretName": "data"}}}));
        let Cloud { settings, capz, .. } = &mut self.cloud;
        let before = capz.get(name(machine)).cloned();
        let provisioning = capz.reconcile(settings, self.clock, machine, &azure_machine);
        self.report(&azure_machine, before.as_ref(), &provisioning);
        let id = format!("azure:///{}", name(machine));
        if provisioning.is_ready() {
            self.store.edit(machine, json!({"spec": {"providerID": id}}));
        }
        let Some(ready_at) = provisioning.boots_at() else { return };
        match self.cloud.vms.get(name(machine)) {
            None => self.start_vm(machine, provisioning.request, ready_at),
            Some(vm) if !vm.has_booted && ready_at <= self.clock => {
                let settings = &self.cloud.settings;
                let node = kubelet::node(machine, &azure_machine, &config, &id, settings);
                self.boot(machine, node.unwrap_or_default(), &provisioning);
            }
            Some(_) => {}
        }
    }

    fn start_vm(&mut self, machine: &Value, request: VmRequest, ready_at: Duration) {
        let vm = Vm {
            request,
            pool: text(&machine["metadata"]["labels"][keys::NODE_POOL]).unwrap_or_default().into(),
            created: self.clock,
            machine_created: super::clock_at(&machine["metadata"]["creationTimestamp"])
                .unwrap_or(self.clock),
            ready_at,
            has_booted: false,
            size: [0; 2],
            node: None,
            unregistered_at: None,
            vm_state: VmState::Running,
            since: self.clock,
        };
        self.cloud.vms.insert(name(machine).into(), vm);
        self.count("VMs");
        self.schedule(ready_at.saturating_sub(self.clock), Step::Reconcile);
    }

    fn boot(&mut self, machine: &Value, mut node: Value, provisioning: &Provisioning) {
        let settings = &self.cloud.settings;
        let Some(vm) = self.cloud.vms.get_mut(name(machine)) else { return };
        vm.has_booted = true;
        let Some([cpu, memory]) = allocatable(&node) else { return };
        vm.size = [cpu - settings.quirks.static_pod_cpu.unwrap_or(0), memory];
        node["status"]["conditions"][0]["lastTransitionTime"] = json!(stored_time(self.store.now));
        // Cluster API takes up a Node only once its infrastructure machine is ready.
        if provisioning.is_ready()
            && let Some(taints) = node["spec"]["taints"].as_array_mut()
        {
            taints.retain(|taint| taint["key"] != keys::CAPI_UNINITIALIZED_TAINT);
            node["metadata"]["annotations"] = cluster_annotations("default");
        }
        vm.node = Some(node.clone());
        if !settings.nodes_join {
            return;
        }
        let node = self.store.create(node);
        if let Some(pod) = kubelet::mirror_pod(&node, settings) {
            self.store.create(pod);
        }
        if provisioning.is_ready() {
            self.store.edit(machine, json!({"status": {"nodeRef": {"name": name(machine)}}}));
        }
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
