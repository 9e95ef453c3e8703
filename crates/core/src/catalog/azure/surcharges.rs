//! What an Azure VM costs besides its compute: its disks, and the Windows licence.
//!
//! The built-in figures are list prices in dollars. `docs/catalog.md` says where they come from.

use std::collections::BTreeMap;

use super::Size;
use crate::{
    api::{azure_catalog::Feature, catalog::CapacityType},
    model::{Text, price::Price},
};

/// Each tier's number and size in GiB, and its dollars per month in eastus as Premium SSD, Standard
/// SSD and Standard HDD. The last has no tier below 4.
const TIERS: [(u8, i64, [f64; 3]); 14] = [
    (1, 4, [0.60, 0.30, 1.54]),
    (2, 8, [1.20, 0.60, 1.54]),
    (3, 16, [2.40, 1.20, 1.54]),
    (4, 32, [5.28, 2.40, 1.54]),
    (6, 64, [10.21, 4.80, 3.01]),
    (10, 128, [19.71, 9.60, 5.89]),
    (15, 256, [38.01, 19.20, 11.33]),
    (20, 512, [73.22, 38.40, 21.76]),
    (30, 1024, [135.17, 76.80, 40.96]),
    (40, 2048, [259.05, 153.60, 77.82]),
    (50, 4096, [495.57, 307.20, 143.36]),
    (60, 8192, [946.08, 614.40, 262.14]),
    (70, 16384, [1802.06, 1228.80, 524.29]),
    (80, 32767, [3604.11, 2457.60, 953.55]),
];
const ZONE_REDUNDANT_FACTOR: f64 = 1.5;
/// These disks have no tiers. The figures are dollars per GiB and month, without IOPS or throughput.
const PREMIUM_V2_PER_GIB: f64 = 0.081;
const ULTRA_PER_GIB: f64 = 0.12;
/// The licence in dollars for each vCPU and hour.
const LICENCE: f64 = 0.046;
const SPOT_LICENCE: f64 = 0.02;
const BURSTABLE_LICENCE: f64 = 0.004;

/// One managed disk of a VM.
#[derive(Clone, Copy)]
pub struct Disk<'a> {
    pub gib: i64,
    /// Such as `Premium_LRS`. Without one, Azure takes Premium SSD if the size can have it, and
    /// otherwise Standard HDD.
    pub storage_account_type: Option<&'a str>,
}

impl Disk<'_> {
    /// The OS disk of CAPZ's own templates.
    pub const USUAL: Self = Self { gib: 128, storage_account_type: None };
}

/// The prices of one catalog.
#[derive(Debug)]
pub struct Surcharges {
    pub disks_per_month: BTreeMap<Text, Price>,
    /// What a dollar of the built-in figures is in the catalog's currency.
    pub dollar: f64,
}

impl Default for Surcharges {
    fn default() -> Self {
        Self { disks_per_month: BTreeMap::new(), dollar: 1.0 }
    }
}

impl Surcharges {
    pub fn disk(&self, disk: Disk, size: &Size) -> Price {
        let usual = if size.has(Feature::PremiumStorage) { "Premium_LRS" } else { "Standard_LRS" };
        let sku = disk.storage_account_type.unwrap_or(usual);
        let (kind, redundancy) = sku.split_once('_').unwrap_or((sku, "LRS"));
        let [.., largest] = TIERS;
        let (tier, _, [premium, ssd, hdd]) =
            TIERS.into_iter().find(|(_, gib, _)| disk.gib <= *gib).unwrap_or(largest);
        let by_size = |per_gib: f64| Price::of_month(per_gib * disk.gib as f64 * self.dollar);
        let (tier, mut dollars) = match kind {
            "PremiumV2" => return by_size(PREMIUM_V2_PER_GIB),
            "UltraSSD" => return by_size(ULTRA_PER_GIB),
            "Premium" => (format!("P{tier}"), premium),
            "StandardSSD" => (format!("E{tier}"), ssd),
            _ => (format!("S{}", tier.max(4)), hdd),
        };
        if redundancy == "ZRS" {
            dollars *= ZONE_REDUNDANT_FACTOR;
        }
        let imported = self.disks_per_month.get(format!("{tier} {redundancy}").as_str());
        Price::of_month(imported.map_or(dollars * self.dollar, |amount| amount.per_hour()))
    }

    /// A constrained size pays for its parent's vCPUs.
    pub fn licence(&self, size: &Size, capacity_type: CapacityType) -> Price {
        let per_cpu = match capacity_type {
            _ if size.is_burstable() => BURSTABLE_LICENCE,
            CapacityType::Spot => SPOT_LICENCE,
            CapacityType::OnDemand | CapacityType::Reserved => LICENCE,
        };
        Price::of_hour(per_cpu * size.quota_cpus as f64 * self.dollar)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_costs_the_smallest_tier_that_holds_it() {
        let imported = [("E10 LRS".into(), "10.56".parse().unwrap())].into();
        let prices = Surcharges { disks_per_month: imported, dollar: 1.0 };
        let cases = [
            (128, None, "D2s_v5", 19.71),
            (128, None, "D2_v5", 5.89),
            (129, Some("Premium_LRS"), "D2s_v5", 38.01),
            (30, Some("Premium_LRS"), "D2s_v5", 5.28),
            (8, Some("Standard_LRS"), "D2s_v5", 1.54),
            (100, Some("StandardSSD_LRS"), "D2s_v5", 10.56),
            (8192, Some("StandardSSD_ZRS"), "D2s_v5", 921.6),
            (100, Some("UltraSSD_LRS"), "D2s_v5", 12.0),
        ];
        for (gib, storage_account_type, size, expected) in cases {
            let size = Size::named(&format!("Standard_{size}")).unwrap();
            let price = prices.disk(Disk { gib, storage_account_type }, size);
            assert!((price.per_month() - expected).abs() < 0.001, "{gib} GiB: {price}");
        }
    }
}
