//! Installing and upgrading our CRDs in a workload cluster, unless someone else manages them.

use std::sync::LazyLock;

use json_patch::merge;
use karpenter_capi_core::{
    api::{
        self,
        meta::{Meta, MetaOnly},
    },
    capi::inventory::text,
    model::keys,
};
use karpenter_capi_engine::protocol::ApiError;
use kube::core::params::Patch;
use serde_json::{Value, json};

use crate::runtime::{
    api::{ApiClient, Collection, MANAGER, local_error, metadata_only},
    permit::{WritePermit, WriteScope},
};

/// The name and the manifest of each CRD. As text, a manifest takes a tenth of the memory.
static OUR_CRDS: LazyLock<Vec<(String, String)>> = LazyLock::new(|| {
    let metadata = json!({
        "labels": {keys::MANAGED_BY: MANAGER},
        "annotations": {keys::CRD_REVISION: api::CRD_REVISION.to_string()},
    });
    let name_and_manifest = |crd| {
        let mut crd = json!(crd);
        merge(&mut crd["metadata"], &metadata);
        (text(&crd["metadata"]["name"]).unwrap_or_default().into(), crd.to_string())
    };
    api::crds().into_iter().map(name_and_manifest).collect()
});

/// Only a CRD of ours is replaced, and only by a newer revision, so that an older replica undoes
/// nothing.
fn needs_upgrade(Meta { labels, annotations, .. }: &Meta) -> bool {
    let is_ours = labels.value(keys::MANAGED_BY) == Some(MANAGER)
        && !labels.keys().chain(annotations.keys()).any(|key| keys::is_tracking(key));
    let revision = annotations.value(keys::CRD_REVISION).and_then(|revision| revision.parse().ok());
    is_ours && revision.is_none_or(|revision: u32| revision < api::CRD_REVISION)
}

async fn read_metadata(workload: &ApiClient, name: &str) -> Result<Option<Meta>, ApiError> {
    let text = match workload.read(metadata_only(Collection::crds().get(name)?)).await {
        Err(ApiError { code: Some(404), .. }) => return Ok(None),
        outcome => outcome?,
    };
    let MetaOnly { metadata } = serde_json::from_str(&text).map_err(local_error)?;
    Ok(Some(metadata))
}

async fn install_one(
    workload: &ApiClient,
    permit: &WritePermit,
    name: &str,
    manifest: &str,
) -> Result<(), ApiError> {
    let installed = read_metadata(workload, name).await?;
    if installed.as_ref().is_some_and(|metadata| !needs_upgrade(metadata)) {
        return Ok(());
    }
    let version = installed.map(|metadata| metadata.resource_version);
    let mut crd: Value = serde_json::from_str(manifest).map_err(local_error)?;
    merge(&mut crd["metadata"], &json!({"resourceVersion": version}));
    // The apply is not forced, so the server refuses to change a field that someone else has set.
    let apply = Collection::crds().patch(name, &Patch::Apply(&crd))?;
    workload.send_if(apply, || permit.check(WriteScope::Changes)).await?;
    let verb = if version.is_some() { "upgraded" } else { "installed" };
    tracing::info!(crd = name, "{verb} a CRD");
    Ok(())
}

/// Returns `false` after an error that may soon pass, so that an early retry is worthwhile.
pub async fn install(workload: &ApiClient, permit: &WritePermit) -> bool {
    for (name, manifest) in OUR_CRDS.iter() {
        if let Err(error) = install_one(workload, permit, name, manifest).await {
            tracing::warn!(crd = name, "cannot install or upgrade a CRD: {}", error.message);
            if matches!(error.code, None | Some(401 | 429 | 500..)) {
                return false;
            }
        }
    }
    true
}
