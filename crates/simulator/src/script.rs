//! Builds the cluster that a seed starts with: its catalog, pools and workloads.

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
    apps::{App, Owner, Placement, TEAM, Toleration},
    machines::cluster_annotations,
    scenario::Scenario,
    scheduler::DISK_DRIVER,
    store::Store,
};
use crate::objects::documents;

pub const HOUR: Duration = Duration::from_secs(3600);
pub const DAY: Duration = Duration::from_secs(24 * 3600);
/// The time that the cluster gets to recover. Every back-off, and everything that is learned of the
/// cloud, ends within it.
pub const RECOVERY_TIMEOUT: Duration = Duration::from_secs(34 * 3600);
/// The time that a steady load gets to settle before its day begins.
pub const SETTLING: Duration = Duration::from_secs(3 * 3600);
pub const SLOW_BOOT: std::ops::Range<Duration> = Duration::from_secs(120)..Duration::from_secs(360);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunKind {
    Steady,
    Changing,
    /// In a small cluster the controller dies just after this write has taken effect, and nothing
    /// else goes wrong.
    Crash(Scenario, Option<u64>),
    /// The scenario runs under every kind of fault, and mostly with a second scenario.
    Storm(Scenario),
    /// A test says what happens.
    Scripted,
}

pub struct Script {
    pub run_kind: RunKind,
    pub length: Duration,
    pub scenarios: Vec<Scenario>,
    pub spot_to_spot_consolidation: bool,
    pub is_cluster_deleted: bool,
    /// When the users lifted their protections, after which everything must come to rest.
    pub lifted_at: Option<Duration>,
}

pub fn pick<T: Copy, const N: usize>(random: &mut ChaCha8Rng, choices: [T; N]) -> T {
    choices[random.random_range(0..N)]
}

impl Script {
    pub fn new(random: &mut ChaCha8Rng, run_kind: RunKind) -> Self {
        let (length, scenarios) = match run_kind {
            RunKind::Steady => (DAY + SETTLING, Vec::new()),
            RunKind::Changing => (DAY + RECOVERY_TIMEOUT, Vec::new()),
            RunKind::Scripted => (Duration::ZERO, Vec::new()),
            RunKind::Crash(scenario, _) => (RECOVERY_TIMEOUT, vec![scenario]),
            RunKind::Storm(first) => {
                let mut scenarios = vec![first];
                if let Some(&second) = Scenario::ALL.choose(random)
                    && second.can_join(first)
                    && random.random_bool(0.7)
                {
                    scenarios.push(second);
                }
                (RECOVERY_TIMEOUT, scenarios)
            }
        };
        Self {
            run_kind,
            length,
            scenarios,
            spot_to_spot_consolidation: random.random_bool(0.5),
            is_cluster_deleted: false,
            lifted_at: None,
        }
    }

    pub fn has(&self, scenario: Scenario) -> bool {
        self.scenarios.contains(&scenario)
    }
}

fn random_team(random: &mut ChaCha8Rng, teams: &[String]) -> Option<String> {
    let team = teams.choose(random)?;
    if random.random_bool(0.8) { Some(team.clone()) } else { None }
}

fn random_app(random: &mut ChaCha8Rng, id: usize, max_replicas: usize, teams: &[String]) -> App {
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
        team: random_team(random, teams),
        annotation: random.random_bool(0.2).then_some(annotation),
        start_time: Duration::from_secs(pick(random, [0, 0, 0, 5, 20, 100])),
        ..App::new(&format!("app{id}"), random.random_range(1..=max_replicas))
    };
    if random.random_bool(0.15) {
        app.toleration =
            pick(random, [Toleration::OurTaint, Toleration::Everything, Toleration::Everything]);
    }
    if matches!(owner, ReplicaSet | StatefulSet) {
        app.max_unavailable =
            pick(random, [None, None, None, None, None, Some(1), Some(1), Some(2), Some(0)]);
    }
    app
}

