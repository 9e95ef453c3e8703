//! Reading manifests and `kubectl get` dumps into an index, as an API server and its controllers would have them.

mod admission;
mod decode;
mod expand;
mod fields;

use std::{collections::BTreeMap, sync::Arc};

pub use decode::{MAX_FILE_BYTES, as_text, read_documents};
use serde_json::Value;

use self::{admission::Admission, expand::Controller};
use super::{
    fact::{Fact, Row, typed},
    index::Index,
};
use crate::{
    api::{
        kind::{CAPI_GROUP, GroupKind, Kind, Source},
        node_class::NodeClassSpec,
        pod::Pod,
    },
    capi::{
        azure::cloud_provider::Secret,
        class::Resolution,
        cluster::Cluster,
        inventory::{Document, Origin, Presence, text},
    },
    catalog::{azure, listing},
    model::{FieldError, Text, brief_list, keys, names::NamespacedName},
};

/// A fault in the input, with the file, document and field that it is in.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InputError(pub String);

/// Whether the user named a file, or only the folder that it is in, which may hold other things too.
#[derive(Clone, Copy, PartialEq)]
pub enum Selection {
    Named,
    InFolder,
}

#[derive(Default)]
pub struct Manifests {
    pub first_pool: Option<Text>,
    pub secrets: BTreeMap<NamespacedName, Secret>,
    warnings: Vec<String>,
    index: Index,
    admission: Admission,
    pods: BTreeMap<NamespacedName, Pod>,
    controllers: BTreeMap<(Text, NamespacedName), Controller>,
    documents: Vec<Document>,
    seen: BTreeMap<(GroupKind, NamespacedName), Arc<str>>,
}

/// How to read the files as one cluster.
#[derive(Clone, Default)]
pub struct Setting {
    pub cluster: Option<NamespacedName>,
    pub region: Option<Text>,
}

pub struct Loaded {
    pub index: Index,
    pub cluster: Option<Text>,
    pub warnings: Vec<String>,
}

impl Manifests {
    /// Files that are read next replace a live cluster's objects of the same name.
    pub fn over(mut index: Index) -> Self {
        let documents = std::mem::take(&mut index.inventory.documents)
            .into_values()
            .flat_map(BTreeMap::into_values)
            .map(Arc::unwrap_or_clone)
            .collect();
        Self { index, documents, ..Self::default() }
    }

    pub fn read(
        &mut self,
        file: &str,
        bytes: &[u8],
        selection: Selection,
    ) -> Result<(), InputError> {
        let mut is_empty = true;
        let mut visit = |position: &str, object: Value| {
            is_empty = false;
            let name = text(&object["metadata"]["name"])
                .or_else(|| text(&object["metadata"]["generateName"]));
            let title = text(&object["kind"])
                .map(|kind| format!(" ({kind} {})", name.unwrap_or("without a name")));
            if title.is_none()
                && text(&object["apiVersion"]).is_none()
                && selection == Selection::InFolder
            {
                self.warnings
                    .push(format!("{file}: {position}: skipped, as it is no Kubernetes object"));
                return Ok(());
            }
            let place = format!("{file}: {position}{}", title.unwrap_or_default()).into();
            self.add(&place, object).map_err(|error| InputError(format!("{place}: {error}")))
        };
        read_documents(file, bytes, &mut visit)?;
        self.warnings.extend(is_empty.then(|| format!("{file}: it holds no objects")));
        Ok(())
    }

