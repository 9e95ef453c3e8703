//! Lists every node that the NodePools could launch, cheapest first.
//!
//! An [`Offer`] is one offering (an instance type in a zone, with a capacity type) under one
//! [`NodeTemplate`]. Its labels, taints and price are all settled, so a pod's constraints can be
//! checked against it just as against an existing node.

use std::{borrow::Cow, cmp::Reverse};

use karpenter_capi_core::{
    api::catalog::CapacityType,
    catalog::{
        InstanceType, InstanceTypes, Offering, ProspectiveNode, azure::SizeClass,
        kubelet::subtract_huge_pages,
    },
    model::{
        Text, keys,
        labels::Labels,
        price::Price,
        quantity::{Amount, CPU, Resources},
        requirement::Requirement,
        taint::{self, Taint},
    },
    state::{
        expectations::{Expectations, Expected},
        pools::PoolView,
        snapshot::Snapshot,
    },
};

use super::{
    cover::{Costs, Draw},
    open_labels::LabelDemand,
};

/// A pool, one of its blueprints, and one choice of values for the labels that the pool leaves
/// open.
pub struct NodeTemplate<'a> {
    /// An index into the snapshot's pools.
    pub pool: usize,
    /// What the blueprint can launch.
    pub offered: &'a InstanceTypes,
    expectations: Option<&'a Expectations>,
    pub labels: Labels,
    pub taints: Vec<Taint>,
}

#[derive(Clone)]
pub struct Offer<'a> {
    /// An index into the snapshot's pools.
    pub pool: usize,
    /// An index into the templates.
    pub template: usize,
    /// This is the same for all offers of one instance type under one template.
    pub instance_type_id: usize,
    pub instance_type: &'a InstanceType,
    pub is_windows_size: bool,
    generation: Option<u8>,
    pub offering: &'a Offering,
    /// The whole price, after NodeOverlays.
    pub list_price: Price,
    /// What it costs the planner.
    pub price: Price,
    pub draw: Option<Draw>,
    pub is_price_overlaid: bool,
    /// What NodeOverlays add to the instance type's capacity.
    pub overlay_capacity: Resources,
    /// How earlier nodes like it have differed from the catalog and the templates.
    pub expected: Option<&'a Expected>,
    static_pods: &'a Resources,
}

impl Offer<'_> {
    pub fn allocatable(&self) -> Cow<'_, Resources> {
        let mut allocatable = Cow::Borrowed(&self.instance_type.allocatable);
        if !self.overlay_capacity.is_empty() {
            allocatable.to_mut().overlay(&self.overlay_capacity);
            subtract_huge_pages(allocatable.to_mut(), &self.overlay_capacity);
        }
        if let Some(expected) = self.expected.filter(|it| !it.resources.is_empty()) {
            allocatable.to_mut().overlay(&expected.resources);
        }
        allocatable
    }

    /// What the node's static pods request together.
    pub fn static_pods(&self) -> &Resources {
        self.expected.and_then(|it| it.static_pods.as_ref()).unwrap_or(self.static_pods)
    }

    /// What the node counts against a pool's limit on `resource`.
    pub fn capacity(&self, resource: &str) -> Amount {
        let reported = self.expected.and_then(|it| it.resources.get(resource));
        let corrected = reported.or(self.overlay_capacity.get(resource)).copied();
        corrected.unwrap_or_else(|| self.instance_type.capacity.amount(resource))
    }

    pub fn volume_limit(&self, driver: &str) -> Option<Amount> {
        let reported = self.expected.and_then(|it| it.volume_limits.get(driver));
        reported.or(self.instance_type.volume_limits.get(driver)).copied()
    }

    /// The taints that agents are expected to add to the template's.
    pub fn late_taints(&self) -> &[Taint] {
        self.expected.map_or(&[], |it| &it.taints)
    }

    #[inline]
    pub fn is_spot(&self) -> bool {
        self.offering.capacity_type == CapacityType::Spot
    }
}

/// Whether the instance type or the offering decides this label, so that the pool cannot.
pub fn is_decided_by_machine(key: &str, offered: &InstanceTypes) -> bool {
    (keys::describes_machine(key) && key != keys::NODE_POOL && key != keys::NODE_CLASS)
        || is_decided_by_offering(key, offered)
        || offered.instance_types.iter().any(|instance_type| instance_type.labels.contains(key))
}

fn is_decided_by_offering(key: &str, offered: &InstanceTypes) -> bool {
    let mut offerings =
        offered.instance_types.iter().flat_map(|instance_type| &instance_type.offerings);
    offerings.next().is_some_and(|offering| offering.labels.contains(key))
}

/// Burstable, fractional-GPU and confidential instance types are offered only to a pool that asks
/// for them by name.
pub fn is_opted_into(pool: &PoolView, instance_type: &InstanceType) -> bool {
    let labels = &instance_type.labels;
    let Some(size_class) = labels.value(keys::SIZE_CLASS) else { return true };
    if size_class == SizeClass::Standard.as_str() {
        return true;
    }
    let is_named_by =
        |key| labels.value(key).is_some_and(|value| pool.requirements.names(key, value));
    let naming_keys = [keys::SIZE_CLASS, keys::INSTANCE_TYPE, keys::SKU_NAME, keys::SKU_SERIES];
    naming_keys.into_iter().any(is_named_by)
        || (size_class == SizeClass::Burstable.as_str() && is_named_by(keys::SKU_FAMILY))
}

