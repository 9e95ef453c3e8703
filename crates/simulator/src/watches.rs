//! The engines' lists and watches, which can be late or expire.

use std::time::Duration;

use karpenter_capi_core::{
    api::{
        kind::{Kind, Source},
        meta::Version,
    },
    capi::NotReady,
    state::fact::Fact,
};
use karpenter_capi_engine::protocol::{ApiError, Input, WatchEvent};
use rand::RngExt;
use serde_json::Value;

use super::{
    Step, World,
    controllers::ControllerId,
    faults::MAX_DELAY,
    kind_of,
    store::{Change, api_error},
};

/// How long the simulated controllers of Kubernetes and Cluster API take to act on a change.
pub const RECONCILE_DELAY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Watch {
    is_open: bool,
    has_listed: bool,
    /// When the latest event arrives. A watch keeps the order of its events, however late they are.
    busy_until: Duration,
}

impl World {
    /// The object as an engine sees it, after any sabotage.
    pub(super) fn fact(&self, source: &Source, object: &Value) -> Result<Fact, ApiError> {
        let distorted = self.sabotage.map(|sabotage| sabotage.distort(object.clone()));
        Fact::read_strictly(source, distorted.as_ref().unwrap_or(object))
            .map_err(|error| api_error(500, &error.to_string()))
    }

    fn watch(&mut self, id: ControllerId, source: &Source) -> Option<&mut Watch> {
        self.controllers.get_mut(&id)?.watches.get_mut(source)
    }

    fn close_watch(&mut self, id: ControllerId, source: &Source) {
        if let Some(watch) = self.watch(id, source) {
            watch.is_open = false;
        }
    }

    /// Sends a watch event to an engine, and returns how long the event takes to arrive.
    fn send_event(&mut self, id: ControllerId, source: &Source, event: WatchEvent) -> Duration {
        let clock = self.clock;
        let lag = self.faults.lag(kind_of(source));
        let Some(watch) = self.watch(id, source) else { return lag };
        watch.busy_until = watch.busy_until.max(clock + lag);
        let delay = watch.busy_until - clock;
        let is_relist = matches!(event, WatchEvent::ListStarted) && watch.has_listed;
        let is_late = delay > RECONCILE_DELAY || is_relist;
        watch.has_listed |= matches!(event, WatchEvent::ListFinished(_));
        if is_late && *source == Kind::Pod.into() && !self.is_foreign(id) {
            self.pods_are_late_until = self.pods_are_late_until.max(clock + delay + MAX_DELAY * 2);
        }
        self.schedule(delay, Step::Input(id, Input::Watch(source.clone(), event)));
        delay
    }

    pub(super) fn start_list(&mut self, id: ControllerId, source: Source, pause: Duration) {
        let delay = self.send_event(id, &source, WatchEvent::ListStarted);
        self.schedule(delay + pause, Step::List(id, source));
    }

    /// Ends every watch of a kind, as the API server does when the kind's CRD goes.
    pub(super) fn end_watches(&mut self, kind: &str, pause: Duration) {
        for (id, source) in self.open_watches(kind) {
            self.close_watch(id, &source);
            self.start_list(id, source, pause);
        }
    }

    fn open_watches(&self, kind: &str) -> Vec<(ControllerId, Source)> {
        let mut open = Vec::new();
        for (id, controller) in &self.controllers {
            for (source, watch) in &controller.watches {
                if kind_of(source) == kind
                    && watch.is_open
                    && !self.is_in_other_cluster(*id, source)
                {
                    open.push((*id, source.clone()));
                }
            }
        }
        open
    }

    pub(super) fn list_for(&mut self, id: ControllerId, source: &Source) {
        let is_in_other_cluster = self.is_in_other_cluster(id, source);
        if !is_in_other_cluster
            && !self.has_crd(kind_of(source))
            && self.controllers.contains_key(&id)
        {
            let not_ready = NotReady::new(NotReady::CRD_NOT_FOUND, "its CRD is not installed");
            self.send_event(id, source, WatchEvent::Unreadable(not_ready));
            self.start_list(id, source.clone(), Duration::from_secs(10));
            return;
        }
        let store = if is_in_other_cluster { &self.other_cluster } else { &self.store };
        let facts =
            store.all(kind_of(source)).flat_map(|object| self.fact(source, object)).collect();
        let version = Version(store.version);
        self.send_event(id, source, WatchEvent::Listed(facts));
        self.send_event(id, source, WatchEvent::ListFinished(version));
        if let Some(watch) = self.watch(id, source) {
            watch.is_open = true;
        }
    }

    /// Sends the store's changes down the watches, and lets the rest of the cluster react to them.
    pub(super) fn publish(&mut self) {
        for Change { kind, key, version, object } in std::mem::take(&mut self.store.changes) {
            if self.reconcile_at.is_none() {
                self.reconcile_at = Some(self.clock + RECONCILE_DELAY);
                self.schedule(RECONCILE_DELAY, Step::Reconcile);
            }
            for (id, source) in self.open_watches(&kind) {
                if let Some(pause) = self.faults.expiry() {
                    self.expire_watch(id, source, pause);
                    continue;
                }
                let event = match object.as_ref().map(|object| self.fact(&source, object)) {
                    Some(Ok(fact)) => WatchEvent::Changed(fact.into()),
                    Some(Err(_)) | None => WatchEvent::Deleted(key.clone(), version),
                };
                self.send_event(id, &source, event);
            }
        }
    }

    fn expire_watch(&mut self, id: ControllerId, source: Source, pause: Duration) {
        self.count("fault: expired watch");
        self.close_watch(id, &source);
        if self.faults.random.random_bool(0.3) {
            let not_ready = NotReady::new("Unreachable", "it is cut off");
            self.send_event(id, &source, WatchEvent::Unreadable(not_ready));
        }
        self.start_list(id, source, pause);
    }
}
