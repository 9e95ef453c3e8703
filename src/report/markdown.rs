//! A plan as a comment on a pull request.

use std::collections::BTreeMap;

use karpenter_capi_core::model::brief_list;

use super::{Report, printable};

/// A comment has a limited length, and the JSON has every line.
const MAX_LINES: usize = 40;

/// Names and messages come from users' files. In a code span they can be no link, mention or markup.
fn code(text: &str) -> String {
    format!("`{}`", printable(text).replace('`', "'").replace('\n', " "))
}

fn section(heading: &str, lines: &[String]) -> String {
    if lines.is_empty() {
        return String::new();
    }
    let mut text = format!("\n#### {heading}\n\n");
    text.extend(lines.iter().take(MAX_LINES).map(|line| format!("- {}\n", code(line))));
    if lines.len() > MAX_LINES {
        text += &format!("- and {} more\n", lines.len() - MAX_LINES);
    }
    text
}

pub fn render(report: &Report) -> String {
    let changes = report.changes.as_ref();
    let headline = changes.map_or_else(|| report.summary(), |it| it.summary(report.currency));
    let mut text = format!("### {headline}\n");
    let unschedulable = report
        .unschedulable_runs()
        .map(|run| format!("{}: {}", brief_list(run.iter().map(|entry| entry.pod)), run[0].reason));
    text += &section("Pods that cannot be placed", &unschedulable.collect::<Vec<_>>());
    for (heading, lines) in changes.iter().flat_map(|changes| changes.sections()) {
        text += &section(heading, &lines);
    }
    let mut counts = BTreeMap::<_, usize>::new();
    for node in &report.node_claims {
        let (pool, size, price) = (node.node_pool, node.instance_type, node.price_per_hour);
        let kind = format!("{} {size} in NodePool {pool}, at {price} per hour", node.capacity_type);
        *counts.entry(kind).or_default() += 1;
    }
    let nodes: Vec<_> = counts.iter().map(|(kind, count)| format!("{count} x {kind}")).collect();
    text += &section("New nodes for pending pods", &nodes);
    text + &section("Warnings", &report.warnings)
}
