//! The life of one NodeClaim.

mod assess;
mod cause;
mod drain;
mod eviction;
mod grace;
mod history;
mod keep;
mod launch;
mod moving;
mod refusal;
mod register;
mod retire;
mod terminate;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{
        condition::{ConditionUpdate, INITIALIZED, LAUNCHED, REGISTERED},
        kind::{Kind, Source},
        meta::Meta,
        node_claim::NodeClaimStatus,
        node_class::Timeouts,
    },
    capi::machine::Machine,
    model::{
        keys,
        labels::Labels,
        names::{ClaimName, NamespacedName, Uid},
    },
    state::fact::{Claim, NodeRow, Row},
};
use karpenter_capi_planner::disrupt::health::was_deleted_on_purpose;
use serde_json::json;

use super::{
    Engine, Halt, Step,
    disruption::{Backoff, Fault, MoveId},
    gate::{Denial, Request},
    ingest::is_routine,
    make,
    notices::Said,
    protocol::{Action, ApiError, Call, Event, ReconcileKey, Reply, Severity},
};

pub use cause::Cause;
pub use eviction::Eviction;
pub use history::LaunchHistory;
pub use keep::freeing;
pub use retire::Turn;

/// Long enough for a round to tell the pods why their claim cannot be created. Then they are planned afresh.
const DRAFT_TIMEOUT: Duration = Duration::from_secs(30);

/// How soon a deletion that the gate has refused is asked for again.
const DENIAL_POLL_SECONDS: u64 = 5;

/// What is remembered of a claim between calls. After a restart it is learnt again.
#[derive(Default)]
pub struct Memo {
    /// Whose it is. A claim that is made anew under the same name starts afresh.
    uid: Uid,
    /// Why its pods have to wait.
    pub trouble: Option<String>,
    pub shielded_until: Duration,
    pub last_pod_event: Option<Timestamp>,
    pub empty_since: Option<Duration>,
    /// The epoch of the cluster in which a trial of its removal last came to nothing.
    pub tried_in: u64,
    pub rest: Backoff,
    pub said: Said,
    pub move_id: Option<MoveId>,
    /// Since its move was cleared, a live list has shown no other pods than those checked.
    pub has_listed_pods: bool,
    /// Since its drain began, a live list has shown no pod that is waited for.
    pub was_listed_empty: bool,
    /// How far its deleted pool's budget has made room for it.
    pub turn: Turn,
    /// It is the replacement in a move that has timed out.
    pub is_overdue: bool,
    /// When its deletion was first seen.
    deleted_at: Option<Duration>,
    /// Its deletion is known to be meant, and its turn has come.
    pub may_drain: bool,
    pub grace: grace::Pause,
    /// When its node was first seen to be failing.
    pub failing_since: Option<Timestamp>,
    /// When the brake last held its repair back.
    pub repair_deferred_at: Option<Timestamp>,
    /// The pending pods that were planned for it, until it has a Node.
    pub awaited_by: BTreeSet<NamespacedName>,
    /// Another launch was refused with these words, which hold for this one too.
    pub refusal: Option<String>,
    /// The code of the provider's own refusal of it, if the profile knows that.
    pub error_code: Option<String>,
    /// Its infrastructure machine's Warning events, newest first, and when they were read.
    warnings: Option<(Vec<String>, Duration)>,
    is_measured: bool,
    /// Its latest call's failure.
    pub failure: Option<String>,
    /// The vCPUs of the Machine that has been asked for, which may exist before any answer shows it.
    ordered_cpus: Option<i64>,
    ordered_as: Option<NamespacedName>,
    found_restored_at: Option<Duration>,
    /// Its bootstrap config exists.
    is_committed: bool,
    /// An object that it needs to create is someone else's.
    name_is_taken: bool,
    /// Why we are deleting it.
    pub verdict: Option<Cause>,
    drafted_at: Option<Duration>,
    has_registered: bool,
    has_read_pool: bool,
}

