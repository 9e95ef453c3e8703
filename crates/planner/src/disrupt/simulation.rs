//! Simulating where the pods of a few candidates would go. A simulation holds all that it needs, so
//! it can run on another thread.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use karpenter_capi_core::{
    model::{
        keys,
        names::{ClaimName, NamespacedName, NodeName},
        price::Price,
    },
    state::{
        boot_times::SLOW_BOOT,
        index::Index,
        snapshot::{NodeView, Policy, Purpose, Snapshot},
    },
};

use super::pipeline::MAX_SIMULATED;
use crate::{
    disrupt::{
        Move, Reason,
        blocker::{BlockedCandidate, Blocker},
        budgets::DisruptionBudgets,
        candidates::{Candidate, Candidates, DriftOrExpiry},
        consolidate,
    },
    plan::{Effort, Plan, Relocator, Stranded, Vacated, with_relocator},
};

#[derive(Default)]
pub struct SimulationResult {
    pub moves: Vec<Move>,
    pub blocked: Vec<BlockedCandidate>,
    /// The scores of the moves that were tried in pools with the policy `Balanced`.
    pub scores: Vec<consolidate::Score>,
    /// The nodes that the others could do without, whether or not they may go now. This is `None` if
    /// the search did not come to that question.
    pub surplus: Option<BTreeSet<ClaimName>>,
}

pub struct DisruptionSimulation {
    pub snapshot: Snapshot,
    pub(super) candidates: Candidates,
    pub(super) budgets: DisruptionBudgets,
    /// How long a replacement for each candidate would take to boot, where that is slow.
    pub(super) slow_boots: BTreeMap<ClaimName, Duration>,
    /// Each candidate's index among the snapshot's nodes.
    positions: BTreeMap<NodeName, usize>,
}

impl DisruptionSimulation {
    pub(super) fn new(
        mut candidates: Candidates,
        budgets: DisruptionBudgets,
        index: &Index,
        policy: &Policy,
        now: Timestamp,
    ) -> Self {
        // Looking up today's price is too slow for every node of a cluster, so it is done here.
        for node in &mut candidates.nodes {
            let at_launch = node.price;
            node.price = index.price(&node.claim).unwrap_or(at_launch);
            if let Some(total) = candidates.totals.get_mut(&node.pool_name()) {
                total.price.0 += node.price.0 - at_launch.0;
            }
        }
        let names = candidates.nodes.iter().map(|node| (&node.node.metadata.name).into()).collect();
        let mut snapshot = index.snapshot(policy, Purpose::Disruption(&names), now);
        // A forecast must not keep a node from being renewed.
        if candidates.nodes.iter().all(|node| node.outdated.is_none()) {
            snapshot.pods.append(&mut candidates.expected_pods);
        }
        let mut by_blueprint = BTreeMap::new();
        let mut slow_boots = BTreeMap::new();
        for node in candidates.nodes.iter().filter(|node| node.minimum_saving.is_some()) {
            let blueprint = node.claim.metadata.annotations.value(keys::BLUEPRINT);
            let boot_time =
                by_blueprint.entry(blueprint).or_insert_with(|| index.boot_time(blueprint, now));
            if let Some(boot_time) = boot_time.filter(|it| *it >= SLOW_BOOT) {
                slow_boots.insert(node.name(), boot_time);
            }
        }
        let mut positions = BTreeMap::new();
        for &at in snapshot.movable.keys() {
            if let Some(name) = &snapshot.nodes[at].node {
                positions.insert(name.clone(), at);
            }
        }
        Self { snapshot, candidates, budgets, slow_boots, positions }
    }

    pub fn candidates(&self) -> &[Candidate] {
        &self.candidates.nodes
    }

    /// The pods that have to move off these claims' nodes.
    pub fn pods_to_move(&self, claims: &BTreeSet<ClaimName>) -> BTreeSet<&NamespacedName> {
        let mut names = BTreeSet::new();
        for (&at, movable) in &self.snapshot.movable {
            if self.snapshot.nodes[at].claim.as_ref().is_some_and(|claim| claims.contains(claim)) {
                names.extend(self.snapshot.pods[movable.pods.clone()].iter().map(|pod| &pod.name));
            }
        }
        names
    }

