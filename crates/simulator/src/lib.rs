//! The production engine in virtual time, against a modelled cluster and cloud. A day takes under a
//! second.
//!
//! The simulation shows what no real-time test can: that rare orders of events break no promise.
//! The live tests cover what real servers do.

mod acts;
mod apps;
mod audit;
mod capz;
mod controllers;
mod faults;
mod install;
pub mod kubelet;
mod machines;
pub mod objects;
mod operator;
mod pods;
pub mod replay;
mod requests;
mod scenario;
mod scheduler;
mod script;
mod scripted;
mod settings;
mod settled;
mod shortfall;
mod store;
mod trace;
mod voluntary;
mod watches;
mod witness;
mod workload_controllers;

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::kind::Source,
    model::{duration::after, keys},
};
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
    apps::{App, Owner, Placement, PodFailure, TEAM, Toleration, Veto},
    capz::{Capz, Provisioning},
    machines::{LossSignal, VmState},
    scenario::Scenario,
    script::{RunKind, pool},
    scripted::DelayedRequest,
    settings::{CloudSettings, Kinds, Quirks, boot_on_any_size},
    shortfall::{Denial, Report, Shortfall, VmRequest},
};

/// How long a controller takes to see a change and act on it, when no watch or request is delayed.
const PROPAGATION_DELAY: Duration = Duration::from_secs(2);
/// An engine that runs more often than this without time passing is in a busy loop.
const MAX_STEPS_IN_PLACE: u32 = 10_000;
/// Virtual time starts on 2026-01-01, at midnight.
const START: Timestamp = Timestamp::constant(1_767_225_600, 0);

/// A fault that is planted between the engine and the world, to show that the audit notices what
/// follows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sabotage {
    HideBudgets,
    HideProtections,
    InflateNodes,
    HidePause,
    /// A create whose response is lost takes effect under another name.
    GenerateNames,
    /// A Machine is deleted without Cluster API's clean-up.
    StripFinalizers,
    /// No node ever stops looking drifted.
    ForgetTemplates,
    /// A pod that waits looks as if it had failed.
    ForgetWaitingPods,
}

impl Sabotage {
    fn distort(self, mut object: Value) -> Value {
        match (self, object["kind"].as_str().unwrap_or_default()) {
            (Self::HideBudgets, "NodePool") => object["spec"]["disruption"]["budgets"] = json!([]),
            (Self::HideProtections, "Pod") => object["metadata"]["annotations"] = json!({}),
            (Self::InflateNodes, "Node") => {
                object["status"]["allocatable"] = json!({"cpu": 99, "memory": "1Ti", "pods": 110});
            }
            (Self::ForgetWaitingPods, "Pod") if object["spec"]["nodeName"] == "" => {
                object["status"]["phase"] = "Failed".into();
            }
            (Self::HidePause, "Cluster") => object["spec"]["paused"] = false.into(),
            (Self::ForgetTemplates, "NodeClaim") => {
                object["metadata"]["annotations"][keys::POOL_HASH] = "0".into();
            }
            _ => {}
        }
        object
    }
}

/// How often each kind of thing has happened, by its name.
pub type Tally = BTreeMap<String, u64>;

/// Something that is scheduled for a moment in virtual time.
enum Step {
    Input(ControllerId, Input),
    Call(ControllerId, Option<ReconcileKey>, Call),
    List(ControllerId, Source),
    Callback(Box<dyn FnOnce(&mut World)>),
    /// The simulated controllers of Kubernetes and Cluster API run.
    Reconcile,
}

pub struct World {
    clock: Duration,
    random: ChaCha8Rng,
    script: Script,
    faults: Faults,
    sabotage: Option<Sabotage>,
    queue: BTreeMap<(Duration, u64), Step>,
    /// Orders the steps that are due at the same moment.
    serial: u64,
    reconcile_at: Option<Duration>,
    store: Store,
    cloud: Cloud,
    workloads: Workloads,
    controllers: BTreeMap<ControllerId, Controller>,
    /// The workload cluster of a controller that has been given the wrong Cluster.
    other_cluster: Store,
    /// When the latest controller started.
    started_at: Duration,
    witness: Witness,
    /// How long a change may take to reach a controller, and that controller's next write to take
    /// effect.
    propagation_delay: Duration,
    violation: Option<String>,
    /// Until this moment, the writes of two leaders may both take effect.
    two_leaders_until: Duration,
    pods_are_late_until: Duration,
    /// Every write and event, if the run records them.
    trace: Option<Vec<String>>,
    digest: Option<trace::Digest>,
    last_write: (Duration, String),
    tally: Tally,
    /// The text of `/metrics` every few seconds, if the run records it.
    scrapes: Option<Vec<(Duration, String)>>,
}

/// Plays one seed. The error is the first promise that was broken.
pub fn play(seed: u64, run_kind: RunKind, sabotage: Option<Sabotage>) -> Result<Tally, String> {
    let mut world = World::new(seed, run_kind, sabotage);
    if let Err(violation) = world.run().and_then(|()| world.audit_end()) {
        let scenarios = &world.script.scenarios;
        let second = world.clock.as_secs();
        return Err(format!(
            "seed {seed}, {run_kind:?} of {scenarios:?}, at {second}s: {violation}"
        ));
    }
    Ok(world.tally)
}

