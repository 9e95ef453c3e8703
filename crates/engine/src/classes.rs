//! Resolving NodeClasses, and reporting on them, on catalogs and on overlays.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use karpenter_capi_core::{
    api::{
        catalog::CatalogStatus,
        condition::{ConditionUpdate, NODES_JOIN, READY, VALIDATION_SUCCEEDED, WATCHES_HEALTHY},
        kind::{GroupKind, Kind, Source},
        meta::Meta,
        node_class::NodeClassStatus,
    },
    capi::{NotReady, class::Resolution, inventory::Presence, needs::Needs},
    model::{
        Text, brief_list, keys,
        names::{ClassName, Uid},
    },
    state::{index::Index, launch_limits::QuotaUsage},
};

use super::{
    Engine, Halt, Step,
    freshness::Feed,
    make,
    protocol::{Action, ApiError, Call, Effect, Event, LeaseState, ReconcileKey, Reply, Severity},
};

const SECRET_POLL: Duration = Duration::from_secs(10);
const CRD_READ_AGE: Duration = Duration::from_secs(5);
/// How often a controller without the Lease may say so on a NodeClass, which another may be reporting on.
const LEASELESS_REPORT_INTERVAL: Duration = Duration::from_secs(30);
const MAX_WATCHES: usize = 64;

#[derive(Default)]
pub struct Resolving {
    pub is_due: bool,
    /// A pool or an overlay changed, which leaves the classes as they are.
    pub pools_changed: bool,
    pub has_finished_once: bool,
    secrets: BTreeSet<Text>,
    /// The classes whose status this process has written, and those on which another Cluster's then replaced it.
    reported_on: BTreeSet<Uid>,
    contested: BTreeSet<Uid>,
    reported_without_lease: BTreeMap<ClassName, Duration>,
    secrets_checked_at: BTreeMap<Text, Duration>,
}

impl Engine {
    pub(super) fn resolve_classes(&mut self) {
        if self.resolving.is_due && self.gather() {
            (
                self.resolving.is_due,
                self.resolving.has_finished_once,
                self.resolving.pools_changed,
            ) = (false, true, true);
            self.resolve_now();
        }
        if std::mem::take(&mut self.resolving.pools_changed) {
            self.index.settle_overlays();
            self.index
                .overlays
                .keys()
                .for_each(|name| self.agenda.mark(ReconcileKey::Overlay(name.clone())));
            self.index
                .catalogs
                .keys()
                .for_each(|name| self.agenda.mark(ReconcileKey::Catalog(name.clone())));
            self.mark_everything();
        }
    }

    /// Asks for what the classes refer to. Returns whether all of it is in, so that no status flickers meanwhile.
    fn gather(&mut self) -> bool {
        let Some(found) = &self.cluster else { return false };
        // First, since a template that can be read again may name Secrets to look up.
        let unreadable = self.feeds.0.iter().filter_map(|(source, feed)| match source {
            Source::Management(kind) | Source::Infrastructure(kind) => {
                Some((kind.clone(), feed.problem.clone()?))
            }
            _ => None,
        });
        self.index.inventory.unreadable = unreadable.collect();
        if found.is_ok() {
            let needs = Needs::of(
                self.index.classes.values().map(|class| &class.spec),
                self.cluster().ok(),
            );
            let recorded = self
                .index
                .our_claims()
                .filter_map(|claim| claim.metadata.annotations.get(keys::INFRASTRUCTURE_KIND));
            let recorded = recorded
                .map(|kind| GroupKind::parse(kind))
                .filter(GroupKind::is_infrastructure_machine);
            let machines: BTreeSet<_> =
                recorded.chain(needs.infrastructure_machines).map(Source::Infrastructure).collect();
            let kinds = needs.kinds.into_iter().map(Source::Management);
            self.watch_only(
                &[Source::machines()].into_iter().chain(kinds).chain(machines).collect::<Vec<_>>(),
            );
            self.index.inventory.secrets.retain(|name, _| needs.secrets.contains(name));
            self.resolving.secrets_checked_at.retain(|name, _| needs.secrets.contains(name));
            for name in
                needs.secrets.difference(&self.resolving.secrets).cloned().collect::<Vec<_>>()
            {
                self.send(&ReconcileKey::Secret(name.clone()), look_up(&name));
            }
            self.resolving.secrets = needs.secrets;
        }
        self.feeds.are_settled()
            && self
                .resolving
                .secrets
                .iter()
                .all(|name| self.index.inventory.secrets.contains_key(name))
    }

