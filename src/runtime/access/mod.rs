//! Access to one API server, with credentials that are renewed in the background.

pub mod endpoints;
mod kubeconfig;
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
use tracing::Instrument;

use self::kubeconfig::without_contents;
use super::api::{ApiClient, Collection};

/// How often the kubeconfig is read again.
const REFRESH_INTERVAL: Duration = Duration::from_secs(30);
/// How often it is read again while requests fail, or the credentials are about to expire.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const REFRESH_TIMEOUT: Duration = Duration::from_secs(60);

/// Where a kubeconfig comes from.
pub enum KubeconfigSource {
    File(PathBuf),
    /// `$KUBECONFIG`, or else `~/.kube/config`.
    Environment,
    /// A kubeconfig that was put together from flags.
    Inline(Box<Kubeconfig>),
    /// A Cluster's kubeconfig Secret, and a client of the management cluster that holds it.
    Secret(Arc<ApiClient>, NamespacedName),
}

/// A client with one set of credentials.
#[derive(Clone)]
pub struct ActiveClient {
    pub client: Client,
    pub address: Uri,
    expires_at: Option<Timestamp>,
}

struct State {
    active: ActiveClient,
    refreshed_at: Instant,
    /// Whether a request has gone unanswered since the last refresh.
    was_unreachable: bool,
    /// Whether the server has answered 401 to the active client.
    was_unauthorized: bool,
}

/// Reads a kubeconfig again and again, and builds a client from it when necessary.
struct ClientFactory {
    origin: KubeconfigSource,
    /// The context is fixed at the start, so that `kubectl config use-context` cannot point a
    /// running controller at another cluster.
    context: Option<String>,
    last_kubeconfig: Value,
    oidc_session: Option<oidc::Session>,
    /// The last error that was logged, so that it is not logged again.
    last_error: Option<String>,
}

/// The way to reach one API server. It outlasts any one set of credentials.
pub struct Access {
    state: Mutex<State>,
    /// `None` in a pod, where the client itself reads the ServiceAccount's token again.
    factory: Option<tokio::sync::Mutex<ClientFactory>>,
}

async fn read_from_secret(management: &ApiClient, key: &NamespacedName) -> Result<Kubeconfig> {
    let read =
        async { management.read(Collection::secrets(key.namespace()).get(key.name())?).await };
    let secret = Box::pin(read).await.map_err(|error| anyhow!(error.message))?;
    let secret: Value = serde_json::from_str(&secret).unwrap_or_default();
    let yaml = text(&secret["data"]["value"])
        .and_then(|value| BASE64_STANDARD.decode(value).ok())
        .and_then(|bytes| String::from_utf8(bytes).ok())
        .context("it has no kubeconfig under the key value")?;
    let kubeconfig = Kubeconfig::from_yaml(&yaml).map_err(without_contents)?;
    kubeconfig::check_self_contained(&kubeconfig)?;
    Ok(kubeconfig)
}

impl KubeconfigSource {
    async fn read(&self) -> Result<Kubeconfig> {
        match self {
            Self::File(path) => Kubeconfig::read_from(path).map_err(without_contents),
            Self::Environment => Kubeconfig::read().map_err(without_contents),
            Self::Inline(kubeconfig) => Ok(Kubeconfig::clone(kubeconfig)),
            Self::Secret(management, key) => read_from_secret(management, key).await,
        }
    }
}

impl ClientFactory {
    /// Returns `None` if the kubeconfig is unchanged, unless `is_forced` asks for a client anyway.
    async fn build(&mut self, is_forced: bool) -> Result<Option<ActiveClient>> {
        let kubeconfig = self.origin.read().await?;
        let has_changed = json!(kubeconfig) != self.last_kubeconfig;
        if !has_changed && !is_forced {
            return Ok(None);
        }
        if self.context.is_none() || matches!(self.origin, KubeconfigSource::Secret(..)) {
            self.context.clone_from(&kubeconfig.current_context);
        }
        let context = self.context.as_deref().unwrap_or_default();
        let mut config = kubeconfig::config(&kubeconfig, context)?;
        let mut oidc_expiry = None;
        if let Some(provider) =
            config.auth_info.auth_provider.take_if(|provider| provider.name == "oidc")
        {
            if has_changed {
                self.oidc_session = None;
            }
            let session = self.oidc_session.get_or_insert(oidc::Session(provider.config));
            let (token, expires_at) = session.token().await?;
            config.auth_info.token = Some(token.into());
            oidc_expiry = Some(expires_at);
        }
        let address = config.cluster_url.clone();
        let client = kubeconfig::client(config).await?;
        self.last_kubeconfig = json!(kubeconfig);
        let expires_at = oidc_expiry.or(*client.valid_until());
        Ok(Some(ActiveClient { client, address, expires_at }))
    }
}

