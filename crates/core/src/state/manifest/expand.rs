//! Making the pods that workloads would have, less those that the files already hold.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value;

use super::{InputError, Manifests};
use crate::{
    api::{
        condition::Truth,
        kind::Kind,
        meta::{Lenient, Meta},
        pod::{Pod, PodTemplate, truth_of},
        storage::{ClaimSpec, StorageClass, VolumeClaim},
        workload::Workload,
    },
    catalog::azure::DISK_DRIVER,
    model::{FieldError, Text, labels::Selector, names::NamespacedName},
    state::{
        controller,
        fact::{Daemon, Row, typed},
        index::Index,
        pod::{Control, OwnerKind, PodRow, Stage},
    },
};

const MAX_PODS: u64 = 1_000_000;

type ControllerKey = (Text, NamespacedName);

pub struct Controller {
    place: Arc<str>,
    metadata: Meta,
    template: PodTemplate,
    replicas: u32,
    first_ordinal: u32,
    claim_templates: Vec<Lenient<ClaimSpec>>,
    retries: controller::Retries,
}

impl Controller {
    pub fn read(place: Arc<str>, kind: &str, object: &Value) -> Result<Self, FieldError> {
        let Workload { metadata, mut spec, status } = typed(object)?;
        let mut field = "spec.template";
        if kind == "CronJob" {
            let suspend = spec.suspend;
            (spec, field) =
                (spec.job_template.unwrap_or_default().spec, "spec.jobTemplate.spec.template");
            spec.suspend |= suspend;
        }
        let template = spec.template.filter(|template| !template.spec.containers.is_empty());
        let mut template = template
            .ok_or_else(|| FieldError::new(field, "is missing, or has no spec.containers"))?;
        let is_over = ["Complete", "Failed"]
            .iter()
            .any(|end| truth_of(&status.conditions, end) == Truth::True);
        let replicas = match kind {
            "DaemonSet" => 0,
            "Job" | "CronJob" if spec.suspend || is_over => 0,
            "Job" | "CronJob" => {
                for key in ["job-name", "batch.kubernetes.io/job-name"] {
                    template.metadata.labels.set(key, &metadata.name);
                }
                spec.parallelism
                    .unwrap_or(1)
                    .min(spec.completions.unwrap_or(u32::MAX).saturating_sub(status.succeeded))
            }
            _ => spec.replicas.unwrap_or(1),
        };
        let (first_ordinal, claim_templates) = (spec.ordinals.start, spec.volume_claim_templates);
        let retries = if kind == "Job" {
            controller::Controller::of_job(typed(object)?).retries
        } else {
            Default::default()
        };
        Ok(Self { place, metadata, template, replicas, first_ordinal, claim_templates, retries })
    }
}

fn owner_of(metadata: &Meta) -> Option<ControllerKey> {
    let owner = metadata.controller().or(metadata.owner_references.first())?;
    Some((owner.kind.clone(), NamespacedName::new(&metadata.namespace, &owner.name)))
}

/// How many live pods each controller already has, directly or through a ReplicaSet or Job.
fn count_owned(manifests: &Manifests) -> BTreeMap<ControllerKey, u32> {
    let mut counts = BTreeMap::new();
    let is_live = |pod: &&Pod| {
        !pod.metadata.is_deleting() && !["Succeeded", "Failed"].contains(&pod.status.phase.as_str())
    };
    let running = manifests
        .index
        .pods
        .iter()
        .filter(|(_, pod)| pod.deleted.is_none() && pod.stage != Stage::Finished);
    let of_running = running.map(|(key, pod)| {
        (pod.owner_kind.name().into(), NamespacedName::new(key.namespace(), &pod.owner))
    });
    for owner in manifests
        .pods
        .values()
        .filter(is_live)
        .filter_map(|pod| owner_of(&pod.metadata))
        .chain(of_running)
    {
        let recorded =
            manifests.controllers.get(&owner).and_then(|controller| owner_of(&controller.metadata));
        // A dump may lack the ReplicaSet, whose name is the Deployment's and a hash.
        let by_name = || {
            let (deployment, _) =
                owner.1.name().rsplit_once('-').filter(|_| owner.0 == "ReplicaSet")?;
            Some(("Deployment".into(), NamespacedName::new(owner.1.namespace(), deployment)))
        };
        for key in recorded.or_else(by_name).into_iter().chain([owner.clone()]) {
            *counts.entry(key).or_default() += 1;
        }
    }
    counts
}

/// Without a scheduler, every pod that could be scheduled counts as refused.
fn row_of(pod: &Pod) -> PodRow {
    let mut row = PodRow::from(pod);
    let is_held =
        !pod.spec.scheduling_gates.is_empty() || !pod.status.nominated_node_name.is_empty();
    if row.stage == Stage::Waiting && !is_held && row.deleted.is_none() {
        row.stage = Stage::Unschedulable;
    }
    row
}

/// The claims that controllers would create for a pod's volumes.
struct ClaimMaker {
    wanted_classes: Vec<Option<Text>>,
}

impl ClaimMaker {
    fn ensure(
        &mut self,
        index: &mut Index,
        namespace: &str,
        name: String,
        spec: &ClaimSpec,
    ) -> Text {
        index.storage.claims.entry(NamespacedName::new(namespace, &name)).or_insert_with(|| {
            if !self.wanted_classes.contains(&spec.storage_class_name) {
                self.wanted_classes.push(spec.storage_class_name.clone());
            }
            VolumeClaim { spec: spec.clone(), ..VolumeClaim::default() }.into()
        });
        name.into()
    }

