//! The offering that a claim was launched as, with its price and its capacity.

use super::{fact::Claim, index::Index};
use crate::{
    api::{catalog::CapacityType, meta::Meta},
    capi::class::Resolution,
    catalog::{
        InstanceType, InstanceTypes, Offering, ProspectiveNode, kubelet::subtract_huge_pages,
    },
    model::{
        keys,
        price::{DOLLAR, Price, PriceParts},
        quantity::Resources,
    },
};

/// The instance type and offering that a claim's labels record.
pub struct ChosenOffering<'a> {
    /// The blueprint's position in the NodeClass's resolution.
    pub blueprint: usize,
    pub instance_type_set: &'a InstanceTypes,
    pub instance_type: &'a InstanceType,
    pub offering: &'a Offering,
}

impl<'a> ChosenOffering<'a> {
    pub fn of(claim: &Claim, resolution: &'a Resolution) -> Option<Self> {
        let Meta { labels, annotations, .. } = &claim.metadata;
        let blueprint_name = annotations.get(keys::BLUEPRINT);
        let blueprint = resolution.instance_type_sets.iter().position(|instance_type_set| {
            // Without templates there is one set, which stands for every blueprint.
            resolution.blueprints.is_empty()
                || blueprint_name.is_none_or(|name| *name == instance_type_set.blueprint)
        })?;
        let instance_type_set = &resolution.instance_type_sets[blueprint];
        let name = labels.get(keys::INSTANCE_TYPE)?;
        let instance_type = instance_type_set.instance_types.iter().find(|it| it.name == *name)?;
        let offering = instance_type.offerings.iter().find(|offering| {
            let reservation = offering.reservation.as_ref().map(|reservation| &reservation.id);
            offering.labels.get(keys::ZONE) == labels.get(keys::ZONE)
                && offering.labels.get(keys::CAPACITY_TYPE) == labels.get(keys::CAPACITY_TYPE)
                && reservation == annotations.get(keys::RESERVATION)
        })?;
        Some(Self { blueprint, instance_type_set, instance_type, offering })
    }

    fn as_node(&self, claim: &'a Claim) -> ProspectiveNode<'a> {
        ProspectiveNode {
            given: &claim.metadata.labels,
            instance_type: self.instance_type,
            offering: self.offering,
        }
    }
}

pub fn price_at_launch(claim: &Claim) -> Option<Price> {
    claim.metadata.annotations.value(keys::PRICE)?.parse().ok()
}

pub fn capacity_type(claim: &Claim) -> CapacityType {
    let label = claim.metadata.labels.value(keys::CAPACITY_TYPE);
    label.and_then(|value| value.parse().ok()).unwrap_or(CapacityType::OnDemand)
}

impl Index {
    pub fn chosen_offering(&self, claim: &Claim) -> Option<ChosenOffering<'_>> {
        ChosenOffering::of(claim, self.resolution(&claim.spec.node_class_ref).ok()?)
    }

    /// What a claim's offering costs now or, if it is no longer listed, what it cost at launch.
    /// This is `None` if the claim has no record of that either.
    pub fn price(&self, claim: &Claim) -> Option<Price> {
        self.price_parts(claim).map(PriceParts::total)
    }

    pub fn price_parts(&self, claim: &Claim) -> Option<PriceParts> {
        let currency = self.currency();
        let is_comparable = self.currency_of(&claim.spec.node_class_ref.name) == currency;
        let Some(chosen) = self.chosen_offering(claim).filter(|_| is_comparable) else {
            let recorded_in = claim.metadata.annotations.value(keys::CURRENCY).unwrap_or(DOLLAR);
            let price = price_at_launch(claim).filter(|_| recorded_in == currency)?;
            return Some(PriceParts::default().with_total(price));
        };
        let parts = chosen.offering.parts;
        let (change, _) = self.offers.overlays.effect_on(&chosen.as_node(claim));
        Some(change.map_or(parts, |change| parts.with_total(change.apply(parts.total()))))
    }

    /// The capacity and the allocatable that a claim's node should report.
    pub fn expected_resources(&self, claim: &Claim) -> (Resources, Resources) {
        let recorded = || (claim.status.capacity.clone(), claim.status.allocatable.clone());
        if !claim.status.capacity.is_empty() {
            return recorded();
        }
        let Some(chosen) = self.chosen_offering(claim) else { return recorded() };
        let (_, added) = self.offers.overlays.effect_on(&chosen.as_node(claim));
        let mut capacity = chosen.instance_type.capacity.clone();
        let mut allocatable = chosen.instance_type.allocatable.clone();
        capacity.overlay(&added);
        allocatable.overlay(&added);
        subtract_huge_pages(&mut allocatable, &added);
        if let Ok(class) = self.resolution(&claim.spec.node_class_ref) {
            let reported = self.reported_resources(claim, &class.recipe(chosen.blueprint));
            capacity.overlay(&reported);
            allocatable.overlay(&reported);
        }
        (capacity, allocatable)
    }
}
