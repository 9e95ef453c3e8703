//! When to search for moves, which candidates to simulate, and what to say of those that stay.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use karpenter_capi_core::{
    api::kind::Kind,
    model::{
        budget::DisruptionReason,
        keys,
        names::{ClaimName, PoolName, Uid},
    },
    state::{boot_times::SLOW_BOOT, fact::Pool, index::Index, launch_limits::LaunchLimits},
};
use karpenter_capi_planner::disrupt::{
    Horizon, Move, Reason,
    blocker::{BlockedCandidate, Blocker, Ineligible},
    budgets::DisruptionBudgets,
    candidates::{Candidate, Candidates},
    move_costs::Demand,
    simulation::{DisruptionSimulation, SimulationResult},
};

use crate::{
    disruption::{
        Disruption, DisruptionContext,
        moves::{ActiveMove, Phase},
    },
    events::{Event, EventReason, do_not_disrupt_note, normal},
    metrics::MoveLabels,
    outbox::{Message, Outbox},
    provisioner::forecast::Forecast,
    task::PlannerTask,
    view::View,
};

/// How long a node must stay removable before it is removed.
const VALIDATION_DELAY: Duration = Duration::from_secs(15);
/// The time between searches while the cluster changes. It grows with the number of claims, as the
/// cost of a search does.
const SEARCH_INTERVAL: Duration = Duration::from_secs(2);
const SEARCH_INTERVAL_PER_CLAIM: Duration = Duration::from_millis(2);
/// The time between searches in a cluster at rest, where only time changes things such as a budget's
/// schedule.
const IDLE_SEARCH_INTERVAL: Duration = Duration::from_secs(30);
/// A node counts as surplus for this long after a simulation has last shown it.
const SURPLUS_VALIDITY: Duration = Duration::from_mins(5);
/// A pool may have one more move that waits for replacements for each this many nodes. That is enough
/// for the largest moves to use up the default budget.
const NODES_PER_WAITING_MOVE: usize = 320;

#[derive(Default)]
pub struct Search {
    /// This grows with every change that could make a failed simulation succeed. A node is simulated
    /// once in each epoch.
    epoch: u64,
    /// The epoch in which the latest search began.
    searched_epoch: u64,
    last_seen: Timed,
    last_at: Duration,
    due_at: Duration,
    /// When a search for underutilized nodes last found nothing.
    fruitless_at: Option<Duration>,
    is_simulating: bool,
    proposal: Option<Proposal>,
    /// The budgets of zero that have been reported, by pool and its generation then.
    reported_budgets: BTreeSet<(Uid, i64, DisruptionReason)>,
}

/// What a search saw of the things that time alone changes.
#[derive(Default, PartialEq)]
struct Timed {
    budgets: DisruptionBudgets,
    launch_limits: LaunchLimits,
    outdated: BTreeSet<ClaimName>,
    with_short_jobs: usize,
    /// This rises twice while the time for which workloads have been steady doubles. A longer calm
    /// makes further moves worth their cost.
    calm: u32,
    is_shrinking: bool,
}

/// A consolidation that has been found, and is worked out again before it begins.
struct Proposal {
    claims: Vec<ClaimName>,
    validate_at: Duration,
}

impl Search {
    pub(super) fn next_alarm(&self) -> Option<Duration> {
        if self.is_simulating {
            return None;
        }
        Some(self.proposal.as_ref().map_or(self.due_at, |it| it.validate_at.min(self.due_at)))
    }

    pub(super) fn run_soon(&mut self, index: &Index) {
        let claims = u32::try_from(index.claims.len()).unwrap_or(u32::MAX);
        self.run_by(self.last_at + SEARCH_INTERVAL + SEARCH_INTERVAL_PER_CLAIM * claims);
    }

