//! The ways in which Azure refuses a VM, as CAPZ words them.

use karpenter_capi_core::catalog::{azure::Size, quota_family};
use serde_json::json;

#[derive(Clone, Debug, PartialEq)]
pub struct VmRequest {
    pub size: String,
    pub zone: Option<String>,
    pub is_spot: bool,
}

#[derive(Clone, Debug)]
pub enum Shortfall {
    /// This size is not sold to the subscription.
    Sku(String),
    /// Azure has no capacity for this size in the zone or, without a zone, in the region.
    Allocation {
        size: String,
        zone: Option<String>,
    },
    /// Azure has no spot capacity for this size in the zone or, without a zone, in the region.
    Overconstrained {
        size: String,
        zone: Option<String>,
    },
    FamilyQuota {
        family: String,
        limit: i64,
    },
    RegionalQuota(i64),
    SpotQuota(i64),
    /// The subnet has this many addresses, and each VM takes one.
    Subnet(usize),
    /// An allocation fails, Azure keeps the VM, and CAPZ's next pass calls it ready.
    KeptVm(String),
    /// The subscription's list of sizes lacks this one, so CAPZ does not even ask for it.
    Unlisted(String),
}

/// Where CAPZ puts an error.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Report {
    /// In this condition of the AzureMachine.
    Condition(&'static str),
    Event,
    /// In `failureMessage`, and it does not try again.
    Final,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Denial {
    pub report: Report,
    pub error: String,
}

/// The Azure SDK's error, wrapped in CAPZ's.
pub(crate) fn capz_error(service: &str, code: &str, message: &str) -> String {
    let rule = "-".repeat(80);
    let body = json!({"error": {"code": code, "message": message}});
    format!(
        "{service} failed to create or update. err: failed to create or update resource \
         simulated/vm (service: {service}): PUT https://example.com/vm\n{rule}\n\
         RESPONSE 409: 409 Conflict\nERROR CODE: {code}\n{rule}\n{body:#}\n{rule}\n"
    )
}

fn over_quota<'a>(
    name: &str,
    limit: i64,
    request: &VmRequest,
    others: impl Iterator<Item = &'a VmRequest>,
    region: &str,
) -> Option<String> {
    let cpus = |request: &VmRequest| Size::named(&request.size).map_or(0, |size| size.quota().cpus);
    let used: i64 = others.filter(|other| other.is_spot == request.is_spot).map(cpus).sum();
    let asked = cpus(request);
    if used + asked <= limit {
        return None;
    }
    Some(format!(
        "Operation could not be completed as it results in exceeding approved {name} quota. \
         Additional details - Deployment Model: Resource Manager, Location: {region}, \
         Current Limit: {limit}, Current Usage: {used}, Additional Required: {asked}"
    ))
}