    fn add(&mut self, place: &Arc<str>, mut object: Value) -> Result<(), FieldError> {
        let required = |field| {
            text(&object[field]).ok_or_else(|| {
                FieldError::new(field, "is missing; every object needs an apiVersion and a kind")
            })
        };
        let (api_version, kind) = (Text::from(required("apiVersion")?), required("kind")?);
        let group_kind = GroupKind::from_api_version(&api_version, kind);
        let known = Kind::find(&group_kind);
        let is_ours = ["karpenter.sh", keys::GROUP].contains(&group_kind.group.as_str());
        match known {
            Some(kind) if is_ours && kind.api_version() != api_version => {
                return Err(FieldError::new(
                    "apiVersion",
                    format!("{api_version} is not supported; use {}", kind.api_version()),
                ));
            }
            None if is_ours => {
                return Err(FieldError::new(
                    "kind",
                    format!("{api_version} has no such kind; check its spelling"),
                ));
            }
            _ => {}
        }
        let role = match (group_kind.group.as_str(), group_kind.kind.as_str()) {
            ("apps", "Deployment" | "ReplicaSet" | "StatefulSet" | "DaemonSet")
            | ("batch", "Job" | "CronJob")
            | ("", "ReplicationController") => Role::Controller,
            ("", "Pod") => Role::Pod,
            ("", "Secret") => Role::Secret,
            ("", "LimitRange")
            | ("node.k8s.io", "RuntimeClass")
            | ("scheduling.k8s.io", "PriorityClass") => Role::Admission,
            (group, _) if group.ends_with(CAPI_GROUP) && !is_ours => Role::Template,
            (group, _)
                if group.starts_with("infrastructure.") || group.starts_with("bootstrap.") =>
            {
                Role::Template
            }
            _ => match known {
                Some(kind) => Role::Row(kind),
                None => {
                    self.warnings.extend(
                        fields::near_miss(&group_kind)
                            .map(|meant| format!("{place}: skipped; did you mean {meant}?")),
                    );
                    return Ok(());
                }
            },
        };
        for unknown in fields::unknown(&group_kind, &object) {
            if is_ours {
                return Err(unknown);
            }
            self.warnings.push(format!("{place}: {unknown}"));
        }
        decode::drop_nulls(&mut object);
        let key = complete_metadata(&mut object, known.is_none_or(Kind::is_namespaced))?;
        if let Some(earlier) = self.seen.insert((group_kind.clone(), key.clone()), place.clone()) {
            self.warnings
                .push(format!("{place}: replaces the object of the same name in {earlier}"));
        }

        match role {
            Role::Controller => {
                let controller = Controller::read(place.clone(), &group_kind.kind, &object)?;
                if let Some(kind) = known.filter(|kind| {
                    matches!(kind, Kind::Deployment | Kind::ReplicaSet | Kind::StatefulSet)
                }) {
                    self.index.put(
                        key.clone(),
                        Fact::read_strictly(&Source::PodModel(kind), &object)?.row,
                    );
                }
                self.controllers.insert((group_kind.kind, key), controller);
            }
            Role::Pod => drop(self.pods.insert(key, typed(&object)?)),
            Role::Secret => drop(self.secrets.insert(key, Secret::of(object))),
            Role::Admission => self.admission.add(&group_kind.kind, &object)?,
            Role::Template => self.documents.push(typed(&object)?),
            Role::Row(kind) => {
                let Fact { key, row, .. } = Fact::read_strictly(&Source::Workload(kind), &object)?;
                validate(&row)?;
                if kind == Kind::NodePool {
                    self.first_pool.get_or_insert(key.name().into());
                }
                self.index.put(key, row);
            }
        }
        Ok(())
    }

    /// Makes the workloads' pods and resolves the NodeClasses.
    pub fn load(mut self, setting: &Setting) -> Result<Loaded, InputError> {
        let cluster = self.choose_cluster(setting.cluster.as_ref())?;
        expand::expand(&mut self)?;
        let Self { mut index, mut warnings, .. } = self;
        let found = cluster.as_ref().and_then(|name| Cluster::find(&index.inventory, name).ok());
        let own_region =
            found.and_then(|it| it.infrastructure().ok()).and_then(|it| text(&it.spec["location"]));
        let node_region =
            index.nodes.values().find_map(|node| node.metadata.labels.value(keys::REGION));
        let guessed = own_region
            .or(node_region)
            .map(azure::region_name)
            .filter(|it| azure::regions().any(|known| known == it));
        let chosen = setting.region.clone().or(guessed);
        let region = chosen.as_deref().unwrap_or("eastus");
        let hint = if chosen.is_none() { "; choose another with --region" } else { "" };
        let built_in = format!("it is planned on the built-in Azure catalog for {region}{hint}");

        let catalogs = |name: &str| index.catalog(name);
        let mut classes = BTreeMap::new();
        for (name, class) in &index.classes {
            let resolution = match found {
                Some(cluster) => Resolution::of(&class.spec, cluster, &catalogs),
                None => Resolution::without_templates(&class.spec, region, &catalogs),
            };
            let resolution = resolution.corrected_by(&class.status.learned);
            for blueprint in &resolution.status.blueprints {
                warnings.extend(blueprint.warnings.iter().map(|it| {
                    format!("{} {name}: {}: {it}", keys::NODE_CLASS_KIND, blueprint.name)
                }));
            }
            if found.is_none() && class.spec.catalog_ref.is_none() {
                warnings.push(format!(
                    "{} {name}: the files hold no Cluster, so {built_in}",
                    keys::NODE_CLASS_KIND
                ));
            }
            classes.insert(name.clone(), Arc::new(resolution));
        }
        let mut substitute = None;
        for (name, pool) in &index.pools {
            let class = &pool.spec.template.spec.node_class_ref;
            if !class.is_ours() || !classes.contains_key(&class.name) {
                let state =
                    if class.is_ours() { "is not in the files" } else { "is another provider's" };
                warnings.push(format!(
                    "NodePool {name}: {} {} {state}, so {built_in}",
                    class.kind, class.name
                ));
                substitute.get_or_insert_with(|| {
                    Resolution::without_templates(&NodeClassSpec::default(), region, &catalogs)
                });
            }
            let keys =
                pool.spec.template.spec.requirements.iter().map(|requirement| &requirement.key);
            let foreign: Vec<_> = keys.filter(|key| keys::is_another_clouds(key)).collect();
            if !foreign.is_empty() {
                warnings.push(format!(
                    "NodePool {name}: no Azure size has {}, so any size is taken to match",
                    brief_list(foreign)
                ));
            }
        }
        index.offers.classes = classes;
        index.offers.substitute = substitute.map(Arc::new);
        index.settle_overlays();
        let unresolved = index
            .buffers
            .iter()
            .filter_map(|(key, buffer)| Some((key, index.resolve_buffer(buffer).err()?)));
        warnings
            .extend(unresolved.map(|(key, why)| format!("CapacityBuffer {key} is ignored: {why}")));
        for (dropped, winner) in &index.offers.overlays.conflicts {
            warnings.push(format!(
                "NodeOverlay {dropped} is ignored: it conflicts with {winner}, which has the same weight"
            ));
        }
        Ok(Loaded { index, cluster, warnings })
    }