    /// Where boots are slow, a search for underutilized nodes that has found nothing is not repeated at
    /// once. The steadier the workloads are, the less likely the next one is to find more.
    fn pause_ends(&self, forecast: &Forecast, uptime: Duration) -> Option<Duration> {
        let boot_time = Some(forecast.boot_time()).filter(|it| *it >= SLOW_BOOT)?;
        let pause = (forecast.demand(uptime).steady_for / 4).clamp(boot_time / 16, boot_time / 2);
        Some(self.fruitless_at? + pause).filter(|end| uptime < *end)
    }

    fn run_by(&mut self, uptime: Duration) {
        self.due_at = self.due_at.min(uptime);
    }
}

/// The event for a pool whose budget allows no node to go.
pub fn budget_is_zero(pool: &Pool, reason: DisruptionReason) -> Event {
    let message = format!("spec.disruption.budgets now allows no node to be removed as {reason}");
    normal(EventReason::DisruptionBlocked, message).on(Kind::NodePool, &pool.metadata)
}

/// Says why a node stays, and says it again only when that changes.
pub(super) fn report_blocked(
    view: &View,
    out: &mut Outbox,
    blocked: &BlockedCandidate,
    event: EventReason,
) {
    let note = normal(event, blocked.message());
    if !out.emit_if_changed(view, &blocked.node.name(), blocked.reason, note) {
        return;
    }
    for (key, pod) in view.index.pods_on(&blocked.node.node.metadata.name) {
        if let Some(note) = do_not_disrupt_note(pod, view.now.wall) {
            out.emit_on_pod(view, key, note);
        }
    }
}

impl Disruption {
    /// Notes that the cluster has changed, so that every node is worth another simulation.
    pub fn invalidate_candidates(&mut self, view: &View, out: &mut Outbox) {
        self.search.epoch += 1;
        self.search.run_soon(&view.index);
        // The change may also have taken the room of a buffer or a request.
        if !view.index.buffers.is_empty() || view.index.open_requests().next().is_some() {
            out.post(Message::PlanWanted);
        }
    }

    pub fn postpone_search(&mut self, view: &View) {
        self.search.last_at = view.now.uptime;
        self.search.due_at = view.now.uptime + SEARCH_INTERVAL;
        self.search.proposal = None;
    }

    pub fn search_for_moves(&mut self, cx: &mut DisruptionContext) {
        let view = cx.view;
        let uptime = view.now.uptime;
        // Until a move is stored, a snapshot would not show it.
        let has_unstored_move = self.moves.values().any(|active| active.phase == Phase::Recording);
        if has_unstored_move || self.search.next_alarm().is_none_or(|due| uptime < due) {
            return;
        }
        // A static pool that is short of nodes has to get them before it gives any up.
        if view.activity.awaits_moved_machines(uptime).is_some() {
            self.postpone_search(view);
            return;
        }
        self.search.last_at = uptime;
        self.search.due_at = uptime + IDLE_SEARCH_INTERVAL;
        let budgets = self.budgets(view, cx.departures);
        if let Some(proposal) = self.search.proposal.take_if(|it| it.validate_at <= uptime) {
            self.validate(cx, &proposal.claims, &budgets);
            return;
        }
        let shortlist = view.pipeline(Horizon::Now).shortlist(&budgets, |candidates| {
            self.narrow(cx, candidates);
            self.skip_tried(view, &budgets, candidates);
            // One consolidation is validated at a time. And while kube-scheduler fills new nodes,
            // their room is not spare.
            if self.search.proposal.is_some() || cx.provisioner.batch.awaits_scheduler() {
                self.search.run_soon(&view.index);
            } else if let Some(end) = self.search.pause_ends(&cx.provisioner.forecast, uptime) {
                self.search.run_by(end);
            } else {
                return;
            }
            for node in &mut candidates.nodes {
                node.minimum_saving = None;
            }
        });
        for blocked in &shortlist.protected {
            report_blocked(view, cx.out, blocked, EventReason::DisruptionBlocked);
        }
        self.report_zero_budgets(view, cx.out, shortlist.without_budget);
        if let Some(simulation) = shortlist.simulation {
            self.search.is_simulating = true;
            cx.out.start(view, PlannerTask::FindMoves(simulation));
        }
    }

