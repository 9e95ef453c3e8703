//! Typed views of Cluster API's objects that cannot fail to be read.
//!
//! One struct covers both v1beta1 and v1beta2. A field that is missing, null or of an unexpected
//! type reads as unset, and the fields around it are still read.
//!
//! Use these functions only through [`read`]. They carry on after an error, which is sound for a
//! parsed [`Value`] but not for a stream of text.

use serde::{Deserialize, Deserializer};
use serde_json::Value;

pub fn read<'a, T: Deserialize<'a> + Default>(value: &'a Value) -> T {
    T::deserialize(value).unwrap_or_default()
}

pub fn or_default<'de, D, T>(field: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Ok(T::deserialize(field).unwrap_or_default())
}

/// Reads a string. As in Kubernetes, an empty string is unset.
pub fn string<'de, D: Deserializer<'de>>(field: D) -> Result<Option<&'de str>, D::Error> {
    Ok(<&str>::deserialize(field).ok().filter(|text| !text.is_empty()))
}

/// Reads a list item by item, so that one malformed item does not hide the others.
pub fn list<'de, D, T>(field: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    struct Item<T>(T);

    impl<'de, T: Deserialize<'de> + Default> Deserialize<'de> for Item<T> {
        fn deserialize<D: Deserializer<'de>>(item: D) -> Result<Self, D::Error> {
            or_default(item).map(Self)
        }
    }

    let items: Vec<Item<T>> = or_default(field)?;
    Ok(items.into_iter().map(|item| item.0).collect())
}

/// An object of which only the name matters.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Named<'a> {
    #[serde(borrow, deserialize_with = "string")]
    pub name: Option<&'a str>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub struct Condition<'a> {
    #[serde(borrow, rename = "type", deserialize_with = "string")]
    type_: Option<&'a str>,
    #[serde(borrow, deserialize_with = "string")]
    status: Option<&'a str>,
    #[serde(borrow, deserialize_with = "string")]
    pub reason: Option<&'a str>,
    #[serde(borrow, deserialize_with = "string")]
    pub message: Option<&'a str>,
}

impl Condition<'_> {
    pub fn is_true(self) -> bool {
        self.status == Some("True")
    }

    pub fn is_false(self) -> bool {
        self.status == Some("False")
    }
}

#[derive(Default, Deserialize)]
pub struct Conditions<'a>(#[serde(borrow, deserialize_with = "list")] Vec<Condition<'a>>);

impl<'a> Conditions<'a> {
    /// A condition that is absent is neither true nor false.
    pub fn get(&self, type_: &str) -> Condition<'a> {
        self.0.iter().find(|condition| condition.type_ == Some(type_)).copied().unwrap_or_default()
    }
}
