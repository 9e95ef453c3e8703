//! Drift, upgrades and expiry.

use std::time::Duration;

use karpenter_capi_simulator::objects::has_condition;
use serde_json::{Value, json};

use super::{lanes::*, rig::*};
use crate::support::{items, run, text};

const LINEAGE: &str = "karpenter.cluster.x-k8s.io/lineage";

fn templated(spec: Value) -> Value {
    json!({"spec": {"template": {"spec": spec}}})
}

fn budget(nodes: &str) -> Value {
    json!({"disruption": {"consolidateAfter": "Never", "budgets": [{"nodes": nodes}]}})
}

fn machine_template(name: &str, spec: Value) -> Value {
    merged(
        example("cluster", "AzureMachineTemplate"),
        merged(templated(spec), json!({"metadata": {"name": name}})),
    )
}

/// Changes the template as a ClusterClass does: a new template, a new reference, and the old
/// template deleted.
async fn rotate(rig: &Rig, old: &str, new: &str, spec: Value) {
    rig.apply([machine_template(new, spec)]).await;
    rig.patch(
        "MachineDeployment",
        "demo-workers",
        templated(json!({"infrastructureRef": {"name": new}})),
    )
    .await;
    rig.delete("AzureMachineTemplate", old).await;
}

async fn await_current(lane: &Lane<'_>, is_recorded: impl Fn(&Value) -> bool) {
    let is_current = |claim: &Value| {
        !has_condition(claim, "Drifted") && is_recorded(&claim["metadata"]["annotations"])
    };
    until("the claims to be current", async || {
        lane.claims().await.iter().all(is_current).then_some(())
    })
    .await;
}

#[tokio::test]
async fn drift_is_named_by_content_and_rolled_out_within_the_budget_across_a_restart() {
    let mut rig = Rig::without_pools().await;
    let lane = Lane::open(&rig, "web", budget("0"), 2, solitary()).await;
    let old = lane.settled(2).await;
    let claim = name(&old[0]);
    let recorded = old[0]["metadata"]["annotations"][LINEAGE].clone();

    // Remove the records that the first release did not store.
    let unrecorded = json!({LINEAGE: null, "karpenter.cluster.x-k8s.io/nodepool-fields": null});
    rig.patch("NodeClaim", &claim, json!({"metadata": {"annotations": unrecorded}})).await;
    await_current(&lane, |annotations| annotations[LINEAGE] == recorded).await;
    rotate(&rig, "demo-workers", "renamed", json!({"vmSize": "Standard_D8s_v5"})).await;
    await_current(&lane, |annotations| annotations[LINEAGE] != recorded).await;

    let commands = |commands| templated(json!({"preKubeadmCommands": commands}));
    let changes = [
        (
            "NodePool",
            "web",
            json!({"spec": {"template": {"metadata": {"labels": {"team": "a"}}}}}),
            json!({"spec": {"template": {"metadata": null}}}),
            "NodePoolDrifted",
            "metadata.labels.team changed from unset to \"a\"",
        ),
        (
            "ClusterAPINodeClass",
            "default",
            json!({"spec": {"kubelet": {"maxPods": 50}}}),
            json!({"spec": {"kubelet": null}}),
            "NodeClassDrifted",
            "spec.kubelet.maxPods changed from unset to \"50\"",
        ),
        (
            "KubeadmConfigTemplate",
            "demo-workers",
            commands(json!(["login hunter2"])),
            commands(json!(null)),
            "TemplateDrifted",
            "preKubeadmCommands changed from unset to a withheld value",
        ),
    ];
    for (kind, object, change, undo, reason, part) in changes {
        rig.patch(kind, object, change).await;
        let message = rig.await_reason("NodeClaim", &claim, "Drifted", reason).await;
        assert!(message.contains(part), "{message}");
        assert!(
            !json!([rig.list("NodeClaim").await, rig.list("Event").await])
                .to_string()
                .contains("hunter2")
                && !rig.log().contains("hunter2")
        );
        rig.patch(kind, object, undo).await;
        await_current(&lane, |_| true).await;
    }

    let larger = json!({"osDisk": {"diskSizeGB": 128}});
    lane.edit_pool(budget("1")).await;
    let kubeconfig = format!("--kubeconfig={}", rig.planes[0].kubeconfig().display());
    let preview = |spec| {
        run(
            &["plan", "--live", &kubeconfig, "-f", "-", "-o", "json"],
            machine_template("renamed", spec).to_string(),
        )
        .json()["changes"]
            .take()
    };
    let idle = preview(json!({}));
    let proposed = preview(larger.clone());
    assert_eq!(
        [&idle["drifted"], &idle["moves"], &proposed["drifted"], &proposed["moves"]]
            .map(|it| items(it).len()),
        [0, 0, 2, 2],
        "{proposed:#}"
    );
    let stray = merged(
        machine_template("renamed", larger.clone()),
        json!({"metadata": {"namespace": "other"}}),
    );
    run(&["plan", "--live", &kubeconfig, "-f", "-"], stray.to_string())
        .assert_exits(0, &["AzureMachineTemplate/renamed is ignored"]);
    assert_eq!(proposed["pricePerHourBefore"], idle["pricePerHourBefore"], "{proposed:#}");
    let [before, after] =
        ["Before", "After"].map(|it| proposed[format!("pricePerHour{it}")].as_f64());
    assert!(after > before, "larger disks cost more: {proposed:#}");

    rig.cloud().settings.boot_time = Duration::from_secs(4)..Duration::from_secs(5);
    rotate(&rig, "renamed", "larger", larger).await;
    let message = rig.await_reason("NodeClaim", &claim, "Drifted", "TemplateDrifted").await;
    assert_eq!(
        message,
        "AzureMachineTemplate/larger: spec.template.spec.osDisk.diskSizeGB changed from \"64\" to \
         \"128\""
    );
    until("a replacement to boot", async || (rig.cloud().started.len() == 3).then_some(())).await;
    rig.run(&[]);
    let lane = Lane { rig: &rig, name: "web" };
    let (new, _) = tokio::join!(
        lane.await_replaced_first(2, &old),
        lane.await_claims(2, &old, |claims| {
            assert!(
                claims
                    .iter()
                    .filter(|it| has_condition(it, "DisruptionReason")
                        && !has_condition(it, "InstanceTerminating"))
                    .count()
                    <= 1
            );
        })
    );
    assert!(rig.log().contains("resuming a move") && rig.cloud().started.len() == 4);
    assert_eq!(
        rig.get("AzureMachine", &node_of(&new[0])).await["spec"]["osDisk"]["diskSizeGB"],
        128
    );
}

