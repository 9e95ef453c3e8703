//! What must hold over time, and once a cluster has come to rest.

use std::time::Duration;

use karpenter_capi_core::{capi::inventory::items, model::keys};

use super::{
    World,
    audit::{node_of, require},
    install::{CRD, OWN_KINDS},
    machines::{Vm, VmState},
    script::{HOUR, RunKind, SETTLING},
    store::is_deleting,
    voluntary::is_active,
};
use crate::objects::{has_condition, name};

/// A run ends once all is in order and nothing has been written for this long.
const QUIET: Duration = HOUR;
/// Longer than the timeouts of a launch and a move together.
const MAX_IDLE: Duration = Duration::from_secs(100 * 60);

impl World {
    pub(super) fn has_settled(&self) -> bool {
        let Some(lifted_at) = self.script.lifted_at else { return false };
        self.clock > self.last_write.0.max(lifted_at) + QUIET && self.audit_end().is_ok()
    }

    /// Whether the user's own settings, or something that they must mend, keep a pool's idle nodes.
    fn may_keep_idle_nodes(&self, pool: &str) -> bool {
        let budgets = self
            .store
            .find("NodePool", "", pool)
            .map(|it| it["spec"]["disruption"]["budgets"].clone());
        let is_frozen = items(&budgets.unwrap_or_default())
            .iter()
            .any(|it| it["nodes"] == "0" && is_active(it, self.clock));
        let is_busy = |(name, vm): (&String, &Vm)| {
            !vm.vm_state.answers() || self.is_leaving(name) || self.is_retired(&vm.pool)
        };
        let is_lacking = |app: usize| {
            self.workloads.ready(app) < self.workloads.all[app].wanted()
                && self.workloads.all[app].app.pod_failure.is_some()
        };
        !self.consolidates(pool)
            || is_frozen
            || self.store.all("CapacityBuffer").next().is_some()
            || self.cloud.vms.iter().any(is_busy)
            || (0..self.workloads.all.len()).any(is_lacking)
            || self.workloads.is_scheduler_stalled
    }

    /// No VM is paid for that serves nobody for longer than the timeouts in the manual.
    pub(super) fn audit_idleness(&mut self) -> Result<(), String> {
        let is_paused =
            self.witness.pauses.0.last().is_some_and(|pause| pause.end == Duration::MAX);
        let is_uninstalled = OWN_KINDS.iter().any(|kind| self.is_crd_deleted(kind.name()));
        for (name, vm) in &self.cloud.vms {
            let node = self.store.find("Node", "", name);
            let is_protected = node.as_ref().is_some_and(|node| {
                [keys::DO_NOT_DISRUPT, keys::SCALE_DOWN_DISABLED]
                    .iter()
                    .any(|key| node["metadata"]["annotations"][key] == "true")
            });
            let is_kept = node.is_some() && (is_protected || self.may_keep_idle_nodes(&vm.pool));
            if is_paused || is_uninstalled || is_kept || self.workloads.on(name).next().is_some() {
                self.witness.idle_since.remove(name);
                continue;
            }
            // Timeouts start afresh when the controller does.
            let since = (*self.witness.idle_since.entry(name.clone()).or_insert(self.clock))
                .max(self.started_at);
            require(self.clock < since + MAX_IDLE, || {
                format!("VM {name} has served nobody since {}s", since.as_secs())
            })?;
        }
        Ok(())
    }

    /// Whether the manual says that a broken node waits for its operator.
    pub(super) fn is_held_by_brake(&self, pool: &str) -> bool {
        let count = |is_meant: &dyn Fn(&str) -> bool| {
            let own = || {
                self.cloud
                    .vms
                    .iter()
                    .filter(|(name, vm)| is_meant(&vm.pool) && self.has_served(name))
            };
            (own().filter(|(_, vm)| !vm.vm_state.answers()).count(), own().count())
        };
        let [(sick, all), (sick_in_pool, all_in_pool)] =
            [count(&|_| true), count(&|own| own == pool)];
        let steady =
            self.cloud.vms.iter().filter(|(name, vm)| !vm.request.is_spot && self.has_served(name));
        let steady_sick = steady.clone().filter(|(_, vm)| !vm.vm_state.answers()).count();
        sick > (all + 1).div_ceil(5)
            || sick_in_pool > all_in_pool.div_ceil(5)
            || steady_sick > (steady.count() + 1).div_ceil(5)
    }