    /// A kind that can be read stays watched. Those are few, whereas a NodeClass can name any number that do not exist.
    fn watch_only(&mut self, wanted: &[Source]) {
        if self.cluster().is_ok() {
            let is_useless = |source: &Source, feed: &mut Feed| {
                !source.is_in_workload_cluster() && !feed.has_listed() && !wanted.contains(source)
            };
            self.effects.extend(
                self.feeds.0.extract_if(.., is_useless).map(|(source, _)| Effect::Unwatch(source)),
            );
        }
        for source in wanted {
            if self.feeds.0.len() < MAX_WATCHES {
                self.watch(source.clone());
            }
        }
    }

    fn resolve_now(&mut self) {
        let resolved: BTreeMap<_, _> = self
            .index
            .classes
            .keys()
            .map(|name| (name.clone(), Arc::new(self.resolve(name))))
            .collect();
        for (name, new) in &resolved {
            match (&new.not_ready, self.index.offers.classes.get(name)) {
                (_, Some(old)) if old.not_ready == new.not_ready => {}
                (Some(not_ready), _) => {
                    tracing::warn!(nodeclass = %name, reason = not_ready.reason, "not ready: {not_ready}")
                }
                (None, _) => {
                    tracing::info!(nodeclass = %name, blueprints = new.blueprints.len(), "ready")
                }
            }
        }
        self.index.offers.classes = resolved;
        let exists =
            |uid: &Uid| self.index.classes.values().any(|class| class.metadata.uid == *uid);
        self.resolving.reported_on.retain(exists);
        self.resolving.contested.retain(exists);
        self.resolving
            .reported_without_lease
            .retain(|name, _| self.index.classes.contains_key(name));
    }

    fn resolve(&self, name: &ClassName) -> Resolution {
        let catalogs = |name: &str| {
            self.feeds
                .current(&Kind::InstanceCatalog.into())
                .and_then(|()| self.index.catalog(name))
        };
        let mut resolution = match (self.cluster(), self.index.classes.get(name)) {
            (Ok(cluster), Some(class)) => Resolution::of(&class.spec, cluster, &catalogs),
            (Err(not_ready), _) => not_ready.into(),
            (_, None) => Resolution::default(),
        };
        let machines = resolution
            .blueprints
            .iter()
            .map(|blueprint| Source::Infrastructure(blueprint.infrastructure_kind()));
        let mut needed = machines.chain([Source::machines(), Kind::DaemonSet.into()]);
        let blind = self
            .sees_workload()
            .and_then(|()| needed.try_for_each(|source| self.feeds.current(&source)));
        resolution.not_ready = resolution.not_ready.take().or(blind.err());
        self.index.learned(name).into_iter().fold(resolution, Resolution::corrected_by)
    }

    pub(super) fn attend_secret(&mut self, name: &Text) -> Step {
        if !self.resolving.secrets.contains(name) {
            return Ok(());
        }
        // Watching would need the right to read every Secret in the namespace.
        let (subject, due) = (
            ReconcileKey::Secret(name.clone()),
            self.resolving.secrets_checked_at.get(name).map(|at| *at + SECRET_POLL),
        );
        match due.filter(|due| self.now.uptime < *due) {
            Some(due) => {
                self.agenda.wake(&subject, due);
                Ok(())
            }
            None => Err(Halt::from(look_up(name))),
        }
    }

