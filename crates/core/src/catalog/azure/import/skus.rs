//! Reads the output of `az vm list-skus`: which sizes the subscription may use, in which zones, and
//! what they can do.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{
    Diagnostics, Export, UsableSize,
    export::{field, list, number, text},
};
use crate::{
    api::azure_catalog::{AzureSize, Feature},
    catalog::{
        azure::{Size, region_name},
        quota_family,
    },
    model::{brief_list, labels},
};

fn includes_region(locations: &[Value], region: &str) -> bool {
    locations.iter().filter_map(Value::as_str).any(|location| region_name(location) == region)
}

fn zone_numbers(zones: &[Value]) -> impl Iterator<Item = u8> {
    zones.iter().filter_map(number).map(|zone| zone as u8)
}

/// The value of a capability of a SKU, or of one of its `zoneDetails`.
fn capability<'a>(object: &'a Value, name: &str) -> &'a Value {
    list(object, "capabilities")
        .iter()
        .find(|capability| text(capability, "name").eq_ignore_ascii_case(name))
        .map_or(&Value::Null, |capability| field(capability, "value"))
}

/// Whether `wanted` is among the comma-separated values of a capability. Returns `None` if the
/// capability is missing.
fn capability_includes(object: &Value, name: &str, wanted: &str) -> Option<bool> {
    let values = capability(object, name).as_str()?;
    Some(values.split(',').any(|value| value.trim().eq_ignore_ascii_case(wanted)))
}

/// Each feature that the row mentions, and whether the size has it.
fn stated_features(row: &Value) -> impl Iterator<Item = (Feature, bool)> {
    let stated = [
        (Feature::Arm64, "CpuArchitectureType", "Arm64"),
        (Feature::PremiumStorage, "PremiumIO", "True"),
        (Feature::AcceleratedNetworking, "AcceleratedNetworkingEnabled", "True"),
        (Feature::EphemeralOSDisk, "EphemeralOSDiskSupported", "True"),
        (Feature::EncryptionAtHost, "EncryptionAtHostSupported", "True"),
        (Feature::TrustedLaunch, "TrustedLaunchDisabled", "False"),
        (Feature::Generation1, "HyperVGenerations", "V1"),
        (Feature::Generation2, "HyperVGenerations", "V2"),
        (Feature::Scsi, "DiskControllerTypes", "SCSI"),
        (Feature::Nvme, "DiskControllerTypes", "NVMe"),
        (Feature::Snp, "ConfidentialComputingType", "SNP"),
        (Feature::Tdx, "ConfidentialComputingType", "TDX"),
    ];
    stated.into_iter().filter_map(|(feature, name, value)| {
        Some((feature, capability_includes(row, name, value)?))
    })
}

/// The capacity of the local disk that Azure picks for the OS when the template names none.
fn ephemeral_os_disk_gib(row: &Value) -> Option<i64> {
    if capability_includes(row, "EphemeralOSDiskSupported", "True") != Some(true) {
        return None;
    }
    // Each placement comes with the capability that gives its size, and the shift to GiB.
    let placements = [
        ("NvmeDisk", "NvmeDiskSizeInMiB", 10),
        ("CacheDisk", "CachedDiskBytes", 30),
        ("ResourceDisk", "MaxResourceVolumeMB", 10),
    ];
    for (placement, size_capability, shift) in placements {
        let is_supported =
            capability_includes(row, "SupportedEphemeralOSDiskPlacements", placement)
                .unwrap_or(placement != "NvmeDisk");
        let Some(size) = number(capability(row, size_capability)) else { continue };
        let gib = size as i64 >> shift;
        if is_supported && gib > 0 {
            return Some(gib);
        }
    }
    None
}

