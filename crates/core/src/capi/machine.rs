//! What we keep of our Machines and their infrastructure machines.

use super::{
    cluster::condition,
    failure::Report,
    inventory::{Document, Reference, text},
};
use crate::{
    api::{kind::GroupKind, meta::Meta},
    model::{
        Text, keys,
        names::{NodeName, ProviderId},
    },
};

/// Cluster API adds this once it is watching a Machine.
pub const FINALIZER: &str = "machine.cluster.x-k8s.io";
/// With these, Cluster API skips the steps that we have already taken.
pub const SKIP_DRAIN: [&str; 2] = [
    "machine.cluster.x-k8s.io/exclude-node-draining",
    "machine.cluster.x-k8s.io/exclude-wait-for-node-volume-detach",
];

#[derive(Clone, Debug, PartialEq)]
pub struct Machine {
    pub metadata: Meta,
    pub infrastructure_kind: Option<GroupKind>,
    pub provider_id: Option<ProviderId>,
    pub node: Option<NodeName>,
    pub has_bootstrap_data: bool,
    pub says_paused: bool,
    pub version: Option<Text>,
    /// Why a MachineHealthCheck wants it replaced.
    pub health_verdict: Option<Text>,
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

impl From<Document> for Machine {
    fn from(Document { metadata, spec, status, .. }: Document) -> Self {
        let paused = [&status["conditions"], &status["v1beta2"]["conditions"]]
            .map(|all| condition(all, "Paused"));
        let [health, remedy] = ["HealthCheckSucceeded", "OwnerRemediated"]
            .map(|it| condition(&status["conditions"], it));
        // The first alone only says that the check failed: the check's own brake may be holding the second back.
        let is_condemned = health["status"] == "False"
            && remedy["status"] == "False"
            && !metadata.annotations.contains("cluster.x-k8s.io/skip-remediation");
        let verdict = text(&health["message"])
            .or_else(|| text(&health["reason"]))
            .unwrap_or("no reason given");
        Self {
            metadata,
            version: text(&spec["version"]).map(Into::into),
            health_verdict: is_condemned.then(|| verdict.into()),
            infrastructure_kind: Reference::read(&spec["infrastructureRef"])
                .map(|reference| reference.kind),
            provider_id: text(&spec["providerID"]).map(Into::into),
            node: text(&status["nodeRef"]["name"]).map(Into::into),
            has_bootstrap_data: text(&spec["bootstrap"]["dataSecretName"]).is_some(),
            says_paused: paused.iter().any(|condition| condition["status"] == "True"),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct InfrastructureMachine {
    pub metadata: Meta,
    pub api_version: Text,
    pub kind: GroupKind,
    pub report: Report,
}

impl From<Document> for InfrastructureMachine {
    fn from(document: Document) -> Self {
        let (kind, report) = (document.group_kind(), Report::read(&document.status));
        Self { kind, report, api_version: document.api_version, metadata: document.metadata }
    }
}
