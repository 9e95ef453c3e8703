//! One watch for each kind in the management cluster, shared by all the clusters of a fleet.
//!
//! A slow cluster does not hold up the watch. It only reads the shared copy less often.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use karpenter_capi_core::{
    api::kind::{CAPI_GROUP, Source},
    capi::inventory::{Document, text},
    model::names::NamespacedName,
    state::fact::{Fact, Row},
};
use karpenter_capi_engine::protocol::{Input, WatchEvent};
use tokio::sync::mpsc;

use super::{
    api::ApiClient,
    reflector::{Entries, Reflector},
};

pub struct SharedWatches {
    client: Arc<ApiClient>,
    /// Whether one watch covers all namespaces. Otherwise each namespace gets its own.
    spans_namespaces: bool,
    /// The running reflectors, by kind and namespace. Each stops when its last user goes.
    reflectors: Mutex<BTreeMap<(Source, String), Weak<Reflector>>>,
}

/// An engine is not shown other Clusters, nor objects that say that they belong to one.
fn is_visible_to(document: &Document, cluster: &str) -> bool {
    if document.group_kind().group != CAPI_GROUP {
        return true;
    }
    if document.kind == "Cluster" {
        return document.metadata.name == cluster;
    }
    text(&document.spec["clusterName"]).is_none_or(|owner| owner == cluster)
}

fn facts_for(cluster: &NamespacedName, entries: &Entries) -> Vec<Fact> {
    entries
        .range(NamespacedName::new(cluster.namespace(), "")..)
        .take_while(|(key, _)| key.namespace() == cluster.namespace())
        .filter(|(_, entry)| is_visible_to(&entry.document, cluster.name()))
        .map(|(key, entry)| Fact {
            key: key.clone(),
            version: entry.version,
            row: Row::Document(entry.document.clone()),
        })
        .collect()
}

impl SharedWatches {
    pub fn new(client: &Arc<ApiClient>, spans_namespaces: bool) -> Arc<Self> {
        Arc::new(Self { client: client.clone(), spans_namespaces, reflectors: Mutex::default() })
    }

    fn reflector(&self, source: &Source, namespace: &str) -> Arc<Reflector> {
        let namespace = if self.spans_namespaces { "" } else { namespace };
        let mut reflectors = self.reflectors.lock().unwrap_or_else(PoisonError::into_inner);
        reflectors.retain(|_, reflector| reflector.strong_count() > 0);
        let slot = reflectors.entry((source.clone(), namespace.into())).or_default();
        if let Some(running) = slot.upgrade() {
            return running;
        }
        let started = Arc::new(Reflector::start(&self.client, source.clone(), namespace, ""));
        *slot = Arc::downgrade(&started);
        started
    }

    /// Sends one cluster's engine its objects of a kind, as a fresh list whenever they change.
    pub async fn relay(
        self: Arc<Self>,
        source: Source,
        cluster: NamespacedName,
        inputs: mpsc::Sender<Input>,
    ) {
        let reflector = self.reflector(&source, cluster.namespace());
        let mut receiver = reflector.store.clone();
        let mut last_sent = None;
        loop {
            let (state, facts) = {
                let store = receiver.borrow_and_update();
                (store.state.clone(), facts_for(&cluster, &store.entries))
            };
            let versions: Vec<_> = facts.iter().map(|fact| fact.version).collect();
            let current = Some((state.clone(), versions));
            let events = match state {
                _ if current == last_sent => Vec::new(),
                None => Vec::new(),
                Some(Ok(version)) => vec![
                    WatchEvent::ListStarted,
                    WatchEvent::Listed(facts),
                    WatchEvent::ListFinished(version),
                ],
                Some(Err(not_ready)) => vec![WatchEvent::Unreadable(not_ready)],
            };
            for event in events {
                _ = inputs.send(Input::Watch(source.clone(), event)).await;
            }
            last_sent = current;
            if receiver.changed().await.is_err() {
                return;
            }
        }
    }
}
