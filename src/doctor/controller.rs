//! Whether a controller serves the Cluster.

use karpenter_capi_core::model::names::NamespacedName;

use super::{Reading, finding::Finding};

pub enum LeaseState {
    Renewed(String),
    /// The holder stopped without releasing the Lease.
    Lapsed(String),
    Released,
}

pub struct Leases {
    /// `None` if the Cluster is unknown.
    pub of_cluster: Option<(NamespacedName, Reading<LeaseState>)>,
    /// The Lease by which replicas elect a leader.
    pub of_election: Reading<LeaseState>,
}

pub fn check(Leases { of_cluster, of_election }: &Leases) -> Finding {
    match (of_cluster, of_election) {
        (Some((key, Reading::Found(LeaseState::Renewed(holder)))), _) => {
            Finding::passed(format!("{holder} serves the Cluster, and renews the Lease {key}"))
        }
        (_, Reading::Found(LeaseState::Renewed(holder))) => Finding::warning(
            format!("{holder} is the leader, but is not seen to hold the Cluster's Lease"),
            "look in its log for what it says of the Cluster and its lease",
        ),
        (Some((key, Reading::Found(LeaseState::Lapsed(holder)))), _) => Finding::failed(
            format!("no controller is running: {holder} has stopped renewing the Lease {key}"),
            "see in its log why it crashed or cannot reach the management cluster, and start it \
             again",
        ),
        (Some((key, Reading::Unknown(why))), _) => {
            Finding::not_checked(format!("cannot read the Lease {key}: {why}"))
        }
        (Some((key, _)), _) => Finding::warning(
            format!("no controller is running: nobody holds the Lease {key}"),
            "start `karpenter-capi run`, or label the Cluster for a fleet; until then no node is \
             launched or removed",
        ),
        (None, _) => Finding::not_checked("the Cluster could not be read"),
    }
}
