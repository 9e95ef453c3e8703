//! Offers and existing nodes under one numbering, and sets of them.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    hash::{Hash, Hasher},
    rc::Rc,
};

use fixedbitset::FixedBitSet;
use karpenter_capi_core::{
    catalog::ProspectiveNode,
    model::{
        Text, keys,
        pod::{NODE_NAME_FIELD, Shape},
        requirement::{Requirement, Requirements},
        taint::{Effect, Taint, Toleration},
    },
    state::snapshot::{NodeView, Snapshot},
};
use rustc_hash::FxHashMap;

use super::offers::{Offer, Variant};

/// An offer or, numbered after the offers, a node that exists or is on its way.
pub type Place = usize;

/// A set of places. Equal sets share one allocation and one id.
#[derive(Clone)]
pub struct Mask(Rc<(u32, FixedBitSet)>);

impl Mask {
    pub fn id(&self) -> u32 {
        self.0.0
    }

    pub fn bits(&self) -> &FixedBitSet {
        &self.0.1
    }

    pub fn contains(&self, place: Place) -> bool {
        self.0.1.contains(place)
    }

    pub fn is_empty(&self) -> bool {
        self.0.1.is_clear()
    }
}

impl PartialEq for Mask {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Mask {}

impl Hash for Mask {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

/// One label's value at every place.
pub struct Column {
    pub id: usize,
    pub values: Vec<Text>,
    of_place: Vec<Option<u32>>,
}

impl Column {
    /// An index into `values`, or `None` where the label is absent.
    pub fn domain(&self, place: Place) -> Option<usize> {
        self.of_place[place].map(|value| value as usize)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum SoftTaints {
    Avoid,
    Ignore,
}

#[derive(Default)]
struct Caches {
    masks: FxHashMap<FixedBitSet, Mask>,
    intersections: FxHashMap<(u32, u32), Mask>,
    columns: HashMap<Text, Rc<Column>>,
    requirements: HashMap<(Text, Requirement), Mask>,
    tolerations: HashMap<(Vec<Toleration>, SoftTaints), Mask>,
}

pub struct Places<'a> {
    pub variants: Vec<Variant<'a>>,
    pub offers: Vec<Offer<'a>>,
    pub nodes: &'a [NodeView],
    pub everywhere: Mask,
    pub all_offers: Mask,
    pub all_nodes: Mask,
    by_taints: BTreeMap<Vec<Taint>, FixedBitSet>,
    caches: RefCell<Caches>,
}

/// Stands for a name that no pod can have asked for.
const UNNAMED: &str = " ";

impl<'a> Places<'a> {
    pub fn new(variants: Vec<Variant<'a>>, offers: Vec<Offer<'a>>, nodes: &'a [NodeView]) -> Self {
        let (first_node, len) = (offers.len(), offers.len() + nodes.len());
        let mut by_taints = BTreeMap::new();
        let mut file = |taints: Vec<Taint>, places: &mut dyn Iterator<Item = Place>| {
            by_taints
                .entry(taints)
                .or_insert_with(|| FixedBitSet::with_capacity(len))
                .extend(places);
        };
        let mut by_variant = vec![Vec::new(); variants.len()];
        offers.iter().enumerate().for_each(|(place, offer)| by_variant[offer.variant].push(place));
        for (variant, places) in variants.iter().zip(by_variant) {
            file(variant.taints.clone(), &mut places.into_iter());
        }
        for (place, node) in (first_node..).zip(nodes) {
            // The scheduler uses a node that exists rather than leave a pod pending for a soft taint.
            let hard = node.taints.iter().filter(|taint| taint.effect != Effect::PreferNoSchedule);
            file(
                hard.map(|taint| Taint { time_added: None, ..taint.clone() }).collect(),
                &mut [place].into_iter(),
            );
        }
        let mut caches = Caches::default();
        let [everywhere, all_offers, all_nodes] =
            [0..len, 0..first_node, first_node..len].map(|range| {
                let mut bits = FixedBitSet::with_capacity(len);
                bits.insert_range(range);
                caches.intern(bits)
            });
        Self {
            variants,
            offers,
            nodes,
            everywhere,
            all_offers,
            all_nodes,
            by_taints,
            caches: caches.into(),
        }
    }

    pub fn len(&self) -> usize {
        self.offers.len() + self.nodes.len()
    }

    pub fn node_at(&self, place: Place) -> Option<&'a NodeView> {
        self.nodes.get(place.checked_sub(self.offers.len())?)
    }

    pub fn prospect(&self, offer: Place) -> ProspectiveNode<'_> {
        let Offer { variant, instance_type, offering, .. } = self.offers[offer];
        ProspectiveNode { given: &self.variants[variant].labels, instance_type, offering }
    }

    pub fn shortage(&self, snapshot: &'a Snapshot, offer: &Offer) -> Option<&'a str> {
        snapshot.launch_limits.shortage(
            self.variants[offer.variant].menu,
            offer.instance_type,
            offer.offering,
        )
    }

    /// Cheapest first.
    pub fn offers_in<'m>(&self, mask: &'m Mask) -> impl Iterator<Item = Place> + Clone + use<'m> {
        let (count, bits) = (self.offers.len(), mask.bits());
        (0..count).filter(move |place| bits.contains(*place))
    }

    pub fn mask_of(&self, places: impl IntoIterator<Item = Place>) -> Mask {
        let mut bits = FixedBitSet::with_capacity(self.len());
        bits.extend(places);
        self.caches.borrow_mut().intern(bits)
    }

