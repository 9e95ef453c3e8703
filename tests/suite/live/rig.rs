//! One test's servers, simulator and controller.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use karpenter_capi::demo::{
    admin::{self, Admin},
    live::{Managers, Simulator},
    plane::ControlPlane,
    process::{Process, fetch, free_ports},
    setup::{self, Contract},
};
use karpenter_capi_simulator::{
    CloudSettings,
    objects::{documents, has_condition},
};
use serde_json::{Value, json};

use crate::support::{Outcome, PROGRAM, files_in, items, project, read, run, text};

pub use crate::support::merged;

const WAIT_TIMEOUT: Duration = Duration::from_secs(180);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(200);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(800);

pub struct Setup {
    pub own_crds: Vec<Value>,
    pub provider_crds: Vec<Value>,
    pub cluster: Vec<Value>,
    pub has_two_servers: bool,
    pub cloud: CloudSettings,
}

pub fn crds_in(folder: impl AsRef<Path>) -> Vec<Value> {
    let all = files_in(folder, "yaml").into_iter().flat_map(|file| documents(&read(file)).unwrap());
    all.filter(|document| document["kind"] == "CustomResourceDefinition").collect()
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            own_crds: crds_in(project("crds")),
            provider_crds: setup::stand_in_crds(Contract::V1Beta2),
            cluster: documents(&read(project("examples/cluster.yaml"))).unwrap(),
            has_two_servers: false,
            cloud: CloudSettings::default(),
        }
    }
}

/// Fields are dropped in this order, so clients stop before their servers.
pub struct Rig {
    pub controller: Option<Process>,
    pub simulator: Option<Simulator>,
    pub workload: Admin,
    pub management: Admin,
    pub health_port: u16,
    pub planes: Vec<ControlPlane>,
}

impl Drop for Rig {
    fn drop(&mut self) {
        if std::thread::panicking()
            && let Some(controller) = &self.controller
        {
            // After a long wait, the routine reads would be all there is to see.
            let log = controller.log();
            let news: String =
                log.split_inclusive('\n').filter(|it| !it.contains("did get ")).collect();
            eprintln!("the controller's log ends:\n{}", last_lines(&news, 60));
        }
    }
}

pub fn last_lines(log: &str, count: usize) -> String {
    let lines: Vec<_> = log.lines().collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}

pub fn name(object: &Value) -> String {
    karpenter_capi_simulator::objects::name(object).into()
}

pub fn condition<'a>(object: &'a Value, type_: &str) -> &'a Value {
    items(&object["status"]["conditions"])
        .iter()
        .find(|condition| condition["type"] == type_)
        .unwrap_or(&Value::Null)
}

/// Waits for a state that lasts. The longer that takes, the less often it looks, since most of a
/// test's requests are made here.
pub async fn until<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = check().await {
            return found;
        }
        let waited = started.elapsed();
        assert!(waited < WAIT_TIMEOUT, "waited {}s in vain for {what}", waited.as_secs());
        tokio::time::sleep((waited / 4).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)).await;
    }
}

/// Waits like [`until`], but keeps looking often, for a `check` that also judges passing states.
pub async fn watch_until<T>(what: &str, check: impl AsyncFnMut() -> Option<T>) -> T {
    until_within(WAIT_TIMEOUT, what, check).await
}

pub async fn until_within<T>(
    timeout: Duration,
    what: &str,
    mut check: impl AsyncFnMut() -> Option<T>,
) -> T {
    admin::until(what, timeout, async || Ok(check().await)).await.unwrap()
}

pub async fn logged(process: &Process, parts: &[&str]) {
    let is_it = |line: &str| parts.iter().all(|part| line.contains(part));
    until(&format!("a log line with {parts:?}"), async || {
        process.log().lines().any(is_it).then_some(())
    })
    .await;
}

/// Sends SIGTERM, and waits for the process to exit without an error.
pub async fn terminate(mut process: Process) {
    let kill = std::process::Command::new("sh")
        .args(["-c", &format!("kill -TERM {}", process.id())])
        .status();
    assert!(kill.unwrap().success());
    assert!(until("a clean exit", async || process.exit_status()).await.success());
}

pub fn example(file: &str, kind: &str) -> Value {
    documents(&read(project(&format!("examples/{file}.yaml"))))
        .unwrap()
        .into_iter()
        .find(|document| document["kind"] == kind)
        .unwrap()
}

pub fn pool(name: &str, spec: Value) -> Value {
    merged(example("nodepool", "NodePool"), json!({"metadata": {"name": name}, "spec": spec}))
}

pub fn class(spec: Value) -> Value {
    merged(example("nodepool", "ClusterAPINodeClass"), json!({"spec": spec}))
}

