//! Requests to one API server, and where each kind is served.

use std::{
    collections::BTreeMap,
    error::Error,
    sync::{Mutex, OnceLock, PoisonError},
    time::Duration,
};

use http::{Method, Request, header};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Client;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tokio::{sync::Semaphore, time::Instant};

use super::connect::{Connection, Rate};
use crate::{
    api::kind::{GroupKind, Source},
    engine::protocol::Failure,
    model::names::NamespacedName,
};

const TIMEOUT: Duration = Duration::from_secs(30);
const MOST_IN_FLIGHT: usize = 16;
pub const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";

/// Keeps a name one segment of a path, or one value of a query, whatever it holds.
pub fn escaped(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');
    utf8_percent_encode(text, RESERVED).to_string()
}

impl Failure {
    pub(super) fn unanswered(message: impl ToString) -> Self {
        Self { code: None, message: message.to_string(), fields: Vec::new() }
    }
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => {
                let causes = status.details.into_iter().flat_map(|details| details.causes);
                Self {
                    code: Some(status.code),
                    message: status.message,
                    fields: causes.map(|cause| cause.field).collect(),
                }
            }
            other => {
                let root = std::iter::successors(Some(&other as &dyn Error), |error| (*error).source()).last();
                Self::unanswered(root.unwrap_or(&other))
            }
        }
    }
}

pub struct Server {
    pub client: Client,
    rate: Rate,
    /// When the requests made so far will have been paid for.
    paid_until: Mutex<Instant>,
    in_flight: Semaphore,
}

impl Server {
    pub fn new(client: Client, rate: Rate) -> Self {
        Self { client, rate, paid_until: Instant::now().into(), in_flight: Semaphore::new(MOST_IN_FLIGHT) }
    }

    /// Waits for the rate limit. `check` then has the last word before the request goes out.
    pub async fn send_if(
        &self,
        request: Request<Vec<u8>>,
        check: impl Fn() -> Result<(), Failure>,
    ) -> Result<String, Failure> {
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
        let answer = tokio::time::timeout(TIMEOUT, self.client.request_text(request)).await;
        Ok(answer.map_err(|_| Failure::unanswered(format!("no answer within {}s", TIMEOUT.as_secs())))??)
    }

    pub async fn get(&self, path: &str) -> Result<String, Failure> {
        self.send_if(request(Method::GET, path, None)?, || Ok(())).await
    }
}

pub fn request(method: Method, path: &str, body: Option<&Value>) -> Result<Request<Vec<u8>>, Failure> {
    let content_type = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
    let builder = Request::builder().method(method).uri(path).header(header::CONTENT_TYPE, content_type);
    builder.body(body.map(|body| body.to_string().into_bytes()).unwrap_or_default()).map_err(Failure::unanswered)
}

/// Both servers, and the Cluster that links them.
pub struct Servers {
    pub workload: Server,
    pub management: Server,
    pub cluster: OnceLock<NamespacedName>,
    versions: Mutex<BTreeMap<GroupKind, String>>,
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
    let served = |name: &&str| crd.spec.versions.iter().any(|version| version.served && version.name == *name);
    let mut contracts = ["v1beta2", "v1beta1"].into_iter();
    let declared =
        contracts.find_map(|contract| crd.metadata.labels.as_ref()?.get(&format!("cluster.x-k8s.io/{contract}")));
    let newest = declared
        .and_then(|all| all.split('_').filter(served).max_by_key(|name| kube::core::Version::parse(name).generation()));
    newest.or_else(|| Some(crd.spec.versions.iter().filter(|it| it.served).max_by_key(|it| it.storage)?.name.as_str()))
}

impl Servers {
    pub fn new(connection: &Connection) -> Self {
        let [workload, management] =
            [&connection.workload, &connection.management].map(|it| Server::new(it.clone(), connection.rate));
        Self { workload, management, cluster: OnceLock::new(), versions: Mutex::default() }
    }

    pub fn of(&self, source: &Source) -> &Server {
        if source.is_in_workload_cluster() { &self.workload } else { &self.management }
    }

    fn versions(&self) -> std::sync::MutexGuard<'_, BTreeMap<GroupKind, String>> {
        self.versions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An upgrade of Cluster API may have changed them.
    pub fn forget_versions(&self) {
        self.versions().clear();
    }

    /// The path of a management kind in `namespace`, or in all namespaces if that is empty.
    pub async fn management_path(&self, kind: &GroupKind, namespace: &str) -> Result<String, Failure> {
        let (group, plural) = (escaped(&kind.group).replace("%2E", "."), plural(&kind.kind));
        if group.is_empty() {
            return Ok(path("", "v1", namespace, &plural));
        }
        let known = self.versions().get(kind).cloned();
        let version = match known {
            Some(version) => version,
            None => {
                let text = self
                    .management
                    .get(&format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{plural}.{group}"))
                    .await?;
                let crd = serde_json::from_str(&text).map_err(Failure::unanswered)?;
                let version = version_to_use(&crd)
                    .ok_or_else(|| Failure::unanswered(format!("CRD {plural}.{group} serves no version")))?;
                self.versions().entry(kind.clone()).or_insert(version.into()).clone()
            }
        };
        Ok(path(&group, &version, namespace, &plural))
    }

    /// Management objects are always in the Cluster's namespace.
    pub async fn collection(&self, source: &Source, namespace: &str) -> Result<String, Failure> {
        match (source, self.cluster.get()) {
            (Source::Workload(kind) | Source::PodModel(kind), _) => {
                Ok(path(kind.group(), kind.version(), namespace, kind.plural()))
            }
            (Source::Management(kind) | Source::Infrastructure(kind) | Source::Confidential(kind), Some(cluster)) => {
                self.management_path(kind, cluster.namespace()).await
            }
            (_, None) => Err(Failure::unanswered("the Cluster has not been found yet")),
        }
    }
}

fn path(group: &str, version: &str, namespace: &str, plural: &str) -> String {
    let root = if group.is_empty() { format!("/api/{version}") } else { format!("/apis/{group}/{version}") };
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
            (json!({"cluster.x-k8s.io/v1beta1": "v1beta1", "cluster.x-k8s.io/v1beta2": "v1beta2_v1beta3"}), "v1beta2"),
            (json!({}), "v1alpha4"),
        ];
        for (labels, expected) in cases {
            let versions = ["v1alpha4", "v1beta1", "v1beta2"]
                .map(|name| json!({"name": name, "served": true, "storage": name == "v1alpha4"}));
            let crd = serde_json::from_value(json!({"metadata": {"labels": labels}, "spec": {"versions": versions}}))
                .unwrap();
            assert_eq!(version_to_use(&crd), Some(expected));
        }
    }

    #[test]
    fn a_name_stays_one_segment() {
        assert_eq!(escaped("../secrets/a?b"), "%2E%2E%2Fsecrets%2Fa%3Fb");
    }
}
