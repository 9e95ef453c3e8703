//! Compiles a snapshot into integers and bit sets, so that the search compares no strings.
//!
//! A [`Problem`] holds everything that stays the same during a search. What changes is in the
//! ledger.
//!
//! | Module | What it works out |
//! |---|---|
//! | [`offers`], [`open_labels`] | Every node that the NodePools could launch |
//! | [`targets`] | Which offers and existing nodes meet a requirement or a toleration |
//! | [`capacity`], [`devices`] | What each of them has free |
//! | [`quotas`] | What launching an offer takes from limits, reservations and cloud quotas |
//! | [`cover`] | What an offer costs under commitments, and with the risk of interruption |
//! | [`classes`] | Which pending pods are interchangeable |
//! | [`topology`], [`pod_queries`] | The constraints that depend on where other pods run |
//! | [`windows`], [`doubts`] | The targets that a pod is kept off, or gets only as a last resort |
//! | [`relaxation`] | Each class's constraints, as its preferences are dropped one by one |

pub mod capacity;
mod classes;
pub mod cover;
pub mod devices;
mod doubts;
pub mod offers;
mod open_labels;
mod pod_queries;
pub mod quotas;
pub mod relaxation;
pub mod targets;
pub mod topology;
mod windows;

use std::{
    cell::{OnceCell, RefCell},
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    sync::Arc,
};

use karpenter_capi_core::{
    model::{
        Text, keys,
        pod::{Identity, Shape},
        price::Price,
    },
    state::snapshot::{PendingPod, Snapshot},
};
use rustc_hash::{FxHashMap, FxHashSet};

pub use self::classes::{PodClass, PodClassId};
use self::{
    capacity::{FreeCapacity, fits},
    offers::Sizes,
    open_labels::LabelDemand,
    pod_queries::QueryIndex,
    quotas::Quotas,
    relaxation::{LevelBuilder, OpenSpread},
    targets::{TargetId, TargetSet, Targets},
    topology::{CountedPods, CounterId, CounterScope, RuleSource, Topology},
    windows::Windows,
};

pub struct Problem<'a> {
    pub snapshot: &'a Snapshot,
    pub targets: Targets<'a>,
    pub free: FreeCapacity<'a>,
    pub quotas: Quotas,
    pub topology: Topology<'a>,
    pub classes: Vec<PodClass<'a>>,
    pub windows: Option<Windows>,
    /// The offers, grouped by their NodePool's weight. The highest weight comes first.
    pub offers_by_weight: Vec<TargetSet>,
    /// Each pool's offers, in the order of the snapshot's pools.
    pub offers_by_pool: Vec<TargetSet>,
    offer_lists: OnceCell<Vec<Vec<TargetId>>>,
    /// By the number of a set of offers. The trials of one search ask for the same few sets.
    undominated: RefCell<FxHashMap<u32, Rc<[TargetId]>>>,
    /// A partition is a set of one pool's offers that no topology rule can tell apart. A planned
    /// node can change to another offer of its partition without changing any topology counter.
    pub partitions: Vec<TargetSet>,
    /// For each offer, an index into `partitions`.
    partition_indexes: Vec<usize>,
    /// One entry for each counter that a bound pod adds to, with the pod's node. Sorted by node.
    pub bound_pod_counters: Vec<(TargetId, CounterId)>,
    open_spreads: Vec<OpenSpread>,
}

impl<'a> Problem<'a> {
    pub fn compile(snapshot: &'a Snapshot) -> Self {
        Self::compile_with(snapshot, Sizes::All, &[])
    }

