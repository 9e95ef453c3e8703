//! What the command line tells an engine.

use std::time::Duration;

use karpenter_capi_core::{capi::terms::Trust, state::snapshot::Policy};

#[derive(Clone, Debug)]
pub struct Settings {
    pub policy: Policy,
    /// A batch of pending pods closes after this long without a new one.
    pub batch_idle: Duration,
    /// A batch of pending pods closes this long after it opened, at the latest.
    pub batch_max: Duration,
    pub steers_pods: bool,
    /// Whether nodes are launched and kept for pods that are expected soon.
    pub buys_ahead: bool,
    pub trust: Trust,
    /// In a dry run the engine decides without being the leader, and asks for no write.
    pub is_dry_run: bool,
    /// Whether each node and pod has metric series of its own.
    pub exports_objects: bool,
}

impl Settings {
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            batch_idle: Duration::from_secs(1),
            batch_max: Duration::from_secs(10),
            steers_pods: true,
            buys_ahead: true,
            trust: Trust::Operator,
            is_dry_run: false,
            exports_objects: true,
        }
    }
}
