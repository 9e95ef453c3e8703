//! Requests to one API server, and where each kind is served.

use std::{
    collections::BTreeMap,
    error::Error,
    sync::{Arc, Mutex, OnceLock, PoisonError},
    time::Duration,
};

use http::{Method, Request, header};
use http_body_util::BodyExt;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use karpenter_capi_core::{
    api::kind::{GroupKind, Source},
    model::names::NamespacedName,
    state::fact::Fact,
};
use karpenter_capi_engine::protocol::ApiError;
use kube::{
    client::{AuthError, Body},
    core::Status,
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tokio::{sync::Semaphore, time::Instant};

use super::{
    access::{Access, endpoints::Connection},
    watch::Page,
};

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_IN_FLIGHT: usize = 16;
/// Twenty of the largest objects that etcd takes. No server can make us hold more for one answer.
pub const MAX_ANSWER: usize = 32 << 20;
pub const TOO_LONG: &str = "an answer is longer than 32 MiB";
pub const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
pub const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";

#[derive(Clone, Copy)]
pub struct Rate {
    pub per_second: u32,
    pub burst: u32,
}

impl Default for Rate {
    fn default() -> Self {
        Self { per_second: 200, burst: 300 }
    }
}

/// Keeps a name one segment of a path, or one value of a query, whatever it holds.
pub fn escaped(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');
    utf8_percent_encode(text, RESERVED).to_string()
}

pub fn unanswered(message: impl ToString) -> ApiError {
    ApiError { code: None, message: message.to_string(), fields: Vec::new() }
}

pub fn failure_of_status(status: Status) -> ApiError {
    let causes = status.details.into_iter().flat_map(|details| details.causes);
    ApiError {
        code: Some(status.code),
        message: status.message,
        fields: causes.map(|cause| cause.field).collect(),
    }
}

pub fn failure_of(error: kube::Error) -> ApiError {
    if let kube::Error::Api(status) = error {
        return failure_of_status(*status);
    }
    let causes = || std::iter::successors(Some(&error as &dyn Error), |error| (*error).source());
    // What a credential plugin prints may be a token.
    match causes().find_map(|cause| cause.downcast_ref()) {
        Some(AuthError::AuthExecRun { cmd, out }) => unanswered(format!(
            "the credential plugin {cmd} failed ({}); run it by hand to see why",
            out.status
        )),
        Some(AuthError::AuthExecParse(_)) => {
            unanswered("the credential plugin printed no ExecCredential")
        }
        Some(plugin @ AuthError::AuthExecStart(_)) => unanswered(plugin),
        _ => unanswered(causes().last().unwrap_or(&error)),
    }
}

/// One user of a server, with a rate limit of its own.
pub struct Server {
    pub access: Arc<Access>,
    rate: Rate,
    /// When the requests made so far will have been paid for.
    paid_until: Mutex<Instant>,
    in_flight: Semaphore,
    versions: Mutex<BTreeMap<GroupKind, String>>,
}

async fn read_whole(mut body: Body) -> Result<String, ApiError> {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        bytes.extend_from_slice(frame.map_err(failure_of)?.data_ref().map_or(&[], |data| data));
        if bytes.len() > MAX_ANSWER {
            return Err(unanswered(TOO_LONG));
        }
    }
    String::from_utf8(bytes).map_err(|_| unanswered("the server's answer is not text"))
}

impl Server {
    pub fn new(access: &Arc<Access>, rate: Rate) -> Arc<Self> {
        let (paid_until, in_flight) = (Instant::now().into(), Semaphore::new(MAX_IN_FLIGHT));
        Arc::new(Self {
            access: access.clone(),
            rate,
            paid_until,
            in_flight,
            versions: Mutex::default(),
        })
    }

    /// The body of a successful answer, as it arrives.
    pub async fn open(&self, request: Request<Vec<u8>>) -> Result<Body, ApiError> {
        self.access.keep_fresh();
        let answer = self.access.issued().client.send(request.map(Body::from)).await;
        let (head, body) = answer
            .inspect_err(|_| self.access.note_failure(None))
            .map_err(failure_of)?
            .into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let (code, text) = (head.status.as_u16(), read_whole(body).await?);
        self.access.note_failure(Some(code));
        let status =
            serde_json::from_str::<Status>(&text).ok().filter(|status| !status.message.is_empty());
        let words = || format!("{} {}", head.status, text[..text.floor_char_boundary(1024)].trim());
        let status = status.unwrap_or_else(|| Status::failure(words().trim(), ""));
        Err(failure_of_status(status.with_code(code)))
    }

