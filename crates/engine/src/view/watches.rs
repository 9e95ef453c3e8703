//! The state of each watch, and which version of each object the index holds. Replies and watch
//! events arrive in any order, and an older version must never replace a newer one.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use karpenter_capi_core::{
    api::{
        kind::{Kind, Source},
        meta::Version,
    },
    capi::NotReady,
    model::names::NamespacedName,
    state::fact::Row,
};

use crate::protocol::{Effect, WatchEvent};

/// This is longer than any call may take, so that a late reply cannot bring a deleted object back.
const TOMBSTONE_LIFETIME: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
struct HeldVersion {
    version: Version,
    /// The number of the list during or after which this version arrived.
    arrived_in: u32,
    /// The number of the last list that held the object.
    listed_in: u32,
}

#[derive(Default)]
pub struct WatchState {
    held: HashMap<NamespacedName, HeldVersion>,
    tombstones: HashMap<NamespacedName, (Version, Duration)>,
    /// How many lists have been started.
    list: u32,
    /// The version of the last complete list.
    listed_at: Option<Version>,
    problem: Option<NotReady>,
}

/// What a watch event means for the index.
#[derive(Default)]
pub struct WatchUpdate {
    /// The objects to put into the index. `None` removes one.
    pub changes: Vec<(NamespacedName, Option<Row>)>,
    /// Whether the kind has become readable or unreadable.
    pub has_health_changed: bool,
}

impl WatchState {
    pub fn on_event(
        &mut self,
        source: &Source,
        event: WatchEvent,
        uptime: Duration,
    ) -> WatchUpdate {
        let mut update = WatchUpdate::default();
        match event {
            WatchEvent::ListStarted => self.list += 1,
            WatchEvent::Listed(facts) => {
                for fact in facts {
                    if self.accept_listed(&fact.key, fact.version) {
                        update.changes.push((fact.key, Some(fact.row)));
                    }
                }
            }
            WatchEvent::ListFinished(version) => {
                if self.problem.is_some() {
                    tracing::info!(kind = %source, "can read again");
                }
                update.has_health_changed = !self.is_synced();
                update.changes.extend(self.finish_list(version).into_iter().map(|key| (key, None)));
            }
            WatchEvent::Changed(fact) => {
                if self.accept(&fact.key, fact.version) {
                    update.changes.push((fact.key, Some(fact.row)));
                }
            }
            WatchEvent::Deleted(key, version) => {
                if self.accept_deletion(source, &key, version, uptime) {
                    update.changes.push((key, None));
                }
            }
            WatchEvent::Unreadable(problem) => {
                if self.problem.as_ref() != Some(&problem) {
                    tracing::error!(kind = %source, reason = problem.reason, "{problem}");
                    self.problem = Some(problem);
                    update.has_health_changed = true;
                }
            }
        }
        update
    }

    fn is_synced(&self) -> bool {
        self.listed_at.is_some() && self.problem.is_none()
    }

    /// A list overrules whatever was known before it started, so that a restored server is believed.
    fn accept_listed(&mut self, key: &NamespacedName, listed: Version) -> bool {
        let version = match self.held.get(key) {
            Some(held) if held.arrived_in == self.list => held.version.max(listed),
            _ => listed,
        };
        let held = HeldVersion { version, arrived_in: self.list, listed_in: self.list };
        self.held.insert(key.clone(), held);
        self.tombstones.remove(key);
        version == listed
    }

    /// Returns the objects that have vanished without a watch event.
    fn finish_list(&mut self, version: Version) -> Vec<NamespacedName> {
        self.listed_at = Some(version);
        self.problem = None;
        // The list's version now keeps late replies out, and a restored server's versions are lower.
        self.tombstones.clear();
        let list = self.list;
        let is_gone = |held: &HeldVersion| {
            held.listed_in != list && (held.arrived_in != list || held.version <= version)
        };
        let mut gone: Vec<_> =
            self.held.extract_if(|_, it| is_gone(it)).map(|(key, _)| key).collect();
        gone.sort();
        gone
    }

    fn accept(&mut self, key: &NamespacedName, version: Version) -> bool {
        let held = self.held.get(key).copied();
        let deleted = self.tombstones.get(key).map(|(version, _)| *version);
        let known = held.map(|held| held.version).or(deleted).or(self.listed_at);
        if known.is_some_and(|known| version <= known) {
            return false;
        }
        let listed_in = held.map_or(0, |held| held.listed_in);
        self.held.insert(key.clone(), HeldVersion { version, arrived_in: self.list, listed_in });
        true
    }

    fn accept_deletion(
        &mut self,
        source: &Source,
        key: &NamespacedName,
        version: Version,
        uptime: Duration,
    ) -> bool {
        if self.held.get(key).is_some_and(|held| held.version > version) {
            return false;
        }
        self.held.remove(key);
        // Pods are many, and no reply to a call of ours carries one.
        if *source != Source::Workload(Kind::Pod) {
            self.tombstones.insert(key.clone(), (version, uptime + TOMBSTONE_LIFETIME));
        }
        true
    }
}

