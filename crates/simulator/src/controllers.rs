//! Running engines: their watches, their calls, and what goes wrong with both.

use std::{collections::BTreeMap, time::Duration};

use jiff::SignedDuration;
use karpenter_capi_core::{
    api::{
        kind::{Kind, Source},
        meta::Version,
    },
    capi::NotReady,
    model::names::NamespacedName,
    state::{
        fact::Fact,
        snapshot::{Gates, Policy},
    },
};
use karpenter_capi_engine::{
    Engine, Settings,
    metrics::Scrape,
    protocol::{Action, ApiError, Call, Effect, Input, Now, ReconcileKey, Reply, WatchEvent},
};
use rand::RngExt;
use serde_json::{Value, json};

use super::{
    Due, Sabotage, World,
    faults::{MAX_DELAY, Mishap},
    kind_of,
    script::{furnish, pool},
    store::{Store, refusal},
};

const REACTION: Duration = Duration::from_millis(200);
const SCRAPE_INTERVAL: Duration = Duration::from_secs(15);
/// Over ten times what a scenario takes for each node, and for a few more.
const MAX_WRITES_PER_NODE: u64 = 1000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ControllerId(u64);

#[derive(Default)]
struct Stream {
    is_open: bool,
    has_listed: bool,
    /// One watch keeps its order, however late it is.
    busy_until: Duration,
}

pub struct Controller {
    engine: Engine,
    booted_at: Duration,
    streams: BTreeMap<Source, Stream>,
    pub inputs: Vec<Input>,
    /// How wrong its machine's clock is.
    skew: SignedDuration,
    /// It serves another workload cluster.
    is_stranger: bool,
}

impl Controller {
    pub fn next_alarm(&self) -> Duration {
        self.booted_at + self.engine.next_alarm()
    }
}

impl World {
    pub fn start_controller(&mut self) {
        self.started_at = self.clock;
        self.start_engine(false);
    }

    pub fn restart_controller(&mut self) {
        self.kill_controller();
        self.start_controller();
    }

    /// The controller of another workload cluster, whose Nodes may say which namespace their Cluster `demo` is in.
    pub fn start_stranger(&mut self, namespace: Option<&str>) {
        let sizes = self
            .store
            .find("InstanceCatalog", "", "own")
            .map(|it| it["spec"].clone())
            .unwrap_or_default();
        self.other_cluster = Store::default();
        // No two clusters give out the same UIDs.
        (self.other_cluster.version, self.other_cluster.now) = (1 << 40, self.store.now);
        furnish(&mut self.other_cluster, &sizes, namespace);
        self.other_cluster.create(pool("default"));
        self.start_engine(true);
    }

    pub(super) fn end_stranger(&mut self) {
        self.controllers.retain(|_, controller| !controller.is_stranger);
    }

    fn is_stranger(&self, id: ControllerId) -> bool {
        self.controllers.get(&id).is_some_and(|controller| controller.is_stranger)
    }

    fn is_elsewhere(&self, id: ControllerId, source: &Source) -> bool {
        source.is_in_workload_cluster() && self.is_stranger(id)
    }

    pub(super) fn start_second_leader(&mut self) {
        self.count("fault: two leaders");
        self.rivalry_ends = Duration::MAX;
        self.start_controller();
    }

    pub(super) fn end_first_leader(&mut self) {
        self.rivalry_ends = self.clock + self.news;
        if self.controllers.values().filter(|controller| !controller.is_stranger).count() < 2 {
            self.rivalry_ends = Duration::MAX;
            return self.after(Duration::from_secs(1), Self::end_first_leader);
        }
        self.kill_controller();
    }

    pub(super) fn set_clock(&mut self, skew: SignedDuration) {
        self.count("fault: clock jump");
        self.controllers.values_mut().for_each(|controller| controller.skew = skew);
    }

    fn start_engine(&mut self, is_stranger: bool) {
        let gates =
            Gates { spot_to_spot_consolidation: self.script.chases_spot, ..Gates::default() };
        let settings = Settings::new(Policy { gates, leaves_slack: true, ..Policy::default() });
        let controller = Controller {
            engine: Engine::new(settings, self.random.random()),
            booted_at: self.clock,
            streams: BTreeMap::new(),
            inputs: vec![
                Input::Cluster(Ok(NamespacedName::new("default", "demo"))),
                Input::Leading,
            ],
            skew: SignedDuration::ZERO,
            is_stranger,
        };
        self.serial += 1;
        self.controllers.insert(ControllerId(self.serial), controller);
    }

