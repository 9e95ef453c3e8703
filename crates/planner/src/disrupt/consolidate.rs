//! Replacing N nodes with M cheaper ones, where M may be zero. The move that saves the most for
//! each evicted pod wins. [`Consolidation::evaluate`] holds the rules that a move must meet.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use karpenter_capi_core::{
    api::{catalog::CapacityType, node_pool::ConsolidationPolicy},
    model::{brief_list, keys, names::PoolName, price::Price},
    state::{pools::capacity_type, snapshot::Role},
};

use super::simulation::avoiding;
use crate::{
    disrupt::{
        Move, Reason,
        blocker::{BlockedCandidate, Blocker, ScoreRule},
        candidates::{Candidate, PoolTotal},
        move_costs::Pace,
        simulation::{DisruptionSimulation, SimulationResult},
        thresholds::MinimumSaving,
        waste::Waste,
    },
    plan::{Effort, Launch, Relocation, Relocator},
};

/// Every pair among this many of the most wasteful nodes is tried.
const PAIRED: usize = 6;
/// This many of the most wasteful nodes are tried together.
const GROUP_SIZES: [usize; 7] = [3, 4, 6, 8, 12, 16, 32];
const MIN_BALANCED_SCORE: f64 = 0.5;
/// With fewer cheaper instance types to choose from, spot nodes would chase the cheapest one, which
/// is the first to be interrupted.
const MIN_SPOT_TYPES: usize = 15;
/// How many nodes may fail to join a move before no further one is tried.
const MAX_FAILED_ADDITIONS: usize = 3;

/// The share of a pool's price that a move saves, over the share of its pods that the move evicts.
pub struct Score {
    pub pool: PoolName,
    pub value: f64,
}

impl Score {
    pub fn passes(&self) -> bool {
        self.value >= MIN_BALANCED_SCORE
    }
}

/// What one pool asks of a move for the evictions that it bears.
struct Hurdle {
    pool: PoolName,
    is_balanced: bool,
    /// The move's [`Score`] in this pool, for each unit of a `Price` that it saves.
    score_per_saving: f64,
    /// Each rule that applies, with the score that it needs.
    rules: Vec<(ScoreRule, f64)>,
}

impl Hurdle {
    /// This is rounded down, so a move that saves less is sure to fail.
    fn least_saving(&self) -> Price {
        let needed = self.rules.iter().map(|(_, needed)| *needed).fold(0.0, f64::max);
        Price((needed / self.score_per_saving) as i64)
    }
}

/// A consolidation whose pods fit, with what it saves.
struct Proposal<'p, 'a, 'c> {
    nodes: Vec<&'c Candidate>,
    relocation: Relocation<'p, 'a>,
    freed: Price,
    saving: Price,
}

impl Proposal<'_, '_, '_> {
    fn saving_per_eviction(&self) -> f64 {
        self.saving.per_hour() / self.nodes.iter().map(|node| node.disruption_cost()).sum::<f64>()
    }

    /// The whole move, and then its part in each pool if it has several. Otherwise a move that one
    /// pool may not make would pass once it took a node of another pool along.
    fn parts(&self) -> Vec<Part<'_>> {
        let pools: BTreeSet<_> = self.nodes.iter().map(|node| node.pool_name()).collect();
        let launched: Vec<_> = self.relocation.launches().collect();
        let mut parts = vec![Part { removed: self.nodes.clone(), launched: launched.clone() }];
        if pools.len() == 1 {
            return parts;
        }
        for pool in pools {
            parts.push(Part {
                removed: self.nodes.iter().copied().filter(|it| it.pool_name() == pool).collect(),
                launched: launched.iter().copied().filter(|it| *it.pool == pool).collect(),
            });
        }
        parts
    }

    fn into_move(self) -> Move {
        Move {
            reason: Reason::Underutilized,
            nodes: self.nodes.into_iter().cloned().collect(),
            freed: self.freed,
            plan: self.relocation.plan(),
        }
    }
}

