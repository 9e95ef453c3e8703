//! The main job against the real Cluster API core and kubeadm bootstrap managers. See `docs/testing.md`.

use std::path::Path;

use base64::{Engine, prelude::BASE64_STANDARD};
use karpenter_capi::testkit::sim::{
    admin::documents,
    live::{Conditions, Managers, Simulator},
    plane::Plane,
    process::{Process, free_ports},
    stage::cloud_config_secret,
};
use serde_json::{Value, json};

use super::{rig::*, upstream::capz};
use crate::support::{items, read, reference_data, skip, text};

const CLUSTER: &str = "capz-default";

async fn start_manager(plane: &Plane, folder: &str, program: &str, config: &str) -> Process {
    let [webhook, health] = free_ports().unwrap();
    let client = |path: &str| json!({"url": format!("https://127.0.0.1:{webhook}{path}"), "caBundle": BASE64_STANDARD.encode(&plane.certificate_authority)});
    for crd in crds_in(format!("{folder}/source/{config}/crd/bases")) {
        let conversion = json!({"strategy": "Webhook", "webhook": {"clientConfig": client("/convert"), "conversionReviewVersions": ["v1"]}});
        let labels = json!({"cluster.x-k8s.io/v1beta1": "v1beta1", "cluster.x-k8s.io/v1beta2": "v1beta2"});
        plane
            .admin
            .apply(&merged(crd, json!({"metadata": {"labels": labels}, "spec": {"conversion": conversion}})))
            .await
            .unwrap();
    }
    for mut configuration in documents(&read(format!("{folder}/source/{config}/webhook/manifests.yaml"))).unwrap() {
        configuration["metadata"] = json!({"name": program});
        for hook in configuration["webhooks"].as_array_mut().unwrap() {
            hook["clientConfig"] = client(text(&hook["clientConfig"]["service"]["path"]));
        }
        plane.admin.apply(&configuration).await.unwrap();
    }
    let arguments = [
        format!("--kubeconfig={}", plane.kubeconfig().display()),
        format!("--webhook-port={webhook}"),
        format!("--webhook-cert-dir={}", plane.file("").display()),
        format!("--health-addr=127.0.0.1:{health}"),
        "--diagnostics-address=0".into(),
        "--skip-crd-migration-phases=StorageVersionMigration,CleanupManagedFields".into(),
    ];
    let mut manager =
        Process::start(Path::new(&format!("{folder}/{program}")), arguments, plane.file(&format!("{program}.log")))
            .unwrap();
    until(program, async || {
        manager.check_running().unwrap();
        std::net::TcpStream::connect(("127.0.0.1", webhook)).ok()
    })
    .await;
    manager
}

/// A control plane that Cluster API takes for initialized, without a control plane provider.
async fn seed(rig: &Rig, cluster: Vec<Value>) {
    let (plane, labels) = (&rig.planes[0], json!({"cluster.x-k8s.io/cluster-name": CLUSTER}));
    let secret = |suffix: &str, data: Value| {
        let metadata = json!({"name": format!("{CLUSTER}-{suffix}"), "labels": labels});
        json!({"apiVersion": "v1", "kind": "Secret", "type": "cluster.x-k8s.io/secret", "metadata": metadata, "stringData": data})
    };
    let authority = json!({"tls.crt": plane.certificate_authority, "tls.key": read(plane.file("tls.key"))});
    rig.apply([
        secret("kubeconfig", json!({"value": read(plane.kubeconfig())})),
        secret("ca", authority),
        cloud_config_secret("capz-default-md-0"),
    ])
    .await;
    for object in cluster {
        let change = match text(&object["kind"]) {
            "KubeadmControlPlane" => continue,
            "Cluster" => json!({"controlPlaneRef": null}),
            "AzureCluster" => json!({"controlPlaneEndpoint": {"host": "example.com", "port": 6443}}),
            "MachineDeployment" => json!({"replicas": 0}),
            _ => json!({}),
        };
        rig.apply([merged(object, json!({"spec": change}))]).await;
    }
    let zones = json!({"1": {"controlPlane": true}, "2": {"controlPlane": true}, "3": {"controlPlane": true}});
    rig.management
        .patch_status("AzureCluster", CLUSTER, json!({"ready": true, "failureDomains": zones}))
        .await
        .unwrap();

    let (id, infrastructure) = ("azure:///control-plane", "infrastructure.cluster.x-k8s.io");
    let metadata = json!({"name": "control-plane", "labels": merged(labels.clone(), json!({"cluster.x-k8s.io/control-plane": ""}))});
    let reference = json!({"apiGroup": infrastructure, "kind": "AzureMachine", "name": "control-plane"});
    let machine = json!({"clusterName": CLUSTER, "version": "v1.34.1", "bootstrap": {"dataSecretName": "none"}, "infrastructureRef": reference});
    let vm = json!({"vmSize": "Standard_D2s_v3", "osDisk": {"osType": "Linux"}, "providerID": id});
    let node =
        json!({"providerID": id, "taints": [{"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"}]});
    let objects = [
        (format!("{infrastructure}/v1beta1"), "AzureMachine", vm),
        ("cluster.x-k8s.io/v1beta2".into(), "Machine", machine),
        ("v1".into(), "Node", node),
    ];
    rig.apply(
        objects.map(
            |(version, kind, spec)| json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}),
        ),
    )
    .await;
    rig.management.patch_status("AzureMachine", "control-plane", json!({"ready": true})).await.unwrap();
}

