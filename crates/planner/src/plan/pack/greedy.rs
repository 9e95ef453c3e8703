//! Node by node: price the resources, fill a few promising kinds, and keep the best value for money.

use rand::RngExt;
use rand_chacha::ChaCha8Rng;
use rustc_hash::FxHashMap;

use super::{
    Class, Item, Load,
    fill::{Candidate, Filling, HostCounts},
    frontier::{self, Frontier, Kind},
    lp::{Mix, cheapest_mix},
    market::Market,
};
use crate::plan::problem::{
    Problem,
    rooms::{Balance, POD_SLOTS, Vector, fits},
};

/// How many lots, or else pods, one node chooses from: of the focus class, and again of all others together.
const WINDOW: usize = 64;
const WINDOW_PODS: f64 = 256.0;
const KINDS_TRIED: usize = 4;
/// With this many nodes to come, later ones make up for a hasty choice.
const FAR_FROM_THE_END: f64 = 250.0;
/// What is left of a kind's shortfall after each node.
const FORGETTING: f64 = 0.85;
/// Repeating a node skews the mix of the rest, so it is done only while many nodes are still to come.
const NODES_PER_REPEAT: f64 = 16.0;
/// A lot that needs this share of the nodes still to come must be on each of them.
const URGENT: f64 = 0.8;
const URGENCY_BIAS: f32 = 0.2;
/// Keeps pods that could go anywhere for the gaps of those that cannot.
const FOCUS_BIAS: f32 = 0.1;
/// A pod that is cheaper elsewhere only fills what nothing else can.
const OUTSIDER_BIAS: f32 = -10.0;

/// What is left to pack of one class.
struct Stock {
    class: usize,
    kinds: Frontier,
    family: usize,
    /// Largest first.
    lots: Vec<usize>,
    total: Vec<f64>,
}

pub struct Packer<'p, 'a> {
    pub problem: &'p Problem<'a>,
    pub items: &'p [Item<'p>],
    classes: &'p [Class],
    pub balance: Balance,
    left: Vec<u32>,
    hosts: HostCounts,
    pub random: ChaCha8Rng,
    /// How far choices may stray from the best-looking, from 0 to 1.
    pub noise: f32,
    pub effort: usize,
}

/// The state of one call to `pack`.
struct Run {
    /// The most confined class last: it is packed first.
    stocks: Vec<Stock>,
    /// Lots that allow only so many pods per node.
    capped: Vec<usize>,
    mixes: FxHashMap<usize, Mix>,
    /// By offer: how far it lately fell short of its promise. Fading, so that it gets another chance.
    shortfalls: FxHashMap<usize, f64>,
}

