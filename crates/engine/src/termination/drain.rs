//! Moving a node's pods off it, and waiting for their volumes to follow.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{
        condition::{ConditionUpdate, DRAINED, VOLUMES_DETACHED},
        kind::Kind,
    },
    model::{brief_list, duration::after, names::NamespacedName},
    state::{
        fact::{Fact, NodeRow, Row},
        index::Index,
        pod::{DoNotDisrupt, PodRow},
    },
};
use karpenter_capi_planner::disrupt::budgets::is_counted;

use super::gate::{self, last_call, outlives};
use crate::{
    claim_context::ClaimContext,
    events::{EventReason, do_not_disrupt_note, normal, warning},
    flow::{Flow, Yield, request},
    protocol::{Action, Call},
    termination::{
        Termination,
        departures::DrainPhase,
        gate::{Denial, PodRemoval, Request},
    },
};

/// Load balancers and schedulers get this long to notice the taint, even on an empty node.
const MIN_DRAIN_TIME: Duration = Duration::from_secs(5);
/// Few evictions of one node are under way at once, so that the successors reach kube-scheduler in
/// the order in which their pods left.
const MAX_UNANSWERED: usize = 2;
/// A Job's retries or a PodDisruptionBudget can change without a change to the node's pods.
const BLOCKED_POLL_SECONDS: u64 = 5;
/// A drain stops waiting for a pod that is a minute past its grace period.
const STUCK_POD_TIMEOUT: Duration = Duration::from_secs(61);

type Pods<'a> = Vec<(&'a NamespacedName, &'a PodRow)>;

/// Whether a live list shows nothing to evict, apart from known pods that can leave only once the Node
/// is gone.
pub fn has_nothing_to_evict(index: &Index, live: &[Fact], now: Timestamp) -> bool {
    let mut drainable = Vec::new();
    for fact in live {
        let Row::Pod(pod) = &fact.row else { return false };
        if pod.is_drainable(now) {
            drainable.push((&fact.key, pod));
        }
    }
    let has_tolerant = drainable.iter().any(|(_, pod)| pod.tolerates_closed_node());
    drainable.iter().all(|(key, pod)| {
        let is_known = index.pods.get(key).is_some_and(|known| known.uid == pod.uid);
        has_tolerant && (pod.belongs_to_node() || (pod.tolerates_closed_node() && is_known))
    })
}

pub fn set_draining(cx: &mut ClaimContext) {
    cx.set(DRAINED, ConditionUpdate::pending("Draining", "waiting for the node's pods to leave"));
}

fn report_blocked_drain(cx: &mut ClaimContext, why: impl std::fmt::Display) {
    cx.emit_on_node(warning(EventReason::FailedDraining, format!("The drain waits, as {why}")));
    cx.poll(BLOCKED_POLL_SECONDS);
}

impl Termination {
    /// Deletes the pods of a node whose VM is gone, so that their successors need not wait for the
    /// Node's deletion.
    pub(super) fn force_delete_pods(&mut self, cx: &mut ClaimContext, node: &NodeRow) -> Flow {
        let mut are_all_answered = true;
        for (key, pod) in cx.view.index.pods_on(&node.metadata.name) {
            // Deleting a successor that has landed here again would only bring another.
            let has_come_back =
                pod.tolerates_closed_node() && Some(pod.created) >= cx.claim.metadata.deleted();
            let has_ended = pod.deleted.is_some_and(|end| end <= cx.now());
            if !pod.belongs_to_node() && !has_ended && !has_come_back {
                are_all_answered &= self.remove_pod(cx, key, pod, PodRemoval::ForceDelete);
            }
        }
        if are_all_answered { Ok(()) } else { Err(Yield::Wait) }
    }

