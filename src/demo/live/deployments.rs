//! Cluster API's MachineDeployment and MachineSet controllers, without rollouts.

use std::time::Duration;

use anyhow::{Context, Result};
use karpenter_capi_core::{
    capi::inventory::text,
    model::{keys, names::suffixed},
};
use karpenter_capi_simulator::objects::name;
use serde_json::{Value, json};

use super::is_deleting;
use crate::{demo::admin::Admin, runtime::entropy};

const INTERVAL: Duration = Duration::from_secs(1);

/// Keeps each MachineDeployment at its replicas.
pub async fn run(management: Admin) {
    loop {
        for deployment in management.list("MachineDeployment", "").await.unwrap_or_default() {
            // Whatever fails is tried again.
            _ = scale(&management, &deployment).await;
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn scale(management: &Admin, deployment: &Value) -> Result<()> {
    let selector = format!("{}={}", keys::DEPLOYMENT_NAME, name(deployment));
    let mut machines = management.list("Machine", &selector).await?;
    let replicas = deployment["spec"]["replicas"].as_u64().unwrap_or(1) as usize;
    for _ in machines.len()..replicas {
        create_machine(management, deployment).await?;
    }
    let is_marked = |it: &Value| it["metadata"]["annotations"][keys::DELETE_MACHINE].is_string();
    machines.sort_by_key(|machine| (is_deleting(machine), is_marked(machine)));
    for surplus in machines.iter().skip(replicas).filter(|machine| !is_deleting(machine)) {
        management.delete("Machine", name(surplus), json!({})).await?;
    }
    Ok(())
}

async fn create_machine(management: &Admin, deployment: &Value) -> Result<()> {
    let set = format!("{}-set", name(deployment));
    let machine = suffixed(&set, entropy());
    let mut spec = deployment["spec"]["template"]["spec"].clone();
    let mut children = Vec::new();
    for pointer in ["/infrastructureRef", "/bootstrap/configRef"] {
        let reference = spec.pointer_mut(pointer).context("a template is not named")?;
        let kind = text(&reference["kind"]).unwrap_or_default().to_owned();
        let template = management.get(&kind, text(&reference["name"]).unwrap_or_default()).await?;
        let template = template.context("a template does not exist")?;
        reference["kind"] = kind.trim_end_matches("Template").into();
        reference["name"] = machine.as_str().into();
        children.push(json!({
            "apiVersion": template["apiVersion"],
            "kind": reference["kind"],
            "spec": template["spec"]["template"]["spec"],
        }));
    }
    let version = &deployment["apiVersion"];
    let labels = json!({
        keys::CLUSTER_NAME: spec["clusterName"],
        keys::DEPLOYMENT_NAME: name(deployment),
        keys::SET_NAME: set,
    });
    let metadata = |owner: &Value| {
        let owner = json!({
            "apiVersion": version,
            "kind": owner["kind"],
            "name": name(owner),
            "uid": owner["metadata"]["uid"],
            "controller": true,
        });
        json!({"name": machine, "labels": labels, "ownerReferences": [owner]})
    };
    let set = json!({"apiVersion": version, "kind": "MachineSet", "metadata": {"name": set}});
    let metadata_of_machine = metadata(&management.apply(&set).await?);
    let machine = json!({"apiVersion": version, "kind": "Machine", "metadata": metadata_of_machine, "spec": spec});
    let machine = management.create(&machine).await?;
    for mut child in children {
        child["metadata"] = metadata(&machine);
        management.create(&child).await?;
    }
    Ok(())
}