fn catalog(random: &mut ChaCha8Rng) -> Value {
    let offering = |capacity_type: &str, price: f64| {
        let zones = ["westeurope-1", "westeurope-2", "westeurope-3"];
        json!({"capacityType": capacity_type, "price": format!("{price:.4}"), "zones": zones})
    };
    let mut instance_types = Vec::new();
    for cpus in [2, 4, 8] {
        for gibibytes_per_cpu in [2, 4, 8] {
            let gibibytes = cpus * gibibytes_per_cpu;
            let base_price = 0.03 * f64::from(cpus) + 0.004 * f64::from(gibibytes);
            let price = base_price * random.random_range(0.9..1.1);
            let spot_price = price * random.random_range(0.2..0.6);
            instance_types.push(json!({
                "name": format!("size-{cpus}-{gibibytes}"),
                "capacity": {"cpu": cpus, "memory": format!("{gibibytes}Gi")},
                "offerings": [offering("on-demand", price), offering("spot", spot_price)],
            }));
        }
    }
    json!({"instanceTypes": instance_types})
}

/// A NodePool of on-demand nodes with the defaults of its CRD.
pub fn pool(name: &str) -> Value {
    let class = json!({"group": keys::GROUP, "kind": keys::NODE_CLASS_KIND, "name": "default"});
    let on_demand = json!({"key": keys::CAPACITY_TYPE, "operator": "In", "values": ["on-demand"]});
    let spec = json!({
        "disruption": {
            "consolidationPolicy": "WhenEmptyOrUnderutilized",
            "consolidateAfter": "0s",
            "budgets": [{"nodes": "10%"}],
        },
        "template": {
            "spec": {"nodeClassRef": class, "requirements": [on_demand], "expireAfter": "720h"},
        },
    });
    json!({"kind": "NodePool", "metadata": {"name": name}, "spec": spec})
}

/// A Cluster whose control plane is up, with its templates.
pub fn cluster_objects() -> Vec<Value> {
    let mut objects = documents(include_str!("cluster.yaml")).unwrap_or_default();
    for object in &mut objects {
        object["status"] =
            json!({"controlPlaneReady": true, "failureDomains": {"1": {}, "2": {}, "3": {}}});
        if let Some(files) = object.pointer_mut("/spec/template/spec/files") {
            *files = Value::Null;
        }
    }
    objects
}

/// If `namespace` is given, the control plane's Node names it as its Cluster's namespace.
pub fn create_control_plane(store: &mut Store, namespace: Option<&str>) {
    store.create(json!({"kind": "Namespace", "metadata": {"name": "kube-system"}}));
    let annotations = namespace.map_or(json!({}), cluster_annotations);
    let taint = json!({"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"});
    store.create(json!({
        "kind": "Node",
        "metadata": {"name": "control-plane", "annotations": annotations},
        "spec": {"taints": [taint]},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    }));
}

/// Creates what every workload cluster of the tests has.
pub fn create_base_objects(store: &mut Store, sizes: &Value, namespace: Option<&str>) {
    create_control_plane(store, namespace);
    store.create(json!({
        "kind": "StorageClass",
        "metadata": {"name": "disk"},
        "provisioner": DISK_DRIVER,
        "volumeBindingMode": "WaitForFirstConsumer",
    }));
    store.create(json!({"kind": "InstanceCatalog", "metadata": {"name": "own"}, "spec": sizes}));
    store.create(json!({
        "kind": keys::NODE_CLASS_KIND,
        "metadata": {"name": "default"},
        "spec": {"catalogRef": {"name": "own"}},
    }));
}

impl World {
    fn random_pool(&mut self, name: &str, may_have_spot: bool) -> Value {
        let random = &mut self.random;
        let is_day = self.script.run_kind == RunKind::Changing;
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
        let consolidate_after =
            if keeps_nodes { "Never" } else { pick(random, ["0s", "0s", "30s", "5m"]) };
        let mut pool = pool(name);
        pool["spec"]["disruption"] = json!({
            "consolidationPolicy": policy,
            "consolidateAfter": consolidate_after,
            "budgets": budgets,
        });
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
        for object in cluster_objects() {
            self.store.create(object);
        }
        let sizes = catalog(&mut self.random);
        self.cloud.settings.sizes = typed::<CatalogSpec>(&sizes).unwrap_or_default().instance_types;
        self.cloud.settings.boot_time = Duration::from_secs(5)..Duration::from_secs(25);
        self.install_crds();
        create_base_objects(
            &mut self.store,
            &sizes,
            self.random.random_bool(0.7).then_some("default"),
        );
        match self.script.run_kind {
            RunKind::Scripted => return,
            RunKind::Crash(..) => self.set_up_small(),
            RunKind::Storm(_) => self.set_up_storm(),
            RunKind::Steady | RunKind::Changing => self.set_up_day(),
        }
        let has_static = self.script.has(Scenario::StaticPool)
            || !matches!(self.script.run_kind, RunKind::Crash(..)) && self.random.random_bool(0.25);
        if has_static {
            let mut pool = self.random_pool("static", false);
            pool["spec"]["replicas"] = self.random.random_range(2..4).into();
            self.store.create(pool);
        }
        self.plan();
    }

