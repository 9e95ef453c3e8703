//! One cluster's objects, as the checks see them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{kind::GroupKind, node_class::NodeClassSpec},
    capi::{
        NotReady, azure::cloud_provider::Secret, class::Resolution, cluster::Cluster,
        inventory::ReadFrom, review::Review, sources::Sources, terms::Trust,
    },
    model::{
        Text, keys,
        names::{ClassName, NamespacedName},
    },
    state::{
        index::Index,
        manifest::{InputError, Manifests, Setting},
        snapshot::Policy,
    },
};
use karpenter_capi_engine::Survey;

use super::{Reading, Side, cloud_provider};

pub struct ClusterState {
    pub survey: Survey,
    pub policy: Policy,
    pub now: Timestamp,
    /// The Secrets that [`Self::wanted_secrets`] names. Files may lack any of them.
    pub secrets: BTreeMap<NamespacedName, Reading<Secret>>,
    /// The metadata of cluster-autoscaler's status ConfigMap. `None` for files.
    pub autoscaler_status: Option<Reading<serde_json::Value>>,
    /// The metadata of each InstanceCatalog on a server.
    pub catalog_metadata: BTreeMap<Text, serde_json::Value>,
    /// The version of the workload cluster's API server.
    pub server_version: Option<String>,
    pub(super) is_region_assumed: bool,
    pub(super) classes: Vec<Class>,
}

pub(super) struct Class {
    /// `None` for the placeholder that is used while there is no NodeClass, so that the templates
    /// are still checked.
    pub name: Option<ClassName>,
    pub spec: NodeClassSpec,
    pub resolution: Arc<Resolution>,
}

/// A blueprint of a NodeClass, whether or not it can be resolved.
pub(super) struct Candidate<'a> {
    pub class: &'a Class,
    pub cluster: Cluster<'a>,
    pub sources: Sources<'a>,
    pub review: Option<Review>,
}

/// What a provider's kind is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ProviderRole {
    ControlPlane,
    InfrastructureCluster,
    InfrastructureTemplate,
    InfrastructureMachine,
    BootstrapTemplate,
    BootstrapConfig,
}

impl Class {
    pub fn title(&self) -> String {
        match &self.name {
            Some(name) => format!("NodeClass {name}"),
            None => "a NodeClass with no settings".into(),
        }
    }

    /// Whether any of its blueprints can be launched, in which case a problem with another
    /// blueprint stops nothing.
    pub fn can_launch(&self) -> bool {
        self.resolution.blueprints.iter().any(|blueprint| blueprint.hold.is_none())
    }
}

impl Candidate<'_> {
    pub fn title(&self) -> String {
        format!("blueprint {}", self.sources.name)
    }
}

impl ClusterState {
    pub fn new(mut survey: Survey, policy: Policy, now: Timestamp) -> Self {
        let index = &mut survey.index;
        let name = survey.cluster.clone().unwrap_or_default();
        let is_enrolled = |cluster: Cluster| {
            cluster.document.metadata.labels.value(keys::ENABLED) == Some("true")
        };
        if Cluster::find(&index.inventory, &name).is_ok_and(is_enrolled) {
            index.inventory.trust = Trust::Tenant;
        }
        let resolve = |spec: &NodeClassSpec| {
            let cluster = Cluster::find(&index.inventory, &name).ok()?;
            Some(Arc::new(Resolution::of(spec, cluster, &|name| index.catalog(name))))
        };
        let mut classes = Vec::new();
        for (name, class) in &index.classes {
            // The index has resolved each NodeClass with an operator's trust, which a tenant lacks.
            let as_tenant =
                if index.inventory.trust == Trust::Tenant { resolve(&class.spec) } else { None };
            if let Some(resolution) = as_tenant.or_else(|| index.offers.classes.get(name).cloned())
            {
                classes.push(Class {
                    name: Some(name.clone()),
                    spec: class.spec.clone(),
                    resolution,
                });
            }
        }
        if classes.is_empty() {
            let spec = NodeClassSpec::default();
            if let Some(resolution) = resolve(&spec) {
                classes.push(Class { name: None, spec, resolution });
            }
        }
        Self {
            survey,
            policy,
            now,
            secrets: BTreeMap::new(),
            autoscaler_status: None,
            catalog_metadata: BTreeMap::new(),
            server_version: None,
            is_region_assumed: false,
            classes,
        }
    }

