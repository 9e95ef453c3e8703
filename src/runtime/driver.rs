//! The loop that feeds inputs to one engine and carries out its effects.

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
    task::{AbortHandle, JoinSet, block_in_place},
    time::Instant,
};
use tracing::Instrument;

use super::{
    access::endpoints::Connection,
    api::{ApiClient, ApiClients},
    discover::discover,
    events,
    execute::execute,
    memory,
    permit::WritePermit,
    shared_watches::SharedWatches,
    watch::Watcher,
};

/// An input can be a whole page of a list, so this also bounds the memory of an initial list.
const MAX_QUEUED_INPUTS: usize = 128;
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
/// Limits how many engines of a fleet run at once, since each takes a thread and some memory.
static ENGINE_SLOTS: Semaphore = Semaphore::const_new(4);
/// Limits how many planner tasks run at once. One cluster never has more than four under way.
static PLANNER_SLOTS: Semaphore = Semaphore::const_new(8);

/// Asks an engine for its metrics. The driver answers whenever the engine is idle.
pub type MetricsRequester = Sender<oneshot::Sender<Readings>>;

pub struct Driver {
    pub engine: Engine,
    pub clients: Arc<ApiClients>,
    permit: Arc<WritePermit>,
    shared_watches: Option<Arc<SharedWatches>>,
    started: Instant,
    input_sender: Sender<Input>,
    input_receiver: Receiver<Input>,
    /// The inputs that have been received but not yet given to the engine.
    pending_inputs: Vec<Input>,
    metrics_requester: MetricsRequester,
    metrics_requests: Receiver<oneshot::Sender<Readings>>,
    events: Sender<Event>,
    calls: JoinSet<()>,
    /// Watches and other background tasks. An error in any of them makes `drive` fail.
    background: JoinSet<Result<()>>,
    watches: BTreeMap<Source, AbortHandle>,
}

impl Driver {
    pub fn new(
        connection: Connection,
        settings: Settings,
        permit: Arc<WritePermit>,
        shared_watches: Option<Arc<SharedWatches>>,
    ) -> Self {
        let event_client = ApiClient::new(&connection.workload, connection.rate_limit);
        let (events, event_writer) = events::start(event_client, permit.clone());
        let (input_sender, input_receiver) = mpsc::channel(MAX_QUEUED_INPUTS);
        let (metrics_requester, metrics_requests) = mpsc::channel(1);
        let mut driver = Self {
            engine: Engine::new(settings, super::entropy()),
            clients: ApiClients::new(&connection),
            permit,
            shared_watches,
            started: Instant::now(),
            input_sender,
            input_receiver,
            pending_inputs: Vec::new(),
            metrics_requester,
            metrics_requests,
            events,
            calls: JoinSet::new(),
            background: JoinSet::new(),
            watches: BTreeMap::new(),
        };
        driver.spawn(event_writer.map(Ok));
        driver.spawn(discover(driver.clients.clone(), connection.cluster, driver.inputs()));
        driver
    }

    pub fn inputs(&self) -> Sender<Input> {
        self.input_sender.clone()
    }

    pub fn metrics_requester(&self) -> MetricsRequester {
        self.metrics_requester.clone()
    }

    fn now(&self) -> Now {
        Now { wall: jiff::Timestamp::now(), uptime: self.started.elapsed() }
    }

    /// Starts a background task, which is aborted when the driver is dropped.
    pub fn spawn(
        &mut self,
        task: impl Future<Output = Result<()>> + Send + 'static,
    ) -> AbortHandle {
        self.background.spawn(task.in_current_span())
    }

