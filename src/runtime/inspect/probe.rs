//! Single requests to one API server for `doctor`, each with a short timeout.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use http::HeaderValue;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use karpenter_capi_core::{
    api::kind::{GroupKind, Kind, Source},
    capi::{azure::cloud_provider::Secret, inventory::text},
    model::names::NamespacedName,
};
use karpenter_capi_engine::protocol::ApiError;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::{
    doctor::{
        Reading,
        controller::LeaseState,
        crds::{Definition, Served},
        permissions::Permission,
        servers::{Contact, ServerInfo},
    },
    runtime::{
        RateLimit,
        access::Access,
        api::{ApiClient, Collection, Request, local_error, metadata_only},
        lease,
    },
};

const MAX_CONCURRENT_REVIEWS: usize = 16;

/// A client of a server that has answered and has accepted our credentials.
#[derive(Clone)]
pub struct ServerProbe {
    client: Arc<ApiClient>,
    request_timeout: Duration,
    /// The server's Kubernetes version.
    pub version: String,
    /// The user that the server takes us for, if it can say.
    pub user: Option<String>,
}

impl<T> From<Result<T, ApiError>> for Reading<T> {
    fn from(outcome: Result<T, ApiError>) -> Self {
        match outcome {
            Ok(found) => Self::Found(found),
            Err(ApiError { code: Some(404), .. }) => Self::Absent,
            Err(error) => Self::Unknown(error.message),
        }
    }
}

impl ServerProbe {
    /// Returns how the attempt went and, if it succeeded, a probe of the server.
    pub async fn connect(
        access: anyhow::Result<Arc<Access>>,
        request_timeout: Duration,
    ) -> (Contact, Option<Self>) {
        let access = match access {
            Ok(access) => access,
            Err(error) => return (Contact::Unconfigured(format!("{error:#}")), None),
        };
        // The address is shown, so any user and password in the URL are left out.
        let uri = access.active_client().address;
        let host = uri.authority().and_then(|authority| authority.as_str().rsplit('@').next());
        let address = host.unwrap_or_default().into();
        let probe = Self {
            client: ApiClient::new(&access, RateLimit::default()),
            request_timeout,
            version: String::new(),
            user: None,
        };
        let contact = Contact::Tried { address, answer: probe.version_and_user().await };
        let probe = contact.greeting().map(|server| Self {
            version: server.version.clone(),
            user: server.user.clone(),
            ..probe
        });
        (contact, probe)
    }

    async fn version_and_user(&self) -> Result<ServerInfo, ApiError> {
        let request = http::Request::get("/version").body(Vec::new()).map_err(local_error)?;
        let build_info = self.send(request).await?;
        let Some(version) = text(&build_info["gitVersion"]) else {
            return Err(local_error("it is not a Kubernetes API server"));
        };
        let reviews = Collection::new("authentication.k8s.io", "v1", "", "selfsubjectreviews");
        let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
        let user = match self.send(reviews.create(&review)?).await {
            Err(ApiError { code: Some(404), .. }) => None,
            outcome => text(&outcome?["status"]["userInfo"]["username"]).map(Into::into),
        };
        Ok(ServerInfo { version: version.into(), user })
    }

    pub fn access(&self) -> Arc<Access> {
        self.client.access.clone()
    }

    async fn send(&self, request: Request) -> Result<Value, ApiError> {
        let text = self.client.send_now(request, self.request_timeout).await?;
        serde_json::from_str(&text).map_err(|_| local_error("its answer is not JSON"))
    }

    async fn get(&self, collection: &Collection, name: &str) -> Result<Value, ApiError> {
        self.send(collection.get(name)?).await
    }

    /// Reads only the `metadata` of an object.
    pub async fn metadata(&self, collection: &Collection, name: &str) -> Reading<Value> {
        let read = async {
            let mut object = self.send(metadata_only(collection.get(name)?)).await?;
            Ok(object.get_mut("metadata").map(Value::take).unwrap_or_default())
        };
        read.await.into()
    }

    pub async fn secret(&self, key: &NamespacedName) -> Reading<Secret> {
        // A proxy between us and the server could quote the Secret in an error.
        let redact = |error: ApiError| match error.code {
            Some(403) => ApiError { message: "that is forbidden".into(), ..error },
            Some(code) => ApiError { message: format!("the server answered {code}"), ..error },
            None => error,
        };
        let outcome = self.get(&Collection::secrets(key.namespace()), key.name()).await;
        outcome.map(Secret::of).map_err(redact).into()
    }

