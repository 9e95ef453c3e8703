//! Serving a single cluster.
//!
//! The replicas elect a leader in the workload cluster. The leader also holds the Cluster's Lease
//! in the management cluster, which keeps a fleet or another installation from serving it too.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use karpenter_capi_core::{capi::NotReady, model::names::NamespacedName};
use karpenter_capi_engine::{
    ClusterMatch, Settings,
    protocol::{ApiError, Input, LeaseState},
};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{
    ServeOptions,
    access::endpoints::Connection,
    cluster_lease::ClusterLease,
    driver::Driver,
    http::{self, SharedStatus},
    lease::{self, LeaseLock, LeaseOutcome},
    permit::{WritePermit, WriteScope},
};

const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Connects the task that holds the Leases with the engine.
struct EngineLink {
    /// Whether the Cluster object really describes the workload cluster, as the engine judges it.
    cluster_match: watch::Receiver<ClusterMatch>,
    /// This queue is unbounded, so that an engine that is busy listing never delays a renewal.
    inputs: mpsc::UnboundedSender<Input>,
}

impl EngineLink {
    /// Waits until the engine has judged the Cluster. Returns `None` if the engine is gone.
    async fn known_cluster_match(&mut self) -> Option<ClusterMatch> {
        let known = self.cluster_match.wait_for(|it| *it != ClusterMatch::Unknown).await.ok()?;
        Some(known.clone())
    }
}

/// What to tell the engine after a failed attempt on the Cluster's Lease. The Lease counts as held
/// until the deadline of the last renewal has passed.
fn state_after_error(error: &ApiError, permit: &WritePermit) -> LeaseState {
    if permit.check(WriteScope::Changes).is_ok() {
        return LeaseState::Held;
    }
    let message = format!("the Cluster's Lease cannot be taken: {}", error.message);
    if error.code == Some(403) {
        let message = format!("{message}; apply config/rbac.yaml");
        return LeaseState::Denied(NotReady::new("LeaseNotHeld", message));
    }
    LeaseState::OutOfReach(NotReady::new("LeaseNotHeld", message))
}

/// Acquires and renews the Cluster's Lease, and lets the engine lead unless another controller is
/// known to serve the Cluster. Returns when another controller has taken the Lease over.
async fn hold_cluster_lease(lease: &mut ClusterLease, permit: &WritePermit, link: &mut EngineLink) {
    let identity_prefix = lease.identity.clone();
    let mut is_leading = false;
    let mut last_state = None;
    let mut last_holder = None;
    while let Some(cluster_match) = link.known_cluster_match().await {
        // All replicas use one identity, so that a new leader does not wait for this Lease as well.
        // The UID keeps the replicas in another workload cluster from using the same one.
        if let ClusterMatch::Right(uid) = &cluster_match {
            let suffix = uid.as_ref().map_or_else(lease::unique_identity, ToString::to_string);
            lease.identity = format!("{identity_prefix}/{suffix}");
        }
        let state = if let ClusterMatch::Wrong(mismatch) = cluster_match {
            // Holding the Lease of the wrong Cluster would lock out that Cluster's own controller.
            permit.set(WriteScope::Changes, None);
            lease.release().await;
            LeaseState::Denied(mismatch)
        } else {
            match lease.try_acquire_or_renew().await {
                Ok(LeaseOutcome::HeldUntil(deadline)) => {
                    permit.set(WriteScope::Changes, Some(deadline));
                    LeaseState::Held
                }
                Ok(LeaseOutcome::HeldByOther(holder)) if is_leading => {
                    tracing::warn!(holder, "lost the Cluster's lease");
                    return;
                }
                Ok(LeaseOutcome::HeldByOther(holder)) => {
                    if last_holder.as_ref() != Some(&holder) {
                        tracing::warn!(
                            holder,
                            "waiting: another controller serves this Cluster; stop one of the two"
                        );
                        last_holder = Some(holder);
                    }
                    sleep(lease::RETRY_INTERVAL).await;
                    continue;
                }
                Err(error) => state_after_error(&error, permit),
            }
        };
        if last_state.as_ref() != Some(&state) {
            if let LeaseState::Denied(why) | LeaseState::OutOfReach(why) = &state {
                tracing::warn!("without the Cluster's lease nothing is launched or removed: {why}");
            }
            _ = link.inputs.send(Input::Lease(state.clone()));
            last_state = Some(state.clone());
        }
        if !is_leading {
            is_leading = true;
            tracing::info!("became the leader");
            _ = link.inputs.send(Input::Leading);
        }
        let is_held = state == LeaseState::Held;
        sleep(if is_held { lease::RENEW_INTERVAL } else { lease::RETRY_INTERVAL }).await;
    }
}

