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
    let total = (funnel.offerings > 0)
        .then(|| format!("{:>6}  offerings (size, zone and capacity type)", funnel.offerings));
    let cuts = funnel.constraints.iter().map(|cut| {
        printable(&format!("{:>6}  left after {} (-{})", cut.left, cut.constraint, cut.removed))
    });
    let not_ready =
        funnel.not_ready.iter().map(|it| format!("{} {}", styled(BAD, "Obstacle:"), printable(it)));
    let nearest = funnel.nearest_miss.iter().map(|it| printable(&format!("Nearest miss: {it}")));
    let fixes = funnel.fixes.iter().map(|it| format!("{} {}", styled(GOOD, "Fix:"), printable(it)));
    section(
        &format!("NodePool {}", funnel.name),
        total.into_iter().chain(cuts).chain(not_ready).chain(nearest).chain(fixes),
    )
}

fn launch(launch: &Launch, now: Timestamp) -> String {
    let machine =
        launch.machine.as_ref().map_or("no Machine yet".into(), |name| format!("Machine {name}"));
    let lines = [
        format!("{}, begun {} ago, {machine}", launch.offering, since(launch.created_at, now)),
        format!("Still {}: {}", launch.stage.as_str(), launch.waits_for),
    ];
    let error = launch
        .cloud_error
        .iter()
        .map(|it| format!("{} {}", styled(BAD, "The cloud says:"), printable(it)));
    section("Launch", lines.iter().map(|line| printable(line)).chain(error))
}

fn size(size: &Size) -> String {
    let [cpu, memory] = [CPU, MEMORY].map(|it| {
        100.0 * size.requested.amount(it).0 as f64 / size.allocatable.amount(it).0.max(1) as f64
    });
    let facts = format!(
        "{} at {:.3} per hour. Pods now request {cpu:.0}% of its CPU and {memory:.0}% of its memory.",
        size.offering, size.price_per_hour
    );
    section("Why this size", [&facts].into_iter().chain(&size.reasons).map(|line| printable(line)))
}

pub fn render(answer: &Explanation, now: Timestamp) -> String {
    let plain = |lines: &[String]| lines.iter().map(|line| printable(line)).collect::<Vec<_>>();
    let title = styled(HEADING, &format!("{} {}:", answer.kind, answer.name));
    let mut text = format!("{title} {}\n", printable(&answer.summary));
    text.extend(answer.launch.iter().map(|it| launch(it, now)).chain(answer.size.iter().map(size)));
    text += &section("Why it still exists", plain(&answer.stays));
    text.extend(answer.node_pools.iter().map(funnel));
    text + &section("Also", plain(&answer.notes))
}