/// Some of the nodes that a move removes, with those that it launches in their place.
struct Part<'a> {
    removed: Vec<&'a Candidate>,
    launched: Vec<Launch<'a>>,
}

struct Consolidation<'s, 'p, 'a> {
    simulation: &'s DisruptionSimulation,
    relocator: Relocator<'p, 'a>,
    waste: BTreeMap<PoolName, Waste>,
    /// Whether room is being kept for a forecast.
    expects_pods: bool,
    /// The scores that were computed for `Balanced` pools, which metrics report.
    scores: RefCell<Vec<Score>>,
}

impl<'s, 'p, 'a> Consolidation<'s, 'p, 'a> {
    fn new(simulation: &'s DisruptionSimulation, relocator: &Relocator<'p, 'a>) -> Self {
        let candidates = &simulation.candidates;
        let is_judged_by_waste = |node: &&Candidate| {
            node.minimum_saving == Some(MinimumSaving::Default)
                || simulation.slow_boots.contains_key(&node.name())
        };
        let pools: BTreeSet<_> =
            candidates.nodes.iter().filter(is_judged_by_waste).map(Candidate::pool_name).collect();
        let with_waste = |pool: PoolName| {
            let waste = Waste::of(candidates.totals.get(&pool)?.price, relocator.floor(&pool)?);
            Some((pool, waste))
        };
        Self {
            simulation,
            relocator: avoiding(relocator, &candidates.within_consolidate_after),
            waste: pools.into_iter().filter_map(with_waste).collect(),
            expects_pods: simulation.snapshot.pods.iter().any(|pod| pod.role == Role::Expected),
            scores: RefCell::default(),
        }
    }

