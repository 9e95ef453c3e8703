//! Prices straight from the catalogs, for any node whose size is known: ours or not.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

use super::{
    fact::{Claim, NodeRow},
    index::Index,
    pools::capacity_type,
};
use crate::{
    api::{
        azure_catalog::AzureSizes,
        catalog::{CapacityType, CatalogSpec},
    },
    catalog::{
        azure::{self, Disk},
        commitments::{Commitment, Cover, Vm},
        listing::{self, Listed, Listing},
    },
    model::{
        Text, keys,
        labels::Labels,
        price::{DOLLAR, PriceParts},
        quantity::EPHEMERAL_STORAGE,
    },
};

/// A VM of the cluster. It has a claim, a Node, or both.
pub struct ClusterVm<'a> {
    pub name: &'a Text,
    pub claim: Option<&'a Claim>,
    pub node: Option<Arc<NodeRow>>,
    pub labels: &'a Labels,
    pub capacity_type: CapacityType,
}

impl ClusterVm<'_> {
    pub fn size(&self) -> Option<&Text> {
        self.labels.get(keys::INSTANCE_TYPE).or(self.labels.get("beta.kubernetes.io/instance-type"))
    }
}

fn capacity_type_of(labels: &Labels) -> CapacityType {
    let says_spot = |key| labels.value(key).is_some_and(|it| it.eq_ignore_ascii_case("spot"));
    let is_spot = [keys::CAPACITY_TYPE, keys::AZURE_PRIORITY, keys::AZURE_SCALE_SET_PRIORITY]
        .into_iter()
        .any(says_spot);
    if is_spot || labels.contains(keys::INTERRUPTIBLE) {
        CapacityType::Spot
    } else {
        CapacityType::OnDemand
    }
}

/// Looks each size up once.
pub struct PriceList<'a> {
    index: &'a Index,
    sizes: BTreeMap<(Text, Option<Text>), Option<Listed>>,
    built_in: BTreeMap<Text, Option<AzureSizes>>,
}

impl<'a> PriceList<'a> {
    pub fn of(index: &'a Index) -> Self {
        Self { index, sizes: BTreeMap::new(), built_in: BTreeMap::new() }
    }

    fn look_up(&mut self, size: &str, region: Option<&Text>) -> Option<Listed> {
        let currency = self.index.currency();
        for catalog in self.index.catalogs_in_use().filter(|it| it.currency() == currency) {
            if let Some(own) = catalog.instance_types.iter().find(|it| it.name == size) {
                return Some(own.clone().into());
            }
            let azure = catalog.azure.as_ref().filter(|it| region.is_none_or(|r| *r == it.region));
            if let Some(listed) = azure.and_then(|it| Listing::one(it, size, catalog.currency())) {
                return Some(listed);
            }
        }
        let region = region.filter(|_| self.index.currency() == DOLLAR)?;
        let sizes = self.built_in.entry(region.clone()).or_insert_with(|| azure::built_in(region));
        Listing::one(sizes.as_ref()?, size, DOLLAR)
    }

    fn listed(&mut self, vm: &ClusterVm) -> Option<&Listed> {
        let of_classes = || self.index.resolutions().find_map(|class| class.region.clone());
        let region = vm.labels.value(keys::REGION).map(azure::region_name).or_else(of_classes);
        let key = (vm.size()?.clone(), region);
        if !self.sizes.contains_key(&key) {
            let listed = self.look_up(&key.0, key.1.as_ref());
            self.sizes.insert(key.clone(), listed);
        }
        self.sizes.get(&key)?.as_ref()
    }

    /// The VM's size on demand, as commitments would cover it.
    pub fn on_demand(&mut self, vm: &ClusterVm) -> Option<Vm> {
        let listed = self.listed(vm)?;
        let compute = listed.list_price(CapacityType::OnDemand)?;
        Some(Vm { size: listed.size.name.clone(), compute, plan_rates: listed.plan_rates() })
    }

