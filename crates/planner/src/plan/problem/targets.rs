//! Numbers everything that a pod could run on, and answers label and taint questions with bit sets.
//!
//! This does the work of kube-scheduler's NodeAffinity and TaintToleration filters, for offers and
//! existing nodes alike. Each answer is computed once and cached.

use std::{
    borrow::Borrow,
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    hash::{Hash, Hasher},
    rc::Rc,
};

use fixedbitset::FixedBitSet;
use indexmap::{IndexMap, IndexSet};
use karpenter_capi_core::{
    catalog::{ProspectiveNode, azure::DiskTier},
    model::{
        Text, keys,
        pod::{NODE_NAME_FIELD, Shape},
        requirement::{Requirement, Requirements},
        taint::{Effect, Taint, Toleration},
    },
    state::{
        snapshot::{NEW_NODE_FIELD, NodeView, Snapshot},
        topology_keys::TopologyKeys,
    },
};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::offers::{NodeTemplate, Offer};

/// An offer, or a node that exists or is in flight. The offers come first, cheapest first, and the
/// nodes follow in the snapshot's order.
pub type TargetId = usize;

/// A set of targets. Sets are interned, so they are cheap to clone, compare and hash.
#[derive(Clone)]
pub struct TargetSet(Rc<InternedSet>);

struct InternedSet {
    id: u32,
    bits: FixedBitSet,
}

impl TargetSet {
    pub fn id(&self) -> u32 {
        self.0.id
    }

    pub fn bits(&self) -> &FixedBitSet {
        &self.0.bits
    }

    #[inline]
    pub fn contains(&self, target: TargetId) -> bool {
        self.0.bits.contains(target)
    }

    pub fn is_empty(&self) -> bool {
        self.0.bits.is_clear()
    }

    /// The lowest target. If the set has any offers, this is the cheapest.
    #[inline]
    pub fn first(&self) -> Option<TargetId> {
        self.0.bits.minimum()
    }
}

impl PartialEq for TargetSet {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for TargetSet {}

impl Hash for TargetSet {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

/// One label's value on every target.
pub struct LabelColumn {
    pub id: usize,
    /// The distinct values. For a topology key, these are its domains.
    pub values: Vec<Text>,
    by_target: Vec<Option<u32>>,
}

impl LabelColumn {
    /// An index into `values`, or `None` if the target lacks the label.
    pub fn domain(&self, target: TargetId) -> Option<usize> {
        self.by_target[target].map(|value| value as usize)
    }
}

/// What to do about `PreferNoSchedule` taints that a pod does not tolerate.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum SoftTaints {
    Avoid,
    Ignore,
}

#[derive(Default)]
struct Caches {
    sets: FxHashSet<ByContent>,
    intersections: FxHashMap<(u32, u32), TargetSet>,
    columns: HashMap<Text, Rc<LabelColumn>>,
    requirements: HashMap<(Text, Requirement), TargetSet>,
    tolerations: HashMap<(Vec<Toleration>, SoftTaints), TargetSet>,
}

impl Caches {
    fn intern(&mut self, bits: FixedBitSet) -> TargetSet {
        if let Some(ByContent(known)) = self.sets.get(&bits) {
            return known.clone();
        }
        let set = TargetSet(Rc::new(InternedSet { id: self.sets.len() as u32, bits }));
        self.sets.insert(ByContent(set.clone()));
        set
    }
}

/// Finds a set by its bits, without a second copy of them. With many pools they are most of a plan's
/// memory.
#[derive(PartialEq, Eq)]
struct ByContent(TargetSet);

impl Borrow<FixedBitSet> for ByContent {
    fn borrow(&self) -> &FixedBitSet {
        self.0.bits()
    }
}

impl Hash for ByContent {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.bits().hash(state);
    }
}

pub struct Targets<'a> {
    pub templates: Vec<NodeTemplate<'a>>,
    pub offers: Vec<Offer<'a>>,
    pub nodes: &'a [NodeView],
    topology_keys: &'a TopologyKeys,
    pub all: TargetSet,
    pub all_offers: TargetSet,
    pub all_nodes: TargetSet,
    by_taints: BTreeMap<Vec<Taint>, FixedBitSet>,
    caches: RefCell<Caches>,
}

/// The name and hostname of a node that has none yet. No pod can have asked for it.
pub const UNNAMED: &str = " ";

/// Like the zone's key, except that the nodes outside all zones are a domain too. No label can have it.
pub const ZONE_OR_NONE: &str = "field:zone-or-none";

