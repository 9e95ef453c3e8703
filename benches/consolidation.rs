//! The time of one consolidation decision at 5,000 nodes:
//! `cargo bench --bench consolidation [-- SEED]`.

use anyhow::{Context, Result, anyhow};
use karpenter_capi::testkit;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

const NODES: usize = 5_000;
const RUNS: usize = 5;

/// Whether an app still runs.
type Keeps = fn(usize) -> bool;

fn class_ref() -> Value {
    json!({"group": "karpenter.cluster.x-k8s.io", "kind": "ClusterAPINodeClass", "name": "c"})
}

/// A NodePool and its NodeClass on the built-in catalog, with at most this many vCPUs a node.
fn pool(max_cpus: u32) -> [Value; 2] {
    let requirements = [
        json!({"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["on-demand"]}),
        json!({
            "key": "karpenter.azure.com/sku-family",
            "operator": "In",
            "values": ["D", "E", "F"],
        }),
        json!({
            "key": "karpenter.azure.com/sku-cpu",
            "operator": "Lte",
            "values": [max_cpus.to_string()],
        }),
    ];
    let spec =
        json!({"template": {"spec": {"nodeClassRef": class_ref(), "requirements": requirements}}});
    [
        json!({
            "apiVersion": "karpenter.cluster.x-k8s.io/v1alpha1",
            "kind": "ClusterAPINodeClass",
            "metadata": {"name": "c"},
        }),
        json!({
            "apiVersion": "karpenter.sh/v1",
            "kind": "NodePool",
            "metadata": {"name": "p"},
            "spec": spec,
        }),
    ]
}

/// Three Deployments in ten spread over zones, and one in ten keeps to one pod a node.
fn deployment(id: usize, random: &mut ChaCha8Rng) -> Value {
    let cpu = format!("{}m", random.random_range(1..10) * 100);
    let memory = format!("{}Mi", 128 << random.random_range(0..6));
    let requests = json!({"cpu": cpu, "memory": memory});
    let labels = json!({"app": id.to_string()});
    let mut spec = json!({"containers": [{"name": "c", "resources": {"requests": requests}}]});
    let selector = json!({"matchLabels": labels});
    match id % 10 {
        0..3 => {
            spec["topologySpreadConstraints"] = json!([{
                "topologyKey": "topology.kubernetes.io/zone",
                "maxSkew": 1,
                "whenUnsatisfiable": "DoNotSchedule",
                "labelSelector": selector,
            }]);
        }
        3 => {
            spec["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
                json!([{"topologyKey": "kubernetes.io/hostname", "labelSelector": selector}]);
        }
        _ => {}
    }
    let spec = json!({
        "replicas": random.random_range(1..200),
        "template": {"metadata": {"labels": labels}, "spec": spec},
    });
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": format!("{id}")},
        "spec": spec,
    })
}

fn list(items: Vec<Value>) -> Vec<u8> {
    json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string().into_bytes()
}

/// A planned node as it would run, with the pods of the apps that `keeps`.
fn running(id: usize, planned: &Value, apps: &[Value], keeps: Keeps) -> Vec<Value> {
    let name = format!("node-{id}");
    let conditions = |type_| json!([{"type": type_, "status": "True"}]);
    let annotations =
        json!({"karpenter.cluster.x-k8s.io/price-per-hour": planned["pricePerHour"].to_string()});
    let metadata = json!({"name": name, "labels": planned["labels"], "annotations": annotations});
    let spec = json!({"nodeClassRef": class_ref(), "requirements": []});
    let status = json!({"providerID": name, "conditions": conditions("Initialized")});
    let claim = json!({
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodeClaim",
        "metadata": metadata,
        "spec": spec,
        "status": status,
    });
    let status = json!({"capacity": planned["allocatable"], "conditions": conditions("Ready")});
    let node = json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": metadata,
        "spec": {"providerID": name},
        "status": status,
    });
    let pods = planned["pods"].as_array().into_iter().flatten().filter_map(|pod| {
        let pod_name = pod.as_str()?.trim_start_matches("default/");
        let app: usize = pod_name.split('-').next()?.parse().ok()?;
        if !keeps(app) {
            return None;
        }
        let mut pod = apps[app]["spec"]["template"].clone();
        pod["apiVersion"] = "v1".into();
        pod["kind"] = "Pod".into();
        pod["metadata"]["name"] = pod_name.into();
        pod["spec"]["nodeName"] = name.as_str().into();
        Some(pod)
    });
    pods.chain([claim, node]).collect()
}

fn main() -> Result<()> {
    let seed = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(1);
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let apps: Vec<_> = (0..1_800).map(|id| deployment(id, &mut random)).collect();
    let plan =
        testkit::plan(&list([&pool(16)[..], &apps].concat())).map_err(|error| anyhow!(error))?;
    let nodes = plan["nodeClaims"]
        .as_array()
        .and_then(|nodes| nodes.get(..NODES))
        .context("the workload is too small")?;
    let loads: [(_, Keeps); 3] = [
        ("full", |_| true),
        ("a seventh gone", |app| app % 7 > 0),
        ("half gone", |app| app % 14 < 7),
    ];
    for (title, keeps) in loads {
        let objects: Vec<_> = nodes
            .iter()
            .enumerate()
            .flat_map(|(id, planned)| running(id, planned, &apps, keeps))
            .chain(pool(999))
            .collect();
        let pods = objects.len() - 2 * NODES - 2;
        let (mut times, found) =
            testkit::time_decisions(&list(objects), RUNS).map_err(|error| anyhow!(error))?;
        times.sort();
        println!(
            "{title}: {NODES} nodes, {pods} pods: median {:.0?}, worst {:.0?}; {found}",
            times[RUNS / 2],
            times[RUNS - 1]
        );
    }
    Ok(())
}
