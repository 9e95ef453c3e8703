//! Removing nodes of our own accord: looking for moves, validating them, and seeing them through.

mod look;
mod moves;
mod setbacks;
mod verify;

use std::{collections::BTreeMap, time::Duration};

use karpenter_capi_core::{
    api::kind::Kind,
    capi::NotReady,
    model::names::ClaimName,
    state::{fact::Claim, snapshot::is_retired},
};
use karpenter_capi_planner::disrupt::{
    Horizon,
    budgets::{DisruptionBudgets, DisruptionState},
    candidates::Candidates,
    simulation::DisruptionSimulation,
};

use super::{Engine, claim::Turn, protocol::ReconcileKey};

pub use moves::{Fault, MoveId, Phase, Underway};
pub use setbacks::Backoff;

#[derive(Default)]
pub struct Disruption {
    moves: BTreeMap<MoveId, Underway>,
    has_resumed: bool,
    look: look::Look,
    /// The moves that a job is checking.
    verifying: Option<Vec<MoveId>>,
    /// When the pods that were last evicted will have landed, and whether they had when the check began.
    transit_ends: Duration,
    was_calm: bool,
    pub(super) setbacks: setbacks::Setbacks,
}

/// How often a move that is under way is looked at.
const TICK: Duration = Duration::from_millis(500);

impl Disruption {
    pub fn next_alarm(&self, uptime: Duration) -> Option<Duration> {
        let ticks = self.moves.values().any(|underway| underway.phase != Phase::Draining);
        [
            ticks.then_some(uptime + TICK),
            self.look.next_alarm().map(|at| if at <= uptime { uptime + TICK } else { at }),
        ]
        .into_iter()
        .flatten()
        .min()
    }
}

impl Engine {
    pub(super) fn disrupt(&mut self) {
        if !std::mem::replace(&mut self.disruption.has_resumed, true) {
            self.resume_moves();
            self.resume_halts();
        }
        if self.sees_all_protections().is_err() || self.resolving.is_due {
            return self.postpone_look();
        }
        self.advance_moves();
        self.verify_moves();
        self.look_for_moves();
    }

    /// Fails while something that could speak against a removal is out of sight.
    pub(super) fn sees_all_protections(&self) -> Result<(), NotReady> {
        self.active_cluster()?;
        let kinds = [Kind::PodDisruptionBudget, Kind::DaemonSet];
        for kind in kinds.into_iter().chain(Kind::POD_CONTROLLERS) {
            self.feeds.current(&kind.into())?;
        }
        self.sees_buffers()
    }

    pub(super) fn review_returns(&mut self) {
        let can_see = self.sees_all_protections().is_ok();
        let retiring = self.index.pools.iter().filter(|(_, pool)| self.is_deletion_meant(pool));
        let retiring = retiring.map(|(name, _)| name.clone()).collect();
        let changed =
            self.returns.review(&self.index, &mut self.rooms, &retiring, self.now.uptime, can_see);
        if changed.is_empty() {
            return;
        }
        for (claim, pool) in changed {
            self.agenda.mark(ReconcileKey::Claim(claim));
            self.agenda.mark(ReconcileKey::Pool(pool));
        }
        self.mark_retired_claims();
        self.look_soon();
    }

    pub(super) fn mark_retired_claims(&mut self) {
        for (name, _) in self.index.claims.iter().filter(|(_, claim)| is_retired(claim)) {
            self.agenda.mark(ReconcileKey::Claim(name.clone()));
        }
    }

    pub(super) fn move_of(&self, claim: &str) -> Option<&Underway> {
        self.disruption.moves.get(self.claims.get(claim)?.move_id.as_ref()?)
    }

    fn remembered_standing(&self, claim: &Claim) -> DisruptionState {
        let name = claim.metadata.name.as_str();
        let memo = self.claims.get(name);
        let turn = memo.map(|memo| memo.turn).unwrap_or_default();
        match self.move_of(name).map(|underway| &underway.phase) {
            _ if turn == Turn::Going || memo.is_some_and(|memo| memo.may_drain) => {
                DisruptionState::Going
            }
            Some(Phase::Cleared { .. } | Phase::Draining) => DisruptionState::Going,
            Some(_) => DisruptionState::Promised,
            None if turn == Turn::Promised => DisruptionState::Promised,
            None => DisruptionState::Serving,
        }
    }

    pub(super) fn allowances(&self) -> DisruptionBudgets {
        let mut allowances =
            DisruptionBudgets::count(&self.index, Horizon::Now, self.now.wall, |claim| {
                self.remembered_standing(claim)
            });
        self.returns.withhold_from(&mut allowances, &self.index);
        allowances
    }

    fn simulation(
        &self,
        census: Candidates,
        allowances: DisruptionBudgets,
    ) -> DisruptionSimulation {
        DisruptionSimulation::new(
            census,
            allowances,
            &self.index,
            &self.settings.policy,
            self.now.wall,
        )
    }

    fn mark_claims<'a>(&mut self, claims: impl IntoIterator<Item = &'a ClaimName>) {
        claims.into_iter().for_each(|claim| self.agenda.mark(ReconcileKey::Claim(claim.clone())));
    }
}
