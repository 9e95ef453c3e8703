//! Nodes that go whatever the budgets say, because they are lost, interrupted or broken.

use std::{cell::OnceCell, sync::LazyLock, time::Duration};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{
        catalog::CapacityType,
        condition::{ConditionStatus, DISRUPTION_REASON, INITIALIZED, UNHEALTHY},
        node_class::NodeClassSpec,
        node_health::RepairPolicy,
    },
    model::{Text, duration::after, keys},
    state::{
        fact::{Claim, NodeRow},
        index::Index,
        pools::capacity_type,
        snapshot::Gates,
    },
};

use crate::disrupt::repair_brake::{Brake, TooManyUnhealthy};

/// The cloud controller manager puts this taint on the Node of a VM that is stopped or deallocated.
const SHUTDOWN_TAINT: &str = "node.cloudprovider.kubernetes.io/shutdown";
/// The first of many failures looks like a single one until the others show.
const SETTLE_DELAY: Duration = Duration::from_secs(15);
/// How long a node gets to recover after the brake lifts or a pause ends, where no toleration
/// applies.
const RECOVERY_DELAY: Duration = Duration::from_secs(90);

#[derive(Clone, Debug, PartialEq)]
pub enum Health {
    Healthy,
    /// The node is replaced at this time, unless it recovers.
    ToleratedUntil(Timestamp),
    /// Too many other nodes are failing too. `why` is set once the node would have been replaced.
    RepairBlocked {
        why: Option<String>,
    },
    Failed(NodeFailure, String),
}

/// How badly a node has failed, the worst first. This decides how its pods are drained.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NodeFailure {
    /// Nothing runs on the node any more, so its pods are force-deleted.
    VmLost,
    /// The node's pods are deleted without waiting for anything.
    Broken,
    /// The cloud is about to take the spot VM back.
    Interrupted,
    /// The node has to be replaced, but its pods may still run.
    NeedsReplacement,
}

/// A sign that a VM is gone.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Loss {
    #[error("its VM was deleted")]
    VmDeleted,
    #[error("its VM was stopped or deallocated")]
    VmStopped,
    #[error("its spot VM no longer answers")]
    SilentAfterNotice,
    #[error("its Node was deleted while it was not Ready")]
    NodeDeleted,
    #[error("its Node is gone")]
    NodeGone,
    #[error("its Machine is gone")]
    MachineGone,
    #[error("its infrastructure machine was deleted")]
    InfrastructureGone,
}

/// The moments from which a node's waiting periods count.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    pub now: Timestamp,
    /// When this process first saw that something is wrong with the node.
    pub noticed: Option<Timestamp>,
    /// When the brake last lifted, or a pause or an outage ended.
    pub resumed: Option<Timestamp>,
}

pub(super) fn is_spot(claim: &Claim) -> bool {
    capacity_type(claim) == CapacityType::Spot
}

fn class_of<'a>(index: &'a Index, claim: &Claim) -> &'a NodeClassSpec {
    static DEFAULTS: LazyLock<NodeClassSpec> = LazyLock::new(Default::default);
    index.classes.get(&claim.spec.node_class_ref.name).map_or(&DEFAULTS, |class| &class.spec)
}

/// The message of the MachineHealthCheck that has failed the claim's Machine.
fn failed_health_check<'a>(index: &'a Index, claim: &Claim) -> Option<&'a Text> {
    index.machine_of(claim)?.remediation_reason.as_ref()
}

/// Finds the repair rule that the Node matches and whose toleration ends first. Returns it with the
/// time since which the Node has matched it.
fn matching_rule<'a>(
    rules: &'a [RepairPolicy],
    node: &NodeRow,
) -> Option<(Timestamp, &'a RepairPolicy)> {
    let matching = rules.iter().filter_map(|rule| {
        let condition = node.condition(&rule.type_).filter(|it| it.status == rule.status)?;
        let since = condition.last_transition_time.as_ref().map_or(Timestamp::MAX, |time| time.0);
        Some((since, rule))
    });
    matching.min_by_key(|(since, rule)| after(*since, rule.tolerated_for()))
}

/// Whether anything is wrong with the node, however briefly.
pub(super) fn is_unhealthy(index: &Index, claim: &Claim, node: Option<&NodeRow>) -> bool {
    let Some(node) = node else { return true };
    !node.is_ready
        || matching_rule(&class_of(index, claim).repair.repair_policies(), node).is_some()
        || loss(index, claim, Some(node)).is_some()
        || failed_health_check(index, claim).is_some()
}

/// The type of the condition for which a Node is repaired.
pub fn unhealthy_condition(index: &Index, claim: &Claim, node: &NodeRow) -> String {
    let rules = class_of(index, claim).repair.repair_policies();
    matching_rule(&rules, node).map_or_else(|| "Ready".into(), |(_, rule)| rule.type_.clone())
}

