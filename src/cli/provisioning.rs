//! The settings for launching nodes that `run` and `simulate` share.

use std::time::Duration;

use clap::{ArgAction, Args};
use karpenter_capi_core::{model::duration::parse_go, state::snapshot::Policy};
use karpenter_capi_engine::Settings;

#[derive(Args)]
pub struct ProvisioningFlags {
    /// The longest time for which pending pods are collected into one batch before nodes are
    /// planned for them. While the controller buys ahead, launches are up to 45s apart all the same.
    #[arg(long, env, value_name = "DURATION", default_value = "10s", value_parser = parse_duration)]
    batch_max_duration: Duration,
    /// A batch of pending pods ends early if no new pod arrives for this long.
    #[arg(long, env, value_name = "DURATION", default_value = "1s", value_parser = parse_duration)]
    batch_idle_duration: Duration,
    /// Keep a new node closed while pending pods are nominated to it, so that they land where they
    /// were planned. Where nodes are slow to boot, also choose the pods that a scale-down deletes first.
    #[arg(
        long,
        env,
        value_name = "BOOL",
        default_value = "true",
        action = ArgAction::Set,
        num_args = 0..=1,
        default_missing_value = "true"
    )]
    pod_steering: bool,
    /// Where nodes are slow to boot, launch and keep room for the pods that recent growth suggests
    /// will come meanwhile.
    #[arg(
        long,
        env,
        value_name = "BOOL",
        default_value = "true",
        action = ArgAction::Set,
        num_args = 0..=1,
        default_missing_value = "true"
    )]
    buy_ahead: bool,
}

fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    parse_go(text).ok_or("write a duration such as 10s or 500ms")
}

impl ProvisioningFlags {
    pub fn settings(&self, policy: Policy) -> Settings {
        Settings {
            batch_idle: self.batch_idle_duration,
            batch_max: self.batch_max_duration,
            steers_pods: self.pod_steering,
            buys_ahead: self.buy_ahead,
            ..Settings::new(Policy { leaves_slack: true, ..policy })
        }
    }
}
