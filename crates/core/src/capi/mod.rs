//! Cluster API: reading a Cluster and its templates, and writing the objects that make one node.

pub mod azure;
pub mod blueprint;
mod bootstrap;
pub mod class;
pub mod cluster;
pub mod failure;
mod infrastructure;
pub mod inventory;
mod lenient;
pub mod lineage;
mod location;
pub mod machine;
pub mod needs;
pub mod preflight;
pub mod profile;
pub mod render;
pub mod review;
mod secrets;
mod single_size;
mod sizing;
pub mod sources;
pub mod terms;

use crate::api::condition::ConditionUpdate;

/// Why something cannot be done, as a condition's reason and message.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct NotReady {
    pub reason: &'static str,
    pub message: String,
}

impl NotReady {
    // The reasons that callers tell apart.
    pub const CLUSTER_PAUSED: &str = "ClusterPaused";
    pub const CRD_NOT_FOUND: &str = "CRDNotFound";
    pub const FORBIDDEN: &str = "Forbidden";
    pub const OFFERING_NOT_FOUND: &str = "OfferingNotFound";
    pub const SECRET_UNREADABLE: &str = "SecretUnreadable";
    pub const UNSUPPORTED_CLUSTER: &str = "UnsupportedCluster";
    pub const UNSUPPORTED_TEMPLATE: &str = "UnsupportedTemplate";

    pub fn new(reason: &'static str, message: impl ToString) -> Self {
        Self { reason, message: message.to_string() }
    }

    /// Whether the cause is one that no change to a NodeClass can fix.
    pub fn is_unsupported(&self) -> bool {
        matches!(self.reason, Self::UNSUPPORTED_CLUSTER | Self::UNSUPPORTED_TEMPLATE)
    }

    pub fn to_condition(&self) -> ConditionUpdate {
        ConditionUpdate::fails(self.reason, &self.message)
    }
}
