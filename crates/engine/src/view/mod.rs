//! All that the engine has read about its cluster, and whether that is enough to act on.
//!
//! Components get a `&View`. Only [`crate::Engine`] changes it.

pub mod activity;
pub mod buffer_reads;
pub mod clock;
pub mod identity;
pub mod live_reads;
mod on_demand;
pub mod pool_renames;
pub mod resolve;
pub mod watches;

use std::{collections::BTreeMap, time::Duration};

use karpenter_capi_core::{
    api::{
        kind::{Kind, Source},
        node_class::Timeouts,
    },
    capi::{NotReady, cluster::Cluster, machine},
    model::{
        Text,
        names::{ClaimName, NamespacedName, NodeName},
    },
    state::{
        fact::{Claim, Row},
        index::Index,
        pod::PodRow,
        snapshot::{Purpose, Snapshot},
    },
};
use karpenter_capi_planner::disrupt::{Horizon, pipeline::Pipeline};

use crate::{
    flow::Flow,
    protocol::{Effect, LeaseState, Now, ReconcileKey},
    settings::Settings,
    status::ClusterMatch,
    view::{
        activity::Activity, buffer_reads::BufferRead, live_reads::LiveReads,
        pool_renames::PoolRenames, resolve::Resolving, watches::Watches,
    },
};

/// Without these kinds the engine does nothing at all.
const ESSENTIAL_KINDS: [Kind; 5] =
    [Kind::NodePool, Kind::NodeClaim, Kind::ClusterAPINodeClass, Kind::Pod, Kind::Node];

pub struct View {
    pub settings: Settings,
    pub now: Now,
    pub index: Index,
    pub watches: Watches,
    pub live_reads: LiveReads,
    pub activity: Activity,
    pool_renames: PoolRenames,
    is_leading: bool,
    lease: LeaseState,
    /// The name of the Cluster to serve. This is `None` until discovery has had its first try.
    cluster_name: Option<Result<Text, NotReady>>,
    /// What shows that the workload cluster is not the Cluster's.
    mismatch: Option<NotReady>,
    resolving: Resolving,
    buffer_reads: BTreeMap<NamespacedName, BufferRead>,
}

/// A change to one object. Components see it while the index still holds the old version.
#[derive(Clone, Copy)]
pub struct Change<'a> {
    pub source: &'a Source,
    pub key: &'a NamespacedName,
    /// This is `None` if the object is gone.
    pub new: Option<&'a Row>,
}

impl<'a> Change<'a> {
    pub fn is_of(&self, kind: Kind) -> bool {
        *self.source == Source::Workload(kind)
    }

    pub fn new_claim(&self) -> Option<&'a Claim> {
        if let Some(Row::Claim(claim)) = self.new { Some(claim) } else { None }
    }

    pub fn new_pod(&self) -> Option<&'a PodRow> {
        if let Some(Row::Pod(pod)) = self.new { Some(pod) } else { None }
    }

    /// The claims of the nodes that a workload's pod has just come to or left.
    pub fn claims_with_pod_event(&self, view: &View) -> Vec<ClaimName> {
        // The first list is no event, since it shows how things already were.
        if !self.is_of(Kind::Pod) || !view.has_synced() {
            return Vec::new();
        }
        fn node_of(pod: Option<&PodRow>) -> Option<&NodeName> {
            pod.filter(|pod| !pod.belongs_to_node() && pod.deleted.is_none())?.node()
        }
        let before = node_of(view.index.pods.get(self.key));
        let after = node_of(self.new_pod());
        if before == after {
            return Vec::new();
        }
        let nodes = [before, after].into_iter().flatten().filter_map(|it| view.index.nodes.get(it));
        let claims = nodes.filter_map(|node| view.index.claim_of(node));
        claims.map(|claim| (&claim.metadata.name).into()).collect()
    }
}

