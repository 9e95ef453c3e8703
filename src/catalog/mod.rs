//! Sizes, what they cost, and how much of each is left for pods.

pub mod azure;
pub mod kubelet;
pub mod overlay;

use std::sync::Arc;

use crate::{
    api::catalog::{CapacityType, Reservation},
    model::{Text, labels::Labels, price::Price, quantity::Resources, taint::Taint},
};

/// The nodes that one set of templates can make.
#[derive(Debug, Default, PartialEq)]
pub struct Menu {
    pub blueprint: Text,
    /// What the templates themselves put on every node.
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub node_types: Vec<NodeType>,
}

/// A size, as one set of templates would launch it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeType {
    pub name: Text,
    pub labels: Labels,
    pub capacity: Resources,
    pub allocatable: Resources,
    /// By CSI driver.
    pub volume_limits: Resources,
    pub offerings: Vec<Offering>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Offering {
    /// `None` is outside every zone.
    pub zone: Option<Text>,
    pub capacity_type: CapacityType,
    pub price: Price,
    pub reservation: Option<Reservation>,
    /// The labels that follow from zone and capacity type.
    pub labels: Arc<Labels>,
}

/// The labels of a node that does not exist yet, without copying them.
#[derive(Clone, Copy)]
pub struct Prospect<'a> {
    /// From the pool and the templates.
    pub given: &'a Labels,
    pub node_type: &'a NodeType,
    pub offering: &'a Offering,
}

impl<'a> Prospect<'a> {
    pub fn label(&self, key: &str) -> Option<&'a str> {
        let (offering, node_type) = (&self.offering.labels, &self.node_type.labels);
        offering.value(key).or_else(|| node_type.value(key)).or_else(|| self.given.value(key))
    }

    pub fn labels(&self) -> Labels {
        let mut labels = self.node_type.labels.clone();
        labels.overlay(&self.offering.labels);
        labels.underlay(self.given);
        labels
    }
}

/// One size in one zone at one capacity type.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OfferingId {
    pub instance_type: Text,
    pub zone: Option<Text>,
    pub capacity_type: CapacityType,
}

impl OfferingId {
    pub fn of(node_type: &NodeType, offering: &Offering) -> Self {
        Self {
            instance_type: node_type.name.clone(),
            zone: offering.zone.clone(),
            capacity_type: offering.capacity_type,
        }
    }
}
