//! Everything that the engine needs from the outside world: connections, watches, API calls,
//! leader election and clocks.

pub mod access;
mod api;
mod cluster_lease;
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
pub mod migrate;
mod permit;
#[cfg(feature = "demo")]
pub mod record;
mod reflector;
mod shared_watches;
pub mod single;
pub mod uninstall;
mod watch;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use karpenter_capi_engine::{Engine, Settings, Survey};
use tokio::signal::unix::{SignalKind, signal};

use self::{access::endpoints::Connection, driver::Driver};

pub use api::RateLimit;

/// Where a controller listens, and how its replicas elect a leader.
pub struct ServeOptions {
    pub health: SocketAddr,
    pub metrics: SocketAddr,
    /// `None` turns leader election off.
    pub election: Option<Election>,
}

/// Names the Lease that is used for leader election.
pub struct Election {
    pub name: String,
    /// `None` stands for the kubeconfig's namespace.
    pub namespace: Option<String>,
}

impl Election {
    fn namespace_on(&self, access: &access::Access) -> String {
        self.namespace
            .clone()
            .unwrap_or_else(|| access.active_client().client.default_namespace().into())
    }
}

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    // The allocator keeps memory for each thread, and tokio spreads work over every thread that a
    // burst has left behind. So there are few threads, and idle ones exit quickly.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .thread_keep_alive(Duration::from_millis(20))
        .on_thread_park(memory::release_unused)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(work);
    // A plan or a download that is still running is of no use now.
    runtime.shutdown_background();
    outcome
}

/// Starts listening for SIGINT, SIGTERM and SIGHUP. The future completes at the first of them.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let listen = |kind| signal(kind).context("cannot listen for signals");
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    let mut hangup = listen(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}

/// A number that differs with every call.
pub fn entropy() -> u64 {
    use std::hash::BuildHasher;
    std::hash::RandomState::new().hash_one(std::process::id())
}

/// Reads a cluster once, and writes nothing.
pub async fn survey(connection: Connection, settings: Settings) -> Result<Survey> {
    Driver::new(connection, settings, Arc::default(), None).drive(Engine::survey).await
}
