//! One watch per management kind, for all the clusters of a fleet. A slow cluster only reads its copy less often.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use karpenter_capi_core::{
    api::{
        kind::{CAPI_GROUP, Source},
        meta::Version,
    },
    capi::{
        NotReady,
        inventory::{Document, text},
    },
    model::names::NamespacedName,
    state::fact::{Fact, Row},
};
use karpenter_capi_engine::protocol::{Input, WatchEvent};
use tokio::{
    sync::{mpsc, watch},
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

use super::{api::Server, watch::Watcher};

#[derive(Clone)]
pub struct Entry {
    pub document: Arc<Document>,
    version: Version,
    /// When it last changed in what we keep of it.
    pub since: Instant,
}

#[derive(Default)]
pub struct Table {
    pub entries: BTreeMap<NamespacedName, Entry>,
    /// `None` until the first list has succeeded or failed.
    pub state: Option<Result<Version, NotReady>>,
}

impl Table {
    fn entry_for(&self, Fact { key, version, row }: Fact) -> Option<(NamespacedName, Entry)> {
        let new = match row {
            Row::Document(document) => Some(Entry { document, version, since: Instant::now() }),
            _ => None,
        };
        let old = self
            .entries
            .get(&key)
            .filter(|old| new.as_ref().is_none_or(|new| new.document == old.document));
        Some((key.clone(), old.cloned().or(new)?))
    }

    /// Returns whether anything changed. A list is gathered in `listed`, and shown only once it is whole.
    fn take(&mut self, sight: WatchEvent, listed: &mut BTreeMap<NamespacedName, Entry>) -> bool {
        match sight {
            WatchEvent::ListStarted => listed.clear(),
            WatchEvent::Listed(facts) => {
                listed.extend(facts.into_iter().filter_map(|fact| self.entry_for(fact)))
            }
            WatchEvent::ListFinished(version) => {
                (self.entries, self.state) = (std::mem::take(listed), Some(Ok(version)));
                return true;
            }
            WatchEvent::Changed(fact) => {
                let Some((key, new)) = self.entry_for(*fact) else { return false };
                return self
                    .entries
                    .insert(key, new.clone())
                    .is_none_or(|old| old.version != new.version);
            }
            WatchEvent::Deleted(key, _) => return self.entries.remove(&key).is_some(),
            WatchEvent::Unreadable(not_ready) => {
                return self.state.replace(Err(not_ready.clone())) != Some(Err(not_ready));
            }
        }
        false
    }
}

/// A table that is kept current for as long as this exists.
pub struct Mirror {
    pub table: watch::Receiver<Table>,
    _task: AbortOnDropHandle<()>,
}

impl Mirror {
    pub fn start(server: &Arc<Server>, source: Source, namespace: &str, selector: &str) -> Self {
        let ((sights, mut received), (publisher, table)) =
            (mpsc::channel(4), watch::channel(Table::default()));
        let (server, namespace, selector) = (server.clone(), namespace.into(), selector.into());
        let watcher =
            Watcher { source, server, namespace, selector, sights, wrap: |_, sight| sight };
        let fill = async move {
            let mut listed = BTreeMap::new();
            while let Some(sight) = received.recv().await {
                publisher.send_if_modified(|table| table.take(sight, &mut listed));
            }
        };
        Self {
            table,
            _task: AbortOnDropHandle::new(tokio::spawn(async {
                _ = tokio::join!(watcher.run(), fill)
            })),
        }
    }
}

pub struct SharedWatches {
    server: Arc<Server>,
    spans_namespaces: bool,
    mirrors: Mutex<BTreeMap<(Source, String), Weak<Mirror>>>,
}

/// Another Cluster, and what says that it belongs to one, is none of a cluster's business.
fn concerns(document: &Document, cluster: &str) -> bool {
    match (document.group_kind().group == CAPI_GROUP, document.kind.as_str()) {
        (true, "Cluster") => document.metadata.name == cluster,
        (true, _) => text(&document.spec["clusterName"]).is_none_or(|own| own == cluster),
        (false, _) => true,
    }
}

impl SharedWatches {
    pub fn new(server: &Arc<Server>, spans_namespaces: bool) -> Arc<Self> {
        Arc::new(Self { server: server.clone(), spans_namespaces, mirrors: Mutex::default() })
    }

    fn mirror(&self, source: &Source, namespace: &str) -> Arc<Mirror> {
        let namespace = if self.spans_namespaces { "" } else { namespace };
        let mut mirrors = self.mirrors.lock().unwrap_or_else(PoisonError::into_inner);
        mirrors.retain(|_, mirror| mirror.strong_count() > 0);
        let known = mirrors.entry((source.clone(), namespace.into())).or_default();
        let mirror = known
            .upgrade()
            .unwrap_or_else(|| Mirror::start(&self.server, source.clone(), namespace, "").into());
        *known = Arc::downgrade(&mirror);
        mirror
    }

    /// Gives one cluster's engine its part of a kind, as a fresh list whenever that changes.
    pub async fn relay(
        self: Arc<Self>,
        source: Source,
        cluster: NamespacedName,
        inputs: mpsc::Sender<Input>,
    ) {
        let mirror = self.mirror(&source, cluster.namespace());
        let (mut table, mut sent) = (mirror.table.clone(), None);
        loop {
            let (state, facts) = {
                let Table { entries, state } = &*table.borrow_and_update();
                let nearby = entries.range(NamespacedName::new(cluster.namespace(), "")..);
                let nearby = nearby.take_while(|(key, _)| key.namespace() == cluster.namespace());
                let own = nearby.filter(|(_, entry)| concerns(&entry.document, cluster.name()));
                let fact = |(key, entry): (&NamespacedName, &Entry)| Fact {
                    key: key.clone(),
                    version: entry.version,
                    row: Row::Document(entry.document.clone()),
                };
                (state.clone(), own.map(fact).collect::<Vec<_>>())
            };
            let seen =
                Some((state.clone(), facts.iter().map(|fact| fact.version).collect::<Vec<_>>()));
            let sights = match state.filter(|_| seen != sent) {
                Some(Ok(version)) => vec![
                    WatchEvent::ListStarted,
                    WatchEvent::Listed(facts),
                    WatchEvent::ListFinished(version),
                ],
                Some(Err(not_ready)) => vec![WatchEvent::Unreadable(not_ready)],
                None => Vec::new(),
            };
            for sight in sights {
                _ = inputs.send(Input::Watch(source.clone(), sight)).await;
            }
            sent = seen;
            if table.changed().await.is_err() {
                return;
            }
        }
    }
}
