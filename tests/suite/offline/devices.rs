//! Planning for pods with resource claims.

use serde_json::{Value, json};

use crate::claims::*;

/// `small` has one card of 16Gi. `big` has four of 80Gi, two on each of two buses.
fn sizes() -> Vec<Value> {
    let cards = |count: u8, memory: &str, bus: u8| {
        let attributes = json!({"type": {"string": "gpu"}, "bus": {"int": bus}});
        json!({"driver": "gpu.nvidia.com", "count": count, "attributes": attributes, "capacity": {"memory": memory}})
    };
    let sizes = vec![
        size("plain", 2, json!([])),
        size("small", 4, json!([cards(1, "16Gi", 0)])),
        size("big", 14, json!([cards(2, "80Gi", 0), cards(2, "80Gi", 1)])),
    ];
    [pool_of(sizes, json!({})), vec![gpu_class()]].concat()
}

fn pods(name: &str, replicas: usize, devices: Value) -> Vec<Value> {
    vec![template(name, devices), workload(name, replicas, claiming(name))]
}

fn with(expression: &str) -> Value {
    gpus(json!({"selectors": selectors(expression)}))
}

#[test]
fn claims_get_the_cheapest_nodes_that_have_their_devices() {
    let large = "$C.memory.isGreaterThan(quantity('40Gi'))";
    let on_one_bus = |count: u8| {
        let mut claim = gpus(json!({"count": count}));
        claim["constraints"] = json!([{"matchAttribute": "gpu.nvidia.com/bus"}]);
        claim
    };
    let either = |first: u8| {
        let options = json!([
            {"name": "a", "deviceClassName": "gpu", "count": first},
            {"name": "b", "deviceClassName": "gpu", "count": 2},
        ]);
        json!({"requests": [{"name": "gpu", "firstAvailable": options}]})
    };
    let all = gpus(json!({"allocationMode": "All", "selectors": selectors(large)}));
    let cases = [
        (pods("a", 1, gpus(json!({}))), "small", 0),
        (pods("a", 5, gpus(json!({}))), "big small", 0),
        (pods("a", 3, gpus(json!({"count": 3}))), "big big big", 0),
        (pods("a", 1, gpus(json!({"count": 5}))), "", 1),
        ([pods("a", 1, with(large)), pods("b", 3, gpus(json!({})))].concat(), "big", 0),
        ([pods("a", 1, with(large)), pods("b", 4, gpus(json!({})))].concat(), "big small", 0),
        (
            [pods("a", 1, with("$A.bus == 1")), pods("b", 1, gpus(json!({"count": 4})))].concat(),
            "big big",
            0,
        ),
        (pods("a", 3, with("$A.bus == 1")), "big big", 0),
        (pods("a", 2, on_one_bus(2)), "big", 0),
        (pods("a", 1, on_one_bus(3)), "", 1),
        (pods("a", 2, either(8)), "big", 0),
        (pods("a", 2, either(4)), "big big", 0),
        ([pods("a", 1, all), pods("b", 1, gpus(json!({})))].concat(), "big small", 0),
        (pods("a", 3, gpus(json!({"adminAccess": true}))), "small", 0),
    ];
    for (workloads, sizes_wanted, left_out) in cases {
        let found = outcome(&plan(&[sizes(), workloads.clone()]));
        assert_eq!(found, (sizes_wanted.into(), left_out), "{}", json!(workloads));
    }
}

#[test]
fn shared_claims_daemon_sets_and_extended_resources_draw_on_the_same_devices() {
    let claim = object(
        "resource.k8s.io/v1",
        "ResourceClaim",
        "shared",
        json!({"devices": gpus(json!({}))}),
    );
    let sharing =
        json!({"spec": {"resourceClaims": [{"name": "gpu", "resourceClaimName": "shared"}]}});
    let shared =
        |replicas| plan(&[sizes(), vec![claim.clone(), workload("a", replicas, sharing.clone())]]);
    assert_eq!(outcome(&shared(3)), ("small".into(), 0));
    assert_eq!(outcome(&shared(6)), ("big".into(), 0));

    let agent =
        object("apps/v1", "DaemonSet", "agent", json!({"template": pod_template(claiming("a"))}));
    let beside_agent = plan(&[sizes(), pods("a", 4, gpus(json!({}))), vec![agent]]);
    assert_eq!(outcome(&beside_agent), ("big big".into(), 0));

    let limits = json!({"deviceclass.resource.kubernetes.io/gpu": 3});
    let plain = workload(
        "b",
        1,
        json!({"spec": {"containers": [{"name": "c", "resources": {"limits": limits}}]}}),
    );
    let mixed = plan(&[sizes(), pods("a", 2, gpus(json!({}))), vec![plain]]);
    assert_eq!(outcome(&mixed), ("big small".into(), 0));
}

