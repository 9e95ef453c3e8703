//! The few nodes that get a trial, with all that the trial needs. Deciding on them reads nothing else.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use karpenter_capi_core::{
    model::{
        budget::DisruptionReason,
        names::{ClaimName, NamespacedName, NodeName, PoolName},
        price::Price,
        quantity::Resources,
    },
    state::{
        index::Index,
        snapshot::{NodeView, Policy, Purpose, Snapshot},
    },
};

use super::{
    Move, Reason,
    budgets::DisruptionBudgets,
    candidates::{Candidate, Candidates},
    consolidate,
    protection::{self, RetriesUsed},
};
use crate::plan::{Effort, Plan, Relocator, Stranded, with_relocator};

/// Per ground and decision. It bounds the work of a decision, and the size of a move.
const MAX_TRIED: usize = 32;

/// Why a node stays.
pub struct BlockedCandidate {
    pub node: Candidate,
    pub reason: Reason,
    pub why: String,
}

#[derive(Default)]
pub struct SimulationResult {
    pub moves: Vec<Move>,
    pub refusals: Vec<BlockedCandidate>,
    pub scores: Vec<consolidate::Score>,
}

/// What stood in the way before any trial.
#[derive(Default)]
pub struct DisruptionBlockers {
    pub protected: Vec<BlockedCandidate>,
    /// Pools with a node that qualifies, and a budget that allows none.
    pub unbudgeted: BTreeMap<PoolName, BTreeSet<DisruptionReason>>,
}

pub struct DisruptionSimulation {
    pub snapshot: Snapshot,
    pub(super) census: Candidates,
    pub(super) allowances: DisruptionBudgets,
    places: BTreeMap<NodeName, usize>,
}

/// A node that is not Ready already counts as disrupted, and would otherwise block its own removal.
pub fn take_budget(allowances: &mut DisruptionBudgets, node: &Candidate, reason: Reason) -> bool {
    match node.node.is_ready {
        true => allowances.take(node.pool(), reason.for_budgets()),
        false => allowances.allowed(node.pool(), reason.for_budgets()) > 0,
    }
}

/// Narrows the census to the candidates that budgets and protections allow, and of those to the most promising.
pub fn shortlist(
    census: &mut Candidates,
    allowances: &DisruptionBudgets,
    index: &Index,
    now: Timestamp,
) -> DisruptionBlockers {
    let (mut blockers, all) = (DisruptionBlockers::default(), &mut census.candidates);
    let mut retries = RetriesUsed::default();
    let mut admits = |node: &Candidate, reason: Reason| {
        let ground = reason.for_budgets();
        if allowances.allowed(node.pool(), ground) == 0 {
            blockers.unbudgeted.entry(node.pool_name()).or_default().insert(ground);
            return false;
        }
        if node.node.is_ready && allowances.left(node.pool(), ground) == 0 {
            return false;
        }
        let mut protection = protection::any(index, &node.claim, &node.node, reason, now);
        if protection.is_none() && !protection::overrides_pods(&node.claim, reason) {
            protection = retries.take(index, &node.node).err();
        }
        let Some(protection) = protection else { return true };
        blockers.protected.push(BlockedCandidate {
            node: node.clone(),
            reason,
            why: protection.to_string(),
        });
        false
    };
    for node in all.iter_mut().filter(|node| node.is_empty) {
        node.is_empty = admits(node, Reason::Empty);
        node.minimum_saving = node.minimum_saving.filter(|_| node.is_empty);
    }

    all.sort_by_key(|node| {
        node.renewal
            .as_ref()
            .map(|it| (node.last_tried, node.node_usage.reschedulable > 0, it.since))
    });
    let mut renewals = 0;
    for node in all.iter_mut() {
        node.renewal = node
            .renewal
            .take()
            .filter(|renewal| renewals < MAX_TRIED && admits(node, renewal.reason));
        renewals += usize::from(node.renewal.is_some());
    }

    // Half go to the most promising, and half to those that have waited longest, so that none waits for ever.
    let mut waiting: Vec<_> = (0..all.len())
        .filter_map(|at| Some((at, all[at].minimum_saving.take()?, all[at].promise())))
        .collect();
    waiting.sort_by(|a, b| a.2.total_cmp(&b.2));
    let mut chosen = 0;
    for most in [MAX_TRIED / 2, MAX_TRIED] {
        while chosen < most
            && let Some((at, saving, _)) = waiting.pop()
        {
            all[at].minimum_saving = admits(&all[at], Reason::Underutilized).then_some(saving);
            chosen += usize::from(all[at].minimum_saving.is_some());
        }
        waiting.sort_by_key(|(at, ..)| std::cmp::Reverse(all[*at].last_tried));
    }
    all.retain(Candidate::has_grounds);
    blockers
}

