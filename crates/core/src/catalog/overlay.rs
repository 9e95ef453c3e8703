//! NodeOverlays: corrections to prices and extended resources.

use std::cmp::Reverse;

use super::ProspectiveNode;
use crate::{
    api::{overlay::OverlaySpec, requirement},
    model::{FieldError, Text, price::PriceChange, quantity::Resources, requirement::Requirements},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Overlay {
    pub name: Text,
    weight: i32,
    requirements: Requirements,
    price: Option<PriceChange>,
    capacity: Resources,
}

impl Overlay {
    pub fn new(name: &str, spec: &OverlaySpec) -> Result<Self, FieldError> {
        spec.validate()?;
        Ok(Self {
            name: name.into(),
            weight: spec.weight.unwrap_or(0),
            requirements: requirement::combine(&spec.requirements),
            price: spec.price_change()?,
            capacity: spec.capacity.clone(),
        })
    }

    fn applies_to(&self, node: &ProspectiveNode) -> bool {
        self.requirements.iter().all(|(key, requirement)| requirement.admits(node.label(key)))
    }

    fn competes_with(&self, other: &Self) -> bool {
        self.weight == other.weight
            && (self.price.is_some() && other.price.is_some()
                || self.capacity.keys().any(|resource| other.capacity.contains(resource)))
    }
}

/// The overlays in force, heaviest first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overlays {
    accepted: Vec<Overlay>,
    /// Each dropped overlay, and the one that it lost to.
    pub conflicts: Vec<(Text, Text)>,
}

impl Overlays {
    /// Drops every overlay that sets what another of its weight, with a later name, sets on one of `nodes`.
    pub fn settle<'a>(
        mut overlays: Vec<Overlay>,
        nodes: impl Iterator<Item = ProspectiveNode<'a>> + Clone,
    ) -> Self {
        overlays.sort_by_key(|overlay| Reverse((overlay.weight, overlay.name.clone())));
        let mut settled = Self::default();
        for overlay in overlays {
            let meets = |rival: &&Overlay| {
                nodes.clone().any(|node| rival.applies_to(&node) && overlay.applies_to(&node))
            };
            match settled.accepted.iter().filter(|rival| rival.competes_with(&overlay)).find(meets)
            {
                Some(winner) => settled.conflicts.push((overlay.name, winner.name.clone())),
                None => settled.accepted.push(overlay),
            }
        }
        settled
    }

    /// The change to a node's price, and the resources that it gains.
    pub fn effect_on(&self, node: &ProspectiveNode) -> (Option<PriceChange>, Resources) {
        let (mut price, mut capacity) = (None, Resources::default());
        for overlay in self.accepted.iter().filter(|overlay| overlay.applies_to(node)) {
            price = price.or(overlay.price);
            capacity.underlay(&overlay.capacity);
        }
        (price, capacity)
    }
}
