//! What is known of one Azure size, wherever it is offered.

use std::{borrow::Cow, collections::BTreeSet, fmt::Display, sync::LazyLock};

use super::{DISK_DRIVER, name::SizeName};
use crate::{
    api::{
        azure_catalog::{AzureSize, Feature},
        catalog::InstanceTypeSpec,
    },
    catalog::{QuotaCost, quota_family},
    model::{
        Text, keys,
        labels::Labels,
        quantity::{Amount, CPU, MEMORY, Resources},
    },
};

/// The characters that stand for features in the last column of `sizes.txt`.
const FEATURE_CODES: [(char, Feature); 7] = [
    ('r', Feature::Arm64),
    ('p', Feature::PremiumStorage),
    ('a', Feature::AcceleratedNetworking),
    ('e', Feature::EphemeralOSDisk),
    ('h', Feature::EncryptionAtHost),
    ('1', Feature::Generation1),
    ('2', Feature::Generation2),
];

/// Sizes of any class but `Standard` look cheap and then surprise, so a NodePool must ask for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SizeClass {
    Standard,
    Burstable,
    FractionalGpu,
    Confidential,
}

impl SizeClass {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Standard => "standard",
            Self::Burstable => "burstable",
            Self::FractionalGpu => "fractional-gpu",
            Self::Confidential => "confidential",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Size {
    pub name: Text,
    parsed_name: SizeName,
    pub(super) quota_family: Text,
    pub(super) quota_cpus: i64,
    pub(super) vcpus: i64,
    pub(super) memory_mib: i64,
    pub(super) gpus: i64,
    has_whole_gpus: bool,
    gpu_manufacturer: Option<&'static str>,
    pub max_data_disks: i64,
    pub ephemeral_os_disk_gib: Option<i64>,
    /// The zones in which the size takes ultra disks, or `None` if they are not known.
    pub ultra_zones: Option<Vec<u8>>,
    pub(super) features: BTreeSet<Feature>,
}

impl Size {
    pub(super) fn all() -> &'static [Self] {
        static ALL: LazyLock<Vec<Size>> = LazyLock::new(|| {
            super::data_lines(include_str!("sizes.txt")).filter_map(Size::parse).collect()
        });
        &ALL
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        static BY_NAME: LazyLock<rustc_hash::FxHashMap<&str, &Size>> =
            LazyLock::new(|| Size::all().iter().map(|size| (size.name.as_str(), size)).collect());
        BY_NAME.get(name).copied()
    }

    /// A size with only the facts that follow from its name.
    pub(super) fn unknown(name: &str) -> Self {
        let parsed_name = SizeName::of(name);
        let accelerator = parsed_name.accelerator.as_deref().unwrap_or_default();
        let is_amd = ["MI", "V6", "V7"].iter().any(|prefix| accelerator.starts_with(prefix));
        Self {
            name: name.into(),
            quota_family: Text::default(),
            quota_cpus: 0,
            vcpus: 0,
            memory_mib: 0,
            gpus: 0,
            has_whole_gpus: true,
            gpu_manufacturer: Some(if is_amd { "amd" } else { "nvidia" }),
            max_data_disks: 0,
            ephemeral_os_disk_gib: None,
            ultra_zones: None,
            features: parsed_name.usual_features().collect(),
            parsed_name,
        }
    }

    fn parse(line: &'static str) -> Option<Self> {
        let mut cells = line.split(' ');
        let from_name = Self::unknown(cells.next()?);
        let mut size = Self {
            quota_family: quota_family(cells.next()?),
            quota_cpus: cells.next()?.parse().ok()?,
            vcpus: cells.next()?.parse().ok()?,
            memory_mib: cells.next()?.parse().ok()?,
            gpus: cells.next()?.parse().ok()?,
            has_whole_gpus: cells.next()?.parse::<u32>().is_ok(),
            gpu_manufacturer: cells.next().filter(|manufacturer| *manufacturer != "-"),
            max_data_disks: cells.next()?.parse().ok()?,
            ephemeral_os_disk_gib: cells.next()?.parse().ok(),
            ..from_name
        };
        let codes = cells.next()?;
        for (code, feature) in FEATURE_CODES {
            if codes.contains(code) {
                size.features.insert(feature);
            }
        }
        Some(size)
    }

