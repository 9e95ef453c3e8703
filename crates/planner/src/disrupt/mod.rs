//! Which nodes should go, and what takes their place. Pure functions of the index, shared by `run` and `plan`.
//!
//! A `Candidates` finds the nodes that qualify. A `DisruptionSimulation` holds the few that are worth a trial, and decides on them.

pub mod budgets;
pub mod candidates;
pub mod consolidate;
pub mod displaced;
pub mod drift;
pub mod health;
pub mod preview;
pub mod protection;
pub mod simulation;
pub mod statics;
pub mod thresholds;

use karpenter_capi_core::model::{brief_list, budget::DisruptionReason, price::Price};
use serde::{Deserialize, Serialize};

use self::candidates::Candidate;
use crate::plan::Plan;

/// Why a node is removed of our own accord. The names are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    Empty,
    Underutilized,
    Drifted,
    Expired,
}

impl Reason {
    /// Budgets have no word for expiry, which renews a node as drift does.
    pub fn for_budgets(self) -> DisruptionReason {
        match self {
            Self::Empty => DisruptionReason::Empty,
            Self::Underutilized => DisruptionReason::Underutilized,
            Self::Drifted | Self::Expired => DisruptionReason::Drifted,
        }
    }

    pub fn renews(self) -> bool {
        matches!(self, Self::Drifted | Self::Expired)
    }
}

/// Whether waits and schedules count, as they do for the controller, or are taken to pass, as in a preview.
#[derive(Clone, Copy, PartialEq)]
pub enum Horizon {
    Now,
    Eventually,
}

/// Nodes to remove together, and the nodes that replace them.
pub struct Move {
    pub reason: Reason,
    pub nodes: Vec<Candidate>,
    pub plan: Plan,
}

impl Move {
    pub fn price_before(&self) -> Price {
        self.nodes.iter().map(|node| node.price).sum()
    }

    pub fn pods(&self) -> usize {
        self.nodes.iter().map(|node| node.node_usage.reschedulable).sum()
    }

    pub fn summary(&self) -> String {
        let names = brief_list(self.nodes.iter().map(|it| &it.node.metadata.name));
        let action =
            match brief_list(self.plan.claims.iter().map(|claim| &claim.offering.instance_type)) {
                sizes if sizes.is_empty() => format!("removing {names}"),
                sizes => format!("replacing {names} with {sizes}"),
            };
        let change = self.price_before().per_hour() - self.plan.price().per_hour();
        let effect = if change < 0.0 { "adds" } else { "saves" };
        format!("{action} {effect} {:.3} per hour; pods to move: {}", change.abs(), self.pods())
    }
}
