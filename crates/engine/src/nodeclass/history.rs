//! Recording launches and removals for a NodeClass's `status.history`.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use karpenter_capi_core::{
    api::{
        condition::stored_time,
        history::{self, HistoryAction, HistoryEntry},
    },
    model::{Text, keys, names::NamespacedName},
    state::{fact::Claim, index::Index},
};
use karpenter_capi_planner::disrupt::cause::{Cause, LaunchCause};

use crate::view::View;

/// The nodes of one batch come within this time, and share an entry.
const GATHERING_TIME: Duration = Duration::from_secs(2);
/// Each write holds the whole history, so a busy cluster writes no more often than this.
const MIN_INTERVAL: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct History {
    /// What the status should have. It is `None` once the status has it.
    unstored: Option<Vec<HistoryEntry>>,
    batch: Vec<HistoryEntry>,
    due: Duration,
}

impl History {
    /// Returns the uptime at which the entry should be stored.
    pub fn add(&mut self, entry: HistoryEntry, uptime: Duration) -> Duration {
        if self.batch.is_empty() {
            self.due = self.due.max(uptime + GATHERING_TIME);
        }
        entry.add_to(&mut self.batch);
        self.due
    }

    pub fn due(&self) -> Option<Duration> {
        (!self.batch.is_empty()).then_some(self.due)
    }

    pub fn entries_to_store(
        &mut self,
        stored: &[HistoryEntry],
        uptime: Duration,
    ) -> Vec<HistoryEntry> {
        self.unstored.take_if(|entries| entries == stored);
        if self.due().is_some_and(|due| due <= uptime) {
            let entries = self.unstored.get_or_insert_with(|| stored.to_vec());
            history::append(entries, std::mem::take(&mut self.batch));
            self.due = uptime + MIN_INTERVAL;
        }
        self.unstored.clone().unwrap_or_else(|| stored.to_vec())
    }
}

pub struct Causes {
    pub launch: LaunchCause,
    /// This is `None` if somebody else has deleted the claim.
    pub deletion: Option<Cause>,
}

/// A claim counts once the server has it and its offering is chosen.
fn is_ordered(claim: &Claim) -> bool {
    !claim.metadata.uid.is_empty() && claim.metadata.annotations.contains(keys::PRICE)
}

fn pods_on<'a>(
    index: &'a Index,
    claim: &Claim,
) -> impl Iterator<Item = &'a NamespacedName> + use<'a> {
    let node = claim.status.node_name.as_deref().unwrap_or_default();
    index.pods_on(node).filter(|(_, pod)| !pod.belongs_to_node()).map(|(name, _)| name)
}

/// Those with most of the pods come first.
fn workloads<'a>(index: &Index, pods: impl Iterator<Item = &'a NamespacedName>) -> Vec<Text> {
    let mut counts = BTreeMap::<_, usize>::new();
    for name in pods {
        if let Some(pod) = index.pods.get(name) {
            *counts.entry(index.workload_name(name, pod)).or_default() += 1;
        }
    }
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_by_key(|(_, count)| Reverse(*count));
    counts.into_iter().map(|(workload, _)| workload.to_string().into()).collect()
}

/// The entry for a change to a claim that the index does not have yet, if it needs one. `waiting` are
/// the pods that were planned for the claim.
pub fn entry_for<'a>(
    view: &'a View,
    new: &Claim,
    causes: Causes,
    waiting: impl Iterator<Item = &'a NamespacedName>,
) -> Option<HistoryEntry> {
    let index = &view.index;
    let metadata = &new.metadata;
    let old = index.claims.get(metadata.name.as_str());
    if !new.spec.node_class_ref.is_ours() || !is_ordered(new) {
        return None;
    }
    // A claim that names a Machine from the start has been rebuilt or restored for a running node.
    let is_launch =
        !old.is_some_and(|old| is_ordered(old)) && !metadata.annotations.contains(keys::MACHINE);
    let (action, cause, workloads) = if is_launch {
        let replaced = metadata.annotations.value(keys::REPLACES).unwrap_or_default().split(',');
        let replaced = replaced.filter_map(|name| index.claims.get(name.trim()));
        let pods = waiting.chain(replaced.flat_map(|claim| pods_on(index, claim)));
        (HistoryAction::Launched, causes.launch.as_str(), workloads(index, pods))
    } else if metadata.is_deleting() && old.is_some_and(|old| !old.metadata.is_deleting()) {
        let cause = causes.deletion.map_or("deleted", Cause::as_str);
        (HistoryAction::Removed, cause, workloads(index, pods_on(index, new)))
    } else {
        return None;
    };
    Some(HistoryEntry {
        time: stored_time(view.now.wall),
        action,
        cause: cause.into(),
        node_pool: metadata.labels.get(keys::NODE_POOL).cloned().unwrap_or_default(),
        nodes: 1,
        price_per_hour: index.price(new).unwrap_or_default(),
        currency: index.currency_to_record(),
        node_claims: vec![metadata.name.clone()],
        instance_types: metadata.labels.get(keys::INSTANCE_TYPE).into_iter().cloned().collect(),
        workloads,
    })
}
