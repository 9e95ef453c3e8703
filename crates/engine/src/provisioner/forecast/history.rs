//! How the demand for nodes has changed lately, and which pods came.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use karpenter_capi_core::{
    api::kind::{Kind, Source},
    model::{
        keys,
        names::{NamespacedName, PoolName},
        pod::{Identity, Shape},
        quantity::CPU,
    },
    state::{
        controller::Workload,
        fact::Row,
        index::Index,
        pod::{OwnerKind, PodRow, Stage},
    },
};

use super::{
    swings,
    trend::{Step, intervals_in},
};
use crate::view::{Change, View};

/// The demand counts as changed once it has moved by this share of all pods.
const CHANGE_SHARE: f64 = 0.05;
/// Expected pods are like those that came in this many intervals.
const MODEL_INTERVALS: usize = 12;

/// What a pod that is expected looks like.
#[derive(Clone)]
pub struct Model {
    pub identity: Arc<Identity>,
    pub shape: Arc<Shape>,
    pod: NamespacedName,
    /// The NodePool in which the pod ran, once it has found room.
    pub pool: Option<PoolName>,
    /// Whether the pod runs to an end, as a Job's does, and is no replica of a service.
    pub is_task: bool,
    /// Whether its workload had lost replicas before it came.
    has_returned: bool,
}

impl Model {
    /// Returns `None` for a pod with claims, since there is no telling where those will put the next,
    /// and for one of a gang.
    pub fn of(index: &Index, name: &NamespacedName, pod: &PodRow) -> Option<Self> {
        if !pod.shape.resource_claims.is_empty()
            || !pod.volume_claims.is_empty()
            || index.gangs.depending_on(pod).is_some()
        {
            return None;
        }
        Some(Self {
            identity: pod.identity.clone(),
            shape: pod.shape.clone(),
            pod: name.clone(),
            pool: pool_of(index, pod),
            is_task: !is_replica(pod),
            has_returned: false,
        })
    }
}

fn pool_of(index: &Index, pod: &PodRow) -> Option<PoolName> {
    let node = index.nodes.get(pod.node()?)?;
    node.metadata.labels.get(keys::NODE_POOL).map(Into::into)
}

#[derive(Default)]
struct Interval {
    step: Step,
    /// By how much the replicas of services have changed.
    replicas: i64,
    /// The services that have lost replicas.
    fallen: BTreeSet<Option<Workload>>,
    /// The pods that came, each with the number that it stands for.
    came: Vec<(Model, u32)>,
}

#[derive(Default)]
pub struct History {
    /// By how many pods each workload has changed in the open interval. Bare pods are one workload.
    changes: BTreeMap<Option<Workload>, i64>,
    /// The workloads whose growth was left for this interval, as none of their pods had come yet.
    deferred: BTreeSet<Option<Workload>>,
    /// The last pod that each pod's owner has made in the open interval.
    newest: BTreeMap<Option<Workload>, (NamespacedName, PodRow)>,
    /// The latest comes first. It is empty once nothing has changed for several boots.
    intervals: VecDeque<Interval>,
    /// By how many pods the demand has moved since `changed_at`.
    moved_by: i64,
    pub changed_at: Duration,
}

pub fn cpu_of(shape: &Shape) -> f64 {
    shape.requests.amount(CPU).0 as f64
}

fn wants_node(pod: &PodRow) -> bool {
    let is_held_back = pod.stage == Stage::Waiting && !pod.is_untried;
    !pod.belongs_to_node() && pod.deleted.is_none() && pod.stage != Stage::Finished && !is_held_back
}

/// The replicas of these kinds say how many pods are wanted. Their pods do not, since a rollout or an
/// eviction adds pods that only take the place of others.
fn with_replicas(kind: Kind) -> Option<OwnerKind> {
    match kind {
        Kind::Deployment => Some(OwnerKind::Deployment),
        Kind::ReplicaSet => Some(OwnerKind::ReplicaSet),
        Kind::StatefulSet => Some(OwnerKind::StatefulSet),
        Kind::ReplicationController => Some(OwnerKind::ReplicationController),
        _ => None,
    }
}

fn has_replicas(workload: Option<&Workload>) -> bool {
    workload.and_then(Workload::watched_kind).and_then(with_replicas).is_some()
}

fn is_replica(pod: &PodRow) -> bool {
    has_replicas(Workload::of(pod).as_ref())
}

impl History {
    pub fn is_empty(&self) -> bool {
        self.intervals.is_empty() && self.changes.is_empty() && self.newest.is_empty()
    }

    pub fn on_change(&mut self, index: &Index, change: Change) {
        let Source::Workload(kind) = *change.source else { return };
        if kind == Kind::Pod {
            self.on_pod_change(change.key, index.pods.get(change.key), change.new_pod());
        } else if let Some(owner_kind) = with_replicas(kind) {
            let old = index.controllers.get(&(kind, change.key.clone()));
            let new =
                if let Some(Row::Controller(_, new)) = change.new { Some(&**new) } else { None };
            if old.or(new).is_some_and(|it| it.deployment.is_some()) {
                return;
            }
            let [before, after] = [old, new].map(|it| it.map_or(0, |it| i64::from(it.wanted)));
            if before != after {
                let (namespace, name) = (change.key.namespace().into(), change.key.name().into());
                let workload = Workload { namespace, name, kind: owner_kind };
                *self.changes.entry(Some(workload)).or_default() += after - before;
            }
        }
    }

