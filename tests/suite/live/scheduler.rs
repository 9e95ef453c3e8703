//! Planned placements, put to the real kube-scheduler one by one.

use std::collections::BTreeSet;

use karpenter_capi::demo::{admin::Admin, plane::ControlPlane};
use serde_json::{Value, json};

use super::rig::{condition, merged, name};
use crate::{
    model::{
        Binding, Cluster, Feature, HOST, Pod,
        generate::{Scale, cluster},
        judge::World,
        manifests::{SELECTED_NODE, constants},
    },
    support::{scale, text},
};

const POLLS: usize = 6000;
const POLL_INTERVAL: std::time::Duration = std::time::Duration::from_millis(5);

fn is_refused(pod: &Value) -> bool {
    condition(pod, "PodScheduled")["reason"] == "Unschedulable"
}

/// The node that the scheduler binds a pod to, or `None` if it refuses.
async fn verdict(admin: &Admin, pod: &str) -> Option<String> {
    for _ in 0..POLLS {
        let pod = admin.get("Pod", pod).await.unwrap().unwrap();
        if pod["spec"]["nodeName"].is_string() || is_refused(&pod) {
            return pod["spec"]["nodeName"].as_str().map(Into::into);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    panic!("the scheduler never looked at {pod}");
}

/// The scheduler takes pods in order, so it has judged the earlier ones once it refuses this one.
async fn let_scheduler_catch_up(admin: &Admin, name: &str) {
    let spec = json!({
        "nodeSelector": {"no": "node"},
        "containers": [{"name": "c", "image": "example.com/c"}],
    });
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
    admin.create(&pod).await.unwrap();
    assert_eq!(verdict(admin, name).await, None);
}

/// Plays the provisioner: binds each of the pod's unbound claims where the scheduler asks for it.
async fn provision(admin: &Admin, world: &World<'_>, pod: &Pod) {
    // Such a claim does not show whether the scheduler has looked at it.
    if pod.volumes.iter().any(|it| matches!(it.binding, Binding::Selected(_))) {
        let_scheduler_catch_up(admin, &format!("after-{}", pod.name)).await;
    }
    let is_unbound = |binding: &Binding| matches!(binding, Binding::Selected(_) | Binding::Waiting);
    for volume in pod.volumes.iter().filter(|it| is_unbound(&it.binding)) {
        let locator = format!("{}/{}", pod.namespace, volume.name);
        for _ in 0..POLLS {
            if is_refused(&admin.get("Pod", &pod.id()).await.unwrap().unwrap()) {
                return;
            }
            let claim = admin.get("PersistentVolumeClaim", &locator).await.unwrap().unwrap();
            if claim["spec"]["volumeName"].is_string() {
                break;
            }
            let selected = &claim["metadata"]["annotations"][SELECTED_NODE];
            if let Some(node) = world.nodes.iter().find(|node| *selected == node.labels[HOST]) {
                admin.create(&volume.provisioned_for(pod.namespace, node)).await.unwrap();
                admin.patch("PersistentVolumeClaim", &locator, volume.bound()).await.unwrap();
                break;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

/// The scheduler tries a nominated node first. Unlike a selector, that changes nothing about the
/// pod's spreads.
async fn is_accepted(admin: &Admin, world: &World<'_>, pod: &Pod, node: &str) -> bool {
    admin
        .create(&merged(
            pod.manifest(None),
            json!({"spec": {"schedulingGates": [{"name": "wait"}]}}),
        ))
        .await
        .unwrap();
    admin.patch_status("Pod", &pod.id(), json!({"nominatedNodeName": node})).await.unwrap();
    admin.patch("Pod", &pod.id(), json!({"spec": {"schedulingGates": null}})).await.unwrap();
    provision(admin, world, pod).await;
    verdict(admin, &pod.id()).await.as_deref() == Some(node)
}

async fn build(admin: &Admin, cluster: &Cluster, world: &World<'_>) {
    for object in cluster.storage() {
        admin.create(&object).await.unwrap();
    }
    for node in &world.nodes {
        let [driver, manifest] = node.manifests();
        admin.create(&driver).await.unwrap();
        admin.create(&manifest).await.unwrap();
        admin.patch("Node", &name(&manifest), json!({"spec": manifest["spec"]})).await.unwrap();
        for pod in cluster.daemon_pods(node) {
            admin.create(&pod).await.unwrap();
        }
    }
    for (pod, node) in &cluster.bound {
        let manifest = pod.manifest(Some(&world.nodes[*node].labels[HOST]));
        admin.create(&manifest).await.unwrap();
        admin.patch_status("Pod", &pod.id(), manifest["status"].clone()).await.unwrap();
    }
    // Nodes reach the scheduler in order, so once it has used this one it has seen all the others.
    let labels = json!({"last": "true"});
    let status = json!({"capacity": {"pods": "1"}});
    admin
        .create(&json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": "last", "labels": labels},
            "status": status,
        }))
        .await
        .unwrap();
    let spec = json!({
        "nodeSelector": labels,
        "tolerations": [{"operator": "Exists"}],
        "containers": [{"name": "c", "image": "example.com/c"}],
    });
    admin
        .create(
            &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "last"}, "spec": spec}),
        )
        .await
        .unwrap();
    while verdict(admin, "last").await.is_none() {}
}

async fn clear(admin: &Admin) {
    for kind in ["Pod", "Node", "CSINode", "PersistentVolumeClaim", "PersistentVolume"] {
        for object in admin.list(kind, "").await.unwrap() {
            let locator = format!("{}/{}", text(&object["metadata"]["namespace"]), name(&object));
            if !object["metadata"]["finalizers"].is_null() {
                admin
                    .patch(kind, &locator, json!({"metadata": {"finalizers": Value::Null}}))
                    .await
                    .unwrap();
            }
            admin.delete(kind, &locator, json!({"gracePeriodSeconds": 0})).await.unwrap();
        }
    }
}

#[tokio::test]
async fn kube_scheduler_accepts_every_planned_placement() {
    let mut plane = ControlPlane::start_small().await.unwrap();
    plane.start_scheduler().await.unwrap();
    let admin = &plane.admin;
    for object in constants() {
        admin.create(&object).await.unwrap();
    }
    let mut accepted = 0;
    let mut refused = 0;
    let mut unseen = BTreeSet::from(Feature::ALL);
    // kube-scheduler knows nothing of disk types, so it cannot be asked to refuse one.
    let mut never_refused = BTreeSet::from([
        "local volume",
        "selected node",
        "shared claim",
        "affinity to a DaemonSet",
    ]);
    for seed in 0..scale("SCHEDULER_SEEDS", 30) {
        let cluster = cluster(seed, Scale::Full);
        let world = World::follow(&cluster, &cluster.plan()).unwrap();
        build(admin, &cluster, &world).await;
        for (pod, node) in &world.placed[cluster.bound.len()..] {
            let node = &world.nodes[*node].labels[HOST];
            assert!(
                is_accepted(admin, &world, pod, node).await,
                "seed {seed}: {} was not bound to {node}",
                pod.id()
            );
            accepted += 1;
        }
        unseen.retain(|feature| !world.has_placed(*feature));
        // To show that a nomination does not force the scheduler's hand.
        let mut pairs = cluster
            .pending
            .iter()
            .flat_map(|pod| (cluster.nodes.len()..world.nodes.len()).map(move |at| (pod, at)));
        if let Some((pod, at)) = pairs.find(|(pod, at)| {
            matches!(
                world.admits(pod, *at),
                Err("anti-affinity" | "host port" | "taint" | "claim in use")
            )
        }) {
            let extra = Pod { name: "extra".into(), ..pod.clone() };
            assert!(
                !is_accepted(admin, &world, &extra, &world.nodes[at].labels[HOST]).await,
                "seed {seed}"
            );
            refused += 1;
        }
        for pod in &cluster.pending {
            for (at, node) in world.nodes.iter().enumerate() {
                let host = &node.labels[HOST];
                if let Err(rule) = world.admits(pod, at)
                    && never_refused.remove(rule)
                {
                    let name = format!("extra{}", never_refused.len());
                    let extra = Pod { name, ..pod.clone() };
                    assert!(!is_accepted(admin, &world, &extra, host).await, "seed {seed}: {rule}");
                }
            }
        }
        clear(admin).await;
    }
    assert!(accepted > 200 && refused > 5, "{accepted} accepted, {refused} refused");
    assert!(unseen.is_empty(), "never placed: {unseen:?}");
    assert!(never_refused.is_empty(), "never refused: {never_refused:?}");
}
