//! How far a claim is in its life.

use serde::Serialize;

use super::fact::Claim;
use crate::api::condition::{Condition, INITIALIZED, LAUNCHED, REGISTERED};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Progress {
    Launching,
    Registering,
    Initializing,
    Running,
    Terminating,
}

/// Each stage of a launch, and the condition that ends it.
pub const STAGES: [(Progress, &str); 3] = [
    (Progress::Launching, LAUNCHED),
    (Progress::Registering, REGISTERED),
    (Progress::Initializing, INITIALIZED),
];

impl Progress {
    pub const ALL: [Self; 5] =
        [Self::Launching, Self::Registering, Self::Initializing, Self::Running, Self::Terminating];

    pub fn of(claim: &Claim) -> Self {
        if claim.metadata.is_deleting() {
            return Self::Terminating;
        }
        let conditions = &claim.status.conditions;
        if conditions.is_true(INITIALIZED) {
            return Self::Running;
        }
        let unfinished = STAGES.iter().find(|(_, type_)| !conditions.is_true(type_));
        unfinished.map_or(Self::Running, |(stage, _)| *stage)
    }

    /// The condition that says what a launch waits for.
    pub fn awaited(self, claim: &Claim) -> Option<&Condition> {
        let (_, type_) = STAGES.iter().find(|(stage, _)| *stage == self)?;
        claim.status.conditions.get(type_)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Launching => "launching",
            Self::Registering => "registering",
            Self::Initializing => "initializing",
            Self::Running => "running",
            Self::Terminating => "terminating",
        }
    }
}
