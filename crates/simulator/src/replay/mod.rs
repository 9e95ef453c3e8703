//! Plays a timeline of users' own workloads under the production engine, in virtual time, and says
//! what it cost. This is the command `simulate`.
//!
//! The tests' [`World`](crate::World) has faults and an audit, and only simple pods. Here nothing
//! fails, and kube-scheduler and the controllers of workloads are modelled closely.

mod budgets;
mod figures;
mod filter;
mod floor;
mod machines;
mod pods;
mod recording;
mod rollout;
mod scheduler;
mod score;
mod server;
mod setup;
mod timeline;
mod workloads;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use karpenter_capi_core::{
    api::kind::Kind,
    model::{Text, counted, keys, names::NamespacedName},
    state::{
        fact::{Fact, Row},
        manifest::InputError,
        pools::price_at_launch,
    },
};
use karpenter_capi_engine::{
    Engine, Settings,
    protocol::{Call, Effect, Event, EventReason, Input, Now, ReconcileKey, WatchEvent},
};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use self::{
    figures::Meter,
    floor::Floor,
    machines::Machines,
    pods::{Ending, PodEvent, PodId},
    scheduler::Scheduler,
    server::Server,
    timeline::{Change, group_kind, key_of},
    workloads::Workloads,
};
pub use self::{
    figures::{Figures, Sample},
    recording::{RECORDED_KINDS, Recording},
    timeline::{MAX_LENGTH, RUNS_FOR, Timeline, check_object},
};
use crate::{CloudSettings, script::create_control_plane, store, wall_at};

const CALL_TIME: Duration = Duration::from_millis(20);
const PLANNING_TIME: Duration = Duration::from_millis(50);
/// How long kube-scheduler, or the controller of a workload, takes to act on a change.
const REACTION_TIME: Duration = Duration::from_millis(100);
const MIN_SAMPLE_SPAN: Duration = Duration::from_secs(30);
const MAX_SAMPLES: u32 = 288;

/// What a timeline is played with.
#[derive(Clone)]
pub struct Options {
    /// Objects that are added to the timeline's setup. NodePools take the place of all of its own.
    pub objects: Vec<Value>,
    /// The InstanceCatalog for the NodeClasses that name none.
    pub catalog: Option<String>,
    /// The region whose built-in prices are used, if there is no InstanceCatalog.
    pub region: Option<Text>,
    pub boot_time: Range<Duration>,
    pub seed: u64,
    pub settings: Settings,
}

enum Due {
    /// The timeline's step at this position.
    Step(usize),
    Call(ReconcileKey, Call),
    Input(Input),
    Machine(Text),
    Workloads,
    Scheduler,
    PodSucceeds(PodId),
    Sample,
}

struct Replay<'a> {
    timeline: &'a Timeline,
    options: &'a Options,
    on_event: &'a mut dyn FnMut(Duration, &Event),
    now: Duration,
    /// The number orders what is due at the same moment.
    queue: BTreeMap<(Duration, u64), Due>,
    serial: u64,
    random: ChaCha8Rng,
    engine: Engine,
    server: Server,
    machines: Machines,
    workloads: Workloads,
    scheduler: Scheduler,
    are_workloads_due: bool,
    is_scheduler_due: bool,
    meter: Meter,
    floor: Floor,
    /// Why the controller last said that it can launch no node for a pod.
    refusals: BTreeMap<NamespacedName, String>,
    /// The pods that were deleted while they had no node, by the controller's reason.
    never_ran: BTreeMap<String, Vec<NamespacedName>>,
    /// Every object that has been applied. A Job is gone once it has ended, and may still be deleted.
    applied: BTreeSet<(String, NamespacedName)>,
    warnings: BTreeSet<String>,
}

