//! The built-in catalog of Azure's sizes and list prices.

mod disk;
pub mod import;
mod name;
mod size;
mod surcharges;

pub use disk::DiskTier;
pub use size::{Size, SizeClass};
pub use surcharges::{Disk, Surcharges};

use crate::{
    api::azure_catalog::{AzureSize, AzureSizes},
    model::Text,
};

pub const DISK_DRIVER: &str = "disk.csi.azure.com";

fn data_lines(table: &'static str) -> impl Iterator<Item = &'static str> {
    table.lines().filter(|line| !line.starts_with('#'))
}

fn price_lines() -> impl Iterator<Item = &'static str> {
    data_lines(include_str!("prices.txt"))
}

/// The date of the newest price.
pub fn date() -> &'static str {
    price_lines().next().unwrap_or_default()
}

pub fn regions() -> impl Iterator<Item = &'static str> {
    price_lines().skip(1).filter_map(|line| line.split(' ').next())
}

/// Normalizes a location. Azure also accepts display names, such as `West Europe`.
pub fn region_name(location: &str) -> Text {
    location.replace(' ', "").to_ascii_lowercase().into()
}

/// Every size that `region` offers, or `None` for a region that the catalog lacks.
pub fn built_in(region: &str) -> Option<AzureSizes> {
    let mut cells =
        price_lines().find_map(|line| line.strip_prefix(region)?.strip_prefix(' '))?.split(' ');
    let zones: Vec<u8> = (1..=cells.next()?.parse().ok()?).collect();
    let mut sizes = Vec::new();
    for (size, cell) in Size::all().iter().zip(cells) {
        // A cell is `ON_DEMAND[/SPOT]`, or `-` where the region does not offer the size.
        let mut prices = cell.split('/').map(|price| price.parse().ok());
        let on_demand = prices.next().flatten();
        let spot = prices.next().flatten();
        if on_demand.is_some() || spot.is_some() {
            sizes.push(AzureSize {
                name: size.name.clone(),
                zones: zones.clone(),
                on_demand,
                spot,
                ..AzureSize::default()
            });
        }
    }
    Some(AzureSizes { region: region.into(), sizes, ..AzureSizes::default() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{api::catalog::CatalogSpec, catalog::listing::Listing};

    #[test]
    fn every_line_of_the_data_is_read() {
        assert_eq!(Size::all().len(), data_lines(include_str!("sizes.txt")).count());
        for line in price_lines().skip(1) {
            let cells: Vec<_> = line.split(' ').collect();
            assert_eq!(cells.len(), Size::all().len() + 2, "{}", cells[0]);
            let instance_types =
                Listing::built_in(cells[0]).unwrap().sizes.into_iter().map(|it| it.size).collect();
            let catalog = CatalogSpec { instance_types, ..CatalogSpec::default() };
            assert_eq!(
                catalog.instance_type_count(),
                cells[2..].iter().filter(|cell| **cell != "-").count()
            );
            assert_eq!(catalog.validate(), Ok(()));
        }
    }

    #[test]
    fn regions_are_matched_whole() {
        assert!(built_in("east").is_none());
        let zones =
            |region| Listing::built_in(region).unwrap().sizes[0].size.offerings[0].zones.clone();
        assert_eq!(zones("eastus2"), ["eastus2-1", "eastus2-2", "eastus2-3"]);
        assert!(zones("australiacentral").is_empty());
    }
}
