//! What a migration would save, for the terminal and as a page.

use std::collections::BTreeMap;

use karpenter_capi_core::{
    api::catalog::CapacityType,
    model::{brief_list, price::Price},
};
use maud::html;

use super::{counted, html::page, preview::risk_line, printable, style::columns};
use crate::migrate::{Estimate, pods::Remark, workers::Group};

const WORKER_HEADERS: [&str; 5] = ["TODAY", "SIZE", "CAPACITY", " NODES", " PRICE/H"];
const NODE_HEADERS: [&str; 5] = ["NODEPOOL", "SIZE", "CAPACITY", " NODES", " PRICE/H"];
/// The JSON has every line.
const MAX_LINES: usize = 20;

fn worker_rows(estimate: &Estimate) -> impl Iterator<Item = [String; 5]> {
    estimate.workers.iter().map(|set| {
        let price = set.price_per_hour.map_or("unknown".into(), |price| price.to_string());
        [
            set.group.to_string(),
            set.instance_type.to_string(),
            set.capacity_type.to_string(),
            set.nodes.to_string(),
            price,
        ]
    })
}

fn node_rows(estimate: &Estimate) -> impl Iterator<Item = [String; 5]> {
    estimate.new_nodes.iter().map(|set| {
        [
            set.node_pool.to_string(),
            set.instance_type.to_string(),
            set.capacity_type.to_string(),
            set.nodes.to_string(),
            set.price_per_hour.to_string(),
        ]
    })
}

fn summary(estimate: &Estimate) -> Vec<String> {
    let Estimate { price_per_hour_before: before, price_per_hour_after: after, currency, .. } =
        estimate;
    let workers = estimate
        .workers
        .iter()
        .filter(|set| set.price_per_hour.is_some())
        .map(|set| set.nodes)
        .sum();
    let nodes =
        estimate.new_nodes.iter().map(|set| set.nodes).sum::<usize>() + estimate.kept_workers.len();
    let saving = estimate.saving();
    let share = 100.0 * saving.0.abs() as f64 / before.0.0.max(1) as f64;
    let monthly = Price(saving.0.abs()).per_month();
    let verdict = if saving.0 < 0 { "It would cost more:" } else { "You would save" };
    let mut lines = vec![
        format!("{verdict} {monthly:.0} {currency} per month ({share:.0}%)."),
        format!("Today: {} for {before} {currency} per hour.", counted(workers, "worker")),
        format!(
            "After: {} for {after} {currency} per hour, with {} placed.",
            counted(nodes, "node"),
            counted(estimate.pods, "pod")
        ),
    ];
    let is_spot = |capacity_type: &CapacityType| *capacity_type == CapacityType::Spot;
    if estimate.new_nodes.iter().any(|set| is_spot(&set.capacity_type))
        && estimate.workers.iter().any(|set| !is_spot(&set.capacity_type))
    {
        lines.push(
            "Part of that comes from moving pods from on-demand to spot. Pass pools without spot to compare like with like.".into(),
        );
    }
    let (before, after) = (estimate.covered_per_hour_before, estimate.covered_per_hour_after);
    if before.0.max(after.0).0 > 0 {
        lines.push(format!("Commitments cover {before} per hour today, and {after} after. They are paid either way."));
    }
    lines
}

/// One line for each reason, with the workloads that it holds for.
fn by_reason(remarks: &[Remark]) -> Vec<String> {
    let mut workloads = BTreeMap::<_, BTreeMap<_, usize>>::new();
    for remark in remarks {
        *workloads.entry(&remark.reason).or_default().entry(&remark.workload).or_default() += 1;
    }
    let mut lines = Vec::new();
    for (reason, counts) in workloads {
        for (workload, count) in counts {
            lines.extend(
                workload.as_ref().map(|it| format!("{it} ({}): {reason}", counted(count, "pod"))),
            );
        }
    }
    lines
}

