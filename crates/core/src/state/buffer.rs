//! The pods that CapacityBuffers keep room for.

use std::sync::Arc;

use super::{
    fact::{Buffer, Daemon},
    index::Index,
    snapshot::{PendingPod, Role},
};
use crate::{
    api::{kind::Kind, pod::PodTemplate},
    capi::NotReady,
    model::{
        names::NamespacedName,
        pod::{Shape, ShapeKey},
    },
};

/// This limit keeps a typing error from taking the controller's memory.
const MAX_PLACEHOLDERS: i64 = 100_000;

/// A PodTemplate or workload that a buffer or a ProvisioningRequest refers to.
#[derive(Clone, Debug, PartialEq)]
pub struct PodModel {
    pub(super) as_written: Daemon,
    /// The pod as a buffer keeps room for it.
    pod: Daemon,
    pub(super) key: ShapeKey,
    replicas: u32,
    pub generation: i64,
}

impl PodModel {
    pub fn new(namespace: &str, template: PodTemplate, replicas: u32, generation: i64) -> Self {
        let as_written = Daemon::of(namespace, template);
        let Daemon { identity, shape, .. } = as_written.clone();
        let shape = Arc::new(Shape {
            priority: i32::MIN,
            resource_claims: Vec::new(),
            ..Shape::clone(&shape)
        });
        Self {
            key: ShapeKey::of(&identity, &shape),
            pod: Daemon { identity, shape, ..Daemon::default() },
            as_written,
            replicas,
            generation,
        }
    }
}

/// The prefix of the names of a buffer's placeholders. No real pod has a colon in its name.
fn placeholder_name(buffer: &NamespacedName) -> NamespacedName {
    NamespacedName::new(buffer.namespace(), &format!("buffer:{}", buffer.name()))
}

pub fn buffer_of(placeholder: &NamespacedName) -> Option<NamespacedName> {
    let (name, _) = placeholder.name().strip_prefix("buffer:")?.rsplit_once('-')?;
    Some(NamespacedName::new(placeholder.namespace(), name))
}

impl Index {
    /// A buffer's model, and how many pods it stands for.
    pub fn resolve_buffer(
        &self,
        Buffer { metadata, spec, .. }: &Buffer,
    ) -> Result<(&PodModel, i32), NotReady> {
        let (kind, name) =
            spec.model().map_err(|error| NotReady::new("ResolutionFailed", error))?;
        let key = NamespacedName::new(&metadata.namespace, name);
        let Some(model) = self.pod_models.get(&(kind, key.clone())) else {
            let reason = if kind == Kind::PodTemplate {
                "PodTemplateNotFound"
            } else {
                "ScalableRefNotFound"
            };
            let message =
                format!("{} {key} does not exist; create it, or correct the name", kind.name());
            return Err(NotReady::new(reason, message));
        };
        let by_percentage = spec
            .percentage
            .map(|percent| (i64::from(percent) * i64::from(model.replicas) + 99) / 100);
        let wanted = spec.replicas.map(i64::from).max(by_percentage);
        let requests = &model.pod.shape.requests;
        let by_limits = spec
            .limits
            .iter()
            .filter_map(|(resource, limit)| limit.0.checked_div(requests.amount(resource).0));
        let count = wanted.into_iter().chain(by_limits).min().unwrap_or(0).max(0);
        if count > MAX_PLACEHOLDERS {
            let message =
                format!("spec asks for {count} pods; lower it to at most {MAX_PLACEHOLDERS}");
            return Err(NotReady::new("ResolutionFailed", message));
        }
        Ok((model, count as i32))
    }

    pub(super) fn placeholders(&self) -> impl Iterator<Item = PendingPod> {
        let live = self.buffers.iter().filter(|(_, buffer)| !buffer.metadata.is_deleting());
        let resolved = live.filter_map(|(key, buffer)| {
            Some((placeholder_name(key), self.resolve_buffer(buffer).ok()?))
        });
        resolved.flat_map(|(name, (model, count))| {
            (0..count.unsigned_abs()).map(move |number| {
                let Daemon { identity, shape, .. } = model.pod.clone();
                PendingPod::new(name.indexed(number.into()), identity, shape, Role::Placeholder)
            })
        })
    }
}