impl<'a> Targets<'a> {
    pub fn new(
        templates: Vec<NodeTemplate<'a>>,
        offers: Vec<Offer<'a>>,
        snapshot: &'a Snapshot,
    ) -> Self {
        let nodes = &snapshot.nodes;
        let first_node = offers.len();
        let len = offers.len() + nodes.len();
        let no_targets = || FixedBitSet::with_capacity(len);

        let mut by_template = vec![Vec::new(); templates.len()];
        let mut by_taints = BTreeMap::new();
        for (target, offer) in offers.iter().enumerate() {
            if offer.late_taints().is_empty() {
                by_template[offer.template].push(target);
            } else {
                let taints = [&templates[offer.template].taints, offer.late_taints()].concat();
                by_taints.entry(taints).or_insert_with(no_targets).insert(target);
            }
        }
        for (template, targets) in templates.iter().zip(by_template) {
            by_taints.entry(template.taints.clone()).or_insert_with(no_targets).extend(targets);
        }
        for (target, node) in (first_node..).zip(nodes) {
            // kube-scheduler uses an existing node rather than leave a pod pending for a soft
            // taint.
            let hard = node.taints.iter().filter(|taint| taint.effect != Effect::PreferNoSchedule);
            let taints = hard.map(|taint| Taint { time_added: None, ..taint.clone() }).collect();
            by_taints.entry(taints).or_insert_with(no_targets).insert(target);
        }

        let mut caches = Caches::default();
        let mut set_of_range = |range: std::ops::Range<TargetId>| {
            let mut bits = no_targets();
            bits.insert_range(range);
            caches.intern(bits)
        };
        Self {
            templates,
            offers,
            nodes,
            topology_keys: &snapshot.topology_keys,
            all: set_of_range(0..len),
            all_offers: set_of_range(0..first_node),
            all_nodes: set_of_range(first_node..len),
            by_taints,
            caches: caches.into(),
        }
    }

    pub fn len(&self) -> usize {
        self.offers.len() + self.nodes.len()
    }

