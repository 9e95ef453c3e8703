//! Memory, CPU and writes of the release binary on a real control plane.
//! `cargo bench --bench footprint -- CASE`:
//!
//! - `idle NODES [FILE]`: a settled cluster of 30 pods a node, or of a file's JSON lines, and then
//!   a relist.
//! - `fleet CLUSTERS`: that many Clusters on one 20-node server, and then a takeover.
//! - `cycle NODES`: that many nodes up and down again.
//! - `churn PODS`: that many pods through the engine, in virtual time and in this process.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use futures::{StreamExt, TryStreamExt};
use karpenter_capi::demo::{
    admin::{Admin, until},
    live::{Managers, Simulator},
    plane::ControlPlane,
    process::{Process, fetch, free_ports, mebibytes},
    setup::{self, Contract},
};
use karpenter_capi_simulator::{
    CloudSettings, Kinds,
    objects::{documents, name},
};
use serde_json::{Value, json};

const TIMEOUT: Duration = Duration::from_secs(1800);
const MINUTE: Duration = Duration::from_secs(60);
const POOL: &str = include_str!("../examples/nodepool.yaml");

struct Controller {
    process: Process,
    port: u16,
}

impl Controller {
    fn start(plane: &ControlPlane, kubeconfig: &Path, flags: &[&str]) -> Result<Self> {
        let [port] = free_ports()?;
        let own =
            [format!("--kubeconfig={}", kubeconfig.display()), format!("--metrics-port={port}")];
        let arguments = ["run", "--health-probe-port=0", &own[0], &own[1]]
            .into_iter()
            .chain(flags.iter().copied());
        let program = Path::new(env!("CARGO_BIN_EXE_karpenter-capi"));
        Ok(Self {
            process: Process::start(program, arguments, plane.file(&format!("{port}.log")))?,
            port,
        })
    }

    async fn await_synced(&self, clusters: usize) -> Result<()> {
        let is_synced = |line: &&str| {
            line.starts_with("karpenter_cluster_state_synced") && line.ends_with(" 1")
        };
        let count = async || fetch(self.port, "/metrics").await.lines().filter(is_synced).count();
        until(
            "the watches to sync",
            TIMEOUT,
            async || Ok((count().await == clusters).then_some(())),
        )
        .await
    }

    fn report(&self, when: &str) -> Result<()> {
        let now = mebibytes(self.process.id(), "VmRSS")?;
        let peak = mebibytes(self.process.id(), "VmHWM")?;
        println!("{when}: {now:.1} MiB, peak {peak:.1} MiB");
        Ok(())
    }

    /// Reports the controller's use of CPU in the second minute from now.
    async fn report_idle(&self) -> Result<()> {
        tokio::time::sleep(MINUTE).await;
        let before = self.process.cpu_time()?;
        tokio::time::sleep(MINUTE).await;
        let share = (self.process.cpu_time()? - before).as_secs_f64() / MINUTE.as_secs_f64();
        self.report(&format!("idle at {:.2}% of a core", share * 100.0))
    }
}

fn settled_cluster(nodes: usize) -> impl Iterator<Item = Value> {
    let ready = json!([{"type": "Ready", "status": "True"}]);
    let status =
        json!({"capacity": {"cpu": 16, "memory": "64Gi", "pods": 110}, "conditions": ready});
    let node = move |at| {
        json!({
            "kind": "Node",
            "metadata": {"name": format!("node-{at}")},
            "status": status,
        })
    };
    let pod = move |at| {
        let container = json!({
            "name": "main",
            "image": "example.com/app",
            "resources": {"requests": {"cpu": "250m"}},
        });
        let metadata =
            json!({"name": format!("pod-{at}"), "labels": {"app": format!("app-{}", at / 50)}});
        let spec = json!({"nodeName": format!("node-{}", at % nodes), "containers": [container]});
        json!({
            "kind": "Pod",
            "metadata": metadata,
            "spec": spec,
            "status": {"phase": "Running", "conditions": ready},
        })
    };
    (0..nodes).map(node).chain((0..nodes * 30).map(pod))
}

