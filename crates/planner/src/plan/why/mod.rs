//! Why a pod has no place, pool by pool.

pub mod funnel;
pub mod pool;

use std::{collections::BTreeSet, fmt};

use karpenter_capi_core::{
    model::{
        Text, brief_list, keys,
        names::PoolName,
        pod::NODE_NAME_FIELD,
        quantity::Amount,
        requirement::{Requirement, Requirements},
    },
    state::{pools::PoolView, snapshot::UnsupportedPod},
};

use super::{
    ledger::{Ledger, Pod},
    problem::{
        GroupId, Problem,
        offers::is_opted_into,
        places::{Mask, SoftTaints},
        rooms::{Dimension, Quota, fits},
        stances::daemon_conflict,
        topology::{Origin, Rule},
    },
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Why {
    /// No node would help.
    Refused(UnsupportedPod),
    /// What stands in the way in each pool. There may be no pools.
    Pools(Vec<(PoolName, String)>),
    /// Likewise, where one of the pools would take the pod but for a shortage or a quota of the cloud's.
    Shortage(Vec<(PoolName, String)>),
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Refused(refusal) => refusal.fmt(f),
            Self::Pools(pools) if pools.is_empty() => f.write_str(
                "there is no NodePool; create one, for example with `karpenter-capi init`",
            ),
            Self::Pools(pools) | Self::Shortage(pools) => {
                let parts: Vec<_> = pools
                    .iter()
                    .map(|(pool, not_ready)| format!("NodePool {pool}: {not_ready}"))
                    .collect();
                f.write_str(&parts.join("; "))
            }
        }
    }
}

pub fn explain(ledger: &Ledger, group: GroupId, pool_masks: &[Mask]) -> Why {
    let snapshot = ledger.problem.snapshot;
    let (mut obstacles, mut is_shortage) = (Vec::new(), false);
    for (pool, offers) in snapshot.pools.iter().zip(pool_masks) {
        let mut inquiry = Inquiry::new(ledger, group, pool, offers);
        let not_ready = inquiry.run().err();
        is_shortage |= not_ready.is_none() || inquiry.ended_in_shortage();
        obstacles.push((
            pool.name.clone(),
            not_ready.unwrap_or_else(|| "it has room, which the next round will use".into()),
        ));
    }
    obstacles.extend_from_slice(&snapshot.unusable_pools);
    if is_shortage { Why::Shortage(obstacles) } else { Why::Pools(obstacles) }
}

const OPT_IN: &str = "burstable, fractional-GPU and confidential sizes are left out unless the pool requires them \
                      by name or with karpenter.cluster.x-k8s.io/size-class";

/// In the order in which they are applied.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Constraint {
    Taints,
    NodeSelector,
    NodeAffinity,
    Volumes,
    DaemonSets,
    Size,
    Topology,
    Shortages,
    MinValues,
    Quotas,
}

/// Narrows one pool's offers, constraint by constraint, until none is left.
struct Inquiry<'l, 'p, 'a> {
    ledger: &'l Ledger<'p, 'a>,
    problem: &'p Problem<'a>,
    pod: Pod,
    pool: &'a PoolView,
    /// The last that were left.
    offers: Mask,
    /// What each constraint has left.
    trail: Vec<(Constraint, Mask)>,
}

impl<'l, 'p, 'a> Inquiry<'l, 'p, 'a> {
    fn new(ledger: &'l Ledger<'p, 'a>, group: GroupId, pool: &'a PoolView, offers: &Mask) -> Self {
        let pod = Pod { group, stance: ledger.problem.groups[group].loosest() };
        Self {
            ledger,
            problem: ledger.problem,
            pod,
            pool,
            offers: offers.clone(),
            trail: Vec::new(),
        }
    }

