//! Nodes as the planner sees them: from their Node, their claim, or both.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;

use super::{NodeView, Purpose, Snapshot};
use crate::{
    api::{
        condition::{INITIALIZED, REGISTERED},
        node_class::NodeStart,
    },
    catalog::azure::DiskTier,
    devices::ClaimUsage,
    model::{
        duration::after,
        keys,
        pod::ShapeKey,
        quantity::Amount,
        taint::{self, Taint},
    },
    state::{
        expectations::Expectations,
        fact::{Claim, NodeRow},
        index::Index,
        node_usage::NodeUsage,
        observations::{MAX_SETTLING_TIME, TAINT_GRACE, is_foreign, settling_time},
        pools::ChosenOffering,
        seen_devices,
    },
};

/// kube-scheduler tries a pod again within seconds of a change that may let it in. If it has not
/// bound the pod after this long, it sees something that we do not.
pub const SCHEDULER_PATIENCE: Duration = Duration::from_secs(90);
/// How long a new node keeps room for its planned pods. kube-scheduler retries a pod at least this
/// often.
const PLANNED_PODS_TIMEOUT: Duration = Duration::from_secs(5 * 60);

/// What a node is taken to have of an extended resource that a DeviceClass serves.
pub const SERVED_AMOUNT: Amount = Amount::units(1024);

struct Viewer<'a> {
    index: &'a Index,
    now: Timestamp,
    /// Whether pods may be planned onto what an initialized node is only expected to get. Pending
    /// pods can wait for that, but no pod is evicted on a hope.
    is_hopeful: bool,
    /// A cache, by pool and NodeClass.
    expectations: BTreeMap<(&'a str, &'a str), Vec<Expectations>>,
}

impl Index {
    pub(super) fn node_views(&self, purpose: Purpose, now: Timestamp) -> Vec<NodeView> {
        let is_hopeful = !matches!(purpose, Purpose::Disruption(_));
        let mut viewer = Viewer { index: self, now, is_hopeful, expectations: BTreeMap::new() };
        // Nothing would finish the launch of an inherited claim, so only its Node counts, as it is.
        let claim_of =
            |node| self.claim_of(node).map(Arc::as_ref).filter(|claim| !self.is_inherited(claim));
        let mut views: Vec<_> =
            self.nodes.values().map(|node| viewer.view(Some(node), claim_of(node))).collect();
        let arrived: BTreeSet<_> = views.iter().filter_map(|view| view.claim.clone()).collect();
        let coming = self.claims.iter().filter(|(name, claim)| {
            !arrived.contains(*name)
                && !claim.metadata.is_deleting()
                && !claim.status.conditions.is_true(REGISTERED)
                && !self.is_inherited(claim)
        });
        // Pods go to the claims that are likely to come first, and a spare one is then the latest.
        let mut coming: Vec<_> = coming.map(|(_, claim)| claim).collect();
        coming.sort_by_key(|claim| claim.metadata.created());
        views.extend(coming.into_iter().map(|claim| viewer.view(None, Some(claim))));
        views.sort_by_key(|view| !view.is_initialized);
        views
    }

    /// Gives each node the devices that it has published, and a starting one those that it will.
    pub(super) fn add_devices(&self, snapshot: &mut Snapshot, purpose: Purpose) {
        if self.devices.classes.is_empty() {
            return;
        }
        let demands = snapshot.pods.iter().filter_map(|pod| pod.devices.as_ref());
        let mut served = BTreeSet::new();
        let mut is_needed = false;
        for claim in demands.flat_map(|demand| &demand.claims) {
            is_needed = true;
            if claim.usage == ClaimUsage::ExtendedResource {
                served.insert(&claim.name);
            }
        }
        let allocated = if is_needed { self.devices.allocated() } else { BTreeSet::new() };
        let is_hopeful = !matches!(purpose, Purpose::Disruption(_));
        for view in &mut snapshot.nodes {
            let node = view.node.as_ref().and_then(|name| self.nodes.get(name));
            let used =
                view.node_usage.used.keys().filter(|it| self.devices.class_serving(it).is_some());
            for resource in served.iter().copied().chain(used) {
                if node.is_some_and(|node| node.allocatable.amount(resource) > Amount::ZERO) {
                    view.plugin_resources.push(resource.clone());
                } else {
                    // The node's devices decide how many such pods fit.
                    view.allocatable.insert(resource.clone(), SERVED_AMOUNT);
                }
            }
            if !is_needed {
                continue;
            }
            view.devices = self.devices.on_node(view.name(), &allocated);
            let may_publish_more = !view.is_initialized || is_hopeful && !view.has_been_tried;
            let claim = view.claim.as_ref().and_then(|name| self.claims.get(name));
            if let Some(chosen) =
                claim.filter(|_| may_publish_more).and_then(|it| self.chosen_offering(it))
            {
                let pool = view.labels.value(keys::NODE_POOL).unwrap_or_default();
                let published = self.devices.drivers_on(view.name());
                let mut coming =
                    seen_devices::predict(&snapshot.seen_devices, pool, chosen.instance_type);
                coming.retain(|device| !published.contains(&device.model.driver));
                view.devices.extend(coming);
            }
        }
    }

