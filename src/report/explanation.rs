//! An explanation for the terminal.

use jiff::Timestamp;
use karpenter_capi_core::model::quantity::{CPU, MEMORY};
use karpenter_capi_planner::plan::Funnel;

use super::{
    printable,
    status::since,
    style::{BAD, GOOD, HEADING, styled},
};
use crate::explain::{Explanation, Launch, Size};

fn section(heading: &str, lines: impl IntoIterator<Item = String>) -> String {
    let lines: String = lines.into_iter().map(|line| format!("  {line}\n")).collect();
    if lines.is_empty() { lines } else { format!("\n{}\n{lines}", styled(HEADING, heading)) }
}

fn funnel(funnel: &Funnel) -> String {
    let mut lines = Vec::new();
    if funnel.offerings > 0 {
        lines.push(format!("{:>6}  offerings (size, zone and capacity type)", funnel.offerings));
    }
    for cut in &funnel.constraints {
        let line = format!("{:>6}  left after {} (-{})", cut.left, cut.constraint, cut.removed);
        lines.push(printable(&line));
    }
    if let Some(problem) = &funnel.why_empty {
        lines.push(format!("{} {}", styled(BAD, "Obstacle:"), printable(problem)));
    }
    if let Some(nearest) = &funnel.nearest_miss {
        lines.push(printable(&format!("Nearest miss: {nearest}")));
    }
    for fix in &funnel.fixes {
        lines.push(format!("{} {}", styled(GOOD, "Fix:"), printable(fix)));
    }
    section(&format!("NodePool {}", funnel.name), lines)
}

fn launch(launch: &Launch, now: Timestamp) -> String {
    let machine = match &launch.machine {
        Some(name) => format!("Machine {name}"),
        None => "no Machine yet".into(),
    };
    let age = since(launch.created_at, now);
    let mut lines = vec![
        printable(&format!("{}, begun {age} ago, {machine}", launch.offering)),
        printable(&format!("Still {}: {}", launch.stage.as_str(), launch.waits_for)),
    ];
    if let Some(error) = &launch.cloud_error {
        lines.push(format!("{} {}", styled(BAD, "The cloud says:"), printable(error)));
    }
    section("Launch", lines)
}

fn size(size: &Size, currency: &str) -> String {
    let [cpu, memory] = [CPU, MEMORY].map(|resource| {
        100.0 * size.requested.amount(resource).0 as f64
            / size.allocatable.amount(resource).0.max(1) as f64
    });
    let price = match (size.price_per_hour, size.parts.and_then(|parts| parts.describe())) {
        (Some(price), Some(parts)) => format!("{price:.3} {currency} per hour ({parts})"),
        (Some(price), None) => format!("{price:.3} {currency} per hour"),
        (None, _) => "an unknown price".into(),
    };
    let facts = format!(
        "{} at {price}. Pods now request {cpu:.0}% of its CPU and {memory:.0}% of its memory.",
        size.offering
    );
    section("Why this size", [&facts].into_iter().chain(&size.reasons).map(|line| printable(line)))
}

pub fn render(answer: &Explanation, now: Timestamp) -> String {
    let plain = |lines: &[String]| lines.iter().map(|line| printable(line)).collect::<Vec<_>>();
    let title = styled(HEADING, &format!("{} {}:", answer.kind, answer.name));
    let mut text = format!("{title} {}\n", printable(&answer.summary));
    if let Some(ongoing) = &answer.launch {
        text += &launch(ongoing, now);
    }
    if let Some(chosen) = &answer.size {
        text += &size(chosen, &answer.currency);
    }
    text += &section("Why it still exists", plain(&answer.stays));
    text.extend(answer.node_pools.iter().map(funnel));
    text += &section("Also", plain(&answer.notes));
    if answer.size.is_none() {
        text += &format!("\nPrices are in {}.\n", printable(&answer.currency));
    }
    text
}
