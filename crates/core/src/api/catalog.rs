//! `karpenter.cluster.x-k8s.io/v1alpha1` InstanceCatalog.

use std::{collections::BTreeSet, fmt, str::FromStr};

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    azure_catalog::AzureSizes,
    commitments::{ReservedInstances, SavingsPlan},
    condition::Conditions,
};
use crate::model::{
    FieldError, Text,
    labels::{self, Labels},
    price::{DOLLAR, Price},
    quantity::{Amount, CPU, MEMORY, Resources},
};

/// Sizes and their prices.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "karpenter.cluster.x-k8s.io",
    version = "v1alpha1",
    kind = "InstanceCatalog",
    category = "karpenter"
)]
#[kube(
    status = "CatalogStatus",
    doc = "The machine sizes that a NodeClass may use, with their prices."
)]
#[kube(
    printcolumn = r#"{"name":"Types","type":"integer","jsonPath":".status.instanceTypes"}"#,
    printcolumn = r#"{"name":"Ready","type":"string",
        "jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct CatalogSpec {
    /// The currency of all its prices, such as EUR. Unset, it is USD.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", regex(pattern = "^[A-Z]{3}$"))]
    pub currency: Option<Text>,
    /// The sizes, each named once, with their whole prices. With neither these nor azure, the built-in sizes are used.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 5000), extend("x-kubernetes-list-type" = "atomic"))]
    pub instance_types: Vec<InstanceTypeSpec>,
    /// Further sizes, over the built-in Azure facts. `karpenter-capi catalog import` writes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub azure: Option<AzureSizes>,
    /// vCPU quotas that launches stay within.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000), extend("x-kubernetes-list-type" = "atomic"))]
    pub quotas: Vec<Quota>,
    /// Reserved VM instances, which plans use before they buy anything else.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 500), extend("x-kubernetes-list-type" = "atomic"))]
    pub reservations: Vec<ReservedInstances>,
    /// Savings plans for compute, which plans use next.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), extend("x-kubernetes-list-type" = "atomic"))]
    pub savings_plans: Vec<SavingsPlan>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Quota {
    /// The machines that draw on it.
    pub capacity_type: CapacityType,
    /// Unset, all families together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub family: Option<Text>,
    /// In vCPUs.
    #[schemars(range(min = 0))]
    pub limit: i64,
    /// How many were in use when it was read, by this cluster and any other.
    #[serde(default, skip_serializing_if = "is_zero")]
    #[schemars(range(min = 0))]
    pub used: i64,
}

fn is_zero(count: &i64) -> bool {
    *count == 0
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct QuotaShare {
    /// The quota as it was when it was first seen.
    pub quota: Quota,
    /// The vCPUs that our nodes had of it then.
    pub own: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct InstanceTypeSpec {
    /// The size as the provider spells it. It becomes the label node.kubernetes.io/instance-type.
    #[schemars(with = "String", length(min = 1, max = 63))]
    pub name: Text,
    /// Labels that nodes of this size get.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// What a Node of this size reports as its capacity. It needs cpu and memory; pods defaults to 110.
    pub capacity: Resources,
    /// The part of it that pods cannot have. Unset, it follows from the kubelet's settings.
    #[serde(default, skip_serializing_if = "Resources::is_empty")]
    pub overhead: Resources,
    /// How many volumes can be attached, by CSI driver.
    #[serde(default, skip_serializing_if = "Resources::is_empty")]
    pub volume_limits: Resources,
    /// The devices that DRA drivers publish for it. A size with nvidia.com/gpu needs no entry for those GPUs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "atomic"))]
    pub devices: Vec<super::devices::DeviceSpec>,
    /// The family whose quota it draws on. It is known for Azure's sizes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub quota_family: Option<Text>,
    /// Where and how the size can be had.
    #[schemars(extend("x-kubernetes-list-type" = "atomic"))]
    pub offerings: Vec<OfferingSpec>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OfferingSpec {
    /// How it is paid for.
    pub capacity_type: CapacityType,
    /// The zones as Nodes are labelled, such as westeurope-2. Unset, the size runs outside every zone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub zones: Vec<Text>,
    /// The price per hour.
    pub price: Price,
    /// The reservation that a reserved offering draws on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reservation: Option<Reservation>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Reservation {
    /// The provider's identifier; on Azure, that of the capacity reservation group.
    #[schemars(with = "String", length(min = 1))]
    pub id: Text,
    /// How many machines it holds for this cluster.
    #[schemars(range(min = 0))]
    pub count: i64,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum CapacityType {
    Reserved,
    OnDemand,
    Spot,
}

impl CapacityType {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Reserved => "reserved",
            Self::OnDemand => "on-demand",
            Self::Spot => "spot",
        }
    }
}

impl fmt::Display for CapacityType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl FromStr for CapacityType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "reserved" => Ok(Self::Reserved),
            "on-demand" => Ok(Self::OnDemand),
            "spot" => Ok(Self::Spot),
            _ => Err(format!("{text:?} is not a capacity type; use on-demand, spot or reserved")),
        }
    }
}

