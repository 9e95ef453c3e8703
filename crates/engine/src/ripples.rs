//! What a change to one object bears on.

use karpenter_capi_core::{
    api::{
        condition::{CONSOLIDATABLE, DISRUPTION_REASON, DRIFTED, INITIALIZED},
        kind::{GroupKind, Kind, Source},
        meta::Meta,
    },
    model::{
        keys,
        names::{ClassName, NamespacedName},
    },
    state::{
        fact::{Claim, Row},
        index::claim_label,
        pod::PodRow,
        snapshot::is_forcibly_disrupted,
    },
};
use karpenter_capi_planner::disrupt::candidates::stop_of;

use super::{Engine, classes::Resolving, protocol::ReconcileKey};

impl Engine {
    /// Whether the change could make a node removable that was not.
    pub(super) fn is_stirring(
        &self,
        source: &Source,
        key: &NamespacedName,
        new: Option<&Row>,
    ) -> bool {
        let (name, index) = (key.name(), &self.index);
        let marks = |claim: &Claim| {
            let types = [INITIALIZED, CONSOLIDATABLE, DRIFTED, DISRUPTION_REASON];
            (
                claim.metadata.is_deleting(),
                types.map(|type_| claim.status.conditions.is_true(type_)),
                [keys::DO_NOT_DISRUPT, keys::SCALE_DOWN_DISABLED]
                    .map(|key| claim.metadata.annotations.get(key).cloned()),
            )
        };
        match new {
            Some(Row::Pod(new)) => index.pods.get(key).is_none_or(|old| {
                let protections =
                    |pod: &PodRow| (pod.do_not_disrupt, pod.safe_to_evict, pod.control);
                (old.node(), old.deleted, protections(old), &old.shape, &old.identity)
                    != (new.node(), new.deleted, protections(new), &new.shape, &new.identity)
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
            Some(Row::Claim(new)) => {
                index.claims.get(name).is_none_or(|old| marks(old) != marks(new))
            }
            Some(Row::Pool(new)) => index.pools.get(name).is_none_or(|old| {
                (&old.metadata.annotations, stop_of(old))
                    != (&new.metadata.annotations, stop_of(new))
            }),
            Some(Row::Controller(kind, new)) => {
                index.controllers.get(&(*kind, key.clone())).is_some_and(|old| {
                    (old.retries, &old.requests, old.waits_from)
                        != (new.retries, &new.requests, new.waits_from)
                })
            }
            Some(Row::Buffer(new)) => index.buffers.get(key).is_none_or(|old| old.spec != new.spec),
            Some(Row::Pdb(new)) => index.pdbs.get(key) != Some(new),
            Some(Row::Daemon(new)) => index.daemons.get(key) != Some(new),
            Some(
                Row::VolumeClaim(_) | Row::Volume(_) | Row::StorageClass(_) | Row::VolumeLimits(_),
            ) => true,
            Some(_) => false,
            // A static pool waits for a Machine that has no claim.
            None => source.is_in_workload_cluster() || *source == Source::machines(),
        }
    }

    pub(super) fn note_for_returns(
        &mut self,
        source: &Source,
        key: &NamespacedName,
        new: Option<&Row>,
    ) {
        let has_record = |object: &Meta| object.annotations.contains(keys::DISPLACED);
        match new {
            Some(Row::Pod(pod)) => self.returns.note_pod(pod),
            Some(Row::Claim(claim)) if has_record(&claim.metadata) => self.returns.is_stale = true,
            _ => {}
        }
        match source {
            Source::Workload(Kind::Pod) => {
                if let Some(old) = self.index.pods.get(key) {
                    self.returns.note_pod(old);
                }
            }
            Source::Workload(Kind::NodePool) => self.returns.is_stale = true,
            Source::Workload(Kind::NodeClaim) => {
                self.returns.is_stale |=
                    self.index.claims.get(key.name()).is_some_and(|old| has_record(&old.metadata));
            }
            Source::Workload(kind) if Kind::POD_CONTROLLERS.contains(kind) => {
                self.returns.is_stale |= self.returns.is_watching();
            }
            _ => {}
        }
    }

    /// Notes what only the difference between the old row and the new one shows.
    pub(super) fn weigh(&mut self, source: &Source, key: &NamespacedName, new: Option<&Row>) {
        let (name, uptime, index) = (key.name(), self.now.uptime, &self.index);
        let is_new_spec = |old: Option<&Meta>, new: &Meta| {
            old.is_none_or(|old| {
                (&old.uid, old.generation, old.is_deleting())
                    != (&new.uid, new.generation, new.is_deleting())
            })
        };
        let Resolving { is_due, pools_changed, .. } = &mut self.resolving;
        match (source, new) {
            (_, Some(Row::Pod(pod))) => self.weigh_pod(key, Some(pod)),
            (Source::Workload(Kind::Pod), None) => self.weigh_pod(key, None),
            (_, Some(Row::Machine(new)))
                if index
                    .machines
                    .get(name)
                    .is_some_and(|old| old.launch_stage() < new.launch_stage()) =>
            {
                self.launches.note_progress(new.metadata.created(), self.now.wall);
            }
            (_, Some(Row::Claim(new)))
                if index.claims.get(name).is_some_and(|old| {
                    old.metadata.is_deleting() != new.metadata.is_deleting()
                }) =>
            {
                if is_forcibly_disrupted(new) || self.is_last_refused(name) {
                    self.batch.hurry()
                } else {
                    self.batch.trigger(uptime)
                }
            }
            (_, Some(Row::Node(new)))
                if new.has_taint(keys::DISRUPTED_TAINT)
                    && index
                        .nodes
                        .get(name)
                        .is_some_and(|old| !old.has_taint(keys::DISRUPTED_TAINT))
                    && index.claim_of(new).is_some_and(|claim| claim.metadata.is_deleting()) =>
            {
                self.batch.trigger(uptime);
            }
            (_, Some(Row::Document(new))) => {
                *is_due |=
                    index.inventory.documents.get(&new.group_kind()).and_then(|all| all.get(name))
                        != Some(new);
            }
            (_, Some(Row::Class(new))) => {
                *is_due |=
                    is_new_spec(index.classes.get(name).map(|old| &old.metadata), &new.metadata)
            }
            (_, Some(Row::Catalog(new))) => {
                *is_due |=
                    is_new_spec(index.catalogs.get(name).map(|old| &old.metadata), &new.metadata)
            }
            (_, Some(Row::Overlay(new))) => {
                *pools_changed |=
                    is_new_spec(index.overlays.get(name).map(|old| &old.metadata), &new.metadata);
            }
            (_, Some(Row::Pool(new))) => {
                // A deleted pool's finalizers say whether its nodes go with it.
                *pools_changed |= new.metadata.is_deleting()
                    || is_new_spec(index.pools.get(name).map(|old| &old.metadata), &new.metadata);
            }
            (Source::Workload(Kind::NodePool | Kind::NodeOverlay), None) => *pools_changed = true,
            (Source::Workload(Kind::ClusterAPINodeClass | Kind::InstanceCatalog), None) => {
                *is_due = true
            }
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
            pod.filter(|it| !it.belongs_to_node() && it.deleted.is_none())
                .and_then(PodRow::node)
                .cloned()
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

    pub(super) fn mark_linked(&mut self, source: &Source, key: &NamespacedName) {
        let (name, index) = (key.name(), &self.index);
        let claim_on = |node: &str| {
            Some(ReconcileKey::Claim(
                (&index.claim_of(index.nodes.get(node)?)?.metadata.name).into(),
            ))
        };
        let claim_of_machine =
            || claim_label(&index.machines.get(name)?.metadata.labels).map(ReconcileKey::Claim);
        let machines_of =
            |claim| index.machines_by_claim.get(&claim).iter().cloned().map(ReconcileKey::Machine);
        let mut linked = Vec::new();
        match source {
            Source::Workload(Kind::Pod) => {
                linked.extend(
                    index.pods.get(key).and_then(PodRow::node).and_then(|node| claim_on(node)),
                );
                linked.extend(
                    self.evictions.contains_key(key).then(|| ReconcileKey::Eviction(key.clone())),
                );
            }
            Source::Workload(Kind::Node) => {
                let labels = index
                    .nodes
                    .get(name)
                    .map(|node| &node.metadata.labels)
                    .filter(|it| it.contains(keys::NODE_CLASS));
                linked.extend(
                    claim_on(name)
                        .into_iter()
                        .chain(labels.map(|_| ReconcileKey::Node(name.into()))),
                );
                linked.extend(labels.and_then(claim_label).into_iter().flat_map(machines_of));
            }
            Source::Workload(Kind::NodeClaim) => {
                let pool = index
                    .claims
                    .get(name)
                    .and_then(|claim| claim.metadata.labels.get(keys::NODE_POOL));
                linked.extend(
                    [ReconcileKey::Claim(name.into())].into_iter().chain(machines_of(name.into())),
                );
                linked.extend(
                    index
                        .nodes_by_claim_label
                        .get(&name.into())
                        .iter()
                        .cloned()
                        .map(ReconcileKey::Node),
                );
                let class = index.claims.get(name).map(|claim| &claim.spec.node_class_ref.name);
                let is_leaving = |class: &&ClassName| {
                    index.classes.get(*class).is_some_and(|it| it.metadata.is_deleting())
                };
                linked.extend(class.filter(is_leaving).cloned().map(ReconcileKey::Class));
                // A burst of claims makes one write to their pool, not hundreds.
                if let Some(pool) = pool {
                    self.agenda.wake(
                        &ReconcileKey::Pool(pool.into()),
                        self.now.uptime + super::pools::STATUS_DELAY,
                    );
                }
            }
            Source::Workload(Kind::VolumeAttachment) => {
                linked.extend(
                    index
                        .storage
                        .attachments
                        .get(name)
                        .and_then(|attachment| claim_on(&attachment.node_name)),
                );
            }
            Source::Workload(Kind::CapacityBuffer) => {
                linked.push(ReconcileKey::Buffer(key.clone()))
            }
            Source::Workload(Kind::NodePool) => linked.push(ReconcileKey::Pool(name.into())),
            Source::Workload(Kind::ClusterAPINodeClass) => {
                linked.push(ReconcileKey::Class(name.into()))
            }
            Source::Workload(Kind::InstanceCatalog) => {
                linked.push(ReconcileKey::Catalog(name.into()))
            }
            Source::Workload(Kind::NodeOverlay) => linked.push(ReconcileKey::Overlay(name.into())),
            Source::Infrastructure(_) => linked.extend(claim_of_machine().or_else(|| {
                claim_label(&index.infrastructure.get(name)?.metadata.labels)
                    .map(ReconcileKey::Claim)
            })),
            Source::Management(kind) if *kind == GroupKind::machine() => {
                linked.extend(
                    [ReconcileKey::Machine(name.into())].into_iter().chain(claim_of_machine()),
                );
                // A static pool, and one that is deleted, wait for the Machines that have no claim.
                let machine = index.machines.get(name);
                if let Some(pool) =
                    machine.and_then(|machine| machine.metadata.labels.get(keys::NODE_POOL))
                {
                    self.agenda.wake(
                        &ReconcileKey::Pool(pool.into()),
                        self.now.uptime + super::pools::STATUS_DELAY,
                    );
                }
                let claim = machine.and_then(|machine| claim_label(&machine.metadata.labels));
                linked.extend(
                    claim
                        .iter()
                        .flat_map(|claim| index.nodes_by_claim_label.get(claim))
                        .cloned()
                        .map(ReconcileKey::Node),
                );
            }
            _ => {}
        }
        linked.into_iter().for_each(|subject| self.agenda.mark(subject));
    }
}
