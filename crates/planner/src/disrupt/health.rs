//! Nodes that go whatever the budgets say: lost, about to be taken away, or broken.

use std::{cell::OnceCell, collections::BTreeMap, sync::LazyLock, time::Duration};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{
        catalog::CapacityType,
        condition::{DISRUPTION_REASON, INSTANCE_TERMINATING, Truth, UNHEALTHY},
        node_class::NodeClassSpec,
        node_health::Ailment,
    },
    model::{Text, duration::after, keys},
    state::{
        fact::{Claim, NodeRow},
        index::Index,
        pools::capacity_type,
        snapshot::Gates,
    },
};

/// The cloud controller's mark on a VM that is stopped or deallocated.
const SHUTDOWN_TAINT: &str = "node.cloudprovider.kubernetes.io/shutdown";
const BRAKE_PERCENT: usize = 20;
/// The first of many failures looks like a single one until the others show.
const SETTLING: Duration = Duration::from_secs(15);
/// What a node without a toleration gets to recover, once the others have or a pause has ended.
const RECOVERY: Duration = Duration::from_secs(90);

#[derive(Clone, Debug, PartialEq)]
pub enum Health {
    Fine,
    /// It is replaced then, unless it recovers.
    AilingUntil(Timestamp),
    /// Too many others are failing too. `why` is given once it would have been replaced.
    Withheld {
        why: Option<String>,
    },
    Failed(NodeFailure, String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodeFailure {
    /// Nothing runs on it any more.
    VmLost,
    /// Its drain waits for nothing.
    Broken,
    Interrupted,
    /// It is to be replaced, but its pods may still run.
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
    NoticeServed,
    #[error("its Node was deleted while it was not Ready")]
    NodeDeleted,
    #[error("its Node is gone")]
    NodeGone,
    #[error("its Machine is gone")]
    MachineGone,
    #[error("its infrastructure machine was deleted")]
    InfrastructureGone,
}

/// The moments from which a node's waits count.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    pub now: Timestamp,
    /// When this process first saw that something is wrong with it.
    pub noticed: Option<Timestamp>,
    /// When the brake last lifted, or a pause or an outage ended.
    pub resumed: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Share {
    sick: usize,
    all: usize,
}

impl Share {
    fn count(&mut self, is_sick: bool) {
        self.all += 1;
        self.sick += usize::from(is_sick);
    }

    fn excess(self, scope: &str) -> Option<String> {
        let Self { sick, all } = self;
        (sick > usize::div_ceil(all * BRAKE_PERCENT, 100)).then(|| {
            format!(
                "{sick} of the {all} nodes of {scope} are unhealthy, more than {BRAKE_PERCENT}%"
            )
        })
    }
}

/// How many nodes are failing. When many are, the cause is likely a partition or the control plane, and not theirs.
#[derive(Debug, Default)]
pub struct Brake {
    cluster: Share,
    /// The nodes that no cloud takes back.
    steady: Share,
    pools: BTreeMap<Text, Share>,
}

impl Brake {
    pub fn of(index: &Index) -> Self {
        let mut brake = Self::default();
        for node in index.nodes.values() {
            let labels = &node.metadata.labels;
            let is_starting =
                labels.contains(keys::NODE_CLAIM) && !labels.contains(keys::INITIALIZED);
            let live =
                node.provider_id.as_ref().and_then(|id| index.nodes_with(id).into_iter().next());
            let is_stale = live.is_some_and(|live| live.metadata.name != node.metadata.name);
            match index.claim_of(node).filter(|claim| !index.is_inherited(claim)) {
                _ if is_starting || is_stale => {}
                Some(claim) => brake.count(index, claim, Some(node)),
                None => {
                    brake.cluster.count(!node.is_ready);
                    brake.steady.count(!node.is_ready);
                }
            }
        }
        for claim in index
            .our_claims()
            .filter(|it| it.status.node_name.is_some() && index.nodes_of(it).is_empty())
        {
            if !claim.metadata.is_deleting() {
                brake.count(index, claim, None);
            }
        }
        brake
    }

    fn count(&mut self, index: &Index, claim: &Claim, node: Option<&NodeRow>) {
        if claim.status.conditions.is_true(INSTANCE_TERMINATING) {
            return;
        }
        let is_ailing = |node| ailing(&class_of(index, claim).repair.ailments(), node).is_some();
        let is_sick = node.is_none_or(|node| !node.is_ready || is_ailing(node))
            || loss(index, claim, node).is_some()
            || health_check(index, claim).is_some();
        self.cluster.count(is_sick);
        if !is_spot(claim) {
            self.steady.count(is_sick);
        }
        if let Some(pool) = claim.metadata.labels.get(keys::NODE_POOL) {
            self.pools.entry(pool.clone()).or_default().count(is_sick);
        }
    }

    fn over_pool(&self, claim: &Claim) -> Option<String> {
        let pool = claim.metadata.labels.get(keys::NODE_POOL)?;
        self.pools.get(pool)?.excess(&format!("NodePool {pool}"))
    }
}

fn is_spot(claim: &Claim) -> bool {
    capacity_type(claim) == CapacityType::Spot
}

fn class_of<'a>(index: &'a Index, claim: &Claim) -> &'a NodeClassSpec {
    static PLAIN: LazyLock<NodeClassSpec> = LazyLock::new(Default::default);
    index.classes.get(&claim.spec.node_class_ref.name).map_or(&PLAIN, |class| &class.spec)
}

