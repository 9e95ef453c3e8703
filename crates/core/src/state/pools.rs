//! What each NodePool can launch now, and what it already holds.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use super::chosen_offering::{ChosenOffering, capacity_type, price_at_launch};
use super::{expectations::Expectations, fact::Pool, index::Index};
use crate::{
    api::{catalog::CatalogSpec, condition::INITIALIZED, node_claim::NodeClassRef, requirement},
    capi::{NotReady, class::Resolution},
    catalog::{
        InstanceTypes, ProspectiveNode, listing,
        overlay::{Overlay, Overlays},
    },
    model::{
        Text, brief_list, keys,
        labels::Labels,
        names::{ClassName, PoolName},
        quantity::{Amount, NODES, Resources},
        requirement::Requirements,
        taint::Taint,
    },
};

#[derive(Default)]
pub struct Offers {
    pub classes: BTreeMap<ClassName, Arc<Resolution>>,
    /// This resolution stands in for NodeClasses that are absent or another provider's. Only
    /// planning from files has one.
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
    pub instance_type_sets: Vec<Arc<InstanceTypes>>,
    /// What real nodes have shown about each of `instance_type_sets`. It may be empty.
    pub expectations: Vec<Expectations>,
}

/// A limit on a resource that no node has, which is likely a misspelling.
#[derive(Debug, thiserror::Error)]
#[error("spec.limits.{name} limits nothing, as no node has that resource")]
pub struct UnknownLimit {
    name: Text,
    /// What to write instead.
    pub fix: String,
}

impl PoolView {
    pub fn unknown_limits(&self, limits: &Resources) -> Vec<UnknownLimit> {
        let sizes = self.instance_type_sets.iter().flat_map(|set| set.instance_types.iter());
        let known: BTreeSet<_> =
            sizes.flat_map(|it| it.capacity.keys()).map(Text::as_str).chain([NODES]).collect();
        // A device plugin or an overlay may add a resource with a domain.
        let is_unknown = |name: &&Text| {
            !known.contains(name.as_str()) && !name.contains('/') && !name.starts_with("hugepages-")
        };
        let unknown = |name: &Text| UnknownLimit {
            name: name.clone(),
            fix: format!("write one of {}", brief_list(&known)),
        };
        limits.keys().filter(is_unknown).map(unknown).collect()
    }

    pub fn of(pool: &Pool, instance_type_sets: &[Arc<InstanceTypes>], usage: Resources) -> Self {
        let template = &pool.spec.template;
        let mut labels = template.metadata.labels.clone();
        labels.set(keys::NODE_POOL, &pool.metadata.name);
        labels.set(keys::NODE_CLASS, &*template.spec.node_class_ref.name);
        let written = &template.spec.requirements;
        let min_values = written.iter().filter_map(|requirement| {
            Some((keys::canonical(&requirement.key).into(), requirement.min_values?))
        });
        Self {
            name: (&pool.metadata.name).into(),
            weight: pool.spec.weight.unwrap_or(0),
            requirements: requirement::combine(written).and(&Requirements::of_labels(&labels)),
            labels,
            min_values: min_values.collect(),
            taints: template.spec.taints.clone(),
            startup_taints: template.spec.startup_taints.clone(),
            limits: pool.spec.limits.clone(),
            usage,
            instance_type_sets: instance_type_sets.to_vec(),
            expectations: Vec::new(),
        }
    }
}

impl Index {
    pub fn catalog(&self, name: &str) -> Result<&CatalogSpec, NotReady> {
        let Some(catalog) = self.catalogs.get(name) else {
            let message = format!("InstanceCatalog {name} of spec.catalogRef does not exist");
            return Err(NotReady::new("CatalogNotFound", message));
        };
        let spec = &catalog.spec;
        listing::check_sizes(spec).map_err(|error| {
            NotReady::new("CatalogInvalid", format!("InstanceCatalog {name}: {error}"))
        })?;
        Ok(spec)
    }

    pub fn resolutions(&self) -> impl Iterator<Item = &Arc<Resolution>> {
        self.offers.classes.values().chain(&self.offers.substitute)
    }

