//! The finished [`Plan`], and how it is read from a ledger.
//!
//! The search knows only pod classes and numbered offers. Here they turn back into particular pods,
//! instance types, labels and prices.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

use karpenter_capi_core::{
    api::catalog::CapacityType,
    catalog::{
        OfferingId,
        commitments::{Cover, Vm},
    },
    model::{
        Text,
        labels::Labels,
        names::{NamespacedName, PoolName},
        price::{Price, PriceParts},
        quantity::{Amount, Resources},
        taint::Taint,
    },
    state::{expectations::LearnedRequests, snapshot::GangId},
};

use super::{
    ledger::{Ledger, NodeId, NodeState},
    problem::{
        PodClass, PodClassId, Problem,
        capacity::{Dimension, fits},
    },
    unschedulable::{self, Unschedulable},
};

const MAX_FALLBACKS: usize = 600;

/// A node to launch.
#[derive(Clone, Debug, PartialEq)]
pub struct PlannedClaim {
    pub pool: PoolName,
    pub blueprint: Text,
    pub offering: OfferingId,
    pub reservation: Option<Text>,
    /// The whole list price.
    pub price: Price,
    pub price_parts: PriceParts,
    /// This is `None` for dollars.
    pub currency: Option<Text>,
    /// The part of the price that the planner counted on commitments to cover.
    pub covered: Price,
    /// This is set if commitments can cover the node.
    pub vm: Option<Vm>,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// Indexes into the snapshot's pods.
    pub pods: Vec<usize>,
    /// What the node's pods, DaemonSets and static pods request together.
    pub requests: Resources,
    pub learned_requests: LearnedRequests,
    pub allocatable: Resources,
    /// The DRA drivers whose devices its pods need.
    pub drivers: BTreeSet<Text>,
    pub fallbacks: Fallbacks,
    pub misses_min_values: bool,
    pub is_price_overlaid: bool,
    pub is_capacity_overlaid: bool,
}

/// What else would hold a claim's pods. The chosen offering is included.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fallbacks {
    /// The chosen instance type, and then the others from the cheapest up.
    pub instance_types: Vec<Text>,
    /// The zones in which the chosen instance type would do.
    pub zones: BTreeSet<Text>,
    /// The capacity types with which the chosen instance type would do.
    pub capacity_types: BTreeSet<CapacityType>,
}

/// The node that a plan puts a pod on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlacedOn {
    /// An index into the snapshot's nodes.
    Existing(usize),
    /// An index into the plan's claims.
    New(usize),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub claims: Vec<PlannedClaim>,
    /// Each placed pod, as an index into the snapshot's pods, with its node. kube-scheduler would
    /// accept the placements in this order.
    pub placements: Vec<(usize, PlacedOn)>,
    /// The pods that get no node, in name order.
    pub unplaced: Vec<(NamespacedName, Arc<Unschedulable>)>,
    /// The pools in which a limit, a ceiling or a quota keeps a real pod from its node.
    pub full_pools: BTreeSet<PoolName>,
    /// The pools whose own requirements leave no instance type, each with the reason.
    pub empty_pools: Vec<(PoolName, String)>,
    /// The placed pods whose nodes have yet to show that they have the right devices.
    pub guesses: Vec<usize>,
    /// The gangs that get no node, each with the reason.
    pub held_gangs: Vec<(GangId, String)>,
}

impl Plan {
    pub fn price(&self) -> Price {
        self.claims.iter().map(|claim| claim.price).sum()
    }

    /// How much more of the list prices the commitments cover with the new nodes than without.
    pub fn covered_by(&self, cover: &Cover) -> Price {
        let mut with_new_nodes = cover.clone();
        for vm in self.claims.iter().filter_map(|claim| claim.vm.as_ref()) {
            with_new_nodes.add(vm);
        }
        let at_list_prices = with_new_nodes.apply().covered().less(cover.apply().covered());
        let coverable = self.claims.iter().filter_map(|it| Some((it.vm.as_ref()?, it.price_parts)));
        let (listed, own) = coverable.fold((Price(0), Price(0)), |(listed, own), (vm, parts)| {
            (listed + vm.compute, own + parts.compute)
        });
        at_list_prices.scaled(own, listed).min(own)
    }

