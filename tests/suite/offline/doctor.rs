//! `doctor -f`: a sound set-up, and one change at a time that a check must notice.

use serde_json::{Value, json};

use super::dump::{Dump, cores};
use crate::support::{Outcome, items, merged, project, read, reference_data, run, text};

const CREDENTIAL: &str = "hunter2";
const CAPI: &str = "cluster.x-k8s.io/v1beta2";

/// Each object is laid over the one of its kind and name, or else added.
fn set_up(changes: &[Value]) -> String {
    let examples = ["cluster", "nodepool"]
        .map(|name| read(project(&format!("examples/{name}.yaml"))))
        .join("\n---\n");
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&examples).unwrap();
    let reference = json!({
        "apiGroup": "controlplane.cluster.x-k8s.io",
        "kind": "KubeadmControlPlane",
        "name": "demo",
    });
    let sound = [
        object("", "Cluster", "demo", json!({"controlPlaneRef": reference})),
        object(
            "controlplane.cluster.x-k8s.io/v1beta2",
            "KubeadmControlPlane",
            "demo",
            json!({"version": "v1.34.3"}),
        ),
        machine_set(json!({"workers": "demo"})),
        cloud_config(json!({"vmType": "vmss", "loadBalancerSku": "Standard"})),
    ];
    for change in sound.iter().chain(changes) {
        let is_it = |it: &&mut Value| {
            it["kind"] == change["kind"] && it["metadata"]["name"] == change["metadata"]["name"]
        };
        match objects.iter_mut().find(is_it) {
            Some(old) => *old = merged(old.take(), change.clone()),
            None => objects.push(change.clone()),
        }
    }
    json!(objects).to_string()
}

fn object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    let object = json!({"kind": kind, "metadata": {"name": name}, "spec": spec});
    if api_version.is_empty() { object } else { merged(object, json!({"apiVersion": api_version})) }
}

fn templated(kind: &str, spec: Value) -> Value {
    let name = if kind == "NodePool" { "default" } else { "demo-workers" };
    object("", kind, name, json!({"template": {"spec": spec}}))
}

fn machine_set(labels: Value) -> Value {
    object(
        CAPI,
        "MachineSet",
        "old",
        json!({"clusterName": "demo", "selector": {"matchLabels": labels}}),
    )
}

fn secret(data: Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "demo-workers-azure-json"},
        "stringData": data,
    })
}

fn cloud_config(settings: Value) -> Value {
    secret(json!({
        "worker-node-azure.json": merged(json!({"aadClientSecret": CREDENTIAL}), settings).to_string(),
    }))
}

fn requiring(key: &str, value: &str) -> Value {
    templated(
        "NodePool",
        json!({"requirements": [{"key": key, "operator": "In", "values": [value]}]}),
    )
}

fn workload(kind: &str, name: &str, pod: Value) -> Value {
    object(
        "apps/v1",
        kind,
        name,
        json!({"template": {"spec": merged(json!({"containers": [{"name": "main"}]}), pod)}}),
    )
}

fn doctor(input: &str) -> (Outcome, Vec<Value>) {
    let outcome = run(&["doctor", "-f", "-", "-o", "json"], input);
    let report: Value =
        serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:?}"));
    assert!(
        !outcome.stdout.contains(CREDENTIAL) && !outcome.stderr.contains(CREDENTIAL),
        "{outcome:?}"
    );
    // The built-in catalog ages.
    let findings =
        items(&report["findings"]).iter().filter(|it| !text(&it["message"]).contains("days ago"));
    (outcome, findings.cloned().collect())
}

/// The findings that have a fix must be just these, each as a check, a status and part of the
/// message.
#[track_caller]
fn assert_finds(changes: &[Value], expected: &[(&str, &str, &str)]) {
    let (outcome, mut findings) = doctor(&set_up(changes));
    findings.retain(|finding| !text(&finding["fix"]).is_empty());
    let matches = |(found, (check, status, part)): (&Value, &(&str, &str, &str))| {
        found["check"] == *check
            && found["status"] == *status
            && text(&found["message"]).contains(part)
    };
    assert!(
        findings.len() == expected.len() && findings.iter().zip(expected).all(matches),
        "{expected:?} {findings:#?}"
    );
    assert_eq!(outcome.code, i32::from(expected.iter().any(|(_, status, _)| *status == "failed")));
}

