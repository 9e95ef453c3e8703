//! Where the flags say that the workload and the management API server are.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, Result, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use karpenter_capi_core::model::names::NamespacedName;
use kube::Config;
use serde_json::json;

use super::{Access, Origin};
use crate::runtime::api::Rate;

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

#[derive(Clone)]
pub struct Connection {
    pub workload: Arc<Access>,
    pub management: Arc<Access>,
    pub cluster: Option<NamespacedName>,
    pub rate: Rate,
}

async fn from_file(flag: &str, path: &PathBuf) -> Result<Arc<Access>> {
    Access::open(Origin::File(path.into()))
        .await
        .with_context(|| format!("cannot use {flag} {}", path.display()))
}

async fn own_cluster(kubeconfig: Option<&PathBuf>) -> Result<Arc<Access>> {
    match kubeconfig {
        Some(path) => from_file("--kubeconfig", path).await,
        None if std::env::var_os("KUBECONFIG").is_none()
            && let Ok(config) = Config::incluster() =>
        {
            Access::in_pod(config).await
        }
        None => Access::open(Origin::Ambient)
            .await
            .context("no cluster to connect to; pass --kubeconfig or set KUBECONFIG"),
    }
}

impl Management {
    /// `None` if the workload cluster manages itself.
    pub async fn access(&self) -> Result<Option<Arc<Access>>> {
        let has_details = self.token.is_some()
            || self.certificate_authority.is_some()
            || self.skips_tls_verification;
        let url = match (&self.kubeconfig, &self.url) {
            (Some(path), None) if !has_details => {
                return from_file("--cluster-api-kubeconfig", path).await.map(Some);
            }
            (Some(_), _) => {
                bail!(
                    "--cluster-api-kubeconfig excludes the other --cluster-api flags; keep one or the other"
                )
            }
            (None, None) if has_details => {
                bail!("the --cluster-api flags need --cluster-api-url too")
            }
            (None, None) => return Ok(None),
            (None, Some(url)) => url,
        };
        let authority =
            self.certificate_authority.as_ref().map(|data| match data.contains("-----BEGIN") {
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
        let access = Access::open(Origin::Given(kubeconfig)).await;
        access
            .map(Some)
            .context("cannot use --cluster-api-url and --cluster-api-certificate-authority-data")
    }
}

impl Endpoints {
    pub async fn workload(&self) -> Result<Arc<Access>> {
        own_cluster(self.kubeconfig.as_ref()).await
    }

    pub async fn connect(self, rate: Rate) -> Result<Connection> {
        let workload = self.workload().await?;
        let management = self.management.access().await?.unwrap_or_else(|| workload.clone());
        Ok(Connection { workload, management, cluster: self.cluster, rate })
    }

    /// For a fleet, whose workload clusters are found there.
    pub async fn management(self) -> Result<Arc<Access>> {
        match self.management.access().await? {
            Some(access) => Ok(access),
            None => own_cluster(self.kubeconfig.as_ref()).await,
        }
    }
}
