//! The Lease in the management cluster that lets only one controller serve a Cluster.

use std::sync::Arc;

use karpenter_capi_core::state::fact::Row;
use karpenter_capi_engine::protocol::ApiError;

use super::{
    api::{ApiClients, local_error},
    lease::{LeaseLock, LeaseOutcome},
};

/// The Lease of a Cluster that may not have been found yet.
pub struct ClusterLease {
    clients: Arc<ApiClients>,
    /// The holder identity. Changing it has no effect once the Cluster has been read.
    pub identity: String,
    /// `None` until the Cluster, which names and owns the Lease, has been read.
    lock: Option<LeaseLock>,
}

impl ClusterLease {
    pub fn new(clients: &Arc<ApiClients>, identity: String) -> Self {
        Self { clients: clients.clone(), identity, lock: None }
    }

    pub async fn try_acquire_or_renew(&mut self) -> Result<LeaseOutcome, ApiError> {
        if let Some(lock) = &mut self.lock {
            return lock.try_acquire_or_renew().await;
        }
        let management = &self.clients.management;
        let fact = management.read_cluster(self.clients.cluster()?).await?;
        let Row::Document(cluster) = fact.row else {
            return Err(local_error("the Cluster cannot be read"));
        };
        let lock = LeaseLock::for_cluster(management, &cluster, &self.identity);
        self.lock.insert(lock).try_acquire_or_renew().await
    }

    pub async fn release(&mut self) {
        if let Some(lock) = &mut self.lock {
            lock.release().await;
        }
    }

    /// Forgets the Lease without releasing it.
    pub fn abandon(&mut self) {
        self.lock = None;
    }
}
