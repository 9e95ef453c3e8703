//! Building a client from a kubeconfig, by the same rules as kubectl.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use karpenter_capi_core::model::brief_list;
use kube::{
    Client, Config,
    config::{Kubeconfig, KubeconfigError},
};
use rustls_pki_types::{CertificateDer, pem::PemObject};
use serde_json::{Value, json};

use super::proxy;
use crate::runtime::api::kube_error;

/// Leaves out the parser's message, which quotes the file and so its credentials.
pub fn without_contents(error: KubeconfigError) -> anyhow::Error {
    match error {
        KubeconfigError::Parse(_) => {
            anyhow!("it is not a valid kubeconfig; check it with `kubectl config view`")
        }
        other => anyhow!("{other}"),
    }
}

/// Fails if the kubeconfig could run a program, or could send one of our files, such as our own
/// token, to a server of its choice.
pub fn check_self_contained(kubeconfig: &Kubeconfig) -> Result<()> {
    const USER_FIELDS: [&str; 5] =
        ["exec", "auth-provider", "tokenFile", "client-certificate", "client-key"];
    for user in &kubeconfig.auth_infos {
        check_unset("users[].user", &json!(user.auth_info), &USER_FIELDS)?;
    }
    for cluster in &kubeconfig.clusters {
        check_unset("clusters[].cluster", &json!(cluster.cluster), &["certificate-authority"])?;
    }
    Ok(())
}

fn check_unset(place: &str, entry: &Value, fields: &[&str]) -> Result<()> {
    if let Some(field) = fields.iter().find(|field| !entry[**field].is_null()) {
        bail!(
            "{place}.{field} would run a program or read a file; embed a token or the certificate \
             data instead"
        );
    }
    Ok(())
}

/// Reads CA certificates from embedded data or, if there is none, from a file.
pub fn root_certificates(
    data: Option<&String>,
    file: Option<&String>,
) -> Result<Option<Vec<Vec<u8>>>> {
    let pem = if let Some(data) = data.filter(|data| !data.is_empty()) {
        BASE64_STANDARD
            .decode(data.split_whitespace().collect::<String>())
            .context("its certificate authority data is not base64")?
    } else if let Some(file) = file.filter(|file| !file.is_empty()) {
        std::fs::read(file).with_context(|| format!("cannot read {file}"))?
    } else {
        return Ok(None);
    };
    let certificates: Vec<_> =
        CertificateDer::pem_slice_iter(&pem).flatten().map(|der| der.to_vec()).collect();
    if certificates.is_empty() {
        bail!("its certificate authority holds no PEM certificate");
    }
    Ok(Some(certificates))
}

/// Takes the place of kube's own loader, which cannot be kept from choosing a proxy by rules that
/// differ from kubectl's. The `proxy` module lists the differences.
pub fn config(kubeconfig: &Kubeconfig, context_name: &str) -> Result<Config> {
    let context = kubeconfig
        .contexts
        .iter()
        .find(|named| named.name == context_name)
        .and_then(|named| named.context.as_ref())
        .with_context(|| {
            let names = brief_list(kubeconfig.contexts.iter().map(|named| &named.name));
            format!("it has no context {context_name:?}; set its current-context, or --context, to one of: {names}")
        })?;
    let cluster = kubeconfig
        .clusters
        .iter()
        .find(|named| named.name == context.cluster)
        .and_then(|named| named.cluster.as_ref())
        .with_context(|| format!("it has no cluster {:?}", context.cluster))?;
    let server = cluster.server.as_deref().context("its cluster has no server")?;
    let mut config = Config::new(server.parse().context("its cluster's server is not a URL")?);
    let user = kubeconfig.auth_infos.iter().find(|user| Some(&user.name) == context.user.as_ref());
    config.auth_info = user.and_then(|user| user.auth_info.clone()).unwrap_or_default();
    if let Some(exec) = &mut config.auth_info.exec
        && exec.provide_cluster_info
    {
        exec.cluster = Some(cluster.try_into().map_err(without_contents)?);
    }
    config.default_namespace = context.namespace.clone().unwrap_or("default".into());
    config.root_cert = root_certificates(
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
    // The engine decides when to retry. kube would retry a refused eviction for minutes.
    config.default_retry = false;
    config.connect_timeout = Some(Duration::from_secs(10));
    // Building a client runs its credential plugin, which blocks.
    let built = tokio::task::spawn_blocking(|| {
        proxy::with_socks_login(&config).unwrap_or_else(|| config.try_into())
    });
    built.await?.map_err(|error| anyhow!("cannot set up a client: {}", kube_error(error).message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_may_only_embed() {
        let check = |user, cluster| {
            let both = json!({
                "users": [{"name": "a"}, {"name": "b", "user": user}],
                "clusters": [{"name": "c", "cluster": cluster}],
            });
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
