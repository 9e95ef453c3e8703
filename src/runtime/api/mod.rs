//! Sending requests to an API server, within a rate limit, a timeout and a size limit.

mod discovery;
mod error;
mod request;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    time::Duration,
};

use http::StatusCode;
use http_body_util::BodyExt;
use karpenter_capi_core::{
    api::kind::{GroupKind, Source},
    model::names::NamespacedName,
    state::fact::Fact,
};
use karpenter_capi_engine::protocol::ApiError;
use kube::{client::Body, core::Status};
use tokio::{sync::Semaphore, time::Instant};

use self::error::status_error;
pub use self::{
    error::{RequestError, kube_error, local_error},
    request::{Collection, MANAGER, Request, escaped, metadata_only},
};
use super::{
    access::{Access, endpoints::Connection},
    watch::Page,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// A server that asks for a longer wait does not get it, since pods are waiting too.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(30);
const MAX_IN_FLIGHT: usize = 16;
/// Room for twenty of the largest objects that etcd accepts. No server can make us hold more than
/// this for one response.
pub const MAX_RESPONSE_BYTES: usize = 32 << 20;

#[derive(Clone, Copy)]
pub struct RateLimit {
    pub per_second: u32,
    pub burst: u32,
}

impl Default for RateLimit {
    fn default() -> Self {
        Self { per_second: 200, burst: 300 }
    }
}

/// A client of one API server, with a rate limit of its own.
pub struct ApiClient {
    pub access: Arc<Access>,
    rate_limit: RateLimit,
    /// When the rate limit's token bucket will be full again, if no further request is made.
    bucket_full_at: Mutex<Instant>,
    in_flight: Semaphore,
    /// The API version of each custom kind whose CRD has been read.
    versions: Mutex<BTreeMap<GroupKind, String>>,
}

async fn read_body(mut body: Body) -> Result<String, RequestError> {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        if let Some(data) = frame.map_err(kube_error)?.data_ref() {
            bytes.extend_from_slice(data);
        }
        if bytes.len() > MAX_RESPONSE_BYTES {
            return Err(RequestError::ResponseTooLarge);
        }
    }
    String::from_utf8(bytes).map_err(|_| local_error("the server's answer is not text").into())
}

/// An API server explains an error in a Status, but a proxy in front of it may send any text.
fn error_response(code: StatusCode, body: &str) -> ApiError {
    let status = match serde_json::from_str::<Status>(body) {
        Ok(status) if !status.message.is_empty() => status,
        _ => {
            let excerpt = body[..body.floor_char_boundary(1024)].trim();
            Status::failure(format!("{code} {excerpt}").trim(), "")
        }
    };
    status_error(status.with_code(code.as_u16()))
}

impl ApiClient {
    pub fn new(access: &Arc<Access>, rate_limit: RateLimit) -> Arc<Self> {
        Arc::new(Self {
            access: access.clone(),
            rate_limit,
            bucket_full_at: Mutex::new(Instant::now()),
            in_flight: Semaphore::new(MAX_IN_FLIGHT),
            versions: Mutex::default(),
        })
    }

    /// Returns the body of a successful response as a stream. No limit and no timeout applies.
    pub async fn stream(&self, request: Request) -> Result<Body, ApiError> {
        self.access.refresh_if_due();
        let response = match self.access.active_client().client.send(request.map(Body::from)).await
        {
            Ok(response) => response,
            Err(error) => {
                self.access.note_failure(None);
                return Err(kube_error(error));
            }
        };
        let (head, body) = response.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let text = read_body(body).await?;
        self.access.note_failure(Some(head.status.as_u16()));
        let asked = head
            .headers
            .get(http::header::RETRY_AFTER)
            .and_then(|it| it.to_str().ok()?.parse().ok());
        let retry_after = asked.map(|seconds| Duration::from_secs(seconds).min(MAX_RETRY_AFTER));
        Err(ApiError { retry_after, ..error_response(head.status, &text) })
    }

    /// Bypasses the rate limit, which must never delay the renewal of a Lease.
    pub async fn send_now(
        &self,
        request: Request,
        timeout: Duration,
    ) -> Result<String, RequestError> {
        let exchange = async { read_body(self.stream(request).await?).await };
        let Ok(outcome) = tokio::time::timeout(timeout, exchange).await else {
            self.access.note_failure(None);
            return Err(local_error(format!("no answer within {}s", timeout.as_secs())).into());
        };
        outcome
    }

