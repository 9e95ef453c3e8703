//! The four settings of `azure.json` that decide whether a standalone VM joins a load balancer.
//!
//! The file holds credentials. Its other fields are passed over, and no text of it is kept, not
//! even in an error.

use std::fmt;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, MapAccess, Visitor},
};
use serde_json::Value;

use crate::{
    capi::inventory::{Document, items, text},
    model::Text,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum VmType {
    #[default]
    ScaleSet,
    FlexibleScaleSet,
    /// The provider takes any other word for this too.
    Standard,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub vm_type: VmType,
    pub disables_availability_set_nodes: bool,
    pub enables_flexible_nodes: bool,
    pub has_basic_load_balancer: bool,
}

/// The file cannot be parsed. The parser's error is not kept, since it may quote a credential.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unparsable;

impl Settings {
    fn read(content: &str) -> Result<Self, Unparsable> {
        serde_json::from_str(content)
            .or_else(|_| serde_saphyr::from_str(content))
            .map_err(|_| Unparsable)
    }

    fn read_base64(encoded: &str) -> Result<Self, Unparsable> {
        let bytes = BASE64_STANDARD
            .decode(encoded.split_whitespace().collect::<String>())
            .map_err(|_| Unparsable)?;
        Self::read(str::from_utf8(&bytes).map_err(|_| Unparsable)?)
    }
}

impl<'de> Visitor<'de> for Settings {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    /// The provider ignores the case of these names and values.
    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        let word = |fields: &mut A| {
            Ok(fields.next_value::<Option<String>>()?.unwrap_or_default().to_lowercase())
        };
        let flag =
            |fields: &mut A| fields.next_value::<Option<bool>>().map(Option::unwrap_or_default);
        while let Some(field) = fields.next_key::<String>()? {
            match field.to_lowercase().as_str() {
                "vmtype" => {
                    self.vm_type = match word(&mut fields)?.as_str() {
                        "" | "vmss" => VmType::ScaleSet,
                        "vmssflex" => VmType::FlexibleScaleSet,
                        _ => VmType::Standard,
                    };
                }
                "loadbalancersku" => self.has_basic_load_balancer = word(&mut fields)? == "basic",
                "disableavailabilitysetnodes" => {
                    self.disables_availability_set_nodes = flag(&mut fields)?;
                }
                "enablevmssflexnodes" => self.enables_flexible_nodes = flag(&mut fields)?,
                _ => {
                    fields.next_value::<IgnoredAny>()?;
                }
            }
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

/// A Secret whose content cannot leak: it has no `Debug`, and gives out nothing but [`Settings`].
#[derive(Clone)]
pub struct Secret(Value);

impl Secret {
    pub fn of(object: Value) -> Self {
        Self(object)
    }

    /// Returns `None` if the Secret has no such key.
    pub fn settings(&self, key: &str) -> Option<Result<Settings, Unparsable>> {
        let plain = self.0["stringData"][key].as_str().map(Settings::read);
        plain.or_else(|| self.0["data"][key].as_str().map(Settings::read_base64))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ConfigFile {
    /// The file is written out in the object that has this title.
    Inline(String, Result<Settings, Unparsable>),
    InSecret {
        name: Text,
        key: Text,
    },
}

impl ConfigFile {
    pub fn all_in(owner: &Document, spec: &Value) -> Vec<Self> {
        let is_config =
            |file: &&Value| text(&file["path"]).is_some_and(|path| path.ends_with("azure.json"));
        let read = |file: &Value| {
            let secret = &file["contentFrom"]["secret"];
            if let Some((name, key)) = text(&secret["name"]).zip(text(&secret["key"])) {
                return Some(Self::InSecret { name: name.into(), key: key.into() });
            }
            let content = text(&file["content"])?;
            let settings = if file["encoding"] == "base64" {
                Settings::read_base64(content)
            } else {
                Settings::read(content)
            };
            Some(Self::Inline(owner.title(), settings))
        };
        items(&spec["files"]).iter().filter(is_config).filter_map(read).collect()
    }

    /// Each provider has its own name for the field that holds the bootstrap config, or has none.
    pub fn of_control_plane(control_plane: &Document) -> Vec<Self> {
        let fields = control_plane.spec.as_object().into_iter().flat_map(|spec| spec.values());
        fields
            .chain([&control_plane.spec])
            .flat_map(|spec| Self::all_in(control_plane, spec))
            .collect()
    }
}
