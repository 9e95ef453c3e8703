//! A move from its decision to its drain. It is stored on its claims before anything else happens.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use karpenter_capi_core::{
    api::condition::{INITIALIZED, stored_time},
    model::{
        Text, brief_list,
        duration::after,
        keys,
        names::{ClaimName, Uid},
        price::Price,
    },
    state::{fact::Claim, snapshot::Snapshot},
};
use karpenter_capi_planner::{
    disrupt::{
        Move, Reason,
        budgets::DisruptionBudgets,
        simulation::{BlockedCandidate, take_budget},
        statics::StaticPool,
    },
    plan::{Plan, draft},
};
use rand::RngExt;
use serde::{Deserialize, Serialize};

use crate::{
    Engine,
    claim::Cause,
    metrics::{Metric, move_labels},
    protocol::Severity,
};

/// For a binding that the scheduler decided on just before it saw our taint.
const SETTLING: Duration = Duration::from_millis(500);
/// What a replacement gets to initialize, unless its NodeClass says otherwise, and a move after an outage.
const PATIENCE: Duration = Duration::from_secs(10 * 60);

/// How long a move keeps its nodes closed while its pool's disruption has stopped.
const MAX_STOP: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct MoveId(Text);

/// The annotation `move`. Its form is stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Order {
    pub id: MoveId,
    pub reason: Reason,
    pub replacements: Vec<ClaimName>,
    pub deadline: Time,
    pub saving_per_hour: Price,
    pub summary: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    /// Its claims are being annotated, and its Nodes tainted.
    Recording,
    /// For the replacements, and then until this uptime.
    Waiting(Duration),
    Verifying,
    /// Its claims may be deleted until then, if their nodes hold no pods but these.
    Cleared {
        until: Duration,
        pods: BTreeSet<Uid>,
    },
    Draining,
}

pub struct Underway {
    pub order: Order,
    /// The order as its claims must carry it.
    pub stored: Text,
    pub phase: Phase,
    pub(super) claims: BTreeSet<ClaimName>,
    /// Replacements that are created once the order is stored.
    drafts: Vec<Claim>,
    /// Why one of its replacements was deleted.
    loss: Option<(Cause, String)>,
    pub(super) blocked_since: Option<Duration>,
    /// Since when evicted pods that are overdue have kept it waiting.
    stopped_since: Option<Duration>,
}

/// Whose fault it is that a move is called off.
pub enum Fault {
    /// The cluster or its settings have changed.
    Nobody,
    /// The move could not be made, and would likely fail again.
    Move,
    /// A replacement did not become a working node.
    Replacement,
}

impl Underway {
    fn new(order: Order, claims: BTreeSet<ClaimName>) -> Self {
        let stored = serde_json::json!(order).to_string().into();
        Self {
            order,
            stored,
            phase: Phase::Recording,
            claims,
            drafts: Vec::new(),
            loss: None,
            blocked_since: None,
            stopped_since: None,
        }
    }

    fn has_launched(&self) -> bool {
        self.drafts.is_empty()
    }
}

impl Engine {
    /// Takes up the moves that an earlier controller stored.
    pub(super) fn resume_moves(&mut self) {
        let mut stored = BTreeMap::<MoveId, (Order, BTreeSet<_>)>::new();
        for claim in self.index.our_claims() {
            let order = claim
                .metadata
                .annotations
                .value(keys::MOVE)
                .and_then(|it| serde_json::from_str::<Order>(it).ok());
            if let Some(order) = order {
                stored
                    .entry(order.id.clone())
                    .or_insert((order, BTreeSet::new()))
                    .1
                    .insert((&claim.metadata.name).into());
            }
        }
        for (order, claims) in stored.into_values() {
            tracing::info!(reason = ?order.reason, "resuming a move: {}", order.summary);
            self.enter_move(Underway::new(order, claims));
        }
    }

    fn enter_move(&mut self, underway: Underway) {
        for name in &underway.claims {
            self.claims.entry(name.clone()).or_default().move_id = Some(underway.order.id.clone());
        }
        self.mark_claims(&underway.claims);
        self.disruption.moves.insert(underway.order.id.clone(), underway);
    }

    /// Returns the nodes of those that cannot begin.
    pub(super) fn begin_moves(
        &mut self,
        moves: Vec<Move>,
        snapshot: &Snapshot,
    ) -> Vec<BlockedCandidate> {
        let (mut refusals, mut allowances) = (Vec::new(), None);
        for mut decided in moves {
            let mut remaining = allowances.get_or_insert_with(|| self.allowances()).clone();
            match self
                .check_current(&decided, &mut remaining)
                .and_then(|()| self.add_static_replacement(&mut decided))
            {
                Ok(()) => {
                    allowances = Some(remaining);
                    self.begin_move(&decided, snapshot);
                }
                Err(why) => {
                    let reason = decided.reason;
                    refusals.extend(decided.nodes.into_iter().map(|node| BlockedCandidate {
                        node,
                        reason,
                        why: why.clone(),
                    }));
                }
            }
        }
        refusals
    }

