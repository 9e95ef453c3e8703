//! Each placement, installed with each real tool, at work as its own ServiceAccount.

mod manifests;
pub mod pod;
pub mod shell;

use karpenter_capi::demo::{install, plane::ControlPlane, setup::kubeconfig_secret};
use serde_json::{Value, json};

use self::{
    pod::{Container, controller_pods},
    shell::{IMAGE, Shell, for_cluster},
};
use super::{manual, rig::*};
use crate::support::{items, project, read, text};

const CRD: &str = "CustomResourceDefinition";

/// Starts servers without our CRDs. The shell's tools act on the last server, where the
/// controller's pods go.
async fn prepare(has_two_servers: bool, tools: &[&str]) -> (Rig, Shell) {
    let shell = Shell::with(tools);
    let rig =
        Rig::prepare(Setup { own_crds: Vec::new(), has_two_servers, ..Setup::default() }).await;
    shell.write("kubeconfig", read(host(&rig).kubeconfig()));
    (rig, shell)
}

fn host(rig: &Rig) -> &ControlPlane {
    rig.planes.last().unwrap()
}

async fn restrict(rig: &Rig, namespace: &str) {
    let metadata =
        json!({"name": namespace, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}});
    rig.management
        .apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}))
        .await
        .unwrap();
}

async fn launch_a_node(rig: &Rig) {
    rig.apply([deployment("probe", 1, json!({}))]).await;
    rig.await_running("probe", 1).await;
    rig.await_ready_claims(1).await;
    rig.scale("probe", 0).await;
}

/// Launches a node and removes it, without waiting for consolidation.
async fn serve_briefly(rig: &Rig) {
    let container = Container::start(host(rig)).await;
    launch_a_node(rig).await;
    rig.delete("NodeClaim", &rig.names("NodeClaim").await[0]).await;
    rig.await_nothing_left().await;
    container.stop().await;
}

async fn await_no_pods(rig: &Rig) {
    until("the controller's pods to go", async || {
        controller_pods(host(rig)).await.is_empty().then_some(())
    })
    .await;
}

async fn serve_from_overlay(rig: &Rig, shell: &Shell, overlay: &str, more: Value) {
    let mut objects = shell.kustomize(overlay, more).await;
    let apply = |objects: &[Value], verb: &str| {
        shell.write("objects.json", objects.iter().map(Value::to_string).collect::<String>());
        format!("kubectl {verb} -f objects.json")
    };
    shell.run(&apply(&objects, "apply --server-side")).await;
    serve_briefly(rig).await;
    objects.retain(|object| object["kind"] != CRD && object["kind"] != "Namespace");
    shell.run(&apply(&objects, "delete")).await;
    await_no_pods(rig).await;
}

async fn the_server_accepts_the_examples(shell: &Shell) {
    let apply = "kubectl apply --server-side --force-conflicts --validate=strict --dry-run=server";
    let pools = ["pools", "pools/static.yaml.example", "custom-subnet", "providers"];
    shell.run(&format!("{apply} -f examples/{}", pools.join(" -f examples/"))).await;
    shell.run("kubectl create namespace karpenter-capi").await;
    for example in ["private-cluster", "fleet"] {
        shell.run(&format!("{apply} -k examples/{example}")).await;
    }
}

#[tokio::test]
async fn a_self_managed_cluster_is_served_from_the_chart_and_from_the_overlay() {
    let (rig, shell) = prepare(false, &["helm", "kubectl", "kustomize"]).await;
    restrict(&rig, "kube-system").await;
    shell.run("kubectl apply --server-side -f crds/karpenter.sh_nodeoverlays.yaml").await;
    let theirs = rig.get(CRD, "nodeoverlays.karpenter.sh").await["metadata"]["annotations"].take();
    shell.set_values(json!({"cluster": "default/demo", "networkPolicy": {"enabled": true}}));
    let helm = "helm upgrade --install karpenter-capi config/chart -n kube-system -f values.json";
    shell.run(helm).await;

    let container = Container::start(host(&rig)).await;
    rig.apply([class(json!({})), pool("default", json!({}))]).await;
    rig.scale_up_and_down().await;
    // All that time our own nodes were the only Linux ones.
    assert!(controller_pods(host(&rig)).await.iter().all(|pod| pod["spec"]["nodeName"].is_null()));
    rig.await_event("karpenter-capi-", "FailedScheduling", "clusterapinodeclass").await;
    let annotations = json!({
        "cluster.x-k8s.io/cluster-name": "demo",
        "cluster.x-k8s.io/cluster-namespace": "default",
    });
    let as_real = json!({"labels": {"kubernetes.io/os": "linux"}, "annotations": annotations});
    rig.patch("Node", "control-plane", json!({"metadata": as_real})).await;
    shell.run("kubectl rollout status -n kube-system deployment/karpenter-capi --timeout=3m").await;
    container.stop().await;

    let columns =
        async || rig.get(CRD, "nodepools.karpenter.sh").await["spec"]["versions"][0].take();
    let current = columns().await;
    let outdate = r#"[{"op": "remove", "path": "/spec/versions/0/additionalPrinterColumns"}]"#;
    shell
        .run(&format!(
            "kubectl patch crd nodepools.karpenter.sh --field-manager helm --type json \
            -p '{outdate}'"
        ))
        .await;
    shell.run(&format!("{helm} $(helm upgrade --help | grep -o -m1 -e --force-conflicts)")).await;
    assert_eq!(columns().await, current);
    shell.run("helm uninstall karpenter-capi -n kube-system").await;
    await_no_pods(&rig).await;
    assert_eq!(rig.names("NodePool").await, ["default"]);
    assert_eq!(rig.get(CRD, "nodeoverlays.karpenter.sh").await["metadata"]["annotations"], theirs);

    serve_from_overlay(&rig, &shell, "self-managed", json!({})).await;
    the_server_accepts_the_examples(&shell).await;
}

