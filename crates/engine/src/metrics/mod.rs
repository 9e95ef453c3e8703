//! Metrics. Counters are kept as things happen. Gauges are read from the index at a scrape, so that
//! none outlives its object.

mod counting;
mod gauges;
mod meter;
mod names;
mod objects;
mod scrape;
mod spend;
mod waits;

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use karpenter_capi_core::model::names::NamespacedName;

use crate::task::PlannerTaskKind;

pub(crate) use counting::{ClaimCauses, MoveLabels};
pub use meter::{Line, Meter};
pub use names::{Definition, Form, Metric, Per};
pub use objects::{NODE_LABELS, Objects};
pub use scrape::{Scrape, type_of};

#[derive(Default)]
pub(crate) struct Metrics {
    pub meter: Meter,
    waits: BTreeMap<NamespacedName, waits::Wait>,
    /// The uptime at which each running task began, and how many pods it has.
    running: BTreeMap<PlannerTaskKind, (Duration, usize)>,
    ignored_pods: usize,
}

/// One cluster at one scrape.
#[derive(Default)]
pub struct Readings {
    pub meter: Meter,
    pub objects: Objects,
}

fn seconds_between(start: Timestamp, end: Timestamp) -> f64 {
    end.duration_since(start).as_secs_f64().max(0.0)
}
