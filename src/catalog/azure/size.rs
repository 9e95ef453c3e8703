//! What is known of one Azure size, wherever it is offered.

use std::sync::LazyLock;

use super::DISK_DRIVER;
use crate::{
    api::catalog::InstanceType,
    model::{
        keys,
        labels::Labels,
        quantity::{Amount, CPU, MEMORY, Resources},
    },
};

#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Feature {
    PremiumStorage = b'p',
    AcceleratedNetworking = b'a',
    EphemeralOsDisk = b'e',
    EncryptionAtHost = b'h',
    Confidential = b'c',
}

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

pub struct Size {
    pub name: &'static str,
    family: &'static str,
    series: &'static str,
    version: &'static str,
    pub arch: &'static str,
    vcpus: i64,
    memory_mib: i64,
    gpus: i64,
    /// Physical cards, such as `2` or `1/6`.
    gpu_share: &'static str,
    gpu_maker: Option<&'static str>,
    pub max_data_disks: i64,
    pub ephemeral_os_disk_gib: Option<i64>,
    generations: &'static str,
    features: &'static str,
}

impl Size {
    pub(super) fn all() -> &'static [Self] {
        static ALL: LazyLock<Vec<Size>> =
            LazyLock::new(|| super::lines(include_str!("sizes.txt")).filter_map(Size::parse).collect());
        &ALL
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        static BY_NAME: LazyLock<rustc_hash::FxHashMap<&str, &Size>> =
            LazyLock::new(|| Size::all().iter().map(|size| (size.name, size)).collect());
        BY_NAME.get(name).copied()
    }

    fn parse(line: &'static str) -> Option<Self> {
        let mut cells = line.split(' ');
        Some(Self {
            name: cells.next()?,
            family: cells.next()?,
            series: cells.next()?,
            version: cells.next()?,
            arch: cells.next()?,
            vcpus: cells.next()?.parse().ok()?,
            memory_mib: cells.next()?.parse().ok()?,
            gpus: cells.next()?.parse().ok()?,
            gpu_share: cells.next()?,
            gpu_maker: cells.next().filter(|maker| *maker != "-"),
            max_data_disks: cells.next()?.parse().ok()?,
            ephemeral_os_disk_gib: cells.next()?.parse().ok(),
            generations: cells.next()?,
            features: cells.next()?,
        })
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.features.as_bytes().contains(&(feature as u8))
    }

    /// Hyper-V generations, oldest first.
    pub fn generations(&self) -> impl Iterator<Item = &'static str> {
        self.generations.split(',')
    }

    pub fn is_below_capz_minimum(&self) -> bool {
        self.vcpus < 2 || self.memory_mib < 2048
    }

    fn class(&self) -> SizeClass {
        if self.has(Feature::Confidential) {
            SizeClass::Confidential
        } else if self.family == "B" {
            SizeClass::Burstable
        } else if self.gpus > 0 && self.gpu_share.parse::<u32>().is_err() {
            SizeClass::FractionalGpu
        } else {
            SizeClass::Standard
        }
    }

    /// The `A100` of `Standard_NC24ads_A100_v4`.
    fn accelerator(&self) -> Option<&'static str> {
        let is_model = |part: &&str| part.bytes().any(|b| b.is_ascii_digit()) && !part.starts_with('v');
        self.name.split('_').skip(2).find(is_model).filter(|_| self.gpus > 0)
    }

    fn labels(&self) -> Labels {
        let sku = [
            ("name", Some(self.name.to_string())),
            ("family", Some(self.family.into())),
            ("series", Some(self.series.into())),
            ("version", Some(self.version.into())),
            ("cpu", Some(self.vcpus.to_string())),
            ("memory", Some(self.memory_mib.to_string())),
            ("gpu-count", Some(self.gpus.to_string())),
            ("gpu-manufacturer", self.gpu_maker.map(Into::into)),
            ("gpu-name", self.accelerator().map(Into::into)),
            ("networking-accelerated", Some(self.has(Feature::AcceleratedNetworking).to_string())),
            ("storage-premium-capable", Some(self.has(Feature::PremiumStorage).to_string())),
            (
                "storage-ephemeralos-maxsize",
                self.ephemeral_os_disk_gib.map(|gib| ((gib << 30) / 1_000_000_000).to_string()),
            ),
            ("hyperv-generation", self.generations().last().map(Into::into)),
        ];
        let mut labels: Labels = (sku.into_iter())
            .filter_map(|(key, value)| Some((format!("karpenter.azure.com/sku-{key}"), value?.into())))
            .collect();
        labels.set("kubernetes.azure.com/sku-cpu", self.vcpus.to_string());
        labels.set("kubernetes.azure.com/sku-memory", self.memory_mib.to_string());
        labels.set(keys::ARCH, self.arch);
        labels.set(keys::SIZE_CLASS, self.class().as_str());
        labels
    }

    pub fn instance_type(&self) -> InstanceType {
        // The kernel keeps part of the nominal memory. Erring low costs a little; erring high strands pods.
        let memory = Amount::mebibytes(self.memory_mib * 965 / 1000 - 150);
        let mut capacity = Resources::from_iter([(CPU, Amount::units(self.vcpus)), (MEMORY, memory)]);
        if let Some(maker) = self.gpu_maker.filter(|_| self.gpus > 0) {
            capacity.insert(format!("{maker}.com/gpu"), Amount::units(self.gpus));
        }
        InstanceType { name: self.name.into(), labels: self.labels(), capacity, ..InstanceType::default() }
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
        let expected =
            [("family", "N"), ("series", "NCads_v4"), ("version", "4"), ("memory", "225280"), ("gpu-name", "A100")];
        for (key, value) in expected {
            assert_eq!(labels.value(&format!("karpenter.azure.com/sku-{key}")), Some(value));
        }
        assert_eq!(Size::named("Standard_NC6s_v3").unwrap().accelerator(), None);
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
