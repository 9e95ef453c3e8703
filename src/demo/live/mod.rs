//! Stand-ins for Cluster API, CAPZ with its cloud, and the kubelets. They know objects only as
//! JSON.

mod cloud;
mod cluster_api;
mod deployments;
mod kubelet;
mod mirror;

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::Result;
use futures::{StreamExt, future::BoxFuture};
use karpenter_capi_core::{capi::inventory::items, model::keys};
use karpenter_capi_simulator::{CloudSettings, Kinds, objects::name};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use self::mirror::Objects;
use super::admin::Admin;

pub use self::{cloud::Cloud, mirror::Mirror};

const RECONCILE_INTERVAL: Duration = Duration::from_millis(40);

/// Whether Cluster API itself is simulated too.
#[derive(Clone, Copy, PartialEq)]
pub enum Managers {
    Simulated,
    Real,
}

/// Runs until it is dropped.
pub struct Simulator {
    cloud: Arc<Mutex<Cloud>>,
    tasks: JoinSet<()>,
}

/// What the servers held at one moment.
struct Snapshot<'a> {
    management: &'a Admin,
    workload: &'a Admin,
    kinds: Kinds,
    clusters: Objects,
    machines: Objects,
    infrastructure: Objects,
    configs: Objects,
    secrets: Objects,
    nodes: Objects,
    pods: Objects,
}

/// The API servers, and what is mirrored from them.
struct Servers {
    management: Admin,
    workload: Admin,
    kinds: Kinds,
    /// The mirrors are in the order of [`mirrored_kinds`].
    mirrors: Vec<Mirror>,
}

fn mirrored_kinds(Kinds { machine, config }: Kinds) -> [&'static str; 7] {
    ["Cluster", "Machine", machine, config, "Secret", "Node", "Pod"]
}

impl Servers {
    fn snapshot(&self) -> Snapshot<'_> {
        let [clusters, machines, infrastructure, configs, secrets, nodes, pods] =
            std::array::from_fn(|index| self.mirrors[index].objects());
        Snapshot {
            management: &self.management,
            workload: &self.workload,
            kinds: self.kinds,
            clusters,
            machines,
            infrastructure,
            configs,
            secrets,
            nodes,
            pods,
        }
    }
}

/// One write. It may fail on a stale view; the next tick then tries again.
type Write<'a> = BoxFuture<'a, Result<Value>>;

impl Simulator {
    pub async fn start(
        management: &Admin,
        workload: &Admin,
        settings: CloudSettings,
        managers: Managers,
    ) -> Result<Self> {
        Self::start_with(Arc::new(Mutex::new(Cloud::new(settings))), management, workload, managers)
            .await
    }

    /// Carries on with the same VMs after a server has been restored or replaced.
    pub async fn reconnect(self, management: &Admin, workload: &Admin) -> Result<Self> {
        drop(self.tasks);
        Self::start_with(self.cloud, management, workload, Managers::Simulated).await
    }

    async fn start_with(
        cloud: Arc<Mutex<Cloud>>,
        management: &Admin,
        workload: &Admin,
        managers: Managers,
    ) -> Result<Self> {
        let mut tasks = JoinSet::new();
        let mut mirrors = Vec::new();
        let CloudSettings { kinds, cluster, .. } =
            cloud.lock().unwrap_or_else(PoisonError::into_inner).settings.clone();
        for kind in mirrored_kinds(kinds) {
            let server = if ["Node", "Pod"].contains(&kind) { workload } else { management };
            let selector = match &cluster {
                Some(name) if kind == "Machine" => format!("{}={name}", keys::CLUSTER_NAME),
                _ => String::new(),
            };
            mirrors.push(Mirror::with_selector(server, kind, &selector, &mut tasks).await?);
        }
        let servers = Arc::new(Servers {
            management: management.clone(),
            workload: workload.clone(),
            kinds,
            mirrors,
        });
        // There are two loops, so that thousands of pods starting do not hold up the next VM.
        tasks.spawn(run_machines(servers.clone(), cloud.clone(), managers));
        tasks.spawn(run_pods(servers));
        Ok(Self { cloud, tasks })
    }

