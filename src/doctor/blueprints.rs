//! Whether each NodeClass's templates would give a node: their Secrets, subnet and version too.

use karpenter_capi_core::{
    api::node_class::BlueprintStatus,
    capi::{
        NotReady,
        azure::{self, cloud_provider::ConfigFile},
        inventory::{Presence, text},
        preflight,
    },
    model::{Text, brief_list},
};

use super::{
    Reading,
    case::{Candidate, Class, ClusterState},
    catalog, cluster,
    finding::Finding,
};

impl Candidate<'_> {
    fn finding_for(&self, not_ready: &NotReady) -> Finding {
        Finding::from(not_ready).warning_if(self.class.can_launch()).about(&self.title())
    }

    fn version(&self) -> Result<String, NotReady> {
        let version = self.sources.version(&self.class.spec, self.cluster)?;
        preflight::check(&version, self.cluster, &self.class.spec, &self.sources).map(|()| version)
    }

    /// Whether another check reports this problem.
    fn is_reported_elsewhere(&self, problem: &str) -> bool {
        let is_problem = |not_ready: &NotReady| not_ready.message == problem;
        if let Some(review) = &self.review
            && (review.secrets.as_ref().is_err_and(is_problem)
                || matches!(&review.subnet, Some(Err(not_ready)) if is_problem(not_ready)))
        {
            return true;
        }
        self.version().as_ref().is_err_and(is_problem)
    }
}

fn diagnose_blueprint(candidate: &Candidate, status: &BlueprintStatus) -> Vec<Finding> {
    let templates = brief_list(
        [&status.infrastructure_template, &status.bootstrap_template].into_iter().flatten(),
    );
    let finding = match &status.problem {
        Some(problem) if candidate.is_reported_elsewhere(problem) => {
            Finding::passed(format!("found {templates}"))
        }
        Some(problem) => Finding::from_message(problem),
        None if status.instance_types == 0 => Finding::failed(
            format!(
                "no size in the catalog can be launched; left out are {}",
                status.left_out.join(", ")
            ),
            "change the template or the catalog; `karpenter-capi catalog list --left-out` names \
             each size",
        ),
        None => Finding::passed(format!(
            "found {templates}; sizes that boot them: {}",
            status.instance_types
        )),
    };
    let subject = format!("{}, {}", candidate.class.title(), candidate.title());
    let mut findings = vec![finding.warning_if(candidate.class.can_launch()).about(&subject)];
    for warning in &status.warnings {
        findings.push(Finding::from_message(warning).warning_if(true).about(&subject));
    }
    findings
}

/// What is wrong with a NodeClass as a whole, unless another check reports it.
fn diagnose_class(case: &ClusterState, class: &Class) -> Option<Finding> {
    let not_ready = class.resolution.not_ready.as_ref()?;
    if !class.resolution.status.blueprints.is_empty() {
        return None;
    }
    let is_reported_elsewhere = catalog::is_catalog_problem(not_ready)
        || cluster::problems(case, case.cluster()?).contains(not_ready);
    let is_expected =
        not_ready.reason == "BlueprintNotFound" && (class.name.is_none() || case.awaits_topology());
    if is_reported_elsewhere || is_expected {
        return None;
    }
    Some(Finding::from(not_ready).about(&class.title()))
}

pub fn check_templates(case: &ClusterState) -> Vec<Finding> {
    let mut findings: Vec<_> =
        case.classes.iter().filter_map(|class| diagnose_class(case, class)).collect();
    for candidate in case.candidates() {
        for status in &candidate.class.resolution.status.blueprints {
            if status.name == candidate.sources.name {
                findings.extend(diagnose_blueprint(&candidate, status));
            }
        }
    }
    for class in case.index().classes.keys() {
        for stopped in case.index().stopped_blueprints(class) {
            let fix = "read the boot log of one of its machines, and correct the templates";
            findings.push(Finding::failed(stopped.explanation(), fix));
        }
    }
    findings
}

