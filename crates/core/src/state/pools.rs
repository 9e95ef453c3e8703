//! What each NodePool can launch now, and what it already holds.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    fact::{Claim, Pool},
    index::Index,
};
use crate::{
    api::{
        catalog::{CapacityType, CatalogSpec},
        condition::INITIALIZED,
        node_claim::NodeClassRef,
        requirement,
    },
    capi::{NotReady, class::Resolution},
    catalog::{
        InstanceType, InstanceTypes, Offering, ProspectiveNode,
        kubelet::without_huge_pages,
        listing,
        overlay::{Overlay, Overlays},
    },
    model::{
        Text, keys,
        labels::Labels,
        names::{ClassName, PoolName},
        price::Price,
        quantity::{Amount, NODES, Resources},
        requirement::Requirements,
        taint::Taint,
    },
};

#[derive(Default)]
pub struct Offers {
    pub classes: BTreeMap<ClassName, Arc<Resolution>>,
    /// Stands in for NodeClasses that are absent or another provider's. Only planning from files has one.
    pub substitute: Option<Arc<Resolution>>,
    pub overlays: Arc<Overlays>,
}

/// A pool as the planner sees it.
#[derive(Clone, Debug, Default)]
pub struct PoolView {
    pub name: PoolName,
    pub weight: i32,
    pub labels: Labels,
    pub requirements: Requirements,
    pub min_values: Vec<(Text, usize)>,
    pub taints: Vec<Taint>,
    pub startup_taints: Vec<Taint>,
    pub limits: Resources,
    pub usage: Resources,
    pub menus: Vec<Arc<InstanceTypes>>,
}

impl PoolView {
    pub fn of(pool: &Pool, menus: &[Arc<InstanceTypes>], usage: Resources) -> Self {
        let template = &pool.spec.template;
        let mut labels = template.metadata.labels.clone();
        labels.set(keys::NODE_POOL, &pool.metadata.name);
        labels.set(keys::NODE_CLASS, &*template.spec.node_class_ref.name);
        let written = &template.spec.requirements;
        let minimums =
            written.iter().filter_map(|it| Some((keys::canonical(&it.key).into(), it.min_values?)));
        Self {
            name: (&pool.metadata.name).into(),
            weight: pool.spec.weight.unwrap_or(0),
            requirements: requirement::combine(written).and(&Requirements::of_labels(&labels)),
            labels,
            min_values: minimums.collect(),
            taints: template.spec.taints.clone(),
            startup_taints: template.spec.startup_taints.clone(),
            limits: pool.spec.limits.clone(),
            usage,
            menus: menus.to_vec(),
        }
    }
}

/// The size and offering that a claim's labels record.
pub struct ChosenOffering<'a> {
    pub blueprint: usize,
    pub menu: &'a InstanceTypes,
    pub instance_type: &'a InstanceType,
    pub offering: &'a Offering,
}

impl<'a> ChosenOffering<'a> {
    pub fn of(claim: &Claim, resolution: &'a Resolution) -> Option<Self> {
        let (labels, annotations) = (&claim.metadata.labels, &claim.metadata.annotations);
        let named = |menu: &Arc<InstanceTypes>| {
            annotations.get(keys::BLUEPRINT).is_none_or(|name| *name == menu.blueprint)
        };
        let blueprint = resolution.menus.iter().position(named)?;
        let menu = &resolution.menus[blueprint];
        let instance_type = menu
            .instance_types
            .iter()
            .find(|size| labels.get(keys::INSTANCE_TYPE) == Some(&size.name))?;
        let offering = instance_type.offerings.iter().find(|offering| {
            [keys::ZONE, keys::CAPACITY_TYPE]
                .iter()
                .all(|key| offering.labels.get(key) == labels.get(key))
                && offering.reservation.as_ref().map(|it| &it.id)
                    == annotations.get(keys::RESERVATION)
        })?;
        Some(Self { blueprint, menu, instance_type, offering })
    }
}

pub fn price_at_launch(claim: &Claim) -> Price {
    claim
        .metadata
        .annotations
        .value(keys::PRICE)
        .and_then(|price| price.parse().ok())
        .unwrap_or_default()
}

pub fn capacity_type(claim: &Claim) -> CapacityType {
    claim
        .metadata
        .labels
        .value(keys::CAPACITY_TYPE)
        .and_then(|it| it.parse().ok())
        .unwrap_or(CapacityType::OnDemand)
}

impl Index {
    pub fn catalog(&self, name: &str) -> Result<&CatalogSpec, NotReady> {
        let missing = || {
            NotReady::new(
                "CatalogNotFound",
                format!("InstanceCatalog {name} of spec.catalogRef does not exist"),
            )
        };
        let spec = &self.catalogs.get(name).ok_or_else(missing)?.spec;
        listing::check(spec).map_err(|error| {
            NotReady::new("CatalogInvalid", format!("InstanceCatalog {name}: {error}"))
        })?;
        Ok(spec)
    }

    pub fn resolution(&self, class: &NodeClassRef) -> Result<&Arc<Resolution>, NotReady> {
        let name = &class.name;
        let own = self.offers.classes.get(name).filter(|_| class.is_ours());
        let missing = || {
            NotReady::new(
                "NodeClassNotFound",
                format!("{} {name} does not exist; create it", class.kind),
            )
        };
        own.or(self.offers.substitute.as_ref()).ok_or_else(missing)
    }