pub fn catalog(name: &str, spec: Value) -> Value {
    let version = "karpenter.cluster.x-k8s.io/v1alpha1";
    json!({"apiVersion": version, "kind": "InstanceCatalog", "metadata": {"name": name}, "spec": spec})
}

/// Returns a Deployment of pods that request half a CPU, with `template` merged in.
pub fn deployment(name: &str, replicas: u32, template: Value) -> Value {
    let container = json!({
        "name": "main",
        "image": "example.com/app",
        "resources": {"requests": {"cpu": "500m"}},
    });
    let template = merged(
        json!({"metadata": {"labels": {"app": name}}, "spec": {"containers": [container]}}),
        template,
    );
    let spec = json!({
        "replicas": replicas,
        "selector": {"matchLabels": {"app": name}},
        "template": template,
    });
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec})
}

/// A pod template for pods that each need a node of their own.
pub fn solitary() -> Value {
    json!({
        "spec": {
            "containers": [
                {
                    "name": "main",
                    "image": "example.com/app",
                    "ports": [{"containerPort": 80, "hostPort": 80}],
                },
            ],
        },
    })
}

pub fn is_deleting(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

pub fn pdb(app: &str) -> Value {
    let spec = json!({"maxUnavailable": 0, "selector": {"matchLabels": {"app": app}}});
    json!({
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": app},
        "spec": spec,
    })
}

pub fn protected() -> Value {
    json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}})
}

impl Rig {
    /// Starts everything but the controller, and creates no NodeClass or NodePool.
    pub async fn prepare(setup: Setup) -> Self {
        let mut planes = vec![ControlPlane::start_small().await.unwrap()];
        if setup.has_two_servers {
            planes.push(ControlPlane::start_small().await.unwrap());
        }
        let workload = planes[0].admin.clone();
        let management = planes.last().unwrap().admin.clone();
        workload.install_crds(&setup.own_crds).await.unwrap();
        management.install_crds(&setup.provider_crds).await.unwrap();
        for plane in &mut planes {
            plane.start_controllers().await.unwrap();
        }
        planes[0].start_scheduler().await.unwrap();
        for object in &setup.cluster {
            management.apply(object).await.unwrap();
        }
        let cluster = setup.cluster.iter().find(|object| object["kind"] == "Cluster").unwrap();
        setup::bring_up(&management, &workload, &name(cluster)).await.unwrap();
        let simulator = Simulator::start(&management, &workload, setup.cloud, Managers::Simulated)
            .await
            .unwrap();
        Self {
            controller: None,
            simulator: Some(simulator),
            workload,
            management,
            health_port: 0,
            planes,
        }
    }

    /// A workload cluster of a fleet, with no controller of its own.
    pub async fn join(management: &Admin, cluster: &str, crds: &[Value]) -> Self {
        let mut plane = ControlPlane::start_small().await.unwrap();
        let workload = plane.admin.clone();
        workload.install_crds(crds).await.unwrap();
        plane.start_controllers().await.unwrap();
        plane.start_scheduler().await.unwrap();
        setup::add_to_fleet(management, cluster, &read(plane.kubeconfig())).await.unwrap();
        let cloud = CloudSettings { cluster: Some(cluster.into()), ..CloudSettings::default() };
        let simulator =
            Simulator::start(management, &workload, cloud, Managers::Simulated).await.ok();
        Self {
            controller: None,
            simulator,
            workload,
            management: management.clone(),
            health_port: 0,
            planes: vec![plane],
        }
    }

    pub async fn reconnect_simulator(&mut self) {
        self.simulator = Some(
            self.simulator
                .take()
                .unwrap()
                .reconnect(&self.management, &self.workload)
                .await
                .unwrap(),
        );
    }

    /// Returns the names of all objects of a kind, sorted.
    pub async fn names(&self, kind: &str) -> Vec<String> {
        self.list(kind).await.iter().map(name).collect()
    }

    /// Starts the servers and the controller, with the example's NodeClass and NodePool.
    pub async fn start(setup: Setup) -> Self {
        let mut rig = Self::prepare(setup).await;
        rig.apply([class(json!({})), pool("default", json!({}))]).await;
        rig.run(&[]);
        rig
    }

    /// Starts the servers and the controller, with the example's NodeClass and no NodePool.
    pub async fn without_pools() -> Self {
        let mut rig = Self::prepare(Setup::default()).await;
        rig.apply([class(json!({}))]).await;
        rig.run(&[]);
        rig
    }

