//! The component that takes a claim from a draft to an initialized node, and its state.

use std::time::Duration;

use karpenter_capi_core::{
    api::{
        condition::{INITIALIZED, LAUNCHED},
        kind::{Kind, Source},
        meta::Meta,
    },
    capi::failure::LaunchError,
    model::{
        keys,
        names::{ClaimName, NamespacedName},
    },
    state::fact::{Claim, Row},
};
use karpenter_capi_planner::disrupt::cause::Cause;
use serde_json::json;

use crate::{
    claim_context::ClaimContext,
    events::{EventReason, warning},
    flow::{Flow, Yield, request},
    nodeclaim::{history::LaunchHistory, launch_errors::newest_warnings},
    outbox::{Message, Outbox},
    per_claim::PerClaim,
    protocol::{Action, Call, Outcome, ReconcileKey, Reply},
    view::{Change, View},
};

/// This is long enough for a plan to tell the pods why their claim cannot be created. After it the
/// pods are planned afresh.
const DRAFT_TIMEOUT: Duration = Duration::from_secs(30);
const POOL_FINALIZER_POLL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Launcher {
    pub(super) claims: PerClaim<LaunchState>,
    pub(super) history: LaunchHistory,
}

/// What is remembered of a claim's launch between calls. How far the launch has come is stored in
/// the claim's conditions.
#[derive(Default)]
pub(super) struct LaunchState {
    /// Why the claim's pods have to wait.
    pub problem: Option<String>,
    /// Why the latest call for the claim failed.
    pub last_error: Option<String>,
    /// The uptime of the first attempt to create the claim.
    drafted_at: Option<Duration>,
    /// The uptime at which the claim was found to have been restored from a backup.
    pub found_restored_at: Option<Duration>,
    /// The Machine that has been asked for. It may exist before any reply shows it.
    pub requested_machine: Option<NamespacedName>,
    pub requested_cpus: Option<i64>,
    /// An object that the launch needs to create belongs to someone else.
    pub is_name_taken: bool,
    /// The bootstrap config exists, so a VM may start.
    pub has_bootstrap_config: bool,
    /// The infrastructure machine's Warning events, newest first, and when they were read.
    pub warnings: Option<(Vec<String>, Duration)>,
    /// The uptime at which the provider is next asked to look at a VM that it has forgotten.
    pub next_reminder: Duration,
    /// The cloud's error for another launch, which holds for this one too.
    pub shared_error: Option<String>,
    /// The code of the cloud's error for this launch, if the provider's profile knows it.
    error_code: Option<String>,
    pub has_registered: bool,
    is_measured: bool,
}

/// Why a step of a launch goes no further.
pub enum LaunchStop {
    Yield(Yield),
    /// The claim should be deleted.
    GiveUp(Box<GiveUp>),
}

pub type LaunchFlow<T = ()> = Result<T, LaunchStop>;

impl<T: Into<Yield>> From<T> for LaunchStop {
    fn from(stop: T) -> Self {
        Self::Yield(stop.into())
    }
}

pub struct GiveUp {
    pub cause: Cause,
    pub why: String,
    pub kind: GiveUpKind,
}

pub enum GiveUpKind {
    /// The launch cannot be made as it was planned.
    Impossible,
    /// No usable node has come, and nothing says that the cloud is to blame.
    TimedOut,
    /// The cloud has refused the launch with this error, or has refused another launch like it.
    Refused(Option<Box<LaunchError>>),
}

pub(super) fn give_up<T>(kind: GiveUpKind, cause: Cause, why: impl ToString) -> LaunchFlow<T> {
    Err(LaunchStop::GiveUp(Box::new(GiveUp { cause, why: why.to_string(), kind })))
}

pub fn claim_creation(claim: &Claim) -> Call {
    let Meta { name, labels, annotations, finalizers, owner_references, .. } = &claim.metadata;
    let body = json!({
        "apiVersion": Kind::NodeClaim.api_version(),
        "kind": "NodeClaim",
        "metadata": {
            "name": name,
            "labels": labels,
            "annotations": annotations,
            "finalizers": finalizers,
            "ownerReferences": owner_references,
        },
        "spec": claim.spec,
    });
    Call::new(Kind::NodeClaim, name, Action::Create(body))
}

impl Launcher {
    /// Why the claim's pods have to wait, if something is wrong with its launch.
    pub fn problem(&self, claim: &str) -> Option<&str> {
        self.claims.get(claim)?.problem.as_deref()
    }

    pub fn last_error(&self, claim: &str) -> Option<&str> {
        self.claims.get(claim)?.last_error.as_deref()
    }

    pub fn error_code(&self, claim: &str) -> Option<&str> {
        self.claims.get(claim)?.error_code.as_deref()
    }

    pub fn forget_claim(&mut self, name: &str) {
        self.claims.remove(name);
    }

