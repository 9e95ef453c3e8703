//! `spec.reservations` and `spec.savingsPlans` of an InstanceCatalog: compute that is paid for
//! whether it is used or not.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{Text, price::Price};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReservedInstances {
    /// The size that was reserved, such as Standard_D8s_v5.
    #[schemars(with = "String", length(min = 1, max = 63))]
    pub instance_type: Text,
    /// How many VMs of that size were reserved.
    #[schemars(range(min = 0))]
    pub quantity: u32,
    /// Whether it also covers the other sizes of the series. Unset, it does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flexible: Option<bool>,
    #[serde(flatten)]
    pub holding: Holding,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SavingsPlan {
    /// The amount that is committed for each hour, in the catalog's currency.
    pub per_hour: Price,
    /// The term decides the rates at which VMs draw on the amount. Unset, it is P1Y.
    #[serde(default)]
    pub term: Term,
    /// How far below the list price VMs draw on it, such as 30%. It counts for sizes without an imported rate. Unset, they draw their list price.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub discount: Option<Text>,
    #[serde(flatten)]
    pub holding: Holding,
}

// What all commitments have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Holding {
    /// What reports and events call it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", length(max = 100))]
    pub name: Option<Text>,
    /// How much of it this cluster may use, such as 50%. Unset, all of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub share: Option<Text>,
    /// When it begins, such as 2027-01-01 or 2027-01-01T12:00:00Z. Unset, it has begun.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub starts: Option<Text>,
    /// When it ends. A date stands for the start of that day in UTC. Unset, it does not end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub expires: Option<Text>,
}

// Azure applies the plans in this order.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum Term {
    P3Y,
    #[default]
    P1Y,
}
