//! Every decision for one cluster: inputs in, effects out. It reads no clock and opens no connection.
//!
//! Each lifecycle is a function from stored facts to the next call. What is kept only in memory is safe to lose.

mod agenda;
mod buffers;
mod claim;
mod classes;
mod clock;
mod crds;
mod disruption;
mod facts;
mod freshness;
pub mod gate;
mod identity;
mod ingest;
mod inherited;
pub mod job;
mod learning;
pub mod metrics;
mod notices;
mod orphans;
pub mod overdue;
mod pools;
pub mod protocol;
mod provision;
mod rehearsal;
mod returns;
mod ripples;
mod rooms;
mod sight;
mod statics;
mod steering;
pub mod uninstall;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::kind::{Kind, Source},
    capi::{NotReady, terms::Trust},
    model::{
        Text,
        names::{ClaimName, MachineName, NamespacedName, PoolName, Uid},
    },
    state::{
        index::Index,
        snapshot::{Policy, Purpose, Snapshot},
    },
};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use self::{
    agenda::Agenda,
    clock::{Clock, Reading},
    freshness::Feeds,
    job::PlannerTask,
    notices::Notices,
    overdue::Deletion,
    protocol::{Call, Effect, Event, Input, LeaseState, Now, ReconcileKey, Severity},
};

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub struct Settings {
    pub policy: Policy,
    pub batch_idle: Duration,
    pub batch_max: Duration,
    pub steers_pods: bool,
    pub trust: Trust,
    /// It decides without leading, and asks for no write.
    pub is_dry_run: bool,
    /// Whether each node and pod has series of its own.
    pub exports_objects: bool,
}

impl Settings {
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            batch_idle: Duration::from_secs(1),
            batch_max: Duration::from_secs(10),
            steers_pods: true,
            trust: Trust::Operator,
            is_dry_run: false,
            exports_objects: true,
        }
    }
}

/// Why a lifecycle goes no further for now.
enum Halt {
    Call(Box<Call>),
    /// For a fact or an alarm.
    Wait,
}

impl From<Call> for Halt {
    fn from(call: Call) -> Self {
        Self::Call(Box::new(call))
    }
}

impl From<NotReady> for Halt {
    /// Every subject is looked at again when an obstacle lifts.
    fn from(_: NotReady) -> Self {
        Self::Wait
    }
}

type Step<T = ()> = Result<T, Halt>;

fn make(call: Option<Call>) -> Step {
    call.map_or(Ok(()), |call| Err(call.into()))
}

#[derive(Clone, Debug, Default)]
pub struct EngineStatus {
    pub is_synced: bool,
    pub cluster_match: ClusterMatch,
    pub nodes: usize,
    pub unschedulable_pods: usize,
    /// Of all kinds, from both servers.
    pub objects: usize,
    pub deletions: Arc<[Deletion]>,
}

/// Whether the workload cluster and the Cluster belong together.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum ClusterMatch {
    /// Not every watch has been tried yet.
    #[default]
    Unknown,
    Wrong(NotReady),
    /// Nothing speaks against it. The UID is that of `kube-system`, which tells one workload cluster from another.
    Right(Option<Uid>),
}

/// A cluster as it was read once, for commands that only look.
pub struct Survey {
    pub index: Index,
    pub workload: Result<(), NotReady>,
    pub cluster: Result<Text, NotReady>,
    pub unreadable: Vec<NotReady>,
}

pub struct Engine {
    settings: Settings,
    index: Index,
    now: Now,
    clock: Clock,
    effects: Vec<Effect>,
    random: ChaCha8Rng,
    is_leading: bool,
    /// `None` until discovery has had its first try.
    cluster: Option<Result<Text, NotReady>>,
    feeds: Feeds,
    agenda: Agenda,
    notices: Notices,
    /// What shows that the workload cluster is not the Cluster's.
    mismatch: Option<NotReady>,
    lease: LeaseState,
    crds: crds::Crds,
    /// What live reads have shown, by the subject that asked: that an object is absent, or that the Cluster is there.
    confirmed: BTreeMap<ReconcileKey, BTreeSet<(Source, NamespacedName)>>,
    /// Since when Cluster API has been reachable and unpaused. No timeout runs from earlier.
    active_since: Option<Timestamp>,
    active_uid: Option<Uid>,
    is_interrupted: bool,
    /// When the last pause or outage that this process has seen ended.
    resumed_at: Option<Timestamp>,
    /// The last UID of the Cluster, and the uptime at which it was found to have a new one.
    last_uid: Option<Uid>,
    moved_at: Option<Duration>,
    next_housekeeping: Duration,

