//! Taking in facts and replies, and marking whatever they bear on.

use super::{
    Engine,
    classes::Resolving,
    job::Finished,
    protocol::{Action, Call, Event, Failure, Input, Reply, Severity, Sight, Subject},
};
use crate::{
    api::{
        condition::{CONSOLIDATABLE, DISRUPTION_REASON, DRIFTED, INITIALIZED},
        kind::{GroupKind, Kind, Source},
        meta::Meta,
    },
    model::{keys, names::NamespacedName},
    state::{
        fact::{Claim, Fact, Row},
        index::claim_label,
        pod::PodRow,
        snapshot::is_doomed,
    },
};

impl Engine {
    pub(super) fn take_in(&mut self, input: Input) {
        match input {
            Input::Leading => self.is_leading = true,
            Input::Cluster(found) => {
                if let Ok(cluster) = &found {
                    self.index.inventory.namespace = cluster.namespace().into();
                }
                self.cluster = Some(found.map(|cluster| cluster.name().into()));
                self.resolving.is_due = true;
            }
            Input::Watch(source, sight) => self.take_sight(&source, sight),
            Input::Reply(subject, outcome) => self.take_reply(&subject, outcome),
            Input::Finished(job) => match *job {
                Finished::Provision(snapshot, plan) => self.carry_out(&snapshot, &plan),
                Finished::Steer(snapshot, plan) => self.nominate(&snapshot, &plan),
                Finished::Survey(docket, ruling) => self.surveyed(&docket, ruling),
                Finished::Confirm(docket, outcome) => self.confirmed(&docket, outcome),
                Finished::Verify(docket, outcomes) => self.verified(&docket, outcomes),
            },
        }
    }

    fn take_sight(&mut self, source: &Source, sight: Sight) {
        let Some(feed) = self.feeds.0.get_mut(source) else { return };
        match sight {
            Sight::ListStarted => feed.start_list(),
            Sight::Listed(mut facts) => {
                facts.retain(|fact| feed.accept_listed(&fact.key, fact.version));
                facts.into_iter().for_each(|fact| self.change(source, fact.key, Some(fact.row)));
            }
            Sight::ListFinished(version) => {
                let has_recovered = feed.problem.is_some() || !feed.has_listed();
                if feed.problem.is_some() {
                    tracing::info!(kind = %source, "can read again");
                }
                feed.finish_list(version).into_iter().for_each(|key| self.change(source, key, None));
                self.resolving.is_due |= has_recovered;
            }
            Sight::Changed(fact) => self.learn(source, *fact),
            Sight::Deleted(key, version) => {
                if feed.accept_deletion(source, &key, version, self.now.uptime) {
                    self.change(source, key, None);
                }
            }
            Sight::Unreadable(obstacle) => {
                if feed.problem.replace(obstacle.clone()).as_ref() != Some(&obstacle) {
                    tracing::error!(kind = %source, reason = obstacle.reason, "{obstacle}");
                    self.resolving.is_due = true;
                }
            }
        }
    }

    fn learn(&mut self, source: &Source, fact: Fact) {
        if self.feeds.0.get_mut(source).is_some_and(|feed| feed.accept(&fact.key, fact.version)) {
            self.change(source, fact.key, Some(fact.row));
        }
    }

    /// `None` removes the object.
    pub(super) fn change(&mut self, source: &Source, key: NamespacedName, row: Option<Row>) {
        if let Some(Row::Malformed(metadata, error)) = &row {
            let message =
                format!("{source} {} cannot be read, and is ignored until it is corrected: {error}", key.name());
            match source {
                Source::Workload(kind) if self.is_leading => {
                    self.tell(Event::on(*kind, metadata, Severity::Warning, "Unreadable", message));
                }
                _ => tracing::warn!("{message}"),
            }
            return;
        }
        self.weigh(source, &key, row.as_ref());
        if self.is_stirring(source, &key, row.as_ref()) {
            self.stir();
        }
        // Once for what the object was linked to, and once for what it is linked to now.
        self.mark_linked(source, &key);
        match row {
            Some(row) => self.index.put(key.clone(), row),
            None => self.index.remove(source, &key),
        }
        self.mark_linked(source, &key);
    }

