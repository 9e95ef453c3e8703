//! How many more of each pool's nodes its `spec.disruption.budgets` let us disrupt.

use std::{collections::BTreeMap, sync::Arc};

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

use crate::disrupt::{Horizon, Reason, candidates::Candidate};

/// How far a node is on its way out.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum DisruptionState {
    #[default]
    Serving,
    /// The node is chosen and tainted, but its pods still run.
    Reserved,
    /// The node is being drained, or is not Ready.
    Disrupted,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct BudgetUsage {
    /// How many nodes may be disrupted at once, for each [`DisruptionReason`].
    allowed: [usize; 3],
    reserved: usize,
    disrupted: usize,
}

/// The budgets of all pools. Claims without a pool count as one pool, of which one node may go at
/// a time.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DisruptionBudgets(BTreeMap<PoolName, BudgetUsage>);

fn name_of(pool: Option<&Pool>) -> &str {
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
    let conditions = &claim.status.conditions;
    conditions.is_true(INITIALIZED) && !conditions.is_true(INSTANCE_TERMINATING)
}

fn stored_state(index: &Index, claim: &Claim, pool: Option<&Pool>) -> DisruptionState {
    let conditions = &claim.status.conditions;
    let nodes = index.nodes_of(claim);
    // Deleting a pool in the foreground deletes all its claims at once. They then wait their turn.
    let is_deleted = claim.metadata.is_deleting() && !pool.is_some_and(is_deleted_in_foreground);
    // A crash can come between tainting the Node for its drain and saying so on the claim.
    let is_tainted_for_drain = claim.metadata.is_deleting()
        && nodes.iter().any(|node| node.has_taint(keys::DISRUPTED_TAINT))
        && !conditions.has_reason(DISRUPTION_REASON, POOL_DELETED);
    let is_ready = nodes.iter().any(|node| node.is_ready);
    if is_deleted || has_begun_draining(claim) || is_tainted_for_drain || !is_ready {
        DisruptionState::Disrupted
    } else if conditions.get(DISRUPTION_REASON).is_some() {
        DisruptionState::Reserved
    } else {
        DisruptionState::Serving
    }
}

fn allowed_by(
    index: &Index,
    pool: Option<&Pool>,
    nodes: usize,
    horizon: Horizon,
    now: Timestamp,
) -> [usize; 3] {
    let Some(pool) = pool else { return [1; 3] };
    // The index has no budgets for a pool whose budgets are invalid.
    let Some(budgets) = index.budgets.get(pool.metadata.name.as_str()) else { return [0; 3] };
    let in_force = budgets.iter().filter(|it| horizon == Horizon::Now || it.window.is_none());
    DisruptionReason::ALL.map(|reason| budget::allowed(in_force.clone(), reason, nodes, now))
}

impl DisruptionBudgets {
    /// Budgets that allow nothing.
    pub fn none() -> &'static Self {
        static NONE: DisruptionBudgets = DisruptionBudgets(BTreeMap::new());
        &NONE
    }

    /// `unstored_state` adds what the caller has decided about a claim and has not stored yet.
    pub fn count(
        index: &Index,
        horizon: Horizon,
        now: Timestamp,
        unstored_state: impl Fn(&Claim) -> DisruptionState,
    ) -> Self {
        let mut counts = BTreeMap::new();
        for claim in index.our_claims().filter(|claim| is_counted(claim)) {
            let pool = index.pool_of(claim).map(Arc::as_ref);
            let (_, nodes, usage) =
                counts.entry(name_of(pool)).or_insert_with(|| (pool, 0, BudgetUsage::default()));
            *nodes += 1;
            match stored_state(index, claim, pool).max(unstored_state(claim)) {
                DisruptionState::Serving => {}
                DisruptionState::Reserved => usage.reserved += 1,
                DisruptionState::Disrupted => usage.disrupted += 1,
            }
        }
        let mut budgets = Self::default();
        for (name, (pool, nodes, mut usage)) in counts {
            usage.allowed = allowed_by(index, pool, nodes, horizon, now);
            budgets.0.insert(name.into(), usage);
        }
        budgets
    }

    pub fn allowed(&self, pool: Option<&Pool>, reason: DisruptionReason) -> usize {
        self.0.get(name_of(pool)).map_or(0, |usage| usage.allowed[reason as usize])
    }

    pub fn used(&self, pool: Option<&Pool>) -> usize {
        self.0.get(name_of(pool)).map_or(0, |usage| usage.reserved + usage.disrupted)
    }

    pub fn left(&self, pool: Option<&Pool>, reason: DisruptionReason) -> usize {
        self.allowed(pool, reason).saturating_sub(self.used(pool))
    }

    /// Whether more nodes are draining or not Ready than the budget allows.
    pub fn is_exceeded(&self, pool: Option<&Pool>, reason: DisruptionReason) -> bool {
        let usage = self.0.get(name_of(pool));
        usage.is_none_or(|usage| usage.disrupted > usage.allowed[reason as usize])
    }

    /// Counts a node that is gone, because its evicted pods are not back yet.
    pub fn count_as_disrupted(&mut self, pool: &PoolName) {
        if let Some(usage) = self.0.get_mut(pool) {
            usage.disrupted += 1;
        }
    }

    /// Reserves a place for one node, if one is left.
    pub fn take(&mut self, pool: Option<&Pool>, reason: DisruptionReason) -> bool {
        if self.left(pool, reason) == 0 {
            return false;
        }
        if let Some(usage) = self.0.get_mut(name_of(pool)) {
            usage.reserved += 1;
        }
        true
    }

    /// Reserves a place for a candidate. A node that is not Ready has a place already, and would
    /// otherwise block its own removal.
    pub fn take_for(&mut self, node: &Candidate, reason: Reason) -> bool {
        if node.node.is_ready {
            self.take(node.pool(), reason.for_budgets())
        } else {
            self.allowed(node.pool(), reason.for_budgets()) > 0
        }
    }

    pub fn may_start_drain(&self, pool: Option<&Pool>, reason: DisruptionReason) -> bool {
        let usage = self.0.get(name_of(pool));
        usage.is_some_and(|usage| usage.disrupted < usage.allowed[reason as usize])
    }

    /// Turns a reserved place into a drain. This fails if the budget has shrunk meanwhile.
    pub fn start_drain(&mut self, pool: Option<&Pool>, reason: DisruptionReason) -> bool {
        if !self.may_start_drain(pool, reason) {
            return false;
        }
        let limit = self.allowed(pool, reason);
        let Some(usage) = self.0.get_mut(name_of(pool)) else { return false };
        usage.reserved = usage.reserved.saturating_sub(1);
        usage.disrupted += 1;
        // Claims that are approved together may be deleted in any order, so the tightest of their
        // budgets holds for all of them.
        usage.allowed = usage.allowed.map(|allowed| allowed.min(limit));
        true
    }
}
