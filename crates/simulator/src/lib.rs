//! The production engine in virtual time, against a modelled cluster and cloud. A day takes under a second.
//!
//! It shows what no real-time test can: that rare orders of events break no promise. What the servers really do is
//! the business of the live tests.

mod acts;
mod apps;
mod audit;
mod conditions;
mod controllers;
mod faults;
mod install;
pub mod kubelet;
mod machines;
pub mod objects;
mod pods;
mod scenario;
mod scheduler;
mod script;
mod scripted;
mod settled;
mod shortfall;
mod store;
mod trace;
mod voluntary;
mod witness;

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use karpenter_capi_core::{api::kind::Source, model::duration::after};
use karpenter_capi_engine::protocol::{Call, Input, ReconcileKey};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use self::{
    controllers::{Controller, ControllerId},
    faults::{Faults, MAX_DELAY},
    machines::Cloud,
    pods::Workloads,
    script::Script,
    store::Store,
    witness::Witness,
};

pub use self::{
    acts::{Propagation, Restore},
    apps::{App, Owner, Placement, TEAM, Tolerance, Trouble},
    conditions::{Conditions, Kinds},
    machines::{Fate, Sign},
    scenario::Scenario,
    script::{Weather, pool},
    scripted::Snag,
    shortfall::{Denial, Order, Shortfall},
};

/// How long a controller takes to see a change and act on it, where nothing is late.
const NEWS: Duration = Duration::from_secs(2);
/// 2026-01-01, at midnight.
const START: Timestamp = Timestamp::constant(1_767_225_600, 0);

/// A fault that is planted between the engine and the world, to show that the audit notices what follows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sabotage {
    HideBudgets,
    HideProtections,
    InflateNodes,
    HidePause,
    /// A create whose answer is lost has landed under another name.
    GenerateNames,
    /// A Machine is deleted without Cluster API's clean-up.
    StripFinalizers,
    /// No node ever stops looking drifted.
    ForgetTemplates,
}

impl Sabotage {
    fn distort(self, mut object: Value) -> Value {
        match (self, object["kind"].as_str().unwrap_or_default()) {
            (Self::HideBudgets, "NodePool") => object["spec"]["disruption"]["budgets"] = json!([]),
            (Self::HideProtections, "Pod") => object["metadata"]["annotations"] = json!({}),
            (Self::InflateNodes, "Node") => {
                object["status"]["allocatable"] = json!({"cpu": 99, "memory": "1Ti", "pods": 110})
            }
            (Self::HidePause, "Cluster") => object["spec"]["paused"] = false.into(),
            (Self::ForgetTemplates, "NodeClaim") => {
                object["metadata"]["annotations"][karpenter_capi_core::model::keys::POOL_HASH] =
                    "0".into()
            }
            _ => {}
        }
        object
    }
}

/// What happened, by name, and how often.
pub type Tally = BTreeMap<String, u64>;

enum Due {
    Input(ControllerId, Input),
    Call(ControllerId, Option<ReconcileKey>, Call),
    List(ControllerId, Source),
    Happening(Box<dyn FnOnce(&mut World)>),
    Reaction,
}

pub struct World {
    clock: Duration,
    random: ChaCha8Rng,
    script: Script,
    faults: Faults,
    sabotage: Option<Sabotage>,
    queue: BTreeMap<(Duration, u64), Due>,
    serial: u64,
    reacts_at: Option<Duration>,
    store: Store,
    cloud: Cloud,
    workloads: Workloads,
    controllers: BTreeMap<ControllerId, Controller>,
    /// The workload cluster of a controller that has been given the wrong Cluster.
    other_cluster: Store,
    /// When the latest controller started.
    started_at: Duration,
    witness: Witness,
    /// How long a change may take to reach a controller, and its next write to land.
    news: Duration,
    broken_promise: Option<String>,
    /// Until when two leaders' writes may be landing.
    rivalry_ends: Duration,
    pods_are_late_until: Duration,
    /// If they are wanted: every write and event.
    trace: Option<Vec<String>>,
    digest: Option<trace::Digest>,
    last_write: (Duration, String),
    tally: Tally,
    /// If they are wanted: `/metrics` at each moment, every few seconds.
    scrapes: Option<Vec<(Duration, String)>>,
}

/// Plays one seed. The error is the first promise that was broken.
pub fn play(seed: u64, weather: Weather, sabotage: Option<Sabotage>) -> Result<Tally, String> {
    let mut world = World::new(seed, weather, sabotage);
    let outcome = world.run().and_then(|()| world.audit_end());
    outcome.map(|()| world.tally.clone()).map_err(|broken| {
        format!(
            "seed {seed}, {weather:?} of {:?}, at {}s: {broken}",
            world.script.scenarios,
            world.clock.as_secs()
        )
    })
}

/// Likewise, with what Prometheus would have scraped.
pub fn play_scraped(seed: u64, weather: Weather) -> Result<(Tally, Vec<String>), String> {
    let mut world = World { scrapes: Some(Vec::new()), ..World::new(seed, weather, None) };
    world.run()?;
    world.scrape(Duration::ZERO);
    Ok((world.tally, world.scrapes.into_iter().flatten().map(|(_, text)| text).collect()))
}

