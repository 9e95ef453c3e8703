//! Serving one cluster. Replicas elect a leader in it, and the leader also holds the Cluster's Lease against a fleet.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use karpenter_capi_core::{capi::NotReady, model::names::NamespacedName, state::fact::Row};
use karpenter_capi_engine::{
    ClusterMatch, Settings,
    protocol::{ApiError, Input, LeaseState},
};
use serde_json::json;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{
    Serving,
    access::endpoints::Connection,
    api::{Servers, unanswered},
    driver::Driver,
    http::{self, Board},
    lease::{self, Lease, Standing},
    tenure::{Right, Tenure},
};

const FOR_GOOD: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// The Lease of a Cluster that may not be found yet, or may be made anew.
pub(super) struct ClusterLease {
    servers: Arc<Servers>,
    identity: String,
    lease: Option<Lease>,
}

impl ClusterLease {
    pub fn new(servers: &Arc<Servers>, identity: String) -> Self {
        Self { servers: servers.clone(), identity, lease: None }
    }

    pub async fn claim(&mut self) -> Result<Standing, ApiError> {
        let lease = match &mut self.lease {
            Some(lease) => lease,
            none => {
                let management = &self.servers.management;
                let Row::Document(cluster) =
                    management.read_cluster(self.servers.cluster()?).await?.row
                else {
                    return Err(unanswered("the Cluster cannot be read"));
                };
                none.insert(Lease::of_cluster(management, &cluster, &self.identity))
            }
        };
        lease.claim().await
    }

    pub async fn release(&mut self) {
        if let Some(lease) = &mut self.lease {
            lease.release().await;
        }
    }

    /// What the engine is to know of an attempt that failed. A term that is still running outlasts one.
    fn after_failure(failure: &ApiError, tenure: &Tenure) -> LeaseState {
        let message = format!("the Cluster's Lease cannot be taken: {}", failure.message);
        match failure.code {
            _ if tenure.grants(Right::Act).is_ok() => LeaseState::Held,
            Some(403) => LeaseState::Denied(NotReady::new(
                "LeaseNotHeld",
                format!("{message}; apply config/rbac.yaml"),
            )),
            _ => LeaseState::OutOfReach(NotReady::new("LeaseNotHeld", message)),
        }
    }

    /// Lets the engine lead unless another controller is known to serve the Cluster. Returns once one has taken over.
    async fn guard(&mut self, tenure: &Tenure, link: &mut Link) {
        let (mut is_leading, mut last_state, mut last_holder) = (false, None, None);
        let group = self.identity.clone();
        loop {
            let Ok(cluster_match) = link
                .cluster_match
                .wait_for(|it| *it != ClusterMatch::Unknown)
                .await
                .map(|it| it.clone())
            else {
                return;
            };
            // Replicas hold the Lease under one name, so a new leader does not wait for it a second time. Those of
            // another workload cluster must have another.
            if let (ClusterMatch::Right(uid), None) = (&cluster_match, &self.lease) {
                self.identity = format!(
                    "{group}/{}",
                    uid.as_ref().map_or_else(lease::own_identity, ToString::to_string)
                );
            }
            let state = match cluster_match {
                // Holding it would keep the Cluster's own controller out.
                ClusterMatch::Wrong(mismatch) => {
                    tenure.set(Right::Act, None);
                    self.release().await;
                    LeaseState::Denied(mismatch)
                }
                _ => match self.claim().await {
                    Ok(Standing::OursUntil(end)) => {
                        tenure.set(Right::Act, Some(end));
                        LeaseState::Held
                    }
                    Ok(Standing::HeldBy(holder)) if is_leading => {
                        return tracing::warn!(holder, "lost the Cluster's lease");
                    }
                    Ok(Standing::HeldBy(holder)) => {
                        if last_holder.replace(holder.clone()).as_ref() != Some(&holder) {
                            tracing::warn!(
                                holder,
                                "waiting: another controller serves this Cluster; stop one of the two"
                            );
                        }
                        sleep(lease::POLL).await;
                        continue;
                    }
                    Err(failure) => Self::after_failure(&failure, tenure),
                },
            };
            if last_state.replace(state.clone()).as_ref() != Some(&state) {
                if let LeaseState::Denied(why) | LeaseState::OutOfReach(why) = &state {
                    tracing::warn!(
                        "without the Cluster's lease nothing is launched or removed: {why}"
                    );
                }
                _ = link.news.send(Input::Lease(state.clone()));
            }
            if !std::mem::replace(&mut is_leading, true) {
                tracing::info!("became the leader");
                _ = link.news.send(Input::Leading);
            }
            sleep(if state == LeaseState::Held { lease::RENEWAL } else { lease::POLL }).await;
        }
    }
}

