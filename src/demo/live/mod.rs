//! Stand-ins for Cluster API, CAPZ with its cloud, and the kubelets. They know objects only as JSON.

mod cloud;
mod cluster_api;
mod kubelet;
mod mirror;

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::Result;
use futures::{StreamExt, future::BoxFuture};
use karpenter_capi_core::{capi::inventory::items, model::keys};
use karpenter_capi_simulator::{Conditions, Kinds, objects::name};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use self::mirror::Objects;
use super::admin::Admin;

pub use self::{cloud::Cloud, mirror::Mirror};

const TICK: Duration = Duration::from_millis(40);

/// Whether Cluster API itself is simulated too.
#[derive(Clone, Copy, PartialEq)]
pub enum Managers {
    Simulated,
    Real,
}

/// Runs until it is dropped.
pub struct Simulator {
    cloud: Arc<Mutex<Cloud>>,
    _tasks: JoinSet<()>,
}

/// What the servers held at one moment.
struct World<'a> {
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

impl<'a> World<'a> {
    fn all_kinds(Kinds { machine, config }: Kinds) -> [&'static str; 7] {
        ["Cluster", "Machine", machine, config, "Secret", "Node", "Pod"]
    }

    /// `mirrors` are in the order of [`Self::all_kinds`].
    fn of(management: &'a Admin, workload: &'a Admin, kinds: Kinds, mirrors: &[Mirror]) -> Self {
        let [clusters, machines, infrastructure, configs, secrets, nodes, pods] =
            std::array::from_fn(|at| mirrors[at].objects());
        Self {
            management,
            workload,
            kinds,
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
type Move<'a> = BoxFuture<'a, Result<Value>>;

impl Simulator {
    pub async fn start(
        management: &Admin,
        workload: &Admin,
        conditions: Conditions,
        managers: Managers,
    ) -> Result<Self> {
        Self::tend(Arc::new(Mutex::new(Cloud::new(conditions))), management, workload, managers)
            .await
    }

    /// With the same VMs, after a server has been restored or replaced.
    pub async fn reconnect(self, management: &Admin, workload: &Admin) -> Result<Self> {
        drop(self._tasks);
        Self::tend(self.cloud, management, workload, Managers::Simulated).await
    }

    async fn tend(
        cloud: Arc<Mutex<Cloud>>,
        management: &Admin,
        workload: &Admin,
        managers: Managers,
    ) -> Result<Self> {
        let (mut tasks, mut mirrors) = (JoinSet::new(), Vec::new());
        let Conditions { kinds, cluster, .. } =
            cloud.lock().unwrap_or_else(PoisonError::into_inner).conditions.clone();
        for kind in World::all_kinds(kinds) {
            let server = if ["Node", "Pod"].contains(&kind) { workload } else { management };
            let own = cluster
                .as_ref()
                .filter(|_| kind == "Machine")
                .map(|name| format!("{}={name}", keys::CLUSTER_NAME));
            mirrors
                .push(Mirror::of_some(server, kind, &own.unwrap_or_default(), &mut tasks).await?);
        }
        let mirrors: Arc<[Mirror]> = mirrors.into();
        // Two loops, so that thousands of pods starting do not hold up the next VM.
        for plays_pods in [false, true] {
            let (management, workload, cloud, mirrors) =
                (management.clone(), workload.clone(), cloud.clone(), mirrors.clone());
            tasks.spawn(async move {
                loop {
                    let world = World::of(&management, &workload, kinds, &mirrors);
                    let mut moves = if plays_pods {
                        kubelet::pod_moves(&world)
                    } else {
                        kubelet::node_moves(&world)
                    };
                    if !plays_pods {
                        moves.extend(
                            cloud.lock().unwrap_or_else(PoisonError::into_inner).moves(&world),
                        );
                        moves.extend(if managers == Managers::Simulated {
                            cluster_api::moves(&world)
                        } else {
                            Vec::new()
                        });
                    }
                    // A large cluster is looked over less often, as that takes time from the servers.
                    let pause = TICK
                        + TICK
                            * u32::try_from(world.pods.len() / 400).unwrap_or(0)
                            * u32::from(plays_pods);
                    drop(world);
                    futures::stream::iter(moves)
                        .for_each_concurrent(8, |write| async { _ = write.await })
                        .await;
                    tokio::time::sleep(pause).await;
                }
            });
        }
        Ok(Self { cloud, _tasks: tasks })
    }

    pub fn cloud(&self) -> std::sync::MutexGuard<'_, Cloud> {
        self.cloud.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn is_deleting(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

fn holds(object: &Value, finalizer: &str) -> bool {
    items(&object["metadata"]["finalizers"]).iter().any(|held| held == finalizer)
}

fn locator(object: &Value) -> String {
    format!("{}/{}", object["metadata"]["namespace"].as_str().unwrap_or_default(), name(object))
}

/// Applies only to the version that was seen.
fn patch<'a>(server: &'a Admin, kind: &'static str, object: &Value, mut patch: Value) -> Move<'a> {
    patch["metadata"]["resourceVersion"] = object["metadata"]["resourceVersion"].clone();
    let name = locator(object);
    Box::pin(async move { server.patch(kind, &name, patch).await })
}

fn patch_status<'a>(
    server: &'a Admin,
    kind: &'static str,
    object: &Value,
    status: Value,
) -> Move<'a> {
    let name = locator(object);
    Box::pin(async move { server.patch_status(kind, &name, status).await })
}

fn delete<'a>(server: &'a Admin, kind: &'static str, object: &Value) -> Move<'a> {
    let (name, options) = (
        locator(object),
        json!({"gracePeriodSeconds": 0, "preconditions": {"uid": object["metadata"]["uid"]}}),
    );
    Box::pin(async move { server.delete(kind, &name, options).await })
}

/// Adds the finalizer to a live object, and removes it from one that is being deleted.
fn toggle_finalizer<'a>(
    server: &'a Admin,
    kind: &'static str,
    object: &Value,
    finalizer: &str,
) -> Move<'a> {
    let mut finalizers: Vec<_> = items(&object["metadata"]["finalizers"])
        .iter()
        .filter(|held| *held != finalizer)
        .cloned()
        .collect();
    finalizers.extend((!is_deleting(object)).then(|| finalizer.into()));
    patch(server, kind, object, json!({"metadata": {"finalizers": finalizers}}))
}

fn without_taint(node: &Value, key: &str) -> Option<Value> {
    let taints = items(&node["spec"]["taints"]);
    taints
        .iter()
        .any(|taint| taint["key"] == key)
        .then(|| json!(taints.iter().filter(|taint| taint["key"] != key).collect::<Vec<_>>()))
}
