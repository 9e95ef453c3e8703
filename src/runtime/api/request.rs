//! Building requests.
//!
//! kube escapes object names and query values, and refuses a name that could leave its path
//! segment. It takes the path of a collection as it is, so we escape the parts of that path.

use http::{HeaderValue, header};
use karpenter_capi_engine::protocol::ApiError;
use kube::core::{
    params::{
        DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams, ValidationDirective,
        WatchParams,
    },
    request::Error as BuildError,
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde_json::Value;

use super::local_error;

/// Our name as a field manager, as the source of events and in `managed-by` labels.
pub const MANAGER: &str = "karpenter-capi";

pub type Request = http::Request<Vec<u8>>;

/// Escapes text so that it stays one segment of a path, or one value of a form.
pub fn escaped(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');
    utf8_percent_encode(text, RESERVED).to_string()
}

/// Asks the server to leave everything but the object's metadata out of its response.
pub fn metadata_only(mut request: Request) -> Request {
    const ACCEPT: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
    request.headers_mut().insert(header::ACCEPT, HeaderValue::from_static(ACCEPT));
    request
}

/// The objects of one kind, in one namespace or in all of them.
pub struct Collection(kube::core::Request);

impl Collection {
    /// An empty `namespace` stands for all namespaces, or for a cluster-scoped kind. The caller
    /// escapes the other parts if a user can choose them.
    pub fn new(group: &str, version: &str, namespace: &str, plural: &str) -> Self {
        let root = if group.is_empty() {
            format!("/api/{version}")
        } else {
            format!("/apis/{group}/{version}")
        };
        let path = if namespace.is_empty() {
            format!("{root}/{plural}")
        } else {
            format!("{root}/namespaces/{}/{plural}", escaped(namespace))
        };
        Self(kube::core::Request::new(path))
    }

    pub fn crds() -> Self {
        Self::new("apiextensions.k8s.io", "v1", "", "customresourcedefinitions")
    }

    pub fn leases(namespace: &str) -> Self {
        Self::new("coordination.k8s.io", "v1", namespace, "leases")
    }

    pub fn secrets(namespace: &str) -> Self {
        Self::new("", "v1", namespace, "secrets")
    }

    /// The API version and the plural name, which end the path when it names no namespace.
    pub fn version_and_plural(&self) -> (&str, &str) {
        let mut segments = self.0.url_path.rsplit('/');
        let plural = segments.next().unwrap_or_default();
        let version = segments.next().unwrap_or_default();
        (version, plural)
    }

    pub fn get(&self, name: &str) -> Result<Request, ApiError> {
        self.0.get(name, &GetParams::default()).map_err(bad_request)
    }

    pub fn list(&self, params: &ListParams) -> Result<Request, ApiError> {
        self.0.list(params).map_err(bad_request)
    }

    pub fn list_by_fields(&self, selector: &str) -> Result<Request, ApiError> {
        self.list(&ListParams::default().fields(selector))
    }

    pub fn watch(&self, params: &WatchParams, version: &str) -> Result<Request, ApiError> {
        self.0.watch(params, version).map_err(bad_request)
    }

    pub fn create(&self, object: &impl Serialize) -> Result<Request, ApiError> {
        self.0.create(&PostParams::default(), to_json(object)?).map_err(bad_request)
    }

    /// Built by hand, because kube's `PostParams` cannot ask for field validation.
    pub fn create_validated(
        &self,
        object: &Value,
        validation: &ValidationDirective,
    ) -> Result<Request, ApiError> {
        let query = format!("fieldManager={MANAGER}&fieldValidation={}", validation.as_str());
        http::Request::post(format!("{}?{query}", self.0.url_path))
            .header(header::CONTENT_TYPE, "application/json")
            .body(to_json(object)?)
            .map_err(local_error)
    }

    pub fn replace(&self, name: &str, object: &impl Serialize) -> Result<Request, ApiError> {
        self.0.replace(name, &PostParams::default(), to_json(object)?).map_err(bad_request)
    }

    pub fn patch(&self, name: &str, patch: &Patch<&Value>) -> Result<Request, ApiError> {
        self.0.patch(name, &patch_params(), patch).map_err(bad_request)
    }

    pub fn patch_status(&self, name: &str, patch: &Patch<&Value>) -> Result<Request, ApiError> {
        self.0.patch_subresource("status", name, &patch_params(), patch).map_err(bad_request)
    }

    pub fn delete(&self, name: &str, params: &DeleteParams) -> Result<Request, ApiError> {
        self.0.delete(name, params).map_err(bad_request)
    }

    pub fn evict(&self, name: &str, eviction: &Value) -> Result<Request, ApiError> {
        self.0
            .create_subresource("eviction", name, &PostParams::default(), to_json(eviction)?)
            .map_err(bad_request)
    }
}

fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() }
}

fn to_json(object: &impl Serialize) -> Result<Vec<u8>, ApiError> {
    serde_json::to_vec(object).map_err(local_error)
}

/// A request that kube refuses to build gets the code that a server gives to an invalid name.
/// Without a code, callers would assume that the request may have been carried out.
fn bad_request(error: BuildError) -> ApiError {
    ApiError { code: Some(400), ..local_error(error) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_one_segment() {
        assert_eq!(escaped("../secrets/a?b"), "%2E%2E%2Fsecrets%2Fa%3Fb");
        let request = Collection::secrets("a/b").get("c?d#e").unwrap();
        assert_eq!(request.uri(), "/api/v1/namespaces/a%2Fb/secrets/c%3Fd%23e");
        for name in ["", "..", "../pods/a", "a%2Fb"] {
            assert_eq!(Collection::secrets("a").get(name).unwrap_err().code, Some(400), "{name}");
        }
    }
}