impl View {
    pub fn new(settings: Settings) -> Self {
        let mut index = Index::default();
        index.inventory.trust = settings.trust;
        Self {
            settings,
            now: Now::default(),
            index,
            watches: Watches::default(),
            live_reads: LiveReads::default(),
            activity: Activity::default(),
            pool_renames: PoolRenames::default(),
            is_leading: false,
            lease: LeaseState::Held,
            cluster_name: None,
            mismatch: None,
            resolving: Resolving::default(),
            buffer_reads: BTreeMap::new(),
        }
    }

    /// Starts the watches in the workload cluster.
    pub fn start_watches(&mut self) -> Vec<Effect> {
        let policy = &self.settings.policy;
        let is_needed = |kind: &&Kind| match kind {
            Kind::NodeOverlay => policy.gates.node_overlay,
            Kind::CapacityBuffer => policy.gates.capacity_buffer,
            Kind::Service => !policy.default_spreads.is_empty(),
            kind => !kind.is_watched_on_demand(),
        };
        let kinds = Kind::ALL.iter().filter(is_needed);
        kinds.filter_map(|kind| self.watches.start((*kind).into())).collect()
    }

    pub fn set_leading(&mut self) {
        self.is_leading = true;
    }

    pub fn set_lease(&mut self, lease: LeaseState) {
        if lease != self.lease {
            self.lease = lease;
            self.resolve_again();
        }
    }

    pub fn set_cluster(&mut self, found: Result<NamespacedName, NotReady>) {
        if let Ok(cluster) = &found {
            self.index.inventory.namespace = cluster.namespace().into();
        }
        self.cluster_name = Some(found.map(|cluster| cluster.name().into()));
        self.resolve_again();
    }

    pub fn check_identity(&mut self) {
        let Some(Ok(name)) = &self.cluster_name else { return };
        if !self.watches.have_all_answered() || self.sees(Kind::Node).is_err() {
            return;
        }
        let mismatch = identity::check(&self.index, name).err();
        if mismatch == self.mismatch {
            return;
        }
        if let Some(mismatch) = &mismatch {
            tracing::error!(reason = mismatch.reason, "nothing is launched or removed: {mismatch}");
        }
        self.mismatch = mismatch;
        self.resolve_again();
    }

    pub fn is_leading(&self) -> bool {
        self.is_leading
    }

    pub fn lease(&self) -> &LeaseState {
        &self.lease
    }

    pub fn is_acting(&self) -> bool {
        self.is_leading && self.has_synced()
    }

    pub fn is_deciding(&self) -> bool {
        (self.is_leading || self.settings.is_dry_run) && self.has_synced()
    }

    pub fn cluster_match(&self) -> ClusterMatch {
        match &self.mismatch {
            Some(mismatch) => ClusterMatch::Wrong(mismatch.clone()),
            None if self.has_synced() => {
                ClusterMatch::Right(self.index.undeletable_owner.as_ref().map(|it| it.uid.clone()))
            }
            None => ClusterMatch::Unknown,
        }
    }

    /// A claim can name any Machine. So a Machine of another cluster, or of a control plane, never
    /// enters the index.
    pub fn may_be_ours(&self, row: &Row) -> bool {
        let cluster = match &self.cluster_name {
            Some(Ok(name)) => name.as_str(),
            _ => "",
        };
        match row {
            Row::Machine(it) => machine::is_ours(&it.metadata, cluster),
            Row::Infrastructure(it) => machine::is_ours(&it.metadata, cluster),
            _ => true,
        }
    }

    /// Until this uptime, a pool that has just been deleted may be applied again under a new name.
    pub fn awaits_renamed_pool(&self) -> Option<Duration> {
        self.pool_renames.awaited_until(self.now.uptime)
    }

    /// Fails unless the index can be trusted about this kind.
    pub fn sees(&self, source: impl Into<Source>) -> Result<(), NotReady> {
        self.watches.check_synced(&source.into())
    }

