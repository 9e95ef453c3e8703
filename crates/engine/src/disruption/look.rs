//! When to look for moves, which nodes to try, and what to say of those that stay.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use karpenter_capi_core::{
    model::{keys, names::ClaimName},
    state::launch_limits::LaunchLimits,
};
use karpenter_capi_planner::disrupt::{
    Horizon, Move, Reason,
    budgets::DisruptionBudgets,
    candidates::{Candidate, Candidates, Ineligible},
    simulation::{
        BlockedCandidate, DisruptionBlockers, DisruptionSimulation, SimulationResult, shortlist,
    },
};

use super::Phase;
use crate::{
    Engine,
    job::PlannerTask,
    metrics::{Metric, move_labels},
    pools,
    protocol::Severity,
};

/// How long a node must stay removable before it is removed.
const VALIDATION: Duration = Duration::from_secs(15);
/// Between looks while the cluster changes. It grows with the cluster, as a look's cost does.
const PAUSE: Duration = Duration::from_secs(2);
const PAUSE_PER_CLAIM: Duration = Duration::from_millis(2);
/// For what only time changes, such as a budget's schedule.
const IDLE_PAUSE: Duration = Duration::from_secs(30);
/// Enough for the largest moves to use up the default budget.
const NODES_PER_WAITING_MOVE: usize = 320;

#[derive(Default)]
pub struct Look {
    /// Grows with every change that could make a fruitless trial succeed.
    epoch: u64,
    /// The epoch that the latest look saw.
    epoch_tried: u64,
    /// The budgets, the shortages and the outdated nodes of the latest look. Time alone changes these.
    seen: (DisruptionBudgets, LaunchLimits, BTreeSet<ClaimName>),
    last_at: Duration,
    due_at: Duration,
    is_thinking: bool,
    /// A consolidation, and when it is worked out again.
    proposal: Option<(Vec<ClaimName>, Duration)>,
}

impl Look {
    pub fn next_alarm(&self) -> Option<Duration> {
        (!self.is_thinking)
            .then(|| self.proposal.as_ref().map_or(self.due_at, |(_, due)| self.due_at.min(*due)))
    }
}

impl Engine {
    /// Notes that the cluster has changed.
    pub(crate) fn stir(&mut self) {
        self.disruption.look.epoch += 1;
        self.look_soon();
        if !self.index.buffers.is_empty() {
            self.batch.trigger(self.now.uptime);
        }
    }

    pub(crate) fn look_soon(&mut self) {
        let (look, claims) =
            (&mut self.disruption.look, u32::try_from(self.index.claims.len()).unwrap_or(u32::MAX));
        look.due_at = look.due_at.min(look.last_at + PAUSE + PAUSE_PER_CLAIM * claims);
    }

    pub(super) fn postpone_look(&mut self) {
        let look = &mut self.disruption.look;
        (look.due_at, look.last_at, look.proposal) =
            (self.now.uptime + PAUSE, self.now.uptime, None);
    }

    fn look_at(&mut self, uptime: Duration) {
        self.disruption.look.due_at = self.disruption.look.due_at.min(uptime);
    }

    /// The census, less what only this process knows to speak against.
    fn census(&mut self) -> Candidates {
        let (uptime, gates) = (self.now.uptime, self.settings.policy.gates);
        let mut census = Candidates::take(&self.index, gates, Horizon::Now, self.now.wall);
        if let Some(wait) = census
            .next_eligible_at
            .and_then(|at| Duration::try_from(at.duration_since(self.now.wall)).ok())
        {
            self.look_at(uptime.saturating_add(wait));
        }
        let replacements =
            self.disruption.moves.values().flat_map(|underway| &underway.order.replacements);
        let replacements: BTreeSet<_> = replacements.cloned().collect();
        self.heed_stops(&mut census);
        census.candidates.retain_mut(|node| {
            let name = node.name();
            let memo = self.claims.entry(name.clone()).or_default();
            memo.empty_since = node.is_empty.then(|| memo.empty_since.unwrap_or(uptime));
            node.last_tried = memo.tried_in;
            let waits = [
                memo.empty_since.map(|since| since + VALIDATION),
                Some(memo.shielded_until),
                Some(memo.rest.until),
            ];
            let ready_at = waits[..if node.is_empty { 2 } else { 3 }]
                .iter()
                .flatten()
                .max()
                .copied()
                .unwrap_or_default();
            let is_taken = memo.move_id.is_some() || replacements.contains(&name);
            if uptime < ready_at {
                self.look_at(ready_at);
            }
            ready_at <= uptime && !is_taken && self.index.machine_of(&node.claim).is_some()
        });
        self.heed_setbacks(&mut census.candidates);
        self.spare_busy_pools(&mut census);
        census
    }

