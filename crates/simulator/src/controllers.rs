//! Running engines: how they start, take their inputs and die.

use std::{collections::BTreeMap, time::Duration};

use jiff::SignedDuration;
use karpenter_capi_core::{
    api::kind::Source,
    model::names::NamespacedName,
    state::snapshot::{Gates, Policy},
};
use karpenter_capi_engine::{
    Engine, Settings,
    metrics::Scrape,
    protocol::{Effect, Input, Now},
};
use rand::RngExt;

use super::{
    Step, World,
    script::{create_base_objects, pool},
    store::Store,
    watches::Watch,
};

const SCRAPE_INTERVAL: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ControllerId(u64);

pub struct Controller {
    engine: Engine,
    booted_at: Duration,
    pub watches: BTreeMap<Source, Watch>,
    pub inputs: Vec<Input>,
    /// How far the controller's wall clock is from the true time.
    skew: SignedDuration,
    /// Whether the controller serves another workload cluster.
    is_foreign: bool,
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

    /// Starts the controller of another workload cluster. That cluster's Nodes may say which
    /// namespace their Cluster `demo` is in.
    pub fn start_foreign_controller(&mut self, namespace: Option<&str>) {
        let catalog = self.store.find("InstanceCatalog", "", "own");
        let sizes = catalog.map(|catalog| catalog["spec"].clone()).unwrap_or_default();
        self.other_cluster = Store::default();
        // UIDs are made from the version, and no two clusters give out the same UIDs.
        self.other_cluster.version = 1 << 40;
        self.other_cluster.now = self.store.now;
        create_base_objects(&mut self.other_cluster, &sizes, namespace);
        self.other_cluster.create(pool("default"));
        self.start_engine(true);
    }

    pub(super) fn stop_foreign_controller(&mut self) {
        self.controllers.retain(|_, controller| !controller.is_foreign);
    }

    pub(super) fn is_foreign(&self, id: ControllerId) -> bool {
        self.controllers.get(&id).is_some_and(|controller| controller.is_foreign)
    }

    /// Whether this controller reads `source` from the other workload cluster.
    pub(super) fn is_in_other_cluster(&self, id: ControllerId, source: &Source) -> bool {
        source.is_in_workload_cluster() && self.is_foreign(id)
    }

    pub(super) fn start_second_leader(&mut self) {
        self.count("fault: two leaders");
        self.two_leaders_until = Duration::MAX;
        self.start_controller();
    }

    pub(super) fn end_first_leader(&mut self) {
        self.two_leaders_until = self.clock + self.propagation_delay;
        if self.controllers.values().filter(|controller| !controller.is_foreign).count() < 2 {
            self.two_leaders_until = Duration::MAX;
            self.after(Duration::from_secs(1), Self::end_first_leader);
            return;
        }
        self.kill_controller();
    }

    pub(super) fn set_clock_skew(&mut self, skew: SignedDuration) {
        self.count("fault: clock jump");
        for controller in self.controllers.values_mut() {
            controller.skew = skew;
        }
    }

    fn start_engine(&mut self, is_foreign: bool) {
        let gates = Gates {
            spot_to_spot_consolidation: self.script.spot_to_spot_consolidation,
            ..Gates::default()
        };
        let settings = Settings::new(Policy { gates, leaves_slack: true, ..Policy::default() });
        let controller = Controller {
            engine: Engine::new(settings, self.random.random()),
            booted_at: self.clock,
            watches: BTreeMap::new(),
            inputs: vec![
                Input::Cluster(Ok(NamespacedName::new("default", "demo"))),
                Input::Leading,
            ],
            skew: SignedDuration::ZERO,
            is_foreign,
        };
        self.serial += 1;
        self.controllers.insert(ControllerId(self.serial), controller);
    }

    /// Kills the oldest controller. Some of the requests that it has sent still take effect.
    pub fn kill_controller(&mut self) {
        let oldest = self.controllers.iter().find(|(_, controller)| !controller.is_foreign);
        let Some((&killed, _)) = oldest else { return };
        self.controllers.remove(&killed);
        let random = &mut self.faults.random;
        self.queue.retain(|_, step| match step {
            Step::Call(id, ..) if *id == killed => random.random_bool(0.5),
            _ => true,
        });
    }

    pub(super) fn run_controllers(&mut self) {
        for id in self.controllers.keys().copied().collect::<Vec<_>>() {
            let wall = self.wall();
            let Some(controller) = self.controllers.get_mut(&id) else { continue };
            if controller.inputs.is_empty() && self.clock < controller.next_alarm() {
                continue;
            }
            let now =
                Now { wall: wall + controller.skew, uptime: self.clock - controller.booted_at };
            let has_watch_event =
                controller.inputs.iter().any(|input| matches!(input, Input::Watch(..)));
            let effects = controller.engine.handle(controller.inputs.drain(..), now);
            if let Some(digest) = &mut self.digest {
                digest.add_step(self.clock, &effects);
            }
            for effect in effects {
                self.apply_effect(id, effect);
            }
            if has_watch_event {
                self.scrape(SCRAPE_INTERVAL);
            }
        }
    }

    /// Records the metrics, if the run records them and the last scrape is `interval` old.
    pub(super) fn scrape(&mut self, interval: Duration) {
        let wall = self.wall();
        let clock = self.clock;
        let Some(scrapes) = &mut self.scrapes else { return };
        if scrapes.last().is_some_and(|(at, _)| clock < *at + interval) {
            return;
        }
        let readings = self.controllers.values().map(|controller| {
            let now = Now { wall, uptime: clock - controller.booted_at };
            (String::new(), controller.engine.readings(now))
        });
        scrapes.push((clock, Scrape(readings.collect()).into_pieces().collect()));
    }

    pub(super) fn latency(&mut self) -> Duration {
        Duration::from_millis(self.random.random_range(1..60))
    }

    fn apply_effect(&mut self, id: ControllerId, effect: Effect) {
        match effect {
            Effect::Watch(source) => {
                if let Some(controller) = self.controllers.get_mut(&id) {
                    controller.watches.entry(source.clone()).or_default();
                }
                self.start_list(id, source, Duration::ZERO);
            }
            Effect::Unwatch(source) => {
                if let Some(controller) = self.controllers.get_mut(&id) {
                    controller.watches.remove(&source);
                }
            }
            Effect::Call(key, call) if self.is_foreign(id) => self.serve_foreign(id, key, &call),
            Effect::Call(key, call) => self.dispatch(id, key, call),
            Effect::PlannerTask(task) => {
                let delay = self.latency() * 5;
                self.schedule(delay, Step::Input(id, Input::PlannerResult(Box::new(task.run()))));
            }
            Effect::Event(event) => {
                self.count(&format!("event {}", event.reason));
                let name = event.key.name();
                self.note_write(format!("event {} on {name}: {}", event.reason, event.message));
            }
        }
    }
}