fn not_checked(findings: &[Value]) -> Vec<&str> {
    findings.iter().filter(|it| it["status"] == "notChecked").map(|it| text(&it["check"])).collect()
}

#[test]
fn sound_files_pass_and_what_they_cannot_show_is_not_checked() {
    assert_finds(&[], &[]);
    let live_only = ["servers", "crds", "permissions", "controller"];
    assert_eq!(
        not_checked(&doctor(&set_up(&[])).1),
        [&live_only[..], &["cluster-autoscaler"]].concat()
    );

    let (outcome, findings) = doctor(&read(project("examples/nodepool.yaml")));
    let of_cluster =
        ["cluster", "templates", "secrets", "subnets", "versions", "machinesets", "cloud-provider"];
    assert_eq!(
        not_checked(&findings),
        [&live_only[..], &of_cluster, &["cluster-autoscaler"]].concat()
    );
    assert_eq!(outcome.code, 0);

    let (outcome, findings) = doctor(&read(project("examples/cluster.yaml")));
    let warned: Vec<_> = findings
        .iter()
        .filter(|it| it["status"] == "warning")
        .map(|it| text(&it["message"]))
        .collect();
    assert_eq!(
        (outcome.code, warned),
        (0, vec!["the files hold no ClusterAPINodeClass", "the files hold no NodePool"])
    );
    assert!(
        not_checked(&findings).contains(&"secrets")
            && !not_checked(&findings).contains(&"templates")
    );
}

fn paused() -> Value {
    object("", "Cluster", "demo", json!({"paused": true}))
}

fn two_subnets() -> Value {
    let subnets = ["a", "b"].map(|name| json!({"name": name, "role": "node"}));
    object("", "AzureCluster", "demo", json!({"networkSpec": {"subnets": subnets}}))
}

#[test]
fn faults_of_the_cluster_and_its_templates() {
    let class = |spec| object("", "ClusterAPINodeClass", "default", spec);
    let deployed = |spec| templated("MachineDeployment", spec);
    let reading = |name| {
        templated(
            "KubeadmConfigTemplate",
            json!({"files": [{"contentFrom": {"secret": {"name": name}}}]}),
        )
    };
    let tenant = merged(
        object("", "Cluster", "demo", json!({})),
        json!({"metadata": {"labels": {"karpenter.cluster.x-k8s.io/enabled": "true"}}}),
    );
    let in_subnet = |name| {
        templated("AzureMachineTemplate", json!({"networkInterfaces": [{"subnetName": name}]}))
    };
    let cases = [
        (vec![paused()], "cluster", "is paused"),
        (
            vec![object(
                "",
                "Cluster",
                "demo",
                json!({"infrastructureRef": {"kind": "AzureManagedCluster"}}),
            )],
            "cluster",
            "AKS",
        ),
        (
            vec![object("cluster.x-k8s.io/v1alpha4", "Cluster", "demo", json!({}))],
            "crds",
            "v1alpha4",
        ),
        (
            vec![deployed(json!({"infrastructureRef": {"name": "typo"}}))],
            "templates",
            "AzureMachineTemplate default/typo",
        ),
        (
            vec![class(json!({"scalableResourceSelector": {"matchLabels": {"a": "b"}}}))],
            "templates",
            "no MachineDeployment",
        ),
        (
            vec![
                tenant,
                class(json!({"images": [{"architecture": "arm64", "image": {"id": "x"}}]})),
            ],
            "templates",
            "spec.images is not allowed",
        ),
        (
            vec![secret(json!({"worker-node-azure.json": null, "azure.json": "{}"}))],
            "secrets",
            "no key worker-node-azure.json",
        ),
        (vec![two_subnets()], "subnets", "several node subnets"),
        (
            vec![deployed(json!({"version": "v1.35.0"}))],
            "versions",
            "newer than the control plane's v1.34.3",
        ),
        (
            vec![machine_set(json!({"workers": null, "karpenter.sh/nodepool": "default"}))],
            "machinesets",
            "MachineSet/old would adopt",
        ),
        (vec![class(json!({"catalogRef": {"name": "ours"}}))], "catalog", "InstanceCatalog ours"),
        (
            vec![object("", "AzureCluster", "demo", json!({"location": "atlantis"}))],
            "catalog",
            "no region",
        ),
    ];
    for (changes, check, part) in cases {
        assert_finds(&changes, &[(check, "failed", part)]);
    }
    assert_finds(&[two_subnets(), in_subnet("b")], &[]);
    assert_finds(&[two_subnets(), in_subnet("c")], &[("subnets", "warning", "only a, b")]);
    assert!(not_checked(&doctor(&set_up(&[reading("elsewhere")])).1).contains(&"secrets"));
    // One fault hides no other.
    assert_finds(
        &[paused(), two_subnets(), deployed(json!({"version": "v1.33.0"}))],
        &[
            ("cluster", "failed", "paused"),
            ("subnets", "failed", "several"),
            ("versions", "failed", "kubeadm"),
        ],
    );
    let spare = object(CAPI, "MachineDeployment", "spare", json!({"clusterName": "demo"}));
    assert_finds(&[spare], &[("templates", "warning", "spare must refer to")]);
}

