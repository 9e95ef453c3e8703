//! Pages of the Retail Prices API: the Linux price of each size, on demand and spot.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use jiff::Timestamp;
use serde_json::Value;

use super::{
    Diagnostics, Export,
    export::{NextPage, field, number, text},
};
use crate::{
    api::catalog::CapacityType,
    catalog::azure::region_name,
    model::{brief_list, price::Price},
};

pub struct RetailPrices {
    /// The key has the size's name in lower case. Of several rows the newest wins, and of equally
    /// new rows the cheapest.
    best: BTreeMap<(String, CapacityType), (Timestamp, Reverse<Price>)>,
    pub is_in_dollars: bool,
}

impl RetailPrices {
    pub fn get(&self, size: &str, capacity_type: CapacityType) -> Option<Price> {
        let (_, Reverse(price)) = self.best.get(&(size.to_lowercase(), capacity_type))?;
        Some(*price)
    }
}

/// Returns `None` unless the row is an hourly price of a Linux VM. Rows of Cloud Services must be
/// told apart, because they have a size's name and the Windows rate.
fn linux_capacity_type(row: &Value) -> Option<CapacityType> {
    let product = text(row, "productName").to_lowercase();
    let sku = text(row, "skuName").to_lowercase();
    let is_other_product = product.ends_with(" win")
        || ["windows", "cloudservices", "dedicatedhost"]
            .iter()
            .any(|word| product.replace(' ', "").contains(word));
    let is_hourly = text(row, "serviceName") == "Virtual Machines"
        && [text(row, "type"), text(row, "priceType")].contains(&"Consumption")
        && ["", "1 Hour", "1/Hour"].contains(&text(row, "unitOfMeasure"));
    if !is_hourly || is_other_product || sku.ends_with(" low priority") {
        return None;
    }
    Some(if sku.ends_with(" spot") { CapacityType::Spot } else { CapacityType::OnDemand })
}

/// Returns `None` unless the row has a price above zero.
fn retail_price(row: &Value) -> Option<Price> {
    let amount = number(field(row, "retailPrice"))?;
    format!("{amount:.9}").parse::<Price>().ok().filter(|price| price.0 > 0)
}

/// How many rows precede the page that `link` names.
fn rows_skipped(link: &str) -> Option<usize> {
    let (_, query) = link.rsplit_once("skip=")?;
    query.split('&').next()?.parse().ok()
}

/// Returns a warning if pages seem to be missing. The pages may come in any order.
fn missing_pages_warning(exports: &[Export]) -> Option<String> {
    let pages = || {
        exports.iter().flat_map(|export| export.pages.iter().map(move |page| (&export.file, page)))
    };
    let mut links = BTreeMap::new();
    for (file, page) in pages() {
        if let NextPage::Link(link) = &page.next {
            links.insert((rows_skipped(link).unwrap_or(0), link), (file, page.rows.len()));
        }
    }
    let Some(((preceding, _), (file, _))) = links.last_key_value() else {
        // Without links, the only hint is a last array that is exactly as long as a full page.
        let (file, page) = pages().next_back()?;
        let count = page.rows.len();
        if page.next == NextPage::Unknown && [100, 1000].contains(&count) {
            return Some(format!(
                "{file}: the export may be incomplete: it holds exactly one page of {count} rows"
            ));
        }
        return None;
    };
    let has_last_page = pages().any(|(_, page)| page.next == NextPage::None);
    if !has_last_page {
        return Some(format!(
            "{file}: the export is incomplete: its NextPageLink names a page that was not given"
        ));
    }
    let given: usize = links.values().map(|(_, rows)| rows).sum();
    if given < *preceding {
        return Some(format!(
            "{file}: the export is incomplete: {} earlier rows were not given",
            preceding - given
        ));
    }
    None
}

pub fn read(
    exports: &[Export],
    region: &str,
    now: Timestamp,
    diagnostics: &mut Diagnostics,
) -> Result<RetailPrices, String> {
    if let Some(warning) = missing_pages_warning(exports) {
        diagnostics.warnings.push(warning);
    }
    let mut best = BTreeMap::new();
    let mut currencies = BTreeSet::new();
    let mut not_in_effect = 0;
    for export in exports {
        let rows = export.rows("retailPrice", "the Retail Prices API")?;
        for row in rows.filter(|row| region_name(text(row, "armRegionName")) == region) {
            let Some(capacity_type) = linux_capacity_type(row) else { continue };
            let Some(price) = retail_price(row) else { continue };
            let start = text(row, "effectiveStartDate").parse::<Timestamp>().ok();
            let end = text(row, "effectiveEndDate").parse::<Timestamp>().ok();
            if start.is_some_and(|start| now < start) || end.is_some_and(|end| end < now) {
                not_in_effect += 1;
                continue;
            }
            let currency = text(row, "currencyCode");
            currencies.insert(if currency.is_empty() { "USD" } else { currency });
            let key = (text(row, "armSkuName").to_lowercase(), capacity_type);
            let candidate = (start.unwrap_or_default(), Reverse(price));
            let current = best.entry(key).or_insert(candidate);
            *current = candidate.max(*current);
        }
    }
    let files = brief_list(exports.iter().map(|export| &export.file));
    if currencies.len() > 1 {
        return Err(format!(
            "{files}: prices are in {}; export them all in one currencyCode",
            brief_list(currencies)
        ));
    }
    let currency = currencies.first().copied().unwrap_or("USD");
    let is_in_dollars = currency == "USD";
    if !is_in_dollars {
        diagnostics.notes.push(format!("prices are in {currency}, so no built-in price is used"));
    }
    if not_in_effect > 0 {
        let note = format!("price rows that are not in effect today were skipped: {not_in_effect}");
        diagnostics.notes.push(note);
    }
    if best.is_empty() && !exports.is_empty() {
        let warning = format!("{files}: no row is a current Linux price of a size in {region}");
        diagnostics.warnings.push(warning);
    }
    Ok(RetailPrices { best, is_in_dollars })
}
