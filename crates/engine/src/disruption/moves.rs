//! A move from its decision to its drain. It is stored on its claims before anything else happens.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use karpenter_capi_core::{
    api::condition::{INITIALIZED, stored_time},
    model::{
        Text, brief_list,
        duration::after,
        keys,
        names::{ClaimName, NamespacedName, Uid},
        price::Price,
    },
    state::{
        fact::{Claim, Pool},
        handover::Handover,
        index::Index,
        snapshot::Snapshot,
    },
};
use karpenter_capi_planner::{
    disrupt::{
        Move, Reason,
        blocker::{BlockedCandidate, Blocker},
        budgets::DisruptionBudgets,
        candidates::Candidate,
        cause::{Cause, LaunchCause},
        displaced::MissingPods,
        statics::{StaticPool, is_in_pool, replaced_by, replacements},
    },
    plan::{Plan, draft},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    disruption::{Disruption, DisruptionContext},
    events::{EventReason, normal},
    metrics::MoveLabels,
    outbox::Outbox,
    protocol::ReconcileKey,
    view::View,
};

/// This is time for a binding that kube-scheduler decided on just before it saw our taint.
const SETTLE_DELAY: Duration = Duration::from_millis(500);
/// The least time that a move gets, also after an outage. A replacement gets as long to initialize
/// if its NodeClass says Never.
const MOVE_TIMEOUT: Duration = Duration::from_mins(10);
/// How long a move keeps its nodes tainted while its pool's disruption has stopped.
const MAX_STOP: Duration = Duration::from_mins(5);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct MoveId(Text);

/// The annotation `move`, which is stored as JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoredMove {
    pub id: MoveId,
    pub reason: Reason,
    pub replacements: Vec<ClaimName>,
    pub deadline: Time,
    pub saving_per_hour: Price,
    pub summary: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    /// The move's claims are being annotated, and its Nodes tainted.
    Recording,
    /// The move waits for its replacements, and then until this uptime.
    Waiting(Duration),
    /// A simulation is checking that the pods still have somewhere to go.
    Checking,
    ApprovedToDrain(Approval),
    /// All of the move's claims are deleted.
    Draining,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Approval {
    /// The uptime after which the move has to be checked again.
    pub until: Duration,
    /// The pods that the check found room for.
    pub pods: BTreeSet<Uid>,
    /// The claims on whose nodes a live list has since shown no other pods.
    pub listed: BTreeSet<ClaimName>,
}

pub struct ActiveMove {
    pub(super) stored: StoredMove,
    /// The value that the claims' annotation must have.
    pub(super) annotation: Text,
    pub(super) phase: Phase,
    pub(super) claims: BTreeSet<ClaimName>,
    /// The replacements that are created once the move is stored.
    drafts: Vec<Claim>,
    /// Why we deleted one of the replacements.
    lost_replacement: Option<(Cause, String)>,
    /// Since when the check before the drain has been failing.
    pub(super) blocked_since: Option<Duration>,
    /// Since when the move has waited for evicted pods that are overdue.
    stopped_since: Option<Duration>,
    /// When a pod on the move's nodes was last seen to wait for its successor.
    handing_over_at: Option<Timestamp>,
}

/// Whose fault it is that a move is cancelled. This decides what backs off.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// The cluster or its settings have changed.
    Nobody,
    /// The move could not be made, and would likely fail again.
    Move,
    /// A replacement did not become a working node.
    Replacement,
}

pub(super) struct Cancellation(pub Fault, pub Blocker);

impl ActiveMove {
    fn new(stored: StoredMove, claims: BTreeSet<ClaimName>, drafts: Vec<Claim>) -> Self {
        Self {
            annotation: json!(stored).to_string().into(),
            stored,
            phase: Phase::Recording,
            claims,
            drafts,
            lost_replacement: None,
            blocked_since: None,
            stopped_since: None,
            handing_over_at: None,
        }
    }

    pub fn replacements(&self) -> &[ClaimName] {
        &self.stored.replacements
    }

