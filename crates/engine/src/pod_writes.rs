//! A queue of writes to pods, of which only a few are under way at once. Other calls must not wait
//! behind thousands of them.

use std::collections::{BTreeSet, VecDeque};

use karpenter_capi_core::model::names::NamespacedName;

use crate::{
    outbox::Outbox,
    protocol::{ApiError, Outcome, ReconcileKey},
};

#[derive(Default)]
pub struct PodWrites {
    waiting: VecDeque<NamespacedName>,
    in_flight: BTreeSet<NamespacedName>,
}

impl PodWrites {
    pub fn push(&mut self, pod: NamespacedName) {
        self.waiting.push_back(pod);
    }

    /// Has the next pods reconciled under their `key`, until `limit` writes are under way.
    pub fn start(
        &mut self,
        out: &mut Outbox,
        limit: usize,
        key: fn(NamespacedName) -> ReconcileKey,
    ) {
        while self.in_flight.len() < limit
            && let Some(pod) = self.waiting.pop_front()
        {
            self.in_flight.insert(pod.clone());
            out.queue.enqueue(key(pod));
        }
    }

    pub fn is_turn_of(&self, pod: &NamespacedName) -> bool {
        self.in_flight.contains(pod)
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.in_flight.is_empty()
    }

    /// Ends the turn of a pod that needed no write.
    pub fn skip(&mut self, pod: &NamespacedName) {
        self.in_flight.remove(pod);
    }

    pub fn on_reply(&mut self, pod: &NamespacedName, outcome: &Outcome) {
        self.in_flight.remove(pod);
        // The rest would fail too, as they do without the permission.
        if !matches!(outcome, Ok(_) | Err(ApiError { code: Some(404 | 409), .. })) {
            self.waiting.clear();
        }
    }
}
