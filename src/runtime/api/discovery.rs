//! Working out the plural name and the API version under which a kind is served.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;

use super::escaped;

pub fn plural(kind: &str) -> String {
    let kind = escaped(&kind.to_lowercase());
    match kind.strip_suffix('y') {
        Some(stem) if !stem.ends_with(['a', 'e', 'o']) => format!("{stem}ies"),
        _ if kind.ends_with('s') => format!("{kind}es"),
        _ => format!("{kind}s"),
    }
}

/// The newest served version that a provider's CRD declares for a Cluster API contract. If it
/// declares none, its storage version is preferred.
pub fn version_to_use(crd: &CustomResourceDefinition) -> Option<&str> {
    let served = || crd.spec.versions.iter().filter(|version| version.served);
    let declared = ["v1beta2", "v1beta1"].into_iter().find_map(|contract| {
        crd.metadata.labels.as_ref()?.get(&format!("cluster.x-k8s.io/{contract}"))
    });
    let newest = declared.and_then(|names| {
        names
            .split('_')
            .filter(|name| served().any(|version| version.name == *name))
            .max_by_key(|name| kube::core::Version::parse(name).generation())
    });
    if newest.is_some() {
        return newest;
    }
    let stored = served().max_by_key(|version| version.storage)?;
    Some(&stored.name)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_contract_label_decides_the_version() {
        let both_contracts = json!({
            "cluster.x-k8s.io/v1beta1": "v1beta1",
            "cluster.x-k8s.io/v1beta2": "v1beta2_v1beta3",
        });
        let cases = [
            (json!({"cluster.x-k8s.io/v1beta1": "v1alpha4_v1beta1"}), "v1beta1"),
            (both_contracts, "v1beta2"),
            (json!({}), "v1alpha4"),
        ];
        for (labels, expected) in cases {
            let versions = ["v1alpha4", "v1beta1", "v1beta2"]
                .map(|name| json!({"name": name, "served": true, "storage": name == "v1alpha4"}));
            let crd = json!({"metadata": {"labels": labels}, "spec": {"versions": versions}});
            let crd = serde_json::from_value(crd).unwrap();
            assert_eq!(version_to_use(&crd), Some(expected));
        }
    }
}