    /// The cluster has moved on while the decision was made.
    fn check_current(
        &self,
        Move { reason, nodes, .. }: &Move,
        allowances: &mut DisruptionBudgets,
    ) -> Result<(), String> {
        self.sees_all_protections().map_err(|not_ready| not_ready.message)?;
        let is_free = |name: &ClaimName| {
            let is_unwanted = |memo: &crate::claim::Memo| {
                memo.move_id.is_none() && memo.shielded_until <= self.now.uptime
            };
            self.claims.get(name).is_some_and(is_unwanted)
                && self.index.claims.get(name).is_some_and(|it| !it.metadata.is_deleting())
        };
        let is_allowed = nodes
            .iter()
            .all(|node| is_free(&node.name()) && take_budget(allowances, node, *reason));
        is_allowed
            .then_some(())
            .ok_or_else(|| "the node or its pool's budget has just been taken".into())
    }

    fn add_static_replacement(&mut self, decided: &mut Move) -> Result<(), String> {
        let Some(pool) = decided
            .nodes
            .first()
            .filter(|node| node.is_static())
            .and_then(|node| node.pool.clone())
        else {
            return Ok(());
        };
        let stand_ins = self.stand_ins(&pool);
        if let Some(is_initialized) =
            decided.nodes.first().and_then(|node| stand_ins.get(&node.name()))
        {
            decided.plan.claims.clear();
            return is_initialized
                .then_some(())
                .ok_or_else(|| "its replacement is still starting".into());
        }
        let bare = self.bare_snapshot();
        let is_replaced = |claim: &Claim| {
            self.is_replaced(claim) || stand_ins.contains_key(claim.metadata.name.as_str())
        };
        let mut roster = StaticPool::of(&self.index, &pool, is_replaced)
            .ok_or("its pool cannot be scaled now")?;
        if roster.is_above_replicas() {
            return Err("its pool has more nodes than spec.replicas".into());
        }
        let drafts = self.disruption.moves.values().flat_map(|underway| &underway.drafts);
        let unborn = drafts.filter(|draft| {
            draft.metadata.labels.get(keys::NODE_POOL) == Some(&pool.metadata.name)
        });
        roster.headroom = roster.headroom.saturating_sub(unborn.count());
        decided.plan.claims = roster.new_nodes(bare, 1)?;
        Ok(())
    }

    /// Whether its replacement is counted in its place. That stays so while further ones are being added.
    pub(crate) fn is_replaced(&self, claim: &Claim) -> bool {
        self.move_of(&claim.metadata.name)
            .is_some_and(|it| it.drafts.len() < it.order.replacements.len())
    }

    fn begin_move(&mut self, decided: &Move, snapshot: &Snapshot) {
        let order = Order {
            id: MoveId(format!("{:016x}", self.random.random::<u64>()).into()),
            reason: decided.reason,
            replacements: Vec::new(),
            deadline: stored_time(self.now.wall),
            saving_per_hour: Price((decided.price_before().0 - decided.plan.price().0).max(0)),
            summary: decided.summary(),
        };
        self.count_move(decided);
        tracing::info!(reason = ?order.reason, "starting a move: {}", order.summary);
        self.amend_move(
            order,
            decided.nodes.iter().map(|node| node.name()).collect(),
            &decided.plan,
            snapshot,
        );
    }

    /// Gives a move the plan's new nodes as further replacements.
    pub(super) fn amend_move(
        &mut self,
        mut order: Order,
        claims: BTreeSet<ClaimName>,
        plan: &Plan,
        snapshot: &Snapshot,
    ) {
        let (mut drafts, mut patience) = (Vec::new(), PATIENCE);
        for planned in &plan.claims {
            let name = self.name_claim(&planned.pool);
            // Without its pool it is never created, and the move is called off.
            order.replacements.push(name.clone());
            let Some(pool) = self.index.pools.get(&planned.pool) else { continue };
            let mut claim = draft::planned(pool, &name, planned, snapshot);
            // In a static pool, the replacement of a stand-in stands in for the same node.
            let leaving = claims.iter().filter_map(|it| self.index.claims.get(it));
            let originals = leaving
                .filter(|_| pool.spec.replicas.is_some())
                .flat_map(|it| self.replaced_by(it));
            let replaced =
                claims.iter().map(|it| &**it).chain(originals.map(|it| it.metadata.name.as_str()));
            claim.metadata.annotations.set(keys::REPLACES, brief_list(replaced));
            let timeouts = self.timeouts(&claim);
            let stages = [
                timeouts.for_launch(),
                timeouts.for_registration(),
                timeouts.for_initialization().unwrap_or(PATIENCE),
            ];
            patience =
                patience.max(stages.into_iter().fold(Duration::ZERO, Duration::saturating_add));
            drafts.push(claim);
        }
        order.deadline = stored_time(after(self.now.wall, patience));
        self.enter_move(Underway { drafts, ..Underway::new(order, claims) });
    }

