//! The gauges of where the money goes.

use std::{cmp::Reverse, collections::BTreeMap};

use jiff::Timestamp;
use karpenter_capi_core::{
    model::price::Price,
    state::{index::Index, spend::Spend},
};

use super::{Meter, Metric};

const MAX_NAMESPACES: usize = 50;
/// No namespace can have this name.
const OTHER_NAMESPACES: &str = "(others)";

pub fn read(meter: &mut Meter, index: &Index, now: Timestamp) {
    let spend = Spend::of(index, now);
    let currency = index.currency();
    let total = spend.total();
    let parts = [("compute", total.compute), ("disks", total.disks), ("licence", total.licence)];
    for (part, price) in parts {
        meter.add(Metric::ClusterPrice, &[part, currency], price.per_hour());
    }
    for (source, saving) in [("spot", spend.spot_saving()), ("commitments", spend.covered)] {
        meter.add(Metric::ClusterSavings, &[source, currency], saving.per_hour());
    }

    let mut namespaces = BTreeMap::<&str, Price>::new();
    let mut idle = Price(0);
    for vm in &spend.priced {
        let rest = spend.share_out(vm, |pod, _, share| {
            let sum = namespaces.entry(pod.namespace()).or_default();
            *sum = *sum + share;
        });
        idle = idle + rest;
    }
    meter.add(Metric::ClusterIdle, &[currency], idle.per_hour());
    let mut namespaces: Vec<_> = namespaces.into_iter().collect();
    namespaces.sort_by_key(|(_, price)| Reverse(*price));
    for (rank, (namespace, price)) in namespaces.into_iter().enumerate() {
        let name = if rank < MAX_NAMESPACES { namespace } else { OTHER_NAMESPACES };
        meter.add(Metric::NamespacePrice, &[name, currency], price.per_hour());
    }

    // Values of one series would add up, and commitments may have the same name.
    let unused: BTreeMap<_, _> =
        spend.commitments.iter().map(|it| (&it.commitment.name, it.unused_share)).collect();
    for (name, share) in unused {
        meter.add(Metric::CommitmentUnused, &[name], 100.0 * share);
    }
}
