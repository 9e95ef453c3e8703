//! Keeping events from repeating.

use std::{collections::HashMap, time::Duration};

use karpenter_capi_core::model::names::{Uid, digest};
use karpenter_capi_planner::disrupt::Reason;

use super::protocol::Event;

const NOMINATION_INTERVAL: Duration = Duration::from_millis(200);
const NOMINATION_BURST: u32 = 10;

/// What was last said of why one node stays: per kind of event and reason, a digest of the words.
#[derive(Default)]
pub struct Said(Vec<((&'static str, Reason), u64)>);

impl Said {
    /// Figures shift with every pod, so they alone are no news.
    pub fn is_news(&mut self, event: &'static str, reason: Reason, message: &str) -> bool {
        let (key, words) = (
            (event, reason),
            message.bytes().filter(|byte| !byte.is_ascii_digit()).collect::<Vec<_>>(),
        );
        let is_news = !self.0.contains(&(key, digest(&words)));
        self.0.retain(|(said, _)| *said != key);
        self.0.push((key, digest(&words)));
        is_news
    }

    pub fn forget(&mut self, event: &str) {
        self.0.retain(|((said, _), _)| *said != event);
    }
}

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
            self.nominations_paid_until =
                self.nominations_paid_until.max(uptime) + NOMINATION_INTERVAL;
        }
        let minutes = match event.reason {
            "FailedScheduling" => 5,
            "NodeRepairBlocked" | "FailedScaling" => 15,
            _ => 2,
        };
        self.muted.insert(key, (message, uptime + Duration::from_secs(minutes * 60)));
        true
    }

    pub fn prune(&mut self, uptime: Duration) {
        self.muted.retain(|_, (_, until)| uptime < *until);
        self.muted.shrink_to(self.muted.len() * 2);
    }
}
