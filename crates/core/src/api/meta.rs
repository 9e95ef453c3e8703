//! Object metadata, without the parts that we never read.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::{Deserialize, Deserializer, Serialize, de::Error};
use serde_json::Value;

use crate::model::{
    Text,
    labels::Labels,
    names::{NamespacedName, Uid},
};

/// A `resourceVersion`. Within one kind, it grows with every write. It is zero for an object that
/// no API server has stored, such as one from a manifest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u64);

impl<'de> Deserialize<'de> for Version {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = Text::deserialize(deserializer)?;
        // Kubernetes treats an empty version as one that is not set.
        if text.is_empty() {
            return Ok(Self::default());
        }
        // Watch events are ordered by version, so reading any other text as zero would make a new
        // event look stale.
        match text.parse() {
            Ok(version) => Ok(Self(version)),
            Err(_) => Err(D::Error::custom(format!(
                "{text:?} is not a resourceVersion; write a whole number, or leave it out"
            ))),
        }
    }
}

impl Serialize for Version {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Meta {
    pub name: Text,
    pub namespace: Text,
    pub uid: Uid,
    pub resource_version: Version,
    pub generation: i64,
    pub labels: Labels,
    pub annotations: Labels,
    pub finalizers: Vec<Text>,
    pub owner_references: Vec<Owner>,
    pub creation_timestamp: Option<Time>,
    pub deletion_timestamp: Option<Time>,
}

impl Meta {
    /// The API server always sets this. An object from a file may lack it, and then counts as older
    /// than any other.
    pub fn created(&self) -> Timestamp {
        self.creation_timestamp.as_ref().map_or(Timestamp::UNIX_EPOCH, |time| time.0)
    }

    pub fn deleted(&self) -> Option<Timestamp> {
        self.deletion_timestamp.as_ref().map(|time| time.0)
    }

    pub fn is_deleting(&self) -> bool {
        self.deletion_timestamp.is_some()
    }

    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        self.finalizers.iter().any(|existing| existing == finalizer)
    }

    pub fn controller(&self) -> Option<&Owner> {
        self.owner_references.iter().find(|owner| owner.controller == Some(true))
    }

    pub fn namespaced_name(&self) -> NamespacedName {
        NamespacedName::new(&self.namespace, &self.name)
    }
}

/// An entry of `metadata.ownerReferences`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Owner {
    pub api_version: Text,
    pub kind: Text,
    pub name: Text,
    pub uid: Uid,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub controller: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block_owner_deletion: Option<bool>,
}

impl Owner {
    pub fn new(api_version: &str, kind: &str, meta: &Meta) -> Self {
        Self {
            api_version: api_version.into(),
            kind: kind.into(),
            name: meta.name.clone(),
            uid: meta.uid.clone(),
            ..Self::default()
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Object<Spec, Status = Nothing> {
    #[serde(default)]
    pub metadata: Meta,
    pub spec: Spec,
    #[serde(default)]
    pub status: Status,
}

/// An object whose `spec` may be missing.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Lenient<Spec: Default, Status: Default = Nothing> {
    pub metadata: Meta,
    pub spec: Spec,
    pub status: Status,
}

/// Takes the place of a status that is not read.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Nothing {}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct MetaOnly {
    pub metadata: Meta,
}

/// Reads a boolean, also in the spellings of YAML 1.1, which kubectl accepts. The YAML parser
/// cannot do this for us, because in any other field `N` and `no` must stay text.
pub fn flag<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    let value = Value::deserialize(deserializer)?;
    if let Value::Bool(flag) = value {
        return Ok(flag);
    }
    match value.as_str().map(str::to_lowercase).as_deref() {
        Some("yes" | "y" | "on") => Ok(true),
        Some("no" | "n" | "off") => Ok(false),
        _ => Err(D::Error::custom("write true or false")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_resource_version_is_a_number_or_unset() {
        let version = |metadata: Value| Meta::deserialize(metadata).map(|it| it.resource_version);
        assert_eq!(version(json!({"resourceVersion": "42"})).unwrap(), Version(42));
        assert_eq!(version(json!({"resourceVersion": ""})).unwrap(), Version(0));
        assert_eq!(version(json!({})).unwrap(), Version(0));
        for text in ["latest", "-1", "1.5", "18446744073709551616"] {
            let error = version(json!({"resourceVersion": text})).unwrap_err();
            assert!(error.to_string().contains("is not a resourceVersion"), "{error}");
        }
    }
}
