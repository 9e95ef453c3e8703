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

/// By name; pods, whose names can repeat, by UID.
pub type Objects = Arc<BTreeMap<String, Arc<Value>>>;

pub struct Mirror(Arc<Mutex<Objects>>);

impl Mirror {
    pub async fn start(
        server: &Admin,
        kind: &'static str,
        tasks: &mut JoinSet<()>,
    ) -> Result<Self> {
        Self::of_some(server, kind, "", tasks).await
    }

    pub async fn of_some(
        server: &Admin,
        kind: &'static str,
        selector: &str,
        tasks: &mut JoinSet<()>,
    ) -> Result<Self> {
        let (objects, mut listed) = (Arc::<Mutex<Objects>>::default(), BTreeMap::new());
        let mirror = Self(objects.clone());
        let entry = move |object| {
            let object: Value = json!(object);
            (
                if kind == "Pod" {
                    object["metadata"]["uid"].to_string()
                } else {
                    name(&object).into()
                },
                Arc::new(object),
            )
        };
        tasks.spawn(
            watcher(server.api(kind).await?, Config::default().labels(selector))
                .default_backoff()
                .for_each(move |event| {
                    let mut objects = objects.lock().unwrap_or_else(PoisonError::into_inner);
                    match event {
                        Ok(Event::Init) => listed.clear(),
                        Ok(Event::InitApply(object)) => listed.extend([entry(object)]),
                        Ok(Event::InitDone) => *objects = Arc::new(std::mem::take(&mut listed)),
                        Ok(Event::Apply(object)) => {
                            Arc::make_mut(&mut objects).extend([entry(object)])
                        }
                        Ok(Event::Delete(object)) => {
                            _ = Arc::make_mut(&mut objects).remove(&entry(object).0)
                        }
                        Err(_) => {}
                    }
                    std::future::ready(())
                }),
        );
        Ok(mirror)
    }

    pub fn objects(&self) -> Objects {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
