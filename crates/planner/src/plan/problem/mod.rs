//! A snapshot as integers and bit sets, with pods that behave alike merged into groups.

pub mod offers;
pub mod places;
mod queries;
pub mod rooms;
pub mod stances;
pub mod topology;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use indexmap::IndexMap;
use karpenter_capi_core::{
    model::{
        Text, keys,
        pod::{Identity, Shape},
        price::Price,
        quantity::Amount,
        requirement::Requirements,
    },
    state::snapshot::{Attachment, PendingPod, Snapshot},
};
use rustc_hash::{FxHashMap, FxHashSet};

use self::{
    offers::LabelDemand,
    places::{Mask, Place, Places},
    queries::{Queries, QueryId},
    rooms::{Dimension, Quotas, Rooms, Vector, fits},
    stances::{OpenSpread, Stance, StanceMaker},
    topology::{Counted, Scope, TallyId, Topology},
};

pub type GroupId = usize;

/// A volume that several pods mount, and that a node attaches only once.
pub type SharedVolume<'a> = (usize, &'a Attachment);

pub struct Group<'a> {
    /// Indexes into the snapshot's pods.
    pub pods: Vec<u32>,
    pub sample: &'a PendingPod,
    pub demand: Vector,
    pub shared_volumes: Vec<SharedVolume<'a>>,
    pub stances: Vec<Stance<'a>>,
    pub marks: Vec<TallyId>,
    matched: Vec<QueryId>,
}

impl<'a> Group<'a> {
    pub fn priority(&self) -> i32 {
        self.sample.shape.priority
    }

    /// The stance with no preference left.
    pub fn loosest(&self) -> usize {
        self.stances.len() - 1
    }
}

pub struct Problem<'a> {
    pub snapshot: &'a Snapshot,
    pub places: Places<'a>,
    pub rooms: Rooms<'a>,
    pub quotas: Quotas,
    pub topology: Topology<'a>,
    pub groups: Vec<Group<'a>>,
    /// Offers by their pool's weight, heaviest first.
    pub tiers: Vec<Mask>,
    /// Sets of one pool's offers that no rule can tell apart, so that a planned node may change within one.
    pub sites: Vec<Mask>,
    site_of: Vec<usize>,
    /// For each bound pod that some rule counts: its node's place, and a tally that it adds to. In order of place.
    pub resident_marks: Vec<(Place, TallyId)>,
    open_spreads: Vec<OpenSpread>,
}

/// Runs of pods with one shape and identity, as replicas in name order are.
fn runs(pods: &[PendingPod]) -> impl Iterator<Item = &[PendingPod]> {
    pods.chunk_by(|a, b| {
        Arc::ptr_eq(&a.shape, &b.shape)
            && Arc::ptr_eq(&a.identity, &b.identity)
            && a.volumes == b.volumes
    })
}

fn label_demand<'a>(shapes: impl Iterator<Item = &'a Shape>, pods: &[PendingPod]) -> LabelDemand {
    let mut demand = LabelDemand::default();
    for shape in shapes {
        for alternative in shape.alternatives() {
            demand
                .alternatives
                .extend(shape.preferred_terms.iter().map(|term| alternative.and(term)));
            demand.alternatives.insert(alternative);
        }
        let terms = [&shape.affinity, &shape.anti_affinity]
            .into_iter()
            .flat_map(|it| it.required.iter().chain(&it.preferred));
        demand.topology_keys.extend(
            terms
                .map(|term| &term.key)
                .chain(shape.spreads.iter().map(|spread| &spread.key))
                .cloned(),
        );
    }
    demand.alternatives.extend(
        pods.iter()
            .flat_map(|pod| &pod.volumes)
            .flat_map(|it| it.placement.iter().flatten().cloned()),
    );
    demand
}

fn attachments(pod: &PendingPod) -> &[Attachment] {
    pod.volumes.as_ref().map_or(&[], |volumes| &volumes.attachments)
}

