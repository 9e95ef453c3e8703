//! Why each drifted node is still there.

use std::collections::BTreeMap;

use jiff::Timestamp;
use karpenter_capi_core::{
    api::condition::{DISRUPTION_REASON, DRIFTED},
    model::{
        Text,
        budget::{DisruptionReason, next_opening},
    },
    state::fact::{Claim, Pool},
};
use karpenter_capi_planner::disrupt::{
    Horizon, Reason, blocker::Blocker, budgets::DisruptionBudgets, candidates::stop_of,
    pipeline::Pipeline, protection,
};

use super::Asking;

impl Asking<'_> {
    /// When the pool's budgets next let a drifted node go, if they let none go now.
    pub(super) fn window_opens_at(self, pool: &Pool) -> Option<Timestamp> {
        let budgets = self.index.budgets.get(pool.metadata.name.as_str())?;
        next_opening(budgets, DisruptionReason::Drifted, self.now).filter(|at| *at > self.now)
    }

    /// The causes that take no simulation to find.
    fn plain_cause(self, claim: &Claim, budgets: &DisruptionBudgets) -> Option<String> {
        let index = self.index;
        if claim.metadata.is_deleting() || claim.status.conditions.get(DISRUPTION_REASON).is_some()
        {
            return Some("it is being replaced".into());
        }
        let node = index.node_of(claim)?;
        let pool = index.pool_of(claim).map(|pool| &**pool);
        if let Some(why) = protection::any(index, claim, &node, Reason::Drifted, self.now) {
            return Some(why.to_string());
        }
        if !node.is_ready {
            return Some(Blocker::LeftToRepair.to_string());
        }
        if let Some(pool) = pool {
            if let Some(why) = index.class_of_pool(pool).err().or(stop_of(pool).map(Into::into)) {
                return Some(format!("NodePool {}: {why}", pool.metadata.name));
            }
            if budgets.allowed(Some(pool), DisruptionReason::Drifted) == 0 {
                return Some(match self.window_opens_at(pool) {
                    Some(at) => format!("its maintenance window next opens at {at}"),
                    None => Blocker::BudgetAllowsNone((&pool.metadata.name).into()).to_string(),
                });
            }
        }
        let has_place = budgets.left(pool, DisruptionReason::Drifted) > 0;
        (!has_place).then(|| Blocker::BudgetUsedByOthers.to_string())
    }

    /// The keys are the claims' names.
    pub(super) fn waits_of_drifted(self) -> BTreeMap<Text, String> {
        let Self { index, policy, now } = self;
        let pipeline = Pipeline { index, policy, horizon: Horizon::Now, now };
        let budgets = pipeline.stored_budgets();
        let mut waits = BTreeMap::new();
        let mut needs_simulation = false;
        for claim in index.our_claims().filter(|claim| claim.status.conditions.is_true(DRIFTED)) {
            let cause = self.plain_cause(claim, &budgets);
            needs_simulation |= cause.is_none();
            waits.insert(
                claim.metadata.name.clone(),
                cause.unwrap_or("it waits for its turn".into()),
            );
        }
        if !needs_simulation {
            return waits;
        }
        let shortlist = pipeline.shortlist(&budgets, |candidates| {
            candidates.nodes.retain(|node| node.outdated.is_some());
            for node in &mut candidates.nodes {
                node.is_empty = false;
                node.minimum_saving = None;
            }
        });
        let simulated = shortlist.simulation.into_iter().flat_map(|it| it.find_moves().blocked);
        for blocked in shortlist.protected.into_iter().chain(simulated) {
            waits.insert(blocked.node.claim.metadata.name.clone(), blocked.blocker.to_string());
        }
        waits
    }
}
