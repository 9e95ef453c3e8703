//! Objects as each release wrote them, in `tests/stored`. Every later release must take them as
//! they are.

use std::collections::BTreeMap;

use karpenter_capi_simulator::objects::has_condition;
use serde_json::{Value, json};

use super::{lanes::sized, rig::*};
use crate::support::{files_in, items, merged, project, read, text};

/// Owners first.
const KINDS: [&str; 10] = [
    "Namespace",
    "Cluster",
    "InstanceCatalog",
    "ClusterAPINodeClass",
    "NodePool",
    "NodeClaim",
    "Machine",
    "AzureMachine",
    "KubeadmConfig",
    "Node",
];
const TEMPLATES: [&str; 4] =
    ["AzureCluster", "MachineDeployment", "AzureMachineTemplate", "KubeadmConfigTemplate"];
const MOVE: &str = "karpenter.cluster.x-k8s.io/move";

/// A spot node, an on-demand one with labels and taints, and one whose replacement is starting.
async fn record(file: &str) {
    let mut rig = Rig::prepare(Setup::default()).await;
    let one =
        |capacity_type| merged(sized(&["Standard_D4s_v5"], capacity_type), json!({"replicas": 1}));
    let taints = json!([{"key": "team", "value": "a", "effect": "NoSchedule"}]);
    let marked = json!({
        "template": {
            "metadata": {"labels": {"team": "a"}},
            "spec": {"taints": taints, "terminationGracePeriod": "1h"},
        },
    });
    let pools = [
        ("spot", one("spot")),
        ("marked", merged(one("on-demand"), marked)),
        ("moving", one("on-demand")),
    ];
    let kubelet = json!({"maxPods": 50, "kubeReserved": {"memory": "1Gi"}});
    let reservation = json!({"instanceType": "Standard_D4s_v5", "quantity": 2, "share": "50%"});
    let plan = json!({"name": "ours", "perHour": "0.1", "term": "P3Y", "expires": "2999-06-01"});
    let commitments = json!({"reservations": [reservation], "savingsPlans": [plan]});
    let spec = json!({"kubelet": kubelet, "catalogRef": {"name": "ours"}});
    rig.apply([catalog("ours", commitments), class(spec)]).await;
    rig.apply(
        pools.map(|(name, spec)| merged(pool(name, spec), json!({"spec": {"limits": null}}))),
    )
    .await;
    rig.cloud().settings.quirks.static_pod_cpu = Some(100);
    rig.run(&[]);
    rig.await_ready_claims(3).await;
    until("the static pods to be learned", async || {
        rig.get("ClusterAPINodeClass", "default").await["status"]["learned"]["observations"][0]
            .as_object()
            .cloned()
    })
    .await;
    until("the launches to be recorded", async || {
        let class = rig.get("ClusterAPINodeClass", "default").await;
        (items(&class["status"]["history"]).len() == 3).then_some(())
    })
    .await;
    rig.cloud().settings.concurrency = 0;
    rig.patch(
        "NodePool",
        "moving",
        json!({"spec": {"template": {"metadata": {"labels": {"new": "true"}}}}}),
    )
    .await;
    until("a replacement", async || (rig.list("KubeadmConfig").await.len() == 4).then_some(()))
        .await;
    terminate(rig.controller.take().unwrap()).await;
    // A controller writes these only after minutes of slow boots.
    let claim = rig.list("NodeClaim").await.remove(0);
    let why = "1 of its 2 pods had not come yet; a node takes about 240s to boot, so room is wanted \
               for 4 pods by the workloads' recent growth";
    let annotations = json!({"karpenter.cluster.x-k8s.io/bought-ahead": why});
    rig.patch("NodeClaim", &name(&claim), json!({"metadata": {"annotations": annotations}})).await;
    let node = rig.get("Node", text(&claim["status"]["nodeName"])).await;
    let surplus =
        json!({"key": "karpenter.cluster.x-k8s.io/surplus", "effect": "PreferNoSchedule"});
    let taints = [items(&node["spec"]["taints"]), &[surplus]].concat();
    rig.patch("Node", &name(&node), json!({"spec": {"taints": taints}})).await;
    // And this only after the loss of a spot VM.
    let lost =
        json!({"instanceType": "Standard_D4s_v5", "risk": 1500, "last": "2026-12-31T00:00:00Z"});
    // And these only with DRA drivers and gangs.
    let card = json!({"driver": "gpu.nvidia.com", "count": 1, "attributes": {"type": {"string": "gpu"}}, "capacity": {"memory": "16Gi"}});
    let seen = json!({"nodePool": "spot", "instanceType": "Standard_NC4as_T4_v3", "devices": [card], "since": "2026-12-31T00:00:00Z"});
    let annotations = json!({"karpenter.cluster.x-k8s.io/gang": "PodGroup default/train", "karpenter.cluster.x-k8s.io/currency": "USD"});
    rig.patch("NodeClaim", &name(&claim), json!({"metadata": {"annotations": annotations}})).await;
    let status = json!({"learned": {"interruptions": [lost], "devices": [seen]}});
    rig.workload.patch_status("ClusterAPINodeClass", "default", status).await.unwrap();
    let annotations = json!({"karpenter.cluster.x-k8s.io/max-price-per-hour": "10"});
    rig.patch("NodePool", "moving", json!({"metadata": {"annotations": annotations}})).await;
    let mut lines = Vec::new();
    for kind in TEMPLATES.iter().chain(&KINDS) {
        let own = rig.list(kind).await.into_iter().filter(|it| {
            name(it) != "control-plane" && (*kind != "Namespace" || name(it) == "kube-system")
        });
        lines.extend(own.map(|it| {
            format!("{}\n", merged(it, json!({"kind": kind, "metadata": {"managedFields": null}})))
        }));
    }
    std::fs::write(file, lines.concat()).unwrap();
}