    /// Topology spreads count the `assumed_launched` offers as if they were nodes already.
    pub fn compile_with(
        snapshot: &'a Snapshot,
        sizes: Sizes,
        assumed_launched: &[TargetId],
    ) -> Self {
        let distinct_pods = classes::distinct_pods(&snapshot.pods);
        let shapes = || distinct_pods.iter().map(|pod| &*pod.shape);

        // A label's value also decides which DaemonSets take room on a node.
        let with_daemons = shapes().chain(snapshot.daemons.iter().map(|daemon| &*daemon.shape));
        let (templates, offers) =
            offers::enumerate(snapshot, &LabelDemand::of(with_daemons, &snapshot.pods), sizes);
        let targets = Targets::new(templates, offers, snapshot);

        let requested = shapes().flat_map(|shape| shape.requests.keys()).collect();
        let volumes = snapshot.pods.iter().flat_map(classes::attachments);
        let drivers = volumes.map(|volume| &volume.driver).collect();
        let free = FreeCapacity::new(snapshot, &targets, requested, drivers);

        let mut topology = register_pods(snapshot, &distinct_pods);
        let mut classes = classes::classify(snapshot, &free, &topology.queries);
        let quotas = Quotas::new(snapshot, &targets);
        let usable = usable_targets(snapshot, &targets);
        let is_affordable = |offer: &TargetId| quotas.affords(&quotas.initial, *offer);
        let mut builder = LevelBuilder {
            snapshot,
            targets: &targets,
            free: &free,
            topology: &mut topology,
            launchable: targets.set_of(targets.offers_in(&usable).filter(is_affordable)),
            usable,
            trusted: doubts::trusted_targets(snapshot, &targets),
            windows: Windows::among(&targets),
            assumed_launched,
            open_spreads: Vec::new(),
        };
        for class in &mut classes {
            class.levels = builder.levels(class);
        }
        let LevelBuilder { open_spreads, windows, .. } = builder;

        // All counters exist only now that every rule has been built.
        for class in &mut classes {
            class.counters =
                topology.counters_of(&targets, &class.sample.shape, &class.matched_queries);
            for rule in &class.levels[0].rules {
                if let RuleSource::UnboundShare(_) | RuleSource::Guess(_) = rule.source {
                    class.counters.push(rule.counter);
                }
            }
        }
        let bound_pod_counters = bound_pod_counters(&targets, &mut topology);

        let offers_by_pool = offers_by_pool(snapshot, &targets);
        let (partitions, partition_indexes) =
            partition_offers(&targets, &topology, &offers_by_pool);
        let offers_by_weight = offers_by_weight(snapshot, &targets, &offers_by_pool);
        Self {
            snapshot,
            targets,
            free,
            quotas,
            topology,
            classes,
            windows,
            offers_by_weight,
            offers_by_pool,
            offer_lists: OnceCell::new(),
            undominated: RefCell::default(),
            partitions,
            partition_indexes,
            bound_pod_counters,
            open_spreads,
        }
    }

    /// The `launched` offers that give a topology spread a domain that it was not planned with.
    pub fn offers_adding_domains(
        &self,
        launched: impl Iterator<Item = TargetId>,
    ) -> BTreeSet<TargetId> {
        let adds_domain = |offer: TargetId, spread: &OpenSpread| {
            let scope = &self.topology.counters[spread.counter].scope;
            let CounterScope::Domain { column, eligible } = scope else { return false };
            eligible.contains(offer)
                && column.domain(offer).is_some_and(|domain| !spread.domains.contains(&domain))
        };
        let mut offers: BTreeSet<_> = launched.collect();
        offers.retain(|offer| self.open_spreads.iter().any(|spread| adds_domain(*offer, spread)));
        offers
    }

    /// `offers_by_pool` as lists, which are quicker to walk when there are many pools.
    pub fn offer_lists(&self) -> &[Vec<TargetId>] {
        let list = |offers| self.targets.offers_in(offers).collect();
        self.offer_lists.get_or_init(|| self.offers_by_pool.iter().map(list).collect())
    }

    /// Those of the `offers` that no other is as good as, cheapest first.
    pub fn undominated(&self, offers: &TargetSet) -> Rc<[TargetId]> {
        let mut known = self.undominated.borrow_mut();
        known.entry(offers.id()).or_insert_with(|| self.drop_dominated(offers).into()).clone()
    }

