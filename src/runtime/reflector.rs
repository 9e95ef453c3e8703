//! A local copy of the objects of one kind, which a watch keeps up to date.

use std::{collections::BTreeMap, sync::Arc};

use karpenter_capi_core::{
    api::{kind::Source, meta::Version},
    capi::{NotReady, inventory::Document},
    model::names::NamespacedName,
    state::fact::{Fact, Row},
};
use karpenter_capi_engine::protocol::WatchEvent;
use tokio::{
    sync::{mpsc, watch},
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

use super::{api::ApiClient, watch::Watcher};

#[derive(Clone)]
pub struct Entry {
    pub document: Arc<Document>,
    pub version: Version,
    /// When the part of the object that we keep last changed.
    pub changed_at: Instant,
}

pub type Entries = BTreeMap<NamespacedName, Entry>;

#[derive(Default)]
pub struct Store {
    pub entries: Entries,
    /// The outcome of the last list, or `None` until the first has succeeded or failed.
    pub state: Option<Result<Version, NotReady>>,
}

impl Store {
    /// The entry to store for an object. The old entry stays if the object has not changed, or can
    /// no longer be parsed.
    fn entry_for(&self, Fact { key, version, row }: Fact) -> Option<(NamespacedName, Entry)> {
        let entry = match (row, self.entries.get(&key)) {
            (Row::Document(document), Some(old)) if document == old.document => old.clone(),
            (Row::Document(document), _) => Entry { document, version, changed_at: Instant::now() },
            (_, old) => old?.clone(),
        };
        Some((key, entry))
    }

    /// Returns whether the store changed. The pages of a list are gathered in `listed`, so that
    /// readers never see half a list.
    fn apply(&mut self, event: WatchEvent, listed: &mut Entries) -> bool {
        match event {
            WatchEvent::ListStarted => {
                listed.clear();
                false
            }
            WatchEvent::Listed(facts) => {
                listed.extend(facts.into_iter().filter_map(|fact| self.entry_for(fact)));
                false
            }
            WatchEvent::ListFinished(version) => {
                self.entries = std::mem::take(listed);
                self.state = Some(Ok(version));
                true
            }
            WatchEvent::Changed(fact) => {
                let Some((key, entry)) = self.entry_for(*fact) else { return false };
                let version = entry.version;
                let old = self.entries.insert(key, entry);
                old.is_none_or(|old| old.version != version)
            }
            WatchEvent::Deleted(key, _) => self.entries.remove(&key).is_some(),
            WatchEvent::Unreadable(not_ready) => {
                let state = Some(Err(not_ready));
                let has_changed = self.state != state;
                self.state = state;
                has_changed
            }
        }
    }
}

/// Keeps a store up to date until it is dropped.
pub struct Reflector {
    pub store: watch::Receiver<Store>,
    _task: AbortOnDropHandle<()>,
}

impl Reflector {
    pub fn start(client: &Arc<ApiClient>, source: Source, namespace: &str, selector: &str) -> Self {
        let (sender, mut events) = mpsc::channel(4);
        let (publisher, store) = watch::channel(Store::default());
        let watcher = Watcher {
            source,
            client: client.clone(),
            namespace: namespace.into(),
            selector: selector.into(),
            sender,
            wrap: |_, event| event,
        };
        let fill_store = async move {
            let mut listed = Entries::new();
            while let Some(event) = events.recv().await {
                publisher.send_if_modified(|store| store.apply(event, &mut listed));
            }
        };
        let task = tokio::spawn(async {
            tokio::join!(watcher.run(), fill_store);
        });
        Self { store, _task: AbortOnDropHandle::new(task) }
    }
}

/// The entries of several reflectors together, or `None` until each has finished its first list.
pub fn read_all(reflectors: &[Reflector]) -> Result<Option<Entries>, NotReady> {
    let mut all = Entries::new();
    for reflector in reflectors {
        let store = reflector.store.borrow();
        match &store.state {
            None => return Ok(None),
            Some(Err(not_ready)) => return Err(not_ready.clone()),
            Some(Ok(_)) => {
                all.extend(store.entries.iter().map(|(key, entry)| (key.clone(), entry.clone())));
            }
        }
    }
    Ok(Some(all))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn page(name: &str) -> WatchEvent {
        let document = serde_json::from_value(json!({"metadata": {"name": name}})).unwrap();
        WatchEvent::Listed(vec![Fact {
            key: NamespacedName::new("default", name),
            version: Version::default(),
            row: Row::Document(Arc::new(document)),
        }])
    }

    #[test]
    fn a_list_that_expires_between_its_pages_is_never_seen() {
        let mut store = Store::default();
        let mut listed = Entries::new();
        let mut names_after = |events: Vec<WatchEvent>| {
            for event in events {
                store.apply(event, &mut listed);
            }
            assert!(matches!(store.state, Some(Ok(_))));
            store.entries.keys().map(|key| key.name().to_string()).collect::<Vec<_>>()
        };
        let finished = || WatchEvent::ListFinished(Version::default());
        assert_eq!(names_after(vec![WatchEvent::ListStarted, page("old"), finished()]), ["old"]);
        assert_eq!(names_after(vec![WatchEvent::ListStarted, page("since-deleted")]), ["old"]);
        assert_eq!(names_after(vec![WatchEvent::ListStarted, page("new"), finished()]), ["new"]);
    }
}