fn group<'a>(snapshot: &'a Snapshot, rooms: &Rooms, queries: &Queries) -> Vec<Group<'a>> {
    let mut mounts = HashMap::<&Attachment, usize>::new();
    snapshot
        .pods
        .iter()
        .flat_map(attachments)
        .for_each(|volume| *mounts.entry(volume).or_default() += 1);
    let staying = snapshot
        .nodes
        .iter()
        .enumerate()
        .filter(|(at, it)| !it.is_leaving && !snapshot.movable.contains_key(at));
    for volume in staying.flat_map(|(_, node)| &node.attachments) {
        mounts.entry(volume).and_modify(|count| *count += 1);
    }
    type Key<'a> = (
        *const Shape,
        &'a Text,
        Vec<QueryId>,
        &'a [Vec<Requirements>],
        Vector,
        Vec<SharedVolume<'a>>,
    );
    let (mut groups, mut next) = (IndexMap::<Key, Group>::new(), 0);
    for run in runs(&snapshot.pods) {
        let sample = &run[0];
        let (mut demand, mut shared_volumes) = (rooms.vector(&sample.shape.requests), Vec::new());
        for volume in attachments(sample) {
            match rooms.dimensions.get_index_of(&Dimension::Volumes(volume.driver.clone())) {
                Some(dimension) if mounts.get(volume) > Some(&1) => {
                    shared_volumes.push((dimension, volume))
                }
                Some(dimension) => demand[dimension] += Amount::units(1).0,
                None => {}
            }
        }
        let placement = sample.volumes.as_ref().map_or(&[][..], |volumes| &volumes.placement);
        let matched = queries.matched_by(&sample.identity);
        let key = (
            Arc::as_ptr(&sample.shape),
            &sample.identity.namespace,
            matched,
            placement,
            demand,
            shared_volumes,
        );
        let group =
            groups.entry(key).or_insert_with_key(|(_, _, matched, _, demand, shared)| Group {
                pods: Vec::new(),
                sample,
                demand: demand.clone(),
                shared_volumes: shared.clone(),
                stances: Vec::new(),
                marks: Vec::new(),
                matched: matched.clone(),
            });
        group.pods.extend(next..next + run.len() as u32);
        next += run.len() as u32;
    }
    groups.into_values().collect()
}

fn resident_marks(places: &Places, topology: &mut Topology) -> Vec<(Place, TallyId)> {
    let mut known = FxHashMap::<(*const Shape, *const Identity), Vec<TallyId>>::default();
    let mut all = Vec::new();
    for (place, node) in (places.offers.len()..).zip(places.nodes) {
        for resident in &node.node_usage.bound_pods {
            let marks = known
                .entry((Arc::as_ptr(&resident.shape), Arc::as_ptr(&resident.identity)))
                .or_insert_with(|| {
                    let matched = topology.queries.matched_by(&resident.identity);
                    topology.marks(places, &resident.shape, &matched)
                });
            // A pod on its way out repels and attracts nothing, but it still holds its ports.
            let counts = |tally: &&TallyId| {
                !resident.is_terminating
                    || matches!(topology.tallies[**tally].counted, Counted::Listening(_))
            };
            all.extend(marks.iter().filter(counts).map(|tally| (place, *tally)));
        }
    }
    all
}

impl<'a> Problem<'a> {
    /// `assumed` are offers that spreads must count as nodes.
    pub fn compile(snapshot: &'a Snapshot, assumed: &[Place]) -> Self {
        let mut seen = FxHashSet::default();
        let distinct: Vec<_> = runs(&snapshot.pods)
            .map(|run| &run[0])
            .filter(|pod| seen.insert((Arc::as_ptr(&pod.shape), &pod.identity.namespace)))
            .collect();
        let shapes = || distinct.iter().map(|pod| &*pod.shape);

        // A label's value also decides which DaemonSets take room on a node.
        let with_daemons = shapes().chain(snapshot.daemons.iter().map(|daemon| &*daemon.shape));
        let (variants, offers) =
            offers::enumerate(snapshot, &label_demand(with_daemons, &snapshot.pods));
        let places = Places::new(variants, offers, &snapshot.nodes);
        let requested = shapes().flat_map(|shape| shape.requests.keys()).collect();
        let drivers =
            snapshot.pods.iter().flat_map(attachments).map(|volume| &volume.driver).collect();
        let rooms = Rooms::new(snapshot, &places, requested, drivers);

        let mut topology = Topology::new(Queries::new(&snapshot.namespaces));
        distinct
            .iter()
            .for_each(|pod| topology.queries.add_all_of(&pod.shape, &pod.identity.namespace));
        let mut seen = FxHashSet::default();
        let bound = snapshot
            .nodes
            .iter()
            .flat_map(|node| &node.node_usage.bound_pods)
            .map(|resident| &*resident.shape);
        let defended = |shape: &&Shape| {
            !shape.anti_affinity.required.is_empty() || !shape.host_ports.is_empty()
        };
        for shape in shapes()
            .chain(bound)
            .filter(defended)
            .filter(|shape| seen.insert(std::ptr::from_ref(*shape)))
        {
            topology.note_defences(shape);
        }

        let mut groups = group(snapshot, &rooms, &topology.queries);
        let usable =
            places.mask_where(|place| match (places.node_at(place), places.offers.get(place)) {
                (Some(node), _) => {
                    !node.is_leaving
                        && !node.is_reserved
                        && node.node_usage.used.exceeding(&node.allocatable).is_none()
                }
                (None, offer) => offer.is_some_and(|it| places.shortage(snapshot, it).is_none()),
            });
        let open_spreads = Vec::new();
        let mut maker = StanceMaker {
            snapshot,
            places: &places,
            rooms: &rooms,
            topology: &mut topology,
            usable,
            assumed,
            open_spreads,
        };
        groups
            .iter_mut()
            .for_each(|group| group.stances = maker.stances(group.sample, &group.matched));
        let open_spreads = maker.open_spreads;
        groups.iter_mut().for_each(|group| {
            group.marks = topology.marks(&places, &group.sample.shape, &group.matched)
        });
        let resident_marks = if topology.tallies.is_empty() {
            Vec::new()
        } else {
            resident_marks(&places, &mut topology)
        };

        let by_pool = places.partition(&places.all_offers, |offer| places.offers[offer].pool);
        let sites: Vec<_> = by_pool
            .iter()
            .flat_map(|pool| topology.split(&places, pool, 0..topology.tallies.len()))
            .collect();
        let mut site_of = vec![0; places.offers.len()];
        sites
            .iter()
            .enumerate()
            .for_each(|(site, mask)| mask.bits().ones().for_each(|offer| site_of[offer] = site));
        let mut tiers = BTreeMap::<_, Vec<_>>::new();
        places
            .offers
            .iter()
            .enumerate()
            .for_each(|(at, it)| tiers.entry(snapshot.pools[it.pool].weight).or_default().push(at));
        let tiers = tiers.into_values().rev().map(|offers| places.mask_of(offers)).collect();
        let quotas = Quotas::new(snapshot, &places);
        Self {
            snapshot,
            places,
            rooms,
            quotas,
            topology,
            groups,
            tiers,
            sites,
            site_of,
            resident_marks,
            open_spreads,
        }
    }

