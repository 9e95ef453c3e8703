//! What the name of an Azure VM size says. A name has this form:
//! `Standard_<family><vCPUs>[-<constrained>]<features>[_<accelerator>][_v<version>]`.

use crate::{api::azure_catalog::Feature, model::Text};

/// These series are out of service by the end of 2026, by Microsoft's retirement notices.
const RETIRED_SERIES: [&str; 25] = [
    "A", "H", "Hm", "Hr", "Hmr", "HBrs", "NC", "NCr", "NCs_v2", "NCrs_v2", "NCs_v3", "NCrs_v3",
    "NDs", "NDrs", "NV", "NVs_v2", "NVs_v3", "NVhs_v3", "NVms_v3", "NVas_v4", "NVahs_v4", "DC_v2",
    "DCs_v2", "DCs", "PBs",
];

#[derive(Clone, Debug, PartialEq)]
pub struct SizeName {
    /// The family with its subfamily, such as `NC`.
    full_family: Text,
    /// The `ads` of `Standard_NC24ads_A100_v4`.
    feature_letters: Text,
    pub series: Text,
    pub version: u8,
    /// The `A100` of `Standard_NC24ads_A100_v4`.
    pub accelerator: Option<Text>,
    /// Whether the name has `_cc_`, which marks a host for nested confidential VMs.
    hosts_confidential_vms: bool,
}

impl SizeName {
    pub fn of(name: &str) -> Self {
        let mut parts = name.split('_').skip(1);
        let first = parts.next().unwrap_or_default();
        let family_end = first.find(|c: char| !c.is_ascii_uppercase()).unwrap_or(first.len());
        let (full_family, rest) = first.split_at(family_end);
        let feature_letters = rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == '-');
        let version = parts.clone().find_map(|part| part.strip_prefix('v')?.parse::<u8>().ok());
        let series = match version {
            Some(version) => format!("{full_family}{feature_letters}_v{version}"),
            None => format!("{full_family}{feature_letters}"),
        };
        let is_accelerator =
            |part: &&str| part.bytes().any(|b| b.is_ascii_digit()) && !part.starts_with('v');
        Self {
            full_family: full_family.into(),
            feature_letters: feature_letters.into(),
            series: series.into(),
            version: version.unwrap_or(1),
            accelerator: parts.clone().find(is_accelerator).map(Into::into),
            hosts_confidential_vms: parts.any(|part| part == "cc"),
        }
    }

    pub fn family(&self) -> &str {
        self.full_family.get(..1).unwrap_or_default()
    }

    pub fn is_confidential(&self) -> bool {
        ["DC", "EC", "NCC"].contains(&self.full_family.as_str())
    }

    pub fn is_retired(&self) -> bool {
        self.hosts_confidential_vms || RETIRED_SERIES.contains(&self.series.as_str())
    }

    /// The features that sizes of this series usually have. Only a subscription's own export states
    /// them for certain.
    pub fn usual_features(&self) -> impl Iterator<Item = Feature> + use<> {
        let family = self.full_family.as_str();
        let version = self.version;
        let has = |letter| self.feature_letters.contains(letter);
        let is_confidential_vm =
            self.is_confidential() && version >= 5 && !self.hosts_confidential_vms;
        let is_snp = is_confidential_vm && !has('e');
        let needs_nvme = match family {
            "L" => version >= 4,
            "FX" => version >= 2,
            "HB" => version >= 5,
            "M" => has('b'),
            _ => version >= 6 && !has('p') && !is_snp,
        };
        let takes_scsi_and_nvme = (family == "E" && has('b')) || (family == "M" && version >= 3);
        let lacks_trusted_launch =
            family == "M" || (version == 5 && (has('p') || self.is_confidential()));
        let features = [
            (Feature::Scsi, !needs_nvme),
            (Feature::Nvme, needs_nvme || takes_scsi_and_nvme),
            (Feature::Snp, is_snp),
            (Feature::Tdx, is_confidential_vm && !is_snp),
            (Feature::TrustedLaunch, !lacks_trusted_launch),
        ];
        features.into_iter().filter(|(_, applies)| *applies).map(|(feature, _)| feature)
    }

    /// A lower bound on the GiB of ephemeral OS disk per vCPU. It holds for every size of a similar
    /// series whose disk is known.
    pub fn min_ephemeral_gib_per_vcpu(&self) -> i64 {
        match self.family() {
            "D" | "E" | "F" if self.feature_letters.contains('d') => 25,
            "D" | "E" => 16,
            "N" => 9,
            _ => 0,
        }
    }
}