    /// Returns `None` if the target is an offer.
    pub fn node_at(&self, target: TargetId) -> Option<&'a NodeView> {
        self.nodes.get(target.checked_sub(self.offers.len())?)
    }

    pub fn prospective_node(&self, offer: TargetId) -> ProspectiveNode<'_> {
        let Offer { template, instance_type, offering, .. } = self.offers[offer];
        ProspectiveNode { given: &self.templates[template].labels, instance_type, offering }
    }

    /// The recent launch failure that makes the offer unavailable, if there is one.
    pub fn why_unavailable(&self, snapshot: &'a Snapshot, offer: &Offer) -> Option<&'a str> {
        snapshot.launch_limits.shortage(
            self.templates[offer.template].offered,
            offer.instance_type,
            offer.offering,
        )
    }

    /// The offers in the set, cheapest first.
    pub fn offers_in<'s>(&self, set: &'s TargetSet) -> impl Iterator<Item = TargetId> + use<'s> {
        let end = self.offers.len();
        set.bits().ones().take_while(move |target| *target < end)
    }

    pub fn set_of(&self, targets: impl IntoIterator<Item = TargetId>) -> TargetSet {
        let mut bits = FixedBitSet::with_capacity(self.len());
        bits.extend(targets);
        self.caches.borrow_mut().intern(bits)
    }

    pub fn set_where(&self, is_member: impl Fn(TargetId) -> bool) -> TargetSet {
        self.set_of((0..self.len()).filter(|target| is_member(*target)))
    }

    pub fn and(&self, a: &TargetSet, b: &TargetSet) -> TargetSet {
        if a == b || *b == self.all {
            return a.clone();
        }
        let mut caches = self.caches.borrow_mut();
        if let Some(cached) = caches.intersections.get(&(a.id(), b.id())) {
            return cached.clone();
        }
        let both = caches.intern(a.bits() & b.bits());
        caches.intersections.insert((a.id(), b.id()), both.clone());
        both
    }

    pub fn or(&self, a: &TargetSet, b: &TargetSet) -> TargetSet {
        if a == b { a.clone() } else { self.caches.borrow_mut().intern(a.bits() | b.bits()) }
    }

    pub fn without(&self, a: &TargetSet, b: &TargetSet) -> TargetSet {
        let mut bits = a.bits().clone();
        bits.difference_with(b.bits());
        self.caches.borrow_mut().intern(bits)
    }

    fn label(&self, target: TargetId, key: &str) -> Option<&str> {
        if key == ZONE_OR_NONE {
            return Some(self.label(target, keys::ZONE).unwrap_or_default());
        }
        match self.node_at(target) {
            Some(node) => self.label_of_node(node, key),
            None => self.label_of_offer(target, key),
        }
    }

    fn label_of_node(&self, node: &'a NodeView, key: &str) -> Option<&str> {
        match key {
            NODE_NAME_FIELD => Some(node.node.as_deref().unwrap_or(UNNAMED)),
            keys::HOSTNAME => {
                Some(node.labels.value(key).or(node.node.as_deref()).unwrap_or(UNNAMED))
            }
            DiskTier::FIELD => node.disk_tier.map(DiskTier::as_str),
            NEW_NODE_FIELD | keys::REGISTERED | keys::INITIALIZED if node.is_new => Some("true"),
            _ if node.is_new => {
                let label = |key: &str| node.labels.value(key);
                label(key).or_else(|| self.topology_keys.value(key, label))
            }
            _ => node.labels.value(key),
        }
    }

    /// The labels that the node will have once it runs pods.
    fn label_of_offer(&self, target: TargetId, key: &str) -> Option<&str> {
        let offer = &self.offers[target];
        match key {
            NODE_NAME_FIELD | keys::HOSTNAME | keys::NODE_CLAIM => Some(UNNAMED),
            NEW_NODE_FIELD | keys::REGISTERED | keys::INITIALIZED => Some("true"),
            DiskTier::FIELD => {
                let lacks_ultra_disks = self.templates[offer.template].offered.lacks_ultra_disks;
                DiskTier::of_vm(&offer.instance_type.labels, lacks_ultra_disks)
                    .map(DiskTier::as_str)
            }
            _ => {
                let node = self.prospective_node(target);
                node.label(key)
                    .or_else(|| offer.expected?.labels.value(key))
                    .or_else(|| self.topology_keys.value(key, |key| node.label(key)))
            }
        }
    }

    pub fn label_column(&self, key: &str) -> Rc<LabelColumn> {
        let key = keys::canonical(key);
        if let Some(cached) = self.caches.borrow().columns.get(key) {
            return cached.clone();
        }
        let mut values = IndexSet::new();
        let by_target = (0..self.len())
            .map(|target| {
                let (index, _) = values.insert_full(self.label(target, key)?);
                Some(index as u32)
            })
            .collect();
        let columns = &mut self.caches.borrow_mut().columns;
        let column = Rc::new(LabelColumn {
            id: columns.len(),
            values: values.into_iter().map(Text::from).collect(),
            by_target,
        });
        columns.insert(key.into(), column.clone());
        column
    }

    /// A topology key under which the set is one domain, and no other target is in any.
    pub fn key_of_set(&self, set: &TargetSet) -> Text {
        let key = Text::from(format!("field:set-{}", set.id()));
        let columns = &mut self.caches.borrow_mut().columns;
        let id = columns.len();
        columns.entry(key.clone()).or_insert_with(|| {
            let by_target = (0..self.len()).map(|target| set.contains(target).then_some(0));
            Rc::new(LabelColumn { id, values: vec![key.clone()], by_target: by_target.collect() })
        });
        key
    }

    /// The targets whose label `key` meets the requirement.
    pub fn meeting(&self, key: &Text, requirement: &Requirement) -> TargetSet {
        let cache_key = (key.clone(), requirement.clone());
        if let Some(cached) = self.caches.borrow().requirements.get(&cache_key) {
            return cached.clone();
        }
        let column = self.label_column(key);
        let admitted: Vec<_> =
            column.values.iter().map(|value| requirement.admits(Some(value))).collect();
        let set = self.set_where(|target| {
            column.domain(target).map_or(requirement.admits(None), |value| admitted[value])
        });
        self.caches.borrow_mut().requirements.insert(cache_key, set.clone());
        set
    }

    pub fn meeting_all(&self, requirements: &Requirements) -> TargetSet {
        let sets = requirements.iter().map(|(key, requirement)| self.meeting(key, requirement));
        sets.fold(self.all.clone(), |all, set| self.and(&all, &set))
    }

    /// The targets that meet one of the terms, or all targets if there are no terms.
    pub fn meeting_any(&self, terms: &[Requirements]) -> TargetSet {
        let sets = terms.iter().map(|term| self.meeting_all(term));
        sets.reduce(|any, set| self.or(&any, &set)).unwrap_or_else(|| self.all.clone())
    }

    /// The targets that meet a pod's node selector and required node affinity.
    pub fn selected_by(&self, shape: &Shape) -> TargetSet {
        self.and(&self.meeting_all(&shape.node_selector), &self.meeting_any(&shape.required_terms))
    }

    /// The targets whose taints let in a pod with these tolerations.
    pub fn tolerated_by(&self, tolerations: &[Toleration], soft: SoftTaints) -> TargetSet {
        let cache_key = (tolerations.to_vec(), soft);
        let mut caches = self.caches.borrow_mut();
        if let Some(cached) = caches.tolerations.get(&cache_key) {
            return cached.clone();
        }
        let lets_in = |taint: &Taint| match soft {
            SoftTaints::Avoid => taint.is_tolerated(tolerations),
            SoftTaints::Ignore => !taint.blocks_scheduling(tolerations),
        };
        let mut bits = FixedBitSet::with_capacity(self.len());
        for (taints, targets) in &self.by_taints {
            if taints.iter().all(lets_in) {
                bits.union_with(targets);
            }
        }
        let set = caches.intern(bits);
        caches.tolerations.insert(cache_key, set.clone());
        set
    }

    /// Splits `set` into the subsets that agree on `key`, in the order of their first targets.
    pub fn split_by<K: Hash + Eq>(
        &self,
        set: &TargetSet,
        key: impl Fn(TargetId) -> K,
    ) -> Vec<TargetSet> {
        let mut subsets = IndexMap::<K, Vec<TargetId>, FxBuildHasher>::default();
        for target in set.bits().ones() {
            subsets.entry(key(target)).or_default().push(target);
        }
        subsets.into_values().map(|targets| self.set_of(targets)).collect()
    }
}
