//! The status of InstanceCatalogs and NodeOverlays.

use karpenter_capi_core::{
    api::{
        catalog::CatalogStatus,
        condition::{ConditionUpdate, READY, VALIDATION_SUCCEEDED},
        kind::Kind,
    },
    model::Text,
    state::launch_limits::QuotaUsage,
};

use crate::{
    flow::{Flow, Yield, request_if},
    protocol::Call,
    view::View,
};

pub fn reconcile_catalog(view: &View, name: &Text) -> Flow {
    let Some(catalog) = view.index.catalogs.get(name) else { return Ok(()) };
    view.sees_workload()?;
    if view.is_resolving() {
        return Err(Yield::Wait);
    }
    let usage = QuotaUsage::of(&view.index);
    let used_quotas = catalog.spec.quotas.iter().filter(|quota| quota.used > 0);
    let mut status = CatalogStatus {
        instance_types: catalog.spec.instance_type_count() as i64,
        quota_shares: used_quotas.map(|it| usage.share(it, &catalog.status.quota_shares)).collect(),
        ..catalog.status.clone()
    };
    let ready = match view.index.catalog(name) {
        Ok(_) => ConditionUpdate::holds(READY),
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
