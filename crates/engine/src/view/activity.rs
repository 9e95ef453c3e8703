//! Since when the engine has been able to act. No timeout, toleration or grace period runs during
//! a pause of the Cluster or an outage of an API server.

use std::time::Duration;

use jiff::Timestamp;
use karpenter_capi_core::model::names::Uid;

use crate::protocol::Now;

/// After `clusterctl move`, the watches may show the Cluster well before its Machines.
const CLUSTER_MOVE_DELAY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Activity {
    /// The Cluster's UID and since when it has been reachable and unpaused, while it is.
    active: Option<(Uid, Timestamp)>,
    /// The UID under which the Cluster was last active, or first seen. `clusterctl move` gives it
    /// a new one.
    last_uid: Option<Uid>,
    is_interrupted: bool,
    has_clock_jumped: bool,
    /// When the last pause or outage that this process has seen ended.
    pub resumed_at: Option<Timestamp>,
    /// The uptime at which the Cluster was found to have a new UID.
    moved_at: Option<Duration>,
}

/// What [`Activity::update`] has found.
pub struct ActivityChange {
    /// A pause or an outage has begun.
    pub is_newly_interrupted: bool,
    /// The engine has started or stopped being able to act, so every object needs a fresh look.
    pub has_changed: bool,
}

impl Activity {
    pub fn active_since(&self) -> Option<Timestamp> {
        self.active.as_ref().map(|(_, since)| *since)
    }

    /// If the Cluster has just moved, this is the uptime until which its nodes cannot be counted.
    pub fn awaits_moved_machines(&self, uptime: Duration) -> Option<Duration> {
        let until = self.moved_at? + CLUSTER_MOVE_DELAY;
        (uptime < until).then_some(until)
    }

    /// A process that starts during `clusterctl move` sees the old Cluster only while it is paused.
    pub fn note_cluster(&mut self, uid: &Uid) {
        self.last_uid.get_or_insert_with(|| uid.clone());
    }

    /// A jump of the wall clock counts as an outage that ends at once.
    pub fn note_clock_jump(&mut self) {
        self.is_interrupted = true;
        self.has_clock_jumped = true;
    }

    /// `cluster` is the Cluster's UID, if the Cluster is active now.
    pub fn update(&mut self, cluster: Option<Uid>, now: Now) -> ActivityChange {
        let before = self.active.as_ref().map(|(uid, _)| uid);
        let has_clock_jumped = std::mem::take(&mut self.has_clock_jumped);
        let has_changed = cluster.as_ref() != before || (has_clock_jumped && cluster.is_some());
        // The pause of a move may have passed unseen, so a new UID counts as a pause too.
        let is_interrupted = cluster.is_none() || (has_changed && before.is_some());
        let is_newly_interrupted = is_interrupted && !self.is_interrupted;
        self.is_interrupted |= is_interrupted;
        if let Some(uid) = &cluster {
            if std::mem::take(&mut self.is_interrupted) {
                self.resumed_at = Some(now.wall);
            }
            if self.last_uid.replace(uid.clone()).is_some_and(|last| last != *uid) {
                self.moved_at = Some(now.uptime);
            }
        }
        if has_changed {
            self.active = cluster.map(|uid| (uid, now.wall));
        }
        ActivityChange { is_newly_interrupted, has_changed }
    }
}
