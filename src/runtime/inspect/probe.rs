//! Single questions to one API server, none of which waits long.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use http::{HeaderValue, Method, Request, header};
use jiff::Timestamp;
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
        controller::Tenancy,
        crds::{Definition, Served},
        permissions::Permission,
        servers::{Contact, Greeting},
    },
    runtime::{
        Rate,
        access::Access,
        api::{CRDS, Server, escaped, request, unanswered},
        lease,
    },
};

const REVIEWS_AT_ONCE: usize = 16;

#[derive(Clone)]
pub struct Probe {
    server: Arc<Server>,
    patience: Duration,
    pub version: String,
    pub user: Option<String>,
}

impl<T> From<Result<T, ApiError>> for Reading<T> {
    fn from(answer: Result<T, ApiError>) -> Self {
        match answer {
            Ok(found) => Self::Found(found),
            Err(ApiError { code: Some(404), .. }) => Self::Absent,
            Err(failure) => Self::Unknown(failure.message),
        }
    }
}

impl Probe {
    /// There is a probe only of a server that answers, and accepts the credentials.
    pub async fn greet(
        access: anyhow::Result<Arc<Access>>,
        patience: Duration,
    ) -> (Contact, Option<Self>) {
        let access = match access {
            Ok(access) => access,
            Err(error) => return (Contact::Unconfigured(format!("{error:#}")), None),
        };
        // Without any user and password that the URL has.
        let uri = access.issued().address;
        let address = uri
            .authority()
            .and_then(|it| it.as_str().rsplit('@').next())
            .unwrap_or_default()
            .into();
        let probe = Self {
            server: Server::new(&access, Rate::default()),
            patience,
            version: String::new(),
            user: None,
        };
        let contact = Contact::Tried { address, answer: probe.ask_who_we_are().await };
        let greeted = contact.greeting().map(|it| Self {
            version: it.version.clone(),
            user: it.user.clone(),
            ..probe
        });
        (contact, greeted)
    }

    async fn ask_who_we_are(&self) -> Result<Greeting, ApiError> {
        let about = self.get("/version").await?;
        let version = text(&about["gitVersion"])
            .ok_or_else(|| unanswered("it is no Kubernetes API server"))?;
        let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
        let review = request(
            Method::POST,
            "/apis/authentication.k8s.io/v1/selfsubjectreviews",
            Some(&review),
        )?;
        let user = match self.send(review).await {
            Err(ApiError { code: Some(404), .. }) => None,
            answer => text(&answer?["status"]["userInfo"]["username"]).map(Into::into),
        };
        Ok(Greeting { version: version.into(), user })
    }

    pub fn access(&self) -> Arc<Access> {
        self.server.access.clone()
    }

    async fn send(&self, request: Request<Vec<u8>>) -> Result<Value, ApiError> {
        let answer = self.server.send_at_once(request, self.patience).await?;
        serde_json::from_str(&answer).map_err(|_| unanswered("its answer is not JSON"))
    }

    async fn get(&self, path: &str) -> Result<Value, ApiError> {
        self.send(request(Method::GET, path, None)?).await
    }

    pub async fn read(&self, path: &str, accepted: Option<&'static str>) -> Reading<Value> {
        let read = async {
            let mut request = request(Method::GET, path, None)?;
            request
                .headers_mut()
                .extend(accepted.map(|form| (header::ACCEPT, HeaderValue::from_static(form))));
            self.send(request).await
        };
        read.await.into()
    }

    pub async fn secret(&self, key: &NamespacedName) -> Reading<Secret> {
        let path = format!(
            "/api/v1/namespaces/{}/secrets/{}",
            escaped(key.namespace()),
            escaped(key.name())
        );
        // Whatever stands between us and the server could quote the Secret in an error.
        let withheld = |failure: ApiError| match failure.code {
            Some(403) => ApiError { message: "that is forbidden".into(), ..failure },
            Some(code) => ApiError { message: format!("the server answered {code}"), ..failure },
            None => failure,
        };
        self.get(&path).await.map(Secret::of).map_err(withheld).into()
    }

    async fn served(&self, group: &str, version: &str, plural: &str) -> Result<Served, ApiError> {
        let crd = self.get(&format!("{CRDS}/{}", escaped(&format!("{plural}.{group}")))).await?;
        Ok(Served { crd, version: version.into(), plural: plural.into() })
    }

    pub async fn own_definition(&self, kind: Kind) -> Definition {
        let found = self.served(kind.group(), kind.version(), kind.plural()).await.into();
        Definition { kind: GroupKind::new(kind.group(), kind.name()), found }
    }

    pub async fn managed_definition(&self, kind: &GroupKind) -> Definition {
        let read = async {
            // The path that the controller would use ends in the version and the plural.
            let path = timeout(
                self.patience,
                self.server.collection(&Source::Management(kind.clone()), ""),
            )
            .await;
            let path = path.map_err(|_| unanswered("no answer"))??;
            let mut segments = path.rsplit('/');
            let (plural, version) =
                (segments.next().unwrap_or_default(), segments.next().unwrap_or_default());
            self.served(&kind.group, version, plural).await
        };
        Definition { kind: kind.clone(), found: read.await.into() }
    }

    /// Our clock may disagree with the holder's, so a Lease that looks old is given the time of one renewal.
    pub async fn tenancy(&self, key: &NamespacedName) -> Reading<Tenancy> {
        let (namespace, name) = (escaped(key.namespace()), escaped(key.name()));
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{name}");
        let read = async {
            let first = self.get(&path).await?;
            let Some(holder) = text(&first["spec"]["holderIdentity"]) else {
                return Ok(Tenancy::Released);
            };
            let renewed = text(&first["spec"]["renewTime"]).and_then(|time| time.parse().ok());
            if renewed.is_some_and(|at| {
                Timestamp::now().duration_since(at).unsigned_abs() < lease::DURATION
            }) {
                return Ok(Tenancy::Renewed(holder.into()));
            }
            sleep(lease::RENEWAL + lease::POLL).await;
            let has_changed = self.get(&path).await?["spec"] != first["spec"];
            Ok(if has_changed {
                Tenancy::Renewed(holder.into())
            } else {
                Tenancy::Lapsed(holder.into())
            })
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
            "verb": verb, "group": target.group, "resource": resource, "subresource": subresource,
            "namespace": target.namespace, "name": target.name,
        });
        let review = json!({
            "apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": attributes},
        });
        let mut review = request(
            Method::POST,
            "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
            Some(&review),
        )?;
        if let Some(user) = user {
            // The server then adds a ServiceAccount's groups itself.
            let user = HeaderValue::from_bytes(user.as_bytes()).map_err(unanswered)?;
            review.headers_mut().insert("impersonate-user", user);
        }
        Ok(self.send(review).await?["status"]["allowed"] == true)
    }

    /// Those of the permissions that `user`, or else we, lack.
    pub async fn denied(
        &self,
        needed: Vec<Permission>,
        user: Option<&str>,
    ) -> Result<Vec<Permission>, ApiError> {
        let reviews = stream::iter(needed)
            .map(async |it| Ok::<_, ApiError>((!self.allows(&it, user).await?).then_some(it)));
        let answers: Vec<_> = reviews.buffered(REVIEWS_AT_ONCE).try_collect().await?;
        Ok(answers.into_iter().flatten().collect())
    }
}
