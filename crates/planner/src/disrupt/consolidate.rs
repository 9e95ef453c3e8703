//! Replacing N nodes with M cheaper ones, where M may be none. The move that saves most per evicted pod wins.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use karpenter_capi_core::{
    api::{catalog::CapacityType, node_pool::ConsolidationPolicy},
    model::{brief_list, keys, names::PoolName, price::Price},
    state::pools::capacity_type,
};

use super::{
    Move, Reason,
    candidates::{Candidate, PoolTotal},
    simulation::{BlockedCandidate, DisruptionSimulation, SimulationResult, take_budget},
    thresholds::MinimumSaving,
};
use crate::plan::{Effort, Floor, Relocation, Relocator};

/// Every pair of this many of the most promising nodes is tried.
const PAIRED: usize = 6;
const PREFIXES: [usize; 7] = [3, 4, 6, 8, 12, 16, 32];
const MIN_BALANCED_SCORE: f64 = 0.5;
/// With fewer cheaper sizes to choose from, spot nodes would chase the cheapest, which is the first to be taken away.
const MIN_SPOT_SIZES: usize = 15;

/// How far above its floor a pool may be and count as close to it.
const TOLERATED_WASTE: f64 = 0.07;

/// The last few percent take the most evictions, and kube-scheduler's placing is likely to give them back.
fn is_tight(price: Price, Floor { fractional, rounding }: Floor) -> bool {
    let tolerated = fractional * TOLERATED_WASTE;
    price.per_hour() <= fractional + tolerated + rounding.min(tolerated)
}

/// A move's share of a pool's price, over its share of the pool's disruption.
pub struct Score {
    pub pool: PoolName,
    pub value: f64,
}

impl Score {
    pub fn passes(&self) -> bool {
        self.value >= MIN_BALANCED_SCORE
    }
}

struct Worthwhile<'p, 'a, 'c> {
    nodes: Vec<&'c Candidate>,
    relocation: Relocation<'p, 'a>,
    saving: Price,
}

impl Worthwhile<'_, '_, '_> {
    fn rate(&self) -> f64 {
        self.saving.per_hour() / self.nodes.iter().map(|node| node.disruption_cost()).sum::<f64>()
    }

    fn into_move(self) -> Move {
        Move {
            reason: Reason::Underutilized,
            nodes: self.nodes.into_iter().cloned().collect(),
            plan: self.relocation.plan(),
        }
    }
}

struct Scales<'d, 'p, 'a> {
    simulation: &'d DisruptionSimulation,
    relocator: Relocator<'p, 'a>,
    /// The pools that are close to their floor.
    tight: BTreeSet<PoolName>,
    /// Those that `Balanced` pools have given.
    scores: RefCell<Vec<Score>>,
}

impl<'d, 'p, 'a> Scales<'d, 'p, 'a> {
    fn new(simulation: &'d DisruptionSimulation, relocator: &Relocator<'p, 'a>) -> Self {
        let by_default = simulation
            .census
            .candidates
            .iter()
            .filter(|node| node.minimum_saving == Some(MinimumSaving::Default));
        let mut tight: BTreeSet<_> = by_default.map(Candidate::pool_name).collect();
        tight.retain(|pool| {
            simulation
                .census
                .totals
                .get(pool)
                .zip(relocator.floor(pool))
                .is_some_and(|(total, floor)| is_tight(total.price, floor))
        });
        Self {
            simulation,
            relocator: DisruptionSimulation::avoiding(
                relocator,
                &simulation.census.within_consolidate_after,
            ),
            tight,
            scores: RefCell::default(),
        }
    }

