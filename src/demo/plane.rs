//! A real etcd, kube-apiserver, kube-controller-manager and kube-scheduler, on loopback.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use karpenter_capi_core::capi::inventory::text;
use karpenter_capi_simulator::objects::name;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    admin::Admin,
    install,
    process::{Process, free_ports},
};

const CONTROLLERS: &str = "deployment,replicaset,daemonset,statefulset,job,garbagecollector,disruption,namespace,podgc,\
     resourceclaim-controller";
const STARTUP_TIMEOUT: Duration = Duration::from_secs(120);

/// How much of the machine the servers may use.
#[derive(Clone, Copy)]
enum Size {
    Full,
    /// One thread each. This takes less CPU in all, where many control planes run side by side.
    Small,
}

pub struct ControlPlane {
    /// This field comes before `folder`, so that the processes end before their files go.
    processes: Vec<Process>,
    folder: TempDir,
    /// The program and the arguments of each process.
    commands: Vec<(&'static str, Vec<String>)>,
    size: Size,
    pub url: String,
    pub token: String,
    pub certificate_authority: String,
    pub admin: Admin,
}

fn write_kubeconfig(path: &Path, url: &str, authority: &str, token: &str) -> Result<()> {
    let context = json!({"cluster": "local", "user": "local", "namespace": "default"});
    let authority = BASE64_STANDARD.encode(authority);
    let cluster = json!({"server": url, "certificate-authority-data": authority});
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "local",
        "contexts": [{"name": "local", "context": context}],
        "clusters": [{"name": "local", "cluster": cluster}],
        "users": [{"name": "local", "user": {"token": token}}],
    });
    Ok(fs::write(path, serde_json::to_string_pretty(&kubeconfig)?)?)
}

impl ControlPlane {
    /// Starts etcd and the API server.
    pub async fn start() -> Result<Self> {
        Self::start_with(&[]).await
    }

    /// Starts etcd and the API server, with further arguments for the API server.
    pub async fn start_with(arguments: &[String]) -> Result<Self> {
        Self::start_sized(Size::Full, arguments).await
    }

    /// Starts etcd and the API server for a test with a few dozen objects.
    pub async fn start_small() -> Result<Self> {
        let arguments = [
            "--enable-priority-and-fairness=false",
            "--runtime-config=flowcontrol.apiserver.k8s.io/v1=false",
            "--etcd-count-metric-poll-period=0",
            "--etcd-db-metric-poll-interval=0",
        ];
        Self::start_sized(Size::Small, &arguments.map(String::from)).await
    }

    async fn start_sized(size: Size, arguments: &[String]) -> Result<Self> {
        // Another program can take a port between our finding it free and using it.
        match Self::try_start(size, arguments).await {
            Err(error) if format!("{error:#}").contains("address already in use") => {
                Self::try_start(size, arguments).await
            }
            outcome => outcome,
        }
    }

    async fn try_start(size: Size, arguments: &[String]) -> Result<Self> {
        // Only its owner may read the folder, and so the credentials in it.
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let folder =
            tempfile::Builder::new().prefix("karpenter-capi-").permissions(private).tempdir()?;
        let file = |name: &str| folder.path().join(name).display().to_string();
        let [client, peer, secure] = free_ports()?.map(|port| format!("127.0.0.1:{port}"));
        let signer = rcgen::KeyPair::generate()?;
        let server =
            rcgen::generate_simple_self_signed(["127.0.0.1", "kubernetes"].map(String::from))?;
        let token = format!("{:016x}{:016x}", crate::runtime::entropy(), crate::runtime::entropy());
        fs::write(file("sa.key"), signer.serialize_pem())?;
        fs::write(file("sa.pub"), signer.public_key_pem())?;
        fs::write(file("tls.key"), server.signing_key.serialize_pem())?;
        fs::write(file("tls.crt"), server.cert.pem())?;
        fs::write(file("tokens.csv"), format!("{token},admin,admin,system:masters\n"))?;
        let url = format!("https://{secure}");
        let certificate_authority = server.cert.pem();
        write_kubeconfig(&folder.path().join("kubeconfig"), &url, &certificate_authority, &token)?;

        let etcd = [
            format!("--data-dir={}", file("etcd")),
            format!("--listen-client-urls=http://{client}"),
            format!("--advertise-client-urls=http://{client}"),
            format!("--listen-peer-urls=http://{peer}"),
            format!("--initial-advertise-peer-urls=http://{peer}"),
            format!("--initial-cluster=default=http://{peer}"),
            "--unsafe-no-fsync".into(),
            "--quota-backend-bytes=8000000000".into(),
        ];
        let api_server = [
            format!("--etcd-servers=http://{client}"),
            format!("--secure-port={}", secure.trim_start_matches("127.0.0.1:")),
            format!("--tls-cert-file={}", file("tls.crt")),
            format!("--tls-private-key-file={}", file("tls.key")),
            format!("--token-auth-file={}", file("tokens.csv")),
            format!("--service-account-key-file={}", file("sa.pub")),
            format!("--service-account-signing-key-file={}", file("sa.key")),
            format!("--service-account-issuer={url}"),
            "--bind-address=127.0.0.1".into(),
            "--advertise-address=127.0.0.1".into(),
            "--endpoint-reconciler-type=none".into(),
            "--authorization-mode=RBAC".into(),
            "--disable-admission-plugins=ServiceAccount".into(),
            "--service-cluster-ip-range=10.96.0.0/16".into(),
        ];
        let commands =
            vec![("etcd", etcd.to_vec()), ("kube-apiserver", [&api_server, arguments].concat())];
        let admin = Admin::connect(&folder.path().join("kubeconfig")).await?;
        let mut plane = Self {
            processes: Vec::new(),
            folder,
            commands,
            size,
            url,
            token,
            certificate_authority,
            admin,
        };
        plane.start_missing().await?;
        Ok(plane)
    }