fn diagnose_secret(case: &ClusterState, candidate: &Candidate, name: &Text) -> Finding {
    let secret = case.in_cluster_namespace(name);
    let mut files = candidate.review.iter().flat_map(|review| &review.cloud_configs);
    let missing_key = files.find_map(|file| match (file, case.secrets.get(&secret)?) {
        (ConfigFile::InSecret { name: named, key }, Reading::Found(found)) if named == name => {
            found.settings(key).is_none().then_some(key)
        }
        _ => None,
    });
    match (case.index().inventory.secrets.get(name), missing_key) {
        (_, Some(key)) => Finding::failed(
            format!("Secret {secret} has no key {key}, so no machine gets bootstrap data"),
            "add the key, or correct contentFrom.secret.key in the bootstrap template",
        ),
        (Some(Presence::Present), _) => Finding::passed(format!("Secret {secret} exists")),
        (Some(Presence::Absent), _) if candidate.sources.deployment.is_some() => Finding::warning(
            format!(
                "Secret {secret} does not exist, so each Machine gets the azure.json that CAPZ \
                 writes for it"
            ),
            "if it is your own, create it; CAPZ's is named after the AzureMachineTemplate, with \
             -azure-json",
        ),
        (Some(Presence::Absent), _) => {
            Finding::passed("each Machine gets the azure.json that CAPZ writes for it")
        }
        (Some(Presence::Unknown(why)), _) => {
            Finding::not_checked(format!("cannot read Secret {secret}: {why}"))
        }
        (None, _) => Finding::not_checked(format!("Secret {secret} is not in the files")),
    }
}

pub fn check_secrets(case: &ClusterState) -> Vec<Finding> {
    let mut findings = Vec::new();
    for candidate in case.candidates() {
        let Some(review) = &candidate.review else { continue };
        if let Err(not_ready) = &review.secrets {
            findings.push(candidate.finding_for(not_ready));
            continue;
        }
        let names = candidate.sources.secrets(candidate.cluster);
        if names.is_empty() {
            findings.push(Finding::passed("it reads no Secret").about(&candidate.title()));
        }
        for name in &names {
            findings.push(diagnose_secret(case, &candidate, name).about(&candidate.title()));
        }
    }
    findings
}

fn diagnose_subnet(candidate: &Candidate) -> Option<Finding> {
    let subnet = match &candidate.review.as_ref()?.subnet {
        None => return Some(Finding::not_checked("only an AzureCluster's subnets are known")),
        Some(Err(not_ready)) => return Some(candidate.finding_for(not_ready)),
        Some(Ok(subnet)) => subnet,
    };
    let network = candidate.cluster.infrastructure().ok()?;
    // CAPZ names the subnets that have no name yet, so the list counts only if all have one.
    let listed: Option<Vec<_>> =
        azure::subnets(network).iter().map(|subnet| text(&subnet["name"])).collect();
    let listed = listed.unwrap_or_default();
    let finding = if subnet.is_empty() {
        Finding::passed("its nodes go in the cluster's one node subnet")
    } else if listed.is_empty() || listed.contains(&subnet.as_str()) {
        Finding::passed(format!("its nodes go in {subnet}"))
    } else {
        let listed = brief_list(listed);
        Finding::warning(
            format!("it names the subnet {subnet}, and {} has only {listed}", network.title()),
            "correct subnetName in the template, or add the subnet to spec.networkSpec.subnets",
        )
    };
    Some(finding.about(&candidate.title()))
}

pub fn check_subnets(case: &ClusterState) -> Vec<Finding> {
    case.candidates().iter().filter_map(diagnose_subnet).collect()
}

fn diagnose_version(case: &ClusterState, candidate: &Candidate) -> Finding {
    let version = match candidate.version() {
        Ok(version) => version,
        Err(not_ready) => return candidate.finding_for(&not_ready),
    };
    // A server that was built without its version says v0.0.0.
    let reported = case.server_version.as_deref().filter(|version| !version.starts_with("v0."));
    let passed = |control_plane| {
        Finding::passed(format!(
            "new nodes run {version}, and the control plane runs {control_plane}"
        ))
    };
    let finding = if let Some((control_plane, _)) = candidate.cluster.control_plane_versions() {
        passed(control_plane)
    } else if let Some(reported) = reported {
        let spec = &candidate.class.spec;
        match preflight::check_against(
            &version,
            (reported, None),
            candidate.cluster,
            spec,
            &candidate.sources,
        ) {
            Ok(()) => passed(reported),
            // The controller does not hold launches back for the version that a server reports.
            Err(not_ready) => Finding::from(&not_ready).warning_if(true),
        }
    } else {
        Finding::not_checked(format!(
            "new nodes run {version}, and the control plane's version is unknown"
        ))
    };
    finding.about(&candidate.title())
}

pub fn check_versions(case: &ClusterState) -> Vec<Finding> {
    case.candidates().iter().map(|candidate| diagnose_version(case, candidate)).collect()
}
