//! Which sizes can boot an AzureMachineTemplate.

use serde_json::Value;

use crate::{
    api::{
        azure_catalog::Feature,
        node_class::{DiskController, Image},
    },
    capi::inventory::{items, text},
    catalog::azure::Size,
};

const GENERATIONS: [Feature; 2] = [Feature::Generation1, Feature::Generation2];
const CONFIDENTIAL: [Feature; 2] = [Feature::Snp, Feature::Tdx];

#[derive(Clone, Copy)]
pub struct Boot<'a> {
    pub spec: &'a Value,
    pub disk_gib: i64,
    /// The template's own `vmSize`, which its image is known to boot on.
    pub own: Option<&'a Size>,
}

impl Boot<'_> {
    /// CAPZ's default image is amd64 whatever the size. An explicit one is taken to suit the template's own size.
    pub fn arch(self) -> &'static str {
        self.own.filter(|_| self.spec["image"].is_object()).map_or("amd64", Size::arch)
    }

    fn has_disk(self, storage: &str) -> bool {
        let mut disks = items(&self.spec["dataDisks"]).iter().chain([&self.spec["osDisk"]]);
        disks.any(|disk| {
            text(&disk["managedDisk"]["storageAccountType"])
                .is_some_and(|it| it.starts_with(storage))
        })
    }

    fn needs_ultra_disks(self) -> bool {
        self.has_disk("UltraSSD") || self.spec["additionalCapabilities"]["ultraSSDEnabled"] == true
    }

    /// `number` is the zone as CAPZ names it.
    pub fn boots_in(self, size: &Size, number: &str) -> bool {
        let has_ultra = |zones: &Vec<u8>| number.parse().is_ok_and(|zone| zones.contains(&zone));
        !self.needs_ultra_disks() || size.ultra_zones.as_ref().is_none_or(has_ultra)
    }

    /// Why `size` cannot boot the template, worded to follow "it" or a count. `image` is the NodeClass's.
    pub fn refuses(self, size: &Size, image: Option<&Image>) -> Option<&'static str> {
        let reasons = self.on_hardware(size).into_iter().chain(self.on_image(size, image));
        reasons.into_iter().find(|(applies, _)| *applies).map(|(_, reason)| reason)
    }

    fn on_hardware(self, size: &Size) -> [(bool, &'static str); 12] {
        let (spec, lacks) = (self.spec, |feature| !size.has(feature));
        let (ephemeral, security) = (&spec["osDisk"]["diffDiskSettings"], &spec["securityProfile"]);
        let is_misplaced = text(&ephemeral["placement"])
            .is_some_and(|it| (it == "NvmeDisk") != lacks(Feature::Scsi));
        let (ephemeral, room) = (ephemeral.is_object(), size.ephemeral_os_disk_gib);
        let mut interfaces = items(&spec["networkInterfaces"]).iter().chain([spec]);
        let accelerated = interfaces.any(|interface| interface["acceleratedNetworking"] == true);
        let (wants_confidential, is_confidential) =
            (security["securityType"] == "ConfidentialVM", !CONFIDENTIAL.into_iter().all(lacks));
        [
            (
                ephemeral && lacks(Feature::EphemeralOSDisk),
                "no ephemeral OS disk (osDisk.diffDiskSettings)",
            ),
            (is_misplaced, "no local disk of the kind in osDisk.diffDiskSettings.placement"),
            (
                ephemeral && room.is_some_and(|gib| gib < self.disk_gib),
                "ephemeral OS disk smaller than osDisk.diskSizeGB",
            ),
            (
                ephemeral && room.is_none() && size.least_ephemeral_os_disk_gib() < self.disk_gib,
                "ephemeral OS disk not known to hold osDisk.diskSizeGB (catalog import --skus would tell)",
            ),
            (
                (self.has_disk("Premium") || self.needs_ultra_disks())
                    && lacks(Feature::PremiumStorage),
                "no premium storage (storageAccountType)",
            ),
            (
                self.needs_ultra_disks() && size.ultra_zones.as_ref().is_some_and(Vec::is_empty),
                "no ultra disks",
            ),
            (accelerated && lacks(Feature::AcceleratedNetworking), "no acceleratedNetworking"),
            (
                security["encryptionAtHost"] == true && lacks(Feature::EncryptionAtHost),
                "no securityProfile.encryptionAtHost",
            ),
            (
                security["securityType"] == "TrustedLaunch" && lacks(Feature::TrustedLaunch),
                "no trusted launch (securityProfile.securityType)",
            ),
            (
                wants_confidential && !is_confidential,
                "not confidential (securityProfile.securityType)",
            ),
            (
                is_confidential && !wants_confidential,
                "boots only with securityProfile.securityType ConfidentialVM",
            ),
            (
                size.max_data_disks < items(&spec["dataDisks"]).len() as i64,
                "too few slots for dataDisks",
            ),
        ]
    }

    /// What the NodeClass does not say of the image is unknown, so a size must do whatever the template's own does.
    fn on_image(self, size: &Size, image: Option<&Image>) -> [(bool, &'static str); 3] {
        let own = self.own.filter(|own| own.arch() == size.arch());
        let lacks_own = |features: [Feature; 2]| {
            features.into_iter().any(|it| own.is_some_and(|own| own.has(it)) && !size.has(it))
        };
        let lacks_generation = match image.map_or(&[][..], |image| &image.hyper_v_generations) {
            // Both security types need an image of generation 2.
            [] if text(&self.spec["securityProfile"]["securityType"]).is_some() => {
                !size.has(Feature::Generation2)
            }
            [] => lacks_own(GENERATIONS),
            stated => {
                !(1..).zip(GENERATIONS).any(|(number, it)| stated.contains(&number) && size.has(it))
            }
        };
        let lacks_controller = match image.map_or(&[][..], |image| &image.disk_controllers) {
            // Azure picks SCSI where a size has both.
            [] => own.is_some_and(|own| {
                !size.has(if own.has(Feature::Scsi) { Feature::Scsi } else { Feature::Nvme })
            }),
            stated => !stated.iter().any(|it| {
                size.has(if *it == DiskController::Scsi { Feature::Scsi } else { Feature::Nvme })
            }),
        };
        [
            (
                lacks_generation,
                "lacks a Hyper-V generation that the image may need (see spec.images of the NodeClass)",
            ),
            (
                lacks_controller,
                "another disk controller, NVMe or SCSI, than the image is known to support (see spec.images of the NodeClass)",
            ),
            (lacks_own(CONFIDENTIAL), "another confidential type than the template's vmSize"),
        ]
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn sizes_that_cannot_boot_a_template_are_named() {
        let ephemeral = |placement: Value| json!({"osDisk": {"diffDiskSettings": {"option": "Local", "placement": placement}}});
        let secured = |kind, own| json!({"vmSize": own, "securityProfile": {"securityType": kind}});
        let own = |size| json!({"vmSize": size});
        let modern = json!({"architecture": "amd64", "hyperVGenerations": [2], "diskControllers": ["SCSI", "NVMe"]});
        let (none, only_generation) =
            (Value::Null, json!({"architecture": "amd64", "hyperVGenerations": [2]}));
        let cases = [
            (json!({}), &none, "D4s_v5", ""),
            (ephemeral(none.clone()), &none, "D4s_v5", "no ephemeral"),
            (ephemeral(none.clone()), &none, "D2s_v3", "smaller"),
            (ephemeral(none.clone()), &none, "D2ds_v5", "not known"),
            (ephemeral(none.clone()), &none, "D8ds_v5", ""),
            (ephemeral("NvmeDisk".into()), &none, "D8ds_v5", "placement"),
            (ephemeral("NvmeDisk".into()), &none, "D8ds_v6", ""),
            (
                json!({"osDisk": {"managedDisk": {"storageAccountType": "Premium_LRS"}}}),
                &none,
                "D4_v5",
                "premium",
            ),
            (
                json!({"dataDisks": [{"managedDisk": {"storageAccountType": "UltraSSD_LRS"}}]}),
                &none,
                "D4_v5",
                "premium",
            ),
            (json!({"dataDisks": [{}, {}, {}, {}, {}]}), &none, "D2s_v5", "dataDisks"),
            (
                json!({"networkInterfaces": [{"acceleratedNetworking": true}]}),
                &none,
                "A2_v2",
                "accelerated",
            ),
            (
                json!({"securityProfile": {"encryptionAtHost": true}}),
                &none,
                "A2_v2",
                "encryptionAtHost",
            ),
            (own("Standard_D4s_v3"), &none, "D4s_v6", "Hyper-V"),
            (own("Standard_D4s_v3"), &only_generation, "D4s_v6", "NVMe"),
            (own("Standard_D4s_v3"), &modern, "D4s_v6", ""),
            (own("Standard_D4s_v3"), &modern, "D2_v2", "Hyper-V"),
            (own("Standard_D4s_v6"), &none, "D4s_v5", "SCSI"),
            (own("Standard_D4s_v6"), &none, "E4bs_v5", ""),
            (secured("TrustedLaunch", "Standard_D4s_v5"), &none, "M32ts", "trusted launch"),
            (secured("TrustedLaunch", "Standard_D4s_v5"), &none, "NC24ads_A100_v4", ""),
            (secured("ConfidentialVM", "Standard_DC4as_v5"), &none, "DC4s_v3", "not confidential"),
            (
                secured("ConfidentialVM", "Standard_DC4as_v5"),
                &modern,
                "DC4es_v6",
                "confidential type",
            ),
            (secured("ConfidentialVM", "Standard_DC4as_v5"), &none, "EC8as_v6", ""),
            (json!({}), &none, "DC4as_v5", "only with"),
        ];
        for (spec, image, size, expected) in cases {
            let boot = Boot {
                spec: &spec,
                disk_gib: 64,
                own: text(&spec["vmSize"]).and_then(Size::named),
            };
            let image: Option<Image> = serde_json::from_value(image.clone()).unwrap();
            let refusal = boot
                .refuses(Size::named(&format!("Standard_{size}")).unwrap(), image.as_ref())
                .unwrap_or_default();
            assert!(
                refusal.contains(expected) && refusal.is_empty() == expected.is_empty(),
                "{spec} on {size}: {refusal}"
            );
        }
    }
}
