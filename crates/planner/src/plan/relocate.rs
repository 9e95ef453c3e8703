//! Simulates the removal of nodes: where their pods would go, and which new nodes that takes.
//!
//! This is what `SimulateScheduling` is to Karpenter's disruption controller. The snapshot is
//! compiled once, and each trial works on its own copy of the ledger. Nodes and pods are given as
//! indexes into the snapshot.

use std::{collections::BTreeMap, fmt};

use karpenter_capi_core::{
    api::catalog::CapacityType,
    catalog::{InstanceType, Offering, commitments::Coverage},
    model::{
        Text, keys,
        names::{NamespacedName, PoolName},
        price::Price,
        quantity::Resources,
    },
    state::snapshot::{MinValuesPolicy, NodeView, Role, Snapshot},
};
use rustc_hash::FxHashSet;

use super::{
    Effort, Plan,
    broken_preferences::drop_broken_preferences,
    gangs,
    ledger::{Ledger, NodeId, NodeState},
    output, pack,
    problem::{PodClass, PodClassId, Problem, capacity::fits},
    search::{self, scheduler_simulation},
    unschedulable,
};

/// The starting point for any number of trials: a cluster whose pending pods are already planned.
#[derive(Clone)]
pub struct Relocator<'p, 'a> {
    base: Ledger<'p, 'a>,
    /// The class of each of the snapshot's pods.
    class_of: &'p [PodClassId],
    /// For each node, the pods that are not bound to it yet but count on its room.
    expected_pods: BTreeMap<NodeId, Vec<usize>>,
    /// The nodes that kube-scheduler is most likely to pick for evicted pods.
    least_allocated: Vec<NodeId>,
    /// The classes of the pending pods that get no node.
    left_pending: Vec<PodClassId>,
}

/// One way to do without some nodes.
pub struct Relocation<'p, 'a> {
    ledger: Ledger<'p, 'a>,
    /// The pods that need another node, by class.
    displaced: BTreeMap<PodClassId, Vec<usize>>,
}

/// A node that a trial does without.
#[derive(Clone, Copy)]
pub struct Vacated<'n> {
    pub node: usize,
    pub capacity: &'n Resources,
    pub price: Price,
}

/// A node that a relocation launches.
#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub pool: &'a PoolName,
    pub instance_type: &'a InstanceType,
    pub offering: &'a Offering,
    pub price: Price,
}

/// A lower bound on what a pool's pods can cost per hour.
#[derive(Clone, Copy)]
pub struct PriceLowerBound {
    /// The price if fractions of nodes could be bought and pods had no constraints.
    pub fractional: f64,
    /// The price of the cheapest node in each zone, which is roughly what whole nodes add.
    pub rounding: f64,
}

/// A pod that would have nowhere to go.
#[derive(Clone, Debug)]
pub struct Stranded {
    pub pod: NamespacedName,
    pub why: String,
}

impl fmt::Display for Stranded {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "pod {} would have nowhere to go: {}", self.pod, self.why)
    }
}

/// Compiles the snapshot, plans its pending pods, and hands the result to `work`.
pub fn with_relocator<T>(snapshot: &Snapshot, work: impl FnOnce(Relocator) -> T) -> T {
    let snapshot = &*gangs::with_verdicts(snapshot);
    let mut problem = Problem::compile(snapshot);
    drop_broken_preferences(&mut problem);
    let mut start = Ledger::new(&problem);
    let class_of = problem.class_of_each_pod();
    for (id, class) in problem.classes.iter().enumerate() {
        for pod in class.pod_indexes() {
            // A movable pod needs a node only in a trial that removes its own.
            if snapshot.pods[pod].role == Role::Movable {
                start.unplaced[id] -= 1;
            }
        }
    }
    let base = search::solve(start, Effort::Sketch);
    let is_left_pending = |class: &PodClassId| {
        base.unplaced[*class] > 0 && problem.classes[*class].sample.role == Role::Waiting
    };
    let mut relocator = Relocator {
        left_pending: (0..problem.classes.len()).filter(is_left_pending).collect(),
        base,
        class_of: &class_of,
        expected_pods: BTreeMap::new(),
        least_allocated: Vec::new(),
    };
    // Movable pods come last in their classes, so none of them is handed out here.
    let mut pods_by_class: Vec<_> = problem.classes.iter().map(PodClass::pod_indexes).collect();
    relocator.commit(|class| pods_by_class[class].next());
    relocator.avoid(|node| !node.is_initialized || !node.is_ready);
    work(relocator)
}

