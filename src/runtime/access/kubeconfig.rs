//! From a kubeconfig to a client, as kubectl would have it.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use kube::{
    Client, Config,
    config::{Kubeconfig, KubeconfigError},
};
use rustls_pki_types::{CertificateDer, pem::PemObject};
use serde_json::json;

use super::proxy;
use crate::runtime::api::failure_of;

/// A parser's message quotes the file, credentials and all.
pub fn without_contents(error: KubeconfigError) -> anyhow::Error {
    match error {
        KubeconfigError::Parse(_) => {
            anyhow!("it is not a valid kubeconfig; check it with `kubectl config view`")
        }
        other => anyhow!("{other}"),
    }
}

/// Fails if it could run a program, or send one of our files, such as our own token, to a server of its choice.
pub fn check_self_contained(kubeconfig: &Kubeconfig) -> Result<()> {
    const USER: [&str; 5] =
        ["exec", "auth-provider", "tokenFile", "client-certificate", "client-key"];
    let users =
        kubeconfig.auth_infos.iter().map(|it| ("users[].user", json!(it.auth_info), &USER[..]));
    let clusters = kubeconfig
        .clusters
        .iter()
        .map(|it| ("clusters[].cluster", json!(it.cluster), &["certificate-authority"][..]));
    for (place, entry, fields) in users.chain(clusters) {
        if let Some(field) = fields.iter().find(|field| !entry[**field].is_null()) {
            bail!(
                "{place}.{field} would run a program or read a file; embed a token or the certificate data instead"
            );
        }
    }
    Ok(())
}

/// Certificates that are embedded, or else in a file.
pub fn authorities(data: Option<&String>, file: Option<&String>) -> Result<Option<Vec<Vec<u8>>>> {
    let pem = match (data.filter(|it| !it.is_empty()), file.filter(|it| !it.is_empty())) {
        (Some(data), _) => BASE64_STANDARD
            .decode(data.split_whitespace().collect::<String>())
            .context("its certificate authority data is not base64")?,
        (_, Some(file)) => std::fs::read(file).with_context(|| format!("cannot read {file}"))?,
        _ => return Ok(None),
    };
    let all: Vec<_> =
        CertificateDer::pem_slice_iter(&pem).flatten().map(|it| it.to_vec()).collect();
    if all.is_empty() {
        bail!("its certificate authority holds no PEM certificate");
    }
    Ok(Some(all))
}

/// kube's own loader differs from kubectl over proxies, and refuses some values of `NO_PROXY` outright.
pub fn config(kubeconfig: &Kubeconfig, context: &str) -> Result<Config> {
    let context = (kubeconfig
        .contexts
        .iter()
        .find(|it| it.name == context)
        .and_then(|it| it.context.as_ref()))
    .with_context(|| format!("it has no context {context:?}; set its current-context"))?;
    let cluster = (kubeconfig
        .clusters
        .iter()
        .find(|it| it.name == context.cluster)
        .and_then(|it| it.cluster.as_ref()))
    .with_context(|| format!("it has no cluster {:?}", context.cluster))?;
    let server = cluster.server.as_deref().context("its cluster has no server")?;
    let mut config = Config::new(server.parse().context("its cluster's server is not a URL")?);
    let user = kubeconfig.auth_infos.iter().find(|it| Some(&it.name) == context.user.as_ref());
    config.auth_info = user.and_then(|it| it.auth_info.clone()).unwrap_or_default();
    if let Some(exec) = config.auth_info.exec.as_mut().filter(|exec| exec.provide_cluster_info) {
        exec.cluster = Some(cluster.try_into().map_err(without_contents)?);
    }
    config.default_namespace = context.namespace.clone().unwrap_or("default".into());
    config.root_cert = authorities(
        cluster.certificate_authority_data.as_ref(),
        cluster.certificate_authority.as_ref(),
    )?;
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or_default();
    config.disable_compression = cluster.disable_compression.unwrap_or_default();
    config.tls_server_name = cluster.tls_server_name.clone().filter(|name| !name.is_empty());
    config.proxy_url = proxy::choose(cluster.proxy_url.as_deref(), &config.cluster_url)?;
    Ok(config)
}

pub async fn client(mut config: Config) -> Result<Client> {
    // The engine owns back-off. The client's own would retry a refused eviction for minutes.
    config.default_retry = false;
    config.connect_timeout = Some(Duration::from_secs(10));
    // A credential plugin runs while the client is built.
    let built = tokio::task::spawn_blocking(|| {
        proxy::with_socks_login(&config).unwrap_or_else(|| config.try_into())
    });
    built.await?.map_err(|error| anyhow!("cannot set up a client: {}", failure_of(error).message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_may_only_embed() {
        let check = |user, cluster| {
            let both = json!({"users": [{"name": "a"}, {"name": "b", "user": user}], "clusters": [{"name": "c", "cluster": cluster}]});
            check_self_contained(&serde_json::from_value(both).unwrap())
                .map_err(|error| error.to_string())
        };
        let embedded =
            json!({"token": "t", "client-certificate-data": "c", "client-key-data": "k"});
        assert_eq!(check(embedded, json!({"certificate-authority-data": "a"})), Ok(()));
        let refused = [
            ("exec", json!({"command": "id"})),
            ("auth-provider", json!({"name": "gcp", "config": {"cmd-path": "id"}})),
            ("tokenFile", json!("/token")),
            ("client-certificate", json!("/crt")),
            ("client-key", json!("/key")),
        ];
        for (field, value) in refused {
            assert!(check(json!({field: value}), json!({})).unwrap_err().contains(field));
        }
        assert!(check(json!({}), json!({"certificate-authority": "/ca"})).is_err());
    }
}
