//! An inquiry in full: what each constraint removed, the nearest miss, and the changes that would let the pod in.

use std::collections::BTreeSet;

use karpenter_capi_core::{
    catalog::OfferingId,
    model::{brief_list, keys, names::PoolName, price::Price, quantity::Amount},
    state::{pools::PoolView, snapshot::Snapshot},
};
use serde::Serialize;

use super::{Constraint, Inquiry, pool::narrow};
use crate::plan::{
    ledger::Ledger,
    plan,
    problem::{
        GroupId,
        places::{Mask, Place},
        rooms::{Dimension, dominant_share},
    },
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Funnel {
    pub name: PoolName,
    /// Sizes times zones times capacity types, before any constraint.
    pub offerings: usize,
    /// Those that removed any, in the order in which the planner applies them.
    pub constraints: Vec<Cut>,
    /// `None` if some offering is left.
    pub not_ready: Option<String>,
    pub nearest_miss: Option<String>,
    pub fixes: Vec<String>,
}

#[derive(Serialize)]
pub struct Cut {
    pub constraint: String,
    pub removed: usize,
    pub left: usize,
}

impl Constraint {
    fn describe(self) -> &'static str {
        match self {
            Self::Taints => "the pod's tolerations",
            Self::NodeSelector => "the pod's nodeSelector",
            Self::NodeAffinity => "the pod's node affinity",
            Self::Volumes => "the zones of the pod's volumes",
            Self::DaemonSets => "conflicts with DaemonSets",
            Self::Size => "the pod's requests",
            Self::Topology => "spreads, pod affinities and host ports",
            Self::Shortages => "launches that failed lately",
            Self::MinValues => "the pool's minValues",
            Self::Quotas => "limits and quotas",
        }
    }
}

fn priced(offering: &OfferingId, price: Price) -> String {
    format!("{offering} at {:.3} per hour", price.per_hour())
}

impl Funnel {
    pub fn closed(name: &PoolName, why: &str) -> Self {
        let (not_ready, constraints, fixes) = (Some(why.into()), Vec::new(), Vec::new());
        Self { name: name.clone(), offerings: 0, constraints, not_ready, nearest_miss: None, fixes }
    }

    /// What the pool's own requirements leave, for any pod.
    pub(in crate::plan) fn of_pool(ledger: &Ledger, pool: &PoolView, offers: &Mask) -> Self {
        let narrowing = narrow(pool);
        let mut funnel = Self {
            offerings: narrowing.offerings,
            not_ready: None,
            ..Self::closed(&pool.name, "")
        };
        narrowing
            .steps
            .iter()
            .for_each(|(step, left)| funnel.cut(&format!("the pool's requirement {step}"), *left));
        funnel.cut("sizes that a pool must ask for by name or size-class", count(ledger, offers));
        funnel.not_ready = offers.is_empty().then_some(narrowing.why_empty);
        funnel
    }

    pub(in crate::plan) fn of_pod(
        ledger: &Ledger,
        group: GroupId,
        pool: &PoolView,
        offers: &Mask,
    ) -> Self {
        let (mut funnel, mut inquiry) =
            (Self::of_pool(ledger, pool, offers), Inquiry::new(ledger, group, pool, offers));
        funnel.not_ready = inquiry.run().err();
        inquiry
            .trail
            .iter()
            .for_each(|(constraint, left)| funnel.cut(constraint.describe(), count(ledger, left)));
        if let Some((fatal, _)) = inquiry.trail.last().filter(|_| funnel.not_ready.is_some()) {
            let nearest = inquiry.nearest(*fatal);
            funnel.nearest_miss =
                nearest.map(|at| &ledger.problem.places.offers[at]).map(|offer| {
                    priced(&OfferingId::of(offer.instance_type, offer.offering), offer.price)
                });
            funnel.fixes.extend(nearest.map(|offer| inquiry.advice(*fatal, offer)));
        }
        if funnel.not_ready.is_some() {
            funnel.fixes.extend(loosenings(ledger, group, pool));
        }
        funnel
    }

    pub fn left(&self) -> usize {
        self.constraints.last().map_or(self.offerings, |cut| cut.left)
    }

    fn cut(&mut self, constraint: &str, left: usize) {
        let removed = self.left().saturating_sub(left);
        self.constraints.extend((removed > 0).then(|| Cut {
            constraint: constraint.into(),
            removed,
            left,
        }));
    }
}

