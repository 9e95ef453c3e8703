//! What keeps a node from being removed of our own accord.

use std::collections::BTreeMap;

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{
        condition::{ConditionStatus, DRAINED, VOLUMES_DETACHED},
        meta::Meta,
    },
    capi::inventory::ReadFrom,
    model::{
        Text, brief_list,
        keys::{self, DO_NOT_DISRUPT, SAFE_TO_EVICT, SCALE_DOWN_DISABLED, START_BEFORE_EVICT},
        names::NamespacedName,
        taint::Taint,
    },
    state::{
        controller::{Retries, Workload},
        fact::{Claim, NodeRow, Pdb},
        gangs::GangName,
        handover::NoOverlap,
        index::Index,
        pod::{Control, OwnerKind, Phase, PodRow, SafeToEvict},
    },
};

use super::{Reason, candidates::stop_of};

/// Each variant's message says how the user lifts the protection.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Protection {
    #[error("it has the annotation {0}; remove that to let it go")]
    NodeAnnotation(&'static str),
    #[error("pod {0} has the annotation {DO_NOT_DISRUPT}; remove that to let it go")]
    DoNotDisrupt(NamespacedName),
    #[error(
        "pod {0} has the annotation {SAFE_TO_EVICT}: \"false\"; remove that, or set it to \"true\", to let it go"
    )]
    NotSafeToEvict(NamespacedName),
    #[error(
        "pod {0} has the annotation {SAFE_TO_EVICT}: on-completion; let it finish, or set that to \"true\" to let it go"
    )]
    UntilCompletion(NamespacedName),
    #[error(
        "pod {0} has no controller to make it again; annotate it {SAFE_TO_EVICT}: \"true\" to let it go"
    )]
    NoController(NamespacedName),
    #[error(
        "evicting pod {pod} would fail {job}; let it finish, or annotate it {SAFE_TO_EVICT}: \"true\" to let it go"
    )]
    WouldFailJob { pod: NamespacedName, job: Workload },
    #[error(
        "pod {pod} runs as a member of {gang}; let that finish, or annotate the pod {SAFE_TO_EVICT}: \"true\" to let it go"
    )]
    InGang { pod: NamespacedName, gang: GangName },
    #[error(
        "pod {pod} would not be made again while {earlier} of its StatefulSet is not Ready; mend that pod to let it go"
    )]
    WaitsForPredecessor { pod: NamespacedName, earlier: NamespacedName },
    #[error(
        "pod {pod} asks that its successor start first, but {why}; annotate it \
         {START_BEFORE_EVICT}: \"false\" to let it go"
    )]
    CannotOverlap { pod: NamespacedName, why: NoOverlap },
    #[error(
        "pod {0} tolerates a cordon, so its successor could land on a node that is about to go; \
         narrow its tolerations, or move it away"
    )]
    ToleratesCordon(NamespacedName),
    #[error(
        "PodDisruptionBudget {pdb} allows no eviction of pod {pod}; add a replica or loosen the budget"
    )]
    Pdb { pdb: NamespacedName, pod: NamespacedName },
    #[error("pod {pod} cannot be evicted, as it is under several PodDisruptionBudgets: {pdbs}")]
    SeveralPdbs { pod: NamespacedName, pdbs: String },
    #[error(
        "pods that tolerate every taint must leave together, and PodDisruptionBudget {pdb} allows {allowed} of the \
         {pods} here to go; narrow their tolerations, or move one away"
    )]
    PdbOfTolerantPods { pdb: NamespacedName, pods: usize, allowed: usize },
    #[error(
        "the pods that share ResourceClaim {claim} must leave together, and PodDisruptionBudget {pdb} allows \
         {allowed} of the {pods} to go; loosen the budget, or give each pod its own claim"
    )]
    PdbOfSharedClaim { pdb: NamespacedName, claim: NamespacedName, pods: usize, allowed: usize },
}