    /// Whether the change could make a node removable that was not.
    fn is_stirring(&self, source: &Source, key: &NamespacedName, new: Option<&Row>) -> bool {
        let (name, index) = (key.name(), &self.index);
        let marks = |claim: &Claim| {
            let aspects = [INITIALIZED, CONSOLIDATABLE, DRIFTED, DISRUPTION_REASON];
            (
                claim.metadata.is_deleting(),
                aspects.map(|aspect| claim.status.conditions.is_true(aspect)),
                claim.metadata.annotations.get(keys::DO_NOT_DISRUPT).cloned(),
            )
        };
        match new {
            Some(Row::Pod(new)) => index.pods.get(key).is_none_or(|old| {
                (old.node(), old.deleted, old.protection, &old.shape, &old.identity)
                    != (new.node(), new.deleted, new.protection, &new.shape, &new.identity)
            }),
            Some(Row::Node(new)) => index.nodes.get(name).is_none_or(|old| {
                (
                    old.is_ready,
                    old.is_cordoned,
                    &old.taints,
                    &old.allocatable,
                    &old.metadata.labels,
                    &old.metadata.annotations,
                ) != (
                    new.is_ready,
                    new.is_cordoned,
                    &new.taints,
                    &new.allocatable,
                    &new.metadata.labels,
                    &new.metadata.annotations,
                )
            }),
            Some(Row::Claim(new)) => index.claims.get(name).is_none_or(|old| marks(old) != marks(new)),
            Some(Row::Pool(new)) => {
                index.pools.get(name).is_none_or(|old| old.metadata.annotations != new.metadata.annotations)
            }
            Some(Row::Buffer(new)) => index.buffers.get(key).is_none_or(|old| old.spec != new.spec),
            Some(Row::Guard(new)) => index.guards.get(key) != Some(new),
            Some(Row::Daemon(new)) => index.daemons.get(key) != Some(new),
            Some(Row::VolumeClaim(_) | Row::Volume(_) | Row::StorageClass(_) | Row::VolumeLimits(_)) => true,
            Some(_) => false,
            None => source.is_in_workload_cluster(),
        }
    }

    /// Notes what only the difference between the old row and the new one shows.
    fn weigh(&mut self, source: &Source, key: &NamespacedName, new: Option<&Row>) {
        let (name, uptime, index) = (key.name(), self.now.uptime, &self.index);
        let is_new_spec = |old: Option<&Meta>, new: &Meta| {
            old.is_none_or(|old| {
                (&old.uid, old.generation, old.is_deleting()) != (&new.uid, new.generation, new.is_deleting())
            })
        };
        let Resolving { is_due, pools_changed, .. } = &mut self.resolving;
        match (source, new) {
            (_, Some(Row::Pod(pod))) => self.weigh_pod(key, Some(pod)),
            (Source::Workload(Kind::Pod), None) => self.weigh_pod(key, None),
            (_, Some(Row::Machine(new)))
                if index.machines.get(name).is_some_and(|old| old.launch_stage() < new.launch_stage()) =>
            {
                self.launches.note_progress(new.metadata.created(), self.now.wall);
            }
            (_, Some(Row::Claim(new)))
                if index
                    .claims
                    .get(name)
                    .is_some_and(|old| old.metadata.is_deleting() != new.metadata.is_deleting()) =>
            {
                if is_doomed(new) {
                    self.batch.hurry()
                } else {
                    self.batch.trigger(uptime)
                }
            }
            (_, Some(Row::Document(new))) => {
                *is_due |= index.inventory.documents.get(&new.group_kind()).and_then(|all| all.get(name)) != Some(new);
            }
            (_, Some(Row::Class(new))) => {
                *is_due |= is_new_spec(index.classes.get(name).map(|old| &old.metadata), &new.metadata)
            }
            (_, Some(Row::Catalog(new))) => {
                *is_due |= is_new_spec(index.catalogs.get(name).map(|old| &old.metadata), &new.metadata)
            }
            (_, Some(Row::Overlay(new))) => {
                *pools_changed |= is_new_spec(index.overlays.get(name).map(|old| &old.metadata), &new.metadata);
            }
            (_, Some(Row::Pool(new))) => {
                // A deleted pool's finalizers say whether its nodes go with it.
                *pools_changed |= new.metadata.is_deleting()
                    || is_new_spec(index.pools.get(name).map(|old| &old.metadata), &new.metadata);
            }
            (Source::Workload(Kind::NodePool | Kind::NodeOverlay), None) => *pools_changed = true,
            (Source::Workload(Kind::ClusterAPINodeClass | Kind::InstanceCatalog), None) => *is_due = true,
            (Source::Management(kind), None) => *is_due |= *kind != GroupKind::machine(),
            _ => {}
        }
    }

