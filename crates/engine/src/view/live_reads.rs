//! What was read straight from an API server, where a watch that is late would mislead.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use karpenter_capi_core::{
    api::kind::{Kind, Source},
    model::names::NamespacedName,
    state::fact::Row,
};

use crate::{
    flow::{Flow, request},
    protocol::{Action, ApiError, Call, Outcome, ReconcileKey, Reply},
};

/// Objects that were found absent, and the Cluster if it has been found present since.
pub type Confirmed = BTreeSet<(Source, NamespacedName)>;

struct CrdRead {
    asked_at: Duration,
    is_deleted: bool,
}

#[derive(Default)]
pub struct LiveReads {
    /// A read counts only for the object on whose behalf it was made.
    confirmed: BTreeMap<ReconcileKey, Confirmed>,
    /// A watch could show an object's deletion before the deletion of its CRD.
    crds: BTreeMap<String, CrdRead>,
    crd_errors: BTreeMap<String, String>,
}

impl LiveReads {
    pub fn confirmed_for(&self, key: &ReconcileKey) -> &Confirmed {
        static NOTHING: Confirmed = BTreeSet::new();
        self.confirmed.get(key).unwrap_or(&NOTHING)
    }

    pub fn is_confirmed(&self, key: &ReconcileKey, source: Source, name: &str) -> bool {
        self.confirmed_for(key).contains(&(source, NamespacedName::new("", name)))
    }

    /// Stops to read the object, unless a read for `key` has confirmed it already.
    pub fn confirm(&self, key: &ReconcileKey, source: Source, name: &str) -> Flow {
        if self.is_confirmed(key, source.clone(), name) {
            return Ok(());
        }
        request(Call::new(source, name, Action::Get))
    }

    /// `is_foreign` says that the reply is an object of another cluster, which counts as absent.
    pub fn on_reply(
        &mut self,
        key: &ReconcileKey,
        call: &Call,
        outcome: &Outcome,
        is_foreign: bool,
        asked_at: Duration,
    ) {
        if call.source == Source::Crds {
            self.on_crd_reply(call.key.name(), outcome, asked_at);
        }
        let is_confirmed = if call.source == Source::clusters() {
            outcome.is_ok()
        } else {
            is_foreign || matches!(outcome, Err(ApiError { code: Some(404), .. }))
        };
        if call.action != Action::Get || !is_confirmed {
            return;
        }
        let confirmed = self.confirmed.entry(key.clone()).or_default();
        // The Cluster has to be read last, so any other read makes that one stale.
        confirmed.retain(|(source, _)| *source != Source::clusters());
        confirmed.insert((call.source.clone(), call.key.clone()));
    }

    pub fn forget(&mut self, key: &ReconcileKey) {
        self.confirmed.remove(key);
    }

    pub fn forget_all(&mut self) {
        self.confirmed.clear();
    }

    fn on_crd_reply(&mut self, name: &str, outcome: &Outcome, asked_at: Duration) {
        let is_deleted = match outcome {
            Ok(Reply::Object(fact)) => matches!(&fact.row, Row::Metadata(crd) if crd.is_deleting()),
            Err(ApiError { code: Some(404), .. }) => true,
            Err(ApiError { code: Some(401 | 403), message, .. }) => {
                self.crd_errors.insert(name.into(), message.clone());
                return;
            }
            Ok(_) | Err(_) => return,
        };
        self.crd_errors.remove(name);
        if self.crds.get(name).is_none_or(|last| last.asked_at <= asked_at) {
            self.crds.insert(name.into(), CrdRead { asked_at, is_deleted });
        }
    }

    /// Returns `None` unless the CRD has been read since the uptime `since`.
    pub fn is_crd_deleted(&self, kind: Kind, since: Duration) -> Option<bool> {
        let read = self.crds.get(&kind.crd_name())?;
        (read.asked_at >= since).then_some(read.is_deleted)
    }

    /// Why we are not allowed to read the CRD.
    pub fn crd_error(&self, kind: Kind) -> Option<&String> {
        self.crd_errors.get(&kind.crd_name())
    }
}