    /// Whether the claim was planned for a CapacityBuffer that still exists.
    pub fn is_for_buffer(&self, claim: &Claim) -> bool {
        !self.buffers.is_empty()
            && planned_pods(claim).iter().any(|(key, _)| self.is_buffer_shape(*key))
    }

    fn is_buffer_shape(&self, key: ShapeKey) -> bool {
        self.pod_models.values().any(|model| model.key == key)
    }

    /// How long the claim's node may take from its registration to its initialization.
    pub fn initialization_timeout(&self, claim: &Claim) -> Option<Duration> {
        let has_devices = claim.status.capacity.keys().any(|name| name.contains('/'))
            || claim.metadata.annotations.contains(keys::REQUESTED_DRIVERS);
        let is_windows = claim.metadata.labels.is_windows();
        let start = if has_devices || is_windows { NodeStart::Slow } else { NodeStart::Ordinary };
        let class = self.classes.get(&claim.spec.node_class_ref.name);
        class.map(|it| it.spec.timeouts.clone()).unwrap_or_default().for_initialization(start)
    }
}

impl<'a> Viewer<'a> {
    fn has_passed(&self, span: Duration, since: Option<Timestamp>) -> bool {
        since.is_some_and(|since| after(since, span) <= self.now)
    }

    fn view(&mut self, node: Option<&NodeRow>, claim: Option<&'a Claim>) -> NodeView {
        let mut view = node.map(|node| self.view_of_node(node)).unwrap_or_default();
        let mut lacks_ultra_disks = false;
        if let Some(claim) = claim {
            self.add_claim(&mut view, claim);
            let class = self.index.resolution(&claim.spec.node_class_ref).ok();
            let name = claim.metadata.annotations.get(keys::BLUEPRINT);
            lacks_ultra_disks =
                class.iter().flat_map(|it| &it.instance_type_sets).any(|blueprint| {
                    name.is_none_or(|name| *name == blueprint.blueprint)
                        && blueprint.lacks_ultra_disks
                });
        }
        view.disk_tier = DiskTier::of_vm(&view.labels, lacks_ultra_disks);
        view
    }

    fn view_of_node(&self, node: &NodeRow) -> NodeView {
        let storage = &self.index.storage;
        let name = &node.metadata.name;
        let node_usage = self.index.node_usage(name);
        let claims = node_usage.volume_claims.iter();
        let csi_node = storage.csi_nodes.get(name.as_str());
        let ready_since = node.readiness_changed_at().unwrap_or(node.metadata.created());
        let mut view = NodeView {
            node: Some(name.into()),
            labels: node.metadata.labels.clone(),
            taints: node.taints.clone(),
            is_initialized: true,
            is_ready: node.is_ready,
            has_been_tried: self.has_passed(SCHEDULER_PATIENCE, Some(ready_since)),
            allocatable: node.allocatable.clone(),
            volume_limits: csi_node.map(|it| it.volume_limits.clone()).unwrap_or_default(),
            attachments: claims.filter_map(|claim| storage.attachment(claim.clone())).collect(),
            is_leaving: node.metadata.is_deleting() || node.has_taint(keys::DISRUPTED_TAINT),
            node_usage,
            ..NodeView::default()
        };
        if node.is_cordoned {
            taint::merge(&mut view.taints, [&Taint::cordoned()]);
        }
        view
    }

