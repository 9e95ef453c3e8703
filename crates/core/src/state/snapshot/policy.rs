//! The settings that change how the planner decides.

use crate::api::pod::SpreadConstraint;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PreferencePolicy {
    #[default]
    Respect,
    Ignore,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MinValuesPolicy {
    #[default]
    Strict,
    BestEffort,
}

#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub preferences: PreferencePolicy,
    pub min_values: MinValuesPolicy,
    /// kube-scheduler's spreads for pods that have none.
    pub default_spreads: Vec<SpreadConstraint>,
    pub gates: Gates,
    /// Whether to allow for how kube-scheduler places the pods that cannot be steered.
    pub leaves_slack: bool,
}

/// The feature gates.
#[derive(Clone, Copy, Debug)]
pub struct Gates {
    pub reserved_capacity: bool,
    pub node_overlay: bool,
    pub node_repair: bool,
    pub static_capacity: bool,
    pub capacity_buffer: bool,
    pub spot_to_spot_consolidation: bool,
}

impl Default for Gates {
    fn default() -> Self {
        Self {
            reserved_capacity: true,
            node_overlay: true,
            node_repair: true,
            static_capacity: true,
            capacity_buffer: true,
            spot_to_spot_consolidation: false,
        }
    }
}