#[derive(Default)]
pub struct Watches(BTreeMap<Source, WatchState>);

impl Watches {
    /// Returns `None` if the source is watched already.
    pub fn start(&mut self, source: Source) -> Option<Effect> {
        if self.0.contains_key(&source) {
            return None;
        }
        self.0.insert(source.clone(), WatchState::default());
        Some(Effect::Watch(source))
    }

    /// Stops the watches that have never listed their objects, and for which `is_unwanted` holds.
    pub fn stop_unlisted(&mut self, is_unwanted: impl Fn(&Source) -> bool) -> Vec<Effect> {
        self.0
            .extract_if(.., |source, watch| watch.listed_at.is_none() && is_unwanted(source))
            .map(|(source, _)| Effect::Unwatch(source))
            .collect()
    }

    pub fn get_mut(&mut self, source: &Source) -> Option<&mut WatchState> {
        self.0.get_mut(source)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn object_count(&self) -> usize {
        self.0.values().map(|watch| watch.held.len()).sum()
    }

    pub fn problems(&self) -> impl Iterator<Item = (&Source, &NotReady)> {
        self.0.iter().filter_map(|(source, watch)| Some((source, watch.problem.as_ref()?)))
    }

    pub fn has(&self, source: &Source) -> bool {
        self.0.contains_key(source)
    }

    pub fn awaits_answer(&self, source: &Source) -> bool {
        self.0.get(source).is_some_and(|watch| watch.listed_at.is_none() && watch.problem.is_none())
    }

    pub fn has_listed(&self, source: &Source) -> bool {
        self.0.get(source).is_some_and(|watch| watch.listed_at.is_some())
    }

    /// Whether every watch has either listed its objects or failed to.
    pub fn have_all_answered(&self) -> bool {
        self.0.values().all(|watch| watch.listed_at.is_some() || watch.problem.is_some())
    }

    /// Fails unless the index can be trusted about this kind.
    pub fn check_synced(&self, source: &Source) -> Result<(), NotReady> {
        match self.0.get(source) {
            Some(watch) if watch.is_synced() => Ok(()),
            Some(WatchState { problem: Some(problem), .. }) => Err(problem.clone()),
            _ => Err(NotReady::new(
                "Syncing",
                format!("the {source} objects have not been listed yet"),
            )),
        }
    }

    /// As [`Self::check_synced`], but a kind whose CRD is missing counts as having no objects.
    pub fn check_synced_or_uninstalled(&self, kind: Kind) -> Result<(), NotReady> {
        match self.check_synced(&kind.into()) {
            Err(not_ready) if not_ready.reason == NotReady::CRD_NOT_FOUND => Ok(()),
            other => other,
        }
    }

    pub fn version_of(&self, kind: Kind, key: &NamespacedName) -> Option<Version> {
        Some(self.0.get(&kind.into())?.held.get(key)?.version)
    }

    pub fn prune(&mut self, uptime: Duration) {
        for WatchState { held, tombstones, .. } in self.0.values_mut() {
            tombstones.retain(|_, (_, until)| uptime < *until);
            tombstones.shrink_to(tombstones.len() * 2);
            held.shrink_to(held.len() * 2);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(name: &str) -> NamespacedName {
        NamespacedName::new("", name)
    }

    #[test]
    fn a_late_reply_neither_overwrites_nor_revives() {
        let mut watch = WatchState::default();
        let source = Source::machines();
        assert!(watch.accept(&key("a"), Version(5)));
        assert!(!watch.accept(&key("a"), Version(4)));
        assert!(watch.accept_deletion(&source, &key("a"), Version(6), Duration::ZERO));
        assert!(!watch.accept(&key("a"), Version(5)));
        assert!(watch.accept(&key("a"), Version(7)));
        assert!(!watch.accept_deletion(&source, &key("a"), Version(6), Duration::ZERO));
    }

    #[test]
    fn a_relist_sweeps_what_is_gone_and_keeps_what_is_newer() {
        let mut watch = WatchState::default();
        assert!(watch.accept(&key("vanished"), Version(900)));
        assert!(watch.accept(&key("restored"), Version(901)));
        watch.on_event(&Source::machines(), WatchEvent::ListStarted, Duration::ZERO);
        assert!(watch.accept(&key("created meanwhile"), Version(12)));
        assert!(watch.accept(&key("patched"), Version(11)));
        assert!(watch.accept_listed(&key("restored"), Version(3)));
        assert!(!watch.accept_listed(&key("patched"), Version(4)));
        assert_eq!(watch.finish_list(Version(10)), [key("vanished")]);
        assert!(!watch.accept(&key("deleted before the list"), Version(9)));
    }
}