    fn within_budgets<'c>(&self, nodes: &[&'c Candidate]) -> Vec<&'c Candidate> {
        let mut budgets = self.simulation.budgets.clone();
        nodes.iter().copied().filter(|node| budgets.take_for(node, Reason::Underutilized)).collect()
    }

    /// Applies every rule of consolidation to one set of nodes.
    fn evaluate<'c>(
        &self,
        nodes: &[&'c Candidate],
        effort: Effort,
    ) -> Result<Proposal<'p, 'a, 'c>, Blocker> {
        if self.within_budgets(nodes).len() < nodes.len() {
            return Err(Blocker::NoBudgetLeft);
        }
        for node in nodes {
            self.simulation.check_no_pod_expected(&self.relocator, node)?;
            if let Some(pod) = node.job_work.as_ref().and_then(|it| it.short_job.clone()) {
                return Err(Blocker::ShortJob(pod));
            }
        }
        let price: Price = nodes.iter().map(|node| node.price).sum();
        let minimums = nodes.iter().filter_map(|node| Some(node.minimum_saving?.of(price)));
        let minimum = minimums.max().unwrap_or_default();
        let vacated = self.simulation.to_vacate(nodes);
        let freed = self.relocator.freed_by(&vacated);
        if freed < price && freed < minimum.max(Price(1)) {
            return Err(Blocker::PaidFor { saving: freed.per_hour() });
        }
        let hurdles = self.hurdles(nodes, price);
        let least = hurdles.iter().map(Hurdle::least_saving).fold(minimum, Price::max);
        let most = Price(freed.0 - least.0).min(self.most_for_replacements(nodes, freed));
        let ceiling = Price(most.0 + 1);
        let relocation = self.relocator.relocate(&vacated, effort, ceiling)?;
        let saving = Price(freed.0 - relocation.price().0);
        if saving.0 <= 0 && relocation.launches().next().is_some() {
            return Err(Blocker::NoCheaperReplacement {
                price: freed.per_hour(),
                instance_types: brief_list(relocation.launches().map(|it| &it.instance_type.name)),
                replacement_price: relocation.price().per_hour(),
            });
        }
        if saving < minimum {
            let saving = saving.per_hour();
            return Err(Blocker::SavingTooSmall { saving, minimum: minimum.per_hour() });
        }
        if let Some((key, needed)) = relocation.min_values_unmet_within(saving) {
            return Err(Blocker::TooFewCheaperValues { key: key.clone(), needed: *needed });
        }
        let proposal = Proposal { nodes: nodes.to_vec(), relocation, freed, saving };
        self.check_job_work(&proposal)?;
        self.check_replacements_pay(&proposal)?;
        for part in proposal.parts() {
            check_other_instance_type(&part)?;
            self.check_spot_to_spot(&proposal, &part)?;
        }
        self.check_worth_evictions(saving, &hurdles)?;
        // Where boots are slow, a pod that is left over is down for minutes.
        let must_fit_in_any_order = nodes.len() > 1
            && self.pace(nodes).is_some()
            && proposal.relocation.launches().next().is_none();
        if must_fit_in_any_order && !self.relocator.fits_in_worst_order_without(&vacated) {
            return Err(Blocker::TooTightTogether);
        }
        Ok(proposal)
    }

    fn check_job_work(&self, Proposal { nodes, saving, .. }: &Proposal) -> Result<(), Blocker> {
        let lost =
            nodes.iter().filter_map(|it| Some(it.job_work.as_ref()?.minimum_saving(it.price)));
        if *saving < lost.sum() {
            return Err(Blocker::JobWorkLost { saving: saving.per_hour() });
        }
        Ok(())
    }

    /// Returns `None` where boots are quick, or nobody has watched the workloads.
    fn pace(&self, nodes: &[&Candidate]) -> Option<Pace> {
        let boots = nodes.iter().filter_map(|node| self.simulation.slow_boots.get(&node.name()));
        Some(Pace { boot_time: *boots.max()?, demand: self.simulation.candidates.demand? })
    }

    /// Fails if the nodes may only be removed, whatever a replacement would cost.
    fn check_replaceable(&self, nodes: &[&Candidate]) -> Result<(), Blocker> {
        if nodes.iter().any(|node| node.may_not_be_replaced) {
            return Err(Blocker::OtherReplacementStarting);
        }
        // A forecast may keep an empty node, but is not sure enough to pay for a cheaper one's boot.
        if self.expects_pods && nodes.iter().all(|node| node.is_empty) {
            return Err(Blocker::RoomNeeded);
        }
        Ok(())
    }

    /// Dearer replacements are sure to fail [`Self::check_replacements_pay`].
    fn most_for_replacements(&self, nodes: &[&Candidate], freed: Price) -> Price {
        if self.check_replaceable(nodes).is_err() {
            return Price(0);
        }
        self.pace(nodes).map_or(freed, |pace| pace.most_that_pays_back(freed))
    }

    fn check_replacements_pay(&self, proposal: &Proposal) -> Result<(), Blocker> {
        let Proposal { nodes, relocation, saving, .. } = proposal;
        if relocation.launches().next().is_none() {
            return Ok(());
        }
        self.check_replaceable(nodes)?;
        let Some(pace) = self.pace(nodes) else { return Ok(()) };
        let payback = pace.payback_time(*saving, relocation.price());
        if payback > pace.horizon() {
            return Err(Blocker::PaysBackTooLate {
                payback_minutes: payback.as_secs().div_ceil(60),
            });
        }
        Ok(())
    }

    /// Some nodes whose pods would all fit on the other nodes, with the best one to remove first.
    fn surplus<'c>(&self, nodes: &[&'c Candidate]) -> Vec<&'c Candidate> {
        let mut ranked = nodes.to_vec();
        ranked.retain(|node| self.simulation.check_no_pod_expected(&self.relocator, node).is_ok());
        let worth = |node: &Candidate| node.price.per_hour() / node.disruption_cost();
        ranked.sort_by(|a, b| worth(b).total_cmp(&worth(a)));
        let mut surplus = Vec::new();
        for node in ranked {
            surplus.push(node);
            if !self.relocator.fits_without(&self.simulation.to_vacate(&surplus)) {
                surplus.pop();
            }
        }
        surplus
    }

    /// As many of the surplus nodes as may go now.
    fn shrink<'c>(&self, surplus: &[&'c Candidate]) -> Option<Proposal<'p, 'a, 'c>> {
        let mut best = None::<Proposal>;
        for node in surplus {
            let mut nodes = best.as_ref().map(|it| it.nodes.clone()).unwrap_or_default();
            nodes.push(node);
            if let Ok(larger) = self.evaluate(&nodes, Effort::Quick)
                && larger.relocation.launches().next().is_none()
            {
                best = Some(larger);
            }
        }
        best
    }

    fn check_spot_to_spot(&self, proposal: &Proposal, part: &Part) -> Result<(), Blocker> {
        let Part { removed, launched, .. } = part;
        let is_spot_to_spot =
            removed.iter().all(|it| capacity_type(&it.claim) == CapacityType::Spot)
                && launched.iter().any(|it| it.offering.capacity_type == CapacityType::Spot);
        if !is_spot_to_spot {
            return Ok(());
        }
        let saving = proposal.saving.per_hour();
        if !self.simulation.snapshot.policy.gates.spot_to_spot_consolidation {
            return Err(Blocker::SpotToSpotOff { saving });
        }
        let found = proposal.relocation.fewest_spot_instance_types(proposal.saving);
        if removed.len() == 1 && found < MIN_SPOT_TYPES {
            return Err(Blocker::TooFewSpotTypes { saving, needed: MIN_SPOT_TYPES, found });
        }
        Ok(())
    }

    /// A pool that wastes much is let off once its workloads have come to rest.
    fn rule_while_changing(&self, pace: Pace, waste: Option<Waste>) -> Option<(ScoreRule, f64)> {
        // Room that is kept for a forecast is no waste.
        let is_wasteful = waste == Some(Waste::Much) && !self.expects_pods;
        let is_let_off = is_wasteful && pace.has_come_to_rest();
        (!is_let_off).then(|| (ScoreRule::Changing, pace.needed_score()))
    }

    /// The saving is shared out among the pools by price. A pool weighs its share against the
    /// evictions that it bears if it is `Balanced` or near its lowest possible price, and while its
    /// workloads change.
    fn hurdles(&self, nodes: &[&Candidate], price: Price) -> Vec<Hurdle> {
        let is_balanced = |node: &Candidate| {
            let policy = node.pool().map(|pool| &pool.spec.disruption.consolidation_policy);
            policy == Some(&ConsolidationPolicy::Balanced)
        };
        let pace = self.pace(nodes);
        let mut parts = BTreeMap::<PoolName, PoolTotal>::new();
        for node in nodes {
            parts.entry(node.pool_name()).or_default().add(node);
        }
        let hurdle = |(pool, part): (PoolName, PoolTotal)| {
            let total = self.simulation.candidates.totals.get(&pool).copied().unwrap_or(part);
            let own = || nodes.iter().filter(|it| it.pool_name() == pool);
            let is_balanced = own().any(|it| is_balanced(it));
            // A pool that sets its own minimum saving is held to that instead.
            let has_default_minimum =
                own().any(|it| it.minimum_saving == Some(MinimumSaving::Default));
            let waste = self.waste.get(&pool).copied();
            let mut rules = Vec::new();
            if waste == Some(Waste::Little) && has_default_minimum {
                rules.push((ScoreRule::NearLowestPrice, MIN_BALANCED_SCORE));
            } else if is_balanced {
                rules.push((ScoreRule::Balanced, MIN_BALANCED_SCORE));
            }
            rules.extend(pace.and_then(|pace| self.rule_while_changing(pace, waste)));
            let share_of_move = part.price.0 as f64 / price.0.max(1) as f64;
            let score_per_saving = share_of_move / total.price.0.max(1) as f64
                * (total.disruption_cost / part.disruption_cost);
            Hurdle { pool, is_balanced, score_per_saving, rules }
        };
        parts.into_iter().map(hurdle).collect()
    }

    fn check_worth_evictions(&self, saving: Price, hurdles: &[Hurdle]) -> Result<(), Blocker> {
        for hurdle in hurdles {
            let score = saving.0 as f64 * hurdle.score_per_saving;
            if hurdle.is_balanced {
                self.scores.borrow_mut().push(Score { pool: hurdle.pool.clone(), value: score });
            }
            if let Some(&(rule, needed)) = hurdle.rules.iter().find(|(_, needed)| score < *needed) {
                let saving = saving.per_hour();
                return Err(Blocker::NotWorthEvictions { saving, score, needed, rule });
            }
        }
        Ok(())
    }

    /// Adds nodes that could also be consolidated alone, while they keep at least half of the
    /// saving that they would bring alone. After each success it tries twice as many at once.
    fn extend<'c>(
        &self,
        mut best: Proposal<'p, 'a, 'c>,
        singles: &[Single<'c>],
    ) -> Proposal<'p, 'a, 'c> {
        let is_taken = |node: &Candidate| best.nodes.iter().any(|it| std::ptr::eq(*it, node));
        let others: Vec<_> = singles.iter().filter(|single| !is_taken(single.node)).collect();
        let mut rest = &others[..];
        let mut step = 1;
        let mut failures = 0;
        while !rest.is_empty() && failures < MAX_FAILED_ADDITIONS {
            let (more, later) = rest.split_at(step.min(rest.len()));
            let mut nodes = best.nodes.clone();
            nodes.extend(more.iter().map(|single| single.node));
            let wanted = best.saving.0 + more.iter().map(|it| it.saving.0).sum::<i64>() / 2;
            match self.evaluate(&nodes, Effort::Quick) {
                Ok(joint) if joint.saving.0 >= wanted => {
                    best = joint;
                    rest = later;
                    step *= 2;
                }
                _ if step > 1 => step = 1,
                _ => {
                    rest = later;
                    failures += 1;
                }
            }
        }
        best
    }

    /// Leaves out each node that the move would only launch again, unless repacking its pods is what
    /// makes the move worth its evictions.
    fn trim<'c>(&self, mut best: Proposal<'p, 'a, 'c>) -> Proposal<'p, 'a, 'c> {
        for node in best.nodes.clone() {
            if best.nodes.len() == 1 || !best.relocation.launches().any(|it| is_like(node, &it)) {
                continue;
            }
            let mut others = best.nodes.clone();
            others.retain(|other| !std::ptr::eq(*other, node));
            if let Ok(smaller) = self.evaluate(&others, Effort::Quick)
                && smaller.saving_per_eviction() >= best.saving_per_eviction()
            {
                best = smaller;
            }
        }
        best
    }
}