    fn for_pod(&mut self, index: &mut Index, key: &NamespacedName, pod: &Pod) -> Vec<Text> {
        let claims = pod.spec.volumes.iter().filter_map(|volume| {
            match (&volume.persistent_volume_claim, &volume.ephemeral) {
                (Some(source), _) => Some(source.claim_name.clone()),
                (None, Some(source)) => {
                    let name = format!("{}-{}", key.name(), volume.name);
                    Some(self.ensure(
                        index,
                        key.namespace(),
                        name,
                        &source.volume_claim_template.spec,
                    ))
                }
                (None, None) => None,
            }
        });
        claims.collect()
    }

    /// An application's manifests leave StorageClasses to the cluster. Azure's are disks that wait for their pod.
    fn assume_classes(mut self, index: &mut Index, warnings: &mut Vec<String>) {
        if !index.storage.classes.is_empty() {
            return;
        }
        let needs_default = index
            .storage
            .claims
            .values()
            .any(|claim| claim.class.is_none() && claim.volume.is_none());
        self.wanted_classes.retain(|name| name.as_ref().is_some_and(|name| !name.is_empty()));
        for name in self.wanted_classes.into_iter().chain(needs_default.then_some(None)) {
            let mut class = StorageClass {
                provisioner: DISK_DRIVER.into(),
                volume_binding_mode: "WaitForFirstConsumer".into(),
                ..StorageClass::default()
            };
            class
                .metadata
                .annotations
                .set("storageclass.kubernetes.io/is-default-class", name.is_none().to_string());
            let name = name.unwrap_or("(default)".into());
            warnings.push(format!(
                "the files hold no StorageClass; {name} is taken to be Azure disks in any zone"
            ));
            index.storage.classes.insert(name, class.into());
        }
    }
}

pub fn expand(manifests: &mut Manifests) -> Result<(), InputError> {
    let owned = count_owned(manifests);
    let Manifests { index, admission, pods, controllers, warnings, .. } = manifests;
    // A Deployment speaks for its ReplicaSets. A CronJob's running Jobs speak for it.
    let running_owners = controllers
        .iter()
        .filter(|(_, it)| it.replicas > 0)
        .filter_map(|(_, it)| owner_of(&it.metadata));
    let busy: Vec<_> = running_owners.filter(|owner| owner.0 == "CronJob").collect();
    let missing = |key: &ControllerKey, controller: &Controller| {
        let deployed = owner_of(&controller.metadata)
            .is_some_and(|it| it.0 == "Deployment" && controllers.contains_key(&it));
        let wanted = if deployed || busy.contains(key) { 0 } else { controller.replicas };
        wanted.saturating_sub(owned.get(key).copied().unwrap_or(0))
    };
    let counts: Vec<_> =
        controllers.iter().map(|(key, controller)| missing(key, controller)).collect();
    let mut total = pods.len() as u64;
    for (controller, count) in controllers.values().zip(&counts) {
        total += u64::from(*count);
        if total > MAX_PODS {
            let place = &controller.place;
            return Err(InputError(format!(
                "{place}: spec.replicas: this takes the input past the limit of {MAX_PODS} pods"
            )));
        }
    }

    let mut claims = ClaimMaker { wanted_classes: Vec::new() };
    for (key, mut pod) in std::mem::take(pods) {
        // A pod with a UID has been through a real server.
        if pod.metadata.uid.is_empty() {
            admission.admit(key.namespace(), &mut pod.spec);
        }
        let volume_claims = claims.for_pod(index, &key, &pod).into();
        index.put(key, Row::Pod(PodRow { volume_claims, ..row_of(&pod) }));
    }
    for (((kind, key), controller), count) in std::mem::take(controllers).into_iter().zip(counts) {
        let Controller { mut template, first_ordinal, claim_templates, replicas, retries, .. } =
            controller;
        let namespace = key.namespace();
        admission.admit(namespace, &mut template.spec);
        if kind == "DaemonSet" {
            let daemon = Daemon::of(namespace, template);
            index.put(key, Row::Daemon(daemon));
            continue;
        }
        let metadata = Meta { namespace: namespace.into(), ..template.metadata };
        let pod = Pod { metadata, spec: template.spec, ..Pod::default() };
        let mut row = index.share(row_of(&pod));
        let (watched_kind, owner_kind) = match kind.as_str() {
            "Job" | "CronJob" => (Kind::Job, OwnerKind::Job),
            "StatefulSet" => (Kind::StatefulSet, OwnerKind::StatefulSet),
            "ReplicationController" => {
                (Kind::ReplicationController, OwnerKind::ReplicationController)
            }
            _ => (Kind::ReplicaSet, OwnerKind::ReplicaSet),
        };
        (row.control, row.owner_kind, row.owner) =
            (Control::BuiltIn, owner_kind, key.name().into());
        // kube-scheduler gives a Job's pods no default spreads.
        let selector = if owner_kind == OwnerKind::Job {
            Selector::default()
        } else {
            Selector::of(pod.metadata.labels.clone())
        };
        let requests = row.shape.requests.clone();
        let described = controller::Controller {
            selector,
            wanted: replicas,
            requests,
            retries,
            ..Default::default()
        };
        index.put(key.clone(), Row::Controller(watched_kind, described.into()));
        let mut names = (u64::from(first_ordinal)..).map(|n| NamespacedName::indexed(&key, n));
        for _ in 0..count {
            let Some(name) = names.find(|name| !index.pods.contains_key(name)) else { break };
            let mut volume_claims = claims.for_pod(index, &name, &pod);
            for Lenient { metadata, spec, .. } in &claim_templates {
                volume_claims.push(claims.ensure(
                    index,
                    namespace,
                    format!("{}-{}", metadata.name, name.name()),
                    spec,
                ));
            }
            index.put_shared_pod(
                name,
                PodRow { volume_claims: volume_claims.into(), ..row.clone() },
            );
        }
    }
    claims.assume_classes(index, warnings);
    Ok(())
}
