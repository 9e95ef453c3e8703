//! Finds the pods that have not run on the nodes that were planned for them. `state::stuck_pods` keeps
//! the count, and holds such a pod back after its third miss.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use karpenter_capi_core::{
    api::learned::MissKind,
    model::{names::NamespacedName, pod::ShapeKey},
    state::{
        fact::{Claim, NodeRow},
        index::Index,
        pod::{PodRow, Rejection},
        snapshot::{NodeView, SCHEDULER_PATIENCE, Snapshot, planned_pods},
        stuck_pods::Miss,
    },
};
use karpenter_capi_planner::plan::{PlacedOn, Plan};

use crate::{provisioner::batch::Batch, view::View};

/// kube-scheduler keeps a pod pending while its volumes are provisioned, for at most ten minutes. A
/// scheduler that is busy binding other pods gets as long.
const LONG_PATIENCE: Duration = Duration::from_mins(11);

#[derive(Default)]
pub struct Misses {
    /// The uptime since which every plan has had room for the pod on a node that is open.
    has_room_since: BTreeMap<NamespacedName, Duration>,
}

/// A node that was planned for pods of some shape, and has none of them.
struct Vacancy<'a> {
    claim: &'a Claim,
    node: &'a NodeRow,
    /// A pod of that shape which the node's kubelet has refused or evicted.
    rejected: Option<&'a PodRow>,
}

fn parts_of<'a>(index: &'a Index, view: &NodeView) -> Option<(Option<&'a Claim>, &'a NodeRow)> {
    let claim = view.claim.as_ref().and_then(|name| index.claims.get(name)).map(Arc::as_ref);
    Some((claim, index.nodes.get(view.node.as_ref()?)?))
}

impl Misses {
    /// The misses that the plan shows, with at most one for each pod.
    pub fn review(
        &mut self,
        view: &View,
        batch: &Batch,
        snapshot: &Snapshot,
        plan: &Plan,
    ) -> Vec<Miss> {
        let mut places = vec![None; snapshot.pods.len()];
        for (pod, place) in &plan.placements {
            places[*pod] = Some(*place);
        }
        let mut misses = unfit_nodes(&view.index, snapshot, &places);
        misses.extend(self.refusals(view, batch, snapshot, &places));
        misses
    }

    /// The pods that kube-scheduler has left pending, though a node has had room for them all along.
    fn refusals(
        &mut self,
        view: &View,
        batch: &Batch,
        snapshot: &Snapshot,
        places: &[Option<PlacedOn>],
    ) -> Vec<Miss> {
        let index = &view.index;
        let uptime = view.now.uptime;
        let open_node = |place: &Option<PlacedOn>| match place {
            Some(PlacedOn::Existing(at)) => {
                Some(&snapshot.nodes[*at]).filter(|it| it.is_initialized && it.is_ready)
            }
            _ => None,
        };
        let awaits_nodes = places.iter().any(|place| place.is_some() && open_node(place).is_none());
        let earlier = std::mem::take(&mut self.has_room_since);
        let mut misses = Vec::new();
        for (planned, place) in snapshot.pods.iter().zip(places) {
            let name = &planned.name;
            let Some(pod) = index.pods.get(name).filter(|pod| pod.wants_capacity()) else {
                continue;
            };
            let Some((claim, node)) = open_node(place).and_then(|it| parts_of(index, it)) else {
                continue;
            };
            // Its spread, its affinity or its gang may hold only once other pods have their nodes.
            if awaits_nodes && (planned.shape.depends_on_other_pods() || planned.gang.is_some()) {
                continue;
            }
            let since = earlier.get(name).copied().unwrap_or(uptime);
            self.has_room_since.insert(name.clone(), since);
            // A gang's scheduler waits for minutes between its attempts.
            let may_be_on_its_way = planned.gang.is_some()
                || batch.is_scheduler_busy(uptime)
                || index.is_provisioning_volume(name, pod);
            let patience = if may_be_on_its_way && !pod.has_scheduler_error {
                LONG_PATIENCE
            } else {
                SCHEDULER_PATIENCE
            };
            if since + patience <= uptime {
                // A node that was made for other pods says nothing about how many this one has had.
                let claim = claim.filter(|claim| was_planned_for(claim, pod));
                let kind =
                    if pod.has_scheduler_error { MissKind::NotBound } else { MissKind::Refused };
                misses.push(index.miss(name, pod, claim, node, kind));
            }
        }
        misses
    }
}

fn was_planned_for(claim: &Claim, pod: &PodRow) -> bool {
    pod.created <= claim.metadata.created() && !planned_pods(claim).is_empty()
}

