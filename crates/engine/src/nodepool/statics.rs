//! Keeping a static pool at its `replicas`. Termination retires the surplus nodes.

use std::{sync::Arc, time::Duration};

use karpenter_capi_core::{
    api::{condition::INITIALIZED, kind::Kind},
    model::names::{ClaimName, PoolName},
    state::fact::{Claim, Pool},
};
use karpenter_capi_planner::{
    disrupt::statics::{StaticPool, is_in_pool, replacements},
    plan::draft,
};

use crate::{
    disruption::Disruption,
    events::{EventReason, warning},
    outbox::Outbox,
    protocol::ReconcileKey,
    termination::departures::Departures,
    view::View,
};

const RETRY_INTERVAL: Duration = Duration::from_secs(30);

/// Returns `None` unless the pool is static and may be scaled now.
pub fn scalable_pool<'a>(
    view: &'a View,
    disruption: &Disruption,
    departures: &Departures,
    pool: &'a Pool,
) -> Option<StaticPool<'a>> {
    let index = &view.index;
    let is_static = pool.spec.replicas.is_some() && view.settings.policy.gates.static_capacity;
    if !is_static || view.active_cluster().is_err() {
        return None;
    }
    // If a claim turns out to have been deleted by mistake, its node stays.
    let is_in_doubt = |claim: &Arc<Claim>| {
        is_in_pool(claim, pool)
            && claim.metadata.is_deleting()
            && index.machine_of(claim).is_some()
            && !departures.is_meant_to_go(claim)
    };
    if index.our_claims().any(is_in_doubt) {
        return None;
    }
    let replaced = replacements(index, pool, view.now.wall);
    StaticPool::of(index, pool, |claim| {
        disruption.has_launched_replacement(claim)
            || replaced.contains_key(claim.metadata.name.as_str())
            || disruption.is_timed_out_replacement(claim)
    })
}

/// A claim without a Node is deleted without being marked first, and a late watch may not show that
/// deletion yet. Another claim must not be chosen in its place meanwhile.
pub fn surplus(view: &View, departures: &Departures, pool: &StaticPool) -> Vec<ClaimName> {
    pool.surplus_including(view.now.wall, |claim| {
        departures.cause(&claim.metadata.name).is_some()
            && !claim.status.conditions.is_true(INITIALIZED)
    })
}

pub fn scale(
    view: &View,
    out: &mut Outbox,
    disruption: &Disruption,
    departures: &Departures,
    pool: &Pool,
) {
    let Some(static_pool) = scalable_pool(view, disruption, departures, pool) else { return };
    let name = PoolName::from(&pool.metadata.name);
    let key = ReconcileKey::Pool(name.clone());
    let missing = static_pool.missing();
    if missing > 0
        && let Some(until) = view.activity.awaits_moved_machines(view.now.uptime)
    {
        out.queue.requeue_at(&key, until);
        return;
    }
    let surplus = surplus(view, departures, &static_pool);
    // Which nodes cost least to lose changes with their pods, and a Node without a claim does not
    // enqueue its pool.
    if !surplus.is_empty() || static_pool.unclaimed_nodes() > 0 {
        out.requeue_after(view, &key, RETRY_INTERVAL);
    }
    out.enqueue_claims(&surplus);
    if missing == 0 {
        return;
    }
    match static_pool.new_nodes(view.bare_snapshot(), missing) {
        Ok(nodes) => {
            for planned in &nodes {
                let claim = draft::without_pods(pool, &out.new_claim_name(view, &name), planned);
                out.draft(claim);
            }
        }
        Err(why) => {
            let message = format!(
                "spec.replicas asks for {missing} more, but no node can be launched: {why}"
            );
            out.emit(
                view,
                warning(EventReason::FailedScaling, message).on(Kind::NodePool, &pool.metadata),
            );
            out.requeue_after(view, &key, RETRY_INTERVAL);
        }
    }
}
