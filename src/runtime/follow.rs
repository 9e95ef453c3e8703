//! Reading clusters as they change, for the `status` command. Nothing is written.

use std::{
    collections::BTreeMap, convert::Infallible, ops::ControlFlow, sync::Arc, time::Duration,
};

use anyhow::{Context, Result};
use karpenter_capi_core::model::names::NamespacedName;
use karpenter_capi_engine::{Engine, Settings};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    RateLimit,
    access::{Access, endpoints::Connection},
    api::ApiClient,
    driver::Driver,
    fleet::{self, Options},
    reflector,
    shared_watches::SharedWatches,
};
use crate::explain::{Asking, status::Status};

const REFRESH_INTERVAL: Duration = Duration::from_millis(500);
/// A cluster that has not been read after this long no longer holds up the others.
const SYNC_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_DELAY: Duration = Duration::from_secs(10);

fn unreadable(problem: String) -> Status {
    Status { problem: Some(problem), ..Status::default() }
}

fn status(engine: &Engine, settings: &Settings) -> Option<Status> {
    let (index, not_ready) = engine.outlook()?;
    let status = Asking { index, policy: &settings.policy, now: jiff::Timestamp::now() }.status();
    Some(Status { problem: not_ready.map(|not_ready| not_ready.message), ..status })
}

async fn follow<B>(
    mut driver: Driver,
    settings: &Settings,
    mut show: impl FnMut(Status) -> ControlFlow<B>,
) -> Result<B> {
    let mut current = Some(driver.drive(|engine| status(engine, settings)).await?);
    loop {
        if let Some(status) = current
            && let ControlFlow::Break(outcome) = show(status)
        {
            return Ok(outcome);
        }
        driver.drive_for(REFRESH_INTERVAL).await?;
        current = status(&driver.engine, settings);
    }
}

/// Calls `show` with one cluster's status twice a second, until it returns `Break`.
pub async fn cluster<B>(
    connection: Connection,
    settings: Settings,
    show: impl FnMut(Status) -> ControlFlow<B>,
) -> Result<B> {
    follow(Driver::new(connection, settings.clone(), Arc::default(), None), &settings, show).await
}

/// A cluster of a fleet, whose status a background task keeps up to date.
struct FollowedCluster {
    status: watch::Receiver<Option<Status>>,
    started: Instant,
    _task: AbortOnDropHandle<()>,
}

impl FollowedCluster {
    fn start(
        management: Arc<Access>,
        cluster: NamespacedName,
        settings: Settings,
        watches: Arc<SharedWatches>,
    ) -> Self {
        let (publisher, status) = watch::channel(None);
        let task = async move {
            loop {
                let attempt = async {
                    let connection =
                        fleet::connect(&management, &cluster, RateLimit::default()).await?;
                    let watches = Some(watches.clone());
                    let driver = Driver::new(connection, settings.clone(), Arc::default(), watches);
                    let publish = |status| {
                        _ = publisher.send(Some(status));
                        ControlFlow::<Infallible>::Continue(())
                    };
                    follow(driver, &settings, publish).await
                };
                let Err(error) = attempt.await;
                _ = publisher.send(Some(unreadable(format!("{error:#}"))));
                sleep(RETRY_DELAY).await;
            }
        };
        Self { status, started: Instant::now(), _task: AbortOnDropHandle::new(tokio::spawn(task)) }
    }

    /// Returns `None` while the first status is still worth waiting for.
    fn latest(&self) -> Option<Status> {
        let status = self.status.borrow().clone();
        if status.is_none() && self.started.elapsed() > SYNC_TIMEOUT {
            let seconds = SYNC_TIMEOUT.as_secs();
            return Some(unreadable(format!("it has not answered within {seconds}s")));
        }
        status
    }
}

/// Calls `show` twice a second, until it returns `Break`, with the status of every Cluster that a
/// fleet with these options would serve.
pub async fn fleet<B>(
    management: Arc<Access>,
    settings: Settings,
    options: Options,
    mut show: impl FnMut(BTreeMap<NamespacedName, Status>) -> ControlFlow<B>,
) -> Result<B> {
    let client = ApiClient::new(&management, RateLimit::default());
    let reflectors = options.watch_clusters(&client).await?;
    let watches = SharedWatches::new(&client, options.namespaces.is_empty());
    let mut followed = BTreeMap::new();
    let mut has_shown = false;
    loop {
        sleep(REFRESH_INTERVAL).await;
        let clusters = match reflector::read_all(&reflectors) {
            Ok(Some(clusters)) => clusters,
            Err(not_ready) if !has_shown => {
                return Err(not_ready).context("cannot list the Clusters");
            }
            _ => continue,
        };
        followed.retain(|key, _| clusters.contains_key(key));
        for key in clusters.into_keys() {
            followed.entry(key.clone()).or_insert_with(|| {
                FollowedCluster::start(management.clone(), key, settings.clone(), watches.clone())
            });
        }
        let statuses: Option<_> =
            followed.iter().map(|(key, cluster)| Some((key.clone(), cluster.latest()?))).collect();
        let Some(statuses) = statuses else { continue };
        has_shown = true;
        if let ControlFlow::Break(outcome) = show(statuses) {
            return Ok(outcome);
        }
    }
}