impl Shortfall {
    /// How Azure refuses the order, if this shortfall applies. `running` are the VMs that exist.
    pub fn denies<'a>(
        &self,
        request: &VmRequest,
        running: impl Iterator<Item = &'a VmRequest>,
        region: &str,
    ) -> Option<Denial> {
        const QUOTA: &str = "OperationNotAllowed";
        let applies_to = |size: &String, zone: &Option<String>| {
            *size == request.size && (zone.is_none() || *zone == request.zone)
        };
        let no_capacity = |place| {
            format!(
                "Allocation failed. We do not have sufficient capacity for the requested VM size \
                 in this {place}."
            )
        };
        let (code, message) = match self {
            Self::Sku(size) if *size == request.size => (
                "SkuNotAvailable",
                format!(
                    "Following SKUs have failed for Capacity Restrictions: {size}' is currently \
                     not available in location '{region}'."
                ),
            ),
            Self::Allocation { size, zone: zone @ Some(_) } if applies_to(size, zone) => {
                ("ZonalAllocationFailed", no_capacity("zone"))
            }
            Self::Allocation { size, zone: None } | Self::KeptVm(size) if *size == request.size => {
                ("AllocationFailed", no_capacity("region"))
            }
            Self::Overconstrained { size, zone } if applies_to(size, zone) && request.is_spot => {
                let code = if zone.is_some() {
                    "OverconstrainedZonalAllocationRequest"
                } else {
                    "OverconstrainedAllocationRequest"
                };
                let message = "Allocation failed. Constraints applied are:\n  - Low Priority \
                               VMs\n  - VM Size\n";
                (code, message.into())
            }
            Self::FamilyQuota { family, limit } if !request.is_spot => {
                let is_in_family = |request: &VmRequest| {
                    Size::named(&request.size).and_then(|size| size.quota().family)
                        == Some(quota_family(family))
                };
                if !is_in_family(request) {
                    return None;
                }
                let others = running.filter(|other| is_in_family(other));
                (QUOTA, over_quota(&format!("{family} Cores"), *limit, request, others, region)?)
            }
            Self::RegionalQuota(limit) if !request.is_spot => {
                (QUOTA, over_quota("Total Regional Cores", *limit, request, running, region)?)
            }
            Self::SpotQuota(limit) if request.is_spot => {
                (QUOTA, over_quota("LowPriorityCores", *limit, request, running, region)?)
            }
            _ => return None,
        };
        let is_kept = matches!(self, Self::KeptVm(_));
        let report = if is_kept { Report::Event } else { Report::Condition("VMRunning") };
        Some(Denial { report, error: capz_error("virtualmachine", code, &message) })
    }

    /// How the launch fails before its VM is asked for. `addresses` are in use already.
    pub fn denies_interface(
        &self,
        request: &VmRequest,
        addresses: usize,
        region: &str,
    ) -> Option<Denial> {
        match self {
            Self::Unlisted(size) if *size == request.size => Some(Denial {
                report: Report::Final,
                error: format!(
                    "resource sku with name '{size}' and category 'virtualMachines' not found in \
                     location '{region}'"
                ),
            }),
            Self::Subnet(capacity) if addresses >= *capacity => {
                let message =
                    "Subnet node-subnet does not have enough capacity for 1 IP addresses.";
                let error = capz_error("interfaces", "SubnetIsFull", message);
                Some(Denial { report: Report::Condition("NetworkInterfacesReady"), error })
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use karpenter_capi_core::{
        api::{
            catalog::CapacityType, kind::GroupKind, learned::Learned, node_class::NodeClassSpec,
        },
        capi::{
            class::Resolution,
            failure::{InfrastructureStatus, ProviderError},
            profile,
        },
        state::{
            launch_limits::{QuotaConsumer, QuotaKey},
            learned::HeldCpus,
            pools::ChosenOffering,
        },
    };

    /// Launches a D8s_v5 in zone 1. Returns the minutes of back-off, and which of some other
    /// launches it rules out.
    fn learn_from(shortfall: &Shortfall, capacity_type: CapacityType) -> (i64, String) {
        let class = NodeClassSpec::default();
        let now = Timestamp::UNIX_EPOCH;
        let resolution = Resolution::without_templates(&class, "westeurope", &|_| unreachable!());
        let choice = |size: &str, zone: &str, capacity_type| {
            let instance_type_set = &resolution.instance_type_sets[0];
            let instance_type = instance_type_set
                .instance_types
                .iter()
                .find(|it| it.name == format!("Standard_{size}"))
                .unwrap();
            let mut offerings =
                instance_type.offerings.iter().filter(|it| it.capacity_type == capacity_type);
            ChosenOffering {
                blueprint: 0,
                instance_type_set,
                instance_type,
                offering: offerings.find(|it| it.zone.as_ref().unwrap().ends_with(zone)).unwrap(),
            }
        };
        let request = VmRequest {
            size: "Standard_D8s_v5".into(),
            zone: Some("1".into()),
            is_spot: capacity_type == CapacityType::Spot,
        };
        let denial = shortfall.denies(&request, [].iter(), "westeurope");
        let Denial { report, error } =
            denial.or(shortfall.denies_interface(&request, 0, "westeurope")).unwrap();
        let (status, events) = match report {
            Report::Condition(type_) => {
                let failed =
                    json!({"type": type_, "status": "False", "reason": "Failed", "message": error});
                (json!({"conditions": [failed]}), Vec::new())
            }
            Report::Event => (json!({"ready": true, "vmState": "Failed"}), vec![error]),
            Report::Final => (
                json!({"failureReason": "InvalidConfiguration", "failureMessage": error}),
                Vec::new(),
            ),
        };
        let report = InfrastructureStatus::read(&status);
        let profile = profile::infrastructure(
            &class,
            &GroupKind::parse("AzureMachine.infrastructure.cluster.x-k8s.io"),
            "v1beta1",
        );
        let Some(ProviderError::Refused(refusal)) = report.provider_error(profile, &events) else {
            panic!("{shortfall:?} is no refusal")
        };
        // Azure's errors come as "Code: text". An unlisted size is refused by CAPZ itself.
        let wanted =
            if matches!(shortfall, Shortfall::Unlisted(_)) { "not found in" } else { ": " };
        assert!(
            !refusal.message.contains("example.com") && refusal.message.contains(wanted),
            "{}",
            refusal.message
        );

        let mut learned = Learned::default();
        learned.note_launch_error(
            &refusal,
            &choice("D8s_v5", "1", capacity_type),
            |_| HeldCpus { granted: 0, all: 0 },
            now,
        );
        let other_type = if capacity_type == CapacityType::Spot {
            CapacityType::OnDemand
        } else {
            CapacityType::Spot
        };
        let others = [
            ("itself", choice("D8s_v5", "1", capacity_type)),
            ("zone", choice("D8s_v5", "2", capacity_type)),
            ("type", choice("D8s_v5", "1", other_type)),
            ("larger", choice("D16s_v5", "1", capacity_type)),
            ("smaller", choice("D4s_v5", "1", capacity_type)),
            ("family", choice("E8s_v5", "1", capacity_type)),
        ];
        let is_ruled_out = |ChosenOffering {
                                instance_type_set, instance_type, offering, ..
                            }: &ChosenOffering| {
            let machine = QuotaConsumer {
                class: "",
                blueprint: "",
                capacity_type: offering.capacity_type,
                draw: &instance_type.quota,
            };
            let mut quotas = learned.quotas.iter();
            learned
                .shortages
                .iter()
                .any(|it| it.scope.covers(instance_type_set, instance_type, offering))
                || quotas.any(|it| {
                    QuotaKey::Cpus { capacity_type: it.capacity_type, family: it.family.clone() }
                        .charge(machine)
                        > it.cpus
                })
        };
        let backoff = learned
            .shortages
            .iter()
            .map(|it| &it.backoff)
            .chain(learned.quotas.iter().map(|it| &it.backoff))
            .next();
        let names: Vec<_> =
            others.iter().filter(|(_, it)| is_ruled_out(it)).map(|(name, _)| *name).collect();
        (backoff.unwrap().until.0.as_second() / 60, names.join(" "))
    }

    #[test]
    fn each_refusal_rules_out_its_own_scope_for_its_own_time() {
        use {CapacityType::*, Shortfall::*};
        let size = || String::from("Standard_D8s_v5");
        let zone = || Some(String::from("1"));
        let family = |limit| FamilyQuota { family: "standardDSv5Family".into(), limit };
        let cases = [
            (Sku(size()), OnDemand, 23 * 60, "itself larger"),
            (Unlisted(size()), OnDemand, 23 * 60, "itself zone type"),
            (Sku(size()), Spot, 60, "itself larger"),
            (Allocation { size: size(), zone: zone() }, OnDemand, 60, "itself type larger"),
            (Allocation { size: size(), zone: None }, Spot, 60, "itself zone type larger"),
            (KeptVm(size()), OnDemand, 60, "itself zone type larger"),
            (Overconstrained { size: size(), zone: zone() }, Spot, 60, "itself larger"),
            (Overconstrained { size: size(), zone: None }, Spot, 60, "itself zone larger"),
            (family(6), OnDemand, 10, "itself zone larger"),
            (family(0), OnDemand, 60, "itself zone larger smaller"),
            (SpotQuota(3), Spot, 60, "itself zone larger smaller family"),
            (RegionalQuota(4), OnDemand, 10, "itself zone larger family"),
            (Subnet(0), OnDemand, 5, "itself zone type larger smaller family"),
        ];
        for (shortfall, capacity_type, minutes, ruled_out) in cases {
            assert_eq!(
                learn_from(&shortfall, capacity_type),
                (minutes, ruled_out.into()),
                "{shortfall:?}"
            );
        }
    }
}
