//! Making one pod leave a draining node. Each pod is reconciled apart from its claim, so that it
//! backs off by itself.

use std::time::Duration;

use karpenter_capi_core::{
    api::kind::Kind,
    model::names::{ClaimName, NamespacedName, NodeName, Uid},
    state::pod::PodRow,
};

use crate::{
    claim_context::ClaimContext,
    disruption::Disruption,
    events::{EventReason, Note, normal, warning},
    flow::{Flow, Yield, request},
    outbox::{Message, Outbox},
    protocol::{ApiError, Call, Outcome, ReconcileKey},
    termination::{
        Termination,
        gate::{self, Denial, PodRemoval, Request},
    },
    view::View,
};

/// How often an eviction looks whether a move's check has finished.
const CHECK_POLL: Duration = Duration::from_millis(200);
/// How often an eviction looks whether its Job can spare a retry.
const JOB_POLL_SECONDS: u64 = 5;

/// A pod that its node's drain wants gone now.
#[derive(Clone)]
pub struct Eviction {
    uid: Uid,
    node: NodeName,
    claim: ClaimName,
    removal: PodRemoval,
    is_answered: bool,
}

impl Termination {
    /// Returns whether the API server has answered the request, one way or the other.
    pub(super) fn remove_pod(
        &mut self,
        cx: &mut ClaimContext,
        key: &NamespacedName,
        pod: &PodRow,
        removal: PodRemoval,
    ) -> bool {
        if let Some(asked) = self.evictions.get(key)
            && asked.uid == pod.uid
            && asked.removal == removal
        {
            return asked.is_answered;
        }
        let eviction = Eviction {
            uid: pod.uid.clone(),
            node: pod.node().cloned().unwrap_or_default(),
            claim: cx.name.clone(),
            removal,
            is_answered: false,
        };
        self.evictions.insert(key.clone(), eviction);
        if removal == PodRemoval::Evict {
            self.begin_head_start(cx, key, pod);
        }
        cx.out.queue.enqueue(ReconcileKey::Eviction(key.clone()));
        false
    }

    pub(super) fn awaits_answer(&self, key: &NamespacedName) -> bool {
        self.evictions.get(key).is_some_and(|eviction| !eviction.is_answered)
    }

    pub fn reconcile_eviction(
        &mut self,
        view: &View,
        out: &mut Outbox,
        disruption: &Disruption,
        key: &NamespacedName,
    ) -> Flow {
        let Some(eviction) = self.evictions.get(key) else { return Ok(()) };
        let call = match self.call_for(view, key, eviction) {
            Ok(call) => call,
            Err(Denial::JobRetriesUsed) => {
                out.poll(view, &ReconcileKey::Eviction(key.clone()), JOB_POLL_SECONDS);
                return Err(Yield::Wait);
            }
            Err(_) => {
                // The drain has other pods waiting for this one's answer.
                if !eviction.is_answered {
                    out.poll(view, &ReconcileKey::Claim(eviction.claim.clone()), 1);
                }
                self.evictions.remove(key);
                return Ok(());
            }
        };
        let can_wait =
            eviction.removal == PodRemoval::Evict && view.index.nodes.contains_key(&eviction.node);
        if can_wait && disruption.is_checking_room(view) {
            out.requeue_after(view, &ReconcileKey::Eviction(key.clone()), CHECK_POLL);
            return Err(Yield::Wait);
        }
        if let Some(pod) = view.index.pods.get(key) {
            self.job_retries.note_eviction(view, pod, &eviction.node);
        }
        request(call)
    }

    /// Fails if the pod has left, or if the gate no longer allows its removal.
    fn call_for(
        &self,
        view: &View,
        key: &NamespacedName,
        eviction: &Eviction,
    ) -> Result<Call, Denial> {
        let pod = view.index.pods.get(key).filter(|pod| pod.uid == eviction.uid);
        let pod = pod.ok_or(Denial::CauseLapsed)?;
        if eviction.removal == PodRemoval::ForceDelete
            && pod.deleted.is_some_and(|end| end <= view.now.wall)
        {
            return Err(Denial::CauseLapsed);
        }
        let claim = view.index.claims.get(&eviction.claim).ok_or(Denial::CauseLapsed)?;
        let mut facts = self.facts(view, claim);
        facts.findings.job_retries_left = self.job_retries.left_for(view, &eviction.node);
        gate::authorize(&facts, Request::Pod(claim, key, eviction.removal))
    }

    pub fn on_eviction_reply(
        &mut self,
        view: &View,
        out: &mut Outbox,
        key: &NamespacedName,
        outcome: &Outcome,
    ) {
        let Some(eviction) = self.evictions.get_mut(key) else { return };
        let was_answered = std::mem::replace(&mut eviction.is_answered, true);
        let Eviction { uid, node, claim, removal, .. } = eviction.clone();
        if !was_answered {
            out.queue.enqueue(ReconcileKey::Claim(claim.clone()));
            self.note_eviction_answered(view, &claim, key);
        }
        match outcome {
            Ok(_) => {
                out.post(Message::PodEvicted);
                out.metrics.count_drained_pod(self.departures.cause(&claim));
                out.emit(view, removal_note(removal, &node).on_pod(key, &uid));
            }
            Err(ApiError { code: Some(404 | 409), .. }) => {}
            Err(error) => {
                // Only a node's first pod is reported. Pods that take turns at failing would make
                // every message a new one.
                let first = self.evictions.iter().find(|(_, other)| other.node == node);
                if first.is_some_and(|(first, _)| first == key)
                    && let Some(node) = view.index.nodes.get(&node)
                {
                    let message = format!("Cannot evict pod {key}: {}", error.message);
                    out.emit(
                        view,
                        warning(EventReason::FailedDraining, message)
                            .on(Kind::Node, &node.metadata),
                    );
                }
            }
        }
    }
}

fn removal_note(removal: PodRemoval, node: &NodeName) -> Note {
    match removal {
        PodRemoval::Evict => normal(
            EventReason::Evicted,
            format!("Evicted from node {node}, which is being removed"),
        ),
        PodRemoval::ForceDelete => {
            normal(EventReason::Disrupted, format!("Deleted: the VM of node {node} is gone"))
        }
        PodRemoval::Delete => normal(
            EventReason::Disrupted,
            format!("Deleted: node {node} is broken, or its terminationGracePeriod is ending"),
        ),
    }
}
