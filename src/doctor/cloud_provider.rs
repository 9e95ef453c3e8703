//! Whether cloud-provider-azure would put our VMs, which are in no scale set or availability set, behind a Service.

use std::collections::BTreeSet;

use karpenter_capi_core::{
    capi::azure::{
        self,
        cloud_provider::{ConfigFile, Illegible, Settings, VmType},
    },
    model::names::NamespacedName,
};

use super::{Reading, Side, case::Case, finding::Finding};

#[derive(Clone, Copy, PartialEq)]
enum Reader {
    /// cloud-controller-manager, which reads the control plane's file.
    Manager,
    /// It may also take its configuration from a Secret of a fixed name in the workload cluster.
    ManagerIfPresent,
    Workers,
}

fn files(case: &Case) -> Vec<(Reader, ConfigFile)> {
    let of_plane =
        case.cluster().and_then(|it| it.control_plane()).map(ConfigFile::of_control_plane);
    let of_workers =
        case.candidates().into_iter().filter_map(|it| it.review).flat_map(|it| it.cloud_configs);
    let in_cluster =
        ConfigFile::InSecret { name: "azure-cloud-provider".into(), key: "cloud-config".into() };
    (of_plane.into_iter().flatten().map(|file| (Reader::Manager, file)))
        .chain([(Reader::ManagerIfPresent, in_cluster)])
        .chain(of_workers.map(|file| (Reader::Workers, file)))
        .collect()
}

fn locate(case: &Case, reader: Reader, secret: &str) -> (Side, NamespacedName) {
    match reader {
        Reader::ManagerIfPresent => (Side::Workload, NamespacedName::new("kube-system", secret)),
        _ => (Side::Management, case.beside_cluster(secret)),
    }
}

fn is_elsewhere(case: &Case) -> bool {
    case.cluster().is_some_and(|cluster| azure::region(cluster) == Ok(None))
        && !case.awaits_topology()
}

pub(super) fn secrets(case: &Case) -> BTreeSet<(Side, NamespacedName)> {
    let named = files(case).into_iter().filter_map(|(reader, file)| match file {
        ConfigFile::InSecret { name, .. } => Some(locate(case, reader, &name)),
        ConfigFile::Inline(..) => None,
    });
    named.filter(|_| !is_elsewhere(case)).collect()
}

fn judge(settings: Settings) -> Vec<Finding> {
    let fault = |problem: &str, change: &str| {
        Finding::failed(
            problem,
            format!("{change}, and restart cloud-controller-manager once it has the new file"),
        )
    };
    let of_type = match settings.vm_type {
        VmType::ScaleSet
            if settings.disables_availability_set_nodes && !settings.enables_flexible_nodes =>
        {
            Some(fault(
                "with vmType vmss and disableAvailabilitySetNodes, every node is taken for a scale set's, so a \
             LoadBalancer Service leaves ours out, or fails with \"can not extract scale set name from \
             ipConfigurationID\"",
                "set disableAvailabilitySetNodes to false",
            ))
        }
        VmType::FlexibleScaleSet => Some(fault(
            "with vmType vmssflex, only the VMs of flexible scale sets are found, and ours are in none",
            "set vmType to vmss and enableVmssFlexNodes to true",
        )),
        VmType::Standard if settings.disables_availability_set_nodes => Some(fault(
            "disableAvailabilitySetNodes without vmType vmss keeps the cloud provider from starting",
            "set disableAvailabilitySetNodes to false",
        )),
        _ => None,
    };
    let of_balancer = settings.has_basic_load_balancer.then(|| {
        fault(
            "a Basic load balancer serves one availability set or scale set, and our VMs are in none",
            "move to a Standard load balancer, set loadBalancerSku to standard",
        )
    });
    let mut findings: Vec<_> = of_type.into_iter().chain(of_balancer).collect();
    findings
        .extend(findings.is_empty().then(|| Finding::passed("standalone VMs join load balancers")));
    findings
}

/// Where a file is and what it says, or else what there is to tell of it.
fn read(
    case: &Case,
    reader: Reader,
    file: ConfigFile,
) -> Result<(String, Settings), Option<Finding>> {
    let (place, settings) = match file {
        ConfigFile::Inline(owner, settings) => (format!("azure.json of {owner}"), settings),
        ConfigFile::InSecret { name, key } => {
            let (_, secret) = locate(case, reader, &name);
            let unread = |why: &str| Some(Finding::not_checked(format!("Secret {secret} {why}")));
            let found = match case.secrets.get(&secret) {
                Some(Reading::Found(found)) => {
                    found.settings(&key).ok_or_else(|| unread(&format!("has no key {key}")))
                }
                Some(Reading::Unknown(why)) => Err(unread(&format!("cannot be read: {why}"))),
                _ if reader == Reader::ManagerIfPresent => Err(None),
                Some(Reading::Absent) => Err(unread("does not exist")),
                None => Err(unread("is not in the files")),
            };
            (format!("{key} of Secret {secret}"), found?)
        }
    };
    match settings {
        Ok(settings) => Ok((place, settings)),
        Err(Illegible) if case.is_live() => Err(Some(Finding::warning(
            format!("{place} is no JSON or YAML object, or one of its settings has the wrong type"),
            "correct it; the parser's words are withheld, as they may quote credentials",
        ))),
        Err(Illegible) => {
            Err(Some(Finding::not_checked(format!("{place} is encrypted or malformed"))))
        }
    }
}

pub fn check(case: &Case) -> Vec<Finding> {
    if is_elsewhere(case) {
        return vec![Finding::not_checked("only Azure's is known")];
    }
    let all: Vec<_> =
        files(case).into_iter().map(|(reader, file)| (reader, read(case, reader, file))).collect();
    let knows_managers =
        all.iter().any(|(reader, read)| *reader != Reader::Workers && read.is_ok());
    let mut findings = Vec::new();
    for (reader, read) in all {
        match read {
            // The workers' file only hints at the one that counts.
            Ok((place, settings)) => findings.extend(judge(settings).into_iter().map(|it| {
                it.about(&place).softened_if(reader == Reader::Workers && knows_managers)
            })),
            Err(finding) => findings.extend(finding),
        }
    }
    let has_templates = case.candidates().iter().any(|candidate| candidate.review.is_some());
    findings.extend(
        (findings.is_empty() && has_templates)
            .then(|| Finding::not_checked("no template has an azure.json")),
    );
    findings
}
