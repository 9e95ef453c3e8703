//! kube-scheduler's queue: which pods are tried, in which order, and what becomes of nominations.
//! It preempts no pod.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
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

/// Tries the new pods, and the unschedulable ones if something has changed for them.
pub fn schedule(cluster: &mut Cluster, random: &mut ChaCha8Rng) {
    let retries_all = std::mem::take(&mut cluster.has_new_room);
    let mut nominees = Nominees::new();
    let mut queue = Vec::new();
    for (id, pod) in cluster.pending.iter().filter_map(|id| cluster.pods.get_key_value(id)) {
        if let Some(node) = &pod.nominated {
            nominees.entry(node.clone()).or_default().insert(*id);
        }
        if retries_all || !pod.is_unschedulable {
            queue.push((Reverse(pod.template.shape.priority), *id));
        }
    }
    queue.sort_unstable();
    let mut queue: Vec<_> = queue.into_iter().map(|(_, id)| id).collect();
    while try_each(cluster, &queue, &mut nominees, random) {
        // A pod that was bound may have opened a domain, and a nomination that was dropped has
        // freed its room.
        queue.retain(|id| cluster.pending.contains(id));
    }
}

/// Returns whether any pod was bound, or lost its nomination.
fn try_each(
    cluster: &mut Cluster,
    queue: &[PodId],
    nominees: &mut Nominees,
    random: &mut ChaCha8Rng,
) -> bool {
    let mut has_changed = false;
    // In one turn, a pod fares as the last one like it did.
    let mut failed = BTreeSet::new();
    for id in queue {
        let Some(pod) = cluster.pods.get(id) else { continue };
        let template = pod.template.clone();
        let nominated = pod.nominated.clone();
        if let Some(others) = nominated.as_ref().and_then(|node| nominees.get_mut(node)) {
            others.remove(id);
            has_changed = true;
        }
        let mut node = None;
        if nominated.is_some() || !failed.contains(&template.id) {
            node = choose_node(cluster, &template, nominated.as_ref(), nominees, random);
        }
        if let Some(node) = node {
            cluster.bind(*id, &node);
            has_changed = true;
            continue;
        }
        failed.insert(template.id);
        if let Some(pod) = cluster.pods.get_mut(id)
            && (!pod.is_unschedulable || pod.nominated.is_some())
        {
            pod.is_unschedulable = true;
            pod.nominated = None;
            cluster.events.push(PodEvent::Changed(*id));
        }
    }
    has_changed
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
