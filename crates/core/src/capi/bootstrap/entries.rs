//! Labels, taints and arguments in each of the forms that bootstrap providers keep them in.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::profile::Form,
    capi::inventory::{items, text},
    model::{
        map::SortedMap,
        taint::{Effect, Taint},
    },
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

fn name_and_value(item: &Value) -> Option<(&str, &str)> {
    let Some(entry) = text(item) else {
        return Some((text(&item["name"])?, item["value"].as_str().unwrap_or_default()));
    };
    let entry = entry.trim().trim_start_matches('-');
    Some(entry.split_once(['=', ' ']).unwrap_or((entry, "")))
}

/// Reads the names and values of a map or of a list, whichever the slot holds.
pub fn read(slot: &Value) -> impl Iterator<Item = (&str, &str)> {
    let fields = slot.as_object().into_iter().flatten();
    fields
        .map(|(name, value)| (name.as_str(), value.as_str().unwrap_or_default()))
        .chain(items(slot).iter().filter_map(name_and_value))
}

/// A `value` of `None` removes the entry. A slot that exists keeps its form, which may be another
/// API version's.
pub fn write(slot: &mut Value, form: Form, name: &str, value: Option<&str>) {
    if !slot.is_array() && !slot.is_object() {
        *slot = if form == Form::Map { json!({}) } else { json!([]) };
    }
    match slot {
        Value::Object(map) => {
            map.remove(name);
            if let Some(value) = value {
                map.insert(name.into(), value.into());
            }
        }
        Value::Array(list) => {
            list.retain(|item| name_and_value(item).is_none_or(|(existing, _)| existing != name));
            let Some(value) = value else { return };
            list.push(match form {
                Form::Strings => format!("{name}={value}").into(),
                Form::Flags => format!("--{name}={value}").into(),
                Form::Map | Form::Objects => json!({"name": name, "value": value}),
            });
        }
        _ => {}
    }
}

pub fn read_taints(slot: &Value) -> Vec<Taint> {
    let from_list = items(slot).iter().filter_map(|item| match text(item) {
        Some(written) => written.parse().ok(),
        None => Taint::deserialize(item).ok(),
    });
    let fields = slot.as_object().into_iter().flatten();
    let from_map = fields.filter_map(|(key, value)| format!("{key}={}", text(value)?).parse().ok());
    from_list.chain(from_map).collect()
}

fn effect_name(effect: Effect) -> &'static str {
    match effect {
        Effect::NoSchedule => "NoSchedule",
        Effect::PreferNoSchedule => "PreferNoSchedule",
        Effect::NoExecute => "NoExecute",
    }
}

pub fn taints_as(form: Form, taints: &[Taint]) -> Value {
    match form {
        Form::Objects => json!(taints),
        Form::Strings | Form::Flags => taints.iter().map(ToString::to_string).collect(),
        Form::Map => taints
            .iter()
            .map(|it| (it.key.to_string(), format!("{}:{}", it.value, effect_name(it.effect))))
            .collect(),
    }
}