    pub(super) fn secret_heard(&mut self, name: &Text, outcome: &Result<Reply, ApiError>) {
        self.resolving.secrets_checked_at.insert(name.clone(), self.now.uptime);
        let known = self.index.inventory.secrets.get(name);
        let presence = match outcome {
            Ok(_) => Presence::Present,
            Err(ApiError { code: Some(404), .. }) => Presence::Absent,
            // One lost answer is no reason to doubt the last.
            Err(ApiError { code: None | Some(429 | 500..), .. }) if known.is_some() => return,
            Err(failure) => Presence::Unknown(failure.message.clone()),
        };
        self.resolving.is_due |= known != Some(&presence);
        self.index.inventory.secrets.insert(name.clone(), presence);
    }

    pub(super) fn attend_class(&mut self, name: &ClassName) -> Step {
        self.prune_lessons(name);
        let (Some(class), Some(resolution)) =
            (self.index.classes.get(name), self.index.offers.classes.get(name))
        else {
            return Ok(());
        };
        if self.resolving.is_due {
            return Err(Halt::Wait);
        }
        let (generation, now) = (class.metadata.generation, self.now.wall);
        let learned = self.index.learned(name).cloned().unwrap_or_default();
        let mut status = NodeClassStatus {
            conditions: class.status.conditions.clone(),
            learned,
            ..resolution.status.clone()
        };
        let stopped = self.index.stopped_blueprints(name).next();
        let joining = stopped.map_or(ConditionUpdate::holds(NODES_JOIN), |it| {
            ConditionUpdate::fails("LaunchesStopped", it.explanation())
        });
        status.conditions.set(NODES_JOIN, joining, generation, now);
        status.conditions.set(
            READY,
            resolution.not_ready.as_ref().map_or(ConditionUpdate::holds(READY), NotReady::verdict),
            generation,
            now,
        );
        let problem = self.feeds.0.values().find_map(|feed| feed.problem.as_ref());
        status.conditions.set(
            WATCHES_HEALTHY,
            problem.map_or(ConditionUpdate::holds(WATCHES_HEALTHY), NotReady::verdict),
            generation,
            now,
        );
        let call = Call::status(Kind::ClusterAPINodeClass, &class.metadata, &class.status, &status);
        let (metadata, is_stale) = (class.metadata.clone(), call.is_some());
        let is_anothers = class
            .status
            .cluster
            .as_ref()
            .zip(status.cluster.as_ref())
            .is_some_and(|(old, new)| old != new);
        let known: Vec<_> = class.status.blueprints.iter().flat_map(|it| &it.warnings).collect();
        let news =
            status.blueprints.iter().flat_map(|it| &it.warnings).filter(|it| !known.contains(it));
        let warn = |warning| {
            Event::on(
                Kind::ClusterAPINodeClass,
                &class.metadata,
                Severity::Warning,
                "BlueprintWarning",
                warning,
            )
        };
        news.map(warn).collect::<Vec<_>>().into_iter().for_each(|event| self.tell(event));
        // Two Clusters whose kubeconfigs lead to one server would overwrite each other for ever.
        let is_contested = is_anothers && self.resolving.reported_on.contains(&metadata.uid);
        if is_contested && self.resolving.contested.insert(metadata.uid.clone()) {
            tracing::error!(nodeclass = %name, "another controller reports on it, for another Cluster; check which kubeconfig is used for each");
        }
        let is_leaseless = matches!(self.lease, LeaseState::Denied(_));
        let next_report = self
            .resolving
            .reported_without_lease
            .get(name)
            .map(|at| *at + LEASELESS_REPORT_INTERVAL);
        if let Some(due) =
            next_report.filter(|due| is_leaseless && is_stale && self.now.uptime < *due)
        {
            self.agenda.wake(&ReconcileKey::Class(name.clone()), due);
            return Err(Halt::Wait);
        }
        let reported = !is_contested
            && call.is_some_and(|call| self.send(&ReconcileKey::Class(name.clone()), call));
        if reported {
            if is_leaseless {
                self.resolving.reported_without_lease.insert(name.clone(), self.now.uptime);
            }
            self.resolving.reported_on.insert(metadata.uid.clone());
            return Err(Halt::Wait);
        }
        self.hold_class(&metadata)?;
        if is_stale { Err(Halt::Wait) } else { Ok(()) }
    }

