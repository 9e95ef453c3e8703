//! Labels, taints and arguments in each of the forms that bootstrap providers keep them in.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::profile::Form,
    capi::inventory::{items, text},
    model::{map::SortedMap, taint::Taint},
};

/// The entries of a comma-separated argument.
pub fn split(list: &str) -> impl Iterator<Item = &str> {
    list.trim_matches(['"', '\'']).split(',').map(str::trim).filter(|entry| !entry.is_empty())
}

pub fn pairs(list: &str, separator: char) -> impl Iterator<Item = (&str, &str)> {
    split(list).map(move |entry| entry.split_once(separator).unwrap_or((entry, "")))
}

pub fn joined<V: std::fmt::Display>(entries: &SortedMap<V>, separator: char) -> String {
    entries
        .iter()
        .map(|(key, value)| format!("{key}{separator}{value}"))
        .collect::<Vec<_>>()
        .join(",")
}

fn of_item(item: &Value) -> Option<(&str, &str)> {
    let Some(entry) = text(item) else {
        return Some((text(&item["name"])?, item["value"].as_str().unwrap_or_default()));
    };
    let entry = entry.trim().trim_start_matches('-');
    Some(entry.split_once(['=', ' ']).unwrap_or((entry, "")))
}

/// Names and values, in whatever form they are.
pub fn read(slot: &Value) -> impl Iterator<Item = (&str, &str)> {
    let fields = slot.as_object().into_iter().flatten();
    fields
        .map(|(name, value)| (name.as_str(), value.as_str().unwrap_or_default()))
        .chain(items(slot).iter().filter_map(of_item))
}

/// `None` removes the entry. A slot that exists keeps its form, which may be another API version's.
pub fn write(slot: &mut Value, form: Form, name: &str, value: Option<&str>) {
    if !slot.is_array() && !slot.is_object() {
        *slot = if form == Form::Map { json!({}) } else { json!([]) };
    }
    match slot {
        Value::Object(map) => {
            map.remove(name);
            map.extend(value.map(|value| (name.into(), value.into())));
        }
        Value::Array(list) => {
            list.retain(|item| of_item(item).is_none_or(|(own, _)| own != name));
            list.extend(value.map(|value| match form {
                Form::Strings => format!("{name}={value}").into(),
                Form::Flags => format!("--{name}={value}").into(),
                Form::Map | Form::Objects => json!({"name": name, "value": value}),
            }));
        }
        _ => {}
    }
}

pub fn read_taints(slot: &Value) -> Vec<Taint> {
    let listed = items(slot)
        .iter()
        .filter_map(|it| text(it).map_or_else(|| Taint::deserialize(it), str::parse).ok());
    let mapped = slot
        .as_object()
        .into_iter()
        .flatten()
        .filter_map(|(key, it)| format!("{key}={}", text(it)?).parse().ok());
    listed.chain(mapped).collect()
}

pub fn taints_as(form: Form, taints: &[Taint]) -> Value {
    match form {
        Form::Objects => json!(taints),
        Form::Strings | Form::Flags => taints.iter().map(ToString::to_string).collect(),
        Form::Map => taints
            .iter()
            .map(|it| (it.key.to_string(), format!("{}:{:?}", it.value, it.effect)))
            .collect(),
    }
}
