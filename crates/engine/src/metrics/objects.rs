//! The series of each node and pod. They can be 50 MiB of text, so only compact rows are copied, and lines are made on demand.

use std::{collections::BTreeMap, sync::Arc};

use karpenter_capi_core::{
    model::{Text, keys, names::NamespacedName, price::Price, quantity::Resources},
    state::{
        fact::NodeRow,
        index::Index,
        node_usage::NodeUsage,
        pod::{OwnerKind, Phase},
    },
};

use super::{Line, Metric, Per, seconds_between, waits::Wait};
use crate::protocol::Now;

/// A node's series also have `node_name` and `managed`.
pub const NODE_LABELS: [(&str, &str); 7] = [
    ("nodepool", keys::NODE_POOL),
    ("zone", keys::ZONE),
    ("arch", keys::ARCH),
    ("capacity_type", keys::CAPACITY_TYPE),
    ("instance_type", keys::INSTANCE_TYPE),
    ("region", keys::REGION),
    ("os", keys::OS),
];
/// How many of those a pod's series has too.
const POD_LABELS: usize = 5;

struct Node {
    row: Arc<NodeRow>,
    node_usage: Arc<NodeUsage>,
    /// This is set if the node is ours.
    price: Option<Price>,
}

struct Pod {
    key: NamespacedName,
    owner: Text,
    owner_kind: OwnerKind,
    /// An index into the nodes.
    node: Option<u32>,
    phase: Phase,
    is_ready: bool,
}

#[derive(Default)]
pub struct Objects {
    now: Now,
    nodes: Vec<Node>,
    pods: Vec<Pod>,
    /// An index into the pods, its age, and its wait.
    waiting: Vec<(usize, f64, Option<Wait>)>,
}

pub fn resource_type(resource: &str) -> String {
    resource.to_lowercase().replace('-', "_")
}

fn truth(holds: bool) -> &'static str {
    if holds { "true" } else { "false" }
}

impl Node {
    fn labels(&self) -> impl Iterator<Item = (&'static str, &str)> {
        NODE_LABELS
            .iter()
            .map(|(label, key)| (*label, self.row.metadata.labels.value(key).unwrap_or_default()))
    }

    fn lines(&self, metric: Metric, now: Now, emit: &mut dyn FnMut(Line)) {
        let own = [
            ("node_name", self.row.metadata.name.as_str()),
            ("managed", truth(self.price.is_some())),
        ];
        let labels: Vec<_> = own.into_iter().chain(self.labels()).collect();
        let mut overhead: Resources = self.row.capacity.clone();
        let amounts = match metric {
            Metric::Allocatable => &self.row.allocatable,
            Metric::PodRequests => &self.node_usage.used,
            Metric::PodLimits => &self.node_usage.limits,
            Metric::DaemonRequests => &self.node_usage.used_by_daemons,
            Metric::DaemonLimits => &self.node_usage.limits_of_daemons,
            Metric::SystemOverhead => {
                overhead.deduct(&self.row.allocatable);
                &overhead
            }
            Metric::NodeAge => {
                emit(Line::plain(&labels, seconds_between(self.row.metadata.created(), now.wall)));
                return;
            }
            _ => {
                if let Some(price) = self.price {
                    emit(Line::plain(&labels, price.per_hour()));
                }
                return;
            }
        };
        for (resource, amount) in amounts.iter() {
            emit(Line::plain(
                &[&labels[..], &[("resource_type", &resource_type(resource))]].concat(),
                amount.in_units(),
            ));
        }
    }
}