    fn drop_dominated(&self, offers: &TargetSet) -> Vec<TargetId> {
        let is_as_good = |one: TargetId, other: TargetId| {
            fits(self.free.at(other), self.free.at(one))
                && self.draw(one).is_none_or(|own| {
                    let others = self.draw(other).filter(|it| it.commitment == own.commitment);
                    others.is_some_and(|others| own.amount <= others.amount)
                })
        };
        let mut frontier: Vec<TargetId> = Vec::new();
        for offer in self.targets.offers_in(offers) {
            let free = self.free.at(offer);
            let holds_daemons = free.iter().all(|amount| *amount >= 0);
            // Offers come cheapest first, so none that is already kept costs more than this one.
            if holds_daemons && !frontier.iter().rev().any(|kept| is_as_good(*kept, offer)) {
                frontier.retain(|kept| {
                    self.price(*kept) < self.price(offer) || !is_as_good(offer, *kept)
                });
                frontier.push(offer);
            }
        }
        frontier
    }

    /// What the search minimizes. It need not be the offer's list price.
    pub fn price(&self, offer: TargetId) -> Price {
        self.targets.offers[offer].price
    }

    pub fn draw(&self, offer: TargetId) -> Option<cover::Draw> {
        self.targets.offers[offer].draw
    }

    pub fn weight(&self, offer: TargetId) -> i32 {
        self.snapshot.pools[self.targets.offers[offer].pool].weight
    }

    pub fn class_of_each_pod(&self) -> Vec<PodClassId> {
        let mut class_of = vec![0; self.snapshot.pods.len()];
        for (id, class) in self.classes.iter().enumerate() {
            for pod in class.pod_indexes() {
                class_of[pod] = id;
            }
        }
        class_of
    }

    pub fn partition_of(&self, offer: TargetId) -> &TargetSet {
        &self.partitions[self.partition_indexes[offer]]
    }

    pub fn min_values(&self, offer: TargetId) -> &'a [(Text, usize)] {
        &self.snapshot.pools[self.targets.offers[offer].pool].min_values
    }

    /// The `allowed` offers whose values of `key` count towards `minValues` for a node of `offer`.
    pub fn min_values_alternatives(
        &self,
        offer: TargetId,
        allowed: &TargetSet,
        key: &str,
    ) -> impl Iterator<Item = TargetId> {
        let pool = self.targets.offers[offer].pool;
        let partition = self.partition_of(offer);
        // A spread pins a node to one zone, but its instance type is still offered in the others.
        let crosses_partitions = [keys::ZONE, keys::CAPACITY_TYPE].contains(&key);
        self.targets.offers_in(allowed).filter(move |other| {
            if crosses_partitions {
                self.targets.offers[*other].pool == pool
            } else {
                partition.contains(*other)
            }
        })
    }

    /// The first `minValues` that a node of `offer` would miss, if its pods ask for `requests` and
    /// confine it to `allowed`.
    pub fn unmet_min_values(
        &self,
        offer: TargetId,
        allowed: &TargetSet,
        requests: &[i64],
    ) -> Option<&'a (Text, usize)> {
        self.min_values(offer).iter().find(|(key, wanted)| {
            let column = self.targets.label_column(key);
            let mut seen = FxHashSet::default();
            let distinct_values = self
                .min_values_alternatives(offer, allowed, key)
                .filter(|other| fits(requests, self.free.at(*other)))
                .filter_map(|other| column.domain(other))
                .filter(|value| seen.insert(*value));
            distinct_values.take(*wanted).count() < *wanted
        })
    }
}

