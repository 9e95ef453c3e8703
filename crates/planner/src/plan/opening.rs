//! Chooses the pods for nodes that open long before the others of their batch.
//!
//! Whatever room such a node has left is taken at once, by any pending pod. If that leaves none in a
//! zone for the pods that spread over zones, their whole workloads are stuck, in the other zones too.
//! So those pods come first here, and the rest of the room is given away on purpose.

use std::collections::{BTreeMap, BTreeSet};

use karpenter_capi_core::{
    model::keys,
    state::snapshot::{NodeView, Snapshot},
};

use super::{
    PlacedOn, Plan,
    ledger::{Ledger, NodeId, Placement, RelaxedPod},
    output, plan,
    problem::{
        PodClass, PodClassId, Problem,
        capacity::{POD_SLOTS, fits},
    },
    search::{best_fit::match_with_room, in_flight},
    spread_room::Amounts,
};

/// A zone's later nodes must have this many times the room that its spreading pods request, since
/// kube-scheduler will not pack those tightly.
const SPREAD_MARGIN: f64 = 1.4;
/// A node stays closed only if that keeps at least this share of it for spreading pods.
const MIN_RESERVED_SHARE: f64 = 0.03;
/// A pod that was planned for the node wins over one that matches its room up to this much better.
const OWN_POD_BONUS: f64 = 1.1;

/// How many pods of each class.
type Counts = BTreeMap<PodClassId, u32>;

/// Whether the zones that nodes were launched in have their first Node yet.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Zones {
    #[default]
    AllPresent,
    SomeAwaited,
}

pub struct Opening {
    /// This launches nothing, and places pods only on the nodes that open.
    pub plan: Plan,
    /// The nodes whose zones need their room for pods that cannot be bound until other zones have
    /// room too. They should stay closed. These are indexes into the snapshot's nodes.
    pub reserved: Vec<usize>,
}

/// Where a plan for all nodes puts the pods.
#[derive(Default)]
struct Shares<'a> {
    by_node: BTreeMap<NodeId, Counts>,
    /// Only the pods that spread over zones are counted here.
    by_zone: BTreeMap<Option<&'a str>, Counts>,
}

impl<'a> Shares<'a> {
    fn of(planned: &'a Plan, snapshot: &'a Snapshot, problem: &Problem) -> Self {
        let classes = &problem.classes;
        let class_of = problem.class_of_each_pod();
        let mut shares = Self::default();
        for (pod, place) in &planned.placements {
            let class = class_of[*pod];
            let labels = match *place {
                PlacedOn::Existing(node) => {
                    *shares.by_node.entry(node).or_default().entry(class).or_default() += 1;
                    &snapshot.nodes[node].labels
                }
                PlacedOn::New(claim) => &planned.claims[claim].labels,
            };
            if spreads(&classes[class]) {
                let counts = shares.by_zone.entry(labels.value(keys::ZONE)).or_default();
                *counts.entry(class).or_default() += 1;
            }
        }
        shares
    }
}

fn count_off(counts: &mut Counts, class: PodClassId) {
    counts.entry(class).and_modify(|count| *count = count.saturating_sub(1));
}

fn spreads(class: &PodClass) -> bool {
    class.sample.shape.must_spread_widely()
}

/// Places pending pods on the snapshot's nodes for which `opens` holds, and on no others.
pub fn fill_opening_nodes(
    snapshot: &Snapshot,
    zones: Zones,
    opens: impl Fn(&NodeView) -> bool,
) -> Opening {
    let planned = plan(snapshot);
    let present = snapshot.without_pools();
    let problem = Problem::compile(&present);
    let mut shares = Shares::of(&planned, snapshot, &problem);
    let mut ledger = Ledger::new(&problem);
    let zone_of = |node: NodeId| snapshot.nodes[node].labels.value(keys::ZONE);
    in_flight::place_as_promised(&mut ledger);
    for Placement { pod, node, .. } in &ledger.placements {
        count_off(shares.by_zone.entry(zone_of(*node)).or_default(), pod.class);
    }
    let is_to_come = |node: &NodeId| {
        let NodeView { is_initialized, is_reserved, is_leaving, .. } = snapshot.nodes[*node];
        !(is_initialized || is_reserved || is_leaving)
    };
    let mut to_come: BTreeSet<_> = ledger.existing_nodes().filter(is_to_come).collect();
    let mut reserved = Vec::new();
    for node in ledger.existing_nodes().filter(|it| opens(&snapshot.nodes[*it])) {
        let spreading = shares.by_zone.entry(zone_of(node)).or_default();
        let mut filled = ledger.clone();
        let mut left_over = spreading.clone();
        fill(&mut filled, node, shares.by_node.entry(node).or_default(), &mut left_over);
        let later =
            to_come.iter().copied().filter(|it| *it != node && zone_of(*it) == zone_of(node));
        if takes_needed_room(&filled, node, &left_over, &later.collect::<Vec<_>>())
            || zones == Zones::SomeAwaited && leaves_gap_for_spreading_pod(&filled, node)
        {
            reserved.push(node);
        } else {
            to_come.remove(&node);
            *spreading = left_over;
            ledger = filled;
        }
    }
    let mut pods_by_class: Vec<_> = problem.classes.iter().map(PodClass::pod_indexes).collect();
    Opening { plan: output::placements_only(&ledger, |it| pods_by_class[it].next()), reserved }
}

