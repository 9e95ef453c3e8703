//! How many more of each pool's nodes its budgets let us disrupt.

use std::collections::BTreeMap;

use jiff::Timestamp;
use karpenter_capi_core::{
    api::condition::{DISRUPTION_REASON, DRAINED, INITIALIZED, INSTANCE_TERMINATING, POOL_DELETED},
    model::{
        budget::{self, DisruptionReason},
        keys,
        names::PoolName,
    },
    state::{
        fact::{Claim, Pool},
        index::Index,
    },
};

use super::Horizon;

/// How far a node is on its way out.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum DisruptionState {
    Serving,
    /// Chosen and closed, but its pods still run.
    Promised,
    Going,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct BudgetUsage {
    /// By reason.
    allowed: [usize; 3],
    promised: usize,
    going: usize,
}

/// Claims without a pool count as one pool, of which one node goes at a time.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DisruptionBudgets(BTreeMap<PoolName, BudgetUsage>);

fn key(pool: Option<&Pool>) -> &str {
    pool.map_or("", |pool| &pool.metadata.name)
}

pub fn is_deleted_in_foreground(pool: &Pool) -> bool {
    pool.metadata.is_deleting() && pool.metadata.has_finalizer("foregroundDeletion")
}

pub fn has_begun_draining(claim: &Claim) -> bool {
    let Claim { metadata, status, .. } = claim;
    metadata.is_deleting()
        && (metadata.annotations.contains(keys::DISPLACED)
            || status.conditions.get(DRAINED).is_some()
            || status.conditions.is_true(INSTANCE_TERMINATING))
}

/// Whether the claim is among the nodes that a budget's percentage is taken of.
pub fn is_counted(claim: &Claim) -> bool {
    claim.status.conditions.is_true(INITIALIZED)
        && !claim.status.conditions.is_true(INSTANCE_TERMINATING)
}

fn stored_standing(index: &Index, claim: &Claim, pool: Option<&Pool>) -> DisruptionState {
    let conditions = &claim.status.conditions;
    // Deleting a pool in the foreground deletes all its claims at once. They then wait their turn.
    let is_deleted = claim.metadata.is_deleting() && !pool.is_some_and(is_deleted_in_foreground);
    let nodes = index.nodes_of(claim);
    // A crash can come between closing the Node and saying so on the claim.
    let is_closed = nodes.iter().any(|node| node.has_taint(keys::DISRUPTED_TAINT));
    let is_draining = has_begun_draining(claim)
        || claim.metadata.is_deleting()
            && is_closed
            && !conditions.has_reason(DISRUPTION_REASON, POOL_DELETED);
    if is_deleted || is_draining || !nodes.iter().any(|node| node.is_ready) {
        DisruptionState::Going
    } else if conditions.get(DISRUPTION_REASON).is_some() {
        DisruptionState::Promised
    } else {
        DisruptionState::Serving
    }
}

impl DisruptionBudgets {
    /// `remembered` adds what has been decided and is not stored yet.
    pub fn count(
        index: &Index,
        horizon: Horizon,
        now: Timestamp,
        remembered: impl Fn(&Claim) -> DisruptionState,
    ) -> Self {
        let mut counts = BTreeMap::<_, (Option<&Pool>, usize, BudgetUsage)>::new();
        for claim in index.our_claims() {
            let pool = index.pool_of(claim).map(|pool| &**pool);
            if is_counted(claim) {
                let (_, nodes, count) =
                    counts.entry(key(pool)).or_insert_with(|| (pool, 0, BudgetUsage::default()));
                let standing = stored_standing(index, claim, pool).max(remembered(claim));
                *nodes += 1;
                count.promised += usize::from(standing == DisruptionState::Promised);
                count.going += usize::from(standing == DisruptionState::Going);
            }
        }
        let allowed = |pool: Option<&Pool>, nodes| match pool
            .map(|pool| index.budgets.get(pool.metadata.name.as_str()))
        {
            Some(Some(budgets)) => {
                let heeded = budgets
                    .iter()
                    .filter(|budget| horizon == Horizon::Now || budget.window.is_none());
                DisruptionReason::ALL
                    .map(|reason| budget::allowed(heeded.clone(), reason, nodes, now))
            }
            Some(None) => [0; 3],
            None => [1; 3],
        };
        let counts = counts.into_iter();
        Self(
            counts
                .map(|(name, (pool, nodes, it))| {
                    (name.into(), BudgetUsage { allowed: allowed(pool, nodes), ..it })
                })
                .collect(),
        )
    }

    pub fn allowed(&self, pool: Option<&Pool>, reason: DisruptionReason) -> usize {
        self.0.get(key(pool)).map_or(0, |count| count.allowed[reason as usize])
    }

    pub fn used(&self, pool: Option<&Pool>) -> usize {
        self.0.get(key(pool)).map_or(0, |count| count.promised + count.going)
    }

    pub fn left(&self, pool: Option<&Pool>, reason: DisruptionReason) -> usize {
        self.allowed(pool, reason).saturating_sub(self.used(pool))
    }

    /// Whether more nodes are going or not Ready than the budget allows.
    pub fn is_overdrawn(&self, pool: Option<&Pool>, reason: DisruptionReason) -> bool {
        self.0.get(key(pool)).is_none_or(|count| count.going > count.allowed[reason as usize])
    }

    /// A node that is gone keeps its place in the budget until its pods are back.
    pub fn withhold(&mut self, pool: &PoolName) {
        if let Some(count) = self.0.get_mut(pool) {
            count.going += 1;
        }
    }

    pub fn take(&mut self, pool: Option<&Pool>, reason: DisruptionReason) -> bool {
        let is_granted = self.left(pool, reason) > 0;
        self.0
            .get_mut(key(pool))
            .into_iter()
            .for_each(|count| count.promised += usize::from(is_granted));
        is_granted
    }

    /// Whether a promised node may start to drain. The budget may have shrunk since the promise.
    pub fn let_go(&mut self, pool: Option<&Pool>, reason: DisruptionReason) -> bool {
        let most = self.allowed(pool, reason);
        let Some(count) = self.0.get_mut(key(pool)).filter(|count| count.going < most) else {
            return false;
        };
        (count.promised, count.going) = (count.promised.saturating_sub(1), count.going + 1);
        // Nodes that are let go together may be deleted in any order, so the tightest of their budgets holds for all.
        count.allowed = count.allowed.map(|allowed| allowed.min(most));
        true
    }
}
