//! Choosing the proxy for a server, by the rules that kubectl inherits from Go.
//!
//! kube has rules of its own, which cannot be called or adjusted from outside. Unlike kubectl, it
//! applies `NO_PROXY` to a kubeconfig's `proxy-url`, fails on an empty entry in `NO_PROXY`, sends
//! loopback addresses through the proxy, and ignores `HTTP_PROXY`.

use std::net::IpAddr;

use anyhow::{Result, bail};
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

/// Reads an environment variable by its upper-case name, or else by its lower-case name.
fn variable(name: &str) -> Option<String> {
    let read = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    read(name).or_else(|| read(&name.to_lowercase()))
}

fn is_plain_http(server: &Uri) -> bool {
    server.scheme_str() == Some("http")
}

/// Whether one entry of `NO_PROXY` covers a host and port.
fn covers(entry: &str, host: &str, port: u16) -> bool {
    let address = host.parse::<IpAddr>().ok();
    let network = entry.parse::<IpNet>().or_else(|_| entry.parse::<IpAddr>().map(IpNet::from));
    if let Ok(network) = network {
        return address.is_some_and(|address| network.contains(&address));
    }
    let pattern = entry.strip_suffix(&format!(":{port}")).unwrap_or(entry).trim_matches(['[', ']']);
    match pattern.trim_start_matches('*') {
        "" => pattern == "*",
        suffix if suffix.starts_with('.') => host.ends_with(suffix),
        domain => host == domain || (address.is_none() && host.ends_with(&format!(".{domain}"))),
    }
}

fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
    let port = server.port_u16().unwrap_or(if is_plain_http(server) { 80 } else { 443 });
    host == "localhost"
        || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
        || no_proxy.to_lowercase().split(',').any(|entry| covers(entry.trim(), &host, port))
}

fn from_environment(server: &Uri) -> Option<String> {
    if is_exempt(server, &variable("NO_PROXY").unwrap_or_default()) {
        return None;
    }
    variable(if is_plain_http(server) { "HTTP_PROXY" } else { "HTTPS_PROXY" })
}

/// `configured` is the kubeconfig's `proxy-url`, to which `NO_PROXY` does not apply.
pub fn choose(configured: Option<&str>, server: &Uri) -> Result<Option<Uri>> {
    let configured = configured.filter(|url| !url.is_empty()).map(String::from);
    let Some(url) = configured.or_else(|| from_environment(server)) else {
        return Ok(None);
    };
    let url = if url.contains("://") { url } else { format!("http://{url}") };
    if let Ok(proxy) = url.parse::<Uri>()
        && matches!(proxy.scheme_str(), Some("http" | "https" | "socks5" | "socks5h"))
    {
        return Ok(Some(proxy));
    }
    // The URL may hold a password, so the error does not show it.
    bail!("its proxy-url, or HTTPS_PROXY, is not an http, https or socks5 URL")
}

/// Builds the client if its proxy is a SOCKS proxy with a user and password, which kube's own
/// client would leave out. Returns `None` in every other case.
pub fn with_socks_login(config: &Config) -> Option<Result<Client, kube::Error>> {
    let proxy = config.proxy_url.as_ref()?;
    if !proxy.scheme_str()?.starts_with("socks") {
        return None;
    }
    let (login, _) = proxy.authority()?.as_str().rsplit_once('@')?;
    Some(socks_client(config, proxy, login))
}

fn socks_client(config: &Config, proxy: &Uri, login: &str) -> Result<Client, kube::Error> {
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_connect_timeout(config.connect_timeout);
    let socks = SocksV5::new(proxy.clone(), tcp).with_auth(decoded(user), decoded(password));
    let connector = config.rustls_https_connector_with_connector(socks)?;
    let transport = legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build(connector);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(transport);
    Ok(Client::new(service, &config.default_namespace))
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
