//! Work that takes too long for the engine's own thread. Each job is a pure function of what it holds.

use karpenter_capi_core::{model::names::ClaimName, state::snapshot::Snapshot};
use karpenter_capi_planner::{
    disrupt::{
        Move,
        simulation::{DisruptionSimulation, SimulationResult},
    },
    plan::{Plan, Stranded, plan},
};

pub enum PlannerTask {
    Provision(Snapshot),
    Steer(Snapshot),
    Survey(DisruptionSimulation),
    Confirm(DisruptionSimulation),
    Verify(DisruptionSimulation, Vec<Vec<ClaimName>>),
}

pub enum PlannerResult {
    Provision(Snapshot, Plan),
    Steer(Snapshot, Plan),
    Survey(DisruptionSimulation, SimulationResult),
    Confirm(DisruptionSimulation, Result<Move, String>),
    Verify(DisruptionSimulation, Vec<Result<Plan, Stranded>>),
}

/// At most one job of each runs at a time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PlannerTaskKind {
    Provision,
    Steer,
    Survey,
    Confirm,
    Verify,
}

impl PlannerTaskKind {
    pub fn done(self) -> &'static str {
        match self {
            Self::Provision => "planned a batch",
            Self::Steer => "planned nominations",
            Self::Survey => "looked for nodes to remove",
            Self::Confirm => "validated a consolidation",
            Self::Verify => "checked where pods will go",
        }
    }

    /// For metrics.
    pub fn controller(self) -> &'static str {
        match self {
            Self::Provision => "provisioner",
            Self::Steer => "steering",
            Self::Survey | Self::Confirm | Self::Verify => "disruption",
        }
    }
}

impl PlannerResult {
    pub fn task(&self) -> PlannerTaskKind {
        match self {
            Self::Provision(..) => PlannerTaskKind::Provision,
            Self::Steer(..) => PlannerTaskKind::Steer,
            Self::Survey(..) => PlannerTaskKind::Survey,
            Self::Confirm(..) => PlannerTaskKind::Confirm,
            Self::Verify(..) => PlannerTaskKind::Verify,
        }
    }
}

impl PlannerTask {
    pub fn task(&self) -> (PlannerTaskKind, &Snapshot) {
        match self {
            Self::Provision(snapshot) => (PlannerTaskKind::Provision, snapshot),
            Self::Steer(snapshot) => (PlannerTaskKind::Steer, snapshot),
            Self::Survey(simulation) => (PlannerTaskKind::Survey, &simulation.snapshot),
            Self::Confirm(simulation) => (PlannerTaskKind::Confirm, &simulation.snapshot),
            Self::Verify(simulation, _) => (PlannerTaskKind::Verify, &simulation.snapshot),
        }
    }

    pub fn run(self) -> PlannerResult {
        fn with<I, O>(
            input: I,
            work: impl FnOnce(&I) -> O,
            finished: fn(I, O) -> PlannerResult,
        ) -> PlannerResult {
            let output = work(&input);
            finished(input, output)
        }
        match self {
            Self::Provision(snapshot) => with(snapshot, plan, PlannerResult::Provision),
            Self::Steer(snapshot) => with(snapshot, plan, PlannerResult::Steer),
            Self::Survey(simulation) => {
                with(simulation, DisruptionSimulation::survey, PlannerResult::Survey)
            }
            Self::Confirm(simulation) => {
                with(simulation, DisruptionSimulation::confirm, PlannerResult::Confirm)
            }
            Self::Verify(simulation, sets) => {
                with(simulation, |simulation| simulation.verify(&sets), PlannerResult::Verify)
            }
        }
    }
}
