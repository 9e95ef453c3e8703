//! The promises to the user, checked against the world's own facts at each write that could break one.
//!
//! The engine acts on what it has seen, so it is not blamed for a change to the very object at stake that came too
//! late for it to see. Nothing else is excused.

use std::{rc::Rc, time::Duration};

use karpenter_capi_core::{
    capi::{cluster::condition, inventory::text},
    model::{duration::parse_go, keys},
};
use karpenter_capi_engine::protocol::{Action, Call};
use serde_json::Value;

use super::{
    World,
    apps::{App, GRACE_SECONDS, Owner, TEAM, Toleration},
    clock_at, kind_of,
    machines::{Vm, VmState, allocatable},
    pods::Pod,
    store::is_deleting,
    witness::{EvictedPod, Removal, RemovalCause},
};
use crate::objects::name;

/// As the manual has them.
const TOLERATION: Duration = Duration::from_secs(600);
const RECOVERY: Duration = Duration::from_secs(90);
const MIN_TIMEOUT: Duration = Duration::from_secs(600);
const MIN_SPARE_TIME: Duration = Duration::from_secs(30);
const PLAN_INTERVAL: Duration = Duration::from_secs(10);
/// Times are stored in whole seconds.
const ROUNDING: Duration = Duration::from_secs(2);

pub fn require(holds: bool, broken: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(broken()) }
}

/// A Machine, its VM and its Node have one name.
pub fn node_of(claim: &Value) -> &str {
    text(&claim["metadata"]["annotations"][keys::MACHINE]).unwrap_or_default()
}

impl World {
    pub(super) fn may_be_unseen(&self, moment: Option<&Duration>) -> bool {
        moment.is_some_and(|moment| self.clock < *moment + self.propagation_delay)
    }

    /// Neither knows what the other has decided until it is stored, so each may use a budget, or the same room.
    pub(super) fn has_two_leaders(&self) -> bool {
        self.clock < self.two_leaders_until
    }

    pub(super) fn claim_on(&self, node: &str) -> Option<&Rc<Value>> {
        self.store.all("NodeClaim").find(|claim| node_of(claim) == node)
    }

    pub(super) fn has_served(&self, node: &str) -> bool {
        self.store
            .find("Node", "", node)
            .is_some_and(|it| it["metadata"]["labels"][keys::INITIALIZED] == "true")
    }

    pub(super) fn is_retired(&self, pool: &str) -> bool {
        let pool = self.store.find("NodePool", "", pool);
        pool.is_some_and(|pool| {
            text(&pool["metadata"]["uid"]).is_some_and(|it| self.witness.deleted_pools.contains(it))
        })
    }

    /// Whether some pool could launch a node for the app's pods.
    pub(super) fn has_pool_for(&self, app: &App) -> bool {
        let is_live = |kind, namespace, name| {
            self.store.find(kind, namespace, name).is_some_and(|it| !is_deleting(&it))
        };
        let takes_it = |pool: &Rc<Value>| {
            let team = text(&pool["spec"]["template"]["metadata"]["labels"][TEAM]);
            !is_deleting(pool)
                && pool["spec"]["replicas"].is_null()
                && (app.team.is_none() || app.team.as_deref() == team)
        };
        is_live(keys::NODE_CLASS_KIND, "", "default") && self.store.all("NodePool").any(takes_it)
    }

