//! Which of a plan's nodes for expected pods are launched now.

use karpenter_capi_core::state::snapshot::{Role, Snapshot};
use karpenter_capi_planner::plan::{Plan, PlannedClaim};

use super::Forecast;

/// A node for expected pods alone takes a pool to at most this share of a limit. The rest is left for
/// pods that were not expected.
const MAX_SHARE_OF_LIMIT: f64 = 0.9;
/// It must hold this share of the expected pods. Each small change in the forecast would otherwise buy
/// a small node.
const MIN_SHARE_OF_EXPECTED: f64 = 0.1;
/// Once this share of them has no room, any node will do, since the pool may have no larger one.
const URGENT_SHARE_WITHOUT_ROOM: f64 = 0.5;

pub fn expected_pods_on(planned: &PlannedClaim, snapshot: &Snapshot) -> usize {
    planned.pods.iter().filter(|pod| snapshot.pods[**pod].role == Role::Expected).count()
}

pub fn is_only_for_expected_pods(planned: &PlannedClaim, snapshot: &Snapshot) -> bool {
    expected_pods_on(planned, snapshot) == planned.pods.len()
}

/// How far the node may take its pool towards a limit or a ceiling.
pub fn share_of_limit(planned: &PlannedClaim, snapshot: &Snapshot) -> f64 {
    if is_only_for_expected_pods(planned, snapshot) { MAX_SHARE_OF_LIMIT } else { 1.0 }
}

/// For each of the plan's claims, whether it is left for a later plan.
pub fn postponed(plan: &Plan, snapshot: &Snapshot, forecast: &Forecast) -> Vec<bool> {
    let expected = snapshot.pods.iter().filter(|pod| pod.role == Role::Expected).count();
    let without_room: usize = plan.claims.iter().map(|it| expected_pods_on(it, snapshot)).sum();
    let enough = forecast.expected.load.min_share_without_room() * expected as f64;
    let is_too_early = !forecast.expected.wants_nodes() || (without_room as f64) < enough;
    let is_urgent = without_room as f64 >= URGENT_SHARE_WITHOUT_ROOM * expected as f64;
    let fewest_pods = if is_urgent { 0.0 } else { MIN_SHARE_OF_EXPECTED * expected as f64 };
    // A small node for the last few pods can wait until there are more.
    let is_remainder = |planned: &PlannedClaim| {
        let mut of_pool = plan.claims.iter().filter(|other| other.pool == planned.pool);
        of_pool.any(|other| other.pods.len() > 2 * planned.pods.len())
            || (planned.pods.len() as f64) < fewest_pods
    };
    let mut left = forecast.expected.most_on_own_nodes();
    let is_postponed = |planned: &PlannedClaim| {
        if !is_only_for_expected_pods(planned, snapshot) {
            return false;
        }
        let is_full = plan.full_pools.contains(&planned.pool);
        let is_mostly_unwanted = planned.pods.len() / 2 > left;
        if is_too_early || is_full || is_remainder(planned) || is_mostly_unwanted {
            return true;
        }
        left = left.saturating_sub(planned.pods.len());
        false
    };
    plan.claims.iter().map(is_postponed).collect()
}
