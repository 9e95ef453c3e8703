//! Every node that the pools could launch, cheapest first.

use std::collections::{BTreeMap, BTreeSet};

use karpenter_capi_core::{
    api::catalog::CapacityType,
    catalog::{
        InstanceType, InstanceTypes, Offering, ProspectiveNode, azure::SizeClass,
        kubelet::without_huge_pages,
    },
    model::{
        Text, keys,
        labels::{self, Labels},
        price::Price,
        quantity::Resources,
        requirement::{Requirement, Requirements},
        taint::{self, Taint},
    },
    state::{pools::PoolView, snapshot::Snapshot},
};

const MAX_LABEL_COMBINATIONS: usize = 64;

/// A pool, one of its blueprints, and one choice of the labels that the pool leaves open.
pub struct Variant<'a> {
    pub pool: usize,
    pub menu: &'a InstanceTypes,
    pub labels: Labels,
    pub taints: Vec<Taint>,
}

pub struct Offer<'a> {
    pub pool: usize,
    pub variant: usize,
    /// The same for all offers of one size in one variant.
    pub size: usize,
    pub instance_type: &'a InstanceType,
    pub offering: &'a Offering,
    pub price: Price,
    pub is_price_overlaid: bool,
    /// What overlays add to the size's capacity.
    pub added: Resources,
}

impl Offer<'_> {
    pub fn allocatable(&self) -> std::borrow::Cow<'_, Resources> {
        let mut allocatable = std::borrow::Cow::Borrowed(&self.instance_type.allocatable);
        if !self.added.is_empty() {
            allocatable.to_mut().overlay(&self.added);
            without_huge_pages(allocatable.to_mut(), &self.added);
        }
        allocatable
    }
}

/// What pods ask of node labels, as far as that decides which open labels matter.
#[derive(Default)]
pub struct LabelDemand {
    pub alternatives: BTreeSet<Requirements>,
    pub topology_keys: BTreeSet<Text>,
}

/// `None` leaves the label off.
type Choice = Option<Text>;

impl LabelDemand {
    fn choices(&self, key: &str, allowed: &Requirement) -> Vec<Choice> {
        let asked: Vec<_> =
            self.alternatives.iter().filter_map(|alternative| alternative.get(key)).collect();
        let is_topology = self.topology_keys.contains(key);
        let mut choices = vec![if allowed.admits(None) { None } else { allowed.example() }];
        match allowed.listed() {
            _ if asked.is_empty() && !is_topology => {}
            Some(values) => choices.extend(values.iter().cloned().map(Some)),
            None => {
                for wanted in asked {
                    let mut both = allowed.clone();
                    both.intersect(wanted);
                    let values = both
                        .listed()
                        .cloned()
                        .unwrap_or_else(|| both.example().into_iter().collect());
                    choices.extend(values.into_iter().map(Some));
                }
            }
        }
        let mut seen = BTreeSet::new();
        choices.retain(|choice| {
            allowed.admits(choice.as_deref())
                && choice.as_ref().is_none_or(|value| labels::check_value(value).is_ok())
                && seen.insert(choice.clone())
        });
        choices
    }

    /// Every combination of the open labels' values or, if those are too many, the ones that some pod asks for.
    fn label_sets(&self, open: &[(&Text, &Requirement)]) -> Vec<Labels> {
        let choices: BTreeMap<_, _> =
            open.iter().map(|(key, allowed)| (*key, self.choices(key, allowed))).collect();
        let product = |narrow: &dyn Fn(&Text, &[Choice]) -> Vec<Choice>| {
            choices.iter().fold(vec![Labels::default()], |sets, (key, all)| {
                let narrowed = narrow(key, all);
                let extended = sets.iter().flat_map(|set| {
                    narrowed.iter().map(move |choice| {
                        let mut set = set.clone();
                        choice.iter().for_each(|value| set.set(key, value));
                        set
                    })
                });
                extended.take(MAX_LABEL_COMBINATIONS + 1).collect()
            })
        };
        let all = product(&|_, all| all.to_vec());
        if all.len() <= MAX_LABEL_COMBINATIONS {
            return all;
        }
        let indifferent = Requirements::default();
        let asked = [&indifferent].into_iter().chain(&self.alternatives).flat_map(|alternative| {
            product(&|key, all| {
                let admitted = all.iter().filter(|it| {
                    alternative.get(key).is_none_or(|wanted| wanted.admits(it.as_deref()))
                });
                admitted
                    .take(if self.topology_keys.contains(key) { usize::MAX } else { 1 })
                    .cloned()
                    .collect()
            })
        });
        asked.collect::<BTreeSet<_>>().into_iter().collect()
    }
}

/// Whether the size or the offering decides this label, so that the pool cannot.
pub fn is_decided_by_machine(key: &str, menu: &InstanceTypes) -> bool {
    keys::describes_machine(key) && key != keys::NODE_POOL && key != keys::NODE_CLASS
        || is_decided_by_offering(key, menu)
        || menu.instance_types.iter().any(|size| size.labels.contains(key))
}

