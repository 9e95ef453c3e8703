//! Reads the spot eviction rates from Azure Resource Graph's table `SpotResources`.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    Diagnostics, Export,
    export::{field, property, text},
};
use crate::catalog::azure::region_name;

/// The middle of a range such as `5-10`. The open range `20+` counts as five more.
fn percent(range: &str) -> Option<u8> {
    let range = range.replace(['%', ' '], "");
    if let Some(lowest) = range.strip_suffix('+') {
        return lowest.parse::<u8>().ok()?.checked_add(5);
    }
    let (low, high) = range.split_once('-')?;
    Some(low.parse::<u8>().ok()?.checked_add(high.parse().ok()?)?.div_ceil(2))
}

/// Microsoft's example query renames the fields.
fn size_and_range(row: &Value) -> Option<(&str, &Value)> {
    let names = [text(field(row, "sku"), "name"), text(row, "skuName")];
    let ranges = [property(row, "evictionRate"), field(row, "spotEvictionRate")];
    names.into_iter().find(|it| !it.is_empty()).zip(ranges.into_iter().find(|it| !it.is_null()))
}

/// The keys are the sizes' names in lower case.
pub fn read(
    export: &Export,
    region: &str,
    diagnostics: &mut Diagnostics,
) -> Result<BTreeMap<String, u8>, String> {
    export.warn_if_incomplete(diagnostics);
    let file = &export.file;
    let mut rates = BTreeMap::new();
    for row in export.rows("location", "az graph query")? {
        let Some((size, range)) = size_and_range(row) else { continue };
        if region_name(text(row, "location")) != region {
            continue;
        }
        let Some(rate) = range.as_str().and_then(percent) else {
            return Err(format!(
                "{file}: {size}: evictionRate {range} is not a range such as 5-10"
            ));
        };
        rates.insert(size.to_lowercase(), rate);
    }
    if rates.is_empty() {
        return Err(format!(
            "{file}: no row has an evictionRate in {region}; query SpotResources for the type \
             microsoft.compute/skuspotevictionrate/location"
        ));
    }
    Ok(rates)
}
