//! A seed's cluster.

use std::time::Duration;

use karpenter_capi_core::{
    api::catalog::CatalogSpec,
    model::{keys, quantity::Amount},
    state::fact::typed,
};
use rand::{RngExt, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::{
    World,
    apps::{App, Owner, Placement, TEAM, Tolerance},
    machines::cluster_annotations,
    scenario::Scenario,
    scheduler::DISK_DRIVER,
    store::Store,
};
use crate::objects::{documents, name};

pub const HOUR: Duration = Duration::from_secs(3600);
pub const DAY: Duration = Duration::from_secs(24 * 3600);
/// The time that the cluster gets to recover. Every back-off, and everything that is learned of the cloud, ends within it.
pub const AFTERMATH: Duration = Duration::from_secs(34 * 3600);
/// The time that a steady load gets to settle before its day begins.
pub const SETTLING: Duration = Duration::from_secs(3 * 3600);
pub const SLOW_BOOT: std::ops::Range<Duration> = Duration::from_secs(120)..Duration::from_secs(360);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Weather {
    Steady,
    Changing,
    /// In a small cluster the controller dies just after this write has landed, and nothing else goes wrong.
    Crash(Scenario, Option<u64>),
    /// With every kind of fault, and mostly with a second scenario.
    Storm(Scenario),
    /// A test says what happens.
    Scripted,
}

pub struct Script {
    pub weather: Weather,
    pub length: Duration,
    pub scenarios: Vec<Scenario>,
    pub chases_spot: bool,
    pub is_cluster_deleted: bool,
    /// When the users lifted their protections, after which everything must come to rest.
    pub lifted_at: Option<Duration>,
}

pub fn pick<T: Copy, const N: usize>(random: &mut ChaCha8Rng, choices: [T; N]) -> T {
    choices[random.random_range(0..N)]
}

impl Script {
    pub fn new(random: &mut ChaCha8Rng, weather: Weather) -> Self {
        let (length, scenarios) = match weather {
            Weather::Steady => (DAY + SETTLING, Vec::new()),
            Weather::Changing => (DAY + AFTERMATH, Vec::new()),
            Weather::Scripted => (Duration::ZERO, Vec::new()),
            Weather::Crash(scenario, _) => (AFTERMATH, vec![scenario]),
            Weather::Storm(first) => {
                let second =
                    Scenario::ALL.choose(random).copied().filter(|second| second.can_join(first));
                (
                    AFTERMATH,
                    [first].into_iter().chain(second.filter(|_| random.random_bool(0.7))).collect(),
                )
            }
        };
        Self {
            weather,
            length,
            scenarios,
            chases_spot: random.random_bool(0.5),
            is_cluster_deleted: false,
            lifted_at: None,
        }
    }

    pub fn has(&self, scenario: Scenario) -> bool {
        self.scenarios.contains(&scenario)
    }
}

fn random_app(random: &mut ChaCha8Rng, id: usize, most_replicas: usize, teams: &[String]) -> App {
    use Owner::*;
    let job = Job { backoff_limit: pick(random, [0, 1, 6]) };
    let owner = pick(
        random,
        [
            ReplicaSet,
            ReplicaSet,
            ReplicaSet,
            ReplicaSet,
            ReplicaSet,
            StatefulSet,
            job,
            Custom,
            Nobody,
        ],
    );
    let spread = if owner == StatefulSet { Placement::Anywhere } else { Placement::Spread };
    let annotation = pick(
        random,
        [
            (keys::DO_NOT_DISRUPT, "true"),
            (keys::DO_NOT_DISRUPT, "true"),
            (keys::SAFE_TO_EVICT, "false"),
            (keys::SAFE_TO_EVICT, "on-completion"),
            (keys::SAFE_TO_EVICT, "true"),
        ],
    );
    let mut app = App {
        owner,
        demand: [
            pick(random, [250, 500, 1000, 1500, 3000]),
            Amount::mebibytes(pick(random, [256, 1024, 3000, 7000])).0,
        ],
        shrinks_to: (owner == ReplicaSet && random.random_bool(0.1)).then_some(100),
        placement: pick(
            random,
            [Placement::Anywhere, Placement::Anywhere, spread, Placement::Apart],
        ),
        team: teams.choose(random).cloned().filter(|_| random.random_bool(0.8)),
        annotation: random.random_bool(0.2).then_some(annotation),
        start_time: Duration::from_secs(pick(random, [0, 0, 0, 5, 20, 100])),
        ..App::new(&format!("app{id}"), random.random_range(1..=most_replicas))
    };
    if random.random_bool(0.15) {
        app.tolerance =
            pick(random, [Tolerance::OurTaint, Tolerance::Everything, Tolerance::Everything]);
    }
    if matches!(owner, ReplicaSet | StatefulSet) {
        app.most_unavailable =
            pick(random, [None, None, None, None, None, Some(1), Some(1), Some(2), Some(0)]);
    }
    app
}

fn catalog(random: &mut ChaCha8Rng) -> Value {
    let shapes = [2, 4, 8].into_iter().flat_map(|cpus| [2, 4, 8].map(|ratio| (cpus, cpus * ratio)));
    let sizes = shapes.map(|(cpus, gibibytes)| {
        let price = (0.03 * f64::from(cpus) + 0.004 * f64::from(gibibytes)) * random.random_range(0.9..1.1);
        let offerings = [("on-demand", price), ("spot", price * random.random_range(0.2..0.6))].map(|(capacity_type, price)| {
            json!({"capacityType": capacity_type, "price": format!("{price:.4}"), "zones": ["westeurope-1", "westeurope-2", "westeurope-3"]})
        });
        json!({"name": format!("size-{cpus}-{gibibytes}"), "capacity": {"cpu": cpus, "memory": format!("{gibibytes}Gi")}, "offerings": offerings})
    });
    json!({"instanceTypes": sizes.collect::<Vec<_>>()})
}

/// A NodePool of on-demand nodes with the defaults of its CRD.
pub fn pool(name: &str) -> Value {
    let spec = json!({
        "disruption": {"consolidationPolicy": "WhenEmptyOrUnderutilized", "consolidateAfter": "0s", "budgets": [{"nodes": "10%"}]},
        "template": {"spec": {
            "nodeClassRef": {"group": keys::GROUP, "kind": keys::NODE_CLASS_KIND, "name": "default"},
            "requirements": [{"key": keys::CAPACITY_TYPE, "operator": "In", "values": ["on-demand"]}],
            "expireAfter": "720h",
        }},
    });
    json!({"kind": "NodePool", "metadata": {"name": name}, "spec": spec})
}

/// What every workload cluster has. Its control plane's Node may say which Cluster's namespace it belongs to.
pub fn furnish(store: &mut Store, sizes: &Value, namespace: Option<&str>) {
    store.create(json!({"kind": "Namespace", "metadata": {"name": "kube-system"}}));
    let metadata = json!({"name": "control-plane", "annotations": namespace.map_or(json!({}), cluster_annotations)});
    let taint = json!({"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"});
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    store.create(json!({"kind": "Node", "metadata": metadata, "spec": {"taints": [taint]}, "status": status}));
    let metadata = json!({"name": "disk"});
    store.create(json!({"kind": "StorageClass", "metadata": metadata, "provisioner": DISK_DRIVER, "volumeBindingMode": "WaitForFirstConsumer"}));
    store.create(json!({"kind": "InstanceCatalog", "metadata": {"name": "own"}, "spec": sizes}));
    store.create(json!({"kind": keys::NODE_CLASS_KIND, "metadata": {"name": "default"}, "spec": {"catalogRef": {"name": "own"}}}));
}

impl World {
    fn random_pool(&mut self, name: &str, may_have_spot: bool) -> Value {
        let (random, is_day) = (&mut self.random, self.script.weather == Weather::Changing);
        let mut budgets =
            vec![json!({"nodes": pick(random, ["10%", "10%", "1", "2", "34%", "100%"])})];
        let reasons = Vec::from_iter(pick(
            random,
            [None, Some("Drifted"), Some("Underutilized"), Some("Empty")],
        ));
        if is_day && random.random_bool(0.5) {
            let schedule = format!("0 {} * * *", random.random_range(11..21));
            budgets.push(
                json!({"nodes": "0", "reasons": reasons, "schedule": schedule, "duration": "3h"}),
            );
        }
        if random.random_bool(0.2) {
            budgets.push(json!({"nodes": "1", "reasons": reasons}));
        }
        let usual = "WhenEmptyOrUnderutilized";
        let policy = pick(random, [usual, usual, usual, "Balanced", "WhenEmpty"]);
        // Where nothing is consolidated, every node that goes without a cause stands out.
        let keeps_nodes = self.script.scenarios.iter().any(|scenario| scenario.keeps_nodes())
            && random.random_bool(0.7);
        let wait = if keeps_nodes { "Never" } else { pick(random, ["0s", "0s", "30s", "5m"]) };
        let mut pool = pool(name);
        pool["spec"]["disruption"] =
            json!({"consolidationPolicy": policy, "consolidateAfter": wait, "budgets": budgets});
        let template = &mut pool["spec"]["template"]["spec"];
        let needs_spot =
            self.script.has(Scenario::SpotEviction) || self.script.has(Scenario::SpotWave);
        if may_have_spot && (needs_spot || random.random_bool(0.5)) {
            template["requirements"][0]["values"] = json!(["on-demand", "spot"]);
        }
        if is_day {
            template["expireAfter"] = pick(random, ["720h", "720h", "14h"]).into();
        }
        template["terminationGracePeriod"] = json!(pick(random, [None, None, Some("10m")]));
        pool
    }

    pub(super) fn set_up(&mut self) {
        for mut object in documents(include_str!("cluster.yaml")).unwrap_or_default() {
            object["status"] =
                json!({"controlPlaneReady": true, "failureDomains": {"1": {}, "2": {}, "3": {}}});
            object.pointer_mut("/spec/template/spec/files").map(Value::take);
            self.store.create(object);
        }
        let sizes = catalog(&mut self.random);
        self.cloud.conditions.sizes =
            typed::<CatalogSpec>(&sizes).unwrap_or_default().instance_types;
        self.cloud.conditions.boot_time = Duration::from_secs(5)..Duration::from_secs(25);
        self.install_crds();
        furnish(&mut self.store, &sizes, self.random.random_bool(0.7).then_some("default"));
        match self.script.weather {
            Weather::Scripted => return,
            Weather::Crash(..) => self.set_up_small(),
            Weather::Storm(_) => self.set_up_storm(),
            Weather::Steady | Weather::Changing => self.set_up_day(),
        }
        let has_static = self.script.has(Scenario::StaticPool)
            || !matches!(self.script.weather, Weather::Crash(..)) && self.random.random_bool(0.25);
        if has_static {
            let mut pool = self.random_pool("static", false);
            pool["spec"]["replicas"] = self.random.random_range(2..4).into();
            self.store.create(pool);
        }
        self.plan();
    }

    /// At least two nodes, and few writes.
    fn set_up_small(&mut self) {
        let pool = self.random_pool("default", true);
        self.store.create(pool);
        let most_unavailable = pick(&mut self.random, [None, Some(1)]);
        self.add_app(App { demand: [3000, Amount::mebibytes(1024).0], ..App::new("app0", 1) });
        self.add_app(App { most_unavailable, ..App::apart("app1", 2) });
    }

    fn set_up_storm(&mut self) {
        // Most races need only a few nodes, and a large cluster takes a hundred times as long.
        let (apps, most_replicas, nodes) = match self.random.random_range(0..100) {
            0 => (5, 8, self.random.random_range(15..42)),
            1..10 => (3, 5, self.random.random_range(5..12)),
            _ => (self.random.random_range(1..3), 3, self.random.random_range(2..4)),
        };
        let pools = pick(&mut self.random, [1, 1, 1, 2, 3]);
        self.set_up_mixed(pools, apps, most_replicas);
        let most_unavailable = pick(&mut self.random, [None, None, None, Some(1)]);
        self.add_app(App { most_unavailable, ..App::apart("wide", nodes) });
        if self.random.random_bool(0.2) {
            self.cloud.conditions.boot_time = SLOW_BOOT;
        }
    }

    fn set_up_day(&mut self) {
        let (pools, apps) = (pick(&mut self.random, [1, 1, 2]), self.random.random_range(3..7));
        self.set_up_mixed(pools, apps, 8);
        if self.random.random_bool(0.5) {
            self.cloud.conditions.boot_time = SLOW_BOOT;
        }
        if self.random.random_bool(0.25) {
            let (metadata, model) = (
                json!({"namespace": "default", "name": "spare"}),
                random_app(&mut self.random, 99, 1, &[]),
            );
            self.store
                .create(json!({"kind": "PodTemplate", "metadata": metadata, "template": model.template(model.demand)}));
            self.store.create(json!({"kind": "CapacityBuffer", "metadata": metadata, "spec": {"podTemplateRef": {"name": "spare"}, "replicas": 3}}));
        }
    }

    fn set_up_mixed(&mut self, pools: usize, apps: usize, most_replicas: usize) {
        let teams: Vec<_> = (1..pools).map(|team| format!("team{team}")).collect();
        for name in ["default"].into_iter().chain(teams.iter().map(String::as_str)) {
            let mut pool = self.random_pool(name, true);
            if name != "default" {
                pool["spec"]["template"]["metadata"]["labels"][TEAM] = name.into();
            }
            self.store.create(pool);
        }
        for id in 0..apps {
            let app = random_app(&mut self.random, id, most_replicas, &teams);
            self.add_app(app);
        }
        if self.random.random_bool(0.25) {
            let tolerance = pick(&mut self.random, [Tolerance::None, Tolerance::Everything]);
            let demand = [100, Amount::mebibytes(64).0];
            self.add_app(App {
                owner: Owner::DaemonSet,
                demand,
                tolerance,
                ..App::new("agent", 0)
            });
        }
    }

    pub(super) fn edit(&mut self, kind: &str, patch: &Value, is_meant: impl Fn(&str) -> bool) {
        let objects: Vec<_> =
            self.store.all(kind).filter(|object| is_meant(name(object))).cloned().collect();
        objects.iter().for_each(|object| self.store.edit(object, patch.clone()));
    }
}
