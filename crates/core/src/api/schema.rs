//! OpenAPI schemas for the model's values.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use crate::model::{
    duration::Period,
    labels::Selector,
    map::SortedMap,
    path::FieldPath,
    price::Price,
    quantity::Amount,
    taint::{Effect, Taint},
};

pub const LABEL_KEY: &str = concat!(
    r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?",
    r"[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$",
);
pub const LABEL_VALUE: &str = r"^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$";
pub const FINITE_PERIOD: &str = r"^([0-9]+[smh])+$";
pub const CRON_SCHEDULE: &str =
    r"^(@(yearly|annually|monthly|weekly|daily|midnight|hourly)|\s*\S+(\s+\S+){4,}\s*)$";

macro_rules! schema_of {
    ($type:ty, |$generator:pat_param| $schema:tt) => {
        impl JsonSchema for $type {
            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn inline_schema() -> bool {
                true
            }

            fn json_schema($generator: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    };
}

schema_of!(Period, |_| {"type": "string", "pattern": r"^(Never|([0-9]+[smh])+)$"});

schema_of!(FieldPath, |_| {
    "type": "string",
    "maxLength": 256,
    "pattern": r"^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$",
});

/// The schema of a value that only a provider's own schema describes.
pub fn anything(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"x-kubernetes-preserve-unknown-fields": true})
}

schema_of!(Price, |_| {"type": "string", "pattern": r"^[0-9]+(\.[0-9]+)?$"});

schema_of!(SortedMap<Amount>, |_| {
    "type": "object",
    "additionalProperties": {
        "x-kubernetes-int-or-string": true,
        "pattern": r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$",
    },
});

schema_of!(SortedMap<crate::model::Text>, |_| {
    "type": "object",
    "additionalProperties": {"type": "string"},
});

schema_of!(Taint, |generator| {
    "type": "object",
    "required": ["key", "effect"],
    "properties": {
        "key": {
            "description": "The taint's key.",
            "type": "string",
            "minLength": 1,
            "pattern": LABEL_KEY,
        },
        "value": {"description": "The taint's value.", "type": "string", "pattern": LABEL_VALUE},
        "effect": generator.subschema_for::<Effect>(),
        "timeAdded": {
            "description": "When the taint was added.",
            "type": "string",
            "format": "date-time",
        },
    },
});

schema_of!(Selector, |_| {
    "type": "object",
    "x-kubernetes-map-type": "atomic",
    "properties": {
        "matchLabels": {"type": "object", "additionalProperties": {"type": "string"}},
        "matchExpressions": {
            "type": "array",
            "x-kubernetes-list-type": "atomic",
            "items": {
                "type": "object",
                "required": ["key", "operator"],
                "properties": {
                    "key": {"type": "string"},
                    "operator": {
                        "type": "string",
                        "enum": ["In", "NotIn", "Exists", "DoesNotExist"],
                    },
                    "values": {
                        "type": "array",
                        "items": {"type": "string"},
                        "x-kubernetes-list-type": "atomic",
                    },
                },
            },
        },
    },
});

/// A CEL rule that holds when `key` is a label that users may set or require, or is one of
/// `exceptions`.
pub fn unrestricted_label_rule(key: &str, exceptions: &[&str]) -> String {
    format!(
        "{key} in {exceptions:?} || !({key} == 'kubernetes.io/hostname' \
         || {key}.matches('^([^/]*[.])?karpenter[.]sh/'))"
    )
}