impl Access {
    fn new(active: ActiveClient, factory: Option<ClientFactory>) -> Arc<Self> {
        let state = State {
            active,
            refreshed_at: Instant::now(),
            was_unreachable: false,
            was_unauthorized: false,
        };
        Arc::new(Self { state: state.into(), factory: factory.map(Into::into) })
    }

    pub async fn open(origin: KubeconfigSource) -> Result<Arc<Self>> {
        Self::open_context(origin, None).await
    }

    /// Without a `context`, the kubeconfig's current one is used.
    pub async fn open_context(
        origin: KubeconfigSource,
        context: Option<String>,
    ) -> Result<Arc<Self>> {
        let mut factory = ClientFactory {
            origin,
            context,
            last_kubeconfig: Value::Null,
            oidc_session: None,
            last_error: None,
        };
        let Some(active) = factory.build(true).await? else { bail!("it is empty") };
        Ok(Self::new(active, Some(factory)))
    }

    pub async fn in_pod(config: Config) -> Result<Arc<Self>> {
        let address = config.cluster_url.clone();
        let client = kubeconfig::client(config).await?;
        Ok(Self::new(ActiveClient { client, address, expires_at: None }, None))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The client with the newest credentials.
    pub fn active_client(&self) -> ActiveClient {
        self.state().active.clone()
    }

    /// `code` is `None` if the server did not answer, which is also what happens when its address
    /// or its certificate authority has changed.
    pub fn note_failure(&self, code: Option<u16>) {
        let mut state = self.state();
        state.was_unauthorized |= code == Some(401);
        state.was_unreachable |= code.is_none();
    }

    /// Starts a refresh in the background if one is due. No request waits for it, so a slow
    /// credential plugin or Secret holds nothing up.
    pub fn refresh_if_due(self: &Arc<Self>) {
        let mut state = self.state();
        let soon = after(Timestamp::now(), oidc::EXPIRY_MARGIN);
        let is_expiring = state.active.expires_at.is_some_and(|expires_at| expires_at <= soon);
        let needs_new_client = is_expiring || state.was_unauthorized;
        let is_urgent = needs_new_client || state.was_unreachable;
        let interval = if is_urgent { RETRY_INTERVAL } else { REFRESH_INTERVAL };
        if state.refreshed_at.elapsed() < interval {
            return;
        }
        state.refreshed_at = Instant::now();
        let access = self.clone();
        tokio::spawn(async move { access.refresh(needs_new_client).await }.in_current_span());
    }

    async fn refresh(&self, needs_new_client: bool) {
        let Some(factory) = &self.factory else { return };
        // If the lock is taken, an earlier refresh is still running.
        let Ok(mut factory) = factory.try_lock() else { return };
        let outcome = tokio::time::timeout(REFRESH_TIMEOUT, factory.build(needs_new_client)).await;
        match outcome.context("no answer").flatten() {
            Ok(new_client) => {
                factory.last_error = None;
                let mut state = self.state();
                state.was_unreachable = false;
                if let Some(active) = new_client {
                    tracing::debug!(server = %active.address, "renewed the credentials");
                    state.active = active;
                    state.was_unauthorized = false;
                }
            }
            Err(error) => {
                let why = format!("{error:#}");
                if factory.last_error.as_ref() != Some(&why) {
                    tracing::warn!(
                        server = %self.active_client().address,
                        "cannot renew the credentials, so the old ones stay in use: {why}"
                    );
                    factory.last_error = Some(why);
                }
            }
        }
    }
}
