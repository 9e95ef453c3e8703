//! One workload on a real control plane, from all pods pending until the cluster has settled.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use karpenter_capi_core::{
    capi::inventory::{items, text},
    catalog::listing::Listing,
    model::{keys, path::merge, price::Price},
    state::fact::typed,
};
use karpenter_capi_simulator::{
    Conditions,
    objects::{has_condition, name},
};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::{
    admin::{Admin, until},
    live::{Managers, Mirror, Simulator},
    plane::Plane,
    process::Process,
    stage,
};

/// How long all pods must run, with no node coming or going, for the cluster to count as settled.
const QUIET: Duration = Duration::from_secs(120);

/// Its JSON form is a released format.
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

/// Fields end in this order: clients before their servers.
pub struct Bench {
    controller: Process,
    _simulator: Simulator,
    _watches: JoinSet<()>,
    pods: Mirror,
    claims: Mirror,
    workloads: Vec<Value>,
    started: Instant,
    pub plane: Plane,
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

/// The objects that the API server says it has created of a resource or subresource.
async fn created(admin: &Admin) -> Result<[u64; 2]> {
    let metrics = admin.text("/metrics").await?;
    Ok([r#"resource="nodeclaims""#, r#"subresource="eviction""#].map(|label| {
        let is_counted = |line: &&str| {
            line.starts_with(r#"apiserver_request_total{code="201""#) && line.contains(label)
        };
        metrics
            .lines()
            .filter(is_counted)
            .filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok())
            .sum()
    }))
}

impl Bench {
    /// Applies the objects, waits until every pod has been refused by the scheduler, and starts the controller.
    pub async fn start(
        mut objects: Vec<Value>,
        mut cloud: Conditions,
        flags: &[String],
    ) -> Result<Self> {
        for catalog in objects.iter().filter(|object| object["kind"] == "InstanceCatalog") {
            cloud.sizes.extend(
                Listing::of(&typed(&catalog["spec"])?)?.sizes.into_iter().map(|listed| listed.size),
            );
        }
        let zone = cloud
            .sizes
            .iter()
            .flat_map(|size| &size.offerings)
            .flat_map(|offering| &offering.zones)
            .next();
        cloud.region = zone
            .and_then(|zone| zone.rsplit_once('-'))
            .map_or(cloud.region.clone(), |(region, _)| region.into());
        let plane = stage::example_cluster().await?;
        let (admin, mut watches) = (&plane.admin, JoinSet::new());
        admin.patch("AzureCluster", "demo", json!({"spec": {"location": cloud.region}})).await?;
        // The simulated image boots on every size of its architecture.
        let image = json!({"architecture": "amd64", "hyperVGenerations": [1, 2], "diskControllers": ["SCSI", "NVMe"]});
        for class in objects
            .iter_mut()
            .filter(|it| it["kind"] == keys::NODE_CLASS_KIND && it["spec"]["images"].is_null())
        {
            merge(class, &json!({"spec": {"images": [image]}}));
        }
        objects.sort_by_key(|object| (object["kind"] != "Namespace", replicas(object) > 0));
        for object in &objects {
            admin
                .apply(object)
                .await
                .with_context(|| format!("cannot apply {} {}", object["kind"], name(object)))?;
        }
        objects.retain(|object| replicas(object) > 0);
        let (pods, claims) = (
            Mirror::start(admin, "Pod", &mut watches).await?,
            Mirror::start(admin, "NodeClaim", &mut watches).await?,
        );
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
        let (claims, seconds) =
            (self.claims.objects(), (self.started.elapsed().as_secs_f64() * 10.0).round() / 10.0);
        let price: Price = claims.values().map(|claim| stage::price_of(claim)).sum();
        let [launched, evicted] = created(&self.plane.admin).await?;
        Ok(Checkpoint {
            seconds,
            price_per_hour: price.per_hour(),
            nodes: claims.len(),
            launched,
            evicted,
        })
    }

    /// When all pods first ran, and when the quiet began. `progress` hears of each change.
    async fn settle(
        &mut self,
        progress: &mut impl FnMut(&str),
    ) -> Result<(Checkpoint, Checkpoint)> {
        let wanted: usize = self.workloads.iter().map(replicas).sum();
        let (mut first, mut quiet) = (None, None);
        let (mut last, mut changed_at) = ((BTreeSet::new(), String::new()), Instant::now());
        loop {
            self.plane.check_running().and_then(|()| self.controller.check_running())?;
            let (pods, claims) = (self.pods.objects(), self.claims.objects());
            let own = || {
                pods.values().filter(|pod| !is_daemon(pod) && pod["status"]["phase"] != "Succeeded")
            };
            let (running, all) =
                (own().filter(|pod| stage::is_running(pod)).count(), own().count());
            let is_at_rest = |claim: &Value| {
                has_condition(claim, "Ready")
                    && !has_condition(claim, "DisruptionReason")
                    && claim["metadata"]["deletionTimestamp"].is_null()
            };
            let moving = claims.values().filter(|claim| !is_at_rest(claim)).count();
            let price =
                claims.values().map(|claim| stage::price_of(claim)).sum::<Price>().per_hour();
            let line = format!(
                "{running} of {wanted} pods run on {} nodes, {moving} coming or going, {price:.3} per hour",
                claims.len()
            );
            let state = (claims.keys().cloned().collect(), line);
            if state != last {
                progress(&format!("{:5}s  {}", self.started.elapsed().as_secs(), state.1));
                (last, changed_at, quiet) = (state, Instant::now(), None);
            }
            let all_run = running == all && running == wanted;
            if all_run && (first.is_none() || moving == 0 && quiet.is_none()) {
                let checkpoint = self.checkpoint().await?;
                (first, quiet) = (first.or(Some(checkpoint)), (moving == 0).then_some(checkpoint));
            }
            match first.zip(quiet) {
                Some(checkpoints) if changed_at.elapsed() >= QUIET => return Ok(checkpoints),
                None if moving == 0 && changed_at.elapsed() >= QUIET => {
                    bail!(
                        "{}, and nothing is being launched{}",
                        last.1,
                        self.last_complaint().await?
                    )
                }
                _ => tokio::time::sleep(Duration::from_millis(500)).await,
            }
        }
    }

    async fn last_complaint(&self) -> Result<String> {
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
        let (mut deployments, mut kept) = (0, Vec::new());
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
        (self.workloads, self.started) = (kept, Instant::now());
        Ok(Figures { all_running, settled, halved: Some(self.settle(&mut progress).await?.1) })
    }
}
