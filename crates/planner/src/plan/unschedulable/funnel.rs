//! The long answer for one NodePool, as the `explain` command shows it.
//!
//! A [`Funnel`] says how many offerings each constraint removed, and which offering came nearest.

use std::collections::BTreeSet;

use karpenter_capi_core::{
    catalog::OfferingId,
    model::{
        names::PoolName,
        price::Price,
        quantity::{Amount, Resources},
    },
    state::pools::PoolView,
};
use serde::Serialize;

use super::{
    filter::{Constraint, OfferFilter},
    pool::apply_requirements,
};
use crate::plan::{
    ledger::Ledger,
    problem::{
        PodClassId, Problem,
        capacity::{Dimension, dominant_share},
        targets::{TargetId, TargetSet},
    },
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Funnel {
    pub name: PoolName,
    /// How many combinations of instance type, zone and capacity type there are at the start.
    pub offerings: usize,
    /// The constraints that removed any offerings, in the order in which they are applied.
    pub constraints: Vec<FunnelStep>,
    /// Why no offering is left, or `None` if some are.
    #[serde(rename = "obstacle")]
    pub why_empty: Option<String>,
    pub nearest_miss: Option<String>,
    /// The likeliest comes first.
    pub fixes: Vec<String>,
    #[serde(skip)]
    pub(super) lowered_requests: Option<Resources>,
}

#[derive(Serialize)]
pub struct FunnelStep {
    pub constraint: String,
    pub removed: usize,
    pub left: usize,
}

impl Funnel {
    fn new(name: &PoolName, offerings: usize) -> Self {
        Self {
            name: name.clone(),
            offerings,
            constraints: Vec::new(),
            why_empty: None,
            nearest_miss: None,
            fixes: Vec::new(),
            lowered_requests: None,
        }
    }

    /// The funnel of a pool that cannot be planned with at all.
    pub(in crate::plan) fn of_unusable_pool(name: &PoolName, why: &str) -> Self {
        Self { why_empty: Some(why.into()), ..Self::new(name, 0) }
    }

    /// What the pool's own requirements leave, for any pod.
    pub(in crate::plan) fn of_pool(problem: &Problem, pool: &PoolView, offers: &TargetSet) -> Self {
        let applied = apply_requirements(pool);
        let mut funnel = Self::new(&pool.name, applied.offerings);
        for (requirement, left) in &applied.steps {
            funnel.add_step(&format!("the pool's requirement {requirement}"), *left);
        }
        let left = count_offerings(problem, problem.targets.offers_in(offers));
        funnel.add_step("sizes that a pool must ask for by name or size-class", left);
        if offers.is_empty() {
            funnel.why_empty = Some(applied.why_empty);
        }
        funnel
    }

    /// What the pool's requirements leave, and then the constraints of a pod of `class`.
    pub(in crate::plan) fn of_pod(
        ledger: &Ledger,
        class: PodClassId,
        pool: &PoolView,
        offers: &TargetSet,
    ) -> Self {
        let problem = ledger.problem;
        let mut funnel = Self::of_pool(problem, pool, offers);
        let offers: Vec<_> = problem.targets.offers_in(offers).collect();
        let mut filter = OfferFilter::new(ledger, class, pool, &offers);
        funnel.why_empty = filter.run().err();
        for (constraint, left) in filter.steps() {
            funnel.add_step(describe(constraint), count_offerings(problem, left.into_iter()));
        }
        if funnel.why_empty.is_none() {
            return funnel;
        }
        if let Some(failed) = filter.failed
            && let Some(nearest) = nearest_miss(ledger, class, &filter, failed)
        {
            let offer = &problem.targets.offers[nearest];
            let offering = OfferingId::of(offer.instance_type, offer.offering);
            funnel.nearest_miss = Some(with_price(&offering, offer.list_price));
            if failed == Constraint::Requests {
                funnel.lowered_requests = lowered_requests(ledger, class, nearest);
            }
        }
        funnel
    }

    /// How many offerings are left after the last step.
    pub fn left(&self) -> usize {
        self.constraints.last().map_or(self.offerings, |step| step.left)
    }

    fn add_step(&mut self, constraint: &str, left: usize) {
        let removed = self.left().saturating_sub(left);
        if removed > 0 {
            self.constraints.push(FunnelStep { constraint: constraint.into(), removed, left });
        }
    }
}

fn describe(constraint: Constraint) -> &'static str {
    match constraint {
        Constraint::Taints => "the pod's tolerations",
        Constraint::NodeSelector => "the pod's nodeSelector",
        Constraint::NodeAffinity => "the pod's node affinity",
        Constraint::Volumes => "the zones of the pod's volumes",
        Constraint::Devices => "the pod's resource claims",
        Constraint::DaemonSets => "conflicts with DaemonSets",
        Constraint::Requests => "the pod's requests",
        Constraint::Topology => "spreads, pod affinities and host ports",
        Constraint::UnavailableOfferings => "launches that failed lately",
        Constraint::MinValues => "the pool's minValues",
        Constraint::Quotas => "limits and quotas",
    }
}

pub(super) fn with_price(offering: &OfferingId, price: Price) -> String {
    format!("{offering} at {:.3} per hour", price.per_hour())
}

/// An offering counts once, whichever values it may take for the labels that its pool leaves open.
fn count_offerings(problem: &Problem, offers: impl Iterator<Item = TargetId>) -> usize {
    let targets = &problem.targets;
    let distinct: BTreeSet<_> = offers
        .map(|offer| {
            let offer = &targets.offers[offer];
            let blueprint = &targets.templates[offer.template].offered.blueprint;
            (blueprint, std::ptr::from_ref(offer.offering))
        })
        .collect();
    distinct.len()
}

/// Picks one of the offers that the `failed` constraint removed: the cheapest that is large enough
/// for the pod, or else the one that comes closest.
fn nearest_miss(
    ledger: &Ledger,
    class: PodClassId,
    filter: &OfferFilter,
    failed: Constraint,
) -> Option<TargetId> {
    let problem = ledger.problem;
    let requests = ledger.requests_with(class, None);
    let overload = |offer: TargetId| {
        if failed > Constraint::Requests {
            1.0
        } else {
            dominant_share(&requests, problem.free.at(offer)).max(1.0)
        }
    };
    filter.remaining().min_by(|&a, &b| {
        overload(a).total_cmp(&overload(b)).then(problem.price(a).cmp(&problem.price(b)))
    })
}

/// The pod's requests, lowered to what the `nearest` offer has free. This is `None` if the offer lacks
/// a resource altogether, since a pod that asks for one cannot do without it.
fn lowered_requests(ledger: &Ledger, class: PodClassId, nearest: TargetId) -> Option<Resources> {
    let free = &ledger.problem.free;
    let requests = ledger.requests_with(class, None);
    let mut lowered = Resources::default();
    for ((dimension, requested), &available) in
        free.dimensions.iter().zip(requests).zip(free.at(nearest))
    {
        match dimension {
            _ if requested <= available => {}
            Dimension::Resource(name) if available > 0 => {
                lowered.insert(name.clone(), Amount(available));
            }
            _ => return None,
        }
    }
    Some(lowered)
}
