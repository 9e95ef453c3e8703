//! One controller for several real workload clusters.

use karpenter_capi::demo::{
    plane::ControlPlane,
    setup::{self, kubeconfig_secret},
};
use serde_json::{Value, json};

use super::{
    gate::{Gate, Handling},
    manager::{Manager, Replica},
    rig::*,
    tenants,
};
use crate::support::{merged, project, read};

const CRD: &str = "CustomResourceDefinition";
const POOLS: &str = "nodepools.karpenter.sh";
const REVISION: &str = "karpenter.cluster.x-k8s.io/crd-revision";

fn enabled(value: Value) -> Value {
    json!({"metadata": {"labels": {"karpenter.cluster.x-k8s.io/enabled": value}}})
}

/// Someone else's CRDs, which let anything in.
fn lax_crds() -> Vec<Value> {
    let mut crds = crds_in(project("crds"));
    for version in crds.iter_mut().filter_map(|crd| crd.pointer_mut("/spec/versions/0")) {
        version["schema"] = json!({
            "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
        });
        version.as_object_mut().unwrap().retain(|field, _| {
            !["selectableFields", "additionalPrinterColumns"].contains(&field.as_str())
        });
        version["subresources"] = json!({"status": {}});
    }
    crds
}

/// Clusters that hang, flood, are too large, cannot be reached, or have a kubeconfig that must not
/// be used.
async fn add_bad_clusters(manager: &Manager, plane: &ControlPlane) -> [Gate; 2] {
    let gates = [
        Gate::before(plane, |_| Handling::Hang).await,
        Gate::before(plane, |_| Handling::Flood).await,
    ];
    plane.admin.install_crds(&crds_in(project("crds"))).await.unwrap();
    for at in 0..400 {
        plane
            .admin
            .create(&json!({"kind": "Namespace", "metadata": {"name": format!("n{at}")}}))
            .await
            .unwrap();
    }
    let own: Value = serde_json::from_str(&read(plane.kubeconfig())).unwrap();
    let as_user =
        |user| merged(own.clone(), json!({"users": [{"name": "local", "user": user}]})).to_string();
    let plugin = json!({
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "/bin/touch",
        "args": [plane.file("ran")],
    });
    let kubeconfigs = [
        ("slow", read(gates[0].kubeconfig(plane))),
        ("flood", read(gates[1].kubeconfig(plane))),
        ("huge", own.to_string()),
        ("plugin", as_user(json!({"exec": plugin}))),
        ("thief", as_user(json!({"tokenFile": plane.file("tokens.csv")}))),
        ("garbled", "token: hunter2\n- {".into()),
    ];
    for (cluster, kubeconfig) in kubeconfigs {
        setup::add_to_fleet(&manager.plane.admin, cluster, &kubeconfig).await.unwrap();
    }
    gates
}