/// One look at a claim: its facts, and the status that they add up to.
struct Pass<'e> {
    engine: &'e mut Engine,
    name: ClaimName,
    subject: ReconcileKey,
    claim: Arc<Claim>,
    machine: Option<Arc<Machine>>,
    node: Option<Arc<NodeRow>>,
    status: NodeClaimStatus,
}

pub fn creation(claim: &Claim) -> Call {
    let Meta { name, labels, annotations, finalizers, owner_references, .. } = &claim.metadata;
    let body = json!({
        "apiVersion": Kind::NodeClaim.api_version(),
        "kind": "NodeClaim",
        "metadata": {
            "name": name, "labels": labels, "annotations": annotations, "finalizers": finalizers, "ownerReferences": owner_references,
        },
        "spec": claim.spec,
    });
    Call::new(Kind::NodeClaim, name, Action::Create(body))
}

/// The annotations by which a claim names its Machine.
pub fn record_of(machine: &Machine) -> Labels {
    let mut record = machine.metadata.annotations.clone();
    record.retain(|key, _| [keys::LINEAGE, keys::BLUEPRINT].contains(&key));
    record.set(keys::MACHINE, &machine.metadata.name);
    machine
        .infrastructure_kind
        .iter()
        .for_each(|kind| record.set(keys::INFRASTRUCTURE_KIND, kind.to_string()));
    record
}

impl Engine {
    /// Call it before the index changes.
    pub(super) fn forget_namesake(&mut self, name: &str, new: Option<&Row>) {
        let Some(Row::Claim(new)) = new else { return };
        let (name, uid) = (ClaimName::from(name), new.metadata.uid.clone());
        let memo = self.claims.entry(name.clone()).or_default();
        if memo.uid.is_empty() || memo.uid == uid {
            memo.uid = uid;
            return;
        }
        // A Machine that was ordered for the old claim may yet turn up, and is then the new one's.
        let old = std::mem::take(memo);
        *memo = Memo { uid, ordered_as: old.ordered_as, ..Memo::default() };
        self.confirmed.remove(&ReconcileKey::Claim(name.clone()));
        self.steering.forget(&name);
        if let Some(id) = old.move_id {
            self.call_off(&id, Fault::Nobody, &format!("NodeClaim {name} was made anew"));
        }
    }

    pub(super) fn attend_claim(&mut self, name: &ClaimName) -> Step {
        let Some(claim) = self
            .index
            .claims
            .get(name)
            .filter(|claim| claim.spec.node_class_ref.is_ours())
            .cloned()
        else {
            self.steering.forget(name);
            if self.claims.remove(name).is_some() {
                tracing::info!(nodeclaim = %name, "the claim is gone");
            }
            return Ok(());
        };
        if let Err(not_ready) = self.sees_workload() {
            self.keep_node_if_crd_is_deleted(&claim, Kind::NodeClaim)?;
            return Err(not_ready.into());
        }
        if self.index.is_inherited(&claim) {
            return self.attend_inherited(&claim);
        }
        if claim.metadata.uid.is_empty() {
            return self.create_draft(name, &claim);
        }
        let mut pass = Pass {
            name: name.clone(),
            subject: ReconcileKey::Claim(name.clone()),
            machine: self.index.machine_of(&claim).cloned(),
            node: self.index.node_of(&claim),
            status: claim.status.clone(),
            claim,
            engine: self,
        };
        let step = if pass.claim.metadata.is_deleting() { pass.terminate() } else { pass.live() };
        // Work goes before reports of it, unless the work is backing off.
        if let Err(Halt::Call(call)) = &step
            && pass.engine.send(&pass.subject, Call::clone(call))
        {
            return Err(Halt::Wait);
        }
        pass.write_status().and(step.map_err(|_| Halt::Wait))
    }

