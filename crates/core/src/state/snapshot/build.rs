//! Takes a snapshot of the index.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

use super::{
    GangId, Movable, PendingPod, Policy, Purpose, Role, Snapshot, UnsupportedPod,
    leaving::{is_covered_by_move, is_forcibly_disrupted},
    pod_devices::{Claimant, DeviceResolver},
    pod_volumes::VolumeResolver,
};
use crate::{
    api::{kind::Kind, pod::SpreadConstraint},
    model::{
        intern::Interner,
        keys,
        labels::Selector,
        names::NamespacedName,
        pod::{Identity, Shape, Spread},
    },
    state::{
        controller::Workload,
        fact::{Claim, Daemon},
        index::Index,
        node_usage::{BoundPod, NodeUsage},
        pod::{OwnerKind, PodRow, Stage},
        shape,
    },
};

/// Turns the index's pods into the planner's.
struct PodConverter<'a> {
    index: &'a Index,
    policy: &'a Policy,
    now: Timestamp,
    volumes: VolumeResolver<'a>,
    devices: DeviceResolver<'a>,
    shapes: Interner<Shape>,
}

impl PodConverter<'_> {
    fn convert(
        &mut self,
        name: &NamespacedName,
        pod: &PodRow,
        role: Role,
    ) -> Result<PendingPod, UnsupportedPod> {
        let mut volumes = None;
        if !pod.volume_claims.is_empty() {
            volumes = Some(self.volumes.resolve(name, pod).map_err(UnsupportedPod::Volume)?.into());
        }
        let mut needs_untried_node = false;
        if let Some((_, record)) = self.index.stuck_record(name, pod) {
            if let Some(why) = self.index.why_backing_off(record, pod, self.now) {
                return Err(UnsupportedPod::BackingOff(why));
            }
            needs_untried_node = record.needs_untried_node(pod);
        }
        let mut shape =
            if pod.node().is_some() { self.index.successor_shape(pod) } else { pod.shape.clone() };
        if let Some(spreads) = self.index.default_spreads(pod, self.policy) {
            shape = Arc::new(Shape { spreads, ..Shape::clone(&shape) });
        }
        if role == Role::Movable {
            self.drop_unmet_node_preferences(pod, &mut shape);
        }
        if !Arc::ptr_eq(&shape, &pod.shape) {
            shape = self.shapes.share(shape);
        }
        let claimant = if pod.node().is_some() { Claimant::Successor } else { Claimant::Itself };
        let devices = self.devices.resolve(name, &shape, claimant, &mut volumes);
        Ok(PendingPod {
            devices: devices.map_err(UnsupportedPod::Devices)?,
            volumes,
            returns_late: pod.owner_kind == OwnerKind::StatefulSet,
            needs_untried_node,
            ..PendingPod::new(name.clone(), pod.identity.clone(), shape, role)
        })
    }

    /// The pods of a ProvisioningRequest that do not exist yet. No real pod has a colon in its name.
    fn booked_pods(
        &mut self,
        key: &NamespacedName,
        gang: GangId,
    ) -> Result<Vec<PendingPod>, String> {
        let mut pods = Vec::new();
        let Some(request) = self.index.gangs.requests.get(key) else { return Ok(pods) };
        let prefix = NamespacedName::new(key.namespace(), &format!("request:{}", key.name()));
        for (model, count) in self.index.missing_pods(request)? {
            let shape = self.shapes.share(model.shape.clone());
            for _ in 0..count {
                let name = prefix.indexed(pods.len() as u64);
                let mut pod =
                    PendingPod::new(name, model.identity.clone(), shape.clone(), Role::Booked);
                pod.devices =
                    self.devices.resolve(&pod.name, &shape, Claimant::Itself, &mut pod.volumes)?;
                pod.gang = Some(gang);
                pods.push(pod);
            }
        }
        Ok(pods)
    }

    /// A move need not buy a pod what it does without today.
    fn drop_unmet_node_preferences(&self, pod: &PodRow, shape: &mut Arc<Shape>) {
        if shape.preferred_terms.is_empty() {
            return;
        }
        let Some(node) = pod.node().and_then(|name| self.index.nodes.get(name)) else { return };
        let labels = &node.metadata.labels;
        if !shape.preferred_terms.iter().all(|term| term.admit(labels)) {
            Arc::make_mut(shape).preferred_terms.retain(|term| term.admit(labels));
        }
    }
}

