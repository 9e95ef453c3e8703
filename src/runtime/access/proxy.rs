//! Which proxy a server is reached through, by the rules that kubectl has from Go.

use std::net::IpAddr;

use anyhow::{Result, anyhow};
use http::Uri;
use hyper_util::{
    client::legacy::{
        self,
        connect::{HttpConnector, proxy::SocksV5},
    },
    rt::{TokioExecutor, TokioTimer},
};
use ipnet::IpNet;
use kube::{Client, Config, client::ConfigExt};
use percent_encoding::percent_decode_str;
use tower::{BoxError, ServiceBuilder};

fn variable(name: &str) -> Option<String> {
    [name.into(), name.to_lowercase()]
        .iter()
        .find_map(|name| std::env::var(name).ok().filter(|it| !it.is_empty()))
}

fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
    let port =
        server.port_u16().unwrap_or(if server.scheme_str() == Some("http") { 80 } else { 443 });
    let address = host.parse::<IpAddr>().ok();
    let covers = |entry: &str| {
        if let Ok(network) =
            entry.parse::<IpNet>().or_else(|_| entry.parse::<IpAddr>().map(IpNet::from))
        {
            return address.is_some_and(|address| network.contains(&address));
        }
        let name =
            entry.strip_suffix(&format!(":{port}")).unwrap_or(entry).trim_matches(['[', ']']);
        match name.trim_start_matches('*') {
            "" => name == "*",
            suffix if suffix.starts_with('.') => host.ends_with(suffix),
            name => host == name || address.is_none() && host.ends_with(&format!(".{name}")),
        }
    };
    host == "localhost"
        || address.is_some_and(|address| address.is_loopback())
        || no_proxy.to_lowercase().split(',').map(str::trim).any(covers)
}

/// `own` is the kubeconfig's `proxy-url`, from which nothing is exempt.
pub fn choose(own: Option<&str>, server: &Uri) -> Result<Option<Uri>> {
    let ambient = || {
        let proxy = variable(if server.scheme_str() == Some("http") {
            "HTTP_PROXY"
        } else {
            "HTTPS_PROXY"
        });
        proxy.filter(|_| !is_exempt(server, &variable("NO_PROXY").unwrap_or_default()))
    };
    let Some(url) = own.filter(|url| !url.is_empty()).map(String::from).or_else(ambient) else {
        return Ok(None);
    };
    let url = if url.contains("://") { url } else { format!("http://{url}") };
    // It may hold a password, so it is not shown.
    let proxy = url
        .parse::<Uri>()
        .ok()
        .filter(|it| matches!(it.scheme_str(), Some("http" | "https" | "socks5" | "socks5h")));
    proxy.map(Some).ok_or_else(|| {
        anyhow!("its proxy-url, or HTTPS_PROXY, is not an http, https or socks5 URL")
    })
}

/// kube's own client leaves out a SOCKS proxy's user and password.
pub fn with_socks_login(config: &Config) -> Option<Result<Client, kube::Error>> {
    let proxy = config
        .proxy_url
        .as_ref()
        .filter(|it| it.scheme_str().is_some_and(|it| it.starts_with("socks")))?;
    let login = proxy.authority()?.as_str().rsplit_once('@')?.0;
    let login: [&str; 2] = login.split_once(':').unwrap_or((login, "")).into();
    let [user, password] =
        login.map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned());
    let mut plain = HttpConnector::new();
    plain.enforce_http(false);
    plain.set_connect_timeout(config.connect_timeout);
    let build = || {
        let socks = SocksV5::new(proxy.clone(), plain).with_auth(user, password);
        let connector = config.rustls_https_connector_with_connector(socks)?;
        let transport = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .build(connector);
        let layers =
            ServiceBuilder::new().layer(config.base_uri_layer()).option_layer(config.auth_layer()?);
        let service =
            layers.layer(config.extra_headers_layer()?).map_err(BoxError::from).service(transport);
        Ok(Client::new(service, &config.default_namespace))
    };
    Some(build())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        let cases = [
            ("https://api.example.com", "example.com", true),
            ("https://example.com", " other.org,, Example.com,", true),
            ("https://notexample.com", "example.com,", false),
            ("https://example.com", ".example.com,*.example.com", false),
            ("https://api.example.com", "*.example.com", true),
            ("https://api.example.com:6443", "example.com:6443", true),
            ("https://api.example.com", "example.com:6443", false),
            ("https://10.1.2.3:6443", "10.0.0.0/8", true),
            ("https://10.1.2.3:6443", "10.1.2.3:6443", true),
            ("https://11.1.2.3", "10.0.0.0/8,2.3", false),
            ("https://[fd00::1]:6443", "fd00::/8", true),
            ("https://api.example.com", "*", true),
            ("https://api.example.com", "", false),
            ("https://127.0.0.1:6443", "", true),
        ];
        for (server, list, expected) in cases {
            assert_eq!(
                is_exempt(&server.parse().unwrap(), list),
                expected,
                "{server} under {list:?}"
            );
        }
    }
}