/// Describes the condition or taint by which a spot node announces its interruption.
fn interruption_notice(index: &Index, claim: &Claim, node: &NodeRow) -> Option<String> {
    if !is_spot(claim) {
        return None;
    }
    let signs = &class_of(index, claim).interruption;
    for condition in &node.conditions {
        if condition.status == ConditionStatus::True
            && signs.is_signaled_by_condition(&condition.type_)
        {
            return Some(format!("condition {}", condition.type_));
        }
    }
    let taint = node.taints.iter().find(|taint| signs.is_signaled_by_taint(&taint.key))?;
    Some(format!("taint {}", taint.key))
}

/// The cloud controller manager deletes the Node of a VM that is gone, minutes before the provider
/// notices. A Node that was deleted while it still worked says nothing about its VM.
fn was_deleted_unready(claim: &Claim, node: &NodeRow) -> bool {
    let Some(deleted) = node.metadata.deleted() else { return false };
    if node.is_ready {
        return false;
    }
    match node.readiness_changed_at() {
        Some(unready) if unready != deleted => unready < deleted,
        // Both times are in whole seconds, so they can tie. If the Node was seen deleted and Ready,
        // its claim has been deleted for that.
        _ => {
            !claim.metadata.is_deleting()
                || claim.status.conditions.has_reason(DISRUPTION_REASON, UNHEALTHY)
        }
    }
}

/// Whether someone has deleted a Node that worked, which asks for it to be drained.
pub fn was_deleted_on_purpose(claim: &Claim, node: &NodeRow) -> bool {
    node.metadata.is_deleting() && !was_deleted_unready(claim, node)
}

/// The sign of a lost VM that the index shows. An object that is missing from the index must still
/// be confirmed to be gone by a live read.
pub fn loss(index: &Index, claim: &Claim, node: Option<&NodeRow>) -> Option<Loss> {
    let machine = index.machine_of(claim);
    if let Some(machine) = machine
        && machine.has_bootstrap_data
        && !index.infrastructure.contains_key(machine.metadata.name.as_str())
    {
        return Some(Loss::InfrastructureGone);
    }
    if node.is_some_and(|node| node.is_ready) {
        return None;
    }
    if machine.is_none() && claim.metadata.annotations.contains(keys::MACHINE) {
        return Some(Loss::MachineGone);
    }
    let Some(node) = node else { return claim.status.node_name.as_ref().map(|_| Loss::NodeGone) };
    loss_of_vm(index, claim, node)
}

/// What the cloud has said about the VM of a Node that is not Ready.
fn loss_of_vm(index: &Index, claim: &Claim, node: &NodeRow) -> Option<Loss> {
    if index.infrastructure_of(claim).is_some_and(|(it, profile)| it.status.is_lost(profile)) {
        Some(Loss::VmDeleted)
    } else if node.has_taint(SHUTDOWN_TAINT) {
        Some(Loss::VmStopped)
    } else if interruption_notice(index, claim, node).is_some() {
        Some(Loss::SilentAfterNotice)
    } else if was_deleted_unready(claim, node) {
        Some(Loss::NodeDeleted)
    } else {
        None
    }
}

/// All that is needed to tell the health of one node.
pub struct HealthCheck<'a> {
    pub index: &'a Index,
    pub claim: &'a Claim,
    pub node: Option<&'a NodeRow>,
    pub gates: Gates,
    pub timing: Timing,
    /// Counting takes a pass over all nodes, so it is done once, and only if some node needs it.
    pub brake: &'a OnceCell<Brake>,
}

