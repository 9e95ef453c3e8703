//! Other providers: their profiles, blueprints of one size, and upstream's own clusters.

use serde_json::{Value, json};

use crate::{
    fixtures::{Provider, solitary_pods},
    support::{Outcome, files_in, items, merged, project, read, reference_data, run, text},
};

fn example(name: &str) -> String {
    read(project(&format!("examples/providers/{name}.yaml")))
}

fn on(command: &str, parts: &[&str]) -> Outcome {
    let arguments: Vec<_> = command.split(' ').chain(["-f", "-", "-o", "json"]).collect();
    run(&arguments, parts.join("\n---\n"))
}

fn specs(list: &Value) -> [&Value; 3] {
    [0, 1, 2].map(|at| &list["items"][at]["spec"])
}

#[test]
fn each_example_plans_and_puts_size_spot_and_zone_where_its_provider_has_them() {
    let cases = [
        (
            "aws",
            "AWS/v1beta2",
            json!({"instanceType": "a", "marketType": "Spot", "instanceID": "i"}),
            "m6i.2xlarge --zone eu-west-1b",
            json!({"instanceType": "m6i.2xlarge"}),
            json!("eu-west-1b"),
        ),
        (
            "aws",
            "AWS/v1beta2",
            json!({"spotMarketOptions": {"maxPrice": "1"}}),
            "m6i.large --capacity-type spot",
            json!({"instanceType": "m6i.large", "spotMarketOptions": {"maxPrice": "1"}}),
            json!("eu-west-1a"),
        ),
        (
            "aws",
            "AWS/v1beta2",
            json!({"subnet": {"id": "s"}}),
            "m6i.large",
            json!({"instanceType": "m6i.large", "subnet": {"id": "s"}}),
            Value::Null,
        ),
        (
            "gcp",
            "GCP/v1beta1",
            json!({"preemptible": true}),
            "n2-standard-8 --capacity-type spot",
            json!({"instanceType": "n2-standard-8", "provisioningModel": "Spot"}),
            json!("europe-west4-a"),
        ),
        (
            "openstack",
            "OpenStack/v1beta1",
            json!({"flavorID": "1"}),
            "m1.xlarge",
            json!({"flavor": "m1.xlarge"}),
            Value::Null,
        ),
        (
            "openstack",
            "OpenStack/v1beta2",
            json!({"flavor": {"id": "1"}}),
            "m1.xlarge",
            json!({"flavor": {"filter": {"name": "m1.xlarge"}}}),
            Value::Null,
        ),
        (
            "hetzner",
            "HCloud/v1beta1",
            json!({"type": "a"}),
            "cpx22",
            json!({"type": "cpx22"}),
            json!("fsn1"),
        ),
        (
            "vsphere",
            "VSphere/v1beta2",
            json!({"numCPUs": 2, "diskGiB": 25}),
            "large",
            json!({"numCPUs": 8, "memoryMiB": 32768, "diskGiB": 25}),
            Value::Null,
        ),
        (
            "other",
            "Acme/v1",
            json!({"billing": {"account": "a"}}),
            "two --capacity-type spot",
            json!({
                "hardware": {"plan": "two"},
                "billing": {"account": "a", "interruptible": true},
            }),
            json!("north"),
        ),
    ];
    for (name, machine, spec, flags, expected, zone) in cases {
        let cluster = Provider { machine, spec, ..Provider::default() }.yaml();
        let list =
            on(&format!("render --instance-type {flags}"), &[&cluster, &example(name)]).json();
        assert_eq!(
            [specs(&list)[1], &specs(&list)[0]["failureDomain"]],
            [&expected, &zone],
            "{name}"
        );
        let plan = on("plan", &[&cluster, &example(name), &solitary_pods(3)]).json();
        assert_eq!(items(&plan["nodeClaims"]).len(), 3, "{name}: {plan:#}");
        assert!(!plan.to_string().contains("azure"), "{plan:#}");
    }
}

