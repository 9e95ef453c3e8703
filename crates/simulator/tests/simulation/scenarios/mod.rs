//! Scripted scenarios in virtual time: apply objects, break something, run, assert. The world's
//! audit watches too.

mod capz;
mod comebacks;
mod failures;
mod lifecycle;
mod money;
mod ownership;
mod previews;
mod protections;
mod races;
mod requests;
mod retirement;
mod slow_boots;
mod surprises;

use std::time::Duration;

use karpenter_capi_simulator::*;
use serde_json::{Value, json};

use crate::support::{items, merged, text};

const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
const DO_NOT_DISRUPT: (&str, &str) = ("karpenter.sh/do-not-disrupt", "true");
const MOVE: &str = "karpenter.cluster.x-k8s.io/move";

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn minutes(count: u64) -> Duration {
    seconds(count * 60)
}

fn pool_with(name: &str, spec: Value) -> Value {
    merged(pool(name), json!({"spec": spec}))
}

fn budget(nodes: &str) -> Value {
    json!({"disruption": {"budgets": [{"nodes": nodes}]}})
}

fn never_consolidated() -> Value {
    json!({"disruption": {"consolidateAfter": "Never"}})
}

fn spot() -> Value {
    let requirement =
        json!({"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["spot"]});
    json!({"template": {"spec": {"requirements": [requirement]}}})
}

fn grace_period(period: &str) -> Value {
    json!({"template": {"spec": {"terminationGracePeriod": period}}})
}

/// One pool named `default`, with the apps running on it.
fn running(spec: Value, apps: impl IntoIterator<Item = App>) -> World {
    crate::days::log_writes_if_asked();
    let mut world = World::scripted();
    world.create(pool_with("default", spec));
    for app in apps {
        world.deploy(app);
    }
    world.run_for(minutes(5)).unwrap();
    assert!(!world.vms().is_empty());
    world
}

/// One pool named `default` with no pods yet, in a cloud that `set_up` has changed.
fn empty(set_up: impl FnOnce(&mut CloudSettings)) -> World {
    crate::days::log_writes_if_asked();
    let mut world = World::scripted();
    set_up(world.cloud());
    world.create(pool("default"));
    world
}

/// What the NodeClass has stored of what it has learned.
fn learned(world: &World) -> Value {
    world.get("ClusterAPINodeClass", "default").unwrap()["status"]["learned"].clone()
}

/// Every node of the pool drifts.
fn relabel(world: &mut World, pool: &str) {
    let labels = json!({"revision": world.now().as_secs().to_string()});
    world.patch("NodePool", pool, &json!({"spec": {"template": {"metadata": {"labels": labels}}}}));
}

fn condition(world: &World, kind: &str, name: &str, type_: &str) -> Value {
    let object = world.get(kind, name).unwrap_or_default();
    items(&object["status"]["conditions"])
        .iter()
        .find(|it| it["type"] == type_)
        .cloned()
        .unwrap_or_default()
}

fn node_of(world: &World, app: &str) -> String {
    world.pods(app).remove(0).1
}

fn delete_claim_of(world: &mut World, node: &str) {
    world.delete("NodeClaim", &world.claim_of(node).unwrap());
}

/// How many of these VMs are left.
fn survivors(world: &World, vms: &[String]) -> usize {
    world.vms().iter().filter(|vm| vms.contains(vm)).count()
}

fn deleting_claims(world: &World) -> usize {
    world
        .list("NodeClaim")
        .iter()
        .filter(|claim| claim["metadata"]["deletionTimestamp"].is_string())
        .count()
}

fn moving_claims(world: &World) -> usize {
    world
        .list("NodeClaim")
        .iter()
        .filter(|claim| claim["metadata"]["annotations"][MOVE].is_string())
        .count()
}

#[track_caller]
fn assert_said(world: &World, parts: &[&str]) {
    assert!(
        !world.writes(parts).is_empty(),
        "nothing has {parts:?}: {:#?}",
        world.writes(&["event"])
    );
}
