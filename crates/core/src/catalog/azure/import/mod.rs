//! Builds an InstanceCatalog from a subscription's own exports.

mod commitments;
mod evictions;
mod export;
mod prices;
mod skus;
mod usage;

use std::collections::{BTreeMap, BTreeSet};

pub use export::Export;
use jiff::Timestamp;

use self::{
    commitments::Owner,
    prices::{Meter, RetailPrices},
};
use super::{Size, Surcharges};
use crate::{
    api::{
        azure_catalog::{AzureSize, AzureSizes},
        catalog::{CapacityType, CatalogSpec},
        commitments::Term,
    },
    model::{
        Text, brief_list, counted,
        price::{DOLLAR, Percent},
    },
};

pub struct Exports {
    pub skus: Option<Export>,
    pub prices: Vec<Export>,
    pub usage: Option<Export>,
    pub evictions: Option<Export>,
    pub reservations: Option<Export>,
    pub savings_plans: Option<Export>,
    /// The cluster's subscription. Commitments that are confined to another are left out.
    pub subscription: Option<String>,
    pub resource_group: Option<String>,
    /// The cluster's share of each commitment.
    pub share: Option<Percent>,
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

/// Adds the size's Windows licences and its rates under savings plans.
fn add_other_rates(entry: &mut AzureSize, prices: &RetailPrices) {
    let name = entry.name.to_lowercase();
    let size = Size::with_overrides(entry);
    let licence = |capacity_type| {
        let windows = prices.get(&Meter::Windows(name.clone(), capacity_type))?;
        let licence = windows.less(prices.get(&Meter::Linux(name.clone(), capacity_type))?);
        // Most sizes have the built-in rate, and leaving it out keeps the catalog small.
        let built_in = Surcharges::default().licence(size.as_ref()?, capacity_type);
        (prices.currency != DOLLAR || licence != built_in).then_some(licence)
    };
    entry.win = licence(CapacityType::OnDemand);
    entry.win_spot = licence(CapacityType::Spot).filter(|_| entry.spot.is_some());
    entry.p1y = prices.get(&Meter::SavingsPlan(name.clone(), Term::P1Y));
    entry.p3y = prices.get(&Meter::SavingsPlan(name, Term::P3Y));
}

fn add_commitments(
    catalog: &mut CatalogSpec,
    exports: &Exports,
    owner: &Owner,
    diagnostics: &mut Diagnostics,
) -> Result<(), String> {
    if let Some(export) = &exports.reservations {
        catalog.reservations = commitments::reservations(export, owner, diagnostics)?;
    }
    if let Some(export) = &exports.savings_plans {
        catalog.savings_plans = commitments::savings_plans(export, owner, diagnostics)?;
    }
    let mut sizes = catalog.azure.iter().flat_map(|azure| &azure.sizes);
    if !catalog.savings_plans.is_empty() && sizes.all(|it| it.p1y.or(it.p3y).is_none()) {
        diagnostics.warnings.push(
            "no price has a savings plan's rate, so VMs are taken to draw their list price; export \
             --prices with api-version=2023-01-01-preview, or give each plan a discount"
                .into(),
        );
    }
    Ok(())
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

    let eviction_rates = match &exports.evictions {
        Some(export) => evictions::read(export, region, &mut diagnostics)?,
        None => BTreeMap::new(),
    };

    // Built-in prices are in dollars. Beside another currency they would decide choices wrongly.
    let mut fallbacks = BTreeMap::new();
    if prices.currency == DOLLAR {
        fallbacks.extend(built_in.iter().map(|entry| (&entry.name, entry)));
    }
    let mut sizes = Vec::new();
    let mut unpriced = Vec::new();
    let mut with_built_in_price = Vec::new();
    for UsableSize { mut entry, may_be_spot } in usable {
        let fallback = fallbacks.get(&entry.name);
        let name = entry.name.to_lowercase();
        let on_demand = prices.get(&Meter::Linux(name.clone(), CapacityType::OnDemand));
        let spot = prices.get(&Meter::Linux(name.clone(), CapacityType::Spot));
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
        add_other_rates(&mut entry, &prices);
        entry.evicted = eviction_rates.get(&name).copied().filter(|_| entry.spot.is_some());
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
    let azure = Some(AzureSizes { region: region.into(), sizes, disks_per_month: prices.disks() });
    let currency = Some(prices.currency.clone());
    let mut catalog = CatalogSpec { currency, azure, quotas, ..CatalogSpec::default() };
    let subscription = exports.subscription.as_deref();
    let owner = Owner {
        region,
        subscription,
        resource_group: exports.resource_group.as_deref(),
        share: exports.share,
        currency: &prices.currency,
        now,
    };
    add_commitments(&mut catalog, exports, &owner, &mut diagnostics)?;
    Ok((catalog, diagnostics))
}