    /// Evicts the first wave of `pods`, and deletes those whose time is up.
    fn evict(&mut self, cx: &mut ClaimContext, mut pods: Pods, deadline: Option<Timestamp>) {
        let now = cx.now();
        pods.sort_by_cached_key(|(_, pod)| pod.shape.eviction_order());
        let first_group = pods.iter().map(|(_, pod)| pod.drain_group()).min();
        let mut first_protection = None;
        let mut unanswered = 0;
        for (key, pod) in pods {
            if let Some(deleted) = pod.deleted {
                cx.requeue_at(after(deleted, STUCK_POD_TIMEOUT));
            } else if let DoNotDisrupt::Until(end) = pod.do_not_disrupt {
                cx.requeue_at(end);
            }
            if let Some(note) = do_not_disrupt_note(pod, now) {
                cx.out.emit_on_pod(cx.view, key, note);
            }
            let protection = gate::holding_drain(&cx.view.index, cx.claim, key, now);
            let is_next = Some(pod.drain_group()) == first_group
                && pod.deleted.is_none()
                && protection.is_none();
            if let Some(deadline) = deadline
                && cx.has_reached(last_call(pod, deadline))
                && outlives(pod, deadline, now)
            {
                self.remove_pod(cx, key, pod, PodRemoval::Delete);
            } else if is_next
                && unanswered < MAX_UNANSWERED
                && !self.must_yield(cx, pod)
                && !self.remove_pod(cx, key, pod, PodRemoval::Evict)
            {
                unanswered += 1;
            }
            first_protection = first_protection.or(protection);
        }
        if let Some(protection) = first_protection {
            report_blocked_drain(cx, protection);
        }
    }

    pub(super) fn drain(
        &mut self,
        cx: &mut ClaimContext,
        node: &NodeRow,
        deadline: Option<Timestamp>,
    ) -> Flow {
        let now = cx.now();
        let pods =
            cx.view.index.pods_on(&node.metadata.name).filter(|(_, pod)| pod.is_drainable(now));
        let (tolerant, mut others): (Pods, Pods) =
            pods.partition(|(_, pod)| pod.tolerates_closed_node());
        if !tolerant.is_empty() {
            // Those pods stay until the end, and may need the node's DaemonSets as long as they run.
            others.retain(|(_, pod)| !pod.belongs_to_node());
        }
        let is_empty = others.is_empty();
        self.evict(cx, others, deadline);

        let was_drained = cx.is_stored(DRAINED);
        let began = cx.claim.status.conditions.changed_at(DRAINED).unwrap_or(now);
        if !is_empty || (!was_drained && !cx.has_reached(after(began, MIN_DRAIN_TIME))) {
            set_draining(cx);
            self.state(cx.name).drain = DrainPhase::Evicting;
            return Err(Yield::Wait);
        }
        if !tolerant.is_empty() {
            set_draining(cx);
            self.confirm_empty(cx, node)?;
            return self.remove_node_early(cx, node, &tolerant, deadline);
        }
        if !was_drained && deadline.is_none_or(|deadline| now < deadline) {
            self.confirm_empty(cx, node)?;
        }
        cx.set_true(DRAINED);
        Ok(())
    }

    /// The watch may not have shown a pod that came just before the taint.
    fn confirm_empty(&self, cx: &ClaimContext, node: &NodeRow) -> Flow {
        if self.departures.drain_phase(cx.name) == DrainPhase::ListedEmpty {
            return Ok(());
        }
        request(Call::new(Kind::Pod, &node.metadata.name, Action::ListOnNode))
    }

