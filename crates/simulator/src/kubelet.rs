//! The Node that a kubelet registers, given its machine and its bootstrap config.

use karpenter_capi_core::{
    api::condition::stored_time,
    capi::inventory::{items, text},
    catalog::azure::Size,
    model::{
        keys,
        quantity::{Amount, EPHEMERAL_STORAGE, MEMORY, PODS},
    },
};
use serde_json::{Value, json};

use crate::{Conditions, objects::name};

/// A machine that names no size is the cloud's size `default`.
pub fn size_of(infrastructure: &Value) -> &str {
    ["vmSize", "instanceType"]
        .into_iter()
        .find_map(|field| text(&infrastructure["spec"][field]))
        .unwrap_or("default")
}

pub fn node(
    machine: &Value,
    infrastructure: &Value,
    config: &Value,
    provider_id: &str,
    cloud: &Conditions,
) -> Option<Value> {
    let registration = &config["spec"]["joinConfiguration"]["nodeRegistration"];
    let argument = |wanted: &str| {
        let listed = items(&registration["kubeletExtraArgs"])
            .iter()
            .find(|argument| argument["name"] == wanted);
        text(
            listed.map_or(&registration["kubeletExtraArgs"][wanted], |argument| &argument["value"]),
        )
    };
    let (vm_size, region) = (size_of(infrastructure), &cloud.region);
    let size = cloud
        .sizes
        .iter()
        .find(|size| size.name == vm_size)
        .cloned()
        .or_else(|| Some(Size::named(vm_size)?.instance_type()))?;
    let arch = size
        .labels
        .value(keys::ARCH)
        .or_else(|| Some(Size::named(vm_size)?.arch()))
        .unwrap_or("amd64");
    let is_numbered = |zone: &str| zone.parse::<u8>().is_ok();
    let zone = text(&machine["spec"]["failureDomain"]).map_or("0".into(), |it| {
        if is_numbered(it) { format!("{region}-{it}") } else { it.into() }
    });
    let mut labels = json!({
        keys::HOSTNAME: name(machine), keys::OS: "linux", keys::ARCH: arch,
        keys::INSTANCE_TYPE: size.name, keys::REGION: region, keys::ZONE: zone,
    });
    for (key, value) in argument("node-labels")
        .unwrap_or_default()
        .split(',')
        .filter_map(|pair| pair.split_once('='))
    {
        labels[key] = value.into();
    }
    let mut taints = items(&registration["taints"]).to_vec();
    taints.push(json!({"key": keys::CAPI_UNINITIALIZED_TAINT, "effect": "NoSchedule"}));

    let mut capacity = size.capacity.clone();
    let most_pods =
        argument("max-pods").and_then(|pods| pods.parse().ok()).or(capacity.get(PODS).copied());
    capacity.insert(PODS, most_pods.unwrap_or(Amount::units(110)));
    capacity.insert(
        EPHEMERAL_STORAGE,
        Amount::mebibytes(
            infrastructure["spec"]["osDisk"]["diskSizeGB"].as_i64().unwrap_or(30) * 990,
        ),
    );
    let mut allocatable = capacity.clone();
    let mut overhead = size.overhead.clone();
    overhead.underlay(&[(MEMORY, Amount::mebibytes(100))].into_iter().collect());
    allocatable.deduct(&overhead);
    let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": stored_time(jiff::Timestamp::now())});
    Some(json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name(machine), "labels": labels},
        "spec": {"providerID": provider_id, "taints": taints},
        "status": {"capacity": capacity, "allocatable": allocatable, "conditions": [ready]},
    }))
}
