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

use super::{
    gate::Permit,
    job::{PlannerResult, PlannerTask},
};

#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    /// For stored timestamps and schedules.
    pub wall: Timestamp,
    /// Since the start, for batching and back-off. It never jumps.
    pub uptime: Duration,
}

pub enum Input {
    /// The Cluster to serve, or why it is not known yet.
    Cluster(Result<NamespacedName, NotReady>),
    /// From now on this is the only controller that writes.
    Leading,
    Lease(LeaseState),
    Watch(Source, WatchEvent),
    Reply(ReconcileKey, Result<Reply, ApiError>),
    PlannerResult(Box<PlannerResult>),
}

/// Whether this controller holds the Cluster's Lease. Without it, it only says why it does nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum LeaseState {
    #[default]
    Held,
    /// Its server does not answer, so that nobody else is likely to hold it.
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

/// What a call is made on behalf of. Each has at most one call in flight.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReconcileKey {
    Claim(ClaimName),
    Eviction(NamespacedName),
    Nomination(NamespacedName),
    Buffer(NamespacedName),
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
    /// The pods that are bound to the named node.
    ListOnNode,
    /// The Warning events of the object that has this UID.
    ListWarnings(Uid),
}

#[derive(Clone, PartialEq)]
pub struct Call {
    pub source: Source,
    /// Management objects are in the Cluster's namespace, whatever this says.
    pub key: NamespacedName,
    pub action: Action,
}

/// Never shows a body, which may hold bootstrap data.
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

    pub fn is_write(&self) -> bool {
        !matches!(self.action, Action::Get | Action::ListOnNode | Action::ListWarnings(_))
    }

    /// Whether it only updates the status of one of our own objects.
    pub fn is_report(&self) -> bool {
        matches!(self.action, Action::PatchStatus(_)) && self.source != Kind::Pod.into()
    }

    pub fn add_finalizer(kind: Kind, object: &Meta, finalizer: &str) -> Self {
        let finalizers: Vec<_> =
            object.finalizers.iter().map(Text::as_str).chain([finalizer]).collect();
        Self::patch(kind, object, json!({"metadata": {"finalizers": finalizers}}))
    }

    pub fn remove_finalizer(kind: Kind, object: &Meta, finalizer: &str) -> Self {
        let finalizers: Vec<_> =
            object.finalizers.iter().filter(|held| *held != finalizer).collect();
        Self::patch(kind, object, json!({"metadata": {"finalizers": finalizers}}))
    }

    /// `None` if the status is already as wanted.
    pub fn status<S: Serialize + PartialEq>(
        kind: Kind,
        object: &Meta,
        old: &S,
        new: &S,
    ) -> Option<Self> {
        let status = (old != new).then(|| replacing(&json!(old), json!(new)))?;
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
    /// `None` when the server did not answer, so that a write may or may not have landed.
    pub code: Option<u16>,
    pub message: String,
    /// The fields that the server found fault with.
    pub fields: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Severity {
    Normal,
    Warning,
}

#[derive(Clone, Debug)]
pub struct Event {
    pub kind: Kind,
    pub key: NamespacedName,
    pub uid: Uid,
    pub severity: Severity,
    pub reason: &'static str,
    pub message: String,
}

impl Event {
    pub fn on(
        kind: Kind,
        object: &Meta,
        severity: Severity,
        reason: &'static str,
        message: impl ToString,
    ) -> Self {
        Self {
            kind,
            key: object.namespaced_name(),
            uid: object.uid.clone(),
            severity,
            reason,
            message: message.to_string(),
        }
    }

    pub fn on_pod(
        key: &NamespacedName,
        uid: &Uid,
        severity: Severity,
        reason: &'static str,
        message: impl ToString,
    ) -> Self {
        Self {
            kind: Kind::Pod,
            key: key.clone(),
            uid: uid.clone(),
            severity,
            reason,
            message: message.to_string(),
        }
    }
}