    /// Past the rate limit, as a Lease's renewal must be.
    pub async fn send_at_once(
        &self,
        request: Request<Vec<u8>>,
        patience: Duration,
    ) -> Result<String, ApiError> {
        tokio::time::timeout(patience, async { read_whole(self.open(request).await?).await })
            .await
            .map_err(|_| {
                self.access.note_failure(None);
                unanswered(format!("no answer within {}s", patience.as_secs()))
            })?
    }

    /// Waits for the rate limit. `check` then has the last word before the request goes out.
    pub async fn send_if(
        &self,
        request: Request<Vec<u8>>,
        check: impl Fn() -> Result<(), ApiError>,
    ) -> Result<String, ApiError> {
        let _permit = self.in_flight.acquire().await;
        let interval = Duration::from_secs(1) / self.rate.per_second.max(1);
        let debt = {
            let mut paid_until = self.paid_until.lock().unwrap_or_else(PoisonError::into_inner);
            *paid_until = (*paid_until).max(Instant::now()) + interval;
            paid_until.duration_since(Instant::now())
        };
        if let Some(wait) = debt.checked_sub(interval * self.rate.burst.max(1)) {
            tokio::time::sleep(wait).await;
        }
        check()?;
        self.send_at_once(request, TIMEOUT).await
    }

    pub async fn get(&self, path: &str) -> Result<String, ApiError> {
        self.send_if(request(Method::GET, path, None)?, || Ok(())).await
    }

    fn versions(&self) -> std::sync::MutexGuard<'_, BTreeMap<GroupKind, String>> {
        self.versions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An upgrade of Cluster API may have changed them.
    pub fn forget_versions(&self) {
        self.versions().clear();
    }

    /// The path of a kind in `namespace`, or in all namespaces if that is empty.
    pub async fn collection(&self, source: &Source, namespace: &str) -> Result<String, ApiError> {
        let kind = match source {
            Source::Workload(kind) | Source::PodModel(kind) => {
                return Ok(path(kind.group(), kind.version(), namespace, kind.plural()));
            }
            Source::Crds => return Ok(CRDS.into()),
            Source::Management(kind)
            | Source::Infrastructure(kind)
            | Source::Confidential(kind) => kind,
        };
        let (group, plural) = (escaped(&kind.group).replace("%2E", "."), plural(&kind.kind));
        if group.is_empty() || *kind == GroupKind::lease() {
            return Ok(path(&group, "v1", namespace, &plural));
        }
        let known = self.versions().get(kind).cloned();
        let version = match known {
            Some(version) => version,
            None => {
                let text = self.get(&format!("{CRDS}/{plural}.{group}")).await?;
                let crd = serde_json::from_str(&text).map_err(unanswered)?;
                let version = version_to_use(&crd)
                    .ok_or_else(|| unanswered(format!("CRD {plural}.{group} serves no version")))?;
                self.versions().entry(kind.clone()).or_insert(version.into()).clone()
            }
        };
        Ok(path(&group, &version, namespace, &plural))
    }

    /// As a list of one, so that the right to list Clusters is enough.
    pub async fn read_cluster(&self, cluster: &NamespacedName) -> Result<Fact, ApiError> {
        let collection = self.collection(&Source::clusters(), cluster.namespace()).await?;
        let text = self
            .get(&format!("{collection}?fieldSelector=metadata.name%3D{}", escaped(cluster.name())))
            .await?;
        let found = serde_json::from_str::<Page>(&text)
            .map_err(unanswered)?
            .facts(&Source::clusters())?
            .pop();
        found.ok_or_else(|| ApiError {
            code: Some(404),
            ..unanswered(format!("Cluster {cluster} does not exist"))
        })
    }
}

