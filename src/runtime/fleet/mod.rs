//! Serving every selected Cluster of a management cluster, shared with the other replicas.
//!
//! A replica takes free Leases up to its even share, and lets go of any beyond it. Nobody coordinates.

mod crds;
mod member;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use karpenter_capi_core::{
    api::kind::{GroupKind, Source},
    capi::{NotReady, inventory::Document},
    model::{
        keys,
        names::{NamespacedName, Uid, digest},
    },
};
use karpenter_capi_engine::{Settings, protocol::ApiError};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::{sync::Semaphore, task::JoinHandle, time::Instant};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::Instrument;

use self::member::Member;
use super::{
    Rate, Serving,
    access::{Access, Origin, endpoints::Connection},
    api::{Server, escaped},
    execute::MANAGER,
    http::{self, Board},
    lease::{self, Lease, Sighting},
    shared::{Mirror, SharedWatches},
};

const TICK: Duration = Duration::from_millis(250);

pub struct Options {
    pub selector: String,
    /// Empty for all.
    pub namespaces: BTreeSet<String>,
    pub installs_crds: bool,
    pub most_objects: usize,
}

impl Options {
    fn scopes(&self) -> BTreeSet<String> {
        if self.namespaces.is_empty() { [String::new()].into() } else { self.namespaces.clone() }
    }

    /// Starts watching the selected Clusters.
    pub(super) async fn select(&self, server: &Arc<Server>) -> Result<Vec<Mirror>> {
        // Each watch is a connection, and the usual soft limit of 1,024 files is sixty clusters.
        let most = getrlimit(Resource::Nofile).maximum;
        _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
        let scopes = self.scopes();
        if let Ok(path) =
            server.collection(&Source::clusters(), scopes.first().map_or("", |first| first)).await
            && let Err(ApiError { code: Some(400), message, .. }) = server
                .get(&format!("{path}?limit=1&labelSelector={}", escaped(&self.selector)))
                .await
        {
            bail!("--cluster-selector is not a label selector: {message}");
        }
        Ok(scopes
            .iter()
            .map(|namespace| Mirror::start(server, Source::clusters(), namespace, &self.selector))
            .collect())
    }
}

/// Through the Cluster's kubeconfig Secret.
pub(super) async fn connect(
    management: &Arc<Access>,
    cluster: &NamespacedName,
    rate: Rate,
) -> Result<Connection> {
    let secret =
        NamespacedName::new(cluster.namespace(), &format!("{}-kubeconfig", cluster.name()));
    let origin = Origin::Secret(Server::new(management, rate), secret.clone());
    let workload =
        Access::open(origin).await.with_context(|| format!("cannot use Secret {secret}"))?;
    Ok(Connection {
        workload,
        management: management.clone(),
        cluster: Some(cluster.clone()),
        rate,
    })
}

/// What the clusters have in common.
struct Common {
    management: Arc<Access>,
    rate: Rate,
    settings: Settings,
    options: Options,
    watches: Arc<SharedWatches>,
    board: Board,
    /// Clusters take turns at their first lists, which need far more memory than watching.
    first_lists: Semaphore,
}

struct Served {
    uid: Uid,
    stop: CancellationToken,
    task: JoinHandle<()>,
    started: Instant,
}

/// The Leases by which the replicas of one fleet know how many they are.
struct Peers {
    mirror: Mirror,
    own: NamespacedName,
    metadata: serde_json::Value,
    heartbeat: Option<AbortOnDropHandle<()>>,
    /// Those whose deletion has been asked for.
    dead: BTreeSet<NamespacedName>,
}

struct Replica {
    common: Arc<Common>,
    server: Arc<Server>,
    identity: String,
    clusters: Vec<Mirror>,
    leases: Vec<Mirror>,
    peers: Option<Peers>,
    served: BTreeMap<NamespacedName, Served>,
    /// By Cluster. One stays until it expires, even if its Lease is deleted.
    sightings: BTreeMap<NamespacedName, Sighting>,
    complaint: Option<NotReady>,
}

