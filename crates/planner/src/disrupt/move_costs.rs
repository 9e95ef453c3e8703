//! What a consolidation costs besides its evictions: the work that Jobs lose, and the time for which
//! old and new nodes are both paid.

use std::time::Duration;

use jiff::Timestamp;
use karpenter_capi_core::{
    model::{
        duration::after,
        names::NamespacedName,
        price::Price,
        quantity::{PODS, Resources},
    },
    state::{fact::NodeRow, index::Index, pod::OwnerKind},
};

/// A Job's pod that is younger than this is likely to end soon, and is left to finish.
pub const SHORT_JOB: Duration = Duration::from_hours(1);
/// What [`Pace::needed_score`] is while pods are leaving fast.
const SCORE_WHILE_SHRINKING: f64 = 2.6;
/// What it is just after any change, and after how many boots it has fallen to zero.
const SCORE_WHILE_CHANGING: f64 = 1.6;
const BOOTS_UNTIL_STEADY: f64 = 8.0;

/// The pods of Jobs on one node. An evicted one starts again from the beginning.
#[derive(Clone)]
pub struct JobWork {
    /// A pod that is younger than [`SHORT_JOB`].
    pub short_job: Option<NamespacedName>,
    /// The share of the node that the pods request, by the resource of which they take most.
    share: f64,
}

impl JobWork {
    pub fn on(index: &Index, node: &NodeRow, now: Timestamp) -> Option<Self> {
        if !index.node_usage(&node.metadata.name).has_job_pods {
            return None;
        }
        let mut requests = Resources::default();
        let mut short_job = None;
        for (name, pod) in index.pods_on(&node.metadata.name) {
            if pod.owner_kind == OwnerKind::Job && pod.is_placed() && pod.eviction_cost > 0.0 {
                requests.add(&pod.shape.requests);
                if now < after(pod.created, SHORT_JOB) {
                    short_job = Some(name.clone());
                }
            }
        }
        requests.remove(PODS)?;
        let shares = requests.iter().map(|(resource, amount)| {
            amount.0 as f64 / node.allocatable.amount(resource).0.max(1) as f64
        });
        Some(Self { short_job, share: shares.fold(0.0, f64::max).min(1.0) })
    }

    /// The least that a move must save to make up for the lost work. A pod is taken to run for as long
    /// again as it has run, so the hours that are lost and the hours that are saved cancel out.
    pub fn minimum_saving(&self, node_price: Price) -> Price {
        Price((node_price.0 as f64 * self.share) as i64)
    }
}

/// How the demand for nodes has changed lately.
#[derive(Clone, Copy, Default)]
pub struct Demand {
    /// For how long it has been about the same.
    pub steady_for: Duration,
    /// Whether pods are leaving fast, so that some nodes are about to run dry.
    pub is_shrinking: bool,
}

/// How quickly nodes come, and how quickly the workloads change.
#[derive(Clone, Copy)]
pub struct Pace {
    pub boot_time: Duration,
    pub demand: Demand,
}

impl Pace {
    /// How long a move takes to save what its replacements cost while they boot.
    pub fn payback_time(self, saving: Price, replacements: Price) -> Duration {
        let boots = replacements.0 as f64 / saving.0.max(1) as f64;
        Duration::try_from_secs_f64(self.boot_time.as_secs_f64() * boots).unwrap_or(Duration::MAX)
    }

    /// The highest price of replacements that pay back within the horizon, for nodes that cost `freed`.
    pub fn most_that_pays_back(self, freed: Price) -> Price {
        let share = self.horizon().div_duration_f64(self.horizon() + self.boot_time);
        Price((freed.0 as f64 * share).ceil() as i64)
    }

    /// How long a saving is expected to last. Workloads are taken to stay as they are for as long
    /// again as they have, and one boot more.
    pub fn horizon(self) -> Duration {
        self.demand.steady_for + self.boot_time
    }

    pub fn has_come_to_rest(self) -> bool {
        !self.demand.is_shrinking && self.demand.steady_for >= self.boot_time
    }

    /// The share of a pool's price that a move must save, for each share of its pods that it evicts.
    /// While pods are leaving, a node that is kept a little longer will have fewer to evict.
    pub fn needed_score(self) -> f64 {
        if self.demand.is_shrinking {
            return SCORE_WHILE_SHRINKING;
        }
        let boots = self.demand.steady_for.div_duration_f64(self.boot_time);
        SCORE_WHILE_CHANGING * (1.0 - boots / BOOTS_UNTIL_STEADY).max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replacements_pay_back_in_time_up_to_the_price_that_the_search_stops_at() {
        let freed = Price(1_000_000);
        for steady_minutes in [0, 1, 4, 30, 600] {
            let demand =
                Demand { steady_for: Duration::from_mins(steady_minutes), is_shrinking: false };
            let pace = Pace { boot_time: Duration::from_mins(4), demand };
            let pays_back = |price: i64| {
                pace.payback_time(Price(freed.0 - price), Price(price)) <= pace.horizon()
            };
            let most = pace.most_that_pays_back(freed).0;
            assert!(pays_back(most - 1) && !pays_back(most + 1), "{steady_minutes} minutes");
        }
    }
}