    /// Takes out the nodes that must stay while evicted pods are not back.
    fn heed_stops(&mut self, census: &mut Candidates) {
        let mut stopped: Vec<_> = (census.ineligible.iter())
            .filter(|(_, exemption)| matches!(exemption, Ineligible::PoolStopped(_)))
            .map(|(name, _)| name.clone())
            .collect();
        for node in std::mem::take(&mut census.candidates) {
            let Some((why, reason)) =
                self.returns.stop(&self.index, &node.claim).zip(node.grounds().next())
            else {
                census.candidates.push(node);
                continue;
            };
            stopped.push(node.name());
            self.explain(&BlockedCandidate { node, reason, why }, "DisruptionBlocked");
        }
        // Room that was kept is waited for afresh, so that a rollout that resumes can use it first.
        for name in &stopped {
            if let Some(memo) = self.claims.get_mut(name) {
                memo.empty_since = None;
            }
        }
    }

    /// Evicted pods go to the emptiest nodes, so one move's pods would fill the new nodes of another that still waits.
    fn spare_busy_pools(&self, census: &mut Candidates) {
        let mut waiting = BTreeMap::<_, usize>::new();
        for underway in self
            .disruption
            .moves
            .values()
            .filter(|underway| !underway.order.replacements.is_empty())
        {
            let pools = self
                .live_claims(underway)
                .filter_map(|claim| claim.metadata.labels.value(keys::NODE_POOL));
            pools
                .collect::<BTreeSet<_>>()
                .into_iter()
                .for_each(|pool| *waiting.entry(pool).or_default() += 1);
        }
        for node in &mut census.candidates {
            let pool = node.pool_name();
            let nodes = census.totals.get(&pool).map_or(0, |total| total.nodes);
            if waiting.get(&*pool).is_some_and(|moves| *moves > nodes / NODES_PER_WAITING_MOVE) {
                node.minimum_saving = None;
            }
        }
    }

    pub(super) fn look_for_moves(&mut self) {
        let (uptime, look) = (self.now.uptime, &self.disruption.look);
        // Until a move is stored, a snapshot would not show it.
        let is_unstored =
            self.disruption.moves.values().any(|underway| underway.phase == Phase::Recording);
        if look.next_alarm().is_none_or(|due| uptime < due) || is_unstored {
            return;
        }
        let look = &mut self.disruption.look;
        (look.last_at, look.due_at) = (uptime, uptime + IDLE_PAUSE);
        let (proposal, is_validating) =
            (look.proposal.take_if(|(_, due)| *due <= uptime), look.proposal.is_some());
        let (mut census, allowances) = (self.census(), self.allowances());
        if let Some((claims, _)) = proposal {
            self.disruption.look.epoch_tried = self.disruption.look.epoch;
            return self.validate(&claims, census, allowances);
        }
        let (look, seen) = (
            &mut self.disruption.look,
            (allowances.clone(), self.index.launch_limits(self.now.wall), census.outdated.clone()),
        );
        look.epoch += u64::from(std::mem::replace(&mut look.seen, seen.clone()) != seen);
        look.epoch_tried = look.epoch;
        census.candidates.retain(|node| node.last_tried < look.epoch);
        // While the scheduler fills new nodes, their room is not spare.
        let is_unsettled = is_validating || self.batch.awaits_scheduler();
        if is_unsettled {
            self.look_soon();
        }
        census
            .candidates
            .iter_mut()
            .filter(|_| is_unsettled)
            .for_each(|node| node.minimum_saving = None);
        let blockers = shortlist(&mut census, &allowances, &self.index, self.now.wall);
        self.report(blockers);
        if !census.candidates.is_empty() {
            self.disruption.look.is_thinking = true;
            let simulation = self.simulation(census, allowances);
            self.start(PlannerTask::Survey(simulation));
        }
    }

    fn validate(
        &mut self,
        claims: &[ClaimName],
        mut census: Candidates,
        allowances: DisruptionBudgets,
    ) {
        census.candidates.retain(|node| claims.contains(&node.name()));
        census.candidates.iter_mut().for_each(|node| node.renewal = None);
        let blockers = shortlist(&mut census, &allowances, &self.index, self.now.wall);
        if census.candidates.iter().filter(|node| node.minimum_saving.is_some()).count()
            < claims.len()
        {
            let why = blockers
                .protected
                .first()
                .map_or("its pods, its pool or the budget have changed", |it| &it.why);
            self.reject(claims, why);
            // They have not been tried as they are now. One may have become empty.
            return self.stir();
        }
        self.disruption.look.is_thinking = true;
        let simulation = self.simulation(census, allowances);
        self.start(PlannerTask::Confirm(simulation));
    }