    /// From now on, each MachineDeployment has as many Machines as its replicas say.
    pub fn scale_deployments(&mut self, management: &Admin) {
        self.tasks.spawn(deployments::run(management.clone()));
    }

    pub fn cloud(&self) -> std::sync::MutexGuard<'_, Cloud> {
        self.cloud.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn run_machines(servers: Arc<Servers>, cloud: Arc<Mutex<Cloud>>, managers: Managers) {
    loop {
        let snapshot = servers.snapshot();
        let mut writes = kubelet::node_writes(&snapshot);
        writes.extend(cloud.lock().unwrap_or_else(PoisonError::into_inner).writes(&snapshot));
        if managers == Managers::Simulated {
            writes.extend(cluster_api::writes(&snapshot));
        }
        // While a snapshot is held, a mirror copies its objects at the next change.
        drop(snapshot);
        send_all(writes).await;
        tokio::time::sleep(RECONCILE_INTERVAL).await;
    }
}

async fn run_pods(servers: Arc<Servers>) {
    loop {
        let snapshot = servers.snapshot();
        let writes = kubelet::pod_writes(&snapshot);
        // A large cluster is looked over less often, as that takes time from the servers.
        let pause = RECONCILE_INTERVAL
            + RECONCILE_INTERVAL * u32::try_from(snapshot.pods.len() / 400).unwrap_or(0);
        drop(snapshot);
        send_all(writes).await;
        tokio::time::sleep(pause).await;
    }
}

async fn send_all(writes: Vec<Write<'_>>) {
    futures::stream::iter(writes).for_each_concurrent(8, |write| async { _ = write.await }).await;
}

fn is_deleting(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

fn has_finalizer(object: &Value, finalizer: &str) -> bool {
    items(&object["metadata"]["finalizers"]).iter().any(|held| held == finalizer)
}

fn namespaced_name(object: &Value) -> String {
    format!("{}/{}", object["metadata"]["namespace"].as_str().unwrap_or_default(), name(object))
}

/// The patch applies only to the version that was seen.
fn patch<'a>(server: &'a Admin, kind: &'static str, object: &Value, mut patch: Value) -> Write<'a> {
    patch["metadata"]["resourceVersion"] = object["metadata"]["resourceVersion"].clone();
    let name = namespaced_name(object);
    Box::pin(async move { server.patch(kind, &name, patch).await })
}

/// Like [`patch`]. A late mirror would otherwise start a pod twice, and close its gate again.
fn patch_status<'a>(
    server: &'a Admin,
    kind: &'static str,
    object: &Value,
    status: Value,
) -> Write<'a> {
    let name = namespaced_name(object);
    let version = &object["metadata"]["resourceVersion"];
    let patch = json!({"metadata": {"resourceVersion": version}, "status": status});
    Box::pin(async move { server.patch_via_status(kind, &name, patch).await })
}

fn delete<'a>(server: &'a Admin, kind: &'static str, object: &Value) -> Write<'a> {
    let name = namespaced_name(object);
    let uid = &object["metadata"]["uid"];
    let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": uid}});
    Box::pin(async move { server.delete(kind, &name, options).await })
}

/// Adds the finalizer to a live object, and removes it from one that is being deleted.
fn toggle_finalizer<'a>(
    server: &'a Admin,
    kind: &'static str,
    object: &Value,
    finalizer: &str,
) -> Write<'a> {
    let mut finalizers: Vec<_> = items(&object["metadata"]["finalizers"])
        .iter()
        .filter(|held| *held != finalizer)
        .cloned()
        .collect();
    if !is_deleting(object) {
        finalizers.push(finalizer.into());
    }
    patch(server, kind, object, json!({"metadata": {"finalizers": finalizers}}))
}

/// The Node's other taints, or `None` if it does not have this one.
fn without_taint(node: &Value, key: &str) -> Option<Value> {
    let taints = items(&node["spec"]["taints"]);
    if !taints.iter().any(|taint| taint["key"] == key) {
        return None;
    }
    Some(taints.iter().filter(|taint| taint["key"] != key).cloned().collect())
}
