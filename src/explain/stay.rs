//! Why a node still exists.

use std::sync::Arc;

use karpenter_capi_core::{
    api::condition::{ConditionStatus, DISRUPTION_REASON, DRIFTED, REPAIR_DEFERRED},
    capi::inventory::ReadFrom,
    model::{counted, keys},
    state::fact::Claim,
};
use karpenter_capi_planner::disrupt::{
    Horizon, Reason, blocker::BlockedCandidate, budgets::DisruptionBudgets, candidates::Candidate,
    pipeline::Pipeline, protection,
};

use super::{Asking, age, status::expected_pods};

impl Asking<'_> {
    pub(super) fn stays(self, claim: &Arc<Claim>) -> Vec<String> {
        let conditions = &claim.status.conditions;
        let message_if_true = |type_| {
            conditions
                .get(type_)
                .filter(|it| it.status == ConditionStatus::True)
                .map(|it| &it.message)
        };
        let mut reasons = Vec::new();
        if let Some(message) = message_if_true(DRIFTED) {
            reasons.push(format!("It has drifted: {message}."));
        }
        if let Some(message) = message_if_true(REPAIR_DEFERRED) {
            reasons.push(format!("Its repair waits: {message}."));
        }
        if let Some(since) = claim.metadata.deleted() {
            let waits_for = protection::deletion_waits_for(self.index, claim, self.now);
            let lasted = age(self.seconds_since(since));
            reasons.push(format!("It has been deleting for {lasted}: {waits_for}."));
        } else if let Some(chosen) = conditions.get(DISRUPTION_REASON) {
            reasons.push(format!(
                "It is about to go as {}: {}. If it stays, its events say what it waits for.",
                chosen.reason, chosen.message
            ));
        } else {
            reasons.extend(self.simulate_removal(claim));
            let opens_at = self.index.pool_of(claim).and_then(|pool| self.window_opens_at(pool));
            reasons
                .extend(opens_at.map(|at| format!("Its maintenance window next opens at {at}.")));
            reasons.extend(self.waits_of_controller(claim));
        }
        reasons
    }

    /// What the controller knows from watching the workloads, and a search here does not.
    fn waits_of_controller(self, claim: &Claim) -> Vec<String> {
        let mut sentences = Vec::new();
        if let Some(why) = self.index.pool_of(claim).and_then(|pool| expected_pods(pool)) {
            sentences.push(format!("Its room may be kept, as its NodePool expects pods: {why}."));
        }
        if self.index.node_of(claim).is_some_and(|node| node.has_taint(keys::SURPLUS_TAINT)) {
            sentences.push(format!(
                "The other nodes could take its pods, so the taint {} asks new pods to prefer those.",
                keys::SURPLUS_TAINT
            ));
        }
        sentences
    }

    /// Runs the controller's own search for moves, with this node as the only candidate.
    fn simulate_removal(self, claim: &Arc<Claim>) -> Vec<String> {
        let name = claim.metadata.name.as_str();
        // In files, nobody has written the conditions that end a waiting period.
        let horizon = match self.index.inventory.origin {
            ReadFrom::Server => Horizon::Now,
            ReadFrom::Files => Horizon::Eventually,
        };
        let pipeline = Pipeline { index: self.index, policy: self.policy, horizon, now: self.now };
        let budgets = pipeline.stored_budgets();
        let mut reasons = Vec::new();
        let mut qualifies = false;
        let shortlist = pipeline.shortlist(&budgets, |candidates| {
            let ineligible = candidates.ineligible.iter().filter(|(claim, _)| **claim == *name);
            reasons.extend(ineligible.map(|(_, why)| format!("{why}.")));
            candidates.nodes.retain(|node| node.claim.metadata.name == name);
            if let Some(node) = candidates.nodes.first() {
                qualifies = true;
                reasons.extend(node.reasons().filter_map(|it| used_up_budget(node, it, &budgets)));
            }
        });
        match Candidate::of(self.index, claim) {
            None => reasons.push("Its Node cannot be found.".into()),
            Some(node) if !qualifies => reasons.extend(self.later_blockers(&node, &budgets)),
            Some(_) => {}
        }
        reasons.extend(shortlist.protected.iter().map(sentence));
        let Some(simulation) = shortlist.simulation else { return reasons };
        let result = simulation.find_moves();
        reasons.extend(result.blocked.iter().map(sentence));
        let is_blocked_alone = |blocked: &BlockedCandidate| {
            blocked.reason == Reason::Underutilized && !blocked.blocker.holds_in_any_move()
        };
        if result.blocked.iter().any(is_blocked_alone) {
            reasons.push(
                "It may still go together with other nodes; `plan --live` shows such moves.".into(),
            );
        }
        for found in &result.moves {
            reasons.push(format!(
                "It can go as {}: {}. If it stays, its events say what the controller waits for.",
                found.reason,
                found.summary(self.index.currency())
            ));
        }
        reasons
    }

    /// What keeps a node that the search for moves does not look at, or will keep it once it does.
    fn later_blockers(self, node: &Candidate, budgets: &DisruptionBudgets) -> Vec<String> {
        let is_retiring = node.pool().is_some_and(|pool| pool.metadata.is_deleting());
        // Retirement follows the budgets and the protections of drift.
        let reason = if is_retiring { Reason::Drifted } else { Reason::Underutilized };
        let mut sentences = Vec::new();
        if let Some(why) = protection::any(self.index, &node.claim, &node.node, reason, self.now) {
            sentences.push(format!("It is protected: {why}."));
        }
        if is_retiring {
            sentences.extend(used_up_budget(node, reason, budgets));
        }
        sentences
    }
}

fn sentence(blocked: &BlockedCandidate) -> String {
    format!("{}.", blocked.message())
}

fn used_up_budget(node: &Candidate, reason: Reason, budgets: &DisruptionBudgets) -> Option<String> {
    if budgets.left(node.pool(), reason.for_budgets()) > 0 {
        return None;
    }
    let pool = node.pool_name();
    let allowed = budgets.allowed(node.pool(), reason.for_budgets());
    let why = match node.pool().map(|pool| pool.spec.budgets()) {
        Some(Err(error)) => format!("the budgets of NodePool {pool} are invalid: {error}"),
        _ if allowed == 0 => format!("the budgets of NodePool {pool} allow no node to go now"),
        _ => format!(
            "the budgets of NodePool {pool} allow {} at a time, and those that are leaving or not \
             Ready use that up",
            counted(allowed, "node")
        ),
    };
    Some(format!("Not removed as {reason}: {why}."))
}