/// `on_event` is called with each of the controller's events, and its time.
pub fn replay(
    timeline: &Timeline,
    options: &Options,
    on_event: &mut dyn FnMut(Duration, &Event),
) -> Result<Figures, InputError> {
    let mut cloud = CloudSettings {
        boot_time: options.boot_time.clone(),
        seed: options.seed,
        ..CloudSettings::default()
    };
    let mut warnings = timeline.warnings.clone();
    let objects = setup::initial_objects(&timeline.setup, options, &mut cloud, &mut warnings)?;
    let mut server = Server::default();
    server.store.now = wall_at(Duration::ZERO);
    create_control_plane(&mut server.store, Some("default"));
    for object in setup::stand_in_cluster(&cloud.region) {
        server.store.create(object);
    }
    server.inputs =
        vec![Input::Cluster(Ok(NamespacedName::new("default", "demo"))), Input::Leading];
    let mut replay = Replay {
        timeline,
        options,
        on_event,
        now: Duration::ZERO,
        queue: BTreeMap::new(),
        serial: 0,
        random: ChaCha8Rng::seed_from_u64(cloud.seed),
        engine: Engine::new(options.settings.clone(), cloud.seed),
        server,
        machines: Machines::new(cloud),
        workloads: Workloads::default(),
        scheduler: Scheduler::default(),
        are_workloads_due: false,
        is_scheduler_due: false,
        meter: Meter::default(),
        floor: Floor::start(),
        refusals: BTreeMap::new(),
        never_ran: BTreeMap::new(),
        applied: BTreeSet::new(),
        warnings,
    };
    for object in objects {
        replay.apply(object);
    }
    replay.run();
    Ok(replay.finish())
}

