//! Leaves room of the right shape for the pods that spread over zones.
//!
//! Those pods cannot be nominated, so kube-scheduler hands each node a random draw of them. A draw has
//! the proportions of the whole. Room that is mostly CPU or mostly memory is thus partly lost, and once
//! one zone runs out, the pods of all zones are stuck. So the pods that can be nominated are moved about,
//! until each zone's room holds as many draws as it can.

use std::collections::BTreeMap;

use karpenter_capi_core::{
    model::{keys, pod::WhenUnsatisfiable},
    state::snapshot::Snapshot,
};

use super::{
    PlacedOn, Plan,
    ledger::NodeId,
    plan,
    problem::{
        PodClass, Problem,
        capacity::{POD_SLOTS, ResourceVector, fits},
    },
    search::best_fit::MAX_TRIES,
};

const MAX_PASSES: usize = 4;
/// How closely a node's worth follows its scarcest resource. Draws vary, so the others count a little.
const SHARPNESS: i32 = 4;
/// How much more a zone that is short of room counts than one that has plenty.
const URGENCY: i32 = 8;

/// Amounts of cpu, memory and pod slots.
pub(super) type Amounts = [f64; POD_SLOTS + 1];

#[derive(Default)]
struct Zone {
    /// What its spreading pods request together.
    wanted: Amounts,
    /// How many times its room holds them.
    margin: f64,
}

impl Zone {
    /// The share of the zone's spreading pods that fits into `room`.
    fn share_in(&self, room: &[i64]) -> f64 {
        let fullness =
            self.wanted.iter().zip(room).map(|(wanted, room)| wanted / (*room).max(1) as f64);
        fullness.map(|it| it.powi(SHARPNESS)).sum::<f64>().powf(-1.0 / f64::from(SHARPNESS))
    }

    /// By how much the risk of running out grows if the margin falls by `loss`.
    fn risk_of(&self, loss: f64) -> f64 {
        let risk = |margin: f64| (1.0 + margin).powi(-URGENCY);
        risk(self.margin - loss) - risk(self.margin)
    }
}

/// A node that any of the spreading pods may go to.
struct Host<'a> {
    zone: &'a str,
    /// What is left for them.
    room: ResourceVector,
}

struct Rooms<'a> {
    hosts: BTreeMap<NodeId, Host<'a>>,
    zones: BTreeMap<&'a str, Zone>,
}

fn changed(room: &[i64], requests: &[i64], sign: i64) -> ResourceVector {
    room.iter().zip(requests).map(|(room, wanted)| room.saturating_add(sign * wanted)).collect()
}

impl Rooms<'_> {
    fn set_room(&mut self, node: NodeId, room: ResourceVector) {
        let Some(host) = self.hosts.get_mut(&node) else { return };
        if let Some(zone) = self.zones.get_mut(host.zone) {
            zone.margin += zone.share_in(&room) - zone.share_in(&host.room);
        }
        host.room = room;
    }

    fn risk_of_adding(&self, host: &Host, requests: &[i64]) -> f64 {
        let Some(zone) = self.zones.get(host.zone) else { return 0.0 };
        zone.risk_of(zone.share_in(&host.room) - zone.share_in(&changed(&host.room, requests, -1)))
    }

    /// Moves a pod from `node` to where it is least in the way, and returns that node.
    fn relocate(
        &mut self,
        node: NodeId,
        requests: &[i64],
        allows: impl Fn(NodeId) -> bool,
    ) -> NodeId {
        let Some(host) = self.hosts.get(&node) else { return node };
        self.set_room(node, changed(&host.room, requests, 1));
        let risks = self
            .hosts
            .iter()
            .filter(|(id, host)| **id == node || allows(**id) && fits(requests, &host.room))
            .map(|(id, host)| (self.risk_of_adding(host, requests), *id));
        let best = risks.min_by(|(a, _), (b, _)| a.total_cmp(b)).map_or(node, |(_, id)| id);
        self.set_room(best, changed(&self.hosts[&best].room, requests, -1));
        best
    }
}

fn spreads_over_zones_only(class: &PodClass) -> bool {
    let shape = &class.sample.shape;
    let mut required =
        shape.spreads.iter().filter(|it| it.when_unsatisfiable == WhenUnsatisfiable::DoNotSchedule);
    shape.must_spread_widely()
        && required.all(|it| it.key == keys::ZONE)
        && class.requests[POD_SLOTS + 1..].iter().all(|amount| *amount == 0)
}

