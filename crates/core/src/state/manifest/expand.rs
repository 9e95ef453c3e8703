//! Making the pods that workloads would have, less those that the files already hold.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value;

use super::{InputError, Manifests, admission::Admission, volume_claims::VolumeClaimMaker};
use crate::{
    api::{
        condition::ConditionStatus,
        kind::Kind,
        meta::{Lenient, Meta},
        pod::{Pod, PodTemplate, condition_status},
        storage::ClaimSpec,
        workload::Workload,
    },
    model::{FieldError, Text, brief_list, labels::Selector, names::NamespacedName},
    state::{
        controller::{Controller, Retries},
        fact::{Daemon, Row, typed},
        index::Index,
        pod::{Control, OwnerKind, PodRow, Stage},
    },
};

const MAX_PODS: u64 = 1_000_000;

/// A workload's kind and name.
pub type WorkloadKey = (Text, NamespacedName);

/// A Deployment, Job or other controller of pods, as a file describes it.
pub struct WorkloadManifest {
    place: Arc<str>,
    metadata: Meta,
    pub(super) template: PodTemplate,
    replicas: u32,
    /// The value of `spec.replicas`, which a manifest leaves out if something else scales it.
    pub(super) written_replicas: Option<u32>,
    recreates: bool,
    first_ordinal: u32,
    claim_templates: Vec<Lenient<ClaimSpec>>,
    retries: Retries,
}

impl WorkloadManifest {
    pub fn read(place: Arc<str>, kind: &str, object: &Value) -> Result<Self, FieldError> {
        let Workload { metadata, mut spec, status } = typed(object)?;
        let mut template_field = "spec.template";
        if kind == "CronJob" {
            let is_suspended = spec.suspend;
            spec = spec.job_template.unwrap_or_default().spec;
            spec.suspend |= is_suspended;
            template_field = "spec.jobTemplate.spec.template";
        }
        let Some(mut template) = spec.template.filter(|it| !it.spec.containers.is_empty()) else {
            return Err(FieldError::new(template_field, "is missing, or has no spec.containers"));
        };
        let has_ended = ["Complete", "Failed"]
            .iter()
            .any(|type_| condition_status(&status.conditions, type_) == ConditionStatus::True);
        let replicas = match kind {
            "DaemonSet" => 0,
            "Job" | "CronJob" if spec.suspend || has_ended => 0,
            "Job" | "CronJob" => {
                for key in ["job-name", "batch.kubernetes.io/job-name"] {
                    template.metadata.labels.set(key, &metadata.name);
                }
                let remaining =
                    spec.completions.unwrap_or(u32::MAX).saturating_sub(status.succeeded);
                spec.parallelism.unwrap_or(1).min(remaining)
            }
            _ => spec.replicas.unwrap_or(1),
        };
        let retries = if kind == "Job" {
            Controller::of_job(typed(object)?).retries
        } else {
            Retries::default()
        };
        Ok(Self {
            place,
            metadata,
            template,
            replicas,
            written_replicas: spec.replicas,
            recreates: object["spec"]["strategy"]["type"] == "Recreate",
            first_ordinal: spec.ordinals.start,
            claim_templates: spec.volume_claim_templates,
            retries,
        })
    }

    pub(super) fn owner(&self) -> Option<WorkloadKey> {
        owner_of(&self.metadata)
    }

    pub(super) fn keep_replicas(&mut self, running: usize) {
        self.replicas = self.replicas.max(running.try_into().unwrap_or(u32::MAX));
    }