    fn on_pod_change(&mut self, name: &NamespacedName, old: Option<&PodRow>, new: Option<&PodRow>) {
        let (pod, by) = match (old.filter(|it| wants_node(it)), new.filter(|it| wants_node(it))) {
            (None, Some(pod)) => (pod, 1),
            (Some(pod), None) => (pod, -1),
            _ => return,
        };
        let owner = Workload::of(pod);
        if !is_replica(pod) {
            *self.changes.entry(owner.clone()).or_default() += by;
        }
        if by > 0 {
            self.newest.insert(owner, (name.clone(), pod.clone()));
        }
    }

    pub fn close_interval(&mut self, view: &View, boot_time: Duration) {
        let index = &view.index;
        let earlier = self.intervals.iter_mut().flat_map(|it| &mut it.came);
        for (model, _) in earlier.filter(|(model, _)| model.pool.is_none()) {
            model.pool = index.pods.get(&model.pod).and_then(|pod| pool_of(index, pod));
        }
        let mut models = BTreeMap::new();
        for (name, as_created) in std::mem::take(&mut self.newest).into_values() {
            let pod = index.pods.get(&name).unwrap_or(&as_created);
            // More nodes are of no use to pods that do not run on those they got.
            if index.stuck_record(&name, pod).is_none() {
                models.insert(index.workload_of(pod), Model::of(index, &name, pod));
            }
        }
        let mut interval = Interval::default();
        let deferred = std::mem::take(&mut self.deferred);
        for (workload, change) in std::mem::take(&mut self.changes) {
            // A Deployment's pods come a moment after its replicas have changed.
            if change > 0 && !models.contains_key(&workload) && !deferred.contains(&workload) {
                self.deferred.insert(workload.clone());
                self.changes.insert(workload, change);
                continue;
            }
            let count = u32::try_from(change.unsigned_abs()).unwrap_or(u32::MAX);
            if has_replicas(workload.as_ref()) {
                interval.replicas += change;
                if change < 0 {
                    interval.fallen.insert(workload.clone());
                }
            }
            if change < 0 {
                interval.step.went = interval.step.went.saturating_add(count);
            } else if let Some(model) = models.remove(&workload).flatten() {
                interval.step.came = interval.step.came.saturating_add(count);
                let has_returned = self.intervals.iter().any(|it| it.fallen.contains(&workload));
                interval.came.push((Model { has_returned, ..model }, count));
            }
        }
        self.moved_by += i64::from(interval.step.came) - i64::from(interval.step.went);
        if self.moved_by.abs() as f64 > CHANGE_SHARE * index.pods.count() as f64 {
            self.moved_by = 0;
            self.changed_at = view.now.uptime;
        }
        self.intervals.push_front(interval);
        self.intervals
            .truncate(intervals_in(boot_time * swings::BOOTS_REMEMBERED).max(MODEL_INTERVALS));
        if self.intervals.iter().all(|it| it.step.came == 0 && it.step.went == 0) {
            self.intervals.clear();
        }
    }

    /// The latest comes first.
    pub fn steps(&self) -> Vec<Step> {
        self.intervals.iter().map(|interval| interval.step).collect()
    }

    /// The changes in the replicas of services. The latest comes first.
    pub fn replica_changes(&self) -> Vec<i64> {
        self.intervals.iter().map(|interval| interval.replicas).collect()
    }

    /// By how many pods the demand has changed in the open interval and the `closed` ones before it.
    pub fn net_change(&self, closed: usize) -> i64 {
        let steps = self.intervals.iter().take(closed).map(|it| it.step);
        steps.map(|it| i64::from(it.came) - i64::from(it.went)).sum::<i64>()
            + self.changes.values().sum::<i64>()
    }

    /// The pods that came lately.
    pub fn models(&self) -> Vec<(Model, u32)> {
        in_draw_order(self.intervals.iter().take(MODEL_INTERVALS).flat_map(|it| &it.came))
    }

    /// What a pod that came lately usually requests of CPU. One interval's large pods do not count.
    pub fn usual_cpu(&self) -> f64 {
        let mean = |interval: &Interval| {
            let came = interval.came.iter();
            let cpu: f64 = came.map(|(it, count)| cpu_of(&it.shape) * f64::from(*count)).sum();
            cpu / f64::from(interval.step.came)
        };
        let with_pods = self.intervals.iter().take(MODEL_INTERVALS).filter(|it| it.step.came > 0);
        let mut means: Vec<_> = with_pods.map(mean).collect();
        means.sort_by(f64::total_cmp);
        means.get(means.len().saturating_sub(1) / 2).copied().unwrap_or(0.0)
    }

    /// The replicas that came back to a service, at any time that is remembered.
    pub fn returned_models(&self) -> Vec<(Model, u32)> {
        let came = self.intervals.iter().flat_map(|it| &it.came);
        in_draw_order(came.filter(|(model, _)| model.has_returned))
    }
}

/// In this order, an even draw has about the sizes of the whole.
fn in_draw_order<'a>(models: impl Iterator<Item = &'a (Model, u32)>) -> Vec<(Model, u32)> {
    let mut models: Vec<_> = models.cloned().collect();
    models.sort_by_cached_key(|(model, _)| model.shape.eviction_order());
    models
}