    /// A draft is a planned claim that the server has not confirmed. It is retried under the same name.
    fn create_draft(&mut self, name: &ClaimName, claim: &Claim) -> Step {
        let memo = self.claims.entry(name.clone()).or_default();
        let give_up_at = *memo.drafted_at.get_or_insert(self.now.uptime) + DRAFT_TIMEOUT;
        let has_failed = memo.failure.is_some() && self.now.uptime >= give_up_at;
        if has_failed || self.index.pool_of(claim).is_none_or(|pool| pool.metadata.is_deleting()) {
            // Should the create have landed after all, the watch brings the claim back.
            self.change(&Kind::NodeClaim.into(), NamespacedName::new("", name), None);
            return Ok(());
        }
        // Without our finalizer the pool could vanish at once, and its nodes would be taken for lost and kept.
        if self
            .index
            .pool_of(claim)
            .is_some_and(|pool| !pool.metadata.has_finalizer(keys::POOL_FINALIZER))
        {
            if self.now.uptime >= give_up_at {
                memo.trouble = Some(
                    "its NodePool cannot be given our finalizer; the controller's log says why"
                        .into(),
                );
            }
            self.wake_in(&ReconcileKey::Claim(name.clone()), Duration::from_millis(100));
            return Err(Halt::Wait);
        }
        Err(creation(claim).into())
    }

    pub(super) fn timeouts(&self, claim: &Claim) -> Timeouts {
        let class = self.index.classes.get(&claim.spec.node_class_ref.name);
        class.map(|class| class.spec.timeouts.clone()).unwrap_or_default()
    }

    pub(super) fn claim_heard(
        &mut self,
        name: &ClaimName,
        call: &Call,
        outcome: &Result<Reply, ApiError>,
    ) {
        let Some(claim) = self.index.claims.get(name) else { return };
        let memo = self.claims.entry(name.clone()).or_default();
        if let Action::ListWarnings(_) = call.action {
            // They only add detail, so a launch goes on without them.
            return memo.warnings = Some((refusal::newest_first(outcome), self.now.uptime));
        }
        let reply = match outcome {
            Ok(reply) => reply,
            Err(failure) if is_routine(call, failure.code) => {
                return memo.has_read_pool |= call.source == Kind::NodePool.into();
            }
            Err(failure) => {
                memo.failure = Some(format!("cannot {call}: {}", failure.message));
                return memo.trouble.clone_from(&memo.failure);
            }
        };
        if !matches!(call.action, Action::PatchStatus(_)) && memo.failure.take().is_some() {
            memo.trouble = None;
        }
        let machine = self.index.machine_of(claim);
        match (&call.action, reply) {
            (Action::Create(_), Reply::Object(fact)) => {
                let metadata = match &fact.row {
                    Row::Machine(machine) => &machine.metadata,
                    Row::Infrastructure(machine) => &machine.metadata,
                    Row::Metadata(metadata) => metadata,
                    _ => return,
                };
                // The children of a rebuilt claim's Machine are labelled with the lost claim's UID.
                let is_child = machine.is_some_and(|it| {
                    metadata.owner_references.iter().any(|owner| owner.uid == it.metadata.uid)
                });
                memo.name_is_taken |= !is_child
                    && metadata.labels.value(keys::NODE_CLAIM_UID) != Some(&claim.metadata.uid);
                memo.is_committed |= matches!(call.source, Source::Confidential(_));
            }
            (Action::Get, _)
                if matches!(call.source, Source::Infrastructure(_) | Source::Confidential(_)) =>
            {
                memo.name_is_taken |=
                    machine.is_none() && !claim.metadata.annotations.contains(keys::MACHINE);
            }
            (Action::Get, _) => memo.has_read_pool |= call.source == Kind::NodePool.into(),
            (Action::ListOnNode, Reply::Objects(pods)) if claim.metadata.is_deleting() => {
                memo.was_listed_empty = drain::is_as_drained(&self.index, pods, self.now.wall);
            }
            (Action::ListOnNode, Reply::Objects(pods)) => self.pods_listed(name, pods),
            _ => {}
        }
    }
}

