//! What applying the files does to the pods that run already: scale-downs, rollouts and deletions.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{
    InputError, Manifests,
    expand::{WorkloadKey, WorkloadManifest, owner_of},
};
use crate::{
    api::{condition::stored_time, kind::Kind},
    model::names::NamespacedName,
    state::{
        controller::{template_placement, template_requests},
        fact::{Pool, Row},
        pod::Stage,
    },
};

#[derive(Clone, Debug)]
pub struct Deletion {
    pub kind: Kind,
    pub name: NamespacedName,
}

fn scalable_kind(name: &str) -> Option<Kind> {
    [Kind::Deployment, Kind::StatefulSet].into_iter().find(|kind| kind.name() == name)
}

/// Whether the workload is known already, with other requests or for other nodes.
pub(super) fn rolls_out(manifests: &Manifests, key: &WorkloadKey, new: &WorkloadManifest) -> bool {
    let Some(kind) = scalable_kind(&key.0) else { return false };
    let needs = |it: &WorkloadManifest| {
        (template_requests(it.template.clone()), template_placement(&it.template))
    };
    let live = manifests.index.controllers.get(&(kind, key.1.clone()));
    let live = live.map(|it| (it.requests.clone(), it.placement));
    manifests.workloads.get(key).map(needs).or(live).is_some_and(|old| old != needs(new))
}

/// The live pods of each workload, in the order in which a scale-down keeps them.
fn pods_by_workload(manifests: &Manifests) -> BTreeMap<WorkloadKey, Vec<NamespacedName>> {
    let mut owned = Vec::new();
    for (key, pod) in &manifests.pods {
        let has_ended = ["Succeeded", "Failed"].contains(&pod.status.phase.as_str());
        if !pod.metadata.is_deleting() && !has_ended {
            let age = (pod.spec.node_name.is_empty(), pod.metadata.created());
            owned.extend(owner_of(&pod.metadata).map(|owner| (owner, age, key)));
        }
    }
    for (key, pod) in manifests.index.pods.iter() {
        if pod.deleted.is_none() && pod.stage != Stage::Finished {
            let owner =
                (pod.owner_kind.name().into(), NamespacedName::new(key.namespace(), &pod.owner));
            owned.push((owner, (pod.node().is_none(), pod.created), key));
        }
    }
    // A StatefulSet keeps its lowest ordinals, and a ReplicaSet its oldest running pods.
    owned.sort_by_key(|((kind, _), age, key)| {
        (Some(*age).filter(|_| kind != "StatefulSet"), key.name().len(), *key)
    });
    let mut pods = BTreeMap::<_, Vec<_>>::new();
    for ((kind, owner), _, key) in owned {
        // A ReplicaSet's name is that of its Deployment and a hash.
        if kind == "ReplicaSet"
            && let Some((name, _)) = owner.name().rsplit_once('-')
        {
            let deployment = ("Deployment".into(), NamespacedName::new(owner.namespace(), name));
            pods.entry(deployment).or_default().push(key.clone());
        }
        pods.entry((kind, owner)).or_default().push(key.clone());
    }
    pods
}

fn remove_pods(manifests: &mut Manifests, pods: &[NamespacedName]) {
    for key in pods {
        manifests.pods.remove(key);
        manifests.index.remove(&Kind::Pod.into(), key);
    }
}

/// Returns whether there is such an object.
fn delete(
    manifests: &mut Manifests,
    Deletion { kind, name }: &Deletion,
    pods: &[NamespacedName],
) -> bool {
    let index = &mut manifests.index;
    let key: WorkloadKey = (kind.name().into(), name.clone());
    let exists = match kind {
        Kind::NodePool => {
            let Some(pool) = index.pools.get(name.name()) else { return false };
            let mut pool = Pool::clone(pool);
            pool.metadata.deletion_timestamp = Some(stored_time(Timestamp::UNIX_EPOCH));
            index.put(name.clone(), Row::Pool(pool.into()));
            return true;
        }
        Kind::ClusterAPINodeClass => index.classes.contains_key(name.name()),
        Kind::InstanceCatalog => index.catalogs.contains_key(name.name()),
        Kind::NodeOverlay => index.overlays.contains_key(name.name()),
        Kind::CapacityBuffer => index.buffers.contains_key(name),
        Kind::PodDisruptionBudget => index.pdbs.contains_key(name),
        Kind::Pod => index.pods.contains_key(name) || manifests.pods.remove(name).is_some(),
        _ => {
            let is_live = index.controllers.contains_key(&(*kind, name.clone()))
                || *kind == Kind::DaemonSet && index.daemons.contains_key(name);
            manifests.workloads.remove(&key).is_some() || is_live || !pods.is_empty()
        }
    };
    index.remove(&(*kind).into(), name);
    manifests.workloads.retain(|_, workload| workload.owner().as_ref() != Some(&key));
    manifests.minimum_scales.remove(&key);
    remove_pods(manifests, pods);
    exists
}

impl Deletion {
    /// The kinds whose deletion changes a plan.
    pub const KINDS: [Kind; 12] = [
        Kind::NodePool,
        Kind::ClusterAPINodeClass,
        Kind::InstanceCatalog,
        Kind::NodeOverlay,
        Kind::CapacityBuffer,
        Kind::Deployment,
        Kind::StatefulSet,
        Kind::DaemonSet,
        Kind::ReplicaSet,
        Kind::Job,
        Kind::Pod,
        Kind::PodDisruptionBudget,
    ];
}

/// Takes away the pods that would go. The workloads then make those that are missing.
pub(super) fn apply(manifests: &mut Manifests) -> Result<(), InputError> {
    if manifests.deletions.is_empty()
        && manifests.pods.is_empty()
        && manifests.index.pods.count() == 0
    {
        return Ok(());
    }
    let all = pods_by_workload(manifests);
    let pods_of = |key: &WorkloadKey| all.get(key).map_or(&[][..], Vec::as_slice);
    for deletion in std::mem::take(&mut manifests.deletions) {
        let kind = deletion.kind.name();
        if !delete(manifests, &deletion, pods_of(&(kind.into(), deletion.name.clone()))) {
            let name = deletion.name.to_string();
            let name = name.trim_start_matches('/');
            return Err(InputError(format!("there is no {kind} {name} to delete")));
        }
    }
    let mut surplus = Vec::new();
    for (key, workload) in &mut manifests.workloads {
        let pods = pods_of(key);
        // An autoscaler's count holds, whatever the manifest says.
        let written =
            workload.written_replicas.filter(|_| !manifests.minimum_scales.contains_key(key));
        if manifests.rollouts.contains(key) {
            if written.is_none() {
                workload.keep_replicas(pods.len());
            }
            surplus.extend_from_slice(pods);
        } else if let Some(replicas) = written.filter(|_| scalable_kind(&key.0).is_some()) {
            surplus.extend_from_slice(pods.get(replicas as usize..).unwrap_or_default());
        }
    }
    remove_pods(manifests, &surplus);
    Ok(())
}
