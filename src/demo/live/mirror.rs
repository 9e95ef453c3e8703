//! A local copy of all objects of one kind.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::Result;
use futures::StreamExt;
use karpenter_capi_simulator::objects::name;
use kube::runtime::{
    WatchStreamExt,
    watcher::{Config, Event, watcher},
};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::demo::admin::Admin;

/// Objects by name. Pods are by UID, since their names can repeat across namespaces.
pub type Objects = Arc<BTreeMap<String, Arc<Value>>>;

pub struct Mirror(Arc<Mutex<Objects>>);

impl Mirror {
    pub async fn start(
        server: &Admin,
        kind: &'static str,
        tasks: &mut JoinSet<()>,
    ) -> Result<Self> {
        Self::with_selector(server, kind, "", tasks).await
    }

    pub async fn with_selector(
        server: &Admin,
        kind: &'static str,
        selector: &str,
        tasks: &mut JoinSet<()>,
    ) -> Result<Self> {
        let objects = Arc::<Mutex<Objects>>::default();
        let mirror = Self(objects.clone());
        let entry = move |object| {
            let object: Value = json!(object);
            let key = if kind == "Pod" {
                object["metadata"]["uid"].to_string()
            } else {
                name(&object).into()
            };
            (key, Arc::new(object))
        };
        let config = Config::default().labels(selector);
        let mut events = watcher(server.api(kind).await?, config).default_backoff().boxed();
        tasks.spawn(async move {
            let mut listed = BTreeMap::new();
            while let Some(event) = events.next().await {
                let mut objects = objects.lock().unwrap_or_else(PoisonError::into_inner);
                match event {
                    Ok(Event::Init) => listed.clear(),
                    Ok(Event::InitApply(object)) => {
                        let (key, object) = entry(object);
                        listed.insert(key, object);
                    }
                    Ok(Event::InitDone) => *objects = Arc::new(std::mem::take(&mut listed)),
                    Ok(Event::Apply(object)) => {
                        let (key, object) = entry(object);
                        Arc::make_mut(&mut objects).insert(key, object);
                    }
                    Ok(Event::Delete(object)) => {
                        let (key, _) = entry(object);
                        Arc::make_mut(&mut objects).remove(&key);
                    }
                    // The watcher tries again by itself.
                    Err(_) => {}
                }
            }
        });
        Ok(mirror)
    }

    pub fn objects(&self) -> Objects {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
