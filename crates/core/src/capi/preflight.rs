//! The version checks that a MachineSet makes before it adds a Machine. Nothing else makes them for ours.

use super::{NotReady, cluster::Cluster, sources::Sources};
use crate::api::node_class::{NodeClassSpec, PreflightCheck};

const SKIP_ANNOTATION: &str = "machineset.cluster.x-k8s.io/skip-preflight-checks";
const MAX_MINORS_BEHIND: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Release {
    major: u64,
    minor: u64,
    patch: u64,
}

impl Release {
    fn parse(version: &str) -> Option<Self> {
        let mut numbers =
            version.trim_start_matches('v').split(['.', '-', '+']).map(|part| part.parse().ok());
        Some(Self { major: numbers.next()??, minor: numbers.next()??, patch: numbers.next()?? })
    }
}

fn failures(worker: &str, wanted: &str, running: Option<&str>) -> Vec<(PreflightCheck, NotReady)> {
    let (Some(own), Some(plane)) = (Release::parse(worker), Release::parse(wanted)) else {
        return Vec::new();
    };
    let mut failures = Vec::new();
    if let Some(running) =
        running.filter(|running| Release::parse(running).is_some_and(|running| running < plane))
    {
        let message = format!(
            "the control plane is upgrading from {running} to {wanted}; launches resume afterwards"
        );
        failures.push((
            PreflightCheck::ControlPlaneIsStable,
            NotReady::new("ControlPlaneUpgrading", message),
        ));
    }
    let skew = |problem: &str| {
        let fix = "change the version of the MachineDeployment or NodeClass";
        NotReady::new(
            "VersionSkew",
            format!("new nodes would run {worker}, {problem} the control plane's {wanted}; {fix}"),
        )
    };
    let (own, plane) = ((own.major, own.minor), (plane.major, plane.minor));
    if own > plane {
        failures.push((PreflightCheck::KubernetesVersionSkew, skew("newer than")));
    } else if (own.0, own.1.saturating_add(MAX_MINORS_BEHIND)) < plane {
        failures.push((
            PreflightCheck::KubernetesVersionSkew,
            skew("more than three minor versions older than"),
        ));
    }
    if own != plane {
        failures.push((
            PreflightCheck::KubeadmVersionSkew,
            skew("but kubeadm joins only with the minor version of"),
        ));
    }
    failures
}

pub fn check(
    worker: &str,
    cluster: Cluster,
    class: &NodeClassSpec,
    sources: &Sources,
) -> Result<(), NotReady> {
    cluster
        .control_plane_versions()
        .map_or(Ok(()), |plane| check_against(worker, plane, class, sources))
}

pub fn check_against(
    worker: &str,
    (wanted, running): (&str, Option<&str>),
    class: &NodeClassSpec,
    sources: &Sources,
) -> Result<(), NotReady> {
    let is_kubeadm =
        sources.bootstrap.as_ref().is_some_and(|it| it.kind.kind == "KubeadmConfigTemplate");
    let annotated = sources
        .deployment
        .and_then(|it| it.metadata.annotations.value(SKIP_ANNOTATION))
        .unwrap_or_default();
    let is_skipped = |check: PreflightCheck| {
        let names = |name: &str| name == "All" || name == format!("{check:?}");
        check == PreflightCheck::KubeadmVersionSkew && !is_kubeadm
            || class.skip_preflight_checks.contains(&check)
            || annotated.split(',').map(str::trim).any(names)
    };
    let failure =
        failures(worker, wanted, running).into_iter().find(|(check, _)| !is_skipped(*check));
    failure.map_or(Ok(()), |(_, not_ready)| Err(not_ready))
}

#[cfg(test)]
mod tests {
    use super::{PreflightCheck::*, *};

    #[test]
    fn each_check_fails_when_a_machine_set_would_wait() {
        let cases: [(_, _, _, &[_]); 8] = [
            ("v1.34.3", "v1.34.1", Some("v1.34.1"), &[]),
            ("v1.34.3+rke2", "v1.34.3-rc.1", None, &[]),
            ("v1.34.3", "v1.34.10", Some("v1.34.9"), &[ControlPlaneIsStable]),
            ("v1.34.3", "v1.35.0", Some("v1.34.3"), &[ControlPlaneIsStable, KubeadmVersionSkew]),
            ("v1.35.0", "v1.34.3", Some("v1.34.3"), &[KubernetesVersionSkew, KubeadmVersionSkew]),
            ("v1.31.0", "v1.34.3", None, &[KubeadmVersionSkew]),
            ("v1.30.0", "v1.34.3", None, &[KubernetesVersionSkew, KubeadmVersionSkew]),
            ("latest", "v1.34.3", None, &[]),
        ];
        for (worker, wanted, running, expected) in cases {
            let failed: Vec<_> =
                failures(worker, wanted, running).into_iter().map(|(check, _)| check).collect();
            assert_eq!(failed, expected, "{worker} on {wanted}");
        }
    }
}