    /// Waits for the rate limit, and then sends the request unless `check` fails. The check comes
    /// last because a Lease can expire during the wait.
    pub async fn send_if(
        &self,
        request: Request,
        check: impl Fn() -> Result<(), ApiError>,
    ) -> Result<String, RequestError> {
        let _slot = self.in_flight.acquire().await;
        if let Some(delay) = self.take_token() {
            tokio::time::sleep(delay).await;
        }
        check()?;
        self.send_now(request, REQUEST_TIMEOUT).await
    }

    /// Sends a request that writes nothing, and so needs no check.
    pub async fn read(&self, request: Request) -> Result<String, ApiError> {
        Ok(self.send_if(request, || Ok(())).await?)
    }

    /// Counts one request against the rate limit, and returns how long it must wait, if at all.
    fn take_token(&self) -> Option<Duration> {
        let interval = Duration::from_secs(1) / self.rate_limit.per_second.max(1);
        let mut full_at = self.bucket_full_at.lock().unwrap_or_else(PoisonError::into_inner);
        *full_at = (*full_at).max(Instant::now()) + interval;
        full_at.duration_since(Instant::now()).checked_sub(interval * self.rate_limit.burst.max(1))
    }

    fn versions(&self) -> MutexGuard<'_, BTreeMap<GroupKind, String>> {
        self.versions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has the CRDs read again, since an upgrade of Cluster API may have changed their versions.
    pub fn forget_versions(&self) {
        self.versions().clear();
    }

    /// The objects of a kind in `namespace`, or in all namespaces if that is empty.
    pub async fn collection(
        &self,
        source: &Source,
        namespace: &str,
    ) -> Result<Collection, ApiError> {
        let kind = match source {
            Source::Workload(kind) | Source::PodModel(kind) => {
                return Ok(Collection::new(kind.group(), kind.version(), namespace, kind.plural()));
            }
            Source::Crds => return Ok(Collection::crds()),
            Source::Management(kind)
            | Source::Infrastructure(kind)
            | Source::Confidential(kind) => kind,
        };
        let group = escaped(&kind.group).replace("%2E", ".");
        let plural = discovery::plural(&kind.kind);
        let version = if group.is_empty() || *kind == GroupKind::lease() {
            "v1".into()
        } else {
            self.version_of(kind, &format!("{plural}.{group}")).await?
        };
        Ok(Collection::new(&group, &version, namespace, &plural))
    }

    async fn version_of(&self, kind: &GroupKind, crd_name: &str) -> Result<String, ApiError> {
        if let Some(version) = self.versions().get(kind) {
            return Ok(version.clone());
        }
        let text = self.read(Collection::crds().get(crd_name)?).await?;
        let crd = serde_json::from_str(&text).map_err(local_error)?;
        let Some(version) = discovery::version_to_use(&crd) else {
            return Err(local_error(format!("CRD {crd_name} serves no version")));
        };
        Ok(self.versions().entry(kind.clone()).or_insert(version.into()).clone())
    }

    /// Reads the Cluster as a list of one, so that the permission to list Clusters is enough.
    pub async fn read_cluster(&self, cluster: &NamespacedName) -> Result<Fact, ApiError> {
        let clusters = self.collection(&Source::clusters(), cluster.namespace()).await?;
        let request = clusters.list_by_fields(&format!("metadata.name={}", cluster.name()))?;
        let text = self.read(request).await?;
        let page: Page = serde_json::from_str(&text).map_err(local_error)?;
        page.facts(&Source::clusters())?.pop().ok_or_else(|| ApiError {
            code: Some(404),
            ..local_error(format!("Cluster {cluster} does not exist"))
        })
    }
}

/// The clients of the workload and the management cluster, and the Cluster that links the two.
pub struct ApiClients {
    pub workload: Arc<ApiClient>,
    pub management: Arc<ApiClient>,
    pub cluster: OnceLock<NamespacedName>,
}

impl ApiClients {
    pub fn new(connection: &Connection) -> Arc<Self> {
        Arc::new(Self {
            workload: ApiClient::new(&connection.workload, connection.rate_limit),
            management: ApiClient::new(&connection.management, connection.rate_limit),
            cluster: OnceLock::new(),
        })
    }

    pub fn of(&self, source: &Source) -> &Arc<ApiClient> {
        if source.is_in_workload_cluster() { &self.workload } else { &self.management }
    }

    pub fn cluster(&self) -> Result<&NamespacedName, ApiError> {
        self.cluster.get().ok_or_else(|| local_error("the Cluster has not been found yet"))
    }

    /// In the management cluster, `namespace` is ignored and the Cluster's namespace is used.
    pub async fn collection(
        &self,
        source: &Source,
        namespace: &str,
    ) -> Result<Collection, ApiError> {
        let namespace =
            if source.is_in_workload_cluster() { namespace } else { self.cluster()?.namespace() };
        self.of(source).collection(source, namespace).await
    }
}