    resolving: classes::Resolving,
    batch: provision::Batch,
    claims: BTreeMap<ClaimName, claim::Memo>,
    evictions: BTreeMap<NamespacedName, claim::Eviction>,
    /// The claim whose Node was last removed ahead of pods that have a PodDisruptionBudget.
    early_removal: Option<ClaimName>,
    launches: claim::LaunchHistory,
    pools: BTreeMap<PoolName, pools::Memo>,
    tallies: facts::Tallies,
    returns: returns::Returns,
    rooms: rooms::Rooms,
    disruption: disruption::Disruption,
    steering: steering::Steering,
    buffers: BTreeMap<NamespacedName, buffers::Memo>,
    orphaned_since: BTreeMap<MachineName, Duration>,
    deletions: Arc<[Deletion]>,
    reported_deletions: BTreeMap<(&'static str, Text), u64>,
    metrics: metrics::Metrics,
    rehearsal: rehearsal::Rehearsal,
}

impl Engine {
    /// Names of new claims are drawn from `seed`.
    pub fn new(settings: Settings, seed: u64) -> Self {
        let wanted = |kind: &&Kind| match kind {
            Kind::NodeOverlay => settings.policy.gates.node_overlay,
            Kind::CapacityBuffer => settings.policy.gates.capacity_buffer,
            Kind::Service => !settings.policy.default_spreads.is_empty(),
            kind => !kind.only_serves_buffers(),
        };
        let kinds: Vec<_> = Kind::ALL.iter().filter(wanted).collect();
        let mut engine = Self {
            settings,
            index: Index::default(),
            now: Now::default(),
            clock: Clock::default(),
            effects: Vec::new(),
            random: ChaCha8Rng::seed_from_u64(seed),
            is_leading: false,
            cluster: None,
            feeds: Feeds::default(),
            agenda: Agenda::default(),
            notices: Notices::default(),
            mismatch: None,
            lease: LeaseState::Held,
            crds: crds::Crds::default(),
            confirmed: BTreeMap::new(),
            active_since: None,
            active_uid: None,
            is_interrupted: false,
            resumed_at: None,
            last_uid: None,
            moved_at: None,
            next_housekeeping: Duration::ZERO,
            resolving: classes::Resolving::default(),
            batch: provision::Batch::default(),
            claims: BTreeMap::new(),
            evictions: BTreeMap::new(),
            early_removal: None,
            launches: claim::LaunchHistory::default(),
            pools: BTreeMap::new(),
            tallies: facts::Tallies::default(),
            returns: returns::Returns::default(),
            rooms: rooms::Rooms::default(),
            disruption: disruption::Disruption::default(),
            steering: steering::Steering::default(),
            buffers: BTreeMap::new(),
            orphaned_since: BTreeMap::new(),
            deletions: Arc::default(),
            reported_deletions: BTreeMap::new(),
            metrics: metrics::Metrics::default(),
            rehearsal: rehearsal::Rehearsal::default(),
        };
        engine.index.inventory.trust = engine.settings.trust;
        kinds.into_iter().for_each(|kind| engine.watch((*kind).into()));
        engine
    }

