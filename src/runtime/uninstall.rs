//! Making the API calls of the `uninstall` command.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, anyhow, bail};
use karpenter_capi_core::{
    api::kind::{Kind, Source},
    model::brief_list,
    state::{fact::Row, index::Index, snapshot::Policy},
};
use karpenter_capi_engine::{
    Settings,
    protocol::{Action, ApiError, Call, Reply},
    uninstall::{ClaimCrd, keeping_nodes, removing_nodes},
};
use tokio::time::{Instant, sleep};

use super::{
    access::endpoints::Connection,
    cluster_lease::ClusterLease,
    driver::Driver,
    execute::execute,
    lease::{self, LeaseOutcome},
    permit::WritePermit,
};

/// Few enough that a round ends before the Lease has to be renewed.
const MAX_CALLS_PER_ROUND: usize = 200;
/// How long the watches get to show what the last round wrote.
const WATCH_DELAY: Duration = Duration::from_secs(1);
/// How long a round may take when no Lease sets a deadline.
const ROUND_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Uninstall<Progress> {
    driver: Driver,
    permit: Arc<WritePermit>,
    progress: Progress,
}

impl<Progress: FnMut(&str)> Uninstall<Progress> {
    pub fn new(connection: Connection, progress: Progress) -> Self {
        let permit = Arc::new(WritePermit::default());
        let settings = Settings::new(Policy::default());
        let driver = Driver::new(connection, settings, permit.clone(), None);
        Self { driver, permit, progress }
    }

    /// Lets the watches catch up, and then calls `read` with the index and the Cluster's name.
    async fn read_index<T>(&mut self, read: impl Fn(&Index, &str) -> T) -> Result<T> {
        self.driver.drive_for(WATCH_DELAY).await?;
        let outcome = self
            .driver
            .drive(|engine| Some(engine.remains()?.map(|(index, cluster)| read(index, cluster))))
            .await?;
        Ok(outcome?)
    }

    async fn execute_round(&mut self, calls: &[Call]) -> Result<()> {
        let calls = &calls[..calls.len().min(MAX_CALLS_PER_ROUND)];
        let outcomes = calls.iter().map(|call| execute(&self.driver.clients, &self.permit, call));
        for (call, outcome) in calls.iter().zip(futures::future::join_all(outcomes).await) {
            match outcome {
                Ok(_) => (self.progress)(&format!("did {call}")),
                // The object has changed or is gone, which the next round will see.
                Err(ApiError { code: Some(404 | 409), .. }) => {}
                Err(error) => bail!("cannot {call}: {}; run this again to resume", error.message),
            }
        }
        Ok(())
    }

    async fn claim_crd(&mut self) -> ClaimCrd {
        let read = Call::new(Source::Crds, &Kind::NodeClaim.crd_name(), Action::Get);
        let is_deleted = match execute(&self.driver.clients, &self.permit, &read).await {
            Ok(Reply::Object(fact)) => matches!(&fact.row, Row::Metadata(crd) if crd.is_deleting()),
            Ok(_) => false,
            Err(error) => error.code == Some(404),
        };
        if is_deleted { ClaimCrd::Deleted } else { ClaimCrd::Installed }
    }

    async fn next_calls_to_keep_nodes(&mut self) -> Result<Vec<Call>> {
        let crd = self.claim_crd().await;
        let calls = self.read_index(|index, cluster| keeping_nodes(index, cluster, crd)).await?;
        calls.map_err(|problem| anyhow!(problem))
    }

    /// Turns the nodes into plain Machines. It holds the Cluster's Lease meanwhile, which proves
    /// that no controller is running that would take the nodes back.
    pub async fn keep_nodes(mut self) -> Result<()> {
        // This finds the Cluster, and fails early if the nodes cannot be kept.
        self.next_calls_to_keep_nodes().await?;
        let identity = format!("uninstall/{}", lease::unique_identity());
        let mut lease = ClusterLease::new(&self.driver.clients, identity);
        let outcome = self.detach_nodes(&mut lease).await;
        lease.release().await;
        outcome
    }

    async fn detach_nodes(&mut self, lease: &mut ClusterLease) -> Result<()> {
        let give_up_at = Instant::now() + lease::LEASE_DURATION + lease::RENEW_INTERVAL;
        loop {
            match lease.try_acquire_or_renew().await {
                Ok(LeaseOutcome::HeldUntil(deadline)) => self.permit.set_all(Some(deadline)),
                Ok(LeaseOutcome::HeldByOther(_)) if Instant::now() < give_up_at => {
                    sleep(lease::RETRY_INTERVAL).await;
                    continue;
                }
                Ok(LeaseOutcome::HeldByOther(holder)) => bail!(
                    "a controller ({holder}) still serves this Cluster; stop it, or take the \
                     Cluster out of its fleet"
                ),
                Err(error) => bail!("cannot take the Cluster's lease: {}", error.message),
            }
            let calls = self.next_calls_to_keep_nodes().await?;
            if calls.is_empty() {
                return Ok(());
            }
            self.execute_round(&calls).await?;
        }
    }

    /// Deletes our objects and waits for the controller to remove their nodes. A user could ask
    /// for the same deletions, so this needs no Lease.
    pub async fn remove_nodes(mut self) -> Result<()> {
        let mut last_summary = String::new();
        loop {
            let (calls, remaining) = self.read_index(removing_nodes).await?;
            if remaining.is_empty() {
                return Ok(());
            }
            self.permit.set_all(Some(Instant::now() + ROUND_TIMEOUT));
            self.execute_round(&calls).await?;
            let summary = brief_list(remaining);
            if summary != last_summary {
                (self.progress)(&format!("waiting for the controller to remove {summary}"));
                last_summary = summary;
            }
        }
    }
}