    /// Adds the workload to the index, with `count` new pods.
    fn add_to(
        self,
        index: &mut Index,
        (kind, key): WorkloadKey,
        count: u32,
        admission: &Admission,
        claims: &mut VolumeClaimMaker,
    ) {
        let namespace = key.namespace();
        let mut template = self.template;
        admission.admit(namespace, &mut template.spec);
        if kind == "DaemonSet" {
            let daemon = Daemon::of_daemon_set(&self.metadata, template);
            index.put(key, Row::Daemon(daemon));
            return;
        }
        let (watched_kind, owner_kind) = match kind.as_str() {
            "Job" | "CronJob" => (Kind::Job, OwnerKind::Job),
            "StatefulSet" => (Kind::StatefulSet, OwnerKind::StatefulSet),
            "ReplicationController" => {
                (Kind::ReplicationController, OwnerKind::ReplicationController)
            }
            _ => (Kind::ReplicaSet, OwnerKind::ReplicaSet),
        };
        // The StatefulSet controller replaces a volume that has the name of a claim template.
        let is_replaced =
            |name: &Text| self.claim_templates.iter().any(|it| it.metadata.name == *name);
        template.spec.volumes.retain(|volume| !is_replaced(&volume.name));
        let metadata = Meta { namespace: namespace.into(), ..template.metadata };
        let pod = Pod { metadata, spec: template.spec, ..Pod::default() };
        let mut row = index.intern(row_of(&pod));
        row.control = Control::BuiltIn;
        row.owner_kind = owner_kind;
        row.owner = key.name().into();
        // kube-scheduler gives a Job's pods no default spreads.
        let selector = if owner_kind == OwnerKind::Job {
            Selector::default()
        } else {
            Selector::of(pod.metadata.labels.clone())
        };
        let controller = Controller {
            selector,
            wanted: self.replicas,
            requests: row.shape.requests.clone(),
            retries: self.retries,
            recreates: self.recreates,
            ..Controller::default()
        };
        index.put(key.clone(), Row::Controller(watched_kind, controller.into()));

        let mut names = (u64::from(self.first_ordinal)..).map(|ordinal| key.indexed(ordinal));
        for _ in 0..count {
            let Some(name) = names.find(|name| !index.pods.contains_key(name)) else { break };
            let mut volume_claims = claims.for_pod(&mut index.storage, &name, &pod);
            for Lenient { metadata, spec, .. } in &self.claim_templates {
                let claim_name = format!("{}-{}", metadata.name, name.name());
                volume_claims.push(claims.ensure(&mut index.storage, namespace, claim_name, spec));
            }
            let replica = PodRow { volume_claims: volume_claims.into(), ..row.clone() };
            index.put_interned_pod(name, replica);
        }
    }
}

pub(super) fn owner_of(metadata: &Meta) -> Option<WorkloadKey> {
    let owner = metadata.controller().or(metadata.owner_references.first())?;
    Some((owner.kind.clone(), NamespacedName::new(&metadata.namespace, &owner.name)))
}

/// A dump may lack a pod's ReplicaSet, whose name is that of its Deployment or Rollout and a hash.
fn parent_by_name(manifests: &Manifests, (kind, key): &WorkloadKey) -> Option<WorkloadKey> {
    if kind != "ReplicaSet" {
        return None;
    }
    let (name, _) = key.name().rsplit_once('-')?;
    let parents = ["Deployment", "Rollout"]
        .map(|kind| (kind.into(), NamespacedName::new(key.namespace(), name)));
    parents.into_iter().find(|parent| is_counted(manifests, parent))
}

/// Whether the workload's pods are counted, by its own template or by one that it runs for another.
fn is_counted(manifests: &Manifests, key: &WorkloadKey) -> bool {
    manifests.workloads.contains_key(key) || manifests.stand_ins.values().any(|it| it == key)
}

/// How many live pods each workload already has, directly or through a ReplicaSet or Job.
fn count_owned(manifests: &Manifests) -> BTreeMap<WorkloadKey, u32> {
    let mut counts = BTreeMap::new();
    let mut count = |owner: WorkloadKey| {
        let recorded = manifests.workloads.get(&owner).and_then(|it| owner_of(&it.metadata));
        if let Some(parent) = recorded.or_else(|| parent_by_name(manifests, &owner)) {
            *counts.entry(parent).or_default() += 1;
        }
        *counts.entry(owner).or_default() += 1;
    };
    for pod in manifests.pods.values() {
        if !pod.metadata.is_deleting()
            && !["Succeeded", "Failed"].contains(&pod.status.phase.as_str())
            && let Some(owner) = owner_of(&pod.metadata)
        {
            count(owner);
        }
    }
    for (key, pod) in manifests.index.pods.iter() {
        if pod.deleted.is_none() && pod.stage != Stage::Finished {
            count((pod.owner_kind.name().into(), NamespacedName::new(key.namespace(), &pod.owner)));
        }
    }
    counts
}

/// A workload's replicas, or as many more as its autoscaler keeps.
fn wanted_pods(manifests: &Manifests, key: &WorkloadKey, workload: &WorkloadManifest) -> u32 {
    let stand_in = manifests.stand_ins.get(key);
    // A workload that is scaled to zero by hand is left alone by its HorizontalPodAutoscaler.
    if workload.written_replicas == Some(0)
        && stand_in.is_none()
        && !manifests.scaled_from_zero.contains(key)
    {
        return 0;
    }
    let scaled = [Some(key), stand_in].into_iter().flatten();
    scaled
        .filter_map(|it| manifests.minimum_scales.get(it))
        .copied()
        .fold(workload.replicas, u32::max)
}