impl Pod {
    fn name(&self) -> [(&'static str, &str); 2] {
        [("name", self.key.name()), ("namespace", self.key.namespace())]
    }

    /// Upstream gives a path, of which dashboards use the end.
    fn owner(&self) -> String {
        let group = match self.owner_kind {
            OwnerKind::Other => return self.owner.to_string(),
            OwnerKind::Job => "batch/v1",
            OwnerKind::Node | OwnerKind::ReplicationController => "v1",
            OwnerKind::DaemonSet
            | OwnerKind::StatefulSet
            | OwnerKind::Deployment
            | OwnerKind::ReplicaSet => "apps/v1",
        };
        format!(
            "/apis/{group}/namespaces/{}/{}s/{}",
            self.key.namespace(),
            self.owner_kind.name().to_lowercase(),
            self.owner
        )
    }
}

impl Objects {
    pub(super) fn of(index: &Index, waits: &BTreeMap<NamespacedName, Wait>, now: Now) -> Self {
        let price = |node| {
            index
                .claim_of(node)
                .filter(|it| it.spec.node_class_ref.is_ours())
                .and_then(|it| index.price(it))
        };
        let nodes = index.nodes.iter().map(|(name, row)| Node {
            row: row.clone(),
            node_usage: index.node_usage(name),
            price: price(row),
        });
        let mut objects = Self {
            now,
            nodes: nodes.collect(),
            pods: Vec::with_capacity(index.pods.count()),
            waiting: Vec::new(),
        };
        for (at, (key, pod)) in index.pods.iter().enumerate() {
            let node = pod.node().and_then(|name| {
                objects.nodes.binary_search_by(|it| it.row.metadata.name.as_str().cmp(name)).ok()
            });
            if pod.phase == Phase::Pending {
                objects.waiting.push((
                    at,
                    seconds_between(pod.created, now.wall),
                    waits.get(key).copied(),
                ));
            }
            objects.pods.push(Pod {
                key: key.clone(),
                owner: pod.owner.clone(),
                owner_kind: pod.owner_kind,
                node: node.map(|at| at as u32),
                phase: pod.phase,
                is_ready: pod.is_ready,
            });
        }
        objects
    }

    pub fn count(&self, per: Per) -> usize {
        match per {
            Per::Cluster => 0,
            Per::Node => self.nodes.len(),
            Per::Pod => self.pods.len(),
            Per::WaitingPod => self.waiting.len(),
        }
    }

    /// `at` is below [`Self::count`].
    pub fn lines(&self, metric: Metric, at: usize, emit: &mut dyn FnMut(Line)) {
        match metric.definition().per {
            Per::Cluster => {}
            Per::Node => self.nodes[at].lines(metric, self.now, emit),
            Per::Pod => {
                let pod = &self.pods[at];
                let owner = pod.owner();
                let node = pod.node.map(|at| &self.nodes[at as usize]);
                let own = [
                    ("owner", owner.as_str()),
                    ("node", node.map_or("", |node| &node.row.metadata.name)),
                    ("phase", pod.phase.as_str()),
                    ("scheduled", truth(node.is_some() || pod.phase != Phase::Pending)),
                    ("ready", truth(pod.is_ready)),
                    ("managed", truth(node.is_some_and(|node| node.price.is_some()))),
                ];
                let of_node = node.into_iter().flat_map(|node| node.labels().take(POD_LABELS));
                emit(Line::plain(
                    &pod.name().into_iter().chain(own).chain(of_node).collect::<Vec<_>>(),
                    1.0,
                ));
            }
            Per::WaitingPod => {
                let (pod, age, wait) = self.waiting[at];
                let pod = &self.pods[pod];
                let since = |start| self.now.uptime.saturating_sub(start).as_secs_f64();
                let placed = wait.and_then(|wait| wait.placed).map(since);
                let is_unbound = pod.node.is_none();
                let value = match metric {
                    Metric::Unstarted => Some(age),
                    Metric::PlannedUnstarted => placed,
                    _ if !is_unbound => None,
                    Metric::Unbound => Some(age),
                    Metric::PlannedUnbound => placed,
                    _ => wait.filter(|wait| !wait.is_decided).map(|wait| since(wait.seen)),
                };
                if let Some(value) = value {
                    emit(Line::plain(&pod.name(), value));
                }
            }
        }
    }
}
