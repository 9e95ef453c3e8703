//! The requirement algebra that pods, NodePools and NodeOverlays share.

use std::{collections::BTreeSet, fmt};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Text, brief_list, keys, labels::Labels, map::SortedMap};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
    Gte,
    Lte,
}

impl Operator {
    /// Whether the operator compares integers.
    pub fn compares(self) -> bool {
        matches!(self, Self::Gt | Self::Lt | Self::Gte | Self::Lte)
    }
}

/// One `{key, operator, values}` as it is written.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Expression {
    pub key: Text,
    pub operator: Operator,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<Text>,
}

impl Expression {
    /// The expression `key In values`.
    pub fn among(key: &str, values: impl IntoIterator<Item = impl Into<Text>>) -> Self {
        Self {
            key: key.into(),
            operator: Operator::In,
            values: values.into_iter().map(Into::into).collect(),
        }
    }

    /// Whether a label with this value matches. `None` stands for a missing label.
    pub fn admits(&self, value: Option<&str>) -> bool {
        let listed = || self.values.iter().any(|listed| Some(listed.as_str()) == value);
        match self.operator {
            Operator::In => listed(),
            Operator::NotIn => !listed(),
            _ => Requirement::from(self).admits(value),
        }
    }
}

impl fmt::Display for Expression {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {:?}", self.key, self.operator)?;
        if !self.values.is_empty() {
            write!(f, " [{}]", brief_list(&self.values))?;
        }
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Values {
    Only(BTreeSet<Text>),
    /// Every value but the listed ones. With a range, only the integers in that inclusive range.
    Except(BTreeSet<Text>, Option<(i64, i64)>),
}

/// The values that one label may have, and whether it may be missing.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Requirement {
    values: Values,
    may_be_absent: bool,
}

impl Default for Requirement {
    fn default() -> Self {
        Self { values: Values::Except(BTreeSet::new(), None), may_be_absent: true }
    }
}

impl From<&Expression> for Requirement {
    fn from(expression: &Expression) -> Self {
        let listed = || expression.values.iter().cloned().collect();
        let bound = match expression.values.as_slice() {
            [only] => only.parse::<i64>().ok(),
            _ => None,
        };
        // A comparison without a usable bound matches nothing.
        let range = |range: Option<(i64, i64)>| match range {
            Some(_) => Values::Except(BTreeSet::new(), range),
            None => Values::Only(BTreeSet::new()),
        };
        let values = match expression.operator {
            Operator::In => Values::Only(listed()),
            Operator::NotIn => Values::Except(listed(), None),
            Operator::Exists => Values::Except(BTreeSet::new(), None),
            Operator::DoesNotExist => Values::Only(BTreeSet::new()),
            Operator::Gt => range(bound.and_then(|n| n.checked_add(1)).map(|n| (n, i64::MAX))),
            Operator::Gte => range(bound.map(|n| (n, i64::MAX))),
            Operator::Lt => range(bound.and_then(|n| n.checked_sub(1)).map(|n| (i64::MIN, n))),
            Operator::Lte => range(bound.map(|n| (i64::MIN, n))),
        };
        Self {
            values,
            may_be_absent: matches!(expression.operator, Operator::NotIn | Operator::DoesNotExist),
        }
    }
}

impl Requirement {
    pub fn admits(&self, value: Option<&str>) -> bool {
        let Some(value) = value else { return self.may_be_absent };
        match &self.values {
            Values::Only(values) => values.contains(value),
            Values::Except(values, range) => {
                !values.contains(value)
                    && range.is_none_or(|(low, high)| {
                        value.parse().is_ok_and(|n: i64| low <= n && n <= high)
                    })
            }
        }
    }

    pub fn intersect(&mut self, other: &Self) {
        let admitted = |values: &BTreeSet<Text>, by: &Self| {
            Values::Only(values.iter().filter(|value| by.admits(Some(value))).cloned().collect())
        };
        self.values = match (&self.values, &other.values) {
            (Values::Only(values), _) => admitted(values, other),
            (_, Values::Only(values)) => admitted(values, self),
            (Values::Except(ours, our_range), Values::Except(theirs, their_range)) => {
                let range = match (*our_range, *their_range) {
                    (Some((our_low, our_high)), Some((their_low, their_high))) => {
                        Some((our_low.max(their_low), our_high.min(their_high)))
                    }
                    (range, None) | (None, range) => range,
                };
                Values::Except(ours | theirs, range)
            }
        };
        self.may_be_absent &= other.may_be_absent;
    }

    /// The admitted values, if they are a finite list.
    pub fn listed(&self) -> Option<&BTreeSet<Text>> {
        match &self.values {
            Values::Only(values) => Some(values),
            Values::Except(..) => None,
        }
    }

    /// Some admitted value that is also a valid label value.
    pub fn example(&self) -> Option<Text> {
        match &self.values {
            Values::Only(values) => values.first().cloned(),
            Values::Except(excluded, range) => {
                let (low, high) = range.unwrap_or((0, i64::MAX));
                (low.max(0)..=high)
                    .map(|n| Text::from(n.to_string()))
                    .find(|value| !excluded.contains(value))
            }
        }
    }

