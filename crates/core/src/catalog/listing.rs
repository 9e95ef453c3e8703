//! A catalog of any origin, with every instance type written out in full.

use std::borrow::Cow;

use super::azure::{self, Size};
use crate::{
    api::{
        azure_catalog::{AzureSize, AzureSizes},
        catalog::{CapacityType, CatalogSpec, InstanceTypeSpec, OfferingSpec},
    },
    model::{FieldError, Text},
};

pub struct Listed {
    pub size: InstanceTypeSpec,
    /// What is known about the size, if it is one of Azure's.
    pub facts: Option<Cow<'static, Size>>,
    /// This is never set for an entry of `spec.instanceTypes`, which is taken at its word.
    pub is_retired: bool,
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
        Self { facts: Size::named(&size.name).map(Cow::Borrowed), size, is_retired: false }
    }
}

/// Validates a catalog, and also finds the errors that only the built-in facts reveal.
pub fn check(catalog: &CatalogSpec) -> Result<(), FieldError> {
    catalog.validate()?;
    if let Some(azure) = &catalog.azure {
        Listing::of_azure(azure)?;
    }
    Ok(())
}

impl Listing {
    /// Returns `None` for a region that the built-in catalog lacks.
    pub fn built_in(region: &str) -> Option<Self> {
        Self::of_azure(&azure::built_in(region)?).ok()
    }

    pub fn of(catalog: &CatalogSpec) -> Result<Self, FieldError> {
        let mut listing = match &catalog.azure {
            Some(azure) => Self::of_azure(azure)?,
            None => Self::default(),
        };
        // An entry of `spec.instanceTypes` replaces the Azure size of the same name.
        listing.sizes.retain(|listed| {
            catalog.instance_types.iter().all(|explicit| explicit.name != listed.size.name)
        });
        listing.sizes.extend(catalog.instance_types.iter().cloned().map(Listed::from));
        Ok(listing)
    }

    fn of_azure(AzureSizes { region, sizes }: &AzureSizes) -> Result<Self, FieldError> {
        let mut listed = Vec::new();
        for (index, entry) in sizes.iter().enumerate() {
            let Some(facts) = Size::with_overrides(entry) else {
                let problem =
                    format!("{} is not a built-in size; set its cpus and memoryMiB", entry.name);
                return Err(FieldError::new(format!("spec.azure.sizes[{index}]"), problem));
            };
            let offerings = azure_offerings(entry, region);
            let size = InstanceTypeSpec { offerings, ..facts.instance_type() };
            listed.push(Listed { size, is_retired: facts.is_retired(), facts: Some(facts) });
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
