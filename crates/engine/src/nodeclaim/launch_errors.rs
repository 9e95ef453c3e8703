//! Giving up launches that the cloud has refused, or is sure to refuse.

use std::{collections::BTreeMap, time::Duration};

use karpenter_capi_core::{
    api::kind::{GroupKind, Source},
    capi::failure::{LaunchError, ProviderError},
    model::{keys, names::ClaimName},
    state::{
        fact::{Claim, Row},
        index::Index,
        launch_limits::{QuotaKey, QuotaUsage},
    },
};
use karpenter_capi_planner::disrupt::cause::Cause;
use serde_json::json;

use crate::{
    claim_context::ClaimContext,
    flow::{Flow, request},
    nodeclaim::launcher::{GiveUpKind, LaunchFlow, Launcher, give_up},
    outbox::Outbox,
    protocol::{Action, Call, Outcome, ReconcileKey, Reply},
    termination::departures::Departures,
    view::View,
};

const EVENT_POLL: Duration = Duration::from_secs(10);
const REMINDER_INTERVAL: Duration = Duration::from_secs(30);
const MAX_WARNINGS: usize = 5;

/// Whether the cloud has accepted the request for the claim's VM.
pub fn is_granted(index: &Index, claim: &Claim) -> bool {
    claim.status.provider_id.is_some()
        || !index.nodes_by_claim_label.get(&(&claim.metadata.name).into()).is_empty()
        || index.machine_of(claim).is_some_and(|machine| machine.provider_id.is_some())
        || index
            .infrastructure_of(claim)
            .is_some_and(|(machine, _)| machine.status.is_accepted_by_cloud)
}

pub(super) fn newest_warnings(outcome: &Outcome) -> Vec<String> {
    let Ok(Reply::Objects(facts)) = outcome else { return Vec::new() };
    let mut warnings = Vec::new();
    for fact in facts {
        if let Row::Warning(at, message) = &fact.row {
            warnings.push((at, message));
        }
    }
    warnings.sort();
    warnings.into_iter().rev().take(MAX_WARNINGS).map(|(_, message)| message.clone()).collect()
}

fn refused(claim: &Claim, error: Option<LaunchError>, why: &str) -> LaunchFlow {
    let label = |key| claim.metadata.labels.value(key);
    let capacity_type = label(keys::CAPACITY_TYPE).unwrap_or_default();
    let instance_type = label(keys::INSTANCE_TYPE).unwrap_or_default();
    let zone = label(keys::ZONE).map(|zone| format!(" in zone {zone}")).unwrap_or_default();
    let why = format!("{capacity_type} {instance_type}{zone} cannot be had: {why}");
    give_up(GiveUpKind::Refused(error.map(Box::new)), Cause::InsufficientCapacity, why)
}

impl Launcher {
    pub(super) fn provider_error(&self, cx: &ClaimContext) -> Option<ProviderError> {
        let (machine, profile) = cx.view.index.infrastructure_of(cx.claim)?;
        let warnings = self.claims.get(cx.name).and_then(|state| state.warnings.as_ref());
        machine.status.provider_error(profile, warnings.map_or(&[], |(warnings, _)| warnings))
    }

    /// Reads the infrastructure machine's events, where its status alone does not show an error.
    fn read_warnings(&mut self, cx: &mut ClaimContext) -> Flow {
        let index = &cx.view.index;
        let Some((machine, profile)) = index.infrastructure_of(cx.claim) else { return Ok(()) };
        let list = || {
            let action = Action::ListWarnings(machine.metadata.uid.clone());
            Call::new(Source::Management(GroupKind::event()), &machine.metadata.name, action)
        };
        let warnings = &mut self.claims.entry(cx.name).warnings;
        if warnings.is_none() && machine.status.has_failed_silently(profile) {
            return request(list());
        }
        if profile.reports_in_events && !is_granted(index, cx.claim) {
            let uptime = cx.view.now.uptime;
            let (_, read_at) = warnings.get_or_insert((Vec::new(), uptime));
            if *read_at + EVENT_POLL <= uptime {
                return request(list());
            }
            cx.out.queue.requeue_at(cx.key, *read_at + EVENT_POLL);
        }
        Ok(())
    }

