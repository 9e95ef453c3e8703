//! Gathering the facts of the moment for the gate.

use std::cell::OnceCell;

use karpenter_capi_core::{
    api::condition::REPAIR_DEFERRED, model::names::ClaimName, state::fact::Claim,
};
use karpenter_capi_planner::disrupt::{
    budgets::{DisruptionBudgets, has_begun_draining},
    cause::Cause,
    health::Timing,
    repair_brake::Brake,
};

use super::gate;
use crate::{
    flow::Yield,
    nodepool::statics::{self, scalable_pool},
    protocol::{Action, Call, ReconcileKey},
    termination::{
        Peers, Termination,
        departures::DrainPhase,
        gate::{Denial, Facts, Findings, Request},
    },
    view::View,
};

impl From<Denial> for Yield {
    fn from(denial: Denial) -> Self {
        match denial {
            Denial::Unconfirmed(source, name) => Call::new(source, &name, Action::Get).into(),
            _ => Self::Wait,
        }
    }
}

fn facts<'a>(
    view: &'a View,
    key: &ReconcileKey,
    budgets: &'a DisruptionBudgets,
    brake: &'a OnceCell<Brake>,
    findings: Findings,
) -> Facts<'a> {
    Facts {
        index: &view.index,
        gates: view.settings.policy.gates,
        cluster: view.active_cluster().map(|cluster| cluster.name().as_str()),
        protections: view.sees_all_protections(),
        confirmed: view.live_reads.confirmed_for(key),
        budgets,
        brake,
        findings,
    }
}

/// Asks the gate about a Machine or a Node that has no claim.
pub fn authorize_unclaimed(
    view: &View,
    key: &ReconcileKey,
    request: Request,
) -> Result<Call, Denial> {
    let brake = OnceCell::new();
    gate::authorize(
        &facts(view, key, DisruptionBudgets::none(), &brake, Findings::default()),
        request,
    )
}

impl Termination {
    /// The facts for everything but the deletion of the claim itself.
    pub(super) fn facts<'a>(&'a self, view: &'a View, claim: &Claim) -> Facts<'a> {
        let name = ClaimName::from(&claim.metadata.name);
        let drain = self.departures.drain_phase(&name);
        let findings = Findings {
            may_drain: has_begun_draining(claim) || drain != DrainPhase::NotBegun,
            was_listed_empty: drain == DrainPhase::ListedEmpty,
            deadline: self.deadline_of(claim),
            timing: self.timing(view, claim),
            ..Findings::default()
        };
        let budgets = self.pass.budgets.as_ref().unwrap_or(DisruptionBudgets::none());
        facts(view, &ReconcileKey::Claim(name), budgets, &self.pass.brake, findings)
    }

    pub(super) fn authorize(
        &self,
        view: &View,
        claim: &Claim,
        request: Request,
    ) -> Result<Call, Denial> {
        gate::authorize(&self.facts(view, claim), request)
    }

    pub(super) fn authorize_claim(
        &mut self,
        view: &View,
        peers: Peers,
        claim: &Claim,
        cause: Cause,
    ) -> Result<Call, Denial> {
        let request = Request::Claim(claim, cause);
        let has_room = match cause {
            Cause::Voluntary(_) => {
                peers.disruption.is_approved_to_drain(view, &claim.metadata.name)
            }
            Cause::PoolDeleted | Cause::ScaledDown => peers.rooms.check(view, claim).is_ok(),
            _ => return self.authorize(view, claim, request),
        };
        let is_surplus = self.is_surplus(view, peers, claim);
        self.budgets(view, peers);
        let pool = view.index.pool_of(claim);
        let mut facts = self.facts(view, claim);
        facts.findings.has_room = has_room;
        facts.findings.is_surplus = is_surplus;
        facts.findings.pods_not_back = peers.disruption.evicted_pods.awaited_by(&view.index, claim);
        facts.findings.is_pool_deletion_meant =
            pool.is_some_and(|it| peers.node_pools.is_deletion_meant(view, it));
        gate::authorize(&facts, request)
    }

    /// The budgets of this pass, less what retirements have taken in it.
    pub(super) fn budgets(&mut self, view: &View, peers: Peers) -> &mut DisruptionBudgets {
        self.pass.budgets.get_or_insert_with(|| peers.disruption.budgets(view, &self.departures))
    }

    /// This is worked out afresh in every pass, so a node is surplus only while the facts say so.
    pub(super) fn is_surplus(&mut self, view: &View, peers: Peers, claim: &Claim) -> bool {
        let Some(pool) = view.index.pool_of(claim).filter(|pool| pool.spec.replicas.is_some())
        else {
            return false;
        };
        let surplus = self.pass.surplus.entry((&pool.metadata.name).into()).or_insert_with(|| {
            let pool = scalable_pool(view, peers.disruption, &self.departures, pool);
            pool.into_iter()
                .flat_map(|pool| statics::surplus(view, &self.departures, &pool))
                .collect()
        });
        surplus.contains(claim.metadata.name.as_str())
    }

    fn timing(&self, view: &View, claim: &Claim) -> Timing {
        let now = view.now.wall;
        let state = self.departures.0.get(&claim.metadata.name);
        let conditions = &claim.status.conditions;
        let stored = if conditions.is_true(REPAIR_DEFERRED) {
            Some(now)
        } else {
            conditions.changed_at(REPAIR_DEFERRED)
        };
        // A claim that is younger than its Node was rebuilt, and has lost the record of earlier holds.
        let created = claim.metadata.created();
        let was_rebuilt =
            view.index.node_of(claim).is_some_and(|node| node.metadata.created() < created);
        let resumed = stored
            .max(view.activity.resumed_at)
            .max(state.and_then(|state| state.repair_deferred_at))
            .max(was_rebuilt.then_some(created));
        Timing { now, noticed: state.and_then(|state| state.failing_since), resumed }
    }
}
