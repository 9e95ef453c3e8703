//! A catalog of any origin, with every instance type written out in full.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use super::{
    azure::{self, Disk, Size, Surcharges},
    commitments::{Commitment, PlanRates},
};
use crate::{
    api::{
        azure_catalog::{AzureSize, AzureSizes},
        catalog::{CapacityType, CatalogSpec, InstanceTypeSpec, OfferingSpec},
    },
    model::{
        FieldError, Text,
        labels::Labels,
        price::{DOLLAR, Price, PriceParts},
    },
};

pub struct Listed {
    pub size: InstanceTypeSpec,
    /// What is known about the size, if it is one of Azure's.
    pub facts: Option<Cow<'static, Size>>,
    /// This is never set for an entry of `spec.instanceTypes`, which is taken at its word.
    pub is_retired: bool,
    /// This is `None` for an entry of `spec.instanceTypes`, whose prices are whole.
    azure: Option<(AzureSize, Arc<Surcharges>)>,
}

impl Listed {
    fn of_azure(entry: &AzureSize, region: &str, surcharges: &Arc<Surcharges>) -> Option<Self> {
        let facts = Size::with_overrides(entry)?;
        let offerings = azure_offerings(entry, region);
        Some(Self {
            size: InstanceTypeSpec { offerings, ..facts.instance_type() },
            is_retired: facts.is_retired(),
            facts: Some(facts),
            azure: Some((entry.clone(), surcharges.clone())),
        })
    }

    pub fn list_price(&self, capacity_type: CapacityType) -> Option<Price> {
        let offerings = self.size.offerings.iter().filter(|it| it.capacity_type == capacity_type);
        offerings.map(|offering| offering.price).min()
    }

    /// The whole price of a node with these disks and labels.
    pub fn price_parts(
        &self,
        compute: Price,
        capacity_type: CapacityType,
        disks: &[Disk],
        labels: &Labels,
    ) -> PriceParts {
        let mut parts = PriceParts { compute, ..PriceParts::default() };
        let (Some((entry, surcharges)), Some(size)) = (&self.azure, &self.facts) else {
            return parts;
        };
        parts.disks = disks.iter().map(|disk| surcharges.disk(*disk, size)).sum();
        if labels.is_windows() {
            let imported =
                if capacity_type == CapacityType::Spot { entry.win_spot } else { entry.win };
            parts.licence = imported.unwrap_or_else(|| surcharges.licence(size, capacity_type));
        }
        parts
    }

    pub fn plan_rates(&self) -> PlanRates {
        let Some((entry, _)) = &self.azure else { return PlanRates::default() };
        PlanRates { one_year: entry.p1y, three_years: entry.p3y }
    }

    pub fn evicted_percent(&self) -> u8 {
        self.azure.as_ref().and_then(|(entry, _)| entry.evicted).unwrap_or(0)
    }
}

/// Where the catalog is not in dollars, its own prices show what a built-in dollar is worth.
fn surcharges_of(catalog: &AzureSizes, currency: &str) -> Arc<Surcharges> {
    let mut ratios = Vec::new();
    if currency != DOLLAR {
        let built_in = azure::built_in(&catalog.region).or_else(|| azure::built_in("eastus"));
        let sizes = built_in.unwrap_or_default().sizes.into_iter();
        let dollars: BTreeMap<_, _> =
            sizes.filter_map(|it| Some((it.name, it.on_demand?))).collect();
        for entry in &catalog.sizes {
            if let Some((own, dollars)) = entry.on_demand.zip(dollars.get(&entry.name)) {
                ratios.push(own.0 as f64 / dollars.0.max(1) as f64);
            }
        }
        ratios.sort_by(f64::total_cmp);
    }
    let dollar = ratios.get(ratios.len() / 2).copied().unwrap_or(1.0);
    Arc::new(Surcharges { disks_per_month: catalog.disks_per_month.clone(), dollar })
}