    /// The move's claims that have not been deleted yet.
    pub(super) fn live_claims<'a>(&self, index: &'a Index) -> impl Iterator<Item = &'a Arc<Claim>> {
        let claims = self.claims.iter().filter_map(|name| index.claims.get(name));
        claims.filter(|claim| !claim.metadata.is_deleting())
    }

    /// The replacements that are not initialized yet.
    pub(super) fn awaited_replacements(&self, index: &Index) -> Vec<ClaimName> {
        let is_initialized = |name: &ClaimName| {
            index.claims.get(name).is_some_and(|claim| claim.status.conditions.is_true(INITIALIZED))
        };
        self.stored.replacements.iter().filter(|name| !is_initialized(name)).cloned().collect()
    }

    /// The pods on the move's nodes that wait for their successors.
    pub(super) fn handovers<'a>(
        &self,
        index: &'a Index,
    ) -> Vec<(&'a NamespacedName, &'a Handover)> {
        let nodes = self.live_claims(index).filter_map(|claim| claim.status.node_name.as_ref());
        nodes.flat_map(|node| index.handovers_on(node)).collect()
    }

    fn check_handovers(&mut self, view: &View) -> Result<(), Blocker> {
        for (pod, handover) in self.handovers(&view.index) {
            if handover.is_overdue(view.now.wall) {
                return Err(Blocker::SuccessorNotReady(pod.clone()));
            }
            self.handing_over_at = Some(view.now.wall);
        }
        Ok(())
    }

    fn is_recorded(&self, index: &Index) -> bool {
        self.live_claims(index).all(|claim| {
            claim.metadata.annotations.get(keys::MOVE) == Some(&self.annotation)
                && index.node_of(claim).is_none_or(|node| node.has_taint(keys::DISRUPTED_TAINT))
        })
    }

    /// Takes the move to its next phase if it is ready for that.
    fn advance(&mut self, view: &View, out: &mut Outbox) -> Result<(), Cancellation> {
        let index = &view.index;
        let uptime = view.now.uptime;
        match &self.phase {
            Phase::Recording if self.is_recorded(index) => {
                self.launch_replacements(view, out);
                return Ok(());
            }
            // The drafts are not in the index yet. A resumed move has no drafts, and its nodes are
            // not tainted again for a replacement that will never come.
            Phase::Recording if !self.drafts.is_empty() => {}
            Phase::ApprovedToDrain(approval) if approval.until <= uptime => {
                self.phase = Phase::Waiting(uptime);
                return Ok(());
            }
            _ => self.check_replacements(index)?,
        }
        if matches!(self.phase, Phase::Waiting(_)) && !self.awaited_replacements(index).is_empty() {
            self.phase = Phase::Waiting(uptime + SETTLE_DELAY);
        }
        self.check_deadline(view)
    }

    /// Pods that start slowly stop a pool for a while, and that is no reason to give up replacements
    /// that are paid for.
    fn check_not_stopped(
        &mut self,
        missing: Option<MissingPods>,
        uptime: Duration,
    ) -> Result<(), Cancellation> {
        let Some(missing) = missing else {
            self.stopped_since = None;
            return Ok(());
        };
        let since = *self.stopped_since.get_or_insert(uptime);
        let has_launched = self.drafts.is_empty() && !self.stored.replacements.is_empty();
        if has_launched && uptime < since + MAX_STOP {
            return Ok(());
        }
        Err(Cancellation(Fault::Nobody, Blocker::PodsNotBack(missing)))
    }

    fn launch_replacements(&mut self, view: &View, out: &mut Outbox) {
        self.phase = Phase::Waiting(view.now.uptime + SETTLE_DELAY);
        if self.drafts.is_empty() {
            return;
        }
        let StoredMove { reason, summary, replacements, .. } = &self.stored;
        let launching = normal(EventReason::DisruptionLaunching, format!("{reason}: {summary}"));
        let waiting =
            format!("Waiting for NodeClaim {} to be initialized", brief_list(replacements));
        for name in &self.claims {
            out.emit_on_claim_and_node(view, name, launching.clone());
            out.emit_on_claim_and_node(
                view,
                name,
                normal(EventReason::DisruptionWaitingReadiness, &waiting),
            );
        }
        for draft in std::mem::take(&mut self.drafts) {
            out.draft(draft);
        }
    }

    fn check_replacements(&self, index: &Index) -> Result<(), Cancellation> {
        let is_gone =
            |name: &&ClaimName| index.claims.get(*name).is_none_or(|it| it.metadata.is_deleting());
        let Some(claim) = self.stored.replacements.iter().find(is_gone).cloned() else {
            return Ok(());
        };
        let Some((cause, why)) = self.lost_replacement.clone() else {
            return Err(Cancellation(Fault::Move, Blocker::ReplacementGone(claim)));
        };
        let fault = if cause.blames_templates() { Fault::Replacement } else { Fault::Move };
        Err(Cancellation(fault, Blocker::ReplacementGivenUp { claim, why }))
    }

    fn check_deadline(&self, view: &View) -> Result<(), Cancellation> {
        let now = view.now.wall;
        let active_since = view.activity.active_since().unwrap_or(now);
        let counted_from = self.handing_over_at.map_or(active_since, |at| at.max(active_since));
        if now < self.stored.deadline.0.max(after(counted_from, MOVE_TIMEOUT)) {
            return Ok(());
        }
        let late = self.awaited_replacements(&view.index);
        if late.is_empty() || !self.drafts.is_empty() {
            return Err(Cancellation(Fault::Move, Blocker::MoveTimedOut));
        }
        Err(Cancellation(Fault::Replacement, Blocker::ReplacementsTimedOut(late)))
    }
}

