//! Each example of a pool does what it says, on the Cluster of `examples/cluster.yaml`. Those that
//! install the controller are in `live/installing`.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::{Outcome, items, merged, project, read, run, text};

/// With the names that the examples stand in for.
fn cluster() -> String {
    read(project("examples/cluster.yaml"))
        .replace("demo-workers", "my-cluster-md-0")
        .replace("demo", "my-cluster")
}

fn example(name: &str) -> String {
    read(project(&format!("examples/{name}.yaml")))
}

fn pods(replicas: u32, requests: Value, more: Value) -> String {
    let spec =
        merged(json!({"containers": [{"name": "main", "resources": {"limits": requests}}]}), more);
    let spec = json!({"replicas": replicas, "template": {"spec": spec}});
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "app"},
        "spec": spec,
    })
    .to_string()
}

fn tolerating(key: &str) -> Value {
    json!({"tolerations": [{"key": key, "operator": "Exists"}]})
}

fn on(command: &str, parts: &[&str]) -> Outcome {
    run(
        &command.split(' ').chain(["-f", "-", "-o", "json"]).collect::<Vec<_>>(),
        parts.join("\n---\n"),
    )
}

/// What the nodes of a plan without warnings have for a label.
fn planned(label: &str, parts: &[&str]) -> Vec<String> {
    let plan = on("plan", parts).json();
    assert_eq!(plan["warnings"], json!([]));
    let values =
        items(&plan["nodeClaims"]).iter().map(|claim| text(&claim["labels"][label]).into());
    values.collect::<BTreeSet<_>>().into_iter().collect()
}

#[test]
fn the_general_purpose_pool_keeps_to_middling_sizes() {
    let plan = |replicas, cpu| {
        let workload = pods(replicas, json!({"cpu": cpu}), json!({}));
        planned(
            "karpenter.azure.com/sku-cpu",
            &[&cluster(), &example("pools/general-purpose"), &workload],
        )
    };
    assert_eq!([plan(1, 1), plan(2, 30), plan(1, 40)], [vec!["4"], vec!["32"], vec![]]);
}

#[test]
fn the_spot_pool_falls_back_to_on_demand() {
    let plan = |pool: &str, more| {
        planned(
            "karpenter.sh/capacity-type",
            &[&cluster(), pool, &pods(3, json!({"cpu": 1}), more)],
        )
    };
    let pool = example("pools/spot");
    assert_eq!(plan(&pool, json!({})), ["spot"]);
    assert_eq!(
        plan(&pool, json!({"nodeSelector": {"karpenter.sh/capacity-type": "on-demand"}})),
        ["on-demand"]
    );
    let until = "2999-01-01T00:00:00Z";
    let quota = json!({
        "capacityType": "spot",
        "cpus": 0,
        "message": "",
        "since": until,
        "until": until,
        "strikes": 1,
    });
    let refused = pool.replacen(
        "---\n",
        &format!("status: {}\n---\n", json!({"learned": {"quotas": [quota]}})),
        1,
    );
    assert_eq!(plan(&refused, json!({})), ["on-demand"]);
}

#[test]
fn the_gpu_pool_takes_only_pods_that_tolerate_it_and_at_most_eight_cards() {
    let pool = example("pools/gpu");
    let card = json!({"nvidia.com/gpu": 1});
    let plan =
        on("plan", &[&cluster(), &pool, &pods(9, card, tolerating("nvidia.com/gpu"))]).json();
    assert_eq!(items(&plan["unschedulable"]).len(), 1);
    assert!(
        planned("kubernetes.io/arch", &[&cluster(), &pool, &pods(1, json!({"cpu": 1}), json!({}))])
            .is_empty()
    );
}

#[test]
fn the_arm64_pool_boots_its_own_image() {
    let pool = example("pools/arm64");
    let plan =
        |label, more| planned(label, &[&cluster(), &pool, &pods(1, json!({"cpu": 1}), more)]);
    assert!(plan("kubernetes.io/arch", json!({})).is_empty());
    assert_eq!(plan("kubernetes.io/arch", tolerating("kubernetes.io/arch")), ["arm64"]);
    let size = &plan("node.kubernetes.io/instance-type", tolerating("kubernetes.io/arch"))[0];
    let launch = on(&format!("render --instance-type {size}"), &[&cluster(), &pool]).json();
    assert_eq!(launch["items"][1]["spec"]["image"]["computeGallery"]["name"], "ubuntu-arm64");
}

