//! Comparing real nodes with what was planned. [`super::expectations`] turns the results into what
//! the next node will be like.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;

use super::{
    expectations::{VOTERS, is_outvoted_as_undersized},
    fact::{Claim, NodeRow, Pool},
    index::Index,
    measured::is_undersized,
    pod::OwnerKind,
    topology_keys::TopologyKeys,
};
use crate::{
    api::{
        condition::{INITIALIZED, stored_time},
        learned::{DaemonPod, Deviations, Learned, Measurement, Observation},
    },
    capi::{class::Resolution, inventory::ReadFrom, lineage::Lineage},
    catalog::{InstanceType, InstanceTypes},
    model::{
        Text,
        duration::after,
        keys,
        labels::Labels,
        names::{ClassName, NamespacedName},
        quantity::{Amount, HUGE_PAGES_PREFIX, Resources},
        taint::{Effect, Taint},
    },
};

/// Many agents taint a new node and lift the taint once they run. It counts only after this long.
pub(super) const TAINT_GRACE: Duration = Duration::from_secs(60);
/// A taint that comes later than this is about that one node, as an operator's is.
const LAST_AGENT_TAINT: Duration = Duration::from_mins(10);
pub(super) const MAX_SETTLING_TIME: Duration = Duration::from_mins(15);
/// This limit keeps the NodeClass small.
const MAX_OBSERVATIONS: usize = 200;

/// How long after its initialization a node's agents are given to do their work.
pub(super) fn settling_time(size: &InstanceType) -> Duration {
    if size.is_accelerated() { MAX_SETTLING_TIME } else { Duration::from_mins(3) }
}

/// Whether someone other than Kubernetes, Cluster API or we put this taint on the claim's node, and
/// it keeps pods off.
pub(super) fn is_foreign(taint: &Taint, planned: &[Taint]) -> bool {
    taint.effect != Effect::PreferNoSchedule
        && !taint.reports_node_state()
        && !planned.iter().any(|it| it.collides_with(taint))
}

/// One of a pool's nodes, with what it was planned as.
struct Subject<'a> {
    node: &'a NodeRow,
    /// A dump may have the Node without its claim.
    claim: Option<&'a Claim>,
    pool: &'a Pool,
    recipe: Text,
    blueprint: &'a InstanceTypes,
    estimate: &'a InstanceType,
}

struct Observer<'a> {
    index: &'a Index,
    now: Timestamp,
    topology_keys: TopologyKeys,
    /// The label keys that some pod or DaemonSet selects. Other labels make no difference.
    selected_keys: BTreeSet<&'a str>,
}

impl Index {
    /// Looks at the newest nodes of each pool and size. Returns what each NodeClass has learned then.
    pub fn observe_nodes(&self, now: Timestamp) -> BTreeMap<ClassName, Learned> {
        let of_daemons = self.daemons.values().map(|daemon| &*daemon.shape);
        let shapes = self.shapes.in_use().chain(of_daemons);
        let observer = Observer {
            index: self,
            now,
            topology_keys: self.observe_topology_keys(),
            selected_keys: shapes
                .flat_map(|shape| shape.selected_keys())
                .map(Text::as_str)
                .collect(),
        };
        let mut by_class = BTreeMap::new();
        for (_, pool) in self.our_pools() {
            let class = &pool.spec.template.spec.node_class_ref.name;
            by_class.entry(class.clone()).or_insert_with(|| Learned {
                topology_keys: observer.topology_keys.clone().into(),
                ..self.learned(class).cloned().unwrap_or_default()
            });
        }
        for subject in self.newest_nodes().into_iter().filter_map(|node| self.subject(node)) {
            let class = &subject.pool.spec.template.spec.node_class_ref.name;
            if let Some(learned) = by_class.get_mut(class) {
                observer.record(learned, &subject);
            }
        }
        for learned in by_class.values_mut() {
            self.trim(&mut learned.observations);
        }
        self.observe_devices(&mut by_class);
        by_class
    }

    /// Whether some node may not have settled yet.
    pub fn has_young_nodes(&self, now: Timestamp) -> bool {
        let initialized =
            self.claims.values().filter_map(|it| it.status.conditions.true_since(INITIALIZED));
        initialized.max().is_some_and(|since| now < after(since, MAX_SETTLING_TIME))
    }

    /// For a command that has read a cluster once, and so has only the present Nodes to learn from.
    pub fn learn_from_nodes(&mut self, now: Timestamp) {
        for (class, learned) in self.observe_nodes(now) {
            if let Some(resolution) = self.offers.classes.get_mut(&class) {
                *resolution = Resolution::clone(resolution).corrected_by(&learned).into();
            }
            self.learned.insert(class, learned);
        }
    }

