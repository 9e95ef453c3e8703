//! Whether our CRDs and Cluster API's are installed, at versions that work together.

use karpenter_capi_core::{
    api::{
        self,
        kind::{CAPI_GROUP, GroupKind, Kind},
    },
    capi::inventory::{items, text},
    model::{Text, brief_list, keys},
};
use serde_json::{Value, json};

use super::{Reading, case::ClusterState, finding::Finding};

/// The supported versions of Cluster API's own kinds and of its contract with providers, newest
/// first.
const SUPPORTED_VERSIONS: [&str; 2] = ["v1beta2", "v1beta1"];

pub struct Served {
    pub crd: Value,
    /// The version that the controller would use.
    pub version: Text,
    pub plural: Text,
}

pub struct Definition {
    pub kind: GroupKind,
    pub found: Reading<Served>,
}

pub fn own_kinds() -> Vec<Kind> {
    let kinds =
        api::crds().into_iter().map(|crd| GroupKind::new(&crd.spec.group, &crd.spec.names.kind));
    kinds.filter_map(|kind| Kind::find(&kind)).collect()
}

pub fn core_kinds() -> [GroupKind; 4] {
    [
        GroupKind::cluster(),
        GroupKind::machine(),
        GroupKind::machine_deployment(),
        GroupKind::machine_set(),
    ]
}

fn schema<'a>(crd: &'a Value, version: &str) -> Option<&'a Value> {
    let served = items(&crd["spec"]["versions"])
        .iter()
        .find(|entry| entry["name"] == version && entry["served"] == true);
    served.map(|version| &version["schema"]["openAPIV3Schema"])
}

/// The fields of `ours` that a server with the schema `theirs` would drop.
fn dropped_fields(path: &str, ours: &Value, theirs: &Value) -> Vec<String> {
    if ours["items"].is_object() {
        return dropped_fields(&format!("{path}[]"), &ours["items"], &theirs["items"]);
    }
    let is_open = theirs["x-kubernetes-preserve-unknown-fields"] == true
        || !theirs["additionalProperties"].is_null();
    if is_open {
        return Vec::new();
    }
    let mut dropped = Vec::new();
    for (field, our_schema) in ours["properties"].as_object().into_iter().flatten() {
        let path = if path.is_empty() { field.clone() } else { format!("{path}.{field}") };
        match theirs["properties"].get(field) {
            Some(their_schema) => dropped.extend(dropped_fields(&path, our_schema, their_schema)),
            None => dropped.push(path),
        }
    }
    dropped
}

fn diagnose_own(kind: Kind, served: Option<&Served>) -> Option<Finding> {
    const APPLY: &str =
        "in the workload cluster, run `kubectl apply --server-side --force-conflicts -f crds/`";
    let name = kind.name();
    let version = kind.version();
    let failure = |problem: String| Finding::failed(format!("the {name} CRD {problem}"), APPLY);
    let Some(served) = served else {
        return Some(failure("is not installed".into()).warning_if(kind.is_optional()));
    };
    let Some(theirs) = schema(&served.crd, version) else {
        return Some(failure(format!("does not serve {version}")).warning_if(kind.is_optional()));
    };
    let ours = json!(api::crds().into_iter().find(|crd| crd.spec.names.kind == name));
    let dropped = dropped_fields("", schema(&ours, version)?, theirs);
    if dropped.is_empty() {
        return None;
    }
    let problem = format!("is older or another project's, and drops {}", brief_list(dropped));
    // We store nothing in the newer fields of upstream's kinds unless a user asks for them.
    Some(failure(problem).warning_if(kind.group() != keys::GROUP))
}

fn unsupported(what: &str, version: &str) -> Finding {
    let problem =
        format!("{what} is at {version}, and only {} work", SUPPORTED_VERSIONS.join(" and "));
    Finding::failed(
        problem,
        "use a release of Cluster API that has one of those; `clusterctl upgrade plan` lists them",
    )
}

fn diagnose_cluster_api(kind: &GroupKind, served: Option<&Served>) -> Option<Finding> {
    let Some(Served { crd, version, .. }) = served else {
        return Some(Finding::failed(
            format!("the management cluster has no {} CRD", kind.kind),
            "install its provider, or point --cluster-api-kubeconfig at the cluster that has it",
        ));
    };
    if kind.group == CAPI_GROUP {
        if SUPPORTED_VERSIONS.contains(&version.as_str()) {
            return None;
        }
        return Some(unsupported(&format!("the {} CRD", kind.kind), version));
    }
    let labels = SUPPORTED_VERSIONS.map(|contract| format!("{CAPI_GROUP}/{contract}"));
    let declared = labels.iter().find_map(|label| text(&crd["metadata"]["labels"][label]));
    if declared.is_some_and(|versions| versions.split('_').any(|listed| listed == version)) {
        return None;
    }
    let labels = labels.join(" or ");
    Some(Finding::failed(
        format!("the {} CRD has no label {labels} that names a version it serves", kind.kind),
        "install a release of its provider for this Cluster API contract, with clusterctl",
    ))
}

