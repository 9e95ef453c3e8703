//! Telling a deletion that someone meant from one that follows from the deletion of our CRDs.

use std::{collections::BTreeMap, time::Duration};

use karpenter_capi_core::{
    api::{
        kind::{Kind, Source},
        meta::Meta,
    },
    state::fact::Row,
};

use super::{
    Engine, Step,
    protocol::{Action, ApiError, Call, Event, ReconcileKey, Reply, Severity},
};

/// How often a CRD is read again while one of its objects is being deleted.
const POLL_SECONDS: u64 = 30;

struct Reading {
    asked_at: Duration,
    is_deleted: bool,
}

/// By the CRD's name. They are read live, since a watch could show an object's deletion before its CRD's.
#[derive(Default)]
pub struct Crds {
    readings: BTreeMap<String, Reading>,
    failures: BTreeMap<String, String>,
}

impl Crds {
    pub fn note_reply(
        &mut self,
        name: &str,
        outcome: &Result<Reply, ApiError>,
        asked_at: Duration,
    ) {
        let is_deleted = match outcome {
            Ok(Reply::Object(fact)) => matches!(&fact.row, Row::Metadata(crd) if crd.is_deleting()),
            Ok(_) => return,
            Err(ApiError { code: Some(404), .. }) => true,
            Err(ApiError { code: Some(401 | 403), message, .. }) => {
                self.failures.insert(name.into(), message.clone());
                return;
            }
            Err(_) => return,
        };
        self.failures.remove(name);
        if self.readings.get(name).is_none_or(|last| last.asked_at <= asked_at) {
            self.readings.insert(name.into(), Reading { asked_at, is_deleted });
        }
    }

    /// `None` unless it has been read since that uptime.
    pub fn is_deleted(&self, kind: Kind, since: Duration) -> Option<bool> {
        self.readings
            .get(&kind.crd_name())
            .filter(|it| it.asked_at >= since)
            .map(|it| it.is_deleted)
    }
}

impl Engine {
    /// Whether the CRD of `kind` is being deleted, by a read that was made at or after the uptime `since`. The
    /// deleted object is told if it cannot be read, and its subject is woken for the next read.
    pub(super) fn is_crd_deleted(
        &mut self,
        subject: &ReconcileKey,
        (own_kind, object): (Kind, &Meta),
        kind: Kind,
        since: Duration,
    ) -> Step<bool> {
        let last_poll =
            Duration::from_secs(self.now.uptime.as_secs() / POLL_SECONDS * POLL_SECONDS);
        self.agenda.wake(subject, last_poll + Duration::from_secs(POLL_SECONDS));
        if let Some(is_deleted) = self.crds.is_deleted(kind, since.max(last_poll)) {
            return Ok(is_deleted);
        }
        if let Some(failure) = self.crds.failures.get(&kind.crd_name()) {
            let message = format!(
                "The deletion waits, as it may follow from that of our CRDs, which must remove no node. Grant `get` on \
                 customresourcedefinitions in this cluster: {failure}"
            );
            self.tell(Event::on(own_kind, object, Severity::Warning, "DeletionBlocked", message));
        }
        Err(Call::new(Source::Crds, &kind.crd_name(), Action::Get).into())
    }
}
