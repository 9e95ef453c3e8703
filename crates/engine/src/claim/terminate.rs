//! From a deleted claim to nothing left: drain, volumes, Machine, Node, and our finalizer last.

use std::time::Duration;

use karpenter_capi_core::{
    api::{
        condition::{ConditionUpdate, DRAINED, INITIALIZED, INSTANCE_TERMINATING},
        kind::{GroupKind, Kind, Source},
    },
    capi::machine::SKIP_DRAIN,
    model::{duration::after, keys, labels::Labels},
    state::{
        fact::{Claim, NodeRow},
        snapshot::is_retired,
    },
};
use karpenter_capi_planner::disrupt::{
    budgets::{has_begun_draining, is_deleted_in_foreground},
    displaced::{Displacement, baselines},
};
use serde_json::json;

use super::{
    Pass,
    moving::{DRAINING, closed_taints},
};
use crate::{
    Engine, Halt, Step,
    gate::{self, Force, Request},
    make,
    protocol::{Call, Severity},
};

const LINGERING: Duration = Duration::from_secs(60);

impl Engine {
    /// Whether we have deleted the claim ourselves, or have found that whoever did meant its node to go now.
    pub(crate) fn is_meant_to_go(&self, claim: &Claim) -> bool {
        let memo = self.claims.get(claim.metadata.name.as_str());
        has_begun_draining(claim)
            || memo.is_some_and(|memo| memo.verdict.is_some() || memo.may_drain)
    }
}