/// Whether the catalog can be used.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CatalogStatus {
    /// How many sizes it holds.
    #[serde(default)]
    pub instance_types: i64,
    /// For each quota that was partly used: how much of that was ours.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub quota_shares: Vec<QuotaShare>,
    /// Ready is False when an entry is invalid.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
}

impl CatalogSpec {
    pub fn instance_type_count(&self) -> usize {
        self.instance_types.len() + self.azure.as_ref().map_or(0, |azure| azure.sizes.len())
    }

    pub fn currency(&self) -> &str {
        self.currency.as_deref().unwrap_or(DOLLAR)
    }

    /// Whether it only adds quotas or commitments to the built-in sizes.
    pub fn uses_built_in_sizes(&self) -> bool {
        self.instance_types.is_empty() && self.azure.is_none()
    }

    pub fn lists(&self, size: &str) -> bool {
        let mut azure_sizes = self.azure.iter().flat_map(|azure| &azure.sizes);
        self.instance_types.iter().any(|it| it.name == size)
            || azure_sizes.any(|it| it.name == size)
    }

    fn validate_currency(&self) -> Result<(), FieldError> {
        let currency = self.currency();
        let problem = if currency.len() != 3 || !currency.bytes().all(|it| it.is_ascii_uppercase())
        {
            "write three capital letters, such as EUR"
        } else if self.uses_built_in_sizes() && currency != DOLLAR {
            "the built-in prices are in USD; import prices in this currency, or remove the field"
        } else {
            return Ok(());
        };
        Err(FieldError::new("spec.currency", problem))
    }

    pub fn validate(&self) -> Result<(), FieldError> {
        self.validate_currency()?;
        self.validate_quotas()?;
        self.validate_azure_sizes()?;
        self.validate_instance_types()
    }

    fn validate_quotas(&self) -> Result<(), FieldError> {
        for (index, quota) in self.quotas.iter().enumerate() {
            if quota.limit < 0 || quota.used < 0 {
                let field = format!("spec.quotas[{index}]");
                return Err(FieldError::new(field, "limit and used must be 0 or more"));
            }
        }
        Ok(())
    }

    fn validate_azure_sizes(&self) -> Result<(), FieldError> {
        let Some(azure) = &self.azure else { return Ok(()) };
        let mut names = BTreeSet::new();
        for (index, size) in azure.sizes.iter().enumerate() {
            let error =
                |problem| FieldError::new(format!("spec.azure.sizes[{index}].name"), problem);
            labels::check_value(&size.name).map_err(error)?;
            if !names.insert(&size.name) {
                return Err(error(format!("{:?} is repeated; name each size once", size.name)));
            }
        }
        Ok(())
    }

    fn validate_instance_types(&self) -> Result<(), FieldError> {
        let mut names = BTreeSet::new();
        for (index, instance_type) in self.instance_types.iter().enumerate() {
            let error = |field: &str, problem: String| {
                FieldError::new(format!("spec.instanceTypes[{index}].{field}"), problem)
            };
            let name = &instance_type.name;
            labels::check_value(name).map_err(|problem| error("name", problem))?;
            if name.is_empty() || !names.insert(name) {
                let problem = format!("{name:?} is empty or repeated; name each size once");
                return Err(error("name", problem));
            }
            for (key, value) in instance_type.labels.iter() {
                labels::check_label(key, value).map_err(|problem| error("labels", problem))?;
            }
            for resource in [CPU, MEMORY] {
                if instance_type.capacity.amount(resource) == Amount::ZERO {
                    return Err(error("capacity", format!("{name} has no {resource}; add it")));
                }
            }
            for (position, offering) in instance_type.offerings.iter().enumerate() {
                for zone in &offering.zones {
                    if let Err(problem) = labels::check_value(zone) {
                        return Err(error(&format!("offerings[{position}].zones"), problem));
                    }
                }
                let is_reserved = offering.capacity_type == CapacityType::Reserved;
                if offering.reservation.is_some() != is_reserved {
                    let problem =
                        "capacityType reserved and reservation go together; set both or neither";
                    return Err(error(&format!("offerings[{position}]"), problem.into()));
                }
            }
        }
        Ok(())
    }
}
