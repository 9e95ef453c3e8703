//! Against the real Cluster API managers and CAPZ's real webhooks. See `docs/testing.md`.

use std::time::Duration;

use karpenter_capi::demo::setup::{cloud_config_secret, stand_in_crd};
use karpenter_capi_simulator::{CloudSettings, Kinds, objects::documents};
use serde_json::{Value, json};

use super::{lanes::Lane, migrating::Fixed, peers::Peers, rig::*, upstream::capz};
use crate::support::{files_in, items, project, read, run, text};

const CLUSTER: &str = "capz-default";
const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io";

/// A control plane that Cluster API takes for initialized, without a control plane provider.
async fn seed(rig: &Rig, cluster: Vec<Value>) {
    let labels = json!({"cluster.x-k8s.io/cluster-name": CLUSTER});
    rig.apply([cloud_config_secret("capz-default-md-0")]).await;
    for object in cluster {
        let change = match text(&object["kind"]) {
            "KubeadmControlPlane" => continue,
            "Cluster" => json!({"controlPlaneRef": null}),
            "AzureCluster" => {
                json!({"controlPlaneEndpoint": {"host": "example.com", "port": 6443}})
            }
            "MachineDeployment" => json!({"replicas": 0}),
            _ => json!({}),
        };
        rig.apply([merged(object, json!({"spec": change}))]).await;
    }
    let zones = json!({
        "1": {"controlPlane": true},
        "2": {"controlPlane": true},
        "3": {"controlPlane": true},
    });
    rig.management
        .patch_status("AzureCluster", CLUSTER, json!({"ready": true, "failureDomains": zones}))
        .await
        .unwrap();

    let id = "azure:///control-plane";
    let infrastructure = "infrastructure.cluster.x-k8s.io";
    let metadata = json!({
        "name": "control-plane",
        "labels": merged(labels.clone(), json!({"cluster.x-k8s.io/control-plane": ""})),
    });
    let reference =
        json!({"apiGroup": infrastructure, "kind": "AzureMachine", "name": "control-plane"});
    let machine = json!({
        "clusterName": CLUSTER,
        "version": "v1.34.1",
        "bootstrap": {"dataSecretName": "none"},
        "infrastructureRef": reference,
    });
    let vm = json!({"vmSize": "Standard_D2s_v3", "osDisk": {"osType": "Linux"}, "providerID": id});
    let node = json!({
        "providerID": id,
        "taints": [{"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"}],
    });
    let objects = [
        (format!("{infrastructure}/v1beta1"), "AzureMachine", vm),
        ("cluster.x-k8s.io/v1beta2".into(), "Machine", machine),
        ("v1".into(), "Node", node),
    ];
    rig.apply(objects.map(|(version, kind, spec)| {
        json!({
            "apiVersion": version,
            "kind": kind,
            "metadata": metadata,
            "spec": spec,
        })
    }))
    .await;
    rig.management
        .patch_status("AzureMachine", "control-plane", json!({"ready": true}))
        .await
        .unwrap();
}

