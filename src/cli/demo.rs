//! `karpenter-capi demo`.

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use clap::Args;
use serde_json::{Value, json};

use super::print;
use crate::{
    model::{keys, price::Price},
    runtime,
    sim::{
        admin::{Admin, documents, has_condition, name, until},
        live::{Conditions, Managers, Simulator},
        plane::Plane,
        process::Process,
        stage::{self, Contract},
    },
};

const PATIENCE: Duration = Duration::from_secs(240);

#[derive(Args)]
pub struct Arguments {
    /// Afterwards, leave everything running until Ctrl-C, and print the kubeconfig.
    #[arg(long)]
    keep: bool,
}

fn say(line: &str) -> Result<()> {
    print(|out| writeln!(out, "{line}"))
}

/// Fields end in this order: the controller before the servers that it talks to.
struct Demo {
    controller: Process,
    simulator: Simulator,
    admin: Admin,
    plane: Plane,
    started: Instant,
    last_line: String,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    runtime::block_on(async {
        let mut stop = std::pin::pin!(runtime::stop_signal()?);
        let play = async {
            let mut demo = Demo::start().await?;
            demo.play().await.map(|()| demo)
        };
        let demo = tokio::select! {
            biased;
            () = &mut stop => return Ok(ExitCode::from(130)),
            demo = play => demo?,
        };
        if arguments.keep {
            let (kubeconfig, log) = (demo.plane.kubeconfig(), demo.plane.file("karpenter-capi.log"));
            say(&format!(
                "\nThe cluster stays up until Ctrl-C. In another terminal:\n\n  export KUBECONFIG={}",
                kubeconfig.display()
            ))?;
            say(&format!(
                "  kubectl scale deployment worker --replicas 50\n  kubectl get nodeclaims --watch\n  tail -f {}",
                log.display()
            ))?;
            stop.await;
        }
        Ok(ExitCode::SUCCESS)
    })
}

fn price_of(claim: &Value) -> Price {
    claim["metadata"]["annotations"][keys::PRICE].as_str().and_then(|price| price.parse().ok()).unwrap_or_default()
}

impl Demo {
    async fn start() -> Result<Self> {
        say("Starting etcd, kube-apiserver, kube-controller-manager and kube-scheduler on loopback.")?;
        say("Cluster API, Azure and the kubelets are simulated; prices are list prices for westeurope.")?;
        let mut plane = Plane::start().await?;
        let admin = plane.admin.clone();
        admin.install_crds(&[stage::own_crds(), stage::stand_in_crds(Contract::V1Beta2)].concat()).await?;
        plane.start_controllers().await?;
        plane.start_scheduler().await?;
        admin.apply_yaml(include_str!("../../examples/cluster.yaml")).await?;
        stage::bring_up(&admin, &admin, "demo").await?;
        admin.apply_yaml(include_str!("../../examples/nodepool.yaml")).await?;
        for mut workload in documents(include_str!("../../examples/workload.yaml"))? {
            workload.pointer_mut("/spec/replicas").into_iter().for_each(|replicas| *replicas = 0.into());
            admin.apply(&workload).await?;
        }
        let conditions =
            Conditions { boot_time: Duration::from_secs(1)..Duration::from_secs(3), ..Conditions::default() };
        let simulator = Simulator::start(&admin, &admin, conditions, Managers::Simulated).await?;
        let kubeconfig = format!("--kubeconfig={}", plane.kubeconfig().display());
        let arguments = ["run", &kubeconfig, "--health-probe-port=0", "--metrics-port=0"];
        let program = std::env::current_exe().context("cannot find this program's own file")?;
        let controller = Process::start(&program, arguments, plane.file("karpenter-capi.log"))?;
        Ok(Self { controller, simulator, admin, plane, started: Instant::now(), last_line: String::new() })
    }

    async fn play(&mut self) -> Result<()> {
        self.scale("12 web pods, spread over three zones", &[("web", 12)], 12).await?;
        self.scale("20 workers that need 10 GiB each", &[("worker", 20)], 32).await?;
        self.show_nodes().await?;
        self.scale(
            "Scaling both to zero. An empty node is watched for a while before it is removed",
            &[("web", 0), ("worker", 0)],
            0,
        )
        .await?;
        let admin = self.admin.clone();
        until("every node to be removed", PATIENCE, async || {
            self.observe().await?;
            Ok(stage::leftovers(&admin, &admin).await?.is_empty().then_some(()))
        })
        .await?;
        self.observe().await?;
        let (started, running) = {
            let cloud = self.simulator.cloud();
            (cloud.started.len(), cloud.running())
        };
        if running > 0 {
            bail!("{running} simulated VMs are still running");
        }
        say(&format!("\nEvery pod ran, and nothing is left of the {started} machines that were launched."))
    }

    async fn scale(&mut self, title: &str, replicas: &[(&str, u32)], total: usize) -> Result<()> {
        say(&format!("\n{title}:"))?;
        for (deployment, replicas) in replicas {
            self.admin.patch("Deployment", deployment, json!({"spec": {"replicas": replicas}})).await?;
        }
        until(&format!("{total} running pods"), PATIENCE, async || {
            Ok((self.observe().await? == (total, 0)).then_some(()))
        })
        .await
    }

    /// Prints the cluster's state if it has changed, and returns its running and pending pods.
    async fn observe(&mut self) -> Result<(usize, usize)> {
        self.plane.check_running()?;
        self.controller.check_running()?;
        let (pods, claims) = (self.admin.list("Pod", "app!=agent").await?, self.admin.list("NodeClaim", "").await?);
        let running = pods.iter().filter(|pod| stage::is_running(pod)).count();
        let pending = pods.iter().filter(|pod| pod["status"]["phase"] == "Pending").count();
        let leaving = claims.iter().filter(|claim| claim["metadata"]["deletionTimestamp"].is_string()).count();
        let starting = claims
            .iter()
            .filter(|claim| !has_condition(claim, "Ready") && claim["metadata"]["deletionTimestamp"].is_null())
            .count();
        let (ready, price) = (claims.len() - leaving - starting, claims.iter().map(price_of).sum::<Price>().per_hour());
        let line = format!(
            "pods: {running:2} running, {pending:2} pending   nodes: {ready} ready, {starting} starting, {leaving} leaving   ${price:.3}/h"
        );
        if line != self.last_line {
            say(&format!("  {:3}s   {line}", self.started.elapsed().as_secs()))?;
            self.last_line = line;
        }
        Ok((running, pending))
    }

    async fn show_nodes(&self) -> Result<()> {
        say("\nThe nodes, each cloned from the cluster's one template:")?;
        let pods = self.admin.list("Pod", "app!=agent").await?;
        for claim in self.admin.list("NodeClaim", "").await? {
            let [size, zone] = [keys::INSTANCE_TYPE, keys::ZONE]
                .map(|key| claim["metadata"]["labels"][key].as_str().unwrap_or_default());
            let held = pods.iter().filter(|pod| pod["spec"]["nodeName"] == claim["status"]["nodeName"]).count();
            say(&format!(
                "  {}   {size:20} {zone}   {held:2} pods   ${:.3}/h",
                name(&claim),
                price_of(&claim).per_hour()
            ))?;
        }
        Ok(())
    }
}
