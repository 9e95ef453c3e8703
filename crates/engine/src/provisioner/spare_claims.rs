//! Finding the nodes that are still booting, and that no pod needs any more.
//!
//! Such a node would be paid for until it has come, taken some pods from the others, and been drained
//! again.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use karpenter_capi_core::{
    model::{keys, names::ClaimName},
    state::{
        boot_times::SLOW_BOOT,
        fact::Claim,
        index::Index,
        snapshot::{Role, Snapshot, is_for_pending_pods, is_retired},
    },
};
use karpenter_capi_planner::plan::{PlacedOn, Plan};

use crate::{outbox::Outbox, view::View};

/// Several plans in a row must have had no use for a claim, since a new one takes a whole boot.
const MIN_SPARE_TIME: Duration = Duration::from_secs(30);
/// How long a plan's verdict may be acted on.
const VERDICT_VALIDITY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct SpareClaims {
    /// The uptime since which no plan has used each claim.
    since: BTreeMap<ClaimName, Duration>,
    /// The claims that may be cancelled, until the uptime `due_until`.
    due: BTreeSet<ClaimName>,
    due_until: Duration,
}

/// How long the claim must be spare before it is cancelled. Returns `None` if it never is.
fn patience(index: &Index, claim: &Claim) -> Option<Duration> {
    // Moves and gangs see to their own claims.
    let is_for_pods =
        is_for_pending_pods(claim) && !claim.metadata.annotations.contains(keys::GANG);
    if !is_for_pods || claim.metadata.is_deleting() || claim.status.node_name.is_some() {
        return None;
    }
    Some(index.removes_unused_after(claim)?.max(MIN_SPARE_TIME))
}

pub fn may_cancel_any(index: &Index, boot_time: Duration) -> bool {
    boot_time >= SLOW_BOOT
        && index.our_claims().any(|claim| patience(index, claim).is_some())
        // The pods of nodes that are retired or migrated ask for room only now and then.
        && !index.claims.values().any(|claim| is_retired(claim))
        && !index.nodes.values().any(|node| node.is_being_migrated())
}

/// The claims without a Node on which the plan puts nothing.
pub fn unused_by(plan: &Plan, snapshot: &Snapshot) -> BTreeSet<ClaimName> {
    let mut booting: BTreeMap<_, _> =
        snapshot.nodes.iter().enumerate().filter(|(_, view)| view.node.is_none()).collect();
    let pool_of = |at: usize| snapshot.nodes[at].labels.value(keys::NODE_POOL);
    // Pods that exist are waiting for what the spare nodes of these pools take of a limit.
    let is_full = |at: usize| pool_of(at).is_some_and(|pool| plan.full_pools.contains(pool));
    let mut awaited = BTreeMap::<_, BTreeSet<_>>::new();
    for (pod, place) in &plan.placements {
        let PlacedOn::Existing(at) = *place else { continue };
        let role = snapshot.pods[*pod].role;
        if role != Role::Expected || !is_full(at) {
            booting.remove(&at);
        }
        if !snapshot.nodes[at].is_initialized && role == Role::Waiting && !is_full(at) {
            awaited.entry(pool_of(at)).or_default().insert(at);
        }
    }
    // Nobody knows which node will come first, so each that pods wait for keeps one spare. The
    // snapshot has the oldest claims first.
    booting.retain(|at, _| awaited.get_mut(&pool_of(*at)).and_then(BTreeSet::pop_first).is_none());
    booting.into_values().filter_map(|view| view.claim.clone()).collect()
}

impl SpareClaims {
    /// `spare` are the claims that the latest plan has no use for.
    pub(super) fn review(
        &mut self,
        view: &View,
        out: &mut Outbox,
        plan: &Plan,
        spare: BTreeSet<ClaimName>,
    ) {
        let uptime = view.now.uptime;
        let earlier = std::mem::take(self).since;
        self.due_until = uptime + VERDICT_VALIDITY;
        for name in spare {
            let Some(claim) = view.index.claims.get(&name) else { continue };
            let Some(mut patience) = patience(&view.index, claim) else { continue };
            let pool = claim.metadata.labels.value(keys::NODE_POOL);
            if pool.is_some_and(|pool| plan.full_pools.contains(pool)) {
                patience = MIN_SPARE_TIME;
            }
            let since = earlier.get(&name).copied().unwrap_or(uptime);
            if uptime >= since.saturating_add(patience) {
                self.due.insert(name.clone());
            }
            self.since.insert(name, since);
        }
        out.enqueue_claims(&self.due);
    }

    pub fn is_due(&self, claim: &str, uptime: Duration) -> bool {
        uptime < self.due_until && self.due.contains(claim)
    }
}