impl<'p, 'a> Packer<'p, 'a> {
    pub fn new(
        problem: &'p Problem<'a>,
        items: &'p [Item<'p>],
        classes: &'p [Class],
        balance: Balance,
    ) -> Self {
        let (left, hosts) = (vec![0; items.len()], HostCounts::new(problem.topology.tallies.len()));
        let random = rand::SeedableRng::seed_from_u64(0);
        Self { problem, items, classes, balance, left, hosts, random, noise: 0.0, effort: 0 }
    }

    fn start(&mut self, wanted: &[(usize, u32)]) -> Run {
        let mut lots = Vec::new();
        for (lot, count) in wanted {
            lots.extend((self.left[*lot] == 0).then_some(*lot));
            self.left[*lot] += count;
        }
        lots.sort_unstable_by_key(|lot| self.items[*lot].order);
        let stock = |lots: &[usize]| {
            let class = self.items[lots[0]].class;
            let mut total = vec![0.0; self.problem.rooms.dimensions.len()];
            lots.iter().for_each(|lot| {
                add(&mut total, self.items[*lot].demand, f64::from(self.left[*lot]))
            });
            Stock {
                class,
                kinds: self.classes[class].kinds.clone(),
                family: self.classes[class].family,
                lots: lots.to_vec(),
                total,
            }
        };
        let stocks = lots
            .chunk_by(|a, b| self.items[*a].class == self.items[*b].class)
            .rev()
            .map(stock)
            .collect();
        lots.retain(|lot| self.items[*lot].most_per_node.is_some());
        Run { stocks, capped: lots, mixes: FxHashMap::default(), shortfalls: FxHashMap::default() }
    }

    fn nodes_needed(&self, lot: usize) -> f64 {
        self.items[lot].most_per_node.map_or(0.0, |most| f64::from(self.left[lot].div_ceil(most)))
    }

    /// The demand of all classes that choose from the same kinds as `stock`, with the nodes that they need at least.
    fn family_demand(&self, run: &Run, stock: &Stock) -> Vec<f64> {
        let mut demand = vec![0.0; stock.total.len()];
        for relative in run.stocks.iter().filter(|other| other.family == stock.family) {
            demand
                .iter_mut()
                .zip(&relative.total)
                .for_each(|(sum, amount)| *sum += amount.max(0.0));
        }
        let related = run
            .capped
            .iter()
            .filter(|lot| self.classes[self.items[**lot].class].family == stock.family);
        demand.push(related.map(|lot| self.nodes_needed(*lot)).fold(0.0, f64::max));
        demand
    }

    fn market(&self, run: &Run, stock: &Stock) -> Market {
        Market::new(stock.family, stock.kinds.clone(), self.family_demand(run, stock))
    }

    /// A price that packing `wanted` can hardly beat.
    pub fn estimate(&mut self, wanted: &[(usize, u32)]) -> f64 {
        let run = self.start(wanted);
        let prices: FxHashMap<_, _> =
            run.stocks.iter().map(|stock| (stock.family, stock)).collect();
        let mut prices: Vec<_> =
            prices.into_values().map(|stock| self.market(&run, stock).mix.price).collect();
        prices.sort_by(f64::total_cmp);
        wanted.iter().for_each(|(lot, _)| self.left[*lot] = 0);
        prices.iter().sum()
    }

    /// Pods that no affordable node holds are left out.
    pub fn pack(&mut self, wanted: &[(usize, u32)]) -> Vec<Load> {
        let (mut run, mut loads) = (self.start(wanted), Vec::new());
        let quotas = &self.problem.quotas;
        while let Some(focus) = run.stocks.last_mut() {
            if !focus.kinds.iter().all(|kind| quotas.affords(&self.balance, kind.offer)) {
                focus.kinds = frontier::affordable(
                    self.problem,
                    &self.classes[focus.class].offers,
                    &self.balance,
                );
                self.effort += self.problem.places.offers.len() * 4;
            }
            let seed = focus.lots[0];
            let Some(load) = self.best_load(&mut run) else {
                self.remove(&mut run, &[(seed, self.left[seed])]);
                continue;
            };
            // While plenty is left of all its lots, the same node would be chosen again.
            let repeats = load
                .lots
                .iter()
                .map(|(lot, count)| self.left[*lot] / count)
                .min()
                .unwrap_or(0)
                .div_ceil(2);
            let nodes_to_come = run
                .mixes
                .get(&self.classes[self.items[seed].class].family)
                .map_or(0.0, |mix| mix.nodes);
            for _ in 0..repeats.min(1 + (nodes_to_come / NODES_PER_REPEAT) as u32) {
                if quotas.affords(&self.balance, load.offer) {
                    quotas.charge(&mut self.balance, load.offer);
                    self.remove(&mut run, &load.lots);
                    loads.push(load.clone());
                }
            }
        }
        loads
    }

    fn remove(&mut self, run: &mut Run, taken: &[(usize, u32)]) {
        for (lot, count) in taken {
            let item = &self.items[*lot];
            self.left[*lot] -= count;
            let Ok(at) = run.stocks.binary_search_by(|stock| item.class.cmp(&stock.class)) else {
                continue;
            };
            let stock = &mut run.stocks[at];
            add(&mut stock.total, item.demand, -f64::from(*count));
            if self.left[*lot] == 0 {
                let position =
                    stock.lots.binary_search_by_key(&item.order, |lot| self.items[*lot].order);
                position.into_iter().for_each(|position| _ = stock.lots.remove(position));
                if stock.lots.is_empty() {
                    run.stocks.remove(at);
                }
                if item.most_per_node.is_some() {
                    run.capped.retain(|capped| capped != lot);
                }
            }
        }
    }

    /// The kinds that hold the seed and are worth filling, each with the value per dollar that it promises.
    fn shortlist<'k>(
        &mut self,
        run: &mut Run,
        market: &'k Market,
        seed: usize,
    ) -> Vec<(f64, &'k Kind)> {
        let mut promising: Vec<_> =
            market.supplies.iter().map(|it| market.promise(it)).zip(market.kinds.iter()).collect();
        promising.retain(|(_, kind)| fits(self.items[seed].demand, &kind.room));
        let for_all =
            promising.iter().map(|(_, kind)| *kind).find(|kind| market.is_covered_by(kind));
        for (promise, _) in promising.iter_mut().filter(|_| self.noise > 0.0) {
            *promise *= 1.0 + f64::from(self.noise) * self.random.random_range(-0.15..0.15);
        }
        let outlook = |(promise, kind): &(f64, &Kind)| {
            promise - run.shortfalls.get(&kind.offer).unwrap_or(&0.0)
        };
        promising.sort_by(|a, b| outlook(b).total_cmp(&outlook(a)));
        run.shortfalls.values_mut().for_each(|shortfall| *shortfall *= FORGETTING);
        promising.truncate(if self.noise > 0.0 || market.mix.nodes > FAR_FROM_THE_END {
            2
        } else {
            KINDS_TRIED
        });
        let is_missing =
            |wanted: &&Kind| promising.iter().all(|(_, kind)| kind.offer != wanted.offer);
        promising.extend(for_all.filter(is_missing).map(|kind| (f64::MAX, kind)));
        promising
    }

    /// Fills one node of `kind`, and returns it with the cheapest kind that holds what went in.
    fn fill<'k>(
        &mut self,
        market: &'k Market,
        kind: &'k Kind,
        candidates: &[Candidate],
    ) -> (Load, &'k Kind) {
        let filling =
            Filling::of(kind, self.items, candidates, &market.mix.utilization, &mut self.hosts);
        self.effort += filling.effort + candidates.len() * 4 + market.kinds.len() * 6;
        // A node is worth what it takes off the price of the rest. That also shows when it skews their mix.
        let (mut lots, mut rest, mut worth) = (Vec::new(), market.demand.clone(), market.mix.price);
        for (candidate, count) in
            candidates.iter().zip(filling.taken).filter(|(_, count)| *count > 0)
        {
            let item = &self.items[candidate.lot];
            if self.classes[item.class].family == market.family {
                add(&mut rest, item.demand, -f64::from(count));
            } else {
                worth += candidate.worth * f64::from(count);
            }
            lots.push((candidate.lot, count));
        }
        rest[kind.room.len()] -= 1.0;
        worth -= cheapest_mix(&market.supplies, &rest).price;
        let load: Vector =
            kind.room.iter().zip(&filling.free).map(|(room, free)| room - free).collect();
        let is_allowed = |offer| {
            lots.iter().all(|(lot, _)| self.classes[self.items[*lot].class].offers.contains(offer))
        };
        let cheapest = market
            .kinds
            .iter()
            .find(|it| fits(&load, &it.room) && is_allowed(it.offer))
            .unwrap_or(kind);
        (Load { offer: cheapest.offer, lots, worth }, cheapest)
    }

    /// The best next node. It holds a pod of the focus class's largest lot, the seed.
    fn best_load(&mut self, run: &mut Run) -> Option<Load> {
        let focus = run.stocks.last()?;
        let (market, seed) = (self.market(run, focus), focus.lots[0]);
        self.effort += market.kinds.len() * 10;
        let smallest =
            market.kinds.iter().find(|kind| fits(self.items[seed].demand, &kind.room))?;
        let promising = self.shortlist(run, &market, seed);
        run.mixes.insert(market.family, market.mix.clone());
        let window = self.window(run, &promising, &market.mix);
        let peers = window.iter().filter(|candidate| !is_outsider(candidate));
        let last_pods = market
            .kinds
            .iter()
            .any(|it| market.is_covered_by(it))
            .then(|| peers.map(|it| it.available).sum());

        let mut best: Option<(f64, Load)> = None;
        for (promise, kind) in promising {
            if self.noise == 0.0 && best.as_ref().is_some_and(|(value, _)| *value >= promise) {
                continue;
            }
            let (mut load, shrunk) = self.fill(
                &market,
                kind,
                &self.candidates(&window, kind, seed, market.mix.price / kind.price),
            );
            run.shortfalls
                .insert(kind.offer, (promise.min(1.0) - load.worth / kind.price).max(0.0));
            if last_pods.is_some_and(|last: u32| {
                load.lots.iter().map(|(_, count)| count).sum::<u32>() >= last
            }) {
                // Any other choice ends with one more node, on average half empty.
                load.worth += smallest.price / 2.0;
            }
            let value = load.worth / shrunk.price;
            if !load.lots.is_empty() && best.as_ref().is_none_or(|(held, _)| value > *held) {
                best = Some((value, load));
            }
        }
        best.map(|(_, load)| load)
    }

    /// A sample of the lots that could share one of the `kinds` with the focus class, large and small.
    fn window(&mut self, run: &mut Run, kinds: &[(f64, &Kind)], mix: &Mix) -> Vec<Candidate> {
        let reaches = |class: usize| {
            kinds.iter().any(|(_, kind)| self.classes[class].offers.contains(kind.offer))
        };
        let Some((focus, others)) = run.stocks.split_last() else { return Vec::new() };
        let others: Vec<_> =
            others.iter().rev().filter(|stock| reaches(stock.class)).take(WINDOW).collect();
        // Lots of a pod or two make a poor choice unless there are many of them.
        let breadth = |stock: &Stock| {
            let pods_per_lot = stock.total[POD_SLOTS] / 1000.0 / stock.lots.len() as f64;
            (WINDOW_PODS / pods_per_lot).max(WINDOW as f64) as usize
        };
        let mut lots: Vec<_> = sample(&focus.lots, breadth(focus)).collect();
        lots.extend(
            others
                .iter()
                .flat_map(|stock| sample(&stock.lots, breadth(stock).div_ceil(others.len()))),
        );
        let is_pressing = |lot: &usize| {
            self.nodes_needed(*lot) >= mix.nodes / 2.0 && reaches(self.items[*lot].class)
        };
        lots.extend(run.capped.iter().copied().filter(is_pressing).take(WINDOW * 2));
        lots.sort_unstable_by_key(|lot| self.items[*lot].order);
        lots.dedup();
        let unpriced = others.iter().filter(|stock| !run.mixes.contains_key(&stock.family));
        let mixes: Vec<_> =
            unpriced.map(|stock| (stock.family, self.market(run, stock).mix)).collect();
        run.mixes.extend(mixes);

        let candidate = |lot: usize| {
            let item = &self.items[lot];
            let worth_in = |mix: &Mix| {
                item.demand
                    .iter()
                    .zip(&mix.unit_prices)
                    .map(|(amount, price)| *amount as f64 * price)
                    .sum()
            };
            let here: f64 = worth_in(mix);
            let elsewhere = run.mixes.get(&self.classes[item.class].family).map_or(here, worth_in);
            let bias = match () {
                () if item.class == focus.class => FOCUS_BIAS,
                () if elsewhere < 0.97 * here => OUTSIDER_BIAS,
                () => 0.0,
            };
            let jitter = if self.noise > 0.0 {
                self.noise * self.random.random_range(0.0..0.15)
            } else {
                0.0
            };
            Candidate {
                lot,
                available: self.left[lot],
                worth: here.min(elsewhere),
                bias: bias + jitter,
                due: 0,
            }
        };
        lots.into_iter().map(candidate).collect()
    }

    /// `nodes_to_come` is how many of this kind it would take to hold everything.
    fn candidates(
        &self,
        window: &[Candidate],
        kind: &Kind,
        seed: usize,
        nodes_to_come: f64,
    ) -> Vec<Candidate> {
        let usable = window
            .iter()
            .filter(|it| self.classes[self.items[it.lot].class].offers.contains(kind.offer));
        let urged = usable.map(|candidate| {
            let urgency = self.nodes_needed(candidate.lot) / nodes_to_come.max(1.0);
            let is_due = urgency >= URGENT
                && !is_outsider(candidate)
                && self.nodes_needed(candidate.lot) > 1.0;
            let due = self.items[candidate.lot].most_per_node.filter(|_| is_due).unwrap_or(0);
            Candidate {
                due: due.max(u32::from(candidate.lot == seed)),
                bias: candidate.bias + URGENCY_BIAS * urgency.min(1.0) as f32,
                ..*candidate
            }
        });
        urged.collect()
    }
}

fn is_outsider(candidate: &Candidate) -> bool {
    candidate.bias <= OUTSIDER_BIAS / 2.0
}

fn add(total: &mut [f64], demand: &[i64], times: f64) {
    total.iter_mut().zip(demand).for_each(|(sum, amount)| *sum += *amount as f64 * times);
}

/// Up to `count` evenly spaced entries, the first among them.
fn sample(lots: &[usize], count: usize) -> impl Iterator<Item = usize> {
    let count = count.min(lots.len());
    (0..count).map(move |at| lots[at * (lots.len() - 1) / (count - 1).max(1)])
}
