//! Reading and writing any object as plain JSON.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use http::{Method, Request, header};
use karpenter_capi_core::capi::inventory::text;
use karpenter_capi_simulator::objects::{documents, name};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject},
    discovery::{self, Scope},
};
use serde_json::{Value, json};

use crate::runtime::access::{Access, KubeconfigSource};

#[derive(Clone)]
pub struct Admin {
    pub client: Client,
    kinds: Arc<Mutex<BTreeMap<String, (ApiResource, Scope)>>>,
}

/// Polls until `check` gives a value.
pub async fn until<T>(
    what: &str,
    timeout: Duration,
    mut check: impl AsyncFnMut() -> Result<Option<T>>,
) -> Result<T> {
    let deadline = tokio::time::Instant::now() + timeout;
    while tokio::time::Instant::now() < deadline {
        if let Some(value) = check().await? {
            return Ok(value);
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    bail!("waited {}s in vain for {what}", timeout.as_secs())
}

impl Admin {
    pub async fn connect(kubeconfig: &Path) -> Result<Self> {
        let access = Access::open(KubeconfigSource::File(kubeconfig.into())).await?;
        Ok(Self { client: access.active_client().client, kinds: Arc::default() })
    }

    /// Finds a resource by its kind alone, at the version that the server prefers.
    async fn resource(&self, kind: &str) -> Result<(ApiResource, Scope)> {
        let known = || self.kinds.lock().unwrap_or_else(PoisonError::into_inner);
        if !known().contains_key(kind) {
            let found = discovery::Discovery::new(self.client.clone())
                .exclude(&["events.k8s.io"])
                .run_aggregated()
                .await?;
            let all = found.groups().flat_map(|group| group.resources_by_stability());
            known().extend(all.map(|(resource, capabilities)| {
                (resource.kind.clone(), (resource, capabilities.scope))
            }));
        }
        known().get(kind).cloned().with_context(|| format!("the server has no kind {kind}"))
    }

    pub async fn api(&self, kind: &str) -> Result<Api<DynamicObject>> {
        Ok(Api::all_with(self.client.clone(), &self.resource(kind).await?.0))
    }

    /// `name` is `NAME`, in the namespace `default`, or `NAMESPACE/NAME`.
    pub async fn path(&self, kind: &str, name: &str) -> Result<String> {
        let (resource, scope) = self.resource(kind).await?;
        let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
        let collection = <DynamicObject as kube::Resource>::url_path(
            &resource,
            (scope == Scope::Namespaced).then_some(namespace),
        );
        Ok(format!("{collection}/{name}").trim_end_matches('/').into())
    }

    pub async fn text(&self, path: &str) -> Result<String> {
        Ok(self.client.request_text(Request::get(path).body(Vec::new())?).await?)
    }

    pub async fn send(&self, method: Method, path: &str, body: &Value) -> Result<Value> {
        let content_type = match method {
            Method::PATCH if path.contains("fieldManager") => "application/apply-patch+yaml",
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let request =
            Request::builder().method(&method).uri(path).header(header::CONTENT_TYPE, content_type);
        self.client
            .request(request.body(body.to_string().into_bytes())?)
            .await
            .with_context(|| format!("{method} {path}"))
    }

    pub async fn get(&self, kind: &str, name: &str) -> Result<Option<Value>> {
        let request = Request::get(self.path(kind, name).await?).body(Vec::new())?;
        match self.client.request(request).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    /// Lists the objects of a kind in every namespace.
    pub async fn list(&self, kind: &str, selector: &str) -> Result<Vec<Value>> {
        let path = <DynamicObject as kube::Resource>::url_path(&self.resource(kind).await?.0, None);
        let mut list: Value = serde_json::from_str(
            &self.text(&format!("{path}?labelSelector={}", selector.replace('=', "%3D"))).await?,
        )?;
        Ok(list["items"].as_array_mut().map(std::mem::take).unwrap_or_default())
    }

    pub async fn create(&self, object: &Value) -> Result<Value> {
        let namespace = text(&object["metadata"]["namespace"]).unwrap_or("default");
        let path =
            self.path(text(&object["kind"]).unwrap_or_default(), &format!("{namespace}/")).await?;
        self.send(Method::POST, &path, object).await
    }

    pub async fn patch(&self, kind: &str, name: &str, patch: Value) -> Result<Value> {
        self.send(Method::PATCH, &self.path(kind, name).await?, &patch).await
    }

    pub async fn patch_status(&self, kind: &str, name: &str, status: Value) -> Result<Value> {
        self.patch_via_status(kind, name, json!({"status": status})).await
    }

    pub async fn patch_via_status(&self, kind: &str, name: &str, patch: Value) -> Result<Value> {
        let path = format!("{}/status", self.path(kind, name).await?);
        self.send(Method::PATCH, &path, &patch).await
    }

    pub async fn delete(&self, kind: &str, name: &str, options: Value) -> Result<Value> {
        self.send(Method::DELETE, &self.path(kind, name).await?, &options).await
    }

    /// Applies server-side with strict validation, at the object's own API version.
    pub async fn apply(&self, object: &Value) -> Result<Value> {
        let kind = text(&object["kind"]).unwrap_or_default();
        let namespace = text(&object["metadata"]["namespace"]).unwrap_or("default");
        let preferred = format!("/{}/", self.resource(kind).await?.0.api_version);
        let own = format!("/{}/", text(&object["apiVersion"]).unwrap_or_default());
        let path = self.path(kind, &format!("{namespace}/{}", name(object))).await?;
        let path = path.replacen(&preferred, &own, 1);
        let path = format!("{path}?fieldManager=admin&force=true&fieldValidation=Strict");
        self.send(Method::PATCH, &path, object).await
    }

    pub async fn apply_yaml(&self, yaml: &str) -> Result<()> {
        for object in documents(yaml)? {
            self.apply(&object).await?;
        }
        Ok(())
    }

    /// Applies the CRDs, and returns once the server serves them all.
    pub async fn install_crds(&self, crds: &[Value]) -> Result<()> {
        for crd in crds {
            self.apply(crd).await?;
        }
        for crd in crds {
            let kind = text(&crd["spec"]["names"]["kind"]).unwrap_or_default();
            until(name(crd), Duration::from_secs(60), async || Ok(self.list(kind, "").await.ok()))
                .await?;
        }
        Ok(())
    }
}
