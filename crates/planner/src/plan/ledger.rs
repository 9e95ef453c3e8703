//! The placements made so far, and the one answer to "may this pod go on that node?".
//!
//! The ledger is to the planner what the cache and the filter plugins are to kube-scheduler. It
//! tracks each node's requests, the topology counts and the quotas. Every search strategy proposes
//! placements to [`Ledger::try_place`], so a poor heuristic can make a plan expensive but cannot
//! put a pod on a node that refuses it. Only adding and resizing nodes rely on the caller's checks.
//!
//! Where a method takes an `Option<NodeId>`, `None` stands for a new node that is not added yet.

use std::ops::Range;

use karpenter_capi_core::{
    model::{price::Price, quantity::Amount},
    state::snapshot::Attachment,
};
use rustc_hash::FxHashMap;

use super::problem::{
    PodClassId, Problem,
    capacity::{ResourceVector, fits},
    quotas::QuotaBalance,
    relaxation::RelaxationLevel,
    targets::{TargetId, TargetSet},
    topology::{CountTest, CounterId, CounterScope, TopologyRule},
};

/// A node in the ledger. The snapshot's nodes come first, in its order, and planned nodes follow.
pub type NodeId = usize;

/// Any one pod of a class, at one of the class's relaxation levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RelaxedPod {
    pub class: PodClassId,
    pub level: usize,
}

impl RelaxedPod {
    /// A pod that has dropped all of its preferences.
    #[inline]
    pub fn fully_relaxed(problem: &Problem, class: PodClassId) -> Self {
        Self { class, level: problem.classes[class].last_level() }
    }

    #[inline]
    pub fn constraints<'p, 'a>(self, problem: &'p Problem<'a>) -> &'p RelaxationLevel<'a> {
        &problem.classes[self.class].levels[self.level]
    }

    /// The counters that the pod's rules test, followed by those that the pod adds to.
    #[inline]
    pub fn related_counters(self, problem: &Problem) -> impl Iterator<Item = CounterId> {
        let tested = self.constraints(problem).rules.iter().map(|rule| rule.counter);
        tested.chain(problem.classes[self.class].counters.iter().copied())
    }
}

/// An existing or planned node, with the pods that the ledger has placed on it. Bound pods are not
/// among those: the problem's free capacity already allows for them.
#[derive(Clone)]
pub struct NodeState<'a> {
    /// The existing node, or the offer that is chosen for a planned node so far.
    pub target: TargetId,
    /// The sum of the pods' requests.
    pub requests: ResourceVector,
    /// The targets that all of the pods allow.
    pub allowed: TargetSet,
    pub pod_count: u32,
    /// How many of the pods waive `minValues`.
    min_values_waivers: u32,
    /// A shared volume is listed once for each pod that mounts it.
    shared_volumes: Vec<&'a Attachment>,
    /// Whether this is a planned node that turned out not to be needed.
    is_discarded: bool,
    /// Whether the node takes no further pods.
    is_closed: bool,
}

#[derive(Clone)]
pub struct Placement {
    pub pod: RelaxedPod,
    pub node: NodeId,
    /// What the node's `allowed` was, so that the placement can be undone.
    allowed_before: TargetSet,
}

#[derive(Clone)]
pub struct Ledger<'p, 'a> {
    pub problem: &'p Problem<'a>,
    nodes: Vec<NodeState<'a>>,
    /// Planned nodes before this one belong to an earlier, committed plan.
    first_new: NodeId,
    pub balance: QuotaBalance,
    /// A plan whose new nodes cost this much is of no use, so the search does not polish it.
    pub ceiling: Price,
    /// The placements, in an order in which kube-scheduler would accept them.
    pub placements: Vec<Placement>,
    /// For each class, how many pods still need a node.
    pub unplaced: Vec<u32>,
    /// For each counter with the scope of a domain, the count in each domain.
    domain_counts: Vec<Vec<u32>>,
    /// The counts of the counters with the scope of a node.
    node_counts: FxHashMap<(NodeId, CounterId), u32>,
    /// For each counter, the sum of its counts.
    total_counts: Vec<u32>,
}

