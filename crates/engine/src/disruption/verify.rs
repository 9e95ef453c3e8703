//! The last look before a drain: the reason still holds, the budgets allow it, and every pod has somewhere to go.

use std::time::Duration;

use karpenter_capi_planner::{
    disrupt::{
        Reason,
        budgets::DisruptionBudgets,
        candidates::{Candidate, Candidates},
        protection,
        simulation::DisruptionSimulation,
    },
    plan::{Plan, Stranded},
};

use super::{Fault, MoveId, Phase, Underway};
use crate::{Engine, job::PlannerTask};

/// How long a verdict may be acted on.
const CLEARANCE: Duration = Duration::from_secs(5);
/// From an eviction until the watch shows it. From then on, `Returns` waits for the pod's successor.
const TRANSIT: Duration = Duration::from_secs(2);
/// For a cluster in which something is always being drained.
const MAX_TURN: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(3);
/// How long a move waits for what is likely to pass, such as a PodDisruptionBudget that another drain is using.
const PATIENCE: Duration = Duration::from_secs(60);

impl Engine {
    fn nodes_of_move(&self, id: &MoveId) -> Vec<Candidate> {
        let claims = self
            .disruption
            .moves
            .get(id)
            .into_iter()
            .flat_map(|underway| self.live_claims(underway));
        claims.filter_map(|claim| Candidate::of(&self.index, claim)).collect()
    }

    /// Notes that pods are on their way to other nodes.
    pub(crate) fn note_pods_in_transit(&mut self) {
        self.disruption.transit_ends = self.now.uptime + TRANSIT;
    }

    /// Other drains pause from a move's check until its claims are deleted, or the check would be out of date.
    pub(crate) fn is_checking_room(&self) -> bool {
        let is_checked = |underway: &&Underway| {
            matches!(underway.phase, Phase::Verifying | Phase::Cleared { .. })
        };
        let mut claims = self
            .disruption
            .moves
            .values()
            .filter(is_checked)
            .flat_map(|underway| self.live_claims(underway));
        self.sees_all_protections().is_ok()
            && claims.any(|claim| {
                claim
                    .status
                    .node_name
                    .as_ref()
                    .is_some_and(|node| self.index.node_usage(node).reschedulable > 0)
            })
    }

    /// Pods of one drain may land in the room that another counts on. So of the moves that have pods, one goes at a
    /// time, once the last drain's pods have landed.
    fn ripe_moves(&self) -> Vec<MoveId> {
        let (uptime, transit_ends, mut has_pods) =
            (self.now.uptime, self.disruption.transit_ends, false);
        let ripe = self.disruption.moves.iter().filter(|(id, underway)| {
            let Phase::Waiting(since) = underway.phase else { return false };
            if uptime < since || self.awaited_replacements(underway).next().is_some() {
                return false;
            }
            if self
                .live_claims(underway)
                .any(|claim| self.returns.objection(&self.index, claim).is_some())
            {
                return false;
            }
            let is_its_turn = transit_ends.min(since + MAX_TURN) <= uptime;
            self.nodes_of_move(id).iter().all(|node| node.node_usage.reschedulable == 0)
                || is_its_turn && !std::mem::replace(&mut has_pods, true)
        });
        ripe.map(|(id, _)| id.clone()).collect()
    }

    pub(super) fn verify_moves(&mut self) {
        let is_cleared = |underway: &Underway| matches!(underway.phase, Phase::Cleared { .. });
        // Until its claims are deleted, a cleared move's pods would not be counted.
        if self.disruption.verifying.is_some() || self.disruption.moves.values().any(is_cleared) {
            return;
        }
        let (ripe, moves) = (self.ripe_moves(), &self.disruption.moves);
        if ripe.is_empty() {
            return;
        }
        // The other moves' nodes are on the docket too, so that their pods take no room yet.
        let census = Candidates {
            candidates: moves.keys().flat_map(|id| self.nodes_of_move(id)).collect(),
            ..Candidates::default()
        };
        let sets = ripe
            .iter()
            .map(|id| self.nodes_of_move(id).iter().map(Candidate::name).collect())
            .collect();
        ripe.iter().for_each(|id| self.set_phase(id, Phase::Verifying));
        self.disruption.verifying = Some(ripe);
        self.disruption.was_calm = self.disruption.transit_ends <= self.now.uptime;
        let simulation = self.simulation(census, DisruptionBudgets::default());
        self.start(PlannerTask::Verify(simulation, sets));
    }

