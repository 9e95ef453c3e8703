//! A file of saved responses from Azure. Each response is a bare array of rows, or an object that
//! holds the rows and a link to the next page.

use serde_json::Value;

use super::Diagnostics;

pub struct Export {
    pub file: String,
    pub pages: Vec<Page>,
}

pub struct Page {
    pub rows: Vec<Value>,
    pub next: NextPage,
}

#[derive(PartialEq)]
pub enum NextPage {
    /// A bare array does not say whether another page follows.
    Unknown,
    None,
    Link(String),
}

/// Finds a field whatever its case, because PowerShell and the REST API capitalize some fields
/// differently. A missing field is null.
pub fn field<'a>(object: &'a Value, name: &str) -> &'a Value {
    let mut fields = object.as_object().into_iter().flatten();
    fields
        .find(|(key, value)| key.eq_ignore_ascii_case(name) && !value.is_null())
        .map_or(&Value::Null, |(_, value)| value)
}

/// A field that the REST API has under `properties`, and that the CLI may print without them.
pub fn property<'a>(object: &'a Value, name: &str) -> &'a Value {
    match field(field(object, "properties"), name) {
        Value::Null => field(object, name),
        value => value,
    }
}

pub fn text<'a>(object: &'a Value, name: &str) -> &'a str {
    field(object, name).as_str().unwrap_or_default()
}

pub fn list<'a>(object: &'a Value, name: &str) -> &'a [Value] {
    field(object, name).as_array().map_or(&[], Vec::as_slice)
}

/// Reads a number of 0 or more. The CLI prints as strings what the REST API gives as numbers.
pub fn number(value: &Value) -> Option<f64> {
    let number = match value {
        Value::String(text) => text.trim().parse().ok(),
        _ => value.as_f64(),
    };
    number.filter(|number| number.is_finite() && *number >= 0.0)
}

impl Page {
    fn of(document: Value) -> Option<Self> {
        if let Value::Array(rows) = document {
            return Some(Self { rows, next: NextPage::Unknown });
        }
        let links = ["NextPageLink", "nextLink", "skip_token", "$skipToken"];
        let link = links.map(|name| text(&document, name)).concat();
        let next = if link.is_empty() { NextPage::None } else { NextPage::Link(link) };
        let Value::Object(fields) = document else { return None };
        for (name, value) in fields {
            if matches!(name.to_lowercase().as_str(), "items" | "value" | "data")
                && let Value::Array(rows) = value
            {
                return Some(Self { rows, next });
            }
        }
        None
    }
}

impl Export {
    pub fn read(file: &str, content: &str) -> Result<Self, String> {
        let mut pages = Vec::new();
        for document in serde_json::Deserializer::from_str(content).into_iter() {
            let document = match document {
                Ok(document) => document,
                Err(error) if error.is_eof() => {
                    return Err(format!("{file}: it is truncated ({error}); export it again"));
                }
                Err(error) => {
                    return Err(format!(
                        "{file}: it is not valid JSON ({error}); export it again, with -o json"
                    ));
                }
            };
            let Some(page) = Page::of(document) else {
                return Err(format!(
                    "{file}: it is neither a list nor an object with value or Items; \
                     export it again"
                ));
            };
            pages.push(page);
        }
        if pages.is_empty() {
            return Err(format!("{file}: it is empty; export it again"));
        }
        Ok(Self { file: file.into(), pages })
    }

    /// The rows of all pages. Only `source` prints `expected_field`, so if there are rows and none
    /// has that field, the user has passed the wrong file.
    pub fn rows(
        &self,
        expected_field: &str,
        source: &str,
    ) -> Result<impl Iterator<Item = &Value> + Clone + use<'_>, String> {
        let rows = self.pages.iter().flat_map(|page| &page.rows);
        let has_rows = rows.clone().next().is_some();
        if has_rows && rows.clone().all(|row| property(row, expected_field).is_null()) {
            let file = &self.file;
            return Err(format!(
                "{file}: no row has {expected_field}; pass the output of {source}"
            ));
        }
        Ok(rows)
    }

    pub fn is_incomplete(&self) -> bool {
        self.pages.last().is_some_and(|page| matches!(page.next, NextPage::Link(_)))
    }

    pub fn warn_if_incomplete(&self, diagnostics: &mut Diagnostics) {
        if self.is_incomplete() {
            diagnostics.warnings.push(format!(
                "{}: the export is incomplete: its nextLink or skip token names a further page",
                self.file
            ));
        }
    }
}
