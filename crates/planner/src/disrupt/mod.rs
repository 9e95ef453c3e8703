//! Which nodes should go, and what takes their place.
//!
//! Everything here is a pure function of the index. [`pipeline::Pipeline`] is the entry point: it
//! finds the candidates, applies budgets and protections, and prepares the simulation that decides
//! on a [`Move`]. The controller, the dry run, the preview of `plan` and `explain` all use it.

pub mod blocker;
pub mod budgets;
pub mod candidates;
pub mod cause;
pub mod consolidate;
pub mod displaced;
pub mod drift;
mod growth;
pub mod health;
pub mod move_costs;
pub mod pipeline;
pub mod preview;
pub mod protection;
pub mod repair_brake;
pub mod risks;
pub mod simulation;
pub mod statics;
pub mod thresholds;
mod waste;

use std::fmt;

use karpenter_capi_core::{
    api::catalog::CapacityType,
    model::{brief_list, budget::DisruptionReason, counted, price::Price},
};
use serde::{Deserialize, Serialize};

use self::candidates::Candidate;
use crate::plan::Plan;

/// Why a node is disrupted voluntarily. The variants' names are stored in the annotation `move`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    Empty,
    Underutilized,
    Drifted,
    Expired,
}

impl Reason {
    pub const ALL: [Self; 4] = [Self::Empty, Self::Underutilized, Self::Drifted, Self::Expired];

    /// The word that conditions, events and JSON output use.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Empty => "Empty",
            Self::Underutilized => "Underutilized",
            Self::Drifted => "Drifted",
            Self::Expired => "Expired",
        }
    }

    /// Budgets have no reason for expiry, so it counts as drift.
    pub fn for_budgets(self) -> DisruptionReason {
        match self {
            Self::Empty => DisruptionReason::Empty,
            Self::Underutilized => DisruptionReason::Underutilized,
            Self::Drifted | Self::Expired => DisruptionReason::Drifted,
        }
    }

    /// Whether the node has to be replaced even if that saves nothing.
    pub fn is_drift_or_expiry(self) -> bool {
        matches!(self, Self::Drifted | Self::Expired)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// Whether waiting periods and schedules count.
#[derive(Clone, Copy, PartialEq)]
pub enum Horizon {
    /// They count, as they do for the controller.
    Now,
    /// They are taken to have passed, as in a preview.
    Eventually,
}

/// Nodes to remove together, and the nodes that replace them. Upstream calls this a command.
pub struct Move {
    pub reason: Reason,
    pub nodes: Vec<Candidate>,
    /// By how much the bill falls without the nodes.
    pub freed: Price,
    pub plan: Plan,
}

impl Move {
    /// This is negative if the move adds to the bill.
    pub fn saving(&self) -> Price {
        Price(self.freed.0 - self.plan.to_pay().0)
    }

    pub fn pods(&self) -> usize {
        self.nodes.iter().map(|node| node.usage.reschedulable).sum()
    }

    pub fn summary(&self, currency: &str) -> String {
        let names = brief_list(self.nodes.iter().map(|candidate| &candidate.node.metadata.name));
        let instance_types =
            brief_list(self.plan.claims.iter().map(|claim| match claim.offering.capacity_type {
                CapacityType::OnDemand => claim.offering.instance_type.to_string(),
                other => format!("{other} {}", claim.offering.instance_type),
            }));
        let action = if instance_types.is_empty() {
            format!("removing {names}")
        } else {
            format!("replacing {names} with {instance_types}")
        };
        let saving = self.saving().per_hour();
        let effect = match saving {
            ..=-0.0005 => format!("adds {:.3} {currency} per hour", -saving),
            0.0005.. => format!("saves {saving:.3} {currency} per hour"),
            _ => "costs the same".into(),
        };
        format!("{action} {effect} and moves {}", counted(self.pods(), "pod"))
    }
}
