//! Whatever is missing or broken is said, and stops only what depends on it.

use karpenter_capi::demo::setup::is_running;
use karpenter_capi_simulator::{CloudSettings, objects::documents};
use serde_json::json;

use super::{proxy::Proxy, rig::*};
use crate::support::{project, read};

const CLASS: &str = "ClusterAPINodeClass";

#[tokio::test]
async fn each_missing_piece_is_named_on_the_class_and_the_pod() {
    let mut rig = Rig::prepare(Setup::default()).await;
    rig.run(&[]);
    rig.apply([deployment("web", 1, json!({}))]).await;
    rig.await_event("web", "FailedScheduling", "there is no NodePool").await;
    rig.apply([pool("default", json!({}))]).await;
    rig.await_event("web", "FailedScheduling", "ClusterAPINodeClass default does not exist").await;
    rig.await_reason("NodePool", "default", "Ready", "NodeClassNotFound").await;

    rig.delete("AzureMachineTemplate", "demo-workers").await;
    let files = json!([
        {"path": "/a", "contentFrom": {"secret": {"name": "licence", "key": "a"}}},
        {"path": "/b", "content": "hunter2"},
    ]);
    rig.patch(
        "KubeadmConfigTemplate",
        "demo-workers",
        json!({"spec": {"template": {"spec": {"files": files}}}}),
    )
    .await;
    let steps = [
        (class(json!({"catalogRef": {"name": "mine"}})), "CatalogNotFound", "InstanceCatalog mine"),
        (
            class(json!({"scalableResourceSelector": {"matchLabels": {"no": "such"}}})),
            "BlueprintNotFound",
            "no=such",
        ),
        (class(json!({})), "TemplateNotFound", "AzureMachineTemplate default/demo-workers"),
        (example("cluster", "AzureMachineTemplate"), "SecretNotFound", "Secret default/licence"),
    ];
    for (change, reason, named) in steps {
        rig.apply([change]).await;
        assert!(rig.await_reason(CLASS, "default", "Ready", reason).await.contains(named));
        rig.await_event("web", "FailedScheduling", named).await;
        assert!(rig.log().contains(named) && rig.probe("/readyz").await == "200");
    }
    rig.apply([json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "licence"},
        "stringData": {"a": "hunter2"},
    })])
    .await;
    rig.await_running("web", 1).await;
    let status = &rig.get(CLASS, "default").await["status"];
    assert_eq!(
        [&status["cluster"], &status["blueprints"][0]["name"], &status["zones"][2]],
        ["default/demo", "demo-workers", "westeurope-3"]
    );
    assert!(
        !format!(
            "{}{}{}",
            rig.log(),
            json!(rig.list("Event").await),
            json!(rig.list("NodeClaim").await)
        )
        .contains("hunter2")
    );
}

#[tokio::test]
async fn the_shipped_role_is_enough_and_a_missing_permission_is_named() {
    let mut rig = Rig::prepare(Setup::default()).await;
    let access = documents(&read(project("config/rbac.yaml"))).unwrap();
    let without = |resource: &str, verb: &str| {
        let mut access = access.clone();
        for rule in
            access.iter_mut().filter_map(|object| object.get_mut("rules")?.as_array_mut()).flatten()
        {
            if rule["resources"].as_array().unwrap().contains(&resource.into()) {
                rule["verbs"].as_array_mut().unwrap().retain(|held| held != verb);
            }
        }
        access
    };
    let kubeconfig = rig.as_service_account().await;
    rig.apply(without("azuremachinetemplates", "list")).await;
    rig.apply([class(json!({})), pool("default", json!({})), deployment("web", 1, json!({}))])
        .await;
    rig.run(&[
        &kubeconfig,
        "--disable-leader-election=false",
        "--leader-election-namespace=kube-system",
    ]);
    assert!(
        rig.await_reason(CLASS, "default", "Ready", "Forbidden")
            .await
            .contains("cannot list resource")
    );

    rig.apply(without("kubeadmconfigs", "create")).await;
    rig.await_event("web", "FailedScheduling", "cannot create resource \"kubeadmconfigs\"").await;
    let claim = name(&rig.list("NodeClaim").await[0]);
    assert!(
        rig.await_reason("NodeClaim", &claim, "Launched", "LaunchFailed")
            .await
            .contains("kubeadmconfigs")
    );
    rig.apply(access.clone()).await;
    rig.await_running("web", 1).await;
    let complaints = rig.log().matches("forbidden").count();
    rig.delete("NodeClaim", &claim).await;
    rig.await_gone("NodeClaim", &claim).await;
    rig.scale("web", 0).await;
    rig.await_nothing_left().await;
    assert_eq!(rig.log().matches("forbidden").count(), complaints);
}