    /// Keeps the witness's memory up to date, after the cluster has reacted to something.
    pub(super) fn observe(&mut self) {
        let cluster = self.store.find("Cluster", "default", "demo");
        self.witness.pauses.note(cluster.is_none_or(|it| it["spec"]["paused"] == true), self.clock);
        let is_sick = |(name, vm): &(&String, &Vm)| {
            !vm.vm_state.answers()
                && self.has_served(name)
                && !self.witness.removals.contains_key(*name)
        };
        let (sick, all) = (self.cloud.vms.iter().filter(is_sick).count(), self.cloud.vms.len() + 1);
        self.witness.mass_failures.note(sick > all.div_ceil(5), self.clock);
        for app in 0..self.workloads.all.len() {
            let owed = self
                .witness
                .evicted_pods
                .iter()
                .filter(|evicted_pod| evicted_pod.app == app)
                .count();
            if owed > 0 {
                let workload = &self.workloads.all[app];
                let wanted = if self.has_pool_for(&workload.app) { workload.wanted() } else { 0 };
                for _ in wanted.saturating_sub(self.workloads.ready(app))..owed {
                    self.witness.note_ready(app);
                }
            }
        }
        let taken = self
            .witness
            .removals
            .iter()
            .filter(|(node, it)| it.undone_at.is_none() && self.cloud.vms.contains_key(*node));
        let spared =
            taken.filter(|(node, _)| self.claim_on(node).is_none_or(|claim| !is_deleting(claim)));
        for node in spared.map(|(node, _)| node.clone()).collect::<Vec<_>>() {
            self.witness
                .removals
                .entry(node)
                .and_modify(|removal| removal.undone_at = Some(self.clock));
        }
    }

    pub(super) fn audit_call(&mut self, Call { source, key, action }: &Call) -> Result<(), String> {
        let (kind, object) = (kind_of(source), key.name());
        match (kind, action) {
            ("NodeClaim", Action::Delete { uid, version, .. }) => {
                let claim = self.store.find(kind, "", object).filter(|claim| {
                    let metadata = &claim["metadata"];
                    !is_deleting(claim)
                        && metadata["uid"] == **uid
                        && version.is_none_or(|version| {
                            metadata["resourceVersion"] == serde_json::json!(version)
                        })
                });
                let Some(claim) = claim else { return Ok(()) };
                self.witness.removals.remove(node_of(&claim));
                self.audit_removal(node_of(&claim))
                    .map_err(|why| format!("NodeClaim {object} was deleted, but {why}"))?;
                self.count_removal(&claim);
                Ok(())
            }
            ("Node", Action::Patch(patch))
                if patch["metadata"]["labels"][keys::EXCLUDE_FROM_LOAD_BALANCERS].is_string() =>
            {
                let node = self.store.find(kind, "", object);
                if node.is_none_or(|node| {
                    node["metadata"]["resourceVersion"] != patch["metadata"]["resourceVersion"]
                }) {
                    return Ok(());
                }
                // Its claim was being deleted until a moment ago. Closing a node takes no pod, and is undone.
                let is_claim_deleted =
                    self.claim_on(object).is_some_and(|claim| is_deleting(claim));
                if !is_claim_deleted && self.may_be_unseen(self.witness.claims_lost_at.as_ref()) {
                    return Ok(());
                }
                self.audit_drain(object)
                    .map(drop)
                    .map_err(|why| format!("node {object} is drained, but {why}"))
            }
            ("Machine", Action::Create(new)) => self.audit_launch(new),
            ("Machine" | "Node", Action::Delete { uid, .. }) => {
                let namespace = if kind == "Node" { "" } else { "default" };
                if self
                    .store
                    .find(kind, namespace, object)
                    .is_none_or(|it| it["metadata"]["uid"] != **uid)
                {
                    return Ok(());
                }
                self.audit_end_of_node(kind, object)
                    .map_err(|why| format!("{kind} {object} was deleted, but {why}"))
            }
            ("Pod", Action::Evict(uid, _) | Action::Delete { uid, .. }) => {
                let Some(pod) = self.pod_with_uid(object, uid).cloned() else { return Ok(()) };
                let is_forced = matches!(action, Action::Delete { .. });
                self.audit_pod(&pod, is_forced)
                    .map_err(|why| format!("pod {object} was taken, but {why}"))
            }
            _ => Ok(()),
        }
    }

    /// Only so that tests can see what a run has covered.
    fn count_removal(&mut self, claim: &Value) {
        let reason = text(&condition(&claim["status"]["conditions"], "DisruptionReason")["reason"]);
        let reason = match self.cloud.vms.get(node_of(claim)).map(|vm| vm.vm_state) {
            Some(VmState::Gone(_)) => "Lost",
            _ => reason.unwrap_or("otherwise"),
        };
        self.count(&format!("removed: {reason}"));
    }