    /// Sets up a cluster that has at least two nodes and takes few writes.
    fn set_up_small(&mut self) {
        let pool = self.random_pool("default", true);
        self.store.create(pool);
        let max_unavailable = pick(&mut self.random, [None, Some(1)]);
        self.add_app(App { demand: [3000, Amount::mebibytes(1024).0], ..App::new("app0", 1) });
        self.add_app(App { max_unavailable, ..App::apart("app1", 2) });
    }

    fn set_up_storm(&mut self) {
        // Most races need only a few nodes, and a large cluster takes a hundred times as long.
        let (apps, max_replicas, nodes) = match self.random.random_range(0..100) {
            0 => (5, 8, self.random.random_range(15..42)),
            1..10 => (3, 5, self.random.random_range(5..12)),
            _ => (self.random.random_range(1..3), 3, self.random.random_range(2..4)),
        };
        let pools = pick(&mut self.random, [1, 1, 1, 2, 3]);
        self.set_up_mixed(pools, apps, max_replicas);
        let max_unavailable = pick(&mut self.random, [None, None, None, Some(1)]);
        self.add_app(App { max_unavailable, ..App::apart("wide", nodes) });
        if self.random.random_bool(0.2) {
            self.cloud.settings.boot_time = SLOW_BOOT;
        }
        if self.random.random_bool(0.1) {
            self.cloud.settings.quirks.static_pod_cpu = Some(pick(&mut self.random, [100, 600]));
        }
        if self.random.random_bool(0.2) {
            self.commit_to_some_nodes();
        }
    }

    fn commit_to_some_nodes(&mut self) {
        let size = pick(&mut self.random, ["size-2-8", "size-4-8", "size-8-64"]);
        let reservation = json!({"instanceType": size, "quantity": self.random.random_range(1..4)});
        let plan = json!({"perHour": pick(&mut self.random, ["0", "0.1", "1"]), "discount": "30%"});
        let spec = json!({"reservations": [reservation], "savingsPlans": [plan]});
        self.patch("InstanceCatalog", "own", &json!({"spec": spec}));
    }

    fn set_up_day(&mut self) {
        let pools = pick(&mut self.random, [1, 1, 2]);
        let apps = self.random.random_range(3..7);
        self.set_up_mixed(pools, apps, 8);
        if self.random.random_bool(0.5) {
            self.cloud.settings.boot_time = SLOW_BOOT;
        }
        if self.random.random_bool(0.25) {
            let metadata = json!({"namespace": "default", "name": "spare"});
            let model = random_app(&mut self.random, 99, 1, &[]);
            let template = model.template(model.demand);
            self.store
                .create(json!({"kind": "PodTemplate", "metadata": metadata, "template": template}));
            let spec = json!({"podTemplateRef": {"name": "spare"}, "replicas": 3});
            self.store
                .create(json!({"kind": "CapacityBuffer", "metadata": metadata, "spec": spec}));
        }
    }

    fn set_up_mixed(&mut self, pools: usize, apps: usize, max_replicas: usize) {
        let teams: Vec<_> = (1..pools).map(|team| format!("team{team}")).collect();
        for name in ["default"].into_iter().chain(teams.iter().map(String::as_str)) {
            let mut pool = self.random_pool(name, true);
            if name != "default" {
                pool["spec"]["template"]["metadata"]["labels"][TEAM] = name.into();
            }
            self.store.create(pool);
        }
        for id in 0..apps {
            let app = random_app(&mut self.random, id, max_replicas, &teams);
            self.add_app(app);
        }
        if self.random.random_bool(0.25) {
            let toleration = pick(&mut self.random, [Toleration::None, Toleration::Everything]);
            let demand = [100, Amount::mebibytes(64).0];
            self.add_app(App {
                owner: Owner::DaemonSet,
                demand,
                toleration,
                ..App::new("agent", 0)
            });
        }
    }
}
