//! One workload on a real control plane, from all pods pending until the cluster has settled.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use karpenter_capi_core::{
    capi::inventory::{items, text},
    model::price::Price,
};
use karpenter_capi_simulator::{
    CloudSettings, boot_on_any_size,
    objects::{has_condition, name},
};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::{
    admin::until,
    live::{Managers, Mirror, Simulator},
    plane::ControlPlane,
    process::Process,
    setup,
};

/// How long all pods must run, with no node coming or going, for the cluster to count as settled.
const QUIET_PERIOD: Duration = Duration::from_secs(120);

/// The JSON form of a checkpoint is a released format.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    pub seconds: f64,
    pub price_per_hour: f64,
    pub nodes: usize,
    pub launched: u64,
    pub evicted: u64,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    pub all_running: Checkpoint,
    pub settled: Checkpoint,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub halved: Option<Checkpoint>,
}

/// The fields are dropped in this order, so clients end before their servers.
pub struct Bench {
    controller: Process,
    _simulator: Simulator,
    _watches: JoinSet<()>,
    pods: Mirror,
    claims: Mirror,
    workloads: Vec<Value>,
    started: Instant,
    pub plane: ControlPlane,
}

fn replicas(object: &Value) -> usize {
    match text(&object["kind"]) {
        Some("Deployment" | "StatefulSet" | "ReplicaSet") => {
            object["spec"]["replicas"].as_u64().unwrap_or(1) as usize
        }
        kind => usize::from(kind == Some("Pod")),
    }
}

fn is_daemon(pod: &Value) -> bool {
    pod["metadata"]["ownerReferences"][0]["kind"] == "DaemonSet"
}

