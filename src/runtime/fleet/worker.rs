//! Serving one cluster of a fleet. Whatever goes wrong here stops only that cluster's engine.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use karpenter_capi_core::model::names::NamespacedName;
use karpenter_capi_engine::{Engine, EngineStatus, protocol::Input};
use tokio::time::{sleep, timeout};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::Instrument;

use super::{FleetContext, connect, crds};
use crate::runtime::{
    access::endpoints::Connection,
    driver::{Driver, MetricsRequester},
    lease::{LeaseLock, LeaseOutcome},
    permit::WritePermit,
};

const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// How long a cluster's initial lists may keep the next cluster from starting its own.
const INITIAL_LIST_SLOT_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_secs(10);
const CRD_CHECK_INTERVAL: Duration = Duration::from_secs(5 * 60);
/// The wait after an error that reading the whole cluster again would probably only repeat.
const RESTART_DELAY: Duration = Duration::from_secs(5 * 60);

#[derive(Clone)]
pub struct ClusterWorker {
    pub context: Arc<FleetContext>,
    pub cluster: NamespacedName,
    pub permit: Arc<WritePermit>,
    pub stop: CancellationToken,
}

impl ClusterWorker {
    /// Takes the Cluster's Lease, and serves the cluster until told to stop or the Lease is lost.
    pub async fn serve(self, mut lease: LeaseLock) {
        if self.context.settings.is_dry_run {
            self.clone().run_with_restarts().await;
            self.unpublish();
            return;
        }
        match lease.try_acquire_or_renew().await {
            Ok(LeaseOutcome::HeldUntil(deadline)) => self.permit.set_all(Some(deadline)),
            Ok(LeaseOutcome::HeldByOther(_)) => return,
            Err(error) => {
                tracing::error!(lease = %lease.key, "cannot take the lease: {}", error.message);
                self.stop.run_until_cancelled(sleep(RETRY_DELAY)).await;
                return;
            }
        }
        tracing::info!("took the Cluster's lease");
        let work = tokio::spawn(self.clone().run_with_restarts().in_current_span());
        let mut work = AbortOnDropHandle::new(work);
        tokio::select! {
            _ = &mut work => {}
            () = lease.renew_until_lost(|deadline| self.permit.set_all(deadline)) => {
                self.stop.cancel();
                _ = work.await;
            }
        }
        self.permit.set_all(None);
        self.unpublish();
        lease.release().await;
        tracing::info!("no longer serving this Cluster");
    }

    fn publish(&self, status: EngineStatus, metrics: Option<&MetricsRequester>) {
        self.context.status.lock().publish(Some(self.cluster.clone()), status, metrics);
    }

    fn unpublish(&self) {
        self.context.status.lock().clusters.remove(&Some(self.cluster.clone()));
    }

    async fn run_with_restarts(self) {
        let mut backoff = MIN_BACKOFF;
        let mut last_message = String::new();
        while !self.stop.is_cancelled() {
            self.publish(EngineStatus::default(), None);
            let connect = connect(&self.context.management, &self.cluster, self.context.rate_limit);
            let Some(connection) = self.stop.run_until_cancelled(connect).await else { return };
            let (error, delay) = match connection {
                Err(error) => (error, backoff),
                Ok(connection) => {
                    // The engine gets a task of its own, so that a panic ends only that task.
                    let engine = self.clone().run_engine(connection).in_current_span();
                    match tokio::spawn(engine).await {
                        Ok(Ok(())) => return,
                        Ok(Err(error)) => (error, RESTART_DELAY),
                        Err(panic) => (panic.into(), MAX_BACKOFF),
                    }
                }
            };
            self.publish(EngineStatus::default(), None);
            let message = format!("{error:#}");
            if message != last_message {
                tracing::error!("this Cluster is not served: {message}");
                last_message = message;
            }
            self.stop.run_until_cancelled(sleep(delay)).await;
            backoff = (backoff * 2).min(MAX_BACKOFF);
        }
    }

    /// Runs one engine until it fails or the worker is told to stop.
    async fn run_engine(self, connection: Connection) -> Result<()> {
        let FleetContext { settings, watches, options, .. } = &*self.context;
        let mut driver =
            Driver::new(connection, settings.clone(), self.permit.clone(), Some(watches.clone()));
        if options.installs_crds {
            // This comes first, or the watches would complain of missing CRDs.
            self.keep_crds_installed(&mut driver).await;
        }
        if !settings.is_dry_run {
            _ = driver.inputs().send(Input::Leading).await;
        }
        let outcome = self.stop.run_until_cancelled(self.drive(&mut driver)).await;
        driver.shut_down().await;
        outcome.unwrap_or(Ok(()))
    }

    /// Installs the CRDs now, and checks them again for as long as the driver exists.
    async fn keep_crds_installed(&self, driver: &mut Driver) {
        let workload = driver.clients.workload.clone();
        let permit = self.permit.clone();
        let first_attempt = self.stop.run_until_cancelled(crds::install(&workload, &permit)).await;
        let mut is_installed = first_attempt == Some(true);
        driver.spawn(async move {
            loop {
                sleep(if is_installed { CRD_CHECK_INTERVAL } else { RETRY_DELAY }).await;
                is_installed = crds::install(&workload, &permit).await;
            }
        });
    }

    /// Drives the engine, and returns only with an error.
    async fn drive(&self, driver: &mut Driver) -> Result<()> {
        let metrics = driver.metrics_requester();
        let slot = self.context.initial_list_slots.acquire().await;
        let until_synced = driver.drive(|engine| match self.check_engine(engine, &metrics) {
            Ok(false) => None,
            synced_or_failed => Some(synced_or_failed),
        });
        if let Ok(outcome) = timeout(INITIAL_LIST_SLOT_TIMEOUT, until_synced).await {
            outcome??;
        }
        drop(slot);
        let error = driver.drive(|engine| self.check_engine(engine, &metrics).err()).await?;
        Err(error)
    }

    /// Publishes the engine's status, and returns whether its watches are synced. Fails if the
    /// cluster has too many objects.
    fn check_engine(&self, engine: &mut Engine, metrics: &MetricsRequester) -> Result<bool> {
        let status = engine.status();
        let max_objects = self.context.options.max_objects;
        let is_synced = status.is_synced;
        let is_too_large = status.objects > max_objects;
        self.publish(status, Some(metrics));
        ensure!(
            !is_too_large,
            "it has more than {max_objects} objects; raise --max-objects-per-cluster"
        );
        Ok(is_synced)
    }
}
