//! The planner's frozen input, in name order.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;

pub use super::volumes::{Attachment, Volumes};
use super::{
    fact::{Claim, Daemon, NodeRow},
    index::Index,
    intern::Interner,
    pod::{OwnerKind, PodRow},
    pools::PoolView,
    shape,
};
use crate::{
    api::{
        condition::{INITIALIZED, REGISTERED},
        kind::Kind,
        pod::SpreadConstraint,
    },
    catalog::{OfferingId, overlay::Overlays},
    model::{
        Text,
        duration::after,
        keys,
        labels::{Labels, Selector},
        names::{ClaimName, NamespacedName, NodeName, PoolName},
        pod::{Identity, Shape, ShapeKey},
        quantity::{Amount, Resources},
        taint::{self, Effect, Taint},
    },
};

/// How long a new node keeps room for its planned pods. kube-scheduler retries a pod at least this often.
const PLAN_LIFETIME: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PreferencePolicy {
    #[default]
    Respect,
    Ignore,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MinValuesPolicy {
    #[default]
    Strict,
    BestEffort,
}

#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub preferences: PreferencePolicy,
    pub min_values: MinValuesPolicy,
    /// kube-scheduler's spreads for pods that have none.
    pub default_spreads: Vec<SpreadConstraint>,
    /// The feature gate `ReservedCapacity`, switched off.
    pub ignores_reservations: bool,
}

#[derive(Clone, Debug)]
pub struct Resident {
    pub identity: Arc<Identity>,
    pub shape: Arc<Shape>,
    pub is_terminating: bool,
}

/// The pods on one node.
#[derive(Clone, Debug, Default)]
pub struct Tenancy {
    pub used: Resources,
    pub used_by_daemons: Resources,
    pub residents: Vec<Resident>,
    volume_claims: BTreeSet<NamespacedName>,
}

impl Tenancy {
    pub(super) fn of<'a>(pods: impl Iterator<Item = &'a PodRow>) -> Self {
        let mut tenancy = Self::default();
        for pod in pods {
            tenancy.used.add(&pod.shape.requests);
            if pod.owner_kind == OwnerKind::DaemonSet {
                tenancy.used_by_daemons.add(&pod.shape.requests);
            }
            let (identity, shape) = (pod.identity.clone(), pod.shape.clone());
            tenancy
                .volume_claims
                .extend(pod.volume_claims.iter().map(|name| NamespacedName::new(&identity.namespace, name)));
            tenancy.residents.push(Resident { identity, shape, is_terminating: pod.deleted.is_some() });
        }
        tenancy
    }
}

/// A node that exists or is on its way.
#[derive(Clone, Debug, Default)]
pub struct NodeView {
    pub node: Option<NodeName>,
    pub claim: Option<ClaimName>,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub allocatable: Resources,
    pub volume_limits: Resources,
    pub attachments: BTreeSet<Attachment>,
    pub tenancy: Arc<Tenancy>,
    pub is_leaving: bool,
    pub is_initialized: bool,
    /// The pods that it was planned for and that have not come yet.
    pub planned: Vec<(ShapeKey, u32)>,
}

impl NodeView {
    pub fn name(&self) -> &str {
        self.node.as_deref().or(self.claim.as_deref()).unwrap_or_default()
    }
}

#[derive(Clone, Debug)]
pub struct PendingPod {
    pub name: NamespacedName,
    pub identity: Arc<Identity>,
    pub shape: Arc<Shape>,
    pub volumes: Option<Box<Volumes>>,
}

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub policy: Policy,
    pub pools: Vec<PoolView>,
    pub unusable_pools: Vec<(PoolName, String)>,
    pub overlays: Arc<Overlays>,
    pub unavailable: BTreeMap<OfferingId, String>,
    /// Nodes that draw on each reservation, by its identifier and their size.
    pub reserved: BTreeMap<(Text, Text), i64>,
    pub daemons: Vec<Daemon>,
    pub namespaces: BTreeMap<Text, Labels>,
    pub nodes: Vec<NodeView>,
    pub pods: Vec<PendingPod>,
    /// Pending pods that no node would help, and why.
    pub refused: Vec<(NamespacedName, String)>,
}

