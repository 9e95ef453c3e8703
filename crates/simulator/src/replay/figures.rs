//! What a run cost, as its API server would have shown it.

use std::{collections::BTreeMap, time::Duration};

use karpenter_capi_core::model::{names::NamespacedName, price::Price};
use serde::Serialize;

/// The JSON form of these figures is a released format.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    /// A node is billed for as long as its NodeClaim exists.
    pub bill: f64,
    pub currency: String,
    /// This is `None` if no pod was asked for that fits a node.
    pub bill_over_floor: Option<f64>,
    pub pending_pod_minutes: u64,
    pub evicted: u64,
    pub launched: u64,
    pub jobs_done: u64,
    pub lost_job_minutes: u64,
    pub samples: Vec<Sample>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Sample {
    pub second: u64,
    pub price_per_hour: f64,
    pub floor_per_hour: f64,
    pub nodes: usize,
    pub pending_pods: usize,
}

#[derive(Default)]
pub struct Meter {
    pub figures: Figures,
    claims: BTreeMap<NamespacedName, Price>,
    price: Price,
    pending_seconds: f64,
    lost: Duration,
}

fn rounded(amount: f64) -> f64 {
    (amount * 1000.0).round() / 1000.0
}

impl Meter {
    /// `price` is `None` for a claim that is gone.
    pub fn note_claim(&mut self, key: &NamespacedName, price: Option<Price>) {
        let old = match price {
            Some(price) => self.claims.insert(key.clone(), price),
            None => self.claims.remove(key),
        };
        self.figures.launched += u64::from(old.is_none() && price.is_some());
        self.price.0 += price.unwrap_or_default().0 - old.unwrap_or_default().0;
    }

    pub fn note_lost_work(&mut self, ran_for: Duration) {
        self.lost += ran_for;
    }

    pub fn pass(&mut self, span: Duration, pending_pods: usize) {
        self.figures.bill += self.price.per_hour() * span.as_secs_f64() / 3600.0;
        self.pending_seconds += pending_pods as f64 * span.as_secs_f64();
    }

    pub fn sample(&mut self, now: Duration, pending_pods: usize) {
        self.figures.samples.push(Sample {
            second: now.as_secs(),
            price_per_hour: rounded(self.price.per_hour()),
            floor_per_hour: 0.0,
            nodes: self.claims.len(),
            pending_pods,
        });
    }

    /// `floors` has the floor per hour for each sample, which stands for `span` around its moment.
    pub fn finish(mut self, floors: &[f64], span: Duration) -> Figures {
        for (sample, floor) in self.figures.samples.iter_mut().zip(floors) {
            // An empty sum is a negative zero.
            sample.floor_per_hour = rounded(floor.abs());
        }
        let floor = floors.iter().sum::<f64>() * span.as_secs_f64() / 3600.0;
        Figures {
            bill: rounded(self.figures.bill),
            bill_over_floor: (floor > 0.0).then(|| rounded(self.figures.bill / floor)),
            pending_pod_minutes: (self.pending_seconds / 60.0).round() as u64,
            lost_job_minutes: (self.lost.as_secs_f64() / 60.0).round() as u64,
            ..self.figures
        }
    }
}
