//! Topology spreads, pod affinity, pod anti-affinity and host ports, all as tests on counts of
//! pods.
//!
//! This covers kube-scheduler's PodTopologySpread, InterPodAffinity and NodePorts filters. A
//! [`TopologyCounter`] says which pods are counted, and per what, much like Karpenter's
//! `TopologyGroup`. A [`TopologyRule`] says what the count must be where a pod goes. The counts
//! themselves are in the ledger.

use std::{cell::RefCell, rc::Rc};

use indexmap::{IndexMap, IndexSet};
use karpenter_capi_core::{
    devices::DeviceDemand,
    model::{
        Text, keys,
        names::NamespacedName,
        pod::{HostPort, PodTerm, Shape, Spread},
    },
    state::snapshot::UnboundShare,
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{
    pod_queries::{self, QueryId, QueryIndex},
    targets::{LabelColumn, TargetId, TargetSet, Targets, ZONE_OR_NONE},
};

/// An index into the topology's counters.
pub type CounterId = usize;

/// The ids of a label column and of a set of targets. Together they identify a set of domains.
type DomainsKey = (usize, u32);
/// The numbers of a set of targets, and of the columns and eligible sets that split it.
type SplitKey = (u32, Vec<usize>, Vec<u32>);

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum CountedPods {
    /// The pods that the query selects.
    Matching(QueryId),
    /// The pods that have a required anti-affinity to the query's pods.
    AntiAffineTo(QueryId),
    UsingHostPort(HostPort),
    /// The pods that use this unbound claim.
    SharingClaim(NamespacedName),
    /// The pods whose resource claims some size only may meet.
    Guessing,
}

pub enum CounterScope {
    /// There is a count for each node. This is the scope of the hostname key, and of host ports.
    Node,
    /// There is a count for each value of a label. Only pods on `eligible` targets are counted.
    Domain { column: Rc<LabelColumn>, eligible: TargetSet },
}

pub struct TopologyCounter {
    pub pods: CountedPods,
    pub scope: CounterScope,
}

/// What a count must be, before a pod is added, on the node or in the domain where the pod goes.
#[derive(Clone)]
pub enum CountTest {
    /// The count is zero, as anti-affinity and host ports demand.
    Zero,
    /// The count is at least one, as affinity demands. A pod that matches its own terms may be the
    /// first of its kind: it also passes while the `unless_all_zero` counters are zero everywhere.
    AtLeastOne { unless_all_zero: Option<Rc<[CounterId]>> },
    /// The count is at most `max_excess` above the lowest count in `domains`, as a spread demands.
    /// Without domains, the lowest count is taken to be zero.
    Skew { max_excess: u32, domains: Rc<[usize]> },
}

/// The part of a pod's spec that a rule was made from. Only messages use it.
#[derive(Clone, Copy)]
pub enum RuleSource<'a> {
    Spread(&'a Spread),
    Affinity(&'a PodTerm),
    AntiAffinity(&'a PodTerm),
    /// Another pod's required anti-affinity, which selects this pod.
    InverseAntiAffinity(&'a PodTerm),
    HostPort(&'a HostPort),
    UnboundShare(&'a UnboundShare),
    /// Only a real node can show whether its devices meet this demand.
    Guess(&'a DeviceDemand),
}

#[derive(Clone)]
pub struct TopologyRule<'a> {
    pub counter: CounterId,
    pub test: CountTest,
    pub source: RuleSource<'a>,
}

pub struct Topology<'a> {
    pub queries: QueryIndex<'a>,
    pub counters: Vec<TopologyCounter>,
    /// A counter with the scope of a node has no `DomainsKey`.
    counter_ids: FxHashMap<(CountedPods, Option<DomainsKey>), CounterId>,
    /// The counters of the pods that each query selects.
    counters_by_query: FxHashMap<QueryId, Vec<CounterId>>,
    /// The required anti-affinity terms of all pods, bound or pending, by query.
    anti_affinity_terms: FxHashMap<QueryId, Vec<&'a PodTerm>>,
    /// The host ports of all pods, bound or pending.
    host_ports: IndexSet<&'a HostPort>,
    domains_cache: FxHashMap<DomainsKey, Rc<[usize]>>,
    splits: RefCell<FxHashMap<SplitKey, Rc<[TargetSet]>>>,
}

impl<'a> Topology<'a> {
    pub fn new(queries: QueryIndex<'a>) -> Self {
        Self {
            queries,
            counters: Vec::new(),
            counter_ids: FxHashMap::default(),
            counters_by_query: FxHashMap::default(),
            anti_affinity_terms: FxHashMap::default(),
            host_ports: IndexSet::new(),
            domains_cache: FxHashMap::default(),
            splits: RefCell::default(),
        }
    }

    /// Records a pod's required anti-affinity and host ports, which keep other pods away from it.
    /// Call this for every pod before asking for any rule.
    pub fn register_exclusions(&mut self, shape: &'a Shape) {
        for term in &shape.anti_affinity.required {
            let query = self.queries.add(pod_queries::of_term(term));
            let terms = self.anti_affinity_terms.entry(query).or_default();
            if !terms.iter().any(|known| known.key == term.key) {
                terms.push(term);
            }
        }
        self.host_ports.extend(&shape.host_ports);
    }

    fn domains_key(targets: &Targets, key: &str, eligible: &TargetSet) -> Option<DomainsKey> {
        if key == keys::HOSTNAME {
            return None;
        }
        Some((targets.label_column(key).id, eligible.id()))
    }

    /// Finds or creates the counter of `pods` for the topology key `key`.
    pub fn counter(
        &mut self,
        targets: &Targets,
        pods: CountedPods,
        key: &str,
        eligible: &TargetSet,
    ) -> CounterId {
        let domains_key = Self::domains_key(targets, key, eligible);
        *self.counter_ids.entry((pods.clone(), domains_key)).or_insert_with(|| {
            let id = self.counters.len();
            if let CountedPods::Matching(query) = pods {
                self.counters_by_query.entry(query).or_default().push(id);
            }
            let scope = match domains_key {
                Some(_) => CounterScope::Domain {
                    column: targets.label_column(key),
                    eligible: eligible.clone(),
                },
                None => CounterScope::Node,
            };
            self.counters.push(TopologyCounter { pods, scope });
            id
        })
    }

    /// The column's domains that occur among the given targets.
    pub fn domains(&mut self, column: &LabelColumn, among: &TargetSet) -> Rc<[usize]> {
        let domains = self.domains_cache.entry((column.id, among.id())).or_insert_with(|| {
            let distinct: IndexSet<_> =
                among.bits().ones().filter_map(|target| column.domain(target)).collect();
            distinct.into_iter().collect()
        });
        domains.clone()
    }

    /// The rules that other pods' anti-affinity and host ports put on a pod.
    pub fn rules_from_other_pods(
        &mut self,
        targets: &Targets,
        shape: &'a Shape,
        matched_queries: &[QueryId],
    ) -> Vec<TopologyRule<'a>> {
        let mut exclusions: Vec<(CountedPods, Text, RuleSource)> = Vec::new();
        for query in matched_queries {
            for term in self.anti_affinity_terms.get(query).into_iter().flatten() {
                let source = RuleSource::InverseAntiAffinity(term);
                exclusions.push((CountedPods::AntiAffineTo(*query), term.key.clone(), source));
            }
        }
        for own in &shape.host_ports {
            for port in self.host_ports.iter().filter(|port| port.conflicts_with(own)) {
                let pods = CountedPods::UsingHostPort((*port).clone());
                exclusions.push((pods, keys::HOSTNAME.into(), RuleSource::HostPort(own)));
            }
        }
        exclusions
            .into_iter()
            .map(|(pods, key, source)| TopologyRule {
                counter: self.counter(targets, pods, &key, &targets.all),
                test: CountTest::Zero,
                source,
            })
            .collect()
    }

    /// The pods that share an unbound claim have an affinity to each other. The rule's counter counts
    /// every pod that has the rule.
    pub fn rule_of_share(
        &mut self,
        targets: &Targets,
        share: &'a UnboundShare,
    ) -> TopologyRule<'a> {
        let pods = CountedPods::SharingClaim(share.claim.clone());
        // Unlike an affinity, a claim may start on a node without a zone. Its disk then has none.
        let key = if share.key == keys::ZONE { ZONE_OR_NONE } else { share.key };
        let counter = self.counter(targets, pods, key, &targets.all);
        let test = CountTest::AtLeastOne { unless_all_zero: Some([counter].into()) };
        TopologyRule { counter, test, source: RuleSource::UnboundShare(share) }
    }

    /// All `guessed` targets together take one pod, so one node is launched to look. Demands with the
    /// same guesses share that node, since it answers for all of them.
    pub fn rule_of_guess(
        &mut self,
        targets: &Targets,
        demand: &'a DeviceDemand,
        guessed: &TargetSet,
    ) -> TopologyRule<'a> {
        let key = targets.key_of_set(guessed);
        let counter = self.counter(targets, CountedPods::Guessing, &key, &targets.all);
        TopologyRule { counter, test: CountTest::Zero, source: RuleSource::Guess(demand) }
    }

    /// The counters that a pod adds to. Call this only after all rules have been built.
    pub fn counters_of(
        &mut self,
        targets: &Targets,
        shape: &Shape,
        matched_queries: &[QueryId],
    ) -> Vec<CounterId> {
        let mut counters: Vec<_> = matched_queries
            .iter()
            .filter_map(|query| self.counters_by_query.get(query))
            .flatten()
            .copied()
            .collect();
        for term in &shape.anti_affinity.required {
            let pods = CountedPods::AntiAffineTo(self.queries.add(pod_queries::of_term(term)));
            let domains_key = Self::domains_key(targets, &term.key, &targets.all);
            if let Some(counter) = self.counter_ids.get(&(pods, domains_key)) {
                counters.push(*counter);
            }
        }
        for port in &shape.host_ports {
            let pods = CountedPods::UsingHostPort(port.clone());
            if let Some(counter) = self.counter_ids.get(&(pods, None)) {
                counters.push(*counter);
            }
        }
        counters.sort_unstable();
        counters.dedup();
        counters
    }

    pub fn is_per_node(&self, counter: CounterId) -> bool {
        matches!(self.counters[counter].scope, CounterScope::Node)
    }

    /// One counter for each distinct way of dividing targets into domains.
    pub fn distinct_scopes(&self) -> Vec<CounterId> {
        let mut first_by_scope = IndexMap::new();
        for (id, counter) in self.counters.iter().enumerate() {
            if let CounterScope::Domain { column, eligible } = &counter.scope {
                first_by_scope.entry((column.id, eligible.id())).or_insert(id);
            }
        }
        first_by_scope.into_values().collect()
    }

    /// Splits `set` into subsets within which the `counters` cannot tell targets apart.
    pub fn split(
        &self,
        targets: &Targets,
        set: &TargetSet,
        counters: impl Iterator<Item = CounterId>,
    ) -> Rc<[TargetSet]> {
        let mut columns = IndexMap::new();
        let mut eligible_sets = IndexSet::new();
        for counter in counters {
            if let CounterScope::Domain { column, eligible } = &self.counters[counter].scope {
                columns.insert(column.id, column);
                eligible_sets.insert(eligible);
            }
        }
        let cell_of = |target: TargetId| {
            let domains = columns.values().map(|column| column.domain(target));
            let eligibility =
                eligible_sets.iter().map(|eligible| eligible.contains(target).then_some(0));
            domains.chain(eligibility).collect::<SmallVec<[_; 4]>>()
        };
        let key = (
            set.id(),
            columns.keys().copied().collect(),
            eligible_sets.iter().map(|eligible| eligible.id()).collect(),
        );
        let mut splits = self.splits.borrow_mut();
        splits.entry(key).or_insert_with(|| targets.split_by(set, cell_of).into()).clone()
    }
}