impl Index {
    pub fn snapshot(&self, policy: &Policy, purpose: Purpose, now: Timestamp) -> Snapshot {
        let (mut pools, unusable_pools) = self.pool_views();
        for view in &mut pools {
            if let Some(pool) = self.pools.get(&view.name) {
                let class = &pool.spec.template.spec.node_class_ref;
                view.expectations = self.expectations(&view.name, class, now);
            }
        }
        let nodes = self.node_views(purpose, now);
        let mut snapshot =
            Snapshot { pools, unusable_pools, nodes, ..self.bare_snapshot(policy, now) };

        let mut waiting = self.pending_pods(purpose);
        snapshot.gangs = self.waiting_gangs(&waiting, !matches!(purpose, Purpose::Steering));
        let gang_of = self.add_members(&snapshot.gangs, &mut waiting);
        let mut movable = Vec::new();
        let is_disruption = matches!(purpose, Purpose::Disruption(_));
        for (position, view) in snapshot.nodes.iter_mut().enumerate() {
            let claim = view.claim.as_ref().and_then(|name| self.claims.get(name)).map(Arc::as_ref);
            let is_replacement =
                claim.is_some_and(|claim| claim.metadata.annotations.contains(keys::REPLACES));
            view.is_reserved = is_replacement && !view.is_initialized && !is_disruption;
            let Some(node) = &view.node else { continue };
            if let Purpose::Disruption(candidates) = purpose
                && candidates.contains(node)
            {
                movable.push(position);
                view.is_movable = true;
            } else if view.is_leaving && self.plans_pods_of_leaving_node(claim, purpose, now) {
                let (moving, staying): (Vec<_>, Vec<_>) = self
                    .pods_on(node)
                    .partition(|(_, pod)| self.needs_room_elsewhere(claim, pod, now));
                view.node_usage = Arc::new(NodeUsage::of(staying.into_iter().map(|(_, pod)| pod)));
                waiting.extend(moving);
            }
        }

        // A pod whose local volume is on a movable node must not look as if it could leave.
        let hostnames = snapshot
            .nodes
            .iter()
            .filter(|view| !view.is_leaving || view.is_movable)
            .filter_map(|view| view.labels.value(keys::HOSTNAME))
            .collect();
        let mut converter = PodConverter {
            index: self,
            policy,
            now,
            volumes: VolumeResolver::new(self, &snapshot.nodes, hostnames),
            devices: DeviceResolver::new(self),
            shapes: Interner::default(),
        };
        for (name, pod) in waiting {
            let gang = gang_of.get(name).copied();
            match converter.convert(name, pod, Role::Waiting) {
                Ok(pod) => snapshot.pods.push(PendingPod { gang, ..pod }),
                Err(why) => {
                    if let Some(GangId(at)) = gang {
                        snapshot.gangs[at as usize].problem = Some(format!("pod {name}: {why}"));
                    }
                    snapshot.unsupported_pods.push((name.clone(), why));
                }
            }
        }
        for (id, gang) in (0..).map(GangId).zip(&mut snapshot.gangs) {
            if gang.name.kind == Kind::ProvisioningRequest {
                match converter.booked_pods(&gang.name.key, id) {
                    Ok(pods) => snapshot.pods.extend(pods),
                    Err(why) => gang.problem = Some(why),
                }
            }
        }
        if !matches!(purpose, Purpose::Steering) {
            snapshot.pods.extend(self.placeholders());
        }
        for position in movable {
            let first = snapshot.pods.len();
            let mut stuck = None;
            let pods = self.pods_on(snapshot.nodes[position].name());
            for (name, pod) in pods.filter(|(_, pod)| pod.is_reschedulable()) {
                match converter.convert(name, pod, Role::Movable) {
                    Ok(pod) => snapshot.pods.push(pod),
                    Err(why) => stuck = Some((name.clone(), why)),
                }
            }
            snapshot.movable.insert(position, Movable { pods: first..snapshot.pods.len(), stuck });
        }
        self.add_devices(&mut snapshot, purpose);
        snapshot
    }

    fn pending_pods(&self, purpose: Purpose) -> Vec<(&NamespacedName, &PodRow)> {
        // The pods and the pending names are both in name order, so one walk joins them.
        let mut all = self.pods.iter();
        let pending = self.pending.iter().filter_map(|key| all.find(|(name, _)| *name == key));
        let mut pods: Vec<_> = pending.filter(|(_, pod)| !self.awaits_preemption(pod)).collect();
        if matches!(purpose, Purpose::Disruption(_)) {
            // Untried pods get no new node yet, but the room that they are about to take is not
            // spare.
            pods.extend(self.untried_pods());
        }
        pods
    }

