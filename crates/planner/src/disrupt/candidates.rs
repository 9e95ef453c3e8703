//! The nodes that qualify for voluntary disruption, and for which reasons.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{
        condition::{
            CONSOLIDATABLE, DISRUPTION_REASON, DRIFTED, INITIALIZED, PODS_NOT_BACK, ROLLOUT_HEALTHY,
        },
        node_pool::ConsolidationPolicy,
    },
    model::{
        duration::after,
        keys,
        names::{ClaimName, PoolName},
        price::Price,
        quantity::{CPU, MEMORY},
    },
    state::{
        fact::{Claim, NodeRow, Pool},
        index::Index,
        node_usage::NodeUsage,
        pools::price_at_launch,
        snapshot::{Gates, PendingPod},
    },
};

use crate::disrupt::{
    Horizon, Reason,
    blocker::Ineligible,
    drift::{self, DriftCheck},
    growth::Growth,
    move_costs::{Demand, JobWork},
    thresholds::{MinimumSaving, Thresholds},
};

#[derive(Clone)]
pub struct DriftOrExpiry {
    pub reason: Reason,
    pub since: Timestamp,
}

#[derive(Clone)]
pub struct Candidate {
    pub claim: Arc<Claim>,
    pub node: Arc<NodeRow>,
    pub pool: Option<Arc<Pool>>,
    pub usage: Arc<NodeUsage>,
    /// A node whose price is unknown saves nothing by going, and is never `Underutilized`.
    pub price: Price,
    /// Whether the node qualifies as `Empty`.
    pub is_empty: bool,
    /// Whether it is removed when empty even under `consolidateAfter: Never`.
    is_unused_by_gang: bool,
    /// This is set if the node qualifies as `Drifted` or `Expired`.
    pub outdated: Option<DriftOrExpiry>,
    /// This is set if the node qualifies as `Underutilized`.
    pub minimum_saving: Option<MinimumSaving>,
    /// This is set if the node is `Underutilized` and runs pods of Jobs.
    pub job_work: Option<JobWork>,
    /// Whether its pods may only go to nodes that exist, if it is consolidated.
    pub may_not_be_replaced: bool,
    /// This is lower for a node that has waited longer for a simulation.
    pub last_tried: u64,
}

/// When the claim's `expireAfter` ends.
pub fn expiry(claim: &Claim) -> Option<Timestamp> {
    Some(after(claim.metadata.creation_timestamp.as_ref()?.0, claim.spec.expire_after.length()?))
}

/// Why a pool's disruption has stopped, if pods that were evicted from it are not back.
pub fn stop_of(pool: &Pool) -> Option<&str> {
    let condition = pool.status.conditions.get(ROLLOUT_HEALTHY)?;
    (condition.reason == PODS_NOT_BACK).then_some(&condition.message)
}

impl Candidate {
    /// A candidate that does not qualify for any reason yet. A claim without a Node is none.
    pub fn of(index: &Index, claim: &Arc<Claim>) -> Option<Self> {
        let node = index.live_node(claim)?;
        Some(Self {
            claim: claim.clone(),
            pool: index.pool_of(claim).cloned(),
            usage: index.node_usage(&node.metadata.name),
            price: price_at_launch(claim).unwrap_or_default(),
            node,
            is_empty: false,
            is_unused_by_gang: index.is_unused_by_gang(claim),
            outdated: None,
            minimum_saving: None,
            job_work: None,
            may_not_be_replaced: false,
            last_tried: 0,
        })
    }

    pub fn name(&self) -> ClaimName {
        (&self.claim.metadata.name).into()
    }

    pub fn pool(&self) -> Option<&Pool> {
        self.pool.as_deref()
    }

    pub fn pool_name(&self) -> PoolName {
        self.pool().map(|pool| (&pool.metadata.name).into()).unwrap_or_default()
    }

    pub fn is_static(&self) -> bool {
        self.pool().is_some_and(|pool| pool.spec.replicas.is_some())
    }

    /// The reasons for which the node qualifies, in the order in which they are tried.
    pub fn reasons(&self) -> impl Iterator<Item = Reason> {
        let empty = self.is_empty.then_some(Reason::Empty);
        let outdated = self.outdated.as_ref().map(|outdated| outdated.reason);
        let underutilized = self.minimum_saving.map(|_| Reason::Underutilized);
        [empty, outdated, underutilized].into_iter().flatten()
    }

    pub fn qualifies(&self) -> bool {
        self.reasons().next().is_some()
    }

