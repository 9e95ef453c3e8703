//! Merges pending pods into equivalence classes.
//!
//! Pods of one class have the same requests and constraints, and match the same selectors. The
//! search only counts how many of a class are left, and pods get their names back in the output.

use std::{collections::HashMap, sync::Arc};

use indexmap::IndexMap;
use karpenter_capi_core::{
    model::{Text, pod::Shape, quantity::Amount, requirement::Requirements},
    state::snapshot::{Attachment, PendingPod, Snapshot, UnboundShare},
};
use rustc_hash::FxHashSet;

use super::{
    capacity::{Dimension, FreeCapacity, ResourceVector},
    devices::DemandId,
    pod_queries::{QueryId, QueryIndex},
    relaxation::RelaxationLevel,
    targets::TargetSet,
    topology::CounterId,
};

/// An index into the problem's classes.
pub type PodClassId = usize;

/// A volume that several pods mount and a node attaches only once, with its CSI driver's dimension.
pub type SharedVolume<'a> = (usize, &'a Attachment);

#[derive(Clone)]
pub struct PodClass<'a> {
    /// Indexes into the snapshot's pods.
    pub pods: Vec<u32>,
    /// The first of the pods, which stands for all of them.
    pub sample: &'a PendingPod,
    /// What one pod requests, including an attachment for each volume that it does not share.
    pub requests: ResourceVector,
    pub shared_volumes: Vec<SharedVolume<'a>>,
    pub demand: Option<DemandId>,
    /// The pods' constraints, strictest first. There is at least one level.
    pub levels: Vec<RelaxationLevel<'a>>,
    /// The topology counters that each of the pods adds to.
    pub counters: Vec<CounterId>,
    pub(super) matched_queries: Vec<QueryId>,
}

impl PodClass<'_> {
    pub fn priority(&self) -> i32 {
        self.sample.shape.priority
    }

    /// What one pod takes of an empty node, to which its shared volumes are not attached yet.
    pub fn requests_alone(&self) -> ResourceVector {
        let mut requests = self.requests.clone();
        for (dimension, _) in &self.shared_volumes {
            requests[*dimension] += Amount::units(1).0;
        }
        requests
    }

    /// The level at which no preference is left.
    pub fn last_level(&self) -> usize {
        self.levels.len() - 1
    }

    /// The targets that the pods may use once every preference is dropped.
    pub fn allowed_when_relaxed(&self) -> &TargetSet {
        &self.levels[self.last_level()].allowed
    }

    /// The pods, as indexes into the snapshot's pods.
    pub fn pod_indexes(&self) -> impl Iterator<Item = usize> {
        self.pods.iter().map(|pod| *pod as usize)
    }
}

/// What two pods must have in common to be of one class.
#[derive(PartialEq, Eq, Hash)]
struct ClassKey<'a> {
    shape: *const Shape,
    namespace: &'a Text,
    matched_queries: Vec<QueryId>,
    volume_topology: &'a [Vec<Requirements>],
    requests: ResourceVector,
    shared_volumes: Vec<SharedVolume<'a>>,
    unbound_shares: &'a [UnboundShare],
    demand: Option<DemandId>,
    returns_late: bool,
    needs_untried_node: bool,
}

/// Runs of neighbours with the same shape, identity and volumes. Replicas in name order form one.
fn replica_runs(pods: &[PendingPod]) -> impl Iterator<Item = &[PendingPod]> {
    pods.chunk_by(|a, b| {
        Arc::ptr_eq(&a.shape, &b.shape)
            && Arc::ptr_eq(&a.identity, &b.identity)
            && a.volumes == b.volumes
            && a.devices.as_ref().map(Arc::as_ptr) == b.devices.as_ref().map(Arc::as_ptr)
            && a.returns_late == b.returns_late
            && a.needs_untried_node == b.needs_untried_node
    })
}

/// One pod for each combination of shape and namespace.
pub fn distinct_pods(pods: &[PendingPod]) -> Vec<&PendingPod> {
    let mut seen = FxHashSet::default();
    replica_runs(pods)
        .map(|run| &run[0])
        .filter(|pod| seen.insert((Arc::as_ptr(&pod.shape), &pod.identity.namespace)))
        .collect()
}

pub fn attachments(pod: &PendingPod) -> &[Attachment] {
    pod.volumes.as_ref().map_or(&[], |volumes| &volumes.attachments)
}

pub fn unbound_shares(pod: &PendingPod) -> &[UnboundShare] {
    pod.volumes.as_ref().map_or(&[], |volumes| &volumes.unbound_shares)
}

/// For each volume of a pending pod, how many pending pods and remaining nodes use it.
fn count_volume_users(snapshot: &Snapshot) -> HashMap<&Attachment, usize> {
    let mut users = HashMap::new();
    for volume in snapshot.pods.iter().flat_map(attachments) {
        *users.entry(volume).or_default() += 1;
    }
    for (index, node) in snapshot.nodes.iter().enumerate() {
        if node.is_leaving || snapshot.movable.contains_key(&index) {
            continue;
        }
        for volume in &node.attachments {
            if let Some(count) = users.get_mut(volume) {
                *count += 1;
            }
        }
    }
    users
}

/// The classes, in the order of their first pods. The caller fills in `levels` and `counters`.
pub fn classify<'a>(
    snapshot: &'a Snapshot,
    free: &FreeCapacity,
    queries: &QueryIndex,
) -> Vec<PodClass<'a>> {
    let volume_users = count_volume_users(snapshot);
    let mut classes = IndexMap::<ClassKey, PodClass>::new();
    let mut next_pod = 0;
    for run in replica_runs(&snapshot.pods) {
        let sample = &run[0];
        let mut requests = free.vector(&sample.shape.requests);
        let mut shared_volumes = Vec::new();
        for volume in attachments(sample) {
            let driver = Dimension::Volumes(volume.driver.clone());
            let Some(dimension) = free.dimensions.get_index_of(&driver) else { continue };
            if volume_users.get(volume).is_some_and(|users| *users > 1) {
                shared_volumes.push((dimension, volume));
            } else {
                requests[dimension] += Amount::units(1).0;
            }
        }
        let demand = free.devices.demand_of(sample);
        if let Some(demand) = demand {
            requests.truncate(requests.len() - free.devices.dimension_count());
            requests.extend(free.devices.requests(demand).map(|amount| amount.0));
        }
        let key = ClassKey {
            demand,
            shape: Arc::as_ptr(&sample.shape),
            namespace: &sample.identity.namespace,
            matched_queries: queries.matched_by(&sample.identity),
            volume_topology: sample.volumes.as_ref().map_or(&[][..], |volumes| &volumes.placement),
            requests,
            shared_volumes,
            unbound_shares: unbound_shares(sample),
            returns_late: sample.returns_late && !snapshot.movable.is_empty(),
            needs_untried_node: sample.needs_untried_node,
        };
        let class = classes.entry(key).or_insert_with_key(|key| PodClass {
            pods: Vec::new(),
            sample,
            requests: key.requests.clone(),
            shared_volumes: key.shared_volumes.clone(),
            demand,
            levels: Vec::new(),
            counters: Vec::new(),
            matched_queries: key.matched_queries.clone(),
        });
        class.pods.extend(next_pod..next_pod + run.len() as u32);
        next_pod += run.len() as u32;
    }
    classes.into_values().collect()
}