#[derive(Default)]
pub struct Listing {
    pub sizes: Vec<Listed>,
    /// The Azure region, if the listing is valid for that region only.
    pub region: Option<Text>,
    /// Whether every size is put in every zone, as it is until Azure's list of SKUs is imported.
    pub are_zones_assumed: bool,
}

impl From<InstanceTypeSpec> for Listed {
    fn from(size: InstanceTypeSpec) -> Self {
        let facts = Size::named(&size.name).map(Cow::Borrowed);
        Self { facts, size, is_retired: false, azure: None }
    }
}

/// Validates a catalog, and also finds the errors that only the built-in facts reveal.
pub fn check(catalog: &CatalogSpec) -> Result<(), FieldError> {
    check_sizes(catalog)?;
    Commitment::each_of(catalog).try_for_each(|it| it.map(drop))
}

/// As [`check`], without the commitments. Nodes can be launched whatever those say.
pub fn check_sizes(catalog: &CatalogSpec) -> Result<(), FieldError> {
    catalog.validate()?;
    if let Some(azure) = &catalog.azure {
        Listing::of_azure(azure, catalog.currency())?;
    }
    Ok(())
}

impl Listing {
    /// Returns `None` for a region that the built-in catalog lacks.
    pub fn built_in(region: &str) -> Option<Self> {
        Self::of_azure(&azure::built_in(region)?, DOLLAR).ok()
    }

    /// One size, without the work of listing all.
    pub fn one(catalog: &AzureSizes, size: &str, currency: &str) -> Option<Listed> {
        let entry = catalog.sizes.iter().find(|entry| entry.name.eq_ignore_ascii_case(size))?;
        Listed::of_azure(entry, &catalog.region, &surcharges_of(catalog, currency))
    }

    pub fn of(catalog: &CatalogSpec) -> Result<Self, FieldError> {
        let mut listing = match &catalog.azure {
            Some(azure) => Self::of_azure(azure, catalog.currency())?,
            None => Self::default(),
        };
        // An entry of `spec.instanceTypes` replaces the Azure size of the same name.
        listing.sizes.retain(|listed| {
            catalog.instance_types.iter().all(|explicit| explicit.name != listed.size.name)
        });
        listing.sizes.extend(catalog.instance_types.iter().cloned().map(Listed::from));
        Ok(listing)
    }

    fn of_azure(catalog: &AzureSizes, currency: &str) -> Result<Self, FieldError> {
        let AzureSizes { region, sizes, .. } = catalog;
        let surcharges = surcharges_of(catalog, currency);
        // A size without an eviction rate must not look safer than those that have one.
        let rates: Vec<_> = sizes.iter().filter_map(|it| it.evicted.map(usize::from)).collect();
        let mean_rate = rates.iter().sum::<usize>().checked_div(rates.len()).map(|it| it as u8);
        let mut listed = Vec::new();
        for (index, entry) in sizes.iter().enumerate() {
            let entry = AzureSize { evicted: entry.evicted.or(mean_rate), ..entry.clone() };
            let Some(size) = Listed::of_azure(&entry, region, &surcharges) else {
                let problem =
                    format!("{} is not a built-in size; set its cpus and memoryMiB", entry.name);
                return Err(FieldError::new(format!("spec.azure.sizes[{index}]"), problem));
            };
            listed.push(size);
        }
        let are_zones_assumed =
            sizes.len() > 1 && sizes.iter().all(|it| it.zones == sizes[0].zones);
        Ok(Self { sizes: listed, region: Some(region.clone()), are_zones_assumed })
    }
}

fn azure_offerings(entry: &AzureSize, region: &str) -> Vec<OfferingSpec> {
    let zones: Vec<Text> =
        entry.zones.iter().map(|number| format!("{region}-{number}").into()).collect();
    let prices = [(CapacityType::OnDemand, entry.on_demand), (CapacityType::Spot, entry.spot)];
    let mut offerings = Vec::new();
    for (capacity_type, price) in prices {
        let Some(price) = price else { continue };
        let zones = zones.clone();
        offerings.push(OfferingSpec { capacity_type, zones, price, reservation: None });
    }
    offerings
}
