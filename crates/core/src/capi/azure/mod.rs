//! What is particular to the Azure provider, CAPZ, beyond its profile.

mod boot;
pub mod cloud_provider;

use base64::{Engine, prelude::BASE64_STANDARD};
pub(super) use boot::BootRequirements;
use serde::Deserialize;
use serde_json::Value;

use super::{
    NotReady,
    cluster::Cluster,
    infrastructure::MachineSpec,
    inventory::{Document, items, text},
};
use crate::{
    api::catalog::CapacityType,
    catalog::azure::region_name,
    model::{Text, keys, labels::Labels, price::Price, quantity::Amount},
};

const CLUSTER_KIND: &str = "AzureCluster";
pub const TEMPLATE_KIND: &str = "AzureMachineTemplate";
pub(super) const CLOUD_CONFIG_SUFFIX: &str = "-azure-json";
pub(super) const CLOUD_CONFIG_KEY: &str = "worker-node-azure.json";
/// The zone label of a standalone VM outside every zone: its fault domain.
const NO_ZONE: &str = "0";

/// Returns `None` for a Cluster that is not on Azure.
pub fn region(cluster: Cluster) -> Result<Option<Text>, NotReady> {
    match cluster.infrastructure_ref().as_ref().map(|it| it.kind.kind.as_str()) {
        Some(CLUSTER_KIND) => {
            let location = text(&cluster.infrastructure()?.spec["location"]);
            Ok(Some(region_name(location.unwrap_or_default())))
        }
        Some(kind @ ("AzureManagedCluster" | "AzureASOManagedCluster")) => {
            let message = format!(
                "Cluster {} is managed by AKS ({kind}), and CAPZ makes AzureMachines only in an \
                 {CLUSTER_KIND}, whose network and credentials they use; on AKS, use its node \
                 auto-provisioning",
                cluster.title()
            );
            Err(NotReady::new(NotReady::UNSUPPORTED_CLUSTER, message))
        }
        _ => Ok(None),
    }
}

/// Fails where CAPZ would retry for ever, without a condition.
pub(super) fn check(
    machine: MachineSpec,
    template: &Document,
    cluster: Cluster,
) -> Result<(), NotReady> {
    let infrastructure = cluster.infrastructure()?;
    if infrastructure.kind != CLUSTER_KIND {
        let title = cluster.title();
        let kind = &infrastructure.kind;
        let message =
            format!("Cluster {title} stands on a {kind}; AzureMachines need an {CLUSTER_KIND}");
        return Err(NotReady::new(NotReady::UNSUPPORTED_CLUSTER, message));
    }
    check_subnet(machine, template, infrastructure)
}

pub fn subnets(infrastructure: &Document) -> &[Value] {
    items(&infrastructure.spec["networkSpec"]["subnets"])
}

pub(super) fn check_subnet(
    machine: MachineSpec,
    template: &Document,
    infrastructure: &Document,
) -> Result<(), NotReady> {
    let node_subnets = subnets(infrastructure).iter().filter(|subnet| subnet["role"] == "node");
    if machine.subnet().is_empty() && node_subnets.count() > 1 {
        let message = format!(
            "{} has several node subnets; name one in \
             spec.template.spec.networkInterfaces[0].subnetName of {}",
            infrastructure.title(),
            template.title()
        );
        return Err(NotReady::new("AmbiguousSubnet", message));
    }
    Ok(())
}

/// CAPZ's webhook fills an empty `sshPublicKey` with a new 2048-bit RSA key, which has no comment.
pub(super) fn drop_throwaway_key(spec: &mut Value) {
    let key = text(&spec["sshPublicKey"])
        .and_then(|encoded| BASE64_STANDARD.decode(encoded).ok())
        .unwrap_or_default();
    if key.len() == 381
        && key.starts_with(b"ssh-rsa AAAAB3NzaC1yc2EAAAADAQABAAABAQ")
        && key.ends_with(b"\n")
    {
        spec["sshPublicKey"].take();
    }
}

/// The addresses of a VM whose pods get theirs from its interfaces, as under Azure CNI v1.
pub(super) fn pod_addresses(spec: &Value) -> Option<i32> {
    // A few extra addresses serve some other purpose.
    const MIN_FOR_PODS: i64 = 8;
    let interfaces = items(&spec["networkInterfaces"]).iter();
    let counts = interfaces.filter_map(|interface| interface["privateIPConfigs"].as_i64());
    let total = counts.filter(|count| *count >= MIN_FOR_PODS).reduce(i64::saturating_add)?;
    // The first address is the node's own. It serves the pods in the host's network, of which every
    // node has at least one.
    total.try_into().ok()
}

/// A `maxPrice` of -1 stands for the on-demand price.
pub(super) fn max_spot_price(spec: &Value) -> Option<Price> {
    let amount = Amount::deserialize(&spec["spotVMOptions"]["maxPrice"]);
    let written = text(&spec["spotVMOptions"]["maxPrice"]).and_then(|it| it.parse().ok());
    // An API server rewrites a quantity such as 0.04 as 40m.
    written
        .or_else(|| amount.ok()?.in_units().to_string().parse().ok())
        .filter(|it: &Price| it.0 > 0)
}

/// What a Windows node reports. The build is known only for CAPZ's own image.
pub(super) fn windows_labels(template: &Document) -> Labels {
    let spec = template.template_spec();
    let mut labels = Labels::default();
    if spec["osDisk"]["osType"] != "Windows" {
        return labels;
    }
    labels.set(keys::OS, "windows");
    if spec["image"].is_object() {
        return labels;
    }
    let build = match template.template_metadata("annotations").value("windowsServerVersion") {
        Some("windows-2019") => "10.0.17763",
        Some("windows-2022") | None => "10.0.20348",
        Some("windows-2025") => "10.0.26100",
        Some(_) => return labels,
    };
    labels.set(keys::WINDOWS_BUILD, build);
    labels
}

pub(super) fn image_id(image: &Value) -> Option<String> {
    let path = |source: &str, fields: &[&str]| {
        let parts: Option<Vec<_>> =
            fields.iter().map(|field| text(&image[source][field])).collect();
        Some(parts?.join("/"))
    };
    path("computeGallery", &["gallery", "name", "version"])
        .or_else(|| path("sharedGallery", &["gallery", "name", "version"]))
        .or_else(|| path("marketplace", &["publisher", "offer", "sku", "version"]))
}

pub(super) fn offering_labels(capacity_type: CapacityType) -> Labels {
    let priority = if capacity_type == CapacityType::Spot { "spot" } else { "regular" };
    let labels = [
        (keys::ZONE, NO_ZONE),
        (keys::AZURE_PRIORITY, priority),
        (keys::AZURE_SCALE_SET_PRIORITY, priority),
    ];
    labels.into_iter().map(|(key, value)| (key, value.into())).collect()
}
