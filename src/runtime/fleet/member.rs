//! Serving one cluster of a fleet. Nothing that goes wrong here ends more than this cluster's engine.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use karpenter_capi_core::model::names::NamespacedName;
use karpenter_capi_engine::{Engine, protocol::Input};
use tokio::time::{sleep, timeout};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::Instrument;

use super::{Common, connect, crds};
use crate::runtime::{
    access::endpoints::Connection,
    driver::Driver,
    lease::{Lease, Standing},
    tenure::Tenure,
};

const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// A slow cluster holds the next one up for no longer.
const MAX_TURN: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(10);
const CRD_REVIEW: Duration = Duration::from_secs(5 * 60);
/// After a failure that reading the whole cluster again would only repeat.
const QUARANTINE: Duration = Duration::from_secs(5 * 60);

#[derive(Clone)]
pub struct Member {
    pub common: Arc<Common>,
    pub cluster: NamespacedName,
    pub tenure: Arc<Tenure>,
    pub stop: CancellationToken,
}

impl Member {
    /// Until it is told to stop, or loses the Lease.
    pub async fn serve(self, mut lease: Lease) {
        if self.common.settings.is_dry_run {
            self.clone().persist().await;
            return drop(self.common.board.edit().clusters.remove(&Some(self.cluster)));
        }
        match lease.claim().await {
            Ok(Standing::OursUntil(end)) => self.tenure.set_all(Some(end)),
            Ok(Standing::HeldBy(_)) => return,
            Err(why) => {
                tracing::error!(lease = %lease.key, "cannot take the lease: {}", why.message);
                self.stop.run_until_cancelled(sleep(RETRY)).await;
                return;
            }
        }
        tracing::info!("took the Cluster's lease");
        let mut work =
            AbortOnDropHandle::new(tokio::spawn(self.clone().persist().in_current_span()));
        tokio::select! {
            _ = &mut work => {}
            () = lease.keep(|end| self.tenure.set_all(end)) => {
                self.stop.cancel();
                _ = work.await;
            }
        }
        self.tenure.set_all(None);
        self.common.board.edit().clusters.remove(&Some(self.cluster.clone()));
        lease.release().await;
        tracing::info!("no longer serving this Cluster");
    }

    async fn persist(self) {
        let (mut pause, mut last) = (MIN_PAUSE, String::new());
        while !self.stop.is_cancelled() {
            self.common.board.edit().post(Some(self.cluster.clone()), Default::default(), None);
            let (error, wait) = match self
                .stop
                .run_until_cancelled(connect(
                    &self.common.management,
                    &self.cluster,
                    self.common.rate,
                ))
                .await
            {
                None => return,
                Some(Err(error)) => (error, pause),
                // In a task of its own, which a panic ends.
                Some(Ok(connection)) => {
                    match tokio::spawn(self.clone().run(connection).in_current_span()).await {
                        Ok(Ok(())) => return,
                        Ok(Err(error)) => (error, QUARANTINE),
                        Err(crash) => (crash.into(), MAX_PAUSE),
                    }
                }
            };
            self.common.board.edit().post(Some(self.cluster.clone()), Default::default(), None);
            if std::mem::replace(&mut last, format!("{error:#}")) != last {
                tracing::error!("not served: {last}");
            }
            self.stop.run_until_cancelled(sleep(wait)).await;
            pause = (pause * 2).min(MAX_PAUSE);
        }
    }

    async fn run(self, connection: Connection) -> Result<()> {
        let Common { settings, watches, board, options, first_lists, .. } = &*self.common;
        let mut driver =
            Driver::new(connection, settings.clone(), self.tenure.clone(), Some(watches.clone()));
        if options.installs_crds {
            let (workload, tenure) = (driver.servers.workload.clone(), self.tenure.clone());
            // First, or the watches would complain of missing CRDs.
            let mut is_installed =
                self.stop.run_until_cancelled(crds::install(&workload, &tenure)).await
                    == Some(true);
            driver.spawn(async move {
                loop {
                    sleep(if is_installed { CRD_REVIEW } else { RETRY }).await;
                    is_installed = crds::install(&workload, &tenure).await;
                }
            });
        }
        if !settings.is_dry_run {
            _ = driver.inputs().send(Input::Leading).await;
        }
        let probe = driver.probe();
        let publish = |engine: &mut Engine| {
            let (status, most) = (engine.status(), options.most_objects);
            let (is_synced, is_too_large) = (status.is_synced, status.objects > most);
            board.edit().post(Some(self.cluster.clone()), status, Some(&probe));
            ensure!(
                !is_too_large,
                "it has more than {most} objects; raise --max-objects-per-cluster"
            );
            Ok(is_synced)
        };
        let drive = async {
            let turn = first_lists.acquire().await;
            let sync =
                driver.drive(|engine| Some(publish(engine)).filter(|it| !matches!(it, Ok(false))));
            timeout(MAX_TURN, sync).await.unwrap_or(Ok(Ok(false)))??;
            drop(turn);
            driver.drive(|engine| publish(engine).err()).await
        };
        let failure = self.stop.run_until_cancelled(drive).await;
        driver.finish().await;
        failure.map_or(Ok(()), |failure| Err(failure?))
    }
}