    fn within_budgets<'c>(
        &self,
        nodes: impl IntoIterator<Item = &'c Candidate>,
    ) -> Vec<&'c Candidate> {
        let mut allowances = self.simulation.allowances.clone();
        nodes
            .into_iter()
            .filter(|node| take_budget(&mut allowances, node, Reason::Underutilized))
            .collect()
    }

    fn weigh<'c>(
        &self,
        nodes: &[&'c Candidate],
        effort: Effort,
    ) -> Result<Worthwhile<'p, 'a, 'c>, String> {
        if self.within_budgets(nodes.iter().copied()).len() < nodes.len() {
            return Err("spec.disruption.budgets has no room for it now".into());
        }
        nodes.iter().try_for_each(|node| self.simulation.check_unawaited(&self.relocator, node))?;
        let before: Price = nodes.iter().map(|node| node.price).sum();
        let least = nodes
            .iter()
            .filter_map(|node| Some(node.minimum_saving?.of(before)))
            .max()
            .unwrap_or_default();
        let ceiling = Price(before.0 - least.0 + 1);
        let relocation = self
            .relocator
            .relocate(&self.simulation.vacating(nodes), effort, ceiling)
            .map_err(|it| it.to_string())?;
        let saving = Price(before.0 - relocation.price().0);
        let sizes = || brief_list(relocation.launches().map(|(size, _)| &size.name));
        if saving.0 <= 0 && relocation.launches().next().is_some() {
            let (before, after) = (before.per_hour(), relocation.price().per_hour());
            return Err(format!(
                "it costs {before:.3} per hour, and its cheapest replacement ({}) {after:.3}",
                sizes()
            ));
        }
        if saving < least {
            let (saving, least) = (saving.per_hour(), least.per_hour());
            return Err(format!(
                "a move would save {saving:.3} per hour, below the minimum of {least:.3} ({})",
                keys::MINIMUM_SAVING
            ));
        }
        let found = Worthwhile { nodes: nodes.to_vec(), relocation, saving };
        check_not_idle(&found)
            .and_then(|()| self.check_spot(&found))
            .and_then(|()| self.check_balance(&found, before))
            .map(|()| found)
    }

    fn check_spot(
        &self,
        Worthwhile { nodes, relocation, saving }: &Worthwhile,
    ) -> Result<(), String> {
        let is_spot_to_spot =
            nodes.iter().all(|node| capacity_type(&node.claim) == CapacityType::Spot)
                && relocation
                    .launches()
                    .any(|(_, offering)| offering.capacity_type == CapacityType::Spot);
        let gain = format!("cheaper spot capacity would save {:.3} per hour", saving.per_hour());
        match is_spot_to_spot.then(|| relocation.fewest_spot_sizes(*saving)) {
            Some(_) if !self.simulation.snapshot.policy.gates.spot_to_spot_consolidation => {
                Err(format!("{gain}, but the feature gate SpotToSpotConsolidation is off"))
            }
            Some(sizes) if nodes.len() == 1 && sizes < MIN_SPOT_SIZES => Err(format!(
                "{gain}, but that needs {MIN_SPOT_SIZES} cheaper sizes to choose from, and there are {sizes}"
            )),
            _ => Ok(()),
        }
    }

    /// The saving is shared out by price. Each `Balanced` or tight pool weighs its share against the disruption it bears.
    fn check_balance(&self, found: &Worthwhile, before: Price) -> Result<(), String> {
        let is_balanced = |node: &Candidate| {
            node.pool().is_some_and(|pool| {
                pool.spec.disruption.consolidation_policy == ConsolidationPolicy::Balanced
            })
        };
        let mut parts = BTreeMap::<PoolName, PoolTotal>::new();
        for node in found
            .nodes
            .iter()
            .filter(|node| is_balanced(node) || self.tight.contains(&node.pool_name()))
        {
            let part = parts.entry(node.pool_name()).or_default();
            (part.price, part.disruption_cost) =
                (part.price + node.price, part.disruption_cost + node.disruption_cost());
        }
        parts.into_iter().try_for_each(|(pool, part)| {
            let total = self.simulation.census.totals.get(&pool).copied().unwrap_or(part);
            let share = |part: Price, whole: Price| part.0 as f64 / whole.0.max(1) as f64;
            let score = share(found.saving, total.price) * share(part.price, before) * total.disruption_cost / part.disruption_cost;
            if found.nodes.iter().any(|node| is_balanced(node) && node.pool_name() == pool) {
                self.scores.borrow_mut().push(Score { pool: pool.clone(), value: score });
            }
            (score >= MIN_BALANCED_SCORE).then_some(()).ok_or_else(|| {
                let saving = found.saving.per_hour();
                let judge = if self.tight.contains(&pool) { "a pool this close to its lowest possible price" } else { "the policy Balanced" };
                format!("saving {saving:.3} per hour scores {score:.2} against the pods that move, and {judge} needs {MIN_BALANCED_SCORE}")
            })
        })
    }

    /// Adds further moves that work alone, while they keep at least half of their saving.
    fn extend<'c>(
        &self,
        mut best: Worthwhile<'p, 'a, 'c>,
        singles: &[(&'c Candidate, Price)],
    ) -> Worthwhile<'p, 'a, 'c> {
        let is_taken = |node: &Candidate| best.nodes.iter().any(|taken| std::ptr::eq(*taken, node));
        let others: Vec<_> = singles.iter().filter(|(node, _)| !is_taken(node)).collect();
        let (mut rest, mut stride, mut failures) = (&others[..], 1, 0);
        while !rest.is_empty() && failures < 3 {
            let (more, later) = rest.split_at(stride.min(rest.len()));
            let nodes: Vec<_> =
                best.nodes.iter().copied().chain(more.iter().map(|(node, _)| *node)).collect();
            let wanted = best.saving.0 + more.iter().map(|(_, saving)| saving.0).sum::<i64>() / 2;
            match self.weigh(&nodes, Effort::Quick).ok().filter(|joint| joint.saving.0 >= wanted) {
                Some(joint) => (best, rest, stride) = (joint, later, stride * 2),
                None if stride > 1 => stride = 1,
                None => (rest, failures) = (later, failures + 1),
            }
        }
        best
    }
}

