//! Packs pods one node at a time.
//!
//! The *current group* is the offer group with the fewest offers that still has pods, and the
//! *seed* is its largest pod set. For each node, the packer:
//!
//! 1. prices the resources from the pods that are left;
//! 2. shortlists a few options that hold the seed;
//! 3. samples the pod sets that could share the node;
//! 4. fills each shortlisted option, and keeps the one with the highest *efficiency*, which is the
//!    value of its pods divided by its price.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rustc_hash::FxHashMap;

use super::{
    OfferGroup, PackedNode, PackingItem, PodSetId,
    fill::{Candidate, NodeFill, PerNodeCounts},
    frontier::{self, Frontier, PackingOption},
    lp::{Mix, cheapest_mix},
    pricing::ResourcePricing,
};
use crate::plan::problem::{
    Problem,
    capacity::{POD_SLOTS, ResourceVector, fits},
    quotas::QuotaBalance,
    targets::TargetId,
};

/// A node chooses from this many pod sets of the current group, and from as many again of all the
/// other groups together.
const SAMPLE_SETS: usize = 64;
/// If the sets are small, the sample grows until it holds about this many pods.
const SAMPLE_PODS: f64 = 256.0;
const SHORTLIST_LENGTH: usize = 4;
/// The shortlist's length when repacking, or when many nodes are still to come.
const QUICK_SHORTLIST_LENGTH: usize = 2;
/// With more nodes than this still to come, later ones make up for a hasty choice.
const MANY_NODES: f64 = 250.0;
/// What remains of an option's penalty after each node.
const PENALTY_DECAY: f64 = 0.85;
/// Repeating a node skews the mix of the remaining pods. So one repeat is allowed for every this
/// many nodes that are still to come.
const NODES_PER_REPEAT: f64 = 16.0;
/// A pod set that needs this share of the nodes still to come must be on each of them.
const MANDATORY_URGENCY: f64 = 0.8;
const URGENCY_BIAS: f32 = 0.2;
/// Favouring the current group keeps the pods that can go anywhere for filling gaps.
const CURRENT_GROUP_BIAS: f32 = 0.1;
/// A pod is a *filler* if it costs less than this share of its price here on its own group's nodes.
const FILLER_PRICE_RATIO: f64 = 0.97;
/// A filler only takes the room that no other pod can.
const FILLER_BIAS: f32 = -10.0;

/// What is left to pack of one offer group.
struct Backlog {
    group: usize,
    /// For each of the group's tiers, its options less any that the quotas have ruled out since.
    tiers: Vec<Frontier>,
    /// The options of the highest tier that holds the seed.
    options: Frontier,
    pricing_id: usize,
    /// The sets that have pods left, with the largest pods first.
    pod_sets: Vec<PodSetId>,
    total_requests: Vec<f64>,
}

pub struct Packer<'p, 'a> {
    pub problem: &'p Problem<'a>,
    items: &'p [PackingItem<'p>],
    groups: &'p [OfferGroup],
    pub balance: QuotaBalance,
    /// For each pod set, how many pods are left to pack.
    unpacked: Vec<u32>,
    per_node_counts: PerNodeCounts,
    pub random: ChaCha8Rng,
    /// How far choices may stray from the one that looks best, from 0 to 1.
    pub noise: f32,
    /// The work done so far. One unit is about the cost of looking at one candidate.
    pub work: usize,
}

/// The state of one call to [`Packer::pack`].
struct PackingRun {
    /// These are in descending order of group, so the current group is the last.
    backlogs: Vec<Backlog>,
    /// The sets that allow only so many of their pods on a node.
    limited_sets: Vec<PodSetId>,
    /// The latest mix for each `pricing_id`.
    mixes: FxHashMap<usize, Mix>,
    /// How far each offer lately fell short of its highest possible efficiency. The penalty decays,
    /// so that the offer gets another chance.
    penalties: FxHashMap<TargetId, f64>,
}

/// An option that is worth filling, after the highest efficiency that it could reach.
type Shortlisted<'o> = (f64, &'o PackingOption);

