//! Why a node stays. Events, logs, the preview of `plan` and `explain` all show these words.

use jiff::Timestamp;
use karpenter_capi_core::{
    capi::NotReady,
    model::{
        FieldError, Text, brief_list,
        keys::{MINIMUM_NODE_AGE, MINIMUM_SAVING},
        names::{ClaimName, NamespacedName, PoolName},
    },
};

use crate::{
    disrupt::{
        Reason, candidates::Candidate, cause::Retirement, displaced::MissingPods,
        protection::Protection,
    },
    plan::Stranded,
};

/// Why a node does not qualify for consolidation, drift or expiry in the first place.
#[derive(Debug, thiserror::Error)]
pub enum Ineligible {
    #[error("Its NodePool is being deleted, so it retires once its pods have room elsewhere")]
    PoolDeleted,
    #[error("Its NodePool is no longer one that this controller scales")]
    PoolUnusable,
    /// The pool has stopped disrupting nodes. This holds the message of its condition.
    #[error("{0}")]
    PoolStopped(String),
    #[error("It has no NodePool, so it is never consolidated")]
    NoPool,
    #[error("Its NodePool is static (spec.replicas), so it is never consolidated")]
    Static,
    #[error("Its NodePool has consolidateAfter: Never")]
    Never,
    #[error("A pod came or went within its NodePool's consolidateAfter")]
    WithinConsolidateAfter,
    #[error("Its NodePool's consolidationPolicy is WhenEmpty, and it has pods")]
    OnlyWhenEmpty,
    #[error("It is not Ready, so it is left to repair")]
    NodeNotReady,
    #[error("Its price is unknown, so no saving can be worked out; add its size to the catalog")]
    PriceUnknown,
    #[error("Only empty nodes of its NodePool are consolidated until this is corrected: {0}")]
    InvalidThresholds(FieldError),
    #[error("It is not consolidated before {0} ({MINIMUM_NODE_AGE})")]
    TooYoung(Timestamp),
    #[error("Nothing could replace it, as {0}")]
    ClassNotReady(NotReady),
    #[error("Its NodePool is growing, and its room may be needed")]
    PoolGrowing,
}