    pub(super) fn live_claims<'a>(
        &'a self,
        underway: &'a Underway,
    ) -> impl Iterator<Item = &'a std::sync::Arc<Claim>> {
        underway
            .claims
            .iter()
            .filter_map(|name| self.index.claims.get(name))
            .filter(|claim| !claim.metadata.is_deleting())
    }

    /// The reason of the move that a claim is a replacement in.
    pub(crate) fn reason_to_launch(&self, claim: &str) -> Option<Reason> {
        let mut orders = self.disruption.moves.values().map(|underway| &underway.order);
        orders
            .find(|order| order.replacements.iter().any(|name| **name == *claim))
            .map(|order| order.reason)
    }

    pub(crate) fn note_lost_replacement(&mut self, name: &ClaimName, cause: Cause, why: &str) {
        let waiting = self
            .disruption
            .moves
            .values_mut()
            .filter(|underway| underway.order.replacements.contains(name));
        waiting.for_each(|underway| underway.loss = Some((cause, why.into())));
    }

    pub(crate) fn call_off(&mut self, id: &MoveId, fault: Fault, why: &str) {
        let Some(underway) = self.disruption.moves.remove(id) else { return };
        let (reason, claims) =
            (underway.order.reason, self.live_claims(&underway).cloned().collect::<Vec<_>>());
        tracing::info!(?reason, "calling off a move: {why}");
        let labels = move_labels(reason, underway.claims.len(), underway.order.replacements.len());
        match fault {
            Fault::Nobody if reason.renews() => {}
            Fault::Nobody => {
                self.metrics.meter.add(Metric::FailedValidations, &labels[2..], claims.len() as f64)
            }
            Fault::Move | Fault::Replacement => {
                self.metrics.meter.count(Metric::QueueFailures, &labels)
            }
        }
        for claim in &claims {
            let name = ClaimName::from(&claim.metadata.name);
            let event = if reason == Reason::Underutilized {
                "ConsolidationRejected"
            } else {
                "DisruptionBlocked"
            };
            self.tell_of(
                &name,
                Severity::Normal,
                event,
                &format!("The removal as {reason:?} is called off: {why}"),
            );
            self.claims.entry(name).or_default().move_id = None;
            self.note_setback(claim, reason, &fault, why);
        }
        self.mark_claims(&underway.claims);
        self.stir();
    }

    pub(crate) fn set_phase(&mut self, id: &MoveId, phase: Phase) {
        self.disruption
            .moves
            .get_mut(id)
            .into_iter()
            .for_each(|underway| underway.phase = phase.clone());
    }

    pub(super) fn advance_moves(&mut self) {
        for id in self.disruption.moves.keys().cloned().collect::<Vec<_>>() {
            if let Err((fault, why)) = self.advance_move(&id) {
                self.call_off(&id, fault, &why);
            }
        }
    }

    fn advance_move(&mut self, id: &MoveId) -> Result<(), (Fault, String)> {
        let (uptime, Some(underway)) = (self.now.uptime, self.disruption.moves.get(id)) else {
            return Ok(());
        };
        if self.live_claims(underway).next().is_none() {
            match underway.phase {
                Phase::Draining
                    if underway.claims.iter().any(|name| self.index.claims.contains_key(name)) => {}
                Phase::Draining => drop(self.disruption.moves.remove(id)),
                _ => {
                    let Order { reason, saving_per_hour, .. } = underway.order;
                    self.metrics.meter.add(
                        Metric::Savings,
                        &[Cause::Voluntary(reason).as_str()],
                        saving_per_hour.per_hour(),
                    );
                    self.set_phase(id, Phase::Draining);
                }
            }
            return Ok(());
        }
        let stop =
            self.live_claims(underway).find_map(|claim| self.returns.stop(&self.index, claim));
        self.check_not_stopped(id, stop)?;
        let Some(underway) = self.disruption.moves.get(id) else { return Ok(()) };
        let is_stored = |claim: &std::sync::Arc<Claim>| {
            claim.metadata.annotations.get(keys::MOVE) == Some(&underway.stored)
                && self
                    .index
                    .node_of(claim)
                    .is_none_or(|node| node.has_taint(keys::DISRUPTED_TAINT))
        };
        match underway.phase {
            Phase::Recording if self.live_claims(underway).all(is_stored) => {
                self.launch_replacements(id)
            }
            Phase::Recording => {
                // A resumed move has no drafts. Its nodes are not closed again for a replacement that will never come.
                if underway.drafts.is_empty() {
                    self.check_replacements(underway)?;
                }
                self.check_deadline(id)?;
            }
            Phase::Cleared { until, .. } if until <= uptime => {
                self.set_phase(id, Phase::Waiting(uptime))
            }
            _ => {
                self.check_replacements(underway)?;
                if matches!(underway.phase, Phase::Waiting(_))
                    && self.awaited_replacements(underway).next().is_some()
                {
                    self.set_phase(id, Phase::Waiting(uptime + SETTLING));
                }
                self.check_deadline(id)?;
            }
        }
        Ok(())
    }

    /// Pods that start slowly stop a pool for a while, and that is no reason to give up the room that is ready.
    fn check_not_stopped(
        &mut self,
        id: &MoveId,
        stop: Option<String>,
    ) -> Result<(), (Fault, String)> {
        let (uptime, Some(underway)) = (self.now.uptime, self.disruption.moves.get_mut(id)) else {
            return Ok(());
        };
        let Some(why) = stop else {
            underway.stopped_since = None;
            return Ok(());
        };
        let since = *underway.stopped_since.get_or_insert(uptime);
        let has_room_to_lose = underway.has_launched() && !underway.order.replacements.is_empty();
        if has_room_to_lose && uptime < since + MAX_STOP {
            Ok(())
        } else {
            Err((Fault::Nobody, why))
        }
    }

    fn launch_replacements(&mut self, id: &MoveId) {
        let Some(underway) = self.disruption.moves.get_mut(id) else { return };
        underway.phase = Phase::Waiting(self.now.uptime + SETTLING);
        let Order { reason, summary, replacements, .. } = underway.order.clone();
        let (claims, drafts) = (underway.claims.clone(), std::mem::take(&mut underway.drafts));
        if !drafts.is_empty() {
            let waiting =
                format!("Waiting for NodeClaim {} to be initialized", brief_list(&replacements));
            for name in &claims {
                self.tell_of(
                    name,
                    Severity::Normal,
                    "DisruptionLaunching",
                    &format!("{reason:?}: {summary}"),
                );
                self.tell_of(name, Severity::Normal, "DisruptionWaitingReadiness", &waiting);
            }
        }
        drafts.into_iter().for_each(|draft| self.enter_draft(draft));
    }

    fn check_replacements(&self, underway: &Underway) -> Result<(), (Fault, String)> {
        let is_gone = |name: &&ClaimName| {
            self.index.claims.get(*name).is_none_or(|claim| claim.metadata.is_deleting())
        };
        let Some(name) = underway.order.replacements.iter().find(is_gone) else { return Ok(()) };
        Err(match &underway.loss {
            Some((cause, why)) => {
                let fault = if cause.blames_templates() { Fault::Replacement } else { Fault::Move };
                (fault, format!("its replacement {name} was given up: {why}"))
            }
            None => (Fault::Move, format!("its replacement {name} is gone")),
        })
    }

    pub(super) fn awaited_replacements<'a>(
        &'a self,
        underway: &'a Underway,
    ) -> impl Iterator<Item = &'a ClaimName> {
        let is_up = |name: &ClaimName| {
            self.index.claims.get(name).is_some_and(|it| it.status.conditions.is_true(INITIALIZED))
        };
        underway.order.replacements.iter().filter(move |name| !is_up(name))
    }

    fn check_deadline(&mut self, id: &MoveId) -> Result<(), (Fault, String)> {
        let (now, Some(underway)) = (self.now.wall, self.disruption.moves.get(id)) else {
            return Ok(());
        };
        if now < underway.order.deadline.0.max(after(self.active_since.unwrap_or(now), PATIENCE)) {
            return Ok(());
        }
        let late: Vec<_> = self
            .awaited_replacements(underway)
            .filter(|_| underway.has_launched())
            .cloned()
            .collect();
        if late.is_empty() {
            return Err((Fault::Move, "it has taken too long".into()));
        }
        // Nothing else would ever remove a node that never initializes and that no pod waits for.
        for name in &late {
            self.claims.entry(name.clone()).or_default().is_overdue = true;
        }
        self.mark_claims(&late);
        Err((
            Fault::Replacement,
            format!("its replacement {} was not initialized in time", brief_list(&late)),
        ))
    }
}
