//! kube-scheduler's queue: which pods are tried, in which order, and what becomes of nominations.
//! It preempts no pod.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use karpenter_capi_core::model::Text;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;

use super::{
    filter::Filter,
    pods::{Cluster, PodEvent, PodId, Template},
    score::scores,
};

/// The pods that are nominated to each node.
type Nominees = BTreeMap<Text, BTreeSet<PodId>>;

/// kube-scheduler writes to each pod that it binds or turns down for a new reason. With thousands of
/// pending pods, it is thus many seconds behind the nodes that open.
const WRITES_PER_TURN: usize = 50;
pub const TURN: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
struct Attempt {
    /// Pods that were tried earlier come first.
    serial: u64,
    /// The pod's condition counts the nodes that have refused it.
    open_nodes: usize,
}

#[derive(Default)]
pub struct Scheduler {
    /// The unschedulable pods for which something has changed.
    due: BTreeSet<PodId>,
    last_attempts: BTreeMap<PodId, Attempt>,
    attempts: u64,
}

impl Scheduler {
    /// Tries the new pods, and the unschedulable ones if something has changed for them. Returns
    /// whether any are left for another turn.
    pub fn take_turn(&mut self, cluster: &mut Cluster, random: &mut ChaCha8Rng) -> bool {
        let retries_all = std::mem::take(&mut cluster.has_new_room);
        let mut nominees = Nominees::new();
        for (id, pod) in cluster.pending.iter().filter_map(|id| cluster.pods.get_key_value(id)) {
            if let Some(node) = &pod.nominated {
                nominees.entry(node.clone()).or_default().insert(*id);
            }
            if retries_all || !pod.is_unschedulable {
                self.due.insert(*id);
            }
        }
        self.due.retain(|id| cluster.pending.contains(id));
        self.last_attempts.retain(|id, _| cluster.pending.contains(id));
        let mut writes_left = WRITES_PER_TURN;
        while writes_left > 0 && !self.due.is_empty() {
            self.try_each(cluster, &mut nominees, &mut writes_left, random);
        }
        !self.due.is_empty()
    }

    fn queue(&self, cluster: &Cluster) -> Vec<PodId> {
        let mut queue: Vec<_> = self.due.iter().copied().collect();
        queue.sort_by_cached_key(|id| {
            let priority = cluster.pods.get(id).map(|pod| pod.template.shape.priority);
            (Reverse(priority), self.last_attempts.get(id).map_or(u64::MAX, |it| it.serial))
        });
        queue
    }

    fn try_each(
        &mut self,
        cluster: &mut Cluster,
        nominees: &mut Nominees,
        writes_left: &mut usize,
        random: &mut ChaCha8Rng,
    ) {
        let open_nodes = cluster.hosts.values().filter(|host| !host.is_held()).count();
        let mut has_changed = false;
        // In one pass, a pod fares as the last one like it did.
        let mut failed = BTreeSet::new();
        for id in self.queue(cluster) {
            if *writes_left == 0 {
                break;
            }
            self.due.remove(&id);
            let Some(pod) = cluster.pods.get(&id) else { continue };
            let template = pod.template.clone();
            let nominated = pod.nominated.clone();
            if let Some(others) = nominated.as_ref().and_then(|node| nominees.get_mut(node)) {
                others.remove(&id);
                has_changed = true;
            }
            let mut node = None;
            if nominated.is_some() || !failed.contains(&template.id) {
                node = choose_node(cluster, &template, nominated.as_ref(), nominees, random);
            }
            self.attempts += 1;
            let last = self.last_attempts.insert(id, Attempt { serial: self.attempts, open_nodes });
            if node.is_some() || last.is_none_or(|it| it.open_nodes != open_nodes) {
                *writes_left -= 1;
            }
            if let Some(node) = node {
                cluster.bind(id, &node);
                has_changed = true;
                continue;
            }
            failed.insert(template.id);
            if let Some(pod) = cluster.pods.get_mut(&id)
                && (!pod.is_unschedulable || pod.nominated.is_some())
            {
                pod.is_unschedulable = true;
                pod.nominated = None;
                cluster.events.push(PodEvent::Changed(id));
            }
        }
        // A pod that was bound may have opened a domain, and a nomination that was dropped has freed
        // its room. Neither helps a pod that waits for its own node to open.
        if has_changed {
            let is_unnominated =
                |id: &&PodId| cluster.pods.get(id).is_some_and(|it| it.nominated.is_none());
            self.due.extend(cluster.pending.iter().filter(is_unnominated));
        }
    }
}

fn choose_node(
    cluster: &Cluster,
    pod: &Template,
    nominated: Option<&Text>,
    nominees: &Nominees,
    random: &mut ChaCha8Rng,
) -> Option<Text> {
    let filter = Filter::new(cluster, pod);
    let admits = |name: &Text, host| {
        let others = nominees.get(name).into_iter().flatten().filter_map(|id| cluster.pods.get(id));
        let others = others.map(|other| &*other.template);
        let others: Vec<_> = others.filter(|it| it.shape.priority >= pod.shape.priority).collect();
        filter.admits(host, &others)
    };
    if let Some((name, host)) = nominated.and_then(|name| cluster.hosts.get_key_value(name))
        && admits(name, host)
    {
        return Some(name.clone());
    }
    let (names, hosts): (Vec<_>, Vec<_>) =
        cluster.hosts.iter().filter(|(name, host)| admits(name, host)).unzip();
    if names.is_empty() {
        return None;
    }
    let scores = scores(cluster, pod, &hosts);
    let highest = scores.iter().copied().fold(f64::MIN, f64::max);
    let best: Vec<_> = names.iter().zip(scores).filter(|(_, score)| *score >= highest).collect();
    best.choose(random).map(|(name, _)| (**name).clone())
}
