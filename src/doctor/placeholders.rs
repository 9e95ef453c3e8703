//! Variables that `clusterctl generate` or `envsubst` should have replaced.

use serde_json::Value;

use super::{case::ClusterState, finding::Finding};

fn first_in(value: &Value, path: String) -> Option<(String, &str)> {
    match value {
        Value::String(text) => {
            let rest = &text[text.find("${")?..];
            Some((path, rest.split_inclusive('}').next()?))
        }
        Value::Array(items) => {
            items.iter().enumerate().find_map(|(at, item)| first_in(item, format!("{path}[{at}]")))
        }
        Value::Object(fields) => {
            fields.iter().find_map(|(name, field)| first_in(field, format!("{path}.{name}")))
        }
        _ => None,
    }
}

pub(super) fn check(case: &ClusterState) -> Vec<Finding> {
    let mut findings = Vec::new();
    // Bootstrap configs and control planes hold shell scripts, whose variables are their own.
    let has_no_scripts =
        |group: &str| group == "cluster.x-k8s.io" || group.starts_with("infrastructure.");
    for (kind, documents) in &case.index().inventory.documents {
        if !has_no_scripts(&kind.group) || kind.kind == "ClusterClass" {
            continue;
        }
        for document in documents.values() {
            if let Some((field, variable)) = first_in(&document.spec, "spec".into()) {
                let problem =
                    format!("{}: {field} still holds the variable {variable}", document.title());
                findings.push(Finding::failed(
                    problem,
                    "replace it, as `clusterctl generate` or `envsubst` would",
                ));
            }
        }
    }
    findings
}
