//! One saved answer of Azure's: a bare array, or rows in an envelope. A file may hold several in a row.

use serde_json::Value;

use super::Remarks;

pub struct Export {
    pub file: String,
    pub pages: Vec<Page>,
}

pub struct Page {
    pub rows: Vec<Value>,
    pub sequel: Sequel,
}

#[derive(PartialEq)]
pub enum Sequel {
    /// A bare array does not say.
    Unknown,
    None,
    At(String),
}

/// PowerShell and the REST API spell some fields with other capitals.
pub fn field<'a>(object: &'a Value, name: &str) -> &'a Value {
    let mut fields = object.as_object().into_iter().flatten();
    fields
        .find(|(key, value)| key.eq_ignore_ascii_case(name) && !value.is_null())
        .map_or(&Value::Null, |(_, it)| it)
}

pub fn text<'a>(object: &'a Value, name: &str) -> &'a str {
    field(object, name).as_str().unwrap_or_default()
}

pub fn list<'a>(object: &'a Value, name: &str) -> &'a [Value] {
    field(object, name).as_array().map_or(&[], Vec::as_slice)
}

/// The CLI prints as strings what the REST API gives as numbers.
pub fn number(value: &Value) -> Option<f64> {
    value
        .as_f64()
        .or_else(|| value.as_str()?.trim().parse().ok())
        .filter(|it| it.is_finite() && *it >= 0.0)
}

impl Page {
    fn of(document: Value) -> Option<Self> {
        let link = [text(&document, "NextPageLink"), text(&document, "nextLink")].concat();
        match document {
            Value::Array(rows) => Some(Self { rows, sequel: Sequel::Unknown }),
            Value::Object(fields) => {
                fields.into_iter().find_map(|(name, rows)| match (&*name.to_lowercase(), rows) {
                    ("items" | "value", Value::Array(rows)) => Some(Self {
                        rows,
                        sequel: if link.is_empty() {
                            Sequel::None
                        } else {
                            Sequel::At(link.clone())
                        },
                    }),
                    _ => None,
                })
            }
            _ => None,
        }
    }
}

impl Export {
    pub fn read(file: &str, content: &str) -> Result<Self, String> {
        let pages = serde_json::Deserializer::from_str(content).into_iter().map(|document| match document {
            Ok(document) => Page::of(document).ok_or_else(|| {
                format!("{file}: it is neither a list nor an object with value or Items; export it again")
            }),
            Err(error) if error.is_eof() => Err(format!("{file}: it is truncated ({error}); export it again")),
            Err(error) => Err(format!("{file}: it is not valid JSON ({error}); export it again, with -o json")),
        });
        match pages.collect::<Result<Vec<_>, _>>()? {
            pages if pages.is_empty() => Err(format!("{file}: it is empty; export it again")),
            pages => Ok(Self { file: file.into(), pages }),
        }
    }

    /// Fails unless some row has `sign`, which only `source` prints.
    pub fn rows(
        &self,
        sign: &str,
        source: &str,
    ) -> Result<impl Iterator<Item = &Value> + Clone + use<'_>, String> {
        let rows = self.pages.iter().flat_map(|page| &page.rows);
        match rows.clone().next().is_none() || rows.clone().any(|row| !field(row, sign).is_null()) {
            true => Ok(rows),
            false => Err(format!("{}: no row has {sign}; pass the output of {source}", self.file)),
        }
    }

    pub fn check_complete(&self, remarks: &mut Remarks) {
        if self.pages.last().is_some_and(|page| matches!(page.sequel, Sequel::At(_))) {
            remarks.warnings.push(format!(
                "{}: the export is incomplete: its nextLink names a further page",
                self.file
            ));
        }
    }
}