/// Between the Leases and the engine.
struct Link {
    cluster_match: watch::Receiver<ClusterMatch>,
    /// Unbounded, since an engine that is busy listing must not delay a renewal.
    news: mpsc::UnboundedSender<Input>,
}

async fn lead(
    election: &mut Option<Lease>,
    cluster: &mut ClusterLease,
    tenure: &Tenure,
    mut link: Link,
) {
    let Some(election) = election else {
        tenure.set(Right::Report, Instant::now().checked_add(FOR_GOOD));
        return cluster.guard(tenure, &mut link).await;
    };
    tenure.set(Right::Report, Some(election.acquire().await));
    tokio::select! {
        () = election.keep(|end| tenure.set(Right::Report, end)) => cluster.lease = None,
        () = cluster.guard(tenure, &mut link) => {}
    }
}

/// Until it is told to stop. What an engine remembers is void once another has acted, so each term gets a new one.
pub async fn run(connection: Connection, settings: Settings, serving: Serving) -> Result<()> {
    let (mut stop, board) = (std::pin::pin!(super::stop_signal()?), Board::default());
    http::serve(serving.health, serving.metrics, &board).await?;
    loop {
        let tenure = Arc::new(Tenure::default());
        let mut driver = Driver::new(connection.clone(), settings.clone(), tenure.clone(), None);
        let key = serving
            .election
            .as_ref()
            .map(|it| NamespacedName::new(&it.namespace_on(&connection.workload), &it.name));
        let group = key.as_ref().map_or("single/unelected".into(), |key| format!("single/{key}"));
        let mut cluster = ClusterLease::new(&driver.servers, group);
        let mut election = key.map(|key| {
            Lease::new(&driver.servers.workload, key, &lease::own_identity(), json!({}))
        });
        let (inputs, probe, ended) = (driver.inputs(), driver.probe(), CancellationToken::new());
        let (pairing_sender, cluster_match) = watch::channel(ClusterMatch::Unknown);
        let (news, mut unsent) = mpsc::unbounded_channel();
        driver.spawn(async move {
            while let Some(input) = unsent.recv().await {
                _ = inputs.send(input).await;
            }
            Ok(())
        });
        let (link, is_dry_run) = (Link { cluster_match, news }, settings.is_dry_run);
        let leading = tokio::spawn({
            let ended = ended.clone();
            async move {
                // Without a Lease the tenure grants no write, whatever the engine asks for.
                match is_dry_run {
                    true => ended.cancelled().await,
                    false => drop(
                        ended
                            .run_until_cancelled(lead(&mut election, &mut cluster, &tenure, link))
                            .await,
                    ),
                }
                tenure.set_all(None);
                ended.cancel();
                (election, cluster)
            }
        });
        let drive = driver.drive(|engine| {
            let (status, mut board) = (engine.status(), board.edit());
            board.is_ready = status.is_synced;
            pairing_sender.send_replace(status.cluster_match.clone());
            board.post(None, status, Some(&probe));
            None
        });
        let outcome = tokio::select! {
            () = &mut stop => Some(Ok(())),
            () = ended.cancelled() => None,
            failed = drive => Some(failed),
        };
        driver.finish().await;
        ended.cancel();
        let (election, mut cluster) = leading.await?;
        cluster.release().await;
        if let Some(mut election) = election {
            election.release().await;
        }
        if let Some(outcome) = outcome {
            tracing::info!("shutting down");
            return outcome;
        }
    }
}
