//! Installing and upgrading our CRDs in a workload cluster, unless they are someone else's.

use std::sync::LazyLock;

use http::{HeaderValue, Method, header};
use karpenter_capi_core::{
    api::{
        self,
        meta::{Meta, MetaOnly},
    },
    capi::inventory::text,
    model::{keys, path::merge},
};
use karpenter_capi_engine::protocol::ApiError;
use serde_json::{Value, json};

use crate::runtime::{
    api::{CRDS, METADATA_ONLY, Server, request, unanswered},
    execute::MANAGER,
    tenure::{Right, Tenure},
};

/// As text, which takes a tenth of the memory.
static OURS: LazyLock<Vec<(String, String)>> = LazyLock::new(|| {
    let marks = json!({"labels": {keys::MANAGED_BY: MANAGER}, "annotations": {keys::CRD_REVISION: api::CRD_REVISION.to_string()}});
    let marked = |crd| {
        let mut crd = json!(crd);
        merge(&mut crd["metadata"], &marks);
        (text(&crd["metadata"]["name"]).unwrap_or_default().into(), crd.to_string())
    };
    api::crds().into_iter().map(marked).collect()
});

/// Only forwards, so that an older replica undoes nothing.
fn is_due(Meta { labels, annotations, .. }: &Meta) -> bool {
    let is_ours = labels.value(keys::MANAGED_BY) == Some(MANAGER)
        && !labels.keys().chain(annotations.keys()).any(|key| keys::is_tracking(key));
    let revision = annotations.value(keys::CRD_REVISION).and_then(|revision| revision.parse().ok());
    is_ours && revision.is_none_or(|revision: u32| revision < api::CRD_REVISION)
}

async fn install_one(
    workload: &Server,
    tenure: &Tenure,
    name: &str,
    crd: &str,
) -> Result<(), ApiError> {
    let mut read = request(Method::GET, &format!("{CRDS}/{name}"), None)?;
    read.headers_mut().insert(header::ACCEPT, HeaderValue::from_static(METADATA_ONLY));
    let version = match workload.send_if(read, || Ok(())).await {
        Err(ApiError { code: Some(404), .. }) => None,
        found => match serde_json::from_str(&found?).map_err(unanswered)? {
            MetaOnly { metadata } if is_due(&metadata) => Some(metadata.resource_version),
            _ => return Ok(()),
        },
    };
    let mut crd: Value = serde_json::from_str(crd).map_err(unanswered)?;
    merge(&mut crd["metadata"], &json!({"resourceVersion": version}));
    // Without force, the server refuses to change a field that someone else has set.
    let mut apply =
        request(Method::PATCH, &format!("{CRDS}/{name}?fieldManager={MANAGER}"), Some(&crd))?;
    apply
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/apply-patch+yaml"));
    workload.send_if(apply, || tenure.grants(Right::Act)).await?;
    tracing::info!(
        crd = name,
        "{} a CRD",
        if version.is_some() { "upgraded" } else { "installed" }
    );
    Ok(())
}

/// Returns whether the server answered.
pub async fn install(workload: &Server, tenure: &Tenure) -> bool {
    for (name, crd) in OURS.iter() {
        if let Err(ApiError { code, message, .. }) = install_one(workload, tenure, name, crd).await
        {
            tracing::warn!(crd = name, "a CRD is left as it is: {message}");
            if matches!(code, None | Some(401 | 429 | 500..)) {
                return false;
            }
        }
    }
    true
}
