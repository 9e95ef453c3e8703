//! The life of one NodeClaim. [`ClaimReconciler::run`] lists its steps in order.

pub mod conditions;
pub mod history;
pub mod launch;
pub mod launch_errors;
pub mod launcher;
pub mod registration;
mod timeouts;

use std::sync::Arc;

use karpenter_capi_core::{
    api::kind::Kind,
    model::{keys, names::ClaimName},
    state::fact::Claim,
};
use karpenter_capi_planner::disrupt::{Reason, cause::Cause};
use serde_json::json;

use crate::{
    claim_context::ClaimContext,
    disruption::Disruption,
    events::{EventReason, warning},
    flow::{Flow, Yield, request, request_if},
    nodeclaim::launcher::{LaunchFlow, LaunchStop, Launcher},
    nodepool::NodePools,
    outbox::Outbox,
    protocol::{Call, ReconcileKey},
    provisioner::{Provisioner, steering::Steering},
    recovery::inherited,
    termination::{Peers, Termination},
    view::View,
};

/// The components that have a step in a claim's life, and those that the steps ask.
pub struct ClaimReconciler<'a> {
    pub launcher: &'a mut Launcher,
    pub disruption: &'a mut Disruption,
    pub termination: &'a mut Termination,
    pub provisioner: &'a Provisioner,
    pub steering: &'a Steering,
    pub node_pools: &'a NodePools,
}

impl ClaimReconciler<'_> {
    pub fn reconcile(&mut self, view: &View, out: &mut Outbox, claim: &Arc<Claim>) -> Flow {
        if let Err(not_ready) = view.sees_workload() {
            self.termination.keep_node_if_crd_is_deleted(view, out, claim, Kind::NodeClaim)?;
            return Err(not_ready.into());
        }
        if view.index.is_inherited(claim) {
            return inherited::reconcile(view, out, claim);
        }
        if claim.metadata.uid.is_empty() {
            return self.launcher.create_draft(view, out, claim);
        }
        let name = ClaimName::from(&claim.metadata.name);
        let key = ReconcileKey::Claim(name.clone());
        let node = view.index.node_of(claim);
        let mut cx = ClaimContext {
            view,
            out,
            name: &name,
            key: &key,
            claim,
            machine: view.index.machine_of(claim),
            node: node.as_ref(),
            status: claim.status.clone(),
            last_error: self.launcher.last_error(&name).map(Into::into),
            has_bootstrap_config: self.launcher.claims.entry(&name).has_bootstrap_config,
        };
        let work = if claim.metadata.is_deleting() {
            let (termination, peers) = self.termination();
            termination.finalize(&mut cx, peers)
        } else {
            self.run(&mut cx)
        };
        cx.out.send_before_status(view, &key, &work)?;
        cx.write_status()?;
        work.map_err(|_| Yield::Wait)
    }

    /// The steps for a claim that is not being deleted.
    fn run(&mut self, cx: &mut ClaimContext) -> Flow {
        prepare(cx)?;
        self.launcher.measure(cx);

        // A claim that has to go is deleted before anything more is done for it.
        let is_active = cx.view.active_cluster().is_ok();
        let is_spare = self.provisioner.spare_claims.is_due(cx.name, cx.view.now.uptime);
        let (termination, peers) = self.termination();
        if is_active {
            termination.follow_deletions(cx, peers)?;
        }
        termination.repair(cx, peers)?;
        if is_active {
            termination.retire(cx, peers)?;
            termination.delete_if_move_timed_out(cx, peers)?;
            if is_spare {
                termination.cancel(cx, peers)?;
            }
        }

        let launched = self.launcher.launch(cx, self.termination.departures());
        self.or_give_up(cx, launched)?;
        let new_records = conditions::update_drifted(cx);
        let registered = self.launcher.register(cx);
        self.or_give_up(cx, registered)?;
        let nominated_until = self.provisioner.nominated_until(cx.name);
        let (termination, peers) = self.termination();
        termination.delete_if_unneeded(cx, peers, nominated_until)?;
        termination.delete_if_expired_unused(cx, peers)?;
        registration::remove_hold_taint(cx, self.steering)?;
        let initialized = self.launcher.initialize(cx);
        self.or_give_up(cx, initialized)?;

        conditions::update_consolidatable(cx, self.disruption.last_pod_event(cx.name));
        self.follow_move(cx)?;
        // If a deletion was decided on and has not landed, it is wanted no more.
        self.termination.withdraw_deletion(cx.name);
        report_missing_pool(cx);
        request_if(inherited::joining_new_pool(&cx.view.index, cx.claim))?;
        if !new_records.is_empty() {
            return request(cx.annotate(new_records));
        }
        Ok(())
    }

    /// Takes the claim through its move, and deletes it once the move may drain.
    fn follow_move(&mut self, cx: &mut ClaimContext) -> Flow {
        let Some(approved) = self.disruption.follow_move(cx)? else { return Ok(()) };
        let (termination, peers) = self.termination();
        let cause = Cause::Voluntary(approved.reason);
        let deletion = termination.request_deletion(cx, peers, cause, &approved.summary)?;
        self.disruption.on_drain_allowed(cx, &approved);
        request(deletion.call)
    }

    /// Deletes the claim if a step of its launch has given up.
    fn or_give_up(&mut self, cx: &mut ClaimContext, flow: LaunchFlow) -> Flow {
        let give_up = match flow {
            Ok(()) => return Ok(()),
            Err(LaunchStop::Yield(stop)) => return Err(stop),
            Err(LaunchStop::GiveUp(give_up)) => give_up,
        };
        let (termination, peers) = self.termination();
        let deletion = termination.request_deletion(cx, peers, give_up.cause, &give_up.why)?;
        if deletion.is_new {
            self.launcher.on_given_up(cx, *give_up);
        }
        request(deletion.call)
    }

    fn termination(&mut self) -> (&mut Termination, Peers<'_>) {
        let peers = Peers {
            disruption: self.disruption,
            rooms: &self.provisioner.rooms,
            node_pools: self.node_pools,
        };
        (self.termination, peers)
    }
}

/// The pool may only be late, or its nodes may have been orphaned on purpose, so the node is kept.
fn report_missing_pool(cx: &mut ClaimContext) {
    if let Some(pool) = cx.view.index.missing_pool_of(cx.claim) {
        let message = format!(
            "Its NodePool {pool} does not exist, so the node stays even if it is empty. Apply that \
             pool again, or delete the NodeClaim"
        );
        let note = warning(EventReason::DisruptionBlocked, message);
        cx.out.emit_if_changed(cx.view, cx.name, Reason::Empty, note);
    }
}

fn prepare(cx: &mut ClaimContext) -> Flow {
    let metadata = &cx.claim.metadata;
    if !metadata.has_finalizer(keys::TERMINATION_FINALIZER) {
        return request(Call::add_finalizer(
            Kind::NodeClaim,
            metadata,
            keys::TERMINATION_FINALIZER,
        ));
    }
    // A claim that was restored from the middle of a drain must not bring its deadline along.
    let annotations = &metadata.annotations;
    if annotations.contains(keys::TERMINATION_TIMESTAMP) || annotations.contains(keys::DISPLACED) {
        return request(
            cx.annotate(json!({keys::TERMINATION_TIMESTAMP: null, keys::DISPLACED: null})),
        );
    }
    if cx.status.capacity.is_empty() {
        (cx.status.capacity, cx.status.allocatable) = cx.view.index.expected_resources(cx.claim);
    }
    Ok(())
}
