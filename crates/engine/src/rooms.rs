//! Where the provisioner's latest plan puts the pods of nodes that are being retired.

use std::{collections::BTreeMap, time::Duration};

use karpenter_capi_core::{
    api::condition::INITIALIZED,
    model::{
        keys,
        names::{ClaimName, NamespacedName, Uid},
    },
    state::{
        fact::{Claim, Pool},
        index::Index,
        snapshot::Snapshot,
    },
};
use karpenter_capi_planner::plan::{Plan, Target, Why};

use super::protocol::Now;

/// How long a plan may be acted on.
const FRESHNESS: Duration = Duration::from_secs(5);
/// How long a plan is believed that says to wait.
const PATIENCE: Duration = Duration::from_secs(30);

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
    #[error(
        "no node can be launched for pod {0} for now: {1}. Delete the NodeClaim to drain it regardless"
    )]
    Pool(NamespacedName, String),
}

/// What decides whether some pool can take a pod.
#[derive(Clone, Default, PartialEq)]
struct Pools {
    editions: Vec<(Uid, i64)>,
    /// Why a pool that might take a pod cannot be asked yet. A renamed pool looks like this at first.
    unready: Option<String>,
}

impl Pools {
    fn of(index: &Index) -> Self {
        let live = || index.our_pools().filter(|(_, pool)| !pool.metadata.is_deleting());
        Self {
            editions: live()
                .map(|(_, pool)| (pool.metadata.uid.clone(), pool.metadata.generation))
                .collect(),
            unready: live().find_map(|(name, pool)| {
                Some(format!("NodePool {name} might take it, but {}", why_unready(index, pool)?))
            }),
        }
    }
}

fn why_unready(index: &Index, pool: &Pool) -> Option<String> {
    let Some(replicas) = pool.spec.replicas else { return index.class_of_pool(pool).err() };
    let members = index
        .our_claims()
        .filter(|it| it.metadata.labels.get(keys::NODE_POOL) == Some(&pool.metadata.name));
    let ready = members.filter(|claim| claim.status.conditions.is_true(INITIALIZED)).count();
    let is_short = i64::try_from(ready).is_ok_and(|ready| ready < replicas);
    is_short.then(|| format!("it has only {ready} of its {replicas} nodes"))
}

#[derive(Default)]
pub struct Rooms {
    planned_at: Duration,
    by_pod: BTreeMap<NamespacedName, Room>,
    /// As they were for that plan.
    pools: Pools,
    /// As they were for the plan that is being made, if its rooms are wanted.
    next_pools: Option<Pools>,
    /// Whether an evicted pod's successor has taken room since the latest plan was begun, and since the next was.
    is_overtaken: bool,
    is_next_overtaken: bool,
}

impl Rooms {
    /// Call it when a plan is begun whose rooms are wanted.
    pub fn expect_plan(&mut self, index: &Index) {
        (self.next_pools, self.is_next_overtaken) = (Some(Pools::of(index)), false);
    }

    /// No plan knows of a successor that was not there yet.
    pub fn overtake(&mut self) {
        (self.is_overtaken, self.is_next_overtaken) = (true, true);
    }

    /// Returns whether the plan's rooms were wanted.
    pub fn take_plan(&mut self, snapshot: &Snapshot, plan: &Plan, uptime: Duration) -> bool {
        let Self { next_pools: Some(pools), is_next_overtaken, .. } = std::mem::take(self) else {
            return false;
        };
        let mut by_pod = BTreeMap::new();
        for (pod, target) in &plan.placements {
            let room = match target {
                Target::Existing(node)
                    if snapshot.nodes[*node].is_initialized && snapshot.nodes[*node].is_ready =>
                {
                    Room::Ready(snapshot.nodes[*node].claim.clone())
                }
                _ => Room::Coming,
            };
            by_pod.insert(snapshot.pods[*pod].name.clone(), room);
        }
        for (pod, why) in &plan.unplaced {
            let room = if matches!(**why, Why::Shortage(_)) {
                Room::Later(why.to_string())
            } else {
                Room::Nowhere
            };
            by_pod.insert(pod.clone(), room);
        }
        *self = Self {
            planned_at: uptime,
            by_pod,
            pools,
            is_overtaken: is_next_overtaken,
            ..Self::default()
        };
        true
    }

    pub fn is_outdated(&self, now: Now) -> bool {
        now.uptime > self.planned_at + PATIENCE
    }

    /// Whether no pool can take the pod, now or once it is ready.
    pub fn has_none_for(&self, index: &Index, pod: &NamespacedName) -> bool {
        matches!(self.by_pod.get(pod), Some(Room::Nowhere))
            && self.pools.unready.is_none()
            && self.pools == Pools::of(index)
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
        for (key, _) in
            pods.filter(|(_, pod)| index.needs_room_elsewhere(Some(claim), pod, now.wall))
        {
            match self.by_pod.get(key).ok_or(RoomAwaited::Plan)? {
                Room::Ready(_) => {}
                Room::Coming => return Err(RoomAwaited::Node(key.clone())),
                Room::Later(why) => return Err(RoomAwaited::Pool(key.clone(), why.clone())),
                Room::Nowhere => match &self.pools.unready {
                    Some(why) => return Err(RoomAwaited::Pool(key.clone(), why.clone())),
                    None if self.has_none_for(index, key) => {}
                    None => return Err(RoomAwaited::Plan),
                },
            }
            is_stale = self.is_overtaken || now.uptime > self.planned_at + FRESHNESS;
        }
        if is_stale { Err(RoomAwaited::Plan) } else { Ok(()) }
    }
}
