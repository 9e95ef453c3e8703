//! What is known of one Azure size, wherever it is offered.

use std::{borrow::Cow, collections::BTreeSet, sync::LazyLock};

use super::{DISK_DRIVER, name::Lineup};
use crate::{
    api::{
        azure_catalog::{AzureSize, Feature},
        catalog::InstanceTypeSpec,
    },
    catalog::{QuotaDraw, quota_family},
    model::{
        Text, keys,
        labels::Labels,
        quantity::{Amount, CPU, MEMORY, Resources},
    },
};

/// As `sizes.txt` spells them.
const LETTERS: [(char, Feature); 7] = [
    ('r', Feature::Arm64),
    ('p', Feature::PremiumStorage),
    ('a', Feature::AcceleratedNetworking),
    ('e', Feature::EphemeralOSDisk),
    ('h', Feature::EncryptionAtHost),
    ('1', Feature::Generation1),
    ('2', Feature::Generation2),
];

/// Sizes outside `Standard` look cheap and then surprise, so a pool must ask for them.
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
    lineup: Lineup,
    pub(super) quota_family: Text,
    pub(super) quota_cpus: i64,
    pub(super) vcpus: i64,
    pub(super) memory_mib: i64,
    pub(super) gpus: i64,
    has_whole_gpus: bool,
    gpu_maker: Option<&'static str>,
    pub max_data_disks: i64,
    pub ephemeral_os_disk_gib: Option<i64>,
    /// `None` is unknown.
    pub ultra_zones: Option<Vec<u8>>,
    pub(super) features: BTreeSet<Feature>,
}

