//! Work that takes too long for the engine's own thread. Each task is a pure function of what it
//! holds, and its result comes back as an input.

use std::collections::BTreeSet;

use karpenter_capi_core::{
    model::names::ClaimName,
    state::snapshot::{NodeView, Snapshot},
};
use karpenter_capi_planner::{
    disrupt::{
        Move,
        blocker::Blocker,
        simulation::{DisruptionSimulation, SimulationResult},
    },
    plan::{Opening, Plan, Stranded, Zones, fill_opening_nodes, plan, plan_around_spreads},
};

pub enum PlannerTask {
    /// Plan new nodes for a batch of pending pods.
    Provision(Snapshot),
    /// Plan which pending pod is nominated to which new node.
    Steer(Snapshot),
    /// The same for these nodes, which open long before the others of their batch.
    SteerAlone(Snapshot, BTreeSet<ClaimName>, Zones),
    FindMoves(DisruptionSimulation),
    /// Work out a consolidation again, some time after it was found.
    Validate(DisruptionSimulation),
    /// Check that the pods of each set of claims still have somewhere to go.
    CheckBeforeDrain(DisruptionSimulation, Vec<Vec<ClaimName>>),
}

pub enum PlannerResult {
    Provision(Snapshot, Plan),
    Steer(Snapshot, Plan),
    SteerAlone(Snapshot, Opening),
    FindMoves(DisruptionSimulation, SimulationResult),
    Validate(DisruptionSimulation, Result<Move, Blocker>),
    CheckBeforeDrain(DisruptionSimulation, Vec<Result<Plan, Stranded>>),
}

/// At most one task of each kind runs at a time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PlannerTaskKind {
    Provision,
    Steer,
    FindMoves,
    Validate,
    CheckBeforeDrain,
}

impl PlannerTaskKind {
    /// What the log says when such a task has finished.
    pub fn done(self) -> &'static str {
        match self {
            Self::Provision => "planned a batch",
            Self::Steer => "planned nominations",
            Self::FindMoves => "looked for nodes to remove",
            Self::Validate => "validated a consolidation",
            Self::CheckBeforeDrain => "checked where pods will go",
        }
    }

    /// The value of the label `controller` in metrics.
    pub fn controller(self) -> &'static str {
        match self {
            Self::Provision => "provisioner",
            Self::Steer => "steering",
            Self::FindMoves | Self::Validate | Self::CheckBeforeDrain => "disruption",
        }
    }
}

impl PlannerResult {
    pub fn task(&self) -> PlannerTaskKind {
        match self {
            Self::Provision(..) => PlannerTaskKind::Provision,
            Self::Steer(..) | Self::SteerAlone(..) => PlannerTaskKind::Steer,
            Self::FindMoves(..) => PlannerTaskKind::FindMoves,
            Self::Validate(..) => PlannerTaskKind::Validate,
            Self::CheckBeforeDrain(..) => PlannerTaskKind::CheckBeforeDrain,
        }
    }
}

impl PlannerTask {
    pub fn task(&self) -> (PlannerTaskKind, &Snapshot) {
        match self {
            Self::Provision(snapshot) => (PlannerTaskKind::Provision, snapshot),
            Self::Steer(snapshot) | Self::SteerAlone(snapshot, ..) => {
                (PlannerTaskKind::Steer, snapshot)
            }
            Self::FindMoves(simulation) => (PlannerTaskKind::FindMoves, &simulation.snapshot),
            Self::Validate(simulation) => (PlannerTaskKind::Validate, &simulation.snapshot),
            Self::CheckBeforeDrain(simulation, _) => {
                (PlannerTaskKind::CheckBeforeDrain, &simulation.snapshot)
            }
        }
    }

    pub fn run(self) -> PlannerResult {
        match self {
            Self::Provision(snapshot) => {
                let plan = plan(&snapshot);
                PlannerResult::Provision(snapshot, plan)
            }
            Self::Steer(snapshot) => {
                let plan = plan_around_spreads(&snapshot);
                PlannerResult::Steer(snapshot, plan)
            }
            Self::SteerAlone(snapshot, claims, zones) => {
                let opens =
                    |node: &NodeView| node.claim.as_ref().is_some_and(|it| claims.contains(it));
                let opening = fill_opening_nodes(&snapshot, zones, opens);
                PlannerResult::SteerAlone(snapshot, opening)
            }
            Self::FindMoves(simulation) => {
                let result = simulation.find_moves();
                PlannerResult::FindMoves(simulation, result)
            }
            Self::Validate(simulation) => {
                let outcome = simulation.validate();
                PlannerResult::Validate(simulation, outcome)
            }
            Self::CheckBeforeDrain(simulation, sets) => {
                let outcomes = simulation.check_before_drain(&sets);
                PlannerResult::CheckBeforeDrain(simulation, outcomes)
            }
        }
    }
}
