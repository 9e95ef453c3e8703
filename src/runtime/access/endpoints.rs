//! Connecting to the API servers of the workload and the management cluster, as the flags ask.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, Result, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use karpenter_capi_core::model::names::NamespacedName;
use kube::{Config, config::Kubeconfig};
use serde_json::json;

use super::{Access, KubeconfigSource};
use crate::runtime::api::RateLimit;

#[derive(Default)]
pub struct Endpoints {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub cluster: Option<NamespacedName>,
    pub management: Management,
}

/// The `--cluster-api-*` flags. If none is set, the workload cluster manages itself.
#[derive(Default)]
pub struct Management {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub url: Option<String>,
    pub token: Option<String>,
    pub certificate_authority: Option<String>,
    pub skips_tls_verification: bool,
}

#[derive(Clone)]
pub struct Connection {
    pub workload: Arc<Access>,
    pub management: Arc<Access>,
    pub cluster: Option<NamespacedName>,
    pub rate_limit: RateLimit,
}

async fn from_file(flag: &str, path: &PathBuf, context: Option<&String>) -> Result<Arc<Access>> {
    Access::open_context(KubeconfigSource::File(path.into()), context.cloned())
        .await
        .with_context(|| format!("cannot use {flag} {}", path.display()))
}

async fn own_cluster(
    kubeconfig: Option<&PathBuf>,
    context: Option<&String>,
) -> Result<Arc<Access>> {
    match kubeconfig {
        Some(path) => from_file("--kubeconfig", path, context).await,
        None if context.is_none()
            && std::env::var_os("KUBECONFIG").is_none()
            && let Ok(config) = Config::incluster() =>
        {
            Access::in_pod(config).await
        }
        None => Access::open_context(KubeconfigSource::Environment, context.cloned())
            .await
            .context("no cluster to connect to; pass --kubeconfig or set KUBECONFIG"),
    }
}

impl Management {
    /// Returns `None` if no flag names another kubeconfig or server.
    async fn access(&self) -> Result<Option<Arc<Access>>> {
        let has_url_options = self.token.is_some()
            || self.certificate_authority.is_some()
            || self.skips_tls_verification;
        if let Some(path) = &self.kubeconfig {
            if self.url.is_some() || has_url_options {
                bail!(
                    "--cluster-api-kubeconfig excludes the other --cluster-api flags; keep one or \
                     the other"
                );
            }
            return Ok(Some(
                from_file("--cluster-api-kubeconfig", path, self.context.as_ref()).await?,
            ));
        }
        let Some(url) = &self.url else {
            if has_url_options {
                bail!("the --cluster-api flags need --cluster-api-url too");
            }
            return Ok(None);
        };
        let access = Access::open(KubeconfigSource::Inline(self.kubeconfig_for(url)?))
            .await
            .context("cannot use --cluster-api-url and --cluster-api-certificate-authority-data")?;
        Ok(Some(access))
    }

    fn kubeconfig_for(&self, url: &str) -> Result<Box<Kubeconfig>> {
        let authority = self.certificate_authority.as_ref().map(|data| {
            if data.contains("-----BEGIN") {
                BASE64_STANDARD.encode(data)
            } else {
                data.split_whitespace().collect()
            }
        });
        let cluster = json!({
            "server": url,
            "certificate-authority-data": authority,
            "insecure-skip-tls-verify": self.skips_tls_verification,
        });
        let context = json!({"cluster": "management", "user": "management"});
        let user = json!({"token": self.token.as_deref().map(str::trim)});
        Ok(serde_json::from_value(json!({
            "current-context": "management",
            "contexts": [{"name": "management", "context": context}],
            "clusters": [{"name": "management", "cluster": cluster}],
            "users": [{"name": "management", "user": user}],
        }))?)
    }
}

impl Endpoints {
    pub async fn workload(&self) -> Result<Arc<Access>> {
        own_cluster(self.kubeconfig.as_ref(), self.context.as_ref()).await
    }

    /// Returns `None` if the workload cluster manages itself.
    pub async fn separate_management(&self) -> Result<Option<Arc<Access>>> {
        match (self.management.access().await?, &self.management.context) {
            (None, Some(context)) => {
                own_cluster(self.kubeconfig.as_ref(), Some(context)).await.map(Some)
            }
            (access, _) => Ok(access),
        }
    }

    pub async fn connect(self, rate_limit: RateLimit) -> Result<Connection> {
        let workload = self.workload().await?;
        let management = self.separate_management().await?.unwrap_or_else(|| workload.clone());
        Ok(Connection { workload, management, cluster: self.cluster, rate_limit })
    }

    /// Connects only to the management cluster, where a fleet finds its workload clusters.
    pub async fn management(self) -> Result<Arc<Access>> {
        match self.separate_management().await? {
            Some(access) => Ok(access),
            None => self.workload().await,
        }
    }
}