async fn bad_clusters_are_named(replica: &Replica, manager: &Manager, plane: &ControlPlane) {
    let complaints = [
        ("huge", "more than 300 objects"),
        ("plugin", "user.exec would run a program"),
        ("thief", "user.tokenFile would run a program or read a file"),
        ("garbled", "not a valid kubeconfig"),
        ("flood", "longer than 32 MiB"),
        ("slow", "no answer"),
    ];
    for (cluster, complaint) in complaints {
        logged(&replica.process, &[&format!(r#""cluster":"default/{cluster}""#), complaint]).await;
        replica.await_state(cluster, Some(false)).await;
        manager.plane.admin.patch("Cluster", cluster, enabled(Value::Null)).await.unwrap();
        replica.await_state(cluster, None).await;
    }
    assert!(!plane.file("ran").exists() && !replica.process.log().contains("hunter2"));
}

/// The Secret gets the token of a new account, and the last one is deleted.
async fn rotate(rig: &Rig, from: &str, to: &str) {
    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": to}});
    let binding = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": to},
        "roleRef": {
            "apiGroup": "rbac.authorization.k8s.io",
            "kind": "ClusterRole",
            "name": "cluster-admin",
        },
        "subjects": [{"kind": "ServiceAccount", "name": to, "namespace": "default"}],
    });
    let kubeconfig = rig.planes[0].as_service_account(&[account, binding]).await.unwrap();
    rig.apply([kubeconfig_secret("alpha", &read(kubeconfig))]).await;
    _ = rig.workload.delete("ClusterRoleBinding", from, json!({})).await;
    _ = rig.workload.delete("ServiceAccount", from, json!({})).await;
}

async fn replicas_share_and_take_over(manager: &Manager, first: Replica, alpha: &Rig) -> Replica {
    let second = manager.replica(&["--install-crds"]);
    until("an even share", async || {
        let shares = [first.clusters().await, second.clusters().await];
        (shares.iter().all(|share| share.len() == 1 && share[0].1) && shares[0] != shares[1])
            .then_some(())
    })
    .await;
    let management = format!("--cluster-api-kubeconfig={}", manager.plane.kubeconfig().display());
    let single = alpha.start_controller(&[], "single", &[&management, "--cluster=default/alpha"]);
    logged(&single, &["another controller serves this Cluster", "fleet/"]).await;
    assert!(!single.log().contains("did patch"));
    drop((single, first));
    second.await_state("alpha", Some(true)).await;
    second.await_state("beta", Some(true)).await;
    let replicas = async || {
        manager.plane.admin.list("Lease", "karpenter.cluster.x-k8s.io/fleet").await.unwrap().len()
    };
    until("the dead replica's Lease to go", async || (replicas().await == 1).then_some(())).await;
    second
}

#[tokio::test]
async fn a_fleet_serves_its_clusters_apart_from_each_other() {
    let manager = Manager::start().await;
    let management = &manager.plane.admin;
    let lax = lax_crds();
    let (alpha, beta, third) = tokio::join!(
        Rig::join(management, "alpha", &[]),
        Rig::join(management, "beta", &lax),
        ControlPlane::start_small()
    );
    let third = third.unwrap();
    let _gates = add_bad_clusters(&manager, &third).await;
    rotate(&alpha, "none", "first").await;
    let theirs = beta.get(CRD, POOLS).await;
    let replica = manager.replica(&["--install-crds", "--max-objects-per-cluster=300"]);
    replica.await_state("alpha", Some(true)).await;
    for (rig, cluster) in [(&alpha, "alpha"), (&beta, "beta")] {
        let kept = pool("default", json!({"disruption": {"consolidateAfter": "Never"}}));
        rig.apply([class(json!({})), kept, deployment("web", 1, solitary())]).await;
        let node = rig.await_running("web", 1).await[0]["spec"]["nodeName"].to_string();
        assert!(node.starts_with(&format!("\"{cluster}-default-")), "{node}");
    }
    assert!(replica.metrics().await.contains("karpenter_fleet_clusters 8\n"));
    rotate(&alpha, "first", "second").await;
    tokio::join!(
        bad_clusters_are_named(&replica, &manager, &third),
        tenants::stay_apart(&beta, &alpha)
    );
    drop(third);
    tenants::keep_within_caps(&alpha).await;

    // A Cluster that joins again has its CRDs looked at again.
    alpha.patch(CRD, POOLS, json!({"metadata": {"annotations": {REVISION: null}}})).await;
    alpha.patch("Cluster", "alpha", enabled("false".into())).await;
    replica.await_state("alpha", None).await;
    alpha.patch("Cluster", "alpha", enabled("true".into())).await;
    logged(&replica.process, &["upgraded a CRD", POOLS, "default/alpha"]).await;
    assert_eq!(beta.get(CRD, POOLS).await, theirs);

    let machines = alpha.names("Machine").await;
    let replica = replicas_share_and_take_over(&manager, replica, &alpha).await;
    assert_eq!(alpha.names("Machine").await, machines);

    // As Cluster API does, the Cluster is held until its Machines are gone.
    alpha
        .patch(
            "Cluster",
            "alpha",
            json!({"metadata": {"finalizers": ["cluster.cluster.x-k8s.io"]}}),
        )
        .await;
    alpha.delete("Cluster", "alpha").await;
    alpha.await_event("web", "FailedScheduling", "is being deleted").await;
    for kind in ["Machine", "AzureMachine", "KubeadmConfig"] {
        let own =
            async || management.list(kind, "cluster.x-k8s.io/cluster-name=alpha").await.unwrap();
        until("the Cluster's machines to go", async || own().await.is_empty().then_some(())).await;
    }
    alpha.patch("Cluster", "alpha", json!({"metadata": {"finalizers": null}})).await;
    replica.await_state("alpha", None).await;
    let lease = async || management.get("Lease", "alpha-karpenter-capi").await.unwrap();
    until("its Lease to go", async || lease().await.is_none().then_some(())).await;
    assert_eq!(alpha.cloud().running(), 0);
    beta.await_running("web", 1).await;
    assert!(!replica.process.log().contains("forbidden"));
    terminate(replica.process).await;
}