impl Disruption {
    pub fn move_of(&self, claim: &str) -> Option<&ActiveMove> {
        self.moves.get(self.claims.get(claim)?.move_id.as_ref()?)
    }

    /// Whether the claim's move has launched a replacement, which then counts in its place.
    pub fn has_launched_replacement(&self, claim: &Claim) -> bool {
        self.move_of(&claim.metadata.name)
            .is_some_and(|it| it.drafts.len() < it.stored.replacements.len())
    }

    /// Whether the claim was launched for a move that has timed out, and is still not initialized.
    pub fn is_timed_out_replacement(&self, claim: &Claim) -> bool {
        !claim.status.conditions.is_true(INITIALIZED)
            && self
                .claims
                .get(&claim.metadata.name)
                .is_some_and(|state| state.is_timed_out_replacement)
    }

    pub fn launch_cause(&self, claim: &str) -> LaunchCause {
        let mut moves = self.moves.values().map(|active| &active.stored);
        match moves.find(|stored| stored.replacements.iter().any(|name| **name == *claim)) {
            Some(stored) => LaunchCause::Replacement(stored.reason),
            None => LaunchCause::Provisioned,
        }
    }

    pub fn on_deletion_decided(&mut self, claim: &ClaimName, cause: Cause, why: &str) {
        for active in self.moves.values_mut() {
            if active.stored.replacements.contains(claim) {
                active.lost_replacement = Some((cause, why.into()));
            }
        }
    }

    pub(super) fn resume_moves(&mut self, cx: &mut DisruptionContext) {
        let mut found = BTreeMap::new();
        for claim in cx.view.index.our_claims() {
            let Some(annotation) = claim.metadata.annotations.value(keys::MOVE) else { continue };
            let Ok(stored) = serde_json::from_str::<StoredMove>(annotation) else { continue };
            let (_, claims) = found.entry(stored.id.clone()).or_insert((stored, BTreeSet::new()));
            claims.insert((&claim.metadata.name).into());
        }
        for (stored, claims) in found.into_values() {
            tracing::info!(reason = %stored.reason, "resuming a move: {}", stored.summary);
            self.add_move(cx.out, ActiveMove::new(stored, claims, Vec::new()));
        }
    }

    fn add_move(&mut self, out: &mut Outbox, active: ActiveMove) {
        for name in &active.claims {
            self.claims.entry(name).move_id = Some(active.stored.id.clone());
        }
        out.enqueue_claims(&active.claims);
        self.moves.insert(active.stored.id.clone(), active);
    }

    /// Returns the nodes of the moves that cannot begin.
    pub(super) fn begin_moves(
        &mut self,
        cx: &mut DisruptionContext,
        moves: Vec<Move>,
        snapshot: &Snapshot,
    ) -> Vec<BlockedCandidate> {
        let mut blocked = Vec::new();
        if moves.is_empty() {
            return blocked;
        }
        let mut budgets = self.budgets(cx.view, cx.departures);
        for mut decided in moves {
            let mut remaining = budgets.clone();
            let checked = self
                .check_still_allowed(cx, &decided, &mut remaining)
                .and_then(|()| self.add_static_replacement(cx.view, &mut decided));
            if let Err(blocker) = checked {
                let nodes = decided.nodes.iter();
                blocked.extend(
                    nodes.map(|it| BlockedCandidate::new(it, decided.reason, blocker.clone())),
                );
                continue;
            }
            budgets = remaining;
            self.begin_move(cx, &decided, snapshot);
        }
        blocked
    }

