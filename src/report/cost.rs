//! What clusters cost, as a table, as CSV, or as one page with charts.

use karpenter_capi_core::model::{brief_list, price::Price};
use maud::{Markup, html};

use super::{counted, html::page, printable, style::columns};
use crate::{
    cost::{CommitmentCost, Cost, Grouping, IDLE, Share},
    money::{Amount, total_by_currency, totals},
};

/// A chart has this many bars, and one for the rest.
const MAX_BARS: usize = 12;

fn heading(grouping: &Grouping) -> String {
    match grouping {
        Grouping::Namespace => "namespace".into(),
        Grouping::Workload => "workload".into(),
        Grouping::Label(key) => format!("label {key}"),
        Grouping::Pool => "pool".into(),
        Grouping::Node => "node".into(),
    }
}

fn percent(part: Amount, whole: Amount) -> f64 {
    100.0 * part.0.0 as f64 / whole.0.0.max(1) as f64
}

fn monthly(amount: Amount) -> String {
    format!("{:.2}", amount.0.per_month())
}

fn describe(commitment: &CommitmentCost, currency: &str) -> String {
    let mut text = format!("{}: {}% unused", commitment.name, commitment.unused_percent);
    if let Some(unused) = commitment.unused_per_hour {
        text += &format!(", which is {unused} {currency} per hour");
    }
    if let Some(expires) = commitment.expires {
        text += &format!("; it expires on {}", expires.strftime("%Y-%m-%d"));
    }
    text
}

/// The sentences under a table, and above the charts.
fn summary(cost: &Cost) -> Vec<String> {
    let Cost { currency, price_per_hour, idle_per_hour, .. } = cost;
    let mut lines = vec![format!(
        "{} at list prices: {price_per_hour} {currency} per hour, {} per month.",
        counted(cost.nodes.len(), "node"),
        monthly(*price_per_hour)
    )];
    lines.extend(cost.parts.describe().map(|parts| format!("Per hour, that is {parts}.")));
    lines.push(format!(
        "{:.0}% of it is idle: room for {idle_per_hour} per hour that no pod has asked for.",
        percent(*idle_per_hour, *price_per_hour)
    ));
    if cost.spot_saving_per_hour.0.0 > 0 {
        lines.push(format!("Spot saves {} per hour on top.", cost.spot_saving_per_hour));
    }
    if !cost.commitments.is_empty() {
        lines.push(format!(
            "Commitments cover {} per hour, so {} is still to pay.",
            cost.covered_per_hour, cost.still_to_pay_per_hour
        ));
        lines.extend(cost.commitments.iter().map(|it| describe(it, currency) + "."));
    }
    if !cost.unpriced_nodes.is_empty() {
        let nodes = brief_list(&cost.unpriced_nodes);
        lines.push(format!("These nodes are left out, as no catalog has their size: {nodes}."));
    }
    lines
}

pub fn prices(costs: &[Cost]) -> impl Iterator<Item = (&str, Price)> {
    costs.iter().map(|cost| (cost.currency.as_str(), cost.price_per_hour.0))
}

fn fleet_summary(costs: &[Cost]) -> String {
    format!("{} at {} per hour", counted(costs.len(), "cluster"), total_by_currency(prices(costs)))
}

fn table_of(cost: &Cost, grouping: &Grouping) -> String {
    let cells = |row: &Share| {
        [
            row.name.clone(),
            row.pods.to_string(),
            row.price_per_hour.to_string(),
            monthly(row.price_per_hour),
            format!("{:.0}%", percent(row.price_per_hour, cost.price_per_hour)),
            format!("{:.0}%", percent(row.idle_per_hour.unwrap_or_default(), row.price_per_hour)),
        ]
    };
    let first = heading(grouping).to_uppercase();
    let [hourly, monthly] = ["H", "MONTH"].map(|span| format!(" {}/{span}", cost.currency));
    let rows = cost.rows(grouping);
    let rows = rows.iter().map(cells);
    let table = if matches!(grouping, Grouping::Pool | Grouping::Node) {
        columns([&first, " PODS", &hourly, &monthly, " SHARE", " IDLE"], rows)
    } else {
        let without_idle =
            |[name, pods, hour, month, share, _]: [String; 6]| [name, pods, hour, month, share];
        columns([&first, " PODS", &hourly, &monthly, " SHARE"], rows.map(without_idle))
    };
    format!("{table}\n\n{}\n", printable(&summary(cost).join("\n")))
}

pub fn table(costs: &[Cost], grouping: &Grouping) -> String {
    if let [only] = costs {
        return table_of(only, grouping);
    }
    let mut text = String::new();
    for cost in costs {
        let name = printable(cost.cluster.as_deref().unwrap_or_default());
        text += &format!("Cluster {name}\n{}\n", table_of(cost, grouping));
    }
    text + &fleet_summary(costs) + "\n"
}