#[tokio::test]
async fn nodes_follow_an_upgrade_once_the_control_plane_has_and_stop_if_they_cannot_join() {
    let rig = Rig::without_pools().await;
    let plane = json!({
        "apiVersion": "controlplane.cluster.x-k8s.io/v1beta2",
        "kind": "KubeadmControlPlane",
        "metadata": {"name": "plane"},
        "spec": {"version": "v1.34.3"},
    });
    rig.apply([plane, class(json!({"timeouts": {"registration": "3s"}}))]).await;
    let reach = async |version| {
        rig.management
            .patch_status("KubeadmControlPlane", "plane", json!({"version": version}))
            .await
            .unwrap()
    };
    reach("v1.34.3").await;
    let reference = json!({
        "apiGroup": "controlplane.cluster.x-k8s.io",
        "kind": "KubeadmControlPlane",
        "name": "plane",
    });
    rig.patch("Cluster", "demo", json!({"spec": {"controlPlaneRef": reference}})).await;
    let lane = Lane::open(&rig, "web", budget("1"), 2, solitary()).await;
    let old = lane.settled(2).await;

    rig.patch("MachineDeployment", "demo-workers", templated(json!({"version": "v1.35.0"}))).await;
    assert!(
        rig.await_reason("ClusterAPINodeClass", "default", "Ready", "VersionSkew")
            .await
            .contains("newer than")
    );
    rig.patch("KubeadmControlPlane", "plane", json!({"spec": {"version": "v1.35.0"}})).await;
    rig.await_reason("ClusterAPINodeClass", "default", "Ready", "ControlPlaneUpgrading").await;
    rig.apply([deployment("held", 1, solitary())]).await;
    rig.await_event("held", "FailedScheduling", "upgrading from v1.34.3 to v1.35.0").await;
    rig.delete("Deployment", "held").await;
    rig.await_running("held", 0).await;
    assert!(
        !lane.claims().await.iter().any(|claim| has_condition(claim, "Drifted"))
            && rig.cloud().started.len() == 2
    );

    rig.cloud().settings.nodes_join = false;
    reach("v1.35.0").await;
    let message =
        rig.await_reason("NodeClaim", &name(&old[0]), "Drifted", "KubernetesVersionDrifted").await;
    assert_eq!(message, "The Kubernetes version changed from \"v1.34.3\" to \"v1.35.0\"");
    assert!(
        rig.await_reason("NodePool", "web", "RolloutHealthy", "ReplacementFailed")
            .await
            .contains("not registered within 3s")
    );
    assert_eq!(
        lane.settled(2).await.iter().map(name).collect::<Vec<_>>(),
        old.iter().map(name).collect::<Vec<_>>()
    );
    assert_eq!(rig.cloud().started.len(), 3, "the rollout went on");

    rig.cloud().settings.nodes_join = true;
    rig.patch(
        "KubeadmConfigTemplate",
        "demo-workers",
        templated(json!({"preKubeadmCommands": ["fixed"]})),
    )
    .await;
    let new = lane.await_replaced_first(2, &old).await;
    assert_eq!(rig.get("Machine", &node_of(&new[0])).await["spec"]["version"], "v1.35.0");
    assert!(condition(&rig.get("NodePool", "web").await, "RolloutHealthy").is_null());
}

