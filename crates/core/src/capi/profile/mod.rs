//! Finding a kind's profile: the NodeClass's own, else a built-in one.

use std::sync::LazyLock;

use crate::api::{
    kind::{BOOTSTRAP_GROUP, GroupKind, INFRASTRUCTURE_GROUP},
    node_class::NodeClassSpec,
    profile::{BootstrapProfile, InfrastructureProfile},
};

static INFRASTRUCTURE: LazyLock<Vec<InfrastructureProfile>> = LazyLock::new(|| {
    serde_saphyr::from_str(include_str!("infrastructure.yaml")).unwrap_or_default()
});
static BOOTSTRAP: LazyLock<Vec<BootstrapProfile>> =
    LazyLock::new(|| serde_saphyr::from_str(include_str!("bootstrap.yaml")).unwrap_or_default());

fn covers(versions: &[String], api_version: &str) -> bool {
    versions.is_empty()
        || versions.iter().any(|version| api_version.rsplit('/').next() == Some(version))
}

/// `kind` is that of the clone, not of its template. An unknown kind gets a profile that changes
/// nothing.
pub fn infrastructure<'a>(
    class: &'a NodeClassSpec,
    kind: &GroupKind,
    api_version: &str,
) -> &'a InfrastructureProfile {
    static UNKNOWN: LazyLock<InfrastructureProfile> = LazyLock::new(Default::default);
    let built_in = if kind.group == INFRASTRUCTURE_GROUP { INFRASTRUCTURE.as_slice() } else { &[] };
    let mut all = class.infrastructure_profile.iter().chain(built_in);
    all.find(|it| it.kind == kind.kind && covers(&it.versions, api_version)).unwrap_or(&UNKNOWN)
}

pub fn bootstrap<'a>(
    class: &'a NodeClassSpec,
    kind: &GroupKind,
    api_version: &str,
) -> &'a BootstrapProfile {
    static UNKNOWN: LazyLock<BootstrapProfile> = LazyLock::new(Default::default);
    let built_in = if kind.group == BOOTSTRAP_GROUP { BOOTSTRAP.as_slice() } else { &[] };
    let mut all = class.bootstrap_profile.iter().chain(built_in);
    all.find(|it| it.kind == kind.kind && covers(&it.versions, api_version)).unwrap_or(&UNKNOWN)
}

#[cfg(test)]
pub(super) mod tests {
    use serde_json::{Value, json};

    use super::*;

    pub fn of_machine(kind: &str) -> &'static InfrastructureProfile {
        INFRASTRUCTURE.iter().rfind(|it| it.kind == kind).unwrap()
    }

    pub fn of_config(kind: &str) -> &'static BootstrapProfile {
        BOOTSTRAP.iter().rfind(|it| it.kind == kind).unwrap()
    }

    #[test]
    fn every_field_of_the_built_in_profiles_is_read() {
        let written = |text| {
            let mut all: Vec<Value> = serde_saphyr::from_str(text).unwrap();
            for profile in &mut all {
                profile.as_object_mut().unwrap().retain(|_, value| *value != json!([]));
            }
            Value::from(all)
        };
        assert_eq!(json!(*INFRASTRUCTURE), written(include_str!("infrastructure.yaml")));
        assert_eq!(json!(*BOOTSTRAP), written(include_str!("bootstrap.yaml")));
    }
}
