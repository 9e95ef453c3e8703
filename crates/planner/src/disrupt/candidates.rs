//! The nodes that qualify for removal by what is stored of them, and on what grounds.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{
        condition::{
            CONSOLIDATABLE, DISRUPTION_REASON, DRIFTED, INITIALIZED, PODS_NOT_BACK, REGISTERED,
            ROLLOUT_HEALTHY,
        },
        node_pool::ConsolidationPolicy,
    },
    capi::NotReady,
    model::{
        FieldError,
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
        snapshot::Gates,
    },
};

use super::{
    Horizon, Reason,
    drift::{self, DriftCheck},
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
    pub node_usage: Arc<NodeUsage>,
    pub price: Price,
    pub is_empty: bool,
    pub renewal: Option<DriftOrExpiry>,
    /// Set if it may be consolidated.
    pub minimum_saving: Option<MinimumSaving>,
    /// Lower for those that have waited longer for a trial.
    pub last_tried: u64,
}

pub fn expiry(claim: &Claim) -> Option<Timestamp> {
    Some(after(claim.metadata.creation_timestamp.as_ref()?.0, claim.spec.expire_after.length()?))
}

/// Why a pool's disruption has stopped, if pods that were evicted from it are not back.
pub fn stop_of(pool: &Pool) -> Option<&str> {
    let condition = pool.status.conditions.get(ROLLOUT_HEALTHY)?;
    (condition.reason == PODS_NOT_BACK).then_some(&condition.message)
}

