//! What users, their tools and the cloud can do to a cluster. Storms and scripted scenarios share these.

use std::{rc::Rc, time::Duration};

use karpenter_capi_core::{capi::inventory::text, model::keys};
use serde_json::{Value, json};

use super::{
    World,
    audit::node_of,
    install::{OWN_KINDS, as_in_git},
    machines::Fate,
    store::is_deleting,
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

    /// On purpose, as with kubectl.
    pub fn delete(&mut self, kind: &str, name: &str) {
        let Some(object) = self.get(kind, name) else { return };
        match kind {
            "NodeClaim" => _ = self.witness.ordered.insert(node_of(&object).into(), self.clock),
            "Node" | "Machine" => _ = self.witness.ordered.insert(name.into(), self.clock),
            _ => _ = self.witness.touched.insert(name.into(), self.clock),
        }
        if kind == "NodePool" {
            self.witness.deleted_pools.extend(text(&object["metadata"]["uid"]).map(String::from));
        }
        self.store.remove(&object);
    }

    pub fn delete_pool(&mut self, name: &str, propagation: Propagation) {
        if let Some(pool) =
            self.get("NodePool", name).filter(|_| propagation == Propagation::Foreground)
        {
            self.witness.deleted_pools.extend(text(&pool["metadata"]["uid"]).map(String::from));
            self.store.remove_in_foreground(&pool);
        }
        self.delete("NodePool", name);
    }

    /// As GitOps does it. The new pool may come a little after the old one is pruned.
    pub fn rename_pool(&mut self, old: &str, new: &str, propagation: Propagation, gap: Duration) {
        let Some(mut pool) = self.get("NodePool", old).map(|pool| as_in_git(&pool)) else { return };
        pool["metadata"]["name"] = new.into();
        self.delete_pool(old, propagation);
        self.after(gap, |world| world.create(pool));
    }

    /// Every node drifts.
    pub fn edit_template(&mut self) {
        let commands = json!({"spec": {"template": {"spec": {"preKubeadmCommands": [self.serial.to_string()]}}}});
        self.edit("KubeadmConfigTemplate", &commands, |_| true);
        self.witness.edited_at = Some(self.clock);
    }

    pub fn pause(&mut self, is_paused: bool) {
        self.edit("Cluster", &json!({"spec": {"paused": is_paused}}), |_| true);
    }

    pub fn stall_scheduler(&mut self, is_stalled: bool) {
        self.workloads.is_scheduler_stalled = is_stalled;
        self.witness.touched.insert("the scheduler".into(), self.clock);
        self.after(Duration::ZERO, |_| {});
    }

    pub fn set_fate(&mut self, node: &str, fate: Fate) {
        self.seal_fate(node, fate);
    }

    pub fn recover(&mut self, node: &str) {
        if self
            .cloud
            .vms
            .get(node)
            .is_some_and(|vm| matches!(vm.fate, Fate::CutOff | Fate::Stopped))
        {
            self.seal_fate(node, Fate::Running);
        }
    }

    /// Past every finalizer. Returns the objects as a backup would have them.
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
        self.witness.debts.clear();
    }

    pub fn restore(&mut self, restore: Restore) {
        self.note_lost_claims();
        match restore {
            Restore::WithoutClaims => drop(self.wipe("NodeClaim")),
            Restore::WithoutNodes { register_after } => {
                self.wipe("NodeClaim");
                let nodes = self.wipe("Node");
                self.witness
                    .touched
                    .extend(nodes.iter().map(|node| (name(node).into(), self.clock)));
                self.after(register_after, move |world| {
                    nodes.iter().for_each(|node| world.register_again(name(node)))
                });
            }
            Restore::Anew { keeps_owners } => {
                for mut object in [keys::NODE_CLASS_KIND, "NodePool", "NodeClaim"]
                    .map(|kind| self.wipe(kind))
                    .concat()
                {
                    object.as_object_mut().map(|fields| fields.remove("status"));
                    if object["kind"] == "NodePool" {
                        object["metadata"]["finalizers"] = json!([keys::POOL_FINALIZER]);
                    }
                    if !keeps_owners {
                        object["metadata"]["ownerReferences"] = json!([]);
                    }
                    self.store.create(object);
                }
            }
        }
    }

    /// A kubelet that does not answer does not register either.
    fn register_again(&mut self, name: &str) {
        let Some(vm) = self.cloud.vms.get(name) else { return };
        match (vm.fate, vm.node.clone()) {
            (Fate::Running | Fate::Doomed, Some(node)) => self.create(node),
            (Fate::CutOff | Fate::Stopped, _) => {
                let name = name.to_string();
                self.after(Duration::from_secs(20), move |world| world.register_again(&name));
            }
            _ => {}
        }
    }

    /// Once they are gone and `delay` has passed, they are installed again with the NodeClass and the pools.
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
        if OWN_KINDS
            .iter()
            .any(|kind| self.has_crd(kind.name()) && self.is_crd_deleted(kind.name()))
        {
            return self.after(Duration::from_secs(30), |world| world.install_again(in_git));
        }
        self.note_lost_claims();
        self.install_crds();
        in_git.into_iter().for_each(|object| self.create(object));
    }

    /// As `clusterctl move` does, it waits until every Machine has a Node.
    pub fn move_cluster(&mut self) {
        let is_leaving = |it: &Rc<Value>| {
            is_deleting(it) || !it["metadata"]["annotations"][keys::MOVE].is_null()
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
        self.store
            .all("Machine")
            .cloned()
            .collect::<Vec<_>>()
            .iter()
            .for_each(|it| self.store.remove(it));
        let mut moved =
            ["KubeadmConfig", "AzureMachine", "Machine"].map(|kind| self.wipe(kind)).concat();
        self.after(Duration::from_secs(3), |world| {
            moved.extend(world.wipe("Cluster"));
            let delay = world.faults.delay() * 10;
            world.after(delay, |world| world.arrive(moved));
        });
    }

    fn arrive(&mut self, objects: Vec<Value>) {
        for mut object in objects.into_iter().rev() {
            if let Some(owner) = object.pointer_mut("/metadata/ownerReferences/0") {
                let [kind, name] =
                    ["kind", "name"].map(|field| text(&owner[field]).unwrap_or_default());
                owner["uid"] = self
                    .get(kind, name)
                    .map(|it| it["metadata"]["uid"].clone())
                    .unwrap_or_default();
            }
            self.store.create(object);
        }
        let delay = self.faults.delay();
        self.after(delay, |world| world.pause(false));
    }

    pub fn delete_cluster(&mut self) {
        self.edit(
            "Cluster",
            &json!({"metadata": {"finalizers": ["cluster.cluster.x-k8s.io"]}}),
            |_| true,
        );
        self.delete("Cluster", "demo");
        self.script.is_cluster_deleted = true;
    }
}
