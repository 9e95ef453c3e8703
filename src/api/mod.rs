//! Wire types: our custom resources, and slim views of the Kubernetes objects that we read.

pub mod catalog;
pub mod condition;
pub mod kind;
pub mod meta;
pub mod node;
pub mod node_claim;
pub mod node_class;
pub mod node_pool;
pub mod overlay;
pub mod pod;
pub mod requirement;
mod schema;
pub mod storage;
pub mod workload;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

/// Every CRD that we define.
pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![
        node_pool::NodePool::crd(),
        node_claim::NodeClaim::crd(),
        overlay::NodeOverlay::crd(),
        node_class::ClusterAPINodeClass::crd(),
        catalog::InstanceCatalog::crd(),
    ]
}
