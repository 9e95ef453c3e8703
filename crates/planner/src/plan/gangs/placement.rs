//! The terms that confine a gang's pods to one zone, one size or certain nodes.

use karpenter_capi_core::{
    model::{
        Text, keys,
        labels::Labels,
        pod::NODE_NAME_FIELD,
        requirement::{Expression, Operator, Requirements},
    },
    state::snapshot::{Gang, Snapshot},
};

use crate::plan::problem::targets::UNNAMED;

/// The values of a gang's shared keys on one node.
pub type Domain = Vec<Option<Text>>;
/// A node must meet one term of each entry.
pub type Placement = Vec<Vec<Requirements>>;

fn on_label(key: &str, value: Option<&Text>, [listed, absent]: [Operator; 2]) -> Expression {
    let operator = if value.is_some() { listed } else { absent };
    Expression { operator, ..Expression::among(key, value.cloned()) }
}

pub fn within(gang: &Gang, domain: &Domain) -> Placement {
    let pairs = gang.shared_keys.iter().zip(domain);
    let terms = pairs
        .map(|(key, value)| on_label(key, value.as_ref(), [Operator::In, Operator::DoesNotExist]));
    terms.map(|it| vec![Requirements::of(&[it])]).collect()
}

pub fn outside(gang: &Gang, domain: &Domain) -> Vec<Requirements> {
    let pairs = gang.shared_keys.iter().zip(domain);
    let terms = pairs
        .map(|(key, value)| on_label(key, value.as_ref(), [Operator::NotIn, Operator::Exists]));
    terms.map(|it| Requirements::of(&[it])).collect()
}

pub fn domain_of(gang: &Gang, labels: &Labels) -> Domain {
    // Azure gives the nodes outside all zones a fault domain as their zone, which no plan can choose.
    let is_chosen = |key: &str, value: &Text| key != keys::ZONE || value.parse::<u8>().is_err();
    gang.shared_keys
        .iter()
        .map(|key| labels.get(key).filter(|it| is_chosen(key, it)).cloned())
        .collect()
}

/// Where the gang's pods may go, before any zone or size is tried.
pub fn given_placement(gang: &Gang) -> Placement {
    let mut placement = Vec::new();
    if let Some(labels) = &gang.settled_on {
        let values = gang.shared_keys.iter().zip(domain_of(gang, labels));
        let known = values.filter_map(|(key, value)| Some(Expression::among(key, [value?])));
        placement.extend(known.map(|it| vec![Requirements::of(&[it])]));
    }
    placement
}

pub fn has_choice(gang: &Gang) -> bool {
    !gang.shared_keys.is_empty() && gang.settled_on.is_none()
}

/// Admits only the nodes that pods can use now.
pub fn in_service(snapshot: &Snapshot) -> Vec<Requirements> {
    let others = snapshot.nodes.iter().filter(|node| !node.is_initialized || !node.is_ready);
    not_on(others.filter_map(|node| node.node.as_deref()).chain([UNNAMED]))
}

pub fn only_on<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<Requirements> {
    // No node has an empty name, and the list must not be empty.
    vec![Requirements::of(&[Expression::among(NODE_NAME_FIELD, names.into_iter().chain([""]))])]
}

pub fn not_on<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<Requirements> {
    let listed = Expression::among(NODE_NAME_FIELD, names);
    vec![Requirements::of(&[Expression { operator: Operator::NotIn, ..listed }])]
}