    pub(crate) fn verified(
        &mut self,
        simulation: &DisruptionSimulation,
        outcomes: Vec<Result<Plan, Stranded>>,
    ) {
        // An eviction was already on its way.
        let is_outdated =
            self.disruption.was_calm && self.now.uptime < self.disruption.transit_ends;
        let mut allowances = self.allowances();
        for (id, outcome) in self.disruption.verifying.take().into_iter().flatten().zip(outcomes) {
            if self
                .disruption
                .moves
                .get(&id)
                .is_some_and(|underway| underway.phase == Phase::Verifying)
            {
                match is_outdated {
                    true => self.set_phase(&id, Phase::Waiting(self.now.uptime)),
                    false => self.rule_on(&id, simulation, outcome, &mut allowances),
                }
            }
        }
    }

    fn rule_on(
        &mut self,
        id: &MoveId,
        simulation: &DisruptionSimulation,
        outcome: Result<Plan, Stranded>,
        allowances: &mut DisruptionBudgets,
    ) {
        let (nodes, Some(underway)) = (self.nodes_of_move(id), self.disruption.moves.get(id))
        else {
            return;
        };
        let (mut order, claims) = (underway.order.clone(), underway.claims.clone());
        let (reason, ground) = (order.reason, order.reason.for_budgets());
        if let Some(node) = nodes.iter().find(|node| !node.is_still_due(reason)) {
            return self.call_off(
                id,
                Fault::Nobody,
                &format!("node {} no longer qualifies", node.node.metadata.name),
            );
        }
        if let Some(node) = nodes.iter().find(|node| allowances.allowed(node.pool(), ground) == 0) {
            return self.call_off(
                id,
                Fault::Nobody,
                &format!("the budgets of NodePool {} now allow none", node.pool_name()),
            );
        }
        if let Some(why) = nodes
            .iter()
            .find_map(|it| protection::any(&self.index, &it.claim, &it.node, reason, self.now.wall))
        {
            return self.hold_back(id, &why.to_string());
        }
        let plan = match outcome {
            Ok(plan) => plan,
            Err(stranded) => return self.hold_back(id, &stranded.to_string()),
        };
        let is_still_worth_it =
            reason == Reason::Underutilized && plan.price().0 < order.saving_per_hour.0 / 2;
        if !plan.claims.is_empty() && (reason.renews() || is_still_worth_it) {
            order.saving_per_hour.0 = (order.saving_per_hour.0 - plan.price().0).max(0);
            order.summary += &format!(
                "; {} more for {:.3} per hour, as room was taken meanwhile",
                plan.claims.len(),
                plan.price().per_hour()
            );
            return self.amend_move(order, claims, &plan, &simulation.snapshot);
        }
        if !plan.claims.is_empty() {
            return self.call_off(id, Fault::Move, "the room that it counted on has been taken");
        }
        let mut remaining = allowances.clone();
        if !nodes.iter().all(|node| !node.node.is_ready || remaining.let_go(node.pool(), ground)) {
            return self
                .hold_back(id, "other nodes that are leaving or not Ready use up the budget");
        }
        *allowances = remaining;
        if nodes.iter().any(|node| node.node_usage.reschedulable > 0) {
            self.note_pods_in_transit();
        }
        let checked = simulation.tenants(&claims);
        let on_nodes = nodes.iter().flat_map(|node| self.index.pods_on(&node.node.metadata.name));
        let pods = on_nodes
            .filter(|(key, _)| checked.contains(key))
            .map(|(_, pod)| pod.uid.clone())
            .collect();
        self.set_phase(id, Phase::Cleared { until: self.now.uptime + CLEARANCE, pods });
        claims.iter().for_each(|name| {
            self.claims.get_mut(name).into_iter().for_each(|memo| memo.has_listed_pods = false)
        });
        self.mark_claims(&claims);
    }

    fn hold_back(&mut self, id: &MoveId, why: &str) {
        let (uptime, Some(underway)) = (self.now.uptime, self.disruption.moves.get_mut(id)) else {
            return;
        };
        underway.phase = Phase::Waiting(uptime + RETRY);
        if uptime >= *underway.blocked_since.get_or_insert(uptime) + PATIENCE {
            self.call_off(id, Fault::Move, why);
        }
    }
}
