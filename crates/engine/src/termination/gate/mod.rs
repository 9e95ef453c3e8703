//! The one gate for every removal. A request to delete or evict needs a [`Permit`], and only [`authorize`] makes one.

mod handover;
mod migration;
#[cfg(test)]
mod tests;

use std::{cell::OnceCell, collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{
        condition::{ConditionStatus, DRAINED, INITIALIZED, INSTANCE_TERMINATING},
        kind::{Kind, Source},
        meta::Meta,
    },
    capi::{NotReady, machine::Machine},
    model::{duration::after, keys, names::NamespacedName, taint::Taint},
    state::{
        controller::Workload,
        fact::{Claim, NodeRow},
        index::{Index, claim_label, is_machine_of},
        pod::PodRow,
        snapshot::{Gates, is_forcibly_disrupted, is_retired},
    },
};
use karpenter_capi_planner::disrupt::{
    Reason,
    budgets::DisruptionBudgets,
    candidates::Candidate,
    cause::Cause,
    displaced::MissingPods,
    health::{self, Health, HealthCheck, Loss, NodeFailure, Timing},
    protection::{self, Protection},
    repair_brake::Brake,
};

use crate::{
    protocol::{Action, Call},
    view::live_reads::Confirmed,
};

/// Shows that a request has been through the gate.
#[derive(Clone, PartialEq)]
pub struct Permit(());

