//! The last check before a drain: the reason still holds, the budgets allow it, and every pod has
//! somewhere to go.

use std::{collections::BTreeSet, time::Duration};

use karpenter_capi_core::state::index::Index;
use karpenter_capi_planner::{
    disrupt::{
        Horizon, Reason,
        blocker::Blocker,
        budgets::DisruptionBudgets,
        candidates::{Candidate, Candidates},
        protection,
        simulation::DisruptionSimulation,
    },
    plan::{Plan, Stranded},
};

use crate::{
    disruption::{
        Disruption, DisruptionContext,
        moves::{ActiveMove, Approval, Fault, MoveId, Phase},
    },
    task::PlannerTask,
    view::View,
};

/// How long a check may be acted on.
const APPROVAL_VALIDITY: Duration = Duration::from_secs(5);
/// The time from an eviction until the watch shows it. From then on, `EvictedPods` waits for the
/// pod's successor.
const TRANSIT_TIME: Duration = Duration::from_secs(2);
/// In a cluster where something is always being drained, a move waits no longer than this for calm.
const MAX_TRANSIT_WAIT: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(3);
/// How long a move waits for what is likely to pass, such as a PodDisruptionBudget that another drain
/// is using.
const BLOCKED_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct DrainCheck {
    running: Option<RunningCheck>,
    /// The uptime by which the watch shows the pods that were last evicted.
    transit_ends: Duration,
}

struct RunningCheck {
    moves: Vec<MoveId>,
    /// Whether no pod was in transit when the check began.
    began_calm: bool,
}

fn nodes_of(index: &Index, active: &ActiveMove) -> Vec<Candidate> {
    active.live_claims(index).filter_map(|claim| Candidate::of(index, claim)).collect()
}

fn has_pods_to_move(nodes: &[Candidate]) -> bool {
    nodes.iter().any(|node| node.usage.reschedulable > 0)
}

impl Disruption {
    pub fn note_pods_in_transit(&mut self, uptime: Duration) {
        self.check.transit_ends = uptime + TRANSIT_TIME;
    }

    /// Other drains pause from a move's check until its claims are deleted. Their pods would take the
    /// room that the check has found.
    pub fn is_checking_room(&self, view: &View) -> bool {
        let index = &view.index;
        let mut nodes = self
            .moves
            .values()
            .filter(|active| matches!(active.phase, Phase::Checking | Phase::ApprovedToDrain(_)))
            .flat_map(|active| active.live_claims(index))
            .filter_map(|claim| claim.status.node_name.as_ref());
        nodes.any(|node| index.node_usage(node).reschedulable > 0)
            && view.sees_all_protections().is_ok()
    }

    /// Pods of one drain may land in the room that another counts on. So of the moves that have pods,
    /// one goes at a time, once the last drain's pods have landed.
    fn moves_to_check(&self, view: &View) -> Vec<MoveId> {
        let index = &view.index;
        let uptime = view.now.uptime;
        let mut ready = Vec::new();
        let mut has_move_with_pods = false;
        for (id, active) in &self.moves {
            let Phase::Waiting(until) = active.phase else { continue };
            if uptime < until
                || !active.awaited_replacements(index).is_empty()
                || !active.handovers(index).is_empty()
                || active
                    .live_claims(index)
                    .any(|it| self.evicted_pods.awaited_by(index, it).is_some())
            {
                continue;
            }
            if has_pods_to_move(&nodes_of(index, active)) {
                if has_move_with_pods
                    || uptime < self.check.transit_ends.min(until + MAX_TRANSIT_WAIT)
                {
                    continue;
                }
                has_move_with_pods = true;
            }
            ready.push(id.clone());
        }
        ready
    }

    pub fn check_before_drain(&mut self, cx: &mut DisruptionContext) {
        let view = cx.view;
        // Until its claims are deleted, an approved move's pods would not be counted.
        let has_approved_move =
            self.moves.values().any(|it| matches!(it.phase, Phase::ApprovedToDrain(_)));
        if self.check.running.is_some() || has_approved_move {
            return;
        }
        let moves = self.moves_to_check(view);
        if moves.is_empty() {
            return;
        }
        // The other moves' nodes are in the simulation too, so that their pods take no room yet.
        let mut candidates = Candidates::default();
        let mut sets = Vec::new();
        for (id, active) in &mut self.moves {
            let nodes = nodes_of(&view.index, active);
            if moves.contains(id) {
                active.phase = Phase::Checking;
                sets.push(nodes.iter().map(Candidate::name).collect());
            }
            candidates.nodes.extend(nodes);
        }
        let began_calm = self.check.transit_ends <= view.now.uptime;
        self.check.running = Some(RunningCheck { moves, began_calm });
        let simulation =
            view.pipeline(Horizon::Now).simulation(candidates, DisruptionBudgets::default());
        cx.out.start(view, PlannerTask::CheckBeforeDrain(simulation, sets));
    }

