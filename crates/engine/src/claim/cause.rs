//! Why we delete a claim.

use karpenter_capi_planner::disrupt::Reason;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Voluntary(Reason),
    Unhealthy,
    Interrupted,
    ScaledDown,
    PoolDeleted,
    NodeDeleted,
    MachineDeleted,
    GarbageCollected,
    NameTaken,
    ClassNotReady,
    InsufficientCapacity,
    LaunchTimeout,
    RegistrationTimeout,
    InitializationTimeout,
    /// It has expired without ever being initialized.
    ExpiredUnused,
}

impl Cause {
    /// As upstream's logs and metrics have it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Voluntary(Reason::Empty) => "empty",
            Self::Voluntary(Reason::Underutilized) => "underutilized",
            Self::Voluntary(Reason::Drifted) => "drifted",
            Self::Voluntary(Reason::Expired) | Self::ExpiredUnused => "expired",
            Self::Unhealthy => "unhealthy",
            Self::Interrupted => "spot_interrupted",
            Self::ScaledDown => "scaled_down",
            Self::PoolDeleted => "nodepool_deleted",
            Self::NodeDeleted => "node_deleted",
            Self::MachineDeleted => "machine_deleted",
            Self::GarbageCollected => "garbage_collected",
            Self::NameTaken => "name_taken",
            Self::ClassNotReady => "nodeclass_not_ready",
            Self::InsufficientCapacity => "insufficient_capacity",
            Self::LaunchTimeout => "launch_timeout",
            Self::RegistrationTimeout => "registration_timeout",
            Self::InitializationTimeout => "initialization_timeout",
        }
    }

    /// Whether a claim that is not initialized yet has failed, and is not merely unwanted.
    pub fn is_failure(self) -> bool {
        !matches!(
            self,
            Self::ScaledDown | Self::PoolDeleted | Self::NodeDeleted | Self::MachineDeleted
        )
    }

    /// Whether the next node from the same templates would likely fare no better.
    pub fn blames_templates(self) -> bool {
        matches!(
            self,
            Self::LaunchTimeout
                | Self::RegistrationTimeout
                | Self::InitializationTimeout
                | Self::Unhealthy
        )
    }
}
