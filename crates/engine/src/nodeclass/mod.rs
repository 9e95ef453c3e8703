//! A NodeClass's status and finalizer, and the Secrets that its templates name.

pub mod catalogs;
pub mod history;
pub mod learning;
pub mod observer;

use std::{collections::BTreeMap, time::Duration};

use karpenter_capi_core::{
    api::{
        condition::{ConditionUpdate, NODES_JOIN, READY, WATCHES_HEALTHY},
        history::HistoryEntry,
        kind::{GroupKind, Kind, Source},
        meta::Meta,
        node_class::NodeClassStatus,
    },
    capi::{NotReady, class::Resolution},
    model::{
        Text, brief_list, keys,
        names::{ClassName, Uid},
    },
    state::fact::Class,
};

use self::history::History;
use crate::{
    crd_deletion::{DeletedObject, is_crd_deleted},
    events::{EventReason, normal, warning},
    flow::{Flow, Yield, request, request_if},
    outbox::Outbox,
    protocol::{Action, Call, LeaseState, ReconcileKey},
    view::View,
};

const SECRET_POLL: Duration = Duration::from_secs(10);
/// How old a read of the CRD may be when a NodeClass is deleted.
const MAX_CRD_READ_AGE: Duration = Duration::from_secs(5);
/// How often a controller without the Lease may say so on a NodeClass. The controller that holds the
/// Lease may be reporting on it too.
const REPORT_INTERVAL_WITHOUT_LEASE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct NodeClasses(BTreeMap<Uid, Reports>);

/// What this process has written to one NodeClass's status.
#[derive(Default)]
struct Reports {
    writer: Writer,
    last_without_lease: Option<Duration>,
    history: History,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Writer {
    #[default]
    Nobody,
    ThisProcess,
    /// After we wrote the status, a controller for another Cluster replaced it.
    Contested,
}

impl NodeClasses {
    pub fn forget_deleted(&mut self, view: &View) {
        self.0.retain(|uid, _| view.index.classes.values().any(|class| class.metadata.uid == *uid));
    }

    pub fn record(
        &mut self,
        view: &View,
        out: &mut Outbox,
        class: &ClassName,
        entry: HistoryEntry,
    ) {
        let Some(uid) = view.index.classes.get(class).map(|it| &it.metadata.uid) else { return };
        let due = self.0.entry(uid.clone()).or_default().history.add(entry, view.now.uptime);
        out.queue.requeue_at(&ReconcileKey::Class(class.clone()), due);
    }

