//! Pods that start together: PodGroups and `autoscaling.x-k8s.io/v1` ProvisioningRequests.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::condition::Conditions;
use crate::model::{Text, labels::Labels};

pub const CHECK_CAPACITY: &str = "check-capacity.autoscaling.x-k8s.io";
pub const ATOMIC_SCALE_UP: &str = "best-effort-atomic-scale-up.autoscaling.x-k8s.io";

pub const ACCEPTED: &str = "Accepted";
pub const PROVISIONED: &str = "Provisioned";
pub const BOOKING_EXPIRED: &str = "BookingExpired";
pub const CAPACITY_REVOKED: &str = "CapacityRevoked";
pub const FAILED: &str = "Failed";

/// The keys of `status.provisioningClassDetails`.
pub const ZONE_DETAIL: &str = "zone";
pub const INSTANCE_TYPE_DETAIL: &str = "instanceType";
/// The names of the Nodes that hold a booking, with commas between them.
pub const NODES_DETAIL: &str = "nodes";
/// The CRD takes no longer value.
pub const MAX_DETAIL_LENGTH: usize = 32_768;

/// A PodGroup of scheduler-plugins or of Volcano.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodGroupSpec {
    pub min_member: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RequestSpec {
    pub provisioning_class_name: Text,
    pub pod_sets: Vec<PodSet>,
    pub parameters: Labels,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodSet {
    pub pod_template_ref: TemplateReference,
    pub count: u32,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct TemplateReference {
    pub name: Text,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RequestStatus {
    pub conditions: Conditions,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub provisioning_class_details: BTreeMap<Text, Text>,
}

impl RequestSpec {
    pub fn pod_count(&self) -> usize {
        self.pod_sets.iter().map(|set| set.count as usize).sum()
    }

    pub fn may_launch(&self) -> bool {
        self.provisioning_class_name == ATOMIC_SCALE_UP
    }

    /// Other classes, and requests for a named instance of cluster-autoscaler, are left alone.
    pub fn is_ours(&self) -> bool {
        self.may_launch()
            || self.provisioning_class_name == CHECK_CAPACITY
                && !self.parameters.contains("processorInstance")
    }
}

impl RequestStatus {
    pub fn has_ended(&self) -> bool {
        [FAILED, BOOKING_EXPIRED, CAPACITY_REVOKED].iter().any(|it| self.conditions.is_true(it))
    }
}
