//! `az vm list-skus`: which sizes the subscription may use, in which zones, and what they can do.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{
    Export, Remarks, Usable,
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

fn names_region(locations: &[Value], region: &str) -> bool {
    locations.iter().filter_map(Value::as_str).any(|location| region_name(location) == region)
}

fn zone_numbers(zones: &[Value]) -> impl Iterator<Item = u8> {
    zones.iter().filter_map(number).map(|zone| zone as u8)
}

fn capability<'a>(holder: &'a Value, name: &str) -> &'a Value {
    let found =
        list(holder, "capabilities").iter().find(|it| text(it, "name").eq_ignore_ascii_case(name));
    found.map_or(&Value::Null, |it| field(it, "value"))
}

/// Whether a capability has `word` among its values. `None` if it is missing.
fn says(holder: &Value, name: &str, word: &str) -> Option<bool> {
    Some(
        capability(holder, name)
            .as_str()?
            .split(',')
            .any(|it| it.trim().eq_ignore_ascii_case(word)),
    )
}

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
    stated.into_iter().filter_map(|(feature, name, word)| Some((feature, says(row, name, word)?)))
}

/// Of the disk that Azure picks when the template names none.
fn ephemeral_os_disk_gib(row: &Value) -> Option<i64> {
    let disks = [
        ("NvmeDisk", "NvmeDiskSizeInMiB", 10),
        ("CacheDisk", "CachedDiskBytes", 30),
        ("ResourceDisk", "MaxResourceVolumeMB", 10),
    ];
    let holds_os = |disk: &str| {
        says(row, "SupportedEphemeralOSDiskPlacements", disk).unwrap_or(disk != "NvmeDisk")
    };
    let mut sizes = disks
        .into_iter()
        .filter(|(disk, ..)| holds_os(disk))
        .filter_map(|(_, name, shift)| Some(number(capability(row, name))? as i64 >> shift));
    sizes
        .find(|gib| *gib > 0)
        .filter(|_| says(row, "EphemeralOSDiskSupported", "True") == Some(true))
}

/// What the row says and the built-in facts do not.
fn amendments(row: &Value) -> AzureSize {
    let (name, count) =
        (text(row, "name"), |name| number(capability(row, name)).map(|it| it as i64));
    let (is_known, known) = (
        Size::named(name).is_some(),
        Size::named(name).cloned().unwrap_or_else(|| Size::unknown(name)),
    );
    let news = |stated: Option<i64>, known| stated.filter(|it| *it != known);
    let features = |is_there| {
        let differing = stated_features(row)
            .filter(|(it, stated)| *stated == is_there && known.features.contains(it) != is_there);
        differing.map(|(feature, _)| feature).collect()
    };
    let family = text(row, "family");
    AzureSize {
        name: name.into(),
        cpus: news(count("vCPUsAvailable").or(count("vCPUs").filter(|_| !is_known)), known.vcpus),
        quota_cpus: news(count("vCPUs"), known.quota_cpus),
        family: (!family.is_empty() && quota_family(family) != known.quota_family)
            .then(|| family.into()),
        memory_mib: news(
            number(capability(row, "MemoryGB")).map(|gib| (gib * 1024.0).round() as i64),
            known.memory_mib,
        ),
        // The export counts FPGAs, and omits some cards.
        gpus: news(
            count("GPUs").filter(|_| !is_known && !name.starts_with("Standard_NP")),
            known.gpus,
        ),
        data_disks: news(count("MaxDataDiskCount"), known.max_data_disks),
        os_disk_gib: ephemeral_os_disk_gib(row)
            .filter(|gib| Some(*gib) != known.ephemeral_os_disk_gib),
        has: features(true),
        lacks: features(false),
        ..AzureSize::default()
    }
}

/// `None` if the subscription may not use the size in the region.
fn usable(row: &Value, region: &str) -> Option<Usable> {
    let places =
        list(row, "locationInfo").iter().filter(|it| region_name(text(it, "location")) == region);
    let mut zones: BTreeSet<_> =
        places.clone().flat_map(|place| zone_numbers(list(place, "zones"))).collect();
    for restriction in list(row, "restrictions") {
        let details = field(restriction, "restrictionInfo");
        let locations = [list(restriction, "values"), list(details, "locations")].concat();
        match text(restriction, "type") {
            _ if !locations.is_empty() && !names_region(&locations, region) => {}
            kind if kind.eq_ignore_ascii_case("Zone") => {
                zone_numbers(list(details, "zones")).for_each(|it| _ = zones.remove(&it))
            }
            _ => return None,
        }
    }
    let details = places.flat_map(|place| list(place, "zoneDetails"));
    let ultra = details.filter(|it| says(it, "UltraSSDAvailable", "True") == Some(true));
    let ultra: BTreeSet<_> = ultra
        .flat_map(|it| zone_numbers(list(it, "name")))
        .filter(|it| zones.contains(it))
        .collect();
    let takes_premium = says(row, "PremiumIO", "True") != Some(false);
    let ultra = (takes_premium && ultra != zones).then(|| ultra.into_iter().collect());
    let entry = AzureSize { zones: zones.into_iter().collect(), ultra, ..amendments(row) };
    Some(Usable { entry, may_be_spot: says(row, "LowPriorityCapable", "True") != Some(false) })
}

pub fn read(export: &Export, region: &str, remarks: &mut Remarks) -> Result<Vec<Usable>, String> {
    export.check_complete(remarks);
    let rows = export.rows("resourceType", "az vm list-skus")?;
    let machines =
        rows.filter(|row| text(row, "resourceType").eq_ignore_ascii_case("virtualMachines"));
    let here = machines.clone().filter(|row| names_region(list(row, "locations"), region));
    let by_name: BTreeMap<_, _> = here.map(|row| (text(row, "name"), row)).collect();
    if by_name.is_empty() {
        let locations = machines.flat_map(|row| list(row, "locations")).filter_map(Value::as_str);
        let others = brief_list(locations.map(region_name).collect::<BTreeSet<_>>());
        let hint = if others.is_empty() { String::new() } else { format!(", only in {others}") };
        return Err(format!("{}: it has no size in {region}{hint}; check --region", export.file));
    }
    let (mut sizes, mut restricted, mut unreadable) = (Vec::new(), Vec::new(), Vec::new());
    for (name, row) in by_name {
        match usable(row, region) {
            None => restricted.push(name.into()),
            Some(it)
                if name.is_empty()
                    || labels::check_value(name).is_err()
                    || Size::amended(&it.entry).is_none() =>
            {
                unreadable.push(format!("{name:?}").into());
            }
            Some(size) => sizes.push(size),
        }
    }
    remarks.note_sizes(&restricted, "left out as restricted for this subscription");
    remarks.note_sizes(&unreadable, "left out for lack of a valid name, vCPUs or MemoryGB");
    Ok(sizes)
}