async fn fill(admin: &Admin, objects: impl Iterator<Item = Value>) -> Result<()> {
    let create = async |object: Value| {
        admin.create(&object).await?;
        let kind = object["kind"].as_str().unwrap_or_default();
        admin.patch_status(kind, name(&object), object["status"].clone()).await?;
        anyhow::Ok(())
    };
    futures::stream::iter(objects).map(create).buffer_unordered(16).try_collect().await
}

/// A cluster without the scheduler and the controller manager, which would only take time from the
/// API server.
async fn bare_cluster() -> Result<ControlPlane> {
    let plane = ControlPlane::start().await?;
    plane
        .admin
        .install_crds(&[setup::own_crds(), setup::stand_in_crds(Contract::V1Beta2)].concat())
        .await?;
    plane.admin.apply_yaml(POOL).await?;
    Ok(plane)
}

async fn idle(nodes: usize, file: Option<&str>) -> Result<()> {
    let mut plane = bare_cluster().await?;
    setup::add_to_fleet(&plane.admin, "demo", "").await?;
    match file.map(std::fs::read_to_string).transpose()? {
        Some(lines) => fill(&plane.admin, lines.lines().flat_map(serde_json::from_str)).await?,
        None => fill(&plane.admin, settled_cluster(nodes)).await?,
    }
    let started = Instant::now();
    let controller = Controller::start(&plane, &plane.kubeconfig(), &[])?;
    controller.await_synced(1).await?;
    let counted = format!("karpenter_cluster_state_node_count {nodes}\n");
    ensure!(
        fetch(controller.port, "/metrics").await.contains(&counted),
        "it does not see {nodes} nodes"
    );
    controller.report(&format!("synced after {:.1?}", started.elapsed()))?;
    controller.report_idle().await?;
    plane.restart_api_server().await?;
    let has_relisted =
        |line: &str| line.contains("can read again") && line.contains(r#""kind":"Pod""#);
    until("a relist", TIMEOUT, async || {
        Ok(controller.process.log().lines().any(has_relisted).then_some(()))
    })
    .await?;
    controller.await_synced(1).await?;
    controller.report("after a relist")
}

async fn fleet(clusters: usize) -> Result<()> {
    let management = bare_cluster().await?;
    let workload = bare_cluster().await?;
    fill(&workload.admin, settled_cluster(20)).await?;
    let kubeconfig = std::fs::read_to_string(workload.kubeconfig())?;
    for at in 0..clusters {
        setup::add_to_fleet(&management.admin, &format!("cluster-{at}"), &kubeconfig).await?;
    }
    let started = Instant::now();
    let first = Controller::start(&management, &management.kubeconfig(), &["--fleet"])?;
    first.await_synced(clusters).await?;
    first.report(&format!("{clusters} clusters synced after {:.1?}", started.elapsed()))?;
    first.report_idle().await?;
    let resolved = first.process.log().matches(r#""message":"ready""#).count();
    ensure!(resolved >= clusters, "only {resolved} clusters resolved their NodeClass");

    let second = Controller::start(&management, &management.kubeconfig(), &["--fleet"])?;
    tokio::try_join!(first.await_synced(clusters.div_ceil(2)), second.await_synced(clusters / 2))?;
    drop(first);
    let killed = Instant::now();
    let taken = || second.process.log().matches("took the Cluster's lease").count();
    until("a takeover", TIMEOUT, async || Ok((taken() >= clusters).then_some(()))).await?;
    let held = killed.elapsed();
    second.await_synced(clusters).await?;
    println!(
        "after a kill, the other replica held all Leases in {held:.1?} and had synced in {:.1?}",
        killed.elapsed()
    );
    Ok(())
}

/// Counts the controller's writes in the server's audit log, except those to pods, events and
/// Leases.
fn writes(log: &Path) -> Result<std::collections::BTreeMap<String, usize>> {
    let mut all = std::collections::BTreeMap::new();
    for entry in std::fs::read_to_string(log)?.lines().flat_map(serde_json::from_str::<Value>) {
        let object = &entry["objectRef"];
        let code = &entry["responseStatus"]["code"];
        let parts = [&entry["verb"], &object["resource"], &object["subresource"]]
            .map(|part| part.as_str().unwrap_or_default());
        if !["pods", "events", "leases"].contains(&parts[1]) {
            *all.entry(format!("{} {code}", parts.join(" "))).or_default() += 1;
        }
    }
    Ok(all)
}

async fn cycle(nodes: usize) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let policy = folder.path().join("policy");
    let log = folder.path().join("log");
    let rule = json!({
        "level": "Metadata",
        "users": ["system:serviceaccount:kube-system:karpenter-capi"],
        "verbs": ["create", "update", "patch", "delete"],
    });
    let rules = json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [rule],
    });
    std::fs::write(&policy, rules.to_string())?;
    let auditing = [
        format!("--audit-policy-file={}", policy.display()),
        format!("--audit-log-path={}", log.display()),
    ];
    let plane = setup::set_up_example(ControlPlane::start_with(&auditing).await?).await?;
    let admin = &plane.admin;
    admin.apply_yaml(POOL).await?;
    let disruption = json!({"consolidateAfter": "0s", "budgets": [{"nodes": "100%"}]});
    admin
        .patch("NodePool", "default", json!({"spec": {"limits": null, "disruption": disruption}}))
        .await?;
    let account =
        plane.as_service_account(&documents(include_str!("../config/rbac.yaml"))?).await?;
    let cloud = CloudSettings::default();
    let simulator = Simulator::start(admin, admin, cloud, Managers::Simulated).await?;
    let controller =
        Controller::start(&plane, &account, &["--leader-election-namespace=kube-system"])?;
    controller.await_synced(1).await?;
    controller.report("at the start")?;

    let container = json!({
        "name": "main",
        "image": "example.com/app",
        "ports": [{"containerPort": 80, "hostPort": 80}],
    });
    let template =
        json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [container]}});
    let spec = json!({
        "replicas": nodes,
        "selector": {"matchLabels": {"app": "web"}},
        "template": template,
    });
    let started = Instant::now();
    let deployment = json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "web"},
        "spec": spec,
    });
    admin.apply(&deployment).await?;
    let all_run = async || {
        Ok(admin
            .get("Deployment", "web")
            .await?
            .filter(|deployment| deployment["status"]["readyReplicas"] == nodes))
    };
    until("all pods to run", TIMEOUT, all_run).await?;
    controller.report(&format!(
        "{} nodes up after {:.0?}",
        simulator.cloud().running(),
        started.elapsed()
    ))?;
    admin.patch("Deployment", "web", json!({"spec": {"replicas": 0}})).await?;
    until("the VMs to go", TIMEOUT, async || Ok((simulator.cloud().running() == 0).then_some(())))
        .await?;
    let nothing_left =
        async || Ok(setup::leftovers(admin, admin, Kinds::AZURE).await?.is_empty().then_some(()));
    until("nothing to be left", TIMEOUT, nothing_left).await?;
    controller.report(&format!("nothing left after {:.0?}", started.elapsed()))?;
    let writes = writes(&log)?;
    let launched = simulator.cloud().started.len();
    let each = writes.values().sum::<usize>() as f64 / launched as f64;
    println!("{launched} nodes launched, {each:.1} writes each: {writes:#?}");
    tokio::time::sleep(MINUTE).await;
    controller.report_idle().await
}

fn churn(pods: u64) -> Result<()> {
    let mut sizes = Vec::new();
    karpenter_capi_simulator::churn(pods, || sizes.extend(mebibytes(std::process::id(), "VmRSS")))
        .map_err(anyhow::Error::msg)?;
    println!("MiB after each tenth of {pods} pods: {sizes:.1?}");
    ensure!(sizes.len() == 10 && sizes[9] < sizes[1] * 1.1, "memory grows");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> =
        std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => idle(1000, None).await,
        ["idle", nodes] => idle(nodes.parse()?, None).await,
        ["idle", nodes, file] => idle(nodes.parse()?, Some(file)).await,
        ["fleet", clusters] => fleet(clusters.parse()?).await,
        ["cycle", nodes] => cycle(nodes.parse()?).await,
        ["churn", pods] => churn(pods.parse()?),
        _ => bail!("give idle NODES [FILE], fleet CLUSTERS, cycle NODES or churn PODS"),
    }
}
