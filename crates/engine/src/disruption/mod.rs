//! Voluntary disruption: searching for moves, validating them, and seeing them through.
//!
//! A move goes through the phases of [`moves::Phase`]. This component decides when a move's nodes
//! may be drained, and termination then drains them.

pub mod backoff;
pub mod changes;
pub mod check;
pub mod claim_steps;
pub mod evicted;
pub mod moves;
pub mod scale_down;
pub mod search;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use karpenter_capi_core::{
    model::names::PoolName,
    state::{fact::Claim, snapshot::is_retired},
};
use karpenter_capi_planner::disrupt::{
    Horizon,
    blocker::Blocker,
    budgets::{DisruptionBudgets, DisruptionState},
};

use crate::{
    disruption::{
        backoff::{Backoff, DisruptionBackoff},
        changes::may_make_a_node_removable,
        check::DrainCheck,
        evicted::EvictedPods,
        moves::{ActiveMove, Fault, MoveId, Phase},
        scale_down::ScaleDown,
        search::Search,
    },
    outbox::Outbox,
    per_claim::PerClaim,
    provisioner::Provisioner,
    termination::departures::Departures,
    view::{Change, View},
};

/// How often a move that is under way is looked at.
const TICK: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Disruption {
    pub backoff: DisruptionBackoff,
    pub evicted_pods: EvictedPods,
    pub scale_down: ScaleDown,
    moves: BTreeMap<MoveId, ActiveMove>,
    claims: PerClaim<CandidateState>,
    search: Search,
    check: DrainCheck,
    has_resumed: bool,
}

/// What disruption remembers of one claim. Times are uptimes.
#[derive(Default)]
struct CandidateState {
    /// The move that removes the claim.
    move_id: Option<MoveId>,
    /// The claim is a replacement in a move that has timed out.
    is_timed_out_replacement: bool,
    last_pod_event: Option<Timestamp>,
    empty_since: Option<Duration>,
    /// This is set if a simulation has lately shown that the other nodes could do without this one.
    surplus_until: Option<Duration>,
    /// The epoch in which a simulation of the node's removal last came to nothing.
    tried_in: u64,
    /// This holds the node back after a move of it has failed.
    retry: Backoff,
}

/// What disruption's steps read, and where their results go.
pub struct DisruptionContext<'a> {
    pub view: &'a View,
    pub out: &'a mut Outbox,
    pub provisioner: &'a Provisioner,
    pub departures: &'a Departures,
}

impl Disruption {
    pub fn next_alarm(&self, uptime: Duration) -> Option<Duration> {
        let next_tick = uptime + TICK;
        let has_moves = self.moves.values().any(|active| active.phase != Phase::Draining);
        // A search that is overdue waits for a move to be stored, and must not spin meanwhile.
        let search = self.search.next_alarm().map(|at| if at <= uptime { next_tick } else { at });
        let alarms = [
            has_moves.then_some(next_tick),
            search,
            self.evicted_pods.next_alarm(),
            self.scale_down.next_alarm(),
        ];
        alarms.into_iter().flatten().min()
    }

    /// Takes up what an earlier controller has stored, on the first pass as the leader.
    pub fn resume_once(&mut self, cx: &mut DisruptionContext) {
        if !self.has_resumed {
            self.has_resumed = true;
            self.resume_moves(cx);
            self.backoff.resume_paused_rollouts(cx.view);
        }
    }

    pub fn forget_claim(&mut self, name: &str) {
        self.claims.remove(name);
    }

    pub fn on_change(&mut self, view: &View, out: &mut Outbox, change: Change) {
        if let Some(claim) = change.new_claim()
            && let Some(earlier) = self.claims.observe(claim)
            && let Some(id) = earlier.move_id
        {
            let blocker = Blocker::ClaimRecreated(change.key.name().into());
            self.cancel_move(view, out, &id, Fault::Nobody, &blocker);
        }
        for claim in change.claims_with_pod_event(view) {
            let state = self.claims.entry(&claim);
            state.last_pod_event = Some(view.now.wall);
            state.empty_since = None;
        }
        self.evicted_pods.on_change(&view.index, change);
        if may_make_a_node_removable(&view.index, change) {
            self.invalidate_candidates(view, out);
        }
    }

    /// `retiring` are the pools that were deleted on purpose.
    pub fn review_evicted_pods(
        &mut self,
        cx: &mut DisruptionContext,
        retiring: &BTreeSet<PoolName>,
    ) {
        if self.evicted_pods.review(cx.view, cx.out, &cx.provisioner.rooms, retiring) {
            enqueue_retiring_claims(cx.view, cx.out);
            self.search.run_soon(&cx.view.index);
        }
    }

    pub fn on_rooms_planned(&mut self, view: &View, out: &mut Outbox) {
        self.evicted_pods.review_soon();
        enqueue_retiring_claims(view, out);
    }

    /// When a pod last came to the claim's node or left it, as far as this process has seen.
    pub fn last_pod_event(&self, claim: &str) -> Option<Timestamp> {
        self.claims.get(claim)?.last_pod_event
    }

    /// The budgets, with the decisions that are not stored yet.
    pub fn budgets(&self, view: &View, departures: &Departures) -> DisruptionBudgets {
        let unstored_state = |claim: &Claim| {
            let name = claim.metadata.name.as_str();
            let by_move = match self.move_of(name).map(|active| &active.phase) {
                None => DisruptionState::Serving,
                Some(Phase::ApprovedToDrain(_) | Phase::Draining) => DisruptionState::Disrupted,
                Some(_) => DisruptionState::Reserved,
            };
            by_move.max(departures.disruption_state(name))
        };
        let mut budgets =
            DisruptionBudgets::count(&view.index, Horizon::Now, view.now.wall, unstored_state);
        self.evicted_pods.count_against(&mut budgets, &view.index);
        budgets
    }
}

fn enqueue_retiring_claims(view: &View, out: &mut Outbox) {
    let retiring = view.index.claims.iter().filter(|(_, claim)| is_retired(claim));
    out.enqueue_claims(retiring.map(|(name, _)| name));
}