impl Protection {
    pub fn pod(&self) -> Option<&NamespacedName> {
        match self {
            Self::NodeAnnotation(_)
            | Self::PdbOfTolerantPods { .. }
            | Self::PdbOfSharedClaim { .. } => None,
            Self::DoNotDisrupt(pod)
            | Self::NotSafeToEvict(pod)
            | Self::UntilCompletion(pod)
            | Self::NoController(pod)
            | Self::ToleratesCordon(pod)
            | Self::WouldFailJob { pod, .. }
            | Self::InGang { pod, .. }
            | Self::WaitsForPredecessor { pod, .. }
            | Self::CannotOverlap { pod, .. }
            | Self::Pdb { pod, .. }
            | Self::SeveralPdbs { pod, .. } => Some(pod),
        }
    }

    /// Whether it may be the doing of another drain, and end when that drain's pods are back.
    pub fn may_be_temporary(&self, index: &Index) -> bool {
        match self {
            Self::WaitsForPredecessor { .. } => true,
            Self::Pdb { pdb, .. }
            | Self::PdbOfTolerantPods { pdb, .. }
            | Self::PdbOfSharedClaim { pdb, .. } => {
                index.pdbs.get(pdb).is_some_and(|pdb| !pdb.never_allows)
            }
            _ => false,
        }
    }
}

/// With a `terminationGracePeriod`, a drifted or expired node is replaced whatever its pods say.
pub fn overrides_pods(claim: &Claim, reason: Reason) -> bool {
    reason.is_drift_or_expiry() && claim.spec.termination_grace_period.is_some()
}

fn of_node(claim: &Claim, node: &NodeRow) -> Option<Protection> {
    of_annotations(&node.metadata).or_else(|| of_annotations(&claim.metadata))
}

pub fn of_annotations(object: &Meta) -> Option<Protection> {
    let is_set = |key| object.annotations.value(key) == Some("true");
    [DO_NOT_DISRUPT, SCALE_DOWN_DISABLED]
        .into_iter()
        .find(|key| is_set(key))
        .map(Protection::NodeAnnotation)
}

/// The Job whose retries the pod's eviction would use.
fn job_at_stake(pod: &PodRow) -> Option<Workload> {
    let is_counted = pod.owner_kind == OwnerKind::Job && pod.safe_to_evict != SafeToEvict::True;
    if is_counted {
        Workload::of(pod).filter(|workload| workload.kind == OwnerKind::Job)
    } else {
        None
    }
}

fn retries_of(index: &Index, job: &Workload) -> Retries {
    match index.controller(job) {
        Some(controller) => controller.retries,
        None if index.inventory.origin == ReadFrom::Files => Retries::default(),
        // The watch of Jobs is behind that of the pods.
        None => Retries { left: Some(0), per_index: None },
    }
}

fn pods_of_job(index: &Index, job: &Workload, node: &str) -> usize {
    let is_its = |pod: &PodRow| pod.owner == job.name && pod.identity.namespace == job.namespace;
    index.pods_on(node).filter(|(_, pod)| pod.owner_kind == OwnerKind::Job && is_its(pod)).count()
}

/// The Job's pods on other nodes that go before this one. Of two that are both tainted, the first by name does.
fn pods_leaving_earlier(index: &Index, job: &Workload, node: &str) -> usize {
    let mut leaving = Vec::new();
    for claim in index.claims.values() {
        let Some(name) = claim.status.node_name.as_deref() else { continue };
        let row = index.nodes.get(name);
        if claim.metadata.is_deleting()
            || row.is_some_and(|row| row.has_taint(keys::DISRUPTED_TAINT))
        {
            leaving.push((row.is_some(), !claim.metadata.is_deleting(), name));
        }
    }
    leaving.sort_unstable();
    leaving
        .iter()
        .take_while(|(.., name)| *name != node)
        .map(|(.., name)| pods_of_job(index, job, name))
        .sum()
}

/// What draining a pod's node means for the pod's Job.
pub struct JobDrain {
    pub job: Workload,
    /// How many of the Job's pods are on the node.
    pub pods: usize,
    /// How many more pods may fail, by the Job's status.
    pub retries_left: usize,
}