impl<'p, 'a> Ledger<'p, 'a> {
    /// A ledger with the snapshot's nodes, in which no pod is placed yet.
    pub fn new(problem: &'p Problem<'a>) -> Self {
        let counters = &problem.topology.counters;
        let domain_counts = counters.iter().map(|counter| match &counter.scope {
            CounterScope::Domain { column, .. } => vec![0; column.values.len()],
            CounterScope::Node => Vec::new(),
        });
        let mut ledger = Self {
            problem,
            nodes: Vec::new(),
            first_new: problem.targets.nodes.len(),
            balance: problem.quotas.initial.clone(),
            ceiling: Price(i64::MAX),
            placements: Vec::new(),
            unplaced: problem.classes.iter().map(|class| class.pods.len() as u32).collect(),
            domain_counts: domain_counts.collect(),
            node_counts: FxHashMap::default(),
            total_counts: vec![0; counters.len()],
        };
        let first_node = problem.targets.offers.len();
        for target in first_node..problem.targets.len() {
            ledger.push_node(target);
        }
        for (target, counter) in &problem.bound_pod_counters {
            ledger.add_to_count(*counter, Some(target - first_node), *target, 1);
        }
        ledger
    }

    fn push_node(&mut self, target: TargetId) {
        self.nodes.push(NodeState {
            target,
            requests: ResourceVector::from_elem(0, self.problem.free.dimensions.len()),
            allowed: self.problem.targets.all.clone(),
            pod_count: 0,
            min_values_waivers: 0,
            shared_volumes: Vec::new(),
            is_discarded: false,
            is_closed: false,
        });
    }