/// The module is called as examples/README.md has it, with the kubeconfigs that getting started has
/// left.
async fn terraform_enables_a_cluster_and_takes_it_back(rig: &Rig, shell: &Shell) {
    let readme = read(project("examples/README.md"));
    let call = manual::blocks(&readme, "hcl")[0].replace("my-cluster", "demo");
    shell.write("main.tf", call.replace("./karpenter-capi/", "./"));
    shell.write("pool.yaml", read(project("examples/nodepool.yaml")));
    let provider = install::program("terraform-provider-helm_v3.1.2").unwrap();
    let folder = provider.parent().unwrap();
    shell.write(
        ".tofurc",
        format!(
            "provider_installation {{\n dev_overrides {{ \"hashicorp/helm\" = {folder:?} }}\n}}"
        ),
    );
    shell
        .run(
            "tofu fmt -check -diff main.tf examples/terraform && tofu get && tofu apply \
        -auto-approve",
        )
        .await;
    assert!(
        text(&controller_pods(host(rig)).await[0]["spec"]["containers"][0]["image"])
            .starts_with(IMAGE)
    );

    let container = Container::start(host(rig)).await;
    launch_a_node(rig).await;
    shell.run("tofu destroy -auto-approve").await;
    assert!(rig.cloud().running() == 0 && rig.names("NodePool").await.is_empty());
    assert!(rig.names("ClusterAPINodeClass").await.is_empty());
    drop(container);
    await_no_pods(rig).await;
}

async fn a_fleet_serves_from_the_chart_and_from_the_overlay(rig: &Rig, shell: &Shell) {
    shell
        .run("kubectl patch cluster demo --type merge --patch-file examples/fleet/cluster.patch")
        .await;
    restrict(rig, "karpenter-capi").await;
    rig.delete(CRD, "nodeoverlays.karpenter.sh").await;
    rig.await_gone(CRD, "nodeoverlays.karpenter.sh").await;
    shell.set_values(json!({"placement": "fleet", "fleet": {"namespaces": ["default"]}}));
    shell.run("helm install karpenter-capi config/chart -n karpenter-capi -f values.json").await;
    serve_briefly(rig).await;
    assert!(
        !items(&rig.get(CRD, "nodeoverlays.karpenter.sh").await["spec"]["versions"]).is_empty()
    );
    shell.run("helm uninstall karpenter-capi -n karpenter-capi").await;
    await_no_pods(rig).await;
    serve_from_overlay(rig, shell, "fleet", json!({})).await;
}

#[tokio::test]
async fn a_management_cluster_serves_as_the_manual_says_and_from_every_other_tool() {
    let (rig, shell) = prepare(true, &["helm", "kubectl", "kustomize", "tofu"]).await;
    rig.apply([kubeconfig_secret("demo", &read(rig.planes[0].kubeconfig()))]).await;
    restrict(&rig, "default").await;
    manual::getting_started_works(&rig, &shell).await;
    await_no_pods(&rig).await;
    terraform_enables_a_cluster_and_takes_it_back(&rig, &shell).await;

    rig.apply([class(json!({})), pool("default", json!({}))]).await;
    let named =
        merged(for_cluster("default/demo", &["network-policy"]), json!({"namePrefix": "demo-"}));
    serve_from_overlay(&rig, &shell, "management", named).await;
    a_fleet_serves_from_the_chart_and_from_the_overlay(&rig, &shell).await;
    let ours = |crd: &Value| text(&crd["spec"]["group"]).starts_with("karpenter.");
    assert!(!rig.management.list(CRD, "").await.unwrap().iter().any(ours));
}
