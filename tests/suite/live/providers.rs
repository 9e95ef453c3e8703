//! A cluster that comes from the Go provider: on AWS, sized by annotations, with a bootstrap kind
//! that we do not know.

use karpenter_capi::demo::setup::{self, Contract, is_running, stand_in_crd};
use karpenter_capi_simulator::{CloudSettings, Kinds};
use serde_json::{Value, json};

use super::rig::*;
use crate::{fixtures::Provider, support::items};

fn setup() -> Setup {
    let annotations = json!({
        "capacity.cluster-autoscaler.kubernetes.io/cpu": "4",
        "capacity.cluster-autoscaler.kubernetes.io/memory": "16Gi",
        "capacity.cluster-autoscaler.kubernetes.io/labels": "team=a",
        "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size": "4",
    });
    let provider = Provider {
        config: "Acme/v1",
        spec: json!({"instanceType": "m5.xlarge"}),
        annotations,
        replicas: 2,
        ..Provider::default()
    };
    let mut provider_crds = setup::stand_in_crds(Contract::V1Beta2);
    provider_crds.retain(|crd| crd["spec"]["group"] == "cluster.x-k8s.io");
    for suffix in ["", "Template"] {
        provider_crds.push(stand_in_crd(
            "infrastructure.cluster.x-k8s.io",
            "v1beta2",
            &format!("AWSMachine{suffix}"),
        ));
        provider_crds.push(stand_in_crd(
            "bootstrap.cluster.x-k8s.io",
            "v1",
            &format!("AcmeConfig{suffix}"),
        ));
    }
    let size =
        json!({"name": "m5.xlarge", "capacity": {"cpu": 4, "memory": "15Gi"}, "offerings": []});
    let kinds = Kinds { machine: "AWSMachine", config: "AcmeConfig" };
    let cloud = CloudSettings {
        kinds,
        sizes: vec![serde_json::from_value(size).unwrap()],
        ..CloudSettings::default()
    };
    Setup { provider_crds, cluster: provider.objects(), cloud, ..Setup::default() }
}

/// A NodeClaim, its Node and a MachineSet's Machine, as the Go provider leaves them.
async fn inherit(rig: &Rig, name: &str, annotations: Value) {
    let id = format!("aws:///zone/{name}");
    let finalizers = ["karpenter.sh/termination"];
    let labels = json!({
        "karpenter.sh/nodepool": "default",
        "karpenter.cluster.x-k8s.io/clusterapinodeclass": "default",
        "old": name,
    });
    let class = json!({
        "group": "karpenter.cluster.x-k8s.io",
        "kind": "ClusterAPINodeClass",
        "name": "default",
    });
    let metadata = json!({
        "name": name,
        "labels": labels,
        "annotations": annotations,
        "finalizers": finalizers,
    });
    let spec = json!({"nodeClassRef": class, "requirements": [], "expireAfter": "1s"});
    let claim = rig
        .workload
        .create(&json!({
            "apiVersion": "karpenter.sh/v1",
            "kind": "NodeClaim",
            "metadata": metadata,
            "spec": spec,
        }))
        .await
        .unwrap();
    let holds = |type_| {
        json!({
            "type": type_,
            "status": "True",
            "reason": type_,
            "lastTransitionTime": "2020-01-01T00:00:00Z",
        })
    };
    let status = json!({
        "providerID": id,
        "nodeName": name,
        "conditions": (["Launched", "Registered", "Initialized"].map(holds)),
    });
    rig.workload.patch_status("NodeClaim", name, status).await.unwrap();
    let owner = json!({
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodeClaim",
        "name": name,
        "uid": claim["metadata"]["uid"],
    });
    let node = json!({
        "apiVersion": "v1",
        "kind": "Node",
        "spec": {"providerID": id},
        "metadata": {
            "name": name,
            "labels": labels,
            "finalizers": finalizers,
            "ownerReferences": [owner],
        },
        "status": {
            "capacity": {"cpu": "1", "memory": "1Gi", "pods": "10"},
            "conditions": [holds("Ready")],
        },
    });
    rig.workload.create(&node).await.unwrap();
    let spec = json!({
        "clusterName": "demo",
        "providerID": id,
        "infrastructureRef": {"name": name},
        "bootstrap": {"dataSecretName": name},
    });
    let metadata = json!({
        "name": name,
        "labels": {
            "cluster.x-k8s.io/set-name": "set",
            "node.cluster.x-k8s.io/karpenter-member": "",
        },
    });
    rig.apply([json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2",
        "kind": "Machine",
        "metadata": metadata,
        "spec": spec,
    })])
    .await;
}

#[tokio::test]
async fn the_go_providers_manifests_carry_over_and_its_nodes_are_only_ever_let_go() {
    let mut rig = Rig::prepare(setup()).await;
    inherit(&rig, "busy", json!({"cluster.x-k8s.io/machine": "default/busy"})).await;
    inherit(&rig, "empty", json!({})).await;
    let taints = json!([{"key": "ours", "effect": "PreferNoSchedule"}]);
    rig.apply([
        class(json!({})),
        pool("default", json!({"template": {"spec": {"requirements": [], "taints": taints}}})),
    ])
    .await;
    rig.apply([deployment("old", 1, json!({"spec": {"nodeSelector": {"old": "busy"}}}))]).await;
    rig.run(&[]);
    let old = name(&rig.await_running("old", 1).await[0]);
    rig.await_event("default", "BlueprintWarning", "AcmeConfig").await;

    rig.apply([deployment(
        "web",
        3,
        merged(solitary(), json!({"spec": {"nodeSelector": {"team": "a"}}})),
    )])
    .await;
    rig.await_event("web", "FailedScheduling", "max-size annotation of my-cluster-md-0").await;
    rig.scale("web", 2).await;
    for pod in rig.await_running("web", 2).await {
        let node = pod["spec"]["nodeName"].as_str().unwrap();
        assert!(items(&rig.get("Node", node).await["spec"]["taints"]).contains(&taints[0]));
        assert_eq!(rig.get("AWSMachine", node).await["spec"]["instanceType"], "m5.xlarge");
    }
    rig.scale("web", 0).await;
    until("our own nodes to go", async || (rig.list("NodeClaim").await.len() == 2).then_some(()))
        .await;
    let inherited =
        rig.workload.list("NodeClaim", "karpenter.cluster.x-k8s.io/inherited").await.unwrap();
    assert!(inherited.len() == 2 && !inherited.iter().any(is_deleting));

    // The migration, in either order: the claim is deleted, or its MachineSet shrinks.
    rig.delete("NodeClaim", "busy").await;
    rig.await_gone("NodeClaim", "busy").await;
    rig.delete("Machine", "empty").await;
    rig.await_gone("Node", "empty").await;
    rig.delete("NodeClaim", "empty").await;
    rig.await_gone("NodeClaim", "empty").await;
    let node = rig.get("Node", "busy").await;
    assert_eq!(
        [
            &node["metadata"]["ownerReferences"],
            &node["metadata"]["finalizers"],
            &node["spec"]["taints"]
        ],
        [&Value::Null; 3]
    );
    assert!(
        is_running(&rig.get("Pod", &old).await)
            && !is_deleting(&node)
            && !is_deleting(&rig.get("Machine", "busy").await)
    );
    rig.await_nothing_left().await;
}
