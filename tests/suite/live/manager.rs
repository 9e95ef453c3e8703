//! A management cluster, and the replicas of its fleet.

use std::path::{Path, PathBuf};

use karpenter_capi::demo::{
    plane::ControlPlane,
    process::{Process, fetch, free_ports},
    setup::{Contract, stand_in_crds},
};
use karpenter_capi_simulator::objects::documents;

use super::rig::{last_lines, until};
use crate::support::{PROGRAM, files_in, project, read};

pub struct Manager {
    pub plane: ControlPlane,
    /// That of the shipped ServiceAccount.
    kubeconfig: PathBuf,
}

pub struct Replica {
    pub process: Process,
    metrics_port: u16,
}

impl Manager {
    pub async fn start() -> Self {
        let mut plane = ControlPlane::start_small().await.unwrap();
        plane.admin.install_crds(&stand_in_crds(Contract::V1Beta2)).await.unwrap();
        plane.start_controllers().await.unwrap();
        let access = documents(&read(project("config/fleet-rbac.yaml"))).unwrap();
        Self { kubeconfig: plane.as_service_account(&access).await.unwrap(), plane }
    }

    pub fn replica(&self, flags: &[&str]) -> Replica {
        let [metrics_port] = free_ports().unwrap();
        let own = [
            format!("--kubeconfig={}", self.kubeconfig.display()),
            format!("--metrics-port={metrics_port}"),
        ];
        let usual = [
            "run",
            "--fleet",
            &own[0],
            &own[1],
            "--health-probe-port=0",
            "--leader-election-namespace=karpenter-capi",
        ];
        let log = self.plane.file(&format!("{metrics_port}.log"));
        Replica {
            process: Process::start(Path::new(PROGRAM), usual.iter().chain(flags), log).unwrap(),
            metrics_port,
        }
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        for file in files_in(self.plane.file(""), "log") {
            // A replica's log is named after its port.
            if file.file_stem().unwrap().to_str().unwrap().parse::<u16>().is_ok() {
                eprintln!("{}", last_lines(&read(file), 40));
            }
        }
    }
}

impl Replica {
    pub async fn metrics(&self) -> String {
        fetch(self.metrics_port, "/metrics").await
    }

    /// The names of its clusters, each with whether it is synced.
    pub async fn clusters(&self) -> Vec<(String, bool)> {
        let metrics = self.metrics().await;
        let series = metrics.lines().filter_map(|line| {
            line.strip_prefix(r#"karpenter_cluster_state_synced{cluster="default/"#)
        });
        series.map(|rest| (rest.split('"').next().unwrap().into(), rest.ends_with(" 1"))).collect()
    }

    pub async fn await_state(&self, cluster: &str, is_synced: Option<bool>) {
        let state = async || {
            self.clusters().await.iter().find(|(name, _)| name == cluster).map(|(_, state)| *state)
        };
        until(&format!("{cluster} to be {is_synced:?}"), async || {
            (state().await == is_synced).then_some(())
        })
        .await;
    }
}
