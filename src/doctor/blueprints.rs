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
    case::{Candidate, Case, Class},
    catalog, cluster,
    finding::Finding,
};

impl Candidate<'_> {
    fn trouble(&self, not_ready: &NotReady) -> Finding {
        Finding::from(not_ready).softened_if(self.class.can_launch()).about(&self.title())
    }

    fn version(&self) -> Result<String, NotReady> {
        let version = self.sources.version(&self.class.spec, self.cluster)?;
        preflight::check(&version, self.cluster, &self.class.spec, &self.sources).map(|()| version)
    }

    /// Whether another check reports this problem.
    fn is_reported_apart(&self, problem: &str) -> bool {
        let reviewed = self
            .review
            .iter()
            .flat_map(|it| [it.secrets.clone().err(), it.subnet.clone().and_then(Result::err)]);
        reviewed
            .chain([self.version().err()])
            .flatten()
            .any(|not_ready| not_ready.message == problem)
    }
}

fn judge_blueprint(candidate: &Candidate, status: &BlueprintStatus) -> Vec<Finding> {
    let templates = brief_list(
        [&status.infrastructure_template, &status.bootstrap_template].into_iter().flatten(),
    );
    let finding = match &status.problem {
        Some(problem) if candidate.is_reported_apart(problem) => {
            Finding::passed(format!("found {templates}"))
        }
        Some(problem) => Finding::stating(problem),
        None if status.instance_types == 0 => Finding::failed(
            format!(
                "no size in the catalog can be launched; left out are {}",
                status.left_out.join(", ")
            ),
            "change the template or the catalog; `karpenter-capi catalog list --left-out` names each size",
        ),
        None => Finding::passed(format!(
            "found {templates}; sizes that boot them: {}",
            status.instance_types
        )),
    };
    let warnings =
        status.warnings.iter().map(|warning| Finding::stating(warning).softened_if(true));
    let all = [finding.softened_if(candidate.class.can_launch())].into_iter().chain(warnings);
    all.map(|finding| finding.about(&format!("{}, {}", candidate.class.title(), candidate.title())))
        .collect()
}

/// What is wrong with a NodeClass as a whole, unless another check reports it.
fn judge_class(case: &Case, class: &Class) -> Option<Finding> {
    let not_ready = class
        .resolution
        .not_ready
        .as_ref()
        .filter(|_| class.resolution.status.blueprints.is_empty())?;
    let is_reported_apart = catalog::is_concerned(not_ready)
        || cluster::obstacles(case, case.cluster()?).contains(not_ready);
    let is_to_be_expected =
        not_ready.reason == "BlueprintNotFound" && (class.name.is_none() || case.awaits_topology());
    (!is_reported_apart && !is_to_be_expected)
        .then(|| Finding::from(not_ready).about(&class.title()))
}

pub fn check_templates(case: &Case) -> Vec<Finding> {
    let mut findings: Vec<_> =
        case.classes.iter().filter_map(|class| judge_class(case, class)).collect();
    for candidate in case.candidates() {
        let own = candidate
            .class
            .resolution
            .status
            .blueprints
            .iter()
            .filter(|it| it.name == candidate.sources.name);
        findings.extend(own.flat_map(|status| judge_blueprint(&candidate, status)));
    }
    let stopped =
        case.index().classes.keys().flat_map(|name| case.index().stopped_blueprints(name));
    findings.extend(stopped.map(|failing| {
        Finding::failed(
            failing.explanation(),
            "read the boot log of one of its machines, and correct the templates",
        )
    }));
    findings
}

fn judge_secret(case: &Case, candidate: &Candidate, name: &Text) -> Finding {
    let secret = case.beside_cluster(name);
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
                "Secret {secret} does not exist, so each Machine gets the azure.json that CAPZ writes for it"
            ),
            "if it is your own, create it; CAPZ's is named after the AzureMachineTemplate, with -azure-json",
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

pub fn check_secrets(case: &Case) -> Vec<Finding> {
    let mut findings = Vec::new();
    for candidate in case.candidates() {
        let names = candidate.sources.secrets(candidate.cluster);
        match candidate.review.as_ref().map(|review| &review.secrets) {
            None => {}
            Some(Err(not_ready)) => findings.push(candidate.trouble(not_ready)),
            Some(Ok(())) if names.is_empty() => {
                findings.push(Finding::passed("it reads none").about(&candidate.title()))
            }
            Some(Ok(())) => {
                findings.extend(
                    names
                        .iter()
                        .map(|name| judge_secret(case, &candidate, name).about(&candidate.title())),
                );
            }
        }
    }
    findings
}

pub fn check_subnets(case: &Case) -> Vec<Finding> {
    let judge = |candidate: &Candidate| {
        let subnet = match &candidate.review.as_ref()?.subnet {
            None => return Some(Finding::not_checked("only an AzureCluster's subnets are known")),
            Some(Err(not_ready)) => return Some(candidate.trouble(not_ready)),
            Some(Ok(subnet)) => subnet,
        };
        let network = candidate.cluster.infrastructure().ok()?;
        // CAPZ names those that have no name yet.
        let listed: Option<Vec<_>> =
            azure::subnets(network).iter().map(|subnet| text(&subnet["name"])).collect();
        let finding = match listed.unwrap_or_default() {
            _ if subnet.is_empty() => {
                Finding::passed("its nodes go in the cluster's one node subnet")
            }
            listed if listed.is_empty() || listed.contains(&subnet.as_str()) => {
                Finding::passed(format!("its nodes go in {subnet}"))
            }
            listed => Finding::warning(
                format!(
                    "it names the subnet {subnet}, and {} has only {}",
                    network.title(),
                    brief_list(listed)
                ),
                "correct subnetName in the template, or add the subnet to spec.networkSpec.subnets",
            ),
        };
        Some(finding.about(&candidate.title()))
    };
    case.candidates().iter().filter_map(judge).collect()
}

pub fn check_versions(case: &Case) -> Vec<Finding> {
    let judge = |candidate: &Candidate| {
        let version = match candidate.version() {
            Ok(version) => version,
            Err(not_ready) => return candidate.trouble(&not_ready),
        };
        // A server that was built without its version says v0.0.0.
        let reported = case.server_version.as_deref().filter(|version| !version.starts_with("v0."));
        let beside = |plane| {
            Finding::passed(format!("new nodes run {version}, and the control plane {plane}"))
        };
        let finding = match (candidate.cluster.control_plane_versions(), reported) {
            (Some((plane, _)), _) => beside(plane),
            // The controller does not hold launches back for this one.
            (None, Some(plane)) => preflight::check_against(
                &version,
                (plane, None),
                &candidate.class.spec,
                &candidate.sources,
            )
            .map_or_else(
                |not_ready| Finding::from(&not_ready).softened_if(true),
                |()| beside(plane),
            ),
            (None, None) => Finding::not_checked(format!(
                "new nodes run {version}, and the control plane's is unknown"
            )),
        };
        finding.about(&candidate.title())
    };
    case.candidates().iter().map(judge).collect()
}