#[test]
fn faults_of_pools() {
    let naming = |reference| templated("NodePool", json!({"nodeClassRef": reference}));
    let impossible = || requiring("karpenter.azure.com/sku-cpu", "7");
    let as_static = object("", "NodePool", "default", json!({"replicas": 2, "limits": null}));
    let cases = [
        (vec![naming(json!({"name": "typo"}))], ("nodeclasses", "failed", "names NodeClass typo")),
        (
            vec![naming(json!({"group": "karpenter.azure.com", "kind": "AKSNodeClass"}))],
            ("nodepools", "warning", "another provider"),
        ),
        (
            vec![impossible()],
            (
                "nodepools",
                "failed",
                "no size satisfies it: it requires karpenter.azure.com/sku-cpu",
            ),
        ),
        (vec![impossible(), as_static], ("nodepools", "failed", "no size satisfies it")),
        (
            vec![requiring("topology.kubernetes.io/zone", "eastus-1")],
            ("nodepools", "failed", "westeurope-1"),
        ),
        (
            vec![object("", "NodePool", "default", json!({"limits": {"cpu": "500m"}}))],
            ("nodepools", "warning", "limit on cpu"),
        ),
        (
            vec![merged(
                object("", "NodePool", "default", json!({})),
                json!({"metadata": {"annotations": {"karpenter.cluster.x-k8s.io/minimum-saving": "x"}}}),
            )],
            ("nodepools", "warning", "only its empty nodes are consolidated"),
        ),
    ];
    for (changes, expected) in cases {
        assert_finds(&changes, &[expected]);
    }
    let zonal = read(project("examples/nodepool.yaml"))
        .replace("karpenter.azure.com/sku-family", "topology.kubernetes.io/zone")
        .replace("[D, E, F]", "[westeurope-1]");
    assert_eq!(doctor(&zonal).0.code, 0, "the region is unknown");
    assert_eq!(run(&["doctor", "-f", "-", "--region", "eastus"], &zonal).code, 1);
}

