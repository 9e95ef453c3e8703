//! Which sizes can boot an AzureMachineTemplate.

use serde_json::Value;

use crate::{
    api::{
        azure_catalog::Feature,
        node_class::{DiskController, Image},
    },
    capi::inventory::{items, text},
    catalog::azure::{Disk, Size},
};

const GENERATIONS: [Feature; 2] = [Feature::Generation1, Feature::Generation2];
const CONFIDENTIAL: [Feature; 2] = [Feature::Snp, Feature::Tdx];

#[derive(Clone, Copy)]
pub struct BootRequirements<'a> {
    pub spec: &'a Value,
    pub disk_gib: i64,
    /// The template's own `vmSize`, which its image is known to boot on.
    pub template_size: Option<&'a Size>,
}

impl<'a> BootRequirements<'a> {
    /// The disks that are paid for. An ephemeral OS disk is on the VM's own storage.
    pub fn managed_disks(self) -> Vec<Disk<'a>> {
        let managed = |disk: &'a Value, gib| Disk {
            gib,
            storage_account_type: text(&disk["managedDisk"]["storageAccountType"]),
        };
        let mut disks = Vec::new();
        if !self.spec["osDisk"]["diffDiskSettings"].is_object() {
            disks.push(managed(&self.spec["osDisk"], self.disk_gib));
        }
        for disk in items(&self.spec["dataDisks"]) {
            disks.extend(disk["diskSizeGB"].as_i64().map(|gib| managed(disk, gib.max(0))));
        }
        disks
    }

    /// CAPZ's default image is amd64 whatever the size. An explicit one is taken to suit the
    /// template's own size.
    pub fn arch(self) -> &'static str {
        match self.template_size {
            Some(size) if self.spec["image"].is_object() => size.arch(),
            _ => "amd64",
        }
    }

    fn has_disk(self, storage: &str) -> bool {
        let mut disks = items(&self.spec["dataDisks"]).iter().chain([&self.spec["osDisk"]]);
        disks.any(|disk| {
            text(&disk["managedDisk"]["storageAccountType"])
                .is_some_and(|it| it.starts_with(storage))
        })
    }

    pub fn needs_ultra_disks(self) -> bool {
        self.has_disk("UltraSSD") || self.spec["additionalCapabilities"]["ultraSSDEnabled"] == true
    }

    /// `number` is the zone as CAPZ names it.
    pub fn boots_in(self, size: &Size, number: &str) -> bool {
        let has_ultra = |zones: &Vec<u8>| number.parse().is_ok_and(|zone| zones.contains(&zone));
        !self.needs_ultra_disks() || size.ultra_zones.as_ref().is_none_or(has_ultra)
    }

    /// Why `size` cannot boot the template, worded to follow "it" or a count. `image` is the
    /// NodeClass's image for the size's architecture.
    pub fn incompatibility(self, size: &Size, image: Option<&Image>) -> Option<&'static str> {
        self.check_ephemeral_os_disk(size)
            .and_then(|()| self.check_hardware(size))
            .and_then(|()| self.check_image(size, image))
            .err()
    }

    fn check_ephemeral_os_disk(self, size: &Size) -> Result<(), &'static str> {
        let settings = &self.spec["osDisk"]["diffDiskSettings"];
        if !settings.is_object() {
            return Ok(());
        }
        if !size.has(Feature::EphemeralOSDisk) {
            return Err("no ephemeral OS disk (osDisk.diffDiskSettings)");
        }
        let has_nvme_local_disk = !size.has(Feature::Scsi);
        let placement = text(&settings["placement"]);
        if placement.is_some_and(|it| (it == "NvmeDisk") != has_nvme_local_disk)
            || placement == Some("CacheDisk") && !size.has_cache_disk()
        {
            return Err("no local disk of the kind in osDisk.diffDiskSettings.placement");
        }
        if placement == Some("ResourceDisk")
            && size.min_resource_disk_gib().is_some_and(|gib| gib < self.disk_gib)
        {
            return Err("resource disk not known to hold osDisk.diskSizeGB");
        }
        match size.ephemeral_os_disk_gib {
            Some(gib) if gib < self.disk_gib => {
                Err("ephemeral OS disk smaller than osDisk.diskSizeGB")
            }
            None if size.min_ephemeral_os_disk_gib() < self.disk_gib => {
                Err("ephemeral OS disk not known to hold osDisk.diskSizeGB (catalog import --skus \
                 would tell)")
            }
            _ => Ok(()),
        }
    }

    fn check_hardware(self, size: &Size) -> Result<(), &'static str> {
        let needs_ultra_disks = self.needs_ultra_disks();
        if (self.has_disk("Premium") || needs_ultra_disks) && !size.has(Feature::PremiumStorage) {
            return Err("no premium storage (storageAccountType)");
        }
        if needs_ultra_disks && size.ultra_zones.as_ref().is_some_and(Vec::is_empty) {
            return Err("no ultra disks");
        }
        let mut interfaces = items(&self.spec["networkInterfaces"]).iter().chain([self.spec]);
        let is_accelerated = interfaces.any(|interface| interface["acceleratedNetworking"] == true);
        if is_accelerated && !size.has(Feature::AcceleratedNetworking) {
            return Err("no acceleratedNetworking");
        }
        let security = &self.spec["securityProfile"];
        if security["encryptionAtHost"] == true && !size.has(Feature::EncryptionAtHost) {
            return Err("no securityProfile.encryptionAtHost");
        }
        if security["securityType"] == "TrustedLaunch" && !size.has(Feature::TrustedLaunch) {
            return Err("no trusted launch (securityProfile.securityType)");
        }
        let wants_confidential = security["securityType"] == "ConfidentialVM";
        let is_confidential = CONFIDENTIAL.into_iter().any(|feature| size.has(feature));
        if wants_confidential && !is_confidential {
            return Err("not confidential (securityProfile.securityType)");
        }
        if is_confidential && !wants_confidential {
            return Err("boots only with securityProfile.securityType ConfidentialVM");
        }
        if size.max_data_disks < items(&self.spec["dataDisks"]).len() as i64 {
            return Err("too few slots for dataDisks");
        }
        Ok(())
    }

    /// What the NodeClass does not say about the image is unknown. In those respects, a size must
    /// support whatever the template's own size does.
    fn check_image(self, size: &Size, image: Option<&Image>) -> Result<(), &'static str> {
        let template_size = self.template_size.filter(|it| it.arch() == size.arch());
        let matches_template_size = |features: [Feature; 2]| {
            let Some(template_size) = template_size else { return true };
            features.into_iter().all(|feature| !template_size.has(feature) || size.has(feature))
        };

        let generations = image.map(|it| it.hyper_v_generations.as_slice()).unwrap_or_default();
        let has_generation = if !generations.is_empty() {
            let mut numbered = (1..).zip(GENERATIONS);
            numbered.any(|(number, feature)| generations.contains(&number) && size.has(feature))
        } else if text(&self.spec["securityProfile"]["securityType"]).is_some() {
            // Both security types need an image of generation 2.
            size.has(Feature::Generation2)
        } else {
            matches_template_size(GENERATIONS)
        };
        if !has_generation {
            return Err(
                "lacks a Hyper-V generation that the image may need (see spec.images of the \
                 NodeClass)",
            );
        }

        let controllers = image.map(|it| it.disk_controllers.as_slice()).unwrap_or_default();
        let supports = |is_scsi| size.has(if is_scsi { Feature::Scsi } else { Feature::Nvme });
        let has_controller = if controllers.is_empty() {
            // Azure picks SCSI where a size has both.
            template_size.is_none_or(|template_size| supports(template_size.has(Feature::Scsi)))
        } else {
            controllers.iter().any(|controller| supports(*controller == DiskController::Scsi))
        };
        if !has_controller {
            return Err(
                "another disk controller, NVMe or SCSI, than the image is known to support (see \
                 spec.images of the NodeClass)",
            );
        }

        if !matches_template_size(CONFIDENTIAL) {
            return Err("another confidential type than the template's vmSize");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn sizes_that_cannot_boot_a_template_are_named() {
        let ephemeral = |placement: Value| {
            json!({
                "osDisk": {"diffDiskSettings": {"option": "Local", "placement": placement}},
            })
        };
        let secured =
            |kind, size| json!({"vmSize": size, "securityProfile": {"securityType": kind}});
        let sized = |size| json!({"vmSize": size});
        let modern = json!({
            "architecture": "amd64",
            "hyperVGenerations": [2],
            "diskControllers": ["SCSI", "NVMe"],
        });
        let only_generation = json!({"architecture": "amd64", "hyperVGenerations": [2]});
        let none = Value::Null;
        let cases = [
            (json!({}), &none, "D4s_v5", ""),
            (ephemeral(none.clone()), &none, "D4s_v5", "no ephemeral"),
            (ephemeral(none.clone()), &none, "D2s_v3", "smaller"),
            (ephemeral(none.clone()), &none, "D2ds_v5", "not known"),
            (ephemeral(none.clone()), &none, "D8ds_v5", ""),
            (ephemeral("NvmeDisk".into()), &none, "D8ds_v5", "placement"),
            (ephemeral("NvmeDisk".into()), &none, "D8ds_v6", ""),
            (ephemeral("CacheDisk".into()), &none, "D8ds_v5", "placement"),
            (ephemeral("CacheDisk".into()), &none, "D4s_v3", ""),
            (ephemeral("ResourceDisk".into()), &none, "D4s_v3", "resource disk"),
            (ephemeral("ResourceDisk".into()), &none, "D8ds_v5", ""),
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
            (sized("Standard_D4s_v3"), &none, "D4s_v6", "Hyper-V"),
            (sized("Standard_D4s_v3"), &only_generation, "D4s_v6", "NVMe"),
            (sized("Standard_D4s_v3"), &modern, "D4s_v6", ""),
            (sized("Standard_D4s_v3"), &modern, "D2_v2", "Hyper-V"),
            (sized("Standard_D4s_v6"), &none, "D4s_v5", "SCSI"),
            (sized("Standard_D4s_v6"), &none, "E4bs_v5", ""),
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
            let boot = BootRequirements {
                spec: &spec,
                disk_gib: 64,
                template_size: text(&spec["vmSize"]).and_then(Size::named),
            };
            let image: Option<Image> = serde_json::from_value(image.clone()).unwrap();
            let reason = boot
                .incompatibility(Size::named(&format!("Standard_{size}")).unwrap(), image.as_ref())
                .unwrap_or_default();
            assert!(
                reason.contains(expected) && reason.is_empty() == expected.is_empty(),
                "{spec} on {size}: {reason}"
            );
        }
    }
}
