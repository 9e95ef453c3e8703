//! Deleting claims, and removing what is behind a deleted one. Every deletion and eviction goes
//! through the [`gate`].

pub mod deletions;
pub mod departures;
pub mod drain;
pub mod eviction;
pub mod facts;
pub mod finalize;
pub mod gate;
pub mod grace;
pub mod handover;
mod head_start;
mod job_retries;
pub mod keep;
pub mod repair;
pub mod retirement;

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use karpenter_capi_core::{
    api::{
        condition::{INITIALIZED, REGISTERED},
        kind::{Kind, Source},
    },
    model::{
        duration::after,
        keys,
        names::{ClaimName, NamespacedName, PoolName},
    },
    state::{fact::Claim, snapshot::is_for_pending_pods},
};
use karpenter_capi_planner::disrupt::{
    budgets::DisruptionBudgets, cause::Cause, health::was_deleted_on_purpose, repair_brake::Brake,
};

use crate::{
    claim_context::ClaimContext,
    disruption::Disruption,
    events::{EventReason, normal},
    flow::{Flow, Yield, request},
    nodepool::NodePools,
    outbox::{Message, Outbox},
    protocol::{Action, ApiError, Call, Outcome, ReconcileKey, Reply},
    provisioner::rooms::Rooms,
    termination::{
        deletions::Deletions,
        departures::{Departure, Departures, DrainPhase},
        drain::has_nothing_to_evict,
        eviction::Eviction,
        gate::Denial,
        job_retries::JobRetries,
    },
    view::{Change, View},
};

/// How soon a deletion that the gate has denied is asked for again.
const DENIAL_POLL_SECONDS: u64 = 5;
/// A node gets at least this long to initialize, however short its `expireAfter` is.
const MIN_START_TIME: Duration = Duration::from_hours(1);
/// Most nodes are initialized by then, and go as any empty node does.
const MIN_UNNEEDED_TIME: Duration = Duration::from_mins(2);
/// This covers the longest gap between two plans for pending pods.
const UNCLAIMED_TIME: Duration = Duration::from_mins(2);

#[derive(Default)]
pub struct Termination {
    pub deletions: Deletions,
    departures: Departures,
    evictions: BTreeMap<NamespacedName, Eviction>,
    /// The pods whose successors are to be started now.
    handovers_due: BTreeSet<NamespacedName>,
    job_retries: JobRetries,
    /// The claim whose Node was last removed ahead of pods that have a PodDisruptionBudget.
    early_removal: Option<ClaimName>,
    pass: PassCache,
}

/// Sums over all claims. Each is computed at most once in a pass.
#[derive(Default)]
struct PassCache {
    budgets: Option<DisruptionBudgets>,
    surplus: BTreeMap<PoolName, BTreeSet<ClaimName>>,
    brake: OnceCell<Brake>,
}

/// The components that termination asks before it removes a node of its own accord.
#[derive(Clone, Copy)]
pub struct Peers<'a> {
    pub disruption: &'a Disruption,
    pub rooms: &'a Rooms,
    pub node_pools: &'a NodePools,
}

/// The deletion of a claim, as the gate has allowed it.
pub struct AllowedDeletion {
    pub call: Call,
    /// This is false if the same deletion was allowed before, and is being retried.
    pub is_new: bool,
}

impl Termination {
    pub fn departures(&self) -> &Departures {
        &self.departures
    }

    pub fn begin_pass(&mut self) {
        self.pass = PassCache::default();
    }

    pub fn forget_claim(&mut self, name: &str) {
        self.departures.0.remove(name);
    }

    pub fn on_change(&mut self, out: &mut Outbox, change: Change) {
        if let Some(claim) = change.new_claim() {
            self.departures.0.observe(claim);
        }
        if change.is_of(Kind::Pod) && self.evictions.contains_key(change.key) {
            out.queue.enqueue(ReconcileKey::Eviction(change.key.clone()));
        }
    }

