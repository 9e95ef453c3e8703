//! What the cluster's users and its operator do so that a run can come to rest.

use std::time::Duration;

use karpenter_capi_core::{capi::inventory::text, model::keys};
use serde_json::json;

use super::{
    World, apps::Owner, install::OWN_KINDS, machines::VmState, script::HOUR, store::is_deleting,
};
use crate::objects::name;

pub const INSPECTION_INTERVAL: Duration = Duration::from_secs(15 * 60);

impl World {
    /// The users let everything go that they had protected, and give up the workloads that have no
    /// pool any more.
    pub(super) fn lift_protections(&mut self) {
        let annotations = json!({keys::DO_NOT_DISRUPT: null, keys::SCALE_DOWN_DISABLED: null});
        self.edit_all("Node", &json!({"metadata": {"annotations": annotations}}));
        for id in 0..self.workloads.all.len() {
            let is_stranded =
                self.script.is_cluster_deleted || !self.has_pool_for(&self.workloads.all[id].app);
            self.edit_app(id, |app| {
                app.annotation = matches!(app.owner, Owner::Nobody | Owner::Job { .. })
                    .then_some((keys::SAFE_TO_EVICT, "true"));
                app.max_unavailable = None;
                app.is_deleted |= is_stranded && app.owner != Owner::DaemonSet;
            });
        }
        self.script.lifted_at = Some(self.clock);
    }

    /// The users delete the static pools that have nothing to launch from, and the nodes whose pool
    /// they have given up.
    fn delete_leftovers(&mut self) {
        if OWN_KINDS.iter().any(|kind| self.is_crd_deleted(kind.name())) {
            return;
        }
        let has_class =
            self.get(keys::NODE_CLASS_KIND, "default").is_some_and(|class| !is_deleting(&class));
        for pool in self.list("NodePool").iter().filter(|pool| !is_deleting(pool)) {
            if self.script.is_cluster_deleted || !has_class {
                self.delete("NodePool", name(pool));
            }
        }
        for claim in self.list("NodeClaim").iter().filter(|claim| !is_deleting(claim)) {
            let pool = text(&claim["metadata"]["labels"][keys::NODE_POOL]).unwrap_or_default();
            // Nodes that were kept through a loss of our objects say so in an event.
            if !self.store.has("NodePool", pool) && self.witness.claims_lost_at.is_some() {
                self.delete("NodeClaim", name(claim));
            }
        }
    }

    /// The operator deletes a node that is really lost where the manual says that the brake keeps
    /// it.
    pub(super) fn inspect(&mut self) {
        let lost = self.cloud.vms.iter().filter(|(_, vm)| {
            matches!(vm.vm_state, VmState::Broken | VmState::Gone(_))
                && vm.since + HOUR < self.clock
                && self.is_held_by_brake(&vm.pool)
        });
        let lost = lost.map(|(node, _)| node.clone()).chain(self.nodes_held_without_vm());
        let claims: Vec<_> =
            lost.filter_map(|node| Some((self.claim_on(&node)?.clone(), node))).collect();
        for (claim, node) in claims {
            self.count("brake: left to the operator");
            // A pool's deletion in the foreground has deleted the claim already.
            let pool = text(&claim["metadata"]["labels"][keys::NODE_POOL]).unwrap_or_default();
            if is_deleting(&claim) && self.is_retired(pool) {
                self.delete("Machine", &node);
            } else {
                self.delete("NodeClaim", name(&claim));
            }
        }
        if self.script.lifted_at.is_some() {
            self.delete_leftovers();
        }
        if let Err(violation) = self.audit_idleness() {
            self.violation = Some(violation);
        }
        self.after(INSPECTION_INTERVAL, Self::inspect);
    }
}