/// Everything about a running node that the controller reads and that Cluster API wrote.
async fn observe(rig: &Rig) -> Value {
    rig.apply([deployment("probe", 1, json!({}))]).await;
    let name = text(&rig.await_running("probe", 1).await[0]["spec"]["nodeName"]).to_string();
    let claim = rig.await_ready_claims(1).await.remove(0);
    let (machine, node) = (rig.get("Machine", &name).await, rig.get("Node", &name).await);
    let annotations = ["machine", "cluster-name", "cluster-namespace"]
        .map(|key| &node["metadata"]["annotations"][format!("cluster.x-k8s.io/{key}")]);
    let owners: Vec<_> = items(&machine["metadata"]["ownerReferences"])
        .iter()
        .map(|owner| [&owner["kind"], &owner["controller"]])
        .collect();
    let (spec, status) = (&machine["spec"], &machine["status"]);
    let facts = json!([
        machine["metadata"]["finalizers"],
        owners,
        spec["bootstrap"]["dataSecretName"],
        spec["providerID"],
        spec["failureDomain"],
        status["nodeRef"]["name"],
        status["phase"],
        node["spec"]["taints"],
        annotations,
    ]);
    rig.delete("Deployment", "probe").await;
    rig.delete("NodeClaim", &super::rig::name(&claim)).await;
    rig.await_nothing_left().await;
    rig.cloud().started.clear();
    serde_json::from_str(&facts.to_string().replace(&name, "NAME")).unwrap()
}

#[tokio::test]
async fn the_real_managers_scale_up_and_down_as_the_simulator_does() {
    let Ok(folder) = std::env::var("CAPI_MANAGERS") else {
        return skip("CAPI_MANAGERS is not set; see docs/testing.md");
    };
    let Some(reference) = reference_data() else { return };
    let interfaces = read("/proc/net/route").lines().count() - 1;
    assert_eq!(interfaces, 0, "the managers listen on every interface; run this in a network namespace of its own");

    let (setup, pool) = capz(&reference, "default");
    let mut plane = Plane::start().await.unwrap();
    let admin = plane.admin.clone();
    let of_azure = setup.provider_crds.iter().filter(|crd| crd["spec"]["group"] == "infrastructure.cluster.x-k8s.io");
    admin.install_crds(&setup.own_crds.iter().chain(of_azure).cloned().collect::<Vec<_>>()).await.unwrap();
    let _core = start_manager(&plane, &folder, "core", "config").await;
    let _kubeadm = start_manager(&plane, &folder, "kubeadm", "bootstrap/kubeadm/config").await;
    plane.start_controllers().await.unwrap();
    plane.start_scheduler().await.unwrap();
    let simulator = Simulator::start(&admin, &admin, Conditions::default(), Managers::Real).await.ok();
    let mut real = Rig {
        controller: None,
        simulator,
        workload: admin.clone(),
        management: admin,
        health_port: 0,
        planes: vec![plane],
    };
    seed(&real, setup.cluster.clone()).await;
    real.workload.apply_yaml(&pool).await.unwrap();
    real.run(&[]);
    let observed = observe(&real).await;
    real.scale_up_and_down().await;
    assert!(!real.get("Machine", "control-plane").await.is_null());

    let mut simulated = Rig::prepare(setup).await;
    simulated.workload.apply_yaml(&pool).await.unwrap();
    simulated.run(&[]);
    assert_eq!(observe(&simulated).await, observed);
}
