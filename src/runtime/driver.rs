//! The loop that feeds one engine and carries out its effects.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures::FutureExt;
use tokio::{
    sync::mpsc::{self, Receiver, Sender},
    task::JoinSet,
    time::Instant,
};

use super::{
    api::{Server, Servers},
    connect::Connection,
    discover::discover,
    events,
    execute::execute,
    lease::Tenure,
    watch::Watcher,
};
use crate::engine::{
    Engine,
    protocol::{Effect, Event, Input, Now},
};

/// An input can be a page of facts, so this also bounds the memory of a first list.
const QUEUE: usize = 128;
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(5);

pub struct Driver {
    engine: Engine,
    servers: Arc<Servers>,
    /// `None` never writes.
    tenure: Option<Arc<Tenure>>,
    inputs: (Sender<Input>, Receiver<Input>),
    events: Sender<Event>,
    calls: JoinSet<()>,
    /// An error in one of these ends the run.
    background: JoinSet<Result<()>>,
}

impl Driver {
    pub fn new(connection: Connection, engine: Engine, tenure: Option<Arc<Tenure>>) -> Self {
        let (servers, inputs, mut background) =
            (Arc::new(Servers::new(&connection)), mpsc::channel(QUEUE), JoinSet::new());
        let (events, writer) = events::start(Server::new(connection.workload, connection.rate));
        background.spawn(writer.map(Ok));
        background.spawn(discover(servers.clone(), connection.cluster, inputs.0.clone()));
        Self { engine, servers, tenure, inputs, events, calls: JoinSet::new(), background }
    }

    pub fn inputs(&self) -> Sender<Input> {
        self.inputs.0.clone()
    }

    /// Runs until `observe` returns something.
    pub async fn drive<T>(&mut self, mut observe: impl FnMut(&mut Engine) -> Option<T>) -> Result<T> {
        let (started, mut inputs) = (Instant::now(), Vec::new());
        loop {
            let now = Now { wall: jiff::Timestamp::now(), uptime: started.elapsed() };
            self.engine.handle(inputs.drain(..), now).into_iter().for_each(|effect| self.carry_out(effect));
            if let Some(result) = observe(&mut self.engine) {
                return Ok(result);
            }
            tokio::select! {
                _ = self.inputs.1.recv_many(&mut inputs, QUEUE) => {}
                () = tokio::time::sleep_until(started + self.engine.next_alarm()) => {}
                Some(ended) = self.calls.join_next() => ended.context("a call crashed")?,
                Some(ended) = self.background.join_next() => ended.context("a task crashed")??,
            }
        }
    }

    fn carry_out(&mut self, effect: Effect) {
        let (servers, inputs) = (self.servers.clone(), self.inputs());
        match effect {
            Effect::Watch(source) => _ = self.background.spawn(Watcher { source, servers, inputs }.run().map(Ok)),
            Effect::Call(subject, call) => {
                let tenure = self.tenure.clone();
                self.calls.spawn(async move {
                    let outcome = execute(&servers, tenure.as_deref(), &call).await;
                    _ = inputs.send(Input::Reply(subject, outcome)).await;
                });
            }
            Effect::Job(job) => {
                self.background.spawn_blocking(move || {
                    let (started, name, finished) = (Instant::now(), job.name(), job.run());
                    tracing::debug!(took = ?started.elapsed(), "{name}");
                    _ = inputs.blocking_send(Input::Finished(Box::new(finished)));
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
        _ = tokio::time::timeout(SHUTDOWN_PATIENCE, async { while self.calls.join_next().await.is_some() {} }).await;
    }
}
