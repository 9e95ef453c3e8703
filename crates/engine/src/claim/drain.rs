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

use super::Pass;
use crate::{
    Halt, Step,
    gate::{self, Denial, Manner, Request, last_call, outlives},
    protocol::{Action, Call, Severity},
};

/// Load balancers and schedulers get this long to notice the taint, even on an empty node.
const MIN_DRAIN: Duration = Duration::from_secs(5);

/// Few evictions of one node are under way at once, so that successors reach the scheduler in the order of leaving.
const MAX_UNANSWERED: usize = 2;
/// For what changes without a change to the node's pods, such as a Job's retries or a PodDisruptionBudget.
const HELD_POLL_SECONDS: u64 = 5;

type Pods = Vec<(NamespacedName, PodRow)>;

/// Whether a live list shows nothing to evict, apart from known pods that can leave only once the Node is gone.
pub(super) fn is_as_drained(index: &Index, live: &[Fact], now: Timestamp) -> bool {
    let pods = || {
        live.iter().filter_map(|fact| {
            if let Row::Pod(pod) = &fact.row { Some((&fact.key, pod)) } else { None }
        })
    };
    let has_tolerant = pods().any(|(_, pod)| pod.is_drainable(now) && pod.tolerates_closed_node());
    let may_stay = |(key, pod): (&NamespacedName, &PodRow)| {
        let is_known = || index.pods.get(key).is_some_and(|known| known.uid == pod.uid);
        !pod.is_drainable(now)
            || has_tolerant && (pod.belongs_to_node() || pod.tolerates_closed_node() && is_known())
    };
    pods().count() == live.len() && pods().all(may_stay)
}

