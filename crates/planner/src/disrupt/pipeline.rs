//! The steps from a whole cluster to the few nodes whose removal is simulated.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use karpenter_capi_core::{
    model::{budget::DisruptionReason, duration::after, names::PoolName},
    state::{index::Index, snapshot::Policy},
};

use crate::disrupt::{
    Horizon, Reason,
    blocker::{BlockedCandidate, Blocker},
    budgets::{DisruptionBudgets, DisruptionState},
    candidates::{Candidate, Candidates},
    growth::Growth,
    protection::{self, RetriesUsed},
    simulation::DisruptionSimulation,
};

/// How many candidates are simulated for one reason. This bounds the work of a decision, and the
/// size of a move.
pub(super) const MAX_SIMULATED: usize = 32;
/// A node that has drifted or expired waits this long for a spread, whose workload may grow for hours.
const MAX_WAIT_FOR_SPREAD: Duration = Duration::from_mins(15);

#[derive(Clone, Copy)]
pub struct Pipeline<'a> {
    pub index: &'a Index,
    pub policy: &'a Policy,
    pub horizon: Horizon,
    pub now: Timestamp,
}

/// The candidates that remain, and what stopped the others.
#[derive(Default)]
pub struct Shortlist {
    /// This is `None` if no candidate remains.
    pub simulation: Option<DisruptionSimulation>,
    pub protected: Vec<BlockedCandidate>,
    /// The pools that have a candidate, and a budget that allows no node to go for that reason.
    pub without_budget: BTreeMap<PoolName, BTreeSet<DisruptionReason>>,
}

impl Pipeline<'_> {
    /// The budgets by what is stored in the cluster, for callers that have no moves of their own.
    pub fn stored_budgets(&self) -> DisruptionBudgets {
        DisruptionBudgets::count(self.index, self.horizon, self.now, |_| DisruptionState::Serving)
    }

    /// Finds the candidates, lets the caller take some out with `narrow`, and keeps the most
    /// promising of those that budgets and protections allow.
    pub fn shortlist(
        &self,
        budgets: &DisruptionBudgets,
        narrow: impl FnOnce(&mut Candidates),
    ) -> Shortlist {
        let mut candidates =
            Candidates::find(self.index, self.policy.gates, self.horizon, self.now);
        narrow(&mut candidates);
        let mut selection = Selection {
            pipeline: *self,
            budgets,
            growth: &candidates.growth,
            retries: RetriesUsed::default(),
            shortlist: Shortlist::default(),
        };
        selection.select_empty(&mut candidates.nodes);
        selection.select_drifted_and_expired(&mut candidates.nodes);
        selection.select_underutilized(&mut candidates.nodes);
        candidates.nodes.retain(Candidate::qualifies);

        let mut shortlist = selection.shortlist;
        if !candidates.nodes.is_empty() {
            shortlist.simulation = Some(self.simulation(candidates, budgets.clone()));
        }
        shortlist
    }

    /// A simulation of exactly these candidates.
    pub fn simulation(
        &self,
        candidates: Candidates,
        budgets: DisruptionBudgets,
    ) -> DisruptionSimulation {
        DisruptionSimulation::new(candidates, budgets, self.index, self.policy, self.now)
    }
}

struct Selection<'a> {
    pipeline: Pipeline<'a>,
    budgets: &'a DisruptionBudgets,
    growth: &'a Growth,
    retries: RetriesUsed,
    shortlist: Shortlist,
}

impl Selection<'_> {
    /// Whether budgets and protections allow the node to go. If not, the shortlist says why.
    fn allows(&mut self, node: &Candidate, reason: Reason) -> bool {
        let Pipeline { index, now, .. } = self.pipeline;
        let budget = reason.for_budgets();
        if self.budgets.allowed(node.pool(), budget) == 0 {
            self.shortlist.without_budget.entry(node.pool_name()).or_default().insert(budget);
            return false;
        }
        if node.node.is_ready && self.budgets.left(node.pool(), budget) == 0 {
            return false;
        }
        let mut protection = protection::any(index, &node.claim, &node.node, reason, now);
        if protection.is_none() && !protection::overrides_pods(&node.claim, reason) {
            protection = self.retries.take(index, &node.node).err();
        }
        let Some(protection) = protection else { return true };
        self.shortlist.protected.push(BlockedCandidate::new(node, reason, protection.into()));
        false
    }

    /// Whether the node has a pod whose spread is not complete. If so, the shortlist says which.
    fn waits_for_spread(&mut self, node: &Candidate, reason: Reason) -> bool {
        if let Some(pod) = self.growth.spreading_pod_on(self.pipeline.index, node) {
            let blocked = BlockedCandidate::new(node, reason, Blocker::SpreadIncomplete(pod));
            self.shortlist.protected.push(blocked);
            return true;
        }
        false
    }

    fn select_empty(&mut self, nodes: &mut [Candidate]) {
        for node in nodes {
            if node.is_empty && !self.allows(node, Reason::Empty) {
                node.is_empty = false;
                node.minimum_saving = None;
            }
        }
    }

    fn select_drifted_and_expired(&mut self, nodes: &mut [Candidate]) {
        nodes.sort_by_key(|node| {
            let outdated = node.outdated.as_ref()?;
            Some((node.last_tried, node.usage.reschedulable > 0, outdated.since))
        });
        let mut selected = 0;
        for node in nodes {
            let Some(outdated) = node.outdated.take() else { continue };
            let can_wait = self.pipeline.now < after(outdated.since, MAX_WAIT_FOR_SPREAD);
            if selected < MAX_SIMULATED
                && !(can_wait && self.waits_for_spread(node, outdated.reason))
                && self.allows(node, outdated.reason)
            {
                node.outdated = Some(outdated);
                selected += 1;
            }
        }
    }

    /// Half of the places go to the most promising nodes. The other half go to those that have
    /// waited longest, so that none waits for ever.
    fn select_underutilized(&mut self, nodes: &mut [Candidate]) {
        let mut waiting = Vec::new();
        for (at, node) in nodes.iter_mut().enumerate() {
            if let Some(saving) = node.minimum_saving.take() {
                waiting.push((at, saving, node.waste_per_eviction()));
            }
        }
        waiting.sort_by(|(.., a), (.., b)| a.total_cmp(b));
        let mut selected = 0;
        for limit in [MAX_SIMULATED / 2, MAX_SIMULATED] {
            while selected < limit
                && let Some((at, saving, _)) = waiting.pop()
            {
                if !self.waits_for_spread(&nodes[at], Reason::Underutilized)
                    && self.allows(&nodes[at], Reason::Underutilized)
                {
                    nodes[at].minimum_saving = Some(saving);
                    selected += 1;
                }
            }
            waiting.sort_by_key(|(at, ..)| Reverse(nodes[*at].last_tried));
        }
    }
}