    /// The most that the new nodes add to the bill.
    pub fn to_pay(&self) -> Price {
        self.claims.iter().map(PlannedClaim::to_pay).sum()
    }
}

impl PlannedClaim {
    pub fn to_pay(&self) -> Price {
        self.price.less(self.covered)
    }
}

/// The plan with its placements, and with the reasons for unplaced pods and empty pools.
pub(super) fn full_plan(ledger: &Ledger) -> Plan {
    let Problem { snapshot, classes, .. } = ledger.problem;
    let mut pods_by_class: Vec<_> = classes.iter().map(PodClass::pod_indexes).collect();
    let mut plan = placements_only(ledger, |class| pods_by_class[class].next());

    let offers_by_pool = &ledger.problem.offers_by_pool;
    for (class, remaining_pods) in pods_by_class.into_iter().enumerate() {
        if ledger.unplaced[class] == 0 {
            continue;
        }
        let unschedulable::Verdict { why, full_pools } = unschedulable::explain(ledger, class);
        if !classes[class].sample.role.is_only_room() {
            plan.full_pools.extend(full_pools);
        }
        let why = Arc::new(why);
        let names = remaining_pods.map(|pod| snapshot.pods[pod].name.clone());
        plan.unplaced.extend(names.map(|name| (name, why.clone())));
    }
    for (pod, unsupported) in &snapshot.unsupported_pods {
        plan.unplaced.push((pod.clone(), Arc::new(Unschedulable::Refused(unsupported.clone()))));
    }
    plan.unplaced.sort_by(|(a, _), (b, _)| a.cmp(b));

    for (pool, offers) in snapshot.pools.iter().zip(offers_by_pool) {
        if offers.is_empty() {
            let why = unschedulable::pool::apply_requirements(pool).why_empty;
            plan.empty_pools.push((pool.name.clone(), why));
        }
    }
    plan
}

/// A plan with only its claims and placements. `next_pod` hands out the pods of each class.
pub(super) fn placements_only(
    ledger: &Ledger,
    mut next_pod: impl FnMut(PodClassId) -> Option<usize>,
) -> Plan {
    let targets = &ledger.problem.targets;
    // Claims are listed by pool, and the most expensive first within a pool.
    let mut new_nodes: Vec<_> = ledger.new_nodes().collect();
    new_nodes.sort_by_key(|node| {
        let offer = ledger.node(*node).target;
        (targets.offers[offer].pool, Reverse((targets.offers[offer].list_price, offer)))
    });
    let node_count = new_nodes.iter().max().map_or(targets.nodes.len(), |last| last + 1);
    let mut destinations: Vec<_> = (0..node_count).map(PlacedOn::Existing).collect();
    for (claim, node) in new_nodes.iter().enumerate() {
        destinations[*node] = PlacedOn::New(claim);
    }

    let type_count = targets.offers.iter().map(|offer| offer.instance_type_id + 1).max();
    let mut last_listed_for = vec![NodeId::MAX; type_count.unwrap_or(0)];
    let claims = new_nodes.iter().map(|node| claim(ledger, *node, &mut last_listed_for)).collect();
    let mut plan = Plan { claims, ..Plan::default() };
    for placement in &ledger.placements {
        let Some(pod) = next_pod(placement.pod.class) else { continue };
        let destination = destinations[placement.node];
        plan.placements.push((pod, destination));
        if let PlacedOn::New(claim) = destination {
            plan.claims[claim].pods.push(pod);
        }
        let Some(demand) = ledger.problem.classes[placement.pod.class].demand else { continue };
        let devices = &ledger.problem.free.devices;
        let target = ledger.node(placement.node).target;
        if devices.targets_of(demand).guessed.contains(target) {
            plan.guesses.push(pod);
        }
        if let PlacedOn::New(claim) = destination {
            plan.claims[claim].drivers.extend(devices.drivers(demand, target).cloned());
        }
    }
    for claim in &mut plan.claims {
        claim.pods.sort_unstable();
    }
    plan
}

