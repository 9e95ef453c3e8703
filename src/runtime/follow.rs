//! Reading clusters as they change, for `status`. Nothing is written.

use std::{
    collections::BTreeMap, convert::Infallible, ops::ControlFlow, sync::Arc, time::Duration,
};

use anyhow::{Context, Result};
use karpenter_capi_core::model::names::NamespacedName;
use karpenter_capi_engine::{Engine, Settings};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Rate,
    access::{Access, endpoints::Connection},
    api::Server,
    driver::Driver,
    fleet::{self, Options},
    shared::SharedWatches,
};
use crate::explain::{Asking, status::Status};

const INTERVAL: Duration = Duration::from_millis(500);
/// A cluster that is not read by then does not hold up the others.
const PATIENCE: Duration = Duration::from_secs(20);
const RETRY: Duration = Duration::from_secs(10);

fn unread(why: String) -> Status {
    Status { problem: Some(why), ..Status::default() }
}

fn status(engine: &Engine, settings: &Settings) -> Option<Status> {
    let (index, not_ready) = engine.outlook()?;
    let status = Asking { index, policy: &settings.policy, now: jiff::Timestamp::now() }.status();
    Some(Status { problem: not_ready.map(|it| it.message), ..status })
}

async fn follow<B>(
    mut driver: Driver,
    settings: &Settings,
    mut show: impl FnMut(Status) -> ControlFlow<B>,
) -> Result<B> {
    let mut current = Some(driver.drive(|engine| status(engine, settings)).await?);
    loop {
        if let Some(ControlFlow::Break(outcome)) = current.map(&mut show) {
            return Ok(outcome);
        }
        timeout(INTERVAL, driver.drive(|_| None::<()>)).await.unwrap_or(Ok(()))?;
        current = status(&driver.engine, settings);
    }
}

/// Calls `show` twice a second, until that breaks off.
pub async fn cluster<B>(
    connection: Connection,
    settings: Settings,
    show: impl FnMut(Status) -> ControlFlow<B>,
) -> Result<B> {
    follow(Driver::new(connection, settings.clone(), Arc::default(), None), &settings, show).await
}

struct Followed {
    status: watch::Receiver<Option<Status>>,
    since: Instant,
    _task: AbortOnDropHandle<()>,
}

impl Followed {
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
                    let connection = fleet::connect(&management, &cluster, Rate::default()).await?;
                    let driver = Driver::new(
                        connection,
                        settings.clone(),
                        Arc::default(),
                        Some(watches.clone()),
                    );
                    let publish = |it| {
                        _ = publisher.send(Some(it));
                        ControlFlow::<Infallible>::Continue(())
                    };
                    follow(driver, &settings, publish).await
                };
                let Err(error) = attempt.await;
                _ = publisher.send(Some(unread(format!("{error:#}"))));
                sleep(RETRY).await;
            }
        };
        Self { status, since: Instant::now(), _task: AbortOnDropHandle::new(tokio::spawn(task)) }
    }

    fn latest(&self) -> Option<Status> {
        let silence = || unread(format!("it has not answered within {}s", PATIENCE.as_secs()));
        self.status.borrow().clone().or((self.since.elapsed() > PATIENCE).then(silence))
    }
}

/// Likewise, for every Cluster that a fleet with these options would serve.
pub async fn fleet<B>(
    management: Arc<Access>,
    settings: Settings,
    options: Options,
    mut show: impl FnMut(BTreeMap<NamespacedName, Status>) -> ControlFlow<B>,
) -> Result<B> {
    let server = Server::new(&management, Rate::default());
    let (mirrors, watches) = (
        options.select(&server).await?,
        SharedWatches::new(&server, options.namespaces.is_empty()),
    );
    let (mut followed, mut has_shown) = (BTreeMap::new(), false);
    loop {
        sleep(INTERVAL).await;
        let clusters = match fleet::read(&mirrors) {
            Ok(Some(clusters)) => clusters,
            Err(not_ready) if !has_shown => {
                return Err(not_ready).context("cannot list the Clusters");
            }
            _ => continue,
        };
        followed.retain(|key, _| clusters.contains_key(key));
        for key in clusters.into_keys() {
            let start = || {
                Followed::start(management.clone(), key.clone(), settings.clone(), watches.clone())
            };
            followed.entry(key.clone()).or_insert_with(start);
        }
        let all: Option<_> =
            followed.iter().map(|(key, it)| Some((key.clone(), it.latest()?))).collect();
        has_shown |= all.is_some();
        if let Some(ControlFlow::Break(outcome)) = all.map(&mut show) {
            return Ok(outcome);
        }
    }
}
