//! Finding misspelt fields and kinds.

use std::sync::{LazyLock, OnceLock};

use k8s_openapi::{
    api::{apps::v1 as apps, batch::v1 as batch, core::v1 as core},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use schemars::schema_for;
use serde_json::Value;

use crate::{
    api::{self, kind::GroupKind},
    model::FieldError,
};

fn schema_of(kind: &GroupKind) -> Option<&'static Value> {
    static OURS: LazyLock<Vec<(GroupKind, Value)>> = LazyLock::new(|| {
        let metadata = schema_for!(ObjectMeta).to_value();
        let described = api::crds().into_iter().filter_map(|crd| {
            let validation = crd.spec.versions.first()?.schema.as_ref()?;
            let mut schema = serde_json::to_value(&validation.open_api_v3_schema).ok()?;
            schema["$defs"] = metadata["$defs"].clone();
            schema["properties"]["apiVersion"] = Value::Null;
            schema["properties"]["kind"] = Value::Null;
            schema["properties"]["metadata"] = metadata.clone();
            Some((GroupKind::new(&crd.spec.group, &crd.spec.names.kind), schema))
        });
        described.collect()
    });
    macro_rules! built_in {
        ($type:ty) => {{
            static SCHEMA: OnceLock<Value> = OnceLock::new();
            Some(SCHEMA.get_or_init(|| schema_for!($type).to_value()))
        }};
    }
    match (kind.group.as_str(), kind.kind.as_str()) {
        ("", "Pod") => built_in!(core::Pod),
        ("", "ReplicationController") => built_in!(core::ReplicationController),
        ("apps", "Deployment") => built_in!(apps::Deployment),
        ("apps", "ReplicaSet") => built_in!(apps::ReplicaSet),
        ("apps", "StatefulSet") => built_in!(apps::StatefulSet),
        ("apps", "DaemonSet") => built_in!(apps::DaemonSet),
        ("batch", "Job") => built_in!(batch::Job),
        ("batch", "CronJob") => built_in!(batch::CronJob),
        _ => OURS.iter().find(|(ours, _)| ours == kind).map(|(_, schema)| schema),
    }
}

pub fn unknown(kind: &GroupKind, object: &Value) -> Vec<FieldError> {
    let Some(root) = schema_of(kind) else { return Vec::new() };
    let mut walk = Walk { root, path: String::new(), found: Vec::new() };
    walk.check(root, object);
    walk.found
}

struct Walk<'a> {
    root: &'a Value,
    path: String,
    found: Vec<FieldError>,
}

impl<'a> Walk<'a> {
    fn resolve(&self, schema: &'a Value) -> &'a Value {
        let wrapped = [&schema["allOf"][0], &schema["anyOf"][0]]
            .into_iter()
            .find(|inner| inner["$ref"].is_string());
        let reference =
            wrapped.unwrap_or(schema)["$ref"].as_str().and_then(|it| it.strip_prefix("#/$defs/"));
        reference.map_or(schema, |name| &self.root["$defs"][name])
    }

    fn check(&mut self, schema: &'a Value, value: &Value) {
        let schema = self.resolve(schema);
        let length = self.path.len();
        match (value, schema["properties"].as_object()) {
            (Value::Array(items), _) => {
                for (index, item) in items.iter().enumerate().filter(|(_, item)| item.is_object()) {
                    self.path.push_str(&format!("[{index}]"));
                    self.check(&schema["items"], item);
                    self.path.truncate(length);
                }
            }
            (Value::Object(fields), Some(known)) => {
                let is_root = length == 0;
                for (name, field) in fields {
                    // A status is written by a server, which may be newer than our schema.
                    if is_root && name == "status" {
                        continue;
                    }
                    if !is_root {
                        self.path.push('.');
                    }
                    self.path.push_str(name);
                    if let Some(schema) = known.get(name) {
                        self.check(schema, field);
                    } else {
                        self.found.push(FieldError::new(&self.path, advice(name, known.keys())));
                    }
                    self.path.truncate(length);
                }
            }
            _ => {}
        }
    }
}

fn advice<'a>(name: &str, known: impl Iterator<Item = &'a String>) -> String {
    let similarity = |other: &String| strsim::jaro(&name.to_lowercase(), &other.to_lowercase());
    let closest = known
        .filter(|other| similarity(other) > 0.8)
        .max_by(|a, b| similarity(a).total_cmp(&similarity(b)));
    match closest {
        Some(closest) => format!("unknown field; did you mean {closest}?"),
        None => "unknown field; remove it or check its indentation".into(),
    }
}

/// The workload that a skipped object was probably meant to be.
pub fn near_miss(skipped: &GroupKind) -> Option<String> {
    const WORKLOADS: [(&str, &[&str]); 3] = [
        ("v1", &["Pod"]),
        ("apps/v1", &["Deployment", "StatefulSet", "ReplicaSet", "DaemonSet"]),
        ("batch/v1", &["Job", "CronJob"]),
    ];
    let is_custom_resource = skipped.group.contains('.');
    if is_custom_resource {
        return None;
    }
    let mut known = WORKLOADS
        .into_iter()
        .flat_map(|(version, kinds)| kinds.iter().map(move |kind| (version, kind)));
    let is_close = |kind: &str| {
        strsim::damerau_levenshtein(&kind.to_lowercase(), &skipped.kind.to_lowercase()) <= 1
    };
    known.find(|(_, kind)| is_close(kind)).map(|(version, kind)| format!("a {kind} of {version}"))
}