    /// The oldest. Some of the calls that it has sent still land.
    pub fn kill_controller(&mut self) {
        let Some(dead) = self.controllers.iter().find(|(_, it)| !it.is_stranger).map(|(id, _)| *id)
        else {
            return;
        };
        self.controllers.remove(&dead);
        let random = &mut self.faults.random;
        self.queue.retain(|_, due| {
            !matches!(due, Due::Call(id, ..) if *id == dead) || random.random_bool(0.5)
        });
    }

    pub(super) fn run_controllers(&mut self) {
        for id in self.controllers.keys().copied().collect::<Vec<_>>() {
            let (wall, clock) = (self.wall(), self.clock);
            let due = self
                .controllers
                .get_mut(&id)
                .filter(|it| !it.inputs.is_empty() || it.next_alarm() <= clock);
            let Some(Controller { engine, inputs, skew, booted_at, .. }) = due else { continue };
            let now = Now { wall: wall + *skew, uptime: clock - *booted_at };
            let has_news = inputs.iter().any(|input| matches!(input, Input::Watch(..)));
            let effects = engine.handle(inputs.drain(..), now);
            if let Some(digest) = &mut self.digest {
                digest.add_step(clock, &effects);
            }
            for effect in effects {
                self.carry_out(id, effect);
            }
            if has_news {
                self.scrape(SCRAPE_INTERVAL);
            }
        }
    }

    pub(super) fn scrape(&mut self, interval: Duration) {
        let (wall, clock) = (self.wall(), self.clock);
        let due = self
            .scrapes
            .as_mut()
            .filter(|all| all.last().is_none_or(|(at, _)| *at + interval <= clock));
        if let Some(scrapes) = due {
            let read = |it: &Controller| {
                (String::new(), it.engine.readings(Now { wall, uptime: clock - it.booted_at }))
            };
            scrapes.push((
                clock,
                Scrape(self.controllers.values().map(read).collect()).into_pieces().collect(),
            ));
        }
    }

    fn latency(&mut self) -> Duration {
        Duration::from_millis(self.random.random_range(1..60))
    }

    fn fact(&self, source: &Source, object: &Value) -> Result<Fact, ApiError> {
        let lie = self.sabotage.map(|sabotage| sabotage.distort(object.clone()));
        Fact::read_strictly(source, lie.as_ref().unwrap_or(object))
            .map_err(|error| refusal(500, &error.to_string()))
    }

    fn stream(&mut self, id: ControllerId, source: &Source) -> Option<&mut Stream> {
        self.controllers.get_mut(&id)?.streams.get_mut(source)
    }

    /// Returns how long it takes to arrive.
    fn show(&mut self, id: ControllerId, source: &Source, sight: WatchEvent) -> Duration {
        let (clock, lag) = (self.clock, self.faults.lag(kind_of(source)));
        let Some(stream) = self.stream(id, source) else { return lag };
        stream.busy_until = stream.busy_until.max(clock + lag);
        let delay = stream.busy_until - clock;
        let is_late =
            delay > REACTION || matches!(sight, WatchEvent::ListStarted) && stream.has_listed;
        stream.has_listed |= matches!(sight, WatchEvent::ListFinished(_));
        if is_late && *source == Kind::Pod.into() && !self.is_stranger(id) {
            self.pods_are_late_until = self.pods_are_late_until.max(clock + delay + MAX_DELAY * 2);
        }
        self.schedule(delay, Due::Input(id, Input::Watch(source.clone(), sight)));
        delay
    }

    fn start_list(&mut self, id: ControllerId, source: Source, pause: Duration) {
        let delay = self.show(id, &source, WatchEvent::ListStarted);
        self.schedule(delay + pause, Due::List(id, source));
    }

    /// As when a CRD goes.
    pub(super) fn end_watches(&mut self, kind: &str, pause: Duration) {
        for (id, source) in self.open_streams(kind) {
            self.stream(id, &source).into_iter().for_each(|stream| stream.is_open = false);
            self.start_list(id, source, pause);
        }
    }

    fn open_streams(&self, kind: &str) -> Vec<(ControllerId, Source)> {
        let streams = self
            .controllers
            .iter()
            .flat_map(|(id, it)| it.streams.iter().map(move |stream| (*id, stream)));
        let open = streams.filter(|(id, (source, stream))| {
            kind_of(source) == kind && stream.is_open && !self.is_elsewhere(*id, source)
        });
        open.map(|(id, (source, _))| (id, source.clone())).collect()
    }

