//! The KubeletConfiguration that a template's own files add up to.

use base64::{Engine, prelude::BASE64_STANDARD};
use json_patch::merge;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::node_class::Kubelet,
    capi::inventory::{items, text},
    model::{
        path::FieldPath,
        quantity::{Amount, CPU},
    },
};

/// Text that is not valid YAML, such as text with template variables, holds no documents.
pub fn documents(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap_or_default()
}

pub fn documents_in(file: &Value) -> Vec<Value> {
    let content = text(&file["content"]).unwrap_or_default();
    match text(&file["encoding"]) {
        None => documents(content),
        Some("base64") => {
            let bytes = BASE64_STANDARD
                .decode(content.split_whitespace().collect::<String>())
                .unwrap_or_default();
            documents(&String::from_utf8_lossy(&bytes))
        }
        Some(_) => Vec::new(),
    }
}

/// The files in `folder`, in the order in which kubeadm and the kubelet read them.
fn files_under<'a>(
    spec: &'a Value,
    folder: Option<&str>,
    is_wanted: impl Fn(&str) -> bool,
) -> Vec<&'a Value> {
    let name_of = |file: &'a Value| {
        text(&file["path"])?.strip_prefix(folder?.trim_end_matches('/'))?.strip_prefix('/')
    };
    let mut files: Vec<_> =
        items(&spec["files"]).iter().filter(|file| name_of(file).is_some_and(&is_wanted)).collect();
    files.sort_by_key(|file| name_of(file));
    files
}

/// A list is a JSON patch. To the fields that matter here, a strategic patch does what a merge
/// patch does.
fn apply(config: &mut Value, patch: &Value) {
    let Value::Array(operations) = patch else {
        if patch.is_object() {
            merge(config, patch);
        }
        return;
    };
    for operation in operations {
        let Some(path) = text(&operation["path"]).and_then(|path| path.strip_prefix('/')) else {
            continue;
        };
        let value = match text(&operation["op"]) {
            Some("add" | "replace") => operation["value"].clone(),
            Some("remove") => Value::Null,
            _ => continue,
        };
        match path.split_once('/') {
            Some((field, key)) => merge(FieldPath::from(field).slot(config), &json!({key: value})),
            None => *FieldPath::from(path).slot(config) = value,
        }
    }
}

/// Lays kubeadm's patches, and then the kubelet's `--config` and `--config-dir`, over `config`.
pub fn add_files(
    config: &mut Value,
    spec: &Value,
    config_file: Option<&str>,
    config_folder: Option<&str>,
) {
    let patches = text(&spec["joinConfiguration"]["patches"]["directory"]);
    let is_patch = |name: &str| {
        name.starts_with("kubeletconfiguration")
            && (name.ends_with(".yaml") || name.ends_with(".json"))
    };
    let named = items(&spec["files"])
        .iter()
        .filter(|file| config_file.is_some_and(|path| file["path"] == path));
    let drop_ins = files_under(spec, config_folder, |name| name.ends_with(".conf"));
    let files = files_under(spec, patches, is_patch).into_iter().chain(named).chain(drop_ins);
    for patch in files.flat_map(documents_in) {
        apply(config, &patch);
    }
}

pub fn read(config: &Value) -> Kubelet {
    let entries = |field: &str| {
        config[field].as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value))
    };
    let amounts = |field| {
        entries(field)
            .filter_map(|(key, value)| Some((key, Amount::deserialize(value).ok()?)))
            .collect()
    };
    Kubelet {
        max_pods: config["maxPods"]
            .as_i64()
            .and_then(|pods| pods.try_into().ok())
            .filter(|pods| *pods > 0),
        kube_reserved: amounts("kubeReserved"),
        system_reserved: amounts("systemReserved"),
        eviction_hard: entries("evictionHard")
            .filter_map(|(key, value)| Some((key, text(value)?.into())))
            .collect(),
    }
}

/// A set such as `0-1,4` takes the place of both CPU reservations.
pub fn reserve_cpu_set(kubelet: &mut Kubelet, set: &str) {
    let length = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(i64::from(last.parse::<u16>().ok()?.checked_sub(first.parse().ok()?)?) + 1)
    };
    if let Some(count) = set.split(',').map(|range| length(range.trim())).sum::<Option<i64>>() {
        kubelet.kube_reserved.remove(CPU);
        kubelet.system_reserved.insert(CPU, Amount::units(count));
    }
}
