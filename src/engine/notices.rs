//! Keeping events from repeating.

use std::{collections::HashMap, time::Duration};

use super::protocol::Event;
use crate::model::names::{Uid, digest};

const NOMINATION_INTERVAL: Duration = Duration::from_millis(200);
const NOMINATION_BURST: u32 = 10;

#[derive(Default)]
pub struct Notices {
    /// By object and reason: a digest of the last message, and when it may be repeated.
    muted: HashMap<(Uid, &'static str), (u64, Duration)>,
    nominations_paid_until: Duration,
}

impl Notices {
    pub fn admit(&mut self, event: &Event, uptime: Duration) -> bool {
        let (key, message) = ((event.uid.clone(), event.reason), digest(event.message.as_bytes()));
        if self.muted.get(&key).is_some_and(|(last, until)| *last == message && uptime < *until) {
            return false;
        }
        if event.reason == "Nominated" {
            if self.nominations_paid_until >= uptime + NOMINATION_INTERVAL * NOMINATION_BURST {
                return false;
            }
            self.nominations_paid_until = self.nominations_paid_until.max(uptime) + NOMINATION_INTERVAL;
        }
        let minutes = if event.reason == "FailedScheduling" { 5 } else { 2 };
        self.muted.insert(key, (message, uptime + Duration::from_secs(minutes * 60)));
        true
    }

    pub fn prune(&mut self, uptime: Duration) {
        self.muted.retain(|_, (_, until)| uptime < *until);
    }
}
