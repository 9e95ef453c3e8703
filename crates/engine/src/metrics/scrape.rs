//! Prometheus's text format. The client crates build a whole scrape in memory, and this is made a piece at a time.

use std::{fmt::Write, ops::Range};

use crate::metrics::{Definition, Form, Line, Metric, Readings};

/// How many nodes or pods go into one piece.
const PIECE: usize = 200;

/// Readings, each with its label `cluster`, which is left out if empty.
pub struct Scrape(pub Vec<(String, Readings)>);

fn write_line(
    text: &mut String,
    name: &str,
    cluster: &str,
    Line { suffix, labels, bound, value }: Line,
) {
    let bound = bound
        .map(|(label, it)| (label, if it.is_finite() { it.to_string() } else { "+Inf".into() }));
    let all = [("cluster", cluster)].into_iter().chain(labels.iter().copied());
    // To Prometheus, an empty label is an absent one.
    let all = all
        .chain(bound.iter().map(|(label, it)| (*label, it.as_str())))
        .filter(|(_, it)| !it.is_empty());
    text.extend(["karpenter_", name, suffix]);
    let mut separator = '{';
    for (label, value) in all {
        text.push(std::mem::replace(&mut separator, ','));
        text.extend([label, "=\""]);
        for letter in value.chars() {
            match letter {
                '\\' | '"' => text.extend(['\\', letter]),
                '\n' => text.push_str("\\n"),
                _ => text.push(letter),
            }
        }
        text.push('"');
    }
    _ = writeln!(text, "{} {value}", if separator == ',' { "}" } else { "" });
}

pub fn type_of(form: Form) -> &'static str {
    match form {
        Form::Counter => "counter",
        Form::Gauge => "gauge",
        Form::Histogram(_) => "histogram",
        Form::Summary => "summary",
    }
}

impl Scrape {
    fn head(&self, metric: Metric) -> String {
        let Definition { form, name, help, .. } = metric.definition();
        let mut text =
            format!("# HELP karpenter_{name} {help}.\n# TYPE karpenter_{name} {}\n", type_of(form));
        for (cluster, readings) in &self.0 {
            readings.meter.lines(metric, &mut |line| write_line(&mut text, name, cluster, line));
        }
        text
    }

    fn objects(&self, metric: Metric, cluster: usize, range: Range<usize>) -> String {
        let (cluster, readings) = &self.0[cluster];
        let name = metric.definition().name;
        let mut text = String::new();
        for at in range {
            readings
                .objects
                .lines(metric, at, &mut |line| write_line(&mut text, name, cluster, line));
        }
        text
    }

    pub fn into_pieces(self) -> impl Iterator<Item = String> + Send {
        let mut pieces = Vec::new();
        for metric in Metric::ALL {
            pieces.push((*metric, None));
            for (cluster, (_, readings)) in self.0.iter().enumerate() {
                let count = readings.objects.count(metric.definition().per);
                pieces.extend(
                    (0..count)
                        .step_by(PIECE)
                        .map(|at| (*metric, Some((cluster, at..count.min(at + PIECE))))),
                );
            }
        }
        let text = move |piece| match piece {
            (metric, None) => self.head(metric),
            (metric, Some((cluster, range))) => self.objects(metric, cluster, range),
        };
        pieces.into_iter().map(text).filter(|text| !text.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_stays_text() {
        let mut readings = Readings::default();
        readings.meter.count(Metric::NodesCreated, &["a\"} 9\nevil\\", ""]);
        readings.meter.add(Metric::NodeCount, &[], 3.0);
        let text: String = Scrape(vec![(String::new(), readings)]).into_pieces().collect();
        let lines: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
        let escaped = r#"karpenter_nodes_created_total{nodepool="a\"} 9\nevil\\"} 1"#;
        assert_eq!(lines, ["karpenter_cluster_state_node_count 3", escaped]);
    }
}
