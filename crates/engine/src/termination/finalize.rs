//! From a deleted claim to nothing left: the drain, the volumes, the Machine, the Node, and last our
//! finalizer.

use std::time::Duration;

use karpenter_capi_core::{
    api::{
        condition::{DRAINED, INITIALIZED, INSTANCE_TERMINATING},
        kind::{GroupKind, Kind, Source},
    },
    capi::machine::SKIP_DRAIN,
    model::{duration::after, keys, labels::Labels},
    state::{fact::NodeRow, snapshot::is_retired},
};
use karpenter_capi_planner::disrupt::{
    budgets::{has_begun_draining, is_deleted_in_foreground},
    displaced::{Displacement, baselines},
};
use serde_json::json;

use super::gate;
use crate::{
    claim_context::ClaimContext,
    events::{EventReason, warning},
    flow::{Flow, Yield, request, request_if},
    node_patches::cordoning,
    protocol::Call,
    termination::{
        Peers, Termination,
        departures::DrainPhase,
        drain::{set_draining, wait_for_volumes},
        gate::{Force, Request},
        grace::store_grace_pause,
        repair::Failed,
    },
};

/// An infrastructure machine that outlives its Machine by this long is reported.
const INFRASTRUCTURE_TIMEOUT: Duration = Duration::from_secs(60);

impl Termination {
    pub fn finalize(&mut self, cx: &mut ClaimContext, peers: Peers) -> Flow {
        let metadata = &cx.claim.metadata;
        if !metadata.has_finalizer(keys::TERMINATION_FINALIZER) {
            return Ok(());
        }
        // Children are created only after the claim names its Machine. Before that there is no VM, and
        // a Machine that turns up later is collected as an orphan.
        if cx.machine.is_some() || metadata.annotations.contains(keys::MACHINE) {
            self.remove_node_and_machine(cx, peers)?;
        }
        request(Call::remove_finalizer(Kind::NodeClaim, metadata, keys::TERMINATION_FINALIZER))
    }

    fn remove_node_and_machine(&mut self, cx: &mut ClaimContext, peers: Peers) -> Flow {
        note_if_in_service(cx);
        let is_meant = self.departures.is_meant_to_go(cx.claim);
        if !is_meant {
            self.keep_node_if_crd_is_deleted(cx.view, cx.out, cx.claim, Kind::NodeClaim)?;
        }
        let mut failed = None;
        if cx.node.is_some() || (!is_meant && cx.has_had_node()) {
            failed = self.update_health(cx);
        }
        if let Err(not_ready) = cx.view.active_cluster() {
            store_grace_pause(cx, &not_ready);
            cx.emit(warning(
                EventReason::FailedTermination,
                format!("The deletion waits: {not_ready}"),
            ));
            return Err(Yield::Wait);
        }
        if let Some(error) = cx.last_error.clone() {
            cx.emit(warning(EventReason::FailedTermination, error));
        }
        if !is_meant {
            self.keep_node_if_pool_is_lost(cx)?;
            self.wait_for_turn(cx, peers, failed.as_ref())?;
        }
        let drain = &mut self.state(cx.name).drain;
        if *drain == DrainPhase::NotBegun {
            *drain = DrainPhase::Evicting;
        }

        let is_past_draining = cx.is_stored(INSTANCE_TERMINATING)
            && cx.machine.is_none_or(|it| it.metadata.is_deleting());
        if !is_past_draining {
            if let Some(failed) = failed {
                // A late watch can make a healthy node look lost, and the record lifts protections.
                self.facts(cx.view, cx.claim).failure(cx.claim)?;
                failed.record(cx);
            }
            self.vacate(cx, peers)?;
        }
        self.delete_machine(cx)?;
        if let Some(node) = cx.node {
            cx.write_status()?;
            return self.remove_node(cx, node);
        }
        if peers.disruption.evicted_pods.can_do_without(&cx.view.index, cx.claim) {
            Ok(())
        } else {
            Err(Yield::Wait)
        }
    }

    /// When a pool is deleted in the foreground, the garbage collector deletes all its claims at once.
    /// Their nodes still go one by one, unless they have failed.
    fn wait_for_turn(
        &mut self,
        cx: &mut ClaimContext,
        peers: Peers,
        failed: Option<&Failed>,
    ) -> Flow {
        let Some(pool) = cx.view.index.deleted_pool_of(cx.claim) else { return Ok(()) };
        if is_deleted_in_foreground(pool) {
            if failed.is_some() {
                self.facts(cx.view, cx.claim).failure(cx.claim)?;
            } else if !has_lost_machine(cx)? {
                self.keep_node_if_crd_is_deleted(cx.view, cx.out, cx.claim, Kind::NodePool)?;
                // The claim is deleted already, so the gate's consent is all that is needed.
                self.prepare_retirement(cx, peers)?.ok_or(Yield::Wait)?;
                return Ok(());
            }
        }
        // The watch may still show a claim that was waiting for its turn when a restore took it. This
        // write fails in that case.
        if cx.has_had_node() && !gate::is_voluntary(cx.claim) {
            set_draining(cx);
            cx.write_status()?;
        }
        Ok(())
    }