    /// Those of the `launched` offers that give some spread a domain that it was not planned with.
    pub fn offers_adding_domains(&self, launched: impl Iterator<Item = Place>) -> BTreeSet<Place> {
        let adds = |offer: &Place, spread: &OpenSpread| match &self.topology.tallies[spread.tally]
            .scope
        {
            Scope::Domain { column, eligible } => {
                eligible.contains(*offer)
                    && column.domain(*offer).is_some_and(|domain| !spread.domains.contains(&domain))
            }
            Scope::Host => false,
        };
        let launched: BTreeSet<_> = launched.collect();
        launched
            .into_iter()
            .filter(|offer| self.open_spreads.iter().any(|spread| adds(offer, spread)))
            .collect()
    }

    /// Each pool's offers.
    pub fn pool_masks(&self) -> Vec<Mask> {
        let offers = &self.places.offers;
        let of_pool = |pool: usize| {
            self.places.mask_of((0..offers.len()).filter(|offer| offers[*offer].pool == pool))
        };
        (0..self.snapshot.pools.len()).map(of_pool).collect()
    }

    pub fn price(&self, offer: Place) -> Price {
        self.places.offers[offer].price
    }

    pub fn weight(&self, offer: Place) -> i32 {
        self.snapshot.pools[self.places.offers[offer].pool].weight
    }

    pub fn site(&self, offer: Place) -> &Mask {
        &self.sites[self.site_of[offer]]
    }

    pub fn min_values(&self, offer: Place) -> &'a [(Text, usize)] {
        &self.snapshot.pools[self.places.offers[offer].pool].min_values
    }

    /// The offers within `mask` whose values of `key` count towards the `minValues` of a node that is `offer`.
    pub fn alternatives(
        &self,
        offer: Place,
        mask: &Mask,
        key: &str,
    ) -> impl Iterator<Item = Place> {
        let (pool, site) = (self.places.offers[offer].pool, self.site(offer));
        // A node is pinned to one zone for the sake of a spread, but its size is still on offer in the others.
        let crosses_sites = [keys::ZONE, keys::CAPACITY_TYPE].contains(&key);
        let offers = self.places.offers_in(mask);
        offers.filter(move |other| {
            if crosses_sites {
                self.places.offers[*other].pool == pool
            } else {
                site.contains(*other)
            }
        })
    }

    /// The first `minValues` that a node would miss, holding `load` and confined to `mask`.
    pub fn missed_minimum(
        &self,
        offer: Place,
        mask: &Mask,
        load: &[i64],
    ) -> Option<&'a (Text, usize)> {
        self.min_values(offer).iter().find(|(key, wanted)| {
            let (column, mut values) = (self.places.column(key), FxHashSet::default());
            let fitting = self
                .alternatives(offer, mask, key)
                .filter(|other| fits(load, self.rooms.at(*other)));
            fitting
                .filter_map(|other| column.domain(other))
                .filter(|value| values.insert(*value))
                .take(*wanted)
                .count()
                < *wanted
        })
    }
}