/// Plays one seed, and also returns what Prometheus would have scraped.
pub fn play_scraped(seed: u64, run_kind: RunKind) -> Result<(Tally, Vec<String>), String> {
    let mut world = World { scrapes: Some(Vec::new()), ..World::new(seed, run_kind, None) };
    world.run()?;
    world.scrape(Duration::ZERO);
    Ok((world.tally, world.scrapes.into_iter().flatten().map(|(_, text)| text).collect()))
}

/// Plays one seed, and returns a digest of every request and event, and of the metrics at the end.
pub fn trace(seed: u64, run_kind: RunKind) -> u64 {
    let mut world =
        World { digest: Some(trace::Digest::default()), ..World::new(seed, run_kind, None) };
    let outcome = world.run();
    world.scrapes = Some(Vec::new());
    world.scrape(Duration::ZERO);
    let mut digest = world.digest.unwrap_or_default();
    digest.add(&format!("{outcome:?} {:?}", world.scrapes));
    digest.0
}

/// Replaces the pods of a settled cluster, `pods` times in all, and calls `measure` after each
/// tenth of them.
pub fn churn(pods: u64, mut measure: impl FnMut()) -> Result<(), String> {
    let mut world = World::new(0, RunKind::Scripted, None);
    world.create(pool("default"));
    world.deploy(App::apart("web", 3));
    for tenth in 1..=10 {
        while world.workloads.pods_created < pods * tenth / 10 {
            world.run_for(Duration::from_secs(5))?;
            world.churn_pods();
        }
        measure();
    }
    Ok(())
}

pub fn wall_at(clock: Duration) -> Timestamp {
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
    fn new(seed: u64, run_kind: RunKind, sabotage: Option<Sabotage>) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut faults = if matches!(run_kind, RunKind::Storm(_)) {
            Faults::mixed(seed)
        } else {
            Faults::none(seed)
        };
        if let RunKind::Crash(_, write) = run_kind {
            faults.crash_at_write = write;
        }
        // A watch can be late, expire and be late again, and the write that follows can be late
        // too.
        let propagation_delay =
            PROPAGATION_DELAY + if faults.has_delays() { MAX_DELAY * 4 } else { Duration::ZERO };
        let mut world = Self {
            clock: Duration::ZERO,
            script: Script::new(&mut random, run_kind),
            random,
            faults,
            sabotage,
            queue: BTreeMap::new(),
            serial: 0,
            reconcile_at: None,
            store: Store::default(),
            cloud: Cloud::new(seed),
            workloads: Workloads::default(),
            controllers: BTreeMap::new(),
            other_cluster: Store::default(),
            started_at: Duration::ZERO,
            witness: Witness::default(),
            propagation_delay,
            violation: None,
            two_leaders_until: Duration::ZERO,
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

    fn after(&mut self, delay: Duration, callback: impl FnOnce(&mut Self) + 'static) {
        self.schedule(delay, Step::Callback(Box::new(callback)));
    }

    fn schedule(&mut self, delay: Duration, step: Step) {
        self.serial += 1;
        self.queue.insert((self.clock + delay, self.serial), step);
    }

    fn run(&mut self) -> Result<(), String> {
        let mut steps_in_place = 0;
        while self.clock < self.script.length && !self.has_settled() {
            let alarms = self.controllers.values().map(Controller::next_alarm);
            let next = alarms.chain(self.queue.keys().next().map(|(at, _)| *at)).min();
            let next = next.ok_or("no controller is left")?.max(self.clock);
            steps_in_place = if next == self.clock { steps_in_place + 1 } else { 0 };
            if steps_in_place > MAX_STEPS_IN_PLACE {
                return Err("the engine spins".into());
            }
            self.clock = next;
            self.store.now = self.wall();
            while let Some(entry) = self.queue.first_entry()
                && entry.key().0 <= self.clock
            {
                let step = entry.remove();
                self.take_step(step)?;
                self.publish();
                if let Some(violation) = self.violation.take() {
                    return Err(violation);
                }
            }
            self.run_controllers();
        }
        Ok(())
    }

    fn take_step(&mut self, step: Step) -> Result<(), String> {
        match step {
            Step::Input(id, input) => {
                if let Some(controller) = self.controllers.get_mut(&id) {
                    controller.inputs.push(input);
                }
            }
            Step::Call(id, key, call) => self.serve(id, key, call)?,
            Step::List(id, source) => self.list_for(id, &source),
            Step::Callback(callback) => {
                callback(self);
                self.schedule(Duration::ZERO, Step::Reconcile);
            }
            Step::Reconcile => self.reconcile_cluster(),
        }
        Ok(())
    }

    fn reconcile_cluster(&mut self) {
        self.reconcile_at.take_if(|at| *at <= self.clock);
        self.reconcile_crds();
        self.store.collect_garbage();
        self.reconcile_machines();
        self.reconcile_pods();
        self.observe();
    }
}