    fn reject(&mut self, claims: &[ClaimName], why: &str) {
        let labels = move_labels(Reason::Underutilized, claims.len(), 0);
        self.metrics.meter.add(Metric::FailedValidations, &labels[2..], claims.len() as f64);
        for name in claims {
            self.tell_of(
                name,
                Severity::Normal,
                "ConsolidationRejected",
                &format!("The consolidation is off: {why}"),
            );
            self.note_tried(name);
        }
        self.look_soon();
    }

    fn note_tried(&mut self, claim: &ClaimName) {
        self.claims
            .get_mut(claim)
            .into_iter()
            .for_each(|memo| memo.tried_in = self.disruption.look.epoch_tried);
    }

    pub(crate) fn surveyed(
        &mut self,
        simulation: &DisruptionSimulation,
        SimulationResult { moves, refusals, .. }: SimulationResult,
    ) {
        self.disruption.look.is_thinking = false;
        for refusal in &refusals {
            self.note_tried(&refusal.node.name());
            self.explain(
                refusal,
                if refusal.reason.renews() { "DisruptionBlocked" } else { "Unconsolidatable" },
            );
        }
        let (proposed, immediate): (Vec<_>, Vec<_>) =
            moves.into_iter().partition(|it| it.reason == Reason::Underutilized);
        for proposal in proposed {
            let claims: Vec<_> = proposal.nodes.iter().map(Candidate::name).collect();
            let message = format!(
                "Underutilized: {}. It is checked again in {}s",
                proposal.summary(),
                VALIDATION.as_secs()
            );
            claims.iter().for_each(|name| {
                self.tell_of(name, Severity::Normal, "ConsolidationCandidate", &message)
            });
            self.disruption.look.proposal = Some((claims, self.now.uptime + VALIDATION));
        }
        for refusal in self.begin_moves(immediate, &simulation.snapshot) {
            self.note_tried(&refusal.node.name());
            self.explain(&refusal, "DisruptionBlocked");
        }
        self.look_soon();
    }

    pub(crate) fn confirmed(
        &mut self,
        simulation: &DisruptionSimulation,
        outcome: Result<Move, String>,
    ) {
        self.disruption.look.is_thinking = false;
        let claims = simulation.claims();
        let outcome = outcome.and_then(|approved| {
            let summary = approved.summary();
            self.begin_moves(vec![approved], &simulation.snapshot)
                .pop()
                .map_or(Ok(summary), |refusal| Err(refusal.why))
        });
        match outcome {
            Ok(summary) => claims.iter().for_each(|name| {
                self.tell_of(
                    name,
                    Severity::Normal,
                    "ConsolidationApproved",
                    &format!("Underutilized: {summary}"),
                )
            }),
            Err(why) => self.reject(&claims, &why),
        }
        self.look_soon();
    }

    /// Says it once, and again only when it changes: a cluster at rest gets no writes.
    pub(super) fn explain(
        &mut self,
        BlockedCandidate { node, reason, why }: &BlockedCandidate,
        event: &'static str,
    ) {
        let message = format!("Not removed as {reason:?}: {why}");
        let name = node.name();
        if self
            .claims
            .get_mut(&name)
            .is_some_and(|memo| memo.said.is_news(event, *reason, &message))
        {
            self.tell_of(&name, Severity::Normal, event, &message);
            let pods: Vec<_> =
                self.index.pods_on(&node.node.metadata.name).map(|(key, _)| key.clone()).collect();
            pods.iter().for_each(|pod| self.tell_of_protection(pod));
        }
    }

    fn report(&mut self, DisruptionBlockers { protected, unbudgeted }: DisruptionBlockers) {
        protected.iter().for_each(|refusal| self.explain(refusal, "DisruptionBlocked"));
        for (name, reasons) in unbudgeted {
            let Some(pool) = self.index.pools.get(&name).cloned() else { continue };
            for reason in reasons {
                if self
                    .pools
                    .entry(name.clone())
                    .or_default()
                    .said_unbudgeted
                    .insert((pool.metadata.generation, reason))
                {
                    self.tell(pools::unbudgeted(&pool, reason));
                }
            }
        }
    }
}
