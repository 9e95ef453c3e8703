//! From pending pods to running ones.

use std::{collections::BTreeSet, time::Duration};

use karpenter_capi::demo::setup::{Contract, stand_in_crds};
use karpenter_capi_simulator::{CloudSettings, objects::documents};
use serde_json::{Value, json};

use super::rig::*;
use crate::support::{items, project, read, text};

#[tokio::test]
async fn a_self_managed_cluster_scales_up_and_down() {
    let rig = Rig::start(Setup::default()).await;
    until("readiness", async || (rig.probe("/readyz").await == "200").then_some(())).await;
    rig.scale_up_and_down().await;
    rig.await_event("web-", "Nominated", "nodeclaim/default-").await;
    let status = until("an empty pool", async || {
        Some(rig.get("NodePool", "default").await).filter(|pool| pool["status"]["nodes"] == 0)
    })
    .await;
    assert_eq!(
        (
            &status["status"]["resources"]["cpu"],
            &condition(&status, "NodeRegistrationHealthy")["status"]
        ),
        (&json!("0"), &json!("True"))
    );
    assert!(!rig.log().contains("\"WARN\"") && !rig.log().contains("\"ERROR\""));
}

#[tokio::test]
async fn a_v1beta1_cluster_on_another_server_scales_up_and_down() {
    let old = read(project("examples/cluster.yaml"))
        .replace("v1beta2", "v1beta1")
        .replace("apiGroup", "apiVersion")
        .replace("k8s.io\n", "k8s.io/v1beta1\n");
    let cluster = documents(&old.replace(
        "- name: cloud-provider\n              value: external",
        "cloud-provider: external",
    ))
    .unwrap();
    let mut rig = Rig::prepare(Setup {
        has_two_servers: true,
        provider_crds: stand_in_crds(Contract::V1Beta1),
        cluster,
        ..Setup::default()
    })
    .await;
    rig.apply([class(json!({})), pool("default", json!({}))]).await;
    let plane = &rig.planes[1];
    let flags = [
        ("url", &plane.url),
        ("token", &plane.token),
        ("certificate-authority-data", &plane.certificate_authority),
    ];
    let flags = flags.map(|(flag, value)| format!("--cluster-api-{flag}={value}"));
    rig.run(&flags.each_ref().map(String::as_str));
    rig.scale_up_and_down().await;
    assert!(!rig.log().contains(&rig.planes[1].token));
}

#[tokio::test]
async fn templates_labels_taints_and_kubelet_settings_reach_the_node() {
    let mut rig = Rig::prepare(Setup::default()).await;
    let registration = json!({
        "kubeletExtraArgs": [{"name": "node-labels", "value": "own=template"}],
        "taints": [{"key": "own", "effect": "NoSchedule"}],
    });
    let config = json!({
        "metadata": {"name": "direct"},
        "spec": {"template": {"spec": {"joinConfiguration": {"nodeRegistration": registration}}}},
    });
    let references = json!({
        "infrastructureTemplateRef": {"kind": "AzureMachineTemplate", "name": "demo-workers"},
        "bootstrapTemplateRef": {"kind": "KubeadmConfigTemplate", "name": "direct"},
        "version": "1.34.2",
        "kubelet": {"maxPods": 4},
    });
    let template = json!({
        "metadata": {"labels": {"node-role.kubernetes.io/batch": ""}},
        "spec": {"startupTaints": [{"key": "warming", "effect": "NoSchedule"}]},
    });
    let wishes = json!({
        "spec": {
            "nodeSelector": {"own": "template", "node-role.kubernetes.io/batch": ""},
            "tolerations": [{"key": "own"}],
        },
    });
    let config = merged(example("cluster", "KubeadmConfigTemplate"), config);
    rig.apply([
        config,
        class(references),
        pool("default", json!({"template": template})),
        deployment("web", 6, wishes),
    ])
    .await;
    rig.delete("Secret", "demo-workers-azure-json").await;
    rig.run(&[]);

    let claims = until("two claims", async || {
        Some(rig.list("NodeClaim").await).filter(|claims| claims.len() == 2)
    })
    .await;
    for claim in &claims {
        rig.await_reason("NodeClaim", &name(claim), "Initialized", "StartupTaintsExist").await;
        let node =
            text(&rig.get("NodeClaim", &name(claim)).await["status"]["nodeName"]).to_string();
        let secret =
            &rig.get("KubeadmConfig", &node).await["spec"]["files"][0]["contentFrom"]["secret"];
        assert_eq!(
            *secret,
            json!({"name": format!("{node}-azure-json"), "key": "worker-node-azure.json"})
        );
        assert_eq!(rig.get("Machine", &node).await["spec"]["version"], "v1.34.2");
        assert_eq!(rig.get("Node", &node).await["status"]["allocatable"]["pods"], "4");
        rig.patch(
            "Node",
            &node,
            json!({"spec": {"taints": [{"key": "own", "effect": "NoSchedule"}]}}),
        )
        .await;
    }
    rig.await_running("web", 6).await;
    rig.await_ready_claims(2).await;
    rig.apply([deployment("intolerant", 1, json!({}))]).await;
    rig.await_event("intolerant", "FailedScheduling", "does not tolerate the taint own:NoSchedule")
        .await;
}

