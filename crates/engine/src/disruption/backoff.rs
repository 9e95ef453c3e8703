//! Backing off from moves that failed or were undone, and from rollouts whose nodes do not come up.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use karpenter_capi_core::{
    api::{
        condition::{ConditionUpdate, REPLACEMENT_FAILED, ROLLOUT_HEALTHY},
        kind::Kind,
    },
    model::{
        names::{PoolName, digest},
        pod::ShapeKey,
        price::Price,
    },
    state::stuck_pods::{FIRST_BACKOFF, MAX_MISSES},
    state::{
        fact::{Claim, Pool},
        index::Index,
        node_usage::BoundPod,
    },
};
use karpenter_capi_planner::disrupt::{
    Reason,
    blocker::{BlockedCandidate, Blocker},
    candidates::Candidate,
};
use serde_json::json;

use super::search::report_blocked;
use crate::{
    disruption::moves::{MoveId, StoredMove},
    events::{EventReason, warning},
    outbox::Outbox,
    protocol::ReconcileKey,
    view::View,
};

/// Launches that come this soon after a consolidation count against its saving.
const UNDO_WINDOW: Duration = Duration::from_mins(10);
const DELAY_AFTER_UNDO: Duration = Duration::from_mins(15);
const DELAY_AFTER_FAILED_CONSOLIDATION: Duration = Duration::from_secs(60);
const DELAY_AFTER_FAILED_REPLACEMENT: Duration = Duration::from_secs(15);
const DELAY_AFTER_PAUSED_ROLLOUT: Duration = Duration::from_mins(30);
const MAX_DELAY: Duration = Duration::from_hours(8);

/// A wait that doubles with each failure.
#[derive(Clone, Copy, Default)]
pub struct Backoff {
    failures: u32,
    /// The uptime at which the wait ends.
    pub until: Duration,
}

impl Backoff {
    pub(super) fn after_failed_move(&mut self, reason: Reason, uptime: Duration) {
        if reason.is_drift_or_expiry() {
            self.fail(DELAY_AFTER_FAILED_REPLACEMENT, uptime);
        } else {
            self.fail(DELAY_AFTER_FAILED_CONSOLIDATION, uptime);
        }
        // Each try may have launched a node, and a pod gets no more in a row when it is pending.
        if self.failures >= MAX_MISSES {
            self.until = self.until.max(uptime + FIRST_BACKOFF);
        }
    }

    fn fail(&mut self, first_delay: Duration, uptime: Duration) {
        if self.is_forgotten(uptime) {
            self.failures = 0;
        }
        self.until = uptime + (first_delay * (1 << self.failures.min(16))).min(MAX_DELAY);
        self.failures += 1;
    }

    fn is_forgotten(&self, uptime: Duration) -> bool {
        self.until + MAX_DELAY < uptime
    }
}

struct RecentConsolidation {
    id: MoveId,
    until: Duration,
    /// What later launches have left of the move's saving.
    saving: Price,
    pools: BTreeSet<PoolName>,
    pods: BTreeSet<ShapeKey>,
    cluster: ClusterDigest,
}

/// A digest of how many pods run, and of the objects that set sizes and prices.
#[derive(Clone, Copy, PartialEq)]
struct ClusterDigest(u64);

impl ClusterDigest {
    fn of(index: &Index) -> Self {
        let pods = index.reschedulable_pods();
        let settings = (index.pools.values().map(|it| &it.metadata))
            .chain(index.classes.values().map(|it| &it.metadata))
            .chain(index.catalogs.values().map(|it| &it.metadata))
            .chain(index.overlays.values().map(|it| &it.metadata));
        let generations: Vec<_> = settings.map(|it| (&it.uid, it.generation)).collect();
        Self(digest(json!([pods, generations]).to_string().as_bytes()))
    }
}

/// A kind of pod that was moved for nothing.
#[derive(Default)]
struct Undone {
    retry: Backoff,
    /// While the cluster is like this, the same move would end in the same way.
    futile_in: Option<ClusterDigest>,
}

impl Undone {
    fn holds(&self, uptime: Duration) -> bool {
        uptime < self.retry.until || self.futile_in.is_some()
    }
}

/// A pool whose drifted and expired nodes are not replaced, since a replacement failed to join.
struct PausedRollout {
    why: String,
    retry: Backoff,
    /// See [`templates_digest`]. A change may be the fix.
    templates: Option<u64>,
}

