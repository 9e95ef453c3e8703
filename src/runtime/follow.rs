//! Reading clusters as they change, for the commands `status` and `cost`. Nothing is written.

use std::{
    collections::BTreeMap, convert::Infallible, ops::ControlFlow, sync::Arc, time::Duration,
};

use anyhow::{Context, Result};
use karpenter_capi_core::{capi::NotReady, model::names::NamespacedName, state::index::Index};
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

const REFRESH_INTERVAL: Duration = Duration::from_millis(500);
/// A cluster that has not been read after this long no longer holds up the others.
const SYNC_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_DELAY: Duration = Duration::from_secs(10);

/// Reads something from a cluster. It also gets whatever would keep a controller from acting.
pub type Reader<T> = Arc<dyn Fn(&Index, Option<NotReady>) -> T + Send + Sync>;

async fn follow<T, B>(
    mut driver: Driver,
    read: &Reader<T>,
    mut show: impl FnMut(T) -> ControlFlow<B>,
) -> Result<B> {
    let look = |engine: &Engine| engine.outlook().map(|(index, not_ready)| read(index, not_ready));
    let mut current = Some(driver.drive(|engine| look(engine)).await?);
    loop {
        if let Some(reading) = current
            && let ControlFlow::Break(outcome) = show(reading)
        {
            return Ok(outcome);
        }
        driver.drive_for(REFRESH_INTERVAL).await?;
        current = look(&driver.engine);
    }
}

/// Calls `show` with a reading of one cluster twice a second, until it returns `Break`.
pub async fn cluster<T, B>(
    connection: Connection,
    settings: Settings,
    read: Reader<T>,
    show: impl FnMut(T) -> ControlFlow<B>,
) -> Result<B> {
    follow(Driver::new(connection, settings, Arc::default(), None), &read, show).await
}

/// A cluster of a fleet, whose reading a background task keeps up to date.
struct FollowedCluster<T> {
    status: watch::Receiver<Option<T>>,
    unreadable: fn(String) -> T,
    started: Instant,
    _task: AbortOnDropHandle<()>,
}

impl<T: Clone + Send + Sync + 'static> FollowedCluster<T> {
    fn start(
        management: Arc<Access>,
        cluster: NamespacedName,
        settings: Settings,
        watches: Arc<SharedWatches>,
        read: Reader<T>,
        unreadable: fn(String) -> T,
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
                    follow(driver, &read, publish).await
                };
                let Err(error) = attempt.await;
                _ = publisher.send(Some(unreadable(format!("{error:#}"))));
                sleep(RETRY_DELAY).await;
            }
        };
        Self {
            status,
            unreadable,
            started: Instant::now(),
            _task: AbortOnDropHandle::new(tokio::spawn(task)),
        }
    }

    /// Returns `None` while the first status is still worth waiting for.
    fn latest(&self) -> Option<T> {
        let status = self.status.borrow().clone();
        if status.is_none() && self.started.elapsed() > SYNC_TIMEOUT {
            let seconds = SYNC_TIMEOUT.as_secs();
            return Some((self.unreadable)(format!("it has not answered within {seconds}s")));
        }
        status
    }
}

/// Calls `show` twice a second, until it returns `Break`, with a reading of every Cluster that a
/// fleet with these options would serve. `unreadable` makes one from the reason why there is none.
pub async fn fleet<T: Clone + Send + Sync + 'static, B>(
    management: Arc<Access>,
    settings: Settings,
    options: Options,
    read: Reader<T>,
    unreadable: fn(String) -> T,
    mut show: impl FnMut(BTreeMap<NamespacedName, T>) -> ControlFlow<B>,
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
                let (management, settings) = (management.clone(), settings.clone());
                FollowedCluster::start(
                    management,
                    key,
                    settings,
                    watches.clone(),
                    read.clone(),
                    unreadable,
                )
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