    pub fn mask_where(&self, holds: impl Fn(Place) -> bool) -> Mask {
        self.mask_of((0..self.len()).filter(|place| holds(*place)))
    }

    pub fn and(&self, a: &Mask, b: &Mask) -> Mask {
        if a == b || *b == self.everywhere {
            return a.clone();
        }
        let mut caches = self.caches.borrow_mut();
        if let Some(known) = caches.intersections.get(&(a.id(), b.id())) {
            return known.clone();
        }
        let both = caches.intern(a.bits() & b.bits());
        caches.intersections.insert((a.id(), b.id()), both.clone());
        both
    }

    pub fn or(&self, a: &Mask, b: &Mask) -> Mask {
        if a == b { a.clone() } else { self.caches.borrow_mut().intern(a.bits() | b.bits()) }
    }

    pub fn without(&self, a: &Mask, b: &Mask) -> Mask {
        let mut bits = a.bits().clone();
        bits.difference_with(b.bits());
        self.caches.borrow_mut().intern(bits)
    }

    fn label(&self, place: Place, key: &str) -> Option<&str> {
        match self.node_at(place) {
            Some(node) if key == NODE_NAME_FIELD => Some(node.node.as_deref().unwrap_or(UNNAMED)),
            Some(node) if key == keys::HOSTNAME => {
                Some(node.labels.value(key).or(node.node.as_deref()).unwrap_or(UNNAMED))
            }
            Some(node) => node.labels.value(key),
            None if key == keys::HOSTNAME || key == NODE_NAME_FIELD => Some(UNNAMED),
            None => self.prospect(place).label(key),
        }
    }

    pub fn column(&self, key: &str) -> Rc<Column> {
        let key = keys::canonical(key);
        if let Some(known) = self.caches.borrow().columns.get(key) {
            return known.clone();
        }
        let mut numbers = indexmap::IndexSet::new();
        let of_place = (0..self.len())
            .map(|place| Some(numbers.insert_full(self.label(place, key)?).0 as u32))
            .collect();
        let columns = &mut self.caches.borrow_mut().columns;
        let column = Rc::new(Column {
            id: columns.len(),
            values: numbers.into_iter().map(Text::from).collect(),
            of_place,
        });
        columns.insert(key.into(), column.clone());
        column
    }

    pub fn meeting(&self, key: &Text, requirement: &Requirement) -> Mask {
        let cache_key = (key.clone(), requirement.clone());
        if let Some(known) = self.caches.borrow().requirements.get(&cache_key) {
            return known.clone();
        }
        let column = self.column(key);
        let admitted: Vec<_> =
            column.values.iter().map(|value| requirement.admits(Some(value))).collect();
        let mask = self.mask_where(|place| {
            column.domain(place).map_or(requirement.admits(None), |value| admitted[value])
        });
        self.caches.borrow_mut().requirements.insert(cache_key, mask.clone());
        mask
    }

    pub fn meeting_all(&self, requirements: &Requirements) -> Mask {
        let masks = requirements.iter().map(|(key, requirement)| self.meeting(key, requirement));
        masks.fold(self.everywhere.clone(), |all, mask| self.and(&all, &mask))
    }

    /// Without alternatives, that is everywhere.
    pub fn meeting_any(&self, alternatives: &[Requirements]) -> Mask {
        let masks = alternatives.iter().map(|alternative| self.meeting_all(alternative));
        masks.reduce(|any, mask| self.or(&any, &mask)).unwrap_or_else(|| self.everywhere.clone())
    }

    /// Where a pod's node selector and required affinity let it go.
    pub fn selected_by(&self, shape: &Shape) -> Mask {
        self.and(&self.meeting_all(&shape.node_selector), &self.meeting_any(&shape.required_terms))
    }

    pub fn tolerating(&self, tolerations: &[Toleration], soft: SoftTaints) -> Mask {
        let cache_key = (tolerations.to_vec(), soft);
        let mut caches = self.caches.borrow_mut();
        if let Some(known) = caches.tolerations.get(&cache_key) {
            return known.clone();
        }
        let passes = |taint: &Taint| match soft {
            SoftTaints::Avoid => taint.is_tolerated(tolerations),
            SoftTaints::Ignore => !taint.keeps_out(tolerations),
        };
        let mut bits = FixedBitSet::with_capacity(self.len());
        self.by_taints
            .iter()
            .filter(|(taints, _)| taints.iter().all(passes))
            .for_each(|(_, places)| bits.union_with(places));
        let mask = caches.intern(bits);
        caches.tolerations.insert(cache_key, mask.clone());
        mask
    }

    /// Splits `mask` into the sets of places that agree on `signature`, in order of their first place.
    pub fn partition<S: Hash + Eq>(
        &self,
        mask: &Mask,
        signature: impl Fn(Place) -> S,
    ) -> Vec<Mask> {
        let mut parts = indexmap::IndexMap::<S, Vec<Place>, rustc_hash::FxBuildHasher>::default();
        mask.bits().ones().for_each(|place| parts.entry(signature(place)).or_default().push(place));
        parts.into_values().map(|places| self.mask_of(places)).collect()
    }
}

impl Caches {
    fn intern(&mut self, bits: FixedBitSet) -> Mask {
        let id = self.masks.len() as u32;
        self.masks.entry(bits).or_insert_with_key(|bits| Mask(Rc::new((id, bits.clone())))).clone()
    }
}
