//! What `simulate` found, as a table, as JSON, or as one page with charts.

use karpenter_capi_simulator::replay::{Figures, Sample};
use maud::{Markup, html};
use serde::Serialize;

use super::{html::page, style::columns};

const WIDTH: f64 = 900.0;
const HEIGHT: f64 = 180.0;
const MARGIN: f64 = 50.0;
const CAVEAT: &str = "The cluster and its cloud are simulated.";

/// The JSON form is a released format.
#[derive(Serialize)]
pub struct Simulation {
    #[serde(flatten)]
    figures: Figures,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compared: Option<Figures>,
}

/// One line of a chart. Its class gives its colour.
struct Line<'a> {
    class: &'static str,
    samples: &'a [Sample],
    value: fn(&Sample) -> f64,
}

fn rows(figures: &Figures) -> [(&'static str, String); 7] {
    let ratio = figures.bill_over_floor.map_or("none".into(), |ratio| format!("{ratio:.2}"));
    [
        ("Bill", format!("{:.2} {}", figures.bill, figures.currency)),
        ("Bill over the floor", ratio),
        ("Pod-minutes pending", figures.pending_pod_minutes.to_string()),
        ("Pods evicted", figures.evicted.to_string()),
        ("Nodes launched", figures.launched.to_string()),
        ("Job pods done", figures.jobs_done.to_string()),
        ("Job minutes lost", figures.lost_job_minutes.to_string()),
    ]
}

/// The step between the marks of an axis that goes up to `highest`. It is 1, 2 or 5 times a power of
/// ten.
fn step_for(highest: f64) -> f64 {
    let rough = highest.max(0.01) / 4.0;
    let power = 10f64.powf(rough.log10().floor());
    [1.0, 2.0, 5.0].into_iter().map(|it| it * power).find(|it| *it >= rough).unwrap_or(power * 10.0)
}

fn marks(step: f64, highest: f64) -> impl Iterator<Item = f64> {
    (0..=(highest / step) as u32).map(move |count| (f64::from(count) * step * 1e6).round() / 1e6)
}

fn chart(title: &str, lines: &[Line]) -> Markup {
    let values = lines.iter().flat_map(|line| line.samples.iter().map(line.value));
    let highest = values.fold(0.0, f64::max);
    let step = step_for(highest);
    let top = (highest / step).floor() * step + step;
    let seconds = lines.iter().filter_map(|line| line.samples.last()).map(|it| it.second).max();
    let seconds = seconds.unwrap_or(0).max(1) as f64;
    let (unit, unit_seconds) = if seconds > 3.0 * 3600.0 { ("h", 3600.0) } else { ("min", 60.0) };
    let length = seconds / unit_seconds;
    let x = |second: f64| (MARGIN + second / seconds * WIDTH).round();
    let y = |value: f64| (10.0 + HEIGHT * (1.0 - value / top)).round();
    let points = |line: &Line| {
        let point = |it: &Sample| format!("{},{}", x(it.second as f64), y((line.value)(it)));
        line.samples.iter().map(point).collect::<Vec<_>>().join(" ")
    };
    html! {
        h2 { (title) }
        svg viewBox=(format!("0 0 {} {}", WIDTH + 2.0 * MARGIN, HEIGHT + 35.0)) role="img" aria-label=(title) {
            @for value in marks(step, top + step / 2.0) {
                line x1=(x(0.0)) x2=(x(seconds)) y1=(y(value)) y2=(y(value)) {}
                text x=(MARGIN - 6.0) y=(y(value) + 4.0) text-anchor="end" { (value) }
            }
            @for time in marks(step_for(length / 2.0), length) {
                text x=(x(time * unit_seconds)) y=(HEIGHT + 28.0) text-anchor="middle" { (time) " " (unit) }
            }
            @for line in lines { polyline class=(line.class) points=(points(line)) {} }
        }
    }
}

impl Simulation {
    pub fn new(figures: Figures) -> Self {
        Self { figures, compared: None }
    }

    pub fn warnings(&self) -> Vec<String> {
        let own = &self.figures.warnings;
        let others =
            self.compared.iter().flat_map(|it| &it.warnings).filter(|it| !own.contains(it));
        own.iter().cloned().chain(others.map(|it| format!("with --compare, {it}"))).collect()
    }

    pub fn table(&self) -> String {
        let own = rows(&self.figures);
        let table = match &self.compared {
            None => columns(["FIGURE", " VALUE"], own.map(|(name, value)| [name.into(), value])),
            Some(compared) => {
                let both = own.into_iter().zip(rows(compared));
                let rows = both.map(|((name, first), (_, second))| [name.into(), first, second]);
                columns(["FIGURE", " FIRST", " COMPARED"], rows)
            }
        };
        format!("{table}\n\n{CAVEAT}\n")
    }

    fn lines(&self, value: fn(&Sample) -> f64) -> Vec<Line<'_>> {
        let runs = ["first", "compared"]
            .into_iter()
            .zip([&self.figures].into_iter().chain(&self.compared));
        runs.map(|(class, run)| Line { class, samples: &run.samples, value }).collect()
    }

    pub fn html(&self) -> String {
        let mut prices = self.lines(|sample| sample.price_per_hour);
        let samples = &self.figures.samples;
        prices.insert(0, Line { class: "floor", samples, value: |sample| sample.floor_per_hour });
        let compared = self.compared.as_ref().map(rows);
        let body = html! {
            h1 { "A simulated timeline" }
            p { (CAVEAT) }
            @for warning in self.warnings() { p.warning { (warning) } }
            table {
                @if compared.is_some() { tr { th {} th.first { "First" } th.compared { "Compared" } } }
                @for (at, (name, value)) in rows(&self.figures).into_iter().enumerate() {
                    tr { th { (name) } td { (value) } @if let Some(rows) = &compared { td { (rows[at].1) } } }
                }
            }
            (chart("Bill per hour, with the floor as a dashed line", &prices))
            (chart("Nodes", &self.lines(|sample| sample.nodes as f64)))
            (chart("Pending pods", &self.lines(|sample| sample.pending_pods as f64)))
        };
        page("karpenter-capi simulate", body)
    }
}
