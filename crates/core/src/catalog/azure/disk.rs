//! Which VMs can attach which of Azure's disks.

use super::Size;
use crate::{
    api::azure_catalog::Feature,
    model::{
        keys,
        labels::Labels,
        requirement::{Expression, Operator},
    },
};

/// The kinds of Azure disk that differ in the VMs that can attach them. A VM that attaches one kind
/// attaches the lesser ones too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum DiskTier {
    #[default]
    Standard,
    Premium,
    Ultra,
}

impl DiskTier {
    /// The key under which the planner gives each node its highest tier. No label can have it.
    pub const FIELD: &str = "field:azure-disks";

    /// `sku` is in lower case. Premium SSD v2 needs the same VMs as Premium SSD.
    pub fn of_sku(sku: &str) -> Self {
        match sku {
            _ if sku.starts_with("ultra") => Self::Ultra,
            _ if sku.starts_with("premium") => Self::Premium,
            _ => Self::Standard,
        }
    }

    /// The highest tier that a VM with these labels attaches, or `None` if it is no size of Azure's.
    pub fn of_vm(labels: &Labels, lacks_ultra_disks: bool) -> Option<Self> {
        let is_premium = match labels.value(keys::SKU_PREMIUM_STORAGE) {
            Some(label) => label == "true",
            None => Size::named(labels.value(keys::INSTANCE_TYPE)?)?.has(Feature::PremiumStorage),
        };
        Some(match (is_premium, lacks_ultra_disks) {
            (false, _) => Self::Standard,
            (true, true) => Self::Premium,
            (true, false) => Self::Ultra,
        })
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Standard => "standard",
            Self::Premium => "premium",
            Self::Ultra => "ultra",
        }
    }

    /// Rules out the VMs that are known not to attach a disk of this tier.
    pub fn requirement(self) -> Expression {
        let lesser = [Self::Standard, Self::Premium].into_iter().filter(|tier| *tier < self);
        Expression {
            operator: Operator::NotIn,
            ..Expression::among(Self::FIELD, lesser.map(Self::as_str))
        }
    }
}
