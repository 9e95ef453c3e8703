//! Why a node still exists.

use std::sync::Arc;

use karpenter_capi_core::{
    api::condition::{DISRUPTION_REASON, DRIFTED, REPAIR_DEFERRED},
    capi::inventory::Origin,
    model::keys,
    state::fact::Claim,
};
use karpenter_capi_planner::disrupt::{
    Horizon, Reason,
    budgets::{DisruptionBudgets, DisruptionState},
    candidates::{Candidates, Ineligible},
    protection,
    simulation::{BlockedCandidate, DisruptionSimulation, shortlist},
};

use super::{Asking, age};

fn because(exemption: &Ineligible) -> String {
    match exemption {
        Ineligible::PoolUnusable => {
            "Its NodePool is being deleted, or is no longer one that this controller scales.".into()
        }
        Ineligible::PoolStopped(why) => format!("{why}."),
        Ineligible::NoPool => "It has no NodePool, so it is never consolidated.".into(),
        Ineligible::Static => {
            "Its NodePool is static (spec.replicas), so it is never consolidated.".into()
        }
        Ineligible::Never => "Its NodePool has consolidateAfter: Never.".into(),
        Ineligible::WithinConsolidateAfter => {
            "A pod came or went within its NodePool's consolidateAfter.".into()
        }
        Ineligible::OnlyWhenEmpty => {
            "Its NodePool's consolidationPolicy is WhenEmpty, and it has pods.".into()
        }
        Ineligible::NotReady => "It is not Ready, so it is left to repair.".into(),
        Ineligible::InvalidThresholds(error) => format!("Its NodePool is invalid: {error}."),
        Ineligible::TooYoung(until) => {
            format!("It is not consolidated before {until} ({}).", keys::MINIMUM_NODE_AGE)
        }
        Ineligible::ClassNotReady(why) => format!("Nothing could replace it, as {why}."),
        Ineligible::PoolGrowing => "Its NodePool is growing, and its room may be needed.".into(),
    }
}

fn refused(BlockedCandidate { reason, why, .. }: BlockedCandidate) -> String {
    format!("Not removed as {reason:?}: {why}.")
}

impl Asking<'_> {
    pub(super) fn stays(self, claim: &Arc<Claim>) -> Vec<String> {
        let conditions = &claim.status.conditions;
        let drift = conditions.get(DRIFTED).filter(|_| conditions.is_true(DRIFTED));
        let mut reasons: Vec<_> =
            drift.map(|it| format!("It has drifted: {}.", it.message)).into_iter().collect();
        let deferral =
            conditions.get(REPAIR_DEFERRED).filter(|_| conditions.is_true(REPAIR_DEFERRED));
        reasons.extend(deferral.map(|it| format!("Its repair waits: {}.", it.message)));
        match (claim.metadata.deleted(), conditions.get(DISRUPTION_REASON)) {
            (Some(since), _) => {
                reasons.push(format!(
                    "It has been deleting for {}: {}.",
                    age(self.seconds_since(since)),
                    protection::hindrance(self.index, claim, self.now)
                ));
            }
            (None, Some(chosen)) => {
                reasons.push(format!("It is about to go as {}: {}.", chosen.reason, chosen.message))
            }
            (None, None) => reasons.extend(self.trial(claim)),
        }
        reasons
    }

    /// The controller's own look for moves, with this node as the only candidate.
    fn trial(self, claim: &Claim) -> Vec<String> {
        let (index, name) = (self.index, claim.metadata.name.as_str());
        // In files, nobody has written the conditions that say that a wait is over.
        let horizon = if index.inventory.origin == Origin::Server {
            Horizon::Now
        } else {
            Horizon::Eventually
        };
        let mut census = Candidates::take(index, self.policy.gates, horizon, self.now);
        let mut reasons: Vec<_> = census
            .ineligible
            .iter()
            .filter(|(it, _)| **it == *name)
            .map(|(_, it)| because(it))
            .collect();
        census.candidates.retain(|node| node.claim.metadata.name == name);
        let Some(node) = census.candidates.first().cloned() else {
            reasons.extend(
                index.nodes_of(claim).is_empty().then(|| "Its Node cannot be found.".into()),
            );
            return reasons;
        };
        let allowances =
            DisruptionBudgets::count(index, horizon, self.now, |_| DisruptionState::Serving);
        for reason in
            node.grounds().filter(|it| allowances.left(node.pool(), it.for_budgets()) == 0)
        {
            let (allowed, used) = (
                allowances.allowed(node.pool(), reason.for_budgets()),
                allowances.used(node.pool()),
            );
            reasons.push(format!(
                "Not removed as {reason:?}: spec.disruption.budgets of NodePool {} allows {allowed} at a time now, with {used} leaving or not Ready.",
                node.pool_name()
            ));
        }
        reasons.extend(
            shortlist(&mut census, &allowances, index, self.now).protected.into_iter().map(refused),
        );
        if !census.candidates.is_empty() {
            let result =
                DisruptionSimulation::new(census, allowances, index, self.policy, self.now)
                    .survey();
            let is_alone = result.refusals.iter().any(|it| it.reason == Reason::Underutilized);
            reasons.extend(result.refusals.into_iter().map(refused));
            reasons.extend(is_alone.then(|| {
                "It may still go together with other nodes; `plan --live` shows such moves.".into()
            }));
            reasons.extend(result.moves.iter().map(|it| {
                format!(
                    "It can go as {:?}: {}. If it stays, its events say what the controller waits for.",
                    it.reason,
                    it.summary()
                )
            }));
        }
        reasons
    }
}
