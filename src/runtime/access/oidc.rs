//! The `oidc` auth provider. kube's own knows no private CA, proxy or public client.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::{Request, Uri, header};
use jiff::Timestamp;
use karpenter_capi_core::{capi::inventory::text, model::duration::after};
use karpenter_capi_engine::protocol::ApiError;
use kube::Config;
use serde_json::Value;

use super::{kubeconfig, proxy};
use crate::runtime::api::{escaped, failure_of};

/// A token that has less than this left is renewed.
pub const MARGIN: Duration = Duration::from_secs(10);

/// The provider's settings, with its tokens as they were last renewed.
pub struct Session(pub HashMap<String, String>);

fn expiry(token: &str) -> Option<Timestamp> {
    let claims =
        BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?.trim_end_matches('=')).ok()?;
    Timestamp::from_second(serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_f64()? as i64)
        .ok()
}

impl Session {
    fn setting(&self, name: &str) -> Result<&String> {
        self.0.get(name).with_context(|| {
            format!("its OIDC token has expired, and it has no {name}; log in again")
        })
    }

    /// Posts the form, if there is one.
    async fn ask(&self, url: &str, form: Option<String>) -> Result<Value> {
        let url: Uri = url.parse().context("the OIDC issuer's address is not a URL")?;
        let (Some("https"), Some(authority)) = (url.scheme_str(), url.authority()) else {
            bail!("the OIDC issuer's address must start with https://");
        };
        let mut config = Config::new(format!("https://{authority}").parse()?);
        let [data, file] = ["idp-certificate-authority-data", "idp-certificate-authority"]
            .map(|it| self.0.get(it));
        (config.root_cert, config.proxy_url) =
            (kubeconfig::authorities(data, file)?, proxy::choose(None, &url)?);
        let path = url.path_and_query().map_or("/", |path| path.as_str());
        let request = match form {
            Some(form) => Request::post(path)
                .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded")
                .body(form.into()),
            None => Request::get(path).body(Vec::new()),
        };
        let answer =
            kubeconfig::client(config).await?.request_text(request?).await.map_err(|error| {
                match failure_of(error) {
                    ApiError { code: Some(code), .. } => {
                        anyhow!("the OIDC issuer answered {code}; log in again")
                    }
                    ApiError { message, .. } => {
                        anyhow!("the OIDC issuer is unreachable: {message}")
                    }
                }
            })?;
        serde_json::from_str(&answer).map_err(|_| anyhow!("the OIDC issuer's answer is not JSON"))
    }

    /// An ID token, and when it expires.
    pub async fn token(&mut self) -> Result<(String, Timestamp)> {
        let current = |session: &Self| {
            session.0.get("id-token").and_then(|it| Some((it.clone(), expiry(it)?)))
        };
        if let Some(token) = current(self).filter(|(_, end)| *end > after(Timestamp::now(), MARGIN))
        {
            return Ok(token);
        }
        let issuer = self.setting("idp-issuer-url")?.trim_end_matches('/');
        let directory =
            self.ask(&format!("{issuer}/.well-known/openid-configuration"), None).await?;
        let endpoint = text(&directory["token_endpoint"])
            .context("the OIDC issuer names no token_endpoint")?;
        let (client, grant) =
            (escaped(self.setting("client-id")?), escaped(self.setting("refresh-token")?));
        let secret = self
            .0
            .get("client-secret")
            .map(|it| format!("&client_secret={}", escaped(it)))
            .unwrap_or_default();
        let form =
            format!("grant_type=refresh_token&refresh_token={grant}&client_id={client}{secret}");
        let granted = self.ask(endpoint, Some(form)).await?;
        for (setting, field) in [("id-token", "id_token"), ("refresh-token", "refresh_token")] {
            self.0.extend(text(&granted[field]).map(|token| (setting.into(), token.into())));
        }
        current(self).context("the OIDC issuer gave no ID token")
    }
}