/// Each document, and since when it has been like that.
type Dated = BTreeMap<NamespacedName, (Arc<Document>, Instant)>;

/// `None` until all are listed.
pub(super) fn read(mirrors: &[Mirror]) -> Result<Option<Dated>, NotReady> {
    let mut all = BTreeMap::new();
    for table in mirrors.iter().map(|mirror| mirror.table.borrow()) {
        let Some(state) = &table.state else { return Ok(None) };
        state.clone()?;
        all.extend(
            table
                .entries
                .iter()
                .map(|(key, entry)| (key.clone(), (entry.document.clone(), entry.since))),
        );
    }
    Ok(Some(all))
}

fn sighting((lease, since): &(Arc<Document>, Instant)) -> Sighting {
    Sighting { spec: lease.spec.clone(), since: *since }
}

impl Peers {
    /// With this one. `None` until that is known.
    fn count(&mut self, server: &Arc<Server>, identity: &str) -> Result<Option<usize>, NotReady> {
        let Some(leases) = read(std::slice::from_ref(&self.mirror))? else { return Ok(None) };
        self.heartbeat.get_or_insert_with(|| {
            let mut own = Lease::new(server, self.own.clone(), identity, self.metadata.clone());
            AbortOnDropHandle::new(tokio::spawn(async move {
                loop {
                    own.acquire().await;
                    own.keep(drop).await;
                }
            }))
        });
        let others = leases.iter().filter(|(key, _)| **key != self.own);
        let (alive, dead): (Vec<_>, Vec<_>) =
            others.partition(|(_, lease)| sighting(lease).holder().is_some());
        let dead: BTreeSet<_> = dead.into_iter().map(|(key, _)| key.clone()).collect();
        for key in dead.difference(&self.dead) {
            let lease = Lease::new(server, key.clone(), identity, json!({}));
            tokio::spawn(async move { lease.delete().await });
        }
        self.dead = dead;
        Ok(Some(alive.len() + 1))
    }
}

impl Replica {
    fn start_serving(&mut self, key: &NamespacedName, cluster: &Document) {
        let (stop, mut lease) =
            (CancellationToken::new(), Lease::of_cluster(&self.server, cluster, &self.identity));
        lease.rival = self.sightings.get(key).cloned();
        let member = Member {
            common: self.common.clone(),
            cluster: key.clone(),
            tenure: Arc::default(),
            stop: stop.clone(),
        };
        let task = tokio::spawn(
            member.serve(lease).instrument(tracing::error_span!("fleet", cluster = %key)),
        );
        self.served.insert(
            key.clone(),
            Served { uid: cluster.metadata.uid.clone(), stop, task, started: Instant::now() },
        );
    }

    /// While anything is out of sight, whatever is served stays so.
    fn rebalance(&mut self) -> Result<(), NotReady> {
        self.served.retain(|_, served| {
            !served.task.is_finished() || served.started.elapsed() < lease::POLL
        });
        let (Some(clusters), Some(leases)) = (read(&self.clusters)?, read(&self.leases)?) else {
            return Ok(());
        };
        let peers = self
            .peers
            .as_mut()
            .map_or(Ok(Some(1)), |peers| peers.count(&self.server, &self.identity))?;
        let Some(share) = peers.map(|peers| clusters.len().div_ceil(peers)) else { return Ok(()) };
        let mut board = self.common.board.edit();
        (board.is_ready, board.fleet_size) = (true, Some(clusters.len()));
        drop(board);

        let mut kept = 0;
        for (key, served) in self.served.iter().filter(|(_, served)| !served.stop.is_cancelled()) {
            match clusters.get(key).is_some_and(|(cluster, _)| cluster.metadata.uid == served.uid)
                && kept < share
            {
                true => kept += 1,
                false => served.stop.cancel(),
            }
        }
        self.sightings.retain(|key, _| clusters.contains_key(key));
        for (key, (cluster, _)) in &clusters {
            if self.served.contains_key(key) {
                self.sightings.remove(key);
                continue;
            }
            let seen = leases.get(&lease::key_for(key)).map(sighting);
            let before = seen.and_then(|seen| self.sightings.insert(key.clone(), seen));
            match self
                .sightings
                .get(key)
                .and_then(Sighting::holder)
                .filter(|holder| *holder != self.identity)
            {
                Some(holder) if before.as_ref().and_then(Sighting::holder) != Some(holder) => {
                    tracing::info!(cluster = %key, holder, "another controller serves this Cluster");
                }
                None if kept < share => {
                    kept += 1;
                    self.start_serving(key, cluster);
                }
                _ => {}
            }
        }
        Ok(())
    }