    /// The Node object stays until the VM is gone, since Kubernetes deletes the pods of a missing Node.
    fn vacate(&mut self, cx: &mut ClaimContext, peers: Peers) -> Flow {
        let Some(node) = cx.node else { return self.evict_from_removed_node(cx) };
        let force = self.facts(cx.view, cx.claim).force(cx.claim)?;
        request_if(cordoning(node))?;
        if force == Force::Immediate {
            return self.force_delete_pods(cx, node);
        }
        store_displacement(cx, peers, node)?;
        self.store_deadline(cx)?;
        let deadline = match self.facts(cx.view, cx.claim).force(cx.claim)? {
            Force::DeleteBy(deadline) => Some(deadline),
            Force::None | Force::Immediate => None,
        };
        self.drain(cx, node, deadline)?;
        wait_for_volumes(cx, node, deadline)
    }

    /// This never returns `Ok`. The claim goes on once the watch shows that the Node is gone.
    pub(super) fn remove_node(&self, cx: &ClaimContext, node: &NodeRow) -> Flow {
        if node.metadata.is_deleting() && !node.metadata.has_finalizer(keys::TERMINATION_FINALIZER)
        {
            return Err(Yield::Wait);
        }
        request(self.authorize(cx.view, cx.claim, Request::Node(cx.claim, node))?)
    }

    fn delete_machine(&self, cx: &mut ClaimContext) -> Flow {
        let Some(machine) = cx.machine else {
            cx.set_true(INSTANCE_TERMINATING);
            return confirm_machine_gone(cx);
        };
        let mut deletion = None;
        if !machine.metadata.is_deleting() {
            deletion =
                Some(self.authorize(cx.view, cx.claim, Request::Machine(cx.claim, machine))?);
        }
        cx.set_true(INSTANCE_TERMINATING);
        // Cluster API is told to skip its own drain only where ours has taken place.
        let has_drained = cx.node.is_some() || cx.status.conditions.get(DRAINED).is_some();
        if has_drained && !SKIP_DRAIN.iter().all(|key| machine.metadata.annotations.contains(key)) {
            let annotations: Labels = SKIP_DRAIN.into_iter().map(|key| (key, "".into())).collect();
            return request(Call::annotate_any_version(
                Source::machines(),
                &machine.metadata,
                annotations,
            ));
        }
        request_if(deletion)?;
        Err(Yield::Wait)
    }
}

/// A claim that is deleted before it has stored `Initialized` would never count against the budget.
fn note_if_in_service(cx: &mut ClaimContext) {
    let Some(node) = cx.node else { return };
    if node.metadata.labels.contains(keys::INITIALIZED) && !cx.is_stored(INITIALIZED) {
        cx.set_true(INITIALIZED);
        cx.status.provider_id = Some(node.provider_id_as_written.clone());
        cx.status.node_name = Some((&node.metadata.name).into());
    }
}

fn has_lost_machine(cx: &ClaimContext) -> Flow<bool> {
    let (None, Some(name)) = (cx.machine, cx.claim.metadata.annotations.value(keys::MACHINE))
    else {
        return Ok(false);
    };
    cx.view.confirm_absent(cx.key, Source::machines(), name)?;
    Ok(true)
}

/// Before a voluntary drain evicts anything, it stores which pods have to come back.
fn store_displacement(cx: &ClaimContext, peers: Peers, node: &NodeRow) -> Flow {
    if !gate::is_voluntary(cx.claim) || has_begun_draining(cx.claim) {
        return Ok(());
    }
    let index = &cx.view.index;
    let node = &node.metadata.name;
    let is_retirement = is_retired(cx.claim);
    let workloads =
        baselines(index, node, |pod| !is_retirement || !peers.rooms.has_none_for(cx.view, pod));
    if workloads.is_empty() {
        return Ok(());
    }
    let room = match peers.disruption.move_of(cx.name) {
        Some(active) => active.replacements().to_vec(),
        None => peers.rooms.claims_for(index, node),
    };
    let record = json!(Displacement { node: node.into(), workloads, room, is_retirement });
    request(cx.annotate(json!({keys::DISPLACED: record.to_string()})))
}

/// The infrastructure machine stands for the VM, so the claim is held until that has gone too.
fn confirm_machine_gone(cx: &mut ClaimContext) -> Flow {
    let annotations = &cx.claim.metadata.annotations;
    let Some(name) = annotations.value(keys::MACHINE) else { return Ok(()) };
    cx.view.confirm_absent(cx.key, Source::machines(), name)?;
    let kind = annotations.value(keys::INFRASTRUCTURE_KIND).map(GroupKind::parse);
    let Some(kind) = kind.filter(GroupKind::is_infrastructure_machine) else { return Ok(()) };
    if !cx.view.index.infrastructure.contains_key(name) {
        return cx.view.confirm_absent(cx.key, Source::Infrastructure(kind), name);
    }
    if let Some(deleted) = cx.claim.metadata.deleted()
        && cx.has_reached(after(deleted, INFRASTRUCTURE_TIMEOUT))
    {
        let message = format!(
            "Machine {name} is gone, but its {} is not, so the VM may still run",
            kind.kind
        );
        cx.emit(warning(EventReason::FailedTermination, message));
    }
    Err(Yield::Wait)
}