    pub fn sees_workload(&self) -> Result<(), NotReady> {
        ESSENTIAL_KINDS.into_iter().try_for_each(|kind| self.sees(kind))
    }

    /// Fails while something that could speak against a voluntary removal cannot be read.
    pub fn sees_all_protections(&self) -> Result<(), NotReady> {
        self.active_cluster()?;
        for kind in [Kind::PodDisruptionBudget, Kind::DaemonSet] {
            self.sees(kind)?;
        }
        for kind in Kind::POD_CONTROLLERS {
            self.sees(kind)?;
        }
        self.sees_devices_and_gangs()?;
        self.sees_buffers()
    }

    /// The Cluster, if it belongs to this workload cluster and we hold its Lease.
    pub fn cluster(&self) -> Result<Cluster<'_>, NotReady> {
        let name = match &self.cluster_name {
            None => return Err(NotReady::new("Syncing", "the Cluster has not been found yet")),
            Some(Err(not_found)) => return Err(not_found.clone()),
            Some(Ok(name)) => name,
        };
        self.sees(Source::clusters())?;
        let cluster = Cluster::find(&self.index.inventory, name)?;
        if let Some(mismatch) = &self.mismatch {
            return Err(mismatch.clone());
        }
        match &self.lease {
            LeaseState::Held => Ok(cluster),
            LeaseState::OutOfReach(why) | LeaseState::Denied(why) => Err(why.clone()),
        }
    }

    /// Fails while either API server cannot be read, or the Cluster is paused or moving. Nothing may
    /// be launched or removed then.
    pub fn active_cluster(&self) -> Result<Cluster<'_>, NotReady> {
        self.sees_workload()?;
        let cluster = self.cluster()?;
        self.sees(Source::machines())?;
        cluster.active()?;
        Ok(cluster)
    }

    /// As [`Self::active_cluster`], but some of our CRDs may be gone already.
    pub fn cluster_to_uninstall(&self) -> Result<Cluster<'_>, NotReady> {
        for kind in ESSENTIAL_KINDS {
            self.watches.check_synced_or_uninstalled(kind)?;
        }
        let cluster = self.cluster()?;
        self.sees(Source::machines())?;
        cluster.active()?;
        Ok(cluster)
    }

    /// Goes on only once a live read for `key` has shown that the object does not exist. Absence
    /// from a watch proves nothing, since a watch can be late.
    pub fn confirm_absent(
        &self,
        key: &ReconcileKey,
        source: impl Into<Source>,
        name: &str,
    ) -> Flow {
        let source = source.into();
        let is_in_workload_cluster = source.is_in_workload_cluster();
        self.live_reads.confirm(key, source, name)?;
        if is_in_workload_cluster { Ok(()) } else { self.confirm_not_moving(key) }
    }

    /// Goes on only once a live read for `key` has shown the Cluster. `clusterctl move` pauses the
    /// Cluster and then deletes its Machines, and the watches may show the second step first.
    pub fn confirm_not_moving(&self, key: &ReconcileKey) -> Flow {
        self.live_reads.confirm(key, Source::clusters(), self.active_cluster()?.name())
    }

    pub fn timeouts(&self, claim: &Claim) -> Timeouts {
        let class = self.index.classes.get(&claim.spec.node_class_ref.name);
        class.map(|class| class.spec.timeouts.clone()).unwrap_or_default()
    }

    pub fn snapshot(&self, purpose: Purpose) -> Snapshot {
        self.index.snapshot(&self.settings.policy, purpose, self.now.wall)
    }

    /// A snapshot without pods and nodes.
    pub fn bare_snapshot(&self) -> Snapshot {
        self.index.bare_snapshot(&self.settings.policy, self.now.wall)
    }

    pub fn pipeline(&self, horizon: Horizon) -> Pipeline<'_> {
        Pipeline { index: &self.index, policy: &self.settings.policy, horizon, now: self.now.wall }
    }
}