    pub fn on_claim_reply(&mut self, view: &View, claim: &Claim, call: &Call, outcome: &Outcome) {
        let state = self.state(&(&claim.metadata.name).into());
        if call.source == Kind::NodePool.into() {
            state.has_read_pool |=
                outcome.as_ref().err().is_none_or(|error| call.is_routine(error));
        }
        if call.source == Kind::NodeClaim.into() && matches!(call.action, Action::Delete { .. }) {
            state.was_overtaken = matches!(outcome, Err(ApiError { code: Some(409), .. }));
        }
        if let (Action::ListOnNode, Ok(Reply::Objects(pods))) = (&call.action, outcome)
            && state.drain != DrainPhase::NotBegun
        {
            let is_empty = has_nothing_to_evict(&view.index, pods, view.now.wall);
            state.drain = if is_empty { DrainPhase::ListedEmpty } else { DrainPhase::Evicting };
        }
    }

    fn state(&mut self, claim: &ClaimName) -> &mut Departure {
        self.departures.0.entry(claim)
    }

    /// Asks the gate for the claim's deletion. `why` is for the log.
    pub fn request_deletion(
        &mut self,
        cx: &mut ClaimContext,
        peers: Peers,
        cause: Cause,
        why: &str,
    ) -> Result<AllowedDeletion, Denial> {
        let reason = cause.as_str();
        let call = self.authorize_claim(cx.view, peers, cx.claim, cause).inspect_err(|denial| {
            tracing::debug!(nodeclaim = %cx.name, reason, "not deleting the claim: {denial}");
            if *denial == Denial::AwaitsSuccessors {
                self.begin_handovers(cx);
            }
            if !matches!(denial, Denial::Unconfirmed(..)) {
                cx.poll(DENIAL_POLL_SECONDS);
            }
        })?;
        let is_new = self.state(cx.name).cause.replace(cause) != Some(cause);
        if is_new {
            tracing::info!(nodeclaim = %cx.name, reason, "deleting the claim: {why}");
            cx.out.post(Message::DeletionDecided {
                claim: cx.name.clone(),
                cause,
                why: why.into(),
            });
            let has_lost_node = cx.node.is_none() && cx.machine.is_some_and(|it| it.node.is_some());
            // What a Ready node still lacks is its pool's matter, and other pools may share the templates.
            let has_worked = cx.is_stored(INITIALIZED) || cx.node.is_some_and(|node| node.is_ready);
            if cause.blames_templates() && !has_worked && !has_lost_node {
                cx.out.post(Message::TemplatesFailed { claim: cx.claim.clone(), why: why.into() });
            }
        }
        Ok(AllowedDeletion { call, is_new })
    }

    /// Stops to delete the claim. If the gate denies that, the claim waits.
    fn delete(&mut self, cx: &mut ClaimContext, peers: Peers, cause: Cause, why: &str) -> Flow {
        request(self.request_deletion(cx, peers, cause, why)?.call)
    }

    /// Stops to delete the claim. If the gate denies that, the claim's life goes on.
    fn try_to_delete(
        &mut self,
        cx: &mut ClaimContext,
        peers: Peers,
        cause: Cause,
        why: &str,
    ) -> Flow {
        match self.delete(cx, peers, cause, why) {
            Err(Yield::Wait) => Ok(()),
            flow => flow,
        }
    }

    pub fn withdraw_deletion(&mut self, claim: &ClaimName) {
        self.state(claim).cause = None;
    }

    /// Deletes the claim if someone has deleted its Node or Machine, or if its launch has lost an
    /// object.
    pub fn follow_deletions(&mut self, cx: &mut ClaimContext, peers: Peers) -> Flow {
        let view = cx.view;
        if cx.node.is_some_and(|node| was_deleted_on_purpose(cx.claim, node)) {
            return self.delete(cx, peers, Cause::NodeDeleted, "its Node was deleted");
        }
        if let Some(machine) = cx.machine.filter(|machine| machine.metadata.is_deleting()) {
            view.confirm_not_moving(cx.key)?;
            // A late watch may still show the original of a Machine that has moved with its Cluster.
            let cluster = &view.active_cluster()?.document.metadata.uid;
            if machine
                .metadata
                .owner_references
                .iter()
                .any(|it| it.kind == "Cluster" && it.uid != *cluster)
            {
                return Err(Yield::Wait);
            }
            return self.delete(cx, peers, Cause::MachineDeleted, "its Machine was deleted");
        }
        // Repair deals with the losses of a claim that has had a Node.
        if cx.has_had_node() {
            return Ok(());
        }
        if cx.machine.is_none() && cx.claim.metadata.annotations.contains(keys::MACHINE) {
            return self.delete(cx, peers, Cause::GarbageCollected, "its Machine is gone");
        }
        if let Some((source, name)) = missing_infrastructure(cx) {
            view.confirm_absent(cx.key, source, name)?;
            return self.delete(
                cx,
                peers,
                Cause::GarbageCollected,
                "its infrastructure machine was deleted",
            );
        }
        Ok(())
    }

