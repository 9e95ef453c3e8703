//! The finished plan, in names and prices again.

use std::{collections::BTreeSet, sync::Arc};

use karpenter_capi_core::{
    api::catalog::CapacityType,
    catalog::OfferingId,
    model::{
        Text,
        labels::Labels,
        names::{NamespacedName, PoolName},
        price::Price,
        quantity::{Amount, Resources},
        taint::Taint,
    },
};

use super::{
    ledger::{BinId, Ledger},
    problem::{
        GroupId, Problem,
        rooms::{Dimension, fits},
    },
    why::{self, Why},
};

const MAX_FALLBACKS: usize = 600;

#[derive(Clone, Debug, PartialEq)]
pub struct PlannedClaim {
    pub pool: PoolName,
    pub blueprint: Text,
    pub offering: OfferingId,
    pub reservation: Option<Text>,
    pub price: Price,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// Indexes into the snapshot's pods.
    pub pods: Vec<usize>,
    /// Of its pods and DaemonSets.
    pub requests: Resources,
    pub allocatable: Resources,
    pub fallbacks: Fallbacks,
    pub misses_min_values: bool,
    pub is_price_overlaid: bool,
    pub is_capacity_overlaid: bool,
}

/// What else would hold a claim's pods. The chosen offering is among them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fallbacks {
    /// Cheapest first.
    pub instance_types: Vec<Text>,
    pub zones: BTreeSet<Text>,
    pub capacity_types: BTreeSet<CapacityType>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// An index into the snapshot's nodes.
    Existing(usize),
    /// An index into the plan's claims.
    New(usize),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub claims: Vec<PlannedClaim>,
    /// Indexes into the snapshot's pods, in an order in which kube-scheduler would accept each placement.
    pub placements: Vec<(usize, Target)>,
    pub unplaced: Vec<(NamespacedName, Arc<Why>)>,
    /// Pools whose own requirements leave no size, and why.
    pub empty_pools: Vec<(PoolName, String)>,
}

impl Plan {
    pub fn price(&self) -> Price {
        self.claims.iter().map(|claim| claim.price).sum()
    }
}

pub(super) fn write(ledger: &Ledger) -> Plan {
    let Problem { snapshot, groups, .. } = ledger.problem;
    let mut members: Vec<_> =
        groups.iter().map(|group| group.pods.iter().map(|pod| *pod as usize)).collect();
    let mut plan = placements(ledger, |group| members[group].next());
    let pool_masks = ledger.problem.pool_masks();
    for (group, pods) in
        members.into_iter().enumerate().filter(|(group, _)| ledger.left[*group] > 0)
    {
        let why = Arc::new(why::explain(ledger, group, &pool_masks));
        plan.unplaced.extend(pods.map(|pod| (snapshot.pods[pod].name.clone(), why.clone())));
    }
    plan.unplaced.extend(
        snapshot
            .refused
            .iter()
            .map(|(pod, problem)| (pod.clone(), Arc::new(Why::Refused(problem.clone())))),
    );
    plan.unplaced.sort_by(|a, b| a.0.cmp(&b.0));
    let empty = snapshot.pools.iter().zip(&pool_masks).filter(|(_, offers)| offers.is_empty());
    plan.empty_pools =
        empty.map(|(pool, _)| (pool.name.clone(), why::pool::narrow(pool).why_empty)).collect();
    plan
}

/// The new nodes and what goes where. `next_member` hands out each group's pods.
pub(super) fn placements(
    ledger: &Ledger,
    mut next_member: impl FnMut(GroupId) -> Option<usize>,
) -> Plan {
    let places = &ledger.problem.places;
    let mut bins: Vec<_> = ledger.new_bins().collect();
    bins.sort_by_key(|bin| {
        (places.offers[ledger.bin(*bin).place].pool, std::cmp::Reverse(ledger.bin(*bin).place))
    });
    let mut targets: Vec<_> = (0..bins.iter().max().map_or(places.nodes.len(), |last| last + 1))
        .map(Target::Existing)
        .collect();
    bins.iter().enumerate().for_each(|(claim, bin)| targets[*bin] = Target::New(claim));
    let mut listed_for =
        vec![usize::MAX; places.offers.iter().map(|offer| offer.size + 1).max().unwrap_or(0)];
    let mut plan = Plan {
        claims: bins.iter().map(|bin| claim(ledger, *bin, &mut listed_for)).collect(),
        ..Plan::default()
    };
    for entry in &ledger.entries {
        let Some(pod) = next_member(entry.pod.group) else { continue };
        plan.placements.push((pod, targets[entry.bin]));
        if let Target::New(claim) = targets[entry.bin] {
            plan.claims[claim].pods.push(pod);
        }
    }
    plan.claims.iter_mut().for_each(|claim| claim.pods.sort_unstable());
    plan
}

/// `listed_for` remembers, per size, the last bin whose fallbacks name it.
fn claim(ledger: &Ledger, id: BinId, listed_for: &mut [BinId]) -> PlannedClaim {
    let (problem, bin) = (ledger.problem, ledger.bin(id));
    let Problem { snapshot, places, rooms, .. } = problem;
    let offer = &places.offers[bin.place];

    let mut fallbacks = Fallbacks::default();
    let allowed = places.and(&bin.mask, problem.site(bin.place));
    let fitting = places.offers_in(&allowed).filter(|other| fits(&bin.load, rooms.at(*other)));
    for other in [offer].into_iter().chain(
        fitting.map(|other| &places.offers[other]).filter(|other| other.variant == offer.variant),
    ) {
        if listed_for[other.size] != id && fallbacks.instance_types.len() < MAX_FALLBACKS {
            listed_for[other.size] = id;
            fallbacks.instance_types.push(other.instance_type.name.clone());
        }
        if other.size == offer.size {
            fallbacks.zones.extend(other.offering.zone.clone());
            fallbacks.capacity_types.insert(other.offering.capacity_type);
        }
    }

    let resources =
        rooms.dimensions.iter().zip(&bin.load).filter_map(|(dimension, amount)| match dimension {
            Dimension::Resource(name) if *amount > 0 => Some((name.clone(), Amount(*amount))),
            _ => None,
        });
    let mut requests: Resources = resources.collect();
    rooms
        .daemons
        .iter()
        .filter(|(_, runs)| runs.contains(bin.place))
        .for_each(|(daemon, _)| requests.add(&daemon.shape.requests));
    let variant = &places.variants[offer.variant];
    PlannedClaim {
        pool: snapshot.pools[offer.pool].name.clone(),
        blueprint: variant.menu.blueprint.clone(),
        offering: OfferingId::of(offer.instance_type, offer.offering),
        reservation: offer.offering.reservation.as_ref().map(|reservation| reservation.id.clone()),
        price: offer.price,
        labels: places.prospect(bin.place).labels(),
        taints: variant.taints.clone(),
        pods: Vec::with_capacity(bin.pods as usize),
        requests,
        allocatable: offer.allocatable().into_owned(),
        fallbacks,
        misses_min_values: problem.missed_minimum(bin.place, &bin.mask, &bin.load).is_some(),
        is_price_overlaid: offer.is_price_overlaid,
        is_capacity_overlaid: !offer.added.is_empty(),
    }
}
