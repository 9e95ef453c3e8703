//! Setting up what a real management and workload cluster would already have.

use anyhow::{Context, Result};
use karpenter_capi_core::{
    api::kind::Kind,
    capi::inventory::text,
    model::{keys, price::Price},
};
use karpenter_capi_simulator::{Kinds, objects::name};
use serde_json::{Value, json};

use super::{admin::Admin, plane::ControlPlane};

#[derive(Clone, Copy, PartialEq)]
pub enum Contract {
    V1Beta1,
    V1Beta2,
}

pub fn own_crds() -> Vec<Value> {
    karpenter_capi_core::api::crds().iter().map(|crd| json!(crd)).collect()
}

/// CRDs with the names, versions and contract labels of Cluster API's and CAPZ's, and no schema.
pub fn stand_in_crds(contract: Contract) -> Vec<Value> {
    let core = if contract == Contract::V1Beta1 { "v1beta1" } else { "v1beta2" };
    let groups = [
        ("cluster.x-k8s.io", core, &["Cluster", "Machine", "MachineSet", "MachineDeployment"][..]),
        ("bootstrap.cluster.x-k8s.io", core, &["KubeadmConfig", "KubeadmConfigTemplate"]),
        ("controlplane.cluster.x-k8s.io", core, &["KubeadmControlPlane"]),
        (
            "infrastructure.cluster.x-k8s.io",
            "v1beta1",
            &["AzureCluster", "AzureMachine", "AzureMachineTemplate"],
        ),
    ];
    groups
        .iter()
        .flat_map(|(group, version, kinds)| {
            kinds.iter().map(|kind| stand_in_crd(group, version, kind))
        })
        .collect()
}

/// The same for ProvisioningRequest and scheduler-plugins' PodGroup.
pub fn gang_crds() -> Vec<Value> {
    let kinds = [Kind::ProvisioningRequest, Kind::PodGroup];
    kinds.map(|kind| stand_in_crd(kind.group(), kind.version(), kind.name())).into()
}

pub fn stand_in_crd(group: &str, version: &str, kind: &str) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({
        "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
    });
    // Providers are still on the older contract, whatever their own version.
    let contract = if group.starts_with("infrastructure.") { "v1beta1" } else { version };
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": format!("{plural}.{group}"),
            "labels": {format!("cluster.x-k8s.io/{contract}"): version},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{
                "name": version,
                "served": true,
                "storage": true,
                "schema": schema,
                "subresources": {"status": {}},
            }],
        },
    })
}

/// A control plane that manages itself, with every CRD and the Cluster of `examples/cluster.yaml`.
pub async fn example_cluster() -> Result<ControlPlane> {
    set_up_example(ControlPlane::start().await?).await
}

pub async fn set_up_example(mut plane: ControlPlane) -> Result<ControlPlane> {
    let admin = plane.admin.clone();
    admin
        .install_crds(&[own_crds(), gang_crds(), stand_in_crds(Contract::V1Beta2)].concat())
        .await?;
    plane.start_controllers().await?;
    plane.start_scheduler().await?;
    admin.apply_yaml(include_str!("../../examples/cluster.yaml")).await?;
    bring_up(&admin, &admin, "demo").await?;
    Ok(plane)
}

/// Does for a Cluster what Cluster API and CAPZ do once its control plane is up.
pub async fn bring_up(management: &Admin, workload: &Admin, cluster: &str) -> Result<()> {
    initialize(management, cluster).await?;
    for deployment in management.list("MachineDeployment", "").await? {
        let template = text(&deployment["spec"]["template"]["spec"]["infrastructureRef"]["name"])
            .unwrap_or_default();
        management.apply(&cloud_config_secret(template)).await?;
    }
    let role = "node-role.kubernetes.io/control-plane";
    let node = json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": "control-plane",
            "labels": {role: "", "kubernetes.io/hostname": "control-plane"},
        },
        "spec": {"taints": [{"key": role, "effect": "NoSchedule"}]},
        "status": {
            "capacity": {"cpu": "4", "memory": "16Gi", "pods": "110"},
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    });
    workload.create(&node).await?;
    Ok(())
}

/// The Secret in which Cluster API keeps a workload cluster's kubeconfig.
pub fn kubeconfig_secret(cluster: &str, kubeconfig: &str) -> Value {
    let metadata = json!({"name": format!("{cluster}-kubeconfig")});
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": metadata,
        "stringData": {"value": kubeconfig},
    })
}

/// The Cluster of `examples/cluster.yaml` under another name, labelled for a fleet.
pub async fn add_to_fleet(management: &Admin, cluster: &str, kubeconfig: &str) -> Result<()> {
    management
        .apply_yaml(&include_str!("../../examples/cluster.yaml").replace("demo", cluster))
        .await?;
    management.apply(&cloud_config_secret(&format!("{cluster}-workers"))).await?;
    management.apply(&kubeconfig_secret(cluster, kubeconfig)).await?;
    initialize(management, cluster).await?;
    let label = json!({"metadata": {"labels": {keys::ENABLED: "true"}}});
    management.patch("Cluster", cluster, label).await?;
    Ok(())
}

/// Gives a Cluster the status that it has once its control plane is up.
pub async fn initialize(management: &Admin, cluster: &str) -> Result<()> {
    let object = management.get("Cluster", cluster).await?.context("there is no such Cluster")?;
    let zones = ["1", "2", "3"];
    let status = if object["apiVersion"] == "cluster.x-k8s.io/v1beta1" {
        let domains: serde_json::Map<_, _> =
            zones.into_iter().map(|zone| (zone.into(), json!({"controlPlane": true}))).collect();
        json!({"controlPlaneReady": true, "infrastructureReady": true, "failureDomains": domains})
    } else {
        let initialization =
            json!({"controlPlaneInitialized": true, "infrastructureProvisioned": true});
        let domains = zones.map(|zone| json!({"name": zone}));
        json!({"initialization": initialization, "failureDomains": domains})
    };
    management.patch_status("Cluster", cluster, status).await?;
    Ok(())
}

pub fn cloud_config_secret(owner: &str) -> Value {
    let metadata = json!({"name": format!("{owner}-azure-json")});
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": metadata,
        "stringData": {"worker-node-azure.json": "{}"},
    })
}

/// The objects that launches have made and that still exist, as `KIND/NAME`.
pub async fn leftovers(
    management: &Admin,
    workload: &Admin,
    Kinds { machine, config }: Kinds,
) -> Result<Vec<String>> {
    let mut left = Vec::new();
    let kinds = [
        (workload, "NodeClaim"),
        (workload, "Node"),
        (management, "Machine"),
        (management, machine),
        (management, config),
    ];
    for (server, kind) in kinds {
        let selector = if kind == "NodeClaim" { "" } else { keys::NODE_CLAIM };
        for object in server.list(kind, selector).await? {
            left.push(format!("{kind}/{}", name(&object)));
        }
    }
    Ok(left)
}

pub fn price_of(claim: &Value) -> Price {
    text(&claim["metadata"]["annotations"][keys::PRICE])
        .and_then(|price| price.parse().ok())
        .unwrap_or_default()
}

pub fn is_running(pod: &Value) -> bool {
    pod["status"]["phase"] == "Running" && pod["metadata"]["deletionTimestamp"].is_null()
}
