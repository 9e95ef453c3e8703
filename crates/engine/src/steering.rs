//! Making plans come true. New nodes are held closed until their pods are nominated, and then opened together.
//!
//! kube-scheduler tries a nominated pod's node first, and keeps that room from other pods. It binds as it always does.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use karpenter_capi_core::{
    api::{condition::INITIALIZED, kind::Kind},
    model::{
        keys,
        names::{ClaimName, NamespacedName, NodeName, Uid},
    },
    state::{
        pod::{PodRow, Stage},
        snapshot::{Purpose, Snapshot},
    },
};
use karpenter_capi_planner::plan::{Plan, Target};
use serde_json::json;

use super::{
    Engine, Step,
    job::PlannerTask,
    protocol::{Action, ApiError, Call, ReconcileKey, Reply},
};

/// These three count from when the first held node became usable. Nominating starts early, as it takes a while.
const NOMINATE_AFTER: Duration = Duration::from_secs(12);
const GATHER_FOR: Duration = Duration::from_secs(24);
/// Leaves time for the write that opens the node, within the 30 s that are promised.
const MAX_HOLD: Duration = Duration::from_secs(28);
/// A nomination that has led nowhere by then is taken back.
const NOMINATION_LIFETIME: Duration = Duration::from_secs(60);
/// Also lets the scheduler see the last nomination before it sees the nodes open.
const TICK: Duration = Duration::from_millis(250);
/// So that other calls do not queue behind thousands of nominations.
const MAX_IN_FLIGHT: usize = 24;

/// A scheduler that keeps retrying a pod keeps dropping its nomination.
const MAX_PASSES: u32 = 3;

struct Nomination {
    uid: Uid,
    /// `None` takes it back.
    node: Option<NodeName>,
    expires_at: Duration,
}

#[derive(Default)]
pub struct Steering {
    /// Since when each has been usable but for our taint.
    held: BTreeMap<ClaimName, Duration>,
    released: BTreeSet<ClaimName>,
    is_planning: bool,
    /// Whether a node has come, or the scheduler has dropped a nomination, since the last plan.
    is_stale: bool,
    nominations: BTreeMap<NamespacedName, Nomination>,
    queue: VecDeque<NamespacedName>,
    in_flight: BTreeSet<NamespacedName>,
    /// Plans made since the last node came.
    passes: u32,
    was_busy: bool,
    next_tick: Duration,
}

impl Steering {
    pub fn next_alarm(&self) -> Option<Duration> {
        (!self.held.is_empty() || !self.nominations.is_empty()).then_some(self.next_tick)
    }

    /// Returns whether the node, which has been usable since `since`, may open.
    pub fn hold(&mut self, claim: &ClaimName, since: Duration) -> bool {
        if !self.released.contains(claim) && !self.held.contains_key(claim) {
            self.held.insert(claim.clone(), since);
            (self.is_stale, self.passes) = (true, 0);
        }
        self.released.contains(claim)
    }

    pub fn forget(&mut self, claim: &ClaimName) {
        self.held.remove(claim);
        self.released.remove(claim);
    }

    pub fn note_pod(&mut self, key: &NamespacedName, old: Option<&PodRow>, new: Option<&PodRow>) {
        let is_nominated =
            |pod: Option<&PodRow>| pod.is_some_and(|pod| matches!(pod.stage, Stage::Nominated(_)));
        let is_waiting = new.is_some_and(PodRow::wants_capacity);
        if (!is_waiting || is_nominated(old) && !is_nominated(new))
            && self.nominations.remove(key).is_some()
        {
            self.is_stale |= is_waiting;
        }
    }
}

/// kube-scheduler counts the pods that are nominated to a node as if they were in its zone already. Several of one
/// spread would so block each other, and lose their nominations. They fill the room that the others leave instead.
fn is_steerable(pod: &PodRow) -> bool {
    pod.follows_nomination && !pod.shape.must_spread_widely()
}

impl Engine {
    /// Whether it matters how the pending pods are placed. Pods that are all alike fill nodes the same in any order.
    pub(super) fn wants_steering(&self) -> bool {
        let mut pending = self.index.pending.iter().filter_map(|key| self.index.pods.get(key));
        let first = pending.next().filter(|_| self.settings.steers_pods);
        first.is_some_and(|first| {
            first.shape.must_spread_widely()
                || pending.any(|pod| !Arc::ptr_eq(&pod.shape, &first.shape))
        })
    }

    fn expects_more_nodes(&self) -> bool {
        self.index.claims.iter().any(|(name, claim)| {
            let is_starting =
                !claim.status.conditions.is_true(INITIALIZED) && !claim.metadata.is_deleting();
            let is_open = || {
                self.index.nodes_of(claim).iter().any(|it| {
                    it.metadata.labels.contains(keys::REGISTERED) && !it.has_taint(keys::HOLD_TAINT)
                })
            };
            is_starting
                && claim.metadata.annotations.contains(keys::PLANNED_PODS)
                && !claim.metadata.annotations.contains(keys::REPLACES)
                && !self.steering.held.contains_key(name)
                && !self.steering.released.contains(name)
                && self.claims.get(name).is_none_or(|memo| memo.trouble.is_none())
                && !is_open()
        })
    }

    pub(super) fn steer(&mut self) {
        let uptime = self.now.uptime;
        if self.steering.next_alarm().is_some_and(|due| due <= uptime) {
            self.steering.next_tick = uptime + TICK;
            self.withdraw_stale_nominations();
            if let Some(since) = self.steering.held.values().min() {
                self.tend_held_nodes(uptime.saturating_sub(*since));
            }
        }
        let Steering { queue, in_flight, .. } = &mut self.steering;
        while in_flight.len() < MAX_IN_FLIGHT
            && let Some(key) = queue.pop_front()
        {
            in_flight.insert(key.clone());
            self.agenda.mark(ReconcileKey::Nomination(key));
        }
    }