    /// For each pool and size, enough of the newest working nodes to fill the vote, even if some have
    /// not settled. A draining node no longer shows its DaemonSets.
    fn newest_nodes(&self) -> Vec<&NodeRow> {
        let mut by_kind = BTreeMap::<_, Vec<&NodeRow>>::new();
        for node in self.nodes.values() {
            let labels = &node.metadata.labels;
            let is_draining = node.metadata.is_deleting() || node.has_taint(keys::DISRUPTED_TAINT);
            if let Some(pool) = labels.get(keys::NODE_POOL)
                && node.is_ready
                && !is_draining
            {
                by_kind.entry((pool, labels.get(keys::INSTANCE_TYPE))).or_default().push(node);
            }
        }
        let mut newest = Vec::new();
        for mut nodes in by_kind.into_values() {
            nodes.sort_by_key(|node| Reverse((node.metadata.created(), &node.metadata.name)));
            newest.extend(nodes.into_iter().take(2 * VOTERS));
        }
        newest
    }

    /// Returns `None` for a node that is not in service, or not from the present templates.
    fn subject<'a>(&'a self, node: &'a NodeRow) -> Option<Subject<'a>> {
        let labels = &node.metadata.labels;
        let pool = self.pools.get(labels.value(keys::NODE_POOL)?)?;
        let class = self.resolution(&pool.spec.template.spec.node_class_ref).ok()?;
        let claim = self.claim_of(node).map(|claim| &**claim);
        let is_in_service = match claim {
            Some(claim) => {
                claim.status.conditions.is_true(INITIALIZED) && !self.is_inherited(claim)
            }
            None => self.inventory.origin == ReadFrom::Files,
        };
        if !is_in_service {
            return None;
        }
        let annotation = |key| claim.and_then(|claim| claim.metadata.annotations.get(key));
        let at = match (annotation(keys::BLUEPRINT), &class.instance_type_sets[..]) {
            (_, [only]) if only.blueprint.is_empty() => 0,
            (Some(name), all) => all.iter().position(|it| it.blueprint == *name)?,
            (None, [_]) => 0,
            (None, _) => return None,
        };
        if let Some(blueprint) = class.blueprints.get(at)
            && let Some(stored) = annotation(keys::LINEAGE)
            && *stored != blueprint.stored_lineage
            && Lineage::read(stored)?.recipe() != blueprint.recipe
        {
            return None;
        }
        let blueprint = class.estimates(at);
        let size = labels.get(keys::INSTANCE_TYPE)?;
        let estimate = blueprint.instance_types.iter().find(|it| it.name == *size)?;
        Some(Subject { node, claim, pool, recipe: class.recipe(at), blueprint, estimate })
    }

    /// Leaves the observations that can vote, the newest first. A pool whose nodes were all as
    /// planned needs none.
    fn trim(&self, observations: &mut Vec<Observation>) {
        observations.sort_by(|a, b| (b.since.0, &b.node).cmp(&(a.since.0, &a.node)));
        let mut counts = BTreeMap::<_, usize>::new();
        observations.retain(|it| {
            let kind = [&it.node_pool, &it.recipe, &it.instance_type].map(Text::clone);
            let count = counts.entry((kind, it.is_settled)).or_default();
            *count += 1;
            *count <= VOTERS && self.pools.contains_key(it.node_pool.as_str())
        });
        let deviating: BTreeSet<_> = observations
            .iter()
            .filter(|it| it.is_undersized || it.deviations != Deviations::default())
            .map(|it| (it.node_pool.clone(), it.recipe.clone()))
            .collect();
        observations.retain(|it| deviating.contains(&(it.node_pool.clone(), it.recipe.clone())));
        observations.truncate(MAX_OBSERVATIONS);
    }
}