    /// The cluster may have changed while the simulation ran.
    fn check_still_allowed(
        &self,
        cx: &DisruptionContext,
        decided: &Move,
        budgets: &mut DisruptionBudgets,
    ) -> Result<(), Blocker> {
        let view = cx.view;
        view.sees_all_protections().map_err(Blocker::CannotObserve)?;
        for node in &decided.nodes {
            let name = node.name();
            let is_free =
                view.index.claims.get(&name).is_some_and(|claim| !claim.metadata.is_deleting())
                    && self.claims.get(&name).is_some_and(|state| state.move_id.is_none())
                    && cx.provisioner.nominated_until(&name) <= view.now.uptime;
            if !is_free || !budgets.take_for(node, decided.reason) {
                return Err(Blocker::JustTaken);
            }
        }
        Ok(())
    }

    /// A static node is replaced one for one, whatever its pods need.
    fn add_static_replacement(&self, view: &View, decided: &mut Move) -> Result<(), Blocker> {
        let Some(node) = decided.nodes.first().filter(|node| node.is_static()) else {
            return Ok(());
        };
        let Some(pool) = node.pool() else { return Ok(()) };
        let replaced = replacements(&view.index, pool, view.now.wall);
        if let Some(replacement) = replaced.get(&node.name()) {
            if !replacement.status.conditions.is_true(INITIALIZED) {
                return Err(Blocker::ReplacementStarting);
            }
            decided.plan.claims.clear();
            return Ok(());
        }
        let is_replaced = |claim: &Claim| {
            self.has_launched_replacement(claim)
                || replaced.contains_key(claim.metadata.name.as_str())
        };
        let mut static_pool =
            StaticPool::of(&view.index, pool, is_replaced).ok_or(Blocker::PoolCannotScale)?;
        if static_pool.is_above_replicas() {
            return Err(Blocker::AboveReplicas);
        }
        let drafts = self.moves.values().flat_map(|active| &active.drafts);
        let drafted = drafts.filter(|draft| is_in_pool(draft, pool)).count();
        static_pool.headroom = static_pool.headroom.saturating_sub(drafted);
        decided.plan.claims =
            static_pool.new_nodes(view.bare_snapshot(), 1).map_err(Blocker::CannotLaunch)?;
        Ok(())
    }

    fn begin_move(&mut self, cx: &mut DisruptionContext, decided: &Move, snapshot: &Snapshot) {
        let stored = StoredMove {
            id: MoveId(cx.out.random_id()),
            reason: decided.reason,
            replacements: Vec::new(),
            deadline: stored_time(cx.view.now.wall),
            saving_per_hour: decided.saving().max(Price(0)),
            summary: decided.summary(cx.view.index.currency()),
        };
        cx.out.metrics.count_move(decided);
        tracing::info!(reason = %stored.reason, "starting a move: {}", stored.summary);
        let claims = decided.nodes.iter().map(Candidate::name).collect();
        self.record_move(cx, stored, claims, &decided.plan, snapshot);
    }

    /// Starts a move over from `Recording`, with the plan's new nodes as further replacements.
    pub(super) fn record_move(
        &mut self,
        cx: &mut DisruptionContext,
        mut stored: StoredMove,
        claims: BTreeSet<ClaimName>,
        plan: &Plan,
        snapshot: &Snapshot,
    ) {
        let view = cx.view;
        let mut drafts = Vec::new();
        let mut timeout = MOVE_TIMEOUT;
        for planned in &plan.claims {
            let name = cx.out.new_claim_name(view, &planned.pool);
            stored.replacements.push(name.clone());
            // Without its pool the replacement is never created, and the move is cancelled.
            let Some(pool) = view.index.pools.get(&planned.pool) else { continue };
            let mut claim = draft::planned(pool, &name, planned, snapshot);
            claim
                .metadata
                .annotations
                .set(keys::REPLACES, replaces_annotation(&view.index, pool, &claims));
            let timeouts = view.timeouts(&claim);
            let start_timeout = timeouts
                .for_launch()
                .saturating_add(timeouts.for_registration())
                .saturating_add(view.index.initialization_timeout(&claim).unwrap_or(MOVE_TIMEOUT));
            timeout = timeout.max(start_timeout);
            drafts.push(claim);
        }
        stored.deadline = stored_time(after(view.now.wall, timeout));
        self.add_move(cx.out, ActiveMove::new(stored, claims, drafts));
    }