impl Replay<'_> {
    fn schedule(&mut self, at: Duration, due: Due) {
        self.serial += 1;
        self.queue.insert((at.max(self.now), self.serial), due);
    }

    fn sample_span(&self) -> Duration {
        let length = self.timeline.length;
        let samples = (length.as_secs() / MIN_SAMPLE_SPAN.as_secs()).clamp(1, MAX_SAMPLES.into());
        length / samples as u32
    }

    fn run(&mut self) {
        if let Some(first) = self.timeline.steps.first() {
            self.schedule(first.at, Due::Step(0));
        }
        self.schedule(self.sample_span() / 2, Due::Sample);
        while self.now < self.timeline.length {
            while let Some(entry) = self.queue.first_entry()
                && entry.key().0 <= self.now
            {
                let due = entry.remove();
                self.take(due);
                self.publish();
            }
            self.publish();
            if !self.server.inputs.is_empty() || self.engine.next_alarm() <= self.now {
                self.run_engine();
            }
            let next_due = self.queue.keys().next().map_or(Duration::MAX, |(at, _)| *at);
            let next = next_due.min(self.engine.next_alarm()).min(self.timeline.length);
            let next = if self.server.inputs.is_empty() { next } else { self.now };
            // Time always passes, so that nothing can keep a run from ending.
            self.pass_until(next.max(self.now + Duration::from_millis(1)));
        }
    }

    fn pass_until(&mut self, moment: Duration) {
        self.meter.pass(moment - self.now, self.server.cluster.pending.len());
        self.now = moment;
        self.server.cluster.now = moment;
        self.server.store.now = wall_at(moment);
    }

    fn take(&mut self, due: Due) {
        let Server { store, cluster, .. } = &mut self.server;
        match due {
            Due::Step(at) => self.take_step(at),
            Due::Call(key, call) => {
                let outcome = self.server.serve(&call);
                self.server.inputs.push(Input::Reply(key, outcome));
            }
            Due::Input(input) => self.server.inputs.push(input),
            Due::Machine(name) => {
                if let Some(at) = self.machines.reconcile(&name, store, self.now) {
                    self.schedule(at, Due::Machine(name));
                }
            }
            Due::Workloads => {
                self.are_workloads_due = false;
                self.workloads.reconcile(cluster, store);
            }
            Due::Scheduler => {
                self.is_scheduler_due = self.scheduler.take_turn(cluster, &mut self.random);
                if self.is_scheduler_due {
                    self.schedule(self.now + scheduler::TURN, Due::Scheduler);
                }
            }
            Due::PodSucceeds(pod) => cluster.remove(pod, Ending::Succeeded),
            Due::Sample => self.sample(),
        }
    }

    fn take_step(&mut self, at: usize) {
        let steps = &self.timeline.steps;
        if let Some(next) = steps.get(at + 1) {
            self.schedule(next.at, Due::Step(at + 1));
        }
        match steps[at].change() {
            Some(Change::Apply(object) | Change::Delete(object))
                if setup::is_replaced(&object, &self.options.objects) => {}
            Some(Change::Apply(mut object)) => {
                setup::adapt(&mut object, self.options.catalog.as_deref());
                self.apply(object);
            }
            Some(Change::Delete(object)) => self.delete(&object),
            None => {}
        }
    }

    fn apply(&mut self, mut object: Value) {
        let key = key_of(&object);
        let written = &object["metadata"];
        let mut metadata = json!({"name": key.name(), "namespace": key.namespace()});
        for field in ["labels", "annotations"] {
            if written[field].is_object() {
                metadata[field] = written[field].clone();
            }
        }
        object["metadata"] = metadata;
        if let Some(fields) = object.as_object_mut() {
            fields.remove("status");
        }
        let group_kind = group_kind(&object);
        self.applied.insert((group_kind.kind.to_string(), key.clone()));
        match Kind::find(&group_kind) {
            Some(kind) if workloads::is_workload(kind) => {
                for field in workloads::ignored_fields(&object) {
                    self.warnings.insert(format!("{field} is not simulated"));
                }
                self.workloads.apply((kind, key), &object, &mut self.server.store, self.now);
            }
            Some(Kind::PodDisruptionBudget) => self.server.budgets.apply(key, &object),
            Some(Kind::Node | Kind::NodeClaim) => {
                self.warnings
                    .insert("Nodes and NodeClaims are skipped: a run starts with none".into());
            }
            Some(_) => self.server.store.replace(object),
            None if ["LimitRange", "RuntimeClass", "PriorityClass"]
                .contains(&&*group_kind.kind) =>
            {
                _ = self.workloads.admission.add(&group_kind.kind, &object);
            }
            None => {
                self.warnings.insert(format!("objects of kind {group_kind} are not simulated"));
            }
        }
    }

    fn delete(&mut self, object: &Value) {
        let Server { store, cluster, budgets, .. } = &mut self.server;
        let key = key_of(object);
        let group_kind = group_kind(object);
        if !self.applied.contains(&(group_kind.kind.to_string(), key.clone())) {
            let (kind, name) = (&group_kind.kind, key.name());
            self.warnings.insert(format!("a step deletes {kind} {name}, which does not exist"));
        }
        match Kind::find(&group_kind) {
            Some(kind @ Kind::NodePool) => {
                _ = store.delete(kind.name(), &key, None, None);
                // In a cluster, the garbage collector does this.
                let claims = self.engine.outlook().into_iter().flat_map(|it| it.0.claims.values());
                for claim in claims
                    .filter(|it| it.metadata.labels.value(keys::NODE_POOL) == Some(key.name()))
                {
                    _ = store.delete("NodeClaim", &claim.metadata.namespaced_name(), None, None);
                }
            }
            Some(kind) if workloads::is_workload(kind) => {
                self.workloads.delete(&(kind, key), cluster, store);
            }
            Some(kind @ Kind::PodDisruptionBudget) => {
                budgets.delete(&key);
                self.server.report(kind, key, None);
            }
            Some(kind) => _ = store.delete(kind.name(), &key, None, None),
            None => {}
        }
    }

    fn run_engine(&mut self) {
        let now = Now { wall: wall_at(self.now), uptime: self.now };
        for effect in self.engine.handle(std::mem::take(&mut self.server.inputs), now) {
            match effect {
                Effect::Watch(source) => self.server.watch(source),
                Effect::Unwatch(source) => self.server.unwatch(&source),
                Effect::Call(key, call) => {
                    self.schedule(self.now + CALL_TIME, Due::Call(key, call));
                }
                Effect::PlannerTask(task) => {
                    let result = Input::PlannerResult(Box::new(task.run()));
                    self.schedule(self.now + PLANNING_TIME, Due::Input(result));
                }
                Effect::Event(event) => {
                    (self.on_event)(self.now, &event);
                    if event.reason == EventReason::FailedScheduling {
                        self.refusals.insert(event.key, event.message);
                    }
                }
            }
        }
    }

    /// Tells everyone of the changes so far.
    fn publish(&mut self) {
        for change in std::mem::take(&mut self.server.store.changes) {
            self.publish_object(change);
        }
        for event in std::mem::take(&mut self.server.cluster.events) {
            self.publish_pod(event);
        }
        for (key, budget) in self.server.budgets.update(&self.server.cluster) {
            self.server.report(Kind::PodDisruptionBudget, key, Some(Row::Pdb(budget)));
        }
        if self.workloads.are_due() && !self.are_workloads_due {
            self.are_workloads_due = true;
            self.schedule(self.now + REACTION_TIME, Due::Workloads);
        }
        if self.server.cluster.has_new_room {
            self.wake_scheduler();
        }
    }

    fn wake_scheduler(&mut self) {
        if !self.is_scheduler_due {
            self.is_scheduler_due = true;
            self.schedule(self.now + REACTION_TIME, Due::Scheduler);
        }
    }

    fn publish_object(&mut self, store::Change { kind, key, version, object }: store::Change) {
        let cluster = &mut self.server.cluster;
        match (kind.as_str(), &object) {
            ("Machine" | "KubeadmConfig", Some(_)) => {
                self.schedule(self.now + CALL_TIME, Due::Machine(key.name().into()));
            }
            ("Node", None) => cluster.remove_node(key.name()),
            ("NodeClaim", None) => self.meter.note_claim(&key, None),
            _ => {}
        }
        let followed = [Kind::Node, Kind::NodeClaim, Kind::Namespace];
        let followed = followed.into_iter().find(|it| it.name() == kind).map(Into::into);
        let watched = self.server.source_of(&kind);
        let Some(source) = watched.clone().or(followed) else { return };
        let event = match object.and_then(|object| Fact::read(&source, &*object).ok()) {
            Some(fact) => {
                self.follow(&fact);
                WatchEvent::Changed(fact.into())
            }
            None => WatchEvent::Deleted(key, version),
        };
        if watched.is_some() {
            self.server.inputs.push(Input::Watch(source, event));
        }
    }

    fn follow(&mut self, Fact { key, row, .. }: &Fact) {
        let cluster = &mut self.server.cluster;
        match row {
            Row::Node(node) if node.metadata.labels.contains(keys::HOSTNAME) => {
                cluster.put_node(node);
                self.workloads.on_node_changed();
            }
            Row::Claim(claim) => {
                self.meter.note_claim(key, Some(price_at_launch(claim).unwrap_or_default()));
            }
            Row::Namespace(metadata) => {
                cluster.namespaces.insert(metadata.name.clone(), metadata.labels.clone());
            }
            _ => {}
        }
    }

    fn publish_pod(&mut self, event: PodEvent) {
        let id = match event {
            PodEvent::Changed(id) | PodEvent::Started(id) => id,
            PodEvent::Gone(id, pod, ending) => {
                self.workloads.on_pod_gone(id, &pod.template, ending);
                self.server.budgets.on_pod_changed(&pod.template);
                if let (Some(why), None) = (self.refusals.remove(&pod.key), &pod.running) {
                    self.never_ran.entry(why).or_default().push(pod.key.clone());
                }
                if ending == Ending::Succeeded {
                    self.meter.figures.jobs_done += 1;
                } else if let (Some((_, since)), Some(_)) = (&pod.running, pod.template.runs_for) {
                    self.meter.note_lost_work(self.now - *since);
                }
                self.server.report(Kind::Pod, pod.key, None);
                return;
            }
        };
        let Some(pod) = self.server.cluster.pods.get(&id) else { return };
        let (key, template) = (pod.key.clone(), pod.template.clone());
        let is_untried = pod.running.is_none() && !pod.is_unschedulable;
        self.server.report(Kind::Pod, key, Some(Row::Pod(pod.row(id))));
        self.server.budgets.on_pod_changed(&template);
        if is_untried {
            self.wake_scheduler();
        }
        if let PodEvent::Started(_) = event {
            self.workloads.on_pod_started(&template);
            if let Some(span) = template.runs_for {
                self.schedule(self.now + span, Due::PodSucceeds(id));
            }
        }
    }

    fn sample(&mut self) {
        let span = self.sample_span();
        self.schedule(self.now + span, Due::Sample);
        self.workloads.demand.retain(|_, demand| self.now < demand.until);
        let demand: Vec<_> = self.workloads.demand.values().filter(|it| it.pods > 0).collect();
        self.floor.note(self.engine.outlook().map(|(index, _)| index), &demand);
        self.meter.sample(self.now, self.server.cluster.pending.len());
    }

    fn finish(mut self) -> Figures {
        let cluster = &self.server.cluster;
        for pod in cluster.pending.iter().filter_map(|id| cluster.pods.get(id)) {
            if let Some(why) = self.refusals.get(&pod.key) {
                self.never_ran.entry(why.clone()).or_default().push(pod.key.clone());
            }
        }
        for (why, pods) in &self.never_ran {
            let count = counted(pods.len(), "pod");
            self.warnings.insert(format!("{count} never ran, such as {}. {why}", pods[0]));
        }
        if let Some((index, _)) = self.engine.outlook() {
            self.meter.figures.currency = index.currency().into();
            for pool in index.pool_views().0 {
                for limit in pool.unknown_limits(&pool.limits) {
                    self.warnings.insert(format!("NodePool {}: {limit}; {}", pool.name, limit.fix));
                }
            }
            if !index.commitments(wall_at(self.now)).is_empty() {
                self.warnings.insert("the bill is at list prices, before commitments".into());
            }
        }
        self.meter.figures.evicted = self.server.evictions;
        let span = self.sample_span();
        self.meter.figures.warnings = self.warnings.into_iter().collect();
        self.meter.finish(&self.floor.finish(), span)
    }
}
