//! Where the provisioner's latest plan puts the pods of nodes that are being retired.

use std::{collections::BTreeMap, time::Duration};

use karpenter_capi_core::{
    api::condition::INITIALIZED,
    model::names::{ClaimName, NamespacedName, Uid},
    state::{
        fact::{Claim, Pool},
        index::Index,
        snapshot::Snapshot,
    },
};
use karpenter_capi_planner::{
    disrupt::{blocker::Blocker, statics::is_in_pool},
    plan::{PlacedOn, Plan, Unschedulable},
};

use crate::view::View;

/// How long a plan may be acted on.
const PLAN_VALIDITY: Duration = Duration::from_secs(5);
/// After this long, a node that still waits for room asks for a new plan.
const REPLAN_INTERVAL: Duration = Duration::from_secs(30);

/// The room that the plan has for one pod.
enum Room {
    /// The room is on a node that is Ready. This names the node's claim if the node is ours.
    Ready(Option<ClaimName>),
    /// The room is on a node that is being launched.
    Launching,
    /// A pool would take the pod, but its offerings are unavailable for now.
    Unavailable(String),
    Nowhere,
}

/// What a retiring node's pods wait for.
pub enum RoomAwaited {
    /// They have not been planned yet, or the plan is stale.
    Plan,
    /// The node for this pod is not ready yet.
    Node(NamespacedName),
    Blocked(Blocker),
}

/// What decides whether some pool can take a pod.
#[derive(Clone, Default, PartialEq)]
struct PoolsState {
    generations: Vec<(Uid, i64)>,
    /// Why a pool that might take a pod cannot be asked yet. A renamed pool looks like this at first.
    unready: Option<String>,
}

impl PoolsState {
    fn of(index: &Index) -> Self {
        let mut state = Self::default();
        for (name, pool) in index.our_pools().filter(|(_, pool)| !pool.metadata.is_deleting()) {
            state.generations.push((pool.metadata.uid.clone(), pool.metadata.generation));
            if state.unready.is_none()
                && let Some(why) = why_unready(index, pool)
            {
                state.unready = Some(format!("NodePool {name} might take it, but {why}"));
            }
        }
        state
    }
}

fn why_unready(index: &Index, pool: &Pool) -> Option<String> {
    let Some(replicas) = pool.spec.replicas else { return index.class_of_pool(pool).err() };
    let members = index.our_claims().filter(|claim| is_in_pool(claim, pool));
    let ready = members.filter(|claim| claim.status.conditions.is_true(INITIALIZED)).count();
    let is_short = i64::try_from(ready).is_ok_and(|ready| ready < replicas);
    is_short.then(|| format!("it has only {ready} of its {replicas} nodes"))
}

/// What a plan was made from.
#[derive(Default)]
struct PlanBasis {
    pools: PoolsState,
    /// Whether an evicted pod's successor has taken room since. No plan knows of a pod that was not
    /// there yet.
    is_outdated: bool,
}

#[derive(Default)]
pub struct Rooms {
    planned_at: Duration,
    by_pod: BTreeMap<NamespacedName, Room>,
    basis: PlanBasis,
    /// This is set while a plan is being made whose rooms are wanted.
    next_basis: Option<PlanBasis>,
}

impl Rooms {
    pub(super) fn expect_plan(&mut self, index: &Index) {
        self.next_basis = Some(PlanBasis { pools: PoolsState::of(index), is_outdated: false });
    }

    pub fn on_successor_placed(&mut self) {
        self.basis.is_outdated = true;
        if let Some(next) = &mut self.next_basis {
            next.is_outdated = true;
        }
    }

    /// Returns whether the plan's rooms were wanted.
    pub(super) fn take_plan(&mut self, snapshot: &Snapshot, plan: &Plan, uptime: Duration) -> bool {
        let Some(basis) = std::mem::take(self).next_basis else { return false };
        self.basis = basis;
        self.planned_at = uptime;
        for (pod, target) in &plan.placements {
            let room = match *target {
                PlacedOn::Existing(at)
                    if snapshot.nodes[at].is_initialized && snapshot.nodes[at].is_ready =>
                {
                    Room::Ready(snapshot.nodes[at].claim.clone())
                }
                _ => Room::Launching,
            };
            self.by_pod.insert(snapshot.pods[*pod].name.clone(), room);
        }
        for (pod, why) in &plan.unplaced {
            let room = match **why {
                Unschedulable::Shortage(_) => Room::Unavailable(why.to_string()),
                _ => Room::Nowhere,
            };
            self.by_pod.insert(pod.clone(), room);
        }
        true
    }

    pub fn needs_new_plan(&self, uptime: Duration) -> bool {
        uptime > self.planned_at + REPLAN_INTERVAL
    }

    /// Whether no pool can take the pod, now or once the pool is ready.
    pub fn has_none_for(&self, view: &View, pod: &NamespacedName) -> bool {
        matches!(self.by_pod.get(pod), Some(Room::Nowhere))
            && view.awaits_renamed_pool().is_none()
            && self.basis.pools.unready.is_none()
            && self.basis.pools == PoolsState::of(&view.index)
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

    /// Succeeds once each pod of the claim's node has room on a Ready node, or no pool can take it.
    pub fn check(&self, view: &View, claim: &Claim) -> Result<(), RoomAwaited> {
        let index = &view.index;
        let Some(node) = index.node_of(claim) else { return Ok(()) };
        let mut has_pods = false;
        for (key, pod) in index.pods_on(&node.metadata.name) {
            if index.needs_room_elsewhere(Some(claim), pod, view.now.wall) {
                self.check_pod(view, key)?;
                has_pods = true;
            }
        }
        let is_stale = self.basis.is_outdated || view.now.uptime > self.planned_at + PLAN_VALIDITY;
        if has_pods && is_stale { Err(RoomAwaited::Plan) } else { Ok(()) }
    }

    fn check_pod(&self, view: &View, pod: &NamespacedName) -> Result<(), RoomAwaited> {
        let blocked = |why: &str| {
            Err(RoomAwaited::Blocked(Blocker::NoRoomYet { pod: pod.clone(), why: why.into() }))
        };
        match self.by_pod.get(pod).ok_or(RoomAwaited::Plan)? {
            Room::Ready(_) => Ok(()),
            Room::Launching => Err(RoomAwaited::Node(pod.clone())),
            Room::Unavailable(why) => blocked(why),
            Room::Nowhere => match &self.basis.pools.unready {
                Some(why) => blocked(why),
                None if self.has_none_for(view, pod) => Ok(()),
                None if view.awaits_renamed_pool().is_some() => {
                    blocked("a NodePool that was just deleted may come back under a new name")
                }
                None => Err(RoomAwaited::Plan),
            },
        }
    }
}
