//! `doctor` on one server, from empty to sound, and then broken in the ways that only a server can
//! show.

use karpenter_capi::demo::{
    plane::ControlPlane,
    setup::{self, Contract},
};
use karpenter_capi_simulator::objects::documents;
use serde_json::{Value, json};

use super::rig::*;
use crate::support::{items, project, read, run, text};

const ACCOUNT: &str = "system:serviceaccount:kube-system:karpenter-capi";

struct Report(Vec<Value>);

impl Report {
    fn of(flags: &[&str]) -> Self {
        let outcome = run(&[&["doctor", "-o", "json"], flags].concat(), "");
        let report: Value =
            serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:?}"));
        assert_eq!(outcome.code, i32::from(report["failures"] != 0));
        assert!(!outcome.stdout.contains("hunter2") && outcome.stderr.is_empty(), "{outcome:?}");
        // The built-in catalog ages.
        Self(
            items(&report["findings"])
                .iter()
                .filter(|it| !text(&it["message"]).starts_with("the built-in"))
                .cloned()
                .collect(),
        )
    }

    fn has(&self, check: &str, status: &str, part: &str) -> bool {
        self.0.iter().any(|it| {
            it["check"] == check && it["status"] == status && text(&it["message"]).contains(part)
        })
    }

    #[track_caller]
    fn assert_has(&self, expected: &[(&str, &str, &str)]) {
        for (check, status, part) in expected {
            assert!(
                self.has(check, status, part),
                "no {check} {status} with {part:?} in {:#?}",
                self.0
            );
        }
    }

    fn count(&self, status: &str) -> usize {
        self.0.iter().filter(|it| it["status"] == status).count()
    }
}

