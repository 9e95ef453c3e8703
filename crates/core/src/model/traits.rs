//! The settings that a node keeps for life, field by field, so that a change can be named.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Text, labels::Labels, names::digest, path::FieldPath};

/// Starts a value that stands for another.
const CONCEALED: char = '#';
const MAX_SHOWN: usize = 256;

/// Values by the path of their field. It is stored on claims. A null or empty field counts as unset.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Traits(Labels);

#[derive(Debug, PartialEq)]
pub struct Change<'a> {
    pub field: &'a str,
    pub old: Option<&'a str>,
    pub new: Option<&'a str>,
}

fn flatten(path: &str, value: &Value, leaf: &mut impl FnMut(&str, &str)) {
    match value {
        Value::Null => {}
        Value::String(text) if text.is_empty() => {}
        Value::String(text) => leaf(path, text),
        Value::Array(items) => {
            (0..).zip(items).for_each(|(at, item)| flatten(&format!("{path}[{at}]"), item, leaf))
        }
        Value::Object(fields) => {
            fields.iter().for_each(|(name, it)| flatten(&format!("{path}.{name}"), it, leaf))
        }
        other => leaf(path, &other.to_string()),
    }
}

/// Only 32 bits: enough to notice a change, and too few to confirm a guess at a secret.
fn stand_in(text: &str) -> Text {
    format!("{CONCEALED}{:08x}", digest(text.as_bytes()) >> 32).into()
}

impl Traits {
    /// Shows the `public` fields of an object. Any other may hold a secret.
    pub fn of(object: &Value, public: &[FieldPath]) -> Self {
        let mut traits = Self::default();
        traits.sort_out("", object, public);
        traits
    }

    fn sort_out(&mut self, prefix: &str, object: &Value, public: &[FieldPath]) {
        for (name, value) in object.as_object().into_iter().flatten() {
            let (path, inside) = (format!("{prefix}{name}"), format!("{prefix}{name}."));
            if public.iter().any(|it| it.holds(&path)) {
                self.show(&path, value);
            } else if value.is_object() && public.iter().any(|it| it.as_str().starts_with(&inside))
            {
                self.sort_out(&inside, value, public);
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

    pub fn show(&mut self, path: &str, value: &Value) {
        flatten(path, value, &mut |path, text| {
            self.0.insert(path, if text.len() > MAX_SHOWN { stand_in(text) } else { text.into() });
        });
    }

    /// Keeps one digest of the whole value, which may be secret.
    pub fn conceal(&mut self, path: &str, value: &Value) {
        let mut leaves = Labels::default();
        flatten("", value, &mut |path, text| leaves.set(path, text));
        if !leaves.is_empty() {
            self.0.insert(path, stand_in(&serde_json::json!(leaves).to_string()));
        }
    }

    pub fn changes_to<'a>(&'a self, new: &'a Self) -> impl Iterator<Item = Change<'a>> {
        let fields = new.0.keys().chain(self.0.keys().filter(|field| !new.0.contains(field)));
        let both =
            fields.map(|field| Change { field, old: self.0.value(field), new: new.0.value(field) });
        both.filter(|change| change.old != change.new)
    }
}

impl fmt::Display for Change<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [old, new] = [self.old, self.new].map(|value| match value {
            None => "unset".into(),
            Some(digest) if digest.starts_with(CONCEALED) => format!("a withheld value ({digest})"),
            Some(text) => format!("{text:?}"),
        });
        write!(f, "{} changed from {old} to {new}", self.field)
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
