//! Why a node still exists.

use std::sync::Arc;

use karpenter_capi_core::{
    api::condition::{ConditionStatus, DISRUPTION_REASON, DRIFTED, REPAIR_DEFERRED},
    capi::inventory::ReadFrom,
    state::fact::Claim,
};
use karpenter_capi_planner::disrupt::{
    Horizon, Reason, blocker::BlockedCandidate, budgets::DisruptionBudgets, candidates::Candidate,
    pipeline::Pipeline, protection,
};

use super::{Asking, age};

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
            reasons.push(format!("It is about to go as {}: {}.", chosen.reason, chosen.message));
        } else {
            reasons.extend(self.simulate_removal(claim));
        }
        reasons
    }

    /// Runs the controller's own search for moves, with this node as the only candidate.
    fn simulate_removal(self, claim: &Claim) -> Vec<String> {
        let name = claim.metadata.name.as_str();
        // In files, nobody has written the conditions that end a waiting period.
        let horizon = match self.index.inventory.origin {
            ReadFrom::Server => Horizon::Now,
            ReadFrom::Files => Horizon::Eventually,
        };
        let pipeline = Pipeline { index: self.index, policy: self.policy, horizon, now: self.now };
        let budgets = pipeline.stored_budgets();
        let mut reasons = Vec::new();
        let shortlist = pipeline.shortlist(&budgets, |candidates| {
            let ineligible = candidates.ineligible.iter().filter(|(claim, _)| **claim == *name);
            reasons.extend(ineligible.map(|(_, why)| format!("{why}.")));
            candidates.nodes.retain(|node| node.claim.metadata.name == name);
            if let Some(node) = candidates.nodes.first() {
                reasons.extend(used_up_budgets(node, &budgets));
            }
        });
        if self.index.nodes_of(claim).is_empty() {
            reasons.push("Its Node cannot be found.".into());
        }
        reasons.extend(shortlist.protected.iter().map(sentence));
        let Some(simulation) = shortlist.simulation else { return reasons };
        let result = simulation.find_moves();
        reasons.extend(result.blocked.iter().map(sentence));
        if result.blocked.iter().any(|blocked| blocked.reason == Reason::Underutilized) {
            reasons.push(
                "It may still go together with other nodes; `plan --live` shows such moves.".into(),
            );
        }
        for found in &result.moves {
            reasons.push(format!(
                "It can go as {}: {}. If it stays, its events say what the controller waits for.",
                found.reason,
                found.summary()
            ));
        }
        reasons
    }
}

fn sentence(blocked: &BlockedCandidate) -> String {
    format!("{}.", blocked.message())
}

fn used_up_budgets(node: &Candidate, budgets: &DisruptionBudgets) -> Vec<String> {
    let mut sentences = Vec::new();
    for reason in node.reasons() {
        if budgets.left(node.pool(), reason.for_budgets()) == 0 {
            sentences.push(format!(
                "Not removed as {reason}: spec.disruption.budgets of NodePool {} allows {} at a time \
                 now, with {} leaving or not Ready.",
                node.pool_name(),
                budgets.allowed(node.pool(), reason.for_budgets()),
                budgets.used(node.pool())
            ));
        }
    }
    sentences
}