/// A node that can be consolidated alone.
struct Single<'c> {
    node: &'c Candidate,
    saving: Price,
    saving_per_eviction: f64,
}

fn is_like(node: &Candidate, launch: &Launch) -> bool {
    node.claim.metadata.labels.get(keys::INSTANCE_TYPE) == Some(&launch.instance_type.name)
        && node.price <= launch.price
        && capacity_type(&node.claim) == launch.offering.capacity_type
}

/// Replacing several nodes with one that is like one of them evicts that one's pods for nothing.
fn check_other_instance_type(part: &Part) -> Result<(), Blocker> {
    match &part.launched[..] {
        [only] if part.removed.iter().any(|node| is_like(node, only)) => {
            Err(Blocker::SameInstanceType(only.instance_type.name.clone()))
        }
        _ => Ok(()),
    }
}

/// The sets of several nodes that are worth a try. `nodes` has the most wasteful first.
fn sets_to_try<'c>(
    consolidation: &Consolidation,
    nodes: &[&'c Candidate],
) -> Vec<Vec<&'c Candidate>> {
    let mut sets = Vec::new();
    let paired = &nodes[..nodes.len().min(PAIRED)];
    for (at, first) in paired.iter().enumerate() {
        sets.extend(paired[at + 1..].iter().map(|second| vec![*first, *second]));
    }
    let allowed = consolidation.within_budgets(nodes);
    let mut sizes = GROUP_SIZES.map(|size| size.min(allowed.len())).to_vec();
    sizes.dedup();
    sets.extend(sizes.into_iter().filter(|size| *size > 2).map(|size| allowed[..size].to_vec()));
    sets
}

