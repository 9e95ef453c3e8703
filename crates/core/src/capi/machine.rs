//! What we keep of our Machines and their infrastructure machines.

use serde::Deserialize;

use super::{
    failure::InfrastructureStatus,
    inventory::{Document, ObjectReference},
    lenient::{self, Conditions, Named},
};
use crate::{
    api::{kind::GroupKind, meta::Meta},
    model::{
        Text, keys,
        names::{NodeName, ProviderId},
    },
};

/// Cluster API adds this finalizer once it is watching a Machine.
pub const FINALIZER: &str = "machine.cluster.x-k8s.io";
/// With these annotations, Cluster API skips the steps that we have already taken.
pub const SKIP_DRAIN: [&str; 2] = [
    "machine.cluster.x-k8s.io/exclude-node-draining",
    "machine.cluster.x-k8s.io/exclude-wait-for-node-volume-detach",
];
const SKIP_REMEDIATION: &str = "cluster.x-k8s.io/skip-remediation";

#[derive(Clone, Debug, PartialEq)]
pub struct Machine {
    pub metadata: Meta,
    pub infrastructure_kind: Option<GroupKind>,
    pub provider_id: Option<ProviderId>,
    pub node: Option<NodeName>,
    pub has_bootstrap_data: bool,
    /// Whether Cluster API reports the `Paused` condition.
    pub is_paused: bool,
    pub version: Option<Text>,
    /// Why a MachineHealthCheck wants it replaced.
    pub remediation_reason: Option<Text>,
}

/// Whether a Machine or its child is a worker that we made for this Cluster.
pub fn is_ours(Meta { labels, .. }: &Meta, cluster: &str) -> bool {
    labels.contains(keys::NODE_CLAIM_UID)
        && labels.value(keys::CLUSTER_NAME) == Some(cluster)
        && !labels.contains(keys::CONTROL_PLANE)
}

impl Machine {
    /// Whether a VM may have been started for it.
    pub fn is_committed(&self) -> bool {
        self.has_bootstrap_data || self.provider_id.is_some()
    }

    /// Grows as the Machine passes each controller that it has to queue for.
    pub fn launch_stage(&self) -> impl Ord {
        (
            self.provider_id.is_some(),
            self.has_bootstrap_data,
            self.metadata.has_finalizer(FINALIZER),
        )
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec<'a> {
    #[serde(borrow, deserialize_with = "lenient::string")]
    version: Option<&'a str>,
    #[serde(borrow, rename = "providerID", deserialize_with = "lenient::string")]
    provider_id: Option<&'a str>,
    #[serde(borrow, deserialize_with = "lenient::or_default")]
    infrastructure_ref: ObjectReference<'a>,
    #[serde(borrow, deserialize_with = "lenient::or_default")]
    bootstrap: Bootstrap<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Bootstrap<'a> {
    #[serde(borrow, deserialize_with = "lenient::string")]
    data_secret_name: Option<&'a str>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status<'a> {
    #[serde(borrow, deserialize_with = "lenient::or_default")]
    node_ref: Named<'a>,
    #[serde(borrow, deserialize_with = "lenient::or_default")]
    conditions: Conditions<'a>,
    /// A v1beta1 Machine reports the conditions of v1beta2 here.
    #[serde(borrow, deserialize_with = "lenient::or_default")]
    v1beta2: V1Beta2Status<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct V1Beta2Status<'a> {
    #[serde(borrow, deserialize_with = "lenient::or_default")]
    conditions: Conditions<'a>,
}

impl Status<'_> {
    fn is_paused(&self) -> bool {
        self.conditions.get("Paused").is_true() || self.v1beta2.conditions.get("Paused").is_true()
    }

    fn remediation_reason(&self, metadata: &Meta) -> Option<Text> {
        let health_check = self.conditions.get("HealthCheckSucceeded");
        // A failed check is not enough. A MachineHealthCheck holds remediation back while too many
        // Machines are unhealthy, and asks for it by setting `OwnerRemediated` to false.
        let needs_remediation = health_check.is_false()
            && self.conditions.get("OwnerRemediated").is_false()
            && !metadata.annotations.contains(SKIP_REMEDIATION);
        if !needs_remediation {
            return None;
        }
        Some(health_check.message.or(health_check.reason).unwrap_or("no reason given").into())
    }
}

impl From<Document> for Machine {
    fn from(document: Document) -> Self {
        let spec: Spec = lenient::read(&document.spec);
        let status: Status = lenient::read(&document.status);
        Self {
            infrastructure_kind: spec.infrastructure_ref.to_reference().map(|it| it.kind),
            provider_id: spec.provider_id.map(Into::into),
            node: status.node_ref.name.map(Into::into),
            has_bootstrap_data: spec.bootstrap.data_secret_name.is_some(),
            is_paused: status.is_paused(),
            version: spec.version.map(Into::into),
            remediation_reason: status.remediation_reason(&document.metadata),
            metadata: document.metadata,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct InfrastructureMachine {
    pub metadata: Meta,
    pub api_version: Text,
    pub kind: GroupKind,
    pub status: InfrastructureStatus,
}

impl From<Document> for InfrastructureMachine {
    fn from(document: Document) -> Self {
        Self {
            kind: document.group_kind(),
            status: InfrastructureStatus::read(&document.status),
            api_version: document.api_version,
            metadata: document.metadata,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn machine(spec: Value, status: Value) -> Machine {
        Document { spec, status, ..Document::default() }.into()
    }

    #[test]
    fn both_api_versions_read_alike() {
        let spec = |reference: Value| {
            json!({
                "version": "v1.34.3",
                "providerID": "azure:///a",
                "bootstrap": {"dataSecretName": "a"},
                "infrastructureRef": reference,
            })
        };
        let paused = json!([{"type": "Paused", "status": "True"}]);
        let v1beta1 = machine(
            spec(json!({"apiVersion": "a.io/v1beta1", "kind": "AMachine", "name": "a"})),
            json!({"nodeRef": {"name": "a"}, "v1beta2": {"conditions": paused}}),
        );
        let v1beta2 = machine(
            spec(json!({"apiGroup": "a.io", "kind": "AMachine", "name": "a"})),
            json!({"nodeRef": {"name": "a"}, "conditions": paused}),
        );
        let expected = Machine {
            metadata: Meta::default(),
            infrastructure_kind: Some(GroupKind::new("a.io", "AMachine")),
            provider_id: Some("azure:///a".into()),
            node: Some("a".into()),
            has_bootstrap_data: true,
            is_paused: true,
            version: Some("v1.34.3".into()),
            remediation_reason: None,
        };
        assert_eq!(v1beta1, expected);
        assert_eq!(v1beta2, expected);
    }

    #[test]
    fn a_malformed_field_is_unset_and_hides_no_other() {
        let conditions = json!([
            null,
            "Ready",
            {"type": "HealthCheckSucceeded", "status": "False", "reason": "Gone", "message": 1},
            {"type": "OwnerRemediated", "status": "False"},
            {"type": "Paused", "status": true},
        ]);
        let read = machine(
            json!({"version": "v1", "providerID": "", "bootstrap": null, "infrastructureRef": 1}),
            json!({"nodeRef": "a", "v1beta2": {"conditions": {}}, "conditions": conditions}),
        );
        let expected = Machine {
            version: Some("v1".into()),
            remediation_reason: Some("Gone".into()),
            ..machine(Value::Null, Value::Null)
        };
        assert_eq!(read, expected);
    }
}
