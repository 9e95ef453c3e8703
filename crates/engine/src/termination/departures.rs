//! What termination remembers of each claim. Other components may ask, and never write.

use std::time::Duration;

use jiff::Timestamp;
use karpenter_capi_core::state::fact::Claim;
use karpenter_capi_planner::disrupt::{
    budgets::{DisruptionState, has_begun_draining},
    cause::Cause,
};

use crate::{
    per_claim::PerClaim,
    termination::{grace::GracePause, head_start::LastEvicted},
};

#[derive(Default)]
pub struct Departures(pub(super) PerClaim<Departure>);

#[derive(Default)]
pub(super) struct Departure {
    /// Why we are deleting the claim.
    pub cause: Option<Cause>,
    /// Whether the API server refused our last deletion because the claim had changed. Someone else
    /// may have deleted it first.
    pub was_overtaken: bool,
    /// The node's place in its deleted pool's budget, for as long as that is not stored.
    pub turn: DisruptionState,
    pub drain: DrainPhase,
    pub last_evicted: Option<LastEvicted>,
    pub grace: GracePause,
    /// The uptime at which the claim was first seen to be deleted.
    pub deleted_at: Option<Duration>,
    /// Whether the claim's pool has been read live since then.
    pub has_read_pool: bool,
    /// When the node was first seen to be failing.
    pub failing_since: Option<Timestamp>,
    /// When its repair was last held back.
    pub repair_deferred_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum DrainPhase {
    /// The claim is not deleted, may have been deleted by mistake, or waits for its turn.
    #[default]
    NotBegun,
    Evicting,
    /// A live list has shown no pod that the drain waits for.
    ListedEmpty,
}

impl Departures {
    /// Why we have deleted the claim, or are about to.
    pub fn cause(&self, claim: &str) -> Option<Cause> {
        self.0.get(claim)?.cause
    }

    pub(super) fn drain_phase(&self, claim: &str) -> DrainPhase {
        self.0.get(claim).map(|departure| departure.drain).unwrap_or_default()
    }

    /// Whether we have deleted the claim ourselves, or have found that whoever did meant its node to
    /// go now.
    pub fn is_meant_to_go(&self, claim: &Claim) -> bool {
        let name = claim.metadata.name.as_str();
        has_begun_draining(claim)
            || self.0.get(name).is_some_and(|it| it.cause.is_some() && !it.was_overtaken)
            || self.drain_phase(name) != DrainPhase::NotBegun
    }

    /// How the claim counts against its pool's budget, by what is not stored yet.
    pub fn disruption_state(&self, claim: &str) -> DisruptionState {
        match self.0.get(claim) {
            Some(departure) if departure.drain != DrainPhase::NotBegun => {
                DisruptionState::Disrupted
            }
            Some(departure) => departure.turn,
            None => DisruptionState::Serving,
        }
    }
}
