//! The filters of kube-scheduler's default profile, but for those of volumes. They share no code with
//! the planner.

use std::collections::BTreeMap;

use karpenter_capi_core::model::{
    Text,
    labels::Labels,
    pod::{NodeInclusionPolicy, PodTerm, Spread, WhenUnsatisfiable},
};

use super::pods::{Cluster, Host, Template};

/// A number of pods for each value of a topology key.
pub type Counts<'a> = BTreeMap<&'a str, u32>;

/// What is worked out once for a pod, and then tested on each node.
pub struct Filter<'a> {
    cluster: &'a Cluster,
    pod: &'a Template,
    spreads: Vec<(&'a Spread, Counts<'a>)>,
    affinities: Vec<(&'a PodTerm, Counts<'a>)>,
    /// The domains that anti-affinity closes, by their keys. It may be the pod's own or another's.
    closed: Vec<(&'a Text, Counts<'a>)>,
}

impl Cluster {
    /// Counts the running pods for which `matches` holds, on the nodes that `counts_on`.
    pub fn count(
        &self,
        key: &str,
        matches: impl Fn(&Template) -> bool,
        counts_on: impl Fn(&Host) -> bool,
    ) -> Counts<'_> {
        let mut counts = Counts::new();
        for placed in self.placed.values().filter(|placed| matches(&placed.template)) {
            for (node, count) in &placed.by_node {
                if let Some(host) = self.hosts.get(node).filter(|host| counts_on(host))
                    && let Some(domain) = host.labels.value(key)
                {
                    *counts.entry(domain).or_default() += count;
                }
            }
        }
        counts
    }

    pub fn term_matches(&self, term: &PodTerm, pod: &Template) -> bool {
        let none = Labels::default();
        let namespace = self.namespaces.get(&pod.identity.namespace).unwrap_or(&none);
        term.pods.matches(&pod.identity, namespace)
    }

    pub fn count_for_term(&self, term: &PodTerm) -> Counts<'_> {
        self.count(&term.key, |other| self.term_matches(term, other), |_| true)
    }

    /// The counts of a spread, with a zero for each domain that has only empty nodes.
    pub fn count_for_spread(&self, spread: &Spread, pod: &Template) -> Counts<'_> {
        let counts_on = |host: &Host| {
            (spread.node_affinity_policy == NodeInclusionPolicy::Ignore || pod.selects(host))
                && (spread.node_taints_policy == NodeInclusionPolicy::Ignore || pod.tolerates(host))
        };
        let mut counts = self.count(&spread.key, |it| spread_matches(spread, pod, it), counts_on);
        for host in self.hosts.values().filter(|host| counts_on(host)) {
            if let Some(domain) = host.labels.value(&spread.key) {
                counts.entry(domain).or_default();
            }
        }
        counts
    }
}

fn spread_matches(spread: &Spread, pod: &Template, other: &Template) -> bool {
    other.identity.namespace == pod.identity.namespace
        && spread.selector.as_ref().is_some_and(|it| it.matches(&other.identity.labels))
}

impl<'a> Filter<'a> {
    pub fn new(cluster: &'a Cluster, pod: &'a Template) -> Self {
        let shape = &pod.shape;
        let mut spreads = Vec::new();
        for spread in &shape.spreads {
            if spread.when_unsatisfiable == WhenUnsatisfiable::DoNotSchedule {
                spreads.push((spread, cluster.count_for_spread(spread, pod)));
            }
        }
        let affinities = shape.affinity.required.iter();
        let affinities = affinities.map(|term| (term, cluster.count_for_term(term))).collect();
        let own_terms = shape.anti_affinity.required.iter();
        let mut closed: Vec<_> =
            own_terms.map(|term| (&term.key, cluster.count_for_term(term))).collect();
        for (id, placed) in &cluster.placed {
            for term in &placed.template.shape.anti_affinity.required {
                if cluster.term_matches(term, pod) {
                    closed.push((&term.key, cluster.count(&term.key, |it| it.id == *id, |_| true)));
                }
            }
        }
        Self { cluster, pod, spreads, affinities, closed }
    }

    /// `nominees` are other pods that are nominated to the node. They count as if they ran there,
    /// but only against the pod.
    pub fn admits(&self, host: &Host, nominees: &[&Template]) -> bool {
        self.has_room(host, nominees)
            && self.pod.tolerates(host)
            && self.pod.selects(host)
            && self.has_free_ports(host, nominees)
            && self.keeps_spreads(host, nominees)
            && self.meets_affinities(host)
            && self.meets_anti_affinities(host, nominees)
    }

    fn has_room(&self, host: &Host, nominees: &[&Template]) -> bool {
        self.pod.shape.requests.iter().all(|(resource, wanted)| {
            let promised: i64 =
                nominees.iter().map(|it| it.shape.requests.amount(resource).0).sum();
            let free = host.allocatable.amount(resource).0 - host.used.amount(resource).0;
            wanted.0 == 0 || wanted.0.saturating_add(promised) <= free
        })
    }

    fn has_free_ports(&self, host: &Host, nominees: &[&Template]) -> bool {
        self.pod.shape.host_ports.iter().all(|port| {
            let running = host.pods.iter().filter_map(|id| self.cluster.pods.get(id));
            let others = running.map(|pod| &*pod.template).chain(nominees.iter().copied());
            !others.flat_map(|other| &other.shape.host_ports).any(|it| it.conflicts_with(port))
        })
    }

    fn keeps_spreads(&self, host: &Host, nominees: &[&Template]) -> bool {
        self.spreads.iter().all(|(spread, counts)| {
            let Some(domain) = host.labels.value(&spread.key) else { return false };
            let matches = |other: &Template| u32::from(spread_matches(spread, self.pod, other));
            let promised: u32 = nominees.iter().map(|other| matches(other)).sum();
            let here = counts.get(domain).copied().unwrap_or(0) + promised;
            let elsewhere = counts.iter().filter(|(other, _)| **other != domain);
            let mut lowest = elsewhere.map(|(_, count)| *count).fold(here, u32::min);
            if counts.len() < spread.min_domains as usize {
                lowest = 0;
            }
            here + matches(self.pod) - lowest <= spread.max_skew
        })
    }

    fn meets_affinities(&self, host: &Host) -> bool {
        // The first of some pods that want each other has nobody to join.
        let is_first = self
            .affinities
            .iter()
            .all(|(term, counts)| counts.is_empty() && self.cluster.term_matches(term, self.pod));
        self.affinities.iter().all(|(term, counts)| {
            host.labels.value(&term.key).is_some_and(|it| is_first || counts.contains_key(it))
        })
    }

    fn meets_anti_affinities(&self, host: &Host, nominees: &[&Template]) -> bool {
        let repels = |one: &Template, other: &Template| {
            let mut terms = one.shape.anti_affinity.required.iter();
            terms.any(|it| host.labels.contains(&it.key) && self.cluster.term_matches(it, other))
        };
        let is_closed = |(key, counts): &(&Text, Counts)| {
            host.labels.value(key).is_some_and(|domain| counts.contains_key(domain))
        };
        !self.closed.iter().any(is_closed)
            && !nominees.iter().any(|other| repels(self.pod, other) || repels(other, self.pod))
    }
}
