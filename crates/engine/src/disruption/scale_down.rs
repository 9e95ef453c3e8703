//! Letting a load that falls empty whole nodes.
//!
//! A ReplicaSet that shrinks takes its pods from all nodes alike. Every node is then half empty, and
//! none can go without evictions. So the pods on the nodes that should go next get a low
//! `pod-deletion-cost`, and their ReplicaSets delete them first.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use karpenter_capi_core::{
    api::kind::Kind,
    model::{
        keys,
        names::{NamespacedName, Uid},
    },
    state::{
        fact::NodeRow,
        index::Index,
        pod::{OwnerKind, PodRow},
    },
};
use karpenter_capi_planner::disrupt::{Reason, protection};
use serde_json::json;

use crate::{
    flow::{Flow, request},
    outbox::Outbox,
    pod_writes::PodWrites,
    protocol::{Action, Call, Outcome, ReconcileKey},
    view::View,
};

const REVIEW_INTERVAL: Duration = Duration::from_secs(15);
/// Any lower cost that a user sets still wins.
const LOW_COST: i32 = -1;
/// The cost is taken off a pod this long after its node was last chosen.
const LIFETIME: Duration = Duration::from_mins(10);
/// No further node is chosen once this many pods are.
const MAX_PODS: usize = 1000;
/// A ReplicaSet must have pods on this many nodes that stay, or shrinking would leave it on fewer.
const MIN_STAYING_NODES: usize = 2;
const MAX_IN_FLIGHT: usize = 8;

struct Mark {
    uid: Uid,
    until: Duration,
    /// Whether we have asked for the cost to be set. Any other that the pod has is not ours.
    is_sent: bool,
}

#[derive(Default)]
pub struct ScaleDown {
    marks: BTreeMap<NamespacedName, Mark>,
    writes: PodWrites,
    next_review: Duration,
}

/// The nodes that should run dry as `leaving` pods go: those that are surplus already, and then the
/// newest, which hold the pods that came last.
fn nodes_to_empty(view: &View, leaving: usize) -> BTreeSet<&str> {
    let index = &view.index;
    let mut nodes = Vec::new();
    for claim in index.our_claims().filter(|claim| !claim.metadata.is_deleting()) {
        let Some(node) = claim.status.node_name.as_ref().and_then(|it| index.nodes.get(it)) else {
            continue;
        };
        if index.removes_unused_after(claim).is_some() {
            nodes.push((claim, &**node));
        }
    }
    let is_surplus = |node: &NodeRow| node.has_taint(keys::SURPLUS_TAINT);
    nodes.sort_by_key(|(claim, node)| Reverse((is_surplus(node), claim.metadata.created())));
    let mut chosen = BTreeSet::new();
    let mut pods = 0;
    for (claim, node) in nodes {
        if pods >= MAX_PODS || pods >= leaving && !is_surplus(node) {
            break;
        }
        if protection::lasting(index, claim, node, Reason::Empty, view.now.wall).is_some() {
            continue;
        }
        pods += index.node_usage(&node.metadata.name).reschedulable;
        chosen.insert(node.metadata.name.as_str());
    }
    chosen
}

/// One of a ReplicaSet's pods.
struct Replica<'a> {
    name: &'a NamespacedName,
    pod: &'a PodRow,
    node: &'a NodeRow,
    /// Whether its node should run dry, or was to a moment ago.
    should_go: bool,
    /// Whether it has a deletion cost that we did not give it.
    has_other_cost: bool,
}

fn count_by_label<'r, 'a: 'r>(
    replicas: impl Iterator<Item = &'r Replica<'a>>,
    key: &str,
) -> BTreeMap<Option<&'a str>, usize> {
    let mut counts = BTreeMap::new();
    for replica in replicas {
        *counts.entry(replica.node.metadata.labels.value(key)).or_default() += 1;
    }
    counts
}

/// Those of one ReplicaSet's pods that may be deleted first. Kubernetes does not restore a spread that
/// a scale-down has skewed, so no domain is taken below the one in which most pods stay.
fn first_to_go(replicas: Vec<Replica>) -> Vec<Replica> {
    let staying: Vec<_> = replicas.iter().filter(|it| !it.should_go).collect();
    let staying_nodes: BTreeSet<_> = staying.iter().map(|it| &it.node.metadata.name).collect();
    if staying_nodes.len() < MIN_STAYING_NODES {
        return Vec::new();
    }
    let Some(pod) = replicas.first().map(|it| it.pod) else { return Vec::new() };
    let keys = pod.shape.spreads.iter().map(|it| &it.key).filter(|it| *it != keys::HOSTNAME);
    // For each key and each of its domains, how many pods may still go.
    let mut spare = BTreeMap::new();
    for key in keys {
        let mut counts = count_by_label(replicas.iter(), key);
        let level = count_by_label(staying.iter().copied(), key).into_values().max().unwrap_or(0);
        for count in counts.values_mut() {
            *count = count.saturating_sub(level);
        }
        spare.insert(key, counts);
    }
    let mut going: Vec<_> = replicas.into_iter().filter(|it| it.should_go).collect();
    // Those that have the cost already come first, or more and more would get it.
    going.sort_by_key(|it| it.pod.deletion_cost.is_none());
    going.retain(|replica| {
        spare.iter_mut().all(|(key, domains)| {
            let left = domains.entry(replica.node.metadata.labels.value(key)).or_default();
            left.checked_sub(1).map(|less| *left = less).is_some()
        })
    });
    going
}