    /// Whether the reason for which the node was chosen still holds.
    pub fn still_qualifies(&self, reason: Reason) -> bool {
        if self.pool().is_some_and(|pool| pool.metadata.is_deleting()) {
            return false;
        }
        let policy = self
            .pool()
            .map(|pool| &pool.spec.disruption)
            .filter(|disruption| disruption.consolidate_after.length().is_some())
            .map(|disruption| &disruption.consolidation_policy);
        match reason {
            Reason::Empty => {
                (policy.is_some() || self.is_unused_by_gang) && self.usage.eviction_cost == 0.0
            }
            Reason::Underutilized => policy.is_some_and(|it| *it != ConsolidationPolicy::WhenEmpty),
            Reason::Drifted => self.claim.status.conditions.is_true(DRIFTED),
            Reason::Expired => true,
        }
    }

    pub fn disruption_cost(&self) -> f64 {
        1.0 + self.usage.eviction_cost
    }

    /// Roughly what the node's unused CPU and memory cost, for each pod that would have to move.
    pub fn waste_per_eviction(&self) -> f64 {
        let used = |resource| {
            let allocatable = self.node.allocatable.amount(resource).0.max(1);
            self.usage.used.amount(resource).0 as f64 / allocatable as f64
        };
        self.price.per_hour() * (1.0 - (used(CPU) + used(MEMORY)) / 2.0) / self.disruption_cost()
    }
}

/// What the policy `Balanced` measures a move against.
#[derive(Clone, Copy, Default)]
pub struct PoolTotal {
    pub nodes: usize,
    pub price: Price,
    pub disruption_cost: f64,
}

impl PoolTotal {
    pub(super) fn add(&mut self, node: &Candidate) {
        self.nodes += 1;
        self.price = self.price + node.price;
        self.disruption_cost += node.disruption_cost();
    }
}

#[derive(Default)]
pub struct Candidates {
    pub nodes: Vec<Candidate>,
    pub ineligible: Vec<(ClaimName, Ineligible)>,
    pub totals: BTreeMap<PoolName, PoolTotal>,
    /// Consolidation neither removes these nodes nor moves pods onto them.
    pub within_consolidate_after: BTreeSet<ClaimName>,
    /// These nodes have drifted or expired, so a pod that moved onto one would soon move again.
    pub outdated: BTreeSet<ClaimName>,
    /// When the next node expires, or reaches the minimum age for consolidation.
    pub next_eligible_at: Option<Timestamp>,
    /// The pods that are expected soon. Consolidation leaves room for them.
    pub expected_pods: Vec<PendingPod>,
    /// This is `None` if nobody has watched the workloads.
    pub demand: Option<Demand>,
    /// This is empty unless the horizon is now.
    pub growth: Growth,
}

impl Candidates {
    pub fn find(index: &Index, gates: Gates, horizon: Horizon, now: Timestamp) -> Self {
        let mut found = Self::default();
        for claim in index.our_claims() {
            if !claim.status.conditions.is_true(INITIALIZED) || claim.metadata.is_deleting() {
                continue;
            }
            let Some(candidate) = Candidate::of(index, claim) else { continue };
            if candidate.node.metadata.is_deleting() {
                continue;
            }
            found.totals.entry(candidate.pool_name()).or_default().add(&candidate);
            let is_in_a_move = claim.status.conditions.get(DISRUPTION_REASON).is_some()
                || candidate.node.has_taint(keys::DISRUPTED_TAINT);
            if let Err(why) = check_pool(&candidate, gates, horizon) {
                found.ineligible.push((candidate.name(), why));
            } else if !is_in_a_move {
                found.consider(index, candidate, horizon, now);
            }
        }
        if horizon == Horizon::Now {
            found.growth = Growth::of(index);
            found.skip_growing_pools();
        }
        found
    }

    fn consider(&mut self, index: &Index, mut node: Candidate, horizon: Horizon, now: Timestamp) {
        self.check_drift_and_expiry(index, &mut node, horizon, now);
        if let Err(why) = self.check_consolidation(index, &mut node, horizon, now) {
            self.ineligible.push((node.name(), why));
        }
        // If a pod were left over, nothing could be launched for it.
        if let Some(pool) = node.pool()
            && let Err(why) = index.ready_class(&pool.spec.template.spec.node_class_ref)
        {
            node.outdated = None;
            node.minimum_saving = None;
            self.ineligible.push((node.name(), Ineligible::ClassNotReady(why)));
        }
        if node.qualifies() {
            self.nodes.push(node);
        }
    }

