//! Where the provisioner's latest plan puts the pods of nodes that are being retired.

use std::{collections::BTreeMap, time::Duration};

use super::protocol::Now;
use crate::{
    api::condition::INITIALIZED,
    model::{
        keys,
        names::{ClaimName, NamespacedName},
    },
    plan::{Plan, Target, Why},
    state::{
        fact::{Claim, Pool},
        index::Index,
        snapshot::Snapshot,
    },
};

/// How long a plan may be acted on.
const FRESHNESS: Duration = Duration::from_secs(5);

enum Room {
    /// On a node that is Ready, with its claim if it is ours.
    Ready(Option<ClaimName>),
    /// On a node that is being launched.
    Coming,
    /// A pool would take it but for a shortage.
    Later(String),
    Nowhere,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum RoomAwaited {
    #[error("its pods have not been planned yet")]
    Plan,
    #[error("the node for pod {0} is not ready yet")]
    Node(NamespacedName),
    #[error("no node can be launched for pod {0} for now: {1}. Delete the NodeClaim to drain it regardless")]
    Pool(NamespacedName, String),
}

#[derive(Default)]
pub struct Rooms {
    planned_at: Duration,
    by_pod: BTreeMap<NamespacedName, Room>,
}

/// Why another pool, which might take a pod, cannot be asked yet. A renamed pool looks like this at first.
fn unready_pool(index: &Index, own: Option<&Pool>) -> Option<String> {
    let is_other = |pool: &Pool| own.is_none_or(|own| own.metadata.name != pool.metadata.name);
    for (name, pool) in index.our_pools().filter(|(_, pool)| is_other(pool) && !pool.metadata.is_deleting()) {
        if let Err(why) = index.class_of_pool(pool) {
            return Some(format!("NodePool {name} might take it, but {why}"));
        }
        let Some(replicas) = pool.spec.replicas else { continue };
        let members = index.our_claims().filter(|it| it.metadata.labels.value(keys::NODE_POOL) == Some(name));
        let ready = members.filter(|it| it.status.conditions.is_true(INITIALIZED)).count();
        if i64::try_from(ready).is_ok_and(|ready| ready < i64::from(replicas)) {
            return Some(format!("NodePool {name} might take it, but has only {ready} of its {replicas} nodes"));
        }
    }
    None
}

impl Rooms {
    pub fn of(snapshot: &Snapshot, plan: &Plan, uptime: Duration) -> Self {
        let mut by_pod = BTreeMap::new();
        for (pod, target) in &plan.placements {
            let room = match target {
                Target::Existing(node) if snapshot.nodes[*node].is_initialized && snapshot.nodes[*node].is_ready => {
                    Room::Ready(snapshot.nodes[*node].claim.clone())
                }
                _ => Room::Coming,
            };
            by_pod.insert(snapshot.pods[*pod].name.clone(), room);
        }
        for (pod, why) in &plan.unplaced {
            let room = if matches!(**why, Why::Shortage(_)) { Room::Later(why.to_string()) } else { Room::Nowhere };
            by_pod.insert(pod.clone(), room);
        }
        Self { planned_at: uptime, by_pod }
    }

    /// Whether no pool can take the pod, now or once it is ready.
    pub fn has_none_for(&self, index: &Index, pod: &NamespacedName, own: Option<&Pool>) -> bool {
        matches!(self.by_pod.get(pod), Some(Room::Nowhere)) && unready_pool(index, own).is_none()
    }

    /// The claims that are to take a node's pods.
    pub fn claims_for(&self, index: &Index, node: &str) -> Vec<ClaimName> {
        let mut claims = Vec::new();
        for (key, _) in index.pods_on(node) {
            if let Some(Room::Ready(Some(claim))) = self.by_pod.get(key)
                && !claims.contains(claim)
            {
                claims.push(claim.clone());
            }
        }
        claims
    }

    /// Succeeds once each pod of a closed node has room on a Ready one, or no pool can take it.
    pub fn await_for(&self, index: &Index, claim: &Claim, now: Now) -> Result<(), RoomAwaited> {
        let Some(node) = index.node_of(claim) else { return Ok(()) };
        let pods = index.pods_on(&node.metadata.name);
        let mut is_stale = false;
        for (key, _) in pods.filter(|(_, pod)| index.needs_room_elsewhere(Some(claim), pod, now.wall)) {
            match self.by_pod.get(key).ok_or(RoomAwaited::Plan)? {
                Room::Ready(_) => {}
                Room::Coming => return Err(RoomAwaited::Node(key.clone())),
                Room::Later(why) => return Err(RoomAwaited::Pool(key.clone(), why.clone())),
                Room::Nowhere => {
                    if let Some(why) = unready_pool(index, index.pool_of(claim).map(|pool| &**pool)) {
                        return Err(RoomAwaited::Pool(key.clone(), why));
                    }
                }
            }
            is_stale = now.uptime > self.planned_at + FRESHNESS;
        }
        if is_stale { Err(RoomAwaited::Plan) } else { Ok(()) }
    }
}
