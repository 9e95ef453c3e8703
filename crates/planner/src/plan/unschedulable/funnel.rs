//! The long answer for one NodePool, as the `explain` command shows it.
//!
//! A [`Funnel`] says how many offerings each constraint removed, which offering came nearest, and
//! which changes would get the pod a node.

use std::collections::BTreeSet;

use karpenter_capi_core::{
    catalog::OfferingId,
    model::{brief_list, keys, names::PoolName, price::Price, quantity::Amount},
    state::{pools::PoolView, snapshot::Snapshot},
};
use serde::Serialize;

use super::{
    filter::{Constraint, OfferFilter},
    pool::apply_requirements,
};
use crate::plan::{
    ledger::Ledger,
    plan,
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
    pub fixes: Vec<String>,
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
            funnel.fixes.push(advice(ledger, class, failed, nearest));
        }
        funnel.fixes.extend(pool_changes_that_help(problem, class, pool));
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
        Constraint::DaemonSets => "conflicts with DaemonSets",
        Constraint::Requests => "the pod's requests",
        Constraint::Topology => "spreads, pod affinities and host ports",
        Constraint::UnavailableOfferings => "launches that failed lately",
        Constraint::MinValues => "the pool's minValues",
        Constraint::Quotas => "limits and quotas",
    }
}

fn with_price(offering: &OfferingId, price: Price) -> String {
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

/// What to change so that the `nearest` offer passes the `failed` constraint.
fn advice(ledger: &Ledger, class: PodClassId, failed: Constraint, nearest: TargetId) -> String {
    let Problem { targets, free, classes, .. } = ledger.problem;
    match failed {
        Constraint::Taints => {
            let tolerations = &classes[class].sample.shape.tolerations;
            let taints = &targets.templates[targets.offers[nearest].template].taints;
            let all = taints.iter().chain(targets.offers[nearest].late_taints());
            let untolerated = all.filter(|taint| taint.blocks_scheduling(tolerations));
            format!("give the pod a toleration for {}", brief_list(untolerated))
        }
        Constraint::NodeSelector | Constraint::NodeAffinity => format!(
            "change {}, or let the pool offer that label in spec.template",
            describe(failed)
        ),
        Constraint::Requests => {
            let requests = ledger.requests_with(class, None);
            let mut maximums = Vec::new();
            for (index, dimension) in free.dimensions.iter().enumerate() {
                let available = free.at(nearest)[index];
                if requests[index] > available {
                    let max = Amount(available.max(0));
                    maximums.push(match dimension {
                        Dimension::Resource(name) => format!("{max} {name}"),
                        Dimension::Volumes(driver) => format!("{max} volumes of {driver}"),
                    });
                }
            }
            format!("lower the pod's requests to at most {}", brief_list(maximums))
        }
        Constraint::Volumes => "let the pool launch in the zone of the pod's volume".into(),
        Constraint::DaemonSets => {
            "change the host port or anti-affinity of the pod, or of that DaemonSet".into()
        }
        Constraint::Topology => {
            "loosen that rule of the pod, or let the pool launch in more of its domains".into()
        }
        Constraint::UnavailableOfferings => String::from(
            "wait for the next try, which `status` shows, or allow more sizes, zones or capacity \
             types",
        ),
        Constraint::MinValues => {
            "lower the pool's minValues, or run with --min-values-policy=BestEffort".into()
        }
        Constraint::Quotas => {
            "raise that limit or quota or free some of it, or mend what has stopped the launches"
                .into()
        }
    }
}

/// The single changes to the pool after which the planner does launch a node for the pod. Each is
/// found by planning the pod alone, without one of the pool's requirements or limits.
fn pool_changes_that_help(problem: &Problem, class: PodClassId, pool: &PoolView) -> Vec<String> {
    let pods = vec![problem.classes[class].sample.clone()];
    let mut trial = Snapshot { pods, unsupported_pods: Vec::new(), ..problem.snapshot.clone() };
    let mut launched_by = |pool: PoolView| {
        trial.pools = vec![pool];
        plan(&trial).claims.pop().map(|claim| with_price(&claim.offering, claim.price))
    };
    // If the pod gets a node when it is alone, the other pending pods are what stands in its way.
    if launched_by(pool.clone()).is_some() {
        return Vec::new();
    }
    let mut changes = Vec::new();
    for (key, requirement) in pool.requirements.iter() {
        // These requirements come from the pool's labels and name, and not from what a user wrote.
        if pool.labels.contains(key) || *key == keys::NODE_POOL {
            continue;
        }
        let mut changed = pool.clone();
        changed.requirements.remove(key);
        changed.min_values.retain(|(other, _)| other != key);
        if let Some(node) = launched_by(changed) {
            let requirement = requirement.describe(key);
            changes
                .push(format!("widen the pool's requirement {requirement}: it then gets {node}"));
        }
    }
    for (resource, limit) in pool.limits.iter() {
        let mut changed = pool.clone();
        changed.limits.remove(resource);
        if let Some(node) = launched_by(changed) {
            changes.push(format!(
                "raise the pool's spec.limits.{resource} from {limit}: it then gets {node}"
            ));
        }
    }
    changes
}