/// A catalog entry with only those facts of the row that differ from the built-in ones.
fn overrides(row: &Value) -> AzureSize {
    let name = text(row, "name");
    let built_in = Size::named(name);
    let base = built_in.cloned().unwrap_or_else(|| Size::unknown(name));
    let count = |name| number(capability(row, name)).map(|count| count as i64);
    let if_different = |stated: Option<i64>, base: i64| stated.filter(|stated| *stated != base);
    let mut entry = AzureSize { name: name.into(), ..AzureSize::default() };

    let mut cpus = count("vCPUsAvailable");
    if built_in.is_none() {
        cpus = cpus.or(count("vCPUs"));
    }
    entry.cpus = if_different(cpus, base.vcpus);
    entry.quota_cpus = if_different(count("vCPUs"), base.quota_cpus);
    let family = text(row, "family");
    if !family.is_empty() && quota_family(family) != base.quota_family {
        entry.family = Some(family.into());
    }
    let memory_mib = number(capability(row, "MemoryGB")).map(|gib| (gib * 1024.0).round() as i64);
    entry.memory_mib = if_different(memory_mib, base.memory_mib);
    // The export counts the FPGAs of the NP series as GPUs, and omits some real GPUs.
    if built_in.is_none() && !name.starts_with("Standard_NP") {
        entry.gpus = if_different(count("GPUs"), base.gpus);
    }
    entry.data_disks = if_different(count("MaxDataDiskCount"), base.max_data_disks);
    let os_disk_gib = ephemeral_os_disk_gib(row);
    if os_disk_gib != base.ephemeral_os_disk_gib {
        entry.os_disk_gib = os_disk_gib;
    }
    for (feature, is_present) in stated_features(row) {
        if is_present == base.features.contains(&feature) {
            continue;
        }
        if is_present {
            entry.has.push(feature);
        } else {
            entry.lacks.push(feature);
        }
    }
    entry
}

/// Returns `None` if the subscription may not use the size in the region.
fn usable_size(row: &Value, region: &str) -> Option<UsableSize> {
    let location_infos = list(row, "locationInfo")
        .iter()
        .filter(|info| region_name(text(info, "location")) == region);
    let mut zones: BTreeSet<_> =
        location_infos.clone().flat_map(|info| zone_numbers(list(info, "zones"))).collect();
    for restriction in list(row, "restrictions") {
        let details = field(restriction, "restrictionInfo");
        let locations = [list(restriction, "values"), list(details, "locations")].concat();
        if !locations.is_empty() && !includes_region(&locations, region) {
            continue;
        }
        if !text(restriction, "type").eq_ignore_ascii_case("Zone") {
            return None;
        }
        for zone in zone_numbers(list(details, "zones")) {
            zones.remove(&zone);
        }
    }
    let ultra_zones: BTreeSet<_> = location_infos
        .flat_map(|info| list(info, "zoneDetails"))
        .filter(|details| capability_includes(details, "UltraSSDAvailable", "True") == Some(true))
        .flat_map(|details| zone_numbers(list(details, "name")))
        .filter(|zone| zones.contains(zone))
        .collect();

    let mut entry = overrides(row);
    let takes_premium = capability_includes(row, "PremiumIO", "True") != Some(false);
    if takes_premium && ultra_zones != zones {
        entry.ultra = Some(ultra_zones.into_iter().collect());
    }
    entry.zones = zones.into_iter().collect();
    let may_be_spot = capability_includes(row, "LowPriorityCapable", "True") != Some(false);
    Some(UsableSize { entry, may_be_spot })
}

pub fn read(
    export: &Export,
    region: &str,
    diagnostics: &mut Diagnostics,
) -> Result<Vec<UsableSize>, String> {
    export.warn_if_incomplete(diagnostics);
    let rows = export.rows("resourceType", "az vm list-skus")?;
    let machines =
        rows.filter(|row| text(row, "resourceType").eq_ignore_ascii_case("virtualMachines"));
    let in_region = machines.clone().filter(|row| includes_region(list(row, "locations"), region));
    let by_name: BTreeMap<_, _> = in_region.map(|row| (text(row, "name"), row)).collect();
    if by_name.is_empty() {
        let locations = machines.flat_map(|row| list(row, "locations")).filter_map(Value::as_str);
        let others = brief_list(locations.map(region_name).collect::<BTreeSet<_>>());
        let hint = if others.is_empty() { String::new() } else { format!(", only in {others}") };
        return Err(format!("{}: it has no size in {region}{hint}; check --region", export.file));
    }
    let mut sizes = Vec::new();
    let mut restricted = Vec::new();
    let mut invalid = Vec::new();
    for (name, row) in by_name {
        let Some(size) = usable_size(row, region) else {
            restricted.push(name.into());
            continue;
        };
        let has_valid_name = !name.is_empty() && labels::check_value(name).is_ok();
        if has_valid_name && Size::with_overrides(&size.entry).is_some() {
            sizes.push(size);
        } else {
            invalid.push(format!("{name:?}").into());
        }
    }
    diagnostics.note_sizes(&restricted, "left out as restricted for this subscription");
    diagnostics.note_sizes(&invalid, "left out for lack of a valid name, vCPUs or MemoryGB");
    Ok(sizes)
}
