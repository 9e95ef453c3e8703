//! Reading Kubernetes objects that are held as plain JSON.

use karpenter_capi_core::{
    capi::inventory::{items, text},
    state::manifest::{InputError, read_documents},
};
use serde_json::Value;

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"]).unwrap_or_default()
}

pub fn documents(yaml: &str) -> Result<Vec<Value>, InputError> {
    let mut all = Vec::new();
    read_documents("manifest", yaml.as_bytes(), &mut |_, document| {
        all.push(document);
        Ok(())
    })?;
    Ok(all)
}

pub fn has_condition(object: &Value, type_: &str) -> bool {
    items(&object["status"]["conditions"])
        .iter()
        .any(|condition| condition["type"] == type_ && condition["status"] == "True")
}
