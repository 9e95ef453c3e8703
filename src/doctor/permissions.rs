//! What `config/rbac.yaml` grants, narrowed to what this cluster needs, and which of it is denied.

use std::collections::{BTreeMap, BTreeSet};

use karpenter_capi_core::{
    api::{
        kind::{CAPI_GROUP, Kind},
        meta::Meta,
    },
    model::{Text, keys, names::NamespacedName},
    state::{manifest::read_documents, snapshot::Policy},
};
use karpenter_capi_engine::protocol::ApiError;
use serde::Deserialize;

use super::{
    Reading, Side,
    case::{ClusterState, ProviderRole},
    crds::Definition,
    finding::Finding,
};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Role {
    metadata: Meta,
    rules: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Rule {
    api_groups: Vec<Text>,
    resources: Vec<Text>,
    verbs: Vec<Text>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResourceAttributes {
    pub side: Side,
    pub group: Text,
    /// The resource, with any subresource after a slash.
    pub resource: Text,
    /// Empty for all namespaces.
    pub namespace: Text,
    /// Empty for all names.
    pub name: Text,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Permission {
    pub target: ResourceAttributes,
    pub verb: Text,
}

/// What decides which of the shipped permissions are needed, and where.
pub struct Usage<'a> {
    pub policy: &'a Policy,
    pub case: Option<&'a ClusterState>,
    pub definitions: &'a [Definition],
    /// `None` without leader election.
    pub election: Option<&'a NamespacedName>,
    /// `None` if the Cluster is unknown.
    pub cluster_lease: Option<&'a NamespacedName>,
}

/// What one server says that one user may do.
pub struct AccessReview {
    pub side: Side,
    pub user: String,
    pub asked: usize,
    pub denied: Result<Vec<Permission>, ApiError>,
    /// Whether the Cluster's namespace was unknown, so that nothing in it was asked about.
    pub is_partial: bool,
}

impl Role {
    fn permissions(&self) -> Vec<Permission> {
        let is_management = self.metadata.name.ends_with("-management");
        let side = if is_management { Side::Management } else { Side::Workload };
        let mut permissions = Vec::new();
        for rule in &self.rules {
            for group in &rule.api_groups {
                for resource in &rule.resources {
                    let target = ResourceAttributes {
                        side,
                        group: group.clone(),
                        resource: resource.clone(),
                        namespace: self.metadata.namespace.clone(),
                        name: Text::default(),
                    };
                    for verb in &rule.verbs {
                        permissions.push(Permission { target: target.clone(), verb: verb.clone() });
                    }
                }
            }
        }
        permissions
    }
}

fn shipped() -> Vec<Permission> {
    let mut all = Vec::new();
    let rbac = include_bytes!("../../config/rbac.yaml");
    // A test checks that the file can be read.
    _ = read_documents("rbac.yaml", rbac, &mut |_, document| {
        all.extend(Role::deserialize(document).unwrap_or_default().permissions());
        Ok(())
    });
    all
}

impl ProviderRole {
    /// The resource that `config/rbac.yaml` has for this part. Any other provider's kind needs the
    /// same verbs.
    fn shipped_resource(self) -> &'static str {
        match self {
            Self::ControlPlane => "kubeadmcontrolplanes",
            Self::InfrastructureCluster => "azureclusters",
            Self::InfrastructureTemplate => "azuremachinetemplates",
            Self::InfrastructureMachine => "azuremachines",
            Self::BootstrapTemplate => "kubeadmconfigtemplates",
            Self::BootstrapConfig => "kubeadmconfigs",
        }
    }
}

impl ResourceAttributes {
    fn belongs_to_provider(&self) -> bool {
        self.group.ends_with(CAPI_GROUP) && self.group != CAPI_GROUP && self.group != keys::GROUP
    }

    /// What is lost without this permission, if the controller still works without it.
    fn optional_purpose(&self) -> Option<&'static str> {
        match (self.side, self.resource.as_str()) {
            (Side::Workload, "pods/status") => {
                Some("steering pods, which --pod-steering=false turns off")
            }
            (Side::Management, "events") => Some("reading the cloud's errors"),
            _ => None,
        }
    }

    fn describe(&self) -> String {
        let (resource, subresource) = self.resource.split_once('/').unwrap_or((&self.resource, ""));
        let parts = [
            (".", self.group.as_str()),
            ("/", subresource),
            (" ", &self.name),
            (" in namespace ", &self.namespace),
        ];
        let mut description = resource.to_string();
        for (separator, part) in parts {
            if !part.is_empty() {
                description.push_str(separator);
                description.push_str(part);
            }
        }
        description
    }
}

