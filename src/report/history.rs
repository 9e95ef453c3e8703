//! Launches and removals for the terminal.

use karpenter_capi_core::{api::history::HistoryAction, model::brief_list};

use super::{counted, style::columns};
use crate::{
    cost::history::{Entry, History},
    money::signed,
};

fn row(entry: &Entry, currency: &str) -> [String; 8] {
    let sign = if entry.action == HistoryAction::Launched { '+' } else { '-' };
    let mut claims = entry.node_claims.first().map(ToString::to_string).unwrap_or_default();
    if entry.nodes > 1 {
        claims += &format!(" and {} more", entry.nodes - 1);
    }
    let mut change = signed(entry.change_per_hour.0);
    if entry.currency != currency {
        change += &format!(" {}", entry.currency);
    }
    [
        entry.time.strftime("%Y-%m-%d %H:%M:%S").to_string(),
        entry.node_pool.to_string(),
        format!("{sign}{}", entry.nodes),
        change,
        entry.cause.to_string(),
        brief_list(&entry.instance_types),
        claims,
        brief_list(&entry.workloads),
    ]
}

pub fn render(history: &History) -> String {
    if history.entries.is_empty() {
        return "No launch or removal is recorded for that time.\n".into();
    }
    let headers = [
        "TIME (UTC)",
        "NODEPOOL",
        " NODES",
        " PRICE/H",
        "CAUSE",
        "SIZES",
        "NODECLAIMS",
        "WORKLOADS",
    ];
    let nodes = |action| {
        let entries = history.entries.iter().filter(|entry| entry.action == action);
        entries.map(|entry| entry.nodes as usize).sum::<usize>()
    };
    format!(
        "{}\n\n{} launched and {} removed: {} {} per hour at list prices. `cost` shows what commitments cover.\n",
        columns(headers, history.entries.iter().map(|entry| row(entry, &history.currency))),
        counted(nodes(HistoryAction::Launched), "node"),
        nodes(HistoryAction::Removed),
        signed(history.change_per_hour.0),
        history.currency
    )
}