    pub fn delete_if_move_timed_out(&mut self, cx: &mut ClaimContext, peers: Peers) -> Flow {
        if !peers.disruption.is_timed_out_replacement(cx.claim) {
            return Ok(());
        }
        self.try_to_delete(
            cx,
            peers,
            Cause::InitializationTimeout,
            "the move that it was for has timed out",
        )
    }

    /// A node that never initialized is no candidate for a move, and would otherwise wait for its
    /// timeout though its pods are gone. `nominated_until` is when the last plan's claim on it ends.
    pub fn delete_if_unneeded(
        &mut self,
        cx: &mut ClaimContext,
        peers: Peers,
        nominated_until: Duration,
    ) -> Flow {
        let view = cx.view;
        let was_for_pods = is_for_pending_pods(cx.claim);
        let wait = view.index.removes_unused_after(cx.claim);
        let wait = if view.index.is_unused_by_gang(cx.claim) { Some(Duration::ZERO) } else { wait };
        let (Some(wait), Some(registered), Some(active_since)) =
            (wait, cx.status.conditions.true_since(REGISTERED), view.activity.active_since())
        else {
            return Ok(());
        };
        if cx.is_stored(INITIALIZED) || !was_for_pods || view.index.is_for_buffer(cx.claim) {
            return Ok(());
        }
        // After a restart, a plan must first show which pods wait for the node.
        if !cx.has_reached(after(registered.max(active_since), wait.max(MIN_UNNEEDED_TIME))) {
            return Ok(());
        }
        // Plans come at intervals, and each may claim the node anew.
        let unclaimed_at = nominated_until + UNCLAIMED_TIME;
        if view.now.uptime < unclaimed_at {
            cx.out.queue.requeue_at(cx.key, unclaimed_at);
            return Ok(());
        }
        if cx.node.is_some_and(|node| !gate::is_surely_idle(&view.index, node)) {
            return Ok(());
        }
        self.try_to_delete(
            cx,
            peers,
            Cause::Unneeded,
            "it is not initialized, and no pod waits for it",
        )
    }

    /// Calls off the launch of a node that no plan has a use for.
    pub fn cancel(&mut self, cx: &mut ClaimContext, peers: Peers) -> Flow {
        let why = "it is still booting, and no pod needs it any more";
        let Ok(deletion) = self.request_deletion(cx, peers, Cause::Cancelled, why) else {
            return Ok(());
        };
        cx.emit(normal(EventReason::DisruptionTerminating, format!("Cancelled, as {why}")));
        request(deletion.call)
    }

    /// A node that never initialized would also outlive its `expireAfter`.
    pub fn delete_if_expired_unused(&mut self, cx: &mut ClaimContext, peers: Peers) -> Flow {
        if !cx.is_stored(INITIALIZED)
            && let Some(life) = cx.claim.spec.expire_after.length()
            && let Some(node) = cx.node
            && cx.view.index.node_usage(&node.metadata.name).reschedulable == 0
            && cx.view.active_cluster().is_ok()
            && cx.has_reached(after(cx.claim.metadata.created(), life.max(MIN_START_TIME)))
        {
            let why = "it has expired without ever being initialized";
            return self.try_to_delete(cx, peers, Cause::ExpiredUnused, why);
        }
        Ok(())
    }
}

/// The infrastructure machine that a Machine had, and that the watch no longer shows. The VM went
/// with it.
fn missing_infrastructure<'a>(cx: &ClaimContext<'a>) -> Option<(Source, &'a str)> {
    let machine = cx.machine?;
    let name = machine.metadata.name.as_str();
    let has_had_it = machine.has_bootstrap_data || cx.has_bootstrap_config;
    if !has_had_it || cx.view.index.infrastructure.contains_key(name) {
        return None;
    }
    let source = Source::Infrastructure(machine.infrastructure_kind.clone()?);
    cx.view.sees(source.clone()).is_ok().then_some((source, name))
}