/// Whether no rule between pods, and no volume, cares where the pod goes.
fn is_free_to_move(class: &PodClass) -> bool {
    class.levels[0].rules.is_empty()
        && class.counters.is_empty()
        && class.sample.volumes.is_none()
        && class.sample.shape.resource_claims.is_empty()
}

/// Plans for nodes that open together. Pods that spread over zones are left out of the placements:
/// kube-scheduler counts the pods that are nominated to a node as if they were in its zone already, so
/// several pods of one spread would block each other. They fill the room that the others leave instead.
pub fn plan_around_spreads(snapshot: &Snapshot) -> Plan {
    let mut planned = plan(snapshot);
    let has_spreads = snapshot.pods.iter().any(|pod| pod.shape.must_spread_widely());
    if has_spreads
        && snapshot.gangs.is_empty()
        && snapshot.pods.len() * snapshot.nodes.len() <= MAX_TRIES
    {
        make_room(snapshot, &mut planned);
    }
    planned.placements.retain(|(pod, _)| !snapshot.pods[*pod].shape.must_spread_widely());
    planned
}

fn make_room(snapshot: &Snapshot, planned: &mut Plan) {
    let existing = snapshot.without_pools();
    let problem = Problem::compile(&existing);
    let class_of = problem.class_of_each_pod();
    let target = |node: NodeId| problem.targets.offers.len() + node;
    let spreading: Vec<_> =
        problem.classes.iter().filter(|it| spreads_over_zones_only(it)).collect();

    let mut rooms = Rooms { hosts: BTreeMap::new(), zones: BTreeMap::new() };
    for (node, view) in snapshot.nodes.iter().enumerate() {
        if let Some(zone) = view.labels.value(keys::ZONE)
            && spreading.iter().all(|it| it.allowed_when_relaxed().contains(target(node)))
        {
            rooms.hosts.insert(node, Host { zone, room: problem.free.at(target(node)).into() });
        }
    }
    for (pod, place) in &planned.placements {
        let class = &problem.classes[class_of[*pod]];
        let PlacedOn::Existing(node) = place else { continue };
        let Some(host) = rooms.hosts.get_mut(node) else { continue };
        if spreads_over_zones_only(class) {
            let wanted = &mut rooms.zones.entry(host.zone).or_default().wanted;
            for (sum, requested) in wanted.iter_mut().zip(&class.requests) {
                *sum += *requested as f64;
            }
        } else {
            host.room = changed(&host.room, &class.requests_alone(), -1);
        }
    }
    if rooms.zones.is_empty() {
        return;
    }
    for host in rooms.hosts.values() {
        if let Some(zone) = rooms.zones.get_mut(host.zone) {
            zone.margin += zone.share_in(&host.room);
        }
    }
    for _ in 0..MAX_PASSES {
        for (pod, place) in &mut planned.placements {
            let class = &problem.classes[class_of[*pod]];
            if let PlacedOn::Existing(node) = place
                && is_free_to_move(class)
            {
                let allows = |node| class.levels[0].allowed.contains(target(node));
                *node = rooms.relocate(*node, &class.requests, allows);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The zones' spreading pods each want 8 of cpu, 8 of memory and a slot. Returns where a pod goes
    /// that was planned for the first node.
    fn destination(nodes: &[(&'static str, [i64; 2])], [cpu, memory]: [i64; 2]) -> NodeId {
        let mut rooms = Rooms { hosts: BTreeMap::new(), zones: BTreeMap::new() };
        for (node, &(zone, [cpu, memory])) in nodes.iter().enumerate() {
            rooms.zones.entry(zone).or_insert(Zone { wanted: [8.0, 8.0, 1.0], margin: 0.0 });
            rooms.hosts.insert(node, Host { zone, room: [0, 0, 0][..].into() });
            rooms.set_room(node, [cpu, memory, 100][..].into());
        }
        rooms.relocate(0, &[cpu, memory, 1], |_| true)
    }

    #[test]
    fn a_pod_takes_the_room_that_spreading_pods_could_use_least() {
        // The first node's room is what it has left beside the pod.
        assert_eq!(destination(&[("a", [7, 2]), ("a", [2, 20])], [1, 6]), 1, "spare memory");
        assert_eq!(destination(&[("a", [2, 20]), ("a", [8, 8])], [1, 6]), 0, "already there");
        assert_eq!(destination(&[("a", [6, 6]), ("b", [20, 20])], [2, 2]), 1, "a roomy zone");
        assert_eq!(destination(&[("a", [7, 2]), ("a", [0, 20])], [1, 6]), 0, "no cpu there");
    }
}