/// How many pods each workload lacks, in the order of `manifests.workloads`.
fn count_missing(manifests: &Manifests) -> Result<Vec<u32>, InputError> {
    let workloads = &manifests.workloads;
    let owned = count_owned(manifests);
    let running = workloads.values().filter(|workload| workload.replicas > 0);
    let active_cron_jobs: Vec<_> = running
        .filter_map(|workload| owner_of(&workload.metadata))
        .filter(|(kind, _)| kind == "CronJob")
        .collect();
    let mut counts = Vec::new();
    let mut total = manifests.pods.len() as u64;
    for (key, workload) in workloads {
        // A ReplicaSet's pods are counted by its Deployment or Rollout, and a CronJob's by its
        // running Jobs.
        let has_parent = owner_of(&workload.metadata)
            .is_some_and(|owner| owner.0 != "CronJob" && is_counted(manifests, &owner));
        let is_counted_elsewhere = has_parent || active_cron_jobs.contains(key);
        let wanted = if is_counted_elsewhere { 0 } else { wanted_pods(manifests, key, workload) };
        let owners = [Some(key), manifests.stand_ins.get(key)].into_iter().flatten();
        let missing = wanted.saturating_sub(owners.filter_map(|it| owned.get(it)).sum());
        total += u64::from(missing);
        if total > MAX_PODS {
            let place = &workload.place;
            return Err(InputError(format!(
                "{place}: spec.replicas: this takes the input past the limit of {MAX_PODS} pods"
            )));
        }
        counts.push(missing);
    }
    Ok(counts)
}

/// Files have no scheduler, so every pod that a scheduler would try counts as unschedulable.
fn row_of(pod: &Pod) -> PodRow {
    let mut row = PodRow::from(pod);
    let is_gated_or_nominated =
        !pod.spec.scheduling_gates.is_empty() || !pod.status.nominated_node_name.is_empty();
    if row.stage == Stage::Waiting && !is_gated_or_nominated && row.deleted.is_none() {
        row.stage = Stage::Unschedulable;
    }
    row
}

pub fn expand(manifests: &mut Manifests) -> Result<(), InputError> {
    let missing = count_missing(manifests)?;
    warn_of_missing_targets(manifests);
    inherit_strategies(&mut manifests.workloads);
    let Manifests { index, admission, pods, workloads, warnings, .. } = manifests;
    let mut claims = VolumeClaimMaker::default();
    for (key, mut pod) in std::mem::take(pods) {
        // A pod with a UID has been admitted by a real API server.
        if pod.metadata.uid.is_empty() {
            admission.admit(key.namespace(), &mut pod.spec);
        }
        let volume_claims = claims.for_pod(&mut index.storage, &key, &pod).into();
        index.put(key, Row::Pod(PodRow { volume_claims, ..row_of(&pod) }));
    }
    for ((key, workload), count) in std::mem::take(workloads).into_iter().zip(missing) {
        workload.add_to(index, key, count, admission, &mut claims);
    }
    claims.assume_classes(&mut index.storage, warnings);
    warn_of_unplanned_pods(index, warnings);
    Ok(())
}

/// In files, a ReplicaSet answers for its Deployment.
fn inherit_strategies(workloads: &mut BTreeMap<WorkloadKey, WorkloadManifest>) {
    let recreating: Vec<_> =
        workloads.iter().filter(|(_, it)| it.recreates).map(|(key, _)| key.clone()).collect();
    for workload in workloads.values_mut() {
        workload.recreates |= workload.owner().is_some_and(|owner| recreating.contains(&owner));
    }
}

fn warn_of_missing_targets(manifests: &mut Manifests) {
    for (target @ (kind, name), minimum) in &manifests.minimum_scales {
        if *minimum > 0 && !is_counted(manifests, target) {
            manifests.warnings.push(format!(
                "{kind} {name} is scaled to {minimum} or more, but its pods are not counted; add it \
                 with its pod template"
            ));
        }
    }
}

fn warn_of_unplanned_pods(index: &Index, warnings: &mut Vec<String>) {
    let live = || index.pods.iter().filter(|(_, pod)| pod.deleted.is_none());
    let waiting = live().filter(|(_, pod)| pod.stage == Stage::Waiting);
    // A dump of pods without any Node is no mistake.
    let pinned = live().filter(|(_, pod)| {
        let is_lost = pod.node().is_some_and(|node| !index.nodes.contains_key(node));
        is_lost && (pod.uid.is_empty() || !index.nodes.is_empty())
    });
    let groups = [
        (
            waiting.map(|(name, _)| name).collect::<Vec<_>>(),
            "a scheduling gate or a nominated node",
        ),
        (pinned.map(|(name, _)| name).collect(), "a nodeName that is not among the Nodes"),
    ];
    for (pods, why) in groups.into_iter().filter(|(pods, _)| !pods.is_empty()) {
        warnings.push(format!("pods with {why} are not counted: {}", brief_list(pods)));
    }
}