impl Pass<'_> {
    pub(super) fn terminate(&mut self) -> Step {
        if !self.claim.metadata.has_finalizer(keys::TERMINATION_FINALIZER) {
            return Ok(());
        }
        // Children are made only after the claim names its Machine. Without that there is no VM, and a Machine
        // that turns up later is collected.
        if self.machine.is_some() || self.claim.metadata.annotations.contains(keys::MACHINE) {
            self.remove_everything()?;
        }
        Err(Call::remove_finalizer(
            Kind::NodeClaim,
            &self.claim.metadata,
            keys::TERMINATION_FINALIZER,
        )
        .into())
    }

    fn remove_everything(&mut self) -> Step {
        let claim = self.claim.clone();
        self.note_service();
        let is_meant = self.engine.is_meant_to_go(&claim);
        if !is_meant {
            self.engine.keep_node_if_crd_is_deleted(&claim, Kind::NodeClaim)?;
        }
        let failure = if self.node.is_some() || !is_meant && self.has_had_node() {
            self.examine()
        } else {
            None
        };
        if let Err(not_ready) = self.engine.active_cluster() {
            self.pause_grace_period(&not_ready);
            self.tell(
                Severity::Warning,
                "FailedTermination",
                format!("The deletion waits: {not_ready}"),
            );
            return Err(Halt::Wait);
        }
        if let Some(failure) = self.memo().failure.clone() {
            self.tell(Severity::Warning, "FailedTermination", failure);
        }
        if !is_meant {
            self.keep_node_if_pool_is_lost()?;
            // The garbage collector deletes all claims of such a pool at once. They still go one by one.
            let waits_for_turn = self
                .engine
                .index
                .deleted_pool_of(&claim)
                .is_some_and(|it| is_deleted_in_foreground(it));
            if waits_for_turn && failure.is_some() {
                self.engine.with_facts_of(&claim, |facts| facts.failure(&claim))?;
            }
            if waits_for_turn && failure.is_none() && !self.has_lost_machine()? {
                self.engine.keep_node_if_crd_is_deleted(&claim, Kind::NodePool)?;
                self.retirement()?.ok_or(Halt::Wait)?;
            } else if self.engine.index.deleted_pool_of(&claim).is_some()
                && self.has_had_node()
                && !gate::is_voluntary(&claim)
            {
                // The watch may still show a claim that was waiting its turn when a restore took it. This write fails then.
                self.set(
                    DRAINED,
                    ConditionUpdate::pending("Draining", "waiting for the node's pods to leave"),
                );
                self.write_status()?;
            }
        }
        self.memo().may_drain = true;
        let is_past_draining = claim.status.conditions.is_true(INSTANCE_TERMINATING)
            && self.machine.as_ref().is_none_or(|machine| machine.metadata.is_deleting());
        if !is_past_draining {
            if let Some((failure, why)) = failure {
                // A late watch can make a healthy node look lost, and what is recorded here lifts protections.
                self.engine.with_facts_of(&claim, |facts| facts.failure(&claim))?;
                self.record_failure(failure, &why);
            }
            self.vacate()?;
        }
        self.delete_machine()?;
        if let Some(node) = self.node.clone() {
            self.write_status()?;
            return self.remove_node(&node);
        }
        if self.engine.returns.can_do_without(&self.engine.index, &claim) {
            Ok(())
        } else {
            Err(Halt::Wait)
        }
    }

    /// A claim that is deleted before it has stored that its node is in service would never count against the budget.
    fn note_service(&mut self) {
        let Some(node) = self.node.clone() else { return };
        if node.metadata.labels.contains(keys::INITIALIZED)
            && !self.claim.status.conditions.is_true(INITIALIZED)
        {
            self.set(INITIALIZED, ConditionUpdate::holds(INITIALIZED));
            self.status.provider_id = Some(node.provider_id_as_written.clone());
            self.status.node_name = Some((&node.metadata.name).into());
        }
    }

    fn has_lost_machine(&mut self) -> Step<bool> {
        let name =
            self.claim.metadata.annotations.value(keys::MACHINE).filter(|_| self.machine.is_none());
        let Some(name) = name else { return Ok(false) };
        self.engine.confirm_absent(&self.subject, Source::machines(), name)?;
        self.engine.confirm_not_moving(&self.subject).map(|()| true)
    }

    /// The Node object stays until the VM is gone, since Kubernetes deletes the pods of a Node that is missing.
    fn vacate(&mut self) -> Step {
        let claim = self.claim.clone();
        let Some(node) = self.node.clone() else { return self.evict_from_removed_node() };
        let force = self.engine.with_facts_of(&claim, |facts| facts.force(&claim))?;
        make(self.closing(&node))?;
        if force == Force::Erase {
            return self.clear_out(&node);
        }
        self.record_displacement(&node)?;
        self.keep_deadline()?;
        let force = self.engine.with_facts_of(&claim, |facts| facts.force(&claim))?;
        let deadline = if let Force::DeleteBy(deadline) = force { Some(deadline) } else { None };
        self.drain(&node, deadline)?;
        self.await_volumes(&node, deadline)
    }

    /// The patch that takes a node out of load balancers and closes it to new pods, unless that is done. Our taint alone
    /// would let a pod that tolerates it land here after the drain.
    fn closing(&self, node: &NodeRow) -> Option<Call> {
        let taints = closed_taints(node);
        if taints == node.taints
            && node.metadata.labels.contains(keys::EXCLUDE_FROM_LOAD_BALANCERS)
            && node.is_cordoned
        {
            return None;
        }
        let labels = json!({keys::EXCLUDE_FROM_LOAD_BALANCERS: DRAINING});
        let patch = json!({"metadata": {"labels": labels}, "spec": {"taints": taints, "unschedulable": true}});
        Some(Call::patch(Kind::Node, &node.metadata, patch))
    }

    /// Before a voluntary drain evicts anything, it stores what it has to give back.
    fn record_displacement(&mut self, node: &NodeRow) -> Step {
        if !gate::is_voluntary(&self.claim) || has_begun_draining(&self.claim) {
            return Ok(());
        }
        let (engine, name) = (&*self.engine, &node.metadata.name);
        let (index, is_retirement) = (&engine.index, is_retired(&self.claim));
        let workloads =
            baselines(index, name, |pod| !is_retirement || !engine.rooms.has_none_for(index, pod));
        if workloads.is_empty() {
            return Ok(());
        }
        let room = match engine.move_of(&self.name) {
            Some(underway) => underway.order.replacements.clone(),
            None => engine.rooms.claims_for(index, name),
        };
        let record =
            json!(Displacement { node: name.into(), workloads, room, is_retirement }).to_string();
        Err(Call::annotate(Kind::NodeClaim, &self.claim.metadata, json!({keys::DISPLACED: record}))
            .into())
    }

    /// It never returns `Ok`: the claim goes on once the watch shows the Node gone.
    pub(super) fn remove_node(&mut self, node: &NodeRow) -> Step {
        if node.metadata.is_deleting() && !node.metadata.has_finalizer(keys::TERMINATION_FINALIZER)
        {
            return Err(Halt::Wait);
        }
        let claim = self.claim.clone();
        Err(self.engine.authorize(Request::Node(&claim, node))?.into())
    }

    fn delete_machine(&mut self) -> Step {
        let (claim, terminating) =
            (self.claim.clone(), ConditionUpdate::holds(INSTANCE_TERMINATING));
        let Some(machine) = self.machine.clone() else {
            self.set(INSTANCE_TERMINATING, terminating);
            return self.confirm_machine_gone();
        };
        let deletion = self.engine.authorize(Request::Machine(&claim, &machine));
        if !machine.metadata.is_deleting() {
            deletion.clone()?;
        }
        self.set(INSTANCE_TERMINATING, terminating);
        // Cluster API is told to skip its own drain only where ours has taken place.
        let has_drained = self.node.is_some() || self.status.conditions.get(DRAINED).is_some();
        if has_drained && !SKIP_DRAIN.iter().all(|key| machine.metadata.annotations.contains(key)) {
            let annotations: Labels = SKIP_DRAIN.into_iter().map(|key| (key, "".into())).collect();
            return Err(Call::annotate(Source::machines(), &machine.metadata, annotations).into());
        }
        make(deletion.ok().filter(|_| !machine.metadata.is_deleting()))?;
        Err(Halt::Wait)
    }

    /// The infrastructure machine stands for the VM, so the claim is held until that has gone too.
    fn confirm_machine_gone(&mut self) -> Step {
        let annotations = &self.claim.metadata.annotations;
        let Some(name) = annotations.value(keys::MACHINE) else { return Ok(()) };
        self.engine.confirm_absent(&self.subject, Source::machines(), name)?;
        let kind = annotations.value(keys::INFRASTRUCTURE_KIND).map(GroupKind::parse);
        let Some(kind) = kind.filter(GroupKind::is_infrastructure_machine) else { return Ok(()) };
        if self.engine.index.infrastructure.contains_key(name) {
            let message = format!(
                "Machine {name} is gone, but its {} is not, so the VM may still run",
                kind.kind
            );
            if self
                .claim
                .metadata
                .deleted()
                .is_some_and(|deleted| self.has_reached(after(deleted, LINGERING)))
            {
                self.tell(Severity::Warning, "FailedTermination", message);
            }
            return Err(Halt::Wait);
        }
        self.engine.confirm_absent(&self.subject, Source::Infrastructure(kind), name)
    }
}
