//! All that a component can do: make calls, emit events, start planner tasks, schedule work, and
//! post messages to other components.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::kind::Kind,
    capi::failure::LaunchError,
    model::{
        Text, keys,
        names::{ClaimName, NamespacedName, PoolName, suffixed},
        price::Price,
        quantity::PODS,
    },
    state::{
        fact::{Claim, NodeRow},
        pools::price_at_launch,
    },
};
use karpenter_capi_planner::disrupt::{
    Reason,
    cause::{Cause, Retirement},
};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{
    events::{Event, EventDeduper, LastEvents, Note, Severity},
    flow::{Flow, Yield},
    metrics::Metrics,
    per_claim::PerClaim,
    protocol::{Call, Effect, LeaseState, ReconcileKey},
    queue::WorkQueue,
    task::PlannerTask,
    view::View,
};

/// A wait for a wall-clock time is taken in parts of this length, since the clock may be set.
const MAX_WAIT: Duration = Duration::from_mins(10);

/// Something that one component has done or found, and that others have to act on.
/// `Engine::deliver` says who gets each.
pub enum Message {
    /// A claim has been planned. It enters the index before the API server has it, so that the
    /// next decision counts it.
    ClaimDrafted(Box<Claim>),
    /// A planned claim will not be created after all.
    DraftDropped(ClaimName),
    /// A claim has been planned for pending pods.
    LaunchedForPods {
        pool: PoolName,
        price: Price,
    },
    /// The provisioner should plan again.
    PlanWanted,
    /// The provisioner has planned where the pods of retiring nodes will go.
    RoomsPlanned,
    /// A new node is usable, and has been since this uptime, but still has our hold taint.
    NodeHeld {
        claim: ClaimName,
        since: Duration,
    },
    /// A claim's node no longer has our hold taint.
    NodeOpened(ClaimName),
    /// New nodes are opening, and kube-scheduler is about to bind pending pods to them.
    NodesOpening,
    /// A claim has a Node whose size can be compared with the catalog's.
    NodeJoined(Arc<Claim>, Arc<NodeRow>),
    NodeRegistered(Arc<Claim>),
    NodeInitialized {
        claim: Arc<Claim>,
        is_drifted: bool,
    },
    StartTimedOut {
        claim: Arc<Claim>,
        why: String,
    },
    /// A node did not come up, and the next one from the same templates would likely not either.
    TemplatesFailed {
        claim: Arc<Claim>,
        why: String,
    },
    /// The cloud has refused a launch. `error` is `None` if it refused another like it.
    LaunchRefused {
        claim: Arc<Claim>,
        error: Option<Box<LaunchError>>,
        why: String,
    },
    /// The gate has allowed a claim's deletion.
    DeletionDecided {
        claim: ClaimName,
        cause: Cause,
        why: String,
    },
    /// The claim's pool no longer wants it, so any move of the claim has to end.
    Retiring(ClaimName, Retirement),
    /// A drain has evicted or deleted a pod.
    PodEvicted,
    /// The successor of an evicted pod has been bound to a node.
    SuccessorPlaced,
    /// A live read has shown that a deleted pool's CRD is not being deleted.
    PoolDeletionConfirmed,
    /// What live reads have shown for this object may be out of date.
    LiveReadsOutdated(ReconcileKey),
    BufferGone(NamespacedName),
}

pub struct Outbox {
    pub queue: WorkQueue,
    pub metrics: Metrics,
    pub last_events: PerClaim<LastEvents>,
    effects: Vec<Effect>,
    messages: VecDeque<Message>,
    deduper: EventDeduper,
    random: ChaCha8Rng,
    /// Names that were given to claims which may not be in the index yet.
    new_names: BTreeSet<ClaimName>,
}

impl Outbox {
    /// The names of new claims and moves are drawn from `seed`.
    pub fn new(seed: u64) -> Self {
        Self {
            queue: WorkQueue::default(),
            metrics: Metrics::default(),
            last_events: PerClaim::default(),
            effects: Vec::new(),
            messages: VecDeque::new(),
            deduper: EventDeduper::default(),
            random: ChaCha8Rng::seed_from_u64(seed),
            new_names: BTreeSet::new(),
        }
    }

    pub fn post(&mut self, message: Message) {
        self.messages.push_back(message);
    }

    pub fn next_message(&mut self) -> Option<Message> {
        self.messages.pop_front()
    }

    pub fn add_effects(&mut self, effects: Vec<Effect>) {
        self.effects.extend(effects);
    }

    /// Call this once every message has been delivered.
    pub fn take_effects(&mut self) -> Vec<Effect> {
        self.new_names.clear();
        std::mem::take(&mut self.effects)
    }

    pub fn prune(&mut self, view: &View) {
        self.deduper.prune(view.now.uptime);
        self.metrics.meter.prune(view.now.uptime, |pool| view.index.pools.contains_key(pool));
    }

