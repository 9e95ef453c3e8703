//! What a fleet's workload cluster cannot do, even with CRDs that check nothing. `fleet.rs` runs
//! these.

use serde_json::{Value, json};

use super::rig::*;
use crate::support::{merged, text};

const CLASS: &str = "ClusterAPINodeClass";

fn ours(name: &str) -> String {
    format!("karpenter.cluster.x-k8s.io/{name}")
}

fn claim(name: &str, more: Value) -> Value {
    let class = json!({"group": "karpenter.cluster.x-k8s.io", "kind": CLASS, "name": "default"});
    let spec = json!({"nodeClassRef": class, "requirements": []});
    merged(
        json!({
            "apiVersion": "karpenter.sh/v1",
            "kind": "NodeClaim",
            "metadata": {"name": name},
            "spec": spec,
        }),
        more,
    )
}

async fn templates_are_only_lent(rig: &Rig) {
    let named = |name: &str, spec| merged(class(spec), json!({"metadata": {"name": name}}));
    let using = |template: &str| {
        json!({
            "infrastructureTemplateRef": {"kind": "AzureMachineTemplate", "name": template},
            "bootstrapTemplateRef": {"kind": "KubeadmConfigTemplate", "name": "beta-workers"},
            "version": "v1.34.3",
        })
    };
    rig.apply([named("theirs", using("alpha-workers")), named("none", using("no-such"))]).await;
    let refusal = async |class| rig.await_reason(CLASS, class, "Ready", "TemplateNotAllowed").await;
    assert_eq!(refusal("theirs").await.replace("alpha-workers", "no-such"), refusal("none").await);
    rig.patch(
        "AzureMachineTemplate",
        "alpha-workers",
        json!({"metadata": {"labels": {ours("cluster"): "beta"}}}),
    )
    .await;
    rig.await_reason(CLASS, "theirs", "Ready", "Ready").await;

    let commands = json!({
        "kind": "KubeadmConfig",
        "labels": {"field": "preKubeadmCommands", "form": "Strings"},
    });
    let powers = [
        ("bootstrapProfile", commands),
        ("infrastructureProfile", json!({"kind": "AzureMachine", "sizeField": "identity"})),
        (
            "capacityReservations",
            json!([{"id": "theirs", "instanceType": "Standard_D4s_v5", "count": 1}]),
        ),
        ("images", json!([{"architecture": "amd64", "image": {"id": "theirs"}}])),
    ];
    for (field, value) in powers {
        rig.apply([named(&field.to_lowercase(), json!({field: value}))]).await;
        assert!(
            rig.await_reason(CLASS, &field.to_lowercase(), "Ready", "NotAllowed")
                .await
                .contains(field)
        );
    }
    rig.patch(
        "Cluster",
        "beta",
        json!({"metadata": {"annotations": {ours("allow"): "catalogRef, images"}}}),
    )
    .await;
    rig.await_reason(CLASS, "images", "Ready", "Ready").await;
    rig.apply([named("version", json!({"version": "v1.34.3\nruncmd: [id]"}))]).await;
    assert!(
        rig.await_reason(CLASS, "version", "Ready", "InvalidSpec").await.contains("spec.version")
    );
}

/// A claim that says that a Machine and its Node are its own, and is then deleted.
async fn lay_claim(rig: &Rig, claim_name: &str, machine: &str, provider_id: &str) {
    let annotations = json!({
        ours("machine"): machine,
        ours("infrastructure-kind"): "AzureMachine.infrastructure.cluster.x-k8s.io",
    });
    rig.apply([claim(
        claim_name,
        json!({"metadata": {"annotations": annotations, "finalizers": ["example.com/hold"]}}),
    )])
    .await;
    let launched =
        json!({"providerID": provider_id, "conditions": [{"type": "Launched", "status": "True"}]});
    rig.workload.patch_status("NodeClaim", claim_name, launched).await.unwrap();
    until("the claim to be let go", async || {
        let claim = rig.get("NodeClaim", claim_name).await;
        (is_deleting(&claim) && claim["metadata"]["finalizers"] == json!(["example.com/hold"]))
            .then_some(())
    })
    .await;
    rig.patch("NodeClaim", claim_name, json!({"metadata": {"finalizers": null}})).await;
}

