//! Objects for the tests of devices and gangs.

use serde_json::{Value, json};

use crate::support::{merged, run};

pub fn object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// Expressions abbreviate the attributes and capacities of NVIDIA's driver as `$A` and `$C`.
pub fn selectors(expression: &str) -> Value {
    let expression = expression
        .replace("$A", "device.attributes['gpu.nvidia.com']")
        .replace("$C", "device.capacity['gpu.nvidia.com']");
    json!([{"cel": {"expression": expression}}])
}

pub fn gpu_class() -> Value {
    let spec =
        json!({"selectors": selectors("device.driver == 'gpu.nvidia.com' && $A.type == 'gpu'")});
    object("resource.k8s.io/v1", "DeviceClass", "gpu", spec)
}

pub fn gpus(more: Value) -> Value {
    json!({"requests": [{"name": "gpu", "exactly": merged(json!({"deviceClassName": "gpu"}), more)}]})
}

pub fn template(name: &str, devices: Value) -> Value {
    object(
        "resource.k8s.io/v1",
        "ResourceClaimTemplate",
        name,
        json!({"spec": {"devices": devices}}),
    )
}

/// The part of a pod template that claims from the template of this name.
pub fn claiming(name: &str) -> Value {
    json!({"spec": {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": name}]}})
}

pub fn pod_template(more: Value) -> Value {
    let container = json!({"name": "c", "image": "c", "resources": {"requests": {"cpu": "1"}}});
    merged(json!({"spec": {"containers": [container]}}), more)
}

pub fn workload(name: &str, replicas: usize, more: Value) -> Value {
    object(
        "apps/v1",
        "Deployment",
        name,
        json!({"replicas": replicas, "template": pod_template(more)}),
    )
}

/// A request for `count` pods, and its PodTemplate.
pub fn request(name: &str, count: usize, more: Value, parameters: Value) -> [Value; 2] {
    let spec = json!({
        "provisioningClassName": "best-effort-atomic-scale-up.autoscaling.x-k8s.io",
        "parameters": parameters,
        "podSets": [{"podTemplateRef": {"name": name}, "count": count}],
    });
    [
        json!({"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": name}, "template": pod_template(more)}),
        object("autoscaling.x-k8s.io/v1", "ProvisioningRequest", name, spec),
    ]
}

/// A size whose price is its number of CPUs, in two zones.
pub fn size(name: &str, cpus: u32, devices: Value) -> Value {
    let offering =
        json!({"capacityType": "on-demand", "zones": ["a", "b"], "price": cpus.to_string()});
    let capacity = json!({"cpu": cpus, "memory": "64Gi"});
    json!({"name": name, "capacity": capacity, "overhead": {"cpu": 0}, "devices": devices, "offerings": [offering]})
}

/// A pool of these sizes, with its NodeClass and catalog.
pub fn pool_of(sizes: Vec<Value>, spec: Value) -> Vec<Value> {
    let ours = "karpenter.cluster.x-k8s.io/v1alpha1";
    let class =
        json!({"group": "karpenter.cluster.x-k8s.io", "kind": "ClusterAPINodeClass", "name": "c"});
    let template = json!({"template": {"spec": {"nodeClassRef": class, "requirements": []}}});
    let mut catalog = json!({"catalogRef": {"name": "c"}});
    let mut all = vec![object("karpenter.sh/v1", "NodePool", "p", merged(template, spec))];
    if sizes.is_empty() {
        catalog = json!({});
    } else {
        all.push(object(ours, "InstanceCatalog", "c", json!({"instanceTypes": sizes})));
    }
    all.push(object(ours, "ClusterAPINodeClass", "c", catalog));
    all
}

pub fn plan(objects: &[Vec<Value>]) -> Value {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects.concat()});
    run(&["plan", "-f", "-", "-o", "json"], list.to_string()).json()
}

/// The sizes that a plan launches, and how many pods it leaves out.
pub fn outcome(plan: &Value) -> (String, usize) {
    let count = |field: &str| plan[field].as_array().unwrap();
    let mut sizes: Vec<_> =
        count("nodeClaims").iter().map(|it| it["instanceType"].as_str().unwrap()).collect();
    sizes.sort_unstable();
    (sizes.join(" "), count("unschedulable").len())
}
