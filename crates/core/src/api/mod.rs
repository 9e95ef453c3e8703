//! Wire types: our custom resources, and slim views of the Kubernetes objects that we read.

pub mod azure_catalog;
pub mod buffer;
pub mod catalog;
pub mod commitments;
pub mod condition;
pub mod controller;
pub mod devices;
pub mod gangs;
pub mod history;
pub mod kind;
pub mod learned;
pub mod meta;
pub mod node;
pub mod node_claim;
pub mod node_class;
pub mod node_health;
pub mod node_pool;
pub mod overlay;
pub mod pod;
pub mod pod_requests;
pub mod profile;
pub mod requirement;
mod schema;
pub mod storage;
pub mod workload;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSON,
};
use kube::CustomResourceExt;

/// This grows with every change to a CRD. A fleet compares it to decide whether to upgrade the CRDs
/// that it installed.
pub const CRD_REVISION: u32 = 3;

/// Every CRD that we define.
pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![
        node_pool::NodePool::crd(),
        node_claim::NodeClaim::crd(),
        overlay::NodeOverlay::crd(),
        with_optional_spec(node_class::ClusterAPINodeClass::crd()),
        catalog::InstanceCatalog::crd(),
        buffer::CapacityBuffer::crd(),
    ]
}

/// Gives `spec` a default. Server-side apply turns a spec whose last field is removed into null,
/// which only a default repairs.
fn with_optional_spec(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    for version in &mut crd.spec.versions {
        let Some(validation) = &mut version.schema else { continue };
        let Some(schema) = &mut validation.open_api_v3_schema else { continue };
        schema.required = None;
        if let Some(properties) = &mut schema.properties
            && let Some(spec) = properties.get_mut("spec")
        {
            spec.default = Some(JSON(serde_json::json!({})));
        }
    }
    crd
}