    fn audit_launch(&self, machine: &Value) -> Result<(), String> {
        let labels = &machine["metadata"]["labels"];
        if self.store.find("Machine", "default", name(machine)).is_some() {
            return Ok(());
        }
        let mut others = self.store.all("Machine");
        if let Some(twin) = others
            .find(|other| other["metadata"]["labels"][keys::NODE_CLAIM] == labels[keys::NODE_CLAIM])
        {
            return Err(format!("Machine {} is doubled by {}", name(twin), name(machine)));
        }
        // A create that was given up can land after its claim is deleted. Such a Machine adds no node, and the audit at
        // the end requires it to be gone.
        let claim =
            self.store.find("NodeClaim", "", text(&labels[keys::NODE_CLAIM]).unwrap_or_default());
        if claim.is_none_or(|claim| is_deleting(&claim)) {
            return Ok(());
        }
        let pool = text(&labels[keys::NODE_POOL]).unwrap_or_default();
        let Some(replicas) =
            self.store.find("NodePool", "", pool).and_then(|it| it["spec"]["replicas"].as_u64())
        else {
            return Ok(());
        };
        // An outdated node may have its replacement beside it, and a launch may have been decided before a scale-down.
        let is_current = |(name, vm): &(&String, &Vm)| {
            vm.pool == pool
                && vm.vm_state == VmState::Running
                && !self.is_outdated(name)
                && !self.is_leaving(name)
        };
        let current = self.cloud.vms.iter().filter(is_current).count();
        require(
            (current as u64) < replicas
                || self.witness.has_scaled_down
                || self.two_leaders_until > Duration::ZERO,
            || {
                format!(
                    "a Machine was made for a static pool that has {current} of its {replicas} nodes"
                )
            },
        )
    }

    pub(super) fn is_leaving(&self, node: &str) -> bool {
        self.witness.ordered.contains_key(node)
            || self.witness.removals.get(node).is_some_and(|it| it.undone_at.is_none())
    }

    pub(super) fn is_outdated(&self, node: &str) -> bool {
        let Some(vm) = self.cloud.vms.get(node) else { return false };
        let life =
            self.claim_on(node).and_then(|claim| parse_go(text(&claim["spec"]["expireAfter"])?));
        // A claim is older than its Machine, and may have been planned from templates that were seen late.
        let planned =
            vm.machine_created.saturating_sub(Duration::from_secs(60) + self.propagation_delay * 4);
        self.witness.edited_at.is_some_and(|edited| planned <= edited)
            || life.is_some_and(|life| planned + life <= self.clock)
    }

    /// Whether the node has been silent for its whole toleration, in which neither a pause nor the brake held.
    fn has_failed(&self, node: &str) -> Result<bool, String> {
        let Some((period, vm_state)) = self.witness.outages.get(node) else { return Ok(false) };
        if period.end.saturating_add(self.propagation_delay) <= self.clock {
            return Ok(false);
        }
        let (wait, first_wait) = match vm_state {
            VmState::Gone(_) => return Ok(true),
            VmState::Stopped => (RECOVERY, Duration::ZERO),
            _ => (TOLERATION, TOLERATION),
        };
        if self.clock + ROUNDING < period.start + first_wait {
            return Ok(false);
        }
        // The brake is looked at every few seconds. A hold that began after the wait ended came too late for it.
        let (seen_after, slack) = (
            self.propagation_delay + Duration::from_secs(6),
            self.propagation_delay + Duration::from_secs(6),
        );
        let holds = self
            .witness
            .pauses
            .seen(self.clock, seen_after)
            .chain(self.witness.mass_failures.seen(self.clock, seen_after));
        let last =
            holds.filter(|hold| period.start + seen_after < hold.end).map(|hold| hold.end).max();
        // That a hold has been is recorded on the claim.
        let is_forgotten = self.witness.claims_lost_at.is_some_and(|lost| period.start < lost);
        match last {
            Some(end) if end == self.clock => {
                Err("many nodes are failing at once, or the Cluster is paused".into())
            }
            Some(end) if self.clock + slack < end + wait && !is_forgotten => {
                Err("its toleration did not start again".into())
            }
            _ => Ok(true),
        }
    }

