//! Reading manifests and `kubectl get` dumps into an index, as an API server and its controllers
//! would have them.

mod admission;
mod changes;
mod decode;
mod expand;
mod fields;
mod load;
mod other_kinds;
mod volume_claims;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use admission::Admission;
pub use changes::Deletion;
pub use decode::{MAX_FILE_BYTES, decode_text, read_documents};
pub use load::{DEFAULT_REGION, Loaded, Setting};
use serde_json::Value;

use self::{
    expand::{WorkloadKey, WorkloadManifest},
    other_kinds::Skipped,
};
use super::{
    fact::{Fact, Row, typed},
    index::Index,
};
use crate::{
    api::{
        kind::{CAPI_GROUP, GroupKind, Kind, Source},
        pod::Pod,
    },
    capi::{
        azure::cloud_provider::Secret,
        inventory::{Document, text},
    },
    catalog::listing,
    model::{FieldError, Text, keys, names::NamespacedName},
};

/// A fault in the input, with the file, document and field that it is in.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InputError(pub String);

/// Whether the user named a file, or only the folder that it is in, which may hold other things
/// too.
#[derive(Clone, Copy, PartialEq)]
pub enum Selection {
    Named,
    InFolder,
}

#[derive(Default)]
pub struct Manifests {
    pub first_pool: Option<Text>,
    pub secrets: BTreeMap<NamespacedName, Secret>,
    /// The namespace of the objects that name none. Unset, it is `default`.
    pub namespace: Option<Text>,
    /// The objects that are taken to be deleted.
    pub deletions: Vec<Deletion>,
    /// The workloads that a file gives other requests than an earlier file or the server did.
    rollouts: BTreeSet<WorkloadKey>,
    warnings: Vec<String>,
    index: Index,
    admission: Admission,
    pods: BTreeMap<NamespacedName, Pod>,
    workloads: BTreeMap<WorkloadKey, WorkloadManifest>,
    /// The fewest pods that autoscalers leave each workload.
    minimum_scales: BTreeMap<WorkloadKey, u32>,
    /// The Rollout that runs a Deployment's template in its place.
    stand_ins: BTreeMap<WorkloadKey, WorkloadKey>,
    /// The workloads that KEDA scales. Unlike a HorizontalPodAutoscaler, it scales them up from zero.
    scaled_from_zero: BTreeSet<WorkloadKey>,
    skipped: Skipped,
    documents: Vec<Document>,
    /// Where in the files each object was last seen.
    seen: BTreeMap<(GroupKind, NamespacedName), Arc<str>>,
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
        if is_empty {
            self.warnings.push(format!("{file}: it holds no objects"));
        }
        Ok(())
    }

    fn default_namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or("default")
    }

    /// Refuses what `read` would refuse, and returns its warnings. Each of those starts with `place`.
    pub fn check(place: &str, object: Value) -> Result<Vec<String>, FieldError> {
        let mut manifests = Self::default();
        manifests.add(&place.into(), object)?;
        Ok(manifests.warnings)
    }

    fn add(&mut self, place: &Arc<str>, mut object: Value) -> Result<(), FieldError> {
        let required = |field| {
            text(&object[field]).ok_or_else(|| {
                FieldError::new(field, "is missing; every object needs an apiVersion and a kind")
            })
        };
        let api_version = required("apiVersion")?;
        let group_kind = GroupKind::from_api_version(api_version, required("kind")?);
        let known = Kind::find(&group_kind);
        let is_ours = is_ours(&group_kind);
        if is_ours {
            let Some(kind) = known else {
                let problem = format!("{api_version} has no such kind; check its spelling");
                return Err(FieldError::new("kind", problem));
            };
            if kind.api_version() != api_version {
                let problem = format!("{api_version} is not supported; use {}", kind.api_version());
                return Err(FieldError::new("apiVersion", problem));
            }
        }
        // The earlier versions of these kinds have other fields, which would be dropped in silence.
        if let Some(kind) = known.filter(|kind| Kind::OF_DEVICES.contains(kind))
            && api_version != kind.api_version()
            && !api_version.ends_with("/v1beta2")
        {
            let problem = format!("{api_version} is not supported; use {}", kind.api_version());
            return Err(FieldError::new("apiVersion", problem));
        }
        let Some(category) = Category::of(&group_kind) else {
            return self.add_other_kind(place, group_kind, object);
        };
        for unknown in fields::unknown(&group_kind, &object) {
            if is_ours {
                return Err(unknown);
            }
            self.warnings.push(format!("{place}: {unknown}"));
        }
        decode::drop_nulls(&mut object);
        let namespace =
            if known.is_none_or(Kind::is_namespaced) { self.default_namespace() } else { "" };
        let key = complete_metadata(&mut object, namespace)?;
        if let Some(earlier) = self.seen.insert((group_kind.clone(), key.clone()), place.clone()) {
            self.warnings
                .push(format!("{place}: replaces the object of the same name in {earlier}"));
        }

        match category {
            Category::Workload => {
                let workload = WorkloadManifest::read(place.clone(), &group_kind.kind, &object)?;
                if let Some(kind @ (Kind::Deployment | Kind::ReplicaSet | Kind::StatefulSet)) =
                    known
                {
                    let fact = Fact::read_strictly(&Source::PodModel(kind), &object)?;
                    self.index.put(key.clone(), fact.row);
                }
                let key = (group_kind.kind, key);
                if changes::rolls_out(self, &key, &workload) {
                    self.rollouts.insert(key.clone());
                }
                self.workloads.insert(key, workload);
            }
            Category::Pod => {
                self.pods.insert(key, typed(&object)?);
            }
            Category::Secret => {
                self.secrets.insert(key, Secret::of(object));
            }
            Category::Admission => self.admission.add(&group_kind.kind, &object)?,
            Category::Template => self.documents.push(typed(&object)?),
            Category::Row(kind) => {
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

    fn add_other_kind(
        &mut self,
        place: &Arc<str>,
        kind: GroupKind,
        mut object: Value,
    ) -> Result<(), FieldError> {
        if let Some(meant) = fields::near_miss(&kind) {
            self.warnings.push(format!("{place}: skipped; did you mean {meant}?"));
        } else if let Some((target, minimum)) = other_kinds::minimum_scale(&kind, &object) {
            if kind.kind == "Rollout" {
                let key = complete_metadata(&mut object, self.default_namespace())?;
                self.stand_ins.insert(target.clone(), (kind.kind, key));
            } else if kind.kind == "ScaledObject" {
                self.scaled_from_zero.insert(target.clone());
            }
            self.minimum_scales.insert(target, minimum);
        } else if other_kinds::is_workload(&kind, &object) {
            decode::drop_nulls(&mut object);
            let key = complete_metadata(&mut object, self.default_namespace())?;
            // We have no schema of the kind, so what we cannot read may well be right.
            match WorkloadManifest::read(place.clone(), &kind.kind, &object) {
                Ok(workload) => {
                    self.workloads.insert((kind.kind, key), workload);
                }
                Err(error) => {
                    self.warnings.push(format!("{place}: its pods are not counted: {error}"));
                }
            }
        } else {
            self.skipped.note(&kind, &object);
        }
        Ok(())
    }
}

/// What an object in a file is used for.
enum Category {
    Workload,
    Pod,
    Secret,
    Admission,
    Template,
    Row(Kind),
}

impl Category {
    /// Returns `None` for a kind that plays no part in planning.
    fn of(kind: &GroupKind) -> Option<Self> {
        let is_template = kind.group.ends_with(CAPI_GROUP) && !is_ours(kind)
            || kind.group.starts_with("infrastructure.")
            || kind.group.starts_with("bootstrap.");
        match (kind.group.as_str(), kind.kind.as_str()) {
            ("apps", "Deployment" | "ReplicaSet" | "StatefulSet" | "DaemonSet")
            | ("batch", "Job" | "CronJob")
            | ("", "ReplicationController") => Some(Self::Workload),
            ("", "Pod") => Some(Self::Pod),
            ("", "Secret") => Some(Self::Secret),
            ("", "LimitRange")
            | ("node.k8s.io", "RuntimeClass")
            | ("scheduling.k8s.io", "PriorityClass") => Some(Self::Admission),
            _ if is_template => Some(Self::Template),
            _ => Kind::find(kind).map(Self::Row),
        }
    }
}

fn is_ours(kind: &GroupKind) -> bool {
    ["karpenter.sh", keys::GROUP].contains(&kind.group.as_str())
}

/// `default_namespace` is empty for a kind that has no namespace.
fn complete_metadata(
    object: &mut Value,
    default_namespace: &str,
) -> Result<NamespacedName, FieldError> {
    let metadata = &object["metadata"];
    let name = text(&metadata["name"])
        .or_else(|| Some(text(&metadata["generateName"])?.trim_end_matches('-')));
    let name = name.ok_or_else(|| {
        FieldError::new("metadata.name", "is missing or not text; give the object a name")
    })?;
    let own = text(&metadata["namespace"]).filter(|_| !default_namespace.is_empty());
    let namespace = own.unwrap_or(default_namespace);
    let key = NamespacedName::new(namespace, name);
    object["metadata"]["name"] = key.name().into();
    object["metadata"]["namespace"] = key.namespace().into();
    // Nothing is written back from a file, and a dump that was shared often has a placeholder here.
    if let Some(metadata) = object["metadata"].as_object_mut() {
        metadata.remove("resourceVersion");
    }
    Ok(key)
}

/// What the CRDs' schemas and the controller would refuse.
fn validate(row: &Row) -> Result<(), FieldError> {
    match row {
        Row::Pool(pool) => {
            pool.spec.validate()?;
            pool.spec.budgets()?;
            Ok(())
        }
        Row::Class(class) => class.spec.validate(),
        Row::Catalog(catalog) => listing::check(&catalog.spec),
        Row::Overlay(overlay) => overlay.spec.validate(),
        _ => Ok(()),
    }
}