/// What keeps a node that qualifies for removal, or ends a move that has begun.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Blocker {
    // Protections and budgets.
    #[error("{0}")]
    Protected(Protection),
    #[error("{0}")]
    PodsNotBack(MissingPods),
    #[error("{}", .0.message)]
    CannotObserve(NotReady),
    #[error("spec.disruption.budgets has no room for it now")]
    NoBudgetLeft,
    #[error("spec.disruption.budgets of NodePool {0} allows none")]
    BudgetAllowsNone(PoolName),
    #[error("the budgets of NodePool {0} now allow none")]
    BudgetClosed(PoolName),
    #[error("other nodes that are leaving or not Ready use up the budget")]
    BudgetUsedByOthers,
    #[error("it is not Ready, so it waits until it recovers or is repaired")]
    LeftToRepair,

    // Room for the node's pods.
    #[error("pod {0} is expected on it")]
    PodExpected(NamespacedName),
    #[error(
        "pod {0} spreads over zones, and other pods of its workload are pending while nodes start"
    )]
    SpreadIncomplete(NamespacedName),
    #[error("{0}")]
    Stranded(Stranded),
    #[error(
        "its room is needed, by a CapacityBuffer, by expected pods or by pods that cost nothing to evict"
    )]
    RoomNeeded,
    #[error("the room that it counted on has been taken")]
    RoomTaken,
    #[error(
        "no node can be launched for pod {pod} for now: {why}. Delete the NodeClaim to drain it \
         regardless"
    )]
    NoRoomYet { pod: NamespacedName, why: String },

    // What a consolidation must be worth. Prices are per hour.
    #[error(
        "it costs {price:.3} per hour, and its cheapest replacement ({instance_types}) would cost \
         {replacement_price:.3}"
    )]
    NoCheaperReplacement { price: f64, instance_types: String, replacement_price: f64 },
    #[error(
        "a move would save {saving:.3} per hour, below the minimum of {minimum:.3} \
         ({MINIMUM_SAVING})"
    )]
    SavingTooSmall { saving: f64, minimum: f64 },
    #[error("a commitment pays for it, so removing it would save only {saving:.3} per hour")]
    PaidFor { saving: f64 },
    #[error("pod {0} of a Job is under an hour old, and is left to finish")]
    ShortJob(NamespacedName),
    #[error("a move would save {saving:.3} per hour, which is less than its Jobs would lose")]
    JobWorkLost { saving: f64 },
    #[error(
        "a move would need {payback_minutes} minutes to save what its replacements cost while they \
         boot, and the workloads have not been steady for that long"
    )]
    PaysBackTooLate { payback_minutes: u64 },
    #[error("it would need a replacement, and another move of its pool waits for one")]
    OtherReplacementStarting,
    #[error("the replacement would be another {0}")]
    SameInstanceType(Text),
    #[error(
        "cheaper spot capacity would save {saving:.3} per hour, but the feature gate \
         SpotToSpotConsolidation is off"
    )]
    SpotToSpotOff { saving: f64 },
    #[error(
        "cheaper spot capacity would save {saving:.3} per hour, but that needs {needed} cheaper \
         sizes to choose from, and there are {found}"
    )]
    TooFewSpotTypes { saving: f64, needed: usize, found: usize },
    #[error("too few cheaper sizes fit its pods for minValues {needed} of {key}")]
    TooFewCheaperValues { key: Text, needed: usize },
    #[error(
        "saving {saving:.3} per hour scores {score:.2} against the pods that move, and {rule} \
         needs {needed:.2}"
    )]
    NotWorthEvictions { saving: f64, score: f64, needed: f64, rule: ScoreRule },
    #[error("if its nodes drained together, a pod might find no room and wait for a boot")]
    TooTightTogether,
    #[error(
        "the last move of pods like its own was undone by new nodes, so they are left in peace \
         for a while, and until the pods or prices change"
    )]
    ConsolidationUndone,

    // Static pools.
    #[error("its pool is not usable")]
    PoolUnusable,
    #[error("its pool cannot be scaled now")]
    PoolCannotScale,
    #[error("its pool has more nodes than spec.replicas")]
    AboveReplicas,
    #[error("its replacement is still starting")]
    ReplacementStarting,
    /// No replacement can be launched. This holds the planner's explanation.
    #[error("{0}")]
    CannotLaunch(String),

    // The cluster has changed since the move was chosen.
    #[error("the node or its pool's budget has just been taken")]
    JustTaken,
    #[error("its pods, its pool or the budget have changed")]
    ChangedSinceChosen,
    #[error("node {0} no longer qualifies")]
    NoLongerQualifies(Text),
    #[error("NodeClaim {0} was made anew")]
    ClaimRecreated(ClaimName),
    #[error("{0}")]
    Retiring(Retirement),

    // The move could not be carried out.
    #[error("its replacement {claim} was given up: {why}")]
    ReplacementGivenUp { claim: ClaimName, why: String },
    #[error("its replacement {0} is gone")]
    ReplacementGone(ClaimName),
    #[error("its replacement {} was not initialized in time", brief_list(.0))]
    ReplacementsTimedOut(Vec<ClaimName>),
    #[error("the successor of pod {0} did not become Ready in time, so that pod stays")]
    SuccessorNotReady(NamespacedName),
    #[error("it has taken too long")]
    MoveTimedOut,
}

impl Blocker {
    /// Whether it also keeps the node out of every move with other nodes.
    pub fn holds_in_any_move(&self) -> bool {
        matches!(self, Self::ShortJob(_) | Self::PodExpected(_))
    }
}

/// The rule that asks a consolidation to be worth its evictions.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum ScoreRule {
    #[error("the policy Balanced")]
    Balanced,
    #[error("a pool this close to its lowest possible price")]
    NearLowestPrice,
    #[error("a pool whose workloads are changing")]
    Changing,
}

impl From<Protection> for Blocker {
    fn from(protection: Protection) -> Self {
        Self::Protected(protection)
    }
}

impl From<Stranded> for Blocker {
    fn from(stranded: Stranded) -> Self {
        Self::Stranded(stranded)
    }
}

/// A node that qualifies for removal for `reason`, and stays.
pub struct BlockedCandidate {
    pub node: Candidate,
    pub reason: Reason,
    pub blocker: Blocker,
}

impl BlockedCandidate {
    pub fn new(node: &Candidate, reason: Reason, blocker: Blocker) -> Self {
        Self { node: node.clone(), reason, blocker }
    }

    pub fn message(&self) -> String {
        format!("Not removed as {}: {}", self.reason, self.blocker)
    }
}
