//! The way in to one API server, which outlasts any one set of credentials.

pub mod endpoints;
pub mod kubeconfig;
mod oidc;
mod proxy;

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::Uri;
use jiff::Timestamp;
use karpenter_capi_core::{
    capi::inventory::text,
    model::{duration::after, names::NamespacedName},
};
use kube::{Client, Config, config::Kubeconfig};
use serde_json::{Value, json};
use tokio::time::Instant;

use self::kubeconfig::without_contents;
use super::api::{Server, escaped};

/// How often the kubeconfig is read again: ordinarily, and while requests fail.
const REVIEW: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(2);

pub enum Origin {
    File(PathBuf),
    /// `$KUBECONFIG`, or `~/.kube/config`.
    Ambient,
    Given(Box<Kubeconfig>),
    Secret(Arc<Server>, NamespacedName),
}

#[derive(Clone)]
pub struct Issued {
    pub client: Client,
    pub address: Uri,
    expiry: Option<Timestamp>,
}

struct Current {
    issued: Issued,
    reviewed_at: Instant,
    has_failed: bool,
    was_refused: bool,
}

/// What makes the next client.
struct Issuer {
    origin: Origin,
    /// Fixed at the start, so that `kubectl config use-context` does not turn a controller on another cluster.
    context: Option<String>,
    last_read: Value,
    session: Option<oidc::Session>,
    complaint: Option<String>,
}

pub struct Access {
    current: Mutex<Current>,
    /// `None` in a pod, where the client itself reads its token again.
    issuer: Option<tokio::sync::Mutex<Issuer>>,
}

async fn from_secret(management: &Server, key: &NamespacedName) -> Result<Kubeconfig> {
    let path =
        format!("/api/v1/namespaces/{}/secrets/{}", escaped(key.namespace()), escaped(key.name()));
    let secret =
        Box::pin(management.get(&path)).await.map_err(|failure| anyhow!(failure.message))?;
    let secret: Value = serde_json::from_str(&secret).unwrap_or_default();
    let bytes = text(&secret["data"]["value"]).and_then(|value| BASE64_STANDARD.decode(value).ok());
    let yaml = bytes
        .and_then(|bytes| String::from_utf8(bytes).ok())
        .context("it has no kubeconfig under the key value")?;
    let kubeconfig = Kubeconfig::from_yaml(&yaml).map_err(without_contents)?;
    kubeconfig::check_self_contained(&kubeconfig).map(|()| kubeconfig)
}

impl Issuer {
    /// `None` if there is nothing new to make one from.
    async fn issue(&mut self, is_needed: bool) -> Result<Option<Issued>> {
        let read = match &self.origin {
            Origin::File(path) => Kubeconfig::read_from(path).map_err(without_contents)?,
            Origin::Ambient => Kubeconfig::read().map_err(without_contents)?,
            Origin::Given(kubeconfig) => Kubeconfig::clone(kubeconfig),
            Origin::Secret(management, key) => from_secret(management, key).await?,
        };
        let is_new = json!(read) != self.last_read;
        if !is_new && !is_needed {
            return Ok(None);
        }
        if self.context.is_none() || matches!(self.origin, Origin::Secret(..)) {
            self.context.clone_from(&read.current_context);
        }
        let mut config = kubeconfig::config(&read, self.context.as_deref().unwrap_or_default())?;
        let mut expiry = None;
        if let Some(provider) =
            config.auth_info.auth_provider.take_if(|provider| provider.name == "oidc")
        {
            self.session.take_if(|_| is_new);
            let (token, end) =
                self.session.get_or_insert(oidc::Session(provider.config)).token().await?;
            (config.auth_info.token, expiry) = (Some(token.into()), Some(end));
        }
        let (address, client) = (config.cluster_url.clone(), kubeconfig::client(config).await?);
        self.last_read = json!(read);
        Ok(Some(Issued { address, expiry: expiry.or(*client.valid_until()), client }))
    }
}

impl Access {
    fn new(issued: Issued, issuer: Option<Issuer>) -> Arc<Self> {
        let current =
            Current { issued, reviewed_at: Instant::now(), has_failed: false, was_refused: false };
        Arc::new(Self { current: current.into(), issuer: issuer.map(Into::into) })
    }

    pub async fn open(origin: Origin) -> Result<Arc<Self>> {
        let mut issuer = Issuer {
            origin,
            context: None,
            last_read: Value::Null,
            session: None,
            complaint: None,
        };
        let Some(issued) = issuer.issue(true).await? else { bail!("it is empty") };
        Ok(Self::new(issued, Some(issuer)))
    }

    pub async fn in_pod(config: Config) -> Result<Arc<Self>> {
        let (address, client) = (config.cluster_url.clone(), kubeconfig::client(config).await?);
        Ok(Self::new(Issued { client, address, expiry: None }, None))
    }

    fn current(&self) -> MutexGuard<'_, Current> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn issued(&self) -> Issued {
        self.current().issued.clone()
    }

    /// `code` is `None` if the server did not answer, as after a change of its address or certificate authority.
    pub fn note_failure(&self, code: Option<u16>) {
        let mut current = self.current();
        current.was_refused |= code == Some(401);
        current.has_failed |= code.is_none();
    }

    /// Starts a review if one is due. No request waits for it, so a slow plugin or Secret holds nothing up.
    pub fn keep_fresh(self: &Arc<Self>) {
        let mut current = self.current();
        let is_expiring =
            current.issued.expiry.is_some_and(|end| end <= after(Timestamp::now(), oidc::MARGIN));
        let is_needed = is_expiring || current.was_refused;
        if current.reviewed_at.elapsed()
            >= if is_needed || current.has_failed { RETRY } else { REVIEW }
        {
            current.reviewed_at = Instant::now();
            let access = self.clone();
            tokio::spawn(tracing::Instrument::in_current_span(async move {
                access.review(is_needed).await
            }));
        }
    }

    async fn review(&self, is_needed: bool) {
        let Some(Ok(mut issuer)) = self.issuer.as_ref().map(tokio::sync::Mutex::try_lock) else {
            return;
        };
        let outcome = tokio::time::timeout(REVIEW * 2, issuer.issue(is_needed)).await;
        let complaint = match outcome.context("no answer").flatten() {
            Ok(issued) => {
                let mut current = self.current();
                current.has_failed = false;
                if let Some(issued) = issued {
                    tracing::debug!(server = %issued.address, "renewed the credentials");
                    (current.issued, current.was_refused) = (issued, false);
                }
                None
            }
            Err(error) => Some(format!("{error:#}")),
        };
        if let Some(why) = complaint.as_ref().filter(|_| complaint != issuer.complaint) {
            tracing::warn!(server = %self.issued().address, "cannot renew the credentials, so the last ones stay: {why}");
        }
        issuer.complaint = complaint;
    }
}