fn health_check<'a>(index: &'a Index, claim: &Claim) -> Option<&'a Text> {
    index.machine_of(claim)?.health_verdict.as_ref()
}

/// The listed state whose toleration ends first, and since when the Node has been in it.
fn ailing<'a>(ailments: &'a [Ailment], node: &NodeRow) -> Option<(Timestamp, &'a Ailment)> {
    let present = ailments.iter().filter_map(|ailment| {
        let condition = node
            .condition(&ailment.type_)
            .filter(|condition| condition.status == ailment.status)?;
        Some((
            condition.last_transition_time.as_ref().map_or(Timestamp::MAX, |time| time.0),
            ailment,
        ))
    });
    present.min_by_key(|(since, ailment)| after(*since, ailment.tolerated_for()))
}

/// The condition for which a Node is repaired.
pub fn symptom(index: &Index, claim: &Claim, node: &NodeRow) -> String {
    let ailments = class_of(index, claim).repair.ailments();
    ailing(&ailments, node).map_or_else(|| "Ready".into(), |(_, ailment)| ailment.type_.clone())
}

fn notice(index: &Index, claim: &Claim, node: &NodeRow) -> Option<String> {
    if !is_spot(claim) {
        return None;
    }
    let signs = &class_of(index, claim).interruption;
    let mut conditions = node.conditions.iter().filter(|it| it.status == Truth::True);
    let by_condition = conditions
        .find(|it| signs.names_condition(&it.type_))
        .map(|it| format!("condition {}", it.type_));
    by_condition.or_else(|| {
        Some(format!("taint {}", node.taints.iter().find(|it| signs.names_taint(&it.key))?.key))
    })
}