    pub fn resolution(&self, class: &NodeClassRef) -> Result<&Arc<Resolution>, NotReady> {
        let name = &class.name;
        if class.is_ours()
            && let Some(resolution) = self.offers.classes.get(name)
        {
            return Ok(resolution);
        }
        self.offers.substitute.as_ref().ok_or_else(|| {
            let message = format!("{} {name} does not exist; create it", class.kind);
            NotReady::new("NodeClassNotFound", message)
        })
    }

    pub fn ready_class(&self, class: &NodeClassRef) -> Result<&Arc<Resolution>, NotReady> {
        let NodeClassRef { kind, name, .. } = class;
        let resolution = self.resolution(class)?;
        if class.is_ours()
            && self.classes.get(name).is_some_and(|class| class.metadata.is_deleting())
        {
            return Err(NotReady::new(
                "NodeClassTerminating",
                format!("{kind} {name} is being deleted"),
            ));
        }
        let (own, usual) = (self.currency_of(name), self.currency());
        if own != usual && resolution.not_ready.is_none() {
            let message = format!(
                "{kind} {name} has prices in {own}, and the oldest one in {usual}; give all of them \
                 catalogs in one currency"
            );
            return Err(NotReady::new("CurrencyMismatch", message));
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
        if !class.is_ours() && self.offers.substitute.is_none() {
            return Err(format!("its {} belongs to another provider", class.kind));
        }
        if pool.metadata.is_deleting() {
            return Err("it is being deleted".into());
        }
        if let Err(error) = pool.spec.validate() {
            return Err(format!("it is invalid: {error}"));
        }
        self.ready_class(class).map_err(|not_ready| not_ready.message)
    }

    /// The pools that may grow, and why each of the others may not.
    pub fn pool_views(&self) -> (Vec<PoolView>, Vec<(PoolName, String)>) {
        let mut usage = self.usage();
        let mut usable = Vec::new();
        let mut unusable = Vec::new();
        for (name, pool) in &self.pools {
            match self.class_of_pool(pool) {
                Err(why) => unusable.push((name.clone(), why)),
                Ok(_) if pool.spec.replicas.is_some() => {
                    let why = "it is static (spec.replicas), so it does not grow for pods";
                    unusable.push((name.clone(), why.into()));
                }
                Ok(class) => {
                    let used = usage.remove(name).unwrap_or_default();
                    usable.push(PoolView::of(pool, &class.instance_type_sets, used));
                }
            }
        }
        (usable, unusable)
    }

    /// Works out which NodeOverlays apply, and which of them conflict.
    pub fn resolve_overlays(&mut self) {
        let valid: Vec<_> = self
            .overlays
            .iter()
            .flat_map(|(name, overlay)| Overlay::new(name, &overlay.spec))
            .collect();
        // The pools are needed only to find conflicts, and a conflict takes two overlays.
        let pools = if valid.len() > 1 { self.pool_views().0 } else { Vec::new() };
        let instance_types = pools.iter().flat_map(|pool| {
            pool.instance_type_sets
                .iter()
                .flat_map(|instance_type_set| instance_type_set.instance_types.iter())
                .map(move |instance_type| (pool, instance_type))
        });
        let nodes = instance_types.flat_map(|(pool, instance_type)| {
            instance_type.offerings.iter().map(move |offering| ProspectiveNode {
                given: &pool.labels,
                instance_type,
                offering,
            })
        });
        self.offers.overlays = Arc::new(Overlays::settle(valid, nodes));
    }

    /// The capacity of each pool's nodes, present and coming, with their number as `nodes`.
    pub fn usage(&self) -> BTreeMap<PoolName, Resources> {
        let mut usage = BTreeMap::<PoolName, Resources>::new();
        let mut count = |labels: &Labels, capacity: &Resources| {
            if let Some(pool) = labels.get(keys::NODE_POOL) {
                let total = usage.entry(pool.into()).or_default();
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
            let (mut capacity, _) = self.expected_resources(claim);
            if claim.status.conditions.is_true(INITIALIZED)
                && let Some(node) = nodes.first()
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
