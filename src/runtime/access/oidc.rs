//! The `oidc` auth provider. kube's own supports neither private CAs, proxies nor public clients.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::{Request, Uri, header};
use jiff::Timestamp;
use karpenter_capi_core::{capi::inventory::text, model::duration::after};
use kube::Config;
use serde_json::Value;

use super::{kubeconfig, proxy};
use crate::runtime::api::{escaped, kube_error};

/// A token that has less than this left is renewed.
pub const EXPIRY_MARGIN: Duration = Duration::from_secs(10);

/// The provider's settings, with its tokens as they were last renewed.
pub struct Session(pub HashMap<String, String>);

/// Reads the `exp` claim of a JWT.
fn expiry(token: &str) -> Option<Timestamp> {
    let payload = token.split('.').nth(1)?.trim_end_matches('=');
    let claims: Value =
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(payload).ok()?).ok()?;
    Timestamp::from_second(claims["exp"].as_f64()? as i64).ok()
}

impl Session {
    fn setting(&self, name: &str) -> Result<&String> {
        self.0.get(name).with_context(|| {
            format!("its OIDC token has expired, and it has no {name}; log in again")
        })
    }

    /// Sends a POST with the form if there is one, and otherwise a GET.
    async fn request(&self, url: &str, form: Option<String>) -> Result<Value> {
        let url: Uri = url.parse().context("the OIDC issuer's address is not a URL")?;
        let (Some("https"), Some(authority)) = (url.scheme_str(), url.authority()) else {
            bail!("the OIDC issuer's address must start with https://");
        };
        let mut config = Config::new(format!("https://{authority}").parse()?);
        config.root_cert = kubeconfig::root_certificates(
            self.0.get("idp-certificate-authority-data"),
            self.0.get("idp-certificate-authority"),
        )?;
        config.proxy_url = proxy::choose(None, &url)?;
        let path = url.path_and_query().map_or("/", |path| path.as_str());
        let request = match form {
            Some(form) => Request::post(path)
                .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded")
                .body(form.into()),
            None => Request::get(path).body(Vec::new()),
        };
        let client = kubeconfig::client(config).await?;
        let body = client.request_text(request?).await.map_err(|error| {
            let error = kube_error(error);
            match error.code {
                Some(code) => anyhow!("the OIDC issuer answered {code}; log in again"),
                None => anyhow!("the OIDC issuer is unreachable: {}", error.message),
            }
        })?;
        serde_json::from_str(&body).map_err(|_| anyhow!("the OIDC issuer's answer is not JSON"))
    }

    fn current_token(&self) -> Option<(String, Timestamp)> {
        let token = self.0.get("id-token")?;
        Some((token.clone(), expiry(token)?))
    }

    /// Returns an ID token and its expiry, after refreshing the token if it is about to expire.
    pub async fn token(&mut self) -> Result<(String, Timestamp)> {
        if let Some((token, expires_at)) = self.current_token()
            && expires_at > after(Timestamp::now(), EXPIRY_MARGIN)
        {
            return Ok((token, expires_at));
        }
        self.refresh().await?;
        self.current_token().context("the OIDC issuer gave no ID token")
    }

    async fn refresh(&mut self) -> Result<()> {
        let issuer = self.setting("idp-issuer-url")?.trim_end_matches('/');
        let discovery =
            self.request(&format!("{issuer}/.well-known/openid-configuration"), None).await?;
        let endpoint = text(&discovery["token_endpoint"])
            .context("the OIDC issuer names no token_endpoint")?;
        let client_id = escaped(self.setting("client-id")?);
        let refresh_token = escaped(self.setting("refresh-token")?);
        let mut form =
            format!("grant_type=refresh_token&refresh_token={refresh_token}&client_id={client_id}");
        if let Some(secret) = self.0.get("client-secret") {
            form += &format!("&client_secret={}", escaped(secret));
        }
        let response = self.request(endpoint, Some(form)).await?;
        for (setting, field) in [("id-token", "id_token"), ("refresh-token", "refresh_token")] {
            if let Some(token) = text(&response[field]) {
                self.0.insert(setting.into(), token.into());
            }
        }
        Ok(())
    }
}
