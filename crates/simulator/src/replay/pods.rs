//! The pods and the nodes, as the scheduler and the workloads' controllers share them.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use karpenter_capi_core::{
    api::{
        condition::stored_time,
        meta::Owner,
        pod::{self as api, BriefCondition},
    },
    model::{
        Text, keys,
        labels::Labels,
        names::NamespacedName,
        pod::{Identity, Shape},
        quantity::Resources,
        taint::Taint,
    },
    state::{fact::NodeRow, pod::PodRow},
};

use crate::wall_at;

/// Pods are numbered in the order of their creation.
pub type PodId = u64;
pub type TemplateId = u64;

/// What the pods of one ReplicaSet, Job or DaemonSet have in common.
pub struct Template {
    pub id: TemplateId,
    skeleton: api::Pod,
    pub identity: Arc<Identity>,
    pub shape: Arc<Shape>,
    pub runs_for: Option<Duration>,
}

impl Template {
    pub fn new(id: TemplateId, skeleton: api::Pod, runs_for: Option<Duration>) -> Self {
        let PodRow { identity, shape, .. } = PodRow::from(&skeleton);
        Self { id, skeleton, identity, shape, runs_for }
    }

    pub fn owner(&self) -> Option<&Owner> {
        self.skeleton.metadata.controller()
    }

    pub fn is_owned_by(&self, kind: &str) -> bool {
        self.owner().is_some_and(|owner| owner.kind == kind)
    }

    pub fn selects(&self, host: &Host) -> bool {
        let Shape { node_selector, required_terms, .. } = &*self.shape;
        node_selector.admit(&host.labels)
            && (required_terms.is_empty() || required_terms.iter().any(|it| it.admit(&host.labels)))
    }

    pub fn tolerates(&self, host: &Host) -> bool {
        !host.taints.iter().any(|taint| taint.blocks_scheduling(&self.shape.tolerations))
    }
}

pub struct Pod {
    pub key: NamespacedName,
    pub template: Rc<Template>,
    created: Duration,
    /// The node, and since when the pod has run there. A pod runs as soon as it is bound.
    pub running: Option<(Text, Duration)>,
    pub nominated: Option<Text>,
    pub is_unschedulable: bool,
    /// The `pod-deletion-cost` that the controller has given it.
    pub deletion_cost: Option<i32>,
}

impl Pod {
    /// The pod as the controller sees it.
    pub fn row(&self, id: PodId) -> PodRow {
        let mut pod = self.template.skeleton.clone();
        pod.metadata.name = self.key.name().into();
        pod.metadata.uid = format!("pod-{id}").as_str().into();
        pod.metadata.creation_timestamp = Some(time(self.created));
        if let Some(cost) = self.deletion_cost {
            pod.metadata.annotations.set(keys::POD_DELETION_COST, cost.to_string());
        }
        let condition = |type_: &str, status: &str, reason: &str| BriefCondition {
            type_: type_.into(),
            status: status.into(),
            reason: reason.into(),
            message: Text::default(),
        };
        if let Some((node, since)) = &self.running {
            pod.spec.node_name = node.clone();
            pod.status.phase = "Running".into();
            pod.status.start_time = Some(time(*since));
            pod.status.conditions.push(condition("Ready", "True", ""));
        } else if self.is_unschedulable {
            pod.status.conditions.push(condition("PodScheduled", "False", "Unschedulable"));
            pod.status.nominated_node_name = self.nominated.clone().unwrap_or_default();
        }
        PodRow::from(&pod)
    }
}

fn time(clock: Duration) -> Time {
    stored_time(wall_at(clock))
}

/// A Node, with the pods on it.
#[derive(Default)]
pub struct Host {
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub allocatable: Resources,
    pub used: Resources,
    pub pods: BTreeSet<PodId>,
}

impl Host {
    /// Whether the controller has yet to open the node.
    pub fn is_held(&self) -> bool {
        self.taints.iter().any(|taint| taint.key == keys::HOLD_TAINT)
    }
}

/// How many pods of one template each node has.
pub struct Placed {
    pub template: Rc<Template>,
    pub by_node: BTreeMap<Text, u32>,
}