    /// Writes the requirement out as expressions on `key`, all of which must hold.
    pub fn expressions(&self, key: &Text) -> Vec<Expression> {
        let expression = |operator, values| Expression { key: key.clone(), operator, values };
        let bound = |operator, n: i64| expression(operator, vec![n.to_string().into()]);
        match &self.values {
            Values::Only(values) if values.is_empty() && self.may_be_absent => {
                vec![expression(Operator::DoesNotExist, vec![])]
            }
            Values::Only(values) => {
                vec![expression(Operator::In, values.iter().cloned().collect())]
            }
            Values::Except(excluded, range) => {
                let mut expressions = Vec::new();
                if !excluded.is_empty() {
                    let values = excluded.iter().cloned().collect();
                    expressions.push(expression(Operator::NotIn, values));
                }
                if let Some((low, high)) = *range {
                    if low > i64::MIN {
                        expressions.push(bound(Operator::Gte, low.max(0)));
                    }
                    if high < i64::MAX {
                        expressions.push(bound(Operator::Lte, high));
                    }
                } else if !self.may_be_absent {
                    expressions.push(expression(Operator::Exists, vec![]));
                }
                expressions
            }
        }
    }

    pub fn describe(&self, key: &Text) -> String {
        if self.listed().is_some_and(BTreeSet::is_empty) && !self.may_be_absent {
            return format!("{key} to have values that exclude each other");
        }
        self.expressions(key).iter().map(ToString::to_string).collect::<Vec<_>>().join(" and ")
    }
}

/// Requirements on node labels, all of which must hold. Keys are canonical.
pub type Requirements = SortedMap<Requirement>;

impl Requirements {
    pub fn of<'a>(expressions: impl IntoIterator<Item = &'a Expression>) -> Self {
        let mut all = Self::default();
        for expression in expressions {
            all.require(expression);
        }
        all
    }

    pub fn of_labels(labels: &Labels) -> Self {
        let mut all = Self::default();
        for (key, value) in labels.iter() {
            all.require(&Expression::among(key, [value.clone()]));
        }
        all
    }

    pub fn require(&mut self, expression: &Expression) {
        let mut requirement = Requirement::from(expression);
        // To the Azure disk driver, an empty zone means a node outside every zone. Azure gives
        // such a node the number of its fault domain as its zone label.
        if expression.key == keys::AZURE_DISK_ZONE
            && expression.values.iter().any(|zone| zone.is_empty())
            && let Values::Only(zones) = &mut requirement.values
        {
            zones.extend(["0", "1", "2"].map(Text::from));
        }
        self.entry(keys::canonical(&expression.key)).intersect(&requirement);
    }

    pub fn and(&self, other: &Self) -> Self {
        let mut both = self.clone();
        for (key, requirement) in other.iter() {
            both.entry(key).intersect(requirement);
        }
        both
    }

    pub fn admit(&self, labels: &Labels) -> bool {
        self.iter().all(|(key, requirement)| requirement.admits(labels.value(key)))
    }

    /// Whether the requirement on `key` lists `value`, as opposed to merely admitting it.
    pub fn names(&self, key: &str, value: &str) -> bool {
        self.get(key).and_then(Requirement::listed).is_some_and(|values| values.contains(value))
    }

    pub fn expressions(&self) -> impl Iterator<Item = Expression> {
        self.iter().flat_map(|(key, requirement)| requirement.expressions(key))
    }
}

#[cfg(test)]
mod tests {
    use super::{Operator::*, *};

    fn expression(operator: Operator, values: &[&str]) -> Expression {
        Expression {
            key: "k".into(),
            operator,
            values: values.iter().map(|value| Text::from(*value)).collect(),
        }
    }

    #[test]
    fn intersection_admits_what_both_sides_admit_and_survives_being_written_out() {
        let mut all = vec![expression(Exists, &[]), expression(DoesNotExist, &[])];
        all.extend(
            [In, NotIn]
                .into_iter()
                .flat_map(|op| [expression(op, &["2", "a"]), expression(op, &["4"])]),
        );
        all.extend(
            [Gt, Lt, Gte, Lte]
                .into_iter()
                .flat_map(|op| [expression(op, &["2"]), expression(op, &["4"])]),
        );
        for (a, b) in all.iter().flat_map(|a| all.iter().map(move |b| (a, b))) {
            let both = Requirements::of([a, b]);
            let rewritten = Requirements::of(&both.expressions().collect::<Vec<_>>());
            for value in
                [None, Some("1"), Some("2"), Some("3"), Some("4"), Some("5"), Some("a"), Some("")]
            {
                let expected = a.admits(value) && b.admits(value);
                assert_eq!(
                    both.get("k").unwrap().admits(value),
                    expected,
                    "{a} and {b} on {value:?}"
                );
                assert_eq!(
                    rewritten.get("k").unwrap().admits(value),
                    expected,
                    "{a} and {b}, rewritten"
                );
            }
            let both = both.get("k").unwrap();
            assert!(both.example().is_none_or(|value| both.admits(Some(&value))));
        }
    }

    #[test]
    fn bounds_need_integers() {
        assert!(expression(Gt, &["4"]).admits(Some("5")));
        for value in [None, Some("4"), Some("five"), Some("5.0")] {
            assert!(!expression(Gt, &["4"]).admits(value), "{value:?}");
        }
        assert!(!expression(Gt, &["x"]).admits(Some("5")));
    }

    #[test]
    fn old_keys_are_read_as_current_ones() {
        let requirements =
            Requirements::of([&Expression::among("beta.kubernetes.io/arch", ["arm64"])]);
        assert!(requirements.names(keys::ARCH, "arm64"));
    }
}
