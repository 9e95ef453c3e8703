//! The objects in the Cluster's namespace, of whatever provider and API version.

use std::{collections::BTreeMap, sync::Arc};

use serde::Deserialize;
use serde_json::Value;

use super::{NotReady, lenient, terms::Trust};
use crate::{
    api::{kind::GroupKind, meta::Meta},
    model::{Text, labels::Labels},
};

/// The status fields that resolving a NodeClass reads.
const STATUS_FIELDS_IN_USE: [&str; 7] = [
    "initialization",
    "controlPlaneReady",
    "conditions",
    "failureDomains",
    "version",
    "capacity",
    "nodeInfo",
];

/// An object whose fields we pass on without knowing them all.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Document {
    pub api_version: Text,
    pub kind: Text,
    pub metadata: Meta,
    pub spec: Value,
    pub status: Value,
}

/// Templates can hold secrets, so only the name is shown.
impl std::fmt::Debug for Document {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} {}", self.kind, self.metadata.name)
    }
}

impl Document {
    pub fn group_kind(&self) -> GroupKind {
        GroupKind::from_api_version(&self.api_version, &self.kind)
    }

    /// Drops the parts of the status that change with every Machine, so that those changes trigger
    /// no reconciliation.
    pub fn without_volatile_status(mut self) -> Self {
        if let Value::Object(status) = &mut self.status {
            status.retain(|field, _| STATUS_FIELDS_IN_USE.contains(&field.as_str()));
            if let Some(Value::Array(conditions)) = status.get_mut("conditions") {
                conditions.retain(|condition| condition["type"] == "ControlPlaneInitialized");
            }
        }
        self.metadata.resource_version = Default::default();
        self
    }

    pub fn is_v1beta1(&self) -> bool {
        self.api_version.ends_with("/v1beta1")
    }

    pub fn template_spec(&self) -> &Value {
        &self.spec["template"]["spec"]
    }

    /// The `labels` or `annotations` of `spec.template.metadata`.
    pub fn template_metadata(&self, part: &str) -> Labels {
        Labels::deserialize(&self.spec["template"]["metadata"][part]).unwrap_or_default()
    }

    pub fn title(&self) -> String {
        format!("{}/{}", self.kind, self.metadata.name)
    }
}

/// A non-empty string.
pub fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub kind: GroupKind,
    pub name: Text,
}

impl Reference {
    /// Returns `None` if the reference lacks its group, its kind or its name.
    pub fn read(value: &Value) -> Option<Self> {
        lenient::read::<ObjectReference>(value).to_reference()
    }
}

/// A reference as it is written: with `apiGroup` in v1beta2, and with `apiVersion` in v1beta1.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ObjectReference<'a> {
    #[serde(borrow, deserialize_with = "lenient::string")]
    api_group: Option<&'a str>,
    #[serde(borrow, deserialize_with = "lenient::string")]
    api_version: Option<&'a str>,
    #[serde(borrow, deserialize_with = "lenient::string")]
    kind: Option<&'a str>,
    #[serde(borrow, deserialize_with = "lenient::string")]
    name: Option<&'a str>,
}

impl ObjectReference<'_> {
    pub(super) fn to_reference(&self) -> Option<Reference> {
        let kind = match self.api_group {
            // Some providers' templates write a version here too.
            Some(group) => GroupKind::new(group.split('/').next()?, self.kind?),
            None => GroupKind::from_api_version(self.api_version?, self.kind?),
        };
        Some(Reference { kind, name: self.name?.into() })
    }
}

/// Whether a Secret exists. `Unknown` says why that could not be found out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Presence {
    Present,
    Absent,
    Unknown(String),
}

/// Whether the inventory mirrors a server or was read from files, which hold no status and few
/// Secrets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReadFrom {
    #[default]
    Server,
    Files,
}

#[derive(Debug, Default)]
pub struct Inventory {
    pub origin: ReadFrom,
    pub trust: Trust,
    pub namespace: Text,
    /// The clusters of a fleet share these documents.
    pub documents: BTreeMap<GroupKind, BTreeMap<Text, Arc<Document>>>,
    /// Kinds that cannot be read now, and why.
    pub unreadable: BTreeMap<GroupKind, NotReady>,
    pub secrets: BTreeMap<Text, Presence>,
}

impl Inventory {
    pub fn insert(&mut self, document: Arc<Document>) {
        self.documents
            .entry(document.group_kind())
            .or_default()
            .insert(document.metadata.name.clone(), document);
    }

    pub fn all(&self, kind: &GroupKind) -> impl Iterator<Item = &Document> + use<'_> {
        self.documents.get(kind).into_iter().flat_map(BTreeMap::values).map(Arc::as_ref)
    }

    pub fn readable(&self, kind: &GroupKind) -> Result<(), NotReady> {
        match self.unreadable.get(kind) {
            Some(not_ready) => Err(not_ready.clone()),
            None => Ok(()),
        }
    }

    /// `reason` is the condition's reason if the object is missing.
    pub fn get(&self, reference: &Reference, reason: &'static str) -> Result<&Document, NotReady> {
        let Reference { kind, name } = reference;
        self.readable(kind)?;
        if let Some(document) = self.documents.get(kind).and_then(|by_name| by_name.get(name)) {
            return Ok(document);
        }
        let fix = match self.origin {
            ReadFrom::Server => "does not exist; create it, or correct the name that refers to it",
            ReadFrom::Files => "is in none of the files; add it with -f",
        };
        Err(NotReady::new(reason, format!("{} {}/{name} {fix}", kind.kind, self.namespace)))
    }
}