/// Why a pod is gone.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Succeeded,
    Deleted,
}

pub enum PodEvent {
    Changed(PodId),
    Started(PodId),
    Gone(PodId, Pod, Ending),
}

#[derive(Default)]
pub struct Cluster {
    pub now: Duration,
    pub pods: BTreeMap<PodId, Pod>,
    pub ids: BTreeMap<NamespacedName, PodId>,
    pub pending: BTreeSet<PodId>,
    pub hosts: BTreeMap<Text, Host>,
    pub placed: BTreeMap<TemplateId, Placed>,
    pub namespaces: BTreeMap<Text, Labels>,
    /// Whether something has happened that makes kube-scheduler try its unschedulable pods again.
    pub has_new_room: bool,
    /// The changes that nobody has been told of yet.
    pub events: Vec<PodEvent>,
    pods_created: PodId,
}

impl Cluster {
    pub fn create(&mut self, template: &Rc<Template>) -> PodId {
        self.pods_created += 1;
        let id = self.pods_created;
        let metadata = &template.skeleton.metadata;
        let key = match template.owner() {
            Some(_) => metadata.namespaced_name().indexed(id),
            None => metadata.namespaced_name(),
        };
        self.ids.insert(key.clone(), id);
        let pod = Pod {
            key,
            template: template.clone(),
            created: self.now,
            running: None,
            nominated: None,
            is_unschedulable: false,
            deletion_cost: None,
        };
        self.pods.insert(id, pod);
        self.pending.insert(id);
        self.events.push(PodEvent::Changed(id));
        id
    }

    pub fn bind(&mut self, id: PodId, node: &Text) {
        let (Some(pod), Some(host)) = (self.pods.get_mut(&id), self.hosts.get_mut(node)) else {
            return;
        };
        let template = &pod.template;
        host.used.add(&template.shape.requests);
        host.pods.insert(id);
        let new = || Placed { template: template.clone(), by_node: BTreeMap::new() };
        let placed = self.placed.entry(template.id).or_insert_with(new);
        *placed.by_node.entry(node.clone()).or_default() += 1;
        pod.running = Some((node.clone(), self.now));
        pod.nominated = None;
        self.pending.remove(&id);
        self.events.push(PodEvent::Started(id));
    }

    pub fn remove(&mut self, id: PodId, ending: Ending) {
        let Some(pod) = self.pods.remove(&id) else { return };
        self.ids.remove(&pod.key);
        self.pending.remove(&id);
        if let Some((node, _)) = &pod.running {
            self.has_new_room = true;
            if let Some(host) = self.hosts.get_mut(node) {
                host.used.deduct(&pod.template.shape.requests);
                host.pods.remove(&id);
            }
            self.uncount(pod.template.id, node);
        }
        self.events.push(PodEvent::Gone(id, pod, ending));
    }

    fn uncount(&mut self, template: TemplateId, node: &Text) {
        let Some(placed) = self.placed.get_mut(&template) else { return };
        match placed.by_node.get_mut(node) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = placed.by_node.remove(node),
        }
        if placed.by_node.is_empty() {
            self.placed.remove(&template);
        }
    }

    pub fn put_node(&mut self, node: &NodeRow) {
        let mut taints = node.taints.clone();
        taints.extend(node.is_cordoned.then(Taint::cordoned));
        let name = &node.metadata.name;
        let has_fewer_taints =
            self.hosts.get(name).is_none_or(|old| old.taints.iter().any(|it| !taints.contains(it)));
        self.has_new_room |= has_fewer_taints;
        let host = self.hosts.entry(name.clone()).or_default();
        host.labels = node.metadata.labels.clone();
        host.allocatable = node.allocatable.clone();
        host.taints = taints;
    }

    pub fn remove_node(&mut self, name: &str) {
        let Some(host) = self.hosts.remove(name) else { return };
        for pod in host.pods {
            self.remove(pod, Ending::Deleted);
        }
        // A zone without nodes no longer counts for a spread.
        self.has_new_room = true;
    }
}