    pub(super) fn list_for(&mut self, id: ControllerId, source: &Source) {
        let is_elsewhere = self.is_elsewhere(id, source);
        if !is_elsewhere && !self.has_crd(kind_of(source)) && self.controllers.contains_key(&id) {
            self.show(
                id,
                source,
                WatchEvent::Unreadable(NotReady::new(
                    NotReady::CRD_NOT_FOUND,
                    "its CRD is not installed",
                )),
            );
            return self.start_list(id, source.clone(), Duration::from_secs(10));
        }
        let store = if is_elsewhere { &self.other_cluster } else { &self.store };
        let facts =
            store.all(kind_of(source)).flat_map(|object| self.fact(source, object)).collect();
        for sight in [WatchEvent::Listed(facts), WatchEvent::ListFinished(Version(store.version))] {
            self.show(id, source, sight);
        }
        self.stream(id, source).into_iter().for_each(|stream| stream.is_open = true);
    }

    /// Sends the store's changes down the watches, and lets the rest of the cluster react to them.
    pub(super) fn publish(&mut self) {
        for (kind, key, version, object) in std::mem::take(&mut self.store.changes) {
            if self.reacts_at.is_none() {
                self.reacts_at = Some(self.clock + REACTION);
                self.schedule(REACTION, Due::Reaction);
            }
            for (id, source) in self.open_streams(&kind) {
                if let Some(pause) = self.faults.expiry() {
                    self.count("fault: expired watch");
                    self.stream(id, &source).into_iter().for_each(|stream| stream.is_open = false);
                    if self.faults.random.random_bool(0.3) {
                        self.show(
                            id,
                            &source,
                            WatchEvent::Unreadable(NotReady::new("Unreachable", "it is cut off")),
                        );
                    }
                    self.start_list(id, source, pause);
                    continue;
                }
                let fact = object.as_ref().and_then(|object| self.fact(&source, object).ok());
                self.show(
                    id,
                    &source,
                    fact.map_or(WatchEvent::Deleted(key.clone(), version), |it| {
                        WatchEvent::Changed(it.into())
                    }),
                );
            }
        }
    }

    fn carry_out(&mut self, id: ControllerId, effect: Effect) {
        match effect {
            Effect::Watch(source) => {
                self.controllers
                    .get_mut(&id)
                    .into_iter()
                    .for_each(|it| _ = it.streams.entry(source.clone()).or_default());
                self.start_list(id, source, Duration::ZERO);
            }
            Effect::Unwatch(source) => self
                .controllers
                .get_mut(&id)
                .into_iter()
                .for_each(|it| _ = it.streams.remove(&source)),
            Effect::Call(subject, call) if self.is_stranger(id) => {
                self.answer_stranger(id, subject, &call)
            }
            Effect::Call(subject, call) => self.dispatch(id, subject, call),
            Effect::PlannerTask(job) => {
                let delay = self.latency() * 5;
                self.schedule(delay, Due::Input(id, Input::PlannerResult(Box::new(job.run()))));
            }
            Effect::Event(event) => {
                self.count(&format!("event {}", event.reason));
                self.note_write(format!(
                    "event {} on {}: {}",
                    event.reason,
                    event.key.name(),
                    event.message
                ));
            }
        }
    }

    /// It may write to its own cluster, as long as it takes up none of our Machines.
    fn answer_stranger(&mut self, id: ControllerId, subject: ReconcileKey, call: &Call) {
        let (kind, is_elsewhere) = (kind_of(&call.source), call.source.is_in_workload_cluster());
        if call.is_write() && (!is_elsewhere || kind == "NodeClaim") {
            self.broken_promise = Some(format!("another cluster's controller tried to {call}"));
        }
        if is_elsewhere {
            std::mem::swap(&mut self.store, &mut self.other_cluster);
        }
        let outcome = self.execute(call);
        if is_elsewhere {
            std::mem::swap(&mut self.store, &mut self.other_cluster);
        }
        self.schedule(REACTION, Due::Input(id, Input::Reply(subject, outcome)));
    }

    fn dispatch(&mut self, id: ControllerId, subject: ReconcileKey, call: Call) {
        if call.is_write() {
            self.note_write(call.to_string());
        }
        let delay = self.latency();
        if let Some(snag) = self.take_snag(&call) {
            if snag.crashes {
                self.restart_controller();
            }
            return self.schedule(snag.delay, Due::Call(id, Some(subject), call));
        }
        let Some(mishap) = self.faults.mishap() else {
            return self.schedule(delay, Due::Call(id, Some(subject), call));
        };
        self.count(&format!("fault: {mishap:?}"));
        tracing::debug!(second = self.clock.as_secs(), "{mishap:?}: {call}");
        let wait = delay + self.faults.delay();
        let (lands_in, answered_in, code) = match mishap {
            Mishap::Conflict => {
                let touch =
                    json!({"metadata": {"annotations": {"touched": self.serial.to_string()}}});
                _ = self.store.patch(kind_of(&call.source), &Self::key_of(&call), &touch);
                return self.schedule(delay, Due::Call(id, Some(subject), call));
            }
            Mishap::LostRequest => (None, wait, None),
            Mishap::LostReply => (Some(delay), wait, None),
            Mishap::LateLanding => (Some(wait), delay, None),
            Mishap::Throttled => (None, delay, Some(429)),
            Mishap::ServerError => {
                (self.faults.random.random_bool(0.5).then_some(delay), delay * 2, Some(500))
            }
        };
        lands_in
            .into_iter()
            .for_each(|delay| self.schedule(delay, Due::Call(id, None, call.clone())));
        let failure = ApiError { code, ..refusal(0, "something went wrong") };
        self.schedule(answered_in, Due::Input(id, Input::Reply(subject, Err(failure))));
    }