impl ScaleDown {
    pub fn next_alarm(&self) -> Option<Duration> {
        (!self.marks.is_empty()).then_some(self.next_review)
    }

    /// `leaving` is how many pods are expected to go.
    pub fn run(&mut self, view: &View, out: &mut Outbox, leaving: usize) {
        if !view.settings.steers_pods {
            return;
        }
        if self.next_review <= view.now.uptime && (leaving > 0 || !self.marks.is_empty()) {
            self.next_review = view.now.uptime + REVIEW_INTERVAL;
            self.review(view, leaving);
        }
        self.writes.start(out, MAX_IN_FLIGHT, ReconcileKey::DeletionCost);
    }

    fn review(&mut self, view: &View, leaving: usize) {
        let index = &view.index;
        self.marks.retain(|name, mark| index.pods.get(name).is_some_and(|it| it.uid == mark.uid));
        let chosen = if leaving > 0 { nodes_to_empty(view, leaving) } else { BTreeSet::new() };
        for replicas in self.replica_sets(index, &chosen) {
            if replicas.iter().any(|it| it.has_other_cost) {
                // Someone else says which of these pods go first.
                for replica in replicas {
                    self.marks
                        .entry(replica.name.clone())
                        .and_modify(|it| it.until = Duration::ZERO);
                }
                continue;
            }
            let until = view.now.uptime + LIFETIME;
            for Replica { name, pod, node, .. } in first_to_go(replicas) {
                if chosen.contains(node.metadata.name.as_str()) {
                    let new = || Mark { uid: pod.uid.clone(), until, is_sent: false };
                    self.marks.entry(name.clone()).or_insert_with(new).until = until;
                }
            }
        }
        self.marks.retain(|name, mark| {
            let has_our_cost = index.pods.get(name).is_some_and(|pod| mark.owns_cost_of(pod));
            view.now.uptime < mark.until || has_our_cost
        });
        self.writes = PodWrites::default();
        for (name, mark) in &self.marks {
            if index.pods.get(name).is_some_and(|pod| mark.is_due(pod, view.now.uptime)) {
                self.writes.push(name.clone());
            }
        }
    }

    /// The running pods of each ReplicaSet.
    fn replica_sets<'a>(&self, index: &'a Index, chosen: &BTreeSet<&str>) -> Vec<Vec<Replica<'a>>> {
        let mut sets = BTreeMap::<_, Vec<_>>::new();
        for node in index.nodes.values() {
            for (name, pod) in index.pods_on(&node.metadata.name) {
                if pod.owner_kind != OwnerKind::ReplicaSet || !pod.is_reschedulable() {
                    continue;
                }
                let set = (name.namespace(), &pod.owner);
                let is_ours = self.marks.get(name).is_some_and(|mark| mark.owns_cost_of(pod));
                let has_other_cost = pod.deletion_cost.is_some() && !is_ours;
                let should_go = is_ours || chosen.contains(node.metadata.name.as_str());
                sets.entry(set).or_default().push(Replica {
                    name,
                    pod,
                    node,
                    should_go,
                    has_other_cost,
                });
            }
        }
        sets.into_values().collect()
    }

    pub fn reconcile(&mut self, view: &View, name: &NamespacedName) -> Flow {
        if self.writes.is_turn_of(name)
            && let Some(call) = self.patch(view, name)
            && let Some(mark) = self.marks.get_mut(name)
        {
            mark.is_sent = true;
            return request(call);
        }
        self.writes.skip(name);
        Ok(())
    }

    fn patch(&self, view: &View, name: &NamespacedName) -> Option<Call> {
        let mark = self.marks.get(name)?;
        view.index.pods.get(name).filter(|pod| mark.is_due(pod, view.now.uptime))?;
        let is_wanted = view.now.uptime < mark.until;
        // With the version, a cost that someone sets meanwhile is never overwritten.
        let metadata = json!({
            "resourceVersion": view.watches.version_of(Kind::Pod, name)?,
            "annotations": {keys::POD_DELETION_COST: is_wanted.then(|| LOW_COST.to_string())},
        });
        let action = Action::PatchStatus(json!({"metadata": metadata}));
        Some(Call { source: Kind::Pod.into(), key: name.clone(), action })
    }

    pub fn on_reply(&mut self, name: &NamespacedName, outcome: &Outcome) {
        self.writes.on_reply(name, outcome);
    }
}

impl Mark {
    /// Whether the pod's cost has to be set or removed.
    fn is_due(&self, pod: &PodRow, uptime: Duration) -> bool {
        let is_wanted = uptime < self.until;
        pod.uid == self.uid
            && if is_wanted { pod.deletion_cost.is_none() } else { self.owns_cost_of(pod) }
    }

    fn owns_cost_of(&self, pod: &PodRow) -> bool {
        self.is_sent && pod.deletion_cost == Some(LOW_COST)
    }
}
