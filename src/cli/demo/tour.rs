//! The example workload, scaled up and down.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use karpenter_capi_core::model::{keys, price::Price};
use karpenter_capi_simulator::{
    CloudSettings, Kinds,
    objects::{documents, has_condition, name},
};
use serde_json::{Value, json};

use crate::{
    cli::output::print,
    demo::{
        admin::{Admin, until},
        live::{Managers, Simulator},
        plane::ControlPlane,
        process::Process,
        setup::{self, price_of},
    },
};

const STEP_TIMEOUT: Duration = Duration::from_secs(240);

fn print_line(line: &str) -> Result<()> {
    print(|out| writeln!(out, "{line}"))
}

fn is_deleting(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

/// Fields are dropped in this order, so the controller stops before the servers that it talks to.
pub struct Tour {
    controller: Process,
    simulator: Simulator,
    admin: Admin,
    pub plane: ControlPlane,
    started: Instant,
    last_line: String,
}

impl Tour {
    pub async fn start(flags: &[String]) -> Result<Self> {
        print_line(
            "Starting etcd, kube-apiserver, kube-controller-manager and kube-scheduler on \
             loopback.",
        )?;
        print_line(
            "Cluster API, Azure and the kubelets are simulated; prices are list prices for \
             westeurope.",
        )?;
        let plane = setup::example_cluster().await?;
        let admin = plane.admin.clone();
        admin.apply_yaml(include_str!("../../../examples/nodepool.yaml")).await?;
        for mut workload in documents(include_str!("../../../examples/workload.yaml"))? {
            if let Some(replicas) = workload.pointer_mut("/spec/replicas") {
                *replicas = 0.into();
            }
            admin.apply(&workload).await?;
        }
        let conditions = CloudSettings {
            boot_time: Duration::from_secs(1)..Duration::from_secs(3),
            ..CloudSettings::default()
        };
        let mut simulator =
            Simulator::start(&admin, &admin, conditions, Managers::Simulated).await?;
        simulator.scale_deployments(&admin);
        let program = std::env::current_exe().context("cannot find this program's own file")?;
        let controller = plane.start_autoscaler(&program, flags)?;
        Ok(Self {
            controller,
            simulator,
            admin,
            plane,
            started: Instant::now(),
            last_line: String::new(),
        })
    }

    pub async fn play(&mut self) -> Result<()> {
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
        until("every node to be removed", STEP_TIMEOUT, async || {
            self.observe().await?;
            Ok(setup::leftovers(&admin, &admin, Kinds::AZURE).await?.is_empty().then_some(()))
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
        print_line(&format!(
            "\nEvery pod ran, and nothing is left of the {started} machines that were launched."
        ))
    }

    async fn scale(&mut self, title: &str, replicas: &[(&str, u32)], total: usize) -> Result<()> {
        print_line(&format!("\n{title}:"))?;
        for (deployment, replicas) in replicas {
            self.admin
                .patch("Deployment", deployment, json!({"spec": {"replicas": replicas}}))
                .await?;
        }
        until(&format!("{total} running pods"), STEP_TIMEOUT, async || {
            Ok((self.observe().await? == (total, 0)).then_some(()))
        })
        .await
    }

    /// Prints the cluster's state if it has changed, and returns how many pods are running and how
    /// many are pending.
    async fn observe(&mut self) -> Result<(usize, usize)> {
        self.plane.check_running()?;
        self.controller.check_running()?;
        let pods = self.admin.list("Pod", "app!=agent").await?;
        let claims = self.admin.list("NodeClaim", "").await?;
        let running = pods.iter().filter(|pod| setup::is_running(pod)).count();
        let pending = pods.iter().filter(|pod| pod["status"]["phase"] == "Pending").count();
        let leaving = claims.iter().filter(|claim| is_deleting(claim)).count();
        let starting = claims
            .iter()
            .filter(|claim| !has_condition(claim, "Ready") && !is_deleting(claim))
            .count();
        let ready = claims.len() - leaving - starting;
        let price = claims.iter().map(price_of).sum::<Price>().per_hour();
        let line = format!(
            "pods: {running:2} running, {pending:2} pending   \
             nodes: {ready} ready, {starting} starting, {leaving} leaving   ${price:.3}/h"
        );
        if line != self.last_line {
            print_line(&format!("  {:3}s   {line}", self.started.elapsed().as_secs()))?;
            self.last_line = line;
        }
        Ok((running, pending))
    }

    async fn show_nodes(&self) -> Result<()> {
        print_line("\nThe nodes, each cloned from the cluster's one template:")?;
        let pods = self.admin.list("Pod", "app!=agent").await?;
        for claim in self.admin.list("NodeClaim", "").await? {
            let labels = &claim["metadata"]["labels"];
            let size = labels[keys::INSTANCE_TYPE].as_str().unwrap_or_default();
            let zone = labels[keys::ZONE].as_str().unwrap_or_default();
            let pod_count = pods
                .iter()
                .filter(|pod| pod["spec"]["nodeName"] == claim["status"]["nodeName"])
                .count();
            print_line(&format!(
                "  {}   {size:20} {zone}   {pod_count:2} pods   ${:.3}/h",
                name(&claim),
                price_of(&claim).per_hour()
            ))?;
        }
        Ok(())
    }
}
