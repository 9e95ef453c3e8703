//! With the real CRDs of Cluster API, CAPZ and Karpenter, and CAPZ's own cluster templates.

use karpenter_capi_simulator::objects::documents;
use serde_json::{Value, json};

use super::rig::*;
use crate::support::{items, project, read, reference_data, run, text};

/// Without a conversion webhook, a CRD can serve only one version faithfully.
fn only(version: &str, mut crd: Value) -> Value {
    let versions = crd["spec"]["versions"].as_array_mut().unwrap();
    if versions.iter().any(|served| served["name"] == version) {
        versions.retain(|served| served["name"] == version);
        versions[0]["storage"] = true.into();
        crd["metadata"]["labels"]
            .as_object_mut()
            .unwrap()
            .retain(|key, _| !key.contains("/v1beta") || key.ends_with(version));
    }
    crd
}

fn setup(reference: &str, version: &str, cluster: Vec<Value>) -> Setup {
    let crds = |folder: &str| crds_in(format!("{reference}/upstream/crds/{folder}"));
    let ours = crds_in(project("crds"))
        .into_iter()
        .filter(|crd| crd["spec"]["group"] == "karpenter.cluster.x-k8s.io");
    let provider_crds = [crds("cluster-api"), crds("cluster-api-provider-azure")]
        .concat()
        .into_iter()
        .map(|crd| only(version, crd));
    Setup {
        own_crds: crds("karpenter").into_iter().chain(ours).collect(),
        provider_crds: provider_crds.collect(),
        cluster,
        ..Setup::default()
    }
}

pub fn capz(reference: &str, flavor: &str) -> (Setup, String) {
    let file = format!("{reference}/upstream/clusters/capz-{flavor}.yaml");
    let mut cluster = documents(&read(&file)).unwrap();
    cluster.retain(|object| object["kind"] != "AzureClusterIdentity" && object["kind"] != "Secret");
    for deployment in cluster.iter_mut().filter(|object| object["kind"] == "MachineDeployment") {
        deployment["spec"]["selector"] = json!({});
    }
    (
        setup(reference, "v1beta1", cluster),
        run(&["init", "-f", &file], "")
            .stdout
            .replace("consolidateAfter: 1m", "consolidateAfter: 0s"),
    )
}

#[tokio::test]
#[ignore = "needs upstream files in KARPENTER_CAPI_REFERENCE"]
async fn capzs_default_cluster_scales_up_and_down() {
    let reference = reference_data();
    let (mut setup, pool) = capz(&reference, "default");
    setup.own_crds.retain(|crd| crd["spec"]["group"] != "karpenter.cluster.x-k8s.io");
    setup
        .own_crds
        .extend(crds_in(format!("{reference}/upstream/crds/karpenter-provider-cluster-api")));
    let mut rig = Rig::prepare(setup).await;
    rig.workload.apply_yaml(&pool).await.unwrap();
    rig.run(&[]);
    rig.scale_up_and_down().await;
    assert!(!rig.log().contains("\"WARN\"") && !rig.log().contains("\"ERROR\""));
    assert!(
        rig.log().matches("did patch the status of ClusterAPINodeClass").count() < 6,
        "a pruned status is written again and again"
    );
}

#[tokio::test]
#[ignore = "needs upstream files in KARPENTER_CAPI_REFERENCE"]
async fn v1beta2_clones_pass_the_real_schemas() {
    let reference = reference_data();
    Rig::start(setup(&reference, "v1beta2", Setup::default().cluster))
        .await
        .scale_up_and_down()
        .await;
}

#[tokio::test]
#[ignore = "needs upstream files in KARPENTER_CAPI_REFERENCE"]
async fn pods_without_requests_get_the_nodes_that_max_pods_demands() {
    let reference = reference_data();
    let (setup, pool) = capz(&reference, "private");
    let mut rig = Rig::prepare(setup).await;
    rig.workload.apply_yaml(&pool).await.unwrap();
    rig.run(&["--batch-max-duration=10s"]);
    let selector = json!({"kubernetes.io/arch": "amd64", "kubernetes.io/os": "linux"});
    rig.apply([deployment(
        "web",
        500,
        json!({
            "spec": {
                "nodeSelector": selector,
                "containers": [{"name": "c", "image": "example.com/c"}],
            },
        }),
    )])
    .await;
    rig.await_running("web", 500).await;
    assert!(
        rig.await_ready_claims(5)
            .await
            .iter()
            .all(|claim| claim["status"]["capacity"]["cpu"] == "2")
    );
}

#[tokio::test]
#[ignore = "needs upstream files in KARPENTER_CAPI_REFERENCE"]
async fn a_gpu_pod_gets_the_cheapest_whole_card_in_the_templates_subnet() {
    let reference = reference_data();
    let (mut setup, general) = capz(&reference, "custom-vnet");
    for object in &mut setup.cluster {
        if let Some(subnets) =
            object.pointer_mut("/spec/networkSpec/subnets").and_then(Value::as_array_mut)
        {
            subnets.push(json!({"name": "gpu-subnet", "role": "node"}));
        } else if object["kind"] == "AzureMachineTemplate" {
            object["spec"]["template"]["spec"]["networkInterfaces"] =
                json!([{"subnetName": "gpu-subnet"}]);
        }
    }
    let mut rig = Rig::prepare(setup).await;
    rig.workload.apply_yaml(&general).await.unwrap();
    rig.run(&[]);
    let taints = json!([
        {"key": "sku", "value": "gpu", "effect": "NoSchedule"},
        {"key": "pool-type", "value": "t4", "effect": "NoSchedule"},
    ]);
    let container = json!({
        "name": "c",
        "image": "example.com/c",
        "resources": {"limits": {"nvidia.com/gpu": 1}},
    });
    rig.apply([deployment(
        "train",
        1,
        json!({"spec": {"tolerations": taints, "containers": [container]}}),
    )])
    .await;
    rig.await_event("train", "FailedScheduling", "nvidia.com/gpu").await;

    let requirements =
        json!([{"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["on-demand"]}]);
    rig.apply([pool(
        "gpu",
        json!({"template": {"spec": {"taints": taints, "requirements": requirements}}}),
    )])
    .await;
    let node = text(&rig.await_running("train", 1).await[0]["spec"]["nodeName"]).to_string();
    let spec = &rig.get("AzureMachine", &node).await["spec"];
    assert_eq!(
        [&spec["vmSize"], &spec["networkInterfaces"][0]["subnetName"]],
        ["Standard_NC4as_T4_v3", "gpu-subnet"]
    );
    assert_eq!(items(&rig.get("Node", &node).await["spec"]["taints"]), items(&taints));
}
