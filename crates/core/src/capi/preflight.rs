//! The version checks that a MachineSet makes before it adds a Machine. Our Machines have no
//! MachineSet, so we make these checks ourselves.

use super::{NotReady, cluster::Cluster, sources::Sources};
use crate::api::node_class::{NodeClassSpec, PreflightCheck};

const SKIP_ANNOTATION: &str = "machineset.cluster.x-k8s.io/skip-preflight-checks";
const MAX_MINOR_VERSION_SKEW: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version {
    pub major: u64,
    pub minor: u64,
    patch: u64,
}

impl Version {
    /// Like Cluster API, this takes `v1.33` for `v1.33.0`.
    pub fn parse(version: &str) -> Option<Self> {
        let release = version.trim().trim_start_matches('v').split(['-', '+']).next()?;
        let mut numbers = release.split('.').map(|part| part.parse().ok());
        let major = numbers.next()??;
        Some(Self { major, minor: numbers.next()??, patch: numbers.next().unwrap_or(Some(0))? })
    }
}

/// The name of a check in the MachineSet's skip annotation.
fn name_of(check: PreflightCheck) -> &'static str {
    match check {
        PreflightCheck::ControlPlaneIsStable => "ControlPlaneIsStable",
        PreflightCheck::KubernetesVersionSkew => "KubernetesVersionSkew",
        PreflightCheck::KubeadmVersionSkew => "KubeadmVersionSkew",
    }
}

/// `wanted` is the version that the control plane is meant to run, and `running` is the lowest that
/// it reports.
fn failures(worker: &str, wanted: &str, running: Option<&str>) -> Vec<(PreflightCheck, NotReady)> {
    let mut failures = Vec::new();
    let Some(worker_version) = Version::parse(worker) else { return failures };
    let Some(wanted_version) = Version::parse(wanted) else { return failures };
    if let Some(running) = running
        && Version::parse(running).is_some_and(|version| version < wanted_version)
    {
        let message = format!(
            "the control plane is upgrading from {running} to {wanted}; launches resume afterwards"
        );
        let not_ready = NotReady::new("ControlPlaneUpgrading", message);
        failures.push((PreflightCheck::ControlPlaneIsStable, not_ready));
    }
    let skew = |problem: &str| {
        let fix = "change the version of the MachineDeployment or NodeClass";
        NotReady::new(
            "VersionSkew",
            format!("new nodes would run {worker}, {problem} the control plane's {wanted}; {fix}"),
        )
    };
    let worker_minor = (worker_version.major, worker_version.minor);
    let wanted_minor = (wanted_version.major, wanted_version.minor);
    let newest_allowed =
        (worker_version.major, worker_version.minor.saturating_add(MAX_MINOR_VERSION_SKEW));
    if worker_minor > wanted_minor {
        failures.push((PreflightCheck::KubernetesVersionSkew, skew("newer than")));
    } else if wanted_minor > newest_allowed {
        let not_ready = skew("more than three minor versions older than");
        failures.push((PreflightCheck::KubernetesVersionSkew, not_ready));
    }
    if worker_minor != wanted_minor {
        let not_ready = skew("but kubeadm joins only with the minor version of");
        failures.push((PreflightCheck::KubeadmVersionSkew, not_ready));
    }
    failures
}

pub fn check(
    worker: &str,
    cluster: Cluster,
    class: &NodeClassSpec,
    sources: &Sources,
) -> Result<(), NotReady> {
    match cluster.control_plane_versions() {
        Some(versions) => check_against(worker, versions, cluster, class, sources),
        None => Ok(()),
    }
}

pub fn check_against(
    worker: &str,
    (wanted, running): (&str, Option<&str>),
    cluster: Cluster,
    class: &NodeClassSpec,
    sources: &Sources,
) -> Result<(), NotReady> {
    let is_kubeadm =
        sources.bootstrap.as_ref().is_some_and(|it| it.kind.kind == "KubeadmConfigTemplate");
    let bootstrap = sources.bootstrap.as_ref().and_then(|it| cluster.inventory.get(it, "").ok());
    let mut annotations = [sources.deployment, bootstrap]
        .into_iter()
        .flatten()
        .filter_map(|object| object.metadata.annotations.value(SKIP_ANNOTATION));
    let skip_annotation = annotations.find(|value| !value.is_empty()).unwrap_or_default();
    for (check, not_ready) in failures(worker, wanted, running) {
        let applies = is_kubeadm || check != PreflightCheck::KubeadmVersionSkew;
        let mut skipped_names = skip_annotation.split(',').map(str::trim);
        let is_skipped = class.skip_preflight_checks.contains(&check)
            || skipped_names.any(|name| name == "All" || name == name_of(check));
        if applies && !is_skipped {
            return Err(not_ready);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::{PreflightCheck::*, *};

    #[test]
    fn each_check_fails_when_a_machine_set_would_wait() {
        let cases: [(_, _, _, &[_]); 9] = [
            ("v1.34.3", "v1.34.1", Some("v1.34.1"), &[]),
            ("v1.34.3+rke2", "v1.34.3-rc.1", None, &[]),
            ("v1.34.3", "v1.34.10", Some("v1.34.9"), &[ControlPlaneIsStable]),
            ("v1.34.3", "v1.35.0", Some("v1.34.3"), &[ControlPlaneIsStable, KubeadmVersionSkew]),
            ("v1.35.0", "v1.34.3", Some("v1.34.3"), &[KubernetesVersionSkew, KubeadmVersionSkew]),
            ("v1.31.0", "v1.34.3", None, &[KubeadmVersionSkew]),
            ("v1.30.0", "v1.34.3", None, &[KubernetesVersionSkew, KubeadmVersionSkew]),
            ("v1.33", "v1.34", None, &[KubeadmVersionSkew]),
            ("latest", "v1.34.3", None, &[]),
        ];
        for (worker, wanted, running, expected) in cases {
            let failed: Vec<_> =
                failures(worker, wanted, running).into_iter().map(|(check, _)| check).collect();
            assert_eq!(failed, expected, "{worker} on {wanted}");
        }
    }
}