    /// Applies the shipped permissions, and returns the flag that makes the controller use them.
    pub async fn as_service_account(&self) -> String {
        let access = documents(&read(project("config/rbac.yaml"))).unwrap();
        format!(
            "--kubeconfig={}",
            self.planes[0].as_service_account(&access).await.unwrap().display()
        )
    }

    /// Starts the controller, after killing any that runs. `flags` replace the usual ones of the
    /// same name.
    pub fn run(&mut self, flags: &[&str]) {
        self.controller = None;
        self.controller = Some(self.spawn("controller", flags));
    }

    pub fn spawn(&mut self, log: &str, flags: &[&str]) -> Process {
        self.spawn_under(&[], log, flags)
    }

    /// `wrapper` is a program and its arguments, which go before the controller's.
    pub fn spawn_under(&mut self, wrapper: &[&str], log: &str, flags: &[&str]) -> Process {
        [self.health_port] = free_ports().unwrap();
        self.start_controller(wrapper, log, flags)
    }

    pub fn start_controller(&self, wrapper: &[&str], log: &str, flags: &[&str]) -> Process {
        let mut usual = vec![
            format!("--kubeconfig={}", self.planes[0].kubeconfig().display()),
            format!("--health-probe-port={}", self.health_port),
            "--metrics-port=0".into(),
            "--batch-max-duration=3s".into(),
            "--disable-leader-election=true".into(),
            "--log-level=debug".into(),
        ];
        let names_management_cluster = flags.iter().any(|flag| flag.starts_with("--cluster-api"));
        if !names_management_cluster && let Some(management) = self.planes.get(1) {
            usual.push(format!("--cluster-api-kubeconfig={}", management.kubeconfig().display()));
        }
        usual.retain(|usual| {
            !flags.iter().any(|flag| flag.split('=').next() == usual.split('=').next())
        });
        let command = wrapper.iter().copied().chain([PROGRAM, "run"]);
        let mut command =
            command.chain(usual.iter().map(String::as_str)).chain(flags.iter().copied());
        Process::start(
            Path::new(command.next().unwrap()),
            command,
            self.planes[0].file(&format!("{log}.log")),
        )
        .unwrap()
    }

    pub fn log(&self) -> String {
        self.controller.as_ref().unwrap().log()
    }