    /// Any change to a Machine makes CAPZ look at its VM again.
    fn remind_provider(&mut self, cx: &mut ClaimContext) -> Flow {
        let infrastructure = cx.view.index.infrastructure_of(cx.claim);
        let is_forgotten = infrastructure.is_some_and(|(it, _)| it.status.is_forgotten);
        let Some(machine) = cx.machine.filter(|_| is_forgotten) else { return Ok(()) };
        let uptime = cx.view.now.uptime;
        let next_reminder = &mut self.claims.entry(cx.name).next_reminder;
        if uptime < *next_reminder {
            cx.out.queue.requeue_at(cx.key, *next_reminder);
            return Ok(());
        }
        *next_reminder = uptime + REMINDER_INTERVAL;
        let woken = json!({keys::WOKEN: cx.now().as_second().to_string()});
        request(Call::annotate(Source::machines(), &machine.metadata, woken))
    }

    /// Whether the provider may have asked the cloud for the VM. It then gets an answer of its own, and
    /// CAPZ shows an acceptance seconds later than a refusal.
    fn is_with_provider(&self, index: &Index, claim: &Claim) -> bool {
        is_granted(index, claim)
            || index.machine_of(claim).is_some_and(|machine| machine.has_bootstrap_data)
            || self.claims.get(&claim.metadata.name).is_some_and(|state| state.has_bootstrap_config)
    }

    /// CAPZ retries a refused VM for ever, and may even call it ready. Only a Node shows that the VM
    /// is real.
    pub(super) fn check_for_launch_error(
        &mut self,
        cx: &mut ClaimContext,
        departures: &Departures,
    ) -> LaunchFlow {
        if cx.has_had_node() || cx.view.active_cluster().is_err() {
            return Ok(());
        }
        self.read_warnings(cx)?;
        match self.provider_error(cx) {
            Some(ProviderError::Refused(error)) => {
                let why = error.message.clone();
                return refused(cx.claim, Some(error), &why);
            }
            Some(ProviderError::BootstrapFailed(error)) => {
                let why = format!("its VM could not join the cluster: {error}");
                return give_up(GiveUpKind::TimedOut, Cause::BootstrapFailed, why);
            }
            Some(ProviderError::Retrying(_)) | None => {}
        }
        self.remind_provider(cx)?;
        let is_with_provider = self.is_with_provider(&cx.view.index, cx.claim);
        let state = self.claims.entry(cx.name);
        if is_with_provider && departures.cause(cx.name).is_none() {
            state.shared_error = None;
        }
        match &state.shared_error {
            Some(why) => refused(cx.claim, None, why),
            None => Ok(()),
        }
    }

    /// After one launch is refused, gives up those that the same error rules out and that have not
    /// reached the provider yet.
    pub fn give_up_hopeless_launches(
        &mut self,
        view: &View,
        out: &mut Outbox,
        departures: &Departures,
    ) {
        let index = &view.index;
        let limits = index.launch_limits(view.now.wall);
        let is_given_up = |claim: &Claim| {
            let name = claim.metadata.name.as_str();
            claim.metadata.is_deleting()
                || departures.cause(name).is_some()
                || self.claims.get(name).is_some_and(|state| state.shared_error.is_some())
        };
        let is_waiting =
            |claim: &Claim| !is_given_up(claim) && !self.is_with_provider(index, claim);

        let mut hopeless = BTreeMap::<ClaimName, String>::new();
        for claim in index.our_claims().filter(|claim| is_waiting(claim)) {
            if let Some(chosen) = index.chosen_offering(claim)
                && let Some(why) =
                    limits.shortage(chosen.instance_type_set, chosen.instance_type, chosen.offering)
            {
                hopeless.insert((&claim.metadata.name).into(), why.into());
            }
        }
        let usage = QuotaUsage::of(index);
        for quota in &limits.remaining_quotas {
            if quota.left >= 0 || !matches!(quota.quota_key, QuotaKey::Cpus { .. }) {
                continue;
            }
            let mut left = quota.left;
            let mut waiting = Vec::new();
            for (claim, cpus) in usage.charged(&quota.quota_key) {
                let is_going =
                    is_given_up(claim) || hopeless.contains_key(claim.metadata.name.as_str());
                if is_going && claim.status.node_name.is_none() {
                    left += cpus;
                } else if is_waiting(claim) {
                    waiting.push((claim, cpus));
                }
            }
            // The oldest are the nearest to their VM.
            waiting.sort_by_key(|(claim, _)| {
                (claim.metadata.uid.is_empty(), claim.metadata.created())
            });
            while left < 0
                && let Some((claim, cpus)) = waiting.pop()
            {
                hopeless.insert((&claim.metadata.name).into(), quota.why.clone());
                left += cpus;
            }
        }
        for (name, why) in hopeless {
            self.claims.entry(&name).shared_error = Some(why);
            out.queue.enqueue(ReconcileKey::Claim(name));
        }
    }
}
