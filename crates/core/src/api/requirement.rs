//! Requirements as they are written in NodePools, NodeClaims and NodeOverlays.

use schemars::{Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    catalog::CapacityType,
    schema::{LABEL_KEY, unrestricted_label_rule},
};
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

/// Intersects the requirements on each key. `minValues` is left out.
pub fn combine(requirements: &[NodeRequirement]) -> Requirements {
    let mut all = Requirements::default();
    for NodeRequirement { key, operator, values, .. } in requirements.iter().cloned() {
        all.require(&Expression { key, operator, values });
    }
    all
}

/// The kind of object that a list of requirements is in. The rules differ slightly by kind.
#[derive(Clone, Copy, PartialEq)]
pub enum ParentKind {
    NodePool,
    NodeClaim,
    NodeOverlay,
}

/// Checks the schema's rules, for files that no API server has seen, and the rules that the schema
/// cannot state.
pub fn validate(
    requirements: &[NodeRequirement],
    field: &str,
    parent: ParentKind,
) -> Result<(), FieldError> {
    if requirements.len() > 100 {
        return Err(FieldError::new(field, "has more than 100 entries; merge some"));
    }
    for (index, requirement) in requirements.iter().enumerate() {
        if let Err((subfield, problem)) = requirement.validate(parent) {
            return Err(FieldError::new(format!("{field}[{index}].{subfield}"), problem));
        }
    }
    Ok(())
}

impl NodeRequirement {
    /// An error holds the name of the field and the problem with it.
    fn validate(&self, parent: ParentKind) -> Result<(), (&'static str, String)> {
        let Self { key, operator, values, min_values } = self;
        labels::check_key(key).map_err(|problem| ("key", problem))?;
        if keys::is_restricted(key) && (parent == ParentKind::NodePool || key != keys::NODE_POOL) {
            return Err(("key", format!("{key} is restricted; remove this requirement")));
        }
        for value in values {
            labels::check_value(value).map_err(|problem| ("values", problem))?;
        }
        let needs_values = match operator {
            Operator::In => true,
            Operator::NotIn => parent == ParentKind::NodeOverlay,
            _ => false,
        };
        if needs_values && values.is_empty() {
            return Err(("values", format!("operator {operator:?} needs at least one value")));
        }
        let is_whole_number = |value: &Text| value.parse::<i64>().is_ok_and(|number| number >= 0);
        if operator.compares() && !matches!(values.as_slice(), [only] if is_whole_number(only)) {
            let problem =
                format!("operator {operator:?} needs exactly one whole number, 0 or more");
            return Err(("values", problem));
        }
        let min_values = min_values.unwrap_or(1);
        if !(1..=50).contains(&min_values)
            || (*operator == Operator::In && min_values > values.len())
        {
            let problem = "must be from 1 to 50, and no more than the number of values";
            return Err(("minValues", problem.into()));
        }
        if key == keys::CAPACITY_TYPE && *operator == Operator::In {
            let known = values.iter().filter(|value| value.parse::<CapacityType>().is_ok());
            if known.count() < min_values {
                let problem = format!(
                    "needs at least {min_values} of on-demand, spot and reserved, but has {values:?}"
                );
                return Err(("values", problem));
            }
        }
        Ok(())
    }
}

fn list_schema(generator: &mut SchemaGenerator, parent: ParentKind) -> Schema {
    let allowed: &[&str] = match parent {
        ParentKind::NodePool => &[keys::CAPACITY_TYPE],
        ParentKind::NodeClaim | ParentKind::NodeOverlay => &[keys::CAPACITY_TYPE, keys::NODE_POOL],
    };
    let mut properties = json!({
        "key": {
            "description": "The node label.",
            "type": "string",
            "maxLength": 316,
            "pattern": LABEL_KEY,
            "x-kubernetes-validations": [{
                "rule": unrestricted_label_rule("self", allowed),
                "message": format!(
                    "kubernetes.io/hostname and karpenter.sh labels are restricted, except {}",
                    allowed.join(" and ")
                ),
            }],
        },
        "operator": generator.subschema_for::<Operator>(),
        "values": {
            "description": "The values for In and NotIn, \
                            or one whole number for Gt, Lt, Gte and Lte.",
            "type": "array",
            "items": {"type": "string"},
            "x-kubernetes-list-type": "atomic",
        },
    });
    let operators = if parent == ParentKind::NodeOverlay { "['In', 'NotIn']" } else { "['In']" };
    let mut rules = vec![
        json!({
            "rule": format!(
                "self.all(r, !(r.operator in {operators}) || has(r.values) && size(r.values) > 0)"
            ),
            "message": format!("operators {operators} need at least one value"),
        }),
        json!({
            "rule": "self.all(r, !(r.operator in ['Gt', 'Lt', 'Gte', 'Lte']) \
                     || has(r.values) && size(r.values) == 1 && int(r.values[0]) >= 0)",
            "message": "operators Gt, Lt, Gte and Lte need exactly one whole number, 0 or more",
        }),
    ];
    if parent != ParentKind::NodeOverlay {
        properties["minValues"] = json!({
            "description": "How many different values of the label \
                            a node's candidate instance types must keep.",
            "type": "integer",
            "minimum": 1,
            "maximum": 50,
        });
        rules.push(json!({
            "rule": "self.all(r, r.operator != 'In' || !has(r.minValues) \
                     || has(r.values) && size(r.values) >= r.minValues)",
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
    list_schema(generator, ParentKind::NodePool)
}

pub(super) fn claim_schema(generator: &mut SchemaGenerator) -> Schema {
    list_schema(generator, ParentKind::NodeClaim)
}

pub(super) fn overlay_schema(generator: &mut SchemaGenerator) -> Schema {
    list_schema(generator, ParentKind::NodeOverlay)
}
