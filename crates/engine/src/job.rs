//! Work that takes too long for the engine's own thread. Each job is a pure function of what it holds.

use karpenter_capi_core::{model::names::ClaimName, state::snapshot::Snapshot};
use karpenter_capi_planner::{
    disrupt::{
        Move,
        docket::{Docket, Ruling},
    },
    plan::{Plan, Stranded, plan},
};

pub enum Job {
    Provision(Snapshot),
    Steer(Snapshot),
    Survey(Docket),
    Confirm(Docket),
    Verify(Docket, Vec<Vec<ClaimName>>),
}

pub enum Finished {
    Provision(Snapshot, Plan),
    Steer(Snapshot, Plan),
    Survey(Docket, Ruling),
    Confirm(Docket, Result<Move, String>),
    Verify(Docket, Vec<Result<Plan, Stranded>>),
}

/// At most one job of each runs at a time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    Provision,
    Steer,
    Survey,
    Confirm,
    Verify,
}

impl Task {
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

impl Finished {
    pub fn task(&self) -> Task {
        match self {
            Self::Provision(..) => Task::Provision,
            Self::Steer(..) => Task::Steer,
            Self::Survey(..) => Task::Survey,
            Self::Confirm(..) => Task::Confirm,
            Self::Verify(..) => Task::Verify,
        }
    }
}

impl Job {
    pub fn task(&self) -> (Task, &Snapshot) {
        match self {
            Self::Provision(snapshot) => (Task::Provision, snapshot),
            Self::Steer(snapshot) => (Task::Steer, snapshot),
            Self::Survey(docket) => (Task::Survey, &docket.snapshot),
            Self::Confirm(docket) => (Task::Confirm, &docket.snapshot),
            Self::Verify(docket, _) => (Task::Verify, &docket.snapshot),
        }
    }

    pub fn run(self) -> Finished {
        fn with<I, O>(input: I, work: impl FnOnce(&I) -> O, finished: fn(I, O) -> Finished) -> Finished {
            let output = work(&input);
            finished(input, output)
        }
        match self {
            Self::Provision(snapshot) => with(snapshot, plan, Finished::Provision),
            Self::Steer(snapshot) => with(snapshot, plan, Finished::Steer),
            Self::Survey(docket) => with(docket, Docket::survey, Finished::Survey),
            Self::Confirm(docket) => with(docket, Docket::confirm, Finished::Confirm),
            Self::Verify(docket, sets) => with(docket, |docket| docket.verify(&sets), Finished::Verify),
        }
    }
}