async fn a_batch_expires_one_node_at_a_time(rig: &Rig) {
    let spec = merged(budget("1"), json!({"template": {"spec": {"expireAfter": "25s"}}}));
    let lane = Lane::open(rig, "aging", spec, 2, solitary()).await;
    let old = lane.settled(2).await;
    watch_until("both nodes to be replaced", async || {
        let claims = lane.claims().await;
        assert!(
            claims.iter().filter(|it| has_condition(it, "Ready") && !is_deleting(it)).count() >= 2,
            "a node went before its replacement came"
        );
        assert!(
            claims
                .iter()
                .filter(|it| is_deleting(it) && !has_condition(it, "InstanceTerminating"))
                .count()
                <= 1
        );
        claims.iter().all(|it| old.iter().all(|old| name(old) != name(it))).then_some(())
    })
    .await;
    rig.await_event(&node_of(&old[0]), "DisruptionTerminating", "Expired").await;
}

async fn a_static_pool_scales_and_drifts_one_for_one(rig: &Rig) {
    let lane = Lane { rig, name: "fixed" };
    rig.apply([pool(
        "fixed",
        json!({
            "replicas": 0,
            "limits": {"cpu": null, "nodes": 3},
            "template": {"spec": {"taints": [{"key": "fixed", "effect": "NoSchedule"}]}},
        }),
    )])
    .await;
    let path = format!("{}/scale", rig.workload.path("NodePool", "fixed").await.unwrap());
    let scale = async |replicas| {
        rig.workload
            .send(http::Method::PATCH, &path, &json!({"spec": {"replicas": replicas}}))
            .await
            .unwrap()
    };
    scale(4).await;
    let zones = lane
        .settled(3)
        .await
        .into_iter()
        .map(|it| text(&it["metadata"]["labels"]["topology.kubernetes.io/zone"]).to_string());
    assert_eq!(zones.collect::<std::collections::BTreeSet<_>>().len(), 3);
    rig.await_event("fixed", "FailedScaling", "spec.limits.nodes").await;
    scale(2).await;
    let old = lane.settled(2).await;
    lane.edit_pool(json!({"template": {"metadata": {"labels": {"team": "a"}}}})).await;
    let within_limit = lane.await_claims(2, &old, |claims| assert!(claims.len() <= 3));
    let (new, _) = tokio::join!(lane.await_replaced_first(2, &old), within_limit);
    rig.delete("NodeClaim", &name(&new[0])).await;
    lane.await_claims(2, &new[..1], |_| {}).await;
}

async fn a_buffer_gets_room_keeps_it_and_gives_it_back(rig: &Rig) {
    let lane =
        Lane::open(rig, "spare", sized(&["Standard_D2s_v5"], "on-demand"), 4, json!({})).await;
    let spec = json!({
        "scalableRef": {"apiGroup": "apps", "kind": "Deployment", "name": "missing"},
        "percentage": 100,
    });
    rig.apply([json!({
        "apiVersion": "autoscaling.x-k8s.io/v1beta1",
        "kind": "CapacityBuffer",
        "metadata": {"name": "spare"},
        "spec": spec,
    })])
    .await;
    rig.await_reason("CapacityBuffer", "spare", "ReadyForProvisioning", "ScalableRefNotFound")
        .await;
    rig.patch("CapacityBuffer", "spare", json!({"spec": {"scalableRef": {"name": "spare"}}})).await;
    rig.await_reason("CapacityBuffer", "spare", "Provisioning", "FitsExistingCapacity").await;
    assert_eq!(
        (
            lane.settled(2).await.len(),
            &rig.get("CapacityBuffer", "spare").await["status"]["replicas"]
        ),
        (2, &json!(4))
    );
    rig.await_event("demo-spare", "Unconsolidatable", "CapacityBuffer").await;
    rig.delete("CapacityBuffer", "spare").await;
    lane.settled(1).await;
}

#[tokio::test]
async fn expiry_static_pools_and_buffers_work_with_the_shipped_role() {
    let mut rig = Rig::without_pools().await;
    let kubeconfig = rig.as_service_account().await;
    rig.run(&[&kubeconfig]);
    tokio::join!(
        a_batch_expires_one_node_at_a_time(&rig),
        a_static_pool_scales_and_drifts_one_for_one(&rig),
        a_buffer_gets_room_keeps_it_and_gives_it_back(&rig),
    );
    assert!(!rig.log().contains("forbidden"));
}