    /// `subject` is `None` if nobody waits for the answer.
    pub(super) fn land(
        &mut self,
        id: ControllerId,
        subject: Option<ReconcileKey>,
        mut call: Call,
    ) -> Result<(), String> {
        self.sabotage
            .into_iter()
            .for_each(|sabotage| self.tamper(sabotage, &mut call, subject.is_none()));
        self.audit_call(&call)?;
        let (outcome, delay) = (self.execute(&call), self.latency());
        subject.into_iter().zip([outcome]).for_each(|(it, outcome)| {
            self.schedule(delay, Due::Input(id, Input::Reply(it, outcome)))
        });
        if call.is_write() {
            self.count("writes");
            let nodes = self.workloads.pods.len() as u64 + 5;
            if !self.script.scenarios.is_empty()
                && self.tally["writes"] > MAX_WRITES_PER_NODE * nodes
            {
                return Err(format!("it never settles: {call}"));
            }
            if self.controllers.contains_key(&id) && self.faults.crashes_after(self.tally["writes"])
            {
                self.count("fault: crash");
                tracing::debug!(second = self.clock.as_secs(), "crash after {call}");
                self.kill_controller();
                let downtime = self.faults.delay();
                self.after(downtime, Self::start_controller);
            }
        }
        Ok(())
    }

    fn tamper(&mut self, sabotage: Sabotage, call: &mut Call, is_unanswered: bool) {
        match (sabotage, kind_of(&call.source), &mut call.action) {
            (Sabotage::GenerateNames, "Machine", Action::Create(machine)) if is_unanswered => {
                machine["metadata"]["name"] = format!("generated-{}", self.serial).into();
            }
            (Sabotage::StripFinalizers, "Machine", Action::Delete { .. }) => {
                _ = self.store.patch(
                    "Machine",
                    &Self::key_of(call),
                    &json!({"metadata": {"finalizers": []}}),
                );
            }
            _ => {}
        }
    }

    fn key_of(Call { source, key, .. }: &Call) -> NamespacedName {
        if source.is_in_workload_cluster() {
            key.clone()
        } else {
            NamespacedName::new("default", key.name())
        }
    }

    fn execute(&mut self, call @ Call { source, action, .. }: &Call) -> Result<Reply, ApiError> {
        let (kind, is_pod) = (kind_of(source), *source == Kind::Pod.into());
        let key = Self::key_of(call);
        let object = match action {
            Action::ListOnNode => {
                let pods = self.store.all(kind).filter(|pod| pod["spec"]["nodeName"] == key.name());
                return pods
                    .map(|pod| self.fact(source, pod))
                    .collect::<Result<_, _>>()
                    .map(Reply::Objects);
            }
            Action::ListWarnings(_) => return Ok(Reply::Objects(Vec::new())),
            Action::Evict(uid, _) => return self.evict(key.name(), uid).map(|()| Reply::Done),
            Action::Delete { uid, grace_seconds, .. } if is_pod => {
                self.pod_with_uid(key.name(), uid).ok_or_else(|| refusal(404, "not found"))?;
                self.delete_pod(key.name(), *grace_seconds);
                return Ok(Reply::Done);
            }
            Action::Create(_) if self.is_crd_deleted(kind) => {
                return Err(refusal(405, "its CRD is being deleted"));
            }
            Action::Delete { uid, version, .. } => {
                return self.store.delete(kind, &key, Some(uid), *version).map(|()| Reply::Done);
            }
            Action::Get => self.store.get(kind, &key)?.clone(),
            Action::Create(body) => self.store.create(body.clone()),
            Action::Patch(patch) | Action::PatchStatus(patch) => {
                self.store.patch(kind, &key, patch)?
            }
        };
        if is_pod {
            self.note_nomination(key.name(), &object);
            return Ok(Reply::Done);
        }
        self.fact(source, &object).map(|fact| Reply::Object(Box::new(fact)))
    }
}