    /// A restore can bring back the claims of VMs that are gone. If their Nodes are many, the brake keeps them.
    pub(super) fn nodes_held_without_vm(&self) -> Vec<String> {
        let unready: Vec<_> =
            self.store.all("Node").filter(|node| !has_condition(node, "Ready")).collect();
        let has_waited = self.witness.claims_lost_at.is_some_and(|lost| lost + HOUR < self.clock);
        if !has_waited || unready.len() <= self.store.all("Node").count().div_ceil(5) {
            return Vec::new();
        }
        let names = unready.into_iter().map(|node| name(node).to_string());
        names.filter(|node| !self.cloud.vms.contains_key(node)).collect()
    }

    fn audit_leaks(&self) -> Result<(), String> {
        let kinds = ["Machine", "AzureMachine", "KubeadmConfig", "Node"];
        let objects = kinds
            .into_iter()
            .flat_map(|kind| self.store.all(kind).map(move |object| (kind, name(object))));
        let mut all = self.cloud.vms.keys().map(|vm| ("VM", vm.as_str())).chain(objects);
        all.find(|(_, name)| *name != "control-plane" && self.claim_on(name).is_none())
            .map_or(Ok(()), |(kind, name)| Err(format!("{kind} {name} has leaked")))
    }

    pub(super) fn audit_end(&self) -> Result<(), String> {
        let (written_at, write) = &self.last_write;
        let pending = self.workloads.pods.iter().find(|(_, pod)| pod.node.is_none());
        pending.map_or(Ok(()), |(name, _)| {
            Err(format!("pod {name} is still pending; the last write was {write}"))
        })?;
        if self.script.run_kind == RunKind::Steady {
            self.audit_leaks()?;
            return require(*written_at < SETTLING, || {
                format!("a steady cluster got a write at {}s: {write}", written_at.as_secs())
            });
        }
        require(self.clock > *written_at + QUIET, || format!("it never settles: {write}"))?;
        self.audit_leaks()?;
        let mut own = [CRD, "NodePool", keys::NODE_CLASS_KIND]
            .into_iter()
            .flat_map(|kind| self.store.all(kind));
        own.find(|it| is_deleting(it))
            .map_or(Ok(()), |it| Err(format!("{} {} is left", it["kind"], name(it))))?;
        for claim in self.store.all("NodeClaim") {
            let node = self.store.find("Node", "", node_of(claim)).unwrap_or_default();
            let is_open = items(&node["spec"]["taints"]).is_empty()
                && node["spec"]["unschedulable"] != true
                && node["metadata"]["labels"][keys::EXCLUDE_FROM_LOAD_BALANCERS].is_null();
            let vm = self
                .cloud
                .vms
                .get(node_of(claim))
                .filter(|vm| vm.vm_state == VmState::Running && vm.unregistered_at.is_none());
            let is_settled = has_condition(claim, "Ready")
                && !is_deleting(claim)
                && !has_condition(claim, "Drifted");
            require(is_settled && is_open && vm.is_some(), || {
                format!(
                    "NodeClaim {} is still not current and open; the last write was {write}",
                    name(claim)
                )
            })?;
            let is_idle = self.workloads.on(node_of(claim)).next().is_none();
            require(!is_idle || vm.is_some_and(|vm| self.may_keep_idle_nodes(&vm.pool)), || {
                format!("NodeClaim {} serves nobody; the last write was {write}", name(claim))
            })?;
        }
        for pool in self.store.all("NodePool") {
            let own = self.cloud.vms.values().filter(|vm| vm.pool == name(pool)).count() as u64;
            let replicas = pool["spec"]["replicas"].as_u64().unwrap_or(own);
            require(replicas == own, || {
                format!("the static pool has {own} nodes, not {replicas}")
            })?;
            require(pool["metadata"]["annotations"][keys::DISPLACED].is_null(), || {
                format!("NodePool {} still waits for evicted pods", name(pool))
            })?;
        }
        Ok(())
    }
}
