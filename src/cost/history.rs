//! The launches and removals that the NodeClasses have recorded.

use jiff::Timestamp;
use karpenter_capi_core::{
    api::history::{HistoryAction, HistoryEntry},
    model::{
        Text,
        price::{DOLLAR, Price},
    },
    state::index::Index,
};
use serde::Serialize;

use crate::money::Amount;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct History {
    pub currency: Text,
    /// The sum over the entries in that currency.
    pub change_per_hour: Amount,
    /// The oldest comes first.
    pub entries: Vec<Entry>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub time: Timestamp,
    pub action: HistoryAction,
    pub cause: Text,
    pub node_pool: Text,
    pub nodes: u32,
    /// This is negative for a removal.
    pub change_per_hour: Amount,
    pub currency: Text,
    pub node_claims: Vec<Text>,
    pub instance_types: Vec<Text>,
    pub workloads: Vec<Text>,
}

impl From<HistoryEntry> for Entry {
    fn from(stored: HistoryEntry) -> Self {
        let sign = if stored.action == HistoryAction::Launched { 1 } else { -1 };
        Self {
            time: stored.time.0,
            action: stored.action,
            cause: stored.cause,
            node_pool: stored.node_pool,
            nodes: stored.nodes,
            change_per_hour: Amount(Price(sign * stored.price_per_hour.0)),
            currency: stored.currency.unwrap_or(DOLLAR.into()),
            node_claims: stored.node_claims,
            instance_types: stored.instance_types,
            workloads: stored.workloads,
        }
    }
}

impl History {
    pub fn of(index: &Index, is_wanted: impl Fn(&HistoryEntry) -> bool) -> Self {
        let stored = index.classes.values().flat_map(|class| &class.status.history);
        let mut entries: Vec<Entry> =
            stored.filter(|entry| is_wanted(entry)).cloned().map(Into::into).collect();
        entries.sort_by_key(|entry| entry.time);
        let comparable = entries.iter().filter(|entry| entry.currency == index.currency());
        let change = comparable.map(|entry| entry.change_per_hour.0).sum();
        Self { currency: index.currency().into(), change_per_hour: Amount(change), entries }
    }
}
