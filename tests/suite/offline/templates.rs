//! `init` and `render`.

use serde_json::{Value, json};

use crate::support::{Outcome, project, read, run};

fn render(cluster: &str, flags: &str) -> Outcome {
    let pool = run(&["init", "-f", "-"], cluster);
    assert_eq!(pool.code, 0, "{pool:?}");
    let arguments: Vec<_> =
        ["render", "-f", "-", "-o", "json"].into_iter().chain(flags.split(' ')).collect();
    run(&arguments, format!("{cluster}\n---\n{}", pool.stdout))
}

fn example() -> String {
    read(project("examples/cluster.yaml"))
}

#[test]
fn a_clone_keeps_the_template_and_changes_only_size_zone_and_capacity_type() {
    let cluster = example()
        .replace(
            "      osDisk:",
            "      failureDomain: '1'\n      providerID: stale\n      \
            identity: UserAssigned\n      osDisk:",
        )
        .replace(
            "      labels:\n        workers: demo",
            "      labels: {workers: demo, team: a, \
            app.kubernetes.io/instance: argo, cluster.x-k8s.io/deployment-name: x}",
        );
    let list = render(
        &cluster,
        "--instance-type Standard_D8s_v5 --zone westeurope-2 --capacity-type spot",
    )
    .json();
    let [machine, azure, config] = [0, 1, 2].map(|at| &list["items"][at]);
    assert_eq!(
        (&machine["spec"]["failureDomain"], &machine["spec"]["version"]),
        (&json!("2"), &json!("v1.34.3"))
    );
    let expected = json!({
        "vmSize": "Standard_D8s_v5", "spotVMOptions": {"evictionPolicy": "Delete"},
        "identity": "UserAssigned", "osDisk": {"osType": "Linux", "diskSizeGB": 64},
    });
    assert_eq!(azure["spec"], expected);
    for object in [machine, azure, config] {
        let labels = &object["metadata"]["labels"];
        assert_eq!([&labels["team"], &labels["cluster.x-k8s.io/cluster-name"]], ["a", "demo"]);
        for dropped in ["workers", "app.kubernetes.io/instance", "cluster.x-k8s.io/deployment-name"]
        {
            assert_eq!(labels[dropped], Value::Null, "{dropped}");
        }
    }
    let owner = |object: &Value| {
        [
            &object["metadata"]["ownerReferences"][0]["kind"],
            &object["metadata"]["ownerReferences"][0]["controller"],
        ]
        .map(Value::clone)
    };
    assert_eq!(
        [owner(machine), owner(azure)],
        [[json!("Cluster"), Value::Null], [json!("Machine"), json!(true)]]
    );
    let registration = &config["spec"]["joinConfiguration"]["nodeRegistration"];
    assert_eq!(
        registration["taints"],
        json!([{"key": "karpenter.sh/unregistered", "effect": "NoExecute"}])
    );
    assert_eq!(
        registration["kubeletExtraArgs"][0],
        json!({"name": "cloud-provider", "value": "external"})
    );
    assert_eq!(
        config["spec"]["files"][0]["contentFrom"]["secret"]["name"],
        "demo-workers-azure-json"
    );
}

#[test]
fn what_cannot_be_launched_is_refused_with_the_reason() {
    let ephemeral = example()
        .replace("osType: Linux", "osType: Linux\n        diffDiskSettings: {option: Local}");
    let adopting = format!(
        "{}---\n{{apiVersion: cluster.x-k8s.io/v1beta2, kind: MachineSet, metadata: {{name: \
         greedy}}, spec: {{selector: {{matchLabels: {{cluster.x-k8s.io/cluster-name: demo}}}}}}}}",
        example()
    );
    let cases = [
        (example(), "--instance-type Standard_D4ps_v5", "arm64"),
        (example(), "--instance-type Standard_B1s", "minimum"),
        (example(), "--instance-type standard_d4s_v5", "write Standard_D4s_v5"),
        (
            example(),
            "--instance-type Standard_D4s_v5 --zone westeurope-7",
            "westeurope-1, westeurope-2, westeurope-3",
        ),
        (ephemeral, "--instance-type Standard_D4s_v5", "ephemeral OS disk"),
        (adopting, "--instance-type Standard_D4s_v5", "MachineSet/greedy"),
    ];
    for (cluster, flags, reason) in cases {
        render(&cluster, flags).assert_exits(1, &[reason]);
    }
    let two_subnets = example().replace(
        "location: westeurope",
        "location: westeurope\n  networkSpec: {subnets: [{name: a, role: node}, {name: b, role: \
         node}]}",
    );
    render(&two_subnets, "--instance-type Standard_D4s_v5").assert_exits(2, &["subnetName"]);
}

#[test]
fn init_is_safe_as_it_stands() {
    let pool = run(&["init", "-f", &project("examples/cluster.yaml")], "").stdout;
    let hungry = read(project("examples/workload.yaml")).replace("replicas: 20", "replicas: 2000");
    let plan =
        run(&["plan", "-f", "-", "-o", "json"], [example(), pool, hungry].join("\n---\n")).json();
    let claims = crate::support::items(&plan["nodeClaims"]);
    let cores: Vec<u32> = claims
        .iter()
        .map(|it| {
            crate::support::text(&it["labels"]["karpenter.azure.com/sku-cpu"]).parse().unwrap()
        })
        .collect();
    assert!(
        cores.iter().all(|cores| *cores <= 64) && (200..=256).contains(&cores.iter().sum::<u32>()),
        "{cores:?}"
    );
    assert!(claims.iter().all(|claim| claim["capacityType"] == "on-demand"));
    run(&["init", "-f", "-", "--from", "typo"], example())
        .assert_exits(2, &["typo", "demo-workers"]);
    run(&["init", "-f", &project("examples/workload.yaml")], "").assert_exits(2, &["no Cluster"]);
}