    fn position(&self, node: &Candidate) -> usize {
        self.positions[node.node.metadata.name.as_str()]
    }

    /// The nodes in the form that [`Relocator::relocate`] takes.
    pub(super) fn to_vacate<'c>(&self, nodes: &[&'c Candidate]) -> Vec<Vacated<'c>> {
        let vacated = |node: &&'c Candidate| Vacated {
            node: self.position(node),
            capacity: &node.node.capacity,
            price: node.price,
        };
        nodes.iter().map(vacated).collect()
    }

    pub(super) fn to_move(
        &self,
        relocator: &Relocator,
        reason: Reason,
        nodes: &[&Candidate],
        plan: Plan,
    ) -> Move {
        let freed = relocator.freed_by(&self.to_vacate(nodes));
        Move { reason, nodes: nodes.iter().copied().cloned().collect(), freed, plan }
    }

    /// Fails if a pod that is pending, or is leaving another node, counts on this node.
    pub(super) fn check_no_pod_expected(
        &self,
        relocator: &Relocator,
        node: &Candidate,
    ) -> Result<(), Blocker> {
        match relocator.expected_pod_on(self.position(node)) {
            Some(pod) => Err(Blocker::PodExpected(pod.clone())),
            None => Ok(()),
        }
    }

    /// Tries empty nodes, then drift and expiry, then consolidation, and stops at the first of
    /// these that finds a move.
    pub fn find_moves(&self) -> SimulationResult {
        with_relocator(&self.snapshot, |relocator| {
            let mut result = SimulationResult::default();
            for method in [Self::remove_empty, Self::replace_outdated, consolidate::search] {
                if result.moves.is_empty() {
                    method(self, &relocator, &mut result);
                }
            }
            result
        })
    }

    /// Works out afresh the consolidation of all the candidates together.
    pub fn validate(&self) -> Result<Move, Blocker> {
        with_relocator(&self.snapshot, |relocator| consolidate::validate(self, &relocator))
    }

    /// For each set of nodes that is about to be drained, returns the further nodes that its pods
    /// need. Normally they need none.
    pub fn check_before_drain(&self, sets: &[Vec<ClaimName>]) -> Vec<Result<Plan, Stranded>> {
        let by_name: BTreeMap<_, _> =
            self.candidates.nodes.iter().map(|node| (node.name(), node)).collect();
        with_relocator(&self.snapshot, |mut relocator| {
            let mut outcomes = Vec::new();
            for set in sets {
                let nodes = set.iter().filter_map(|name| by_name.get(name).copied()).collect();
                outcomes.push(self.check_set(&mut relocator, nodes));
            }
            outcomes
        })
    }

    fn check_set(
        &self,
        relocator: &mut Relocator,
        mut nodes: Vec<&Candidate>,
    ) -> Result<Plan, Stranded> {
        nodes.retain(|node| !relocator.drop_if_unused(self.position(node)));
        if nodes.is_empty() {
            return Ok(Plan::default());
        }
        let relocation = relocator.verify(&self.to_vacate(&nodes))?;
        let plan = relocation.plan();
        if plan.claims.is_empty() {
            relocator.accept(relocation);
        }
        Ok(plan)
    }

    fn remove_empty(&self, relocator: &Relocator, result: &mut SimulationResult) {
        let mut relocator = relocator.clone();
        let mut budgets = self.budgets.clone();
        let mut simulated = 0;
        let mut empty: Vec<_> = self.candidates.nodes.iter().filter(|node| node.is_empty).collect();
        // A budget lets only some go at once.
        empty.sort_by_key(|node| Reverse(node.price));
        for node in empty {
            let mut remaining = budgets.clone();
            if !remaining.take_for(node, Reason::Empty) {
                continue;
            }
            let outcome = if let Err(blocker) = self.check_no_pod_expected(&relocator, node) {
                Err(blocker)
            } else if relocator.drop_if_unused(self.position(node)) {
                Ok(Plan::default())
            } else if simulated < MAX_SIMULATED {
                simulated += 1;
                self.relocate_without_launch(&mut relocator, node)
            } else {
                continue;
            };
            match outcome {
                Ok(plan) => {
                    budgets = remaining;
                    result.moves.push(self.to_move(&relocator, Reason::Empty, &[node], plan));
                }
                Err(blocker) => {
                    result.blocked.push(BlockedCandidate::new(node, Reason::Empty, blocker));
                }
            }
        }
    }

    /// An empty node may hold a buffer's placeholders, or pods that cost nothing to evict. Those
    /// still need room elsewhere.
    fn relocate_without_launch(
        &self,
        relocator: &mut Relocator,
        node: &Candidate,
    ) -> Result<Plan, Blocker> {
        let relocation = relocator.relocate(&self.to_vacate(&[node]), Effort::Quick, Price(1))?;
        let plan = relocation.plan();
        if !plan.claims.is_empty() {
            return Err(Blocker::RoomNeeded);
        }
        relocator.accept(relocation);
        Ok(plan)
    }

    /// Takes as many drifted or expired nodes of one pool as its budget allows. They go in one
    /// move, so that their pods are packed afresh.
    fn replace_outdated(&self, relocator: &Relocator, result: &mut SimulationResult) {
        let to_current_nodes = avoiding(relocator, &self.candidates.outdated);
        let relocate = |nodes: &[&Candidate], effort| {
            let vacated = self.to_vacate(nodes);
            let any_price = Price(i64::MAX);
            to_current_nodes
                .relocate(&vacated, effort, any_price)
                .or_else(|_| relocator.relocate(&vacated, effort, any_price))
        };
        let check = |node: &Candidate| -> Result<(), Blocker> {
            self.check_no_pod_expected(relocator, node)?;
            // A static pool launches the replacement itself. The pods are checked once that is up.
            if !node.is_static() {
                relocate(&[node], Effort::Quick)?;
            }
            Ok(())
        };

        let mut chosen = Vec::new();
        let mut budgets = self.budgets.clone();
        let mut reason_and_pool = None;
        for node in &self.candidates.nodes {
            let Some(DriftOrExpiry { reason, .. }) = node.outdated else { continue };
            let own = (reason, node.pool_name());
            let is_alike = reason_and_pool.as_ref().is_none_or(|first| *first == own);
            if !is_alike || budgets.left(node.pool(), reason.for_budgets()) == 0 {
                continue;
            }
            if let Err(blocker) = check(node) {
                result.blocked.push(BlockedCandidate::new(node, reason, blocker));
                continue;
            }
            budgets.take(node.pool(), reason.for_budgets());
            reason_and_pool = Some(own);
            chosen.push(node);
        }
        let Some((reason, _)) = reason_and_pool else { return };
        if chosen.iter().any(|node| node.is_static()) {
            for node in chosen {
                result.moves.push(self.to_move(relocator, reason, &[node], Plan::default()));
            }
            return;
        }
        // Each node's pods fit alone. Under a limit they may not fit together, so fewer are tried.
        let halves = std::iter::successors(Some(chosen.len()), |count| Some(count / 2));
        let attempts = halves.take_while(|count| *count > 0).map(|count| (count, Effort::Thorough));
        for (count, effort) in attempts.chain([(1, Effort::Quick)]) {
            if let Ok(relocation) = relocate(&chosen[..count], effort) {
                let plan = relocation.plan();
                result.moves.push(self.to_move(relocator, reason, &chosen[..count], plan));
                return;
            }
        }
    }
}

/// A relocator that puts no pod on these claims' nodes.
pub(super) fn avoiding<'p, 'a>(
    relocator: &Relocator<'p, 'a>,
    claims: &BTreeSet<ClaimName>,
) -> Relocator<'p, 'a> {
    let mut narrower = relocator.clone();
    narrower.avoid(|node: &NodeView| node.claim.as_ref().is_some_and(|it| claims.contains(it)));
    narrower
}