    fn removal_cause_for(&self, node: &str, vm: &Vm) -> Result<RemovalCause, String> {
        let is_cluster_deleted =
            self.store.find("Cluster", "default", "demo").is_some_and(|it| is_deleting(&it));
        if self.witness.ordered.contains_key(node) || is_cluster_deleted {
            return Ok(RemovalCause::Ordered);
        }
        let is_wanted = !self.is_retired(&vm.pool) && !self.may_be_surplus(&vm.pool);
        if vm.vm_state == VmState::Interrupted || matches!(vm.vm_state, VmState::Gone(_)) {
            return Ok(RemovalCause::Failed);
        }
        if self.has_served(node)
            || self.workloads.on(node).any(|(_, pod)| pod.is_ready) && !is_wanted
        {
            let has_pods = self.workloads.on(node).next().is_some();
            // Its replacement may have been launched before it broke.
            let is_renewed = self.is_outdated(node)
                && self
                    .claim_on(node)
                    .is_some_and(|it| it["metadata"]["annotations"][keys::MOVE].is_string());
            return match self.has_failed(node) {
                Ok(true) => Ok(RemovalCause::Failed),
                _ if is_renewed => Ok(RemovalCause::Voluntary),
                Err(why)
                    if is_wanted
                        && !vm.vm_state.answers()
                        && (has_pods || !self.consolidates(&vm.pool)) =>
                {
                    Err(why)
                }
                _ => Ok(RemovalCause::Voluntary),
            };
        }
        if self.has_failed(node).unwrap_or(true) {
            return Ok(RemovalCause::Failed);
        }
        // The cloud's answer to this launch may not have been seen yet when another like it was refused.
        let is_given_up = self.witness.refused_at.is_some_and(|at| {
            self.clock < at + self.propagation_delay * 2
                && self.clock < vm.ready_at + self.propagation_delay
        });
        let has_timed_out = vm.created + MIN_TIMEOUT <= self.clock + self.propagation_delay;
        let has_lost_node = vm.unregistered_at.is_some()
            && self
                .store
                .find("Machine", "default", node)
                .is_some_and(|it| it["status"]["nodeRef"].is_object());
        // Its own bootstrap has failed, or it has joined in vain, as no pod waits for it.
        let has_failed_to_join = vm.has_booted && self.cloud.has_failed_bootstrap(node);
        let is_unneeded = self.store.has("Node", node)
            && self.workloads.on(node).next().is_none()
            && self.workloads.pods.values().all(|pod| pod.node.is_some());
        let has_failed = is_given_up || has_timed_out || has_lost_node || has_failed_to_join;
        require(!is_wanted || has_failed || is_unneeded || self.is_spare(node, vm), || {
            "nothing was wrong with it".into()
        })?;
        Ok(RemovalCause::Failed)
    }

    /// Whether the VM is still booting, and each pod that it could take has room on another node.
    fn is_spare(&self, node: &str, vm: &Vm) -> bool {
        let joined_at = self
            .store
            .find("Node", "", node)
            .and_then(|it| clock_at(&it["metadata"]["creationTimestamp"]));
        let is_booting = joined_at.is_none_or(|at| self.may_be_unseen(Some(&(at + ROUNDING))));
        let Some(claim) = self.claim_on(node) else { return false };
        let has_other_node = |pod: &Pod| {
            let mut others = self.store.all("NodeClaim").filter(|it| !is_deleting(it));
            others.any(|other| node_of(other) != node && self.has_room_for(other, pod))
        };
        let needs_it = |pod: &Pod| {
            pod.node.is_none()
                && !self.may_be_unseen(Some(&(pod.created + PLAN_INTERVAL)))
                && self.has_room_for(claim, pod)
                && !has_other_node(pod)
        };
        is_booting
            && self.clock >= vm.machine_created + MIN_SPARE_TIME
            && self.consolidates(&vm.pool)
            && !self.workloads.pods.values().any(needs_it)
    }

