//! What goes into the engine, and what comes out.

use std::{fmt, time::Duration};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{
        kind::{Kind, Source},
        meta::{Meta, Version},
    },
    capi::NotReady,
    model::{
        Text,
        names::{ClaimName, ClassName, MachineName, NamespacedName, NodeName, PoolName, Uid},
    },
    state::fact::Fact,
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    task::{PlannerResult, PlannerTask},
    termination::gate::Permit,
};

pub use crate::events::{Event, EventReason, Severity};

#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    /// The wall clock, for stored timestamps and for schedules.
    pub wall: Timestamp,
    /// The time since the process started, for batching and back-off. It never jumps.
    pub uptime: Duration,
}

pub enum Input {
    /// The Cluster to serve, or why it is not known yet.
    Cluster(Result<NamespacedName, NotReady>),
    /// From now on this is the only controller that writes.
    Leading,
    Lease(LeaseState),
    Watch(Source, WatchEvent),
    Reply(ReconcileKey, Outcome),
    PlannerResult(Box<PlannerResult>),
}

/// Whether this controller holds the Cluster's Lease. Without the Lease it only reports why it does
/// nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum LeaseState {
    #[default]
    Held,
    /// The Lease's API server does not answer, so nobody else is likely to hold it either.
    OutOfReach(NotReady),
    Denied(NotReady),
}

pub enum WatchEvent {
    ListStarted,
    Listed(Vec<Fact>),
    ListFinished(Version),
    Changed(Box<Fact>),
    Deleted(NamespacedName, Version),
    Unreadable(NotReady),
}

pub enum Effect {
    Watch(Source),
    Unwatch(Source),
    Call(ReconcileKey, Call),
    PlannerTask(Box<PlannerTask>),
    Event(Event),
}

/// An object to reconcile. Each has at most one call in flight. Within a pass, objects are
/// reconciled in the order of these variants.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReconcileKey {
    Claim(ClaimName),
    Eviction(NamespacedName),
    Handover(NamespacedName),
    Nomination(NamespacedName),
    DeletionCost(NamespacedName),
    Buffer(NamespacedName),
    Request(NamespacedName),
    Pool(PoolName),
    Class(ClassName),
    Catalog(Text),
    Overlay(Text),
    Secret(Text),
    Machine(MachineName),
    Node(NodeName),
}

#[derive(Clone, PartialEq)]
pub enum Action {
    /// If the name is taken, the reply is the object that has it.
    Create(Value),
    Patch(Value),
    PatchStatus(Value),
    Delete {
        uid: Uid,
        version: Option<Version>,
        grace_seconds: Option<u64>,
        permit: Permit,
    },
    Evict(Uid, Permit),
    Get,
    /// Lists the pods that are bound to the named node.
    ListOnNode,
    /// Lists the Warning events of the object that has this UID.
    ListWarnings(Uid),
}

#[derive(Clone, PartialEq)]
pub struct Call {
    pub source: Source,
    /// Management objects are in the Cluster's namespace, whatever this says.
    pub key: NamespacedName,
    pub action: Action,
}

/// This never shows a body, which may hold bootstrap data.
impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let verb = match self.action {
            Action::Create(_) => "create",
            Action::Patch(_) => "patch",
            Action::PatchStatus(_) => "patch the status of",
            Action::Delete { .. } => "delete",
            Action::Evict(..) => "evict",
            Action::Get => "get",
            Action::ListWarnings(_) => return write!(f, "list the events of {}", self.key.name()),
            Action::ListOnNode => return write!(f, "list the pods of Node {}", self.key.name()),
        };
        write!(f, "{verb} {} {}", self.source, self.key.to_string().trim_start_matches('/'))
    }
}

impl Call {
    pub fn new(source: impl Into<Source>, name: &str, action: Action) -> Self {
        Self { source: source.into(), key: NamespacedName::new("", name), action }
    }

