//! What is particular to the Azure provider, CAPZ.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Map, Value, json};

use super::{
    Obstacle,
    cluster::condition,
    inventory::{Document, items, text},
};
use crate::{
    api::catalog::CapacityType,
    catalog::azure::{Feature, Size},
    model::{Text, keys, labels::Labels, quantity::Amount, traits::Traits},
};

pub const CLUSTER_KIND: &str = "AzureCluster";
pub const TEMPLATE_KIND: &str = "AzureMachineTemplate";
pub const CLOUD_CONFIG_SUFFIX: &str = "-azure-json";
pub const CLOUD_CONFIG_KEY: &str = "worker-node-azure.json";
/// The zone label of a standalone VM outside every zone: its fault domain.
const NO_ZONE: &str = "0";

/// The `spec.template.spec` of an AzureMachineTemplate.
#[derive(Clone, Copy)]
pub struct MachineSpec<'a>(pub &'a Value);

/// Fields whose values may be shown. Any other may hold a secret.
const PUBLIC_FIELDS: [&str; 17] = [
    "acceleratedNetworking",
    "additionalCapabilities",
    "additionalTags",
    "allocatePublicIP",
    "dataDisks",
    "disableExtensionOperations",
    "disableVMBootstrapExtension",
    "dnsServers",
    "enableIPForwarding",
    "identity",
    "image",
    "networkInterfaces",
    "osDisk",
    "securityProfile",
    "spotVMOptions",
    "subnetName",
    "userAssignedIdentities",
];

/// CAPZ's webhook fills an empty `sshPublicKey` with a new 2048-bit RSA key, which has no comment.
fn is_throwaway_key(encoded: &Value) -> bool {
    let key = text(encoded).and_then(|encoded| BASE64_STANDARD.decode(encoded).ok()).unwrap_or_default();
    key.len() == 381 && key.starts_with(b"ssh-rsa AAAAB3NzaC1yc2EAAAADAQABAAABAQ") && key.ends_with(b"\n")
}