#[test]
fn a_bad_claim_stops_only_its_own_pods_and_says_why() {
    let cases = [
        (with("$A.type =="), "`device.attributes['gpu.nvidia.com'].type ==` is not valid CEL"),
        (with("$A.type.find('g') == 'g'"), "find is unknown, or not supported"),
        (with("$A.bus == 7"), "no size is known to have 1 device of DeviceClass gpu with"),
        (gpus(json!({"deviceClassName": "tpu"})), "DeviceClass tpu does not exist"),
        (gpus(json!({"count": 99})), "a claim gets at most 32"),
        (gpus(json!({"capacity": {"requests": {"memory": "1Gi"}}})), "capacity.requests"),
    ];
    for (claim, reason) in cases {
        let plan = plan(&[sizes(), pods("bad", 2, claim), pods("good", 1, gpus(json!({})))]);
        assert_eq!(outcome(&plan), ("small".into(), 2));
        assert!(plan["unschedulable"].to_string().contains(reason), "{}", plan["unschedulable"]);
    }
}

#[test]
fn an_unseen_attribute_gets_one_node_and_a_dump_settles_it_for_the_series() {
    let t4 = json!({"key": "karpenter.azure.com/sku-gpu-name", "operator": "In", "values": ["T4"]});
    let pool = pool_of(Vec::new(), json!({"template": {"spec": {"requirements": [t4]}}}));
    let wanting = |memory: &str| {
        let claim = with(&format!("$C.memory.compareTo(quantity('{memory}')) >= 0"));
        [vec![gpu_class()], pods("a", 3, claim)].concat()
    };
    let from_zero = plan(&[pool.clone(), wanting("16Gi")]);
    assert_eq!(outcome(&from_zero), ("Standard_NC4as_T4_v3".into(), 2));
    assert!(from_zero["unschedulable"].to_string().contains("one node is launched first"));

    let labels = json!({"karpenter.sh/nodepool": "p", "node.kubernetes.io/instance-type": "Standard_NC8as_T4_v3"});
    let mut node = object("v1", "Node", "n", json!({"unschedulable": true}));
    node["metadata"]["labels"] = labels;
    let device = json!({"name": "0", "attributes": {"type": {"string": "gpu"}}, "capacity": {"memory": {"value": "16Gi"}}});
    let slice = json!({"driver": "gpu.nvidia.com", "nodeName": "n", "pool": {"name": "n", "resourceSliceCount": 1}, "devices": [device]});
    let seen = vec![node, object("resource.k8s.io/v1", "ResourceSlice", "s", slice)];
    let (sizes, left_out) = outcome(&plan(&[pool.clone(), seen.clone(), wanting("16Gi")]));
    assert_eq!((sizes, left_out), (["Standard_NC4as_T4_v3"; 3].join(" "), 0));
    assert_eq!(outcome(&plan(&[pool, seen, wanting("40Gi")])), (String::new(), 3));
}

#[test]
fn claims_share_their_first_node_and_a_gang_over_the_limit_gets_none() {
    let t4 = json!({"key": "karpenter.azure.com/sku-gpu-name", "operator": "In", "values": ["T4"]});
    let spec =
        json!({"limits": {"nvidia.com/gpu": 8}, "template": {"spec": {"requirements": [t4]}}});
    let cluster = [pool_of(Vec::new(), spec), vec![gpu_class()]].concat();
    let at_least = |gi: usize| with(&format!("$C.memory.compareTo(quantity('{gi}Gi')) >= 0"));
    let several = (10..16).flat_map(|gi| pods(&format!("a{gi}"), 1, at_least(gi))).collect();
    assert_eq!(outcome(&plan(&[cluster.clone(), several])), ("Standard_NC4as_T4_v3".into(), 5));

    for (count, nodes) in [(8, 1), (12, 0)] {
        let asked = request("job", count, claiming("a"), json!({})).into();
        let plan = plan(&[cluster.clone(), vec![template("a", at_least(16))], asked]);
        assert_eq!(outcome(&plan).0.split_whitespace().count(), nodes, "{plan}");
    }
}
