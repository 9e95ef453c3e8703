//! The engine's edges: connections, watches, calls, leadership, and the only clocks.

mod api;
pub mod connect;
mod discover;
mod driver;
mod events;
mod execute;
mod http;
mod lease;
mod watch;

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
pub use lease::Election;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch::channel,
};

use self::{connect::Connection, driver::Driver, lease::Tenure};
use crate::engine::{Engine, Settings, Survey, Vitals, protocol::Input};

pub struct Serving {
    pub health: SocketAddr,
    pub metrics: SocketAddr,
    /// `None` turns leader election off.
    pub election: Option<Election>,
}

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A plan or a download that is still running is of no use now.
    runtime.shutdown_background();
    outcome
}

/// Listens from now on, and ends at the first signal to stop.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
    let mut signals =
        kinds.into_iter().map(signal).collect::<Result<Vec<_>, _>>().context("cannot listen for signals")?;
    Ok(async move { _ = futures::future::select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))).await })
}

pub fn entropy() -> u64 {
    use std::hash::BuildHasher;
    std::hash::RandomState::new().hash_one(std::process::id())
}

/// Serves one cluster until it is told to stop or loses its lease.
pub async fn run(connection: Connection, settings: Settings, serving: Serving) -> Result<()> {
    let stop = stop_signal()?;
    let (vitals, published) = channel(Vitals::default());
    http::serve(serving.health, serving.metrics, published).await?;
    let tenure = Arc::new(Tenure::new(connection.workload.clone(), serving.election));
    let mut driver = Driver::new(connection, Engine::new(settings, entropy()), Some(tenure.clone()));
    let inputs = driver.inputs();
    let lead = tokio::spawn({
        let tenure = tenure.clone();
        async move {
            tenure.acquire().await;
            _ = inputs.send(Input::Leading).await;
            tenure.hold().await
        }
    });
    let abort_lead = lead.abort_handle();
    let drive = driver.drive(|engine| {
        vitals.send_replace(engine.vitals());
        None::<()>
    });
    let outcome = tokio::select! {
        () = stop => Ok(()),
        lost = lead => Err(lost.unwrap_or_else(Into::into)),
        ended = drive => ended,
    };
    tracing::info!("shutting down");
    driver.finish().await;
    abort_lead.abort();
    tenure.release().await;
    outcome
}

/// Reads a cluster once, and writes nothing.
pub async fn survey(connection: Connection, settings: Settings) -> Result<Survey> {
    Driver::new(connection, Engine::new(settings, 0), None).drive(Engine::survey).await
}
