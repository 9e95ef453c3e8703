//! Vector bin packing with prices: chooses the cheapest new nodes for many pods at once.
//!
//! The bulk search calls [`pack`] after it has pinned each pod to its topology domains. So the
//! packer deals only with requests, quotas and per-node rules. Its result is a proposal, and the
//! ledger checks each placement afterwards.
//!
//! | Module | Job |
//! |---|---|
//! | [`islands`] | Finds the pods that can be packed apart from all others |
//! | [`frontier`] | Reduces a set of offers to the few that are worth considering |
//! | [`pricing`], [`lp`] | Prices each resource, given the pods that are left |
//! | [`greedy`] | Chooses one node after another |
//! | [`fill`] | Chooses the pods for one node |
//! | [`improve`] | Repacks a few nodes at a time, to lower the total price |

mod fill;
mod frontier;
mod greedy;
mod improve;
mod islands;
mod lp;
mod pricing;

use std::{cmp::Reverse, collections::BTreeMap};

pub use frontier::{Frontiers, Launchable};
pub use improve::Effort;
use indexmap::IndexSet;
use karpenter_capi_core::model::price::Price;

use self::{frontier::Frontier, greedy::Packer, pricing::ResourcePricing};
use super::{
    ledger::RelaxedPod,
    problem::{
        Problem,
        capacity::{ResourceVector, dominant_share},
        targets::{TargetId, TargetSet},
        topology::{CountTest, CounterId},
    },
};

/// Each island gets the effort that it would get alone, unless there are more than this many.
const MAX_FULL_EFFORTS: f64 = 20.0;
/// An island that costs less than this share of the average island gets less effort too.
const MIN_FULL_SHARE: f64 = 0.8;

/// A number of equal pods that may all go on the same offers.
pub struct PodSet {
    pub pod: RelaxedPod,
    /// The pods that must share a node with each of the set's pods.
    pub companions: Vec<RelaxedPod>,
    pub count: u32,
    pub offers: TargetSet,
    /// What one pod requests, with its companions.
    pub requests: ResourceVector,
}

/// An index into the pod sets that are being packed, and into their `PackingItem`s.
pub type PodSetId = usize;

/// A node that the packer proposes.
#[derive(Clone)]
pub struct PackedNode {
    pub offer: TargetId,
    /// How many pods of each set the node holds.
    pub pods: Vec<(PodSetId, u32)>,
    /// What the pods would cost in a perfect packing.
    value: f64,
}

/// The offers that one or more pod sets may use. Groups with fewer offers have lower indexes.
struct OfferGroup {
    offers: TargetSet,
    /// The offers of each weight with their options, the highest weight first.
    tiers: Vec<(TargetSet, Frontier)>,
    /// Groups whose options differ only in labels, such as one group for each zone, share this.
    /// Their pods are priced together.
    pricing_id: usize,
}

/// The most pods that a per-node counter may count on a node that holds a certain pod.
struct PerNodeLimit {
    counter: CounterId,
    max: u32,
    /// Whether the counter counts that pod too.
    counts_itself: bool,
}

/// What the packer needs to know about one pod of a [`PodSet`].
struct PackingItem<'p> {
    requests: &'p [i64],
    /// An index into the offer groups.
    group: usize,
    /// The item's position when all are sorted by group, and then from large to small.
    rank: usize,
    /// The per-node counters that the pod adds to.
    counters: Vec<CounterId>,
    limits: Vec<PerNodeLimit>,
    /// How many of these pods can share a node, if their own rules limit that.
    max_per_node: Option<u32>,
}

impl<'p> PackingItem<'p> {
    fn new(
        problem: &Problem,
        PodSet { pod, companions, requests, .. }: &'p PodSet,
        group: usize,
    ) -> Self {
        let topology = &problem.topology;
        let pods = || companions.iter().chain([pod]);
        let all_counters = pods().flat_map(|pod| &problem.classes[pod.class].counters);
        let counters: Vec<_> =
            all_counters.copied().filter(|counter| topology.is_per_node(*counter)).collect();
        let mut limits = Vec::new();
        for rule in pods().flat_map(|pod| &pod.constraints(problem).rules) {
            if !topology.is_per_node(rule.counter) {
                continue;
            }
            let max_before = match rule.test {
                CountTest::Skew { max_excess, .. } => max_excess,
                CountTest::Zero => 0,
                // Only a companion has an affinity, and the set's own pod meets it.
                CountTest::AtLeastOne { .. } => continue,
            };
            let counts_itself = counters.contains(&rule.counter);
            let max = max_before.saturating_add(counts_itself.into());
            limits.push(PerNodeLimit { counter: rule.counter, max, counts_itself });
        }
        let max_per_node =
            limits.iter().filter(|limit| limit.counts_itself).map(|limit| limit.max).min();
        Self { requests, group, rank: 0, counters, limits, max_per_node }
    }
}

