//! A digest of everything that the engines of one run do.

use std::time::Duration;

use karpenter_capi_core::model::names::digest;
use karpenter_capi_engine::protocol::{Action, Effect};

/// Two runs have the same digest if they make the same requests, in the same order and at the same times, and emit the
/// same events and metrics.
#[derive(Default)]
pub struct Digest(pub u64);

impl Digest {
    pub fn add(&mut self, text: &str) {
        self.0 = digest(format!("{} {text}", self.0).as_bytes());
    }

    /// Events do not act on the cluster, so their order within one step does not count.
    pub fn add_step(&mut self, clock: Duration, effects: &[Effect]) {
        let mut events = Vec::new();
        for effect in effects {
            match effect {
                Effect::Watch(source) => self.add(&format!("{clock:?} watch {source}")),
                Effect::Unwatch(source) => self.add(&format!("{clock:?} stop watching {source}")),
                Effect::PlannerTask(_) => self.add(&format!("{clock:?} job")),
                Effect::Call(_, call) => {
                    self.add(&format!("{clock:?} {call} {}", body_of(&call.action)));
                }
                Effect::Event(event) => {
                    events.push(format!(
                        "{clock:?} {} {:?} {} {}",
                        event.key, event.severity, event.reason, event.message
                    ));
                }
            }
        }
        events.sort();
        for event in events {
            self.add(&event);
        }
    }
}

fn body_of(action: &Action) -> String {
    match action {
        Action::Create(body) | Action::Patch(body) | Action::PatchStatus(body) => body.to_string(),
        Action::Delete { uid, version, grace_seconds, .. } => {
            format!("{uid} {version:?} {grace_seconds:?}")
        }
        Action::Evict(uid, _) | Action::ListWarnings(uid) => uid.to_string(),
        Action::Get | Action::ListOnNode => String::new(),
    }
}