impl MachineSpec<'_> {
    /// The ends of the paths that CAPZ fills in when a template is applied.
    pub const DEFAULTED: &'static [&'static str] =
        &["identity", ".cachingType", ".lun", ".privateIPConfigs", "diagnostics"];

    pub fn is_spot_only(field: &str) -> bool {
        field.starts_with("spotVMOptions")
    }

    /// What every VM keeps of the template, whatever its size and zone.
    pub fn traits(self) -> Traits {
        let mut spec = self.0.as_object().cloned().unwrap_or_default();
        specialize(&mut spec, "", CapacityType::Spot, None);
        spec.get_mut("spotVMOptions").and_then(Value::as_object_mut).map(|options| options.remove("evictionPolicy"));
        let mut traits = Traits::default();
        for (field, value) in &spec {
            match field.as_str() {
                "sshPublicKey" if is_throwaway_key(value) => {}
                field if PUBLIC_FIELDS.contains(&field) => traits.show(field, value),
                field => traits.conceal(field, value),
            }
        }
        traits
    }

    pub fn os(self) -> &'static str {
        if self.0["osDisk"]["osType"] == "Windows" { "windows" } else { "linux" }
    }

    fn os_disk_gib(self) -> i64 {
        // Without a size, the disk is as large as the image: 30 GiB for CAPZ's own.
        self.0["osDisk"]["diskSizeGB"].as_i64().unwrap_or(30)
    }

    pub fn os_disk(self) -> Amount {
        Amount::mebibytes(self.os_disk_gib().saturating_mul(1024))
    }

    pub fn data_disks(self) -> i64 {
        items(&self.0["dataDisks"]).len() as i64
    }

    fn own_size(self) -> Option<&'static Size> {
        Size::named(text(&self.0["vmSize"])?)
    }

    /// CAPZ's default image is amd64 whatever the size. An explicit one is taken to suit the template's own size.
    pub fn arch(self) -> &'static str {
        self.own_size().filter(|_| self.0["image"].is_object()).map_or("amd64", |size| size.arch)
    }

    pub fn image(self) -> Option<String> {
        let image = &self.0["image"];
        let path = |source: &str, fields: &[&str]| {
            let parts: Option<Vec<_>> = fields.iter().map(|field| text(&image[source][field])).collect();
            Some(parts?.join("/"))
        };
        (text(&image["id"]).map(Into::into))
            .or_else(|| path("computeGallery", &["gallery", "name", "version"]))
            .or_else(|| path("sharedGallery", &["gallery", "name", "version"]))
            .or_else(|| path("marketplace", &["publisher", "offer", "sku", "version"]))
    }

    /// Why `size` cannot boot this template, worded to follow "it" or a count.
    pub fn refuses(self, size: &Size) -> Option<&'static str> {
        let spec = self.0;
        let ephemeral = spec["osDisk"]["diffDiskSettings"].is_object();
        let mut disks = items(&spec["dataDisks"]).iter().chain([&spec["osDisk"]]);
        let premium = disks
            .any(|disk| text(&disk["managedDisk"]["storageAccountType"]).is_some_and(|it| it.starts_with("Premium")));
        let mut interfaces = items(&spec["networkInterfaces"]).iter().chain([spec]);
        let accelerated = interfaces.any(|interface| interface["acceleratedNetworking"] == true);
        // The image's generation is unknown; it is one of those that the template's own size has.
        let lacks_generation = self
            .own_size()
            .is_some_and(|own| own.generations().any(|needed| size.generations().all(|has| has != needed)));
        let reasons = [
            (size.is_below_capz_minimum(), "below CAPZ's minimum of 2 vCPUs and 2 GiB"),
            (ephemeral && !size.has(Feature::EphemeralOsDisk), "no ephemeral OS disk (osDisk.diffDiskSettings)"),
            (
                ephemeral && size.ephemeral_os_disk_gib.is_some_and(|gib| gib < self.os_disk_gib()),
                "ephemeral OS disk smaller than osDisk.diskSizeGB",
            ),
            (premium && !size.has(Feature::PremiumStorage), "no premium storage (storageAccountType)"),
            (accelerated && !size.has(Feature::AcceleratedNetworking), "no acceleratedNetworking"),
            (
                spec["securityProfile"]["encryptionAtHost"] == true && !size.has(Feature::EncryptionAtHost),
                "no securityProfile.encryptionAtHost",
            ),
            (
                spec["securityProfile"]["securityType"] == "ConfidentialVM" && !size.has(Feature::Confidential),
                "not confidential (securityProfile.securityType)",
            ),
            (size.max_data_disks < self.data_disks(), "too few slots for dataDisks"),
            (lacks_generation, "lacks a Hyper-V generation that the template's vmSize has, so the image may not boot"),
        ];
        reasons.into_iter().find(|(applies, _)| *applies).map(|(_, reason)| reason)
    }

    /// CAPZ retries for ever, without a condition, when it cannot pick a subnet.
    pub fn check_subnet(self, template: &Document, cluster: &Document) -> Result<(), Obstacle> {
        let named = text(&self.0["networkInterfaces"][0]["subnetName"]).or_else(|| text(&self.0["subnetName"]));
        let subnets = items(&cluster.spec["networkSpec"]["subnets"]);
        if named.is_none() && subnets.iter().filter(|subnet| subnet["role"] == "node").count() > 1 {
            let message = format!(
                "{} has several node subnets; name one in spec.template.spec.networkInterfaces[0].subnetName of {}",
                cluster.title(),
                template.title()
            );
            return Err(Obstacle::new("AmbiguousSubnet", message));
        }
        Ok(())
    }
}

pub fn offering_labels(zone: Option<&Text>, capacity_type: CapacityType) -> Labels {
    let priority = if capacity_type == CapacityType::Spot { "spot" } else { "regular" };
    let labels = [
        (keys::ZONE, zone.map_or(NO_ZONE, Text::as_str)),
        (keys::CAPACITY_TYPE, capacity_type.as_str()),
        (keys::AZURE_PRIORITY, priority),
        (keys::AZURE_SCALE_SET_PRIORITY, priority),
    ];
    labels.into_iter().map(|(key, value)| (key, value.into())).collect()
}

/// Nodes say `westeurope-2` where CAPZ says `2`.
pub fn failure_domain(zone: &str) -> &str {
    zone.rsplit_once('-').map_or(zone, |(_, number)| number)
}