    fn add_claim(&mut self, view: &mut NodeView, claim: &'a Claim) {
        let index = self.index;
        let conditions = &claim.status.conditions;
        let initialized_at = conditions.true_since(INITIALIZED);
        view.claim = Some((&claim.metadata.name).into());
        view.is_leaving |= claim.metadata.is_deleting();
        view.is_initialized = conditions.is_true(INITIALIZED);
        view.has_been_tried = self.has_passed(SCHEDULER_PATIENCE, initialized_at);
        if !self.has_passed(PLANNED_PODS_TIMEOUT, initialized_at) {
            view.planned = pods_yet_to_come(claim, &view.node_usage);
        } else if !index.buffers.is_empty() {
            // A buffer's pods never come, so their room is kept for as long as the node exists.
            view.planned = planned_pods(claim);
            view.planned.retain(|(key, _)| index.is_buffer_shape(*key));
        }
        if !view.is_initialized {
            // Such a node is kept only for the pods that it runs, and no other must wait for it.
            let timeout =
                index.initialization_timeout(claim).filter(|_| view.node_usage.reschedulable > 0);
            if timeout.is_some_and(|it| self.has_passed(it, conditions.true_since(REGISTERED))) {
                return;
            }
            view.labels.underlay(&claim.metadata.labels);
            taint::merge(&mut view.taints, &claim.spec.taints);
            let is_startup = |taint: &Taint| {
                claim.spec.startup_taints.iter().any(|startup| startup.collides_with(taint))
            };
            view.taints.retain(|taint| !taint.is_transient() && !is_startup(taint));
            view.allocatable.retain(|_, amount| *amount > Amount::ZERO);
            let (_, expected_allocatable) = index.expected_resources(claim);
            view.allocatable.underlay(&expected_allocatable);
        } else if initialized_at.is_none() || self.has_passed(MAX_SETTLING_TIME, initialized_at) {
            return;
        }
        if let Some(chosen) = index.chosen_offering(claim)
            && !self.has_passed(settling_time(chosen.instance_type), initialized_at)
        {
            self.add_expectations(view, claim, &chosen);
        }
    }

    /// Shows a new node as it will be once its agents have done their work.
    fn add_expectations(&mut self, view: &mut NodeView, claim: &'a Claim, chosen: &ChosenOffering) {
        let class = &claim.spec.node_class_ref;
        let pool = claim.metadata.labels.value(keys::NODE_POOL).unwrap_or_default();
        let all = self
            .expectations
            .entry((pool, &class.name))
            .or_insert_with(|| self.index.expectations(pool, class, self.now));
        view.is_new = true;
        view.expected =
            all.get(chosen.blueprint).and_then(|it| it.of(chosen.instance_type)).cloned();
        let expected = view.expected.clone().unwrap_or_default();

        let static_pods = expected.static_pods.as_ref();
        let mut missing = static_pods.unwrap_or(&chosen.instance_type_set.static_pods).clone();
        missing.deduct(&view.node_usage.used_by_static_pods);
        view.allocatable.deduct(&missing);
        view.volume_limits.underlay(&expected.volume_limits);
        view.volume_limits.underlay(&chosen.instance_type.volume_limits);
        if view.is_initialized && !self.is_hopeful {
            return;
        }

        let as_it_is = (view.labels.len(), view.taints.len(), view.allocatable.clone());
        view.labels.underlay(&expected.labels);
        view.allocatable.raise_to(&expected.resources);
        if !self.has_passed(TAINT_GRACE, claim.status.conditions.true_since(INITIALIZED)) {
            view.taints.retain(|taint| !is_foreign(taint, &claim.spec.taints));
            taint::merge(&mut view.taints, &expected.taints);
        }
        if as_it_is != (view.labels.len(), view.taints.len(), view.allocatable.clone()) {
            view.is_ready = false;
            view.has_been_tried = false;
        }
    }
}

/// The shapes of the pods that the claim was planned for, with their numbers.
pub fn planned_pods(claim: &Claim) -> Vec<(ShapeKey, u32)> {
    ShapeKey::read_counts(claim.metadata.annotations.value(keys::PLANNED_PODS).unwrap_or_default())
}

/// The claim's planned pods, less those that are already bound to its node.
fn pods_yet_to_come(claim: &Claim, usage: &NodeUsage) -> Vec<(ShapeKey, u32)> {
    let mut planned = planned_pods(claim);
    for pod in &usage.bound_pods {
        let arrived = ShapeKey::of(&pod.identity, &pod.shape);
        for (key, count) in &mut planned {
            if *key == arrived {
                *count = count.saturating_sub(1);
            }
        }
    }
    planned
}