    fn skip_growing_pools(&mut self) {
        for node in &mut self.nodes {
            if self.growth.may_need_room_of(node) && node.minimum_saving.take().is_some() {
                self.ineligible.push((node.name(), Ineligible::PoolGrowing));
            }
        }
    }

    /// Whether `moment` has come. If not, it is noted in `next_eligible_at`.
    fn has_reached(&mut self, moment: Timestamp, now: Timestamp) -> bool {
        if now < moment {
            self.next_eligible_at = Some(self.next_eligible_at.map_or(moment, |at| at.min(moment)));
        }
        moment <= now
    }

    fn check_drift_and_expiry(
        &mut self,
        index: &Index,
        node: &mut Candidate,
        horizon: Horizon,
        now: Timestamp,
    ) {
        let claim = &node.claim;
        let mut outdated = None;
        if let Some(since) = expiry(claim)
            && self.has_reached(since, now)
        {
            outdated = Some(DriftOrExpiry { reason: Reason::Expired, since });
        }
        let drifted_since = match (claim.status.conditions.true_since(DRIFTED), horizon) {
            (None, Horizon::Eventually) => Some(now),
            (stored, _) => stored,
        };
        // The condition stays while drift cannot be checked, and the node must not go meanwhile.
        if let Some(since) = drifted_since
            && matches!(drift::check(index, claim, now), DriftCheck::Drifted(_))
        {
            outdated = Some(DriftOrExpiry { reason: Reason::Drifted, since });
        }
        if outdated.is_some() {
            self.outdated.insert(node.name());
        }
        if node.node.is_ready {
            node.outdated = outdated;
        }
    }

    fn check_consolidation(
        &mut self,
        index: &Index,
        node: &mut Candidate,
        horizon: Horizon,
        now: Timestamp,
    ) -> Result<(), Ineligible> {
        let pool = node.pool.clone().ok_or(Ineligible::NoPool)?;
        if node.is_static() {
            return Err(Ineligible::Static);
        }
        if node.is_unused_by_gang {
            node.is_empty = true;
            return Ok(());
        }
        if pool.spec.disruption.consolidate_after.length().is_none() {
            return Err(Ineligible::Never);
        }
        if horizon == Horizon::Now && !node.claim.status.conditions.is_true(CONSOLIDATABLE) {
            self.within_consolidate_after.insert(node.name());
            return Err(Ineligible::WithinConsolidateAfter);
        }
        node.is_empty = node.usage.eviction_cost == 0.0;
        match self.check_underutilized(index, node, &pool, horizon, now) {
            Ok(saving) => {
                node.minimum_saving = Some(saving);
                node.job_work = JobWork::on(index, &node.node, now);
            }
            Err(_) if node.is_empty => {}
            Err(why) => return Err(why),
        }
        Ok(())
    }

    /// Returns what a consolidation of the node must save.
    fn check_underutilized(
        &mut self,
        index: &Index,
        node: &Candidate,
        pool: &Pool,
        horizon: Horizon,
        now: Timestamp,
    ) -> Result<MinimumSaving, Ineligible> {
        if !node.node.is_ready {
            return Err(Ineligible::NodeNotReady);
        }
        if pool.spec.disruption.consolidation_policy == ConsolidationPolicy::WhenEmpty {
            return Err(Ineligible::OnlyWhenEmpty);
        }
        // The recorded price is the quicker one to look up.
        if price_at_launch(&node.claim).is_none() && index.price(&node.claim).is_none() {
            return Err(Ineligible::PriceUnknown);
        }
        let thresholds = Thresholds::of(pool).map_err(Ineligible::InvalidThresholds)?;
        let initialized = node.claim.status.conditions.true_since(INITIALIZED).unwrap_or(now);
        let old_enough_at = after(initialized, thresholds.node_age);
        if horizon == Horizon::Now && !self.has_reached(old_enough_at, now) {
            return Err(Ineligible::TooYoung(old_enough_at));
        }
        Ok(thresholds.saving)
    }
}

/// Fails if none of the pool's nodes may be disrupted, for any reason.
fn check_pool(node: &Candidate, gates: Gates, horizon: Horizon) -> Result<(), Ineligible> {
    let Some(pool) = node.pool() else { return Ok(()) };
    if pool.metadata.is_deleting() {
        return Err(Ineligible::PoolDeleted);
    }
    if !pool.spec.template.spec.node_class_ref.is_ours()
        || (node.is_static() && !gates.static_capacity)
    {
        return Err(Ineligible::PoolUnusable);
    }
    match stop_of(pool) {
        Some(why) if horizon == Horizon::Now => Err(Ineligible::PoolStopped(why.into())),
        _ => Ok(()),
    }
}
