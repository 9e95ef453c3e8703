//! How kube-scheduler's default profile ranks the nodes that admit a pod. All of a pod's preferred
//! terms weigh the same here.

use std::collections::BTreeSet;

use karpenter_capi_core::model::{
    keys,
    pod::WhenUnsatisfiable,
    quantity::{CPU, MEMORY},
    taint::Effect,
};

use super::{
    filter::Counts,
    pods::{Cluster, Host, Template},
};

const MAX_SCORE: f64 = 100.0;
const SPREAD_WEIGHT: f64 = 2.0;
const AFFINITY_WEIGHT: f64 = 2.0;
const TAINT_WEIGHT: f64 = 3.0;
/// The keys and skews by which a ReplicaSet's pods are spread, if they have no spreads of their own.
const DEFAULT_SPREADS: [(&str, u32); 2] = [(keys::HOSTNAME, 3), (keys::ZONE, 5)];

/// One score for each of the `hosts`. The highest wins.
pub fn scores(cluster: &Cluster, pod: &Template, hosts: &[&Host]) -> Vec<f64> {
    let spreads = spread_scores(cluster, pod, hosts);
    let node_affinities = stretched(hosts.iter().map(|host| {
        pod.shape.preferred_terms.iter().filter(|term| term.admit(&host.labels)).count() as f64
    }));
    let pod_affinities = pod_affinity_scores(cluster, pod, hosts);
    let taints = stretched(hosts.iter().map(|host| {
        let soft = host.taints.iter().filter(|taint| taint.effect == Effect::PreferNoSchedule);
        -(soft.filter(|taint| !taint.is_tolerated(&pod.shape.tolerations)).count() as f64)
    }));
    let total = |at: usize| {
        resource_score(pod, hosts[at])
            + SPREAD_WEIGHT * spreads[at]
            + AFFINITY_WEIGHT * (node_affinities[at] + pod_affinities[at])
            + TAINT_WEIGHT * taints[at]
    };
    (0..hosts.len()).map(total).collect()
}

/// The sum of `LeastAllocated` and `BalancedAllocation`.
fn resource_score(pod: &Template, host: &Host) -> f64 {
    let [cpu, memory] = [CPU, MEMORY].map(|resource| {
        let used = host.used.amount(resource).plus(pod.shape.requests.amount(resource));
        (used.0 as f64 / host.allocatable.amount(resource).0.max(1) as f64).min(1.0)
    });
    let least_allocated = MAX_SCORE * (1.0 - (cpu + memory) / 2.0);
    let balanced = MAX_SCORE * (1.0 - (cpu - memory).abs() / 2.0);
    least_allocated.floor() + balanced.floor()
}

fn count_at(counts: &Counts, key: &str, host: &Host) -> f64 {
    host.labels.value(key).and_then(|domain| counts.get(domain)).map_or(0.0, |it| f64::from(*it))
}

fn spread_scores(cluster: &Cluster, pod: &Template, hosts: &[&Host]) -> Vec<f64> {
    let mut spreads = Vec::new();
    for spread in &pod.shape.spreads {
        if spread.when_unsatisfiable == WhenUnsatisfiable::ScheduleAnyway {
            spreads.push((&*spread.key, spread.max_skew, cluster.count_for_spread(spread, pod)));
        }
    }
    if pod.shape.spreads.is_empty() && pod.is_owned_by("ReplicaSet") {
        for (key, max_skew) in DEFAULT_SPREADS {
            spreads.push((key, max_skew, cluster.count(key, |it| it.id == pod.id, |_| true)));
        }
    }
    let mut crowding = vec![0.0; hosts.len()];
    for (key, max_skew, counts) in spreads {
        let domains: BTreeSet<_> = hosts.iter().map(|host| host.labels.value(key)).collect();
        let weight = (domains.len() as f64 + 2.0).ln();
        for (sum, host) in crowding.iter_mut().zip(hosts) {
            *sum += count_at(&counts, key, host) * weight + f64::from(max_skew - 1);
        }
    }
    let (lowest, highest) = range_of(&crowding);
    let (lowest, highest) = (lowest.round(), highest.round());
    let score =
        |sum: f64| (MAX_SCORE * (highest + lowest - sum.round()) / highest.max(1.0)).floor();
    crowding.into_iter().map(score).collect()
}

fn pod_affinity_scores(cluster: &Cluster, pod: &Template, hosts: &[&Host]) -> Vec<f64> {
    let mut sums = vec![0.0; hosts.len()];
    for (terms, sign) in [(&pod.shape.affinity, 1.0), (&pod.shape.anti_affinity, -1.0)] {
        for term in &terms.preferred {
            let counts = cluster.count_for_term(term);
            for (sum, host) in sums.iter_mut().zip(hosts) {
                *sum += sign * count_at(&counts, &term.key, host);
            }
        }
    }
    stretched(sums.into_iter())
}

fn range_of(values: &[f64]) -> (f64, f64) {
    let lowest = values.iter().copied().fold(f64::MAX, f64::min);
    (lowest, values.iter().copied().fold(lowest, f64::max))
}

/// Maps the lowest value to zero, and the highest to the highest score.
fn stretched(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let values: Vec<_> = values.collect();
    let (lowest, highest) = range_of(&values);
    values.iter().map(|it| MAX_SCORE * (it - lowest) / (highest - lowest).max(1.0)).collect()
}