impl DisruptionSimulation {
    pub fn new(
        mut census: Candidates,
        allowances: DisruptionBudgets,
        index: &Index,
        policy: &Policy,
        now: Timestamp,
    ) -> Self {
        for node in &mut census.candidates {
            let at_launch = std::mem::replace(&mut node.price, index.price(&node.claim));
            census
                .totals
                .entry(node.pool_name())
                .and_modify(|total| total.price.0 += node.price.0 - at_launch.0);
        }
        let names =
            census.candidates.iter().map(|node| (&node.node.metadata.name).into()).collect();
        let snapshot = index.snapshot(policy, Purpose::Disruption(&names), now);
        let places = snapshot
            .movable
            .keys()
            .filter_map(|at| Some((snapshot.nodes[*at].node.clone()?, *at)))
            .collect();
        Self { snapshot, census, allowances, places }
    }

    pub fn claims(&self) -> Vec<ClaimName> {
        self.census.candidates.iter().map(Candidate::name).collect()
    }

    /// The pods that these claims' nodes had to move.
    pub fn tenants(&self, claims: &BTreeSet<ClaimName>) -> BTreeSet<&NamespacedName> {
        let Snapshot { movable, nodes, pods, .. } = &self.snapshot;
        let own = movable.iter().filter(|(at, _)| {
            nodes[**at].claim.as_ref().is_some_and(|claim| claims.contains(claim))
        });
        own.flat_map(|(_, movable)| &pods[movable.pods.clone()]).map(|pod| &pod.name).collect()
    }

    pub(super) fn place(&self, node: &Candidate) -> usize {
        self.places[node.node.metadata.name.as_str()]
    }

