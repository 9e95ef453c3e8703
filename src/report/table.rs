//! A plan for the terminal.

use comfy_table::{CellAlignment, Table, presets};

use super::{Report, counted, printable};
use crate::model::quantity::{CPU, MEMORY};

pub fn render(report: &Report) -> String {
    let mut lines = Vec::new();
    if !report.node_claims.is_empty() {
        let mut table = Table::new();
        table.load_style(presets::NOTHING);
        table.set_header(["NODEPOOL", "SIZE", "ZONE", "CAPACITY", "PODS", "CPU", "MEMORY", "PRICE/H"]);
        for node in &report.node_claims {
            table.add_row([
                node.node_pool.to_string(),
                node.instance_type.into(),
                if node.zone.is_empty() { "-" } else { node.zone }.into(),
                node.capacity_type.to_string(),
                node.pods.len().to_string(),
                format!("{:.0}%", node.share(node.requests, CPU)),
                format!("{:.0}%", node.share(node.requests, MEMORY)),
                format!("{:.3}", node.price_per_hour.per_hour()),
            ]);
        }
        for (at, column) in table.column_iter_mut().enumerate() {
            column.set_padding((0, 2));
            column.set_cell_alignment(if at < 4 { CellAlignment::Left } else { CellAlignment::Right });
        }
        lines.extend([table.trim_fmt(), String::new()]);
    }
    lines.push(report.summary());
    lines.extend(report.pods_on_existing_nodes());
    if !report.unschedulable.is_empty() {
        lines.push(format!("\n{} cannot be placed:", counted(report.unschedulable.len(), "pod")));
    }
    for run in report.unschedulable_runs() {
        lines.extend(run.iter().map(|entry| format!("  {}", entry.pod)));
        lines.push(format!("      {}", run[0].reason.replace("; NodePool ", "\n      NodePool ")));
    }
    if let Some(changes) = &report.changes {
        for (heading, entries) in changes.sections() {
            lines.push(format!("\n{heading}:"));
            lines.extend(entries.iter().map(|entry| format!("  {entry}")));
        }
        lines.push(format!("\n{}", changes.summary()));
    }
    printable(&lines.join("\n")) + "\n"
}
