//! Making one pod leave a draining node.

use std::time::Duration;

use jiff::Timestamp;
use karpenter_capi_core::{
    api::kind::Kind,
    model::{
        keys,
        names::{ClaimName, NamespacedName, NodeName, Uid},
    },
    state::pod::{DoNotDisrupt, PodRow},
};

use super::Pass;
use crate::{
    Engine, Halt, Step,
    gate::{Manner, Request},
    protocol::{ApiError, Event, ReconcileKey, Reply, Severity},
};

/// A pod that its node's drain wants gone now.
#[derive(Clone)]
pub struct Eviction {
    uid: Uid,
    node: NodeName,
    pub claim: ClaimName,
    manner: Manner,
    is_answered: bool,
}

impl Pass<'_> {
    /// Returns whether the server has answered the request, one way or the other.
    pub(super) fn dislodge(&mut self, key: &NamespacedName, pod: &PodRow, manner: Manner) -> bool {
        if let Some(asked) =
            self.engine.evictions.get(key).filter(|it| it.uid == pod.uid && it.manner == manner)
        {
            return asked.is_answered;
        }
        let (uid, node, claim) =
            (pod.uid.clone(), pod.node().cloned().unwrap_or_default(), self.name.clone());
        self.engine
            .evictions
            .insert(key.clone(), Eviction { uid, node, claim, manner, is_answered: false });
        self.engine.agenda.mark(ReconcileKey::Eviction(key.clone()));
        false
    }
}

impl Engine {
    /// Tells a pod, on a node that is to go, what its `do-not-disrupt` annotation comes to, unless that is plain.
    pub(crate) fn tell_of_protection(&mut self, key: &NamespacedName) {
        let Some(pod) = self.index.pods.get(key).filter(|pod| pod.deleted.is_none()) else {
            return;
        };
        let (severity, reason, says) = match pod.do_not_disrupt {
            DoNotDisrupt::None => return,
            DoNotDisrupt::Until(end) if end == Timestamp::MAX => return,
            DoNotDisrupt::Until(end) if self.now.wall < end => {
                (Severity::Normal, "DoNotDisruptUntil", format!("protects the pod until {end}"))
            }
            DoNotDisrupt::Until(end) => (
                Severity::Normal,
                "DoNotDisruptGracePeriodElapsed",
                format!("stopped protecting the pod at {end}"),
            ),
            DoNotDisrupt::Invalid => {
                let says = "must be \"true\" or a duration such as 30m; it protects nothing";
                (Severity::Warning, "InvalidDoNotDisruptAnnotation", says.into())
            }
        };
        self.tell_pod(key, severity, reason, format!("{} {says}", keys::DO_NOT_DISRUPT));
    }

    pub(crate) fn attend_eviction(&mut self, key: &NamespacedName) -> Step {
        let Some(eviction) = self.evictions.get(key).cloned() else { return Ok(()) };
        let pod = self.index.pods.get(key).filter(|pod| pod.uid == eviction.uid);
        let is_erased = eviction.manner == Manner::Erase
            && pod.and_then(|pod| pod.deleted).is_some_and(|end| end <= self.now.wall);
        let claim =
            self.index.claims.get(&eviction.claim).filter(|_| pod.is_some() && !is_erased).cloned();
        let Some(Ok(call)) =
            claim.map(|claim| self.authorize(Request::Pod(&claim, key, eviction.manner)))
        else {
            self.evictions.remove(key);
            if !eviction.is_answered {
                // The drain has other pods waiting for this one's answer.
                self.poll(&ReconcileKey::Claim(eviction.claim), 1);
            }
            return Ok(());
        };
        if eviction.manner == Manner::Evict
            && self.index.nodes.contains_key(&eviction.node)
            && self.is_checking_room()
        {
            self.wake_in(&ReconcileKey::Eviction(key.clone()), Duration::from_millis(200));
            return Err(Halt::Wait);
        }
        Err(call.into())
    }

    pub(crate) fn eviction_heard(
        &mut self,
        key: &NamespacedName,
        outcome: &Result<Reply, ApiError>,
    ) {
        let Some(eviction) = self.evictions.get_mut(key) else { return };
        let is_first_answer = !std::mem::replace(&mut eviction.is_answered, true);
        let Eviction { uid, node, claim, manner, .. } = eviction.clone();
        if is_first_answer {
            self.agenda.mark(ReconcileKey::Claim(claim));
        }
        let event = match outcome {
            Ok(_) => {
                self.note_pods_in_transit();
                let (reason, message) = match manner {
                    Manner::Evict => {
                        ("Evicted", format!("Evicted from node {node}, which is being removed"))
                    }
                    Manner::Erase => {
                        ("Disrupted", format!("Deleted: the VM of node {node} is gone"))
                    }
                    Manner::Delete => (
                        "Disrupted",
                        format!(
                            "Deleted: node {node} is broken, or its terminationGracePeriod is ending"
                        ),
                    ),
                };
                Event::on_pod(key, &uid, Severity::Normal, reason, message)
            }
            Err(ApiError { code: Some(404 | 409), .. }) => return,
            Err(failure) => {
                // One message per node, or pods that take turns at failing would defeat the muting.
                let first = self
                    .evictions
                    .iter()
                    .find(|(_, other)| other.node == node)
                    .map(|(first, _)| first);
                let Some(node) = self.index.nodes.get(&node).filter(|_| first == Some(key)) else {
                    return;
                };
                let message = format!("Cannot evict pod {key}: {}", failure.message);
                Event::on(Kind::Node, &node.metadata, Severity::Warning, "FailedDraining", message)
            }
        };
        self.tell(event);
    }
}