/// Turns a template's spec into one VM's.
pub fn specialize(spec: &mut Map<String, Value>, size: &str, capacity_type: CapacityType, reservation: Option<&str>) {
    spec.insert("vmSize".into(), size.into());
    for one_machine_only in ["providerID", "failureDomain", "roleAssignmentName", "capacityReservationGroupID"] {
        spec.remove(one_machine_only);
    }
    if let Some(Value::Object(role)) = spec.get_mut("systemAssignedIdentityRole") {
        role.remove("name");
    }
    let options = spec.remove("spotVMOptions");
    if capacity_type == CapacityType::Spot {
        let mut options = options.filter(Value::is_object).unwrap_or_else(|| json!({}));
        // CAPZ never notices a VM that was only deallocated.
        options["evictionPolicy"] = "Delete".into();
        spec.insert("spotVMOptions".into(), options);
    }
    if let Some(group) = reservation {
        spec.insert("capacityReservationGroupID".into(), group.into());
    }
}

pub fn has_lost_vm(status: &Value) -> bool {
    status["vmState"] == "Deleted"
}

/// What an AzureMachine's status says has gone wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// Waiting will not produce a working VM.
    Refused(String),
    /// CAPZ is retrying, and may succeed.
    Retrying(String),
}

impl Trouble {
    pub fn read(status: &Value) -> Option<Self> {
        const NO_CAPACITY: [&str; 5] = [
            "SkuNotAvailable",
            "AllocationFailed",
            "OverconstrainedAllocationRequest",
            "OverconstrainedZonalAllocationRequest",
            "Cores quota",
        ];
        let failed = ["VMRunning", "NetworkInterfacesReady", "DisksReady", "Ready"]
            .map(|aspect| condition(&status["conditions"], aspect))
            .into_iter()
            .find(|condition| condition["status"] == "False" && condition["reason"] == "Failed");
        let message =
            failed.and_then(|condition| text(&condition["message"])).or_else(|| text(&status["failureMessage"]));
        let message = message.map(|text| text.split_whitespace().collect::<Vec<_>>().join(" "));
        if text(&status["failureReason"]).is_some() || status["vmState"] == "Failed" {
            return Some(Self::Refused(message.unwrap_or_else(|| "the VM is in a failed state".into())));
        }
        let message = message?;
        let over_quota = message.contains("OperationNotAllowed") && message.contains("quota");
        let refused = over_quota || NO_CAPACITY.iter().any(|sign| message.contains(sign));
        Some(if refused { Self::Refused(message) } else { Self::Retrying(message) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_that_cannot_boot_a_template_are_named() {
        let cases = [
            (json!({}), "Standard_D4s_v5", None),
            (json!({}), "Standard_B1s", Some("minimum")),
            (json!({"osDisk": {"diffDiskSettings": {"option": "Local"}}}), "Standard_D4s_v5", Some("ephemeral")),
            (
                json!({"osDisk": {"managedDisk": {"storageAccountType": "Premium_LRS"}}}),
                "Standard_D4_v5",
                Some("premium"),
            ),
            (json!({"networkInterfaces": [{"acceleratedNetworking": true}]}), "Standard_A2_v2", Some("accelerated")),
            (json!({"vmSize": "Standard_D4s_v3"}), "Standard_D4s_v6", Some("Hyper-V")),
            (json!({"vmSize": "Standard_D4s_v6"}), "Standard_D4s_v5", None),
        ];
        for (spec, size, expected) in cases {
            let refusal = MachineSpec(&spec).refuses(Size::named(size).unwrap());
            assert_eq!(refusal.is_some(), expected.is_some(), "{spec} on {size}: {refusal:?}");
            assert!(refusal.unwrap_or_default().contains(expected.unwrap_or_default()), "{refusal:?}");
        }
    }

    #[test]
    fn only_lasting_failures_are_refusals() {
        let failing = |message| json!({"conditions": [{"type": "VMRunning", "status": "False", "reason": "Failed", "message": message}]});
        let refused = |status: &Value| Trouble::read(status).map(|trouble| matches!(trouble, Trouble::Refused(_)));
        assert_eq!(refused(&failing("ERROR CODE: ZonalAllocationFailed")), Some(true));
        assert_eq!(refused(&failing("OperationNotAllowed: exceeding approved LowPriorityCores quota")), Some(true));
        assert_eq!(refused(&failing("OperationNotAllowed: a disk is being updated")), Some(false));
        assert_eq!(refused(&json!({"ready": true, "vmState": "Failed"})), Some(true));
        assert_eq!(
            refused(&json!({"conditions": [{"type": "VMRunning", "status": "False", "reason": "Creating"}]})),
            None
        );
    }
}