impl<'p, 'a> Packer<'p, 'a> {
    pub fn new(
        problem: &'p Problem<'a>,
        items: &'p [PackingItem<'p>],
        groups: &'p [OfferGroup],
        balance: QuotaBalance,
    ) -> Self {
        Self {
            problem,
            items,
            groups,
            balance,
            unpacked: vec![0; items.len()],
            per_node_counts: PerNodeCounts::new(problem.topology.counters.len()),
            random: ChaCha8Rng::seed_from_u64(0),
            noise: 0.0,
            work: 0,
        }
    }

    #[inline]
    fn group_of(&self, set: PodSetId) -> &'p OfferGroup {
        &self.groups[self.items[set].group]
    }

    fn start(&mut self, pods: &[(PodSetId, u32)]) -> PackingRun {
        let mut sets = Vec::new();
        for &(set, count) in pods {
            if self.unpacked[set] == 0 {
                sets.push(set);
            }
            self.unpacked[set] += count;
        }
        sets.sort_unstable_by_key(|set| self.items[*set].rank);
        let backlogs = sets
            .chunk_by(|a, b| self.items[*a].group == self.items[*b].group)
            .rev()
            .map(|sets| self.backlog(sets))
            .collect();
        sets.retain(|set| self.items[*set].max_per_node.is_some());
        PackingRun {
            backlogs,
            limited_sets: sets,
            mixes: FxHashMap::default(),
            penalties: FxHashMap::default(),
        }
    }

    /// The `sets` must all be of one group.
    fn backlog(&self, sets: &[PodSetId]) -> Backlog {
        let group = self.items[sets[0]].group;
        let mut total_requests = vec![0.0; self.problem.free.dimensions.len()];
        for &set in sets {
            add(&mut total_requests, self.items[set].requests, f64::from(self.unpacked[set]));
        }
        Backlog {
            group,
            tiers: self.groups[group].tiers.iter().map(|(_, options)| options.clone()).collect(),
            options: self.groups[group].tiers[0].1.clone(),
            pricing_id: self.groups[group].pricing_id,
            pod_sets: sets.to_vec(),
            total_requests,
        }
    }

    /// The fewest nodes that the set's per-node rules allow for its remaining pods, or 0 without
    /// any.
    fn min_nodes(&self, set: PodSetId) -> f64 {
        self.items[set].max_per_node.map_or(0.0, |max| f64::from(self.unpacked[set].div_ceil(max)))
    }

    /// Prices the resources by the demand of all groups that share the backlog's `pricing_id`.
    fn pricing(&self, run: &PackingRun, backlog: &Backlog) -> ResourcePricing {
        let id = backlog.pricing_id;
        let mut demand = vec![0.0; backlog.total_requests.len()];
        for other in run.backlogs.iter().filter(|other| other.pricing_id == id) {
            for (sum, amount) in demand.iter_mut().zip(&other.total_requests) {
                *sum += amount.max(0.0);
            }
        }
        let limited = run.limited_sets.iter().filter(|set| self.group_of(**set).pricing_id == id);
        demand.push(limited.map(|set| self.min_nodes(*set)).fold(0.0, f64::max));
        ResourcePricing::new(id, backlog.options.clone(), demand, &self.balance)
    }

    /// A price that packing the pods of `nodes` anew can hardly beat, and what the cover that such a
    /// packing uses is worth.
    pub fn estimate(&mut self, nodes: &[PackedNode], pods: &[(PodSetId, u32)]) -> (f64, f64) {
        let charged = self.balance.clone();
        for node in nodes {
            self.problem.quotas.refund(&mut self.balance, node.offer);
        }
        let run = self.start(pods);
        let by_pricing_id: BTreeMap<_, _> =
            run.backlogs.iter().map(|backlog| (backlog.pricing_id, backlog)).collect();
        let (mut price, mut cover) = (0.0, 0.0);
        for backlog in by_pricing_id.into_values() {
            let pricing = self.pricing(&run, backlog);
            price += pricing.mix.price;
            cover += pricing.cover_value();
        }
        for (set, _) in pods {
            self.unpacked[*set] = 0;
        }
        self.balance = charged;
        (price, cover)
    }

    /// Packs the given number of pods of each set. Pods that no affordable node holds are left out.
    pub fn pack(&mut self, pods: &[(PodSetId, u32)]) -> Vec<PackedNode> {
        let mut run = self.start(pods);
        let mut nodes = Vec::new();
        let quotas = &self.problem.quotas;
        while let Some(current) = run.backlogs.last_mut() {
            let seed = current.pod_sets[0];
            let node = if self.choose_tier(current) { self.best_node(&mut run) } else { None };
            let Some(node) = node else {
                self.remove_pods(&mut run, &[(seed, self.unpacked[seed])]);
                continue;
            };
            for _ in 0..self.copies(&run, &node, seed) {
                if quotas.affords(&self.balance, node.offer) {
                    quotas.charge(&mut self.balance, node.offer);
                    self.remove_pods(&mut run, &node.pods);
                    nodes.push(node.clone());
                }
            }
        }
        nodes
    }

    /// Sets the backlog's options. Returns whether any affordable one holds its seed.
    fn choose_tier(&mut self, backlog: &mut Backlog) -> bool {
        let problem = self.problem;
        let seed = self.items[backlog.pod_sets[0]].requests;
        for (options, (offers, _)) in
            backlog.tiers.iter_mut().zip(&self.groups[backlog.group].tiers)
        {
            // Fewer options would not hold the seed either.
            if !options.iter().any(|option| fits(seed, &option.capacity)) {
                continue;
            }
            if !options.iter().all(|option| problem.quotas.affords(&self.balance, option.offer)) {
                *options = frontier::affordable(problem, offers, &self.balance);
                self.work += offers.bits().count_ones(..) * 4 + problem.targets.offers.len() / 16;
            }
            if options.iter().any(|option| fits(seed, &option.capacity)) {
                backlog.options = options.clone();
                return true;
            }
        }
        false
    }

    /// How many times to use a node. While plenty is left of all its pod sets, the same node would
    /// be chosen again, so copying it saves the work.
    fn copies(&self, run: &PackingRun, node: &PackedNode, seed: PodSetId) -> u32 {
        let possible = node.pods.iter().map(|(set, count)| self.unpacked[*set] / count).min();
        let mix = run.mixes.get(&self.group_of(seed).pricing_id);
        let nodes_to_come = mix.map_or(0.0, |mix| mix.nodes);
        possible.unwrap_or(0).div_ceil(2).min(1 + (nodes_to_come / NODES_PER_REPEAT) as u32)
    }

    fn remove_pods(&mut self, run: &mut PackingRun, pods: &[(PodSetId, u32)]) {
        for &(set, count) in pods {
            let item = &self.items[set];
            self.unpacked[set] -= count;
            let Ok(index) = run.backlogs.binary_search_by(|backlog| item.group.cmp(&backlog.group))
            else {
                continue;
            };
            let backlog = &mut run.backlogs[index];
            add(&mut backlog.total_requests, item.requests, -f64::from(count));
            if self.unpacked[set] > 0 {
                continue;
            }
            let rank_of = |other: &PodSetId| self.items[*other].rank;
            if let Ok(position) = backlog.pod_sets.binary_search_by_key(&item.rank, rank_of) {
                backlog.pod_sets.remove(position);
            }
            if backlog.pod_sets.is_empty() {
                run.backlogs.remove(index);
            }
            if item.max_per_node.is_some() {
                run.limited_sets.retain(|other| *other != set);
            }
        }
    }

    /// The best next node, which holds a pod of the seed. Returns `None` if no option holds one.
    fn best_node(&mut self, run: &mut PackingRun) -> Option<PackedNode> {
        let current = run.backlogs.last()?;
        let pricing = self.pricing(run, current);
        let seed = current.pod_sets[0];
        self.work += pricing.options.len() * 10;
        let seed_requests = self.items[seed].requests;
        let cheapest_for_seed = pricing.cheapest(|option| fits(seed_requests, &option.capacity))?;
        let shortlist = self.shortlist(run, &pricing, seed);
        run.mixes.insert(pricing.id, pricing.mix.clone());
        let sample = self.sample_candidates(run, &shortlist, &pricing.mix);
        // If this could be the last node, it must take this many pods to be so.
        let could_finish = pricing.options.iter().any(|option| pricing.fits_on_one(option));
        let pods_to_finish: Option<u32> = could_finish.then(|| {
            let own = sample.iter().filter(|candidate| !is_filler(candidate));
            own.map(|candidate| candidate.available).sum()
        });

        let mut best: Option<(f64, PackedNode)> = None;
        for (max_efficiency, option) in shortlist {
            if self.noise == 0.0 && best.as_ref().is_some_and(|(best, _)| *best >= max_efficiency) {
                continue;
            }
            let nodes_to_come = (pricing.mix.price + pricing.cover_value()) / pricing.cost(option);
            let candidates = self.candidates_for(&sample, option, seed, nodes_to_come);
            let (mut node, cheapest) = self.fill(&pricing, option, &candidates);
            let cover = pricing.cost(cheapest) - cheapest.price;
            let shortfall = max_efficiency.min(1.0) - (node.value + cover) / pricing.cost(option);
            run.penalties.insert(option.offer, shortfall.max(0.0));
            if let Some(needed) = pods_to_finish
                && node.pods.iter().map(|(_, count)| count).sum::<u32>() >= needed
            {
                // Any other choice ends with one more node, which on average is half empty.
                node.value += pricing.cost(cheapest_for_seed) / 2.0;
            }
            let efficiency = (node.value + cover) / pricing.cost(cheapest);
            if !node.pods.is_empty() && best.as_ref().is_none_or(|(best, _)| efficiency > *best) {
                best = Some((efficiency, node));
            }
        }
        best.map(|(_, node)| node)
    }

    /// The options that hold the seed and are worth filling, the most promising first.
    fn shortlist<'o>(
        &mut self,
        run: &mut PackingRun,
        pricing: &'o ResourcePricing,
        seed: PodSetId,
    ) -> Vec<Shortlisted<'o>> {
        let supplies = pricing.options.iter().zip(&pricing.supplies);
        let efficiencies = supplies.map(|(option, supply)| pricing.max_efficiency(option, supply));
        let mut shortlist: Vec<_> = efficiencies.zip(pricing.options.iter()).collect();
        shortlist.retain(|(_, option)| fits(self.items[seed].requests, &option.capacity));
        let holding_all = pricing.cheapest(|option| {
            fits(self.items[seed].requests, &option.capacity) && pricing.fits_on_one(option)
        });
        if self.noise > 0.0 {
            for (efficiency, _) in &mut shortlist {
                *efficiency *= 1.0 + f64::from(self.noise) * self.random.random_range(-0.15..0.15);
            }
        }
        let expected = |(efficiency, option): &Shortlisted| {
            efficiency - run.penalties.get(&option.offer).unwrap_or(&0.0)
        };
        shortlist.sort_by(|a, b| expected(b).total_cmp(&expected(a)));
        for penalty in run.penalties.values_mut() {
            *penalty *= PENALTY_DECAY;
        }
        let is_quick = self.noise > 0.0 || pricing.mix.nodes > MANY_NODES;
        shortlist.truncate(if is_quick { QUICK_SHORTLIST_LENGTH } else { SHORTLIST_LENGTH });
        // The cheapest option that could take all remaining pods is always tried.
        if let Some(holding_all) = holding_all
            && shortlist.iter().all(|(_, option)| option.offer != holding_all.offer)
        {
            shortlist.push((f64::MAX, holding_all));
        }
        shortlist
    }

    /// A sample of the pod sets, large and small, that could go on one of the shortlisted options.
    fn sample_candidates(
        &mut self,
        run: &mut PackingRun,
        shortlist: &[Shortlisted],
        mix: &Mix,
    ) -> Vec<Candidate> {
        let Some((current, others)) = run.backlogs.split_last() else { return Vec::new() };
        // Another group's pods fall back on a lower weight only when their own turn comes.
        let can_join = |group: usize| {
            let (offers, _) = &self.groups[group].tiers[0];
            group == current.group || shortlist.iter().any(|(_, it)| offers.contains(it.offer))
        };
        let others: Vec<_> =
            others.iter().rev().filter(|other| can_join(other.group)).take(SAMPLE_SETS).collect();

        let mut sets: Vec<_> = evenly_spaced(&current.pod_sets, sample_size(current)).collect();
        for other in &others {
            sets.extend(evenly_spaced(&other.pod_sets, sample_size(other).div_ceil(others.len())));
        }
        // A set that needs at least half of the nodes still to come cannot wait to be sampled.
        let is_urgent = |set: &PodSetId| {
            self.min_nodes(*set) >= mix.nodes / 2.0 && can_join(self.items[*set].group)
        };
        sets.extend(run.limited_sets.iter().copied().filter(is_urgent).take(SAMPLE_SETS * 2));
        sets.sort_unstable_by_key(|set| self.items[*set].rank);
        sets.dedup();

        let missing_mixes: Vec<_> = others
            .iter()
            .filter(|other| !run.mixes.contains_key(&other.pricing_id))
            .map(|other| (other.pricing_id, self.pricing(run, other).mix))
            .collect();
        run.mixes.extend(missing_mixes);

        let candidate = |set: PodSetId| {
            let item = &self.items[set];
            let value_in = |mix: &Mix| -> f64 {
                let priced = item.requests.iter().zip(&mix.unit_prices);
                priced.map(|(amount, price)| *amount as f64 * price).sum()
            };
            let here = value_in(mix);
            let own_mix = run.mixes.get(&self.groups[item.group].pricing_id);
            let elsewhere = own_mix.map_or(here, value_in);
            let bias = if item.group == current.group {
                CURRENT_GROUP_BIAS
            } else if elsewhere < FILLER_PRICE_RATIO * here {
                FILLER_BIAS
            } else {
                0.0
            };
            let jitter = if self.noise > 0.0 {
                self.noise * self.random.random_range(0.0..0.15)
            } else {
                0.0
            };
            Candidate {
                pod_set: set,
                available: self.unpacked[set],
                value: here.min(elsewhere),
                bias: bias + jitter,
                mandatory: 0,
            }
        };
        sets.into_iter().map(candidate).collect()
    }

    /// The sampled candidates that may go on `option`, with the urgent ones favoured.
    /// `nodes_to_come` is how many nodes of this option it would take to hold everything.
    fn candidates_for(
        &self,
        sample: &[Candidate],
        option: &PackingOption,
        seed: PodSetId,
        nodes_to_come: f64,
    ) -> Vec<Candidate> {
        let with_urgency = |candidate: &Candidate| {
            let set = candidate.pod_set;
            let min_nodes = self.min_nodes(set);
            let urgency = min_nodes / nodes_to_come.max(1.0);
            let needs_every_node =
                urgency >= MANDATORY_URGENCY && !is_filler(candidate) && min_nodes > 1.0;
            let mandatory =
                if needs_every_node { self.items[set].max_per_node.unwrap_or(0) } else { 0 };
            Candidate {
                mandatory: mandatory.max(u32::from(set == seed)),
                bias: candidate.bias + URGENCY_BIAS * urgency.min(1.0) as f32,
                ..*candidate
            }
        };
        sample
            .iter()
            .filter(|candidate| self.group_of(candidate.pod_set).offers.contains(option.offer))
            .map(with_urgency)
            .collect()
    }

    /// Fills one node of `option`, and then shrinks it to the cheapest option that holds its pods.
    /// Returns the node and that option.
    fn fill<'o>(
        &mut self,
        pricing: &'o ResourcePricing,
        option: &'o PackingOption,
        candidates: &[Candidate],
    ) -> (PackedNode, &'o PackingOption) {
        let utilization = &pricing.mix.utilization;
        let NodeFill { free, taken, work, .. } =
            NodeFill::run(option, self.items, candidates, utilization, &mut self.per_node_counts);
        self.work += work + candidates.len() * 4 + pricing.options.len() * 6;

        // A node's value is what it takes off the price of the remaining pods. That also shows when
        // it leaves them in a mix that is expensive to hold.
        let mut pods = Vec::new();
        let mut remaining_demand = pricing.demand.clone();
        let mut value = pricing.mix.price;
        for (candidate, count) in candidates.iter().zip(taken) {
            if count == 0 {
                continue;
            }
            let set = candidate.pod_set;
            if self.group_of(set).pricing_id == pricing.id {
                add(&mut remaining_demand, self.items[set].requests, -f64::from(count));
            } else {
                value += candidate.value * f64::from(count);
            }
            pods.push((set, count));
        }
        let min_nodes_row = option.capacity.len();
        remaining_demand[min_nodes_row] -= 1.0;

        let requests: ResourceVector =
            option.capacity.iter().zip(&free).map(|(capacity, free)| capacity - free).collect();
        let is_allowed =
            |offer| pods.iter().all(|(set, _)| self.group_of(*set).offers.contains(offer));
        let cheapest = pricing
            .cheapest(|other| fits(&requests, &other.capacity) && is_allowed(other.offer))
            .unwrap_or(option);
        if let Some((row, amount)) = pricing.cover_row(cheapest) {
            remaining_demand[row] += amount;
        }
        value -= cheapest_mix(&pricing.supplies, &remaining_demand).price;
        (PackedNode { offer: cheapest.offer, pods, value }, cheapest)
    }
}

fn is_filler(candidate: &Candidate) -> bool {
    candidate.bias <= FILLER_BIAS / 2.0
}

fn add(total: &mut [f64], requests: &[i64], times: f64) {
    for (sum, amount) in total.iter_mut().zip(requests) {
        *sum += *amount as f64 * times;
    }
}

/// How many of a backlog's sets to sample. Sets of a pod or two give a poor choice unless there are
/// many of them.
fn sample_size(backlog: &Backlog) -> usize {
    let pods_per_set = backlog.total_requests[POD_SLOTS] / 1000.0 / backlog.pod_sets.len() as f64;
    (SAMPLE_PODS / pods_per_set).max(SAMPLE_SETS as f64) as usize
}

/// Up to `count` evenly spaced sets, starting with the first.
fn evenly_spaced(sets: &[PodSetId], count: usize) -> impl Iterator<Item = PodSetId> {
    let count = count.min(sets.len());
    (0..count).map(move |step| sets[step * (sets.len() - 1) / (count - 1).max(1)])
}