    pub(super) fn vacating<'c>(&self, nodes: &[&'c Candidate]) -> Vec<(usize, &'c Resources)> {
        nodes.iter().map(|node| (self.place(node), &node.node.capacity)).collect()
    }

    pub(super) fn avoiding<'p, 'a>(
        relocator: &Relocator<'p, 'a>,
        claims: &BTreeSet<ClaimName>,
    ) -> Relocator<'p, 'a> {
        let mut narrower = relocator.clone();
        narrower.avoid(|node: &NodeView| {
            node.claim.as_ref().is_some_and(|claim| claims.contains(claim))
        });
        narrower
    }

    /// Fails if a pod that is pending, or leaving another node, counts on this one.
    pub(super) fn check_unawaited(
        &self,
        relocator: &Relocator,
        node: &Candidate,
    ) -> Result<(), String> {
        relocator
            .awaited_on(self.place(node))
            .map_or(Ok(()), |pod| Err(format!("pod {pod} is expected on it")))
    }

    /// The first of these that finds anything: empty nodes, renewals, a consolidation.
    pub fn survey(&self) -> SimulationResult {
        with_relocator(&self.snapshot, |relocator| {
            let mut result = SimulationResult::default();
            for method in [Self::empty, Self::renew, consolidate::search] {
                if result.moves.is_empty() {
                    method(self, &relocator, &mut result);
                }
            }
            result
        })
    }

    /// The consolidation of all the docket's nodes together, worked out afresh.
    pub fn confirm(&self) -> Result<Move, String> {
        with_relocator(&self.snapshot, |relocator| consolidate::confirm(self, &relocator))
    }

    /// For each set of nodes that is about to be drained: the further nodes that its pods need, normally none.
    pub fn verify(&self, sets: &[Vec<ClaimName>]) -> Vec<Result<Plan, Stranded>> {
        let by_name: BTreeMap<_, _> =
            self.census.candidates.iter().map(|node| (node.name(), node)).collect();
        with_relocator(&self.snapshot, |mut relocator| {
            let mut verify = |set: &Vec<ClaimName>| {
                let mut nodes: Vec<_> =
                    set.iter().filter_map(|name| by_name.get(name).copied()).collect();
                nodes.retain(|node| !relocator.drop_if_unused(self.place(node)));
                if nodes.is_empty() {
                    return Ok(Plan::default());
                }
                let relocation = relocator.verify(&self.vacating(&nodes))?;
                let plan = relocation.plan();
                if plan.claims.is_empty() {
                    relocator.accept(relocation);
                }
                Ok(plan)
            };
            sets.iter().map(&mut verify).collect()
        })
    }

    fn empty(&self, relocator: &Relocator, result: &mut SimulationResult) {
        let (mut relocator, mut allowances) = (relocator.clone(), self.allowances.clone());
        let (mut trials, all) = (0, self.census.candidates.iter().filter(|node| node.is_empty));
        for node in all {
            let mut remaining = allowances.clone();
            if !take_budget(&mut remaining, node, Reason::Empty) {
                continue;
            }
            let outcome = self.check_unawaited(&relocator, node).and_then(|()| {
                if relocator.drop_if_unused(self.place(node)) {
                    return Ok(Some(Plan::default()));
                }
                // Placeholders, and pods that cost nothing to evict, still need room elsewhere.
                trials += 1;
                if trials > MAX_TRIED {
                    return Ok(None);
                }
                let relocation = relocator
                    .relocate(&self.vacating(&[node]), Effort::Quick, Price(1))
                    .map_err(|it| it.to_string())?;
                let plan = relocation.plan();
                if !plan.claims.is_empty() {
                    return Err("its room is needed, by a CapacityBuffer or by pods that cost nothing to evict".into());
                }
                relocator.accept(relocation);
                Ok(Some(plan))
            });
            match outcome {
                Ok(Some(plan)) => {
                    allowances = remaining;
                    result.moves.push(Move {
                        reason: Reason::Empty,
                        nodes: vec![node.clone()],
                        plan,
                    });
                }
                Ok(None) => {}
                Err(why) => result.refusals.push(BlockedCandidate {
                    node: node.clone(),
                    reason: Reason::Empty,
                    why,
                }),
            }
        }
    }

    /// As many of one pool's outdated nodes as its budget allows, together, so that their pods are packed afresh.
    fn renew(&self, relocator: &Relocator, result: &mut SimulationResult) {
        let lasting = Self::avoiding(relocator, &self.census.outdated);
        let relocate = |nodes: &[&Candidate], effort| {
            let (vacating, any_price) = (self.vacating(nodes), Price(i64::MAX));
            lasting
                .relocate(&vacating, effort, any_price)
                .or_else(|_| relocator.relocate(&vacating, effort, any_price))
        };
        let (mut chosen, mut allowances, mut ground) = (Vec::new(), self.allowances.clone(), None);
        for node in &self.census.candidates {
            let Some(reason) = node.renewal.as_ref().map(|renewal| renewal.reason) else {
                continue;
            };
            let is_alike =
                ground.as_ref().is_none_or(|ground| *ground == (reason, node.pool_name()));
            if !is_alike || allowances.left(node.pool(), reason.for_budgets()) == 0 {
                continue;
            }
            // A static node's replacement is its pool's business. Its pods are checked once that is up.
            let fits = || match node.is_static() {
                true => Ok(()),
                false => relocate(&[node], Effort::Quick).map(drop).map_err(|it| it.to_string()),
            };
            match self.check_unawaited(relocator, node).and_then(|()| fits()) {
                Ok(()) => {
                    allowances.take(node.pool(), reason.for_budgets());
                    ground = Some((reason, node.pool_name()));
                    chosen.push(node);
                }
                Err(why) => {
                    result.refusals.push(BlockedCandidate { node: node.clone(), reason, why })
                }
            }
        }
        let Some((reason, _)) = ground else { return };
        let together = |nodes: &[&Candidate], plan| Move {
            reason,
            nodes: nodes.iter().copied().cloned().collect(),
            plan,
        };
        if chosen.iter().any(|node| node.is_static()) {
            return result
                .moves
                .extend(chosen.chunks(1).map(|node| together(node, Plan::default())));
        }
        // Each fits alone. Together they may not, under a limit.
        let counts =
            std::iter::successors(Some(chosen.len()), |count| (*count > 1).then_some(count / 2));
        let mut tries = counts
            .map(|count| (&chosen[..count], Effort::Thorough))
            .chain([(&chosen[..1], Effort::Quick)]);
        result.moves.extend(tries.find_map(|(nodes, effort)| {
            Some(together(nodes, relocate(nodes, effort).ok()?.plan()))
        }));
    }
}
