//! Losing our own objects loses no node, and nothing is written for a Cluster that is not ours to
//! serve.

use karpenter_capi::demo::plane::ControlPlane;
use karpenter_capi_simulator::objects::has_condition;
use serde_json::{Value, json};

use super::{lanes::sized, rig::*};
use crate::support::{items, project, run, text};

async fn delete_crds(rig: &Rig, crds: &[Value]) {
    for crd in crds {
        rig.delete("CustomResourceDefinition", &name(crd)).await;
    }
}

/// They are gone, every VM and pod is as it was, and a new install takes them up.
async fn assert_reinstalled(rig: &mut Rig, crds: &[Value], own: &[Value], pods: &[Value]) {
    for crd in crds {
        rig.await_gone("CustomResourceDefinition", &name(crd)).await;
    }
    rig.workload.install_crds(crds).await.unwrap();
    rig.apply(own.to_vec()).await;
    if rig.controller.is_none() {
        rig.run(&[]);
    }
    let claims = rig.await_ready_claims(3).await;
    let pool = rig.get("NodePool", "default").await;
    for claim in &claims {
        assert!(!has_condition(claim, "Drifted"), "{claim}");
        assert_eq!(claim["metadata"]["ownerReferences"][0]["uid"], pool["metadata"]["uid"]);
    }
    assert_eq!(rig.pods("web").await, pods);
    let cloud = rig.cloud();
    assert_eq!([cloud.started.len(), cloud.running()], [3; 2]);
}

#[tokio::test]
async fn a_static_pool_outlives_the_deletion_of_our_crds_with_and_without_a_controller() {
    let mut rig = Rig::prepare(Setup::default()).await;
    let crds = crds_in(project("crds"));
    let spec = merged(sized(&["Standard_D2s_v5"], "on-demand"), json!({"replicas": 3}));
    let own = [class(json!({})), merged(pool("default", spec), json!({"spec": {"limits": null}}))];
    rig.apply(own.iter().cloned().chain([deployment("web", 3, merged(solitary(), protected()))]))
        .await;
    rig.run(&[&rig.as_service_account().await]);
    rig.await_ready_claims(3).await;
    let pods = rig.await_running("web", 3).await;

    delete_crds(&rig, &crds).await;
    assert_reinstalled(&mut rig, &crds, &own, &pods).await;

    terminate(rig.controller.take().unwrap()).await;
    delete_crds(&rig, &crds).await;
    until("the claims to be deleted", async || {
        rig.list("NodeClaim").await.iter().all(is_deleting).then_some(())
    })
    .await;
    let kubeconfig = format!("--kubeconfig={}", rig.planes[0].kubeconfig().display());
    let uninstall =
        tokio::task::spawn_blocking(move || run(&["uninstall", "--keep-nodes", &kubeconfig], ""));
    uninstall.await.unwrap().assert_exits(0, &[]);
    assert_reinstalled(&mut rig, &crds, &own, &pods).await;
}

async fn another_clusters_controller_touches_nothing(rig: &mut Rig) {
    let other = ControlPlane::start_small().await.unwrap();
    other.admin.install_crds(&crds_in(project("crds"))).await.unwrap();
    for object in [class(json!({})), pool("default", json!({}))] {
        other.admin.apply(&object).await.unwrap();
    }
    let machines = rig.list("Machine").await;
    let lease = rig.get("Lease", "demo-karpenter-capi").await;
    let flags = [
        format!("--kubeconfig={}", other.kubeconfig().display()),
        format!("--cluster-api-kubeconfig={}", rig.planes[0].kubeconfig().display()),
        "--cluster=default/demo".into(),
    ];
    let stranger = rig.spawn("stranger", &flags.each_ref().map(String::as_str));
    let says = async |part: &str| {
        let class = other.admin.get("ClusterAPINodeClass", "default").await.unwrap().unwrap();
        let ready = condition(&class, "Ready");
        (ready["reason"] == "WrongCluster" && text(&ready["message"]).contains(part)).then_some(())
    };
    until("it to refuse the Machines", async || {
        says("was not made for this workload cluster").await
    })
    .await;
    let annotations = json!({
        "cluster.x-k8s.io/cluster-name": "demo",
        "cluster.x-k8s.io/cluster-namespace": "staging",
    });
    other
        .admin
        .create(&json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": "theirs", "annotations": annotations},
        }))
        .await
        .unwrap();
    logged(&stranger, &["these Nodes belong to Cluster staging/demo"]).await;
    assert_eq!(
        (other.admin.list("NodeClaim", "").await.unwrap(), rig.list("Machine").await),
        (Vec::new(), machines)
    );
    assert_eq!(
        rig.get("Lease", "demo-karpenter-capi").await["spec"]["holderIdentity"],
        lease["spec"]["holderIdentity"]
    );
}

async fn without_the_clusters_lease_it_only_says_why(rig: &mut Rig) {
    terminate(rig.controller.take().unwrap()).await;
    let account = rig.as_service_account().await;
    let granted = rig.get("Role", "karpenter-capi-management").await["rules"].take();
    let rules: Vec<_> =
        items(&granted).iter().filter(|rule| rule["resources"] != json!(["leases"])).collect();
    rig.patch("Role", "karpenter-capi-management", json!({"rules": rules})).await;
    rig.patch(
        "NodePool",
        "default",
        json!({"spec": {"template": {"metadata": {"labels": {"revision": "2"}}}}}),
    )
    .await;
    rig.scale("web", 2).await;
    let before = (rig.list("NodeClaim").await, rig.list("Node").await, rig.list("NodePool").await);
    rig.run(&[&account]);
    assert!(
        rig.await_reason("ClusterAPINodeClass", "default", "Ready", "LeaseNotHeld")
            .await
            .contains("config/rbac.yaml")
    );
    rig.await_event("web-", "FailedScheduling", "Lease cannot be taken").await;
    assert_eq!(
        (rig.list("NodeClaim").await, rig.list("Node").await, rig.list("NodePool").await),
        before
    );
    rig.patch("Role", "karpenter-capi-management", json!({"rules": granted})).await;
    rig.await_running("web", 2).await;
}

#[tokio::test]
async fn only_the_clusters_own_controller_writes_and_only_with_its_lease() {
    let mut rig = Rig::start(Setup::default()).await;
    rig.apply([deployment("web", 1, solitary())]).await;
    rig.await_running("web", 1).await;
    rig.await_ready_claims(1).await;
    another_clusters_controller_touches_nothing(&mut rig).await;
    without_the_clusters_lease_it_only_says_why(&mut rig).await;
}