    pub fn cloud(&self) -> std::sync::MutexGuard<'_, karpenter_capi::demo::live::Cloud> {
        self.simulator.as_ref().unwrap().cloud()
    }

    fn server_of(&self, kind: &str) -> &Admin {
        let is_managed =
            ["Machine", "Azure", "Kubeadm", "Secret"].iter().any(|start| kind.starts_with(start))
                || kind == "Cluster";
        if is_managed { &self.management } else { &self.workload }
    }

    pub async fn apply(&self, objects: impl IntoIterator<Item = Value>) {
        for object in objects {
            self.server_of(text(&object["kind"])).apply(&object).await.unwrap();
        }
    }

    pub async fn list(&self, kind: &str) -> Vec<Value> {
        self.server_of(kind).list(kind, "").await.unwrap()
    }

    /// Returns null if there is no such object.
    pub async fn get(&self, kind: &str, name: &str) -> Value {
        self.server_of(kind).get(kind, name).await.unwrap().unwrap_or_default()
    }

    pub async fn patch(&self, kind: &str, name: &str, patch: Value) {
        self.server_of(kind).patch(kind, name, patch).await.unwrap();
    }

    pub async fn delete(&self, kind: &str, name: &str) {
        self.server_of(kind).delete(kind, name, json!({})).await.unwrap();
    }

    pub async fn scale(&self, deployment: &str, replicas: u32) {
        self.patch("Deployment", deployment, json!({"spec": {"replicas": replicas}})).await;
    }

    pub async fn pods(&self, app: &str) -> Vec<Value> {
        self.workload.list("Pod", &format!("app={app}")).await.unwrap()
    }

    pub async fn await_running(&self, app: &str, count: usize) -> Vec<Value> {
        until(&format!("{count} running pods of {app}"), async || {
            Some(self.pods(app).await)
                .filter(|pods| pods.len() == count && pods.iter().all(setup::is_running))
        })
        .await
    }

    pub async fn await_unschedulable(&self, app: &str, count: usize) {
        let is_refused = |pod: &&Value| condition(pod, "PodScheduled")["reason"] == "Unschedulable";
        until(&format!("{count} unschedulable pods of {app}"), async || {
            (self.pods(app).await.iter().filter(is_refused).count() == count).then_some(())
        })
        .await;
    }

    pub async fn await_ready_claims(&self, count: usize) -> Vec<Value> {
        let is_ready = |claim: &Value| {
            has_condition(claim, "Ready") && claim["metadata"]["deletionTimestamp"].is_null()
        };
        until(&format!("{count} Ready claims"), async || {
            Some(self.list("NodeClaim").await)
                .filter(|all| all.len() == count && all.iter().all(is_ready))
        })
        .await
    }

    pub async fn await_gone(&self, kind: &str, name: &str) {
        until(&format!("{kind} {name} to go"), async || {
            self.get(kind, name).await.is_null().then_some(())
        })
        .await;
    }

    /// Returns the condition's message.
    pub async fn await_reason(&self, kind: &str, name: &str, type_: &str, reason: &str) -> String {
        until(&format!("{type_} of {kind} {name} to say {reason}"), async || {
            let found = condition(&self.get(kind, name).await, type_).clone();
            (found["reason"] == reason).then(|| text(&found["message"]).into())
        })
        .await
    }

    pub async fn events(&self, reason: &str) -> Vec<Value> {
        let all = self.list("Event").await.into_iter();
        all.filter(|event| {
            event["reason"] == reason && event["source"]["component"] == "karpenter-capi"
        })
        .collect()
    }

    /// Returns the message of an event of ours that has `part`, on an object whose name starts with
    /// `object`.
    pub async fn await_event(&self, object: &str, reason: &str, part: &str) -> String {
        until(&format!("a {reason} event on {object} with {part:?}"), async || {
            let events = self.events(reason).await;
            let own = events
                .iter()
                .filter(|event| text(&event["involvedObject"]["name"]).starts_with(object));
            own.map(|event| text(&event["message"]).to_string())
                .find(|message| message.contains(part))
        })
        .await
    }

    pub async fn await_nothing_left(&self) {
        let kinds = self.cloud().settings.kinds;
        until("nothing to be left", async || {
            setup::leftovers(&self.management, &self.workload, kinds)
                .await
                .unwrap()
                .is_empty()
                .then_some(())
        })
        .await;
        assert_eq!(self.cloud().running(), 0, "a VM leaked");
    }

    /// Scales a Deployment up and back to zero, and checks what is launched and that nothing is
    /// left.
    pub async fn scale_up_and_down(&self) {
        self.apply([deployment("web", 20, json!({}))]).await;
        self.await_running("web", 20).await;
        let claims = self.list("NodeClaim").await;
        for claim in self.await_ready_claims(claims.len()).await {
            let labels = &claim["metadata"]["labels"];
            let machine =
                text(&claim["metadata"]["annotations"]["karpenter.cluster.x-k8s.io/machine"]);
            assert_eq!(
                self.get("AzureMachine", machine).await["spec"]["vmSize"],
                labels["node.kubernetes.io/instance-type"]
            );
            assert_eq!(
                self.get("Machine", machine).await["spec"]["providerID"],
                claim["status"]["providerID"]
            );
            assert_eq!(
                self.get("KubeadmConfig", machine).await["metadata"]["ownerReferences"][0]["name"],
                machine
            );
            let node = self.get("Node", text(&claim["status"]["nodeName"])).await;
            assert!(
                labels
                    .as_object()
                    .unwrap()
                    .iter()
                    .all(|(key, value)| node["metadata"]["labels"][key] == *value),
                "{node}"
            );
            assert_eq!(node["metadata"]["finalizers"], json!(["karpenter.sh/termination"]));
        }
        assert_eq!(self.cloud().started.len(), claims.len());
        let deployments = self.list("MachineDeployment").await;
        self.scale("web", 0).await;
        self.await_nothing_left().await;
        let specs =
            |all: Vec<Value>| all.into_iter().map(|mut it| it["spec"].take()).collect::<Vec<_>>();
        assert_eq!(
            specs(self.list("MachineDeployment").await),
            specs(deployments),
            "a blueprint was edited"
        );
    }

    /// The status line of one of the controller's probes.
    pub async fn probe(&self, path: &str) -> String {
        fetch(self.health_port, path).await.split(' ').nth(1).unwrap_or_default().into()
    }
}

/// Runs a command against the workload cluster, unless the arguments name a kubeconfig.
pub async fn ask(rig: &Rig, arguments: &[&str]) -> Outcome {
    let kubeconfig = format!("--kubeconfig={}", rig.planes[0].kubeconfig().display());
    let kubeconfig =
        Some(kubeconfig).filter(|_| !arguments.iter().any(|it| it.starts_with("--kubeconfig")));
    let arguments: Vec<_> = arguments.iter().map(ToString::to_string).chain(kubeconfig).collect();
    // The simulator shares this thread.
    tokio::task::spawn_blocking(move || {
        run(&arguments.iter().map(String::as_str).collect::<Vec<_>>(), "")
    })
    .await
    .unwrap()
}