/// Everything about a running node that the controller reads and that Cluster API wrote.
async fn observe(rig: &Rig) -> Value {
    rig.apply([deployment("probe", 1, json!({}))]).await;
    let name = text(&rig.await_running("probe", 1).await[0]["spec"]["nodeName"]).to_string();
    let claim = rig.await_ready_claims(1).await.remove(0);
    let machine = rig.get("Machine", &name).await;
    let node = rig.get("Node", &name).await;
    let annotations = ["machine", "cluster-name", "cluster-namespace"]
        .map(|key| &node["metadata"]["annotations"][format!("cluster.x-k8s.io/{key}")]);
    let owners: Vec<_> = items(&machine["metadata"]["ownerReferences"])
        .iter()
        .map(|owner| [&owner["kind"], &owner["controller"]])
        .collect();
    let spec = &machine["spec"];
    let status = &machine["status"];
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
#[ignore = "needs the real managers in CAPI_MANAGERS, and KARPENTER_CAPI_REFERENCE"]
async fn the_real_managers_scale_up_and_down_as_the_simulator_does() {
    let mut peers = Peers::start().await;
    let (setup, pool) = capz(&peers.reference, "default");
    let of_azure: Vec<_> = setup
        .provider_crds
        .iter()
        .filter(|crd| crd["spec"]["group"] == INFRASTRUCTURE)
        .cloned()
        .collect();
    peers.start_cloud(&of_azure, CloudSettings::default()).await;
    peers.give_credentials(CLUSTER).await;
    let real = &mut peers.rig;
    seed(real, setup.cluster.clone()).await;
    real.workload.apply_yaml(&pool).await.unwrap();
    real.run(&[]);
    let observed = observe(real).await;
    real.scale_up_and_down().await;
    assert!(!real.get("Machine", "control-plane").await.is_null());

    let mut simulated = Rig::prepare(setup).await;
    simulated.workload.apply_yaml(&pool).await.unwrap();
    simulated.run(&[]);
    assert_eq!(observe(&simulated).await, observed);
}

#[tokio::test]
#[ignore = "needs the real managers in CAPI_MANAGERS, and KARPENTER_CAPI_REFERENCE"]
async fn twenty_nodes_of_a_real_machine_deployment_are_retired() {
    let mut peers = Peers::start().await;
    let (setup, _) = capz(&peers.reference, "default");
    let mut of_azure = setup.provider_crds;
    of_azure.retain(|crd| crd["spec"]["group"] == INFRASTRUCTURE);
    peers.start_cloud(&of_azure, CloudSettings::default()).await;
    peers.give_credentials(CLUSTER).await;
    let rig = &mut peers.rig;
    seed(rig, setup.cluster).await;
    let fixed = Fixed { deployment: "capz-default-md-0", nodes: 20 };
    fixed.fill(rig).await;
    println!("{}", ask(rig, &["migrate"]).await.stdout);
    rig.workload.apply_yaml(&ask(rig, &["migrate", "-oyaml"]).await.stdout).await.unwrap();
    rig.cloud().settings.boot_time = Duration::from_secs(10)..Duration::from_secs(20);
    rig.run(&[]);
    logged(rig.controller.as_ref().unwrap(), &["status of NodePool"]).await;
    println!("{}", fixed.retire(rig).await);
    let claims = rig.list("NodeClaim").await.len();
    let machines = rig.management.list("Machine", "cluster.x-k8s.io/set-name").await.unwrap();
    assert!(machines.is_empty() && claims < fixed.nodes, "{claims} claims");
}

/// Brings up one of upstream's ClusterClass clusters, runs a pod, and changes the class's worker
/// template.
async fn rotate(file: &str, provider: &str, kinds: Kinds, change: Value, field: &str) {
    let mut peers = Peers::start().await;
    let path = format!("{}/upstream/clusters/{file}.yaml", peers.reference);
    let mut objects = documents(&read(&path)).unwrap();
    objects.sort_by_key(|object| (object["kind"] == "Cluster", object["kind"] == "ClusterClass"));
    let foreign = objects.iter().filter(|it| {
        ["infrastructure.", "controlplane."]
            .iter()
            .any(|group| text(&it["apiVersion"]).starts_with(group))
    });
    let crds = foreign.flat_map(|object| {
        let (group, version) = text(&object["apiVersion"]).split_once('/').unwrap();
        let kind = text(&object["kind"]);
        [kind, kind.trim_end_matches("Template")].map(|kind| stand_in_crd(group, version, kind))
    });
    let size = json!({"name": "default", "capacity": {"cpu": 4, "memory": "8Gi"}, "offerings": []});
    let cloud = CloudSettings {
        kinds,
        sizes: vec![serde_json::from_value(size).unwrap()],
        ..CloudSettings::default()
    };
    peers.start_cloud(&crds.collect::<Vec<_>>(), cloud).await;
    peers.give_credentials(file).await;
    let rig = &mut peers.rig;
    for group in objects.last_mut().unwrap()["spec"]["topology"]["workers"]["machineDeployments"]
        .as_array_mut()
        .unwrap()
    {
        let annotations = json!({
            "capacity.cluster-autoscaler.kubernetes.io/cpu": "4",
            "capacity.cluster-autoscaler.kubernetes.io/memory": "8Gi",
        });
        *group =
            merged(group.take(), json!({"replicas": 0, "metadata": {"annotations": annotations}}));
    }
    for object in &objects {
        until(&format!("{} to be accepted", object["kind"]), async || {
            rig.management.apply(object).await.inspect_err(|it| eprintln!("{it:#}")).ok()
        })
        .await;
    }

    let infrastructure = format!("{provider}Cluster");
    let version = &objects.last().unwrap()["spec"]["topology"]["version"];
    let made = async |kind: &str| name(&until(kind, async || rig.list(kind).await.pop()).await);
    let cluster = made(&infrastructure).await;
    let control_plane = made("KubeadmControlPlane").await;
    rig.patch(
        &infrastructure,
        &cluster,
        json!({"spec": {"controlPlaneEndpoint": {"host": "example.com", "port": 6443}}}),
    )
    .await;
    rig.management
        .patch_status(
            &infrastructure,
            &cluster,
            json!({"ready": true, "failureDomains": {"1": {}}}),
        )
        .await
        .unwrap();
    let replicas = rig.get("KubeadmControlPlane", &control_plane).await["spec"]["replicas"].take();
    let mut status = json!({
        "initialized": true,
        "ready": true,
        "initialization": {"controlPlaneInitialized": true},
        "version": version,
        "externalManagedControlPlane": true,
    });
    for field in
        ["replicas", "readyReplicas", "updatedReplicas", "upToDateReplicas", "availableReplicas"]
    {
        status[field] = replicas.clone();
    }
    rig.management.patch_status("KubeadmControlPlane", &control_plane, status).await.unwrap();

    rig.workload
        .apply_yaml(
            &run(&["init", "-f", &path], "")
                .stdout
                .replace("consolidateAfter: 1m", "consolidateAfter: 0s"),
        )
        .await
        .unwrap();
    rig.run(&[]);
    rig.apply([deployment("web", 1, json!({}))]).await;
    let lane = Lane { rig, name: "default" };
    let old = lane.settled(1).await;
    rig.await_running("web", 1).await;

    let template_of = async || {
        let mut deployments = rig.list("MachineDeployment").await;
        deployments[0]["spec"]["template"]["spec"]["infrastructureRef"]["name"].take()
    };
    let before = template_of().await;
    let mut class = objects.iter().find(|it| it["kind"] == "ClusterClass").unwrap().clone();
    let worker = &mut class["spec"]["workers"]["machineDeployments"][0];
    let pointer = ["/infrastructure/templateRef/name", "/template/infrastructure/ref/name"]
        .into_iter()
        .find(|it| worker.pointer(it).is_some());
    let used = std::mem::replace(worker.pointer_mut(pointer.unwrap()).unwrap(), "changed".into());
    let template = objects.iter().find(|it| {
        it["kind"] == format!("{}Template", kinds.machine) && it["metadata"]["name"] == used
    });
    rig.apply([
        merged(
            template.unwrap().clone(),
            json!({"metadata": {"name": "changed"}, "spec": {"template": {"spec": change}}}),
        ),
        class,
    ])
    .await;
    let why = rig.await_reason("NodeClaim", &name(&old[0]), "Drifted", "TemplateDrifted").await;
    assert!(why.contains(field) && template_of().await != before, "{why}");
    let new = lane.await_replaced_first(1, &old).await;
    let machine = text(&new[0]["metadata"]["annotations"]["karpenter.cluster.x-k8s.io/machine"]);
    let spec = rig.get(kinds.machine, machine).await["spec"].take();
    assert_eq!((merged(spec.clone(), change), rig.cloud().started.len()), (spec, 2));
    rig.await_running("web", 1).await;
    rig.scale("web", 0).await;
    rig.await_nothing_left().await;
}

#[tokio::test]
#[ignore = "needs the real managers in CAPI_MANAGERS, and KARPENTER_CAPI_REFERENCE"]
async fn capzs_cluster_class_is_followed_through_a_rotation() {
    rotate(
        "capz-topology",
        "Azure",
        Kinds::AZURE,
        json!({"osDisk": {"diskSizeGB": 77}}),
        "osDisk.diskSizeGB",
    )
    .await;
}

#[tokio::test]
#[ignore = "needs the real managers in CAPI_MANAGERS, and KARPENTER_CAPI_REFERENCE"]
async fn dockers_cluster_class_is_followed_through_a_rotation() {
    let kinds = Kinds { machine: "DevMachine", ..Kinds::AZURE };
    rotate(
        "capd-topology",
        "Dev",
        kinds,
        json!({"backend": {"docker": {"bootstrapTimeout": "9m"}}}),
        "backend",
    )
    .await;
}

#[tokio::test]
#[ignore = "needs the real managers in CAPI_MANAGERS, and KARPENTER_CAPI_REFERENCE"]
async fn capzs_webhooks_accept_the_clones_of_every_flavor() {
    let mut peers = Peers::start().await;
    peers.start_capz_webhooks().await;
    let server = &peers.rig.management;
    let stand_ins = [
        stand_in_crd("controlplane.cluster.x-k8s.io", "v1beta1", "KubeadmControlPlane"),
        stand_in_crd("controlplane.cluster.x-k8s.io", "v1beta2", "KThreesControlPlane"),
        stand_in_crd("bootstrap.cluster.x-k8s.io", "v1beta2", "KThreesConfig"),
    ];
    server.install_crds(&stand_ins).await.unwrap();
    let admit = async |object: &Value| {
        let version = format!("/{}/", text(&object["apiVersion"]).rsplit('/').next().unwrap());
        let path =
            server.path(text(&object["kind"]), "").await.unwrap().replace("/v1beta2/", &version);
        server
            .send(http::Method::POST, &format!("{path}?dryRun=All&fieldValidation=Strict"), object)
            .await
            .map_err(|it| format!("{it:#}"))
    };
    let group = "/subscriptions/00000000-0000-0000-0000-000000000001/resourceGroups/a/\
        providers/Microsoft.Compute/capacityReservationGroups/b";
    let reserved = json!([
        {"id": group, "instanceType": "Standard_D8ds_v5", "zone": "westeurope-1", "count": 1},
    ]);
    let mut admitted = 0;
    for file in files_in(format!("{}/upstream/clusters", peers.reference), "yaml") {
        let flavor = file.file_stem().unwrap().to_str().unwrap();
        let mut objects = documents(&read(&file)).unwrap();
        if !objects.iter().any(|object| object["kind"] == "AzureCluster") {
            continue;
        }
        // Templates are cloned as they are stored, with what the webhooks have filled in.
        for object in objects.iter_mut().filter(|it| {
            ["Cluster", "AzureCluster", "AzureMachineTemplate"].contains(&text(&it["kind"]))
        }) {
            *object = server.apply(object).await.unwrap();
        }
        let cluster = json!(objects).to_string();
        let pair = read(project("examples/providers/azure.yaml")).replace("my-cluster", flavor);
        let pair =
            pair.replace("  images:", &format!("  capacityReservations: {reserved}\n  images:"));
        let launches = [
            ("D8ds_v5", "on-demand"),
            ("D8ds_v5", "spot"),
            ("D8ds_v5", "reserved"),
            ("D8pds_v5", "spot"),
            ("D8ds_v6", "on-demand"),
        ];
        let windows = cluster.replace("\"Linux\"", "\"Windows\"");
        for (cluster, (size, capacity_type)) in
            launches.map(|launch| (&cluster, launch)).into_iter().chain([(&windows, launches[0])])
        {
            let flags = [
                "render",
                "-f",
                "-",
                "-o",
                "json",
                "--instance-type",
                &format!("Standard_{size}"),
                "--capacity-type",
                capacity_type,
            ];
            let list = run(&flags, format!("---\n{cluster}\n---\n{pair}")).json();
            for object in items(&list["items"]).iter().filter(|it| it["kind"] != "KThreesConfig") {
                admit(object)
                    .await
                    .unwrap_or_else(|error| panic!("{flavor}, {size}, {capacity_type}: {error}"));
            }
            let broken = merged(
                list["items"][1].clone(),
                json!({"spec": {"osDisk": {"diskSizeGB": 99999}}}),
            );
            assert!(admit(&broken).await.unwrap_err().contains("admission webhook"));
            admitted += 1;
        }
    }
    assert_eq!(admitted, 8 * 6);
}