/// How many objects the API server's metrics say it has created, of the resource or subresource
/// that `label` selects.
fn created(metrics: &str, label: &str) -> u64 {
    metrics
        .lines()
        .filter(|line| line.starts_with(r#"apiserver_request_total{code="201""#))
        .filter(|line| line.contains(label))
        .filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok())
        .sum()
}

impl Bench {
    /// Applies the objects, waits until every pod has been refused by the scheduler, and starts the
    /// controller.
    pub async fn start(
        mut objects: Vec<Value>,
        mut cloud: CloudSettings,
        flags: &[String],
    ) -> Result<Self> {
        cloud.offer_catalogs(&objects)?;
        let plane = setup::example_cluster().await?;
        let admin = &plane.admin;
        admin.patch("AzureCluster", "demo", json!({"spec": {"location": cloud.region}})).await?;
        for object in &mut objects {
            boot_on_any_size(object);
        }
        objects.sort_by_key(|object| (object["kind"] != "Namespace", replicas(object) > 0));
        for object in &objects {
            admin
                .apply(object)
                .await
                .with_context(|| format!("cannot apply {} {}", object["kind"], name(object)))?;
        }
        objects.retain(|object| replicas(object) > 0);
        let mut watches = JoinSet::new();
        let pods = Mirror::start(admin, "Pod", &mut watches).await?;
        let claims = Mirror::start(admin, "NodeClaim", &mut watches).await?;
        let wanted: usize = objects.iter().map(replicas).sum();
        let was_tried = |pod: &&std::sync::Arc<Value>| {
            !is_daemon(pod) && !items(&pod["status"]["conditions"]).is_empty()
        };
        let all_tried = async || {
            Ok((pods.objects().values().filter(was_tried).count() >= wanted).then_some(()))
        };
        until(
            &format!("{wanted} pods to be created"),
            Duration::from_secs(60 + wanted as u64 / 10),
            all_tried,
        )
        .await?;
        let simulator = Simulator::start(admin, admin, cloud, Managers::Simulated).await?;
        let controller = plane.start_autoscaler(
            &std::env::current_exe().context("cannot find this program's own file")?,
            flags,
        )?;
        Ok(Self {
            controller,
            _simulator: simulator,
            _watches: watches,
            pods,
            claims,
            workloads: objects,
            started: Instant::now(),
            plane,
        })
    }

    async fn checkpoint(&self) -> Result<Checkpoint> {
        let claims = self.claims.objects();
        let seconds = (self.started.elapsed().as_secs_f64() * 10.0).round() / 10.0;
        let price: Price = claims.values().map(|claim| setup::price_of(claim)).sum();
        let metrics = self.plane.admin.text("/metrics").await?;
        let launched = created(&metrics, r#"resource="nodeclaims""#);
        let evicted = created(&metrics, r#"subresource="eviction""#);
        Ok(Checkpoint {
            seconds,
            price_per_hour: price.per_hour(),
            nodes: claims.len(),
            launched,
            evicted,
        })
    }

    /// Waits for the cluster to settle. Returns when all pods first ran, and when the last change
    /// was. `progress` is called at each change.
    async fn settle(
        &mut self,
        progress: &mut impl FnMut(&str),
    ) -> Result<(Checkpoint, Checkpoint)> {
        let wanted: usize = self.workloads.iter().map(replicas).sum();
        let mut all_running = None;
        let mut settled = None;
        let mut last_claims = BTreeSet::new();
        let mut last_line = String::new();
        let mut changed_at = Instant::now();
        loop {
            self.plane.check_running()?;
            self.controller.check_running()?;
            let pods = self.pods.objects();
            let claims = self.claims.objects();
            let workload_pods = || {
                pods.values().filter(|pod| !is_daemon(pod) && pod["status"]["phase"] != "Succeeded")
            };
            let running = workload_pods().filter(|pod| setup::is_running(pod)).count();
            let all = workload_pods().count();
            let is_at_rest = |claim: &Value| {
                has_condition(claim, "Ready")
                    && !has_condition(claim, "DisruptionReason")
                    && claim["metadata"]["deletionTimestamp"].is_null()
            };
            let moving = claims.values().filter(|claim| !is_at_rest(claim)).count();
            let price =
                claims.values().map(|claim| setup::price_of(claim)).sum::<Price>().per_hour();
            let line = format!(
                "{running} of {wanted} pods run on {} nodes, {moving} coming or going, {price:.3} \
                 per hour",
                claims.len()
            );
            let claim_names: BTreeSet<_> = claims.keys().cloned().collect();
            if claim_names != last_claims || line != last_line {
                progress(&format!("{:5}s  {line}", self.started.elapsed().as_secs()));
                last_claims = claim_names;
                last_line = line;
                changed_at = Instant::now();
                settled = None;
            }
            let all_run = running == all && running == wanted;
            if all_run && (all_running.is_none() || moving == 0 && settled.is_none()) {
                let checkpoint = self.checkpoint().await?;
                all_running.get_or_insert(checkpoint);
                settled = (moving == 0).then_some(checkpoint);
            }
            if changed_at.elapsed() >= QUIET_PERIOD {
                if let Some(checkpoints) = all_running.zip(settled) {
                    return Ok(checkpoints);
                }
                if moving == 0 {
                    let reason = self.last_scheduling_failure().await?;
                    bail!("{last_line}, and nothing is being launched{reason}");
                }
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    async fn last_scheduling_failure(&self) -> Result<String> {
        let events = self.plane.admin.list("Event", "").await?;
        let ours = events.iter().rfind(|event| {
            event["reason"] == "FailedScheduling"
                && event["source"]["component"] == "karpenter-capi"
        });
        Ok(ours
            .and_then(|event| text(&event["message"]))
            .map(|message| format!(": {message}"))
            .unwrap_or_default())
    }

    pub async fn measure(
        &mut self,
        halves: bool,
        mut progress: impl FnMut(&str),
    ) -> Result<Figures> {
        let (all_running, settled) = self.settle(&mut progress).await?;
        if !halves {
            return Ok(Figures { all_running, settled, halved: None });
        }
        let mut deployments = 0;
        let mut kept = Vec::new();
        for object in std::mem::take(&mut self.workloads) {
            deployments += usize::from(object["kind"] == "Deployment");
            if object["kind"] == "Deployment" && deployments % 2 == 0 {
                let namespace = text(&object["metadata"]["namespace"]).unwrap_or("default");
                self.plane
                    .admin
                    .delete("Deployment", &format!("{namespace}/{}", name(&object)), json!({}))
                    .await?;
            } else {
                kept.push(object);
            }
        }
        self.workloads = kept;
        self.started = Instant::now();
        let (_, halved) = self.settle(&mut progress).await?;
        Ok(Figures { all_running, settled, halved: Some(halved) })
    }
}