    /// Takes out the candidates that only this process knows a reason to leave alone.
    fn narrow(&mut self, cx: &mut DisruptionContext, candidates: &mut Candidates) {
        let view = cx.view;
        if let Some(at) = candidates.next_eligible_at
            && let Ok(wait) = Duration::try_from(at.duration_since(view.now.wall))
        {
            self.search.run_by(view.now.uptime.saturating_add(wait));
        }
        let forecast = &cx.provisioner.forecast;
        candidates.expected_pods = forecast.expected.to_keep_room_for().cloned().collect();
        candidates.demand = Some(forecast.demand(view.now.uptime));
        self.skip_while_pods_are_missing(cx, candidates);
        self.skip_waiting_and_taken(cx, candidates);
        let rolling_out =
            self.pools_with_moves(&view.index, |it| it.stored.reason.is_drift_or_expiry());
        self.backoff.apply(view, cx.out, &mut candidates.nodes, rolling_out.into_keys().collect());
        self.skip_busy_pools(&view.index, candidates, forecast.boot_time());
    }

    fn skip_while_pods_are_missing(
        &mut self,
        cx: &mut DisruptionContext,
        candidates: &mut Candidates,
    ) {
        let mut stopped = Vec::new();
        for (name, why) in &candidates.ineligible {
            if let Ineligible::PoolStopped(_) = why {
                stopped.push(name.clone());
            }
        }
        candidates.nodes.retain(|node| {
            let Some(missing) = self.evicted_pods.overdue_for(&cx.view.index, &node.claim) else {
                return true;
            };
            let Some(reason) = node.reasons().next() else { return true };
            let blocked = BlockedCandidate::new(node, reason, Blocker::PodsNotBack(missing));
            report_blocked(cx.view, cx.out, &blocked, EventReason::DisruptionBlocked);
            stopped.push(node.name());
            false
        });
        // An empty node that was kept has to wait again, so that a rollout that resumes can use it.
        for name in &stopped {
            self.claims.entry(name).empty_since = None;
        }
    }

    fn skip_waiting_and_taken(&mut self, cx: &DisruptionContext, candidates: &mut Candidates) {
        let uptime = cx.view.now.uptime;
        let replacements: BTreeSet<_> =
            self.moves.values().flat_map(|it| &it.stored.replacements).collect();
        candidates.nodes.retain_mut(|node| {
            let name = node.name();
            let state = self.claims.entry(&name);
            node.last_tried = state.tried_in;
            let own_wait = if node.is_empty {
                *state.empty_since.get_or_insert(uptime) + VALIDATION_DELAY
            } else {
                state.empty_since = None;
                state.retry.until
            };
            let ready_at = own_wait.max(cx.provisioner.nominated_until(&name));
            if uptime < ready_at {
                self.search.run_by(ready_at);
                return false;
            }
            let is_taken = state.move_id.is_some() || replacements.contains(&name);
            !is_taken && cx.view.index.machine_of(&node.claim).is_some()
        });
    }

    /// Counts, for each pool, the moves of its nodes for which `counts` holds.
    fn pools_with_moves(
        &self,
        index: &Index,
        counts: impl Fn(&ActiveMove) -> bool,
    ) -> BTreeMap<PoolName, usize> {
        let mut moves = BTreeMap::new();
        for active in self.moves.values().filter(|active| counts(active)) {
            let claims = active.live_claims(index);
            let pools: BTreeSet<_> =
                claims.filter_map(|it| it.metadata.labels.get(keys::NODE_POOL)).collect();
            for pool in pools {
                *moves.entry(pool.into()).or_default() += 1;
            }
        }
        moves
    }