    /// Only the absence of its Node keeps a pod that tolerates every taint from landing on it again.
    fn remove_node_early(
        &mut self,
        cx: &mut ClaimContext,
        node: &NodeRow,
        tolerant: &Pods,
        deadline: Option<Timestamp>,
    ) -> Flow {
        let index = &cx.view.index;
        wait_for_volumes(cx, node, deadline)?;
        if let Some(deadline) = deadline {
            for (_, pod) in tolerant {
                cx.requeue_at(last_call(pod, deadline));
            }
        }
        // The PodDisruptionBudgets of such pods can be checked only for one node at a time.
        let has_pdb = tolerant.iter().any(|(_, pod)| index.pdbs_of(pod).next().is_some());
        let is_another_going = self.early_removal.as_ref().is_some_and(|other| {
            other != cx.name && index.claims.get(other).is_some_and(|claim| is_counted(claim))
        });
        if has_pdb && is_another_going {
            cx.poll(BLOCKED_POLL_SECONDS);
            return Err(Yield::Wait);
        }
        match self.authorize(cx.view, cx.claim, Request::Node(cx.claim, node)) {
            Ok(_) if has_pdb => self.early_removal = Some(cx.name.clone()),
            Err(denial @ (Denial::Protected(_) | Denial::CannotObserve(_))) => {
                self.early_removal.take_if(|claim| claim == cx.name);
                report_blocked_drain(cx, denial);
            }
            _ => {}
        }
        self.remove_node(cx, node)
    }

    /// Kubernetes deletes the pods of a missing Node within a minute. The pods for whose sake we
    /// removed the Node are evicted before that.
    pub(super) fn evict_from_removed_node(&mut self, cx: &mut ClaimContext) -> Flow {
        let index = &cx.view.index;
        let now = cx.now();
        let Some(node) = gate::node_name(index, cx.claim) else { return Ok(()) };
        cx.view.confirm_absent(cx.key, Kind::Node, &node)?;
        let pods: Pods = index
            .pods_on(&node)
            .filter(|(_, pod)| pod.is_drainable(now) && pod.tolerates_closed_node())
            .collect();
        if pods.is_empty() {
            if cx.status.conditions.get(DRAINED).is_some() {
                cx.set_true(DRAINED);
            }
            return Ok(());
        }
        self.store_deadline(cx)?;
        self.evict(cx, pods, self.deadline_of(cx.claim));
        // Without a Node, a change to these pods does not enqueue the claim.
        cx.poll(1);
        Err(Yield::Wait)
    }
}

/// Lists the volumes that are attached to the node, apart from those of the pods that stay on it.
fn volumes_to_detach(index: &Index, node: &str) -> String {
    let mut in_use = BTreeSet::new();
    for (key, pod) in index.pods_on(node) {
        for name in pod.volume_claims.iter() {
            let claim = index.storage.claims.get(&NamespacedName::new(key.namespace(), name));
            in_use.extend(claim.and_then(|claim| claim.volume.as_ref()));
        }
    }
    let attached =
        index.storage.attachments.values().filter(|attachment| *attachment.node_name == *node);
    let volumes =
        attached.filter_map(|attachment| attachment.source.persistent_volume_name.as_ref());
    brief_list(volumes.filter(|volume| !in_use.contains(volume)))
}

pub fn wait_for_volumes(
    cx: &mut ClaimContext,
    node: &NodeRow,
    deadline: Option<Timestamp>,
) -> Flow {
    let volumes = volumes_to_detach(&cx.view.index, &node.metadata.name);
    let awaited = match cx.view.sees(Kind::VolumeAttachment) {
        Err(not_ready) => not_ready.message,
        Ok(()) if volumes.is_empty() => {
            cx.set_true(VOLUMES_DETACHED);
            return Ok(());
        }
        Ok(()) => format!("volumes {volumes} are still attached"),
    };
    if deadline.is_some_and(|deadline| cx.has_reached(deadline)) {
        cx.set(VOLUMES_DETACHED, ConditionUpdate::fails("TerminationGracePeriodElapsed", awaited));
        return Ok(());
    }
    cx.emit_on_node(normal(EventReason::AwaitingVolumeDetachment, &awaited));
    cx.set(VOLUMES_DETACHED, ConditionUpdate::pending("AwaitingVolumeDetachment", awaited));
    Err(Yield::Wait)
}