    pub fn ready_class(&self, class: &NodeClassRef) -> Result<&Arc<Resolution>, NotReady> {
        let (kind, name, resolution) = (&class.kind, &class.name, self.resolution(class)?);
        if class.is_ours()
            && self.classes.get(name).is_some_and(|class| class.metadata.is_deleting())
        {
            return Err(NotReady::new(
                "NodeClassTerminating",
                format!("{kind} {name} is being deleted"),
            ));
        }
        match &resolution.not_ready {
            Some(NotReady { reason, message }) => {
                Err(NotReady::new(reason, format!("{kind} {name} is not ready: {message}")))
            }
            None => Ok(resolution),
        }
    }

    /// Fails if the pool can launch nothing.
    pub fn class_of_pool(&self, pool: &Pool) -> Result<&Arc<Resolution>, String> {
        let class = &pool.spec.template.spec.node_class_ref;
        match pool.spec.validate() {
            _ if !class.is_ours() && self.offers.substitute.is_none() => {
                Err(format!("its {} belongs to another provider", class.kind))
            }
            _ if pool.metadata.is_deleting() => Err("it is being deleted".into()),
            Err(error) => Err(format!("it is invalid: {error}")),
            Ok(()) => self.ready_class(class).map_err(|not_ready| not_ready.message),
        }
    }

    /// The pools that may grow, and why each of the others may not.
    pub fn pool_views(&self) -> (Vec<PoolView>, Vec<(PoolName, String)>) {
        let mut usage = self.usage();
        let (mut usable, mut unusable) = (Vec::new(), Vec::new());
        for (name, pool) in &self.pools {
            let outcome = self.class_of_pool(pool).and_then(|class| match pool.spec.replicas {
                Some(_) => Err("it is static (spec.replicas), so it does not grow for pods".into()),
                None => Ok(class),
            });
            match outcome {
                Ok(class) => usable.push(PoolView::of(
                    pool,
                    &class.menus,
                    usage.remove(name).unwrap_or_default(),
                )),
                Err(why) => unusable.push((name.clone(), why)),
            }
        }
        (usable, unusable)
    }

    pub fn settle_overlays(&mut self) {
        let valid: Vec<_> = self
            .overlays
            .iter()
            .flat_map(|(name, overlay)| Overlay::new(name, &overlay.spec))
            .collect();
        let pools = if valid.len() > 1 { self.pool_views().0 } else { Vec::new() };
        let sizes = pools.iter().flat_map(|pool| {
            pool.menus
                .iter()
                .flat_map(|menu| menu.instance_types.iter())
                .map(move |size| (pool, size))
        });
        let nodes = sizes.flat_map(|(pool, instance_type)| {
            instance_type.offerings.iter().map(move |offering| ProspectiveNode {
                given: &pool.labels,
                instance_type,
                offering,
            })
        });
        self.offers.overlays = Arc::new(Overlays::settle(valid, nodes));
    }

    pub fn choice(&self, claim: &Claim) -> Option<ChosenOffering<'_>> {
        ChosenOffering::of(claim, self.resolution(&claim.spec.node_class_ref).ok()?)
    }

    /// What a claim's offering costs now or, if it is no longer listed, what it cost at launch.
    pub fn price(&self, claim: &Claim) -> Price {
        let Some(ChosenOffering { instance_type, offering, .. }) = self.choice(claim) else {
            return price_at_launch(claim);
        };
        let (change, _) = self.offers.overlays.effect_on(&ProspectiveNode {
            given: &claim.metadata.labels,
            instance_type,
            offering,
        });
        change.map_or(offering.price, |change| change.apply(offering.price))
    }

    /// The capacity and the allocatable that a claim's node should report.
    pub fn expected(&self, claim: &Claim) -> (Resources, Resources) {
        let recorded = || (claim.status.capacity.clone(), claim.status.allocatable.clone());
        if !claim.status.capacity.is_empty() {
            return recorded();
        }
        let Some(ChosenOffering { instance_type, offering, .. }) = self.choice(claim) else {
            return recorded();
        };
        let (_, added) = self.offers.overlays.effect_on(&ProspectiveNode {
            given: &claim.metadata.labels,
            instance_type,
            offering,
        });
        let (mut capacity, mut allocatable) =
            (instance_type.capacity.clone(), instance_type.allocatable.clone());
        capacity.overlay(&added);
        allocatable.overlay(&added);
        without_huge_pages(&mut allocatable, &added);
        (capacity, allocatable)
    }

    /// The capacity of each pool's nodes, present and coming, with their number as `nodes`.
    pub fn usage(&self) -> BTreeMap<PoolName, Resources> {
        let mut usage = BTreeMap::<PoolName, Resources>::new();
        let mut count = |labels: &Labels, capacity: &Resources| {
            if let Some(total) =
                labels.get(keys::NODE_POOL).map(|pool| usage.entry(pool.into()).or_default())
            {
                total.add(capacity);
                total.insert(NODES, total.amount(NODES).plus(Amount::units(1)));
            }
        };
        let mut claimed = BTreeSet::new();
        for claim in self.claims.values().filter(|claim| !self.is_inherited(claim)) {
            let nodes = self.nodes_of(claim);
            claimed.extend(nodes.iter().map(|node| node.metadata.name.clone()));
            if claim.metadata.is_deleting() || nodes.iter().any(|node| node.metadata.is_deleting())
            {
                continue;
            }
            let mut capacity = self.expected(claim).0;
            if let Some(node) =
                nodes.first().filter(|_| claim.status.conditions.is_true(INITIALIZED))
            {
                capacity.overlay(&node.capacity);
            }
            count(&claim.metadata.labels, &capacity);
        }
        for node in self.nodes.values().filter(|node| !node.metadata.is_deleting()) {
            if !claimed.contains(&node.metadata.name)
                && self.claim_of(node).is_none_or(|it| self.is_inherited(it))
            {
                count(&node.metadata.labels, &node.capacity);
            }
        }
        usage
    }
}