impl Index {
    pub fn snapshot(&self, policy: &Policy, now: Timestamp) -> Snapshot {
        let (pools, unusable_pools) = self.pool_views();
        let mut snapshot = Snapshot {
            policy: policy.clone(),
            pools,
            unusable_pools,
            overlays: self.offers.overlays.clone(),
            unavailable: self.offers.unavailable.clone(),
            daemons: self.daemons.iter().map(|(key, daemon)| self.as_running(key, daemon)).collect(),
            namespaces: self.namespaces.clone(),
            nodes: self.node_views(now),
            ..Snapshot::default()
        };
        for claim in self.claims.values() {
            let size = claim.metadata.labels.get(keys::INSTANCE_TYPE).cloned();
            if let Some(key) = claim.metadata.annotations.get(keys::RESERVATION).cloned().zip(size) {
                *snapshot.reserved.entry(key).or_default() += 1;
            }
        }

        // Both are in name order, so one walk joins them.
        let mut all = self.pods.iter();
        let mut wanted: Vec<_> = self.pending.iter().filter_map(|key| all.find(|(held, _)| *held == key)).collect();
        for view in snapshot.nodes.iter_mut().filter(|view| view.is_leaving) {
            let Some(node) = &view.node else { continue };
            let (moving, staying): (Vec<_>, Vec<_>) = self.pods_on(node).partition(|(_, pod)| self.will_move(pod, now));
            view.tenancy = Arc::new(Tenancy::of(staying.into_iter().map(|(_, pod)| pod)));
            wanted.extend(moving);
        }

        let staying = snapshot.nodes.iter().filter(|view| !view.is_leaving);
        let hostnames: BTreeSet<_> = staying.filter_map(|view| view.labels.value(keys::HOSTNAME)).collect();
        let mut shapes = Interner::default();
        for (name, pod) in wanted {
            let volumes = match &*pod.volume_claims {
                _ if pod.shape.uses_resource_claims => {
                    Err("it has dynamic resource claims (spec.resourceClaims), which are not planned for".into())
                }
                [] => Ok(None),
                claims => {
                    let volumes = self.storage.resolve(name.namespace(), claims, &|host| hostnames.contains(host));
                    volumes.map(|volumes| Some(Box::new(volumes)))
                }
            };
            let shape =
                self.with_default_spreads(pod, policy).map_or_else(|| pod.shape.clone(), |it| shapes.share(it.into()));
            match volumes {
                Ok(volumes) => snapshot.pods.push(PendingPod {
                    name: name.clone(),
                    identity: pod.identity.clone(),
                    shape,
                    volumes,
                }),
                Err(why) => snapshot.refused.push((name.clone(), why)),
            }
        }
        snapshot
    }

    /// Whether a drain can be expected to move the pod.
    fn will_move(&self, pod: &PodRow, now: Timestamp) -> bool {
        let guards: Vec<_> = self.guards_of(pod).collect();
        pod.is_reschedulable()
            && !pod.is_protected(now)
            && guards.len() < 2
            && !guards.iter().any(|(_, it)| it.never_allows)
    }

    /// Admission may have changed what the template asks for, so a live pod's demand counts.
    fn as_running(&self, key: &NamespacedName, daemon: &Daemon) -> Daemon {
        let Some(pod) = self.newest_daemon_pods.get(key).and_then(|pod| self.pods.get(pod)) else {
            return daemon.clone();
        };
        let shape = Shape { requests: pod.shape.requests.clone(), ..Shape::clone(&daemon.shape) };
        Daemon { identity: daemon.identity.clone(), shape: Arc::new(shape) }
    }

