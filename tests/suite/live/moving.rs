//! Nodes outlive a move to another management cluster, a restore from backup, and an uninstall.

use karpenter_capi::demo::{admin::Admin, setup};
use karpenter_capi_simulator::objects::has_condition;
use serde_json::{Value, json};

use super::{manager::Manager, rig::*};
use crate::support::{Outcome, merged, project, run, text};

/// Owners first.
const MOVED: [&str; 9] = [
    "Cluster",
    "AzureCluster",
    "Secret",
    "MachineDeployment",
    "AzureMachineTemplate",
    "KubeadmConfigTemplate",
    "Machine",
    "AzureMachine",
    "KubeadmConfig",
];

/// The steps of `clusterctl move` between pausing the Cluster and unpausing it.
async fn move_objects(source: &Admin, target: &Admin) {
    let mut all = Vec::new();
    for kind in MOVED {
        for object in source.list(kind, "").await.unwrap() {
            all.push((kind, name(&object)));
            let anew = json!({
                "kind": kind,
                "status": null,
                "metadata": {"uid": null, "resourceVersion": null, "managedFields": null},
            });
            let mut copy = merged(object, anew);
            if let Some(owner) = copy.pointer_mut("/metadata/ownerReferences/0") {
                owner["uid"] =
                    target.get(text(&owner["kind"]), text(&owner["name"])).await.unwrap().unwrap()
                        ["metadata"]["uid"]
                        .take();
            }
            target.create(&copy).await.unwrap();
        }
    }
    for (kind, name) in all.iter().rev() {
        source.patch(kind, name, json!({"metadata": {"annotations": null}})).await.unwrap();
        let mark = json!({"clusterctl.cluster.x-k8s.io/delete-for-move": ""});
        source.patch(kind, name, json!({"metadata": {"annotations": mark}})).await.unwrap();
        source.delete(kind, name, json!({})).await.unwrap();
        _ = source.patch(kind, name, json!({"metadata": {"finalizers": null}})).await;
    }
}

async fn uninstall(rig: &Rig, manager: &Manager, manner: &'static str) -> Outcome {
    let flags = [("kubeconfig", &rig.planes[0]), ("cluster-api-kubeconfig", &manager.plane)];
    let flags = flags.map(|(flag, plane)| format!("--{flag}={}", plane.kubeconfig().display()));
    tokio::task::spawn_blocking(move || run(&["uninstall", manner, &flags[0], &flags[1]], ""))
        .await
        .unwrap()
}

/// Checks that each Machine has a claim that is Ready and current, and no other VM was ever
/// started.
async fn assert_managed(rig: &Rig, machines: &[String]) {
    let claims = rig.await_ready_claims(machines.len()).await;
    assert!(!claims.iter().any(|claim| has_condition(claim, "Drifted")), "{claims:#?}");
    assert_eq!([rig.names("Machine").await, rig.names("Node").await], [machines; 2]);
    let cloud = rig.cloud();
    assert_eq!([cloud.started.len(), cloud.running()], [machines.len(); 2]);
}

#[tokio::test]
async fn nodes_outlive_a_move_a_restore_and_an_uninstall_until_they_are_removed() {
    let (source, target) = tokio::join!(Manager::start(), Manager::start());
    let crds = crds_in(project("crds"));
    let mut rig = Rig::join(&source.plane.admin, "demo", &crds).await;
    let old = source.replica(&[]);
    let new = target.replica(&["--namespace=default"]);
    let own =
        [class(json!({})), pool("default", json!({"disruption": {"consolidateAfter": "Never"}}))];
    rig.apply(own.iter().cloned().chain([deployment("web", 1, solitary())])).await;
    let pod = rig.await_running("web", 1).await.remove(0);
    rig.await_ready_claims(1).await;
    let machines = rig.names("Machine").await;

    let simulator =
        rig.simulator.take().unwrap().reconnect(&target.plane.admin, &rig.workload).await;
    rig.patch("Cluster", "demo", json!({"spec": {"paused": true}})).await;
    move_objects(&source.plane.admin, &target.plane.admin).await;
    (rig.simulator, rig.management) = (simulator.ok(), target.plane.admin.clone());
    old.await_state("demo", None).await;
    drop((old, source));
    new.await_state("demo", Some(true)).await;
    rig.patch("Cluster", "demo", json!({"spec": {"paused": null}})).await;
    rig.await_reason("ClusterAPINodeClass", "default", "Ready", "ControlPlaneNotInitialized").await;
    setup::initialize(&rig.management, "demo").await.unwrap();
    rig.await_reason("ClusterAPINodeClass", "default", "Ready", "Ready").await;
    assert_managed(&rig, &machines).await;
    assert_eq!(rig.pods("web").await, [pod]);

    // The backup has neither the second claim nor its Node.
    rig.planes[0].back_up().await.unwrap();
    rig.reconnect_simulator().await;
    rig.scale("web", 2).await;
    rig.await_running("web", 2).await;
    let machines = rig.names("Machine").await;
    rig.planes[0].restore().await.unwrap();
    rig.reconnect_simulator().await;
    until("the kubelet to register again", async || {
        rig.cloud().restart_kubelets();
        (rig.names("Node").await == machines).then_some(())
    })
    .await;
    assert_managed(&rig, &machines).await;
    rig.scale("web", 2).await;
    rig.await_running("web", 2).await;

    uninstall(&rig, &target, "--keep-nodes").await.assert_exits(1, &["still serves this Cluster"]);
    terminate(new.process).await;
    uninstall(&rig, &target, "--keep-nodes").await.assert_exits(0, &[]);
    for crd in &crds {
        rig.delete("CustomResourceDefinition", &name(crd)).await;
        rig.await_gone("CustomResourceDefinition", &name(crd)).await;
    }
    for node in rig.list("Node").await {
        assert_eq!(
            [&node["metadata"]["ownerReferences"], &node["metadata"]["finalizers"]],
            [&Value::Null; 2]
        );
    }
    rig.workload.install_crds(&crds).await.unwrap();
    rig.apply(own).await;
    let again = target.replica(&[]);
    assert_managed(&rig, &machines).await;

    rig.delete("ClusterAPINodeClass", "default").await;
    rig.await_event("default", "WaitingOnNodeClaimTermination", "stays until NodeClaim default-")
        .await;
    rig.patch(
        "Machine",
        &machines[0],
        json!({"metadata": {"finalizers": ["machine.cluster.x-k8s.io", "example.com/stuck"]}}),
    )
    .await;
    rig.patch(
        "NodePool",
        "default",
        json!({"spec": {"disruption": {"budgets": [{"nodes": "100%"}]}}}),
    )
    .await;
    let unstick = async {
        let age = r#"karpenter_deletion_age_seconds{cluster="default/demo",kind="NodeClaim",name="default-"#;
        until("a deletion's age", async || again.metrics().await.contains(age).then_some(())).await;
        let is_stuck = async || {
            rig.get("Machine", &machines[0]).await["metadata"]["finalizers"]
                == json!(["example.com/stuck"])
        };
        until("only the finalizer to be left", async || is_stuck().await.then_some(())).await;
        rig.patch("Machine", &machines[0], json!({"metadata": {"finalizers": null}})).await;
    };
    tokio::join!(uninstall(&rig, &target, "--remove-nodes"), unstick).0.assert_exits(0, &[]);
    rig.await_nothing_left().await;
    assert!(
        rig.list("NodePool").await.is_empty() && rig.list("ClusterAPINodeClass").await.is_empty()
    );
}