    fn run(&mut self) -> Result<(), String> {
        let (Problem { places, rooms, topology, snapshot, .. }, group) =
            (self.problem, &self.problem.groups[self.pod.group]);
        let shape = &group.sample.shape;
        if self.offers.is_empty() {
            return Err(pool::narrow(self.pool).why_empty);
        }
        self.keep(
            Constraint::Taints,
            &places.tolerating(&shape.tolerations, SoftTaints::Ignore),
            |this| {
                let taints = this
                    .each()
                    .flat_map(|offer| &places.variants[places.offers[offer].variant].taints);
                let untolerated: BTreeSet<_> =
                    taints.filter(|taint| taint.keeps_out(&shape.tolerations)).collect();
                format!("the pod does not tolerate the taint {}", brief_list(untolerated))
            },
        )?;
        self.require(Constraint::NodeSelector, std::slice::from_ref(&shape.node_selector))?;
        self.require(Constraint::NodeAffinity, &shape.required_terms)?;
        for alternatives in group.sample.volumes.iter().flat_map(|volumes| &volumes.placement) {
            self.require(Constraint::Volumes, alternatives)?;
        }
        for (daemon, runs) in &rooms.daemons {
            if let Some(conflict) = daemon_conflict(group.sample, daemon, topology) {
                let message = format!(
                    "the pod cannot share a node with a DaemonSet in {}: {conflict}",
                    daemon.identity.namespace
                );
                self.keep(
                    Constraint::DaemonSets,
                    &places.without(&places.everywhere, runs),
                    |_| message,
                )?;
            }
        }
        self.fit()?;
        let stance = &group.stances[self.pod.stance];
        for rule in &stance.rules {
            self.keep_where(
                Constraint::Topology,
                |this, offer| this.ledger.obeys(rule, None, offer),
                |_| describe(rule),
            )?;
        }
        self.keep(Constraint::Shortages, &stance.mask, |this| {
            let mut offers = this.each().map(|offer| &places.offers[offer]);
            let failure = offers.find_map(|it| places.shortage(snapshot, it));
            format!("every size that fits failed to launch lately: {}", failure.unwrap_or_default())
        })?;
        let load = self.ledger.load_with(self.pod.group, None);
        self.keep(
            Constraint::MinValues,
            &self.ledger.keeping_minimums(self.pod, self.offers.clone()),
            |this| {
                let missed = this
                    .each()
                    .find_map(|offer| this.problem.missed_minimum(offer, &stance.mask, &load));
                missed
                    .map(|(key, wanted)| {
                        format!("too few sizes fit the pod for minValues {wanted} of {key}")
                    })
                    .unwrap_or_default()
            },
        )?;
        self.keep_where(
            Constraint::Quotas,
            |this, offer| this.problem.quotas.affords(&this.ledger.balance, offer),
            Self::describe_quota,
        )
    }

    fn each(&self) -> impl Iterator<Item = usize> {
        self.offers.bits().ones()
    }

    fn keep(
        &mut self,
        constraint: Constraint,
        mask: &Mask,
        not_ready: impl FnOnce(&Self) -> String,
    ) -> Result<(), String> {
        let left = self.problem.places.and(&self.offers, mask);
        self.trail.push((constraint, left.clone()));
        if left.is_empty() {
            return Err(not_ready(self));
        }
        self.offers = left;
        Ok(())
    }

    fn keep_where(
        &mut self,
        constraint: Constraint,
        holds: impl Fn(&Self, usize) -> bool,
        not_ready: impl FnOnce(&Self) -> String,
    ) -> Result<(), String> {
        self.keep(
            constraint,
            &self.problem.places.mask_of(self.each().filter(|offer| holds(self, *offer))),
            not_ready,
        )
    }

    fn require(
        &mut self,
        constraint: Constraint,
        alternatives: &[Requirements],
    ) -> Result<(), String> {
        let subject =
            if constraint == Constraint::Volumes { "a volume of the pod" } else { "the pod" };
        let places = &self.problem.places;
        self.keep(constraint, &places.meeting_any(alternatives), |this| {
            let obstacles = alternatives.iter().filter_map(|alternative| {
                let mut left = this.offers.clone();
                alternative.iter().find_map(|(key, requirement)| {
                    let next = places.and(&left, &places.meeting(key, requirement));
                    let before = std::mem::replace(&mut left, next);
                    left.is_empty().then(|| this.describe_mismatch(key, requirement, &before))
                })
            });
            format!("{subject} needs {}", obstacles.collect::<Vec<_>>().join(", or else "))
        })
    }

