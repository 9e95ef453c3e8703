//! The loop that feeds one engine and carries out its effects.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures::FutureExt;
use karpenter_capi_core::{api::kind::Source, model::keys};
use karpenter_capi_engine::{
    Engine, Settings,
    metrics::Readings,
    protocol::{Effect, Event, Input, Now},
};
use tokio::{
    sync::{
        Semaphore,
        mpsc::{self, Receiver, Sender},
        oneshot,
    },
    task::{AbortHandle, JoinSet},
    time::Instant,
};
use tracing::Instrument;

use super::{
    access::endpoints::Connection,
    api::{Server, Servers},
    discover::discover,
    events,
    execute::execute,
    memory,
    shared::SharedWatches,
    tenure::Tenure,
    watch::Watcher,
};

/// An input can be a page of facts, so this also bounds the memory of a first list.
const QUEUE: usize = 128;
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
/// Each pass takes a thread and some memory. No cluster takes more than one of these.
static PASSES: Semaphore = Semaphore::const_new(4);
/// Likewise for plans, of which no cluster has more than four under way.
static JOBS: Semaphore = Semaphore::const_new(8);

/// Asks an engine for its metrics, between two passes.
pub type Probe = Sender<oneshot::Sender<Readings>>;

pub struct Driver {
    pub engine: Engine,
    pub servers: Arc<Servers>,
    tenure: Arc<Tenure>,
    shared: Option<Arc<SharedWatches>>,
    started: Instant,
    inputs: (Sender<Input>, Receiver<Input>),
    received: Vec<Input>,
    scrapes: (Probe, Receiver<oneshot::Sender<Readings>>),
    events: Sender<Event>,
    calls: JoinSet<()>,
    /// An error in one of these ends the run.
    background: JoinSet<Result<()>>,
    watches: BTreeMap<Source, AbortHandle>,
}

impl Driver {
    pub fn new(
        connection: Connection,
        settings: Settings,
        tenure: Arc<Tenure>,
        shared: Option<Arc<SharedWatches>>,
    ) -> Self {
        let (events, writer) =
            events::start(Server::new(&connection.workload, connection.rate), tenure.clone());
        let mut driver = Self {
            engine: Engine::new(settings, super::entropy()),
            servers: Servers::new(&connection),
            tenure,
            shared,
            started: Instant::now(),
            inputs: mpsc::channel(QUEUE),
            received: Vec::new(),
            scrapes: mpsc::channel(1),
            events,
            calls: JoinSet::new(),
            background: JoinSet::new(),
            watches: BTreeMap::new(),
        };
        driver.spawn(writer.map(Ok));
        driver.spawn(discover(driver.servers.clone(), connection.cluster, driver.inputs()));
        driver
    }

    pub fn inputs(&self) -> Sender<Input> {
        self.inputs.0.clone()
    }

    pub fn probe(&self) -> Probe {
        self.scrapes.0.clone()
    }

    fn now(&self) -> Now {
        Now { wall: jiff::Timestamp::now(), uptime: self.started.elapsed() }
    }

    /// It runs for as long as the driver exists.
    pub fn spawn(
        &mut self,
        task: impl Future<Output = Result<()>> + Send + 'static,
    ) -> AbortHandle {
        self.background.spawn(task.in_current_span())
    }

    /// Runs until `observe` returns something. It may be dropped and called again.
    pub async fn drive<T>(
        &mut self,
        mut observe: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Result<T> {
        loop {
            let turn = PASSES.acquire().await;
            let now = self.now();
            // A large cluster's pass must not hold up the Leases, or the other clusters.
            let effects =
                tokio::task::block_in_place(|| self.engine.handle(self.received.drain(..), now));
            drop(turn);
            effects.into_iter().for_each(|effect| self.carry_out(effect));
            if let Some(result) = observe(&mut self.engine) {
                return Ok(result);
            }
            memory::give_back();
            let alarm = self.started + self.engine.next_alarm();
            loop {
                tokio::select! {
                    _ = self.inputs.1.recv_many(&mut self.received, QUEUE) => break,
                    () = tokio::time::sleep_until(alarm) => break,
                    Some(scraper) = self.scrapes.1.recv() => {
                        let _turn = PASSES.acquire().await;
                        _ = scraper.send(tokio::task::block_in_place(|| self.engine.readings(self.now())));
                    }
                    Some(ended) = self.calls.join_next() => ended.context("a call crashed")?,
                    Some(ended) = self.background.join_next() => match ended {
                        Err(error) if error.is_cancelled() => {}
                        ended => ended.context("a task crashed")??,
                    },
                }
            }
        }
    }

    fn watch(&mut self, source: Source) -> AbortHandle {
        let cluster =
            self.servers.cluster.get().filter(|_| !source.is_in_workload_cluster()).cloned();
        let is_many = source == Source::machines() || matches!(source, Source::Infrastructure(_));
        if let (Some(shared), Some(cluster), false) =
            (self.shared.clone(), cluster.clone(), is_many)
        {
            return self.spawn(shared.relay(source, cluster, self.inputs()).map(Ok));
        }
        // Of Machines and infrastructure machines, only this Cluster's and only ours.
        let own = cluster.as_ref().filter(|_| is_many);
        let selector =
            own.map(|it| format!("{},{}={}", keys::NODE_CLAIM_UID, keys::CLUSTER_NAME, it.name()));
        let watcher = Watcher {
            server: self.servers.of(&source).clone(),
            source,
            namespace: cluster.map(|cluster| cluster.namespace().into()).unwrap_or_default(),
            selector: selector.unwrap_or_default(),
            sights: self.inputs(),
            wrap: Input::Watch,
        };
        self.spawn(watcher.run().map(Ok))
    }

    fn carry_out(&mut self, effect: Effect) {
        let (servers, inputs) = (self.servers.clone(), self.inputs());
        match effect {
            Effect::Watch(source) => {
                let task = self.watch(source.clone());
                self.watches.insert(source, task);
            }
            Effect::Unwatch(source) => {
                self.watches.remove(&source).iter().for_each(AbortHandle::abort)
            }
            Effect::Call(subject, call) => {
                let tenure = self.tenure.clone();
                let make = async move {
                    let outcome = execute(&servers, &tenure, &call).await;
                    _ = inputs.send(Input::Reply(subject, outcome)).await;
                };
                self.calls.spawn(make.in_current_span());
            }
            Effect::PlannerTask(job) => {
                self.spawn(async move {
                    let (turn, started) = (JOBS.acquire().await, Instant::now());
                    let finished = tokio::task::spawn_blocking(move || job.run()).await?;
                    drop(turn);
                    tracing::debug!(took = ?started.elapsed(), "{}", finished.task().done());
                    _ = inputs.send(Input::PlannerResult(Box::new(finished))).await;
                    Ok(())
                });
            }
            Effect::Event(event) => {
                if self.events.try_send(event).is_err() {
                    tracing::debug!("dropped an event: too many are waiting");
                }
            }
        }
    }

    /// Lets calls in flight land, so that the next leader sees them.
    pub async fn finish(mut self) {
        self.inputs.1.close();
        _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, async {
            while self.calls.join_next().await.is_some() {}
        })
        .await;
    }
}
