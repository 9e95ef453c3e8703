//! The engine's edges: connections, watches, calls, leadership, and the only clocks.

pub mod access;
mod api;
mod discover;
mod driver;
mod events;
mod execute;
pub mod fleet;
pub mod follow;
mod http;
pub mod inspect;
mod lease;
mod memory;
mod shared;
pub mod single;
mod tenure;
pub mod uninstall;
mod watch;

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use karpenter_capi_engine::{Engine, Settings, Survey};
use tokio::signal::unix::{SignalKind, signal};

use self::{access::endpoints::Connection, driver::Driver};

pub use api::Rate;

pub struct Serving {
    pub health: SocketAddr,
    pub metrics: SocketAddr,
    /// `None` turns leader election off.
    pub election: Option<Election>,
}

pub struct Election {
    pub name: String,
    /// `None` is the kubeconfig's.
    pub namespace: Option<String>,
}

impl Election {
    fn namespace_on(&self, access: &access::Access) -> String {
        self.namespace.clone().unwrap_or_else(|| access.issued().client.default_namespace().into())
    }
}

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    // The allocator keeps memory for each thread, and work goes round all that a burst has left.
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder
        .worker_threads(2)
        .thread_keep_alive(Duration::from_millis(20))
        .on_thread_park(memory::give_back);
    let runtime = builder.enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A plan or a download that is still running is of no use now.
    runtime.shutdown_background();
    outcome
}

/// Listens from now on, and ends at the first signal to stop.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
    let mut signals = kinds
        .into_iter()
        .map(signal)
        .collect::<Result<Vec<_>, _>>()
        .context("cannot listen for signals")?;
    Ok(async move {
        _ = futures::future::select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv())))
            .await
    })
}

pub fn entropy() -> u64 {
    use std::hash::BuildHasher;
    std::hash::RandomState::new().hash_one(std::process::id())
}

/// Reads a cluster once, and writes nothing.
pub async fn survey(connection: Connection, settings: Settings) -> Result<Survey> {
    Driver::new(connection, settings, Default::default(), None).drive(Engine::survey).await
}