/// The two Leases that a leader holds.
struct Leases {
    /// `None` if leader election is off.
    election: Option<LeaseLock>,
    cluster: ClusterLease,
}

impl Leases {
    fn new(driver: &Driver, options: &ServeOptions) -> Self {
        let Some(election) = &options.election else {
            let cluster = ClusterLease::new(&driver.clients, "single/unelected".into());
            return Self { election: None, cluster };
        };
        let workload = &driver.clients.workload;
        let key = NamespacedName::new(&election.namespace_on(&workload.access), &election.name);
        Self {
            cluster: ClusterLease::new(&driver.clients, format!("single/{key}")),
            election: Some(LeaseLock::new(workload, key, &lease::unique_identity())),
        }
    }

    /// Waits to become the leader, and returns when either Lease is lost.
    async fn lead(&mut self, permit: &WritePermit, mut link: EngineLink) {
        let Some(election) = &mut self.election else {
            permit.set(WriteScope::Reports, Instant::now().checked_add(FOREVER));
            hold_cluster_lease(&mut self.cluster, permit, &mut link).await;
            return;
        };
        permit.set(WriteScope::Reports, Some(election.acquire().await));
        let set_deadline = |deadline| permit.set(WriteScope::Reports, deadline);
        tokio::select! {
            () = election.renew_until_lost(set_deadline) => {
                // The new leader holds the Cluster's Lease under the same identity, so releasing
                // it would take it from that leader.
                self.cluster.abandon();
            }
            () = hold_cluster_lease(&mut self.cluster, permit, &mut link) => {}
        }
    }

    async fn release(mut self) {
        self.cluster.release().await;
        if let Some(election) = &mut self.election {
            election.release().await;
        }
    }
}

/// Returns an unbounded queue whose inputs are passed on to the driver's engine.
fn unbounded_inputs(driver: &mut Driver) -> mpsc::UnboundedSender<Input> {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let inputs = driver.inputs();
    driver.spawn(async move {
        while let Some(input) = receiver.recv().await {
            _ = inputs.send(input).await;
        }
        Ok(())
    });
    sender
}

/// Runs until the process is told to stop. What an engine remembers is out of date once another
/// leader has acted, so each term as leader gets a new engine.
pub async fn run(connection: Connection, settings: Settings, options: ServeOptions) -> Result<()> {
    let mut stop = std::pin::pin!(super::stop_signal()?);
    let shared_status = SharedStatus::default();
    http::serve(options.health, options.metrics, &shared_status).await?;
    loop {
        let permit = Arc::new(WritePermit::default());
        let mut driver = Driver::new(connection.clone(), settings.clone(), permit.clone(), None);
        let mut leases = Leases::new(&driver, &options);
        let (cluster_match_sender, cluster_match) = watch::channel(ClusterMatch::Unknown);
        let link = EngineLink { cluster_match, inputs: unbounded_inputs(&mut driver) };
        let term_ended = CancellationToken::new();
        let lease_task = tokio::spawn({
            let term_ended = term_ended.clone();
            let is_dry_run = settings.is_dry_run;
            async move {
                if is_dry_run {
                    // Without a Lease the permit allows no write, whatever the engine asks for.
                    term_ended.cancelled().await;
                } else {
                    term_ended.run_until_cancelled(leases.lead(&permit, link)).await;
                }
                permit.set_all(None);
                term_ended.cancel();
                leases
            }
        });
        let metrics = driver.metrics_requester();
        let drive = driver.drive(|engine| {
            let status = engine.status();
            let mut published = shared_status.lock();
            published.is_ready = status.is_synced;
            cluster_match_sender.send_replace(status.cluster_match.clone());
            published.publish(None, status, Some(&metrics));
            None
        });
        let exit = tokio::select! {
            () = &mut stop => Some(Ok(())),
            () = term_ended.cancelled() => None,
            failed = drive => Some(failed),
        };
        driver.shut_down().await;
        term_ended.cancel();
        lease_task.await?.release().await;
        if let Some(outcome) = exit {
            tracing::info!("shutting down");
            return outcome;
        }
    }
}