    fn choose_cluster(
        &mut self,
        wanted: Option<&NamespacedName>,
    ) -> Result<Option<Text>, InputError> {
        let clusters =
            self.documents.iter().filter(|document| document.group_kind() == GroupKind::cluster());
        let mut names: Vec<_> =
            clusters.map(|cluster| cluster.metadata.namespaced_name()).collect();
        names.sort();
        names.dedup();
        let inventory = &mut self.index.inventory;
        inventory.origin = Origin::Files;
        let name = match (wanted, names.as_slice()) {
            (Some(wanted), _) if names.contains(wanted) => wanted,
            (Some(wanted), _) => {
                return Err(InputError(format!("the files hold no Cluster {wanted}")));
            }
            (None, []) => return Ok(None),
            (None, [only]) => only,
            (None, _) => {
                return Err(InputError(format!(
                    "the files hold Clusters {}; pick one with --cluster",
                    brief_list(&names)
                )));
            }
        };
        inventory.namespace = name.namespace().into();
        let (own, strays): (Vec<_>, Vec<_>) =
            self.documents.drain(..).partition(|it| it.metadata.namespace == name.namespace());
        own.into_iter().for_each(|document| inventory.insert(document.into()));
        // A change that lacks its namespace would otherwise look like no change at all.
        for stray in strays.iter().filter(|stray| stray.metadata.uid.is_empty()) {
            if inventory
                .all(&stray.group_kind())
                .any(|it| it.metadata.name == stray.metadata.name && !it.metadata.uid.is_empty())
            {
                self.warnings.push(format!(
                    "{} is ignored: set its metadata.namespace to the Cluster's, {}",
                    stray.title(),
                    name.namespace()
                ));
            }
        }
        let secrets = self.secrets.keys().filter(|secret| secret.namespace() == name.namespace());
        inventory.secrets.extend(secrets.map(|secret| (secret.name().into(), Presence::Present)));
        Ok(Some(name.name().into()))
    }
}

enum Role {
    Controller,
    Pod,
    Secret,
    Admission,
    Template,
    Row(Kind),
}

fn complete_metadata(
    object: &mut Value,
    is_namespaced: bool,
) -> Result<NamespacedName, FieldError> {
    let metadata = &object["metadata"];
    let name = text(&metadata["name"])
        .or_else(|| Some(text(&metadata["generateName"])?.trim_end_matches('-')));
    let name = name.ok_or_else(|| {
        FieldError::new("metadata.name", "is missing or not text; give the object a name")
    })?;
    let namespace =
        if is_namespaced { text(&metadata["namespace"]).unwrap_or("default") } else { "" };
    let key = NamespacedName::new(namespace, name);
    object["metadata"]["name"] = key.name().into();
    object["metadata"]["namespace"] = key.namespace().into();
    Ok(key)
}

/// What the CRDs' schemas and the controller would refuse.
fn validate(row: &Row) -> Result<(), FieldError> {
    match row {
        Row::Pool(pool) => pool.spec.validate().and(pool.spec.budgets().map(drop)),
        Row::Class(class) => class.spec.validate(),
        Row::Catalog(catalog) => listing::check(&catalog.spec),
        Row::Overlay(overlay) => overlay.spec.validate(),
        _ => Ok(()),
    }
}
