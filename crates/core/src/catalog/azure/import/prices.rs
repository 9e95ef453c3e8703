//! Pages of the Retail Prices API: the prices of sizes, of their Windows licences, and of disks.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use jiff::Timestamp;
use serde_json::Value;

use super::{
    Diagnostics, Export,
    export::{NextPage, field, list, number, text},
};
use crate::{
    api::{catalog::CapacityType, commitments::Term},
    catalog::azure::region_name,
    model::{
        Text, brief_list,
        price::{DOLLAR, Price},
    },
};

/// What a row is the price of. A size has its name in lower case.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Meter {
    Linux(String, CapacityType),
    Windows(String, CapacityType),
    SavingsPlan(String, Term),
    /// A tier, such as `P10 LRS`. Its price is for a month.
    Disk(Text),
}

pub struct RetailPrices {
    /// Of several rows the newest wins, and of equally new rows the cheapest.
    best: BTreeMap<Meter, (Timestamp, Reverse<Price>)>,
    pub currency: Text,
}

impl RetailPrices {
    pub fn get(&self, meter: &Meter) -> Option<Price> {
        let (_, Reverse(price)) = self.best.get(meter)?;
        Some(*price)
    }

    pub fn disks(&self) -> BTreeMap<Text, Price> {
        let mut disks = BTreeMap::new();
        for (meter, (_, Reverse(price))) in &self.best {
            if let Meter::Disk(tier) = meter {
                disks.insert(tier.clone(), *price);
            }
        }
        disks
    }
}

/// Rows of Cloud Services must be told apart, because they have a size's name and the Windows rate.
fn vm_meter(row: &Value) -> Option<Meter> {
    let product = text(row, "productName").to_lowercase();
    let sku = text(row, "skuName").to_lowercase();
    let names = |word| product.replace(' ', "").contains(word);
    let is_hourly = ["", "1 Hour", "1/Hour"].contains(&text(row, "unitOfMeasure"));
    if !is_hourly
        || names("cloudservices")
        || names("dedicatedhost")
        || sku.ends_with(" low priority")
    {
        return None;
    }
    let size = text(row, "armSkuName").to_lowercase();
    let capacity_type =
        if sku.ends_with(" spot") { CapacityType::Spot } else { CapacityType::OnDemand };
    if product.ends_with(" win") || names("windows") {
        Some(Meter::Windows(size, capacity_type))
    } else {
        Some(Meter::Linux(size, capacity_type))
    }
}

fn disk_meter(row: &Value) -> Option<Meter> {
    let is_disk = text(row, "productName").ends_with("Managed Disks")
        && text(row, "unitOfMeasure") == "1/Month";
    let tier = text(row, "meterName").strip_suffix(" Disk").filter(|_| is_disk)?;
    Some(Meter::Disk(tier.into()))
}

/// The prices above zero that a row has for us.
fn prices_in(row: &Value) -> Vec<(Meter, Price)> {
    let price_of = |item| number(field(item, "retailPrice")).map(Price::of_hour);
    let meter = match text(row, "serviceName") {
        _ if ![text(row, "type"), text(row, "priceType")].contains(&"Consumption") => None,
        "Virtual Machines" => vm_meter(row),
        "Storage" => disk_meter(row),
        _ => None,
    };
    let mut prices = Vec::new();
    if let Some(Meter::Linux(size, CapacityType::OnDemand)) = &meter {
        for plan in list(row, "savingsPlan") {
            let term = match text(plan, "term") {
                "1 Year" | "P1Y" => Term::P1Y,
                "3 Years" | "P3Y" => Term::P3Y,
                _ => continue,
            };
            prices.extend(price_of(plan).map(|it| (Meter::SavingsPlan(size.clone(), term), it)));
        }
    }
    prices.extend(meter.zip(price_of(row)));
    prices.retain(|(_, price)| price.0 > 0);
    prices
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
            let prices = prices_in(row);
            if prices.is_empty() {
                continue;
            }
            let start = text(row, "effectiveStartDate").parse::<Timestamp>().ok();
            let end = text(row, "effectiveEndDate").parse::<Timestamp>().ok();
            if start.is_some_and(|start| now < start) || end.is_some_and(|end| end < now) {
                not_in_effect += 1;
                continue;
            }
            let currency = text(row, "currencyCode");
            currencies.insert(if currency.is_empty() { DOLLAR } else { currency });
            for (meter, price) in prices {
                let candidate = (start.unwrap_or_default(), Reverse(price));
                let current = best.entry(meter).or_insert(candidate);
                *current = candidate.max(*current);
            }
        }
    }
    let files = brief_list(exports.iter().map(|export| &export.file));
    if currencies.len() > 1 {
        return Err(format!(
            "{files}: prices are in {}; export them all in one currencyCode",
            brief_list(currencies)
        ));
    }
    let currency = currencies.first().copied().unwrap_or(DOLLAR);
    if currency != DOLLAR {
        diagnostics.notes.push(format!("prices are in {currency}, so no built-in price is used"));
    }
    if not_in_effect > 0 {
        let note = format!("price rows that are not in effect today were skipped: {not_in_effect}");
        diagnostics.notes.push(note);
    }
    let has_vms = best.keys().any(|meter| matches!(meter, Meter::Linux(..)));
    if !has_vms && !exports.is_empty() {
        let warning = format!("{files}: no row is a current Linux price of a size in {region}");
        diagnostics.warnings.push(warning);
    }
    Ok(RetailPrices { best, currency: currency.into() })
}