/// The pods that the plan gives no place on the node that was made for them, nor on any other that
/// exists.
fn unfit_nodes(index: &Index, snapshot: &Snapshot, places: &[Option<PlacedOn>]) -> Vec<Miss> {
    let mut vacancies = vacancies(index, snapshot);
    if vacancies.is_empty() {
        return Vec::new();
    }
    let key_of = |pod: usize| ShapeKey::of(&snapshot.pods[pod].identity, &snapshot.pods[pod].shape);
    let mut homeless = Vec::new();
    for (pod, place) in places.iter().enumerate() {
        match place {
            Some(PlacedOn::Existing(node)) => {
                vacancies.remove(&(key_of(pod), *node));
            }
            // It is no fault of the node that the rest of a gang is missing.
            None if snapshot.pods[pod].gang.is_some() => {}
            Some(PlacedOn::New(_)) | None => homeless.push(pod),
        }
    }
    let mut misses = Vec::new();
    for at in homeless {
        let planned = &snapshot.pods[at];
        let Some(pod) = index.pods.get(&planned.name).filter(|pod| pod.wants_capacity()) else {
            continue;
        };
        let key = key_of(at);
        let missed = vacancies.range((key, 0)..=(key, usize::MAX)).map(|(_, it)| it).filter(|it| {
            it.rejection_of(pod).is_some()
                || was_planned_for(it.claim, pod)
                    && !it.is_taken_by_others(index, pod, planned.needs_untried_node)
        });
        let Some(vacancy) = missed.max_by_key(|it| it.claim.metadata.created()) else { continue };
        let Vacancy { claim, node, .. } = vacancy;
        let mut miss = index.miss(&planned.name, pod, Some(claim), node, MissKind::Unfit);
        if let Some(Rejection { node, reason }) = vacancy.rejection_of(pod) {
            miss.kind = MissKind::Rejected;
            miss.difference =
                format!("the kubelet of node {node} failed its predecessor with {reason}");
        }
        misses.push(miss);
    }
    misses
}

/// The keys are a shape and a position among the snapshot's nodes.
fn vacancies<'a>(
    index: &'a Index,
    snapshot: &Snapshot,
) -> BTreeMap<(ShapeKey, usize), Vacancy<'a>> {
    let mut rejected = BTreeMap::new();
    for pod in index.rejected.iter().filter_map(|name| index.pods.get(name)) {
        if let Some(Rejection { node, .. }) = pod.rejection.as_deref() {
            rejected.insert((&**node, ShapeKey::of(&pod.identity, &pod.shape)), pod);
        }
    }
    let mut found = BTreeMap::new();
    for (at, view) in snapshot.nodes.iter().enumerate() {
        if view.is_leaving || view.planned.is_empty() {
            continue;
        }
        let Some((Some(claim), node)) = parts_of(index, view) else { continue };
        for planned in planned_pods(claim) {
            if view.planned.contains(&planned) {
                let rejected = rejected.get(&(node.metadata.name.as_str(), planned.0)).copied();
                found.insert((planned.0, at), Vacancy { claim, node, rejected });
            }
        }
    }
    found
}

impl Vacancy<'_> {
    /// What the node did to the pod whose place this one has taken.
    fn rejection_of(&self, successor: &PodRow) -> Option<&Rejection> {
        self.rejected.filter(|it| it.owner == successor.owner)?.rejection.as_deref()
    }

    /// Whether pods that were not planned for the node have taken the pod's place. That is the usual
    /// course of a busy cluster, and no fault of the pod or of the node.
    fn is_taken_by_others(&self, index: &Index, pod: &PodRow, was_refused: bool) -> bool {
        let name = &self.node.metadata.name;
        let mut planned: BTreeMap<_, _> = planned_pods(self.claim).into_iter().collect();
        let mut free = self.node.allocatable.clone();
        let mut has_strangers = false;
        for (_, other) in index.pods_on(name) {
            let count = planned.entry(ShapeKey::of(&other.identity, &other.shape)).or_default();
            if other.belongs_to_node() || *count > 0 {
                *count = count.saturating_sub(1);
                free.deduct(&other.shape.requests);
            } else {
                has_strangers = true;
            }
        }
        if !has_strangers || pod.shape.requests.exceeding(&free).is_some() {
            return false;
        }
        let mut used = index.node_usage(name).used.clone();
        used.add(&pod.shape.requests);
        used.exceeding(&self.node.allocatable).is_some()
            || (pod.shape.depends_on_other_pods() || !pod.shape.resource_claims.is_empty())
                && !was_refused
    }
}

/// The pods that waited for a node which has joined, and has then been given up.
pub fn of_timed_out_node(index: &Index, claim: &Claim, why: &str) -> Vec<Miss> {
    let Some(node) = index.node_of(claim) else { return Vec::new() };
    let planned = planned_pods(claim);
    let pending = index.pending.iter().filter_map(|name| index.pods.get_key_value(name));
    let waiting = pending.filter(|(_, pod)| {
        let key = ShapeKey::of(&pod.identity, &pod.shape);
        was_planned_for(claim, pod) && planned.iter().any(|(planned, _)| *planned == key)
    });
    let miss = |(name, pod)| Miss {
        difference: format!("node {} was {why}", node.metadata.name),
        ..index.miss(name, pod, Some(claim), &node, MissKind::Unfit)
    };
    waiting.map(miss).collect()
}