/// kube-scheduler counts only the zones that have a Node. While one has none, it would bind such a pod
/// here, and could leave all of a workload's replicas in one zone.
fn leaves_gap_for_spreading_pod(ledger: &Ledger, node: NodeId) -> bool {
    let Problem { classes, free, .. } = ledger.problem;
    let target = ledger.node(node).target;
    classes.iter().enumerate().any(|(id, class)| {
        spreads(class)
            && ledger.unplaced[id] > 0
            && class.allowed_when_relaxed().contains(target)
            && fits(&ledger.requests_with(id, Some(node)), free.at(target))
    })
}

/// Whether other pods have got room on `node` that the zone's `spreading` pods will lack on its
/// `later` nodes.
fn takes_needed_room(ledger: &Ledger, node: NodeId, spreading: &Counts, later: &[NodeId]) -> bool {
    let Problem { classes, free, .. } = ledger.problem;
    let room_of = |node: NodeId| free.at(ledger.node(node).target);
    let request = |class: PodClassId, dimension: usize| classes[class].requests[dimension] as f64;
    let wanted: Amounts = std::array::from_fn(|dimension| {
        spreading.iter().map(|(it, count)| request(*it, dimension) * f64::from(*count)).sum()
    });
    let lacking = SPREAD_MARGIN - times_held(&wanted, later.iter().map(|it| room_of(*it)));
    (0..=POD_SLOTS).any(|dimension| {
        let placed = ledger.placements.iter().filter(|it| it.node == node).map(|it| it.pod.class);
        let others = placed.filter(|class| !spreads(&classes[*class]));
        let taken: f64 = others.map(|class| request(class, dimension)).sum();
        let least = MIN_RESERVED_SHARE * room_of(node)[dimension] as f64;
        wanted[dimension] > 0.0 && (lacking * wanted[dimension]).min(taken) > least
    })
}

/// How many times the nodes' `rooms` hold what is `wanted`. Each node counts only as far as its
/// scarcest resource goes: a small node cannot lend its pod slots to a large one that has run out.
fn times_held<'a>(wanted: &Amounts, rooms: impl Iterator<Item = &'a [i64]>) -> f64 {
    let held_by = |room: &[i64]| {
        let needed = wanted.iter().zip(room).filter(|(wanted, _)| **wanted > 0.0);
        needed.map(|(wanted, room)| (*room).max(0) as f64 / wanted).fold(f64::INFINITY, f64::min)
    };
    rooms.map(held_by).sum()
}

/// Pods are given room in the opposite order of these variants.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    Ordinary,
    Spreading,
    /// The pod was planned for the node, and few other nodes could take it.
    Picky,
}

/// Adds the best pod until none fits. `own` are the pods that were planned for the node, and
/// `spreading` are those that spread and were planned for its zone. Both are counted off.
fn fill(ledger: &mut Ledger, node: NodeId, own: &mut Counts, spreading: &mut Counts) {
    let classes = &ledger.problem.classes;
    let count = |counts: &Counts, class: PodClassId| counts.get(&class).copied().unwrap_or(0);
    let mut pods: Vec<_> =
        (0..classes.len()).map(|class| RelaxedPod::fully_relaxed(ledger.problem, class)).collect();
    loop {
        pods.retain(|pod| {
            ledger.unplaced[pod.class] > 0
                && (!spreads(&classes[pod.class]) || count(spreading, pod.class) > 0)
                && ledger.admits(*pod, node)
        });
        let rank = |pod: &&RelaxedPod| {
            let class = &classes[pod.class];
            let shape = &class.sample.shape;
            let is_own = count(own, pod.class) > 0;
            let is_picky = class.sample.volumes.is_some()
                || (shape.depends_on_other_pods() && !spreads(class))
                || shape.selected_keys().next().is_some();
            let mut score = match_with_room(ledger, node, pod.class);
            if is_own {
                score *= OWN_POD_BONUS;
            }
            let mut urgency = Urgency::Ordinary;
            if is_own && is_picky {
                urgency = Urgency::Picky;
            } else if spreads(class) {
                urgency = Urgency::Spreading;
                // The workloads that have most pods left gain a little, so that all keep pace.
                score *= f64::from(count(spreading, pod.class)).powf(0.1);
            }
            // Floats that are not negative sort like their bits.
            (class.priority(), urgency, score.max(0.0).to_bits())
        };
        let Some(best) = pods.iter().max_by_key(rank).copied() else { return };
        if !ledger.try_place(best, node) {
            return;
        }
        count_off(own, best.class);
        count_off(spreading, best.class);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_holds_spreading_pods_only_as_far_as_its_scarcest_resource_goes() {
        // Each has cpu, memory and pod slots.
        let cases: [(Amounts, &[[i64; 3]], f64); 5] = [
            ([100.0, 200.0, 200.0], &[[100, 200, 200], [50, 100, 100]], 1.5),
            // Added up, these would have 1.44 times the cpu and 1.65 times the slots.
            ([100.0, 200.0, 200.0], &[[128, 256, 110], [8, 32, 110], [8, 16, 110]], 0.71),
            ([100.0, 0.0, 200.0], &[[50, 0, 110]], 0.5),
            ([100.0, 200.0, 200.0], &[[-4, 200, 110]], 0.0),
            ([100.0, 200.0, 200.0], &[], 0.0),
        ];
        for (wanted, rooms, expected) in cases {
            let held = times_held(&wanted, rooms.iter().map(|room| &room[..]));
            assert!((held - expected).abs() < 1e-9, "{rooms:?} hold {held}");
        }
    }
}