/// The labels that a pool and a blueprint give every node.
pub fn given_labels(pool: &PoolView, offered: &InstanceTypes) -> Labels {
    let mut given = offered.labels.clone();
    given.overlay(&pool.labels);
    given.retain(|key, _| !is_decided_by_machine(key, offered));
    given
}

fn meets(requirements: &[(&Text, &Requirement)], labels: &Labels) -> bool {
    requirements.iter().all(|(key, requirement)| requirement.admits(labels.value(key)))
}

fn templates<'a>(snapshot: &'a Snapshot, demand: &LabelDemand) -> Vec<NodeTemplate<'a>> {
    let mut templates = Vec::new();
    for (index, pool) in snapshot.pools.iter().enumerate() {
        for (position, offered) in pool.instance_type_sets.iter().enumerate() {
            let expectations = pool.expectations.get(position);
            let given = given_labels(pool, offered);
            let (on_given, open): (Vec<_>, Vec<_>) = pool
                .requirements
                .iter()
                .filter(|(key, _)| !is_decided_by_machine(key, offered))
                .partition(|(key, _)| given.contains(key));
            if !meets(&on_given, &given) {
                continue;
            }
            let mut taints = pool.taints.clone();
            let is_startup = |taint: &Taint| {
                pool.startup_taints.iter().any(|startup| startup.collides_with(taint))
            };
            taint::merge(&mut taints, offered.taints.iter().filter(|taint| !is_startup(taint)));
            for mut labels in demand.label_sets(&open) {
                labels.underlay(&given);
                let taints = taints.clone();
                templates.push(NodeTemplate { pool: index, offered, expectations, labels, taints });
            }
        }
    }
    templates
}

/// Which instance types become offers.
#[derive(Clone, Copy, PartialEq)]
pub enum Sizes {
    All,
    /// Those that exceed their pool's whole CPU limit are left out. No plan can use them, but the
    /// reason for an unplaced pod or an empty pool may need them.
    WithinLimits,
}

impl Sizes {
    /// Leaving sizes out risks a second search, which is worth it only where they are many.
    pub fn to_try_first(snapshot: &Snapshot) -> Self {
        let mut all = 0;
        let mut over_limit = 0;
        for pool in &snapshot.pools {
            for size in pool.instance_type_sets.iter().flat_map(|it| it.instance_types.iter()) {
                all += 1;
                over_limit += usize::from(exceeds_limit(pool, size));
            }
        }
        if over_limit * 4 > all { Self::WithinLimits } else { Self::All }
    }
}

fn exceeds_limit(pool: &PoolView, instance_type: &InstanceType) -> bool {
    pool.limits.get(CPU).is_some_and(|limit| instance_type.capacity.amount(CPU) > *limit)
}

pub fn enumerate<'a>(
    snapshot: &'a Snapshot,
    demand: &LabelDemand,
    sizes: Sizes,
) -> (Vec<NodeTemplate<'a>>, Vec<Offer<'a>>) {
    let templates = templates(snapshot, demand);
    let costs = Costs::of(snapshot);
    let mut offers = Vec::new();
    let mut instance_type_id = 0;
    for (index, template) in templates.iter().enumerate() {
        let pool = &snapshot.pools[template.pool];
        let (on_offering, on_instance_type): (Vec<_>, Vec<_>) = pool
            .requirements
            .iter()
            .filter(|(key, _)| is_decided_by_machine(key, template.offered))
            .partition(|(key, _)| is_decided_by_offering(key, template.offered));
        for instance_type in template.offered.instance_types.iter() {
            if (sizes == Sizes::WithinLimits && exceeds_limit(pool, instance_type))
                || !meets(&on_instance_type, &instance_type.labels)
                || !is_opted_into(pool, instance_type)
            {
                continue;
            }
            let expected =
                template.expectations.and_then(|it| it.of(instance_type)).map(|it| &**it);
            let is_windows_size = instance_type.labels.is_windows();
            let generation = generation(instance_type);
            for offering in instance_type.offerings.iter() {
                let is_gated_off = !snapshot.policy.gates.reserved_capacity
                    && offering.capacity_type == CapacityType::Reserved;
                if is_gated_off || !meets(&on_offering, &offering.labels) {
                    continue;
                }
                let node = ProspectiveNode { given: &template.labels, instance_type, offering };
                let (change, overlay_capacity) = snapshot.overlays.effect_on(&node);
                let list_price = change.map_or(offering.price(), |it| it.apply(offering.price()));
                let offer = Offer {
                    pool: template.pool,
                    template: index,
                    instance_type_id,
                    instance_type,
                    is_windows_size,
                    generation,
                    offering,
                    list_price,
                    price: costs.uncovered(instance_type, offering, list_price)
                        + costs.size_charge(instance_type, list_price),
                    draw: None,
                    is_price_overlaid: change.is_some(),
                    overlay_capacity,
                    expected,
                    static_pods: &template.offered.static_pods,
                };
                for (draw, price) in costs.covered(instance_type, offering, list_price) {
                    offers.push(Offer { price, draw: Some(draw), ..offer.clone() });
                }
                offers.push(offer);
            }
            instance_type_id += 1;
        }
    }
    // At equal prices, reserved capacity wins because it is paid for, and on-demand beats spot
    // because it cannot be taken away. After that Linux wins, and then the newest generation.
    offers.sort_by_cached_key(|it| {
        (it.price, it.offering.capacity_type, it.is_windows_size, Reverse(it.generation))
    });
    (templates, offers)
}

/// The 5 of `Standard_D4s_v5`.
fn generation(instance_type: &InstanceType) -> Option<u8> {
    let (_, number) = instance_type.name.rsplit_once("_v")?;
    number.parse().ok()
}