    /// The price of a node that is not ours. Its template is not at hand, so it is taken to have one
    /// disk of Azure's default type, which is large enough for its ephemeral storage.
    pub fn estimate(&mut self, vm: &ClusterVm) -> Option<PriceParts> {
        let storage = vm.node.as_ref().map(|node| node.capacity.amount(EPHEMERAL_STORAGE));
        let gib = storage.map(|bytes| bytes.whole_units() >> 30).filter(|gib| *gib > 0);
        let disk = gib.map_or(Disk::USUAL, |gib| Disk { gib, ..Disk::USUAL });
        let listed = self.listed(vm)?;
        let compute = listed.list_price(vm.capacity_type)?;
        Some(listed.price_parts(compute, vm.capacity_type, &[disk], vm.labels))
    }
}

impl Index {
    /// The catalogs that NodeClasses name. Where there is no NodeClass, they are all of them.
    pub fn catalogs_in_use(&self) -> impl Iterator<Item = &CatalogSpec> {
        let is_used = |name: &str| self.classes.is_empty() || self.is_catalog_in_use(name);
        self.catalogs.iter().filter(move |(name, _)| is_used(name)).map(|(_, it)| &it.spec)
    }

    /// Prices cannot be compared across currencies, so a cluster has one: that of its oldest NodeClass.
    pub fn currency(&self) -> &str {
        if self.catalogs.is_empty() {
            return DOLLAR;
        }
        match self.classes.values().min_by_key(|class| class.metadata.created()) {
            Some(class) => self.currency_of(&class.metadata.name),
            None => self.catalogs_in_use().next().map_or(DOLLAR, CatalogSpec::currency),
        }
    }

    /// What is stored beside a price. A price without it is in dollars.
    pub fn currency_to_record(&self) -> Option<Text> {
        Some(self.currency()).filter(|it| *it != DOLLAR).map(Text::from)
    }

    pub(super) fn currency_of(&self, class: &str) -> &str {
        let Some(class) = self.classes.get(class) else { return self.currency() };
        let catalog = class.spec.catalog_ref.as_ref().and_then(|it| self.catalogs.get(&it.name));
        catalog.map_or(DOLLAR, |it| it.spec.currency())
    }

    /// What makes the catalogs' prices or commitments incomplete.
    pub fn catalog_problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        for (name, catalog) in &self.catalogs {
            if let Err(error) = listing::check(&catalog.spec) {
                problems.push(format!("InstanceCatalog {name} is not used in full: {error}"));
            }
        }
        problems
    }

    /// Those that are in force. A commitment that several catalogs list counts once.
    pub fn commitments(&self, now: Timestamp) -> Vec<Commitment> {
        let mut all: Vec<Commitment> = Vec::new();
        for catalog in self.catalogs_in_use().filter(|it| it.currency() == self.currency()) {
            let mut own: Vec<_> = Commitment::each_of(catalog).flatten().collect();
            own.retain(|it| it.is_in_force(now) && !all.contains(it));
            all.extend(own);
        }
        all
    }

    pub fn vms(&self) -> impl Iterator<Item = ClusterVm<'_>> {
        let is_ours =
            |claim: &Claim| claim.spec.node_class_ref.is_ours() && !self.is_inherited(claim);
        let ours =
            self.claims.values().filter(move |claim| is_ours(claim)).map(|claim| ClusterVm {
                name: &claim.metadata.name,
                claim: Some(claim),
                node: self.live_node(claim),
                labels: &claim.metadata.labels,
                capacity_type: capacity_type(claim),
            });
        let others = self
            .nodes
            .values()
            .filter(move |node| !self.claim_of(node).is_some_and(|it| is_ours(it)));
        ours.chain(others.map(|node| ClusterVm {
            name: &node.metadata.name,
            claim: None,
            node: Some(node.clone()),
            labels: &node.metadata.labels,
            capacity_type: capacity_type_of(&node.metadata.labels),
        }))
    }

    /// The commitments with the cluster's VMs that are to stay, ours or not.
    pub fn cover(&self, commitments: &[Commitment]) -> Cover {
        let mut cover = Cover::of(commitments);
        if commitments.is_empty() {
            return cover;
        }
        let mut prices = PriceList::of(self);
        for vm in self.vms().filter(|vm| vm.capacity_type == CapacityType::OnDemand) {
            if !vm.claim.is_some_and(|claim| claim.metadata.is_deleting())
                && let Some(vm) = prices.on_demand(&vm)
            {
                cover.add(&vm);
            }
        }
        cover
    }
}