    pub fn reconcile(&mut self, view: &View, out: &mut Outbox, name: &ClassName) -> Flow {
        let Some(class) = view.index.classes.get(name) else { return Ok(()) };
        let Some(resolution) = view.index.offers.classes.get(name) else { return Ok(()) };
        if view.is_resolving() {
            return Err(Yield::Wait);
        }
        let key = ReconcileKey::Class(name.clone());
        let reports = self.0.entry(class.metadata.uid.clone()).or_default();
        let history = reports.history.entries_to_store(&class.status.history, view.now.uptime);
        if let Some(due) = reports.history.due() {
            out.queue.requeue_at(&key, due);
        }
        let status = NodeClassStatus { history, ..status_of(view, name, class, resolution) };
        warn_of_new_problems(view, out, class, &status);
        let call = Call::status(Kind::ClusterAPINodeClass, &class.metadata, &class.status, &status);
        let Some(call) = call else { return reconcile_finalizer(view, out, &key, &class.metadata) };

        // Two Clusters whose kubeconfigs lead to one server would overwrite each other for ever.
        let is_for_another_cluster = match (&class.status.cluster, &status.cluster) {
            (Some(stored), Some(own)) => stored != own,
            _ => false,
        };
        if is_for_another_cluster && reports.writer == Writer::ThisProcess {
            reports.writer = Writer::Contested;
            tracing::error!(
                nodeclass = %name,
                "another controller reports on it, for another Cluster; check which kubeconfig is \
                 used for each"
            );
        }
        let lacks_lease = matches!(view.lease(), LeaseState::Denied(_));
        if lacks_lease
            && let Some(last) = reports.last_without_lease
            && view.now.uptime < last + REPORT_INTERVAL_WITHOUT_LEASE
        {
            out.queue.requeue_at(&key, last + REPORT_INTERVAL_WITHOUT_LEASE);
            return Err(Yield::Wait);
        }
        let stands_back = is_for_another_cluster && reports.writer == Writer::Contested;
        if stands_back || !out.send(view, &key, call) {
            reconcile_finalizer(view, out, &key, &class.metadata)?;
            return Err(Yield::Wait);
        }
        if lacks_lease {
            reports.last_without_lease = Some(view.now.uptime);
        }
        if reports.writer == Writer::Nobody {
            reports.writer = Writer::ThisProcess;
        }
        Err(Yield::Wait)
    }
}

fn status_of(
    view: &View,
    name: &ClassName,
    class: &Class,
    resolution: &Resolution,
) -> NodeClassStatus {
    let mut status = NodeClassStatus {
        conditions: class.status.conditions.clone(),
        learned: view.index.learned(name).cloned().unwrap_or_default(),
        ..resolution.status.clone()
    };
    let stopped = view.index.stopped_blueprints(name).next();
    let problems = [
        (NODES_JOIN, stopped.map(|it| ConditionUpdate::fails("LaunchesStopped", it.explanation()))),
        (READY, resolution.not_ready.as_ref().map(NotReady::to_condition)),
        (
            WATCHES_HEALTHY,
            view.watches.problems().next().map(|(_, problem)| problem.to_condition()),
        ),
    ];
    for (type_, problem) in problems {
        let update = problem.unwrap_or_else(|| ConditionUpdate::holds(type_));
        status.conditions.set(type_, update, class.metadata.generation, view.now.wall);
    }
    status
}

fn warn_of_new_problems(view: &View, out: &mut Outbox, class: &Class, status: &NodeClassStatus) {
    let known: Vec<_> = class.status.blueprints.iter().flat_map(|it| &it.warnings).collect();
    for message in status.blueprints.iter().flat_map(|it| &it.warnings) {
        if !known.contains(&message) {
            let note = warning(EventReason::BlueprintWarning, message);
            out.emit(view, note.on(Kind::ClusterAPINodeClass, &class.metadata));
        }
    }
}

/// Nodes cannot be priced, checked or replaced without their NodeClass, so it outlives them.
fn reconcile_finalizer(view: &View, out: &mut Outbox, key: &ReconcileKey, class: &Meta) -> Flow {
    let kind = Kind::ClusterAPINodeClass;
    if !class.is_deleting() {
        if class.has_finalizer(keys::CLASS_FINALIZER) {
            return Ok(());
        }
        return request(Call::add_finalizer(kind, class, keys::CLASS_FINALIZER));
    }
    let release = Call::release(kind, class, keys::CLASS_FINALIZER);
    if view.sees_workload().is_ok() {
        let users =
            view.index.our_claims().filter(|it| *it.spec.node_class_ref.name == *class.name);
        let users = brief_list(users.map(|claim| &claim.metadata.name));
        if users.is_empty() {
            return request_if(release);
        }
        let message = format!(
            "It stays until NodeClaim {users} is gone; delete their NodePools to retire them"
        );
        out.emit(view, normal(EventReason::WaitingOnNodeClaimTermination, message).on(kind, class));
    }
    // Without its CRD the NodeClass cannot stay. Its nodes are not touched.
    let since = view.now.uptime.saturating_sub(MAX_CRD_READ_AGE);
    if is_crd_deleted(view, out, DeletedObject { key, kind, metadata: class }, kind, since)? {
        return request_if(release);
    }
    Ok(())
}

pub fn read_secret(name: &str) -> Call {
    Call::new(Source::Confidential(GroupKind::secret()), name, Action::Get)
}

/// Secrets are polled, since a watch would need the right to read every Secret in the namespace.
pub fn reconcile_secret(view: &View, out: &mut Outbox, name: &Text) -> Flow {
    if !view.needs_secret(name) {
        return Ok(());
    }
    match view.secret_checked_at(name).map(|at| at + SECRET_POLL) {
        Some(due) if view.now.uptime < due => {
            out.queue.requeue_at(&ReconcileKey::Secret(name.clone()), due);
            Ok(())
        }
        _ => request(read_secret(name)),
    }
}