    pub fn node(&self, node: NodeId) -> &NodeState<'a> {
        &self.nodes[node]
    }

    /// The snapshot's nodes, including those in flight.
    pub fn existing_nodes(&self) -> Range<NodeId> {
        0..self.problem.targets.nodes.len()
    }

    /// The nodes that the current plan launches.
    pub fn new_nodes(&self) -> impl DoubleEndedIterator<Item = NodeId> {
        (self.first_new..self.nodes.len()).filter(|node| !self.nodes[*node].is_discarded)
    }

    /// The offer of each new node.
    pub fn new_offers(&self) -> impl Iterator<Item = TargetId> {
        self.new_nodes().map(|node| self.nodes[node].target)
    }

    /// The price of the new nodes.
    pub fn price(&self) -> Price {
        self.new_offers().map(|offer| self.problem.price(offer)).sum()
    }

    fn add_to_count(
        &mut self,
        counter: CounterId,
        node: Option<NodeId>,
        target: TargetId,
        change: i32,
    ) {
        match &self.problem.topology.counters[counter].scope {
            CounterScope::Node => {
                if let Some(node) = node {
                    let count = self.node_counts.entry((node, counter)).or_default();
                    *count = count.saturating_add_signed(change);
                }
            }
            CounterScope::Domain { column, eligible } => {
                let Some(domain) = column.domain(target) else { return };
                if !eligible.contains(target) {
                    return;
                }
                let count = &mut self.domain_counts[counter][domain];
                *count = count.saturating_add_signed(change);
            }
        }
        self.total_counts[counter] = self.total_counts[counter].saturating_add_signed(change);
    }

    /// Adds `change` to every counter that counts the pods of `class`.
    #[inline]
    pub(super) fn count_pod(
        &mut self,
        class: PodClassId,
        node: Option<NodeId>,
        target: TargetId,
        change: i32,
    ) {
        for counter in &self.problem.classes[class].counters {
            self.add_to_count(*counter, node, target, change);
        }
    }

    /// Whether a pod with this rule may go on `node`, which has the labels of `target`.
    pub fn satisfies(&self, rule: &TopologyRule, node: Option<NodeId>, target: TargetId) -> bool {
        let count = match &self.problem.topology.counters[rule.counter].scope {
            CounterScope::Node => {
                let count = node.and_then(|node| self.node_counts.get(&(node, rule.counter)));
                count.copied().unwrap_or(0)
            }
            CounterScope::Domain { column, .. } => match column.domain(target) {
                Some(domain) => self.domain_counts[rule.counter][domain],
                // A node without the topology key satisfies only anti-affinity.
                None => return matches!(rule.test, CountTest::Zero),
            },
        };
        match &rule.test {
            CountTest::Zero => count == 0,
            CountTest::AtLeastOne { unless_all_zero } => {
                count > 0
                    || unless_all_zero.as_ref().is_some_and(|counters| {
                        counters.iter().all(|counter| self.total_counts[*counter] == 0)
                    })
            }
            CountTest::Skew { max_excess, domains } => {
                let counts = domains.iter().map(|domain| self.domain_counts[rule.counter][*domain]);
                count <= counts.min().unwrap_or(0).saturating_add(*max_excess)
            }
        }
    }

    fn satisfies_all(&self, pod: RelaxedPod, node: Option<NodeId>, target: TargetId) -> bool {
        pod.constraints(self.problem).rules.iter().all(|rule| self.satisfies(rule, node, target))
    }

    fn is_attached(&self, node: NodeId, volume: &Attachment) -> bool {
        let NodeState { target, shared_volumes, .. } = &self.nodes[node];
        let targets = &self.problem.targets;
        shared_volumes.contains(&volume)
            || targets.node_at(*target).is_some_and(|view| view.attachments.contains(volume))
    }

    /// What the node's requests would be with one more pod of `class`.
    pub fn requests_with(&self, class: PodClassId, node: Option<NodeId>) -> ResourceVector {
        let class = &self.problem.classes[class];
        let mut requests = class.requests.clone();
        if let Some(node) = node {
            for (sum, placed) in requests.iter_mut().zip(&self.nodes[node].requests) {
                *sum = sum.saturating_add(*placed);
            }
        }
        for (dimension, volume) in &class.shared_volumes {
            if node.is_none_or(|node| !self.is_attached(node, volume)) {
                requests[*dimension] += Amount::units(1).0;
            }
        }
        requests
    }

    /// What the node's allowed targets would be with this pod.
    fn allowed_with(&self, pod: RelaxedPod, node: Option<NodeId>) -> TargetSet {
        let own = &pod.constraints(self.problem).allowed;
        match node {
            Some(node) => self.problem.targets.and(own, &self.nodes[node].allowed),
            None => own.clone(),
        }
    }

    /// Whether a planned node that takes the pod still meets its pool's `minValues`, or need not.
    fn meets_min_values(&self, pod: RelaxedPod, node: Option<NodeId>, offer: TargetId) -> bool {
        if self.problem.min_values(offer).is_empty() {
            return true;
        }
        // A waiver must not cost a node its `minValues` if the pods on it have all met them.
        let may_waive = |node: NodeId| {
            self.nodes[node].min_values_waivers > 0 || self.nodes[node].pod_count == 0
        };
        if pod.constraints(self.problem).waives_min_values && node.is_none_or(may_waive) {
            return true;
        }
        let allowed = self.allowed_with(pod, node);
        let requests = self.requests_with(pod.class, node);
        self.problem.unmet_min_values(offer, &allowed, &requests).is_none()
    }

    /// The `offers` that would meet their pool's `minValues` as a new node for the pod.
    pub fn meeting_min_values(&self, pod: RelaxedPod, mut offers: TargetSet) -> TargetSet {
        for partition in &self.problem.partitions {
            if partition.first().is_some_and(|offer| !self.meets_min_values(pod, None, offer)) {
                offers = self.problem.targets.without(&offers, partition);
            }
        }
        offers
    }

    /// Whether the pod may go on `node` without resizing it.
    pub fn admits(&self, pod: RelaxedPod, node: NodeId) -> bool {
        let NodeState { target, is_closed, .. } = self.nodes[node];
        !is_closed
            && pod.constraints(self.problem).allowed.contains(target)
            && fits(&self.requests_with(pod.class, Some(node)), self.problem.free.at(target))
            && self.satisfies_all(pod, Some(node), target)
            && (self.existing_nodes().contains(&node)
                || self.meets_min_values(pod, Some(node), target))
    }

    /// The offers in `partition`, cheapest first, as which the planned `node` would admit the pod.
    pub fn offers_admitting<'s>(
        &'s self,
        pod: RelaxedPod,
        node: Option<NodeId>,
        partition: &'s TargetSet,
    ) -> impl Iterator<Item = TargetId> + use<'s, 'p, 'a> {
        let Problem { targets, free, quotas, .. } = self.problem;
        let allowed = self.allowed_with(pod, node);
        let requests = self.requests_with(pod.class, node);
        // Topology rules and `minValues` give the same answer for every offer of a partition.
        let is_feasible = targets.and(&allowed, partition).first().is_some_and(|offer| {
            self.satisfies_all(pod, node, offer) && self.meets_min_values(pod, node, offer)
        });
        let candidates = is_feasible.then(|| partition.bits().ones());
        let replacing = node.map(|node| self.nodes[node].target);
        candidates.into_iter().flatten().filter(move |offer| {
            allowed.contains(*offer)
                && fits(&requests, free.at(*offer))
                && quotas.blocking(&self.balance, *offer, replacing).is_none()
        })
    }

    /// Adds an empty planned node. The caller must have checked the quotas.
    pub fn add_node(&mut self, offer: TargetId) -> NodeId {
        self.problem.quotas.charge(&mut self.balance, offer);
        self.push_node(offer);
        self.nodes.len() - 1
    }

    /// Changes a planned node's offer. The caller must have checked that `offer` holds the node's
    /// pods, and that none of their rules can tell it from the old offer.
    pub fn resize(&mut self, node: NodeId, offer: TargetId) {
        self.problem.quotas.refund(&mut self.balance, self.nodes[node].target);
        self.problem.quotas.charge(&mut self.balance, offer);
        self.nodes[node].target = offer;
    }

    /// Takes an empty planned node out of the plan.
    pub fn discard(&mut self, node: NodeId) {
        self.problem.quotas.refund(&mut self.balance, self.nodes[node].target);
        self.nodes[node].is_discarded = true;
        if node + 1 == self.nodes.len() {
            self.nodes.pop();
        }
    }

    /// Places the pod if its class has one left and the node admits it. Returns whether it did.
    pub fn try_place(&mut self, pod: RelaxedPod, node: NodeId) -> bool {
        if self.unplaced[pod.class] == 0 || !self.admits(pod, node) {
            return false;
        }
        let class = &self.problem.classes[pod.class];
        let requests = self.requests_with(pod.class, Some(node));
        let allowed = self.allowed_with(pod, Some(node));
        let state = &mut self.nodes[node];
        let allowed_before = std::mem::replace(&mut state.allowed, allowed);
        self.placements.push(Placement { pod, node, allowed_before });
        state.requests = requests;
        state.pod_count += 1;
        state.min_values_waivers += u32::from(class.levels[pod.level].waives_min_values);
        state.shared_volumes.extend(class.shared_volumes.iter().map(|(_, volume)| *volume));
        let target = state.target;
        self.count_pod(pod.class, Some(node), target, 1);
        self.unplaced[pod.class] -= 1;
        true
    }

    /// Undoes the latest placement.
    pub fn undo_placement(&mut self) {
        let Some(Placement { pod, node, allowed_before }) = self.placements.pop() else { return };
        let class = &self.problem.classes[pod.class];
        let state = &mut self.nodes[node];
        state.allowed = allowed_before;
        state.pod_count -= 1;
        state.min_values_waivers -= u32::from(class.levels[pod.level].waives_min_values);
        state.shared_volumes.truncate(state.shared_volumes.len() - class.shared_volumes.len());
        for (sum, requested) in state.requests.iter_mut().zip(&class.requests) {
            *sum -= requested;
        }
        let target = state.target;
        for (dimension, volume) in &class.shared_volumes {
            if !self.is_attached(node, volume) {
                self.nodes[node].requests[*dimension] -= Amount::units(1).0;
            }
        }
        self.count_pod(pod.class, Some(node), target, -1);
        self.unplaced[pod.class] += 1;
    }

    /// Makes the placements so far permanent and returns them. A new plan starts, with no pods.
    pub fn commit(&mut self) -> Vec<Placement> {
        self.first_new = self.nodes.len();
        self.unplaced.fill(0);
        std::mem::take(&mut self.placements)
    }

    /// Keeps any further pod off the node.
    pub fn close(&mut self, node: NodeId) {
        self.nodes[node].is_closed = true;
    }

    pub fn is_closed(&self, node: NodeId) -> bool {
        self.nodes[node].is_closed
    }

    /// Takes an existing node away. Topology counters stop counting its bound pods, and the
    /// `expected_pods` that a committed plan placed on it.
    pub fn remove_node(&mut self, node: NodeId, expected_pods: impl Iterator<Item = PodClassId>) {
        let target = self.nodes[node].target;
        let bound = &self.problem.bound_pod_counters;
        let first = bound.partition_point(|(other, _)| *other < target);
        for (_, counter) in bound[first..].iter().take_while(|(other, _)| *other == target) {
            self.add_to_count(*counter, Some(node), target, -1);
        }
        for class in expected_pods {
            self.count_pod(class, Some(node), target, -1);
        }
        self.close(node);
    }

    /// Takes back one pod that a committed plan placed on the node, so that it needs a node again.
    pub fn displace(&mut self, node: NodeId, class: PodClassId) {
        let state = &mut self.nodes[node];
        state.pod_count -= 1;
        let requests = &self.problem.classes[class].requests;
        for (sum, requested) in state.requests.iter_mut().zip(requests) {
            *sum -= requested;
        }
        let target = state.target;
        self.count_pod(class, Some(node), target, -1);
        self.unplaced[class] += 1;
    }

    /// Counts a pod as placed in the domains of `target`, on a node that is not chosen yet. This
    /// checks nothing, so it is only for a scratch copy of the ledger.
    pub fn assume_in_domains(&mut self, class: PodClassId, target: TargetId) {
        self.count_pod(class, None, target, 1);
        self.unplaced[class] -= 1;
    }
}