#[test]
fn labels_and_taints_go_where_each_bootstrap_provider_has_them() {
    let label = "karpenter.sh/nodepool=aws";
    let taint = "karpenter.sh/unregistered:NoExecute";
    let cases = [
        (
            "RKE2/v1beta2",
            [("/agentConfig/nodeLabels", label), ("/agentConfig/nodeTaints/0", taint)],
        ),
        (
            "KThrees/v1beta2",
            [("/agentConfig/nodeLabels", label), ("/agentConfig/nodeTaints/0", taint)],
        ),
        (
            "Talos/v1alpha3",
            [("/strategicPatches/0", "nodeLabels"), ("/strategicPatches/0", "registerWithTaints")],
        ),
        (
            "EKS/v1beta2",
            [
                ("/kubeletExtraArgs/node-labels", label),
                ("/kubeletExtraArgs/register-with-taints", taint),
            ],
        ),
        (
            "Nodeadm/v1beta2",
            [
                ("/kubelet/flags/0", "--node-labels=karpenter"),
                ("/kubelet/flags/1", "--register-with-taints=karpenter"),
            ],
        ),
        ("Acme/v1", [("/node/labels/karpenter.sh~1nodepool", "other"), ("/node/taints/0", taint)]),
    ];
    for (config, expected) in cases {
        let (machine, name, size) = if config == "Acme/v1" {
            (config, "other", "two")
        } else {
            ("AWS/v1beta2", "aws", "m6i.large")
        };
        let cluster = Provider { machine, config, ..Provider::default() }.yaml();
        let outcome = on(&format!("render --instance-type {size}"), &[&cluster, &example(name)]);
        for (pointer, part) in expected {
            let found = specs(&outcome.json())[2].pointer(pointer).cloned().unwrap_or_default();
            assert!(
                found.to_string().contains(part) && outcome.stderr.is_empty(),
                "{config}: {outcome:?}"
            );
        }
    }
}

#[test]
fn unknown_kinds_work_as_far_as_they_can_and_say_where_they_cannot() {
    let cluster = Provider { config: "Acme/v1", ..Provider::default() }.yaml();
    let outcome = on("render --instance-type m6i.large", &[&cluster, &example("aws")]);
    outcome.assert_exits(0, &["AcmeConfig", "any pod can land on it"]);
    assert_eq!(specs(&outcome.json())[2], &json!({}));
    let tuned = example("aws").replace("  catalogRef:", "  kubelet: {maxPods: 9}\n  catalogRef:");
    on("render", &[&cluster, &tuned]).assert_exits(2, &["spec.kubelet", "spec.bootstrapProfile"]);
    let cluster = Provider { machine: "Acme/v1", ..Provider::default() }.yaml();
    on("render", &[&cluster, &example("aws")])
        .assert_exits(2, &["AcmeMachineTemplate", "infrastructureProfile.sizeField"]);
}