impl Observer<'_> {
    fn is_dump(&self) -> bool {
        self.index.inventory.origin == ReadFrom::Files
    }

    /// A dump does not show when things happened, so all of its nodes count as old.
    fn is_older_than(&self, subject: &Subject, age: Duration) -> bool {
        let initialized = subject.claim.and_then(|it| it.status.conditions.true_since(INITIALIZED));
        self.is_dump() || initialized.is_some_and(|since| after(since, age) <= self.now)
    }

    fn record(&self, learned: &mut Learned, subject: &Subject) {
        let Subject { node, pool, recipe, estimate, .. } = subject;
        let position = learned.observations.iter().position(|it| it.node == node.metadata.name);
        let earlier = position.map(|at| learned.observations.remove(at).deviations);
        let is_settled = self.is_older_than(subject, settling_time(estimate));
        let usage = self.index.node_usage(&node.metadata.name);
        let static_pods = &usage.used_by_static_pods;
        // Many dumps have no pods at all, and say nothing about static ones.
        let shows_static_pods = !static_pods.is_empty() || (is_settled && !self.is_dump());
        let deviations = Deviations {
            static_pods: (shows_static_pods && *static_pods != subject.blueprint.static_pods)
                .then(|| static_pods.clone()),
            daemon_sets: self.daemon_sets(subject),
            labels: self.labels(subject, earlier.as_ref()),
            taints: self.taints(subject, earlier.as_ref()),
            resources: extended_resources(subject),
            volume_limits: self.volume_limits(subject),
        };
        learned.observations.push(Observation {
            node: node.metadata.name.clone(),
            node_pool: pool.metadata.name.clone(),
            instance_type: estimate.name.clone(),
            recipe: recipe.clone(),
            is_accelerated: estimate.is_accelerated(),
            is_settled,
            is_undersized: is_undersized(&node.allocatable, estimate),
            since: stored_time(node.metadata.created()),
            deviations,
        });
        // The controller measures each Node as it joins.
        if self.is_dump() {
            let since = node.metadata.created();
            let new = Measurement::of(estimate, recipe.clone(), node, &Resources::default(), since);
            learned.note_measurement(new, estimate);
        }
        if is_outvoted_as_undersized(&learned.observations, recipe, &estimate.name) {
            learned.measurements.retain(|it| {
                let is_of_size = it.instance_type == estimate.name && it.recipe == *recipe;
                !is_of_size || !is_undersized(&it.allocatable, estimate)
            });
        }
    }

    fn is_planned_label(&self, subject: &Subject, key: &str) -> bool {
        let template = &subject.pool.spec.template;
        let sources =
            [&template.metadata.labels, &subject.blueprint.labels, &subject.estimate.labels];
        sources.into_iter().any(|labels| labels.contains(key))
            || subject.claim.is_some_and(|claim| claim.metadata.labels.contains(key))
            || subject.estimate.offerings.iter().any(|offering| offering.labels.contains(key))
            || template.spec.requirements.iter().any(|requirement| requirement.key == key)
            || keys::describes_machine(keys::canonical(key))
            || keys::is_restricted(key)
            || keys::domain(key) == keys::GROUP
            || self.topology_keys.contains(key)
    }

    /// A label stays on record when the last pod that selected it has gone.
    fn labels(&self, subject: &Subject, earlier: Option<&Deviations>) -> Labels {
        let mut labels = Labels::default();
        for (key, value) in subject.node.metadata.labels.iter() {
            let matters = self.selected_keys.contains(key.as_str())
                || earlier.is_some_and(|it| it.labels.contains(key));
            if matters && !self.is_planned_label(subject, key) {
                labels.set(key, value);
            }
        }
        labels
    }

    fn taints(&self, subject: &Subject, earlier: Option<&Deviations>) -> Vec<Text> {
        if !self.is_older_than(subject, TAINT_GRACE) {
            return Vec::new();
        }
        let template = &subject.pool.spec.template.spec;
        let of_claim = subject.claim.map_or(&[][..], |claim| &claim.spec.taints);
        let planned =
            [&template.taints, &template.startup_taints, &subject.blueprint.taints, of_claim]
                .concat();
        let foreign = subject.node.taints.iter().filter(|taint| is_foreign(taint, &planned));
        let mut taints: Vec<Text> = foreign.map(|taint| taint.to_string().into()).collect();
        let takes_new_ones = if self.is_dump() {
            earlier.is_none()
        } else {
            !self.is_older_than(subject, LAST_AGENT_TAINT)
        };
        if !takes_new_ones {
            taints.retain(|taint| earlier.is_some_and(|it| it.taints.contains(taint)));
        }
        taints
    }

    fn daemon_sets(&self, subject: &Subject) -> BTreeMap<Text, DaemonPod> {
        let mut planned_labels = subject.node.metadata.labels.clone();
        planned_labels.retain(|key, _| {
            self.selected_keys.contains(key) && self.is_planned_label(subject, key)
        });
        let mut found = BTreeMap::new();
        for (key, pod) in self.index.pods_on(&subject.node.metadata.name) {
            if pod.owner_kind != OwnerKind::DaemonSet {
                continue;
            }
            let name = NamespacedName::new(key.namespace(), &pod.owner);
            let Some(daemon) = self.index.daemons.get(&name) else { continue };
            let is_foreseen = pod.shape.requests == daemon.shape.requests
                && daemon.shape.alternatives().iter().any(|term| term.admit(&planned_labels));
            if !is_foreseen && daemon.is_source_of(pod) {
                let template = daemon.template_digest();
                let requests = pod.shape.requests.clone();
                found.insert(daemon.name.clone(), DaemonPod { template, requests });
            }
        }
        found
    }

    fn volume_limits(&self, Subject { node, estimate, .. }: &Subject) -> Resources {
        let csi_node = self.index.storage.csi_nodes.get(node.metadata.name.as_str());
        let mut limits = csi_node.map(|it| it.volume_limits.clone()).unwrap_or_default();
        limits.retain(|driver, limit| estimate.volume_limits.get(driver) != Some(limit));
        limits
    }
}

/// A device plugin takes its resources back while it restarts, so a zero counts only where the same
/// vendor reports something else, as it does for a GPU that is split into MIG devices.
fn extended_resources(Subject { node, estimate, .. }: &Subject) -> Resources {
    let mut reported = node.allocatable.clone();
    reported.retain(|name, amount| {
        (name.contains('/') || name.starts_with(HUGE_PAGES_PREFIX)) && *amount > Amount::ZERO
    });
    for name in estimate.allocatable.keys().filter(|name| name.contains('/')) {
        if !reported.contains(name)
            && reported.keys().any(|it| keys::domain(it) == keys::domain(name))
        {
            reported.insert(name.clone(), Amount::ZERO);
        }
    }
    reported.retain(|name, amount| estimate.allocatable.amount(name) != *amount);
    reported
}
