//! Work that takes too long for the engine's own thread. Each job is a pure function of what it holds.

use crate::{
    disrupt::{
        Move,
        docket::{Docket, Ruling},
    },
    model::names::ClaimName,
    plan::{Plan, Stranded, plan},
    state::snapshot::Snapshot,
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

impl Job {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Provision(_) => "planned a batch",
            Self::Steer(_) => "planned nominations",
            Self::Survey(_) => "looked for nodes to remove",
            Self::Confirm(_) => "validated a consolidation",
            Self::Verify(..) => "checked where pods will go",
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
