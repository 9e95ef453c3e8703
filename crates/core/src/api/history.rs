//! `status.history` of a NodeClass: its latest launches and removals. It is a stored format.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{Text, duration::after, price::Price};

/// These limits keep the NodeClass under about 100 KiB.
const MAX_ENTRIES: usize = 200;
const MAX_NAMES: usize = 10;
const MAX_DETAILS: usize = 4;
const MAX_AGE: Duration = Duration::from_hours(35 * 24);
/// When there are too many entries, like ones are merged within an hour, or else within a day.
const MERGE_SPANS: [i64; 2] = [3600, 24 * 3600];

// Nodes of one pool that came or went at about the same time, for the same cause.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HistoryEntry {
    /// When the first of the nodes was asked for, or began to be removed.
    pub time: Time,
    pub action: HistoryAction,
    /// The word that metrics use for it, such as provisioned or underutilized.
    #[schemars(with = "String")]
    pub cause: Text,
    /// The nodes' pool.
    #[schemars(with = "String")]
    pub node_pool: Text,
    /// How many nodes they were.
    pub nodes: u32,
    /// What they cost together.
    pub price_per_hour: Price,
    /// The currency of that price, unless it is USD.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub currency: Option<Text>,
    /// The first few of their NodeClaims.
    #[schemars(with = "Vec<String>")]
    pub node_claims: Vec<Text>,
    /// The first few of their sizes.
    #[schemars(with = "Vec<String>")]
    pub instance_types: Vec<Text>,
    /// The first few of the workloads that they were launched for or that ran on them, as NAMESPACE/NAME.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub workloads: Vec<Text>,
}

/// Whether the nodes were Launched or Removed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum HistoryAction {
    Launched,
    Removed,
}

fn add_some(list: &mut Vec<Text>, more: Vec<Text>, max: usize) {
    for item in more {
        if list.len() < max && !list.contains(&item) {
            list.push(item);
        }
    }
}

impl HistoryEntry {
    fn is_like(&self, other: &Self) -> bool {
        (self.action, &self.cause, &self.node_pool, &self.currency)
            == (other.action, &other.cause, &other.node_pool, &other.currency)
    }

    fn merge(&mut self, later: Self) {
        self.nodes = self.nodes.saturating_add(later.nodes);
        self.price_per_hour = self.price_per_hour + later.price_per_hour;
        add_some(&mut self.node_claims, later.node_claims, MAX_NAMES);
        add_some(&mut self.instance_types, later.instance_types, MAX_DETAILS);
        add_some(&mut self.workloads, later.workloads, MAX_DETAILS);
    }

    /// Adds the entry to others of about the same time.
    pub fn add_to(mut self, batch: &mut Vec<Self>) {
        self.workloads.truncate(MAX_DETAILS);
        match batch.iter_mut().find(|other| other.is_like(&self)) {
            Some(other) => other.merge(self),
            None => batch.push(self),
        }
    }
}

/// The oldest two entries that are alike and in the same span.
fn oldest_pair(entries: &[HistoryEntry], span: i64) -> Option<(usize, usize)> {
    let span_of = |entry: &HistoryEntry| entry.time.0.as_second().div_euclid(span);
    entries.iter().enumerate().find_map(|(first, entry)| {
        let mut same_span =
            entries[first + 1..].iter().take_while(|later| span_of(later) == span_of(entry));
        Some((first, first + 1 + same_span.position(|later| later.is_like(entry))?))
    })
}

/// Appends a batch, and keeps the history within its limits. The oldest entries come first.
pub fn append(history: &mut Vec<HistoryEntry>, batch: Vec<HistoryEntry>) {
    if let Some(newest) = batch.last() {
        history.retain(|entry| newest.time.0 < after(entry.time.0, MAX_AGE));
    }
    history.extend(batch);
    while history.len() > MAX_ENTRIES {
        // The newer half keeps its detail, if that is possible at all.
        let pair = [&history[..MAX_ENTRIES / 2], &history[..]]
            .into_iter()
            .zip(MERGE_SPANS.into_iter().rev())
            .find_map(|(entries, longest)| {
                let mut spans = MERGE_SPANS.into_iter().filter(|span| *span <= longest);
                spans.find_map(|span| oldest_pair(entries, span))
            });
        match pair {
            Some((first, second)) => {
                let later = history.remove(second);
                history[first].merge(later);
            }
            None => _ = history.remove(0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_week_stays_within_the_limit_and_loses_no_node() {
        let mut history = Vec::new();
        let minutes = 7 * 24 * 60;
        for minute in (0..minutes).step_by(5) {
            let entry = HistoryEntry {
                time: Time(jiff::Timestamp::from_second(minute * 60).unwrap()),
                action: [HistoryAction::Launched, HistoryAction::Removed][minute as usize % 2],
                cause: "any".into(),
                node_pool: format!("pool{}", minute % 3).into(),
                nodes: 1,
                price_per_hour: Price(7),
                currency: None,
                node_claims: vec![minute.to_string().into()],
                instance_types: Vec::new(),
                workloads: Vec::new(),
            };
            append(&mut history, vec![entry]);
        }
        assert_eq!(history.len(), MAX_ENTRIES);
        let count = minutes / 5;
        assert_eq!(history.iter().map(|it| i64::from(it.nodes)).sum::<i64>(), count);
        assert_eq!(history.iter().map(|it| it.price_per_hour).sum::<Price>(), Price(7 * count));
        assert!(history.is_sorted_by_key(|it| it.time.0));
        assert!(history[MAX_ENTRIES / 2..].iter().all(|it| it.nodes == 1));
    }
}
