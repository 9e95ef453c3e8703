//! Explains why a pod got no node, NodePool by NodePool.
//!
//! The search does not record why it refused a placement, because that would slow it down. Instead,
//! [`filter`] goes through the constraints again afterwards, for the pods that are left over.
//! [`pool`] does the same for a pool's own requirements. [`funnel`] gives the long form of both
//! for the `explain` command, and [`fixes`] finds the changes that would help.

mod filter;
pub mod fixes;
pub mod funnel;
pub mod pool;

use std::fmt;

use karpenter_capi_core::{
    catalog::azure::Size,
    model::{Text, keys, labels::Labels, names::PoolName, requirement::Requirement},
    state::{pools::PoolView, snapshot::UnsupportedPod},
};

use self::filter::{Constraint, OfferFilter};
use super::{ledger::Ledger, problem::PodClassId};

const OPT_IN_HINT: &str = "burstable, fractional-GPU and confidential sizes are left out unless \
                           the pool requires them by name or with \
                           karpenter.cluster.x-k8s.io/size-class";

/// Why a plan has no node for a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unschedulable {
    /// No node would help.
    Refused(UnsupportedPod),
    /// What stands in the way in each pool. The list is empty if there are no pools.
    Pools(Vec<(PoolName, String)>),
    /// What stands in the way in each pool, when one of them would take the pod if the cloud had
    /// the capacity or the quota.
    Shortage(Vec<(PoolName, String)>),
}

impl fmt::Display for Unschedulable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Refused(unsupported) => unsupported.fmt(f),
            Self::Pools(pools) if pools.is_empty() => f.write_str(
                "there is no NodePool; create one, for example with `karpenter-capi init`",
            ),
            Self::Pools(pools) | Self::Shortage(pools) => {
                let parts: Vec<_> = pools
                    .iter()
                    .map(|(pool, reason)| format!("NodePool {pool}: {reason}"))
                    .collect();
                f.write_str(&parts.join("; "))
            }
        }
    }
}

pub struct Verdict {
    pub why: Unschedulable,
    /// The pools that would launch a node but for a limit, a ceiling or a quota.
    pub full_pools: Vec<PoolName>,
}

/// Why no pool launches a node for the unplaced pods of `class`, given the finished ledger.
pub fn explain(ledger: &Ledger, class: PodClassId) -> Verdict {
    let snapshot = ledger.problem.snapshot;
    let mut full_pools = Vec::new();
    let mut reasons = Vec::new();
    let mut is_shortage = false;
    for (pool, offers) in snapshot.pools.iter().zip(ledger.problem.offer_lists()) {
        let mut filter = OfferFilter::new(ledger, class, pool, offers);
        let reason = filter.run().err();
        is_shortage |= reason.is_none() || filter.ended_in_shortage();
        if filter.failed == Some(Constraint::Quotas) {
            full_pools.push(pool.name.clone());
        }
        let reason = reason.unwrap_or_else(|| "it has room, which the next round will use".into());
        reasons.push((pool.name.clone(), reason));
    }
    reasons.extend_from_slice(&snapshot.unusable_pools);
    let why = if is_shortage { Unschedulable::Shortage } else { Unschedulable::Pools };
    Verdict { why: why(reasons), full_pools }
}

/// Whether sizes beyond the pools' limits could change why a pod is unplaced, or why a pool is empty.
/// They cannot if every such pod has passed all other constraints on the smaller sizes.
pub fn may_need_larger_sizes(ledger: &Ledger) -> bool {
    let problem = ledger.problem;
    let fails_before_limits = |class: PodClassId| {
        problem.snapshot.pools.iter().zip(problem.offer_lists()).any(|(pool, offers)| {
            let mut filter = OfferFilter::new(ledger, class, pool, offers);
            filter.run().is_err() && filter.failed != Some(Constraint::Quotas)
        })
    };
    problem.offers_by_pool.iter().any(|offers| offers.is_empty())
        || (0..problem.classes.len()).any(|it| ledger.unplaced[it] > 0 && fails_before_limits(it))
}

/// If only sizes that the pool's NodeClass leaves out meet the requirement, says why it does.
fn describe_left_out(pool: &PoolView, key: &str, requirement: &Requirement) -> Option<String> {
    let named = requirement.listed()?;
    let sets = &pool.instance_type_sets;
    let has_value = |labels: &Labels| labels.get(key).is_some_and(|value| named.contains(value));
    let is_named = |name: &Text| match key {
        keys::INSTANCE_TYPE | keys::SKU_NAME => named.contains(name),
        _ => Size::named(name).is_some_and(|size| has_value(&size.instance_type().labels)),
    };
    if sets.iter().flat_map(|set| set.instance_types.iter()).any(|it| has_value(&it.labels)) {
        return None;
    }
    let (name, why) = sets.iter().flat_map(|set| &set.left_out).find(|(name, _)| is_named(name))?;
    Some(format!("{name} is left out: {why}"))
}