pub fn request(
    method: Method,
    path: &str,
    body: Option<&Value>,
) -> Result<Request<Vec<u8>>, ApiError> {
    let content_type =
        if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
    let builder =
        Request::builder().method(method).uri(path).header(header::CONTENT_TYPE, content_type);
    builder
        .body(body.map(|body| body.to_string().into_bytes()).unwrap_or_default())
        .map_err(unanswered)
}

/// Both servers, and the Cluster that links them.
pub struct Servers {
    pub workload: Arc<Server>,
    pub management: Arc<Server>,
    pub cluster: OnceLock<NamespacedName>,
}

fn plural(kind: &str) -> String {
    let kind = escaped(&kind.to_lowercase());
    match kind.strip_suffix('y') {
        Some(stem) if !stem.ends_with(['a', 'e', 'o']) => format!("{stem}ies"),
        _ if kind.ends_with('s') => format!("{kind}es"),
        _ => format!("{kind}s"),
    }
}

/// The newest version that a provider's CRD declares for a Cluster API contract, else the one that it stores.
fn version_to_use(crd: &CustomResourceDefinition) -> Option<&str> {
    let served = |name: &&str| {
        crd.spec.versions.iter().any(|version| version.served && version.name == *name)
    };
    let mut contracts = ["v1beta2", "v1beta1"].into_iter();
    let declared = contracts.find_map(|contract| {
        crd.metadata.labels.as_ref()?.get(&format!("cluster.x-k8s.io/{contract}"))
    });
    let newest = declared.and_then(|all| {
        all.split('_')
            .filter(served)
            .max_by_key(|name| kube::core::Version::parse(name).generation())
    });
    newest.or_else(|| {
        Some(
            crd.spec
                .versions
                .iter()
                .filter(|it| it.served)
                .max_by_key(|it| it.storage)?
                .name
                .as_str(),
        )
    })
}

impl Servers {
    pub fn new(connection: &Connection) -> Arc<Self> {
        let [workload, management] = [&connection.workload, &connection.management]
            .map(|access| Server::new(access, connection.rate));
        Arc::new(Self { workload, management, cluster: OnceLock::new() })
    }

    pub fn of(&self, source: &Source) -> &Arc<Server> {
        if source.is_in_workload_cluster() { &self.workload } else { &self.management }
    }

    pub fn cluster(&self) -> Result<&NamespacedName, ApiError> {
        self.cluster.get().ok_or_else(|| unanswered("the Cluster has not been found yet"))
    }

    /// Management objects are always in the Cluster's namespace.
    pub async fn collection(&self, source: &Source, namespace: &str) -> Result<String, ApiError> {
        let namespace =
            if source.is_in_workload_cluster() { namespace } else { self.cluster()?.namespace() };
        self.of(source).collection(source, namespace).await
    }
}

fn path(group: &str, version: &str, namespace: &str, plural: &str) -> String {
    let root = if group.is_empty() {
        format!("/api/{version}")
    } else {
        format!("/apis/{group}/{version}")
    };
    if namespace.is_empty() {
        format!("{root}/{plural}")
    } else {
        format!("{root}/namespaces/{}/{plural}", escaped(namespace))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_contract_label_decides_the_version() {
        let cases = [
            (json!({"cluster.x-k8s.io/v1beta1": "v1alpha4_v1beta1"}), "v1beta1"),
            (
                json!({"cluster.x-k8s.io/v1beta1": "v1beta1", "cluster.x-k8s.io/v1beta2": "v1beta2_v1beta3"}),
                "v1beta2",
            ),
            (json!({}), "v1alpha4"),
        ];
        for (labels, expected) in cases {
            let versions = ["v1alpha4", "v1beta1", "v1beta2"]
                .map(|name| json!({"name": name, "served": true, "storage": name == "v1alpha4"}));
            let crd = serde_json::from_value(
                json!({"metadata": {"labels": labels}, "spec": {"versions": versions}}),
            )
            .unwrap();
            assert_eq!(version_to_use(&crd), Some(expected));
        }
    }

    #[test]
    fn a_name_stays_one_segment() {
        assert_eq!(escaped("../secrets/a?b"), "%2E%2E%2Fsecrets%2Fa%3Fb");
    }
}
