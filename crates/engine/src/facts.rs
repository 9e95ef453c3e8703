//! Gathering the facts of the moment for the gate.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
};

use karpenter_capi_core::{
    api::condition::REPAIR_DEFERRED,
    model::{
        names::{ClaimName, PoolName},
        quantity::Resources,
    },
    state::fact::Claim,
};
use karpenter_capi_planner::disrupt::{
    budgets::{DisruptionBudgets, has_begun_draining},
    health::{Brake, Timing},
};

use super::{
    Engine, Halt,
    claim::Cause,
    gate::{self, Denial, Facts, Findings, Request},
    protocol::{Action, Call, ReconcileKey},
};

/// Sums over all claims, worked out at most once per pass.
#[derive(Default)]
pub struct Tallies {
    pub usage: Option<BTreeMap<PoolName, Resources>>,
    pub allowances: Option<DisruptionBudgets>,
    pub surplus: BTreeMap<PoolName, BTreeSet<ClaimName>>,
    brake: OnceCell<Brake>,
}

impl From<Denial> for Halt {
    fn from(denial: Denial) -> Self {
        match denial {
            Denial::Unconfirmed(source, name) => Call::new(source, &name, Action::Get).into(),
            _ => Self::Wait,
        }
    }
}

impl Engine {
    pub(super) fn tallied_allowances(&mut self) -> &mut DisruptionBudgets {
        let allowances = self.tallies.allowances.take().unwrap_or_else(|| self.allowances());
        self.tallies.allowances.insert(allowances)
    }

    fn timing(&self, claim: &Claim) -> Timing {
        let (now, memo) = (self.now.wall, self.claims.get(claim.metadata.name.as_str()));
        let conditions = &claim.status.conditions;
        let stored = if conditions.is_true(REPAIR_DEFERRED) {
            Some(now)
        } else {
            conditions.changed_at(REPAIR_DEFERRED)
        };
        // A claim that is younger than its Node was rebuilt, and has lost the record of any earlier hold.
        let created = claim.metadata.created();
        let rebuilt = self
            .index
            .node_of(claim)
            .filter(|node| node.metadata.created() < created)
            .map(|_| created);
        let resumed = stored
            .max(self.resumed_at)
            .max(memo.and_then(|memo| memo.repair_deferred_at))
            .max(rebuilt);
        Timing { now, noticed: memo.and_then(|memo| memo.failing_since), resumed }
    }

    fn findings(&self, claim: &Claim) -> Findings {
        let memo = self.claims.get(claim.metadata.name.as_str());
        Findings {
            may_drain: has_begun_draining(claim) || memo.is_some_and(|memo| memo.may_drain),
            was_listed_empty: memo.is_some_and(|memo| memo.was_listed_empty),
            deadline: self.deadline_of(claim),
            timing: self.timing(claim),
            ..Findings::default()
        }
    }

    /// Those that only the deletion of a claim needs.
    fn add_findings_for(&mut self, findings: &mut Findings, claim: &Claim, cause: Cause) {
        findings.has_room = match cause {
            Cause::Voluntary(_) => self.is_cleared_to_go(claim),
            Cause::PoolDeleted | Cause::ScaledDown => {
                self.rooms.await_for(&self.index, claim, self.now).is_ok()
            }
            _ => return,
        };
        findings.pods_not_back = self.returns.objection(&self.index, claim);
        findings.is_pool_deletion_meant =
            self.index.pool_of(claim).is_some_and(|it| self.is_deletion_meant(it));
        findings.is_surplus = self.is_surplus(claim);
        self.tallied_allowances();
    }

    fn with_facts<T>(
        &self,
        subject: &ReconcileKey,
        findings: Findings,
        judge: impl FnOnce(&Facts) -> T,
    ) -> T {
        let (none_confirmed, none_allowed) = (BTreeSet::new(), DisruptionBudgets::default());
        judge(&Facts {
            index: &self.index,
            gates: self.settings.policy.gates,
            cluster: self.active_cluster().map(|cluster| cluster.name().as_str()),
            protections: self.sees_all_protections(),
            confirmed: self.confirmed.get(subject).unwrap_or(&none_confirmed),
            allowances: self.tallies.allowances.as_ref().unwrap_or(&none_allowed),
            brake: &self.tallies.brake,
            findings,
        })
    }

    pub(super) fn with_facts_of<T>(&self, claim: &Claim, judge: impl FnOnce(&Facts) -> T) -> T {
        self.with_facts(
            &ReconcileKey::Claim((&claim.metadata.name).into()),
            self.findings(claim),
            judge,
        )
    }

    pub(super) fn authorize(&mut self, request: Request) -> Result<Call, Denial> {
        let (subject, mut findings) = match request {
            Request::Claim(claim, _)
            | Request::Pod(claim, ..)
            | Request::Machine(claim, _)
            | Request::Node(claim, _) => {
                (ReconcileKey::Claim((&claim.metadata.name).into()), self.findings(claim))
            }
            Request::OrphanedMachine(machine) => {
                (ReconcileKey::Machine((&machine.metadata.name).into()), Findings::default())
            }
            Request::AbandonedNode(node) => {
                (ReconcileKey::Node((&node.metadata.name).into()), Findings::default())
            }
            Request::Uninstall(..) => return Err(Denial::CauseLapsed),
        };
        if let Request::Claim(claim, cause) = request {
            self.add_findings_for(&mut findings, claim, cause);
        }
        self.with_facts(&subject, findings, |facts| gate::authorize(facts, request))
    }
}