impl Size {
    pub(super) fn all() -> &'static [Self] {
        static ALL: LazyLock<Vec<Size>> = LazyLock::new(|| {
            super::lines(include_str!("sizes.txt")).filter_map(Size::parse).collect()
        });
        &ALL
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        static BY_NAME: LazyLock<rustc_hash::FxHashMap<&str, &Size>> =
            LazyLock::new(|| Size::all().iter().map(|size| (size.name.as_str(), size)).collect());
        BY_NAME.get(name).copied()
    }

    /// What the name alone says.
    pub(super) fn unknown(name: &str) -> Self {
        let lineup = Lineup::of(name);
        let is_amd = lineup
            .accelerator
            .as_ref()
            .is_some_and(|it| ["MI", "V6", "V7"].iter().any(|amd| it.starts_with(amd)));
        Self {
            name: name.into(),
            quota_family: Text::default(),
            quota_cpus: 0,
            vcpus: 0,
            memory_mib: 0,
            gpus: 0,
            has_whole_gpus: true,
            gpu_maker: Some(if is_amd { "amd" } else { "nvidia" }),
            max_data_disks: 0,
            ephemeral_os_disk_gib: None,
            ultra_zones: None,
            features: lineup.usual_features().collect(),
            lineup,
        }
    }

    fn parse(line: &'static str) -> Option<Self> {
        let mut cells = line.split(' ');
        let bare = Self::unknown(cells.next()?);
        let mut size = Self {
            quota_family: quota_family(cells.next()?),
            quota_cpus: cells.next()?.parse().ok()?,
            vcpus: cells.next()?.parse().ok()?,
            memory_mib: cells.next()?.parse().ok()?,
            gpus: cells.next()?.parse().ok()?,
            has_whole_gpus: cells.next()?.parse::<u32>().is_ok(),
            gpu_maker: cells.next().filter(|maker| *maker != "-"),
            max_data_disks: cells.next()?.parse().ok()?,
            ephemeral_os_disk_gib: cells.next()?.parse().ok(),
            ..bare
        };
        let letters = cells.next()?;
        size.features.extend(
            LETTERS
                .iter()
                .filter(|(letter, _)| letters.contains(*letter))
                .map(|(_, feature)| feature),
        );
        Some(size)
    }

    /// The built-in facts with a catalog's laid over them. `None` if together they lack vCPUs or memory.
    pub fn amended(entry: &AzureSize) -> Option<Cow<'static, Self>> {
        let known = Self::named(&entry.name);
        let mut size = known.cloned().unwrap_or_else(|| Self::unknown(&entry.name));
        let figures = [
            (&mut size.vcpus, entry.cpus),
            (&mut size.quota_cpus, entry.quota_cpus),
            (&mut size.memory_mib, entry.memory_mib),
            (&mut size.gpus, entry.gpus),
            (&mut size.max_data_disks, entry.data_disks),
        ];
        figures
            .into_iter()
            .for_each(|(own, given)| *own = given.map_or(*own, |it| it.clamp(0, i32::MAX.into())));
        size.quota_cpus = size.quota_cpus.max(size.vcpus);
        size.quota_family = entry.family.as_deref().map_or(size.quota_family, quota_family);
        size.ephemeral_os_disk_gib =
            entry.os_disk_gib.map(|gib| gib.clamp(0, 1 << 20)).or(size.ephemeral_os_disk_gib);
        size.ultra_zones.clone_from(&entry.ultra);
        size.features.extend(&entry.has);
        size.features.retain(|feature| !entry.lacks.contains(feature));
        match known {
            Some(known) if *known == size => Some(Cow::Borrowed(known)),
            _ => (size.vcpus > 0 && size.memory_mib > 0).then_some(Cow::Owned(size)),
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
        self.lineup.is_retired()
    }

    /// The ephemeral OS disk that it can be counted on to hold, where the real figure is unknown.
    pub fn least_ephemeral_os_disk_gib(&self) -> i64 {
        (self.lineup.least_local_disk() * self.vcpus).min(1023)
    }

    pub fn quota(&self) -> QuotaDraw {
        QuotaDraw {
            family: Some(self.quota_family.clone()).filter(|it| !it.is_empty()),
            cpus: self.quota_cpus,
        }
    }

    fn class(&self) -> SizeClass {
        if self.lineup.is_confidential() {
            SizeClass::Confidential
        } else if self.lineup.family() == "B" {
            SizeClass::Burstable
        } else if self.gpus > 0 && !self.has_whole_gpus {
            SizeClass::FractionalGpu
        } else {
            SizeClass::Standard
        }
    }

    fn labels(&self) -> Labels {
        let (lineup, has_gpus) = (&self.lineup, self.gpus > 0);
        let sku = [
            ("name", Some(self.name.to_string())),
            ("family", Some(lineup.family().into())),
            ("series", Some(lineup.series.to_string())),
            ("version", Some(lineup.version.to_string())),
            ("cpu", Some(self.vcpus.to_string())),
            ("memory", Some(self.memory_mib.to_string())),
            ("gpu-count", Some(self.gpus.to_string())),
            ("gpu-manufacturer", self.gpu_maker.filter(|_| has_gpus).map(Into::into)),
            ("gpu-name", lineup.accelerator.as_deref().filter(|_| has_gpus).map(Into::into)),
            ("networking-accelerated", Some(self.has(Feature::AcceleratedNetworking).to_string())),
            ("storage-premium-capable", Some(self.has(Feature::PremiumStorage).to_string())),
            (
                "storage-ephemeralos-maxsize",
                self.ephemeral_os_disk_gib.map(|gib| ((gib << 30) / 1_000_000_000).to_string()),
            ),
            (
                "hyperv-generation",
                Some(if self.has(Feature::Generation2) { "2" } else { "1" }.into()),
            ),
        ];
        let mut labels: Labels = (sku.into_iter())
            .filter_map(|(key, value)| {
                Some((format!("karpenter.azure.com/sku-{key}"), value?.into()))
            })
            .collect();
        labels.set("kubernetes.azure.com/sku-cpu", self.vcpus.to_string());
        labels.set("kubernetes.azure.com/sku-memory", self.memory_mib.to_string());
        labels.set(keys::ARCH, self.arch());
        labels.set(keys::SIZE_CLASS, self.class().as_str());
        labels
    }

    pub fn instance_type(&self) -> InstanceTypeSpec {
        // The kernel keeps part of the nominal memory. Erring low costs a little; erring high strands pods.
        let memory = Amount::mebibytes((self.memory_mib * 965 / 1000 - 150).max(1));
        let mut capacity =
            Resources::from_iter([(CPU, Amount::units(self.vcpus)), (MEMORY, memory)]);
        if let Some(maker) = self.gpu_maker.filter(|_| self.gpus > 0) {
            capacity.insert(format!("{maker}.com/gpu"), Amount::units(self.gpus));
        }
        InstanceTypeSpec {
            name: self.name.clone(),
            labels: self.labels(),
            capacity,
            ..InstanceTypeSpec::default()
        }
    }

    pub fn volume_limits(&self) -> Resources {
        Resources::from_iter([(DISK_DRIVER, Amount::units(self.max_data_disks))])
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
        assert_eq!(Size::named("Standard_NC6s_v3").unwrap().lineup.accelerator, None);
    }

    #[test]
    fn the_least_ephemeral_disk_is_below_every_known_one() {
        let known = Size::all().iter().filter_map(|size| Some((size, size.ephemeral_os_disk_gib?)));
        let short: Vec<_> =
            known.filter(|(size, gib)| *gib < size.least_ephemeral_os_disk_gib()).collect();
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
