//! The status of InstanceCatalogs and NodeOverlays.

use std::time::Duration;

use karpenter_capi_core::{
    api::{
        catalog::CatalogStatus,
        condition::{ConditionUpdate, READY, VALIDATION_SUCCEEDED},
        kind::Kind,
    },
    catalog::commitments::Commitment,
    model::Text,
    state::{fact::Catalog, launch_limits::QuotaUsage},
};

use crate::{
    events::{EventReason, warning},
    flow::{Flow, Yield, request_if},
    outbox::Outbox,
    protocol::{Call, ReconcileKey},
    view::View,
};

/// How long before a commitment expires its catalog gets an event.
const EXPIRY_NOTICE: Duration = Duration::from_hours(24);

/// Says what the commitments that expire within a day will cost, if the nodes stay as they are.
fn warn_of_expiry(view: &View, out: &mut Outbox, catalog: &Catalog) {
    let (index, now) = (&view.index, view.now.wall);
    let in_force = index.commitments(now);
    let key = ReconcileKey::Catalog(catalog.metadata.name.clone());
    for commitment in Commitment::each_of(&catalog.spec).flatten() {
        let Some(expires) = commitment.expires else { continue };
        let Ok(left) = Duration::try_from(expires.duration_since(now)) else { continue };
        if left > EXPIRY_NOTICE {
            out.requeue_after(view, &key, left - EXPIRY_NOTICE);
            continue;
        }
        if !in_force.contains(&commitment) {
            continue;
        }
        // A renewal may begin at that moment, and others may end with it.
        let afterwards = index.commitments(expires);
        let covered = |commitments| index.cover(commitments).apply().covered();
        let message = format!(
            "Commitment {} expires at {expires}. Today's nodes will then cost {:.3} {} more per \
             hour, until consolidation finds cheaper ones",
            commitment.name,
            covered(&in_force).less(covered(&afterwards)).per_hour(),
            index.currency()
        );
        let note = warning(EventReason::CommitmentExpiring, message);
        out.emit(view, note.on(Kind::InstanceCatalog, &catalog.metadata));
    }
}

pub fn reconcile_catalog(view: &View, out: &mut Outbox, name: &Text) -> Flow {
    let Some(catalog) = view.index.catalogs.get(name) else { return Ok(()) };
    view.sees_workload()?;
    if view.is_resolving() {
        return Err(Yield::Wait);
    }
    warn_of_expiry(view, out, catalog);
    let usage = QuotaUsage::of(&view.index);
    let used_quotas = catalog.spec.quotas.iter().filter(|quota| quota.used > 0);
    let mut status = CatalogStatus {
        instance_types: catalog.spec.instance_type_count() as i64,
        quota_shares: used_quotas.map(|it| usage.share(it, &catalog.status.quota_shares)).collect(),
        ..catalog.status.clone()
    };
    let ready = match view.index.catalog(name) {
        Ok(spec) => match Commitment::each_of(spec).find_map(Result::err) {
            Some(error) => {
                ConditionUpdate::fails("CommitmentInvalid", format!("{error}. It is left out"))
            }
            None => ConditionUpdate::holds(READY),
        },
        Err(not_ready) => not_ready.to_condition(),
    };
    status.conditions.set(READY, ready, catalog.metadata.generation, view.now.wall);
    request_if(Call::status(Kind::InstanceCatalog, &catalog.metadata, &catalog.status, &status))
}

pub fn reconcile_overlay(view: &View, name: &Text) -> Flow {
    let Some(overlay) = view.index.overlays.get(name) else { return Ok(()) };
    let mut conflicts = view.index.offers.overlays.conflicts.iter();
    let valid = if let Err(error) = overlay.spec.validate() {
        ConditionUpdate::fails("RuntimeValidation", error)
    } else if let Some((_, winner)) = conflicts.find(|(loser, _)| loser == name) {
        let message = format!(
            "NodeOverlay {winner} sets the same value at the same weight; change spec.weight"
        );
        ConditionUpdate::fails("Conflict", message)
    } else {
        ConditionUpdate::holds(VALIDATION_SUCCEEDED)
    };
    let generation = overlay.metadata.generation;
    let mut status = overlay.status.clone();
    status.conditions.set(VALIDATION_SUCCEEDED, valid, generation, view.now.wall);
    status.conditions.summarize(&[VALIDATION_SUCCEEDED], generation, view.now.wall);
    request_if(Call::status(Kind::NodeOverlay, &overlay.metadata, &overlay.status, &status))
}