    /// The built-in size with a catalog entry's overrides applied. Returns `None` if the result has
    /// no vCPUs or no memory.
    pub fn with_overrides(entry: &AzureSize) -> Option<Cow<'static, Self>> {
        let known = Self::named(&entry.name);
        let mut size = known.cloned().unwrap_or_else(|| Self::unknown(&entry.name));
        let overrides = [
            (&mut size.vcpus, entry.cpus),
            (&mut size.quota_cpus, entry.quota_cpus),
            (&mut size.memory_mib, entry.memory_mib),
            (&mut size.gpus, entry.gpus),
            (&mut size.max_data_disks, entry.data_disks),
        ];
        for (field, value) in overrides {
            if let Some(value) = value {
                *field = value.clamp(0, i32::MAX.into());
            }
        }
        size.quota_cpus = size.quota_cpus.max(size.vcpus);
        if let Some(family) = &entry.family {
            size.quota_family = quota_family(family);
        }
        if let Some(gib) = entry.os_disk_gib {
            size.ephemeral_os_disk_gib = Some(gib.clamp(0, 1 << 20));
        }
        size.ultra_zones.clone_from(&entry.ultra);
        size.features.extend(&entry.has);
        size.features.retain(|feature| !entry.lacks.contains(feature));
        match known {
            Some(known) if *known == size => Some(Cow::Borrowed(known)),
            _ if size.vcpus > 0 && size.memory_mib > 0 => Some(Cow::Owned(size)),
            _ => None,
        }
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
            && (feature != Feature::TrustedLaunch || self.has(Feature::Generation2))
    }

    pub fn arch(&self) -> &'static str {
        if self.has(Feature::Arm64) { "arm64" } else { "amd64" }
    }

    pub fn is_below_capz_minimum(&self) -> bool {
        self.quota_cpus < 2 || self.memory_mib < 2048
    }

    pub fn is_retired(&self) -> bool {
        self.parsed_name.is_retired()
    }

    /// A lower bound on the size's ephemeral OS disk, for when the real figure is unknown.
    pub fn min_ephemeral_os_disk_gib(&self) -> i64 {
        (self.parsed_name.min_ephemeral_gib_per_vcpu() * self.vcpus).min(1023)
    }

    /// From version 5 on, no size has a cache that could hold an OS disk.
    pub fn has_cache_disk(&self) -> bool {
        self.has(Feature::PremiumStorage) && self.parsed_name.version < 5
    }

    /// A lower bound on the temporary disk of an older size, where it is far smaller than the cache.
    pub fn min_resource_disk_gib(&self) -> Option<i64> {
        let per_vcpu = match self.parsed_name.family() {
            _ if self.parsed_name.version > 3 => return None,
            "E" | "M" => 13,
            "B" => 2,
            _ => 6,
        };
        Some(per_vcpu * self.vcpus)
    }

    pub fn quota(&self) -> QuotaCost {
        let family =
            if self.quota_family.is_empty() { None } else { Some(self.quota_family.clone()) };
        QuotaCost { family, cpus: self.quota_cpus }
    }

    pub fn is_burstable(&self) -> bool {
        self.parsed_name.family() == "B"
    }

    /// The group of sizes that a flexible reservation of this one covers, and this size's ratio in
    /// it. This is `None` where Azure's groups and ratios do not follow from series and vCPUs.
    pub fn flexibility(&self) -> Option<(&Text, i64)> {
        let SizeName { series, version, .. } = &self.parsed_name;
        let is_regular = match self.parsed_name.family() {
            "D" | "E" => *version >= 3,
            "F" | "L" => true,
            _ => false,
        };
        is_regular.then_some((series, self.quota_cpus))
    }

    fn class(&self) -> SizeClass {
        if self.parsed_name.is_confidential() {
            SizeClass::Confidential
        } else if self.is_burstable() {
            SizeClass::Burstable
        } else if self.gpus > 0 && !self.has_whole_gpus {
            SizeClass::FractionalGpu
        } else {
            SizeClass::Standard
        }
    }

    fn labels(&self) -> Labels {
        let mut sku_labels = Vec::with_capacity(13);
        let mut add = |key: &str, value: &dyn Display| {
            sku_labels.push((format!("karpenter.azure.com/sku-{key}"), value.to_string().into()));
        };
        add("name", &self.name);
        add("family", &self.parsed_name.family());
        add("series", &self.parsed_name.series);
        add("version", &self.parsed_name.version);
        add("cpu", &self.vcpus);
        add("memory", &self.memory_mib);
        add("gpu-count", &self.gpus);
        if self.gpus > 0 {
            if let Some(manufacturer) = &self.gpu_manufacturer {
                add("gpu-manufacturer", manufacturer);
            }
            if let Some(accelerator) = &self.parsed_name.accelerator {
                add("gpu-name", accelerator);
            }
        }
        add("networking-accelerated", &self.has(Feature::AcceleratedNetworking));
        add("storage-premium-capable", &self.has(Feature::PremiumStorage));
        if let Some(gib) = self.ephemeral_os_disk_gib {
            let gigabytes = (gib << 30) / 1_000_000_000;
            add("storage-ephemeralos-maxsize", &gigabytes);
        }
        let generation = if self.has(Feature::Generation2) { "2" } else { "1" };
        add("hyperv-generation", &generation);

        let mut labels = Labels::from_iter(sku_labels);
        labels.set("kubernetes.azure.com/sku-cpu", self.vcpus.to_string());
        labels.set("kubernetes.azure.com/sku-memory", self.memory_mib.to_string());
        labels.set(keys::ARCH, self.arch());
        labels.set(keys::SIZE_CLASS, self.class().as_str());
        labels
    }

    pub fn instance_type(&self) -> InstanceTypeSpec {
        // The kernel keeps part of the nominal memory. An estimate that is too low costs a little,
        // while one that is too high leaves pods pending.
        let memory = Amount::mebibytes((self.memory_mib * 965 / 1000 - 150).max(1));
        let mut capacity =
            Resources::from_iter([(CPU, Amount::units(self.vcpus)), (MEMORY, memory)]);
        if self.gpus > 0
            && let Some(manufacturer) = self.gpu_manufacturer
        {
            capacity.insert(format!("{manufacturer}.com/gpu"), Amount::units(self.gpus));
        }
        InstanceTypeSpec {
            name: self.name.clone(),
            labels: self.labels(),
            capacity,
            ..InstanceTypeSpec::default()
        }
    }

    pub fn volume_limits(&self) -> Resources {
        let mut slots = self.max_data_disks;
        // The disk driver's own table has fewer slots for this series than Azure's documentation.
        if self.parsed_name.accelerator.as_deref() == Some("RTXPRO6000BSE") {
            slots = slots.min(if self.vcpus <= 36 { 1 } else { 2 });
        }
        Resources::from_iter([(DISK_DRIVER, Amount::units(slots))])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_follow_the_azure_provider() {
        let labels = Size::named("Standard_NC24ads_A100_v4").unwrap().labels();
        let expected = [
            ("family", "N"),
            ("series", "NCads_v4"),
            ("version", "4"),
            ("memory", "225280"),
            ("gpu-name", "A100"),
        ];
        for (key, value) in expected {
            assert_eq!(labels.value(&format!("karpenter.azure.com/sku-{key}")), Some(value));
        }
        assert_eq!(Size::named("Standard_NC6s_v3").unwrap().parsed_name.accelerator, None);
    }

    #[test]
    fn the_least_ephemeral_disk_is_below_every_known_one() {
        let known = Size::all().iter().filter_map(|size| Some((size, size.ephemeral_os_disk_gib?)));
        let short: Vec<_> =
            known.filter(|(size, gib)| *gib < size.min_ephemeral_os_disk_gib()).collect();
        assert_eq!(
            short.iter().map(|(size, gib)| format!("{} {gib}", size.name)).collect::<Vec<_>>(),
            [""; 0]
        );
    }

    #[test]
    fn surprising_sizes_have_their_own_class() {
        let cases = [
            ("Standard_D4s_v5", SizeClass::Standard),
            ("Standard_NC4as_T4_v3", SizeClass::Standard),
            ("Standard_B4ms", SizeClass::Burstable),
            ("Standard_NV6ads_A10_v5", SizeClass::FractionalGpu),
            ("Standard_DC4as_v5", SizeClass::Confidential),
        ];
        for (name, class) in cases {
            assert_eq!(Size::named(name).unwrap().class(), class, "{name}");
        }
    }
}