    fn describe_mismatch(&self, key: &Text, requirement: &Requirement, offers: &Mask) -> String {
        let wanted = requirement.describe(key);
        if key == NODE_NAME_FIELD || key == keys::HOSTNAME {
            return format!(
                "a particular node ({}), which no new one can be",
                wanted.replace("field:", "matchFields ")
            );
        }
        let mut left_out = self.pool.menus.iter().flat_map(|menu| &menu.left_out);
        if let Some((size, why)) = left_out.find(|(size, _)| names_size(key, requirement, size)) {
            return format!("{wanted}, but {size} is left out: {why}");
        }
        let column = self.problem.places.column(key);
        let values: BTreeSet<_> = offers
            .bits()
            .ones()
            .filter_map(|offer| Some(&column.values[column.domain(offer)?]))
            .collect();
        let mut sizes = self.pool.menus.iter().flat_map(|menu| menu.instance_types.iter());
        let is_withheld = sizes.any(|size| {
            !is_opted_into(self.pool, size)
                && size.labels.contains(key)
                && requirement.admits(size.labels.value(key))
        }) && !self.pool.requirements.contains(key);
        match (values.is_empty(), is_withheld) {
            (_, true) => format!("{wanted}, but {OPT_IN}"),
            (true, _) => format!("{wanted}, but the pool's nodes have no such label"),
            (false, _) => format!("{wanted}, but the pool offers {}", brief_list(values)),
        }
    }

    fn fit(&mut self) -> Result<(), String> {
        let (rooms, load) = (&self.problem.rooms, self.ledger.load_with(self.pod.group, None));
        self.keep_where(
            Constraint::Size,
            |_, offer| fits(&load, rooms.at(offer)),
            |this| {
                let wanted = || rooms.dimensions.iter().zip(&load).enumerate();
                let name = |dimension: &Dimension| match dimension {
                    Dimension::Resource(name) => name.to_string(),
                    Dimension::Volumes(driver) => format!("attached volumes of {driver}"),
                };
                let most =
                    |at: usize| this.each().map(|offer| rooms.at(offer)[at]).max().unwrap_or(0);
                let short: Vec<_> = (wanted().filter(|(at, (_, amount))| most(*at) < **amount))
                    .map(|(at, (dimension, amount))| match most(at) {
                        ..=0 => format!(
                            "{} {}, and no size has any free",
                            Amount(*amount),
                            name(dimension)
                        ),
                        most => format!(
                            "{} {}, and the largest size has {} free",
                            Amount(*amount),
                            name(dimension),
                            Amount(most)
                        ),
                    })
                    .collect();
                if !short.is_empty() {
                    return format!("the pod needs {}", short.join(", and "));
                }
                let all = wanted()
                    .filter(|(_, (_, amount))| **amount > 0)
                    .map(|(_, (it, amount))| format!("{} {}", Amount(*amount), name(it)));
                format!("no one size has all of {} free", brief_list(all))
            },
        )
    }

    fn ended_in_shortage(&self) -> bool {
        match self.trail.last() {
            Some((Constraint::Shortages, _)) => true,
            Some((Constraint::Quotas, _)) => {
                matches!(self.blocking_quota(), Some(Quota::RemainingQuota(_)))
            }
            _ => false,
        }
    }

    fn blocking_quota(&self) -> Option<&'p Quota> {
        self.each()
            .find_map(|offer| self.problem.quotas.blocking(&self.ledger.balance, offer, None))
    }

    fn describe_quota(&self) -> String {
        match self.blocking_quota() {
            Some(Quota::Limit { resource, .. }) => {
                format!(
                    "another node would exceed its limit on {resource} (spec.limits: {})",
                    self.pool.limits.amount(resource)
                )
            }
            Some(Quota::Reservation { id, .. }) => {
                format!("its capacity reservation {id} is used up")
            }
            Some(Quota::RemainingQuota(at)) => {
                self.problem.snapshot.launch_limits.remaining_quotas[*at].why.clone()
            }
            None => String::new(),
        }
    }
}

fn names_size(key: &str, requirement: &Requirement, size: &Text) -> bool {
    [keys::INSTANCE_TYPE, keys::SKU_NAME].contains(&key)
        && requirement.listed().is_some_and(|sizes| sizes.contains(size))
}

fn describe(rule: &Rule) -> String {
    match rule.origin {
        Origin::Spread(spread) => format!(
            "the pod's topology spread over {} (maxSkew {}, minDomains {}) allows no domain that the pool can supply",
            spread.key, spread.max_skew, spread.min_domains
        ),
        Origin::Affinity(term) => {
            format!(
                "the pod's affinity needs {} in its {}, and no new node can have that",
                term.pods, term.key
            )
        }
        Origin::AntiAffinity(term) => {
            format!(
                "the pod's anti-affinity to {} rules out every {} that the pool can supply",
                term.pods, term.key
            )
        }
        Origin::OthersAntiAffinity(term) => {
            format!(
                "other pods' anti-affinity to {} rules out every {} that the pool can supply",
                term.pods, term.key
            )
        }
        Origin::HostPort(port) => format!("host port {port} is taken"),
    }
}