/// Returns `None` unless the pod's eviction uses one of a limited number of retries.
pub fn job_drain(index: &Index, pod: &PodRow) -> Option<JobDrain> {
    let job = job_at_stake(pod)?;
    let retries_left = index.controller(&job)?.retries.left? as usize;
    Some(JobDrain { pods: pods_of_job(index, &job, pod.node()?), job, retries_left })
}

fn would_fail(index: &Index, job: &Workload, pod: &PodRow) -> bool {
    let Retries { left, per_index } = retries_of(index, job);
    if per_index.is_some_and(|limit| u32::from(pod.index_failures) >= limit) {
        return true;
    }
    let (Some(left), Some(node)) = (left, pod.node()) else { return false };
    if index.controller(job).is_some_and(|controller| controller.wanted.saturating_mul(2) <= left) {
        // The Job could lose every pod, and as many that are still ending.
        return false;
    }
    let here = pods_of_job(index, job, node);
    here > left as usize || here + pods_leaving_earlier(index, job, node) > left as usize
}

/// What speaks against evicting a pod of our own accord, PodDisruptionBudgets apart.
pub fn of_pod(
    index: &Index,
    key: &NamespacedName,
    pod: &PodRow,
    now: Timestamp,
) -> Option<Protection> {
    if pod.has_do_not_disrupt(now) {
        return Some(Protection::DoNotDisrupt(key.clone()));
    }
    if !pod.is_placed() || pod.belongs_to_node() || pod.handover.is_some() {
        return None;
    }
    if let Some(why) = index.refused_overlap(pod) {
        return Some(Protection::CannotOverlap { pod: key.clone(), why });
    }
    match pod.safe_to_evict {
        SafeToEvict::True => None,
        SafeToEvict::False => Some(Protection::NotSafeToEvict(key.clone())),
        SafeToEvict::OnCompletion => Some(Protection::UntilCompletion(key.clone())),
        SafeToEvict::Unset if pod.control == Control::None => {
            Some(Protection::NoController(key.clone()))
        }
        SafeToEvict::Unset => {
            if let Some(gang) = index.gangs.depending_on(pod) {
                return Some(Protection::InGang { pod: key.clone(), gang: gang.clone() });
            }
            let job = job_at_stake(pod).filter(|job| would_fail(index, job, pod))?;
            Some(Protection::WouldFailJob { pod: key.clone(), job })
        }
    }
}

pub fn of_pods(index: &Index, node: &str, now: Timestamp) -> Option<Protection> {
    index.pods_on(node).find_map(|(key, pod)| of_pod(index, key, pod, now))
}

/// The budget's status and its pods are watched apart, so either may be the older.
fn healthy_pods(index: &Index, name: &NamespacedName, pdb: &Pdb) -> usize {
    let is_healthy = |pod: &PodRow| {
        pod.is_ready
            && pod.is_placed()
            && pod.node().is_some_and(|node| index.nodes.contains_key(node))
            && pdb.selector.as_ref().is_some_and(|selector| selector.matches(&pod.identity.labels))
    };
    index.pods.in_namespace(name.namespace()).filter(|(_, pod)| is_healthy(pod)).count()
}

/// What its PodDisruptionBudget allows, less any eviction that its status does not show yet.
fn disruptions_left(index: &Index, name: &NamespacedName, pdb: &Pdb) -> usize {
    pdb.disruptions_allowed.min(healthy_pods(index, name, pdb).saturating_sub(pdb.desired_healthy))
}

/// Whether the eviction API lets a running pod go that is not Ready, without charging the budget.
fn evicts_unhealthy(index: &Index, name: &NamespacedName, pdb: &Pdb) -> bool {
    let is_met = || pdb.current_healthy.min(healthy_pods(index, name, pdb)) >= pdb.desired_healthy;
    pdb.always_evicts_unhealthy || (pdb.desired_healthy > 0 && is_met())
}

/// The first PodDisruptionBudget that would refuse to let a node's pods go.
pub fn of_pdbs(index: &Index, node: &str, now: Timestamp) -> Option<Protection> {
    all_of_pdbs(index, node, now).into_iter().next()
}