impl<'p, 'a> Relocator<'p, 'a> {
    fn snapshot(&self) -> &'a Snapshot {
        self.base.problem.snapshot
    }

    /// Turns the base's placements into expected pods. `next_pod` hands out the pods of each class.
    fn commit(&mut self, mut next_pod: impl FnMut(PodClassId) -> Option<usize>) {
        for placement in self.base.commit() {
            let expected = self.expected_pods.entry(placement.node).or_default();
            if let Some(pod) = next_pod(placement.pod.class) {
                expected.push(pod);
            }
        }
    }

    /// Keeps relocated pods off these nodes, and off the nodes that are being removed.
    pub fn avoid(&mut self, is_avoided: impl Fn(&NodeView) -> bool) {
        for (node, view) in self.snapshot().nodes.iter().enumerate() {
            if view.is_leaving || is_avoided(view) {
                self.base.close(node);
            }
        }
        let mut as_scheduler_sees_it = self.base.clone();
        self.displace_placeholders(&mut as_scheduler_sees_it);
        self.least_allocated = scheduler_simulation::least_allocated_nodes(&as_scheduler_sees_it);
    }

    fn is_only_room(&self, pod: usize) -> bool {
        self.snapshot().pods[pod].role.is_only_room()
    }

    /// Takes the placeholders off the existing nodes that are open, and returns them.
    /// kube-scheduler does not see placeholders, so an evicted pod may take their room.
    fn displace_placeholders(&self, ledger: &mut Ledger) -> Vec<usize> {
        let mut displaced = Vec::new();
        for (&node, pods) in self.expected_pods.range(ledger.existing_nodes()) {
            for &pod in pods {
                if self.is_only_room(pod) && !ledger.is_closed(node) {
                    ledger.displace(node, self.class_of[pod]);
                    displaced.push(pod);
                }
            }
        }
        displaced
    }

    /// The least that a pool's present pods could cost, or `None` if the pool can launch nothing.
    pub fn floor(&self, pool: &str) -> Option<PriceLowerBound> {
        let problem = self.base.problem;
        let snapshot = self.snapshot();
        let index = snapshot.pools.iter().position(|view| *view.name == *pool)?;
        let offers = &self.base.problem.offers_by_pool[index];
        let mut used = Resources::default();
        for node in &snapshot.nodes {
            if node.labels.value(keys::NODE_POOL) == Some(pool) {
                used.add(&node.node_usage.used);
                used.deduct(&node.node_usage.used_by_daemons);
            }
        }
        let zone_of = |offer: usize| &problem.targets.offers[offer].offering.zone;
        let zones: FxHashSet<_> = offers.bits().ones().map(zone_of).collect();
        let rounding = problem.price(offers.first()?).per_hour() * zones.len() as f64;
        let fractional = pack::price_lower_bound(problem, offers, &problem.free.vector(&used));
        Some(PriceLowerBound { fractional, rounding })
    }

    /// A real pod that is not bound to the node yet, but counts on its room.
    pub fn expected_pod_on(&self, node: usize) -> Option<&'a NamespacedName> {
        let pod = self.expected_on(node).find(|pod| !self.is_only_room(*pod))?;
        Some(&self.snapshot().pods[pod].name)
    }

    fn expected_on(&self, node: usize) -> impl Iterator<Item = usize> {
        self.expected_pods.get(&node).into_iter().flatten().copied()
    }

    /// The bound and expected pods that need another node if this one is removed.
    fn pods_to_move(&self, node: usize) -> impl Iterator<Item = usize> {
        let bound = self.snapshot().movable.get(&node).map_or(0..0, |movable| movable.pods.clone());
        bound.chain(self.expected_on(node))
    }

    /// Takes a node out for all later trials, if no pod needs it. Returns whether it did.
    pub fn drop_if_unused(&mut self, node: usize) -> bool {
        let is_removable =
            self.snapshot().movable.get(&node).is_some_and(|movable| movable.stuck.is_none());
        let is_unused = is_removable && self.pods_to_move(node).next().is_none();
        if is_unused {
            self.base.remove_node(node, std::iter::empty());
        }
        is_unused
    }

    /// Makes later trials start from the outcome of this one.
    pub fn accept(&mut self, Relocation { ledger, mut displaced }: Relocation<'p, 'a>) {
        // The trial displaced the placeholders on open nodes, and has placed them again.
        let pods = &self.snapshot().pods;
        for (node, expected) in self.expected_pods.range_mut(ledger.existing_nodes()) {
            if !ledger.is_closed(*node) {
                expected.retain(|pod| !pods[*pod].role.is_only_room());
            }
        }
        self.base = ledger;
        self.commit(|class| displaced.get_mut(&class)?.pop());
    }

    /// How the commitments are used with `nodes`, and without them.
    fn coverage(&self, nodes: &[Vacated]) -> Option<[Coverage; 2]> {
        let snapshot = self.snapshot();
        let cover = Some(&snapshot.launch_limits.cover).filter(|it| !it.amounts.is_empty())?;
        let mut without = cover.clone();
        for labels in nodes.iter().map(|vacated| &snapshot.nodes[vacated.node].labels) {
            if labels.value(keys::CAPACITY_TYPE) == Some(CapacityType::OnDemand.as_str()) {
                without.remove(labels.value(keys::INSTANCE_TYPE).unwrap_or_default());
            }
        }
        Some([cover.apply(), without.apply()])
    }

    /// By how much the bill falls without `nodes`. Cover that no other node takes over is still paid.
    pub fn freed_by(&self, nodes: &[Vacated]) -> Price {
        let price: Price = nodes.iter().map(|vacated| vacated.price).sum();
        let Some([before, after]) = self.coverage(nodes) else { return price };
        price.less(before.covered().less(after.covered()))
    }

    /// Starts a trial in which `nodes` are gone and their pods are unplaced. Limits, ceilings and
    /// commitments get back what the nodes took.
    fn remove_nodes(&self, nodes: &[Vacated]) -> Result<Relocation<'p, 'a>, Stranded> {
        let snapshot = self.snapshot();
        let mut ledger = self.base.clone();
        let mut displaced = BTreeMap::<_, Vec<_>>::new();
        for &Vacated { node, capacity, price } in nodes {
            if let Some(movable) = snapshot.movable.get(&node)
                && let Some((pod, unsupported)) = &movable.stuck
            {
                return Err(Stranded { pod: pod.clone(), why: unsupported.to_string() });
            }
            ledger.remove_node(node, self.expected_on(node).map(|pod| self.class_of[pod]));
            for pod in self.pods_to_move(node) {
                ledger.unplaced[self.class_of[pod]] += 1;
                displaced.entry(self.class_of[pod]).or_default().push(pod);
            }
            let name = snapshot.nodes[node].labels.value(keys::NODE_POOL);
            if let Some(pool) = snapshot.pools.iter().position(|pool| Some(&*pool.name) == name) {
                ledger.problem.quotas.refund_node(&mut ledger.balance, pool, capacity);
            }
            let pool = name.unwrap_or_default();
            ledger.problem.quotas.refund_price(&mut ledger.balance, snapshot, pool, price);
        }
        if let Some([before, after]) = self.coverage(nodes) {
            for (commitment, (before, after)) in before.left.iter().zip(after.left).enumerate() {
                ledger.balance.add_cover(commitment, after - before);
            }
        }
        for pod in self.displace_placeholders(&mut ledger) {
            displaced.entry(self.class_of[pod]).or_default().push(pod);
        }
        Ok(Relocation { ledger, displaced })
    }

    /// Fails if a displaced pod has no node, or if its spread may not hold once the new nodes
    /// exist.
    fn check_all_placed(
        &self,
        ledger: &Ledger,
        displaced: &BTreeMap<PodClassId, Vec<usize>>,
    ) -> Result<(), Stranded> {
        let problem = ledger.problem;
        let first_name = |pods: &[usize]| self.snapshot().pods[pods[0]].name.clone();
        for (&class, pods) in displaced {
            if ledger.unplaced[class] > 0 {
                let why = unschedulable::explain(ledger, class).why.to_string();
                return Err(Stranded { pod: first_name(pods), why });
            }
        }
        if problem.offers_adding_domains(ledger.new_offers()).is_empty() {
            return Ok(());
        }
        for (&class, pods) in displaced {
            if problem.classes[class].sample.shape.must_spread_widely() {
                let why = "a new node would add a domain to its spread".into();
                return Err(Stranded { pod: first_name(pods), why });
            }
        }
        Ok(())
    }

    /// The cheapest way found to do without `nodes` that also holds when kube-scheduler places the
    /// pods. A plan that already costs `ceiling` or more is returned without simulating that.
    pub fn relocate(
        &self,
        nodes: &[Vacated],
        effort: Effort,
        ceiling: Price,
    ) -> Result<Relocation<'p, 'a>, Stranded> {
        let Relocation { ledger: mut start, displaced } = self.remove_nodes(nodes)?;
        start.ceiling = ceiling;
        let mut ledger = search::solve(start.clone(), effort);
        self.check_all_placed(&ledger, &displaced)?;
        if ledger.price() < ceiling {
            let placeholders: Vec<_> = displaced
                .values()
                .flatten()
                .filter(|pod| self.is_only_room(**pod))
                .map(|pod| self.class_of[*pod])
                .collect();
            ledger = scheduler_simulation::grow_until_schedulable(
                &start,
                ledger,
                &self.least_allocated,
                &placeholders,
            );
            self.check_all_placed(&ledger, &displaced)?;
        }
        if let Some(rival) = self.rival_above_limit(&ledger)
            && let Some(pod) = displaced.values().flatten().next()
        {
            let why = format!(
                "pod {rival} waits for room under a limit, and would take that of a replacement \
                 above it; raise the limit"
            );
            return Err(Stranded { pod: self.snapshot().pods[*pod].name.clone(), why });
        }
        Ok(Relocation { ledger, displaced })
    }

    /// A pending pod that would run on a new node which only the move's refund pays for. The old node
    /// could then not go, and the pool would stay above its limit.
    fn rival_above_limit(&self, ledger: &Ledger) -> Option<&'a NamespacedName> {
        let Problem { classes, free, quotas, .. } = self.base.problem;
        let pending = self.left_pending.iter().map(|class| &classes[*class]);
        let mut above = ledger.new_offers().filter(|it| !quotas.affords(&self.base.balance, *it));
        let rival = above.find_map(|offer| {
            pending.clone().find(|class| {
                class.allowed_when_relaxed().contains(offer)
                    && fits(&class.requests, free.at(offer))
            })
        });
        rival.map(|class| &class.sample.name)
    }

    /// Whether kube-scheduler would find room for the pods of `nodes` on the other nodes.
    pub fn fits_without(&self, nodes: &[Vacated]) -> bool {
        self.scheduled_without(nodes).is_ok_and(|it| it.is_some())
    }

    /// The same for nodes that drain side by side, so that one's small pods may come before
    /// another's large ones.
    pub fn fits_in_worst_order_without(&self, nodes: &[Vacated]) -> bool {
        let Ok(Relocation { mut ledger, displaced }) = self.remove_nodes(nodes) else {
            return false;
        };
        // kube-scheduler knows nothing of pods that exist only in plans.
        for pod in displaced.values().flatten().filter(|pod| self.is_only_room(**pod)) {
            ledger.unplaced[self.class_of[*pod]] -= 1;
        }
        scheduler_simulation::schedule_in_worst_order(&mut ledger, &self.least_allocated);
        ledger.unplaced.iter().all(|count| *count == 0)
    }

    fn scheduled_without(&self, nodes: &[Vacated]) -> Result<Option<Relocation<'p, 'a>>, Stranded> {
        let mut scheduled = self.remove_nodes(nodes)?;
        scheduler_simulation::schedule(&mut scheduled.ledger, &self.least_allocated);
        Ok(scheduled.ledger.unplaced.iter().all(|count| *count == 0).then_some(scheduled))
    }

    /// Any way to do without `nodes` that needs no new node. If none is found, a way that does.
    pub fn verify(&self, nodes: &[Vacated]) -> Result<Relocation<'p, 'a>, Stranded> {
        if let Some(scheduled) = self.scheduled_without(nodes)? {
            return Ok(scheduled);
        }
        let Relocation { ledger, displaced } = self.remove_nodes(nodes)?;
        let ledger = search::solve(ledger, Effort::Quick);
        self.check_all_placed(&ledger, &displaced)?;
        Ok(Relocation { ledger, displaced })
    }
}

