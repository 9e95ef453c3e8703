//! The built-in catalog of Azure's sizes and list prices.

mod size;

pub use size::{Feature, Size, SizeClass};

use crate::{
    api::catalog::{CapacityType, InstanceType, OfferingSpec},
    model::Text,
};

pub const DISK_DRIVER: &str = "disk.csi.azure.com";

fn lines(table: &'static str) -> impl Iterator<Item = &'static str> {
    table.lines().filter(|line| !line.starts_with('#'))
}

fn price_lines() -> impl Iterator<Item = &'static str> {
    lines(include_str!("prices.txt"))
}

/// The date of the newest price.
pub fn date() -> &'static str {
    price_lines().next().unwrap_or_default()
}

pub fn regions() -> impl Iterator<Item = &'static str> {
    price_lines().skip(1).filter_map(|line| line.split(' ').next())
}

/// Azure also accepts display names, such as `West Europe`.
pub fn region_name(location: &str) -> Text {
    location.replace(' ', "").to_ascii_lowercase().into()
}

/// Every size that `region` offers, or `None` for a region that the catalog lacks.
pub fn instance_types(region: &str) -> Option<Vec<InstanceType>> {
    let mut cells = price_lines().find_map(|line| line.strip_prefix(region)?.strip_prefix(' '))?.split(' ');
    let zones: Vec<Text> = (1..=cells.next()?.parse().ok()?).map(|n: u8| format!("{region}-{n}").into()).collect();
    let priced = Size::all().iter().zip(cells).filter_map(|(size, prices)| {
        let offering = |(price, capacity_type): (&str, _)| {
            Some(OfferingSpec { capacity_type, zones: zones.clone(), price: price.parse().ok()?, reservation: None })
        };
        let offerings: Vec<_> =
            prices.split('/').zip([CapacityType::OnDemand, CapacityType::Spot]).filter_map(offering).collect();
        (!offerings.is_empty()).then(|| InstanceType { offerings, ..size.instance_type() })
    });
    Some(priced.collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::catalog::CatalogSpec;

    #[test]
    fn every_line_of_the_data_is_read() {
        assert_eq!(Size::all().len(), lines(include_str!("sizes.txt")).count());
        for line in price_lines().skip(1) {
            let cells: Vec<_> = line.split(' ').collect();
            assert_eq!(cells.len(), Size::all().len() + 2, "{}", cells[0]);
            let catalog = CatalogSpec { instance_types: instance_types(cells[0]).unwrap() };
            assert_eq!(catalog.instance_types.len(), cells[2..].iter().filter(|cell| **cell != "-").count());
            assert_eq!(catalog.validate(), Ok(()));
        }
    }

    #[test]
    fn regions_are_matched_whole() {
        assert!(instance_types("east").is_none());
        let zones = |region| instance_types(region).unwrap()[0].offerings[0].zones.clone();
        assert_eq!(zones("eastus2"), ["eastus2-1", "eastus2-2", "eastus2-3"]);
        assert!(zones("australiacentral").is_empty());
    }
}