/// The claim for a new node, without its pods yet.
fn claim(ledger: &Ledger, id: NodeId, last_listed_for: &mut [NodeId]) -> PlannedClaim {
    let problem = ledger.problem;
    let node = ledger.node(id);
    let offer = &problem.targets.offers[node.target];
    let template = &problem.targets.templates[offer.template];
    let unmet_min_values = problem.unmet_min_values(node.target, &node.allowed, &node.requests);
    PlannedClaim {
        pool: problem.snapshot.pools[offer.pool].name.clone(),
        blueprint: template.offered.blueprint.clone(),
        offering: OfferingId::of(offer.instance_type, offer.offering),
        reservation: offer.offering.reservation.as_ref().map(|reservation| reservation.id.clone()),
        price: offer.list_price,
        currency: problem.snapshot.currency.clone(),
        price_parts: offer.offering.parts.with_total(offer.list_price),
        covered: offer.draw.map_or(Price(0), |draw| draw.covered),
        vm: offer.instance_type.as_vm(offer.offering),
        labels: problem.targets.prospective_node(node.target).labels(),
        taints: template.taints.clone(),
        pods: Vec::with_capacity(node.pod_count as usize),
        requests: requests_with_daemons(problem, node),
        learned_requests: learned_requests(problem, node),
        allocatable: offer.allocatable().into_owned(),
        drivers: BTreeSet::new(),
        fallbacks: fallbacks(ledger, id, last_listed_for),
        misses_min_values: unmet_min_values.is_some(),
        is_price_overlaid: offer.is_price_overlaid,
        is_capacity_overlaid: !offer.overlay_capacity.is_empty(),
    }
}

/// `last_listed_for` has, for each `instance_type_id`, the last node whose fallbacks name it. That
/// keeps duplicates out without a set for each node.
fn fallbacks(ledger: &Ledger, id: NodeId, last_listed_for: &mut [NodeId]) -> Fallbacks {
    let problem = ledger.problem;
    let targets = &problem.targets;
    let node = ledger.node(id);
    let chosen = &targets.offers[node.target];
    let others = targets
        .offers_in(problem.partition_of(node.target))
        .filter(|other| {
            node.allowed.contains(*other) && fits(&node.requests, problem.free.at(*other))
        })
        .map(|other| &targets.offers[other])
        .filter(|other| other.template == chosen.template);

    let mut fallbacks = Fallbacks::default();
    for offer in [chosen].into_iter().chain(others) {
        let last_node = &mut last_listed_for[offer.instance_type_id];
        if *last_node != id && fallbacks.instance_types.len() < MAX_FALLBACKS {
            *last_node = id;
            fallbacks.instance_types.push(offer.instance_type.name.clone());
        }
        if offer.instance_type_id == chosen.instance_type_id {
            if let Some(zone) = &offer.offering.zone {
                fallbacks.zones.insert(zone.clone());
            }
            fallbacks.capacity_types.insert(offer.offering.capacity_type);
        }
    }
    fallbacks
}

fn learned_requests(problem: &Problem, node: &NodeState) -> LearnedRequests {
    let expected = problem.targets.offers[node.target].expected;
    let mut learned = expected.map(LearnedRequests::from).unwrap_or_default();
    // A taint may keep a DaemonSet off this node, although it ran on the earlier ones.
    learned.daemon_sets.retain(|name, _| {
        let mut daemons = problem.free.daemons.iter();
        daemons.any(|(daemon, runs_on)| daemon.name == *name && runs_on.contains(node.target))
    });
    learned
}

fn requests_with_daemons(problem: &Problem, node: &NodeState) -> Resources {
    let amounts = problem.free.dimensions.iter().zip(&node.requests);
    let mut requests: Resources = amounts
        .filter_map(|(dimension, amount)| match dimension {
            Dimension::Resource(name) if *amount > 0 => Some((name.clone(), Amount(*amount))),
            _ => None,
        })
        .collect();
    for of_daemon in problem.free.daemon_requests(&problem.targets, node.target) {
        requests.add(of_daemon);
    }
    requests.add(problem.targets.offers[node.target].static_pods());
    requests
}
