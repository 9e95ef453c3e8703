//! The Node that a kubelet registers, given its machine and its bootstrap config.

use karpenter_capi_core::{
    api::condition::stored_time,
    capi::inventory::{items, text},
    catalog::azure::Size,
    model::{
        keys,
        quantity::{Amount, EPHEMERAL_STORAGE, MEMORY, PODS},
    },
    state::seen_devices::{NVIDIA_DRIVER, NVIDIA_GPU},
};
use serde_json::{Value, json};

use crate::{CloudSettings, objects::name};

/// The instance type that an infrastructure machine names, or `default` if it names none.
pub fn size_of(infrastructure: &Value) -> &str {
    ["vmSize", "instanceType"]
        .into_iter()
        .find_map(|field| text(&infrastructure["spec"][field]))
        .unwrap_or("default")
}

/// The arguments are a list in Cluster API's v1beta2, and a map in v1beta1.
fn kubelet_argument<'a>(registration: &'a Value, wanted: &str) -> Option<&'a str> {
    let arguments = &registration["kubeletExtraArgs"];
    match items(arguments).iter().find(|argument| argument["name"] == wanted) {
        Some(argument) => text(&argument["value"]),
        None => text(&arguments[wanted]),
    }
}

pub fn node(
    machine: &Value,
    infrastructure: &Value,
    config: &Value,
    provider_id: &str,
    cloud: &CloudSettings,
) -> Option<Value> {
    let registration = &config["spec"]["joinConfiguration"]["nodeRegistration"];
    let vm_size = size_of(infrastructure);
    let region = &cloud.region;
    let size = match cloud.sizes.iter().find(|size| size.name == vm_size) {
        Some(size) => size.clone(),
        None => Size::named(vm_size)?.instance_type(),
    };
    let arch = size
        .labels
        .value(keys::ARCH)
        .or_else(|| Some(Size::named(vm_size)?.arch()))
        .unwrap_or("amd64");
    let zone = match text(&machine["spec"]["failureDomain"]) {
        Some(domain) if domain.parse::<u8>().is_ok() => format!("{region}-{domain}"),
        Some(domain) => domain.into(),
        None => "0".into(),
    };
    let mut labels = json!({
        keys::HOSTNAME: name(machine), keys::OS: "linux", keys::ARCH: arch,
        keys::INSTANCE_TYPE: size.name, keys::REGION: region, keys::ZONE: zone,
    });
    let node_labels = kubelet_argument(registration, "node-labels").unwrap_or_default();
    for (key, value) in node_labels.split(',').filter_map(|pair| pair.split_once('=')) {
        labels[key] = value.into();
    }
    let mut taints = items(&registration["taints"]).to_vec();
    taints.push(json!({"key": keys::CAPI_UNINITIALIZED_TAINT, "effect": "NoSchedule"}));

    taints.extend(cloud.quirks.taint.map(|key| json!({"key": key, "effect": "NoSchedule"})));
    if cloud.quirks.is_never_ready {
        taints.push(json!({"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}));
    }

    let mut capacity = size.capacity.clone();
    let max_pods = kubelet_argument(registration, "max-pods").and_then(|pods| pods.parse().ok());
    let max_pods = max_pods.or(capacity.get(PODS).copied()).unwrap_or(Amount::units(110));
    capacity.insert(PODS, max_pods);
    let disk_gigabytes = infrastructure["spec"]["osDisk"]["diskSizeGB"].as_i64().unwrap_or(30);
    capacity.insert(EPHEMERAL_STORAGE, Amount::mebibytes(disk_gigabytes * 990));
    let mut allocatable = capacity.clone();
    let mut overhead = size.overhead.clone();
    overhead.underlay(&[(MEMORY, Amount::mebibytes(100))].into_iter().collect());
    allocatable.deduct(&overhead);
    let now = stored_time(jiff::Timestamp::now());
    let status = if cloud.quirks.is_never_ready { "False" } else { "True" };
    let ready = json!({"type": "Ready", "status": status, "lastTransitionTime": now});
    Some(json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name(machine), "labels": labels},
        "spec": {"providerID": provider_id, "taints": taints},
        "status": {"capacity": capacity, "allocatable": allocatable, "conditions": [ready]},
    }))
}

/// The mirror pod of the static pod that the image starts, if it starts one.
pub fn mirror_pod(node: &Value, cloud: &CloudSettings) -> Option<Value> {
    let requests = json!({"cpu": Amount(cloud.quirks.static_pod_cpu?)});
    let owner = json!({
        "apiVersion": "v1", "kind": "Node", "name": name(node), "uid": node["metadata"]["uid"],
        "controller": true,
    });
    Some(json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "namespace": "kube-system",
            "name": format!("proxy-{}", name(node)),
            "annotations": {"kubernetes.io/config.mirror": "0"},
            "ownerReferences": [owner],
        },
        "spec": {
            "nodeName": name(node),
            "containers": [{"name": "proxy", "image": "proxy", "resources": {"requests": requests}}],
        },
    }))
}

/// What NVIDIA's DRA driver publishes for a node with GPUs. The cards' memory is that of their most
/// common variant, and every two GPUs share a PCIe root.
pub fn resource_slice(node: &Value) -> Option<Value> {
    let size =
        Size::named(text(&node["metadata"]["labels"][keys::INSTANCE_TYPE])?)?.instance_type();
    let card = size.labels.value(keys::SKU_GPU_NAME)?;
    let memory = match card {
        "A100" | "H100" => "80Gi",
        "A10" => "24Gi",
        _ => "16Gi",
    };
    let device = |number: i64| {
        let attributes = json!({
            "type": {"string": "gpu"},
            "productName": {"string": format!("NVIDIA {card}")},
            "uuid": {"string": format!("GPU-{}-{number}", text(&node["metadata"]["uid"]).unwrap_or_default())},
            "resource.kubernetes.io/pcieRoot": {"string": format!("pci0000:0{}", number / 2)},
        });
        json!({"name": format!("gpu-{number}"), "attributes": attributes, "capacity": {"memory": {"value": memory}}})
    };
    let devices: Vec<_> = (0..size.capacity.get(NVIDIA_GPU)?.whole_units()).map(device).collect();
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": name(node), "uid": node["metadata"]["uid"]});
    Some(json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"generateName": "gpu-", "ownerReferences": [owner]},
        "spec": {
            "driver": NVIDIA_DRIVER,
            "nodeName": name(node),
            "pool": {"name": name(node), "generation": 1, "resourceSliceCount": 1},
            "devices": devices,
        },
    }))
}