pub fn check(definitions: &[Definition]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut valid = Vec::new();
    let mut unread = Vec::new();
    for Definition { kind, found } in definitions {
        let served = match found {
            Reading::Found(served) => Some(served),
            Reading::Absent => None,
            Reading::Unknown(why) => {
                unread.push((&kind.kind, why));
                continue;
            }
        };
        let problem = match Kind::find(kind) {
            Some(own) => diagnose_own(own, served),
            None => diagnose_cluster_api(kind, served),
        };
        if let Some(finding) = problem {
            findings.push(finding);
        } else if let Some(served) = served {
            valid.push((kind, &served.version));
        }
    }
    if let Some((_, why)) = unread.first() {
        let kinds = brief_list(unread.iter().map(|(kind, _)| kind));
        findings.push(Finding::not_checked(format!("cannot read the CRDs of {kinds}: {why}")));
    }
    if !valid.is_empty() {
        let core = valid.iter().find(|(kind, _)| **kind == GroupKind::machine());
        let core =
            core.map(|(_, version)| format!(", with Cluster API at {version}")).unwrap_or_default();
        findings.push(Finding::passed(format!(
            "{} of {} CRDs are as needed{core}",
            valid.len(),
            definitions.len()
        )));
    }
    findings
}

/// Files show only which versions they were written for.
pub fn check_files(case: &ClusterState) -> Vec<Finding> {
    let documents = core_kinds().into_iter().flat_map(|kind| case.index().inventory.all(&kind));
    let outdated = documents.filter_map(|document| {
        let (_, version) = document.api_version.split_once('/')?;
        (!SUPPORTED_VERSIONS.contains(&version)).then(|| unsupported(&document.title(), version))
    });
    outdated.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::finding::Verdict;
    use json_patch::merge;

    fn diagnosed(kind: GroupKind, crd: Value, version: &str) -> Finding {
        let found =
            Reading::Found(Served { crd, version: version.into(), plural: Text::default() });
        check(&[Definition { kind, found }]).remove(0)
    }

    #[test]
    fn our_crds_must_serve_our_version_and_keep_our_fields() {
        let without = |field: &str| {
            let spec = json!({"properties": {field: null}});
            json!({"schema": {"openAPIV3Schema": {"properties": {"spec": spec}}}})
        };
        let cases = [
            (Kind::NodePool, json!({}), "1 of 1 CRDs", false),
            (Kind::NodePool, json!({"name": "v1beta1"}), "does not serve v1", true),
            (Kind::NodePool, json!({"served": false}), "does not serve v1", true),
            (Kind::NodePool, without("replicas"), "drops spec.replicas", false),
            (Kind::ClusterAPINodeClass, without("catalogRef"), "drops spec.catalogRef", true),
        ];
        for (kind, change, message, is_failure) in cases {
            let mut crd =
                json!(api::crds().into_iter().find(|crd| crd.spec.names.kind == kind.name()));
            merge(&mut crd["spec"]["versions"][0], &change);
            let finding = diagnosed(GroupKind::new(kind.group(), kind.name()), crd, kind.version());
            assert!(
                finding.message.contains(message) && finding.is_failure() == is_failure,
                "{finding:?}"
            );
        }
    }

    #[test]
    fn a_provider_must_declare_a_contract_for_the_version_in_use() {
        let provider = || GroupKind::new("infrastructure.cluster.x-k8s.io", "AzureMachine");
        let cases = [
            (provider(), json!({"cluster.x-k8s.io/v1beta1": "v1alpha4_v1beta1"}), "v1beta1", true),
            (provider(), json!({"cluster.x-k8s.io/v1beta2": "v1beta2"}), "v1beta1", false),
            (provider(), json!({"cluster.x-k8s.io/v1alpha4": "v1beta1"}), "v1beta1", false),
            (GroupKind::machine(), json!({}), "v1beta1", true),
            (GroupKind::machine(), json!({}), "v1alpha4", false),
        ];
        for (kind, labels, version, passes) in cases {
            let finding = diagnosed(kind, json!({"metadata": {"labels": labels}}), version);
            assert_eq!(
                (finding.verdict == Verdict::Passed, finding.is_failure()),
                (passes, !passes),
                "{finding:?}"
            );
        }
    }
}