    /// Whether the pod may run on the claim's node, beside the pods that are there.
    fn has_room_for(&self, claim: &Value, pod: &Pod) -> bool {
        let Some(mut free) = allocatable(claim) else { return false };
        for (_, other) in self.workloads.on(node_of(claim)) {
            free = [0, 1].map(|at| free[at] - other.demand[at]);
        }
        let team = self.workloads.app_of(pod).team.as_deref();
        (team.is_none() || team == text(&claim["metadata"]["labels"][TEAM]))
            && pod.demand.iter().zip(free).all(|(demand, free)| *demand <= free)
    }

    /// The engine's first act against a node.
    fn audit_removal(&mut self, node: &str) -> Result<RemovalCause, String> {
        // A claim may be given up while the request for its VM is on its way.
        let mut removal_cause = RemovalCause::Failed;
        if let Some(vm) = self.cloud.vms.get(node) {
            removal_cause = self.removal_cause_for(node, vm)?;
            if removal_cause == RemovalCause::Voluntary {
                self.audit_voluntary(node, &vm.pool)?;
            }
        }
        self.witness
            .removals
            .insert(node.into(), Removal { removal_cause, at: self.clock, undone_at: None });
        Ok(removal_cause)
    }

    /// Any step of a drain.
    fn audit_drain(&mut self, node: &str) -> Result<RemovalCause, String> {
        let Some(vm) = self.cloud.vms.get(node) else { return Ok(RemovalCause::Failed) };
        match self.witness.removals.get(node) {
            Some(removal)
                if removal.undone_at.is_none()
                    || self.may_be_unseen(removal.undone_at.as_ref()) =>
            {
                return Ok(removal.removal_cause);
            }
            _ => {}
        }
        let was_deleted = match self.claim_on(node) {
            Some(claim) => is_deleting(claim),
            // A restore has just taken the claim, whose pool the user had deleted.
            None => {
                self.may_be_unseen(self.witness.claims_lost_at.as_ref())
                    && self.is_retired(&vm.pool)
            }
        };
        require(was_deleted, || "its claim stays".into())?;
        // The claim was deleted by somebody else. That is no order unless the user meant this node or its pool.
        let is_meant = self.removal_cause_for(node, vm)? != RemovalCause::Voluntary
            || self.is_retired(&vm.pool);
        require(is_meant, || "nobody meant it to go".into())?;
        self.audit_removal(node)
    }

    /// Whether the pool's `terminationGracePeriod` has run out for a pod, not counting pauses.
    fn is_past_deadline(&self, node: &str) -> bool {
        let grace = self
            .claim_on(node)
            .and_then(|claim| parse_go(text(&claim["spec"]["terminationGracePeriod"])?));
        let Some((grace, removal)) = grace.zip(self.witness.removals.get(node)) else {
            return false;
        };
        let pauses = self.witness.pauses.seen(self.clock, self.propagation_delay);
        let paused: Duration = pauses
            .map(|it| it.end.saturating_sub(it.start.max(removal.at) + self.propagation_delay))
            .sum();
        removal.at + grace + paused
            <= self.clock + Duration::from_secs(GRACE_SECONDS) + ROUNDING + self.propagation_delay
    }

    /// Whether the user has said that the pod must not be evicted of our own accord, or it could not come back.
    pub(super) fn is_protected(&self, pod: &Pod, together: usize) -> bool {
        let workload = &self.workloads.all[pod.app];
        match (workload.app.annotation, workload.app.owner) {
            (
                Some((keys::DO_NOT_DISRUPT, _) | (keys::SAFE_TO_EVICT, "false" | "on-completion")),
                _,
            ) => true,
            (Some((keys::SAFE_TO_EVICT, "true")), _) => false,
            (_, Owner::Nobody) => true,
            (_, Owner::Job { backoff_limit }) => workload.failed + together as u32 > backoff_limit,
            _ => false,
        }
    }

