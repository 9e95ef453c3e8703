//! A catalog of any origin, with every size written out.

use std::borrow::Cow;

use super::azure::{self, Size};
use crate::{
    api::{
        azure_catalog::AzureSizes,
        catalog::{CapacityType, CatalogSpec, InstanceTypeSpec, OfferingSpec},
    },
    model::{FieldError, Text},
};

pub struct Listed {
    pub size: InstanceTypeSpec,
    pub facts: Option<Cow<'static, Size>>,
    /// A catalog that was written by hand is taken at its word.
    pub is_retired: bool,
}

#[derive(Default)]
pub struct Listing {
    pub sizes: Vec<Listed>,
    /// Set if it holds for one Azure region only.
    pub region: Option<Text>,
}

impl From<InstanceTypeSpec> for Listed {
    fn from(size: InstanceTypeSpec) -> Self {
        Self { facts: Size::named(&size.name).map(Cow::Borrowed), size, is_retired: false }
    }
}

/// Also finds what only the built-in facts show to be wrong.
pub fn check(catalog: &CatalogSpec) -> Result<(), FieldError> {
    catalog.validate()?;
    catalog.azure.as_ref().map_or(Ok(()), |azure| Listing::of_azure(azure).map(drop))
}

impl Listing {
    /// `None` for a region that the built-in catalog lacks.
    pub fn built_in(region: &str) -> Option<Self> {
        Self::of_azure(&azure::built_in(region)?).ok()
    }

    pub fn of(catalog: &CatalogSpec) -> Result<Self, FieldError> {
        let mut listing =
            catalog.azure.as_ref().map(Self::of_azure).transpose()?.unwrap_or_default();
        if !listing.sizes.is_empty() {
            listing.sizes.retain(|listed| {
                catalog.instance_types.iter().all(|it| it.name != listed.size.name)
            });
        }
        listing.sizes.extend(catalog.instance_types.iter().cloned().map(Listed::from));
        Ok(listing)
    }

    fn of_azure(AzureSizes { region, sizes }: &AzureSizes) -> Result<Self, FieldError> {
        let listed = sizes.iter().enumerate().map(|(at, entry)| {
            let facts = Size::amended(entry).ok_or_else(|| {
                let problem =
                    format!("{} is not a built-in size; set its cpus and memoryMiB", entry.name);
                FieldError::new(format!("spec.azure.sizes[{at}]"), problem)
            })?;
            let zones: Vec<Text> =
                entry.zones.iter().map(|number| format!("{region}-{number}").into()).collect();
            let prices =
                [(CapacityType::OnDemand, entry.on_demand), (CapacityType::Spot, entry.spot)];
            let offerings = prices.into_iter().filter_map(|(capacity_type, price)| {
                Some(OfferingSpec {
                    capacity_type,
                    zones: zones.clone(),
                    price: price?,
                    reservation: None,
                })
            });
            let size = InstanceTypeSpec { offerings: offerings.collect(), ..facts.instance_type() };
            Ok(Listed { size, is_retired: facts.is_retired(), facts: Some(facts) })
        });
        Ok(Self { sizes: listed.collect::<Result<_, _>>()?, region: Some(region.clone()) })
    }
}