fn all_of_pdbs(index: &Index, node: &str, now: Timestamp) -> Vec<Protection> {
    let mut protections = Vec::new();
    let mut tolerant = BTreeMap::<&NamespacedName, (&Pdb, usize)>::new();
    for (key, pod) in
        index.pods_on(node).filter(|(_, pod)| pod.is_drainable(now) && pod.is_placed())
    {
        match index.pdbs_of(pod).collect::<Vec<_>>()[..] {
            [] => {}
            // The eviction API asks no budget about a pod that has not started.
            _ if pod.phase == Phase::Pending && !pod.is_ready => {}
            [(name, pdb)] if !pod.is_ready && evicts_unhealthy(index, name, pdb) => {}
            // Its successor adds a healthy pod, which makes room in a budget that is met.
            _ if pod.handover.is_some() => {}
            [(_, pdb)]
                if pdb.current_healthy >= pdb.desired_healthy && index.starts_before_evict(pod) => {
            }
            [(name, pdb)] if pdb.disruptions_allowed == 0 => {
                protections.push(Protection::Pdb { pdb: name.clone(), pod: key.clone() });
            }
            [(name, pdb)] if pod.tolerates_closed_node() => {
                tolerant.entry(name).or_insert((pdb, 0)).1 += 1;
            }
            [_] => {}
            ref several => {
                let pdbs = brief_list(several.iter().map(|(name, _)| name));
                protections.push(Protection::SeveralPdbs { pod: key.clone(), pdbs });
            }
        }
    }
    // These pods are evicted only once their Node is gone, when the eviction API can no longer hold them back.
    for (name, (pdb, pods)) in tolerant {
        let allowed = disruptions_left(index, name, pdb);
        if pods > allowed {
            protections.push(Protection::PdbOfTolerantPods { pdb: name.clone(), pods, allowed });
        }
    }
    protections.extend(of_shared_claims(index, node));
    protections
}

/// A claim keeps its node's devices until the last of its pods has left. Until then the evicted ones
/// cannot start anywhere, so a budget that they used up would never recover.
fn of_shared_claims(index: &Index, node: &str) -> Vec<Protection> {
    let mut sharing = BTreeMap::<_, (&Pdb, usize)>::new();
    for (key, pod) in index.pods_on(node).filter(|(_, pod)| pod.is_placed() && pod.is_ready) {
        for name in pod.shape.resource_claims.iter().flat_map(|it| &it.resource_claim_name) {
            let claim = NamespacedName::new(key.namespace(), name);
            if index.devices.is_tied_to_node(&claim) {
                for (name, pdb) in index.pdbs_of(pod) {
                    sharing.entry((claim.clone(), name)).or_insert((pdb, 0)).1 += 1;
                }
            }
        }
    }
    let mut protections = Vec::new();
    for ((claim, name), (pdb, pods)) in sharing {
        let allowed = disruptions_left(index, name, pdb);
        if pods > allowed {
            protections.push(Protection::PdbOfSharedClaim {
                pdb: name.clone(),
                claim,
                pods,
                allowed,
            });
        }
    }
    protections
}

fn of_stateful_sets(index: &Index, node: &str) -> Option<Protection> {
    index.pods_on(node).filter(|(_, pod)| pod.is_placed() && pod.is_ready).find_map(|(key, pod)| {
        Some(Protection::WaitsForPredecessor {
            earlier: index.awaited_predecessor(key, pod)?,
            pod: key.clone(),
        })
    })
}

/// The first protection of the node, apart from those that another drain may cause for a moment.
pub fn lasting(
    index: &Index,
    claim: &Claim,
    node: &NodeRow,
    reason: Reason,
    now: Timestamp,
) -> Option<Protection> {
    if overrides_pods(claim, reason) {
        return of_node(claim, node);
    }
    of_node(claim, node).or_else(|| of_pods(index, &node.metadata.name, now))
}