impl Pass<'_> {
    fn pods_on(&self, node: &str, is_meant: impl Fn(&PodRow) -> bool) -> Pods {
        let pods = self.engine.index.pods_on(node).filter(|(_, pod)| is_meant(pod));
        pods.map(|(key, pod)| (key.clone(), pod.clone())).collect()
    }

    /// Deletes the pods of a node whose VM is gone, so that their successors need not wait for the Node's.
    pub(super) fn clear_out(&mut self, node: &NodeRow) -> Step {
        let (now, deleted) = (self.engine.now.wall, self.claim.metadata.deleted());
        let pods = self.pods_on(&node.metadata.name, |pod| {
            // Deleting a successor that has landed here again would only make another.
            let has_come_back = pod.tolerates_closed_node() && Some(pod.created) >= deleted;
            !pod.belongs_to_node() && pod.deleted.is_none_or(|end| now < end) && !has_come_back
        });
        let unanswered =
            pods.iter().filter(|(key, pod)| !self.dislodge(key, pod, Manner::Erase)).count();
        if unanswered > 0 { Err(Halt::Wait) } else { Ok(()) }
    }

    /// Asks for the first wave of `pods` to be evicted, and for those to be deleted whose time is up.
    fn evict(&mut self, mut pods: Pods, deadline: Option<Timestamp>) {
        let now = self.engine.now.wall;
        pods.sort_by_cached_key(|(_, pod)| pod.shape.leaving_order());
        let wave = pods.iter().map(|(_, pod)| pod.drain_wave()).min();
        let (mut first_protection, mut unanswered) = (None, 0);
        for (key, pod) in &pods {
            let is_forced = deadline.is_some_and(|deadline| {
                self.has_reached(last_call(pod, deadline)) && outlives(pod, deadline, now)
            });
            match (pod.do_not_disrupt, pod.deleted) {
                (_, Some(deleted)) => _ = self.has_reached(after(deleted, Duration::from_secs(61))),
                (DoNotDisrupt::Until(end), _) => _ = self.has_reached(end),
                _ => {}
            }
            self.engine.tell_of_protection(key);
            let protection = gate::holding_drain(&self.engine.index, &self.claim, key, now);
            let is_its_turn =
                Some(pod.drain_wave()) == wave && pod.deleted.is_none() && protection.is_none();
            if is_forced {
                self.dislodge(key, pod, Manner::Delete);
            } else if is_its_turn && unanswered < MAX_UNANSWERED {
                unanswered += usize::from(!self.dislodge(key, pod, Manner::Evict));
            }
            first_protection = first_protection.or(protection);
        }
        if let Some(protection) = first_protection {
            self.say_held(protection);
        }
    }

    fn say_held(&mut self, why: impl std::fmt::Display) {
        self.tell_node(Severity::Warning, "FailedDraining", format!("The drain waits, as {why}"));
        self.engine.poll(&self.subject, HELD_POLL_SECONDS);
    }

    pub(super) fn drain(&mut self, node: &NodeRow, deadline: Option<Timestamp>) -> Step {
        let now = self.engine.now.wall;
        let pods = self.pods_on(&node.metadata.name, |pod| pod.is_drainable(now));
        let (tolerant, mut others): (Pods, Pods) =
            pods.into_iter().partition(|(_, pod)| pod.tolerates_closed_node());
        if !tolerant.is_empty() {
            // They may need the node's agents for as long as they run.
            others.retain(|(_, pod)| !pod.belongs_to_node());
        }
        let is_empty = others.is_empty();
        self.evict(others, deadline);
        let conditions = &self.claim.status.conditions;
        let (was_drained, began) =
            (conditions.is_true(DRAINED), conditions.changed_at(DRAINED).unwrap_or(now));
        let is_over = is_empty && (was_drained || self.has_reached(after(began, MIN_DRAIN)));
        if !is_over || !tolerant.is_empty() {
            self.set(
                DRAINED,
                ConditionUpdate::pending("Draining", "waiting for the node's pods to leave"),
            );
        }
        if !is_over {
            self.memo().was_listed_empty = false;
            return Err(Halt::Wait);
        }
        // The watch may not have shown a pod that came just before the taint.
        let needs_list =
            !tolerant.is_empty() || !was_drained && deadline.is_none_or(|deadline| now < deadline);
        if needs_list && !self.memo().was_listed_empty {
            return Err(Call::new(Kind::Pod, &node.metadata.name, Action::ListOnNode).into());
        }
        if !tolerant.is_empty() {
            return self.remove_node_early(node, &tolerant, deadline);
        }
        self.set(DRAINED, ConditionUpdate::holds(DRAINED));
        Ok(())
    }

    /// Only the absence of its Node keeps a pod that tolerates every taint from landing on the node again.
    fn remove_node_early(
        &mut self,
        node: &NodeRow,
        tolerant: &Pods,
        deadline: Option<Timestamp>,
    ) -> Step {
        self.await_volumes(node, deadline)?;
        for (_, pod) in tolerant {
            if let Some(deadline) = deadline {
                self.has_reached(last_call(pod, deadline));
            }
        }
        let claim = self.claim.clone();
        // Their PodDisruptionBudgets can be judged only for one node at a time.
        let has_pdb =
            tolerant.iter().any(|(_, pod)| self.engine.index.pdbs_of(pod).next().is_some());
        let is_anothers_turn = self.engine.early_removal.as_ref().is_some_and(|other| {
            *other != self.name
                && self.engine.index.claims.get(other).is_some_and(|it| is_counted(it))
        });
        if has_pdb && is_anothers_turn {
            self.engine.poll(&self.subject, HELD_POLL_SECONDS);
            return Err(Halt::Wait);
        }
        match self.engine.authorize(Request::Node(&claim, node)) {
            Ok(_) if has_pdb => self.engine.early_removal = Some(self.name.clone()),
            Err(denial @ (Denial::Protected(_) | Denial::OutOfSight(_))) => {
                self.engine.early_removal.take_if(|own| *own == self.name);
                self.say_held(denial);
            }
            _ => {}
        }
        self.remove_node(node)
    }

    /// Kubernetes deletes the pods of a missing Node within a minute. Those for which we removed it are evicted first.
    pub(super) fn evict_from_removed_node(&mut self) -> Step {
        let Some(name) = gate::node_name(&self.engine.index, &self.claim) else { return Ok(()) };
        self.engine.confirm_absent(&self.subject, Kind::Node, &name)?;
        let now = self.engine.now.wall;
        let pods = self.pods_on(&name, |pod| pod.is_drainable(now) && pod.tolerates_closed_node());
        if pods.is_empty() {
            if self.status.conditions.get(DRAINED).is_some() {
                self.set(DRAINED, ConditionUpdate::holds(DRAINED));
            }
            return Ok(());
        }
        self.keep_deadline()?;
        self.evict(pods, self.engine.deadline_of(&self.claim));
        // Without a Node, a change to these pods does not wake the claim.
        self.engine.poll(&self.subject, 1);
        Err(Halt::Wait)
    }

    pub(super) fn await_volumes(&mut self, node: &NodeRow, deadline: Option<Timestamp>) -> Step {
        let (index, name) = (&self.engine.index, node.metadata.name.as_str());
        // Pods that the drain left keep their volumes.
        let claims = index.pods_on(name).flat_map(|(key, pod)| {
            pod.volume_claims.iter().map(|it| NamespacedName::new(key.namespace(), it))
        });
        let kept: BTreeSet<_> =
            claims.filter_map(|claim| index.storage.claims.get(&claim)?.volume.as_ref()).collect();
        let attached =
            index.storage.attachments.values().filter(|attachment| *attachment.node_name == *name);
        let awaited = brief_list(
            attached
                .filter_map(|it| it.source.persistent_volume_name.as_ref())
                .filter(|it| !kept.contains(it)),
        );
        let not_ready = match self.engine.feeds.current(&Kind::VolumeAttachment.into()) {
            Err(not_ready) => not_ready.message,
            Ok(()) if awaited.is_empty() => {
                self.set(VOLUMES_DETACHED, ConditionUpdate::holds(VOLUMES_DETACHED));
                return Ok(());
            }
            Ok(()) => format!("volumes {awaited} are still attached"),
        };
        if deadline.is_some_and(|deadline| self.has_reached(deadline)) {
            self.set(
                VOLUMES_DETACHED,
                ConditionUpdate::fails("TerminationGracePeriodElapsed", not_ready),
            );
            return Ok(());
        }
        self.tell_node(Severity::Normal, "AwaitingVolumeDetachment", &not_ready);
        self.set(VOLUMES_DETACHED, ConditionUpdate::pending("AwaitingVolumeDetachment", not_ready));
        Err(Halt::Wait)
    }
}
