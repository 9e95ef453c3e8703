//! From Talos 1.14 on, the kubelet and the Node have configuration documents of their own, and a
//! patch to the older fields is refused. The profile names the older fields, and this translates.

use serde_json::{Value, json};

use super::kubelet_config::documents;
use crate::capi::{inventory::text, preflight::Version};

const KUBELET: &str = "KubeletConfig";
const NODE: &str = "KubeNodeConfig";

pub fn has_own_documents(spec: &Value, patches: &[Value]) -> bool {
    let version = text(&spec["talosVersion"]).and_then(Version::parse);
    let mut patches = patches.iter().filter_map(text).flat_map(documents);
    version.is_some_and(|version| (version.major, version.minor) >= (1, 14))
        || patches.any(|patch| patch["kind"] == KUBELET || patch["kind"] == NODE)
}

/// An object with those of the source's fields that are set, each under a new name.
fn renamed(source: &Value, names: &[(&str, &str)]) -> Value {
    let fields = names.iter().filter_map(|(old, new)| Some((*new, source.get(old)?.clone())));
    fields.collect()
}

/// Any other patch is returned as it is.
pub fn as_machine_config(patch: Value) -> Value {
    match text(&patch["kind"]) {
        Some(KUBELET) => {
            let names = [("extraArgs", "extraArgs"), ("config", "extraConfig")];
            json!({"machine": {"kubelet": renamed(&patch, &names)}})
        }
        Some(NODE) => json!({"machine": renamed(&patch, &[("labels", "nodeLabels")])}),
        _ => patch,
    }
}

pub fn as_documents(patch: &Value) -> impl Iterator<Item = Value> + use<> {
    let machine = &patch["machine"];
    let names = [("extraArgs", "extraArgs"), ("extraConfig", "config")];
    let kubelet = renamed(&machine["kubelet"], &names);
    let node = renamed(machine, &[("nodeLabels", "labels")]);
    [(KUBELET, kubelet), (NODE, node)].into_iter().map(|(kind, mut document)| {
        document["apiVersion"] = "v1alpha1".into();
        document["kind"] = kind.into();
        document
    })
}