impl Pass<'_> {
    fn memo(&mut self) -> &mut Memo {
        self.engine.claims.entry(self.name.clone()).or_default()
    }

    fn set(&mut self, type_: &str, verdict: ConditionUpdate) {
        self.status.conditions.set(
            type_,
            verdict,
            self.claim.metadata.generation,
            self.engine.now.wall,
        );
    }

    fn tell(&mut self, severity: Severity, reason: &'static str, message: impl ToString) {
        self.engine.tell(Event::on(
            Kind::NodeClaim,
            &self.claim.metadata,
            severity,
            reason,
            message,
        ));
    }

    fn tell_node(&mut self, severity: Severity, reason: &'static str, message: impl ToString) {
        if let Some(node) = &self.node {
            self.engine.tell(Event::on(Kind::Node, &node.metadata, severity, reason, message));
        }
    }

    fn has_reached(&mut self, moment: Timestamp) -> bool {
        self.engine.has_reached(&self.subject, moment)
    }

    fn write_status(&mut self) -> Step {
        let stages = [LAUNCHED, REGISTERED, INITIALIZED];
        for stage in stages {
            if self.status.conditions.get(stage).is_none() {
                self.set(
                    stage,
                    ConditionUpdate::pending(
                        "AwaitingReconciliation",
                        "an earlier stage is not complete",
                    ),
                );
            }
        }
        self.status.conditions.summarize(
            &stages,
            self.claim.metadata.generation,
            self.engine.now.wall,
        );
        make(Call::status(Kind::NodeClaim, &self.claim.metadata, &self.claim.status, &self.status))
    }

    /// Has the gate judge the claim's deletion. Returns the call, and whether the decision is news.
    fn condemn(&mut self, cause: Cause, why: &str) -> Result<(bool, Call), Denial> {
        let claim = self.claim.clone();
        let deletion = self.engine.authorize(Request::Claim(&claim, cause)).inspect_err(|denial| {
            tracing::debug!(nodeclaim = %self.name, reason = cause.as_str(), "not deleting the claim: {denial}");
            if !matches!(denial, Denial::Unconfirmed(..)) {
                self.engine.poll(&self.subject, DENIAL_POLL_SECONDS);
            }
        })?;
        let is_news = self.memo().verdict.replace(cause) != Some(cause);
        if is_news {
            tracing::info!(nodeclaim = %self.name, reason = cause.as_str(), "deleting the claim: {why}");
            self.engine.note_lost_replacement(&self.name, cause, why);
            let has_lost_node =
                self.node.is_none() && self.machine.as_ref().is_some_and(|it| it.node.is_some());
            if cause.blames_templates()
                && !self.claim.status.conditions.is_true(INITIALIZED)
                && !has_lost_node
            {
                self.engine.note_failed_start(&self.claim, why);
            }
        }
        Ok((is_news, deletion))
    }

    fn delete<T>(&mut self, cause: Cause, why: &str) -> Step<T> {
        Err(self.condemn(cause, why)?.1.into())
    }

    /// As [`Self::delete`], but the claim's life goes on if the gate refuses.
    fn try_to_delete(&mut self, cause: Cause, why: &str) -> Step {
        match self.delete(cause, why) {
            Err(Halt::Wait) => Ok(()),
            call => call,
        }
    }

    fn has_had_node(&self) -> bool {
        self.node.is_some() || self.claim.status.node_name.is_some()
    }

    fn live(&mut self) -> Step {
        if !self.claim.metadata.has_finalizer(keys::TERMINATION_FINALIZER) {
            return Err(Call::add_finalizer(
                Kind::NodeClaim,
                &self.claim.metadata,
                keys::TERMINATION_FINALIZER,
            )
            .into());
        }
        // A claim that was restored from the middle of a drain must not bring its deadline into the next one.
        if [keys::TERMINATION_TIMESTAMP, keys::DISPLACED]
            .iter()
            .any(|it| self.claim.metadata.annotations.contains(it))
        {
            let none =
                serde_json::json!({keys::TERMINATION_TIMESTAMP: null, keys::DISPLACED: null});
            return Err(Call::annotate(Kind::NodeClaim, &self.claim.metadata, none).into());
        }
        if self.status.capacity.is_empty() {
            (self.status.capacity, self.status.allocatable) =
                self.engine.index.expected(&self.claim);
        }
        self.measure();
        let is_active = self.engine.active_cluster().is_ok();
        if is_active {
            self.check_still_there()?;
        }
        self.remove_if_failed()?;
        if is_active {
            self.retire()?;
            if self.memo().is_overdue && !self.claim.status.conditions.is_true(INITIALIZED) {
                self.try_to_delete(
                    Cause::InitializationTimeout,
                    "the move that it was for has timed out",
                )?;
            }
        }
        self.launch()?;
        let records = self.note_drift();
        self.register()?;
        self.expire_if_stillborn()?;
        self.open()?;
        self.initialize()?;
        self.note_quiet();
        self.follow_move()?;
        // A deletion that was decided on has not landed, and is wanted no more.
        self.memo().verdict = None;
        self.join_new_pool()?;
        make(
            (!records.is_empty())
                .then(|| Call::annotate(Kind::NodeClaim, &self.claim.metadata, records)),
        )
    }

    /// From the Node's first sight, before a round can plan another like it, until it is initialized.
    fn measure(&mut self) {
        let Some(node) = self.node.clone() else { return };
        self.memo().awaited_by.clear();
        if !self.memo().is_measured && !self.engine.resolving.is_due {
            self.engine.measure(&self.claim, &node);
            self.memo().is_measured = self.claim.status.conditions.is_true(INITIALIZED);
        }
    }

    /// The infrastructure machine that a Machine had, and that the watch no longer shows. The VM went with it.
    fn vanished_infrastructure(&self) -> Option<(Source, &str)> {
        let is_committed = self.engine.claims.get(&self.name).is_some_and(|memo| memo.is_committed);
        let machine =
            self.machine.as_ref().filter(|machine| machine.has_bootstrap_data || is_committed)?;
        let (source, name) = (
            Source::Infrastructure(machine.infrastructure_kind.clone()?),
            machine.metadata.name.as_str(),
        );
        (self.engine.feeds.current(&source).is_ok()
            && !self.engine.index.infrastructure.contains_key(name))
        .then_some((source, name))
    }

    /// Follows a deletion that someone has asked for, and gives up a launch whose objects are gone.
    fn check_still_there(&mut self) -> Step {
        if self.node.as_ref().is_some_and(|node| was_deleted_on_purpose(&self.claim, node)) {
            return self.delete(Cause::NodeDeleted, "its Node was deleted");
        }
        if let Some(machine) =
            self.machine.as_ref().filter(|machine| machine.metadata.is_deleting())
        {
            self.engine.confirm_not_moving(&self.subject)?;
            // A late watch may still show the original of a Machine that has moved with its Cluster.
            let cluster = &self.engine.active_cluster()?.document.metadata.uid;
            if machine
                .metadata
                .owner_references
                .iter()
                .any(|it| it.kind == "Cluster" && it.uid != *cluster)
            {
                return Err(Halt::Wait);
            }
            return self.delete(Cause::MachineDeleted, "its Machine was deleted");
        }
        if self.has_had_node() {
            return Ok(());
        }
        if self.machine.is_none() && self.claim.metadata.annotations.contains(keys::MACHINE) {
            return self.delete(Cause::GarbageCollected, "its Machine is gone");
        }
        if let Some((source, name)) = self.vanished_infrastructure() {
            self.engine.confirm_absent(&self.subject, source, name)?;
            return self.delete(Cause::GarbageCollected, "its infrastructure machine was deleted");
        }
        Ok(())
    }
}