    /// Reads the cluster from files, and also returns the loader's warnings.
    pub fn of_files(
        manifests: Manifests,
        setting: &Setting,
        policy: Policy,
        now: Timestamp,
    ) -> Result<(Self, Vec<String>), InputError> {
        let secrets = manifests
            .secrets
            .iter()
            .map(|(key, secret)| (key.clone(), Reading::Found(secret.clone())))
            .collect();
        let loaded = manifests.load(setting)?;
        let is_region_assumed = loaded.cluster.is_none() && setting.region.is_none();
        let cluster = loaded
            .cluster
            .ok_or_else(|| NotReady::new("ClusterNotFound", "the files hold no Cluster"));
        let survey =
            Survey { index: loaded.index, workload: Ok(()), cluster, unreadable: Vec::new() };
        let case = Self { secrets, is_region_assumed, ..Self::new(survey, policy, now) };
        Ok((case, loaded.warnings))
    }

    pub fn index(&self) -> &Index {
        &self.survey.index
    }

    pub(super) fn is_live(&self) -> bool {
        self.index().inventory.origin == ReadFrom::Server
    }

    pub(super) fn is_in_fleet(&self) -> bool {
        self.index().inventory.trust == Trust::Tenant
    }

    pub fn cluster(&self) -> Option<Cluster<'_>> {
        Cluster::find(&self.index().inventory, self.survey.cluster.as_ref().ok()?).ok()
    }

    /// Whether the files hold a Cluster whose workers Cluster API has yet to generate from its
    /// ClusterClass.
    pub(super) fn awaits_topology(&self) -> bool {
        let lacks_workers = |cluster: Cluster| {
            cluster.document.spec["topology"].is_object()
                && cluster.members(&GroupKind::machine_deployment()).next().is_none()
        };
        !self.is_live() && self.cluster().is_some_and(lacks_workers)
    }

    /// Why a check may have had nothing to look at.
    pub(super) fn why_not_checked(&self) -> &'static str {
        match self.cluster() {
            None if self.is_live() => "the Cluster could not be read",
            None => "the files hold no Cluster",
            Some(_) if self.awaits_topology() => {
                "only a live cluster holds what is generated from a ClusterClass"
            }
            Some(_) => "there is no usable blueprint",
        }
    }

    pub(super) fn candidates(&self) -> Vec<Candidate<'_>> {
        let Some(cluster) = self.cluster() else { return Vec::new() };
        let mut candidates = Vec::new();
        for class in self.classes.iter().filter(|class| class.spec.validate().is_ok()) {
            for sources in Sources::of_class(&class.spec, cluster) {
                let review = Review::of(&sources, &class.spec, cluster);
                candidates.push(Candidate { class, cluster, sources, review });
            }
        }
        candidates
    }

    /// The providers' kinds that this cluster uses.
    pub fn provider_kinds(&self) -> BTreeSet<(ProviderRole, GroupKind)> {
        let mut kinds = BTreeSet::new();
        let Some(cluster) = self.cluster() else { return kinds };
        if let Some(reference) = cluster.control_plane_ref() {
            kinds.insert((ProviderRole::ControlPlane, reference.kind));
        }
        if let Some(reference) = cluster.infrastructure_ref() {
            kinds.insert((ProviderRole::InfrastructureCluster, reference.kind));
        }
        for Candidate { sources, .. } in self.candidates() {
            if !sources.is_supported() {
                continue;
            }
            if let Some(template) = sources.infrastructure {
                kinds.insert((ProviderRole::InfrastructureMachine, template.kind.of_clone()));
                kinds.insert((ProviderRole::InfrastructureTemplate, template.kind));
            }
            if let Some(template) = sources.bootstrap {
                kinds.insert((ProviderRole::BootstrapConfig, template.kind.of_clone()));
                kinds.insert((ProviderRole::BootstrapTemplate, template.kind));
            }
        }
        kinds
    }

    /// The Secrets that may hold a cloud provider's configuration. No other is read.
    pub fn wanted_secrets(&self) -> BTreeSet<(Side, NamespacedName)> {
        cloud_provider::secrets(self)
    }

    pub(super) fn in_cluster_namespace(&self, name: &str) -> NamespacedName {
        NamespacedName::new(&self.index().inventory.namespace, name)
    }
}

#[cfg(test)]
impl ClusterState {
    /// The example's Cluster and pool, and then `more`, as if a server had given them.
    pub(super) fn example(more: &str, now: &str) -> Self {
        let files = [
            include_str!("../../examples/cluster.yaml"),
            include_str!("../../examples/nodepool.yaml"),
            more,
        ];
        let mut manifests = Manifests::default();
        let selection = karpenter_capi_core::state::manifest::Selection::Named;
        manifests.read("example", files.join("\n---\n").as_bytes(), selection).unwrap();
        let now = now.parse().unwrap();
        let (mut case, _) =
            Self::of_files(manifests, &Setting::default(), Policy::default(), now).unwrap();
        case.survey.index.inventory.origin = ReadFrom::Server;
        case
    }
}