/// Finds the best consolidation among the simulation's candidates, if there is one.
pub(super) fn search(
    simulation: &DisruptionSimulation,
    relocator: &Relocator,
    result: &mut SimulationResult,
) {
    let mut nodes: Vec<_> =
        simulation.candidates.nodes.iter().filter(|node| node.minimum_saving.is_some()).collect();
    nodes.sort_by(|a, b| b.waste_per_eviction().total_cmp(&a.waste_per_eviction()));
    let consolidation = Consolidation::new(simulation, relocator);
    let has_jobs = nodes.iter().any(|node| node.job_work.is_some());
    let mut surplus = Vec::new();
    if has_jobs || !simulation.slow_boots.is_empty() {
        surplus = consolidation.surplus(&nodes);
    }
    result.surplus = Some(surplus.iter().map(|node| node.name()).collect());
    // Removing a node saves at once, and a replacement only after its boot.
    if !simulation.slow_boots.is_empty()
        && let Some(removal) = consolidation.shrink(&surplus)
    {
        result.moves.push(removal.into_move());
        result.scores = consolidation.scores.take();
        return;
    }

    let mut best = None::<Proposal>;
    let mut consider = |proposal| match &best {
        Some(held) if held.saving_per_eviction() >= Proposal::saving_per_eviction(&proposal) => {}
        _ => best = Some(proposal),
    };

    let mut singles = Vec::new();
    let mut blocked = Vec::new();
    for &node in &nodes {
        match consolidation.evaluate(&[node], Effort::Quick) {
            Ok(proposal) => {
                let saving_per_eviction = proposal.saving_per_eviction();
                singles.push(Single { node, saving: proposal.saving, saving_per_eviction });
                consider(proposal);
            }
            Err(blocker) => {
                blocked.push(BlockedCandidate::new(node, Reason::Underutilized, blocker));
            }
        }
    }
    nodes.retain(|node| simulation.check_no_pod_expected(relocator, node).is_ok());
    for set in sets_to_try(&consolidation, &nodes) {
        if let Ok(proposal) = consolidation.evaluate(&set, Effort::Quick) {
            consider(proposal);
        }
    }

    if let Some(best) = best {
        singles.sort_by(|a, b| b.saving_per_eviction.total_cmp(&a.saving_per_eviction));
        let best = consolidation.trim(consolidation.extend(best, &singles));
        blocked.retain(|it| !best.nodes.iter().any(|node| node.name() == it.node.name()));
        result.moves.push(best.into_move());
    }
    result.blocked.extend(blocked);
    result.scores = consolidation.scores.take();
}

/// Evaluates all of the simulation's candidates as one move, with a quick and a thorough search.
pub(super) fn validate(
    simulation: &DisruptionSimulation,
    relocator: &Relocator,
) -> Result<Move, Blocker> {
    let consolidation = Consolidation::new(simulation, relocator);
    let nodes: Vec<_> = simulation.candidates.nodes.iter().collect();
    let quick = consolidation.evaluate(&nodes, Effort::Quick);
    let thorough = consolidation.evaluate(&nodes, Effort::Thorough);
    let best = match (quick, thorough) {
        (Ok(quick), Ok(thorough)) if quick.saving > thorough.saving => quick,
        (quick, thorough) => thorough.or(quick)?,
    };
    Ok(best.into_move())
}