    async fn leave(mut self) {
        if let Some(Peers { own, heartbeat, .. }) = self.peers.take() {
            drop(heartbeat);
            Lease::new(&self.server, own, &self.identity, json!({})).delete().await;
        }
        self.served.values().for_each(|served| served.stop.cancel());
        futures::future::join_all(self.served.into_values().map(|served| served.task)).await;
    }
}

/// Until it is told to stop.
pub async fn run(
    management: Arc<Access>,
    rate: Rate,
    settings: Settings,
    serving: Serving,
    options: Options,
) -> Result<()> {
    let (mut stop, board, server) =
        (std::pin::pin!(super::stop_signal()?), Board::default(), Server::new(&management, rate));
    http::serve(serving.health, serving.metrics, &board).await?;
    let (clusters, scopes) = (options.select(&server).await?, options.scopes());
    let leases = Source::Management(GroupKind::lease());
    let mirrors = |source: &Source, selector: &str| {
        scopes
            .iter()
            .map(|namespace| Mirror::start(&server, source.clone(), namespace, selector))
            .collect()
    };
    let identity =
        if serving.election.is_some() { lease::own_identity() } else { "unelected".into() };
    let peers = serving.election.map(|election| {
        // Replicas that select other Clusters could not take a share of these.
        let fleet = format!(
            "{:016x}",
            digest(json!([election.name, options.selector, scopes]).to_string().as_bytes())
        );
        let namespace = election.namespace_on(&management);
        Peers {
            mirror: Mirror::start(
                &server,
                leases.clone(),
                &namespace,
                &format!("{}={fleet}", keys::FLEET),
            ),
            own: NamespacedName::new(&namespace, &format!("{}-{identity}", election.name)),
            metadata: json!({"labels": {keys::FLEET: fleet}}),
            heartbeat: None,
            dead: BTreeSet::new(),
        }
    });
    let watches = SharedWatches::new(&server, options.namespaces.is_empty());
    let mut replica = Replica {
        clusters,
        // A dry run looks at every Cluster, whoever serves it.
        leases: if settings.is_dry_run {
            Vec::new()
        } else {
            mirrors(&leases, &format!("{}={MANAGER}", keys::MANAGED_BY))
        },
        common: Arc::new(Common {
            management,
            rate,
            settings,
            options,
            watches,
            board,
            first_lists: Semaphore::new(4),
        }),
        server,
        identity: format!("fleet/{identity}"),
        peers,
        served: BTreeMap::new(),
        sightings: BTreeMap::new(),
        complaint: None,
    };
    while tokio::time::timeout(TICK, &mut stop).await.is_err() {
        let complaint = replica.rebalance().err();
        if let Some(not_ready) = complaint.as_ref().filter(|_| complaint != replica.complaint) {
            tracing::error!(reason = not_ready.reason, "no Cluster is taken up: {not_ready}");
        }
        replica.complaint = complaint;
    }
    tracing::info!("shutting down");
    replica.leave().await;
    Ok(())
}