    /// Evicted pods go to the emptiest nodes, so one move's pods would fill the replacements of
    /// another move that still waits. Where that wait is long, nodes that need no replacement still go.
    fn skip_busy_pools(&self, index: &Index, candidates: &mut Candidates, boot_time: Duration) {
        let waiting = self.pools_with_moves(index, |active| !active.stored.replacements.is_empty());
        for node in &mut candidates.nodes {
            let pool = node.pool_name();
            let nodes = candidates.totals.get(&pool).map_or(0, |total| total.nodes);
            if waiting.get(&pool).is_some_and(|moves| *moves > nodes / NODES_PER_WAITING_MOVE) {
                node.may_not_be_replaced = true;
                if boot_time < SLOW_BOOT {
                    node.minimum_saving = None;
                }
            }
        }
    }

    /// Takes out the candidates that have been simulated since the cluster last changed.
    fn skip_tried(
        &mut self,
        view: &View,
        budgets: &DisruptionBudgets,
        candidates: &mut Candidates,
    ) {
        let search = &mut self.search;
        let has_short_job =
            |node: &&Candidate| node.job_work.iter().any(|it| it.short_job.is_some());
        let Demand { steady_for, is_shrinking } = candidates.demand.unwrap_or_default();
        let seen = Timed {
            budgets: budgets.clone(),
            launch_limits: view.index.launch_limits(view.now.wall),
            outdated: candidates.outdated.clone(),
            with_short_jobs: candidates.nodes.iter().filter(has_short_job).count(),
            calm: (steady_for.as_secs_f64().max(15.0).log2() * 2.0) as u32,
            is_shrinking,
        };
        if seen != search.last_seen {
            search.last_seen = seen;
            search.epoch += 1;
        }
        search.searched_epoch = search.epoch;
        candidates.nodes.retain(|node| node.last_tried < search.epoch);
    }

    fn note_tried(&mut self, claim: &ClaimName) {
        if let Some(state) = self.claims.get_mut(claim) {
            state.tried_in = self.search.searched_epoch;
        }
    }

    fn report_zero_budgets(
        &mut self,
        view: &View,
        out: &mut Outbox,
        pools: BTreeMap<PoolName, BTreeSet<DisruptionReason>>,
    ) {
        let reported = &mut self.search.reported_budgets;
        reported
            .retain(|(uid, ..)| view.index.pools.values().any(|pool| pool.metadata.uid == *uid));
        for (name, reasons) in pools {
            let Some(pool) = view.index.pools.get(&name) else { continue };
            for reason in reasons {
                if reported.insert((pool.metadata.uid.clone(), pool.metadata.generation, reason)) {
                    out.emit(view, budget_is_zero(pool, reason));
                }
            }
        }
    }

    /// Empty, drifted and expired nodes go at once. A consolidation is validated first.
    pub fn on_moves_found(
        &mut self,
        cx: &mut DisruptionContext,
        simulation: &DisruptionSimulation,
        result: SimulationResult,
    ) {
        self.search.is_simulating = false;
        if simulation.candidates().iter().any(|node| node.minimum_saving.is_some()) {
            self.search.fruitless_at = result.moves.is_empty().then_some(cx.view.now.uptime);
        }
        for blocked in &result.blocked {
            self.note_tried(&blocked.node.name());
            let event = if blocked.reason.is_drift_or_expiry() {
                EventReason::DisruptionBlocked
            } else {
                EventReason::Unconsolidatable
            };
            report_blocked(cx.view, cx.out, blocked, event);
        }
        if let Some(surplus) = &result.surplus {
            self.note_surplus(cx, simulation, surplus);
        }
        let mut immediate = Vec::new();
        for found in result.moves {
            if found.reason == Reason::Underutilized {
                self.propose(cx, &found);
            } else {
                immediate.push(found);
            }
        }
        for blocked in self.begin_moves(cx, immediate, &simulation.snapshot) {
            self.note_tried(&blocked.node.name());
            report_blocked(cx.view, cx.out, &blocked, EventReason::DisruptionBlocked);
        }
        self.search.run_soon(&cx.view.index);
    }