    fn weigh_pod(&mut self, key: &NamespacedName, new: Option<&PodRow>) {
        let old = self.index.pods.get(key);
        if new.is_some_and(PodRow::wants_capacity) && !old.is_some_and(PodRow::wants_capacity) {
            self.batch.note_pending(self.now.uptime);
        }
        if old.is_some_and(PodRow::wants_capacity) && new.and_then(PodRow::node).is_some() {
            self.batch.note_binding(self.now.uptime);
        }
        self.steering.note_pod(key, old, new);
        let home = |pod: Option<&PodRow>| {
            pod.filter(|it| !it.belongs_to_node() && it.deleted.is_none()).and_then(PodRow::node).cloned()
        };
        let (before, after) = (home(old), home(new));
        // The first list is no event: it shows how things already were.
        if before != after && self.resolving.has_finished_once {
            for node in before.iter().chain(&after).filter_map(|node| self.index.nodes.get(node)) {
                if let Some(claim) = self.index.claim_of(node) {
                    let memo = self.claims.entry((&claim.metadata.name).into()).or_default();
                    (memo.last_pod_event, memo.empty_since) = (Some(self.now.wall), None);
                }
            }
        }
    }

    fn mark_linked(&mut self, source: &Source, key: &NamespacedName) {
        let (name, index) = (key.name(), &self.index);
        let claim_on =
            |node: &str| Some(Subject::Claim((&index.claim_of(index.nodes.get(node)?)?.metadata.name).into()));
        let claim_of_machine = || claim_label(&index.machines.get(name)?.metadata.labels).map(Subject::Claim);
        let machines_of = |claim| index.machines_by_claim.get(&claim).iter().cloned().map(Subject::Machine);
        let mut linked = Vec::new();
        match source {
            Source::Workload(Kind::Pod) => {
                linked.extend(index.pods.get(key).and_then(PodRow::node).and_then(|node| claim_on(node)));
                linked.extend(self.evictions.contains_key(key).then(|| Subject::Eviction(key.clone())));
            }
            Source::Workload(Kind::Node) => {
                let labels =
                    index.nodes.get(name).map(|node| &node.metadata.labels).filter(|it| it.contains(keys::NODE_CLASS));
                linked.extend(claim_on(name).into_iter().chain(labels.map(|_| Subject::Node(name.into()))));
                linked.extend(labels.and_then(claim_label).into_iter().flat_map(machines_of));
            }
            Source::Workload(Kind::NodeClaim) => {
                let pool = index.claims.get(name).and_then(|claim| claim.metadata.labels.get(keys::NODE_POOL));
                linked.extend([Subject::Claim(name.into())].into_iter().chain(machines_of(name.into())));
                linked.extend(index.nodes_by_claim_label.get(&name.into()).iter().cloned().map(Subject::Node));
                // A burst of claims makes one write to their pool, not hundreds.
                if let Some(pool) = pool {
                    self.agenda.wake(&Subject::Pool(pool.into()), self.now.uptime + super::pools::STATUS_DELAY);
                }
            }
            Source::Workload(Kind::VolumeAttachment) => {
                linked
                    .extend(index.storage.attachments.get(name).and_then(|attachment| claim_on(&attachment.node_name)));
            }
            Source::Workload(Kind::CapacityBuffer) => linked.push(Subject::Buffer(key.clone())),
            Source::Workload(Kind::NodePool) => linked.push(Subject::Pool(name.into())),
            Source::Workload(Kind::ClusterAPINodeClass) => linked.push(Subject::Class(name.into())),
            Source::Workload(Kind::InstanceCatalog) => linked.push(Subject::Catalog(name.into())),
            Source::Workload(Kind::NodeOverlay) => linked.push(Subject::Overlay(name.into())),
            Source::Infrastructure(_) => linked.extend(
                claim_of_machine()
                    .or_else(|| claim_label(&index.infrastructure.get(name)?.metadata.labels).map(Subject::Claim)),
            ),
            Source::Management(kind) if *kind == GroupKind::machine() => {
                linked.extend([Subject::Machine(name.into())].into_iter().chain(claim_of_machine()));
                let claim = index.machines.get(name).and_then(|machine| claim_label(&machine.metadata.labels));
                linked.extend(
                    claim.iter().flat_map(|claim| index.nodes_by_claim_label.get(claim)).cloned().map(Subject::Node),
                );
            }
            _ => {}
        }
        linked.into_iter().for_each(|subject| self.agenda.mark(subject));
    }