#[tokio::test]
async fn nothing_is_launched_or_removed_while_cluster_api_is_unreachable_or_paused() {
    let mut rig = Rig::prepare(Setup { has_two_servers: true, ..Setup::default() }).await;
    let proxy = Proxy::to(&rig.planes[1].url).await;
    let kubeconfig =
        rig.planes[1].kubeconfig_for("proxied", &proxy.url, &rig.planes[1].token).unwrap();
    rig.apply([class(json!({})), pool("default", json!({})), deployment("old", 1, solitary())])
        .await;
    proxy.cut();
    rig.run(&[&format!("--cluster-api-kubeconfig={}", kubeconfig.display())]);
    rig.await_event("old", "FailedScheduling", "management API server is unreachable").await;
    proxy.restore();
    let pod = name(&rig.await_running("old", 1).await[0]);
    let claim = name(&rig.await_ready_claims(1).await[0]);

    proxy.cut();
    rig.await_reason(CLASS, "default", "Ready", "Unreachable").await;
    rig.delete("NodeClaim", &claim).await;
    rig.await_event(&claim, "FailedTermination", "unreachable").await;
    rig.patch("Cluster", "demo", json!({"spec": {"paused": true}})).await;
    proxy.restore();
    rig.apply([deployment("new", 1, solitary())]).await;
    rig.await_event("new", "FailedScheduling", "Cluster default/demo is paused").await;
    rig.await_event(&claim, "FailedTermination", "paused").await;
    assert!(is_running(&rig.get("Pod", &pod).await) && rig.list("Machine").await.len() == 1);

    rig.patch("Cluster", "demo", json!({"spec": {"paused": false}})).await;
    rig.await_gone("NodeClaim", &claim).await;
    rig.await_running("new", 1).await;
    rig.await_running("old", 1).await;
}

#[tokio::test]
async fn machines_that_never_come_or_never_join_are_given_up_until_only_one_is_tried() {
    let cloud = CloudSettings { concurrency: 0, nodes_join: false, ..CloudSettings::default() };
    let mut rig = Rig::prepare(Setup { cloud, ..Setup::default() }).await;
    rig.apply([
        class(json!({"timeouts": {"launch": "5s", "registration": "3s"}})),
        pool("default", json!({})),
        deployment("web", 2, solitary()),
    ])
    .await;
    rig.run(&[]);
    rig.await_event("default-", "StartTimedOut", "no machine came within 5s").await;
    rig.cloud().settings.concurrency = usize::MAX;
    rig.await_event("default-", "StartTimedOut", "not registered within 3s").await;
    rig.await_reason("NodePool", "default", "NodeRegistrationHealthy", "RegistrationFailed").await;
    assert!(
        rig.await_reason(CLASS, "default", "NodesJoin", "LaunchesStopped")
            .await
            .contains("demo-workers")
    );
    rig.await_event("web", "FailedScheduling", "one at a time is tried").await;
    until("a probe to fail", async || {
        let failing =
            rig.get(CLASS, "default").await["status"]["learned"]["failingBlueprints"].take();
        (failing[0]["strikes"] == 1).then_some(())
    })
    .await;
    rig.await_nothing_left().await;

    // The stop outlasts a restart, and ends with a change.
    let started = rig.cloud().started.len();
    rig.run(&[]);
    rig.apply([deployment("late", 1, json!({}))]).await;
    rig.await_event("late", "FailedScheduling", "launches from demo-workers are stopped").await;
    assert_eq!((rig.list("NodeClaim").await.len(), rig.cloud().started.len()), (0, started));
    rig.cloud().settings.nodes_join = true;
    rig.apply([class(json!({}))]).await;
    rig.await_running("web", 2).await;
    rig.await_reason(CLASS, "default", "NodesJoin", "NodesJoin").await;
    rig.await_ready_claims(2).await;
    assert_eq!((rig.list("Machine").await.len(), rig.cloud().running()), (2, 2));
}

#[tokio::test]
async fn only_the_lease_holder_acts_and_it_hands_over_on_shutdown() {
    let mut rig = Rig::prepare(Setup::default()).await;
    rig.apply([class(json!({})), pool("default", json!({}))]).await;
    let first = rig.spawn("first", &["--disable-leader-election=false"]);
    until("a leader", async || first.log().contains("became the leader").then_some(())).await;
    rig.run(&["--disable-leader-election=false"]);
    until("a ready standby", async || (rig.probe("/readyz").await == "200").then_some(())).await;
    rig.apply([deployment("web", 1, solitary())]).await;
    rig.await_running("web", 1).await;
    assert!(!rig.log().contains("did create") && !rig.log().contains("did patch"));
    assert_eq!(
        rig.get("Lease", "default/karpenter-leader-election").await["spec"]["leaseTransitions"],
        0
    );

    terminate(first).await;
    rig.scale("web", 2).await;
    rig.await_running("web", 2).await;
    assert_eq!(rig.cloud().started.len(), 2);
}