    /// Runs the engine until `observe` returns something. No input is lost if the future is
    /// dropped, so this can be called again.
    pub async fn drive<T>(
        &mut self,
        mut observe: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Result<T> {
        loop {
            let slot = ENGINE_SLOTS.acquire().await;
            let now = self.now();
            // The engine of a large cluster must not hold up the Leases or the other clusters.
            let effects = block_in_place(|| self.engine.handle(self.pending_inputs.drain(..), now));
            drop(slot);
            for effect in effects {
                self.carry_out(effect);
            }
            if let Some(result) = observe(&mut self.engine) {
                return Ok(result);
            }
            memory::release_unused();
            self.wait_for_work().await?;
        }
    }

    /// Runs the engine for a fixed time.
    pub async fn drive_for(&mut self, duration: Duration) -> Result<()> {
        tokio::time::timeout(duration, self.drive(|_| None)).await.unwrap_or(Ok(()))
    }

    /// Returns when there are inputs or the engine's next timer is due. Until then, it answers
    /// requests for metrics and checks the tasks that end.
    async fn wait_for_work(&mut self) -> Result<()> {
        let timer = self.started + self.engine.next_alarm();
        loop {
            tokio::select! {
                _ = self.input_receiver.recv_many(&mut self.pending_inputs, MAX_QUEUED_INPUTS) => {
                    return Ok(());
                }
                () = tokio::time::sleep_until(timer) => return Ok(()),
                Some(reply) = self.metrics_requests.recv() => {
                    let _slot = ENGINE_SLOTS.acquire().await;
                    let readings = block_in_place(|| self.engine.readings(self.now()));
                    _ = reply.send(readings);
                }
                Some(ended) = self.calls.join_next() => ended.context("a call crashed")?,
                Some(ended) = self.background.join_next() => match ended {
                    Err(error) if error.is_cancelled() => {}
                    ended => ended.context("a task crashed")??,
                },
            }
        }
    }

    fn start_watch(&mut self, source: Source) -> AbortHandle {
        let mut namespace = String::new();
        let mut selector = String::new();
        if !source.is_in_workload_cluster()
            && let Some(cluster) = self.clients.cluster.get()
        {
            namespace = cluster.namespace().into();
            if source == Source::machines() || matches!(source, Source::Infrastructure(_)) {
                // These kinds have many objects, so only those that we launched are watched.
                selector =
                    format!("{},{}={}", keys::NODE_CLAIM_UID, keys::CLUSTER_NAME, cluster.name());
            } else if let Some(shared) = self.shared_watches.clone() {
                let relay = shared.relay(source, cluster.clone(), self.inputs());
                return self.spawn(relay.map(Ok));
            }
        }
        let watcher = Watcher {
            client: self.clients.of(&source).clone(),
            source,
            namespace,
            selector,
            sender: self.inputs(),
            wrap: Input::Watch,
        };
        self.spawn(watcher.run().map(Ok))
    }

    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Watch(source) => {
                let task = self.start_watch(source.clone());
                self.watches.insert(source, task);
            }
            Effect::Unwatch(source) => {
                if let Some(task) = self.watches.remove(&source) {
                    task.abort();
                }
            }
            Effect::Call(key, call) => {
                let clients = self.clients.clone();
                let permit = self.permit.clone();
                let inputs = self.inputs();
                let task = async move {
                    let outcome = execute(&clients, &permit, &call).await;
                    _ = inputs.send(Input::Reply(key, outcome)).await;
                };
                self.calls.spawn(task.in_current_span());
            }
            Effect::PlannerTask(task) => {
                let inputs = self.inputs();
                self.spawn(async move {
                    let slot = PLANNER_SLOTS.acquire().await;
                    let started = Instant::now();
                    let result = tokio::task::spawn_blocking(move || task.run()).await?;
                    drop(slot);
                    tracing::debug!(took = ?started.elapsed(), "{}", result.task().done());
                    _ = inputs.send(Input::PlannerResult(Box::new(result))).await;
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

    /// Waits for the calls in flight, so that the next leader sees their results.
    pub async fn shut_down(mut self) {
        self.input_receiver.close();
        let all_calls = async { while self.calls.join_next().await.is_some() {} };
        _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, all_calls).await;
    }
}