/// An offering counts once, whichever values it may take for the labels that its pool leaves open.
fn count(ledger: &Ledger, offers: &Mask) -> usize {
    let places = &ledger.problem.places;
    let offers = places.offers_in(offers).map(|at| &places.offers[at]);
    let distinct = offers
        .map(|it| (&places.variants[it.variant].menu.blueprint, std::ptr::from_ref(it.offering)));
    distinct.collect::<BTreeSet<_>>().len()
}

impl Inquiry<'_, '_, '_> {
    /// Of the offers that only the last constraint removed: the cheapest that holds the pod, or else the least short.
    fn nearest(&self, fatal: Constraint) -> Option<Place> {
        let (rooms, load) = (&self.problem.rooms, self.ledger.load_with(self.pod.group, None));
        let shortfall = |offer: Place| {
            if fatal > Constraint::Size {
                1.0
            } else {
                dominant_share(&load, rooms.at(offer)).max(1.0)
            }
        };
        let price = |offer: Place| self.problem.price(offer);
        self.each()
            .min_by(|a, b| shortfall(*a).total_cmp(&shortfall(*b)).then(price(*a).cmp(&price(*b))))
    }

    fn advice(&self, fatal: Constraint, nearest: Place) -> String {
        let (problem, shape) = (self.problem, &self.problem.groups[self.pod.group].sample.shape);
        match fatal {
            Constraint::Taints => {
                let taints = problem.places.variants[problem.places.offers[nearest].variant].taints.iter();
                format!(
                    "give the pod a toleration for {}",
                    brief_list(taints.filter(|it| it.keeps_out(&shape.tolerations)))
                )
            }
            Constraint::NodeSelector | Constraint::NodeAffinity => {
                format!("change {}, or let the pool offer that label in spec.template", fatal.describe())
            }
            Constraint::Size => {
                let (rooms, load) = (&problem.rooms, self.ledger.load_with(self.pod.group, None));
                let short =
                    rooms.dimensions.iter().zip(&load).zip(rooms.at(nearest)).filter(|((_, load), room)| load > room);
                let most = short.map(|((dimension, _), room)| match dimension {
                    Dimension::Resource(name) => format!("{} {name}", Amount((*room).max(0))),
                    Dimension::Volumes(driver) => format!("{} volumes of {driver}", Amount((*room).max(0))),
                });
                format!("lower the pod's requests to at most {}", brief_list(most))
            }
            Constraint::Volumes => "let the pool launch in the zone of the pod's volume".into(),
            Constraint::DaemonSets => "change the host port or anti-affinity of the pod, or of that DaemonSet".into(),
            Constraint::Topology => "loosen that rule of the pod, or let the pool launch in more of its domains".into(),
            Constraint::Shortages => {
                "wait for the next try, which `status` shows, or allow more sizes, zones or capacity types".into()
            }
            Constraint::MinValues => "lower the pool's minValues, or run with --min-values-policy=BestEffort".into(),
            Constraint::Quotas => "raise that limit or quota, or free some of it".into(),
        }
    }
}

/// The single changes to the pool under which the planner does launch a node for the pod.
fn loosenings(ledger: &Ledger, group: GroupId, pool: &PoolView) -> Vec<String> {
    let changed = |change: &dyn Fn(&mut PoolView)| {
        let mut pool = pool.clone();
        change(&mut pool);
        pool
    };
    let written = pool
        .requirements
        .iter()
        .filter(|(key, _)| !pool.labels.contains(key) && **key != keys::NODE_POOL);
    let requirements = written.map(|(key, requirement)| {
        let without = changed(&|pool| {
            pool.requirements.remove(key);
            pool.min_values.retain(|(other, _)| other != key);
        });
        (format!("widen the pool's requirement {}", requirement.describe(key)), without)
    });
    let limits = pool.limits.iter().map(|(resource, limit)| {
        (
            format!("raise the pool's spec.limits.{resource} from {limit}"),
            changed(&|pool| _ = pool.limits.remove(resource)),
        )
    });
    let (snapshot, sample) = (ledger.problem.snapshot, ledger.problem.groups[group].sample);
    let mut trial =
        Snapshot { pods: vec![sample.clone()], refused: Vec::new(), ..snapshot.clone() };
    let mut launch_in = |pool: PoolView| {
        trial.pools = vec![pool];
        plan(&trial).claims.pop()
    };
    // If the pod gets a node when it is alone, the other pending pods are what stands in its way.
    let is_crowded_out = launch_in(pool.clone()).is_some();
    let tried = requirements.filter(|_| !is_crowded_out).chain(limits.filter(|_| !is_crowded_out));
    tried
        .filter_map(|(change, pool)| {
            launch_in(pool)
                .map(|it| format!("{change}: it then gets {}", priced(&it.offering, it.price)))
        })
        .collect()
}
