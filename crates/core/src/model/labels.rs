//! Label sets, their syntax, and selectors over them.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{
    Text, keys,
    map::SortedMap,
    names::is_dns_subdomain,
    requirement::{Expression, Operator},
};

pub type Labels = SortedMap<Text>;

impl Labels {
    pub fn value(&self, key: &str) -> Option<&str> {
        self.get(key).map(Text::as_str)
    }

    pub fn set(&mut self, key: &str, value: impl AsRef<str>) {
        self.insert(key, value.as_ref().into());
    }

    pub fn is_windows(&self) -> bool {
        self.value(keys::OS) == Some("windows")
    }
}

/// Whether `text` is valid as the part of a label key after the prefix.
fn is_label_name(text: &str) -> bool {
    text.len() <= 63
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.ends_with(|c: char| c.is_ascii_alphanumeric())
        && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
}

pub fn check_key(key: &str) -> Result<(), String> {
    let is_valid = match key.split_once('/') {
        Some((prefix, name)) => is_dns_subdomain(prefix) && is_label_name(name),
        None => is_label_name(key),
    };
    if is_valid {
        return Ok(());
    }
    Err(format!(
        "{key:?} is not a label key; use up to 63 letters, digits, '-', '_' or '.', \
         after an optional DOMAIN/"
    ))
}

pub fn check_value(value: &str) -> Result<(), String> {
    if value.is_empty() || is_label_name(value) {
        return Ok(());
    }
    Err(format!("{value:?} is not a label value; use up to 63 letters, digits, '-', '_' or '.'"))
}

/// Checks a key and then its value.
pub(crate) fn check_label(key: &str, value: &str) -> Result<(), String> {
    check_key(key)?;
    check_value(value)
}

/// A Kubernetes label selector. An empty one matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub match_labels: Labels,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub match_expressions: Vec<Expression>,
}

impl Selector {
    pub fn of(match_labels: Labels) -> Self {
        Self { match_labels, match_expressions: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.match_labels.is_empty() && self.match_expressions.is_empty()
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self
                .match_expressions
                .iter()
                .all(|expression| expression.admits(labels.value(&expression.key)))
    }

    pub fn keys(&self) -> impl Iterator<Item = &Text> {
        self.match_labels
            .keys()
            .chain(self.match_expressions.iter().map(|expression| &expression.key))
    }

    /// Applies `matchLabelKeys` (with `In`) or `mismatchLabelKeys` (with `NotIn`): each key is
    /// compared with the pod's own value. Keys that the pod lacks are skipped.
    pub fn narrow(&mut self, keys: &[Text], operator: Operator, pod_labels: &Labels) {
        for key in keys {
            let Some(value) = pod_labels.get(key) else { continue };
            let expression = Expression { key: key.clone(), operator, values: vec![value.clone()] };
            if !self.match_expressions.contains(&expression) {
                self.match_expressions.push(expression);
            }
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let labels = self.match_labels.iter().map(|(key, value)| format!("{key}={value}"));
        let parts: Vec<_> =
            labels.chain(self.match_expressions.iter().map(ToString::to_string)).collect();
        if parts.is_empty() { f.write_str("any labels") } else { f.write_str(&parts.join(", ")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn syntax_keeps_labels_out_of_command_lines() {
        assert!(check_key("example.com/team_a.b").is_ok() && check_value("").is_ok());
        for bad in ["a,b=c", "a b", "-a", "$(id)", "a\n", &"a".repeat(64)] {
            assert!(check_key(bad).is_err() && check_value(bad).is_err(), "{bad}");
        }
        assert!(check_key("Example.com/a").is_err() && check_key("a/b/c").is_err());
    }
}
