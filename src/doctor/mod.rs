//! Checks of a set-up, each with its fix. The checks look at what was read from servers or from
//! files, and read nothing themselves.

pub mod autoscaler;
mod blueprints;
pub mod case;
mod catalog;
mod cloud_provider;
mod cluster;
pub mod controller;
pub mod crds;
pub mod finding;
mod gpus;
mod mistakes;
pub mod permissions;
mod placeholders;
mod pools;
mod rollouts;
pub mod servers;

use std::fmt;

use serde::Serialize;

use self::{
    case::ClusterState,
    controller::Leases,
    crds::Definition,
    finding::{Finding, Verdict},
    permissions::AccessReview,
    servers::Contacts,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    Workload,
    Management,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Workload => "workload",
            Self::Management => "management",
        })
    }
}

/// The outcome of asking a server for one object.
#[derive(Clone, Debug)]
pub enum Reading<T> {
    Found(T),
    Absent,
    Unknown(String),
}

/// What the servers said.
pub struct Inspection {
    pub contacts: Contacts,
    pub definitions: Vec<Definition>,
    pub audits: Vec<AccessReview>,
    /// `None` unless both servers can be used.
    pub case: Option<Result<ClusterState, String>>,
    pub leases: Option<Leases>,
}

type Check = fn(&ClusterState) -> Vec<Finding>;

/// The checks that need no server. Their names are a released format.
const OBJECT_CHECKS: [(&str, Check); 12] = [
    ("cluster", cluster::check),
    ("nodeclasses", pools::check_classes),
    ("templates", blueprints::check_templates),
    ("secrets", blueprints::check_secrets),
    ("subnets", blueprints::check_subnets),
    ("versions", blueprints::check_versions),
    ("machinesets", cluster::check_adoption),
    ("catalog", catalog::check),
    ("nodepools", pools::check),
    ("gpus", gpus::check),
    ("cloud-provider", cloud_provider::check),
    ("cluster-autoscaler", autoscaler::check),
];

#[derive(Serialize)]
pub struct Entry {
    pub check: &'static str,
    #[serde(flatten)]
    pub finding: Finding,
}

/// The JSON form of a diagnosis is a released format: fields may be added, never changed.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Diagnosis {
    pub findings: Vec<Entry>,
    pub failures: usize,
    pub warnings: usize,
    pub not_checked: usize,
}

impl Diagnosis {
    /// A check that found nothing to look at has not passed. `otherwise` says why.
    fn record(&mut self, check: &'static str, mut findings: Vec<Finding>, otherwise: &str) {
        if findings.is_empty() {
            findings.push(Finding::not_checked(otherwise));
        }
        for finding in findings {
            if self.findings.iter().any(|known| known.check == check && known.finding == finding) {
                continue;
            }
            match finding.verdict {
                Verdict::Passed => {}
                Verdict::NotChecked => self.not_checked += 1,
                Verdict::Warning { .. } => self.warnings += 1,
                Verdict::Failed { .. } => self.failures += 1,
            }
            self.findings.push(Entry { check, finding });
        }
    }

    fn check_objects(&mut self, case: &ClusterState) {
        for (name, check) in OBJECT_CHECKS {
            self.record(name, check(case), case.why_not_checked());
        }
    }

    pub fn of_files(case: &ClusterState) -> Self {
        const LIVE_ONLY: &str = "only a live cluster can tell";
        let mut diagnosis = Self::default();
        diagnosis.record("servers", Vec::new(), LIVE_ONLY);
        diagnosis.record("crds", crds::check_files(case), LIVE_ONLY);
        diagnosis.record("permissions", Vec::new(), LIVE_ONLY);
        diagnosis.record("controller", Vec::new(), LIVE_ONLY);
        diagnosis.check_objects(case);
        diagnosis
    }

    pub fn of_servers(inspection: &Inspection) -> Self {
        const UNREAD: &str = "the cluster could not be read";
        let Inspection { contacts, definitions, audits, case, leases } = inspection;
        let unreadable = match case {
            Some(Ok(case)) => case.survey.unreadable.as_slice(),
            _ => &[],
        };
        let server_checks = [
            ("servers", servers::check(contacts), &["Unreachable", "Unauthorized"][..]),
            ("crds", crds::check(definitions), &["CRDNotFound"]),
            ("permissions", audits.iter().flat_map(permissions::check).collect(), &["Forbidden"]),
            ("controller", leases.iter().map(controller::check).collect(), &[]),
        ];
        let mut diagnosis = Self::default();
        for (check, mut findings, reasons) in server_checks {
            // A kind that could not be listed is reported only if no failure explains it already.
            if !findings.iter().any(Finding::is_failure) {
                let related =
                    unreadable.iter().filter(|not_ready| reasons.contains(&not_ready.reason));
                findings.extend(related.map(Finding::from));
            }
            diagnosis.record(check, findings, UNREAD);
        }
        let mut errors = Vec::new();
        match case {
            Some(Ok(case)) => {
                diagnosis.check_objects(case);
                return diagnosis;
            }
            Some(Err(error)) => errors.push(Finding::from_message(error)),
            None => {}
        }
        // Only the first check reports the error.
        for (check, _) in OBJECT_CHECKS {
            diagnosis.record(check, std::mem::take(&mut errors), UNREAD);
        }
        diagnosis
    }
}
