//! Our CRDs, and what the API server does when they are deleted and installed again.

use std::time::Duration;

use karpenter_capi_core::api::kind::Kind;
use serde_json::{Value, json};

use super::{World, store::is_deleting};
use crate::objects::name;

pub const OWN_KINDS: [Kind; 3] = [Kind::ClusterAPINodeClass, Kind::NodeClaim, Kind::NodePool];
pub const CRD: &str = "CustomResourceDefinition";

/// The object as it is kept in Git, without its status or anything that the server adds.
pub fn as_in_git(object: &Value) -> Value {
    json!({"kind": object["kind"], "metadata": {"name": name(object)}, "spec": object["spec"]})
}

impl World {
    pub(super) fn install_crds(&mut self) {
        for kind in OWN_KINDS {
            let metadata = json!({"name": kind.crd_name(), "finalizers": ["clean-up"]});
            self.store.create(json!({"kind": CRD, "metadata": metadata}));
        }
    }

    pub(super) fn has_crd(&self, kind: &str) -> bool {
        OWN_KINDS.iter().all(|own| own.name() != kind || self.store.has(CRD, &own.crd_name()))
    }

    /// Whether `kind` is one of ours, and its CRD is gone or is being deleted.
    pub(super) fn is_crd_deleted(&self, kind: &str) -> bool {
        let Some(own) = OWN_KINDS.iter().find(|own| own.name() == kind) else { return false };
        self.store.find(CRD, "", &own.crd_name()).is_none_or(|crd| is_deleting(&crd))
    }

    pub(super) fn delete_crd(&mut self, kind: Kind) {
        if let Some(crd) = self.store.find(CRD, "", &kind.crd_name()) {
            self.store.remove(&crd);
        }
    }

    /// A deleted CRD takes its objects along, and goes once their finalizers have let them go.
    pub(super) fn reconcile_crds(&mut self) {
        for crd in self.store.all(CRD).filter(|crd| is_deleting(crd)).cloned().collect::<Vec<_>>() {
            let Some(kind) = OWN_KINDS.into_iter().find(|kind| kind.crd_name() == name(&crd))
            else {
                continue;
            };
            for object in self.list(kind.name()) {
                self.store.remove(&object);
            }
            if self.store.all(kind.name()).next().is_none() {
                self.store.erase(&crd);
                self.publish();
                self.end_watches(kind.name(), Duration::ZERO);
            }
        }
    }
}
