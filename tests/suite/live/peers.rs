//! The real Cluster API managers and CAPZ's real webhooks, on a plane of ours. See
//! `docs/testing.md`.

use std::path::Path;

use base64::{Engine, prelude::BASE64_STANDARD};
use karpenter_capi::demo::{
    live::{Managers, Simulator},
    plane::ControlPlane,
    process::{Process, free_ports},
};
use karpenter_capi_simulator::{CloudSettings, objects::documents};
use serde_json::{Value, json};

use super::rig::*;
use crate::support::{project, read, reference_data, required_variable, text};

/// Fields are dropped in this order, so clients stop before their servers.
pub struct Peers {
    managers: Vec<Process>,
    pub rig: Rig,
    folder: String,
    pub reference: String,
}

impl Peers {
    /// Starts the core and the kubeadm manager, without an infrastructure provider's CRDs.
    pub async fn start() -> Self {
        let folder = required_variable("CAPI_MANAGERS");
        let reference = reference_data();
        let interfaces = read("/proc/net/route").lines().count() - 1;
        assert_eq!(
            interfaces, 0,
            "the managers listen on every interface; run this in a network namespace of its own"
        );
        let plane = ControlPlane::start_small().await.unwrap();
        let admin = plane.admin.clone();
        admin.install_crds(&crds_in(project("crds"))).await.unwrap();
        let rig = Rig {
            controller: None,
            simulator: None,
            workload: admin.clone(),
            management: admin,
            health_port: 0,
            planes: vec![plane],
        };
        let mut peers = Self { managers: Vec::new(), rig, folder, reference };
        let flags = [
            "--skip-crd-migration-phases=StorageVersionMigration,CleanupManagedFields",
            "--feature-gates=ClusterTopology=true,KubeadmBootstrapFormatIgnition=true",
        ];
        peers.start_manager("core", "source/config", &flags).await;
        peers.start_manager("kubeadm", "source/bootstrap/kubeadm/config", &flags).await;
        peers
    }

    /// CAPZ's Lease is taken, so none of its controllers starts, and nothing is sent to Azure.
    pub async fn start_capz_webhooks(&mut self) {
        let spec = json!({"holderIdentity": "nobody", "leaseDurationSeconds": 1_000_000});
        let metadata = json!({"name": "controller-leader-election-capz"});
        self.rig
            .apply([json!({
                "apiVersion": "coordination.k8s.io/v1",
                "kind": "Lease",
                "metadata": metadata,
                "spec": spec,
            })])
            .await;
        self.start_manager(
            "capz",
            "capz-source/config",
            &["--leader-elect", "--leader-election-namespace=default"],
        )
        .await;
    }

    async fn start_manager(&mut self, program: &str, config: &str, flags: &[&str]) {
        let [webhook, health] = free_ports().unwrap();
        let plane = &self.rig.planes[0];
        let folder = &self.folder;
        let client = |path: &str| {
            json!({
                "url": format!("https://127.0.0.1:{webhook}{path}"),
                "caBundle": BASE64_STANDARD.encode(&plane.certificate_authority),
            })
        };
        for crd in crds_in(format!("{folder}/{config}/crd/bases")) {
            let conversion = json!({
                "strategy": "Webhook",
                "webhook": {"clientConfig": client("/convert"), "conversionReviewVersions": ["v1"]},
            });
            let labels = json!({
                "cluster.x-k8s.io/v1beta1": "v1beta1",
                "cluster.x-k8s.io/v1beta2": (program != "capz").then_some("v1beta2"),
            });
            let crd = merged(
                crd,
                json!({"metadata": {"labels": labels}, "spec": {"conversion": conversion}}),
            );
            plane.admin.apply(&crd).await.unwrap();
        }
        for mut configuration in
            documents(&read(format!("{folder}/{config}/webhook/manifests.yaml"))).unwrap()
        {
            configuration["metadata"] = json!({"name": program});
            for hook in configuration["webhooks"].as_array_mut().unwrap() {
                hook["clientConfig"] = client(text(&hook["clientConfig"]["service"]["path"]));
            }
            plane.admin.apply(&configuration).await.unwrap();
        }
        let usual = [
            format!("--kubeconfig={}", plane.kubeconfig().display()),
            format!("--webhook-port={webhook}"),
            format!("--webhook-cert-dir={}", plane.file("").display()),
            format!("--health-addr=127.0.0.1:{health}"),
            "--diagnostics-address=0".into(),
        ];
        let arguments = usual.iter().map(String::as_str).chain(flags.iter().copied());
        let log = plane.file(&format!("{program}.log"));
        let mut manager =
            Process::start(Path::new(&format!("{folder}/{program}")), arguments, log).unwrap();
        until(program, async || {
            manager.check_running().unwrap();
            std::net::TcpStream::connect(("127.0.0.1", webhook)).ok()
        })
        .await;
        self.managers.push(manager);
    }

    pub async fn start_cloud(&mut self, crds: &[Value], cloud: CloudSettings) {
        let rig = &mut self.rig;
        rig.management.install_crds(crds).await.unwrap();
        rig.planes[0].start_controllers().await.unwrap();
        rig.planes[0].start_scheduler().await.unwrap();
        rig.simulator = Some(
            Simulator::start(&rig.management, &rig.workload, cloud, Managers::Real).await.unwrap(),
        );
    }

    /// What a control plane provider would have written.
    pub async fn give_credentials(&self, cluster: &str) {
        let plane = &self.rig.planes[0];
        let secret = |suffix: &str, data: Value| {
            let metadata = json!({
                "name": format!("{cluster}-{suffix}"),
                "labels": {"cluster.x-k8s.io/cluster-name": cluster},
            });
            json!({
                "apiVersion": "v1",
                "kind": "Secret",
                "type": "cluster.x-k8s.io/secret",
                "metadata": metadata,
                "stringData": data,
            })
        };
        let authority =
            json!({"tls.crt": plane.certificate_authority, "tls.key": read(plane.file("tls.key"))});
        self.rig
            .apply([
                secret("kubeconfig", json!({"value": read(plane.kubeconfig())})),
                secret("ca", authority),
            ])
            .await;
    }
}
