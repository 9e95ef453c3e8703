//! From the bytes of a file to its objects.

use std::borrow::Cow;

use encoding_rs::UTF_8;
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::{Value, value::RawValue};
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy};

use super::InputError;

pub const MAX_FILE_BYTES: usize = 512 << 20;
const MAX_DEPTH: usize = 100;
const MAX_ALIAS_EXPANSION: usize = 2_000_000;

type Visit<'a> = &'a mut dyn FnMut(&str, Value) -> Result<(), InputError>;

impl InputError {
    pub fn too_large(file: &str) -> Self {
        Self(format!(
            "{file}: it is larger than the limit of {} MiB; split it",
            MAX_FILE_BYTES >> 20
        ))
    }
}

/// Decodes UTF-8, or UTF-16 if a byte order mark says so. Any other input is an error.
pub fn decode_text<'a>(file: &str, bytes: &'a [u8]) -> Result<Cow<'a, str>, InputError> {
    let (text, _, is_malformed) = UTF_8.decode(bytes);
    // A NUL is valid UTF-8, but neither YAML nor JSON allows one. UTF-16 without a byte order mark
    // is full of them.
    if is_malformed || text.contains('\0') {
        return Err(InputError(format!(
            "{file}: it is not text in UTF-8, or in UTF-16 with a byte order mark; save it as UTF-8"
        )));
    }
    Ok(text)
}

/// Calls `visit` with each object and its position, looking inside Lists.
pub fn read_documents(file: &str, bytes: &[u8], visit: Visit) -> Result<(), InputError> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(InputError::too_large(file));
    }
    let text = decode_text(file, bytes)?;
    let mut json_error = None;
    if text.trim_start().starts_with(['{', '[']) {
        let parsed: Result<Vec<&RawValue>, _> =
            serde_json::Deserializer::from_str(&text).into_iter().collect();
        match parsed {
            Ok(documents) => {
                for (number, raw) in (1..).zip(documents) {
                    read_json(file, &format!("document {number}"), raw, visit)?;
                }
                return Ok(());
            }
            // YAML in flow style starts the same way.
            Err(error) => json_error = Some(error),
        }
    }
    let documents = parse_yaml(&text).map_err(|problem| match json_error {
        Some(error) if file.ends_with(".json") => {
            InputError(format!("{file}: it is not valid JSON: {error}"))
        }
        _ => InputError(format!("{file}: it is not valid YAML: {problem}")),
    })?;
    for (number, AsJson(document)) in (1..).zip(documents) {
        read_json(file, &format!("document {number}"), &document, visit)?;
    }
    Ok(())
}

/// A YAML document as JSON text. As a tree of values, a dump would take ten times its size.
struct AsJson(Box<RawValue>);

impl<'de> Deserialize<'de> for AsJson {
    fn deserialize<D: Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
        let json = serde_json::value::to_raw_value(&serde_transcode::Transcoder::new(yaml));
        json.map(Self).map_err(D::Error::custom)
    }
}

fn parse_yaml(text: &str) -> Result<Vec<AsJson>, String> {
    let options = serde_saphyr::options! {
        strict_booleans: true,
        legacy_octal_numbers: true,
        // kubectl takes the last of a repeated key, and prints a commit hash such as 7e41234 bare.
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_documents: usize::MAX,
            max_aliases: usize::MAX,
            max_anchors: usize::MAX,
            max_merge_keys: usize::MAX,
            max_total_scalar_bytes: MAX_FILE_BYTES,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! {
            max_total_replayed_events: MAX_ALIAS_EXPANSION
        },
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        // The parser words its limits for programmers, and transcoding keeps only the error's text.
        let message = error.to_string();
        if !message.starts_with("budget breached") {
            return message;
        }
        let line =
            error.location().map(|it| format!(", at line {}", it.line())).unwrap_or_default();
        format!("its aliases expand too far, or it is nested more than {MAX_DEPTH} deep{line}")
    })
}

/// Takes a List one item at a time, so that a large dump is never held as a whole tree.
fn read_json(file: &str, position: &str, raw: &RawValue, visit: Visit) -> Result<(), InputError> {
    #[derive(Deserialize)]
    struct List<'a> {
        kind: &'a str,
        #[serde(borrow)]
        items: Vec<&'a RawValue>,
    }
    let mut read = |position: &str, raw: &RawValue| {
        let parsed = serde_json::from_str(raw.get())
            .map_err(|error| InputError(format!("{file}: {position}: {error}")))?;
        unwrap_lists(position, parsed, visit)
    };
    let Ok(List { kind: "List", items }) = serde_json::from_str(raw.get()) else {
        return read(position, raw);
    };
    for (number, item) in (1..).zip(items) {
        read(&format!("{position}, item {number}"), item)?;
    }
    Ok(())
}

fn unwrap_lists(position: &str, mut document: Value, visit: Visit) -> Result<(), InputError> {
    let item_kind =
        document["kind"].as_str().and_then(|kind| kind.strip_suffix("List")).map(str::to_string);
    let api_version = document["apiVersion"].clone();
    let items = match &mut document {
        Value::Null => return Ok(()),
        Value::Object(fields) if fields.is_empty() => return Ok(()),
        Value::Array(items) => std::mem::take(items),
        Value::Object(fields) if item_kind.is_some() => match fields.remove("items") {
            Some(Value::Array(items)) => items,
            _ => return Ok(()),
        },
        _ => return visit(position, document),
    };
    for (number, mut item) in (1..).zip(items) {
        // The items of a PodList, as the API server sends it, do not repeat their kind.
        if let Value::Object(fields) = &mut item
            && let Some(kind) = item_kind.as_deref()
            && !kind.is_empty()
        {
            fields.entry("kind").or_insert(kind.into());
            fields.entry("apiVersion").or_insert(api_version.clone());
        }
        unwrap_lists(&format!("{position}, item {number}"), item, visit)?;
    }
    Ok(())
}

/// To an API server, a field that is `null` is not set.
pub fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            for field in fields.values_mut() {
                drop_nulls(field);
            }
        }
        Value::Array(items) => {
            for item in items {
                drop_nulls(item);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(to_bytes).collect()
    }

    #[test]
    fn a_byte_order_mark_selects_the_encoding() {
        let files = [
            "name: café".into(),
            "\u{feff}name: café".into(),
            utf16("\u{feff}name: café", u16::to_le_bytes),
            utf16("\u{feff}name: café", u16::to_be_bytes),
        ];
        for bytes in files {
            assert_eq!(decode_text("a.yaml", &bytes).unwrap(), "name: café");
        }
    }

    #[test]
    fn any_other_encoding_is_an_error() {
        let files = [
            b"name: caf\xe9".to_vec(),
            utf16("name: a", u16::to_le_bytes),
            utf16("name: a", u16::to_be_bytes),
            b"\xff\xfea\0b".to_vec(),
        ];
        for bytes in files {
            let InputError(message) = decode_text("a.yaml", &bytes).unwrap_err();
            assert!(message.starts_with("a.yaml: it is not text in UTF-8"), "{message}");
        }
    }
}