#[test]
fn the_static_pool_has_three_nodes_without_any_pod() {
    let pool = read(project("examples/pools/static.yaml.example"));
    let changes = on("plan", &[&cluster(), &pool]).json()["changes"].take();
    let added: Vec<_> =
        items(&changes["moves"]).iter().flat_map(|it| items(&it["added"])).collect();
    assert_eq!(added.len(), 3, "{changes}");
    for zone in ["westeurope-1", "westeurope-2", "westeurope-3"] {
        assert!(added.iter().any(|node| node.to_string().contains(zone)), "{changes}");
    }
}

#[test]
fn the_cluster_class_pool_follows_a_worker_group_whatever_its_name() {
    let generated = |group: &str| {
        let labels = format!("  labels: {{topology.cluster.x-k8s.io/deployment-name: {group}}}\n");
        let start = "kind: MachineDeployment\nmetadata:\n";
        cluster()
            .replace("my-cluster-md-0", "my-cluster-x7k2p")
            .replace(start, &format!("{start}{labels}"))
    };
    let render = |group| on("render", &[&generated(group), &example("pools/cluster-class")]);
    let machine = render("md-0").json()["items"][0].take();
    assert_eq!(
        machine["metadata"]["annotations"]["karpenter.cluster.x-k8s.io/blueprint"],
        "my-cluster-x7k2p"
    );
    render("md-1").assert_exits(2, &["no MachineDeployment"]);
}

#[test]
fn the_custom_subnet_reaches_the_machine() {
    let plane = "{apiGroup: controlplane.cluster.x-k8s.io, kind: KubeadmControlPlane, name: plane}";
    let cluster = cluster().replacen("spec:\n", &format!("spec:\n  controlPlaneRef: {plane}\n"), 1);
    let plane = json!({
        "apiVersion": "controlplane.cluster.x-k8s.io/v1beta2", "kind": "KubeadmControlPlane",
        "metadata": {"name": "plane"}, "spec": {"version": "v1.34.3"},
    });
    let files = [
        cluster,
        plane.to_string(),
        example("custom-subnet/template"),
        example("custom-subnet/pool"),
    ];
    let launch = on("render", &files.each_ref().map(String::as_str)).json();
    assert_eq!(
        launch["items"][1]["spec"]["networkInterfaces"],
        json!([{"subnetName": "payments"}])
    );
    assert!(launch["items"][2]["spec"].to_string().contains("example.com/subnet"));
}

#[test]
fn the_fleets_patch_caps_a_cluster() {
    let patch = read(project("examples/fleet/cluster.patch"));
    let capped = cluster().replacen("metadata:\n", &patch, 1);
    let solitary = crate::fixtures::solitary_pods(60);
    let nodes = |cluster: &str| {
        items(&on("plan", &[cluster, &example("nodepool"), &solitary]).json()["nodeClaims"]).len()
    };
    assert_eq!([nodes(&cluster()), nodes(&capped)], [60, 50]);
}

#[test]
fn the_folder_as_a_whole_plans_as_its_three_main_files_do() {
    let whole = run(&["plan", "-f", &project("examples")], "");
    let main =
        run(&["plan", "-f", "-"], ["cluster", "nodepool", "workload"].map(example).join("\n---\n"));
    whole.assert_exits(0, &["Application.argoproj.io", "may run pods that are not counted"]);
    assert_eq!((whole.stdout, main.stderr), (main.stdout, String::new()));
}

#[test]
fn the_readmes_saving_is_what_migrate_prints() {
    let files =
        ["fixed-nodes.yaml.example", "workload.yaml"].map(|it| project(&format!("examples/{it}")));
    let printed = run(&["migrate", "-f", &files[0], &files[1]], "").stdout;
    let readme = read(project("README.md"));
    let shown =
        readme.split_once("examples/workload.yaml\n").unwrap().1.split_once("```").unwrap().0;
    assert!(printed.contains(shown) && printed.contains("[amd64]"), "{printed}");
}
