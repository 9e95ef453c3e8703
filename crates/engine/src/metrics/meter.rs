//! Series that are kept between scrapes.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use karpenter_capi_core::model::Text;

use super::{Form, Metric};

/// Whoever can write a NodeClaim chooses its labels, so the series are capped.
const MAX_SERIES: usize = 5000;
const QUANTILES: [f64; 5] = [0.0, 0.5, 0.9, 0.99, 1.0];
/// A summary's quantiles are of this many of its latest observations.
const WINDOW: usize = 500;
/// This is long enough for a deleted pool's last counts to be scraped.
const ORPHAN_LIFETIME: Duration = Duration::from_secs(15 * 60);

#[derive(Clone, Default)]
struct Cell {
    sum: f64,
    count: u64,
    buckets: Vec<u64>,
    latest: VecDeque<f64>,
    /// Since when its pool has been gone.
    orphaned_at: Option<Duration>,
}

/// One line of a metric. `bound` is a bucket's or a quantile's label.
pub struct Line<'a> {
    pub suffix: &'static str,
    pub labels: &'a [(&'static str, &'a str)],
    pub bound: Option<(&'static str, f64)>,
    pub value: f64,
}

impl<'a> Line<'a> {
    pub fn plain(labels: &'a [(&'static str, &'a str)], value: f64) -> Self {
        Self { suffix: "", labels, bound: None, value }
    }
}

#[derive(Clone, Default)]
pub struct Meter(BTreeMap<(Metric, Vec<Text>), Cell>);

impl Meter {
    /// Adds to a counter or gauge, or observes. `labels` are the values, in the definition's order.
    pub fn add(&mut self, metric: Metric, labels: &[&str], value: f64) {
        let definition = metric.definition();
        let key = (metric, labels.iter().map(Text::new).collect());
        debug_assert_eq!(labels.len(), definition.labels.len(), "{metric:?}");
        if definition.form != Form::Gauge
            && self.0.len() >= MAX_SERIES
            && !self.0.contains_key(&key)
        {
            return;
        }
        let cell = self.0.entry(key).or_default();
        cell.sum += value;
        cell.count += 1;
        match definition.form {
            Form::Counter | Form::Gauge => {}
            Form::Histogram(bounds) => {
                cell.buckets.resize(bounds.len(), 0);
                for (count, bound) in cell.buckets.iter_mut().zip(bounds) {
                    *count += u64::from(value <= *bound);
                }
            }
            Form::Summary => {
                cell.latest.truncate(WINDOW - 1);
                cell.latest.push_front(value);
            }
        }
    }

    pub fn count(&mut self, metric: Metric, labels: &[&str]) {
        self.add(metric, labels, 1.0);
    }

    pub fn prune(&mut self, uptime: Duration, has_pool: impl Fn(&str) -> bool) {
        self.0.retain(|(metric, values), cell| {
            let pool = metric
                .definition()
                .labels
                .iter()
                .zip(values)
                .find(|(label, _)| **label == "nodepool");
            let is_orphan = pool.is_some_and(|(_, pool)| !pool.is_empty() && !has_pool(pool));
            cell.orphaned_at = is_orphan.then(|| cell.orphaned_at.unwrap_or(uptime));
            cell.orphaned_at.is_none_or(|at| uptime < at + ORPHAN_LIFETIME)
        });
    }

    pub fn lines(&self, metric: Metric, emit: &mut dyn FnMut(Line)) {
        let definition = metric.definition();
        for ((_, values), cell) in
            self.0.range((metric, Vec::new())..).take_while(|((it, _), _)| *it == metric)
        {
            let labels: Vec<_> =
                definition.labels.iter().copied().zip(values.iter().map(Text::as_str)).collect();
            let mut line =
                |suffix, bound, value| emit(Line { suffix, labels: &labels, bound, value });
            match definition.form {
                Form::Counter | Form::Gauge => {
                    line("", None, cell.sum);
                    continue;
                }
                Form::Histogram(bounds) => {
                    let buckets =
                        bounds.iter().zip(&cell.buckets).chain([(&f64::INFINITY, &cell.count)]);
                    for (bound, count) in buckets {
                        line("_bucket", Some(("le", *bound)), *count as f64);
                    }
                }
                Form::Summary => {
                    let mut sorted = Vec::from(cell.latest.clone());
                    sorted.sort_by(f64::total_cmp);
                    for quantile in QUANTILES {
                        let rank = (quantile * sorted.len() as f64).ceil() as usize;
                        line("", Some(("quantile", quantile)), sorted[rank.saturating_sub(1)]);
                    }
                }
            }
            line("_sum", None, cell.sum);
            line("_count", None, cell.count as f64);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(meter: &Meter, metric: Metric) -> Vec<f64> {
        let mut all = Vec::new();
        meter.lines(metric, &mut |line| all.push(line.value));
        all
    }

    #[test]
    fn buckets_accumulate_and_quantiles_follow_the_latest() {
        let mut meter = Meter::default();
        for score in [0.25, 0.5, 11.0] {
            meter.add(Metric::BalancedScore, &["a", "b", "c"], score);
        }
        assert_eq!(
            values(&meter, Metric::BalancedScore),
            [0., 1., 1., 2., 2., 2., 2., 2., 3., 11.75, 3.]
        );
        for seconds in 1..=600 {
            meter.add(Metric::PodStartup, &[], seconds.into());
        }
        assert_eq!(
            values(&meter, Metric::PodStartup),
            [101., 350., 550., 595., 600., 180_300., 600.]
        );
    }

    #[test]
    fn series_are_bounded_and_go_after_their_pool() {
        let mut meter = Meter::default();
        for pool in 0..2 * MAX_SERIES {
            meter.count(Metric::NodesDrained, &[&pool.to_string()]);
        }
        meter.prune(Duration::ZERO, |pool| pool == "7");
        assert_eq!(values(&meter, Metric::NodesDrained).len(), MAX_SERIES);
        meter.prune(ORPHAN_LIFETIME, |pool| pool == "7");
        assert_eq!(values(&meter, Metric::NodesDrained), [1.0]);
    }
}