/// The first protection that keeps the node from being removed for `reason`.
pub fn any(
    index: &Index,
    claim: &Claim,
    node: &NodeRow,
    reason: Reason,
    now: Timestamp,
) -> Option<Protection> {
    let protection = lasting(index, claim, node, reason, now);
    if protection.is_some() || overrides_pods(claim, reason) {
        return protection;
    }
    let name = &node.metadata.name;
    let of_pdbs = if index.pdbs.is_empty() { None } else { of_pdbs(index, name, now) };
    of_pdbs.or_else(|| of_stateful_sets(index, name))
}

/// Everything that keeps `migrate` from draining a node that is not ours.
pub fn against_migration(index: &Index, node: &NodeRow, now: Timestamp) -> Vec<Protection> {
    let name = &node.metadata.name;
    let mut protections = Vec::from_iter(of_annotations(&node.metadata));
    for (key, pod) in index.pods_on(name) {
        protections.extend(of_pod(index, key, pod, now));
        let has_successor = pod.is_placed() && Workload::of(pod).is_some();
        if has_successor && pod.tolerates(&Taint::cordoned()) && pod.tolerates(&Taint::migrating())
        {
            protections.push(Protection::ToleratesCordon(key.clone()));
        }
    }
    protections.extend(all_of_pdbs(index, name, now));
    protections.extend(of_stateful_sets(index, name));
    protections
}

/// The retries of Jobs that nodes would use up if they all went, though each could go alone.
#[derive(Default)]
pub struct RetriesUsed {
    by_job: BTreeMap<Workload, usize>,
    nodes: Vec<Text>,
}

impl RetriesUsed {
    pub fn take(&mut self, index: &Index, node: &NodeRow) -> Result<(), Protection> {
        let name = &node.metadata.name;
        if self.nodes.contains(name) {
            return Ok(());
        }
        let mut used = self.by_job.clone();
        for (key, pod) in index.pods_on(name) {
            let Some(job) = job_at_stake(pod) else { continue };
            let Some(left) = retries_of(index, &job).left else { continue };
            let count =
                used.entry(job.clone()).or_insert_with(|| pods_leaving_earlier(index, &job, name));
            *count += 1;
            if *count > left as usize {
                return Err(Protection::WouldFailJob { pod: key.clone(), job });
            }
        }
        if used != self.by_job {
            self.by_job = used;
            self.nodes.push(name.clone());
        }
        Ok(())
    }
}

/// What a claim's deletion waits for.
pub fn deletion_waits_for(index: &Index, claim: &Claim, now: Timestamp) -> String {
    let mut stages = [DRAINED, VOLUMES_DETACHED]
        .into_iter()
        .filter_map(|type_| claim.status.conditions.get(type_));
    match (
        index.machine_of(claim),
        stages.find(|condition| condition.status == ConditionStatus::Unknown),
    ) {
        (Some(machine), _) if machine.metadata.is_deleting() => {
            let (name, finalizers) =
                (&machine.metadata.name, brief_list(&machine.metadata.finalizers));
            format!(
                "Machine {name} is being deleted, and waits for {finalizers}; see its conditions"
            )
        }
        (_, Some(unmet)) => {
            let node = claim.status.node_name.as_deref().unwrap_or_default();
            let protection = of_pods(index, node, now).or_else(|| of_pdbs(index, node, now));
            format!(
                "{}: {}",
                unmet.reason,
                protection.map_or_else(|| unmet.message.clone(), |it| it.to_string())
            )
        }
        (Some(_), None) => {
            let protection = index
                .node_of(claim)
                .and_then(|node| any(index, claim, &node, Reason::Drifted, now));
            let stop = || index.pool_of(claim).and_then(|pool| stop_of(pool)).map(String::from);
            let cause = protection.map(|it| it.to_string()).or_else(stop);
            cause.unwrap_or_else(|| {
                "it waits for its NodePool's disruption budgets, or for room for its pods".into()
            })
        }
        (None, None) => "its Machine is gone, but its infrastructure machine or Node is not".into(),
    }
}
