//! The settings that a node keeps for life, field by field, so that a change can be named.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Text, labels::Labels, names::digest, path::FieldPath};

/// Marks a value as the digest of one that is secret or too long to store.
const DIGEST_PREFIX: char = '#';
const MAX_SHOWN_LENGTH: usize = 256;

/// Values by the path of their field, as they are stored on NodeClaims. A null or empty field
/// counts as unset.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Traits(Labels);

#[derive(Debug, PartialEq)]
pub struct Change<'a> {
    pub field: &'a str,
    pub old: Option<&'a str>,
    pub new: Option<&'a str>,
}

/// Calls `visit` with the path and the text of each scalar in `value` that is set.
fn flatten(path: &str, value: &Value, visit: &mut impl FnMut(&str, &str)) {
    match value {
        Value::Null => {}
        Value::String(text) if text.is_empty() => {}
        Value::String(text) => visit(path, text),
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                flatten(&format!("{path}[{index}]"), item, visit);
            }
        }
        Value::Object(fields) => {
            for (name, field) in fields {
                flatten(&format!("{path}.{name}"), field, visit);
            }
        }
        other => visit(path, &other.to_string()),
    }
}

/// The digest has only 32 bits: enough to notice a change, and too few to confirm a guess at a
/// secret.
fn short_digest(text: &str) -> Text {
    format!("{DIGEST_PREFIX}{:08x}", digest(text.as_bytes()) >> 32).into()
}

impl Traits {
    /// Records the values of the `public` fields of an object. Any other field may hold a secret,
    /// so only its digest is recorded.
    pub fn of(object: &Value, public: &[FieldPath]) -> Self {
        let mut traits = Self::default();
        traits.add_fields("", object, public);
        traits
    }

    fn add_fields(&mut self, prefix: &str, object: &Value, public: &[FieldPath]) {
        let Some(fields) = object.as_object() else { return };
        for (name, value) in fields {
            let path = format!("{prefix}{name}");
            let child_prefix = format!("{path}.");
            let is_child = |field: &FieldPath| field.as_str().starts_with(&child_prefix);
            if public.iter().any(|field| field.holds(&path)) {
                self.show(&path, value);
            } else if value.is_object() && public.iter().any(is_child) {
                self.add_fields(&child_prefix, value, public);
            } else {
                self.conceal(&path, value);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn read(stored: &str) -> Option<Self> {
        serde_json::from_str(stored).ok()
    }

    pub fn stored(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// Records each scalar in `value` under its own path. A long one is recorded as a digest.
    pub fn show(&mut self, path: &str, value: &Value) {
        flatten(path, value, &mut |path, text| {
            let shown =
                if text.len() > MAX_SHOWN_LENGTH { short_digest(text) } else { text.into() };
            self.0.insert(path, shown);
        });
    }

    /// Records one digest of the whole value, which may be secret.
    pub fn conceal(&mut self, path: &str, value: &Value) {
        let mut leaves = Labels::default();
        flatten("", value, &mut |path, text| leaves.set(path, text));
        if !leaves.is_empty() {
            self.0.insert(path, short_digest(&serde_json::json!(leaves).to_string()));
        }
    }

    pub fn changes_to<'a>(&'a self, new: &'a Self) -> impl Iterator<Item = Change<'a>> {
        let removed = self.0.keys().filter(|field| !new.0.contains(field));
        let fields = new.0.keys().chain(removed);
        fields
            .map(|field| Change { field, old: self.0.value(field), new: new.0.value(field) })
            .filter(|change| change.old != change.new)
    }
}

fn describe(value: Option<&str>) -> String {
    match value {
        None => "unset".into(),
        Some(digest) if digest.starts_with(DIGEST_PREFIX) => format!("a withheld value ({digest})"),
        Some(text) => format!("{text:?}"),
    }
}

impl fmt::Display for Change<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} changed from {} to {}", self.field, describe(self.old), describe(self.new))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn changes(old: Value, new: Value) -> Vec<String> {
        let [old, new] = [old, new].map(|value| {
            let mut traits = Traits::default();
            traits.show("open", &value["open"]);
            traits.conceal("secret", &value["secret"]);
            traits
        });
        old.changes_to(&new).map(|change| change.to_string()).collect()
    }

    #[test]
    fn a_change_is_named_with_both_values_unless_they_are_concealed() {
        let named = changes(
            json!({"open": {"disks": [{"size": 1}], "a": false}}),
            json!({"open": {"disks": [{"size": 2}]}}),
        );
        assert_eq!(
            named,
            [
                r#"open.disks[0].size changed from "1" to "2""#,
                r#"open.a changed from "false" to unset"#
            ]
        );
        let hidden = changes(json!({"secret": ["hunter2"]}), json!({"secret": ["hunter3"]}));
        assert!(
            hidden.len() == 1
                && hidden[0].starts_with("secret changed")
                && !hidden[0].contains("hunter")
        );
    }

    #[test]
    fn empty_fields_count_as_unset() {
        let empty = json!({"a": "", "b": [], "c": {"d": null}});
        assert_eq!(changes(json!({"open": empty, "secret": empty}), json!({})), [""; 0]);
    }
}
