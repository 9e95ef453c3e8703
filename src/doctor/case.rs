//! One cluster's objects, as the checks see them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{kind::GroupKind, node_class::NodeClassSpec},
    capi::{
        NotReady,
        azure::cloud_provider::Secret,
        class::Resolution,
        cluster::Cluster,
        inventory::{Origin, Reference},
        review::Review,
        sources::Sources,
        terms::Trust,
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

pub struct Case {
    pub survey: Survey,
    pub policy: Policy,
    pub now: Timestamp,
    /// Those of [`Self::wanted_secrets`]. Files may lack any.
    pub secrets: BTreeMap<NamespacedName, Reading<Secret>>,
    /// The metadata of cluster-autoscaler's status ConfigMap. `None` for files.
    pub autoscaler_status: Option<Reading<serde_json::Value>>,
    /// The metadata of each InstanceCatalog on a server.
    pub catalog_metadata: BTreeMap<Text, serde_json::Value>,
    /// Of the workload API server.
    pub server_version: Option<String>,
    pub(super) is_region_assumed: bool,
    pub(super) classes: Vec<Class>,
}

pub(super) struct Class {
    /// `None` for the one that stands in where there is none yet, so that the templates are checked all the same.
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
pub enum Part {
    ControlPlane,
    InfrastructureCluster,
    InfrastructureTemplate,
    InfrastructureMachine,
    BootstrapTemplate,
    BootstrapConfig,
}

impl Class {
    pub fn title(&self) -> String {
        self.name
            .as_ref()
            .map_or("a NodeClass with no settings".into(), |name| format!("NodeClass {name}"))
    }

    /// Whether any of its blueprints can be launched, so that another's trouble stops nothing.
    pub fn can_launch(&self) -> bool {
        self.resolution.blueprints.iter().any(|blueprint| blueprint.hold.is_none())
    }
}

impl Candidate<'_> {
    pub fn title(&self) -> String {
        format!("blueprint {}", self.sources.name)
    }
}

impl Case {
    pub fn new(mut survey: Survey, policy: Policy, now: Timestamp) -> Self {
        let (index, name) = (&mut survey.index, survey.cluster.clone().unwrap_or_default());
        let is_enrolled =
            |it: Cluster| it.document.metadata.labels.value(keys::ENABLED) == Some("true");
        if Cluster::find(&index.inventory, &name).is_ok_and(is_enrolled) {
            index.inventory.trust = Trust::Tenant;
        }
        let resolve = |spec: &NodeClassSpec| {
            let cluster = Cluster::find(&index.inventory, &name).ok()?;
            Some(Arc::new(Resolution::of(spec, cluster, &|name| index.catalog(name))))
        };
        let named = index.classes.iter().filter_map(|(name, class)| {
            // They were resolved on an operator's terms.
            let of_tenant =
                (index.inventory.trust == Trust::Tenant).then(|| resolve(&class.spec)).flatten();
            let resolution = of_tenant.or_else(|| index.offers.classes.get(name).cloned())?;
            Some(Class { name: Some(name.clone()), spec: class.spec.clone(), resolution })
        });
        let mut classes: Vec<_> = named.collect();
        if classes.is_empty() {
            let spec = NodeClassSpec::default();
            classes.extend(resolve(&spec).map(|resolution| Class { name: None, spec, resolution }));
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

    /// Also returns the loader's warnings.
    pub fn of_files(
        manifests: Manifests,
        setting: &Setting,
        policy: Policy,
        now: Timestamp,
    ) -> Result<(Self, Vec<String>), InputError> {
        let secrets = manifests
            .secrets
            .iter()
            .map(|(key, it)| (key.clone(), Reading::Found(it.clone())))
            .collect();
        let loaded = manifests.load(setting)?;
        let is_region_assumed = loaded.cluster.is_none() && setting.region.is_none();
        let cluster = loaded
            .cluster
            .ok_or_else(|| NotReady::new("ClusterNotFound", "the files hold no Cluster"));
        let survey =
            Survey { index: loaded.index, workload: Ok(()), cluster, unreadable: Vec::new() };
        Ok((Self { secrets, is_region_assumed, ..Self::new(survey, policy, now) }, loaded.warnings))
    }

    pub fn index(&self) -> &Index {
        &self.survey.index
    }

    pub(super) fn is_live(&self) -> bool {
        self.index().inventory.origin == Origin::Server
    }

    pub(super) fn is_in_fleet(&self) -> bool {
        self.index().inventory.trust == Trust::Tenant
    }

    pub fn cluster(&self) -> Option<Cluster<'_>> {
        Cluster::find(&self.index().inventory, self.survey.cluster.as_ref().ok()?).ok()
    }

    /// Whether the files hold a Cluster whose workers Cluster API has yet to generate from its ClusterClass.
    pub(super) fn awaits_topology(&self) -> bool {
        let is_bare = |cluster: Cluster| {
            cluster.document.spec["topology"].is_object()
                && cluster.members(&GroupKind::machine_deployment()).next().is_none()
        };
        !self.is_live() && self.cluster().is_some_and(is_bare)
    }

    /// Why a check may have had nothing to look at.
    pub(super) fn lack(&self) -> &'static str {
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
        let valid = self.classes.iter().filter(|class| class.spec.validate().is_ok());
        let all = valid.flat_map(|class| {
            Sources::of_class(&class.spec, cluster).into_iter().map(move |it| (class, it))
        });
        all.map(|(class, sources)| Candidate {
            class,
            cluster,
            review: Review::of(&sources, &class.spec, cluster),
            sources,
        })
        .collect()
    }

    /// The providers' kinds that this cluster uses.
    pub fn provider_kinds(&self) -> BTreeSet<(Part, GroupKind)> {
        let Some(cluster) = self.cluster() else { return BTreeSet::new() };
        let kind = |reference: Option<Reference>| reference.map(|it| it.kind);
        let mut all = vec![
            (Part::ControlPlane, kind(cluster.control_plane_ref())),
            (Part::InfrastructureCluster, kind(cluster.infrastructure_ref())),
        ];
        for sources in
            self.candidates().into_iter().map(|it| it.sources).filter(Sources::is_supported)
        {
            let (machine, config) = (kind(sources.infrastructure), kind(sources.bootstrap));
            all.push((Part::InfrastructureMachine, machine.as_ref().map(GroupKind::of_clone)));
            all.push((Part::BootstrapConfig, config.as_ref().map(GroupKind::of_clone)));
            all.extend([
                (Part::InfrastructureTemplate, machine),
                (Part::BootstrapTemplate, config),
            ]);
        }
        all.into_iter().filter_map(|(part, kind)| Some((part, kind?))).collect()
    }

    /// The Secrets that may hold a cloud provider's configuration. No other is read.
    pub fn wanted_secrets(&self) -> BTreeSet<(Side, NamespacedName)> {
        cloud_provider::secrets(self)
    }

    pub(super) fn beside_cluster(&self, name: &str) -> NamespacedName {
        NamespacedName::new(&self.index().inventory.namespace, name)
    }
}

#[cfg(test)]
impl Case {
    /// The example's Cluster and pool, and then `more`, as if a server had given them.
    pub(super) fn example(more: &str, now: &str) -> Self {
        let files = [
            include_str!("../../examples/cluster.yaml"),
            include_str!("../../examples/nodepool.yaml"),
            more,
        ];
        let mut manifests = Manifests::default();
        manifests
            .read(
                "example",
                files.join("\n---\n").as_bytes(),
                karpenter_capi_core::state::manifest::Selection::Named,
            )
            .unwrap();
        let mut case =
            Self::of_files(manifests, &Setting::default(), Policy::default(), now.parse().unwrap())
                .unwrap()
                .0;
        case.survey.index.inventory.origin = Origin::Server;
        case
    }
}