    /// Call it with no inputs when the time from [`Self::next_alarm`] has come.
    pub fn handle(&mut self, inputs: impl IntoIterator<Item = Input>, now: Now) -> Vec<Effect> {
        self.now.uptime = now.uptime;
        match self.clock.read(now) {
            Reading::Steady(wall) => self.now.wall = wall,
            Reading::Jumped(wall) => {
                self.note_interruption();
                (self.now.wall, self.active_since) = (wall, None);
            }
        }
        inputs.into_iter().for_each(|input| self.take_in(input));
        if now.uptime >= self.next_housekeeping {
            self.next_housekeeping = now.uptime + HOUSEKEEPING_INTERVAL;
            self.feeds.prune(now.uptime);
            self.notices.prune(now.uptime);
            self.disruption.setbacks.prune(now.uptime);
            self.metrics.meter.prune(now.uptime, |pool| self.index.pools.contains_key(pool));
            self.review_deletions();
        }
        self.check_identity();
        self.resolve_classes();
        if self.is_acting() {
            self.note_activity();
            self.review_returns();
            self.disrupt();
            self.steer();
            self.tallies = facts::Tallies::default();
            for subject in self.agenda.take_due(now.uptime) {
                self.attend(&subject);
            }
            self.close_batch();
        } else if !self.is_leading {
            self.look_up_new_buffers();
            if self.is_deciding() {
                self.rehearse();
            }
        }
        std::mem::take(&mut self.effects)
    }

    /// As an uptime.
    pub fn next_alarm(&self) -> Duration {
        let alarms = [
            self.agenda.next_alarm(),
            self.batch.next_alarm(&self.settings),
            self.disruption.next_alarm(self.now.uptime).filter(|_| self.is_acting()),
            self.steering.next_alarm().filter(|_| self.is_acting()),
            self.returns.next_alarm().filter(|_| self.is_acting()),
        ];
        alarms
            .into_iter()
            .flatten()
            .filter(|_| self.is_deciding())
            .fold(self.next_housekeeping, Duration::min)
    }

    pub fn status(&self) -> EngineStatus {
        let is_synced = self.resolving.has_finished_once && self.sees_workload().is_ok();
        let cluster_match = match &self.mismatch {
            Some(mismatch) => ClusterMatch::Wrong(mismatch.clone()),
            None if self.resolving.has_finished_once => ClusterMatch::Right(
                self.index.lasting_owner.as_ref().map(|namespace| namespace.uid.clone()),
            ),
            None => ClusterMatch::Unknown,
        };
        EngineStatus {
            is_synced,
            cluster_match,
            nodes: self.index.nodes.len(),
            unschedulable_pods: self.batch.unschedulable,
            objects: self.feeds.objects(),
            deletions: self.deletions.clone(),
        }
    }

    /// What has been read, and the Cluster's name, once every watch has listed its objects or failed to.
    pub fn survey(&mut self) -> Option<Survey> {
        (self.resolving.has_finished_once && self.has_heard_of_buffers()).then(|| Survey {
            workload: self.sees_workload(),
            cluster: self.cluster().map(|cluster| cluster.name().clone()),
            unreadable: self.feeds.0.values().filter_map(|feed| feed.problem.clone()).collect(),
            index: std::mem::take(&mut self.index),
        })
    }

    /// `None` until every watch has listed its objects or failed to. It comes with whatever keeps a controller from acting.
    pub fn outlook(&self) -> Option<(&Index, Option<NotReady>)> {
        self.resolving.has_finished_once.then(|| (&self.index, self.active_cluster().err()))
    }

    fn is_acting(&self) -> bool {
        self.is_leading && self.resolving.has_finished_once
    }

    fn is_deciding(&self) -> bool {
        (self.is_leading || self.settings.is_dry_run) && self.resolving.has_finished_once
    }

    fn attend(&mut self, subject: &ReconcileKey) {
        let step = match subject {
            ReconcileKey::Claim(name) => self.attend_claim(name),
            ReconcileKey::Eviction(pod) => self.attend_eviction(pod),
            ReconcileKey::Nomination(pod) => self.attend_nomination(pod),
            ReconcileKey::Buffer(key) => self.attend_buffer(key),
            ReconcileKey::Pool(name) => self.attend_pool(name),
            ReconcileKey::Class(name) => self.attend_class(name),
            ReconcileKey::Catalog(name) => self.attend_catalog(name),
            ReconcileKey::Overlay(name) => self.attend_overlay(name),
            ReconcileKey::Secret(name) => self.attend_secret(name),
            ReconcileKey::Machine(name) => self.attend_machine(name),
            ReconcileKey::Node(name) => self.attend_node(name),
        };
        match step {
            Err(Halt::Call(call)) => _ = self.send(subject, *call),
            Err(Halt::Wait) => {}
            Ok(()) => {
                self.agenda.forget(subject);
                self.confirmed.remove(subject);
            }
        }
    }