    fn with_default_spreads(&self, pod: &PodRow, policy: &Policy) -> Option<Shape> {
        if policy.default_spreads.is_empty() || !pod.shape.spreads.is_empty() {
            return None;
        }
        let Identity { namespace, labels } = &*pod.identity;
        let services = (self.selectors.range((Kind::Service, NamespacedName::new(namespace, ""))..))
            .take_while(|((kind, key), _)| *kind == Kind::Service && key.namespace() == namespace)
            .map(|(_, selector)| selector);
        let owner = match pod.owner_kind {
            OwnerKind::ReplicaSet => Some(Kind::ReplicaSet),
            OwnerKind::StatefulSet => Some(Kind::StatefulSet),
            OwnerKind::ReplicationController => Some(Kind::ReplicationController),
            _ => None,
        };
        let owner = owner.and_then(|kind| self.selectors.get(&(kind, NamespacedName::new(namespace, &pod.owner))));
        let mut selector = Selector::default();
        for part in services.filter(|service| service.matches(labels)).chain(owner) {
            selector.match_labels.overlay(&part.match_labels);
            selector.match_expressions.extend_from_slice(&part.match_expressions);
        }
        let spreads = policy.default_spreads.iter().map(|default| {
            shape::spread(
                &SpreadConstraint { label_selector: Some(selector.clone()), ..default.clone() },
                &pod.identity,
            )
        });
        (!selector.is_empty()).then(|| Shape { spreads: spreads.collect(), ..Shape::clone(&pod.shape) })
    }

    fn node_views(&self, now: Timestamp) -> Vec<NodeView> {
        let mut views: Vec<_> =
            self.nodes.values().map(|node| self.view(Some(node), self.claim_of(node).map(|it| &**it), now)).collect();
        let arrived: BTreeSet<_> = views.iter().filter_map(|view| view.claim.clone()).collect();
        let coming = self.claims.iter().filter(|(name, claim)| {
            !arrived.contains(*name) && !claim.metadata.is_deleting() && !claim.status.conditions.is_true(REGISTERED)
        });
        views.extend(coming.map(|(_, claim)| self.view(None, Some(claim), now)));
        views.sort_by_key(|view| !view.is_initialized);
        views
    }

    fn view(&self, node: Option<&NodeRow>, claim: Option<&Claim>, now: Timestamp) -> NodeView {
        let mut view = NodeView { is_initialized: true, ..NodeView::default() };
        if let Some(node) = node {
            let name = &node.metadata.name;
            view.node = Some(name.into());
            view.labels = node.metadata.labels.clone();
            view.taints = node.taints.clone();
            if node.is_cordoned {
                taint::merge(&mut view.taints, [&Taint::new("node.kubernetes.io/unschedulable", Effect::NoSchedule)]);
            }
            view.allocatable = node.allocatable.clone();
            view.volume_limits = self.storage.limits.get(name.as_str()).cloned().unwrap_or_default();
            view.tenancy = self.tenancy(name);
            view.attachments =
                view.tenancy.volume_claims.iter().filter_map(|it| self.storage.attachment(it.clone())).collect();
            view.is_leaving =
                node.metadata.is_deleting() || node.taints.iter().any(|taint| taint.key == keys::DISRUPTED_TAINT);
        }
        let Some(claim) = claim else { return view };
        view.claim = Some((&claim.metadata.name).into());
        view.is_leaving |= claim.metadata.is_deleting();
        view.is_initialized = claim.status.conditions.is_true(INITIALIZED);
        if claim.status.conditions.true_since(INITIALIZED).is_none_or(|since| now < after(since, PLAN_LIFETIME)) {
            view.planned = still_awaited(claim, &view.tenancy);
        }
        if view.is_initialized {
            return view;
        }
        view.labels.underlay(&claim.metadata.labels);
        taint::merge(&mut view.taints, &claim.spec.taints);
        let is_startup = |taint: &Taint| claim.spec.startup_taints.iter().any(|startup| startup.collides_with(taint));
        view.taints.retain(|taint| !taint.is_transient() && !is_startup(taint));
        view.allocatable.retain(|_, amount| *amount > Amount::ZERO);
        view.allocatable.underlay(&self.expected(claim).1);
        if let Some(choice) = self.choice(claim) {
            view.volume_limits.underlay(&choice.node_type.volume_limits);
        }
        view
    }
}

fn still_awaited(claim: &Claim, tenancy: &Tenancy) -> Vec<(ShapeKey, u32)> {
    let mut planned = ShapeKey::read_counts(claim.metadata.annotations.value(keys::PLANNED_PODS).unwrap_or_default());
    for arrived in tenancy.residents.iter().map(|resident| ShapeKey::of(&resident.identity, &resident.shape)) {
        planned.iter_mut().filter(|(key, _)| *key == arrived).for_each(|(_, count)| *count = count.saturating_sub(1));
    }
    planned
}
