//! Telling a deletion that someone meant from one that follows from the deletion of our CRDs.

use std::time::Duration;

use karpenter_capi_core::api::{
    kind::{Kind, Source},
    meta::Meta,
};

use crate::{
    events::{EventReason, warning},
    flow::{Flow, request},
    outbox::Outbox,
    protocol::{Action, Call, ReconcileKey},
    view::View,
};

/// How often a CRD is read again while one of its objects is being deleted.
const POLL_SECONDS: u64 = 30;

/// An object of ours that is being deleted.
#[derive(Clone, Copy)]
pub struct DeletedObject<'a> {
    pub key: &'a ReconcileKey,
    pub kind: Kind,
    pub metadata: &'a Meta,
}

/// Whether the CRD of `kind` is being deleted, by a live read that was made at or after the uptime
/// `since`. The object is requeued for the next read, and gets an event if the CRD cannot be read.
pub fn is_crd_deleted(
    view: &View,
    out: &mut Outbox,
    object: DeletedObject,
    kind: Kind,
    since: Duration,
) -> Flow<bool> {
    out.poll(view, object.key, POLL_SECONDS);
    let last_poll = Duration::from_secs(view.now.uptime.as_secs() / POLL_SECONDS * POLL_SECONDS);
    if let Some(is_deleted) = view.live_reads.is_crd_deleted(kind, since.max(last_poll)) {
        return Ok(is_deleted);
    }
    if let Some(error) = view.live_reads.crd_error(kind) {
        let message = format!(
            "The deletion waits, as it may follow from that of our CRDs, which must remove no \
             node. Grant `get` on customresourcedefinitions in this cluster: {error}"
        );
        let note = warning(EventReason::DeletionBlocked, message);
        out.emit(view, note.on(object.kind, object.metadata));
    }
    request(Call::new(Source::Crds, &kind.crd_name(), Action::Get))
}