/// A spreadsheet would take other text for a formula, a number or a date.
fn as_text(cell: &str) -> String {
    let is_safe = cell.chars().next().is_none_or(|first| first.is_alphabetic() || first == '(');
    if is_safe { cell.into() } else { format!("'{cell}") }
}

pub fn write_csv(out: impl std::io::Write, costs: &[Cost], grouping: &Grouping) -> csv::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    let name = heading(grouping);
    writer.write_record(["cluster", &name, "pods", "pricePerHour", "idlePerHour", "currency"])?;
    for cost in costs {
        for row in cost.rows(grouping) {
            writer.write_record([
                as_text(cost.cluster.as_deref().unwrap_or_default()),
                as_text(&row.name),
                row.pods.to_string(),
                row.price_per_hour.0.to_string(),
                row.idle_per_hour.map(|idle| idle.0.to_string()).unwrap_or_default(),
                cost.currency.to_string(),
            ])?;
        }
    }
    Ok(writer.flush()?)
}

fn chart(title: &str, currency: &str, rows: Vec<Share>) -> Markup {
    let (idle, mut rows): (Vec<_>, Vec<_>) = rows.into_iter().partition(|row| row.name == IDLE);
    if rows.len() > MAX_BARS + 1 {
        let rest = rows.split_off(MAX_BARS);
        let sum = |part: fn(&Share) -> Price| Amount(rest.iter().map(part).sum());
        rows.push(Share {
            name: format!("({} more)", rest.len()),
            price_per_hour: sum(|row| row.price_per_hour.0),
            idle_per_hour: Some(sum(|row| row.idle_per_hour.unwrap_or_default().0)),
            pods: 0,
        });
    }
    rows.extend(
        idle.into_iter().map(|row| Share { idle_per_hour: Some(row.price_per_hour), ..row }),
    );
    let whole = Amount(rows.iter().map(|row| row.price_per_hour.0).sum());
    let longest = Amount(rows.iter().map(|row| row.price_per_hour.0).max().unwrap_or_default());
    let width = |price: Price| format!("width:{:.2}%", percent(Amount(price), longest));
    html! {
        h2 { (title) }
        table.chart {
            tr { th {} th {} th { (currency) " per hour" } th { "per month" } th { "Share" } }
            @for row in &rows {
                @let idle = row.idle_per_hour.unwrap_or_default().0;
                tr {
                    th { (row.name) }
                    td.bars {
                        i.used style=(width(row.price_per_hour.0.less(idle))) {}
                        i.idle style=(width(idle)) {}
                    }
                    td { (row.price_per_hour) }
                    td { (monthly(row.price_per_hour)) }
                    td { (format!("{:.0}%", percent(row.price_per_hour, whole))) }
                }
            }
        }
    }
}

fn legend() -> Markup {
    html! { p.legend { i.used {} "Requested by pods" i.idle {} "Idle" } }
}

fn section(cost: &Cost, grouping: &Grouping) -> Markup {
    let mut groupings = vec![Grouping::Namespace, Grouping::Workload, Grouping::Pool];
    groupings.retain(|other| other != grouping);
    groupings.insert(0, grouping.clone());
    html! {
        h1 {
            "What " @match &cost.cluster { Some(name) => { "cluster " (name) }, None => "the cluster" }
            " costs"
        }
        p { (cost.time.strftime("%Y-%m-%d %H:%M UTC")) ". Prices are in " (cost.currency) "." }
        ul { @for line in summary(cost) { li { (line) } } }
        (legend())
        @for grouping in &groupings {
            (chart(&format!("By {}", heading(grouping)), &cost.currency, cost.rows(grouping)))
        }
    }
}

pub fn html(costs: &[Cost], grouping: &Grouping) -> String {
    let clusters = |currency: &str| {
        let row = |cost: &Cost| Share {
            name: cost.cluster.as_deref().unwrap_or_default().into(),
            price_per_hour: cost.price_per_hour,
            idle_per_hour: Some(cost.idle_per_hour),
            pods: 0,
        };
        let mut rows: Vec<_> = costs.iter().filter(|it| it.currency == currency).map(row).collect();
        rows.sort_by_key(|row| std::cmp::Reverse(row.price_per_hour.0));
        rows
    };
    let body = html! {
        @if costs.len() != 1 {
            h1 { (fleet_summary(costs)) }
            (legend())
            @for currency in totals(prices(costs)).into_keys() {
                (chart("By cluster", currency, clusters(currency)))
            }
        }
        @for cost in costs { (section(cost, grouping)) }
    };
    page("karpenter-capi cost", body)
}