#[tokio::test]
async fn doctor_names_each_fault_of_a_live_cluster_and_writes_nothing() {
    let plane = ControlPlane::start_small().await.unwrap();
    let admin = &plane.admin;
    let own = format!("--kubeconfig={}", plane.kubeconfig().display());
    let apply = async |object: Value| admin.apply(&object).await.unwrap();
    let patch = async |kind, name, patch| admin.patch(kind, name, patch).await.unwrap();
    let through = |flag: &str, url: &str, token: &str| {
        format!("{flag}={}", plane.kubeconfig_for("other", url, token).unwrap().display())
    };

    Report::of(&[&through("--kubeconfig", &plane.url, "wrong")]).assert_has(&[(
        "servers",
        "failed",
        "refuses our credentials",
    )]);
    Report::of(&[
        &own,
        &format!("--cluster-api-url={}", plane.url),
        "--cluster-api-skip-tls-verify",
    ])
    .assert_has(&[
        ("servers", "passed", "accepts admin"),
        ("servers", "failed", "does not know who we are"),
        ("crds", "failed", "the NodePool CRD is not installed"),
        ("templates", "notChecked", ""),
    ]);
    Report::of(&[&own]).assert_has(&[
        ("crds", "warning", "the NodeOverlay CRD is not installed"),
        ("crds", "failed", "no Machine CRD"),
        ("nodepools", "notChecked", ""),
    ]);

    admin
        .install_crds(&[setup::own_crds(), setup::stand_in_crds(Contract::V1Beta2)].concat())
        .await
        .unwrap();
    admin.apply_yaml(&read(project("examples/cluster.yaml"))).await.unwrap();
    Report::of(&[&own, "--as", ACCOUNT]).assert_has(&[
        ("permissions", "failed", "karpenter-capi cannot create pods/eviction"),
        (
            "permissions",
            "failed",
            "cannot create, get kubeadmconfigs.bootstrap.cluster.x-k8s.io in namespace default",
        ),
        ("permissions", "warning", "cannot list events"),
        ("controller", "warning", "no controller is running"),
        ("cluster", "failed", "not initialized"),
        ("nodeclasses", "failed", "there is no ClusterAPINodeClass"),
        ("secrets", "warning", "demo-workers-azure-json does not exist"),
        ("nodepools", "failed", "there is no NodePool"),
    ]);

    setup::bring_up(admin, admin, "demo").await.unwrap();
    admin.apply_yaml(&read(project("examples/nodepool.yaml"))).await.unwrap();
    let account = plane
        .as_service_account(&documents(&read(project("config/rbac.yaml"))).unwrap())
        .await
        .unwrap();
    let limited = format!("--kubeconfig={}", account.display());
    let controller = plane.start_autoscaler(crate::support::PROGRAM.as_ref(), &[]).unwrap();
    until("the Cluster's Lease", async || admin.get("Lease", "demo-karpenter-capi").await.unwrap())
        .await;
    for flags in [&[&own, "--as", ACCOUNT][..], &[&limited]] {
        let report = Report::of(flags);
        report.assert_has(&[
            ("controller", "passed", ""),
            ("permissions", "passed", "karpenter-capi has all"),
        ]);
        assert_eq!((report.count("failed"), report.count("warning")), (0, 0), "{:#?}", report.0);
    }
    Report::of(&[&limited, "--as=admin"]).assert_has(&[(
        "permissions",
        "failed",
        "cannot impersonate",
    )]);

    drop(controller);
    for lease in ["demo-karpenter-capi", "karpenter-leader-election"] {
        patch("Lease", lease, json!({"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}})).await;
    }
    let mut role = admin.get("Role", "karpenter-capi-management").await.unwrap().unwrap();
    role["rules"][0]["verbs"].as_array_mut().unwrap().retain(|verb| verb != "delete");
    patch("Role", "karpenter-capi-management", json!({"rules": role["rules"]})).await;
    let unlabelled = json!({"metadata": {"labels": {"cluster.x-k8s.io/v1beta1": null}}});
    patch("CustomResourceDefinition", "azuremachines.infrastructure.cluster.x-k8s.io", unlabelled)
        .await;
    let settings =
        json!({"aadClientSecret": "hunter2", "disableAvailabilitySetNodes": true}).to_string();
    patch(
        "Secret",
        "demo-workers-azure-json",
        json!({"stringData": {"worker-node-azure.json": settings}}),
    )
    .await;
    let metadata = |name| json!({"name": name, "namespace": "kube-system"});
    let data = json!({"cloud-config": "aadClientSecret: hunter2\nloadBalancerSku: basic"});
    apply(json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": metadata("azure-cloud-provider"),
        "stringData": data,
    }))
    .await;
    let updated = jiff::Timestamp::now().strftime("%F %T +0000 UTC").to_string();
    let status = merged(
        metadata("cluster-autoscaler-status"),
        json!({"annotations": {"cluster-autoscaler.kubernetes.io/last-updated": updated}}),
    );
    apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": status})).await;
    let of_gpus = json!([
        {"key": "karpenter.azure.com/sku-gpu-manufacturer", "operator": "In", "values": ["nvidia"]},
    ]);
    apply(pool("gpu", json!({"template": {"spec": {"requirements": of_gpus}}}))).await;
    apply(pool("stray", json!({"template": {"spec": {"nodeClassRef": {"name": "typo"}}}}))).await;
    let imported = run(&["catalog", "import", "--region=westeurope", "-o", "json"], "").json();
    apply(imported).await;
    let class_named = |name, spec| merged(class(spec), json!({"metadata": {"name": name}}));
    apply(class_named("imported", json!({"catalogRef": {"name": "westeurope"}}))).await;
    let files = json!({
        "files": [
            {"path": "/etc/token", "contentFrom": {"secret": {"name": "token", "key": "value"}}},
        ],
    });
    let needy = json!({"metadata": {"name": "needy"}, "spec": {"template": {"spec": files}}});
    apply(merged(example("cluster", "KubeadmConfigTemplate"), needy)).await;
    let templates = json!({
        "infrastructureTemplateRef": {"kind": "AzureMachineTemplate", "name": "demo-workers"},
        "bootstrapTemplateRef": {"kind": "KubeadmConfigTemplate", "name": "needy"},
        "version": "v1.34.3",
    });
    apply(class_named("needy", templates)).await;
    patch("Cluster", "demo", json!({"spec": {"paused": true}})).await;

    let stored = async || {
        let mut all = Vec::new();
        for kind in [
            "NodePool",
            "ClusterAPINodeClass",
            "InstanceCatalog",
            "NodeClaim",
            "Machine",
            "Secret",
            "Event",
        ] {
            all.extend(admin.list(kind, "").await.unwrap());
        }
        (all, admin.get("Lease", "demo-karpenter-capi").await.unwrap())
    };
    let before = stored().await;
    let report = Report::of(&[
        &own,
        "--as",
        ACCOUNT,
        &own.replace("--kubeconfig", "--cluster-api-kubeconfig"),
    ]);
    report.assert_has(&[
        ("servers", "passed", "the management API server"),
        ("crds", "failed", "the AzureMachine CRD has no label"),
        ("permissions", "failed", "cannot delete machines.cluster.x-k8s.io in namespace default"),
        ("controller", "failed", "has stopped renewing"),
        ("cluster", "failed", "is paused"),
        ("nodeclasses", "failed", "names NodeClass typo, which does not exist"),
        ("secrets", "failed", "Secret default/token"),
        ("catalog", "passed", "InstanceCatalog westeurope is from"),
        ("gpus", "failed", "there is no device plugin"),
        ("cloud-provider", "failed", "Basic"),
        ("cloud-provider", "warning", "can not extract scale set name"),
        ("cluster-autoscaler", "warning", "status is fresh"),
    ]);
    assert_eq!(report.count("failed"), 8, "{:#?}", report.0);
    assert!(stored().await == before, "doctor wrote something");

    apply(merged(example("cluster", "Cluster"), json!({"metadata": {"name": "second"}}))).await;
    Report::of(&[&own, "--disable-leader-election"]).assert_has(&[(
        "cluster",
        "failed",
        "several Clusters",
    )]);
}
