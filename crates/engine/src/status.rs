//! What an engine tells the program that runs it.

use std::sync::Arc;

use jiff::Timestamp;
use karpenter_capi_core::{
    capi::NotReady,
    model::{Text, names::Uid},
    state::index::Index,
};

#[derive(Clone, Debug, Default)]
pub struct EngineStatus {
    pub is_synced: bool,
    pub cluster_match: ClusterMatch,
    pub nodes: usize,
    pub unschedulable_pods: usize,
    /// How many objects of all kinds are watched, on both API servers.
    pub objects: usize,
    pub deletions: Arc<[Deletion]>,
}

/// Whether the workload cluster and the Cluster belong together.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum ClusterMatch {
    /// Not every watch has been tried yet.
    #[default]
    Unknown,
    Wrong(NotReady),
    /// Nothing speaks against it. The UID is that of the namespace `kube-system`, which tells one
    /// workload cluster from another.
    Right(Option<Uid>),
}

/// An object of ours that is being deleted.
#[derive(Clone, Debug)]
pub struct Deletion {
    pub kind: DeletedKind,
    pub name: Text,
    pub since: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeletedKind {
    NodeClaim,
    /// A Machine that has no NodeClaim.
    Machine,
}

impl DeletedKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NodeClaim => "NodeClaim",
            Self::Machine => "Machine",
        }
    }
}

/// A cluster as it was read once, for commands that only look.
pub struct Survey {
    pub index: Index,
    /// This is an error if the workload cluster's essential kinds cannot be read.
    pub workload: Result<(), NotReady>,
    /// The Cluster's name.
    pub cluster: Result<Text, NotReady>,
    pub unreadable: Vec<NotReady>,
}
