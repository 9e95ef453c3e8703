//! Requirements as pools, claims and overlays write them.

use schemars::{Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::schema::{LABEL_KEY, unrestricted};
use crate::model::{
    FieldError, Text, keys, labels,
    requirement::{Expression, Operator, Requirements},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeRequirement {
    pub key: Text,
    pub operator: Operator,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<Text>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_values: Option<usize>,
}

impl From<Expression> for NodeRequirement {
    fn from(Expression { key, operator, values }: Expression) -> Self {
        Self { key, operator, values, min_values: None }
    }
}

pub fn combine(written: &[NodeRequirement]) -> Requirements {
    let mut all = Requirements::default();
    for NodeRequirement { key, operator, values, .. } in written.iter().cloned() {
        all.require(&Expression { key, operator, values });
    }
    all
}

/// Whose requirements these are; the rules differ slightly.
#[derive(Clone, Copy, PartialEq)]
pub enum Holder {
    Pool,
    Claim,
    Overlay,
}

/// The schema's rules for files that no API server has seen, and the rules that the schema cannot state.
pub fn validate(
    written: &[NodeRequirement],
    field: &str,
    holder: Holder,
) -> Result<(), FieldError> {
    if written.len() > 100 {
        return Err(FieldError::new(field, "has more than 100 entries; merge some"));
    }
    for (index, requirement) in written.iter().enumerate() {
        requirement.validate(holder).map_err(|(part, problem)| {
            FieldError::new(format!("{field}[{index}].{part}"), problem)
        })?;
    }
    Ok(())
}

impl NodeRequirement {
    fn validate(&self, holder: Holder) -> Result<(), (&'static str, String)> {
        let Self { key, operator, values, min_values } = self;
        labels::check_key(key).map_err(|problem| ("key", problem))?;
        if keys::is_restricted(key) && (holder == Holder::Pool || key != keys::NODE_POOL) {
            return Err(("key", format!("{key} is restricted; remove this requirement")));
        }
        values
            .iter()
            .try_for_each(|value| labels::check_value(value))
            .map_err(|problem| ("values", problem))?;
        if values.is_empty()
            && (*operator == Operator::In
                || *operator == Operator::NotIn && holder == Holder::Overlay)
        {
            return Err(("values", format!("operator {operator:?} needs at least one value")));
        }
        if operator.compares()
            && !matches!(values.as_slice(), [only] if only.parse::<i64>().is_ok_and(|n| n >= 0))
        {
            return Err((
                "values",
                format!("operator {operator:?} needs exactly one whole number, 0 or more"),
            ));
        }
        let wanted = min_values.unwrap_or(1);
        if !(1..=50).contains(&wanted) || *operator == Operator::In && wanted > values.len() {
            return Err((
                "minValues",
                "must be from 1 to 50, and no more than the number of values".into(),
            ));
        }
        let known =
            values.iter().filter(|value| value.parse::<super::catalog::CapacityType>().is_ok());
        if key == keys::CAPACITY_TYPE && *operator == Operator::In && known.count() < wanted {
            return Err((
                "values",
                format!("needs at least {wanted} of on-demand, spot and reserved"),
            ));
        }
        Ok(())
    }
}

fn list_schema(generator: &mut SchemaGenerator, holder: Holder) -> Schema {
    let allowed: &[&str] = match holder {
        Holder::Pool => &[keys::CAPACITY_TYPE],
        Holder::Claim | Holder::Overlay => &[keys::CAPACITY_TYPE, keys::NODE_POOL],
    };
    let mut properties = json!({
        "key": {
            "description": "The node label.",
            "type": "string",
            "maxLength": 316,
            "pattern": LABEL_KEY,
            "x-kubernetes-validations": [{
                "rule": unrestricted("self", allowed),
                "message": format!("kubernetes.io/hostname and karpenter.sh labels are restricted, except {}", allowed.join(" and ")),
            }],
        },
        "operator": generator.subschema_for::<Operator>(),
        "values": {
            "description": "The values for In and NotIn, or one whole number for Gt, Lt, Gte and Lte.",
            "type": "array",
            "items": {"type": "string"},
            "x-kubernetes-list-type": "atomic",
        },
    });
    let listing = if holder == Holder::Overlay { "['In', 'NotIn']" } else { "['In']" };
    let mut rules = vec![
        json!({
            "rule": format!("self.all(r, !(r.operator in {listing}) || has(r.values) && size(r.values) > 0)"),
            "message": format!("operators {listing} need at least one value"),
        }),
        json!({
            "rule": "self.all(r, !(r.operator in ['Gt', 'Lt', 'Gte', 'Lte']) || has(r.values) && size(r.values) == 1 && int(r.values[0]) >= 0)",
            "message": "operators Gt, Lt, Gte and Lte need exactly one whole number, 0 or more",
        }),
    ];
    if holder != Holder::Overlay {
        properties["minValues"] = json!({
            "description": "How many different values of the label a node's candidate instance types must keep.",
            "type": "integer",
            "minimum": 1,
            "maximum": 50,
        });
        rules.push(json!({
            "rule": "self.all(r, r.operator != 'In' || !has(r.minValues) || has(r.values) && size(r.values) >= r.minValues)",
            "message": "minValues may not exceed the number of values",
        }));
    }
    json_schema!({
        "type": "array",
        "maxItems": 100,
        "x-kubernetes-list-type": "atomic",
        "x-kubernetes-validations": rules,
        "items": {"type": "object", "required": ["key", "operator"], "properties": properties},
    })
}

pub(super) fn pool_schema(generator: &mut SchemaGenerator) -> Schema {
    list_schema(generator, Holder::Pool)
}

pub(super) fn claim_schema(generator: &mut SchemaGenerator) -> Schema {
    list_schema(generator, Holder::Claim)
}

pub(super) fn overlay_schema(generator: &mut SchemaGenerator) -> Schema {
    list_schema(generator, Holder::Overlay)
}
