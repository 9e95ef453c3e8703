//! Carrying an uninstall through.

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
use tokio::time::{Instant, sleep, timeout};

use super::{
    access::endpoints::Connection,
    driver::Driver,
    execute::execute,
    lease::{self, Standing},
    single::ClusterLease,
    tenure::Tenure,
};

/// So few that their writes end within one term of the Lease.
const CALLS_PER_ROUND: usize = 200;

pub struct Uninstall<Progress> {
    driver: Driver,
    tenure: Arc<Tenure>,
    progress: Progress,
}

impl<Progress: FnMut(&str)> Uninstall<Progress> {
    pub fn new(connection: Connection, progress: Progress) -> Self {
        let tenure = Arc::new(Tenure::default());
        Self {
            driver: Driver::new(connection, Settings::new(Policy::default()), tenure.clone(), None),
            tenure,
            progress,
        }
    }

    /// Once the watches have had time to show what was last written.
    async fn look<T>(&mut self, judge: impl Fn(&Index, &str) -> T) -> Result<T> {
        timeout(lease::POLL, self.driver.drive(|_| None::<()>)).await.unwrap_or(Ok(()))?;
        Ok(self
            .driver
            .drive(|engine| Some(engine.remains()?.map(|(index, cluster)| judge(index, cluster))))
            .await??)
    }

    async fn make(&mut self, calls: &[Call]) -> Result<()> {
        let calls = &calls[..calls.len().min(CALLS_PER_ROUND)];
        let outcomes = calls.iter().map(|call| execute(&self.driver.servers, &self.tenure, call));
        for (call, outcome) in calls.iter().zip(futures::future::join_all(outcomes).await) {
            match outcome {
                Ok(_) => (self.progress)(&format!("did {call}")),
                Err(ApiError { code: Some(404 | 409), .. }) => {}
                Err(failure) => {
                    bail!("cannot {call}: {}; run this again to go on", failure.message)
                }
            }
        }
        Ok(())
    }

    async fn next_calls_to_keep_nodes(&mut self) -> Result<Vec<Call>> {
        let read = Call::new(Source::Crds, &Kind::NodeClaim.crd_name(), Action::Get);
        let crd = match execute(&self.driver.servers, &self.tenure, &read).await {
            Ok(Reply::Object(fact)) if matches!(&fact.row, Row::Metadata(crd) if crd.is_deleting()) => {
                ClaimCrd::Deleted
            }
            Err(ApiError { code: Some(404), .. }) => ClaimCrd::Deleted,
            _ => ClaimCrd::Installed,
        };
        self.look(|index, cluster| keeping_nodes(index, cluster, crd))
            .await?
            .map_err(|why| anyhow!(why))
    }

    /// Holding the Cluster's Lease shows that no controller would take the nodes back.
    pub async fn keep_nodes(mut self) -> Result<()> {
        self.next_calls_to_keep_nodes().await?;
        let mut lease =
            ClusterLease::new(&self.driver.servers, format!("uninstall/{}", lease::own_identity()));
        let outcome = self.let_go(&mut lease).await;
        lease.release().await;
        outcome
    }

    async fn let_go(&mut self, lease: &mut ClusterLease) -> Result<()> {
        let give_up_at = Instant::now() + lease::DURATION + lease::RENEWAL;
        loop {
            match lease
                .claim()
                .await
                .map_err(|why| anyhow!("cannot take the Cluster's lease: {}", why.message))?
            {
                Standing::OursUntil(end) => self.tenure.set_all(Some(end)),
                Standing::HeldBy(_) if Instant::now() < give_up_at => {
                    sleep(lease::POLL).await;
                    continue;
                }
                Standing::HeldBy(holder) => {
                    bail!(
                        "a controller ({holder}) still serves this Cluster; stop it, or take the Cluster out of its fleet"
                    )
                }
            }
            match self.next_calls_to_keep_nodes().await? {
                calls if calls.is_empty() => return Ok(()),
                calls => self.make(&calls).await?,
            }
        }
    }

    /// It only asks for deletions, as a user would, so it needs no Lease.
    pub async fn remove_nodes(mut self) -> Result<()> {
        let mut last = String::new();
        loop {
            let (calls, left) = self.look(removing_nodes).await?;
            if left.is_empty() {
                return Ok(());
            }
            self.tenure.set_all(Some(Instant::now() + Duration::from_secs(60)));
            self.make(&calls).await?;
            if std::mem::replace(&mut last, brief_list(left)) != last {
                (self.progress)(&format!("waiting for the controller to remove {last}"));
            }
        }
    }
}
