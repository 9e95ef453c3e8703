//! Whether cloud-provider-azure would put our VMs, which are in no scale set or availability set,
//! behind a Service.

use std::collections::BTreeSet;

use karpenter_capi_core::{
    capi::azure::{
        self,
        cloud_provider::{ConfigFile, Settings, Unparsable, VmType},
    },
    model::names::NamespacedName,
};

use super::{Reading, Side, case::ClusterState, finding::Finding};

#[derive(Clone, Copy, PartialEq)]
enum Reader {
    /// cloud-controller-manager, which reads the control plane's file.
    Manager,
    /// cloud-controller-manager may also take its configuration from a Secret of a fixed name in
    /// the workload cluster.
    ManagerIfPresent,
    Workers,
}

fn files(case: &ClusterState) -> Vec<(Reader, ConfigFile)> {
    let mut files = Vec::new();
    if let Some(control_plane) = case.cluster().and_then(|cluster| cluster.control_plane()) {
        for file in ConfigFile::of_control_plane(control_plane) {
            files.push((Reader::Manager, file));
        }
    }
    let in_cluster =
        ConfigFile::InSecret { name: "azure-cloud-provider".into(), key: "cloud-config".into() };
    files.push((Reader::ManagerIfPresent, in_cluster));
    for review in case.candidates().into_iter().filter_map(|candidate| candidate.review) {
        files.extend(review.cloud_configs.into_iter().map(|file| (Reader::Workers, file)));
    }
    files
}

fn locate(case: &ClusterState, reader: Reader, secret: &str) -> (Side, NamespacedName) {
    match reader {
        Reader::ManagerIfPresent => (Side::Workload, NamespacedName::new("kube-system", secret)),
        _ => (Side::Management, case.in_cluster_namespace(secret)),
    }
}

fn is_another_provider(case: &ClusterState) -> bool {
    case.cluster().is_some_and(|cluster| azure::region(cluster) == Ok(None))
        && !case.awaits_topology()
}

pub(super) fn secrets(case: &ClusterState) -> BTreeSet<(Side, NamespacedName)> {
    if is_another_provider(case) {
        return BTreeSet::new();
    }
    let named = files(case).into_iter().filter_map(|(reader, file)| match file {
        ConfigFile::InSecret { name, .. } => Some(locate(case, reader, &name)),
        ConfigFile::Inline(..) => None,
    });
    named.collect()
}

fn diagnose(settings: Settings) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut fail = |problem: &str, change: &str| {
        let fix =
            format!("{change}, and restart cloud-controller-manager once it has the new file");
        findings.push(Finding::failed(problem, fix));
    };
    match settings.vm_type {
        VmType::ScaleSet
            if settings.disables_availability_set_nodes && !settings.enables_flexible_nodes =>
        {
            fail(
                "with vmType vmss and disableAvailabilitySetNodes, every node is taken for a \
                 scale set's, so a LoadBalancer Service leaves ours out, or fails with \
                 \"can not extract scale set name from ipConfigurationID\"",
                "set disableAvailabilitySetNodes to false",
            );
        }
        VmType::FlexibleScaleSet => fail(
            "with vmType vmssflex, only the VMs of flexible scale sets are found, and ours are in \
             none",
            "set vmType to vmss and enableVmssFlexNodes to true",
        ),
        VmType::Standard if settings.disables_availability_set_nodes => fail(
            "disableAvailabilitySetNodes without vmType vmss keeps the cloud provider from \
             starting",
            "set disableAvailabilitySetNodes to false",
        ),
        _ => {}
    }
    if settings.has_basic_load_balancer {
        fail(
            "a Basic load balancer serves one availability set or scale set, and our VMs are in \
             none",
            "move to a Standard load balancer, set loadBalancerSku to standard",
        );
    }
    if findings.is_empty() {
        findings.push(Finding::passed("standalone VMs join load balancers"));
    }
    findings
}

/// Returns where a file is and what it says. If it cannot be read, the error is the finding to
/// report, if any.
fn read(
    case: &ClusterState,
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
        Err(Unparsable) if case.is_live() => Err(Some(Finding::warning(
            format!("{place} is no JSON or YAML object, or one of its settings has the wrong type"),
            "correct it; the parser's words are withheld, as they may quote credentials",
        ))),
        Err(Unparsable) => {
            Err(Some(Finding::not_checked(format!("{place} is encrypted or malformed"))))
        }
    }
}

pub fn check(case: &ClusterState) -> Vec<Finding> {
    if is_another_provider(case) {
        return vec![Finding::not_checked("only Azure's cloud provider can be checked")];
    }
    let all: Vec<_> =
        files(case).into_iter().map(|(reader, file)| (reader, read(case, reader, file))).collect();
    let has_manager_file =
        all.iter().any(|(reader, read)| *reader != Reader::Workers && read.is_ok());
    let mut findings = Vec::new();
    for (reader, read) in all {
        match read {
            Ok((place, settings)) => {
                // The workers' file only hints at what cloud-controller-manager's file says.
                let is_only_hint = reader == Reader::Workers && has_manager_file;
                for finding in diagnose(settings) {
                    findings.push(finding.about(&place).warning_if(is_only_hint));
                }
            }
            Err(Some(finding)) => findings.push(finding),
            Err(None) => {}
        }
    }
    let has_templates = case.candidates().iter().any(|candidate| candidate.review.is_some());
    if findings.is_empty() && has_templates {
        findings.push(Finding::not_checked("no template has an azure.json"));
    }
    findings
}