impl Usage<'_> {
    fn uses(&self, Permission { target, verb }: &Permission) -> bool {
        let is_target = |kind: &&Kind| {
            kind.group() == target.group && target.resource.split('/').next() == Some(kind.plural())
        };
        match Kind::ALL.iter().find(is_target) {
            Some(Kind::NodeOverlay) => self.policy.gates.node_overlay,
            Some(Kind::CapacityBuffer) => self.policy.gates.capacity_buffer,
            Some(Kind::Service) => !self.policy.default_spreads.is_empty(),
            Some(kind)
                if (Kind::POD_CONTROLLERS.contains(kind) || *kind == Kind::PodTemplate)
                    && verb == "get" =>
            {
                self.case.is_some_and(|case| !case.index().buffers.is_empty())
            }
            _ => true,
        }
    }

    /// The Secrets that the controller asks for by name.
    fn secrets(&self) -> Vec<Text> {
        let Some(case) = self.case else { return Vec::new() };
        let mut secrets: Vec<_> = case.index().inventory.secrets.keys().cloned().collect();
        if case.is_in_fleet()
            && let Some(cluster) = case.cluster()
        {
            secrets.push(format!("{}-kubeconfig", cluster.name()).into());
        }
        secrets
    }

    /// What a shipped permission applies to in this cluster.
    fn targets(
        &self,
        Permission { target, verb }: &Permission,
        kinds: &[(ProviderRole, &Text, &Text)],
    ) -> Vec<ResourceAttributes> {
        if target.namespace.is_empty() {
            return vec![target.clone()];
        }
        let lease = match target.side {
            Side::Workload if self.case.is_some_and(ClusterState::is_in_fleet) => None,
            Side::Workload => self.election,
            Side::Management => self.cluster_lease,
        };
        let Some(lease) = lease else { return Vec::new() };
        let target = ResourceAttributes { namespace: lease.namespace().into(), ..target.clone() };
        match target.resource.as_str() {
            "leases" if verb != "create" => {
                vec![ResourceAttributes { name: lease.name().into(), ..target }]
            }
            "secrets" => self
                .secrets()
                .into_iter()
                .map(|name| ResourceAttributes { name, ..target.clone() })
                .collect(),
            resource if target.belongs_to_provider() => kinds
                .iter()
                .filter(|(part, ..)| part.shipped_resource() == resource)
                .map(|&(_, group, plural)| ResourceAttributes {
                    group: group.clone(),
                    resource: plural.clone(),
                    ..target.clone()
                })
                .collect(),
            _ => vec![target],
        }
    }

    pub fn needed(&self) -> BTreeSet<Permission> {
        let used = self.case.map(ClusterState::provider_kinds).unwrap_or_default();
        let mut kinds = Vec::new();
        for (part, kind) in &used {
            let definition = self.definitions.iter().find(|definition| definition.kind == *kind);
            if let Some(Definition { found: Reading::Found(served), .. }) = definition {
                kinds.push((*part, &kind.group, &served.plural));
            }
        }
        let mut needed = BTreeSet::new();
        for permission in shipped().iter().filter(|permission| self.uses(permission)) {
            for target in self.targets(permission, &kinds) {
                needed.insert(Permission { target, verb: permission.verb.clone() });
            }
        }
        needed
    }
}

