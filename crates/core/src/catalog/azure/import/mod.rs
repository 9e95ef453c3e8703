//! From a subscription's own exports to an InstanceCatalog.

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
        catalog::CatalogSpec,
    },
    model::{Text, brief_list},
};

pub struct Exports {
    pub skus: Option<Export>,
    pub prices: Vec<Export>,
    pub usage: Option<Export>,
}

#[derive(Default)]
pub struct Remarks {
    /// The catalog may lack something that the user meant it to have.
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
}

impl Remarks {
    fn note_sizes(&mut self, sizes: &[Text], what: &str) {
        let count =
            if sizes.len() == 1 { "1 size".into() } else { format!("{} sizes", sizes.len()) };
        self.notes
            .extend((!sizes.is_empty()).then(|| format!("{count} {what}: {}", brief_list(sizes))));
    }
}

/// A size that the subscription may use.
struct Usable {
    entry: AzureSize,
    may_be_spot: bool,
}

pub fn import(
    region: &str,
    exports: &Exports,
    now: Timestamp,
) -> Result<(CatalogSpec, Remarks), String> {
    let (mut remarks, built_in) =
        (Remarks::default(), super::built_in(region).unwrap_or_default().sizes);
    let quotes = prices::read(&exports.prices, region, now, &mut remarks)?;
    let usable = match &exports.skus {
        Some(export) => skus::read(export, region, &mut remarks)?,
        None if built_in.is_empty() => {
            return Err(format!(
                "the built-in catalog has no region {region}; check --region, or pass --skus and --prices"
            ));
        }
        None => built_in
            .iter()
            .map(|entry| Usable { entry: entry.clone(), may_be_spot: true })
            .collect(),
    };
    // Dollars beside another currency would decide every choice wrongly.
    let listed: BTreeMap<_, _> =
        built_in.iter().filter(|_| quotes.is_in_dollars).map(|it| (&it.name, it)).collect();
    let (mut sizes, mut unpriced, mut list_priced) = (Vec::new(), Vec::new(), Vec::new());
    for Usable { mut entry, may_be_spot } in usable {
        let (listed, [on_demand, spot]) = (listed.get(&entry.name), quotes.of(&entry.name));
        entry.on_demand = on_demand.or(listed.and_then(|it| it.on_demand));
        entry.spot = spot.or(listed.and_then(|it| it.spot)).filter(|_| may_be_spot);
        if entry.on_demand.or(entry.spot).is_none() {
            unpriced.push(entry.name);
            continue;
        }
        let is_mixed =
            entry.on_demand != on_demand || entry.spot.is_some_and(|it| Some(it) != spot);
        list_priced.extend((is_mixed && !exports.prices.is_empty()).then(|| entry.name.clone()));
        sizes.push(entry);
    }
    remarks.note_sizes(&unpriced, "left out for lack of a price");
    remarks.note_sizes(
        &list_priced,
        &format!("with a built-in price of {}, which the export lacks", super::date()),
    );
    if sizes.is_empty() {
        return Err(format!(
            "no size is both usable and priced in {region}; check --region and --prices"
        ));
    }
    sizes.sort_by(|a, b| a.name.cmp(&b.name));
    let families: BTreeSet<_> =
        sizes.iter().filter_map(|entry| Size::amended(entry)?.quota().family).collect();
    let quotas = exports
        .usage
        .as_ref()
        .map(|export| usage::read(export, &families, &mut remarks))
        .transpose()?;
    let azure = Some(AzureSizes { region: region.into(), sizes });
    Ok((
        CatalogSpec { azure, quotas: quotas.unwrap_or_default(), ..CatalogSpec::default() },
        remarks,
    ))
}