fn sections(estimate: &Estimate) -> Vec<(&'static str, Vec<String>)> {
    let kept = estimate.kept_workers.iter().map(|Remark { node, pod, reason, .. }| {
        format!("{}, for pod {}: {reason}", brief_list(node), brief_list(pod))
    });
    let mut all = vec![
        ("Workers that stay, as no pool can take one of their pods", kept.collect()),
        ("Pods that get no node", by_reason(&estimate.unschedulable)),
        (
            "What would block a node's drain",
            estimate.blocking.iter().map(|it| it.reason.clone()).collect(),
        ),
        (
            "Pods that cluster-autoscaler does not evict, and karpenter-capi does unless you protect them",
            by_reason(&estimate.losing_protection),
        ),
        (
            "Expendable pods, for which cluster-autoscaler launches no node, and karpenter-capi does",
            by_reason(&estimate.expendable),
        ),
        ("Risks", estimate.risks.iter().map(risk_line).collect::<Vec<_>>()),
    ];
    all.retain(|(_, lines)| !lines.is_empty());
    all
}

fn next_step(estimate: &Estimate) -> Option<String> {
    let mut names: Vec<_> = estimate
        .workers
        .iter()
        .filter_map(|set| match &set.group {
            Group::MachineDeployment(name) => Some(name.as_str()),
            _ => None,
        })
        .collect();
    names.dedup();
    (!names.is_empty()).then(|| {
        format!(
            "Once the controller runs, `karpenter-capi migrate --retire {}` moves the pods.",
            names.join(" ")
        )
    })
}

pub fn table(estimate: &Estimate) -> String {
    let mut parts = vec![columns(WORKER_HEADERS, worker_rows(estimate))];
    if !estimate.new_nodes.is_empty() {
        parts.push(columns(NODE_HEADERS, node_rows(estimate)));
    }
    parts.push(printable(&summary(estimate).join("\n")));
    for (heading, mut lines) in sections(estimate) {
        if lines.len() > MAX_LINES {
            let more = lines.split_off(MAX_LINES).len();
            lines.push(format!("and {more} more, which -o json lists"));
        }
        parts.push(printable(&format!("{heading}:\n  {}", lines.join("\n  "))));
    }
    if let Some(pools) = &estimate.proposed_pools {
        parts.push(printable(&format!(
            "The estimate is for these pools, which -o yaml prints alone:\n\n{}",
            pools.trim_end()
        )));
    }
    parts.extend(next_step(estimate).map(|line| printable(&line)));
    parts.join("\n\n") + "\n"
}

pub fn html(estimate: &Estimate) -> String {
    let totals =
        [("Today", estimate.price_per_hour_before), ("After", estimate.price_per_hour_after)];
    let longest = totals.iter().map(|(_, price)| price.0.0).fold(1, i64::max);
    let tables = [
        ("Today's workers", "Group", worker_rows(estimate).collect::<Vec<_>>()),
        ("The nodes that would take their place", "NodePool", node_rows(estimate).collect()),
    ];
    let body = html! {
        h1 { "Moving " (estimate.cluster.as_deref().unwrap_or("the cluster")) " to karpenter-capi" }
        ul { @for line in summary(estimate) { li { (line) } } }
        table.chart {
            @for (name, price) in totals {
                tr {
                    th { (name) }
                    td.bars { i.used style=(format!("width:{:.2}%", 100.0 * price.0.0 as f64 / longest as f64)) {} }
                    td { (format!("{:.0} {} per month", price.0.per_month(), estimate.currency)) }
                }
            }
        }
        @for warning in &estimate.warnings { p.warning { (warning) } }
        @for (heading, first, rows) in tables {
            h2 { (heading) }
            table {
                tr { th { (first) } th { "Size" } th { "Capacity" } th { "Nodes" } th { (estimate.currency) " per hour" } }
                @for [name, cells @ ..] in rows { tr { th { (name) } @for cell in cells { td { (cell) } } } }
            }
        }
        @for (heading, lines) in sections(estimate) {
            h2 { (heading) }
            ul { @for line in lines { li { (line) } } }
        }
        @if let Some(pools) = &estimate.proposed_pools { h2 { "Proposed pools" } pre { (pools) } }
    };
    page("karpenter-capi migrate", body)
}