    async fn launch(&self, name: &'static str, arguments: &[String]) -> Result<Process> {
        let program = tokio::task::spawn_blocking(|| install::program(name)).await??;
        // Go's servers spend about a fifth less CPU when they collect garbage less often.
        let mut environment = vec![("GOGC", "400")];
        if let Size::Small = self.size {
            environment.push(("GOMAXPROCS", "1"));
        }
        Process::start_with_env(
            &program,
            arguments,
            self.file(&format!("{name}.log")),
            &environment,
        )
    }

    async fn start_missing(&mut self) -> Result<()> {
        while let Some((name, arguments)) = self.commands.get(self.processes.len()) {
            self.processes.push(self.launch(name, arguments).await?);
            if self.processes.len() == 2 {
                self.await_ready().await?;
            }
        }
        Ok(())
    }

    async fn await_ready(&mut self) -> Result<()> {
        let ready = async {
            while self.admin.text("/readyz").await.is_err()
                || self.admin.text("/api/v1/namespaces/default").await.is_err()
            {
                self.check_running()?;
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            anyhow::Ok(())
        };
        tokio::time::timeout(STARTUP_TIMEOUT, ready)
            .await
            .context("kube-apiserver did not become ready")?
    }

    /// Kills the API server and starts another on the same etcd.
    pub async fn restart_api_server(&mut self) -> Result<()> {
        drop(self.processes.remove(1));
        self.processes.insert(1, self.launch("kube-apiserver", &self.commands[1].1).await?);
        self.await_ready().await
    }

    pub async fn back_up(&mut self) -> Result<()> {
        self.copy_data("etcd", "backup").await
    }

    /// Restores etcd from the backup. Resource versions go back too.
    pub async fn restore(&mut self) -> Result<()> {
        self.copy_data("backup", "etcd").await
    }

    async fn copy_data(&mut self, from: &str, to: &str) -> Result<()> {
        // Clients end before their servers.
        while let Some(process) = self.processes.pop() {
            drop(process);
        }
        _ = fs::remove_dir_all(self.file(to));
        let copied = tokio::process::Command::new("cp")
            .arg("-R")
            .args([self.file(from), self.file(to)])
            .status()
            .await?;
        anyhow::ensure!(copied.success(), "cannot copy etcd's data");
        self.start_missing().await
    }

    async fn start_client(&mut self, name: &'static str, own: &[String]) -> Result<()> {
        let common = [
            "--secure-port=0",
            "--leader-elect=false",
            "--kube-api-qps=1000",
            "--kube-api-burst=1000",
        ]
        .map(String::from);
        let arguments =
            [&[format!("--kubeconfig={}", self.kubeconfig().display())], own, &common].concat();
        self.commands.push((name, arguments));
        self.start_missing().await
    }

    /// Install CRDs first: the garbage collector looks for new kinds only twice a minute.
    pub async fn start_controllers(&mut self) -> Result<()> {
        self.start_client("kube-controller-manager", &[format!("--controllers={CONTROLLERS}")])
            .await
    }

    pub async fn start_scheduler(&mut self) -> Result<()> {
        self.start_client("kube-scheduler", &[]).await
    }

    /// Starts `karpenter-capi run` as the administrator.
    pub fn start_autoscaler(&self, program: &Path, flags: &[String]) -> Result<Process> {
        let kubeconfig = format!("--kubeconfig={}", self.kubeconfig().display());
        let usual = ["run", &kubeconfig, "--health-probe-port=0", "--metrics-port=0"];
        Process::start(
            program,
            usual.into_iter().chain(flags.iter().map(String::as_str)),
            self.file("karpenter-capi.log"),
        )
    }

    pub fn check_running(&mut self) -> Result<()> {
        for process in &mut self.processes {
            process.check_running()?;
        }
        Ok(())
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.file("kubeconfig")
    }

    /// Applies the objects, and returns a kubeconfig for the ServiceAccount among them.
    pub async fn as_service_account(&self, objects: &[Value]) -> Result<PathBuf> {
        for object in objects {
            self.admin.apply(object).await?;
        }
        let account = objects
            .iter()
            .find(|object| object["kind"] == "ServiceAccount")
            .context("there is no ServiceAccount")?;
        let name = format!(
            "{}/{}",
            text(&account["metadata"]["namespace"]).unwrap_or("default"),
            name(account)
        );
        self.kubeconfig_for("limited", &self.url, &self.token_of(&name).await?)
    }

    /// `account` is a ServiceAccount's `NAMESPACE/NAME`.
    pub async fn token_of(&self, account: &str) -> Result<String> {
        let path = format!("{}/token", self.admin.path("ServiceAccount", account).await?);
        let request = self.admin.send(http::Method::POST, &path, &json!({"spec": {}})).await?;
        Ok(text(&request["status"]["token"]).unwrap_or_default().into())
    }

    /// Writes a kubeconfig for a user other than the administrator, or for another address such as
    /// a proxy's.
    pub fn kubeconfig_for(&self, name: &str, url: &str, token: &str) -> Result<PathBuf> {
        let path = self.file(name);
        write_kubeconfig(&path, url, &self.certificate_authority, token)?;
        Ok(path)
    }
}