/// A server gives out its own UIDs, so every mention of one is rewritten.
async fn load(rig: &Rig, lines: &str) -> Vec<Value> {
    let mut uids = BTreeMap::<String, String>::new();
    let mut loaded = Vec::new();
    for line in lines.lines() {
        let mut object: Value = serde_json::from_str(
            &uids.iter().fold(line.into(), |line: String, (old, new)| line.replace(old, new)),
        )
        .unwrap();
        let kind = text(&object["kind"]).to_string();
        let old = object["metadata"]["uid"].take();
        object["metadata"]["resourceVersion"].take();
        if kind != "Namespace" {
            rig.workload.create(&object).await.unwrap();
            if object["status"].is_object() {
                rig.workload
                    .patch_status(&kind, &name(&object), object["status"].clone())
                    .await
                    .unwrap();
            }
        }
        loaded.push(rig.get(&kind, &name(&object)).await);
        uids.insert(text(&old).into(), text(&loaded[loaded.len() - 1]["metadata"]["uid"]).into());
    }
    loaded
}

#[tokio::test]
async fn what_earlier_releases_stored_is_adopted_without_drift() {
    if let Ok(number) = std::env::var("RECORD_FORMAT") {
        record(&project(&format!("tests/stored/format-{number}.jsonl"))).await;
    }
    let files = files_in(project("tests/stored"), "jsonl");
    assert!(!files.is_empty());
    for file in files {
        let mut rig = Rig::prepare(Setup::default()).await;
        // Its Machines must not start before their Nodes are there.
        rig.cloud().settings.concurrency = 0;
        for kind in TEMPLATES.into_iter().chain(["Cluster"]) {
            rig.delete(kind, &rig.names(kind).await[0]).await;
        }
        let mut stored = load(&rig, &read(&file)).await;
        let leaving = stored
            .iter()
            .find(|it| it["metadata"]["annotations"][MOVE].is_string())
            .unwrap()
            .clone();
        stored.retain(|it| {
            ![name(&leaving).as_str(), text(&leaving["status"]["nodeName"])]
                .contains(&name(it).as_str())
        });
        rig.run(&[]);
        logged(rig.controller.as_ref().unwrap(), &["resuming a move"]).await;
        rig.cloud().settings.concurrency = usize::MAX;
        rig.await_gone("NodeClaim", &name(&leaving)).await;

        assert!(
            !rig.await_ready_claims(3).await.iter().any(|claim| has_condition(claim, "Drifted"))
        );
        assert!(
            !rig.log().contains("did create NodeClaim")
                && !rig.log().contains("did create Machine")
        );
        for old in stored {
            let new = rig.get(text(&old["kind"]), &name(&old)).await;
            assert!(
                new["metadata"]["uid"] == old["metadata"]["uid"] && !is_deleting(&new),
                "{old}"
            );
            let [before, after] = [&old, &new].map(|it| items(&it["status"]["history"]));
            assert!(after.starts_with(before), "{after:?}");
            assert_eq!(old["status"]["learned"]["devices"], new["status"]["learned"]["devices"]);
            // The lineage notes the templates' UIDs, which are new.
            for part in ["labels", "annotations"]
                .map(|part| (&old["metadata"][part], &new["metadata"][part]))
            {
                assert!(
                    part.0
                        .as_object()
                        .into_iter()
                        .flatten()
                        .all(|(key, value)| part.1[key] == *value || key.ends_with("/lineage")),
                    "{part:?}"
                );
            }
            assert!(
                items(&old["metadata"]["finalizers"])
                    .iter()
                    .all(|it| items(&new["metadata"]["finalizers"]).contains(it))
            );
        }
    }
}
