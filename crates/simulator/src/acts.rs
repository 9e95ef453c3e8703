//! What users, their tools and the cloud can do to a cluster. Storms and scripted scenarios share
//! these.

use std::{rc::Rc, time::Duration};

use karpenter_capi_core::{capi::inventory::text, model::keys};
use serde_json::{Value, json};

use super::{
    World,
    audit::node_of,
    install::{OWN_KINDS, as_in_git},
    machines::VmState,
    store::is_deleting,
    watches::RECONCILE_DELAY,
};
use crate::objects::name;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Propagation {
    Background,
    Foreground,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Restore {
    WithoutClaims,
    /// The backup has neither the claims nor their Nodes. The kubelets register again later.
    WithoutNodes {
        register_after: Duration,
    },
    /// A tool creates our objects anew, without their status.
    Anew {
        keeps_owners: bool,
    },
}

impl World {
    pub fn get(&self, kind: &str, name: &str) -> Option<Rc<Value>> {
        self.store.find(kind, "", name).or_else(|| self.store.find(kind, "default", name))
    }

    /// Creates the object, unless its name is taken.
    pub fn create(&mut self, object: Value) {
        if !self.is_crd_deleted(text(&object["kind"]).unwrap_or_default()) {
            self.witness.touched.insert(name(&object).into(), self.clock);
            self.store.create(object);
        }
    }

    pub fn patch(&mut self, kind: &str, name: &str, patch: &Value) {
        let Some(object) = self.get(kind, name) else { return };
        self.witness.touched.insert(name.into(), self.clock);
        let replicas = |pool: &Value| pool["spec"]["replicas"].as_u64();
        self.witness.has_scaled_down |=
            replicas(patch).is_some_and(|new| Some(new) < replicas(&object));
        if patch["spec"]["template"].is_object() {
            self.witness.edited_at = Some(self.clock);
        }
        self.store.edit(&object, patch.clone());
    }

    /// Deletes an object on purpose, as a user does with kubectl.
    pub fn delete(&mut self, kind: &str, name: &str) {
        let Some(object) = self.get(kind, name) else { return };
        match kind {
            "NodeClaim" => self.witness.ordered.insert(node_of(&object).into(), self.clock),
            "Node" | "Machine" | "AzureMachine" => {
                self.witness.ordered.insert(name.into(), self.clock)
            }
            _ => self.witness.touched.insert(name.into(), self.clock),
        };
        if kind == "NodePool" {
            self.note_deleted_pool(&object);
        }
        self.store.remove(&object);
    }

    fn note_deleted_pool(&mut self, pool: &Value) {
        if let Some(uid) = text(&pool["metadata"]["uid"]) {
            self.witness.deleted_pools.insert(uid.into());
        }
    }

    pub fn delete_pool(&mut self, name: &str, propagation: Propagation) {
        if propagation == Propagation::Foreground
            && let Some(pool) = self.get("NodePool", name)
        {
            self.note_deleted_pool(&pool);
            self.store.remove_in_foreground(&pool);
        }
        self.delete("NodePool", name);
    }

    /// Renames a pool as GitOps does. The new pool is created `gap` after the old one is pruned.
    pub fn rename_pool(&mut self, old: &str, new: &str, propagation: Propagation, gap: Duration) {
        let Some(mut pool) = self.get("NodePool", old).map(|pool| as_in_git(&pool)) else { return };
        pool["metadata"]["name"] = new.into();
        self.delete_pool(old, propagation);
        self.after(gap, |world| world.create(pool));
    }

    /// Edits the bootstrap template, so that every node drifts.
    pub fn edit_template(&mut self) {
        let spec = json!({"preKubeadmCommands": [self.serial.to_string()]});
        self.edit_all("KubeadmConfigTemplate", &json!({"spec": {"template": {"spec": spec}}}));
        self.witness.edited_at = Some(self.clock);
    }

    pub fn pause(&mut self, is_paused: bool) {
        self.edit_all("Cluster", &json!({"spec": {"paused": is_paused}}));
    }

    /// The stalled scheduler tries one pod, as one that is far behind would.
    pub fn schedule_one_pod(&mut self) {
        self.workloads.turns_while_stalled = 1;
        self.stall_scheduler(true);
    }

    pub fn stall_scheduler(&mut self, is_stalled: bool) {
        self.workloads.is_scheduler_stalled = is_stalled;
        self.witness.touched.insert("the scheduler".into(), self.clock);
        self.after(Duration::ZERO, |_| {});
    }

    /// Brings back a VM that is cut off or stopped.
    pub fn recover(&mut self, node: &str) {
        let Some(vm) = self.cloud.vms.get(node) else { return };
        if matches!(vm.vm_state, VmState::CutOff | VmState::Stopped) {
            self.set_vm_state(node, VmState::Running);
        }
    }

    /// Removes all objects of a kind despite their finalizers, and returns them as a backup would
    /// have them.
    fn wipe(&mut self, kind: &str) -> Vec<Value> {
        let own = self.store.all(kind).filter(|object| name(object) != "control-plane");
        let mut all: Vec<_> = own.map(|object| Value::clone(object)).collect();
        for object in &mut all {
            self.store.erase(object);
            object["metadata"]["resourceVersion"] = Value::Null;
            object["metadata"]["deletionTimestamp"] = Value::Null;
        }
        all
    }

    fn note_lost_claims(&mut self) {
        self.witness.claims_lost_at = Some(self.clock);
        self.witness.evicted_pods.clear();
    }

    pub fn restore(&mut self, restore: Restore) {
        self.note_lost_claims();
        match restore {
            Restore::WithoutClaims => {
                self.wipe("NodeClaim");
            }
            Restore::WithoutNodes { register_after } => {
                self.wipe("NodeClaim");
                let nodes = self.wipe("Node");
                for node in &nodes {
                    self.witness.touched.insert(name(node).into(), self.clock);
                }
                self.after(register_after, move |world| {
                    for node in &nodes {
                        world.register_again(name(node));
                    }
                });
            }
            Restore::Anew { keeps_owners } => self.recreate_own_objects(keeps_owners),
        }
    }

    fn recreate_own_objects(&mut self, keeps_owners: bool) {
        let kinds = [keys::NODE_CLASS_KIND, "NodePool", "NodeClaim"];
        let backup = kinds.map(|kind| self.wipe(kind)).concat();
        for mut object in backup {
            if let Some(fields) = object.as_object_mut() {
                fields.remove("status");
            }
            if object["kind"] == "NodePool" {
                object["metadata"]["finalizers"] = json!([keys::POOL_FINALIZER]);
            }
            if !keeps_owners {
                object["metadata"]["ownerReferences"] = json!([]);
            }
            self.store.create(object);
        }
    }

    /// A kubelet that does not answer does not register either.
    fn register_again(&mut self, name: &str) {
        let Some(vm) = self.cloud.vms.get(name) else { return };
        match (vm.vm_state, vm.node.clone()) {
            (VmState::Running | VmState::Interrupted, Some(node)) => self.create(node),
            (VmState::CutOff | VmState::Stopped, _) => {
                let name = name.to_string();
                self.after(Duration::from_secs(20), move |world| world.register_again(&name));
            }
            _ => {}
        }
    }

    /// Deletes CRDs. Once they are gone and `delay` has passed, they are installed again with the
    /// NodeClass and the pools.
    pub fn delete_crds_for(&mut self, kinds: &[&str], delay: Duration) {
        let own =
            [keys::NODE_CLASS_KIND, "NodePool"].into_iter().flat_map(|kind| self.store.all(kind));
        let in_git: Vec<_> =
            own.filter(|object| !is_deleting(object)).map(|object| as_in_git(object)).collect();
        self.note_lost_claims();
        for kind in OWN_KINDS.into_iter().filter(|kind| kinds.contains(&kind.name())) {
            self.delete_crd(kind);
        }
        self.after(delay, |world| world.install_again(in_git));
    }

    fn install_again(&mut self, in_git: Vec<Value>) {
        let is_terminating = |kind: &str| self.has_crd(kind) && self.is_crd_deleted(kind);
        if OWN_KINDS.iter().any(|kind| is_terminating(kind.name())) {
            self.after(Duration::from_secs(30), |world| world.install_again(in_git));
            return;
        }
        self.note_lost_claims();
        self.install_crds();
        for object in in_git {
            self.create(object);
        }
    }

    /// Moves the Cluster as `clusterctl move` does, which first waits until every Machine has a
    /// Node.
    pub fn move_cluster(&mut self) {
        let is_leaving = |claim: &Rc<Value>| {
            is_deleting(claim) || !claim["metadata"]["annotations"][keys::MOVE].is_null()
        };
        let is_at_rest =
            self.store.all("Machine").all(|machine| self.store.has("Node", name(machine)))
                && !self.store.all("NodeClaim").any(is_leaving);
        if !is_at_rest {
            if self.script.lifted_at.is_none() {
                self.after(Duration::from_secs(5), Self::move_cluster);
            }
            return;
        }
        self.pause(true);
        let delay = self.faults.delay();
        self.after(delay, Self::remove_originals);
    }

    /// Until the Cluster goes too, only the pause tells a move from a loss of every Machine.
    fn remove_originals(&mut self) {
        for machine in self.list("Machine") {
            self.store.remove(&machine);
        }
        let mut moved =
            ["KubeadmConfig", "AzureMachine", "Machine"].map(|kind| self.wipe(kind)).concat();
        self.after(Duration::from_secs(3), |world| {
            moved.extend(world.wipe("Cluster"));
            let delay = world.faults.delay() * 10 + RECONCILE_DELAY;
            world.after(delay, |world| world.finish_move(moved));
        });
    }

    /// Creates the moved objects, owners first, and unpauses the Cluster.
    fn finish_move(&mut self, objects: Vec<Value>) {
        for mut object in objects.into_iter().rev() {
            if let Some(reference) = object.pointer_mut("/metadata/ownerReferences/0") {
                let kind = text(&reference["kind"]).unwrap_or_default();
                let name = text(&reference["name"]).unwrap_or_default();
                let uid = self.get(kind, name).map(|owner| owner["metadata"]["uid"].clone());
                reference["uid"] = uid.unwrap_or_default();
            }
            self.store.create(object);
        }
        let delay = self.faults.delay();
        self.after(delay, |world| world.pause(false));
    }

    pub fn delete_cluster(&mut self) {
        self.edit_all(
            "Cluster",
            &json!({"metadata": {"finalizers": ["cluster.cluster.x-k8s.io"]}}),
        );
        self.delete("Cluster", "demo");
        self.script.is_cluster_deleted = true;
    }

    pub(super) fn edit_all(&mut self, kind: &str, patch: &Value) {
        for object in self.list(kind) {
            self.store.edit(&object, patch.clone());
        }
    }

    /// Patches an object in any namespace. Unlike [`Self::patch`], this does not count as a user's
    /// change.
    pub(super) fn edit_named(&mut self, kind: &str, wanted: &str, patch: &Value) {
        let named = self.store.all(kind).filter(|object| name(object) == wanted);
        let objects: Vec<_> = named.cloned().collect();
        for object in objects {
            self.store.edit(&object, patch.clone());
        }
    }
}