    pub fn on_change(&mut self, view: &View, change: Change) {
        let name = change.key.name();
        match change.new {
            Some(Row::Claim(claim)) => {
                // This tells a new controller how far the launches before it had come.
                if let Some(launched) = claim.status.conditions.true_since(LAUNCHED)
                    && !view.has_synced()
                {
                    self.history.note_progress(claim.metadata.created(), launched);
                }
                // A Machine that was requested for an earlier claim of this name may still turn up.
                if let Some(earlier) = self.claims.observe(claim) {
                    self.claims.entry(&name.into()).requested_machine = earlier.requested_machine;
                }
            }
            Some(Row::Machine(new)) => {
                let old = view.index.machines.get(name);
                if old.is_some_and(|old| old.launch_stage() < new.launch_stage()) {
                    self.history.note_progress(new.metadata.created(), view.now.wall);
                }
            }
            _ => {}
        }
    }

    /// A draft is a planned claim that the API server has not confirmed. Its creation is retried
    /// under the same name.
    pub(super) fn create_draft(&mut self, view: &View, out: &mut Outbox, claim: &Claim) -> Flow {
        let name = ClaimName::from(&claim.metadata.name);
        let state = self.claims.entry(&name);
        let uptime = view.now.uptime;
        let has_timed_out = uptime >= *state.drafted_at.get_or_insert(uptime) + DRAFT_TIMEOUT;
        let has_failed = has_timed_out && state.last_error.is_some();
        let pool = match view.index.pool_of(claim) {
            Some(pool) if !has_failed && !pool.metadata.is_deleting() => pool,
            _ => {
                // If the create has landed after all, the watch brings the claim back.
                out.post(Message::DraftDropped(name));
                return Ok(());
            }
        };
        // Without our finalizer the pool could vanish at once, and its nodes would count as lost.
        if !pool.metadata.has_finalizer(keys::POOL_FINALIZER) {
            if has_timed_out {
                let problem =
                    "its NodePool cannot be given our finalizer; the controller's log says why";
                state.problem = Some(problem.into());
            }
            out.requeue_after(view, &ReconcileKey::Claim(name), POOL_FINALIZER_POLL);
            return Err(Yield::Wait);
        }
        request(claim_creation(claim))
    }

    /// Has the Node compared with the catalog, from its first sight until it is initialized. That
    /// way a wrong estimate is corrected before the next plan uses it.
    pub(super) fn measure(&mut self, cx: &mut ClaimContext) {
        let Some(node) = cx.node else { return };
        let state = self.claims.entry(cx.name);
        if !state.is_measured && !cx.view.is_resolving() {
            cx.out.post(Message::NodeJoined(cx.claim.clone(), node.clone()));
            state.is_measured = cx.is_stored(INITIALIZED);
        }
    }

    /// Reports a launch that has been given up, once the gate has allowed the claim's deletion.
    pub(super) fn on_given_up(&mut self, cx: &mut ClaimContext, give_up: GiveUp) {
        let GiveUp { why, kind, .. } = give_up;
        let claim = cx.claim.clone();
        match kind {
            GiveUpKind::Impossible => {}
            GiveUpKind::TimedOut => {
                cx.emit(warning(EventReason::StartTimedOut, &why));
                cx.out.post(Message::StartTimedOut { claim, why });
            }
            GiveUpKind::Refused(error) => {
                let rule = error.as_ref().and_then(|error| error.rule.as_ref());
                self.claims.entry(cx.name).error_code = rule.and_then(|rule| rule.code.clone());
                cx.emit(warning(EventReason::InsufficientCapacityError, &why));
                cx.out.post(Message::LaunchRefused { claim, error, why });
            }
        }
    }

    pub fn on_reply(&mut self, view: &View, claim: &Claim, call: &Call, outcome: &Outcome) {
        let state = self.claims.entry(&(&claim.metadata.name).into());
        if let Action::ListWarnings(_) = call.action {
            // Events only add detail, so a launch goes on even if they cannot be read.
            state.warnings = Some((newest_warnings(outcome), view.now.uptime));
            return;
        }
        let reply = match outcome {
            Ok(reply) => reply,
            Err(error) if call.is_routine(error) => return,
            Err(error) => {
                state.last_error = Some(format!("cannot {call}: {}", error.message));
                state.problem.clone_from(&state.last_error);
                return;
            }
        };
        if !matches!(call.action, Action::PatchStatus(_)) && state.last_error.take().is_some() {
            state.problem = None;
        }
        let machine = view.index.machine_of(claim);
        match (&call.action, &call.source, reply) {
            (Action::Create(_), source, Reply::Object(fact)) => {
                let created = match &fact.row {
                    Row::Machine(machine) => &machine.metadata,
                    Row::Infrastructure(machine) => &machine.metadata,
                    Row::Metadata(metadata) => metadata,
                    _ => return,
                };
                let is_labelled =
                    created.labels.value(keys::NODE_CLAIM_UID) == Some(&claim.metadata.uid);
                // The children of a rebuilt claim's Machine are labelled with the lost claim's UID.
                let is_child = machine.is_some_and(|machine| {
                    created.owner_references.iter().any(|owner| owner.uid == machine.metadata.uid)
                });
                state.is_name_taken |= !is_labelled && !is_child;
                state.has_bootstrap_config |= matches!(source, Source::Confidential(_));
            }
            (Action::Get, Source::Infrastructure(_) | Source::Confidential(_), _) => {
                let has_machine =
                    machine.is_some() || claim.metadata.annotations.contains(keys::MACHINE);
                state.is_name_taken |= !has_machine;
            }
            _ => {}
        }
    }
}
