//! Cluster API: reading a Cluster and its templates, and writing the objects that make one node.

mod azure;
pub mod blueprint;
pub mod class;
pub mod cluster;
pub mod inventory;
mod kubeadm;
pub mod lineage;
pub mod machine;
mod preflight;
pub mod render;
mod sizing;

use crate::api::condition::Verdict;

/// Why something cannot be done, as a condition's reason and message.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Obstacle {
    pub reason: &'static str,
    pub message: String,
}

impl Obstacle {
    pub fn new(reason: &'static str, message: impl ToString) -> Self {
        Self { reason, message: message.to_string() }
    }

    pub fn verdict(&self) -> Verdict {
        Verdict::fails(self.reason, &self.message)
    }
}