pub fn check(
    AccessReview { side, user, asked, denied, is_partial }: &AccessReview,
) -> Vec<Finding> {
    let denied = match denied {
        Ok(denied) => denied,
        Err(ApiError { code, message, .. }) => {
            let fix = match code {
                Some(403) => {
                    "use credentials that may impersonate that user, or the user's own without --as"
                }
                _ => "check the server's health and the network path to it",
            };
            return vec![Finding::failed(
                format!("cannot ask the {side} cluster what {user} may do: {message}"),
                fix,
            )];
        }
    };
    let mut verbs = BTreeMap::<_, Vec<_>>::new();
    for permission in denied {
        verbs.entry(&permission.target).or_default().push(permission.verb.as_str());
    }
    let fix = format!(
        "apply config/rbac.yaml to the {side} cluster, with this user, namespace and provider in \
         its roles"
    );
    let missing = verbs.into_iter().map(|(target, verbs)| {
        let problem = format!("{user} cannot {} {}", verbs.join(", "), target.describe());
        match target.optional_purpose() {
            Some(purpose) => Finding::warning(format!("{problem}, which is for {purpose}"), &fix),
            None => Finding::failed(problem, &fix),
        }
    });
    let mut findings: Vec<_> = missing.collect();
    if *is_partial {
        findings.push(Finding::not_checked(
            "permissions in the Cluster's namespace, which is unknown; pass --cluster",
        ));
    } else if findings.is_empty() {
        findings.push(Finding::passed(format!(
            "{user} has all {asked} permissions that are needed in the {side} cluster"
        )));
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::crds::Served;
    use karpenter_capi_core::api::kind::GroupKind;

    #[test]
    fn the_shipped_roles_are_narrowed_to_this_cluster() {
        let class = "{apiVersion: karpenter.cluster.x-k8s.io/v1alpha1, kind: ClusterAPINodeClass,
            metadata: {name: default}, spec: {
            infrastructureTemplateRef: {kind: AcmeMachineTemplate, name: a},
            bootstrapTemplateRef: {kind: KubeadmConfigTemplate, name: a}}}";
        let case = ClusterState::example(class, "2026-09-01T00:00:00Z");
        let define = |(_, kind): (_, GroupKind)| {
            let plural = format!("{}s", kind.kind.to_lowercase()).into();
            Definition {
                kind,
                found: Reading::Found(Served {
                    crd: Default::default(),
                    version: "v1".into(),
                    plural,
                }),
            }
        };
        let usage = Usage {
            policy: &case.policy,
            case: Some(&case),
            definitions: &case.provider_kinds().into_iter().map(define).collect::<Vec<_>>(),
            election: Some(&NamespacedName::new("scaling", "leader")),
            cluster_lease: Some(&NamespacedName::new("prod", "demo-karpenter-capi")),
        };
        let needed: Vec<_> = usage
            .needed()
            .iter()
            .map(|it| format!("{} {} {}", it.target.side, it.verb, it.target.describe()))
            .collect();
        for expected in [
            "workload create pods/eviction",
            "workload patch nodeclaims.karpenter.sh/status",
            "workload update leases.coordination.k8s.io leader in namespace scaling",
            "management get customresourcedefinitions.apiextensions.k8s.io",
            "management delete machines.cluster.x-k8s.io in namespace prod",
            "management create acmemachines.infrastructure.cluster.x-k8s.io in namespace prod",
            "management create kubeadmconfigs.bootstrap.cluster.x-k8s.io in namespace prod",
        ] {
            assert!(needed.iter().any(|it| it == expected), "{expected} is not in {needed:#?}");
        }
        for unused in
            ["azuremachine", "aws", "controlplanes", "services", "get deployments", "secrets"]
        {
            assert_eq!(needed.iter().find(|it| it.contains(unused)), None);
        }
        let parts = case
            .provider_kinds()
            .into_iter()
            .map(|(part, _)| part)
            .chain([ProviderRole::ControlPlane]);
        assert!(
            parts.into_iter().all(|part| shipped()
                .iter()
                .any(|it| it.target.resource == part.shipped_resource()))
        );
    }
}
