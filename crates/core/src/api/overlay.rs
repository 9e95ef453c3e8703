//! `karpenter.sh/v1alpha1` NodeOverlay.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    condition::Conditions,
    requirement::{self, NodeRequirement, ParentKind},
};
use crate::model::{
    FieldError, labels,
    price::{Price, PriceChange},
    quantity::{CPU, EPHEMERAL_STORAGE, MEMORY, PODS, Resources},
};

/// Which offerings are changed, and how.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "karpenter.sh",
    version = "v1alpha1",
    kind = "NodeOverlay",
    status = "OverlayStatus"
)]
#[kube(category = "karpenter", shortname = "overlays")]
#[kube(doc = "A correction to the prices or extended resources of instance types.")]
#[kube(
    printcolumn = r#"{"name":"Ready","type":"string",
        "jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Weight","type":"integer","priority":1,"jsonPath":".spec.weight"}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "!(has(self.price) && has(self.priceAdjustment))",
        "message": "set price or priceAdjustment, not both",
    },
]))]
pub struct OverlaySpec {
    /// The offerings that the overlay applies to.
    #[schemars(schema_with = "requirement::overlay_schema")]
    pub requirements: Vec<NodeRequirement>,
    /// Where overlays meet, the heaviest wins. Unset counts as 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 10000))]
    pub weight: Option<i32>,
    /// The price per hour to use instead.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub price: Option<Price>,
    /// A signed amount or percentage to add to the price, such as -20%.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(
        pattern = r"^([+-][0-9]*\.?[0-9]+|\+[0-9]*\.?[0-9]+%|-([0-9]{1,2}(\.[0-9]+)?|100)%)$"
    ))]
    pub price_adjustment: Option<String>,
    /// Extended resources that the nodes will have.
    #[serde(default, skip_serializing_if = "Resources::is_empty")]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "!('cpu' in self || 'memory' in self \
                 || 'ephemeral-storage' in self || 'pods' in self)",
        "message": "capacity may hold only extended resources",
    }]))]
    pub capacity: Resources,
}

/// Whether the overlay is in use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OverlayStatus {
    /// ValidationSucceeded is False for an overlay that is invalid or that conflicts with another.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
}

impl OverlaySpec {
    pub fn price_change(&self) -> Result<Option<PriceChange>, FieldError> {
        let error = |problem: &str| FieldError::new("spec.priceAdjustment", problem);
        match (self.price, &self.price_adjustment) {
            (Some(_), Some(_)) => Err(error("cannot be combined with price; keep one")),
            (None, Some(adjustment)) => PriceChange::parse_adjustment(adjustment)
                .map(Some)
                .map_err(|problem| error(&problem)),
            (price, None) => Ok(price.map(PriceChange::Set)),
        }
    }

    pub fn validate(&self) -> Result<(), FieldError> {
        requirement::validate(&self.requirements, "spec.requirements", ParentKind::NodeOverlay)?;
        if self.weight.is_some_and(|weight| !(1..=10_000).contains(&weight)) {
            return Err(FieldError::new("spec.weight", "must be from 1 to 10000"));
        }
        for resource in self.capacity.keys() {
            let error = |problem| FieldError::new(format!("spec.capacity[{resource}]"), problem);
            labels::check_key(resource).map_err(error)?;
            if [CPU, MEMORY, EPHEMERAL_STORAGE, PODS].contains(&resource.as_str()) {
                return Err(error("only extended resources can be set; remove it".into()));
            }
        }
        self.price_change()?;
        Ok(())
    }
}