/// A digest of what the pool's nodes are made from. It is `None` while the NodeClass is not ready.
fn templates_digest(index: &Index, pool: &Pool) -> Option<u64> {
    let class = index.ready_class(&pool.spec.template.spec.node_class_ref).ok()?;
    let lineages: Vec<_> =
        class.blueprints.iter().map(|blueprint| &blueprint.stored_lineage).collect();
    Some(digest(json!([pool.spec.template, lineages]).to_string().as_bytes()))
}

#[derive(Default)]
pub struct DisruptionBackoff {
    recent_consolidations: Vec<RecentConsolidation>,
    undone: BTreeMap<ShapeKey, Undone>,
    paused_rollouts: BTreeMap<PoolName, PausedRollout>,
}

impl DisruptionBackoff {
    pub fn prune(&mut self, uptime: Duration) {
        self.recent_consolidations.retain(|recent| uptime < recent.until);
        self.undone.retain(|_, undone| undone.holds(uptime) || !undone.retry.is_forgotten(uptime));
    }

    /// One of a consolidation's nodes starts to drain.
    pub(super) fn on_consolidation(
        &mut self,
        view: &View,
        stored: &StoredMove,
        claim: &Claim,
        node: &str,
    ) {
        let index = &view.index;
        if !self.recent_consolidations.iter().any(|recent| recent.id == stored.id) {
            self.recent_consolidations.push(RecentConsolidation {
                id: stored.id.clone(),
                until: view.now.uptime + UNDO_WINDOW,
                saving: stored.saving_per_hour,
                pools: BTreeSet::new(),
                pods: BTreeSet::new(),
                cluster: ClusterDigest::of(index),
            });
        }
        let Some(recent) = self.recent_consolidations.iter_mut().find(|it| it.id == stored.id)
        else {
            return;
        };
        recent.pools.extend(index.pool_of(claim).map(|pool| PoolName::from(&pool.metadata.name)));
        let moved = index.pods_on(node).filter(|(_, pod)| pod.is_reschedulable());
        recent.pods.extend(moved.map(|(_, pod)| ShapeKey::of(&pod.identity, &pod.shape)));
    }

    /// If a launch for pending pods uses up a recent saving, that consolidation was for nothing.
    pub fn on_launch_for_pods(&mut self, pool: &PoolName, price: Price, uptime: Duration) {
        let recent = &mut self.recent_consolidations;
        let Some(at) = recent.iter().rposition(|it| uptime < it.until && it.pools.contains(pool))
        else {
            return;
        };
        recent[at].saving.0 -= price.0;
        if recent[at].saving.0 > 0 {
            return;
        }
        tracing::info!(nodepool = %pool, "a consolidation was undone: backing off from moving its pods again");
        let RecentConsolidation { pods, cluster, .. } = recent.remove(at);
        for pod in pods {
            let undone = self.undone.entry(pod).or_default();
            undone.retry.fail(DELAY_AFTER_UNDO, uptime);
            undone.futile_in = Some(cluster);
        }
    }

    pub(super) fn pause_rollout(
        &mut self,
        view: &View,
        out: &mut Outbox,
        pool: &Pool,
        blocker: &Blocker,
    ) {
        let name = PoolName::from(&pool.metadata.name);
        let why = format!(
            "Outdated nodes are no longer replaced, as a replacement failed to join ({blocker}). Fix \
             the templates or the pool to resume; until then one node is tried now and then"
        );
        let mut retry = self.paused_rollouts.get(&name).map(|it| it.retry).unwrap_or_default();
        if retry.until <= view.now.uptime {
            retry.fail(DELAY_AFTER_PAUSED_ROLLOUT, view.now.uptime);
        }
        out.emit(
            view,
            warning(EventReason::DisruptionBlocked, &why).on(Kind::NodePool, &pool.metadata),
        );
        let templates = templates_digest(&view.index, pool);
        self.paused_rollouts.insert(name, PausedRollout { why, retry, templates });
    }

    /// Takes up the pauses that an earlier controller stored in the pools' conditions.
    pub(super) fn resume_paused_rollouts(&mut self, view: &View) {
        for (name, pool) in &view.index.pools {
            let Some(condition) = pool.status.conditions.get(ROLLOUT_HEALTHY) else { continue };
            if condition.reason == REPLACEMENT_FAILED {
                let mut retry = Backoff::default();
                retry.fail(DELAY_AFTER_PAUSED_ROLLOUT, view.now.uptime);
                let why = condition.message.clone();
                let templates = templates_digest(&view.index, pool);
                self.paused_rollouts.insert(name.clone(), PausedRollout { why, retry, templates });
            }
        }
    }