    fn tend_held_nodes(&mut self, waited: Duration) {
        let is_complete = waited >= GATHER_FOR || !self.expects_more_nodes();
        let is_pointless = !self.wants_steering();
        let Steering { is_planning, queue, in_flight, is_stale, was_busy, passes, .. } =
            &mut self.steering;
        *is_stale &= *passes < MAX_PASSES;
        let is_busy = *is_planning || !queue.is_empty() || !in_flight.is_empty();
        let is_quiet = !std::mem::replace(was_busy, is_busy) && !is_busy;
        if is_pointless || waited >= MAX_HOLD || is_complete && is_quiet && !*is_stale {
            return self.open_held_nodes();
        }
        if *is_stale && !is_busy && (is_complete || waited >= NOMINATE_AFTER) {
            (*is_stale, *is_planning, *passes) = (false, true, *passes + 1);
            let snapshot = self.snapshot(Purpose::Steering);
            self.start(PlannerTask::Steer(snapshot));
        }
    }

    fn open_held_nodes(&mut self) {
        let Steering { held, released, nominations, .. } = &mut self.steering;
        tracing::debug!(nodes = held.len(), nominations = nominations.len(), "opening new nodes");
        for claim in std::mem::take(held).into_keys() {
            self.agenda.mark(ReconcileKey::Claim(claim.clone()));
            released.insert(claim);
        }
        if self.settings.steers_pods && !self.index.pending.is_empty() {
            self.batch.await_scheduler(self.now.uptime);
        }
    }

    pub(super) fn nominate(&mut self, snapshot: &Snapshot, plan: &Plan) {
        self.steering.is_planning = false;
        // Pods that are alike may swap places, so that a nomination that stands need not be written again.
        let mut alike = indexmap::IndexMap::<_, (Vec<_>, Vec<_>)>::new();
        for (at, target) in &plan.placements {
            let pod = &snapshot.pods[*at];
            let Some(row) = self
                .index
                .pods
                .get(&pod.name)
                .filter(|row| row.wants_capacity() && is_steerable(row))
            else {
                continue;
            };
            let (pods, nodes) = alike
                .entry((
                    Arc::as_ptr(&pod.shape),
                    Arc::as_ptr(&pod.identity),
                    pod.volumes.as_ref().map(|_| at),
                ))
                .or_default();
            pods.push((&pod.name, row));
            if let Target::Existing(node) = target {
                let view = &snapshot.nodes[*node];
                nodes.extend(view.node.as_ref().filter(|_| {
                    view.claim.as_ref().is_some_and(|it| self.steering.held.contains_key(it))
                }));
            }
        }
        let Steering { nominations, queue, .. } = &mut self.steering;
        for (mut pods, mut nodes) in alike.into_values() {
            pods.retain(|(key, _)| {
                let standing = nominations
                    .get(*key)
                    .and_then(|it| nodes.iter().position(|node| it.node.as_ref() == Some(*node)));
                standing.map(|at| nodes.swap_remove(at)).is_none()
            });
            pods.sort_by_key(|(key, _)| !nominations.contains_key(*key));
            for (key, row) in pods {
                let node = nodes.pop().cloned();
                if node.is_some() || nominations.get(key).is_some_and(|it| it.node.is_some()) {
                    let expires_at = self.now.uptime + NOMINATION_LIFETIME;
                    nominations
                        .insert(key.clone(), Nomination { uid: row.uid.clone(), node, expires_at });
                    queue.push_back(key.clone());
                }
            }
        }
    }

    fn withdraw_stale_nominations(&mut self) {
        let (uptime, Steering { nominations, queue, .. }) = (self.now.uptime, &mut self.steering);
        nominations.retain(|key, nomination| {
            if uptime < nomination.expires_at {
                return true;
            }
            nomination.expires_at = uptime + NOMINATION_LIFETIME;
            nomination.node.take().map(|_| queue.push_back(key.clone())).is_some()
        });
    }

    pub(super) fn attend_nomination(&mut self, key: &NamespacedName) -> Step {
        let nomination =
            self.steering.nominations.get(key).filter(|_| self.steering.in_flight.contains(key));
        let call = nomination.zip(self.index.pods.get(key)).and_then(|(Nomination { uid, node, .. }, pod)| {
            let current = if let Stage::Nominated(current) = &pod.stage { Some(current) } else { None };
            let is_due = pod.uid == *uid
                && pod.wants_capacity()
                && current != node.as_ref()
                && !self.index.awaits_preemption(pod);
            // With the version, a nomination that preemption makes meanwhile is never overwritten.
            let version = self.feeds.0.get(&Kind::Pod.into())?.version_of(key).filter(|_| is_due)?;
            let patch = json!({"metadata": {"resourceVersion": version}, "status": {"nominatedNodeName": node}});
            Some(Call { source: Kind::Pod.into(), key: key.clone(), action: Action::PatchStatus(patch) })
        });
        if call.is_none() {
            self.steering.in_flight.remove(key);
        }
        super::make(call)
    }

    pub(super) fn nomination_heard(
        &mut self,
        key: &NamespacedName,
        outcome: &Result<Reply, ApiError>,
    ) {
        self.steering.in_flight.remove(key);
        match outcome.as_ref().err().map(|failure| failure.code) {
            None | Some(Some(404)) => {}
            Some(Some(409)) => {
                self.steering.nominations.remove(key);
                self.steering.is_stale = true;
            }
            // The rest would fail too, as without the permission. The nodes open unsteered.
            Some(_) => self.steering.queue.clear(),
        }
    }
}