fn is_decided_by_offering(key: &str, menu: &InstanceTypes) -> bool {
    menu.instance_types
        .iter()
        .flat_map(|size| &size.offerings)
        .next()
        .is_some_and(|offering| offering.labels.contains(key))
}

/// Burstable, fractional-GPU and confidential sizes are offered only to a pool that asks for them by name.
pub fn is_opted_into(pool: &PoolView, size: &InstanceType) -> bool {
    let Some(class) =
        size.labels.value(keys::SIZE_CLASS).filter(|class| *class != SizeClass::Standard.as_str())
    else {
        return true;
    };
    let names =
        |key| size.labels.value(key).is_some_and(|value| pool.requirements.names(key, value));
    [keys::SIZE_CLASS, keys::INSTANCE_TYPE, keys::SKU_NAME, keys::SKU_SERIES].into_iter().any(names)
        || class == SizeClass::Burstable.as_str() && names(keys::SKU_FAMILY)
}

/// The labels that a pool and a blueprint give every node.
pub fn given_labels(pool: &PoolView, menu: &InstanceTypes) -> Labels {
    let mut given = menu.labels.clone();
    given.overlay(&pool.labels);
    given.retain(|key, _| !is_decided_by_machine(key, menu));
    given
}

fn variants<'a>(snapshot: &'a Snapshot, demand: &LabelDemand) -> Vec<Variant<'a>> {
    let mut variants = Vec::new();
    for (index, pool) in snapshot.pools.iter().enumerate() {
        for menu in &pool.menus {
            let given = given_labels(pool, menu);
            let ours =
                pool.requirements.iter().filter(|(key, _)| !is_decided_by_machine(key, menu));
            let (settled, open): (Vec<_>, Vec<_>) = ours.partition(|(key, _)| given.contains(key));
            if !settled.iter().all(|(key, requirement)| requirement.admits(given.value(key))) {
                continue;
            }
            let mut taints = pool.taints.clone();
            let is_startup = |taint: &Taint| {
                pool.startup_taints.iter().any(|startup| startup.collides_with(taint))
            };
            taint::merge(&mut taints, menu.taints.iter().filter(|taint| !is_startup(taint)));
            for mut labels in demand.label_sets(&open) {
                labels.underlay(&given);
                variants.push(Variant { pool: index, menu, labels, taints: taints.clone() });
            }
        }
    }
    variants
}

pub fn enumerate<'a>(
    snapshot: &'a Snapshot,
    demand: &LabelDemand,
) -> (Vec<Variant<'a>>, Vec<Offer<'a>>) {
    let variants = variants(snapshot, demand);
    let (mut offers, mut size) = (Vec::new(), 0);
    for (index, variant) in variants.iter().enumerate() {
        let pool = &snapshot.pools[variant.pool];
        let on_machine =
            pool.requirements.iter().filter(|(key, _)| is_decided_by_machine(key, variant.menu));
        let (on_offering, on_size): (Vec<_>, Vec<_>) =
            on_machine.partition(|(key, _)| is_decided_by_offering(key, variant.menu));
        let meets = |requirements: &[(&Text, &Requirement)], labels: &Labels| {
            requirements.iter().all(|(key, requirement)| requirement.admits(labels.value(key)))
        };
        for instance_type in variant
            .menu
            .instance_types
            .iter()
            .filter(|it| meets(&on_size, &it.labels) && is_opted_into(pool, it))
        {
            for offering in instance_type
                .offerings
                .iter()
                .filter(|offering| meets(&on_offering, &offering.labels))
            {
                if !snapshot.policy.gates.reserved_capacity
                    && offering.capacity_type == CapacityType::Reserved
                {
                    continue;
                }
                let (change, added) = snapshot.overlays.effect_on(&ProspectiveNode {
                    given: &variant.labels,
                    instance_type,
                    offering,
                });
                let price = change.map_or(offering.price, |change| change.apply(offering.price));
                let (pool, is_price_overlaid) = (variant.pool, change.is_some());
                offers.push(Offer {
                    pool,
                    variant: index,
                    size,
                    instance_type,
                    offering,
                    price,
                    is_price_overlaid,
                    added,
                });
            }
            size += 1;
        }
    }
    // At one price: what is already paid for, then what cannot be taken away, then Linux, then the newest generation.
    let newest = |offer: &Offer| {
        std::cmp::Reverse(
            offer.instance_type.name.rsplit_once("_v").and_then(|(_, n)| n.parse::<u8>().ok()),
        )
    };
    let is_windows = |offer: &Offer| offer.instance_type.labels.value(keys::OS) == Some("windows");
    offers.sort_by_cached_key(|offer| {
        (offer.price, offer.offering.capacity_type, is_windows(offer), newest(offer))
    });
    (variants, offers)
}
