//! Clients for the workload and the management API server.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use serde_json::json;

use crate::model::names::NamespacedName;

#[derive(Default)]
pub struct Endpoints {
    pub kubeconfig: Option<PathBuf>,
    pub cluster: Option<NamespacedName>,
    pub management: Management,
}

/// With none of these, the workload cluster manages itself.
#[derive(Default)]
pub struct Management {
    pub kubeconfig: Option<PathBuf>,
    pub url: Option<String>,
    pub token: Option<String>,
    pub certificate_authority: Option<String>,
    pub skips_tls_verification: bool,
}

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

pub struct Connection {
    pub workload: Client,
    pub management: Client,
    pub cluster: Option<NamespacedName>,
    pub rate: Rate,
}

/// A parser's message quotes the file, credentials and all.
fn without_contents(error: KubeconfigError) -> anyhow::Error {
    match error {
        KubeconfigError::Parse(_) => anyhow!("it is not a valid kubeconfig; check it with `kubectl config view`"),
        other => anyhow!("{other}"),
    }
}

async fn from_kubeconfig(kubeconfig: Result<Kubeconfig, KubeconfigError>) -> Result<Config> {
    let kubeconfig = kubeconfig.map_err(without_contents)?;
    Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await.map_err(without_contents)
}

async fn from_file(flag: &str, path: &PathBuf) -> Result<Config> {
    from_kubeconfig(Kubeconfig::read_from(path)).await.with_context(|| format!("cannot use {flag} {}", path.display()))
}

async fn workload_config(kubeconfig: Option<&PathBuf>) -> Result<Config> {
    match kubeconfig {
        Some(path) => from_file("--kubeconfig", path).await,
        None if std::env::var_os("KUBECONFIG").is_none()
            && let Ok(config) = Config::incluster() =>
        {
            Ok(config)
        }
        None => from_kubeconfig(Kubeconfig::read())
            .await
            .context("no cluster to connect to; pass --kubeconfig or set KUBECONFIG"),
    }
}

impl Management {
    async fn config(&self) -> Result<Option<Config>> {
        let has_details = self.token.is_some() || self.certificate_authority.is_some() || self.skips_tls_verification;
        let url = match (&self.kubeconfig, &self.url) {
            (Some(path), None) if !has_details => return from_file("--cluster-api-kubeconfig", path).await.map(Some),
            (Some(_), _) => {
                bail!("--cluster-api-kubeconfig excludes the other --cluster-api flags; keep one or the other")
            }
            (None, None) if has_details => bail!("the --cluster-api flags need --cluster-api-url too"),
            (None, None) => return Ok(None),
            (None, Some(url)) => url,
        };
        let authority = self.certificate_authority.as_ref().map(|data| match data.contains("-----BEGIN") {
            true => BASE64_STANDARD.encode(data),
            false => data.split_whitespace().collect(),
        });
        let server = json!({
            "server": url, "certificate-authority-data": authority, "insecure-skip-tls-verify": self.skips_tls_verification,
        });
        let kubeconfig = serde_json::from_value(json!({
            "current-context": "management",
            "contexts": [{"name": "management", "context": {"cluster": "management", "user": "management"}}],
            "clusters": [{"name": "management", "cluster": server}],
            "users": [{"name": "management", "user": {"token": self.token.as_deref().map(str::trim)}}],
        }))?;
        let config = from_kubeconfig(Ok(kubeconfig)).await;
        config.map(Some).context("cannot use --cluster-api-url and --cluster-api-certificate-authority-data")
    }
}

pub async fn client(mut config: Config) -> Result<Client> {
    // The engine owns back-off. The client's own would retry a refused eviction for minutes.
    config.default_retry = false;
    config.connect_timeout = Some(Duration::from_secs(10));
    // A credential plugin runs while the client is built.
    tokio::task::spawn_blocking(|| Client::try_from(config)).await?.context("cannot set up a client")
}

impl Endpoints {
    pub async fn connect(self, rate: Rate) -> Result<Connection> {
        let workload = client(workload_config(self.kubeconfig.as_ref()).await?).await?;
        let management = match self.management.config().await? {
            Some(config) => client(config).await?,
            None => workload.clone(),
        };
        Ok(Connection { workload, management, cluster: self.cluster, rate })
    }
}
