//! Workloads, as their owners describe them.

use std::time::Duration;

use karpenter_capi_core::model::{keys, quantity::Amount};
use serde_json::{Value, json};

pub const GRACE_SECONDS: u64 = 10;
/// The label by which pools and workloads choose each other. The label stays the same when a pool
/// is renamed.
pub const TEAM: &str = "example.com/team";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Owner {
    ReplicaSet,
    /// Each pod has a disk, in the zone where it first ran.
    StatefulSet,
    Job {
        backoff_limit: u32,
    },
    DaemonSet,
    /// A controller that karpenter-capi cannot read.
    Custom,
    /// Bare pods, which are created once and never replaced.
    Nobody,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placement {
    Anywhere,
    Spread,
    Apart,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Toleration {
    None,
    OurTaint,
    Everything,
}

/// What goes wrong with new pods.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodFailure {
    Refused,
    Crashing,
    /// The pods crash in a loop. They have no probe, and so are Ready for the first three seconds
    /// of every forty.
    Looping,
}

/// How the scheduler turns pods down on every node, for a reason that no object shows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Veto {
    Filter,
    /// It finds a node wherever there is one, and then fails to bind the pod.
    Bind,
}

#[derive(Clone, Debug)]
pub struct App {
    pub name: String,
    pub owner: Owner,
    pub replicas: usize,
    /// CPU and memory, in thousandths.
    pub demand: [i64; 2],
    /// The CPU that a pod is resized to in place once it is Ready.
    pub shrinks_to: Option<i64>,
    pub placement: Placement,
    pub team: Option<String>,
    pub toleration: Toleration,
    /// The `maxUnavailable` of the app's PodDisruptionBudget.
    pub max_unavailable: Option<usize>,
    pub annotation: Option<(&'static str, &'static str)>,
    pub start_time: Duration,
    pub pod_failure: Option<PodFailure>,
    pub veto: Option<Veto>,
    pub is_deleted: bool,
}

impl App {
    /// A ReplicaSet of pods that ask for half a CPU.
    pub fn new(name: &str, replicas: usize) -> Self {
        Self {
            name: name.into(),
            owner: Owner::ReplicaSet,
            replicas,
            demand: [500, Amount::mebibytes(256).0],
            shrinks_to: None,
            placement: Placement::Anywhere,
            team: None,
            toleration: Toleration::None,
            max_unavailable: None,
            annotation: None,
            start_time: Duration::ZERO,
            pod_failure: None,
            veto: None,
            is_deleted: false,
        }
    }

    /// A ReplicaSet of pods that ask for half a CPU, and that each need a node of their own.
    pub fn apart(name: &str, replicas: usize) -> Self {
        Self { placement: Placement::Apart, ..Self::new(name, replicas) }
    }

    pub(super) fn has_annotation(&self, key: &str) -> bool {
        self.annotation.is_some_and(|(own, _)| own == key)
    }

    pub(super) fn annotations(&self) -> Value {
        self.annotation.map_or(json!({}), |(key, value)| json!({key: value}))
    }

    /// The API version and kind of the pods' controller.
    pub(super) fn controller(&self) -> Option<(&'static str, &'static str)> {
        match self.owner {
            Owner::ReplicaSet => Some(("apps/v1", "ReplicaSet")),
            Owner::StatefulSet => Some(("apps/v1", "StatefulSet")),
            Owner::Job { .. } => Some(("batch/v1", "Job")),
            Owner::DaemonSet => Some(("apps/v1", "DaemonSet")),
            Owner::Custom => Some(("example.com/v1", "Database")),
            Owner::Nobody => None,
        }
    }

    pub(super) fn selector(&self) -> Value {
        json!({"matchLabels": {"app": self.name}})
    }

    pub(super) fn template(&self, demand: [i64; 2]) -> Value {
        let requests = json!({"cpu": Amount(demand[0]), "memory": Amount(demand[1])});
        let mut spec = json!({
            "containers": [{"resources": {"requests": requests}}],
            "terminationGracePeriodSeconds": GRACE_SECONDS,
        });
        match self.placement {
            Placement::Anywhere => {}
            Placement::Spread => {
                spec["topologySpreadConstraints"] = json!([{
                    "topologyKey": keys::ZONE,
                    "maxSkew": 1,
                    "whenUnsatisfiable": "DoNotSchedule",
                    "labelSelector": self.selector(),
                }]);
            }
            Placement::Apart => {
                let term = json!({"topologyKey": keys::HOSTNAME, "labelSelector": self.selector()});
                spec["affinity"]["podAntiAffinity"] =
                    json!({"requiredDuringSchedulingIgnoredDuringExecution": [term]});
            }
        }
        match self.toleration {
            Toleration::None => {}
            Toleration::OurTaint => {
                spec["tolerations"] = json!([{"key": keys::DISRUPTED_TAINT, "operator": "Exists"}]);
            }
            Toleration::Everything => spec["tolerations"] = json!([{"operator": "Exists"}]),
        }
        if let Some(team) = &self.team {
            spec["nodeSelector"] = json!({TEAM: team});
        }
        let metadata = json!({
            "namespace": "default",
            "labels": {"app": self.name},
            "annotations": self.annotations(),
        });
        json!({"kind": "Pod", "metadata": metadata, "spec": spec})
    }
}
