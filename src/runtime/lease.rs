//! Taking and keeping a Lease. Only this process's monotonic clock judges expiry, so clocks need not agree.

use std::{sync::Arc, time::Duration};

use http::Method;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use karpenter_capi_core::{
    api::meta::Owner,
    capi::inventory::{Document, text},
    model::{
        keys,
        names::{NamespacedName, suffixed},
        path::merge,
    },
};
use karpenter_capi_engine::protocol::ApiError;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    api::{Server, escaped, request, unanswered},
    execute::MANAGER,
};

pub const DURATION: Duration = Duration::from_secs(15);
/// Shorter than the duration, so that a holder has stopped writing before another can start.
pub const TERM: Duration = Duration::from_secs(10);
pub const RENEWAL: Duration = Duration::from_secs(3);
pub const POLL: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(5);

pub fn own_identity() -> String {
    suffixed(&std::env::var("HOSTNAME").unwrap_or(MANAGER.into()), super::entropy())
}

/// The Lease that whoever serves a Cluster holds, in any mode.
pub fn key_for(cluster: &NamespacedName) -> NamespacedName {
    NamespacedName::new(cluster.namespace(), &format!("{}-{MANAGER}", cluster.name()))
}

/// A Lease's `spec`, and since when it has been like that.
#[derive(Clone)]
pub struct Sighting {
    pub spec: Value,
    pub since: Instant,
}

impl Sighting {
    /// `None` once it has been released, or has expired.
    pub fn holder(&self) -> Option<&str> {
        let duration =
            self.spec["leaseDurationSeconds"].as_u64().map_or(DURATION, Duration::from_secs);
        text(&self.spec["holderIdentity"]).filter(|_| self.since.elapsed() < duration)
    }
}

#[derive(Debug, PartialEq)]
pub enum Standing {
    OursUntil(Instant),
    HeldBy(String),
}

pub struct Lease {
    server: Arc<Server>,
    pub key: NamespacedName,
    identity: String,
    /// Its labels and owner.
    metadata: Value,
    pub rival: Option<Sighting>,
    /// As we last wrote it, so that a renewal is one request.
    written: Option<Value>,
}

impl Lease {
    pub fn new(server: &Arc<Server>, key: NamespacedName, identity: &str, metadata: Value) -> Self {
        Self {
            server: server.clone(),
            key,
            identity: identity.into(),
            metadata,
            rival: None,
            written: None,
        }
    }

    /// The Cluster owns it, so that it goes with the Cluster.
    pub fn of_cluster(server: &Arc<Server>, cluster: &Document, identity: &str) -> Self {
        let owner = Owner::new(&cluster.api_version, "Cluster", &cluster.metadata);
        let metadata = json!({"labels": {keys::MANAGED_BY: MANAGER}, "ownerReferences": [owner]});
        Self::new(server, key_for(&cluster.metadata.namespaced_name()), identity, metadata)
    }

    async fn send(&self, method: Method, body: Option<&Value>) -> Result<Value, ApiError> {
        let mut path = format!(
            "/apis/coordination.k8s.io/v1/namespaces/{}/leases",
            escaped(self.key.namespace())
        );
        if method != Method::POST {
            path = format!("{path}/{}", escaped(self.key.name()));
        }
        let answer = self.server.send_at_once(request(method, &path, body)?, PATIENCE).await?;
        serde_json::from_str(&answer).map_err(unanswered)
    }

    async fn read(&self) -> Result<Value, ApiError> {
        match self.send(Method::GET, None).await {
            Err(ApiError { code: Some(404), .. }) => Ok(Value::Null),
            read => read,
        }
    }

