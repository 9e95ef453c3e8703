//! What the name of a size says: `Standard_<family><vCPUs>[-<constrained>]<features>[_<accelerator>][_v<version>]`.

use crate::{api::azure_catalog::Feature, model::Text};

/// Out of service by the end of 2026, by Microsoft's retirement notices.
const RETIRED: [&str; 25] = [
    "A", "H", "Hm", "Hr", "Hmr", "HBrs", "NC", "NCr", "NCs_v2", "NCrs_v2", "NCs_v3", "NCrs_v3",
    "NDs", "NDrs", "NV", "NVs_v2", "NVs_v3", "NVhs_v3", "NVms_v3", "NVas_v4", "NVahs_v4", "DC_v2",
    "DCs_v2", "DCs", "PBs",
];

#[derive(Clone, Debug, PartialEq)]
pub struct Lineup {
    /// With the subfamily, such as `NC`.
    letters: Text,
    suffix: Text,
    pub series: Text,
    pub version: u8,
    /// The `A100` of `Standard_NC24ads_A100_v4`.
    pub accelerator: Option<Text>,
    is_nested: bool,
}

impl Lineup {
    pub fn of(name: &str) -> Self {
        let mut parts = name.split('_').skip(1);
        let first = parts.next().unwrap_or_default();
        let (letters, rest) =
            first.split_at(first.find(|c: char| !c.is_ascii_uppercase()).unwrap_or(first.len()));
        let suffix = rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == '-');
        let version = parts.clone().find_map(|part| part.strip_prefix('v')?.parse::<u8>().ok());
        let is_model =
            |part: &&str| part.bytes().any(|b| b.is_ascii_digit()) && !part.starts_with('v');
        Self {
            letters: letters.into(),
            suffix: suffix.into(),
            series: format!(
                "{letters}{suffix}{}",
                version.map(|it| format!("_v{it}")).unwrap_or_default()
            )
            .into(),
            version: version.unwrap_or(1),
            accelerator: parts.clone().find(is_model).map(Into::into),
            is_nested: parts.any(|part| part == "cc"),
        }
    }

    pub fn family(&self) -> &str {
        self.letters.get(..1).unwrap_or_default()
    }

    pub fn is_confidential(&self) -> bool {
        ["DC", "EC", "NCC"].contains(&self.letters.as_str())
    }

    pub fn is_retired(&self) -> bool {
        self.is_nested || RETIRED.contains(&self.series.as_str())
    }

    /// The features that only a subscription's own export states, as they go by series.
    pub fn usual_features(&self) -> impl Iterator<Item = Feature> + use<> {
        let (letters, version, has) =
            (self.letters.as_str(), self.version, |letter| self.suffix.contains(letter));
        let is_confidential_vm = self.is_confidential() && version >= 5 && !self.is_nested;
        let is_snp = is_confidential_vm && !has('e');
        let needs_nvme = match letters {
            "L" => version >= 4,
            "FX" => version >= 2,
            "HB" => version >= 5,
            "M" => has('b'),
            _ => version >= 6 && !has('p') && !is_snp,
        };
        let takes_both = letters == "E" && has('b') || letters == "M" && version >= 3;
        let lacks_trusted_launch =
            letters == "M" || version == 5 && (has('p') || self.is_confidential());
        let features = [
            (Feature::Scsi, !needs_nvme),
            (Feature::Nvme, needs_nvme || takes_both),
            (Feature::Snp, is_snp),
            (Feature::Tdx, is_confidential_vm && !is_snp),
            (Feature::TrustedLaunch, !lacks_trusted_launch),
        ];
        features.into_iter().filter(|(_, applies)| *applies).map(|(feature, _)| feature)
    }

    /// GiB of ephemeral OS disk per vCPU that every size of known capacity has, in series like this one.
    pub fn least_local_disk(&self) -> i64 {
        match self.family() {
            "D" | "E" | "F" if self.suffix.contains('d') => 25,
            "D" | "E" => 16,
            "N" => 9,
            _ => 0,
        }
    }
}
