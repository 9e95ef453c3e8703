//! Why a NodeClaim is created, and why it is deleted.

use karpenter_capi_core::api::condition::{POOL_DELETED, SCALED_DOWN};

use crate::disrupt::Reason;

/// Why we create a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaunchCause {
    /// Pending pods, a CapacityBuffer or a static pool need a node.
    Provisioned,
    /// The node replaces the nodes of a move.
    Replacement(Reason),
}

impl LaunchCause {
    /// The word that upstream's metrics use.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Provisioned => "provisioned",
            Self::Replacement(reason) => Cause::Voluntary(reason).as_str(),
        }
    }
}

/// Why we delete a claim. The engine's gate checks the cause against the facts before it allows the
/// deletion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Voluntary(Reason),
    Unhealthy,
    /// The cloud has given notice that it takes the spot VM back.
    Interrupted,
    /// The claim's static pool has more nodes than `spec.replicas`.
    ScaledDown,
    PoolDeleted,
    NodeDeleted,
    MachineDeleted,
    /// The claim's Machine, infrastructure machine or Node is gone.
    GarbageCollected,
    /// Another object has the name that the claim's Machine needs.
    NameTaken,
    ClassNotReady,
    InsufficientCapacity,
    LaunchTimeout,
    /// The VM has reported that it cannot join the cluster.
    BootstrapFailed,
    RegistrationTimeout,
    InitializationTimeout,
    /// The claim has expired without ever being initialized.
    ExpiredUnused,
    /// The claim has not been initialized, and the pods that it was for are gone.
    Unneeded,
    /// The claim has no Node yet, and no pod needs it any more.
    Cancelled,
}

impl Cause {
    /// The word that upstream's logs and metrics use.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Voluntary(Reason::Empty) | Self::Unneeded | Self::Cancelled => "empty",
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
            Self::BootstrapFailed => "bootstrap_failed",
            Self::RegistrationTimeout => "registration_timeout",
            Self::InitializationTimeout => "initialization_timeout",
        }
    }

    /// Whether a claim that is not initialized yet has failed, and is not merely unwanted.
    pub fn is_failure(self) -> bool {
        !matches!(
            self,
            Self::ScaledDown
                | Self::PoolDeleted
                | Self::NodeDeleted
                | Self::MachineDeleted
                | Self::Unneeded
                | Self::Cancelled
        )
    }

    /// Whether the next node from the same templates would likely fail in the same way.
    pub fn blames_templates(self) -> bool {
        matches!(
            self,
            Self::LaunchTimeout
                | Self::BootstrapFailed
                | Self::RegistrationTimeout
                | Self::InitializationTimeout
                | Self::Unhealthy
        )
    }
}

/// Why a pool no longer wants a node.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Retirement {
    #[error("its NodePool is being deleted")]
    PoolDeleted,
    #[error("its pool has more nodes than spec.replicas")]
    ScaledDown,
}

impl Retirement {
    pub fn cause(self) -> Cause {
        match self {
            Self::PoolDeleted => Cause::PoolDeleted,
            Self::ScaledDown => Cause::ScaledDown,
        }
    }

    /// The reason of the claim's condition `DisruptionReason`.
    pub fn condition_reason(self) -> &'static str {
        match self {
            Self::PoolDeleted => POOL_DELETED,
            Self::ScaledDown => SCALED_DOWN,
        }
    }
}