/// A topology without rules yet, which knows the pending pods' selectors, and the anti-affinity and
/// host ports of both pending and bound pods.
fn register_pods<'a>(snapshot: &'a Snapshot, distinct_pods: &[&'a PendingPod]) -> Topology<'a> {
    let mut topology = Topology::new(QueryIndex::new(&snapshot.namespaces));
    for pod in distinct_pods {
        topology.queries.add_all_of(&pod.shape, &pod.identity.namespace);
    }
    let pending = distinct_pods.iter().map(|pod| &*pod.shape);
    let bound =
        snapshot.nodes.iter().flat_map(|node| &node.node_usage.bound_pods).map(|pod| &*pod.shape);
    let mut seen = FxHashSet::default();
    for shape in pending.chain(bound) {
        let excludes_others =
            !shape.anti_affinity.required.is_empty() || !shape.host_ports.is_empty();
        if excludes_others && seen.insert(std::ptr::from_ref(shape)) {
            topology.register_exclusions(shape);
        }
    }
    topology
}

/// The nodes that can take pods, and the offers that have not failed to launch lately.
fn usable_targets(snapshot: &Snapshot, targets: &Targets) -> TargetSet {
    targets.set_where(|target| match targets.node_at(target) {
        Some(node) => {
            !node.is_leaving
                && !node.is_reserved
                && node.node_usage.used.exceeding(&node.allocatable).is_none()
        }
        None => targets.why_unavailable(snapshot, &targets.offers[target]).is_none(),
    })
}

fn bound_pod_counters(targets: &Targets, topology: &mut Topology) -> Vec<(TargetId, CounterId)> {
    if topology.counters.is_empty() {
        return Vec::new();
    }
    let mut cache = FxHashMap::<(*const Shape, *const Identity), Vec<CounterId>>::default();
    let mut all = Vec::new();
    for (target, node) in (targets.offers.len()..).zip(targets.nodes) {
        for pod in &node.node_usage.bound_pods {
            let key = (Arc::as_ptr(&pod.shape), Arc::as_ptr(&pod.identity));
            let counters = cache.entry(key).or_insert_with(|| {
                let matched_queries = topology.queries.matched_by(&pod.identity);
                topology.counters_of(targets, &pod.shape, &matched_queries)
            });
            for &counter in counters.iter() {
                // A terminating pod counts for no affinity or spread, but it still holds its ports.
                if !pod.is_terminating
                    || matches!(topology.counters[counter].pods, CountedPods::UsingHostPort(_))
                {
                    all.push((target, counter));
                }
            }
        }
    }
    all
}

/// Returns the partitions, and the index of each offer's partition.
fn partition_offers(
    targets: &Targets,
    topology: &Topology,
    offers_by_pool: &[TargetSet],
) -> (Vec<TargetSet>, Vec<usize>) {
    let mut by_pool: Vec<_> = offers_by_pool.iter().collect();
    by_pool.sort_by_cached_key(|offers| offers.first());
    let distinct = topology.distinct_scopes();
    let partitions: Vec<_> = by_pool
        .iter()
        .flat_map(|offers| topology.split(targets, offers, distinct.iter().copied()).to_vec())
        .collect();
    let mut indexes = vec![0; targets.offers.len()];
    for (index, partition) in partitions.iter().enumerate() {
        for offer in partition.bits().ones() {
            indexes[offer] = index;
        }
    }
    (partitions, indexes)
}

fn offers_by_pool(snapshot: &Snapshot, targets: &Targets) -> Vec<TargetSet> {
    let mut by_pool = vec![Vec::new(); snapshot.pools.len()];
    for (id, offer) in targets.offers.iter().enumerate() {
        by_pool[offer.pool].push(id);
    }
    by_pool.into_iter().map(|offers| targets.set_of(offers)).collect()
}

fn offers_by_weight(
    snapshot: &Snapshot,
    targets: &Targets,
    by_pool: &[TargetSet],
) -> Vec<TargetSet> {
    let mut by_weight = BTreeMap::<_, Vec<_>>::new();
    for (pool, offers) in snapshot.pools.iter().zip(by_pool) {
        by_weight.entry(pool.weight).or_default().push(offers);
    }
    let union = |sets: Vec<&TargetSet>| targets.set_of(sets.iter().flat_map(|it| it.bits().ones()));
    by_weight.into_values().rev().map(union).collect()
}
