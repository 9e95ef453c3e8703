//! Fields of objects whose shape only a profile knows.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Text;

/// Field names with dots between. When reading, a number picks an item of a list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct FieldPath(Text);

impl FieldPath {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns null for a field that is missing.
    pub fn get<'a>(&self, object: &'a Value) -> &'a Value {
        let mut value = object;
        for segment in self.0.split('.') {
            value = match segment.parse::<usize>() {
                Ok(index) if value.is_array() => &value[index],
                _ => &value[segment],
            };
        }
        value
    }

    /// Returns the field for writing. Each parent that is not an object is replaced by one.
    pub fn slot<'a>(&self, object: &'a mut Value) -> &'a mut Value {
        let mut value = object;
        for segment in self.0.split('.') {
            if !value.is_object() {
                *value = Map::new().into();
            }
            value = &mut value[segment];
        }
        value
    }

    /// Removes the field and returns its value.
    pub fn take(&self, object: &mut Value) -> Option<Value> {
        let mut segments = self.0.split('.');
        let last = segments.next_back()?;
        let mut parent = object;
        for segment in segments {
            parent = parent.get_mut(segment)?;
        }
        parent.as_object_mut()?.remove(last)
    }

    /// Whether `path` is this field, or inside it.
    pub fn holds(&self, path: &str) -> bool {
        path.strip_prefix(self.as_str())
            .is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
    }
}

impl From<&str> for FieldPath {
    fn from(path: &str) -> Self {
        Self(path.into())
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_path_reads_writes_and_removes_whatever_is_on_the_way() {
        let mut object = json!({"a": [{"b": 1}], "c": "text"});
        assert_eq!(
            [FieldPath::from("a.0.b").get(&object), FieldPath::from("c.d.7").get(&object)],
            [&json!(1), &Value::Null]
        );
        *FieldPath::from("c.d").slot(&mut object) = 2.into();
        assert_eq!(
            [FieldPath::from("c.d").take(&mut object), FieldPath::from("a.x.y").take(&mut object)],
            [Some(2.into()), None]
        );
        assert_eq!(
            ["a", "a.b", "a[0]", "ab"].map(|path| FieldPath::from("a").holds(path)),
            [true, true, true, false]
        );
    }
}
