//! A plan for the terminal.

use karpenter_capi_core::model::quantity::{CPU, MEMORY};

use super::{Report, counted, printable, style::columns};

pub fn render(report: &Report) -> String {
    let mut table = String::new();
    if !report.node_claims.is_empty() {
        let headers =
            ["NODEPOOL", "SIZE", "ZONE", "CAPACITY", " PODS", " CPU", " MEMORY", " PRICE/H"];
        let rows = report.node_claims.iter().map(|node| {
            [
                node.node_pool.to_string(),
                node.instance_type.into(),
                node.zone.into(),
                node.capacity_type.to_string(),
                node.pods.len().to_string(),
                format!("{:.0}%", node.share(node.requests, CPU)),
                format!("{:.0}%", node.share(node.requests, MEMORY)),
                node.price_per_hour.to_string(),
            ]
        });
        table = columns(headers, rows) + "\n\n";
    }
    let mut lines = vec![report.summary()];
    lines.extend(report.price_details());
    if let Some(line) = report.pods_on_existing_nodes() {
        lines.push(line);
    }
    lines.extend(report.learned_requests());
    if !report.unschedulable.is_empty() {
        lines.push(format!("\n{} cannot be placed:", counted(report.unschedulable.len(), "pod")));
    }
    for run in report.unschedulable_runs() {
        lines.extend(run.iter().map(|entry| format!("  {}", entry.pod)));
        lines.push(format!("      {}", run[0].reason.replace("; NodePool ", "\n      NodePool ")));
    }
    let plan = table + &printable(&lines.join("\n")) + "\n";
    let Some(changes) = &report.changes else { return plan };
    let mut preview = vec![changes.summary(report.currency)];
    for (heading, entries) in changes.sections() {
        preview.push(format!("\n{heading}:"));
        preview.extend(entries.iter().map(|entry| format!("  {entry}")));
    }
    let preview = printable(&preview.join("\n")) + "\n";
    if report.has_pending_pods() {
        format!("{preview}\nFor the pending pods:\n{plan}")
    } else {
        preview
    }
}