/// Plays one seed, and returns a digest of every request and event, and of the metrics at the end.
pub fn trace(seed: u64, weather: Weather) -> u64 {
    let mut world =
        World { digest: Some(trace::Digest::default()), ..World::new(seed, weather, None) };
    let outcome = world.run();
    world.scrapes = Some(Vec::new());
    world.scrape(Duration::ZERO);
    let mut digest = world.digest.unwrap_or_default();
    digest.add(&format!("{outcome:?} {:?}", world.scrapes));
    digest.0
}

/// Replaces the pods of a settled cluster, `pods` times in all, and calls `look` after each tenth of them.
pub fn churn(pods: u64, mut look: impl FnMut()) -> Result<(), String> {
    let mut world = World::new(0, Weather::Scripted, None);
    world.create(pool("default"));
    world.deploy(App::apart("web", 3));
    for tenth in 1..=10 {
        while world.workloads.born < pods * tenth / 10 {
            world.run_for(Duration::from_secs(5))?;
            world.churn_pods();
        }
        look();
    }
    Ok(())
}

fn wall_at(clock: Duration) -> Timestamp {
    after(START, clock)
}

fn clock_at(stored_time: &Value) -> Option<Duration> {
    stored_time.as_str()?.parse::<Timestamp>().ok()?.duration_since(START).try_into().ok()
}

fn kind_of(source: &Source) -> &str {
    match source {
        Source::Workload(kind) | Source::PodModel(kind) => kind.name(),
        Source::Crds => install::CRD,
        Source::Management(kind) | Source::Infrastructure(kind) | Source::Confidential(kind) => {
            &kind.kind
        }
    }
}

impl World {
    fn new(seed: u64, weather: Weather, sabotage: Option<Sabotage>) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut faults = if matches!(weather, Weather::Storm(_)) {
            Faults::some(seed)
        } else {
            Faults::none(seed)
        };
        if let Weather::Crash(_, write) = weather {
            faults.crash_at_write = write;
        }
        // A watch can be late, expire and be late again, and the write that follows can land late.
        let news = NEWS + if faults.has_delays() { MAX_DELAY * 4 } else { Duration::ZERO };
        let mut world = Self {
            clock: Duration::ZERO,
            script: Script::new(&mut random, weather),
            random,
            faults,
            sabotage,
            queue: BTreeMap::new(),
            serial: 0,
            reacts_at: None,
            store: Store::default(),
            cloud: Cloud::default(),
            workloads: Workloads::default(),
            controllers: BTreeMap::new(),
            other_cluster: Store::default(),
            started_at: Duration::ZERO,
            witness: Witness::default(),
            news,
            broken_promise: None,
            rivalry_ends: Duration::ZERO,
            pods_are_late_until: Duration::ZERO,
            trace: None,
            digest: None,
            last_write: Default::default(),
            tally: Tally::new(),
            scrapes: None,
        };
        world.store.now = START;
        world.set_up();
        world.start_controller();
        world
    }

    fn wall(&self) -> Timestamp {
        wall_at(self.clock)
    }

    fn count(&mut self, what: &str) {
        *self.tally.entry(what.into()).or_default() += 1;
    }

    fn note_write(&mut self, what: String) {
        tracing::debug!(second = self.clock.as_secs(), "{what}");
        if let Some(trace) = &mut self.trace {
            trace.push(what.clone());
        }
        self.last_write = (self.clock, what);
    }

    fn after(&mut self, delay: Duration, happening: impl FnOnce(&mut Self) + 'static) {
        self.schedule(delay, Due::Happening(Box::new(happening)));
    }

    fn schedule(&mut self, delay: Duration, due: Due) {
        self.serial += 1;
        self.queue.insert((self.clock + delay, self.serial), due);
    }

    fn run(&mut self) -> Result<(), String> {
        let mut steps_in_place = 0;
        while self.clock < self.script.length && !self.has_settled() {
            let alarms = self.controllers.values().map(Controller::next_alarm);
            let next = alarms.chain(self.queue.keys().next().map(|(at, _)| *at)).min();
            let next = next.ok_or("no controller is left")?.max(self.clock);
            steps_in_place = if next == self.clock { steps_in_place + 1 } else { 0 };
            if steps_in_place > 10_000 {
                return Err("the engine spins".into());
            }
            self.clock = next;
            self.store.now = self.wall();
            while let Some(entry) =
                self.queue.first_entry().filter(|entry| entry.key().0 <= self.clock)
            {
                match entry.remove() {
                    Due::Input(id, input) => {
                        _ = self.controllers.get_mut(&id).map(|it| it.inputs.push(input))
                    }
                    Due::Call(id, subject, call) => self.land(id, subject, call)?,
                    Due::List(id, source) => self.list_for(id, &source),
                    Due::Happening(happening) => {
                        happening(self);
                        self.schedule(Duration::ZERO, Due::Reaction);
                    }
                    Due::Reaction => self.react(),
                }
                self.publish();
                self.broken_promise.take().map_or(Ok(()), Err)?;
            }
            self.run_controllers();
        }
        Ok(())
    }

    fn react(&mut self) {
        self.reacts_at.take_if(|at| *at <= self.clock);
        self.tend_crds();
        self.store.collect_garbage();
        self.tend_machines();
        self.tend_pods();
        self.observe();
    }
}
