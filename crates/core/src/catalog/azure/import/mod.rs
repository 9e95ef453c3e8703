//! Builds an InstanceCatalog from a subscription's own exports.

mod export;
mod prices;
mod skus;
mod usage;

use std::collections::{BTreeMap, BTreeSet};

pub use export::Export;
use jiff::Timestamp;

use super::Size;
use crate::{
    api::{
        azure_catalog::{AzureSize, AzureSizes},
        catalog::{CapacityType, CatalogSpec},
    },
    model::{Text, brief_list, counted},
};

pub struct Exports {
    pub skus: Option<Export>,
    pub prices: Vec<Export>,
    pub usage: Option<Export>,
}

/// What an import has to tell the user.
#[derive(Default)]
pub struct Diagnostics {
    /// Each warning means that the catalog may lack something that the user meant it to have.
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
}

impl Diagnostics {
    fn note_sizes(&mut self, sizes: &[Text], what: &str) {
        if !sizes.is_empty() {
            let count = counted(sizes.len(), "size");
            self.notes.push(format!("{count} {what}: {}", brief_list(sizes)));
        }
    }
}

/// A size that the subscription may use.
struct UsableSize {
    entry: AzureSize,
    may_be_spot: bool,
}

pub fn import(
    region: &str,
    exports: &Exports,
    now: Timestamp,
) -> Result<(CatalogSpec, Diagnostics), String> {
    let mut diagnostics = Diagnostics::default();
    let built_in = super::built_in(region).unwrap_or_default().sizes;
    let prices = prices::read(&exports.prices, region, now, &mut diagnostics)?;
    let usable = match &exports.skus {
        Some(export) => skus::read(export, region, &mut diagnostics)?,
        None if built_in.is_empty() => {
            return Err(format!(
                "the built-in catalog has no region {region}; \
                 check --region, or pass --skus and --prices"
            ));
        }
        None => built_in
            .iter()
            .map(|entry| UsableSize { entry: entry.clone(), may_be_spot: true })
            .collect(),
    };

    // Built-in prices are in dollars. Beside another currency they would decide choices wrongly.
    let mut fallbacks = BTreeMap::new();
    if prices.is_in_dollars {
        fallbacks.extend(built_in.iter().map(|entry| (&entry.name, entry)));
    }
    let mut sizes = Vec::new();
    let mut unpriced = Vec::new();
    let mut with_built_in_price = Vec::new();
    for UsableSize { mut entry, may_be_spot } in usable {
        let fallback = fallbacks.get(&entry.name);
        let on_demand = prices.get(&entry.name, CapacityType::OnDemand);
        let spot = prices.get(&entry.name, CapacityType::Spot);
        entry.on_demand = on_demand.or(fallback.and_then(|it| it.on_demand));
        entry.spot = if may_be_spot { spot.or(fallback.and_then(|it| it.spot)) } else { None };
        if entry.on_demand.is_none() && entry.spot.is_none() {
            unpriced.push(entry.name);
            continue;
        }
        let uses_fallback =
            entry.on_demand != on_demand || (entry.spot.is_some() && entry.spot != spot);
        if uses_fallback && !exports.prices.is_empty() {
            with_built_in_price.push(entry.name.clone());
        }
        sizes.push(entry);
    }
    diagnostics.note_sizes(&unpriced, "left out for lack of a price");
    diagnostics.note_sizes(
        &with_built_in_price,
        &format!("with a built-in price of {}, which the export lacks", super::date()),
    );
    if sizes.is_empty() {
        return Err(format!(
            "no size is both usable and priced in {region}; check --region and --prices"
        ));
    }
    sizes.sort_by(|a, b| a.name.cmp(&b.name));

    let families: BTreeSet<_> =
        sizes.iter().filter_map(|entry| Size::with_overrides(entry)?.quota().family).collect();
    let quotas = match &exports.usage {
        Some(export) => usage::read(export, &families, &mut diagnostics)?,
        None => Vec::new(),
    };
    let azure = Some(AzureSizes { region: region.into(), sizes });
    Ok((CatalogSpec { azure, quotas, ..CatalogSpec::default() }, diagnostics))
}
