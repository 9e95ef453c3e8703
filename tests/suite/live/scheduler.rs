//! Planned placements, put to the real kube-scheduler one by one.

use karpenter_capi::demo::{admin::Admin, plane::ControlPlane};
use serde_json::{Value, json};

use super::rig::{condition, merged, name};
use crate::{
    model::{
        Cluster, HOST, Pod,
        generate::{Scale, cluster},
        judge::World,
        manifests::constants,
    },
    support::{scale, text},
};

/// The node that the scheduler binds a pod to, or `None` if it refuses.
async fn verdict(admin: &Admin, pod: &str) -> Option<String> {
    for _ in 0..6000 {
        let pod = admin.get("Pod", pod).await.unwrap().unwrap();
        if pod["spec"]["nodeName"].is_string()
            || condition(&pod, "PodScheduled")["reason"] == "Unschedulable"
        {
            return pod["spec"]["nodeName"].as_str().map(Into::into);
        }
        tokio::time::sleep(std::time::Duration::from_millis(5)).await;
    }
    panic!("the scheduler never looked at {pod}");
}

/// The scheduler tries a nominated node first. Unlike a selector, that changes nothing about the
/// pod's spreads.
async fn is_accepted(admin: &Admin, pod: &Pod, node: &str) -> bool {
    admin
        .create(&merged(
            pod.manifest(None),
            json!({"spec": {"schedulingGates": [{"name": "wait"}]}}),
        ))
        .await
        .unwrap();
    admin.patch_status("Pod", &pod.id(), json!({"nominatedNodeName": node})).await.unwrap();
    admin.patch("Pod", &pod.id(), json!({"spec": {"schedulingGates": null}})).await.unwrap();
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
        let host = &node.labels[HOST];
        if node.is_new {
            for daemon in cluster.daemons_on(node) {
                let pod = Pod { name: format!("{}-{host}", daemon.name), ..daemon.clone() };
                admin.create(&pod.manifest(Some(host))).await.unwrap();
            }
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
    for seed in 0..scale("SCHEDULER_SEEDS", 30) {
        let cluster = cluster(seed, Scale::Full);
        let world = World::follow(&cluster, &cluster.plan()).unwrap();
        build(admin, &cluster, &world).await;
        for (pod, node) in &world.placed[cluster.bound.len()..] {
            let node = &world.nodes[*node].labels[HOST];
            assert!(
                is_accepted(admin, pod, node).await,
                "seed {seed}: {} was not bound to {node}",
                pod.id()
            );
            accepted += 1;
        }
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
                !is_accepted(admin, &extra, &world.nodes[at].labels[HOST]).await,
                "seed {seed}"
            );
            refused += 1;
        }
        clear(admin).await;
    }
    assert!(accepted > 200 && refused > 5, "{accepted} accepted, {refused} refused");
}