#[test]
fn without_a_catalog_a_blueprint_is_one_size_within_its_max_size() {
    let annotated = |more: Value| {
        let mut all = merged(
            json!({
                "cpu": "4",
                "memory": "16G",
                "gpu-count": "1",
                "maxPods": "20",
                "labels": "team=a,topology.kubernetes.io/zone=z",
                "taints": "gpu=1:PreferNoSchedule",
            }),
            more,
        );
        let named = all.as_object_mut().unwrap().iter().map(|(key, value)| {
            (
                if key.contains('/') {
                    key.clone()
                } else {
                    format!("capacity.cluster-autoscaler.kubernetes.io/{key}")
                },
                value.clone(),
            )
        });
        let spec = json!({"instanceType": "g4dn.xlarge", "spotMarketOptions": {}});
        Provider { spec, annotations: named.collect(), replicas: 2, ..Provider::default() }.yaml()
    };
    let limited = annotated(json!({
        "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size": "5",
        "karpenter.cluster.x-k8s.io/price-per-hour": "0.5",
    }));
    let pool = run(&["init", "-f", "-"], &limited).stdout;
    let plan = on("plan", &[&limited, &pool, &solitary_pods(4)]).json();
    let claim = &plan["nodeClaims"][0];
    assert_eq!(
        json!([
            items(&plan["nodeClaims"]).len(),
            claim["instanceType"],
            claim["zone"],
            claim["capacityType"],
            claim["labels"]["team"],
            claim["pricePerHour"]
        ]),
        json!([3, "g4dn.xlarge", "z", "spot", "a", 0.5])
    );
    assert!(
        text(&plan["unschedulable"][0]["reason"])
            .contains("max-size annotation of my-cluster-md-0"),
        "{plan:#}"
    );
    let size = &on("catalog list", &[&limited]).json()[0];
    assert_eq!([&size["capacity"]["nvidia.com/gpu"], &size["capacity"]["pods"]], ["1", "20"]);
    let list = on("render", &[&limited, &pool]).json();
    assert_eq!(
        [specs(&list)[1], &specs(&list)[0]["failureDomain"]],
        [&json!({"instanceType": "g4dn.xlarge", "spotMarketOptions": {}}), &Value::Null]
    );
    assert!(specs(&list)[2].to_string().contains("PreferNoSchedule"));

    on("render", &[&annotated(json!({"memory": "lots"})), &pool])
        .assert_exits(2, &["MachineDeployment/my-cluster-md-0", "kubernetes.io/memory"]);
    on("render", &[&annotated(json!({"taints": "a"})), &pool])
        .assert_exits(2, &["key=value:NoSchedule"]);
    on("render", &[&annotated(json!({"cpu": null})), &pool])
        .assert_exits(2, &["kubernetes.io/cpu", "catalogRef"]);
    let status =
        json!({"capacity": {"cpu": "2", "memory": "8Gi"}, "nodeInfo": {"architecture": "arm64"}});
    let size = &on("catalog list", &[&Provider { status, ..Provider::default() }.yaml()]).json()[0];
    assert_eq!(
        [&size["name"], &size["capacity"]["cpu"], &size["labels"]["kubernetes.io/arch"]],
        ["my-cluster-md-0", "2", "arm64"]
    );
}

#[test]
#[ignore = "needs upstream files in KARPENTER_CAPI_REFERENCE"]
fn every_upstream_cluster_renders_or_says_what_is_missing() {
    let reference = reference_data();
    for file in files_in(format!("{reference}/upstream/clusters"), "yaml") {
        let name = file.file_stem().unwrap().to_str().unwrap();
        let cluster = read(&file);
        let init = run(&["init", "-f", "-"], &cluster);
        let render =
            |flags: &str, pair: &str| on(format!("render {flags}").trim(), &[&cluster, pair]);
        let with_catalog = |provider, size: &str| {
            init.assert_exits(0, &[]);
            let list = render(
                &format!("--instance-type {size}"),
                &example(provider).replace("my-cluster", name),
            )
            .json();
            assert!(
                provider == "vsphere" || specs(&list)[1].to_string().contains(size),
                "{list:#}"
            );
            assert!(specs(&list)[2].to_string().contains("karpenter.sh/unregistered"), "{list:#}");
        };
        match name.split('-').next().unwrap() {
            _ if name == "capz-aks-byo" => init.assert_exits(2, &["managed by AKS"]),
            _ if name.ends_with("topology") => {
                render("", &init.stdout).assert_exits(2, &["ClusterClass", "kubectl get"]);
            }
            "capz" | "k3s" => {
                let list = render("--instance-type Standard_D8ds_v5", &init.stdout).json();
                assert_eq!(
                    [&specs(&list)[1]["vmSize"], &specs(&list)[1]["spotVMOptions"]],
                    [&json!("Standard_D8ds_v5"), &Value::Null]
                );
            }
            "capv" => {
                assert_eq!(specs(&render("", &init.stdout).json())[1]["numCPUs"], 2);
                with_catalog("vsphere", "large");
            }
            other => {
                render("", &init.stdout)
                    .assert_exits(2, &["capacity.cluster-autoscaler.kubernetes.io/cpu"]);
                match other {
                    "capg" => with_catalog("gcp", "n2-standard-8"),
                    "capo" => with_catalog("openstack", "m1.xlarge"),
                    "caph" => with_catalog("hetzner", "cpx22"),
                    _ => with_catalog("aws", "m6i.2xlarge"),
                }
            }
        }
    }
}