    fn note_surplus(
        &mut self,
        cx: &mut DisruptionContext,
        simulation: &DisruptionSimulation,
        surplus: &BTreeSet<ClaimName>,
    ) {
        for name in simulation.candidates().iter().map(Candidate::name) {
            let Some(state) = self.claims.get_mut(&name) else { continue };
            let until = surplus.contains(&name).then_some(cx.view.now.uptime + SURPLUS_VALIDITY);
            if std::mem::replace(&mut state.surplus_until, until).is_some() != until.is_some() {
                cx.out.enqueue_claims([&name]);
            }
        }
    }

    fn propose(&mut self, cx: &mut DisruptionContext, found: &Move) {
        let claims: Vec<_> = found.nodes.iter().map(Candidate::name).collect();
        let delay = VALIDATION_DELAY.as_secs();
        let summary = found.summary(cx.view.index.currency());
        let message = format!("Underutilized: {summary}. It is checked again in {delay}s");
        for name in &claims {
            cx.out.emit_on_claim_and_node(
                cx.view,
                name,
                normal(EventReason::ConsolidationCandidate, &message),
            );
        }
        self.search.proposal =
            Some(Proposal { claims, validate_at: cx.view.now.uptime + VALIDATION_DELAY });
    }

    fn validate(
        &mut self,
        cx: &mut DisruptionContext,
        claims: &[ClaimName],
        budgets: &DisruptionBudgets,
    ) {
        let view = cx.view;
        self.search.searched_epoch = self.search.epoch;
        let shortlist = view.pipeline(Horizon::Now).shortlist(budgets, |candidates| {
            self.narrow(cx, candidates);
            candidates.nodes.retain_mut(|node| {
                node.outdated = None;
                claims.contains(&node.name())
            });
        });
        let has_all_nodes = |simulation: &DisruptionSimulation| {
            simulation.candidates().iter().filter(|it| it.minimum_saving.is_some()).count()
                == claims.len()
        };
        if let Some(simulation) = shortlist.simulation.filter(has_all_nodes) {
            self.search.is_simulating = true;
            cx.out.start(view, PlannerTask::Validate(simulation));
            return;
        }
        let protected = shortlist.protected.into_iter().next();
        self.reject(cx, claims, &protected.map_or(Blocker::ChangedSinceChosen, |it| it.blocker));
        // The nodes have not been simulated as they are now, and one may have become empty.
        self.invalidate_candidates(view, cx.out);
    }

    pub fn on_validated(
        &mut self,
        cx: &mut DisruptionContext,
        simulation: &DisruptionSimulation,
        outcome: Result<Move, Blocker>,
    ) {
        self.search.is_simulating = false;
        self.search.run_soon(&cx.view.index);
        let claims: Vec<_> = simulation.candidates().iter().map(Candidate::name).collect();
        let approved = match outcome {
            Ok(approved) => approved,
            Err(blocker) => {
                self.reject(cx, &claims, &blocker);
                return;
            }
        };
        let message = format!("Underutilized: {}", approved.summary(cx.view.index.currency()));
        if let Some(blocked) = self.begin_moves(cx, vec![approved], &simulation.snapshot).pop() {
            self.reject(cx, &claims, &blocked.blocker);
            return;
        }
        for name in &claims {
            cx.out.emit_on_claim_and_node(
                cx.view,
                name,
                normal(EventReason::ConsolidationApproved, &message),
            );
        }
    }

    fn reject(&mut self, cx: &mut DisruptionContext, claims: &[ClaimName], blocker: &Blocker) {
        let labels = MoveLabels::new(Reason::Underutilized, claims.len(), 0);
        cx.out.metrics.count_failed_validation(labels, claims.len());
        let note = normal(
            EventReason::ConsolidationRejected,
            format!("The consolidation is off: {blocker}"),
        );
        for name in claims {
            cx.out.emit_on_claim_and_node(cx.view, name, note.clone());
            self.note_tried(name);
        }
    }
}