impl<'a> Relocation<'_, 'a> {
    /// What the new nodes cost the planner.
    pub fn price(&self) -> Price {
        self.ledger.price()
    }

    /// The pool, instance type, offering and price of each new node.
    pub fn launches(&self) -> impl Iterator<Item = Launch<'a>> {
        let Problem { targets, snapshot, .. } = self.ledger.problem;
        self.ledger.new_offers().map(|offer| &targets.offers[offer]).map(|offer| Launch {
            pool: &snapshot.pools[offer.pool].name,
            instance_type: offer.instance_type,
            offering: offer.offering,
            price: offer.list_price,
        })
    }

    /// The first `minValues` that a new node meets only with offers that cost `margin` more, or
    /// more than that.
    pub fn min_values_unmet_within(&self, margin: Price) -> Option<&'a (Text, usize)> {
        let problem = self.ledger.problem;
        self.ledger.new_nodes().find_map(|id| {
            let NodeState { target, allowed, requests, .. } = self.ledger.node(id);
            if problem.min_values(*target).is_empty()
                || problem.snapshot.policy.min_values == MinValuesPolicy::BestEffort
            {
                return None;
            }
            let ceiling = problem.price(*target) + margin;
            let cheaper =
                problem.targets.offers_in(allowed).take_while(|it| problem.price(*it) < ceiling);
            problem.unmet_min_values(*target, &problem.targets.set_of(cheaper), requests)
        })
    }

    /// For each new spot node, counts the spot instance types that would hold its pods for less
    /// than `margin` more. Returns the lowest count, or `usize::MAX` if there is no new spot node.
    pub fn fewest_spot_instance_types(&self, margin: Price) -> usize {
        let Problem { targets, free, .. } = self.ledger.problem;
        let offers = &targets.offers;
        let count_instance_types = |node: &NodeState| {
            let ceiling = offers[node.target].price + margin;
            let names: FxHashSet<_> = targets
                .offers_in(&node.allowed)
                .take_while(|offer| offers[*offer].price < ceiling)
                .filter(|offer| offers[*offer].is_spot() && fits(&node.requests, free.at(*offer)))
                .map(|offer| &offers[offer].instance_type.name)
                .collect();
            names.len()
        };
        self.ledger
            .new_nodes()
            .map(|node| self.ledger.node(node))
            .filter(|node| offers[node.target].is_spot())
            .map(count_instance_types)
            .min()
            .unwrap_or(usize::MAX)
    }

    /// The new nodes, and where each displaced pod goes.
    pub fn plan(&self) -> Plan {
        let mut displaced = self.displaced.clone();
        output::placements_only(&self.ledger, |class| displaced.get_mut(&class)?.pop())
    }
}
