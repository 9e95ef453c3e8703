//! Deciding which Clusters this replica serves.

use std::{collections::BTreeMap, sync::Arc};

use karpenter_capi_core::{
    api::kind::{GroupKind, Source},
    capi::{NotReady, inventory::Document},
    model::{
        keys,
        names::{NamespacedName, Uid},
    },
};
use tokio::{task::JoinHandle, time::Instant};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{FleetContext, observed_lease, peers::Peers, worker::ClusterWorker};
use crate::runtime::{
    Election,
    api::{ApiClient, MANAGER},
    lease::{self, LeaseLock, ObservedLease},
    reflector::{self, Entries, Reflector},
};

struct WorkerHandle {
    cluster_uid: Uid,
    stop: CancellationToken,
    task: JoinHandle<()>,
    started: Instant,
}

pub struct Replica {
    context: Arc<FleetContext>,
    client: Arc<ApiClient>,
    identity: String,
    clusters: Vec<Reflector>,
    cluster_leases: Vec<Reflector>,
    /// `None` if leader election is off, so that this is the only replica.
    peers: Option<Peers>,
    workers: BTreeMap<NamespacedName, WorkerHandle>,
    /// The Lease of each Cluster that we do not serve. Deleting a Lease does not stop its holder
    /// at once, so an entry outlives its Lease and counts until it expires.
    observed_leases: BTreeMap<NamespacedName, ObservedLease>,
}

impl Replica {
    pub fn new(
        context: FleetContext,
        client: Arc<ApiClient>,
        clusters: Vec<Reflector>,
        election: Option<&Election>,
    ) -> Self {
        let name = if election.is_some() { lease::unique_identity() } else { "unelected".into() };
        let peers =
            election.map(|election| Peers::watch(&client, election, &context.options, &name));
        // A dry run looks at every Cluster, whoever serves it.
        let cluster_leases = if context.settings.is_dry_run {
            Vec::new()
        } else {
            let selector = format!("{}={MANAGER}", keys::MANAGED_BY);
            context.options.watch(&client, &Source::Management(GroupKind::lease()), &selector)
        };
        Self {
            context: Arc::new(context),
            client,
            identity: format!("fleet/{name}"),
            clusters,
            cluster_leases,
            peers,
            workers: BTreeMap::new(),
            observed_leases: BTreeMap::new(),
        }
    }

    /// Starts and stops workers until this replica serves its share of the Clusters. While the
    /// Clusters or the Leases cannot be read, it changes nothing.
    pub fn rebalance(&mut self) -> Result<(), NotReady> {
        // A worker that ended at once is kept for a moment, so that it is not retried too often.
        self.workers.retain(|_, worker| {
            !worker.task.is_finished() || worker.started.elapsed() < lease::RETRY_INTERVAL
        });
        let clusters = reflector::read_all(&self.clusters)?;
        let leases = reflector::read_all(&self.cluster_leases)?;
        let (Some(clusters), Some(leases)) = (clusters, leases) else { return Ok(()) };
        let replicas = match &mut self.peers {
            Some(peers) => peers.count(&self.identity)?,
            None => Some(1),
        };
        let Some(replicas) = replicas else { return Ok(()) };
        self.publish_ready(clusters.len());
        let share = clusters.len().div_ceil(replicas);
        let kept = self.stop_surplus_workers(&clusters, share);
        self.take_free_clusters(&clusters, &leases, share - kept);
        Ok(())
    }

    fn publish_ready(&self, fleet_size: usize) {
        let mut status = self.context.status.lock();
        status.is_ready = true;
        status.fleet_size = Some(fleet_size);
    }

    /// Stops the workers whose Cluster is gone, and those beyond our share. Returns how many stay.
    fn stop_surplus_workers(&self, clusters: &Entries, share: usize) -> usize {
        let mut kept = 0;
        for (key, worker) in &self.workers {
            if worker.stop.is_cancelled() {
                continue;
            }
            let is_selected = clusters
                .get(key)
                .is_some_and(|cluster| cluster.document.metadata.uid == worker.cluster_uid);
            if is_selected && kept < share {
                kept += 1;
            } else {
                worker.stop.cancel();
            }
        }
        kept
    }

    /// Starts workers for at most `wanted` Clusters whose Lease nobody else holds.
    fn take_free_clusters(&mut self, clusters: &Entries, leases: &Entries, mut wanted: usize) {
        self.observed_leases.retain(|key, _| clusters.contains_key(key));
        for (key, cluster) in clusters {
            if self.workers.contains_key(key) {
                self.observed_leases.remove(key);
                continue;
            }
            let previous = match leases.get(&lease::key_for(key)) {
                Some(entry) => self.observed_leases.insert(key.clone(), observed_lease(entry)),
                None => None,
            };
            if let Some(holder) = self.observed_leases.get(key).and_then(ObservedLease::holder)
                && holder != self.identity
            {
                if previous.as_ref().and_then(ObservedLease::holder) != Some(holder) {
                    tracing::info!(
                        cluster = %key,
                        holder,
                        "another controller serves this Cluster"
                    );
                }
            } else if wanted > 0 {
                wanted -= 1;
                self.start_worker(key, &cluster.document);
            }
        }
    }

    fn start_worker(&mut self, key: &NamespacedName, cluster: &Document) {
        let mut lease = LeaseLock::for_cluster(&self.client, cluster, &self.identity);
        lease.observed = self.observed_leases.get(key).cloned();
        let stop = CancellationToken::new();
        let worker = ClusterWorker {
            context: self.context.clone(),
            cluster: key.clone(),
            permit: Arc::default(),
            stop: stop.clone(),
        };
        let span = tracing::error_span!("fleet", cluster = %key);
        let handle = WorkerHandle {
            cluster_uid: cluster.metadata.uid.clone(),
            stop,
            task: tokio::spawn(worker.serve(lease).instrument(span)),
            started: Instant::now(),
        };
        self.workers.insert(key.clone(), handle);
    }

    /// Leaves the fleet, and waits until every worker has released its Lease.
    pub async fn shut_down(mut self) {
        if let Some(peers) = self.peers.take() {
            peers.leave(&self.identity).await;
        }
        for worker in self.workers.values() {
            worker.stop.cancel();
        }
        futures::future::join_all(self.workers.into_values().map(|worker| worker.task)).await;
    }
}
