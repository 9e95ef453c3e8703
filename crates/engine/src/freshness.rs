//! Which version of each object the index holds, so that late news never replaces newer.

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
};

/// Longer than any call may take, so that a late reply cannot bring a deleted object back.
const TOMBSTONE_LIFETIME: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
struct Stamp {
    version: Version,
    /// The list during or after which this was learnt, and the last one that held the object.
    learnt_in: u32,
    listed_in: u32,
}

#[derive(Default)]
pub struct Feed {
    stamps: HashMap<NamespacedName, Stamp>,
    tombstones: HashMap<NamespacedName, (Version, Duration)>,
    list: u32,
    /// The version of the last whole list.
    listed_at: Option<Version>,
    pub problem: Option<NotReady>,
}

impl Feed {
    pub fn start_list(&mut self) {
        self.list += 1;
    }

    /// A list overrules whatever was known before it started, so that a restored server is believed too.
    pub fn accept_listed(&mut self, key: &NamespacedName, version: Version) -> bool {
        let newer = self
            .stamps
            .get(key)
            .filter(|held| held.learnt_in == self.list && held.version > version)
            .copied();
        let version = newer.map_or(version, |held| held.version);
        self.stamps
            .insert(key.clone(), Stamp { version, learnt_in: self.list, listed_in: self.list });
        self.tombstones.remove(key);
        newer.is_none()
    }

    /// Returns the objects that vanished unseen.
    pub fn finish_list(&mut self, version: Version) -> Vec<NamespacedName> {
        (self.listed_at, self.problem) = (Some(version), None);
        // The list's version now keeps late replies out, and a restored server's versions start lower.
        self.tombstones.clear();
        let list = self.list;
        let is_gone = |stamp: &Stamp| {
            stamp.listed_in != list && (stamp.learnt_in != list || stamp.version <= version)
        };
        let mut gone: Vec<_> =
            self.stamps.extract_if(|_, stamp| is_gone(stamp)).map(|(key, _)| key).collect();
        gone.sort();
        gone
    }

    pub fn accept(&mut self, key: &NamespacedName, version: Version) -> bool {
        let held = self.stamps.get(key).copied();
        let floor = held
            .map(|held| held.version)
            .or(self.tombstones.get(key).map(|(version, _)| *version))
            .or(self.listed_at);
        let is_news = floor.is_none_or(|floor| version > floor);
        if is_news {
            let listed_in = held.map_or(0, |held| held.listed_in);
            self.stamps.insert(key.clone(), Stamp { version, learnt_in: self.list, listed_in });
        }
        is_news
    }

    pub fn accept_deletion(
        &mut self,
        source: &Source,
        key: &NamespacedName,
        version: Version,
        uptime: Duration,
    ) -> bool {
        if self.stamps.get(key).is_some_and(|held| held.version > version) {
            return false;
        }
        self.stamps.remove(key);
        // Pods are many, and no reply of ours carries one.
        if *source != Source::Workload(Kind::Pod) {
            self.tombstones.insert(key.clone(), (version, uptime + TOMBSTONE_LIFETIME));
        }
        true
    }

    pub fn version_of(&self, key: &NamespacedName) -> Option<Version> {
        self.stamps.get(key).map(|stamp| stamp.version)
    }

    pub fn has_listed(&self) -> bool {
        self.listed_at.is_some()
    }
}

#[derive(Default)]
pub struct Feeds(pub BTreeMap<Source, Feed>);

impl Feeds {
    /// Whether every watch has either listed its objects or failed to.
    pub fn are_settled(&self) -> bool {
        self.0.values().all(|feed| feed.has_listed() || feed.problem.is_some())
    }

    /// Fails unless the index can be trusted about this kind.
    pub fn current(&self, source: &Source) -> Result<(), NotReady> {
        match self.0.get(source) {
            Some(Feed { problem: Some(problem), .. }) => Err(problem.clone()),
            Some(feed) if feed.has_listed() => Ok(()),
            _ => Err(NotReady::new(
                "Syncing",
                format!("the {source} objects have not been listed yet"),
            )),
        }
    }

    /// As [`Self::current`], for a kind that may have no CRD and so no objects.
    pub fn current_or_uninstalled(&self, kind: Kind) -> Result<(), NotReady> {
        match self.current(&kind.into()) {
            Err(not_ready) if not_ready.reason == NotReady::CRD_NOT_FOUND => Ok(()),
            other => other,
        }
    }

    pub fn objects(&self) -> usize {
        self.0.values().map(|feed| feed.stamps.len()).sum()
    }

    pub fn prune(&mut self, uptime: Duration) {
        for Feed { stamps, tombstones, .. } in self.0.values_mut() {
            tombstones.retain(|_, (_, until)| uptime < *until);
            tombstones.shrink_to(tombstones.len() * 2);
            stamps.shrink_to(stamps.len() * 2);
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
        let (mut feed, source) = (Feed::default(), Source::machines());
        assert!(feed.accept(&key("a"), Version(5)) && !feed.accept(&key("a"), Version(4)));
        assert!(feed.accept_deletion(&source, &key("a"), Version(6), Duration::ZERO));
        assert!(!feed.accept(&key("a"), Version(5)) && feed.accept(&key("a"), Version(7)));
        assert!(!feed.accept_deletion(&source, &key("a"), Version(6), Duration::ZERO));
    }

    #[test]
    fn a_relist_sweeps_what_is_gone_and_keeps_what_is_newer() {
        let mut feed = Feed::default();
        assert!(
            feed.accept(&key("vanished"), Version(900))
                && feed.accept(&key("restored"), Version(901))
        );
        feed.start_list();
        assert!(
            feed.accept(&key("created meanwhile"), Version(12))
                && feed.accept(&key("patched"), Version(11))
        );
        assert!(
            feed.accept_listed(&key("restored"), Version(3))
                && !feed.accept_listed(&key("patched"), Version(4))
        );
        assert_eq!(feed.finish_list(Version(10)), [key("vanished")]);
        assert!(!feed.accept(&key("deleted before the list"), Version(9)));
    }
}