    /// Call this even while moves cannot advance. An overdue pod goes back to its ReplicaSet
    /// regardless, and a move that had missed that would begin the pod's handover again.
    pub fn cancel_moves_without_successors(&mut self, cx: &mut DisruptionContext) {
        let moves = self.moves.iter_mut();
        let failed: Vec<_> = moves
            .filter_map(|(id, active)| Some((id.clone(), active.check_handovers(cx.view).err()?)))
            .collect();
        for (id, blocker) in failed {
            self.cancel_move(cx.view, cx.out, &id, Fault::Move, &blocker);
        }
    }

    pub fn advance_moves(&mut self, cx: &mut DisruptionContext) {
        let view = cx.view;
        let index = &view.index;
        let ids: Vec<_> = self.moves.keys().cloned().collect();
        for id in ids {
            let Some(active) = self.moves.get_mut(&id) else { continue };
            if active.live_claims(index).next().is_none() {
                if active.phase != Phase::Draining {
                    active.phase = Phase::Draining;
                    cx.out
                        .metrics
                        .count_saving(active.stored.reason, active.stored.saving_per_hour);
                } else if !active.claims.iter().any(|name| index.claims.contains_key(name)) {
                    self.moves.remove(&id);
                }
                continue;
            }
            let missing =
                active.live_claims(index).find_map(|it| self.evicted_pods.overdue_for(index, it));
            let advanced = active
                .check_not_stopped(missing, view.now.uptime)
                .and_then(|()| active.advance(view, cx.out));
            if let Err(Cancellation(fault, blocker)) = advanced {
                self.cancel_move(view, cx.out, &id, fault, &blocker);
            }
        }
    }

    pub fn cancel_move_of(
        &mut self,
        view: &View,
        out: &mut Outbox,
        claim: &str,
        blocker: &Blocker,
    ) {
        if let Some(id) = self.move_of(claim).map(|active| active.stored.id.clone()) {
            self.cancel_move(view, out, &id, Fault::Nobody, blocker);
        }
    }

    /// Ends a move. Its claims open their nodes again when they are next reconciled.
    pub(super) fn cancel_move(
        &mut self,
        view: &View,
        out: &mut Outbox,
        id: &MoveId,
        fault: Fault,
        blocker: &Blocker,
    ) {
        let Some(active) = self.moves.remove(id) else { return };
        let reason = active.stored.reason;
        let claims: Vec<_> = active.live_claims(&view.index).collect();
        tracing::info!(%reason, "calling off a move: {blocker}");
        let labels = MoveLabels::new(reason, active.claims.len(), active.stored.replacements.len());
        match fault {
            Fault::Nobody if reason.is_drift_or_expiry() => {}
            Fault::Nobody => out.metrics.count_failed_validation(labels, claims.len()),
            Fault::Move | Fault::Replacement => out.metrics.count_failed_move(labels),
        }
        let event = match reason {
            Reason::Underutilized => EventReason::ConsolidationRejected,
            Reason::Empty | Reason::Drifted | Reason::Expired => EventReason::DisruptionBlocked,
        };
        let note = normal(event, format!("The removal as {reason} is called off: {blocker}"));
        for claim in claims {
            let name = ClaimName::from(&claim.metadata.name);
            out.emit_on_claim_and_node(view, &name, note.clone());
            let state = self.claims.entry(&name);
            state.move_id = None;
            if fault != Fault::Nobody {
                state.retry.after_failed_move(reason, view.now.uptime);
            }
            let Some(pool) = view.index.pool_of(claim) else { continue };
            out.queue.enqueue(ReconcileKey::Pool((&pool.metadata.name).into()));
            if fault == Fault::Replacement && reason.is_drift_or_expiry() {
                self.backoff.pause_rollout(view, out, pool, blocker);
            }
        }
        // Nothing else would ever remove a node that never initializes and that no pod waits for.
        if let Blocker::ReplacementsTimedOut(late) = blocker {
            for name in late {
                self.claims.entry(name).is_timed_out_replacement = true;
            }
            out.enqueue_claims(late);
        }
        out.enqueue_claims(&active.claims);
        self.invalidate_candidates(view, out);
    }
}

/// In a static pool, the replacement of a replacement also stands in for the original node.
fn replaces_annotation(index: &Index, pool: &Pool, claims: &BTreeSet<ClaimName>) -> String {
    let mut names: Vec<&str> = claims.iter().map(|name| &**name).collect();
    if pool.spec.replicas.is_some() {
        for leaving in claims.iter().filter_map(|name| index.claims.get(name)) {
            names.extend(
                replaced_by(index, leaving).map(|original| original.metadata.name.as_str()),
            );
        }
    }
    brief_list(names)
}