    /// A merge patch that fails if the object has changed since it was read.
    pub fn patch(source: impl Into<Source>, object: &Meta, mut patch: Value) -> Self {
        patch["metadata"]["resourceVersion"] = json!(object.resource_version);
        Self::new(source, &object.name, Action::Patch(patch))
    }

    /// A null value removes the annotation.
    pub fn annotate(source: impl Into<Source>, object: &Meta, annotations: impl Serialize) -> Self {
        Self::patch(source, object, json!({"metadata": {"annotations": annotations}}))
    }

    /// For an object that others write so often that a patch with a version may never land. It
    /// fails only if the object has been replaced.
    pub fn annotate_any_version(
        source: Source,
        object: &Meta,
        annotations: impl Serialize,
    ) -> Self {
        let patch = json!({"metadata": {"uid": object.uid, "annotations": annotations}});
        Self::new(source, &object.name, Action::Patch(patch))
    }

    pub fn is_write(&self) -> bool {
        !matches!(self.action, Action::Get | Action::ListOnNode | Action::ListWarnings(_))
    }

    /// Whether the call only updates the status of one of our own objects.
    pub fn is_report(&self) -> bool {
        matches!(self.action, Action::PatchStatus(_)) && self.source != Kind::Pod.into()
    }

    /// Whether the error only shows that the object has changed or gone, or that a
    /// PodDisruptionBudget is at work.
    pub fn is_routine(&self, error: &ApiError) -> bool {
        match self.action {
            Action::Create(_) => false,
            Action::Evict(..) => matches!(error.code, Some(404 | 409 | 429)),
            _ => matches!(error.code, Some(404 | 409)),
        }
    }

    pub fn add_finalizer(kind: Kind, object: &Meta, finalizer: &str) -> Self {
        let finalizers: Vec<_> =
            object.finalizers.iter().map(Text::as_str).chain([finalizer]).collect();
        Self::patch(kind, object, json!({"metadata": {"finalizers": finalizers}}))
    }

    /// The patch that removes the finalizer, if the object has it.
    pub fn release(kind: Kind, object: &Meta, finalizer: &str) -> Option<Self> {
        object.has_finalizer(finalizer).then(|| Self::remove_finalizer(kind, object, finalizer))
    }

    pub fn remove_finalizer(kind: Kind, object: &Meta, finalizer: &str) -> Self {
        let finalizers: Vec<_> =
            object.finalizers.iter().filter(|held| *held != finalizer).collect();
        Self::patch(kind, object, json!({"metadata": {"finalizers": finalizers}}))
    }

    /// The patch that turns the status `old` into `new`, unless they are equal.
    pub fn status<S: Serialize + PartialEq>(
        kind: Kind,
        object: &Meta,
        old: &S,
        new: &S,
    ) -> Option<Self> {
        if old == new {
            return None;
        }
        let status = replacing(&json!(old), json!(new));
        let patch =
            json!({"metadata": {"resourceVersion": object.resource_version}, "status": status});
        Some(Self {
            source: kind.into(),
            key: object.namespaced_name(),
            action: Action::PatchStatus(patch),
        })
    }
}

/// The merge patch that turns `old` into `new`.
fn replacing(old: &Value, mut new: Value) -> Value {
    if let (Value::Object(old), Value::Object(new)) = (old, &mut new) {
        for (field, before) in old {
            let after = new.remove(field).map_or(Value::Null, |after| replacing(before, after));
            new.insert(field.clone(), after);
        }
    }
    new
}

pub enum Reply {
    Object(Box<Fact>),
    Objects(Vec<Fact>),
    Done,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ApiError {
    /// This is `None` if the server did not answer. A write may or may not have landed then.
    pub code: Option<u16>,
    pub message: String,
    /// The fields that the server found fault with.
    pub fields: Vec<String>,
    /// How long the server has asked us to wait.
    pub retry_after: Option<Duration>,
}

pub type Outcome = Result<Reply, ApiError>;
