//! Values that every other module shares. Each can be parsed and printed, but none knows the
//! objects in which it appears.

pub mod budget;
pub mod duration;
pub mod intern;
pub mod keys;
pub mod labels;
pub mod map;
pub mod names;
pub mod path;
pub mod pod;
pub mod price;
pub mod quantity;
pub mod requirement;
pub mod taint;
pub mod traits;

/// Short text that is cheap to clone: label keys and values, resource names, zones.
pub type Text = smol_str::SmolStr;

/// A field that cannot be used as written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct FieldError {
    pub field: String,
    pub problem: String,
}

impl FieldError {
    pub fn new(field: impl Into<String>, problem: impl ToString) -> Self {
        Self { field: field.into(), problem: problem.to_string() }
    }
}

/// Joins the first few items for a message, and counts the rest.
pub fn brief_list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    const MAX_SHOWN: usize = 6;
    let mut items = items.into_iter();
    let shown =
        items.by_ref().take(MAX_SHOWN).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Writes a count with its noun, such as `1 node` or `2 nodes`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
