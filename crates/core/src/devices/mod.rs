//! Dynamic resource allocation: devices, what pods ask of them, and how kube-scheduler matches the
//! two.

mod allocator;
mod cel_values;
mod selector;

use std::{fmt, sync::Arc};

pub use self::{
    allocator::{Allocation, Allocator, Pick},
    selector::DeviceSelector,
};
use crate::{
    api::devices::{Attribute, Attributes, DeviceConstraint, DeviceSpec},
    model::{Text, brief_list, counted, quantity::Resources},
};

/// What devices of one make have in common. Every name is `DOMAIN/NAME`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct DeviceModel {
    pub driver: Text,
    pub attributes: Attributes,
    pub capacity: Resources,
    /// Whether it is only predicted, so that it may turn out to have further attributes.
    pub is_partly_known: bool,
    /// Whether it shares hardware with other devices, through `consumesCounters`.
    pub is_partition: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub model: Arc<DeviceModel>,
    /// The attributes that differ from node to node, such as serial numbers.
    pub own: Attributes,
    pub is_allocated: bool,
}

fn differs_by_node(name: &str) -> bool {
    ["uuid", "UUID", "/pciBusID", "/pcieRoot"].iter().any(|ending| name.ends_with(ending))
}

impl Device {
    pub fn new(driver: &Text, attributes: &Attributes, capacity: &Resources) -> Self {
        let qualified = |name: &Text| -> Text {
            if name.contains('/') { name.clone() } else { format!("{driver}/{name}").into() }
        };
        let (own, attributes) = attributes
            .iter()
            .map(|(name, value)| (qualified(name), value.clone()))
            .partition(|(name, _)| differs_by_node(name));
        let model = DeviceModel {
            driver: driver.clone(),
            attributes,
            capacity: capacity.iter().map(|(name, amount)| (qualified(name), *amount)).collect(),
            ..DeviceModel::default()
        };
        Self { model: model.into(), own, is_allocated: false }
    }

    pub fn all_of(specs: &[DeviceSpec]) -> Vec<Self> {
        let alike = |spec: &DeviceSpec| {
            vec![Self::new(&spec.driver, &spec.attributes, &spec.capacity); spec.count.into()]
        };
        specs.iter().flat_map(alike).collect()
    }

    pub fn partly_known(mut self) -> Self {
        Arc::make_mut(&mut self.model).is_partly_known = true;
        self
    }

    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.model.attributes.get(name).or_else(|| self.own.get(name))
    }
}

/// All that one pod needs of its node's devices. Replicas share one.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct DeviceDemand {
    pub claims: Vec<Arc<DemandedClaim>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DemandedClaim {
    /// The name in the pod's `spec.resourceClaims`, or that of the extended resource.
    pub name: Text,
    pub usage: ClaimUsage,
    /// The alternatives of each request, in the order in which they are tried.
    pub requests: Vec<Vec<Alternative>>,
    pub constraints: Vec<DeviceConstraint>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ClaimUsage {
    /// The claim is allocated for this pod.
    Takes,
    /// The claim is shared, and is counted for another pod on the same node.
    Follows,
    /// The claim stands for an extended resource. A node whose device plugin has that needs none.
    ExtendedResource,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Alternative {
    /// `REQUEST` or `REQUEST/SUBREQUEST`, as constraints name it.
    pub name: Text,
    pub class: Text,
    /// Those of the class come first.
    pub selectors: Vec<Arc<DeviceSelector>>,
    pub count: DeviceCount,
    /// Such a request may have devices that are in use, and keeps none from others.
    pub has_admin_access: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DeviceCount {
    Exactly(usize),
    All,
}

impl DeviceDemand {
    /// How many devices it takes if every first alternative holds. `All` counts as one.
    pub fn usual_count(&self) -> usize {
        let own = self.claims.iter().filter(|claim| claim.usage != ClaimUsage::Follows);
        let first = own.flat_map(|claim| &claim.requests).filter_map(|request| request.first());
        let count = |it: &Alternative| match it.count {
            _ if it.has_admin_access => 0,
            DeviceCount::Exactly(count) => count,
            DeviceCount::All => 1,
        };
        first.map(count).sum()
    }

    pub fn has_constraints(&self) -> bool {
        self.claims.iter().any(|claim| !claim.constraints.is_empty())
    }
}

impl fmt::Display for Alternative {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.count {
            DeviceCount::Exactly(count) => f.write_str(&counted(count, "device"))?,
            DeviceCount::All => f.write_str("all devices")?,
        }
        write!(f, " of DeviceClass {}", self.class)?;
        match self.selectors.last() {
            Some(selector) => write!(f, " with {selector}"),
            None => Ok(()),
        }
    }
}

impl fmt::Display for DeviceDemand {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut parts = Vec::new();
        for claim in &self.claims {
            for request in &claim.requests {
                let alternatives: Vec<_> = request.iter().map(ToString::to_string).collect();
                parts.push(alternatives.join(" or else "));
            }
            for constraint in &claim.constraints {
                parts.extend(constraint.match_attribute.iter().map(|it| format!("one {it}")));
                parts.extend(
                    constraint.distinct_attribute.iter().map(|it| format!("distinct {it}")),
                );
            }
        }
        f.write_str(&brief_list(parts))
    }
}