    fn take_reply(&mut self, subject: &Subject, outcome: Result<Reply, Failure>) {
        let Some(call) = self.agenda.finish(subject, outcome.is_ok(), self.now.uptime) else { return };
        let code = outcome.as_ref().err().and_then(|failure| failure.code);
        let is_foreign = matches!(&outcome, Ok(Reply::Object(fact)) if !may_be_ours(&fact.row));
        if call.action == Action::Get && (code == Some(404) || is_foreign) {
            self.absent.entry(subject.clone()).or_default().insert((call.source.clone(), call.key.clone()));
        }
        match &outcome {
            Err(failure) if !is_routine(&call, code) => tracing::warn!("cannot {call}: {}", failure.message),
            Err(failure) => tracing::debug!("cannot {call}: {}", failure.message),
            Ok(_) => tracing::debug!("did {call}"),
        }
        match subject {
            Subject::Claim(name) => self.claim_heard(name, &call, &outcome),
            Subject::Eviction(pod) => self.eviction_heard(pod, &call, &outcome),
            Subject::Secret(name) => self.secret_heard(name, &outcome),
            Subject::Nomination(pod) => self.nomination_heard(pod, &outcome),
            Subject::Buffer(key) => self.buffer_heard(key, &call, &outcome),
            _ => {}
        }
        if let (Ok(Reply::Object(fact)), false) = (outcome, is_foreign) {
            self.learn(&call.source, *fact);
        }
    }
}

/// A Machine without our label is someone else's, whatever its name.
fn may_be_ours(row: &Row) -> bool {
    match row {
        Row::Machine(machine) => machine.metadata.labels.contains(keys::NODE_CLAIM_UID),
        Row::Infrastructure(machine) => machine.metadata.labels.contains(keys::NODE_CLAIM_UID),
        _ => true,
    }
}

/// Whether a failure only shows that the object has changed or gone, or that a disruption budget is at work.
pub(super) fn is_routine(call: &Call, code: Option<u16>) -> bool {
    match call.action {
        Action::Create(_) => false,
        Action::Evict(_) => matches!(code, Some(404 | 409 | 429)),
        _ => matches!(code, Some(404 | 409)),
    }
}