/// Replacing several nodes with one like them evicts that one's pods for nothing.
fn check_not_idle(Worthwhile { nodes, relocation, .. }: &Worthwhile) -> Result<(), String> {
    let [(size, offering)] = relocation.launches().collect::<Vec<_>>()[..] else { return Ok(()) };
    let is_same = |node: &&Candidate| {
        node.claim.metadata.labels.get(keys::INSTANCE_TYPE) == Some(&size.name)
            && node.price <= relocation.price()
            && capacity_type(&node.claim) == offering.capacity_type
    };
    if nodes.iter().any(is_same) {
        Err(format!("the replacement would be another {}", size.name))
    } else {
        Ok(())
    }
}

pub(super) fn search(
    simulation: &DisruptionSimulation,
    relocator: &Relocator,
    result: &mut SimulationResult,
) {
    let mut nodes: Vec<_> =
        simulation.census.candidates.iter().filter(|node| node.minimum_saving.is_some()).collect();
    nodes.sort_by(|a, b| b.promise().total_cmp(&a.promise()));
    let scales = Scales::new(simulation, relocator);
    let (mut best, mut singles, mut refusals) = (None::<Worthwhile>, Vec::new(), Vec::new());
    let mut consider = |found| match &best {
        Some(held) if held.rate() >= Worthwhile::rate(&found) => {}
        _ => best = Some(found),
    };
    for node in &nodes {
        match scales.weigh(&[node], Effort::Quick) {
            Ok(found) => {
                singles.push((found.rate(), (*node, found.saving)));
                consider(found);
            }
            Err(why) => refusals.push(BlockedCandidate {
                node: (*node).clone(),
                reason: Reason::Underutilized,
                why,
            }),
        }
    }

    nodes.retain(|node| simulation.check_unawaited(relocator, node).is_ok());
    let (few, most) =
        (&nodes[..nodes.len().min(PAIRED)], scales.within_budgets(nodes.iter().copied()));
    let pairs = few
        .iter()
        .enumerate()
        .flat_map(|(at, first)| few[at + 1..].iter().map(|second| vec![*first, *second]));
    let mut lengths = PREFIXES.map(|length| length.min(most.len())).to_vec();
    lengths.dedup();
    let prefixes =
        lengths.into_iter().filter(|length| *length > 2).map(|length| most[..length].to_vec());
    pairs.chain(prefixes).flat_map(|set| scales.weigh(&set, Effort::Quick)).for_each(consider);

    if let Some(best) = best {
        singles.sort_by(|a, b| b.0.total_cmp(&a.0));
        let best =
            scales.extend(best, &singles.into_iter().map(|(_, single)| single).collect::<Vec<_>>());
        refusals
            .retain(|refusal| !best.nodes.iter().any(|node| node.name() == refusal.node.name()));
        result.moves.push(best.into_move());
    }
    result.refusals.extend(refusals);
    result.scores = scales.scores.take();
}

pub(super) fn confirm(
    simulation: &DisruptionSimulation,
    relocator: &Relocator,
) -> Result<Move, String> {
    let (scales, nodes) = (
        Scales::new(simulation, relocator),
        simulation.census.candidates.iter().collect::<Vec<_>>(),
    );
    match [Effort::Quick, Effort::Thorough].map(|effort| scales.weigh(&nodes, effort)) {
        [Ok(quick), Ok(thorough)] => {
            Ok(if thorough.saving >= quick.saving { thorough } else { quick })
        }
        [quick, thorough] => thorough.or(quick),
    }
    .map(Worthwhile::into_move)
}