#[derive(Clone, Copy)]
pub enum Request<'a> {
    Claim(&'a Claim, Cause),
    /// A pod on the node of a deleted claim.
    Pod(&'a Claim, &'a NamespacedName, PodRemoval),
    /// The Machine of a deleted claim.
    Machine(&'a Claim, &'a Machine),
    /// The Node of a deleted claim. The call deletes it or, once that is done, takes our finalizer off.
    Node(&'a Claim, &'a NodeRow),
    /// A Machine that has no claim.
    OrphanedMachine(&'a Machine),
    /// A Node that someone has deleted, and that our finalizer still holds.
    AbandonedNode(&'a NodeRow),
    /// A pod that has left its ReplicaSet, so that its successor could start.
    HandedOverPod(&'a NamespacedName),
    /// A pod on a node that the operator has asked the command `migrate` to retire.
    MigratedPod(&'a NodeRow, &'a NamespacedName),
    /// The Machine of such a node. The call marks it as the one that its MachineSet deletes next.
    MigratedMachine(&'a Machine),
    /// One of our own objects, which the operator has asked the command `uninstall` to delete.
    Uninstall(Kind, &'a Meta),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodRemoval {
    /// Ask the eviction API, which honours PodDisruptionBudgets.
    Evict,
    /// Delete the pod, with a grace period that ends by the node's deadline.
    Delete,
    /// Delete the pod without waiting for a kubelet, since the VM is gone.
    ForceDelete,
}

/// What may be done to a draining node's pods beyond evicting them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Force {
    None,
    DeleteBy(Timestamp),
    Immediate,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Denial {
    #[error("{0}")]
    CannotObserve(NotReady),
    /// The caller makes this live read, and asks again.
    #[error("{0} {1} has not been read live yet")]
    Unconfirmed(Source, String),
    #[error("the cause no longer holds")]
    CauseLapsed,
    #[error("it has not been checked where its pods will go")]
    NoRoom,
    #[error("{0}")]
    Protected(Protection),
    #[error("other nodes that are leaving or not Ready use up the budget")]
    OverBudget,
    #[error("{0}")]
    PodsNotBack(MissingPods),
    #[error("nothing shows that its node is broken, or too many others are")]
    NotBroken,
    #[error("its node is not Ready, and is left to repair")]
    LeftToRepair,
    #[error("its node has been in service")]
    InService,
    #[error("it is not known yet whether the deletion of its claim was meant")]
    NotMeant,
    #[error("the node is still open to the pod's successor")]
    NodeOpen,
    #[error("other drains have just used the retries of its Job")]
    JobRetriesUsed,
    #[error("no deadline or lost VM allows a pod to be deleted outright")]
    NoForce,
    #[error("pods on its node wait for their successors to be Ready")]
    AwaitsSuccessors,
    #[error("the node has not been drained")]
    NotDrained,
}

/// What the engine has established about one claim, beyond what the index holds.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// A check that is still fresh has found room for every pod that can have any.
    pub has_room: bool,
    /// Why no further node may be taken from the claim's pool, or from its pods' workloads.
    pub pods_not_back: Option<MissingPods>,
    /// The claim's pool is deleted, and a live read has shown that this is not because our CRDs are.
    pub is_pool_deletion_meant: bool,
    /// The claim's static pool has more nodes than `replicas`, and the claim is among those to go.
    pub is_surplus: bool,
    /// The claim is deleted on purpose, and has had its turn.
    pub may_drain: bool,
    /// Since the drain began, a live list has shown no pod that is waited for.
    pub was_listed_empty: bool,
    /// When the `terminationGracePeriod` ends, with every pause added.
    pub deadline: Option<Timestamp>,
    /// The retries that other drains have just left each Job. Its status may not show that yet.
    pub job_retries_left: BTreeMap<Workload, usize>,
    pub timing: Timing,
}

pub struct Facts<'a> {
    pub index: &'a Index,
    pub gates: Gates,
    /// The Cluster's name, unless it is paused, out of sight, not this workload cluster's or not ours to write to.
    pub cluster: Result<&'a str, NotReady>,
    /// Fails while something that could speak against a voluntary removal cannot be read.
    pub protections: Result<(), NotReady>,
    /// The objects that live reads have shown to be absent, and the Cluster if one has since shown it to be there.
    pub confirmed: &'a Confirmed,
    pub budgets: &'a DisruptionBudgets,
    pub brake: &'a OnceCell<Brake>,
    pub findings: Findings,
}

/// A kubelet that has fallen silent may only be cut off, so nothing is sure about its node.
pub fn is_surely_idle(index: &Index, node: &NodeRow) -> bool {
    let is_silent = node.condition("Ready").is_some_and(|it| it.status == ConditionStatus::Unknown);
    !is_silent && !index.has_workload_pods(&node.metadata.name)
}

impl<'a> Facts<'a> {
    /// The facts for a command, which has established nothing about any claim.
    pub fn of_command(index: &'a Index, cluster: &'a str, brake: &'a OnceCell<Brake>) -> Self {
        static NOTHING: Confirmed = Confirmed::new();
        Self {
            index,
            gates: Gates::default(),
            cluster: Ok(cluster),
            protections: Ok(()),
            confirmed: &NOTHING,
            budgets: DisruptionBudgets::none(),
            brake,
            findings: Findings::default(),
        }
    }
}

fn require(holds: bool, denial: Denial) -> Result<(), Denial> {
    if holds { Ok(()) } else { Err(denial) }
}

fn unprotected(protection: Option<Protection>) -> Result<(), Denial> {
    protection.map_or(Ok(()), |protection| Err(Denial::Protected(protection)))
}

/// Whether we are draining the node of our own accord, so that every protection holds.
pub fn is_voluntary(claim: &Claim) -> bool {
    let is_marked =
        [keys::MOVE, keys::DISPLACED].iter().any(|key| claim.metadata.annotations.contains(key));
    (is_marked || is_retired(claim)) && !is_forcibly_disrupted(claim)
}

/// When a pod must be deleted for it to have its whole grace period before the deadline.
pub fn last_call(pod: &PodRow, deadline: Timestamp) -> Timestamp {
    deadline.checked_sub(Duration::from_secs(pod.grace_seconds.into())).unwrap_or(Timestamp::MIN)
}

/// What keeps a drain from evicting the pod. Whoever deletes a node by hand is held by `do-not-disrupt` alone.
pub fn holding_drain(
    index: &Index,
    claim: &Claim,
    key: &NamespacedName,
    now: Timestamp,
) -> Option<Protection> {
    let protection = protection::of_pod(index, key, index.pods.get(key)?, now)?;
    (is_voluntary(claim) || matches!(protection, Protection::DoNotDisrupt(_))).then_some(protection)
}

/// The name under which a claim's pods are bound, also once we have removed its Node.
pub fn node_name(index: &Index, claim: &Claim) -> Option<String> {
    if let Some(node) = index.node_of(claim) {
        return Some(node.metadata.name.to_string());
    }
    let recorded =
        claim.status.node_name.as_ref().or_else(|| index.machine_of(claim)?.node.as_ref())?;
    // A claim's status can name a Node that is not its own.
    (!index.nodes.contains_key(recorded)).then(|| recorded.to_string())
}

fn deletion(source: impl Into<Source>, object: &Meta) -> Call {
    let action = Action::Delete {
        uid: object.uid.clone(),
        version: None,
        grace_seconds: None,
        permit: Permit(()),
    };
    Call::new(source, &object.name, action)
}

/// The deletion fails if the claim has changed since the gate looked at it.
fn claim_deletion(claim: &Meta) -> Call {
    let uid = claim.uid.clone();
    let version = Some(claim.resource_version);
    Call::new(
        Kind::NodeClaim,
        &claim.name,
        Action::Delete { uid, version, grace_seconds: None, permit: Permit(()) },
    )
}

pub fn authorize(facts: &Facts, request: Request) -> Result<Call, Denial> {
    facts.cluster.clone().map_err(Denial::CannotObserve)?;
    match request {
        Request::Claim(claim, cause) => {
            facts.check_cause(claim, cause)?;
            facts.check_handed_over(claim, cause).map(|()| claim_deletion(&claim.metadata))
        }
        Request::Pod(claim, key, removal) => {
            let action = facts.check_pod(claim, key, removal)?;
            Ok(Call { source: Kind::Pod.into(), key: key.clone(), action })
        }
        Request::Machine(claim, machine) => {
            require(is_machine_of(machine, claim), Denial::CauseLapsed)?;
            facts.check_drained(claim).map(|()| deletion(Source::machines(), &machine.metadata))
        }
        Request::Node(claim, node) => {
            facts.check_node(claim, node)?;
            Ok(if node.metadata.is_deleting() {
                node_release(node)
            } else {
                deletion(Kind::Node, &node.metadata)
            })
        }
        Request::OrphanedMachine(machine) => {
            facts.check_orphan(machine).map(|()| deletion(Source::machines(), &machine.metadata))
        }
        Request::AbandonedNode(node) => facts.check_abandoned(node).map(|()| node_release(node)),
        Request::HandedOverPod(key) => facts.check_handed_over_pod(key),
        Request::MigratedPod(node, key) => facts.check_migrated_pod(node, key),
        Request::MigratedMachine(machine) => facts.check_migrated_machine(machine),
        Request::Uninstall(Kind::NodeClaim, claim) => Ok(claim_deletion(claim)),
        Request::Uninstall(kind, object) => {
            require(
                matches!(kind, Kind::NodePool | Kind::ClusterAPINodeClass),
                Denial::CauseLapsed,
            )?;
            Ok(deletion(kind, object))
        }
    }
}

fn node_release(node: &NodeRow) -> Call {
    Call::remove_finalizer(Kind::Node, &node.metadata, keys::TERMINATION_FINALIZER)
}

impl Facts<'_> {
    fn now(&self) -> Timestamp {
        self.findings.timing.now
    }

    fn confirm(&self, source: Source, name: &str) -> Result<(), Denial> {
        let is_confirmed =
            self.confirmed.contains(&(source.clone(), NamespacedName::new("", name)));
        require(is_confirmed, Denial::Unconfirmed(source, name.into()))
    }

    /// `clusterctl move` pauses the Cluster and then deletes its Machines, and the watches may show the second first.
    fn confirm_not_moving(&self) -> Result<(), Denial> {
        self.confirm(Source::clusters(), self.cluster.clone().map_err(Denial::CannotObserve)?)
    }

    /// Absence from a cache proves nothing.
    fn confirm_loss(&self, claim: &Claim, loss: Option<Loss>) -> Result<(), Denial> {
        let machine = self.index.machine_of(claim);
        match (loss, machine) {
            (Some(Loss::NodeGone), _) => self
                .confirm(Kind::Node.into(), claim.status.node_name.as_deref().unwrap_or_default()),
            (Some(Loss::MachineGone), _) => {
                self.confirm(
                    Source::machines(),
                    claim.metadata.annotations.value(keys::MACHINE).unwrap_or_default(),
                )?;
                self.confirm_not_moving()
            }
            (Some(Loss::InfrastructureGone), Some(machine)) => {
                let kind = machine.infrastructure_kind.clone().ok_or(Denial::NotBroken)?;
                self.confirm(Source::Infrastructure(kind), &machine.metadata.name)?;
                self.confirm_not_moving()
            }
            _ => Ok(()),
        }
    }

    pub fn health(&self, claim: &Claim) -> Health {
        let node = self.index.node_of(claim);
        let check = HealthCheck {
            index: self.index,
            claim,
            node: node.as_deref(),
            gates: self.gates,
            timing: self.findings.timing,
            brake: self.brake,
        };
        check.health()
    }

    /// A node that is not Ready needs no place in a budget, but its pods may still be serving. If it
    /// could retire, a partition would drain a whole deleted pool at once.
    pub fn is_left_to_repair(&self, claim: &Claim, node: &NodeRow) -> bool {
        if node.is_ready || self.index.node_usage(&node.metadata.name).reschedulable == 0 {
            return false;
        }
        match self.health(claim) {
            Health::ToleratedUntil(_) | Health::RepairBlocked { .. } => true,
            Health::Failed(..) => false,
            // No repair rule matches the node, so it would wait for ever.
            Health::Healthy => {
                self.brake.get_or_init(|| Brake::of(self.index)).for_cluster().is_some()
            }
        }
    }

    /// Fails until live reads have confirmed what the watches show to be missing.
    pub fn failure(&self, claim: &Claim) -> Result<Option<NodeFailure>, Denial> {
        let Health::Failed(failure, _) = self.health(claim) else { return Ok(None) };
        self.confirm_loss(
            claim,
            health::loss(self.index, claim, self.index.node_of(claim).as_deref()),
        )?;
        Ok(Some(failure))
    }

    /// This is worked out afresh for every pod, so that a node that recovers is drained gently again.
    pub fn force(&self, claim: &Claim) -> Result<Force, Denial> {
        let failure = if self.index.node_of(claim).is_some() { self.failure(claim)? } else { None };
        Ok(match failure {
            Some(NodeFailure::VmLost) => Force::Immediate,
            Some(NodeFailure::Broken) => Force::DeleteBy(self.now()),
            _ => self.findings.deadline.map_or(Force::None, Force::DeleteBy),
        })
    }

    fn check_cause(&self, claim: &Claim, cause: Cause) -> Result<(), Denial> {
        let node = self.index.node_of(claim);
        let has_had_node = node.is_some() || claim.status.node_name.is_some();
        match cause {
            Cause::Voluntary(reason) => {
                let candidate = self
                    .index
                    .claims
                    .get(claim.metadata.name.as_str())
                    .and_then(|it| Candidate::of(self.index, it));
                let candidate =
                    candidate.filter(|it| it.still_qualifies(reason)).ok_or(Denial::CauseLapsed)?;
                self.check_voluntary(claim, &candidate.node)?;
                unprotected(protection::any(
                    self.index,
                    claim,
                    &candidate.node,
                    reason,
                    self.now(),
                ))?;
                self.check_budget(claim, &candidate.node, reason)
            }
            Cause::PoolDeleted => {
                let is_meant = self.index.deleted_pool_of(claim).is_some()
                    && self.findings.is_pool_deletion_meant;
                require(is_meant, Denial::CauseLapsed)?;
                let Some(node) = node else { return self.check_nodeless(claim) };
                require(!self.is_left_to_repair(claim, &node), Denial::LeftToRepair)?;
                self.check_retirement(claim, &node)?;
                self.check_budget(claim, &node, Reason::Drifted)
            }
            Cause::ScaledDown => {
                require(self.findings.is_surplus, Denial::CauseLapsed)?;
                node.map_or_else(
                    || self.check_nodeless(claim),
                    |node| self.check_retirement(claim, &node),
                )
            }
            Cause::NodeDeleted
                if node.as_ref().is_some_and(|it| health::was_deleted_on_purpose(claim, it)) =>
            {
                Ok(())
            }
            Cause::MachineDeleted => {
                require(
                    self.index.machine_of(claim).is_some_and(|it| it.metadata.is_deleting()),
                    Denial::CauseLapsed,
                )?;
                self.confirm_not_moving()
            }
            Cause::GarbageCollected if !has_had_node => {
                self.confirm_loss(claim, health::loss(self.index, claim, None))
            }
            Cause::Unhealthy
            | Cause::Interrupted
            | Cause::NodeDeleted
            | Cause::GarbageCollected => require(self.failure(claim)?.is_some(), Denial::NotBroken),
            Cause::Unneeded => {
                require(!claim.status.conditions.is_true(INITIALIZED), Denial::InService)?;
                let node = node.ok_or(Denial::CauseLapsed)?;
                let is_idle = is_surely_idle(self.index, &node);
                require(
                    is_idle && !node.metadata.labels.contains(keys::INITIALIZED),
                    Denial::InService,
                )?;
                unprotected(protection::lasting(
                    self.index,
                    claim,
                    &node,
                    Reason::Empty,
                    self.now(),
                ))
            }
            Cause::Cancelled => {
                require(
                    !has_had_node && node_name(self.index, claim).is_none(),
                    Denial::InService,
                )?;
                unprotected(protection::of_annotations(&claim.metadata))
            }
            Cause::NameTaken
            | Cause::ClassNotReady
            | Cause::InsufficientCapacity
            | Cause::LaunchTimeout
            | Cause::BootstrapFailed
            | Cause::RegistrationTimeout
            | Cause::InitializationTimeout
            | Cause::ExpiredUnused => {
                require(!claim.status.conditions.is_true(INITIALIZED), Denial::InService)?;
                let Some(node) = node else { return self.check_nodeless(claim) };
                require(!node.metadata.labels.contains(keys::INITIALIZED), Denial::InService)?;
                unprotected(protection::of_pods(self.index, &node.metadata.name, self.now()))
            }
        }
    }

    /// The watch of Nodes may be behind Cluster API, which has seen this one.
    fn check_nodeless(&self, claim: &Claim) -> Result<(), Denial> {
        node_name(self.index, claim).map_or(Ok(()), |name| self.confirm(Kind::Node.into(), &name))
    }

    fn check_voluntary(&self, claim: &Claim, node: &NodeRow) -> Result<(), Denial> {
        self.protections.clone().map_err(Denial::CannotObserve)?;
        require(is_voluntary(claim) && node.has_taint(keys::DISRUPTED_TAINT), Denial::NodeOpen)?;
        if let Some(why) = &self.findings.pods_not_back {
            return Err(Denial::PodsNotBack(why.clone()));
        }
        require(self.findings.has_room, Denial::NoRoom)
    }

    fn check_retirement(&self, claim: &Claim, node: &NodeRow) -> Result<(), Denial> {
        self.check_voluntary(claim, node)?;
        unprotected(protection::any(self.index, claim, node, Reason::Drifted, self.now()))
    }

    /// The node counts as going already. One that is not in service takes nothing from the budget.
    fn check_budget(&self, claim: &Claim, node: &NodeRow, reason: Reason) -> Result<(), Denial> {
        let is_serving = node.is_ready && claim.status.conditions.is_true(INITIALIZED);
        let pool = self.index.pool_of(claim).map(|pool| &**pool);
        require(
            !is_serving || !self.budgets.is_exceeded(pool, reason.for_budgets()),
            Denial::OverBudget,
        )
    }

    fn check_draining(&self, claim: &Claim) -> Result<(), Denial> {
        require(claim.metadata.is_deleting() && self.findings.may_drain, Denial::NotMeant)
    }

    fn check_pod(
        &self,
        claim: &Claim,
        key: &NamespacedName,
        removal: PodRemoval,
    ) -> Result<Action, Denial> {
        self.check_draining(claim)?;
        let now = self.now();
        let own_node = node_name(self.index, claim);
        let pod =
            self.index.pods.get(key).filter(|pod| {
                own_node.is_some() && pod.node().map(|it| &**it) == own_node.as_deref()
            });
        let pod = pod.ok_or(Denial::CauseLapsed)?;
        let delete = |seconds| Action::Delete {
            uid: pod.uid.clone(),
            version: None,
            grace_seconds: Some(seconds),
            permit: Permit(()),
        };
        if removal == PodRemoval::ForceDelete {
            return require(self.force(claim)? == Force::Immediate, Denial::NoForce)
                .map(|()| delete(0));
        }
        match self.index.node_of(claim) {
            Some(node) => require(blocks_scheduling(&node, pod), Denial::NodeOpen)?,
            None => self.check_nodeless(claim)?,
        }
        if removal == PodRemoval::Evict {
            require(pod.is_placed() && pod.is_drainable(now), Denial::CauseLapsed)?;
            unprotected(holding_drain(self.index, claim, key, now))?;
            self.check_job_retries(claim, pod)?;
            return Ok(Action::Evict(pod.uid.clone(), Permit(())));
        }
        match self.force(claim)? {
            Force::DeleteBy(deadline)
                if last_call(pod, deadline) <= now && outlives(pod, deadline, now) =>
            {
                Ok(delete(deadline.duration_since(now).as_secs().max(1).unsigned_abs()))
            }
            _ => Err(Denial::NoForce),
        }
    }

    fn check_job_retries(&self, claim: &Claim, pod: &PodRow) -> Result<(), Denial> {
        // Without a Node, Kubernetes deletes the pod whether or not we wait.
        if !is_voluntary(claim) || self.index.node_of(claim).is_none() {
            return Ok(());
        }
        let Some(drain) = protection::job_drain(self.index, pod) else { return Ok(()) };
        let left = self.findings.job_retries_left.get(&drain.job);
        require(left.is_none_or(|left| drain.pods <= *left), Denial::JobRetriesUsed)
    }

    fn check_drained(&self, claim: &Claim) -> Result<(), Denial> {
        self.check_draining(claim)?;
        let now = self.now();
        let node = self.index.node_of(claim);
        if node.is_none() {
            self.check_nodeless(claim)?;
        }
        let Some(name) = node_name(self.index, claim) else { return Ok(()) };
        let force = self.force(claim)?;
        if force == Force::Immediate {
            return Ok(());
        }
        // Without a Node, Kubernetes deletes the pods itself. Only those for which we removed it are ours to evict.
        let is_awaited =
            |pod: &PodRow| pod.is_drainable(now) && (node.is_some() || pod.tolerates_closed_node());
        require(!self.index.pods_on(&name).any(|(_, pod)| is_awaited(pod)), Denial::NotDrained)?;
        let is_forced = matches!(force, Force::DeleteBy(deadline) if deadline <= now);
        let was_listed = self.findings.was_listed_empty || claim.status.conditions.is_true(DRAINED);
        require(node.is_none() || was_listed || is_forced, Denial::NotDrained)
    }

    fn check_node(&self, claim: &Claim, node: &NodeRow) -> Result<(), Denial> {
        self.check_draining(claim)?;
        let now = self.now();
        let name = &node.metadata.name;
        require(
            self.index.node_of(claim).is_some_and(|own| own.metadata.name == *name),
            Denial::CauseLapsed,
        )?;
        let force = self.force(claim)?;
        let is_forced = |pod: &PodRow| match force {
            Force::None => false,
            Force::DeleteBy(deadline) => last_call(pod, deadline) <= now,
            Force::Immediate => true,
        };
        if self.index.machine_of(claim).is_none()
            && claim.status.conditions.is_true(INSTANCE_TERMINATING)
        {
            return self.confirm_loss(claim, Some(Loss::MachineGone));
        }
        let left = || {
            self.index
                .pods_on(name)
                .filter(|(_, pod)| pod.is_drainable(now) && !pod.belongs_to_node())
        };
        if left().next().is_some() && left().all(|(_, pod)| is_forced(pod)) {
            return Ok(());
        }
        // The VM still runs. Only the pods that nothing else can keep off the node may be left, if they may all go.
        for (key, pod) in left() {
            require(pod.tolerates_closed_node(), Denial::NotDrained)?;
            unprotected(holding_drain(self.index, claim, key, now))?;
        }
        self.protections.clone().map_err(Denial::CannotObserve)?;
        unprotected(protection::of_pdbs(self.index, name, now))?;
        require(self.findings.was_listed_empty, Denial::NotDrained)
    }

    fn check_orphan(&self, machine: &Machine) -> Result<(), Denial> {
        require(
            !machine.is_committed() && self.index.node_of_machine(machine).is_none(),
            Denial::InService,
        )?;
        let name = claim_label(&machine.metadata.labels).ok_or(Denial::CauseLapsed)?;
        match self.index.claims.get(&name) {
            Some(claim) => require(!is_machine_of(machine, claim), Denial::CauseLapsed)?,
            None => self.confirm(Kind::NodeClaim.into(), &name)?,
        }
        self.confirm_not_moving()
    }

    fn check_abandoned(&self, node: &NodeRow) -> Result<(), Denial> {
        require(node.metadata.is_deleting(), Denial::CauseLapsed)?;
        let name = claim_label(&node.metadata.labels).ok_or(Denial::CauseLapsed)?;
        let is_abandoned = match self.index.claim_of(node) {
            // The Node is a stale twin of the live Node.
            Some(claim) => self
                .index
                .node_of(claim)
                .is_some_and(|live| live.metadata.name != node.metadata.name),
            None => self.index.machines_by_claim.get(&name).is_empty(),
        };
        require(is_abandoned, Denial::InService)
    }
}

/// Whether the pod's successor cannot land on this node again.
fn blocks_scheduling(node: &NodeRow, pod: &PodRow) -> bool {
    node.has_taint(keys::DISRUPTED_TAINT) && !pod.tolerates(&Taint::disrupted())
        || node.is_cordoned && !pod.tolerates(&Taint::cordoned())
}

/// Whether the pod would still be there at the deadline. It gets one more second, since a grace
/// period is in whole seconds and never less than one.
pub fn outlives(pod: &PodRow, deadline: Timestamp, now: Timestamp) -> bool {
    pod.deleted.is_none_or(|end| end > after(deadline.max(now), Duration::from_secs(1)))
}