    /// Returns false if the call is backing off, or needs the Lease and we do not hold it.
    pub fn send(&mut self, view: &View, key: &ReconcileKey, call: Call) -> bool {
        let is_allowed = match view.lease() {
            _ if !call.is_write() => true,
            LeaseState::Held => true,
            LeaseState::OutOfReach(_) => call.is_report(),
            LeaseState::Denied(_) => call.is_report() && matches!(key, ReconcileKey::Class(_)),
        };
        if !is_allowed || !self.queue.begin(key, &call, view.now.uptime) {
            return false;
        }
        self.effects.push(Effect::Call(key.clone(), call));
        true
    }

    /// Sends the call that `work` has stopped for, and waits for its reply. If there is none, or it
    /// is backing off, the reconciler goes on to write its object's status.
    pub fn send_before_status(&mut self, view: &View, key: &ReconcileKey, work: &Flow) -> Flow {
        match work {
            Err(Yield::Request(call)) if self.send(view, key, Call::clone(call)) => {
                Err(Yield::Wait)
            }
            Err(Yield::Again) => Err(Yield::Again),
            _ => Ok(()),
        }
    }

    pub fn start(&mut self, view: &View, task: PlannerTask) {
        self.metrics.count_started(&task, view.now.uptime);
        self.effects.push(Effect::PlannerTask(Box::new(task)));
    }

    /// Returns false if the event is a repetition, or this process is not the leader.
    pub fn emit(&mut self, view: &View, event: Event) -> bool {
        if !view.is_leading() || !self.deduper.admit(&event, view.now.uptime) {
            return false;
        }
        if event.severity == Severity::Warning && event.kind != Kind::Pod {
            let Event { kind, key, reason, message, .. } = &event;
            tracing::warn!(
                kind = kind.name(),
                name = key.name(),
                reason = reason.as_str(),
                "{message}"
            );
        }
        self.effects.push(Effect::Event(event));
        true
    }

    pub fn emit_on_pod(&mut self, view: &View, key: &NamespacedName, note: Note) -> bool {
        view.index.pods.get(key).is_some_and(|pod| self.emit(view, note.on_pod(key, &pod.uid)))
    }

    pub fn emit_on_claim_and_node(&mut self, view: &View, name: &str, note: Note) {
        let Some(claim) = view.index.claims.get(name) else { return };
        self.emit(view, note.clone().on(Kind::NodeClaim, &claim.metadata));
        for node in view.index.nodes_of(claim) {
            self.emit(view, note.clone().on(Kind::Node, &node.metadata));
        }
    }

    /// Says why a node stays, unless that was the last thing said about it for this reason. Returns
    /// whether the message was new.
    pub fn emit_if_changed(
        &mut self,
        view: &View,
        claim: &str,
        reason: Reason,
        note: Note,
    ) -> bool {
        let is_new = self.last_events.get_mut(claim).is_some_and(|last| last.is_new(&note, reason));
        if is_new {
            self.emit_on_claim_and_node(view, claim, note);
        }
        is_new
    }

    pub fn enqueue_claims<'a>(&mut self, claims: impl IntoIterator<Item = &'a ClaimName>) {
        for claim in claims {
            self.queue.enqueue(ReconcileKey::Claim(claim.clone()));
        }
    }

    pub fn requeue_after(&mut self, view: &View, key: &ReconcileKey, delay: Duration) {
        self.queue.requeue_at(key, view.now.uptime.saturating_add(delay));
    }

    /// Requeues the object at the next multiple of `seconds`. Objects that poll are thus reconciled
    /// in one pass, and what they all need is computed once.
    pub fn poll(&mut self, view: &View, key: &ReconcileKey, seconds: u64) {
        let next = (view.now.uptime.as_secs() / seconds + 1) * seconds;
        self.queue.requeue_at(key, Duration::from_secs(next));
    }

    /// Returns whether `moment` has come. If not, the object is requeued for then.
    pub fn has_reached(&mut self, view: &View, key: &ReconcileKey, moment: Timestamp) -> bool {
        let Ok(remaining) = Duration::try_from(moment.duration_since(view.now.wall)) else {
            return true;
        };
        self.requeue_after(view, key, remaining.clamp(Duration::from_millis(1), MAX_WAIT));
        false
    }

    pub fn random_id(&mut self) -> Text {
        format!("{:016x}", self.random.random::<u64>()).into()
    }

    pub fn new_claim_name(&mut self, view: &View, pool: &PoolName) -> ClaimName {
        loop {
            let name = ClaimName::from(suffixed(pool, self.random.random()).as_str());
            if !view.index.claims.contains_key(&name) && self.new_names.insert(name.clone()) {
                return name;
            }
        }
    }

    /// Hands over a planned claim, to be created.
    pub fn draft(&mut self, claim: Claim) {
        let label = |key| claim.metadata.labels.value(key);
        tracing::info!(
            nodeclaim = %claim.metadata.name,
            nodepool = label(keys::NODE_POOL),
            instance_type = label(keys::INSTANCE_TYPE),
            zone = label(keys::ZONE),
            capacity_type = label(keys::CAPACITY_TYPE),
            price_per_hour = price_at_launch(&claim).map(|price| price.per_hour()),
            pods = claim.spec.resources.requests.amount(PODS).whole_units(),
            "planned a node"
        );
        self.post(Message::ClaimDrafted(Box::new(claim)));
    }
}