#[test]
fn a_gpu_pool_needs_a_device_plugin_that_runs_on_its_nodes() {
    let pool = || requiring("karpenter.azure.com/sku-gpu-manufacturer", "nvidia");
    let taint =
        || templated("NodePool", json!({"taints": [{"key": "gpu", "effect": "NoSchedule"}]}));
    let plugin = |pod| workload("DaemonSet", "nvidia-device-plugin", pod);
    let missing = [("gpus", "warning", "no device plugin for nvidia.com/gpu")];
    assert_finds(&[pool()], &missing);
    assert_finds(&[pool(), workload("DaemonSet", "amdgpu-device-plugin", json!({}))], &missing);
    assert_finds(
        &[pool(), taint(), plugin(json!({}))],
        &[("gpus", "failed", "does not tolerate the taint gpu")],
    );
    assert_finds(
        &[pool(), plugin(json!({"nodeSelector": {"accelerator": "x"}}))],
        &[("gpus", "failed", "needs accelerator")],
    );
    let fitting = json!({
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
        "nodeSelector": {"nvidia.com/gpu.present": "true"},
    });
    assert_finds(&[pool(), taint(), plugin(fitting)], &[]);
    assert_finds(&[pool(), workload("Deployment", "gpu-operator", json!({}))], &[]);

    let open = || templated("NodePool", json!({"requirements": []}));
    let asking =
        json!({"containers": [{"name": "main", "resources": {"limits": {"nvidia.com/gpu": 1}}}]});
    assert_finds(&[open()], &[]);
    assert_finds(&[open(), workload("Deployment", "training", asking)], &missing);
}

#[test]
fn cluster_autoscaler_competes_if_it_runs_and_has_something_to_scale() {
    let key = |end| format!("cluster.x-k8s.io/cluster-api-autoscaler-node-group-{end}-size");
    let annotations = json!({"metadata": {"annotations": {key("min"): "0", key("max"): "9"}}});
    let group = || merged(templated("MachineDeployment", json!({})), annotations.clone());
    let running = || workload("Deployment", "cluster-autoscaler", json!({}));
    assert_finds(
        &[group(), running()],
        &[("cluster-autoscaler", "failed", "scales MachineDeployment/demo-workers")],
    );
    assert_finds(&[group()], &[("cluster-autoscaler", "warning", "if it runs")]);
    assert_finds(&[running()], &[("cluster-autoscaler", "warning", "if it scales")]);
    assert_finds(&[merged(running(), json!({"spec": {"replicas": 0}}))], &[]);
}

#[test]
fn cloud_provider_settings_that_leave_standalone_vms_out_and_nothing_else_is_shown() {
    let scale_set_error = "can not extract scale set name from ipConfigurationID";
    let cases = [
        (json!({"disableAvailabilitySetNodes": true}), Some(scale_set_error)),
        (json!({"vmType": null, "disableAvailabilitySetNodes": true}), Some(scale_set_error)),
        (json!({"disableAvailabilitySetNodes": true, "enableVmssFlexNodes": true}), None),
        (json!({"vmType": "standard"}), None),
        (json!({"vmType": CREDENTIAL, "disableAvailabilitySetNodes": true}), Some("from starting")),
        (json!({"vmType": "VmssFlex"}), Some("vmssflex")),
        (json!({"loadBalancerSKU": "Basic"}), Some("Basic load balancer")),
    ];
    for (settings, part) in cases {
        assert_finds(
            &[cloud_config(settings)],
            part.map(|part| ("cloud-provider", "failed", part)).as_slice(),
        );
    }
    let holding = |content: String| secret(json!({"worker-node-azure.json": content}));
    let basic = [("cloud-provider", "failed", "Basic")];
    assert_finds(
        &[holding(format!("aadClientSecret: {CREDENTIAL}\nloadBalancerSku: basic"))],
        &basic,
    );
    for malformed in [
        format!("{{\"a\": [{CREDENTIAL}"),
        format!("disableAvailabilitySetNodes: {CREDENTIAL}"),
        CREDENTIAL.into(),
    ] {
        assert!(not_checked(&doctor(&set_up(&[holding(malformed)])).1).contains(&"cloud-provider"));
    }

    // The control plane's file is the one that cloud-controller-manager reads.
    let plane = |content: &str| {
        let files = json!([{"path": "/etc/kubernetes/azure.json", "content": content}]);
        object("", "KubeadmControlPlane", "demo", json!({"kubeadmConfigSpec": {"files": files}}))
    };
    assert_finds(
        &[plane("loadBalancerSku: basic")],
        &[("cloud-provider", "failed", "KubeadmControlPlane/demo")],
    );
    assert_finds(
        &[plane("{}"), cloud_config(json!({"loadBalancerSku": "basic"}))],
        &[("cloud-provider", "warning", "Basic")],
    );
}