    /// Nodes cannot be priced, judged or replaced without their NodeClass, so it outlives them.
    fn hold_class(&mut self, class: &Meta) -> Step {
        let (kind, is_held) =
            (Kind::ClusterAPINodeClass, class.has_finalizer(keys::CLASS_FINALIZER));
        if !class.is_deleting() {
            return make(
                (!is_held).then(|| Call::add_finalizer(kind, class, keys::CLASS_FINALIZER)),
            );
        }
        let release =
            || make(is_held.then(|| Call::remove_finalizer(kind, class, keys::CLASS_FINALIZER)));
        if self.sees_workload().is_ok() {
            let users = self
                .index
                .our_claims()
                .filter(|claim| *claim.spec.node_class_ref.name == *class.name);
            let users = brief_list(users.map(|claim| &claim.metadata.name));
            if users.is_empty() {
                return release();
            }
            let message = format!(
                "It stays until NodeClaim {users} is gone; delete their NodePools to retire them"
            );
            self.tell(Event::on(
                kind,
                class,
                Severity::Normal,
                "WaitingOnNodeClaimTermination",
                message,
            ));
        }
        // Without its CRD it cannot stay, and its nodes are not touched.
        let (subject, since) = (
            ReconcileKey::Class((&class.name).into()),
            self.now.uptime.saturating_sub(CRD_READ_AGE),
        );
        if self.is_crd_deleted(&subject, (kind, class), kind, since)? { release() } else { Ok(()) }
    }

    pub(super) fn attend_catalog(&mut self, name: &Text) -> Step {
        let Some(catalog) = self.index.catalogs.get(name) else { return Ok(()) };
        self.sees_workload()?;
        if self.resolving.is_due {
            return Err(Halt::Wait);
        }
        let (quota_usage, used) = (
            QuotaUsage::of(&self.index),
            catalog.spec.quotas.iter().filter(|quota| quota.used > 0),
        );
        let quota_shares =
            used.map(|quota| quota_usage.share(quota, &catalog.status.quota_shares)).collect();
        let mut status = CatalogStatus {
            instance_types: catalog.spec.instance_type_count() as i64,
            quota_shares,
            ..catalog.status.clone()
        };
        let verdict = self
            .index
            .catalog(name)
            .map_or_else(|not_ready| not_ready.verdict(), |_| ConditionUpdate::holds(READY));
        status.conditions.set(READY, verdict, catalog.metadata.generation, self.now.wall);
        make(Call::status(Kind::InstanceCatalog, &catalog.metadata, &catalog.status, &status))
    }

    pub(super) fn attend_overlay(&mut self, name: &Text) -> Step {
        let Index { overlays, offers, .. } = &self.index;
        let Some(overlay) = overlays.get(name) else { return Ok(()) };
        let verdict = match (
            overlay.spec.validate(),
            offers.overlays.conflicts.iter().find(|(dropped, _)| dropped == name),
        ) {
            (Err(error), _) => ConditionUpdate::fails("RuntimeValidation", error),
            (_, Some((_, winner))) => ConditionUpdate::fails(
                "Conflict",
                format!(
                    "NodeOverlay {winner} sets the same value at the same weight; change spec.weight"
                ),
            ),
            _ => ConditionUpdate::holds(VALIDATION_SUCCEEDED),
        };
        let (mut status, generation) = (overlay.status.clone(), overlay.metadata.generation);
        status.conditions.set(VALIDATION_SUCCEEDED, verdict, generation, self.now.wall);
        status.conditions.summarize(&[VALIDATION_SUCCEEDED], generation, self.now.wall);
        make(Call::status(Kind::NodeOverlay, &overlay.metadata, &overlay.status, &status))
    }
}

fn look_up(secret: &str) -> Call {
    Call::new(Source::Confidential(GroupKind::secret()), secret, Action::Get)
}
