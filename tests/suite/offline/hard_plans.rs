//! Plans with hostname affinities, or with several pools.

use serde_json::{Value, json};

use crate::support::{items, merged, project, run, text};

fn pool(name: &str, spec: Value) -> Value {
    let class = json!({
        "group": "karpenter.cluster.x-k8s.io", "kind": "ClusterAPINodeClass", "name": "default",
    });
    let on_demand =
        json!({"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["on-demand"]});
    let usual = json!({"template": {"spec": {"nodeClassRef": class, "requirements": [on_demand]}}});
    json!({
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodePool",
        "metadata": {"name": name},
        "spec": merged(usual, spec),
    })
}

fn deployment(name: &str, replicas: u32, millicores: u32, spec: Value) -> Value {
    let requests = json!({"cpu": format!("{millicores}m"), "memory": "1Gi"});
    let containers = json!({"containers": [{"name": "c", "resources": {"requests": requests}}]});
    let template = json!({"metadata": {"labels": {"app": name}}, "spec": merged(containers, spec)});
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {"replicas": replicas, "template": template},
    })
}

fn on_host(field: &str, app: &str) -> Value {
    let selector = json!({"matchLabels": {"app": app}});
    let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": selector});
    json!({"affinity": {field: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}})
}

fn plan(objects: &[Value]) -> Value {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    let base = project("tests/cases/base.yaml");
    run(&["plan", "-o", "json", "-f", "-", "-f", &base], list.to_string()).json()
}

#[test]
fn every_pod_finds_room_beside_the_pod_that_it_must_follow() {
    let mut objects = vec![pool("default", json!({}))];
    for pair in 0..30 {
        let cache = format!("cache{pair}");
        objects.push(deployment(&cache, 3, 1500, on_host("podAntiAffinity", &cache)));
        objects.push(deployment(&format!("web{pair}"), 3, 900, on_host("podAffinity", &cache)));
    }
    let plan = plan(&objects);
    assert_eq!(plan["unschedulable"], json!([]));
    // The pods request 216 CPUs, and a CPU of the cheapest size that is filled costs 0.0405.
    assert!(plan["pricePerHour"].as_f64().unwrap() < 216.0 * 0.0405 * 1.3, "{plan}");
}

#[test]
fn pools_are_used_up_to_their_limits_in_the_order_of_their_weights() {
    let mut objects = vec![deployment("web", 30, 900, json!({}))];
    for weight in 1..=9 {
        objects.push(pool(&format!("p{weight}"), json!({"weight": weight, "limits": {"cpu": 8}})));
    }
    let plan = plan(&objects);
    let pods_in = |pool: &str| -> usize {
        let own = items(&plan["nodeClaims"]).iter().filter(|it| text(&it["nodePool"]) == pool);
        own.map(|claim| items(&claim["pods"]).len()).sum()
    };
    assert_eq!(["p9", "p8", "p7", "p6", "p5"].map(pods_in), [8, 8, 8, 6, 0]);
}

#[test]
fn pools_that_share_nothing_cost_no_more_together_than_apart() {
    let team = |number: u32| {
        let name = format!("team{number}");
        let own = json!({"nodeSelector": {"karpenter.sh/nodepool": name}});
        let mut objects = vec![pool(&name, json!({}))];
        for app in 0..6 {
            let millicores = 150 + (number * 370 + app * 530) % 1400;
            objects.push(deployment(&format!("{name}-{app}"), 5, millicores, own.clone()));
        }
        objects
    };
    let price = |objects: &[Value]| plan(objects)["pricePerHour"].as_f64().unwrap();
    let teams = [0, 1, 2, 3].map(team);
    let apart: f64 = teams.iter().map(|objects| price(objects)).sum();
    assert!(price(&teams.concat()) <= apart * 1.01);
}
