//! From the bytes of a file to its objects.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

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

pub fn as_text(bytes: &[u8]) -> Cow<'_, str> {
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or(match bytes {
        [1..=255, 0, ..] => (UTF_16LE, 0),
        [0, 1..=255, ..] => (UTF_16BE, 0),
        _ if std::str::from_utf8(bytes).is_ok() => (UTF_8, 0),
        _ => (WINDOWS_1252, 0),
    });
    let text = encoding.decode_without_bom_handling(&bytes[mark..]).0;
    // Files joined by `cat` keep their marks, and DOS editors end a file with Ctrl-Z.
    const STRAY: [char; 2] = ['\u{feff}', '\u{1a}'];
    if text.contains(STRAY) { text.replace(STRAY, "").into() } else { text }
}

/// Calls `visit` with each object and its position, looking inside Lists.
pub fn read_documents(file: &str, bytes: &[u8], visit: Visit) -> Result<(), InputError> {
    let fault = |problem: String| InputError(format!("{file}: {problem}"));
    if bytes.len() > MAX_FILE_BYTES {
        return Err(InputError::too_large(file));
    }
    let text = as_text(bytes);
    let mut json_fault = None;
    if text.trim_start().starts_with(['{', '[']) {
        match serde_json::Deserializer::from_str(&text)
            .into_iter()
            .collect::<Result<Vec<&RawValue>, _>>()
        {
            Ok(documents) => {
                let mut numbered = (1..).zip(documents);
                return numbered.try_for_each(|(number, raw)| {
                    read_json(file, &format!("document {number}"), raw, visit)
                });
            }
            // YAML in flow style starts the same way.
            Err(error) => json_fault = Some(error),
        }
    }
    let options = serde_saphyr::options! {
        strict_booleans: true,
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
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MAX_ALIAS_EXPANSION },
    };
    let documents: Vec<Value> =
        serde_saphyr::from_multiple_with_options(&text, options).map_err(|error| {
            fault(match json_fault.filter(|_| file.ends_with(".json")) {
                Some(error) => format!("it is not valid JSON: {error}"),
                // The parser's advice is for programmers.
                None => format!("it is not valid YAML: {error}")
                    .replace(", set DuplicateKeyPolicy in Options if acceptable", ""),
            })
        })?;
    (1..).zip(documents).try_for_each(|(number, document)| {
        unwrap_lists(&format!("document {number}"), document, visit)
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
    match serde_json::from_str(raw.get()) {
        Ok(List { kind: "List", items }) => (1..)
            .zip(items)
            .try_for_each(|(number, item)| read(&format!("{position}, item {number}"), item)),
        _ => read(position, raw),
    }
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
        if let (Value::Object(fields), Some(kind)) =
            (&mut item, item_kind.as_deref().filter(|kind| !kind.is_empty()))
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
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