    /// Returns false while the call is backing off, or needs the Lease.
    fn send(&mut self, subject: &ReconcileKey, call: Call) -> bool {
        let is_allowed = match self.lease {
            LeaseState::Held => true,
            LeaseState::OutOfReach(_) => !call.is_write() || call.is_report(),
            LeaseState::Denied(_) => {
                !call.is_write() || call.is_report() && matches!(subject, ReconcileKey::Class(_))
            }
        };
        let may_go = is_allowed && self.agenda.begin(subject, &call, self.now.uptime);
        self.effects.extend(may_go.then(|| Effect::Call(subject.clone(), call)));
        may_go
    }

    fn start(&mut self, job: PlannerTask) {
        self.count_started(&job);
        self.effects.push(Effect::PlannerTask(Box::new(job)));
    }

    fn snapshot(&self, purpose: Purpose) -> Snapshot {
        self.index.snapshot(&self.settings.policy, purpose, self.now.wall)
    }

    fn bare_snapshot(&self) -> Snapshot {
        self.index.bare_snapshot(&self.settings.policy, self.now.wall)
    }

    fn watch(&mut self, source: Source) {
        if !self.feeds.0.contains_key(&source) {
            self.feeds.0.insert(source.clone(), Default::default());
            self.effects.push(Effect::Watch(source));
        }
    }

    fn tell(&mut self, event: Event) {
        if self.is_leading && self.notices.admit(&event, self.now.uptime) {
            if event.severity == Severity::Warning && event.kind != Kind::Pod {
                tracing::warn!(
                    kind = event.kind.name(),
                    name = event.key.name(),
                    reason = event.reason,
                    "{}",
                    event.message
                );
            }
            self.effects.push(Effect::Event(event));
        }
    }

    /// On a claim and on its Node.
    fn tell_of(
        &mut self,
        claim: &ClaimName,
        severity: Severity,
        reason: &'static str,
        message: &str,
    ) {
        let Some(claim) = self.index.claims.get(claim).cloned() else { return };
        self.tell(Event::on(Kind::NodeClaim, &claim.metadata, severity, reason, message));
        for node in self.index.nodes_of(&claim) {
            self.tell(Event::on(Kind::Node, &node.metadata, severity, reason, message));
        }
    }

    fn wake_in(&mut self, subject: &ReconcileKey, delay: Duration) {
        self.agenda.wake(subject, self.now.uptime.saturating_add(delay));
    }

    /// Subjects that poll are woken together, so that what they all need is worked out once.
    fn poll(&mut self, subject: &ReconcileKey, seconds: u64) {
        self.agenda.wake(
            subject,
            Duration::from_secs((self.now.uptime.as_secs() / seconds + 1) * seconds),
        );
    }

    /// Whether `moment` has come. If not, the subject is woken then.
    fn has_reached(&mut self, subject: &ReconcileKey, moment: Timestamp) -> bool {
        let Ok(remaining) = Duration::try_from(moment.duration_since(self.now.wall)) else {
            return true;
        };
        // The wall clock may be set meanwhile, so a long wait is taken in parts.
        self.wake_in(subject, remaining.clamp(Duration::from_millis(1), Duration::from_secs(600)));
        false
    }

    fn mark_everything(&mut self) {
        let Index { claims, pools, classes, machines, nodes, .. } = &self.index;
        let subjects = (claims.keys().cloned().map(ReconcileKey::Claim))
            .chain(pools.keys().cloned().map(ReconcileKey::Pool))
            .chain(classes.keys().cloned().map(ReconcileKey::Class))
            .chain(machines.keys().cloned().map(ReconcileKey::Machine))
            .chain(
                nodes
                    .iter()
                    .filter(|(_, node)| node.metadata.is_deleting())
                    .map(|(name, _)| ReconcileKey::Node(name.clone())),
            );
        subjects.for_each(|subject| self.agenda.mark(subject));
        self.batch.trigger(self.now.uptime);
        self.stir();
    }
}