impl HealthCheck<'_> {
    /// The most urgent of all findings.
    pub fn health(&self) -> Health {
        let loss = self.check_loss();
        let machine_health = self.check_machine_health();
        // Only a repair rule goes by the pool's brake. While a brake holds, every waiting period
        // starts again, so the rule must not hold up a stronger sign.
        let has_stronger_sign = loss.is_some() || machine_health.is_some();
        let is_blocked = |health: &Health| matches!(health, Health::RepairBlocked { .. });
        let conditions =
            self.check_conditions().filter(|it| !(has_stronger_sign && is_blocked(it)));
        let findings = [loss, conditions, self.check_interruption(), machine_health];
        let rank = |health: &Health| match health {
            Health::Failed(failure, _) => (0, *failure as usize, None),
            Health::RepairBlocked { why } => (1, usize::from(why.is_none()), None),
            Health::ToleratedUntil(due) => (2, 0, Some(*due)),
            Health::Healthy => (3, 0, None),
        };
        findings.into_iter().flatten().min_by_key(rank).unwrap_or(Health::Healthy)
    }

    fn brake(&self) -> &Brake {
        self.brake.get_or_init(|| Brake::of(self.index))
    }

    fn noticed(&self) -> Timestamp {
        self.timing.noticed.unwrap_or(self.timing.now)
    }

    /// The node fails at `due`, unless the brake holds. Whenever the brake lifts, `wait` starts
    /// again.
    fn fail_after(
        &self,
        failure: NodeFailure,
        why: String,
        mut due: Timestamp,
        wait: Duration,
        brake: Option<TooManyUnhealthy>,
    ) -> Health {
        let Timing { now, resumed, .. } = self.timing;
        if let Some(brake) = brake {
            let why = (due <= now).then(|| format!("{why}, but {brake}"));
            return Health::RepairBlocked { why };
        }
        due = due.max(after(self.noticed(), SETTLE_DELAY));
        if let Some(resumed) = resumed {
            due = due.max(after(resumed, wait));
        }
        if now < due { Health::ToleratedUntil(due) } else { Health::Failed(failure, why) }
    }

    fn check_loss(&self) -> Option<Health> {
        let claim = self.claim;
        let loss = loss(self.index, claim, self.node)?;
        let failure = match loss {
            _ if self.node.is_some_and(|node| node.is_ready) => NodeFailure::NeedsReplacement,
            Loss::NodeDeleted if !is_spot(claim) => NodeFailure::NeedsReplacement,
            Loss::NodeDeleted | Loss::SilentAfterNotice => NodeFailure::Broken,
            Loss::VmDeleted
            | Loss::VmStopped
            | Loss::NodeGone
            | Loss::MachineGone
            | Loss::InfrastructureGone => NodeFailure::VmLost,
        };
        let at_once = Health::Failed(failure, loss.to_string());
        let registration_timeout = class_of(self.index, claim).timeouts.for_registration();
        // The claim's own deletion has taken the Machine.
        if matches!(loss, Loss::MachineGone | Loss::InfrastructureGone)
            && claim.metadata.is_deleting()
        {
            return Some(at_once);
        }
        // No pod can run without a Node, so the VM is kept no longer than one that has yet to
        // register.
        if loss == Loss::NodeGone && after(self.noticed(), registration_timeout) <= self.timing.now
        {
            return Some(at_once);
        }
        // A cloud takes back all spot VMs of one instance type together.
        let spot_node = self.node.filter(|node| is_spot(claim) && !node.is_ready);
        Some(match spot_node.and_then(|node| loss_of_vm(self.index, claim, node)) {
            Some(Loss::VmDeleted | Loss::SilentAfterNotice) => at_once,
            Some(_) => match self.brake().for_nodes_that_are_not_spot() {
                Some(brake) => Health::RepairBlocked { why: Some(format!("{loss}, but {brake}")) },
                None => at_once,
            },
            None => {
                let brake = self.brake().for_cluster();
                self.fail_after(failure, loss.to_string(), self.noticed(), RECOVERY_DELAY, brake)
            }
        })
    }

    /// A node that has yet to work is left to its initialization timeout, which a GPU driver or
    /// Windows may need more of than a repair rule tolerates.
    fn is_starting(&self) -> bool {
        let is_unused = |node: &NodeRow| {
            !node.metadata.labels.contains(keys::INITIALIZED)
                && self.index.node_usage(&node.metadata.name).reschedulable == 0
        };
        !self.claim.status.conditions.is_true(INITIALIZED)
            && self.node.is_some_and(is_unused)
            && self.index.initialization_timeout(self.claim).is_some()
    }

    fn check_conditions(&self) -> Option<Health> {
        if !self.gates.node_repair || self.is_starting() {
            return None;
        }
        let rules = class_of(self.index, self.claim).repair.repair_policies();
        let (since, rule) = matching_rule(&rules, self.node?)?;
        let toleration = rule.tolerated_for();
        let why = format!(
            "its condition {} has been {} for over {}s",
            rule.type_,
            rule.status,
            toleration.as_secs()
        );
        let brake = self.brake().for_pool_of(self.claim).or_else(|| self.brake().for_cluster());
        Some(self.fail_after(NodeFailure::Broken, why, after(since, toleration), toleration, brake))
    }

    fn check_interruption(&self) -> Option<Health> {
        let notice = interruption_notice(self.index, self.claim, self.node?)?;
        let why = format!("its spot VM is about to be taken away ({notice})");
        Some(Health::Failed(NodeFailure::Interrupted, why))
    }

    fn check_machine_health(&self) -> Option<Health> {
        let message = failed_health_check(self.index, self.claim)?;
        let why = format!("a MachineHealthCheck failed it: {message}");
        let failure =
            if self.node?.is_ready { NodeFailure::NeedsReplacement } else { NodeFailure::Broken };
        let brake = self.brake().for_cluster();
        Some(self.fail_after(failure, why, self.noticed(), RECOVERY_DELAY, brake))
    }
}