#[test]
fn text_has_each_fix_and_no_escape_reaches_a_pipe() {
    let renamed =
        templated("MachineDeployment", json!({"infrastructureRef": {"name": "a\u{1b}[2Jb"}}));
    let outcome = run(&["doctor", "-f", "-"], set_up(&[paused(), renamed]));
    let lines: Vec<_> = outcome
        .stdout
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    let at = lines
        .iter()
        .position(|line| line.starts_with("FAILED cluster Cluster default/demo is paused"))
        .unwrap();
    assert!(
        lines[at + 1].starts_with("fix: set its spec.paused")
            && lines.last().unwrap().starts_with("2 failures, ")
    );
    assert!(outcome.code == 1 && outcome.stdout.contains("a\u{fffd}[2Jb"), "{outcome:?}");

    run(&["doctor", "-f", "-"], "kind: [").assert_exits(2, &["standard input", "not valid YAML"]);
    run(&["doctor", "-f", "-", "--as", "someone"], "").assert_exits(2, &["--as"]);
    run(&["doctor", "--request-timeout", "0s"], "").assert_exits(2, &["1s to 1h"]);
}

#[test]
fn without_a_server_there_are_findings_all_the_same() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("--cluster-api-url=http://me:{CREDENTIAL}@{}", silent.local_addr().unwrap());
    let outcome = run(&["doctor", "-o", "json", "--request-timeout=5s", &url], "");
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let [workload, management, rest @ ..] = items(&report["findings"]) else {
        panic!("{outcome:?}")
    };
    assert!(text(&workload["message"]).contains("no cluster to connect to"), "{workload}");
    assert!(
        text(&management["message"]).contains("unreachable: no answer within 5s"),
        "{management}"
    );
    assert_eq!((outcome.code, &report["failures"], not_checked(rest).len()), (1, &json!(2), 15));
    assert!(!outcome.stdout.contains(CREDENTIAL));

    let manual = read(project("docs/troubleshooting.md"));
    assert_eq!(
        items(&report["findings"])
            .iter()
            .find(|it| !manual.contains(&format!("| `{}` |", text(&it["check"])))),
        None
    );
}

#[test]
#[ignore = "needs upstream files in KARPENTER_CAPI_REFERENCE"]
fn capz_own_cluster_templates_pass() {
    let folder = reference_data();
    for flavor in [
        "default",
        "custom-vnet",
        "ephemeral",
        "flatcar",
        "nvidia-gpu",
        "private",
        "spot",
        "topology",
    ] {
        let files = [
            format!("{folder}/upstream/clusters/capz-{flavor}.yaml"),
            project("examples/nodepool.yaml"),
        ];
        let (outcome, findings) = doctor(&files.map(read).join("\n---\n"));
        assert_eq!(
            (outcome.code, findings.iter().find(|it| it["fix"].is_string())),
            (0, None),
            "{flavor}"
        );
    }
}

#[test]
fn a_rollout_that_has_stopped_is_a_warning_that_names_the_pods() {
    let warnings = |reason: &str, message: &str| {
        let stop = json!({"type": "RolloutHealthy", "status": "False", "reason": reason, "message": message});
        let dump = Dump::new()
            .pool(json!({"status": {"conditions": [stop]}}))
            .node("old", "small", cores(2))
            .edit(
                "NodeClaim",
                json!({"status": {"conditions": [{"type": "Drifted", "status": "True"}]}}),
            )
            .node("new", "small", cores(1));
        let report = dump.run(&["doctor", "-o", "json"]).json();
        let found = items(&report["findings"]).iter();
        let found = found.filter(|it| it["check"] == "nodepools" && it["status"] == "warning");
        found.map(|it| text(&it["message"]).to_string()).collect::<Vec<_>>()
    };
    assert_eq!(
        warnings("EvictedPodsNotBack", "Deployment web lacks a pod"),
        ["NodePool p: its disruption has stopped: Deployment web lacks a pod"]
    );
    assert_eq!(
        warnings("ReplacementFailed", "A node did not join"),
        [
            "NodePool p: A node did not join. These pods stay on drifted nodes: default/old-0, default/old-1"
        ]
    );
}