impl Candidate {
    /// Without any grounds yet.
    pub fn of(index: &Index, claim: &Arc<Claim>) -> Option<Self> {
        let node = index.nodes_of(claim).into_iter().next()?;
        Some(Self {
            claim: claim.clone(),
            pool: index.pool_of(claim).cloned(),
            node_usage: index.node_usage(&node.metadata.name),
            price: price_at_launch(claim),
            node,
            is_empty: false,
            renewal: None,
            minimum_saving: None,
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

    /// In the order in which they are tried.
    pub fn grounds(&self) -> impl Iterator<Item = Reason> {
        let (empty, renewal) =
            (self.is_empty.then_some(Reason::Empty), self.renewal.as_ref().map(|it| it.reason));
        [empty, renewal, self.minimum_saving.map(|_| Reason::Underutilized)].into_iter().flatten()
    }

    /// Whether the reason for which it was chosen still holds.
    pub fn is_still_due(&self, reason: Reason) -> bool {
        let disruption = self
            .pool()
            .map(|it| &it.spec.disruption)
            .filter(|it| it.consolidate_after.length().is_some());
        match reason {
            _ if self.pool().is_some_and(|pool| pool.metadata.is_deleting()) => false,
            Reason::Empty => disruption.is_some() && self.node_usage.eviction_cost == 0.0,
            Reason::Underutilized => disruption
                .is_some_and(|it| it.consolidation_policy != ConsolidationPolicy::WhenEmpty),
            Reason::Drifted => self.claim.status.conditions.is_true(DRIFTED),
            Reason::Expired => true,
        }
    }

    pub fn has_grounds(&self) -> bool {
        self.grounds().next().is_some()
    }

    pub fn disruption_cost(&self) -> f64 {
        1.0 + self.node_usage.eviction_cost
    }

    /// Roughly what its unused CPU and memory cost, per pod that would have to move.
    pub fn promise(&self) -> f64 {
        let used = |it| {
            self.node_usage.used.amount(it).0 as f64
                / self.node.allocatable.amount(it).0.max(1) as f64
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

/// Why a node is no candidate on some ground.
pub enum Ineligible {
    PoolUnusable,
    /// With the message of its pool's condition.
    PoolStopped(String),
    NoPool,
    Static,
    Never,
    WithinConsolidateAfter,
    OnlyWhenEmpty,
    NotReady,
    InvalidThresholds(FieldError),
    TooYoung(Timestamp),
    ClassNotReady(NotReady),
    PoolGrowing,
}

#[derive(Default)]
pub struct Candidates {
    pub candidates: Vec<Candidate>,
    pub ineligible: Vec<(ClaimName, Ineligible)>,
    pub totals: BTreeMap<PoolName, PoolTotal>,
    /// Nodes inside their `consolidateAfter`, which consolidation leaves in peace.
    pub within_consolidate_after: BTreeSet<ClaimName>,
    /// Nodes that are to be renewed themselves, and so are no lasting home.
    pub outdated: BTreeSet<ClaimName>,
    /// When the next node comes of age or expires.
    pub next_eligible_at: Option<Timestamp>,
}

impl Candidates {
    pub fn take(index: &Index, gates: Gates, horizon: Horizon, now: Timestamp) -> Self {
        let mut census = Self::default();
        let initialized =
            index.our_claims().filter(|claim| claim.status.conditions.is_true(INITIALIZED));
        for mut candidate in initialized.filter_map(|claim| Candidate::of(index, claim)) {
            let Candidate { claim, node, .. } = &candidate;
            if claim.metadata.is_deleting() || node.metadata.is_deleting() {
                continue;
            }
            let total = census.totals.entry(candidate.pool_name()).or_default();
            total.nodes += 1;
            total.price = total.price + candidate.price;
            total.disruption_cost += candidate.disruption_cost();

            let is_usable = |pool: &Pool| {
                !pool.metadata.is_deleting() && pool.spec.template.spec.node_class_ref.is_ours()
            };
            let is_chosen = claim.status.conditions.get(DISRUPTION_REASON).is_some()
                || node.has_taint(keys::DISRUPTED_TAINT);
            if !candidate.pool().is_none_or(is_usable)
                || candidate.is_static() && !gates.static_capacity
            {
                census.ineligible.push((candidate.name(), Ineligible::PoolUnusable));
            } else if let Some(why) =
                candidate.pool().and_then(stop_of).filter(|_| horizon == Horizon::Now)
            {
                census.ineligible.push((candidate.name(), Ineligible::PoolStopped(why.into())));
            } else if !is_chosen {
                census.weigh_renewal(index, &mut candidate, horizon, now);
                let exemption = census.weigh_consolidation(&mut candidate, horizon, now).err();
                census.ineligible.extend(exemption.map(|it| (candidate.name(), it)));
                // Should a pod be left over, nothing could be launched for it.
                if let Some(Err(why)) = candidate
                    .pool()
                    .map(|it| index.ready_class(&it.spec.template.spec.node_class_ref))
                {
                    (candidate.renewal, candidate.minimum_saving) = (None, None);
                    census.ineligible.push((candidate.name(), Ineligible::ClassNotReady(why)));
                }
                census.candidates.extend(candidate.has_grounds().then_some(candidate));
            }
        }
        if horizon == Horizon::Now {
            census.spare_growing_pools(index);
        }
        census
    }

    /// Until most of a scale-up has arrived, room that looks spare is about to be used.
    fn spare_growing_pools(&mut self, index: &Index) {
        let mut counts = BTreeMap::<_, (usize, usize)>::new();
        for claim in index.our_claims().filter(|claim| !claim.metadata.is_deleting()) {
            let (starting, all) =
                counts.entry(claim.metadata.labels.value(keys::NODE_POOL)).or_default();
            let is_for_pods = !claim.metadata.annotations.contains(keys::REPLACES);
            *starting += usize::from(is_for_pods && !claim.status.conditions.is_true(REGISTERED));
            *all += 1;
        }
        for node in &mut self.candidates {
            if counts
                .get(&node.claim.metadata.labels.value(keys::NODE_POOL))
                .is_some_and(|(starting, all)| starting * 10 > *all)
            {
                self.ineligible.extend(
                    node.minimum_saving.take().map(|_| (node.name(), Ineligible::PoolGrowing)),
                );
            }
        }
    }

    fn has_come(&mut self, moment: Timestamp, now: Timestamp) -> bool {
        if now < moment {
            self.next_eligible_at =
                Some(self.next_eligible_at.map_or(moment, |earlier| earlier.min(moment)));
        }
        moment <= now
    }

    fn weigh_renewal(
        &mut self,
        index: &Index,
        candidate: &mut Candidate,
        horizon: Horizon,
        now: Timestamp,
    ) {
        let claim = &candidate.claim;
        let drifted = claim
            .status
            .conditions
            .true_since(DRIFTED)
            .or((horizon == Horizon::Eventually).then_some(now));
        // The condition outlasts a spell in which nothing can be judged. Acting on it does not.
        let drifted =
            drifted.filter(|_| matches!(drift::judge(index, claim, now), DriftCheck::Drifted(_)));
        let expired = expiry(claim).filter(|end| self.has_come(*end, now));
        let renewal = |reason| move |since| DriftOrExpiry { reason, since };
        let due = drifted.map(renewal(Reason::Drifted)).or(expired.map(renewal(Reason::Expired)));
        self.outdated.extend(due.is_some().then(|| candidate.name()));
        candidate.renewal = due.filter(|_| candidate.node.is_ready);
    }

    fn weigh_consolidation(
        &mut self,
        candidate: &mut Candidate,
        horizon: Horizon,
        now: Timestamp,
    ) -> Result<(), Ineligible> {
        let pool = candidate.pool.clone().ok_or(Ineligible::NoPool)?;
        let (conditions, disruption) = (&candidate.claim.status.conditions, &pool.spec.disruption);
        if candidate.is_static() {
            return Err(Ineligible::Static);
        }
        disruption.consolidate_after.length().ok_or(Ineligible::Never)?;
        if horizon == Horizon::Now && !conditions.is_true(CONSOLIDATABLE) {
            self.within_consolidate_after.insert(candidate.name());
            return Err(Ineligible::WithinConsolidateAfter);
        }
        candidate.is_empty = candidate.node_usage.eviction_cost == 0.0;
        let exemption = match Thresholds::of(&pool) {
            _ if !candidate.node.is_ready => Ineligible::NotReady,
            _ if disruption.consolidation_policy == ConsolidationPolicy::WhenEmpty => {
                Ineligible::OnlyWhenEmpty
            }
            Err(error) => Ineligible::InvalidThresholds(error),
            Ok(thresholds) => {
                let of_age =
                    after(conditions.true_since(INITIALIZED).unwrap_or(now), thresholds.node_age);
                candidate.minimum_saving = (horizon == Horizon::Eventually
                    || self.has_come(of_age, now))
                .then_some(thresholds.saving);
                Ineligible::TooYoung(of_age)
            }
        };
        if candidate.is_empty || candidate.minimum_saving.is_some() {
            Ok(())
        } else {
            Err(exemption)
        }
    }
}