/// A price that no packing of `requests` onto `offers` can beat. It allows fractions of nodes, and
/// ignores rules and quotas.
pub fn price_lower_bound(problem: &Problem, offers: &TargetSet, requests: &[i64]) -> f64 {
    let mut frontiers = Frontiers::new(problem, problem.quotas.unlimited());
    let min_nodes = 0.0;
    let demand = requests.iter().map(|amount| *amount as f64).chain([min_nodes]).collect();
    ResourcePricing::new(0, frontiers.of(offers), demand, &frontiers.balance).mix.price
}

/// Proposes nodes for the pods. Pods that no affordable node holds are left out.
pub fn pack(
    problem: &Problem,
    pod_sets: &[PodSet],
    frontiers: &mut Frontiers,
    effort: Effort,
    ceiling: Price,
) -> Vec<PackedNode> {
    let mut offer_sets: IndexSet<_> = pod_sets.iter().map(|set| &set.offers).collect();
    offer_sets.sort_by_cached_key(|offers| offers.bits().count_ones(..));
    let islands = islands::of(problem, offer_sets.iter().copied());

    let mut pricing_ids = IndexSet::new();
    let mut groups = Vec::with_capacity(offer_sets.len());
    for (&offers, island) in offer_sets.iter().zip(&islands) {
        let tiers = frontiers.tiers(offers);
        let tiers: Vec<_> =
            tiers.iter().map(|it| (it.own.clone(), frontiers.of(&it.own))).collect();
        let prices_and_capacities: Vec<_> = tiers[0]
            .1
            .iter()
            .map(|option| (problem.price(option.offer), option.capacity.clone()))
            .collect();
        let (pricing_id, _) = pricing_ids.insert_full((island, prices_and_capacities));
        groups.push(OfferGroup { offers: offers.clone(), tiers, pricing_id });
    }

    let group_of = |set: &PodSet| offer_sets.get_index_of(&set.offers).unwrap_or(0);
    let mut items: Vec<_> =
        pod_sets.iter().map(|set| PackingItem::new(problem, set, group_of(set))).collect();
    assign_ranks(&mut items, &groups);

    let mut counts_by_island = BTreeMap::<_, Vec<_>>::new();
    for (id, (set, item)) in pod_sets.iter().zip(&items).enumerate() {
        counts_by_island.entry(islands[item.group]).or_default().push((id, set.count));
    }
    let mut packer = Packer::new(problem, &items, &groups, frontiers.balance.clone());
    let drafts: Vec<_> = counts_by_island.values().map(|counts| packer.pack(counts)).collect();
    let price = |nodes: &[PackedNode]| -> f64 {
        nodes.iter().map(|node| problem.price(node.offer).per_hour()).sum()
    };
    let total: f64 = drafts.iter().map(|nodes| price(nodes)).sum();
    let islands = drafts.len() as f64;
    let mut balance = packer.balance;
    let mut packed = Vec::new();
    for draft in drafts {
        // An island with little of the price has little to gain.
        let importance = (price(&draft) / total * islands / MIN_FULL_SHARE).min(1.0);
        let work_share = importance * (MAX_FULL_EFFORTS / islands).min(1.0);
        let mut packer = Packer::new(problem, &items, &groups, balance.clone());
        for node in &draft {
            problem.quotas.refund(&mut balance, node.offer);
        }
        for node in improve::improve(&mut packer, draft, effort, work_share, ceiling) {
            problem.quotas.charge(&mut balance, node.offer);
            packed.push(node);
        }
    }
    packed
}

fn assign_ranks(items: &mut [PackingItem], groups: &[OfferGroup]) {
    // A pod's size is its share of the group's median option.
    let size = |item: &PackingItem| {
        let (_, options) = &groups[item.group].tiers[0];
        let median = options.get(options.len() / 2);
        median.map_or(0.0, |median| dominant_share(item.requests, &median.capacity))
    };
    let mut ranking: Vec<_> = (0..items.len()).collect();
    // Floats that are not negative sort like their bits.
    ranking.sort_by_cached_key(|set| (items[*set].group, Reverse(size(&items[*set]).to_bits())));
    for (rank, set) in ranking.into_iter().enumerate() {
        items[set].rank = rank;
    }
}