/// The cloud controller deletes the Node of a VM that is gone, minutes before the provider notices. A Node that was
/// deleted while it still worked says nothing of its VM.
fn was_deleted_unready(claim: &Claim, node: &NodeRow) -> bool {
    let Some(deleted) = node.metadata.deleted().filter(|_| !node.is_ready) else { return false };
    match node.readiness_changed_at() {
        Some(unready) if unready != deleted => unready < deleted,
        // Both are kept in whole seconds. If the Node was seen deleted and Ready, its claim has been deleted for that.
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

/// As the index has it. What is missing there must still be confirmed by a live read.
pub fn loss(index: &Index, claim: &Claim, node: Option<&NodeRow>) -> Option<Loss> {
    let machine = index.machine_of(claim);
    let lacks_infrastructure = machine.is_some_and(|it| {
        it.has_bootstrap_data && !index.infrastructure.contains_key(it.metadata.name.as_str())
    });
    if lacks_infrastructure {
        return Some(Loss::InfrastructureGone);
    }
    if node.is_some_and(|node| node.is_ready) {
        return None;
    }
    if machine.is_none() && claim.metadata.annotations.contains(keys::MACHINE) {
        return Some(Loss::MachineGone);
    }
    let Some(node) = node else { return claim.status.node_name.as_ref().map(|_| Loss::NodeGone) };
    if index.infrastructure_of(claim).is_some_and(|(it, profile)| it.report.is_lost(profile)) {
        Some(Loss::VmDeleted)
    } else if node.has_taint(SHUTDOWN_TAINT) {
        Some(Loss::VmStopped)
    } else if notice(index, claim, node).is_some() {
        Some(Loss::NoticeServed)
    } else {
        was_deleted_unready(claim, node).then_some(Loss::NodeDeleted)
    }
}

/// One look at one node.
pub struct Examination<'a> {
    pub index: &'a Index,
    pub claim: &'a Claim,
    pub node: Option<&'a NodeRow>,
    pub gates: Gates,
    pub timing: Timing,
    /// Counting takes a pass over all nodes, so it is done once, and only if some node needs it.
    pub brake: &'a OnceCell<Brake>,
}

impl Examination<'_> {
    pub fn health(&self) -> Health {
        let findings = [self.of_loss(), self.of_repair(), self.of_notice(), self.of_health_check()];
        let urgency = |health: &Health| match health {
            Health::Failed(failure, _) => (0, *failure as usize, None),
            Health::Withheld { why } => (1, usize::from(why.is_none()), None),
            Health::AilingUntil(due) => (2, 0, Some(*due)),
            Health::Fine => (3, 0, None),
        };
        findings.into_iter().flatten().min_by_key(urgency).unwrap_or(Health::Fine)
    }

    fn brake(&self) -> &Brake {
        self.brake.get_or_init(|| Brake::of(self.index))
    }

    fn noticed(&self) -> Timestamp {
        self.timing.noticed.unwrap_or(self.timing.now)
    }

    /// `wait` starts again whenever the brake lifts.
    fn judge(
        &self,
        failure: NodeFailure,
        why: String,
        due: Timestamp,
        wait: Duration,
        brake: Option<String>,
    ) -> Health {
        let Timing { now, resumed, .. } = self.timing;
        if let Some(brake) = brake {
            return Health::Withheld { why: (due <= now).then(|| format!("{why}, but {brake}")) };
        }
        let due = due
            .max(after(self.noticed(), SETTLING))
            .max(resumed.map_or(due, |resumed| after(resumed, wait)));
        if now < due { Health::AilingUntil(due) } else { Health::Failed(failure, why) }
    }

    fn of_loss(&self) -> Option<Health> {
        let (claim, loss) = (self.claim, loss(self.index, self.claim, self.node)?);
        let failure = match loss {
            _ if self.node.is_some_and(|node| node.is_ready) => NodeFailure::NeedsReplacement,
            Loss::NodeDeleted if !is_spot(claim) => NodeFailure::NeedsReplacement,
            Loss::NodeDeleted | Loss::NoticeServed => NodeFailure::Broken,
            Loss::VmDeleted
            | Loss::VmStopped
            | Loss::NodeGone
            | Loss::MachineGone
            | Loss::InfrastructureGone => NodeFailure::VmLost,
        };
        let at_once = Health::Failed(failure, loss.to_string());
        let cluster_brake = || self.brake().cluster.excess("the cluster");
        Some(match loss {
            // The deletion that took the Machine is the claim's own.
            Loss::MachineGone | Loss::InfrastructureGone if claim.metadata.is_deleting() => at_once,
            // A cloud takes back all spot VMs of a size together.
            Loss::VmDeleted | Loss::NoticeServed if is_spot(claim) => at_once,
            Loss::VmStopped | Loss::NodeDeleted if is_spot(claim) => {
                let Some(brake) = self.brake().steady.excess("the cluster that are not spot")
                else {
                    return Some(at_once);
                };
                Health::Withheld { why: Some(format!("{loss}, but {brake}")) }
            }
            // No pod can run without a Node, so the VM is kept no longer than one that has yet to register.
            Loss::NodeGone
                if after(self.noticed(), self.registration_timeout()) <= self.timing.now =>
            {
                at_once
            }
            _ => self.judge(failure, loss.to_string(), self.noticed(), RECOVERY, cluster_brake()),
        })
    }

    fn registration_timeout(&self) -> Duration {
        class_of(self.index, self.claim).timeouts.for_registration()
    }

    fn of_repair(&self) -> Option<Health> {
        let ailments = class_of(self.index, self.claim).repair.ailments();
        let (since, ailment) = ailing(&ailments, self.node.filter(|_| self.gates.node_repair)?)?;
        let Ailment { type_, status, .. } = ailment;
        let toleration = ailment.tolerated_for();
        let why =
            format!("its condition {type_} has been {status:?} for over {}s", toleration.as_secs());
        let brake = self
            .brake()
            .over_pool(self.claim)
            .or_else(|| self.brake().cluster.excess("the cluster"));
        Some(self.judge(NodeFailure::Broken, why, after(since, toleration), toleration, brake))
    }

    fn of_notice(&self) -> Option<Health> {
        let sign = notice(self.index, self.claim, self.node?)?;
        Some(Health::Failed(
            NodeFailure::Interrupted,
            format!("its spot VM is about to be taken away ({sign})"),
        ))
    }

    fn of_health_check(&self) -> Option<Health> {
        let why =
            format!("a MachineHealthCheck failed it: {}", health_check(self.index, self.claim)?);
        let failure =
            if self.node?.is_ready { NodeFailure::NeedsReplacement } else { NodeFailure::Broken };
        Some(self.judge(
            failure,
            why,
            self.noticed(),
            RECOVERY,
            self.brake().cluster.excess("the cluster"),
        ))
    }
}
