//! Pages of the Retail Prices API: the Linux price of each size, on demand and spot.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use jiff::Timestamp;
use serde_json::Value;

use super::{
    Export, Remarks,
    export::{Sequel, field, number, text},
};
use crate::{
    api::catalog::CapacityType,
    catalog::azure::region_name,
    model::{brief_list, price::Price},
};

pub struct Quotes {
    /// By the size's name in lower case. Of several rows the newest wins, and then the lowest.
    best: BTreeMap<(String, CapacityType), (Timestamp, Reverse<Price>)>,
    pub is_in_dollars: bool,
}

impl Quotes {
    /// On demand, and spot.
    pub fn of(&self, size: &str) -> [Option<Price>; 2] {
        [CapacityType::OnDemand, CapacityType::Spot]
            .map(|it| Some(self.best.get(&(size.to_lowercase(), it))?.1.0))
    }
}

/// `None` for a row of any other product. Cloud Services have a size's name and the Windows rate.
fn linux_capacity_type(row: &Value) -> Option<CapacityType> {
    let (product, sku) =
        (text(row, "productName").to_lowercase(), text(row, "skuName").to_lowercase());
    let is_other_product = product.ends_with(" win")
        || ["windows", "cloudservices", "dedicatedhost"]
            .iter()
            .any(|word| product.replace(' ', "").contains(word));
    let is_hourly = text(row, "serviceName") == "Virtual Machines"
        && [text(row, "type"), text(row, "priceType")].contains(&"Consumption")
        && ["", "1 Hour", "1/Hour"].contains(&text(row, "unitOfMeasure"));
    let capacity_type =
        if sku.ends_with(" spot") { CapacityType::Spot } else { CapacityType::OnDemand };
    (is_hourly && !is_other_product && !sku.ends_with(" low priority")).then_some(capacity_type)
}

/// Pages may come in any order. Each link says how many rows precede its page.
fn gap(exports: &[Export]) -> Option<String> {
    let pages = || {
        exports.iter().flat_map(|export| export.pages.iter().map(move |page| (&export.file, page)))
    };
    let mut links = BTreeMap::new();
    for (file, page) in pages() {
        if let Sequel::At(link) = &page.sequel {
            let digits = link.rsplit_once("skip=").and_then(|(_, rest)| rest.split('&').next());
            links.insert(
                (digits.and_then(|it| it.parse::<usize>().ok()).unwrap_or(0), link),
                (file, page.rows.len()),
            );
        }
    }
    let Some(((preceding, _), (file, _))) = links.last_key_value() else {
        let (file, page) =
            pages().next_back().filter(|(_, page)| page.sequel == Sequel::Unknown)?;
        let count = page.rows.len();
        return [100, 1000].contains(&count).then(|| {
            format!(
                "{file}: the export may be incomplete: it holds exactly one page of {count} rows"
            )
        });
    };
    if pages().all(|(_, page)| page.sequel != Sequel::None) {
        return Some(format!(
            "{file}: the export is incomplete: its NextPageLink names a page that was not given"
        ));
    }
    let given: usize = links.values().map(|(_, rows)| rows).sum();
    (given < *preceding).then(|| {
        format!(
            "{file}: the export is incomplete: {} earlier rows were not given",
            preceding - given
        )
    })
}

pub fn read(
    exports: &[Export],
    region: &str,
    now: Timestamp,
    remarks: &mut Remarks,
) -> Result<Quotes, String> {
    remarks.warnings.extend(gap(exports));
    let (mut best, mut currencies, mut lapsed) = (BTreeMap::new(), BTreeSet::new(), 0);
    for export in exports {
        let rows = export.rows("retailPrice", "the Retail Prices API")?;
        for row in rows.filter(|row| region_name(text(row, "armRegionName")) == region) {
            let price = number(field(row, "retailPrice"))
                .and_then(|it| format!("{it:.9}").parse::<Price>().ok());
            let Some((capacity_type, price)) =
                linux_capacity_type(row).zip(price.filter(|it| it.0 > 0))
            else {
                continue;
            };
            let [start, end] = ["effectiveStartDate", "effectiveEndDate"]
                .map(|it| text(row, it).parse::<Timestamp>().ok());
            if start.is_some_and(|start| now < start) || end.is_some_and(|end| end < now) {
                lapsed += 1;
                continue;
            }
            currencies.insert(
                Some(text(row, "currencyCode")).filter(|it| !it.is_empty()).unwrap_or("USD"),
            );
            let quote = (start.unwrap_or_default(), Reverse(price));
            let held = best
                .entry((text(row, "armSkuName").to_lowercase(), capacity_type))
                .or_insert(quote);
            *held = quote.max(*held);
        }
    }
    let files = brief_list(exports.iter().map(|export| &export.file));
    if currencies.len() > 1 {
        return Err(format!(
            "{files}: prices are in {}; export them all in one currencyCode",
            brief_list(currencies)
        ));
    }
    let foreign = currencies.first().filter(|it| **it != "USD");
    remarks
        .notes
        .extend(foreign.map(|it| format!("prices are in {it}, so no built-in price is used")));
    remarks.notes.extend(
        (lapsed > 0)
            .then(|| format!("price rows that are not in effect today were skipped: {lapsed}")),
    );
    if best.is_empty() && !exports.is_empty() {
        remarks
            .warnings
            .push(format!("{files}: no row is a current Linux price of a size in {region}"));
    }
    Ok(Quotes { best, is_in_dollars: foreign.is_none() })
}