    /// Whether the pods of a node that is being removed are planned as if they were pending.
    fn plans_pods_of_leaving_node(
        &self,
        claim: Option<&Claim>,
        purpose: Purpose,
        now: Timestamp,
    ) -> bool {
        if matches!(purpose, Purpose::Steering) {
            return false;
        }
        let Some(claim) = claim else { return true };
        let is_left_to_move = matches!(purpose, Purpose::Provisioning)
            && is_covered_by_move(claim, now)
            && !is_forcibly_disrupted(claim);
        !is_left_to_move && !self.may_be_deleted_by_mistake(claim)
    }

    /// A snapshot without pools, nodes or pods.
    pub fn bare_snapshot(&self, policy: &Policy, now: Timestamp) -> Snapshot {
        let mut reserved = BTreeMap::<_, Vec<_>>::new();
        for claim in self.claims.values() {
            let labels = &claim.metadata.labels;
            if let Some(id) = claim.metadata.annotations.get(keys::RESERVATION)
                && let Some(instance_type) = labels.get(keys::INSTANCE_TYPE)
            {
                let zones = reserved.entry((id.clone(), instance_type.clone())).or_default();
                zones.push(labels.get(keys::ZONE).cloned());
            }
        }
        let mut devices = DeviceResolver::new(self);
        let mut daemons = Vec::new();
        for (key, daemon) in &self.daemons {
            let daemon = self.daemon_as_running(key, daemon);
            // A DaemonSet whose claims can never be allocated takes no room.
            if let Ok(devices) = devices.resolve(key, &daemon.shape, Claimant::Successor, &mut None)
            {
                daemons.push(Daemon { devices, ..daemon });
            }
        }
        Snapshot {
            policy: policy.clone(),
            currency: self.currency_to_record(),
            overlays: self.offers.overlays.clone(),
            daemons,
            seen_devices: if self.devices.classes.is_empty() {
                Vec::new()
            } else {
                self.seen_devices()
            },
            topology_keys: self.topology_keys(),
            has_premium_disks: self.storage.has_premium_disks(),
            namespaces: self.namespaces.clone(),
            reserved,
            launch_limits: self.launch_limits(now),
            ..Snapshot::default()
        }
    }

    /// Whether a scheduler is making room for the pod. We nominate only our own nodes, and never
    /// evict for a pod. Any other nomination is a scheduler's.
    pub fn awaits_preemption(&self, pod: &PodRow) -> bool {
        let Stage::Nominated(node) = &pod.stage else { return false };
        let is_victim =
            |other: &BoundPod| other.is_terminating && other.shape.priority < pod.shape.priority;
        // A nomination can outlive its Node, and no room will come there.
        let Some(row) = self.nodes.get(node) else { return false };
        self.claim_of(row).is_none_or(|claim| !claim.spec.node_class_ref.is_ours())
            || self.node_usage(node).bound_pods.iter().any(is_victim)
    }

    /// The spreads that kube-scheduler gives a pod that has none. They select the pods of its
    /// Services and of its controller.
    fn default_spreads(&self, pod: &PodRow, policy: &Policy) -> Option<Vec<Spread>> {
        if policy.default_spreads.is_empty() || !pod.shape.spreads.is_empty() {
            return None;
        }
        let Identity { namespace, labels } = &*pod.identity;
        let services = self
            .services
            .range(NamespacedName::new(namespace, "")..)
            .take_while(|(key, _)| key.namespace() == namespace)
            .map(|(_, selector)| selector);
        let owner = Workload::of(pod)
            .and_then(|workload| self.controller(&workload))
            .map(|controller| &controller.selector);
        let mut selector = Selector::default();
        for part in services.filter(|service| service.matches(labels)).chain(owner) {
            selector.match_labels.overlay(&part.match_labels);
            selector.match_expressions.extend_from_slice(&part.match_expressions);
        }
        if selector.is_empty() {
            return None;
        }
        let spreads = policy.default_spreads.iter().map(|default| {
            let constraint =
                SpreadConstraint { label_selector: Some(selector.clone()), ..default.clone() };
            shape::spread(&constraint, &pod.identity)
        });
        Some(spreads.collect())
    }
}