/// `rig` is the cluster `beta`, and `other` is `alpha`, in the same namespace.
pub async fn stay_apart(rig: &Rig, other: &Rig) {
    templates_are_only_lent(rig).await;

    let victim = other.await_ready_claims(1).await.remove(0);
    let machine = text(&victim["status"]["nodeName"]);
    let id = text(&victim["status"]["providerID"]);
    lay_claim(rig, &name(&victim), machine, id).await;
    let labels = json!({
        "cluster.x-k8s.io/cluster-name": "beta",
        "cluster.x-k8s.io/control-plane": "",
        ours("nodeclaim"): "head",
        ours("nodeclaim-uid"): "0",
    });
    let metadata = json!({"name": "head", "labels": labels});
    let spec = json!({"clusterName": "beta", "providerID": "azure:///head"});
    rig.apply([json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2",
        "kind": "Machine",
        "metadata": metadata,
        "spec": spec,
    })])
    .await;
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    rig.workload
        .create(&json!({
            "kind": "Node",
            "metadata": {"name": "head"},
            "spec": {"providerID": "azure:///head"},
            "status": status,
        }))
        .await
        .unwrap();
    lay_claim(rig, "head", "head", "azure:///head").await;
    for object in [
        rig.get("Machine", machine).await,
        rig.get("Machine", "head").await,
        rig.get("Node", "head").await,
    ] {
        assert!(
            object.is_object()
                && !is_deleting(&object)
                && !object.to_string().contains("karpenter.sh/termination"),
            "{object}"
        );
    }

    let taint = json!({"key": "a", "value": "b --root-dir=/ $(id)", "effect": "NoSchedule"});
    rig.apply([
        claim("shell", json!({"spec": {"taints": [taint]}})),
        claim("garbled", json!({"spec": {"taints": 7}})),
    ])
    .await;
    assert!(
        rig.await_reason("NodeClaim", "shell", "Launched", "InvalidNodeClaim")
            .await
            .contains("spec.taints[0]")
    );
    rig.await_event("garbled", "Unreadable", "spec.taints").await;
    rig.apply([deployment("later", 1, solitary())]).await;
    rig.await_running("later", 1).await;
    assert!(!json!(rig.list("KubeadmConfig").await).to_string().contains("$(id)"));
}

/// `rig` is the cluster `alpha`, with one node for one replica of `web`.
pub async fn keep_within_caps(rig: &Rig) {
    let cap = async |nodes: Value, cpus: Value| {
        let annotations = json!({ours("max-nodes"): nodes, ours("max-cpus"): cpus});
        rig.patch("Cluster", "alpha", json!({"metadata": {"annotations": annotations}})).await;
    };
    cap("many".into(), Value::Null).await;
    assert!(rig.await_reason(CLASS, "default", "Ready", "InvalidCap").await.contains("max-nodes"));
    cap("2".into(), Value::Null).await;
    rig.scale("web", 4).await;
    rig.await_event("web", "FailedScheduling", "the 2 nodes that the Cluster's annotation").await;
    let model = rig.await_ready_claims(2).await.remove(0);
    // One that names its size passes the planner by.
    rig.apply([claim("extra", json!({"metadata": {"labels": model["metadata"]["labels"]}}))]).await;
    rig.await_reason("NodeClaim", "extra", "Launched", "CapReached").await;
    rig.delete("NodeClaim", "extra").await;
    rig.await_gone("NodeClaim", "extra").await;
    cap(Value::Null, "7".into()).await;
    rig.await_event("web", "FailedScheduling", "the 7 vCPUs").await;
    rig.await_ready_claims(3).await;
    assert_eq!(rig.cloud().started.len(), 3);
    rig.scale("web", 3).await;
}
