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

    /// Whether both overlays set the same thing and have the same weight.
    fn competes_with(&self, other: &Self) -> bool {
        if self.weight != other.weight {
            return false;
        }
        let both_set_price = self.price.is_some() && other.price.is_some();
        both_set_price || self.capacity.keys().any(|resource| other.capacity.contains(resource))
    }
}

/// The overlays in force, with the highest weight first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overlays {
    accepted: Vec<Overlay>,
    /// The name of each dropped overlay, with the name of the overlay that it lost to.
    pub conflicts: Vec<(Text, Text)>,
}

impl Overlays {
    /// Resolves conflicts. Two overlays conflict if they have the same weight and set the same
    /// thing on one of `nodes`. The overlay whose name sorts later wins, and the other is dropped
    /// whole.
    pub fn settle<'a>(
        mut overlays: Vec<Overlay>,
        nodes: impl Iterator<Item = ProspectiveNode<'a>> + Clone,
    ) -> Self {
        overlays.sort_by_key(|overlay| Reverse((overlay.weight, overlay.name.clone())));
        let mut resolved = Self::default();
        for overlay in overlays {
            let winner = resolved.accepted.iter().find(|other| {
                other.competes_with(&overlay)
                    && nodes
                        .clone()
                        .any(|node| other.applies_to(&node) && overlay.applies_to(&node))
            });
            match winner {
                Some(winner) => resolved.conflicts.push((overlay.name, winner.name.clone())),
                None => resolved.accepted.push(overlay),
            }
        }
        resolved
    }

    /// The change to a node's price, and the resources that it gains.
    pub fn effect_on(&self, node: &ProspectiveNode) -> (Option<PriceChange>, Resources) {
        let mut price = None;
        let mut capacity = Resources::default();
        for overlay in self.accepted.iter().filter(|overlay| overlay.applies_to(node)) {
            price = price.or(overlay.price);
            capacity.underlay(&overlay.capacity);
        }
        (price, capacity)
    }
}