    pub fn on_checked_before_drain(
        &mut self,
        cx: &mut DisruptionContext,
        simulation: &DisruptionSimulation,
        outcomes: Vec<Result<Plan, Stranded>>,
    ) {
        let Some(RunningCheck { moves, began_calm }) = self.check.running.take() else { return };
        let uptime = cx.view.now.uptime;
        // An eviction that was already on its way has taken room since.
        let is_outdated = began_calm && uptime < self.check.transit_ends;
        let mut budgets = self.budgets(cx.view, cx.departures);
        for (id, outcome) in moves.iter().zip(outcomes) {
            let Some(active) = self.moves.get_mut(id).filter(|it| it.phase == Phase::Checking)
            else {
                continue;
            };
            if is_outdated {
                active.phase = Phase::Waiting(uptime);
                continue;
            }
            match decide(cx.view, active, outcome, &mut budgets) {
                Decision::Approve => self.approve(cx, id, simulation),
                Decision::AddReplacements(plan) => {
                    let mut stored = active.stored.clone();
                    stored.saving_per_hour = stored.saving_per_hour.less(plan.to_pay());
                    stored.summary += &format!(
                        "; {} more for {:.3} per hour, as room was taken meanwhile",
                        plan.claims.len(),
                        plan.to_pay().per_hour()
                    );
                    let claims = active.claims.clone();
                    self.record_move(cx, stored, claims, &plan, &simulation.snapshot);
                }
                Decision::Retry(blocker) => {
                    active.phase = Phase::Waiting(uptime + RETRY_INTERVAL);
                    if uptime >= *active.blocked_since.get_or_insert(uptime) + BLOCKED_TIMEOUT {
                        self.cancel_move(cx.view, cx.out, id, Fault::Move, &blocker);
                    }
                }
                Decision::Cancel(fault, blocker) => {
                    self.cancel_move(cx.view, cx.out, id, fault, &blocker);
                }
            }
        }
    }

    fn approve(
        &mut self,
        cx: &mut DisruptionContext,
        id: &MoveId,
        simulation: &DisruptionSimulation,
    ) {
        let Some(active) = self.moves.get_mut(id) else { return };
        let index = &cx.view.index;
        let uptime = cx.view.now.uptime;
        let nodes = nodes_of(index, active);
        let checked = simulation.pods_to_move(&active.claims);
        let pods = nodes
            .iter()
            .flat_map(|node| index.pods_on(&node.node.metadata.name))
            .filter(|(key, _)| checked.contains(key))
            .map(|(_, pod)| pod.uid.clone())
            .collect();
        let until = uptime + APPROVAL_VALIDITY;
        active.phase = Phase::ApprovedToDrain(Approval { until, pods, listed: BTreeSet::new() });
        cx.out.enqueue_claims(&active.claims);
        if has_pods_to_move(&nodes) {
            self.note_pods_in_transit(uptime);
        }
    }
}

enum Decision {
    Approve,
    /// Some of the room has been taken, and the move is worth these further nodes.
    AddReplacements(Plan),
    Retry(Blocker),
    Cancel(Fault, Blocker),
}

/// An approved move takes its nodes out of `budgets`.
fn decide(
    view: &View,
    active: &ActiveMove,
    outcome: Result<Plan, Stranded>,
    budgets: &mut DisruptionBudgets,
) -> Decision {
    let nodes = nodes_of(&view.index, active);
    let reason = active.stored.reason;
    let budget = reason.for_budgets();
    if let Some(node) = nodes.iter().find(|node| !node.still_qualifies(reason)) {
        return Decision::Cancel(
            Fault::Nobody,
            Blocker::NoLongerQualifies(node.node.metadata.name.clone()),
        );
    }
    if let Some(node) = nodes.iter().find(|node| budgets.allowed(node.pool(), budget) == 0) {
        return Decision::Cancel(Fault::Nobody, Blocker::BudgetClosed(node.pool_name()));
    }
    for node in &nodes {
        if let Some(protection) =
            protection::any(&view.index, &node.claim, &node.node, reason, view.now.wall)
        {
            return Decision::Retry(protection.into());
        }
    }
    let plan = match outcome {
        Ok(plan) => plan,
        Err(stranded) => return Decision::Retry(stranded.into()),
    };
    if !plan.claims.is_empty() {
        let keeps_half_its_saving = plan.to_pay().0 < active.stored.saving_per_hour.0 / 2;
        if reason.is_drift_or_expiry() || (reason == Reason::Underutilized && keeps_half_its_saving)
        {
            return Decision::AddReplacements(plan);
        }
        return Decision::Cancel(Fault::Move, Blocker::RoomTaken);
    }
    let mut remaining = budgets.clone();
    for node in nodes.iter().filter(|node| node.node.is_ready) {
        if !remaining.start_drain(node.pool(), budget) {
            return Decision::Retry(Blocker::BudgetUsedByOthers);
        }
    }
    *budgets = remaining;
    Decision::Approve
}