    /// A node that comes up shows that the pool's templates work.
    pub fn resume_rollout(&mut self, pool: &str) {
        self.paused_rollouts.remove(pool);
    }

    /// The pool's condition `RolloutHealthy`, if its rollout is paused.
    pub fn rollout_condition(&self, pool: &str) -> Option<ConditionUpdate> {
        Some(ConditionUpdate::fails(REPLACEMENT_FAILED, &self.paused_rollouts.get(pool)?.why))
    }

    /// Takes from each candidate the reasons that are being backed off from. `rolling_out` are the
    /// pools that have a move for drift or expiry under way.
    pub(super) fn apply(
        &mut self,
        view: &View,
        out: &mut Outbox,
        candidates: &mut [Candidate],
        mut rolling_out: BTreeSet<PoolName>,
    ) {
        self.resume_rollouts_with_new_templates(&view.index, out);
        for node in candidates.iter_mut().filter(|node| node.outdated.is_some()) {
            let Some(paused) = self.paused_rollouts.get(&node.pool_name()) else { continue };
            // After each wait, one node is tried.
            if view.now.uptime < paused.retry.until || !rolling_out.insert(node.pool_name()) {
                node.outdated = None;
            }
            // A consolidation of the node would launch from the same templates.
            node.minimum_saving = None;
        }
        self.forget_futility_after_changes(view);
        self.skip_undone(view, out, candidates);
    }

    fn resume_rollouts_with_new_templates(&mut self, index: &Index, out: &mut Outbox) {
        self.paused_rollouts.retain(|name, paused| {
            if let Some(pool) = index.pools.get(name) {
                let Some(templates) = templates_digest(index, pool) else { return true };
                if *paused.templates.get_or_insert(templates) == templates {
                    return true;
                }
            }
            out.queue.enqueue(ReconcileKey::Pool(name.clone()));
            false
        });
    }

    /// The cluster is compared only after the wait, since pods are in transit during it.
    fn forget_futility_after_changes(&mut self, view: &View) {
        let mut present = None;
        for undone in self.undone.values_mut() {
            if let Some(then) = undone.futile_in
                && undone.retry.until <= view.now.uptime
                && then != *present.get_or_insert_with(|| ClusterDigest::of(&view.index))
            {
                undone.futile_in = None;
            }
        }
    }

    fn skip_undone(&self, view: &View, out: &mut Outbox, candidates: &mut [Candidate]) {
        let uptime = view.now.uptime;
        if !self.undone.values().any(|undone| undone.holds(uptime)) {
            return;
        }
        // Replicas share their shape, so its key is computed once for all of them.
        let mut answers = HashMap::new();
        let mut is_left_alone = |pod: &BoundPod| {
            *answers.entry((Arc::as_ptr(&pod.identity), Arc::as_ptr(&pod.shape))).or_insert_with(
                || {
                    let undone = self.undone.get(&ShapeKey::of(&pod.identity, &pod.shape));
                    undone.is_some_and(|undone| undone.holds(uptime))
                },
            )
        };
        for node in candidates {
            if node.minimum_saving.is_some() && node.usage.bound_pods.iter().any(&mut is_left_alone)
            {
                node.minimum_saving = None;
                let blocked = BlockedCandidate::new(
                    node,
                    Reason::Underutilized,
                    Blocker::ConsolidationUndone,
                );
                report_blocked(view, out, &blocked, EventReason::Unconsolidatable);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backoff_doubles_up_to_its_limit_and_is_forgotten_after_a_long_peace() {
        let mut backoff = Backoff::default();
        let hour = Duration::from_secs(3600);
        let mut wait = |at: u32| {
            backoff.fail(hour, hour * at);
            (backoff.until - hour * at).as_secs() / 3600
        };
        assert_eq!([0, 1, 3, 7, 15, 40].map(&mut wait), [1, 2, 4, 8, 8, 1]);
    }

    #[test]
    fn the_third_failed_move_in_a_row_waits_a_quarter_of_an_hour() {
        for (reason, expected) in [
            (Reason::Drifted, [15, 30, 900, 900, 900, 900, 960]),
            (Reason::Underutilized, [60, 120, 900, 900, 960, 1920, 3840]),
        ] {
            let mut backoff = Backoff::default();
            let waits = expected.map(|_| {
                let now = backoff.until;
                backoff.after_failed_move(reason, now);
                (backoff.until - now).as_secs()
            });
            assert_eq!(waits, expected, "{reason}");
        }
    }
}