    async fn crd(&self, group: &str, version: &str, plural: &str) -> Result<Served, ApiError> {
        let crd = self.get(&Collection::crds(), &format!("{plural}.{group}")).await?;
        Ok(Served { crd, version: version.into(), plural: plural.into() })
    }

    /// Reads one of our own CRDs.
    pub async fn own_crd(&self, kind: Kind) -> Definition {
        let found = self.crd(kind.group(), kind.version(), kind.plural()).await.into();
        Definition { kind: GroupKind::new(kind.group(), kind.name()), found }
    }

    /// Reads a CRD of Cluster API or of a provider, with the version that the controller would use.
    pub async fn management_crd(&self, kind: &GroupKind) -> Definition {
        let read = async {
            let source = Source::Management(kind.clone());
            let lookup = timeout(self.request_timeout, self.client.collection(&source, "")).await;
            let collection = lookup.map_err(|_| local_error("no answer"))??;
            let (version, plural) = collection.version_and_plural();
            self.crd(&kind.group, version, plural).await
        };
        Definition { kind: kind.clone(), found: read.await.into() }
    }

    async fn lease_spec(&self, key: &NamespacedName) -> Result<LeaseSpec, ApiError> {
        let lease = self.get(&Collection::leases(key.namespace()), key.name()).await?;
        let lease: Lease = serde_json::from_value(lease).map_err(local_error)?;
        Ok(lease.spec.unwrap_or_default())
    }

    /// Finds out whether a Lease is being renewed. Our clock may disagree with the holder's, so a
    /// Lease that looks old is read again after the time of one renewal.
    pub async fn lease_state(&self, key: &NamespacedName) -> Reading<LeaseState> {
        let read = async {
            let first = self.lease_spec(key).await?;
            let Some(holder) = lease::holder_of(&first) else {
                return Ok(LeaseState::Released);
            };
            if let Some(renewed) = &first.renew_time
                && Timestamp::now().duration_since(renewed.0).unsigned_abs() < lease::LEASE_DURATION
            {
                return Ok(LeaseState::Renewed(holder.into()));
            }
            sleep(lease::RENEW_INTERVAL + lease::RETRY_INTERVAL).await;
            if self.lease_spec(key).await? == first {
                return Ok(LeaseState::Lapsed(holder.into()));
            }
            Ok(LeaseState::Renewed(holder.into()))
        };
        read.await.into()
    }

    async fn allows(
        &self,
        Permission { target, verb }: &Permission,
        user: Option<&str>,
    ) -> Result<bool, ApiError> {
        let (resource, subresource) =
            target.resource.split_once('/').unwrap_or((&target.resource, ""));
        let attributes = json!({
            "verb": verb,
            "group": target.group,
            "resource": resource,
            "subresource": subresource,
            "namespace": target.namespace,
            "name": target.name,
        });
        let review = json!({
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": attributes},
        });
        let reviews = Collection::new("authorization.k8s.io", "v1", "", "selfsubjectaccessreviews");
        let mut request = reviews.create(&review)?;
        if let Some(user) = user {
            // No groups are impersonated, because the server adds a ServiceAccount's groups itself.
            let user = HeaderValue::from_bytes(user.as_bytes()).map_err(local_error)?;
            request.headers_mut().insert("impersonate-user", user);
        }
        Ok(self.send(request).await?["status"]["allowed"] == true)
    }

    /// Returns the permissions that `user` lacks. Without a user, it checks our own.
    pub async fn denied(
        &self,
        needed: Vec<Permission>,
        user: Option<&str>,
    ) -> Result<Vec<Permission>, ApiError> {
        let mut reviews = stream::iter(needed)
            .map(async |permission| {
                let is_allowed = self.allows(&permission, user).await?;
                Ok::<_, ApiError>((permission, is_allowed))
            })
            .buffered(MAX_CONCURRENT_REVIEWS);
        let mut denied = Vec::new();
        while let Some((permission, is_allowed)) = reviews.try_next().await? {
            if !is_allowed {
                denied.push(permission);
            }
        }
        Ok(denied)
    }
}