    async fn write(&mut self, mut lease: Value) -> Result<Standing, ApiError> {
        let (asked, now) = (Instant::now(), MicroTime(jiff::Timestamp::now()));
        let method = if lease.is_null() { Method::POST } else { Method::PUT };
        if lease["spec"]["holderIdentity"] != self.identity {
            let transitions = lease["spec"]["leaseTransitions"]
                .as_i64()
                .map_or(0, |count| count.saturating_add(1));
            let spec = json!({"holderIdentity": self.identity, "acquireTime": now, "leaseTransitions": transitions});
            merge(&mut lease, &json!({"metadata": self.metadata, "spec": spec}));
        }
        let spec = json!({"renewTime": now, "leaseDurationSeconds": DURATION.as_secs()});
        merge(&mut lease, &json!({"metadata": {"name": self.key.name()}, "spec": spec}));
        (self.written, self.rival) = (Some(self.send(method, Some(&lease)).await?), None);
        Ok(Standing::OursUntil(asked + TERM))
    }

    /// Takes or renews it. If anyone has had it since we last did, or it was deleted, that is said once first.
    pub async fn claim(&mut self) -> Result<Standing, ApiError> {
        if let Some(written) = self.written.clone() {
            match self.write(written).await {
                Err(ApiError { code: Some(404 | 409), .. }) => {}
                outcome => return outcome,
            }
        }
        let found = self.read().await?;
        if found["spec"]["holderIdentity"] != self.identity {
            // Deleting a Lease does not stop its holder at once.
            if !found.is_null()
                && self.rival.as_ref().is_none_or(|rival| rival.spec != found["spec"])
            {
                self.rival = Some(Sighting { spec: found["spec"].clone(), since: Instant::now() });
            }
            let holder = self.rival.as_ref().and_then(Sighting::holder);
            if self.written.take().is_some() || holder.is_some() {
                return Ok(Standing::HeldBy(holder.unwrap_or("nobody").into()));
            }
        }
        match self.write(found).await {
            Err(ApiError { code: Some(409), .. }) if self.written.is_none() => {
                Ok(Standing::HeldBy("another".into()))
            }
            outcome => outcome,
        }
    }

    /// Returns when the first term ends.
    pub async fn acquire(&mut self) -> Instant {
        let mut last = None;
        loop {
            let (lease, outcome) = (self.key.clone(), self.claim().await);
            match &outcome {
                Ok(Standing::OursUntil(end)) => return *end,
                _ if last.as_ref() == Some(&outcome) => {}
                Ok(Standing::HeldBy(holder)) => {
                    tracing::info!(%lease, holder, "waiting: another controller holds the lease")
                }
                Err(why) => {
                    tracing::error!(%lease, "cannot take the lease, so nothing is launched or removed: {}", why.message)
                }
            }
            last = Some(outcome);
            sleep(POLL).await;
        }
    }

    /// Renews it, passing on each term's end, until it is lost. An outage only lets a term run out.
    pub async fn keep(&mut self, extend: impl Fn(Option<Instant>)) {
        let mut is_failing = false;
        loop {
            sleep(if is_failing { POLL } else { RENEWAL }).await;
            let outcome = self.claim().await;
            match &outcome {
                Ok(Standing::OursUntil(end)) => extend(Some(*end)),
                Ok(Standing::HeldBy(holder)) => {
                    extend(None);
                    return tracing::warn!(lease = %self.key, holder, "lost the lease");
                }
                Err(_) if is_failing => {}
                Err(why) => {
                    tracing::warn!(lease = %self.key, "cannot renew the lease; writes stop until it is: {}", why.message)
                }
            }
            is_failing = outcome.is_err();
        }
    }

    /// Lets the next controller start at once.
    pub async fn release(&mut self) {
        let give_up = async |lease: &Self| {
            let mut found = lease.read().await?;
            if found["spec"]["holderIdentity"] == lease.identity {
                found["spec"]["holderIdentity"].take();
                lease.send(Method::PUT, Some(&found)).await?;
            }
            Ok::<_, ApiError>(())
        };
        if self.written.take().is_some()
            && give_up(self).await.is_err_and(|why| why.code != Some(404))
        {
            tracing::warn!(lease = %self.key, "could not release the lease; it will expire");
        }
    }

    /// For one that only shows that its holder is alive.
    pub async fn delete(&self) {
        _ = self.send(Method::DELETE, None).await;
    }
}