    /// Whether a protection is too new for the engine to have seen.
    pub(super) fn is_newly_protected(&self, pod: &Pod) -> bool {
        let workload = &self.workloads.all[pod.app];
        let is_job =
            matches!(workload.app.owner, Owner::Job { backoff_limit } if backoff_limit > 0);
        self.may_be_unseen(workload.edited_at.as_ref())
            || is_job && self.may_be_unseen(workload.failed_elsewhere_at.as_ref())
    }

    fn audit_pod(&mut self, pod: &Pod, is_forced: bool) -> Result<(), String> {
        let Some((node, vm)) =
            pod.node.as_ref().and_then(|node| self.cloud.vms.get_key_value(node))
        else {
            return Ok(());
        };
        let (node, pool, vm_state) = (node.clone(), vm.pool.clone(), vm.vm_state);
        let removal_cause = self.audit_drain(&node)?;
        if is_forced {
            let is_lost = matches!(vm_state, VmState::Gone(_))
                || self.is_past_deadline(&node)
                || self.has_failed(&node)?;
            return require(is_lost, || "its VM may still run, and no deadline has come".into());
        }
        if pod.ends_at.is_some() || !self.may_evict(pod) {
            return Ok(());
        }
        let app = self.workloads.app_of(pod);
        let is_voluntary = removal_cause == RemovalCause::Voluntary
            && vm_state == VmState::Running
            && !self.witness.ordered.contains_key(&node);
        let is_held =
            app.has_annotation(keys::DO_NOT_DISRUPT) || is_voluntary && self.is_protected(pod, 1);
        require(!is_held || self.is_newly_protected(pod), || "it has a protection".into())?;
        let workload = &self.workloads.all[pod.app];
        let is_unseen =
            self.clock < self.pods_are_late_until && self.may_be_unseen(Some(&workload.changed_at));
        let comes_back = !matches!(app.owner, Owner::Nobody | Owner::DaemonSet);
        // A drain answers for the pods that were Ready when it began.
        let was_ready = pod.is_ready
            && self
                .witness
                .removals
                .get(&node)
                .is_some_and(|it| pod.ready_at + self.propagation_delay < it.at);
        if is_voluntary && was_ready && comes_back && !is_unseen {
            self.witness.evicted_pods.push(EvictedPod { app: pod.app, node, pool });
        }
        Ok(())
    }

    fn audit_end_of_node(&mut self, kind: &str, node: &str) -> Result<(), String> {
        let Some(vm) =
            self.cloud.vms.get(node).filter(|vm| !matches!(vm.vm_state, VmState::Gone(_)))
        else {
            return Ok(());
        };
        let unregistered_at = vm.unregistered_at;
        self.audit_drain(node)?;
        if self.has_failed(node).unwrap_or(false) || self.is_past_deadline(node) {
            return Ok(());
        }
        for (name, pod) in self.workloads.on(node) {
            let app = self.workloads.app_of(pod);
            let is_tolerant = app.toleration == Toleration::Everything;
            // Nothing can keep such a pod from landing at the last moment, and none outlives its Node.
            if is_tolerant && self.may_be_unseen(Some(&pod.bound_at))
                || !is_tolerant && unregistered_at.is_some()
            {
                continue;
            }
            require(is_tolerant && kind == "Node", || format!("pod {name} was still on it"))?;
            let together = self
                .workloads
                .on(node)
                .filter(|(_, other)| other.app == pod.app && other.is_ready)
                .count();
            let is_allowed = self
                .workloads
                .disruptions_allowed(pod.app)
                .is_none_or(|allowed| together <= allowed)
                || app.max_unavailable != Some(0)
                    && self.may_be_unseen(Some(&self.workloads.all[pod.app].changed_at));
            let is_held = app.has_annotation(keys::DO_NOT_DISRUPT) && !self.is_newly_protected(pod);
            require(is_allowed && !is_held, || format!("pod {name} has a protection"))?;
        }
        Ok(())
    }
}