#[tokio::test]
async fn time_in_a_moving_queue_is_no_timeout() {
    const NODES: usize = 26;
    let boot_time = Duration::from_secs(2)..Duration::from_secs(6);
    let cloud = CloudSettings {
        concurrency: 2,
        boot_time,
        node_lead: Duration::from_millis(1500),
        ..CloudSettings::default()
    };
    let mut rig = Rig::prepare(Setup { cloud, ..Setup::default() }).await;
    rig.apply([
        class(json!({"timeouts": {"launch": "20s"}})),
        pool("default", json!({})),
        deployment("web", NODES as u32, solitary()),
    ])
    .await;
    rig.await_unschedulable("web", NODES).await;
    rig.run(&[]);
    until("every VM", async || (rig.cloud().started.len() >= NODES).then_some(())).await;
    rig.await_running("web", NODES).await;
    let claims = rig.await_ready_claims(NODES).await;
    let started = rig.cloud().started.clone();
    assert_eq!(
        (
            started.len(),
            started.iter().collect::<BTreeSet<_>>().len(),
            rig.list("Machine").await.len()
        ),
        (NODES, NODES, NODES)
    );
    assert!(!rig.log().contains("deleting the claim"));
    let waited = |claim: &Value| {
        let [created, launched] = [
            &claim["metadata"]["creationTimestamp"],
            &condition(claim, "Launched")["lastTransitionTime"],
        ];
        text(launched)
            .parse::<jiff::Timestamp>()
            .unwrap()
            .duration_since(text(created).parse().unwrap())
            .as_secs()
    };
    assert!(claims.iter().map(waited).max() > Some(40), "the queue never outlasted the timeout");
}

async fn a_claim_that_a_user_writes_gets_the_cheapest_size_that_meets_it(rig: &Rig) {
    let spec = json!({
        "nodeClassRef": {
            "group": "karpenter.cluster.x-k8s.io",
            "kind": "ClusterAPINodeClass",
            "name": "default",
        },
        "requirements": [
            {"key": "topology.kubernetes.io/zone", "operator": "In", "values": ["westeurope-3"]},
        ],
        "resources": {"requests": {"cpu": "7"}},
    });
    rig.apply([json!({
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodeClaim",
        "metadata": {"name": "mine"},
        "spec": spec,
    })])
    .await;
    let claim = rig.await_ready_claims(1).await.remove(0);
    assert_eq!(
        [
            &claim["status"]["capacity"]["cpu"],
            &claim["metadata"]["labels"]["topology.kubernetes.io/zone"]
        ],
        ["8", "westeurope-3"]
    );
    rig.delete("NodeClaim", "mine").await;
    rig.await_nothing_left().await;
}

async fn limits_hold_across_rounds_and_other_providers_pools_are_left_alone(rig: &Rig) {
    let foreign = pool(
        "foreign",
        json!({
            "weight": 99,
            "template": {
                "spec": {"nodeClassRef": {"group": "karpenter.azure.com", "kind": "AKSNodeClass"}},
            },
        }),
    );
    let untouched = rig.workload.apply(&foreign).await.unwrap();
    rig.apply([pool("default", json!({"limits": {"nodes": 3}})), deployment("web", 2, solitary())])
        .await;
    rig.await_running("web", 2).await;
    rig.scale("web", 6).await;
    let message = rig
        .await_event(
            "web",
            "FailedScheduling",
            "NodePool default: another node would exceed its limit on nodes",
        )
        .await;
    assert!(
        message.contains("NodePool foreign: its AKSNodeClass belongs to another provider"),
        "{message}"
    );
    let claims = rig.await_ready_claims(3).await;
    assert!(
        items(&claims[0]["spec"]["requirements"])
            .iter()
            .any(|it| it["key"] == "node.kubernetes.io/instance-type"
                && items(&it["values"]).len() > 100)
    );
    assert_eq!(rig.get("NodePool", "foreign").await, untouched);
}

#[tokio::test]
async fn claims_come_from_users_and_from_our_own_pools_within_their_limits() {
    let rig = Rig::without_pools().await;
    a_claim_that_a_user_writes_gets_the_cheapest_size_that_meets_it(&rig).await;
    limits_hold_across_rounds_and_other_providers_pools_are_left_alone(&rig).await;
}
